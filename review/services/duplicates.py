"""Marks duplicate items, so that the queue lists an item that several runs share only once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet

from common.db import build_in_list, split_batches
from review.models import Item, Review
from runs.models import Run


class _DuplicateItem(NamedTuple):
    pk: int
    run_id: int
    priority: int
    required_rating_count: int
    is_duplicate: bool
    is_reviewed: bool


def mark_duplicates(fingerprints: Iterable[str], *, only_added: bool = False) -> None:
    """Update the duplicate flag of the open items with these `fingerprints`.

    With `only_added`, skip items that are already marked: an insertion never clears the flag.
    """
    is_reviewed = Exists(Review.objects.filter(item=OuterRef("pk"), withdrawn_at=None))
    open_items = Item.objects.filter(state=Item.State.OPEN).annotate(is_reviewed=is_reviewed)
    if only_added:
        # This form of the filter lets the index skip the items of earlier runs.
        open_items = open_items.filter(decided_at=None, is_duplicate__in=[False])
    for batch in split_batches(list(set(fingerprints))):
        groups = defaultdict(list)
        rows = open_items.filter(fingerprint__in=build_in_list(batch))
        for fingerprint, *row in rows.values_list("fingerprint", *_DuplicateItem._fields):
            groups[fingerprint].append(row)
        mismarked_items = [
            item
            for duplicates in groups.values()
            for item in _iter_mismarked_items(map(_DuplicateItem._make, duplicates))
        ]
        for is_duplicate in (True, False):
            for pks in split_batches(
                [item.pk for item in mismarked_items if item.is_duplicate != is_duplicate]
            ):
                Item.objects.filter(pk__in=build_in_list(pks)).update(is_duplicate=is_duplicate)


def _iter_mismarked_items(duplicates: Iterable[_DuplicateItem]) -> Iterator[_DuplicateItem]:
    """Yield the items whose duplicate flag is wrong.

    An item is a duplicate if deciding another run's item, earlier in the queue, also decides it.
    """
    required_counts_by_run: dict[int, int] = {}
    for item in sorted(duplicates, key=lambda item: (item.priority, -item.run_id)):
        other_counts = (
            required_count
            for run_id, required_count in required_counts_by_run.items()
            if run_id != item.run_id
        )
        is_duplicate = not item.is_reviewed and any(
            required_count >= item.required_rating_count for required_count in other_counts
        )
        if not is_duplicate:
            required_counts_by_run[item.run_id] = max(
                item.required_rating_count, required_counts_by_run.get(item.run_id, 0)
            )
        if is_duplicate != item.is_duplicate:
            yield item


def drop_items(items: QuerySet[Item]) -> None:
    """Drop `items`, a few hundred at most and selected by primary key, from the queue."""
    open_rows = _list_open_rows(items)
    Item.objects.filter(pk__in=build_in_list([row.pk for row in open_rows])).update(
        state=Item.State.DROPPED
    )
    mark_duplicates(row.fingerprint for row in open_rows if not row.is_duplicate)


def delete_run_items(run: Run) -> None:
    """Delete the items of `run` in short transactions, and requeue their duplicates."""
    while pks := list(Item.objects.filter(run=run).values_list("pk", flat=True)[:900]):
        with transaction.atomic():
            items = Item.objects.filter(pk__in=build_in_list(pks))
            open_rows = _list_open_rows(items)
            items.delete()
            mark_duplicates(row.fingerprint for row in open_rows if not row.is_duplicate)


def _list_open_rows(items: QuerySet[Item]) -> list[Any]:
    # Filter in Python, so that the database selects by primary key and not by `state`.
    rows = items.values_list("pk", "state", "is_duplicate", "fingerprint", named=True)
    return [row for row in rows if row.state == Item.State.OPEN]
