import pytest

from engine.core.exceptions import InvalidInputError
from evals_project.cli.local import _BaselineDirectory
from runs.reports.report import Report, render_json_report
from tests.support.runs import build_recorded_suite, expect_error


def test_directory_without_reports_is_rejected(tmp_path):
    with expect_error(InvalidInputError, "no_report"):
        _BaselineDirectory(tmp_path)


@pytest.mark.parametrize(
    ("other_text", "code"), [(None, "duplicate_baseline"), ("{}", "invalid_report")]
)
def test_ambiguous_directory_is_rejected(run_suite, tmp_path, other_text, code):
    report_text = "".join(render_json_report(Report(run_suite(build_recorded_suite("yes")))))
    (directory := tmp_path / "baseline").mkdir()
    (directory / "a.json").write_text(report_text)
    (directory / "b.json").write_text(other_text or report_text)

    with expect_error(InvalidInputError, code):
        _BaselineDirectory(directory).find_report("today")
