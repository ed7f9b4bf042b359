import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.context import AssertionContext
from engine.core.answers import Answer
from engine.core.template import (
    escape_template,
    iter_invalid_placeholders,
    iter_placeholders,
    render_template,
)
from engine.judges.criteria import CriteriaQuery, Criterion
from engine.plan import Case, Plan
from engine.targets.base import TargetRequest
from suites.files.validators import CaseValidator
from tests.support.assertions import is_passing

CASE = Case.model_validate({"id": "case", "vars": {"a": "filled"}})


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{'{{a|b}}'}} {{a}}", "{{a|b}} filled"),
        ('{{ "{{" }}a{{ "}}" }}', "{{a}}"),
        ("{{'{{a}} and\n{{b}}'}}", "{{a}} and\n{{b}}"),
        ('{"x": {"y": {{a}}}}', '{"x": {"y": filled}}'),
        ('{{"key": "value"}} {{"a"}}', '{{"key": "value"}} {{"a"}}'),
    ],
)
def test_a_prompt_may_show_double_braces(template, text):
    plan = Plan.model_validate({"target": {"model": "openai/small", "prompt": template}})

    assert CaseValidator(plan).validate_case(CASE) == []
    assert plan.target.build_chat_request(TargetRequest(CASE)).messages == [
        {"role": "user", "content": text}
    ]


@pytest.mark.parametrize(
    ("answer", "assertion"),
    [
        ("{{a|b}}", {"type": "contains", "value": "{{'{{a|b}}'}}"}),
        ("{{a|b}}", {"type": "exact_match", "value": "{{'{{a|b}}'}}"}),
        ("{{a|(}}", {"type": "regex", "value": "^{{'{{a|(}}'}}$"}),
        ('{"t": "{{a}}"}', {"type": "json_field", "field": "t", "expected": "{{'{{a}}'}}"}),
        ('["{{a}}"]', {"type": "json_deep_compare", "expected": "[\"{{'{{a}}'}}\"]"}),
    ],
)
def test_an_assertion_may_expect_double_braces(answer, assertion):
    assert is_passing(answer, assertion)
    assert not is_passing(answer.replace("{{", "{"), assertion)


def test_judge_prompt_contains_unescaped_braces():
    context = AssertionContext(CASE, Answer("Hi"), "Hi", {}, None, [])
    query = CriteriaQuery({"filled": Criterion("rating", "Leaves no {{'{{name}}'}}.")}, context)

    assert query.build_prompt(["filled"]).instructions.endswith("Leaves no {{name}}.")


@given(st.lists(st.sampled_from(["{", "}", "{{", "}}", "a", "|b", "'", '"', " "])).map("".join))
def test_any_text_can_be_escaped(text):
    template = escape_template(text)

    assert render_template(template, {}) == text
    assert [*iter_placeholders(template), *iter_invalid_placeholders(template)] == []
