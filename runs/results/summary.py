"""A run's summary, as stored and reported, and its computation from the run's aggregate."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, NotRequired, TypedDict

from engine.core.usage import FIXED_POINT_SCALE
from engine.statistics import Interval, compute_pass_rate_interval, compute_score_interval
from policies.evidence import DETECTORS, BaselineMetrics, Evidence, MetricTotal
from policies.rules import compute_mean
from runs.results.aggregates import (
    COST,
    INPUT_TOKENS,
    JUDGE_COST,
    JUDGE_INPUT_TOKENS,
    JUDGE_OUTPUT_TOKENS,
    OUTPUT_TOKENS,
    STATUS_BITMAPS,
    AssertionAggregate,
    BitmapName,
    CounterName,
    CounterPrefix,
    Metric,
    RunAggregate,
)

_COST_SOURCE_COUNTERS = {
    "estimated": CounterName.JUDGE_COST_ESTIMATED,
    "measured": CounterName.JUDGE_COST_MEASURED,
}


SuiteChangeKind = Literal[
    "detector_disabled",
    "setting_changed",
    "target_removed",
    "rule_weakened",
    "cases_removed",
    "cases_changed",
    "cases_left_rule",
    "assertion_removed",
    "assertion_changed",
    "assertion_added",
    "minimum_score_lowered",
]


class SuiteChange(TypedDict):
    """One change. If cases changed in different ways, `before` and `after` are the first case's."""

    baseline: str
    kind: SuiteChangeKind
    name: str | None
    before: Any
    after: Any
    # None for a change to the whole suite.
    count: int | None
    case_ids: list[str]


class Drift(BaselineMetrics):
    """The change in pass rate from the pinned run."""

    difference: float | None


class ClaimSummary(TypedDict):
    checked: int
    without_claims: int
    evidence_not_found: NotRequired[int]


class JudgeSummary(TypedDict):
    judge_scores: int
    priced_scores: int
    total_cost_usd: float | None
    cost_sources: list[str]
    input_tokens: int | None
    output_tokens: int | None
    total_latency_ms: float | None
    unavailable_scores: int
    reused_scores: int
    sampled_scores: int
    min_agreement: float | None
    average_agreement: float | None


class ReviewSummary(TypedDict):
    ratings: int
    audits: int
    overrides: int
    dismissals: int
    carried_over: int


class TargetSummary(TypedDict):
    ok_cases: int
    retried_cases: int
    timed_out_cases: int
    error_cases: int


class Summary(TypedDict):
    """None means not measured. A summary from an earlier version may lack a NotRequired key."""

    cases: int
    passed: int
    failed: int
    undecided: int
    left_out_cases: NotRequired[int]
    statuses: dict[str, int]
    pass_rate: float | None
    pass_rate_interval: Sequence[float] | None
    score: float | None
    score_interval: Sequence[float] | None
    scored_cases: int
    results: int
    scored_results: int
    answers: int
    priced_answers: int
    total_cost_usd: float | None
    input_tokens: int | None
    output_tokens: int | None
    average_latency_ms: float | None
    average_ttft_ms: NotRequired[float | None]
    findings: dict[Literal["critical", "warning"], int]
    detectors: NotRequired[dict[str, bool]]
    finding_kinds: NotRequired[dict[str, int]]
    incomplete_answers: NotRequired[dict[str, int]]
    flaky_cases: int
    reused_answers: int
    new_spend_usd: float | None
    claims: ClaimSummary | None
    judge: JudgeSummary | None
    review: NotRequired[ReviewSummary | None]
    live: TargetSummary | None
    retried_cases: int
    drift: Drift | None
    suite_changes: NotRequired[list[SuiteChange]]


