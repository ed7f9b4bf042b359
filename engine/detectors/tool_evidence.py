"""Matches claimed actions against the tool calls of a conversation."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from engine.core.answers import Answer, Span
from engine.core.text import to_text, to_word_set
from engine.detectors import lexicon
from engine.detectors.grammar import CLAIM_VERBS, ActionClaim
from engine.spans.calls import get_tool_name
from engine.spans.classification import (
    classify_span,
    decode_json,
    is_read_only,
    split_name,
    split_words,
)

# The object of these verbs names the action, as in "issued a refund" and `create_booking`.
_LIGHT_VERBS = to_word_set("""
    make made place confirm complete process issue apply applied initiate arrange secure approve
    request finalize finalise start set put done successful success through succeeded
""")
_SUFFIX = re.compile(r"(?<=\w{3})(?:[iy]?ed|i?es|y?s|[ey])$")
_LOOKUP_VERBS = to_word_set("""
    checked checking looked looking searched pulled retrieved fetched reviewed verified queried
    located found records look lookup search read consulted examined inspected
""")
# Finding an available table is no evidence that it was booked.
_NON_RECORD_OBJECTS = to_word_set("availability available a an some")
_DATA_SOURCES = to_word_set("calendar database record records details information")
_NON_STATE_PREFIXES = lexicon.NEGATIONS | to_word_set("be if when once yet")
_DONE_STATES = to_word_set("confirmed completed complete processed issued placed made approved")

_SYNONYM_GROUPS = (
    "book reserve rebook schedule",
    "cancel void terminate unsubscribe",
    "order buy bought purchase reorder checkout",
    "pay paid charge bill debit repay repaid",
    "refund reimburse credit",
    "transfer wire",
    "send sent resend resent email mail text sms message notify forward contact",
    "update change modify edit amend adjust correct save reschedule move switch upgrade downgrade",
    "delete remove erase clear",
    "create add open raise log file submit",
    "withdraw withdrew withdrawn",
    "freeze froze frozen lock block",
)
_ACTION_NOUNS = {
    "booking": "book",
    "reservation": "book",
    "appointment": "book",
    "meeting": "book",
    "calendar": "book",
    "cancellation": "cancel",
    "payment": "pay",
    "reimbursement": "refund",
    "notification": "send",
    "deletion": "delete",
    "renewal": "renew",
    "deployment": "deploy",
    "withdrawal": "withdraw",
}


@lru_cache(maxsize=4096)
def _get_stem(word: str) -> str:
    """Return a stem that is equal for "cancel", "cancelled" and "canceled"."""
    stem = _SUFFIX.sub("", word, count=1)
    return stem[:-1] if len(stem) > 3 and stem[-1] == stem[-2] else stem


_LIGHT_STEMS = frozenset(map(_get_stem, _LIGHT_VERBS))
_AMBIGUOUS_NOUN_STEMS = frozenset(map(_get_stem, (*lexicon.ENTITY_NOUNS, "book", "sms", "mail")))
_ACTIONS_BY_VERB = {
    _get_stem(verb): _get_stem(verb) for verb in lexicon.ACTION_VERBS | lexicon.EDIT_VERBS
} | {_get_stem(verb): group.split()[0] for group in _SYNONYM_GROUPS for verb in group.split()}
_ACTIONS_BY_STEM = _ACTIONS_BY_VERB | {
    _get_stem(n): _ACTIONS_BY_VERB[_get_stem(verb)] for n, verb in _ACTION_NOUNS.items()
}


def _get_verb_action(verb: str) -> str | None:
    """Return the action of `verb`, or None for a light verb or a word that is no action."""
    stem = _get_stem(verb)
    return None if stem in _LIGHT_STEMS else _ACTIONS_BY_VERB.get(stem)


def _get_actions(words: Iterable[str]) -> frozenset[str]:
    """Return the actions that `words` name. Verbs take priority: `cancel_order` only cancels."""
    stems = [
        stem
        for stem in map(_get_stem, words)
        if stem in _ACTIONS_BY_STEM and stem not in _LIGHT_STEMS
    ]
    verbs = {_ACTIONS_BY_STEM[stem] for stem in stems if stem not in _AMBIGUOUS_NOUN_STEMS} - {
        "create"
    }
    if verbs:
        return frozenset(verbs)
    # In `refund_order`, the first word is the verb. `create_booking` both creates and books.
    actions = [_ACTIONS_BY_STEM[stem] for stem in stems]
    specific = [action for action in actions if action != "create"]
    if len(set(specific)) > 1:
        specific = [action for action in specific if action != "order"]
    return frozenset(specific[:1] + [action for action in actions if action == "create"])


_NOUN_STEMS = frozenset(map(_get_stem, lexicon.ENTITY_NOUNS))
_NON_OBJECT_STEMS = frozenset(map(_get_stem, lexicon.PREPOSITIONS | lexicon.DETERMINERS))


class ToolEvidence:
    """The tool spans of `replies`.

    `actions` names the tools that have side effects, or is None to infer them from their names.
    """

    def __init__(self, replies: list[Answer], actions: list[str] | None) -> None:
        self.is_reported = False
        self._succeeded: set[str] = set()
        self._failed: set[str] = set()
        # Successful spans that have only a name. Each backs only the action in its name.
        self._untyped: set[str] = set()
        self._lookups: list[Span] = []
        for reply in replies:
            if reply.trace and reply.trace.spans is not None:
                self.is_reported = True
                for span in reply.trace.spans:
                    self._add_span(span, actions)
        if self._failed:
            self._failed -= self._succeeded | self._untyped

    def _add_span(self, span: Span, actions: list[str] | None) -> None:
        tool_name = get_tool_name(span, actions or ())
        if not (tool_name or classify_span(span) == "named"):
            return
        name = tool_name or span.name or ""
        is_action = not is_read_only(name) if actions is None else name in actions
        if span.status != "ok":
            if is_action:
                self._failed.add(name)
        elif is_action:
            (self._succeeded if tool_name else self._untyped).add(name)
        elif tool_name or is_read_only(name):
            self._lookups.append(span)

    @property
    def is_every_claim_backed(self) -> bool:
        return bool(self._succeeded) and not self._failed

    @property
    def suggests_inaction(self) -> bool:
        """True if spans were reported, and either none succeeded or an action failed."""
        if self._failed:
            return True
        if self._succeeded or self._lookups or not self.is_reported:
            return False
        return not any(map(_get_actions, map(split_name, self._untyped)))

    def is_claim_backed(self, claim: ActionClaim) -> bool:
        if not (self._succeeded or self._untyped or self._lookups):
            return False
        action = _get_verb_action(claim.verb)
        actions = frozenset([action]) if action else _get_actions(claim.clause)
        failures, successes = (
            [words for name in names if (words := _match_tool(name, claim, actions)) is not None]
            for names in (self._failed, self._succeeded | self._untyped)
        )
        # A successful `book_flight` does not cover `book_hotel` if the claim has a hotel.
        covered = _NON_OBJECT_STEMS.union(*successes, [_get_stem(claim.verb)])
        has_failed = any(not successes or not words <= covered for words in failures)
        has_failed &= not any(_is_generic_action_name(name, actions) for name in self._succeeded)
        if (self._succeeded or successes) and not has_failed:
            return True
        if claim.is_first_person or not self._lookups:
            return False
        return self._has_lookup_state(claim, actions) or (
            not has_failed and _is_lookup_report(claim)
        )

    def _has_lookup_state(self, claim: ActionClaim, actions: frozenset[str]) -> bool:
        """Return whether a lookup result contains the state that `claim` reports."""
        states = self._lookup_states
        if _get_stem(claim.verb) in map(_get_stem, states):
            return True
        if not actions.isdisjoint(map(_get_verb_action, states)):
            return True
        # A confirmed booking is "booked", and a processed refund is "issued".
        if actions and actions <= {"book", "order"}:
            return not _DONE_STATES.isdisjoint(states)
        is_generic = _get_verb_action(claim.verb) is None
        return is_generic and not _DONE_STATES.isdisjoint(states) and actions <= self._lookup_topics

    @cached_property
    def _lookup_topics(self) -> set[str]:
        """The actions that the lookups' names and results mention, such as refunds."""
        texts = (f"{span.tool_name or span.name} {to_text(span.result)}" for span in self._lookups)
        words = {word for text in texts for word in split_words(text)}
        return {action for word in words for action in _get_actions([word])}

    @cached_property
    def _lookup_states(self) -> set[str]:
        return {state for span in self._lookups for state in _find_states(span.result)}


