"""Conversion of promptfoo assertions, including sets, references, weights and judges."""

import csv
import json
import re
from typing import Any

from pydantic import Field

from engine.core.exceptions import InvalidInputError
from engine.core.limits import MAX_ASSERTIONS
from engine.core.spec import Amount, Text, to_storable
from engine.core.text import to_text, truncate_text
from suites.converters.base import (
    ConversionError,
    Fields,
    SourceModel,
    drop_empty,
    escape_assertion,
    to_percent,
)
from suites.converters.promptfoo.providers import ProviderConverter
from suites.converters.promptfoo.reader import (
    ConfigReader,
    SourceLocation,
    is_file_reference,
    list_entries,
    render_assertion_value,
)
from suites.files.documents import parse_document

_CONTAINS_TYPE = re.compile(r"(i?)contains(?:-(all|any))?")
_DRAFT_7 = "http://json-schema.org/draft-07/schema#"
_FACTUALITY_RUBRIC = (
    "Score 100 unless a fact in the answer disagrees with the expected answer, and 0 if one does. "
    "Saying less, saying more or other wording is not disagreement."
)
# Matches the regex tokens, outside character classes, that differ in JavaScript and Python.
_JS_TOKEN = re.compile(r"\[\^\]|\\.|\[(?:\\.|[^\]\\])*+\]?|[$.]", re.DOTALL)
TRANSFORMS = ("transform", "postprocess", "contextTransform")
_MAX_NESTING = 5
_TOOL_CALLS_REASON = (
    "A provider has tools, and promptfoo checks a reply's tool calls as JSON text. Use a tools "
    "assertion for the calls, or a text assertion for the text."
)
_CONTEXT_METRICS = {
    "context-faithfulness": "the answer's statements that the context supports",
    "context-recall": "the expected answer's statements that can be found in the context",
    "context-relevance": "the context's sentences that are needed to answer the question",
}
_UNSUPPORTED_TYPE_HINTS = {
    "javascript": "It is code. Rewrite it as a python assertion.",
    "python": "It is code with another signature. Rewrite it as a python assertion.",
    "similar": "It needs embeddings. The nearest is semantic_similarity, which a judge rates.",
    "answer-relevance": "It needs embeddings. The nearest is rubric_judge's relevance template.",
}
_PYTHON_TOKENS = {
    "$": r"\Z",
    ".": r"[^\n\r\u2028\u2029]",
    "[^]": r"[\s\S]",
    r"\s": r"(?u:\s)",
    r"\S": r"(?u:\S)",
}


def convert_check(assertion_type: str, value: Any, threshold: float | None) -> Fields:
    """Convert one assertion whose `value` has its variables substituted.

    Code checks score 0 or 100, as they score 0 or 1 in promptfoo. Raise ConversionError if there is
    no equivalent.
    """
    base_type = assertion_type.removeprefix("not-")
    if check := _convert_code_check(base_type, value, threshold):
        return check if base_type == assertion_type else check | {"negate": True}
    check = _convert_judged_check(base_type, value, threshold)
    # promptfoo ignores `not-` on factuality.
    if base_type != assertion_type and "factuality" not in base_type:
        raise ConversionError("A judged check cannot be negated. Negate its rubric instead.")
    return {"type": "rubric_judge", **check}


def _convert_code_check(assertion_type: str, value: Any, threshold: float | None) -> Fields | None:
    if contains_match := _CONTAINS_TYPE.fullmatch(assertion_type):
        check = {
            "type": "contains",
            "value": _parse_text_list(value) if contains_match[2] else _require_text(value),
        }
        return check | drop_empty(
            match=contains_match[2], ignore_case=bool(contains_match[1]) or None
        )
    match assertion_type:
        case "equals" if isinstance(value, dict | list):
            return _build_schema_assertion({"const": value})
        case "equals":
            return {"type": "exact_match", "value": _require_text(value)}
        case "starts-with":
            return {"type": "contains", "value": _require_text(value), "position": "start"}
        case "regex":
            pattern = _JS_TOKEN.sub(
                lambda token: _PYTHON_TOKENS.get(token[0], token[0]), _require_text(value)
            )
            return {"type": "regex", "value": f"(?a){pattern}"}
        case "is-json":
            return (
                _build_schema_assertion(_parse_schema(value))
                if value
                else {"type": "valid_json", "allow_fences": False}
            )
        case "levenshtein":
            max_distance = 5 if threshold is None else int(threshold)
            limits = {"max_distance": max_distance, "trim": False}
            return {"type": "edit_similarity", "value": _require_text(value), **limits}
        case "word-count":
            limits = value if isinstance(value, dict) else {"min": value, "max": value}
            bounds = drop_empty(min=limits.get("min"), max=limits.get("max"))
            return {"type": "length", "unit": "words", **bounds}
        case "cost":
            return {"type": "budget", "max_cost_usd": threshold}
        case "latency":
            return {"type": "budget", "max_latency_ms": threshold}
    return None


