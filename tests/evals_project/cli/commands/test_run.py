"""`evalworks run` and related commands, as subprocesses."""

import json
import os
import pty
import signal
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest

from runs.models import Outcome, Run
from suites.models import CaseSet
from tests.support.cli import get_usage_error, invoke_command
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_policy,
    build_recorded_suite,
)
from tests.support.services import wait_until
from tests.support.workload import Workload

REPORT_SCHEMA = json.loads(files("runs").joinpath("reports/report.schema.json").read_text())
EXAMPLES_DIRECTORY = Path(__file__).parents[4] / "examples"


def test_starter_suite_passes_and_is_not_overwritten(evalworks):
    evalworks("init")

    assert "GATE PASSED" in evalworks("run", "suite.yaml").stdout
    assert "already exists" in evalworks("init", exit_code=2).stderr


@pytest.mark.parametrize(
    ("suite", "code"),
    [
        (build_recorded_suite("yes"), 0),
        (build_recorded_suite("no"), 1),
        (
            build_recorded_suite(
                "yes", policy=build_policy({"type": "total_cost_usd", "maximum": 1})
            ),
            3,
        ),
    ],
)
def test_run_and_gate_exit_with_gate_code_and_write_reports(evalworks, suite_file, suite, code):
    report = evalworks.get_report(
        "run", suite_file(suite), "--out", "out/a.json", "--format", "json", exit_code=code
    )

    jsonschema.validate(report, REPORT_SCHEMA)
    assert json.loads((evalworks.directory / "out/a.json").read_text()) == report
    assert evalworks.get_report("gate", report["run_id"][:6], exit_code=code) == report
    assert json.loads(evalworks("export", "latest").stdout) == report


@pytest.mark.parametrize(
    ("arguments", "code", "named_value"),
    [
        (("run", "nothing"), "suite_not_found", '"nothing"'),
        (("run", "nothing", "--out", "a.json"), "suite_not_found", '"nothing"'),
        (("run", "suite.json", "--format", "jsno"), "unknown_format", '"json"'),
        (("run", "suite.json", "--out", "."), "unwritable_output", "--out"),
        (("run", "suite.json", "--filter", "kind=none"), "no_case_selected", "metadata"),
        (("run", "suite.json", "--target", "openai/gpt-4o-mini"), "missing_key", "OPENAI_API_KEY"),
        (("gate", "latest"), "run_not_found", "latest"),
    ],
)
def test_usage_error_exits_2_and_starts_no_run(
    transactional_db, suite_file, monkeypatch, arguments, code, named_value
):
    monkeypatch.chdir(suite_file(build_recorded_suite("yes")).parent)

    error = get_usage_error(*arguments)

    assert error.code == code
    assert named_value in str(error)
    assert not Run.objects.exists()


def test_flag_out_of_range_exits_2_and_starts_no_run(db, suite_file):
    result = invoke_command("run", suite_file(build_recorded_suite("yes")), "--concurrency", 0)

    assert (result.exit_code, Run.objects.exists()) == (2, False)
    assert "--concurrency" in result.stderr


def test_all_file_errors_are_reported_before_any_call(evalworks, suite_file, mock_provider):
    suite = build_live_suite(
        mock_provider.url, "a", {"input": "b", "expectd": "x"}, policy=build_pass_rate_policy(95)
    )
    suite["assertions"] = [{"type": "regex", "value": "("}]

    output = evalworks("run", suite_file(suite), exit_code=2).stderr

    for part in ("suite.json", "assertions[0]", "policy.rules[0].minimum", '"c2"', '"expected"'):
        assert part in output
    assert (mock_provider.stats, CaseSet.objects.count()) == ({}, 0)


def test_console_shows_gate_then_rules_then_failures(evalworks, suite_file):
    answers = ["yes", "no \x1b[31m\n::error::card 4532 0151 1283 0366"]

    output = evalworks(
        "run",
        suite_file(build_recorded_suite(*answers, policy=build_pass_rate_policy(0.9))),
        exit_code=1,
    ).stdout

    # The run's random ID may contain "c2" or "0151".
    output = output.replace(Run.objects.get().short_key, "")
    parts = ["GATE FAILED", "50%", "needs at least 90%", "Cases: c2", "failed  c2"]
    parts += ["[card]", "contains:"]
    indexes = [output.index(part) for part in parts]
    assert indexes == sorted(indexes)
    assert not any(part in output for part in ("\x1b", "\n::", "0151"))


