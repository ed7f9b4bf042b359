"""The review queue: filters, assigns and counts the open items."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any
from uuid import UUID

from django.db import IntegrityError, transaction
from django.db.models import Count, Exists, OuterRef, Q, QuerySet
from django.utils import timezone

from accounts.models import User
from accounts.permissions import PermissionCode
from accounts.services import select_principal_user_ids
from engine.core.text import format_count
from policies.gate import get_headline_status
from review.models import Batch, Item, Recusal, Review, ReviewLock
from review.selectors import select_open_items
from runs.lifecycle.transitions import stop_if_abandoned
from runs.models import Run

LOCK_DURATION = timedelta(minutes=10)
# Gate-blocking items first, and among them the newest run, which CI is waiting for.
QUEUE_ORDER = ("priority", "-run_id", "position", "id")
# A filter value in addition to Item.Reason: items whose ratings disagree on pass or fail.
SPLIT = "split"
ALL_ITEMS, GATE_BLOCKING, ASSIGNED_TO_OTHERS = "", "gate_blocking", "assigned_to_others"
_RUN_FIELDS = (
    "key",
    "state",
    "status",
    "gate",
    "retried_bitmap",
    "created_at",
    "branch",
    "suite__name",
)


def describe_pending_work(run: Run) -> str | None:
    """Describe what could still decide the gate of `run`, or return None."""
    run.refresh_from_db()
    stop_if_abandoned(run)
    if run.is_active:
        return f"run {run.short_key} to finish"
    if run.state != Run.State.COMPLETED or run.gate["passed"]:
        return None
    open_items = Item.objects.filter(
        run=run, state=Item.State.OPEN, priority__lt=Item.Priority.OPTIONAL
    )
    # A rule fails only if no pending rating could pass it, so only a dismissal can change it.
    if (
        get_headline_status(run.gate) == "failed"
        and not open_items.filter(priority=Item.Priority.CRITICAL_FINDING).exists()
    ):
        return None
    return format_count(count, "review") if (count := open_items.count()) else None


@dataclass(frozen=True)
class QueueFilter:
    suite: UUID | None = None
    run: int | None = None
    reason: str = ""
    batch: int | None = None

    def select_items(self) -> QuerySet[Item]:
        """Return the matching open items in assignment order."""
        is_scoped = self.suite or self.run or self.batch
        # An archived suite's items match only a filter by suite, run or batch.
        items = Item.objects.filter(state=Item.State.OPEN) if is_scoped else select_open_items()
        if self.run:
            # Listing every priority lets the database read the rows in index order.
            items = items.filter(run_id=self.run, priority__in=Item.Priority.values)
        if self.suite:
            items = items.exclude(run__in=Run.objects.exclude(suite_id=self.suite))
        if not (self.run or self.batch):
            items = items.filter(is_duplicate=False)
        if self.reason:
            items = items.filter(
                Q(has_disagreement=True) if self.reason == SPLIT else Q(reason=self.reason)
            )
        if self.batch:
            run = Batch.objects.filter(pk=self.batch).values("run")[:1]
            items = items.filter(batches=self.batch, run=run, priority__in=Item.Priority.values)
        return items.order_by(*QUEUE_ORDER)


def select_assignments() -> QuerySet[Any]:
    """Return a subquery of the outer item's memberships in open batches."""
    members: QuerySet[Any] = Batch.items.through.objects.all()
    return members.filter(item=OuterRef("pk"), batch__closed_at=None)


def find_reserving_batch(item: Item, user: User) -> Batch | None:
    """Return an open batch that reserves `item` for users other than `user`."""
    batches = Batch.objects.filter(items=item, closed_at=None)
    return None if batches.filter(reviewers=user.principal_id).exists() else batches.first()


def _match_rateable(user: User) -> Q:
    own_reviews = Review.objects.filter(
        item=OuterRef("pk"), reviewer__in=select_principal_user_ids(user), withdrawn_at=None
    )
    recused = Recusal.objects.filter(user=user.principal_id).values("fingerprint")
    assignments = select_assignments()
    available = ~Exists(assignments) | Exists(
        assignments.filter(batch__reviewers=user.principal_id)
    )
    return Q(~Exists(own_reviews), available, ~Q(fingerprint__in=recused), has_disagreement=False)


def filter_rateable(items: QuerySet[Item], user: User) -> QuerySet[Item]:
    """Return the `items` that `user` has not rated and that no batch reserves for others."""
    return items.filter(_match_rateable(user))


def _match_visible(user: User) -> Q:
    """Match the items that `user` can rate or settle. For a viewer, match all items."""
    if not user.has_perm(PermissionCode.REVIEW):
        return Q()
    rateable = _match_rateable(user)
    return rateable | Q(has_disagreement=True) if user.has_perm(PermissionCode.EDIT) else rateable


