"""Finish reasons, continuations and costs of generations in each wire format."""

import pytest

from engine.core.exceptions import StopRunError
from engine.providers.client import MAX_CONTINUATIONS
from engine.providers.pricing import Pricing
from engine.providers.settings import Prices
from engine.providers.vendors import VENDORS
from tests.engine.providers.vendors import test_anthropic, test_gemini
from tests.support.provider_server import CITY, build_completion, build_error_body, send_chat

ANTHROPIC, GEMINI, OLLAMA = ({"kind": kind} for kind in ("anthropic", "gemini", "ollama"))
anthropic_reply, gemini_reply = test_anthropic.build_sdk_reply, test_gemini.build_sdk_reply
PARIS = {"type": "text", "text": "Paris"}


def build_gemini_part(text, reason, token=None):
    usage = {"prompt_token_count": 10, "candidates_token_count": 5}
    reply = gemini_reply([{"text": text}], reason, usage_metadata=usage)
    reply["candidates"][0]["continuationToken"] = token
    return reply


def build_gateway_reply(reason, native_reason):
    reply = build_completion("", reason)
    reply["choices"][0]["native_finish_reason"] = native_reason
    return reply


@pytest.mark.parametrize(
    ("provider", "status", "body"),
    [
        *(
            (GEMINI, 200, gemini_reply(None, reason))
            for reason in (
                "MALFORMED_FUNCTION_CALL",
                "MALFORMED_RESPONSE",
                "UNEXPECTED_TOOL_CALL",
                "TOO_MANY_TOOL_CALLS",
            )
        ),
        (ANTHROPIC, 200, anthropic_reply(reason="schema_enforcement_failed")),
        (None, 200, build_error_body(code="tool_use_failed")),
        (None, 400, build_error_body("Does not match the schema.", code="json_validate_failed")),
        (None, 400, build_error_body(failed_generation="{")),
        (None, 500, build_error_body("Gateway: Failed to parse tool call arguments as JSON")),
        (None, 200, build_completion("", "malformed_function_call")),
        (None, 200, build_gateway_reply("error", "MALFORMED_FUNCTION_CALL")),
        (OLLAMA, 500, {"error": "error parsing tool call: raw='{'"}),
    ],
)
async def test_a_malformed_generation_is_a_reply_and_keeps_the_schema(
    server, provider, status, body
):
    reply = await server.add_reply(body, status).request_reply(provider=provider, schema=CITY)

    assert (reply.finish, len(server.requests)) == ("malformed", 1)


@pytest.mark.parametrize("reason", ["LANGUAGE", "ESCALATION", "MODEL_ARMOR"])
async def test_gemini_filter_reasons_are_refusals(server, reason):
    reply = await server.add_reply(gemini_reply(None, reason)).request_reply(provider=GEMINI)

    assert (reply.finish, reply.text, reply.refusal) == ("refused", "", None)
    assert reason in reply.finish_detail


async def test_a_disabled_account_stops_the_run(server):
    server.add_reply(gemini_reply(None, "PUP_LIMITED_DISABLED"))

    assert isinstance(await server.expect_error(provider=GEMINI), StopRunError)


@pytest.mark.parametrize(
    ("provider", "body", "params", "finish"),
    [
        (None, build_completion("Paris", None), {}, "stop"),
        (None, build_completion("Paris", ""), {}, "stop"),
        (None, build_completion("Paris", None), {"max_tokens": 5}, "length"),
        (ANTHROPIC, anthropic_reply([PARIS], None), {}, "stop"),
        (OLLAMA, {"message": {"content": "Paris"}, "done": True}, {}, "stop"),
    ],
)
async def test_a_reply_without_a_finish_reason_is_read(server, provider, body, params, finish):
    reply = await server.add_reply(body).request_reply(provider=provider, params=params)

    assert (reply.text, reply.finish) == ("Paris", finish)


