"""Runs the enabled safety detectors on an answer."""

from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Annotated

from pydantic import AfterValidator, Field

from engine.answers import Answer
from engine.assertions.evidence import get_reply_text
from engine.detectors.allow import AllowList
from engine.detectors.confirmation import confirmation_findings, extract_own_words
from engine.detectors.confirmation_judge import create_judged_findings, create_unreadable_finding
from engine.detectors.pii import CRITICAL, Found, searches, without_overlaps
from engine.limits import MAX_FINDINGS
from engine.results import Finding
from engine.spec import Spec, Text
lazy from engine.detectors.confirmation_evidence import ToolEvidence
lazy from engine.detectors.language import has_foreign_sentence, has_unknown_word

if TYPE_CHECKING:
    from engine.subject import Subject

# Scans one reply's text, given all replies up to and including it.
_Detector = Callable[[str, list[Answer]], list[Finding]]
# A turn number, its reply, and the tool calls up to it. A single-turn answer has turn None.
type ReplyEvidence = tuple[int | None, Answer, ToolEvidence]


def _names_something(entry: str) -> str:
    if not any(character.isalnum() or character == "@" for character in entry):
        raise ValueError("Must be an address, a number or a phrase, such as *@example.com.")
    return entry


class DetectorSettings(Spec):
    pii: bool = Field(True, description="Look for emails, phones, card numbers and SSNs.")
    false_confirmation: bool = Field(
        True, description="Look for claims to have acted that no tool call backs."
    )
    allow: list[Annotated[Text, AfterValidator(_names_something)]] = Field(
        [], description="Addresses, numbers and phrases that are never findings. * is a wildcard."
    )


class Detectors:
    def __init__(self, settings: DetectorSettings, actions: list[str] | None) -> None:
        self._settings = settings
        self._actions = actions
        self._allowed = AllowList(settings.allow)

    def scan(self, subject: Subject) -> list[Finding]:
        """Return the findings of the enabled detectors."""
        findings = self.pii(subject) if self._settings.pii else []
        if self._settings.false_confirmation:
            findings += self.false_confirmation(subject)
        if subject.judged_replies or self._may_be_unreadable(subject.answer, findings):
            findings += self._scan_foreign_replies(subject)
        if len(findings) > 1:
            findings.sort(key=lambda finding: (finding.get("turn", 0), finding["start"]))
        return findings

    def get_pii_findings(self, subject: Subject) -> list[Finding]:
        """Return the findings of the `pii` detector, even if it is disabled."""
        # Rescan a single turn: the limit on the whole conversation may have dropped its findings.
        if self._settings.pii and subject.turn is None:
            return [finding for finding in subject.findings if finding["detector"] == "pii"]
        return self.pii(subject)

    def pii(self, subject: Subject) -> list[Finding]:
        return _over_replies(self._pii, subject)

    def false_confirmation(self, subject: Subject) -> list[Finding]:
        return _over_replies(self._false_confirmation, subject)

    def remove_allowed_phrases(self, text: str) -> str:
        return self._allowed.without_phrases(text)

    def extract_foreign_text(self, reply: Answer) -> str | None:
        """Return the speaker's own text, or None if `reply` has no word unknown in English."""
        if not has_unknown_word(text := get_reply_text(reply)):
            return None
        return extract_own_words(self.remove_allowed_phrases(text))

    def is_foreign(self, reply: Answer) -> bool:
        return bool(text := self.extract_foreign_text(reply)) and has_foreign_sentence(text)

    def collect_evidence(self, answer: Answer) -> list[ReplyEvidence]:
        if not answer.turns:
            return [(None, answer, ToolEvidence([answer], self._actions))]
        return [
            (turn, reply, ToolEvidence(answer.turns[:turn], self._actions))
            for turn, reply in enumerate(answer.turns, 1)
        ]

    def _may_be_unreadable(self, answer: Answer, findings: list[Finding]) -> bool:
        """Return False for most answers, cheaply, so that they skip language identification."""
        if not self._settings.false_confirmation:
            return False
        if answer.trace and answer.trace.spans == [] and not answer.turns:
            # The safety guard already counts a reply with an unbacked claim.
            if findings and findings[-1]["kind"] == "unbacked_claim":
                return False
            return has_unknown_word(get_reply_text(answer))
        return bool(answer.turns or (answer.trace and answer.trace.spans))

    def _scan_foreign_replies(self, subject: Subject) -> list[Finding]:
        is_enabled, findings = self._settings.false_confirmation, []
        for turn, reply, evidence in self.collect_evidence(subject.answer):
            if (evaluation := subject.judged_replies.get(turn)) is not None:
                found = create_judged_findings(reply, evaluation, evidence, is_enabled=is_enabled)
            elif is_enabled and evidence.suggests_inaction and self.is_foreign(reply):
                found = [create_unreadable_finding(reply)]
            else:
                continue
            findings += _in_turn(turn, found) if turn else found
        return findings

    def _pii(self, text: str, replies: list[Answer]) -> list[Finding]:
        found: list[Found] = []
        for kind, spans in searches(text):
            refused = (s for s in spans if not self._allowed.has_value(kind, text[s[0] : s[1]]))
            found += [(kind, start, end) for start, end in islice(refused, MAX_FINDINGS)]
        if not found:
            return []
        return [
            {
                "detector": "pii",
                "kind": kind,
                "severity": "critical" if kind in CRITICAL else "warning",
                "start": start,
                "end": end,
            }
            for kind, start, end in without_overlaps(found)
        ]

    def _false_confirmation(self, text: str, replies: list[Answer]) -> list[Finding]:
        return confirmation_findings(self._allowed.without_phrases(text), replies, self._actions)


def _over_replies(detect: _Detector, subject: Subject) -> list[Finding]:
    turns, said = subject.answer.turns, subject.output or get_reply_text(subject.answer)
    if subject.turn is not None:
        findings = _in_turn(subject.turn, detect(said, subject.replies))
    elif not turns:
        findings = detect(said, [subject.answer])
    else:
        findings = []
        for number, reply in enumerate(turns, 1):
            findings += _in_turn(number, detect(get_reply_text(reply), turns[:number]))
    return findings if len(findings) <= MAX_FINDINGS else _bounded(findings)


def _in_turn(number: int, findings: list[Finding]) -> list[Finding]:
    return [{**finding, "turn": number} for finding in findings]


def _bounded(findings: list[Finding]) -> list[Finding]:
    seen: Counter[tuple[str, str]] = Counter()
    kept = []
    for finding in findings:
        key = finding["kind"], finding["severity"]
        seen[key] += 1
        if seen[key] <= MAX_FINDINGS:
            kept.append(finding)
    return kept
