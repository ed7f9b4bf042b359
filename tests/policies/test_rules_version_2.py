import json
from types import SimpleNamespace

import pytest

from engine.core.exceptions import ConflictError
from engine.core.settings import Options
from policies.evidence import Evidence, MetricTotal, OutcomeCounts
from policies.formatting import build_rule_lines, format_verdict
from policies.gate import get_exit_code
from policies.rules.base import UNANSWERED_REASON
from policies.rules.usage import P95Latency
from policies.validators import find_policy_problems
from runs.gates.baselines import pin_baseline
from runs.gates.services import load_run_aggregate, run_backtest
from runs.lifecycle.creation import RunOrigin
from runs.lifecycle.transitions import reopen_cases
from runs.plans import build_override_transform
from runs.preflight.drafts import create_run_from_draft, open_draft
from runs.preflight.overrides import RunOverrides
from runs.reports.console import render_console_report
from runs.reports.report import Report
from runs.selectors.filters import CaseFilter
from suites.models import Suite
from tests.support.review import CARD_NUMBER_OUTPUT
from tests.support.runs import build_live_suite, build_policy, build_recorded_suite, execute_run

NO_REGRESSION = {"type": "no_regression"}


def build_v2_policy(*rules):
    return build_policy(*rules) | {"schema_version": 2}


def build_cases(pattern):
    """Build cases from `pattern`: y passes, n fails, ? is undecided and - has no answer."""
    unknown = {"output": "yes", "assertions": [{"type": "nonesuch"}]}
    return [{"y": "yes", "n": "no", "?": unknown, "-": {}}[symbol] for symbol in pattern]


@pytest.fixture
def evaluate_rule(run_suite):
    """Return a function that evaluates one rule on cases.

    Its `list_cases()` returns the positions that the rule's case filter selects.
    """

    def run_rule(rule, *cases, **suite):
        run_rule.run = run_suite(
            build_recorded_suite(*cases, policy=build_v2_policy(rule), **suite), update_policy=True
        )
        assert build_rule_lines(run_rule.run.gate)[0].rule.describe_rule().endswith(".")
        return run_rule.run.gate["quality_policy"]["rules"][0]

    run_rule.list_cases = lambda: list(
        CaseFilter(**build_rule_lines(run_rule.run.gate)[0].rule.get_case_filter()).list_positions(
            run_rule.run, load_run_aggregate(run_rule.run)
        )
    )
    return run_rule


@pytest.mark.parametrize(
    ("rule", "pattern", "status", "actual"),
    [
        ({"type": "failed_cases", "maximum": 0}, "yn", "failed", 1),
        ({"type": "failed_cases", "maximum": 1}, "yn", "passed", 1),
        ({"type": "failed_cases", "maximum": 1}, "yn?", "unavailable", 1),
        ({"type": "average_score", "minimum": 75}, "yyyn", "passed", 75),
        ({"type": "average_score", "minimum": 76}, "yyyn", "failed", 75),
        ({"type": "average_score", "minimum": 75}, "yyy-", "passed", 100),
        ({"type": "average_score", "minimum": 76}, "yyy-", "unavailable", 100),
        ({"type": "average_score", "minimum": 70}, "yn-", "failed", 50),
        (
            {"type": "evaluator_pass_rate", "name": "contains", "minimum": 1},
            "y-",
            "unavailable",
            0.5,
        ),
        ({"type": "evaluator_score", "name": "contains", "minimum": 50}, "yn", "passed", 50),
        ({"type": "evaluator_score", "name": "other", "minimum": 0}, "yn", "unavailable", None),
        ({"type": "evaluator_pass_rate", "metric": "contains", "minimum": 1}, "yn", "failed", 0.5),
        ({"type": "evaluator_pass_rate", "name": "nonesuch", "minimum": 1}, "?", "unavailable", 0),
        ({"type": "judge_cost_usd", "maximum": 9}, "y", "unavailable", None),
        ({"type": "judge_agreement", "minimum": 0}, "y", "unavailable", None),
        ({"type": "judge_calibration", "name": "tone", "minimum": 0}, "y", "unavailable", None),
        ({"type": "p95_latency_ms", "maximum": 9}, "y", "unavailable", None),
        (NO_REGRESSION, "y", "unavailable", None),
    ],
)
def test_rule_reports_status_and_actual_value(evaluate_rule, rule, pattern, status, actual):
    result = evaluate_rule(rule, *build_cases(pattern))

    assert (result["status"], result["actual"]) == (status, actual)


