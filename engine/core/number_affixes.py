"""The sign, scale, currency and unit around a number.

Units are identified so that `15 g` does not equal `15 kg`. They are never converted.
"""

import re
from functools import cache
from typing import NamedTuple

from engine.core.text import to_word_set

CURRENCY_SYMBOLS = "$€£¥₹₩₽₺₪₫฿₴₦₱＄￥￡₿₡₲₵₸₼₾₭₮₨৳"
AMBIGUOUS_SIGN = "whose dash could be a minus sign or punctuation"
_AMBIGUOUS_PARENTHESES = "whose parentheses could mark a negative amount"
AMBIGUOUS_SCALE = "whose suffix could be a scale or a unit"
UNSUPPORTED_NOTATION = "which is part of a notation that is not understood"
_CJK_POWERS = dict(zip("百千万萬亿億백천만억", (2, 3, 4, 4, 8, 8, 2, 3, 4, 8), strict=True))
# 千克 is a kilogram, 百分点 a percentage point, and 만큼 means "as much as".
_CJK_SCALE = f"[{''.join(_CJK_POWERS)}](?![克米瓦卡焦赫分帕큼])"
_CURRENCY_POWERS = {"k": 3, "m": 6, "mm": 6, "b": 9, "t": 12}
# With another currency, `cr` is a credit.
_RUPEE_POWERS = {"l": 5, "cr": 7}
# With no currency these could be a scale or a unit. `5m` is a length, and `300 K` a temperature.
_AMBIGUOUS_SUFFIXES = frozenset(("k", " k", "K", "M", "MM", "b", "B", "T"))
# Their power differs between languages.
_AMBIGUOUS_SCALE_WORDS = to_word_set("mil billón billones billionen biljoen bilione bilioni")
_OPERATOR_WORDS = to_word_set(
    "squared cubed factorial pi sqrt halves thirds fourths fifths sixths sevenths eighths "
    "ninths tenths hundredths thousandths millionths"
)
_MINUS = "[-−–‐‑‒﹣－➖]"
_FUNCTION = r"(?:[√∛]|\b(?:sqrt|log[0-9_]*|ln|sin|cos|tan|exp))"
_UNIT = (
    r"[-\s]*+(?:(?:°|degrees?) ?([CF])(?:\b|elsius|ahrenheit)"
    rf"|(per cent|[%°℃℉¢{CURRENCY_SYMBOLS}]|(?!in \w)[^\W\d_]++))"
)

# Each line is one unit. A name on several lines, such as `$` or `m`, can mean any of them.
_CURRENCIES = """
USD US$ $ ＄ dollar dollars 美元
CAD CA$ C$ $ dollar dollars
AUD AU$ A$ $ dollar dollars
NZD NZ$ $ dollar dollars
HKD HK$ $ dollar dollars
SGD S$ SG$ $ dollar dollars
MXN MX$ $ peso pesos
BRL R$ $ reais
EUR € euro euros 欧元 евро
GBP £ ￡ pound pounds
JPY JP¥ ¥ ￥ yen 円
CNY CN¥ ¥ ￥ yuan rmb 元
INR ₹ rs rs. rupee rupees
KRW ₩ 원
RUB ₽ руб рублей rubles roubles
CHF franc francs
SEK kr
NOK kr
DKK kr
PLN zł
ILS ₪ shekels
VND ₫
THB ฿ baht
UAH ₴
NGN ₦ naira
PHP ₱ peso pesos
TWD NT$ $ dollar dollars
IDR rp rupiah
MYR rm ringgit
ZAR rand
AED dirham dirhams
CZK kč
HUF forint
"""
_MEASURES = """
% percent percentage pct
¢ cent cents
pence penny pennies cent cents
mg milligram milligrams
g gram grams gramme grammes 克
kg kgs kilo kilos kilogram kilograms 千克 公斤
ton tons tonne tonnes
lb lbs pound pounds
oz ounce ounces
µg μg mcg microgram micrograms
mm millimeter millimeters millimetre millimetres
cm centimeter centimeters centimetre centimetres 厘米
m meter meters metre metres 米
km kms kph kmh kmph kilometer kilometers kilometre kilometres 千米 公里
in inch inches
ft foot feet
yd yard yards
mi m mph mile miles
ml cc milliliter milliliters millilitre millilitres
l liter liters litre litres
gal gallon gallons
ms millisecond milliseconds
s sec secs second seconds 秒
min m mins minute minutes 分钟
h hr hrs hour hours 小时
day days 天
week weeks
month months
yr yrs year years
°c ℃ celsius ° degree degrees
°f ℉ fahrenheit ° degree degrees
kelvin k
kb kilobyte kilobytes
mb megabyte megabytes
gb gigabyte gigabytes
tb terabyte terabytes
w watt watts
kw kilowatt kilowatts
kwh kilowatt
"""
_CODES = [line.split()[0] for line in _CURRENCIES.strip().splitlines()]
# The currency codes as a regular expression alternation.
CURRENCY_CODES = "|".join(_CODES)


