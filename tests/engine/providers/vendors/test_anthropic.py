import json
from random import Random
from typing import get_args

import pytest
from anthropic import transform_schema
from anthropic.types import Message, RawMessageStreamEvent, StopReason
from anthropic.types.message_create_params import (
    MessageCreateParamsNonStreaming,
    MessageCreateParamsStreaming,
)
from pydantic import TypeAdapter

from engine.core.answers import ToolCall
from engine.core.exceptions import InvalidInputError
from engine.core.usage import Usage
from engine.providers.pricing import Pricing
from engine.providers.vendors import VENDORS
from tests.support.provider_server import CITY, CONVERSATION, FORCE_TOOL, TOOL, validate_with_sdk
from tests.support.targets import fetch_answers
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

ANTHROPIC = {"kind": "anthropic"}
REQUEST = TypeAdapter(MessageCreateParamsNonStreaming)


def build_sdk_reply(content=(), reason="end_turn", usage=None, **fields):
    usage = {"input_tokens": 10, "output_tokens": 5, **(usage or {})}
    fixed_fields = {"id": "reply", "type": "message", "role": "assistant", "model": "small"}
    reply = Message(
        **fixed_fields, content=list(content), stop_reason=reason, usage=usage, **fields
    )
    return Message.model_validate(reply.to_dict()).to_dict(mode="json")


async def test_request_matches_sdk_type(server):
    params = {
        "max_completion_tokens": 50,
        "stop": "END",
        "tool_choice": FORCE_TOOL,
        "parallel_tool_calls": False,
        "output_config": {"effort": "low"},
    }
    await server.add_reply(build_sdk_reply()).request_reply(
        CONVERSATION, ANTHROPIC, params=params, tools=[TOOL], schema=CITY
    )

    assert validate_with_sdk(REQUEST, server.last_request.body) == server.last_request.body
    assert server.last_request.body == {
        "model": "small",
        "system": "Be brief.",
        "messages": CONVERSATION[1:],
        "max_tokens": 50,
        "stop_sequences": ["END"],
        "tools": [{"name": "weather", "description": "Today's weather.", "input_schema": CITY}],
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": CITY}},
    }
    assert server.last_request.headers["anthropic-version"]


async def test_required_fields_get_defaults(server):
    await server.add_reply(build_sdk_reply()).request_reply(
        provider=ANTHROPIC, tools=[{"name": "ping"}], params={"tool_choice": "required"}
    )

    assert validate_with_sdk(REQUEST, server.last_request.body) == server.last_request.body


