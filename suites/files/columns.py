"""Interpretation of columns: mapping headings to case fields and parsing numeric cells."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import NamedTuple

from engine.core.cases import normalize_key
from engine.core.exceptions import InvalidValueError, Problem
from engine.core.text import find_closest, format_quoted, sanitize_text, suggest_closest
from engine.plan import Case

# The unit that may precede or follow the number in each numeric field.
UNIT_PATTERNS = {"minimum_score": "", "latency_ms": "ms", "cost_usd": r"us\$|\$|usd"}
_NUMBER_WITH_UNIT_PATTERNS = {
    field: re.compile(rf"(?:{unit}|) ?(.*?) ?(?:{unit}|)", re.DOTALL)
    for field, unit in UNIT_PATTERNS.items()
}
_MAX_NUMBER_CHARS = 400
CASE_FIELDS = tuple(Case.model_fields)
IGNORE_COLUMN = "ignore"
JSON_COLUMN_SUFFIX = ":json"

_CONTEXT_NAME_PATTERN = re.compile(
    r"context|^(retrieved|source|reference|supporting|gold)?_?"
    r"(documents?|docs|ctxs?|passages?|chunks?|sources|evidence|knowledge)$"
)
_MISSING_VALUE_MARKERS = {
    "n/a",
    "n.a.",
    "na",
    "#n/a",
    "<na>",
    "nan",
    "null",
    "none",
    "-",
    "--",
    "–",
    "—",
}


def _compile_number_pattern(decimal_mark: str, group_separator: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{group_separator} '’])\d{{3}}(?:\1\d{{3}})*"
    return re.compile(
        rf"[-+]?(?=[{decimal_mark}]?\d)(?:\d*|{grouped})(?:[{decimal_mark}]\d*)?(?:e[-+]?\d+)?"
    )


# Keyed by decimal mark.
_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


class FormattedNumber(str):
    """A spreadsheet number's display text, such as `$1,234.50`, with its plain `number`."""

    number: str

    @classmethod
    def from_text(cls, text: str, number: str) -> FormattedNumber:
        formatted_number = cls(text)
        formatted_number.number = number
        return formatted_number


def _strip_unit(cell: str, field: str) -> str:
    if len(cell) > _MAX_NUMBER_CHARS:
        return ""
    text = unicodedata.normalize("NFKC", cell.strip()).lower()
    return match[1] if (match := _NUMBER_WITH_UNIT_PATTERNS[field].fullmatch(text)) else text


def _find_possible_decimal_marks(text: str) -> str:
    return "".join([mark for mark, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)])


def detect_decimal_mark(cell: str, field: str) -> str:
    """Return the decimal mark that `cell` uses, or "" if it is ambiguous or absent."""
    marks = (
        ""
        if isinstance(cell, FormattedNumber)
        else _find_possible_decimal_marks(_strip_unit(cell, field))
    )
    return marks if len(marks) == 1 else ""


def parse_number(cell: str, field: str, get_decimal_marks: Callable[[str], set[str]]) -> str | None:
    """Normalize `cell` (`1.234,5`, `$0.02`, `120 ms`) to a plain decimal, or raise ValueError.

    Return None for a missing value such as `N/A`. `get_decimal_marks` returns the marks that other
    cells use and is called only for the ambiguous `1,234` and `1.234`. If it returns no mark,
    `1.234` is read as a decimal.
    """
    if isinstance(cell, FormattedNumber):
        return cell.number
    if cell.isdigit() and cell.isascii():
        return cell
    if (text := _strip_unit(cell, field)) in _MISSING_VALUE_MARKERS:
        return None
    if not (marks := _find_possible_decimal_marks(text)):
        message = f"{_quote_text(cell)} is not a number. Enter a number, or leave it empty."
        raise InvalidValueError(message, code="not_number")
    if len(marks) > 1 and ("." in text or "," in text):
        marks = "".join(get_decimal_marks(field)) or ("" if "," in text else ".")
        if len(marks) != 1:
            raise InvalidValueError(
                f"{_quote_text(cell)} is ambiguous: its comma or point could be a decimal mark or "
                "a thousands separator. Write 1234 for thousands, or 1.2340 for decimals.",
                code="ambiguous_number",
            )
    return re.sub(rf"[^-+e\d{marks[0]}]", "", text).replace(",", ".")


# Common column names, each with the case fields that it may stand for.
COLUMN_ALIASES: dict[str, tuple[str, ...]] = {
    name: fields
    for fields, names in {
        ("id",): "case_id test_id",
        ("input",): "question query prompt user_input instruction",
        ("expected",): "ground_truth ground_truths reference reference_answer expected_output "
        "expected_answer expected_response correct_answer gold gold_answer ideal target",
        ("output",): "response actual_output actual completion prediction generated_answer "
        "model_answer model_output",
        ("expected", "output"): "answer",
        ("context",): "contexts retrieved_contexts retrieval_context passages documents",
    }.items()
    for name in names.split()
}


