"""The CLI and the API accept and reject the same requests, because both call runs.services."""

import pytest
from django.utils import timezone

from runs.lifecycle.transitions import DELETION_REASON, cancel_run
from runs.models import Run
from suites.models import RegisteredTarget, Suite
from tests.support.api import get_problem_codes
from tests.support.cli import get_usage_error, invoke_command
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run

PRICES = {"prices": {"input": 1000, "output": 1000}}
# The CLI arguments, and the API path and body, of each request.
REQUESTS = {
    "start": (["run", "suite"], "runs/", {"suite": "suite"}),
    "resume": (["resume", "latest"], "runs/latest/resume/", {}),
    "retry": (["retry", "latest", "--errors"], "runs/latest/retry/", {"errors": True}),
    "retry_case": (["retry", "latest", "--case", "c1"], "runs/latest/retry/", {"cases": ["c1"]}),
    "regrade": (["regrade", "latest"], "runs/latest/regrade/", {}),
}


@pytest.fixture
def editor(transactional_db, api_as, monkeypatch):
    monkeypatch.setattr("runs.tasks.enqueue_run", lambda run_id: None)
    # In-process commands must not replace pytest's signal handlers.
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    return api_as("editor")


@pytest.fixture
def assert_rejected(editor):
    def assert_both_reject(request_name, code, status, *flags, **fields):
        arguments, path, body = REQUESTS[request_name]
        runs = Run.objects.values_list("key", "state", "revision", "options")
        runs_before = list(runs.all())

        assert get_usage_error(*arguments, *flags).code == code
        response = editor.post(path, body | fields, expect=status)

        assert list(get_problem_codes(response).values()) == [code]
        assert list(runs.all()) == runs_before

    return assert_both_reject


def test_archived_suite_is_rejected(assert_rejected, run_suite, queue_suite, suite_file):
    suite = build_recorded_suite("yes")
    run_suite(suite)
    Suite.objects.update(archived_at=timezone.now())

    assert_rejected("start", "suite_archived", 400)
    assert_rejected("regrade", "suite_archived", 400)
    assert_rejected("retry_case", "suite_archived", 400)
    assert get_usage_error("run", suite_file(suite)).code == "suite_archived"
    cancel_run(run=queue_suite(suite))
    assert_rejected("resume", "suite_archived", 409)
    assert_rejected("retry", "suite_archived", 409)


def test_spent_cost_limit_is_rejected(assert_rejected, run_suite, mock_provider):
    suite = build_live_suite(mock_provider.url, *["yes"] * 12, provider=PRICES)
    run = run_suite(suite, max_cost_usd=0.0001, concurrency=1)

    assert_rejected("resume", "cost_limit_reached", 409)
    assert_rejected("retry", "cost_limit_reached", 409)
    assert_rejected("retry_case", "cost_limit_reached", 400)
    assert invoke_command("resume", "latest", "--max-cost", 100).exit_code == 0
    run.refresh_from_db()
    assert run.state == Run.State.COMPLETED


def test_active_run_is_not_regraded(assert_rejected, queue_suite):
    queue_suite(build_recorded_suite("yes"))

    assert_rejected("regrade", "run_active", 409)


def test_run_being_deleted_is_rejected_whatever_its_message(assert_rejected, run_suite):
    run_suite(build_recorded_suite("yes"))
    Run.objects.update(state=Run.State.STOPPED, stop_reason=DELETION_REASON | {"message": "Old."})

    assert_rejected("regrade", "run_being_deleted", 400)
    assert_rejected("resume", "run_being_deleted", 409)


@pytest.mark.parametrize("request_name", ["start", "regrade"])
def test_unusable_judge_override_is_rejected(assert_rejected, run_suite, request_name):
    run_suite(build_recorded_suite("yes"))

    assert_rejected(request_name, "provider_not_found", 400, "--judge", "no/one", judge="no/one")


def test_remote_suite_without_target_is_rejected(assert_rejected, run_suite):
    # A nested key named "output" is not a recorded output.
    run_suite(build_recorded_suite({"metadata": {"output": "yes"}}))
    Run.objects.update(remote=True)

    assert_rejected("start", "no_target", 400)


def test_regrade_inherits_options(editor, run_suite):
    run = run_suite(build_recorded_suite("yes"), max_cost_usd=5)

    assert invoke_command("regrade", run.key, "--concurrency", 3).exit_code == 0
    editor.post(f"runs/{run.key}/regrade/", expect=202)

    regrades = Run.objects.filter(regraded_from=run.key).order_by("pk")
    assert [regrade.options for regrade in regrades] == [
        run.options | {"concurrency": 3},
        run.options,
    ]


def test_cli_regrade_reuses_calls_only_with_flag(editor, run_suite):
    run = run_suite(build_recorded_suite("yes"), reuse=True)

    assert invoke_command("regrade", run.key).exit_code == 0
    assert invoke_command("regrade", run.key, "--reuse").exit_code == 0

    regrades = Run.objects.filter(regraded_from=run.key).order_by("pk")
    assert [regrade.options["reuse"] for regrade in regrades] == [False, True]


def test_run_stopped_at_cost_limit_is_regraded(editor, run_suite, mock_provider):
    suite = build_live_suite(mock_provider.url, *["yes"] * 4, provider=PRICES)
    run = run_suite(suite, max_cost_usd=0.0001, concurrency=1)
    assert run.stop_type == "cost_limit"

    invoke_command("regrade", run.key)

    regrade = Run.objects.get(regraded_from=run.key)
    assert (regrade.state, regrade.summary["passed"]) == ("completed", run.summary["passed"])
    assert regrade.omitted_case_count == 4 - run.summary["passed"] > 0


def test_registered_target_is_resolved_by_name(editor, run_suite, mock_provider):
    run_suite(build_live_suite(mock_provider.url, "yes"))
    RegisteredTarget.objects.create(name="staging", settings={"model": "local/staging"})

    assert invoke_command("run", "suite", "--target", "staging").exit_code == 0
    editor.post("runs/", {"suite": "suite", "target": "staging"}, expect=202)

    api_run, cli_run = Run.objects.order_by("-pk")[:2]
    assert (cli_run.target, cli_run.overrides) == ("local/staging", {"target": "staging"})
    assert (execute_run(api_run).plan, api_run.overrides) == (cli_run.plan, cli_run.overrides)
