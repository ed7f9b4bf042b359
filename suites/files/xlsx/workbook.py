"""Selection of a workbook's case sheet and streaming of its rows and shared strings."""

import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from engine.core.exceptions import InvalidInputError, Problem
from engine.core.limits import MAX_CASES, MAX_FIELD_CHARS, MAX_FILE_BYTES
from engine.core.text import format_quoted, truncate_text
from suites.files.columns import ColumnMapping, normalize_name
from suites.files.source import (
    CASE_TOO_LONG_PROBLEM,
    FIELD_TOO_LONG_PROBLEM,
    MAX_CASE_CHARS,
    MAX_COLUMNS,
    TOO_MANY_CASES_PROBLEM,
    InputFile,
)
from suites.files.tables import HEADER_SEARCH_ROWS, Grid, TableRecord, find_header
from suites.files.xlsx.number_formats import format_number, read_number_formats
from suites.files.xlsx.package import Attributes, Package, open_package

# The XLSX escape for characters that XML cannot contain, such as a carriage return.
_ESCAPE_PATTERN = re.compile(r"_x([0-9A-Fa-f]{4})_")
_SPAN_STRUCT = struct.Struct("QQ")
_MAX_ROWS = 1_048_576
_TOO_MANY_ROWS_PROBLEM = Problem(
    f"Exceeds the limit of {_MAX_ROWS:,} rows per sheet, including empty rows. Split it.",
    code="too_many_rows",
)
_MERGED_CELLS_PROBLEM = Problem(
    "Has merged cells. Unmerge them, and give each row its own values.", code="merged_cells"
)
_DIGITS = "0123456789"
_MAX_SHEETS = 200
_FILLED_ROW_END_PATTERN = re.compile(rb"</c>(?<!<v></v></c>)(?:<c[^<>]*+(?<=/)>)*+</row>")


class CellTextBuffer:
    """Accumulates the text runs of one cell, excluding phonetic guides."""

    def __init__(self, source: InputFile) -> None:
        self._source = source
        self._pieces: list[str] = []
        self._length = 0
        self.is_open = self.is_phonetic = False

    def add_text(self, piece: str) -> None:
        if self.is_open and not self.is_phonetic:
            self._pieces.append(piece)
            self._length += len(piece)
            if self._length > MAX_FIELD_CHARS:
                raise self._source.build_error(FIELD_TOO_LONG_PROBLEM)

    def pop_text(self) -> str:
        text = "".join(self._pieces)
        self._pieces, self._length = [], 0
        if "_x" not in text:
            return text
        text = _ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), text)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class SharedStrings:
    """The shared string table, parsed lazily and stored on disk."""

    def __init__(self, package: Package, part: str | None, stack: ExitStack) -> None:
        self._text = CellTextBuffer(package.source)
        self._data = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._spans = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._stored_count = 0
        # Kept in memory, because most strings are requested once and in order.
        self._recent_strings: list[str] = []
        self._parser = (
            package.parse_part(
                part, self._on_element_start, self._on_element_end, self._text.add_text
            )
            if part
            else iter(())
        )

    def __getitem__(self, index: int) -> str:
        while index >= self._stored_count + len(self._recent_strings):
            self._flush_recent_strings()
            if next(self._parser, False) is False:
                raise IndexError(index)
        if index >= self._stored_count:
            return self._recent_strings[index - self._stored_count]
        self._spans.seek(index * _SPAN_STRUCT.size)
        offset, length = _SPAN_STRUCT.unpack(self._spans.read(_SPAN_STRUCT.size))
        self._data.seek(offset)
        return self._data.read(length).decode(errors="surrogatepass")

    def _flush_recent_strings(self) -> None:
        offset = self._data.seek(0, 2)
        self._spans.seek(0, 2)
        for text in self._recent_strings:
            length = self._data.write(text.encode(errors="surrogatepass"))
            self._spans.write(_SPAN_STRUCT.pack(offset, length))
            offset += length
        self._stored_count += len(self._recent_strings)
        self._recent_strings = []

    def _on_element_start(self, name: str, _: Attributes) -> None:
        if name == "t":
            self._text.is_open = True
        elif name == "rPh":
            self._text.is_phonetic = True

    def _on_element_end(self, name: str) -> None:
        if name == "t":
            self._text.is_open = False
        elif name == "si":
            self._recent_strings.append(self._text.pop_text())
        elif name == "rPh":
            self._text.is_phonetic = False