def _convert_judged_check(assertion_type: str, value: Any, threshold: float | None) -> Fields:
    if assertion_type == "llm-rubric":
        # promptfoo also requires the judge to say "pass", so a threshold below 0.5 has no effect.
        threshold_field = (
            {} if threshold is None or threshold < 0.5 else {"threshold": to_percent(threshold)}
        )
        return {"rubric": _require_text(value), **threshold_field}
    if assertion_type in ("factuality", "model-graded-factuality"):
        return {"rubric": _FACTUALITY_RUBRIC, "expected": _require_text(value)}
    if assertion_type in _CONTEXT_METRICS:
        percent_threshold = to_percent(0.5 if threshold is None else threshold)
        check = {
            "rubric": f"The score is the percentage of {_CONTEXT_METRICS[assertion_type]}.",
            "threshold": percent_threshold,
        }
        return check | (
            {"expected": _require_text(value)} if assertion_type == "context-recall" else {}
        )
    raise ConversionError(
        _UNSUPPORTED_TYPE_HINTS.get(assertion_type, "Evalworks has no equivalent assertion.")
    )


def _require_text(value: Any) -> str:
    if value is None:
        raise ConversionError("It has no value.")
    return to_text(value)


def _parse_text_list(value: Any) -> list[str]:
    if isinstance(value, list):
        return list(map(_require_text, value))
    try:
        items = next(csv.reader([_require_text(value)], skipinitialspace=True, strict=True), [])
    except csv.Error:
        raise ConversionError("Its value is not valid CSV. Write the items as a list.") from None
    return [item.strip() for item in items if item.strip()]


def _build_schema_assertion(schema: Fields) -> Fields:
    return {"type": "json_schema", "schema": schema, "allow_fences": False}


def _parse_schema(value: Any) -> Fields:
    try:
        if isinstance(value, str):
            value = to_storable(parse_document(value, "schema").value)
    except InvalidInputError, ValueError:
        value = None
    if not isinstance(value, dict):
        raise ConversionError("Its value is not a JSON Schema.")
    if '"format": "' in json.dumps(value):
        raise ConversionError("Its schema has a format, which is not checked here. Use a pattern.")
    return {"$schema": _DRAFT_7, **value}


class SourceAssertion(SourceModel):
    type: Text
    value: Any = None
    threshold: Amount | None = None
    weight: float = Field(1, ge=0, le=1e6)
    metric: Text | None = None
    provider: Any = None
    inner: Any = Field(None, alias="assert")


