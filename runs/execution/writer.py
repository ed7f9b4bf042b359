"""Stores results in one transaction per batch, fenced by each chunk's lease."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import F

from common.db import insert_rows
from common.fields import to_json
from engine.core.answers import Answer
from engine.core.settings import Sampling
from engine.core.usage import to_fixed_point
from engine.grading import Grade
from runs.execution.database import call_with_reconnect
from runs.execution.jobs import Job, Lease, LeaseManager
from runs.models import AnswerRecord, GradeRecord, JudgeCall, Outcome, Run
from runs.results.records import (
    GRADE_COLUMNS,
    OUTCOME_COLUMNS,
    FinishedCase,
    Sample,
    to_answer_values,
)

SAMPLE_KEY_COLUMNS = ("run_id", "position", "sample")
ANSWER_COLUMNS = (*SAMPLE_KEY_COLUMNS, "digest", "latency_ms", "ttft_ms", "details", "output")
_COLUMNS_BY_MODEL = {
    AnswerRecord: ANSWER_COLUMNS,
    GradeRecord: GRADE_COLUMNS,
    JudgeCall: (*SAMPLE_KEY_COLUMNS, "revision", "digest", "value"),
    Outcome: OUTCOME_COLUMNS,
}


@dataclass(slots=True)
class JobStep:
    """A result of a job that is ready to store: an answer, a grade or a judge call."""

    job: Job
    answer: Answer | None = None
    digest: str | None = None
    grade: Grade | None = None
    judge_call: dict[str, Any] | None = None


@dataclass(slots=True)
class _PendingRows:
    tables: dict[Any, list[tuple[Any, ...]]] = field(default_factory=lambda: defaultdict(list))
    statuses: list[str] = field(default_factory=list)


class ResultWriter:
    def __init__(
        self, leases: LeaseManager, sampling: Sampling, get_cost_usd: Callable[[], float]
    ) -> None:
        """Create a writer. `get_cost_usd` returns this executor's cumulative cost."""
        self._leases, self._run = leases, leases.run
        self._sampling, self._get_cost_usd = sampling, get_cost_usd
        self.stored_cost = 0
        # The number of cases that this executor has stored, by status.
        self.status_counts: Counter[str] = Counter()

    def write(self, steps: Sequence[JobStep]) -> None:
        batch: dict[Lease, _PendingRows] = defaultdict(_PendingRows)
        for step in steps:
            if not (lease := step.job.pending_case.lease).is_lost:
                self._add_step_rows(step, batch[lease])
        new_cost, attempts = to_fixed_point(self._get_cost_usd()) - self.stored_cost, count()
        saved_leases = call_with_reconnect(
            lambda: self._save_batch(batch, new_cost, is_retry=next(attempts) > 0)
        )
        self.stored_cost += new_cost
        for lease in saved_leases:
            self.status_counts.update(batch[lease].statuses)
            if not lease.remaining_count:
                self._leases.active_leases.discard(lease)
        if len(saved_leases) < len(batch):
            # The cause of one lost lease has probably expired the other leases too.
            call_with_reconnect(self._leases.renew_leases)

    def _add_step_rows(self, step: JobStep, rows: _PendingRows) -> None:
        job, pending_case, run = step.job, step.job.pending_case, self._run
        sample_key = run.pk, pending_case.position, job.sample
        if answer := step.answer:
            rows.tables[AnswerRecord].append((*sample_key, step.digest, *to_answer_values(answer)))
        if step.judge_call is not None:
            call = run.revision, step.digest, to_json(step.judge_call)
            rows.tables[JudgeCall].append((*sample_key, *call))
        if not (grade := step.grade):
            return
        encoded = to_json(grade.findings), to_json(grade.results)
        rows.tables[GradeRecord].append((*sample_key, grade.status, grade.score, *encoded))
        assert job.answer is not None
        pending_case.samples[job.sample] = Sample(job.answer, grade)
        if len(pending_case.samples) == self._sampling.samples:
            case = FinishedCase.from_samples(
                pending_case.position, list(pending_case.samples.values()), self._sampling
            )
            rows.tables[Outcome].append(
                case.to_row(run.pk, pending_case.case.id, pending_case.digest)
            )
            rows.statuses.append(case.status)
            pending_case.lease.aggregate.add_case(case)
            pending_case.lease.remaining_count -= 1

    def _save_batch(
        self, batch: dict[Lease, _PendingRows], new_cost: int, *, is_retry: bool
    ) -> list[Lease]:
        try:
            with transaction.atomic():
                if new_cost:
                    Run.objects.filter(pk=self._run.pk).update(
                        cost_picousd=F("cost_picousd") + new_cost
                    )
                saved_leases = [lease for lease in batch if lease.save_progress()]
                for model, columns in _COLUMNS_BY_MODEL.items():
                    rows = [row for lease in saved_leases for row in batch[lease].tables[model]]
                    insert_rows(model, columns, rows)
        except IntegrityError:
            # The lease is valid, so the duplicate rows are from the previous attempt: its commit
            # succeeded before the connection was lost.
            if not is_retry:
                raise
        return saved_leases
