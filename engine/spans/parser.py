"""Parsing of one reported span in any supported format.

This includes the OpenTelemetry attributes of GenAI, OpenInference, OpenLLMetry and the Vercel AI
SDK.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from engine.core.text import to_text
from engine.spans.classification import (
    TYPE_ATTRIBUTE,
    decode_json,
    get_declared_kind,
    has_error_field,
    is_error_result,
    is_step_like,
    normalize_status,
    normalize_type,
)

_NAME_ATTRIBUTES = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "tool_name")
_ARGUMENT_ATTRIBUTES = (
    *("gen_ai.tool.call.arguments", "ai.toolCall.args", "ai.toolCall.input", "tool_arguments"),
    *("input.value", "traceloop.entity.input"),
)
_RESULT_ATTRIBUTES = (
    *("gen_ai.tool.call.result", "ai.toolCall.result", "ai.toolCall.output"),
    *("output.value", "traceloop.entity.output", "tool_result", "tool_output", "result", "output"),
)
_INDEXED_CALL = re.compile(
    r"(?P<call>(?:llm\.output_messages|gen_ai\.completion)\.\d+\.(?:message\.)?tool_calls\.\d+)"
    r"\.(?:tool_call\.)?(?:function\.)?(?P<field>name|arguments|id)"
)
_SPAN_FIELDS = frozenset({"tool_name", "name", "attributes", "status", "result"})
_TYPE_KEYS = ("run_type", "span_type", "spanType", "span_kind", "part_kind", "type", "kind", "role")
_NAME_KEYS = ("tool_name", "toolName", "tool", "function_name", "function")
_ARGUMENT_KEYS = ("tool_args", "arguments", "args", "tool_input", "tool_kwargs", "action_input")
# A model call may have these too.
_PARAMETER_KEYS = ("parameters", "params")
# Any step may have `input`, so it does not identify a tool call.
_INPUT_KEYS = (*_ARGUMENT_KEYS, *_PARAMETER_KEYS, "input", "inputs")
# `result` is not among these: it stays on the normalised span, which would repeat its calls.
_OUTPUT_KEYS = ("output", "outputs", "response")
_RESULT_KEYS = ("result", *_OUTPUT_KEYS, "observation", "tool_output", "tool_result", "content")
_CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id", "toolCallId", "toolUseId", "id")
_CHILD_KEYS = ("children", "child_runs", "spans", "steps")
_REQUEST_KEYS = ("tool_calls", "toolCalls", "invalid_tool_calls")
_MAX_OUTPUT_DEPTH = 3
_RESULT_TYPE_SUFFIXES = (
    *("toolresult", "toolreturn", "toolerror", "toolmessage", "toolcallresponse", "calloutput"),
)
# The Responses API names a built-in tool only by the item's type, as in `web_search_call`.
_BUILT_IN_CALL_TYPES = frozenset(
    {"web_search_call", "file_search_call", "code_interpreter_call", "computer_call"}
    | {"image_generation_call", "local_shell_call", "shell_call", "apply_patch_call"}
)
# Keys whose object holds the span's fields, with the type that the key implies.
_WRAPPER_TYPES = {
    **dict.fromkeys(("span_data", "kwargs", "data", "additional_kwargs", "message")),
    **dict.fromkeys(("tool_call", "toolCall", "toolUse", "functionCall", "function_call"), "tool"),
    **dict.fromkeys(("function", "custom", "tool"), "tool"),
    **dict.fromkeys(("toolResult", "functionResponse", "function_response"), "tool_result"),
}


def _decode_attributes(attributes: Any) -> Any:
    """Convert OTLP/JSON attributes, a list of `{key, value: {stringValue: …}}`, to a dict."""
    if not isinstance(attributes, list):
        return attributes
    if not all(isinstance(item, dict) and isinstance(item.get("key"), str) for item in attributes):
        return attributes
    return {item["key"]: _decode_value(item.get("value")) for item in attributes}


def _decode_value(value: Any) -> Any:
    if not isinstance(value, dict) or len(value) != 1:
        return value
    [(value_type, content)] = value.items()
    if value_type == "intValue":
        return int(content) if re.fullmatch(r"-?\d{1,19}", str(content)) else content
    items = content.get("values", []) if isinstance(content, dict) else None
    if not isinstance(items, list):
        return content
    return (
        _decode_attributes(items) if value_type == "kvlistValue" else [*map(_decode_value, items)]
    )


def _unwrap_arguments(arguments: Any) -> Any:
    """Extract a LangChain tool's arguments, which OpenLLMetry wraps with run metadata."""
    if isinstance(arguments, dict) and "input_str" in arguments and "inputs" in arguments:
        return arguments["inputs"]
    return arguments


