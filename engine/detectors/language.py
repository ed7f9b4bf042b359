"""Detects sentences that are not in English.

A statistical model alone misclassifies short English sentences, and takes most of a second to load.
It therefore receives only sentences with words that are not in an English dictionary.
"""

import re
import string
from functools import cache, lru_cache
from itertools import batched, filterfalse, product
from math import ceil
from threading import Lock

lazy from py3langid.langid import MODEL_FILE, LanguageIdentifier
lazy from spellchecker import SpellChecker

from engine.core.text import to_word_set
from engine.detectors.confirmation import split_ascii_words

_LETTERS_ONLY = bytes(byte if chr(byte) in string.ascii_letters else 32 for byte in range(256))
_SENTENCE_END = re.compile(r"[.!?;](?:\s|\Z)|[\n|。！？]")
# Numbers, identifiers, addresses, formulas, and a short gloss such as "(東京)".
_NOT_PROSE = re.compile(
    r"(?<![!-~])(?=[!-~]*?(?:[\d_@/\\=<>{}]|\w[.(]\w))[!-~]++|(?<=[a-z] )\([^\0-~]{1,12}\)"
)
_WORD = re.compile("[A-Za-zÀ-ÖØ-öø-ɏ\u0300-\u036f\u1e00-\u1eff]+")
# Letters of other scripts. One or two Greek letters are symbols.
_NON_LATIN = re.compile(
    r"[^\W\d_\0-\u03ff\u1e00-\u1eff\u2070-\u218f\U0001d400-\U0001d7ff]|[Ά-ώ]{3}"
)
# Any letter outside ASCII.
_NON_ASCII_LETTER = re.compile(r"[^\W\d\0-\x7f]")
# A capitalised Cyrillic or Greek word after an English one, as in "Contact Иван Петров".
_NON_LATIN_NAME = re.compile(r"(?<=[a-z])(?: [А-ЯЁΆ-Ω][а-яёά-ώ]++){2,3}(?![\w ])")
_COMMANDS = "sudo|npm|npx|pip|git|docker|kubectl|curl|mkdir|cd|import|const|lambda"
# A shell command, a statement or a query.
_CODE = re.compile(
    rf"&&|\A\W{{0,8}}(?:\$ |[a-z_]\w* = |(?:{_COMMANDS}) [a-z-]"
    r"|(?:SELECT|INSERT|UPDATE|DELETE|CREATE) .*\b(?:FROM|INTO|SET|TABLE)\b)"
)
# Single words between separators, as in "nginx, redis, postgres" and "env: prod".
_TERM_LIST = re.compile(r"\W*+(?:\w++: \w++|\w++(?:, (?:and |or )?\w++){2,}+)\W*+")
# A past participle, or a name with the same ending.
_PARTICIPLE = re.compile(r"\w{3,}(?:[ai]d[ao]|at[ao]|ée?)|ge\w{3,}[dt]")
_ROMANCE_ACTION_STEMS = to_word_set("""
    r[eé]serv cancell? confirm conferm ann?ull? envi invi envoy sped pag pay cobr reembols rembours
    rimbors prenot compl[eé]t reali[sz] finaliz efectu efetu effectu effettu ac?tuali[sz] aggiorn
    elimin borr supprim remov agend program apro[bv] solicit transf[eé]r modific? cambi alter termin
    conclu valid enregistr registr process? ordin compr command guard salv cre cri cré ac?tiv
""")
# A word that reports completion. Unlike `_PARTICIPLE`, it does not match a name such as "Renée".
_COMPLETION = re.compile(
    rf"(?:{'|'.join(sorted(_ROMANCE_ACTION_STEMS))})(?:[aií]d[ao]|[ai]t[ao]|ée?)"
    r"|\w{3,}(?:iert|igt|owano)|ge\w{2,}(?:[^\Wdnr]t|[dh]ert|eerd)"
    r"|hecho|listo|fatto|feito|fertig|erstattet|bezahlt|bestellt|verschickt|gedaan|gotowe|hotovo"
)
_MIN_UNKNOWN_RATIO = 0.3
# How far another language's log-likelihood must exceed that of English.
_MIN_MARGIN = 5.0
_MAX_CLASSIFICATIONS = 500
# "zxx" is the code for text in no language. The others resemble English or its technical terms.
_EXCLUDED_LANGUAGES = frozenset({"zxx", "pcm", "la", "vo"})
_MAX_INLINE_CHARS = 100_000
_IDENTIFIER_LOCK = Lock()


@cache
def _load_dictionary() -> frozenset[str]:
    words = frozenset(SpellChecker(language="en"))
    # A contraction is split at its apostrophe.
    stems = (word.removesuffix("'t") for word in words if word.endswith("'t"))
    return words.union(stems, string.ascii_lowercase, ("ll", "ve"))


@cache
def _load_encoded_dictionary() -> frozenset[bytes]:
    """Load the dictionary as bytes, plus all two-letter words, which identify no language."""
    pairs = map("".join, product(string.ascii_lowercase, repeat=2))
    return frozenset(map(str.encode, _load_dictionary().union(pairs)))


