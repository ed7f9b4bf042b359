"""Resume, retry and regrade: when they are offered, and the scope that they show."""

import pytest
from django.urls import reverse

from runs.lifecycle.transitions import cancel_run
from runs.models import AnswerRecord, Run
from runs.preflight.overrides import RunOverrides
from runs.services.runs import regrade_run, start_run
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run
from tests.support.suites import parse_form_data

PRICED_PROVIDER = {"prices": {"input": 1000, "output": 1000}}
JUDGE_ASSERTIONS = [{"type": "llm_judge", "criteria": "Polite"}]


@pytest.fixture(autouse=True)
def _disable_dispatch(monkeypatch):
    monkeypatch.setattr("runs.tasks.enqueue_run", lambda _: None)


@pytest.fixture
def judged_suite(queue_suite, mock_provider):
    settings = {
        "provider": PRICED_PROVIDER,
        "judge": "local/suite-judge",
        "assertions": JUDGE_ASSERTIONS,
    }
    cases = [{"input": "yes", "metadata": {"tier": "a"}}] * 3
    suite = queue_suite(build_live_suite(mock_provider.url, *cases, **settings)).suite
    Run.objects.all().delete()
    return suite


def build_url(name, run):
    return reverse(f"runs:{name}", args=[run.key])


def launch_and_execute(suite, **overrides):
    options = {"retries": 0, "retry_backoff": 0} | overrides.pop("options", {})
    return execute_run(
        start_run(suite=suite, overrides=RunOverrides(options=options, **overrides))[0]
    )


def get_call_counts(response):
    return {
        call_estimate.callee: call_estimate.calls
        for call_estimate in response.context["preview"].estimate.calls
    }


def is_retry_offered(client, run, path=""):
    return build_url("retry", run) in client.get(build_url("detail", run) + path).text


def test_a_regrade_keeps_the_judge_chosen_for_the_run(judged_suite, as_editor):
    run = launch_and_execute(judged_suite, judge="local/other-judge")

    page = as_editor.get(build_url("regrade", run))
    as_editor.post(build_url("regrade", run), parse_form_data(page))

    assert get_call_counts(page) == {"local/other-judge": 3}
    assert Run.objects.get(regraded_from=run.key).plan["judge"]["model"] == "local/other-judge"


def test_a_regrade_takes_another_judge_and_rejects_an_unknown_provider(judged_suite, as_editor):
    run = launch_and_execute(judged_suite)

    rejected = as_editor.post(build_url("regrade", run), {"judge": "nowhere/judge"})
    as_editor.post(build_url("regrade", run), {"judge": "local/third"})

    assert list(rejected.context["form"].errors) == ["judge"]
    assert Run.objects.get(regraded_from=run.key).plan["judge"]["model"] == "local/third"


def test_an_unchanged_judge_field_is_not_an_override(judged_suite, as_editor):
    url = build_url("regrade", run := launch_and_execute(judged_suite))

    as_editor.post(url, parse_form_data(as_editor.get(url)))

    assert Run.objects.get(regraded_from=run.key).overrides == {}


def test_the_regrade_command_keeps_the_judge_flag(evalworks, suite_file, mock_provider):
    path = suite_file(build_live_suite(mock_provider.url, "yes", judge="local/suite-judge"))
    evalworks("run", path, "--judge", "local/other-judge")

    evalworks("regrade", "latest")

    assert Run.objects.exclude(regraded_from="").get().plan["judge"]["model"] == "local/other-judge"


def test_correcting_mistyped_judge_keeps_other_overrides(judged_suite, mock_provider, as_editor):
    mock_provider.behaviour = {"mistyped": {"status": 404}}
    overrides = {"model": "local/other", "limit": 2, "metadata": {"tier": "a"}, "samples": 2}
    stopped = launch_and_execute(
        judged_suite, judge="local/mistyped", options={"concurrency": 1}, **overrides
    )
    url = f"/runs/new?from={stopped.key}"

    assert stopped.state == "stopped"
    assert url in as_editor.get(build_url("detail", stopped)).text
    as_editor.post("/runs/new", parse_form_data(as_editor.get(url)) | {"judge": "local/corrected"})

    run = execute_run(Run.objects.latest("pk"))
    assert (run.state, run.options["concurrency"]) == ("completed", 1)
    assert run.overrides == overrides | {"judge": "local/corrected"}


