"""Aludel's datasets, assertion lists and policies."""

from pathlib import Path

import pytest

from runs.plans import build_override_transform
from suites.preview import preview_case_file
from tests.support.runs import build_pass_rate_policy

DATASET = """Input,Expected,Assertion,Notes
Dock {{n}}, {{n}} ,CONTAIN,
Dock 4,4,not contains,
Dock 4,^Dock \\d$,regex,
Dock 4,Dock 4,exact,
Dock 4,4,rubric_judge,
Dock 4,,contains,
"""
STATUSES = ["passed", "failed", "passed", "passed", "unavailable", "unavailable"]


@pytest.fixture
def aludel_files(write_file):
    write_file("app.py", "def reply(text):\n    return text\n")
    return (
        write_file("cases.csv", DATASET),
        write_file("assertions.json", [{"type": "contains", "value": "Dock"}]),
        write_file("policy.json", build_pass_rate_policy(0.5)),
    )


def test_suite_references_aludel_files_directly(write_file, aludel_files, run_file):
    suite = {"name": "docks", **{path.stem: path.name for path in aludel_files}}

    result = run_file(
        write_file("suite.yaml", suite), transform=build_override_transform(target="app.py:reply")
    )

    assert result.statuses == STATUSES
    assert result.report["passed"] is False
    assert [
        (Path(warning.file).name, warning.line, warning.code) for warning in result.warnings[:2]
    ] == [("cases.csv", line, "not_converted") for line in (6, 7)]


def test_preview_warns_that_columns_become_assertions(aludel_files):
    [warning] = preview_case_file(aludel_files[0]).warnings

    assert warning.code == "aludel_dataset"


def test_files_import_as_one_suite(aludel_files, import_files, run_file):
    suite = import_files(*aludel_files)

    assert [note.line for note in suite.notes] == [6, 7]
    assert suite.value["policy"] == build_pass_rate_policy(0.5)
    assert (
        run_file(suite.path, transform=build_override_transform(target="app.py:reply")).statuses
        == STATUSES
    )


def test_json_dataset_preserves_number_text(write_file, import_files):
    path = write_file("cases.json", '[{"INPUT": "Fare?", "expected": 1.10, "Assertion": "exact"}]')

    assert import_files(path).value["cases"] == [
        {"input": "Fare?", "assertions": [{"type": "exact_match", "value": "1.10"}]}
    ]


def test_provider_id_is_replaced_by_suite_judge(write_file, import_files):
    assertion = {"type": "rubric_judge", "template": "safety"}

    result = import_files(write_file("assertions.json", [assertion | {"provider_id": "1234"}]))

    assert result.value == [assertion]
    assert [note.field for note in result.notes] == ["[0].provider_id"]


def test_native_assertion_column_remains_variable(write_file, run_file):
    write_file("claims.csv", "input,assertion,expected\nTrue?,Ice floats,yes\n")
    check = {"type": "contains", "value": "{{assertion}}"}
    suite = write_file(
        "suite.yaml", {"name": "claims", "cases": "claims.csv", "assertions": [check]}
    )

    assert run_file(suite).report["cases"][0]["vars"] == {"assertion": "Ice floats"}
