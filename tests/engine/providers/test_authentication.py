"""Sign-in through the real credential libraries, whose token endpoints are loopback servers."""

import asyncio
import hashlib
import hmac
import json
import os
import re
import socket
import threading
import time
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from aiohttp import web

from engine.core.exceptions import StopRunError
from engine.providers import authentication
from engine.providers.routing import get_model_status
from tests.support.provider_server import build_completion, open_session, send_chat

REPLIES = {
    "azure": build_completion(),
    "bedrock": {
        "output": {"message": {"role": "assistant", "content": [{"text": "Hi"}]}},
        "stopReason": "end_turn",
        "usage": {"inputTokens": 1000, "outputTokens": 1000, "totalTokens": 2000},
    },
    "vertex": {"candidates": [{"content": {"parts": [{"text": "Hi"}]}, "finishReason": "STOP"}]},
}
SECRET_KEY = "example-secret-access-key"


class TokenServer:
    """Issues numbered tokens in the formats of the three clouds."""

    def __init__(self):
        self.token_count, self.lifetime_seconds, self.status = 0, 3600, 200

    async def handle_request(self, request):
        if self.status != 200:
            return web.json_response({"error": "invalid_grant PRIVATE"}, status=self.status)
        self.token_count += 1
        token = f"example-token-{self.token_count}"
        expires_at = int(time.time() + self.lifetime_seconds)
        return web.json_response(
            {
                "access_token": token,
                "token_type": "Bearer",
                "expires_in": self.lifetime_seconds,
                "expires_on": expires_at,
                "resource": request.query.get("resource"),
                "AccessKeyId": "EXAMPLEID",
                "SecretAccessKey": SECRET_KEY,
                "Token": token,
                "Expiration": datetime.fromtimestamp(expires_at, UTC).isoformat(),
            }
        )