def _get_units(name: str) -> frozenset[str]:
    """Return the units that `name` can denote, or an empty set."""
    return (
        _build_unit_index().get(name.lower().replace(" ", ""), frozenset()) if name else frozenset()
    )


def _is_currency(name: str) -> bool:
    return not _get_units(name).isdisjoint(_CODES)


@cache
def _build_unit_index() -> dict[str, frozenset[str]]:
    index: dict[str, frozenset[str]] = {}
    for names in map(str.split, (_CURRENCIES + _MEASURES).splitlines()):
        for name in map(str.lower, names):
            index[name] = index.get(name, frozenset()) | {names[0]}
    return index


_SCALE_WORDS = {
    2: "hundred",
    3: "thousand tausend tsd mille mila тыс тысяча тысячи тысяч ألف duizend tysięcy ribu nghìn พัน",
    5: "lakh lakhs lac lacs लाख",
    6: "million millions mn mln mio millionen millón millones milhão milhões milione milioni "
    "miljoen млн миллион миллиона миллионов مليون ล้าน triệu juta milyon milionów",
    7: "crore crores करोड़",
    9: "billion billions bn bln mrd milliard milliards milliarde milliarden miliardo miliardi "
    "bilhão bilhões miljard млрд миллиард миллиарда миллиардов مليار",
    12: "trillion trillions tn trn",
    15: "quadrillion quadrillions",
}
_POWERS = {word: power for power, words in _SCALE_WORDS.items() for word in words.split()}
# Unsupported continuations of a number: `5^2`, `5π`, `3 + 5i`, `5 and a quarter`.
_UNSUPPORTED_SUFFIX = (
    r"\)?\^|_[{0-9]|\)?/[-(\\√π]|i\b|[\u0305\u0307]| ?(?:[π√∛±∓兆]|\\[A-Za-z]{2}|\+/-|to the power)"
    r"|[- ](?:half|grand)\b(?![- ](?!of )\w)"
    r"| and (?:a|one|two|three)[- ](?:half|third|quarter|fourth|fifth|eighth)s?\b"
)
_MINUS_WORD = (
    r"(?<![\w-])(?<![0-9%)] )(?i:minus|negative|минус"
    # "Al menos" and "au moins" mean "at least".
    r"|(?<!\b(?:al|ao|au|du|lo|ou) )(?<!\b[ao] )(?<!pelo )(?:menos|moins|meno)) "
    r"|[负負]|零下|マイナス|마이너스 ?"
)


class Prefix(NamedTuple):
    text: str
    is_negative: bool
    currency: str
    # Why the number has no definite value, as a clause that can follow it.
    ambiguity: str | None


class Suffix(NamedTuple):
    """`text` is the part that belongs to the number. It excludes the unit."""

    text: str
    is_negative: bool
    power: int
    units: frozenset[str]
    ambiguity: str | None


@cache
def _compile_prefix() -> re.Pattern[str]:
    currency = (
        rf"(?:\b(?:[A-Z]{{1,3}}|U\.S\.|Mex|Can)|\b(?:{CURRENCY_CODES}|US) )?[{CURRENCY_SYMBOLS}]"
        # An unlisted currency code is recognised by the minus sign before it.
        rf"|\b(?:{CURRENCY_CODES}|R[sp]\.?|RM|kr\.?|Fr\.|zł)|(?<={_MINUS})[A-Z]{{3}}"
    )
    # The dash in `10-12`, `9 - 3` or a list's `- 5` is not a sign.
    sign = (
        rf"(?<![0-9A-Za-zà-öø-ɏ%°)\]{CURRENCY_SYMBOLS}])(?<!{_MINUS}){_MINUS}[(~≈]?"
        rf"|(?:(?<=[=≈(])|(?<=[=≈(] )){_MINUS} |(?<![0-9%)] )(?<![0-9%)])− |{_MINUS_WORD}"
    )
    late_sign = rf"(?<![0-9][{CURRENCY_SYMBOLS}]){_MINUS}"
    return re.compile(rf"({sign})?(?:({currency})\s?({late_sign})?)?\Z")


