"""The endpoints of remote runs. tests/evals_project/cli/remote tests them with the client."""

from api.views import remote
from runs.models import Run
from tests.support.runs import build_recorded_suite


def test_progress_reports_run_that_completed_after_lookup(editor, run_suite, monkeypatch):
    run = run_suite(build_recorded_suite("yes"))
    run.state = Run.State.RUNNING
    monkeypatch.setattr(remote, "get_run_or_404", lambda reference: run)

    progress = editor.get(f"remote/runs/{run.key}/", expect=200).json()

    assert (progress["state"], progress["awaited"]) == ("completed", None)
