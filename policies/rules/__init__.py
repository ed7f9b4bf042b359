"""The registry of rule types. Each is one class, and a pure function of a run's evidence."""

from policies.rules.base import MaximumRule, MinimumRule, Rule, RuleResult, RuleStatus, compute_mean
from policies.rules.cases import (
    FailedCases,
    MetadataPassRate,
    MetadataPassRateV1,
    OverallPassRate,
    OverallPassRateV1,
)
from policies.rules.guards import (
    LeftOutCases,
    PendingReviews,
    SafetyFindings,
    TargetErrorCases,
    TimedOutCases,
    UnscoredAssertions,
    UntimedCases,
)
from policies.rules.regression import NoRegression
from policies.rules.scores import (
    AverageScore,
    EvaluatorPassRate,
    EvaluatorScore,
    EvaluatorScoreV1,
    JudgeAgreement,
    JudgeCalibration,
)
from policies.rules.usage import AverageLatency, JudgeCost, P95Latency, P95Ttft, TotalCost

# In the order of the policy editor and the JSON Schema. Of two classes with one `type_name`, the
# later one applies from its `min_schema_version`.
RULES: list[type[Rule]] = [
    OverallPassRateV1,
    MetadataPassRateV1,
    OverallPassRate,
    MetadataPassRate,
    FailedCases,
    TotalCost,
    JudgeCost,
    AverageLatency,
    P95Latency,
    P95Ttft,
    SafetyFindings,
    UnscoredAssertions,
    PendingReviews,
    LeftOutCases,
    UntimedCases,
    TimedOutCases,
    TargetErrorCases,
    JudgeAgreement,
    JudgeCalibration,
    NoRegression,
    EvaluatorScoreV1,
    EvaluatorScore,
    EvaluatorPassRate,
    AverageScore,
]

__all__ = [
    "RULES",
    "MaximumRule",
    "MinimumRule",
    "Rule",
    "RuleResult",
    "RuleStatus",
    "compute_mean",
]
