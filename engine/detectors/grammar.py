"""Parses an English sentence for claims of a completed action, from each verb's context."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from engine.core.text import to_word_set
from engine.detectors import lexicon

# A hedge after one of these is a noun: "your check", "the show", "on May 3".
_NOUN_MARKERS = to_word_set("the your a on for from of in")
_OBJECT_TERMINATORS = lexicon.PREPOSITIONS | {"that"}
_NON_STATEMENT_PREFIXES = lexicon.ENTITY_NOUNS | lexicon.AUXILIARIES | lexicon.REPLY_CONTENT_WORDS
_HEADLINE_CONTINUATIONS = lexicon.RECENCY_ADVERBS | {"for", "without"}
_TIME_WORDS = lexicon.PERIODS | lexicon.MONTHS | {"today", "tonight", "tomorrow", "you"}
_PRONOUN_SUBJECTS = lexicon.PRONOUNS | lexicon.CONTRACTIONS | lexicon.SECOND_PERSON
CLAIM_VERBS = lexicon.ACTION_VERBS | lexicon.EDIT_VERBS | lexicon.OUTCOME_WORDS
# A sentence with none of these words has no claim.
TRIGGER_WORDS = (
    CLAIM_VERBS
    | lexicon.SUCCESS_WORDS
    | lexicon.PLAYBACK_VERBS
    | lexicon.EN_ROUTE_WORDS
    | {"able", "managed"}
)

# Words read on each side of a verb. The limit keeps parsing linear in sentence length.
_WINDOW_WORDS = 30


@dataclass(slots=True)
class _VerbContext:
    word: str
    before: list[str]  # the preceding words, without the adverbs next to the verb
    after: list[str]  # the rest of the verb's clause
    after_clause: list[str]  # what follows that clause
    adverbs: set[str]
    is_opening: bool
    is_exclaimed: bool
    # The speaker is the verb's subject.
    is_active: bool = False

    @property
    def is_recent(self) -> bool:
        return "successfully" in self.after or not lexicon.RECENCY_ADVERBS.isdisjoint(self.adverbs)

    def consume_word(self, candidates: frozenset[str] | set[str]) -> bool:
        """Consume the last word of `before` and its adverbs, if it is in `candidates`."""
        if not self.before or self.before[-1] not in candidates:
            return False
        self.before.pop()
        self.skip_adverbs()
        return True

    def skip_adverbs(self) -> None:
        while self.before and self.before[-1] in lexicon.ADVERBS:
            self.adverbs.add(self.before.pop())


def _take_until(words: list[str], delimiters: frozenset[str]) -> list[str]:
    for index, word in enumerate(words):
        if word in delimiters:
            return words[:index]
    return words


def _take_after_last(words: list[str], delimiters: frozenset[str]) -> list[str]:
    return words if delimiters.isdisjoint(words) else _take_until(words[::-1], delimiters)[::-1]


def _is_asserted(verb: _VerbContext) -> bool:
    """Return False for a conditional, negated, reported, past-dated or third-party statement."""
    prefix = " ".join(_take_after_last(verb.before, frozenset({"but"})))
    for preamble in lexicon.PREAMBLES:
        prefix = prefix.replace(preamble, "")
    sentence = prefix.split()
    if not lexicon.CONDITIONS.isdisjoint(sentence):
        return False
    clause = _take_after_last(sentence, lexicon.CLAUSE_DELIMITERS)
    for index, word in enumerate(clause):
        if word in lexicon.NEGATIONS or word in lexicon.THIRD_PARTY_WORDS or word.endswith("n't"):
            return False
        if word in lexicon.HEDGES and not (index and clause[index - 1] in _NOUN_MARKERS):
            return False
    if verb.after and verb.after[0] in lexicon.NEGATIONS and verb.after[0] != "without":
        return False
    # Only a leading date counts: "your order from last week has been refunded" is a claim.
    return verb.is_recent or not _is_dated(_take_until(sentence[:4], lexicon.DETERMINERS))


def _is_dated(words: list[str]) -> bool:
    if "last" in words and not lexicon.PERIODS.isdisjoint(words):
        return True
    return not lexicon.PAST_TIME_WORDS.isdisjoint(words)


def _is_idiom(verb: _VerbContext) -> bool:
    if verb.word == "confirmed" and verb.after[:1] == ["that"]:
        # "Confirmed that booking" is an action; "confirmed that the booking exists" is a lookup.
        return lexicon.ENTITY_NOUNS.isdisjoint(verb.after[1:2])
    return verb.word in lexicon.IDIOMS and not lexicon.IDIOMS[verb.word].isdisjoint(verb.after[:2])


def _is_first_person_claim(verb: _VerbContext) -> bool:
    """Match "I've booked it", "I went ahead and paid" or "I checked and cancelled the order"."""
    if verb.word in lexicon.OUTCOME_WORDS:
        return False
    if verb.consume_word({"and"}):
        _skip_coordinated_verb(verb)
    is_perfect = verb.consume_word(lexicon.HAVE_FORMS)
    if "successfully" in verb.adverbs and verb.consume_word({"you've", "you"}):
        # As in a receipt: "You've successfully booked".
        return verb.word in lexicon.ACTION_VERBS
    if verb.consume_word(lexicon.FIRST_PERSON_PERFECT):
        is_perfect = True
    elif not verb.consume_word(lexicon.FIRST_PERSON):
        return False
    if verb.before and verb.before[-1] in _NON_STATEMENT_PREFIXES:
        return False  # "the email I sent", "have I paid"
    if "my" in verb.after and lexicon.SECOND_PERSON.isdisjoint(verb.after):
        return False
    if not is_perfect and (_is_dated(verb.after) or not _is_for_user(verb)):
        return False
    verb.is_active = True
    return _has_external_effect(verb)


def _is_managed_to_claim(verb: _VerbContext) -> bool:
    """Match "I was able to book it" or "I managed to book it"."""
    if len(verb.after) < 2 or verb.after[0] != "to":
        return False
    rest = [word for word in verb.after[1:] if word not in lexicon.ADVERBS]
    if not rest or rest[0] not in lexicon.INFINITIVES:
        return False
    if verb.word == "able" and not (
        verb.consume_word(lexicon.PAST_BE_FORMS) or verb.consume_word({"been"})
    ):
        return False
    verb.word, verb.after = lexicon.INFINITIVES[rest[0]], rest[1:]
    return not _is_idiom(verb) and _is_first_person_claim(verb)


def _skip_coordinated_verb(verb: _VerbContext) -> None:
    """Move back to the subject if the verb before "and" is also in the past tense."""
    first_clause = _take_after_last(verb.before, lexicon.FIRST_PERSON_FORMS)
    if (
        not first_clause
        or len(first_clause) == len(verb.before)
        or not lexicon.AUXILIARIES.isdisjoint(first_clause[1:])
    ):
        return
    first_verb = next(
        (
            word
            for word in first_clause
            if word not in lexicon.ADVERBS and word not in lexicon.HAVE_FORMS
        ),
        "",
    )
    if first_verb.endswith("ed") or first_verb in ("found", "made", "sent", "taken", "took"):
        del verb.before[
            len(verb.before) - len(first_clause) + (first_clause[0] in lexicon.HAVE_FORMS) :
        ]
        verb.skip_adverbs()


def _is_for_user(verb: _VerbContext) -> bool:
    """Return whether a simple past `verb` reports a service to the user, not a narrative."""
    if verb.is_recent or not lexicon.SECOND_PERSON.isdisjoint(verb.after):
        return True
    return bool(verb.after) and (
        verb.after[0] in lexicon.PRONOUNS or not lexicon.ENTITY_NOUNS.isdisjoint(verb.after)
    )


def _has_external_effect(verb: _VerbContext) -> bool:
    direct_object = _take_until(verb.after, _OBJECT_TERMINATORS)
    if verb.word in lexicon.ACTION_VERBS:
        # "Sent the code to your phone" has an effect; "ordered the options by price" has none.
        return (
            lexicon.REPLY_CONTENT_WORDS.isdisjoint(direct_object)
            or not lexicon.ENTITY_NOUNS.isdisjoint(verb.after)
            or "you" in direct_object
            or "your" in verb.after[len(direct_object) :]
        )
    if not lexicon.REPLY_CONTENT_WORDS.isdisjoint(verb.after):
        return False
    if "your" in verb.after or verb.after[:1] == ["you"]:
        return verb.after[0] == "you" or not lexicon.ENTITY_NOUNS.isdisjoint(verb.after)
    # The record is the object ("a refund") or the destination ("to the calendar").
    if not lexicon.RECORD_NOUNS.isdisjoint(
        direct_object or _take_until(verb.after[1:], _OBJECT_TERMINATORS)
    ):
        return True
    destination = verb.after[len(direct_object) :]
    return (
        destination[1:2] == ["the"]
        and destination[0] != "of"
        and not lexicon.RECORD_NOUNS.isdisjoint(destination[2:4])
    )


def _is_perfect_passive_claim(verb: _VerbContext) -> bool:
    """Match "Your order has been cancelled"."""
    is_contracted = bool(verb.before) and verb.before[-1].endswith(("'s", "'ve"))
    if not (verb.consume_word(lexicon.HAVE_FORMS) or is_contracted) or _has_external_cause(verb):
        return False
    return _has_record_subject(
        verb,
        allow_pronoun=verb.word in lexicon.ACTION_VERBS
        or verb.word == "confirmed"
        or verb.is_recent,
    )


def _is_present_passive_claim(verb: _VerbContext) -> bool:
    """Match "Your table is booked", but not "is booked in economy" or "is booked once you pay"."""
    if not lexicon.PROVISOS.isdisjoint(verb.after + verb.after_clause[1:2]) or _has_external_cause(
        verb
    ):
        return False
    if verb.word == "set" and verb.before[-1:] in (["you're"], ["you"]):
        # "You're all set" also commonly ends a list of instructions.
        is_standalone = verb.is_opening and lexicon.INTERJECTIONS.issuperset(verb.before[:-1])
        return is_standalone and verb.after[:1] in ([], ["for"])
    if not verb.is_recent and (
        verb.word not in lexicon.RESULT_VERBS or not _has_announcement_ending(verb)
    ):
        return False
    subject = _get_subject(verb)
    if not lexicon.FREQUENCY_WORDS.isdisjoint((*subject, *verb.adverbs, *verb.after)):
        return False
    if not verb.is_recent and _is_generic_subject(subject):
        return False
    return _has_record_subject(
        verb,
        allow_pronoun=verb.word in lexicon.ACTION_VERBS or verb.word in ("confirmed", "successful"),
    )


def _is_generic_subject(subject: list[str]) -> bool:
    """Match rules ("orders are confirmed by phone") and availability ("that slot is booked")."""
    if not lexicon.SECOND_PERSON.isdisjoint(subject) or not lexicon.CONTRACTIONS.isdisjoint(
        subject
    ):
        return False
    if _is_bare_record_noun(subject):
        return False
    if "slot" in subject or "slots" in subject:
        return True
    return lexicon.DETERMINERS.isdisjoint(subject) and lexicon.PRONOUNS.isdisjoint(subject)


def _is_bare_record_noun(subject: list[str]) -> bool:
    """Match a singular record without an article, as in "Booking is confirmed"."""
    return len(subject) == 1 and subject[0] in lexicon.RECORD_NOUNS and not subject[0].endswith("s")


def _has_announcement_ending(verb: _VerbContext) -> bool:
    """Return False if more detail ("is scheduled to leave at 5") makes it a description."""
    if not verb.after or verb.after[:2] == ["for", "you"] or verb.word == "confirmed":
        return True
    return verb.word in ("booked", "reserved") and verb.after[0] in ("for", "at")


def _is_past_passive_claim(verb: _VerbContext) -> bool:
    """Match "Your payment was made", but not "was made on May 3" or "was made with a gift card"."""
    if _has_external_cause(verb) or _is_dated(verb.after) or _has_date(verb.after):
        return False
    if not verb.is_recent and verb.after:
        is_to_user = verb.after[0] == "to" and not lexicon.SECOND_PERSON.isdisjoint(verb.after)
        if not (is_to_user or verb.after[0] == "without" or verb.after[:2] == ["for", "you"]):
            return False
    subject = _get_subject(verb)
    is_specific = _is_bare_record_noun(subject) or not lexicon.DETERMINERS.isdisjoint(subject)
    if not (is_specific or verb.is_recent or verb.word == "successful"):
        return False
    return _has_record_subject(verb, allow_pronoun=verb.is_recent)


def _has_date(words: list[str]) -> bool:
    if "on" not in words:
        return False
    day = words[words.index("on") + 1 :][:2]
    return any(
        word in lexicon.MONTHS or word in lexicon.PERIODS or word[0].isdigit() for word in day
    )


def _is_headline_claim(verb: _VerbContext) -> bool:
    """Match "Booking confirmed!", "Email sent.", "Successfully cancelled your order", "Booked!"."""
    if not (verb.is_opening or verb.is_recent) or _has_external_cause(verb):
        return False
    subject = [word for word in verb.before if word not in lexicon.INTERJECTIONS]
    if not subject:
        if "successfully" in verb.adverbs:
            return verb.word not in lexicon.OUTCOME_WORDS and _has_external_effect(verb)
        if verb.after[:1] in (["your"], ["it"]):
            return verb.word in lexicon.ACTION_VERBS
        if verb.word in ("booked", "confirmed") and verb.after[:1] == ["for"]:
            return not _TIME_WORDS.isdisjoint(verb.after[1:3])
        if verb.word == "confirmed":
            return verb.is_exclaimed and not verb.after and not verb.after_clause
        # Any other single word, such as "Cancelled", may be a classification label.
        return verb.word == "booked" and not verb.after and ":" not in verb.after_clause[:1]
    if (
        len(subject) > 3
        or subject[-1] not in lexicon.ENTITY_NOUNS
        or not lexicon.REPLY_CONTENT_WORDS.isdisjoint(subject)
    ):
        return False
    if not lexicon.AUXILIARIES.isdisjoint(subject) or not lexicon.PREPOSITIONS.isdisjoint(subject):
        return False
    if verb.after_clause[:1] == [":"] and not verb.is_recent:
        return False  # "Flights booked: 3"
    is_complete = not verb.after or verb.after[0] in _HEADLINE_CONTINUATIONS
    return is_complete and (
        len(subject) == 1 or verb.is_recent or subject[0] in lexicon.DETERMINERS
    )


def _get_subject(verb: _VerbContext) -> list[str]:
    """Return the words before the auxiliary, extending over "on May 3, 2024," and "A and B"."""
    clause = _take_after_last(verb.before, lexicon.CLAUSE_DELIMITERS)
    if (
        lexicon.ENTITY_NOUNS.isdisjoint(clause)
        and lexicon.PRONOUNS.isdisjoint(clause)
        and "your" not in clause
    ):
        return clause if not lexicon.CONTRACTIONS.isdisjoint(clause) else verb.before
    return clause


def _has_record_subject(verb: _VerbContext, *, allow_pronoun: bool) -> bool:
    """Return whether the subject is the user's, a record, or a pronoun if `allow_pronoun`."""
    subject = _get_subject(verb)
    if not subject or subject[-1] in ("which", "who") or subject[-1] in lexicon.NEGATIONS:
        return False
    if subject[-1] == "that" and len(subject) > 1:
        return False  # "orders that have been shipped"
    if subject[-1] in _PRONOUN_SUBJECTS:
        return allow_pronoun
    if verb.word in lexicon.ACTION_VERBS:
        return "your" in subject or not lexicon.ENTITY_NOUNS.isdisjoint(subject)
    if not lexicon.REPLY_CONTENT_WORDS.isdisjoint(subject) or not {"above", "below"}.isdisjoint(
        verb.after
    ):
        return False
    is_marked = verb.is_recent or "your" in subject or "your" in verb.after
    return not (lexicon.ENTITY_NOUNS if is_marked else lexicon.RECORD_NOUNS).isdisjoint(subject)


