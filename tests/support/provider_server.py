import json
from types import SimpleNamespace

import pytest
from aiohttp import web

from engine.core.exceptions import EvaluationError
from engine.core.settings import Options
from engine.plan import Plan, PlanSession
from engine.providers.base import ChatRequest

HELLO = [{"role": "user", "content": "Hello"}]
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Weather in Oslo?"},
]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
TOOL = {"type": "function", "function": FUNCTION}
FORCE_TOOL = {"type": "function", "function": {"name": "weather"}}


class StubProviderServer:
    """Records requests and returns `replies` in order, repeating the last one."""

    ollama_version = "0.24.0"

    def __init__(self):
        self.replies, self.requests = [], []

    def add_reply(self, body, status=200, headers=None):
        text = body if isinstance(body, str | bytes) else json.dumps(body)
        self.replies.append({"body": text, "status": status, "headers": headers})
        return self

    async def handle_request(self, request):
        body = await request.json()
        self.requests.append(SimpleNamespace(url=request.url, headers=request.headers, body=body))
        return web.Response(**self.replies[min(len(self.requests), len(self.replies)) - 1])

    @property
    def last_request(self):
        return self.requests[-1]

    def create_session(self, options=None, session_arguments=None, **provider):
        return open_session(
            {"local": {"base_url": self.url, **provider}}, options, **session_arguments or {}
        )

    async def request_reply(self, messages=HELLO, provider=None, **request):
        async with self.create_session(**provider or {}) as session:
            return await send_chat(session, messages=messages, **request)

    async def expect_error(self, **arguments):
        with pytest.raises(EvaluationError) as caught:
            await self.request_reply(**arguments)
        return caught.value


def open_session(providers=None, options=None, **session_arguments):
    plan = Plan.model_validate({"providers": providers or {}})
    return PlanSession(plan, Options.model_validate(options or {}), **session_arguments)


async def send_chat(session, reference="local/small", messages=HELLO, timeout=30, **request):
    return await session.get_model_client(reference).send_chat(
        ChatRequest(messages, **request), timeout=timeout
    )


def build_completion(content="Hi", finish="stop", usage=None, **message):
    message = {"role": "assistant", "content": content, **message}
    return {
        "id": "reply",
        "object": "chat.completion",
        "created": 0,
        "model": "small",
        "choices": [{"index": 0, "message": message, "finish_reason": finish}],
        "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15, **(usage or {})},
    }


def build_error_body(message="No.", **fields):
    return {"error": {"message": message, **fields}}


def validate_with_sdk(adapter, body):
    """Return `body` after validation by an SDK type, which drops unknown fields."""

    def to_plain_value(value):
        if isinstance(value, dict):
            return {key: to_plain_value(item) for key, item in value.items()}
        # The SDKs validate iterables lazily, so consume them.
        return [to_plain_value(item) for item in value] if _is_list(value) else value

    return to_plain_value(adapter.validate_python(body))


def _is_list(value):
    return hasattr(value, "__iter__") and not isinstance(value, str)
