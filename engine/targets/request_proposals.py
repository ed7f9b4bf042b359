"""Request settings for an application that rejected the default body, from what it says.

Only a probe uses these proposals, and only after the application has accepted one.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from pydantic.alias_generators import to_snake

from engine.core.template import iter_placeholders
from engine.core.text import format_path, to_text
from engine.targets.replies import RawReply

_INPUT = "{{input}}"
_MESSAGES = "{{messages}}"
_SESSION_ID = "{{session_id}}"
# The value of a required text field that is neither the input nor an ID.
_FILLER = "test"
# Most likely first.
_INPUT_NAMES = (
    "question", "query", "message", "prompt", "input", "user_input", "user_message", "user_query",
    "input_text", "chat_input", "text", "content", "q", "msg",
)  # fmt: skip
_SESSION_NAME = re.compile(r"(session|conversation|thread|chat)(_?id)?|id")
_MAX_SCHEMA_DEPTH = 6
_URL_PARTS = re.compile(r"(https?://[^/?#]+|\$\{\w+\}[^/?#]*)([^?#]*)([^#]*)")
_PYDANTIC_ERROR_VALUES: dict[str, Any] = {
    "list": [], "dict": {}, "model": {}, "int": 1, "float": 1, "bool": False,
}  # fmt: skip

# A 400 may also relay the error of a model that the application has already called.
_VALIDATION_ERROR = re.compile(
    r"required|missing|validation|must (be|have|contain|provide)|invalid_type|bad_request"
    r"|invalid (request |json )?(body|payload|json)|no \w+ (provided|given)",
    re.IGNORECASE,
)

_UI_MESSAGE = {"id": "1", "role": "user", "parts": [{"type": "text", "text": _INPUT}]}
_VERCEL_BODY = {"id": _SESSION_ID, "trigger": "submit-message", "messages": [_UI_MESSAGE]}
_VERCEL_SOURCE = "the Vercel AI SDK's route"
_ROUTE_BODIES: list[tuple[str, str, Any]] = [
    ("/chat", _VERCEL_SOURCE, _VERCEL_BODY),
    ("/(chat|chat/completions)", "OpenAI's message format", {"messages": _MESSAGES}),
]


@dataclass
class RequestProposal:
    """`settings` has keys of an HTTP target. `filled_fields` have arbitrary values."""

    source: str
    settings: dict[str, Any]
    filled_fields: list[str] = field(default_factory=list)

    @property
    def sends_input(self) -> bool:
        return _has_input(self.settings)

    @property
    def omits_history(self) -> bool:
        return self.source == _VERCEL_SOURCE


def is_rejection(reply: RawReply) -> bool:
    """Return whether `reply` shows that the application refused a request without acting on it."""
    if reply.status == HTTPStatus.BAD_REQUEST:
        return bool(_VALIDATION_ERROR.search(reply.text[:10_000]))
    return reply.status in (405, 415, 422)


def propose_first_request(url: str) -> RequestProposal | None:
    """Return a request to send before the default one, or None.

    The Vercel AI SDK's route answers the default body with a 500, after which nothing is sent.
    """
    if not re.search("/api/chat/?$", _get_url_path(url)):
        return None
    # The default fields are for other applications that have this route.
    body = {"input": _INPUT, "case_id": "{{case_id}}", **_VERCEL_BODY}
    return RequestProposal(_VERCEL_SOURCE, {"body": body})


def get_openapi_url(url: str) -> str | None:
    """Return the conventional URL of the OpenAPI document on the origin of `url`."""
    parts = _URL_PARTS.match(url)
    # The query is kept because it may have the credential.
    return f"{parts[1]}/openapi.json{parts[3]}" if parts and parts[2] else None


def iter_route_proposals(url: str) -> Iterator[RequestProposal]:
    for pattern, source, body in _ROUTE_BODIES:
        if re.search(f"{pattern}/?$", _get_url_path(url)):
            yield RequestProposal(source, {"body": body})


def propose_from_openapi(document: Any, url: str, method: str | None) -> RequestProposal | None:
    """Build the request that `document` requires at `url`. A `method` of None is POST or GET."""
    try:
        operations = _find_operations(document["paths"], _get_url_path(url))
        methods = [method] if method else ["POST", "GET"]
        method = next(name for name in methods if name.lower() in operations)
        operation = operations[method.lower()]
        builder = _TemplateBuilder(document)
        settings: dict[str, Any] = {"method": method}
        content = builder.resolve_schema(operation.get("requestBody", {})).get("content", {})
        if "application/json" in content:
            settings["body"] = builder.build_value(content["application/json"]["schema"], ())
        parameters = [
            parameter
            for parameter in map(builder.resolve_schema, operation.get("parameters", []))
            if parameter["in"] == "query"
            and not re.search(f"[?&]{re.escape(parameter['name'])}=", url)
        ]
        query_schema = {
            "properties": {parameter["name"]: parameter["schema"] for parameter in parameters},
            "required": [
                parameter["name"] for parameter in parameters if parameter.get("required")
            ],
        }
        if query := builder.build_value(query_schema, ()):
            settings["query"] = query
    except LookupError, TypeError, AttributeError, StopIteration:
        # The document is the application's output, so it may have any shape.
        return None
    if not builder.has_input:
        return None
    return RequestProposal("its OpenAPI document", settings, builder.filled_fields)


def _get_url_path(url: str) -> str:
    return parts[2] or "/" if (parts := _URL_PARTS.match(url)) else ""


def _find_operations(paths: Any, path: str) -> Any:
    if path in paths:
        return paths[path]
    return next(
        operations
        for template, operations in paths.items()
        if re.fullmatch("[^/]+".join(map(re.escape, re.split(r"\{[^}]*\}", template))), path)
    )


def _rank_input_name(name: str) -> int:
    name = to_snake(name)
    if name == "messages":
        return -1
    return _INPUT_NAMES.index(name) if name in _INPUT_NAMES else len(_INPUT_NAMES)


def _is_input_name(name: str) -> bool:
    return _rank_input_name(name) < len(_INPUT_NAMES)


class _TemplateBuilder:
    """Builds the smallest value of a JSON Schema, with the case's input in its likeliest field."""

    def __init__(self, document: Any) -> None:
        self._document = document
        self.has_input = False
        self.filled_fields: list[str] = []

    def resolve_schema(self, schema: Any) -> Any:
        """Follow references, and choose the first alternative that is not null."""
        for _ in range(_MAX_SCHEMA_DEPTH):
            if "$ref" in schema:
                keys, schema = schema["$ref"].split("/")[1:], self._document
                for key in keys:
                    schema = schema[key]
            elif options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
                schema = next(option for option in options if option.get("type") != "null")
        return schema

    def build_value(self, schema: Any, path: tuple[str, ...]) -> Any:
        schema, name = self.resolve_schema(schema), to_snake(path[-1]) if path else "input"
        if len(path) > _MAX_SCHEMA_DEPTH:
            raise LookupError(name)
        if "const" in schema or "enum" in schema:
            options = schema.get("enum") or [schema["const"]]
            roles = (option for option in options if option in ("user", "human"))
            return _to_literal(next(roles, options[0]))
        if "properties" in schema:
            return self._build_object(schema, path)
        match schema.get("type", "string"):
            case "array" if _is_input_name(name) and not self.has_input:
                return self._build_messages(schema.get("items", {}), path)
            case "array":
                return []
            case "object":
                return {}
            case "string" if name == "role":
                return "user"
            case "string" if _SESSION_NAME.fullmatch(name) or schema.get("format") == "uuid":
                return _SESSION_ID
            case "string" if not self.has_input and not name.endswith("_id"):
                self.has_input = True
                return _INPUT
        self.filled_fields.append(format_path(path))
        fillers = {"boolean": False, "integer": 1, "number": 1}
        filler = schema.get("minimum", fillers.get(schema.get("type"), _FILLER))
        return _to_literal(schema.get("default", (schema.get("examples") or [filler])[0]))

    def _build_object(self, schema: Any, path: tuple[str, ...]) -> dict[str, Any]:
        properties, required = schema["properties"], schema.get("required", [])
        values = {}
        # An optional field is the input only if no required field has the name of one.
        for name in sorted(
            properties,
            key=lambda name: (
                not _is_input_name(name),
                name not in required,
                _rank_input_name(name),
            ),
        ):
            if name in required or (_is_input_name(name) and not self.has_input):
                values[name] = self.build_value(properties[name], (*path, name))
        return {name: values[name] for name in properties if name in values}

    def _build_messages(self, schema: Any, path: tuple[str, ...]) -> Any:
        schema = self.resolve_schema(schema)
        names = set(schema.get("properties", ["role", "content"]))
        is_chat_message = set(schema.get("required", [])) <= {"role", "content"} <= names
        if is_chat_message and schema.get("type") != "string":
            self.has_input = True
            return _MESSAGES
        return [self.build_value(schema, path)]