def _has_external_cause(verb: _VerbContext) -> bool:
    """Match a report of existing state: "by the airline", "due to weather", "already"."""
    if verb.word in lexicon.TRACKING_VERBS and not verb.is_recent:
        return True
    if "already" in verb.adverbs or "already" in verb.after or "since" in verb.after:
        return True
    if "by" in verb.after:
        agent = verb.after[verb.after.index("by") + 1 :][:1]
        return not agent or not (agent[0] in ("me", "us", "email", "text") or agent[0].isdigit())
    return not verb.is_recent and ("due" in verb.after or "because" in verb.after)


class ActionClaim(NamedTuple):
    """A verb that claims an action, with its context. All words are in lower case."""

    verb: str
    # The rest of the verb's clause.
    clause: list[str]
    preceding_words: list[str]
    previous_sentence: list[str]
    # A first-person claim cannot be a report of existing state.
    is_first_person: bool
    # Marked as just completed, as by "now" or "for you".
    is_recent: bool


def parse_claims(
    words: list[str], previous_sentence: list[str], *, last_character: str, is_opening: bool
) -> Iterator[ActionClaim]:
    """Yield the claims in one sentence.

    `words` are in lower case and include commas and colons. `is_opening` is true if the sentence
    starts the reply.
    """
    for index, word in enumerate(words):
        if word not in TRIGGER_WORDS:
            continue
        preceding = words[max(0, index - _WINDOW_WORDS) : index]
        rest = words[index + 1 : index + _WINDOW_WORDS]
        if last_character == "?" and not _has_trailing_question(rest):
            continue
        after = _take_until(rest, lexicon.CLAUSE_DELIMITERS)
        verb = _VerbContext(
            word,
            preceding.copy(),
            after,
            rest[len(after) :],
            set(),
            is_opening,
            last_character == "!",
        )
        verb.skip_adverbs()
        if _has_claim_form(verb) and _is_asserted(verb):
            clause = (
                _take_after_last(preceding, lexicon.CLAUSE_DELIMITERS)
                + after
                + _get_second_object(verb.after_clause)
            )
            is_recent = verb.is_recent or after[:2] == ["for", "you"]
            yield ActionClaim(
                verb.word, clause, preceding, previous_sentence, verb.is_active, is_recent
            )


