"""Header detection and conversion of CSV, TSV and XLSX rows to cases."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple

from engine.core import json_values
from engine.core.cases import normalize_key
from engine.core.exceptions import InvalidInputError, InvalidValueError, Problem
from engine.core.text import format_count, sanitize_text, truncate_text
from suites.files.columns import (
    UNIT_PATTERNS,
    Column,
    ColumnMapping,
    build_column_conflict,
    detect_decimal_mark,
    normalize_name,
    parse_number,
)
from suites.files.images import parse_image_cell
from suites.files.json_reader import parse_json
from suites.files.source import InputFile
from suites.files.spool import Row
from suites.files.syntax import build_syntax_problem

# The number of non-empty rows that are searched for the header.
HEADER_SEARCH_ROWS = 30
JSON_FIELDS = (
    *("vars", "metadata", "assertions", "messages", "turns"),
    *("trace", "output_context", "tool_results"),
)
NUMBER_FIELDS = tuple(UNIT_PATTERNS)
_JSON_LIST_PATTERN = re.compile(r'\s*\[\s*(?:"|\{\s*"|\]\s*$)')
_TOTALS_ROW_PATTERN = re.compile(r"\s*(grand |sub)?(totals?|sum|average|mean):?\s*", re.IGNORECASE)


class TableRecord(NamedTuple):
    """A table row. `row` is its spreadsheet row number and `line` its line number in the file."""

    line: int
    row: int
    cells: list[str]
    problem: Problem | None = None


class Grid(NamedTuple):
    """A CSV file or a sheet. Each call of `iter_records` reads its non-empty rows again."""

    iter_records: Callable[[], Iterator[TableRecord]]
    warnings: list[Problem]
    # Whether a row may have fewer cells than the header.
    is_ragged: bool = False
    # The decimal marks that the file format suggests, if any.
    decimal_marks: str = ""


class Header(NamedTuple):
    # The header's index among the records.
    record_index: int
    known_column_count: int
    width: int


def count_filled_cells(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def find_header(first_records: Sequence[TableRecord], columns: ColumnMapping) -> Header:
    """Return the first row as the header, unless titles or notes clearly precede another."""
    candidates = [
        Header(
            record_index,
            sum(map(columns.is_known_heading, record.cells[:1000])),
            count_filled_cells(record.cells),
        )
        for record_index, record in enumerate(first_records)
    ]
    best = candidates[0] if candidates else Header(0, 0, 0)
    for header in candidates[1:]:
        if _is_better_header(header, best, first_records, candidates):
            best = header
    return best


def _is_better_header(
    header: Header, best: Header, first_records: Sequence[TableRecord], candidates: list[Header]
) -> bool:
    record_index, known_column_count, width = header
    max_width_above = max(earlier.width for earlier in candidates[:record_index])
    follows_blank_row = first_records[record_index].row > first_records[record_index - 1].row + 1
    # A single word may be the name of the only column rather than a title.
    first_cells = first_records[0].cells
    follows_title = max_width_above == 1 and (
        len(first_cells) > 1 or " " in "".join(first_cells).strip()
    )
    if known_column_count > best.known_column_count:
        if width <= max_width_above:
            return width == max_width_above and (
                follows_blank_row or (follows_title and record_index == 1)
            )
        # One known name could be a value in a row that an unquoted separator widened.
        return known_column_count > 1 or follows_blank_row or max_width_above * 2 <= width
    if (
        known_column_count < best.known_column_count
        or width <= max_width_above
        or record_index + 1 == len(first_records)
    ):
        return False
    matches_next_row = (
        len(first_records[record_index + 1].cells) <= len(first_records[record_index].cells)
        and candidates[record_index + 1].width > 1
    )
    return matches_next_row and (
        max_width_above == 1 if known_column_count else follows_title or follows_blank_row
    )


def parse_context_cell(cell: str) -> Any:
    """Parse a JSON list or a Python list of strings, and return any other `cell` as text.

    `[1] The manual says…` is text. Raise ValueError for a malformed or abbreviated list.
    """
    if not cell.lstrip().startswith("["):
        return cell
    if not _JSON_LIST_PATTERN.match(cell):
        return _parse_python_strings(cell) or cell
    try:
        return parse_json(cell)
    except ValueError:
        if passages := _parse_python_strings(cell):
            return passages
        raise


def _parse_python_strings(cell: str) -> Any:
    """Parse a list or array of strings as pandas writes it, or return None."""
    items = json_values.parse_cell(cell)
    return (
        items if isinstance(items, list) and all(isinstance(item, str) for item in items) else None
    )


def _select_cell_parser(
    column: Column, get_decimal_marks: Callable[[str], set[str]]
) -> Callable[[str], Any]:
    if column.is_json or (column.key is None and column.field in JSON_FIELDS):
        return parse_json
    if column.field in ("id", "metadata"):
        return normalize_name
    if column.field in NUMBER_FIELDS:
        return partial(parse_number, field=column.field, get_decimal_marks=get_decimal_marks)
    if column.field in ("input", "vars"):
        return parse_image_cell
    return parse_context_cell if column.field == "context" else str


class Table:
    def __init__(self, source: InputFile, grid: Grid, columns: ColumnMapping) -> None:
        self._source, self._grid, self._columns = source, grid, columns
        self._is_ragged, records = grid.is_ragged, grid.iter_records()
        self.warnings = warnings = list(grid.warnings)
        first_records = list(islice(records, HEADER_SEARCH_ROWS))
        if not first_records:
            message = "Is empty. It needs a header row, then one row per case."
            raise source.build_error(message, code="empty_file")
        header = find_header(first_records, columns)
        self._header = first_records[header.record_index]
        for record in first_records[: header.record_index + 1]:
            if record.problem or record.cells[0].startswith("```"):
                problem = record.problem or build_syntax_problem("Is not a table", "code_fence")
                raise source.build_error(problem, record.line)
        if header.record_index and (
            header.known_column_count < 2
            or any(
                count_filled_cells(title_record.cells) > 1
                for title_record in first_records[: header.record_index]
            )
        ):
            skipped_rows = format_count(header.record_index, "row")
            warnings.append(
                Problem(
                    f"This row was read as the header, skipping {skipped_rows} above it.",
                    file=source.name,
                    line=self._header.line,
                    code="skipped_rows",
                    params={"count": header.record_index},
                )
            )
        self.headings = [sanitize_text(normalize_name(cell)) for cell in self._header.cells]
        while not self.headings[-1] and len(self.headings) > 1:
            self.headings.pop()
        self.records = chain(first_records[header.record_index + 1 :], records)

    def iter_rows(self) -> Iterator[Row]:
        self._prepare_columns()
        name, warnings = self._source.name, tuple(self.warnings)
        for line, row_number, cells, problem in self.records:
            sheet_row = None if row_number == line else row_number
            if problem := problem or self._validate_row_shape(cells):
                yield Row(None, name, line, (), sheet_row, (problem,))
                continue
            case, problems = self._parse_cells(cells)
            if len(cells[0]) < 16 and _TOTALS_ROW_PATTERN.fullmatch(cells[0]):
                message = "Looks like a row of totals, and was read as a case. If so, remove it."
                warnings += (Problem(message, file=name, line=line, code="totals_row"),)
            yield Row(case, name, line, (), sheet_row, problems, warnings)
            warnings = ()

    def _prepare_columns(self) -> None:
        self._cell_parsers = []
        headings_by_destination: dict[tuple[str, str | None], str] = {}
        problems = []
        for index, heading in enumerate(self.headings):
            if heading and (column := self._columns.resolve_heading(heading)):
                if (other_heading := headings_by_destination.get(column.identity)) is not None:
                    problems.append(build_column_conflict(other_heading, heading, column))
                headings_by_destination[column.identity] = heading
                keeps_empty = (
                    column.field == "vars" and column.key is not None and not column.is_json
                )
                parse_cell = _select_cell_parser(column, self._infer_decimal_marks)
                self._cell_parsers.append((index, *column[:2], parse_cell, keeps_empty))
        if problems := problems[:20] + self._columns.find_unmatched_mappings(self.headings):
            file, line = self._source.name, self._header.line
            raise InvalidInputError(replace(problem, file=file, line=line) for problem in problems)
        # Parse a whole `vars` or `metadata` cell first, so that single entries are added to it.
        self._cell_parsers.sort(key=lambda parser: parser[2] is not None)
        self._casefolded_headings = {heading.casefold() for heading in self.headings}
        self._unnamed_indexes = [
            index for index, heading in enumerate(self.headings) if not heading
        ]
        auxiliary_fields = ("id", "metadata", *NUMBER_FIELDS)
        self._content_indexes = [
            index for index, field, *_ in self._cell_parsers if field not in auxiliary_fields
        ]

    def _infer_decimal_marks(self, field: str) -> set[str]:
        """Return the decimal marks of `field`, else of all numeric columns, else of the format."""
        return (
            self._decimal_marks[field]
            or set().union(*self._decimal_marks.values())
            or set(self._grid.decimal_marks)
        )

    @cached_property
    def _decimal_marks(self) -> dict[str, set[str]]:
        """The decimal marks used in each numeric column. Computing them reads the file again."""
        column_indexes = {
            field: index for index, field, *_ in self._cell_parsers if field in NUMBER_FIELDS
        }
        marks: dict[str, set[str]] = {field: set() for field in column_indexes}
        for record in self._grid.iter_records():
            for field, index in column_indexes.items():
                if index < len(record.cells) and (
                    mark := detect_decimal_mark(record.cells[index], field)
                ):
                    marks[field].add(mark)
        return marks

    def _validate_row_shape(self, cells: list[str]) -> Problem | None:
        width = len(self.headings)
        if len(cells) != width:
            if len(cells) < width and self._is_ragged:
                cells += [""] * (width - len(cells))
            elif len(cells) < width or count_filled_cells(cells[width:]):
                return self._build_width_problem(len(cells), width)
        for index in self._unnamed_indexes:
            # pandas writes its index as an unnamed first column.
            if cells[index].strip() and (index or not cells[index].isdigit()):
                message = f"Column {index + 1} has a value but no name. Name it in the header."
                return Problem(message, code="unnamed_column", params={"column": index + 1})
        if self._is_repeated_header(cells):
            return Problem("Repeats the header. Remove this row.", code="repeated_header")
        for index in self._content_indexes:
            if cells[index].strip():
                return None
        message = "Has no input, output or assertion. Fill in the row, or remove it."
        return Problem(message, code="empty_case") if self._content_indexes else None

    def _is_repeated_header(self, cells: list[str]) -> bool:
        """Match the header of an appended file, in any letter case and column order."""
        first_cell, width = cells[0], len(self.headings)
        if len(first_cell) > 200 or (width == 1 and not first_cell.startswith("\ufeff")):
            return False
        # After a byte-order mark, the CSV reader leaves the quotes around a name.
        first_cell = first_cell.strip('\ufeff" ')
        if first_cell.casefold() not in self._casefolded_headings:
            return False
        names = [normalize_key(cell[:200]) for cell in (first_cell, *cells[1:width])]
        return sorted(names) == sorted(map(normalize_key, self.headings))

    def _build_width_problem(self, cell_count: int, width: int) -> Problem:
        if self._is_ragged:
            message = "Has a value beyond the last named column. Name that column in the header."
            return Problem(message, code="unnamed_column", params={"column": cell_count})
        hint = "the separator" if cell_count > width else "a line break, and keep each separator"
        return Problem(
            f"Has {format_count(cell_count, 'cell')}, but the header has {width}. "
            f"Put quotes around text that contains {hint}.",
            code="wrong_cell_count",
            params={"actual": cell_count, "expected": width},
        )

    def _parse_cells(self, cells: list[str]) -> tuple[dict[str, Any], tuple[Problem, ...]]:
        case: dict[str, Any] = {}
        problems: tuple[Problem, ...] = ()
        for index, field, key, parse_cell, keeps_empty in self._cell_parsers:
            cell = cells[index]
            if not keeps_empty and (not cell or cell.isspace()):
                continue
            try:
                if key is None:
                    case[field] = parse_cell(cell)
                else:
                    add_case_entry(case, field, key, parse_cell(cell))
            except ValueError as error:
                problems += (Problem.from_error(error, (truncate_text(self.headings[index]),)),)
        return case, problems


def add_case_entry(case: dict[str, Any], field: str, key: str, value: Any) -> None:
    """Add an entry to the case's `vars` or `metadata`. Raise ValueError on a conflict."""
    entries = case.get(field)
    if entries is None:
        case[field] = {key: value}
    elif not isinstance(entries, dict):
        message = f'Cannot be added to {field}, which must be a mapping: {{"key": "text"}}.'
        raise InvalidValueError(message, code="not_mapping")
    elif key in entries:
        message = f"Is also defined inside {field}. Remove one."
        raise InvalidValueError(message, code="duplicate_key")
    else:
        entries[key] = value