@cache
def _load_identifier() -> LanguageIdentifier:
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(set(identifier.labels) - _EXCLUDED_LANGUAGES)
    return identifier


@lru_cache(maxsize=16)
def has_foreign_sentence(text: str) -> bool:
    if not (phrases := _extract_foreign_phrases(text)):
        return False
    if any(_NON_LATIN.search(phrase) or _COMPLETION.fullmatch(phrase) for phrase in phrases):
        return True
    batches = batched(phrases, ceil(len(phrases) / _MAX_CLASSIFICATIONS), strict=False)
    return any(_classify_phrase(" ".join(batch)) for batch in batches)


def detect_foreign_language(text: str) -> str | None:
    """Return the ISO 639 code of the non-English sentences in `text`, or None."""
    phrases = _extract_foreign_phrases(text)
    return _classify_phrase(" ".join(phrases)) if phrases else None


def should_identify_in_thread(text: str) -> bool:
    """Return whether identifying `text` would block the event loop and delay other calls."""
    if len(text) > _MAX_INLINE_CHARS:
        return True
    return not _load_identifier.cache_info().currsize and bool(_extract_foreign_phrases(text))


def _extract_foreign_phrases(text: str) -> list[str]:
    phrases = []
    sentences = filter(str.strip, dict.fromkeys(_SENTENCE_END.split(text)))
    for sentence in filter(has_unknown_word, sentences):
        if _CODE.search(sentence):
            continue
        prose = _NOT_PROSE.sub(" ", sentence)
        prose = prose if prose.isascii() else _NON_LATIN_NAME.sub("", prose)
        if prose.isascii() or not _NON_LATIN.search(prose):
            phrases.append(_extract_foreign_words(prose, has_numbers=prose != sentence))
        elif not _is_english_citation(prose):
            phrases.append(prose)
    return [phrase for phrase in phrases if phrase]


def has_unknown_word(text: str) -> bool:
    """Return False for most English text, cheaply. A capitalised word counts as a name."""
    if text.isascii() or not _NON_ASCII_LETTER.search(text):
        dictionary, words = _load_encoded_dictionary(), split_ascii_words(text)
        if dictionary.issuperset(words):
            return False
        encoded = set(filterfalse(dictionary.__contains__, words))
        if not encoded.isdisjoint(text.encode().translate(_LETTERS_ONLY).split()):
            return True
        unknown = set(map(bytes.decode, encoded))
    elif _NON_LATIN.search(text):
        return True
    else:
        cased_words = _WORD.findall(text)
        unknown = {word.lower() for word in cased_words if len(word) > 2} - _load_dictionary()
        if not unknown.isdisjoint(cased_words):
            return True
    return bool(unknown) and (text.isupper() or any(map(_COMPLETION.fullmatch, unknown)))


def _is_english_citation(prose: str) -> bool:
    """Return True for an English sentence that cites a word in another script."""
    english = [word for word in re.findall("[A-Za-z]+", prose) if word in _load_dictionary()]
    return len(english) > 1 and len("".join(english)) > len(_NON_LATIN.findall(prose))


def _extract_foreign_words(prose: str, *, has_numbers: bool) -> str:
    """Return the words of `prose` except names, or "" if most are in the dictionary."""
    # A few words in capitals are a code or an address.
    is_capitalized = prose.isupper() and len(prose.split()) > 3
    words: list[str] = _WORD.findall(prose.lower() if is_capitalized else prose)
    # In "Leonardo da Vinci", "da" is part of the name.
    lowercase = [
        word
        for index, word in enumerate(words)
        if word.islower() and not _is_name_particle(words, index)
    ]
    if not lowercase:
        is_completion = 0 < len(words) < 3 and _COMPLETION.fullmatch(words[-1].lower())
        return words[-1].lower() if is_completion else ""
    evidence = [word for word in lowercase if len(word) > 2]
    unknown = {word for word in evidence if word not in _load_dictionary()}
    if not unknown or len(unknown) < len(set(evidence)) * _MIN_UNKNOWN_RATIO:
        return ""
    # One unknown word, alone or beside a number, is a name, a unit or part of an address.
    is_fragment = len(unknown) == 1 and (has_numbers or len(words) == 1)
    if is_fragment or _TERM_LIST.fullmatch(prose):
        if completion := next(filter(_COMPLETION.fullmatch, evidence), None):
            return completion
        if not any(map(_PARTICIPLE.fullmatch, unknown)):
            return ""
    return " ".join(words if len(lowercase) < 2 else dict.fromkeys([words[0], *lowercase]))


def _is_name_particle(words: list[str], index: int) -> bool:
    if len(words[index]) > 5 or not 0 < index < len(words) - 1:
        return False
    return words[index - 1].istitle() and words[index + 1].istitle()


def _classify_phrase(phrase: str) -> str | None:
    """Return the language code of `phrase`, or None unless it is clearly not English."""
    # Concurrent first calls would each load the model.
    with _IDENTIFIER_LOCK:
        identifier = _load_identifier()
    scores: dict[str, float] = dict(identifier.rank(phrase))
    language = max(scores, key=scores.__getitem__)
    return language if scores[language] - scores["en"] > _MIN_MARGIN else None