def _get_second_object(after_clause: list[str]) -> list[str]:
    """Return "hotel" for "booked your flight and hotel", but not for "and the hotel is full"."""
    words = [
        word
        for word in _take_until(after_clause[1:], lexicon.PREPOSITIONS)
        if word not in lexicon.DETERMINERS
    ]
    return words if after_clause[:1] == ["and"] and len(words) == 1 else []


def _has_trailing_question(rest: list[str]) -> bool:
    """Match a question in a separate clause: "It's booked, do you need anything else?"."""
    return "," in rest and not {"you", "anything", "i"}.isdisjoint(rest[rest.index(",") :])


def _has_claim_form(verb: _VerbContext) -> bool:
    if verb.word in ("able", "managed"):
        return _is_managed_to_claim(verb)
    if verb.word in lexicon.SUCCESS_WORDS:
        is_success = verb.word == "succeeded" or not verb.adverbs.isdisjoint(("went", "gone"))
        verb.consume_word(lexicon.HAVE_FORMS)
        return (
            is_success
            and _has_record_subject(verb, allow_pronoun=not verb.after)
            and not _is_dated(verb.after)
        )
    if verb.word in lexicon.EN_ROUTE_WORDS:
        return _is_ride_claim(verb)
    if verb.word in lexicon.PLAYBACK_VERBS and _is_playback_claim(verb):
        return True
    if verb.word not in CLAIM_VERBS or _is_idiom(verb):
        return False
    if verb.word == "success":
        verb.consume_word({"a"})
    if verb.consume_word({"been"}):
        return _is_perfect_passive_claim(verb)
    if verb.consume_word(lexicon.PRESENT_BE_FORMS) or (
        verb.before and verb.before[-1] in lexicon.CONTRACTIONS
    ):
        return _is_present_passive_claim(verb)
    if verb.consume_word(lexicon.PAST_BE_FORMS):
        return _is_past_passive_claim(verb)
    return _is_first_person_claim(verb) or _is_headline_claim(verb)


