"""Provider-neutral chat types, the Vendor base class and shared wire-format helpers."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Final, Literal, NamedTuple, NotRequired, ReadOnly, TypedDict

from engine.core.answers import Finish, ToolCall
from engine.core.spec import to_storable, to_storable_text
from engine.core.usage import Usage, sum_usage

JsonDict = dict[str, Any]
OUTPUT_LIMIT_PARAMS: Final = ("max_tokens", "max_completion_tokens")
# Exceptions raised by parsing a reply that does not have the documented structure.
MALFORMED_REPLY_ERRORS: Final = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
# orjson is not used because it rejects a reply that contains a lone surrogate.
_decode_json = json.JSONDecoder().decode
_OPENAI_ONLY_PARAMS: Final = frozenset({
    "audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs",
    "metadata", "modalities", "moderation", "n", "prediction", "presence_penalty",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier",
    "seed", "store", "stream_options", "top_logprobs", "user", "verbosity", "web_search_options",
})  # fmt: skip

# (text, the server's finish reason, refusal text, tool calls)
ReplyContent = tuple[str, Any, str | None, list[ToolCall]]


@dataclass(slots=True)
class CustomToolCall(ToolCall):
    """A call to one of OpenAI's custom tools, whose `arguments` are free text by design."""


class HostedCall(NamedTuple):
    """A call that the provider itself executed, such as a web search."""

    call: ToolCall
    # None if the reply does not report the outcome.
    is_error: bool | None


class ChatMessage(TypedDict):
    """A message in OpenAI's chat format, which each vendor translates.

    `content` is text, or a list of `{type: text, text}` and `{type: image_url, image_url: {url}}`
    parts with data URLs. An assistant message may have `tool_calls`, and `native` from its
    ChatReply. A tool message has `tool_call_id` and the tool's `name`.
    """

    role: ReadOnly[Literal["system", "user", "assistant", "tool"]]
    content: ReadOnly[str | list[JsonDict]]
    tool_calls: NotRequired[list[ToolCall]]
    native: NotRequired[list[JsonDict] | None]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


@dataclass(slots=True)
class ChatRequest:
    """A chat request, with `params` and `tools` in OpenAI's format.

    `schema` and `prefer_temperature_zero` are dropped if the server rejects them.
    `output_schema` is the user's, so it is never dropped.
    """

    messages: list[ChatMessage]
    params: JsonDict = field(default_factory=dict)
    tools: list[JsonDict] = field(default_factory=list)
    schema: JsonDict | None = None
    prefer_temperature_zero: bool = False
    stream: bool = False
    output_schema: JsonDict | None = None


@dataclass(slots=True)
class ChatReply:
    """A chat reply.

    `refusal` is the model's text. `finish_detail` is written by Evalworks and includes the
    provider's code. `native` holds the vendor's own blocks of a reply with tool calls, such as
    signed reasoning, which the next request sends back verbatim.
    """

    text: str
    finish: Finish
    usage: Usage = field(default_factory=Usage)
    latency_ms: float = 0
    refusal: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None
    finish_detail: str | None = None
    ttft_ms: float | None = None
    native: list[JsonDict] | None = None
    hosted_calls: Sequence[HostedCall] = ()


def join_replies(parts: list[ChatReply]) -> ChatReply:
    """Merge the `parts` of a generation that took several requests."""
    ttft_ms, elapsed_ms = None, 0.0
    for part in parts:
        if ttft_ms is None and part.ttft_ms is not None:
            ttft_ms = elapsed_ms + part.ttft_ms
        elapsed_ms += part.latency_ms
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        usage=sum_usage([part.usage for part in parts]),
        latency_ms=elapsed_ms,
        ttft_ms=ttft_ms,
        native=[block for part in parts for block in part.native or ()] or None,
        tool_calls=[call for part in parts for call in part.tool_calls],
        hosted_calls=tuple(call for part in parts for call in part.hosted_calls),
        reasoning="".join(part.reasoning or "" for part in parts) or None,
    )


