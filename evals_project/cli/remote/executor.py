"""The client's part of a remote run: calls the target and Python evaluators, uploads results."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from time import monotonic
from typing import Any, NamedTuple

import orjson

from engine.core.exceptions import Error, InvalidInputError, StopRunError
from engine.core.results import Result
from engine.core.text import format_quoted
from engine.grading import Grader
from engine.plan import Case, PlanSession
from engine.providers.settings import Limits
from evals_project.cli.remote.connection import BATCH_BYTES, RemoteRunJson, ServerConnection
from runs.models import Run
from runs.results.records import serialize_answer_details
from runs.services.schemas import MAX_BATCH_SIZE, SentSpend
from suites.files.spool import CaseSpool
from suites.validators import PYTHON_ASSERTION_TYPE

# The minimum interval between requests, to batch answers, and the maximum, as a heartbeat.
_BATCH_DELAY_SECONDS, _HEARTBEAT_SECONDS = 0.1, 1.0
_ENDED_ON_SERVER = StopRunError("not_allowed", "The run was ended on the server.")


class _Job(NamedTuple):
    position: int
    case: Case
    sample: int


class _PendingAnswer(NamedTuple):
    body: bytes
    cost_usd: float


async def run_concurrently(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run `coroutines` concurrently.

    The first exception cancels the rest and is raised unwrapped.
    """
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


