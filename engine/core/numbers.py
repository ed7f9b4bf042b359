"""Exact parsing of numbers in text, including LaTeX, Markdown and HTML markup.

A text's final number is the one that it marks as the result, or else the last. An unknown LaTeX
command is left in the text and makes the adjacent number unreadable.
"""

import re
import unicodedata
from collections.abc import Iterator
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from functools import cache
from typing import NamedTuple

lazy from text_to_num import alpha2digit

from engine.core.number_affixes import (
    CURRENCY_CODES,
    UNSUPPORTED_NOTATION,
    parse_prefix,
    parse_suffix,
)
from engine.core.text import to_ascii_digits, to_word_set

_WRAPPER = (
    r"\\(?:text[a-z]*|math[a-z]+|boldsymbol|bm|mbox|boxed|fbox|underline|emph|num)\s*\{([^{}]*+)\}"
)
_OPERAND = r"(?:\{ *(-?[0-9][0-9.,]*+) *\}|([0-9]))"
_FRACTION = rf"(?<!\\)\\[dtc]?frac *{_OPERAND} *{_OPERAND}"
_MAX_NESTING = 5
# As in Pandoc, the closing `$` follows no space and precedes no digit, so `$5 or $6` is money.
_INLINE_MATH = r"\$\$|(?<![\\0-9A-Z])\$((?:\\.|[^$\\]){1,500}+)(?<![ (-])\$(?![0-9])"
_EXPONENT = r"(?:\{ ?([-+−]?[0-9]{1,4}) ?\}|\(([-+−]?[0-9]{1,4})\)|([-+−]?[0-9]{1,4})(?!\.?[0-9]))"
_POWER_OF_TEN = rf"(?:(?<=[0-9])( ?[xX×✕*·⋅∙] ?| times )|(?<![0-9.,^]))10\^{_EXPONENT}"
# Any kind of space that does not separate groups of digits.
_WORD_SPACE = r"(?<![0-9])[^\S ]|[^\S ](?![0-9]{3})"
_SUPERSCRIPTS = str.maketrans("⁻⁺⁰¹²³⁴⁵⁶⁷⁸⁹", "-+0123456789")
# Between operands, as in `2*3`, `5*-3` and `x_1`, these marks are not emphasis.
_EMPHASIS = r"(?<![0-9A-Za-z*_`])[*_`]++|(?<![*_`])[*_`]++(?![0-9A-Za-z{]|(?<!\*\*)-[0-9])"

# Addition and multiplication are exact. Division must round.
EXACT_CONTEXT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)
ROUNDED_CONTEXT = Context(prec=50, Emax=MAX_EMAX, Emin=MIN_EMIN)

_DIGITS = frozenset("0123456789")
_GROUP_SEPARATORS = "_'’\u00a0\u2009\u202f"
_MAX_GROUPS = 8
_GROUP = re.compile(r"[0-9]{3}(?![0-9A-Za-z/:-]|,[0-9]{3})")
_FIRST_GROUP = re.compile(r"[^0-9A-Za-z.,]*([1-9][0-9]{0,2})")
# The extent of the context on each side of a number that can change its meaning.
_CONTEXT_WORDS = 12
_CONTEXT_CHARS = 120
_AMBIGUOUS_COMMA = "whose comma could be a decimal point or a separator"
_AMBIGUOUS_POINTS = "whose points could be separators or part of a version"
_MAX_BOX_CHARS = 1000
_MAX_SPELLED_CHARS = 200
# What makes the content of a box an expression: an operator, a variable or an unknown command.
_EXPRESSION = (
    r"[+−<>≤≥!|×÷\\]|-(?![a-z]{3})"
    r"|(?<![^\W\d_])(?!an? [a-z]{3}|in|yr|cc)(?:abc|xyz|[abceinprxyzθ]{1,2})(?![^\W\d_])"
)
_LABEL = r"\\(?:text\w*+|mathrm|mbox) ?\{[^{}0-9]*+\}(?:\^\{?-?[0-9]\}?)?"
_SPELLED_NUMBER = r"(?i)(?:minus |negative |a )?[0-9.]++(?: and a half)?(?: [a-z]++)?"

