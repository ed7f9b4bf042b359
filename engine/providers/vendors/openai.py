"""OpenAI's Chat Completions API, and the vendors that implement it."""

from collections import defaultdict
from typing import Any, ClassVar

from engine.core.answers import ToolCall
from engine.core.usage import Usage
from engine.providers.base import (
    Billing,
    ChatMessage,
    ChatRequest,
    CustomToolCall,
    JsonDict,
    ReplyContent,
    StreamAccumulator,
    Vendor,
    build_custom_tool_call,
    build_price_context,
    build_tool_call,
    format_tool_arguments,
    join_texts,
    parse_token_count,
    sum_token_counts,
    wrap_tools,
)
from engine.providers.vendors.gemini import Gemini
from engine.providers.vendors.ollama import detect_compatible_api_truncation

_EMPTY: JsonDict = {}
_MALFORMED_REASONS = {
    code: finish for code, finish in Gemini.finish_reasons.items() if finish == "malformed"
}
# Reasoning that DeepSeek and OpenRouter require to be sent back with a message's tool calls.
_REPLAYED_FIELDS = ("reasoning_content", "reasoning_details")
_NON_STRICT_KEYWORDS = frozenset(
    (
        *("allOf", "oneOf", "not", "if", "dependentRequired", "dependentSchemas"),
        *("patternProperties", "propertyNames", "minProperties", "maxProperties"),
        *("unevaluatedProperties", "unevaluatedItems", "prefixItems", "contains", "uniqueItems"),
    )
)
_STRICT_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
    None,
)


def _is_strict_schema(schema: Any) -> bool:
    """Return whether strict mode accepts `schema`: each object is closed and fully required."""
    if not isinstance(schema, dict) or not _NON_STRICT_KEYWORDS.isdisjoint(schema):
        return False
    if schema.get("format") not in _STRICT_FORMATS:
        return False
    children: list[Any]
    match schema:
        case {"$ref": _}:
            return len(schema) == 1
        case {"anyOf": list(options)}:
            children = [*options]
        case {"properties": dict(fields), "additionalProperties": False, "type": _}:
            required = schema.get("required", [])
            if not isinstance(required, list) or any(name not in required for name in fields):
                return False
            children = [*fields.values()]
        case {"items": items, "type": _}:
            children = [items]
        case {"type": kind}:
            kinds = kind if isinstance(kind, list) else [kind]
            return "object" not in kinds and "array" not in kinds
        case _:
            return False
    for key in ("$defs", "definitions"):
        if isinstance(definitions := schema.get(key), dict):
            children += definitions.values()
    return all(map(_is_strict_schema, children))


def build_response_format(request: ChatRequest) -> JsonDict | None:
    """Return the `response_format` for the schema of `request`, or None if it has none."""
    if (schema := request.output_schema) is not None:
        # Strict mode rejects other schemas, and closing them would change what the user asked for.
        is_strict = schema.get("type") == "object" and _is_strict_schema(schema)
    elif (schema := request.schema) is not None:
        is_strict = True
    else:
        return None
    json_schema = {"name": "reply", "schema": schema, "strict": is_strict}
    return {"type": "json_schema", "json_schema": json_schema}


def _convert_tool_call(call: ToolCall) -> JsonDict:
    if isinstance(call, CustomToolCall):
        custom = {"name": call.name, "input": call.arguments}
        return {"id": call.id, "type": "custom", "custom": custom}
    function = {"name": call.name, "arguments": format_tool_arguments(call)}
    return {"id": call.id, "type": "function", "function": function}


def _convert_message(message: ChatMessage) -> Any:
    if len(message) == 2:
        return message
    converted: JsonDict = {"role": message["role"], "content": message["content"]}
    if message["role"] == "tool":
        converted["tool_call_id"] = message["tool_call_id"]
    elif calls := message.get("tool_calls"):
        converted["content"] = message["content"] or None
        converted["tool_calls"] = [_convert_tool_call(call) for call in calls]
        for native in message.get("native") or ():
            converted |= {name: native[name] for name in _REPLAYED_FIELDS if native.get(name)}
            native_calls = native.get("tool_calls") or ()
            for call, native_call in zip(converted["tool_calls"], native_calls, strict=False):
                # Gemini's thought signature.
                if extra_content := native_call.get("extra_content"):
                    call["extra_content"] = extra_content
    return converted


