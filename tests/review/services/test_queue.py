"""Tests of item assignment: individually, in batches and under concurrency."""

import csv
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.core.exceptions import PermissionDenied
from django.db import connection, connections
from django.utils import timezone

from engine.core.exceptions import ConflictError, InvalidInputError
from review.calibration.audits import select_finished_audits
from review.models import Item, Review, ReviewLock
from review.schemas import ReviewInput
from review.services.batches import (
    close_batch,
    count_reviews_by_user,
    create_batch,
    stream_batch_csv,
)
from review.services.queue import QueueFilter, acquire_next_item
from review.services.reviews import submit_answer_reviews
from runs.models import GradeRecord, Run
from tests.support.review import (
    CARD_NUMBER_OUTPUT,
    HUMAN_ASSERTION,
    assert_run_consistent,
    build_human_suite,
    build_judged_suite,
    dismiss_finding,
    has_code,
    list_open_items,
    override_score,
    submit_rating,
    withdraw_review,
)
from tests.support.runs import build_recorded_suite

NO_FILTER = QueueFilter()


def acquire_next_position(user, queue_filter=NO_FILTER, **options):
    item = acquire_next_item(user=user, queue_filter=queue_filter, **options)
    return item and item.position


def test_gate_blocking_items_are_ordered_first(run_suite):
    blocked_run = run_suite(build_human_suite("a") | {"name": "older"})
    later = build_recorded_suite("yes", CARD_NUMBER_OUTPUT, review={"critical_findings": True})
    later["cases"][0]["assertions"] = [HUMAN_ASSERTION | {"required": False}]
    later = run_suite(later)

    order = [(item.run, item.reason) for item in NO_FILTER.select_items()]

    assert order == [(blocked_run, "human"), (later, "finding"), (later, "human")]
    assert QueueFilter(suite=later.suite_id, reason="human").select_items().get().run == later
    assert QueueFilter(run=blocked_run.pk).select_items().count() == 1


def test_reviewers_get_different_answers_and_expired_lock_is_reassigned(
    run_suite, ana, sam, editor_user
):
    run_suite(
        build_recorded_suite(
            "a", "b", assertions=[HUMAN_ASSERTION, HUMAN_ASSERTION | {"name": "other"}]
        )
    )

    assert [
        acquire_next_position(ana),
        acquire_next_position(sam),
        acquire_next_position(ana),
        acquire_next_position(editor_user),
    ] == [0, 1, 0, None]

    ReviewLock.objects.filter(user=sam).update(expires_at=timezone.now())
    assert acquire_next_position(editor_user) == 1


def test_skipped_answer_is_assigned_to_another_reviewer(run_suite, ana, sam):
    run_suite(build_human_suite("a", "b"))
    first = acquire_next_item(user=ana, queue_filter=NO_FILTER)

    assert [
        acquire_next_position(ana, skipped_answer_ids=[first.answer_id]),
        acquire_next_position(sam),
    ] == [1, 0]


def test_split_item_is_assigned_only_to_editor_with_split_filter(
    run_suite, ana, sam, editor_user, user_factory
):
    run = run_suite(build_human_suite("a", reviewers=2))
    submit_rating(ana, run, 1)
    assert (acquire_next_position(ana), acquire_next_position(sam)) == (None, 0)

    submit_rating(sam, run, 5)

    assert [
        acquire_next_position(user) for user in (sam, user_factory("reviewer"), editor_user)
    ] == [None, None, None]
    assert acquire_next_item(
        user=editor_user, queue_filter=QueueFilter(reason="split")
    ).has_disagreement


def read_batch_rows(batch, user):
    text = "".join(stream_batch_csv(batch=batch, user=user))
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def test_batch_is_reserved_for_its_reviewers_until_closed(run_suite, ana, sam, editor_user):
    run = run_suite(
        build_recorded_suite(
            *"abcde", assertions=[HUMAN_ASSERTION, HUMAN_ASSERTION | {"name": "other"}]
        )
    )

    batch = create_batch(user=editor_user, run=run, name="Three", size=3, reviewers=[ana])
    rest = create_batch(user=editor_user, run=run, name="Rest", size=50, reviewers=[editor_user])

    assert (batch.items.count(), rest.items.count()) == (6, 4)
    assert acquire_next_position(sam) is None
    assert acquire_next_position(ana) in batch.items.values_list("position", flat=True)
    with pytest.raises(InvalidInputError, check=has_code("no_pending_answers", "source")):
        create_batch(user=editor_user, run=run, name="More", size=1, reviewers=[sam])
    close_batch(user=editor_user, batch=batch)
    assert acquire_next_position(sam) is not None


