"""Preview of a case file's first rows, with a suggested column mapping."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from engine.core.cases import normalize_key
from engine.core.exceptions import Problem
from engine.core.limits import MAX_FILE_BYTES
from engine.core.spec import to_storable
from engine.core.text import sanitize_text, to_text, truncate_text
from suites.converters import get_conversion_notes
from suites.files.cases import open_case_file, read_table
from suites.files.columns import COLUMN_ALIASES, ColumnMapping, parse_heading
from suites.files.documents import RECORD_SUFFIXES
from suites.files.records import read_raw_records
from suites.files.spool import Row


@dataclass
class CaseFilePreview:
    columns: list[str]
    # The first rows, with each cell truncated.
    rows: list[list[str]]
    # Each column's destination without a mapping: a field, vars.NAME or metadata.KEY.
    default_mapping: dict[str, str]
    # Only a suggestion: it has no effect unless it is passed to `read_cases`.
    suggested_mapping: dict[str, str]
    # Columns that match several fields, or match the same field as another column.
    ambiguous_columns: dict[str, list[str]]
    warnings: list[Problem]


def preview_case_file(
    path: Path,
    *,
    name: str | None = None,
    sheet: str | None = None,
    row_count: int = 5,
    max_bytes: int = MAX_FILE_BYTES,
) -> CaseFilePreview:
    """Read the first `row_count` rows for choosing a column mapping, or raise an input error."""
    source = open_case_file(path, name, sheet, max_bytes)
    if source.suffix in RECORD_SUFFIXES:
        first_records = islice(read_raw_records(source), max(row_count, 50))
        values = [row.value for row in first_records if isinstance(row.value, dict)]
        keys = list(dict.fromkeys(key for value in values for key in value))
        rows = [[_format_cell(value.get(key)) for key in keys] for value in values[:row_count]]
        headings, warnings = [sanitize_text(key) for key in keys], []
    else:
        table = read_table(source, ColumnMapping(None), sheet)
        named_indexes = [index for index, heading in enumerate(table.headings) if heading]
        cell_rows = (record.cells for record in islice(table.records, row_count))
        rows = [
            [_format_cell(cells[i]) if i < len(cells) else "" for i in named_indexes]
            for cells in cell_rows
        ]
        headings, warnings = [table.headings[index] for index in named_indexes], table.warnings
    normalized_headings = list(map(normalize_key, headings))
    warnings += get_conversion_notes(
        [Row(dict(zip(normalized_headings, row, strict=True))) for row in rows]
    )
    default_mapping = {heading: str(parse_heading(heading)) for heading in headings}
    return CaseFilePreview(
        headings, rows, default_mapping, *_suggest_mapping(default_mapping), warnings
    )


def _format_cell(value: object) -> str:
    if isinstance(value, dict | list):
        with suppress(ValueError):
            value = to_storable(_truncate_collections(value))
    return "" if value is None else sanitize_text(truncate_text(str(to_text(value)), 200))


def _truncate_collections(value: object) -> object:
    """Keep the first 100 members of each list and mapping; a preview cell shows no more."""
    if isinstance(value, dict):
        return {key: _truncate_collections(item) for key, item in islice(value.items(), 100)}
    return list(map(_truncate_collections, value[:100])) if isinstance(value, list) else value


def _suggest_mapping(
    default_mapping: dict[str, str],
) -> tuple[dict[str, str], dict[str, list[str]]]:
    mapped_fields = set(default_mapping.values())
    candidates = {
        heading: [
            field
            for field in COLUMN_ALIASES.get(normalize_key(heading), ())
            if field not in mapped_fields
        ]
        for heading in default_mapping
    }
    # For example, if `ground_truth` maps to `expected`, `answer` can only be `output`.
    candidate_fields = [fields[0] for fields in candidates.values() if len(fields) == 1]
    for heading, fields in candidates.items():
        if len(fields) > 1:
            candidates[heading] = [field for field in fields if field not in candidate_fields]
    candidate_fields = [field for fields in candidates.values() for field in fields]
    suggested = {
        heading: fields[0]
        for heading, fields in candidates.items()
        if len(fields) == 1 and candidate_fields.count(fields[0]) == 1
    }
    return suggested, {
        column_name: fields
        for column_name, fields in candidates.items()
        if fields and column_name not in suggested
    }
