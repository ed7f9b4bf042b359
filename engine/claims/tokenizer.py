"""Splits text into sentences, and sentences into normalised terms."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from engine.claims import lexicon

# Longer sentences are split, which bounds the cost of each comparison.
_MAX_SENTENCE_CHARS = 600

_SENTENCE_END = re.compile(
    r"""[.!?…؟।](?<![.!?…].)[.!?…]{0,9}["'”’)*]{0,3}(?: ?\[\d{1,3}\]){0,9}(?=\s|\Z)"""
    r"|[。！？]|\n(?![a-z])"
)
_ABBREVIATION = re.compile(
    r"(?:\b(?:Mr|Mrs|Ms|Dr|Prof|St|Mt|Jr|Sr|vs|approx|ca|bzw|Nr|e\.g|i\.e|z\. ?B|[A-Z])"
    r"|(?i:\b(?:mr|mrs|dr|u\.s)))\Z"
)
_AMBIGUOUS_ABBREVIATION = re.compile(
    r"(?i:\b(?:inc|ltd|co|corp|etc|no|[ap]\.m|jan|feb|aug|sept?|oct|nov|dec))\Z"
)
_LOWERCASE_CONTINUATION = re.compile(r" [a-z\d(]")
_LIST_MARKER = re.compile(r"\s*(?:(?:[-*•>]|#{1,6}|\d{1,3}[.)])(?:\s+|\Z))*")
_LIST_NUMBER = re.compile(r"\s*\d{1,3}")

_QUESTION_END = re.compile(r"""[?？؟][!"'”’)*\s]*\Z""")
_INTERROGATIVE = (
    r"(?:do|does|did|is|are|was|were|can|could|would|will|shall|should|have|has|what|how)"
)
_RHETORICAL_QUESTION = re.compile(
    r"(?i)(?:did )?you know (?:that )?(?!what|how|wh[eoiy]|if)(.{20,})"
)

# Scripts written without spaces are compared by character bigrams.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_COMBINING_MARKS = r"\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0981-\u0dff"
_NUMBER_WORDS = "|".join(word for word in lexicon.NUMBERS if word != "one")
_UNSPACED_NEGATION = re.compile("不(?![过仅同错])|没有?|无法|ません|ない|ไม่")
_NEGATING_PREFIX = re.compile(r"(?:un(?!der|i[tfoqv])|non)(?=\w{3,}(?:able|ed)$)")
_SUFFIX = re.compile(
    r"(?<=\w{3})(?:i?e?s|i?ed|ings?|e?ly|y|e)$(?<!ss)|(?<=\w{3})(?:[аеиоуыьэюя]{1,2}[мхв]?и?)$"
)
_THOUSANDS_SEPARATOR = re.compile(r"[.,\u00a0\u202f](?=\d{3}(?!\d))")
_MAX_STEM_LENGTH = 7
# Proper names that are spelled like stop words.
_STOP_WORD_NAMES = frozenset({"May", "WHO", "IT", "Will", *"ACDELMOSTY"})

# The key of "I", "me" and "my".
FIRST_PERSON_KEY = "I"
# "Refunds take 90 days, is that all right?" has a statement before its question.
_STATEMENT_BEFORE_QUESTION = re.compile(
    rf"(?i)(?!(?:{_INTERROGATIVE}|if|when|once|since|before|after|wh\w+|to|just)\b)"
    r"(?=[^,;—–]*?\b(?:is|are|was|were|has|have|will|costs?|takes?)\b)(.{12,}?)[,;—–] ?"
    rf"(?:(?:but|so|and) )?(?:{_INTERROGATIVE}(?:n['’]t)? |right ?\?|correct ?\?)"
)
_SOURCE_REFERENCE = (
    r"(?:the|this|our|your|these|my)(?: provided| given| retrieved| available)? (?:context|"
    r"documents?|documentation|text|passages?|sources?|information|records|article)"
    r"(?: provided| given)?"
)
# Phrases that introduce a statement and are not part of it.
_PREAMBLE = re.compile(
    rf"(?i)(?:(?:(?:according to|based on) {_SOURCE_REFERENCE}"
    rf"|{_SOURCE_REFERENCE} (?:says?|states?|shows?|mentions?)"
    r"|i(?: am|['’]m) (?:so |very )?(?:sorry|afraid)|i (?:can (?:confirm|see|tell you)|found|see"
    r"|understand|apologi[sz]e)|(?:the )?(?:short )?answer is|(?:please )?(?:note|keep in mind)"
    r"|in (?:short|summary)|for example|unfortunately|additionally|sorry|of course|certainly"
    r"|absolutely|good news|(?:great|good) question|thanks?(?: you)?(?: for asking)?(?=[,!])"
    r"|no(?= ?[,!.]))\b[\s,:!]*(?:(?:that|but) )?)+"
)
# An abstention is the grounded response when the context has no answer.
_ABSTENTION = re.compile(
    r"(?i)(?:i(?: do| did| could| can| ca| am| was|['’]m) ?(?:not|n['’]t|['’]t|unable)(?: able)?"
    r"(?: to)? (?:know|find|answer|say|tell|sure|help|have (?:\w+ ){0,2}(?:information|details))"
    rf"|{_SOURCE_REFERENCE} (?:does|do) ?(?:not|n['’]t) "
    r"(?:say|mention|specify|contain|state|provide))\b"
    r"(?:(?!\b(?:but|however|though)\b)[^,;:—])*[\s,;:—]*(?:(?:but|however|though)\b[\s,]*)?"
)


