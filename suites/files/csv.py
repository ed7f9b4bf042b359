"""CSV and TSV reader, with detection of the encoding and the separator."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple, TextIO

lazy import chardet

from engine.core.exceptions import Problem
from engine.core.limits import MAX_CASES, MAX_FIELD_CHARS
from suites.files.columns import ColumnMapping
from suites.files.source import (
    CASE_TOO_LONG_PROBLEM,
    FIELD_TOO_LONG_PROBLEM,
    MAX_CASE_CHARS,
    MAX_COLUMNS,
    READ_BLOCK_SIZE,
    TOO_MANY_CASES_PROBLEM,
    InputFile,
)
from suites.files.tables import HEADER_SEARCH_ROWS, Grid, TableRecord, find_header

# The encodings that spreadsheet applications write.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-32", "mac_roman", "cp932", "gb18030", "cp949", "big5"),
    *(f"cp{page}" for page in range(1250, 1257)),
)
_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# Required confidence ratio of the best encoding over any other. Western text has few non-ASCII
# characters, so its ratio is always low, and lowest against MacRoman.
_CONFIDENCE_RATIO, _WESTERN_CONFIDENCE_RATIO, _MAC_ROMAN_CONFIDENCE_RATIO = 2, 1.1, 1.001
_SEPARATORS = ",;\t|"
_EXCEL_SEPARATOR_PATTERN = re.compile(r'"?sep=([,;\t|])"?[,;\t|]*(?:\r\n|\r|\n)', re.IGNORECASE)
_INVALID_QUOTES_PROBLEM = Problem(
    "A quote is not closed, or text follows a closing quote. Put the whole cell in quotes, "
    'and write each quote inside it twice: "She said ""hi""".',
    code="invalid_quotes",
)
_TOO_MANY_COLUMNS_PROBLEM = Problem(
    f"Exceeds the limit of {MAX_COLUMNS:,} columns.", code="too_many_columns"
)

# The fields of a TableRecord. Plain tuples make counting a million rows fast.
_RecordTuple = tuple[int, int, list[str], Problem | None]


def detect_encoding(source: InputFile) -> str:
    """Detect the encoding.

    Raise an input error if two are similarly likely and decode differently.
    """
    if not (sample := _read_non_ascii_sample(source)):
        return "utf-8"
    best, *alternatives = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=_ENCODINGS, prefer_superset=True
    )
    encoding = best["encoding"] or "utf-8"
    text = sample.decode(encoding, "replace")
    is_western = text == sample.decode("cp1252", "replace")
    for alternative in alternatives:
        name = alternative["encoding"] or encoding
        required_ratio = (
            _CONFIDENCE_RATIO
            if not is_western
            else _MAC_ROMAN_CONFIDENCE_RATIO
            if name == "MacRoman"
            else _WESTERN_CONFIDENCE_RATIO
        )
        is_close = alternative["confidence"] * required_ratio > best["confidence"]
        if is_close and sample.decode(name, "replace") != text:
            message = f"Is not UTF-8, and could be {encoding} or {name}. Save it as CSV UTF-8."
            raise source.build_error(message, code="ambiguous_encoding")
    return "Windows-1252" if is_western else encoding


def _read_non_ascii_sample(source: InputFile) -> bytes:
    """Return a sample of non-ASCII lines, the only ones that indicate the encoding."""
    with source.open_binary() as stream:
        if stream.read(4) in _WORKBOOK_SIGNATURES:
            raise source.build_error(
                "Is a workbook, not CSV text. Save it as CSV UTF-8 or .xlsx.", code="not_csv"
            )
        stream.seek(0)
        blocks = iter(partial(stream.read, READ_BLOCK_SIZE), b"")
        first_block = next((block for block in blocks if not block.isascii()), b"")
        lines = (first_block + stream.readline(READ_BLOCK_SIZE)).splitlines(keepends=True)
    return b"".join(line for line in lines if not line.isascii())


class _Dialect(NamedTuple):
    separator: str
    skip_initial_space: bool = False


class _DialectCandidate(NamedTuple):
    score: tuple[int, ...]
    dialect: _Dialect
    rows_above_header: int


