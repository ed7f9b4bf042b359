"""Report formats for CI: GitHub annotations, JUnit XML and Markdown for pull requests."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from html import escape

from policies.formatting import build_rule_lines, format_verdict
from policies.gate import get_headline_status
from runs.models import Run
from runs.reports.formatting import (
    STATUS_LABELS,
    CaseExcerpt,
    build_case_excerpt,
    count_problem_cases,
    format_rule_cases,
    format_rule_message,
    format_rule_name,
    format_run_details,
    format_summary_metrics,
    iter_worst_cases,
    list_run_notices,
    list_suite_changes,
    to_safe_line,
)
from runs.reports.report import Report
from runs.results.selectors import CaseResult

# GitHub shows ten annotations of a level for each step.
_MAX_ANNOTATED_CASES = 10
_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_TITLE_ESCAPES = _MESSAGE_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})

# Characters that XML 1.0 forbids even as references. `to_safe_line` replaces the controls.
_INVALID_XML_CHARS = re.compile("[\ufffe\uffff]")
_JUNIT_TAGS = {"passed": None, "failed": "failure"}
_NUMBER_SUFFIX = re.compile(r" \(#\d+\)$")

_MAX_MARKDOWN_CASES = 20
_MARKDOWN_STATUS_LABELS = {
    "passed": "✅ PASSED",
    "failed": "❌ FAILED",
    "timed_out": "⏱️ TIMEOUT",
    "error": "⚠️ ERROR",
    "unavailable": "❔ UNAVAILABLE",
    "pending": "⏳ PENDING",
}


def render_github_annotations(report: Report) -> Iterator[str]:
    gate = report.gate
    lines = (" · ".join(format_run_details(report)), *list_run_notices(report.run))
    title = f"Gate {get_headline_status(gate)}: {format_verdict(gate)}"
    yield _format_workflow_command(
        "notice" if gate["passed"] else "error", title, to_safe_line(" ".join(lines), 800)
    )
    for line in build_rule_lines(gate):
        if line.status != "passed":
            yield _format_workflow_command(
                "error",
                f"{format_rule_name(line)} is {line.status}",
                format_rule_message(report, line),
            )
    if changes := list_suite_changes(report):
        yield _format_workflow_command("warning", changes.heading, "\n".join(changes.lines))
    for case in iter_worst_cases(report, _MAX_ANNOTATED_CASES - bool(changes)):
        title = f"Case {to_safe_line(case.key)}: {STATUS_LABELS[case.status or 'not_run']}"
        yield _format_workflow_command("warning", title, build_case_excerpt(case).first_reason)


def _format_workflow_command(level: str, title: str, message: str) -> str:
    title, message = title.translate(_TITLE_ESCAPES), message.translate(_MESSAGE_ESCAPES)
    return f"::{level} title={title}::{message}\n"


def render_junit_report(report: Report) -> Iterator[str]:
    """Render JUnit XML that fails if and only if the gate does not pass.

    A wrong answer is a failure and missing evidence is an error. If the gate passed, such cases are
    skipped instead, because the policy allows them.
    """
    suite, rules = to_safe_line(report.run.suite.name), list(_iter_junit_rules(report))
    rule_tag_counts = Counter(tag for _, tag, _ in rules)
    case_tag_counts: Counter[str | None] = Counter()
    for status, count in report.summary["statuses"].items():
        case_tag_counts[_get_junit_tag(report, status)] += count
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield f"<testsuites {_format_suite_attributes(suite, rule_tag_counts + case_tag_counts)}>\n"
    yield f"<testsuite {_format_suite_attributes(f'{suite}: gate', rule_tag_counts)}>\n"
    if prompt := report.run.prompt_version:
        prompt_property = f'<property name="prompt_version" value="{prompt.number}"/>'
        yield f"<properties>{prompt_property}</properties>\n"
    classname = _get_classname(report.run)
    name_counts = Counter(_escape_xml(name) for name, _, _ in rules)
    for number, (name, tag, message) in enumerate(rules, 1):
        unique_name = _make_name_unique(
            name, number, is_ambiguous=name_counts[_escape_xml(name)] > 1
        )
        yield _render_testcase(f"{classname}.gate", unique_name, tag, "rule", message, message)
    if changes := list_suite_changes(report):
        changes_text = "\n".join([changes.heading, *changes.lines])
        yield f"<system-out>{_escape_xml(changes_text)}</system-out>\n"
    yield "</testsuite>\n"
    yield f"<testsuite {_format_suite_attributes(f'{suite}: cases', case_tag_counts)}>\n"
    for case in report.iter_cases(brief=True):
        yield _render_junit_case(report, classname, case)
    yield "</testsuite>\n</testsuites>\n"


def _get_classname(run: Run) -> str:
    """Return a classname with the target: GitLab keeps only one test per classname and name."""
    text = f"{run.suite.name}.{run.variant or run.target}"
    if _is_text_preserved(text, sanitized := to_safe_line(text, 200)):
        return text
    return f"{sanitized}.{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def _is_text_preserved(text: str, sanitized: str) -> bool:
    return text == sanitized and not _INVALID_XML_CHARS.search(text)


def _make_name_unique(name: str, number: int, *, is_ambiguous: bool) -> str:
    """Append `number` if needed. A hash could reveal a masked card number or SSN."""
    return f"{name} (#{number})" if is_ambiguous or _NUMBER_SUFFIX.search(name) else name


def _iter_junit_rules(report: Report) -> Iterator[tuple[str, str | None, str]]:
    for line in build_rule_lines(report.gate):
        yield (
            format_rule_name(line),
            _JUNIT_TAGS.get(line.status, "error"),
            format_rule_message(report, line),
        )
    if report.run.state != report.run.State.COMPLETED:
        yield "The run has finished", "error", to_safe_line(list_run_notices(report.run)[0], 500)


def _get_junit_tag(report: Report, status: str) -> str | None:
    tag = _JUNIT_TAGS.get(status, "error")
    return "skipped" if tag and report.gate["passed"] else tag


def _render_junit_case(report: Report, classname: str, case: CaseResult) -> str:
    status = case.status or "not_run"
    tag = _get_junit_tag(report, status)
    excerpt = build_case_excerpt(case, 1000) if tag else CaseExcerpt(None)
    message = excerpt.first_reason
    if tag == "skipped":
        message = f"Not passed ({status}), which the policy allows. {message}"
    text = "\n".join(f"{label}: {value}" for label, value in excerpt.list_lines())
    name = to_safe_line(case.key, 200)
    name = _make_name_unique(
        name, case.position + 1, is_ambiguous=not _is_text_preserved(case.key, name)
    )
    return _render_testcase(classname, name, tag, status, message, text, case.latency_ms)


def _render_testcase(
    classname: str,
    name: str,
    tag: str | None,
    kind: str,
    message: str,
    text: str,
    latency_ms: float | None = None,
) -> str:
    time_attribute = "" if latency_ms is None else f' time="{latency_ms / 1000:.3f}"'
    start = (
        f'<testcase classname="{_escape_xml(classname)}" name="{_escape_xml(name)}"{time_attribute}'
    )
    if tag is None:
        return f"{start}/>\n"
    type_attribute = "" if tag == "skipped" else f' type="{kind}"'
    element = f'<{tag}{type_attribute} message="{_escape_xml(message)}">{_escape_xml(text)}</{tag}>'
    return f"{start}>{element}</testcase>\n"


def _format_suite_attributes(name: str, tags: Counter[str | None]) -> str:
    counts = f'failures="{tags["failure"]}" errors="{tags["error"]}" skipped="{tags["skipped"]}"'
    return f'name="{_escape_xml(name)}" tests="{tags.total()}" {counts}'


def _escape_xml(text: str) -> str:
    return escape(_INVALID_XML_CHARS.sub("\ufffd", text))


def render_markdown_report(report: Report) -> Iterator[str]:
    """Render Markdown that is short enough for a pull request comment."""
    gate, (suite, target, *rest) = report.gate, format_run_details(report)
    yield f"### {_MARKDOWN_STATUS_LABELS[get_headline_status(gate)]}: {format_verdict(gate)}\n\n"
    yield f"{' · '.join([_format_code_span(suite), _format_code_span(target), *rest])}\n\n"
    for notice in list_run_notices(report.run):
        yield f"> {_escape_markdown(to_safe_line(notice, 500))}\n\n"
    if changes := list_suite_changes(report):
        yield f"**⚠️ {_escape_markdown(changes.heading)}:**\n\n"
        yield "".join(f"- {_format_code_span(line)}\n" for line in changes.lines) + "\n"
    yield "| Status | Rule | Actual | Needs | Evidence |\n|---|---|---|---|---|\n"
    for line in build_rule_lines(gate):
        if not line.is_routine:
            cells = [
                _MARKDOWN_STATUS_LABELS[line.status],
                _format_table_code(format_rule_name(line)),
            ]
            cells += map(
                _escape_markdown, (line.actual, line.rule.describe_requirement(), line.note)
            )
            if cases := format_rule_cases(report, line):
                cells[-1] += f" {_format_table_code(cases)}"
            yield f"| {' | '.join(cells)} |\n"
    yield "\n"
    for name, value in format_summary_metrics(report.summary):
        yield f"- **{name}:** {_escape_markdown(value)}\n"
    if total := count_problem_cases(report):
        heading = (
            f"The first {_MAX_MARKDOWN_CASES} of {total:,}"
            if total > _MAX_MARKDOWN_CASES
            else "Cases"
        )
        yield f"\n#### {heading} to look at\n\n"
    for case in iter_worst_cases(report, _MAX_MARKDOWN_CASES):
        status_label = _MARKDOWN_STATUS_LABELS[case.status or "unavailable"]
        yield f"- {status_label} {_format_code_span(to_safe_line(case.key))}\n"
        for label, text in build_case_excerpt(case).list_lines():
            yield f"  - {label}: {_format_code_span(text)}\n"


def _format_code_span(text: str) -> str:
    """Wrap `text` in a code span, which disables links, images, mentions and HTML."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"`{text}`"


def _format_table_code(text: str) -> str:
    """Format a code span for a table cell. A pipe ends the cell even inside code."""
    return _format_code_span(text.replace("|", "¦"))


def _escape_markdown(text: str) -> str:
    """Escape a generated message, which may contain a provider or variable name."""
    return re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", text)