def split_sentences(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each sentence, excluding surrounding whitespace and list markers."""
    start = 0
    for end in _SENTENCE_END.finditer(text):
        if end[0] != "." or not _is_inner_dot(text, start, end.start()):
            yield from _split_span(text, start, end.end())
            start = end.end()
    yield from _split_span(text, start, len(text))


def _is_inner_dot(text: str, start: int, dot: int) -> bool:
    window_start = max(start, dot - 7)
    return bool(
        _ABBREVIATION.search(text, window_start, dot)
        or (
            _LOWERCASE_CONTINUATION.match(text, dot + 1)
            and _AMBIGUOUS_ABBREVIATION.search(text, window_start, dot)
        )
        or (dot - start < 9 and dot + 1 < len(text) and _LIST_NUMBER.fullmatch(text, start, dot))
    )


def _split_span(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    end = start + len(text[start:end].rstrip())
    marker = _LIST_MARKER.match(text, start, min(end, start + _MAX_SENTENCE_CHARS))
    if marker and marker.end() < end:
        start = marker.end()
    while end - start > _MAX_SENTENCE_CHARS:
        space_offset = text.rfind(
            " ", start + _MAX_SENTENCE_CHARS // 2, start + _MAX_SENTENCE_CHARS
        )
        split_offset = space_offset if space_offset > 0 else start + _MAX_SENTENCE_CHARS
        yield start, split_offset
        start = split_offset + (space_offset > 0)
    if start < end:
        yield start, end


def extract_statement(sentence: str) -> str:
    """Return what `sentence` asserts, or "" if it is only a question or an abstention."""
    if _QUESTION_END.search(sentence[-12:]):
        match = _RHETORICAL_QUESTION.match(sentence) or _STATEMENT_BEFORE_QUESTION.match(sentence)
        if not match:
            return ""
        sentence = match[1]
    for prefix_pattern in (_PREAMBLE, _ABSTENTION):
        if prefix := prefix_pattern.match(sentence):
            sentence = sentence[prefix.end() :]
    return sentence


_TOKEN = re.compile(
    r"(?=\S)(?:(?P<citation>\[\^?\d{1,3}(?:, ?\d{1,3})*\])"
    r"|(?P<address>\b(?:[\w.+-]{1,64}+@\w[\w.-]{1,80}\w|https?://[^\s<>()\[\]]{1,400}\w))"
    r"|(?P<number>(?P<currency>[$€£] ?)?(?P<amount>(?:(?<![^\s(])[-−])?\d{1,24}"
    r"(?:[.,]\d{1,24}|[\u00a0\u202f]\d{3}){0,6}"
    rf"|(?i:(?:{_NUMBER_WORDS})(?:(?<=ty)[ -](?:one|{_NUMBER_WORDS}))?\b|(?<=number )one\b|one"
    rf"(?=[ -](?:{'|'.join(filter(str.isalpha, [*lexicon.UNITS, *lexicon.SCALES]))})\b)))"
    rf"(?:st|nd|rd|th|:00)?(?:[\s-](?P<scale>{'|'.join(lexicon.SCALES)})\b)?)"
    rf"|(?P<unspaced>[{_UNSPACED}]+)"
    r"|(?P<country>\b(?:U\.S\.(?:A\b)?|US\b|(?i:usa|united states(?: of america)?)\b))"
    r"|(?P<negation>(?i:[a-z]{2,6} ?n['’]t\b))"
    rf"|(?P<word>(?:[^\W\d_{_UNSPACED}]|[{_COMBINING_MARKS}]){{1,60}}|[%€])"
    r"|(?P<pause>[,;:()—–|，；、]))"
)


@dataclass(slots=True)
class Term:
    key: str
    clause: int
    is_number: bool = False
    unit: str | None = None
    is_capitalized: bool = False
    # Capitalised, and not at the start of the sentence.
    is_name: bool = False
    # True for the first term that a negation applies to.
    is_negated: bool = False
    # The unstemmed word, in lower case and without accents.
    word: str = ""
    weight: float = 1


@lru_cache(maxsize=20_000)
def _normalize_word(word: str) -> str:
    if word.isascii():
        return word.lower()
    decomposed = unicodedata.normalize("NFKD", word.casefold())
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", decomposed))


@lru_cache(maxsize=20_000)
def get_stem(word: str) -> str:
    """Return the stem of `word`. Truncation approximates stemming in other languages."""
    word = lexicon.UNITS.get(word) or lexicon.SYNONYMS.get(word, word)
    root = _SUFFIX.sub("", word, count=1)
    if len(root) > 3 and root[-1] == root[-2]:
        root = root[:-1]
    return root[:_MAX_STEM_LENGTH]


def _normalize_number(amount: str, scale: str | None) -> str:
    """Return a canonical form, equal for 1,500.50 and 1.500,5, or "two million" and 2,000,000."""
    if amount[0].isalpha():
        amount = str(sum(lexicon.NUMBERS.get(word, 0) for word in re.split("[ -]", amount.lower())))
    elif not amount.startswith(("0.", "0,")):
        amount = _THOUSANDS_SEPARATOR.sub("", amount)
    amount = amount.replace(",", ".").replace("−", "-")
    if not re.fullmatch(r"-?\d+(?:\.\d+)?", amount):
        return amount
    return f"{(Decimal(amount) * lexicon.SCALES.get(scale or '', 1)).normalize():f}"


class _TermBuilder:
    def __init__(self) -> None:
        self.terms: list[Term] = []
        self._clause = 0
        self._has_pending_negation = False
        self._is_sentence_start = True

    def add_token(self, token: re.Match[str]) -> None:
        match token.lastgroup:
            case "word":
                self._add_word(token[0])
            case "number":
                unit = lexicon.UNITS.get((token["currency"] or "").strip())
                self._add_term(
                    _normalize_number(token["amount"], token["scale"]), is_number=True, unit=unit
                )
            case "address":
                self._add_term(token[0].lower(), is_capitalized=True, is_name=True)
            case "country":
                self._add_term("usa", is_capitalized=True, is_name=True)
            case "negation":
                self._has_pending_negation = True
            case "unspaced":
                self._add_bigrams(token[0])
            case "pause":
                self.close_clause()
        self._is_sentence_start = token[0] in ":|"

    def close_clause(self) -> None:
        # German and Japanese put the negation last.
        if self._has_pending_negation and self.terms and self.terms[-1].clause == self._clause:
            self.terms[-1].is_negated = True
        self._has_pending_negation = False
        self._clause += 1

    def _add_word(self, raw_word: str) -> None:
        word = _normalize_word(raw_word)
        previous = self.terms[-1] if self.terms else None
        if word in lexicon.UNITS and previous and previous.is_number and not previous.unit:
            previous.unit = lexicon.UNITS[word]
            if word in ("%", "€", "percent") or previous.unit in ("dollar", "euro"):
                return
        if word in lexicon.NEGATIONS:
            self._has_pending_negation = True
        elif word in lexicon.CONJUNCTIONS:
            self.close_clause()
        elif self._has_pending_negation and word in ("only", "just"):
            self._has_pending_negation = False
        elif self._has_pending_negation and (
            word.endswith("ly") or word in ("longer", "yet", "always")
        ):
            return
        elif word in lexicon.ORDINALS and not (previous and previous.unit == "seconds"):
            self._add_term(lexicon.ORDINALS[word], is_number=True)
        elif word in lexicon.FIRST_PERSON and (raw_word == "I" or not raw_word.isupper()):
            self.terms.append(Term(FIRST_PERSON_KEY, self._clause))
        elif word not in lexicon.STOP_WORDS or (
            raw_word in _STOP_WORD_NAMES and not self._is_sentence_start
        ):
            if prefix := _NEGATING_PREFIX.match(word):
                word = word[prefix.end() :]
                self._has_pending_negation = not self._has_pending_negation
            is_capitalized = raw_word[0].isupper()
            is_name = is_capitalized and not self._is_sentence_start
            weight = 1 / 3 if word in lexicon.LOW_WEIGHT_WORDS and not is_name else 1
            self._add_term(
                get_stem(word),
                is_capitalized=is_capitalized,
                is_name=is_name,
                word=word,
                weight=weight,
            )

    def _add_bigrams(self, run: str) -> None:
        for index, part in enumerate(_UNSPACED_NEGATION.split(run)):
            self._has_pending_negation |= index > 0
            for offset in range(max(len(part) - 1, bool(part))):
                self._add_term(part[offset : offset + 2], word=part)

    def _add_term(self, key: str, **attributes: Any) -> None:
        self.terms.append(
            Term(key, self._clause, is_negated=self._has_pending_negation, **attributes)
        )
        self._has_pending_negation = False


@lru_cache(maxsize=2000)
def tokenize_sentence(sentence: str) -> list[Term]:
    """Return the terms of `sentence`.

    The result is cached, because cases share documents. Callers must not modify it.
    """
    builder = _TermBuilder()
    for token in _TOKEN.finditer(sentence):
        builder.add_token(token)
    builder.close_clause()
    return builder.terms
