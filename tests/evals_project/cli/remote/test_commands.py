"""CLI commands with --server, against a real server."""

import asyncio
import json
import signal
import socket
import sys

import aiohttp
import pytest
from aiohttp import web
from junitparser import JUnitXml

from evals_project.cli.remote import connection
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_policy,
    build_recorded_suite,
)
from tests.support.servers import build_completion
from tests.support.services import wait_until

CODE = """
def answer(text):
    return {"output": f"yes {text}", "context": [{"id": "d", "text": "t"}], "cost_usd": 0.25,
            "trace": {"spans": [{"tool_name": "look"}]}}

def length(output):
    if "3" in output:
        raise ValueError("a secret")
    return {"score": 60, "details": {"n": len(output)}, "cost_usd": 0.5}
"""


@pytest.fixture
def target_app(http_server):
    """An HTTP target that blocks its response to each input in its set of blocked inputs."""

    class App:
        received_inputs, blocked_inputs = [], set()

    async def handle_request(request):
        text = (await request.json())["input"]
        App.received_inputs.append(text)
        while text in App.blocked_inputs:
            await asyncio.sleep(0.02)
        return web.json_response({"output": "yes", "trace": {"estimated_cost_usd": 1}})

    App.url = http_server(handle_request)
    App.suite = lambda count: build_recorded_suite(*[{}] * count, target={"url": App.url})
    return App


def read_run_id(process):
    """Read the ID of the started run from the stderr of `process`."""
    return next(line.split()[1].rstrip(":") for line in process.stderr if line.startswith("Run "))


def test_suite_file_is_gated_by_server_and_exported_in_every_format(remote_cli):
    file = remote_cli.write_suite(
        build_recorded_suite("yes", "no", policy=build_pass_rate_policy(0.9))
    )
    out_flags = [
        part for name in ("r.json", "r.xml", "r.html", "r.csv") for part in ("--out", name)
    ]

    result = remote_cli("run", file, "--branch", "fix", "--label", "job=7", *out_flags, exit_code=1)

    report = json.loads((remote_cli.directory / "r.json").read_text())
    assert [case["status"] for case in report["cases"]] == ["passed", "failed"]
    assert (report["branch"], report["labels"]) == ("fix", {"job": "7"})
    assert report["summary"]["new_spend_usd"] in (0, None)
    assert JUnitXml.fromfile(str(remote_cli.directory / "r.xml")).failures == 2
    assert f"/runs/{report['run_id']}" in result.stderr
    assert remote_cli.get_report("gate", report["run_id"][:8], "--wait", 5, exit_code=1) == report
    assert remote_cli.get_report("export", report["run_id"]) == report


def test_python_runs_on_client_and_is_scored_by_server(remote_cli, team_server):
    (remote_cli.directory / "mine.py").write_text(CODE)
    remote_cli.env["EVALWORKS_PYTHON"] = sys.executable
    check = {"type": "python", "function": "mine:length", "threshold": 50, "weight": 3}
    suite = build_recorded_suite({}, {}, {}, target={"python": "mine:answer"})
    suite["assertions"].append(check)

    report = remote_cli.get_report(
        "run", remote_cli.write_suite(suite), "--samples", 2, exit_code=3
    )

    first, _, error_case = report["cases"]
    assert (first["status"], first["score"], len(first["samples"])) == ("passed", 70, 2)
    sample = first["samples"][0]
    assert sample["assertions"][1]["details"] == {"returned": {"n": 14}}
    assert sample["trace"]["spans"][0]["tool_name"] == "look"
    assert sample["context"] == [{"text": "t", "id": "d"}]
    assert error_case["samples"][0]["assertions"][1]["evaluator"]["status"] == "error"
    assert "a secret" not in json.dumps(report)
    assert (
        team_server.call_api(f"remote/runs/{report['run_id']}/")["spent_usd"] == 6 * 0.25 + 4 * 0.5
    )


def test_conversation_keeps_its_turns(remote_cli, mock_provider):
    turns = [{"user": "one", "assertions": [{"type": "contains", "value": "one"}]}, {"user": "yes"}]
    suite = build_live_suite(
        mock_provider.url, {"input": None, "turns": turns}, provider={"limits": {"concurrency": 1}}
    )

    report = remote_cli.get_report("run", remote_cli.write_suite(suite))

    assert [turn["output"] for turn in report["cases"][0]["samples"][0]["turns"]] == ["one", "yes"]


def test_judge_defined_only_in_file_is_unavailable_and_not_called(remote_cli, http_server):
    calls = []

    async def handle_judge(request):
        calls.append(request.path)
        return build_completion("{}")

    suite = build_recorded_suite(
        "yes",
        providers={"mine": {"base_url": http_server(handle_judge)}},
        judge="mine/model",
        assertions=[{"type": "llm_judge", "criteria": "Polite"}],
    )

    result = remote_cli("run", remote_cli.write_suite(suite), exit_code=3)

    assert "judged by mine/model will be unavailable" in result.stderr
    assert "not with the one in this file" in result.stderr
    assert not calls


