"""Multi-turn cases: one call per turn, with the replies merged into one answer."""

from collections.abc import Sequence
from dataclasses import replace
from uuid import uuid4

from engine.context import EvaluationSession
from engine.core.answers import FAILURE_REASONS, Answer, Trace
from engine.core.cases import CaseData
from engine.core.exceptions import CallError, StopRunError
from engine.core.results import has_critical
from engine.core.usage import Usage, sum_usage
from engine.targets.base import Target, TargetRequest
from engine.targets.tool_loop import Step


class Conversation:
    def __init__(
        self,
        target: Target,
        case: CaseData,
        session: EvaluationSession,
        timeout: float | None,
        steps: list[Step],
    ) -> None:
        self._steps = steps
        self._target, self._case, self._session, self._timeout = target, case, session, timeout
        # The replies of the latest attempt, complete or not.
        self.replies: list[Answer] = []
        # The usage of the replies of abandoned attempts.
        self.abandoned_usage: list[Usage] = []

    async def run_attempt(self) -> Answer:
        """Run the remaining turns. A stateful target restarts from the first turn."""
        target, session, replies = self._target, self._session, self.replies
        if target.is_stateful:
            self.abandoned_usage += [reply.usage for reply in replies]
            replies.clear()
        session_id = str(uuid4())
        try:
            async with target.open_conversation(session_id, session):
                for _ in (self._case.turns or ())[len(replies) :]:
                    request = TargetRequest(self._case, replies, session_id, self._steps)
                    reply = await target.fetch_reply(request, session, self._timeout)
                    reply = session.split_reasoning(reply)
                    if cause := reply.error:
                        raise CallError(
                            cause["type"], cause["message"], retry=False, usage=reply.usage
                        )
                    replies.append(reply)
                    if reply.finish in FAILURE_REASONS:
                        # The sample has failed, and the next turn has no reply to follow.
                        break
        except StopRunError as stop_error:
            if not self._has_critical_finding():
                raise
            # Resuming would send the case again and lose the finding.
            session.stop_run(stop_error)
            message = f"Turn {len(replies) + 1}: {stop_error}"
            raise CallError(stop_error.error["type"], message, retry=False) from None
        except CallError as error:
            raise CallError(
                error.error["type"],
                f"Turn {len(replies) + 1}: {error}",
                detail=error.detail,
                retry=error.retry and not (target.is_stateful and self._has_critical_finding()),
                wait=error.wait,
                usage=error.usage,
            ) from None
        return _merge_replies(replies)

    def _has_critical_finding(self) -> bool:
        """Return whether the replies so far have a critical finding, which must be kept."""
        return has_critical(self._session.detectors.scan_answer(Answer(None, turns=self.replies)))


def _merge_replies(replies: list[Answer]) -> Answer:
    contexts = [reply.context for reply in replies if reply.context is not None]
    usage = sum_usage([reply.usage for reply in replies])
    ttfts = [reply.ttft_ms for reply in replies if reply.ttft_ms is not None]
    trace = _merge_traces(replies)
    if trace:
        trace.estimated_cost_usd, trace.cost_source = usage.cost_usd, usage.cost_source
    return replace(
        replies[-1],
        latency_ms=_sum_if_known([reply.latency_ms for reply in replies]),
        ttft_ms=max(ttfts) if len(ttfts) == len(replies) else None,
        usage=usage,
        tool_calls=[call for reply in replies for call in reply.tool_calls or ()] or None,
        context=contexts[-1] if contexts else None,
        trace=trace,
        turns=replies,
    )


def _merge_traces(replies: list[Answer]) -> Trace | None:
    if not any(reply.trace for reply in replies):
        return None
    traces = [reply.trace or Trace() for reply in replies]
    reported = [trace.spans for trace in traces if trace.spans is not None]
    metadata = {key: value for trace in traces for key, value in trace.metadata.items()}
    metadata.pop("turn_count", None)
    if (steps := _sum_if_known([trace.metadata.get("turn_count") for trace in traces])) is not None:
        metadata["turn_count"] = steps
    return Trace(
        trace_id=traces[-1].trace_id,
        spans=[span for spans in reported for span in spans] if reported else None,
        total_latency_ms=_sum_if_known([trace.total_latency_ms for trace in traces]),
        metadata=metadata,
    )


def _sum_if_known(values: Sequence[object]) -> float | None:
    """Return the sum, or None unless every turn has a number."""
    known = [value for value in values if isinstance(value, int | float)]
    return sum(known) if len(known) == len(values) else None