_SYMBOLS = {
    **dict.fromkeys(to_word_set("! ( ) [ ] left right displaystyle textstyle bf rm it"), ""),
    **dict.fromkeys(to_word_set("small normalsize large Large LARGE huge Huge big Big bigg"), ""),
    **dict.fromkeys(to_word_set(r", ; : \ quad qquad"), " "),
    **dict.fromkeys(to_word_set("checkmark square blacksquare therefore"), " "),
    **dict.fromkeys(to_word_set("to rightarrow Rightarrow longrightarrow implies"), " → "),
    **dict.fromkeys(to_word_set("Longrightarrow Leftrightarrow iff"), " → "),
    **dict.fromkeys(to_word_set("approx sim simeq"), " ≈ "),
    **dict.fromkeys(to_word_set("times cdot"), "×"),
    **dict.fromkeys(to_word_set("degree circ"), "°"),
    **dict.fromkeys(to_word_set("le leq"), " ≤ "),
    **dict.fromkeys(to_word_set("ge geq"), " ≥ "),
    **dict.fromkeys(to_word_set("dots ldots"), "…"),
    " ": " ",
    "$": "$",
    "%": "%",
    "textdollar": "$",
    "equiv": " = ",
    "div": "÷",
    "euro": "€",
    "pounds": "£",
    "mu": "µ",
    "Omega": "Ω",
}


def normalize_digits(text: str) -> str:
    """Convert non-ASCII digits, their separators and fractions such as ½ to ASCII."""
    if text.isascii():
        return text
    if (plain := to_ascii_digits(text)) != text:
        for variant, ascii_character in zip("．٫٬－", "..,-", strict=True):
            plain = plain.replace(variant, ascii_character)
    return re.sub("[¼-¾⅐-⅞]", _expand_fraction, plain).replace("⁄", "/")


def strip_markup(line: str) -> str:
    """Convert the marked-up numbers in `line` to plain text, such as `10^{8}` to `1e8`."""
    if line.count("$") > 1:
        line = re.sub(_INLINE_MATH, r"\1", line)
    if "\\" in line or "{" in line:
        line = _strip_latex(line)
    if "</" in line or "&" in line:
        line = re.sub(r"<sup>([^<]*+)</sup>", r"^{\1}", line).replace("&minus;", "−")
        line = re.sub("</?(?:b|i|em|strong|code)>", "", line)
    if not line.isascii():
        line = re.sub(_WORD_SPACE, " ", line)
        line = re.sub("[⁻⁺⁰¹²³⁴-⁹]++", lambda m: f"^{m[0].translate(_SUPERSCRIPTS)}", line)
    if "**" in line:
        line = re.sub(r"(?<![0-9A-Za-z])\*\*(?! )([^*]++)\*\*(?![0-9])", r"\1", line)
        line = re.sub(r"(?<=[0-9])\*\*([A-Za-z]++)\*\*", r"\1", line)
        line = re.sub(r"(?<=[0-9])(?: \*\* |\*\*)(?=[-(0-9a-z])", "^", line)
    if "^" in line:
        line = re.sub(_POWER_OF_TEN, _format_exponent, re.sub(r" ?\^ ?", "^", line))
    if "*" in line or "_" in line or "`" in line:
        line = re.sub(_EMPHASIS, _strip_emphasis, line)
    if " / " in line:
        line = re.sub("(?<=[0-9]) / (?=[0-9])", "/", line)
    if " and " in line:
        line = re.sub(r"(?<=[0-9]) and (?:a half\b|([0-9]/[0-9]))", _join_mixed_number, line)
    return line


def _strip_latex(line: str) -> str:
    line = re.sub(r"\\(?:(?:text)?color|begin|end)\{[\w*]++\}", "", line)
    line = re.sub(r"(?<=[0-9])\\,(?=[0-9]{3})", "\u202f", line)
    # A thin space after a sign, and braces that only group a sign or its number.
    line = re.sub(r"(?<![\w}^\]])(?:-\\,|\{-\})", "-", line)
    line = re.sub(r"(?<=-)\{([0-9][0-9.,]*+)\}", r"\1", line)
    line = re.sub(r"\\([A-Za-z]++|.)", lambda command: _SYMBOLS.get(command[1], command[0]), line)
    line = re.sub(r"\{([,.])\}|\^(°)|\^\{(°)\}", r"\1\2\3", line).replace("~", " ")
    for _ in range(_MAX_NESTING):
        stripped = re.sub(_WRAPPER, r"\1", re.sub(_FRACTION, _format_fraction, line))
        if stripped == line:
            break
        line = stripped
    return re.sub(" {2,}", " ", line)


