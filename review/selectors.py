"""Read-only queries of graded answers, reviews and queue sizes."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from uuid import UUID

import orjson
from django.db.models import Count, Exists, OuterRef, Q, QuerySet, Subquery

from accounts.models import User
from accounts.permissions import PermissionCode
from accounts.services import select_principal_user_ids
from common.db import build_position_filter
from engine.core.answers import Answer, get_step_texts, to_passages
from engine.core.results import Finding, Result
from engine.grading import Grade
from engine.plan import Case
from review.models import Item, Review
from review.schemas import build_answer_replaced_error
from runs.models import AnswerRecord, Run
from runs.results.records import (
    SampleKey,
    deserialize_answer,
    load_current_grades,
    match_run_positions,
)
from suites.models import StoredCase


def get_finding_key(finding: Finding) -> str:
    parts = (finding["kind"], finding.get("turn", 0), finding["start"], finding["end"])
    return ":".join(map(str, parts)) + (f":{finding['step']}" if "step" in finding else "")


def compute_digest(value: Any) -> str:
    encoded = orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
    return hashlib.blake2b(encoded, digest_size=16).hexdigest()


@dataclass
class GradedAnswer:
    id: int
    position: int
    sample: int
    answer: Answer
    grade: Grade
    key: str
    case_digest: str
    body: str

    @property
    def sample_key(self) -> SampleKey:
        return self.position, self.sample

    @cached_property
    def case(self) -> Case:
        return Case.model_validate_json(self.body)

    @cached_property
    def digest(self) -> str:
        """The hash of the content that a reviewer reads. It excludes timings, costs and IDs."""
        return compute_digest((self.case_digest, _extract_reviewed_content(self.answer)))

    def get_result(self, name: str) -> Result | None:
        return next((result for result in self.grade.results if result["name"] == name), None)

    def get_finding(self, key: str) -> Finding | None:
        return next(
            (finding for finding in self.grade.findings if get_finding_key(finding) == key), None
        )


def _extract_reviewed_content(answer: Answer) -> Any:
    spans = answer.trace.spans if answer.trace else None
    tool_spans = [
        (span.tool_name, span.attributes.get("tool_args"), span.status, span.result)
        for span in spans or ()
    ]
    return (
        *get_step_texts(answer).items(),
        answer.output,
        answer.refusal,
        answer.context and [passage.text for passage in to_passages(answer.context)],
        [(call.name, call.arguments) for call in answer.tool_calls or ()],
        None if spans is None else tool_spans,
        [_extract_reviewed_content(turn) for turn in answer.turns or ()],
    )


def load_graded_answers(run: Run, positions: Iterable[int]) -> dict[int, GradedAnswer]:
    """Return the current graded answers at a small set of `positions`, by answer ID."""
    positions = positions if isinstance(positions, range) else list(positions)
    grades = load_current_grades(run.pk, positions)
    stored_cases = StoredCase.objects.filter(
        build_position_filter(positions), case_set_id=run.case_set_id
    )
    cases = {
        row[0]: row[1:] for row in stored_cases.values_list("position", "key", "digest", "body")
    }
    answers = AnswerRecord.current.filter(match_run_positions(run.pk, positions)).order_by(
        "position", "sample"
    )
    return {
        pk: GradedAnswer(
            pk, position, sample, deserialize_answer(output, details), grade, *cases[position]
        )
        for pk, position, sample, output, details in answers.values_list(
            "pk", "position", "sample", "output", "details"
        )
        if (grade := grades.get((position, sample)))
    }


def load_graded_answer(run: Run, answer_id: int) -> GradedAnswer:
    """Return the answer `answer_id`. Raise ConflictError if it is not current in `run`."""
    position = AnswerRecord.current.filter(pk=answer_id, run=run).values_list("position", flat=True)
    if graded := load_graded_answers(run, position).get(answer_id):
        return graded
    raise build_answer_replaced_error()


def select_open_items() -> QuerySet[Item]:
    archived = Run.objects.filter(suite__archived_at__isnull=False)
    return Item.objects.filter(state=Item.State.OPEN, is_duplicate=False).exclude(run__in=archived)


def count_open_items(run: Run) -> int:
    return Item.objects.filter(state=Item.State.OPEN, run=run).count()


def count_open_items_by_suite() -> dict[UUID, int]:
    """Count open items by suite ID in one query. Suites with none are omitted."""
    # Count per run from an index: joining every item to its run is several times slower.
    items = Item.objects.filter(state=Item.State.OPEN, is_duplicate=False, run=OuterRef("pk"))
    count = Subquery(items.values("run").annotate(count=Count("pk")).values("count"))
    runs = Run.objects.filter(Exists(items), suite__archived_at=None)
    counts: Counter[UUID] = Counter()
    for suite_id, item_count in runs.values_list("suite_id", count):
        counts[suite_id] += item_count
    return counts


def select_visible_reviews(user: User) -> QuerySet[Review]:
    """Return the reviews visible to `user`, oldest first, including withdrawn ones.

    Until an item has all of its ratings, a user sees only their own.
    """
    is_own = Q(reviewer__in=select_principal_user_ids(user))
    own_reviews = Review.objects.filter(is_own, item=OuterRef("item"), withdrawn_at=None)
    # A CHOSEN item requests no ratings, so its reviews stay visible after a withdrawal.
    is_decided = Q(item__decided_at__isnull=False) | Q(item__reason=Item.Reason.CHOSEN)
    is_split = (
        Q(item__has_disagreement=True)
        if user.has_perm(PermissionCode.EDIT)
        else Q(Exists(own_reviews), item__has_disagreement=True)
    )
    visible = is_decided | is_own | is_split
    return Review.objects.filter(visible).select_related("item", "reviewer__token", "withdrawn_by")


def add_case_fields(items: QuerySet[Item]) -> QuerySet[Any]:
    """Add `case_key` and `case_preview` to a page of `items` selected by primary key."""
    case = StoredCase.objects.filter(
        case_set_id=OuterRef("run__case_set_id"), position=OuterRef("position")
    )
    return items.annotate(
        case_key=Subquery(case.values("key")), case_preview=Subquery(case.values("preview"))
    )
