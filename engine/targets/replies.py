"""The reply of an HTTP target: its format, and the fields that its events contain. No I/O."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import pairwise
from time import perf_counter
from typing import Any, Literal, NamedTuple

import orjson

from engine.core.answers import Trace
from engine.core.exceptions import CallError
from engine.core.jsonpath import Selector, compile_selector
from engine.core.limits import MAX_FIELD_CHARS
from engine.core.text import to_text
from engine.runtime.http import MAX_REPLY_BYTES
from engine.runtime.streams import (
    STREAM_FORMATS,
    EventHandler,
    EventParser,
    StreamFormat,
    build_incomplete_stream_error,
    get_codec_name,
)
from engine.targets.base import get_reported_error

type ReplyFormat = Literal["json", "text", "sse", "ndjson"]

TEXT_TYPES = ("text/plain", "text/markdown")

_NOT_JSON: Any = object()
_TRACE_FIELDS = frozenset(trace_field.name for trace_field in fields(Trace))

# The events that begin a protocol's message, and the one that must then follow.
_FINAL_EVENTS = {
    "message_start": "message_stop",  # Anthropic
    "response.created": "response.completed",  # OpenAI Responses
    "response.output_text.delta": "response.completed",
    "start-step": "finish",  # Vercel AI SDK
    "text-start": "finish",
    "RUN_STARTED": "RUN_FINISHED",  # AG-UI
}
# These protocols have no [DONE], so one that a relay appends proves nothing.
_REQUIRED_DESPITE_DONE = ("message_stop", "response.completed", "RUN_FINISHED")
_ERROR_EVENTS = frozenset({"error", "abort", "response.failed", "RUN_ERROR", "ERROR", "Error"})
# An event with any other key may be the status of a step, not of the reply.
_STATUS_EVENT_KEYS = frozenset({"status", "message", "detail", "code"})
_TOKEN_LIMIT_REASONS = ("length", "max_tokens", "model_context_window_exceeded")
_FILTER_REASONS = (
    *("content_filter", "content-filter", "refusal"),
    *("safety", "recitation", "prohibited_content", "blocklist", "spii"),
)
_REASONING_EVENT = re.compile(r"(response\.)?(reasoning|thinking|thought)", re.IGNORECASE)
# These may have a `delta`, `content` or `output`, as the events of an answer do.
_AUXILIARY_EVENT = re.compile(
    r"(on_)?tool([-_].*)?|response\.(?!output_text|refusal).*\.delta|state_delta", re.IGNORECASE
)
_END_EVENTS = frozenset({"end", "done", "close"})
# The text data of these is not part of the answer.
_CONTROL_EVENTS = _END_EVENTS | {
    "ping",
    "heartbeat",
    "keepalive",
    "keep-alive",
    "metadata",
    "start",
}

# The `tool_calls` paths that select the tool events of a known protocol.
_TOOL_EVENT_PATHS = ((), ("content_block",), ("item",))
_TOOL_EVENT = re.compile(r"(tool|function)([-_]?(calls?|use|result))?", re.IGNORECASE)
_CHAT_CALL_PATHS = ("choices[0].delta.tool_calls", "message.tool_calls")


@dataclass(slots=True)
class RawReply:
    """A response. If `stream` consumed the body as it arrived, `body` is empty."""

    status: int
    content_type: str
    charset: str | None
    body: bytes = field(repr=False)
    latency_ms: float
    ttft_ms: float | None = None
    stream: StreamAccumulator | None = None

    @property
    def format(self) -> ReplyFormat:
        is_text = self.content_type in TEXT_TYPES
        return STREAM_FORMATS.get(self.content_type) or ("text" if is_text else "json")

    @property
    def text(self) -> str:
        """The decoded body. An unknown charset is read as UTF-8."""
        try:
            return self.body.decode(get_codec_name(self.charset), "replace")
        except CallError:
            return self.body.decode("utf-8-sig", "replace")

    def parse_json(self) -> Any:
        """Raise ValueError or RecursionError if the body is not JSON."""
        # JSON is UTF-8 (RFC 8259), whatever default charset a framework declares.
        with suppress(ValueError):
            return json.loads(self.body.decode("utf-8-sig"))
        return json.loads(self.text)

    def replay_events(self, handle_event: EventHandler) -> bool:
        """Pass the events in `body` to `handle_event`. Return whether they end with [DONE]."""
        parser = EventParser(STREAM_FORMATS[self.content_type], handle_event, self.charset)
        parser.feed(self.body)
        parser.close()
        return parser.is_done


class Event(NamedTuple):
    type: str
    # The parsed JSON, or else the text.
    data: Any


def parse_events(reply: RawReply) -> list[Event]:
    """Return the complete events of `reply`. A JSON or text reply is one event."""
    if reply.content_type not in STREAM_FORMATS:
        try:
            return [Event("", reply.parse_json())]
        except ValueError, RecursionError:
            return [Event("", reply.text)]
    events = []

    def add_event(name: str, text: str) -> None:
        data = _parse_data(text)
        events.append(Event(_get_event_type(name, data), text if data is _NOT_JSON else data))

    with suppress(CallError):
        reply.replay_events(add_event)
    return events


def _parse_data(text: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        if not text.lstrip().startswith(("{", "[", '"')):
            return _NOT_JSON
    try:
        # Unlike orjson, this accepts NaN and half of a surrogate pair.
        return json.loads(text)
    except ValueError, RecursionError:
        return _NOT_JSON


def _get_event_type(name: str, data: Any) -> str:
    declared = (data.get("type") or data.get("event")) if type(data) is dict else None
    return declared if type(declared) is str else name


@lru_cache(maxsize=256)
def _is_answer_event(name: str, event_type: str, allowed: Collection[str] | None) -> bool:
    if _REASONING_EVENT.match(name) or _REASONING_EVENT.match(event_type):
        return False
    if allowed:
        # An SSE event with no name has the type "message".
        return event_type in allowed or (name or "message") in allowed
    return not _AUXILIARY_EVENT.fullmatch(event_type)


class ReplySelectors(NamedTuple):
    answer: Selector
    context: Selector | None = None
    trace: Selector | None = None
    cost: Selector | None = None
    tool_calls: Selector | None = None
    event_types: frozenset[str] | None = None


@lru_cache(maxsize=64)
def compile_selectors(
    answer: str, *other_paths: str | None, event_types: frozenset[str] | None = None
) -> ReplySelectors:
    """Compile the paths, which are in the order of the fields of `ReplySelectors`."""
    context, trace, cost, calls = (compile_selector(path) if path else None for path in other_paths)
    return ReplySelectors(compile_selector(answer), context, trace, cost, calls, event_types)


_DEFAULT_SELECTORS = compile_selectors("output", "context", "trace", "cost_usd", None)


@dataclass(slots=True)
class ReplyFields:
    """The unvalidated values at a reply's paths. None means that the reply has none."""

    answer: Any = None
    context: Any = None
    trace: Any = None
    cost: Any = None
    tool_calls: list[Any] | None = None