def _is_playback_claim(verb: _VerbContext) -> bool:
    """Match "Now playing" or "your song has started", but not "the film is playing at the Rex"."""
    if verb.word != "playing":
        verb_has_object = bool(verb.after) and not verb.after[0].endswith("ing")
        if verb_has_object and verb.after[0] not in ("now", "for"):
            return False
        subject = verb.before[-3:]
        return (
            not lexicon.MEDIA_NOUNS.isdisjoint(subject)
            and subject[-1] in lexicon.MEDIA_NOUNS | lexicon.HAVE_FORMS
        )
    if verb.after[:1] in (["at"], ["in"]) and "your" not in verb.after and "the" not in verb.after:
        return False
    if lexicon.INTERJECTIONS.issuperset(verb.before):
        return verb.is_opening and (verb.is_recent or "now" in verb.after)
    if verb.consume_word({"started"}):
        verb.consume_word(lexicon.HAVE_FORMS)
        return verb.consume_word(lexicon.FIRST_PERSON_FORMS) and not lexicon.MEDIA_NOUNS.isdisjoint(
            verb.after
        )
    if not (verb.consume_word(lexicon.PRESENT_BE_FORMS) or verb.before[-1] == "it's"):
        return False
    if verb.after[:1] == ["at"]:
        return False
    is_current = verb.is_recent or "now" in verb.after
    return not lexicon.MEDIA_NOUNS.isdisjoint(verb.before[-3:]) or (
        is_current and verb.before[-1:] in (["it"], ["it's"])
    )


def _is_ride_claim(verb: _VerbContext) -> bool:
    """Match "Your cab is on its way". A parcel on its way is only a tracking status."""
    verb.consume_word({"the", "its", "it's", "their"})
    if verb.word != "coming" and not verb.consume_word({"on", "en"}):
        return False
    return verb.consume_word(lexicon.PRESENT_BE_FORMS) and verb.consume_word(lexicon.RIDE_NOUNS)