def parse_reply_json(text: str) -> Any:
    """Return the value of the JSON `text`, or None if it is not JSON."""
    try:
        return _decode_json(text)
    except ValueError, RecursionError:
        return None


def get_output_limit(params: JsonDict) -> int:
    """Return the limit on output tokens in `params`, or 0 if there is none."""
    names = (*OUTPUT_LIMIT_PARAMS, "max_output_tokens")
    return max(parse_token_count(params.get(name)) or 0 for name in names)


def parse_token_count(value: Any) -> int | None:
    """Return `value` if it is a valid token count, otherwise None."""
    return value if type(value) is int and 0 <= value < 2**31 else None


def sum_token_counts(tokens: Any, *optional_counts: Any) -> int | None:
    """Return `tokens` plus the valid `optional_counts`, or None if `tokens` is invalid."""
    base_count = parse_token_count(tokens)
    return (
        None
        if base_count is None
        else base_count + sum(parse_token_count(part) or 0 for part in optional_counts)
    )


def join_texts(parts: Iterable[Any]) -> str | None:
    """Join the non-empty strings in `parts`, skipping other values.

    Return None if there are none.
    """
    return "\n\n".join(part for part in parts if part and isinstance(part, str)) or None


def build_price_context(**values: Any) -> tuple[tuple[str, str], ...]:
    return tuple((key, value.lower()) for key, value in values.items() if isinstance(value, str))


def build_tool_call(name: str, arguments: Any, id: Any) -> ToolCall:
    """Build a ToolCall from `arguments`, given as JSON text or a value.

    Arguments that cannot be stored as JSON are kept as text.
    """
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    try:
        value = to_storable(json.loads(text or "{}"))
    except ValueError, RecursionError:
        value = to_storable_text(text)
    return ToolCall(to_storable_text(name), value, to_storable_text(str(id)) if id else None)


def build_custom_tool_call(name: str, text: str, id: Any) -> CustomToolCall:
    call_id = to_storable_text(str(id)) if id else None
    return CustomToolCall(to_storable_text(name), to_storable_text(text), call_id)


def get_tool_function(tool: JsonDict) -> JsonDict | None:
    """Return the function of a wrapped or bare OpenAI-style `tool`, or None for other tools."""
    if isinstance(function := tool.get("function"), dict):
        return function
    if "name" in tool and tool.get("type", "function") == "function" and "input_schema" not in tool:
        return {key: value for key, value in tool.items() if key != "type"}
    return None


def wrap_tools(tools: list[JsonDict]) -> list[JsonDict]:
    return [
        {"type": "function", "function": function}
        if (function := get_tool_function(tool))
        else tool
        for tool in tools
    ]


def get_chosen_tool_name(choice: Any) -> str | None:
    """Return the function name in an OpenAI-style `tool_choice`, or None."""
    function = choice.get("function") if isinstance(choice, dict) else None
    return function.get("name") if isinstance(function, dict) else None


