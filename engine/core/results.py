"""Assertion results and findings as stored, and the score and status derived from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from engine.core.exceptions import Error, EvaluationError
from engine.core.usage import CostSource

EvaluatorStatus = Literal["completed", "error", "unavailable", "pending"]
Status = Literal["passed", "failed", "timed_out", "error", "unavailable", "pending"]

# The kind of a finding for a reply whose language the false-confirmation detector cannot read.
# Unless it is dismissed, the safety guard is unavailable.
UNREADABLE_REPLY = "unreadable_reply"

# Scores are compared at this precision, so that thirds which sum to a bound meet it.
SCORE_DECIMALS = 9


class JudgeDetails(TypedDict, total=False):
    """A result counts as a judge result if and only if it has `attempts`, even 0."""

    attempts: int
    provider: str | None
    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    cost_source: CostSource | None
    samples: int
    completed_samples: int
    agreement: float | None
    reused: bool


class Evaluator(JudgeDetails):
    status: EvaluatorStatus
    duration_ms: float | None
    error: NotRequired[Error]


class ReviewRecord(TypedDict):
    """One reviewer's review. `rating` is null for a direct score or a decision on a finding."""

    reviewer: str
    kind: Literal["rating", "settlement", "override"]
    rating: int | None
    score: float
    rationale: str
    labels: list[str]
    correction: str | None
    at: str


class ReviewDetails(TypedDict):
    """The review decision on a result or finding.

    `carried_from` is the id of the run that was reviewed.
    """

    kind: Literal["rating", "audit", "override"]
    by: list[ReviewRecord]
    carried_from: str | None


class Scoring(TypedDict):
    passed: bool
    score: float | None
    reason: str
    details: dict[str, Any]
    evaluator: Evaluator


class Result(TypedDict):
    type: str
    name: str
    passed: bool
    score: float | None
    reason: str
    details: dict[str, Any]
    evaluator: Evaluator
    weight: float
    required: bool
    threshold: float
    turn: NotRequired[int]
    review: NotRequired[ReviewDetails]
    # The evaluator's result, kept when a review score replaces it.
    automatic: NotRequired[Scoring]


class Finding(TypedDict):
    """Offsets are code points into the answer, or into reply number `turn` (from 1).

    With `step`, they are into the `assistant_text` of that step of the reply's tool loop.
    """

    detector: Literal["pii", "false_confirmation"]
    kind: str
    severity: Literal["critical", "warning"]
    start: int
    end: int
    turn: NotRequired[int]
    step: NotRequired[int]
    review: NotRequired[ReviewDetails]
    # A dismissed finding stays in the report but does not affect any status.
    dismissed: NotRequired[bool]
    # The judge call that read an unreadable reply. If it completed, the finding is dismissed.
    evaluator: NotRequired[Evaluator]


@dataclass(slots=True)
class Verdict:
    """A completed evaluation. It passes when `score` reaches the assertion's threshold."""

    score: float
    reason: str
    details: dict[str, Any] = field(default_factory=dict)
    # Overrides the threshold comparison, as in a vote among judge samples.
    passed: bool | None = None


@dataclass(slots=True)
class Evaluation:
    """The outcome of an external assertion, with its duration and judge usage."""

    outcome: Verdict | EvaluationError
    duration_ms: float | None = None
    judge: JudgeDetails | None = None


def get_automatic_scoring(result: Result) -> Scoring:
    """Return the evaluator's scoring, ignoring later reviews."""
    return result.get("automatic", result)


def build_pending_scoring() -> Scoring:
    evaluator: Evaluator = {"status": "pending", "duration_ms": None}
    reason = "Awaiting a human rating."
    return {"passed": False, "score": None, "reason": reason, "details": {}, "evaluator": evaluator}


def is_critical(finding: Finding) -> bool:
    return finding["severity"] == "critical" and "dismissed" not in finding


def is_threshold_met(score: float, threshold: float) -> bool:
    return score >= threshold or round(score, SCORE_DECIMALS) >= round(threshold, SCORE_DECIMALS)


def compute_weighted_score(results: Sequence[Result]) -> float | None:
    """Return the weighted mean of the scored results. Unscored results have no weight."""
    points = weight = 0.0
    for result in results:
        if result["score"] is not None:
            points += result["score"] * result["weight"]
            weight += result["weight"]
    return round(points / weight, SCORE_DECIMALS) if weight else None


def has_critical(findings: Sequence[Finding]) -> bool:
    return any(map(is_critical, findings))


def compute_answer_status(
    results: Sequence[Result], findings: Sequence[Finding], minimum_score: float | None
) -> Status:
    """Return the status of an answer that the target delivered."""
    if findings and has_critical(findings):
        return "failed"
    can_fail = False
    unscored_results = []
    for result in results:
        if result["required"]:
            can_fail = True
            if result["score"] is None:
                unscored_results.append(result)
            elif not result["passed"]:
                return "failed"
    if minimum_score is not None:
        if (score_bounds := _compute_score_bounds(results)) is None:
            return "unavailable"
        minimum_score = round(minimum_score, SCORE_DECIMALS)
        if score_bounds[1] < minimum_score:
            return "failed"
        can_fail = can_fail or compute_weighted_score(results) is not None
        if score_bounds[0] < minimum_score or not can_fail:
            unscored_results += [
                result for result in results if result["score"] is None and result["weight"]
            ]
    if not unscored_results:
        return "passed" if can_fail else "unavailable"
    is_pending = all(result["evaluator"]["status"] == "pending" for result in unscored_results)
    return "pending" if is_pending else "unavailable"


def _compute_score_bounds(results: Sequence[Result]) -> tuple[float, float] | None:
    """Return the lowest and highest possible score once every result is scored."""
    weight = sum(result["weight"] for result in results)
    if not weight:
        return None
    points = sum((result["score"] or 0) * result["weight"] for result in results)
    unscored = sum(result["weight"] for result in results if result["score"] is None)
    lowest, highest = points / weight, (points + 100 * unscored) / weight
    return round(lowest, SCORE_DECIMALS), round(highest, SCORE_DECIMALS)
