"""Probes of HTTP targets. The replies are shortened from those of real applications."""

import asyncio
import json

import pytest
from aiohttp import web

from engine.targets.request_proposals import get_openapi_url
from runs.preflight.probes import MAX_PROBE_CALLS, check_target_connection

pytestmark = pytest.mark.django_db
ANSWER, TOKENS = "It is free.", ["It", " is", " free."]
DOCUMENTS = [{"id": "a", "metadata": {}, "page_content": "Returns are free.", "type": "Document"}]
CALL = {"name": "find_order", "arguments": {"id": "A-17"}}
OPENAI_CALL = {"id": "1", "function": {"name": "find_order", "arguments": '{"id": "A-17"}'}}


def build_sse(*events):
    """Each event is its data, or a tuple of its name and data."""
    pairs = (event if isinstance(event, tuple) else ("", event) for event in events)
    text = "".join(f"event: {name}\ndata: {json.dumps(data)}\n\n" for name, data in pairs)
    return "text/event-stream", text


def build_json(value):
    return "application/json", json.dumps(value)


@pytest.fixture
def probe_reply(http_server):
    def probe(reply, **settings):
        async def handle_request(request):
            return web.Response(text=reply[1], content_type=reply[0])

        url = http_server(handle_request)
        return check_target_connection(settings={"url": url, **settings}, question="Is it free?")

    return probe


REPLIES = {
    "fastapi": build_sse(
        ("status", {"text": "Searching the knowledge base"}),
        ("sources", [{"id": "a", "text": "Returns are free."}]),
        ("tool_call", CALL),
        *(("token", {"text": token}) for token in TOKENS),
        ("done", {"text": ANSWER}),
    ),
    "langserve": build_sse(
        ("metadata", {"run_id": "1"}),
        ("data", {"input": "Is it free?"}),
        ("data", {"context": DOCUMENTS}),
        *(("data", {"answer": token}) for token in TOKENS),
        ("end", None),
    ),
    "langserve_events": build_sse(
        {"event": "on_retriever_end", "data": {"output": DOCUMENTS}},
        {"event": "on_chain_end", "data": {"output": DOCUMENTS}},
        *(
            {"event": name, "data": {"chunk": {key: token}}}
            for token in TOKENS
            for name, key in [("on_chat_model_stream", "content")]
            + 2 * [("on_chain_stream", "answer")]
        ),
    ),
    "vercel": build_sse(
        {"type": "start-step"},
        {"type": "reasoning-delta", "id": "r", "delta": "The user asks about the price."},
        {
            "type": "tool-input-available",
            "toolCallId": "1",
            "toolName": "find_order",
            "input": {"id": "A-17"},
        },
        {"type": "tool-output-available", "toolCallId": "1", "output": {"text": "It has shipped."}},
        *({"type": "text-delta", "id": "t", "delta": token} for token in TOKENS),
        {"type": "finish"},
    ),
    "snapshots": build_sse(
        *(("partial", {"text": text}) for text in ("It", "It is", ANSWER)),
        ("final", {"text": ANSWER}),
    ),
    "ndjson": (
        "application/x-ndjson",
        "".join(
            json.dumps({"model": "m", "message": {"content": token}}) + "\n" for token in TOKENS
        ),
    ),
    "openai": build_json(
        {"id": "1", "choices": [{"message": {"content": ANSWER, "tool_calls": [OPENAI_CALL]}}]}
    ),
    "content_blocks": build_json(
        {"content": [{"type": "thinking", "thinking": "A b c"}, {"type": "text", "text": ANSWER}]}
    ),
    "langgraph": build_json(
        {
            "messages": [
                {"type": "human", "content": "Is it free?"},
                {"type": "ai", "content": "", "tool_calls": [OPENAI_CALL]},
                {"type": "ai", "content": ANSWER, "tool_calls": []},
            ]
        }
    ),
    "snippets": build_json(
        {
            "query": "Is it free?",
            "data": {"finalAnswer": ANSWER, "hits": [{"snippet": "Returns are free."}]},
        }
    ),
    "source_urls": build_json({"the answer": ANSWER, "sources": ["https://example.invalid/a"]}),
    "reasoning_item": build_json(
        {
            "output": [
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "I think so"}]},
                {"type": "message", "content": [{"type": "output_text", "text": ANSWER}]},
            ]
        }
    ),
    "envelope": build_json({"message": "Request succeeded", "data": {"text": ANSWER}}),
    "roles": build_json({"user_message": "Q: Is it free?", "bot_message": ANSWER}),
    "json_as_text": ("text/plain", json.dumps({"answer": ANSWER})),
}
WITH_CONTEXT = ("fastapi", "langserve", "langserve_events", "snippets")
WITH_CALL = ("fastapi", "vercel", "openai", "langgraph")