def _expand_fraction(match: re.Match[str]) -> str:
    return _get_gap(match) + unicodedata.normalize("NFKC", match[0])


def _format_fraction(match: re.Match[str]) -> str:
    numerator, denominator = match[1] or match[2], match[3] or match[4]
    sign = "-" if numerator.startswith("-") != denominator.startswith("-") else ""
    return f"{_get_gap(match)}{sign}{numerator.lstrip('-')}/{denominator.lstrip('-')}"


def _get_gap(fraction: re.Match[str]) -> str:
    """Return a space if a digit precedes `fraction`, which makes it a mixed number."""
    return " " if fraction.string[fraction.start() - 1 : fraction.start()].isdigit() else ""


def _format_exponent(match: re.Match[str]) -> str:
    exponent = (match[2] or match[3] or match[4]).replace("−", "-")
    return f"e{exponent}" if match[1] else f"1e{exponent}"


def _strip_emphasis(match: re.Match[str]) -> str:
    """Remove an emphasis mark, unless it has a space on each side and so is an operator."""
    text, start, end = match.string, match.start(), match.end()
    return match[0] if text[start - 1 : start] == text[end : end + 1] == " " else ""


def _join_mixed_number(match: re.Match[str]) -> str:
    return f" {match[1] or '1/2'}"


class Number(NamedTuple):
    text: str
    # None for `3,5`, whose meaning depends on the locale, and for `\sqrt{5}`.
    value: Decimal | None
    # The possible units. Empty if the unit is missing or unknown.
    units: frozenset[str] = frozenset()
    # Why `value` is None, as a clause that can follow `text`.
    ambiguity: str | None = None
    # Whether the text marks it as the result, with `\boxed{}` or `####`.
    marked: bool = False


@cache
def _compile_token_pattern() -> re.Pattern[str]:
    return re.compile(
        rf"""
          (?P<formula> \b[enxyz]\^[{{(]?-?[0-9]++ | (?:\\[a-z]{{2,}}+|sqrt)[0-9]++ )  # e^5, \sqrt5
        | (?P<name> (?!(?:{CURRENCY_CODES}|R[spM])[-.]?\d)                       # B12, COVID-19
                    (?<![A-Za-z]) [A-Za-z][A-Za-z0-9_]*+
                    (?:[-‑–][0-9][A-Za-z0-9_]*+ | (?<=[0-9])\.[0-9]++ | (?<=_)\{{[0-9]++\}})*+
          | \^[{{(]?-?[0-9.]++ )                                               # m^2
        | (?P<digits> (?:(?<![\w.])\.)? [0-9]++
            (?: [.,:/][0-9]++ | [{_GROUP_SEPARATORS}][0-9]{{3}}(?![0-9])
              | -[0-9]{{2}}-[0-9]{{2}}(?![0-9]) )*+ )
          (?P<exponent> [eE][-+]?[0-9]{{1,4}}(?![0-9A-Za-z]) )?
        """,
        re.VERBOSE,
    )


@cache
def _compile_decimal_pattern() -> re.Pattern[str]:
    grouped = (
        rf"[1-9][0-9]{{0,2}}(?:(?:[,{_GROUP_SEPARATORS}][0-9]{{3}})++|(?:,[0-9]{{2}})+,[0-9]{{3}})"
    )
    return re.compile(rf"(?:[0-9]*+|{grouped})(?:\.[0-9]++)?")


def iter_numbers_reversed(text: str) -> Iterator[Number]:
    """Yield the numbers in `text`, last first. Skip names, dates, times and versions."""
    for line in reversed(normalize_digits(text).split("\n")):
        words, after = strip_markup(line).split(" "), ""
        while words:
            word = words.pop()
            if not _DIGITS.isdisjoint(word):
                if words and _GROUP.match(word):
                    word = _join_digit_groups(word, words)
                yield from _iter_word_numbers(word, words, after)
            after = f" {word[:_CONTEXT_CHARS]}{after}"[:_CONTEXT_CHARS]


