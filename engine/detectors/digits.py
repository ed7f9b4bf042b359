"""Finds the regions of a text that contain long numbers.

Most answers have none, so they skip the slower number patterns.
"""

import re

from engine.core.text import to_ascii_digits

# Separators between the groups of one number, for use inside a character class.
SPACES = " \u00a0\u2009\u202f\u3000"
DASHES = r"\-\u2010-\u2015\u2212\uff0d"
NUMBER_CHARACTER = rf"[\d{SPACES}{DASHES}.()]"

Regions = list[tuple[int, int]]

# Covers a country code before a number and an extension after it.
_MARGIN_CHARS = 24
_LONG_NUMBER = rf"\d{NUMBER_CHARACTER}{{5,}}\d"
_CLUSTER = re.compile(rf"{_LONG_NUMBER}(?:.{{0,{4 * _MARGIN_CHARS}}}{_LONG_NUMBER})*", re.DOTALL)


def find_number_regions(text: str) -> Regions:
    """Return non-overlapping spans that contain every long number and a margin."""
    regions, end = [], 0
    while cluster := _CLUSTER.search(text, end):
        start, end = cluster.span()
        regions.append((max(0, start - _MARGIN_CHARS), end + _MARGIN_CHARS))
    return regions


def extract_digits(value: str) -> str:
    """Return the decimal digits of `value`, converted from any script to ASCII."""
    return to_ascii_digits(value if value.isdecimal() else "".join(filter(str.isdecimal, value)))