@pytest.mark.parametrize("name", REPLIES)
def test_proposed_mapping_reads_the_reply(probe_reply, name):
    result = probe_reply(REPLIES[name])

    assert (result.answer.output, len(result.calls)) == (ANSWER, 1)
    passages = [passage.text for passage in result.passages or ()]
    assert passages == ["Returns are free."] * (name in WITH_CONTEXT)
    assert (result.tool_calls or []) == [CALL] * (name in WITH_CALL)
    adopted = probe_reply(REPLIES[name], **result.changes)
    assert (adopted.error, adopted.changes, adopted.answer.output) == (None, {}, ANSWER)


@pytest.mark.parametrize(
    "reply",
    [build_json({"output": ANSWER, "context": ["a"]}), ("text/plain", ANSWER), build_sse(*TOKENS)],
)
def test_default_reply_needs_no_mapping(probe_reply, reply):
    result = probe_reply(reply)

    assert (result.error, result.changes, result.answer.output) == (None, {}, ANSWER)


def test_ambiguous_reply_has_alternatives(probe_reply):
    result = probe_reply(build_json({"answer": "It is.", "response": "It is not.", "id": "a b"}))

    assert result.changes == {"response": {"answer": "answer"}}
    assert [(item.response, item.text) for item in result.alternatives] == [
        ({"answer": "response"}, "It is not.")
    ]


@pytest.mark.parametrize(
    "reply",
    [
        ("text/html", "<!DOCTYPE html><p>Sign in</p>"),
        build_sse({"text": "It is"}, ("error", {"message": "Overloaded now"})),
        build_sse({"type": "start-step"}, {"type": "text-delta", "delta": "It is"}),
        build_sse(*({"text": text} for text in ("It", "It is", ANSWER))),
        build_json({"error": "The index is missing."}),
        build_json({"response": {"error": {"message": "The index is missing."}}}),
        build_json({"success": False, "message": "The index is missing."}),
        build_json({"code": 500, "message": "The index is missing."}),
        build_json({"status": "queued", "message": "The job is accepted."}),
        build_json({"text": "Is it free?", "answer": ""}),
        build_json({"data": "3f2b8c1e-1111-4222-8333-444455556666"}),
        build_json({"choices": [{"message": {"content": None, "reasoning_content": "I think"}}]}),
        build_json({"messages": [{"role": "tool", "content": "It has shipped."}]}),
        build_sse({"role": "user", "content": "Is it free?"}, {"content": ANSWER}),
        build_sse({"text": "I think", "thinking": True}, {"text": ANSWER}),
    ],
)
def test_reply_with_no_whole_answer_gets_no_mapping(probe_reply, reply):
    result = probe_reply(reply)

    assert result.error and (result.answer, result.target) == (None, None)
    assert result.reply.text == reply[1].strip()


@pytest.mark.parametrize(
    "reply",
    [
        build_json({"output": "Is it free?"}),
        build_json({"output": ""}),
        build_json({"answer": None, "message": "Request processed"}),
        build_json({"answer": "<think>I think</think>Yes"}),
        build_json({"result": {"is_free": True}}),
        build_json([{"text": "It is."}, {"text": "Always."}]),
        build_sse({"type": "status", "text": "Searching now"}),
        ("text/html", "<h1>Welcome</h1>"),
    ],
)
def test_doubtful_answer_has_a_note(probe_reply, reply):
    result = probe_reply(reply)

    assert result.answer and len(result.notes) == 1


def test_escaped_credential_in_the_context_is_not_shown(probe_reply):
    text = r'{"output": "Yes", "context": ["The key is \u0061bcdef123456"]}'

    result = probe_reply(("application/json", text), headers={"X-Api-Key": "abcdef123456"})

    assert (result.error.code, result.answer, result.reply) == ("not_allowed", None, None)


def test_streamed_answer_may_contain_a_variable_that_is_no_credential(probe_reply, monkeypatch):
    monkeypatch.setenv("TENANT", "AcmeCorp")

    result = probe_reply(build_sse("Acme", "Corp"), headers={"X-Tenant": "${TENANT}"})

    assert result.answer.output == "AcmeCorp"


