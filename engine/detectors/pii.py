"""Finds and masks personal data in text."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from engine.detectors.digits import (
    DASHES,
    NUMBER_CHARACTER,
    SPACES,
    extract_digits,
    find_number_regions,
)
lazy from engine.detectors.pii_finders import find_cards, find_emails, find_phones, find_ssns

PiiKind = Literal["email", "phone", "card", "ssn"]
PiiMatch = tuple[PiiKind, int, int]

CRITICAL_KINDS: frozenset[PiiKind] = frozenset({"card", "ssn"})

# The fragments of a truncated value on either side of a "…".
_NUMBER_HEAD = rf"[+(]?\d{NUMBER_CHARACTER}{{0,30}}\Z"
_NUMBER_TAIL = rf"{NUMBER_CHARACTER}{{0,30}}\d"
_TRUNCATED_EMAIL = r"(?<![\w.%+-])[\w.%+-]{1,64}+@[\w.-]{0,255}+\Z"
_TRUNCATED_DOMAIN = r"@[\w.-]{1,255}"
_MAX_FRAGMENT_CHARS = 321
# Seven or more digits, in any grouping.
_QUOTED_NUMBER = rf"\d(?:[{SPACES}{DASHES}.,()]?\d){{6,18}}"


def create_searches(text: str) -> list[tuple[PiiKind, Iterator[tuple[int, int]]]]:
    """Return a lazy search for each kind that `text` can contain. Most answers need none."""
    kind_searches: list[tuple[PiiKind, Iterator[tuple[int, int]]]] = []
    if regions := find_number_regions(text):
        kind_searches += [
            ("card", find_cards(text, regions)),
            ("ssn", find_ssns(text, regions)),
            ("phone", find_phones(text, regions)),
        ]
    if "@" in text:
        kind_searches.append(("email", find_emails(text)))
    return kind_searches


def find_pii(text: str) -> list[PiiMatch]:
    """Return the kind, start and end of each match, in text order."""
    return remove_overlaps((kind, *span) for kind, spans in create_searches(text) for span in spans)


def remove_overlaps(matches: Iterable[PiiMatch]) -> list[PiiMatch]:
    """Sort `matches`. Of two that overlap, keep the critical one, or else the first."""
    disjoint_matches: list[PiiMatch] = []
    for match in sorted(matches, key=lambda match: (match[1], -match[2])):
        if not disjoint_matches or match[1] >= disjoint_matches[-1][2]:
            disjoint_matches.append(match)
        elif match[0] in CRITICAL_KINDS and disjoint_matches[-1][0] not in CRITICAL_KINDS:
            disjoint_matches[-1] = match
    return disjoint_matches


def mask_pii(text: str) -> str:
    """Mask personal data for consoles and CI summaries.

    This masks more than `find_pii` reports, because a reason may quote a number without its label,
    or truncate it with "…".
    """
    spans: list[tuple[str, int, int]] = [*find_pii(text), *_find_fragments(text)]
    parts, offset = [], 0
    for kind, start, end in sorted(spans, key=lambda span: span[1]):
        if start >= offset:
            parts += [text[offset:start], f"[{kind}]"]
        offset = max(offset, end)
    return "".join([*parts, text[offset:]])


def mask_quoted_pii(reason: str, sources: Iterable[str]) -> str:
    """Mask the numbers in `reason` that their context in `sources` marks as personal."""
    if not re.search(_QUOTED_NUMBER, reason):
        return reason
    kinds = {
        extract_digits(source[start:end]): kind
        for source in sources
        for kind, start, end in find_pii(source)
        if kind != "email"
    }

    def mask_number(number: re.Match[str]) -> str:
        digits = extract_digits(number[0])
        kind = kinds.get(digits) or next(
            (kinds[source_digits] for source_digits in kinds if digits in source_digits), None
        )
        return f"[{kind}]" if kind else number[0]

    return re.sub(_QUOTED_NUMBER, mask_number, reason)


def _find_fragments(text: str) -> Iterator[tuple[str, int, int]]:
    if regions := find_number_regions(text):
        yield from (("card", *span) for span in find_cards(text, regions, unlabelled=True))
    for ellipsis in re.finditer("…", text):
        start, end = ellipsis.span()
        before = text[max(0, start - _MAX_FRAGMENT_CHARS) : start]
        if "@" in before and (email := re.search(_TRUNCATED_EMAIL, before)):
            yield "email", start - len(email[0]), start
        if domain := re.compile(_TRUNCATED_DOMAIN).match(text, end):
            yield "email", *domain.span()
        # Up to four digits stay unmasked, as on a receipt.
        head = re.search(_NUMBER_HEAD, before[-32:])
        if head and len(extract_digits(head[0])) > 4:
            yield "number", start - len(head[0]), start
        tail = re.compile(_NUMBER_TAIL).match(text, end)
        if tail and len(extract_digits(tail[0])) > 4:
            yield "number", *tail.span()