def propose_from_rejection(reply: Any, text: str, settings: Any) -> RequestProposal | None:
    """Amend the request `settings` from the parsed `reply` that rejected it, or else its `text`."""
    details = reply.get("detail") if isinstance(reply, dict) else None
    if isinstance(details, list):
        try:
            return _propose_from_details(details, settings)
        except LookupError, TypeError, AttributeError:
            return None
    # Many errors have the key "message", which names no field of the request.
    text = re.sub(r'"(message|msg)"\s*:\s*"', '"', text[:10_000])
    names = re.findall(
        r"""\b(\w+)(?=\W{1,6}(?:field |parameter )?"""
        r"""(?:is |are |this field is )?(?:required|missing))"""
        r"""|(?:missing|required)(?: required)?(?: field| parameter| property| key)?"""
        r"""[\s:\\'`"]+(\w+)"""
        r"""|"path":\s*\["(\w+)"\]""",
        text,
        re.IGNORECASE,
    )
    name = next((name for groups in names for name in groups if _is_input_name(name)), None)
    if name is None:
        return None
    key = "query" if settings.get("method") == "GET" else "body"
    template = {name: _MESSAGES if name == "messages" else _INPUT}
    return RequestProposal("its error message", settings | {key: template})


def _propose_from_details(details: list[Any], settings: Any) -> RequestProposal | None:
    """Apply FastAPI's validation errors. A missing field's type is known only on the next call."""
    request = {key: deepcopy(settings.get(key) or {}) for key in ("body", "query")}
    filled_fields = []
    for detail in sorted(details, key=lambda detail: _rank_input_name(str(detail["loc"][-1]))):
        *parent_keys, name = detail["loc"]
        parent = request
        for key in parent_keys:
            parent = parent[key]
        kind = detail["type"].partition("_")[0]
        if kind in _PYDANTIC_ERROR_VALUES:
            parent[name] = deepcopy(_PYDANTIC_ERROR_VALUES[kind])
        elif _SESSION_NAME.fullmatch(to_snake(name)):
            parent[name] = _SESSION_ID
        elif not _has_input(request):
            parent[name] = _MESSAGES if name == "messages" else _INPUT
        else:
            parent[name] = _FILLER
            filled_fields.append(format_path(detail["loc"][1:]))
    proposed = settings | {key: value for key, value in request.items() if value}
    return RequestProposal("its validation errors", proposed, filled_fields)


def _to_literal(value: Any) -> Any:
    """Replace an application's `value` if it would read an environment variable or a case field."""
    return _FILLER if re.search(r"[${]\{", to_text(value)) else value


def _has_input(template: Any) -> bool:
    return not {"input", "messages"}.isdisjoint(iter_placeholders(template))
