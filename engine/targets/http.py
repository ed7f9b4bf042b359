"""A target that is an HTTP endpoint, with `${VAR}` in its URL, query, headers and body.

A run stores the `${VAR}` template, never the value.
"""

import json
import re
from dataclasses import replace
from functools import partial
from operator import is_none, not_
from typing import Annotated, Any, Literal
from uuid import uuid4

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from engine.context import EvaluationSession
from engine.core.answers import Answer, ToolCall, Trace
from engine.core.cases import CaseData
from engine.core.credentials import (
    ENV_VARIABLE,
    is_secret_name,
    map_fields,
    mask_url,
    validate_header_syntax,
)
from engine.core.exceptions import (
    CallError,
    InvalidInputError,
    InvalidValueError,
    Problem,
    StopRunError,
)
from engine.core.json_values import fill_template
from engine.core.jsonpath import compile_selector
from engine.core.spec import Json, Name, Spec, Text, to_storable
from engine.core.template import get_sole_placeholder, render_template
from engine.core.text import to_text
from engine.spans import normalize_spans
from engine.targets.addresses import check_url
from engine.targets.base import ApplicationTarget, TargetRequest, get_reported_error
lazy from engine.runtime.streams import STREAM_FORMATS, get_codec_name
lazy from engine.spans.calls import split_reported_calls
lazy from engine.targets.http_client import HttpTargetClient
lazy from engine.targets.replies import (
    RawReply,
    ReplyFields,
    ReplySelectors,
    StreamAccumulator,
    compile_selectors,
    find_error,
    select_fields,
)

_BUILT_IN_VARIABLES = {"input", "prompt", "case_id", "session_id", "messages"}
_LEAKED_CREDENTIAL_MESSAGE = (
    "The answer contains a credential that was sent to the target, so it is not stored or scored. "
    "If that value is not secret, write it literally instead of as ${NAME}."
)
# SSE, or the data stream of the Vercel AI SDK 4, which must not be scored as if it were the answer.
_STREAM_FRAMING = (
    r"(?:(?:(?::|id:|retry:).*)?\r?\n)*+"
    r"""(?:data: ?[{"]|event: ?\S+\r?\ndata:|data:.*\r?\n\r?\n(?:data|id):|f:\{"|0:")"""
)
# A default reply that does not parse, or NDJSON.
_JSON_FRAMING = r'\s*\{\s*"output"\s*:|\{".*\}\r?\n\{"'
_HTML_DOCUMENT = r"(?i)\s*<(?:!doctype\s+html|html|head|body)\b"


