"""The `python` assertion, which a user-defined function scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationError

from engine.assertions.base import ExternalAssertion
from engine.context import AssertionContext, EvaluationSession
from engine.core.exceptions import CallError, UnavailableError
from engine.core.results import Evaluation, JudgeDetails, Verdict
from engine.core.spec import Amount, JsonObject, Name, Spec, Text
from engine.core.text import truncate_text
from engine.core.usage import CostSource, Usage
from engine.subprocesses.pool import FunctionName, ProcessPool

_RETURN_TYPE_MESSAGE = (
    "The function must return a bool, a number from 0 to 100, or a mapping with a score."
)


class _ReportedUsage(Spec):
    """The model usage that a user's function reports."""

    model_config = ConfigDict(extra="ignore")

    model: Name | None = None
    provider: Name | None = None
    input_tokens: int | None = Field(None, ge=0, le=10**12)
    output_tokens: int | None = Field(None, ge=0, le=10**12)
    cost_usd: Amount | None = None
    cost_source: CostSource | None = None


class _FunctionResult(_ReportedUsage):
    model_config = ConfigDict(extra="forbid")

    score: float = Field(ge=0, le=100, strict=True)
    reason: Text = ""
    details: JsonObject = {}


class Python(ExternalAssertion):
    """Your Python function scores the answer. Only the CLI runs it, from a suite file."""

    type_name = "python"

    function: FunctionName = Field(
        description="The function to call: module:function or file.py:function."
    )
    config: JsonObject = Field({}, description="A mapping that the function receives as `config`.")
    timeout_seconds: float | None = Field(
        None, gt=0, le=86_400, description="The timeout of each call, in seconds."
    )
    interpreter: Text | None = Field(
        None, description="The Python executable that runs the function."
    )

    async def prepare_evaluator(self, session: EvaluationSession) -> None:
        if session.suite_directory:
            await self._get_pool(session).load_function(("assertions",))

    def _get_pool(self, session: EvaluationSession) -> ProcessPool:
        timeout = self.timeout_seconds or session.options.timeout_seconds
        return ProcessPool.get_shared(self.function, session, timeout, self.interpreter)

    @classmethod
    async def evaluate_group(
        cls, group: Sequence[Self], context: AssertionContext, session: EvaluationSession
    ) -> list[Evaluation]:
        return [await assertion._evaluate_answer(context, session) for assertion in group]

    async def _evaluate_answer(
        self, context: AssertionContext, session: EvaluationSession
    ) -> Evaluation:
        try:
            context = replace(context, case=await session.load_case_images(context.case))
        except CallError as failure:
            return Evaluation(failure)
        keywords = {
            "case": context.case.to_function_argument(),
            "expected": context.case.expected,
            "context": context.passages,
            "trace": context.answer.trace,
            "tool_calls": context.answer.tool_calls,
            "messages": context.transcript,
            "config": self.config,
        }
        try:
            reply = await self._get_pool(session).call_function(context.output, keywords)
        except (CallError, UnavailableError) as failure:
            return Evaluation(failure)
        value = reply.get("value")
        fields = value if isinstance(value, dict) else {"score": value}
        return Evaluation(
            self._build_verdict(fields), reply.get("ms"), _record_usage(fields, session)
        )

    def _build_verdict(self, fields: dict[str, Any]) -> Verdict | CallError:
        if isinstance(fields.get("score"), bool):
            fields = fields | {"score": 100 * fields["score"]}
        try:
            result = _FunctionResult.model_validate(fields)
        except ValidationError as error:
            return CallError("invalid_response", _RETURN_TYPE_MESSAGE, detail=str(error))
        if isinstance(fields["score"], float) and 0 < result.score <= 1:
            message = (
                f"{self.function} returned {result.score!r}, but scores run from 0 to 100, not "
                "to 1. Multiply it by 100, or return a bool."
            )
            return CallError("invalid_response", message)
        reason = truncate_text(result.reason, 4000) or f"{self.function} returned {result.score:g}."
        # Nested under "returned", so its keys cannot collide with other types' details.
        return Verdict(result.score, reason, {"returned": result.details} if result.details else {})


def _record_usage(fields: dict[str, Any], session: EvaluationSession) -> JudgeDetails | None:
    if not fields.keys() & _ReportedUsage.model_fields.keys():
        return None
    try:
        usage = _ReportedUsage.model_validate(fields)
    except ValidationError:
        usage = _ReportedUsage()
    session.record_cost(Usage(cost_usd=usage.cost_usd))
    return {
        "attempts": 1,
        "provider": usage.provider,
        "model": usage.model,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cost_usd": usage.cost_usd,
        "cost_source": None if usage.cost_usd is None else usage.cost_source or "estimated",
    }