class RemoteExecutor:
    """Produces the answers that the server is missing. Cases and code come only from the file."""

    def __init__(
        self,
        connection: ServerConnection,
        session: PlanSession,
        cases: CaseSpool,
        *,
        run: RemoteRunJson,
        caller: str,
    ) -> None:
        self._connection, self._session, self._cases = connection, session, cases
        self._path, self._caller = f"remote/runs/{run['id']}/answers/", caller
        self._grader = Grader(session)
        self._jobs, self._jobs_lock = self._iter_unanswered_jobs(), asyncio.Lock()
        self._pending: deque[_PendingAnswer] = deque()
        self._pending_bytes, self._sent_usd, self._is_all_answered = 0, 0.0, False
        self._answer_ready, self._batch_sent = asyncio.Event(), asyncio.Event()
        self.is_finished = False
        session.spent_elsewhere_usd = run["spent_usd"]
        # Retried cases may fail again, which must not count towards stopping the remaining ones.
        session.failure_monitor.limit += run["retried_cases"] * session.plan.sampling.samples

    async def run(self) -> None:
        await run_concurrently(self._process_all_jobs(), self._send_all())
        stopped = self._session.stop_error
        if stopped and stopped is not _ENDED_ON_SERVER:
            self._session.log_error("The run stopped", stopped)
            await self._send_batch(stopped.error)
        self.is_finished = True

    async def flush(self) -> None:
        while self._pending:
            await self._send_batch()

    async def _process_all_jobs(self) -> None:
        # Twice `concurrency`, so that the target stays busy while other tasks run evaluators.
        await run_concurrently(
            *(self._process_jobs() for _ in range(2 * self._session.options.concurrency))
        )
        self._is_all_answered = True
        self._answer_ready.set()

    async def _process_jobs(self) -> None:
        try:
            while job := await self._take_job():
                self._pending.append(pending_answer := await self._execute_job(job))
                self._pending_bytes += len(pending_answer.body)
                self._answer_ready.set()
                if self._session.failure_monitor.detected:
                    raise self._session.failure_monitor.detected.popleft()
                # This also bounds the cost incurred while the server is unreachable.
                while self._is_batch_full():
                    self._batch_sent.clear()
                    await self._batch_sent.wait()
        except StopRunError as stop:
            self._session.stop_run(stop)

    async def _take_job(self) -> _Job | None:
        async with self._jobs_lock:
            return None if self._session.stop_error else await anext(self._jobs, None)

    async def _iter_unanswered_jobs(self) -> AsyncIterator[_Job]:
        # The run's cases are a subsequence of the file's.
        file_cases, start = (case for batch in self._cases.iter_batches() for case in batch), 0
        while start is not None:
            page = await self._connection.send_request("GET", f"{self._path}?start={start}")
            for requested in page["cases"]:
                matches = (case for case in file_cases if case.key == requested["id"])
                if not (spooled_case := next(matches, None)):
                    raise InvalidInputError(
                        f"The file has no case {format_quoted(requested['id'])}.",
                        code="case_not_found",
                    )
                case = Case.model_validate_json(spooled_case.body)
                for sample in requested["samples"]:
                    yield _Job(requested["position"], case, sample)
            start = page["next"]

    async def _execute_job(self, job: _Job) -> _PendingAnswer:
        position, case, sample = job
        answer = await self._session.fetch_answer(case)
        results: list[Result] = []
        if checks := [
            check
            for check in self._grader.rubric.bind_assertions(case)
            if check.assertion.type == PYTHON_ASSERTION_TYPE
        ]:
            results = (await self._grader.grade_answer(case, checks, answer, sample=sample)).results
        body: dict[str, Any] = {"position": position, "sample": sample, "output": answer.output}
        body |= serialize_answer_details(answer) | {"results": [*map(_serialize_result, results)]}
        costs = [answer.usage.cost_usd if self._session.plan.target else None]
        costs += [result["evaluator"].get("cost_usd") for result in results]
        return _PendingAnswer(orjson.dumps(body), sum(filter(None, costs)))

    def _is_batch_full(self) -> bool:
        return len(self._pending) >= MAX_BATCH_SIZE or self._pending_bytes >= BATCH_BYTES

    async def _send_all(self) -> None:
        while self._pending or not self._is_all_answered:
            if not self._pending:
                self._answer_ready.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_HEARTBEAT_SECONDS):
                        await self._answer_ready.wait()
            if not (self._is_all_answered or self._is_batch_full()):
                await asyncio.sleep(_BATCH_DELAY_SECONDS)
            await self._send_batch()

    async def _send_batch(self, stop: Error | None = None) -> None:
        """Send one batch. An answer stays in `_pending` until the server acknowledges it."""
        batch: list[_PendingAnswer] = []
        byte_count = 0
        for pending_answer in self._pending:
            if len(batch) == MAX_BATCH_SIZE or (
                batch and byte_count + len(pending_answer.body) > BATCH_BYTES
            ):
                break
            batch.append(pending_answer)
            byte_count += len(pending_answer.body)
        answers = [orjson.Fragment(pending_answer.body) for pending_answer in batch]
        body = {"caller": self._caller, "answers": answers, "stop": stop}
        receipt = await self._connection.send_request("POST", self._path, body)
        self._sent_usd += sum(self._pending.popleft().cost_usd for _ in batch)
        self._pending_bytes -= byte_count
        self._batch_sent.set()
        self._session.spent_elsewhere_usd = receipt["spent_usd"] - self._sent_usd
        if receipt["state"] not in Run.ACTIVE_STATES:
            self._session.stop_run(_ENDED_ON_SERVER)


def _serialize_result(result: Result) -> dict[str, Any]:
    evaluator: dict[str, Any] = {**result["evaluator"]}
    spend = {name: evaluator.get(name) for name in SentSpend.model_fields}
    return {
        "name": result["name"],
        "status": evaluator["status"],
        "score": result["score"],
        "reason": result["reason"],
        "returned": result["details"].get("returned", {}),
        "error": evaluator.get("error"),
        "duration_ms": evaluator["duration_ms"],
        "spend": spend if "attempts" in evaluator else None,
    }


class InProcessLimiter:
    """Enforces a provider's `limits` in a command that has no database to share them in."""

    def __init__(self) -> None:
        self._semaphores: dict[str, asyncio.Semaphore] = {}
        self._next_start_times: dict[str, float] = {}

    @asynccontextmanager
    async def acquire_slot(self, key: str, limits: Limits, tokens: int) -> AsyncIterator[None]:
        semaphore = self._semaphores.setdefault(key, asyncio.Semaphore(limits.concurrency or 2**31))
        async with semaphore:
            start = max(monotonic(), self._next_start_times.get(key, 0))
            self._next_start_times[key] = start + limits.compute_interval_seconds(tokens)
            await asyncio.sleep(start - monotonic())
            yield
