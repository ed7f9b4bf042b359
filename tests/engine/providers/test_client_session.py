import asyncio
from contextlib import asynccontextmanager
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.exceptions import CallError, StopRunError
from engine.core.usage import Usage
from engine.providers import transport
from engine.runtime.retries import MAX_BACKOFF_SECONDS, RetryPolicy, call_with_retries
from tests.support.provider_server import (
    build_completion,
    build_error_body,
    open_session,
    send_chat,
)


async def send_chat_with_retries(session, errors=None):
    policy = session.get_retry_policy(retries=2, timeout=30)
    return await call_with_retries(
        partial(send_chat, session), policy, ([] if errors is None else errors).append
    )


@pytest.mark.parametrize(("retries", "requests"), [(0, 1), (None, 3)])
async def test_persistent_429_ends_in_error(server, retries, requests):
    errors = []
    options = {"retries": retries, "retry_backoff": 0}
    async with server.add_reply(build_error_body(), 429).create_session(options) as session:
        attempts = await send_chat_with_retries(session, errors)

    assert (attempts.value, attempts.error.error["type"]) == (None, "rate_limited")
    assert attempts.attempt_count == len(errors) == len(server.requests) == requests


async def test_retry_returns_one_result_and_keeps_failed_usage(server):
    server.add_reply(build_error_body(), 429, {"Retry-After": "0.01"})
    server.add_reply(build_completion(finish="error")).add_reply(build_completion("Done"))
    async with server.create_session(
        {"retry_backoff": 0}, prices={"input": 1, "output": 0}
    ) as session:
        attempts = await send_chat_with_retries(session)

    assert (attempts.value.text, attempts.error, attempts.attempt_count) == ("Done", None, 3)
    assert [usage.cost_usd for usage in attempts.failed_usage] == [0.00001]
    assert session.spent_usd == 0.00002


@pytest.mark.parametrize(
    ("errors", "count", "all_timed_out"),
    [
        ([CallError("timeout", "")] * 2, 2, True),
        ([CallError("http_error", ""), CallError("timeout", "")], 2, False),
        ([CallError("http_error", "", retry=False)], 1, False),
        ([CallError("http_error", "", wait=3600)], 1, False),
    ],
)
async def test_retries_stop_on_limit_or_nonretryable_error(errors, count, all_timed_out):
    remaining_errors = iter(errors)

    async def raise_next_error():
        raise next(remaining_errors)

    attempts = await call_with_retries(
        raise_next_error, RetryPolicy(1, 0, None), lambda error: None
    )

    assert (attempts.error, attempts.attempt_count, attempts.all_timed_out) == (
        errors[-1],
        count,
        all_timed_out,
    )


@given(st.integers(1, 20), st.floats(0, 300))
def test_backoff_doubles_to_cap_and_respects_retry_after(failure_count, requested_delay):
    policy = RetryPolicy(20, 0.5, None)
    min_delay = min(0.5 * 2 ** (failure_count - 1), MAX_BACKOFF_SECONDS)

    assert min_delay <= policy.compute_delay(failure_count, None) <= min_delay * 1.25
    assert (
        requested_delay
        <= policy.compute_delay(failure_count, requested_delay)
        <= requested_delay + 1
    )


def test_zero_options_override_defaults():
    flags = {"retries": 0, "retry_backoff": 0, "timeout_seconds": 5}

    assert open_session().get_retry_policy(retries=2, timeout=None) == RetryPolicy(2, 0.5, None)
    assert open_session(options=flags).get_retry_policy(retries=2, timeout=9) == RetryPolicy(
        0, 0, 5
    )


async def test_stop_interrupts_queued_and_retrying_calls(server):
    server.add_reply(build_error_body(), 429, {"Retry-After": "299"})
    async with server.create_session({"concurrency": 1}) as session:
        errors = []
        calls = [asyncio.create_task(send_chat_with_retries(session, errors)) for _ in range(3)]
        while not errors:
            await asyncio.sleep(0.005)
        session.stop_run(reason := StopRunError("quota_spent", "Spent."))
        outcomes = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 60)

    assert outcomes == [reason] * 3
    assert len(server.requests) == 1


async def test_no_call_starts_after_cost_limit(server):
    server.add_reply(build_completion(usage={"cost": 0.1}))
    async with server.create_session({"max_cost_usd": 0.8}, {"spent_usd": 0.1}) as session:
        session.spent_elsewhere_usd = 0.5
        await send_chat(session)
        await send_chat(session)
        assert session.stop_error is None
        with pytest.raises(StopRunError, match=r"\$0\.8\b") as caught:
            await send_chat(session)

    assert (caught.value.error["type"], len(server.requests)) == ("cost_limit", 2)


async def test_limiter_wraps_each_call_and_its_wait_is_not_latency(server, monkeypatch):
    slots, clock = [], [0]
    monkeypatch.setattr(transport, "perf_counter", lambda: clock[0])

    class Limiter:
        @asynccontextmanager
        async def acquire_slot(self, key, limits, tokens):
            clock[0] += 60
            yield
            slots.append((key, limits.concurrency, tokens, len(server.requests)))

    server.add_reply(build_completion())
    async with server.create_session(
        session_arguments={"limiter": Limiter()}, limits={"concurrency": 2}
    ) as session:
        reply = await send_chat(session, params={"max_tokens": 1000})
        await send_chat(session, "local/other")

    assert reply.latency_ms == 0
    [(key, concurrency, tokens, calls), (other_key, *_)] = slots
    assert (key, concurrency, calls) == (other_key, 2, 1)
    assert 1000 < tokens < 1050


async def test_concurrency_limit_is_per_model(mock_provider):
    mock_provider.behaviour = {"*": {"latency_ms": 10}}
    async with open_session(mock_provider.providers, {"concurrency": 3}) as session:
        replies = await asyncio.gather(
            *(send_chat(session, f"local/{model_name}") for model_name in "ab" * 10)
        )

    assert all(reply.usage != Usage() for reply in replies)
    assert all(mock_provider.stats[model]["peak_in_flight"] <= 3 for model in "ab")


async def test_resource_is_created_once_and_closed():
    closed = []

    class Pool:
        async def aclose(self):
            closed.append(self)

    async with open_session() as session:
        pool = session.get_resource("pool", Pool)
        assert session.get_resource("pool", Pool) is pool
        assert session.get_resource("plain", dict) == {}
        http = session.http

    assert closed == [pool]
    assert http.closed


@pytest.mark.parametrize(
    ("verbose", "expected"), [(False, []), (True, ["Case a: Broke.\n*** *** ***  [2J"])]
)
def test_detail_is_logged_only_if_verbose_and_is_sanitized(verbose, expected):
    lines = []
    session = open_session(log=lines.append, verbose=verbose)
    for secret in ("", "a/", 'a/"b'):
        session.register_secret(secret)

    session.log_error(
        "Case a", CallError("exception", "Broke.", detail='a/"b a\\/\\"b a%2F%22b \x1b[2J')
    )

    assert lines == expected
