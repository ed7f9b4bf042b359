import pytest

from engine.core.exceptions import InvalidInputError
from engine.core.settings import Options
from runs.execution.runtime import Runtime
from runs.preflight.drafts import open_draft
from runs.preflight.overrides import RunOverrides
from runs.preflight.validators import check_draft
from tests.support.runs import build_recorded_suite

JUDGE = {"model": "gateway/large", "params": {"seed": 1}}
ASSERTION = {"type": "llm_judge", "criteria": "Polite."}


@pytest.mark.parametrize(
    ("suite", "field"),
    [
        ({"judge": JUDGE}, "judge.params.seed"),
        ({"assertions": [ASSERTION | {"judge": JUDGE}]}, "assertions.judge.params.seed"),
    ],
)
def test_unsupported_judge_params_are_rejected_at_load(db, suite_file, suite, field):
    providers = {"gateway": {"base_url": "http://127.0.0.1:9/v1", "api": "responses"}}
    file = suite_file(build_recorded_suite("yes", providers=providers, **suite))

    with (
        open_draft(file) as draft,
        Runtime(draft.plan, Options()) as runtime,
        pytest.raises(InvalidInputError) as caught,
    ):
        check_draft(draft, RunOverrides(), runtime)

    [problem] = caught.value.problems
    assert (problem.field, problem.code) == (field, "unsupported_parameter")
