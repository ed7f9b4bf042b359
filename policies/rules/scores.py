"""Rules on assertion scores and on the reliability of the judges that produce them."""

import re
from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from engine.core.exceptions import InvalidValueError
from engine.core.formatting import Unit
from engine.core.results import SCORE_DECIMALS
from policies.evidence import AssertionTotals, Evidence, MetricTotal, OutcomeCounts
from policies.rules.base import (
    UNFINISHED_REASON,
    MinimumRule,
    Reason,
    RuleDetails,
    RuleMeasurement,
    build_unavailable_measurement,
    compute_mean,
    to_fraction,
    to_rule_status,
)
from policies.rules.cases import ConfidencePassRateRule

MinimumScore = Annotated[
    float, Field(ge=0, le=100, description="The minimum mean score, from 0 to 100.")
]
NO_SCORES_REASON = Reason("no_scores", "No completed evaluator scores were available")


def _measure_mean_score(
    rule: MinimumRule, evidence: Evidence, scores: MetricTotal, empty_reason: Reason
) -> RuleMeasurement:
    actual = compute_mean(scores)
    if actual is None or not evidence.finished:
        return build_unavailable_measurement(evidence, scores, empty_reason, "unscored")
    status = to_rule_status(actual >= to_fraction(rule.minimum))
    return RuleMeasurement(status, actual, scores.measured, extra={"unscored": scores.missing})


class MeanScoreRule(MinimumRule):
    @abstractmethod
    def select_results(self, evidence: Evidence) -> AssertionTotals: ...

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        measurement = _measure_mean_score(
            self, evidence, self.select_results(evidence).scores, NO_SCORES_REASON
        )
        return replace(measurement, extra=measurement.extra | {"unanswered": evidence.unanswered})

    def count_decisive_unscored(self, evidence: Evidence) -> int:
        scores = self.select_results(evidence).scores
        lowest = compute_mean(MetricTotal(scores.sum, scores.total)) or 0
        is_decisive = (
            lowest < to_fraction(self.minimum)
            and self.measure_evidence(evidence).status == "passed"
        )
        return scores.missing if is_decisive else 0


class EvaluatorScoreV1(MeanScoreRule):
    """The mean of the completed scores of one assertion type."""

    type_name = "evaluator_score"
    unit = "score"
    example = {"metric": "llm_judge", "minimum": 80}

    metric: str = Field(pattern=r"\S", description="The assertion type.")
    minimum: MinimumScore

    def describe_metric(self) -> str:
        return f"Mean {self.metric} score"

    def select_results(self, evidence: Evidence) -> AssertionTotals:
        return evidence.sum_results(self.metric)

    def get_case_filter(self) -> dict[str, Any]:
        return {"assertion_type": self.metric}


class AssertionSelectorRule(MinimumRule):
    """A rule that selects results by assertion type (`metric`), by `name`, or by both."""

    min_schema_version = 2

    metric: str | None = Field(None, pattern=r"\S", description="The assertion type.")
    name: str | None = Field(None, pattern=r"\S", description="The assertion's name.")
    repeats: Literal[True] | None = Field(
        None, description="Also include numbered repeats of `name`, such as tone_2 and tone_3."
    )

    @model_validator(mode="after")
    def _check_selector(self) -> Self:
        if self.metric is None and self.name is None:
            raise InvalidValueError(
                "Set metric (an assertion type) or name (one assertion).", code="required"
            )
        return self

    def select_results(self, evidence: Evidence) -> AssertionTotals:
        if not (self.repeats and self.name):
            return evidence.sum_results(self.metric, self.name)
        match_name = re.compile(rf"{re.escape(self.name)}(_\d+)?").fullmatch
        selected = {
            key: totals for key, totals in evidence.assertions.items() if match_name(key[1])
        }
        return replace(evidence, assertions=selected).sum_results(self.metric)

    def get_case_filter(self) -> dict[str, Any]:
        return {"assertion": self.name} if self.name else {"assertion_type": self.metric}


class EvaluatorScore(AssertionSelectorRule, MeanScoreRule):
    """The mean of the completed scores of one assertion type, or of one named assertion."""

    type_name = "evaluator_score"
    unit = "score"
    example = EvaluatorScoreV1.example

    minimum: MinimumScore

    def describe_metric(self) -> str:
        return f"Mean {self.name or self.metric} score"


