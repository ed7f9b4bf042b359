import pytest
from openai.types import responses
from openai.types.responses.response_create_params import (
    ResponseCreateParamsNonStreaming,
    ResponseCreateParamsStreaming,
)
from pydantic import TypeAdapter

from engine.core.answers import ToolCall
from engine.core.exceptions import InvalidInputError
from engine.core.usage import Usage
from engine.providers.base import ChatReply, ChatRequest
from engine.providers.pricing import Pricing
from engine.providers.vendors import VENDORS
from engine.providers.vendors.responses import RESPONSES_VENDORS
from tests.support.provider_server import (
    CITY,
    CONVERSATION,
    FORCE_TOOL,
    FUNCTION,
    HELLO,
    TOOL,
    build_completion,
    open_session,
    send_chat,
    validate_with_sdk,
)
from tests.support.provider_streams import IMAGE_URL, add_stream, build_tool_conversation
from tests.support.targets import fetch_answers

RESPONSES = {"api": "responses"}
REASONING = {
    "id": "rs_1",
    "type": "reasoning",
    "summary": [{"type": "summary_text", "text": "Look it up."}],
    "encrypted_content": "abc",
}
CALL = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'}
CUSTOM_CALL = {"type": "custom_tool_call", "call_id": "b", "name": "sql", "input": "SELECT 1"}


@pytest.fixture(scope="module")
def request_type():
    return TypeAdapter(ResponseCreateParamsNonStreaming)


def build_message(text, *, is_refusal=False, **fields):
    part = (
        {"type": "refusal", "refusal": text}
        if is_refusal
        else {"type": "output_text", "text": text, "annotations": []}
    )
    message = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed"}
    return message | {"content": [part], **fields}


def build_response(*output, reason=None, **fields):
    usage = {
        "input_tokens": 1000,
        "input_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 0},
        "output_tokens": 50,
        "output_tokens_details": {"reasoning_tokens": 30},
        "total_tokens": 1050,
    }
    response = {
        **{"id": "resp_1", "object": "response", "created_at": 0, "model": "small"},
        **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "usage": usage},
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "output": output,
    }
    return responses.Response.model_validate(response | fields).to_dict(mode="json")


def build_event(event_type, kind, **fields):
    return event_type.model_validate({"type": kind, "sequence_number": 0, **fields}).to_dict()


def build_text_event(text):
    fields = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "logprobs": []}
    kind = "response.output_text.delta"
    return build_event(responses.ResponseTextDeltaEvent, kind, delta=text, **fields)


def build_completed_event(*output):
    response = build_response(*output)
    return build_event(responses.ResponseCompletedEvent, "response.completed", response=response)


async def test_chat_request_is_translated_to_the_sdk_type(server, request_type):
    params = {
        **{"max_tokens": 50, "reasoning_effort": "low", "reasoning": {"summary": "auto"}},
        **{"verbosity": "low", "tool_choice": FORCE_TOOL, "n": 1, "seed": None, "stream": True},
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}},
    }
    grammar = {"syntax": "regex", "definition": "a+"}
    custom = {"name": "sql", "format": {"type": "grammar", "grammar": grammar}}

    await server.add_reply(build_response(build_message("Hi"))).request_reply(
        CONVERSATION, RESPONSES, params=params, tools=[TOOL, {"type": "custom", "custom": custom}]
    )

    body = server.last_request.body
    assert validate_with_sdk(request_type, body) == body
    assert server.last_request.url.path == "/responses"
    assert body == {
        "model": "small",
        "input": CONVERSATION,
        "store": False,
        "max_output_tokens": 50,
        "reasoning": {"summary": "auto", "effort": "low"},
        "text": {
            "verbosity": "low",
            "format": {"type": "json_schema", "name": "a", "schema": CITY},
        },
        "tool_choice": {"type": "function", "name": "weather"},
        "tools": [
            {"type": "function", **FUNCTION, "strict": False},
            {"type": "custom", "name": "sql", "format": {"type": "grammar", **grammar}},
        ],
    }


async def test_judge_fallbacks_apply(server):
    for name in ("temperature", "text.format"):
        server.add_reply({"error": {"message": f"Unsupported parameter: '{name}'."}}, 400)
    server.add_reply(build_response(build_message("{}")))

    await server.request_reply(provider=RESPONSES, schema=CITY, prefer_temperature_zero=True)

    first, _, last = (request.body for request in server.requests)
    assert (first["temperature"], first["text"]["format"]["schema"]) == (0, CITY)
    assert last.keys() == {"model", "input", "store"}