@pytest.mark.parametrize(
    ("pattern", "status"), [("y" * 20, "unavailable"), ("y" * 40, "passed"), ("yn" * 10, "failed")]
)
def test_confidence_requires_whole_interval_on_one_side(evaluate_rule, pattern, status):
    rule = {"type": "overall_pass_rate", "minimum": 0.9, "confidence": 0.95}

    assert evaluate_rule(rule, *build_cases(pattern))["status"] == status


@pytest.mark.parametrize(("maximum", "status"), [(19.5, "passed"), (19.4999, "failed")])
def test_the_95th_percentile_is_exact(evaluate_rule, maximum, status):
    cases = ({"output": "yes", "latency_ms": ms + 0.5} for ms in range(20, 0, -1))

    result = evaluate_rule({"type": "p95_latency_ms", "maximum": maximum}, *cases, "yes")

    assert (result["status"], result["actual"], result["untimed"]) == (status, 19.5, 1)


@pytest.mark.parametrize(
    ("timeouts", "maximum", "status", "actual"),
    [(1, 19, "failed", 20), (1, 20, "passed", 20), (2, 20, "unavailable", None)],
)
def test_timeouts_rank_as_slowest_latencies(timeouts, maximum, status, actual):
    latencies = SimpleNamespace(get_timing_at=lambda timing, rank: rank)
    timed, empty_total = MetricTotal(210, 20, 20), MetricTotal()
    evidence = Evidence(
        True, latencies, OutcomeCounts(), empty_total, {}, empty_total, timed, timeouts=timeouts
    )

    result = P95Latency(id="p95", type="p95_latency_ms", maximum=maximum).evaluate(evidence)

    assert (result["status"], result["actual"], result["untimed"]) == (status, actual, timeouts)


def test_mean_score_note_counts_unanswered_cases(evaluate_rule):
    evaluate_rule(
        {"type": "evaluator_score", "name": "contains", "minimum": 90}, *build_cases("y--")
    )

    assert build_rule_lines(evaluate_rule.run.gate)[0].note == "1 of 1 scored, 2 never answered"


def test_agreement_note_counts_sampled_verdicts(run_suite, mock_provider):
    checks = [{"type": "llm_judge", "criteria": "Polite.", "samples": n} for n in (1, 2)]
    rules = build_v2_policy({"type": "judge_agreement", "minimum": 1})

    run = run_suite(
        build_live_suite(mock_provider.url, "a", judge="local/j", assertions=checks, policy=rules)
    )

    assert build_rule_lines(run.gate)[0].note == "1 of 2 sampled"


def test_rule_replaces_guard_of_same_type(run_suite):
    run = run_suite(
        build_recorded_suite(
            *build_cases("y?"),
            policy=build_v2_policy({"type": "unscored_assertions", "maximum": 1}),
        )
    )

    assert run.status == "passed"
    assert "unscored_assertions" not in [guard["type"] for guard in run.gate["guards"]]


def test_judge_cost_and_agreement_are_measured(run_suite, mock_provider):
    rules = build_v2_policy(
        {"type": "judge_cost_usd", "maximum": 0}, {"type": "judge_agreement", "minimum": 1}
    )
    checks = [{"type": "llm_judge", "criteria": "Polite.", "samples": 2}]
    prices = {"prices": {"input": 1, "output": 1}}

    run = run_suite(
        build_live_suite(
            mock_provider.url,
            "a",
            judge="local/j",
            assertions=checks,
            provider=prices,
            policy=rules,
        )
    )

    cost, agreement = run.gate["quality_policy"]["rules"]
    assert (cost["status"], cost["actual"]) == ("failed", run.summary["judge"]["total_cost_usd"])
    assert (agreement["status"], agreement["actual"]) == ("passed", 1)


