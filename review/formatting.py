"""Formats reviews for the gate history and the dashboard."""

from collections.abc import Sequence

from engine.core.formatting import format_metric
from engine.core.text import format_quoted, truncate_text
from review.models import Item, Review
from review.schemas import DISMISS_SCORE
from review.selectors import GradedAnswer
from runs.models import Run

Reason = Item.Reason

REASON_DESCRIPTIONS = {
    Reason.HUMAN: "This assertion requires a human rating.",
    Reason.UNSCORED: "Its evaluator was unavailable, so it has no score.",
    Reason.FINDING: "A detector reported a critical finding. Confirm or dismiss it.",
    Reason.DISAGREEMENT: "The judge's samples disagree with each other.",
    Reason.AUDIT: "Randomly sampled to audit the judge, whose score is hidden until you submit.",
    Reason.CHOSEN: "A reviewer selected it.",
}


def format_subject(item: Item) -> str:
    if item.finding:
        return f"the {item.finding.partition(':')[0].replace('_', ' ')} finding"
    return format_quoted(item.assertion)


def format_verdict(review: Review) -> str:
    if review.item.finding:
        return "dismissed" if review.score == DISMISS_SCORE else "confirmed"
    return f"{review.rating} of 5" if review.rating else format_metric(review.score, "score")


def describe_submission(graded: GradedAnswer, reviews: Sequence[Review]) -> str:
    """Describe `reviews` that changed a result. `graded` is the answer before the change."""
    return _format_case_event(graded.key, [_describe_review(graded, review) for review in reviews])


def _describe_review(graded: GradedAnswer, review: Review) -> str:
    item, subject_label = review.item, format_subject(review.item)
    if item.finding:
        return f"{format_verdict(review)} {subject_label}"
    if item.has_disagreement:
        return f"changed a rating of {subject_label}, which is now split"
    if review.kind == Review.Kind.SETTLEMENT:
        return f"settled {subject_label} at {format_verdict(review)}"
    result = graded.get_result(item.assertion)
    previous_score = (
        format_metric(result["score"], "score") if result and result["score"] is not None else None
    )
    if review.kind == Review.Kind.OVERRIDE:
        new_score = format_metric(review.score, "score")
        return f"overrode {subject_label} from {previous_score or 'no score'} to {new_score}"
    if item.state != Item.State.DONE:
        return f"reopened {subject_label} with a new rating"
    # Omit the ratings: the history outlives a withdrawal, which must hide them again.
    if (rating_count := item.reviews.filter(withdrawn_at=None).count()) > 1:
        return f"rated {subject_label}, the last of {rating_count} ratings"
    return f"rated {subject_label} {format_verdict(review)}" + (
        f", replacing {previous_score}" if previous_score else ""
    )


def describe_withdrawal(key: str, reviews: Sequence[Review]) -> str:
    parts = [
        f"withdrew {review.reviewer}'s {review.kind} of {format_subject(review.item)}"
        for review in reviews
    ]
    return _format_case_event(key, parts)


def describe_propagation(source: Run, key: str) -> str:
    return f"Carried over a review change from case {format_quoted(key)} of run {source.short_key}"


def _format_case_event(key: str, parts: Sequence[str]) -> str:
    return truncate_text(f"Case {format_quoted(key)}: {'; '.join(parts)}", 1000)
