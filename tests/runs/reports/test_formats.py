import csv
import io
import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from junitparser import JUnitXml
from markdown_it import MarkdownIt

from runs.reports.formats import FORMATS
from runs.reports.report import Report
from runs.reports.saved import SavedReport
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_policy,
    build_recorded_suite,
    get_report,
)

SPECIAL_CHARACTERS = "\x01 \x1b[31m \ufffe ]]> <& 🙂 \0 \ud800"
INJECTION_PAYLOADS = [
    "=HYPERLINK(1)",
    "\n::error::x ##[error]y %0A",
    "` | # h\n\n# heading <script>alert(1)</script> ![i](http://127.0.0.1/i) @team <!--cases-->",
    "card 4532 0151 1283 0366",
]


def render_report(run, name):
    return "".join(FORMATS[name].write(Report(run)))


@pytest.fixture
def injection_run(run_suite):
    cases = ({"id": text, "input": text, "output": text} for text in INJECTION_PAYLOADS)
    rule = {"id": INJECTION_PAYLOADS[2], "type": "overall_pass_rate", "minimum": 1}
    return run_suite(
        build_recorded_suite(*cases, name=INJECTION_PAYLOADS[2], policy=build_policy(rule))
    )


@pytest.fixture
def mixed_status_run(run_suite):
    """Return a run with a passed, a failed, an unanswered and an undecided case."""
    undecided = {"output": "yes", "assertions": [{"type": "nonesuch"}]}
    return run_suite(
        build_recorded_suite(
            "yes", {"id": SPECIAL_CHARACTERS, "output": SPECIAL_CHARACTERS}, {}, undecided
        )
    )


def parse_junit_outcomes(xml):
    [_, cases] = JUnitXml.fromstring(xml.encode())
    return [[type(result).__name__ for result in case.result] for case in cases]


def test_junit_is_strict_xml_whose_counts_match_the_run(mixed_status_run):
    xml = render_report(mixed_status_run, "junit")

    root = ElementTree.fromstring(xml)
    assert parse_junit_outcomes(xml) == [[], ["Failure"], ["Error"], ["Error"]]
    assert "]]> <& 🙂" in root.find("testsuite[2]/testcase[2]").get("name")
    for suite in (root, *root):
        counts = [len(suite.findall(f".//{tag}")) for tag in ("testcase", "failure", "error")]
        assert counts == [int(suite.get(key)) for key in ("tests", "failures", "errors")]


@pytest.mark.parametrize(
    ("outputs", "rules", "red"),
    [
        (["yes", "no"], build_pass_rate_policy(0.5), False),
        (["yes", "no"], build_pass_rate_policy(0.6), True),
        (["yes"], build_policy({"type": "total_cost_usd", "maximum": 1}), True),
    ],
)
def test_junit_fails_if_and_only_if_gate_does_not_pass(run_suite, outputs, rules, red):
    root = ElementTree.fromstring(
        render_report(run_suite(build_recorded_suite(*outputs, policy=rules)), "junit")
    )

    assert bool(root.findall(".//failure") + root.findall(".//error")) == red


def test_junit_fails_for_unfinished_run_with_passing_rules(queue_suite):
    xml = render_report(
        queue_suite(build_recorded_suite("yes", policy=build_pass_rate_policy(0))), "junit"
    )

    assert "The run has finished" in xml
    assert parse_junit_outcomes(xml) == [["Error"]]


def test_markdown_lists_failures_first_and_distinguishes_timeouts(
    mixed_status_run, run_suite, mock_provider
):
    mock_provider.behaviour = {"*": {"latency_ms": 60_000}}
    slow = run_suite(build_live_suite(mock_provider.url, "q"), timeout_seconds=0.05, retries=0)

    cases = render_report(mixed_status_run, "markdown").partition("####")[2]

    assert cases.index("FAILED") < cases.index("ERROR") < cases.index("UNAVAILABLE")
    assert "TIMEOUT" in render_report(slow, "markdown")


def test_markdown_escapes_untrusted_text(injection_run):
    tokens = (
        MarkdownIt("commonmark").enable("table").parse(render_report(injection_run, "markdown"))
    )

    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} <= {
        "text",
        "code_inline",
        "strong_open",
        "strong_close",
    }
    assert not any("@team" in child.content for child in inline if child.type == "text")
    assert [token.tag for token in tokens if token.type == "heading_open"] == ["h3", "h4"]


