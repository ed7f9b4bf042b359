"""The standalone HTML report."""

from collections.abc import Iterator
from dataclasses import replace
from html import escape
from itertools import chain
from pathlib import Path

from django.conf import settings
lazy from django.template.loader import render_to_string

from engine.core.formatting import format_metric
from policies.formatting import RuleLine, build_rule_lines, format_verdict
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
from runs.results.aggregates import BitmapName
from runs.results.selectors import CaseResult

_MAX_TEXT_CHARS = 2000
_MAX_EXPANDED_CASES = 10


def render_html_report(report: Report) -> Iterator[str]:
    """Render a self-contained HTML file with no scripts, for use as a CI artifact."""
    status = get_headline_status(report.gate)
    context = {
        "stylesheet": Path(settings.STATICFILES_DIRS[0], "app.css").read_text("utf-8"),
        "details": format_run_details(report),
        "status": status,
        "suite_changes": list_suite_changes(report),
        "verdict": format_verdict(report.gate),
        "notices": [f"Gate {status}.", *list_run_notices(report.run)],
        "rules": [
            _build_rule_row(report, line)
            for line in build_rule_lines(report.gate)
            if not line.is_routine
        ],
        "metrics": format_summary_metrics(report.summary),
    }
    before, _, after = render_to_string("exports/report.html", context).partition("<!--cases-->")
    problem_count = count_problem_cases(report)
    passed_positions = report.aggregate.get_cases(
        BitmapName.STATUS_PASSED
    ) - report.aggregate.get_cases(BitmapName.UNSCORED)
    yield before
    # A template would be many times slower, and a run may have a million cases.
    for index, case in enumerate(
        chain(iter_worst_cases(report, problem_count), report.iter_cases(passed_positions))
    ):
        yield _render_case(case, is_expanded=index < min(problem_count, _MAX_EXPANDED_CASES))
    yield after


def _build_rule_row(report: Report, line: RuleLine) -> tuple[str, RuleLine]:
    note = ". ".join(filter(None, (line.note, format_rule_cases(report, line))))
    return format_rule_name(line), replace(line, note=note)


def _render_case(case: CaseResult, *, is_expanded: bool) -> str:
    status = case.status or "unavailable"
    lines = build_case_excerpt(case, _MAX_TEXT_CHARS).list_lines()
    status_label = STATUS_LABELS[status].capitalize()
    rows = "".join(f"<dt>{label.capitalize()}</dt><dd>{escape(text)}</dd>" for label, text in lines)
    return (
        f'<details class="disclosure"{" open" * is_expanded}><summary>'
        f'<span class="status" data-status="{escape(status)}">{status_label}</span> '
        f"<strong>{escape(to_safe_line(case.key, 200))}</strong> "
        f'<span class="muted">score {escape(format_metric(case.score, "score"))}</span>'
        f'</summary><dl class="facts">{rows}</dl></details>\n'
    )
