import asyncio
import gzip
import socket
import time
from email.utils import formatdate

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from engine.core.exceptions import CallError, EvaluationError, StopRunError
from engine.core.limits import MAX_FIELD_CHARS
from engine.core.spec import to_storable
from engine.core.usage import Usage
from engine.providers.base import ChatRequest
from engine.providers.vendors import VENDORS
from engine.runtime.http import MAX_REPLY_BYTES, parse_retry_after
from tests.support.provider_server import (
    CITY,
    HELLO,
    build_completion,
    build_error_body,
    open_session,
    send_chat,
)


def build_gemini_quota_error(quota_id, message="You exceeded your current quota."):
    details = [{"violations": [{"quotaId": quota_id}]}, {"retryDelay": "34.5s"}]
    return build_error_body(message, code=429, status="RESOURCE_EXHAUSTED", details=details)


def build_budget_error(limit_source, message="Rejected."):
    return build_error_body(message, metadata={"limit_source": limit_source})


XAI_CREDIT_ERROR = {
    "code": "The caller does not have permission",
    "error": "Your team 16f2151a-0000-4a80-8ad0-cae00c27e8dd has either used all available credits "
    "or reached its monthly spending limit.",
}


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (401, build_error_body(code="invalid_api_key"), "key_rejected"),
        (403, "<html>Forbidden</html>", "key_rejected"),
        (400, [build_error_body(details=[{"reason": "API_KEY_INVALID"}])], "key_rejected"),
        (400, {"code": "Client error", "error": "Incorrect API key provided"}, "key_rejected"),
        (402, build_error_body(), "quota_spent"),
        (200, build_error_body(code=402), "quota_spent"),
        (429, build_error_body(type="insufficient_quota"), "quota_spent"),
        (429, build_error_body(code="credit_balance_exhausted"), "quota_spent"),
        (429, build_error_body(code="project_spend_limit_exceeded"), "quota_spent"),
        (429, build_error_body(code="organization_usage_limit_exceeded"), "quota_spent"),
        (
            429,
            build_error_body(details={"error_code": "workspace_spend_limit_reached"}),
            "quota_spent",
        ),
        (400, build_error_body("Your credit balance is too low to go on."), "quota_spent"),
        (400, build_error_body("You have reached your specified API usage limits."), "quota_spent"),
        (429, build_gemini_quota_error("RequestsPerDayPerModel"), "quota_spent"),
        (
            429,
            build_gemini_quota_error("RequestsPerMinute", "Over, limit: 0, model: m"),
            "quota_spent",
        ),
        (402, build_budget_error("openrouter_credits"), "quota_spent"),
        (403, build_budget_error("openrouter_guardrail_budget"), "quota_spent"),
        (403, build_budget_error("openrouter_key_limit"), "quota_spent"),
        (403, build_error_body("Key limit exceeded (total limit)."), "quota_spent"),
        (429, build_error_body("Rate limit exceeded: free-models-per-day."), "quota_spent"),
        (403, XAI_CREDIT_ERROR, "quota_spent"),
        (429, XAI_CREDIT_ERROR, "quota_spent"),
        (404, build_error_body("No endpoints found for meta/x."), "unknown_model"),
        (404, build_error_body(), "unknown_model"),
        (400, build_error_body(code="model_decommissioned"), "unknown_model"),
        (400, build_error_body("meta/x is not a valid model ID"), "unknown_model"),
    ],
)
async def test_fatal_error_stops_run(server, status, body, kind):
    async with server.add_reply(body, status).create_session() as session:
        for _ in range(2):
            with pytest.raises(StopRunError) as caught:
                await send_chat(session)
            assert caught.value.error["type"] == kind

    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "body", "kind", "retry"),
    [
        *[(status, build_error_body(), "http_error", True) for status in (408, 409, 500, 503, 529)],
        *[(status, build_error_body(), "http_error", False) for status in (400, 413, 422)],
        (429, build_error_body(), "rate_limited", True),
        (429, build_budget_error("upstream_provider"), "rate_limited", True),
        (400, build_error_body("No messages.", code="invalid_prompt"), "http_error", False),
        (
            429,
            build_gemini_quota_error("RequestsPerMinute", "Over, limit: 0.5"),
            "rate_limited",
            True,
        ),
        (502, "<html>Bad gateway</html>", "http_error", True),
        (
            400,
            build_error_body("Cannot read: 'invalid api key, model not found'"),
            "http_error",
            False,
        ),
        (403, build_error_body("m requires moderation. Your input was flagged"), "refused", False),
        (400, build_error_body(code="context_length_exceeded"), "context_overflow", False),
        (
            400,
            build_error_body("prompt is too long: 9 tokens > 8 maximum"),
            "context_overflow",
            False,
        ),
        (
            500,
            build_error_body("request exceeds the available context size"),
            "context_overflow",
            False,
        ),
        (200, build_error_body(code=429), "rate_limited", True),
        (200, build_error_body(code=400), "http_error", False),
        (200, {"error": "Overloaded"}, "http_error", True),
        (
            200,
            {"choices": [{**build_completion()["choices"][0], **build_error_body(code=502)}]},
            "http_error",
            True,
        ),
        *[
            (200, body, "invalid_response", True)
            for body in ({"choices": None}, {"choices": []}, [], "", "<html>", build_completion(5))
        ],
    ],
)
async def test_nonfatal_error_fails_only_the_call(server, status, body, kind, retry):
    failure = await server.add_reply(body, status).expect_error()

    assert isinstance(failure, CallError)
    assert (failure.error["type"], failure.retry) == (kind, retry)
    assert f"HTTP {status}" in str(failure)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "header", "retry"), [(400, "true", True), (500, "false", False)]
)
async def test_should_retry_header_overrides_default(server, status, header, retry):
    failure = await server.add_reply(
        build_error_body(), status, {"X-Should-Retry": header}
    ).expect_error()

    assert failure.retry is retry


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"Retry-After-Ms": "250", "Retry-After": "9"}, 0.25),
        ({"Retry-After-Ms": "soon", "Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "0"}, 0),
        *[({"Retry-After": bad}, 34.5) for bad in ("-1", "nan", "inf", "soon", formatdate(0))],
        ({}, 34.5),
    ],
)
async def test_retry_delay_sources_have_precedence_order(server, headers, wait):
    failure = await server.add_reply(
        build_gemini_quota_error("PerMinute"), 429, headers
    ).expect_error()

    assert failure.wait == wait