def test_untrusted_text_cannot_inject_workflow_commands(injection_run):
    lines = render_report(injection_run, "github").splitlines()

    assert [line.split()[0] for line in lines] == ["::error"] * 3 + ["::warning"] * 4
    for name in ("github", "console"):
        assert "##[" not in render_report(injection_run, name)
    assert "%250A" in "".join(lines)


def test_csv_escapes_formulas_and_preserves_other_cells(injection_run, run_suite):
    outputs = ["007", "1.10", "N/A", "null", "9007199254740993", "-5", 'a,"b"\nc']

    def read_rows(run):
        return list(csv.DictReader(io.StringIO(render_report(run, "csv").lstrip("\ufeff"))))

    assert (
        read_rows(injection_run)[0]["output"]
        == read_rows(injection_run)[0]["case_id"]
        == "'=HYPERLINK(1)"
    )
    plain = read_rows(run_suite(build_recorded_suite(*outputs)))
    assert [row["output"] for row in plain] == outputs
    assert (plain[0]["cost_usd"], plain[0]["score.contains"]) == ("", "0.0")


def test_html_is_one_file_with_no_script(injection_run):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))

    parser.feed(render_report(injection_run, "html"))

    assert [tag for tag, _ in tags].count("details") == len(INJECTION_PAYLOADS)
    assert not [
        tag
        for tag, tag_attributes in tags
        if tag == "script" or {"src", "href"} & tag_attributes.keys()
    ]


@pytest.mark.parametrize("name", ["console", "junit", "markdown", "github", "html"])
def test_summaries_mask_personal_data(injection_run, name):
    assert "0151 1283" not in render_report(injection_run, name)


def test_jsonl_has_header_then_one_case_per_line(mixed_status_run):
    head, *cases = map(json.loads, render_report(mixed_status_run, "jsonl").splitlines())

    assert head | {"cases": cases} == get_report(mixed_status_run)


@pytest.mark.parametrize("name", FORMATS)
def test_a_saved_report_exports_as_its_run_does(mixed_status_run, tmp_path, name):
    (tmp_path / "report.json").write_text(render_report(mixed_status_run, "json"))

    assert "".join(FORMATS[name].write(SavedReport(tmp_path / "report.json"))) == render_report(
        mixed_status_run, name
    )


def test_one_run_writes_several_formats_and_a_step_summary(evalworks, suite_file, tmp_path):
    flags = ["--out", "a.xml", "--out", "a.html", "--format", "junit", "--format", "html"]
    env = {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}

    result = evalworks(
        "run",
        suite_file(build_recorded_suite("no")),
        *flags,
        "--format",
        "github",
        env=env,
        exit_code=1,
    )

    assert result.stdout.startswith("::error title=Gate failed")
    assert (tmp_path / "summary").read_text().startswith("### ❌ FAILED")
    assert parse_junit_outcomes((tmp_path / "a.xml").read_text()) == [["Failure"]]


def test_a_saved_report_is_gated_with_no_database(evalworks, suite_file, tmp_path):
    def save_run(name, *outputs, exit_code):
        cases = (
            {"output": text, "metadata": {"n": n}, "latency_ms": n}
            for n, text in enumerate(outputs)
        )
        evalworks(
            "run", suite_file(build_recorded_suite(*cases)), "--out", name, exit_code=exit_code
        )

    save_run("base.json", "yes", "no", exit_code=1)
    save_run("report.json", "yes", "no", exit_code=1)
    empty_home_env = {"EVALWORKS_HOME": str(tmp_path / "none"), "EVALWORKS_DATABASE_URL": ""}
    rules = build_policy(
        {"type": "metadata_pass_rate", "metadata": {"n": 0}, "minimum": 1},
        {"type": "p95_latency_ms", "maximum": 1},
        {"type": "no_regression", "max_regressed": 1},
    )
    gate_arguments = (
        "gate",
        "report.json",
        "--policy",
        suite_file(rules | {"schema_version": 2}, "policy.json"),
    )

    evalworks("gate", "report.json", env=empty_home_env, exit_code=1)
    evalworks(*gate_arguments, env=empty_home_env, exit_code=3)
    assert (
        evalworks.get_report(*gate_arguments, "--baseline", "base.json", env=empty_home_env)[
            "status"
        ]
        == "passed"
    )
    assert (
        "Is not a report" in evalworks("gate", "suite.json", env=empty_home_env, exit_code=2).stderr
    )
    assert not (tmp_path / "none").exists()
