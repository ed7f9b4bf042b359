"""Review batches: random samples of a run's answers assigned to reviewers, and their progress."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from django.db import transaction
from django.db.models import Count, F, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.utils import timezone

from accounts.models import User
from accounts.permissions import PermissionCode, check_permission
from common.db import insert_rows, split_batches
from engine.core.limits import MAX_NAME_CHARS
from engine.core.results import is_threshold_met
from engine.core.text import format_quoted
from review.models import REVIEWER_PRINCIPAL_ID, Batch, Item, Recusal, Review
from review.schemas import build_field_error, build_incomplete_run_error, normalize_text
from review.selectors import add_case_fields, load_graded_answers, select_visible_reviews
from review.services.decisions import insert_items, lock_reviews
from review.services.duplicates import mark_duplicates
from review.services.items import ItemFactory, get_reviewer_count
from review.services.propagation import amend_runs, propagate_decisions
from review.services.queue import select_assignments
from runs.gates.services import load_run_aggregate
from runs.lifecycle.amendments import lock_completed_run
from runs.models import Run
from runs.plans import get_sample_count
from runs.reports.csv import stream_csv
from runs.results.aggregates import BitmapName
from runs.results.records import match_run_positions

BATCH_CSV_COLUMNS = (
    *("case", "sample", "input", "assertion", "reason", "state", "judge_score"),
    *("reviewer", "kind", "rating", "score", "passed", "labels", "rationale", "correction", "at"),
)
MAX_BATCH_SIZE = 10_000
BatchSource = Literal["waiting", "judged"]
BatchMembership = Batch.items.through


def add_progress_counts(batches: QuerySet[Batch]) -> QuerySet[Any]:
    """Add `item_count`, `done_count`, `open_count` and `split_count` to each batch."""
    return batches.annotate(
        item_count=Count("items"),
        done_count=Count("items", filter=Q(items__state=Item.State.DONE)),
        open_count=Count("items", filter=Q(items__state=Item.State.OPEN)),
        split_count=Count("items", filter=Q(items__has_disagreement=True)),
    )


def count_reviews_by_user(batch: Batch) -> dict[str, int]:
    """Count the items of `batch` that each user has reviewed, assigned reviewers first."""
    reviews = Review.objects.filter(item__batches=batch, withdrawn_at=None).order_by()
    username = Coalesce("reviewer__token__creator__username", "reviewer__username")
    counts = reviews.values_list(username).annotate(Count("item", distinct=True))
    return {reviewer.username: 0 for reviewer in batch.reviewers.order_by("username")} | dict(
        counts
    )


def count_missing_reviewers(batch: Batch) -> int:
    """Count the additional reviewers that `batch` needs to decide all of its open items."""
    reviewer_ids = {
        reviewer.pk
        for reviewer in batch.reviewers.all()
        if reviewer.has_perm(PermissionCode.REVIEW)
    }
    open_items = batch.items.filter(state=Item.State.OPEN, has_disagreement=False)
    recused, rated = defaultdict(set), defaultdict(set)
    recusals = Recusal.objects.filter(
        fingerprint__in=open_items.values("fingerprint"), user__in=reviewer_ids
    )
    for fingerprint, user_id in recusals.values_list("fingerprint", "user"):
        recused[fingerprint].add(user_id)
    reviews = Review.objects.filter(item__in=open_items, withdrawn_at=None)
    for pk, user_id in reviews.values_list("item", REVIEWER_PRINCIPAL_ID):
        rated[pk].add(user_id)
    rows = open_items.values_list("pk", "fingerprint", "required_rating_count")
    missing = (
        required_count - len(reviewer_ids - recused[fingerprint] | rated[pk])
        for pk, fingerprint, required_count in rows
    )
    return max([0, *missing])


def iter_batch_rows(*, batch: Batch, user: User) -> Iterator[tuple[Any, ...]]:
    """Yield BATCH_CSV_COLUMNS values: a row per review visible to `user`, or else per item."""
    pks = list(batch.items.order_by("position", "pk").values_list("pk", flat=True))
    for page_ids in split_batches(pks, 200):
        items = list(
            add_case_fields(Item.objects.filter(pk__in=page_ids)).order_by("position", "pk")
        )
        source_ids = {item.carried_from_id for item in items} - {None}
        reviews = defaultdict(list)
        for review in select_visible_reviews(user).filter(
            item__in=[*page_ids, *source_ids], withdrawn_at=None
        ):
            reviews[review.item_id].append(review)
        for item in items:
            is_propagated = item.state == Item.State.DONE and not item.decided_at
            item_reviews = reviews[item.carried_from_id if is_propagated else item.pk]
            yield from _iter_item_rows(item, item_reviews, is_propagated=is_propagated)


def _iter_item_rows(
    item: Any, reviews: Sequence[Review], *, is_propagated: bool
) -> Iterator[tuple[Any, ...]]:
    state = "carried over" if is_propagated else "split" if item.has_disagreement else item.state
    is_rated = item.has_disagreement or item.state == Item.State.DONE
    judge_score = item.judge_result["score"] if item.judge_result and reviews and is_rated else None
    item_columns = (
        item.case_key,
        item.sample + 1,
        item.case_preview,
        item.assertion or item.finding,
    )
    prefix = (*item_columns, item.reason, "replaced" if item.replaced else state, judge_score)
    for review in reviews:
        scores = (review.rating, review.score, is_threshold_met(review.score, item.threshold))
        texts = ("; ".join(review.labels), review.rationale, review.correction)
        yield (
            *prefix,
            review.reviewer.username,
            review.kind,
            *scores,
            *texts,
            review.created_at.isoformat(),
        )
    if not reviews:
        yield (*prefix, *[None] * (len(BATCH_CSV_COLUMNS) - len(prefix)))


def stream_batch_csv(*, batch: Batch, user: User) -> Iterator[str]:
    return stream_csv(BATCH_CSV_COLUMNS, iter_batch_rows(batch=batch, user=user))


@transaction.atomic
def create_batch(
    *,
    user: User,
    run: Run,
    name: str,
    size: int,
    reviewers: Sequence[User],
    source: BatchSource = "waiting",
    requires_all_reviewers: bool = False,
) -> Batch:
    """Create a batch of up to `size` open answers of `run` or, as an audit, judged cases.

    `reviewers` divide the items. With `requires_all_reviewers`, each rates every item.
    """
    check_permission(user, PermissionCode.EDIT)
    name = normalize_text(name, "name")
    if not 0 < len(name) <= MAX_NAME_CHARS:
        raise build_field_error(
            "name", f"Must have 1 to {MAX_NAME_CHARS} characters.", "invalid_length"
        )
    if not 1 <= size <= MAX_BATCH_SIZE:
        raise build_field_error("size", f"Must be from 1 to {MAX_BATCH_SIZE:,}.", "out_of_range")
    lock_reviews(run)
    if not (locked_run := lock_completed_run(run.pk)):
        run.refresh_from_db()
        raise build_incomplete_run_error(run)
    item_ids = (
        _select_random_judged_items(locked_run, size)
        if source == "judged"
        else _select_random_open_items(locked_run, size)
    )
    batch = Batch.objects.create(name=name, run=run, created_by=user)
    insert_rows(BatchMembership, ("batch_id", "item_id"), [(batch.pk, pk) for pk in item_ids])
    assign_batch(
        user=user, batch=batch, reviewers=reviewers, requires_all_reviewers=requires_all_reviewers
    )
    mark_duplicates(batch.items.values_list("fingerprint", flat=True))
    return batch


def _select_random_open_items(run: Run, size: int) -> list[int]:
    assigned = BatchMembership.objects.filter(batch__closed_at=None).values("item_id")
    unassigned = Item.objects.filter(run=run, state=Item.State.OPEN).exclude(pk__in=assigned)
    answer_ids = list(unassigned.values_list("answer_id", flat=True).distinct())
    if not answer_ids:
        raise build_field_error(
            "source",
            f"Run {run.short_key} has no pending answer that is not in a batch.",
            "no_pending_answers",
        )
    sampled_ids = random.sample(answer_ids, min(size, len(answer_ids)))
    rows = (
        unassigned.filter(answer_id__in=batch).values_list("pk", flat=True)
        for batch in split_batches(sampled_ids)
    )
    return [pk for batch in rows for pk in batch]


def _select_random_judged_items(run: Run, size: int) -> list[int]:
    judged_positions = load_run_aggregate(run).get_cases(BitmapName.JUDGED)
    item_factory = ItemFactory(run)
    if not judged_positions:
        raise build_field_error(
            "source", f"No judge scored an answer in run {run.short_key}.", "no_judged_answers"
        )
    sampled_positions = sorted(
        judged_positions[index]
        for index in random.sample(range(len(judged_positions)), min(size, len(judged_positions)))
    )
    item_ids: list[int] = []
    for positions in split_batches(sampled_positions, max(1, 200 // get_sample_count(run))):
        _create_audit_items(
            run, positions, len(sampled_positions) / len(judged_positions), item_factory
        )
        items = Item.objects.filter(match_run_positions(run.pk, positions), replaced=False)
        item_ids += items.filter(judge_result__isnull=False).values_list("pk", flat=True)
    return item_ids


def _create_audit_items(
    run: Run, positions: Sequence[int], audit_probability: float, item_factory: ItemFactory
) -> None:
    """Make each judged result at `positions` an audit item. Decided items stay decided."""
    stored_items = Item.objects.filter(match_run_positions(run.pk, positions))
    existing_items = {(item.answer_id, item.assertion): item for item in stored_items}
    new_items = []
    for graded in load_graded_answers(run, positions).values():
        for result in graded.grade.results:
            item = existing_items.get(
                (graded.id, result["name"])
            ) or item_factory.build_result_item(graded, result)
            if not item.judge_result:
                continue
            item.audit_probability = item.audit_probability or audit_probability
            if item.state != Item.State.DONE:
                item.reason, item.state = Item.Reason.AUDIT.value, Item.State.OPEN.value
                if not item.has_disagreement:
                    assertion = item_factory.get_assertion(graded, result["name"])
                    item.required_rating_count = max(
                        item.required_rating_count, get_reviewer_count(assertion)
                    )
            if item.pk:
                item.save()
            else:
                new_items.append(item)
    insert_items(new_items)


@transaction.atomic
def assign_batch(
    *, user: User, batch: Batch, reviewers: Sequence[User], requires_all_reviewers: bool
) -> None:
    """Assign the remaining items of `batch` to `reviewers`, reopening it if it is closed."""
    check_permission(user, PermissionCode.EDIT)
    if not reviewers or not all(reviewer.has_perm(PermissionCode.REVIEW) for reviewer in reviewers):
        raise build_field_error(
            "reviewers",
            "Select at least one user, each with the reviewer role or higher.",
            "invalid_reviewers",
        )
    lock_reviews(batch.run)
    batch.reviewers.set(reviewers)
    Batch.objects.filter(pk=batch.pk).update(
        requires_all_reviewers=requires_all_reviewers, closed_at=None
    )
    _update_required_ratings(batch, user)
    if missing_count := count_missing_reviewers(batch):
        raise build_field_error(
            "reviewers",
            f"Select {missing_count} more. Some answers require more ratings than these reviewers "
            "can submit.",
            "too_few_reviewers",
        )


@transaction.atomic
def close_batch(*, user: User, batch: Batch) -> None:
    """Close `batch`. Its open items return to the queue and need only the suite's rating count."""
    check_permission(user, PermissionCode.EDIT)
    lock_reviews(batch.run)
    Batch.objects.filter(pk=batch.pk, closed_at=None).update(closed_at=timezone.now())
    _update_required_ratings(batch, user)


