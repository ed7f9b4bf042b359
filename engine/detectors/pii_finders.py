"""Finders for card numbers, SSNs, phone numbers and email addresses.

`pii` imports this module lazily, because its patterns take milliseconds to compile. One card or SSN
finding blocks a release, so a checksum is not sufficient: a tenth of all numbers pass the Luhn
check.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

lazy import phonenumbers
lazy from stdnum import luhn
lazy from stdnum.us import ssn

from engine.detectors.digits import DASHES, SPACES, Regions, extract_digits
from engine.detectors.labels import NumberCandidates, NumberLabel, find_label_after

# Patterns begin with a plain character class, which lets `re` skip quickly to a digit. The
# lookbehinds exclude hashes and fractions, but not the "n" of an escaped newline.
_NUMBER_START = r"\d(?:(?<![\dA-Za-z].)|(?<=\\[nrt].))(?<!\d\..)"
_NUMBER_END = r"(?![\dA-Za-z@%]|\.\d)"
_GROUP_SEPARATOR = rf"(?:[{SPACES}]?[{DASHES}][{SPACES}]?|[{SPACES}]{{1,2}}|\.)"
_CARD = re.compile(
    rf"{_NUMBER_START}\d{{3}}(?:\d{{8,15}}|(?P<gap>{_GROUP_SEPARATOR})(?:\d{{6}}(?P=gap)\d{{4,5}}"
    rf"|\d{{4}}(?P=gap)\d{{4}}(?:\d|(?P=gap)(?:\d{{4}}(?P<tail>(?P=gap)\d{{3}})?|\d{{1,3}}))?))"
    rf"{_NUMBER_END}"
)
_SSN = re.compile(
    rf"{_NUMBER_START}\d\d(?:\d{{6}}|(?P<gap>{_GROUP_SEPARATOR})\d\d(?P=gap)\d{{4}}){_NUMBER_END}"
)

# The major networks at their usual lengths. These are reported without a label.
_MAJOR_NETWORK_PREFIX = re.compile(
    r"(?=.{16}$)(?:4|5[1-5]|222[1-9]|22[3-9]|2[3-6]|27[01]|2720|35|6011|62|64[4-9]|65)"
    r"|(?=.{15}$)3[47]|(?=.{14}$)3(?:0[0-5]|[68])"
)
# The prefixes of all issuers. Timestamps (1..., 20...) and ISBNs (97...) are excluded.
_ISSUER_PREFIX = re.compile(r"[3-6]|2[1-7]|0604|(?=.{15}$)1|(?=.{16}$)[89]")

_JOINED_BEFORE = re.compile(rf"(?:[A-Za-z\d][{DASHES}_/]|(?<![^\s(=+-])[.+]|[$€£¥]\s?)\Z")
_JOINED_AFTER = re.compile(rf"[{DASHES}_][A-Za-z\d]")
_OPERATOR_BEFORE = re.compile(r"(?:[\d)!] ?[*×+÷^=≈]|\d [x/]|\b[a-z] ?=) ?-?\Z")
_OPERATOR_AFTER = re.compile(
    r" ?[*×+÷^=] ?\(?-?\d| [-x/] \d+(?![\d/])"
    r"| (?:bytes|bits|[nµm]s|(?:nano|micro|milli)?seconds|years|km|miles|met(?:er|re)s|dollars)\b"
)
_DECIMAL_COMMA = re.compile(r"(?<![\w,])\d{1,6},\Z")
_GROUP_BEFORE = re.compile(rf"(?<![\w/])(?:\d\d|[A-Z]{{2}})\d\d[{SPACES}]\Z")
_GROUP_AFTER = re.compile(rf"[{SPACES}]\d{{4}}(?![\d/])")
_CARD_AFTER = re.compile(r"(?i)\W{1,4}(?:exp|cv[vc])")
_SSN_NEARBY = re.compile(r"(?i)\bssn|social security")


def find_cards(
    text: str, regions: Regions, *, unlabelled: bool = False
) -> Iterator[tuple[int, int]]:
    """Yield card number spans. With `unlabelled`, rare issuers count without a card label."""
    candidates = NumberCandidates(_CARD, text, regions)
    last_end = -2
    for match in candidates:
        start = match.start()
        # Three more digits are either the end of a long number or the security code.
        for end in (match.end(), match.start("tail")) if match["tail"] else (match.end(),):
            digits = extract_digits(text[start:end])
            label = candidates.get_label() or find_label_after(text, end)
            if label is None and (unlabelled or _CARD_AFTER.match(text, end)):
                label = "card"
            is_card = _has_card_context(
                match, end, digits, label, follows_card=start == last_end + 1
            )
            if is_card and _is_valid_card_number(digits):
                last_end = end
                yield start, end
                break


def _is_valid_card_number(digits: str) -> bool:
    if not _ISSUER_PREFIX.match(digits) or not digits.strip(digits[0]):
        return False
    return bool(luhn.checksum(digits) == 0)


def _has_card_context(
    match: re.Match[str], end: int, digits: str, label: NumberLabel | None, *, follows_card: bool
) -> bool:
    text, start, separator = match.string, match.start(), match["gap"]
    if label is not None:
        return label == "card"
    if not _MAJOR_NETWORK_PREFIX.match(digits[:16] if separator else digits) or _is_embedded(
        text, start, end
    ):
        return False
    if not separator:
        return not _is_quantity(text, start, end)
    if not follows_card and _has_match_before(_GROUP_BEFORE, text, start):
        return False
    if _GROUP_AFTER.match(text, end) and not _has_card_at(text, end + 1):
        return False
    return not _is_series(text[start:end].split(separator))


def _has_card_at(text: str, start: int) -> bool:
    match = _CARD.match(text, start)
    return match is not None and _is_valid_card_number(extract_digits(match[0]))


def _is_series(groups: list[str]) -> bool:
    """Match round or steadily changing numbers, as in a list of prices or years."""
    numbers = [int(group) for group in groups]
    if min(numbers) < 1000:
        return False
    steps = {after - before for before, after in pairwise(numbers)}
    is_steady = 0 not in steps and (len(steps) == 1 or all(abs(step) < 50 for step in steps))
    return is_steady or all(number % 50 == 0 for number in numbers)


def find_ssns(text: str, regions: Regions) -> Iterator[tuple[int, int]]:
    candidates = NumberCandidates(_SSN, text, regions)
    for match in candidates:
        label = candidates.get_label() or find_label_after(text, match.end())
        is_ssn = label == "ssn" if label else _has_ssn_context(match)
        if is_ssn and _is_valid_ssn(extract_digits(match[0])):
            yield match.span()


def _has_ssn_context(match: re.Match[str]) -> bool:
    """Check an unlabelled number: it needs dashes, or a mention of SSNs nearby."""
    text, (start, end), separator = match.string, match.span(), match["gap"]
    is_dashed = separator and len(separator) == 1 and separator not in SPACES + "."
    if not (is_dashed or _SSN_NEARBY.search(text, max(0, start - 40), start)):
        return False
    return not (_is_embedded(text, start, end) or _is_quantity(text, start, end))


def _is_valid_ssn(digits: str) -> bool:
    return bool(digits.strip(digits[0]) and ssn.is_valid(digits))


def _has_match_before(pattern: re.Pattern[str], text: str, end: int) -> bool:
    return pattern.search(text, max(0, end - 8), end) is not None


def _is_embedded(text: str, start: int, end: int) -> bool:
    """Return whether the span is part of a UUID, a prefixed ID, a URL path or an amount."""
    return _has_match_before(_JOINED_BEFORE, text, start) or bool(_JOINED_AFTER.match(text, end))


def _is_quantity(text: str, start: int, end: int) -> bool:
    if _has_match_before(_OPERATOR_BEFORE, text, start) or _OPERATOR_AFTER.match(text, end):
        return True
    # "0,4111..." is a fraction, unless another field follows as in a CSV row.
    is_csv_field = text[end : end + 1] == "," and text[end + 1 : end + 2].strip()
    return (
        not is_csv_field
        and text[start:end].isdecimal()
        and _has_match_before(_DECIMAL_COMMA, text, start)
    )


# Alphabets only: Chinese and Japanese put no space between a word and an address.
_EMAIL_LETTERS = r"A-Za-zÀ-ÖØ-öø-\u052f"
_EMAIL_DOMAIN = re.compile(
    rf"@(?:[{_EMAIL_LETTERS}0-9-]{{1,63}}\.){{1,8}}[{_EMAIL_LETTERS}]{{2,24}}"
)
# Matched against the reversed text before the "@", so that other words are not scanned.
_REVERSED_LOCAL_PART = re.compile(
    rf"(?:[{_EMAIL_LETTERS}0-9_%+'-]|\.(?!\.))*[{_EMAIL_LETTERS}0-9](?!(?<=[nrt])\\)"
)
_FILE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".js", ".css")


def find_emails(text: str) -> Iterator[tuple[int, int]]:
    last_end = 0
    for domain in _EMAIL_DOMAIN.finditer(text):
        at_offset, end = domain.span()
        before = text[max(last_end, at_offset - 64) : at_offset]
        local_part = _REVERSED_LOCAL_PART.match(before[::-1])
        if not local_part or domain[0].endswith(_FILE_EXTENSIONS):
            continue
        start = at_offset - local_part.end()
        if text[start:at_offset] != "git":
            last_end = end
            yield start, end


_PHONE_SEPARATOR = rf"[{SPACES}{DASHES}.]"
# 415-555-0132 is a complete number, so it is never joined to an adjacent number.
_COMPLETE_PHONE = (
    rf"(?:\(\d{{3}}\) ?|\d{{3}}[{DASHES}.])\d{{3}}[{DASHES}.]\d{{4}}(?![{DASHES}.]?\d)"
)
_PUNCTUATION = str.maketrans(dict.fromkeys(SPACES, " ") | dict.fromkeys("‐‑‒–—―−－", "-"))
_NORTH_AMERICAN = (
    r"(?:1[ .-]?)?(?:\(\d{3}\)[ -]?\d{3}[ .-]?|\d{3}([.-])\d{3}\1|[2-9]\d\d \d{3}[ -])\d{4}"
)
# Layouts specific to phones: North American, a trunk 0, an area code in brackets or before 4+4.
_DISTINCTIVE_PHONE_LAYOUT = re.compile(
    rf"{_NORTH_AMERICAN}|(?=(?:\D*\d){{10,13}}$)00?[1-9]\d{{0,3}}(?:[ .-]\d{{2,8}})+"
    r"|\(\d{2,5}\) ?\d{3,5}[ -]\d{3,4}|[1-9]\d \d{4} \d{4}"
)
_LETTER = re.compile("[A-Za-z]")
_PHONE_LABEL_AFTER = re.compile(
    r"(?i)[ (-]{1,2}(?:(?:office|fax|mobile|cell|home|work)\b(?! [a-z])"
    r"|is (?:\w+ ){1,2}(?:phone|telephone|contact)\b|is (?:my|our|his|her|their) number)"
)
_EMBEDDED_PHONE_PREFIX = re.compile(rf"(?:[A-Za-z\d][{DASHES}_]|[A-Za-z]/|[$€£¥#]|\d ?[*×÷=+])\Z")
_PHONE = re.compile(
    rf"(?=[\d+(][\d{SPACES}{DASHES}.()+]{{6}})(?:(?<![\dA-Za-z])|(?<=\\[nrt]))(?<!\d\.)"
    rf"(?:(?:(?:\+\d{{1,3}}|1){_PHONE_SEPARATOR}?)?{_COMPLETE_PHONE}"
    r"|(?<!\d[,:/])(?!\d\W\d\W\d\b)(?:(?:\+ ?)?\d{1,16}|\(\+?\d{1,5}\)\d{0,10})"
    rf"(?:{_PHONE_SEPARATOR}?(?!{_COMPLETE_PHONE})\(\d{{1,5}}\)\d{{0,10}})?"
    rf"(?:(?! {_COMPLETE_PHONE}){_PHONE_SEPARATOR}\d{{1,10}}(?![:/]?\d)){{0,7}}(?!,\d{{3}}\b))"
    r"(?P<extension> ?(?:x|ext\.? ?)\d{1,6})?(?![\dA-Za-z@%])"
)
_NON_PHONE_LAYOUT = re.compile(
    r"(?:19|20)\d\d([.-])[01]?\d\1[0-3]?\d(?: .*)?|[0-3]?\d([.-])[0-3]?\d\2(?:19|20)\d\d(?: .*)?"
    r"|\d+\.\d+|\d{1,3}(?:\.\d{1,3}){3}|(?:19|20)\d\d-(?:19|20)\d\d|\d{3}-\d\d-\d{4}|\d+0-\d+00"
    r"|\d{1,3}(?:[ .]\d{3})*[ .]000"
)
_CONTACT_PHRASE = re.compile(
    r"(?i)\b(?:(?:(?:tele)?phon|call|dial|ring|reach|contact|text|messag|answer)(?:e|es|ed|ing|s)?"
    r"(?: [a-z']+){0,4} (?:at|on|to|through|via|is)|(?:call|text|ring|dial|phone) (?:me|us|them)"
    r"|calling|dialing|dialling|contact|desk|office|(?:direct|support) line(?: is)?"
    r"|(?:my|our|his|her|their|your|contact) number(?: is)?)\W{0,4}\Z"
)


def find_phones(text: str, regions: Regions) -> Iterator[tuple[int, int]]:
    candidates = NumberCandidates(_PHONE, text, regions)
    for match in candidates:
        start, end = match.span()
        raw_number = text[start : match.start("extension")] if match["extension"] else match[0]
        number = raw_number if raw_number.isascii() else raw_number.translate(_PUNCTUATION)
        if len(number) < 7:
            continue
        if "+" not in number:
            if _is_national_number(number, match, candidates):
                yield start, end
        elif parse_international_number(number):
            yield start, end
        # The last group may belong to the following text, as in "+44 20 7946 0958 24 hours a day".
        elif parse_international_number(shorter := number.rpartition(" ")[0]):
            yield start, start + len(shorter)
        elif candidates.get_label() == "phone":
            yield start, end


def _is_national_number(number: str, match: re.Match[str], candidates: NumberCandidates) -> bool:
    """Check a number without a country code by layout and context, as most digits are valid."""
    is_ungrouped = number.isdecimal()
    if not is_ungrouped and _NON_PHONE_LAYOUT.fullmatch(number):
        return False
    if not 7 <= len(extract_digits(number)) <= (16 if number.startswith("00") else 13):
        return False
    if label := candidates.get_label():
        return label == "phone"
    text, (start, end) = match.string, match.span()
    before = text[max(0, start - 48) : start]
    has_phone_context = (
        (
            not is_ungrouped
            and (
                _DISTINCTIVE_PHONE_LAYOUT.fullmatch(number)
                or before.lower().endswith("the number is ")
            )
        )
        or _PHONE_LABEL_AFTER.match(text, end)
        or (not text[end : end + 2].isascii() and find_label_after(text, end) == "phone")
        or (
            _LETTER.search(before[-5:]) and _CONTACT_PHRASE.search(text, start - len(before), start)
        )
    )
    return bool(has_phone_context) and not _EMBEDDED_PHONE_PREFIX.search(before[-3:])


@lru_cache(maxsize=256)
def parse_international_number(number: str) -> tuple[int, str] | None:
    """Return the country code and national number, or None if the length is invalid."""
    digits = extract_digits(number.replace("(0)", ""))
    if not 8 <= len(digits) <= 15:
        return None
    try:
        parsed = phonenumbers.parse("+" + digits)
    except phonenumbers.NumberParseException:
        return None
    reason = phonenumbers.is_possible_number_with_reason(parsed)
    if reason != phonenumbers.ValidationResult.IS_POSSIBLE:
        return None
    return parsed.country_code or 0, str(parsed.national_number)
