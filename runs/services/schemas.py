"""Schemas of the requests that a remote client sends about its run."""

from typing import Annotated, Any, Literal, Self, cast
from uuid import UUID

from pydantic import Field, model_validator

from engine.core.answers import Answer, Context, Finish, TargetStatus
from engine.core.exceptions import CallError, Error, ErrorType, InvalidValueError, UnavailableError
from engine.core.limits import MAX_ASSERTIONS, MAX_CASES, MAX_NAME_CHARS, MAX_SAMPLES
from engine.core.results import Evaluation, JudgeDetails, Verdict
from engine.core.settings import Options
from engine.core.spec import Amount, Json, JsonObject, Name, Score, Spec, Text
from engine.core.usage import CostSource
from engine.spans import ReportedTrace
from runs.preflight.overrides import RunMetadata
from runs.results.records import deserialize_answer

MAX_BATCH_SIZE = 500

Count = Annotated[int, Field(ge=0, le=10**12)]
MessageText = Annotated[Text, Field(max_length=8000)]


class SentCases(Spec):
    cases: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_BATCH_SIZE)


class RemoteStart(RunMetadata):
    caller: UUID = Field(description="The upload's id. A repeated request starts no second run.")
    pages: int = Field(ge=1, le=MAX_CASES, description="How many pages of cases were uploaded.")
    name: Name = Field(description="The suite's name.")
    description: Text = ""
    plan: dict[str, Any] = Field(description="As in a suite file, with no providers.")
    policy: JsonObject | None = None
    update_policy: bool = Field(False, description="Publish the policy and the suite's content.")
    adjusted: bool = Field(False, description="Whether the plan is changed for this run only.")
    variant: Text = Field(
        "", max_length=2 * MAX_NAME_CHARS, description="The target's name in the file's `targets`."
    )
    metadata: JsonObject = Field({}, description="Run only the cases with this metadata.")
    failed_in: Name | None = Field(
        None, description="Run only the cases that did not pass in this run."
    )
    limit: int | None = Field(
        None, ge=1, le=MAX_CASES, description="Run at most this many of the selected cases."
    )
    baseline: Name | None = Field(
        None, description="A run ID that overrides the suite's baselines."
    )
    options: Options = Field(default_factory=Options)
    file: Text = Field("", max_length=4096, description="Returned to a caller that resumes.")
    fingerprint: Text = Field("", max_length=64, description="A hash, returned with `file`.")


class RemoteResume(Spec):
    caller: UUID = Field(description="A new id, which replaces the previous caller's.")
    changes: JsonObject = Field({}, description="Replace some of the run's options.")


class SentError(Spec):
    type: ErrorType
    message: MessageText

    def to_error(self) -> Error:
        return {"type": self.type, "message": self.message}


class SentToolCall(Spec):
    name: Text
    arguments: Json
    id: Text | None = None


class SentReply(Spec):
    """One reply of the target. The field names are those of a sample in a report."""

    output: Text | None
    target_status: TargetStatus = "ok"
    target_attempts: int = Field(1, ge=0, le=10_000)
    target_error: SentError | None = None
    latency_ms: Amount | None = None
    ttft_ms: Amount | None = None
    cost_usd: Amount | None = None
    cost_source: CostSource | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    finish: Finish | None = None
    refusal: Text | None = None
    finish_detail: MessageText | None = None
    reasoning: Text | None = None
    tool_calls: list[SentToolCall] | None = None
    context: Context | None = None
    trace: ReportedTrace | None = None

    @model_validator(mode="after")
    def _check_output_or_error(self) -> Self:
        is_answered = self.target_status == "ok"
        if (self.output is not None, self.target_error is None) != (is_answered, is_answered):
            raise InvalidValueError(
                "Set `output` if `target_status` is ok, and otherwise `target_error`.",
                code="status_mismatch",
            )
        return self

    def to_answer(self) -> Answer:
        details = self.model_dump(mode="json", include=set(SentReply.model_fields))
        return deserialize_answer(self.output, {k: v for k, v in details.items() if v is not None})


class SentSpend(Spec):
    """The usage and cost of a model call that a Python evaluator made."""

    provider: Name | None = None
    model: Name | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cost_usd: Amount | None = None
    cost_source: CostSource | None = None


class SentResult(Spec):
    """The result of a Python evaluator. The server decides whether it passes."""

    name: Name
    status: Literal["completed", "error", "unavailable"] = "completed"
    score: Score | None = None
    reason: MessageText = ""
    returned: JsonObject = {}
    error: SentError | None = None
    duration_ms: Amount | None = None
    spend: SentSpend | None = None

    @model_validator(mode="after")
    def _check_score_or_error(self) -> Self:
        is_scored = self.status == "completed"
        if (self.score is not None, self.error is None) != (is_scored, is_scored):
            raise InvalidValueError(
                "Set `score` if `status` is completed, and otherwise `error`.",
                code="status_mismatch",
            )
        return self

    def to_evaluation(self) -> Evaluation:
        spend: JudgeDetails | None = None
        if self.spend:
            spend = cast(JudgeDetails, {"attempts": 1, **self.spend.model_dump()})
        if self.error:
            error_class = UnavailableError if self.status == "unavailable" else CallError
            return Evaluation(
                error_class(self.error.type, self.error.message), self.duration_ms, spend
            )
        assert self.score is not None
        details = {"returned": self.returned} if self.returned else {}
        return Evaluation(Verdict(self.score, self.reason, details), self.duration_ms, spend)


class SentAnswer(SentReply):
    position: int = Field(ge=0, lt=MAX_CASES, description="The case's index in the run, from 0.")
    sample: int = Field(0, ge=0, lt=MAX_SAMPLES)
    turns: list[SentReply] | None = Field(None, max_length=100)
    results: list[SentResult] = Field(
        [], max_length=2 * MAX_ASSERTIONS, description="One for each `python` assertion."
    )

    def to_answer(self) -> Answer:
        answer = super().to_answer()
        answer.turns = [turn.to_answer() for turn in self.turns] if self.turns else None
        return answer


class SentAnswers(Spec):
    caller: UUID
    answers: list[SentAnswer] = Field([], max_length=MAX_BATCH_SIZE)
    stop: SentError | None = Field(None, description="The error that stopped the caller.")
