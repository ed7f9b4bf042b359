import pytest

from suites.converters.outputs import join_outputs
from suites.files.spool import Row
from tests.support.case_files import capture_problem


def test_case_without_id_is_reported_instead_of_unmatched_output(write_file):
    path = write_file("outputs.jsonl", [{"id": "a", "output": "x"}])

    [row] = join_outputs(iter([Row({"input": "q"})]), path)

    assert [(problem.code, problem.path) for problem in row.problems] == [("required", ("id",))]


@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        ("outputs.jsonl", '{"id": "a",\n', "syntax_error"),
        ("outputs.json", {"results": []}, "not_list"),
        ("outputs.csv", "id,output\na,x\n", "unsupported_format"),
    ],
)
def test_unreadable_outputs_file_is_rejected(write_file, name, content, code):
    rows = join_outputs(iter([Row({"id": "a"})]), write_file(name, content))

    assert capture_problem(list, rows).code == code