def build_summary(
    aggregate: RunAggregate, evidence: Evidence, *, cost_picousd: int, retried_count: int
) -> Summary:
    """Return the summary metrics. The report adds the case ID lists, which grow with the run."""
    cases, is_live = evidence.cases, evidence.live
    statuses = {status: len(aggregate.get_cases(name)) for status, name in STATUS_BITMAPS.items()}
    finished_count = sum(statuses.values())
    unpriced_count = aggregate.get_sum(CounterName.NEW_UNPRICED_VERDICTS)
    unpriced_count += is_live * aggregate.get_sum(CounterName.NEW_UNPRICED_ANSWERS)
    pinned = evidence.records.compare_with_baseline(None, None)
    return {
        "cases": cases.total,
        "passed": cases.passed,
        "failed": cases.not_passed,
        "undecided": cases.undecided,
        "left_out_cases": evidence.left_out_cases,
        "statuses": statuses | {"not_run": cases.total - finished_count},
        "pass_rate": cases.passed / cases.total if cases.undecided < cases.total else None,
        "pass_rate_interval": compute_pass_rate_interval(
            cases.passed, cases.undecided, cases.total
        ),
        "score": _to_float(compute_mean(evidence.score)),
        "score_interval": _compute_score_interval(
            *map(
                aggregate.get_sum,
                (CounterName.SCORED_CASES, CounterName.SCORE, CounterName.SCORE_SQUARES),
            )
        ),
        "scored_cases": evidence.score.measured,
        "results": sum(totals.total for totals in aggregate.assertions.values()),
        "scored_results": sum(totals.scored for totals in aggregate.assertions.values()),
        "answers": aggregate.get_sum(CounterName.ANSWERS),
        "priced_answers": evidence.cost_usd.measured,
        "total_cost_usd": _get_cost_total(aggregate, COST),
        "input_tokens": _get_metric_total(aggregate, INPUT_TOKENS),
        "output_tokens": _get_metric_total(aggregate, OUTPUT_TOKENS),
        "average_latency_ms": _to_float(compute_mean(evidence.latency_ms)),
        "average_ttft_ms": _to_float(compute_mean(evidence.ttft_ms)),
        "findings": {
            "critical": aggregate.get_sum(CounterName.CRITICAL),
            "warning": aggregate.get_sum(CounterName.WARNING),
        },
        "detectors": {name: name in evidence.detectors for name in DETECTORS},
        "finding_kinds": aggregate.get_sums_by_prefix(CounterPrefix.FINDING_KIND),
        "incomplete_answers": aggregate.get_sums_by_prefix(CounterPrefix.FINISH),
        "flaky_cases": len(aggregate.get_cases(BitmapName.FLAKY)),
        "reused_answers": aggregate.get_sum(CounterName.REUSED_ANSWERS),
        "new_spend_usd": None if unpriced_count else cost_picousd / FIXED_POINT_SCALE,
        "claims": _summarize_claims(aggregate)
        if aggregate.get_sum(CounterName.CLAIM_CHECKS)
        else None,
        "judge": _summarize_judge(aggregate)
        if aggregate.get_sum(CounterName.JUDGE_SCORES)
        else None,
        "review": _summarize_reviews(aggregate)
        if aggregate.get_cases(BitmapName.REVIEWED)
        else None,
        "live": _summarize_target_calls(aggregate, evidence, finished_count) if is_live else None,
        "retried_cases": retried_count,
        "drift": {**pinned.to_metrics(), "difference": pinned.paired_counts.difference}
        if pinned
        else None,
    }


def build_assertion_rows(aggregate: RunAggregate) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "type": type,
            "results": totals.total,
            "scored": totals.scored,
            "passed": totals.passed,
            "score": _to_float(
                compute_mean(
                    MetricTotal(Fraction(totals.score_sum, FIXED_POINT_SCALE), totals.scored)
                )
            ),
            "pass_rate_interval": _compute_pass_rate_interval(totals),
            "score_interval": _compute_score_interval(
                totals.scored_cases, totals.case_score_sum, totals.case_square_sum
            ),
        }
        for (type, name), totals in aggregate.assertions.items()
    ]


