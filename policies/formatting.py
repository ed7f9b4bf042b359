"""Text formatting of a gate, shared by the console, pages and exports."""

from dataclasses import dataclass
from typing import Literal, cast

from engine.core.formatting import format_interval, format_metric
from policies.evidence import BaselineMetrics
from policies.gate import Gate, Verdict, get_headline_status, get_rule_results
from policies.rules.base import UNANSWERED_REASON, Rule, RuleResult, RuleStatus
from policies.rules.cases import PassRateRule
from policies.validators import rebuild_rule

RuleSource = Literal["policy", "guard", "file"]

_HEADLINES: dict[tuple[Verdict | None, RuleStatus], str] = {
    ("ship_ready", "passed"): "Ready to ship",
    ("acceptable_with_caveats", "passed"): "Acceptable, with caveats",
    ("needs_work", "passed"): "Meets the policy, with a low score",
    (None, "passed"): "Every rule passed, but nothing was scored",
    ("needs_work", "failed"): "Needs work",
    ("needs_work", "unavailable"): "A rule failed, and some evidence is missing",
    ("blocked", "failed"): "Blocked by a safety finding",
    ("blocked", "unavailable"): "Blocked by a safety finding",
}
_PARTIAL_HEADLINES: dict[RuleStatus, str] = {
    "passed": "Partial run: every rule passed on its cases",
    "failed": "Partial run: a rule failed",
    "unavailable": "Partial run: evidence is missing",
}


@dataclass(frozen=True)
class RuleLine:
    rule: Rule
    source: RuleSource
    status: RuleStatus
    actual: str
    # The counts behind `actual`, and the reason if the rule is unavailable.
    note: str
    result: RuleResult

    @property
    def is_routine(self) -> bool:
        """Whether this is a passed guard with a count of zero, which a summary may omit."""
        is_passed_guard = self.source == "guard" and self.status == "passed"
        return is_passed_guard and self.rule.unit == "count" and not self.result["actual"]


def build_rule_lines(gate: Gate) -> list[RuleLine]:
    policy = gate["quality_policy"]
    return [
        *map(build_rule_line, policy["rules"] if policy else ()),
        *(build_rule_line(result, result.get("source", "guard")) for result in gate["guards"]),
    ]


def build_rule_line(result: RuleResult, source: RuleSource = "policy") -> RuleLine:
    rule, count = rebuild_rule(result), result["sample_count"]
    actual = format_metric(result["actual"], rule.unit, bound=rule.get_bound()[1])
    notes = []
    if isinstance(rule, PassRateRule) and result["actual"] is not None:
        notes.append(f"{round(result['actual'] * count):,} of {count:,} passed")
    if undecided := result.get("undecided"):
        notes.append(f"{undecided:,} undecided")
        max_gain = undecided / count if rule.unit == "share" else undecided
        highest = format_metric((result["actual"] or 0) + max_gain, rule.unit)
        actual = format_metric(None, rule.unit) if undecided == count else f"{actual} to {highest}"
    if "regressed" in result:
        notes.append(format_paired_counts(cast(BaselineMetrics, result)))
    if interval := result.get("interval"):
        notes.append(f"interval {format_interval(interval, rule.unit)}")
    is_mean_score = rule.unit == "score" and count
    missing_counts = {
        "scored": result.get("unscored", 0 if is_mean_score else None),
        "priced": result.get("unpriced"),
        "timed": result.get("untimed"),
        "sampled": result.get("unsampled"),
    }
    for label, missing_count in missing_counts.items():
        if missing_count is not None:
            notes.append(f"{count:,} of {count + missing_count:,} {label}")
    if unanswered := result.get("unanswered"):
        notes.append(f"{unanswered:,} never answered")
    if unreadable := result.get("unreadable"):
        notes.append(f"{unreadable:,} not checked")
    note = ". ".join(filter(None, (", ".join(notes), result.get("reason"))))
    return RuleLine(rule, source, result["status"], actual, note, result)


def format_paired_counts(comparison: BaselineMetrics) -> str:
    summary = f"{comparison['regressed']:,} regressed and {comparison['improved']:,} improved"
    unpaired = f", {comparison['unpaired']:,} unpaired" if comparison["unpaired"] else ""
    return f"{summary} since run {comparison['baseline'][:8]}{unpaired}"


def format_verdict(gate: Gate) -> str:
    """Return the headline of `gate`. It is shown beside the status and must agree with it."""
    failure_codes = {
        result.get("code") for result in get_rule_results(gate) if result["status"] == "failed"
    }
    if failure_codes == {UNANSWERED_REASON.code}:
        return "Too many cases went unanswered"
    if gate.get("partial") and gate["verdict"] is None:
        return _PARTIAL_HEADLINES[get_headline_status(gate)]
    return _HEADLINES.get((gate["verdict"], gate["status"]), "Evidence is missing")
