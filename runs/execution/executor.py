"""The executor, which answers and grades a run's cases with bounded concurrency."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic

from django.conf import settings
from django.db import Error as DatabaseError

from engine.assertions.base import ExternalAssertion
from engine.core.answers import Answer
from engine.core.exceptions import StopRunError
from engine.core.usage import FIXED_POINT_SCALE, to_fixed_point
from engine.grading import Grader, evaluate_foreign_replies, find_replies_to_judge
from engine.plan import BoundAssertion, PlanSession
from engine.runtime.retries import FAILURE_LIMIT, Callee
from runs.execution.cache import DatabaseCallCache, current_job
from runs.execution.database import Batcher, DatabaseThread, call_with_reconnect
from runs.execution.jobs import Job, LeaseManager, load_jobs
from runs.execution.limiter import SharedLimiter
from runs.execution.writer import JobStep, ResultWriter
from runs.gates.services import get_retried_positions
from runs.lifecycle.owners import create_owner_id
from runs.lifecycle.transitions import finalize_run, stop_run
from runs.models import AnswerRecord, GradeRecord, Run
from runs.results.records import update_stored_answer

_MAX_GRADES_READ = 1000

# Receives the number of cases that this executor has stored, by status.
ProgressCallback = Callable[[Counter[str]], None]

_HEARTBEAT_INTERVAL_SECONDS = 0.25
# The maximum number of results without a paid call that may be queued for the writer.
_MAX_UNPAID_BACKLOG = 256
_SOURCE_DELETED_MESSAGE = (
    "The earlier run was deleted before all its answers were copied. Start a new run."
)
_STOPPED_BY_OTHER_EXECUTOR = StopRunError("not_allowed", "Another executor stopped the run.")


def has_stored_success(run: Run, callee: Callee) -> bool:
    """Return whether `run` has stored a successful call to `callee`.

    An executor tracks only its own calls, not those of other workers or from before a resume.
    """
    if callee.role == "target":
        return AnswerRecord.objects.filter(run=run, output__isnull=False).exists()
    grades = GradeRecord.objects.filter(run=run, score__isnull=False)
    return any(
        f"{evaluator.get('provider')}/{evaluator.get('model')}" == callee.name
        for results in grades.values_list("results", flat=True)[:_MAX_GRADES_READ]
        for evaluator in (result["evaluator"] for result in results)
        if evaluator["status"] == "completed"
    )


def _has_called_assertion(checks: Sequence[BoundAssertion]) -> bool:
    return any(isinstance(check.assertion, ExternalAssertion) for check in checks)


class Executor:
    """Executes a run's jobs on worker tasks.

    A worker task stores the result of each paid call before it starts another job, so a crash loses
    at most one call per task. There are `2 * concurrency` tasks, which keeps the target busy while
    other tasks are judging or storing.
    """

    def __init__(
        self,
        run: Run,
        session: PlanSession,
        database: DatabaseThread,
        *,
        progress: ProgressCallback | None = None,
        should_yield: Callable[[], bool] = lambda: False,
    ) -> None:
        """Create an executor.

        When `should_yield` returns True, it finishes its current jobs and exits.
        """
        self._run, self._session, self._database = run, session, database
        self._progress, self._should_yield = progress, should_yield
        self._plan, self._grader = session.plan, Grader(session)
        self._leases = LeaseManager(run, run.owner_id or create_owner_id())
        self._writer = ResultWriter(self._leases, self._plan.sampling, lambda: session.spent_usd)
        # A reused session has already stored the cost of its earlier executions.
        self._writer.stored_cost = to_fixed_point(session.spent_usd)
        self._step_batcher = Batcher(database, self._store_steps, session.time_slicer)
        self._call_cache = session.call_cache = DatabaseCallCache(run, database, self._step_batcher)
        self._retried_positions = get_retried_positions(run)
        # Retried cases may fail again, which is no evidence about the remaining cases.
        session.failure_monitor.limit = (
            FAILURE_LIMIT + len(self._retried_positions) * self._plan.sampling.samples
        )
        self._has_shared_calls = _has_called_assertion(self._grader.rubric.shared)
        self._jobs: deque[Job] = deque()
        self._claim_task: asyncio.Task[None] | None = None
        self._is_exhausted = self._is_exiting = False
        self._last_renewal_time = monotonic()
        self._stop_error: StopRunError | None = None
        self._worker_tasks: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        """Execute jobs until none is left to claim. Database errors propagate."""
        self._session.spent_elsewhere_usd = (
            self._run.cost_picousd - self._writer.stored_cost
        ) / FIXED_POINT_SCALE
        if not await self._database.submit_call(call_with_reconnect, self._leases.mark_running):
            return
        worker_count = 2 * self._session.options.concurrency
        worker_count = min(worker_count, max(1, self._run.case_count * self._plan.sampling.samples))
        self._worker_tasks = [asyncio.create_task(self._run_worker()) for _ in range(worker_count)]
        try:
            await self._watch_workers()
        except BaseException:
            with suppress(DatabaseError):
                await self._finish_execution()
            raise
        await self._finish_execution()

    async def _watch_workers(self) -> None:
        """Renew leases, report progress and detect a cancellation until the worker tasks end."""
        while True:
            done, running = await asyncio.wait(
                self._worker_tasks,
                timeout=_HEARTBEAT_INTERVAL_SECONDS,
                return_when=asyncio.FIRST_EXCEPTION,
            )
            for worker_task in done:
                worker_task.result()
            if not running:
                return
            state = await self._database.submit_call(call_with_reconnect, self._send_heartbeat)
            if state == Run.State.STOPPED:
                # Another executor stopped the run. Calls in flight are already paid for, so they
                # finish.
                self._stop_execution(_STOPPED_BY_OTHER_EXECUTOR)
            elif state not in Run.ACTIVE_STATES:
                return
            # Called even while exiting, because it raises once the shutdown deadline has passed.
            self._is_exiting = self._should_yield() or self._is_exiting

    def _send_heartbeat(self) -> str | None:
        if monotonic() - self._last_renewal_time > settings.EVALWORKS_LEASE_SECONDS / 5:
            self._leases.renew_leases()
            self._last_renewal_time = monotonic()
        if self._progress:
            self._progress(self._writer.status_counts)
        return self._refresh_run_state()

    def _store_steps(self, steps: Sequence[JobStep]) -> None:
        self._writer.write(steps)
        if self._session.options.max_cost_usd is not None and not self._run.owner_id:
            # Refresh the total cost, so that the next call's limit check includes other executors'
            # cost.
            call_with_reconnect(self._refresh_run_state)

    def _refresh_run_state(self) -> str | None:
        state, total_cost = self._leases.read_run_status()
        self._session.spent_elsewhere_usd = (
            total_cost - self._writer.stored_cost
        ) / FIXED_POINT_SCALE
        return state

    async def _finish_execution(self) -> None:
        self._is_exiting = True
        await self._session.time_slicer.flush_waiters()
        tasks = [*self._worker_tasks, *filter(None, [self._claim_task])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        try:
            await self._step_batcher.flush()
            if to_fixed_point(self._session.spent_usd) != self._writer.stored_cost:
                await self._database.submit_call(self._writer.write, [])
        finally:
            await self._database.submit_call(call_with_reconnect, self._release_run)

    def _release_run(self) -> None:
        self._leases.release_leases()
        if self._stop_error and self._stop_error is not _STOPPED_BY_OTHER_EXECUTOR:
            stop_run(run=self._run, reason=self._stop_error.error)
        finalize_run(run=self._run)

    def _stop_execution(self, stop_error: StopRunError) -> None:
        if self._stop_error is None:
            self._stop_error, self._is_exiting = stop_error, True
            self._session.stop_run(stop_error)
            if isinstance(self._session.limiter, SharedLimiter):
                self._session.limiter.fail_waiting_calls(stop_error)
            self._session.log_error("The run stopped", stop_error)

    async def _run_worker(self) -> None:
        try:
            while True:
                await self._session.time_slicer.wait_for_slice()
                if self._is_exiting:
                    return
                if self._jobs:
                    job = self._jobs.popleft()
                    if not job.pending_case.lease.is_lost:
                        await self._process_job(job)
                    if self._session.failure_monitor.detected:
                        await self._check_repeated_failure()
                elif self._is_exhausted:
                    return
                else:
                    self._claim_task = self._claim_task or asyncio.create_task(self._claim_jobs())
                    await asyncio.shield(self._claim_task)
        except StopRunError as stop_error:
            self._stop_execution(stop_error)

    async def _check_repeated_failure(self) -> None:
        failure = self._session.failure_monitor.detected.popleft()
        query = partial(has_stored_success, self._run, failure.callee)
        if not await self._database.submit_call(call_with_reconnect, query):
            raise failure

    async def _claim_jobs(self) -> None:
        jobs = await self._database.submit_call(call_with_reconnect, self._load_next_chunk)
        self._jobs.extend(jobs or ())
        self._is_exhausted, self._claim_task = jobs is None, None

    def _load_next_chunk(self) -> list[Job] | None:
        if not (lease := self._leases.claim_chunk()):
            return None
        jobs = load_jobs(self._run, lease, self._plan.sampling.samples)
        if jobs:
            self._leases.active_leases.add(lease)
        else:
            lease.save_progress()
        return jobs

    async def _process_job(self, job: Job) -> None:
        case = job.pending_case.case
        checks = self._grader.rubric.bind_assertions(case)
        is_shared = checks is self._grader.rubric.shared
        has_evaluator_call = self._has_shared_calls if is_shared else _has_called_assertion(checks)
        step, is_new = JobStep(job), job.answer is None
        if job.answer is None:
            job.answer, step.digest = await self._fetch_answer(job)
            step.answer = job.answer
        foreign_turns = await find_replies_to_judge(job.answer, checks, self._session)
        has_paid_call = has_evaluator_call = has_evaluator_call or bool(foreign_turns)
        if is_new:
            if self._plan.target and not job.answer.reused:
                has_paid_call = True
                if has_evaluator_call and job.answer.target_status == "ok":
                    await self._step_batcher.submit_item(step)
                    step = JobStep(job)
            await self._session.time_slicer.wait_for_slice()
        if job.pending_case.lease.is_lost:
            return
        if has_evaluator_call:
            current_job.set(job)
        judge_verdicts = None
        if foreign_turns:
            judge_verdicts = await evaluate_foreign_replies(
                foreign_turns, case, job.answer, job.sample, self._session
            )
        step.grade = await self._grader.grade_answer(
            case,
            checks,
            job.answer,
            sample=job.sample,
            previous_results=job.retained_results,
            judged_replies=judge_verdicts,
        )
        if has_paid_call or len(self._step_batcher) >= _MAX_UNPAID_BACKLOG:
            await self._step_batcher.submit_item(step)
        else:
            self._step_batcher.add_item(step)

    async def _fetch_answer(self, job: Job) -> tuple[Answer, str | None]:
        """Return the job's answer and its cache digest, which is None if it must not be reused."""
        if self._run.remote:
            raise StopRunError(
                "not_allowed", "Only the machine that started this run calls its target."
            )
        if self._run.regraded_from:
            raise StopRunError("not_allowed", _SOURCE_DELETED_MESSAGE)
        session, target, case = self._session, self._plan.target, job.pending_case.case
        digest = target.compute_digest(case, job.sample, session) if target else None
        # A retry bypasses the cache, which would return the answer that it is meant to replace.
        can_reuse = (
            session.options.reuse and job.pending_case.position not in self._retried_positions
        )
        if digest and can_reuse and (cached_answer := await self._call_cache.find_answer(digest)):
            return update_stored_answer(cached_answer, self._plan), None
        answer = await session.fetch_answer(case)
        return answer, digest if answer.target_status == "ok" else None
