import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from engine.assertions import get_assertion_types
from policies.validators import build_policy_schema
from suites.schema import build_suite_schema
from tests.support.case_files import (
    SUITE_YAML,
    capture_problem,
    capture_problems,
    load_suite_with_cases,
    summarize_problems,
)

ROOT = Path(__file__).parents[2]


def test_suite_preserves_text_and_parses_numbers(write_file):
    suite, cases = load_suite_with_cases(write_file("suite.yaml", SUITE_YAML))

    assertion = suite.plan.assertions[0]
    assert (suite.name, suite.description, suite.warnings) == ("2024", "", [])
    assert (assertion.value, assertion.required, assertion.weight) == ("010", False, 2)
    assert suite.policy["rules"][0]["minimum"] == 0
    assert cases[0] == {
        "id": "007",
        "vars": {"question": "1.10"},
        "expected": "No",
        "context": ["One text"],
        "metadata": {"n": 2},
    }


def test_referenced_files_resolve_relative_to_suite(write_file):
    write_file("evals/prompts/ask.txt", "\ufeffQ: {{input}}\r\nA:")
    write_file("evals/cases.csv", "id,question,metadata.TIER\na,Why?,gold\n")
    rule = "{id: a, type: metadata_pass_rate, metadata: {tier: gold}, minimum: 1}"
    write_file("evals/gate.yaml", f"schema_version: 1\nrules: [{rule}]")
    raw_suite = {
        "name": "files",
        "target": {"model": "a/b", "prompt": {"file": "prompts\\ask.txt"}},
        "cases": {"file": "cases.csv", "columns": {"question": "input"}},
        "policy": "gate.yaml",
    }

    suite, cases = load_suite_with_cases(write_file("evals/suite.json", json.dumps(raw_suite)))

    assert suite.plan.target.prompt == "Q: {{input}}\nA:"
    assert suite.policy["rules"][0]["minimum"] == 1
    assert cases == [{"id": "a", "input": "Why?", "metadata": {"tier": "gold"}}]


def test_plan_policy_and_case_problems_are_reported_together(write_file):
    text = """\
name: broken
judeg: a/b
target: {model: a/b, prompt: "{{question}}", temperature: 0}
assertions:
  - {type: regex, value: "("}
  - {type: contains, value: "{{expected}}"}
policy:
  schema_version: 1
  rules:
    - {id: a, type: overall_pass_rate, minimum: 95}
cases:
  - id: one
    vars: {question: Why?}
    expceted: So
  - id: two
    expected: So
  - vars: {question: Why?}
"""

    problems = capture_problems(load_suite_with_cases, write_file("suite.yaml", text))

    assert {problem.file for problem in problems} == {"suite.yaml"}
    assert [(problem.line, problem.case, problem.field, problem.code) for problem in problems] == [
        (2, None, "judeg", "unknown_field"),
        (3, None, "target.temperature", "unknown_field"),
        (5, None, "assertions[0].value", "invalid_pattern"),
        (10, None, "policy.rules[0].minimum", "less_than_equal"),
        (14, "one", "expceted", "unknown_field"),
        (15, "two", "vars.question", "missing_variable"),
        (17, None, "cases[2].expected", "missing_variable"),
    ]
    assert [problems[index].params["suggestion"] for index in (0, 4)] == ["judge", "expected"]
    assert '"expected"' in problems[4].message
    assert '"contains"' in problems[6].message


def test_each_referenced_file_reports_its_own_problems(write_file):
    write_file("gate.yaml", "schema_version: 1\nrules: []")
    text = "name: a\ntarget: {model: a/b, prompt: {file: ask.txt}}\ncases: a.csv\npolicy: gate.yaml"

    problems = capture_problems(load_suite_with_cases, write_file("suite.yaml", text))

    locations = sorted((problem.file, problem.line) for problem in problems)
    assert locations == [("a.csv", None), ("ask.txt", None), ("gate.yaml", 2)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ("suite.yaml", None, "", "empty_file")),
        ("- a", ("suite.yaml", None, "", "not_mapping")),
        ("cases: []", ("suite.yaml", None, "name", "required")),
        ("name: a", ("suite.yaml", None, "cases", "not_list")),
        ("name: a\ncases: {path: a.csv}", ("suite.yaml", 2, "cases.file", "required")),
        ("name: a\ncases: .", (".", None, "", "not_a_file")),
        ("name: a\ncases: [Why?]", ("suite.yaml", 2, "cases[0]", "not_mapping")),
        (
            "name: a\ncases: [{question: a}]",
            ("suite.yaml", 2, "cases[0].question", "unknown_field"),
        ),
        (
            "name: a\ncases: []\nsampling: {samples: 2}",
            ("suite.yaml", 3, "sampling.samples", "target_required"),
        ),
        ("name: a\ncases: []\npolicy: [a]", ("suite.yaml", 3, "policy", "not_mapping")),
    ],
)
def test_invalid_structure_is_rejected(write_file, text, expected):
    problems = capture_problems(load_suite_with_cases, write_file("suite.yaml", text))

    assert summarize_problems(problems)[0] == expected


