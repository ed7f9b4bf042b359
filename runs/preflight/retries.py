"""Checks whether a retry could change a case's result, so that pages offer only useful retries."""

from collections.abc import Iterator

from pyroaring import BitMap, FrozenBitMap

from common.db import split_batches
from engine.core.exceptions import ApplicationError
from engine.core.results import Evaluator
from engine.providers.routing import get_model_status
from runs.lifecycle.transitions import (
    can_call_target,
    find_unretryable_cases,
    iter_retryable_evaluators,
    select_error_cases,
)
from runs.models import GradeRecord, Run
from runs.plans import load_plan, load_provider_keys
from runs.results.aggregates import BitmapName, RunAggregate
from runs.results.cache import cache_by_revision
from runs.results.records import match_run_positions

_BATCH_SIZE = 500
# Error types of a judge that the server's keys or environment can correct.
_JUDGE_SETUP_ERRORS = ("missing_key", "provider_not_found")


def count_retryable_errors(run: Run, aggregate: RunAggregate) -> int:
    """Count the cases that a retry of errors repeats, or return 0 if it could change none."""
    positions = select_error_cases(run, aggregate)
    if not _should_call_target(run):
        # A recorded case without an output has the same error on every attempt.
        positions = aggregate.get_cases(BitmapName.UNSCORED)
    elif positions & aggregate.get_cases(BitmapName.UNANSWERED):
        return len(positions)
    return len(positions) if _has_retryable_evaluator(run, positions) else 0


def is_case_retryable(run: Run, aggregate: RunAggregate, position: int) -> bool:
    """Check the finished case at `position`. If an evaluator failed, a retry repeats only that."""
    if position in find_unretryable_cases(aggregate):
        return False
    if position in aggregate.get_cases(BitmapName.UNANSWERED) and _should_call_target(run):
        return True
    if position in aggregate.get_cases(BitmapName.UNSCORED):
        return _has_retryable_evaluator(run, BitMap([position]))
    return _should_call_target(run)


def has_unresolved_judge(run: Run, aggregate: RunAggregate) -> bool:
    """Return whether a judge had no provider or key, which a regrade with another judge fixes."""
    positions = FrozenBitMap(aggregate.get_cases(BitmapName.UNSCORED))
    return bool(positions and _find_evaluator_failures(run, positions)[1])


def _should_call_target(run: Run) -> bool:
    return run.has_target and can_call_target(run)


def _has_retryable_evaluator(run: Run, positions: BitMap) -> bool:
    if not positions:
        return False
    has_failed_call, judges = _find_evaluator_failures(run, FrozenBitMap(positions))
    if has_failed_call or not judges:
        return has_failed_call
    plan = load_plan(run)
    try:
        keys = load_provider_keys(plan)
    except ApplicationError:
        return False
    return any(not get_model_status(judge, plan.providers, keys).error for judge in judges)


@cache_by_revision(32)
def _find_evaluator_failures(run: Run, positions: FrozenBitMap) -> tuple[bool, set[str]]:
    """Return whether an evaluator call failed, and the judge models that were not resolved.

    Any other unavailable result, such as missing evidence, is the same on every attempt.
    """
    judges = set()
    for evaluator in _read_evaluators(run, positions):
        if evaluator["status"] == "error":
            return True, set()
        error = evaluator.get("error")
        if error and error["type"] in _JUDGE_SETUP_ERRORS and "attempts" in evaluator:
            judges.add(f"{evaluator['provider'] or ''}/{evaluator['model'] or ''}")
    return False, judges


def _read_evaluators(run: Run, positions: FrozenBitMap) -> Iterator[Evaluator]:
    for batch in split_batches(positions.to_array(), _BATCH_SIZE):
        grades = GradeRecord.current.filter(match_run_positions(run.pk, batch))
        for results in grades.values_list("results", flat=True).iterator(chunk_size=50):
            yield from iter_retryable_evaluators(run, results)
