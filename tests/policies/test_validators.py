import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.validators import (
    STARTER_POLICY,
    build_policy_schema,
    find_policy_problems,
    get_rule_types,
    is_same_policy,
)
from tests.support.runs import build_pass_rate_policy, build_policy

RATE = {"type": "overall_pass_rate", "minimum": 0.5}


@pytest.mark.parametrize(
    ("definition", "field"),
    [
        ([], ""),
        ({"rules": [{"id": "a", **RATE}]}, "schema_version"),
        (build_policy(RATE) | {"schema_version": True}, "schema_version"),
        (build_policy(RATE) | {"schema_version": 99}, "schema_version"),
        (build_policy(RATE) | {"name": "extra"}, "name"),
        (build_policy(), "rules"),
        (build_policy(*[RATE] * 51), "rules"),
        (build_policy(RATE | {"id": " "}), "rules[0].id"),
        (build_policy(RATE | {"id": "a"}, RATE | {"id": "a"}), "rules[1].id"),
        (build_policy(RATE | {"type": "overall_pass"}), "rules[0].type"),
        (build_policy({"type": "safety_findings", "maximum": 5}), "rules[0].type"),
        (build_policy(RATE | {"maximum": 1}), "rules[0].maximum"),
        (build_pass_rate_policy(95), "rules[0].minimum"),
        (build_pass_rate_policy("0.9"), "rules[0].minimum"),
        (build_pass_rate_policy(True), "rules[0].minimum"),
        (build_pass_rate_policy(float("nan")), ""),
        (build_policy(RATE | {"type": "metadata_pass_rate", "metadata": {}}), "rules[0].metadata"),
        (
            build_policy({"type": "evaluator_score", "metric": "regex", "minimum": 101}),
            "rules[0].minimum",
        ),
        (build_policy({"type": "total_cost_usd", "maximum": -1}), "rules[0].maximum"),
        (build_policy({"type": "average_latency_ms"}), "rules[0].maximum"),
        (build_policy(RATE | {"id": "x" * 100_000}), ""),
    ],
)
def test_invalid_definition_reports_field(definition, field):
    assert [problem.field for problem in find_policy_problems(definition)] == [field]


def test_starter_policy_and_examples_are_valid():
    examples = [
        {"type": name, **rule_class.example} for name, rule_class in get_rule_types().items()
    ]

    for definition in (
        STARTER_POLICY,
        build_policy(*examples) | {"schema_version": 2},
        build_policy(*[RATE] * 50),
    ):
        assert find_policy_problems(definition) == []
        jsonschema.validate(definition, build_policy_schema())


def test_policies_compare_as_parsed_values():
    reordered = {
        "rules": [{"minimum": 1.0, "type": RATE["type"], "id": "rule-1"}],
        "schema_version": 1,
    }

    assert is_same_policy(build_pass_rate_policy(1), reordered)
    assert not is_same_policy(build_pass_rate_policy(1), build_pass_rate_policy(0.99))


key_strategy = st.sampled_from(["id", "type", "minimum", "metadata", "metric", *get_rule_types()])
value_strategy = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | key_strategy | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(key_strategy, inner, max_size=4),
)


@given(value_strategy)
def test_any_value_is_rejected_or_matches_schema(rule):
    definition = {"schema_version": 1, "rules": [rule]}

    assert find_policy_problems(definition) or jsonschema.Draft202012Validator(
        build_policy_schema()
    ).is_valid(definition)
