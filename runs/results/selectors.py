"""Loads a run's case results in batches, and the history of a case's answers and grades."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from pyroaring import BitMap

from common.db import build_position_filter, read_snapshot
from engine.core.answers import FAILURE_REASONS, Answer
from engine.core.results import Status, has_critical, is_critical
from engine.grading import Grade
from engine.plan import Case
from runs.models import AnswerRecord, GradeRecord, Outcome, Run
from runs.plans import get_sample_count
from runs.results.records import (
    Sample,
    deserialize_answer,
    load_current_samples,
    match_run_positions,
)
from suites.models import StoredCase

# Answers held in memory at once.
_BATCH_SIZE = 200


@dataclass(frozen=True)
class SampleVersion:
    """One answer with one grade. `status` is None for an answer that has not been graded."""

    sample: int
    # 1-based, within its sample.
    number: int
    superseded: bool
    # False if this version regrades the previous version's answer.
    new_answer: bool
    status: Status | None
    score: float | None
    answer_id: int
    grade_id: int | None


def load_case_history(*, run: Run, position: int) -> dict[int, list[SampleVersion]]:
    """Return the versions of each sample, oldest first, including superseded ones.

    No text is loaded: use `load_version_content` for one version.
    """
    case_filter = match_run_positions(run.pk, [position])
    # Read grades first: an active run stores an answer before its grade.
    grades = GradeRecord.objects.filter(case_filter).order_by("pk")
    unassigned_grades = list(grades.values_list("pk", "sample", "superseded_in", "status", "score"))
    answers = AnswerRecord.objects.filter(case_filter).order_by("sample", "pk")
    history: dict[int, list[SampleVersion]] = {}
    for answer_id, sample, superseded_in in answers.values_list("pk", "sample", "superseded_in"):
        versions = history.setdefault(sample, [])
        answer_grades = [
            grade
            for grade in unassigned_grades
            if grade[1] == sample and (not superseded_in or 0 < grade[2] <= superseded_in)
        ]
        unassigned_grades = [grade for grade in unassigned_grades if grade not in answer_grades]
        steps: list[Any] = [
            (pk, bool(revision), status, score) for pk, _, revision, status, score in answer_grades
        ]
        if not steps or (not superseded_in and steps[-1][1]):
            steps.append((None, bool(superseded_in), None, None))
        for index, (grade_id, superseded, status, score) in enumerate(steps):
            number, is_new_answer = len(versions) + 1, index == 0
            versions.append(
                SampleVersion(
                    sample, number, superseded, is_new_answer, status, score, answer_id, grade_id
                )
            )
    return history


def load_version_content(version: SampleVersion) -> tuple[Answer, Grade | None]:
    answers = AnswerRecord.objects.values_list("output", "details")
    answer = deserialize_answer(*answers.get(pk=version.answer_id))
    if version.grade_id is None:
        return answer, None
    grades = GradeRecord.objects.values_list("status", "score", "results", "findings")
    grade_row: Any = grades.get(pk=version.grade_id)
    return answer, Grade(*grade_row)


@dataclass
class CaseResult:
    """`status` is None while the case has not finished."""

    position: int
    key: str
    digest: str
    preview: str
    body: str
    samples: list[Sample]
    status: Status | None = None
    score: float | None = None
    cost_usd: float | None = None
    latency_ms: float | None = None
    ttft_ms: float | None = None

    @cached_property
    def case(self) -> Case:
        return Case.model_validate_json(self.body)

    @property
    def flaky(self) -> bool:
        return {"passed", "failed"} <= {sample.grade.status for sample in self.samples}

    @property
    def representative_sample(self) -> Sample | None:
        """The sample that best explains the case's status."""
        critical_samples = (
            sample for sample in self.samples if has_critical(sample.grade.findings)
        )
        same_status_samples = (
            sample for sample in self.samples if sample.grade.status == self.status
        )
        return next(chain(critical_samples, same_status_samples, self.samples), None)


@contextmanager
def open_run_snapshot(run: Run) -> Iterator[None]:
    """Reload `run` in a read snapshot, so that its gate and records are of one revision."""
    with read_snapshot():
        run.refresh_from_db()
        yield


def iter_case_results(
    run: Run, positions: BitMap | None = None, *, brief: bool = False
) -> Iterator[CaseResult]:
    """Yield the cases at `positions`, or all, in order. `brief` omits passed cases' samples."""
    positions = BitMap(range(run.case_count)) if positions is None else positions
    step = _BATCH_SIZE // get_sample_count(run)
    for start in range(0, len(positions), step):
        with read_snapshot():
            batch = list(_load_case_batch(run, list(positions[start : start + step]), brief))
        yield from batch


def _load_case_batch(run: Run, positions: list[int], brief: bool) -> Iterator[CaseResult]:
    outcomes = Outcome.current.filter(match_run_positions(run.pk, positions))
    columns = ("position", "status", "score", "cost_usd", "latency_ms", "ttft_ms")
    outcome_values = {row[0]: row[1:] for row in outcomes.values_list(*columns)}
    skipped_positions = {
        position for position, row in outcome_values.items() if brief and row[0] == "passed"
    }
    sample_positions = [position for position in positions if position not in skipped_positions]
    samples = load_current_samples(run.pk, sample_positions) if sample_positions else {}
    cases = StoredCase.objects.filter(build_position_filter(positions), case_set_id=run.case_set_id)
    for row in cases.order_by("position").values_list(
        "position", "key", "digest", "preview", "body"
    ):
        yield CaseResult(*row, samples.get(row[0], []), *outcome_values.get(row[0], ()))


def list_failure_reasons(sample: Sample) -> list[str]:
    """Return the reasons why `sample` did not pass, definite failures first. Empty if none."""
    critical = filter(is_critical, sample.grade.findings)
    kinds = dict.fromkeys(finding["kind"].replace("_", " ") for finding in critical)
    lines = [f"Critical finding: {kind}" for kind in kinds]
    if error := sample.answer.error:
        return [*lines, error["message"]]
    not_passed = [result for result in sample.grade.results if not result["passed"]]
    has_definite_failure = any(
        result["required"] and result["score"] is not None for result in not_passed
    )
    if sample.grade.status == "failed" and not lines and not has_definite_failure:
        lines.append(FAILURE_REASONS.get(sample.answer.finish, "The score is below the minimum."))
    not_passed.sort(key=lambda result: (not result["required"], result["score"] is None))
    for result in not_passed:
        name = result["name"] + ("" if result["required"] else " (optional)")
        lines.append(f"{name}: {result['reason']}")
    if sample.grade.status == "unavailable" and not lines:
        lines.append("No assertion could have failed it, so it is not a pass.")
    if any(reply.finish == "length" for reply in sample.answer.turns or [sample.answer]):
        lines.append("The answer was cut off at the token limit.")
    return lines
