import pkgutil
import subprocess
import sys
from importlib import import_module

import pytest

from engine.core.exceptions import StopRunError, UnavailableError
from engine.core.spec import validate_model
from engine.providers import vendors
from engine.providers.base import ChatRequest, Vendor
from engine.providers.routing import get_model_status, resolve_route
from engine.providers.settings import Provider
from engine.providers.vendors import VENDORS
from engine.providers.vendors.responses import RESPONSES_VENDORS
from engine.providers.vendors.vertex import get_vertex_vendor
from engine.runtime.http import get_proxy_url
from tests.support.case_files import capture_problems
from tests.support.provider_server import (
    HELLO,
    build_completion,
    build_error_body,
    open_session,
    send_chat,
)

BEARER = ("Authorization", "Bearer dummy")
COMPLETIONS = "/chat/completions"


@pytest.mark.parametrize(
    ("name", "key_env", "url_env", "path", "header"),
    [
        ("openai", "OPENAI_API_KEY", "OPENAI_BASE_URL", COMPLETIONS, BEARER),
        (
            "azure",
            "AZURE_OPENAI_API_KEY",
            "AZURE_OPENAI_ENDPOINT",
            "/openai/v1" + COMPLETIONS,
            ("api-key", "dummy"),
        ),
        (
            "anthropic",
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_BASE_URL",
            "/v1/messages",
            ("x-api-key", "dummy"),
        ),
        (
            "gemini",
            "GEMINI_API_KEY",
            "GOOGLE_GEMINI_BASE_URL",
            "/v1beta/models/m:generateContent",
            ("x-goog-api-key", "dummy"),
        ),
        ("ollama", "OLLAMA_API_KEY", "OLLAMA_HOST", "/api/chat", BEARER),
        ("groq", "GROQ_API_KEY", "GROQ_BASE_URL", "/openai/v1" + COMPLETIONS, BEARER),
        ("xai", "XAI_API_KEY", "XAI_BASE_URL", COMPLETIONS, BEARER),
        ("openrouter", "OPENROUTER_API_KEY", "OPENROUTER_BASE_URL", COMPLETIONS, BEARER),
    ],
)
async def test_builtin_provider_uses_default_environment_variables(
    server, monkeypatch, name, key_env, url_env, path, header
):
    monkeypatch.setenv(key_env, "dummy\n")
    monkeypatch.setenv(url_env, server.add_reply(build_error_body(), 401).url + "/")
    async with open_session() as session:
        with pytest.raises(StopRunError, match=key_env):
            await send_chat(session, f"{name}/m")

    assert (server.last_request.url.path, server.last_request.headers[header[0]]) == (
        path,
        header[1],
    )


@pytest.mark.parametrize(
    ("ref", "base_url", "url"),
    [
        ("openai/m", None, "https://api.openai.com/v1/responses"),
        ("anthropic/m", None, "https://api.anthropic.com/v1/messages"),
        ("openrouter/meta/x", None, "https://openrouter.ai/api/v1/chat/completions"),
        ("ollama/m:8b", None, "http://127.0.0.1:11434/api/chat"),
        ("ollama/m", "http://box/v1", "http://box/api/chat"),
        ("local/m", "http://localhost:11434/v1", "http://localhost:11434/api/chat"),
        ("local/m", " http://box/v1/chat/completions ", "http://box/v1/chat/completions"),
        ("anthropic/m", "http://box/v1/", "http://box/v1/messages"),
        ("gemini/models/../m?", "http://box/v1", "http://box/v1/models/..%2Fm%3F:generateContent"),
        (
            "azure/d",
            "https://box/openai/deployments/d?api-version=1",
            "https://box/openai/deployments/d/chat/completions?api-version=1",
        ),
    ],
)
def test_reference_resolves_to_url(ref, base_url, url):
    name, _, model = ref.partition("/")

    route = resolve_route(ref, {name: Provider(base_url=base_url)}, {name: "dummy"})

    assert (route.url, route.model) == (url, model)
    assert "dummy" not in repr(route)


