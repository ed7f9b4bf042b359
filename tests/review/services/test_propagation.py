"""Tests of reviews across repeated runs and retried cases."""

import pytest

from engine.core.exceptions import ConflictError
from review.models import Item
from review.selectors import count_open_items_by_suite
from review.services.queue import QueueFilter, acquire_next_item
from runs.lifecycle.deletion import delete_run
from runs.lifecycle.transitions import cancel_run, reopen_cases, reopen_run
from runs.models import Run
from suites.services.suites import archive_suite
from tests.support.review import (
    CARD_NUMBER_OUTPUT,
    HUMAN_ASSERTION,
    JUDGE_ASSERTION,
    assert_run_consistent,
    build_human_suite,
    build_judged_suite,
    dismiss_finding,
    get_answer,
    get_result,
    has_code,
    list_open_items,
    override_score,
    submit_rating,
    withdraw_review,
)
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run

OPTIONAL_REVIEW_ASSERTIONS = [
    {"type": "contains", "value": "yes"},
    HUMAN_ASSERTION | {"required": False},
]


def test_propagated_rating_is_marked_and_included_in_first_gate(run_suite, ana):
    first = run_suite(build_human_suite("a", "b"))
    submit_rating(ana, first, 5)
    submit_rating(ana, first, 4, "c2")

    second = run_suite(build_human_suite("a", "b"))

    assert (second.status, list_open_items(second)) == ("passed", [])
    assert get_result(second)["review"]["carried_from"] == first.key
    assert second.summary["review"]["carried_over"] == 2
    assert [entry.gate["status"] for entry in second.gate_history.all()] == ["passed"]
    assert_run_consistent(second)


@pytest.mark.parametrize(
    "changed",
    [
        build_human_suite("A"),
        build_human_suite({"output": "a", "input": "another"}),
        build_human_suite({"output": "a", "context": ["new"]}),
        build_human_suite({"output": "a", "expected": "new"}),
        build_human_suite("a", criteria="Sounds like them."),
        build_human_suite("a", reviewers=2),
        build_human_suite("a") | {"name": "another suite"},
    ],
)
def test_rating_is_not_propagated_when_content_differs(run_suite, ana, changed):
    submit_rating(ana, run_suite(build_human_suite("a")), 5)

    assert len(list_open_items(run_suite(changed))) == 1


def test_propagated_rating_uses_new_threshold(run_suite, ana):
    submit_rating(ana, run_suite(build_human_suite("a")), 4)

    assert run_suite(build_human_suite("a", threshold=100, weight=3)).status == "failed"


def test_rating_decides_duplicates_and_withdrawal_reopens_them(run_suite, ana):
    runs = [run_suite(build_human_suite("a")) for _ in range(3)]

    review = submit_rating(ana, runs[1], 5)

    assert [run.status for run in Run.objects.all()] == ["passed"] * 3
    assert runs[0].gate_history.first().actor == ana
    withdraw_review(ana, runs[1], review)
    assert [len(list_open_items(run)) for run in runs] == [1, 1, 1]
    submit_rating(ana, runs[2], 1)
    assert [run.status for run in Run.objects.all()] == ["failed"] * 3
    for run in runs:
        assert_run_consistent(run)


def test_new_rating_replaces_propagated_rating_and_becomes_source(run_suite, ana, sam):
    first = run_suite(build_human_suite("a"))
    submit_rating(ana, first, 5)
    second = run_suite(build_human_suite("a"))

    fresh = submit_rating(sam, second, 1)
    third = run_suite(build_human_suite("a"))

    assert [run.status for run in Run.objects.order_by("pk")] == ["passed", "failed", "failed"]
    withdraw_review(sam, second, fresh)
    assert {get_result(run)["review"]["carried_from"] for run in (second, third)} == {first.key}


def test_withdrawal_during_retry_is_applied_on_completion(run_suite, ana):
    first = run_suite(build_human_suite("a"))
    review = submit_rating(ana, first, 5)
    second = run_suite(build_human_suite("a", "b"))
    reopen_cases(run=second, cases=["c2"])

    withdraw_review(ana, first, review)
    execute_run(second)

    assert (len(list_open_items(second)), get_result(second)["score"]) == (2, None)
    assert_run_consistent(second)


def test_deleting_source_run_keeps_dependent_gates(run_suite, ana):
    first = run_suite(build_human_suite("a"))
    submit_rating(ana, first, 5)
    second = run_suite(build_human_suite("a"))

    delete_run(run=first)

    assert (Run.objects.get().status, get_result(second)["score"]) == ("passed", 100)


