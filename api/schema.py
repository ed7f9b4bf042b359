"""Generates and serves the OpenAPI schema.

Components derive from the pydantic classes and JSON Schema files that define them.
"""

import inspect
import threading
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import orjson
from django.contrib.auth.decorators import login_not_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe
from drf_spectacular.drainage import warn
from drf_spectacular.extensions import OpenApiSerializerExtension
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.plumbing import ComponentIdentity, ResolvedComponent
from drf_spectacular.utils import OpenApiParameter
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from api.serializers.base import COMPONENT_PREFIX, SHARED_REF_KEY, ErrorReply
from engine.assertions import UnknownAssertion, get_assertion_types, parse_assertion
from engine.plan import Case
from policies.validators import build_policy_schema, get_rule_types

Schemas = dict[str, Any]
# These lists grow with the case count, so only an export includes them.
_CASE_LISTS = {"unavailable_cases", "case_agreement", "timed_out_case_ids", "error_case_ids"}
_ERROR_RESPONSE = {
    "description": "The request was rejected. Nothing was stored or started.",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorReply"}}},
}
_generation_lock = threading.Lock()
# Any other definition in report.schema.json keeps its name, capitalized.
_REPORT_COMPONENT_NAMES = {
    "error": "Failure",
    "rule": "RuleResult",
    "result": "AssertionResult",
    "review": "ResultReview",
    "sample": "SampleResult",
    "case": "CaseResult",
}


class _ComponentSchemaGenerator(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        if schema["function"]["function"] is parse_assertion:
            return {SHARED_REF_KEY: "Assertion"}
        return super().function_before_schema(schema)

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [self.generate_inner(choice) for choice in schema["choices"].values()]}

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        """Keep only scalar defaults. Generated clients send defaults, and fail on nested ones."""
        inner = self.generate_inner(schema["schema"])
        if isinstance(default := schema.get("default"), bool | int | float):
            return inner | {"default": default}
        return inner

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def build_model_schemas(model: type[BaseModel]) -> Schemas:
    """Return the schema of `model` and of each model that it references, by name."""
    template = COMPONENT_PREFIX + "{model}"
    schema = model.model_json_schema(
        ref_template=template, schema_generator=_ComponentSchemaGenerator
    )
    return {**schema.pop("$defs", {}), model.__name__: schema}


def build_shared_schemas() -> Schemas:
    case = build_model_schemas(Case)
    # `id` is optional on input: a missing one is derived from the case's content.
    del case["Case"]["required"]
    return case | _build_assertion_schemas() | _build_policy_schemas() | _build_report_schemas()


def _build_assertion_schemas() -> Schemas:
    types = get_assertion_types()
    schemas, refs = _build_union_schemas({name: types[name] for name in sorted(types)}, "Assertion")
    unknown = {
        "type": "object",
        "description": inspect.getdoc(UnknownAssertion),
        "required": ["type"],
        "properties": {"type": {"type": "string"}},
    }
    refs.append({SHARED_REF_KEY: "UnknownAssertion"})
    return schemas | {"UnknownAssertion": unknown, "Assertion": {"anyOf": refs}}


def _build_policy_schemas() -> Schemas:
    (schemas, refs), policy = _build_union_schemas(get_rule_types(), "Rule"), build_policy_schema()
    policy["properties"]["rules"]["items"] = {"oneOf": refs}
    return schemas | {"PolicyDefinition": policy}


def _build_union_schemas(
    models: Mapping[str, type[BaseModel]], suffix: str
) -> tuple[Schemas, list[Any]]:
    """Return the schemas of `models`, which are discriminated by `type`, and their references."""
    schemas: Schemas = {}
    refs = []
    for type_name, model in models.items():
        model_schemas = build_model_schemas(model)
        name = type_name.title().replace("_", "") + suffix
        schema = model_schemas.pop(model.__name__) | {"title": name}
        schema["properties"]["type"] = {"type": "string", "const": type_name}
        schemas |= model_schemas | {name: schema}
        refs.append({SHARED_REF_KEY: name})
    return schemas, refs


def _build_report_schemas() -> Schemas:
    text = files("runs.reports").joinpath("report.schema.json").read_text("utf-8")
    names = {
        definition_name: _REPORT_COMPONENT_NAMES.get(definition_name, definition_name.title())
        for definition_name in orjson.loads(text)["$defs"]
    }
    for definition_name, name in names.items():
        text = text.replace(f'"#/$defs/{definition_name}"', f'"{COMPONENT_PREFIX}{name}"')
    text = text.replace("#/$defs/result/properties/evaluator", f"{COMPONENT_PREFIX}Evaluator")
    report = orjson.loads(text) | {"title": "Report"}
    del report["$schema"]
    schemas = {
        names[definition_name]: schema for definition_name, schema in report.pop("$defs").items()
    }
    result = schemas["AssertionResult"]["properties"]
    schemas["Evaluator"], result["evaluator"] = result["evaluator"], {SHARED_REF_KEY: "Evaluator"}
    for part in (schemas["Summary"]["properties"][name] for name in ("judge", "live")):
        part["required"] = [name for name in part["required"] if name not in _CASE_LISTS]
    return schemas | {"Report": report}


