from fractions import Fraction
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.evidence import AssertionTotals, Evidence, MetricTotal, OutcomeCounts
from policies.formatting import build_rule_lines, format_verdict
from policies.gate import compute_gate, evaluate_policy, get_exit_code, get_rule_results
from tests.support.runs import build_pass_rate_policy, build_policy


def build_evidence(passed=0, not_passed=0, undecided=0, **overrides):
    fields = {
        "finished": True,
        "cases": OutcomeCounts(passed, not_passed, undecided),
        "records": SimpleNamespace(
            count_group=lambda *_, **__: OutcomeCounts(), compare_with_baseline=lambda *_: None
        ),
        "score": MetricTotal(Fraction(100 * passed), passed + not_passed),
        "assertions": {},
        "cost_usd": MetricTotal(),
        "latency_ms": MetricTotal(),
    }
    return Evidence(**fields | overrides)


def evaluate_rule(rule, **overrides):
    [result] = evaluate_policy(build_policy(rule), build_evidence(**overrides))["rules"]
    return result


counts = st.builds(OutcomeCounts, st.integers(0, 30), st.integers(0, 30), st.integers(0, 30))
percentages = st.integers(0, 100)


def test_policy_result_has_documented_structure():
    result = evaluate_policy(
        build_pass_rate_policy(0.95), build_evidence(24, 1), policy_id="id", policy_version=3
    )

    assert result == {
        "schema_version": 1,
        "policy_id": "id",
        "policy_version": 3,
        "status": "passed",
        "passed": True,
        "definition": build_pass_rate_policy(0.95),
        "rules": [
            {
                "id": "rule-1",
                "type": "overall_pass_rate",
                "minimum": 0.95,
                "actual": 0.96,
                "sample_count": 25,
                "status": "passed",
                "passed": True,
            }
        ],
    }


@given(percentages.filter(bool), st.integers(1, 1000))
def test_pass_rate_is_exact_at_bound(percent, scale):
    rule = {"type": "overall_pass_rate", "minimum": percent / 100}
    passed, failed = percent * scale, (100 - percent) * scale

    assert evaluate_rule(rule, passed=passed, not_passed=failed)["status"] == "passed"
    assert evaluate_rule(rule, passed=passed - 1, not_passed=failed + 1)["status"] == "failed"


@given(counts.filter(lambda cases: cases.total), percentages)
def test_pass_rate_is_unavailable_only_if_undecided_cases_matter(cases, percent):
    rule = {"type": "overall_pass_rate", "minimum": percent / 100}
    outcomes = {
        (cases.passed + extra_passed) * 100 >= percent * cases.total
        for extra_passed in range(cases.undecided + 1)
    }

    result = evaluate_rule(rule, cases=cases)

    expected = "unavailable" if len(outcomes) > 1 else "passed" if True in outcomes else "failed"
    assert result["status"] == expected
    assert result["actual"] == cases.passed / cases.total


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ({"type": "overall_pass_rate", "minimum": 0}, "no_cases"),
        ({"type": "metadata_pass_rate", "metadata": {"a": 1}, "minimum": 0}, "no_matching_cases"),
        ({"type": "evaluator_score", "metric": "regex", "minimum": 0}, "no_scores"),
        ({"type": "total_cost_usd", "maximum": 1e9}, "cost_unknown"),
        ({"type": "average_latency_ms", "maximum": 1e9}, "latency_unknown"),
    ],
)
def test_rule_without_evidence_is_unavailable(rule, code):
    result = evaluate_rule(rule)

    assert (result["status"], result["passed"]) == ("unavailable", False)
    assert (result["actual"], result["code"]) == (None, code)


def test_one_unpriced_answer_makes_cost_unavailable():
    result = evaluate_rule(
        {"type": "total_cost_usd", "maximum": 5}, cost_usd=MetricTotal(Fraction(1), 2, 3)
    )

    assert (result["status"], result["actual"], result["unpriced"]) == ("unavailable", None, 1)


def test_zero_score_meets_zero_minimum():
    rule = {"type": "evaluator_score", "metric": "regex", "minimum": 0}

    assert (
        evaluate_rule(
            rule, assertions={("regex", "a"): AssertionTotals(MetricTotal(Fraction(0), 1, 1))}
        )["status"]
        == "passed"
    )


def test_means_and_totals_are_unavailable_for_unfinished_run():
    metric_total = MetricTotal(Fraction(50), 1, 1)
    rules = build_policy(
        {"type": "evaluator_score", "metric": "regex", "minimum": 90},
        {"type": "total_cost_usd", "maximum": 100},
        {"type": "average_latency_ms", "maximum": 1},
    )
    unfinished_evidence = build_evidence(
        1,
        0,
        1,
        finished=False,
        assertions={("regex", "a"): AssertionTotals(metric_total)},
        cost_usd=metric_total,
        latency_ms=metric_total,
    )

    assert {rule["status"] for rule in evaluate_policy(rules, unfinished_evidence)["rules"]} == {
        "unavailable"
    }


