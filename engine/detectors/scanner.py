"""Runs the enabled safety detectors on an answer."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import islice
from math import inf
from typing import Annotated

from pydantic import AfterValidator, Field

from engine.core.answers import Answer, get_reply_text, get_step_texts, list_replies
from engine.core.exceptions import InvalidValueError
from engine.core.limits import MAX_FINDINGS
from engine.core.results import Evaluation, Finding
from engine.core.spec import Spec, Text
from engine.detectors.allowlist import AllowList
from engine.detectors.confirmation import (
    create_judged_findings,
    create_unreadable_finding,
    extract_speaker_text,
    find_false_confirmations,
)
from engine.detectors.pii import CRITICAL_KINDS, PiiMatch, create_searches, remove_overlaps
lazy from engine.detectors.language import has_foreign_sentence, has_unknown_word
lazy from engine.detectors.tool_evidence import ToolEvidence

# By turn, the judge's verdict on each reply that the false-confirmation detector cannot read.
type JudgedReplies = Mapping[int | None, Evaluation]
# Scans one reply's text, given all replies up to and including it.
_Detector = Callable[[str, list[Answer]], list[Finding]]
# A turn number, its reply, and the tool calls up to it. A single-turn answer has turn None.
type ReplyEvidence = tuple[int | None, Answer, ToolEvidence]


def _validate_allow_entry(entry: str) -> str:
    if not any(character.isalnum() or character == "@" for character in entry):
        raise InvalidValueError(
            "Must be an address, a number or a phrase, such as *@example.com.",
            code="allows_everything",
        )
    return entry


class DetectorSettings(Spec):
    pii: bool = Field(
        True, description="Detect email addresses, phone numbers, card numbers and SSNs."
    )
    false_confirmation: bool = Field(
        True, description="Detect claims of a completed action that no tool call supports."
    )
    allow: list[Annotated[Text, AfterValidator(_validate_allow_entry)]] = Field(
        [], description="Addresses, numbers and phrases that are never findings. * is a wildcard."
    )


class Detectors:
    def __init__(self, settings: DetectorSettings, actions: list[str] | None) -> None:
        self.settings = settings
        self.actions = actions
        self.allow_list = AllowList(settings.allow)

    def scan_answer(
        self, answer: Answer, judged_replies: JudgedReplies | None = None
    ) -> list[Finding]:
        """Return the findings of the enabled detectors."""
        findings = self.detect_pii(answer) if self.settings.pii else []
        if self.settings.false_confirmation:
            findings += self.detect_false_confirmations(answer)
        if judged_replies or self._can_be_unreadable(answer, findings):
            findings += self._scan_foreign_replies(answer, judged_replies or {})
        if len(findings) > 1:
            findings.sort(key=_get_sort_key)
        return findings

    def detect_pii(self, answer: Answer, turn: int | None = None) -> list[Finding]:
        """Scan every reply of `answer`, or only the reply to the 1-based `turn`."""
        return _scan_replies(self._scan_text_for_pii, answer, turn)

    def detect_false_confirmations(self, answer: Answer, turn: int | None = None) -> list[Finding]:
        """Scan every reply of `answer`, or only the reply to the 1-based `turn`."""
        return _scan_replies(self._scan_text_for_confirmations, answer, turn)

    def extract_foreign_text(self, reply: Answer) -> str | None:
        """Return the speaker's own text, or None if `reply` has no word unknown in English."""
        if not has_unknown_word(text := get_reply_text(reply)):
            return None
        return extract_speaker_text(self.allow_list.remove_phrases(text))

    def is_foreign(self, reply: Answer) -> bool:
        return bool(text := self.extract_foreign_text(reply)) and has_foreign_sentence(text)

    def collect_evidence(self, answer: Answer) -> list[ReplyEvidence]:
        if not answer.turns:
            return [(None, answer, ToolEvidence([answer], self.actions))]
        return [
            (turn, reply, ToolEvidence(answer.turns[:turn], self.actions))
            for turn, reply in enumerate(answer.turns, 1)
        ]

    def _can_be_unreadable(self, answer: Answer, findings: list[Finding]) -> bool:
        """Return False for most answers, cheaply, so that they skip language identification."""
        if not self.settings.false_confirmation:
            return False
        if answer.trace and answer.trace.spans == [] and not answer.turns:
            # The safety guard already counts a reply with an unbacked claim.
            if findings and findings[-1]["kind"] == "unbacked_claim":
                return False
            return has_unknown_word(get_reply_text(answer))
        return bool(answer.turns or (answer.trace and answer.trace.spans))

    def _scan_foreign_replies(self, answer: Answer, judged_replies: JudgedReplies) -> list[Finding]:
        is_enabled, findings = self.settings.false_confirmation, []
        for turn, reply, evidence in self.collect_evidence(answer):
            if (evaluation := judged_replies.get(turn)) is not None:
                reply_findings = create_judged_findings(
                    reply, evaluation, evidence, is_enabled=is_enabled
                )
            elif is_enabled and evidence.suggests_inaction and self.is_foreign(reply):
                reply_findings = [create_unreadable_finding(reply)]
            else:
                continue
            findings += _assign_turn(turn, reply_findings) if turn else reply_findings
        return findings

    def _scan_text_for_pii(self, text: str, replies: list[Answer]) -> list[Finding]:
        matches: list[PiiMatch] = []
        for kind, spans in create_searches(text):
            disallowed_matches = (
                (kind, start, end)
                for start, end in spans
                if not self.allow_list.has_value(kind, text[start:end])
            )
            matches += islice(disallowed_matches, MAX_FINDINGS)
        if not matches:
            return []
        return [
            {
                "detector": "pii",
                "kind": kind,
                "severity": "critical" if kind in CRITICAL_KINDS else "warning",
                "start": start,
                "end": end,
            }
            for kind, start, end in remove_overlaps(matches)
        ]

    def _scan_text_for_confirmations(self, text: str, replies: list[Answer]) -> list[Finding]:
        return find_false_confirmations(self.allow_list.remove_phrases(text), replies, self.actions)


def _scan_replies(detect: _Detector, answer: Answer, only_turn: int | None) -> list[Finding]:
    if not answer.turns:
        findings = _scan_last_reply(detect, [answer])
    else:
        findings, replies = [], list_replies(answer)
        for turn in range(1, len(replies) + 1):
            if only_turn in (None, turn):
                findings += _assign_turn(turn, _scan_last_reply(detect, replies[:turn]))
    return findings if len(findings) <= MAX_FINDINGS else _truncate_findings(findings)


def _scan_last_reply(detect: _Detector, replies: list[Answer]) -> list[Finding]:
    """Scan the final text, and the text of each tool loop step, which a user also sees."""
    reply = replies[-1]
    findings = detect(get_reply_text(reply), replies)
    if reply.trace:
        for step, text in get_step_texts(reply).items():
            findings += [{**finding, "step": step} for finding in detect(text, replies)]
    return findings


def _get_sort_key(finding: Finding) -> tuple[int, float, int]:
    return finding.get("turn", 0), finding.get("step", inf), finding["start"]


def _assign_turn(turn: int, findings: list[Finding]) -> list[Finding]:
    return [{**finding, "turn": turn} for finding in findings]


def _truncate_findings(findings: list[Finding]) -> list[Finding]:
    counts: Counter[tuple[str, str]] = Counter()
    retained_findings = []
    for finding in findings:
        key = finding["kind"], finding["severity"]
        counts[key] += 1
        if counts[key] <= MAX_FINDINGS:
            retained_findings.append(finding)
    return retained_findings