def format_tool_arguments(call: ToolCall) -> str:
    """Return the arguments of `call` as JSON text."""
    arguments = call.arguments
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def get_message_text(message: ChatMessage) -> str:
    """Return the text of `message`, without its images."""
    if isinstance(content := message["content"], str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text")


def parse_image_part(part: JsonDict) -> tuple[str, str]:
    """Return the media type and the base64 data of an `image_url` part."""
    header, _, data = part["image_url"]["url"].partition(",")
    return header.removeprefix("data:").partition(";")[0], data


def split_system_prompt(messages: Sequence[ChatMessage]) -> tuple[str, list[ChatMessage]]:
    system = "\n\n".join(
        get_message_text(message) for message in messages if message["role"] == "system"
    )
    return system, [message for message in messages if message["role"] != "system"]


def get_content_parts(message: ChatMessage) -> list[JsonDict]:
    """Return the content of `message` as parts. An assistant's blank text is left out."""
    content = message["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if message["role"] == "user" and len(parts) == 1:
        return parts
    return [part for part in parts if part["type"] != "text" or part["text"].strip()]


def group_turns(
    messages: Iterable[ChatMessage], convert_message: Callable[[ChatMessage], list[JsonDict]]
) -> list[tuple[str, list[JsonDict]]]:
    """Return alternating (role, blocks) turns, none empty. Tool results have the role "user"."""
    turns: list[tuple[str, list[JsonDict]]] = []
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        blocks = message.get("native") or convert_message(message)
        if turns and turns[-1][0] == role:
            turns[-1][1].extend(blocks)
        elif blocks:
            turns.append((role, list(blocks)))
    return turns


def find_openai_only_params(params: JsonDict, *, supported: Iterable[str] = ()) -> dict[str, str]:
    """Map each Chat Completions parameter in `params` that is not `supported` to its fix."""
    unsupported_names = _OPENAI_ONLY_PARAMS.difference(supported)
    return {
        name: "The provider's API has no such parameter. "
        + ("Set sampling.samples instead." if name == "n" else "Remove it.")
        for name in params
        if name in unsupported_names
    }


def to_camel_case(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def rename_params(params: JsonDict, *, limit_name: str, stop_name: str) -> JsonDict:
    """Copy `params` without `stream`, using the vendor's `limit_name` and `stop_name`."""
    vendor_names = {**dict.fromkeys(OUTPUT_LIMIT_PARAMS, limit_name), "stop": stop_name}
    vendor_params = {
        vendor_names.get(key, key): value for key, value in params.items() if key != "stream"
    }
    if isinstance(vendor_params.get(stop_name), str):
        vendor_params[stop_name] = [vendor_params[stop_name]]
    return vendor_params


def pop_response_schema(request: ChatRequest, params: JsonDict) -> JsonDict | None:
    """Remove `response_format` from `params` and return the response schema.

    The schema is {} if any JSON is accepted, and None if JSON is not requested.
    """
    match params.pop("response_format", None):
        case _ if request.output_schema is not None:
            return request.output_schema
        case _ if request.schema is not None:
            return request.schema
        case {"json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object"}:
            return {}
    return None


def pop_nested_params(params: JsonDict, key: str) -> JsonDict:
    """Remove `key` from `params` and return a copy of its dict value, or {}."""
    value = params.pop(key, None)
    return dict(value) if isinstance(value, dict) else {}


class Billing(NamedTuple):
    """Pricing inputs in addition to Usage. `context` is genai-prices' `price_context`."""

    cache_write_1h_tokens: int = 0
    web_searches: int = 0
    context: tuple[tuple[str, str], ...] = ()


class StreamAccumulator(ABC):
    """Folds the events of one stream into the JSON of the vendor's unstreamed reply.

    `add_event` sets `has_token` at the first text, refusal or tool call (reasoning does not count),
    and `is_complete` once the protocol says that the generation ended.
    """

    # Whether `data: [DONE]` is enough to show that the stream is complete.
    ends_with_done: ClassVar[bool] = False
    has_token = False
    is_complete = False

    @abstractmethod
    def add_event(self, event: JsonDict) -> None:
        """Add an event for which `get_error` returned None."""

    @abstractmethod
    def build_reply(self) -> JsonDict:
        """Return the reply so far. For a broken stream, only its usage is read."""

    def get_error(self, event: JsonDict) -> Any:
        """Return the error object that `event` reports, or None."""
        return event.get("error")


class BinaryEventDecoder(ABC):
    """Decodes a stream that is neither SSE nor NDJSON."""

    @abstractmethod
    def decode_chunk(self, chunk: bytes) -> Iterable[JsonDict]:
        """Return the events that `chunk` completes. Raise ValueError if it is corrupt."""


class Vendor(ABC):
    """Translates requests and replies for one provider API, without I/O.

    List each subclass in `vendors.VENDORS`. Its parsers may assume the documented reply
    structure, because ModelClient catches parsing exceptions.
    """

    name: ClassVar[str]
    base_url: ClassVar[str | None]
    base_url_env: ClassVar[str | None] = None
    key_envs: ClassVar[tuple[str, ...]]
    needs_key: ClassVar[bool] = True
    # The provider ID in genai-prices, or None if it has no list prices.
    price_id: ClassVar[str | None] = None
    reports_cost: ClassVar[bool] = False
    # Maps the server's finish reasons to Finish values. An unlisted reason is an error.
    finish_reasons: ClassVar[Mapping[str, Finish]]
    # Finish reasons after which `build_continuation` resumes the generation.
    unfinished_reasons: ClassVar[tuple[str, ...]] = ()
    # Finish reasons that mean the account can make no more calls.
    account_disabled_reasons: ClassVar[tuple[str, ...]] = ()
    # Maps the codes of errors that arrive inside HTTP 200 to the status that they stand for.
    error_statuses: ClassVar[Mapping[str, int]] = {}
    # The path of the version endpoint, if some server versions are unsupported.
    version_path: ClassVar[str | None] = None

    def resolve_base_url(self, value: str) -> str:
        """Return the base URL for `value`, read from the `base_url_env` variable."""
        return value

    def build_headers(self, key: str | None) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    @abstractmethod
    def build_path(self, base: str, model: str) -> str:
        """Return the request path. `base` is the base URL's path without a trailing slash."""

    def build_stream_url(self, url: str) -> str:
        """Return the URL of streamed requests, given the `url` of unstreamed ones."""
        return url

    def find_unsupported_params(self, model: str, params: JsonDict) -> dict[str, str]:
        """Map each name in `params` that this API cannot accept to a sentence with the fix.

        The name "model" stands for `model` itself. `params` includes the request's `tools`.
        """
        return {}

    def find_schema_problem(self, schema: JsonDict) -> str | None:
        """Return why this API cannot apply the output `schema`, with the fix, or None."""
        return None

    @abstractmethod
    def build_request_body(self, model: str, request: ChatRequest) -> JsonDict:
        """Return the body. It asks for a stream if `request.stream` is set."""

    @abstractmethod
    def create_accumulator(self) -> StreamAccumulator: ...

    def create_event_decoder(self) -> BinaryEventDecoder | None:
        """Return a decoder for one stream, or None if the API streams SSE or NDJSON."""
        return None

    @abstractmethod
    def parse_content(self, reply: JsonDict) -> ReplyContent: ...

    @abstractmethod
    def parse_usage(self, reply: JsonDict) -> Usage: ...

    def get_reasoning(self, reply: JsonDict) -> str | None:
        """Return the reasoning that `reply` has separately from its text, or None."""
        return None

    def iter_hosted_calls(self, reply: JsonDict) -> Iterable[HostedCall]:
        return ()

    def get_native_blocks(self, reply: JsonDict) -> list[JsonDict] | None:
        """Return what must be sent back with the tool calls of `reply`, or None."""
        return None

    def can_omit_finish_reason(self, reply: JsonDict) -> bool:
        """Return whether `reply` is complete even without a finish reason."""
        return True

    def build_continuation(self, body: JsonDict, reply: JsonDict) -> JsonDict | None:
        """Return the request body that resumes the unfinished `reply` to `body`, or None."""
        return None

    def get_billing(self, reply: JsonDict) -> Billing:
        return Billing()

    def count_cache_write_tokens(self, reply: JsonDict) -> int:
        """Count the input tokens written to a cache, which are priced separately."""
        return 0

    def get_billed_model(self, model: str, reply: JsonDict) -> str:
        return model

    def detect_prompt_truncation(
        self, request: ChatRequest, reply: JsonDict, usage: Usage
    ) -> str | None:
        """Return a hint if the server may have truncated the prompt, otherwise None."""
        return None

    def detect_unsupported_version(self, version: JsonDict) -> str | None:
        """Return a hint if `version`, the reply from `version_path`, is unsupported."""
        return None
