"""Ollama's native API, the only one of its APIs that can disable prompt truncation."""

import re

import orjson

from engine.core.usage import Usage
from engine.providers.base import (
    ChatMessage,
    ChatRequest,
    JsonDict,
    ReplyContent,
    StreamAccumulator,
    Vendor,
    build_tool_call,
    get_content_parts,
    get_message_text,
    join_texts,
    parse_image_part,
    parse_token_count,
    pop_nested_params,
    pop_response_schema,
    rename_params,
    wrap_tools,
)

PORT = 11434
# The first release that reads `truncate` and `shift`. Older ones ignore them.
FIRST_SAFE_VERSION = (0, 12, 6)
# A token is at least one byte, so this fits Ollama's smallest default context of 4,096 tokens.
MAX_SAFE_PROMPT_BYTES = 4000
_TOP_LEVEL_PARAMS = ("think", "keep_alive", "format", "logprobs", "top_logprobs")
_WORD = re.compile(r"\w{1,16}")
_CONTEXT_HINT = "Raise num_ctx in params, or OLLAMA_CONTEXT_LENGTH on the server."


def _detect_token_shortfall(request: ChatRequest, usage: Usage) -> str | None:
    """Return a hint if `input_tokens` is far below the word count, which implies truncation."""
    word_count = sum(len(_WORD.findall(get_message_text(message))) for message in request.messages)
    if usage.input_tokens and word_count > 500 and usage.input_tokens < 0.75 * word_count:
        return f"Ollama read {usage.input_tokens:,} tokens of {word_count:,} words. {_CONTEXT_HINT}"
    return None


def detect_compatible_api_truncation(request: ChatRequest, usage: Usage) -> str | None:
    """Return a hint unless the prompt is certain to fit. Ollama's /v1 truncates silently."""
    size = len(orjson.dumps([request.messages, request.tools]))
    if size > MAX_SAFE_PROMPT_BYTES or _detect_token_shortfall(request, usage):
        return "This is Ollama's /v1 API, which truncates long prompts silently. Set kind: ollama."
    return None


def _convert_message(message: ChatMessage) -> JsonDict:
    if native := message.get("native"):
        return native[0]
    converted: JsonDict = {"role": message["role"], "content": get_message_text(message)}
    parts = get_content_parts(message)
    if images := [parse_image_part(part)[1] for part in parts if part["type"] == "image_url"]:
        converted["images"] = images
    if calls := message.get("tool_calls"):
        converted["tool_calls"] = [
            {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    if message["role"] == "tool":
        converted |= {"tool_name": message["name"], "tool_call_id": message["tool_call_id"]}
    return converted


class _ChatAccumulator(StreamAccumulator):
    def __init__(self) -> None:
        self._last_event: JsonDict = {}
        self._content: list[str] = []
        self._thinking: list[str] = []
        self._tool_calls: list[JsonDict] = []

    def add_event(self, event: JsonDict) -> None:
        self._last_event, message = event, event.get("message") or {}
        if content := message.get("content"):
            self._content.append(content)
        if thinking := message.get("thinking"):
            self._thinking.append(thinking)
        self._tool_calls += message.get("tool_calls") or ()
        self.has_token = bool(self._content or self._tool_calls)
        self.is_complete = event.get("done") is True

    def build_reply(self) -> JsonDict:
        message: JsonDict = {"role": "assistant", "content": "".join(self._content)}
        if self._thinking:
            message["thinking"] = "".join(self._thinking)
        if self._tool_calls:
            message["tool_calls"] = self._tool_calls
        return {**self._last_event, "message": message}


class Ollama(Vendor):
    name = "ollama"
    base_url = f"http://127.0.0.1:{PORT}"
    base_url_env = "OLLAMA_HOST"
    key_envs = ("OLLAMA_API_KEY",)
    needs_key = False
    finish_reasons = {"stop": "stop", "length": "length"}
    version_path = "version"

    def resolve_base_url(self, value: str) -> str:
        """Parse OLLAMA_HOST as Ollama does: without a scheme, host and port are optional."""
        if "://" not in value:
            host, slash, path = value.partition("/")
            host = "127.0.0.1" + host if re.fullmatch(r":\d+", host) else host
            port = "" if re.search(r":\d+$", host) else f":{PORT}"
            value = f"http://{host}{port}{slash}{path}"
        # The server reads the same variable, and binds these addresses to all interfaces.
        return re.sub(r"//(0\.0\.0\.0|\[::\])(?=[:/]|$)", "//127.0.0.1", value)

    def build_path(self, base: str, model: str) -> str:
        return re.sub(r"/(v1(/chat/completions|/messages)?|api(/chat)?)$", "", base) + "/api/chat"

    def find_unsupported_params(self, model: str, params: JsonDict) -> dict[str, str]:
        # Ignoring it would score the model for a choice that the suite meant to make.
        if params.get("tools") and params.get("tool_choice") not in (None, "auto"):
            return {"tool_choice": "Ollama cannot force or prevent tool calls. Remove it."}
        return {}

    def build_request_body(self, model: str, request: ChatRequest) -> JsonDict:
        options = rename_params(request.params, limit_name="num_predict", stop_name="stop")
        body = {key: options.pop(key) for key in _TOP_LEVEL_PARAMS if key in options}
        if effort := options.pop("reasoning_effort", None):
            body.setdefault("think", effort != "none" and effort)
        if (schema := pop_response_schema(request, options)) is not None:
            body["format"] = schema or "json"
        if request.tools:
            body["tools"] = wrap_tools(request.tools)
        options.update(pop_nested_params(options, "options"))
        fixed_fields = {"stream": request.stream, "truncate": False, "shift": False}
        return {
            **body,
            **fixed_fields,
            "model": model,
            "messages": [_convert_message(message) for message in request.messages],
            "options": options,
        }

    def create_accumulator(self) -> StreamAccumulator:
        return _ChatAccumulator()

    def parse_content(self, reply: JsonDict) -> ReplyContent:
        message = reply["message"]
        calls = [
            build_tool_call(
                call["function"]["name"], call["function"].get("arguments"), call.get("id")
            )
            for call in message.get("tool_calls") or ()
        ]
        return message.get("content") or "", reply.get("done_reason"), None, calls

    def get_reasoning(self, reply: JsonDict) -> str | None:
        return join_texts([reply["message"].get("thinking")])

    def get_native_blocks(self, reply: JsonDict) -> list[JsonDict] | None:
        return [reply["message"]]

    def can_omit_finish_reason(self, reply: JsonDict) -> bool:
        return reply.get("done") is True

    def parse_usage(self, reply: JsonDict) -> Usage:
        return Usage(
            parse_token_count(reply.get("prompt_eval_count")),
            parse_token_count(reply.get("eval_count")),
        )

    def detect_prompt_truncation(
        self, request: ChatRequest, reply: JsonDict, usage: Usage
    ) -> str | None:
        return _detect_token_shortfall(request, usage)

    def detect_unsupported_version(self, version: JsonDict) -> str | None:
        numbers = tuple(map(int, re.findall(r"\d{1,6}", str(version.get("version")))[:3]))
        # A build from source reports version 0.0.0.
        if (0, 0, 0) < numbers < FIRST_SAFE_VERSION:
            min_version = ".".join(map(str, FIRST_SAFE_VERSION))
            return f"This Ollama silently truncates prompts. Update it to {min_version} or later."
        return None
