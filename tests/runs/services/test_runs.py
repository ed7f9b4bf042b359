from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from aiohttp import web
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from engine.core.exceptions import ConflictError, InvalidInputError
from runs.lifecycle.transitions import cancel_run
from runs.models import Run
from runs.preflight.overrides import RunOverrides
from runs.preflight.previews import build_matrix_preview, build_run_preview
from runs.services import runs
from runs.services.runs import LocalMode, regrade_run, resume_run, retry_run, start_run
from suites.models import RegisteredProvider, RegisteredTarget, Suite
from suites.services.base import get_or_create_prompt_version
from suites.services.cases import save_case
from suites.services.uploads import import_cases
from tests.support.browser import call_in_thread
from tests.support.runs import (
    build_live_suite,
    build_recorded_suite,
    execute_run,
    expect_error,
    get_report,
)

PRICES = {"prices": {"input": 1000, "output": 1000}}
JUDGED = [{"type": "llm_judge", "criteria": "Polite"}]


@pytest.fixture(autouse=True)
def enqueued_run_ids(monkeypatch):
    """The IDs of the runs that were enqueued for workers. Tests execute the runs themselves."""
    ids = []
    monkeypatch.setattr("runs.tasks.enqueue_run", ids.append)
    return ids


@pytest.fixture
def stored_suite_factory(queue_suite):
    def store_suite(suite):
        run = queue_suite(suite)
        Run.objects.all().delete()
        return Suite.objects.get(pk=run.suite_id)

    return store_suite


def launch_run(suite, token="", **overrides):
    return start_run(suite=suite, overrides=RunOverrides(**overrides), token=token)[0]


def test_overrides_change_run_but_not_suite(stored_suite_factory, mock_provider, enqueued_run_ids):
    cases = [{"input": "a", "metadata": {"tier": tier}} for tier in (1, 2, 2, 2)]
    target = {"model": "local/model", "params": {"temperature": 0}}
    suite = stored_suite_factory(build_live_suite(mock_provider.url, *cases, target=target))
    get_or_create_prompt_version(suite=suite, prompt="yes {{input}}")
    RegisteredProvider.objects.create(name="ours", settings=mock_provider.providers["local"])
    overrides = {"model": "ours/other", "prompt_version": 2, "samples": 3, "reducer": "any"}

    run = launch_run(
        suite, **overrides, metadata={"tier": "2"}, limit=2, options={"concurrency": 2}
    )

    report = get_report(execute_run(run))
    assert (report["target"], report["prompt_version"], report["partial"]) == (
        "ours/other",
        2,
        True,
    )
    assert [(case["id"], len(case["samples"])) for case in report["cases"]] == [
        ("c2", 3),
        ("c3", 3),
    ]
    assert report["cases"][0]["samples"][0]["output"] == "yes a"
    assert (run.plan["target"]["params"], run.options["concurrency"]) == ({"temperature": 0}, 2)
    assert (enqueued_run_ids, Suite.objects.get().plan) == ([run.pk], suite.plan)


@pytest.mark.parametrize(
    ("overrides", "field", "code"),
    [
        ({"model": "openai/gpt-4o-mini"}, "target.model", "missing_key"),
        ({"target": "http://127.0.0.1:1/answer"}, "target", "target_not_found"),
        ({"judge": "anthropic/claude"}, "judge", "missing_key"),
        ({"prompt_version": 1}, "prompt_version", "not_applicable"),
        ({"model": "a/b", "target": "c"}, "target", "mutually_exclusive"),
        ({"metadata": {"no": "such"}}, "", "no_case_selected"),
        ({"samples": 2}, "sampling.samples", "target_required"),
    ],
)
def test_invalid_overrides_are_rejected_and_create_no_run(
    stored_suite_factory, overrides, field, code
):
    suite = stored_suite_factory(build_recorded_suite("yes"))

    with pytest.raises(InvalidInputError) as raised:
        launch_run(suite, **overrides)

    assert (raised.value.problems[0].field, raised.value.code) == (field, code)
    assert not Run.objects.exists()


@pytest.mark.parametrize(
    ("model", "named_value"),
    [("http://127.0.0.1:1/answer", '"http:"'), ("os:system", '"os:system"')],
)
def test_url_or_function_is_read_as_model_name(stored_suite_factory, model, named_value):
    suite = stored_suite_factory(build_recorded_suite("yes"))

    with expect_error(InvalidInputError, "provider_not_found") as raised:
        launch_run(suite, model=model)

    assert named_value in str(raised.value)
    assert not Run.objects.exists()


def test_registered_target_is_called(stored_suite_factory, http_server):
    async def handle_request(request):
        return web.json_response({"output": "yes, from the app"})

    suite = stored_suite_factory(build_recorded_suite("no"))
    RegisteredTarget.objects.create(name="staging", settings={"url": http_server(handle_request)})

    report = get_report(execute_run(launch_run(suite, target="staging")))

    assert report["cases"][0]["samples"][0]["output"] == "yes, from the app"