def test_progress_bar_is_shown_only_on_terminal(evalworks, suite_file, mock_provider):
    mock_provider.behaviour = {"*": {"latency_ms": 100}}
    suite = suite_file(build_live_suite(mock_provider.url, *["yes"] * 6))
    master_fd, terminal_fd = pty.openpty()

    evalworks.start_process(
        "run", suite, "--concurrency", 1, stderr=terminal_fd, env={"TERM": "xterm"}
    ).wait()

    assert b"/6" in os.read(master_fd, 1 << 16)
    assert "\x1b" not in evalworks("run", suite).stderr


def test_a_stored_suite_runs_by_name(evalworks, suite_file):
    evalworks(
        "run", suite_file(build_recorded_suite("yes", "no", policy=build_pass_rate_policy(0.5)))
    )

    assert evalworks.get_report("run", "suite")["summary"]["cases"] == 2


def test_stored_suite_with_python_is_rejected_before_any_call(evalworks, suite_file, mock_provider):
    suite_file("def check(output):\n    return True\n", "checks.py")
    python = [{"type": "python", "function": "checks:check"}]
    evalworks("run", suite_file(build_live_suite(mock_provider.url, "yes", assertions=python)))

    assert get_usage_error("run", "suite").code == "suite_file_required"
    assert (Run.objects.count(), mock_provider.stats["model"]["calls"]) == (1, 1)


def test_unresolvable_references_exit_2(evalworks, run_suite, suite_file):
    run_suite(build_recorded_suite("no"))
    other = suite_file(build_recorded_suite("no", name="other"), "other.json")

    for arguments, code in [
        (["run", other, "--failed-in", "latest"], "suite_mismatch"),
        (["run", other, "--out", other / "report.json"], "unwritable_output"),
        (["run", "\udcff"], "suite_not_found"),
        (["gate", "\udcff"], "run_not_found"),
        (["retry", "latest", "--case", "\udcff"], "case_not_found"),
    ]:
        assert get_usage_error(*arguments).code == code
    # Only a real process shows that an argument that is not UTF-8 can be printed.
    assert "Traceback" not in evalworks("run", "\udcff", exit_code=2).stderr
    assert Run.objects.count() == 1


def test_dry_run_warns_when_run_would_be_rejected(evalworks, suite_file):
    path = suite_file(build_recorded_suite({}, target={"model": "nowhere/model"}))

    result = evalworks("run", path, "--dry-run")

    assert "A run would be refused" in result.stderr


def test_filtered_run_is_marked_partial(evalworks, suite_file):
    cases = [{"output": text, "metadata": {"n": n % 2}} for n, text in enumerate(["no", "yes"] * 2)]
    suite = suite_file(build_recorded_suite(*cases))
    full_report = evalworks.get_report("run", suite, "--limit", 4, exit_code=1)

    def run_case_ids(*flags, exit_code):
        report = evalworks.get_report("run", suite, *flags, exit_code=exit_code)
        assert report["partial"]
        return [case["id"] for case in report["cases"]]

    assert not full_report["partial"]
    assert run_case_ids("--filter", "n=1", exit_code=0) == ["c2", "c4"]
    assert run_case_ids("--failed-in", full_report["run_id"], exit_code=1) == ["c1", "c3"]
    assert run_case_ids("--filter", "n=1", "--limit", 1, exit_code=0) == ["c2"]


def test_model_override_keeps_prompt_and_does_not_change_suite(
    evalworks, suite_file, mock_provider
):
    suite = suite_file(
        build_live_suite(
            mock_provider.url, "q", target={"model": "local/a", "prompt": "yes {{input}}"}
        )
    )
    evalworks("run", suite)

    report = evalworks.get_report("run", suite, "--target", "local/b")

    assert (report["target"], report["cases"][0]["samples"][0]["output"]) == ("local/b", "yes q")
    assert evalworks.get_report("run", "suite")["target"] == "local/a"


def test_dry_run_counts_calls_without_making_them(evalworks, suite_file, mock_provider):
    assertions = [{"type": "llm_judge", "criteria": "Polite.", "name": name} for name in "ab"]
    suite = build_live_suite(
        mock_provider.url,
        *"abc",
        assertions=assertions,
        judge="local/judge",
        sampling={"samples": 2},
    )
    suite["providers"]["local"]["prices"] = {"model": {"input": 0, "output": 4000}}

    estimate = evalworks.get_report("run", suite_file(suite), "--dry-run")

    assert [(entry["calls"], entry["cost_usd"]) for entry in estimate["calls"]] == [
        (6, 6),
        (6, None),
    ]
    assert (estimate["total_cost_usd"], mock_provider.stats, Run.objects.count()) == (None, {}, 0)