def _update_required_ratings(batch: Batch, actor: User) -> None:
    """Update the required rating count of open items from their assertions and open batches.

    Items whose count decreases are decided again.
    """
    by_batch = select_assignments().filter(batch__requires_all_reviewers=True).values("batch")
    reviewer_counts = by_batch.annotate(count=Count("batch__reviewers")).order_by("-count")
    open_items = batch.items.filter(state=Item.State.OPEN, has_disagreement=False).annotate(
        batch_rating_count=Coalesce(Subquery(reviewer_counts.values("count")[:1]), 1)
    )
    items_to_raise = open_items.filter(required_rating_count__lt=F("batch_rating_count"))
    for reviewer_count in set(items_to_raise.values_list("batch_rating_count", flat=True)):
        items_to_raise.filter(batch_rating_count=reviewer_count).update(
            required_rating_count=reviewer_count
        )
    item_factory, lowered_items = ItemFactory(batch.run), []
    candidates = open_items.filter(required_rating_count__gt=F("batch_rating_count")).order_by(
        "position"
    )
    for page in split_batches(list(candidates), 200):
        answers = load_graded_answers(batch.run, {item.position for item in page})
        for item in page:
            # An answer that is being retried has no grade.
            if graded := answers.get(item.answer_id):
                required_count = item.batch_rating_count
                if item.assertion:
                    assertion = item_factory.get_assertion(graded, item.assertion)
                    required_count = max(required_count, get_reviewer_count(assertion))
                if required_count < item.required_rating_count:
                    item.required_rating_count = required_count
                    item.save(update_fields=["required_rating_count"])
                    lowered_items.append(item)
    cause = f"Batch {format_quoted(batch.name)} needs fewer ratings"
    amend_runs(lowered_items, cause=cause, actor=actor)
    propagate_decisions(
        [item for item in lowered_items if item.decided_at], cause=cause, actor=actor
    )
