"""Blocks HTTP targets at link-local and cloud metadata addresses, which expose credentials."""

import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

from engine.core.exceptions import InvalidValueError
from engine.core.text import parse_http_url

FORBIDDEN_ADDRESS_MESSAGE = "Link-local and cloud metadata addresses are not allowed."

_METADATA_HOSTS = {"metadata", "metadata.google.internal", "metadata.goog", "instance-data"}
_METADATA_ADDRESSES = {
    ip_address(text)
    for text in ("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254", "fd20:ce::254")
}
_IPV4_EMBEDDING_NETWORKS = [ip_network(text) for text in ("::ffff:0:0/96", "64:ff9b::/96", "::/96")]


class ForbiddenAddressError(OSError):
    pass


def is_forbidden(host: str) -> bool:
    """Check `host`, a name or an address in any resolver notation, without a DNS lookup."""
    host = host.lower().rstrip(".").partition("%")[0]
    address: IPv4Address | IPv6Address | None = None
    with suppress(OSError, ValueError):
        address = IPv6Address(host) if ":" in host else IPv4Address(socket.inet_aton(host))
    if address is None:
        return host in _METADATA_HOSTS
    if any(address in network for network in _IPV4_EMBEDDING_NETWORKS):
        address = IPv4Address(int(address) & 0xFFFFFFFF)
    return address.is_link_local or address in _METADATA_ADDRESSES


def check_url(url: str) -> None:
    """Raise ValueError if `url` is invalid or forbidden. The message never includes `url`."""
    if (parts := parse_http_url(url)) is None:
        raise InvalidValueError(
            "Must be an http or https URL, such as http://127.0.0.1:8000/answer.",
            code="invalid_url",
        )
    if is_forbidden(parts.hostname or ""):
        raise InvalidValueError(FORBIDDEN_ADDRESS_MESSAGE, code="forbidden_address")


def create_checked_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """Create a socket unless the resolved address is forbidden, so DNS cannot bypass checks."""
    family, kind, protocol, _, (host, *_) = address_info
    if is_forbidden(host):
        raise ForbiddenAddressError(FORBIDDEN_ADDRESS_MESSAGE)
    return socket.socket(family, kind, protocol)
