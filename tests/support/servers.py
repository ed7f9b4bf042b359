"""HTTP servers on loopback, in a thread, so that any test or command can reach them."""

import asyncio
import threading

import pytest
from aiohttp import web

from benchmarks.mock_provider import MockProvider


@pytest.fixture
def http_server():
    """`http_server(handler)` serves one aiohttp handler on every path, and returns its URL."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runners = []

    async def start_server(handler):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_route("*", "/{path:.*}", handler)
        runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        runners.append(runner)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        return f"http://127.0.0.1:{runner.addresses[0][1]}"

    yield lambda handler: asyncio.run_coroutine_threadsafe(start_server(handler), loop).result()
    for runner in runners:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def mock_provider(http_server):
    """The benchmarks' mock provider.

    Set `.behaviour`, read `.stats` and send requests to `.url`.
    """
    provider = MockProvider({}, [])
    provider.url = http_server(provider.handle_completion) + "/v1"
    provider.providers = {"local": {"kind": "openai", "base_url": provider.url}}
    return provider


def build_completion(content, finish="stop", usage=(10, 5), **message):
    """Build an OpenAI-style chat completion response."""
    message = {"role": "assistant", "content": content, **message}
    body = {"choices": [{"index": 0, "message": message, "finish_reason": finish}]}
    if usage:
        body["usage"] = {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return web.json_response(body)
