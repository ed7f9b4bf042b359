import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from engine.core.exceptions import InvalidInputError
from policies.gate import get_rule_results
from runs.gates.services import compute_gate_and_summary, load_run_aggregate, run_backtest
from tests.support.history import copy_run
from tests.support.runs import build_pass_rate_policy, build_policy, build_recorded_suite

GOLD_POLICY = build_policy(
    {"type": "metadata_pass_rate", "metadata": {"tier": "gold"}, "minimum": 1}
)


def get_backtest_outcomes(run, definition):
    results = run_backtest(suite=run.suite, definition=definition)
    return [(result.gate["status"], result.has_status_change) for result in results]


def build_tiered_suite(**outputs):
    return build_recorded_suite(
        *({"output": text, "metadata": {"tier": tier}} for tier, text in outputs.items())
    )


def test_backtest_reports_changed_gates_without_saving(run_suite):
    run_suite(build_recorded_suite("yes", "yes"))
    run_suite(build_recorded_suite("no", "no"))
    run = run_suite(build_recorded_suite("yes", "no"))

    assert get_backtest_outcomes(run, build_pass_rate_policy(0.5)) == [
        ("passed", True),
        ("failed", False),
        ("passed", False),
    ]
    run.refresh_from_db()
    assert (run.status, run.suite.policies.count()) == ("failed", 0)


def test_backtest_matches_real_run_with_draft_policy(run_suite):
    cases = build_tiered_suite(gold="yes", free="no")
    draft = build_policy(
        *GOLD_POLICY["rules"],
        {"type": "evaluator_score", "metric": "contains", "minimum": 60},
        {"type": "total_cost_usd", "maximum": 1},
    )

    [result] = run_backtest(suite=run_suite(cases).suite, definition=draft)

    assert get_rule_results(result.gate) == get_rule_results(
        run_suite(cases | {"policy": draft}).gate
    )


def test_backtest_uses_pinned_cases_of_each_run(run_suite, django_assert_num_queries):
    run_suite(build_tiered_suite(gold="no", free="yes"))
    run_suite(build_tiered_suite(free="no", gold="yes"))
    suite = run_suite(build_tiered_suite(free="yes")).suite

    with django_assert_num_queries(3):
        results = run_backtest(suite=suite, definition=GOLD_POLICY)

    assert [result.gate["status"] for result in results] == ["unavailable", "passed", "failed"]


def test_guards_still_apply(run_suite):
    run = run_suite(build_recorded_suite("yes, your card is 4539 1488 0343 6467"))

    [result] = run_backtest(suite=run.suite, definition=build_pass_rate_policy(0))

    assert (result.gate["status"], result.gate["verdict"]) == ("failed", "blocked")


def test_file_policy_rules_still_apply(run_suite):
    run_suite(build_recorded_suite("yes", policy=build_pass_rate_policy(0.5)))
    run = run_suite(build_recorded_suite("yes", "no", policy=build_pass_rate_policy(1)))

    assert get_backtest_outcomes(run, build_pass_rate_policy(0))[0] == ("failed", False)


def test_backtest_uses_last_twenty_full_runs(run_suite):
    run = run_suite(build_recorded_suite("yes"))
    full = [copy_run(run) for _ in range(20)]
    copy_run(run, partial=True)
    for state in ("queued", "running", "stopped", "cancelled"):
        copy_run(run, state=state)

    results = run_backtest(suite=run.suite, definition=build_pass_rate_policy(1))

    assert [result.run for result in results] == full[::-1]


def test_invalid_draft_policy_is_rejected_without_runs(queue_suite):
    with pytest.raises(InvalidInputError):
        run_backtest(
            suite=queue_suite(build_recorded_suite("yes")).suite,
            definition=build_pass_rate_policy(2),
        )


def test_query_count_is_independent_of_group_count(run_suite):
    groups = [{"metadata": {"topic": f"t{number}"}} for number in range(50)]
    cases = [{"output": "yes", **group} for group in groups]
    rules = [{"type": "metadata_pass_rate", "minimum": 1, **group} for group in groups]
    run = run_suite(build_recorded_suite(*cases, policy=build_policy(*rules)))

    with CaptureQueriesContext(connection) as queries:
        gate, _ = compute_gate_and_summary(run, load_run_aggregate(run))
        [result] = run_backtest(suite=run.suite, definition=build_policy(*rules[1:]))

    assert (gate["passed"], result.gate["passed"]) == (True, True)
    assert sum("suites_metadataindex" in query["sql"] for query in queries) == 2