def _get_requested_calls(attributes: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the calls in a model span's output: the only record if there are no tool spans."""
    for message in _get_objects(attributes.get("gen_ai.output.messages")):
        yield from (p for p in _get_objects(message.get("parts")) if p.get("type") == "tool_call")
    yield from _get_objects(attributes.get("ai.response.toolCalls"))
    indexed_calls: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in attributes.items():
        if match := _INDEXED_CALL.fullmatch(str(key)):
            indexed_calls[match["call"]][match["field"]] = value
    yield from indexed_calls.values()


def _get_objects(value: Any) -> list[dict[str, Any]]:
    """Return the objects in `value`, which is a list or the JSON text of one."""
    items = decode_json(value)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


@dataclass(slots=True)
class ParsedSpan:
    tool_name: Any
    name: Any
    attributes: Any
    status: Any
    result: Any
    call_id: str | None = None
    # It reports the outcome of the call `call_id`, and is not a second call.
    is_result: bool = False
    # It is nested in a model's message, and another span may record its execution.
    is_request: bool = False
    has_result: bool = False
    is_duplicate: bool = False
    source: dict[str, Any] = field(default_factory=dict)

    @property
    def pairing_key(self) -> str:
        return self.call_id or str(self.tool_name or "")

    def merge_result(self, result_span: ParsedSpan) -> None:
        self.result, self.has_result = result_span.result, True
        if self.status == "ok":
            self.status = result_span.status

    def to_fields(self) -> dict[str, Any]:
        is_error = is_error_result(self.result, _as_name(self.tool_name or self.name))
        return {
            "tool_name": self.tool_name,
            "name": self.name,
            "attributes": self.attributes,
            "status": "error" if is_error else self.status,
            "result": self.result,
        }


def parse_span(reported: dict[str, Any]) -> ParsedSpan:
    fields = _unwrap_fields(reported)
    attributes = _decode_attributes(fields.get("attributes"))
    span = ParsedSpan(
        tool_name=_as_name(fields.get("tool_name")) or fields.get("tool_name"),
        name=fields.get("name"),
        attributes={} if attributes is None else attributes,
        status=normalize_status(fields.get("status")),
        result=_get_first(fields, _RESULT_KEYS),
        source=fields,
    )
    if not isinstance(span.attributes, dict):
        return span
    span_type = _get_span_type(fields)
    # Flat exports have the attributes beside the span's own fields.
    flat_keys = [key for key in fields if isinstance(key, str) and "." in key]
    span.attributes = span.attributes | {
        k.removeprefix("attributes."): fields[k] for k in flat_keys
    }
    span.call_id = _format_scalar(_get_first(fields, _CALL_ID_KEYS))
    span.is_result = _is_result(fields, span_type)
    is_error_type = normalize_type(span_type) == "toolerror"
    if is_error_type or has_error_field(fields) or has_error_field(span.attributes):
        span.status = "error"
        if fields.get("error"):
            span.attributes.setdefault("error", fields["error"])
    typed_attributes = (
        span.attributes | {TYPE_ATTRIBUTE: span_type} if span_type else span.attributes
    )
    kind = "tool" if span.is_result else get_declared_kind(typed_attributes)
    span.tool_name = span.tool_name or _get_tool_name(fields, typed_attributes, kind)
    if span.tool_name:
        _read_call_details(span)
    elif kind == "step":
        span.attributes, span.result = typed_attributes, fields.get("result")
    else:
        # The case page shows these, so that a user can see what was not classified.
        extra_fields = {key: value for key, value in fields.items() if key not in _SPAN_FIELDS}
        span.attributes = extra_fields | typed_attributes
    return span


def get_children(span: ParsedSpan) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yield each span nested in `span`, and whether a model's message requested it."""
    fields = span.source
    for key in _CHILD_KEYS:
        yield from ((child, False) for child in _get_objects(fields.get(key)))
    if span.tool_name or span.is_result or not isinstance(span.attributes, dict):
        return
    calls = _get_requested_calls(span.attributes)
    yield from (({"span_type": "tool"} | call, True) for call in calls)
    yield from ((block, True) for block in _find_tool_blocks(fields))


def _find_tool_blocks(message: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yield the tool calls and results in `message`, or in a model response in its output."""
    for key in _REQUEST_KEYS:
        yield from ({"span_type": "tool"} | call for call in _get_objects(message.get(key)))
    for key in ("content", "parts", "output"):
        for block in _get_objects(message.get(key)):
            block_type = normalize_type(_get_span_type(_unwrap_fields(block)))
            if "tool" in block_type or "function" in block_type:
                yield block
    if depth < _MAX_OUTPUT_DEPTH:
        for key in (*_OUTPUT_KEYS, "choices", "messages"):
            value = message.get(key)
            for nested in [value] if isinstance(value, dict) else _get_objects(value):
                yield from _find_tool_blocks(_unwrap_fields(nested), depth + 1)


def _unwrap_fields(reported: dict[str, Any]) -> dict[str, Any]:
    is_mcp_request = "tools/call" in (reported.get("method"), reported.get("name"))
    if is_mcp_request and isinstance(reported.get("params"), dict):
        return {**reported, **reported["params"], "run_type": "tool"}
    if reported.get("tool_name") or _WRAPPER_TYPES.keys().isdisjoint(reported):
        return reported
    fields = dict(reported)
    for key, implied_type in _WRAPPER_TYPES.items():
        if isinstance(wrapped := fields.get(key), dict):
            del fields[key]
            fields |= {name: value for name, value in wrapped.items() if value is not None}
            if implied_type:
                fields["run_type"] = implied_type
    return fields


def _get_span_type(fields: dict[str, Any]) -> str | None:
    if not any(map(fields.get, (*_TYPE_KEYS, *_NAME_KEYS, "name"))):
        return "message" if any(isinstance(fields.get(k), list) for k in _REQUEST_KEYS) else None
    return next((fields[key] for key in _TYPE_KEYS if _as_name(fields.get(key))), None)


def _is_result(fields: dict[str, Any], span_type: str | None) -> bool:
    normalized_type = normalize_type(span_type)
    if normalized_type.endswith(_RESULT_TYPE_SUFFIXES):
        return True
    is_tool_message = normalized_type in ("tool", "function") and "content" in fields
    return is_tool_message and _get_first(fields, _INPUT_KEYS) is None


def _get_tool_name(fields: dict[str, Any], attributes: dict[str, Any], kind: str | None) -> Any:
    if name := _get_first_name(fields, _NAME_KEYS) or _get_first_name(attributes, _NAME_ATTRIBUTES):
        return name
    if kind == "step":
        return None
    if "action_input" in fields:
        return _as_name(fields.get("action"))
    if (span_type := _as_name(fields.get("type"))) in _BUILT_IN_CALL_TYPES:
        return str(span_type).removesuffix("_call")
    name = _format_scalar(attributes.get("traceloop.entity.name") or fields.get("name")) or ""
    if name.startswith("execute_tool "):
        return name.removeprefix("execute_tool ")
    is_call = (
        kind == "tool"
        or "tool_args" in attributes
        or not fields.keys().isdisjoint(_ARGUMENT_KEYS)
        or not (
            fields.keys().isdisjoint(_PARAMETER_KEYS) or is_step_like(name, fields | attributes)
        )
    )
    return name if name and is_call else None


def _read_call_details(span: ParsedSpan) -> None:
    attributes = span.attributes
    if attributes.get("tool_args") is None:
        arguments = _get_first(span.source, _INPUT_KEYS)
        if arguments is None:
            arguments = _get_first(attributes, _ARGUMENT_ATTRIBUTES + _ARGUMENT_KEYS)
        if arguments is not None:
            attributes["tool_args"] = _unwrap_arguments(decode_json(arguments))
    if span.result is None:
        span.result = _get_first(attributes, _RESULT_ATTRIBUTES)


def _get_first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            return value
    return None


def _get_first_name(fields: dict[str, Any], keys: tuple[str, ...]) -> str | None:
    return next(filter(None, (_as_name(fields.get(key)) for key in keys)), None)


def _format_scalar(value: Any) -> str | None:
    return to_text(value) if isinstance(value, int | float) else _as_name(value)


def _as_name(value: Any) -> str | None:
    return value.strip() or None if isinstance(value, str) else None