def test_done_ends_a_stream_that_stays_open(http_server):
    async def handle_request(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: Yes\n\ndata: [DONE]\n\n")
        while True:
            await response.write(b": ping\n\n")
            await asyncio.sleep(0.01)

    result = check_target_connection(settings={"url": http_server(handle_request)})

    assert result.answer.output == "Yes"


def test_openapi_url_keeps_the_port_after_a_variable():
    assert get_openapi_url("${HOST}:8000/chat") == "${HOST}:8000/openapi.json"


def build_openapi(operation, method="post"):
    schemas = {"Input": {"properties": {"topic": {"type": "string"}}, "required": ["topic"]}}
    return {"paths": {"/{app}/chat": {method: operation}}, "components": {"schemas": schemas}}


def build_body_operation(properties, required):
    schema = {"properties": properties, "required": required}
    return {"requestBody": {"content": {"application/json": {"schema": schema}}}}


STRING, INPUT_REFERENCE = {"type": "string"}, {"$ref": "#/components/schemas/Input"}


@pytest.mark.parametrize(
    ("status", "rejection", "document", "changes"),
    [
        (
            422,
            {},
            build_openapi(build_body_operation({"input": INPUT_REFERENCE}, ["input"])),
            {"body": {"input": {"topic": "{{input}}"}}},
        ),
        (
            422,
            {},
            build_openapi(
                build_body_operation(
                    {"language": STRING, "threadId": STRING, "question": STRING, "k": STRING},
                    ["language", "threadId", "question"],
                )
            ),
            {"body": {"language": "test", "threadId": "{{session_id}}", "question": "{{input}}"}},
        ),
        (
            405,
            {},
            build_openapi({"parameters": [{"name": "q", "in": "query", "schema": STRING}]}, "get"),
            {"method": "GET", "query": {"q": "{{input}}"}},
        ),
        (
            422,
            {"detail": [{"type": "missing", "loc": ["body", name]} for name in ("user", "query")]},
            {"paths": 1},
            {"body": {"query": "{{input}}", "user": "test"}},
        ),
        (
            422,
            {},
            build_openapi(
                build_body_operation(
                    {"q": STRING, "a": {"default": "${HOME}"}, "b": {"enum": ["${HOME}"]}},
                    ["q", "a", "b"],
                )
            ),
            {"body": {"q": "{{input}}", "a": "test", "b": "test"}},
        ),
        (400, {"error": "prompt is required"}, None, {"body": {"prompt": "{{input}}"}}),
        (400, {"error": "Missing 'query'"}, None, {"body": {"query": "{{input}}"}}),
    ],
)
def test_rejected_default_body_is_replaced(http_server, status, rejection, document, changes):
    async def handle_request(request):
        if request.path == "/openapi.json":
            return web.json_response(document)
        if "case_id" in await request.text():
            return web.json_response(rejection, status=status)
        return web.json_response({"output": ANSWER})

    result = check_target_connection(settings={"url": http_server(handle_request) + "/bot/chat"})

    assert (result.changes, result.error.code) == (changes, "http_error")
    assert [call.status for call in result.calls] == [status, 200, 200]


@pytest.mark.parametrize(
    ("path", "settings", "status", "call_count"),
    [
        ("/ask", {}, 500, 1),
        ("/api/chat", {}, 500, 1),
        ("/api/chat", {}, 401, 1),
        ("/api/chat", {"body": {"q": "{{input}}"}}, 422, 1),
        ("/api/chat", {}, 422, MAX_PROBE_CALLS),
    ],
)
def test_only_a_rejected_default_body_is_retried(http_server, path, settings, status, call_count):
    requests = []

    async def handle_request(request):
        requests.append(request.path)
        detail = [{"type": "missing", "loc": ["body", f"field{len(requests)}"]}]
        return web.json_response({"detail": detail}, status=status)

    result = check_target_connection(
        settings={"url": http_server(handle_request) + path, **settings}
    )

    assert (len(requests), len(result.calls), result.answer) == (call_count, call_count, None)


def test_relayed_model_error_is_not_retried(http_server):
    async def handle_request(request):
        return web.json_response({"error": "The prompt is too long."}, status=400)

    result = check_target_connection(settings={"url": http_server(handle_request) + "/chat"})

    assert len(result.calls) == 1


def test_new_vercel_route_needs_one_call(http_server):
    async def handle_request(request):
        return web.json_response({"output": (await request.json())["messages"][0]["role"]})

    url = http_server(handle_request) + "/api/chat"
    result = check_target_connection(settings={"url": url}, is_new=True)

    assert (len(result.calls), result.answer.output, len(result.notes)) == (1, "user", 1)
    assert check_target_connection(settings=result.target).error is None