@pytest.mark.parametrize(
    "part",
    [
        {"target": {"python": "app:answer"}},
        {"assertions": [{"type": "python", "function": "app:check"}]},
    ],
)
def test_python_is_never_run(stored_suite_factory, part):
    suite = stored_suite_factory(build_recorded_suite("yes"))
    suite.plan |= part

    with expect_error(InvalidInputError, "python_not_allowed"):
        launch_run(suite)


def test_archived_suite_rejects_start_resume_retry_and_regrade(queue_suite):
    run = queue_suite(build_recorded_suite("yes"))
    cancel_run(run=run)
    run.suite.archived_at = timezone.now()

    for error_type, attempt in (
        (InvalidInputError, lambda: launch_run(run.suite)),
        (ConflictError, lambda: resume_run(run=run)),
        (InvalidInputError, lambda: retry_run(run=run, cases=["c1"])),
        (InvalidInputError, lambda: regrade_run(run=run)),
    ):
        with expect_error(error_type, "suite_archived"):
            attempt()


def test_concurrent_requests_with_same_token_start_one_run(
    stored_suite_factory, monkeypatch, enqueued_run_ids
):
    suite, barrier, start = (
        stored_suite_factory(build_recorded_suite("yes")),
        Barrier(2),
        runs.create_run_from_draft,
    )

    def start_after_barrier(**kwargs):
        barrier.wait(timeout=30)
        return start(**kwargs)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(runs, "create_run_from_draft", start_after_barrier)
        first, second = pool.map(lambda _: call_in_thread(launch_run, suite, "token"), range(2))

    assert first == second == launch_run(suite, "token") == Run.objects.get()
    assert enqueued_run_ids == [first.pk]
    assert launch_run(suite, "token", limit=1) != first != launch_run(suite, "another")


def test_resume_requires_higher_limit_after_cost_limit(run_suite, mock_provider, enqueued_run_ids):
    suite = build_live_suite(mock_provider.url, *["yes"] * 12, provider=PRICES)
    run = run_suite(suite, max_cost_usd=0.0001, concurrency=1)

    with expect_error(ConflictError, "cost_limit_reached", max_cost_usd=0.0001):
        resume_run(run=run)
    resume_run(run=run, changes={"max_cost_usd": 50})

    assert (execute_run(run).state, enqueued_run_ids) == ("completed", [run.pk])


def test_missing_key_is_detected_before_retry_supersedes_records(
    run_suite, mock_provider, monkeypatch
):
    monkeypatch.setenv("LOCAL_KEY", "dummy")
    run = run_suite(
        build_live_suite(mock_provider.url, "yes", provider={"api_key_env": "LOCAL_KEY"})
    )
    monkeypatch.delenv("LOCAL_KEY")

    with expect_error(InvalidInputError, "missing_key"):
        retry_run(run=run, cases=["c1"])

    assert get_report(run)["status"] == "passed"


def test_python_run_is_not_resumed_without_its_suite_file(queue_suite):
    run = queue_suite(build_recorded_suite("yes"))
    cancel_run(run=run)
    run.runs_python, run.file_path = True, f"{run.file_path}.missing"

    with expect_error(ConflictError, "suite_file_required"):
        resume_run(run=run, mode=LocalMode())

    assert Run.objects.get().state == "cancelled"


def test_matrix_estimate_sums_calls_and_reports_every_variant(stored_suite_factory, mock_provider):
    suite = stored_suite_factory(build_live_suite(mock_provider.url, "yes", provider=PRICES))
    valid = {"a": RunOverrides(), "b": RunOverrides(samples=2)}
    invalid = {"a": RunOverrides(prompt_version=9), "b": RunOverrides(target="missing")}

    [calls] = build_matrix_preview(suite=suite, variants=valid).estimate.calls
    with pytest.raises(InvalidInputError) as raised:
        build_matrix_preview(suite=suite, variants=invalid)

    assert (calls.calls, calls.cost_usd) == (3, pytest.approx(3 * (1 + 250) / 1000))
    codes = [problem.code for problem in raised.value.problems]
    assert codes == ["prompt_version_not_found", "target_not_found"]


def test_regrading_uses_the_stored_suite_and_no_target(run_suite, mock_provider):
    run = run_suite(build_live_suite(mock_provider.url, "no"))
    run.suite.plan["assertions"] = [{"type": "contains", "value": "no"}]

    new, started = regrade_run(run=run, token="once")

    assert (started, regrade_run(run=run, token="once")) == (True, (new, False))
    assert (execute_run(new).status, mock_provider.stats["model"]["calls"]) == ("passed", 1)


