"""The base class and field types of user definitions, and their validation errors.

One class provides validation, the JSON Schema, forms and help. No error message includes an input
value, since it could be a secret.
"""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from engine.core.exceptions import FieldPath, InvalidInputError, InvalidValueError, Problem
from engine.core.limits import MAX_DEPTH, MAX_FIELD_CHARS, MAX_NAME_CHARS
from engine.core.text import find_closest, sanitize_text, truncate_text

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,300})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_BOOLEANS = {"true": True, "false": False}
Score = Annotated[float, Field(ge=0, le=100)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0, le=1e9)]

_MAX_PROBLEMS = 100
_MAX_LISTED_FIELDS = 20
# A union's tag, or pydantic's own name for a branch or a key: `<text>`, `list[str]`, `[key]`.
_NOT_A_FIELD = re.compile(r"<.*>|[a-z-]*\[.*\]")
_UNKNOWN_FIELD_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")


class UnquotedScalar(str):
    """An unquoted scalar from a file. Text fields keep its source text (`1.10`, `No`)."""

    __slots__ = ()

    def to_typed_value(self) -> str | int | float | bool:
        if number := _NUMBER.fullmatch(self):
            return float(self) if number[2] or number[3] else int(self)
        return _BOOLEANS.get(self.lower(), str(self))


def to_storable_text(text: str) -> str:
    if len(text) > MAX_FIELD_CHARS:
        message = f"Is over the limit of 4 MB ({MAX_FIELD_CHARS:,} characters) per field."
        raise InvalidValueError(message, code="too_long")
    return str(sanitize_text(text))


