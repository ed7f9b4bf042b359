"""The claim record and the score of a list of claims."""

from collections.abc import Sequence
from math import fsum
from typing import Literal

from typing_extensions import TypedDict

ClaimVerdict = Literal["supported", "partially_supported", "unsupported", "contradicted"]

VERDICT_SCORES: dict[ClaimVerdict, int] = {
    "supported": 100,
    "partially_supported": 60,
    "unsupported": 20,
    "contradicted": 0,
}


class Claim(TypedDict):
    """A verified claim.

    `start` and `end` are code point offsets into the answer. `evidence_start` and `evidence_end`
    are offsets into `context[chunk]`.
    """

    text: str
    start: int | None
    end: int | None
    verdict: ClaimVerdict
    confidence: float
    chunk: int | None
    evidence_start: int | None
    evidence_end: int | None


def score_claims(claims: Sequence[Claim]) -> float:
    """Return the mean verdict score from 0 to 100, or 100 if `claims` is empty."""
    return (
        fsum(VERDICT_SCORES[claim["verdict"]] for claim in claims) / len(claims)
        if claims
        else 100.0
    )


def is_evidence_missing(claim: Claim) -> bool:
    """Return whether the verdict cites evidence that was not found in the context."""
    return claim["verdict"] != "unsupported" and claim["evidence_start"] is None
