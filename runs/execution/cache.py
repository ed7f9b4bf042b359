"""The database cache of target answers and judge calls."""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from django.db.models import Max, QuerySet

from engine.core.answers import Answer
from runs.execution.database import Batcher, DatabaseThread, call_with_reconnect
from runs.execution.jobs import Job
from runs.execution.writer import JobStep
from runs.models import AnswerRecord, JudgeCall, Run
from runs.plans import load_options
from runs.results.records import deserialize_answer

# The job that the current task is processing.
current_job: ContextVar[Job] = ContextVar("current_job")


class DatabaseCallCache:
    """The engine's CallCache. Other runs are searched only with `--reuse`; the newest call wins."""

    def __init__(
        self, run: Run, database: DatabaseThread, step_batcher: Batcher[JobStep, None]
    ) -> None:
        self._step_batcher = step_batcher
        self._can_reuse = load_options(run).reuse
        self._answers = Batcher(database, partial(find_answers, excluded_run=run))
        self._judge_calls = Batcher(database, partial(find_judge_calls, excluded_run=run))

    async def find_answer(self, digest: str) -> Answer | None:
        row = (await self._answers.submit_item(digest)).get(digest)
        return row and deserialize_answer(row[0], row[1] | {"reused": True})

    async def get(self, digest: str) -> dict[str, Any] | None:
        job_calls = current_job.get().judge_calls
        if job_calls and digest in job_calls:
            return dict(job_calls[digest])
        cached_call = (
            (await self._judge_calls.submit_item(digest)).get(digest) if self._can_reuse else None
        )
        return cached_call and cached_call | {"reused": True}

    async def put(self, digest: str, value: dict[str, Any]) -> None:
        self._step_batcher.add_item(JobStep(current_job.get(), digest=digest, judge_call=value))


def find_answers(
    digests: Sequence[str], *, excluded_run: Run | None = None
) -> dict[str | None, Any]:
    """Return the output and details of the newest answer for each of `digests`."""
    rows = _select_newest_calls(AnswerRecord.objects.all(), digests, excluded_run)
    values = rows.values_list("digest", "output", "details")
    return call_with_reconnect(lambda: {row[0]: row[1:] for row in values.all()})


def find_judge_calls(digests: Sequence[str], *, excluded_run: Run | None = None) -> dict[str, Any]:
    rows = _select_newest_calls(JudgeCall.objects.all(), digests, excluded_run)
    return call_with_reconnect(lambda: dict(rows.values_list("digest", "value")))


def _select_newest_calls(
    calls: QuerySet[Any], digests: Sequence[str], excluded_run: Run | None
) -> QuerySet[Any]:
    """Select the newest row for each of `digests`. Every earlier run may store a copy."""
    matching_calls = calls.filter(digest__in=digests).exclude(run=excluded_run).values("digest")
    return calls.filter(pk__in=matching_calls.annotate(newest=Max("pk")).values("newest"))