def test_superseded_run_drops_optional_items_and_keeps_required_items(queue_suite):
    def create_completed_run(text, **fields):
        run = queue_suite(
            build_recorded_suite(
                text, assertions=[*OPTIONAL_REVIEW_ASSERTIONS, HUMAN_ASSERTION | {"name": "needed"}]
            )
        )
        Run.objects.filter(pk=run.pk).update(**fields)
        run.refresh_from_db()
        return execute_run(run)

    old = create_completed_run("one", branch="main")
    create_completed_run("two", branch="other")
    create_completed_run("three", branch="main", partial=True)
    create_completed_run("rival", branch="main", variant="another prompt")
    assert len(list_open_items(old)) == 2

    new = create_completed_run("four", branch="main")

    assert (list_open_items(old), len(list_open_items(new))) == ([(0, "needed", "human")], 2)


def test_a_run_with_nothing_to_review_still_supersedes(run_suite):
    old = run_suite(build_recorded_suite("yes", assertions=OPTIONAL_REVIEW_ASSERTIONS))

    run_suite(build_recorded_suite("yes"))

    assert not list_open_items(old)


def test_archived_suite_is_excluded_from_counts(run_suite):
    run = run_suite(build_human_suite("a", "b"))
    assert count_open_items_by_suite() == {run.suite_id: 2}

    archive_suite(suite=run.suite)

    assert count_open_items_by_suite() == {}


def test_retry_makes_new_answer_pending_and_rejects_review_of_old_answer(
    run_suite, mock_provider, ana
):
    run = run_suite(build_live_suite(mock_provider.url, "a", "b", assertions=[HUMAN_ASSERTION]))
    old = get_answer(run).id
    submit_rating(ana, run, 5)

    reopen_cases(run=run, cases=["c1"])
    with pytest.raises(ConflictError, check=has_code("retry_in_progress")):
        submit_rating(ana, run, 5, "c2")
    assert acquire_next_item(user=ana, queue_filter=QueueFilter()) is None
    execute_run(run)

    assert (len(list_open_items(run)), get_result(run)["score"]) == (2, None)
    with pytest.raises(ConflictError, check=has_code("answer_replaced")):
        submit_rating(ana, run, 5, answer=old)
    submit_rating(ana, run, 1)
    assert get_result(run)["score"] == 0
    assert_run_consistent(run)


def test_retry_replaces_open_item_without_duplicating_it(run_suite):
    run = run_suite(build_human_suite("a"))

    for _ in range(2):
        reopen_cases(run=run, cases=["c1"])
        execute_run(run)

    assert (len(list_open_items(run)), Item.objects.count()) == (1, 3)


def test_a_judge_only_retry_keeps_ratings_overrides_and_dismissals(
    run_suite, mock_provider, ana, sam
):
    mock_provider.behaviour = {"judge": {"status": 500}}
    both = HUMAN_ASSERTION | {"name": "both", "reviewers": 2}
    assertions = [JUDGE_ASSERTION, HUMAN_ASSERTION, both, {"type": "contains", "value": "never"}]
    run = run_suite(build_judged_suite(mock_provider, CARD_NUMBER_OUTPUT, assertions=assertions))
    submit_rating(ana, run, 5)
    submit_rating(ana, run, 5, assertion="both")
    override = override_score(ana, run, 100, "contains")
    dismiss_finding(ana, run)
    mock_provider.behaviour = {}

    reopen_cases(run=run, errors=True)
    execute_run(run)
    submit_rating(sam, run, 4, assertion="both")

    counts = {"ratings": 2, "audits": 0, "overrides": 1, "dismissals": 1, "carried_over": 0}
    assert (run.status, run.summary["review"]) == ("passed", counts)
    assert_run_consistent(run)
    withdraw_review(ana, run, override)
    assert run.status == "failed"


def test_item_leaves_queue_when_retry_scores_it(run_suite, mock_provider, monkeypatch):
    suite = build_judged_suite(mock_provider, "a")
    suite["providers"]["local"]["api_key_env"] = "JUDGE_KEY"
    run = run_suite(suite)
    assert list_open_items(run) == [(0, "tone", "unscored")]
    monkeypatch.setenv("JUDGE_KEY", "key")

    reopen_cases(run=run, errors=True)
    execute_run(run)

    assert (run.status, list_open_items(run)) == ("passed", [])


def test_cancelled_run_accepts_reviews_after_completion(queue_suite, ana):
    run = queue_suite(build_human_suite("a"))
    cancel_run(run=run)
    with pytest.raises(ConflictError, check=has_code("run_not_completed", state="cancelled")):
        submit_rating(ana, run, 5)

    reopen_run(run=run)
    submit_rating(ana, execute_run(run), 5)

    assert run.status == "passed"
