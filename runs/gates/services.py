"""Computes a run's gate under its pinned policy version, or backtests another policy."""

from dataclasses import dataclass
from typing import Any

from django.db.models import QuerySet
from pyroaring import BitMap

from accounts.models import User
from common.fields import to_json
from policies.gate import Gate, compute_gate, get_headline_status, get_policy_definition
from policies.validators import parse_policy
from runs.gates.baselines import BaselineResolver
from runs.gates.evidence import build_run_evidence, list_metadata_groups, use_evidence_cache
from runs.gates.selectors import filter_full_runs, select_list_fields
from runs.models import Run, RunAggregateRecord
from runs.results.aggregates import (
    CounterName,
    RunAggregate,
    load_stored_aggregate,
    sum_chunk_aggregates,
)
from runs.results.summary import Summary, build_summary
from runs.signals import gate_changed
from suites.case_sets import MetadataLookup
from suites.models import Suite

BACKTEST_RUN_COUNT = 20
_BACKTEST_FIELDS = (
    *("case_set_id", "case_count", "file_path", "file_policy", "summary", "gate", "plan", "matrix"),
    *("variant", "has_overrides", "omitted_case_count", "revision", "selected_by_outcome"),
    "has_target",
)


@dataclass(frozen=True)
class BacktestResult:
    run: Run
    # The gate that the run would have had, including guards and its suite file's rules.
    gate: Gate

    @property
    def has_status_change(self) -> bool:
        return get_headline_status(self.gate) != get_headline_status(self.run.gate)


def run_backtest(*, suite: Suite, definition: Any) -> list[BacktestResult]:
    """Evaluate `definition` on the latest full runs of `suite`, newest first. Nothing is stored.

    Raise InvalidInputError if `definition` is invalid.
    """
    parse_policy(definition)
    return evaluate_past_runs(
        runs=suite.runs.all(), definition=definition, limit=BACKTEST_RUN_COUNT
    )


def evaluate_past_runs(*, runs: QuerySet[Run], definition: Any, limit: int) -> list[BacktestResult]:
    """Evaluate `definition` on the latest `limit` full `runs`. None means no policy."""
    latest = list(select_list_fields(filter_full_runs(runs), *_BACKTEST_FIELDS)[:limit])
    # A run that was gated with an identical definition needs no evaluation.
    runs_to_evaluate = [run for run in latest if not _is_gated_with(run, definition)]
    stored_aggregates = dict(
        RunAggregateRecord.objects.filter(run__in=runs_to_evaluate).values_list(
            "run_id", "aggregate"
        )
    )
    metadata_groups = list_metadata_groups(
        definition, *(run.file_policy for run in runs_to_evaluate)
    )
    groups = MetadataLookup((run.case_set_id for run in runs_to_evaluate), metadata_groups)
    resolver = BaselineResolver()

    def evaluate_run(run: Run) -> BacktestResult:
        if run not in runs_to_evaluate:
            return BacktestResult(run, run.gate)
        aggregate = RunAggregate.from_json_parts([stored_aggregates[run.pk]])
        evidence = build_run_evidence(
            run, aggregate, groups=groups, pair_on_demand=True, resolver=resolver
        )
        return BacktestResult(
            run, compute_gate(evidence, definition, file_definition=run.file_policy)
        )

    with use_evidence_cache():
        # A run that was deleted between the two queries has no aggregate.
        return [
            evaluate_run(run)
            for run in latest
            if run.pk in stored_aggregates or run not in runs_to_evaluate
        ]


def _is_gated_with(run: Run, definition: Any) -> bool:
    # Compare as JSON: in Python 1 == True, but metadata distinguishes them.
    return to_json(get_policy_definition(run.gate)) == to_json(definition)


def lock_run(run: Run) -> None:
    """Lock the row of `run` until the transaction ends, and reload it. Lock runs before chunks."""
    run.refresh_from_db(from_queryset=Run.objects.select_for_update(no_key=True))


def load_run_aggregate(run: Run) -> RunAggregate:
    """Load the stored aggregate of an inactive `run`, or sum the chunks of an active one."""
    return sum_chunk_aggregates(run) if run.is_active else load_stored_aggregate(run)


def get_retried_positions(run: Run) -> BitMap:
    return BitMap.deserialize(bytes(run.retried_bitmap)) if run.retried_bitmap else BitMap()


def compute_gate_and_summary(run: Run, aggregate: RunAggregate) -> tuple[Gate, Summary]:
    evidence, policy = build_run_evidence(run, aggregate), run.policy_version
    # These errors have one cause and a resume repeats the cases, so no rule has failed yet.
    has_no_evidence = run.is_stopped_on_errors and not aggregate.get_sum(CounterName.CRITICAL)
    gate = compute_gate(
        build_run_evidence(run, RunAggregate()) if has_no_evidence else evidence,
        policy.definition if policy else None,
        policy_id=str(policy.pk) if policy else None,
        policy_version=policy.number if policy else None,
        file_definition=run.file_policy,
    )
    retried_count = len(get_retried_positions(run))
    summary = build_summary(
        aggregate, evidence, cost_picousd=run.cost_picousd, retried_count=retried_count
    )
    # Computed at the start of the run, with its baselines. Older runs do not have the key.
    if "suite_changes" in run.summary:
        summary["suite_changes"] = run.summary["suite_changes"]
    return gate, summary


def recompute_gate(
    *, run: Run, cause: str | None, actor: User | None = None, ended: bool = False
) -> None:
    """Recompute and save the gate of the locked `run`. A `cause` adds a gate history entry."""
    aggregate = sum_chunk_aggregates(run)
    before = run.status, run.gate.get("verdict")
    run.gate, run.summary = compute_gate_and_summary(run, aggregate)
    run.status = run.gate["status"]
    run.save()
    RunAggregateRecord(run=run, aggregate=aggregate.to_json()).save()
    if cause:
        run.gate_history.create(cause=cause, actor=actor, gate=run.gate)
    if ended or (not run.is_active and before != (run.status, run.gate["verdict"])):
        gate_changed.send(Run, run=run, ended=ended)
