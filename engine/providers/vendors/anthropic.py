"""Anthropic's Messages API."""

import json
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, ClassVar

from engine.core.usage import Usage
from engine.providers.base import (
    Billing,
    ChatMessage,
    ChatRequest,
    HostedCall,
    JsonDict,
    ReplyContent,
    StreamAccumulator,
    Vendor,
    build_price_context,
    build_tool_call,
    find_openai_only_params,
    get_chosen_tool_name,
    get_content_parts,
    get_message_text,
    get_tool_function,
    group_turns,
    join_texts,
    parse_image_part,
    parse_token_count,
    pop_nested_params,
    pop_response_schema,
    rename_params,
    split_system_prompt,
    sum_token_counts,
)

# Later API versions reject `temperature` on every model.
API_VERSION = "2023-06-01"
# The API requires `max_tokens`, and thinking tokens count against it.
DEFAULT_MAX_TOKENS = 8192
_TOOL_CHOICES = {"auto": "auto", "required": "any", "none": "none"}
EFFORT_LEVELS = ("low", "medium", "high", "xhigh", "max")
# For each type of delta: its field, and the block's field that it extends.
_DELTA_FIELDS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "input_json_delta": ("partial_json", "input"),
}
_SUBSCHEMA_KEYWORDS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_SUBSCHEMA_MAP_KEYWORDS = ("properties", "$defs", "definitions")


def _iter_object_schemas(schema: Any, path: str = "$") -> Iterator[tuple[str, JsonDict]]:
    """Yield the path and the value of each subschema that describes an object."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _iter_object_schemas(item, f"{path}[{index}]")
    if not isinstance(schema, dict):
        return
    types = schema.get("type", "object" if "properties" in schema else None)
    if "object" in (types if isinstance(types, list) else [types]):
        yield path, schema
    for keyword in _SUBSCHEMA_KEYWORDS:
        yield from _iter_object_schemas(schema.get(keyword), f"{path}.{keyword}")
    for keyword in _SUBSCHEMA_MAP_KEYWORDS:
        if isinstance(subschemas := schema.get(keyword), dict):
            for name, item in subschemas.items():
                yield from _iter_object_schemas(item, f"{path}.{keyword}.{name}")


def _is_closable(schema: JsonDict) -> bool:
    """Return whether the object `schema` is closed, or lists all the properties that it needs."""
    if "additionalProperties" in schema:
        return schema["additionalProperties"] is False
    properties, required = schema.get("properties"), schema.get("required")
    if not (properties and isinstance(properties, dict)):
        return False
    return not isinstance(required, list) or all(str(name) in properties for name in required)


def close_schema(schema: JsonDict) -> JsonDict:
    """Copy `schema` with `additionalProperties: false` on each object that lists its properties.

    A free-form object is unchanged, because closing it would permit only `{}`.
    """
    closed = deepcopy(schema)
    for _, subschema in _iter_object_schemas(closed):
        if _is_closable(subschema):
            subschema["additionalProperties"] = False
    return closed


def describe_open_object(schema: JsonDict) -> str | None:
    """Return the error message for the first object in `schema` that cannot be closed, or None."""
    for path, subschema in _iter_object_schemas(schema):
        if not _is_closable(subschema):
            return (
                f"The object at {path} needs properties that it does not list, and this API "
                "permits only listed ones. List them all in `properties`, without "
                "`additionalProperties`, or remove the schema and ask for JSON in the prompt."
            )
    return None


def build_input_schema(function: JsonDict) -> JsonDict:
    schema = {"type": "object", **(function.get("parameters") or {})}
    if not function.get("strict"):
        return schema
    # A function that lists no parameters takes none.
    return {"additionalProperties": False} | close_schema(schema)


def find_unsupported_format(params: JsonDict) -> dict[str, str]:
    """Map `response_format` to its fix if it asks for JSON with properties that are not listed."""
    match params.get("response_format"):
        case {"type": "json_object"}:
            return {"response_format": "This API has no type json_object. Give a JSON Schema."}
        case {"json_schema": {"schema": dict(schema)}} if reason := describe_open_object(schema):
            return {"response_format": reason}
    return {}


def parse_streamed_input(text: str) -> Any:
    """Return a tool's input from its joined deltas, or `text` if that is not a JSON object."""
    try:
        value = json.loads(text or "{}")
    except ValueError, RecursionError:
        return text
    return value if isinstance(value, dict) else text