@pytest.fixture
def token_server(http_server, monkeypatch, tmp_path):
    """Point every credential library at one TokenServer, and refuse any other host."""
    token_server = TokenServer()
    url = http_server(token_server.handle_request)
    resolve_host = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1"
        return resolve_host(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
    for name in [name for name in os.environ if re.match("AWS_|AZURE_|GOOGLE_|IDENTITY_", name)]:
        monkeypatch.delenv(name)
    google_credentials = {
        "type": "external_account_authorized_user",
        "token_url": url,
        "quota_project_id": "billing-project",
        **dict.fromkeys(("refresh_token", "client_id", "client_secret"), "example"),
    }
    (tmp_path / "google.json").write_text(json.dumps(google_credentials))
    variables = {
        "HOME": tmp_path,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": url,
        "AWS_REGION": "eu-west-1",
        "GOOGLE_APPLICATION_CREDENTIALS": tmp_path / "google.json",
        "GOOGLE_CLOUD_PROJECT": "my-project",
        "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
        "IDENTITY_ENDPOINT": url,
        "IDENTITY_HEADER": "example",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return token_server


def get_sent_token(request):
    headers = request.headers
    return headers.get("X-Amz-Security-Token") or headers["Authorization"].removeprefix("Bearer ")


@pytest.mark.parametrize("kind", REPLIES)
async def test_concurrent_calls_share_one_token_and_renew_it(
    kind, server, token_server, monkeypatch
):
    server.add_reply(REPLIES[kind])
    # This is inside each library's renewal window.
    token_server.lifetime_seconds = 100
    async with server.create_session(kind=kind, sign_in=True) as session:
        await asyncio.gather(*(send_chat(session, f"local/m{index}") for index in range(4)))
        first_count, token_server.lifetime_seconds = token_server.token_count, 3600
        monkeypatch.setattr(authentication, "time", SimpleNamespace(time=lambda: time.time() + 60))
        await asyncio.gather(*(send_chat(session) for _ in range(4)))

    first, second = f"example-token-{first_count}", f"example-token-{first_count + 1}"
    assert [get_sent_token(request) for request in server.requests] == [first] * 4 + [second] * 4
    assert token_server.token_count == first_count + 1
    assert session.mask_secrets(f"{first} {second}") == "*** ***"
    if kind == "vertex":
        assert server.last_request.headers["x-goog-user-project"] == "billing-project"


async def test_sign_in_is_off_the_loop_and_outside_the_latency(server, token_server, monkeypatch):
    clock, threads = SimpleNamespace(seconds=0), []
    refresh_credentials = authentication._GoogleSource.refresh_credentials

    def refresh_slowly(source):
        clock.seconds += 10
        threads.append(threading.current_thread())
        return refresh_credentials(source)

    monkeypatch.setattr(authentication._GoogleSource, "refresh_credentials", refresh_slowly)
    monkeypatch.setattr("engine.providers.transport.perf_counter", lambda: clock.seconds)
    server.add_reply(REPLIES["vertex"])

    reply = await server.request_reply(provider={"kind": "vertex", "sign_in": True})

    assert (reply.latency_ms, len(threads)) == (0, 1)
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("kind", "fix"), [("azure", "az login"), ("bedrock", "aws sso login"), ("vertex", "gcloud")]
)
async def test_failed_sign_in_stops_the_run(kind, fix, server, token_server, monkeypatch, caplog):
    token_server.status = 400
    monkeypatch.delenv("AWS_CONTAINER_CREDENTIALS_FULL_URI")
    async with server.create_session(kind=kind, sign_in=True) as session:
        calls = (send_chat(session) for _ in range(3))
        errors = await asyncio.gather(*calls, return_exceptions=True)

    assert isinstance(session.stop_error, StopRunError)
    assert errors == [session.stop_error] * 3
    assert session.stop_error.error["type"] == "sign_in_failed"
    assert fix in str(session.stop_error)
    assert "PRIVATE" not in str(session.stop_error) + caplog.text
    assert server.requests == []


async def test_bedrock_signature_matches_the_request_received(http_server, token_server):
    received = []

    async def handle_request(request):
        received.append((request.raw_path, request.headers, await request.read()))
        return web.json_response(REPLIES["bedrock"])

    provider = {"base_url": http_server(handle_request), "sign_in": True, "region": "us-west-2"}
    async with open_session({"bedrock": provider}) as session:
        await send_chat(session, "bedrock/arn:aws:bedrock:us-west-2:1:inference-profile/us.m-v1:0")

    # Signature Version 4, computed as the service does.
    [(path, headers, body)] = received
    scope, names, signature = re.fullmatch(
        r"AWS4-HMAC-SHA256 Credential=EXAMPLEID/(\S+), SignedHeaders=(\S+), Signature=(\w+)",
        headers["Authorization"],
    ).groups()
    header_lines = "".join(f"{name}:{headers[name]}\n" for name in names.split(";"))
    canonical = ["POST", quote(path), "", header_lines, names, hashlib.sha256(body).hexdigest()]
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    key = f"AWS4{SECRET_KEY}".encode()
    for part in [
        *scope.split("/"),
        f"AWS4-HMAC-SHA256\n{headers['X-Amz-Date']}\n{scope}\n{digest}",
    ]:
        key = hmac.digest(key, part.encode(), "sha256")
    assert (signature, scope.split("/")[1:3]) == (key.hex(), ["us-west-2", "bedrock"])
    assert path.count("/") == 3


async def test_bedrock_api_key_needs_no_sign_in(server, token_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", server.url)
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "example-key")
    server.add_reply(REPLIES["bedrock"])
    async with open_session() as session:
        reply = await send_chat(session, "bedrock/amazon.nova-pro-v1:0")

    assert (get_sent_token(server.last_request), token_server.token_count) == ("example-key", 0)
    assert reply.usage.cost_usd == pytest.approx(0.004)


async def test_answer_that_echoes_a_token_is_discarded(server, token_server):
    server.add_reply(build_completion("Your token is example-token-1."))

    error = await server.expect_error(provider={"kind": "azure", "sign_in": True})

    assert error.error["type"] == "not_allowed"


async def test_echoed_signature_is_not_kept(http_server, token_server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "EXAMPLEACCESSKEYID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)

    async def handle_request(request):
        message = {"content": [{"text": request.headers["Authorization"]}]}
        status = 200 if "/answer/" in request.path else 400
        return web.json_response(
            REPLIES["bedrock"] | {"output": {"message": message}}, status=status
        )

    provider = {"base_url": http_server(handle_request), "sign_in": True}
    async with open_session({"bedrock": provider}) as session:
        calls = (send_chat(session, f"bedrock/{model}") for model in ("answer", "error"))
        answer_error, http_error = await asyncio.gather(*calls, return_exceptions=True)

    assert answer_error.error["type"] == "not_allowed"
    assert re.search(r'Credential=\*\*\*/.*Signature=\*\*\*"', http_error.detail)


async def test_answer_may_contain_a_placeholder_credential(server, token_server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "Hi")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "Hi")
    server.add_reply(REPLIES["bedrock"])

    reply = await server.request_reply(provider={"kind": "bedrock", "sign_in": True})

    assert reply.text == "Hi"


async def test_status_and_cache_key_do_not_sign_in(token_server, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "http://127.0.0.1:1")
    async with open_session() as session:
        for kind in REPLIES:
            assert get_model_status(f"{kind}/m", {}).error is None
            session.get_model_client(f"{kind}/m")

    assert token_server.token_count == 0