@pytest.mark.parametrize(
    ("reasoning", "expected_items"),
    [
        (REASONING, [REASONING, CALL, CUSTOM_CALL]),
        (REASONING | {"encrypted_content": None}, [CALL, CUSTOM_CALL]),
    ],
)
async def test_tool_loop_replays_encrypted_reasoning(
    server, request_type, reasoning, expected_items
):
    server.add_reply(build_response(reasoning, CALL, CUSTOM_CALL))

    reply = await server.request_reply(provider=RESPONSES)
    await server.request_reply(build_tool_conversation(reply), RESPONSES)

    body = server.last_request.body
    assert reply.finish == "tool_calls"
    assert reply.tool_calls[0] == ToolCall("weather", {"city": "Oslo"}, "a")
    assert validate_with_sdk(request_type, body) == body
    assert body["input"][0]["content"] == [
        {"type": "input_text", "text": "Weather here?"},
        {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"},
    ]
    assert body["input"][1:] == [
        *expected_items,
        {"type": "function_call_output", "call_id": "a", "output": "Sunny"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Sunny"},
    ]


@pytest.mark.parametrize(
    ("output", "reason", "expected"),
    [
        (
            [build_message("Checking.", phase="commentary"), build_message("Hi")],
            None,
            ("Hi", "stop"),
        ),
        ([build_message("Half")], "max_output_tokens", ("Half", "length")),
        ([], "content_filter", ("", "refused")),
        ([build_message("No.", is_refusal=True)], None, ("", "refused")),
        ([CALL | {"arguments": "{"}], None, ("", "malformed")),
    ],
)
async def test_reply_has_its_finish_reasoning_and_usage(server, output, reason, expected):
    server.add_reply(build_response(REASONING, *output, reason=reason))

    reply = await server.request_reply(provider=RESPONSES)

    assert (reply.text, reply.finish) == expected
    assert (reply.reasoning, reply.usage) == ("Look it up.", Usage(1000, 50, 400, 30))


@pytest.mark.parametrize(
    ("fields", "error_type", "is_retried"),
    [
        ({"error": {"code": "server_error", "message": "No."}}, "http_error", True),
        ({"error": {"code": "invalid_image", "message": "No."}}, "http_error", False),
        ({"error": {"code": "rate_limit_exceeded", "message": "No."}}, "rate_limited", True),
        ({}, "invalid_response", True),
        ({"status": "in_progress"}, "invalid_response", True),
        ({"status": "incomplete"}, "truncated", False),
        ({"status": "incomplete", "reason": "reasoning_deadline_exceeded"}, "truncated", False),
    ],
)
async def test_failed_and_unfinished_replies_are_errors(server, fields, error_type, is_retried):
    server.add_reply(build_response(build_message("Half"), **{"status": "failed"} | fields))

    error = await server.expect_error(provider=RESPONSES)

    assert (error.error["type"], error.retry) == (error_type, is_retried)
    assert error.usage.output_tokens == 50


@pytest.mark.parametrize("has_final_output", [True, False])
async def test_stream_matches_sdk_types(server, has_final_output):
    message = build_message("Hi there")
    done_type, done_kind = responses.ResponseOutputItemDoneEvent, "response.output_item.done"
    add_stream(
        server,
        *map(build_text_event, ("Hi", " there")),
        build_event(done_type, done_kind, output_index=0, item=message),
        build_completed_event(*[message] * has_final_output),
    )

    reply = await server.request_reply(provider=RESPONSES, stream=True)

    assert server.last_request.body.keys() <= ResponseCreateParamsStreaming.__annotations__.keys()
    assert server.last_request.body["stream"] is True
    assert 0 < reply.ttft_ms <= reply.latency_ms
    timings = {"latency_ms": reply.latency_ms, "ttft_ms": reply.ttft_ms}
    assert reply == ChatReply("Hi there", "stop", Usage(1000, 50, 400, 30), **timings)


@pytest.mark.parametrize(
    ("last_event", "error_type"),
    [
        ("[DONE]", "connection_failed"),
        ({"type": "error", "code": "rate_limit_exceeded", "message": "No."}, "rate_limited"),
        ({"type": "response.failed", "response": {"error": {"message": "No."}}}, "http_error"),
        ({"type": "response.completed", "response": {"output": []}}, "invalid_response"),
    ],
)
async def test_stream_without_a_completed_reply_is_an_error(server, last_event, error_type):
    add_stream(server, build_text_event("Half"), last_event)

    error = await server.expect_error(provider=RESPONSES, stream=True)

    assert error.error["type"] == error_type


def test_list_price_includes_the_service_tier_and_web_searches():
    vendor = RESPONSES_VENDORS["openai"]
    pricing = Pricing(vendor, "gpt-5", None, use_list_prices=True)
    search = {"id": "ws_1", "type": "web_search_call", "status": "completed"}
    search["action"] = {"type": "search", "query": "Oslo"}

    standard, flex, searched = (
        pricing.apply_cost(vendor.parse_usage(reply), reply).cost_usd
        for reply in (build_response(), build_response(service_tier="flex"), build_response(search))
    )

    assert standard == pytest.approx((600 * 1.25 + 400 * 0.125 + 50 * 10) / 1e6)
    assert (flex, searched) == pytest.approx((standard / 2, standard + 0.01))


@pytest.mark.parametrize(
    ("model", "params", "field"),
    [
        ("gpt-6-luna", {"seed": 0, "n": 1, "frequency_penalty": 0}, "target.params.seed"),
        ("gpt-6-luna", {"stop": "\n", "temperature": 0}, "target.params.stop"),
        ("gpt-6-luna", {"max_tokens": 15}, "target.params.max_tokens"),
        ("gpt-5-search-api", {}, "target.model"),
    ],
)
async def test_chat_only_settings_are_rejected_naming_the_chat_api(server, model, params, field):
    providers = {api: {"base_url": server.url, "api": api} for api in ("chat", "responses")}
    async with open_session(providers) as session:
        session.get_model_client(f"chat/{model}").check_params(params, ("target", "params"))
        with pytest.raises(InvalidInputError) as caught:
            client = session.get_model_client(f"responses/{model}")
            client.check_params(params, ("target", "params"))

    [problem] = caught.value.problems
    assert (problem.field, problem.code) == (field, "unsupported_parameter")
    assert "api: chat" in problem.message


async def test_default_api_is_chat_only_for_requests_that_require_it(server, monkeypatch):
    monkeypatch.setattr(type(VENDORS["openai"]), "base_url", server.url)
    server.add_reply(build_completion()).add_reply(build_response(build_message("Hi")))
    providers = {"chat": {"base_url": server.url, "api": "chat"}}
    monkeypatch.setenv("OPENAI_API_KEY", "test")

    async with open_session(providers) as session:
        clients = [session.get_model_client(f"{name}/m") for name in ("openai", "chat")]
        clients[0].check_params({"seed": 1}, ("target", "params"))
        for params, key_count in (({"seed": 1}, 1), ({}, 2)):
            await send_chat(session, "openai/m", params=params)
            request = ChatRequest(HELLO, params)
            assert len({client.compute_cache_key(request, 0) for client in clients}) == key_count

    assert [request.url.path for request in server.requests] == ["/chat/completions", "/responses"]
    assert server.requests[0].body["seed"] == 1


def build_item(kind, **fields):
    return {"type": kind, "id": "item_1", "status": "completed", **fields}


SHELL_CALL = build_item("shell_call", call_id="s", action={"commands": ["ls"]})
SHELL_OUTPUT = build_item("shell_call_output", call_id="s", output=[])
SEARCH_CALL = build_item("web_search_call", action={"type": "search", "query": "Oslo"})
MCP_FIELDS = {"name": "refund", "arguments": '{"n": 1}', "server_label": "shop"}


def fetch_answer(server, **fields):
    plan = {"providers": {"local": {"base_url": server.url, **RESPONSES}}}
    return fetch_answers({"model": "local/small", **fields}, "Hello", plan=plan)[0]


def test_built_in_calls_are_recorded(server):
    server.add_reply(
        build_response(
            SHELL_CALL,
            build_item("computer_call", call_id="c", pending_safety_checks=[]),
            build_item(
                "apply_patch_call", call_id="p", operation={"type": "delete_file", "path": "a"}
            ),
            build_item("mcp_approval_request", **MCP_FIELDS),
            SEARCH_CALL,
            build_item("mcp_call", **MCP_FIELDS, status="failed"),
        )
    )
    server.add_reply(build_response(SHELL_CALL, SHELL_OUTPUT, build_message("Done")))

    pending, final = fetch_answer(server), fetch_answer(server)

    shell_call = ToolCall("shell", {"action": {"commands": ["ls"]}}, "s")
    assert [call.name for call in pending.tool_calls] == [
        "shell",
        "computer",
        "apply_patch",
        "refund",
    ]
    assert (pending.finish, pending.tool_calls[0]) == ("tool_calls", shell_call)
    spans = [(span.tool_name, span.status) for span in pending.trace.spans]
    assert spans == [("web_search", "ok"), ("refund", "error")]
    assert (final.output, final.finish, final.tool_calls) == ("Done", "stop", [shell_call])


def test_streamed_tool_loop_runs_to_the_final_answer(server):
    first_output = [REASONING, SEARCH_CALL, SHELL_CALL, SHELL_OUTPUT, CALL]
    add_stream(server, build_completed_event(*first_output))
    add_stream(
        server, build_text_event("Rain"), build_completed_event(SEARCH_CALL, build_message("Rain"))
    )

    answer = fetch_answer(server, tools=[TOOL], tool_results={"weather": "Wet"}, stream=True)

    assert (answer.output, answer.finish, answer.usage.input_tokens) == ("Rain", "stop", 2000)
    assert [span.tool_name for span in answer.trace.spans] == [
        "web_search",
        "weather",
        "web_search",
    ]
    assert [call.name for call in answer.tool_calls] == ["shell"]
    body = server.last_request.body
    assert validate_with_sdk(TypeAdapter(ResponseCreateParamsStreaming), body) == body
    result = {"type": "function_call_output", "call_id": "a", "output": "Wet"}
    assert body["input"] == [*HELLO, *first_output, result]