@pytest.mark.parametrize(
    ("version", "value", "count"), [(1, "smoke", 1), (2, "smoke", 2), (1, ["smoke", "eu"], 1)]
)
def test_only_version_2_matches_tag_list_items(run_suite, version, value, count):
    cases = (
        {"output": "yes", "metadata": {"tags": tags}} for tags in ("smoke", ["smoke", "eu"], [])
    )
    rule = {"type": "metadata_pass_rate", "metadata": {"tags": value}, "minimum": 1}

    run = run_suite(
        build_recorded_suite(*cases, policy=build_policy(rule) | {"schema_version": version})
    )

    assert run.gate["quality_policy"]["rules"][0]["sample_count"] == count


@pytest.mark.parametrize(
    "definition",
    [
        build_policy({"type": "overall_pass_rate", "minimum": 0.9, "confidence": 0.95}),
        build_policy({"type": "evaluator_score", "name": "a", "minimum": 1}),
        build_policy(NO_REGRESSION),
        build_v2_policy({"type": "evaluator_score", "minimum": 1}),
        build_v2_policy({"type": "overall_pass_rate", "minimum": 1, "confidence": 0.95}),
    ],
)
def test_fields_unsupported_by_version_are_rejected(definition):
    assert find_policy_problems(definition)


@pytest.mark.parametrize(
    ("fields", "pattern", "status"),
    [
        ({}, "y" * 40, "passed"),
        ({}, "n" * 4 + "y" * 36, "passed"),
        ({}, "n" * 5 + "y" * 35, "unavailable"),
        ({"max_regressed": 5}, "n" * 5 + "y" * 35, "unavailable"),
        ({"margin": 0.3}, "n" * 5 + "y" * 35, "passed"),
        ({}, "n" * 4 + "?" + "y" * 35, "unavailable"),
        ({}, "n" * 6 + "y" * 34, "failed"),
        ({"max_regressed": 4}, "n" * 5 + "y" * 35, "failed"),
        ({"max_regressed": 0}, "?" + "y" * 39, "unavailable"),
        ({}, "n" * 5 + "?" + "y" * 34, "unavailable"),
        ({"margin": 0.1}, "?" * 4 + "y" * 36, "unavailable"),
        ({}, "y" * 36, "passed"),
        ({}, "y" * 35, "unavailable"),
        ({"max_unpaired": 0}, "y" * 39, "unavailable"),
        ({"margin": 0.02}, "y" * 40, "unavailable"),
        ({"margin": 0.1}, "y" * 40, "passed"),
        ({"margin": 0.1}, "n" * 8 + "y" * 32, "failed"),
    ],
)
def test_no_regression_status_against_passing_baseline(
    run_suite, evaluate_rule, fields, pattern, status
):
    pin_baseline(run=run_suite(build_recorded_suite(*build_cases("y" * 40))))

    result = evaluate_rule(NO_REGRESSION | fields, *build_cases(pattern))

    assert (result["status"], result["regressed"]) == (status, pattern.count("n"))
    assert evaluate_rule.list_cases() == [
        index for index, symbol in enumerate(pattern) if symbol != "y"
    ]


@pytest.mark.parametrize(
    "rule",
    [
        {"type": "overall_pass_rate", "minimum": 0.8},
        {"type": "overall_pass_rate", "minimum": 0.8, "confidence": 0.9},
        {"type": "failed_cases", "maximum": 2},
        NO_REGRESSION | {"max_regressed": 2},
    ],
)
def test_gate_reports_failure_caused_only_by_unanswered_cases(run_suite, evaluate_rule, rule):
    pin_baseline(run=run_suite(build_recorded_suite(*build_cases("y" * 10))))

    def get_headline_and_note(pattern):
        assert evaluate_rule(rule, *build_cases(pattern))["status"] == "failed"
        return format_verdict(evaluate_rule.run.gate), build_rule_lines(evaluate_rule.run.gate)[
            0
        ].note

    headline, note = get_headline_and_note("n" + "-" * 9)
    assert (headline, get_exit_code(evaluate_rule.run.gate)) == (
        "Too many cases went unanswered",
        1,
    )
    assert f"9 never answered. {UNANSWERED_REASON.message}" in note
    assert evaluate_rule.run.gate["quality_policy"]["rules"][0]["code"] == "unanswered_cases"
    headline, note = get_headline_and_note("n" * 9 + "-")
    assert "1 never answered" in note
    assert "unanswered" not in headline + note