async def test_exhausted_in_flight_budget_is_a_rate_limit(server):
    body = build_budget_error("openrouter_in_flight_budget")

    failure = await server.add_reply(body, 402, {"Retry-After": "5"}).expect_error()

    assert isinstance(failure, CallError)
    assert (failure.error["type"], failure.retry, failure.wait) == ("rate_limited", True, 5)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("No endpoints found that support tool use.", "tool use"),
        ("No endpoints found that support the provided 'tool_choice' value.", "tool_choice"),
        ("No endpoints found matching your data policy.", "data policy"),
        ("gateway: No endpoints available matching your guardrail restrictions.", "guardrails"),
        ("No allowed providers are available for the selected model.", "routing"),
    ],
)
async def test_unroutable_request_stops_run_with_its_cause(server, message, cause):
    failure = await server.add_reply(build_error_body(message, code=404), 404).expect_error()

    assert isinstance(failure, StopRunError)
    assert failure.error["type"] == "no_endpoint"
    assert cause in failure.error["message"]


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize("code", ["invalid_prompt", "bio_policy", "misalignment_policy_violation"])
async def test_flagged_prompt_is_a_refusal(server, status, code):
    body = build_error_body("Invalid prompt: your prompt was flagged.", code=code)

    assert (await server.add_reply(body, status).request_reply()).finish == "refused"


def test_retry_after_accepts_http_date(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000)

    assert parse_retry_after({"retry-after": formatdate(1_800_000_030, usegmt=True)}) == 30


async def test_one_hour_retry_delay_stops_run(server):
    failure = await server.add_reply(
        build_error_body(), 429, {"Retry-After": "3600"}
    ).expect_error()

    assert isinstance(failure, StopRunError)
    assert "3,600 s" in str(failure)


async def test_message_has_status_and_code_but_no_body_text(server):
    body = build_error_body(
        "Private words on top_k", code="unsupported_value", type="invalid_request_error"
    )
    failure = await server.add_reply(body, 400).expect_error(params={"seed": 1, "top_k": 5})

    message = failure.error["message"]
    assert all(part in message for part in ('"local"', "400", "unsupported_value", '"top_k"'))
    assert not any(part in message for part in ("Private", "seed", "invalid_request_error"))
    assert "Private words" in failure.detail


@pytest.mark.parametrize("code", ["dummy_Key_12345678", "bad_dummy_key_12345678", "Key_12345678"])
@pytest.mark.parametrize("status", [200, 401, 500])
async def test_echoed_key_is_absent_from_messages_and_logs(server, monkeypatch, status, code):
    monkeypatch.setenv("MY_KEY", "dummy_Key_12345678")
    server.add_reply(build_error_body("Got dummy_Key_12345678", code=code), status)
    lines = []
    session_arguments = {"log": lines.append, "verbose": True}
    async with server.create_session(
        session_arguments=session_arguments, api_key_env="MY_KEY"
    ) as session:
        with pytest.raises(EvaluationError) as caught:
            await send_chat(session)
        session.log_error("Case a", caught.value)

    assert "12345678" not in str(caught.value.error)
    assert "Got ***" in lines[0]
    assert "dummy_Key_12345678" not in lines[0]


async def test_a_redirect_is_not_followed(server):
    failure = await server.add_reply(
        "", 307, {"Location": f"{server.url}/elsewhere"}
    ).expect_error()

    assert (failure.retry, len(server.requests)) == (False, 1)
    assert "307" in str(failure) and "base URL" in str(failure)


