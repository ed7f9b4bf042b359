"""Retrying cases of an unfinished run executes those cases only."""

import pytest

from runs.execution.jobs import LeaseManager
from runs.lifecycle.transitions import cancel_run, reopen_cases, reopen_run
from runs.models import Outcome, Run
from tests.support.runs import build_live_suite, execute_run

PRICES = {"prices": {"input": 0, "output": 1_000_000}}
NO_COST_LIMIT = {"max_cost_usd": None}


@pytest.fixture
def stopped_run(run_suite, mock_provider):
    run = run_suite(
        build_live_suite(mock_provider.url, *["yes"] * 40, provider=PRICES),
        concurrency=1,
        max_cost_usd=9,
    )
    assert 9 <= run.summary["passed"] < 16
    return run


@pytest.mark.parametrize("state", ["cancelled", "stopped"])
@pytest.mark.parametrize("case", ["c1", "c9", "c40"], ids=["done", "partial chunk", "never run"])
def test_retrying_one_case_makes_one_call(stopped_run, mock_provider, state, case):
    run = stopped_run
    if state == "cancelled":
        reopen_run(run=run, changes=NO_COST_LIMIT)
        cancel_run(run=run)
    call_count, stop_reason = mock_provider.stats["model"]["calls"], run.stop_reason

    assert reopen_cases(run=run, cases=[case], changes=NO_COST_LIMIT) == 1
    execute_run(run)

    assert mock_provider.stats["model"]["calls"] == call_count + 1
    assert (run.state, run.stop_reason, run.status) == (state, stop_reason, "unavailable")
    assert run.summary["passed"] == call_count + (case == "c40")

    reopen_run(run=run)

    assert (execute_run(run).state, Outcome.current.count()) == ("completed", 40)
    assert mock_provider.stats["model"]["calls"] == 40 + (case != "c40")


def test_retrying_every_unfinished_case_completes_the_run(stopped_run):
    cases = [f"c{number}" for number in range(9, 41)]

    reopen_cases(run=stopped_run, cases=cases, changes=NO_COST_LIMIT)

    assert (execute_run(stopped_run).state, stopped_run.summary["passed"]) == ("completed", 40)


def test_an_executor_from_before_the_retry_claims_nothing(stopped_run):
    stale_leases = LeaseManager(Run.objects.get(), "elsewhere 1 0")

    reopen_cases(run=stopped_run, cases=["c9"], changes=NO_COST_LIMIT)

    assert stale_leases.claim_chunk() is None
