"""Converts answers, grades and case outcomes to and from their stored records."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from django.db.models import Q, TextField, Value

from common.db import build_position_filter
from common.fields import to_json
from engine.core.answers import Answer, Passage, Span, ToolCall, Trace, has_delivered_reply
from engine.core.results import Status, has_critical
from engine.core.settings import Sampling
from engine.core.usage import Usage, sum_usage
from engine.grading import Grade
from engine.plan import Plan
from runs.models import AnswerRecord, GradeRecord, Run
from runs.plans import load_plan
lazy from engine.spans import normalize_spans

_USAGE_FIELDS = tuple(field.name for field in fields(Usage))

GRADE_COLUMNS = ("run_id", "position", "sample", "status", "score", "findings", "results")

# (case position, sample index).
SampleKey = tuple[int, int]
OUTCOME_COLUMNS = (
    *("run_id", "position", "key", "digest"),
    *("status", "score", "cost_usd", "latency_ms", "ttft_ms", "scores"),
)


@dataclass(slots=True)
class Sample:
    answer: Answer
    grade: Grade


def serialize_answer_details(answer: Answer) -> dict[str, Any]:
    """Serialize the fields of `answer` under their report keys, without `output` and nulls."""
    usage, turns = answer.usage, answer.turns
    details: dict[str, Any] = {
        "target_status": answer.target_status,
        "target_attempts": answer.target_attempts,
        "target_error": answer.error,
        "latency_ms": answer.latency_ms,
        "ttft_ms": answer.ttft_ms,
        "cost_usd": usage.cost_usd,
        "cost_source": usage.cost_source,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cached_tokens": usage.cached_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "finish": answer.finish,
        "refusal": answer.refusal,
        "finish_detail": answer.finish_detail,
        "reasoning": answer.reasoning,
        "tool_calls": answer.tool_calls,
        "context": answer.context,
        "trace": answer.trace,
        "turns": turns
        and [{"output": turn.output, **serialize_answer_details(turn)} for turn in turns],
        "reused": answer.reused or None,
    }
    return {name: value for name, value in details.items() if value is not None}


def to_answer_values(answer: Answer) -> tuple[Any, ...]:
    """Return the values for the columns of an AnswerRecord that follow `digest`."""
    details = to_json(serialize_answer_details(answer))
    return answer.latency_ms, answer.ttft_ms, details, answer.output


def deserialize_answer(output: str | None, details: dict[str, Any]) -> Answer:
    get = details.get
    answer = Answer(
        output,
        details["target_status"],
        details["target_attempts"],
        get("target_error"),
        get("latency_ms"),
        Usage(*map(get, _USAGE_FIELDS)),
        get("finish"),
        get("refusal"),
        reused=get("reused", False),
        reasoning=get("reasoning"),
        finish_detail=get("finish_detail"),
        ttft_ms=get("ttft_ms"),
    )
    if "tool_calls" in details:
        answer.tool_calls = [ToolCall(**call) for call in details["tool_calls"]]
    if "context" in details:
        answer.context = [
            passage if isinstance(passage, str) else Passage(**passage)
            for passage in details["context"]
        ]
    if trace := get("trace"):
        spans = trace["spans"] and [Span(**span) for span in normalize_spans(trace["spans"])]
        answer.trace = Trace(**trace | {"spans": spans})
    if turns := get("turns"):
        answer.turns = [deserialize_answer(turn["output"], turn) for turn in turns]
    return answer


def match_run_positions(run_id: int, positions: Iterable[int]) -> Q:
    return Q(build_position_filter(positions), run_id=run_id)


def load_current_answers(
    run_id: int, positions: Iterable[int], *, include_outputs: bool = True
) -> dict[SampleKey, Answer]:
    rows = AnswerRecord.current.filter(match_run_positions(run_id, positions))
    output = "output" if include_outputs else Value("", TextField())
    values = rows.values_list("position", "sample", output, "details")
    return {(row[0], row[1]): deserialize_answer(row[2], row[3]) for row in values}


def load_current_grades(run_id: int, positions: Iterable[int]) -> dict[SampleKey, Grade]:
    rows = GradeRecord.current.filter(match_run_positions(run_id, positions))
    values = rows.values_list("position", "sample", "status", "score", "results", "findings")
    return {(row[0], row[1]): Grade(*row[2:]) for row in values}


def load_current_samples(
    run_id: int, positions: Iterable[int], *, include_outputs: bool = True
) -> dict[int, list[Sample]]:
    """Load the graded samples of each case at `positions`, in order."""
    answers = load_current_answers(run_id, positions, include_outputs=include_outputs)
    samples: dict[int, list[Sample]] = {}
    for sample_key, grade in sorted(load_current_grades(run_id, positions).items()):
        # An active run may write between the two reads.
        if sample_key in answers:
            samples.setdefault(sample_key[0], []).append(Sample(answers[sample_key], grade))
    return samples


@dataclass(slots=True)
class FinishedCase:
    position: int
    samples: Sequence[Sample]
    status: Status
    score: float | None
    # Each assertion's mean over the samples, by type and name.
    assertion_scores: dict[tuple[str, str], float | None]

    @classmethod
    def from_samples(
        cls, position: int, samples: Sequence[Sample], sampling: Sampling
    ) -> FinishedCase:
        if len(samples) == 1:
            grade = samples[0].grade
            scores = {(result["type"], result["name"]): result["score"] for result in grade.results}
            return cls(position, samples, grade.status, grade.score, scores)
        grades = [sample.grade for sample in samples]
        status = sampling.reduce_statuses([grade.status for grade in grades])
        if any(has_critical(grade.findings) for grade in grades):
            status = "failed"
        scores_by_assertion: dict[tuple[str, str], list[float | None]] = {}
        for result in (result for grade in grades for result in grade.results):
            scores_by_assertion.setdefault((result["type"], result["name"]), []).append(
                result["score"]
            )
        means = {key: _compute_mean(scores) for key, scores in scores_by_assertion.items()}
        return cls(position, samples, status, _compute_mean(grade.score for grade in grades), means)

    def to_row(self, run_id: int, key: str, digest: str) -> tuple[Any, ...]:
        """Return the values for OUTCOME_COLUMNS."""
        scored = {key[1]: mean for key, mean in self.assertion_scores.items() if mean is not None}
        metrics, scores = compute_case_metrics(self.samples), to_json(scored)
        return run_id, self.position, key, digest, self.status, self.score, *metrics, scores


def compute_case_metrics(
    samples: Sequence[Sample],
) -> tuple[float | None, float | None, float | None]:
    """Return the total cost, the mean latency and the mean time to first token."""
    answers = [sample.answer for sample in samples]
    delivered = [answer.usage for answer in answers if has_delivered_reply(answer)]
    failed = [answer.usage for answer in answers if not has_delivered_reply(answer)]
    complete = [answer for answer in answers if answer.target_status == "ok"]
    latency = _compute_mean([answer.latency_ms for answer in complete])
    ttft = _compute_mean([answer.ttft_ms for answer in complete])
    return sum_usage(delivered, failed).cost_usd, latency, ttft


def _compute_mean(values: Iterable[float | None]) -> float | None:
    measured = [value for value in values if value is not None]
    return sum(measured) / len(measured) if measured else None


def update_stored_answer(answer: Answer, plan: Plan) -> Answer:
    """Return an earlier run's `answer` as a run of `plan` would store it now."""
    answer = _drop_filter_refusal(answer)
    separator = plan.create_reasoning_separator()
    return separator.split_answer(answer) if separator else answer