@pytest.mark.parametrize(
    ("host", "url"),
    [
        ("0.0.0.0", "http://127.0.0.1:11434"),
        (":99", "http://127.0.0.1:99"),
        ("box:99/path", "http://box:99/path"),
        ("[::1]", "http://[::1]:11434"),
        ("https://box", "https://box"),
    ],
)
def test_ollama_host_is_parsed_as_in_ollama(monkeypatch, host, url):
    monkeypatch.setenv("OLLAMA_HOST", host)

    assert resolve_route("ollama/m", {}).url == f"{url}/api/chat"


@pytest.mark.parametrize("name", VENDORS)
async def test_vendor_key_is_not_sent_to_custom_url(server, monkeypatch, name):
    for variable in VENDORS[name].key_envs:
        monkeypatch.setenv(variable, "dummy")
    async with open_session(
        {name: {"base_url": server.add_reply(build_error_body(), 401).url}}
    ) as session:
        with pytest.raises(StopRunError, match="api_key_env"):
            await send_chat(session, f"{name}/m")

    assert "dummy" not in str(server.last_request.headers)


async def test_stored_key_takes_precedence_over_api_key_env(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "named")
    server.add_reply(build_completion())
    for keys in ({}, {"local": "held"}):
        async with server.create_session(
            session_arguments={"keys": keys}, api_key_env="OPENAI_API_KEY"
        ) as session:
            await send_chat(session)

    assert [request.headers["Authorization"] for request in server.requests] == [
        "Bearer named",
        "Bearer held",
    ]


@pytest.mark.parametrize(
    ("ref", "kind", "expected_text"),
    [
        ("gpt-4o", "provider_not_found", "provider/model"),
        ("openai/", "provider_not_found", "provider/model"),
        ("antropic/m", "provider_not_found", '"anthropic"'),
        ("bare/m", "provider_not_found", "kind or base_url"),
        ("azure/m", "provider_not_found", "AZURE_OPENAI_ENDPOINT"),
        ("groq/m", "provider_not_found", "GROQ_BASE_URL: Cannot contain credentials"),
        ("gemini/m", "missing_key", "GOOGLE_API_KEY or GEMINI_API_KEY"),
        ("keyed/m", "missing_key", "UNSET_KEY"),
        ("xai/m", "missing_key", "line break"),
    ],
)
def test_unavailable_model_reports_reason(monkeypatch, ref, kind, expected_text):
    monkeypatch.setenv("GROQ_BASE_URL", "https://user:dummy@box")
    monkeypatch.setenv("XAI_API_KEY", "dummy\nmore")
    session = open_session(
        {"bare": {}, "keyed": {"base_url": "http://box", "api_key_env": "UNSET_KEY"}}
    )

    with pytest.raises(UnavailableError) as caught:
        session.get_model_client(ref)

    assert caught.value.error == get_model_status(ref, session.plan.providers).error
    assert caught.value.error["type"] == kind
    assert expected_text in str(caught.value)
    assert "dummy" not in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"base_url": "https://user:dummy@box/v1"}, "url_credentials"),
        ({"base_url": "https://dummy@box/v1"}, "url_credentials"),
        ({"base_url": "https://box/v1?key=dummy"}, "url_credentials"),
        ({"base_url": "https://${HOST}/v1"}, "variable_not_allowed"),
        ({"base_url": "localhost:8000"}, "invalid_url"),
        ({"base_url": "http://box:port"}, "invalid_url"),
        ({"base_url": "file:///tmp/model"}, "invalid_url"),
        ({"api_key_env": "sk-dummy"}, "invalid_variable_name"),
        ({"api_key_env": "gsk_dummy0123456789abcdefghijklmnopq"}, "invalid_variable_name"),
        ({"kind": "opnai"}, "invalid_choice"),
        ({"prices": {"input": 1}}, "required"),
        ({"prices": {"m": {"input": -1, "output": 1}}}, "greater_than_equal"),
        ({"limits": {"concurrency": 0}}, "greater_than_equal"),
    ],
)
def test_invalid_provider_error_omits_secret(fields, code):
    [problem] = capture_problems(validate_model, Provider, fields)

    assert problem.code == code and problem.path[0] in fields
    assert "dummy" not in repr(problem)