def read_csv_grid(source: InputFile, columns: ColumnMapping) -> Grid:
    # The limit is process-wide, and its default of 128 KB is too small.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_CHARS))
    encoding, warnings = detect_encoding(source), []
    if not encoding.lower().startswith("utf"):
        message = f"Was read as {encoding}. If letters look wrong, save it as CSV UTF-8."
        warnings.append(Problem(message, file=source.name, code="legacy_encoding"))
    with source.open_text(encoding, newline="") as text:
        sample = text.read(READ_BLOCK_SIZE)
        if "\0" in sample[:4]:
            raise source.build_error(
                "Is not UTF-8 text. Save it as CSV UTF-8.", code="invalid_encoding"
            )
        if separator_hint := _EXCEL_SEPARATOR_PATTERN.match(sample):
            sample, separators = sample[separator_hint.end() :], [separator_hint[1]]
        else:
            default_separator = "\t" if source.suffix in (".tsv", ".tab") else ","
            separators = [
                default_separator,
                *(
                    separator
                    for separator in _SEPARATORS
                    if separator != default_separator and separator in sample
                ),
            ]
        candidates = [
            _score_separator(source, sample, separator, columns) for separator in separators
        ]
        _, dialect, rows_above_header = max(candidates, key=lambda candidate: candidate.score)
        if source.can_exceed_case_limit(b"\n", b"\r"):
            text.seek(0)
            rows = _iter_rows(source, text, dialect)
            if next(
                islice(rows, bool(separator_hint) + rows_above_header + 1 + MAX_CASES, None), None
            ):
                raise source.build_error(TOO_MANY_CASES_PROBLEM)

    def iter_records() -> Iterator[TableRecord]:
        with source.open_text(encoding, newline="") as text:
            yield from map(
                TableRecord._make,
                islice(_iter_rows(source, text, dialect), bool(separator_hint), None),
            )

    # Spreadsheets use semicolons in locales where the comma is the decimal mark.
    return Grid(iter_records, warnings, decimal_marks=".," if dialect.separator == ";" else "")


def _score_separator(
    source: InputFile, sample: str, separator: str, columns: ColumnMapping
) -> _DialectCandidate:
    """Score `separator` by whether it yields a header and rows of the same width.

    Sniffers are unreliable here, because cells contain prose, Markdown and JSON with their own
    commas and quotes.
    """
    rows = _iter_rows(
        source, io.StringIO(sample, newline=""), _Dialect(separator, skip_initial_space=True)
    )
    first_records = list(map(TableRecord._make, islice(rows, HEADER_SEARCH_ROWS)))
    if not first_records:
        return _DialectCandidate((), _Dialect(separator), 0)
    header_index, known_column_count, width = find_header(first_records, columns)
    width_matches = [
        len(record.cells) == len(first_records[header_index].cells)
        for record in first_records[header_index + 1 :]
    ]
    is_table = width > 1 and 2 * sum(width_matches) >= len(width_matches)
    line = next(islice(io.StringIO(sample, newline=""), first_records[header_index].line - 1, None))
    header_text = line.rstrip(f"\r\n {separator}")
    skip_initial_space = 0 < header_text.count(separator) == header_text.count(f"{separator} ")
    score = (
        known_column_count > 0,
        is_table,
        -first_records[header_index].line,
        known_column_count,
        width,
    )
    return _DialectCandidate(score, _Dialect(separator, skip_initial_space), header_index)


def _iter_rows(source: InputFile, text: TextIO, dialect: _Dialect) -> Iterator[_RecordTuple]:
    row_length = 0

    def iter_lines() -> Iterator[str]:
        nonlocal row_length
        while line_text := text.readline(MAX_CASE_CHARS + 1):
            row_length += len(line_text)
            if row_length > MAX_CASE_CHARS:
                raise source.build_error(CASE_TOO_LONG_PROBLEM, line)
            yield line_text

    separator, skip_initial_space = dialect
    reader = csv.reader(
        iter_lines(), delimiter=separator, skipinitialspace=skip_initial_space, strict=True
    )
    line = row = 1
    while True:
        try:
            for cells in reader:
                if len(cells) > MAX_COLUMNS:
                    yield line, row, [], _TOO_MANY_COLUMNS_PROBLEM
                elif "".join(cells).strip():
                    yield line, row, cells, None
                line, row, row_length = reader.line_num + 1, row + 1, 0
            return
        except csv.Error as error:
            # `csv` has one exception type, so only its message identifies the error.
            if "field limit" in str(error):
                hint = "If the field is short, a quote on this line is not closed."
                message = f"{FIELD_TOO_LONG_PROBLEM.message} {hint}"
                raise source.build_error(message, line, code=FIELD_TOO_LONG_PROBLEM.code) from None
            yield line, row, [], _INVALID_QUOTES_PROBLEM
            line, row, row_length = reader.line_num + 1, row + 1, 0