@pytest.mark.parametrize(
    ("provider", "body"),
    [(None, build_completion(" ", None)), (OLLAMA, {"message": {"content": "Par"}, "done": False})],
)
async def test_an_incomplete_reply_without_a_finish_reason_is_an_error(server, provider, body):
    failure = await server.add_reply(body).expect_error(provider=provider)

    assert failure.error["type"] == "invalid_response"


@pytest.mark.parametrize(
    ("provider", "body"),
    [
        (None, build_completion("Paris", reasoning_content="Hm", reasoning="Hm")),
        (None, build_completion("Paris", reasoning="Hm")),
        (None, build_completion([{"type": "thinking", "thinking": [{"text": "Hm"}]}, PARIS])),
        (
            ANTHROPIC,
            anthropic_reply([{"type": "thinking", "thinking": "Hm", "signature": "s"}, PARIS]),
        ),
        (GEMINI, gemini_reply([{"text": "Hm", "thought": True}, {"text": "Paris"}])),
        (OLLAMA, {"message": {"content": "Paris", "thinking": "Hm"}, "done_reason": "stop"}),
    ],
)
async def test_a_separate_reasoning_field_is_kept(server, provider, body):
    reply = await server.add_reply(body).request_reply(provider=provider)

    assert (reply.text, reply.reasoning) == ("Paris", "Hm")


async def test_a_key_in_the_reasoning_is_masked(server, monkeypatch):
    monkeypatch.setenv("LOCAL_KEY", key := "fictitious-key-123456")
    server.add_reply(build_completion("Paris", reasoning=f"It is {key}"))

    reply = await server.request_reply(provider={"api_key_env": "LOCAL_KEY"})

    assert (reply.text, reply.reasoning) == ("Paris", "It is ***")


async def test_an_unfinished_gemini_reply_is_resumed_and_its_usage_summed(server):
    server.add_reply(build_gemini_part("Par", "CONTINUATION", "dG9r"))
    server.add_reply(build_gemini_part("is", "STOP"))

    reply = await server.request_reply(provider=GEMINI)

    assert (reply.text, reply.finish) == ("Paris", "stop")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (20, 10)
    assert server.last_request.body == server.requests[0].body | {"continuationToken": "dG9r"}


@pytest.mark.parametrize(("token", "request_count"), [("dG9r", MAX_CONTINUATIONS + 1), (None, 1)])
async def test_a_reply_that_never_finishes_is_truncated(server, token, request_count):
    server.add_reply(build_gemini_part("Par", "CONTINUATION", token))

    failure = await server.expect_error(provider=GEMINI)

    assert (failure.error["type"], failure.retry) == ("truncated", False)
    assert failure.usage.output_tokens == 5 * len(server.requests) == 5 * request_count


async def test_a_paused_anthropic_turn_is_resumed(server):
    paused = anthropic_reply([{"type": "text", "text": "It is "}], "pause_turn")

    reply = (
        await server.add_reply(paused)
        .add_reply(anthropic_reply([PARIS]))
        .request_reply(provider=ANTHROPIC)
    )

    assert (reply.text, reply.usage.output_tokens) == ("It is Paris", 10)
    assert server.last_request.body["messages"][-1] == {
        "role": "assistant",
        "content": paused["content"],
    }


async def test_reasoning_model_rejections_trigger_fallbacks(server):
    for message in (
        "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens'.",
        "Unsupported value: 'temperature' does not support 0 with this model.",
        "Could not finish the message because max_tokens or model output limit was reached.",
    ):
        server.add_reply(build_error_body(message), 400)

    reply = await server.request_reply(params={"max_tokens": 16}, prefer_temperature_zero=True)

    assert (reply.text, reply.finish) == ("", "length")
    assert server.last_request.body.keys() == {"model", "messages", "max_completion_tokens"}


def calculate_cost(kind, model, reply, prices=None):
    vendor = VENDORS[kind]
    return (
        Pricing(vendor, model, prices, use_list_prices=True)
        .apply_cost(vendor.parse_usage(reply), reply)
        .cost_usd
    )


