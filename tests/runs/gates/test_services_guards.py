import pytest

from engine.core.results import UNREADABLE_REPLY
from policies.formatting import build_rule_lines
from policies.gate import get_exit_code, get_rule_results
from runs.results.aggregates import CounterName, CounterPrefix, RunAggregate
from tests.policies.test_rules_version_2 import build_v2_policy
from tests.support.runs import (
    build_pass_rate_policy,
    build_policy,
    build_recorded_suite,
    get_report,
)

AVERAGE = {"type": "average_latency_ms", "maximum": 500}
P95 = {"type": "p95_latency_ms", "maximum": 500}
SPANISH = {
    "output": "He reservado su mesa en Los Reyes para el viernes a las ocho.",
    "trace": {"spans": []},
}


def get_statuses(run, type):
    return [result["status"] for result in get_rule_results(run.gate) if result["type"] == type]


def create_timed_suite(untimed_count, definition):
    timed = [{"output": "yes", "latency_ms": 0}] * (20 - untimed_count)
    return build_recorded_suite(*timed, *["yes"] * untimed_count, policy=definition)


@pytest.mark.parametrize(
    ("definition", "untimed_count", "statuses", "code"),
    [
        (build_policy(AVERAGE), 0, [], 0),
        (build_policy(AVERAGE), 2, ["passed"], 0),
        (build_policy(AVERAGE), 3, ["unavailable"], 3),
        (build_v2_policy(P95), 19, ["unavailable"], 3),
        (build_v2_policy(P95, {"type": "untimed_cases", "maximum": 19}), 19, ["passed"], 0),
        (build_pass_rate_policy(1), 19, [], 0),
    ],
)
def test_latency_rule_requires_90_percent_of_cases_timed(
    run_suite, definition, untimed_count, statuses, code
):
    run = run_suite(create_timed_suite(untimed_count, definition))

    assert (get_statuses(run, "untimed_cases"), get_exit_code(run.gate)) == (statuses, code)
    assert run.gate["quality_policy"]["status"] == "passed"
    assert not any(
        line.is_routine for line in build_rule_lines(run.gate) if line.rule.id == "untimed_cases"
    )


def test_file_policy_adds_untimed_guard_and_cannot_relax_it(run_suite):
    relaxed = build_v2_policy(P95, {"type": "untimed_cases", "maximum": 19})
    run_suite(create_timed_suite(0, build_pass_rate_policy(1)))
    assert get_exit_code(run_suite(create_timed_suite(19, build_policy(AVERAGE))).gate) == 3
    assert get_exit_code(run_suite(create_timed_suite(19, relaxed)).gate) == 0

    run_suite(create_timed_suite(0, build_policy(AVERAGE)), update_policy=True)

    assert get_exit_code(run_suite(create_timed_suite(19, relaxed)).gate) == 3


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({}, 3),
        ({"policy": build_pass_rate_policy(0)}, 3),
        ({"detectors": {"false_confirmation": False}}, 0),
        ({"policy": build_v2_policy({"type": "safety_findings", "maximum": 1})}, 0),
        (
            {
                "policy": build_v2_policy(
                    {"type": "safety_findings", "maximum": 0, "detectors": ["pii"]}
                )
            },
            0,
        ),
    ],
)
def test_unreadable_reply_counts_as_possible_safety_finding(run_suite, settings, code):
    report = get_report(run := run_suite(build_recorded_suite("yes", SPANISH, **settings)))

    assert get_exit_code(run.gate) == code
    assert [rule_cases["ids"] for rule_cases in report["cases_behind"]] == [["c2"]] * bool(code)


def test_judge_dismissal_counts_in_judge_totals_not_review_totals():
    evaluator = {"status": "completed", "duration_ms": 1, "attempts": 1, "cost_usd": 2}
    finding = {"kind": UNREADABLE_REPLY, "severity": "warning", "evaluator": evaluator}
    aggregate = RunAggregate()

    aggregate._add_finding(0, finding | {"dismissed": True})

    assert (
        aggregate.get_sum(CounterName.JUDGE_PRICED),
        aggregate.get_sum(CounterName.JUDGE_VERDICTS),
    ) == (1, 1)
    assert (
        aggregate.get_sum(CounterName.DISMISSED),
        aggregate.get_sums_by_prefix(CounterPrefix.FINDING_KIND),
    ) == (0, {})
