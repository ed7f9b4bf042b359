"""The CSV report: one row per sample, and one column per assertion score."""

import csv
from collections.abc import Iterable, Iterator
from typing import Any

import orjson

from engine.core.limits import MAX_ASSERTIONS
from engine.core.text import to_text
from runs.reports.report import Report
from runs.results.aggregates import CounterName
from runs.results.selectors import CaseResult, list_failure_reasons
from suites.files.writers import FORMULA_PATTERN

_CASE_COLUMNS = ("case_id", "case_status", "input", "expected", "metadata")
_SAMPLE_COLUMNS = ("sample", "status", "score", "output", "reasons", "latency_ms", "cost_usd")


class _EchoBuffer:
    def write(self, line: str) -> str:
        return line


def render_csv_report(report: Report) -> Iterator[str]:
    names = list(dict.fromkeys(name for _, name in report.aggregate.assertions))[:MAX_ASSERTIONS]
    scores = (f"score.{name}" for name in names)
    has_ttft = report.aggregate.get_sum(CounterName.TTFT_KNOWN) > 0
    metrics = ["input_tokens", "output_tokens", *["ttft_ms"] * has_ttft]
    header = [*_CASE_COLUMNS, *_SAMPLE_COLUMNS, *metrics, *scores]
    rows = (row for case in report.iter_cases() for row in _iter_case_rows(case, names, has_ttft))
    if prompt := report.run.prompt_version:
        return stream_csv([*header, "prompt_version"], ([*row, prompt.number] for row in rows))
    return stream_csv(header, rows)


def stream_csv(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    writer = csv.writer(_EchoBuffer())
    # Excel needs the byte order mark to detect UTF-8.
    yield "\ufeff" + writer.writerow(header)
    for row in rows:
        yield writer.writerow(map(_format_cell, row))


def _iter_case_rows(case: CaseResult, names: list[str], has_ttft: bool) -> Iterator[list[Any]]:
    fields = orjson.loads(case.body)
    case_input = fields["input"] if "input" in fields else case.case.get_question()
    case_columns = [
        case.key,
        case.status or "not_run",
        case_input,
        fields.get("expected"),
        fields.get("metadata") or None,
    ]
    if not case.samples:
        yield case_columns + [None] * (len(_SAMPLE_COLUMNS) + 2 + has_ttft + len(names))
    for number, sample in enumerate(case.samples, 1):
        answer, grade, usage = sample.answer, sample.grade, sample.answer.usage
        scores = {result["name"]: result["score"] for result in grade.results}
        yield [
            *(
                *case_columns,
                number,
                grade.status,
                grade.score,
                answer.output,
                "\n".join(list_failure_reasons(sample)),
            ),
            *(answer.latency_ms, usage.cost_usd, usage.input_tokens, usage.output_tokens),
            *[answer.ttft_ms] * has_ttft,
            *map(scores.get, names),
        ]


def _format_cell(value: Any) -> Any:
    """Format a cell: empty for None, and with a leading apostrophe to prevent formula injection."""
    if value is None or type(value) in (int, float):
        return value
    text = to_text(value)
    return f"'{text}" if FORMULA_PATTERN.match(text) else text
