import asyncio
from itertools import count
from random import Random

import pytest
from aiohttp import web

from engine.core.exceptions import CallError, StopRunError
from engine.core.usage import Usage
from engine.providers import streaming
from engine.providers.base import ChatRequest
from tests.engine.providers.vendors import (
    test_anthropic,
    test_bedrock,
    test_gemini,
    test_ollama,
    test_openai,
    test_responses,
)
from tests.support.provider_server import (
    CITY,
    HELLO,
    build_completion,
    build_error_body,
    open_session,
    send_chat,
)
from tests.support.provider_streams import SSE_HEADERS, add_stream, format_events
from tests.support.wire_formats import remove_timings, split_text

TEXT = {"choices": [{"delta": {"content": "Half"}}]}
STOP = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}


async def test_ttft_is_taken_at_the_first_text_and_not_at_reasoning(server, monkeypatch):
    reasoning = {"choices": [{"delta": {"role": "assistant", "content": "", "reasoning": "Hm."}}]}
    add_stream(add_stream(server, reasoning, STOP), reasoning, TEXT, TEXT, "[DONE]")
    clock = count()
    monkeypatch.setattr(streaming, "perf_counter", lambda: next(clock))

    assert (await server.request_reply(stream=True)).ttft_ms is None
    reply = await server.request_reply(stream=True)

    assert (reply.text, reply.finish, next(clock)) == ("HalfHalf", "stop", 1)


async def test_ttft_is_part_of_the_latency(server):
    reply = await add_stream(server, TEXT, STOP).request_reply(stream=True)

    assert 0 < reply.ttft_ms <= reply.latency_ms


async def test_a_server_that_ignores_stream_has_no_ttft(server):
    reply = await server.add_reply(build_completion("Hi")).request_reply(stream=True)

    assert (reply.text, reply.ttft_ms) == ("Hi", None)


@pytest.mark.parametrize(
    ("ending", "error_type", "is_retried"),
    [
        ("", "connection_failed", True),
        ('data: {"choices": [', "connection_failed", True),
        (format_events("<html>", STOP), "invalid_response", True),
        (format_events({"choices": [1]}, STOP), "invalid_response", True),
        (format_events(build_error_body(code="server_error"), STOP), "http_error", True),
        (format_events({"choices": [{"error": {"code": 400}}]}, "[DONE]"), "http_error", False),
        (format_events(build_error_body(code="rate_limit_exceeded")), "rate_limited", True),
        ("event: error\ndata: Overloaded\n\ndata: [DONE]\n\n", "http_error", True),
    ],
)
async def test_a_failed_stream_is_an_error_with_its_usage(server, ending, error_type, is_retried):
    server.add_reply(format_events(TEXT, USAGE) + ending, headers=SSE_HEADERS)

    error = await server.expect_error(stream=True)

    assert (error.error["type"], error.retry, error.usage) == (error_type, is_retried, Usage(10, 5))


async def test_an_error_status_is_classified_as_without_a_stream(server):
    server.add_reply(build_error_body(code="invalid_api_key"), 401, SSE_HEADERS)

    assert isinstance(await server.expect_error(stream=True), StopRunError)


async def test_a_stream_that_never_ends_times_out(http_server):
    async def handle_request(request):
        response = web.StreamResponse(headers=SSE_HEADERS)
        await response.prepare(request)
        await response.write(format_events(TEXT).encode())
        await asyncio.Event().wait()

    async with open_session({"local": {"base_url": http_server(handle_request)}}) as session:
        with pytest.raises(CallError) as caught:
            await send_chat(session, timeout=0.05, stream=True)

    assert caught.value.error["type"] == "timeout"


async def test_api_stream_and_output_schema_each_change_the_cache_key(server):
    keys = set()
    for api in ("chat", "responses"):
        async with server.create_session(api=api) as session:
            client = session.get_model_client("local/small")
            for fields in ({}, {"stream": True}, {"output_schema": CITY}, {"output_schema": {}}):
                keys.add(client.compute_cache_key(ChatRequest(HELLO, **fields), 0))

    assert len(keys) == 8


