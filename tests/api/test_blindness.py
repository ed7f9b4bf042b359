"""What a reviewer can read of a run whose blind audits are not sampled yet."""

from runs.models import Run
from tests.support.api import get_problem_codes
from tests.support.runs import build_recorded_suite


def test_results_are_hidden_until_active_run_samples_its_audits(run_suite, api_as, editor):
    run = run_suite(build_recorded_suite("yes", review={"audit": 0.5}))
    reviewer, path = api_as("reviewer"), f"runs/{run.key}/"
    assert get_problem_codes(reviewer.get(f"{path}compare/?base=unknown", expect=400)) == {
        "base": "run_not_found"
    }

    Run.objects.update(state=Run.State.RUNNING, owner_id="")

    assert get_problem_codes(reviewer.get(f"{path}export/", expect=403)) == {None: "results_hidden"}
    assert reviewer.get(f"{path}results/c1/", expect=200).json()["status"] == "pending"
    assert editor.get(f"{path}results/c1/", expect=200).json()["status"] == "passed"
