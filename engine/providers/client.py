"""The client that makes one chat attempt on one model, with parameter fallbacks."""

import json
import re
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from hashlib import sha256
from typing import Any, Literal, NamedTuple, Protocol

import orjson

from engine.core.answers import Finish, ToolCall
from engine.core.exceptions import CallError, FieldPath, InvalidInputError, Problem, StopRunError
from engine.core.limits import MAX_FIELD_CHARS
from engine.core.text import format_count, format_quoted, sanitize_text
from engine.core.usage import Usage, sum_usage
from engine.providers.base import (
    MALFORMED_REPLY_ERRORS,
    OUTPUT_LIMIT_PARAMS,
    ChatReply,
    ChatRequest,
    CustomToolCall,
    JsonDict,
    get_output_limit,
    join_replies,
    parse_reply_json,
)
from engine.providers.errors import (
    ProviderErrorResponse,
    build_masked_excerpt,
    format_error_code,
    get_embedded_error,
)
from engine.providers.routing import Route
from engine.providers.settings import Limits
from engine.runtime.session import CallSession
lazy from engine.providers.streaming import StreamReader
lazy from engine.providers.transport import Response, Transport
lazy from engine.providers.vendors.responses import find_chat_only_params

RejectedParams = frozenset[Literal["schema", "temperature", "max_tokens", "max_completion_tokens"]]

_SCHEMA_PATTERN = (
    r"schema|response_?format|output_config|structured.output|json.mode|mime.?type|\bformat\b"
)
_UNSUPPORTED_PATTERN = (
    r"unsupported|not supported|unrecognized|unknown|not permitted|extra_forbidden"
)
MAX_CONTINUATIONS = 8
_FINISH_DETAILS = {
    "refused": "The provider gave no answer",
    "malformed": "The provider rejected what the model generated",
}
# Below their default temperature, Gemini 3 and later can loop or reason worse.
_DEFAULT_TEMPERATURE_MODELS = r"(?i)gemini-([3-9]|[1-9]\d|(pro|flash|flash-lite)-latest)"


def _should_send_zero_temperature(request: ChatRequest, rejected: RejectedParams) -> bool:
    is_overridden = "temperature" in request.params or "temperature" in rejected
    return request.prefer_temperature_zero and not is_overridden


def _apply_fallbacks(request: ChatRequest, rejected: RejectedParams) -> ChatRequest:
    """Return `request` as it is sent, with the `rejected` parameters dropped or renamed."""
    if not (rejected or request.prefer_temperature_zero):
        return request
    params = dict(request.params)
    if _should_send_zero_temperature(request, rejected):
        params["temperature"] = 0
    for name, alternative_name in (OUTPUT_LIMIT_PARAMS, OUTPUT_LIMIT_PARAMS[::-1]):
        if name in rejected and name in request.params:
            params[alternative_name] = params.pop(name)
    return replace(request, params=params, schema=None if "schema" in rejected else request.schema)


def _update_rejected_params(
    error_response: ProviderErrorResponse, request: ChatRequest, rejected: RejectedParams
) -> RejectedParams:
    """Return `rejected` plus the parameter that `error_response` rejects, if any.

    Only parameters that do not change the meaning of the request are considered.
    """
    if _should_send_zero_temperature(request, rejected) and error_response.is_rejection_matching(
        "temperature"
    ):
        return rejected | {"temperature"}
    for name in OUTPUT_LIMIT_PARAMS:
        was_sent = name in request.params and name not in rejected
        if (
            was_sent
            and error_response.is_rejection_matching(name)
            and error_response.is_rejection_matching(_UNSUPPORTED_PATTERN)
        ):
            return rejected | {name}
    if request.schema is not None and error_response.is_rejection_matching(_SCHEMA_PATTERN):
        return rejected | {"schema"}
    return rejected


def _encode_body(body: JsonDict) -> bytes:
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError:
        # Blocks that are sent back verbatim can have a lone surrogate or an integer over 64 bits.
        return json.dumps(body).encode()


def _has_unparsed_arguments(call: ToolCall) -> bool:
    return isinstance(call.arguments, str) and not isinstance(call, CustomToolCall)


class ProviderLimiter(Protocol):
    """Enforces a provider's `limits` across all executors."""

    def acquire_slot(
        self, key: str, limits: Limits, tokens: int
    ) -> AbstractAsyncContextManager[None]: ...


class _PartialReply(NamedTuple):
    """An unfinished reply. `next_body` resumes it, or is None if it cannot be resumed."""

    part: ChatReply
    next_body: JsonDict | None


type _Outcome = ChatReply | _PartialReply | ProviderErrorResponse


