import json

import pytest

from engine.core.exceptions import InvalidValueError
from engine.core.limits import MAX_DEPTH
from engine.core.spec import to_storable, validate_model
from engine.plan import Case, Plan
from tests.support.case_files import capture_input_error, capture_problems


@pytest.mark.parametrize(
    ("plan", "field", "code", "params"),
    [
        ({"asertions": []}, "asertions", "unknown_field", {"suggestion": "assertions"}),
        (
            {"assertions": [{"type": "contains", "value": "a", "valeu": "b"}]},
            "assertions[0].valeu",
            "unknown_field",
            {"suggestion": "value"},
        ),
        ({"assertions": [{"type": "contains"}]}, "assertions[0].value", "required", {}),
        (
            {"target": {"model": "a/b", "promt": "c"}},
            "target.promt",
            "unknown_field",
            {"suggestion": "prompt"},
        ),
        (
            {"sampling": {"reducer": "major"}},
            "sampling.reducer",
            "invalid_choice",
            {"suggestion": "majority"},
        ),
        ({"minimum_score": 101}, "minimum_score", "less_than_equal", {"le": 100}),
        ({"minimum_score": 0.8}, "minimum_score", "ratio_as_score", {"suggestion": 80}),
        ({"sampling": {"samples": "two"}}, "sampling.samples", "not_integer", {}),
        ({"assertions": None}, "assertions", "null", {}),
        ({"sampling": 3}, "sampling", "not_mapping", {}),
        ({"actions": [" "]}, "actions[0]", "empty", {}),
    ],
)
def test_problem_has_field_code_and_params(plan, field, code, params):
    [problem] = capture_problems(validate_model, Plan, plan)

    assert (problem.field, problem.code) == (field, code)
    assert params.items() <= problem.params.items()
    assert all(str(value) in problem.message for value in params.values())


def test_error_text_has_field_and_rendered_message():
    message = capture_input_error(validate_model, Plan, {"sampling": 3})

    assert message.startswith("sampling: ") and message.endswith(" {key: value}.")


def test_unknown_assertion_field_lists_only_fields_of_its_type():
    plan = {"assertions": [{"type": "contains", "value": "a", "criterion": "b"}]}

    [problem] = capture_problems(validate_model, Plan, plan)

    assert "ignore_case" in problem.message
    assert "criteria" not in problem.params["choices"]


def test_union_tags_are_omitted_from_paths():
    [problem] = capture_problems(validate_model, Case, {"id": "a", "context": [{"id": "x"}]})

    assert (problem.path, problem.code) == (("context", 0, "text"), "required")


def test_problems_do_not_echo_input_values():
    secret = "sk-live-12345"
    provider = dict.fromkeys(("api_key", "api_key_env", "limits", "prices"), secret)
    plan = {"providers": {"a": provider}, "sampling": {"reducer": secret, "samples": secret}}

    problems = capture_problems(validate_model, Plan, plan)

    assert len(problems) >= 6
    assert secret not in repr(problems)


@pytest.mark.parametrize(
    ("value", "code"),
    [(json.loads("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1)), "too_deep"), ({1}, "not_json")],
)
def test_unstorable_value_is_rejected(value, code):
    with pytest.raises(InvalidValueError) as caught:
        to_storable(value)
    assert caught.value.code == code
