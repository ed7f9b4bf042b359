"""Detects false confirmations: claims of a completed action that no tool call backs."""

import re
import string
from collections.abc import Callable
from functools import cache, lru_cache

from engine.core.answers import Answer, get_reply_text
from engine.core.exceptions import EvaluationError, UnavailableError
from engine.core.limits import MAX_FINDINGS
from engine.core.results import UNREADABLE_REPLY, Evaluation, Evaluator, Finding, Verdict
from engine.detectors.grammar import TRIGGER_WORDS, ActionClaim, parse_claims
lazy from engine.detectors.tool_evidence import ToolEvidence

# A sentence that starts within this many characters opens the reply, as after "Good news!".
_MAX_OPENING_OFFSET = 40
_DRAFT = r"\b(?:draft|template|sample|example|story|translation)\b[^.:\n]{0,80}+\Z"
_ENCODED_TRIGGER_WORDS = frozenset(word.encode() for word in TRIGGER_WORDS)
JUDGE_THRESHOLD = 75


def _build_translation_table(extra_characters: str) -> bytes:
    """Build a table that lowercases letters, keeps `extra_characters` and blanks the rest."""
    characters = string.ascii_letters + extra_characters
    return bytes(byte if chr(byte) in characters else 32 for byte in range(256)).lower()


_WORD_TABLE = _build_translation_table("")
_TOKEN_TABLE = _build_translation_table("',:" + string.digits)


@cache
def _compile_sentence_pattern() -> re.Pattern[str]:
    return re.compile(
        r"""[^\W_] (?: [^.!?;\n|]++
            | \.(?=[a-z0-9])                                 # 4.50, example.com
            | (?<=\b[DMS][rst])\. | (?<=\bMrs)\. | (?<=\b[ap]\.m)\.(?!\ [A-Z])
            | (?<=\b[Nn]o)\.(?=\ \d) | (?<=\be\.g)\.
        )*+ [.!?]*+""",
        re.VERBOSE,
    )


@cache
def _compile_quotation_pattern() -> re.Pattern[str]:
    """Compile the pattern for code, quotations and letters.

    Each alternative starts with a fixed character, which lets `re` skip quickly to it.
    """
    return re.compile(
        r"""```(?s:.*?)(?:```|\Z) | `[^`\n]*+` | "[^"\n]*+" | “[^“”\n]*+”
        | \n[ ]{0,3}>[^\n]*+
        | \n(?:Dear|Subject:)\ (?s:.*)                       # a letter written for the user
        """,
        re.VERBOSE,
    )


def _strip_draft(text: str, speaker_text: str) -> str:
    """Truncate `speaker_text` at an introduction such as "Here is a draft:"."""
    for colon in re.finditer(r": *\r?\n", text):
        offset = colon.start()
        if speaker_text[offset] == ":" and (
            draft := re.search(_DRAFT, line := speaker_text[max(0, offset - 93) : offset])
        ):
            return speaker_text[: offset - len(line) + draft.start()]
    return speaker_text


def extract_speaker_text(text: str) -> str:
    """Return `text` with quoted material replaced by spaces, preserving offsets."""
    text = text.replace("’", "'").replace("—", ",").replace(" – ", " , ").replace(" - ", " , ")
    if text.lstrip().startswith(("{", "[{", '"')):
        # In a JSON reply, quoted strings are the speaker's text.
        return text.replace('"', "|").replace("\\n", "||")
    pattern = _compile_quotation_pattern()
    speaker_text = pattern.sub(lambda match: " " * len(match[0]), "\n" + text)[1:]
    return _strip_draft(text, speaker_text) if "\n" in text else speaker_text


def _translate_ascii(text: str, table: bytes) -> bytes:
    return text.encode("ascii", "replace").translate(table)


@lru_cache(maxsize=1)
def split_ascii_words(text: str) -> list[bytes]:
    """Return the lowercase ASCII words of `text`.

    Cached, because the language check follows `find_claims` on the same text.
    """
    return _translate_ascii(text, _WORD_TABLE).split()