def test_resume_warns_that_file_changes_are_not_used(evalworks, suite_file, mock_provider):
    mock_provider.behaviour["model"] = {"status": 401}
    path = suite_file(build_live_suite(mock_provider.url, "yes"))
    assert f"If the fix is in {path}, run that again" in evalworks("run", path, exit_code=3).stderr
    mock_provider.behaviour.clear()
    path.touch()

    output = evalworks("resume", "latest", env={"CI": ""}).stderr

    assert "does not use the changes" in output
    assert f"at http://127.0.0.1:8000/runs/{Run.objects.get().key}" in output
    assert "suite · local/model · prompt v1" in evalworks("runs").stdout


def test_max_cost_warns_about_unpriced_model(evalworks, suite_file, mock_provider):
    output = evalworks(
        "run", suite_file(build_live_suite(mock_provider.url, "yes")), "--max-cost", 1
    ).stderr

    assert output.startswith("Warning: The cost limit cannot count local/model")


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_cancels_run_and_resume_completes_it(
    evalworks, suite_file, http_server, interrupt
):
    workload = Workload(http_server)
    workload.mock.behaviour = {"*": {"latency_ms": 100}}
    workload.set_call_allowance(8)
    process = evalworks.start_process(
        "run", suite_file(build_live_suite(workload.url, *["yes"] * 200)), "--format", "json"
    )
    wait_until(Outcome.objects.exists)

    process.send_signal(interrupt)
    workload.release_calls()

    stdout, stderr = process.communicate()
    assert (process.returncode, json.loads(stdout)["state"]) == (3, "cancelled")
    assert "evalworks resume" in stderr
    workload.mock.behaviour = {}
    assert evalworks.get_report("resume", "latest")["summary"]["passed"] == 200


def test_retry_and_regrade_from_the_command_line(evalworks, suite_file, mock_provider):
    mock_provider.behaviour = {"*": {"status": 500}}
    evalworks(
        "run", suite_file(build_live_suite(mock_provider.url, "yes")), "--retries", 0, exit_code=1
    )
    mock_provider.behaviour = {}

    assert evalworks.get_report("retry", "latest", "--errors")["summary"]["retried_cases"] == 1

    suite_file(
        build_live_suite(mock_provider.url, "yes", assertions=[{"type": "contains", "value": "no"}])
    )
    assert evalworks.get_report("regrade", "latest", exit_code=1)["summary"]["failed"] == 1
    assert mock_provider.stats["model"]["calls"] == 2


def test_user_django_settings_are_ignored(evalworks, suite_file):
    user_environment = {
        "DJANGO_SETTINGS_MODULE": "their.settings",
        "DATABASE_URL": "postgres://nowhere/x",
    }
    (evalworks.directory / "policies.py").write_text("raise SystemExit(9)")

    assert evalworks.get_report(
        "run", suite_file(build_recorded_suite("yes")), env=user_environment
    )["passed"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("EVALWORKS_LEASE_SECONDS", "0"),
        ("EVALWORKS_LEASE_SECONDS", "soon"),
        ("EVALWORKS_DATABASE_URL", "nonsense://me:hidden-password@127.0.0.1/x"),
    ],
)
def test_invalid_setting_error_names_variable_without_value(evalworks, name, value):
    output = evalworks("runs", env={name: value}, exit_code=2).stderr

    assert output.startswith(f"Error: {name} must be")
    assert "hidden-password" not in output


def test_concurrent_commands_create_one_gitignored_home(evalworks, suite_file, tmp_path):
    environment = {"EVALWORKS_HOME": str(tmp_path / "new"), "EVALWORKS_DATABASE_URL": ""}
    suite = suite_file(build_recorded_suite("yes", policy=build_pass_rate_policy(1)))

    processes = [evalworks.start_process("run", suite, env=environment) for _ in range(3)]

    assert [
        (process.communicate()[1].count("Error"), process.returncode) for process in processes
    ] == [(0, 0)] * 3
    assert (tmp_path / "new/.gitignore").read_text() == "*\n"


@pytest.mark.parametrize(
    ("example", "code", "verdict"),
    [
        ("support-bot", 0, "ship_ready"),
        ("invoices", 1, "needs_work"),
        ("docs-qa", 1, "needs_work"),
        ("booking-agent", 1, "blocked"),
        ("tone", 3, None),
        ("brand-voice", 3, None),
    ],
)
def test_each_example_has_documented_verdict(evalworks, example, code, verdict):
    report = evalworks.get_report(
        "run", EXAMPLES_DIRECTORY / example / "suite.yaml", exit_code=code
    )

    jsonschema.validate(report, REPORT_SCHEMA)
    assert report["verdict"] == verdict
