"""The tool calls of an answer, and the spans that could be further calls."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from engine.core.answers import Answer, Span, ToolCall
from engine.core.json_values import ABSENT, parse_json
from engine.core.spec import to_storable
from engine.core.text import to_text
from engine.spans.classification import classify_span, get_declared_kind, split_name
lazy from engine.spans.parser import parse_span


class ObservedCall(NamedTuple):
    name: str
    arguments: Any  # ABSENT when the target did not report them
    ok: bool | None  # None for a call that a model requested, as it is not executed


@dataclass(slots=True)
class CallLog:
    calls: list[ObservedCall] = field(default_factory=list)
    # Each is either a call to the tool of that name or not a call.
    ambiguous_names: list[str] = field(default_factory=list)
    # A span that may be a call to any tool.
    unclassified_span: Span | None = None


def is_missing_call_data(reply: Answer) -> bool:
    spans = reply.trace.spans if reply.trace else None
    # Only a model's reply has `finish`, and a model's reply lists every call.
    return spans is None and reply.tool_calls is None and reply.finish is None


def read_calls(answer: Answer, known_tools: Collection[str]) -> CallLog:
    """Return the calls of `answer`. An untyped span named in `known_tools` is a call."""
    log = CallLog()
    for span in (answer.trace.spans if answer.trace else None) or ():
        if name := get_tool_name(span, known_tools):
            log.calls.append(ObservedCall(name, _get_arguments(span), span.status == "ok"))
        elif (kind := classify_span(span)) == "named" and not _has_tool_reference(
            span, known_tools
        ):
            log.ambiguous_names.append(span.name or "")
        elif kind != "step":
            log.unclassified_span = log.unclassified_span or span
    log.calls += [ObservedCall(call.name, call.arguments, None) for call in answer.tool_calls or ()]
    return log


def split_reported_calls(items: list[Any]) -> tuple[list[Any], list[ToolCall]]:
    """Split an application's tool calls into raw spans, and the last calls that have no outcome.

    An item that is not recognised as a call stays a span, so that tool checks are unavailable.
    """
    spans = [_mark_as_call(item) for item in items]
    requests: list[ToolCall] = []
    while spans and (request := _parse_request(spans[-1])):
        requests.append(request)
        spans.pop()
    return spans, requests[::-1]


def _mark_as_call(item: Any) -> Any:
    if not isinstance(item, dict):
        return {"tool_name": item} if isinstance(item, str) else {"attributes": {"value": item}}
    is_bare_name = "name" in item and item.keys().isdisjoint(("type", "role", "kind", "tool_calls"))
    return {"span_type": "tool"} | item if is_bare_name else item


def _parse_request(item: dict[str, Any]) -> ToolCall | None:
    span = parse_span(item)
    # In the Responses API, `status` says that the model finished writing the call.
    has_status = "status" in item and item.get("type") != "function_call"
    has_outcome = has_status or span.is_result or span.result is not None or span.status != "ok"
    if has_outcome or not (isinstance(span.tool_name, str) and isinstance(span.attributes, dict)):
        return None
    name, arguments, call_id = to_storable(
        [span.tool_name, span.attributes.get("tool_args"), span.call_id], reported=True
    )
    return ToolCall(name, arguments, call_id)


def get_tool_name(span: Span, known_tools: Collection[str]) -> str | None:
    if span.tool_name:
        return span.tool_name
    is_known = span.name in known_tools and get_declared_kind(span.attributes) != "step"
    return span.name if is_known else None


def _has_tool_reference(span: Span, known_tools: Collection[str]) -> bool:
    """Return whether the span's name or attributes refer to one of `known_tools`.

    Examples: `tools.DeleteAccount` and `{name: dispatch, attributes: {fn: delete_account}}`.
    """
    name, attributes = "_".join(split_name(span.name or "")), to_text(span.attributes)
    return any(
        ("_".join(split_name(tool)) or tool) in name or f'"{tool}"' in attributes
        for tool in known_tools
    )


def _get_arguments(span: Span) -> Any:
    reported = span.attributes.get("tool_args")
    if reported is None and not span.tool_name:
        reported = span.attributes.get("input", span.attributes.get("inputs"))
    if isinstance(reported, str):
        with suppress(ValueError):
            return parse_json(reported)
    return ABSENT if reported is None else reported
