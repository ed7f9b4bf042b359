"""`run` and `serve` under faults, without a broker."""

import asyncio
import json
import re
import resource
import signal
import sys
from functools import partial

import pytest

from tests.support.runs import build_live_suite, build_pass_rate_policy, build_recorded_suite
from tests.support.servers import build_completion
from tests.support.services import wait_until
from tests.support.site import LONG_LEASE_ENV, fetch_path
from tests.support.workload import CONCURRENCY, WORKER_TASK_COUNT


def test_run_is_killed_three_times_and_resumed(sqlite_site, workload):
    # A long lease, so that `resume` can take over only by detecting that the process is dead.
    sqlite_site.env["EVALWORKS_LEASE_SECONDS"] = "3600"
    command = [
        "run",
        sqlite_site.write_suite(workload.build_suite(200, judged=True)),
        "--concurrency",
        CONCURRENCY,
    ]
    for _ in range(3):
        initial_calls = workload.call_count
        workload.set_call_allowance(100)
        process = sqlite_site.start_command(*command)
        # Before the pause, so that the process is killed at full speed if the test is fast enough.
        wait_until(lambda initial_calls=initial_calls: workload.call_count > initial_calls + 50)
        process.kill()
        process.wait()
        command = ["resume", "latest"]
    workload.release_calls()

    sqlite_site(*command)

    assert sqlite_site.verify_completed_run(sqlite_site.get_latest_key())["passed"] == 180
    assert 0 < workload.repeated_call_count <= 3 * WORKER_TASK_COUNT


def test_run_retries_429_and_500_responses(sqlite_site, workload):
    workload.mock.behaviour = {"*": {"status": 429, "fail_rate": 0.2}, "judge": {"status": 500}}

    sqlite_site(
        "run",
        sqlite_site.write_suite(workload.build_suite(100, judged=True)),
        "--retries",
        12,
        "--retry-backoff",
        0.01,
    )

    summary = sqlite_site.verify_completed_run(sqlite_site.get_latest_key())
    assert (summary["passed"], summary["failed"], summary["undecided"]) == (90, 10, 0)
    assert (
        workload.repeated_call_count
        == sum(stats["failures"] for stats in workload.mock.stats.values())
        > 20
    )


def test_hanging_target_times_out(sqlite_site, http_server):
    prompts = []

    async def handle_request(request):
        prompts.append(text := (await request.json())["messages"][-1]["content"])
        if text == "hang":
            await asyncio.Event().wait()
        return build_completion(text)

    suite = build_live_suite(
        http_server(handle_request),
        *["yes", "yes", "yes", "hang"] * 5,
        policy=build_pass_rate_policy(1),
    )

    sqlite_site(
        "run", sqlite_site.write_suite(suite), "--timeout-seconds", 2, "--retries", 0, exit_code=1
    )

    summary = sqlite_site.verify_completed_run(sqlite_site.get_latest_key())
    assert (summary["passed"], summary["statuses"]["timed_out"], len(prompts)) == (15, 5, 20)


def build_file_size_limiter(max_bytes):
    return partial(resource.setrlimit, resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))


def build_large_output_suite(workload):
    workload.mock.behaviour = {"*": {"text": "yes " * 5000}}
    return workload.build_suite(200)


def test_command_run_is_resumable_after_disk_fills(sqlite_site, workload):
    command = (
        "run",
        sqlite_site.write_suite(build_large_output_suite(workload)),
        "--concurrency",
        CONCURRENCY,
    )

    output = sqlite_site(*command, preexec_fn=build_file_size_limiter(2_000_000), exit_code=3)

    assert "the database could not be used" in output
    assert re.search(rf"space.*evalworks resume {sqlite_site.get_latest_key()[:8]}", output)
    assert 0 < workload.call_count < 200
    sqlite_site("resume", "latest")
    assert sqlite_site.verify_completed_run(sqlite_site.get_latest_key())["passed"] == 200
    assert workload.repeated_call_count <= WORKER_TASK_COUNT


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_server_run_is_resumable_after_disk_fills(sqlite_site, workload):
    key = sqlite_site.enqueue_run(build_large_output_suite(workload), concurrency=CONCURRENCY)
    server = sqlite_site.start_server(preexec_fn=build_file_size_limiter(2_000_000))

    server.wait_for_output("could not use the database")
    resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    assert sqlite_site.wait_for_final_state(key) == "stopped"
    assert "disk space" in sqlite_site("gate", key, exit_code=3)
    sqlite_site("resume", key)
    assert sqlite_site.verify_completed_run(key)["passed"] == 200
    assert workload.repeated_call_count <= WORKER_TASK_COUNT


