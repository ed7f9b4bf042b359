"""OpenAI's Responses API, translated from and to the chat format."""

import re
from collections.abc import Iterator
from typing import Any

from engine.core.answers import ToolCall
from engine.core.usage import Usage
from engine.providers.base import (
    OUTPUT_LIMIT_PARAMS,
    Billing,
    ChatMessage,
    ChatRequest,
    CustomToolCall,
    HostedCall,
    JsonDict,
    ReplyContent,
    StreamAccumulator,
    Vendor,
    build_custom_tool_call,
    build_tool_call,
    format_tool_arguments,
    get_message_text,
    get_tool_function,
    join_texts,
    parse_token_count,
    pop_nested_params,
)
from engine.providers.vendors.openai import (
    XAI,
    Azure,
    Groq,
    OpenAI,
    OpenRouter,
    build_response_format,
)

_MIN_OUTPUT_TOKENS = 16
_USE_CHAT_HINT = "set `api: chat` on the provider"
# Parameters that only Chat Completions has, each with the values that have no effect.
_CHAT_ONLY_PARAMS: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "frequency_penalty": (0,),
    "function_call": (),
    "functions": ([],),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "n": (1,),
    "prediction": (),
    "presence_penalty": (0,),
    "seed": (),
    "stop": ([],),
    "web_search_options": (),
}
_CHAT_ONLY_MODELS = r"gpt-(audio|.*-audio-|.*-search-(preview|api))"
# The other calls that wait for the client are those with a `call_id` and no output item.
_CLIENT_CALL_TYPES = ("function_call", "custom_tool_call", "mcp_approval_request")
# The fields of a built-in tool's call that are not its arguments.
_NON_ARGUMENT_FIELDS = frozenset({
    "type", "id", "call_id", "status", "caller", "created_by", "execution", "environment",
    "container_id", "pending_safety_checks", "result", "results", "output", "outputs", "error",
})  # fmt: skip
_TOKEN_EVENTS = frozenset(
    f"response.{name}.delta"
    for name in ("output_text", "refusal", "function_call_arguments", "custom_tool_call_input")
)
_FINAL_EVENTS = frozenset(("response.completed", "response.incomplete", "response.failed"))
_CHAT_USAGE_NAMES = {
    "input_tokens": "prompt_tokens",
    "input_tokens_details": "prompt_tokens_details",
    "output_tokens": "completion_tokens",
    "output_tokens_details": "completion_tokens_details",
}
_INVALID_REQUEST_CODES = (
    *("invalid_prompt", "invalid_request_error", "data_residency_mismatch", "empty_image_file"),
    *("invalid_image", "invalid_image_format", "invalid_image_mode", "invalid_base64_image"),
    *("image_too_large", "image_too_small", "image_file_too_large", "image_parse_error"),
    "unsupported_image_media_type",
)


def _is_neutral(name: str, value: Any) -> bool:
    return value is None or value in _CHAT_ONLY_PARAMS.get(name, ())


def find_chat_only_params(model: str, params: JsonDict) -> dict[str, str]:
    """Map each name in `params` that requires Chat Completions, or "model", to its fix."""
    reasons = {
        name: f"The Responses API has no such parameter. Remove it, or {_USE_CHAT_HINT}."
        for name, value in params.items()
        if name in _CHAT_ONLY_PARAMS and not _is_neutral(name, value)
    }
    for name in (*OUTPUT_LIMIT_PARAMS, "max_output_tokens"):
        if type(limit := params.get(name)) is int and limit < _MIN_OUTPUT_TOKENS:
            reasons[name] = (
                f"The Responses API requires at least {_MIN_OUTPUT_TOKENS}, and this is "
                f"{limit}. Raise it, or {_USE_CHAT_HINT}."
            )
    if re.match(_CHAT_ONLY_MODELS, model):
        reasons["model"] = f"The Responses API does not have this model, so {_USE_CHAT_HINT}."
    return reasons


def _flatten_typed(value: Any) -> Any:
    """Turn chat's `{type: T, T: {...}}` into `{type: T, ...}`. Other values are unchanged."""
    kind = value.get("type") if isinstance(value, dict) else None
    if isinstance(kind, str) and isinstance(fields := value.get(kind), dict):
        return {**fields, "type": kind}
    return value


def _convert_tool(tool: Any) -> Any:
    if isinstance(tool, dict) and (function := get_tool_function(tool)):
        # Chat Completions is not strict by default, and this API is.
        return {
            **function,
            "type": "function",
            "parameters": function.get("parameters") or {"type": "object", "properties": {}},
            "strict": function.get("strict") or False,
        }
    tool = _flatten_typed(tool)
    if isinstance(tool, dict) and "format" in tool:
        return {**tool, "format": _flatten_typed(tool["format"])}
    return tool


