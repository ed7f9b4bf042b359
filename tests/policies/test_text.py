import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.exceptions import InvalidInputError
from policies.text import MAX_TEXT_CHARS, append_example_rule, format_policy, parse_policy_text
from policies.validators import STARTER_POLICY, get_rule_types

TEXT = """{
  "schema_version": 1,
  "rules": [
    {"id": "overall", "type": "overall_pass_rate", "minimum": 0.95},
    {
      "id": "cost",
      "type": "total_cost_usd",
      "maximum": 0.5
    }
  ]
}"""


def get_problems(text):
    with pytest.raises(InvalidInputError) as caught:
        parse_policy_text(text)
    return caught.value.problems


@pytest.mark.parametrize(
    ("old", "new", "code", "location"),
    [
        ("0.95", "95", "less_than_equal", '4: Rule "overall", minimum: '),
        ("0.5\n", '"0.5"\n', "not_number", '8: Rule "cost", maximum: '),
        ('"total_cost_usd"', '"total_cost"', "unknown_rule_type", '7: Rule "cost", type: '),
        ('"cost"', '"overall"', "duplicate_id", '6: Rule "overall", id: '),
        ('"id": "cost",', "", "required", "5: Rule 2, id: "),
        (": 1,", ": 9,", "invalid_choice", "2: schema_version: "),
        ("0.5\n", "NaN\n", "not_finite", "8: NaN"),
        ("0.5\n", "0.5,\n", "syntax_error", "8: "),
        ("0.95},", "0.95}", "syntax_error", "4: "),
        ('"cost",', '"cost,', "syntax_error", "6: "),
    ],
)
def test_problem_names_line_rule_and_field(old, new, code, location):
    [problem] = get_problems(TEXT.replace(old, new))

    assert problem.code == code
    assert str(problem).startswith(location)


@pytest.mark.parametrize(
    ("old", "new", "key", "line", "first_line"),
    [
        ("0.5\n", '0.5,\n"maximum": 9\n', "maximum", 9, 8),
        ("0.5\n", '0.5, "\\u006daximum": 9\n', "maximum", 8, 8),
        ("  ]\n", '  ],\n  "rules": []\n', "rules", 11, 3),
    ],
)
def test_duplicate_key_is_reported_with_both_lines(old, new, key, line, first_line):
    [problem] = get_problems(TEXT.replace(old, new))

    assert (problem.code, problem.line) == ("duplicate_key", line)
    assert problem.params == {"key": key, "first_line": first_line}
    assert (str(first_line) in problem.message) == (first_line != line)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT.replace("0.5\n", "0.5,\n"), "trailing_comma"),
        (TEXT.replace("0.95},", "0.95}"), "json_syntax"),
        (TEXT.replace('"cost"', "“cost”"), "curly_quotes"),
        (TEXT.replace('"id": "cost",', '"id": "cost", // why'), "comment"),
        (f"```json\n{TEXT}\n```", "code_fence"),
    ],
    ids=range(5),
)
def test_syntax_error_names_its_cause(text, cause):
    [problem] = get_problems(text)

    assert (problem.code, problem.params) == ("syntax_error", {"cause": cause})


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (" \n", "empty"),
        ("[]", "not_mapping"),
        ("[" * 100_000, "too_deep"),
        (TEXT.replace("0.5\n", "9" * 5000), "not_finite"),
        (" " * MAX_TEXT_CHARS + TEXT, "too_large"),
        (TEXT.replace("overall", "o" * 100_000, 1), "too_large"),
    ],
    ids=range(6),
)
def test_unusable_text_is_rejected(text, code):
    [problem] = get_problems(text)

    assert problem.code == code
    assert code != "too_large" or problem.params == {"limit": 100_000}


def test_bom_and_crlf_are_accepted():
    assert parse_policy_text("\ufeff" + TEXT.replace("\n", "\r\n\t")) == json.loads(TEXT)


@given(st.text(min_size=1).filter(lambda text: text.isprintable() and text.strip()))
def test_definition_round_trips_through_text(name):
    definition = json.loads(TEXT)
    definition["rules"][1]["id"] = name + '{"id": NaN}'

    assert parse_policy_text(format_policy(definition)) == definition


@given(st.integers(0, len(TEXT)), st.integers(0, 9), st.text('{}[]",:\\\n 1eN\0é', max_size=4))
def test_any_edit_is_valid_or_reports_line(at, removed, typed):
    text = TEXT[:at] + typed + TEXT[at + removed :]
    with suppress(InvalidInputError):
        assert len(json.loads(append_example_rule(text, "total_cost_usd"))["rules"]) >= 1
    try:
        assert parse_policy_text(text) == json.loads(text)
    except InvalidInputError as error:
        assert all(1 <= (problem.line or 1) <= text.count("\n") + 1 for problem in error.problems)


@pytest.mark.parametrize("name", get_rule_types())
def test_every_type_can_be_inserted_twice_and_is_valid(name):
    definition = parse_policy_text(append_example_rule(append_example_rule(TEXT, name), name))

    assert definition["rules"][:2] == json.loads(TEXT)["rules"]
    assert [rule["id"] for rule in definition["rules"][2:]] == [name, f"{name}_2"]


def test_insert_preserves_invalid_fields():
    text = TEXT.replace("0.95", '95, "later": [1]').replace("{\n", '{"extra": 1,\n', 1)

    after = json.loads(append_example_rule(text, "average_latency_ms"))

    assert after["rules"].pop()["type"] == "average_latency_ms"
    assert after == json.loads(text)


@pytest.mark.parametrize("text", ["{", '{"rules": [], "rules": []}', '{"rules": "typed"}', "[1]"])
def test_insert_rejects_text_it_cannot_preserve(text):
    with pytest.raises(InvalidInputError):
        append_example_rule(text, "total_cost_usd")


def test_insert_into_empty_text_creates_policy():
    assert parse_policy_text(append_example_rule("", "overall_pass_rate"))["schema_version"] == 1


def test_insert_raises_schema_version_only_if_required():
    raised = append_example_rule(format_policy(STARTER_POLICY), "timed_out_cases")

    assert parse_policy_text(raised)["schema_version"] == 2
    assert parse_policy_text(append_example_rule(raised, "total_cost_usd"))["schema_version"] == 2
    assert parse_policy_text(append_example_rule(TEXT, "evaluator_score"))["schema_version"] == 1
