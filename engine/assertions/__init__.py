"""The registry of assertion types, and the parser that selects a type by name."""

from functools import cache
from importlib import import_module
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, InstanceOf, PlainSerializer

from engine.assertions.base import ASSERTION_TYPES, Assertion, CodeAssertion
from engine.context import AssertionContext
from engine.core.exceptions import InvalidValueError, UnavailableError
from engine.core.results import Verdict
from engine.core.spec import to_storable
from engine.core.text import format_quoted, suggest_closest

# The modules that define types. A class registers itself when its module is imported. The names are
# only an index for fast start-up: a type that is not listed is found by importing every module.
TYPE_MODULES = frozendict(
    agent=("budget", "retrieved", "tools"),
    claims=("claim_pipeline",),
    human=("human",),
    judge=("llm_judge", "rubric_judge", "semantic_similarity"),
    numeric=("numeric",),
    python=("python",),
    safety=("false_confirmation", "pii"),
    structured=("json_deep_compare", "json_field", "json_schema", "valid_json"),
    text=("contains", "edit_similarity", "exact_match", "length", "not_contains", "regex"),
)


def get_assertion_types() -> dict[str, type[Assertion]]:
    """Return every type by name, in an order that does not depend on import order."""
    _import_all_type_modules()
    return dict(sorted(ASSERTION_TYPES.items(), key=lambda item: item[1].__module__))


def get_assertion_type(name: str) -> type[Assertion] | None:
    """Return the type called `name`. If it is indexed, import only its module."""
    if name not in ASSERTION_TYPES:
        if module := next((key for key, names in TYPE_MODULES.items() if name in names), None):
            import_module(f"{__name__}.{module}")
        else:
            _import_all_type_modules()
    return ASSERTION_TYPES.get(name)


@cache
def _import_all_type_modules() -> None:
    for module in TYPE_MODULES:
        import_module(f"{__name__}.{module}")


class UnknownAssertion(CodeAssertion):
    """An assertion of an unregistered type.

    It is reported as unavailable, because dropping it would weaken the gate.
    """

    model_config = ConfigDict(extra="allow")

    @property
    def error_message(self) -> str:
        hint = suggest_closest(self.type, get_assertion_types())
        if self.type.startswith("i") and "contains" in self.type:
            hint = ' Use "contains" with ignore_case: true.'
        return f"There is no assertion type {format_quoted(self.type)}.{hint}"

    def check_answer(self, context: AssertionContext) -> Verdict:
        raise UnavailableError("unsupported_metric", self.error_message)


def parse_assertion(raw: Any) -> Assertion:
    if isinstance(raw, Assertion):
        return raw
    if not isinstance(raw, dict):
        raise InvalidValueError(
            "Must be a mapping, such as {type: contains, value: refund}.", code="not_mapping"
        )
    if assertion_class := get_assertion_type(str(raw.get("type"))):
        return assertion_class.model_validate(raw)
    return UnknownAssertion.model_validate(to_storable(raw))


def _serialize_assertion(assertion: Assertion, info: Any) -> dict[str, Any]:
    return assertion.model_dump(mode="json", exclude_defaults=info.exclude_defaults)


AnyAssertion = Annotated[
    InstanceOf[Assertion], BeforeValidator(parse_assertion), PlainSerializer(_serialize_assertion)
]
