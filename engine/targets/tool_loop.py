"""Tool loops: a model's calls get the suite's `tool_results` until it gives a final answer."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from engine.core.answers import Answer, Span, ToolCall, Trace
from engine.core.cases import ToolResults
from engine.core.exceptions import CallError
from engine.core.limits import MAX_FIELD_CHARS
from engine.core.text import format_count, to_text
from engine.core.usage import sum_usage
from engine.providers.base import ChatMessage, ChatReply, ChatRequest, join_texts
from engine.spans import normalize_spans

# The result of a tool that `tool_results` does not list. Its `error` makes the span a failed call.
MISSING_RESULT = {"error": "No result is configured for this tool, so the call failed."}


class Step(NamedTuple):
    """A model call whose tool calls were answered. `messages` has the calls and their results."""

    reply: Answer
    spans: list[Span]
    messages: list[ChatMessage]


async def run_tool_loop(
    request: ChatRequest,
    send_request: Callable[[ChatRequest], Awaitable[tuple[ChatReply, Answer]]],
    steps: list[Step],
    *,
    tool_results: ToolResults,
    max_steps: int,
) -> Answer:
    """Continue after `steps` to the final answer.

    `steps` keeps the completed steps if a call raises, so that a retry resumes at the failed one.
    It is emptied once the returned answer includes them.
    """
    while True:
        history = [message for step in steps for message in step.messages]
        chat_reply, reply = await send_request(
            replace(request, messages=[*request.messages, *history])
        )
        if reply.finish != "tool_calls" or not chat_reply.tool_calls:
            break
        if len(steps) + 1 >= max_steps:
            reply.finish = "max_steps"
            reply.finish_detail = (
                f"The model was still calling tools after {format_count(max_steps, 'step')}, "
                "the target's max_steps."
            )
            break
        _check_result_size(steps, reply, tool_results)
        id_prefix = f"call_{len(request.messages)}_{len(steps)}"
        steps.append(_build_step(chat_reply, reply, tool_results, len(steps) + 1, id_prefix))
    answer = _merge_steps(steps, reply)
    steps.clear()
    return answer


def _check_result_size(steps: Sequence[Step], reply: Answer, tool_results: ToolResults) -> None:
    """Raise CallError if the results are too large. Each call stores its own copy of one."""
    sizes = {name: len(to_text(result)) for name, result in tool_results.items()}
    names = [span.tool_name or "" for step in steps for span in step.spans]
    names += [call.name for call in reply.tool_calls or ()]
    missing_size = len(to_text(MISSING_RESULT))
    if sum(sizes.get(name, missing_size) for name in names) > MAX_FIELD_CHARS:
        message = f"The results of {format_count(len(names), 'tool call')} are over the 4 MB limit."
        raise CallError("too_large", message, retry=False, usage=reply.usage)


def _build_step(
    chat_reply: ChatReply, reply: Answer, tool_results: ToolResults, number: int, id_prefix: str
) -> Step:
    calls = [
        call if call.id else replace(call, id=f"{id_prefix}_{index}")
        for index, call in enumerate(chat_reply.tool_calls)
    ]
    reported_spans = [
        {
            "tool_name": call.name,
            "attributes": {"tool_args": call.arguments, "tool_call_id": call.id, "step": number},
            "status": "ok" if call.name in tool_results else "error",
            "result": tool_results.get(call.name, MISSING_RESULT),
        }
        for call in calls
    ]
    # Normalisation marks a result such as `{ok: false}` as a failed call.
    spans = [Span(**fields) for fields in normalize_spans(reported_spans)]
    if text := (reply.output or "").strip():
        spans[0].attributes["assistant_text"] = text
    message: ChatMessage = {
        "role": "assistant",
        "content": chat_reply.text,
        "tool_calls": calls,
        "native": chat_reply.native,
    }
    messages = [message, *map(_build_result_message, spans)]
    # The calls that remain are those that the provider executed without reporting an outcome.
    reply = replace(reply, tool_calls=(reply.tool_calls or [])[len(calls) :])
    return Step(reply, [*_get_hosted_spans(reply), *spans], messages)


def _get_hosted_spans(reply: Answer) -> list[Span]:
    return (reply.trace.spans if reply.trace else None) or []


def _build_result_message(span: Span) -> ChatMessage:
    return {
        "role": "tool",
        "tool_call_id": span.attributes["tool_call_id"],
        "name": span.tool_name or "",
        "content": to_text(span.result),
    }


def iter_step_messages(reply: Answer) -> Iterator[ChatMessage]:
    """Yield the calls and results of an earlier turn. Providers need no reasoning blocks there."""
    spans = (reply.trace.spans if reply.trace else None) or ()
    # A remote client may have stored spans that no tool loop wrote.
    loop_spans = (
        span for span in spans if span.attributes.keys() >= {"tool_args", "tool_call_id", "step"}
    )
    for _, group in groupby(loop_spans, lambda span: span.attributes["step"]):
        step_spans = list(group)
        yield {
            "role": "assistant",
            "content": to_text(step_spans[0].attributes.get("assistant_text", "")),
            "tool_calls": [
                ToolCall(
                    span.tool_name or "",
                    span.attributes["tool_args"],
                    span.attributes["tool_call_id"],
                )
                for span in step_spans
            ],
        }
        yield from map(_build_result_message, step_spans)


def build_step_trace(steps: Sequence[Step]) -> Trace:
    return Trace(spans=[span for step in steps for span in step.spans])


def _merge_steps(steps: Sequence[Step], last: Answer) -> Answer:
    """Return `last` with the totals of `steps`. Only unanswered calls remain in `tool_calls`."""
    replies = [*(step.reply for step in steps), last]
    elapsed_ms = sum(step.reply.latency_ms or 0 for step in steps)
    trace = build_step_trace([*steps, Step(last, _get_hosted_spans(last), [])])
    trace.metadata["turn_count"] = len(replies)
    reasoning = join_texts(reply.reasoning for reply in replies)
    return replace(
        last,
        latency_ms=None if last.latency_ms is None else elapsed_ms + last.latency_ms,
        ttft_ms=None if last.ttft_ms is None else elapsed_ms + last.ttft_ms,
        usage=sum_usage([reply.usage for reply in replies]),
        trace=trace,
        tool_calls=[call for reply in replies for call in reply.tool_calls or ()] or None,
        reasoning=reasoning and reasoning[:MAX_FIELD_CHARS],
    )
