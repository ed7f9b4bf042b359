"""Joins a file of recorded outputs to a suite's cases by case ID."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field

from engine.core.answers import Context
from engine.core.cases import RECORDED_FIELDS
from engine.core.exceptions import InvalidInputError, Problem
from engine.core.spec import Amount, Name, Spec, TextOrJson, validate_model
from engine.core.text import format_quoted, sanitize_text
from engine.spans import ReportedTrace
from suites.files.documents import open_document_reader
from suites.files.records import read_raw_records
from suites.files.source import InputFile
from suites.files.spool import Row, SpooledList

_MAX_PROBLEMS = 100
_MISSING_ID_PROBLEM = Problem(
    "Is required to find this case's output in the outputs file. Add it.", ("id",), code="required"
)


class RecordedOutput(Spec):
    model_config = ConfigDict(extra="ignore")

    case_id: Name = Field(validation_alias=AliasChoices("case_id", "id"))
    output: TextOrJson
    trace: ReportedTrace | None = None
    output_context: Context | None = Field(
        None, validation_alias=AliasChoices("output_context", "context")
    )
    latency_ms: Amount | None = None
    cost_usd: Amount | None = None


def join_outputs(rows: Iterator[Row], path: Path) -> Iterator[Row]:
    """Yield `rows` with the outputs in `path`. A case absent from it loses its own output."""
    source = InputFile.from_path(path)
    # An empty name makes SQLite use a private temporary file that it deletes on close.
    with closing(sqlite3.connect("")) as db:
        db.execute("CREATE TABLE outputs (id TEXT PRIMARY KEY, line INT, fields BLOB, used INT)")
        _store_outputs(db, source)
        is_valid = True
        for row in rows:
            if row.problems or not isinstance(row.value, dict):
                is_valid = False
                yield row
            elif row.value.get("id") is None:
                is_valid = False
                yield row._replace(problems=(_MISSING_ID_PROBLEM,))
            else:
                yield row._replace(value=_apply_output(db, row.value))
        query = "SELECT id, line FROM outputs WHERE NOT used ORDER BY line LIMIT ?"
        if is_valid and (unmatched_outputs := db.execute(query, (_MAX_PROBLEMS,)).fetchall()):
            raise InvalidInputError(
                Problem(
                    f"The suite has no case {format_quoted(case_id)}.",
                    ("case_id",),
                    source.name,
                    line,
                    code="unknown_case",
                )
                for case_id, line in unmatched_outputs
            )


def _apply_output(db: sqlite3.Connection, case: dict[str, Any]) -> dict[str, Any]:
    key = (sanitize_text(str(case["id"])),)
    output_row = db.execute("SELECT fields FROM outputs WHERE id = ?", key).fetchone()
    db.execute("UPDATE outputs SET used = 1 WHERE id = ?", key)
    case_fields = {name: value for name, value in case.items() if name not in RECORDED_FIELDS}
    return case_fields | (pickle.loads(output_row[0]) if output_row else {})


def _store_outputs(db: sqlite3.Connection, source: InputFile) -> None:
    problems: list[Problem] = []
    for row in _read_records(source):
        try:
            if row.problems:
                raise InvalidInputError(row.problems)
            output = validate_model(RecordedOutput, row.value)
            fields = pickle.dumps(output.model_dump(exclude={"case_id"}, exclude_none=True))
            values = (output.case_id, row.line, fields)
            if not db.execute("INSERT OR IGNORE INTO outputs VALUES (?, ?, ?, 0)", values).rowcount:
                raise InvalidInputError(
                    f"{format_quoted(output.case_id)} already has an output. Remove one.",
                    code="duplicate_id",
                )
        except InvalidInputError as error:
            problems += (
                replace(problem, file=source.name, line=row.line) for problem in error.problems
            )
            if len(problems) >= _MAX_PROBLEMS:
                break
    if problems:
        raise InvalidInputError(problems)


def _read_records(source: InputFile) -> Iterator[Row]:
    if source.suffix in (".json", ".yaml", ".yml"):
        with open_document_reader(source) as reader:
            if not reader.is_list:
                document = reader.read_document("samples")
                samples = document.get("samples") if isinstance(document, dict) else None
                if not isinstance(samples, SpooledList):
                    raise source.build_error(
                        "Must contain a list, at the top level or under samples.", code="not_list"
                    )
                return (Row(value, source.name, line) for line, value in samples)
    elif source.suffix not in (".jsonl", ".ndjson"):
        raise source.build_error(
            "Outputs are read from JSONL, JSON or YAML. Save it as one of them.",
            code="unsupported_format",
        )
    return read_raw_records(source)