def test_registry_lists_every_vendor_class():
    modules = pkgutil.iter_modules(vendors.__path__, f"{vendors.__name__}.")
    members = [item for module in modules for item in vars(import_module(module.name)).values()]
    classes = {item for item in members if isinstance(item, type) and Vendor in item.__mro__[1:]}

    selected = [*VENDORS.values(), *RESPONSES_VENDORS.values(), get_vertex_vendor("claude")]
    assert set(map(type, selected)) == {item for item in classes if item.__name__[0] != "_"}


@pytest.mark.parametrize(
    ("name", "fields", "variable_url", "path"),
    [
        ("openai", {"api": "chat"}, "", "chat/completions"),
        ("openai", {}, "https://api.openai.com/v1", "responses"),
        ("openai", {}, "https://example.invalid/v1", "chat/completions"),
        ("own", {"base_url": "https://api.openai.com/v1"}, "", "responses"),
        ("own", {"base_url": "https://example.invalid/v1", "api": "responses"}, "", "responses"),
    ],
)
def test_responses_is_the_default_only_on_openai(name, fields, variable_url, path, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", variable_url)
    route = resolve_route(f"{name}/m", {name: Provider(**fields)}, {name: "dummy"})
    assert route.url.endswith(f"/v1/{path}")


def test_model_status_imports_no_aiohttp_or_price_list():
    code = """
import sys
import engine.plan
from engine.providers.routing import get_model_status
from engine.providers.settings import Provider
assert get_model_status("openai/gpt-4o-mini", {}).error
providers = {"local": Provider(base_url="http://box")}
assert not get_model_status("local/gpt-4o-mini", providers).is_priced
print(*{"aiohttp", "genai_prices"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


@pytest.mark.parametrize(
    ("url", "proxy"),
    [
        ("https://models.example/v1", "http://proxy.example:1"),
        ("http://models.example/v1", "http://other.example:2"),
        ("https://inside.example:8443/v1", None),
        *[(f"http://{host}:1", None) for host in ("localhost", "127.0.0.2", "[::1]")],
    ],
)
def test_environment_variables_select_proxy(monkeypatch, url, proxy):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example:1")
    monkeypatch.setenv("ALL_PROXY", "http://other.example:2")
    monkeypatch.setenv("NO_PROXY", "inside.example")

    assert get_proxy_url(url) == proxy


async def test_a_call_goes_through_the_proxy(server, monkeypatch):
    monkeypatch.setenv(
        "HTTP_PROXY", server.add_reply(build_completion()).url.replace("//", "//me:hush@")
    )
    async with open_session({"local": {"base_url": "http://models.invalid/v1"}}) as session:
        await send_chat(session)

    assert str(server.last_request.url) == "http://models.invalid/v1/chat/completions"
    assert session.mask_secrets("hush") == "***"


def test_cache_key_covers_request_but_not_api_key():
    def compute_key(url="http://box", model="m", key="a", sample=0, messages=HELLO, **request):
        session = open_session({"local": {"base_url": url}}, keys={"local": key})
        return session.get_model_client(f"local/{model}").compute_cache_key(
            ChatRequest(messages, **request), sample
        )

    changes = [
        {},
        {"url": "http://other"},
        {"model": "n"},
        {"sample": 1},
        {"messages": HELLO * 2},
        {"params": {"seed": 1}},
        {"tools": [{"name": "ping"}]},
        {"schema": {"type": "object"}},
        {"prefer_temperature_zero": True},
    ]
    assert len({compute_key(**change) for change in changes}) == len(changes)
    assert compute_key(key="b", params={"a": 1, "b": 2}) == compute_key(params={"b": 2, "a": 1})
    assert len(compute_key()) == 32
