"""Derives decisions from reviews and applies them to items, results and findings.

Code that writes items must hold the suite lock, because a rating affects every run of its suite.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, cast

from django.db.models import QuerySet
from django.utils import timezone

from common.db import build_in_list, insert_rows, split_batches
from common.fields import to_json
from engine.core.results import (
    Finding,
    Result,
    ReviewDetails,
    ReviewRecord,
    Scoring,
    build_pending_scoring,
    get_automatic_scoring,
    is_threshold_met,
)
from review.models import REVIEWER_PRINCIPAL_ID, Item, Review
from review.selectors import GradedAnswer, get_finding_key
from review.services.duplicates import mark_duplicates
from runs.lifecycle.amendments import Amendment, GradeChange
from runs.models import Run
from runs.results.records import SampleKey
from suites.models import Suite
from suites.selectors import lock_suite

_ITEM_STATE_FIELDS = (
    "state",
    "decided_at",
    "has_disagreement",
    "stale",
    "reopened",
    "carried_from_id",
)
_PLAIN_COLUMNS = (
    *("run_id", "position", "sample", "answer_id", "assertion", "finding", "fingerprint", "reason"),
    *("required_rating_count", "threshold", "audit_probability", "state", "carried_from_id"),
)


@dataclass(frozen=True)
class Decision:
    # All active reviews, oldest first, and the subset that determines the score.
    records: Sequence[ReviewRecord]
    decisive_records: Sequence[ReviewRecord]
    passed: bool
    # The ID of the run in which the answer was reviewed, if the decision was propagated.
    carried_from: str | None = None

    @property
    def score(self) -> float:
        return sum(record["score"] for record in self.decisive_records) / len(self.decisive_records)


def compute_decision(
    records: Sequence[ReviewRecord], item: Item, source_run_key: str | None = None
) -> Decision | None:
    """Return the decision from the last override or settlement, or from enough agreeing ratings."""
    decisive_records = [record for record in records if record["kind"] != "rating"][-1:]
    if not decisive_records and len(records) >= item.required_rating_count:
        decisive_records = list(records)
    verdicts = {is_threshold_met(record["score"], item.threshold) for record in decisive_records}
    return (
        Decision(records, decisive_records, verdicts.pop(), source_run_key)
        if len(verdicts) == 1
        else None
    )


def apply_decision_to_result(result: Result, item: Item, decision: Decision | None) -> Result:
    """Return `result` with `decision` applied. If that is None, restore the evaluator's result."""
    is_human = item.reason == Item.Reason.HUMAN
    automatic_scoring = (
        build_pending_scoring() if is_human else _extract_scoring(get_automatic_scoring(result))
    )
    base_fields = {
        key: value for key, value in result.items() if key not in ("review", "automatic")
    }
    if decision is None:
        return cast(Result, base_fields | automatic_scoring)
    ratings = [record["rating"] for record in decision.decisive_records]
    human_scoring: Scoring = {
        "passed": decision.passed,
        "score": decision.score,
        "reason": _format_decision_reason(decision),
        "details": {"rating": ratings[0]} if len(ratings) == 1 and ratings[0] else {},
        # Omit `attempts`, which identifies a judge's evaluator.
        "evaluator": {"status": "completed", "duration_ms": None},
    }
    review = _build_review_details(
        item, decision, replaces_score=automatic_scoring["score"] is not None
    )
    return cast(
        Result,
        base_fields
        | human_scoring
        | {"review": review}
        | ({} if is_human else {"automatic": automatic_scoring}),
    )


def apply_decision_to_finding(finding: Finding, item: Item, decision: Decision | None) -> Finding:
    decided = finding.copy()
    decided.pop("review", None)
    decided.pop("dismissed", None)
    if decision:
        decided["review"] = _build_review_details(item, decision, replaces_score=decision.passed)
        if decision.passed:
            decided["dismissed"] = True
    return decided


def _extract_scoring(source: Scoring) -> Scoring:
    return {
        "passed": source["passed"],
        "score": source["score"],
        "reason": source["reason"],
        "details": source["details"],
        "evaluator": source["evaluator"],
    }


def _format_decision_reason(decision: Decision) -> str:
    lines = (
        f"{record['rationale']} ({record['reviewer']})" for record in decision.decisive_records
    )
    origin = f" Carried over from run {decision.carried_from[:8]}." if decision.carried_from else ""
    return "\n".join(lines) + origin


def _build_review_details(item: Item, decision: Decision, *, replaces_score: bool) -> ReviewDetails:
    details: ReviewDetails = {
        "kind": "override" if replaces_score else "rating",
        "by": list(decision.records),
        "carried_from": decision.carried_from,
    }
    if decision.decisive_records[-1]["kind"] == "override":
        details["kind"] = "override"
    elif item.reason == Item.Reason.AUDIT:
        details["kind"] = "audit"
    return details


def lock_reviews(run: Run) -> None:
    lock_suite(Suite(pk=run.suite_id))


