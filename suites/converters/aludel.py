"""Converter for Aludel datasets and assertion lists. Its policies are valid version 1 policies."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from engine.core.cases import normalize_key
from engine.core.exceptions import Problem
from engine.core.text import format_quoted, sanitize_text, to_text
from suites.converters.base import (
    ConversionError,
    Fields,
    build_placeholder_assertion,
    build_placeholder_note,
    drop_empty,
    escape_assertion,
)
from suites.files.documents import Document
from suites.files.spool import Row

_TYPES = {name: name for name in ("contains", "not_contains", "exact_match", "regex")} | {
    "contain": "contains",
    "exact": "exact_match",
}
_COLUMNS = {"input", "expected", "assertion", "notes"}
DATASET_NOTE = Problem(
    "Is an Aludel dataset. Unless you map its columns, each row's assertion and expected "
    "become an assertion, and notes are omitted.",
    code="aludel_dataset",
)
_JUDGE_REPLACED_NOTE = "Refers to a provider in Aludel, so the suite's judge is used instead."


def is_dataset(head: Sequence[Row], *, require_known_type: bool = True) -> bool:
    """Return whether `head` has Aludel's columns.

    `require_known_type` also checks the `assertion` value, because a native case may have a
    variable of that name.
    """
    return any(
        "assertion" in cells
        and cells.keys() <= _COLUMNS
        and (not require_known_type or _get_assertion_type(cells) in _TYPES)
        for cells in map(_get_cells, head)
    )


def convert_row(row: Row) -> Row:
    """Convert `row`. A row that Aludel would reject becomes a case that cannot pass."""
    if row.problems or not isinstance(row.value, dict):
        return row
    cells, warnings = _get_cells(row), row.warnings
    input_text, expected = _to_text(cells.get("input")), _to_text(cells.get("expected"))
    try:
        if not input_text or not expected:
            raise ConversionError("It needs both an input and an expected value.")
        if _get_assertion_type(cells) not in _TYPES:
            quoted_type = format_quoted(_to_text(cells.get("assertion")))
            raise ConversionError(
                f"{quoted_type} is not contains, not_contains, exact_match or regex."
            )
        assertion = escape_assertion(
            {"type": _TYPES[_get_assertion_type(cells)], "value": expected}
        )
    except ConversionError as reason:
        assertion = build_placeholder_assertion("rejected_row", reason)
        note = build_placeholder_note("This row's assertion", reason)
        warnings += (replace(note, file=row.file, line=row.line),)
    case = drop_empty(input=input_text, assertions=[assertion])
    return row._replace(value=case, warnings=warnings)


def convert_assertions(document: Document) -> tuple[list[Any], list[Problem]]:
    if not isinstance(document.value, list):
        raise document.source.build_error("Must contain a list of assertions.", code="not_list")
    assertions, notes = [], []
    for index, assertion in enumerate(document.value):
        if (
            isinstance(assertion, dict)
            and assertion.get("type") == "rubric_judge"
            and "provider_id" in assertion
        ):
            assertion = {key: value for key, value in assertion.items() if key != "provider_id"}
            notes.append(
                Problem(_JUDGE_REPLACED_NOTE, (index, "provider_id"), code="ignored_field")
            )
        assertions.append(assertion)
    return assertions, document.locate_problems(notes)


def _get_cells(row: Row) -> Fields:
    """Return the cells of `row` by column, including those the case reader moved to `vars`."""
    cells = dict(row.value) if isinstance(row.value, dict) else {}
    if isinstance(cells.get("vars"), dict):
        cells |= {normalize_key(name): value for name, value in cells.pop("vars").items()}
    return cells


def _get_assertion_type(cells: Fields) -> str:
    return normalize_key(_to_text(cells.get("assertion"))[:100])


def _to_text(value: Any) -> str:
    return "" if value is None else sanitize_text(str(to_text(value))).strip()