def _mask_json(value: Any, secrets: list[str]) -> Any:
    """Mask `secrets` in a parsed reply. Raw JSON can encode one string in many ways."""
    if isinstance(value, dict):
        return {_mask_json(key, secrets): _mask_json(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask_json(item, secrets) for item in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, "***")
        return value
    return "***" if isinstance(value, int) and str(value) in secrets else value


def _mask_raw_text(text: str, secrets: list[str]) -> str:
    """Mask `secrets` in unparsed text, in which JSON may have escaped any character."""
    for secret in secrets:
        forms = (rf"(?:\\?{re.escape(char)}|(?i:\\u{ord(char):04x}))" for char in secret)
        text = re.sub("".join(forms), "***", text)
    return text


def _validate_path(path: str) -> str:
    compile_selector(path)
    return path


ReplyPath = Annotated[Name, AfterValidator(_validate_path)]


class ReplyPaths(Spec):
    """The paths of the fields in the reply or in each event, such as choices[0].text."""

    answer: ReplyPath = Field(
        description="The path of the answer. A non-text value is scored as JSON."
    )
    context: ReplyPath | None = Field(
        None, description="The path of the retrieved passages: texts or {id, text} objects."
    )
    trace: ReplyPath | None = Field(
        None, description="The path of the trace, or of its list of spans."
    )
    cost: ReplyPath | None = Field(None, description="The path of the cost in US dollars.")
    tool_calls: ReplyPath | None = Field(
        None,
        exclude_if=is_none,
        description="The path of the tool calls. $ reads the tool events of a stream.",
    )
    event_types: list[Name] | None = Field(
        None,
        min_length=1,
        exclude_if=is_none,
        description="In a stream, the types of the events that contain the answer. Default: all.",
    )

    def get_paths(self) -> dict[str, str]:
        names = ("answer", "context", "trace", "cost", "tool_calls")
        return {name: path for name in names if (path := getattr(self, name))}


class HttpTarget(ApplicationTarget):
    """An endpoint that takes `{input, case_id}` and returns `{output, trace}`, or any other API."""

    default_timeout = 30
    malformed_reply_hint = (
        "To see the reply and the paths that read it, run `evalworks probe SUITE_FILE`, or use "
        "Test connection in the dashboard."
    )

    url: Text = Field(
        max_length=2000, description="The URL of the endpoint. It may contain ${VARIABLE}."
    )
    method: Literal["POST", "PUT", "PATCH", "GET"] = Field("POST", description="The HTTP method.")
    headers: dict[Name, Text] = Field(
        {}, description="Request headers. Values may contain ${VARIABLE}."
    )
    query: dict[Name, Text] = Field(
        {},
        exclude_if=not_,
        description="Query parameters. Values may contain {{name}} and ${VARIABLE}.",
    )
    body: Json = Field(
        None, description="A JSON template with {{name}} that replaces the default request body."
    )
    response: ReplyPaths | None = Field(
        None, description="The paths of the answer and other fields in the reply."
    )

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        if "{{" in url:
            raise InvalidValueError(
                "Cannot contain {{name}}. Send a case's values in query or body.",
                code="placeholder_not_allowed",
            )
        if not ENV_VARIABLE.match(url):
            check_url(ENV_VARIABLE.sub("1", url))
        return url

    @field_validator("headers")
    @classmethod
    def _validate_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        for value in validate_header_syntax(headers).values():
            if "{{" in value:
                raise InvalidValueError(
                    "Cannot contain {{name}}. Send a case's values in query or body.",
                    code="placeholder_not_allowed",
                )
        return headers

    @field_validator("body")
    @classmethod
    def _validate_body(cls, body: Any, info: ValidationInfo) -> Any:
        """Parse `body` as JSON, so that case values are inserted as values and cannot break it."""
        if body is not None and info.data.get("method") == "GET":
            raise InvalidValueError(
                "A GET request has no body. Send a case's values in query.", code="body_not_allowed"
            )
        if isinstance(body, str) and not get_sole_placeholder(body):
            try:
                body = to_storable(json.loads(body))
            except ValueError, RecursionError:
                raise InvalidValueError(
                    'Must be JSON, such as {"message": "{{input}}"}.', code="invalid_json"
                ) from None
        return map_fields(body, _validate_body_field)

    def get_label(self) -> str:
        return mask_url(self.url)

    def get_templates(self) -> list[Any]:
        return [self.body, list(self.query.values())]

    def get_required_variables(self) -> set[str]:
        return super().get_required_variables() - _BUILT_IN_VARIABLES

    def get_request_inputs(self, case: CaseData, session: EvaluationSession) -> Any:
        turns = [turn.user for turn in case.turns or ()]
        client = self._get_client(session)
        # A header can select the tenant or the model. A new API key does not change the answers.
        headers = [item for item in client.headers.items() if not is_secret_name(item[0])]
        body, query = self._build_request(client, TargetRequest(case, session_id="-"))
        inputs = (client.url, headers, body, turns)
        if query is None:
            return inputs
        return (*inputs, _mask_json(query, client.secrets))

    async def prepare_session(self, session: EvaluationSession) -> None:
        try:
            self._get_client(session)
        except StopRunError as error:
            raise InvalidInputError([Problem.from_error(error, ("target",))]) from None

    async def fetch_reply(
        self, request: TargetRequest, session: EvaluationSession, timeout: float | None
    ) -> Answer:
        client = self._get_client(session)
        body, query = self._build_request(client, request)
        create_accumulator = partial(StreamAccumulator, self._get_selectors())
        reply = await client.send_request(body, query, timeout, create_accumulator)
        answer = self.read_reply(reply, session)
        if answer.tool_calls == [] and not any(earlier.tool_calls for earlier in request.replies):
            # No call has an unknown outcome, so detectors can tell that no other tool ran.
            trace = answer.trace = answer.trace or Trace()
            trace.spans = trace.spans or []
        return answer

    async def fetch_raw_reply(
        self, request: TargetRequest, session: EvaluationSession, timeout: float | None
    ) -> RawReply:
        """Make one call, and return its reply whatever the status, with credentials masked."""
        client = self._get_client(session)
        reply = await client.send_request(*self._build_request(client, request), timeout, None)
        if (masked_text := _mask_raw_text(reply.text, client.secrets)) == reply.text:
            return reply
        return replace(reply, body=masked_text.encode(), charset="utf-8")

    def read_reply(self, reply: RawReply, session: EvaluationSession) -> Answer:
        """Return the answer in `reply`, with no I/O. Raise CallError or StopRunError."""
        client = self._get_client(session)
        client.check_status(reply, {})
        try:
            is_stream = reply.content_type in STREAM_FORMATS
            parts = (self._read_stream if is_stream else self._read_document)(reply, session)
            masked_parts = _mask_json(parts, client.secrets) if client.secrets else parts
            requests = _move_executed_calls(masked_parts) if self.response else None
        except RecursionError:
            raise self.stop_on_malformed_reply("It is nested too deeply.", session) from None
        answer = self.parse_answer(masked_parts, reply.latency_ms, session)
        if client.secrets and parts.get("output") != masked_parts.get("output"):
            # The answer cannot be stored unmasked, and scoring the masked text would mislead.
            raise CallError(
                "not_allowed", _LEAKED_CREDENTIAL_MESSAGE, retry=False, usage=answer.usage
            )
        answer.ttft_ms, answer.tool_calls = reply.ttft_ms, requests
        return answer

    def _read_stream(self, reply: RawReply, session: EvaluationSession) -> dict[str, Any]:
        if (stream := reply.stream) is None:
            stream_format = STREAM_FORMATS[reply.content_type]
            stream = StreamAccumulator(self._get_selectors(), stream_format)
            stream.ends_with_done = reply.replay_events(stream.add_event)
        found = stream.build_fields()
        if found.answer is None and not found.tool_calls:
            detail = stream.excerpt or ""
            if self.response is None:
                expected = "Set response.answer to the path of the text in its events."
                raise self.stop_on_malformed_reply(expected, session, detail)
            # Only this case fails, because a stream with an empty answer has no text event.
            message = f"No event has an answer at {self.response.answer}."
            message = f"{message} {self.malformed_reply_hint}"
            raise CallError("invalid_response", message, detail=detail, retry=False)
        return self._to_default_reply(found, None, session)

    def _read_document(self, reply: RawReply, session: EvaluationSession) -> Any:
        selectors = self._get_selectors()
        is_whole_body = selectors is not None and selectors.answer.is_root
        may_be_text = (
            reply.content_type.startswith("text/")
            if is_whole_body
            else selectors is None and reply.format == "text"
        )
        try:
            document = reply.parse_json()
        except ValueError:
            if not may_be_text or (selectors is None and re.match(_JSON_FRAMING, reply.text)):
                detail = session.mask_secrets(reply.text)[:2000]
                raise self.stop_on_malformed_reply("Expected JSON.", session, detail) from None
            return self._read_text(reply, session)
        # Some frameworks label JSON as text/plain.
        if may_be_text and not (
            isinstance(document, dict | list | str)
            if is_whole_body
            else isinstance(document, dict)
            and ("output" in document or get_reported_error(document))
        ):
            return self._read_text(reply, session)
        # The time to the first byte of JSON is not a time to the first token.
        reply.ttft_ms = None
        if selectors is None or self.response is None:
            return document
        found, error = select_fields(selectors, document), find_error(document, selectors)
        if found.answer is None and not (error or found.tool_calls):
            expected = f"Expected the answer at {self.response.answer}."
            masked_document = _mask_json(document, self._get_client(session).secrets)
            raise self.stop_on_malformed_reply(expected, session, to_text(masked_document)[:2000])
        return self._to_default_reply(found, error, session)

    def _read_text(self, reply: RawReply, session: EvaluationSession) -> dict[str, Any]:
        text = reply.body.decode(get_codec_name(reply.charset), "replace")
        if re.match(_STREAM_FRAMING, text):
            expected = "Expected server-sent events with the Content-Type text/event-stream."
        # Flask and Express label any string text/html, but a whole document is an error page.
        elif reply.content_type == "text/html" and re.match(_HTML_DOCUMENT, text):
            expected = "It is an HTML document. To score one, send it as text/plain."
        else:
            return self._to_default_reply(ReplyFields(text), None, session)
        raise self.stop_on_malformed_reply(expected, session, session.mask_secrets(text)[:2000])

    def _to_default_reply(
        self, found: ReplyFields, error: Any, session: EvaluationSession
    ) -> dict[str, Any]:
        """Convert `found` for `parse_answer`. Only the answer is required: APIs omit empty ones."""
        paths = self.response.get_paths() if self.response else {}
        for name, path in paths.items():
            if getattr(found, name) is None and name != "answer" and not error:
                self._get_client(session).warn_once(
                    f"Warning: a reply has no {name} at {path}. Check response.{name}."
                )
        return {
            "output": "" if found.answer is None else to_text(found.answer),
            "error": error,
            "trace": {"spans": found.trace} if isinstance(found.trace, list) else found.trace,
            # An empty list prevents the case's context from being treated as retrieved.
            "context": [] if "context" in paths and found.context is None else found.context,
            "cost_usd": found.cost,
            "tool_calls": found.tool_calls,
        }

    def _build_request(
        self, client: HttpTargetClient, request: TargetRequest
    ) -> tuple[Any, dict[str, str] | None]:
        """Return the body and the query parameters."""
        is_get = self.method == "GET"
        if client.body is None and not client.query:
            body = _build_default_body(request)
            return (None, {k: to_text(v) for k, v in body.items()}) if is_get else (body, None)
        variables = _get_variables(request)
        query = {name: render_template(value, variables) for name, value in client.query.items()}
        if client.body is not None:
            return fill_template(client.body, variables), query or None
        return None if is_get else _build_default_body(request), query

    def _get_selectors(self) -> ReplySelectors | None:
        if (paths := self.response) is None:
            return None
        event_types = frozenset(paths.event_types) if paths.event_types else None
        other_paths = (paths.context, paths.trace, paths.cost, paths.tool_calls)
        return compile_selectors(paths.answer, *other_paths, event_types=event_types)

    def _get_client(self, session: EvaluationSession) -> HttpTargetClient:
        return session.get_resource(
            HttpTargetClient,
            lambda: HttpTargetClient(
                self.url, self.method, self.headers, self.query, self.body, session
            ),
        )


def _move_executed_calls(parts: dict[str, Any]) -> list[ToolCall] | None:
    """Add the tool calls that have an outcome to the trace of `parts`, and return the others."""
    if parts["tool_calls"] is None:
        return None
    spans, requests = split_reported_calls(parts["tool_calls"])
    trace = parts["trace"] or {}
    if not isinstance(trace, dict) or not isinstance(trace.get("spans") or [], list):
        return requests
    # A call that the trace also reports must not count twice.
    reported = normalize_spans(trace.get("spans") or [])
    names = [span.get("tool_name") for span in reported if isinstance(span, dict)]
    spans = [s for s in normalize_spans(spans) if not s["tool_name"] or s["tool_name"] not in names]
    if spans:
        parts["trace"] = trace | {"spans": [*reported, *spans]}
    return [call for call in requests if call.name not in names]


def _build_default_body(request: TargetRequest) -> dict[str, Any]:
    case = request.case
    body = {"input": request.get_input(), "case_id": case.id}
    if case.messages or case.turns:
        body["messages"] = request.get_messages()
    return body | {"session_id": request.session_id} if case.turns else body


def _get_variables(request: TargetRequest) -> dict[str, Any]:
    built_in = {"case_id": request.case.id, "messages": request.get_messages()}
    built_in["session_id"] = request.session_id or str(uuid4())
    input_variables = {"input": request.get_input(), "prompt": request.get_input()}
    return input_variables | built_in | request.get_variables()


def _validate_body_field(field: str, value: Any) -> Any:
    if isinstance(value, str) and ENV_VARIABLE.search(value) and not ENV_VARIABLE.fullmatch(value):
        raise InvalidValueError(
            "In the body, ${NAME} must be a whole value, with no text around it.",
            code="partial_variable",
        )
    return value
