import json

import ollama
import pytest
from ollama._types import ChatRequest

from engine.core.answers import ToolCall
from engine.core.exceptions import StopRunError
from engine.core.usage import Usage
from engine.providers.vendors import VENDORS
from tests.support.provider_server import CITY, CONVERSATION, TOOL, build_completion
from tests.support.wire_formats import (
    IMAGE_DATA,
    TOOL_CONVERSATION,
    get_first_token_index,
    remove_timings,
    send_tool_result,
)

OLLAMA = {"kind": "ollama"}
LONG_MESSAGES = [{"role": "user", "content": "The sky is blue. " * 1000}]


def build_sdk_reply(reason="stop", input_tokens=10, **message):
    message = ollama.Message(role="assistant", **message)
    reply = ollama.ChatResponse(
        message=message, done=True, done_reason=reason, prompt_eval_count=input_tokens, eval_count=5
    )
    return reply.model_dump(mode="json", exclude_none=True)


async def test_request_disables_truncation_and_matches_sdk(server):
    params = {"max_tokens": 50, "num_ctx": 8192, "think": False, "options": {"seed": 1}}
    await server.add_reply(build_sdk_reply()).request_reply(
        CONVERSATION, OLLAMA, params=params, tools=[TOOL], schema=CITY
    )

    body = server.last_request.body
    assert (body.pop("truncate"), body.pop("shift"), body["stream"]) == (False, False, False)
    assert body.keys() <= ChatRequest.model_fields.keys()
    sdk_request = ChatRequest.model_validate(body)
    assert (sdk_request.tools[0].function.name, sdk_request.format, sdk_request.think) == (
        "weather",
        CITY,
        False,
    )
    assert body["options"] == {"num_predict": 50, "num_ctx": 8192, "seed": 1}
    assert body["options"].keys() <= ollama.Options.model_fields.keys()


async def test_openai_style_params_are_translated(server):
    params = {"response_format": {"type": "json_object"}, "reasoning_effort": "none"}
    await server.add_reply(build_sdk_reply()).request_reply(provider=OLLAMA, params=params)

    body = server.last_request.body
    assert (body["format"], body["think"], body["options"]) == ("json", False, {})


async def test_tool_calls_and_tokens_are_read(server):
    calls = [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
    reply = await server.add_reply(build_sdk_reply(thinking="Hm", tool_calls=calls)).request_reply(
        provider=OLLAMA
    )

    assert (reply.text, reply.finish, reply.usage) == ("", "tool_calls", Usage(10, 5))
    assert reply.tool_calls == [ToolCall("weather", {"city": "Oslo"})]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"error": "the input length exceeds the context length"}, 400),
        (build_sdk_reply(input_tokens=2048), 200),
    ],
)
async def test_truncated_prompt_is_context_overflow(server, body, status):
    failure = await server.add_reply(body, status).expect_error(
        messages=LONG_MESSAGES, provider=OLLAMA
    )

    assert (failure.error["type"], failure.retry) == ("context_overflow", False)


async def test_a_long_prompt_that_fits_is_answered(server):
    reply = await server.add_reply(build_sdk_reply(content="Yes", input_tokens=5010)).request_reply(
        LONG_MESSAGES, OLLAMA
    )

    assert reply.text == "Yes"


async def test_unsupported_version_stops_run(server):
    server.ollama_version = "0.12.5"

    failure = await server.expect_error(provider=OLLAMA)

    assert isinstance(failure, StopRunError)
    assert "0.12.6" in str(failure)
    assert not server.requests


@pytest.mark.parametrize("version", ["0.12.6", "1.0.0-rc1", "0.0.0"])
async def test_supported_versions_are_accepted(server, version):
    server.ollama_version = version

    assert (
        await server.add_reply(build_sdk_reply(content="Yes")).request_reply(provider=OLLAMA)
    ).text == "Yes"


async def test_compatible_api_accepts_only_short_prompts(server):
    server.add_reply(
        {**build_completion(usage={"prompt_tokens": 4096}), "system_fingerprint": "fp_ollama"}
    )

    assert (await server.request_reply()).text == "Hi"
    assert "kind: ollama" in str(await server.expect_error(messages=LONG_MESSAGES))


CALL = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
NDJSON_HEADERS = {"Content-Type": "application/x-ndjson"}


def build_sdk_chunk(**message):
    chunk = ollama.ChatResponse(message=ollama.Message(role="assistant", **message), done=False)
    return chunk.model_dump(mode="json", exclude_none=True)


def format_ndjson(events):
    return "".join(f"{json.dumps(event)}\n" for event in events)


async def test_streamed_reply_equals_unstreamed_reply(server):
    messages = [{"thinking": "H"}, {"thinking": "m"}, {"content": "One "}, {"content": "moment."}]
    events = [build_sdk_chunk(**message) for message in [*messages, {"tool_calls": [CALL]}]]
    server.add_reply(build_sdk_reply(content="One moment.", thinking="Hm", tool_calls=[CALL]))
    server.add_reply(format_ndjson([*events, build_sdk_reply(content="")]), headers=NDJSON_HEADERS)

    expected = await server.request_reply(provider=OLLAMA)
    reply = await server.request_reply(provider=OLLAMA, stream=True)

    assert remove_timings(reply) == remove_timings(expected)
    assert server.last_request.body["stream"] is True
    assert get_first_token_index(VENDORS["ollama"], events) == 2


@pytest.mark.parametrize(
    ("last_events", "expected_type"),
    [([], "connection_failed"), ([{"error": "the runner stopped"}], "http_error")],
)
async def test_interrupted_stream_is_retryable_error(server, last_events, expected_type):
    events = [build_sdk_chunk(content="Par"), *last_events]
    server.add_reply(format_ndjson(events), headers=NDJSON_HEADERS)

    failure = await server.expect_error(provider=OLLAMA, stream=True)

    assert (failure.error["type"], failure.retry) == (expected_type, True)


async def test_thinking_is_replayed_with_tool_calls(server):
    body = build_sdk_reply(thinking="Hm", tool_calls=[CALL])
    reply = await server.add_reply(body).request_reply(provider=OLLAMA)

    assert (await send_tool_result(server, OLLAMA, reply, "a"))["messages"][1] == body["message"]


async def test_images_and_tool_results_match_sdk_type(server):
    await server.add_reply(build_sdk_reply()).request_reply(TOOL_CONVERSATION, OLLAMA)

    question, calls, result, *_ = server.last_request.body["messages"]
    assert question == {"role": "user", "content": "Where?", "images": [IMAGE_DATA]}
    assert ollama.Message(**calls).tool_calls[1].function.arguments == {"city": "Rome"}
    assert ollama.Message(**result) == ollama.Message(
        role="tool", content="Rain", tool_name="weather"
    )


@pytest.mark.parametrize(("tools", "expected"), [([TOOL], {"tool_choice"}), ([], set())])
def test_only_a_tool_choice_among_tools_is_rejected(tools, expected):
    params = {
        "tool_choice": "none",
        "n": 2,
        "tools": tools,
        "parallel_tool_calls": False,
        "seed": 1,
    }

    fixes = VENDORS["ollama"].find_unsupported_params("small", params)

    assert fixes.keys() == expected
