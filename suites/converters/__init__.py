"""Conversion of other tools' files to the native format while they are loaded.

Every suite passes through these functions, so each converter is imported only when needed.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from engine.core.exceptions import Problem
from suites.files.documents import Document, read_document
from suites.files.spool import Row
lazy from suites.converters.agentic import convert_gate, convert_suite, is_gate, is_suite
lazy from suites.converters.aludel import DATASET_NOTE, convert_assertions, convert_row, is_dataset


def to_native_suite(document: Document) -> Document:
    """Return `document`, converted if necessary. Converted cases are an iterator of rows."""
    keys = set(document.value) if isinstance(document.value, dict) else set()
    if "cases" not in keys and keys & {"prompts", "tests", "defaultTest"} and "name" not in keys:
        hint = f"Convert it with: evalworks import {document.name}"
        raise document.source.build_error(f"Is a promptfoo config. {hint}", code="import_required")
    if "version" in keys and is_suite(document.value):
        return replace(document, value=convert_suite(document))
    return document


def to_native_policy(raw_policy: Any) -> Any:
    """Return `raw_policy`, converted if it is an agentic-evals gate. Raise if that is invalid."""
    if isinstance(raw_policy, dict) and "rules" not in raw_policy and is_gate(raw_policy):
        return convert_gate(raw_policy)
    return raw_policy


def read_native_assertions(path: Path) -> tuple[list[Any], list[Problem]]:
    """Return the assertions in `path` and the conversion notes. Raise if it is not a list."""
    return convert_assertions(read_document(path))


def to_native_rows(rows: Iterator[Row]) -> Iterator[Row]:
    """Return the `rows` of a case file, converted if they are an Aludel dataset."""
    # Rows can be large, so read ahead only if the first row has Aludel's columns.
    head = list(islice(rows, 1))
    if is_dataset(head, require_known_type=False):
        head += islice(rows, 49)
    rows = chain(head, rows)
    return map(convert_row, rows) if is_dataset(head) else rows


def get_conversion_notes(head: list[Row]) -> list[Problem]:
    """Return notes on what `to_native_rows` would change in a file that starts with `head`."""
    return [DATASET_NOTE] if is_dataset(head) else []
