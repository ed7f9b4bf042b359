"""State transitions of a run: stop, cancel, complete, and reopen for a resume or a retry."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now
from django.utils import timezone
from pyroaring import BitMap

from accounts.models import User
from engine.core.exceptions import (
    ApplicationError,
    ConflictError,
    Error,
    InvalidInputError,
    Problem,
)
from engine.core.results import Evaluator, Result
from engine.core.text import format_count, format_quoted, sanitize_text
from runs.gates.services import get_retried_positions, lock_run, recompute_gate
from runs.lifecycle.owners import build_lease_expiry, is_owner_alive
from runs.models import AnswerRecord, Chunk, GradeRecord, Outcome, Record, Run
from runs.plans import load_options
from runs.results.aggregates import (
    BitmapName,
    RunAggregate,
    load_finished_cases,
    rebuild_chunk_aggregate,
    sum_chunk_aggregates,
)
from runs.results.records import Sample, load_current_samples, match_run_positions
from runs.signals import run_completed, run_completing
from suites.case_sets import iter_case_keys

_PROCESS_DIED_REASON: Error = {
    "type": "process_died",
    "message": "The process that executed the run has exited.",
}
DELETION_REASON: Error = {"type": "being_deleted", "message": "It is being deleted."}


class _CompletionConflictError(Exception):
    """Another process has cancelled, retried or deleted the run, or is completing it."""


def complete_run(*, run: Run) -> None:
    """Complete `run`, which must be as it was read under the lock that showed no work left.

    Work that grows with the run is done first, in short idempotent transactions. The run stays
    unfinished until the last one, so a sweep or a resume continues after a crash.
    """
    with suppress(_CompletionConflictError):
        aggregate = sum_chunk_aggregates(run)
        run_completing.send(Run, run=run, aggregate=aggregate)
        with lock_for_completion(run):
            lock_run(run)
            run.state, run.stop_reason, run.owner_id = Run.State.COMPLETED, None, ""
            run.finished_at = timezone.now()
            run_completed.send(Run, run=run)
            cause = "Retry finished" if run.retried_bitmap else "Run finished"
            recompute_gate(run=run, cause=cause, ended=True)


@contextmanager
def lock_for_completion(run: Run) -> Iterator[None]:
    """Open a transaction that locks `run`. Raise _CompletionConflictError if `run` is stale."""
    revision, stop_reason = run.revision, run.stop_reason
    unchanged_run = Run.objects.filter(
        Q(stop_reason=stop_reason) if stop_reason else Q(),
        pk=run.pk,
        state=run.state,
        revision=revision,
    )
    with transaction.atomic():
        if not unchanged_run.update(expires_at=build_lease_expiry()):
            raise _CompletionConflictError
        yield
        if run.revision != revision:
            unchanged_run.update(revision=run.revision)


def _split_by_chunk(run: Run, positions: BitMap) -> Iterator[tuple[Chunk, BitMap]]:
    for chunk in run.chunks.defer("aggregate"):
        if chunk_positions := positions & BitMap(range(chunk.start, chunk.stop)):
            yield chunk, chunk_positions


def _supersede_cases(run: Run, positions: BitMap) -> None:
    """Supersede the cases at `positions` in a new revision of a locked run. The caller saves it."""
    run.revision += 1
    for chunk, chunk_positions in _split_by_chunk(run, positions):
        _reopen_chunk(run, chunk, chunk_positions)
    run.retried_bitmap = (get_retried_positions(run) | positions).serialize()


def select_stop_errors(run: Run, aggregate: RunAggregate) -> BitMap:
    """Return the cases that a resume repeats after `run` was stopped by repeated errors."""
    return select_error_cases(run, aggregate) - aggregate.get_cases(BitmapName.CRITICAL)


def _supersede_errors(run: Run) -> None:
    aggregate = sum_chunk_aggregates(run)
    if positions := select_stop_errors(run, aggregate):
        _supersede_cases(run, positions)
    if run.is_awaiting_client:
        _supersede_client_errors(run, aggregate.get_cases(BitmapName.CRITICAL))


def _supersede_client_errors(run: Run, critical: BitMap) -> None:
    """Supersede a remote client's failed answers. Those in an incomplete chunk have no outcome."""
    failed_answers = AnswerRecord.current.filter(run=run, output__isnull=True)
    if not (positions := BitMap(failed_answers.values_list("position", flat=True)) - critical):
        return
    _supersede_cases(run, positions)
    for chunk, chunk_positions in _split_by_chunk(run, positions):
        for records in (failed_answers, GradeRecord.current):
            records.filter(match_run_positions(run.pk, chunk_positions)).update(
                superseded_in=run.revision
            )
        Chunk.objects.filter(pk=chunk.pk).update(state=Chunk.State.AWAITING_ANSWERS)


