"""Query cost must not grow with unrelated data. It is measured in SQLite VM steps, not time."""

import pytest
from django.db import connection

from review.calibration.audits import compute_run_pass_rates, load_calibrations
from review.models import Item
from review.services.batches import create_batch
from review.services.duplicates import mark_duplicates
from review.services.queue import QueueFilter, acquire_next_item
from runs.gates.baselines import pin_baseline
from runs.gates.selectors import get_latest_release_run
from runs.gates.services import run_backtest
from runs.lifecycle.deletion import delete_run
from runs.lifecycle.transitions import reopen_cases
from runs.selectors.runs import get_run
from tests.support.history import copy_run, create_empty_suite
from tests.support.review import (
    HUMAN_ASSERTION,
    JUDGE_ASSERTION,
    build_human_suite,
    build_judged_suite,
    submit_rating,
)
from tests.support.runs import build_policy, build_recorded_suite, execute_run

ANSWERS = [f"answer {number}" for number in range(40)]


def count_steps(operation):
    steps = []
    connection.connection.set_progress_handler(lambda: steps.append(None), 1)
    try:
        operation()
    finally:
        connection.connection.set_progress_handler(None, 1)
    return len(steps)


def has_constant_cost(operation, add_data):
    before = count_steps(operation)
    add_data()
    return 0 < count_steps(operation) < 1.2 * before


@pytest.fixture
def create_review_runs(run_suite):
    """Return a factory of runs that all have the same unrated review items."""
    return lambda times=1: [run_suite(build_human_suite(*ANSWERS)) for _ in range(times)]


def test_delete_run_cost_is_independent_of_later_review_items(create_review_runs):
    runs = iter(create_review_runs(3))

    assert has_constant_cost(lambda: delete_run(run=next(runs)), lambda: create_review_runs(8))


def test_duplicate_detection_cost_is_independent_of_earlier_runs(create_review_runs):
    create_review_runs(2)
    fingerprints = list(Item.objects.values_list("fingerprint", flat=True))

    assert has_constant_cost(
        lambda: mark_duplicates(fingerprints, only_added=True), lambda: create_review_runs(8)
    )


def test_next_batch_item_cost_is_independent_of_other_runs(create_review_runs, user_factory):
    [run], lead = create_review_runs(), user_factory("editor", "lead")
    batch = create_batch(user=lead, run=run, name="few", size=3, reviewers=[lead])
    queue_filter = QueueFilter(batch=batch.pk)

    assert has_constant_cost(
        lambda: acquire_next_item(user=lead, queue_filter=queue_filter),
        lambda: create_review_runs(8),
    )


def test_queue_page_cost_is_independent_of_run_size(run_suite, api_as):
    api = api_as("reviewer")
    small, large = (run_suite(build_human_suite(*map(str, range(cases)))) for cases in (20, 400))

    def count_page_steps(run):
        return count_steps(lambda: api.get(f"runs/{run.key}/queue/", {"limit": 10}, 200))

    assert count_page_steps(large) < 1.2 * count_page_steps(small)


def test_run_lookup_cost_is_independent_of_other_runs(run_suite):
    run, other = run_suite(build_recorded_suite("yes")), create_empty_suite()

    assert has_constant_cost(
        lambda: (get_run(run.key), get_latest_release_run(suite=run.suite)),
        lambda: [copy_run(run, suite=other) for _ in range(200)],
    )


def test_corrected_rates_read_only_displayed_runs(
    run_suite, mock_provider, user_factory, monkeypatch
):
    monkeypatch.setattr("review.calibration.audits._MAX_RUNS", 2)
    suite, ana = (
        build_judged_suite(mock_provider, *"abcde", review={"audit": 1}),
        user_factory("reviewer", "ana"),
    )
    run, _ = run_suite(suite), run_suite(suite)
    for number in range(1, 6):
        submit_rating(ana, run, 5, case=f"c{number}", assertion="tone")
    [calibration] = load_calibrations(suite=run.suite)

    assert has_constant_cost(
        lambda: compute_run_pass_rates(suite=run.suite, judge_key=calibration),
        lambda: [run_suite(suite) for _ in range(8)],
    )


def test_calibration_reads_only_audit_items(
    run_suite, mock_provider, create_review_runs, user_factory
):
    run, _ = (
        run_suite(build_judged_suite(mock_provider, "a", review={"audit": 1})),
        create_review_runs(),
    )
    submit_rating(user_factory("reviewer", "ana"), run, 5, assertion="tone")

    assert has_constant_cost(lambda: load_calibrations(suite=run.suite), create_review_runs)


def test_backtest_caches_run_until_it_changes(run_suite):
    cases = [{"output": "yes", "latency_ms": number} for number in range(300)]
    base, run = (
        run_suite(build_recorded_suite(*cases[:-1])),
        run_suite(build_recorded_suite(*cases)),
    )
    pin_baseline(run=base)
    rules = build_policy(
        {"type": "p95_latency_ms", "maximum": 1},
        {"type": "no_regression"},
    ) | {"schema_version": 2}

    def count_backtest_steps():
        return count_steps(lambda: run_backtest(suite=run.suite, definition=rules))

    uncached_steps, cached_steps = count_backtest_steps(), count_backtest_steps()
    reopen_cases(run=run, cases=["c1"])
    execute_run(run)

    assert cached_steps < uncached_steps / 5 < count_backtest_steps()


def test_runs_gated_together_read_audits_once(run_suite, mock_provider, user_factory, monkeypatch):
    rules = build_policy({"type": "judge_calibration", "name": "tone", "minimum": 0.5})
    rules, reads = rules | {"schema_version": 2}, []
    suite = build_judged_suite(
        mock_provider, "a", assertions=[JUDGE_ASSERTION, HUMAN_ASSERTION], policy=rules
    )
    run, *_ = (run_suite(suite) for _ in range(4))
    monkeypatch.setattr(
        "review.calibration.audits.load_calibrations",
        lambda **filters: reads.append(filters) or load_calibrations(**filters),
    )

    submit_rating(user_factory("reviewer", "ana"), run, 5)
    # Once for the run, and once for the three that its rating propagates to.
    assert len(reads) == 2
    reads.clear()

    stricter = rules | {"rules": [rules["rules"][0] | {"minimum": 0.9}]}
    assert len(run_backtest(suite=run.suite, definition=stricter)) == 4
    assert len(reads) == 1
