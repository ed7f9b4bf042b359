"""Properties common to every declarative code assertion type."""

import json
import re
from pathlib import Path

import pytest
import yaml

from engine.assertions import get_assertion_types, parse_assertion
from engine.assertions.base import NegatableAssertion
from engine.core.answers import Answer, Passage, Span, Trace
from engine.core.usage import Usage
from engine.plan import Case, Plan
from tests.support.assertions import get_scored_result

ROOT = Path(__file__).parents[3]
NEGATABLE_TYPES = {
    name: assertion_class
    for name, assertion_class in get_assertion_types().items()
    if issubclass(assertion_class, NegatableAssertion)
}
EXAMPLES = [
    {"type": "contains", "value": "0", "weight": 0, "threshold": 0, "when": {"tier": None}},
    {"type": "not_contains", "value": ["a", "x"], "position": "end", "negate": True},
    {"type": "exact_match", "value": ""},
    {"type": "edit_similarity", "value": "a", "max_distance": 0, "trim": False},
    {"type": "regex", "value": "x+", "full_match": True},
    {"type": "valid_json", "allow_fences": False},
    {"type": "json_field", "field": "a"},
    {"type": "json_field", "field": "a", "expected": None},
    {"type": "json_field", "field": "a", "expected": 0},
    {"type": "json_field", "field": "a", "expected": "absent"},
    {"type": "json_deep_compare", "expected": None},
    {"type": "json_deep_compare", "expected": {"a": None, "b": [0, False, "0", 1.5]}},
    {"type": "json_schema", "schema": {"const": None}},
    {"type": "numeric", "value": 0},
    {"type": "numeric", "min": 0, "max": 1.5},
    {"type": "length", "max": 0},
    {"type": "retrieved", "ids": [0]},
    {"type": "tools", "allowed": [], "max_calls": 0},
    {"type": "tools", "arguments": {"book": {"note": None}}},
    {"type": "budget", "max_cost_usd": 0, "max_turns": 0},
]
parametrize_examples = pytest.mark.parametrize("raw", EXAMPLES, ids=lambda raw: raw["type"])


def test_every_type_has_an_example_here():
    assert {raw["type"] for raw in EXAMPLES} == set(NEGATABLE_TYPES)


@parametrize_examples
def test_assertion_survives_serialization_round_trip(raw):
    assertion = parse_assertion(raw)
    case, plan = Case(id="a", assertions=[raw]), Plan(assertions=[raw])
    assert Case.model_validate_json(case.to_json()).assertions == [assertion]
    for options in ({}, {"mode": "json"}, {"exclude_none": True}, {"exclude_defaults": True}):
        stored = json.loads(json.dumps(plan.model_dump(**options)["assertions"]))
        assert Plan(assertions=stored).assertions == [assertion]
        assert parse_assertion(assertion.model_dump(**options)) == assertion


@parametrize_examples
def test_result_size_is_bounded_for_large_answer(raw):
    huge = "x" * 50_000
    spans = [Span(f"{n}{huge}", attributes={"tool_args": {"a": huge}}) for n in range(20)]
    answer = Answer(
        json.dumps({"a": huge}),
        usage=Usage(cost_usd=1),
        context=[Passage(huge, huge)],
        trace=Trace(spans=spans, metadata={"turn_count": 1}),
    )
    assert len(json.dumps(get_scored_result(answer, raw, metadata={"tier": None}))) < 2000


@pytest.mark.parametrize("name", NEGATABLE_TYPES)
def test_type_has_help_text_and_is_documented(name):
    assertion_class, manual = NEGATABLE_TYPES[name], (ROOT / "docs/assertions.md").read_text()
    assert assertion_class.__doc__
    assert f"`{name}`" in manual
    assert set(assertion_class.template_fields) <= set(assertion_class.model_fields)
    for field, schema in assertion_class.model_json_schema()["properties"].items():
        assert schema["description"]
        assert f"`{field}`" in manual


def test_the_manuals_examples_load():
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/assertions.md").read_text(), re.S)
    examples = [raw for block in blocks for raw in yaml.safe_load(block)["assertions"]]
    assert {type(parse_assertion(raw)) for raw in examples} == set(NEGATABLE_TYPES.values())
