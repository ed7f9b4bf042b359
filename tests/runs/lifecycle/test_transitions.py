import json

import pytest

from engine.core.answers import Answer
from engine.core.exceptions import ConflictError, InvalidInputError
from engine.core.settings import Options, Sampling
from policies.gate import get_exit_code
from policies.services import create_policy_version
from runs.execution.jobs import LeaseManager, load_jobs
from runs.execution.scheduler import list_pending_run_ids
from runs.execution.writer import JobStep, ResultWriter
from runs.lifecycle import creation
from runs.lifecycle.creation import RunOrigin
from runs.lifecycle.deletion import delete_run
from runs.lifecycle.owners import create_owner_id
from runs.lifecycle.transitions import cancel_run, recover_abandoned_work, reopen_cases, reopen_run
from runs.models import AnswerRecord, Chunk, Outcome, Run
from runs.preflight.drafts import create_run_from_draft, open_draft
from runs.preflight.overrides import CaseSelection
from runs.reports.agentic import render_agentic_report
from runs.reports.report import Report
from runs.results.records import load_current_answers
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_recorded_suite,
    execute_run,
    expect_error,
    get_report,
)

ONE_USD_PER_CALL = {"prices": {"input": 0, "output": 1_000_000}}


def test_rejected_key_stops_run_and_resume_completes_it(run_suite, mock_provider):
    mock_provider.behaviour = {"*": {"status": 401}}
    run = run_suite(build_live_suite(mock_provider.url, *["yes"] * 50), concurrency=2)

    assert (run.state, run.summary["undecided"], get_exit_code(run.gate)) == ("stopped", 50, 3)
    assert mock_provider.stats["model"]["calls"] <= 2

    mock_provider.behaviour = {}
    reopen_run(run=run)

    assert (execute_run(run).state, run.status, run.stop_reason) == ("completed", "passed", None)
    assert [entry.cause for entry in run.gate_history.all()][:2] == ["Run finished", "Resumed"]


def test_max_cost_stops_the_run_and_counts_across_resumes(run_suite, mock_provider):
    suite = build_live_suite(mock_provider.url, *["yes"] * 10, provider=ONE_USD_PER_CALL)
    run = run_suite(suite, concurrency=1, max_cost_usd=3)
    assert (run.stop_reason["type"], mock_provider.stats["model"]["calls"]) == ("cost_limit", 3)

    reopen_run(run=run, changes={"max_cost_usd": 5})
    assert (execute_run(run).state, mock_provider.stats["model"]["calls"]) == ("stopped", 5)

    reopen_run(run=run, changes={"max_cost_usd": 10})
    assert (execute_run(run).state, run.summary["new_spend_usd"]) == ("completed", 10)


def test_cancel_keeps_results_and_leaves_gate_unavailable(queue_suite, mock_provider):
    mock_provider.behaviour = {"*": {"latency_ms": 50}}
    run = queue_suite(
        build_live_suite(mock_provider.url, *["yes"] * 400, policy=build_pass_rate_policy(0)),
        concurrency=2,
    )

    def cancel_after_first_result(status_counts):
        if status_counts and (current_run := Run.objects.get()).is_active:
            cancel_run(run=current_run)

    execute_run(run, progress=cancel_after_first_result)

    assert (run.state, run.status) == ("cancelled", "unavailable")
    assert 0 < run.summary["passed"] == Outcome.objects.count() < 400


def test_resume_and_retry_reject_running_run(queue_suite):
    run = queue_suite(build_recorded_suite("yes"))
    Run.objects.update(owner_id=create_owner_id())

    for action in (reopen_run, lambda run: reopen_cases(run=run, cases=["c1"])):
        with expect_error(ConflictError, "run_active"):
            action(run=run)


def test_worker_with_expired_lease_cannot_write(queue_suite):
    run = queue_suite(build_recorded_suite("yes"))
    stale_leases = LeaseManager(run, "elsewhere 1 0")
    lease = stale_leases.claim_chunk()
    stale_leases.active_leases.add(lease)
    [job] = load_jobs(run, lease, 1)
    Chunk.objects.update(expires_at=run.created_at)
    recover_abandoned_work()
    assert LeaseManager(run, "elsewhere 2 0").claim_chunk().attempt == 2

    ResultWriter(stale_leases, Sampling(), lambda: 0).write([JobStep(job, Answer("late"))])

    assert lease.is_lost
    assert not AnswerRecord.objects.exists()


def test_renewed_lease_is_not_released(queue_suite):
    run = queue_suite(build_recorded_suite("yes"))
    leases = LeaseManager(run, "elsewhere 1 0")
    leases.active_leases.add(leases.claim_chunk())
    Chunk.objects.update(expires_at=run.created_at)

    leases.renew_leases()
    recover_abandoned_work()

    assert Chunk.objects.get().state == "leased"