class ReviewIndex:
    """The active reviews of `items` and of their `carried_from` sources.

    With `blind`, an audit rating that was changed later is read as its original blind value.
    """

    def __init__(self, items: Iterable[Item], *, blind: bool = False) -> None:
        self._records_by_item_id: dict[int | None, list[ReviewRecord]] = defaultdict(list)
        self._run_keys: dict[int | None, str] = {}
        item_ids = {pk for item in items for pk in (item.pk, item.carried_from_id) if pk}
        for batch in split_batches(list(item_ids)):
            reviews = Review.objects.filter(item__in=build_in_list(batch))
            latest_rows = _load_latest_reviews(reviews.filter(withdrawn_at=None))
            if blind:
                blind_rows = _load_latest_reviews(reviews.filter(blind=True))
                latest_rows = {key: blind_rows.get(key, row) for key, row in latest_rows.items()}
            for row in latest_rows.values():
                self._run_keys[row.item_id] = row.item__run__key
                record: ReviewRecord = {
                    "reviewer": row.reviewer__username,
                    "kind": row.kind,
                    "rating": row.rating,
                    "score": row.score,
                    "rationale": row.rationale,
                    "labels": row.labels,
                    "correction": row.correction or None,
                    "at": row.created_at.isoformat(),
                }
                self._records_by_item_id[row.item_id].append(record)

    def get_records(self, item_id: int | None) -> list[ReviewRecord]:
        return self._records_by_item_id.get(item_id, [])

    def get_decision(self, item: Item) -> Decision | None:
        """Return the decision for `item`. Its own reviews take precedence over propagated ones."""
        if own_records := self.get_records(item.pk):
            return compute_decision(own_records, item)
        if source_records := self.get_records(item.carried_from_id):
            return compute_decision(source_records, item, self._run_keys[item.carried_from_id])
        return None


def _load_latest_reviews(reviews: QuerySet[Review]) -> dict[tuple[int, int, str], Any]:
    """Return one row per user, item and kind. Stored data may also hold a token's review."""
    rows = reviews.annotate(principal_id=REVIEWER_PRINCIPAL_ID).values_list(
        *("item_id", "item__run__key", "reviewer__username", "kind", "rating", "score"),
        *("rationale", "labels", "correction", "created_at", "principal_id"),
        named=True,
    )
    return {(row.principal_id, row.item_id, row.kind): row for row in rows}


def apply_decisions(
    amendment: Amendment, items: Sequence[Item], answers: Mapping[int, GradedAnswer]
) -> list[Item]:
    """Save `items`, including new ones, and amend their answers.

    Return the items whose result changed.
    """
    review_index, changed_items, new_items = ReviewIndex(items), [], []
    changes: dict[SampleKey, GradeChange] = {}
    ids_by_state = defaultdict(list)
    for item in items:
        decision, is_unsaved = review_index.get_decision(item), item.pk is None
        _update_item_state(item, decision, len(review_index.get_records(item.pk)))
        if is_unsaved:
            new_items.append(item)
        else:
            ids_by_state[attrgetter(*_ITEM_STATE_FIELDS)(item)].append(item.pk)
        if (graded_answer := answers.get(item.answer_id)) and (decision or not is_unsaved):
            before = changes.get(graded_answer.sample_key) or GradeChange(
                graded_answer.grade.results, graded_answer.grade.findings
            )
            if (after := _apply_decision_to_change(before, item, decision)) != before:
                changes[graded_answer.sample_key] = after
                changed_items.append(item)
    for item_state, pks in ids_by_state.items():
        fields = dict(zip(_ITEM_STATE_FIELDS, item_state, strict=True))
        for batch in split_batches(pks):
            Item.objects.filter(pk__in=build_in_list(batch)).update(**fields)
    insert_items(new_items)
    open_or_saved_items = (item for item in items if item.pk or item.state == Item.State.OPEN)
    mark_duplicates((item.fingerprint for item in open_or_saved_items), only_added=not ids_by_state)
    amendment.apply_changes(changes)
    return changed_items


def insert_items(items: Sequence[Item]) -> None:
    """Insert `items`, which have no reviews of their own. Their `pk` is not set."""
    get_plain_columns = attrgetter(*_PLAIN_COLUMNS)
    rows = [
        (
            *get_plain_columns(item),
            int(item.priority),
            item.judge_result and to_json(item.judge_result),
        )
        for item in items
    ]
    insert_rows(Item, (*_PLAIN_COLUMNS, "priority", "judge_result"), rows)


def _update_item_state(item: Item, decision: Decision | None, own_review_count: int) -> None:
    item.stale = False
    item.reopened = decision is None and (item.reopened or item.state == Item.State.DONE)
    item.has_disagreement = decision is None and own_review_count >= item.required_rating_count
    # Only an item decided by its own reviews is a propagation source.
    item.decided_at = (item.decided_at or timezone.now()) if decision and own_review_count else None
    if decision:
        item.state = Item.State.DONE.value
    elif item.replaced or item.reason == Item.Reason.CHOSEN:
        item.state = Item.State.DROPPED.value
    elif item.state == Item.State.DONE or item.has_disagreement:
        item.state = Item.State.OPEN.value


def _apply_decision_to_change(
    change: GradeChange, item: Item, decision: Decision | None
) -> GradeChange:
    results, findings = change
    if item.finding:
        findings = [
            apply_decision_to_finding(finding, item, decision)
            if get_finding_key(finding) == item.finding
            else finding
            for finding in findings
        ]
    else:
        results = [
            apply_decision_to_result(result, item, decision)
            if result["name"] == item.assertion
            else result
            for result in results
        ]
    return GradeChange(results, findings)
