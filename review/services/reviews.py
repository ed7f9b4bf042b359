"""Submits and withdraws reviews, and creates regression cases from reviewed answers.

Each submission or withdrawal is one transaction, which includes the gate update.
"""

from collections.abc import Sequence
from typing import Any

import orjson
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.utils import timezone

from accounts.models import User
from accounts.permissions import PermissionCode, check_permission
from accounts.services import select_principal_user_ids
from engine.core.exceptions import ConflictError
from engine.core.limits import MAX_NAME_CHARS
from engine.core.text import format_quoted, sanitize_text, suggest_closest
from review import formatting
from review.models import Item, Recusal, Review
from review.schemas import (
    ReviewInput,
    build_answer_replaced_error,
    build_field_error,
    build_incomplete_run_error,
    normalize_text,
)
from review.selectors import (
    GradedAnswer,
    load_graded_answer,
    load_graded_answers,
    select_visible_reviews,
)
from review.services.decisions import apply_decisions, lock_reviews
from review.services.items import ItemFactory, get_allowed_labels
from review.services.propagation import propagate_decisions
from review.services.queue import find_reserving_batch
from runs.lifecycle.amendments import Amendment, lock_completed_run
from runs.models import Run
from suites.services.cases import find_case, save_case

Kind = Review.Kind


def build_regression_case(*, run: Run, graded: GradedAnswer, user: User) -> dict[str, Any]:
    """Return a copy of the case with a new ID, and the latest correction, if any, as `expected`."""
    case: dict[str, Any] = orjson.loads(graded.body)
    suffix = f"-regression-{graded.digest[:6]}"
    case["id"] = graded.key[: MAX_NAME_CHARS - len(suffix)] + suffix
    case["metadata"] = case.get("metadata", {}) | {"regression": True}
    if correction := _find_latest_correction(graded, user):
        case["expected"] = correction
    return case


def add_regression_case(*, run: Run, graded: GradedAnswer, user: User) -> str:
    """Add the regression case for `graded` to the suite of `run`, and return its ID."""
    check_permission(user, PermissionCode.EDIT)
    case = build_regression_case(run=run, graded=graded, user=user)
    if find_case(run.suite, case["id"]):
        raise ConflictError(
            f"The suite already has the regression case {format_quoted(case['id'], 200)}.",
            code="duplicate_case",
        )
    return str(save_case(suite=run.suite, raw_case=case))


def _find_latest_correction(graded: GradedAnswer, user: User) -> str | None:
    active_reviews = select_visible_reviews(user).filter(
        item__answer_id=graded.id, withdrawn_at=None
    )
    if (
        correction := active_reviews.exclude(correction="")
        .values_list("correction", flat=True)
        .last()
    ):
        return correction
    review_details = (result["review"] for result in graded.grade.results if "review" in result)
    propagated_corrections = (
        record["correction"] for review in review_details for record in review["by"][::-1]
    )
    return next(filter(None, propagated_corrections), None)


@transaction.atomic
def submit_review(
    *,
    user: User,
    run: Run,
    case: str,
    assertion: str,
    rating: int,
    rationale: str,
    labels: Sequence[str] = (),
    correction: str = "",
    sample: int | None = None,
    answer: int | None = None,
    settle: bool = False,
) -> Review:
    """Submit a rating for `assertion` of the case with ID `case`. The call is idempotent.

    It rates a queued result and overrides any other. With `settle`, an editor settles a split.
    `sample` is 1-based. `answer` is the ID of the answer that was read: the review is rejected if a
    retry has replaced it. Raise InvalidInputError or ConflictError.
    """
    check_permission(user, PermissionCode.REVIEW)
    graded = resolve_answer(_lock_reviewable_run(run), case, sample, answer)
    kind = Kind.SETTLEMENT if settle else None
    entry = ReviewInput(
        assertion=assertion, rating=rating, rationale=rationale, labels=labels, kind=kind
    )
    [review] = submit_answer_reviews(
        user=user, run=run, answer_id=graded.id, entries=[entry], correction=correction
    )
    return review


@transaction.atomic
def submit_answer_reviews(
    *, user: User, run: Run, answer_id: int, entries: Sequence[ReviewInput], correction: str = ""
) -> list[Review]:
    """Store the `entries` of `user` for one answer atomically."""
    check_permission(user, PermissionCode.REVIEW)
    correction, locked_run = normalize_text(correction, "correction"), _lock_reviewable_run(run)
    graded, item_factory = load_graded_answer(locked_run, answer_id), ItemFactory(locked_run)
    reviews, reviewed_items = [], []
    for entry in entries:
        item, labels = _get_or_create_item(entry, graded, item_factory)
        review, created = _store_review(
            user, item, graded, entry.validate_and_normalize(labels), correction
        )
        reviews.append(review)
        if created:
            item.decided_at = None
            reviewed_items.append(item)
    amendment = Amendment(locked_run)
    changed_items = apply_decisions(amendment, reviewed_items, {graded.id: graded})
    effective_reviews = [review for review in reviews if review.item in changed_items]
    amendment.update_gate(
        cause=formatting.describe_submission(graded, effective_reviews), actor=user
    )
    propagate_decisions(
        reviewed_items, cause=formatting.describe_propagation(locked_run, graded.key), actor=user
    )
    run.refresh_from_db()
    return reviews