def test_retry_supersedes_records_and_keeps_policy_version(run_suite, mock_provider):
    mock_provider.behaviour = {"*": {"text": "no"}}
    run = run_suite(
        build_live_suite(mock_provider.url, "yes", "yes", policy=build_pass_rate_policy(0.5))
    )
    create_policy_version(suite=run.suite, definition=build_pass_rate_policy(1))
    mock_provider.behaviour = {}

    reopen_cases(run=run, cases=["c2"])

    report = get_report(execute_run(run))
    assert [case["status"] for case in report["cases"]] == ["failed", "passed"]
    assert (report["status"], report["quality_policy"]["policy_version"]) == ("passed", 1)
    assert report["summary"]["retried_cases"] == 1
    assert AnswerRecord.objects.filter(output="no").count() == 2
    assert [entry.gate["status"] for entry in run.gate_history.all()] == [
        "passed",
        "unavailable",
        "failed",
    ]


def test_retrying_errors_repeats_only_failed_samples(run_suite, mock_provider):
    mock_provider.behaviour = {"*": {"status": 500, "fail_rate": 0.3}}
    run = run_suite(
        build_live_suite(mock_provider.url, *["yes"] * 30, sampling={"samples": 3}), retries=0
    )
    mock_provider.behaviour = {}

    reopen_cases(run=run, errors=True)

    stats = mock_provider.stats["model"]
    assert execute_run(run).summary["passed"] == Outcome.current.count() == 30
    assert stats["calls"] == 90 + stats["failures"] > 90
    assert run.summary["answers"] == 90


def test_retrying_an_unknown_case_changes_nothing(run_suite):
    run = run_suite(build_recorded_suite("yes"))

    with expect_error(InvalidInputError, "case_not_found", case="nope"):
        reopen_cases(run=run, cases=["c1", "nope"])

    assert get_report(run)["status"] == "passed"


def test_regrade_scores_stored_answers_with_current_assertions(
    run_suite, suite_file, mock_provider
):
    source_run = run_suite(build_live_suite(mock_provider.url, "apple", "pear", "plum"))
    current_suite = build_live_suite(
        mock_provider.url,
        {"input": "apple", "expected": "app"},
        {"input": "pear", "expected": "apple"},
        {"input": "a different question", "expected": "plum"},
        assertions=[{"type": "contains", "value": "{{expected}}"}],
    )

    with open_draft(suite_file(current_suite), regrade_source=source_run) as draft:
        run = execute_run(create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin()))

    report = get_report(run)
    assert [(case["id"], case["status"]) for case in report["cases"]] == [
        ("c1", "passed"),
        ("c2", "failed"),
    ]
    assert (report["partial"], report["regraded_from"]) == (True, source_run.key)
    assert mock_provider.stats["model"]["calls"] == 3
    assert get_report(source_run)["summary"]["passed"] == 0


def create_regrade(source_run, path):
    with open_draft(path, regrade_source=source_run) as draft:
        return create_run_from_draft(
            draft=draft, options=Options(retry_backoff=0), origin=RunOrigin()
        )


def test_regrade_keeps_source_target_and_sample_count(run_suite, suite_file, mock_provider):
    source_run = run_suite(build_live_suite(mock_provider.url, "yes", sampling={"samples": 2}))
    current_suite = build_live_suite(
        mock_provider.url, "yes", target={"model": "local/other"}, sampling={"samples": 5}
    )

    run = execute_run(create_regrade(source_run, suite_file(current_suite)))

    assert (run.status, run.target, run.summary["answers"]) == ("passed", "local/model", 2)
    assert {name: stats["calls"] for name, stats in mock_provider.stats.items()} == {"model": 2}


@pytest.mark.parametrize("cases", [("yes", "no."), ("yes", "yes", "new")], ids=["changed", "new"])
def test_regrade_with_missing_answer_cannot_pass(run_suite, suite_file, mock_provider, cases):
    source_run = run_suite(
        build_live_suite(mock_provider.url, "yes", "yes" if "new" in cases else "no")
    )
    current_suite = suite_file(build_live_suite(mock_provider.url, *cases))

    first = execute_run(create_regrade(source_run, current_suite))
    second = execute_run(create_regrade(first, current_suite))

    for run in (first, second):
        assert (run.summary["failed"], run.summary["left_out_cases"]) == (0, 1)
        assert (run.status, run.gate["verdict"], get_exit_code(run.gate)) == (
            "unavailable",
            None,
            3,
        )
    agentic_summary = json.loads("".join(render_agentic_report(Report(first))))["summary"]
    assert (agentic_summary["total_cases"], agentic_summary["failed_cases"]) == (len(cases), 1)


@pytest.mark.parametrize(
    ("first", "status"),
    [("yes", "passed"), ("yes.", "unavailable"), ({"id": "other", "input": "yes."}, "unavailable")],
)
def test_regrade_of_selection_expects_only_selected_cases(
    queue_suite, suite_file, mock_provider, first, status
):
    with open_draft(suite_file(build_live_suite(mock_provider.url, "yes", "yes", "no"))) as draft:
        draft.selection = CaseSelection(limit=2)
        source_run = execute_run(
            create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin())
        )

    run = execute_run(
        create_regrade(
            source_run, suite_file(build_live_suite(mock_provider.url, first, "yes", "no"))
        )
    )

    assert (run.partial, run.status) == (True, status)


