"""The target types (a model, an HTTP endpoint or a Python function), and calling one."""

from functools import partial
from typing import Annotated, Any

from pydantic import Discriminator, Tag

from engine.context import EvaluationSession
from engine.core.answers import Answer, TargetStatus
from engine.core.cases import CaseData
from engine.core.usage import sum_usage
from engine.runtime.retries import Callee, call_with_retries
from engine.subprocesses.pool import FUNCTION_REFERENCE
from engine.targets.base import Target, TargetRequest
from engine.targets.conversation import Conversation
from engine.targets.http import HttpTarget
from engine.targets.model import ModelTarget
from engine.targets.python import PythonTarget
from engine.targets.tool_loop import Step, build_step_trace

_TARGET_CALLEE = Callee("target")
_TARGET_CLASSES = {"model": ModelTarget, "url": HttpTarget, "python": PythonTarget}


def _get_target_tag(target: Any) -> str | None:
    fields = target if isinstance(target, dict) else getattr(target, "__dict__", {})
    present_keys = [key for key in _TARGET_CLASSES if key in fields]
    return f"<{present_keys[0]}>" if len(present_keys) == 1 else None


AnyTarget = Annotated[
    Annotated[ModelTarget, Tag("<model>")]
    | Annotated[HttpTarget, Tag("<url>")]
    | Annotated[PythonTarget, Tag("<python>")],
    Discriminator(
        _get_target_tag,
        custom_error_type="target_kind",
        custom_error_message="Must be a mapping with exactly one of model, url and python.",
    ),
]


def parse_target_flag(text: str) -> dict[str, Any]:
    """Parse a URL, module:function or provider/model into target settings."""
    if "://" in text or text.startswith("${"):
        return {"url": text}
    return {"python": text} if FUNCTION_REFERENCE.fullmatch(text) else {"model": text}


async def fetch_target_answer(target: Target, case: CaseData, session: EvaluationSession) -> Answer:
    """Fetch one sample of `case`, with its retries and turns. Raise only StopRunError."""
    call_index = session.failure_monitor.start_call(_TARGET_CALLEE)
    policy = target.get_retry_policy(session)
    steps: list[Step] = []
    conversation = (
        Conversation(target, case, session, policy.timeout, steps) if case.turns else None
    )
    attempt = (
        conversation.run_attempt
        if conversation
        else partial(target.fetch_reply, TargetRequest(case, steps=steps), session, policy.timeout)
    )
    result = await call_with_retries(attempt, policy, partial(session.log_error, f"Case {case.id}"))
    answer, failed_usage = (
        result.value,
        result.failed_usage + conversation.abandoned_usage if conversation else result.failed_usage,
    )
    if answer is None:
        assert result.error is not None
        status: TargetStatus = "timed_out" if result.all_timed_out else "error"
        # Keep the replies received before the failure, for the detectors and for reviewers.
        replies = conversation.replies if conversation else []
        delivered = [*replies, *(step.reply for step in steps)]
        usage = sum_usage([reply.usage for reply in delivered], failed_usage)
        answer = Answer(
            None,
            status,
            result.attempt_count,
            result.error.error,
            usage=usage,
            turns=replies or None,
        )
        if steps:
            answer.finish, answer.trace = steps[-1].reply.finish, build_step_trace(steps)
    else:
        if result.attempt_count > 1:
            answer.target_attempts = result.attempt_count
            answer.usage = sum_usage([answer.usage], failed_usage)
        answer = answer if conversation else session.split_reasoning(answer)
    # All exceptions of a Python target are stored as the same error, whatever their causes.
    is_counted = answer.error and not (answer.turns or steps or isinstance(target, PythonTarget))
    session.failure_monitor.finish_call(
        _TARGET_CALLEE, call_index, answer.error if is_counted else None
    )
    return answer
