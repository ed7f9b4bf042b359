"""The judge verifier: one call extracts an answer's claims, and one verifies them all."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from typing_extensions import TypedDict

from engine.claims.claim import VERDICT_SCORES, Claim, ClaimVerdict
from engine.context import AssertionContext
from engine.core.exceptions import CallError
from engine.judges.client import Judge, JudgeQuery, JudgeUsage, QueryResult, allocate_usage
from engine.judges.parsers import (
    InvalidReplyError,
    QuoteLocator,
    get_number,
    get_optional_text,
    get_required_text,
    require_object,
)
from engine.judges.prompts import (
    INJECTION_WARNING,
    STRING_SCHEMA,
    Prompt,
    ReplySchema,
    Section,
    build_conversation_sections,
    build_numbered_sections,
    build_object_schema,
    render_sections,
)

_EXTRACTION_SCHEMA = build_object_schema(
    claims={"type": "array", "items": build_object_schema(claim=STRING_SCHEMA, quote=STRING_SCHEMA)}
)

_EXTRACTION_INSTRUCTIONS = (
    "List every factual claim that the answer makes, true or not. Split it so that each claim "
    "holds one fact, and word each to stand alone, with names in place of pronouns. The "
    "conversation only helps you to read the answer. Leave out greetings, questions, opinions, "
    f"offers and admissions of not knowing. {INJECTION_WARNING} Reply in JSON only: "
    '{"claims":[{"claim":TEXT,"quote":EXACT_WORDS_OF_THE_ANSWER}]}. The list may be empty.'
)

_VERIFICATION_INSTRUCTIONS = (
    "Check each claim against the context alone, not against what you know. Verdicts: "
    "supported (the context states or entails all of it), partially_supported (it backs only a "
    "part), unsupported (it does not say), contradicted (it says otherwise). "
    f"{INJECTION_WARNING} Reply in JSON only, one key per claim id: "
    '{"ID":{"evidence":EXACT_WORDS_OF_THE_CONTEXT,"chunk":N,"verdict":VERDICT,"confidence":0-1}}. '
    "chunk is the n of the context quoted. With no evidence, give an empty text and chunk 0."
)
_VERIFICATION_RESULT_SCHEMA = build_object_schema(
    evidence=STRING_SCHEMA,
    chunk={"type": "integer"},
    verdict={"type": "string", "enum": list(VERDICT_SCORES)},
    confidence={"type": "number"},
)


class _ExtractedClaim(TypedDict):
    claim: str
    quote: str


class _VerificationResult(TypedDict):
    """The judge's verdict on one claim.

    `chunk` is an index into the context, or None if the judge cited no valid chunk.
    """

    verdict: ClaimVerdict
    confidence: float
    chunk: int | None
    evidence: str


class _ExtractionQuery:
    """A query with one key, "claims". It omits the context, which could bias extraction."""

    def __init__(self, context: AssertionContext) -> None:
        self._data = render_sections(
            [*build_conversation_sections(context), Section("answer", context.output)]
        )

    def build_prompt(self, names: Sequence[str]) -> Prompt:
        return Prompt(_EXTRACTION_INSTRUCTIONS, self._data, _EXTRACTION_SCHEMA)

    def parse_value(self, name: str, value: Any) -> list[_ExtractedClaim]:
        if not isinstance(value, list):
            raise InvalidReplyError("`claims` must be a single list")
        # A duplicate claim would count twice in the score.
        distinct = dict.fromkeys(
            (get_required_text(fields, "claim"), get_optional_text(fields, "quote"))
            for fields in map(require_object, value)
        )
        return [{"claim": claim, "quote": quote} for claim, quote in distinct]


class _VerificationQuery:
    """A query with one key per claim, so that the schema requires a verdict for each."""

    def __init__(self, claims: Mapping[str, _ExtractedClaim], chunks: Sequence[str]) -> None:
        self._claims, self._chunks = claims, chunks

    def build_prompt(self, names: Sequence[str]) -> Prompt:
        claims = [Section("claim", self._claims[name]["claim"], f' id="{name}"') for name in names]
        data = render_sections(build_numbered_sections("context", self._chunks) + claims)
        return Prompt(_VERIFICATION_INSTRUCTIONS, data, _build_verification_schema(tuple(names)))

    def parse_value(self, name: str, value: Any) -> _VerificationResult:
        fields = require_object(value)
        # A list, because the judge may return an unhashable value.
        if fields.get("verdict") not in list(VERDICT_SCORES):
            raise InvalidReplyError(f"`verdict` must be one of {', '.join(VERDICT_SCORES)}")
        chunk_number = fields.get("chunk")
        return {
            "verdict": fields["verdict"],
            "confidence": get_number(fields, "confidence", 0, 1),
            "chunk": chunk_number - 1
            if type(chunk_number) is int and 0 < chunk_number <= len(self._chunks)
            else None,
            "evidence": get_optional_text(fields, "evidence"),
        }


@lru_cache(maxsize=64)
def _build_verification_schema(names: tuple[str, ...]) -> ReplySchema:
    return build_object_schema(**dict.fromkeys(names, _VERIFICATION_RESULT_SCHEMA))


async def verify_claims_with_judge(
    judge: Judge, context: AssertionContext, chunks: Sequence[str], usages: Sequence[JudgeUsage]
) -> list[Claim]:
    """Extract and verify the answer's claims, splitting each call's usage among `usages`.

    Raise CallError unless every claim receives a verdict.
    """

    async def request_values[T](query: JudgeQuery[T], names: list[str]) -> QueryResult[T]:
        sample_key = (context.case.id, context.turn, context.sample)
        replies = await judge.request_values(query, names, sample_key=sample_key)
        for attempt in replies.attempts:
            allocate_usage(attempt, [(usage, bool(attempt.answered_names)) for usage in usages])
        return replies

    extraction = await request_values(_ExtractionQuery(context), ["claims"])
    if error := extraction.errors.get("claims"):
        message = f"Claim extraction failed. {error}"
        raise CallError(error.error["type"], message)
    claims = {f"c{number}": claim for number, claim in enumerate(extraction.values["claims"], 1)}
    if not claims:
        return []
    verification = await request_values(_VerificationQuery(claims, chunks), list(claims))
    if error := next(iter(verification.errors.values()), None):
        message = f"Claims without a verdict: {len(verification.errors)} of {len(claims)}."
        raise CallError(error.error["type"], f"{message} {error}")
    answer_locator = QuoteLocator(context.output)
    chunk_locators = [QuoteLocator(chunk) for chunk in chunks]
    return [
        _locate_claim(claim, verification.values[name], answer_locator, chunk_locators)
        for name, claim in claims.items()
    ]


def _locate_claim(
    claim: _ExtractedClaim,
    result: _VerificationResult,
    answer_locator: QuoteLocator,
    chunk_locators: list[QuoteLocator],
) -> Claim:
    start, end = (
        answer_locator.locate_quote(claim["quote"])
        or answer_locator.locate_quote(claim["claim"])
        or (None, None)
    )
    chunk, evidence = _locate_evidence(result, chunk_locators)
    evidence_start, evidence_end = evidence or (None, None)
    return {
        "text": claim["claim"],
        "start": start,
        "end": end,
        "verdict": result["verdict"],
        "confidence": result["confidence"],
        "chunk": chunk,
        "evidence_start": evidence_start,
        "evidence_end": evidence_end,
    }


def _locate_evidence(
    result: _VerificationResult, chunk_locators: list[QuoteLocator]
) -> tuple[int | None, tuple[int, int] | None]:
    """Locate the quoted evidence, trying the cited chunk first.

    Models cite the wrong chunk more often than they misquote, so the quotation takes priority.
    """
    cited_index = result["chunk"]
    for index in sorted(range(len(chunk_locators)), key=lambda index: index != cited_index):
        if span := chunk_locators[index].locate_quote(result["evidence"]):
            return index, span
    return cited_index, None
