"""Signal receivers that update the queue when a run completes or is deleted.

Every command loads this module, so it keeps its imports minimal.
"""

from functools import partial
from typing import Any

from django.db import transaction
lazy from pyroaring import BitMap

from review.models import Batch, Item
from runs.models import Run
lazy from review.calibration.audits import get_calibration_metrics
lazy from review.services.duplicates import delete_run_items
lazy from review.services.population import drop_queue_items, populate_queue, refresh_stale_items
lazy from runs.plans import get_review_settings
lazy from runs.results.aggregates import BitmapName, BitmapPrefix, RunAggregate


def on_run_completing(*, run: Run, aggregate: RunAggregate, **_: Any) -> None:
    positions = _find_candidate_positions(run, aggregate)
    if positions or (run.retried_bitmap and Item.objects.filter(run=run).exists()):
        populate_queue(run, positions)


def on_run_completed(*, run: Run, **_: Any) -> None:
    if Item.objects.filter(run=run).exists():
        refresh_stale_items(run)
    # If a crash skips this callback, the next run drops the superseded items.
    transaction.on_commit(partial(_drop_superseded_items, run))


def on_run_deleting(*, run: Run, **_: Any) -> None:
    delete_run_items(run)


def on_calibration_requested(*, run: Run, name: str, **_: Any) -> Any:
    return get_calibration_metrics(run, name)


def _find_candidate_positions(run: Run, aggregate: RunAggregate) -> BitMap:
    """Return the positions of the cases that may produce queue items."""
    settings = get_review_settings(run)
    unscored_cases = aggregate.get_cases_by_prefix(BitmapPrefix.UNSCORED).values()
    bitmap_names = []
    if settings.critical_findings:
        bitmap_names.append(BitmapName.CRITICAL)
    if settings.audit:
        bitmap_names.append(BitmapName.JUDGED)
    low_agreement_cases = (
        cases
        for level, cases in aggregate.group_by_agreement().items()
        if level < settings.agreement_below
    )
    return aggregate.get_cases(*bitmap_names).union(*unscored_cases, *low_agreement_cases)


def _drop_superseded_items(run: Run) -> None:
    """Drop the optional items of runs that a later full run like `run` supersedes."""
    similar_runs = Run.objects.filter(
        suite_id=run.suite_id, branch=run.branch, target=run.target, variant=run.variant
    )
    newest = (
        similar_runs.filter(state=Run.State.COMPLETED, partial=False).order_by("-pk").values("pk")
    )
    optional_items = Item.objects.filter(
        state=Item.State.OPEN,
        run__in=similar_runs.filter(pk__lt=newest[:1]),
        priority__in=[Item.Priority.CRITICAL_FINDING, Item.Priority.OPTIONAL],
        has_disagreement=False,
    )
    assigned = Batch.items.through.objects.filter(batch__closed_at=None).values("item_id")
    if (superseded := optional_items.exclude(pk__in=assigned)).exists():
        drop_queue_items(run, superseded)
