"""An item that several runs share is one queue entry, and stays queued until it is decided."""

import pytest

from review import selectors
from review.services import propagation
from review.services.queue import QueueFilter, acquire_next_item
from runs.lifecycle.deletion import delete_run
from runs.lifecycle.transitions import reopen_cases
from tests.support.review import build_human_suite, submit_rating, withdraw_review
from tests.support.runs import execute_run


def list_queue_entries(**filters):
    return [(item.run, item.position) for item in QueueFilter(**filters).select_items()]


@pytest.fixture
def overlapping_runs(run_suite):
    return run_suite(build_human_suite("a", "old")), run_suite(build_human_suite("a", "new"))


def test_duplicate_is_listed_once_globally_and_in_each_run(overlapping_runs, client, ana):
    old, new = overlapping_runs
    client.force_login(ana)

    global_page, run_page = (client.get(url) for url in ("/review", f"/review?run={old.key}"))

    assert (
        list_queue_entries()
        == list_queue_entries(suite=old.suite_id)
        == [(new, 0), (new, 1), (old, 1)]
    )
    assert list_queue_entries(run=old.pk) == [(old, 0), (old, 1)]
    assert (selectors.select_open_items().count(), selectors.count_open_items_by_suite()) == (
        3,
        {old.suite_id: 3},
    )
    count_names = ("total", "blocking_count", "duplicate_count")
    assert [global_page.context[name] for name in count_names] == [3, 3, 1]
    assert [run_page.context[name] for name in count_names] == [2, 2, 0]
    assert [run_queue.blocking_count for run_queue in global_page.context["runs"]] == [2, 2]


def test_withdrawal_requeues_duplicate_once(overlapping_runs, ana):
    old, new = overlapping_runs

    review = submit_rating(ana, old, 5)
    assert list_queue_entries() == [(new, 1), (old, 1)]
    withdraw_review(ana, old, review)

    assert list_queue_entries() == [(new, 0), (new, 1), (old, 1)]


def test_older_duplicate_is_listed_after_newer_run_is_deleted(overlapping_runs):
    old, new = overlapping_runs

    delete_run(run=new)

    assert list_queue_entries() == [(old, 0), (old, 1)]


def test_retry_does_not_list_duplicate_twice(overlapping_runs):
    old, new = overlapping_runs
    reopen_cases(run=new, cases=["c1"])

    execute_run(new)

    assert list_queue_entries() == [(new, 0), (new, 1), (old, 1)]


def test_duplicates_beyond_propagation_limit_are_queued(overlapping_runs, ana, monkeypatch):
    old, new = overlapping_runs
    monkeypatch.setattr(propagation, "MAX_PROPAGATED_DUPLICATES", 0)

    submit_rating(ana, new, 5)

    assert (old, 0) in list_queue_entries()


def test_reviewer_is_not_assigned_duplicate_of_rated_item(run_suite, ana):
    _, new = (run_suite(build_human_suite("a", reviewers=2)) for _ in range(2))

    submit_rating(ana, new, 5)

    assert acquire_next_item(user=ana, queue_filter=QueueFilter()) is None


def test_item_requiring_more_ratings_is_listed_separately(run_suite):
    same = {"input": "same", "output": "a"}
    stricter = run_suite(build_human_suite(same, reviewers=2))

    new = run_suite(build_human_suite(same, same))

    assert list_queue_entries() == [(new, 0), (new, 1), (stricter, 0)]
