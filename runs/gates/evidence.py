"""Builds the Evidence that policy rules evaluate, and caches queries across a batch of gates."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from functools import cache, cached_property, partial
from typing import Any

from pyroaring import BitMap

from engine.core.results import UNREADABLE_REPLY
from engine.core.usage import FIXED_POINT_SCALE
from policies.evidence import (
    DETECTORS,
    AssertionTotals,
    BaselineComparison,
    Evidence,
    EvidenceLookup,
    MetricTotal,
    OutcomeCounts,
    Timing,
)
from runs.gates.baselines import BaselinePairs, BaselineResolver, MetadataFilter, build_scope_key
from runs.models import AnswerRecord, Pairing, Run
from runs.plans import get_detector_settings
from runs.results.aggregates import (
    COST,
    JUDGE_COST,
    LATENCY,
    TTFT,
    BitmapName,
    CounterName,
    CounterPrefix,
    Metric,
    RunAggregate,
)
from runs.results.cache import cache_by_revision
from runs.signals import calibration_requested
from suites.case_sets import MetadataLookup


def list_metadata_groups(*definitions: Any) -> list[Mapping[str, Any]]:
    """Return the metadata filters in the rules of valid `definitions`. None means no policy."""
    rules = (rule for definition in filter(None, definitions) for rule in definition["rules"])
    return [rule["metadata"] for rule in rules if rule.get("metadata")]


class RunRecords:
    """A stored run's records. With `pair_on_demand`, a missing baseline pairing is computed."""

    def __init__(
        self,
        run: Run,
        aggregate: RunAggregate,
        *,
        groups: MetadataLookup | None = None,
        pair_on_demand: bool = False,
        resolver: BaselineResolver | None = None,
    ) -> None:
        self._run, self._aggregate, self._pair_on_demand = run, aggregate, pair_on_demand
        self._baseline_resolver = resolver or BaselineResolver()
        # Cached: several rules may make the same call, and each reads the whole run or suite.
        self.get_timing_at = cache(partial(_fetch_timing_at_rank, run))
        self.get_calibration = cache(self._request_calibration)
        self._groups = groups

    def count_group(self, metadata: Mapping[str, Any], *, in_lists: bool) -> OutcomeCounts:
        run = self._run
        if self._groups is None:
            policy = run.policy_version and run.policy_version.definition
            self._groups = MetadataLookup(
                [run.case_set_id], list_metadata_groups(policy, run.file_policy)
            )
        return self._aggregate.count_statuses(
            self._groups.find_positions(run.case_set_id, metadata, in_lists)
        )

    def compare_with_baseline(
        self, branch: str | None, metadata: MetadataFilter
    ) -> BaselineComparison | None:
        if not (pairing := self._get_pairing(branch, metadata)):
            return None
        pairs = BaselinePairs(
            _deserialize_bitmap(pairing.passed),
            _deserialize_bitmap(pairing.not_passed),
            pairing.total,
        )
        by_outcome = self._run.selected_by_outcome
        return pairs.compare_with(self._aggregate, pairing.baseline, selected_by_outcome=by_outcome)

    def find_regressed_cases(self, branch: str | None, metadata: MetadataFilter) -> BitMap:
        """Return the cases that passed in the baseline and have not passed in this run."""
        pairing = self._get_pairing(branch, metadata)
        return (
            _deserialize_bitmap(pairing.passed)
            - self._aggregate.get_cases(BitmapName.STATUS_PASSED)
            if pairing
            else BitMap()
        )

    def _request_calibration(self, name: str) -> tuple[int, Mapping[str, float | None]]:
        responses: list[tuple[Any, Any]] = calibration_requested.send(Run, run=self._run, name=name)
        return next((response for _, response in responses if response), (0, {}))

    @cached_property
    def _pairings(self) -> dict[str, Pairing | None]:
        return {pairing.scope: pairing for pairing in Pairing.objects.filter(run=self._run)}

    def _get_pairing(self, branch: str | None, metadata: MetadataFilter) -> Pairing | None:
        scope = build_scope_key(branch, metadata)
        if self._pair_on_demand and scope not in self._pairings:
            self._pairings[scope] = self._baseline_resolver.build_pairing(
                self._run, branch, metadata
            )
        return self._pairings.get(scope)


