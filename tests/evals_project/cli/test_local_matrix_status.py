from runs.gates.selectors import get_latest_release_run, list_suite_statuses
from suites.models import Suite
from tests.support.runs import build_live_suite


def test_secondary_target_does_not_change_suite_status(evalworks, suite_file, mock_provider):
    targets = [{"name": "own", "model": "local/a"}, {"model": "local/b", "prompt": "no"}]

    evalworks(
        "run",
        suite_file(build_live_suite(mock_provider.url, "yes", target=None, targets=targets)),
        exit_code=1,
    )

    [suite_status] = list_suite_statuses(suites=[Suite.objects.get()])
    assert suite_status.run == get_latest_release_run(suite=suite_status.suite)
    assert (suite_status.run.variant, suite_status.run.status) == ("own", "passed")
    assert [past_run.status for past_run in suite_status.branches[0].trend] == ["passed"]
