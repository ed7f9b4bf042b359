import json
import struct
from base64 import b64encode
from random import Random
from zlib import crc32

import botocore.session
import pytest
from botocore.parsers import RestJSONParser
from botocore.serialize import create_serializer
from botocore.validate import validate_parameters
from yarl import URL

from engine.core.answers import ToolCall
from engine.core.exceptions import StopRunError
from engine.core.usage import Usage
from engine.providers.vendors.bedrock import Bedrock
from tests.support.provider_server import CITY, CONVERSATION, FORCE_TOOL, TOOL, send_chat
from tests.support.wire_formats import (
    IMAGE_DATA,
    TOOL_CONVERSATION,
    get_first_token_index,
    remove_timings,
    send_tool_result,
    split_text,
)

BEDROCK = {"kind": "bedrock"}
SERVICE = botocore.session.Session().get_service_model("bedrock-runtime")
CONVERSE, CONVERSE_STREAM = map(SERVICE.operation_model, ("Converse", "ConverseStream"))
STREAM_HEADERS = {"Content-Type": "application/vnd.amazon.eventstream"}
METADATA = {
    "usage": {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15},
    "metrics": {"latencyMs": 1},
}
SIGNED_CONTENT = [
    {"reasoningContent": {"reasoningText": {"text": "Hm, so", "signature": "c2ln"}}},
    {"reasoningContent": {"redactedContent": b64encode(b"ab").decode()}},
    {"text": "One moment, Tromsø."},
    {"toolUse": {"toolUseId": "use_1", "name": "weather", "input": {"city": "Oslo"}}},
    {"toolUse": {"toolUseId": "use_2", "name": "ping", "input": {}}},
]


def serialize_with_sdk(body, model="small", operation=CONVERSE):
    """Return botocore's request for `body`. Fields that the service model lacks are dropped."""
    response = {"body": json.dumps(body).encode(), "headers": {}, "status_code": 200}
    params = RestJSONParser().parse(response, operation.input_shape)
    del params["ResponseMetadata"]
    return create_serializer("rest-json").serialize_to_request(
        {**params, "modelId": model}, operation
    )


def build_sdk_reply(content=(), reason="end_turn", **fields):
    message = {"role": "assistant", "content": list(content)}
    reply = {"output": {"message": message}, "stopReason": reason, **METADATA, **fields}
    validate_parameters(reply, CONVERSE.output_shape)
    return reply


