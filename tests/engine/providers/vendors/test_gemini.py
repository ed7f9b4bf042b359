from random import Random

import pytest
from google.genai import types

from engine.core.answers import ToolCall
from engine.core.usage import Usage
from engine.providers.base import ChatRequest
from engine.providers.vendors import VENDORS
from tests.support.provider_server import CITY, CONVERSATION, FORCE_TOOL, TOOL
from tests.support.wire_formats import (
    IMAGE_DATA,
    SSE_HEADERS,
    TOOL_CONVERSATION,
    format_sse,
    get_first_token_index,
    remove_timings,
    send_tool_result,
    split_text,
)

GEMINI = {"kind": "gemini"}


def serialize_with_sdk(sdk_type, value):
    """Serialize `value` through `sdk_type`, which rejects unknown fields."""
    return sdk_type.model_validate(value).model_dump(mode="json", by_alias=True, exclude_none=True)


def build_sdk_reply(parts=None, reason="STOP", **fields):
    candidate = {"content": parts and {"role": "model", "parts": parts}, "finish_reason": reason}
    return serialize_with_sdk(types.GenerateContentResponse, {"candidates": [candidate], **fields})


async def test_request_matches_sdk_types(server):
    safety = [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_NONE"}]
    params = {"max_tokens": 50, "top_p": 0.5, "stop": "END", "tool_choice": FORCE_TOOL}
    await server.add_reply(build_sdk_reply()).request_reply(
        CONVERSATION,
        GEMINI,
        params={**params, "safety_settings": safety},
        tools=[TOOL],
        schema=CITY,
        prefer_temperature_zero=True,
    )

    body = server.last_request.body
    sdk_types = {
        "contents": types.Content,
        "systemInstruction": types.Content,
        "tools": types.Tool,
        "toolConfig": types.ToolConfig,
        "safetySettings": types.SafetySetting,
        "generationConfig": types.GenerationConfig,
    }
    assert body.keys() == sdk_types.keys()
    for name, value in body.items():
        for item in value if isinstance(value, list) else [value]:
            assert serialize_with_sdk(sdk_types[name], item) == item
    assert [turn["role"] for turn in body["contents"]] == ["user", "model", "user"]
    assert body["tools"][0]["functionDeclarations"][0]["parametersJsonSchema"] == CITY
    assert body["generationConfig"] == {
        "maxOutputTokens": 50,
        "topP": 0.5,
        "stopSequences": ["END"],
        "temperature": 0,
        "responseMimeType": "application/json",
        "responseJsonSchema": CITY,
    }


async def test_reply_parses_text_tool_calls_and_usage(server):
    parts = [
        {"text": "Hm", "thought": True},
        {"text": "One moment."},
        {"function_call": {"name": "weather", "args": {"city": "Oslo"}}},
    ]
    usage = {
        "prompt_token_count": 10,
        "tool_use_prompt_token_count": 1,
        "cached_content_token_count": 4,
        "candidates_token_count": 5,
        "thoughts_token_count": 20,
    }
    reply = await server.add_reply(build_sdk_reply(parts, usage_metadata=usage)).request_reply(
        provider=GEMINI
    )

    assert (reply.text, reply.finish) == ("One moment.", "tool_calls")
    assert reply.tool_calls == [ToolCall("weather", {"city": "Oslo"})]
    assert reply.usage == Usage(11, 25, 4, 20)


async def test_thinking_only_reply_is_truncated_and_has_usage(server):
    usage = {"prompt_token_count": 10, "thoughts_token_count": 50, "total_token_count": 60}
    server.add_reply(build_sdk_reply(None, "MAX_TOKENS", usage_metadata=usage))

    reply = await server.request_reply(provider=GEMINI)

    assert (reply.text, reply.finish, reply.usage) == ("", "length", Usage(10, 50, None, 50))


@pytest.mark.parametrize(
    "body",
    [
        build_sdk_reply(None, "SAFETY"),
        build_sdk_reply(candidates=None, prompt_feedback={"block_reason": "OTHER"}),
    ],
)
async def test_a_blocked_answer_or_prompt_is_a_refusal(server, body):
    reply = await server.add_reply(body).request_reply(provider=GEMINI)

    assert (reply.text, reply.finish) == ("", "refused")
    assert reply.finish_detail and reply.refusal is None


@pytest.mark.parametrize("reason", ["OTHER", None])
async def test_an_unusable_finish_is_an_error(server, reason):
    failure = await server.add_reply(build_sdk_reply([{"text": "Hi"}], reason)).expect_error(
        provider=GEMINI
    )

    assert failure.error["type"] == "invalid_response"


def test_finish_reasons_match_sdk():
    sdk_reasons = {reason.value for reason in types.FinishReason}

    vendor = VENDORS["gemini"]
    vendor_reasons = {
        *vendor.finish_reasons,
        *vendor.unfinished_reasons,
        *vendor.account_disabled_reasons,
    }

    assert vendor_reasons - sdk_reasons == {"PROMPT_BLOCKED"}


SIGNED_CALL = {
    "function_call": {"name": "weather", "args": {"city": "Oslo"}},
    "thought_signature": b"signed",
}
USAGE = {"prompt_token_count": 10, "candidates_token_count": 5}


@pytest.mark.parametrize("seed", range(3))
async def test_streamed_reply_equals_unstreamed_reply(server, seed):
    random = Random(seed)
    signed_parts = [{"text": "", "thought_signature": b"text"}, SIGNED_CALL]
    parts = [{"text": "Hm, so", "thought": True}, {"text": "One moment."}]
    chunks = [{**part, "text": text} for part in parts for text in split_text(part["text"], random)]
    events = [build_sdk_reply([part], None) for part in chunks + signed_parts]
    events.append({"candidates": [{"index": 1, "content": {"parts": [{"text": "Other"}]}}]})
    events.append(build_sdk_reply([{"text": ""}], usage_metadata=USAGE))
    server.add_reply(build_sdk_reply(parts + signed_parts, usage_metadata=USAGE))
    server.add_reply(format_sse(events), headers=SSE_HEADERS)

    expected = await server.request_reply(provider=GEMINI)
    reply = await server.request_reply(provider=GEMINI, stream=True)

    assert remove_timings(reply) == remove_timings(expected)
    assert server.last_request.url.path_qs == "/v1beta/models/small:streamGenerateContent?alt=sse"
    assert chunks[get_first_token_index(VENDORS["gemini"], events)].keys() == {"text"}


@pytest.mark.parametrize(
    ("last_events", "expected_type"),
    [([], "connection_failed"), ([{"error": {"code": 429, "message": "No."}}], "rate_limited")],
)
async def test_interrupted_stream_is_retryable_error(server, last_events, expected_type):
    events = [build_sdk_reply([{"text": "Par"}], None), *last_events]
    server.add_reply(format_sse(events), headers=SSE_HEADERS)

    failure = await server.expect_error(provider=GEMINI, stream=True)

    assert (failure.error["type"], failure.retry) == (expected_type, True)


async def test_blocked_prompt_in_stream_is_refusal(server):
    event = build_sdk_reply(candidates=None, prompt_feedback={"block_reason": "OTHER"})
    server.add_reply(format_sse([event]), headers=SSE_HEADERS)

    reply = await server.request_reply(provider=GEMINI, stream=True)

    assert (reply.finish, reply.ttft_ms) == ("refused", None)


async def test_unfinished_stream_is_resumed(server):
    unfinished = build_sdk_reply([{"text": "Par"}], "CONTINUATION")
    unfinished["candidates"][0]["continuationToken"] = "dG9r"
    for event in (unfinished, build_sdk_reply([{"text": "is"}])):
        server.add_reply(format_sse([event]), headers=SSE_HEADERS)

    assert (await server.request_reply(provider=GEMINI, stream=True)).text == "Paris"
    assert server.last_request.body["continuationToken"] == "dG9r"


@pytest.mark.parametrize("id_field", [{}, {"id": "call_1"}])
async def test_thought_signature_is_replayed_and_only_native_id_is_sent(server, id_field):
    part = {**SIGNED_CALL, "function_call": SIGNED_CALL["function_call"] | id_field}
    body = build_sdk_reply([part])
    reply = await server.add_reply(body).request_reply(provider=GEMINI)

    _, call, result = (await send_tool_result(server, GEMINI, reply, "call_1"))["contents"]

    assert call == body["candidates"][0]["content"]
    response = {"name": "weather", "response": {"output": "Rain"}, **id_field}
    assert result == {"role": "user", "parts": [{"functionResponse": response}]}


async def test_images_and_tool_results_match_sdk_type(server):
    await server.add_reply(build_sdk_reply()).request_reply(TOOL_CONVERSATION, GEMINI)

    contents = server.last_request.body["contents"]
    assert [serialize_with_sdk(types.Content, turn) for turn in contents] == contents
    question, calls, results = (turn["parts"] for turn in contents)
    assert question[1] == {"inlineData": {"mimeType": "image/png", "data": IMAGE_DATA}}
    assert [part["functionCall"]["args"]["city"] for part in calls] == ["Oslo", "Rome"]
    assert [part["functionResponse"]["response"]["output"] for part in results] == ["Rain", "Sun"]


@pytest.mark.parametrize(
    ("model", "params", "expected"),
    [
        ("gemini-3-pro", {"reasoning_effort": "low"}, {"thinkingConfig": {"thinkingLevel": "LOW"}}),
        (
            "gemini-2.5-pro",
            {"reasoning_effort": "low", "thinking_config": {"includeThoughts": True}},
            {"thinkingConfig": {"thinkingBudget": 1024, "includeThoughts": True}},
        ),
        ("small", {"n": 2, "parallel_tool_calls": True}, {"candidateCount": 2}),
        ("small", {"logprobs": True, "top_logprobs": 3}, {"responseLogprobs": True, "logprobs": 3}),
        ("small", {"logprobs": 3}, {"logprobs": 3}),
    ],
)
def test_openai_style_params_are_translated(model, params, expected):
    vendor = VENDORS["gemini"]

    config = vendor.build_request_body(model, ChatRequest(CONVERSATION, params))["generationConfig"]

    assert config == expected == serialize_with_sdk(types.GenerationConfig, config)
    assert vendor.find_unsupported_params(model, params) == {}


def test_unsupported_params_are_reported_by_name():
    unsupported = {"parallel_tool_calls": False, "reasoning_effort": "max", "user": "ann"}

    fixes = VENDORS["gemini"].find_unsupported_params("small", {**unsupported, "seed": 1})

    assert fixes.keys() == unsupported.keys()
