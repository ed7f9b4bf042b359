"""A provider's limits apply across executors, and nearly all of their capacity is used."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from time import monotonic

import pytest
from django.db import connections
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from engine.providers.settings import Limits
from runs.execution.database import DatabaseThread
from runs.execution.limiter import SharedLimiter, select_due_tickets
from runs.lifecycle.owners import create_owner_id
from runs.models import ProviderRateLimit, ProviderTicket
from tests.support.runs import build_live_suite, execute_run
from tests.support.servers import build_completion
from tests.support.workload import Workload


def execute_concurrently(*runs):
    def execute_and_close(run):
        try:
            return execute_run(run)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(runs)) as pool:
        return list(pool.map(execute_and_close, runs))


def test_two_processes_reach_but_never_exceed_concurrency_limit(evalworks, suite_file, http_server):
    workload, limits = Workload(http_server), {"concurrency": 5}
    workload.set_call_allowance(0)
    suites = [
        workload.build_suite(20, name=name, judged=True, limits=limits) for name in ("one", "two")
    ]
    files = [suite_file(suite, f"{suite['name']}.json") for suite in suites]
    commands = [evalworks.start_process("run", file, "--concurrency", 4) for file in files]

    # Each call that ends is replaced, whichever process and model the next one belongs to.
    for _ in range(30):
        workload.wait_until_blocked(5)
        workload.call_limit += 1
    workload.release_calls()

    assert [command.wait(60) for command in commands] == [0, 0]
    assert (workload.peak_in_flight, workload.repeated_call_count) == (5, 0)
    assert not ProviderTicket.objects.exists()


@pytest.mark.parametrize(
    "limits", [{"requests_per_minute": 1200}, {"tokens_per_minute": 1200 * 1000}], ids=str
)
def test_two_executors_share_a_limit_per_minute(queue_suite, http_server, limits):
    arrivals = []

    async def handle_request(request):
        arrivals.append(monotonic())
        return build_completion("yes")

    target = {"model": "local/model", "params": {"max_tokens": 1000}}
    suite = build_live_suite(
        http_server(handle_request), *["yes"] * 20, provider={"limits": limits}, target=target
    )
    runs = queue_suite(suite), queue_suite(suite)
    start_time = monotonic()

    assert [run.summary["passed"] for run in execute_concurrently(*runs)] == [20, 20]

    # Twenty calls a second, of which the first five may go at once. A busy machine only delays.
    assert all(arrival - start_time >= (number - 5) / 20 for number, arrival in enumerate(arrivals))


@given(
    token_limit=st.integers(1, 3000),
    tokens_per_call=st.integers(1, 40),
    polls=st.lists(st.integers(50, 250), min_size=1, max_size=5),
)
def test_rate_limit_is_never_exceeded_and_nearly_fully_used(token_limit, tokens_per_call, polls):
    calls_per_minute = max(1, token_limit // tokens_per_call)
    ticket = ProviderTicket(
        pk=1,
        seconds=Limits(tokens_per_minute=token_limit).compute_interval_seconds(tokens_per_call),
    )
    rate_limit, starts, elapsed = ProviderRateLimit(), [], 0
    while elapsed < 130_000:
        for poll in polls:
            now = datetime(2030, 1, 1, tzinfo=UTC) + timedelta(milliseconds=elapsed)
            starts += [elapsed] * len(select_due_tickets([ticket] * 16, rate_limit, now))
            elapsed += poll

    assert all(
        late - early > 60_000
        for early, late in zip(starts, starts[calls_per_minute:], strict=False)
    )
    assert len(starts) >= 0.98 * calls_per_minute * 130 / 60


def create_dead_owner_id():
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        machine, _, since = create_owner_id().rsplit(" ", 2)
    return f"{machine} {process.pid} {since}"


@pytest.mark.parametrize(
    ("owner_factory", "ttl_seconds"),
    [(create_dead_owner_id, 3600), (lambda: "elsewhere 1 0", -1)],
    ids=["dead", "lapsed"],
)
async def test_slot_of_lost_executor_is_released(transactional_db, owner_factory, ttl_seconds):
    database, expiry = DatabaseThread(), timezone.now() + timedelta(seconds=ttl_seconds)
    ticket = ProviderTicket(
        provider="p", owner_id=owner_factory(), seconds=0, admitted=True, expires_at=expiry
    )
    await database.submit_call(ticket.save)
    limiter = SharedLimiter(database)

    async with asyncio.timeout(30), limiter.acquire_slot("p", Limits(concurrency=1), 0):
        owner_ids = await database.submit_call(
            list, ProviderTicket.objects.values_list("owner_id", flat=True)
        )

    await limiter.aclose()
    database.close()
    assert len(owner_ids) == 1
    assert ticket.owner_id not in owner_ids


def test_stopped_run_does_not_wait_for_queued_calls(queue_suite, mock_provider):
    mock_provider.behaviour = {"*": {"status": 401}}
    run = queue_suite(
        build_live_suite(
            mock_provider.url, *["yes"] * 50, provider={"limits": {"requests_per_minute": 1}}
        )
    )

    assert (execute_run(run).state, mock_provider.stats["model"]["calls"]) == ("stopped", 1)
    assert not ProviderTicket.objects.exists()