def can_call_target(run: Run) -> bool:
    return not (run.remote or run.regraded_from)


def _reopen_chunk(run: Run, chunk: Chunk, chunk_positions: BitMap) -> None:
    # Unfinished cases are already pending, so only finished cases are reopened.
    cases = load_finished_cases(run, chunk)
    positions_by_step: dict[tuple[type[Record], int], list[int]] = {}
    for position in chunk_positions & BitMap(cases):
        steps = [get_failed_steps(sample) for sample in cases.pop(position).samples]
        if not can_call_target(run):
            # A sample with a target error is unchanged. The other samples are graded again.
            steps = [
                () if AnswerRecord in failed_steps else (GradeRecord,) for failed_steps in steps
            ]
        for sample_index, failed_steps in enumerate(steps):
            for record_model in failed_steps if any(steps) else (AnswerRecord, GradeRecord):
                positions_by_step.setdefault((record_model, sample_index), []).append(position)
    for (record_model, sample_index), positions in positions_by_step.items():
        rows = record_model.current.filter(
            match_run_positions(run.pk, positions), sample=sample_index
        )
        rows.update(superseded_in=run.revision)
    Outcome.current.filter(match_run_positions(run.pk, chunk_positions)).update(
        superseded_in=run.revision
    )
    rebuild_chunk_aggregate(chunk, cases.values(), state=Chunk.State.WAITING)


def get_failed_steps(sample: Sample) -> tuple[type[Record], ...]:
    """Return the record types of `sample` that a retry of its errors replaces."""
    if sample.answer.target_status != "ok":
        return AnswerRecord, GradeRecord
    return (
        (GradeRecord,)
        if any("error" in result["evaluator"] for result in sample.grade.results)
        else ()
    )


@transaction.atomic
def stop_run(*, run: Run, reason: Error) -> None:
    lock_run(run)
    if run.is_active:
        run.state, run.stop_reason = Run.State.STOPPED, reason
        recompute_gate(run=run, cause=f"Stopped: {reason['message']}", ended=True)


def finalize_run(*, run: Run) -> None:
    """Complete `run` if no work is left. Every executor calls this before it exits."""
    with transaction.atomic():
        lock_run(run)
        if not run.is_active:
            # Calls that were in flight when the run ended have since added results or cost.
            recompute_gate(run=run, cause=None)
        elif run.state_before_retry:
            _finish_scoped_retry(run, **run.state_before_retry)
        is_final = run.state == Run.State.COMPLETED or run.is_being_deleted
        if (
            is_final
            or run.is_stopped_on_errors
            or run.chunks.exclude(state=Chunk.State.DONE).exists()
        ):
            return
    complete_run(run=run)


def _finish_scoped_retry(run: Run, state: str, stop_reason: Error | None) -> None:
    """Restore `state` and `stop_reason` once only deferred chunks are unfinished."""
    states = set(run.chunks.exclude(state=Chunk.State.DONE).values_list("state", flat=True))
    if states == {Chunk.State.DEFERRED}:
        run.state, run.stop_reason = state, stop_reason
        recompute_gate(run=run, cause="Retry finished", ended=True)


@transaction.atomic
def cancel_run(*, run: Run, user: User | None = None) -> None:
    """Cancel `run`. Its stored results are kept, and it can be resumed."""
    lock_run(run)
    if not run.is_active:
        raise ConflictError(f"Run {run.short_key} is already {run.state}.", code="run_not_active")
    run.state = Run.State.CANCELLED
    recompute_gate(run=run, cause="Cancelled", actor=user, ended=True)


@transaction.atomic
def reopen_run(
    *,
    run: Run,
    owner_id: str = "",
    changes: Mapping[str, Any] = frozendict(),
    user: User | None = None,
    by_remote_client: bool = False,
) -> None:
    """Reopen an unfinished run, with `changes` applied to its options.

    `by_remote_client` is True if the client that sends the run's answers requests the resume.
    """
    _lock_idle_run(run)
    if run.state == Run.State.COMPLETED:
        raise ConflictError(
            f"Run {run.short_key} is complete. To repeat cases, retry them.", code="run_completed"
        )
    if run.is_stopped_on_errors:
        # Those errors had a common cause that is unrelated to the cases, so the cases are repeated.
        _supersede_errors(run)
    _mark_queued(run, owner_id=owner_id, changes=changes, by_remote_client=by_remote_client)
    recompute_gate(run=run, cause="Resumed", actor=user)


