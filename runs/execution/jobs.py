"""Chunk leases, and the pending jobs of a leased chunk.

Resume, retry, regrade and crash recovery all load their work here.
"""

from dataclasses import dataclass
from typing import Any

from django.db import connection, transaction
from django.db.models import Exists, QuerySet
from pyroaring import BitMap

from common.db import build_position_filter
from engine.core.answers import Answer
from engine.core.results import Result
from engine.plan import Case
from runs.lifecycle.creation import copy_missing_answers
from runs.lifecycle.owners import build_lease_expiry
from runs.models import AnswerRecord, Chunk, GradeRecord, JudgeCall, Outcome, RemoteResults, Run
from runs.results.aggregates import RunAggregate
from runs.results.records import (
    Sample,
    SampleKey,
    load_current_answers,
    load_current_grades,
    match_run_positions,
)
from suites.models import StoredCase

# Raw SQL: it runs for every batch, and the ORM takes longer to build it than it takes to execute.
_SAVE_PROGRESS_SQL = (
    f"UPDATE {Chunk._meta.db_table} SET aggregate = %s, state = %s"
    " WHERE id = %s AND attempt = %s AND state IN (%s, %s)"
)


@dataclass(slots=True, eq=False)
class Lease:
    chunk_id: int
    attempt: int
    positions: range
    aggregate: RunAggregate
    # The number of cases without an outcome.
    remaining_count: int = 0
    is_lost: bool = False
    # The chunk's state once `remaining_count` is 0.
    final_state: Chunk.State = Chunk.State.DONE

    def save_progress(self) -> bool:
        """Store the chunk's aggregate and state.

        Return False if this lease is no longer current.
        """
        leased, final = Chunk.State.LEASED.value, self.final_state.value
        values = (self.aggregate.to_json(), leased if self.remaining_count else final)
        with connection.cursor() as cursor:
            # Also match `final_state`, so that a retry of the last write still updates the row.
            cursor.execute(
                _SAVE_PROGRESS_SQL, (*values, self.chunk_id, self.attempt, leased, final)
            )
            return bool(cursor.rowcount)


class LeaseManager:
    """One executor's leases. Only its database thread calls these methods."""

    def __init__(self, run: Run, owner_id: str) -> None:
        self.run, self.owner_id = run, owner_id
        self.active_leases: set[Lease] = set()
        # A CLI process executes its own run. Servers and workers share the runs that have no owner.
        self._run_queryset = Run.objects.filter(
            pk=run.pk, owner_id=run.owner_id, revision=run.revision
        )

    def mark_running(self) -> bool:
        return bool(
            self._run_queryset.filter(state__in=Run.ACTIVE_STATES).update(state=Run.State.RUNNING)
        )

    def claim_chunk(self) -> Lease | None:
        with transaction.atomic():
            # After a retry, an executor of the earlier revision does not know the retry's scope.
            waiting_chunks = Chunk.objects.select_for_update(skip_locked=True).filter(
                Exists(self._run_queryset), run_id=self.run.pk, state=Chunk.State.WAITING
            )
            rows = waiting_chunks.order_by("start").values_list(
                "pk", "attempt", "start", "stop", "aggregate"
            )
            if not (row := rows.first()):
                return None
            pk, attempt, start, stop, serialized_aggregate = row
            Chunk.objects.filter(pk=pk).update(
                state=Chunk.State.LEASED,
                attempt=attempt + 1,
                owner_id=self.owner_id,
                expires_at=build_lease_expiry(),
            )
        return Lease(
            pk,
            attempt + 1,
            range(start, stop),
            RunAggregate.from_json_parts([serialized_aggregate]),
        )

    def renew_leases(self) -> None:
        """Extend all leases, and set `is_lost` on those that this executor no longer owns."""
        if self.run.owner_id:
            self._run_queryset.update(expires_at=build_lease_expiry())
        owned_chunks = self._select_leased_chunks().filter(
            pk__in=[lease.chunk_id for lease in self.active_leases]
        )
        owned_chunks.update(expires_at=build_lease_expiry())
        renewed_keys = set(owned_chunks.values_list("pk", "attempt"))
        for lease in list(self.active_leases):
            if (lease.chunk_id, lease.attempt) not in renewed_keys:
                lease.is_lost = True
                self.active_leases.remove(lease)

    def read_run_status(self) -> tuple[str | None, int]:
        """Return the run's state and cost, or (None, 0) if its owner or revision has changed."""
        return self._run_queryset.values_list("state", "cost_picousd").first() or (None, 0)

    def release_leases(self) -> None:
        self._select_leased_chunks().update(state=Chunk.State.WAITING, owner_id="")
        self.active_leases.clear()

    def _select_leased_chunks(self) -> QuerySet[Chunk]:
        return Chunk.objects.filter(
            run_id=self.run.pk, state=Chunk.State.LEASED, owner_id=self.owner_id
        )