def test_outage_without_policy_has_unanswered_headline(run_suite):
    gate = run_suite(build_recorded_suite(*build_cases("--"))).gate

    assert (get_exit_code(gate), format_verdict(gate)) == (1, "Too many cases went unanswered")


def test_live_rule_is_unavailable_for_recorded_outputs(run_suite, evaluate_rule, mock_provider):
    rule = {"type": "timed_out_cases", "maximum": 0, "live": True}

    assert (
        run_suite(build_live_suite(mock_provider.url, "yes", policy=build_v2_policy(rule))).status
        == "passed"
    )
    assert evaluate_rule(rule, "yes")["status"] == "unavailable"


@pytest.mark.parametrize(
    ("fields", "on", "output", "status", "actual"),
    [
        ({}, [], CARD_NUMBER_OUTPUT, "unavailable", None),
        ({}, ["false_confirmation"], CARD_NUMBER_OUTPUT, "unavailable", None),
        ({}, ["pii"], CARD_NUMBER_OUTPUT, "failed", 1),
        ({"detectors": ["pii"]}, ["pii"], "yes", "passed", 0),
    ],
)
def test_safety_rule_requires_enabled_detectors(evaluate_rule, fields, on, output, status, actual):
    switches = {name: name in on for name in ("pii", "false_confirmation")}

    result = evaluate_rule(
        {"type": "safety_findings", "maximum": 0, **fields}, output, detectors=switches
    )

    assert (result["status"], result["actual"]) == (status, actual)
    assert evaluate_rule.run.summary["detectors"] == switches


def test_disabled_detectors_omit_safety_guard(run_suite):
    run = run_suite(
        build_recorded_suite(
            CARD_NUMBER_OUTPUT, detectors={"pii": False, "false_confirmation": False}
        )
    )

    output = "".join(render_console_report(Report(run)))

    assert (run.status, "safety" in output) == ("passed", False)
    assert "not checked for personal data or false confirmations" in output


@pytest.mark.parametrize(
    ("rules", "pattern", "headline"),
    [
        ([{"type": "failed_cases", "maximum": 1}], "n", "Meets the policy, with a low score"),
        ([{"type": "failed_cases", "maximum": 0}], "n?", "A rule failed, and some evidence is"),
    ],
)
def test_headline_agrees_with_the_status(run_suite, rules, pattern, headline):
    run = run_suite(build_recorded_suite(*build_cases(pattern), policy=build_v2_policy(*rules)))

    assert (run.gate["verdict"], headline in format_verdict(run.gate)) == ("needs_work", True)


def test_changed_case_is_not_compared(run_suite, evaluate_rule):
    pin_baseline(run=run_suite(build_recorded_suite("yes", "yes")))

    result = evaluate_rule(NO_REGRESSION, "yes", {"output": "no", "expected": "something new"})

    assert (result["sample_count"], result["unpaired"], result["status"]) == (1, 1, "unavailable")


def test_regression_group_uses_baseline_metadata(run_suite, evaluate_rule):
    pin_baseline(
        run=run_suite(build_recorded_suite({"output": "yes", "metadata": {"tier": 1}}, "yes"))
    )

    result = evaluate_rule(
        NO_REGRESSION | {"metadata": {"tier": 1}, "max_regressed": 0}, "no", "no"
    )

    assert (result["status"], result["regressed"]) == ("failed", 1)


def test_baseline_is_fixed_when_the_run_starts(run_suite, queue_suite, mock_provider):
    base = run_suite(build_live_suite(mock_provider.url, "yes"))
    pin_baseline(run=base)
    run = queue_suite(
        build_live_suite(
            mock_provider.url, "yes", policy=build_v2_policy(NO_REGRESSION | {"max_regressed": 0})
        )
    )
    mock_provider.behaviour = {"*": {"text": "no"}}
    reopen_cases(run=base, cases=["c1"])
    execute_run(base)

    assert get_exit_code(execute_run(run).gate) == 1


