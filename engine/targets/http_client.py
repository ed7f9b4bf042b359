"""The client of an HTTP target, which resolves `${VAR}`. Importing it imports aiohttp."""

import asyncio
import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, unquote, urlsplit

import aiohttp
import orjson
from multidict import CIMultiDict

from engine.core.credentials import (
    ENV_VARIABLE,
    MIN_MASKED_CHARS,
    UnsetVariableError,
    get_variable_values,
    is_secret_name,
    iter_variable_secrets,
    map_fields,
    read_variable,
    resolve_variables,
)
from engine.core.exceptions import CallError, EvaluationError, StopRunError
from engine.core.template import escape_template
from engine.providers.transport import build_connection_error
from engine.runtime.http import (
    MAX_REPLY_BYTES,
    get_proxy_secrets,
    get_proxy_url,
    get_ssl_context,
    parse_retry_after,
    read_bounded_body,
)
from engine.runtime.session import CallSession
from engine.runtime.streams import STREAM_FORMATS, StreamFormat, read_events
from engine.targets.addresses import (
    FORBIDDEN_ADDRESS_MESSAGE,
    ForbiddenAddressError,
    check_url,
    create_checked_socket,
)
from engine.targets.replies import TEXT_TYPES, RawReply, StreamAccumulator

# aiohttp does not percent-encode these in a query value.
_QUERY_SAFE_CHARS = "?/:@!$'()*,"
_UNDELIMITED_STREAM_WARNING = (
    "Warning: a stream has no final event, Content-Length or chunked encoding, so a truncated "
    "answer cannot be detected. Send it with chunked encoding."
)


def _resolve_url(template: str) -> str:
    """Resolve `${VAR}` in a URL. Values in the query and the userinfo are percent-encoded."""
    userinfo = re.search(r"//[^/?]*@", template)

    def replace_variable(match: re.Match[str]) -> str:
        in_userinfo = userinfo and userinfo.start() < match.start() < userinfo.end()
        is_data = in_userinfo or (
            "?" in template[: match.start()] and template[match.start() - 1] == "="
        )
        return quote(read_variable(match[1]), safe="%") if is_data else read_variable(match[1])

    return ENV_VARIABLE.sub(replace_variable, template)


def _find_secrets(url: str, fields: list[tuple[str, str]]) -> list[str]:
    """Return the values to mask in a reply, longest first.

    These are the values whose name or format suggests a credential. An answer may legitimately
    contain the others, such as a tenant name or the server's address.
    """
    parts = urlsplit(_resolve_url(url))
    secrets = set(_iter_url_credentials(_resolve_url(url)))
    address = {parts.hostname, parts.netloc, f"{parts.scheme}://{parts.netloc}"}
    values = iter_variable_secrets([("", url), *fields])
    secrets |= {value for value in values if value.rstrip("/") not in address}
    forms = {
        form
        for secret in secrets
        if len(secret) >= MIN_MASKED_CHARS
        for form in _iter_encodings(secret)
    }
    return sorted(forms, key=len, reverse=True)


def _iter_encodings(secret: str) -> Iterator[str]:
    yield from (secret, json.dumps(secret)[1:-1])
    for safe_chars in ("", _QUERY_SAFE_CHARS):
        yield from (quote(secret, safe_chars), quote_plus(secret, safe_chars))


def _iter_url_credentials(url: str) -> Iterator[str]:
    parts = urlsplit(url)
    if parts.username is not None:
        user, password = unquote(parts.username), unquote(parts.password or "")
        yield from (password or user, b64encode(f"{user}:{password}".encode()).decode())
    yield from (value for name, value in parse_qsl(parts.query) if is_secret_name(name))


def _resolve_field(used_fields: list[tuple[str, str]], field: str, value: Any) -> Any:
    """Resolve `${VAR}` before case values are inserted, so that no case can read a variable."""
    if not (isinstance(value, str) and ENV_VARIABLE.fullmatch(value)):
        return value
    used_fields.append((field, value))
    return escape_template(resolve_variables(value))


def _resolve_query_value(template: str) -> str:
    return ENV_VARIABLE.sub(lambda match: escape_template(read_variable(match[1])), template)


async def _read_response(
    response: aiohttp.ClientResponse,
    started: float,
    create_accumulator: Callable[[StreamFormat], StreamAccumulator] | None,
) -> RawReply:
    reply = RawReply(response.status, response.content_type, response.charset, b"", 0)
    stream_format, first_token_time = STREAM_FORMATS.get(reply.content_type), None
    if stream_format and create_accumulator and 200 <= reply.status < 300:
        stream = reply.stream = create_accumulator(stream_format)
        stream.ends_with_done = await read_events(response, stream.add_event, stream_format)
        first_token_time = stream.first_token_time
    elif stream_format and 200 <= reply.status < 300:
        # As in a run, [DONE] ends a stream whose connection stays open.
        chunks: list[bytes] = []
        try:
            await read_events(response, lambda *_: None, stream_format, MAX_REPLY_BYTES, chunks)
        except CallError as error:
            # The other errors recur when the body is replayed.
            if error.error["type"] == "too_large":
                raise
        reply.body = b"".join(chunks)
    else:
        is_text_stream = reply.content_type in TEXT_TYPES and response.content_length is None
        if is_text_stream and (first_chunk := await response.content.readany()):
            reply.body, first_token_time = first_chunk, perf_counter()
        reply.body += await read_bounded_body(response)
    reply.latency_ms = (perf_counter() - started) * 1000
    if first_token_time is not None:
        reply.ttft_ms = (first_token_time - started) * 1000
    return reply