@transaction.atomic
def withdraw_reviews(
    *, user: User, run: Run, review_ids: Sequence[int], is_still_blind: bool = False
) -> None:
    """Withdraw reviews of one answer: those of `user` or, for an editor, anyone's.

    They remain in the history. With `is_still_blind`, the reviewer has seen no result since, so
    their next rating is also blind.
    """
    check_permission(user, PermissionCode.REVIEW)
    locked_run = _lock_reviewable_run(run)
    active_reviews = Review.objects.filter(pk__in=review_ids, item__run=run, withdrawn_at=None)
    if not (reviews := list(active_reviews.select_related("item", "reviewer__token"))):
        return
    for review in reviews:
        if review.reviewer.principal_id != user.principal_id and not user.has_perm(
            PermissionCode.EDIT
        ):
            raise PermissionDenied("Withdrawing another user's review needs the editor role.")
        if review.item.has_disagreement and not user.has_perm(PermissionCode.EDIT):
            raise _build_split_error(review.item, user)
    if is_still_blind:
        active_reviews.update(blind=False)
    active_reviews.update(withdrawn_at=timezone.now(), withdrawn_by=user)
    items = list({review.item for review in reviews})
    answers = load_graded_answers(locked_run, {item.position for item in items})
    amendment = Amendment(locked_run)
    changed_items = apply_decisions(amendment, items, answers)
    key = next(iter(answers.values())).key
    effective_reviews = [review for review in reviews if review.item in changed_items]
    amendment.update_gate(cause=formatting.describe_withdrawal(key, effective_reviews), actor=user)
    propagate_decisions(items, cause=formatting.describe_propagation(locked_run, key), actor=user)
    run.refresh_from_db()


def _lock_reviewable_run(run: Run) -> Run:
    lock_reviews(run)
    if locked_run := lock_completed_run(run.pk):
        return locked_run
    if current_run := Run.objects.filter(pk=run.pk).first():
        raise build_incomplete_run_error(current_run)
    raise ConflictError(f"Run {run.short_key} has been deleted.", code="run_deleted")


def resolve_answer(run: Run, key: str, sample: int | None, answer: int | None) -> GradedAnswer:
    positions = run.case_set.cases.filter(key=sanitize_text(key)).values_list("position", flat=True)
    if not (answers := load_graded_answers(run, positions)):
        raise build_field_error(
            "case", f"Run {run.short_key} has no case {format_quoted(key, 200)}.", "unknown_case"
        )
    if answer is not None:
        if answer not in answers:
            raise build_answer_replaced_error()
        return answers[answer]
    for graded in answers.values():
        if graded.sample + 1 == sample or (sample is None and len(answers) == 1):
            return graded
    raise build_field_error(
        "sample",
        f"Must be the number of the reviewed sample, from 1 to {len(answers)}.",
        "out_of_range",
        maximum=len(answers),
    )


def _get_or_create_item(
    entry: ReviewInput, graded: GradedAnswer, item_factory: ItemFactory
) -> tuple[Item, list[str]]:
    """Return the item for `entry`, created if it does not exist, and its allowed labels."""
    if graded.answer.target_status != "ok" and not graded.get_finding(entry.finding):
        raise ConflictError(
            "The target returned no answer to review. Retry the case.", code="no_answer"
        )
    if finding := graded.get_finding(entry.finding):
        new_item, labels = item_factory.build_finding_item(graded, finding), []
    elif entry.finding:
        raise build_field_error("finding", "The answer has no such finding.", "unknown_finding")
    elif result := graded.get_result(entry.assertion):
        new_item = item_factory.build_result_item(graded, result)
        labels = get_allowed_labels(item_factory.get_assertion(graded, entry.assertion))
    else:
        hint = suggest_closest(entry.assertion, (result["name"] for result in graded.grade.results))
        raise build_field_error(
            "assertion",
            f"The case has no assertion {format_quoted(entry.assertion)}.{hint}",
            "unknown_assertion",
        )
    existing_items = Item.objects.filter(
        answer_id=graded.id, assertion=new_item.assertion, finding=new_item.finding
    )
    if item := existing_items.first():
        return item, labels
    new_item.save()
    return new_item, labels


