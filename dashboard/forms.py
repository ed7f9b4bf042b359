"""Base classes of the dashboard's forms.

The fields of a `SpecForm` are derived from pydantic classes, which remain the only source of
validation rules. `FormOrigin` tracks the values that a form was rendered from, to merge concurrent
edits.
"""

import inspect
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from django import forms
from django.core import signing
from django.http import Http404, HttpRequest
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from dashboard import fields
from dashboard.fields import (
    ABSENT,
    StoredBooleanField,
    StoredChoiceField,
    StrippedTextField,
    format_json,
)
from engine.assertions import get_assertion_types
from engine.assertions.base import Assertion
from engine.core.credentials import map_fields
from engine.core.exceptions import ApplicationError, FieldPath, Problem
from engine.core.spec import TextOrJson, UnquotedScalar, validate_model

_KEY_VALUE_FIELDS = ("when", "metadata", "headers", "query")
# A string field uses a textarea unless it is listed here or has a maximum length.
_SINGLE_LINE_FIELDS = ("field", "min", "max", "url", "base_url", "version")
_IS_LIST_SUFFIX = "-is-list"
METHOD_LABELS = {"code": "Code", "judge": "Judge", "claims": "Claims", "human": "Human"}
# The value of a target choice is this prefix and the name of a registered target.
REGISTERED_PREFIX = "registered:"
_SIGNING_SALT = "dashboard.origins"

_LABEL_OVERRIDES = {
    "url": "URL",
    "usd": "(USD)",
    "ms": "(ms)",
    "seconds": "(seconds)",
    "api": "API",
    "pii": "PII",
    "id": "ID",
}


def format_field_label(name: str) -> str:
    """Format a field name as a label: `max_cost_usd` becomes `Max cost (USD)`."""
    text = " ".join(_LABEL_OVERRIDES.get(word, word) for word in name.split("_"))
    return text[:1].upper() + text[1:]


