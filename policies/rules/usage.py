"""Rules on cost and latency."""

from typing import ClassVar

from policies.evidence import Evidence, MetricTotal, Timing
from policies.rules.base import (
    MaximumRule,
    Reason,
    RuleDetails,
    RuleMeasurement,
    build_unavailable_measurement,
    compute_mean,
    to_fraction,
    to_rule_status,
)


class TotalCost(MaximumRule):
    """The total cost of the target's answers, in US dollars, excluding judges."""

    type_name = "total_cost_usd"
    unit = "usd"
    example = {"maximum": 0.5}
    label = "Total cost"
    case_filter = {"order": "cost"}

    def get_cost(self, evidence: Evidence) -> MetricTotal:
        return evidence.cost_usd

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        cost = self.get_cost(evidence)
        if not (evidence.finished and 0 < cost.measured == cost.total):
            reason = Reason("cost_unknown", f"{self.label} was unavailable")
            return build_unavailable_measurement(evidence, cost, reason, "unpriced")
        return RuleMeasurement(
            to_rule_status(cost.sum <= to_fraction(self.maximum)), cost.sum, cost.measured
        )


class JudgeCost(TotalCost):
    """The total cost of judge calls, in US dollars."""

    type_name = "judge_cost_usd"
    min_schema_version = 2
    example = {"maximum": 2.5}
    label = "Judge cost"
    case_filter = {"flag": "judged"}

    def get_cost(self, evidence: Evidence) -> MetricTotal:
        return evidence.judge_cost_usd


class AverageLatency(MaximumRule):
    """The mean latency of the answers that have one, in milliseconds."""

    type_name = "average_latency_ms"
    unit = "ms"
    example = {"maximum": 1500}
    label = "Average latency"
    case_filter = {"order": "latency"}

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        latency = evidence.latency_ms
        actual = compute_mean(latency)
        if actual is None or not evidence.finished:
            return build_unavailable_measurement(
                evidence,
                latency,
                Reason("latency_unknown", "Average latency was unavailable"),
                "untimed",
            )
        extra: RuleDetails = {"untimed": latency.missing, "unanswered": evidence.unanswered}
        return RuleMeasurement(
            to_rule_status(actual <= to_fraction(self.maximum)),
            actual,
            latency.measured,
            None,
            extra,
        )


class P95Latency(AverageLatency):
    """The latency, in milliseconds, that 95% of answers did not exceed.

    Timeouts count as slowest.
    """

    type_name = "p95_latency_ms"
    min_schema_version = 2
    example = {"maximum": 3000}
    label = "95th percentile latency"

    timing: ClassVar[Timing] = "latency_ms"
    unknown_reason: ClassVar[Reason] = Reason("latency_unknown", "Latency was unavailable")

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        latency: MetricTotal = getattr(evidence, self.timing)
        if not (evidence.finished and latency.measured):
            return build_unavailable_measurement(evidence, latency, self.unknown_reason, "untimed")
        rank = -(-(latency.measured + evidence.timeouts) * 95 // 100)
        actual = to_fraction(
            evidence.records.get_timing_at(timing=self.timing, rank=min(rank, latency.measured))
        )
        is_satisfied = actual <= to_fraction(self.maximum)
        extra: RuleDetails = {"untimed": latency.missing + evidence.timeouts}
        if is_satisfied and rank > latency.measured:
            reason = Reason(
                "too_many_timeouts",
                "More than 5% of calls timed out, so the 95th percentile is unknown",
            )
            return RuleMeasurement("unavailable", None, latency.measured, reason, extra)
        return RuleMeasurement(to_rule_status(is_satisfied), actual, latency.measured, None, extra)


class P95Ttft(P95Latency):
    """The time to first token, in milliseconds, that 95% of streamed answers did not exceed.

    Timeouts count as slowest.
    """

    type_name = "p95_ttft_ms"
    example = {"maximum": 800}
    label = "95th percentile time to first token"
    case_filter = {"order": "ttft"}

    timing = "ttft_ms"
    unknown_reason = Reason(
        "ttft_unknown", "No answer was streamed, so the time to first token is unknown"
    )