def _parse_tool_call(call: JsonDict) -> ToolCall:
    if custom := call.get("custom"):
        return build_custom_tool_call(custom["name"], custom["input"], call.get("id"))
    function = call["function"]
    return build_tool_call(function["name"], function.get("arguments"), call.get("id"))


def _parse_usd(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0 <= value <= 1e6 else None


def _get_reported_cost(usage: JsonDict) -> float | None:
    cost = _parse_usd(usage["cost"])
    if cost is None or not usage.get("is_byok"):
        return cost
    # With the user's own upstream key (`is_byok`), `cost` is only OpenRouter's fee.
    upstream = _parse_usd((usage.get("cost_details") or _EMPTY).get("upstream_inference_cost"))
    return None if upstream is None else cost + upstream


def _has_text(reply: JsonDict) -> bool:
    messages = (choice.get("message") or _EMPTY for choice in reply.get("choices") or ())
    return any(message.get("content") or message.get("tool_calls") for message in messages)


def _get_finish_reason(choice: JsonDict) -> Any:
    """Return the finish reason, preferring a Gemini malformed-output code.

    A gateway may change the case of that code, or send it in `native_finish_reason` with a generic
    reason such as "error".
    """
    reason = choice.get("finish_reason")
    for candidate in (choice.get("native_finish_reason"), reason):
        if (
            isinstance(candidate, str)
            and (code := candidate.rpartition(" ")[2].upper()) in _MALFORMED_REASONS
        ):
            return code
    return reason


def _get_thinking(part: JsonDict) -> Any:
    """Return the thinking text of `part`. Mistral nests it as a list of text parts."""
    thinking = part.get("thinking")
    return (
        join_texts(text_part.get("text") for text_part in thinking)
        if type(thinking) is list
        else thinking
    )


class _StreamedToolCall:
    """One tool call, assembled from its deltas."""

    def __init__(self) -> None:
        self.fields: JsonDict = {}
        self._kind, self._name = "function", None
        self._fragments: list[Any] = []

    def add_delta(self, delta: JsonDict) -> None:
        self.fields |= {key: delta[key] for key in ("id", "extra_content") if delta.get(key)}
        if delta.get("custom"):
            self._kind = "custom"
        payload = delta.get(self._kind) or _EMPTY
        self._name = self._name or payload.get("name")
        if fragment := payload.get("arguments") or payload.get("input"):
            self._fragments.append(fragment)

    def build_call(self) -> JsonDict:
        # Some servers send the arguments once, as an object.
        value = self._fragments[0] if len(self._fragments) == 1 else "".join(self._fragments)
        payload = {"name": self._name, "input" if self._kind == "custom" else "arguments": value}
        return {**self.fields, "type": self._kind, self._kind: payload}


def _merge_reasoning_details(fragments: list[JsonDict]) -> list[JsonDict]:
    """Join the consecutive fragments of each of OpenRouter's text and summary blocks."""
    blocks: list[JsonDict] = []
    for fragment in fragments:
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(fragment["type"])
        last = blocks[-1] if blocks else _EMPTY
        if key and all(last.get(name) == fragment.get(name) for name in ("type", "index")):
            text = (last.get(key) or "") + (fragment.get(key) or "")
            last |= {name: value for name, value in fragment.items() if value} | {key: text}
        else:
            blocks.append(dict(fragment))
    return blocks


class _ChatAccumulator(StreamAccumulator):
    ends_with_done = True

    def __init__(self) -> None:
        self._reply: JsonDict = {}
        self._choice: JsonDict = {}
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._reasoning_details: list[JsonDict] = []
        self._calls: list[_StreamedToolCall] = []
        self._call_by_index: dict[Any, _StreamedToolCall] = {}

    def get_error(self, event: JsonDict) -> Any:
        choices = event.get("choices")
        return event.get("error") or (choices[0].get("error") if choices else None)

    def add_event(self, event: JsonDict) -> None:
        for name in ("model", "service_tier", "system_fingerprint", "usage"):
            if value := event.get(name):
                self._reply[name] = value
        if usage := (event.get("x_groq") or _EMPTY).get("usage"):
            self._reply["usage"] = usage
        for choice in event.get("choices") or ():
            # With `n`, only the first choice is scored.
            if choice.get("index"):
                continue
            if delta := choice.get("delta"):
                self._add_delta(delta)
            if choice.get("finish_reason"):
                self._choice, self.is_complete = choice, True

    def _add_delta(self, delta: JsonDict) -> None:
        for name, value in delta.items():
            if not value:
                continue
            if name == "content" and isinstance(value, list):
                for part in value:
                    text, refusal = part.get("text"), part.get("refusal")
                    self._add_delta(
                        {"content": text, "refusal": refusal, "reasoning": _get_thinking(part)}
                    )
            elif name in ("content", "refusal"):
                self._texts[name].append(value)
                self.has_token = True
            elif name in ("reasoning", "reasoning_content") and isinstance(value, str):
                self._texts[name].append(value)
            elif name == "reasoning_details":
                self._reasoning_details += value
            elif name == "tool_calls":
                for call_delta in value:
                    self._add_call_delta(call_delta)
            elif name == "function_call" and not delta.get("tool_calls"):
                self._add_call_delta({"function": value})

    def _add_call_delta(self, delta: JsonDict) -> None:
        index, call_id = delta.get("index"), delta.get("id")
        call = self._call_by_index.get(index)
        # Gemini gives every call the same index, or none, so a new ID with a name starts a call.
        has_name = (delta.get("function") or delta.get("custom") or _EMPTY).get("name")
        if call is None or (has_name and call_id and call.fields.get("id", call_id) != call_id):
            call = self._call_by_index[index] = _StreamedToolCall()
            self._calls.append(call)
        call.add_delta(delta)
        self.has_token = True

    def build_reply(self) -> JsonDict:
        message: JsonDict = {name: "".join(parts) for name, parts in self._texts.items()}
        message["tool_calls"] = [call.build_call() for call in self._calls]
        message["reasoning_details"] = _merge_reasoning_details(self._reasoning_details)
        return {**self._reply, "choices": [{**self._choice, "message": message}]}


class OpenAI(Vendor):
    name = "openai"
    base_url: ClassVar[str | None] = "https://api.openai.com/v1"
    base_url_env = "OPENAI_BASE_URL"
    key_envs = ("OPENAI_API_KEY",)
    price_id: ClassVar[str | None] = "openai"
    counts_reasoning_separately = False
    finish_reasons = {
        "stop": "stop",
        "tool_calls": "tool_calls",
        "function_call": "tool_calls",
        "length": "length",
        "content_filter": "refused",
        # Synonyms used by OpenAI-compatible servers.
        "eos": "stop",
        "eos_token": "stop",
        "stop_sequence": "stop",
        "model_length": "length",
        **_MALFORMED_REASONS,
    }
    error_statuses = {"rate_limit_exceeded": 429}

    def build_path(self, base: str, model: str) -> str:
        return (
            base.removesuffix("/chat/completions").removesuffix("/responses") + "/chat/completions"
        )

    def build_request_body(self, model: str, request: ChatRequest) -> JsonDict:
        messages = [_convert_message(message) for message in request.messages]
        body = {**request.params, "model": model, "messages": messages}
        body.pop("stream", None)
        if request.stream:
            body["stream"] = True
            # `stream_options: null` omits the field, for a server that rejects it.
            if isinstance(options := body.pop("stream_options", _EMPTY), dict):
                body["stream_options"] = {"include_usage": True, **options}
        if request.tools:
            body["tools"] = wrap_tools(request.tools)
        if response_format := build_response_format(request):
            body["response_format"] = response_format
        return body

    def create_accumulator(self) -> StreamAccumulator:
        return _ChatAccumulator()

    def get_native_blocks(self, reply: JsonDict) -> list[JsonDict] | None:
        return [reply["choices"][0]["message"]]

    def parse_content(self, reply: JsonDict) -> ReplyContent:
        choice = reply["choices"][0]
        message = choice["message"]
        text, refusal = message.get("content"), message.get("refusal")
        if isinstance(text, list):
            refusal = refusal or join_texts(part.get("refusal") for part in text)
            text = "".join(part["text"] for part in text if part["type"] == "text")
        calls = [_parse_tool_call(call) for call in message.get("tool_calls") or ()]
        if function := message.get("function_call"):
            calls = calls or [build_tool_call(function["name"], function.get("arguments"), None)]
        reason = _get_finish_reason(choice)
        return "" if text is None else text, reason, refusal, calls

    def get_reasoning(self, reply: JsonDict) -> str | None:
        message = reply["choices"][0]["message"]
        if isinstance(parts := message.get("content"), list):
            return join_texts(map(_get_thinking, parts))
        # Some servers send both fields, with the same text.
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        return join_texts([reasoning]) if reasoning else None

    def get_billing(self, reply: JsonDict) -> Billing:
        return Billing(context=build_price_context(service_tier=reply.get("service_tier")))

    def parse_usage(self, reply: JsonDict) -> Usage:
        raw_usage = reply.get("usage") or _EMPTY
        usage = Usage(
            parse_token_count(raw_usage.get("prompt_tokens")) or None,
            parse_token_count(raw_usage.get("completion_tokens")),
        )
        if usage.output_tokens == 0 and _has_text(reply):
            usage.output_tokens = None  # a gateway's placeholder
        if details := raw_usage.get("prompt_tokens_details"):
            usage.cached_tokens = parse_token_count(details.get("cached_tokens"))
        if details := raw_usage.get("completion_tokens_details"):
            usage.reasoning_tokens = parse_token_count(details.get("reasoning_tokens"))
        if usage.reasoning_tokens:
            # xAI excludes reasoning from `completion_tokens`. `total_tokens` shows whether another
            # server does.
            total_tokens = raw_usage.get("total_tokens")
            total_with_reasoning = sum_token_counts(
                usage.input_tokens, usage.output_tokens, usage.reasoning_tokens
            )
            if (
                self.counts_reasoning_separately
                if total_tokens is None
                else total_tokens == total_with_reasoning
            ):
                usage.output_tokens = sum_token_counts(usage.output_tokens, usage.reasoning_tokens)
        if "cost" in raw_usage and (cost := _get_reported_cost(raw_usage)) is not None:
            usage.cost_usd, usage.cost_source = cost, "measured"
        return usage

    def count_cache_write_tokens(self, reply: JsonDict) -> int:
        details = (reply.get("usage") or _EMPTY).get("prompt_tokens_details")
        return (parse_token_count(details.get("cache_write_tokens")) or 0) if details else 0

    def detect_prompt_truncation(
        self, request: ChatRequest, reply: JsonDict, usage: Usage
    ) -> str | None:
        if reply.get("system_fingerprint") == "fp_ollama":
            return detect_compatible_api_truncation(request, usage)
        return None


class Azure(OpenAI):
    name = "azure"
    base_url = None
    base_url_env = "AZURE_OPENAI_ENDPOINT"
    key_envs = ("AZURE_OPENAI_API_KEY",)
    price_id = "azure"

    def build_headers(self, key: str | None) -> dict[str, str]:
        return {"api-key": key} if key else {}

    def build_path(self, base: str, model: str) -> str:
        return super().build_path("/openai/v1" if base in ("", "/openai") else base, model)

    def get_billed_model(self, model: str, reply: JsonDict) -> str:
        # Use the reply's model: a deployment can have any name, even that of another model.
        return str(reply.get("model") or model)


class Groq(OpenAI):
    name = "groq"
    base_url = "https://api.groq.com/openai/v1"
    base_url_env = "GROQ_BASE_URL"
    key_envs = ("GROQ_API_KEY",)
    price_id = "groq"

    def build_path(self, base: str, model: str) -> str:
        # Groq's SDKs accept a base URL without a path.
        return super().build_path(base or "/openai/v1", model)


class XAI(OpenAI):
    name = "xai"
    base_url = "https://api.x.ai/v1"
    base_url_env = "XAI_BASE_URL"
    key_envs = ("XAI_API_KEY",)
    price_id = "x-ai"
    counts_reasoning_separately = True


class OpenRouter(OpenAI):
    name = "openrouter"
    base_url = "https://openrouter.ai/api/v1"
    base_url_env = "OPENROUTER_BASE_URL"
    key_envs = ("OPENROUTER_API_KEY",)
    price_id = "openrouter"
    reports_cost = True
