import pytest

from runs.gates.selectors import TREND_RUN_COUNT, get_latest_release_run, list_suite_statuses
from runs.models import Run
from runs.preflight.overrides import RunOverrides
from runs.services.runs import start_run
from suites.services.suites import update_suite
from tests.support.history import copy_run, create_empty_suite
from tests.support.runs import build_live_suite, build_pass_rate_policy, build_recorded_suite


def test_only_full_run_determines_suite_status(run_suite):
    good, bad = run_suite(build_recorded_suite("yes")), run_suite(build_recorded_suite("no"))
    copy_run(good, partial=True)
    later = [copy_run(good, state=state) for state in ("cancelled", "stopped", "running", "queued")]

    [suite_status] = list_suite_statuses(suites=[bad.suite])

    assert suite_status.run == get_latest_release_run(suite=bad.suite) == bad
    assert [past.status for past in suite_status.branches[0].trend] == ["passed", "failed"]
    assert suite_status.in_progress == [later[3], later[2]]


def test_each_branch_has_own_status_and_main_is_always_listed(run_suite):
    good, bad = run_suite(build_recorded_suite("yes")), run_suite(build_recorded_suite("no"))
    for _ in range(TREND_RUN_COUNT + 2):
        copy_run(good, branch="main")
    main = copy_run(bad, branch="main")
    others = [copy_run(good, branch=f"fix-{number}") for number in range(5)]

    [suite_status] = list_suite_statuses(suites=[good.suite])

    assert [branch.run for branch in suite_status.branches] == [*others[:1:-1], main]
    assert [len(branch.trend) for branch in suite_status.branches] == [1, 1, 1, TREND_RUN_COUNT]
    assert suite_status.branches[-1].trend[-1].status == "failed"


def test_suite_statuses_keep_order_and_per_suite_values(run_suite):
    human_assertions = [{"type": "human", "name": "brand", "criteria": "Sounds like us"}]
    run = run_suite(
        build_recorded_suite(
            "a", "b", assertions=human_assertions, policy=build_pass_rate_policy(1)
        )
    )

    statuses = list_suite_statuses(suites=[create_empty_suite(), run.suite])

    values = [
        (suite_status.case_count, suite_status.active_policy, suite_status.has_runs)
        for suite_status in statuses
    ]
    assert values == [(0, None, False), (2, 1, True)]


@pytest.mark.parametrize(
    "fields",
    [{"has_overrides": True}, {"has_overrides": True, "regraded_from": "x"}, {"partial": True}],
)
def test_pages_and_api_ignore_experiments_regrades_and_partial_runs(
    run_suite, as_viewer, api_as, fields
):
    release, excluded = (
        run_suite(build_recorded_suite("yes")),
        run_suite(build_recorded_suite("no")),
    )
    Run.objects.filter(pk=excluded.pk).update(**fields)

    [(suite_status, _, _)] = as_viewer.get("/").context["rows"]
    overview = as_viewer.get(f"/suites/{release.suite_id}").context
    reply = api_as("viewer").get(f"/api/v1/suites/{release.suite_id}/").json()

    assert (suite_status.run, len(suite_status.branches[0].trend)) == (release, 1)
    assert (overview["run"], overview["charted_run_count"]) == (release, 1)
    assert reply["standing_run"] == release.key


def test_a_pipeline_that_always_overrides_its_target_still_has_a_status(run_suite):
    from_file = run_suite(build_recorded_suite("yes"))
    Run.objects.update(has_overrides=True)
    copy_run(from_file, file_path="")
    copy_run(from_file, regraded_from=from_file.key)
    assert get_latest_release_run(suite=from_file.suite) == from_file

    unadjusted = copy_run(from_file, has_overrides=False)
    copy_run(from_file)

    assert get_latest_release_run(suite=from_file.suite) == unadjusted


def test_overrides_equal_to_suite_settings_are_not_overrides(run_suite, mock_provider, monkeypatch):
    monkeypatch.setattr("runs.tasks.enqueue_run", lambda _: None)
    suite = run_suite(build_live_suite(mock_provider.url, "yes")).suite
    suite.refresh_from_db()

    same, _ = start_run(
        suite=suite, overrides=RunOverrides(prompt_version=1, samples=1, reducer="all")
    )
    other, _ = start_run(suite=suite, overrides=RunOverrides(samples=2))

    assert (same.has_overrides, other.has_overrides) == (False, True)


@pytest.mark.parametrize("fields", [{"partial": True}, {"state": "cancelled"}])
def test_run_with_overrides_is_ignored_after_any_run_without_overrides(run_suite, fields):
    experiment = run_suite(build_recorded_suite("yes"))
    Run.objects.update(has_overrides=True)

    copy_run(experiment, has_overrides=False, **fields)

    assert get_latest_release_run(suite=experiment.suite) is None


def test_run_with_overrides_is_ignored_if_suite_has_saved_target(run_suite, mock_provider):
    with_target = run_suite(build_live_suite(mock_provider.url, "yes", name="live"))
    outputs_only = run_suite(build_recorded_suite("yes"))
    Run.objects.update(has_overrides=True)
    suites = [with_target.suite, outputs_only.suite]

    for suite in suites:
        update_suite(suite=suite, settings={"description": "Edited."})

    assert [suite_status.run for suite_status in list_suite_statuses(suites=suites)] == [
        None,
        outputs_only,
    ]