def _convert_part(part: JsonDict) -> JsonDict:
    if part["type"] == "text":
        return part
    media_type, data = parse_image_part(part)
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _convert_message(message: ChatMessage) -> list[JsonDict]:
    if message["role"] == "tool":
        result = {"tool_use_id": message["tool_call_id"], "content": get_message_text(message)}
        return [{"type": "tool_result", **result}]
    return [_convert_part(part) for part in get_content_parts(message)] + [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in message.get("tool_calls", ())
    ]


def _is_failed_result(block: JsonDict) -> bool:
    content = block.get("content")
    content_type = content.get("type") if isinstance(content, dict) else None
    return bool(block.get("is_error")) or str(content_type).endswith("_error")


def _build_turn(role: str, blocks: list[JsonDict]) -> JsonDict:
    is_plain_text = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return {"role": role, "content": blocks[0]["text"] if is_plain_text else blocks}


def _convert_tool(tool: JsonDict) -> JsonDict:
    if not (function := get_tool_function(tool)):
        return tool
    copied_fields = {
        key: function[key] for key in ("name", "description", "strict") if function.get(key)
    }
    return {**copied_fields, "input_schema": build_input_schema(function)}


def _convert_tool_choice(choice: Any, parallel: Any) -> Any:
    if name := get_chosen_tool_name(choice):
        choice = {"type": "tool", "name": name}
    elif not isinstance(choice, dict):
        choice = {"type": _TOOL_CHOICES.get(str(choice), choice)}
    if parallel is False and choice.get("type") != "none":
        return {**choice, "disable_parallel_tool_use": True}
    return choice


class _MessageAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        self._message: JsonDict = {}
        self._usage: JsonDict = {}
        self._blocks: dict[int, JsonDict] = {}
        self._fragments: defaultdict[tuple[int, str], list[str]] = defaultdict(list)

    def add_event(self, event: JsonDict) -> None:
        match event.get("type"):
            case "content_block_delta":
                self._add_delta(event["index"], event["delta"])
            case "content_block_start":
                block = self._blocks[event["index"]] = event["content_block"]
                if block["type"] == "tool_use" or block.get("text"):
                    self.has_token = True
            case "message_start":
                self._message = event["message"]
                # Here `output_tokens` is a placeholder. The count is in message_delta.
                self._usage = {**(self._message.get("usage") or {}), "output_tokens": None}
            case "message_delta":
                self._message |= event["delta"]
                counts = (event.get("usage") or {}).items()
                self._usage |= {name: count for name, count in counts if count is not None}
            case "message_stop":
                self.is_complete = True

    def _add_delta(self, index: int, delta: JsonDict) -> None:
        block, delta_type = self._blocks[index], delta["type"]
        if fields := _DELTA_FIELDS.get(delta_type):
            if fragment := delta[fields[0]]:
                self._fragments[index, fields[1]].append(fragment)
                if delta_type == "text_delta":
                    self.has_token = True
        elif delta_type == "signature_delta":
            block["signature"] = delta["signature"]
        elif delta_type == "citations_delta":
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])

    def build_reply(self) -> JsonDict:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for (index, field), fragments in self._fragments.items():
            block, text = blocks[index], "".join(fragments)
            block[field] = (
                parse_streamed_input(text) if field == "input" else block.get(field, "") + text
            )
        return {**self._message, "content": list(blocks.values()), "usage": self._usage}


