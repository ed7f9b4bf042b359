"""Amazon Bedrock's Converse and ConverseStream APIs."""

import json
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

lazy from botocore import eventstream

from engine.core.usage import Usage
from engine.providers.base import (
    Billing,
    BinaryEventDecoder,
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
    to_camel_case,
)
from engine.providers.vendors.anthropic import (
    EFFORT_LEVELS,
    build_input_schema,
    close_schema,
    describe_open_object,
    find_unsupported_format,
    parse_streamed_input,
)

_INFERENCE_PARAMS = ("maxTokens", "temperature", "topP", "stopSequences")
_TOP_LEVEL_PARAMS = (
    "additionalModelRequestFields",
    "additionalModelResponseFieldPaths",
    "guardrailConfig",
    "inferenceConfig",
    "outputConfig",
    "performanceConfig",
    "projectIdentifier",
    "promptVariables",
    "requestMetadata",
    "serviceTier",
)
_TOOL_CHOICES = {"auto": "auto", "required": "any"}


def _convert_params(params: JsonDict) -> JsonDict:
    """Return the body fields for `params`. A name that Converse lacks is passed to the model."""
    body: JsonDict = {}
    nested_fields: defaultdict[str, JsonDict] = defaultdict(dict)
    for name, value in params.items():
        if (field := to_camel_case(name)) in _TOP_LEVEL_PARAMS:
            body[field] = value
        elif field in _INFERENCE_PARAMS:
            nested_fields["inferenceConfig"][field] = value
        elif name == "reasoning_effort":
            nested_fields["outputConfig"]["effort"] = value
        else:
            nested_fields["additionalModelRequestFields"][name] = value
    for field, values in nested_fields.items():
        body[field] = values | pop_nested_params(body, field)
    if isinstance(tier := body.get("serviceTier"), str):
        body["serviceTier"] = {"type": "default" if tier == "auto" else tier}
    return body


def _convert_tool(tool: JsonDict) -> JsonDict:
    if not (function := get_tool_function(tool)):
        return tool
    fields = {key: function[key] for key in ("name", "description", "strict") if function.get(key)}
    return {"toolSpec": {**fields, "inputSchema": {"json": build_input_schema(function)}}}


def _convert_tool_choice(choice: Any) -> Any:
    if name := get_chosen_tool_name(choice):
        return {"tool": {"name": name}}
    return {_TOOL_CHOICES.get(choice, choice): {}} if isinstance(choice, str) else choice


def _convert_part(part: JsonDict) -> JsonDict:
    if part["type"] == "text":
        return {"text": part["text"]}
    media_type, data = parse_image_part(part)
    return {"image": {"format": media_type.removeprefix("image/"), "source": {"bytes": data}}}


def _convert_message(message: ChatMessage) -> list[JsonDict]:
    if message["role"] == "tool":
        content = [{"text": get_message_text(message)}]
        return [{"toolResult": {"toolUseId": message["tool_call_id"], "content": content}}]
    return [_convert_part(part) for part in get_content_parts(message)] + [
        {"toolUse": {"toolUseId": call.id, "name": call.name, "input": call.arguments}}
        for call in message.get("tool_calls", ())
    ]


def _get_blocks(reply: JsonDict) -> list[JsonDict]:
    blocks: list[JsonDict] = reply["output"]["message"]["content"]
    return blocks


def _get_block_text(block: JsonDict) -> str:
    cited_parts = (block.get("citationsContent") or {}).get("content") or ()
    return "".join(part.get("text") or "" for part in (block, *cited_parts))


def _get_client_tool_use(block: JsonDict) -> JsonDict | None:
    """Return the tool call in `block`, unless Bedrock itself executes it."""
    tool_use = block.get("toolUse")
    return tool_use if tool_use and tool_use.get("type") != "server_tool_use" else None


def _join_reasoning(deltas: list[JsonDict]) -> JsonDict:
    if chunks := [delta["redactedContent"] for delta in deltas if "redactedContent" in delta]:
        return {"redactedContent": b64encode(b"".join(map(b64decode, chunks))).decode()}
    reasoning = {"text": "".join(delta.get("text", "") for delta in deltas)}
    if signature := "".join(delta.get("signature", "") for delta in deltas):
        reasoning["signature"] = signature
    return {"reasoningText": reasoning}


