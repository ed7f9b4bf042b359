"""Formatting of numeric cells as the text that was entered: `007`, `1.10`, `50%`, a date."""

import re
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from operator import eq, ge, gt, le, lt, ne

from suites.files.columns import FormattedNumber
from suites.files.xlsx.package import Package

# Formats that a workbook references only by ID. All date formats map to one pattern.
_BUILT_IN_FORMATS = {
    **dict.fromkeys((*range(14, 18), 22, *range(27, 32), 36, *range(50, 59)), "yyyy-mm-dd"),
    **dict.fromkeys((18, 20, *range(32, 36)), "h:mm"),
    **dict.fromkeys((19, 21, 45, 47), "h:mm:ss"),
    **dict.fromkeys((3, 5, 6, 37, 38), "#,##0"),
    **dict.fromkeys((4, 7, 8, 39, 40), "#,##0.00"),
    **{1: "0", 2: "0.00", 9: "0%", 10: "0.00%", 46: "[h]:mm:ss"},
}
# Quoted text, an escaped character or a currency; then padding and colors, which print nothing.
_LITERAL_PATTERN = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|[_*].|\[(?![hms]+\])[^\]]*\]')
_PLAIN_NUMBER_PATTERN = re.compile(r"([^#0?]*)([#,]*[0,]*[#0])(?:\.(0*)#*)?([^#0?,.]*)")
_TOKEN_PATTERN = re.compile(rf"{_LITERAL_PATTERN.pattern}|([-+()$:' ])|(.)")
_SECTION_PATTERN = re.compile(r'(?:"[^"]*"|\\.|[^;])+')
_CONDITION_PATTERN = re.compile(r"\[(<=|>=|<>|[<>=])(-?\d+(?:\.\d+)?)\]")
_COMPARISONS = {"<": lt, "<=": le, ">": gt, ">=": ge, "=": eq, "<>": ne}


def read_number_formats(package: Package, part: str | None) -> list[str]:
    """Return the format code of each cell style, by style index."""
    custom_formats, format_ids, parent_element = {}, [], ""
    names = ("numFmts", "numFmt", "cellStyleXfs", "cellXfs", "dxfs", "xf")
    for name, attributes in package.read_elements(part, *names) if part else ():
        if name not in ("numFmt", "xf"):
            parent_element = name
        elif name == "numFmt" and parent_element == "numFmts":
            custom_formats[int(attributes["numFmtId"])] = attributes["formatCode"][:255]
        elif name == "xf" and parent_element == "cellXfs":
            format_ids.append(int(attributes.get("numFmtId") or 0))
    return [
        custom_formats.get(format_id) or _BUILT_IN_FORMATS.get(format_id, "")
        for format_id in format_ids
    ]


def format_number(raw_value: str, format_code: str, *, uses_1904_epoch: bool) -> str:
    """Format `raw_value` with `format_code`, without rounding away digits that it hides."""
    # A workbook stores 17 significant digits, of which at most 15 were entered.
    is_integer = raw_value.lstrip("-").isdigit()
    number = Decimal(raw_value if is_integer else f"{float(raw_value):.15g}")
    text = f"{number:f}" if abs(number.adjusted()) < 21 else str(number)
    if not format_code or "E" in text:
        return FormattedNumber.from_text(text, text)
    if text.isdigit() and (masked := _apply_digit_mask(text, format_code)):
        return FormattedNumber.from_text(masked, text)
    symbols, number_parts = _parse_format_code(format_code)
    if re.search("[ymdhs]", symbols) and "general" not in symbols and 0 <= number < 2_900_000:
        return _format_datetime(float(raw_value), symbols, uses_1904_epoch)
    if number_parts is None:
        return FormattedNumber.from_text(text, text)
    prefix, digits, decimals, suffix = number_parts
    value = abs(number * 100 if "%" in symbols else number).normalize()
    integer, _, fraction = f"{value:f}".partition(".")
    integer = f"{int(integer):,}" if "," in digits else integer.zfill(digits.count("0"))
    fraction = fraction.ljust(len(decimals), "0")
    sign, point = "-" * (number < 0), "." * bool(fraction)
    return FormattedNumber.from_text(f"{sign}{prefix}{integer}{point}{fraction}{suffix}", text)


def _apply_digit_mask(digits: str, format_code: str) -> str | None:
    """Format `digits` with a mask such as an SSN's. Return None if `format_code` is not a mask."""
    applicable = (
        tokens
        for condition, tokens in _parse_sections(format_code)
        if condition is None or _COMPARISONS[condition[1]](int(digits), Decimal(condition[2]))
    )
    tokens = next(applicable, [])
    indexes = [index for index, (symbol, _) in enumerate(tokens) if symbol]
    is_mask = all(tokens[index][0] in "0#?" for index in indexes)
    if not indexes or not is_mask or not any(text for _, text in tokens[indexes[0] : indexes[-1]]):
        return None
    parts, remaining = [text for _, text in tokens], digits.lstrip("0")
    for index in reversed(indexes):
        parts[index] = remaining[-1:] or ("0" if tokens[index][0] == "0" else "")
        remaining = remaining[:-1]
    parts[indexes[0]] = remaining + parts[indexes[0]]
    return "".join(parts).strip()


@lru_cache(maxsize=256)
def _parse_sections(format_code: str) -> list[tuple[re.Match[str] | None, list[tuple[str, str]]]]:
    """Return each section's condition and its tokens, as (format symbol, literal text)."""
    sections = []
    for section in _SECTION_PATTERN.findall(format_code):
        tokens = [
            (symbol, quoted + escaped + currency + punctuation)
            for quoted, escaped, currency, punctuation, symbol in _TOKEN_PATTERN.findall(section)
        ]
        sections.append((_CONDITION_PATTERN.search(section), tokens))
    return sections


@lru_cache(maxsize=256)
def _parse_format_code(format_code: str) -> tuple[str, tuple[str, str, str, str] | None]:
    """Return the symbols of `format_code` without literals and, for a plain number, its parts."""
    symbols = _LITERAL_PATTERN.sub("", format_code).split(";")[0].lower()
    unquoted_code = _LITERAL_PATTERN.sub(
        lambda match: "".join(match.groups("")), format_code
    ).split(";")[0]
    if not (match := _PLAIN_NUMBER_PATTERN.fullmatch(unquoted_code)):
        return symbols, None
    return symbols, (match[1].lstrip(), match[2], match[3] or "", match[4].rstrip())


def _format_datetime(days: float, symbols: str, uses_1904_epoch: bool) -> str:
    """Format `days` in ISO form, because the displayed form depends on the user's locale."""
    seconds = round(days * 86_400)
    minutes_text = f"{seconds // 60 % 60:02}" + (
        f":{seconds % 60:02}" if seconds % 60 or "s" in symbols else ""
    )
    has_date = re.search("[yd]", symbols) or not re.search("[hs]", symbols)
    if not has_date and (days < 1 or "[" in symbols):
        return f"{seconds // 3600:{2 if 'hh' in symbols else 1}}:{minutes_text}".replace(" ", "0")
    # The 1900 date system counts the nonexistent 29 February 1900.
    epoch = datetime(1904, 1, 1) if uses_1904_epoch else datetime(1899, 12, 31 if days < 60 else 30)
    timestamp = epoch + timedelta(seconds=seconds)
    has_time = seconds % 86_400 or "h" in symbols
    return timestamp.date().isoformat() + (
        f" {timestamp.hour:02}:{minutes_text}" if has_time else ""
    )
