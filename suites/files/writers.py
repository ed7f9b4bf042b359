"""Case file writers. Importing an exported file yields the same cases."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

import orjson
lazy import xlsxwriter

from engine.core.exceptions import InvalidInputError, Problem
from suites.files.columns import (
    CASE_FIELDS,
    JSON_COLUMN_SUFFIX,
    Column,
    normalize_name,
    parse_heading,
)
from suites.files.images import parse_image_cell
from suites.files.spool import ListSpool
from suites.files.tables import JSON_FIELDS, NUMBER_FIELDS, parse_context_cell

EXPORT_FORMATS = ("csv", "tsv", "xlsx", "json", "jsonl")
_XLSX_CELL_CHARS = 32_767
_MAX_ENTRY_COLUMNS = 200
# Text that a spreadsheet would evaluate as a formula. Signed numbers are excluded.
FORMULA_PATTERN = re.compile(r"(?![-+]\d+(\.\d+)?\Z)\s*[=+\-@]|[\t\r]")
# Text that XlsxWriter treats as its own markup or fails to escape.
_XLSX_MARKUP_PATTERN = re.compile(r"<r>|.*?_x[0-9A-Fa-f]{4}", re.DOTALL)
_XLSX_ESCAPE_START_PATTERN = re.compile(r"_(?=x[0-9A-Fa-f]{4})")

_ColumnKey = tuple[str, str | None]


def write_cases(bodies: Iterable[str], stream: IO[bytes], format: str) -> None:
    """Write `bodies`, the JSON of each case. Input errors are raised before any write."""
    if format not in EXPORT_FORMATS:
        message = f"Unknown format. Cases can be written as {', '.join(EXPORT_FORMATS)}."
        raise InvalidInputError(message, code="unsupported_format")
    if format == "jsonl":
        stream.writelines(f"{body}\n".encode() for body in bodies)
    elif format == "json":
        stream.write(b"[")
        stream.writelines(
            f"{',' if index else ''}\n{body}".encode() for index, body in enumerate(bodies)
        )
        stream.write(b"\n]\n")
    elif format == "xlsx":
        _write_workbook(_TableLayout(bodies, _XLSX_MARKUP_PATTERN), stream)
    else:
        rows = _TableLayout(bodies, FORMULA_PATTERN).iter_rows()
        # Excel needs the byte-order mark to detect UTF-8.
        text = io.TextIOWrapper(stream, "utf-8-sig", newline="")
        csv.writer(text, delimiter="," if format == "csv" else "\t").writerows(rows)
        text.detach()


class _TableLayout:
    """Chooses the columns. One is plain text if all its cells round-trip, otherwise JSON."""

    def __init__(self, bodies: Iterable[str], unsafe_pattern: re.Pattern[str]) -> None:
        self._unsafe_pattern = unsafe_pattern
        self._spool = ListSpool()
        self._counts: dict[_ColumnKey, int] = {("id", None): 0}
        self._json_columns: set[_ColumnKey] = set()
        # Mapping fields that cannot be split into one column per entry.
        self._single_column_fields: set[str] = set()
        case_count, self._has_blank_case = 0, False
        for case_count, body in enumerate(bodies, 1):  # noqa: B007
            self._spool.append_batch([body])
            self._inspect_case(orjson.loads(body))
        for (field, key), count in self._counts.items():
            # An empty plain-text cell would add the variable to a case that does not have it.
            if field == "vars" and key is not None and count < case_count:
                self._json_columns.add((field, key))
        # Import treats `metadata.a` and `metadata.A` as one column, so keep spellings in one cell.
        metadata_columns = [Column(*key) for key in self._counts if key[0] == "metadata"]
        if len({column.identity for column in metadata_columns}) < len(metadata_columns):
            self._single_column_fields.add("metadata")
        # Import rejects a row with no content, so write an explicit JSON `vars` cell.
        if self._has_blank_case:
            self._single_column_fields.add("vars")
            self._counts.setdefault(("vars", None), 0)

    def _inspect_case(self, case: dict[str, Any]) -> None:
        for field, value in case.items():
            cells = {(field, None): value}
            if field in ("vars", "metadata"):
                if not value or len(self._counts) > _MAX_ENTRY_COLUMNS:
                    self._single_column_fields.add(field)
                elif field not in self._single_column_fields:
                    cells |= {(field, key): item for key, item in value.items()}
            for key, item in cells.items():
                self._counts[key] = self._counts.get(key, 0) + 1
                if key[1] is not None and parse_heading(".".join(key)) != Column(*key):
                    self._single_column_fields.add(field)
                elif not self._can_round_trip(key, item):
                    self._json_columns.add(key)
        content = [case[field] for field in case if field not in ("id", "metadata", *NUMBER_FIELDS)]
        if content == [case.get("vars")] and all(
            _is_blank(variable) for variable in case["vars"].values()
        ):
            self._has_blank_case = True
        self._has_blank_case |= not content

    def _can_round_trip(self, key: _ColumnKey, value: Any) -> bool:
        field, entry = key
        if field in NUMBER_FIELDS or (field in JSON_FIELDS and entry is None):
            return True
        if field == "context":
            value = value[0] if len(value) == 1 else None
            if not isinstance(value, str) or not _is_plain_context(value):
                return False
        if not isinstance(value, str) or self._unsafe_pattern.match(value):
            return False
        if field in ("input", "vars") and parse_image_cell(value) != value:
            return False
        if field in ("id", "metadata"):
            return bool(value) and normalize_name(value) == value
        return field == "vars" or not _is_blank(value)

    def iter_rows(self) -> Iterator[list[str]]:
        keys = [key for key in self._counts if self._is_column(key)]
        keys.sort(key=lambda key: CASE_FIELDS.index(key[0]))
        yield [self._format_heading(key) for key in keys]
        for [body] in self._spool:
            case = orjson.loads(body)
            yield [self._format_cell(case, key) for key in keys]

    def _is_column(self, key: _ColumnKey) -> bool:
        return key[0] not in ("vars", "metadata") or (key[1] is None) == (
            key[0] in self._single_column_fields
        )

    def _format_heading(self, key: _ColumnKey) -> str:
        field, entry = key
        name = str(Column(field, entry))
        if entry and entry.isidentifier() and parse_heading(entry) == Column(*key):
            name = entry
        return name + JSON_COLUMN_SUFFIX if key in self._json_columns else name

    def _format_cell(self, case: dict[str, Any], key: _ColumnKey) -> str:
        field, entry = key
        container, name = (case, field) if entry is None else (case.get(field, {}), entry)
        if name not in container:
            return "null" if key == ("vars", None) else ""
        value = container[name]
        if key not in self._json_columns:
            value = value[0] if field == "context" else value
            if isinstance(value, str):
                return value
        return _XLSX_ESCAPE_START_PATTERN.sub(r"\\u005f", orjson.dumps(value).decode())


def _is_plain_context(text: str) -> bool:
    try:
        return isinstance(parse_context_cell(text), str)
    except ValueError:
        return False


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _write_workbook(layout: _TableLayout, stream: IO[bytes]) -> None:
    for row in layout.iter_rows():
        if any(len(cell.encode("utf-16-le")) > 2 * _XLSX_CELL_CHARS for cell in row):
            message = f"A field exceeds Excel's {_XLSX_CELL_CHARS:,} characters. Export as CSV."
            raise InvalidInputError([Problem(message, case=row[0], code="too_long")])
    with xlsxwriter.Workbook(stream, {"constant_memory": True, "use_zip64": True}) as workbook:
        sheet = workbook.add_worksheet("Cases")
        text_format = workbook.add_format({"num_format": "@"})
        sheet.freeze_panes(1, 0)
        for row_index, row in enumerate(layout.iter_rows()):
            for column, cell in enumerate(row):
                if cell:
                    sheet.write_string(row_index, column, cell, text_format)
