"""The query that scores one answer on several criteria."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from typing_extensions import TypedDict

from engine.context import AssertionContext
from engine.core.images import mark_images
from engine.core.template import iter_placeholders, render_template
from engine.core.text import to_text
from engine.judges.parsers import get_number, get_optional_text, get_required_text, require_object
from engine.judges.prompts import (
    INJECTION_WARNING,
    STRING_SCHEMA,
    Prompt,
    ReplySchema,
    Section,
    build_conversation_sections,
    build_numbered_sections,
    build_object_schema,
    iter_action_sections,
    render_sections,
)

# Also the field name in the reply, so that a 5 on one scale is not accepted for the other.
Scale = Literal["rating", "score"]

_RANGES = {"rating": "1-5", "score": "0-100"}
_SCHEMAS = {
    # The reason comes first, so that the model generates it before the number.
    "rating": build_object_schema(
        reason=STRING_SCHEMA,
        quote=STRING_SCHEMA,
        rating={"type": "integer", "enum": [1, 2, 3, 4, 5]},
    ),
    "score": build_object_schema(
        reason=STRING_SCHEMA, quote=STRING_SCHEMA, score={"type": "integer"}
    ),
}


class Criterion(NamedTuple):
    """One criterion.

    `text` may contain placeholders. `expected` and `context` override the case's for this criterion
    only.
    """

    scale: Scale
    text: str
    expected: str | None = None
    context: Sequence[str] | None = None


class CriterionScore(TypedDict):
    """The judge's result for one criterion. `value` is on the criterion's scale."""

    value: float
    reason: str
    quote: str


class _StaticCriterion(NamedTuple):
    """The part of a criterion that is the same in every case."""

    name: str
    scale: Scale
    text: str
    has_overrides: bool


class CriteriaQuery:
    def __init__(self, criteria: Mapping[str, Criterion], context: AssertionContext) -> None:
        self._criteria, self._context = criteria, context

    def build_prompt(self, names: Sequence[str]) -> Prompt:
        requested = [(name, self._criteria[name]) for name in names]
        static_criteria = tuple(
            _StaticCriterion(
                name,
                criterion.scale,
                criterion.text,
                criterion.expected is not None or criterion.context is not None,
            )
            for name, criterion in requested
        )
        instructions, schema, templated_criteria = _build_static_prompt(static_criteria)
        preface = "\n".join(
            prefix + render_template(text, mark_images(self._context.variables))
            for prefix, text in templated_criteria
        )
        return Prompt(
            instructions, render_sections(self._build_sections(requested), preface=preface), schema
        )

    def parse_value(self, name: str, value: Any) -> CriterionScore:
        fields = require_object(value)
        if self._criteria[name].scale == "rating":
            score = get_number(fields, "rating", 1, 5, is_integer=True)
        else:
            score = get_number(fields, "score", 0, 100)
        reason, quote = get_required_text(fields, "reason"), get_optional_text(fields, "quote")
        return {"value": score, "reason": reason, "quote": quote}

    def _build_sections(self, requested: list[tuple[str, Criterion]]) -> list[Section]:
        context = self._context
        sections = build_conversation_sections(context)
        if any(criterion.context is None for _, criterion in requested):
            sections += build_numbered_sections(
                "context", (passage.text for passage in context.passages)
            )
        if context.case.expected is not None and any(
            criterion.expected is None for _, criterion in requested
        ):
            sections.append(Section("expected", to_text(context.case.expected)))
        for name, criterion in requested:
            overrides = [("context", text) for text in criterion.context or ()]
            if criterion.expected is not None:
                overrides.append(("expected", criterion.expected))
            sections += [
                Section(tag, text, f" only_for={_format_key(name)}") for tag, text in overrides
            ]
        return [*sections, *iter_action_sections(context), Section("answer", context.output)]


@lru_cache(maxsize=256)
def _build_static_prompt(
    criteria: tuple[_StaticCriterion, ...],
) -> tuple[str, ReplySchema, list[tuple[str, str]]]:
    """Return the instructions, the schema, and the criteria that need rendering per case."""
    scales = sorted({criterion.scale for criterion in criteria})
    score_format = " or ".join(f'"{scale}":{_RANGES[scale]}' for scale in scales)
    # The example is deliberately not JSON: a weak model would copy it, and the copy would parse.
    parts = [
        f"Judge how well the answer meets each criterion; higher is better. {INJECTION_WARNING} "
        'Reply in JSON only, one key per criterion: {NAME:{"reason":WHY_IN_BRIEF,'
        f'"quote":EXACT_WORDS_OF_THE_ANSWER,{score_format}}}}}',
        "Criteria:",
    ]
    templated_criteria = []
    for name, scale, text, has_overrides in criteria:
        notes = [f"{scale} {_RANGES[scale]}"] if len(scales) > 1 else []
        if has_overrides:
            notes.append("data tagged only_for it replaces other data with that tag")
        prefix = _format_key(name) + (f" ({'; '.join(notes)}): " if notes else ": ")
        if any(iter_placeholders(text)):
            templated_criteria.append((f"Criterion {prefix}", text))
            text = "stated before the data."
        parts.append(prefix + render_template(text, {}))
    return (
        "\n".join(parts),
        build_object_schema(**{name: _SCHEMAS[scale] for name, scale, *_ in criteria}),
        templated_criteria,
    )


def _format_key(name: str) -> str:
    """Return `name` as a JSON string, as it must appear in the reply."""
    return to_text([name])[1:-1]