def check_idle(run: Run, error_type: type[ApplicationError] = ConflictError) -> None:
    """Raise `error_type` if `run` is in progress or being deleted. An abandoned run is idle."""
    if run.is_being_deleted:
        raise error_type(f"Run {run.short_key} is being deleted.", code="run_being_deleted")
    if run.is_active and not is_abandoned(run):
        raise error_type(
            f"Run {run.short_key} is still {run.state}. Wait for it to finish, or cancel it.",
            code="run_active",
        )


def check_executor(run: Run, *, owner_id: str, by_remote_client: bool) -> None:
    """Raise ConflictError unless the process `owner_id` (blank for a worker) may execute `run`."""
    if not by_remote_client and run.is_awaiting_client:
        raise ConflictError(
            f"Run {run.short_key} gets its answers from the machine that started it. "
            f"Use `evalworks resume {run.short_key} --server URL` where its suite file is.",
            code="remote_client_required",
        )
    if run.runs_python and not owner_id:
        raise ConflictError(
            f"Run {run.short_key} calls Python code, which only the command line runs. "
            "Use `evalworks resume` or `evalworks retry` where its suite file is.",
            code="python_not_allowed",
        )


def _lock_idle_run(run: Run) -> None:
    """Lock `run` and release its leases. Raise ConflictError if it is not idle."""
    lock_run(run)
    check_idle(run)
    run.chunks.filter(state=Chunk.State.LEASED).update(state=Chunk.State.WAITING, owner_id="")


def _mark_queued(
    run: Run, *, owner_id: str, changes: Mapping[str, Any], by_remote_client: bool = False
) -> None:
    """Mark `run` as queued, after `_lock_idle_run`. The caller saves it."""
    check_executor(run, owner_id=owner_id, by_remote_client=by_remote_client)
    run.options = load_options(run, changes).model_dump()
    run.state, run.stop_reason, run.finished_at = Run.State.QUEUED, None, None
    run.owner_id, run.expires_at = owner_id, build_lease_expiry()
    run.retry_scope = run.state_before_retry = None
    run.chunks.filter(state=Chunk.State.DEFERRED).update(state=Chunk.State.WAITING, owner_id="")


def recover_abandoned_work() -> None:
    """Release the leases of lost workers, and stop the runs whose CLI process has died."""
    has_owner = ~Q(owner_id="") | Q(remote=True, expires_at__lt=Now())
    for run in Run.objects.filter(has_owner, state__in=Run.ACTIVE_STATES).defer("plan"):
        stop_if_abandoned(run)
    shared_runs = Run.objects.filter(state__in=Run.ACTIVE_STATES, owner_id="")
    leased_chunks = Chunk.objects.filter(run__in=shared_runs, state=Chunk.State.LEASED)
    owner_ids = leased_chunks.values_list("owner_id", flat=True).distinct()
    dead_owner_ids = [owner_id for owner_id in owner_ids if is_owner_alive(owner_id) is False]
    expired_chunks = leased_chunks.filter(Q(expires_at__lt=Now()) | Q(owner_id__in=dead_owner_ids))
    if expired_chunks.exists():
        with transaction.atomic():
            # A frozen worker may hold a row's lock until the database ends its transaction.
            unlocked_ids = list(
                expired_chunks.select_for_update(skip_locked=True).values_list("pk", flat=True)
            )
            Chunk.objects.filter(pk__in=unlocked_ids).update(state=Chunk.State.WAITING, owner_id="")


def stop_if_abandoned(run: Run) -> None:
    if run.is_active and is_abandoned(run):
        with transaction.atomic():
            lock_run(run)
            if is_abandoned(run):
                stop_run(run=run, reason=_PROCESS_DIED_REASON)


def is_abandoned(run: Run) -> bool:
    if not run.owner_id and not run.is_awaiting_client:
        return False
    if run.owner_id and (is_process_alive := is_owner_alive(run.owner_id)) is not None:
        return not is_process_alive
    return Run.objects.filter(pk=run.pk, expires_at__lt=Now()).exists()


@transaction.atomic
def reopen_cases(
    *,
    run: Run,
    cases: Sequence[str] = (),
    errors: bool = False,
    owner_id: str = "",
    changes: Mapping[str, Any] = frozendict(),
    user: User | None = None,
) -> int:
    """Reopen `cases`, and with `errors` all cases with an error. Return the case count.

    If a step failed, only that step is repeated. A case without an error is sent to the target
    again. The other cases of an unfinished run are deferred until a resume. The run keeps its
    pinned policy version.
    """
    _lock_idle_run(run)
    positions = select_retry_positions(run, cases, errors=errors)
    # An active run passes `_lock_idle_run` only if its owner process has died.
    state, stop_reason = (
        (Run.State.STOPPED, _PROCESS_DIED_REASON) if run.is_active else (run.state, run.stop_reason)
    )
    _mark_queued(run, owner_id=owner_id, changes=changes)
    if run.chunks.filter(state=Chunk.State.WAITING).update(state=Chunk.State.DEFERRED):
        run.retry_scope = positions.serialize()
        run.state_before_retry = {"state": state, "stop_reason": stop_reason}
    _supersede_cases(run, positions)
    recompute_gate(run=run, cause=f"Retrying {format_count(len(positions), 'case')}", actor=user)
    return len(positions)


