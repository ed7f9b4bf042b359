"""Usage errors exit 2 and change nothing. Commands run in process, since all fail early."""

import errno
import json

import pytest

from runs.models import Run
from tests.support.cli import invoke_command
from tests.support.runs import build_recorded_suite

LONG_NAME = "n" * 300


@pytest.fixture
def get_usage_error(db, suite_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    suite_text = suite_file(build_recorded_suite("yes")).read_text()

    def invoke_invalid_command(arguments, server=""):
        result = invoke_command(*arguments, env={"EVALWORKS_SERVER": server})
        assert result.exit_code == 2, result.output
        assert [path.read_text() for path in tmp_path.iterdir()] == [suite_text]
        assert not Run.objects.exists()
        assert str(result.error) in result.stderr
        return result.error

    return invoke_invalid_command


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (f"run {LONG_NAME}", "suite_not_found"),
        (f"gate {LONG_NAME}", "run_not_found"),
        ("run suite.json --out suite.json", "output_is_input"),
        ("run suite.json --outputs a.jsonl --out a.jsonl", "output_is_input"),
        ("run suite.json --out a.json --out ./a.json", "duplicate_output"),
        ("export latest --out r.xlsx", "unknown_extension"),
        ("compare suite.json latest", "not_a_stored_run"),
        ("run suite.json --dry-run --out junit.xml", "unknown_format"),
        ("run suite.json --format json --format csv", "multiple_stdout_formats"),
        ("run suite.json --outputs a.jsonl --target a/b", "mutually_exclusive"),
        ("run suite.json --label team", "invalid_key_value"),
        ("compare previous latest --limit 5", "missing_flag"),
    ],
    ids=lambda value: value.replace(LONG_NAME, "LONG"),
)
def test_usage_error_has_code(get_usage_error, arguments, code):
    assert get_usage_error(arguments.split()).code == code


@pytest.mark.parametrize("arguments", ["--baseline {}", "--outputs {}.jsonl"])
def test_error_names_overlong_input_path(get_usage_error, arguments):
    error = get_usage_error(["run", "suite.json", *arguments.format(LONG_NAME).split()])

    assert "nnn" in str(error)


@pytest.mark.parametrize("arguments", ["run suite.json --out {}.json", "init {}.yaml"])
def test_overlong_output_path_is_usage_error(get_usage_error, arguments):
    assert get_usage_error(arguments.format(LONG_NAME).split()).errno == errno.ENAMETOOLONG


@pytest.mark.parametrize(
    "arguments",
    [
        "runs",
        "pin latest",
        "retry latest --errors",
        "regrade latest",
        "compare a b",
        "policy list s",
    ],
)
def test_local_only_command_rejects_server_variable(get_usage_error, arguments):
    assert get_usage_error(arguments.split(), server="http://127.0.0.1:1").code == "local_only"


def test_report_does_not_overwrite_case_file(get_usage_error, tmp_path_factory):
    cases = tmp_path_factory.mktemp("elsewhere") / "cases.csv"
    cases.write_text("input,output\nhello,yes\n")
    suite = cases.with_name("suite.json")
    suite.write_text(json.dumps(build_recorded_suite() | {"cases": "cases.csv"}))

    assert get_usage_error(["run", suite, "--out", cases]).code == "output_is_input"
    assert cases.read_text() == "input,output\nhello,yes\n"
