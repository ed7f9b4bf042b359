"""Inputs and drivers shared by the tests of each vendor's wire format."""

import json
from dataclasses import replace

from engine.core.answers import ToolCall
from tests.support.provider_server import HELLO, TOOL

IMAGE_DATA = "iVBORw0KGgo="
IMAGE_PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{IMAGE_DATA}"}}
CALLS = [ToolCall("weather", {"city": "Oslo"}, "a"), ToolCall("weather", {"city": "Rome"}, "b")]
# An image, parallel calls with their results, then a blank answer.
TOOL_CONVERSATION = [
    {"role": "user", "content": [{"type": "text", "text": "Where?"}, IMAGE_PART]},
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a", "name": "weather", "content": "Rain"},
    {"role": "tool", "tool_call_id": "b", "name": "weather", "content": "Sun"},
    {"role": "assistant", "content": " "},
]
SSE_HEADERS = {"Content-Type": "text/event-stream"}


def format_sse(events):
    return "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)


def split_text(text, random):
    """Split `text` at up to four random offsets. A fragment may be empty."""
    offsets = sorted(random.choices(range(len(text) + 1), k=4))
    return [text[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]


def get_first_token_index(vendor, events):
    accumulator = vendor.create_accumulator()
    for index, event in enumerate(events):
        accumulator.add_event(event)
        if accumulator.has_token:
            return index
    return None


def remove_timings(reply):
    return replace(reply, latency_ms=0, ttft_ms=None)


async def send_tool_result(server, provider, reply, call_id):
    """Answer the first tool call of `reply`, and return the request body."""
    messages = [
        *HELLO,
        {
            "role": "assistant",
            "content": reply.text,
            "tool_calls": reply.tool_calls,
            "native": reply.native,
        },
        {"role": "tool", "tool_call_id": call_id, "name": "weather", "content": "Rain"},
    ]
    await server.request_reply(messages, provider, tools=[TOOL])
    return server.last_request.body
