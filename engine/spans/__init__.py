"""Normalisation of reported spans to the fields of `engine.core.answers.Span`.

`normalize_spans` is idempotent, so it also applies to stored and forwarded traces.
"""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator

from engine.core.answers import Trace
lazy from engine.spans.parser import ParsedSpan, get_children, parse_span


def _normalize_trace(trace: Any) -> Any:
    if isinstance(trace, dict) and trace.get("spans"):
        return trace | {"spans": normalize_spans(trace["spans"])}
    return trace


# The type of every field that accepts a trace from outside. `Trace` accepts only normalised spans.
ReportedTrace = Annotated[Trace, BeforeValidator(_normalize_trace)]


def normalize_spans(spans: Any) -> Any:
    """Return one span per call or step. Invalid values pass through, to fail validation."""
    if not spans or not isinstance(spans, list):
        return spans
    normalized: list[Any] = []
    pending_calls: dict[str, ParsedSpan] = {}
    for span in _flatten_spans(spans):
        if isinstance(span, ParsedSpan):
            call = pending_calls.get(span.pairing_key)
            if call and span.is_result:
                call.merge_result(span)
                del pending_calls[span.pairing_key]
                continue
            if call and span.call_id and span.is_request and call == span:
                continue
            if span.tool_name and not span.is_result:
                # A result with no call id belongs to its tool's last call, or to the last of all.
                pending_calls |= dict.fromkeys((span.pairing_key, str(span.tool_name), ""), span)
        normalized.append(span)
    _resolve_requests([span for span in normalized if isinstance(span, ParsedSpan)])
    return [
        span.to_fields() if isinstance(span, ParsedSpan) else span
        for span in normalized
        if not (isinstance(span, ParsedSpan) and span.is_duplicate)
    ]


def _resolve_requests(spans: list[ParsedSpan]) -> None:
    """Mark requests that also have an execution span as duplicates, and unanswered as errors."""
    executed = {str(span.tool_name) for span in spans if span.tool_name and not span.is_request}
    reports_execution = bool(executed) or any(span.has_result for span in spans)
    for request in (span for span in spans if span.is_request):
        request.is_duplicate = request.tool_name in executed
        if reports_execution and not request.has_result and request.result is None:
            request.status = "error"
            request.attributes.setdefault("error", "The trace has no result for this call.")


def _flatten_spans(spans: list[Any]) -> Iterator[Any]:
    stack = [(span, False) for span in reversed(spans)]
    while stack:
        reported, is_request = stack.pop()
        if not isinstance(reported, dict):
            yield reported
            continue
        span = parse_span(reported)
        is_valid_call = isinstance(span.tool_name, str) and isinstance(span.attributes, dict)
        span.is_request = is_request and is_valid_call and not span.is_result
        yield span
        stack += reversed([*get_children(span)])
