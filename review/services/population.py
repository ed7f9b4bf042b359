"""Adds the items of a completing run to the review queue, and drops superseded items."""

from collections.abc import Iterator, Mapping, Sequence

from django.db import transaction
from django.db.models import Max, QuerySet
from pyroaring import BitMap

from common.db import build_in_list, split_batches
from review.models import Item
from review.selectors import GradedAnswer, load_graded_answers
from review.services.decisions import apply_decisions, lock_reviews
from review.services.duplicates import drop_items
from review.services.items import ItemFactory
from review.services.propagation import assign_decision_sources
from runs.gates.services import get_retried_positions
from runs.lifecycle.amendments import Amendment
from runs.lifecycle.transitions import lock_for_completion
from runs.models import Run
from runs.results.records import match_run_positions

_EVALUATOR_DEPENDENT_FIELDS = (
    "reason",
    "priority",
    "required_rating_count",
    "audit_probability",
    "judge_result",
    "state",
)


def populate_queue(run: Run, candidate_positions: BitMap) -> None:
    """Create the items of a completing `run`, one chunk per transaction.

    Cases are processed in order, so an interrupted attempt resumes after the last case with an
    item.
    """
    last_position = Item.objects.filter(run=run).aggregate(last=Max("position", default=-1))["last"]
    unread_positions = candidate_positions & BitMap(range(last_position + 1, run.case_count))
    changed_positions = get_retried_positions(run) | _get_stale_positions(run)
    item_factory = ItemFactory(run)
    for positions in _group_by_chunk(run, unread_positions | changed_positions):
        # Load and build outside the transaction, so that other writers are not blocked.
        answers = load_graded_answers(run, positions)
        queued_items = [
            item for graded in answers.values() for item in item_factory.iter_queue_items(graded)
        ]
        with lock_for_completion(run):
            lock_reviews(run)
            existing_items = list(Item.objects.filter(match_run_positions(run.pk, positions)))
            changed_items = [item for item in existing_items if item.position in changed_positions]
            retained_items = _sync_retried_items(changed_items, answers, item_factory)
            apply_decisions(
                Amendment(run),
                retained_items + _select_new_items(queued_items, existing_items, answers),
                answers,
            )


def refresh_stale_items(run: Run) -> None:
    """Apply the changes made to propagated ratings while the queue of `run` was populated."""
    lock_reviews(run)
    amendment = Amendment(run)
    for positions in _group_by_chunk(run, _get_stale_positions(run)):
        stale_items = Item.objects.filter(match_run_positions(run.pk, positions), stale=True)
        apply_decisions(amendment, list(stale_items), load_graded_answers(run, positions))


def drop_queue_items(run: Run, items: QuerySet[Item]) -> None:
    """Drop `items`, which belong to the suite of `run`, in transactions of 500."""
    next_batch = items.values_list("pk", flat=True)[:500]
    while True:
        with transaction.atomic():
            lock_reviews(run)
            if not (pks := list(next_batch.all())):
                return
            drop_items(Item.objects.filter(pk__in=build_in_list(pks)))


def _get_stale_positions(run: Run) -> BitMap:
    return BitMap(Item.objects.filter(run=run, stale=True).values_list("position", flat=True))


def _group_by_chunk(run: Run, positions: BitMap) -> Iterator[Sequence[int]]:
    """Yield `positions` by chunk, because each amendment rebuilds a whole chunk's aggregate."""
    chunks = run.chunks.order_by("start").values_list("start", "stop") if positions else ()
    for start, stop in chunks:
        if chunk_positions := positions & BitMap(chunk_range := range(start, stop)):
            yield chunk_range if len(chunk_positions) == len(chunk_range) else list(chunk_positions)


def _select_new_items(
    queued_items: list[Item], existing_items: list[Item], answers: Mapping[int, GradedAnswer]
) -> list[Item]:
    existing_keys = {_get_item_key(item) for item in existing_items if item.answer_id in answers}
    new_items = [item for item in queued_items if _get_item_key(item) not in existing_keys]
    # A retried answer needs a new rating even if its text is unchanged, so skip propagation.
    rated_keys = {_get_item_key(item) for item in existing_items if item.state == Item.State.DONE}
    assign_decision_sources([item for item in new_items if _get_item_key(item) not in rated_keys])
    return new_items


def _get_item_key(item: Item) -> tuple[int, int, str, str]:
    return item.position, item.sample, item.assertion, item.finding


def _sync_retried_items(
    items: Sequence[Item], answers: Mapping[int, GradedAnswer], item_factory: ItemFactory
) -> list[Item]:
    """Return the items whose answers are still current. Mark the others replaced and drop them."""
    replaced_ids = [
        item.pk for item in items if item.answer_id not in answers and not item.replaced
    ]
    for batch in split_batches(replaced_ids):
        replaced_items = Item.objects.filter(pk__in=build_in_list(batch))
        replaced_items.update(replaced=True, stale=False)
        drop_items(replaced_items)
    retained_items = [item for item in items if item.answer_id in answers]
    for item in retained_items:
        _sync_item_with_evaluator(item, answers[item.answer_id], item_factory)
    return retained_items


def _sync_item_with_evaluator(item: Item, graded: GradedAnswer, item_factory: ItemFactory) -> None:
    """Update `item` if the retry scored a result that had no score."""
    result = graded.get_result(item.assertion)
    if result is None or item.judge_result or item.reason == Item.Reason.HUMAN:
        return
    rebuilt_item = item_factory.build_result_item(graded, result)
    if (rebuilt_item.reason, rebuilt_item.judge_result) != (item.reason, item.judge_result):
        # Never lower the count, or a rating that awaits others would decide the result alone.
        rebuilt_item.required_rating_count = max(
            rebuilt_item.required_rating_count, item.required_rating_count
        )
        for name in _EVALUATOR_DEPENDENT_FIELDS:
            setattr(item, name, getattr(rebuilt_item, name))
        item.save()
