import pytest

from engine.plan import Case, Plan
from suites.files.validators import CaseValidator
from tests.support.case_files import build_model_plan

CONTAINS_EXPECTED = {"type": "contains", "value": "{{expected}}"}


def validate_cases(plan, *cases):
    validator = CaseValidator(plan)
    parsed_cases = [Case.model_validate({"id": f"c{n}", **case}) for n, case in enumerate(cases)]
    problems = [problem for case in parsed_cases for problem in validator.validate_case(case)]
    return validator, problems


@pytest.mark.parametrize(
    ("case", "field", "code", "named_value"),
    [
        ({"expected": "a"}, "input", "missing_variable", "{{input}}"),
        ({"expected": "a", "vars": {"question": "b"}}, "input", "missing_variable", "{{question}}"),
        ({"input": "a"}, "expected", "missing_variable", '"contains"'),
        ({"input": "a", "expected": " "}, "", "blank_value", '"contains", in value'),
        (
            {"input": "a", "vars": {"expected": "b"}},
            "vars.expected",
            "reserved_variable",
            "{{expected}}",
        ),
        (
            {
                "expected": "a",
                "turns": [{"user": "b", "assertions": [CONTAINS_EXPECTED | {"value": "{{c}}"}]}],
            },
            "vars.c",
            "missing_variable",
            '"contains_2"',
        ),
        (
            {
                "input": "a",
                "expected": "b",
                "assertions": [CONTAINS_EXPECTED | {"name": "contains"}],
            },
            "assertions",
            "duplicate_name",
            '"contains"',
        ),
        (
            {"input": "a", "expected": "b", "assertions": [CONTAINS_EXPECTED] * 200},
            "assertions",
            "too_many_assertions",
            "200",
        ),
    ],
)
def test_case_invalid_for_plan_is_rejected(case, field, code, named_value):
    valid_case = {"input": "a", "expected": "b"}

    _, [problem] = validate_cases(
        build_model_plan("{{input}}", assertions=[CONTAINS_EXPECTED]), valid_case, case, valid_case
    )

    assert (problem.field, problem.code) == (field, code)
    assert named_value in problem.message


UNUSUAL_VARIABLES_CASE = {"vars": {"Word (en)": "cat", "items": ["a"], "x": "b"}}


@pytest.mark.parametrize(
    "text",
    [
        "{{Word (en)}}",
        "{{ word (EN) }}",
        "{{x|lower}}",
        "{{ other | default('a') }}",
        "{{items[0]}}",
        "{{x.upper()}}",
        "{{\tx}}",
    ],
)
def test_malformed_placeholder_is_rejected(text):
    plans = [
        build_model_plan(f"Say {text}"),
        build_model_plan("Hi", assertions=[{"type": "not_contains", "value": text}]),
        Plan.model_validate({"target": {"url": "http://127.0.0.1:1/", "body": {"a": [text]}}}),
    ]

    for plan in plans:
        _, [problem] = validate_cases(plan, UNUSUAL_VARIABLES_CASE)
        assert problem.code == "invalid_placeholder"


@pytest.mark.parametrize("text", ['{{"x": "a|b"}}', "\\frac{{x+1}}{2}", "a{{2,3}}", "{{{x}}}"])
def test_other_braces_are_literal_text(text):
    assert validate_cases(build_model_plan(text), UNUSUAL_VARIABLES_CASE)[1] == []


def test_assertion_name_is_unique_across_suite_case_and_turns():
    named_assertion = {"type": "contains", "value": "a", "name": "same"}
    case = {
        "assertions": [named_assertion],
        "turns": [{"user": "Hi", "assertions": [named_assertion]}] * 2,
    }

    _, [problem] = validate_cases(build_model_plan("{{input}}", assertions=[named_assertion]), case)

    assert (problem.code, problem.params) == ("duplicate_name", {"name": "same", "count": 4})


def test_assertion_variables_are_required_only_for_matching_cases():
    plan = build_model_plan("Hi", assertions=[CONTAINS_EXPECTED | {"when": {"kind": "faq"}}])

    _, problems = validate_cases(
        plan, {"metadata": {"kind": "chat"}}, {"metadata": {"kind": "faq"}}, {}
    )

    assert len(problems) == 1


def test_conversation_needs_a_target():
    _, [problem] = validate_cases(Plan(), {"turns": [{"user": "Hi"}]})

    assert (problem.path, problem.code) == (("turns",), "target_required")