class Column(NamedTuple):
    """A column's destination: `field`, or the entry `key` of `vars` or `metadata`."""

    field: str
    key: str | None = None
    is_json: bool = False

    @property
    def identity(self) -> tuple[str, str | None]:
        """A key that is equal for two columns with the same destination."""
        is_metadata = self.field == "metadata" and self.key is not None
        return self.field, normalize_key(self.key or "") if is_metadata else self.key

    def __str__(self) -> str:
        return self.field if self.key is None else f"{self.field}.{self.key}"


def normalize_name(text: str) -> str:
    """Strip surrounding whitespace and zero-width characters from `text`, and apply NFC."""
    text = text.strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text.strip("\ufeff\u200b"))


def is_context_like(name: str) -> bool:
    """Return whether a column named `name` probably contains retrieval context."""
    normalized_name = normalize_key(name)[:100]
    return bool(
        _CONTEXT_NAME_PATTERN.search(normalized_name)
        or get_close_matches(normalized_name, ["context"], cutoff=0.8)
    )


def parse_heading(heading: str) -> Column:
    name = normalize_name(heading)
    if is_json := name.lower().endswith(JSON_COLUMN_SUFFIX):
        name = name[: -len(JSON_COLUMN_SUFFIX)].rstrip()
    group, dot, key = name.partition(".")
    if dot and key.strip() and normalize_key(group) in ("vars", "metadata"):
        return Column(normalize_key(group), key.strip(), is_json)
    if normalize_key(name) in CASE_FIELDS:
        return Column(normalize_key(name), None, is_json)
    return Column("vars", name, is_json)


class ColumnMapping:
    """Resolves headings to columns using a user's {column: field} mapping."""

    def __init__(self, mapping: Mapping[str, str] | None) -> None:
        self._mapping = {
            normalize_key(name): (name, normalize_name(destination))
            for name, destination in (mapping or {}).items()
        }
        self._unmatched_names = set(self._mapping)

    def is_known_heading(self, heading: str) -> bool:
        if len(heading) > 200:
            return False
        column = parse_heading(heading)
        is_case_field = column.field != "vars" or column.key != normalize_name(heading)
        return (
            is_case_field
            or normalize_key(heading) in COLUMN_ALIASES
            or normalize_key(heading) in self._mapping
        )

    def resolve_heading(self, heading: str) -> Column | None:
        """Return the column for `heading`, or None if it is mapped to "ignore"."""
        column = parse_heading(heading)
        if not self._mapping or (name := normalize_key(heading)) not in self._mapping:
            return column
        self._unmatched_names.discard(name)
        if normalize_key(destination := self._mapping[name][1]) == IGNORE_COLUMN:
            return None
        mapped_column = parse_heading(destination)
        return mapped_column._replace(is_json=mapped_column.is_json or column.is_json)

    def validate_destinations(self) -> list[Problem]:
        """Return a problem for each mapping whose destination is not a case field."""
        return [
            Problem(
                f"The column {_quote_text(name)} is mapped to {_quote_text(destination)}, which is "
                f"not a field.{suggest_closest(destination, CASE_FIELDS)} Write COLUMN: FIELD, "
                f"with a case field, vars.NAME, metadata.KEY or {IGNORE_COLUMN}.",
                code="unknown_field",
                params={"suggestion": find_closest(destination, CASE_FIELDS)},
            )
            for name, destination in self._mapping.values()
            if normalize_key(destination) != IGNORE_COLUMN
            and parse_heading(destination) == Column("vars", destination)
        ]

    def find_unmatched_mappings(self, headings: list[str]) -> list[Problem]:
        """Return a problem for each mapped column that the file does not have."""
        return [
            Problem(
                f"There is no column {_quote_text(name)} to map.{suggest_closest(name, headings)}",
                code="unknown_column",
                params={"suggestion": find_closest(name, headings)},
            )
            for normalized_name, (name, _) in self._mapping.items()
            if normalized_name in self._unmatched_names
        ]


def build_column_conflict(first_heading: str, second_heading: str, column: Column) -> Problem:
    return Problem(
        f"The columns {_quote_text(first_heading)} and {_quote_text(second_heading)} both map to "
        f"{_quote_text(str(column))}. Rename or remove one.",
        code="duplicate_column",
        params={"headings": [first_heading, second_heading]},
    )


def _quote_text(text: str) -> str:
    return format_quoted(sanitize_text(text))
