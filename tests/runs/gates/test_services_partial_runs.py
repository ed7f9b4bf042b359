import pytest

from engine.core.exceptions import InvalidInputError
from policies.gate import get_exit_code
from runs.comparisons.comparison import Comparison, find_default_base, resolve_base_run
from runs.gates.baselines import pin_baseline
from runs.reports.saved import SavedReport, resolve_baseline
from tests.policies.test_rules_version_2 import NO_REGRESSION, build_v2_policy
from tests.runs.gates.test_suite_changes import save_report
from tests.runs.reports.test_formats import render_report
from tests.support.review import CARD_NUMBER_OUTPUT
from tests.support.runs import build_pass_rate_policy, build_recorded_suite


@pytest.mark.parametrize(
    ("output", "verdict", "code"),
    [("yes", None, 0), ("no", None, 1), (CARD_NUMBER_OUTPUT, "blocked", 1)],
)
def test_a_partial_run_has_no_verdict_unless_blocked(
    run_with_options, suite_file, tmp_path, output, verdict, code
):
    run = run_with_options(build_recorded_suite(output, "yes"), limit=1)
    report = SavedReport(save_report(run, tmp_path / "report.json"))
    report.apply_policy(suite_file(build_pass_rate_policy(1), "policy.json"))

    for gate in (run.gate, report.gate):
        assert (gate["verdict"], get_exit_code(gate)) == (verdict, code)
    assert "Ready to ship" not in render_report(run, "console")
    assert "nothing was scored" not in render_report(run, "console")


def test_a_selection_of_every_case_is_a_full_run(run_with_options):
    base = run_with_options(build_recorded_suite("no", "no"))

    run = run_with_options(build_recorded_suite("yes", "yes"), failed_in=base)

    assert run.gate["verdict"] == "ship_ready"
    assert Comparison(base=base, run=run).paired_counts.p_value == 0.5


def test_the_default_base_skips_partial_and_unfinished_runs(run_with_options, queue_suite):
    suite = build_recorded_suite("yes", "yes")
    run_with_options(suite, limit=1)
    first = run_with_options(suite)
    run_with_options(suite, limit=1)
    queue_suite(suite)
    latest = run_with_options(suite)

    assert resolve_base_run("previous", latest) == find_default_base(latest) == first
    with pytest.raises(InvalidInputError) as caught:
        resolve_base_run("previous", first)
    assert caught.value.code == "no_base_run"


def test_cases_chosen_by_outcome_get_no_p_value(run_with_options, suite_file, tmp_path):
    def create_suite(output):
        cases = [{"output": output, "metadata": {"group": "a"}}] * 8
        return build_recorded_suite(
            *cases, "yes", policy=build_v2_policy(NO_REGRESSION | {"max_unpaired": 9})
        )

    base = run_with_options(create_suite("no"))
    pin_baseline(run=base)

    selected_run = run_with_options(create_suite("yes"), failed_in=base)
    filtered = run_with_options(create_suite("yes"), metadata={"group": "a"})

    for pair in ({"base": base, "run": selected_run}, {"base": selected_run, "run": base}):
        result = Comparison(**pair).to_json()
        rows = [result, result["score"], *result["assertions"], *result["groups"]]
        assert [(row["p_value"], row["interval"]) for row in rows] == [(None, None)] * 4
        assert (result["conclusion"], abs(result["difference"])) == ("unclear", 1)
    assert Comparison(base=base, run=filtered).paired_counts.p_value == 0.0078125
    report = SavedReport(save_report(selected_run, tmp_path / "chosen.json"))
    baseline = resolve_baseline(str(save_report(base, tmp_path / "base.json")), suite="suite")
    report.apply_policy(
        suite_file(create_suite("")["policy"], "policy.json"), baseline=baseline.report
    )
    for gate in (selected_run.gate, report.gate):
        [rule] = gate["quality_policy"]["rules"]
        assert (rule["status"], rule["p_value"]) == ("unavailable", None)
    assert selected_run.summary["drift"]["p_value"] is None
