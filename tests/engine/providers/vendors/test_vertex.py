from random import Random

import pytest
from anthropic import AsyncAnthropicVertex
from google import genai
from google.oauth2.credentials import Credentials

from engine.providers.vendors.vertex import VertexGemini
from tests.engine.providers.vendors import test_anthropic, test_gemini
from tests.support.provider_server import HELLO, send_chat
from tests.support.wire_formats import SSE_HEADERS, format_sse

LOCATION_PATH = "/v1/projects/shop/locations/europe-west1"
JSON_HEADERS = {"Content-Type": "application/json"}


async def request_vertex_reply(server, model, **request):
    base_url = server.url + LOCATION_PATH
    async with server.create_session(kind="vertex", base_url=base_url) as session:
        return await send_chat(session, f"local/{model}", **request)


@pytest.mark.parametrize("stream", [False, True])
async def test_claude_request_equals_sdk_request(server, stream):
    body, model = test_anthropic.build_sdk_reply([{"type": "text", "text": "Hi"}]), "claude-4@2025"
    if stream:
        events = test_anthropic.build_sdk_events(body, Random(0))
        server.add_reply(format_sse(events), headers=SSE_HEADERS)
    else:
        server.add_reply(body, headers=JSON_HEADERS)
    async with AsyncAnthropicVertex(
        region="europe-west1", project_id="shop", access_token="test", base_url=f"{server.url}/v1"
    ) as client:
        options = {"stream": True} if stream else {}
        await client.messages.create(model=model, max_tokens=9, messages=HELLO, **options)

    reply = await request_vertex_reply(server, model, params={"max_tokens": 9}, stream=stream)

    expected, request = server.requests
    assert (request.url, request.body, reply.text) == (expected.url, expected.body, "Hi")


@pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")
@pytest.mark.parametrize("model", ["gemini-3-pro", "google/gemini-3-pro"])
async def test_gemini_request_equals_sdk_request(server, model):
    server.add_reply(test_gemini.build_sdk_reply([{"text": "Hi"}]), headers=JSON_HEADERS)
    params = {"seed": 1, "labels": {"team": "search"}}
    async with genai.Client(
        vertexai=True,
        project="shop",
        location="europe-west1",
        credentials=Credentials("test"),
        http_options={"base_url": server.url, "api_version": "v1"},
    ).aio as client:
        await client.models.generate_content(model=model, contents="Hello", config=params)

    reply = await request_vertex_reply(server, model, params=params)

    expected, request = server.requests
    assert (request.url, request.body, reply.text) == (expected.url, expected.body, "Hi")


def test_tuned_model_is_called_at_its_endpoint():
    path = VertexGemini().build_path(LOCATION_PATH, "endpoints/12")

    assert path == f"{LOCATION_PATH}/endpoints/12:generateContent"


@pytest.mark.parametrize(
    ("traffic_type", "context"),
    [("ON_DEMAND", ()), ("ON_DEMAND_PRIORITY", (("service_tier", "priority"),))],
)
def test_traffic_type_selects_price_tier(traffic_type, context):
    reply = test_gemini.build_sdk_reply(usage_metadata={"traffic_type": traffic_type})

    assert VertexGemini().get_billing(reply).context == context
