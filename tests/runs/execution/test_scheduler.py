"""Background execution of shared runs. Each RunScheduler simulates one server or worker."""

import threading
from itertools import count

import pytest
from django.db import DataError

from runs import tasks
from runs.execution import scheduler as execution_scheduler
from runs.execution import writer
from runs.execution.scheduler import RunScheduler
from runs.lifecycle import owners
from runs.models import Chunk, Outcome, Run
from suites.models import RegisteredProvider
from tests.support.runs import build_live_suite, build_recorded_suite
from tests.support.services import wait_until
from tests.support.workload import Workload


@pytest.fixture
def scheduler_factory(transactional_db, settings):
    """`scheduler_factory()` returns a RunScheduler that has started polling."""
    settings.EVALWORKS_LEASE_SECONDS = 6
    schedulers, initial_threads = [], set(threading.enumerate())

    def start_scheduler():
        schedulers.append(scheduler := RunScheduler())
        scheduler.start_polling(scheduler.submit_runs)
        return scheduler

    yield start_scheduler
    for scheduler in schedulers:
        scheduler.stop_executors()
    for thread in set(threading.enumerate()) - initial_threads:
        if thread.name.startswith("evalworks"):
            thread.join(60)


def wait_until_idle(run):
    wait_until(lambda: not Run.objects.filter(pk=run.pk, state__in=Run.ACTIVE_STATES).exists())
    wait_until(lambda: not run.chunks.filter(state=Chunk.State.LEASED).exists())
    run.refresh_from_db()
    return run


@pytest.mark.parametrize("bottleneck", ["none", "slots", "provider"])
def test_large_run_does_not_starve_small_run(
    queue_suite, http_server, scheduler_factory, monkeypatch, bottleneck
):
    if bottleneck == "slots":
        monkeypatch.setattr(execution_scheduler, "SLOT_COUNT", 1)
        monkeypatch.setattr(execution_scheduler, "TIME_SLICE_SECONDS", 0.2)
    workload = Workload(http_server)
    workload.mock.behaviour = {"*": {"latency_ms": 100}}
    limits = {"concurrency": 2} if bottleneck == "provider" else None
    large_run = queue_suite(workload.build_suite(2000, name="big", limits=limits), concurrency=4)
    scheduler_factory()
    wait_until(Outcome.objects.exists)

    small_run = queue_suite(workload.build_suite(5, name="small", limits=limits), concurrency=4)

    assert wait_until_idle(small_run).summary["passed"] == 5
    outcome_count = Outcome.objects.filter(run=large_run).count()
    assert outcome_count < 1000
    wait_until(lambda: Outcome.objects.filter(run=large_run).count() > outcome_count + 8)
    assert workload.mock.stats["model"]["repeats"] == 0


def test_a_sweep_sends_one_message_for_any_queue_length(queue_suite, settings, monkeypatch):
    runs, messages = [queue_suite(build_recorded_suite("yes")) for _ in range(3)], []
    settings.EVALWORKS_BROKER_URL = "redis://127.0.0.1/0"
    monkeypatch.setattr(tasks._publisher, "publish_run", messages.append)

    tasks.enqueue_run(*execution_scheduler.list_pending_run_ids())

    assert messages == [runs[0].pk]


def test_unstarted_run_has_priority(queue_suite, monkeypatch):
    monkeypatch.setattr(execution_scheduler, "SLOT_COUNT", 1)
    started, queued = (
        queue_suite(build_recorded_suite("yes")),
        queue_suite(build_recorded_suite("yes")),
    )
    Run.objects.filter(pk=started.pk).update(state=Run.State.RUNNING)

    (scheduler := RunScheduler()).submit_runs(started.pk, queued.pk)
    wait_until(scheduler.is_idle)

    assert wait_until_idle(queued).finished_at < wait_until_idle(started).finished_at


