"""HTTP helpers shared by all clients: bounded reads, Retry-After, TLS and proxies."""

import ipaddress
import math
import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from functools import cache
from typing import Literal
from urllib.parse import unquote, urlsplit
lazy import ssl
lazy from urllib.request import getproxies, proxy_bypass

lazy import aiohttp
lazy import truststore

from engine.core.exceptions import CallError

# Large enough for a 4 MB answer with every character escaped.
MAX_REPLY_BYTES = 25_000_000


async def read_bounded_body(
    response: aiohttp.ClientResponse, limit: int = MAX_REPLY_BYTES
) -> bytes:
    """Read the body. Raise CallError as soon as its decompressed size exceeds `limit`."""
    stream = response.content
    chunks, size = [], 0
    while not stream.at_eof():
        chunks.append(chunk := await stream.readany())
        if (size := size + len(chunk)) > limit:
            response.close()
            message = f"The reply is over the limit of {limit // 10**6} MB."
            raise CallError("too_large", message, retry=False)
    return b"".join(chunks)


def parse_seconds(text: str | None, scale: float = 1) -> float | None:
    try:
        value = float(text or "") * scale
    except ValueError:
        return None
    return value if 0 <= value < math.inf else None


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """Return the requested retry delay in seconds. `headers` must be case-insensitive."""
    header_value = headers.get("retry-after")
    for delay_seconds in (
        parse_seconds(headers.get("retry-after-ms"), 0.001),
        parse_seconds(header_value),
    ):
        if delay_seconds is not None:
            return delay_seconds
    try:
        date = parsedate_tz(header_value)
        delay_seconds = mktime_tz(date) - time.time() if date else -1
    except ValueError, OverflowError:
        return None
    return delay_seconds if delay_seconds >= 0 else None


def get_ssl_context(url: str) -> ssl.SSLContext | Literal[True]:
    """Return aiohttp's `ssl` argument for `url`. True selects aiohttp's OpenSSL context.

    That context reads SSL_CERT_FILE and SSL_CERT_DIR, and on Linux it has the system's trust
    store. There, truststore would only reload the same certificates on every handshake.
    """
    has_override = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
    if sys.platform not in ("darwin", "win32") or has_override or url[:6].lower() != "https:":
        return True
    return _create_system_ssl_context()


@cache
def _create_system_ssl_context() -> ssl.SSLContext:
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["http/1.1"])
    return context


def _is_in_ranges(host: str, no_proxy: str) -> bool:
    """Return whether `host` is an IP address in one of the addresses or ranges of `no_proxy`."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            network = ipaddress.ip_network(re.sub(r"[\[\]\s]", "", entry), strict=False)
            if ipaddress.ip_address(host) in network:
                return True
    return False


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    return address.is_loopback or address.is_unspecified


def get_proxy_url(url: str) -> str | None:
    """Return the environment's proxy for `url`. This is slow, so callers keep the result."""
    parts = urlsplit(url)
    if _is_loopback(parts.hostname or ""):
        return None
    proxies = getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    if _is_in_ranges(parts.hostname or "", proxies.get("no", "")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def get_proxy_secrets(proxy: str | None) -> list[str]:
    """Return the password of `proxy` for masking. aiohttp errors include the proxy URL."""
    password = urlsplit(proxy or "").password or ""
    return [password, unquote(password)]