@cache
def _compile_operator() -> re.Pattern[str]:
    scale = rf"[0-9] ?(?:hundred|thousand|[mb]illion|{_CJK_SCALE}+)"
    return re.compile(
        rf"(?:((?:\bis|\bwas|[Aa]nswer:) {_MINUS} |(?:^| )—)"
        rf"|(?:\\[A-Za-z]{{2,}}|{_FUNCTION}|[±∓≠π]|\+/|{scale}) ?"
        r"|(?:root|logarithm) of |plus or (?:minus )?|power of |分之|[0-9]_|[\w)}]/)\Z"
    )


def parse_prefix(before: str) -> Prefix:
    """Parse `before`, the text that precedes the digits on their line."""
    tail = before[-32:]
    match = _compile_prefix().search(tail, max(0, len(tail) - 16))
    assert match is not None
    ambiguity = None
    if operator := _compile_operator().search(tail, max(0, match.start() - 16), match.start()):
        ambiguity = AMBIGUOUS_SIGN if operator[1] else UNSUPPORTED_NOTATION
    elif match[2] and re.search(r"(?:\bis|\bwas|:) \(\Z", tail[: match.start()]) and not match[1]:
        ambiguity = _AMBIGUOUS_PARENTHESES
    elif ("{" in before or "(" in before) and _is_in_argument(before):
        ambiguity = UNSUPPORTED_NOTATION
    return Prefix(match[0], bool(match[1] or match[3]), match[2] or "", ambiguity)


def _is_in_argument(before: str) -> bool:
    """Return whether an unclosed bracket belongs to a command, function or exponent."""
    opening = rf"((?:\\[A-Za-z]++(?:\[\w*+\])? ?|(?<=[}}^_]))\{{|(?:{_FUNCTION} ?|[\^/])\()|[{{(]"
    open_brackets: list[bool] = []
    for bracket in re.finditer(rf"{opening}|([}})])", before):
        if not bracket[2]:
            open_brackets.append(bool(bracket[1]))
        elif open_brackets:
            open_brackets.pop()
    return any(open_brackets)


def parse_suffix(after: str, currency: str) -> Suffix:
    """Parse `after`, the text that follows the digits. `currency` comes from their prefix."""
    if not after or after == ".":
        return Suffix("", False, 0, _get_units(currency), None)
    offset = power = 0
    while (word := _match_word(after, offset)) and (step := _get_power(word, currency, power)):
        offset, power = word.end(), power + step
    text, rest, ambiguity = after[:offset], after[offset:], None
    name = word[1].lower() if word else ""
    if word and (name in _AMBIGUOUS_SCALE_WORDS or word[0] in _AMBIGUOUS_SUFFIXES):
        text, ambiguity = after[: word.end()], AMBIGUOUS_SCALE
    elif name in _OPERATOR_WORDS or re.match(_UNSUPPORTED_SUFFIX, rest):
        ambiguity = UNSUPPORTED_NOTATION
    negative = " below zero" in rest and bool(re.match(r"(?: ?[^\s,.]+)? below zero", rest))
    return Suffix(text, negative, power, _get_units(currency or _get_unit_name(rest)), ambiguity)


def _match_word(text: str, offset: int) -> re.Match[str] | None:
    word = rf"[-\s]*+({_CJK_SCALE}|(?:[^\W\d_]|[\u0900-\u0963\u0e31-\u0e4e])++(?![0-9&]))"
    return re.compile(word).match(text, offset)


def _get_power(word: re.Match[str], currency: str, power_so_far: int) -> int:
    """Return the power of ten that `word` denotes, or 0 if it is not a scale."""
    name, rest = word[1].lower(), word.string[word.end() :]
    if name in _RUPEE_POWERS and "INR" in _get_units(currency):
        return _RUPEE_POWERS[name]
    if name not in _CURRENCY_POWERS:
        return _POWERS.get(name) or _CJK_POWERS.get(name, 0)
    # `$5 T-shirt` has no scale.
    if power_so_far or (word[0] != word[1] and re.match(r"-[^\W\d]", rest)):
        return 0
    return _CURRENCY_POWERS[name] if currency or _is_currency(_get_unit_name(rest)) else 0


def _get_unit_name(text: str) -> str:
    """Return the leading word or symbol of `text`. "in" is a unit only at a clause's end."""
    if not (match := re.match(_UNIT, text)):
        return ""
    return f"°{match[1]}" if match[1] else match[2]