class Workbook:
    def __init__(self, package: Package, stack: ExitStack) -> None:
        self.package = package
        workbook_part = dict(package.read_relationships("").values())["officeDocument"]
        relationships = package.read_relationships(workbook_part)
        parts = dict(relationships.values())
        self.strings = SharedStrings(package, parts.get("sharedStrings"), stack)
        self.formats = read_number_formats(package, parts.get("styles"))
        elements = package.read_elements(workbook_part, "sheet", "workbookPr", "calcPr")
        flags = {
            key
            for _, attributes in elements
            for key, value in attributes.items()
            if value in ("1", "true")
        }
        self.uses_1904_epoch, self.is_uncalculated = "date1904" in flags, "fullCalcOnLoad" in flags
        self.sheets = [
            (sheet["name"], relationships[sheet["id"]][1])
            for tag, sheet in elements
            if tag == "sheet" and sheet.get("state", "visible") == "visible"
            if relationships[sheet["id"]][0] == "worksheet"
        ]


class Sheet:
    def __init__(self, workbook: Workbook, part: str, header_row: int | None) -> None:
        self._workbook, self._part, self._header_row = workbook, part, header_row
        self._source = workbook.package.source
        self._text = CellTextBuffer(self._source)
        self._completed_rows: list[tuple[int, list[tuple[Attributes, str, bool]]]] = []
        self._cells: list[tuple[Attributes, str, bool]] = []
        self._cell_attributes: Attributes = {}
        self._has_formula = self._has_inline_string = False
        self._merged_ranges: list[str] = []
        self._row = self._row_length = self._total_length = 0

    def iter_records(self) -> Iterator[TableRecord]:
        last_row = 0
        for _ in self._workbook.package.parse_part(
            self._part, self._on_element_start, self._on_element_end, self._text.add_text
        ):
            completed_rows, self._completed_rows = self._completed_rows, []
            for row, cells in completed_rows:
                if cells and (record := self._build_record(row, cells)):
                    last_row = row
                    yield record
            merged_ranges, self._merged_ranges = self._merged_ranges, []
            for cell_range in merged_ranges if self._header_row else ():
                row = int(cell_range.partition(":")[0].lstrip("$ABCDEFGHIJKLMNOPQRSTUVWXYZ"))
                if (self._header_row or 0) < row <= last_row:
                    yield TableRecord(row, row, [], _MERGED_CELLS_PROBLEM)

    def _on_element_start(self, name: str, attributes: Attributes) -> None:
        if name == "c":
            self._cell_attributes = attributes
            self._has_formula = self._has_inline_string = False
        elif name in ("v", "t"):
            self._text.is_open = name == "t" or not self._has_inline_string
        elif name == "is":
            # Some writers add a <v> beside an inline string. A spreadsheet shows only the string.
            self._text.pop_text()
            self._has_inline_string = True
        elif name == "row":
            self._row = int(attributes.get("r") or self._row + 1)
            if self._row > _MAX_ROWS:
                raise self._source.build_error(_TOO_MANY_ROWS_PROBLEM)
        elif name == "f":
            self._has_formula = True
        elif name == "rPh":
            self._text.is_phonetic = True
        elif name == "mergeCell":
            self._merged_ranges.append(attributes["ref"])

    def _on_element_end(self, name: str) -> None:
        if name in ("v", "t"):
            self._text.is_open = False
        elif name == "c":
            self._cells.append(
                (self._cell_attributes, raw_value := self._text.pop_text(), self._has_formula)
            )
            self._row_length += len(raw_value)
            if self._row_length > MAX_CASE_CHARS or len(self._cells) > MAX_COLUMNS:
                raise self._source.build_error(CASE_TOO_LONG_PROBLEM, self._row)
        elif name == "row":
            self._completed_rows.append((self._row, self._cells))
            self._cells, self._row_length = [], 0
        elif name == "rPh":
            self._text.is_phonetic = False

    def _build_record(
        self, row: int, raw_cells: list[tuple[Attributes, str, bool]]
    ) -> TableRecord | None:
        cells: list[str] = []
        column, size, problem = -1, 0, None
        for attributes, raw_value, has_formula in raw_cells:
            letters = attributes.get("r", "").rstrip(_DIGITS)
            column = _parse_column_index(letters) if letters else column + 1
            cell_type = attributes.get("t") or "n"
            if cell_type == "e" or (has_formula and self._is_result_missing(cell_type, raw_value)):
                problem = problem or _build_cell_problem(
                    letters or str(column + 1), cell_type, raw_value
                )
            elif raw_value and (text := self._format_value(cell_type, raw_value, attributes)):
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
                size += len(text)
                if size > MAX_CASE_CHARS:
                    raise self._source.build_error(CASE_TOO_LONG_PROBLEM, row)
        # Many cells can refer to one long shared string.
        self._total_length += size
        if self._total_length > MAX_FILE_BYTES:
            raise self._workbook.package.build_size_error()
        return (
            TableRecord(row, row, cells, problem) if problem or any(map(str.strip, cells)) else None
        )

    def _is_result_missing(self, cell_type: str, raw_value: str) -> bool:
        # A writer that does not calculate formulas stores no value, or 0.
        return cell_type == "n" and (
            not raw_value or (raw_value == "0" and self._workbook.is_uncalculated)
        )

    def _format_value(self, cell_type: str, raw_value: str, attributes: Attributes) -> str:
        workbook = self._workbook
        if cell_type == "s":
            return workbook.strings[int(raw_value)]
        if cell_type == "b":
            return "TRUE" if raw_value in ("1", "true") else "FALSE"
        if cell_type == "d":
            return raw_value.removesuffix("Z").replace("T", " ").removesuffix(" 00:00:00")
        if cell_type != "n":
            return raw_value
        style_index = int(attributes.get("s") or 0)
        format_code = workbook.formats[style_index] if style_index < len(workbook.formats) else ""
        return format_number(
            raw_value.strip(), format_code, uses_1904_epoch=workbook.uses_1904_epoch
        )