def encode_message(headers, payload):
    header_bytes = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack("!BH", 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    content = header_bytes + json.dumps(payload).encode()
    prelude = struct.pack("!II", len(content) + 16, len(header_bytes))
    message = prelude + struct.pack("!I", crc32(prelude)) + content
    return message + struct.pack("!I", crc32(message))


def encode_events(events):
    messages = []
    for event in events:
        validate_parameters(event, CONVERSE_STREAM.output_shape.members["stream"])
        [(name, payload)] = event.items()
        message_type = "exception" if name.endswith("Exception") else "event"
        headers = {":message-type": message_type, f":{message_type}-type": name}
        messages.append(encode_message(headers, payload))
    return b"".join(messages)


def build_signed_events(random):
    """Return the stream of SIGNED_CONTENT."""
    deltas_by_block = [
        [
            *({"reasoningContent": {"text": text}} for text in split_text("Hm, so", random)),
            {"reasoningContent": {"signature": "c2ln"}},
        ],
        [{"reasoningContent": {"redactedContent": data}} for data in ("YQ==", "Yg==")],
        [{"text": text} for text in split_text("One moment, Tromsø.", random)],
        [{"toolUse": {"input": text}} for text in split_text('{"city": "Oslo"}', random)],
        [],
    ]
    events = [{"messageStart": {"role": "assistant"}}]
    for index, deltas in enumerate(deltas_by_block):
        position = {"contentBlockIndex": index}
        if tool_use := SIGNED_CONTENT[index].get("toolUse"):
            start = {"toolUse": {key: tool_use[key] for key in ("toolUseId", "name")}}
            events.append({"contentBlockStart": {**position, "start": start}})
        events += [{"contentBlockDelta": {**position, "delta": delta}} for delta in deltas]
        events.append({"contentBlockStop": position})
    return [*events, {"messageStop": {"stopReason": "tool_use"}}, {"metadata": METADATA}]


async def test_request_matches_service_model(server):
    guardrail = {"guardrailIdentifier": "abc", "guardrailVersion": "1"}
    params = {
        "max_tokens": 50,
        "top_p": 0.5,
        "top_k": 5,
        "stop": "END",
        "tool_choice": FORCE_TOOL,
        "reasoning_effort": "low",
        "service_tier": "flex",
        "guardrail_config": guardrail,
        "additionalModelRequestFields": {"seed": 1},
    }
    open_schema = {key: value for key, value in CITY.items() if key != "additionalProperties"}
    await server.add_reply(build_sdk_reply()).request_reply(
        CONVERSATION, BEDROCK, params=params, tools=[TOOL], output_schema=open_schema
    )

    body = server.last_request.body
    assert json.loads(serialize_with_sdk(body)["body"]) == body
    assert Bedrock().find_unsupported_params("small", params) == {}
    assert body["inferenceConfig"] == {"maxTokens": 50, "topP": 0.5, "stopSequences": ["END"]}
    assert body["additionalModelRequestFields"] == {"top_k": 5, "seed": 1}
    assert (body["guardrailConfig"], body["serviceTier"]) == (guardrail, {"type": "flex"})
    assert (body["system"], body["outputConfig"]["effort"]) == ([{"text": "Be brief."}], "low")
    assert body["toolConfig"]["toolChoice"] == {"tool": {"name": "weather"}}
    assert body["toolConfig"]["tools"][0]["toolSpec"]["inputSchema"] == {"json": CITY}
    definition = body["outputConfig"]["textFormat"]["structure"]["jsonSchema"]
    assert json.loads(definition["schema"]) == CITY


async def test_images_and_tool_results_match_service_model(server):
    await server.add_reply(build_sdk_reply()).request_reply(
        TOOL_CONVERSATION, BEDROCK, tools=[{"name": "weather"}], params={"tool_choice": "required"}
    )

    body = server.last_request.body
    assert json.loads(serialize_with_sdk(body)["body"]) == body
    question, calls, results = (message["content"] for message in body["messages"])
    assert question[1] == {"image": {"format": "png", "source": {"bytes": IMAGE_DATA}}}
    assert [block["toolUse"]["input"]["city"] for block in calls] == ["Oslo", "Rome"]
    assert results[1] == {"toolResult": {"toolUseId": "b", "content": [{"text": "Sun"}]}}


@pytest.mark.parametrize(
    "model",
    [
        "us.anthropic.claude-haiku-4-5-20251001-v1:0",
        "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc",
    ],
)
async def test_paths_match_sdk(server, model):
    server.add_reply(build_sdk_reply())
    server.add_reply(encode_events(build_signed_events(Random(0))), headers=STREAM_HEADERS)

    async with server.create_session(**BEDROCK) as session:
        for stream in (False, True):
            await send_chat(session, f"local/{model}", stream=stream)

    for request, operation in zip(server.requests, (CONVERSE, CONVERSE_STREAM), strict=True):
        assert request.url.parts == URL(serialize_with_sdk({}, model, operation)["url_path"]).parts


async def test_reply_parses_text_tool_calls_and_usage(server):
    server_call = {"toolUseId": "s", "name": "search", "input": {}, "type": "server_tool_use"}
    content = [
        {"toolUse": server_call},
        {"citationsContent": {"content": [{"text": "Cited. "}]}},
        *SIGNED_CONTENT[:4],
    ]
    usage = METADATA["usage"] | {
        "cacheReadInputTokens": 100,
        "cacheWriteInputTokens": 1000,
        "cacheDetails": [{"ttl": "1h", "inputTokens": 400}, {"ttl": "5m", "inputTokens": 600}],
    }
    prices = {"input": 1, "output": 5, "cached_input": 0.1, "cache_write": 1.25}
    server.add_reply(build_sdk_reply(content, "tool_use", usage=usage))

    reply = await server.request_reply(provider={**BEDROCK, "prices": prices})

    assert (reply.text, reply.reasoning) == ("Cited. One moment, Tromsø.", "Hm, so")
    assert reply.tool_calls == [ToolCall("weather", {"city": "Oslo"}, "use_1")]
    assert reply.hosted_calls == ((ToolCall("search", {}, "s"), None),)
    assert reply.usage == Usage(1110, 5, 100, None, 0.001595, "estimated")


async def test_signed_reasoning_is_replayed_without_blank_text(server):
    server.add_reply(build_sdk_reply([{"text": "\n"}, *SIGNED_CONTENT], "tool_use"))
    reply = await server.request_reply(provider=BEDROCK)

    body = await send_tool_result(server, BEDROCK, reply, "use_1")

    assert json.loads(serialize_with_sdk(body)["body"]) == body
    assert body["messages"][1] == {"role": "assistant", "content": SIGNED_CONTENT}


async def test_guardrail_intervention_is_refusal(server):
    server.add_reply(build_sdk_reply([{"text": "Blocked."}], "guardrail_intervened"))

    reply = await server.request_reply(provider=BEDROCK)

    assert (reply.text, reply.finish) == ("Blocked.", "refused")
    assert "guardrail_intervened" in reply.finish_detail


def test_stop_reasons_match_service_model():
    assert Bedrock.finish_reasons.keys() == set(SERVICE.shape_for("StopReason").enum)


async def test_streamed_reply_equals_unstreamed_reply(server):
    events = build_signed_events(Random(0))
    server.add_reply(build_sdk_reply(SIGNED_CONTENT, "tool_use"))
    server.add_reply(encode_events(events), headers=STREAM_HEADERS)

    expected = await server.request_reply(provider=BEDROCK)
    reply = await server.request_reply(provider=BEDROCK, stream=True)

    assert remove_timings(reply) == remove_timings(expected)
    assert 0 < reply.ttft_ms <= reply.latency_ms
    assert events[get_first_token_index(Bedrock(), events)]["contentBlockDelta"]["delta"]["text"]


def test_chunk_and_delta_boundaries_do_not_change_reply():
    for seed in range(10):
        random, vendor = Random(seed), Bedrock()
        decoder, accumulator = vendor.create_event_decoder(), vendor.create_accumulator()
        for chunk in split_text(encode_events(build_signed_events(random)), random):
            for event in decoder.decode_chunk(chunk):
                accumulator.add_event(event)

        assert accumulator.build_reply() == build_sdk_reply(SIGNED_CONTENT, "tool_use")


@pytest.mark.parametrize(
    ("ending", "expected_type", "retry"),
    [
        (b"", "connection_failed", True),
        (
            encode_events([{"messageStop": {"stopReason": "end_turn"}}])[:-1],
            "connection_failed",
            True,
        ),
        (b"not an event stream", "invalid_response", True),
        (encode_events([{"throttlingException": {"message": "Wait."}}]), "rate_limited", True),
        (encode_events([{"modelStreamErrorException": {"message": "No."}}]), "http_error", True),
        (encode_events([{"validationException": {"message": "No."}}]), "http_error", False),
        (encode_message({":message-type": "error", ":error-code": "Down"}, {}), "http_error", True),
    ],
    ids=["ended", "partial", "corrupt", "throttling", "model_error", "validation", "unmodeled"],
)
async def test_interrupted_stream_is_error(server, ending, expected_type, retry):
    events = build_signed_events(Random(0))[:-2]
    server.add_reply(encode_events(events) + ending, headers=STREAM_HEADERS)

    failure = await server.expect_error(provider=BEDROCK, stream=True)

    assert (failure.error["type"], failure.retry) == (expected_type, retry)


def add_exception(server, name, message):
    status = SERVICE.shape_for(name).metadata["error"]["httpStatusCode"]
    headers = {"x-amzn-ErrorType": f"{name}:http://internal.amazon.com/coral/com.amazon.bedrock/"}
    return server.add_reply({"message": message}, status, headers)


@pytest.mark.parametrize(
    ("name", "message", "expected_type", "outcome"),
    [
        ("ThrottlingException", "Too many requests.", "rate_limited", "retry"),
        ("ThrottlingException", "Too many tokens per day, please wait.", "quota_spent", "stop"),
        ("ModelNotReadyException", "Loading.", "rate_limited", "retry"),
        ("ModelTimeoutException", "Timed out.", "http_error", "retry"),
        ("ModelErrorException", "Unexpected error.", "http_error", "retry"),
        ("ServiceUnavailableException", "Busy.", "http_error", "retry"),
        ("AccessDeniedException", "Cannot perform bedrock:ApplyGuardrail", "key_rejected", "stop"),
        ("ResourceNotFoundException", "End of life.", "unknown_model", "stop"),
        (
            "ValidationException",
            "The provided model identifier is invalid.",
            "unknown_model",
            "stop",
        ),
        (
            "ValidationException",
            "Input is too long for requested model.",
            "context_overflow",
            "fail",
        ),
        ("ValidationException", "Malformed input request.", "http_error", "fail"),
    ],
)
async def test_exceptions_are_classified(server, name, message, expected_type, outcome):
    failure = await add_exception(server, name, message).expect_error(provider=BEDROCK)

    assert (failure.error["type"], name in str(failure)) == (expected_type, True)
    if outcome == "stop":
        assert isinstance(failure, StopRunError)
    else:
        assert failure.retry == (outcome == "retry")


async def test_invalid_tool_sequence_is_malformed_and_not_retried(server):
    add_exception(
        server, "ModelErrorException", "Model produced invalid sequence as part of ToolUse."
    )

    assert (await server.request_reply(provider=BEDROCK)).finish == "malformed"


def test_unsupported_params_are_reported_by_name():
    params = {
        "seed": 1,
        "tool_choice": "none",
        "parallel_tool_calls": False,
        "reasoning_effort": "minimal",
        "response_format": {"type": "json_object"},
    }

    assert Bedrock().find_unsupported_params("small", params).keys() == params.keys()