def to_storable(value: Any, depth: int = 0, *, reported: bool = False) -> Any:
    """Convert `value` to JSON that every database accepts. Raise ValueError past a limit.

    If a target `reported` the value, a number that JSON cannot represent is kept as text.
    """
    if isinstance(value, UnquotedScalar):
        value = value.to_typed_value()
    if isinstance(value, str):
        return to_storable_text(value)
    if depth >= MAX_DEPTH and isinstance(value, dict | list | tuple):
        message = f"Is nested deeper than the limit of {MAX_DEPTH}."
        raise InvalidValueError(message, code="too_deep")
    if isinstance(value, dict):
        return {
            to_storable_text(str(key)): to_storable(item, depth + 1, reported=reported)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [to_storable(item, depth + 1, reported=reported) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        if reported:
            return str(value)
        message = "Contains a number that is not finite. Put it in quotes to keep it as text."
        raise InvalidValueError(message, code="not_finite")
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        if reported:
            return str(value)
        message = "Contains an integer over 64 bits. Put it in quotes to keep it as text."
        raise InvalidValueError(message, code="integer_overflow")
    if value is None or isinstance(value, int | float):
        return value
    message = f"Contains a {type(value).__name__}, which is not a JSON value."
    raise InvalidValueError(message, code="not_json")


class Spec(BaseModel):
    # defer_build: a command builds only the validators that its suite uses.
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
    )


def _coerce_text(value: Any) -> Any:
    if isinstance(value, str):
        return to_storable_text(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, int | float) else value


def _coerce_text_or_json(value: Any) -> Any:
    return to_storable(value) if isinstance(value, dict | list) else _coerce_text(value)


def _reject_ratio(score: float) -> float:
    if 0 < score <= 1:
        message = f"Scores run from 0 to 100, not to 1. Did you mean {score * 100:g}?"
        raise InvalidValueError(message, code="ratio_as_score", suggestion=score * 100)
    return score


Text = Annotated[str, BeforeValidator(_coerce_text)]
Name = Annotated[
    str,
    Field(min_length=1, max_length=MAX_NAME_CHARS, pattern=r"\S"),
    BeforeValidator(_coerce_text),
]
Json = Annotated[Any, BeforeValidator(to_storable)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(to_storable)]
# A scalar is kept as its source text. A list or mapping stays structured.
TextOrJson = Annotated[Any, BeforeValidator(_coerce_text_or_json)]
# A passing score. A ratio such as 0.8 is rejected, because nearly any score would pass.
Threshold = Annotated[Score, AfterValidator(_reject_ratio)]

# For each problem code, its message and the pydantic error types that it covers.
_PROBLEM_KINDS = {
    "required": ("Is required. Add it.", "missing missing_argument"),
    "not_text": ("Must be text. Put it in quotes.", "string_type"),
    "invalid_unicode": ("Contains an invalid Unicode character. Retype it.", "string_unicode"),
    "not_boolean": ("Must be true or false.", "bool_type bool_parsing"),
    "not_integer": (
        "Must be a whole number.",
        "int_type int_parsing int_from_float int_parsing_size",
    ),
    "not_number": (
        "Must be a number, such as 1234.5, with no unit and no thousands separator.",
        "float_type float_parsing decimal_type decimal_parsing finite_number",
    ),
    "not_list": (
        "Must be a list, such as [a, b].",
        "list_type tuple_type set_type frozen_set_type",
    ),
    "not_mapping": (
        "Must be a mapping, such as {{key: value}}.",
        "dict_type model_type dataclass_type model_attributes_type",
    ),
    "greater_than": ("Must be more than {gt}.", "greater_than"),
    "greater_than_equal": ("Must be at least {ge}.", "greater_than_equal"),
    "less_than": ("Must be less than {lt}.", "less_than"),
    "less_than_equal": ("Must be at most {le}.", "less_than_equal"),
    "too_short": ("Must have at least {min_length} characters.", "string_too_short"),
    "too_long": ("Is over the limit of {max_length} characters. Shorten it.", "string_too_long"),
    "too_few_items": ("Must have at least {min_length} items.", "too_short"),
    "too_many_items": ("Is over the limit of {max_length} items.", "too_long"),
    "pattern_mismatch": ("Must match the pattern {pattern}.", "string_pattern_mismatch"),
    "invalid_variant": (
        "Is not one of the forms that this field takes.",
        "union_tag_invalid union_tag_not_found",
    ),
}
_CODES = {kind: code for code, (_, kinds) in _PROBLEM_KINDS.items() for kind in kinds.split()}


def validate_model[M: BaseModel](model: type[M], data: Any) -> M:
    """Validate `data` as `model`. Raise InvalidInputError with every problem."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidInputError(to_problems(error, model, data)) from None


def to_problems(
    error: ValidationError, model: type | None = None, data: Any = None
) -> list[Problem]:
    """Convert `error` to problems.

    `model` enables suggestions for unknown fields, and `data` narrows them to the right subclass.
    """
    problems = []
    for detail in error.errors(include_url=False)[:_MAX_PROBLEMS]:
        path = _get_error_path(detail)
        if detail["type"] in _UNKNOWN_FIELD_ERRORS:
            fields = _get_field_names(model, path[:-1], data)
            problems.append(build_unknown_field_problem(path, fields))
        else:
            problems.append(_build_problem(detail, path))
    return list(dict.fromkeys(problems))


def build_unknown_field_problem(path: FieldPath, fields: Iterable[str]) -> Problem:
    """Return the problem that the last step of `path` is not one of `fields`."""
    others = [field for field in fields if field != path[-1]]
    if suggestion := find_closest(str(path[-1]), others):
        message = f'Unknown field. Did you mean "{suggestion}"?'
    elif 0 < len(others) <= _MAX_LISTED_FIELDS:
        message = f"Unknown field. Remove it, or use one of: {', '.join(others)}."
    else:
        message = "Unknown field. Remove it."
    params = {"suggestion": suggestion, "choices": others}
    return Problem(message, path, code="unknown_field", params=params)


def _get_error_path(detail: ErrorDetails) -> FieldPath:
    steps = detail["loc"]
    field_steps = [step for step in steps if not _NOT_A_FIELD.fullmatch(str(step))]
    if detail["type"] in _UNKNOWN_FIELD_ERRORS and _NOT_A_FIELD.fullmatch(str(steps[-1])):
        field_steps.append(steps[-1])
    return tuple(
        step if isinstance(step, int) else truncate_text(sanitize_text(step))
        for step in field_steps
    )


def _build_problem(detail: ErrorDetails, path: FieldPath) -> Problem:
    kind, context, value = detail["type"], detail.get("ctx", {}), detail["input"]
    if kind in ("value_error", "assertion_error"):
        return Problem.from_error(context["error"], path)
    if kind in ("literal_error", "enum"):
        choices = re.findall(r"'([^']*)'", context["expected"])
        suggestion = find_closest(value, choices) if isinstance(value, str) else None
        message = "Must be " + str(context["expected"]).replace("'", '"') + "."
        message += f' Did you mean "{suggestion}"?' if suggestion else ""
        params = {"suggestion": suggestion, "choices": choices}
        return Problem(message, path, code="invalid_choice", params=params)
    if context.get("min_length") == 1 or context.get("pattern") == r"\S":
        return Problem("May not be empty.", path, code="empty")
    if value is None and kind.endswith("_type"):
        return Problem("Has no value. Give it one, or remove it.", path, code="null")
    if (code := _CODES.get(kind)) is None:
        return Problem(detail["msg"].removesuffix(".") + ".", path, code=kind)
    template, _ = _PROBLEM_KINDS[code]
    values = {name: _format_context_value(item) for name, item in context.items()}
    # The context of a union error has the tag, which is an input value.
    params = {name: item for name, item in context.items() if f"{{{name}}}" in template}
    return Problem(template.format_map(values), path, code=code, params=params)


def _format_context_value(value: Any) -> str:
    return f"{value:,.15g}" if isinstance(value, int | float) else str(value)


def _get_field_names(model: type | None, path: FieldPath, data: Any) -> list[str]:
    """Return the field names of every type that is valid at `path`."""
    kinds: list[Any] = [model]
    for step in path:
        kinds = [
            inner
            for kind in kinds
            for name, inner in _iter_members(kind, data)
            if name in (step, None)
        ]
        try:
            data = data[step]
        except LookupError, TypeError:
            data = None
    return list(
        dict.fromkeys(name for kind in kinds for name, _ in _iter_members(kind, data) if name)
    )


def _iter_members(kind: Any, data: Any) -> Iterator[tuple[str | None, Any]]:
    """Yield (name, type) for each field of `kind`. List and dict items have the name None."""
    if get_origin(kind) in (list, dict, tuple):
        yield None, get_args(kind)[-1 if get_origin(kind) is dict else 0]
    elif get_args(kind):
        for member in get_args(kind):
            yield from _iter_members(member, data)
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        for model in _get_variants(kind, data):
            for name, field in model.model_fields.items():
                yield field.alias or name, field.annotation
    elif isinstance(kind, type):
        yield from get_type_hints(kind).items()


def _get_variants(model: type[BaseModel], data: Any) -> list[type[BaseModel]]:
    """Return the subclass of `model` that `data["type"]` names, or else all subclasses."""
    if "type_name" in vars(model) or "type_name" not in model.__class_vars__:
        return [model]
    subclasses = [model]
    for member in subclasses:
        subclasses += member.__subclasses__()
    name = data.get("type") if isinstance(data, dict) else None
    return [
        subclass for subclass in subclasses if name and vars(subclass).get("type_name") == name
    ] or subclasses