def normalize_document(document: dict[str, Any]) -> Any:
    """Convert shared references to `$ref`, and rewrite constructs that break client generators."""
    schemas = document["components"]["schemas"]
    # A root model is only an alias of a shared definition.
    aliases = {
        name: schema[SHARED_REF_KEY] for name, schema in schemas.items() if SHARED_REF_KEY in schema
    }
    for name in aliases:
        del schemas[name]

    def normalize_schema(schema: Any) -> Any:
        if isinstance(schema, list):
            return [normalize_schema(item) for item in schema]
        if not isinstance(schema, dict):
            return schema
        normalized = {key: normalize_schema(item) for key, item in schema.items()}
        if name := normalized.pop(SHARED_REF_KEY, None) or normalized.get("$ref", "").removeprefix(
            COMPONENT_PREFIX
        ):
            normalized["$ref"] = COMPONENT_PREFIX + aliases.get(name, name)
        if normalized.get("type") in ("array", ["array", "null"]):
            normalized.setdefault("items", {})
        if normalized.get("const") is True:
            del normalized["const"]
            normalized["type"] = "boolean"
        return normalized

    return normalize_schema(document)


class PydanticSerializerExtension(OpenApiSerializerExtension):  # type: ignore[no-untyped-call]
    """Replaces drf-spectacular's extension, which describes a model's output, not its input."""

    target_class = BaseModel
    match_subclasses = True
    priority = 1

    def get_name(self, auto_schema: Any, direction: Any) -> str:
        return str(self.target.__name__)

    def get_identity(self, auto_schema: Any, direction: Any) -> ComponentIdentity:
        """Return an identity based on content, so that only conflicting schemas cause a warning."""
        schema = build_model_schemas(self.target)[self.target.__name__]
        return ComponentIdentity(schema)  # type: ignore[no-untyped-call]

    def map_serializer(self, auto_schema: Any, direction: Any) -> Any:
        schemas = build_model_schemas(self.target)
        target_schema = schemas.pop(self.target.__name__)
        for name, schema in schemas.items():
            identity = ComponentIdentity(schema)  # type: ignore[no-untyped-call]
            component = ResolvedComponent(name, ResolvedComponent.SCHEMA, schema, identity)  # type: ignore[no-untyped-call]
            auto_schema.registry.register_on_missing(component)
        return target_schema


def finalize_document(result: dict[str, Any], **_: Any) -> Any:
    """Add the shared definitions and the 4XX response of every operation, then normalize."""
    schemas = result["components"]["schemas"]
    for name, schema in (build_shared_schemas() | build_model_schemas(ErrorReply)).items():
        if schemas.setdefault(name, schema) != schema:
            warn(f"Two different classes are named {name}. Rename one.")
    result["components"]["schemas"] = dict(sorted(schemas.items()))
    for methods in result["paths"].values():
        for operation in methods.values():
            operation["responses"]["4XX"] = _ERROR_RESPONSE
            if "requestBody" in operation:
                operation["requestBody"]["required"] = True
    return normalize_document(result)


def build_query_parameters(model: type[BaseModel]) -> list[OpenApiParameter]:
    schema = model.model_json_schema()
    return [
        OpenApiParameter(
            name,
            _build_parameter_schema(field, schema.get("$defs", {})),
            description=field.get("description", ""),
            required=name in schema.get("required", ()),
        )
        for name, field in schema["properties"].items()
    ]


def _build_parameter_schema(field: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of `field` without null: a query parameter is omitted instead."""
    field = field | field.get("anyOf", [{}])[0]
    field |= definitions.get(field.get("$ref", "").rpartition("/")[2], {})
    excluded_keys = ("anyOf", "$ref", "title", "description")
    return {
        key: value
        for key, value in field.items()
        if key not in excluded_keys and value not in (None, "", [])
    }


@cache
def _generate_document() -> bytes:
    return orjson.dumps(SchemaGenerator().get_schema(public=True))  # type: ignore[no-untyped-call]


@login_not_required
@require_safe
def show_schema(request: HttpRequest) -> HttpResponse:
    """Return the OpenAPI schema. It contains no stored data, so it requires no token."""
    with _generation_lock:
        return HttpResponse(_generate_document(), content_type="application/json")


@login_not_required
@require_safe
def show_docs(request: HttpRequest) -> HttpResponse:
    return render(request, "api/docs.html")