def test_cases_upload_in_batches_and_flags_select_them(remote_cli):
    cases = [
        {"output": "no" if n == 1100 else "yes", "metadata": {"odd": n % 2}} for n in range(1200)
    ]
    file = remote_cli.write_suite(build_recorded_suite(*cases))

    full_report = remote_cli.get_report("run", file, exit_code=1)
    failed_report = remote_cli.get_report(
        "run", file, "--failed-in", full_report["run_id"], exit_code=1
    )
    filtered_report = remote_cli.get_report("run", file, "--filter", "odd=1", "--limit", 2)

    assert full_report["summary"]["passed"] == 1199
    assert [case["id"] for case in failed_report["cases"]] == ["c1101"]
    assert ([case["id"] for case in filtered_report["cases"]], filtered_report["partial"]) == (
        ["c2", "c4"],
        True,
    )


def test_stored_suite_runs_on_server(remote_cli):
    remote_cli("run", remote_cli.write_suite(build_recorded_suite("yes", "no")), exit_code=1)

    report = remote_cli.get_report(
        "run", remote_cli.suite_name, "--limit", 1, "--label", "a=b", "--commit", "abc"
    )

    assert (report["summary"]["passed"], report["labels"], report["commit"]) == (
        1,
        {"a": "b"},
        "abc",
    )


def test_stored_suite_without_target_url_is_rejected(remote_cli, team_server, target_app):
    first = remote_cli("run", remote_cli.write_suite(target_app.suite(1)))

    code = remote_cli.get_error_code("run", remote_cli.suite_name)

    assert "has no target on the server" in first.stderr
    assert code == "no_target"
    assert len(team_server.call_api(f"runs/?suite={remote_cli.suite_name}")["results"]) == 1


def test_recorded_outputs_are_compared_with_baseline_flag(remote_cli, target_app):
    no_regression = build_policy({"type": "no_regression", "max_regressed": 0}) | {
        "schema_version": 2
    }
    baseline_id = remote_cli.get_report("run", remote_cli.write_suite(target_app.suite(2)))[
        "run_id"
    ]
    file = remote_cli.write_suite(target_app.suite(2) | {"policy": no_regression})
    lines = [{"case_id": "c1", "output": "yes"}, {"case_id": "c2", "output": "no"}]
    (remote_cli.directory / "outputs.jsonl").write_text("\n".join(map(json.dumps, lines)))

    report = remote_cli.get_report(
        "run", file, "--outputs", "outputs.jsonl", "--baseline", baseline_id, exit_code=1
    )

    assert [rule["status"] for rule in report["quality_policy"]["rules"]] == ["failed"]
    assert (report["target"], len(target_app.received_inputs)) == ("recorded outputs", 2)
    remote_cli.suite_name += "-other"
    file = remote_cli.write_suite(target_app.suite(1))
    code = remote_cli.get_error_code("run", file, "--baseline", baseline_id)
    assert code == "baseline_suite_mismatch"


def test_target_flag_selects_target_by_name(remote_cli, target_app):
    targets = [{"name": "a", "model": "nowhere/m"}, {"name": "b", "url": target_app.url}]
    file = remote_cli.write_suite(build_recorded_suite({}, targets=targets))

    assert remote_cli.get_error_code("run", file) == "multiple_targets"
    assert remote_cli.get_report("run", file, "--target", "b")["summary"]["passed"] == 1


def test_cost_limit_stops_run_and_resume_repeats_no_call(remote_cli, target_app):
    file = remote_cli.write_suite(target_app.suite(12))

    stopped = remote_cli.get_report("run", file, "--max-cost", 3, "--concurrency", 1, exit_code=3)
    assert (stopped["stop_reason"]["type"], len(target_app.received_inputs)) == ("cost_limit", 3)
    assert remote_cli.get_error_code("resume", stopped["run_id"]) == "cost_limit_reached"
    resumed = remote_cli.get_report("resume", stopped["run_id"], "--max-cost", 100)

    assert (resumed["summary"]["passed"], len(target_app.received_inputs)) == (12, 12)