def _drop_filter_refusal(answer: Answer) -> Answer:
    if answer.turns:
        answer = replace(answer, turns=[*map(_drop_filter_refusal, answer.turns)])
    # Earlier versions stored a content filter's notice in `refusal`, and graded it as model output.
    # Migration 0009 marks such an answer by copying the notice to `finish_detail`.
    if answer.refusal and answer.refusal == answer.finish_detail:
        return replace(answer, refusal=None)
    return answer


def update_copied_answers(run: Run, positions: Iterable[int]) -> None:
    """Update the answers at `positions`, in the transaction that copies them into a regrade."""
    plan = load_plan(run)
    candidates = Q(details__contains='"finish":"refused"')
    if plan.create_reasoning_separator():
        candidates |= Q(details__contains='"finish":"length"')
        for tag in ("<think", "/think", ":think", "[think", "◁think"):
            candidates |= Q(output__icontains=tag) | Q(details__icontains=tag)
    records = AnswerRecord.current.filter(match_run_positions(run.pk, positions))
    # One at a time, since an answer may be 4 MB.
    for pk in list(records.filter(candidates).values_list("pk", flat=True)):
        record = AnswerRecord.objects.filter(pk=pk)
        stored = deserialize_answer(*record.values_list("output", "details").get())
        if (answer := update_stored_answer(stored, plan)) != stored:
            details = serialize_answer_details(answer)
            record.update(
                output=answer.output,
                latency_ms=answer.latency_ms,
                ttft_ms=answer.ttft_ms,
                details=details,
            )