class _EventStreamDecoder(BinaryEventDecoder):
    """Decodes AWS event stream messages as `{event type: payload}` or `{"error": ...}`."""

    def __init__(self) -> None:
        self._buffer = eventstream.EventStreamBuffer()

    def decode_chunk(self, chunk: bytes) -> Iterator[JsonDict]:
        self._buffer.add_data(chunk)
        try:
            for message in self._buffer:
                yield _parse_event(message.headers, message.payload)
        except eventstream.ParserError as error:
            raise ValueError(f"The event stream is corrupt: {error}") from error


def _parse_event(headers: JsonDict, payload: bytes) -> JsonDict:
    if headers[":message-type"] == "event":
        return {headers[":event-type"]: json.loads(payload)}
    if name := headers.get(":exception-type"):
        return {"error": {**json.loads(payload or "{}"), "type": name}}
    return {"error": {"type": headers.get(":error-code"), "message": headers.get(":error-message")}}


class _ConverseAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        self._fields: JsonDict = {}
        self._starts: dict[int, JsonDict] = {}
        # By block index, then by member of the delta union. Only tool blocks have a start event.
        self._deltas: defaultdict[int, defaultdict[str, list[Any]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def add_event(self, event: JsonDict) -> None:
        match event:
            case {"contentBlockDelta": {"contentBlockIndex": index, "delta": delta}}:
                for member, value in delta.items():
                    self._deltas[index][member].append(value)
                if delta.get("text"):
                    self.has_token = True
            case {"contentBlockStart": {"contentBlockIndex": index, "start": start}}:
                self._starts[index] = start
                if _get_client_tool_use(start):
                    self.has_token = True
            case {"messageStop": fields}:
                self._fields |= fields
                self.is_complete = True
            case {"metadata": fields}:
                self._fields |= fields
            case {"contentBlockDelta": _} | {"contentBlockStart": _}:
                raise ValueError("A content block event lacks a required field.")

    def build_reply(self) -> JsonDict:
        indexes = sorted(self._starts.keys() | self._deltas.keys())
        content = [block for index in indexes for block in self._iter_blocks(index)]
        return {**self._fields, "output": {"message": {"role": "assistant", "content": content}}}

    def _iter_blocks(self, index: int) -> Iterator[JsonDict]:
        start, deltas = self._starts.get(index, {}), self._deltas[index]
        if "reasoningContent" in deltas:
            yield {"reasoningContent": _join_reasoning(deltas["reasoningContent"])}
        if "text" in deltas:
            yield {"text": "".join(deltas["text"])}
        if "toolUse" in start or "toolUse" in deltas:
            text = "".join(delta["input"] for delta in deltas["toolUse"])
            yield {"toolUse": {**start["toolUse"], "input": parse_streamed_input(text)}}
        if "toolResult" in start:
            content = [part for parts in deltas["toolResult"] for part in parts]
            yield {"toolResult": {**start["toolResult"], "content": content}}


class Bedrock(Vendor):
    name = "bedrock"
    base_url = None
    base_url_env = "AWS_ENDPOINT_URL_BEDROCK_RUNTIME"
    key_envs = ("AWS_BEARER_TOKEN_BEDROCK",)
    price_id = "aws"
    finish_reasons = {
        "end_turn": "stop",
        "stop_sequence": "stop",
        "tool_use": "tool_calls",
        "max_tokens": "length",
        "model_context_window_exceeded": "length",
        "guardrail_intervened": "refused",
        "content_filtered": "refused",
        "malformed_model_output": "malformed",
        "malformed_tool_use": "malformed",
    }
    error_statuses = {"validationException": 400, "throttlingException": 429}

    def build_path(self, base: str, model: str) -> str:
        return f"{base}/model/{quote(model, safe='')}/converse"

    def build_stream_url(self, url: str) -> str:
        path, separator, query = url.partition("?")
        return f"{path}-stream{separator}{query}"

    def find_unsupported_params(self, model: str, params: JsonDict) -> dict[str, str]:
        fix = (
            "Converse has no such parameter. Remove it, or put it in additionalModelRequestFields."
        )
        fixes = dict.fromkeys(find_openai_only_params(params), fix)
        if params.get("reasoning_effort") not in (None, *EFFORT_LEVELS):
            fixes["reasoning_effort"] = f"Must be one of {', '.join(EFFORT_LEVELS)}."
        if params.get("tool_choice") == "none":
            fixes["tool_choice"] = "Converse has no choice none. Remove the tools instead."
        if params.get("parallel_tool_calls") is False:
            fixes["parallel_tool_calls"] = "Converse cannot disable parallel calls. Remove it."
        return fixes | find_unsupported_format(params)

    def find_schema_problem(self, schema: JsonDict) -> str | None:
        return describe_open_object(schema)

    def build_request_body(self, model: str, request: ChatRequest) -> JsonDict:
        params = rename_params(request.params, limit_name="maxTokens", stop_name="stopSequences")
        params.pop("parallel_tool_calls", None)
        schema, choice = pop_response_schema(request, params), params.pop("tool_choice", None)
        body = _convert_params(params)
        if schema is not None:
            definition = {"name": "reply", "schema": json.dumps(close_schema(schema))}
            text_format = {"type": "json_schema", "structure": {"jsonSchema": definition}}
            body["outputConfig"] = pop_nested_params(body, "outputConfig") | {
                "textFormat": text_format
            }
        if request.tools:
            body["toolConfig"] = {"tools": [_convert_tool(tool) for tool in request.tools]}
            if choice:
                body["toolConfig"]["toolChoice"] = _convert_tool_choice(choice)
        system, messages = split_system_prompt(request.messages)
        if system:
            body["system"] = [{"text": system}]
        turns = group_turns(messages, _convert_message)
        return {**body, "messages": [{"role": role, "content": blocks} for role, blocks in turns]}

    def create_accumulator(self) -> StreamAccumulator:
        return _ConverseAccumulator()

    def create_event_decoder(self) -> BinaryEventDecoder | None:
        return _EventStreamDecoder()

    def parse_content(self, reply: JsonDict) -> ReplyContent:
        blocks = _get_blocks(reply)
        calls = [
            build_tool_call(tool_use["name"], tool_use.get("input"), tool_use.get("toolUseId"))
            for block in blocks
            if (tool_use := _get_client_tool_use(block))
        ]
        return "".join(map(_get_block_text, blocks)), reply.get("stopReason"), None, calls

    def get_reasoning(self, reply: JsonDict) -> str | None:
        contents = (block.get("reasoningContent") or {} for block in _get_blocks(reply))
        return join_texts((content.get("reasoningText") or {}).get("text") for content in contents)

    def iter_hosted_calls(self, reply: JsonDict) -> Iterator[HostedCall]:
        blocks = _get_blocks(reply)
        results = filter(None, (block.get("toolResult") for block in blocks))
        statuses = {result.get("toolUseId"): result.get("status") for result in results}
        for block in blocks:
            if (use := block.get("toolUse")) and not _get_client_tool_use(block):
                call = build_tool_call(use["name"], use.get("input"), use.get("toolUseId"))
                status = statuses.get(call.id)
                yield HostedCall(call, status == "error" if status else None)

    def get_native_blocks(self, reply: JsonDict) -> list[JsonDict] | None:
        # The API can return a blank text block, but rejects one in a request.
        return [
            block for block in _get_blocks(reply) if "text" not in block or block["text"].strip()
        ]

    def can_omit_finish_reason(self, reply: JsonDict) -> bool:
        return False

    def get_billing(self, reply: JsonDict) -> Billing:
        cache_write_1h_tokens = sum(
            parse_token_count(detail.get("inputTokens")) or 0
            for detail in (reply.get("usage") or {}).get("cacheDetails") or ()
            if detail.get("ttl") == "1h"
        )
        tier = (reply.get("serviceTier") or {}).get("type")
        return Billing(cache_write_1h_tokens, context=build_price_context(service_tier=tier))

    def parse_usage(self, reply: JsonDict) -> Usage:
        raw_usage = reply.get("usage") or {}
        cached_tokens = parse_token_count(raw_usage.get("cacheReadInputTokens"))
        # `inputTokens` excludes cache reads and writes.
        input_tokens = sum_token_counts(
            raw_usage.get("inputTokens"), cached_tokens, self.count_cache_write_tokens(reply)
        )
        return Usage(input_tokens, parse_token_count(raw_usage.get("outputTokens")), cached_tokens)

    def count_cache_write_tokens(self, reply: JsonDict) -> int:
        return parse_token_count((reply.get("usage") or {}).get("cacheWriteInputTokens")) or 0
