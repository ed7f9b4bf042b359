"""Formats a run's summary, rules and cases for terminals, pages and reports.

Reports end up in CI logs and comments, so `to_safe_line` masks personal data.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import orjson

from engine.core.formatting import Unit, format_interval, format_metric
from engine.core.text import format_count, format_quoted, to_printable, to_text, truncate_text
from engine.detectors.pii import mask_pii, mask_quoted_pii
from policies.formatting import RuleLine, format_paired_counts
from runs.models import Run
from runs.reports.report import Report
from runs.results.aggregates import BitmapName
from runs.results.selectors import CaseResult, list_failure_reasons
from runs.results.summary import ClaimSummary, JudgeSummary, ReviewSummary, SuiteChange, Summary

_DETECTOR_LABELS = {"pii": "personal data", "false_confirmation": "false confirmations"}
_FINISH_LABELS = {"length": "cut off at the token limit", "refused": "refused"}
_CHANGES_WITH_VALUES = ("setting_changed", "assertion_changed", "minimum_score_lowered")
_MAX_CHANGES, _MAX_CHANGE_CASE_IDS = 20, 5

# A function of (text, maximum length).
Abbreviate = Callable[[str, int], str]

# Definite failures first.
_SEVERITY_ORDER = (
    BitmapName.CRITICAL,
    BitmapName.STATUS_FAILED,
    BitmapName.STATUS_TIMED_OUT,
    BitmapName.STATUS_ERROR,
    BitmapName.UNSCORED,
    BitmapName.STATUS_UNAVAILABLE,
    BitmapName.STATUS_PENDING,
)
_MAX_REASONS = 4
# Longer than the maximum length of an email address.
_MASK_MARGIN_CHARS = 320

STATUS_LABELS = {
    "passed": "passed",
    "failed": "failed",
    "timed_out": "timed out",
    "error": "target error",
    "unavailable": "unavailable",
    "pending": "pending review",
    "not_run": "not run",
}
_CHANGE_TEMPLATES = {
    "detector_disabled": "The detector {name} was disabled",
    "setting_changed": "The setting {name} changed",
    "target_removed": "Recorded outputs replaced the target",
    "rule_weakened": "The rule {name} was {after}",
    "cases_removed": "Removed {cases}",
    "cases_changed": "The input, context or expected answer of {cases} changed",
    "cases_left_rule": "New metadata took {cases} out of the rule {name}",
    "assertion_removed": "The assertion {name} no longer applies to {cases}",
    "assertion_changed": "The assertion {name} changed for {cases}",
    "assertion_added": "The new assertion {name} counts towards the minimum score of {cases}",
    "minimum_score_lowered": "The minimum score of {cases} fell",
}


def format_status_counts(statuses: Mapping[str, int]) -> str:
    counts = (f"{statuses[key]:,} {label}" for key, label in STATUS_LABELS.items() if statuses[key])
    return ", ".join(counts)


def format_score_coverage(summary: Summary) -> str:
    """Format how much the mean score covers. A case is scored if any of its assertions is."""
    cases = f"{summary['scored_cases']:,} of {summary['cases']:,}"
    assertions = f"{summary['scored_results']:,} of {summary['results']:,}"
    if summary["scored_results"] == summary["results"] or assertions == cases:
        return f"{cases} scored"
    if summary["scored_cases"] == summary["cases"]:
        return f"{assertions} assertions scored"
    return f"{cases} cases and {assertions} assertions scored"


def format_with_interval(value: float | None, interval: Sequence[float] | None, unit: Unit) -> str:
    text = format_metric(value, unit)
    return f"{text} (95% interval {format_interval(interval, unit)})" if interval else text


def format_summary_metrics(summary: Summary) -> list[tuple[str, str]]:
    """Return (label, text) pairs. Each mean and total states how much of the run it covers."""
    score = format_with_interval(summary["score"], summary["score_interval"], "score")
    cost = format_metric(summary["total_cost_usd"], "usd")
    if 0 < summary["priced_answers"] < summary["answers"]:
        cost += f" ({summary['priced_answers']:,} of {summary['answers']:,} answers priced)"
    lines = [
        ("Cases", f"{summary['cases']:,} ({format_status_counts(summary['statuses']) or 'none'})"),
        ("Pass rate", _format_pass_rate(summary)),
        ("Score", f"{score}; {format_score_coverage(summary)}"),
        ("Cost", cost),
        ("Latency", format_metric(summary["average_latency_ms"], "ms")),
    ]
    if (ttft_ms := summary.get("average_ttft_ms")) is not None:
        lines.append(("TTFT", format_metric(ttft_ms, "ms")))
    if drift := summary["drift"]:
        change = format_with_interval(drift["difference"], drift["interval"], "points")
        lines.append(("Drift", f"{change}; {format_paired_counts(drift)}"))
    if judge := summary["judge"]:
        lines.append(("Judge", _format_judge_metrics(judge)))
    if (claims := summary["claims"]) and (text := _format_claims(claims)):
        lines.append(("Claims", text))
    if incomplete := summary.get("incomplete_answers"):
        counts = (f"{count:,} {_FINISH_LABELS[finish]}" for finish, count in incomplete.items())
        lines.append(("Answers", ", ".join(counts)))
    if any(summary["findings"].values()):
        lines.append(("Findings", _format_findings(summary)))
    if review := summary.get("review"):
        lines.append(("Review", format_review_counts(review)))
    if summary["flaky_cases"]:
        lines.append(("Flaky", format_count(summary["flaky_cases"], "case")))
    if summary["retried_cases"]:
        lines.append(("Retried", format_count(summary["retried_cases"], "case")))
    if summary["reused_answers"] or (judge and judge["reused_scores"]):
        lines.append(("Reused", _format_reuse(summary)))
    return lines


def format_pass_rate_range(summary: Summary) -> str:
    """Format the pass rate, as its lower and upper bounds if some cases are undecided."""
    minimum = format_metric(summary["pass_rate"], "share")
    if summary["pass_rate"] is None or not summary["undecided"]:
        return minimum
    maximum = (summary["passed"] + summary["undecided"]) / summary["cases"]
    return f"{minimum} to {format_metric(maximum, 'share')}"


def _format_pass_rate(summary: Summary) -> str:
    if summary["pass_rate"] is None or not summary["undecided"]:
        return format_with_interval(summary["pass_rate"], summary["pass_rate_interval"], "share")
    return f"{format_pass_rate_range(summary)}, with {summary['undecided']:,} undecided"


def _format_claims(claims: ClaimSummary) -> str:
    parts = []
    if claims["without_claims"]:
        parts.append(f"{claims['without_claims']:,} of {claims['checked']:,} had none")
    if count := claims.get("evidence_not_found"):
        parts.append(f"the evidence cited for {count:,} is not in the context")
    return "; ".join(parts)


def _format_findings(summary: Summary) -> str:
    findings, kinds = summary["findings"], summary.get("finding_kinds", {})
    text = f"{findings['critical']:,} critical, {format_count(findings['warning'], 'warning')}"
    kind_counts = ", ".join(f"{kind.replace('_', ' ')} {count:,}" for kind, count in kinds.items())
    return f"{text} ({kind_counts})" if kind_counts else text


def format_review_counts(review: ReviewSummary) -> str:
    counts = {
        "rating": review["ratings"],
        "audited score": review["audits"],
        "override": review["overrides"],
        "dismissed finding": review["dismissals"],
    }
    text = ", ".join(format_count(count, noun) for noun, count in counts.items() if count)
    propagated_suffix = (
        f" ({review['carried_over']:,} carried over)" if review["carried_over"] else ""
    )
    return (text or "findings confirmed") + propagated_suffix


def _format_judge_metrics(judge: JudgeSummary) -> str:
    scored = judge["judge_scores"] - judge["unavailable_scores"]
    text = f"{scored:,} of {judge['judge_scores']:,} scored, "
    text += f"cost {format_metric(judge['total_cost_usd'], 'usd')}"
    if judge["min_agreement"] is not None:
        text += f", lowest agreement {format_metric(judge['min_agreement'], 'share')}"
    return text


def _format_reuse(summary: Summary) -> str:
    text = format_count(summary["reused_answers"], "answer")
    if summary["judge"]:
        text += f", {format_count(summary['judge']['reused_scores'], 'judge score')}"
    return f"{text}; new spend {format_metric(summary['new_spend_usd'], 'usd')}"


class SuiteChangeList(NamedTuple):
    heading: str
    # These contain untrusted suite text, so each format must escape them.
    lines: list[str]


def describe_suite_changes(
    summary: Summary, abbreviate: Abbreviate = truncate_text
) -> SuiteChangeList | None:
    """Describe the suite changes. `abbreviate` can mask personal data before it truncates."""
    if not (changes := summary.get("suite_changes")):
        return None
    lines = [_describe_change(change, abbreviate) for change in changes[:_MAX_CHANGES]]
    if (hidden_count := len(changes) - _MAX_CHANGES) > 0:
        lines.append(f"And {hidden_count:,} more, in the JSON report")
    return SuiteChangeList(f"The suite has changed since run {changes[0]['baseline'][:8]}", lines)


def _describe_change(change: SuiteChange, abbreviate: Abbreviate) -> str:
    kind, count, case_ids = change["kind"], change["count"] or 0, change["case_ids"]
    after = change["after"] if kind == "rule_weakened" else {}
    text = _CHANGE_TEMPLATES[kind].format(
        name=format_quoted(abbreviate(change["name"], 60)) if change["name"] else "(several)",
        cases=format_count(count, "case"),
        after="".join(
            f"{change_kind}. {description}" for change_kind, description in after.items()
        ),
    )
    if kind in _CHANGES_WITH_VALUES and change["before"] != change["after"]:
        text += f": {_describe_values(change['before'], change['after'], abbreviate)}"
    if case_ids:
        listed_ids = ", ".join(abbreviate(key, 40) for key in case_ids[:_MAX_CHANGE_CASE_IDS])
        text += f" ({listed_ids}{', …' if count > _MAX_CHANGE_CASE_IDS else ''})"
    return text


def _describe_values(before: Any, after: Any, abbreviate: Abbreviate) -> str:
    if isinstance(before, dict) and isinstance(after, dict):
        keys = (key for key in before | after if before.get(key) != after.get(key))
        return ", ".join(
            f"{key} {_describe_values(before.get(key), after.get(key), abbreviate)}" for key in keys
        )
    old, new = (
        "none" if value is None else abbreviate(_format_value(value), 60)
        for value in (before, after)
    )
    return f"from {old} to {new}"


def _format_value(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else to_text(value)


def list_run_notices(run: Run) -> list[str]:
    """Return the caveats that apply to the gate of `run`."""
    lines = []
    if run.state != Run.State.COMPLETED:
        reason = f" {run.stop_reason['message']}" if run.stop_reason else ""
        lines.append(f"The run is {run.state}, so its gate is not final.{reason}")
    if run.partial:
        lines.append(
            "Partial run: it covers only some cases, so it does not set the suite's status."
        )
    if disabled_detectors := [
        _DETECTOR_LABELS[name]
        for name, is_enabled in run.summary.get("detectors", {}).items()
        if not is_enabled
    ]:
        lines.append(
            "Detectors were disabled, so the run was not checked for "
            f"{' or '.join(disabled_detectors)}."
        )
    if run.file_policy and run.policy_version:
        lines.append(
            f"The file's policy differs from the suite's version {run.policy_version.number}, so "
            "both apply. `evalworks run --update-policy` publishes the file's."
        )
    return lines


def to_safe_line(text: str, width: int = 160) -> str:
    """Return untrusted `text` as one masked, printable line of at most `width` characters."""
    # Mask beyond `width`, to detect a number that truncation would split. Mask after collapsing
    # whitespace, which can join scattered digits into a card number.
    line = " ".join(to_printable(truncate_text(text, width * 4)).split())
    line = mask_pii(truncate_text(line, width + _MASK_MARGIN_CHARS))
    # CI runners interpret these command prefixes anywhere in a line.
    return truncate_text(line.replace("##[", "## [").replace("##vso[", "##vso ["), width)


def format_run_details(report: Report) -> list[str]:
    run = report.run
    policy = f"policy v{run.policy_version.number}" if run.policy_version else "no policy"
    if report.gate["quality_policy"] and not run.policy_version:
        policy = "the given policy"
    prompt = [f"prompt v{run.prompt_version.number}"] if run.prompt_version else []
    return [
        to_safe_line(run.suite.name),
        to_safe_line(run.target),
        *prompt,
        policy,
        f"run {run.short_key}",
    ]


def list_suite_changes(report: Report) -> SuiteChangeList | None:
    changes = describe_suite_changes(report.summary, to_safe_line)
    return changes and SuiteChangeList(
        to_safe_line(changes.heading), [to_safe_line(line, 500) for line in changes.lines]
    )


def format_rule_name(line: RuleLine) -> str:
    tag = {"policy": line.rule.id, "file": f"file: {line.rule.id}"}.get(line.source, "guard")
    return to_safe_line(f"{line.rule.describe_metric()} ({tag})", 90)


def format_rule_cases(report: Report, line: RuleLine) -> str:
    """Format the cases that count against a rule. Return "" if it passed or has no such cases."""
    for rule_cases in report.rule_cases:
        if (rule_cases["rule"], rule_cases["source"]) == (line.rule.id, line.source):
            ids = ", ".join(to_safe_line(key, 40) for key in rule_cases["ids"])
            if rule_cases["count"] is None:
                return f"Worst cases: {ids}"
            remaining_count = rule_cases["count"] - len(rule_cases["ids"])
            return (
                f"Cases: {ids} and {remaining_count:,} more" if remaining_count else f"Cases: {ids}"
            )
    return ""


def format_rule_message(report: Report, line: RuleLine) -> str:
    requirement = f"{line.actual}, needs {line.rule.describe_requirement()}"
    return to_safe_line(
        ". ".join(filter(None, (requirement, line.note, format_rule_cases(report, line)))), 800
    )


def count_problem_cases(report: Report) -> int:
    return len(report.aggregate.get_cases(*_SEVERITY_ORDER))


def iter_worst_cases(report: Report, limit: int) -> Iterator[CaseResult]:
    """Yield up to `limit` cases that did not pass or have an unscored result, worst first."""
    remaining = report.aggregate.get_cases(*_SEVERITY_ORDER)
    for bitmap_name in _SEVERITY_ORDER:
        positions = (report.aggregate.get_cases(bitmap_name) & remaining)[:limit]
        remaining, limit = remaining - positions, limit - len(positions)
        if positions:
            yield from report.iter_cases(positions)


class CaseExcerpt(NamedTuple):
    """The masked and truncated texts that a report shows for one case."""

    input: str | None
    # How many samples passed, if there are several.
    samples: str | None = None
    answer: str | None = None
    reasons: Sequence[str] = ()

    @property
    def first_reason(self) -> str:
        return self.reasons[0] if self.reasons else "The case has not run."

    def list_lines(self, *, base_answer: str | None = None) -> list[tuple[str, str]]:
        """Return (label, text) pairs. `base_answer` is the answer of a compared run."""
        lines = [
            ("input", self.input),
            ("before", base_answer),
            ("passed", self.samples),
            ("answer", self.answer),
            *(("reason", reason) for reason in self.reasons),
        ]
        return [(label, text) for label, text in lines if text is not None]


def build_case_excerpt(case: CaseResult, width: int = 160) -> CaseExcerpt:
    # A conversation's answer replies to its last turn, but `preview` is its first turn.
    body = orjson.loads(case.body)
    turns = body.get("turns")
    question = turns[-1]["user"] if turns else case.preview
    input_text = to_safe_line(question, width) if question else None
    if not (sample := case.representative_sample):
        return CaseExcerpt(input_text)
    samples_text = answer_text = None
    if len(case.samples) > 1:
        passed_count = sum(case_sample.grade.status == "passed" for case_sample in case.samples)
        samples_text = f"{passed_count} of {len(case.samples)} samples"
    if sample.answer.output is not None:
        answer_text = to_safe_line(
            sample.answer.output or sample.answer.refusal or "(empty)", width
        )
    replies = sample.answer.turns or [sample.answer]
    sources = [question or "", *(reply.output or reply.refusal or "" for reply in replies)]
    # A reason also quotes the case's expected values.
    sources += (to_text(body[key]) for key in ("expected", "vars") if key in body)
    reasons = [
        to_safe_line(mask_quoted_pii(reason, sources), 2 * width)
        for reason in list_failure_reasons(sample)[:_MAX_REASONS]
    ]
    return CaseExcerpt(input_text, samples_text, answer_text, reasons)
