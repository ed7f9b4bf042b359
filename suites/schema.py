"""The JSON Schema of a suite file, for editor completion and validation."""

import inspect
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema

from engine.assertions import get_assertion_types, parse_assertion
from engine.assertions.base import Assertion
from engine.core.spec import Spec, Text
from engine.plan import Case, Plan
from engine.providers.settings import JudgeSettings
from suites.suite_file import CaseFile, FileName, SuiteHeader
from suites.target_matrix import TargetMatrix

_PATH_SCHEMA = {"type": "string", "description": FileName.model_fields["file"].description}
_TEXT_VALIDATOR = Text.__metadata__[0].func  # type: ignore[attr-defined]


class _InputSchemaGenerator(GenerateJsonSchema):
    """Describes the input that the validators accept, which is wider than the field types."""

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        function = schema["function"]["function"]
        if function is parse_assertion:
            return {"$comment": "assertion"}
        inner_schema = super().function_before_schema(schema)
        if function is _TEXT_VALIDATOR and inner_schema.get("type") == "string":
            return {**inner_schema, "type": ["string", "number", "boolean"]}
        # A before-validator on a list field accepts a single item as a one-item list.
        if inner_schema.get("type") == "array":
            return {"anyOf": [inner_schema, inner_schema["items"]]}
        if schema["schema"]["type"] != "model-fields" and _can_parse_json_text(function):
            return {"anyOf": [inner_schema, {"type": "string"}]}
        return inner_schema

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        return {"anyOf": [self.generate_inner(choice) for choice in schema["choices"].values()]}

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        pattern = "^([Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF|[Tt]rue|TRUE|[Ff]alse|FALSE)$"
        return {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": pattern}]}

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return _allow_numeric_string(super().int_schema(schema))

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return _allow_numeric_string(super().float_schema(schema))

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _can_parse_json_text(function: Any) -> bool:
    """Return whether the validator `function` accepts a mapping encoded as JSON text."""
    try:
        return bool(function("{}") == {})
    except TypeError, ValueError:
        return False


def _allow_numeric_string(number_schema: JsonSchemaValue) -> JsonSchemaValue:
    return {
        **number_schema,
        "type": [number_schema["type"], "string"],
        "pattern": r"^[-+]?\.?\d[\d._eE+-]*$",
    }


def build_suite_schema(policy_schema: dict[str, Any]) -> dict[str, Any]:
    types = dict(sorted(get_assertion_types().items()))
    models: list[type[Spec]] = [
        SuiteHeader,
        Plan,
        Case,
        CaseFile,
        FileName,
        TargetMatrix,
        *types.values(),
    ]
    _, generated_schema = models_json_schema(
        [(model, "validation") for model in models], schema_generator=_InputSchemaGenerator
    )
    definitions = _insert_assertion_refs(generated_schema["$defs"])
    definitions["Assertion"] = _build_assertion_schema(types)
    definitions["Case"].pop("required")
    definitions["Case"]["properties"]["id"] = _allow_null(definitions["Case"]["properties"]["id"])
    judge = JudgeSettings.__name__
    definitions[judge] = {"anyOf": [{"type": "string"}, definitions[judge]]}
    prompts = definitions["ModelTarget"]["properties"]
    for key in ("prompt", "system"):
        prompts[key] = _build_union(prompts[key], _build_ref("FileName"))
    targets = _build_targets_schema(definitions)
    # The policy schema's references resolve against this root, so merge its definitions.
    policy = dict(policy_schema)
    definitions |= policy.pop("$defs", {})
    cases = [{"type": "array", "items": _build_ref("Case")}, _PATH_SCHEMA, _build_ref("CaseFile")]
    plan = definitions.pop("Plan")["properties"]
    plan["assertions"] = _build_union(plan["assertions"], _PATH_SCHEMA)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Evalworks suite",
        "type": "object",
        "properties": {
            "$schema": {"type": "string"},
            **definitions.pop("SuiteHeader")["properties"],
            **plan,
            "targets": _allow_null(targets),
            "cases": {"description": "The cases, or a case file.", "anyOf": cases},
            "policy": _allow_null(
                {
                    "description": "The policy that gates runs, or its file.",
                    "anyOf": [policy, _PATH_SCHEMA],
                }
            ),
        },
        "patternProperties": {"^x-": {}},
        "required": ["name", "cases"],
        "additionalProperties": False,
        "$defs": definitions,
    }


def _build_targets_schema(definitions: dict[str, Any]) -> dict[str, Any]:
    matrix_properties = definitions.pop("TargetMatrix")["properties"]
    model, *other_targets = (definitions[f"{kind}Target"] for kind in ("Model", "Http", "Python"))
    matrix_properties["prompts"] = {
        **matrix_properties["prompts"],
        "type": "array",
        "items": model["properties"]["prompt"],
    }
    model_requirements = [{"required": ["model"]}, {"required": ["models"]}]
    target_schemas = [
        {
            **model,
            "properties": model["properties"] | matrix_properties,
            "required": [],
            "oneOf": model_requirements,
        }
    ]
    target_schemas += [
        {
            **target_schema,
            "properties": target_schema["properties"] | {"name": matrix_properties["name"]},
        }
        for target_schema in other_targets
    ]
    description = "Several targets, instead of `target`. Each gets its own run of the same cases."
    return {
        "description": description,
        "type": "array",
        "minItems": 1,
        "items": {"anyOf": target_schemas},
    }


def _build_assertion_schema(types: dict[str, type[Assertion]]) -> dict[str, Any]:
    """Build the assertion schema. It allows unknown types, which are only a warning at load."""
    names = [
        {"const": name, "description": inspect.getdoc(assertion_class)}
        for name, assertion_class in types.items()
    ]
    return {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"anyOf": [*names, {"type": "string"}]}},
        "allOf": [
            {
                "if": {"required": ["type"], "properties": {"type": {"const": name}}},
                "then": _build_ref(assertion_class.__name__),
            }
            for name, assertion_class in types.items()
        ],
    }


def _insert_assertion_refs(schema: Any) -> Any:
    """Replace assertion markers with $ref, which pydantic rejects during generation."""
    if isinstance(schema, list):
        return [_insert_assertion_refs(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("$comment") == "assertion":
        return _build_ref("Assertion")
    return {key: _insert_assertion_refs(item) for key, item in schema.items()}


def _build_ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}


def _build_union(schema: dict[str, Any], alternative: dict[str, Any]) -> dict[str, Any]:
    return {"description": schema["description"], "anyOf": [schema, alternative]}


def _allow_null(schema: dict[str, Any]) -> dict[str, Any]:
    return _build_union(schema, {"type": "null"})
