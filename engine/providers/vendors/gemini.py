"""Google's Gemini API."""

import re
from functools import partial
from itertools import groupby
from typing import Any, ClassVar
from urllib.parse import quote

from engine.core.usage import Usage
from engine.providers.base import (
    Billing,
    ChatMessage,
    ChatRequest,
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

_TOP_LEVEL_PARAMS = (
    "safetySettings",
    "toolConfig",
    "cachedContent",
    "serviceTier",
    "labels",
    "modelArmorConfig",
)
_SUPPORTED_OPENAI_PARAMS = (
    "frequency_penalty",
    "presence_penalty",
    "seed",
    "n",
    "logprobs",
    "top_logprobs",
)
_THINKING_LEVELS = ("minimal", "low", "medium", "high", "xhigh")
# Gemini 2 has no thinking levels. These are the budgets of Google's OpenAI-compatible API.
_THINKING_BUDGETS = {"none": 0, "minimal": 1024, "low": 1024, "medium": 8192, "high": 24_576}
_FUNCTION_CALLING_MODES = {"auto": "AUTO", "required": "ANY", "none": "NONE"}
_ROLES = {"user": "user", "assistant": "model"}


def _get_thinking_configs(model: str) -> dict[str, JsonDict]:
    """Map each `reasoning_effort` that `model` accepts to its `thinkingConfig`."""
    if "gemini-2" in model:
        return {effort: {"thinkingBudget": budget} for effort, budget in _THINKING_BUDGETS.items()}
    levels = {effort: {"thinkingLevel": effort.upper()} for effort in _THINKING_LEVELS}
    return {"none": {"thinkingBudget": 0}, **levels}


def _build_generation_config(model: str, params: JsonDict) -> JsonDict:
    """Translate the OpenAI-style names in `params`, whose keys are in camel case."""
    config = dict(params)
    config.pop("parallelToolCalls", None)
    # Gemini's own `logprobs` is a count, like OpenAI's `top_logprobs`.
    if isinstance(config.get("logprobs"), bool):
        config["responseLogprobs"] = config.pop("logprobs")
    for openai_name, gemini_name in (("n", "candidateCount"), ("topLogprobs", "logprobs")):
        if openai_name in config:
            config[gemini_name] = config.pop(openai_name)
    config.update(pop_nested_params(config, "generationConfig"))
    if effort := config.pop("reasoningEffort", None):
        thinking = pop_nested_params(config, "thinkingConfig")
        # The API rejects a level together with a budget.
        if not {"thinkingLevel", "thinkingBudget"} & set(map(to_camel_case, thinking)):
            thinking |= _get_thinking_configs(model).get(str(effort), {"thinkingLevel": effort})
        config["thinkingConfig"] = thinking
    return config


def _convert_part(part: JsonDict) -> JsonDict:
    if part["type"] == "text":
        return {"text": part["text"]}
    media_type, data = parse_image_part(part)
    return {"inlineData": {"mimeType": media_type, "data": data}}


def _convert_message(message: ChatMessage, native_call_ids: set[str | None]) -> list[JsonDict]:
    if message["role"] == "tool":
        response = {"name": message["name"], "response": {"output": get_message_text(message)}}
        # Many models give a call no ID, and the response must then have none.
        if (call_id := message["tool_call_id"]) in native_call_ids:
            response["id"] = call_id
        return [{"functionResponse": response}]
    return [_convert_part(part) for part in get_content_parts(message)] + [
        {"functionCall": {"name": call.name, "args": call.arguments}}
        for call in message.get("tool_calls", ())
    ]


def _convert_messages(messages: list[ChatMessage]) -> list[JsonDict]:
    native_call_ids = {
        part["functionCall"].get("id")
        for message in messages
        for part in message.get("native") or ()
        if part.get("functionCall")
    }
    turns = group_turns(messages, partial(_convert_message, native_call_ids=native_call_ids))
    return [{"role": _ROLES[role], "parts": parts} for role, parts in turns]


def _build_function_declaration(function: JsonDict) -> JsonDict:
    names = {"name": "name", "description": "description", "parameters": "parametersJsonSchema"}
    return {
        gemini_name: function[openai_name]
        for openai_name, gemini_name in names.items()
        if function.get(openai_name)
    }


def _convert_tools(tools: list[JsonDict]) -> list[JsonDict]:
    functions = [
        _build_function_declaration(function)
        for tool in tools
        if (function := get_tool_function(tool))
    ]
    native_tools = [tool for tool in tools if not get_tool_function(tool)]
    return [{"functionDeclarations": functions}, *native_tools] if functions else native_tools


def _convert_tool_choice(choice: Any) -> JsonDict:
    if name := get_chosen_tool_name(choice):
        return {"mode": "ANY", "allowedFunctionNames": [name]}
    return {"mode": _FUNCTION_CALLING_MODES.get(str(choice), choice)}


def _get_candidate(reply: JsonDict) -> JsonDict:
    return next(iter(reply.get("candidates") or ()), {})


def _get_parts(candidate: JsonDict) -> list[JsonDict]:
    return (candidate.get("content") or {}).get("parts") or []


def _get_text_kind(part: JsonDict) -> str | None:
    """Return "thought" or "answer" for plain text. A part with a signature must not be merged."""
    if "text" not in part or part.keys() - {"text", "thought"}:
        return None
    return "thought" if part.get("thought") else "answer"


class _ResponseAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        self._response: JsonDict = {}
        self._candidate: JsonDict = {}
        self._parts: list[JsonDict] = []

    def add_event(self, event: JsonDict) -> None:
        self._response |= event
        for candidate in event.get("candidates") or ():
            if not candidate.get("index"):
                self._add_candidate(candidate)
        if (event.get("promptFeedback") or {}).get("blockReason"):
            self.is_complete = True

    def _add_candidate(self, candidate: JsonDict) -> None:
        parts = _get_parts(candidate)
        if parts:
            # Resuming from an earlier token would repeat these parts.
            self._candidate.pop("continuationToken", None)
        self._parts += parts
        self._candidate |= {key: value for key, value in candidate.items() if value is not None}
        self.has_token = self.has_token or any(
            part.get("functionCall") or (part.get("text") and not part.get("thought"))
            for part in parts
        )
        self.is_complete = any(map(self._candidate.get, ("finishReason", "continuationToken")))

    def build_reply(self) -> JsonDict:
        parts: list[JsonDict] = []
        for kind, group in groupby(self._parts, _get_text_kind):
            adjacent_parts = list(group)
            if kind is None:
                parts += adjacent_parts
            elif text := "".join(part["text"] for part in adjacent_parts):
                parts.append({**adjacent_parts[0], "text": text})
        candidate = {**self._candidate, "content": {"role": "model", "parts": parts}}
        return {**self._response, "candidates": [candidate] if self._candidate else []}


class Gemini(Vendor):
    name = "gemini"
    base_url: ClassVar[str | None] = "https://generativelanguage.googleapis.com"
    base_url_env = "GOOGLE_GEMINI_BASE_URL"
    key_envs: ClassVar[tuple[str, ...]] = ("GOOGLE_API_KEY", "GEMINI_API_KEY")
    price_id = "google"
    finish_reasons = {
        "STOP": "stop",
        "MAX_TOKENS": "length",
        "MALFORMED_FUNCTION_CALL": "malformed",
        "MALFORMED_RESPONSE": "malformed",
        "UNEXPECTED_TOOL_CALL": "malformed",
        "TOO_MANY_TOOL_CALLS": "malformed",
        "LANGUAGE": "refused",
        "ESCALATION": "refused",
        "MODEL_ARMOR": "refused",
        "SAFETY": "refused",
        "RECITATION": "refused",
        "BLOCKLIST": "refused",
        "PROHIBITED_CONTENT": "refused",
        "SPII": "refused",
        "IMAGE_SAFETY": "refused",
        "IMAGE_PROHIBITED_CONTENT": "refused",
        "IMAGE_RECITATION": "refused",
        # Not a Gemini reason: `parse_content` returns it for a prompt blocked before generation.
        "PROMPT_BLOCKED": "refused",
    }
    unfinished_reasons = ("CONTINUATION",)
    account_disabled_reasons = ("PUP_LIMITED_DISABLED",)

    def build_headers(self, key: str | None) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def build_path(self, base: str, model: str) -> str:
        version = "" if re.search(r"/v\d\w*$", base) else "/v1beta"
        name = quote(model.removeprefix("models/"), safe="")
        return f"{base}{version}/models/{name}:generateContent"

    def build_stream_url(self, url: str) -> str:
        path, _, query = url.partition("?")
        stream_url = f"{path.removesuffix(':generateContent')}:streamGenerateContent?alt=sse"
        return f"{stream_url}&{query}" if query else stream_url

    def find_unsupported_params(self, model: str, params: JsonDict) -> dict[str, str]:
        fixes = find_openai_only_params(params, supported=_SUPPORTED_OPENAI_PARAMS)
        efforts = list(_get_thinking_configs(model))
        if params.get("reasoning_effort") not in (None, *efforts):
            fixes["reasoning_effort"] = f"Must be one of {', '.join(efforts)}."
        if params.get("parallel_tool_calls") is False:
            fixes["parallel_tool_calls"] = "Gemini cannot disable parallel calls. Remove it."
        return fixes

    def build_request_body(self, model: str, request: ChatRequest) -> JsonDict:
        params = rename_params(
            request.params, limit_name="maxOutputTokens", stop_name="stopSequences"
        )
        schema = pop_response_schema(request, params)
        config = {to_camel_case(key): value for key, value in params.items()}
        body = {key: config.pop(key) for key in _TOP_LEVEL_PARAMS if key in config}
        if choice := config.pop("toolChoice", None):
            body["toolConfig"] = {"functionCallingConfig": _convert_tool_choice(choice)}
        config = _build_generation_config(model, config)
        if schema is not None:
            config["responseMimeType"] = "application/json"
        if schema:
            config["responseJsonSchema"] = schema
        system, messages = split_system_prompt(request.messages)
        if system:
            body["systemInstruction"] = {"parts": [{"text": system}]}
        if request.tools:
            body["tools"] = _convert_tools(request.tools)
        return {**body, "contents": _convert_messages(messages), "generationConfig": config}

    def create_accumulator(self) -> StreamAccumulator:
        return _ResponseAccumulator()

    def parse_content(self, reply: JsonDict) -> ReplyContent:
        if not reply.get("candidates") and reply["promptFeedback"]["blockReason"]:
            return "", "PROMPT_BLOCKED", None, []
        candidate = reply["candidates"][0]
        parts = _get_parts(candidate)
        text = "".join(part.get("text") or "" for part in parts if not part.get("thought"))
        calls = [
            build_tool_call(call["name"], call.get("args"), call.get("id"))
            for part in parts
            if (call := part.get("functionCall"))
        ]
        fallback_reason = "CONTINUATION" if candidate.get("continuationToken") else None
        return text, candidate.get("finishReason") or fallback_reason, None, calls

    def get_reasoning(self, reply: JsonDict) -> str | None:
        parts = _get_parts(_get_candidate(reply))
        return join_texts(part.get("text") for part in parts if part.get("thought"))

    def get_native_blocks(self, reply: JsonDict) -> list[JsonDict] | None:
        return _get_parts(_get_candidate(reply))

    def can_omit_finish_reason(self, reply: JsonDict) -> bool:
        return False

    def build_continuation(self, body: JsonDict, reply: JsonDict) -> JsonDict | None:
        token = _get_candidate(reply).get("continuationToken")
        return body | {"continuationToken": token} if token else None

    def get_billing(self, reply: JsonDict) -> Billing:
        grounding = _get_candidate(reply).get("groundingMetadata") or {}
        tier = (reply.get("usageMetadata") or {}).get("serviceTier")
        search_count = len(grounding.get("webSearchQueries") or ())
        # Before Gemini 3, a grounded prompt is billed once, however many queries it makes.
        if str(reply.get("modelVersion")).startswith(("gemini-1", "gemini-2")):
            search_count = min(search_count, 1)
        return Billing(web_searches=search_count, context=build_price_context(service_tier=tier))

    def parse_usage(self, reply: JsonDict) -> Usage:
        raw_usage = reply.get("usageMetadata") or {}
        input_tokens = sum_token_counts(
            raw_usage.get("promptTokenCount"), raw_usage.get("toolUsePromptTokenCount")
        )
        reasoning_tokens = parse_token_count(raw_usage.get("thoughtsTokenCount"))
        output_tokens = sum_token_counts(raw_usage.get("candidatesTokenCount"), reasoning_tokens)
        # Gemini omits a count of zero. `totalTokenCount` confirms that it was zero, except in a
        # stream that broke off before its output was counted.
        if (
            output_tokens is None
            and input_tokens
            and (not (candidate := _get_candidate(reply)) or candidate.get("finishReason"))
            and raw_usage.get("totalTokenCount") == sum_token_counts(input_tokens, reasoning_tokens)
        ):
            output_tokens = reasoning_tokens or 0
        return Usage(
            input_tokens,
            output_tokens,
            parse_token_count(raw_usage.get("cachedContentTokenCount")),
            reasoning_tokens,
        )

    def get_billed_model(self, model: str, reply: JsonDict) -> str:
        return model.removeprefix("models/")
