"""Review input and stored records, and the errors raised when a review is rejected."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from engine.core.exceptions import ConflictError, InvalidInputError, Problem
from engine.core.limits import MAX_RATIONALE_CHARS
from engine.core.results import is_threshold_met
from engine.core.spec import to_storable_text
from engine.core.text import format_quoted
from review.models import Review
from runs.models import Run

RATINGS = range(1, 6)

# The scores that encode a decision about a finding.
DISMISS_SCORE, CONFIRM_SCORE = 100.0, 0.0


class JudgeResult(TypedDict):
    """A judge's score of an item, as stored in `Item.judge_result`."""

    type: str
    score: float
    passed: bool
    # "provider/model".
    model: str
    criteria: str
    # The hash of the assertion's criteria fields.
    version: str


def convert_rating_to_score(rating: int) -> float:
    return (rating - 1) * 25.0


def get_lowest_passing_rating(threshold: float) -> int:
    return next(
        rating for rating in RATINGS if is_threshold_met(convert_rating_to_score(rating), threshold)
    )


@dataclass(frozen=True, kw_only=True)
class ReviewInput:
    """One user's `rating` or `score` for an `assertion` or a `finding`."""

    assertion: str = ""
    finding: str = ""
    rating: int | None = None
    score: float | None = None
    rationale: str
    labels: Sequence[str] = ()
    # If None, the kind is inferred from the item's state.
    kind: Review.Kind | None = None

    def validate_and_normalize(self, known_labels: Sequence[str]) -> ReviewInput:
        """Return a validated copy with `score` set and `labels` in `known_labels` order."""
        rationale = normalize_text(self.rationale, "rationale")
        if not rationale:
            raise build_field_error(
                "rationale", "Is empty. Give the reason for the review.", "required"
            )
        if len(rationale) > MAX_RATIONALE_CHARS:
            raise build_field_error(
                "rationale",
                f"Is over the limit of {MAX_RATIONALE_CHARS:,} characters.",
                "too_long",
                limit=MAX_RATIONALE_CHARS,
            )
        if unknown_labels := [label for label in self.labels if label not in known_labels]:
            hint = f"Its labels are: {', '.join(known_labels)}." if known_labels else "It has none."
            raise build_field_error(
                "labels",
                f"The assertion has no label {format_quoted(str(unknown_labels[0]))}. {hint}",
                "unknown_label",
                label=unknown_labels[0],
            )
        labels = [label for label in known_labels if label in self.labels]
        return replace(self, score=self._resolve_score(), rationale=rationale, labels=labels)

    def _resolve_score(self) -> float:
        if self.finding and self.score not in (DISMISS_SCORE, CONFIRM_SCORE):
            raise build_field_error(
                "score", "Must be 0 to confirm the finding or 100 to dismiss it.", "invalid_choice"
            )
        if self.score is None:
            if type(self.rating) is not int or self.rating not in RATINGS:
                raise build_field_error("rating", "Must be an integer from 1 to 5.", "out_of_range")
            return convert_rating_to_score(self.rating)
        if self.rating is not None:
            raise build_field_error(
                "rating", "Set rating or score, not both.", "mutually_exclusive"
            )
        if not 0 <= self.score <= 100:
            raise build_field_error("score", "Must be from 0 to 100.", "out_of_range")
        return float(self.score)


def normalize_text(text: str, field: str) -> str:
    try:
        # Browsers send every line break as CR LF.
        return to_storable_text(text.replace("\r\n", "\n").strip())
    except ValueError as error:
        raise build_field_error(field, str(error), "invalid_text") from None


def build_field_error(
    field: str, message: str, code: str = "invalid", **params: Any
) -> InvalidInputError:
    return InvalidInputError([Problem(message, (field,), code=code, params=params)])


def build_answer_replaced_error() -> ConflictError:
    return ConflictError(
        "A retry has replaced this answer. Load the new answer and review it.",
        code="answer_replaced",
    )


def build_incomplete_run_error(run: Run) -> ConflictError:
    code = "retry_in_progress" if run.is_active and run.retried_bitmap else "run_not_completed"
    return ConflictError(describe_incomplete_run(run), code=code, state=run.state)


def describe_incomplete_run(run: Run) -> str:
    """Return the message that explains why the incomplete `run` accepts no reviews."""
    if not run.is_active:
        return f"Run {run.short_key} is {run.state}. Resume it: only completed runs accept reviews."
    if run.retried_bitmap:
        return f"A retry of run {run.short_key} is in progress. Review it when the retry completes."
    return f"Run {run.short_key} is {run.state}. Review it when it completes."
