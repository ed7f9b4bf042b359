"""Classification of spans: tool call or step, read-only or not, succeeded or failed."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal

from engine.core.answers import Span
from engine.core.json_values import parse_cell, parse_json
from engine.core.limits import MAX_NAME_CHARS
from engine.core.spec import to_storable
from engine.core.text import to_word_set

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\dA-Za-z_]+")
_NAMESPACE = re.compile(r".*(?:[./:]|__)")
# A read verb with no separator, as in `getorder` and `websearch`.
_JOINED_READ_VERB = re.compile(r"(?:get|find|search|lookup|fetch)\w{3,}|\w+(?:search|lookup)")
_READ_VERBS = to_word_set("""
    get find search lookup look list fetch read query retrieve check view show describe browse
    calculate think
""")
# Write verbs that are also the subject of a read, as in `order_list` and `store_search`.
_WRITE_NOUNS = to_word_set("""
    book order purchase refund charge transfer deposit schedule issue mail email post store
""")
_EXECUTE_VERBS = to_word_set("run execute exec")
_CONJUNCTIONS = to_word_set("and or then")

# "named" has a name that could be a tool's, and nothing that says whether it is one.
SpanKind = Literal["tool", "step", "named", "unknown"]

# The attribute that keeps a span's top-level `type`, `kind` or `role`.
TYPE_ATTRIBUTE = "span_type"
_TOOL_TYPES = to_word_set("""
    tool toolcall tooluse toolinvocation function functioncall executetool aitoolcall
    servertooluse mcptooluse mcpcall customtoolcall agentaction agentactionmessagelog
""")
# These identify a step as its type, or as its name.
_STEP_WORDS = to_word_set("""
    llm chat completion generation embedding embeddings retriever retrieval reranker chain agent
    workflow guardrail parser think thinking reasoning plan planning planner
""")
_STEP_ATTRIBUTES = to_word_set("""
    gen_ai.request.model llm.model_name ai.model.id model db.system db.system.name http.method
    http.request.method
""")
_CHAT_MODELS = to_word_set(
    "open anthropic google bedrock ollama gpt claude gemini model completions"
)
_GENERIC_WORDS = to_word_set(
    "tool tools function call action step span event execute run invoke use"
)
_IDENTIFIER = re.compile(r"[\w.:/-]+")
_NON_LETTERS = re.compile("[^a-z]")
_OK_STATUSES = to_word_set("ok success successful succeeded completed complete done finished unset")
_RESULT_ERROR_STATUSES = to_word_set("error errored failed failure fail")
# In the result of an action. `cancelled` or `rejected` can be what the action was meant to do.
_REFUSAL_STATUSES = to_word_set("declined denied unauthorized forbidden notfound timeout timedout")
_ERROR_STATUSES = _RESULT_ERROR_STATUSES | to_word_set("""
    exception timeout timedout cancelled canceled aborted denied rejected incomplete
""")
_OTEL_STATUS_CODES = {"0": "ok", "1": "ok", "2": "error"}
_ERROR_KEYS = ("error", "is_error", "isError")
_SPAN_ERROR_KEYS = (*_ERROR_KEYS, "exception", "error.type", "exception.type", "error_message")
# Result keys, as `normalize_type` returns them. A read-only tool may return the second set as data.
_RESULT_ERROR_KEYS = ("error", "iserror")
_ACTION_ERROR_KEYS = (*_RESULT_ERROR_KEYS, "errors", "errormessage", "errorcode", "exception")
_ERROR_PREFIXES = ("error:", "error executing", "traceback (most recent call last)")
_SUCCESS_KEYS = ("ok", "success")
_STATUS_KEYS = ("status_code", "otel.status_code", "gen_ai.task.status")
_LEVEL_KEYS = ("level", "state")
# Unquoted scalars in a YAML or CSV file are text.
_FALSE_TEXTS = to_word_set("false no 0")
_EMPTY_TEXTS = _FALSE_TEXTS | {"", "none", "null"}
# The fields in which MCP, LangChain, Bedrock and the Vercel AI SDK wrap a result.
_ENVELOPE_KEYS = ("output", "kwargs", "content", "structuredcontent", "text", "json", "value")
_ACTION_ENVELOPE_KEYS = (*_ENVELOPE_KEYS, "result", "data", "body", "response")
_MAX_ENVELOPE_DEPTH = 5
_WRITE_VERBS = to_word_set("""
    add append insert create make save write put set update edit modify rename delete remove clear
    drop cancel send submit publish subscribe unsubscribe mark move buy pay reserve reschedule join
    upload register escalate raise replace reset approve assign close notify apply renew upsert
    share
