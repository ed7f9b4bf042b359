"""Broker messages make work start immediately. Nothing else depends on them."""

import signal

from tests.support.runs import build_recorded_suite
from tests.support.services import wait_until
from tests.support.site import fetch_path
from tests.support.site_actions import CSRF_TOKEN
from tests.support.workload import CONCURRENCY

# With this lease a worker sweeps only at start-up, so later runs reach it only by message.
NO_SWEEP_ENV = {"EVALWORKS_LEASE_SECONDS": "86400"}
# Another application's Celery settings, which Evalworks must ignore.
OTHER_CELERY_ENV = {"CELERY_BROKER_URL": "memory://", "CELERY_LOADER": "someone.elses:Loader"}


def test_workers_receive_messages_after_redis_flush_or_restart(celery_site, workload, redis):
    workers = celery_site.start_workers(env=NO_SWEEP_ENV | OTHER_CELERY_ENV)
    server = celery_site.start_server(env=OTHER_CELERY_ENV)

    def restart_redis():
        redis.kill_server()
        redis.start_server()

    for name, fault in {"flushed": redis.client.flushall, "restarted": restart_redis}.items():
        fault()
        workload.set_call_allowance(0)
        key = celery_site.enqueue_run(workload.build_suite(40, name=name), concurrency=CONCURRENCY)
        wait_until(lambda: celery_site.get_lease_pids() == {worker.pid for worker in workers})
        workload.release_calls()
        assert celery_site.wait_for_final_state(key) == "completed"

    assert workload.repeated_call_count == 0
    assert "A worker" in celery_site("worker", "--check")
    assert not any("Traceback" in process.read_output() for process in (*workers, server))


def test_hung_broker_blocks_neither_request_nor_worker(celery_site, redis):
    key = celery_site.enqueue_run(build_recorded_suite("yes", "no"))
    cookie = celery_site.run_action("sign_in")
    celery_site("cancel", key)
    redis.process.send_signal(signal.SIGSTOP)
    server = celery_site.start_server()

    response = fetch_path(
        server.port, f"/runs/{key}/resume", cookie, "POST", {"X-CSRFToken": CSRF_TOKEN}
    )

    # The response arrived before the publish attempt could time out.
    assert (response.status, celery_site.get_state(key)) == (302, "queued")
    assert "The broker failed" not in server.read_output()
    worker = celery_site.start_command("worker")
    assert celery_site.verify_completed_run(key)["passed"] == 1
    server.wait_for_output("The broker failed")
    worker.terminate()
    worker.wait_for_exit()
