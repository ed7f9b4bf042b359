import pytest

from policies.validators import get_rule_types


@pytest.mark.parametrize(
    ("type_name", "schema_version", "expected"),
    [
        ("metadata_pass_rate", 2, {"status": "not_passed", "metadata": {"priority": "high"}}),
        ("evaluator_score", 1, {"assertion_type": "llm_judge"}),
        ("evaluator_pass_rate", 2, {"assertion_type": "contains"}),
        ("judge_agreement", 2, {"agreement_below": "0.8"}),
        ("judge_cost_usd", 2, {"flag": "judged"}),
        ("p95_latency_ms", 2, {"order": "latency"}),
        ("p95_ttft_ms", 2, {"order": "ttft"}),
        ("untimed_cases", 2, {}),
    ],
)
def test_case_filter_of_example_rule(type_name, schema_version, expected):
    rule_class = get_rule_types(schema_version)[type_name]

    assert rule_class(id="a", type=type_name, **rule_class.example).get_case_filter() == expected
