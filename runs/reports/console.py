"""The terminal report: the gate, its rules, and the cases that did not pass."""

from collections.abc import Iterator
from itertools import chain

from click import style

from policies.formatting import build_rule_lines, format_verdict
from policies.gate import get_headline_status
from runs.reports.formatting import (
    STATUS_LABELS,
    build_case_excerpt,
    count_problem_cases,
    format_rule_cases,
    format_rule_name,
    format_run_details,
    format_summary_metrics,
    iter_worst_cases,
    list_run_notices,
    list_suite_changes,
    to_safe_line,
)
from runs.reports.report import Report

_MAX_CASES = 10
_STATUS_STYLES = {
    "passed": ("✓", "green"),
    "failed": ("✗", "red"),
    "timed_out": ("◷", "magenta"),
    "error": ("!", "magenta"),
    "unavailable": ("?", "yellow"),
    "pending": ("…", "blue"),
}


def render_console_report(report: Report) -> Iterator[str]:
    sections = (
        _format_headline,
        _format_rules,
        _format_suite_changes,
        _format_metrics,
        _format_cases,
    )
    for line in chain.from_iterable(section(report) for section in sections):
        yield line + "\n"


def _format_status(status: str, text: str) -> str:
    symbol, color = _STATUS_STYLES[status]
    return style(f"{symbol} {text}", fg=color, bold=True)


def _format_headline(report: Report) -> Iterator[str]:
    run, status = report.run, get_headline_status(report.gate)
    yield f"{_format_status(status, 'GATE ' + status.upper())}  {format_verdict(report.gate)}"
    yield style(" · ".join(format_run_details(report)), dim=True)
    for notice in list_run_notices(run):
        yield style(to_safe_line(notice, 1000), fg="yellow")


def _format_rules(report: Report) -> Iterator[str]:
    lines = build_rule_lines(report.gate)
    visible_lines = [line for line in lines if not line.is_routine]
    rows = [
        (format_rule_name(line), line.actual, f"needs {line.rule.describe_requirement()}")
        for line in visible_lines
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    status_width = max((len(line.status) for line in visible_lines), default=0)
    yield ""
    for line, row in zip(visible_lines, rows, strict=True):
        cells = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        status_label = _format_status(line.status, line.status.ljust(status_width))
        note = style(line.note, dim=True) if line.note else ""
        yield f"  {status_label}  {cells}  {note}".rstrip()
        if cases := format_rule_cases(report, line):
            yield " " * (status_width + 6) + style(cases, dim=True)
    if routine := [line.rule.describe_metric().lower() for line in lines if line.is_routine]:
        yield style(f"  ✓ Guards found no {', no '.join(routine)}", dim=True)


def _format_suite_changes(report: Report) -> Iterator[str]:
    if changes := list_suite_changes(report):
        yield "\n  " + style(f"{changes.heading}:", fg="yellow", bold=True)
        for line in changes.lines:
            yield style(f"  - {line}", fg="yellow")


def _format_metrics(report: Report) -> Iterator[str]:
    yield ""
    for name, text in format_summary_metrics(report.summary):
        yield f"  {style(name.ljust(11), dim=True)}{text}"


def _format_cases(report: Report) -> Iterator[str]:
    for case in iter_worst_cases(report, _MAX_CASES):
        status = case.status or "unavailable"
        case_id = style(to_safe_line(case.key), bold=True)
        yield f"\n  {_format_status(status, STATUS_LABELS[status])}  {case_id}"
        for label, text in build_case_excerpt(case).list_lines():
            yield f"    {style(label.ljust(6), dim=True)} {text}"
    if (remaining_count := count_problem_cases(report) - _MAX_CASES) > 0:
        yield f"\n  … and {remaining_count:,} more."
