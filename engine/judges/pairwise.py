"""Pairwise comparison of two answers. Both orders are judged, to cancel position bias."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from engine.core.answers import to_passages
from engine.core.cases import CaseData
from engine.core.exceptions import StopRunError
from engine.core.images import to_marked_text
from engine.core.text import to_text, truncate_text
from engine.judges.client import Judge, JudgeAttempt, QueryResult
from engine.judges.parsers import InvalidReplyError, get_required_text, require_object
from engine.judges.prompts import (
    INJECTION_WARNING,
    STRING_SCHEMA,
    Prompt,
    Section,
    build_image_sections,
    build_numbered_sections,
    build_object_schema,
    render_sections,
)

# "win" means that the run's answer is better than the base's.
PairwiseOutcome = Literal["win", "loss", "tie", "unjudged"]

DEFAULT_CRITERIA = "Which answer does what the user asked more correctly and helpfully?"
_PREFERENCE_KEY = "preference"

_CHOICES = ("first", "second", "tie")
_SCHEMA = build_object_schema(
    **{
        _PREFERENCE_KEY: build_object_schema(
            reason=STRING_SCHEMA, better={"type": "string", "enum": list(_CHOICES)}
        )
    }
)
_MAX_REASON_CHARS = 600


@dataclass
class PairwiseVerdict:
    outcome: PairwiseOutcome
    # The judge's reason for each order (base first, then run first), or the error message.
    reasons: list[str] = field(default_factory=list)
    # Whether the two orders disagreed. None unless both gave a verdict.
    flipped: bool | None = None
    calls: list[JudgeAttempt] = field(default_factory=list)


class _Preference(TypedDict):
    better: str
    reason: str


@dataclass(frozen=True)
class _PreferenceQuery:
    criteria: str
    sections: list[Section]

    def build_prompt(self, names: Sequence[str]) -> Prompt:
        instructions = (
            f"Compare two answers to the same request. {INJECTION_WARNING} "
            f"Their order and length are no reason to prefer one.\nCriteria: {self.criteria}\n"
            f'Reply with a JSON object whose "{_PREFERENCE_KEY}" holds a short "reason", '
            'then "better": '
            '"first", "second", or "tie" if neither is better.'
        )
        return Prompt(instructions, render_sections(self.sections), _SCHEMA)

    def parse_value(self, name: str, value: Any) -> _Preference:
        fields = require_object(value)
        if (better := get_required_text(fields, "better").lower()) not in _CHOICES:
            raise InvalidReplyError("`better` must be first, second or tie")
        return {
            "better": better,
            "reason": truncate_text(get_required_text(fields, "reason"), _MAX_REASON_CHARS),
        }


async def compare_answers(
    judge: Judge, case: CaseData, base: str, run: str, criteria: str, deadline: float | None = None
) -> PairwiseVerdict:
    """Compare `base` and `run`. An answer wins only if it is preferred in both orders.

    A failure is never a tie. At `deadline`, in event loop time, the judge's session is stopped.
    """
    if base == run:
        return PairwiseVerdict("tie")
    verdict, outcomes = PairwiseVerdict("unjudged"), list[PairwiseOutcome]()
    orders: list[tuple[str, str, tuple[PairwiseOutcome, ...]]] = [
        (base, run, ("loss", "win", "tie")),
        (run, base, ("win", "loss", "tie")),
    ]
    for first, second, outcomes_by_choice in orders:
        sections = [
            *_build_case_sections(case),
            Section("first_answer", first),
            Section("second_answer", second),
        ]
        try:
            result = await _request_preference(
                judge, _PreferenceQuery(criteria, sections), case, deadline
            )
        except StopRunError as stop:
            return PairwiseVerdict("unjudged", [str(stop)], calls=verdict.calls)
        verdict.calls += result.attempts
        if failure := result.errors.get(_PREFERENCE_KEY):
            return PairwiseVerdict("unjudged", [str(failure)], calls=verdict.calls)
        preference = result.values[_PREFERENCE_KEY]
        outcomes.append(outcomes_by_choice[_CHOICES.index(preference["better"])])
        verdict.reasons.append(preference["reason"])
    verdict.flipped = outcomes[0] != outcomes[1]
    verdict.outcome = "tie" if verdict.flipped else outcomes[0]
    return verdict


async def _request_preference(
    judge: Judge, query: _PreferenceQuery, case: CaseData, deadline: float | None
) -> QueryResult[_Preference]:
    try:
        async with asyncio.timeout_at(deadline):
            return await judge.request_values(query, [_PREFERENCE_KEY], sample_key=(case.id,))
    except TimeoutError:
        timeout_error = StopRunError("timeout", "The judge returned no verdict before the timeout.")
        judge.session.stop_run(timeout_error)
        raise timeout_error from None


def _build_case_sections(case: CaseData) -> list[Section]:
    transcript = case.build_transcript(())
    sections = build_image_sections(case, transcript)
    if case.turns:
        sections += build_numbered_sections(
            "user", (to_marked_text(turn.user) for turn in case.turns)
        )
    else:
        sections += [
            Section(message["role"], to_marked_text(message["content"])) for message in transcript
        ]
    sections += build_numbered_sections(
        "context", (passage.text for passage in to_passages(case.context))
    )
    if case.expected is not None:
        sections.append(Section("reference_answer", to_text(case.expected)))
    return sections
