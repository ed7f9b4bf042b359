"""`{{name}}` placeholders. Each is replaced once, and replacements are not rescanned.

Quoted text that starts with a brace is a literal: `{{'{{a|b}}'}}`.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from engine.core.text import to_text

# A name may contain spaces and hyphens, because spreadsheet columns are variables.
_NAME = r"\w[\w.-]*(?: +[\w.-]+)*"
_QUOTES = "'\""
_QUOTED = "|".join(rf"{mark}[{{}}][^{mark}]*{mark}" for mark in _QUOTES)
_PLACEHOLDER = re.compile(rf"\{{\{{ *({_NAME}|{_QUOTED}) *\}}\}}")
_BRACED = re.compile(r"\{\{([^{}]{1,300})\}\}")
# `\p{L}` and `\N{DASH}` are regex syntax.
_SINGLE_BRACED = re.compile(r"(?<!\\[pPN])\{ *+([^\W\d][\w .-]{0,200}+)\}")
_NEEDS_ESCAPE = re.compile(rf"\{{\{{|{_SINGLE_BRACED.pattern}")
_FILTERED = re.compile(r"[^\W\d][\w. -]*\|\s*[^\W\d]")


@lru_cache(maxsize=512)
def _split_template(template: str) -> tuple[str, ...]:
    return tuple(_PLACEHOLDER.split(template))


def render_template(
    template: str, variables: Mapping[str, Any], escape: Callable[[str], str] | None = None
) -> str:
    if "{{" not in template:
        return template
    parts = list(_split_template(template))
    for index in range(1, len(parts), 2):
        expression = parts[index]
        text = expression[1:-1] if expression[0] in _QUOTES else to_text(variables[expression])
        parts[index] = escape(text) if escape else text
    return "".join(parts)


def render_json(template: Any, variables: Mapping[str, Any]) -> Any:
    """Render every string inside a JSON value, so that no value can change its structure."""
    return map_templates(template, lambda text: render_template(text, variables))


def escape_template(value: Any) -> Any:
    """Return the template that renders as `value`, which is text or a JSON value."""
    return map_templates(value, lambda text: _NEEDS_ESCAPE.sub(r"{{'\g<0>'}}", text), "{")


def map_templates(value: Any, transform: Callable[[str], Any], marker: str = "{{") -> Any:
    """Apply `transform` to each string in the JSON `value` that contains `marker`."""
    if isinstance(value, str):
        return transform(value) if marker in value else value
    if isinstance(value, dict):
        return {key: map_templates(item, transform, marker) for key, item in value.items()}
    if isinstance(value, list):
        return [map_templates(item, transform, marker) for item in value]
    return value


def iter_placeholders(template: Any) -> Iterator[str]:
    """Yield the placeholder names in a string, or in the strings of a JSON value."""
    for text in _iter_strings(template):
        for expression in _split_template(text)[1::2]:
            if expression[0] not in _QUOTES:
                yield expression


def iter_invalid_placeholders(template: Any) -> Iterator[str]:
    """Yield the text between double braces that is not a placeholder and is not replaced."""
    return _search_literals(_BRACED, template)


def find_single_braced(template: Any) -> Iterator[str]:
    """Yield the names written as `{name}`, which is never filled in."""
    return _search_literals(_SINGLE_BRACED, template)


def _search_literals(pattern: re.Pattern[str], template: Any) -> Iterator[str]:
    for text in _iter_strings(template):
        for literal in _split_template(text)[::2]:
            yield from map(str.strip, pattern.findall(literal))


def has_filter_syntax(expression: str) -> bool:
    """Return whether `expression` uses another template language's filter: `name | lower`."""
    return bool(_FILTERED.match(expression))


def _iter_strings(template: Any) -> Iterator[str]:
    if isinstance(template, str) and "{" in template:
        yield template
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from _iter_strings(item)


def get_sole_placeholder(template: Any) -> str | None:
    """Return the name if `template` is exactly one placeholder, else None."""
    match = _PLACEHOLDER.fullmatch(template) if isinstance(template, str) else None
    return match[1] if match and match[1][0] not in _QUOTES else None