def filter_visible_items(items: QuerySet[Item], user: User) -> QuerySet[Item]:
    return items.filter(_match_visible(user))


def select_pending(*, user: User, queue_filter: QueueFilter) -> QuerySet[Item]:
    """Return the items to assign to `user`. Split items require the SPLIT filter and an editor."""
    select = filter_visible_items if queue_filter.reason == SPLIT else filter_rateable
    return select(queue_filter.select_items(), user)


def acquire_next_item(
    *, user: User, queue_filter: QueueFilter, skipped_answer_ids: Collection[int] = ()
) -> Item | None:
    """Return the first item available to `user`, and lock its answer for them."""
    available = (
        select_pending(user=user, queue_filter=queue_filter)
        .exclude(run__in=Run.objects.exclude(state=Run.State.COMPLETED))
        .exclude(answer_id__in=select_active_locks().exclude(user=user).values("answer_id"))
        .exclude(answer_id__in=list(skipped_answer_ids))
    )
    while item := available.first():
        # Another user may have decided the item and released its lock since it was read.
        if (
            acquire_review_lock(user=user, answer_id=item.answer_id)
            and available.filter(pk=item.pk).exists()
        ):
            return item
    ReviewLock.objects.filter(user=user).delete()
    return None


def select_active_locks() -> QuerySet[ReviewLock]:
    return ReviewLock.objects.filter(expires_at__gt=timezone.now())


def acquire_review_lock(*, user: User, answer_id: int) -> bool:
    """Acquire or renew the lock on `answer_id`, and release the other locks of `user`.

    Return False if another user holds it.
    """
    now = timezone.now()
    ReviewLock.objects.filter(user=user).exclude(pk=answer_id).delete()
    expired_or_own = ReviewLock.objects.filter(Q(user=user) | Q(expires_at__lte=now), pk=answer_id)
    if expired_or_own.update(user=user, expires_at=now + LOCK_DURATION):
        return True
    try:
        with transaction.atomic():
            ReviewLock.objects.create(pk=answer_id, user=user, expires_at=now + LOCK_DURATION)
    except IntegrityError:
        return False
    return True


@dataclass
class RunQueueSummary:
    run: Run
    total: int = 0
    blocking_count: int = 0
    # By reason, ALL_ITEMS and GATE_BLOCKING: the run's items in the requested list.
    # ASSIGNED_TO_OTHERS: the items omitted because only other users can act on them.
    listed_counts: Counter[str] = field(default_factory=Counter)

    @property
    def optional_count(self) -> int:
        return self.total - self.blocking_count


@dataclass
class QueueOverview:
    # Runs with gate-blocking items first, then the newest.
    runs: list[RunQueueSummary]
    suites: dict[UUID, str]

    def filter_runs(self, queue_filter: QueueFilter) -> list[RunQueueSummary]:
        return [
            run_queue
            for run_queue in self.runs
            if queue_filter.suite in (None, run_queue.run.suite_id)
            and queue_filter.run in (None, run_queue.run.pk)
            if queue_filter.suite or queue_filter.run or not run_queue.run.suite.archived_at
        ]


def build_queue_overview(queue_filter: QueueFilter, user: User) -> QueueOverview:
    """Count the open items by run and by reason with one aggregate query."""
    items = Item.objects.filter(state=Item.State.OPEN)
    groups = items.values_list("run_id", "reason", "priority", "has_disagreement", "is_duplicate")
    rows = list(
        groups.annotate(Count("pk"), visible_count=Count("pk", filter=_match_visible(user)))
    )
    runs = Run.objects.select_related("suite").only(*_RUN_FIELDS, "suite__archived_at")
    queues = {
        pk: RunQueueSummary(run) for pk, run in runs.in_bulk({row[0] for row in rows}).items()
    }
    for run_id, reason, priority, is_split, is_duplicate, count, visible_count in rows:
        if run_queue := queues.get(run_id):
            blocks_gate = priority < Item.Priority.OPTIONAL
            run_queue.total += count
            run_queue.blocking_count += count * blocks_gate
            if queue_filter.run or not is_duplicate:
                keys = [ALL_ITEMS, reason, *[GATE_BLOCKING] * blocks_gate, *[SPLIT] * is_split]
                run_queue.listed_counts.update(dict.fromkeys(keys, visible_count))
                run_queue.listed_counts[ASSIGNED_TO_OTHERS] += count - visible_count
    ordered = sorted(
        queues.values(), key=lambda run_queue: (not run_queue.blocking_count, -run_queue.run.pk)
    )
    suites = {run_queue.run.suite_id: run_queue.run.suite.name for run_queue in ordered}
    return QueueOverview(ordered, dict(sorted(suites.items(), key=lambda pair: pair[1].lower())))