class HttpTargetClient:
    def __init__(
        self,
        url: str,
        method: str,
        headers: Mapping[str, str],
        query: Mapping[str, str],
        body: Any,
        session: CallSession,
    ) -> None:
        """Raise StopRunError if a variable is unset or makes the URL invalid."""
        self._method, self._session = method, session
        try:
            self.url = _resolve_url(url)
            check_url(self.url)
            resolved_headers = {name: resolve_variables(value) for name, value in headers.items()}
            self.query = {name: _resolve_query_value(value) for name, value in query.items()}
            fields = [*headers.items(), *query.items()]
            self.body = map_fields(body, partial(_resolve_field, fields))
        except UnsetVariableError as error:
            raise StopRunError("missing_key", str(error)) from None
        except ValueError as error:
            raise StopRunError(
                "not_allowed", f"The URL, with its variables filled in: {error}"
            ) from None
        self.secrets = _find_secrets(url, fields)
        values = get_variable_values(
            " ".join([url, *(template for _, template in fields)])
        ).values()
        for value in (*self.secrets, *values):
            if len(value) >= MIN_MASKED_CHARS:
                session.register_secret(value)
        self.headers = CIMultiDict({} if method == "GET" else {"Content-Type": "application/json"})
        self.headers.update(resolved_headers)
        if "Authorization" in self.headers and "@" in urlsplit(self.url).netloc:
            message = "Set credentials in the URL or an Authorization header, not both."
            raise StopRunError("not_allowed", message)
        self._warned: set[str] = set()
        self._proxy = get_proxy_url(self.url)
        for secret in get_proxy_secrets(self._proxy):
            session.register_secret(secret)
        self._limiter = session.get_adaptive_limiter(url)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, socket_factory=create_checked_socket, ssl=get_ssl_context(self.url)
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        # By default, aiohttp resends a PUT after a dropped connection.
        self._http._retry_connection = False

    def warn_once(self, message: str) -> None:
        if self._session.log and message not in self._warned:
            self._warned.add(message)
            self._session.log(message)

    async def aclose(self) -> None:
        await self._http.close()

    async def send_request(
        self,
        body: Any,
        query: Mapping[str, str] | None,
        timeout: float | None,
        create_accumulator: Callable[[StreamFormat], StreamAccumulator] | None,
    ) -> RawReply:
        """Raise CallError or StopRunError.

        With no `create_accumulator`, return the whole body, whatever the format and the status.
        """
        async with self._limiter:
            started = perf_counter()
            try:
                async with asyncio.timeout(timeout), self._open_request(body, query) as response:
                    reply = await _read_response(response, started, create_accumulator)
            except (aiohttp.ClientError, OSError, ValueError) as error:
                if isinstance(getattr(error, "os_error", error), ForbiddenAddressError):
                    raise self._stop_session(
                        StopRunError("not_allowed", FORBIDDEN_ADDRESS_MESSAGE)
                    ) from None
                raise build_connection_error("The target", error, timeout) from None
            except RecursionError:
                message = "An event of the target's stream is nested too deeply."
                raise CallError("invalid_response", message, retry=False) from None
            if (
                reply.stream
                and not reply.stream.has_final_event
                and response.content_length is None
                and "Transfer-Encoding" not in response.headers
            ):
                self.warn_once(_UNDELIMITED_STREAM_WARNING)
            if create_accumulator:
                self.check_status(reply, response.headers)
        return reply

    def _open_request(self, body: Any, query: Mapping[str, str] | None) -> Any:
        return self._http.request(
            self._method,
            self.url,
            params=query,
            data=None if self._method == "GET" else orjson.dumps(body),
            headers=self.headers,
            proxy=self._proxy,
            allow_redirects=False,
        )

    def check_status(self, reply: RawReply, headers: Mapping[str, str]) -> None:
        if not 200 <= reply.status < 300:
            raise self._to_error(reply.status, parse_retry_after(headers), reply.text)

    def _to_error(self, status: int, wait: float | None, text: str) -> EvaluationError:
        status_message = f"The target answered HTTP {status}."
        if status in (401, 403):
            return self._stop_session(
                StopRunError(
                    "key_rejected", f"{status_message} Check its credentials.", detail=text
                )
            )
        if 300 <= status < 400:
            message = f"{status_message} Redirects are not followed: use the final URL."
            return self._stop_session(StopRunError("invalid_response", message, detail=text))
        if status == 429:
            self._limiter.record_rate_limit(wait)
            return CallError("rate_limited", status_message, detail=text, wait=wait)
        is_retryable = status in (408, 409) or status >= 500
        return CallError("http_error", status_message, detail=text, retry=is_retryable, wait=wait)

    def _stop_session(self, error: StopRunError) -> StopRunError:
        self._session.stop_run(error)
        return error
