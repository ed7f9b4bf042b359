"""A batch can always be finished or reassigned."""

import pytest
from django.urls import reverse

from accounts.services import deactivate_user
from engine.core.exceptions import ConflictError, InvalidInputError
from review.models import Batch, Item
from review.services.batches import close_batch, create_batch
from review.services.queue import QueueFilter, acquire_next_item
from runs.lifecycle.transitions import reopen_cases
from tests.support.review import (
    assert_run_consistent,
    build_human_suite,
    build_judged_suite,
    has_code,
    submit_rating,
)
from tests.support.runs import execute_run


@pytest.fixture
def batch(run_suite, mock_provider, ana, sam, editor_user, user_factory):
    """Return a batch of two answers for three reviewers, one of whom is deactivated.

    The other two have rated both answers, and disagree on c2.
    """
    run, third = (
        run_suite(build_judged_suite(mock_provider, "a", "b")),
        user_factory("reviewer", "third"),
    )
    reviewers = [ana, sam, third]
    batch = create_batch(
        user=editor_user,
        run=run,
        name="Audit",
        size=2,
        reviewers=reviewers,
        source="judged",
        requires_all_reviewers=True,
    )
    deactivate_user(user=third)
    for user, case, rating in ((ana, "c1", 1), (sam, "c1", 2), (ana, "c2", 1), (sam, "c2", 5)):
        submit_rating(user, run, rating, case, "tone")
    return batch


def get_states(batch):
    return list(batch.items.order_by("position").values_list("state", "has_disagreement"))


def test_closing_decides_items_from_existing_ratings(batch, editor_user):
    close_batch(user=editor_user, batch=batch)

    assert get_states(batch) == [("done", False), ("open", True)]
    assert_run_consistent(batch.run)
    assert batch.run.status == "failed"


def test_reassigning_to_fewer_reviewers_completes_batch(batch, ana, sam, as_editor):
    assert as_editor.get(reverse("review:batch", args=[batch.pk])).context["missing_count"] == 1

    data = {"reviewers": [ana.pk, sam.pk], "requires_all_reviewers": True}
    page = as_editor.post(reverse("review:reassign_batch", args=[batch.pk]), data, follow=True)

    assert get_states(batch) == [("done", False), ("open", True)]
    assert page.context["missing_count"] == 0


def test_replacement_reviewer_is_assigned_the_items(batch, ana, sam, as_editor, as_reviewer):
    assert acquire_next_item(user=as_reviewer.user, queue_filter=QueueFilter()) is None

    data = {"reviewers": [ana.pk, sam.pk, as_reviewer.user.pk], "requires_all_reviewers": True}
    as_editor.post(reverse("review:reassign_batch", args=[batch.pk]), data)

    assert (
        acquire_next_item(user=as_reviewer.user, queue_filter=QueueFilter()).required_rating_count
        == 3
    )


def test_closing_during_a_retry_takes_effect_on_completion(batch, editor_user):
    reopen_cases(run=batch.run, cases=["c2"])

    close_batch(user=editor_user, batch=batch)
    execute_run(batch.run)

    assert get_states(batch)[0] == ("done", False)
    assert_run_consistent(batch.run)


def test_closing_keeps_the_suites_own_number_of_reviewers(run_suite, ana, sam, editor_user):
    run = run_suite(build_human_suite("a", reviewers=2))
    batch = create_batch(
        user=editor_user,
        run=run,
        name="B",
        size=1,
        reviewers=[ana, sam, editor_user],
        requires_all_reviewers=True,
    )
    submit_rating(ana, run, 5)

    close_batch(user=editor_user, batch=batch)

    assert (Item.objects.get().required_rating_count, get_states(batch)) == (2, [("open", False)])


def test_too_few_reviewers_are_rejected(run_suite, ana, sam, editor_user):
    run = run_suite(build_human_suite("a", reviewers=2))

    with pytest.raises(InvalidInputError, check=has_code("too_few_reviewers", "reviewers")):
        create_batch(user=editor_user, run=run, name="B", size=1, reviewers=[ana])

    assert not Batch.objects.exists()
    submit_rating(sam, run, 5)
    assert (
        create_batch(user=editor_user, run=run, name="B", size=1, reviewers=[ana]).items.count()
        == 1
    )


def test_only_assigned_reviewers_rate_batch_audits(batch, editor_user):
    with pytest.raises(ConflictError, check=has_code("assigned_to_batch")):
        submit_rating(editor_user, batch.run, 5, "c1", "tone")