def _unwrap_types(annotation: Any) -> list[Any]:
    """Return the types in `annotation`, without NoneType and `Annotated` metadata."""
    if get_origin(annotation) is Annotated:
        return _unwrap_types(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [
            member_type for member in get_args(annotation) for member_type in _unwrap_types(member)
        ]
    return [] if annotation is NoneType else [annotation]


def _get_item_type(field_type: Any) -> Any:
    item_types = _unwrap_types(get_args(field_type)[0]) if get_origin(field_type) is list else []
    return item_types[0] if len(item_types) == 1 else None


def _has_max_length(value: Any) -> bool:
    """Return whether `value`, a field, type or constraint, contains a maximum length."""
    children = (
        (*value.metadata, value.annotation) if isinstance(value, FieldInfo) else get_args(value)
    )
    return hasattr(value, "max_length") or any(map(_has_max_length, children))


def _build_field(name: str, info: FieldInfo, original: Any, label: str) -> forms.Field:
    field_types = _unwrap_types(info.annotation)
    field_type = field_types[0] if len(field_types) == 1 else None
    default = None if info.is_required() or info.default_factory else info.default
    kwargs: dict[str, Any] = {"label": label, "help_text": info.description or ""}
    if field_type is bool and default is not None:
        return fields.StoredBooleanField(original, default=default, **kwargs)
    kwargs["required"] = info.is_required()
    if field_type is bool or get_origin(field_type) is Literal:
        options = {option: format_field_label(str(option)) for option in get_args(field_type)} or {
            True: "Yes",
            False: "No",
        }
        blank = "None" if default is None else options.pop(default)
        return fields.StoredChoiceField(
            ABSENT if original == default else original, options, blank=blank, **kwargs
        )
    if get_origin(_get_item_type(field_type)) is Literal:
        return fields.StoredMultipleChoiceField(
            original, list(get_args(_get_item_type(field_type))), default=default, **kwargs
        )
    if field_type in (int, float):
        return fields.NumberField(
            original, placeholder="" if default is None else str(default), **kwargs
        )
    if field_type is str and (name in _SINGLE_LINE_FIELDS or _has_max_length(info)):
        return fields.StrippedTextField(original, placeholder=default, **kwargs)
    if field_type is str or get_args(TextOrJson)[1] in info.metadata:
        return fields.StoredValueField(original, rows=3, placeholder=default, **kwargs)
    if _get_item_type(field_type) is str:
        return fields.LinesField(original, **kwargs)
    if _is_text_or_list(info):
        field_class = fields.LinesField if isinstance(original, list) else fields.StoredValueField
        return field_class(original, rows=2, **kwargs)
    return (fields.KeyValueField if name in _KEY_VALUE_FIELDS else fields.JsonValueField)(
        original, **kwargs
    )


def _is_text_or_list(info: FieldInfo) -> bool:
    field_types = _unwrap_types(info.annotation)
    return len(field_types) == 2 and field_types[0] is str and _get_item_type(field_types[1]) is str


class ServiceForm(forms.Form):
    """A form that shows the problems with which a service rejected its input."""

    def add_problems(self, problems: Iterable[Problem]) -> None:
        """Add each problem as a form error that has the problem's code."""
        for problem in problems:
            name, message = self.locate_problem(problem)
            self.add_error(name, forms.ValidationError(message, code=problem.code))

    def locate_problem(self, problem: Problem) -> tuple[str | None, str]:
        """Return the field that can fix `problem`, or None, and the message to show there."""
        if problem.field in self.fields and not problem.case:
            return problem.field, problem.message
        return None, str(problem)


class SpecForm(ServiceForm):
    """A form whose fields map to paths in a JSON value. `get_raw_config` assembles that value."""

    # An empty string is a valid stored value, so the browser must not reject it.
    use_required_attribute = False

    def __init__(self, data: Any = None, **kwargs: Any) -> None:
        super().__init__(data, **kwargs)
        self.paths: dict[str, FieldPath] = {}

    def add_field(self, path: FieldPath, field: forms.Field, name: str | None = None) -> None:
        name = name or "-".join(map(str, path))
        self.fields[name], self.paths[name] = field, path

    def add_model_fields(
        self,
        model: type[BaseModel],
        original: Mapping[str, Any] | None,
        *,
        parent_path: FieldPath = (),
        only: Collection[str] | None = None,
        skip: Collection[str] = (),
        label: str = "",
    ) -> None:
        """Add a form field for each field of `model`, recursing into nested models."""
        for attribute, info in model.model_fields.items():
            name = info.alias or attribute
            if name in skip or (only is not None and name not in only):
                continue
            value, field_types = (original or {}).get(name, ABSENT), _unwrap_types(info.annotation)
            if value is None and info.default is None:
                value = ABSENT
            title = format_field_label(f"{label} {name}".strip().replace(" ", "_"))
            if (
                len(field_types) == 1
                and isinstance(field_types[0], type)
                and issubclass(field_types[0], BaseModel)
            ):
                nested_value = None if value is ABSENT else value
                self.add_model_fields(
                    field_types[0], nested_value, parent_path=(*parent_path, name), label=title
                )
                continue
            field = _build_field(name, info, value, title)
            field.required &= not label
            self.add_field((*parent_path, name), field)
            if _is_text_or_list(info) and not getattr(field, "as_json", False):
                is_list_field = fields.StoredBooleanField(
                    isinstance(value, list), label="Treat each line as a list item"
                )
                self.fields["-".join(map(str, (*parent_path, name))) + _IS_LIST_SUFFIX] = (
                    is_list_field
                )

    def get_raw_config(self, exclude: Collection[str] = ()) -> dict[str, Any]:
        """Return the JSON value of a valid form, omitting empty fields and those in `exclude`."""
        config: dict[Any, Any] = {}
        for name, path in self.paths.items():
            if name not in exclude and (value := self._get_value(name)) is not ABSENT:
                parent = config
                for key in path[:-1]:
                    parent = parent.setdefault(key, {})
                parent[path[-1]] = value
        return config

    def _get_value(self, name: str) -> Any:
        value, is_list = self.cleaned_data[name], self.cleaned_data.get(name + _IS_LIST_SUFFIX)
        if is_list and isinstance(value, str):
            return fields.split_nonblank_lines(value)
        return "\n".join(value) if is_list is False and isinstance(value, list) else value

    def locate_problem(self, problem: Problem) -> tuple[str | None, str]:
        name, remaining_path = self._find_field(problem.path)
        return name, str(replace(problem, path=remaining_path, case=None))

    def _find_field(self, path: FieldPath) -> tuple[str | None, FieldPath]:
        for name, field_path in sorted(self.paths.items(), key=lambda item: -len(item[1])):
            if path[: len(field_path)] == field_path:
                return name, path[len(field_path) :]
        nested_names = (
            name
            for name, field_path in self.paths.items()
            if path and field_path[: len(path)] == path
        )
        first_name = next(nested_names, None)
        return first_name, () if first_name else path

    def select_fields(self, *root_names: str) -> list[forms.BoundField]:
        """Return the fields under the top-level keys `root_names`, in that order."""
        return [
            self[name]
            for root_name in root_names
            for name in self.fields
            if _get_root_name(name) == root_name
        ]

    def has_value_or_error(self, bound_fields: Iterable[forms.BoundField]) -> bool:
        """Return whether collapsing `bound_fields` would hide a stored value or an error."""
        return any(
            field.errors or getattr(field.field, "original", ABSENT) is not ABSENT
            for field in bound_fields
        )


def _get_root_name(name: str) -> str:
    return name.partition("-")[0]


_COMMON_ASSERTION_FIELDS = (
    "name",
    "weight",
    "threshold",
    "required",
    "allow_blank",
    "allow_truncated",
    "when",
)


@dataclass(frozen=True)
class AssertionType:
    name: str
    method: str
    help: str

    @property
    def is_editable(self) -> bool:
        """Whether an assertion of this type may be defined in the dashboard."""
        return self.name != "python"


def list_assertion_types() -> list[AssertionType]:
    """Return all assertion types, sorted by method and then by name."""
    types = [
        AssertionType(
            name, assertion_class.method, " ".join((inspect.getdoc(assertion_class) or "").split())
        )
        for name, assertion_class in get_assertion_types().items()
    ]
    return sorted(
        types,
        key=lambda assertion_type: (
            list(METHOD_LABELS).index(assertion_type.method),
            assertion_type.name,
        ),
    )


def get_editable_types() -> dict[str, AssertionType]:
    return {
        assertion_type.name: assertion_type
        for assertion_type in list_assertion_types()
        if assertion_type.is_editable
    }


class AssertionForm(SpecForm):
    """A form for any assertion type, rendered by suites/assertion_fields.html.

    After validation, `assertion` holds the result. `original` is the raw configuration being
    edited, and `skip` names fields to omit. Raises Http404 if the type is not editable.
    """

    assertion: Assertion

    def __init__(
        self,
        type_name: str,
        data: Any = None,
        *,
        original: Mapping[str, Any] | None = None,
        skip: tuple[str, ...] = (),
        **kwargs: Any,
    ) -> None:
        if type_name not in (editable_types := get_editable_types()):
            raise Http404("There is no such assertion type.")
        super().__init__(data, **kwargs)
        self.type, self._model = editable_types[type_name], get_assertion_types()[type_name]
        self.add_model_fields(self._model, original, skip=("type", *skip))
        # Field order: the checked value, the type's options, then the common fields.
        specific_names = [
            name
            for name in self.fields
            if _get_root_name(name) not in (*_COMMON_ASSERTION_FIELDS, "judge")
        ]
        specific_names.sort(key=lambda name: name in ("samples", "negate", "allow_fences"))
        self.order_fields([*specific_names, *_COMMON_ASSERTION_FIELDS])
        self._specific_names = specific_names
        for name in set(self._model.template_fields) & self.fields.keys():
            self.fields[name].help_text += " It may contain {{expected}} or any {{variable}}."

    @property
    def main_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in self._specific_names]

    @property
    def field_rows(self) -> list[tuple[bool, list[forms.BoundField]]]:
        """`main_fields` as (is_inline, fields) rows: text fields, short fields, then checkboxes."""
        checkboxes = [
            field
            for field in self.main_fields
            if isinstance(field.field, StoredBooleanField) and "-" not in field.name
        ]
        short_fields = [
            field
            for field in self.main_fields
            if isinstance(field.field, StrippedTextField | StoredChoiceField)
            and not field.field.required
        ]
        text_fields = [
            field for field in self.main_fields if field not in (*checkboxes, *short_fields)
        ]
        return [
            row
            for row in ((False, text_fields), (True, short_fields), (True, checkboxes))
            if row[1]
        ]

    @property
    def scoring_fields(self) -> list[forms.BoundField]:
        return self.select_fields("name", "weight", "threshold")

    @property
    def scope_fields(self) -> list[forms.BoundField]:
        return self.select_fields("required", "allow_blank", "allow_truncated", "when")

    @property
    def judge_fields(self) -> list[forms.BoundField]:
        return self.select_fields("judge")

    @property
    def has_judge(self) -> bool:
        return self.has_value_or_error(self.judge_fields)

    def clean(self) -> None:
        if not self.errors:
            try:
                self.assertion = validate_model(
                    self._model, {"type": self.type.name, **self.get_raw_config()}
                )
            except ApplicationError as error:
                self.add_problems(error.problems)


