"""The case file reader shared by the CLI, uploads and the API."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from engine.core.exceptions import InvalidInputError
from engine.core.limits import MAX_FILE_BYTES
from suites.files.columns import ColumnMapping
from suites.files.csv import read_csv_grid
from suites.files.documents import RECORD_SUFFIXES
from suites.files.records import read_record_rows
from suites.files.source import InputFile
from suites.files.spool import Row
from suites.files.tables import Table
lazy from suites.files.xlsx.workbook import read_sheet_grid

_CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
CASE_FILE_SUFFIXES = (*_CSV_SUFFIXES, *_WORKBOOK_SUFFIXES, *RECORD_SUFFIXES)


def read_cases(
    path: Path,
    *,
    mapping: Mapping[str, str] | None = None,
    name: str | None = None,
    sheet: str | None = None,
    max_bytes: int = MAX_FILE_BYTES,
) -> Iterator[Row]:
    """Return rows for `spool_cases`. Iteration raises an input error if the file is unreadable.

    `mapping` is {column: field}. `name`, such as an upload's file name, determines the format and
    appears in messages. `sheet` selects a workbook's sheet.
    """
    source, columns = open_case_file(path, name, sheet, max_bytes), ColumnMapping(mapping)
    if problems := columns.validate_destinations():
        raise InvalidInputError(replace(problem, file=source.name) for problem in problems)
    if source.suffix in RECORD_SUFFIXES:
        return read_record_rows(source, columns)
    return read_table(source, columns, sheet).iter_rows()


def open_case_file(path: Path, name: str | None, sheet: str | None, max_bytes: int) -> InputFile:
    source = InputFile.from_path(path, name, max_bytes)
    if source.suffix not in CASE_FILE_SUFFIXES:
        raise source.build_error(
            "Is not a case file. Save it as CSV, TSV, XLSX, JSON, JSONL or YAML.",
            code="unsupported_format",
        )
    if sheet is not None and source.suffix not in _WORKBOOK_SUFFIXES:
        raise source.build_error(
            "Is not a workbook, so it has no sheets. Do not specify a sheet.", code="not_a_workbook"
        )
    return source


def read_table(source: InputFile, columns: ColumnMapping, sheet: str | None) -> Table:
    if source.suffix in _CSV_SUFFIXES:
        return Table(source, read_csv_grid(source, columns), columns)
    return Table(source, read_sheet_grid(source, columns, sheet), columns)
