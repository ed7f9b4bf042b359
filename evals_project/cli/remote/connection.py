"""HTTP requests to the server. Each is idempotent, and is retried until a timeout."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, Self, TypedDict
from urllib.parse import quote, urlsplit

import aiohttp
import orjson

from engine.core.exceptions import InvalidInputError, Problem
from engine.core.text import truncate_text
from engine.providers.settings import validate_base_url
from engine.runtime.http import get_proxy_url, get_ssl_context, parse_retry_after
from evals_project.cli.console import print_message
from evals_project.cli.options import ServerOptions
from runs.execution.runtime import create_event_loop

ResponseReader = Callable[[aiohttp.ClientResponse], Awaitable[Any]]

# How long a request is retried: before the server's first response, and after it.
INITIAL_RETRY_TIMEOUT_SECONDS, RETRY_TIMEOUT_SECONDS = 10.0, 120.0
# Under the 1 MB that nginx allows a body by default.
BATCH_BYTES = 500_000
# The read timeout is long because one request starts a run of up to a million cases.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=600)
_UNEXPECTED_RESPONSE_MESSAGE = "did not return an Evalworks API response. Pass the dashboard's URL."


class RemoteRunJson(TypedDict):
    """The fields that the client reads from the API's RemoteRun schema."""

    id: str
    suite: str
    target: str
    state: str
    stop_message: str | None
    cases: int
    statuses: dict[str, int]
    retried_cases: int
    spent_usd: float
    options: dict[str, Any]
    awaited: str | None
    caller: dict[str, str] | None
    warnings: list[str]


class ServerUnreachableError(OSError):
    """The server could not be reached. The command exits with ExitCode.UNAVAILABLE."""


class _RetryableStatusError(Exception):
    def __init__(self, status: int, retry_after_seconds: float | None) -> None:
        self.status, self.retry_after_seconds = status, retry_after_seconds


