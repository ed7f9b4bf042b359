"""Shared converter helpers: fail-closed placeholder assertions and template escaping."""

import re
from collections import Counter
from typing import Any

from pydantic import ConfigDict

from engine.assertions import get_assertion_types
from engine.core.exceptions import InvalidInputError, Problem
from engine.core.spec import Spec, validate_model
from engine.core.template import escape_template
from engine.core.text import to_text, truncate_text

Fields = dict[str, Any]

# No assertion has this type, so it is unavailable in every run until a user replaces it.
UNCONVERTED = "unconverted"
_TEMPLATE_BRACE = re.compile(r"\\\\|\\?\{(?=\{)|(?<!\\[pPN])\\?\{(?= *[^\W\d])")


class SourceModel(Spec):
    """Part of another tool's file. Unknown keys are kept in `model_extra`."""

    model_config = ConfigDict(extra="allow")


class ConversionError(Exception):
    """An item cannot be converted. The message is a sentence that gives the reason."""


def build_placeholder_assertion(name: str, reason: object, **fields: Any) -> Fields:
    name = truncate_text(name.strip(), 150) or UNCONVERTED
    return {"type": UNCONVERTED, "name": name, "why": str(reason), **fields}


def build_placeholder_note(item_label: str, reason: object) -> Problem:
    message = f"{item_label} is not converted, and stays as an unavailable assertion. {reason}"
    return Problem(message, code="not_converted")


def escape_assertion(assertion: Fields) -> Fields:
    """Return `assertion` with `{{name}}` escaped. Raise ConversionError if it is invalid."""
    assertion_class = get_assertion_types()[assertion["type"]]
    assertion = dict(assertion)
    for field in assertion_class.template_fields:
        if "{" not in to_text(value := assertion.get(field)):
            continue
        if assertion["type"] == "regex":
            assertion[field] = _TEMPLATE_BRACE.sub(_escape_regex_brace, str(value))
        else:
            assertion[field] = escape_template(value)
    parse_convertible(assertion_class, assertion)
    return assertion


def parse_convertible[M: Spec](model: type[M], value: Any, prefix: str = "") -> M:
    """Validate `value`, or raise ConversionError with `prefix` and the first problem."""
    try:
        return validate_model(model, value)
    except InvalidInputError as error:
        raise ConversionError(f"{prefix}{error.problems[0]}") from None


def _escape_regex_brace(match: re.Match[str]) -> str:
    return r"\x7b" if match[0].endswith("{") else match[0]


def deduplicate_names(items: list[Fields]) -> list[Fields]:
    """Return `items` with duplicate names numbered: `tone`, `tone_2`."""
    used_names: set[str] = set()
    repeat_counts: Counter[str] = Counter()
    result = []
    for item in items:
        name = base_name = item.get("name", "")
        while name and name in used_names:
            repeat_counts[base_name] += 1
            name = f"{base_name}_{repeat_counts[base_name] + 1}"
        used_names.add(name)
        result.append({**item, "name": name} if name else item)
    return result


def to_percent(ratio: float) -> float:
    score = round(ratio * 100, 9)
    return int(score) if score == int(score) else score


def drop_empty(**fields: Any) -> Fields:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}
