"""Deletion of runs and of unreferenced case sets.

Transactions are short, so that other runs can write concurrently. An interrupted deletion leaves a
run with no evidence and an unavailable gate, which can be deleted again.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import CASCADE, Exists, ManyToOneRel, OuterRef, QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from accounts.models import User
from common.db import build_position_filter, split_batches
from engine.core.exceptions import ConflictError
from runs.gates.services import lock_run, recompute_gate
from runs.lifecycle.transitions import DELETION_REASON, stop_if_abandoned
from runs.models import Chunk, PinnedBaseline, Record, Run
from runs.signals import run_deleting
from suites.case_sets import delete_unused_images
from suites.models import CaseSet, StoredCase, Suite

_BATCH_SIZE = 900
# A newer case set may belong to an import in progress, or be about to be pinned by a new run.
_GRACE_PERIOD = timedelta(days=1)


@dataclass
class DeletionCounts:
    deleted_count: int = 0
    # Runs that were skipped because they are still active.
    active_count: int = 0
    pinned_count: int = 0


def delete_run(*, run: Run, user: User | None = None) -> None:
    _delete_run_records(run, user)
    delete_unused_case_sets()


def select_runs_before(cutoff: datetime, suite: Suite | None = None) -> QuerySet[Run]:
    runs = Run.objects.filter(created_at__lt=cutoff)
    return runs.filter(suite=suite) if suite else runs


def delete_runs_before(
    *, cutoff: datetime, suite: Suite | None = None, user: User | None = None
) -> DeletionCounts:
    counts, runs, last_pk = DeletionCounts(), select_runs_before(cutoff, suite).order_by("pk"), 0
    while run := runs.filter(pk__gt=last_pk).first():
        last_pk = run.pk
        try:
            _delete_run_records(run, user)
            counts.deleted_count += 1
        except ConflictError as error:
            if error.code == "run_pinned":
                counts.pinned_count += 1
            else:
                counts.active_count += 1
    delete_unused_case_sets()
    return counts


def delete_unused_case_sets() -> None:
    """Delete the unreferenced case sets older than _GRACE_PERIOD, and then unused images."""
    unused = CaseSet.objects.filter(
        ~Exists(Run.objects.filter(case_set=OuterRef("pk"))),
        ~Exists(Suite.objects.filter(case_set=OuterRef("pk"))),
        created_at__lte=timezone.now() - _GRACE_PERIOD,
    )
    while case_set := unused.first():
        # Clearing `digest` prevents reuse. A set that was just reused has a new `created_at` and is
        # kept.
        if unused.filter(pk=case_set.pk).update(digest=""):
            delete_in_batches(case_set)
    delete_unused_images()


def _delete_run_records(run: Run, user: User | None) -> None:
    try:
        stop_if_abandoned(run)
        _mark_deleting(run, user)
    except Run.DoesNotExist:
        # Another process deleted the run concurrently.
        return
    # Skip the case set's grace period, unless it has been reused since this run pinned it.
    case_sets = CaseSet.objects.filter(pk=run.case_set_id, created_at__lte=run.created_at)
    case_sets.update(created_at=timezone.now() - _GRACE_PERIOD)
    run_deleting.send(Run, run=run)
    delete_in_batches(run)


@transaction.atomic
def _mark_deleting(run: Run, user: User | None) -> None:
    """Mark `run` as being deleted, which blocks a resume and makes its gate unavailable."""
    lock_run(run)
    if PinnedBaseline.objects.filter(run=run).exists():
        raise ConflictError(
            f"Run {run.short_key} is the pinned baseline. Unpin it, or pin another, first.",
            code="run_pinned",
        )
    if run.is_active:
        raise ConflictError(
            f"Run {run.short_key} is still {run.state}. Cancel it first.", code="run_active"
        )
    if run.chunks.filter(state=Chunk.State.LEASED, expires_at__gt=Now()).exists():
        raise ConflictError(
            f"Run {run.short_key} is still storing its last calls. Try again soon.",
            code="chunks_leased",
        )
    run.chunks.all().delete()
    run.state, run.stop_reason, run.retried_bitmap = Run.State.STOPPED, DELETION_REASON, None
    recompute_gate(run=run, cause="Deletion started", actor=user)


def delete_in_batches(parent: Run | CaseSet) -> None:
    case_count = parent.case_count if isinstance(parent, Run) else parent.count
    for relation in parent._meta.get_fields(include_hidden=True):
        if isinstance(relation, ManyToOneRel) and relation.on_delete is CASCADE:
            manager = relation.field.model._base_manager
            child_rows = manager.filter(**{relation.field.name: parent}).order_by()
            if issubclass(manager.model, Record | StoredCase):
                # Delete by position. Otherwise PostgreSQL would scan all deleted rows again for
                # each batch.
                for span in split_batches(range(case_count), _BATCH_SIZE):
                    child_rows.filter(build_position_filter(span)).delete()
            while batch := list(child_rows.values_list("pk", flat=True)[:_BATCH_SIZE]):
                manager.filter(pk__in=batch).delete()
    type(parent)._base_manager.filter(pk=parent.pk).delete()