def build_run_evidence(run: Run, aggregate: RunAggregate, **record_options: Any) -> Evidence:
    """Build the evidence for `run`. `record_options` are passed to RunRecords."""
    return build_evidence(
        aggregate,
        case_count=run.case_count,
        omitted_case_count=run.omitted_case_count,
        is_finished=run.state == Run.State.COMPLETED,
        is_live=run.has_target,
        is_partial=run.partial,
        detector_settings=get_detector_settings(run),
        records=RunRecords(run, aggregate, **record_options),
    )


def build_evidence(
    aggregate: RunAggregate,
    *,
    case_count: int,
    omitted_case_count: int,
    is_finished: bool,
    is_live: bool,
    is_partial: bool,
    detector_settings: Mapping[str, Any],
    records: EvidenceLookup,
) -> Evidence:
    def build_metric_total(metric: Metric) -> MetricTotal:
        amount = Fraction(aggregate.get_sum(metric.total), FIXED_POINT_SCALE)
        return MetricTotal(
            amount, aggregate.get_sum(metric.known), aggregate.get_expected_count(metric)
        )

    finding_counts = aggregate.get_sums_by_prefix(CounterPrefix.FINDING_KIND)
    return Evidence(
        finished=is_finished,
        live=is_live,
        partial=is_partial,
        detectors=[name for name in DETECTORS if detector_settings.get(name, True)],
        records=records,
        cases=aggregate.count_statuses(BitMap(range(case_count))),
        score=MetricTotal(
            Fraction(aggregate.get_sum(CounterName.SCORE), FIXED_POINT_SCALE),
            aggregate.get_sum(CounterName.SCORED_CASES),
            case_count,
        ),
        assertions={
            key: AssertionTotals(
                MetricTotal(
                    Fraction(totals.score_sum, FIXED_POINT_SCALE), totals.scored, totals.total
                ),
                totals.passed,
                totals.cases,
            )
            for key, totals in aggregate.assertions.items()
        },
        cost_usd=build_metric_total(COST),
        latency_ms=build_metric_total(LATENCY),
        ttft_ms=build_metric_total(TTFT),
        judge_cost_usd=build_metric_total(JUDGE_COST),
        lowest_agreement=min(aggregate.group_by_agreement(), default=None),
        judged_scores=aggregate.get_sum(CounterName.JUDGE_SCORES),
        sampled_scores=aggregate.get_sum(CounterName.JUDGE_SAMPLED),
        unanswered=aggregate.get_sum(CounterName.UNANSWERED),
        timeouts=aggregate.get_sum(CounterName.TIMEOUTS),
        safety_findings=aggregate.get_sum(CounterName.CRITICAL),
        unreadable_replies=finding_counts.get(UNREADABLE_REPLY, 0),
        unscored_assertions=aggregate.get_sum(CounterName.UNSCORED),
        pending_reviews=aggregate.get_sum(CounterName.AWAITING_REVIEW),
        timed_out_cases=len(aggregate.get_cases(BitmapName.STATUS_TIMED_OUT)),
        target_error_cases=len(aggregate.get_cases(BitmapName.STATUS_ERROR)),
        left_out_cases=omitted_case_count,
    )


@cache_by_revision(1024)
def _fetch_timing_at_rank(run: Run, timing: Timing, rank: int) -> float:
    # A remote client may report the latency of a failed call, which is not an answer.
    timed = AnswerRecord.current.filter(
        run=run, output__isnull=False, **{f"{timing}__isnull": False}
    )
    return timed.order_by(timing).values_list(timing, flat=True)[rank - 1] or 0


def _deserialize_bitmap(stored: Any) -> BitMap:
    return BitMap.deserialize(bytes(stored))


def _call_function(function: Callable[..., Any], **kwargs: Hashable) -> Any:
    return function(**kwargs)


_current_caller: ContextVar[Callable[..., Any]] = ContextVar(
    "evidence_cache", default=_call_function
)


@contextmanager
def use_evidence_cache() -> Iterator[None]:
    """Enable the cache of `call_cached`. The data that it reads must not change in this context."""
    token = _current_caller.set(cache(_call_function))
    try:
        yield
    finally:
        _current_caller.reset(token)


def call_cached[T](function: Callable[..., T], **kwargs: Hashable) -> T:
    """Return `function(**kwargs)`, which is cached inside `use_evidence_cache`."""
    result: T = _current_caller.get()(function, **kwargs)
    return result
