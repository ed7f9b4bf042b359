"""Two Celery workers on PostgreSQL and Redis. After any fault, the run completes unattended."""

import os
import signal

import pytest

from tests.support.services import wait_until
from tests.support.site import LONG_LEASE_ENV
from tests.support.workload import CONCURRENCY, WORKER_TASK_COUNT

CASE_COUNT = 160


def start_run_on_workers(site, workload, **suite):
    """Start a run on two workers, and wait until each has stored results and calls in flight."""
    workload.set_call_allowance(0)
    key = site.enqueue_run(workload.build_suite(CASE_COUNT, **suite), concurrency=CONCURRENCY)
    workers = site.start_workers()
    workload.wait_until_blocked(2 * CONCURRENCY)
    workload.set_call_allowance(40)
    workload.wait_until_blocked(2 * CONCURRENCY)
    assert site.get_lease_pids() == {worker.pid for worker in workers}
    return key, workers


def assert_run_completes(site, workload, key, *, max_repeated_calls):
    summary = site.verify_completed_run(key)
    assert (summary["passed"], summary["failed"]) == (144, 16)
    assert workload.repeated_call_count <= max_repeated_calls
    assert not any("Traceback" in process.read_output() for process in site.processes)


def test_run_completes_after_worker_is_killed(celery_site, workload):
    key, [killed_worker, _] = start_run_on_workers(celery_site, workload, judged=True)

    killed_worker.kill()
    workload.release_calls()

    assert_run_completes(celery_site, workload, key, max_repeated_calls=WORKER_TASK_COUNT)
    assert workload.repeated_call_count > 0


def test_run_completes_after_worker_is_suspended_past_lease(celery_site, workload):
    key, [stopped_worker, other] = start_run_on_workers(celery_site, workload, judged=True)

    with stopped_worker.stop_temporarily():
        workload.set_call_allowance(10)
        wait_until(lambda: celery_site.get_lease_pids() == {other.pid})
    workload.release_calls()

    assert_run_completes(celery_site, workload, key, max_repeated_calls=WORKER_TASK_COUNT)
    assert workload.repeated_call_count > 0


# Each lock blocks a worker at a known point, where it is suspended before the lock is released.
BLOCKING_LOCKS = {
    "transaction": ("SELECT 1 FROM runs_run FOR NO KEY UPDATE", "transactionid"),
    "copy": ("LOCK runs_answerrecord IN SHARE MODE", "relation"),
}


@pytest.mark.parametrize("lock_name", BLOCKING_LOCKS)
def test_run_completes_after_worker_is_suspended_holding_locks(celery_site, workload, lock_name):
    key, workers = start_run_on_workers(celery_site, workload)
    lock, event = BLOCKING_LOCKS[lock_name]
    blocked = f"SELECT application_name FROM pg_stat_activity WHERE wait_event = '{event}'"
    with celery_site.connect_database() as connection, connection.transaction():
        connection.execute(lock)
        workload.release_calls()
        name = wait_until(lambda: celery_site.fetch_rows(f"{blocked} ORDER BY query_start"))[0][0]
        [stopped_worker] = [worker for worker in workers if name.endswith(f" {worker.pid}")]
        stopped_worker.send_signal(signal.SIGSTOP)
        # Until every thread has stopped, one could still commit when the lock is released.
        os.waitpid(stopped_worker.pid, os.WUNTRACED)

    assert celery_site.wait_for_final_state(key) == "completed"

    stopped_worker.send_signal(signal.SIGCONT)
    stopped_worker.wait_for_output("Lost the database")
    stopped_worker.terminate()
    stopped_worker.wait_for_exit()
    assert_run_completes(celery_site, workload, key, max_repeated_calls=WORKER_TASK_COUNT)


def test_run_completes_after_redis_restarts_empty(celery_site, workload, redis):
    celery_site.env |= LONG_LEASE_ENV
    key, _ = start_run_on_workers(celery_site, workload, judged=True)

    redis.kill_server()
    workload.set_call_allowance(40)
    workload.wait_until_blocked()
    redis.start_server()
    workload.release_calls()

    assert_run_completes(celery_site, workload, key, max_repeated_calls=0)


def test_run_completes_after_postgresql_outage_longer_than_lease(celery_site, workload, postgres):
    key, workers = start_run_on_workers(celery_site, workload, judged=True)
    [[lease_expiry]] = celery_site.fetch_rows("SELECT now() + interval '3.5 s'")

    workload.set_call_allowance(100)
    wait_until(lambda: workload.call_count > workload.call_limit - 80)
    postgres.simulate_crash()
    for worker in workers:
        worker.wait_for_output("Lost the database")
    wait_until(lambda: lease_expiry.now(lease_expiry.tzinfo) > lease_expiry)
    postgres.start_server()
    workload.release_calls()

    assert_run_completes(celery_site, workload, key, max_repeated_calls=WORKER_TASK_COUNT)


def test_graceful_shutdown_repeats_no_call(celery_site, workload):
    celery_site.env |= LONG_LEASE_ENV
    key, [exiting_worker, _] = start_run_on_workers(celery_site, workload, judged=True)

    exiting_worker.terminate()
    exiting_worker.wait_for_output("Stopping")
    workload.release_calls()

    exiting_worker.wait_for_exit()
    assert_run_completes(celery_site, workload, key, max_repeated_calls=0)


def test_second_signal_does_not_wait_for_calls(celery_site, workload):
    key, [exiting_worker, other] = start_run_on_workers(celery_site, workload)

    exiting_worker.send_signal(signal.SIGINT)
    exiting_worker.wait_for_output("Stopping")
    exiting_worker.send_signal(signal.SIGINT)

    exiting_worker.wait_for_exit()
    assert celery_site.get_lease_pids() == {other.pid}
    workload.release_calls()
    assert_run_completes(celery_site, workload, key, max_repeated_calls=WORKER_TASK_COUNT)
