"""Tests that all report formats present a gate consistently."""

import csv
import io
import json
import re
from xml.etree import ElementTree

from click import unstyle
from django.urls import reverse

from policies.gate import get_exit_code
from runs.models import Run
from runs.reports.downloads import build_report_response
from runs.reports.formats import FORMATS
from runs.reports.matrix import Matrix, render_matrix_table
from runs.reports.report import Report
from runs.reports.saved import SavedReport
from tests.policies.test_rules_version_2 import build_cases
from tests.runs.gates.test_suite_changes import save_report
from tests.runs.reports.test_formats import render_report
from tests.support.runs import build_live_suite, build_policy, build_recorded_suite, get_report
from webhooks.services import _build_payload


def list_test_names(report):
    xml = ElementTree.fromstring("".join(FORMATS["junit"].write(report)))
    return [(test.get("classname"), test.get("name")) for test in xml.iter("testcase")]


def test_headline_shows_failed_before_unavailable(run_suite, as_viewer):
    run = run_suite(build_recorded_suite(*build_cases("n?")))
    Run.objects.update(matrix=run.key)

    headlines = {
        name: unstyle(render_report(run, name)).splitlines()[0]
        for name in ("console", "markdown", "github")
    }
    headlines["webhook"] = _build_payload(run, "run.finished")["text"]
    headlines["matrix"] = "".join(render_matrix_table(Matrix(run.key)))

    assert (get_report(run)["status"], get_exit_code(run.gate)) == ("unavailable", 1)
    for name, text in headlines.items():
        assert re.search("failed|unavailable", text.lower())[0] == "failed", name
    urls = [reverse("runs:detail", args=[run.key]), reverse("runs:history", args=[run.key])]
    urls += [reverse("suite", args=[run.suite_id]), reverse("home")]
    for html in (render_report(run, "html"), *(as_viewer.get(url).text for url in urls)):
        assert re.search(r'<\w[^<>]* data-status="(failed|unavailable)"', html)[1] == "failed"


def test_junit_names_are_unique_after_masking_and_shortening(run_suite):
    ids = ["a@example.com", "b@example.com", "[email] (#1)", "a b", "a  b", "\ufffe", "\uffff", "c"]
    rules = ({"type": "overall_pass_rate", "minimum": 1, "id": "x" * 99 + end} for end in "ab")
    run = run_suite(
        build_recorded_suite(
            *({"id": id, "output": "yes"} for id in ids), policy=build_policy(*rules)
        )
    )

    names = list_test_names(Report(run))

    assert len(set(names)) == len(names) > len(ids)
    assert names[-1][1] == "c"
    assert "example.com" not in str(names)


def test_junit_names_differ_by_target_in_saved_reports_too(run_suite, tmp_path):
    run, names = run_suite(build_recorded_suite("yes")), []
    long = "x" * 300
    for target, variant in [("a", ""), ("b", ""), ("a", "one"), ("a", long + "1"), ("a", long)]:
        Run.objects.update(target=target, variant=variant)
        names += list_test_names(SavedReport(save_report(run, tmp_path / "report.json")))

    assert len(set(names)) == len(names)


def test_every_format_has_the_prompt_version_and_its_own_file_name(run_suite, mock_provider):
    for prompt in ("{{input}}", "Say {{input}}"):
        run = run_suite(
            build_live_suite(
                mock_provider.url, "yes", target={"model": "local/model", "prompt": prompt}
            )
        )
    texts = {name: render_report(run, name) for name in FORMATS}

    for name in ("json", "agentic-evals"):
        assert json.loads(texts.pop(name))["prompt_version"] == 2
    assert json.loads(texts.pop("jsonl").splitlines()[0])["prompt_version"] == 2
    assert next(csv.DictReader(io.StringIO(texts.pop("csv"))))["prompt_version"] == "2"
    junit = ElementTree.fromstring(texts.pop("junit"))
    assert junit.find(".//property[@name='prompt_version']").get("value") == "2"
    assert [name for name, text in texts.items() if "prompt v2" not in text] == []
    names = {build_report_response(run, kind)["Content-Disposition"] for kind in FORMATS.values()}
    assert len(names) == len(FORMATS)


def test_conversation_answer_is_shown_with_last_turn(run_suite, mock_provider):
    turns = [{"user": "first question"}, {"user": "last question"}]

    text = render_report(
        run_suite(build_live_suite(mock_provider.url, {"input": None, "turns": turns})), "markdown"
    )

    assert "input: `last question`" in text