class Anthropic(Vendor):
    name = "anthropic"
    base_url: ClassVar[str | None] = "https://api.anthropic.com"
    base_url_env = "ANTHROPIC_BASE_URL"
    key_envs: ClassVar[tuple[str, ...]] = ("ANTHROPIC_API_KEY",)
    price_id = "anthropic"
    finish_reasons = {
        "end_turn": "stop",
        "stop_sequence": "stop",
        "tool_use": "tool_calls",
        "max_tokens": "length",
        "model_context_window_exceeded": "length",
        "refusal": "refused",
        "schema_enforcement_failed": "malformed",
    }
    unfinished_reasons = ("pause_turn",)
    error_statuses = {
        "invalid_request_error": 400,
        "authentication_error": 401,
        "permission_error": 403,
        "not_found_error": 404,
        "rate_limit_error": 429,
    }

    def build_headers(self, key: str | None) -> dict[str, str]:
        return {"anthropic-version": API_VERSION, **({"x-api-key": key} if key else {})}

    def build_path(self, base: str, model: str) -> str:
        return base.removesuffix("/messages").removesuffix("/v1") + "/v1/messages"

    def find_unsupported_params(self, model: str, params: JsonDict) -> dict[str, str]:
        fixes = find_openai_only_params(params, supported=["metadata"])
        if params.get("reasoning_effort") not in (None, "none", *EFFORT_LEVELS):
            fixes["reasoning_effort"] = f"Must be one of none, {', '.join(EFFORT_LEVELS)}."
        if params.get("service_tier") not in (None, "auto", "standard_only"):
            fixes["service_tier"] = "Must be auto or standard_only."
        return fixes | find_unsupported_format(params)

    def find_schema_problem(self, schema: JsonDict) -> str | None:
        return describe_open_object(schema)

    def build_request_body(self, model: str, request: ChatRequest) -> JsonDict:
        body = rename_params(request.params, limit_name="max_tokens", stop_name="stop_sequences")
        body.setdefault("max_tokens", DEFAULT_MAX_TOKENS)
        system, messages = split_system_prompt(request.messages)
        if system:
            body["system"] = system
        if request.tools:
            body["tools"] = [_convert_tool(tool) for tool in request.tools]
        parallel = body.pop("parallel_tool_calls", None)
        if "tool_choice" in body or parallel is False:
            body["tool_choice"] = _convert_tool_choice(body.get("tool_choice", "auto"), parallel)
        output_config = pop_nested_params(body, "output_config")
        if (effort := body.pop("reasoning_effort", None)) == "none":
            body.setdefault("thinking", {"type": "disabled"})
        elif effort:
            output_config.setdefault("effort", effort)
        if (schema := pop_response_schema(request, body)) is not None:
            output_config["format"] = {"type": "json_schema", "schema": close_schema(schema)}
        if output_config:
            body["output_config"] = output_config
        if request.stream:
            body["stream"] = True
        turns = [_build_turn(*turn) for turn in group_turns(messages, _convert_message)]
        return {**body, "model": model, "messages": turns}

    def create_accumulator(self) -> StreamAccumulator:
        return _MessageAccumulator()

    def parse_content(self, reply: JsonDict) -> ReplyContent:
        blocks = reply["content"]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [
            build_tool_call(block["name"], block.get("input"), block.get("id"))
            for block in blocks
            if block["type"] == "tool_use"
        ]
        reason = reply.get("stop_reason")
        details = reply.get("stop_details") if reason == "refusal" else None
        return text, reason, details.get("explanation") if details else None, calls

    def get_reasoning(self, reply: JsonDict) -> str | None:
        return join_texts(block.get("thinking") for block in reply["content"])

    def iter_hosted_calls(self, reply: JsonDict) -> Iterator[HostedCall]:
        blocks = reply["content"]
        results = {block["tool_use_id"]: block for block in blocks if "tool_use_id" in block}
        for block in blocks:
            if block["type"] in ("server_tool_use", "mcp_tool_use"):
                call = build_tool_call(block["name"], block.get("input"), block.get("id"))
                result = results.get(call.id)
                yield HostedCall(call, _is_failed_result(result) if result else None)

    def get_native_blocks(self, reply: JsonDict) -> list[JsonDict] | None:
        # The API can return a blank text block, but rejects one in a request.
        return [
            block for block in reply["content"] if block["type"] != "text" or block["text"].strip()
        ]

    def build_continuation(self, body: JsonDict, reply: JsonDict) -> JsonDict | None:
        paused_message = {"role": "assistant", "content": self.get_native_blocks(reply)}
        return body | {"messages": [*body["messages"], paused_message]}

    def get_billing(self, reply: JsonDict) -> Billing:
        raw_usage = reply.get("usage") or {}
        return Billing(
            parse_token_count(
                (raw_usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")
            )
            or 0,
            parse_token_count((raw_usage.get("server_tool_use") or {}).get("web_search_requests"))
            or 0,
            build_price_context(speed=raw_usage.get("speed")),
        )

    def parse_usage(self, reply: JsonDict) -> Usage:
        raw_usage = reply.get("usage") or {}
        cached = parse_token_count(raw_usage.get("cache_read_input_tokens"))
        return Usage(
            sum_token_counts(
                raw_usage.get("input_tokens"), cached, self.count_cache_write_tokens(reply)
            ),
            parse_token_count(raw_usage.get("output_tokens")),
            cached,
            parse_token_count(
                (raw_usage.get("output_tokens_details") or {}).get("thinking_tokens")
            ),
        )

    def count_cache_write_tokens(self, reply: JsonDict) -> int:
        return parse_token_count((reply.get("usage") or {}).get("cache_creation_input_tokens")) or 0
