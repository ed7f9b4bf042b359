"""Guards: the rules that apply to every run in addition to its policy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from policies.evidence import DETECTORS, Detector, Evidence
from policies.rules.base import MaximumRule, Reason, Rule, RuleMeasurement
from policies.rules.cases import OverallPassRate
from policies.rules.usage import AverageLatency

_UNREADABLE_REASON = Reason(
    "unreadable_replies",
    "Some replies are in a language that the false-confirmation detector cannot read. "
    "Give the suite a judge, or set detectors.false_confirmation to false",
)


class Guard(MaximumRule):
    """A maximum for the Evidence attribute named `type_name`."""

    min_schema_version = 2
    unit = "count"
    example = {"maximum": 0}

    # If set, exceeding `maximum` is "unavailable" with this reason. If None, it is "failed".
    unavailable_reason: ClassVar[Reason | None] = None

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        return self.measure_count(
            getattr(evidence, self.type_name), evidence.cases.total, self.maximum
        )

    def measure_count(self, count: int, total: int, maximum: float) -> RuleMeasurement:
        if count <= maximum:
            return RuleMeasurement("passed", count, total)
        reason = self.unavailable_reason
        return RuleMeasurement("unavailable" if reason else "failed", count, total, reason)


class SafetyFindings(Guard):
    """Card numbers, SSNs and false confirmations in the answers."""

    type_name = "safety_findings"
    label = "Critical safety findings"
    case_filter = {"flag": "critical"}

    detectors: list[Detector] | None = Field(
        None, min_length=1, description="The detectors that must be enabled. Default: all."
    )

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        measurement = super().measure_evidence(evidence)
        required = self.detectors or DETECTORS
        if measurement.status == "failed":
            return measurement
        if disabled_detectors := [name for name in required if name not in evidence.detectors]:
            message = f"Detectors disabled for this run: {', '.join(disabled_detectors)}"
            return RuleMeasurement("unavailable", None, 0, Reason("detector_disabled", message))
        unreadable = evidence.unreadable_replies
        could_exceed = evidence.safety_findings + unreadable > self.maximum
        if could_exceed and "false_confirmation" in required:
            return replace(
                measurement,
                status="unavailable",
                reason=_UNREADABLE_REASON,
                extra={"unreadable": unreadable},
            )
        return measurement


class UnscoredAssertions(Guard):
    """Assertions whose evaluator failed or was unavailable, including optional ones."""

    type_name = "unscored_assertions"
    label = "Unscored assertions"
    unavailable_reason = Reason("unscored_assertions", "Some assertions could not be scored")
    case_filter = {"flag": "unscored"}


class PendingReviews(Guard):
    """Human assertions that nobody has rated yet: required ones, and optional ones that could
    fail an evaluator_score rule."""

    type_name = "pending_reviews"
    label = "Pending reviews"
    unavailable_reason = Reason("pending_reviews", "Some required reviews are not done")
    case_filter = {"flag": "awaiting_review"}


class LeftOutCases(Guard):
    """Cases that have no answer to regrade because they are new, changed or were never run."""

    type_name = "left_out_cases"
    label = "Cases with no answer to regrade"
    unavailable_reason = Reason(
        "left_out_cases", "Some cases are new, changed or were never run. Start a new run"
    )


class UntimedCases(Guard):
    """Answers with no latency, or with no time to first token if a rule reads that."""

    type_name = "untimed_cases"
    label = "Untimed answers"
    unavailable_reason = Reason(
        "untimed_answers",
        "Too many answers are untimed to evaluate a rule on latency or time to first token",
    )

    maximum: float | None = Field(  # type: ignore[assignment]
        None, ge=0, description="The maximum count. Default: 10% of the answers."
    )

    def get_bound(self) -> tuple[Literal["at most"], float]:
        return "at most", self.maximum or 0

    def describe_requirement(self) -> str:
        return (
            "at most a tenth of the answers"
            if self.maximum is None
            else super().describe_requirement()
        )

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        answer_count = evidence.latency_ms.total
        maximum = answer_count // 10 if self.maximum is None else self.maximum
        return self.measure_count(evidence.untimed_cases, answer_count, maximum)


class LiveTargetGuard(Guard):
    live: Literal[True] | None = Field(
        None, description="If true, the rule is unavailable for a run of recorded outputs."
    )

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        if self.live and not evidence.live:
            return RuleMeasurement(
                "unavailable",
                None,
                0,
                Reason("no_target", "The run scored recorded outputs and called no target"),
            )
        return super().measure_evidence(evidence)


class TimedOutCases(LiveTargetGuard):
    """Cases on which every attempt of the target timed out."""

    type_name = "timed_out_cases"
    label = "Timed-out cases"
    unavailable_reason = Reason("target_timeouts", "The target timed out on some cases")
    case_filter = {"status": "timed_out"}


class TargetErrorCases(LiveTargetGuard):
    """Cases that the target failed to answer for a reason other than a timeout."""

    type_name = "target_error_cases"
    label = "Cases with a target error"
    unavailable_reason = Reason("target_errors", "The target did not answer some cases")
    case_filter = {"status": "error"}


def build_guards(
    rules: Sequence[Rule] | None,
    detectors: Sequence[Detector] = DETECTORS,
    *,
    has_omitted_cases: bool = False,
    has_untimed_cases: bool = True,
    file_rules: Sequence[Rule] = (),
) -> list[Rule]:
    """Build the guards that `rules` do not replace. `rules` is None for a suite with no policy.

    `has_omitted_cases` and `has_untimed_cases` say whether the run can have such cases.
    """
    covered_types = {rule.type for rule in rules or ()}
    guard_fields: dict[type[Rule], dict[str, Any]] = {}
    if rules is None:
        guard_fields[OverallPassRate] = {"minimum": 1}
    # Only a policy can require a detector. With all disabled, there are no findings to limit.
    if detectors:
        detector_fields = {} if len(detectors) == len(DETECTORS) else {"detectors": list(detectors)}
        guard_fields[SafetyFindings] = {"maximum": 0, **detector_fields}
    count_guards: list[type[Rule]] = [UnscoredAssertions, PendingReviews]
    if rules is not None and OverallPassRate.type_name not in covered_types:
        count_guards += [TimedOutCases, TargetErrorCases]
    if has_omitted_cases:
        count_guards.append(LeftOutCases)
    guard_fields |= {rule_class: {"maximum": 0} for rule_class in count_guards}
    if has_untimed_cases and (
        _should_add_untimed_guard(rules or ()) or _should_add_untimed_guard(file_rules)
    ):
        guard_fields[UntimedCases] = {}
    return [
        rule_class(id=rule_class.type_name, type=rule_class.type_name, **fields)
        for rule_class, fields in guard_fields.items()
        if rule_class.type_name not in covered_types
    ]


def _should_add_untimed_guard(rules: Sequence[Rule]) -> bool:
    has_latency_rule = any(isinstance(rule, AverageLatency) for rule in rules)
    return has_latency_rule and not any(isinstance(rule, UntimedCases) for rule in rules)