class ModelClient:
    def __init__(self, route: Route, session: CallSession, limiter: ProviderLimiter | None) -> None:
        self.provider, self.model = route.provider, route.model
        self._route, self._vendor, self._session = route, route.vendor, session
        self._provider_label = f"The provider {format_quoted(route.provider)}"
        self._transport = Transport(route, session)
        self._adaptive_limiter = session.get_adaptive_limiter(f"{route.provider}/{route.model}")
        self._limiter = limiter if route.limits else None
        self._keeps_default_temperature = bool(re.search(_DEFAULT_TEMPERATURE_MODELS, route.model))
        self._rejected_params: RejectedParams = frozenset(
            ["temperature"] if self._keeps_default_temperature else []
        )
        # A server may reject one schema and accept another.
        self._rejected_schemas: set[bytes] = set()
        self._version_path = route.vendor.version_path
        self._chat_client = route.chat_route and ModelClient(route.chat_route, session, limiter)
        # Load the price list now, so that loading it is not counted in a call's latency.
        _ = route.pricing.is_priced

    def _select_client(self, params: JsonDict) -> ModelClient:
        """Return the Chat Completions client if `api` is unset and `params` require that API."""
        if self._chat_client and find_chat_only_params(self.model, params):
            return self._chat_client
        return self

    def check_params(
        self,
        params: JsonDict,
        path: FieldPath,
        tools: list[JsonDict] | None = None,
        output_schema: JsonDict | None = None,
    ) -> None:
        """Raise InvalidInputError if the vendor cannot accept `params`, which are at `path`.

        `tools` and `output_schema` are the fields next to `params`.
        """
        vendor = self._select_client(params)._vendor
        reasons = vendor.find_unsupported_params(
            self.model, params | {"tools": tools} if tools else params
        )
        problems = [
            Problem(
                reason,
                (*path[:-1], name) if name == "model" else (*path, name),
                code="unsupported_parameter",
                params={"name": name},
            )
            for name, reason in reasons.items()
        ]
        if output_schema and (reason := vendor.find_schema_problem(output_schema)):
            schema_path = (*path[:-1], "output_schema")
            problems.append(Problem(reason, schema_path, code="unsupported_schema"))
        if problems:
            raise InvalidInputError(problems)

    def compute_cache_key(self, request: ChatRequest, sample_index: int) -> str:
        """Return the cache key of `request` and `sample_index`. It excludes the API key."""
        is_zero_preferred = request.prefer_temperature_zero and not self._keeps_default_temperature
        options: list[Any] = [request.params, request.tools, request.schema, is_zero_preferred]
        if request.stream or request.output_schema is not None:
            # Only if set, so that stored keys stay valid. An unstreamed answer has no `ttft_ms`.
            options += [request.stream, request.output_schema]
        if headers := self._route.identity_headers:
            options.append(headers)
        url = self._select_client(request.params)._route.url
        key_fields = (url, self.model, request.messages, options, sample_index)
        return sha256(orjson.dumps(key_fields, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]

    async def send_chat(self, request: ChatRequest, *, timeout: float | None) -> ChatReply:
        """Make one attempt. Raise CallError, or stop the session and raise its stop error."""
        if (client := self._select_client(request.params)) is not self:
            return await client.send_chat(request, timeout=timeout)
        async with self._adaptive_limiter:
            if self._version_path:
                await self._check_version(self._version_path, timeout)
            rejected = self._get_rejected_params(request)
            while True:
                body = self._vendor.build_request_body(
                    self.model, _apply_fallbacks(request, rejected)
                )
                outcome = await self._fetch_outcome(request, body, timeout)
                if not isinstance(outcome, ProviderErrorResponse):
                    # Record the fallbacks only after a successful reply shows that they worked.
                    if rejected:
                        self._rejected_params |= rejected - {"schema"}
                        if "schema" in rejected:
                            self._rejected_schemas.add(orjson.dumps(request.schema))
                    break
                previously_rejected = rejected
                rejected = _update_rejected_params(outcome, request, rejected)
                if rejected == previously_rejected:
                    raise self._handle_error_response(outcome, request)
            if isinstance(outcome, _PartialReply):
                outcome = await self._resume_generation(request, outcome, timeout)
            self._check_reply(outcome)
        await self._session.time_slicer.wait_for_slice()
        return outcome

    def _get_rejected_params(self, request: ChatRequest) -> RejectedParams:
        if self._rejected_schemas and orjson.dumps(request.schema) in self._rejected_schemas:
            return self._rejected_params | {"schema"}
        return self._rejected_params

    async def _resume_generation(
        self, request: ChatRequest, last: _PartialReply, timeout: float | None
    ) -> ChatReply:
        parts = [last.part]
        try:
            while last.next_body and len(parts) <= MAX_CONTINUATIONS:
                self._session.check_not_stopped()
                outcome = await self._fetch_outcome(request, last.next_body, timeout)
                if isinstance(outcome, ProviderErrorResponse):
                    raise self._handle_error_response(outcome, request)
                if isinstance(outcome, ChatReply):
                    return join_replies([*parts, outcome])
                last = outcome
                parts.append(last.part)
            request_count = format_count(len(parts), "request")
            message = f"{self._provider_label} had not finished its reply after {request_count}."
            raise CallError("truncated", message, retry=False)
        except CallError as error:
            error.usage = sum_usage([part.usage for part in parts], [error.usage or Usage()])
            raise

    async def _fetch_outcome(
        self, request: ChatRequest, body: JsonDict, timeout: float | None
    ) -> _Outcome:
        post = self._post_body if self._limiter is None else self._post_within_limits
        reader = StreamReader(self._vendor) if request.stream else None
        try:
            response = await post(request, _encode_body(body), timeout, reader)
        except CallError as error:
            if reader:
                error.usage = self._record_usage(reader.build_partial_reply())
            raise
        return self._parse_response(request, body, response, reader)

    def _post_body(
        self, request: ChatRequest, body: bytes, timeout: float | None, reader: StreamReader | None
    ) -> Awaitable[Response]:
        transport, http = self._transport, self._session.http
        if reader is None:
            return transport.send_request(http, body, timeout)
        return transport.send_request(http, body, timeout, transport.stream_url, reader.read_body)

    async def _post_within_limits(
        self, request: ChatRequest, body: bytes, timeout: float | None, reader: StreamReader | None
    ) -> Response:
        limits, limiter = self._route.limits, self._limiter
        assert limiter is not None and limits is not None
        # Include the origin in the key: two suites may use one provider name for different servers.
        origin_hash = sha256(str(self._transport.url.origin()).encode()).hexdigest()[:12]
        output_limit = get_output_limit(request.params)
        async with limiter.acquire_slot(
            f"{self.provider}@{origin_hash}", limits, len(body) // 4 + output_limit
        ):
            self._session.check_not_stopped()
            return await self._post_body(request, body, timeout, reader)

    async def _check_version(self, path: str, timeout: float | None) -> None:
        url = self._transport.url.parent / path
        status, _, text, _ = await self._transport.send_request(
            self._session.http, None, timeout, url
        )
        version = parse_reply_json(text)
        if isinstance(version, dict) and (hint := self._vendor.detect_unsupported_version(version)):
            self._session.stop_run(StopRunError("not_allowed", hint))
        elif status < 500:
            self._version_path = None
        self._session.check_not_stopped()

    def _parse_response(
        self, request: ChatRequest, body: JsonDict, response: Response, reader: StreamReader | None
    ) -> _Outcome:
        status, headers, text, latency_ms = response
        error = reply = parse_reply_json(text)
        try:
            if status == 200 and not (error := get_embedded_error(reply)):
                outcome = self._parse_reply(request, body, reply, text, latency_ms)
                part = outcome if isinstance(outcome, ChatReply) else outcome.part
                if reader:
                    part.ttft_ms = reader.ttft_ms
                part.hosted_calls = tuple(self._vendor.iter_hosted_calls(reply))
                if part.tool_calls or part is not outcome:
                    part.native = self._vendor.get_native_blocks(reply)
                return outcome
        except MALFORMED_REPLY_ERRORS:
            raise self._build_malformed_error(reply, text) from None
        usage = self._record_usage(reply)
        if reader and usage is None:
            usage = self._record_usage(reader.build_partial_reply())
        error_response = ProviderErrorResponse.from_response(status, headers, text, error, usage)
        statuses = filter(None, map(self._vendor.error_statuses.get, error_response.codes))
        if status == 200 and (effective_status := next(statuses, None)):
            error_response = replace(error_response, status=effective_status)
        if (finish := error_response.finish) is None:
            return error_response
        generation = sanitize_text(error_response.failed_generation or "")
        detail = self._describe_finish(finish, *error_response.codes)
        return ChatReply(
            generation, finish, error_response.usage or Usage(), latency_ms, finish_detail=detail
        )

    def _parse_reply(
        self,
        request: ChatRequest,
        body: JsonDict,
        reply: JsonDict,
        raw_reply: str,
        latency_ms: float,
    ) -> ChatReply | _PartialReply:
        vendor = self._vendor
        text, reason, refusal, calls = vendor.parse_content(reply)
        text, refusal = sanitize_text(text), sanitize_text(refusal) if refusal else None
        reasoning = sanitize_text(reasoning) if (reasoning := vendor.get_reasoning(reply)) else None
        finish = vendor.finish_reasons.get(reason)
        usage = self._record_usage(reply) or Usage()
        if reason in vendor.unfinished_reasons:
            part = ChatReply(text, "length", usage, latency_ms, None, calls, reasoning)
            return _PartialReply(part, vendor.build_continuation(body, reply))
        if reason in vendor.account_disabled_reasons:
            code = self._format_code(reason)
            message = f"{self._provider_label} has limited or disabled this account{code}."
            self._session.stop_run(stop := StopRunError("not_allowed", message))
            raise stop
        has_content = text.strip() or calls or refusal or reasoning
        if not reason and has_content and vendor.can_omit_finish_reason(reply):
            limit = get_output_limit(request.params)
            finish = "length" if limit and (usage.output_tokens or 0) >= limit else "stop"
        if finish is None:
            code = self._format_code(reason)
            message = f"{self._provider_label} returned an unknown finish reason{code}."
            detail = build_masked_excerpt(raw_reply, self._session.mask_secrets)
            raise CallError("invalid_response", message, detail=detail, usage=usage)
        if truncation_hint := vendor.detect_prompt_truncation(request, reply, usage):
            message = f"The model may not have seen the whole prompt. {truncation_hint}"
            raise CallError("context_overflow", message, retry=False, usage=usage)
        finish_detail = None
        if refusal:
            finish = "refused"
        elif finish in ("refused", "malformed"):
            finish_detail = self._describe_finish(finish, reason)
        elif calls and any(map(_has_unparsed_arguments, calls)):
            finish, finish_detail = "malformed", "A tool call's arguments are not a JSON object."
        elif calls and finish == "stop":
            finish = "tool_calls"
        return ChatReply(text, finish, usage, latency_ms, refusal, calls, reasoning, finish_detail)

    def _describe_finish(self, finish: Finish, *codes: Any) -> str | None:
        if finish not in _FINISH_DETAILS:
            return None
        return f"{_FINISH_DETAILS[finish]}{next(filter(None, map(self._format_code, codes)), '')}."

    def _check_reply(self, reply: ChatReply) -> None:
        """Raise CallError if `reply` is too large or contains a credential."""
        if len(reply.text) + len(reply.refusal or "") > MAX_FIELD_CHARS:
            message = f"The answer is over the limit of 4 MB ({MAX_FIELD_CHARS:,} characters)."
            raise CallError("too_large", message, retry=False, usage=reply.usage)
        # Some gateways return errors as completions that include the request headers.
        for credential in self._transport.credentials:
            if credential in f"{reply.text}{reply.refusal}{reply.tool_calls}{reply.hosted_calls}":
                message = (
                    f"{self._provider_label} echoed the API key or another credential, "
                    "so the answer was discarded."
                )
                raise CallError("not_allowed", message, retry=False, usage=reply.usage)
            # Reasoning is not scored, so masking and truncating it changes no result.
            reply.reasoning = reply.reasoning and reply.reasoning.replace(credential, "***")
        if reply.reasoning:
            reply.reasoning = reply.reasoning[:MAX_FIELD_CHARS]

    def _record_usage(self, reply: Any) -> Usage | None:
        """Record the cost of `reply` and return its usage, or None if that is unreadable."""
        try:
            usage = self._route.pricing.apply_cost(self._vendor.parse_usage(reply), reply)
        except MALFORMED_REPLY_ERRORS:
            return None
        if usage.cost_usd is not None:
            self._session.record_cost(usage)
        elif usage.input_tokens is None and usage.output_tokens is None:
            return None
        return usage

    def _format_code(self, code: Any) -> str:
        return format_error_code(code, self._route, self._session.mask_secrets)

    def _build_malformed_error(self, reply: Any, body: str) -> CallError:
        expected_format = "JSON" if reply is None else f"a chat reply in {self._vendor.name} format"
        message = f"{self._provider_label} answered HTTP 200, but not with {expected_format}."
        detail = build_masked_excerpt(body, self._session.mask_secrets)
        return CallError(
            "invalid_response", message, detail=detail, usage=self._record_usage(reply)
        )

    def _handle_error_response(
        self, error_response: ProviderErrorResponse, request: ChatRequest
    ) -> CallError | StopRunError:
        error = error_response.to_exception(self._route, request.params, self._session.mask_secrets)
        if isinstance(error, StopRunError):
            self._session.stop_run(error)
        elif error_response.status == 429:
            self._adaptive_limiter.record_rate_limit(error_response.retry_after_seconds)
        return error