def test_killed_client_run_stops_and_resumes_only_with_same_file(
    remote_cli, team_server, target_app
):
    target_app.blocked_inputs.add("question 10")
    process = remote_cli.start_process("run", remote_cli.write_suite(target_app.suite(10)))
    key = read_run_id(process)
    wait_until(lambda: len(team_server.call_api(f"remote/runs/{key}/answers/")["cases"]) == 1)
    process.kill()
    target_app.blocked_inputs.clear()

    # The list endpoint does not detect dead clients, so this waits for the sweep.
    wait_until(
        lambda: (
            team_server.call_api(f"runs/?suite={remote_cli.suite_name}")["results"][0]["state"]
            == "stopped"
        )
    )
    remote_cli.write_suite(target_app.suite(11))
    assert remote_cli.get_error_code("resume", key) == "fingerprint_mismatch"
    remote_cli.write_suite(target_app.suite(10))

    assert remote_cli.get_report("resume", key)["summary"]["passed"] == 10
    assert target_app.received_inputs[10:] == ["question 10"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_cancels_run_and_writes_report(remote_cli, target_app, ending):
    target_app.blocked_inputs.add("question 2")
    process = remote_cli.start_process(
        "run", remote_cli.write_suite(target_app.suite(2)), "--format", "json"
    )
    wait_until(lambda: len(target_app.received_inputs) == 2)

    process.send_signal(ending)

    out, err = process.communicate(timeout=60)
    assert (process.returncode, json.loads(out)["state"]) == (3, "cancelled"), err
    assert "Traceback" not in err


def test_run_cancelled_by_another_client_stops_calling_target(remote_cli, team_server, target_app):
    target_app.blocked_inputs.update(f"question {number}" for number in range(2, 10))
    file = remote_cli.write_suite(target_app.suite(9))
    process = remote_cli.start_process("run", file, "--concurrency", "1", "--timeout-seconds", "1")
    key = read_run_id(process)

    remote_cli("cancel", key)

    assert "is cancelled" in process.communicate(timeout=60)[1]
    assert len(target_app.received_inputs) < 9


def test_run_survives_server_restart(remote_cli, team_server, target_app):
    target_app.blocked_inputs.add("question 20")
    process = remote_cli.start_process(
        "run", remote_cli.write_suite(target_app.suite(20)), "--format", "json"
    )
    wait_until(lambda: len(target_app.received_inputs) == 20)

    team_server.kill_process()
    target_app.blocked_inputs.clear()
    team_server.start_process()

    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    assert (json.loads(out)["summary"]["passed"], len(target_app.received_inputs)) == (20, 20)


def test_run_survives_lost_responses_behind_prefixed_proxy(
    remote_cli, team_server, target_app, http_server
):
    seen = set()

    async def handle_proxy_request(request):
        body, path = await request.read(), request.path_qs.partition("/evals")[2]
        names = ("Authorization", "Content-Type", "Idempotency-Key")
        headers = {name: request.headers[name] for name in names if name in request.headers}
        async with aiohttp.request(
            request.method, team_server.url + path, data=body, headers=headers
        ) as response:
            content = await response.read()
        if (request_key := (request.method, path, body)) not in seen:
            seen.add(request_key)
            request.transport.abort()
        return web.Response(body=content, status=response.status)

    remote_cli.env["EVALWORKS_SERVER"] = http_server(handle_proxy_request) + "/evals/"
    report = remote_cli.get_report("run", remote_cli.write_suite(target_app.suite(3)))
    remote_cli(
        "run",
        remote_cli.write_suite(build_recorded_suite("yes", policy=build_pass_rate_policy(1))),
        "--update-policy",
    )
    remote_cli("run", remote_cli.suite_name)

    assert (report["summary"]["passed"], len(target_app.received_inputs)) == (3, 3)
    assert team_server.call_api(f"remote/runs/{report['run_id']}/")["spent_usd"] == 3
    assert len(team_server.call_api(f"runs/?suite={remote_cli.suite_name}")["results"]) == 3


def test_token_is_not_sent_to_redirect_location(remote_cli, http_server):
    received_headers = []

    async def record_request(request):
        received_headers.append(request.headers)
        return web.json_response({})

    async def redirect_request(request):
        raise web.HTTPTemporaryRedirect(redirect_url)

    redirect_url = http_server(record_request)

    url = http_server(redirect_request)

    assert remote_cli.get_error_code("gate", "latest", "--server", url) == "redirected"
    assert not received_headers


def test_unreachable_server_exits_with_code_3(remote_cli, target_app, monkeypatch):
    monkeypatch.setattr(connection, "INITIAL_RETRY_TIMEOUT_SECONDS", 0.1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"

        result = remote_cli(
            "run", remote_cli.write_suite(target_app.suite(1)), "--server", url, exit_code=3
        )

    assert "could not be reached" in result.stderr
    assert not target_app.received_inputs


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["--token", "wrong"], "invalid_token"),
        (["--token", ""], "token_required"),
        (["--server", "evals.example.com"], "invalid_server_url"),
        (["--baseline", "zzz"], "run_not_found"),
        (["--baseline", "suite.json"], "baseline_file_not_allowed"),
        (["--dry-run"], "local_only"),
        (["--reuse"], "reuse_not_allowed"),
        (["--update-policy"], "policy_required"),
        (["--filter", "no=match"], "no_case_selected"),
        (["--failed-in", "zzz"], "run_not_found"),
    ],
)
def test_invalid_flags_do_not_call_target(remote_cli, target_app, flags, code):
    file = remote_cli.write_suite(target_app.suite(1))

    assert remote_cli.get_error_code("run", file, *flags) == code
    assert not target_app.received_inputs


def test_token_flag_requires_server(remote_cli, target_app):
    file = remote_cli.write_suite(target_app.suite(1))

    result = remote_cli("run", file, "--server", "", "--token", "t", exit_code=2)

    assert "--token needs --server" in result.stderr
    assert not target_app.received_inputs


def test_stored_suite_rejects_target_url(remote_cli, target_app):
    code = remote_cli.get_error_code("run", "stored", "--target", target_app.url)

    assert code == "suite_file_required"
