"""Assertions on JSON answers."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, field_validator, model_serializer
lazy from jsonschema.exceptions import best_match

from engine.assertions.base import (
    MAX_LISTED_VALUES,
    NegatableAssertion,
    Normalize,
    compute_partial_score,
    create_evidence_error,
    create_unreadable_verdict,
)
from engine.context import AssertionContext
from engine.core.cases import CaseData
from engine.core.exceptions import CallError, InvalidValueError, Problem
from engine.core.json_schemas import build_validator, enforce_timeout
from engine.core.json_values import (
    ABSENT,
    LeafMismatch,
    compare_leaves,
    fill_template,
    format_json_value,
    is_json_equal,
    parse_cell,
    parse_json,
    strip_code_fence,
)
from engine.core.jsonpath import parse_path, resolve_path
from engine.core.results import Verdict
from engine.core.spec import Json, JsonObject, Text, to_storable
from engine.core.template import get_sole_placeholder, render_template
from engine.core.text import format_path, format_quoted, sanitize_text, truncate_text


class _JsonAssertion(NegatableAssertion):
    # True if the assertion tests whether the answer is JSON, so its negation accepts prose.
    is_format_check: ClassVar[bool] = False

    allow_fences: bool = Field(True, description="Accept JSON inside a Markdown code fence.")

    @abstractmethod
    def check_document(self, document: Any, context: AssertionContext) -> Verdict: ...

    def can_pass_truncated(self, context: AssertionContext) -> bool:
        # A document that parses is complete. Only a negated format check passes without one.
        return not (self.negate and self.is_format_check)

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        try:
            document = _parse_answer(context.output, self.allow_fences)
        except ValueError as error:
            reason = f"The answer is not JSON: {error}. Found {format_quoted(context.output)}."
            return (
                Verdict(0.0, reason) if self.is_format_check else create_unreadable_verdict(reason)
            )
        return self.check_document(document, context)


class ValidJson(_JsonAssertion):
    """The answer is JSON."""

    type_name = "valid_json"
    is_format_check = True

    def check_document(self, document: Any, context: AssertionContext) -> Verdict:
        return Verdict(100.0, "The answer is JSON.")


class JsonField(_JsonAssertion):
    """A field of the JSON answer equals a value. Without `expected`, it must only exist."""

    type_name = "json_field"
    template_fields = ("expected",)

    field: Text = Field(description="The field's path, such as ticket.id or parts[0].name.")
    expected: Json = Field(
        default_factory=lambda: ABSENT,
        exclude_if=lambda value: value is ABSENT,
        description="The expected value. Types must match, and a missing field equals null.",
    )
    normalize: Normalize = True

    @field_validator("field")
    @classmethod
    def _validate_path(cls, path: str) -> str:
        parse_path(path)
        return path

    @model_serializer(mode="wrap")
    def _serialize_null_expected(self, dump: Any) -> Any:
        """Keep `expected: null` under `exclude_none`, because it is a value to compare with."""
        return dump(self) | ({"expected": None} if self.expected is None else {})

    def check_document(self, document: Any, context: AssertionContext) -> Verdict:
        try:
            actual = resolve_path(document, self.field)
        except LookupError:
            if not _has_container_for_path(document, self.field):
                return _reject_shape(document)
            actual = ABSENT
        if self.expected is ABSENT:
            is_match, expected_text = actual is not ABSENT, "a value"
        else:
            expected = fill_template(self.expected, context.variables)
            is_match = is_json_equal(expected, None if actual is ABSENT else actual, self.normalize)
            expected_text = format_json_value(expected)
        location = truncate_text(self.field)
        reason = f"Expected {expected_text} at {location}, found {format_json_value(actual)}."
        return Verdict(100.0 if is_match else 0.0, reason)


class JsonDeepCompare(_JsonAssertion):
    """The JSON answer contains the expected values. Scores the percentage that match."""

    type_name = "json_deep_compare"
    template_fields = ("expected",)

    expected: Json = Field(
        description="The expected structure, or JSON text. Lists are compared by index."
    )
    allow_extra: bool = Field(True, description="Ignore fields and items that were not expected.")
    normalize: Normalize = True

    @field_validator("expected")
    @classmethod
    def _validate_expected(cls, expected: Any) -> Any:
        if isinstance(expected, str) and "{{" not in expected:
            _parse_json_text(expected)
        # The string "null" survives serialisation with `exclude_none`.
        return "null" if expected is None else expected

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        if isinstance(self.expected, str) and "{{" in self.expected:
            try:
                self._resolve_expected(variables)
            except ValueError as error:
                yield Problem.from_error(error, ("expected",))

    def _resolve_expected(self, variables: dict[str, Any]) -> Any:
        template = self.expected
        if not isinstance(template, str):
            return fill_template(template, variables)
        if name := get_sole_placeholder(template):
            value = variables[name]
            return _parse_expected_cell(value) if isinstance(value, str) else value
        # Parse before substitution if possible, so a quote in a variable cannot break the JSON.
        with suppress(ValueError):
            return fill_template(_parse_json_text(template), variables)
        return _parse_json_text(render_template(template, variables))

    def check_document(self, document: Any, context: AssertionContext) -> Verdict:
        try:
            expected = self._resolve_expected(context.variables)
        except ValueError as error:
            raise create_evidence_error(f"The case has no expected JSON. {error}") from None
        if (
            self.negate
            and isinstance(expected, dict | list)
            and type(document) is not type(expected)
        ):
            return _reject_shape(document)
        mismatches: list[LeafMismatch] = []
        matched = compare_leaves(
            expected, document, not self.allow_extra, mismatches, self.normalize
        )
        total = matched + len(mismatches)
        reason = f"{matched:,} of {total:,} values match."
        details: dict[str, Any] = {"matched": matched, "total": total}
        if not mismatches:
            return Verdict(100.0, reason, details)
        details["mismatches"] = [
            f"Expected {format_json_value(expected_value)} at {_format_path(path)}, "
            f"found {format_json_value(actual_value)}."
            for path, expected_value, actual_value in mismatches[:MAX_LISTED_VALUES]
        ]
        score = round(compute_partial_score(matched / total), 1)
        return Verdict(score, f"{reason} {details['mismatches'][0]}", details)


class JsonSchema(_JsonAssertion):
    """The answer is JSON that is valid against a JSON Schema."""

    model_config = ConfigDict(serialize_by_alias=True)
    type_name = "json_schema"
    is_format_check = True

    # The name `schema` is reserved by pydantic.
    definition: JsonObject = Field(
        alias="schema", description="The JSON Schema. Draft 2020-12, unless $schema names another."
    )
    # Omitted from dumps while true, so assertions stored without it compare as unchanged.
    check_formats: bool = Field(
        True, exclude_if=bool, description="Validate `format` keywords, such as date and email."
    )

    @field_validator("definition", mode="before")
    @classmethod
    def _parse_schema_text(cls, schema: Any) -> Any:
        return _parse_json_text(schema) if isinstance(schema, str) else schema

    @field_validator("definition")
    @classmethod
    def _validate_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        build_validator(json.dumps(schema), True)
        return schema

    def check_document(self, document: Any, context: AssertionContext) -> Verdict:
        validator = build_validator(json.dumps(self.definition), self.check_formats)
        errors = validator.iter_errors(document)
        try:
            with enforce_timeout(len(context.output)):
                first_errors = [best_match([error]) for error in islice(errors, MAX_LISTED_VALUES)]
        except RecursionError:
            message = "The answer, or the schema's references, nest too deeply to check."
            raise CallError("too_large", message, retry=False) from None
        if not first_errors:
            return Verdict(100.0, "The answer matches the schema.")
        messages = [
            f"At {_format_path(error.absolute_path)}: {_truncate_middle(error.message)}."
            for error in first_errors
        ]
        return Verdict(
            0.0, f"The answer does not match the schema. {messages[0]}", {"errors": messages}
        )


@lru_cache(maxsize=2)
def _parse_answer(answer: str, allow_fences: bool) -> Any:
    """Parse `answer`. Cached, because the assertions of one answer run consecutively."""
    return parse_json(strip_code_fence(answer) if allow_fences else answer)


@lru_cache(maxsize=8)
def _parse_json_text(text: str) -> Any:
    try:
        value = parse_json(strip_code_fence(text))
    except ValueError as error:
        raise InvalidValueError(
            f"{format_quoted(text)} is not valid JSON: {error}.", code="invalid_json"
        ) from None
    return to_storable(value)


def _parse_expected_cell(cell: str) -> Any:
    try:
        return _parse_json_text(cell)
    except ValueError:
        if isinstance(value := parse_cell(cell), str):
            raise
        return to_storable(value)


def _has_container_for_path(document: Any, path: str) -> bool:
    """Return whether `document` is the container type that the first step of `path` needs."""
    if isinstance(document, list):
        return parse_path(path)[0].removeprefix("-").isdigit()
    return isinstance(document, dict)


def _reject_shape(document: Any) -> Verdict:
    return create_unreadable_verdict(
        f"The answer is JSON, but has a different structure: {format_json_value(document)}."
    )


def _format_path(path: Any) -> str:
    return sanitize_text(truncate_text(format_path(path)))


def _truncate_middle(message: str) -> str:
    """Truncate the middle of a jsonschema `message`, which ends with the violated rule."""
    return sanitize_text(message if len(message) <= 160 else f"{message[:60]}…{message[-99:]}")