def _convert_tool_choice(choice: Any) -> Any:
    choice = _flatten_typed(choice)
    if isinstance(choice, dict) and isinstance(tools := choice.get("tools"), list):
        return {**choice, "tools": [_flatten_typed(tool) for tool in tools]}
    return choice


def _convert_part(part: JsonDict) -> JsonDict:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    image = part["image_url"]
    return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto")}


def _iter_input_items(messages: list[ChatMessage]) -> Iterator[JsonDict]:
    custom_call_ids: set[str | None] = set()
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "assistant":
            calls = message.get("tool_calls") or ()
            custom_call_ids.update(call.id for call in calls if isinstance(call, CustomToolCall))
            yield from message.get("native") or _iter_assistant_items(message)
            continue
        value = content if isinstance(content, str) else [_convert_part(part) for part in content]
        if role == "tool":
            call_id = message["tool_call_id"]
            call_type = "custom_tool_call" if call_id in custom_call_ids else "function_call"
            yield {"type": f"{call_type}_output", "call_id": call_id, "output": value}
        else:
            # A system message stays in `input`, where JSON mode looks for the word "JSON".
            yield {"role": role, "content": value}


def _iter_assistant_items(message: ChatMessage) -> Iterator[JsonDict]:
    text, calls = get_message_text(message), message.get("tool_calls") or ()
    if text or not calls:
        yield {"role": "assistant", "content": text}
    for call in calls:
        item = {"call_id": call.id, "name": call.name}
        if isinstance(call, CustomToolCall):
            yield {"type": "custom_tool_call", **item, "input": call.arguments}
        else:
            yield {"type": "function_call", **item, "arguments": format_tool_arguments(call)}


def _select_items(reply: JsonDict, *types: str) -> list[JsonDict]:
    return [item for item in reply["output"] if item["type"] in types]


def _is_call(item: JsonDict) -> bool:
    return bool(item["type"].endswith("_call")) or item["type"] in _CLIENT_CALL_TYPES


def _select_calls(reply: JsonDict, *, is_hosted: bool) -> list[JsonDict]:
    """Return the calls that the provider executed, or those that wait for the client."""
    items = reply["output"]
    answered_ids = {item.get("call_id") for item in items if item["type"].endswith("_output")}

    def is_hosted_call(item: JsonDict) -> bool:
        if item["type"] in _CLIENT_CALL_TYPES:
            return False
        if execution := item.get("execution"):
            return bool(execution != "client")
        return not item.get("call_id") or item["call_id"] in answered_ids

    return [item for item in items if _is_call(item) and is_hosted_call(item) == is_hosted]


def _parse_call(item: JsonDict) -> ToolCall:
    """Parse a call. A built-in tool is named by the item's type, as in `shell_call`."""
    call_id = item.get("call_id")
    if item["type"] == "custom_tool_call":
        return build_custom_tool_call(item["name"], item["input"], call_id)
    if item["type"] in (*_CLIENT_CALL_TYPES, "mcp_call"):
        return build_tool_call(item["name"], item.get("arguments"), call_id)
    fields = {key: value for key, value in item.items() if key not in _NON_ARGUMENT_FIELDS}
    name = item["type"].removesuffix("_call")
    return build_tool_call(name, fields.get("arguments", fields), call_id)


def _to_chat_usage(reply: JsonDict) -> JsonDict:
    raw_usage = reply.get("usage") or {}
    return {"usage": {_CHAT_USAGE_NAMES.get(key, key): value for key, value in raw_usage.items()}}


class _ResponsesAccumulator(StreamAccumulator):
    """Takes the reply from the final event, which repeats all of it."""

    def __init__(self) -> None:
        self._reply: JsonDict = {}
        self._items: list[JsonDict] = []

    def get_error(self, event: JsonDict) -> Any:
        return event.get("error") or (event if event.get("type") == "error" else None)

    def add_event(self, event: JsonDict) -> None:
        kind = event.get("type")
        if kind in _TOKEN_EVENTS:
            self.has_token = self.has_token or bool(event["delta"])
        elif kind == "response.output_item.added":
            self.has_token = self.has_token or event["item"]["type"] in _CLIENT_CALL_TYPES
        elif kind == "response.output_item.done":
            self._items.append(event["item"])
        elif kind in _FINAL_EVENTS:
            self.is_complete = True
            self._reply = {"status": kind.removeprefix("response."), **event["response"]}

    def build_reply(self) -> JsonDict:
        # Some gateways leave the final `output` empty. Without items, the text must not be blank.
        output = self._reply.get("output") or self._items or (None if self.has_token else [])
        return {**self._reply, "output": output}