def select_fields(selectors: ReplySelectors, document: Any) -> ReplyFields:
    """Return the fields of a JSON reply."""
    found = ReplyFields(_select_answer(selectors.answer, document))
    if selectors.context:
        found.context = selectors.context.find_items(document)
    if selector := selectors.trace:
        found.trace = (selector.find_items if selector.query else selector.find)(document)
    if selectors.cost:
        found.cost = _select_cost(selectors.cost, document)
    if selectors.tool_calls:
        found.tool_calls = selectors.tool_calls.find_items(document)
    return found


def _select_answer(selector: Selector, document: Any) -> Any:
    found = selector.find(document)
    if selector.query is None or not found:
        return None if selector.query else found
    if all(isinstance(match, str) for match in found):
        return "".join(found)
    return found[0] if len(found) == 1 else found


def _select_cost(selector: Selector, document: Any) -> Any:
    found = selector.find(document)
    if selector.query is None or not found:
        return None if selector.query else found
    is_numeric = all(type(match) in (int, float) for match in found)
    return sum(found) if is_numeric else found[0] if len(found) == 1 else found


def find_error(reply: Any, selectors: ReplySelectors) -> Any:
    """Return the error reported by `reply`, or by an object along the path of the answer."""
    if selectors.answer.query and (error := get_reported_error(reply)):
        return error
    with suppress(LookupError, TypeError, ValueError):
        for step in selectors.answer.steps:
            if error := get_reported_error(reply):
                return error
            reply = reply[int(step) if isinstance(reply, list) else step]
    return None


def _is_error_event(data: dict[str, Any], event_type: str) -> bool:
    if data.get("error") not in (None, False, ""):
        return True
    return (
        data.get("status") in ("error", "failed")
        and not event_type
        and data.keys() <= _STATUS_EVENT_KEYS
    )