@pytest.mark.parametrize("key", ["sampling", "providers"])
def test_regrading_with_a_malformed_file_names_the_field(run_suite, suite_file, key):
    with pytest.raises(InvalidInputError, check=lambda error: error.problems[0].path == (key,)):
        create_regrade(
            run_suite(build_recorded_suite("yes")),
            suite_file(build_recorded_suite("yes", **{key: [3]})),
        )


def test_regrade_is_not_scheduled_before_answers_are_copied(run_suite, suite_file, monkeypatch):
    suite, copy, pending_run_ids = (
        build_recorded_suite("yes", "yes"),
        creation._copy_answer_batch,
        [],
    )
    source_run = run_suite(suite)
    monkeypatch.setattr(creation, "_COPY_BATCH_SIZE", 1)
    monkeypatch.setattr(
        creation,
        "_copy_answer_batch",
        lambda *arguments: pending_run_ids.append(list_pending_run_ids()) or copy(*arguments),
    )

    run = create_regrade(source_run, suite_file(suite))

    assert (pending_run_ids, list_pending_run_ids()) == ([[], []], [run.pk])
    assert execute_run(run).summary["passed"] == 2


def test_regrade_is_rejected_if_source_is_deleted_concurrently(
    run_suite, suite_file, mock_provider
):
    suite = build_live_suite(mock_provider.url, "yes")
    source_run = run_suite(suite)

    with open_draft(suite_file(suite), regrade_source=source_run) as draft:
        selected_batches = list(draft.select_cases())
        draft.select_cases = lambda: selected_batches
        delete_run(run=source_run)
        with expect_error(InvalidInputError, "source_run_changed"):
            create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin())

    assert not Run.objects.exists()


def test_regrade_never_calls_target(run_suite, suite_file, mock_provider):
    mock_provider.behaviour = {"*": {"status": 500}}
    suite = build_live_suite(mock_provider.url, "yes")
    source_run = run_suite(suite, retries=0)
    mock_provider.behaviour = {}

    run = execute_run(create_regrade(source_run, suite_file(suite)))
    for arguments in ({"errors": True}, {"cases": ["c1"]}):
        with expect_error(ConflictError, "evaluator_errors_only"):
            reopen_cases(run=run, **arguments)
    unanswered_run = create_regrade(source_run, suite_file(suite))
    AnswerRecord.objects.filter(run=unanswered_run).delete()
    delete_run(run=source_run)

    assert (execute_run(unanswered_run).state, mock_provider.stats["model"]["calls"]) == (
        "stopped",
        1,
    )


def test_regrade_judge_error_can_be_retried(run_suite, suite_file, mock_provider):
    source_run = run_suite(build_live_suite(mock_provider.url, "yes"))
    judged = [{"type": "llm_judge", "criteria": "Polite"}]
    mock_provider.behaviour = {"judge": {"status": 500}}
    current_suite = build_live_suite(
        mock_provider.url, "yes", judge="local/judge", assertions=judged
    )
    run = execute_run(create_regrade(source_run, suite_file(current_suite)))
    mock_provider.behaviour = {}

    assert reopen_cases(run=run, errors=True) == 1
    assert (execute_run(run).status, mock_provider.stats["model"]["calls"]) == ("passed", 1)


def test_retry_bypasses_answer_cache(run_suite, mock_provider):
    run_suite(build_live_suite(mock_provider.url, "no"))
    run = run_suite(build_live_suite(mock_provider.url, "no"), reuse=True)
    mock_provider.behaviour = {"*": {"text": "yes"}}

    reopen_cases(run=run, cases=["c1"])

    assert (execute_run(run).status, run.summary["reused_answers"]) == ("passed", 0)


def test_failed_in_selects_unexecuted_cases_of_stopped_run(run_suite, suite_file, mock_provider):
    suite = build_live_suite(mock_provider.url, *["yes"] * 10, provider=ONE_USD_PER_CALL)
    source_run = run_suite(suite, concurrency=1, max_cost_usd=3)

    with open_draft(suite_file(suite)) as draft:
        draft.selection = CaseSelection(failed_in=source_run)
        keys = {case.key for batch in draft.select_cases() for case in batch}

    passed = {case["id"] for case in get_report(source_run)["cases"] if case["status"] == "passed"}
    assert passed
    assert keys == {f"c{number}" for number in range(1, 11)} - passed


def test_answer_round_trips_through_database(run_suite):
    trace = {"spans": [{"tool_name": "book", "attributes": {"tool_args": {"b": 1, "a": 2}}}]}

    run = run_suite(
        build_recorded_suite({"output": "yes", "trace": trace, "latency_ms": 0, "cost_usd": 0})
    )

    answer = load_current_answers(run.pk, [0])[0, 0]
    assert list(answer.trace.spans[0].attributes["tool_args"]) == ["b", "a"]
    assert (answer.latency_ms, answer.usage.cost_usd, run.summary["total_cost_usd"]) == (0, 0, 0)