def test_two_commands_and_server_share_sqlite_file(sqlite_site, workload):
    sqlite_site.env |= LONG_LEASE_ENV
    workload.mock.behaviour = {}
    workload.set_call_allowance(0)
    cookie, server = sqlite_site.run_action("sign_in"), sqlite_site.start_server()
    sqlite_site.enqueue_run(
        workload.build_suite(600, name="shared", judged=True), concurrency=CONCURRENCY
    )
    files = [
        sqlite_site.write_suite(workload.build_suite(600, name=name, judged=True))
        for name in ("one", "two")
    ]
    commands = [
        sqlite_site.start_command("run", file, "--concurrency", CONCURRENCY) for file in files
    ]
    workload.wait_until_blocked(3 * CONCURRENCY)

    workload.release_calls()
    while any(command.poll() is None for command in commands):
        assert fetch_path(server.port, "/", cookie).status == 200

    for [key] in sqlite_site.fetch_rows("SELECT key FROM runs_run"):
        assert sqlite_site.verify_completed_run(key)["passed"] == 540
    assert workload.repeated_call_count == 0
    server.terminate()
    assert not any("locked" in process.wait_for_exit() for process in (*commands, server))


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, signal.SIGTERM], ids=lambda value: value.name
)
def test_server_continues_runs_after_restart(sqlite_site, workload, signal_number):
    sqlite_site.env["EVALWORKS_LEASE_SECONDS"] = "3600"
    key = sqlite_site.enqueue_run(workload.build_suite(100, judged=True), concurrency=CONCURRENCY)
    workload.set_call_allowance(60)
    server = sqlite_site.start_server()
    workload.wait_until_blocked(CONCURRENCY)

    # Its calls stay unanswered for longer than its shutdown timeout.
    server.send_signal(signal_number)
    server.wait_for_exit(0 if signal_number == signal.SIGTERM else -signal_number)
    assert sqlite_site.get_state(key) == "running"
    assert sqlite_site.get_lease_pids() == (
        set() if signal_number == signal.SIGTERM else {server.pid}
    )
    workload.release_calls()
    sqlite_site.start_server()

    assert sqlite_site.verify_completed_run(key)["passed"] == 90
    assert workload.repeated_call_count <= WORKER_TASK_COUNT


def test_server_stops_run_of_killed_command(sqlite_site, workload):
    workload.set_call_allowance(10)
    sqlite_site.start_server()
    command = sqlite_site.start_command("run", sqlite_site.write_suite(workload.build_suite(50)))
    workload.wait_until_blocked()

    command.kill()

    assert sqlite_site.wait_for_final_state(sqlite_site.get_latest_key()) == "stopped"
    assert (
        json.loads(sqlite_site.fetch_rows("SELECT stop_reason FROM runs_run")[0][0])["type"]
        == "process_died"
    )


def test_external_wsgi_server_executes_runs(sqlite_site):
    key = sqlite_site.enqueue_run(build_recorded_suite("yes", "no"))
    waitress = [sys.executable, "-m", "waitress", "--listen=127.0.0.1:0"]
    server = sqlite_site.spawn_process([*waitress, "evals_project.wsgi:application"])

    assert fetch_path(int(server.wait_for_output(r"127.0.0.1:(\d+)")[1]), "/healthz").status == 200

    assert sqlite_site.verify_completed_run(key)["passed"] == 1


def test_command_survives_postgresql_crash(celery_site, workload, postgres):
    workload.set_call_allowance(60)
    file = celery_site.write_suite(workload.build_suite(100, judged=True))
    command = celery_site.start_command("run", file, "--concurrency", CONCURRENCY)
    workload.wait_until_blocked()

    postgres.simulate_crash()
    workload.release_calls()
    command.wait_for_output("Lost the database")
    postgres.start_server()

    command.wait_for_exit()
    assert celery_site.verify_completed_run(celery_site.get_latest_key())["passed"] == 90
    assert workload.repeated_call_count == 0