class ServerConnection:
    """An API client that owns an event loop. Synchronous code enters it with `run_coroutine`."""

    def __init__(self, server: ServerOptions) -> None:
        self.url, self._has_responded = _normalize_server_url(server.url), False
        if not server.token:
            raise InvalidInputError(
                "--server needs a token. Give --token, or set EVALWORKS_TOKEN.",
                code="token_required",
            )
        if not (server.token.isascii() and server.token.isprintable()):
            raise InvalidInputError(
                "--token: Contains a character that is not printable ASCII. Paste it again.",
                code="malformed_token",
            )
        self._headers = {
            "Authorization": f"Bearer {server.token}",
            "Content-Type": "application/json",
        }
        self._proxy = get_proxy_url(self.url)
        self._runner = asyncio.Runner(loop_factory=create_event_loop)
        # Overrides the default retry timeouts.
        self.retry_timeout_seconds: float | None = None

    def __enter__(self) -> Self:
        async def create_session() -> aiohttp.ClientSession:
            return aiohttp.ClientSession(timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar())

        self._http = self.run_coroutine(create_session())
        return self

    def __exit__(self, *_: object) -> None:
        with self._runner:
            self.run_coroutine(self._http.close())

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._runner.run(coroutine)

    def call_api(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        return self.run_coroutine(self.send_request(method, path, body, **options))

    def download_file(self, path: str, file: Path) -> None:
        async def save_response(response: aiohttp.ClientResponse) -> None:
            with file.open("wb") as stream:
                async for chunk in response.content.iter_any():
                    stream.write(chunk)

        self.call_api("GET", path, read=save_response)

    async def send_request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        headers: Mapping[str, str] = {},
        read: ResponseReader | None = None,
    ) -> Any:
        """Send a request, with retries.

        Raise InvalidInputError if the server rejects it, and ServerUnreachableError after the
        retry timeout.
        """
        data = None if body is None else orjson.dumps(body)
        failing_since, backoff_seconds = None, 0.2
        while True:
            try:
                return await self._send_once(method, path, data, headers, read)
            except aiohttp.ClientSSLError as error:
                raise ServerUnreachableError(
                    f"The TLS connection to {self.url} failed: {error}"
                ) from None
            except _RetryableStatusError as error:
                cause, requested_delay = f"HTTP {error.status}", error.retry_after_seconds
            except (aiohttp.ClientError, TimeoutError) as error:
                cause, requested_delay = type(error).__name__, None
            if failing_since is None and backoff_seconds > 0.2:
                print_message(f"{self.url} is not responding ({cause}). Retrying.")
                failing_since = monotonic()
            default_timeout = (
                RETRY_TIMEOUT_SECONDS if self._has_responded else INITIAL_RETRY_TIMEOUT_SECONDS
            )
            remaining_seconds = (self.retry_timeout_seconds or default_timeout) - (
                monotonic() - failing_since if failing_since else 0
            )
            if remaining_seconds <= 0:
                raise ServerUnreachableError(f"{self.url} could not be reached ({cause}).")
            await asyncio.sleep(min(max(requested_delay or 0, backoff_seconds), remaining_seconds))
            backoff_seconds = min(2 * backoff_seconds, 3)

    async def _send_once(
        self,
        method: str,
        path: str,
        data: bytes | None,
        headers: Mapping[str, str],
        read: ResponseReader | None,
    ) -> Any:
        async with self._http.request(
            method,
            f"{self.url}/api/v1/{path}",
            data=data,
            headers={**self._headers, **headers},
            proxy=self._proxy,
            ssl=get_ssl_context(self.url),
            allow_redirects=False,
        ) as response:
            status = response.status
            if status >= 500 or status in (408, 429):
                self._has_responded |= status == 429
                raise _RetryableStatusError(status, parse_retry_after(response.headers))
            if 300 <= status < 400:
                location = truncate_text(
                    response.headers.get("Location", "").partition("?")[0], 200
                )
                raise InvalidInputError(
                    f"--server: {self.url} redirects to {location}, and redirects are not "
                    "followed. Pass the server's own URL.",
                    code="redirected",
                )
            if status >= 400:
                raise self._parse_error(status, await response.read())
            self._has_responded = True
            return await (read or self._read_json)(response)

    async def _read_json(self, response: aiohttp.ClientResponse) -> Any:
        try:
            return None if response.status == 204 else orjson.loads(await response.read())
        except orjson.JSONDecodeError:
            raise InvalidInputError(
                f"--server: {self.url} {_UNEXPECTED_RESPONSE_MESSAGE}", code="unexpected_response"
            ) from None

    def _parse_error(self, status: int, body: bytes) -> InvalidInputError:
        try:
            error = orjson.loads(body)["error"]
            lines = error["message"].splitlines()
            # An older server sends no codes.
            code = (error.get("problems") or [{}])[0].get("code", "rejected")
        except ValueError, LookupError, TypeError, AttributeError:
            if status == 413:
                return InvalidInputError(
                    f"A proxy in front of {self.url} rejected a request body as too large.",
                    code="too_large",
                )
            return InvalidInputError(
                f"--server: {self.url} (HTTP {status}) {_UNEXPECTED_RESPONSE_MESSAGE}",
                code="unexpected_response",
            )
        return InvalidInputError(Problem(line, file="The server", code=code) for line in lines)


def encode_run_reference(reference: str) -> str:
    """Return `reference`, a run ID or ID prefix, quoted as one URL path segment."""
    if not reference.strip("."):
        raise InvalidInputError(
            "Name the run by its ID, an ID prefix or `latest`.", code="invalid_reference"
        )
    return quote(reference, safe="")


def _normalize_server_url(url: str) -> str:
    """Return the base URL. Its path is kept, because a server may be mounted under a prefix."""
    try:
        if not urlsplit(validate_base_url(url)).query:
            return url.rstrip("/").removesuffix("/api/v1")
    except ValueError:
        pass
    raise InvalidInputError(
        "--server: Give the dashboard's address, such as https://evals.example.com, "
        "with no password or query.",
        code="invalid_server_url",
    )
