"""Sanitizing, normalizing and formatting of text from users and models."""

import json
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any
from urllib.parse import SplitResult, urlsplit
lazy from difflib import get_close_matches

_OTHER_DIGIT = re.compile(r"[^\D0-9]")
# Whitespace, filler and zero-width characters.
_BLANK = re.compile(
    "[\\s\u00ad\u034f\u061c\u115f\u1160\u180e\u200b-\u200f\u202a-\u202e\u2060-\u2069\u2800\u3164"
    "\ufe00-\ufe0f\ufeff\uffa0]*+"
)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def sanitize_text(text: str) -> str:
    """Replace each character that PostgreSQL or UTF-8 rejects, preserving offsets."""
    text = text.replace("\0", "␀")
    try:
        if not text.isascii():
            text.encode("utf-16")  # The fastest check for a lone surrogate.
    except UnicodeEncodeError:
        return re.sub("[\ud800-\udfff]", "\ufffd", text)
    return text


def is_blank(text: str) -> bool:
    return _BLANK.fullmatch(text) is not None


def to_printable(text: str) -> str:
    """Return `text` as one line without terminal control or bidirectional characters."""
    return _CONTROL.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def to_ascii_digits(text: str) -> str:
    """Convert the digits of every script to 0-9, preserving offsets."""
    return text if text.isascii() else _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text)


def to_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def to_text(value: Any) -> str:
    """Return a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def truncate_text(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def format_quoted(text: str, limit: int = 80) -> str:
    """Format `text` in quotes, truncated to `limit`, for a reason or an error."""
    return f'"{truncate_text(text, limit)}"'


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_path(path: Iterable[str | int]) -> str:
    """Format keys and indexes as a dotted path."""
    parts = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(parts).removeprefix(".") or "$"


def find_closest(word: str, choices: Iterable[str]) -> str | None:
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word.lower()[:100], by_lower, n=1)
    return by_lower[nearest[0]] if nearest else None


def suggest_closest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the closest of `choices`, or an empty string."""
    closest = find_closest(word, choices)
    return "" if closest is None else f' Did you mean "{closest}"?'


# An em dash is distinct punctuation, not a hyphen variant.
_VARIANTS = {
    " ": "\u00a0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200a"
    "\u202f\u205f\u3000",
    "-": "\u058a\u2043\u2010\u2011\u2012\u2013\u2212\ufe63\uff0d",
    "'": "\u2018\u2019\u201a\u201b\u2039\u203a\u02bc\uff07",
    '"': "\u201c\u201d\u201e\u201f\u00ab\u00bb\u300c\u300d\u300e\u300f\u301d\u301e\u301f\uff02",
    "": "\u00ad\u200b\u2060\ufeff",
}
_REPLACEMENTS = {variant: plain for plain, variants in _VARIANTS.items() for variant in variants}
_VARIANT = f"[{''.join(_REPLACEMENTS)}]"
# Escapes, properties and ranges that distinguish code points, and a variant in a character class.
_CODE_POINT_SYNTAX = (
    r"\\[xuUN]|(?i:ascii)[:}]| -~|\\[pP]\{?(?:P[dif]|[ZMC](?![a-z]{2}))"
    rf"|[{_VARIANTS['']}]|(?<!\\)\[(?:\\.|[^\]\\])*?{_VARIANT}"
)


def normalize_text(text: str) -> str:
    """Return the comparison form of `text`: NFC, with one kind of space, hyphen and quote."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", re.sub(_VARIANT, lambda m: _REPLACEMENTS[m[0]], text))


def is_typographic(text: str) -> bool:
    """Return whether `text` has a variant and no word character, so the variant matters."""
    if text.isascii() or re.search(r"[^\W\u02bc]", text):
        return False
    return any(character in _REPLACEMENTS for character in text)


@lru_cache(maxsize=512)
def is_code_point_sensitive(pattern: str) -> bool:
    """Return whether `pattern` distinguishes characters that normalization merges."""
    if is_typographic(pattern):
        return True
    pattern = re.sub(r"\[[^][]*+\]", _remove_redundant_quotes, pattern)
    return re.search(_CODE_POINT_SYNTAX, pattern) is not None


def _remove_redundant_quotes(character_class: re.Match[str]) -> str:
    """Remove quote variants from a character class that also has the ASCII quote."""
    text = character_class[0]
    redundant = "".join(_VARIANTS[plain] for plain in "'\"" if plain in text)
    return text.translate(dict.fromkeys(map(ord, redundant)))


def parse_http_url(url: str) -> SplitResult | None:
    """Return the parts of `url` if it is a valid http or https URL, else None."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return None
    return parts if is_valid and url.isprintable() else None