UNCONDITIONAL_ASSERTION = {"type": "contains", "value": "a"}
FAQ_ASSERTION = UNCONDITIONAL_ASSERTION | {"when": {"kind": "faq"}}


@pytest.mark.parametrize(
    ("assertions", "cases", "expected", "named_value"),
    [
        (
            [{"type": "contain"}],
            [{}],
            ("unknown_assertion_type", "assertions[0].type", None),
            '"contain"',
        ),
        (
            [],
            [{"assertions": [{"type": "regx"}]}] * 2,
            ("unknown_assertion_type", "assertions", "c0"),
            '"regex"',
        ),
        (
            [UNCONDITIONAL_ASSERTION, FAQ_ASSERTION | {"required": False}],
            [{}],
            ("unmatched_condition", "assertions[1].when", None),
            "faq",
        ),
        (
            [UNCONDITIONAL_ASSERTION | {"required": False}],
            [{}, {}],
            ("no_required_assertion", "", "c0"),
            "1 more case",
        ),
        (
            [UNCONDITIONAL_ASSERTION],
            [{"assertions": [FAQ_ASSERTION | {"required": False}]}],
            ("unmatched_condition", "assertions", "c0"),
            "`when`",
        ),
        (
            [UNCONDITIONAL_ASSERTION],
            [{"vars": {"asertions": "a"}}],
            ("unused_variable", "", None),
            '"assertions"',
        ),
        (
            [UNCONDITIONAL_ASSERTION],
            [{"vars": {"ground_truth": "a"}}],
            ("unused_variable", "", None),
            "expected",
        ),
        ([UNCONDITIONAL_ASSERTION], [], ("no_cases", "cases", None), "gate"),
        *(
            (
                [UNCONDITIONAL_ASSERTION, FAQ_ASSERTION],
                [{"metadata": {"kind": "faq"}}, {"metadata": {"kind": spelling}}],
                ("similar_condition_value", "metadata.kind", "c1"),
                f'"{spelling}"',
            )
            for spelling in ("FAQ", "faq.", "ｆａｑ")
        ),
    ],
)
def test_likely_mistake_produces_warning(assertions, cases, expected, named_value):
    validator, problems = validate_cases(build_model_plan("Hi", assertions=assertions), *cases)

    [warning] = validator.get_warnings()
    assert problems == []
    assert (warning.code, warning.field, warning.case) == expected
    assert named_value in warning.message


def test_minimum_score_suppresses_no_required_assertion_warning():
    plan = build_model_plan(
        "Hi", assertions=[UNCONDITIONAL_ASSERTION | {"required": False}], minimum_score=50
    )

    assert validate_cases(plan, {"vars": {"message": "a", "question": "b"}})[0].get_warnings() == []


def test_case_without_output_or_target_produces_warning():
    validator, _ = validate_cases(
        Plan.model_validate({"assertions": [UNCONDITIONAL_ASSERTION]}), {"output": ""}, {}
    )

    [warning] = validator.get_warnings()
    assert (warning.case, warning.code) == ("c1", "no_output")


def test_called_assertions_are_distinct_bounded_and_cover_every_judge():
    judge_assertions = [
        {"type": "llm_judge", "criteria": f"Rule {number}"} for number in range(1500)
    ]
    other_judge_assertion = judge_assertions[0] | {"judge": "other/large"}

    small_validator, _ = validate_cases(
        build_model_plan("Hi", assertions=judge_assertions[:1]),
        {},
        {"assertions": judge_assertions[1:2]},
        {},
    )
    large_validator, _ = validate_cases(
        build_model_plan("Hi"),
        *({"assertions": [assertion]} for assertion in (*judge_assertions, other_judge_assertion)),
    )

    assert [assertion.criteria for assertion in small_validator.called_assertions] == [
        "Rule 0",
        "Rule 1",
    ]
    assert len(large_validator.called_assertions) < 1010
    assert large_validator.called_assertions[-1].judge.model == "other/large"


def test_prompt_without_placeholders_is_reported():
    cases = [{"vars": {"question": text}} for text in "ab"]

    validator, _ = validate_cases(build_model_plan("Answer it."), *cases)
    _, problems = validate_cases(build_model_plan("Answer {question} as {json}"), cases[0])
    [file_url_problem] = CaseValidator(build_model_plan("file://prompt.txt")).validate_plan()

    assert validator.get_warnings()[-1].code == "constant_prompt"
    assert [(problem.code, problem.params) for problem in problems] == [
        ("single_braced_variable", {"name": "question"})
    ]
    assert file_url_problem.code == "file_url_prompt"
