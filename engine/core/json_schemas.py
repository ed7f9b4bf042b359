"""Validation against users' JSON Schemas, with a timeout and no remote references."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime, time
from decimal import Decimal
from functools import cache, lru_cache, partial
from itertools import product
from time import monotonic, thread_time
from typing import Any, cast

lazy import attrs
lazy from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError
lazy from jsonschema.protocols import Validator
lazy from jsonschema.validators import extend, validator_for
lazy from referencing import Registry
lazy from referencing.exceptions import Unresolvable
lazy from referencing.jsonschema import specification_with

from engine.core.exceptions import CallError, InvalidValueError
from engine.core.json_values import parse_json, to_hashable
from engine.core.patterns import compile_pattern, search_pattern
from engine.core.text import format_path, format_quoted, suggest_closest, truncate_text
lazy from engine.core.numbers import EXACT_CONTEXT

# A validator, the keyword's value, the instance and the enclosing schema. The validator is untyped
# because jsonschema's protocol omits `descend`.
type _Keyword = Callable[[Any, Any, Any, Any], Any]

_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef")
# CPU time. Branching references can take exponential time on a short answer.
TIMEOUT_SECONDS = 1.0
TIMEOUT_SECONDS_PER_CHAR = 2e-5
# (wall clock, CPU clock). The CPU clock is slow to read and cannot expire before the wall clock.
_deadlines: ContextVar[tuple[float, float]] = ContextVar("deadlines")


@contextmanager
def enforce_timeout(character_count: int) -> Iterator[None]:
    """Set the deadline for validation in this block. Past it, validation raises CallError."""
    seconds = TIMEOUT_SECONDS + character_count * TIMEOUT_SECONDS_PER_CHAR
    token = _deadlines.set((monotonic() + seconds, thread_time() + seconds))
    try:
        yield
    finally:
        _deadlines.reset(token)


@lru_cache(maxsize=256)
def build_validator(schema_json: str, check_formats: bool) -> Validator:
    """Build a validator. Raise InvalidValueError if the schema is unusable."""
    schema = parse_json(schema_json)
    if not isinstance(schema.get("$schema", ""), str):
        raise InvalidValueError("$schema must be the URI of a JSON Schema draft.", code="not_text")
    draft: Any = validator_for(schema, default=Draft202012Validator)
    try:
        draft.check_schema(schema, format_checker=None)
    except SchemaError as error:
        location = truncate_text(format_path(error.absolute_path))
        message = truncate_text(error.message, 200)
        raise InvalidValueError(
            f"Invalid JSON Schema at {location}: {message}.",
            code="invalid_schema",
            location=location,
        ) from None
    if schema and not schema.keys() & (draft.VALIDATORS.keys() - {"format"}):
        hint = suggest_closest(next(iter(schema)), draft.VALIDATORS)
        message = f"The schema has no validation keyword, so any JSON would pass.{hint}"
        raise InvalidValueError(message, code="always_passes")
    _check_subschemas(schema, draft)
    format_checker = _build_format_checker() if check_formats else None
    # An empty registry cannot retrieve, so no $ref reaches the network or the disk.
    schema_validator = _extend_validator(draft)(
        schema, registry=Registry(), format_checker=format_checker
    )
    try:
        with enforce_timeout(0):
            list(schema_validator.iter_errors(None))
    except RecursionError, CallError:
        raise InvalidValueError(
            "The schema has a circular $ref that never terminates.", code="circular_reference"
        ) from None
    return schema_validator


@cache
def _build_format_checker() -> FormatChecker:
    """Build a checker with fixed formats: the default set depends on installed packages."""
    checker = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    # ISO 8601 rather than RFC 3339, since schemas made from Python types allow a local time.
    parsers: dict[str, Callable[[str], object]] = {
        "date-time": lambda text: ":" in text and datetime.fromisoformat(text.upper()),
        "time": lambda text: ":" in text and time.fromisoformat(text.upper()),
        "uri": re.compile(r"[A-Za-z][A-Za-z0-9+.-]*+:\S++").fullmatch,
    }
    for name, parser in parsers.items():
        checker.checks(name, ValueError)(partial(_is_valid_format, parser))
    return checker


def _is_valid_format(parser: Callable[[str], object], value: object) -> bool:
    return not isinstance(value, str) or bool(parser(value))


def _check_subschemas(schema: Any, draft: Any) -> None:
    """Check that every reachable pattern compiles and every reachable reference resolves."""
    dialect = specification_with(draft.ID_OF(draft.META_SCHEMA) or "")
    pending = [(schema, Registry().resolver_with_root(dialect.create_resource(schema)))]
    visited_ids = set()
    while pending:
        subschema, resolver = pending.pop()
        if id(subschema) in visited_ids or not isinstance(subschema, dict):
            continue
        visited_ids.add(id(subschema))
        for pattern in (*subschema.get("patternProperties", ()), subschema.get("pattern", "")):
            try:
                compile_pattern(str(pattern))
            except InvalidValueError as error:
                message = f"Pattern {format_quoted(str(pattern))}: {error}"
                raise InvalidValueError(message, code=error.code) from None
        for reference in (str(subschema[key]) for key in _REFERENCE_KEYWORDS if key in subschema):
            try:
                target = resolver.lookup(reference)
            except Unresolvable, ValueError, TypeError:
                hint = "Remote references are not fetched: define it under $defs."
                raise InvalidValueError(
                    f"$ref {format_quoted(reference)} is not in the schema. {hint}",
                    code="unresolved_reference",
                ) from None
            if not isinstance(target.contents, dict | bool):
                raise InvalidValueError(
                    f"$ref {format_quoted(reference)} does not resolve to a schema.",
                    code="invalid_reference",
                )
            pending.append((target.contents, target.resolver))
        children = dialect.create_resource(subschema).subresources()
        pending += [
            (child.contents, resolver.in_subresource(child))
            for child in children
            if isinstance(child.contents, dict)
        ]


@cache
def _extend_validator(draft: type[Validator]) -> type[Validator]:
    """Return a new class for `draft` in which every keyword and pattern has a timeout."""
    stock = draft.VALIDATORS
    keywords: dict[str, _Keyword] = {
        **stock,
        "multipleOf": _validate_multiple_of,
        "uniqueItems": _validate_unique_items,
        # The stock versions of these, and of unevaluatedProperties, use `re`, which has no timeout.
        "pattern": _validate_pattern,
        "patternProperties": _validate_pattern_properties,
        "additionalProperties": partial(_validate_additional, stock["additionalProperties"]),
    }
    if stock_keyword := stock.get("unevaluatedProperties"):
        keywords["unevaluatedProperties"] = partial(_validate_unevaluated, stock_keyword)
    wrapped = {name: _wrap_keyword(name, keyword) for name, keyword in keywords.items()}
    extended: Any = extend(draft, wrapped)  # type: ignore[no-untyped-call]
    stock_evolve = extended.evolve

    def evolve(self: Validator, **changes: Any) -> Any:
        validator = stock_evolve(self, **changes)
        validator_class: Any = type(validator)
        if validator_class is extended:
            return validator
        # For a subschema that declares $schema, jsonschema switches to that draft's stock class.
        fields = (item for item in attrs.fields(validator_class) if item.init)
        arguments = {item.alias: getattr(validator, item.name) for item in fields}
        return _extend_validator(validator_class)(**arguments)

    extended.evolve = evolve
    return cast("type[Validator]", extended)


def _wrap_keyword(name: str, keyword: _Keyword) -> _Keyword:
    """Return `keyword` with a deadline check, and with support for `_KeyCollector`."""
    is_reference = name in (*_REFERENCE_KEYWORDS, "$recursiveRef")

    def call_keyword(validator: Any, value: Any, instance: Any, schema: Any) -> Any:
        wall_deadline, cpu_deadline = _deadlines.get()
        if monotonic() > wall_deadline and thread_time() > cpu_deadline:
            message = "Schema validation timed out. Check the schema for $refs that branch."
            raise CallError("timeout", message, retry=False)
        if type(instance) is _KeyCollector and not is_reference:
            return instance.visit_keyword(validator, name, schema)
        return keyword(validator, value, instance, schema)

    return call_keyword


def _validate_multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[Exception]:
    # In binary floating point, 19.99 is not a multiple of 0.01.
    if validator.is_type(value, "number"):
        number = Decimal(str(value))
        if not number.is_finite() or EXACT_CONTEXT.remainder(number, Decimal(str(step))):
            yield ValidationError(f"{value!r} is not a multiple of {step}")


def _validate_unique_items(_: Any, is_unique: bool, value: Any, __: Any) -> Iterator[Exception]:
    # The stock keyword compares every pair of objects.
    if is_unique and isinstance(value, list) and len(set(map(to_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _validate_pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[Exception]:
    if isinstance(value, str) and not search_pattern(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _validate_pattern_properties(
    validator: Any, subschemas: dict[str, Any], value: Any, _: Any
) -> Iterator[Exception]:
    if isinstance(value, dict):
        for (pattern, subschema), key in product(subschemas.items(), value):
            if search_pattern(pattern, key):
                yield from validator.descend(value[key], subschema, path=key, schema_path=pattern)


def _validate_additional(
    stock_keyword: _Keyword, validator: Any, subschema: Any, value: Any, schema: Any
) -> Iterator[Exception]:
    if not isinstance(value, dict) or "patternProperties" not in schema:
        yield from stock_keyword(validator, subschema, value, schema)
        return
    patterns, properties = schema["patternProperties"], schema.get("properties", ())
    keys = [key for key in value if key not in properties and not _has_match(patterns, key)]
    if subschema is not False:
        for key in keys:
            yield from validator.descend(value[key], subschema, path=key)
    elif keys:
        yield ValidationError(
            f"{', '.join(map(repr, sorted(keys)))} {'does' if len(keys) == 1 else 'do'} "
            f"not match any of the regexes: {', '.join(map(repr, sorted(patterns)))}"
        )


def _validate_unevaluated(
    stock_keyword: _Keyword, validator: Any, subschema: Any, value: Any, _: Any
) -> Iterator[Exception]:
    if isinstance(value, dict):
        list(validator.iter_errors(collector := _KeyCollector(value)))
        # Given the evaluated keys as plain properties, the stock keyword matches no pattern.
        schema = {"properties": dict.fromkeys(collector.keys, True)}
        yield from stock_keyword(validator, subschema, value, schema)


@dataclass(slots=True)
class _KeyCollector:
    """Collects the keys of `instance` that a schema evaluates.

    It is validated in place of `instance`, so that jsonschema resolves references and scopes, for
    which it has no public API.
    """

    instance: dict[str, Any]
    keys: set[str] = field(default_factory=set)

    def visit_keyword(self, validator: Any, name: str, schema: dict[str, Any]) -> None:
        instance, value = self.instance, schema[name]
        subschemas = []
        match name:
            case "properties":
                self.keys.update(value)
            case "patternProperties":
                self.keys.update(key for key in instance if _has_match(value, key))
            case "additionalProperties" | "unevaluatedProperties":
                self.keys.update(
                    key for key in instance if _is_valid(validator, instance[key], value)
                )
            case "dependentSchemas":
                subschemas = [value[key] for key in value if key in instance]
            case "allOf" | "anyOf" | "oneOf":
                subschemas = [item for item in value if _is_valid(validator, instance, item)]
            case "if" if _is_valid(validator, instance, value):
                subschemas = [value, schema.get("then", True)]
            case "if":
                subschemas = [schema.get("else", True)]
        for subschema in subschemas:
            list(validator.descend(self, subschema))


def _has_match(patterns: Iterable[str], text: str) -> bool:
    return any(search_pattern(pattern, text) for pattern in patterns)


def _is_valid(validator: Any, instance: Any, subschema: Any) -> bool:
    return next(validator.descend(instance, subschema), None) is None