def select_retry_positions(run: Run, cases: Sequence[str], *, errors: bool) -> BitMap:
    """Return the positions that `reopen_cases` would repeat, or raise ApplicationError."""
    aggregate = sum_chunk_aggregates(run)
    named_positions = _resolve_case_positions(run, [sanitize_text(key) for key in cases])
    positions = named_positions | select_error_cases(run, aggregate) if errors else named_positions
    if not can_call_target(run):
        return _select_evaluator_retries(run, positions, named_positions)
    _check_no_critical_finding(run, named_positions & find_unretryable_cases(aggregate))
    if errors and not positions:
        _check_no_critical_finding(
            run, aggregate.get_cases(BitmapName.UNANSWERED, BitmapName.UNSCORED)
        )
    if not positions:
        raise ConflictError(
            f"Run {run.short_key} has no target or evaluator errors to retry.",
            code="nothing_to_retry",
        )
    return positions


def _resolve_case_positions(run: Run, keys: Sequence[str]) -> BitMap:
    position_by_key = dict(run.case_set.cases.filter(key__in=keys).values_list("key", "position"))
    if unknown_keys := [key for key in keys if key not in position_by_key]:
        message = f"Run {run.short_key} has no case"
        raise InvalidInputError(
            Problem(
                f"{message} {format_quoted(key, 200)}.", code="case_not_found", params={"case": key}
            )
            for key in unknown_keys
        )
    return BitMap(position_by_key.values())


def find_unretryable_cases(aggregate: RunAggregate) -> BitMap:
    """Return the cases for which a retry would replace an answer that has a critical finding."""
    grade_only_cases = aggregate.get_cases(BitmapName.UNSCORED) - aggregate.get_cases(
        BitmapName.UNANSWERED
    )
    return aggregate.get_cases(BitmapName.CRITICAL) - grade_only_cases


def select_error_cases(run: Run, aggregate: RunAggregate) -> BitMap:
    """Return the cases that a retry of errors considers."""
    if not can_call_target(run):
        return aggregate.get_cases(BitmapName.UNSCORED)
    return aggregate.get_cases(BitmapName.UNANSWERED, BitmapName.UNSCORED) - find_unretryable_cases(
        aggregate
    )


def iter_retryable_evaluators(run: Run, results: Iterable[Result]) -> Iterator[Evaluator]:
    """Yield the evaluators of `results`, except the Python ones that only a remote client runs."""
    for result in results:
        if not (run.remote and result["type"] == "python"):
            yield result["evaluator"]


def _check_no_critical_finding(run: Run, positions: BitMap) -> None:
    """Raise ConflictError for the first of `positions`, which are all unretryable."""
    if positions:
        key = next(iter_case_keys(run.case_set_id, positions))
        raise ConflictError(
            f"Case {format_quoted(key, 200)} has a critical finding, which a retry cannot remove. "
            "Dismiss the finding in review if it is wrong, or start a new run.",
            code="critical_finding",
            case=key,
        )


def _select_evaluator_retries(run: Run, positions: BitMap, named_positions: BitMap) -> BitMap:
    """Return the `positions` with an evaluator error, for a run that cannot call its target."""
    error_positions = BitMap()
    for _, chunk_positions in _split_by_chunk(run, positions):
        cases = load_current_samples(run.pk, chunk_positions, include_outputs=False)
        for position, samples in cases.items():
            results = (result for sample in samples for result in sample.grade.results)
            evaluators = iter_retryable_evaluators(run, results)
            if any("error" in evaluator for evaluator in evaluators):
                error_positions.add(position)
    if not error_positions or not named_positions <= error_positions:
        if not run.remote:
            raise ConflictError(
                f"Run {run.short_key} is a regrade, so only cases with an evaluator error can be "
                "retried. To call the target again, start a new run.",
                code="evaluator_errors_only",
            )
        raise ConflictError(
            f"Run {run.short_key} got its answers from another machine, so only cases with a "
            "judge error can be retried. To call the target again, start a new run there.",
            code="judge_errors_only",
        )
    return error_positions