def test_max_cost_holds_across_workers(queue_suite, http_server, scheduler_factory):
    workload = Workload(http_server)
    workload.mock.behaviour = {}
    workload.set_call_allowance(0)
    provider_settings = {"prices": {"input": 0, "output": 1_000_000}}
    suite = build_live_suite(workload.url, *["yes"] * 500, provider=provider_settings)
    run = queue_suite(suite, concurrency=2, max_cost_usd=100)
    workers = [scheduler_factory() for _ in range(3)]
    workload.wait_until_blocked(6)

    workload.release_calls()

    assert wait_until_idle(run).stop_reason["type"] == "cost_limit"
    for worker in workers:
        worker.stop_executors(60)
    # Only calls in flight or not yet stored can exceed the limit: four per worker.
    assert 100 <= workload.call_count <= 100 + 3 * 4
    assert (
        wait_until_idle(run).summary["new_spend_usd"]
        == run.summary["passed"]
        == workload.call_count
    )


def test_scheduler_skips_run_owned_by_cli_process(queue_suite, scheduler_factory):
    owned, shared = (
        queue_suite(build_recorded_suite("yes")),
        queue_suite(build_recorded_suite("yes")),
    )
    Run.objects.filter(pk=owned.pk).update(owner_id=owners.create_owner_id())

    scheduler_factory().submit_runs(owned.pk)

    assert wait_until_idle(shared).state == "completed"
    assert Run.objects.get(pk=owned.pk).state == "queued"


def test_run_is_completed_after_last_executor_dies(run_suite, scheduler_factory):
    run = run_suite(build_recorded_suite("yes"))
    Run.objects.update(state=Run.State.RUNNING, status="unavailable")

    scheduler_factory()

    assert (wait_until_idle(run).state, run.status) == ("completed", "passed")


def test_unreadable_stored_key_stops_run(queue_suite, mock_provider, scheduler_factory):
    run = queue_suite(build_live_suite(mock_provider.url, "yes"))
    settings = mock_provider.providers["local"]
    RegisteredProvider.objects.create(name="local", settings=settings, encrypted_key="invalid")

    scheduler_factory()

    assert wait_until_idle(run).stop_type == "missing_key"
    assert "EVALWORKS_SECRET_KEY" in run.stop_reason["message"]
    assert not mock_provider.stats


def test_invalid_stored_options_are_not_a_missing_key(queue_suite):
    run = queue_suite(build_recorded_suite("yes"))
    Run.objects.update(options=run.options | {"concurrency": 0})

    (scheduler := RunScheduler()).submit_runs(run.pk)
    wait_until(scheduler.is_idle)

    assert wait_until_idle(run).stop_type == "exception"
    assert "concurrency" in run.stop_reason["message"]


@pytest.mark.parametrize(
    ("fault", "reason"), [(KeyError, "exception"), (DataError, "storage_failed")]
)
def test_storage_failure_does_not_repeat_paid_calls(
    queue_suite, mock_provider, scheduler_factory, monkeypatch, fault, reason
):
    def raise_fault(*_):
        raise fault("exception text")

    def stop_on_third_attempt(**kwargs):
        if next(attempts) < 3:
            raise DataError
        original_stop_run(**kwargs)

    attempts, original_stop_run = count(1), execution_scheduler.stop_run
    monkeypatch.setattr(writer.ResultWriter, "write", raise_fault)
    monkeypatch.setattr(execution_scheduler, "stop_run", stop_on_third_attempt)
    run = queue_suite(build_live_suite(mock_provider.url, "yes"))

    scheduler_factory()

    assert wait_until_idle(run).stop_reason["type"] == reason
    assert "exception text" not in run.stop_reason["message"]
    assert mock_provider.stats["model"]["calls"] == 1


def test_write_retried_after_lost_response_counts_once(queue_suite, mock_provider, monkeypatch):
    monkeypatch.setattr(writer, "call_with_reconnect", lambda work: [work(), work()][-1])
    run = queue_suite(
        build_live_suite(mock_provider.url, "yes", provider={"prices": {"input": 0, "output": 1e6}})
    )

    (scheduler := RunScheduler()).submit_runs(run.pk)
    wait_until(scheduler.is_idle)

    assert (wait_until_idle(run).summary["new_spend_usd"], Outcome.objects.count()) == (1, 1)
