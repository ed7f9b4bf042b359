"""Template contexts for review: the navigation badge, the queue, a batch and the rating page.

A `Dimension` is one item on the rating page. It omits what a blind reviewer must not see.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

from django.db.models import Q, QuerySet
from django.urls import reverse

from accounts.http import SignedInRequest
from accounts.models import User
from accounts.permissions import PermissionCode
from accounts.services import select_principal_user_ids
from dashboard.cases.presenters import ResultRow, build_context_sections, build_exchanges
from dashboard.review.forms import ItemForm
from dashboard.review.session import REASON_LABELS, ReviewSession
from dashboard.shortcuts import paginate_items
from engine.core.results import Finding, Scoring, get_automatic_scoring
from review.formatting import REASON_DESCRIPTIONS
from review.models import Item, Review
from review.schemas import describe_incomplete_run, get_lowest_passing_rating
from review.selectors import (
    GradedAnswer,
    add_case_fields,
    select_open_items,
    select_visible_reviews,
)
from review.services.batches import count_missing_reviewers, count_reviews_by_user
from review.services.items import ItemFactory, get_allowed_labels, render_criteria
from review.services.queue import (
    ALL_ITEMS,
    ASSIGNED_TO_OTHERS,
    GATE_BLOCKING,
    QUEUE_ORDER,
    SPLIT,
    QueueFilter,
    acquire_review_lock,
    build_queue_overview,
    filter_rateable,
    filter_visible_items,
    find_reserving_batch,
    select_active_locks,
    select_pending,
)
from review.visibility import BlindReviewFilter
from runs.models import Run

# Counting a long queue in full would slow down every page.
_MAX_BADGE_COUNT = 999
# An answer's remaining items are shown on the next page.
MAX_DIMENSIONS = 25
_MAX_QUEUE_RUNS, _MAX_QUEUE_RUN_CHOICES = 5, 50


def get_blind_filter(request: SignedInRequest) -> BlindReviewFilter:
    return cast(
        BlindReviewFilter, vars(request).setdefault("blind_filter", BlindReviewFilter(request.user))
    )


def get_review_context(request: SignedInRequest) -> dict[str, Callable[[], Any]]:
    """Return the pending review count and the hidden suite IDs, as a lazy context processor."""

    @cache
    def format_pending_count() -> str:
        if not request.user.is_authenticated:
            return ""
        pending_count = filter_visible_items(select_open_items(), request.user)[
            : _MAX_BADGE_COUNT + 1
        ].count()
        return (
            f"{_MAX_BADGE_COUNT}+" if pending_count > _MAX_BADGE_COUNT else str(pending_count or "")
        )

    return {
        "pending_review_count": format_pending_count,
        "hidden_suite_ids": lambda: get_blind_filter(request).suite_ids,
    }


def build_queue_context(request: SignedInRequest) -> dict[str, Any]:
    review_session = ReviewSession(request)
    queue_filter = replace(review_session.queue_filter, batch=None)
    overview = build_queue_overview(queue_filter, request.user)
    runs = overview.filter_runs(queue_filter)
    counts = sum((run_summary.listed_counts for run_summary in runs), Counter[str]())
    run_choices = [
        run_summary.run
        for run_summary in overview.filter_runs(replace(queue_filter, run=None))[
            :_MAX_QUEUE_RUN_CHOICES
        ]
    ]
    incomplete_runs = [
        run_summary.run for run_summary in runs if run_summary.run.state != Run.State.COMPLETED
    ]
    context = {
        "review_session": review_session,
        "total": counts[ALL_ITEMS],
        "blocking_count": counts[GATE_BLOCKING],
        "duplicate_count": sum(run_summary.total for run_summary in runs)
        - counts[ALL_ITEMS]
        - counts[ASSIGNED_TO_OTHERS],
        "assigned_to_others_count": counts[ASSIGNED_TO_OTHERS],
        "runs": runs[:_MAX_QUEUE_RUNS],
        "omitted_run_count": max(0, len(runs) - _MAX_QUEUE_RUNS),
        "incomplete_run_notices": [
            describe_incomplete_run(run) for run in incomplete_runs[:_MAX_QUEUE_RUNS]
        ],
        "suites": overview.suites.items(),
        "run_choices": [review_session.run, *run_choices]
        if review_session.run and review_session.run not in run_choices
        else run_choices,
        "reasons": [(key, label, counts[key]) for key, label in REASON_LABELS.items()],
    }
    count = counts[queue_filter.reason or ALL_ITEMS]
    context |= _paginate_review_items(
        request, filter_visible_items(queue_filter.select_items(), request.user), count
    )
    return context | _build_start_context(request.user, review_session, counts[SPLIT])


def build_batch_context(request: SignedInRequest, batch: Any) -> dict[str, Any]:
    """Return the context of the page of `batch`, which is annotated by `add_progress_counts`."""
    review_session = ReviewSession(request)
    review_session.query = {"batch": str(batch.pk)}
    review_session.queue_filter = QueueFilter(batch=batch.pk)
    context = {
        "batch": batch,
        "review_session": review_session,
        "review_counts": count_reviews_by_user(batch).items(),
        "missing_count": 0 if batch.closed_at else count_missing_reviewers(batch),
        "incomplete_run_notice": describe_incomplete_run(batch.run)
        if batch.run.state != Run.State.COMPLETED
        else None,
    }
    context |= _paginate_review_items(
        request, review_session.queue_filter.select_items(), batch.open_count
    )
    return context | _build_start_context(request.user, review_session, batch.split_count)


def _build_start_context(
    user: User, review_session: ReviewSession, split_count: int
) -> dict[str, Any]:
    """Return the template context for review/start_buttons.html."""
    rateable_items = filter_rateable(review_session.queue_filter.select_items(), user)
    return {
        "can_start": user.has_perm(PermissionCode.REVIEW) and rateable_items.exists(),
        "split_count": split_count if user.has_perm(PermissionCode.EDIT) else 0,
        "settle_url": reverse("review:start", query=review_session.query | {"reason": SPLIT}),
    }


def _paginate_review_items(
    request: SignedInRequest, pending_items: QuerySet[Item], count: int
) -> dict[str, Any]:
    """Return the template context for review/items.html."""
    page = paginate_items(request, range(count))
    # Selecting only primary keys is an index-only scan at any offset.
    offset = max(0, page.start_index() - 1)
    pks = list(
        pending_items.values_list("pk", flat=True)[offset : offset + page.paginator.per_page]
    )
    rows = add_case_fields(Item.objects.filter(pk__in=pks)).select_related("run__suite")
    item_fields = (
        "position",
        "sample",
        "answer_id",
        "assertion",
        "finding",
        "reason",
        "priority",
        "required_rating_count",
    )
    items = list(
        rows.only(*item_fields, "has_disagreement", "run__key", "run__suite__name").order_by(
            *QUEUE_ORDER
        )
    )
    locks = select_active_locks().filter(pk__in={item.answer_id for item in items})
    lock_owners = dict(locks.values_list("answer_id", "user__username"))
    item_rows = [
        (item, REASON_DESCRIPTIONS[item.reason], lock_owners.get(item.answer_id)) for item in items
    ]
    return {"page": page, "items": item_rows}


@dataclass
class Dimension:
    item: Item
    form: ItemForm
    title: str
    criteria: str
    turn: int | None = None
    finding: Finding | None = None
    # The assertion's settings, for types that have no textual criteria.
    settings: Sequence[tuple[str, str]] = ()
    # The evaluator's result. None in a blind audit.
    automatic: Scoring | None = None
    # The disagreeing ratings that an editor must settle.
    conflicting_reviews: Sequence[Review] = ()

    @property
    def explanation(self) -> str:
        if self.item.has_disagreement:
            return "The ratings differ on pass or fail. Yours settles it."
        return REASON_DESCRIPTIONS[Item.Reason(self.item.reason)]

    @property
    def min_passing_rating(self) -> int:
        return get_lowest_passing_rating(self.item.threshold)


def list_actionable_items(item: Item, user: User) -> list[Item]:
    """Return the items of `item`'s answer that `user` can act on, including a dropped `item`.

    A page either rates or settles, so a disagreement is never settled together with a rating.
    """
    is_dropped = Q(pk=item.pk, state=Item.State.DROPPED) & ~Q(reason=Item.Reason.CHOSEN)
    items = Item.objects.filter(Q(state=Item.State.OPEN) | is_dropped, answer_id=item.answer_id)
    items = filter_visible_items(items.filter(has_disagreement=item.has_disagreement), user)
    return list(items.order_by("priority", "pk")[:MAX_DIMENSIONS])


def build_dimensions(
    items: Sequence[Item], graded: GradedAnswer, item_factory: ItemFactory, user: User, data: Any
) -> list[Dimension]:
    reviews_by_item = defaultdict(list)
    disputed_items = [item for item in items if item.has_disagreement]
    for review in select_visible_reviews(user).filter(item__in=disputed_items, withdrawn_at=None):
        reviews_by_item[review.item_id].append(review)
    dimensions = []
    for item in items:
        build_dimension = _build_finding_dimension if item.finding else _build_result_dimension
        dimensions.append(build_dimension(item, graded, item_factory, data))
        dimensions[-1].conflicting_reviews = reviews_by_item[item.pk]
    return dimensions


def _build_finding_dimension(
    item: Item, graded: GradedAnswer, item_factory: ItemFactory, data: Any
) -> Dimension:
    finding = graded.get_finding(item.finding)
    assert finding is not None
    labelled_findings = (
        entry
        for turn in build_exchanges(graded.case, graded.answer, [finding], [])
        for entry in turn.labelled_findings
    )
    _, label, text = next(labelled_findings)
    form = ItemForm(data, item=item, labels=[])
    return Dimension(item, form, label, f"“{text}”", finding.get("turn"), finding)


def _build_result_dimension(
    item: Item, graded: GradedAnswer, item_factory: ItemFactory, data: Any
) -> Dimension:
    result = graded.get_result(item.assertion)
    assertion = item_factory.get_assertion(graded, item.assertion)
    assert result is not None
    form = ItemForm(data, item=item, labels=get_allowed_labels(assertion))
    criteria = render_criteria(assertion, graded, result)
    dimension = Dimension(item, form, item.assertion, criteria, result.get("turn"))
    if (
        item.reason in (Item.Reason.UNSCORED, Item.Reason.DISAGREEMENT)
        and not item.audit_probability
    ):
        dimension.automatic = get_automatic_scoring(result)
    excluded_names = {"criteria", "rubric", "template", "labels", "reviewers", "judge", "samples"}
    settings = ResultRow(result, assertion, graded.case, graded.answer, "").assertion_settings
    dimension.settings = [
        (name, value) for name, value in settings if name not in excluded_names and "{{" not in name
    ]
    return dimension


def build_rating_context(
    request: SignedInRequest,
    requested_item: Item,
    graded: GradedAnswer,
    item_factory: ItemFactory,
    review_session: ReviewSession,
) -> dict[str, Any]:
    user, run = request.user, requested_item.run
    items = list_actionable_items(requested_item, user)
    # A rating rejected because of a new disagreement must not be re-rendered as a settlement.
    if (
        request.POST
        and requested_item.has_disagreement
        and f"item-{requested_item.pk}-settles" not in request.POST
    ):
        items = []
    dimensions = build_dimensions(items, graded, item_factory, user, request.POST or None)
    own_reviews = requested_item.reviews.filter(
        reviewer__in=select_principal_user_ids(user), withdrawn_at=None
    )
    lock_owner = None
    if items and not acquire_review_lock(user=user, answer_id=graded.id):
        lock_owner = (
            select_active_locks()
            .filter(pk=graded.id)
            .values_list("user__username", flat=True)
            .first()
        )
    return {
        "graded": graded,
        "case_data": graded.case,
        "answer": graded.answer,
        "findings": [dimension.finding for dimension in dimensions if dimension.finding],
        "context_sections": build_context_sections(graded.case, graded.answer),
        "dimensions": dimensions,
        "is_blind": any(item.audit_probability for item in items),
        "is_settlement": bool(items) and requested_item.has_disagreement,
        "batch": None if items else find_reserving_batch(requested_item, user),
        "has_rated": not items and own_reviews.exists(),
        "blocks_gate": any(item.priority < Item.Priority.OPTIONAL for item in items),
        "lock_owner": lock_owner,
        "incomplete_run_notice": describe_incomplete_run(run)
        if run.state != Run.State.COMPLETED
        else None,
        "remaining_count": select_pending(
            user=user, queue_filter=review_session.queue_filter
        ).count(),
        "correction": request.POST.get("correction", ""),
        # Reviewers rate the complete answer, so it is not truncated.
        "show_all": True,
    }
