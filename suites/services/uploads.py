"""Atomic import of a case file into a suite, with matching by ID and duplicate detection."""

import sqlite3
from array import array
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import orjson
from django.db.models import QuerySet

from engine.core.cases import normalize_key, normalize_value
from engine.core.exceptions import InvalidInputError, Problem
from engine.core.limits import MAX_ASSERTIONS, MAX_CASES, MAX_NAME_CHARS, MAX_UPLOAD_BYTES
from engine.core.text import sanitize_text
from engine.plan import Case
from suites.case_sets import CaseBatches, delete_unused_case_set, store_case_set
from suites.converters import to_native_rows
from suites.etags import check_etag, compute_cases_etag, compute_etag
from suites.files.cases import read_cases
from suites.files.columns import Column, ColumnMapping
from suites.files.documents import RECORD_SUFFIXES
from suites.files.loader import ProblemLog, count_raw_assertions
from suites.files.source import TOO_MANY_CASES_PROBLEM
from suites.files.spool import CaseSpool, Row, SpooledCase
from suites.models import StoredCase, Suite
from suites.preview import preview_case_file
from suites.services.base import check_not_archived, lock_suite_for_edit, save_edited_suite
from suites.services.cases import parse_stored_case, spool_new_cases
from suites.validators import (
    PYTHON_ASSERTION_TYPE,
    PYTHON_EDIT_PROBLEM,
    has_python_changes,
    store_validation_result,
)

_MAPPING_FIELDS = ("vars", "metadata")
_MERGE_BATCH_SIZE = 500
_UPSERT_CASE_SQL = """
    INSERT INTO cases VALUES (?, ?, ?, ?) ON CONFLICT (key)
    DO UPDATE SET digest = excluded.digest, preview = excluded.preview, body = excluded.body
"""
ImportMode = Literal["append", "update", "replace"]

_PYTHON_ASSERTION_MARKER = f'"type":"{PYTHON_ASSERTION_TYPE}"'
_DUPLICATE_ID_PROBLEM = Problem(
    "The suite already has a case with this id. Remove the row, or choose to update by id.",
    ("id",),
    code="duplicate_id",
)
_DUPLICATE_CASE_PROBLEM = Problem(
    "The suite already has a case with this input. Remove the row, or give it an id.",
    code="duplicate_case",
)
_SIMILAR_CASE_WARNING = Problem(
    "Was added, but resembles an existing case. Delete it if it is a duplicate.",
    code="similar_case",
)
_MISSING_ID_PROBLEM = Problem(
    "Is required to update by id. Give each row an id, or choose to append.",
    ("id",),
    code="required",
)


class CaseSignatures(NamedTuple):
    """Hashes for duplicate detection. Equal `content` is a duplicate; the others suggest one."""

    content: str
    unnamed_values: str
    question: str


def compute_signatures(body: str) -> CaseSignatures:
    """Hash the stored case `body`, independently of its ID and column mapping.

    A variable and a metadata entry with the same name and value are equivalent.
    """
    case: dict[str, Any] = orjson.loads(body)
    entries = [pair for field in _MAPPING_FIELDS for pair in case.get(field, {}).items()]
    fields = [pair for pair in case.items() if pair[0] not in ("id", *_MAPPING_FIELDS)]
    cells = sorted(
        (normalize_key(name), normalize_value(value)) for name, value in entries + fields
    )
    question = case.get("input") or case.get("messages") or case.get("turns") or case.get("vars")
    values = sorted(value for _, value in cells)
    return CaseSignatures(
        compute_etag(0, cells),
        compute_etag(1, values),
        compute_etag(2, normalize_value(question or cells)),
    )