class AssertionConverter:
    """Converts the assertions of one test."""

    def __init__(
        self, reader: ConfigReader, providers: ProviderConverter, variables: Fields, options: Fields
    ) -> None:
        self._reader, self._providers = reader, providers
        self._variables, self._options = variables, options
        self._entry_count = 0

    def convert_entries(
        self, entries: list[tuple[Any, SourceLocation]], depth: int = 0
    ) -> list[Fields]:
        return [
            assertion
            for raw_assertion, location in entries
            for assertion in self._convert_entry(raw_assertion, location, depth)
        ]

    def _convert_entry(
        self, raw_assertion: Any, location: SourceLocation, depth: int
    ) -> list[Fields]:
        reader, self._entry_count = self._reader, self._entry_count + 1
        if self._entry_count > MAX_ASSERTIONS or depth > _MAX_NESTING:
            limit = f"{MAX_ASSERTIONS} assertions per test, nested {_MAX_NESTING} deep"
            raise reader.build_error(
                location, f"Exceeds the limit of {limit}.", "too_many_assertions"
            )
        try:
            raw_assertion = reader.resolve_ref(raw_assertion, location)
            if is_file_reference(raw_assertion):
                loaded_files = (
                    reader.read_value(path) for path in reader.find_files(raw_assertion, location)
                )
                return self.convert_entries(
                    [entry for loaded_file in loaded_files for entry in list_entries(*loaded_file)],
                    depth + 1,
                )
        except ConversionError as reason:
            return [reader.record_unconverted(location, "assertion", reason)]
        if isinstance(raw_assertion, list):
            return self.convert_entries(list_entries(raw_assertion, location), depth + 1)
        source = reader.parse_model(SourceAssertion, raw_assertion, location)
        try:
            checks = self._convert_assertion(source, location, depth)
        except ConversionError as reason:
            # Omit a webhook's value, because its URL can contain a token.
            value = None if source.type.endswith("webhook") else source.value
            checks = [
                reader.record_unconverted(location, source.type, reason, **drop_empty(value=value))
            ]
        return _split_weight(checks, source.weight)

    def _convert_assertion(
        self, source: SourceAssertion, location: SourceLocation, depth: int
    ) -> list[Fields]:
        settings = self._options | (source.model_extra or {})
        if any(settings.get(key) for key in TRANSFORMS):
            raise ConversionError("It reads an answer that code has transformed.")
        if source.type == "assert-set":
            if source.threshold is not None:
                raise ConversionError("A set with its own threshold has no equivalent.")
            return self.convert_entries(list_entries(source.inner, location / "assert"), depth + 1)
        check = convert_check(source.type, self._resolve_value(source, location), source.threshold)
        if self._providers.has_tools and check["type"] not in ("budget", "rubric_judge"):
            raise ConversionError(_TOOL_CALLS_REASON)
        if check["type"] == "rubric_judge":
            check |= self._build_judge_fields(source, settings, location)
        name = truncate_text(source.metric.strip(), 150) if source.metric else None
        return [escape_assertion({"type": check["type"], **drop_empty(name=name or None), **check})]

    def _resolve_value(self, source: SourceAssertion, location: SourceLocation) -> Any:
        if source.type.removeprefix("not-") in ("javascript", "python"):
            return None
        if isinstance(source.value, list):
            return [
                self._resolve_item(item, item_location)
                for item, item_location in list_entries(source.value, location / "value")
            ]
        return self._resolve_item(source.value, location / "value")

    def _resolve_item(self, value: Any, location: SourceLocation) -> Any:
        if is_file_reference(value):
            return self._reader.resolve_file(value, location)
        return render_assertion_value(value, self._variables) if isinstance(value, str) else value

    def _build_judge_fields(
        self, source: SourceAssertion, settings: Fields, location: SourceLocation
    ) -> Fields:
        if settings.get("rubricPrompt") or settings.get("factuality"):
            raise ConversionError(
                "It has a grading prompt or scale of its own. Put it in a rubric."
            )
        if source.type.startswith("context-") and not self._variables.get("context"):
            raise ConversionError("The test has no context variable.")
        if provider := source.provider or settings.get("provider"):
            return {"judge": self._providers.convert_judge(provider, location)}
        self._reader.add_note(
            self._reader.root,
            "Some assertions have no judge. Set `judge` in the suite.",
            "no_judge",
        )
        return {}


def _split_weight(checks: list[Fields], weight: float) -> list[Fields]:
    """Split `weight` among `checks`. A check with zero weight is not required."""
    total_weight = sum(check.get("weight", 1) for check in checks)
    result = []
    for check in checks:
        check_weight = weight * check.get("weight", 1) / total_weight if total_weight else 0
        other_fields = {key: value for key, value in check.items() if key != "weight"}
        check_weight = int(check_weight) if check_weight == int(check_weight) else check_weight
        weight_field = {} if check_weight == 1 else {"weight": check_weight}
        result.append(other_fields | weight_field | ({} if check_weight else {"required": False}))
    return result
