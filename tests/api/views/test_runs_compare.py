from api.serializers.runs import RunComparison
from tests.support.api import get_problem_codes
from tests.support.runs import build_recorded_suite


def test_response_contains_comparison_and_matches_schema(run_suite, api_as):
    def build_suite(*outputs):
        return build_recorded_suite(
            *({"output": output, "metadata": {"topic": "a"}} for output in outputs)
        )

    base, run = run_suite(build_suite("yes", "yes")), run_suite(build_suite("no", "yes"))
    viewer = api_as("viewer")

    body = viewer.get(f"runs/{run.key}/compare/", {"base": base.key}, expect=200).json()

    assert (body["regressed"], body["difference"], body["regressed_cases"]) == (1, -0.5, ["c1"])
    assert RunComparison.model_validate(body).model_dump() == body
    assert viewer.get(f"runs/{run.key}/compare/").json() == body


def test_missing_or_unknown_base_is_rejected(run_suite, api_as):
    path, viewer = f"runs/{run_suite(build_recorded_suite('yes')).key}/compare/", api_as("viewer")

    assert get_problem_codes(viewer.get(path, expect=400)) == {"base": "no_base_run"}
    assert get_problem_codes(viewer.get(path, {"base": "zz"}, 400)) == {"base": "run_not_found"}
    viewer.get("runs/zz/compare/", expect=404)
