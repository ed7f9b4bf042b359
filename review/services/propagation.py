"""Propagates a decision to other items with the same input, answer, context and criteria."""

from collections import defaultdict
from collections.abc import Sequence

from django.db.models import Exists, OuterRef, Q

from accounts.models import User
from common.db import build_in_list, split_batches
from review.models import Item, Review
from review.selectors import load_graded_answers
from review.services.decisions import apply_decisions
from runs.gates.evidence import use_evidence_cache
from runs.lifecycle.amendments import Amendment, lock_completed_run

# A decision propagates to at most this many open duplicates, newest first, to bound latency.
MAX_PROPAGATED_DUPLICATES = 20


def assign_decision_sources(items: Sequence[Item]) -> None:
    """Set `carried_from` of each new item to the latest decided duplicate in another run."""
    sources_by_fingerprint = defaultdict(list)
    for batch in split_batches(list({item.fingerprint for item in items})):
        decided = Item.objects.filter(
            fingerprint__in=build_in_list(batch), state=Item.State.DONE, decided_at__isnull=False
        )
        rows = decided.order_by("-decided_at").values_list(
            "fingerprint", "pk", "run_id", "required_rating_count"
        )
        for fingerprint, *source in rows:
            sources_by_fingerprint[fingerprint].append(source)
    for item in items:
        for pk, run_id, required_count in sources_by_fingerprint.get(item.fingerprint, ()):
            if run_id != item.run_id and required_count >= item.required_rating_count:
                item.carried_from_id = pk
                break


def propagate_decisions(sources: Sequence[Item], *, cause: str, actor: User) -> None:
    """Amend the items that inherit, or can now inherit, the changed decisions of `sources`."""
    dependents = [item for source in sources for item in _update_dependent_items(source)]
    amend_runs(dependents, cause=cause, actor=actor)


def amend_runs(changed_items: Sequence[Item], *, cause: str, actor: User) -> None:
    """Recompute the items' decisions and their runs' gates.

    Items of an incomplete run are marked stale and recomputed on its completion.
    """
    by_run: dict[int, dict[int, Item]] = defaultdict(dict)
    for item in changed_items:
        by_run[item.run_id][item.pk] = item
    amendments = []
    for run_id, items in by_run.items():
        if run := lock_completed_run(run_id):
            amendments.append(amendment := Amendment(run))
            # An amendment may change a case only once, so a case's items must be in one batch.
            by_position = defaultdict(list)
            for item in items.values():
                by_position[item.position].append(item)
            for positions in split_batches(sorted(by_position), 200):
                batch = [item for position in positions for item in by_position[position]]
                apply_decisions(amendment, batch, load_graded_answers(run, positions))
        else:
            for item in items.values():
                item.stale = True
                item.save(update_fields=["stale", "carried_from"])
    with use_evidence_cache():
        for amendment in amendments:
            amendment.update_gate(cause=cause, actor=actor)


def _update_dependent_items(source: Item) -> list[Item]:
    dependents = list(Item.objects.filter(carried_from=source))
    if source.decided_at:
        active_reviews = Review.objects.filter(item=OuterRef("pk"), withdrawn_at=None)
        # Within a run, propagate only between samples of one case: cases are independent evidence.
        is_eligible = ~Q(run_id=source.run_id) | Q(position=source.position)
        duplicates = Item.objects.filter(
            is_eligible,
            ~Exists(active_reviews),
            fingerprint=source.fingerprint,
            state=Item.State.OPEN,
            required_rating_count__lte=source.required_rating_count,
        )
        dependents += duplicates.order_by("-pk")[:MAX_PROPAGATED_DUPLICATES]
    # If `source` inherits a decision again, link its dependents to its own source.
    source_id = source.pk if source.decided_at else source.carried_from_id or source.pk
    for item in dependents:
        item.carried_from_id = None if source_id == item.pk else source_id
    return dependents
