"""The `claim_pipeline` assertion, which scores how well the context supports an answer."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Literal, Self

from pydantic import Field, model_validator

from engine.assertions.base import create_evidence_error
from engine.assertions.judge import NO_CONTEXT_MESSAGE, JudgeAssertion
from engine.claims.claim import VERDICT_SCORES, Claim, is_evidence_missing, score_claims
from engine.context import AssertionContext, EvaluationSession
from engine.core.exceptions import CallError, EvaluationError, InvalidValueError, UnavailableError
from engine.core.results import Evaluation, Verdict, is_threshold_met
from engine.core.spec import Threshold
from engine.core.text import format_count, format_quoted
from engine.providers.settings import JudgeSettings
lazy from engine.claims.lexical import get_unreadable_reason, verify_claims
lazy from engine.claims.pipeline import verify_claims_with_judge
lazy from engine.detectors.language import should_identify_in_thread
lazy from engine.judges.client import Judge, JudgeUsage

# Longer text is verified in a thread, so that it does not add to other calls' latency.
_MAX_INLINE_CHARS = 20_000


class ClaimPipeline(JudgeAssertion):
    """Each factual claim in the answer is checked against the context."""

    type_name = "claim_pipeline"
    method = "claims"
    required_evidence = ("text", "context")

    threshold: Threshold = Field(80, description="The lowest score that passes.")
    verifier: Literal["judge", "lexical"] = Field(
        "judge",
        description="Verify claims with a judge model, or offline by word overlap (lexical).",
    )
    min_claims: int = Field(
        0, ge=0, le=10_000, description="The minimum number of claims that an answer must make."
    )

    @model_validator(mode="after")
    def _reject_judge_with_lexical_verifier(self) -> Self:
        if self.verifier == "lexical" and self.judge:
            raise InvalidValueError(
                "The lexical verifier calls no judge. Remove `judge` or `verifier`.",
                code="conflicting_fields",
            )
        return self

    def get_judge_settings(self, session: EvaluationSession) -> JudgeSettings | None:
        return None if self.verifier == "lexical" else super().get_judge_settings(session)

    def count_judge_calls(self) -> int:
        return 0 if self.verifier == "lexical" else 2

    def get_group_key(self, session: EvaluationSession) -> Hashable:
        return self.verifier, super().get_group_key(session)

    @classmethod
    async def evaluate_group(
        cls, group: Sequence[Self], context: AssertionContext, session: EvaluationSession
    ) -> list[Evaluation]:
        if group[0].verifier == "lexical":
            started = perf_counter()
            claims, unreadable_reason = await _run_lexical_verifier(context)
            duration_ms = (perf_counter() - started) * 1000 / len(group)
            return [
                Evaluation(assertion._build_outcome(claims, unreadable_reason), duration_ms)
                for assertion in group
            ]
        usages = [JudgeUsage() for _ in group]
        try:
            chunks = _get_context_chunks(context)
            judge = Judge(group[0].get_judge_settings(session), session)
            claims = await verify_claims_with_judge(judge, context, chunks, usages)
        except (UnavailableError, CallError) as error:
            claims = error
        model = group[0].get_judge_model(session)
        return [
            Evaluation(assertion._build_outcome(claims), usage.duration_ms, usage.to_details(model))
            for assertion, usage in zip(group, usages, strict=True)
        ]

    def _build_outcome(
        self, claims: list[Claim] | EvaluationError, unreadable_reason: str | None = None
    ) -> Verdict | EvaluationError:
        """Build the verdict for `claims`. An `unreadable_reason` turns a pass into an error."""
        if isinstance(claims, EvaluationError):
            return claims
        details = {"claims": claims, "verifier": self.verifier}
        if len(claims) < self.min_claims:
            claim_count_text = format_count(len(claims), "claim")
            reason = f"The answer makes {claim_count_text}, and min_claims is {self.min_claims}."
            return Verdict(0, reason, details, passed=False)
        score = score_claims(claims)
        if unreadable_reason and is_threshold_met(score, self.threshold):
            return create_evidence_error(f"{unreadable_reason} Use `verifier: judge`.")
        return Verdict(score, _summarize_claims(claims), details)


def _get_context_chunks(context: AssertionContext) -> list[str]:
    chunks = [passage.text for passage in context.passages]
    if not any(chunk.strip() for chunk in chunks):
        raise create_evidence_error(NO_CONTEXT_MESSAGE)
    return chunks


async def _run_lexical_verifier(
    context: AssertionContext,
) -> tuple[list[Claim] | EvaluationError, str | None]:
    try:
        chunks = _get_context_chunks(context)
    except UnavailableError as error:
        return error, None
    character_count = len(context.output) + sum(map(len, chunks))
    if character_count > _MAX_INLINE_CHARS or should_identify_in_thread(context.output):
        return await asyncio.to_thread(_verify_lexically, context.output, chunks)
    return _verify_lexically(context.output, chunks)


def _verify_lexically(answer: str, chunks: list[str]) -> tuple[list[Claim], str | None]:
    claims = verify_claims(answer, chunks)
    return claims, get_unreadable_reason(answer, claims, chunks)


def _summarize_claims(claims: list[Claim]) -> str:
    if not claims:
        return "The answer makes no factual claims."
    counts = Counter(claim["verdict"] for claim in claims)
    counts_text = ", ".join(
        f"{counts[verdict]:,} {verdict.replace('_', ' ')}"
        for verdict in VERDICT_SCORES
        if counts[verdict]
    )
    summary = f"{format_count(len(claims), 'claim')}: {counts_text}."
    if missing_evidence_count := sum(map(is_evidence_missing, claims)):
        summary += f" Evidence not found in the context for {missing_evidence_count:,}."
    worst_claim = min(claims, key=lambda claim: VERDICT_SCORES[claim["verdict"]])
    if worst_claim["verdict"] != "supported":
        label = worst_claim["verdict"].replace("_", " ").capitalize()
        summary += f" {label}: {format_quoted(worst_claim['text'], 160)}"
    return summary