def _store_review(
    user: User, item: Item, graded: GradedAnswer, entry: ReviewInput, correction: str
) -> tuple[Review, bool]:
    """Return the review and whether it is new. It replaces the user's review of the same kind."""
    active_reviews = list(item.reviews.filter(withdrawn_at=None).select_related("reviewer__token"))
    own_reviews = [
        review for review in active_reviews if review.reviewer.principal_id == user.principal_id
    ]
    own_by_kind = {review.kind: review for review in own_reviews}
    content = {
        "rating": entry.rating,
        "score": entry.score,
        "rationale": entry.rationale,
        "labels": entry.labels,
        "correction": correction,
    }
    kind = entry.kind or _infer_review_kind(user, item, own_by_kind)
    previous_review = own_by_kind.get(kind)
    # A repeated request for the rating must not become a settlement.
    may_repeat_rating = kind == Kind.SETTLEMENT and not entry.kind
    for review in (previous_review, own_by_kind.get(Kind.RATING) if may_repeat_rating else None):
        if review and all(getattr(review, name) == value for name, value in content.items()):
            return review, False
    if kind == Kind.RATING:
        _check_rating_allowed(user, item, active_reviews, changes_own=previous_review is not None)
    elif kind == Kind.SETTLEMENT:
        check_permission(user, PermissionCode.EDIT)
        if not (item.has_disagreement or previous_review):
            raise ConflictError(
                f"The ratings of {formatting.format_subject(item)} have no disagreement to settle.",
                code="ratings_not_split",
            )
    else:
        _check_override_allowed(user, item, graded)
    replaced = item.reviews.filter(
        pk__in=[review.pk for review in own_reviews if review.kind == kind]
    )
    replaced.update(withdrawn_at=timezone.now(), withdrawn_by=user)
    blind = kind == Kind.RATING and _is_blind_rating(user, item)
    return Review.objects.create(item=item, reviewer=user, kind=kind, blind=blind, **content), True


def _is_blind_rating(user: User, item: Item) -> bool:
    """Return whether this is the user's first rating of an undecided audit."""
    earlier = item.reviews.filter(reviewer__in=select_principal_user_ids(user), blind=True)
    return (
        item.audit_probability is not None
        and item.state != Item.State.DONE
        and not earlier.exists()
    )


def _infer_review_kind(user: User, item: Item, own_by_kind: dict[str, Review]) -> Review.Kind:
    """Infer the review's kind. A user's first review is a settlement only on explicit request."""
    if Kind.OVERRIDE in own_by_kind or (
        item.reason == Item.Reason.CHOSEN and Kind.RATING not in own_by_kind
    ):
        return Kind.OVERRIDE
    if (
        Kind.RATING in own_by_kind
        and (item.has_disagreement or Kind.SETTLEMENT in own_by_kind)
        and user.has_perm(PermissionCode.EDIT)
    ):
        return Kind.SETTLEMENT
    return Kind.RATING


def _check_rating_allowed(
    user: User, item: Item, active_reviews: Sequence[Review], *, changes_own: bool
) -> None:
    subject = formatting.format_subject(item)
    if item.has_disagreement:
        raise _build_split_error(item, user)
    if Recusal.objects.filter(user=user.principal_id, fingerprint=item.fingerprint).exists():
        raise ConflictError(
            f"You viewed this answer's results, so you cannot rate {subject}.",
            code="reviewer_recused",
        )
    # The judge's score is hidden only from the batch's reviewers.
    if item.audit_probability and not changes_own and (batch := find_reserving_batch(item, user)):
        raise ConflictError(
            f"The audit of {subject} is assigned to the batch {format_quoted(batch.name)}.",
            code="assigned_to_batch",
        )
    has_override_or_settlement = any(review.kind != Kind.RATING for review in active_reviews)
    if item.decided_at and (has_override_or_settlement or not changes_own):
        names = ", ".join(dict.fromkeys(review.reviewer.username for review in active_reviews))
        raise ConflictError(
            f"{names} already decided {subject}. To change it, override it on the case's page.",
            code="already_decided",
            reviewers=names,
        )
    if item.reason == Item.Reason.CHOSEN:
        raise ConflictError(
            f"A retry has scored {subject}, so it no longer needs a rating.",
            code="rating_not_required",
        )


def _check_override_allowed(user: User, item: Item, graded: GradedAnswer) -> None:
    if item.reason == Item.Reason.CHOSEN:
        return
    if item.has_disagreement:
        check_permission(user, PermissionCode.EDIT)
        return
    result = graded.get_result(item.assertion)
    if result and result["score"] is None:
        raise ConflictError(
            f"{formatting.format_subject(item)} has no score to override. Rate it in the queue.",
            code="no_score",
        )
    # Only an editor may override a result that requires several ratings.
    if item.required_rating_count > 1:
        check_permission(user, PermissionCode.EDIT)


def _build_split_error(item: Item, user: User) -> ConflictError:
    is_editor_token = user.is_token and user.has_perm(PermissionCode.EDIT)
    hint = ' To settle it, send "settle": true.' if is_editor_token else ""
    return ConflictError(
        f"The ratings of {formatting.format_subject(item)} disagree on pass or fail, and cannot "
        f"change until an editor settles it.{hint}",
        code="ratings_split",
    )