def test_a_resume_shows_only_the_remaining_calls(judged_suite, mock_provider, as_editor):
    mock_provider.behaviour = {"suite-judge": {"status": 401}}
    run = launch_and_execute(judged_suite, options={"concurrency": 1})
    answer_count = AnswerRecord.objects.count()

    page = as_editor.get(build_url("resume", run))

    expected = {"local/model": 3 - answer_count, "local/suite-judge": 3}
    assert answer_count > 0
    assert get_call_counts(page) == {name: count for name, count in expected.items() if count}
    assert page.context["preview"].estimate.total_cost_usd > 0
    assert Run.objects.get().state == "stopped"
    assert "Total spend" in as_editor.get(build_url("detail", run)).text


@pytest.mark.parametrize(
    ("failing_model", "query", "expected"),
    [
        ("suite-judge", {"errors": 1}, {"local/suite-judge": 3}),
        ("model", {"errors": 1}, {"local/model": 3, "local/suite-judge": 3}),
        ("none", {"case": "c2"}, {"local/model": 1, "local/suite-judge": 1}),
    ],
)
def test_a_retry_shows_the_calls_that_it_repeats(
    judged_suite, mock_provider, as_editor, failing_model, query, expected
):
    mock_provider.behaviour = {failing_model: {"status": 500}}
    run = launch_and_execute(judged_suite)

    page = as_editor.get(build_url("retry", run), query)

    assert is_retry_offered(as_editor, run, "/cases/2")
    assert is_retry_offered(as_editor, run) == ("errors" in query)
    assert get_call_counts(page) == expected
    assert Run.objects.get().revision == 0
    as_editor.post(build_url("retry", run), parse_form_data(page))
    assert Run.objects.get().summary["retried_cases"] == page.context["preview"].estimate.cases


def test_a_regrade_reports_the_cases_that_have_no_answer(judged_suite, as_editor):
    run = launch_and_execute(judged_suite)
    AnswerRecord.objects.filter(position=0).delete()

    context = as_editor.get(build_url("regrade", run)).context

    assert (context["preview"].estimate.cases, context["omitted_count"]) == (2, 1)


def test_a_run_with_no_answer_cannot_be_regraded(queue_suite, as_editor):
    cancel_run(run=(run := queue_suite(build_recorded_suite("yes"))))

    assert build_url("regrade", run) not in as_editor.get(build_url("detail", run)).text
    assert as_editor.get(build_url("regrade", run)).context["blocking_errors"]


def test_retry_is_not_offered_for_a_passed_case_of_a_regrade(judged_suite, as_editor):
    regrade = execute_run(regrade_run(run=launch_and_execute(judged_suite))[0])

    assert not is_retry_offered(as_editor, regrade, "/cases/1")


@pytest.mark.parametrize(
    "suite",
    [
        build_recorded_suite("no"),
        build_recorded_suite({}, "yes"),
        build_recorded_suite("yes", assertions=JUDGE_ASSERTIONS, judge="nowhere/judge"),
        build_recorded_suite("yes", assertions=[{"type": "no_such_type"}]),
    ],
    ids=["recorded", "missing output", "unknown provider", "unknown assertion"],
)
def test_retry_is_not_offered_where_the_result_cannot_change(run_suite, as_editor, suite):
    run = run_suite(suite)

    assert not is_retry_offered(as_editor, run)
    assert not is_retry_offered(as_editor, run, "/cases/1")


def test_retry_is_offered_once_the_judges_key_is_set(
    run_suite, mock_provider, as_editor, monkeypatch
):
    provider = {"api_key_env": "TEST_JUDGE_KEY"} | mock_provider.providers["local"]
    settings = {
        "assertions": JUDGE_ASSERTIONS,
        "judge": "local/judge",
        "providers": {"local": provider},
    }
    run = run_suite(build_recorded_suite("yes", **settings))
    assert not is_retry_offered(as_editor, run)

    monkeypatch.setenv("TEST_JUDGE_KEY", "test-key")

    assert is_retry_offered(as_editor, run)