def _iter_word_numbers(word: str, words: list[str], after: str) -> Iterator[Number]:
    """Yield the numbers in `word`, last first. `words` precede it and `after` follows it."""
    for token in reversed(list(_compile_token_pattern().finditer(word))):
        if token["formula"]:
            yield Number(token[0], None, ambiguity=UNSUPPORTED_NOTATION)
        elif token["digits"] and (number := _parse_token(token)):
            start, end = token.span()
            head = word[max(0, start - _CONTEXT_CHARS) : start]
            if words and not head and (mixed := _parse_mixed_number(words[-1], number)):
                head, number = mixed
                words.pop()
            before = " ".join([*words[-_CONTEXT_WORDS:], head])[-_CONTEXT_CHARS:]
            # The last item of `-1,2,3` does not have the first one's sign.
            before = before if number.text.endswith(token[0]) else ""
            yield _apply_affixes(number, before, word[end : end + _CONTEXT_CHARS] + after)


def _apply_affixes(number: Number, before: str, after: str) -> Number:
    prefix = parse_prefix(before)
    suffix = parse_suffix(after, prefix.currency)
    text = f"{prefix.text}{number.text}{suffix.text}"
    if (
        ambiguity := number.ambiguity or prefix.ambiguity or suffix.ambiguity
    ) or number.value is None:
        return Number(text, None, ambiguity=ambiguity)
    value = EXACT_CONTEXT.scaleb(number.value, suffix.power) if suffix.power else number.value
    negative = prefix.is_negative or suffix.is_negative
    return Number(text, value.copy_negate() if negative else value, suffix.units)


def _join_digit_groups(last: str, words: list[str]) -> str:
    """Join `last` to its digit groups, popped from `words`: `12 500`, not `100 200 300`."""
    index = len(words) - 1
    while (
        index > max(0, len(words) - _MAX_GROUPS)
        and len(words[index]) == 3
        and _GROUP.match(words[index])
    ):
        index -= 1
    if not (first := _FIRST_GROUP.fullmatch(words[index])):
        index += 1
    groups = [*words[index:], last]
    if not ((first and len(first[1]) < 3) or any(group[0] == "0" for group in groups[1:])):
        return last
    del words[index:]
    return "\u00a0".join(groups)


def _parse_token(token: re.Match[str]) -> Number | None:
    digits = token["digits"]
    numerator, slash, denominator = digits.partition("/")
    value = _parse_decimal(numerator)
    if slash:
        divisor = _parse_decimal(denominator)
        if value is None or not divisor:
            return None
        value = ROUNDED_CONTEXT.divide(value, divisor)
    elif value is None:
        if re.fullmatch(r"[1-9][0-9]{0,2}(?:\.[0-9]{3}){2,}+", digits):
            return Number(token[0], None, ambiguity=_AMBIGUOUS_POINTS)
        if "," not in digits or ":" in digits or "-" in digits:
            return None
        if digits.count(",") == 1 or "." in digits:
            return Number(token[0], None, ambiguity=_AMBIGUOUS_COMMA)
        last = digits.rpartition(",")[2]
        return Number(last, _parse_decimal(last))
    if token["exponent"]:
        value = EXACT_CONTEXT.scaleb(value, int(token["exponent"][1:]))
    return Number(token[0], value)


def _parse_decimal(digits: str) -> Decimal | None:
    if digits.isdigit():
        return Decimal(digits)
    return (
        Decimal(re.sub(f"[,{_GROUP_SEPARATORS}]", "", digits))
        if _compile_decimal_pattern().fullmatch(digits)
        else None
    )


def _parse_mixed_number(before: str, number: Number) -> tuple[str, Number] | None:
    """Parse a mixed number such as `2 1/2`. Also return the unused part of `before`."""
    if "/" not in number.text or number.value is None or not 0 < number.value < 1:
        return None
    if not (
        match := re.fullmatch(r"((?:.*[^0-9A-Za-z.,:/^])?)([0-9]++)", before[-_CONTEXT_CHARS:])
    ):
        return None
    return match[1], Number(
        f"{match[2]} {number.text}", EXACT_CONTEXT.add(Decimal(match[2]), number.value)
    )