@dataclass(frozen=True)
class FormOrigin:
    """The values that a form was rendered from, so that a save applies only the user's edits.

    It is signed and sent in the hidden field `from`. `displayed` determines the form's fields and
    how each is parsed, regardless of later writes. It differs from `stored` if it includes unsaved
    changes.
    """

    stored: Any
    displayed: Any

    def to_signed_string(self) -> str:
        values = [self.stored] if self.displayed == self.stored else [self.stored, self.displayed]
        return signing.dumps(values, salt=_SIGNING_SALT, compress=True)

    def rebase(self, submitted: Any, current: Any) -> FormOrigin:
        """Return the origin after a conflict: `current` with the user's edits applied."""
        merged = merge_changes(self.stored, resolve_scalars(submitted), current)
        return FormOrigin(current, {} if merged is ABSENT else merged)


def read_origin(request: HttpRequest, stored: Any) -> FormOrigin:
    """Return the submitted form's origin, or a new origin for `stored` if there is none."""
    with suppress(signing.BadSignature):
        values = signing.loads(request.POST.get("from", ""), salt=_SIGNING_SALT)
        return FormOrigin(values[0], values[-1])
    return FormOrigin(stored, stored)


def describe_conflict(error: Exception, rebased: FormOrigin) -> dict[str, Any]:
    """Return the template context for suites/conflict.html."""
    return {
        "message": error,
        "stored": format_json(rebased.stored),
        "submitted": format_json(rebased.displayed),
    }


def resolve_scalars(value: Any) -> Any:
    """Convert `UnquotedScalar` text to typed values, so that numbers are not saved quoted."""
    return map_fields(
        value, lambda _, item: item.to_typed_value() if isinstance(item, UnquotedScalar) else item
    )


def merge_changes(base: Any, submitted: Any, current: Any) -> Any:
    """Merge JSON values three-way. If both sides changed a value, `submitted` takes precedence."""
    if submitted == base:
        return current
    if current == base:
        return submitted
    if not all(
        value in (None, ABSENT) or isinstance(value, dict) for value in (base, submitted, current)
    ):
        return submitted
    versions = [value if isinstance(value, dict) else {} for value in (base, submitted, current)]
    merged = {
        key: merge_changes(*(version.get(key, ABSENT) for version in versions))
        for key in versions[2] | versions[1]
    }
    return {key: value for key, value in merged.items() if value is not ABSENT} or ABSENT
