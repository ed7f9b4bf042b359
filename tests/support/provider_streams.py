import json

IMAGE_URL = "data:image/png;base64,AAAA"
IMAGE_MESSAGE = {
    "role": "user",
    "content": [
        {"type": "text", "text": "Weather here?"},
        {"type": "image_url", "image_url": {"url": IMAGE_URL}},
    ],
}
SSE_HEADERS = {"Content-Type": "text/event-stream"}


def format_events(*events):
    texts = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return "".join(f"data: {text}\n\n" for text in texts)


def add_stream(server, *events):
    return server.add_reply(format_events(*events), headers=SSE_HEADERS)


def build_tool_conversation(reply):
    """Return the messages that answer each tool call of `reply`."""
    fields = {"content": reply.text, "tool_calls": reply.tool_calls, "native": reply.native}
    results = [
        {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": "Sunny"}
        for call in reply.tool_calls
    ]
    return [IMAGE_MESSAGE, {"role": "assistant", **fields}, *results]