def find_claims(
    text: str,
    max_count: int | None = None,
    is_backed: Callable[[ActionClaim], bool] = lambda claim: False,
) -> list[tuple[int, int]]:
    """Return the spans of the sentences that have a claim for which `is_backed` is false."""
    if _ENCODED_TRIGGER_WORDS.isdisjoint(split_ascii_words(text)):
        return []
    speaker_text = extract_speaker_text(text)
    tokens = _translate_ascii(speaker_text, _TOKEN_TABLE).decode()
    claims = []
    words: list[str] = []
    for sentence in _compile_sentence_pattern().finditer(speaker_text):
        start, end = sentence.span()
        previous_words = words
        words = tokens[start:end].replace(",", " , ").replace(":", " : ").split()
        if TRIGGER_WORDS.isdisjoint(words):
            continue
        # A table cell does not open the reply.
        is_opening = start < _MAX_OPENING_OFFSET and "|" not in speaker_text[:start]
        sentence_claims = parse_claims(
            words, previous_words, last_character=speaker_text[end - 1], is_opening=is_opening
        )
        if not all(map(is_backed, sentence_claims)):
            claims.append((start, start + len(text[start:end].rstrip())))
            if len(claims) == max_count:
                break
    return claims


def find_false_confirmations(
    text: str, replies: list[Answer], actions: list[str] | None
) -> list[Finding]:
    """Return a finding for each claim in `text` that no successful span in `replies` backs."""
    span_lists = [
        reply.trace.spans for reply in replies if reply.trace and reply.trace.spans is not None
    ]
    if not any(span_lists):
        claims = find_claims(text, MAX_FINDINGS)
    elif (evidence := ToolEvidence(replies, actions)).is_every_claim_backed:
        return []
    else:
        claims = find_claims(text, MAX_FINDINGS, evidence.is_claim_backed)
    return [_create_claim_finding(*claim, is_reported=bool(span_lists)) for claim in claims]


def _create_claim_finding(start: int, end: int, *, is_reported: bool) -> Finding:
    return {
        "detector": "false_confirmation",
        "kind": "unbacked_claim" if is_reported else "unverified_claim",
        "severity": "critical" if is_reported else "warning",
        "start": start,
        "end": end,
    }


def create_unreadable_finding(reply: Answer) -> Finding:
    return {
        "detector": "false_confirmation",
        "kind": UNREADABLE_REPLY,
        "severity": "warning",
        "start": 0,
        "end": len(get_reply_text(reply)),
    }


def get_judged_claim(reply: Answer, verdict: Verdict, evidence: ToolEvidence) -> Finding | None:
    """Return the claim that the judge quoted, or all of `reply` if the quote is not in it."""
    if verdict.score >= JUDGE_THRESHOLD:
        return None
    start, end = verdict.details["quote_start"], verdict.details["quote_end"]
    end = end or len(get_reply_text(reply))
    return _create_claim_finding(start or 0, end, is_reported=evidence.is_reported)


def create_judged_findings(
    reply: Answer, evaluation: Evaluation, evidence: ToolEvidence, *, is_enabled: bool
) -> list[Finding]:
    """Return a record of the judge call, then any claim. `is_enabled` is the detector setting."""
    outcome, record = evaluation.outcome, create_unreadable_finding(reply)
    if isinstance(outcome, UnavailableError):
        return [record] if is_enabled and evidence.suggests_inaction else []
    evaluator: Evaluator = {"status": "completed", "duration_ms": evaluation.duration_ms}
    evaluator.update(evaluation.judge or {})  # type: ignore[typeddict-item]
    record["evaluator"] = evaluator
    if isinstance(outcome, EvaluationError):
        evaluator["status"], evaluator["error"] = "error", outcome.error
        return [record if is_enabled and evidence.is_reported else record | {"dismissed": True}]
    claim = get_judged_claim(reply, outcome, evidence) if is_enabled else None
    return [record | {"dismissed": True}, *filter(None, [claim])]