class EvaluatorPassRate(AssertionSelectorRule, ConfidencePassRateRule):
    """The fraction of one assertion's results that passed. Missing results are undecided."""

    type_name = "evaluator_pass_rate"
    example = {"metric": "contains", "minimum": 0.95}

    minimum: float = Field(ge=0, le=1, description="The minimum pass rate, from 0 to 1.")

    def describe_metric(self) -> str:
        return f"Pass rate of {self.name or self.metric}"

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        results = self.select_results(evidence)
        scores = results.scores
        if not evidence.finished:
            return build_unavailable_measurement(evidence, scores, NO_SCORES_REASON, "unscored")
        # An unanswered sample could have failed the assertion, so it is undecided.
        undecided = scores.missing + (evidence.unanswered if scores.total else 0)
        counts = OutcomeCounts(results.passed, scores.measured - results.passed, undecided)
        return self.measure_rate(
            counts,
            Reason("no_matching_assertions", "No assertion matched"),
            case_count=results.cases,
        )


class AverageScore(MinimumRule):
    """The mean case score. It must meet the minimum for any scores of the unscored cases."""

    type_name = "average_score"
    min_schema_version = 2
    unit = "score"
    example = {"minimum": 85}
    case_filter = {"order": "score"}

    minimum: MinimumScore
    of: Literal["results"] | None = Field(
        None, description="Average all assertion results, unweighted, instead of the case scores."
    )

    def describe_metric(self) -> str:
        return "Mean score of all results" if self.of else "Mean score"

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        scores = evidence.score
        if self.of:
            scores = evidence.sum_results().scores
            if scores.missing:
                return build_unavailable_measurement(
                    evidence,
                    scores,
                    Reason("unscored_results", "Some results have no score"),
                    "unscored",
                )
            scores = replace(scores, total=scores.total + evidence.unanswered)
        measurement = _measure_mean_score(
            self, evidence, scores, Reason("no_scores", "No case was scored")
        )
        if measurement.actual is None:
            return measurement
        lowest, highest = (
            compute_mean(MetricTotal(scores.sum + assumed_score * scores.missing, scores.total))
            for assumed_score in (0, 100)
        )
        if (lowest or 0) < to_fraction(self.minimum) <= (highest or 0):
            reason = Reason("unscored_cases", "Cases with no score could change the result")
            return replace(measurement, status="unavailable", reason=reason)
        return measurement


class JudgeAgreement(MinimumRule):
    """The lowest fraction, on any case, of a judge's samples that gave its most common verdict."""

    type_name = "judge_agreement"
    min_schema_version = 2
    unit = "share"
    example = {"minimum": 0.8}
    label = "Lowest judge agreement"

    minimum: float = Field(ge=0, le=1, description="The minimum agreement, from 0 to 1.")

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        lowest, sampled_count = evidence.lowest_agreement, evidence.sampled_scores
        if lowest is None:
            return RuleMeasurement(
                "unavailable",
                None,
                0,
                Reason("no_judge_samples", "No judged assertion was sampled more than once"),
            )
        actual = round(to_fraction(lowest), SCORE_DECIMALS)
        is_satisfied = actual >= to_fraction(self.minimum)
        if is_satisfied and not evidence.finished:
            return RuleMeasurement("unavailable", actual, sampled_count, UNFINISHED_REASON)
        extra: RuleDetails = {"unsampled": evidence.judged_scores - sampled_count}
        return RuleMeasurement(to_rule_status(is_satisfied), actual, sampled_count, None, extra)

    def get_case_filter(self) -> dict[str, Any]:
        return {"agreement_below": str(self.minimum)}


class JudgeCalibration(MinimumRule):
    """How well a judged assertion agrees with human ratings in random audits.

    Below the minimum, its scores do not count as evidence.
    """

    type_name = "judge_calibration"
    min_schema_version = 2
    example = {"name": "llm_judge", "minimum": 0.6}

    name: str = Field(pattern=r"\S", description="The judged assertion's name.")
    measure: Literal["kappa", "spearman", "agreement"] = Field(
        "kappa",
        description="The statistic: weighted kappa, Spearman correlation, or pass/fail agreement.",
    )
    minimum: float = Field(ge=-1, le=1, description="The minimum value of `measure`.")
    min_audits: int = Field(20, ge=2, description="The minimum number of audited answers.")

    @property
    def unit(self) -> Unit:  # type: ignore[override]
        return "share" if self.measure == "agreement" else "count"

    def describe_metric(self) -> str:
        return f"The {self.name} judge's {self.measure} with human ratings"

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        audit_count, metrics = evidence.records.get_calibration(self.name)
        value = metrics.get(self.measure)
        if audit_count < self.min_audits or value is None:
            reason = Reason(
                "too_few_audits", "Too few answers have been audited, or their ratings do not vary"
            )
            return RuleMeasurement("unavailable", None, audit_count, reason)
        if (actual := round(to_fraction(value), 9)) < to_fraction(self.minimum):
            reason = Reason(
                "low_calibration",
                "The judge's agreement with human ratings is too low for its scores to count",
            )
            return RuleMeasurement("unavailable", actual, audit_count, reason)
        return RuleMeasurement("passed", actual, audit_count)