def test_unavailable_status_with_failed_rule_exits_1():
    rules = build_policy(
        {"type": "overall_pass_rate", "minimum": 1}, {"type": "total_cost_usd", "maximum": 1}
    )

    gate = compute_gate(build_evidence(1, 1), rules)

    assert (gate["status"], gate["verdict"], get_exit_code(gate)) == (
        "unavailable",
        "needs_work",
        1,
    )


def test_unfinished_run_is_unavailable_even_if_rules_pass():
    gate = compute_gate(build_evidence(9, 0, 1, finished=False), build_pass_rate_policy(0.5))

    assert (gate["status"], gate["verdict"], get_exit_code(gate)) == ("unavailable", None, 3)


def test_malformed_definition_is_invalid():
    result = evaluate_policy({"schema_version": 1, "rules": []}, build_evidence(1))

    assert (result["status"], result["passed"]) == ("invalid", False)
    assert result["errors"] == ["rules: Must be a list of 1 to 50 rules."]


@pytest.mark.parametrize(("cases", "code"), [((3,), 0), ((2, 1), 1), ((2, 0, 1), 3), ((), 1)])
def test_no_policy_requires_all_cases_to_pass(cases, code):
    gate = compute_gate(build_evidence(*cases))

    assert (gate["quality_policy"], get_exit_code(gate)) == (None, code)


@pytest.mark.parametrize(
    ("guard", "status", "verdict"),
    [
        ("safety_findings", "failed", "blocked"),
        ("unscored_assertions", "unavailable", None),
        ("pending_reviews", "unavailable", None),
        ("timed_out_cases", "unavailable", None),
        ("target_error_cases", "unavailable", None),
    ],
)
def test_guard_blocks_run_that_passes_policy(guard, status, verdict):
    cost_policy = build_policy({"type": "total_cost_usd", "maximum": 1})

    gate = compute_gate(
        build_evidence(5, cost_usd=MetricTotal(Fraction(0), 5, 5), **{guard: 1}), cost_policy
    )

    assert gate["quality_policy"]["status"] == "passed"
    assert (gate["status"], gate["verdict"]) == (status, verdict)


def test_overall_pass_rate_rule_replaces_unanswered_guards():
    assert compute_gate(build_evidence(19, 1, timed_out_cases=1), build_pass_rate_policy(0.95))[
        "passed"
    ]


@given(counts, st.integers(0, 2), st.none() | percentages, percentages)
def test_file_policy_never_loosens_gate(cases, errors, suite_percent, file_percent):
    zero_cost = MetricTotal(Fraction(0), 1, 1)
    run_evidence = build_evidence(cases=cases, target_error_cases=errors, cost_usd=zero_cost)
    rules = (
        build_policy({"type": "total_cost_usd", "maximum": 1})
        if suite_percent is None
        else build_pass_rate_policy(suite_percent / 100)
    )

    suite_gate, combined_gate = (
        compute_gate(run_evidence, rules),
        compute_gate(
            run_evidence, rules, file_definition=build_pass_rate_policy(file_percent / 100)
        ),
    )

    assert get_rule_results(combined_gate)[:-1] == get_rule_results(suite_gate)
    assert suite_gate["passed"] or not combined_gate["passed"]


@pytest.mark.parametrize(
    ("score", "verdict"),
    [(85, "ship_ready"), (84.9, "acceptable_with_caveats"), (70, "acceptable_with_caveats")],
)
def test_passed_gate_verdict_depends_on_mean_score(score, verdict):
    assert (
        compute_gate(build_evidence(1, score=MetricTotal(Fraction(score), 1, 1)))["verdict"]
        == verdict
    )
    assert (
        compute_gate(build_evidence(1, score=MetricTotal(Fraction(69), 1, 1)))["verdict"]
        == "needs_work"
    )
    assert compute_gate(build_evidence(1, score=MetricTotal()))["verdict"] is None


def test_actual_value_is_not_rounded_up_to_bound():
    line = build_rule_lines(
        compute_gate(build_evidence(94_999, 5_001), build_pass_rate_policy(0.95))
    )[0]

    assert (line.actual, line.rule.describe_requirement()) == ("94.999%", "at least 95%")


def test_undecided_rate_is_not_shown_as_zero():
    assert build_rule_lines(compute_gate(build_evidence(0, 0, 4)))[0].actual == "not measured"
    assert build_rule_lines(compute_gate(build_evidence(1, 0, 3)))[0].actual == "25% to 100%"


def test_headline_depends_on_reason_code_and_not_on_its_text():
    gate = compute_gate(build_evidence(cases=OutcomeCounts(1, 1, unanswered=1)))
    headline = format_verdict(gate)

    gate["guards"][0]["reason"] = "Reworded"
    assert format_verdict(gate) == headline
    del gate["guards"][0]["code"]
    assert format_verdict(gate) != headline
