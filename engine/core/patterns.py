"""Users' regular expressions. They run under `regex`, which has a timeout, unlike `re`."""

import re
from functools import lru_cache

lazy import regex

from engine.core.exceptions import CallError, InvalidValueError
from engine.core.text import truncate_text

MAX_PATTERN_CHARS = 4096
MAX_UNROLLED = 100_000
# CPU time, so that load does not cause a timeout. The limit grows with the text length.
TIMEOUT_SECONDS = 0.25
TIMEOUT_SECONDS_PER_CHAR = 5e-7

_TOKEN = r"(?s)\{\s*([0-9]+)\s*(,?)[0-9\s]*\}|\\[xNpP]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|."
# Anchors, lookarounds and verbs: the syntax that makes a match depend on surrounding text.
_CONTEXT_SYNTAX = r"[$^]|\\[AZzbBGmM]|\(\*|\(\?(?![a-z-]*[:)])"


@lru_cache(maxsize=512)
def compile_pattern(pattern: str, ignore_case: bool = False) -> regex.Pattern[str]:
    """Compile `pattern`. Raise InvalidValueError if it is malformed or exceeds a limit."""
    if len(pattern) > MAX_PATTERN_CHARS:
        raise InvalidValueError(
            f"Is over the limit of {MAX_PATTERN_CHARS:,} characters per pattern.",
            code="too_long",
        )
    if _compute_unrolled_size(pattern) > MAX_UNROLLED:
        raise InvalidValueError(
            f"Its repeats multiply to more than {MAX_UNROLLED:,}. Reduce them.",
            code="pattern_too_large",
        )
    try:
        return regex.compile(pattern, regex.IGNORECASE if ignore_case else 0, cache_pattern=False)
    except RecursionError:
        raise InvalidValueError("Its groups are nested too deeply.", code="too_deep") from None
    except Exception as error:  # Some malformed patterns raise KeyError and the like.
        raise InvalidValueError(
            f"Is not a valid regular expression: {truncate_text(str(error))}.",
            code="invalid_pattern",
        ) from None


def _compute_unrolled_size(pattern: str) -> int:
    """Return the size of `pattern` with its required repeats expanded.

    Compilation expands them with no timeout: `(a{9999}){9999}` would take 30 GB.
    """
    groups, last = [0], 0
    for token in re.finditer(_TOKEN, pattern):
        if token[1] or token[0] == "+":
            copies = max(1, int(token[1]) + bool(token[2])) if token[1] else 2
            groups[-1] += last * (copies - 1)
            last *= copies
        elif token[0] == "(":
            groups.append(0)
            last = 0
        else:
            last = groups.pop() if token[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


def search_pattern(
    pattern: str, text: str, ignore_case: bool = False, full_match: bool = False
) -> regex.Match[str] | None:
    """Return the first match, or a match of all of `text`. Raise CallError on a timeout."""
    compiled_pattern = compile_pattern(pattern, ignore_case)
    timeout = TIMEOUT_SECONDS + len(text) * TIMEOUT_SECONDS_PER_CHAR
    try:
        # pos, endpos, concurrent, partial: by keyword they would double the cost of a search.
        return (compiled_pattern.fullmatch if full_match else compiled_pattern.search)(
            text, None, None, False, False, timeout
        )
    except TimeoutError, MemoryError:
        message = f"The pattern timed out after {timeout:.2f} s. Check it for nested quantifiers."
        raise CallError("timeout", message, retry=False) from None


def is_always_matching(pattern: str) -> bool:
    """Return True if `pattern` is certain to match the empty string in any context."""
    return not re.search(_CONTEXT_SYNTAX, pattern) and search_pattern(pattern, "") is not None


def escape_pattern(text: str) -> str:
    return regex.escape(text)
