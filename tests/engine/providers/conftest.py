import os

import pytest
from aiohttp import web

from engine.providers.vendors import VENDORS
from tests.support.provider_server import StubProviderServer


@pytest.fixture(autouse=True)
def _clear_provider_environment(monkeypatch):
    """Remove the developer's API keys, base URLs and proxies from the environment."""
    names = [
        name for vendor in VENDORS.values() for name in (*vendor.key_envs, vendor.base_url_env)
    ]
    names += ["AWS_REGION", "AWS_DEFAULT_REGION", "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"]
    for name in [*names, *(name for name in os.environ if name.lower().endswith("_proxy"))]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server(http_server):
    server = StubProviderServer()

    async def handle_request(request):
        if request.path == "/api/version":
            return web.json_response({"version": server.ollama_version})
        return await server.handle_request(request)

    server.url = http_server(handle_request)
    return server