class Responses(OpenAI):
    finish_reasons = {
        "completed": "stop",
        "max_output_tokens": "length",
        "content_filter": "refused",
    }
    unfinished_reasons = ("incomplete", "max_messages", "reasoning_deadline_exceeded", "steered")
    error_statuses = {**OpenAI.error_statuses, **dict.fromkeys(_INVALID_REQUEST_CODES, 400)}

    def build_path(self, base: str, model: str) -> str:
        return super().build_path(base, model).removesuffix("/chat/completions") + "/responses"

    def find_unsupported_params(self, model: str, params: JsonDict) -> dict[str, str]:
        reasons = find_chat_only_params(model, params)
        if params.get("background"):
            reasons["background"] = "Background responses are not polled. Remove it."
        return reasons

    def build_request_body(self, model: str, request: ChatRequest) -> JsonDict:
        body = {
            "max_output_tokens" if name in OUTPUT_LIMIT_PARAMS else name: value
            for name, value in request.params.items()
            if not _is_neutral(name, value) and name not in ("messages", "stream", "stream_options")
        }
        if "reasoning_effort" in body:
            effort = body.pop("reasoning_effort")
            body["reasoning"] = {**pop_nested_params(body, "reasoning"), "effort": effort}
        text = pop_nested_params(body, "text")
        if "verbosity" in body:
            text["verbosity"] = body.pop("verbosity")
        params_format = body.pop("response_format", None)
        if response_format := build_response_format(request) or params_format:
            text["format"] = _flatten_typed(response_format)
        if text:
            body["text"] = text
        if body.pop("logprobs", None):
            body.setdefault("include", ["message.output_text.logprobs"])
        if isinstance(tools := request.tools or body.get("tools"), list):
            body["tools"] = [_convert_tool(tool) for tool in tools]
        if "tool_choice" in body:
            body["tool_choice"] = _convert_tool_choice(body["tool_choice"])
        if request.stream:
            body["stream"] = True
        # Without `store: false`, OpenAI keeps each reply for 30 days.
        body.setdefault("store", False)
        return {**body, "model": model, "input": list(_iter_input_items(request.messages))}

    def create_accumulator(self) -> StreamAccumulator:
        return _ResponsesAccumulator()

    def parse_content(self, reply: JsonDict) -> ReplyContent:
        messages = _select_items(reply, "message")
        # Commentary is a progress note, so it is the text only if there is no answer.
        answers = [message for message in messages if message.get("phase") != "commentary"]
        parts = [part for message in answers or messages for part in message["content"]]
        text = "".join(part["text"] for part in parts if part["type"] == "output_text")
        calls = [_parse_call(item) for item in _select_calls(reply, is_hosted=False)]
        reason = (reply.get("incomplete_details") or {}).get("reason") or reply.get("status")
        return text, reason, join_texts(part.get("refusal") for part in parts), calls

    def get_reasoning(self, reply: JsonDict) -> str | None:
        return join_texts(
            part.get("text")
            for item in _select_items(reply, "reasoning")
            for part in item.get("content") or item.get("summary") or ()
        )

    def iter_hosted_calls(self, reply: JsonDict) -> Iterator[HostedCall]:
        for item in _select_calls(reply, is_hosted=True):
            if item.get("error") or item.get("status") == "failed":
                yield HostedCall(_parse_call(item), True)
            else:
                # With a `call_id`, `status` describes the call's generation, not its execution.
                is_completed = item.get("status") == "completed" and not item.get("call_id")
                yield HostedCall(_parse_call(item), False if is_completed else None)

    def get_native_blocks(self, reply: JsonDict) -> list[JsonDict] | None:
        # An unstored reasoning item that has only an ID cannot be looked up: sending it is a 404.
        has_only_id = any(
            not (item.get("encrypted_content") or item.get("content"))
            for item in _select_items(reply, "reasoning")
        )
        return None if has_only_id else reply["output"]

    def parse_usage(self, reply: JsonDict) -> Usage:
        usage = super().parse_usage(_to_chat_usage(reply))
        if usage.output_tokens == 0 and reply.get("output"):
            usage.output_tokens = None  # a gateway's placeholder
        return usage

    def count_cache_write_tokens(self, reply: JsonDict) -> int:
        return super().count_cache_write_tokens(_to_chat_usage(reply))

    def get_billing(self, reply: JsonDict) -> Billing:
        web_search = (reply.get("tool_usage") or {}).get("web_search") or {}
        search_count = parse_token_count(web_search.get("num_requests"))
        if search_count is None:
            search_count = sum(
                item["type"] == "web_search_call"
                and (item.get("action") or {}).get("type", "search") == "search"
                for item in reply.get("output") or ()
            )
        return super().get_billing(reply)._replace(web_searches=search_count)


class AzureResponses(Responses, Azure):
    pass


class GroqResponses(Responses, Groq):
    pass


class XAIResponses(Responses, XAI):
    pass


class OpenRouterResponses(Responses, OpenRouter):
    pass


RESPONSES_VENDORS: dict[str, Vendor] = {
    vendor.name: vendor
    for vendor in (
        Responses(),
        AzureResponses(),
        GroqResponses(),
        XAIResponses(),
        OpenRouterResponses(),
    )
}