def _has_repeated_text(parts: list[str]) -> bool:
    """Return whether `parts` are cumulative, or are deltas followed by the whole text."""
    if len(parts) < 3:
        return False
    if all(later.startswith(earlier) for earlier, later in pairwise(parts)):
        return len(set(parts) - {""}) > 2
    return parts[-1].strip() == "".join(parts[:-1]).strip() and (
        len({part.strip() for part in parts[:-1]} - {""}) > 1
    )


def _build_reported_error(detail: str = "") -> CallError:
    message = "The target's stream reported an error."
    return CallError("reported_error", message, detail=detail[:2000])


def _build_unreadable_error(reason: str, detail: str) -> CallError:
    message = f"The target's stream is malformed. {reason}"
    return CallError("invalid_response", message, detail=detail[:2000], retry=False)


class StreamAccumulator:
    """Folds events into `ReplyFields`, and keeps nothing else of them."""

    def __init__(self, selectors: ReplySelectors | None, stream_format: StreamFormat) -> None:
        """With no `selectors`, events are text, or objects with the fields of the default reply."""
        self.first_token_time: float | None = None
        # The start of the first event, for error details.
        self.excerpt: str | None = None
        self.ends_with_done = False
        self._accepts_text = selectors is None or selectors.answer.is_root
        self._selectors = selectors = selectors or _DEFAULT_SELECTORS
        self._is_ndjson = stream_format == "ndjson"
        self._has_other_paths = any(selectors[1:5])
        self._fields, self._calls = ReplyFields(), _ToolCallAccumulator()
        self._parts: list[str] = []
        # The undecoded data of text events. They are JSON strings only if all of them are.
        self._raw_parts: list[str] = []
        self._is_raw_text = False
        self._answer_chars = self._other_chars = self._unread_object_count = 0
        self._completion = _CompletionTracker()

    @property
    def has_final_event(self) -> bool:
        return self.ends_with_done or self._completion.has_final_event

    def add_event(self, name: str, text: str) -> None:
        """Raise CallError if the event reports an error, is malformed or exceeds a limit."""
        if self.excerpt is None:
            self.excerpt = text[:2000]
        data = _parse_data(text)
        is_object = type(data) is dict and len(data) > 0
        event_type = _get_event_type(name, data)
        if (
            name == "error"
            or event_type in _ERROR_EVENTS
            or (
                is_object
                and ("error" in data or "status" in data)
                and _is_error_event(data, event_type)
            )
        ):
            raise _build_reported_error(text)
        if name or event_type:
            self._completion.add_typed_event(name, event_type, data)
        if is_object:
            self._completion.add_object(data)
        elif data is _NOT_JSON and (
            self._is_ndjson or (text.lstrip().startswith("{") and not self._accepts_text)
        ):
            # Skipping the event could drop a part of the answer.
            raise _build_unreadable_error("An event is not valid JSON.", text)
        if _is_answer_event(name[:100], event_type[:100], self._selectors.event_types):
            if is_object or (type(data) is list and data and type(data[0]) is dict):
                self._add_answer(data, event_type)
            elif self._accepts_text and (
                name not in _CONTROL_EVENTS or self._selectors.event_types
            ):
                self._add_text(text, data)
            elif type(data) is list:
                self._add_answer(data, event_type)
        if self._has_other_paths and type(data) in (dict, list):
            self._add_other_fields(data, event_type, len(text))

    def _add_answer(self, data: Any, event_type: str) -> None:
        selector = self._selectors.answer
        if selector.is_root:
            # Beside text events, objects are metadata. Alone, one object is the answer.
            self._fields.answer = data if self._fields.answer is None else _NOT_JSON
            return
        if (event_type == "content_block_delta" or "candidates" in data) and not (
            data := _remove_reasoning(data)
        ):
            return
        value = _select_answer(selector, data) if selector.query else selector.find(data)
        if type(value) is str:
            if self._accepts_text:
                # The answer is in objects, so text events are status messages.
                self._accepts_text = self._is_raw_text = False
                self._parts, self.first_token_time = [], None
            self._add_part(value, len(value))
        elif value is None:
            if error := find_error(data, self._selectors):
                raise _build_reported_error(to_text(error))
            self._unread_object_count += 1
        elif isinstance(value, int | float):
            self._add_part(to_text(value), 1)
        elif value:
            if self._fields.answer is not None:
                raise _build_unreadable_error("Expected text at response.answer.", to_text(value))
            self._fields.answer = value
            self.first_token_time = self.first_token_time or perf_counter()

    def _add_text(self, text: str, data: Any) -> None:
        if text:
            self._raw_parts.append(text)
            self._is_raw_text |= type(data) is not str
            self._add_part(data if type(data) is str else text, len(text))

    def _add_part(self, part: str, char_count: int) -> None:
        if part and self.first_token_time is None:
            self.first_token_time = perf_counter()
        if part or not self._parts:
            self._parts.append(part)
        self._answer_chars += char_count
        if self._answer_chars > MAX_FIELD_CHARS:
            raise CallError("too_large", "The answer is over the limit of 4 MB.", retry=False)

    def _add_other_fields(self, data: Any, event_type: str, char_count: int) -> None:
        selectors, found, is_kept = self._selectors, self._fields, False
        if selectors.context and (items := selectors.context.find_items(data)) is not None:
            found.context = found.context or []
            found.context += items
            is_kept = bool(items)
        if selectors.trace and (items := selectors.trace.find_items(data)) is not None:
            self._add_trace_items(items)
            is_kept |= bool(items)
        if selectors.cost and (cost := _select_cost(selectors.cost, data)) is not None:
            found.cost = cost
        if selectors.tool_calls:
            is_kept |= self._calls.add_event(selectors.tool_calls, data, event_type)
        self._other_chars += char_count * is_kept
        if self._other_chars > MAX_REPLY_BYTES:
            message = f"The reply is over the limit of {MAX_REPLY_BYTES // 10**6} MB."
            raise CallError("too_large", message, retry=False)

    def _add_trace_items(self, items: list[Any]) -> None:
        trace = self._fields.trace = self._fields.trace or {}
        if not items:
            trace.setdefault("spans", [])
        for item in items:
            spans: Any = [item]
            if isinstance(item, dict) and ("spans" in item or item.keys() <= _TRACE_FIELDS):
                trace |= {key: value for key, value in item.items() if key != "spans"}
                if (spans := item.get("spans")) is None:
                    continue
            trace.setdefault("spans", []).extend(spans if isinstance(spans, list) else [spans])

    def build_fields(self) -> ReplyFields:
        """Return the fields after the last event. Raise CallError if the stream is incomplete."""
        if self.excerpt is None:
            raise build_incomplete_stream_error()
        self._completion.check_complete(self.ends_with_done)
        found = self._fields
        if self._accepts_text and self._unread_object_count > max(2, len(self._raw_parts)):
            # The answer is in unmapped objects, and the text events are markers such as [END].
            return ReplyFields()
        parts = self._raw_parts if self._is_raw_text else self._parts
        if _has_repeated_text(parts):
            message = (
                "The events repeat earlier text, so they cannot be concatenated. Set "
                "response.answer and response.event_types to read only deltas or the final event."
            )
            raise CallError("invalid_response", message, detail=self.excerpt, retry=False)
        text = "".join(parts)
        if text and found.answer is not None and not self._selectors.answer.is_root:
            raise _build_unreadable_error("Expected text at response.answer.", self.excerpt)
        if found.answer is _NOT_JSON:
            found.answer = None
        if text or (self._parts and found.answer is None):
            # JavaScript can split a surrogate pair between two events.
            found.answer = (
                text
                if text.isascii()
                else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
        if selector := self._selectors.tool_calls:
            found.tool_calls = self._calls.build_calls(selector, self._completion.lists_tool_calls)
        return found


def _remove_reasoning(data: Any) -> Any:
    """Return an Anthropic or Gemini event without its reasoning, or None if that is all it has."""
    if compile_selector("delta.type").find(data) in ("thinking_delta", "signature_delta"):
        return None
    content = compile_selector("candidates[0].content").find(data)
    if isinstance(content, dict) and isinstance(parts := content.get("parts"), list):
        content["parts"] = [p for p in parts if not (isinstance(p, dict) and p.get("thought"))]
    return data


class _CompletionTracker:
    """Recognises a stream's protocol, and tracks whether its final event has arrived.

    For an unknown protocol, the only evidence is that the HTTP body ended properly.
    """

    def __init__(self) -> None:
        # Whether the protocol has tool events, so that their absence means that no tool was called.
        self.lists_tool_calls = False
        self.has_final_event = False
        self._awaited: str | None = None
        self._finish_reason: Any = None
        self._has_run_id = False

    def add_typed_event(self, name: str, event_type: str, data: Any) -> None:
        if self._awaited in (name, event_type):
            self._awaited, self.has_final_event = None, True
        elif event_type in _END_EVENTS:
            self.has_final_event = True
        elif final_event := _FINAL_EVENTS.get(event_type):
            # Other protocols use this name too, with another final event.
            if (
                event_type == "message_start"
                and compile_selector("message.role").find(data) is None
            ):
                return
            self._awaited, self.lists_tool_calls = final_event, True
        elif name == "metadata":
            self._has_run_id = isinstance(data, dict) and "run_id" in data
        elif name == "data" and self._has_run_id:  # LangServe
            self._awaited = "end"
        if event_type == "finish":
            self._finish_reason = compile_selector("finishReason").find(data)
        elif event_type == "message_delta":
            self._finish_reason = compile_selector("delta.stop_reason").find(data)
        elif event_type == "response.incomplete":
            reason = compile_selector("response.incomplete_details.reason").find(data)
            self._finish_reason = reason if reason in _FILTER_REASONS else "length"

    def add_object(self, data: dict[str, Any]) -> None:
        if choices := data.get("choices") or data.get("candidates"):  # Chat Completions, Gemini
            if type(choices) is not list or type(choice := choices[0]) is not dict:
                return
            if reason := choice.get("finish_reason") or choice.get("finishReason"):
                self._finish_reason, self.has_final_event = reason, True
                if self._awaited == "finish_reason":
                    self._awaited = None
            elif self._awaited is None and self._is_unfinished_choice(choice):
                self._awaited = "finish_reason"
            if "delta" in choice:
                self.lists_tool_calls = True
        elif "done" in data and self._awaited in (None, "done"):  # Ollama
            if data["done"] is False:
                self._awaited = "done"
            elif data["done"] is True:
                self._awaited, self._finish_reason = None, data.get("done_reason")
                self.lists_tool_calls |= "done_reason" in data
                self.has_final_event = True
        if reason := data.get("finish_reason"):
            self._finish_reason, self.has_final_event = reason, True

    def _is_unfinished_choice(self, choice: dict[str, Any]) -> bool:
        if self._finish_reason is None:
            return not choice.keys().isdisjoint(("delta", "content", "finish_reason"))
        # Usage and filter results may follow the finish reason. Text begins another completion.
        return bool(compile_selector("delta.content").find(choice))

    def check_complete(self, ends_with_done: bool) -> None:
        reason = str(self._finish_reason).lower()
        if reason in _TOKEN_LIMIT_REASONS:
            raise CallError("truncated", "The stream ended at a token limit.", retry=False)
        if reason in _FILTER_REASONS:
            raise CallError("refused", "A content filter ended the stream.", retry=False)
        if reason == "error":
            raise _build_reported_error()
        if self._awaited and (self._awaited in _REQUIRED_DESPITE_DONE or not ends_with_done):
            raise build_incomplete_stream_error()


@dataclass(slots=True)
class _StreamedCall:
    name: Any
    id: Any = None
    # The arguments, unless they arrive as `fragments` of JSON text.
    arguments: Any = None
    fragments: list[str] = field(default_factory=list)
    outcome: dict[str, Any] = field(default_factory=dict)

    def to_span(self) -> dict[str, Any]:
        arguments = "".join(self.fragments) or self.arguments or {}
        call = {"span_type": "tool", "name": self.name, "id": self.id, "arguments": arguments}
        return call | self.outcome


class _ToolCallAccumulator:
    """Joins the fragments and the results of streamed tool calls."""

    def __init__(self) -> None:
        self._calls: list[Any] | None = None
        self._calls_by_key: dict[str, _StreamedCall] = {}

    def add_event(self, selector: Selector, data: Any, event_type: str) -> bool:
        """Return whether the event was about a tool call."""
        if selector.query is None and selector.steps in _TOOL_EVENT_PATHS and type(data) is dict:
            if self._add_protocol_event(data, event_type):
                return True
            found = (compile_selector(path).find_items(data) for path in _CHAT_CALL_PATHS)
            items = next(filter(None, found), None)
            if items is None and _TOOL_EVENT.fullmatch(event_type):
                items = selector.find_items({"type": event_type} | data)
        else:
            items = selector.find_items(data)
        if items is not None and self._calls is None:
            self._calls = []
        for item in items or ():
            if not (isinstance(item, dict) and self._add_fragment(item)):
                self._append(item)
        return bool(items)

    def _append(self, call: Any) -> None:
        self._calls = self._calls or []
        self._calls.append(call)

    def _start_call(self, key: Any, name: Any, call_id: Any, arguments: Any) -> _StreamedCall:
        call = self._calls_by_key[str(key)] = _StreamedCall(name, call_id, arguments)
        self._append(call)
        return call

    def _add_fragment(self, item: dict[str, Any]) -> bool:
        """Add an item of OpenAI's `tool_calls` or LangChain's `tool_call_chunks`, if it is one."""
        function = item["function"] if isinstance(item.get("function"), dict) else item
        fragment = function.get("arguments", function.get("args"))
        if "index" not in item or not isinstance(fragment, str | None) or "result" in item:
            return False
        key, name, call_id = item["index"], function.get("name"), item.get("id")
        if not (name or fragment is not None or function is not item):
            return False
        call = self._calls_by_key.get(str(key))
        # An index is used again in an agent's next step.
        if call is None or any(
            new and old and new != old for new, old in ((call_id, call.id), (name, call.name))
        ):
            call = self._start_call(key, name, call_id, None)
        call.name = call.name or name
        call.fragments.append(fragment or "")
        return True

    def _add_protocol_event(self, data: dict[str, Any], event_type: str) -> bool:
        """Add a Vercel AI SDK, AG-UI, Anthropic, Responses or LangChain event, if it is one."""
        key = data.get("toolCallId", data.get("index", data.get("run_id")))
        call = self._calls_by_key.get(str(key))
        match event_type, data:
            case "tool-input-available" | "tool-input-error", _:
                call = self._start_call(key, data.get("toolName"), key, data.get("input"))
                if event_type == "tool-input-error":
                    call.outcome = {"status": "error", "result": data.get("errorText")}
            case "TOOL_CALL_START", _:
                self._start_call(key, data.get("toolCallName"), key, None)
            case "content_block_start", {"content_block": {"type": str(block_type)} as block}:
                self._calls_by_key.pop(str(key), None)
                if block_type.endswith("tool_use"):
                    self._start_call(key, block.get("name"), block.get("id"), block.get("input"))
            case ("TOOL_CALL_ARGS", {"delta": str(fragment)}) | (
                "content_block_delta",
                {"delta": {"partial_json": str(fragment)}},
            ) if call:
                call.fragments.append(fragment)
            case "tool-output-available" | "TOOL_CALL_RESULT", _ if call:
                call.outcome = {"status": "ok", "result": data.get("output", data.get("content"))}
            case "tool-output-error" | "tool-output-denied", _ if call:
                call.outcome = {"status": "error", "result": data.get("errorText")}
            case "on_tool_start", {"data": dict(payload)}:
                self._start_call(key, data.get("name"), key, payload.get("input"))
            case "on_tool_end", {"data": dict(payload)} if call:
                # The output is a ToolMessage, or the tool's own value.
                output = payload.get("output")
                message = output if isinstance(output, dict) and "tool_call_id" in output else {}
                call.arguments = payload.get("input", call.arguments)
                result = message.get("content", output)
                call.outcome = {"status": message.get("status", "ok"), "result": result}
            case "response.output_item.done", {"item": {"type": str(item_type)} as item}:
                if item_type.endswith("_call"):
                    self._append(item)
            case "tool-input-start" | "tool-input-delta" | "tool-approval-request", _:
                pass
            case _:
                return event_type == "TOOL_CALL_END" or event_type.startswith("response.")
        return True

    def build_calls(self, selector: Selector, lists_tool_calls: bool) -> list[Any] | None:
        if self._calls is None:
            known_paths = (
                *_TOOL_EVENT_PATHS,
                *(compile_selector(p).steps for p in _CHAT_CALL_PATHS),
            )
            is_known_path = selector.query is None and selector.steps in known_paths
            return [] if lists_tool_calls and is_known_path else None
        calls = self._calls
        if all(isinstance(call, _StreamedCall) for call in calls):
            # Calls with no result go last, where `split_reported_calls` reads them as not run.
            calls = sorted(calls, key=lambda call: not call.outcome)
        return [call.to_span() if isinstance(call, _StreamedCall) else call for call in calls]
