"""A provider's `headers`."""

from engine.core.credentials import find_credentials
from engine.providers.base import ChatRequest
from engine.providers.routing import get_model_status, resolve_route
from engine.providers.settings import Provider
from tests.support.provider_server import HELLO, build_completion, open_session, send_chat

HEADERS = {"X-Team": "${TEAM}", "Authorization": "Token ${GATEWAY_TOKEN}"}
TOKEN = "example-token-5f2c9a"


async def test_headers_are_resolved_and_replace_the_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("TEAM", "search-quality")
    monkeypatch.setenv("GATEWAY_TOKEN", TOKEN)
    server.add_reply(build_completion("Hello, search-quality."))
    async with open_session({"openai": {"headers": HEADERS}}) as session:
        reply = await send_chat(session, "openai/m")

    headers = server.last_request.headers
    assert (headers["X-Team"], headers.getall("Authorization")) == (
        "search-quality",
        [f"Token {TOKEN}"],
    )
    assert reply.text == "Hello, search-quality."
    assert session.mask_secrets(f"{TOKEN} search-quality") == "*** ***"


async def test_answer_that_echoes_a_secret_header_is_discarded(server, monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", TOKEN)
    server.add_reply(build_completion(f"You sent {TOKEN}."))

    error = await server.expect_error(provider={"headers": {"X-Gateway": "${GATEWAY_TOKEN}"}})

    assert error.error["type"] == "not_allowed"
    assert TOKEN not in str(error)


async def test_cache_key_depends_on_the_tenant_but_not_the_token(server, monkeypatch):
    cache_keys = []
    for team, token in [("a", "1"), ("a", "2"), ("b", "1")]:
        monkeypatch.setenv("TEAM", team)
        monkeypatch.setenv("GATEWAY_TOKEN", token)
        async with server.create_session(headers=HEADERS) as session:
            client = session.get_model_client("local/m")
            cache_keys.append(client.compute_cache_key(ChatRequest(HELLO), 0))

    assert cache_keys[0] == cache_keys[1] != cache_keys[2]


def test_identity_headers_ignore_only_order_case_and_rotation(monkeypatch):
    def get_identity(headers, value="1"):
        monkeypatch.setenv("A", value)
        monkeypatch.setenv("B", value)
        provider = Provider(base_url="http://127.0.0.1:1", headers=headers)
        return resolve_route("own/m", {"own": provider}).identity_headers

    assert get_identity({"X-A": "a", "X-B": "b"}) == get_identity({"x-b": "b", "x-a": "a"})
    assert get_identity({"X-Tenant-Key": "${A}"}) != get_identity({"X-Tenant-Key": "${B}"})
    routing, key = {"x-portkey-provider": "${A}"}, {"x-portkey-api-key": "${A}"}
    assert get_identity(routing) != get_identity(routing, "2")
    assert get_identity(key) == get_identity(key, "2")
    assert find_credentials({"headers": {"x-portkey-provider": "openai"}}) == []


def test_authorization_header_replaces_a_key_that_has_its_own_header(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "example-vendor-key")
    monkeypatch.setenv("GATEWAY_TOKEN", TOKEN)
    provider = Provider(headers={"Authorization": "Bearer ${GATEWAY_TOKEN}"})

    assert resolve_route("anthropic/m", {"anthropic": provider}).key is None


def test_unset_variable_is_named():
    provider = Provider(base_url="http://127.0.0.1:1", headers={"X-Team": "${UNSET_TEAM}"})

    error = get_model_status("own/m", {"own": provider}).error

    assert error["type"] == "missing_key"
    assert "UNSET_TEAM" in error["message"]