def test_batch_requires_editor_and_reviewer_roles(run_suite, ana, editor_user, user_factory):
    run = run_suite(build_human_suite("a"))

    with pytest.raises(PermissionDenied):
        create_batch(user=ana, run=run, name="B", size=1, reviewers=[ana])
    with pytest.raises(InvalidInputError, check=has_code("invalid_reviewers", "reviewers")):
        create_batch(
            user=editor_user, run=run, name="B", size=1, reviewers=[user_factory("viewer")]
        )


def test_audit_batch_csv_is_blind_and_batch_survives_next_run(
    run_suite, mock_provider, ana, sam, editor_user
):
    run = run_suite(build_judged_suite(mock_provider, *"abcd"))
    options = {"source": "judged", "requires_all_reviewers": True}
    batch = create_batch(
        user=editor_user, run=run, name="Audit", size=2, reviewers=[ana, sam], **options
    )
    run_suite(build_judged_suite(mock_provider, "new"))
    case = f"c{list_open_items(run)[0][0] + 1}"

    submit_rating(ana, run, 2, case, "tone", rationale="=1+1")

    assert [(row["rating"], row["judge_score"]) for row in read_batch_rows(batch, sam)] == [
        ("", "")
    ] * 2
    assert count_reviews_by_user(batch) == {"ana": 1, "sam": 0}
    submit_rating(sam, run, 1, case, "tone")
    first, second, untouched = read_batch_rows(batch, editor_user)
    assert (first["case"], first["rationale"], first["judge_score"]) == (case, "'=1+1", "100.0")
    assert (second["reviewer"], untouched["state"]) == ("sam", "open")
    assert [item.audit_probability for item in select_finished_audits()] == [0.5]


def run_concurrently(function, users):
    def run_in_thread(user):
        try:
            return function(user)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(len(users)) as pool:
        return list(pool.map(run_in_thread, users))


def test_eight_concurrent_reviewers_rate_each_item_exactly_once(run_suite, user_factory):
    count = 200 if connection.vendor == "postgresql" else 40
    run = run_suite(build_human_suite(*map(str, range(count))))

    def drain_queue(user):
        thread_run, positions = Run.objects.get(), []
        while item := acquire_next_item(user=user, queue_filter=NO_FILTER):
            entry = ReviewInput(assertion="brand", rating=item.position % 5 + 1, rationale="Read.")
            submit_answer_reviews(
                user=user, run=thread_run, answer_id=item.answer_id, entries=[entry]
            )
            positions.append(item.position)
        return positions

    positions_by_user = run_concurrently(
        drain_queue, [user_factory("reviewer", f"r{number}") for number in range(8)]
    )

    assert sorted(
        position for user_positions in positions_by_user for position in user_positions
    ) == list(range(count))
    assert_run_consistent(run)
    assert (Review.objects.count(), GradeRecord.objects.count()) == (count, 2 * count)
    assert (run.revision, run.gate_history.count()) == (count, count + 1)
    assert (run.summary["passed"], run.summary["score"]) == (count * 2 // 5, 50)


def test_duplicate_and_concurrent_submissions_store_one_review(run_suite, ana, sam):
    run_suite(build_human_suite("a"))

    def try_submit(user):
        try:
            return submit_rating(user, Run.objects.get(), 5).pk
        except ConflictError:
            return None

    assert set(run_concurrently(try_submit, [ana, ana, sam, sam])) == {
        Review.objects.get().pk,
        None,
    }


@pytest.mark.parametrize("seed", range(3))
def test_totals_match_their_rows_after_any_sequence_of_reviews(
    run_suite, ana, sam, editor_user, seed
):
    assertions = [
        HUMAN_ASSERTION | {"reviewers": 2},
        {"type": "contains", "value": "yes", "weight": 3},
    ]
    suite = build_recorded_suite(
        CARD_NUMBER_OUTPUT, CARD_NUMBER_OUTPUT + "!", assertions=assertions, minimum_score=70
    )
    runs, rng, action_count = [run_suite(suite), run_suite(suite)], random.Random(seed), 0
    for _ in range(40):
        run, user, position = (
            rng.choice(runs),
            rng.choice([ana, sam, editor_user]),
            rng.randrange(2),
        )
        active_reviews = list(Review.objects.filter(item__run=run, withdrawn_at=None))
        try:
            match rng.randrange(6):
                case 0:
                    override_score(
                        user, run, rng.randrange(101), rng.choice(["contains", "brand"]), position
                    )
                case 1:
                    dismiss_finding(user, run, position)
                case 2 if active_reviews:
                    withdraw_review(user, run, rng.choice(active_reviews))
                case _:
                    submit_rating(user, run, rng.choice([2, 4, 5]), f"c{position + 1}")
        except ConflictError, PermissionDenied:
            continue
        action_count += 1
        for checked_run in runs:
            assert_run_consistent(checked_run)
            pending = next(
                guard for guard in checked_run.gate["guards"] if guard["id"] == "pending_reviews"
            )
            assert pending["actual"] == Item.objects.filter(run=checked_run, state="open").count()
    assert action_count > 15
