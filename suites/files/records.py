"""Case reader for JSON, JSONL and YAML. Keys are interpreted like table columns."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from engine.core.exceptions import InvalidInputError, Problem
from engine.core.limits import MAX_CASES
from engine.core.spec import UnquotedScalar
from engine.core.text import sanitize_text, truncate_text
from suites.files.columns import (
    UNIT_PATTERNS,
    Column,
    ColumnMapping,
    build_column_conflict,
    parse_number,
)
from suites.files.documents import open_document_reader
from suites.files.json_reader import parse_json
from suites.files.source import TOO_MANY_CASES_PROBLEM, InputFile
from suites.files.spool import Row, SpooledList
from suites.files.tables import add_case_entry

_MAX_CACHED_KEY_MAPPINGS = 1000
_NOT_A_LIST_PROBLEM = Problem(
    "Must contain a list of cases, or a mapping with that list under cases.", code="not_list"
)

_KeyMapping = tuple[list[tuple[str, Column]] | None, tuple[Problem, ...]]


def read_raw_records(source: InputFile) -> Iterator[Row]:
    """Return the file's records with their original keys."""
    with source.open_text() as text:
        start = text.read(1000).lstrip()
    if not start and source.size <= 4000:
        raise source.build_error("Is empty. Add cases to it.", code="empty_file")
    if source.suffix in (".jsonl", ".ndjson") and not start.startswith("["):
        return _read_jsonl_records(source)
    return _read_list_records(source)


def _read_jsonl_records(source: InputFile) -> Iterator[Row]:
    with source.open_text() as text:
        if source.can_exceed_case_limit(b"\n", b"\r"):
            if next(islice(filter(str.strip, source.iter_lines(text)), MAX_CASES, None), None):
                raise source.build_error(TOO_MANY_CASES_PROBLEM)
            text.seek(0)
        for line_number, line in enumerate(source.iter_lines(text), 1):
            if line.isspace():
                continue
            try:
                # Concatenated files keep their byte-order marks.
                value = parse_json(line.removeprefix("\ufeff"))
            except ValueError as error:
                problem = Problem.from_error(error)
                if line.strip() == "{":
                    problem = replace(problem, message=f"{error} Each case must be on one line.")
                yield Row(None, source.name, line_number, problems=(problem,))
            else:
                yield Row(value, source.name, line_number)


def _read_list_records(source: InputFile) -> Iterator[Row]:
    with open_document_reader(source) as reader:
        if reader.is_list:
            for index, (line, _, value) in enumerate(reader.iter_items()):
                yield Row(value, source.name, line, (index,))
            return
        document = reader.read_document("cases")
    if not isinstance(document, dict) or not isinstance(document.get("cases"), SpooledList):
        raise source.build_error(_NOT_A_LIST_PROBLEM)
    for index, (line, value) in enumerate(document["cases"]):
        yield Row(value, source.name, line, ("cases", index))


def read_record_rows(source: InputFile, columns: ColumnMapping) -> Iterator[Row]:
    key_mappings: dict[tuple[str, ...], _KeyMapping] = {}
    for row in read_raw_records(source):
        if not isinstance(row.value, dict):
            yield row
            continue
        if (keys := tuple(row.value)) not in key_mappings:
            if len(key_mappings) >= _MAX_CACHED_KEY_MAPPINGS:
                key_mappings.clear()
            key_mappings[keys] = _map_keys(keys, columns)
        key_columns, problems = key_mappings[keys]
        if problems:
            yield row._replace(problems=problems)
        else:
            yield _parse_number_fields(
                row if key_columns is None else _apply_key_mapping(row, key_columns)
            )
    if key_mappings:
        first_keys = [sanitize_text(key) for key in next(iter(key_mappings))]
        if unmatched := columns.find_unmatched_mappings(first_keys):
            raise InvalidInputError(replace(problem, file=source.name) for problem in unmatched)


def _map_keys(keys: tuple[str, ...], columns: ColumnMapping) -> _KeyMapping:
    """Return each key's column (None if all keys are case fields already) and any problems."""
    key_columns = [(key, column) for key in keys if (column := columns.resolve_heading(key))]
    keys_by_destination: dict[tuple[str, str | None], str] = {}
    for key, column in key_columns:
        if (other_key := keys_by_destination.setdefault(column.identity, key)) != key:
            return None, (build_column_conflict(other_key, key, column),)
    if len(key_columns) == len(keys) and all(
        column[:2] == (key, None) for key, column in key_columns
    ):
        return None, ()
    return sorted(key_columns, key=lambda key_column: key_column[1].key is not None), ()


def _apply_key_mapping(row: Row, key_columns: list[tuple[str, Column]]) -> Row:
    case: dict[str, Any] = {}
    for name, (field, key, _) in key_columns:
        value = row.value[name]
        if key is None:
            # A YAML alias may share this mapping with other cases.
            case[field] = value.copy() if type(value) is dict else value
            continue
        try:
            add_case_entry(case, field, key, value)
        except ValueError as error:
            return row._replace(
                problems=(Problem.from_error(error, (truncate_text(sanitize_text(name)),)),)
            )
    return Row(case, row.file, row.line, row.path)


def _parse_number_fields(row: Row) -> Row:
    """Parse text in numeric fields like table cells, but without decimal mark inference."""
    for field in UNIT_PATTERNS:
        text = row.value.get(field)
        if isinstance(text.to_typed_value() if isinstance(text, UnquotedScalar) else text, str):
            try:
                row = row._replace(
                    value=row.value | {field: parse_number(text, field, lambda _: set())}
                )
            except ValueError as error:
                return row._replace(problems=(Problem.from_error(error, (field,)),))
    return row