def _match_tool(name: str, claim: ActionClaim, actions: frozenset[str]) -> set[str] | None:
    """Return the stems that `name` shares with `claim`, or None if it names another action."""
    words = split_name(name)
    shared = set(map(_get_stem, words)).intersection(map(_get_stem, [claim.verb, *claim.clause]))
    tool_actions = _get_actions(words)
    if actions and tool_actions:
        return None if actions.isdisjoint(tool_actions) else shared
    # As in "I've reset your password" and `password_tool`.
    is_named = _get_stem(claim.verb) in shared or not _NOUN_STEMS.isdisjoint(shared)
    return shared if is_named else None


def _is_generic_action_name(name: str, actions: frozenset[str]) -> bool:
    """Return True for `create_reservation`, which books anything, but not for `book_flight`."""
    words = [word for word in split_name(name) if word not in ("create", "make")]
    return bool(words) and all(actions & _get_actions([word]) for word in words)


def _is_lookup_report(claim: ActionClaim) -> bool:
    """Match "I looked it up: your booking is confirmed"."""
    if claim.is_recent:
        return False
    if _has_lookup_verb(claim.preceding_words):
        return True
    # After "I found your order.", "Your refund has been issued" is about something else.
    topics = lexicon.ENTITY_NOUNS.intersection(claim.previous_sentence) - _DATA_SOURCES
    nouns = lexicon.ENTITY_NOUNS.intersection(claim.clause)
    is_same_topic = not (nouns and topics) or not nouns.isdisjoint(topics)
    return is_same_topic and _has_lookup_verb(claim.previous_sentence)


def _has_lookup_verb(words: list[str]) -> bool:
    if "availability" in words:
        return False
    return any(
        word in _LOOKUP_VERBS and following not in _NON_RECORD_OBJECTS
        for word, following in pairwise([*words, ""])
    )


def _find_states(result: Any) -> Iterator[str]:
    """Yield the participles in `result`.

    Both `{status: cancelled}` and `{cancelled: true}` yield "cancelled".
    """
    result = decode_json(result)
    if isinstance(result, dict):
        for key, value in result.items():
            yield from _find_states(key if value is True else value)
    elif isinstance(result, list):
        for item in result:
            yield from _find_states(item)
    elif isinstance(result, str):
        for previous, word in pairwise(("", *split_words(result))):
            if (
                word in CLAIM_VERBS
                and previous not in _NON_STATE_PREFIXES
                and not word.startswith("succe")
            ):
                yield word
