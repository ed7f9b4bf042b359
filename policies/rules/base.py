"""Base classes and helpers for rules."""

from abc import abstractmethod
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, ClassVar, Literal, NamedTuple, NotRequired, TypedDict, cast

from pydantic import ConfigDict, Field

from engine.core.cases import normalize_value
from engine.core.formatting import Unit, format_exact
from engine.core.results import SCORE_DECIMALS
from engine.core.spec import Spec
from policies.evidence import Evidence, MetricTotal

RuleStatus = Literal["passed", "failed", "unavailable"]


class RuleDetails(TypedDict, total=False):
    """The evidence behind a rule's `actual`, such as counts of the items that it excludes."""

    undecided: int
    unscored: int
    unpriced: int
    untimed: int
    unanswered: int
    unsampled: int
    unreadable: int
    interval: list[float] | None
    baseline: str
    regressed: int
    improved: int
    unpaired: int
    p_value: float | None


class RuleResult(RuleDetails):
    """An evaluated rule, as stored and reported. It also has the rule's own fields."""

    id: str
    type: str
    actual: float | None
    sample_count: int
    status: RuleStatus
    passed: bool
    reason: NotRequired[str]
    code: NotRequired[str]
    source: NotRequired[Literal["file"]]


class Reason(NamedTuple):
    """Why a rule did not pass. Logic reads `code`, which is stored and must not change."""

    code: str
    message: str


UNFINISHED_REASON = Reason("run_unfinished", "The run has not finished")
UNANSWERED_REASON = Reason(
    "unanswered_cases", "It fails only because unanswered cases count as not passed"
)
# Counts that a result includes only when they are non-zero.
_OMITTED_IF_ZERO = ("undecided", "unscored", "unpriced", "untimed", "unanswered", "unsampled")


@dataclass(frozen=True)
class RuleMeasurement:
    status: RuleStatus
    actual: Fraction | int | None
    sample_count: int
    reason: Reason | None = None
    extra: RuleDetails = field(default_factory=RuleDetails)


def to_fraction(bound: float) -> Fraction:
    """Return `bound` as the decimal that was written, not its binary approximation."""
    return Fraction(repr(bound))


def compute_mean(metric_total: MetricTotal) -> Fraction | None:
    return (
        round(metric_total.sum / metric_total.measured, SCORE_DECIMALS)
        if metric_total.measured
        else None
    )


def to_rule_status(is_satisfied: bool) -> RuleStatus:
    return "passed" if is_satisfied else "failed"


def build_unavailable_measurement(
    evidence: Evidence,
    metric_total: MetricTotal,
    reason: Reason,
    missing_key: Literal["unscored", "unpriced", "untimed"],
) -> RuleMeasurement:
    """Build an "unavailable" measurement that counts missing values under `missing_key`.

    An unfinished run has no reliable mean or total, so its reason replaces `reason`.
    """
    counts = RuleDetails()
    counts[missing_key] = metric_total.missing
    reason = reason if evidence.finished else UNFINISHED_REASON
    return RuleMeasurement("unavailable", None, metric_total.measured, reason, counts)


def format_metadata_filter(metadata: dict[str, Any] | None) -> str:
    pairs = [f"{key} is {normalize_value(value)}" for key, value in (metadata or {}).items()]
    return f" where {' and '.join(pairs)}" if pairs else ""


class Rule(Spec):
    """A policy rule. List a new type in `policies.rules.RULES`. Its docstring is user help."""

    model_config = ConfigDict(strict=True)

    type_name: ClassVar[str]
    # The first policy schema_version that supports this rule.
    min_schema_version: ClassVar[int] = 1
    unit: ClassVar[Unit]
    # The fields that the policy editor inserts for this rule.
    example: ClassVar[dict[str, Any]]
    # The results of `describe_metric` and `get_case_filter`. Override those if they depend on
    # the rule's fields.
    label: ClassVar[str]
    case_filter: ClassVar[dict[str, Any]] = {}

    id: str = Field(pattern=r"\S", description="A name for the rule, unique within the policy.")
    type: str = Field(description="The rule type.")

    @abstractmethod
    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement: ...

    @abstractmethod
    def get_bound(self) -> tuple[Literal["at least", "at most"], float]: ...

    def describe_metric(self) -> str:
        """Return a label for the metric that the rule measures."""
        return self.label

    def get_case_filter(self) -> dict[str, Any]:
        """Return the case filter fields that select the cases counting against this rule."""
        return self.case_filter

    def count_decisive_unscored(self, evidence: Evidence) -> int:
        """Count the unscored results whose scores could fail this rule, if it passes now."""
        return 0

    def describe_requirement(self) -> str:
        comparison, value = self.get_bound()
        return f"{comparison} {format_exact(value, self.unit)}"

    def describe_rule(self) -> str:
        return f"{self.describe_metric()} must be {self.describe_requirement()}."

    def evaluate(self, evidence: Evidence) -> RuleResult:
        measurement = self.measure_evidence(evidence)
        actual, reason = measurement.actual, measurement.reason
        result = {
            **self.model_dump(exclude_none=True),
            "actual": float(actual) if isinstance(actual, Fraction) else actual,
            "sample_count": measurement.sample_count,
            **{
                key: value
                for key, value in measurement.extra.items()
                if value or key not in _OMITTED_IF_ZERO
            },
            "status": measurement.status,
            "passed": measurement.status == "passed",
            **({"reason": reason.message, "code": reason.code} if reason else {}),
        }
        return cast(RuleResult, result)


class MinimumRule(Rule):
    minimum: float

    def get_bound(self) -> tuple[Literal["at least"], float]:
        return "at least", self.minimum


class MaximumRule(Rule):
    maximum: float = Field(ge=0, description="The highest value that passes.")

    def get_bound(self) -> tuple[Literal["at most"], float]:
        return "at most", self.maximum