def _compute_score_interval(count: int, score_sum: int, square_sum: int) -> Interval | None:
    if count < 2:
        return None
    mean_score = Fraction(score_sum, FIXED_POINT_SCALE * count)
    variance = (Fraction(square_sum, FIXED_POINT_SCALE) - count * mean_score**2) / (count - 1)
    return compute_score_interval(float(mean_score), float(variance), count)


def _compute_pass_rate_interval(totals: AssertionAggregate) -> Interval | None:
    """Compute the interval with one observation per case, regardless of the sample count."""
    if not totals.scored:
        return None
    passed, unscored = (
        count * totals.cases / totals.total
        for count in (totals.passed, totals.total - totals.scored)
    )
    return compute_pass_rate_interval(passed, unscored, totals.cases)


def _summarize_claims(aggregate: RunAggregate) -> ClaimSummary:
    claims: ClaimSummary = {
        "checked": aggregate.get_sum(CounterName.CLAIM_CHECKS),
        "without_claims": aggregate.get_sum(CounterName.NO_CLAIMS),
    }
    if unquoted := aggregate.get_sum(CounterName.UNQUOTED_CLAIMS):
        claims["evidence_not_found"] = unquoted
    return claims


def _summarize_reviews(aggregate: RunAggregate) -> ReviewSummary:
    return {
        "ratings": aggregate.get_sum(CounterName.REVIEW_RATING),
        "audits": aggregate.get_sum(CounterName.REVIEW_AUDIT),
        "overrides": aggregate.get_sum(CounterName.REVIEW_OVERRIDE),
        "dismissals": aggregate.get_sum(CounterName.DISMISSED),
        "carried_over": aggregate.get_sum(CounterName.CARRIED_OVER),
    }


def _summarize_judge(aggregate: RunAggregate) -> JudgeSummary:
    count = aggregate.get_sum
    agreement = MetricTotal(
        Fraction(count(CounterName.JUDGE_AGREEMENT), FIXED_POINT_SCALE),
        count(CounterName.JUDGE_SAMPLED),
    )
    return {
        "judge_scores": count(CounterName.JUDGE_SCORES),
        "priced_scores": count(CounterName.JUDGE_PRICED),
        "total_cost_usd": _get_cost_total(aggregate, JUDGE_COST),
        "cost_sources": [source for source, name in _COST_SOURCE_COUNTERS.items() if count(name)],
        "input_tokens": _get_metric_total(aggregate, JUDGE_INPUT_TOKENS),
        "output_tokens": _get_metric_total(aggregate, JUDGE_OUTPUT_TOKENS),
        "total_latency_ms": count(CounterName.JUDGE_LATENCY) / FIXED_POINT_SCALE or None,
        "unavailable_scores": count(CounterName.JUDGE_SCORES) - count(CounterName.JUDGE_VERDICTS),
        "reused_scores": count(CounterName.JUDGE_REUSED),
        "sampled_scores": agreement.measured,
        "min_agreement": min(aggregate.group_by_agreement(), default=None),
        "average_agreement": _to_float(compute_mean(agreement)),
    }


def _summarize_target_calls(
    aggregate: RunAggregate, evidence: Evidence, finished_count: int
) -> TargetSummary:
    return {
        "ok_cases": finished_count - evidence.timed_out_cases - evidence.target_error_cases,
        "retried_cases": len(aggregate.get_cases(BitmapName.TARGET_RETRIED)),
        "timed_out_cases": evidence.timed_out_cases,
        "error_cases": evidence.target_error_cases,
    }


def _get_metric_total(aggregate: RunAggregate, metric: Metric) -> int | None:
    """Return the total, or None if no call, or not every delivered call, reported `metric`."""
    is_complete = aggregate.get_sum(metric.known) >= aggregate.get_expected_count(metric)
    return aggregate.sums.get(metric.total) if is_complete else None


def _get_cost_total(aggregate: RunAggregate, metric: Metric) -> float | None:
    total = _get_metric_total(aggregate, metric)
    return None if total is None else total / FIXED_POINT_SCALE


def _to_float(value: Fraction | None) -> float | None:
    return None if value is None else float(value)