async def test_reply_parses_text_tool_calls_and_usage(server):
    content = [
        {"type": "thinking", "thinking": "Hm", "signature": "s"},
        {"type": "text", "text": "One "},
        {"type": "text", "text": "moment."},
        {"type": "tool_use", "id": "use_1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    usage = {
        "cache_read_input_tokens": 100,
        "cache_creation_input_tokens": 1000,
        "output_tokens_details": {"thinking_tokens": 2},
    }
    prices = {"input": 1, "output": 5, "cached_input": 0.1, "cache_write": 1.25}
    server.add_reply(build_sdk_reply(content, "tool_use", usage))

    reply = await server.request_reply(provider={**ANTHROPIC, "prices": prices})

    assert (reply.text, reply.finish) == ("One moment.", "tool_calls")
    assert reply.tool_calls == [ToolCall("weather", {"city": "Oslo"}, "use_1")]
    assert reply.usage == Usage(1110, 5, 100, 2, 0.001295, "estimated")


async def test_a_refusal_keeps_its_explanation(server):
    details = {"type": "refusal", "explanation": "Not this."}
    server.add_reply(build_sdk_reply(reason="refusal", stop_details=details))

    reply = await server.request_reply(provider=ANTHROPIC)

    assert (reply.text, reply.finish, reply.refusal) == ("", "refused", "Not this.")


@pytest.mark.parametrize("reason", ["max_tokens", "model_context_window_exceeded"])
async def test_truncated_reply_has_length_finish(server, reason):
    reply = await server.add_reply(build_sdk_reply(reason=reason)).request_reply(provider=ANTHROPIC)

    assert reply.finish == "length"


def test_stop_reasons_match_sdk():
    vendor = VENDORS["anthropic"]

    assert {*vendor.finish_reasons, *vendor.unfinished_reasons} == set(get_args(StopReason))


EVENT = TypeAdapter(RawMessageStreamEvent)
SIGNED_CONTENT = [
    {"type": "thinking", "thinking": "Hm, Tromsø", "signature": "c2ln"},
    {"type": "redacted_thinking", "data": "ZW5j"},
    {"type": "text", "text": "One moment."},
    {"type": "tool_use", "id": "use_1", "name": "weather", "input": {"city": "Tromsø"}},
    {"type": "tool_use", "id": "use_2", "name": "ping", "input": {}},
]


def build_sdk_events(reply, random):
    usage = {**reply["usage"], "output_tokens": 1}
    message = {**reply, "content": [], "stop_reason": None, "usage": usage}
    events = [{"type": "message_start", "message": message}]
    for index, block in enumerate(reply["content"]):
        start, deltas = block, []
        if (field := block["type"]) in ("text", "thinking"):
            start = {**block, field: ""}
            deltas = [
                {"type": f"{field}_delta", field: text} for text in split_text(block[field], random)
            ]
        if field == "thinking":
            start["signature"] = ""
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        elif field == "tool_use":
            start = {**block, "input": {}}
            fragments = split_text(json.dumps(block["input"]) if block["input"] else "", random)
            deltas = [{"type": "input_json_delta", "partial_json": text} for text in fragments]
        events += [
            {"type": "content_block_start", "index": index, "content_block": start},
            *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": index},
        ]
    delta, usage = {"stop_reason": reply["stop_reason"]}, {"output_tokens": 5}
    events += [{"type": "message_delta", "delta": delta, "usage": usage}, {"type": "message_stop"}]
    return [EVENT.validate_python(event).to_dict(mode="json") for event in events]


@pytest.mark.parametrize("seed", range(3))
async def test_streamed_reply_equals_unstreamed_reply(server, seed):
    body = build_sdk_reply(SIGNED_CONTENT, "tool_use", {"cache_read_input_tokens": 100})
    events = [{"type": "ping"}, *build_sdk_events(body, Random(seed))]
    server.add_reply(body).add_reply(format_sse(events), headers=SSE_HEADERS)

    expected = await server.request_reply(provider=ANTHROPIC)
    reply = await server.request_reply(provider=ANTHROPIC, stream=True)

    assert remove_timings(reply) == remove_timings(expected)
    assert 0 < reply.ttft_ms <= reply.latency_ms
    assert server.last_request.body == server.requests[0].body | {"stream": True}
    assert events[get_first_token_index(VENDORS["anthropic"], events)]["delta"]["text"]


@pytest.mark.parametrize(
    ("error_type", "expected_type"),
    [
        (None, "connection_failed"),
        ("overloaded_error", "http_error"),
        ("rate_limit_error", "rate_limited"),
    ],
)
async def test_interrupted_stream_is_retryable_error(server, error_type, expected_type):
    events = build_sdk_events(build_sdk_reply(SIGNED_CONTENT), Random(0))[:-2]
    if error_type:
        events.append({"type": "error", "error": {"type": error_type, "message": "No."}})
    server.add_reply(format_sse(events), headers=SSE_HEADERS)

    failure = await server.expect_error(provider=ANTHROPIC, stream=True)

    assert (failure.error["type"], failure.retry) == (expected_type, True)
    assert failure.usage.output_tokens is None


async def test_streamed_tool_input_that_is_not_json_is_malformed(server):
    events = build_sdk_events(build_sdk_reply(SIGNED_CONTENT[3:4], "tool_use"), Random(0))
    events[-4]["delta"]["partial_json"] += "}"
    server.add_reply(format_sse(events), headers=SSE_HEADERS)

    assert (await server.request_reply(provider=ANTHROPIC, stream=True)).finish == "malformed"


async def test_signed_thinking_is_replayed_without_blank_text(server):
    body = build_sdk_reply([*SIGNED_CONTENT, {"type": "text", "text": ""}], "tool_use")
    reply = await server.add_reply(body).request_reply(provider=ANTHROPIC)

    request = await send_tool_result(server, ANTHROPIC, reply, "use_1")

    assert request["messages"][1] == {"role": "assistant", "content": body["content"][:-1]}


async def test_images_and_tool_results_match_sdk_type(server):
    await server.add_reply(build_sdk_reply()).request_reply(TOOL_CONVERSATION, ANTHROPIC)

    body = server.last_request.body
    assert validate_with_sdk(REQUEST, body) == body
    question, calls, results = (message["content"] for message in body["messages"])
    assert question[1]["source"]["data"] == IMAGE_DATA
    assert [(call["id"], call["input"]["city"]) for call in calls] == [("a", "Oslo"), ("b", "Rome")]
    assert [(block["tool_use_id"], block["content"]) for block in results] == [
        ("a", "Rain"),
        ("b", "Sun"),
    ]


async def test_output_schema_is_closed_as_sdk_closes_it(server):
    item = {"type": "object", "properties": {"properties": {"type": "string"}}}
    properties = {
        "items": {"type": "array", "items": item},
        "choice": {"anyOf": [item, {"$ref": "#/$defs/item"}]},
        "optional": {**item, "type": ["object", "null"]},
    }
    schema = {"type": "object", "properties": properties, "$defs": {"item": item}}

    await server.add_reply(build_sdk_reply()).request_reply(
        provider=ANTHROPIC, output_schema=schema, params={"reasoning_effort": "high"}
    )

    body = server.last_request.body
    assert validate_with_sdk(REQUEST, body) == body
    output_format = {"type": "json_schema", "schema": transform_schema(schema)}
    assert body["output_config"] == {"effort": "high", "format": output_format}
    assert "additionalProperties" not in item


async def test_reasoning_effort_none_disables_thinking(server):
    await server.add_reply(build_sdk_reply()).request_reply(
        provider=ANTHROPIC, params={"reasoning_effort": "none"}
    )

    body = server.last_request.body
    assert validate_with_sdk(REQUEST, body) == body
    assert body["thinking"] == {"type": "disabled"}


def test_unsupported_params_are_reported_by_name():
    unsupported = {
        "seed": 1,
        "n": 2,
        "user": "ann",
        "logprobs": True,
        "reasoning_effort": "minimal",
        "service_tier": "flex",
        "response_format": {"type": "json_object"},
    }
    params = {**unsupported, "top_k": 5, "metadata": {"user_id": "ann"}}

    assert (
        VENDORS["anthropic"].find_unsupported_params("small", params).keys() == unsupported.keys()
    )


@pytest.mark.parametrize(
    ("usage", "cost_usd"),
    [
        (
            {
                "cache_creation_input_tokens": 1000,
                "cache_creation": {
                    "ephemeral_1h_input_tokens": 1000,
                    "ephemeral_5m_input_tokens": 0,
                },
            },
            0.006105,
        ),
        ({"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 0}}, 0.030105),
    ],
)
def test_hour_cache_writes_and_web_searches_have_list_prices(usage, cost_usd):
    vendor, reply = VENDORS["anthropic"], build_sdk_reply(usage=usage)
    pricing = Pricing(vendor, "claude-sonnet-4-6", None, use_list_prices=True)

    assert pricing.apply_cost(vendor.parse_usage(reply), reply).cost_usd == pytest.approx(cost_usd)


@pytest.mark.parametrize("kind", ["anthropic", "bedrock"])
@pytest.mark.parametrize(
    ("schema", "path"),
    [
        ({"type": "object"}, "$ "),
        (CITY | {"additionalProperties": True}, "$ "),
        ({"properties": CITY["properties"], "required": ["city", "country"]}, "$ "),
        ({"properties": {"rows": {"items": {"type": "object"}}}}, "$.properties.rows.items "),
    ],
)
def test_free_form_output_schema_is_rejected_at_load(server, kind, schema, path):
    plan = {"providers": {"local": {"base_url": server.url, "kind": kind}}}

    with pytest.raises(InvalidInputError) as caught:
        fetch_answers({"model": "local/small", "output_schema": schema}, "Hello", plan=plan)

    [problem] = caught.value.problems
    assert (problem.field, problem.code) == ("target.output_schema", "unsupported_schema")
    assert path in problem.message


def test_streamed_tool_loop_runs_to_the_final_answer(server):
    error = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    final_content = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": error},
        {"type": "text", "text": "Rain"},
    ]
    for reply in (build_sdk_reply(SIGNED_CONTENT, "tool_use"), build_sdk_reply(final_content)):
        server.add_reply(format_sse(build_sdk_events(reply, Random(0))), headers=SSE_HEADERS)
    target = {"model": "local/small", "tools": [TOOL], "tool_results": {"weather": "Wet"}}
    plan = {"providers": {"local": {"base_url": server.url, **ANTHROPIC}}}

    [answer] = fetch_answers(target | {"stream": True}, "Hello", plan=plan)

    assert (answer.output, answer.finish, answer.usage.input_tokens) == ("Rain", "stop", 20)
    spans = [(span.tool_name, span.status) for span in answer.trace.spans]
    assert spans == [("weather", "ok"), ("ping", "error"), ("web_search", "error")]
    body = server.last_request.body
    assert validate_with_sdk(TypeAdapter(MessageCreateParamsStreaming), body) == body
    _, calls, results = (message["content"] for message in body["messages"])
    assert calls[:2] == SIGNED_CONTENT[:2]
    assert [block["tool_use_id"] for block in results] == ["use_1", "use_2"]
