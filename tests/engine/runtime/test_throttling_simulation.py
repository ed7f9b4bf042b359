"""Adaptive rate limiting, tested on a simulated clock so that waits take no real time."""

import asyncio
import random
import selectors
from dataclasses import dataclass, field

import pytest

from engine.core.exceptions import CallError
from engine.runtime.retries import RetryPolicy, call_with_retries
from engine.runtime.throttling import AdaptiveLimiter

LATENCY = 0.2


class SimulatedClock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "Every call is waiting for another."
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.clock = SimulatedClock()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now


@dataclass
class SimulationState:
    now: float = 0
    in_flight: int = 0
    throttled_count: int = 0
    failed_count: int = 0
    # (start time, calls in flight) for each accepted call.
    starts: list = field(default_factory=list)


def simulate_calls(should_accept, case_count, concurrency, wait=1):
    simulation, limiter, pending_cases = (
        SimulationState(),
        AdaptiveLimiter(concurrency, lambda: None),
        iter(range(case_count)),
    )

    async def send_call():
        async with limiter:
            simulation.now = asyncio.get_running_loop().time()
            if not should_accept(simulation):
                await asyncio.sleep(0.01)
                simulation.throttled_count += 1
                limiter.record_rate_limit(wait)
                raise CallError("rate_limited", "", wait=wait)
            simulation.in_flight += 1
            simulation.starts.append((simulation.now, simulation.in_flight))
            await asyncio.sleep(LATENCY * random.uniform(0.8, 1.2))
            simulation.in_flight -= 1

    async def run_worker():
        for _ in pending_cases:
            attempts = await call_with_retries(
                send_call, RetryPolicy(2, 0.5, None), lambda error: None
            )
            simulation.failed_count += attempts.error is not None

    async def run_workers():
        await asyncio.gather(*(run_worker() for _ in range(2 * concurrency)))

    random.seed(0)
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        runner.run(run_workers())
    return simulation


def build_token_bucket(rate):
    tokens, refill_time = rate, 0

    def should_accept(simulation):
        nonlocal tokens, refill_time
        tokens, refill_time = (
            min(rate, tokens + (simulation.now - refill_time) * rate),
            simulation.now,
        )
        if tokens < 1:
            return False
        tokens -= 1
        return True

    return should_accept


def test_concurrency_limit_is_reached_but_not_exceeded():
    assert max(load for _, load in simulate_calls(lambda simulation: True, 100, 8).starts) == 8


@pytest.mark.parametrize(("cases", "seconds"), [(200, 4), (2000, 15)])
def test_random_429s_do_not_collapse_throughput(cases, seconds):
    assert simulate_calls(lambda simulation: random.random() > 0.2, cases, 64).now < seconds


@pytest.mark.parametrize("wait", [1, None])
@pytest.mark.parametrize(("allowed", "concurrency"), [(1, 8), (4, 64), (50, 64)])
def test_server_concurrency_limit_fails_no_case_and_adds_little_time(allowed, concurrency, wait):
    simulation = simulate_calls(
        lambda simulation: simulation.in_flight < allowed, 500, concurrency, wait
    )

    assert simulation.failed_count == 0
    assert simulation.throttled_count < 150
    assert simulation.now < 1.2 * 500 * LATENCY / allowed + 2


@pytest.mark.parametrize("wait", [1, None])
@pytest.mark.parametrize(("rate", "concurrency"), [(2, 8), (10, 64), (100, 64)])
def test_server_rate_limit_fails_no_case(rate, concurrency, wait):
    simulation = simulate_calls(build_token_bucket(rate), 500, concurrency, wait)

    assert simulation.failed_count == 0
    assert simulation.now < 1.8 * 500 / rate


def test_limiter_pauses_during_429s_and_recovers():
    simulation = simulate_calls(lambda simulation: simulation.now > 1.5, 1500, 32)

    assert simulation.failed_count == 0
    assert simulation.throttled_count < 40
    assert max(load for _, load in simulation.starts) == 32


def test_persistent_429s_fail_quickly():
    simulation = simulate_calls(lambda simulation: False, 200, 64)

    assert simulation.failed_count == 200
    assert simulation.now < 30


@pytest.mark.parametrize("just_admitted", [False, True])
async def test_cancelled_call_releases_slot(just_admitted):
    limiter = AdaptiveLimiter(1, lambda: None)

    async def send_call():
        async with limiter:
            return "ran"

    async with limiter:
        first, second = asyncio.create_task(send_call()), asyncio.create_task(send_call())
        await asyncio.sleep(0)
        if not just_admitted:
            first.cancel()
    first.cancel()

    assert await asyncio.wait_for(second, 60) == "ran"
    assert first.cancelled()
