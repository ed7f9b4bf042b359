"""Endpoints for ratings and overrides. None reveals a judge's verdict or an undecided rating."""

from typing import Any

from django.shortcuts import get_object_or_404
from rest_framework.request import Request

from accounts.models import User
from accounts.permissions import PermissionCode
from api.base import ApiView, define_operation
from api.lookups import get_run_or_404, get_suite_or_404
from api.pagination import paginate_queryset
from api.serializers.base import Page, PageQuery
from api.serializers.runs import (
    AnswerChoice,
    GivenReview,
    NewOverride,
    NewReview,
    QueuedQuestion,
    RegressionCase,
    ReviewEntry,
)
from common.db import build_position_filter
from engine.core.results import is_threshold_met
from review.models import Item, Review
from review.schemas import DISMISS_SCORE, ReviewInput, build_field_error
from review.selectors import add_case_fields, get_finding_key, select_visible_reviews
from review.services.queue import filter_visible_items
from review.services.reviews import (
    add_regression_case,
    resolve_answer,
    submit_answer_reviews,
    submit_review,
    withdraw_reviews,
)
from review.visibility import BlindReviewFilter, record_recusal
from runs.models import Run


class ReviewListView(ApiView):
    @define_operation(
        "reviews_list", PermissionCode.VIEW, query=PageQuery, response=Page[ReviewEntry]
    )
    def get(self, request: Request, run: str, query: PageQuery) -> Any:
        """List a run's reviews. Until an item has all its ratings, only your own are listed."""
        stored_run = get_run_or_404(run)
        reviews = select_visible_reviews(self.user).filter(item__run=stored_run)
        page_body = paginate_queryset(request, query, reviews, lambda review: review, "pk")
        return page_body | {"results": _serialize_reviews(stored_run, page_body["results"])}

    @define_operation(
        "reviews_create", PermissionCode.REVIEW, body=NewReview, response=GivenReview, status=201
    )
    def post(self, request: Request, run: str, body: NewReview) -> Any:
        """Rate an answer.

        The gate is recomputed, and repeating the request returns the same review.
        """
        stored_run = get_run_or_404(run)
        return _serialize_submitted_review(
            self.user, stored_run, submit_review(user=self.user, run=stored_run, **dict(body))
        )


class ReviewDetailView(ApiView):
    @define_operation("reviews_withdraw", PermissionCode.REVIEW, status=204)
    def delete(self, request: Request, run: str, review: int) -> None:
        """Withdraw a review or an override. Only an editor may withdraw someone else's."""
        stored_run = get_run_or_404(run)
        get_object_or_404(select_visible_reviews(self.user), item__run=stored_run, pk=review)
        withdraw_reviews(user=self.user, run=stored_run, review_ids=[review])


class OverrideCreateView(ApiView):
    @define_operation(
        "reviews_override",
        PermissionCode.REVIEW,
        body=NewOverride,
        response=GivenReview,
        status=201,
    )
    def post(self, request: Request, run: str, body: NewOverride) -> Any:
        """Override a score or dismiss a finding. The automatic result is kept."""
        stored_run = get_run_or_404(run)
        graded = resolve_answer(stored_run, body.case, body.sample, body.answer)
        finding, score = "", body.score
        if bool(body.assertion) == (body.finding is not None):
            raise build_field_error(
                "assertion", "Set either `assertion` or `finding`.", "mutually_exclusive"
            )
        if body.finding is not None:
            if body.finding >= len(graded.grade.findings):
                raise build_field_error(
                    "finding", f"The answer has no finding {body.finding}.", "unknown_finding"
                )
            finding = get_finding_key(graded.grade.findings[body.finding])
            score = DISMISS_SCORE if score is None else score
        if score is None:
            raise build_field_error("score", "Is required with `assertion`.", "required")
        entry = ReviewInput(
            assertion=body.assertion,
            finding=finding,
            score=score,
            rationale=body.rationale,
            kind=Review.Kind.OVERRIDE,
        )
        [review] = submit_answer_reviews(
            user=self.user, run=stored_run, answer_id=graded.id, entries=[entry]
        )
        return _serialize_submitted_review(self.user, stored_run, review)


class RecusalCreateView(ApiView):
    @define_operation("reviews_recuse", PermissionCode.REVIEW, status=204)
    def post(self, request: Request, suite: str) -> None:
        """Recuse yourself from rating a suite's blind items.

        Its results are then visible to you.
        """
        record_recusal(user=self.user, suite_id=get_suite_or_404(suite).pk)


class ReviewQueueView(ApiView):
    @define_operation(
        "reviews_queue", PermissionCode.REVIEW, query=PageQuery, response=Page[QueuedQuestion]
    )
    def get(self, request: Request, run: str, query: PageQuery) -> Any:
        """List the items of a run that you can still rate.

        Editors also see items whose ratings disagree.
        """
        items = filter_visible_items(
            Item.objects.filter(run=get_run_or_404(run), state=Item.State.OPEN), self.user
        )
        return paginate_queryset(
            request, query, add_case_fields(items), _serialize_queue_item, "pk"
        )


class RegressionCaseCreateView(ApiView):
    @define_operation(
        "reviews_regression",
        PermissionCode.EDIT,
        body=AnswerChoice,
        response=RegressionCase,
        status=201,
    )
    def post(self, request: Request, run: str, body: AnswerChoice) -> RegressionCase:
        """Add an answer's case to the suite as a regression case.

        It expects the corrected answer, if any.
        """
        stored_run = get_run_or_404(run)
        graded = resolve_answer(stored_run, body.case, body.sample, body.answer)
        return RegressionCase(id=add_regression_case(run=stored_run, graded=graded, user=self.user))


def _serialize_submitted_review(user: User, run: Run, review: Review) -> dict[str, Any]:
    stored_review = Review.objects.select_related("item", "reviewer").get(pk=review.pk)
    status = None if BlindReviewFilter(user).should_hide_results(run) else run.status
    return _serialize_reviews(run, [stored_review])[0] | {"run_status": status}


def _serialize_reviews(run: Run, reviews: list[Review]) -> list[dict[str, Any]]:
    """Serialize a page of `reviews`. The result contains no judge data."""
    positions = {review.item.position for review in reviews}
    cases = run.case_set.cases.filter(build_position_filter(positions))
    keys = dict(cases.values_list("position", "key"))
    return [_serialize_review(review, keys[review.item.position]) for review in reviews]


def _serialize_review(review: Review, case_key: str) -> dict[str, Any]:
    item = review.item
    return {
        "id": review.pk,
        **_serialize_item(item, case_key),
        "answer_replaced": item.replaced,
        "state": "split" if item.has_disagreement else item.state,
        "reviewer": review.reviewer.username,
        "kind": review.kind,
        "rating": review.rating,
        "score": review.score,
        "passed": is_threshold_met(review.score, item.threshold),
        "rationale": review.rationale,
        "labels": review.labels,
        "correction": review.correction or None,
        "created_at": review.created_at,
        "withdrawn_at": review.withdrawn_at,
        "withdrawn_by": review.withdrawn_by.username if review.withdrawn_by else None,
    }


def _serialize_queue_item(item: Any) -> dict[str, Any]:
    return _serialize_item(item, item.case_key) | {"split": item.has_disagreement}


def _serialize_item(item: Item, case_key: str) -> dict[str, Any]:
    return {
        "case": case_key,
        "sample": item.sample + 1,
        "answer": item.answer_id,
        "assertion": item.assertion or None,
        "finding": item.finding or None,
        "reason": item.reason,
    }