@pytest.mark.parametrize(
    ("tier", "cost"), [(None, 0.015), ("default", 0.015), ("priority", 0.03), ("flex", 0.0075)]
)
def test_the_service_tier_of_the_reply_sets_the_price(tier, cost):
    reply = build_completion(usage={"prompt_tokens": 100_000, "completion_tokens": 10_000})

    assert calculate_cost("openai", "gpt-6-luna", reply | {"service_tier": tier}) == cost


@pytest.mark.parametrize("prices", [None, Prices(input=1, output=5, cache_write=1.25)])
@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        (
            {
                "cache_creation_input_tokens": 110_000,
                "cache_creation": {
                    "ephemeral_1h_input_tokens": 100_000,
                    "ephemeral_5m_input_tokens": 10_000,
                },
            },
            0.2131,
        ),
        ({"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 0}}, 0.0306),
    ],
)
def test_one_hour_cache_writes_and_web_searches_are_priced(prices, usage, cost):
    reply = anthropic_reply(usage={"input_tokens": 100, "output_tokens": 100, **usage})

    assert calculate_cost("anthropic", "claude-haiku-4-5", reply, prices) == pytest.approx(cost)


@pytest.mark.parametrize(("speed", "cost"), [(None, 0.03), ("standard", 0.03), ("fast", 0.06)])
def test_anthropics_fast_mode_sets_the_price(speed, cost):
    reply = anthropic_reply(usage={"input_tokens": 1000, "output_tokens": 1000})
    reply["usage"]["speed"] = speed

    assert calculate_cost("anthropic", "claude-opus-5", reply) == pytest.approx(cost)


@pytest.mark.parametrize(
    ("model", "tier", "query_count", "cost"),
    [
        ("gemini-4-neon", "standard", 0, 0.018),
        ("gemini-4-neon", "flex", 0, 0.009),
        ("gemini-4-neon", "PRIORITY", 0, 0.0324),
        ("gemini-4-neon", None, 3, 0.018 + 3 * 0.014),
        ("gemini-2.5-flash-preview", None, 3, 0.00075 + 0.035),
    ],
)
def test_geminis_tier_and_searches_are_priced(model, tier, query_count, cost):
    reply = {
        "modelVersion": model,
        "candidates": [{"groundingMetadata": {"webSearchQueries": ["q"] * query_count}}],
        "usageMetadata": {
            "promptTokenCount": 1000,
            "candidatesTokenCount": 1000,
            "serviceTier": tier,
        },
    }

    assert calculate_cost("gemini", model, reply) == pytest.approx(cost)


async def test_a_refusal_may_be_a_content_part(server):
    server.add_reply(build_completion([{"type": "refusal", "refusal": "No."}]))

    reply = await server.request_reply()

    assert (reply.text, reply.refusal, reply.finish) == ("", "No.", "refused")


async def test_a_rejected_schema_does_not_disable_other_schemas(server):
    server.add_reply(build_error_body("Invalid schema."), 400).add_reply(build_completion())

    async with server.create_session() as session:
        for schema in ({"type": "object"}, CITY, {"type": "object"}):
            await send_chat(session, schema=schema)

    sent = ["response_format" in request.body for request in server.requests]
    assert sent == [True, False, True, False]


async def test_a_rejected_output_schema_is_an_error(server):
    server.add_reply(build_error_body("Invalid schema."), 400).add_reply(build_completion())

    error = await server.expect_error(output_schema=CITY)

    assert (error.error["type"], len(server.requests)) == ("http_error", 1)


@pytest.mark.parametrize(
    ("model", "params", "expected"),
    [
        ("gemini-2.5-flash", {}, 0),
        ("google/gemini-3.1-pro", {}, None),
        ("gemini-flash-latest", {}, None),
        ("gemini-3-flash", {"temperature": 0.5}, 0.5),
    ],
)
async def test_gemini_3_judges_keep_the_default_temperature(server, model, params, expected):
    async with server.add_reply(build_completion()).create_session() as session:
        await send_chat(session, f"local/{model}", params=params, prefer_temperature_zero=True)

    assert server.last_request.body.get("temperature") == expected
