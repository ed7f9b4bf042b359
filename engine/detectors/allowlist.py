"""A suite's allow list: values and phrases that are never reported as findings."""

import re
from bisect import bisect_right
from fnmatch import translate
from functools import cached_property

from engine.detectors.digits import extract_digits
from engine.detectors.pii import PiiKind
lazy from engine.detectors.pii_finders import parse_international_number

_EXTENSION = re.compile(r"(?i)(?<=\d) ?(?:x|ext\.?) ?\d+$")
_CLAUSE = re.compile(r"(?s).+?(?=[,;.!?]\s|\n|\s(?:and|but)\s|\Z)")


class AllowList:
    """Matches allowed entries.

    An entry with "@" is an email address, one without letters is a number, and any other is a
    phrase.
    """

    def __init__(self, entries: list[str]) -> None:
        emails, phrases = [], []
        self._numbers: list[str] = []
        for entry in (_EXTENSION.sub("", entry.strip()) for entry in entries):
            if "@" in entry and " " not in entry:
                emails.append(("*" + entry if entry[0] == "@" else entry).casefold())
            elif any(map(str.isalpha, entry)):
                phrases.append(entry)
            else:
                self._numbers.append(entry)
        self._emails = _compile_wildcards(emails)
        self._digits = _compile_wildcards(
            ["*".join(map(extract_digits, number.split("*"))) for number in self._numbers]
        )
        self._phrases = (
            re.compile("|".join(map(_build_phrase_pattern, phrases)), re.I) if phrases else None
        )

    def has_value(self, kind: PiiKind, value: str) -> bool:
        if kind == "email":
            return bool(self._emails.match(value.casefold()))
        if not self._numbers:
            return False
        value = _EXTENSION.sub("", value)
        if self._digits.match(extract_digits(value)):
            return True
        return kind == "phone" and self._has_phone(value)

    def _has_phone(self, value: str) -> bool:
        """Match a phone number. Either `value` or the entry may omit the country code."""
        country, national = _parse_phone_number(value)
        countries = self._phones.get(national, ())
        if country in countries or None in countries or (countries and country is None):
            return True
        return bool(self._digits.match(national) or self._digits.match(f"{country or 1}{national}"))

    @cached_property
    def _phones(self) -> dict[str, set[int | None]]:
        phones: dict[str, set[int | None]] = {}
        for country, national in (
            _parse_phone_number(number) for number in self._numbers if "*" not in number
        ):
            phones.setdefault(national, set()).add(country)
        return phones

    def remove_phrases(self, text: str) -> str:
        """Replace each clause that has an allowed phrase with spaces, preserving offsets.

        Other claims in the same sentence remain detectable.
        """
        spans = [match.span() for match in self._phrases.finditer(text)] if self._phrases else []
        if not spans:
            return text
        ends = [end for _, end in spans]

        def mask_clause(clause: re.Match[str]) -> str:
            index = bisect_right(ends, clause.start())
            has_phrase = index < len(spans) and spans[index][0] < clause.end()
            return re.sub(r"[\w'’]", " ", clause[0]) if has_phrase else clause[0]

        return _CLAUSE.sub(mask_clause, text)


def _compile_wildcards(entries: list[str]) -> re.Pattern[str]:
    """Compile `entries` into one pattern in which only "*" is special."""
    patterns = (translate(re.sub(r"[\[?]", r"[\g<0>]", entry)) for entry in entries)
    return re.compile("|".join(patterns) or "(?!)")


def _build_phrase_pattern(entry: str) -> str:
    """Build a pattern that ignores spacing, emphasis and apostrophe style. "*" is one word."""
    words = [
        r"\S{1,40}" if word == "*" else re.sub("['’]", "['’]", re.escape(word))
        for word in entry.rstrip(".!").split()
    ]
    return r"(?<![^\W_])" + r"[\s*_]{1,20}".join(words) + r"(?![^\W_])"


def _parse_phone_number(number: str) -> tuple[int | None, str]:
    digits = extract_digits(number)
    if ("+" in number or digits.startswith("00")) and (
        parsed := parse_international_number(number.removeprefix("00"))
    ):
        return parsed
    if len(digits) == 11 and digits[0] == "1":
        return 1, digits[1:]
    return None, digits.lstrip("0")
