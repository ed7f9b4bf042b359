"""The registry of report formats. Each streams a Report as text, in constant memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from runs.reports.agentic import render_agentic_report
from runs.reports.ci import (
    render_github_annotations,
    render_junit_report,
    render_markdown_report,
)
from runs.reports.console import render_console_report
from runs.reports.csv import render_csv_report
from runs.reports.html import render_html_report
from runs.reports.report import Report, render_json_report, render_jsonl_report


@dataclass(frozen=True)
class ReportFormat:
    write: Callable[[Report], Iterator[str]]
    extension: str
    content_type: str
    # Whether the output contains ANSI colors, which must be stripped except for a terminal.
    has_ansi_colors: bool = False
    # Added to a download's file name where an earlier format has the same extension.
    name_suffix: str = ""


FORMATS = {
    "console": ReportFormat(render_console_report, "txt", "text/plain", has_ansi_colors=True),
    "json": ReportFormat(render_json_report, "json", "application/json"),
    "jsonl": ReportFormat(render_jsonl_report, "jsonl", "application/jsonl"),
    "csv": ReportFormat(render_csv_report, "csv", "text/csv"),
    "junit": ReportFormat(render_junit_report, "xml", "application/xml"),
    "markdown": ReportFormat(render_markdown_report, "md", "text/markdown"),
    "github": ReportFormat(render_github_annotations, "txt", "text/plain", name_suffix="-github"),
    "html": ReportFormat(render_html_report, "html", "text/html"),
    "agentic-evals": ReportFormat(
        render_agentic_report, "json", "application/json", name_suffix="-agentic-evals"
    ),
}
