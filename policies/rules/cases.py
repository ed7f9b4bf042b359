"""Rules on case pass rates and failure counts."""

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from engine.core.exceptions import InvalidValueError
from engine.core.formatting import format_exact
from engine.statistics import compute_pass_rate_interval
from policies.evidence import Evidence, OutcomeCounts
from policies.rules.base import (
    UNANSWERED_REASON,
    MaximumRule,
    MinimumRule,
    Reason,
    RuleDetails,
    RuleMeasurement,
    format_metadata_filter,
    to_fraction,
    to_rule_status,
)

UNDECIDED_REASON = Reason("undecided_cases", "Undecided cases could change the result")
NO_CASES_REASON = Reason("no_cases", "No test case results were available")


def _measure_with_unanswered(
    counts: OutcomeCounts, measure_counts: Callable[[OutcomeCounts], RuleMeasurement]
) -> RuleMeasurement:
    """Measure `counts`, and set the reason if only unanswered cases cause the failure.

    This distinguishes an outage from a regression. Both fail the rule.
    """
    measurement, unanswered_count = measure_counts(counts), counts.unanswered
    if unanswered_count and measurement.status == "failed":
        adjusted_counts = OutcomeCounts(
            counts.passed, counts.not_passed - unanswered_count, counts.undecided + unanswered_count
        )
        if measure_counts(adjusted_counts).status != "failed":
            measurement = replace(measurement, reason=UNANSWERED_REASON)
    return replace(measurement, extra=measurement.extra | {"unanswered": unanswered_count})


def _measure_range(
    actual: Fraction | int,
    counts: OutcomeCounts,
    *,
    passes_worst_case: bool,
    passes_best_case: bool,
) -> RuleMeasurement:
    """Return "unavailable" if the status depends on the outcome of the undecided cases."""
    extra: RuleDetails = {"undecided": counts.undecided}
    if passes_best_case and not passes_worst_case:
        return RuleMeasurement("unavailable", actual, counts.total, UNDECIDED_REASON, extra)
    return RuleMeasurement(to_rule_status(passes_worst_case), actual, counts.total, None, extra)


class PassRateRule(MinimumRule):
    unit = "share"
    case_filter = {"status": "not_passed"}

    minimum: float = Field(ge=0, le=1, description="The minimum pass rate, from 0 to 1.")

    def measure_rate(self, counts: OutcomeCounts, empty_reason: Reason) -> RuleMeasurement:
        if not counts.total:
            return RuleMeasurement("unavailable", None, 0, empty_reason)
        lowest = Fraction(counts.passed, counts.total)
        highest = Fraction(counts.passed + counts.undecided, counts.total)
        minimum = to_fraction(self.minimum)
        return _measure_range(
            lowest, counts, passes_worst_case=lowest >= minimum, passes_best_case=highest >= minimum
        )


class OverallPassRateV1(PassRateRule):
    """The fraction of all cases that passed."""

    type_name = "overall_pass_rate"
    example = {"minimum": 0.95}
    label = "Pass rate"

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        return _measure_with_unanswered(
            evidence.cases, lambda cases: self.measure_rate(cases, NO_CASES_REASON)
        )


class MetadataPassRateV1(PassRateRule):
    """The pass rate of the cases with the given metadata."""

    type_name = "metadata_pass_rate"
    example = {"metadata": {"priority": "high"}, "minimum": 1}
    in_lists: ClassVar[bool] = False

    metadata: dict[str, Any] = Field(
        min_length=1, description="The metadata keys and values that a case must have."
    )

    def describe_metric(self) -> str:
        return f"Pass rate{format_metadata_filter(self.metadata)}"

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        group = evidence.records.count_group(self.metadata, in_lists=self.in_lists)
        empty_reason = Reason("no_matching_cases", "No test cases matched the metadata group")
        return _measure_with_unanswered(group, lambda cases: self.measure_rate(cases, empty_reason))

    def get_case_filter(self) -> dict[str, Any]:
        return self.case_filter | {"metadata": self.metadata}


class ConfidencePassRateRule(PassRateRule):
    min_schema_version = 2

    confidence: float | None = Field(
        None,
        ge=0.5,
        lt=1,
        description="Compare `minimum` with the confidence interval at this level, such as 0.95.",
    )

    def describe_requirement(self) -> str:
        if self.confidence is None:
            return super().describe_requirement()
        confidence = format_exact(self.confidence, "share")
        return f"{super().describe_requirement()}, with {confidence} confidence"

    def measure_rate(
        self, counts: OutcomeCounts, empty_reason: Reason, *, case_count: int | None = None
    ) -> RuleMeasurement:
        """Measure the rate. `case_count` is the number of independent cases behind `counts`."""
        point_measurement = super().measure_rate(counts, empty_reason)
        if self.confidence is None or counts.undecided == counts.total:
            return point_measurement
        case_count = case_count or counts.total
        scale = case_count / counts.total
        low, high = compute_pass_rate_interval(
            counts.passed * scale, counts.undecided * scale, case_count, self.confidence
        ) or (0, 1)
        extra: RuleDetails = {**point_measurement.extra, "interval": [low, high]}
        if low < self.minimum <= high:
            reason = Reason(
                "too_few_cases", "Too few cases are decided to reach the required confidence"
            )
            return RuleMeasurement(
                "unavailable", point_measurement.actual, counts.total, reason, extra
            )
        return RuleMeasurement(
            to_rule_status(low >= self.minimum), point_measurement.actual, counts.total, None, extra
        )

    @model_validator(mode="after")
    def _check_satisfiable(self) -> Self:
        if self.confidence is not None and self.minimum == 1:
            raise InvalidValueError(
                "minimum: 1 cannot be met with confidence. Lower minimum, or remove confidence.",
                code="unsatisfiable_rule",
            )
        return self


class OverallPassRate(ConfidencePassRateRule, OverallPassRateV1):
    """The fraction of all cases that passed."""

    type_name = "overall_pass_rate"


class MetadataPassRate(ConfidencePassRateRule, MetadataPassRateV1):
    """The pass rate of the cases with the given metadata, as a value or as a list item."""

    type_name = "metadata_pass_rate"
    in_lists = True


class FailedCases(MaximumRule):
    """The number of cases that did not pass, including unanswered cases."""

    type_name = "failed_cases"
    min_schema_version = 2
    unit = "count"
    example = {"maximum": 0}
    label = "Cases not passed"
    case_filter = {"status": "not_passed"}

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        return _measure_with_unanswered(evidence.cases, self._measure_count)

    def _measure_count(self, cases: OutcomeCounts) -> RuleMeasurement:
        if not cases.total:
            return RuleMeasurement("unavailable", None, 0, NO_CASES_REASON)
        return _measure_range(
            cases.not_passed,
            cases,
            passes_worst_case=cases.not_passed + cases.undecided <= self.maximum,
            passes_best_case=cases.not_passed <= self.maximum,
        )