class CaseStagingTable:
    """A temporary SQLite copy of a suite's cases, for matching uploaded rows by ID.

    Querying the main database per batch would take quadratic time: PostgreSQL scans a new case set
    for every query until it has been analyzed.
    """

    def __init__(self, cases: QuerySet[StoredCase]) -> None:
        # An empty name makes SQLite use a temporary file that it deletes on close.
        self._db = sqlite3.connect("")
        self.close = self._db.close
        self._db.execute(
            "CREATE TABLE cases (key TEXT UNIQUE, digest TEXT, preview TEXT, body TEXT)"
        )
        rows = cases.order_by("position").values_list("key", "digest", "preview", "body")
        self.count = self._db.executemany(
            _UPSERT_CASE_SQL, rows.iterator(_MERGE_BATCH_SIZE)
        ).rowcount

    def find_body(self, key: str | None) -> str | None:
        if not self.count:
            return None
        row = self._db.execute("SELECT body FROM cases WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def build_signature_index(self) -> None:
        """Build the signature table. Call it before `has_signature`."""
        self._db.execute("CREATE TABLE signatures (value TEXT PRIMARY KEY) WITHOUT ROWID")
        bodies = self._db.execute("SELECT body FROM cases")
        rows = ((signature,) for (body,) in bodies for signature in compute_signatures(body))
        self._db.executemany("INSERT OR IGNORE INTO signatures VALUES (?)", rows)

    def has_signature(self, signature: str) -> bool:
        cursor = self._db.execute("SELECT 1 FROM signatures WHERE value = ?", (signature,))
        return cursor.fetchone() is not None

    def merge_batches(self, batches: CaseBatches) -> Iterator[list[SpooledCase]]:
        """Merge `batches` by ID and yield the existing cases in order, then the new ones."""
        self._db.executemany(_UPSERT_CASE_SQL, (case[:4] for batch in batches for case in batch))
        rows = self._db.execute("SELECT * FROM cases ORDER BY rowid")
        while batch := rows.fetchmany(_MERGE_BATCH_SIZE):
            yield [SpooledCase.from_stored(*row) for row in batch]


@dataclass(frozen=True)
class ImportResult:
    added: int
    updated: int
    removed: int
    warnings: list[Problem]


def import_cases(
    *,
    suite: Suite,
    path: Path,
    name: str,
    mode: ImportMode,
    mapping: Mapping[str, str] | None = None,
    sheet: str | None = None,
    expected_etag: str | None = None,
) -> ImportResult:
    """Import the file at `path`, or raise an input error that lists every invalid row.

    `expected_etag` comes from `compute_cases_etag`. In "update" mode, a row's columns replace those
    fields of the case with its ID, an empty cell or null clears a field, and the other fields are
    kept. A row with a new ID is added.
    """
    suite.refresh_from_db(from_queryset=Suite.objects.select_related("case_set"))
    check_not_archived(suite)
    old_set, initial_etag, plan = suite.case_set, compute_cases_etag(suite), suite.plan
    check_etag(expected_etag, initial_etag, "the suite's cases")
    rows = read_cases(path, mapping=mapping, name=name, sheet=sheet, max_bytes=MAX_UPLOAD_BYTES)
    columns = _read_columns(path, name, sheet, mapping) if mode == "update" else []
    # In "replace" mode, existing cases matter only for their Python assertions.
    relevant_cases = (
        old_set.cases.filter(body__contains=_PYTHON_ASSERTION_MARKER)
        if mode == "replace"
        else old_set.cases.all()
    )
    # The new set is built outside the lock, which is held only to swap the sets.
    with ExitStack() as cleanup:
        staging_table = cleanup.enter_context(closing(CaseStagingTable(relevant_cases)))
        matcher = _RowMatcher(staging_table, mode, columns)
        spool = cleanup.enter_context(
            spool_new_cases(suite, matcher.match_rows(to_native_rows(rows)))
        )
        if not spool.count:
            message = "Contains no cases. Add one row per case."
            raise InvalidInputError([Problem(message, file=name, code="no_cases")])
        updated_count = matcher.matched_count if mode == "update" else 0
        removed_count = old_set.count if mode == "replace" else 0
        if old_set.count - removed_count + spool.count - updated_count > MAX_CASES:
            raise InvalidInputError([replace(TOO_MANY_CASES_PROBLEM, file=name)])
        similarity_warnings = (
            matcher.check_duplicates(spool, name) if mode == "append" and old_set.count else []
        )
        should_merge = old_set.count > removed_count
        new_set = store_case_set(
            batches=staging_table.merge_batches(spool.iter_batches())
            if should_merge
            else spool.iter_batches(),
            images=spool.images,
        )
        cleanup.callback(delete_unused_case_set, new_set)
        with lock_suite_for_edit(suite):
            check_etag(initial_etag, compute_cases_etag(suite), "the suite's cases")
            suite.case_set = new_set
            save_edited_suite(suite)
            if not should_merge:
                store_validation_result(suite, plan, spool)
        cleanup.callback(delete_unused_case_set, old_set)
        # The other warnings concern the whole suite and are shown on its pages.
        warnings = [
            warning
            for warning in spool.warnings
            if warning.file or not (warning.path or warning.case)
        ]
        return ImportResult(
            spool.count - updated_count,
            updated_count,
            removed_count,
            similarity_warnings + warnings,
        )


def _read_columns(
    path: Path, name: str, sheet: str | None, mapping: Mapping[str, str] | None
) -> list[Column]:
    """Return a table's columns from its header, because parsed rows omit empty cells."""
    if Path(name).suffix.lower() in RECORD_SUFFIXES:
        return []
    headings = preview_case_file(path, name=name, sheet=sheet, max_bytes=MAX_UPLOAD_BYTES).columns
    return list(filter(None, map(ColumnMapping(mapping).resolve_heading, headings)))


class _RowMatcher:
    """Matches each uploaded row with the suite's case that has the same ID."""

    def __init__(self, cases: CaseStagingTable, mode: ImportMode, columns: list[Column]) -> None:
        self._cases, self._mode, self._columns = cases, mode, columns
        self.matched_count = 0
        self._lines, self._sheet_rows = array("L"), array("L")
        self._missing_id_flags = bytearray()

    def match_rows(self, rows: Iterator[Row]) -> Iterator[Row]:
        for row in rows:
            self._lines.append(row.line or 0)
            self._sheet_rows.append(row.sheet_row or 0)
            is_valid = isinstance(row.value, dict) and not row.problems
            self._missing_id_flags.append(is_valid and row.value.get("id") is None)
            yield (
                self._match_row(row, self._cases.find_body(_get_row_key(row))) if is_valid else row
            )

    def check_duplicates(self, spool: CaseSpool, name: str) -> list[Problem]:
        """Reject rows without an ID that duplicate a case. Return warnings for similar rows."""
        if not any(self._missing_id_flags):
            return []
        self._cases.build_signature_index()
        errors, warnings = ProblemLog(), ProblemLog()
        columns = (chain.from_iterable(spool.iter_batches()), self._lines, self._sheet_rows)
        for case, line, sheet_row in compress(zip(*columns, strict=True), self._missing_id_flags):
            row = Row(None, name, line or None, (), sheet_row or None)
            signatures = compute_signatures(case.body)
            # A generated ID is a hash of the case's input.
            if self._cases.find_body(case.key) or self._cases.has_signature(signatures.content):
                errors.add_problem(_DUPLICATE_CASE_PROBLEM, row)
            elif any(map(self._cases.has_signature, signatures[1:])):
                warnings.add_problem(_SIMILAR_CASE_WARNING, row)
        if errors:
            raise InvalidInputError(errors.get_problems())
        return warnings.get_problems()

    def _match_row(self, row: Row, body: str | None) -> Row:
        if body and self._mode == "append":
            return row._replace(problems=(_DUPLICATE_ID_PROBLEM,))
        if self._mode == "update" and row.value.get("id") is None:
            return row._replace(problems=(_MISSING_ID_PROBLEM,))
        if body and self._mode == "update":
            self.matched_count += 1
            row = row._replace(
                value=_apply_row_update(orjson.loads(body), row.value, self._columns)
            )
        if _is_python_edit(body, row.value):
            return row._replace(problems=(PYTHON_EDIT_PROBLEM,))
        return row


def _get_row_key(row: Row) -> str | None:
    raw_id = row.value.get("id")
    return (
        sanitize_text(str(raw_id))[: MAX_NAME_CHARS + 1] if isinstance(raw_id, str | int) else None
    )


def _is_python_edit(body: str | None, raw_case: dict[str, Any]) -> bool:
    had_python = body is not None and _PYTHON_ASSERTION_MARKER in body
    if not (had_python or raw_case.get("assertions") or raw_case.get("turns")):
        return False
    if count_raw_assertions(raw_case) > MAX_ASSERTIONS:
        # The loader rejects this case anyway, and validating so many assertions is slow.
        return False
    # Only the assertions: other fields may have images, which are valid only after extraction.
    if isinstance(turns := raw_case.get("turns"), list):
        turns = [turn | {"user": "-"} if isinstance(turn, dict) else turn for turn in turns]
    try:
        new_case = Case.model_validate(
            {"id": "-", "assertions": raw_case.get("assertions"), "turns": turns}
        )
    except ValueError:
        # The loader reports this validation error.
        return False
    return has_python_changes(parse_stored_case(body) if body and had_python else None, new_case)


def _apply_row_update(
    case: dict[str, Any], row: dict[str, Any], columns: list[Column]
) -> dict[str, Any]:
    cleared_entries: dict[str, Any] = {}
    for field, key, _ in columns:
        if key is None:
            case.pop(field, None)
        else:
            cleared_entries.setdefault(field, {})[key] = None
    for field in cleared_entries:
        case[field] = _merge_entries(
            case.get(field, {}), cleared_entries[field] | row.get(field, {})
        )
    for field, value in row.items():
        if field not in cleared_entries:
            should_merge = field in _MAPPING_FIELDS and isinstance(value, dict) and field in case
            case[field] = _merge_entries(case[field], value) if should_merge else value
    return case


def _merge_entries(
    old_entries: dict[str, Any], new_entries: dict[str, Any]
) -> dict[str, Any] | None:
    """Merge entries by normalized name, so that column `Question` updates variable `question`."""
    old_names = {normalize_key(name): name for name in old_entries if name not in new_entries}
    updates = {
        name if name in old_entries else old_names.pop(normalize_key(name), name): new_entries[name]
        for name in new_entries
    }
    return {
        key: value
        for key, value in (old_entries | updates).items()
        if value is not None or old_entries.get(key, 0) is None
    } or None