def build_vendor_stream(name, random):
    """Return the provider, model, headers, encoded events and index of the final event."""
    text = "One moment, Tromsø."
    fragments, provider, model, trailer_count = split_text(text, random), {"kind": name}, "m", 0
    if name.startswith("vertex/"):
        provider = {"kind": "vertex", "sign_in": False, "project": "shop", "region": "global"}
        model = name.removeprefix("vertex/")
    match name:
        case "bedrock":
            frames = [
                test_bedrock.encode_events([event])
                for event in test_bedrock.build_signed_events(random)
            ]
            return provider, model, test_bedrock.STREAM_HEADERS, frames, len(frames) - 2
        case "ollama":
            events = [test_ollama.build_sdk_chunk(content=fragment) for fragment in fragments]
            events.append(test_ollama.build_sdk_reply(content=""))
            frames = [test_ollama.format_ndjson([event]).encode() for event in events]
            return provider, model, test_ollama.NDJSON_HEADERS, frames, len(frames) - 1
        case "anthropic" | "vertex/claude":
            reply = test_anthropic.build_sdk_reply([{"type": "text", "text": text}])
            events = test_anthropic.build_sdk_events(reply, random)
        case "gemini" | "vertex/gemini":
            usage = {"prompt_token_count": 10, "total_token_count": 10}
            events = [
                test_gemini.build_sdk_reply([{"text": fragment}], None, usage_metadata=usage)
                for fragment in fragments
            ]
            events.append(test_gemini.build_sdk_reply(usage_metadata=test_gemini.USAGE))
        case "responses":
            provider = {"api": "responses"}
            events = [*map(test_responses.build_text_event, fragments)]
            events.append(test_responses.build_completed_event(test_responses.build_message(text)))
        case _:
            events = [test_openai.build_chunk({"content": fragment}) for fragment in fragments]
            events += [test_openai.build_chunk({}, "stop"), USAGE, "[DONE]"]
            trailer_count = 2
    frames = [format_events(event).encode() for event in events]
    return provider, model, SSE_HEADERS, frames, len(frames) - 1 - trailer_count


@pytest.mark.parametrize(
    "name",
    [
        "openai",
        "responses",
        "anthropic",
        "gemini",
        "ollama",
        "bedrock",
        "vertex/claude",
        "vertex/gemini",
    ],
)
async def test_truncated_or_oversized_stream_is_never_a_partial_answer(server, name, monkeypatch):
    random = Random(name)
    provider, model, headers, frames, final_index = build_vendor_stream(name, random)

    async with server.create_session(**provider, prices={"input": 1, "output": 2}) as session:

        async def request_reply(body):
            server.add_reply(body, headers=headers)
            try:
                return remove_timings(await send_chat(session, f"local/{model}", stream=True))
            except CallError as error:
                return error

        expected = await request_reply(b"".join(frames))
        assert (expected.text, expected.usage.cost_usd > 0) == ("One moment, Tromsø.", True)
        for index, frame in enumerate(frames):
            for offset in (0, random.randrange(1, len(frame) - 2)):
                outcome = await request_reply(b"".join(frames[:index]) + frame[:offset])
                if isinstance(outcome, CallError):
                    assert (outcome.error["type"], outcome.retry) == ("connection_failed", True)
                else:
                    assert index > final_index
                    assert (outcome.text, outcome.finish) == (expected.text, expected.finish)
                # The cost is the reported one or unknown, and never that of half the answer.
                cost_usd = outcome.usage and outcome.usage.cost_usd
                assert cost_usd in (None, expected.usage.cost_usd)
        monkeypatch.setattr(streaming, "MAX_STREAM_BYTES", 10_000)
        error = await request_reply(frames[0] + frames[1] * 200)

    assert (error.error["type"], error.retry) == ("too_large", False)


async def test_cost_reported_before_a_stream_fails_is_recorded_once(server, monkeypatch):
    add_stream(server, TEXT, USAGE)
    add_stream(server, TEXT, USAGE, build_error_body(code="server_error"))
    recorded = []

    async with server.create_session(prices={"input": 1, "output": 2}) as session:
        monkeypatch.setattr(session, "record_cost", recorded.append)
        for _ in range(2):
            with pytest.raises(CallError):
                await send_chat(session, stream=True)

    assert [usage.cost_usd for usage in recorded] == [0.00002, 0.00002]
