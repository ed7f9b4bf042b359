import pytest

from policies.services import get_rule_warnings
from policies.validators import parse_policy
from tests.support.runs import build_policy, build_recorded_suite


@pytest.fixture
def get_warnings(queue_suite):
    case_with_assertions = {"output": "yes", "assertions": [{"type": "regex", "value": "y"}]}
    case_with_assertions["assertions"].append({"type": "regex", "name": "ends", "value": "s"})
    gold = {"output": "yes", "metadata": {"tier": "gold", "level": 2, "type": "numeric"}}
    free = {"output": "yes", "metadata": {"tier": "free", "level": "gold", "tags": ["new"]}}
    rubric = [{"type": "contains", "name": "agrees", "value": "yes"}]
    suite = queue_suite(
        build_recorded_suite(case_with_assertions, gold, free, assertions=rubric)
    ).suite

    def get_messages_by_code(version=1, **fields):
        rule_type = "metadata_pass_rate" if "metadata" in fields else "evaluator_score"
        definition = build_policy({"type": rule_type, "minimum": 1, **fields})
        [rule] = parse_policy(definition | {"schema_version": version})
        return {
            problem.code: problem.message for problem in get_rule_warnings(suite=suite, rule=rule)
        }

    return get_messages_by_code


def test_warns_when_no_case_matches_metadata(get_warnings):
    assert not get_warnings(metadata={"tier": "gold", "level": "2"})
    assert "no_matching_cases" in get_warnings(metadata={"tier": "free", "level": 2})
    assert "no_matching_cases" in get_warnings(metadata={"tier": "gold", "level": "gold"})


def test_warns_when_assertion_type_is_absent(get_warnings):
    assert not get_warnings(metric="contains")
    assert not get_warnings(metric="regex")
    assert "numeric" in get_warnings(metric="numeric")["no_matching_assertions"]
    assert '"contains"?' in get_warnings(metric="contain")["unknown_assertion_type"]
    assert 'type "contains"' in get_warnings(metric="agrees")["unknown_assertion_type"]


def test_only_version_2_matches_list_items(get_warnings):
    assert "no_matching_cases" in get_warnings(1, metadata={"tags": "new"})
    assert not get_warnings(2, metadata={"tags": "new"})


def test_warns_when_named_assertion_is_absent(get_warnings):
    assert not any(get_warnings(2, name=name) for name in ("agrees", "ends", "regex"))
    assert "agrees" in get_warnings(2, name="contains")["no_matching_assertions"]
    message = get_warnings(2, name="agrees", metric="regex")["no_matching_assertions"]
    assert "regex" in message and '"agrees"' in message