async def test_unstorable_characters_are_replaced(server):
    server.add_reply(build_completion("a\0b\ud800c😀", refusal="\udfff"))

    reply = await server.request_reply()

    assert (reply.text, reply.refusal) == ("a␀b\ufffdc😀", "\ufffd")


async def test_a_reply_is_bounded_after_decompression(server):
    server.add_reply(gzip.compress(b" " * (MAX_REPLY_BYTES + 1)), 200, {"Content-Encoding": "gzip"})

    failure = await server.expect_error()

    assert (failure.error["type"], failure.retry) == ("too_large", False)


async def test_answer_over_field_limit_is_rejected(server):
    server.add_reply(build_completion("é" * MAX_FIELD_CHARS))
    server.add_reply(build_completion("a" * (MAX_FIELD_CHARS + 1)))

    assert len((await server.request_reply()).text) == MAX_FIELD_CHARS
    failure = await server.expect_error()
    assert (failure.error["type"], failure.usage) == ("too_large", Usage(10, 5))


@pytest.mark.parametrize(
    ("ending", "timeout", "kind"),
    [("hang", 0.1, "timeout"), ("drop", 30, "connection_failed"), ("flood", 30, "too_large")],
)
async def test_a_reply_that_never_completes_is_an_error(http_server, ending, timeout, kind):
    async def handle_request(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'{"choices": ')
        while ending == "flood":
            await response.write(b" " * 2**20)
        if ending == "drop":
            request.transport.close()
        await asyncio.Event().wait()

    async with open_session({"local": {"base_url": http_server(handle_request)}}) as session:
        with pytest.raises(CallError) as caught:
            await send_chat(session, timeout=timeout)

    assert caught.value.error["type"] == kind


async def test_connection_refusal_is_retryable():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"
        async with open_session({"local": {"base_url": url}}) as session:
            with pytest.raises(CallError, match=url.removeprefix("http://")) as caught:
                await send_chat(session)

    assert (caught.value.error["type"], caught.value.retry) == ("connection_failed", True)
    assert caught.value.detail.startswith("ClientConnectorError")


async def test_rejected_preferences_are_dropped_for_later_calls(server):
    server.add_reply(build_error_body("temperature does not support 0"), 400)
    server.add_reply(build_error_body("response_format is unavailable"), 400).add_reply(
        build_completion()
    )
    async with server.create_session() as session:
        for _ in range(2):
            await send_chat(session, schema=CITY, prefer_temperature_zero=True)

    extras = [request.body.keys() - {"model", "messages"} for request in server.requests]
    assert extras == [{"temperature", "response_format"}, {"response_format"}, set(), set()]


async def test_preference_is_kept_if_fallback_fails(server):
    server.add_reply(build_error_body("Cannot read 'the temperature in Oslo'"), 400)
    async with server.create_session() as session:
        for _ in range(2):
            with pytest.raises(CallError):
                await send_chat(session, prefer_temperature_zero=True)

    assert ["temperature" in request.body for request in server.requests] == [True, False] * 2


async def test_explicit_temperature_is_never_dropped(server):
    server.add_reply(build_error_body("temperature does not support 0.5"), 400)

    await server.expect_error(params={"temperature": 0.5}, prefer_temperature_zero=True)

    assert [request.body["temperature"] for request in server.requests] == [0.5]


@pytest.mark.parametrize(
    ("sent_name", "expected_name"),
    [("max_tokens", "max_completion_tokens"), ("max_completion_tokens", "max_tokens")],
)
async def test_rejected_output_limit_name_is_replaced(server, sent_name, expected_name):
    server.add_reply(build_error_body(f"Unsupported parameter: {sent_name}"), 400).add_reply(
        build_completion()
    )

    await server.request_reply(params={sent_name: 50})

    assert server.last_request.body == {"model": "small", "messages": HELLO, expected_name: 50}


FIELDS = st.sampled_from(
    ["error", "code", "message", "content", "choices", "candidates", "usage", "type", "details"]
)
ARBITRARY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "\ud800", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=6,
)


def test_any_json_gives_storable_reply_or_error(server):
    async def request_reply(kind):
        async with server.create_session(kind=kind, prices={"input": 1, "output": 1}) as session:
            return await session.get_model_client("local/small").send_chat(
                ChatRequest(HELLO), timeout=30
            )

    @given(
        st.sampled_from([*VENDORS]),
        st.sampled_from([200, 400, 429]),
        st.booleans(),
        FIELDS,
        ARBITRARY_JSON,
    )
    def check_response(kind, status, otherwise_valid, field, value):
        server.replies.clear()
        server.add_reply({**build_completion(), field: value} if otherwise_valid else value, status)
        try:
            reply = asyncio.run(request_reply(kind))
            stored_value = [reply.text, reply.usage.input_tokens, reply.usage.cost_usd]
        except EvaluationError as failure:
            stored_value = failure.error
        assert to_storable(stored_value) == stored_value

    check_response()
