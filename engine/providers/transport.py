"""The HTTP transport for one provider URL. Importing this module imports aiohttp."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from time import perf_counter

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from engine.core.credentials import MASK
from engine.core.exceptions import CallError, UnavailableError
from engine.core.text import format_quoted
from engine.providers.routing import Route
from engine.runtime.http import get_proxy_secrets, get_proxy_url, get_ssl_context, read_bounded_body
from engine.runtime.session import CallSession
lazy from engine.providers.authentication import SignIn

# (status, headers, body, latency in milliseconds)
Response = tuple[int, CIMultiDictProxy[str], str, float]
# Reads a response's body. The float is the `perf_counter` value at which the request started.
BodyReader = Callable[[aiohttp.ClientResponse, float], Awaitable[bytes]]

# Local servers accept placeholder keys such as "ollama", which an answer may contain.
_MIN_CREDENTIAL_CHARS = 12


def _exclude_placeholders(secrets: Iterable[str]) -> list[str]:
    return [secret for secret in secrets if len(secret) >= _MIN_CREDENTIAL_CHARS]


class Transport:
    """Sends one route's requests. An answer must not contain any of its `credentials`."""

    def __init__(self, route: Route, session: CallSession) -> None:
        self._provider_label = f"The provider {format_quoted(route.provider)}"
        self._headers = CIMultiDict(route.vendor.build_headers(route.key))
        self._headers["Content-Type"] = "application/json"
        self._headers.update(route.resolve_headers())
        self._ssl = get_ssl_context(route.url)
        proxy = get_proxy_url(route.url)
        try:
            self.url, self._proxy = URL(route.url), URL(proxy) if proxy else None
            self.stream_url = URL(route.vendor.build_stream_url(route.url))
        except ValueError:
            message = f"{self._provider_label} has an invalid base URL or proxy URL."
            raise UnavailableError("provider_not_found", message) from None
        if self._proxy and self._proxy.scheme not in ("http", "https"):
            message = f"{self._provider_label} has a non-HTTP proxy. Set HTTPS_PROXY or NO_PROXY."
            raise UnavailableError("provider_not_found", message)
        for secret in (*route.list_masked_values(), *get_proxy_secrets(proxy)):
            session.register_secret(secret)
        self._static_credentials = _exclude_placeholders(route.list_credentials())
        self._sign_in = None
        if route.cloud:
            # The provider's models share one token.
            key = (SignIn, route.provider)
            self._sign_in = session.get_resource(key, lambda: SignIn(route, session))

    @property
    def credentials(self) -> list[str]:
        if self._sign_in is None:
            return self._static_credentials
        return [*self._static_credentials, *_exclude_placeholders(self._sign_in.secrets)]

    async def send_request(
        self,
        http_session: aiohttp.ClientSession,
        body: bytes | None,
        timeout: float | None,
        url: URL | None = None,
        read_body: BodyReader | None = None,
    ) -> Response:
        """Send a POST request with `body`, or a GET request if `body` is None."""
        method, headers = "GET" if body is None else "POST", self._headers
        if url is None:
            url = self.url
        if self._sign_in:
            # This precedes the clock and the timeout, which measure only the provider.
            headers = headers.copy()
            headers.update(await self._sign_in.build_headers(method, str(url), body))
        start_time = perf_counter()
        try:
            async with asyncio.timeout(timeout):
                response = await http_session.request(
                    method,
                    url,
                    data=body,
                    headers=headers,
                    ssl=self._ssl,
                    proxy=self._proxy,
                    allow_redirects=False,
                )
                try:
                    data = await (
                        read_body(response, start_time)
                        if read_body
                        else read_bounded_body(response)
                    )
                finally:
                    response.release()
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            server_label = f"{self._provider_label} at {self.url.host_port_subcomponent}"
            raise build_connection_error(server_label, error, timeout) from None
        elapsed_ms = (perf_counter() - start_time) * 1000
        text = data.decode("utf-8", "replace")
        # Each AWS request has its own signature, so the session's list of secrets cannot hold them.
        if self._sign_in and (signature := headers["Authorization"].partition(" Signature=")[2]):
            text = text.replace(signature, MASK)
        return response.status, response.headers, text, elapsed_ms


def build_connection_error(server_label: str, error: Exception, timeout: float | None) -> CallError:
    if isinstance(error, TimeoutError) and error.errno is None and timeout is not None:
        return CallError("timeout", f"{server_label} did not answer within {timeout:g} s.")
    if isinstance(error, aiohttp.ClientSSLError):
        reason = "failed the TLS handshake. Check its URL, or set SSL_CERT_FILE to your CA"
    elif isinstance(error, aiohttp.ClientProxyConnectionError | aiohttp.ClientHttpProxyError):
        reason = "could not be reached through the proxy. Check HTTPS_PROXY and NO_PROXY"
    elif isinstance(error, aiohttp.ClientConnectorError | UnicodeError):
        reason = "could not be reached. Check its URL, and that it is running"
    else:
        reason = "closed the connection before its reply was complete"
    detail = f"{type(error).__name__}: {error}"
    return CallError("connection_failed", f"{server_label} {reason}.", detail=detail)