def _build_cell_problem(column: str, cell_type: str, raw_value: str) -> Problem:
    if cell_type == "e":
        return Problem(
            f"Column {column} contains the spreadsheet error {truncate_text(raw_value, 20)}. "
            "Fix it or, if it is text, type ' before it.",
            code="cell_error",
            params={"column": column},
        )
    return Problem(
        f"Column {column} contains a formula with no saved result. Open the workbook and save it.",
        code="uncalculated_formula",
        params={"column": column},
    )


@lru_cache(maxsize=1024)
def _parse_column_index(letters: str) -> int:
    number = 0
    for letter in letters[:4].upper():
        number = number * 26 + ord(letter) - ord("A") + 1
    if not 0 < number <= MAX_COLUMNS:
        raise ValueError(letters)
    return number - 1


class _SheetCandidate(NamedTuple):
    name: str
    part: str
    known_column_count: int
    header_row: int
    min_case_count: int


class AmbiguousSheetError(InvalidInputError):
    def __init__(self, source: InputFile, names: list[str]) -> None:
        formatted_names = ", ".join(map(format_quoted, names[:10]))
        hint = "Specify the sheet, or hide the others."
        message = f"The cases could be on any of the sheets {formatted_names}. {hint}"
        super().__init__([Problem(message, file=source.name, code="ambiguous_sheet")])
        self.names = names