""")


def split_words(text: str) -> list[str]:
    """Split `text` into lower-case words, including snake_case, camelCase and dotted names."""
    return [word.lower() for word in _WORD.findall(text)]


@lru_cache(maxsize=1024)
def split_name(name: str) -> tuple[str, ...]:
    return tuple(split_words(name[:MAX_NAME_CHARS]))


@lru_cache(maxsize=1024)
def is_read_only(name: str) -> bool:
    """Return True for `get_order` or `order_lookup`, False for `find_and_book`."""
    words = split_name(_NAMESPACE.sub("", name[:MAX_NAME_CHARS], count=1))
    if _READ_VERBS.isdisjoint(words[:1]):
        words = split_name(name)
    index = next((index for index, word in enumerate(words) if word in _READ_VERBS), None)
    if index is None:
        return len(words) == 1 and bool(_JOINED_READ_VERB.fullmatch(words[0]))
    prefix, verb, suffix = words[:index], words[index], words[index + 1 :]
    # In `cancel_policy_lookup` the other words are the subject of the read.
    if verb in ("lookup", "get", "find") and not suffix and _CONJUNCTIONS.isdisjoint(prefix):
        return True
    return not (_has_write_prefix(prefix, verb) or _has_write_suffix(verb, suffix))


def _has_write_prefix(prefix: tuple[str, ...], verb: str) -> bool:
    """Return whether the words before `verb` have a write verb, as in `save_search`."""
    if verb == "query" and not _EXECUTE_VERBS.isdisjoint(prefix):
        return True
    # `deposit_check` and `book_show` write, but `order_check` and `refund_status_check` read.
    is_object = verb in ("check", "show") and "status" not in prefix and prefix != ("order",)
    if (is_object or not _CONJUNCTIONS.isdisjoint(prefix)) and not _WRITE_NOUNS.isdisjoint(prefix):
        return True
    return not _WRITE_VERBS.isdisjoint(prefix)


def _has_write_suffix(verb: str, suffix: tuple[str, ...]) -> bool:
    """Return whether the words after `verb` have a write verb, as in `list_members_add`."""
    if not suffix:
        return False
    if verb == "check" and not {"in", "out"}.isdisjoint((suffix[0], suffix[-1])):
        return True
    if suffix[0] in _CONJUNCTIONS:
        return _READ_VERBS.isdisjoint(suffix[1:2])
    for index, word in enumerate(suffix[1:], 1):
        if suffix[index - 1] in _CONJUNCTIONS and word in _WRITE_VERBS | _WRITE_NOUNS:
            return True
    # In `search_orders_to_cancel` the last word only describes the results.
    is_noun = verb in ("list", "search", "query", "view") and "to" not in suffix
    return is_noun and not _WRITE_VERBS.isdisjoint((suffix[0], suffix[-1]))


_TYPE_ATTRIBUTES = (
    *("openinference.span.kind", "gen_ai.operation.name", "traceloop.span.kind"),
    *("ai.operationId", "llm.request.type", "mlflow.spanType", "langfuse.observation.type"),
    TYPE_ATTRIBUTE,
)
_STEP_TYPES = _STEP_WORDS | to_word_set("""
    model chatmodel textcompletion generatecontent response prompt evaluator memory task handoff
    invokeagent createagent agentstep invokeworkflow executetask vectordbretrieve goto rerank
    message text redactedthinking system developer user human assistant ai aimessage humanmessage
    systemmessage aigeneratetext aistreamtext aigenerateobject aistreamobject aiembed aiembedmany
""")


def normalize_type(value: Any) -> str:
    """Normalize `value`, so that `tool_call`, `tool-call` and `ToolCall` are equal."""
    return _NON_LETTERS.sub("", value[:100].lower()) if isinstance(value, str) else ""


def get_declared_kind(attributes: dict[str, Any]) -> Literal["tool", "step"] | None:
    types = {normalize_type(attributes[key]) for key in _TYPE_ATTRIBUTES if key in attributes}
    if not _TOOL_TYPES.isdisjoint(types):
        return "tool"
    return None if _STEP_TYPES.isdisjoint(types) else "step"


def classify_span(span: Span) -> SpanKind:
    if span.tool_name:
        return "tool"
    if declared := get_declared_kind(span.attributes):
        return "step" if declared == "step" else "unknown"
    name = str(span.name or "")
    if is_step_like(name, span.attributes):
        return "step"
    return "named" if _get_specific_words(name) and _IDENTIFIER.fullmatch(name) else "unknown"


def _get_specific_words(name: str) -> list[str]:
    return [word for word in split_name(name) if word not in _GENERIC_WORDS and word.isalpha()]


def is_step_like(name: str, attributes: dict[str, Any]) -> bool:
    """Return True for `llm_call` or `ChatOpenAI`, False for `delete_chat`, a possible tool."""
    if not _STEP_ATTRIBUTES.isdisjoint(attributes):
        return True
    specific = _get_specific_words(name)
    if not specific or "tool" in split_name(name):
        return False
    is_chat_model = specific[0] == "chat" and not _CHAT_MODELS.isdisjoint(specific[1:2])
    return is_chat_model or _STEP_WORDS.issuperset(specific)


def decode_json(value: Any) -> Any:
    """Return the storable object or array that the text `value` encodes, or else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            # The depth leaves room for the span and its attributes around the value.
            return to_storable(parse_json(value), depth=2)
    return value


