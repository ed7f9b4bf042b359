"""Tags that show reviews on other pages. Load them with `{% load reviews %}`."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, cast

from django import template
from django.db.models import Count, Q

from accounts.models import User
from accounts.permissions import PermissionCode
from dashboard.cases.presenters import ResultRow
from engine.core.results import Result
from review import formatting
from review.models import Item, Review
from review.selectors import count_open_items, get_finding_key, select_visible_reviews
from runs.models import Run
from runs.reports.formatting import format_review_counts

register = template.Library()
register.filter("verdict", formatting.format_verdict)
register.filter("finding_key", get_finding_key)
register.filter("review_counts", format_review_counts)
register.simple_tag(count_open_items)


@dataclass
class ReviewThread:
    """The reviews of one result or finding that are visible to `user`."""

    item: Item | None
    reviews: list[Review]
    user: User
    # Whether the page shows the current result of a completed run to a reviewer.
    is_editable: bool

    @property
    def is_pending(self) -> bool:
        item = self.item
        return bool(item and item.reason != Item.Reason.CHOSEN and item.state != Item.State.DONE)

    @property
    def can_rate(self) -> bool:
        """Whether the user may rate the item, or settle it if its ratings disagree."""
        if self.item and self.item.has_disagreement:
            return self.is_editable and self.user.has_perm(PermissionCode.EDIT)
        return self.is_editable and not any(
            self._is_own_review(review) for review in self.reviews if not review.withdrawn_at
        )

    @property
    def can_override(self) -> bool:
        needs_several_ratings = (
            self.item
            and self.item.required_rating_count > 1
            and self.item.reason != Item.Reason.CHOSEN
        )
        return self.is_editable and (
            not needs_several_ratings or self.user.has_perm(PermissionCode.EDIT)
        )

    @property
    def history(self) -> list[tuple[Review, bool]]:
        """(review, can_withdraw) for each review."""
        is_editor = self.user.has_perm(PermissionCode.EDIT)
        return [
            (
                review,
                self.is_editable
                and not review.withdrawn_at
                and (is_editor or self._is_own_review(review)),
            )
            for review in self.reviews
        ]

    def _is_own_review(self, review: Review) -> bool:
        return review.reviewer.principal_id == self.user.pk and not review.item.has_disagreement


class _AnswerReviews:
    """The items and reviews of one answer, loaded in at most two queries."""

    def __init__(self, answer_id: int, user: User) -> None:
        active_review_count = Count("reviews", filter=Q(reviews__withdrawn_at=None))
        items = Item.objects.filter(answer_id=answer_id).annotate(rating_count=active_review_count)
        self.items = {(item.assertion, item.finding): item for item in items}
        self.reviews = defaultdict(list)
        # Most answers have no items, and building this query takes 20% of the page's render time.
        for review in (
            select_visible_reviews(user).filter(item__answer_id=answer_id) if self.items else ()
        ):
            self.reviews[review.item.assertion, review.item.finding].append(review)


@register.simple_tag(takes_context=True)
def get_review_thread(context: template.Context, assertion: str = "", finding: str = "") -> Any:
    """Return the review thread, or None unless the context has one answer `version`."""
    request, version = context["request"], context.get("version")
    if not version:
        return None
    reviews_by_answer = vars(request).setdefault("review_threads", {})
    if version.answer_id not in reviews_by_answer:
        reviews_by_answer[version.answer_id] = _AnswerReviews(version.answer_id, request.user)
    answer_reviews, key = reviews_by_answer[version.answer_id], (assertion, finding)
    is_current = context["run"].state == Run.State.COMPLETED and not context["is_superseded"]
    is_editable = is_current and request.user.has_perm(PermissionCode.REVIEW)
    return ReviewThread(
        answer_reviews.items.get(key), answer_reviews.reviews[key], request.user, is_editable
    )


@register.filter
def automatic_row(row: ResultRow) -> ResultRow:
    """Return `row` with the evaluator's result, before any review."""
    base_result = {
        key: value for key, value in row.result.items() if key not in ("review", "automatic")
    }
    result = cast(Result, base_result | row.result["automatic"])
    return replace(row, result=result, anchor=f"{row.anchor}-automatic")
