"""`evalworks serve` as a process, directly and behind an HTTPS proxy under a sub-path."""

import gzip
import json
import re
import signal
import socket
import sqlite3
import ssl
import threading
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from playwright.sync_api import expect

from tests.support.web import PASSWORD


def send_request(port, path, headers=None, method="GET", body=None):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.body = response.read()
    return response


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_serve_returns_pages_and_compressed_assets_and_stops_cleanly(serve, stop_signal):
    server = serve()
    page = send_request(server.port, server.link)
    stylesheet = re.search(r"/static/app.css\?v=\w+", page.body.decode())[0]
    css = send_request(server.port, stylesheet, {"Accept-Encoding": "gzip"})

    assert b"Set up the first admin" in page.body
    assert b".topbar" in gzip.decompress(css.body)
    assert "max-age=31536000" in css.headers["Cache-Control"]
    server.send_signal(stop_signal)
    assert server.wait(30) == 0
    assert "Traceback" not in server.log()


def test_database_error_fails_health_check_and_is_logged_not_shown(serve, tmp_path):
    server = serve()
    assert json.loads(send_request(server.port, "/healthz").body)["status"] == "ok"

    with closing(sqlite3.connect(tmp_path / ".evalworks/evalworks.sqlite3")) as database:
        database.execute("ALTER TABLE accounts_user RENAME TO gone")
    page = send_request(server.port, "/login")

    assert send_request(server.port, "/healthz").status == 503
    assert page.status == 500
    assert b"Internal server error" in page.body
    assert b"accounts_user" not in page.body
    assert "no such table: accounts_user" in server.log()


def test_port_in_use_exits_2(serve):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server = serve("--port", str(port))

    assert server.wait() == 2
    assert f"Port {port} is already in use" in server.log()


@pytest.mark.parametrize("url", ["example.com/evals", "https://example.com/login"])
def test_invalid_public_url_exits_2(serve, url):
    server = serve(EVALWORKS_PUBLIC_URL=url)

    assert server.wait() == 2
    assert server.log().startswith("Error: EVALWORKS_PUBLIC_URL")


def create_self_signed_context(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=127.0.0.1")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(1))
    pem, no_encryption = serialization.Encoding.PEM, serialization.NoEncryption()
    path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, no_encryption)
        + builder.sign(key, hashes.SHA256()).public_bytes(pem)
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


class ProxyHandler(BaseHTTPRequestHandler):
    """A minimal reverse proxy: it replaces the Host header and adds no other."""

    def do_GET(self):
        self.server.paths.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        path = self.path.removeprefix(self.server.strip)
        reply = send_request(self.server.upstream, path, headers, self.command, body)
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name not in ("Transfer-Encoding", "Connection"):
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply.body)

    do_POST = do_GET


@pytest.fixture
def proxy(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.socket = create_self_signed_context(tmp_path / "pem").wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
        server.paths, server.url = [], f"https://127.0.0.1:{server.server_port}/evals"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "stripped_prefix", ["/evals", ""], ids=["prefix stripped", "prefix passed on"]
)
def test_url_prefix_is_preserved_behind_https_proxy(serve, proxy, open_page, stripped_prefix):
    server = serve(EVALWORKS_PUBLIC_URL=proxy.url + "/")
    proxy.upstream, proxy.strip = server.port, stripped_prefix
    page = open_page(proxy.url, ignore_https_errors=True)

    page.goto(server.link)
    page.get_by_label("Username").fill("first")
    page.get_by_label("Password", exact=True).fill(PASSWORD)
    page.get_by_label("Repeat").fill(PASSWORD)
    page.get_by_role("button").click()
    page.wait_for_url(proxy.url + "/")
    page.get_by_label("Account:").click()
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url(proxy.url + "/login")

    page.goto(proxy.url + "/settings/people/")
    page.get_by_label("Username").fill("first")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button").click()
    page.wait_for_url(proxy.url + "/settings/people")
    page.get_by_role("button", name="Create invitation").click()

    expect(page.locator("#secret")).to_contain_text(proxy.url + "/join/")
    assert [path for path in proxy.paths if not path.startswith("/evals/")] == []
    assert "/evals/static/favicon.svg" in proxy.paths
    cookies = {
        (cookie["path"], cookie["secure"], cookie["httpOnly"]) for cookie in page.context.cookies()
    }
    assert cookies == {("/evals", True, True)}