def test_unknown_case_field_suggests_vars_or_metadata(write_file):
    path = write_file("suite.yaml", "name: a\ncases: [{question: a}]")

    assert "vars or metadata" in capture_problem(load_suite_with_cases, path).message


def test_warning_has_its_line(write_file):
    text = "name: a\ncases: [{output: b}]\nassertions:\n  - {type: contain}"

    [warning] = load_suite_with_cases(write_file("suite.yaml", text))[0].warnings

    assert (warning.file, warning.line) == ("suite.yaml", 4)


def test_overrides_apply_before_validation(write_file):
    def override_prompt(raw_suite):
        return {**raw_suite, "target": {**raw_suite["target"], "prompt": "{{topic}}"}}

    problems = capture_problems(
        load_suite_with_cases, write_file("suite.yaml", SUITE_YAML), apply_overrides=override_prompt
    )

    assert {(problem.code, problem.params["name"]) for problem in problems} == {
        ("missing_variable", "topic")
    }


@pytest.mark.parametrize("name", ["suite.yaml", "suite.json"])
def test_many_inline_cases_keep_their_order(write_file, name):
    cases = [{"id": f"c{number}", "output": "word " * 200} for number in range(6000)]

    _, loaded = load_suite_with_cases(
        write_file(name, json.dumps({"cases": cases, "name": "long"}, indent=1))
    )

    assert loaded == cases


@pytest.fixture(scope="module")
def schema():
    schema = build_suite_schema(build_policy_schema())
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_schema_accepts_loadable_suites(schema):
    examples = [path.read_text("utf-8") for path in ROOT.glob("examples/*/*.yaml")]
    suites = [
        raw_suite
        for raw_suite in map(yaml.safe_load, [SUITE_YAML, *examples])
        if "cases" in raw_suite
    ]

    assert len(suites) > 1
    assert [error.message for raw_suite in suites for error in schema.iter_errors(raw_suite)] == []


def test_schema_accepts_short_forms(write_file, schema):
    assertions = [
        {"type": "json_schema", "schema": '{"type": "object"}'},
        {"type": "llm_judge", "criteria": "Polite", "judge": "a/b"},
        {"type": "contains", "value": [1, "b"]},
    ]
    suite = {"name": "a", "assertions": assertions, "cases": [{"id": None}], "policy": None}

    assert len(load_suite_with_cases(write_file("suite.json", json.dumps(suite)))[1]) == 1
    assert schema.is_valid(suite)


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"asertions": []},
        {"assertions": [{"type": "contains"}]},
        {"assertions": [{"type": "contains", "value": "a", "criteria": "b"}]},
        {"cases": [{"assertions": [{"type": "regex", "value": "a", "weight": -1}]}]},
        {"cases": [{"question": "Why?"}]},
        {"policy": {"schema_version": 1}},
    ],
)
def test_schema_rejects_invalid_fields(schema, invalid_fields):
    assert schema.is_valid({"name": "a", "cases": []})
    assert not schema.is_valid({"name": "a", "cases": [], **invalid_fields})


def test_schema_lists_every_assertion_type(schema):
    branches = schema.schema["$defs"]["Assertion"]["allOf"]

    assert {branch["if"]["properties"]["type"]["const"] for branch in branches} == set(
        get_assertion_types()
    )


def test_documented_example_suite_loads(write_file):
    page = (ROOT / "docs/suites.md").read_text("utf-8")

    suite, cases = load_suite_with_cases(
        write_file("suite.yaml", page.split("```yaml\n")[1].split("```")[0])
    )

    assert (suite.warnings, len(cases)) == ([], 2)


def test_rule_on_variable_suggests_metadata_column(write_file):
    rule = "metadata_pass_rate, metadata: {question: a}"

    suite, _ = load_suite_with_cases(
        write_file("suite.yaml", SUITE_YAML.replace("overall_pass_rate", rule))
    )

    [warning] = suite.warnings
    assert (warning.code, warning.params) == ("variable_not_metadata", {"key": "question"})


def test_promptfoo_config_error_suggests_import_command(write_file):
    path = write_file("config.yaml", "prompts: [Hi]\nproviders: [echo]\ntests: []")

    problem = capture_problem(load_suite_with_cases, path)

    assert problem.code == "import_required"
    assert "evalworks import config.yaml" in problem.message


def test_error_for_path_with_surrogate_is_encodable(write_file):
    path = write_file("suite.json", json.dumps({"name": "a", "cases": "\ud800.csv"}))

    problem = capture_problem(load_suite_with_cases, path)

    assert problem.code == "file_not_found"
    assert str(problem).encode()
