"""The overridden JSON Schema keywords agree with jsonschema's own, and time out."""

import json
import re
from itertools import combinations

import pytest
from jsonschema import Draft202012Validator, _keywords, _legacy_keywords, _utils
from jsonschema.validators import validator_for

from engine.core.exceptions import CallError
from engine.core.json_schemas import build_validator, enforce_timeout

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"
INTEGER = {"type": "integer"}
HAS_A = {"properties": {"a": INTEGER}, "required": ["a"]}
HAS_B = {"properties": {"b": True}}
PREFIXED = {"patternProperties": {"^x": INTEGER, "2$": {"minimum": 5}}}
CLOSED = {"unevaluatedProperties": False}
ENTRIES = [("a", 1), ("a", "s"), ("b", 1), ("x1", 1), ("x2", 1), ("x3", "s"), ("y", {"b": 1})]
INSTANCES = [
    *("xa", "ax", 1, None, ["x1"]),
    *(dict(entries) for count in range(4) for entries in combinations(ENTRIES, count)),
]
BACKTRACKING_PATTERN, BACKTRACKING_INPUT = "^(a|aa)+$", "a" * 80 + "!"
BACKTRACKING_KEYS = {"patternProperties": {BACKTRACKING_PATTERN: {}}}


def list_errors(validator, instance):
    with enforce_timeout(0):
        errors = list(validator.iter_errors(instance))
    return sorted((error.json_path, str(error.schema_path), error.message) for error in errors)


def assert_same_errors_as_stock(schema):
    validator = build_validator(json.dumps(schema), False)
    stock_validator = validator_for(schema, default=Draft202012Validator)(schema)
    expected = [list_errors(stock_validator, instance) for instance in INSTANCES]

    assert [list_errors(validator, instance) for instance in INSTANCES] == expected
    assert any(expected)
    assert not all(expected)


@pytest.mark.parametrize("draft", [DRAFT_4, DRAFT_7, DRAFT_2020])
@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": "^x"},
        PREFIXED,
        {"properties": {"a": {}}, "additionalProperties": False},
        {"properties": {"a": {}}, "additionalProperties": False, **PREFIXED},
        {"additionalProperties": INTEGER, **PREFIXED},
        {"additionalProperties": True, **PREFIXED},
    ],
)
def test_pattern_keyword_matches_stock_validator(schema, draft):
    assert_same_errors_as_stock({"$schema": draft, **schema})


@pytest.mark.parametrize("draft", [DRAFT_2019, DRAFT_2020])
@pytest.mark.parametrize(
    "schema",
    [
        HAS_A | PREFIXED,
        {"unevaluatedProperties": INTEGER, **PREFIXED},
        {"allOf": [HAS_A, PREFIXED, True]},
        {"anyOf": [HAS_A, PREFIXED, False]},
        {"oneOf": [HAS_A, {"required": ["b"], **HAS_B}]},
        {"if": HAS_A, "then": PREFIXED, "else": HAS_B},
        {"if": HAS_A},
        {"not": {"not": HAS_B}},
        {"dependentSchemas": {"b": PREFIXED}, **HAS_B},
        {"allOf": [{"unevaluatedProperties": True}], **HAS_A},
        {"$ref": "#/$defs/x", "$defs": {"x": {"$ref": "#/$defs/y", **PREFIXED}, "y": HAS_B}},
        {
            "$id": "https://example.com/root",
            "$ref": "nested/x",
            "$defs": {"x": {"$id": "nested/x", "$ref": "#/$defs/y", "$defs": {"y": PREFIXED}}},
        },
    ],
)
def test_unevaluated_properties_matches_stock_validator(schema, draft):
    assert_same_errors_as_stock({"$schema": draft, **CLOSED, **schema})


@pytest.mark.parametrize(
    "schema",
    [
        {"$dynamicAnchor": "n", "properties": {"b": True, "y": {"$dynamicRef": "#n", **CLOSED}}},
        {"$schema": DRAFT_2019, "properties": {"b": True, "y": {"$recursiveRef": "#", **CLOSED}}},
        {"allOf": [{"additionalProperties": INTEGER}]},
        # `dependencies` exists only in the subschema's draft.
        {"allOf": [{"$schema": DRAFT_7, "dependencies": {"b": ["x1"]}, **HAS_B, **PREFIXED}]},
    ],
)
def test_draft_specific_keyword_matches_stock_validator(schema):
    assert_same_errors_as_stock(schema | CLOSED)


def test_additional_properties_are_evaluated_in_draft_2019():
    # The specification requires this. The stock validator for this draft rejects the instance.
    schema = {"$schema": DRAFT_2019, "additionalProperties": INTEGER, **CLOSED}

    assert list_errors(build_validator(json.dumps(schema), False), {"a": 1}) == []


@pytest.mark.parametrize(
    "wrap_schema",
    [
        lambda schema: schema,
        lambda schema: {"$schema": DRAFT_2019, **schema},
        lambda schema: {"$ref": "#/$defs/x", "$defs": {"x": schema}},
        lambda schema: {"$ref": "#/$defs/x", "$defs": {"x": {"$schema": DRAFT_2020, **schema}}},
        lambda schema: {"not": {"$schema": DRAFT_2019, "allOf": [schema]}},
    ],
    ids=["root", "draft_2019", "reference", "reference_with_draft", "subschema_with_draft"],
)
@pytest.mark.parametrize(
    "schema",
    [
        {"propertyNames": {"pattern": BACKTRACKING_PATTERN}},
        BACKTRACKING_KEYS,
        # Keywords run in order, so the first one is the one that times out.
        {"additionalProperties": False, **BACKTRACKING_KEYS},
        {**CLOSED, **BACKTRACKING_KEYS},
        {**CLOSED, "dependentSchemas": {BACKTRACKING_INPUT: BACKTRACKING_KEYS}},
    ],
)
def test_backtracking_pattern_times_out(schema, wrap_schema, monkeypatch):
    monkeypatch.setattr("engine.core.patterns.TIMEOUT_SECONDS", 0.002)
    validator = build_validator(json.dumps(wrap_schema(schema)), False)

    with pytest.raises(CallError) as raised:
        list_errors(validator, {BACKTRACKING_INPUT: 1})

    assert raised.value.error["type"] == "timeout"


def test_deadline_applies_in_subschema_that_declares_a_draft(monkeypatch):
    branch = {"items": {"$ref": "#/$defs/x"}}
    schema = {"$ref": "#/$defs/x", "$defs": {"x": {"$schema": DRAFT_7, "allOf": [branch, branch]}}}
    validator = build_validator(json.dumps(schema), False)
    monkeypatch.setattr("engine.core.json_schemas.TIMEOUT_SECONDS", 0.01)

    with pytest.raises(CallError) as raised:
        list_errors(validator, json.loads("[" * 40 + "]" * 40))

    assert raised.value.error["type"] == "timeout"


def test_jsonschema_is_not_modified():
    build_validator(json.dumps(PREFIXED), False)

    assert _keywords.re is _legacy_keywords.re is _utils.re is re
    assert validator_for({"$schema": DRAFT_2020}) is Draft202012Validator
    assert Draft202012Validator.evolve.__module__ == "jsonschema.validators"
