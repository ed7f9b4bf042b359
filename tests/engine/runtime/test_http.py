import os
from types import SimpleNamespace

import pytest
import truststore

from engine.runtime import http
from engine.runtime.http import get_proxy_url, get_ssl_context

PROXY = "http://proxy.invalid:3128"


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_exempt"),
    [
        ("10.0.0.0/8", "10.1.2.3:8000", True),
        ("example.invalid, 10.0.0.0/8", "10.1.2.3", True),
        ("10.9.9.9/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("10.0.0.0/8", "10.example.invalid", False),
        ("10.0.0.0/99,,/", "10.1.2.3", False),
        ("fd00::/8", "[fd12::1]:8000", True),
        ("[fd12:0::1]", "[fd12::1]", True),
        ("fd00::/8", "[fe80::1]", False),
        ("::/0", "10.1.2.3", False),
    ],
)
def test_no_proxy_matches_address_ranges(no_proxy, host, is_exempt, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    monkeypatch.setenv("NO_PROXY", no_proxy)

    assert get_proxy_url(f"https://{host}/v1") == (None if is_exempt else PROXY)


@pytest.mark.parametrize(
    ("platform", "scheme", "variable", "uses_truststore"),
    [
        ("darwin", "https", None, True),
        ("win32", "HTTPS", None, True),
        ("darwin", "https", "SSL_CERT_FILE", False),
        ("darwin", "https", "SSL_CERT_DIR", False),
        ("darwin", "http", None, False),
        ("linux", "https", None, False),
    ],
)
def test_system_trust_store_is_the_default(
    platform, scheme, variable, uses_truststore, monkeypatch
):
    monkeypatch.setattr(http, "sys", SimpleNamespace(platform=platform))
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.setenv(name, "certificates" if name == variable else "")

    context = get_ssl_context(f"{scheme}://example.invalid")

    if uses_truststore:
        assert type(context) is truststore.SSLContext
        assert context.check_hostname
    else:
        assert context is True