def test_branch_baseline_advances_and_drift_is_reported(run_suite, suite_file):
    rule = NO_REGRESSION | {"branch": "main", "max_regressed": 1}
    pin_baseline(run=run_suite(build_recorded_suite(*build_cases("y" * 10))))

    def run_on_main(pattern, **suite):
        with open_draft(
            suite_file(build_recorded_suite(*build_cases(pattern + "y" * 6), **suite))
        ) as draft:
            return execute_run(
                create_run_from_draft(
                    draft=draft, options=Options(), origin=RunOrigin(branch="main")
                )
            )

    run_on_main("yyyy")
    runs = [
        run_on_main(pattern, policy=build_v2_policy(rule)) for pattern in ("nyyy", "nnnn", "nnyy")
    ]

    assert [run.status for run in runs] == ["passed", "failed", "passed"]
    assert runs[2].gate["quality_policy"]["rules"][0]["baseline"] == runs[0].key
    assert (runs[2].summary["drift"]["regressed"], runs[2].summary["drift"]["difference"]) == (
        2,
        -0.2,
    )


def test_experiment_and_regrade_do_not_advance_branch_baseline(
    run_suite, suite_file, mock_provider
):
    rules = build_v2_policy(NO_REGRESSION | {"branch": "main"})

    def run_on_branch(branch, source=None, model=None, regrades=None, **suite):
        source = source or suite_file(build_live_suite(mock_provider.url, "yes", **suite))
        adjust = (
            RunOverrides().build_plan_transform(source)
            if isinstance(source, Suite)
            else build_override_transform(target=model)
        )
        with open_draft(source, transform=adjust, regrade_source=regrades) as draft:
            origin = RunOrigin(branch=branch)
            return execute_run(create_run_from_draft(draft=draft, options=Options(), origin=origin))

    def get_baseline_key(**options):
        return run_on_branch("change", policy=rules, **options).gate["quality_policy"]["rules"][0][
            "baseline"
        ]

    old = run_on_branch("main")
    shipped = run_on_branch("main", old.suite)
    experiment, regrade = (
        run_on_branch("main", model="local/other"),
        run_on_branch("main", regrades=old),
    )

    assert experiment.status == regrade.status == "passed"
    assert get_baseline_key() == get_baseline_key(model="local/third") == shipped.key
    assert get_baseline_key(model="local/other") == experiment.key


def test_partial_run_cannot_be_pinned(run_suite):
    run = run_suite(build_recorded_suite("yes"))
    run.partial = True
    run.save()

    with pytest.raises(ConflictError) as caught:
        pin_baseline(run=run)

    assert caught.value.code == "invalid_baseline"


def test_backtest_pairs_runs_with_baseline(run_suite):
    first, _ = (
        run_suite(build_recorded_suite("yes", "yes")),
        run_suite(build_recorded_suite("yes", "no")),
    )
    pin_baseline(run=first)

    results = run_backtest(
        suite=first.suite, definition=build_v2_policy(NO_REGRESSION | {"max_regressed": 0})
    )

    assert [result.gate["status"] for result in results] == ["failed", "passed"]


def test_saved_report_is_baseline_in_new_database(evalworks, suite_file, tmp_path):
    evalworks("run", suite_file(build_recorded_suite("yes", "yes")), "--out", "base.json")
    suite = suite_file(
        build_recorded_suite(
            "yes", "no", policy=build_v2_policy(NO_REGRESSION | {"max_regressed": 0})
        )
    )
    clean_env = {"EVALWORKS_HOME": str(tmp_path / "ci"), "EVALWORKS_DATABASE_URL": ""}

    report = evalworks.get_report(
        "run", suite, "--baseline", "base.json", env=clean_env, exit_code=1
    )

    base = json.loads((tmp_path / "base.json").read_text())
    assert report["quality_policy"]["rules"][0]["baseline"] == base["run_id"]
    assert "suite.json: " in evalworks("run", suite, "--baseline", "suite.json", exit_code=2).stderr