def test_estimate_scales_bounded_sample_to_selected_cases(stored_suite_factory, mock_provider):
    cases = [{"input": "x" * 400, "metadata": {"odd": number % 2}} for number in range(900)]
    suite = stored_suite_factory(
        build_live_suite(mock_provider.url, *cases, provider=PRICES, assertions=JUDGED)
    )

    full_preview = build_run_preview(suite=suite, overrides=RunOverrides(samples=2))
    partial_preview = build_run_preview(
        suite=suite, overrides=RunOverrides(metadata={"odd": 1}, judge="local/judge")
    )

    assert (full_preview.sampled, full_preview.partial, full_preview.estimate.calls[0].calls) == (
        200,
        False,
        1800,
    )
    assert full_preview.estimate.total_cost_usd == pytest.approx(1800 * (100 + 250) / 1000)
    assert "No judge is configured" in full_preview.cautions[0]
    assert [
        (call_estimate.role, call_estimate.calls)
        for call_estimate in partial_preview.estimate.calls
    ] == [
        ("target", 450),
        ("judge", 450),
    ]
    assert (
        partial_preview.partial,
        partial_preview.cautions,
        mock_provider.stats,
        Run.objects.count(),
    ) == (True, [], {}, 0)


@pytest.mark.parametrize("edited", [False, True])
def test_validated_cases_are_not_read_again(stored_suite_factory, mock_provider, edited):
    suite = stored_suite_factory(
        build_live_suite(mock_provider.url, {"id": "a", "input": "yes"}, {"id": "b", "input": "no"})
    )
    if edited:
        save_case(suite=suite, raw_case={"input": "maybe"}, key="b")
    first = launch_run(suite)

    with CaptureQueriesContext(connection) as queries:
        second = launch_run(suite)

    assert second.case_set == first.case_set
    assert not [query for query in queries if "suites_storedcase" in query["sql"]]
    assert launch_run(suite, limit=1).case_set.cases.get().key == "a"


def upload_cases(suite, directory, text):
    (directory / "cases.csv").write_text(text)
    import_cases(suite=suite, path=directory / "cases.csv", name="cases.csv", mode="replace")


def test_uploaded_cases_are_pinned_without_copy_and_stay_immutable(
    stored_suite_factory, mock_provider, tmp_path
):
    suite = stored_suite_factory(build_live_suite(mock_provider.url, "old"))
    upload_cases(suite, tmp_path, "id,input\na,yes\nb,no\n")

    with CaptureQueriesContext(connection) as queries:
        run = launch_run(suite)
    save_case(suite=suite, raw_case={"input": "maybe"}, key="b")

    assert not [query for query in queries if "suites_storedcase" in query["sql"]]
    assert run.case_set.cases.get(key="b").preview == "no"
    assert launch_run(suite).case_set.cases.get(key="b").preview == "maybe"


def test_run_matches_variable_names_to_current_prompt(
    stored_suite_factory, mock_provider, tmp_path
):
    suite = stored_suite_factory(build_live_suite(mock_provider.url, "old"))
    upload_cases(suite, tmp_path, "id,input,Topic\na,hello,yes\n")
    suite.plan["target"]["prompt"] = "{{topic}}"
    suite.save()

    run = execute_run(launch_run(suite))

    assert (run.status, "Topic" in suite.case_set.cases.get().body) == ("passed", True)


def test_upload_does_not_skip_plan_validation(stored_suite_factory, tmp_path):
    suite = stored_suite_factory(build_recorded_suite("yes"))
    suite.plan["sampling"] = {"samples": 3}
    suite.save()
    upload_cases(suite, tmp_path, "id,input,output\na,hello,yes\n")

    with expect_error(InvalidInputError, "target_required"):
        launch_run(suite)


def test_concurrently_edited_cases_are_validated_again(
    stored_suite_factory, mock_provider, tmp_path
):
    suite = stored_suite_factory(build_live_suite(mock_provider.url, "old"))
    upload_cases(suite, tmp_path, "id,input\na,no\n")
    save_case(suite=Suite.objects.get(), raw_case={"input": "yes"}, key="a")

    run = launch_run(suite)

    assert (run.case_set.cases.get().preview, Suite.objects.get().case_set.digest) == ("yes", "")


@pytest.mark.parametrize("inline_case_limit", [0, 1000])
def test_a_run_after_an_edit_has_the_edited_case(
    stored_suite_factory, mock_provider, monkeypatch, inline_case_limit
):
    monkeypatch.setattr("suites.validators.MAX_INLINE_VALIDATION_CASES", inline_case_limit)
    suite = stored_suite_factory(build_live_suite(mock_provider.url, {"id": "a", "input": "no"}))
    launch_run(suite)
    save_case(suite=suite, raw_case={"input": "yes"}, key="a")

    assert launch_run(suite).case_set.cases.get().preview == "yes"
    suite.plan["target"]["prompt"] = "{{topic}}"
    with pytest.raises(
        InvalidInputError, match="topic", check=lambda error: error.code == "missing_variable"
    ):
        launch_run(suite)