def find_final_number(text: str) -> Number | None:
    """Return the marked number, else a closing spelled-out number, else the last number."""
    if marked := _find_marked_number(text):
        return marked
    last = next(iter_numbers_reversed(text), None)
    closing = text.rstrip()[-_MAX_SPELLED_CHARS:].rpartition("\n")[2]
    # If the text has digits, a word such as "one" is the result only if labelled as the answer.
    if last is None or "nswer" in closing:
        return _parse_spelled_number(closing, labelled=last is not None) or last
    return last


def _find_marked_number(text: str) -> Number | None:
    """Find the last non-empty `\\boxed{}`, or else the first line that is `#### NUMBER`."""
    if "\\boxed" in text or "\\fbox" in text:
        text = re.sub(r"\\boxed (-?[0-9][0-9.,]*+)", r"\\boxed{\1}", text)
        boxes = list(re.finditer(r"\\(?:boxed|fbox) ?\{(?![\s.…]*+\})", text))
        if boxes:
            return _parse_box(text, boxes[-1])._replace(marked=True)
    if "####" in text:
        for line in re.finditer(r"(?m)^ *+####(?!#) *+(.{1,100})$", text):
            content = strip_markup(normalize_digits(line[1])).strip()
            number = next(iter_numbers_reversed(content), None)
            if number and content.removesuffix("%").split() == number.text.split():
                return number._replace(marked=True)
    return None


def find_sole_number(text: str) -> Number | None:
    """Return the marked number, or else the only one, as in `$1,234.50` or `18 apples`."""
    return _find_marked_number(text) or _find_only_number(text)


def _find_only_number(text: str) -> Number | None:
    numbers = iter_numbers_reversed(text)
    if (last := next(numbers, None)) is None:
        return (
            _parse_spelled_number(text.strip(), labelled=False)
            if len(text) <= _MAX_SPELLED_CHARS
            else None
        )
    # For `1,2,3`, only the last item was parsed.
    return None if next(numbers, None) or f",{last.text}" in text else last


def _parse_box(text: str, box: re.Match[str]) -> Number:
    """Parse a box. Any content other than one number is unreadable, with no fallback."""
    end = _find_closing_brace(text, box.end())
    content = " ".join(text[box.end() : end or box.end() + 40].split())
    unreadable = Number(f"\\boxed{{{content}}}", None, ambiguity=UNSUPPORTED_NOTATION)
    # After `=`, a detached minus is a sign.
    result = "= " + content.rpartition("=")[2].rpartition("\\approx")[2].strip()
    if end is None or (number := _find_only_number(result)) is None:
        return unreadable
    if number.value is None:
        return number
    formula = " ".join(strip_markup(normalize_digits(re.sub(_LABEL, "", result))).split())
    remainder = formula.replace(" ".join(number.text.split()), "", 1).removeprefix("= +")
    if re.search(_EXPRESSION, remainder):
        return unreadable
    # A sign, currency, scale or unit may be outside the box.
    before = text[max(0, box.start() - 20) : box.start()].rpartition("\n")[2]
    # A digit before the box makes a minus an operator, but is never a group of its number.
    before = re.sub(r"\d", "0", before)
    after = re.split(r"[\d\n]", text[end + 1 : end + 41])[0]
    inside = re.sub("^([-−]) ", r"\1", result[2:])
    gap = " " if before[-1:].isalnum() else ""
    return next(iter_numbers_reversed(f"{before}{gap}{inside}{after}"), number)


def _find_closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"\\.|[{}]").finditer(text, start, start + _MAX_BOX_CHARS):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _parse_spelled_number(line: str, *, labelled: bool) -> Number | None:
    """Parse the English number that ends `line`, as in "There are twenty-one apples"."""
    line = re.sub("[*_`]", "", line)
    marker = r"\banswer(?: is:?|:) " if labelled else r"^|\b(?:is|are|was|were|equals) |[=:] "
    phrase = re.split(marker, line, flags=re.IGNORECASE)[-1].rstrip(".!")
    # The library reads "thousands" as 1000.
    if not re.fullmatch(r"(?i)(?!.*(?:hundred|thousand|illion)s)[a-z][a-z -]*+", phrase):
        return None
    digits = alpha2digit(phrase, "en", 0)
    # "One way" and "one moment" are not quantities.
    if not re.fullmatch(_SPELLED_NUMBER, digits) or re.fullmatch(r"1 \w+", digits):
        return None
    number = next(iter_numbers_reversed(digits), None)
    return number and number._replace(text=phrase)