@dataclass(slots=True)
class PendingCase:
    lease: Lease
    position: int
    digest: str
    case: Case
    # The samples that have been graded, by sample index.
    samples: dict[int, Sample]


@dataclass(slots=True)
class Job:
    """One sample of one case, with the steps that earlier attempts stored for it."""

    pending_case: PendingCase
    sample: int
    answer: Answer | None = None
    retained_results: dict[str, Result] | None = None
    judge_calls: dict[str, Any] | None = None


def load_jobs(run: Run, lease: Lease, sample_count: int) -> list[Job]:
    span = lease.positions
    cases = StoredCase.objects.filter(build_position_filter(span), case_set_id=run.case_set_id)
    is_first_attempt = lease.attempt == 1 and not run.regraded_from and not run.remote
    if not is_first_attempt:
        finished_positions = Outcome.current.filter(match_run_positions(run.pk, span)).values(
            "position"
        )
        cases = cases.exclude(position__in=finished_positions)
    pending_cases = [
        PendingCase(lease, position, digest, Case.model_validate_json(body), {})
        for position, digest, body in cases.order_by("position").values_list(
            "position", "digest", "body"
        )
    ]
    if run.retry_scope:
        scope = BitMap.deserialize(bytes(run.retry_scope))
        if any(pending_case.position not in scope for pending_case in pending_cases):
            lease.final_state = Chunk.State.DEFERRED
        pending_cases = [
            pending_case for pending_case in pending_cases if pending_case.position in scope
        ]
    if run.regraded_from:
        copy_missing_answers(run, span)
    lease.remaining_count = len(pending_cases)
    jobs = [
        Job(pending_case, sample)
        for pending_case in pending_cases
        for sample in range(sample_count)
    ]
    return (
        jobs
        if is_first_attempt
        else _restore_stored_steps(
            run, jobs, [pending_case.position for pending_case in pending_cases]
        )
    )


def _restore_stored_steps(run: Run, jobs: list[Job], positions: list[int]) -> list[Job]:
    answers = load_current_answers(run.pk, positions)
    grades = load_current_grades(run.pk, positions)
    retained_results = _load_retained_results(run, positions)
    judge_calls = _load_judge_calls(run, positions)
    for sample_key, client_results in _load_client_results(run, positions).items():
        retained_results[sample_key] = client_results | retained_results.get(sample_key, {})
    pending_jobs = []
    for job in jobs:
        sample_key = job.pending_case.position, job.sample
        if sample_key in grades:
            job.pending_case.samples[job.sample] = Sample(answers[sample_key], grades[sample_key])
            continue
        if sample_key in answers:
            job.answer = answers[sample_key]
            job.retained_results = retained_results.get(sample_key)
            job.judge_calls = judge_calls.get(sample_key)
        pending_jobs.append(job)
    return pending_jobs


def _load_retained_results(run: Run, positions: list[int]) -> dict[SampleKey, dict[str, Result]]:
    """Load the scored results to keep when only the failed evaluators of an answer are retried."""
    if not run.revision:
        return {}
    position_filter = match_run_positions(run.pk, positions)
    columns = ("position", "sample", "superseded_in")
    answer_versions = set(AnswerRecord.objects.filter(position_filter).values_list(*columns))
    grades = GradeRecord.objects.filter(position_filter, superseded_in__gt=0).order_by(
        "superseded_in"
    )
    retained_results = {}
    for position, sample, revision, results in grades.values_list(*columns, "results"):
        scored_results = {
            result["name"]: result for result in results if result["score"] is not None
        }
        retained_results[position, sample] = (
            {} if (position, sample, revision) in answer_versions else scored_results
        )
    return retained_results


def _load_client_results(run: Run, positions: list[int]) -> dict[SampleKey, dict[str, Result]]:
    """Load a remote client's Python results, errors included. The server never recomputes them."""
    if not run.remote:
        return {}
    rows = RemoteResults.objects.filter(match_run_positions(run.pk, positions))
    return {
        (position, sample): {result["name"]: result for result in results}
        for position, sample, results in rows.values_list("position", "sample", "results")
    }


def _load_judge_calls(run: Run, positions: list[int]) -> dict[SampleKey, dict[str, Any]]:
    rows = JudgeCall.objects.filter(match_run_positions(run.pk, positions), revision=run.revision)
    calls: dict[SampleKey, dict[str, Any]] = {}
    for position, sample, digest, value in rows.values_list(
        "position", "sample", "digest", "value"
    ):
        calls.setdefault((position, sample), {})[digest] = value
    return calls