def normalize_status(status: Any) -> Any:
    """Return "ok" or "error", or `status` unchanged if it is not recognised."""
    code = status.get("code", status.get("status_code")) if isinstance(status, dict) else status
    if code is None:
        return status if status else "ok"
    text = str(code)
    if len(text) == 3 and text.isdecimal():
        return "ok" if text[0] == "2" else "error"
    word = normalize_type(text).removeprefix("statuscode").removeprefix("output")
    if word in _ERROR_STATUSES:
        return "error"
    return "ok" if word in _OK_STATUSES else _OTEL_STATUS_CODES.get(text, status)


def has_error_field(fields: dict[str, Any]) -> bool:
    """Return whether `fields`, a span or its attributes, reports an error."""
    return (
        _has_error_flag(fields, _SPAN_ERROR_KEYS)
        or any(normalize_status(fields[key]) == "error" for key in _STATUS_KEYS if key in fields)
        or any(
            normalize_type(fields[key]).endswith("error") for key in _LEVEL_KEYS if key in fields
        )
    )


def is_error_result(result: Any, tool_name: str | None, depth: int = 0) -> bool:
    # `parse_cell` also reads the `str()` of a Python dict, which many frameworks record.
    with suppress(ValueError):
        result = parse_cell(result)
    if not result or depth > _MAX_ENVELOPE_DEPTH:
        return False
    # A read-only tool may return a failed payment or a log line, and still have succeeded.
    is_action = not is_read_only(tool_name or "")
    if isinstance(result, str):
        return is_action and result[:40].lstrip().lower().startswith(_ERROR_PREFIXES)
    if isinstance(result, list):
        return len(result) == 1 and is_action and is_error_result(result[0], tool_name, depth + 1)
    if not isinstance(result, dict):
        return False
    fields = {normalize_type(key): value for key, value in result.items()}
    if any(fields.get(key) is True for key in _SUCCESS_KEYS):
        # An explicit success overrides an empty `error` object and the contents of the payload.
        keys = (*_RESULT_ERROR_KEYS, *_SUCCESS_KEYS, "status")
        fields = {key: fields[key] for key in keys if fields.get(key, {}) != {}}
    if _has_error_flag(fields, _ACTION_ERROR_KEYS if is_action else _RESULT_ERROR_KEYS):
        return True
    if is_action and (
        _has_error_status(fields, tool_name or "") or _has_negated_action(result, tool_name or "")
    ):
        return True
    envelope_keys = _ACTION_ENVELOPE_KEYS if is_action else _ENVELOPE_KEYS
    wrapped = (fields[key] for key in envelope_keys if key in fields)
    return any(is_error_result(value, tool_name, depth + 1) for value in wrapped)


def _has_error_status(fields: dict[str, Any], tool_name: str) -> bool:
    # `decline_invitation` succeeds with the status "declined".
    is_refusal = any(
        word.startswith(("declin", "deny", "reject")) for word in split_name(tool_name)
    )
    error_statuses = _RESULT_ERROR_STATUSES | (frozenset() if is_refusal else _REFUSAL_STATUSES)
    statuses = (fields.get("status"), fields.get("statuscode"))
    return any(
        normalize_type(status) in error_statuses
        or (isinstance(status, int) and 400 <= status < 600)
        for status in statuses
    )


def _has_negated_action(result: dict[str, Any], tool_name: str) -> bool:
    """Return whether `result` negates the action: `{cancelled: false}` for `cancel_order`."""
    verbs = split_name(tool_name)[:1]
    return any(
        str(key).endswith("ed") and str(key).startswith(verbs) and _is_false(value)
        for key, value in result.items()
    )


def _is_false(value: Any) -> bool:
    return value is False or (isinstance(value, str) and value.lower() in _FALSE_TEXTS)


def _has_error_flag(fields: dict[str, Any], error_keys: tuple[str, ...]) -> bool:
    # Unlike `error`, `errors` is a collection, so an empty object there reports none.
    error_values = (fields[k] for k in error_keys if k in fields and (k != "errors" or fields[k]))
    return any(map(_is_set, error_values)) or any(
        fields[key] == 0 or _is_false(fields[key]) for key in _SUCCESS_KEYS if key in fields
    )


def _is_set(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip().lower() not in _EMPTY_TEXTS
    # JavaScript serialises an Error as {}.
    return isinstance(value, dict) or bool(value)
