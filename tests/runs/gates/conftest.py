import pytest

from engine.core.settings import Options
from runs.lifecycle.creation import RunOrigin
from runs.preflight.drafts import create_run_from_draft, open_draft
from runs.preflight.overrides import CaseSelection
from tests.support.runs import execute_run


@pytest.fixture
def run_with_options(transactional_db, suite_file):
    """Return a function that runs a suite with CLI options or CaseSelection keywords."""

    def start_and_execute(
        suite, *, baseline=None, branch="", transform=None, update_policy=False, **selection
    ):
        with open_draft(suite_file(suite), transform=transform) as draft:
            draft.baseline, draft.selection = baseline, CaseSelection(**selection)
            origin = RunOrigin(branch=branch)
            draft.update_policy = update_policy
            started = create_run_from_draft(draft=draft, options=Options(), origin=origin)
        return execute_run(started)

    return start_and_execute