def read_sheet_grid(source: InputFile, columns: ColumnMapping, sheet_name: str | None) -> Grid:
    """Return the grid of `sheet_name`, or else of the only sheet that can contain the cases."""
    with _open_workbook(source) as workbook:
        nonempty_sheets = _list_nonempty_sheets(workbook, columns, sheet_name)
        candidates = [
            sheet for sheet in nonempty_sheets if sheet.known_column_count
        ] or nonempty_sheets
        if len(candidates) > 1:
            raise AmbiguousSheetError(source, [sheet.name for sheet in candidates])
        if not candidates:
            return Grid(lambda: iter(()), [])
        [selected_sheet] = candidates
        if selected_sheet.min_case_count > MAX_CASES:
            raise source.build_error(TOO_MANY_CASES_PROBLEM)

    def iter_records() -> Iterator[TableRecord]:
        with _open_workbook(source) as workbook:
            yield from Sheet(
                workbook, selected_sheet.part, selected_sheet.header_row
            ).iter_records()

    skipped_names = [sheet.name for sheet in nonempty_sheets if sheet != selected_sheet]
    warning = Problem(
        f"Read the sheet {format_quoted(selected_sheet.name)}, and skipped "
        f"{truncate_text(', '.join(map(format_quoted, skipped_names)), 200)}.",
        file=source.name,
        code="skipped_sheets",
        params={"selected": selected_sheet.name, "skipped": skipped_names},
    )
    return Grid(iter_records, [warning] if skipped_names else [], is_ragged=True)


@contextmanager
def _open_workbook(source: InputFile) -> Iterator[Workbook]:
    with open_package(source) as package, ExitStack() as stack:
        yield Workbook(package, stack)


def _list_nonempty_sheets(
    workbook: Workbook, columns: ColumnMapping, sheet_name: str | None
) -> list[_SheetCandidate]:
    source, candidates = workbook.package.source, []
    if len(workbook.sheets) > _MAX_SHEETS:
        message = f"Exceeds the limit of {_MAX_SHEETS} sheets. Remove the sheets without cases."
        raise source.build_error(message, code="too_many_sheets")
    sheets = [
        sheet
        for sheet in workbook.sheets
        if sheet_name is None
        or normalize_name(sheet[0]).lower() == normalize_name(sheet_name).lower()
    ]
    if sheet_name is not None and not sheets:
        names = [name for name, _ in workbook.sheets]
        raise source.build_error(
            f"Has no visible sheet {format_quoted(sheet_name)}. "
            f"It has {truncate_text(', '.join(map(format_quoted, names)), 300)}.",
            code="unknown_sheet",
            choices=names,
        )
    for name, part in sheets:
        row_count = _count_filled_rows(workbook.package, part)
        if first_records := list(
            islice(Sheet(workbook, part, None).iter_records(), HEADER_SEARCH_ROWS)
        ):
            header = find_header(first_records, columns)
            case_count = row_count - header.record_index - 1
            candidates.append(
                _SheetCandidate(
                    name,
                    part,
                    header.known_column_count,
                    first_records[header.record_index].row,
                    case_count,
                )
            )
    return candidates


def _count_filled_rows(package: Package, part: str) -> int:
    """Return a lower bound of the non-empty rows, and reject over _MAX_ROWS without parsing."""
    row_count, filled_row_count, remainder = 0, 0, b""
    for block in package.iter_blocks(part) if package.get_part_size(part) > 6 * MAX_CASES else ():
        complete_rows, row_tag, remainder = (remainder + block).rpartition(b"<row")
        remainder = row_tag + remainder
        row_count += complete_rows.count(b"<row")
        filled_row_count += len(_FILLED_ROW_END_PATTERN.findall(complete_rows))
        if row_count > _MAX_ROWS:
            raise package.source.build_error(_TOO_MANY_ROWS_PROBLEM)
        if len(remainder) > MAX_FIELD_CHARS:
            break
    return filled_row_count + len(_FILLED_ROW_END_PATTERN.findall(remainder))
