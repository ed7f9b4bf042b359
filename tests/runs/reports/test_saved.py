"""Tests of rule details in reports, and of gating a saved report."""

import json
from importlib.resources import files

import jsonschema
import pytest
from click import unstyle

from engine.core.exceptions import InvalidInputError
from policies.formatting import format_verdict
from runs.gates.baselines import pin_baseline
from runs.reports.formats import FORMATS
from runs.reports.formatting import to_safe_line
from runs.reports.saved import SavedReport
from tests.runs.reports.test_formats import render_report
from tests.support.review import (
    CARD_NUMBER_OUTPUT,
    HUMAN_ASSERTION,
    JUDGE_ASSERTION,
    build_judged_suite,
    dismiss_finding,
    override_score,
    submit_rating,
)
from tests.support.runs import build_policy, build_recorded_suite, get_report

RULES = build_policy(
    {"type": "no_regression", "max_regressed": 0},
    {"type": "metadata_pass_rate", "metadata": {"odd": True}, "minimum": 1},
    {"type": "p95_latency_ms", "maximum": 1},
    {"type": "total_cost_usd", "maximum": 1},
    {"type": "overall_pass_rate", "minimum": 0.9},
) | {"schema_version": 2}


def build_suite(pattern, **overrides):
    cases = (
        {
            "output": {"y": "yes", "n": "no"}[symbol],
            "metadata": {"odd": n % 2 == 1},
            "latency_ms": n,
        }
        for n, symbol in enumerate(pattern, 1)
    )
    return build_recorded_suite(*cases, **overrides)


def save_and_load_report(run, path):
    path.write_text(render_report(run, path.suffix[1:]))
    return SavedReport(path)


@pytest.fixture
def baseline_run(run_suite):
    pin_baseline(run=(run := run_suite(build_suite("nnnnnnyy"))))
    return run


@pytest.fixture
def regressed_run(baseline_run, run_suite):
    return run_suite(build_suite("nnnnnnyn", policy=RULES))


@pytest.mark.parametrize("name", ["console", "markdown", "junit", "github", "html"])
def test_each_rule_that_did_not_pass_names_its_cases(regressed_run, name):
    text = unstyle(render_report(regressed_run, name))

    assert "Cases: c8" in text
    assert "Worst cases: c4, c5, c6, c7, c8" in text
    assert "Cases: c1, c2, c3, c4, c5 and 2 more" in text


def test_a_saved_report_finds_the_same_cases(baseline_run, regressed_run, suite_file, tmp_path):
    report, expected = (
        save_and_load_report(regressed_run, tmp_path / "run.json"),
        get_report(regressed_run)["cases_behind"],
    )

    report.apply_policy(
        suite_file(RULES), baseline=save_and_load_report(baseline_run, tmp_path / "base.jsonl")
    )

    assert report.rule_cases == expected
    assert [(rule_cases["rule"], rule_cases["count"]) for rule_cases in expected[:2]] == [
        ("rule-1", 1),
        ("rule-2", 3),
    ]


def test_saved_report_preserves_case_latencies(regressed_run, tmp_path):
    xml = "".join(
        FORMATS["junit"].write(save_and_load_report(regressed_run, tmp_path / "run.json"))
    )

    assert xml == render_report(regressed_run, "junit")
    assert 'time="0.008"' in xml


@pytest.mark.parametrize(
    ("original", "damaged", "code"),
    [
        ('"status": "unavailable"', '"status": "fine"', "invalid_report"),
        ('"passed": false', '"passed": true', "invalid_report"),
        ('"suite": "suite"', '"suite": null', "invalid_report"),
        ('"score":0.0', '"score":"0"', "invalid_report_case"),
    ],
)
def test_malformed_report_is_rejected(regressed_run, tmp_path, original, damaged, code):
    (tmp_path / "run.json").write_text(
        render_report(regressed_run, "json").replace(original, damaged)
    )

    with pytest.raises(InvalidInputError) as caught:
        SavedReport(tmp_path / "run.json")

    assert (caught.value.code, caught.value.problems[0].file) == (code, str(tmp_path / "run.json"))


@pytest.mark.parametrize("name", ["run.json", "run.jsonl"])
def test_saved_report_round_trips(regressed_run, tmp_path, name):
    rendered = "".join(FORMATS["json"].write(save_and_load_report(regressed_run, tmp_path / name)))

    assert json.loads(rendered) == get_report(regressed_run)


@pytest.mark.parametrize(
    ("line_count", "code"),
    [(0, "invalid_report"), (1, "case_count_mismatch"), (5, "case_count_mismatch")],
)
def test_truncated_report_is_rejected(regressed_run, tmp_path, line_count, code):
    (tmp_path / "run.jsonl").write_text(
        "".join(render_report(regressed_run, "jsonl").splitlines(True)[:line_count])
    )

    with pytest.raises(InvalidInputError) as caught:
        SavedReport(tmp_path / "run.jsonl")

    assert (caught.value.code, caught.value.problems[0].file) == (code, str(tmp_path / "run.jsonl"))


def test_report_of_another_suite_is_rejected_as_baseline(
    regressed_run, run_suite, suite_file, tmp_path
):
    other = save_and_load_report(
        run_suite(build_suite("nnnnnnyn", name="other")), tmp_path / "other.json"
    )

    with pytest.raises(InvalidInputError) as caught:
        save_and_load_report(regressed_run, tmp_path / "run.json").apply_policy(
            suite_file(RULES), baseline=other
        )

    assert caught.value.code == "baseline_suite_mismatch"
    assert caught.value.problems[0].params == {"suite": "other"}


def test_report_without_reason_codes_has_same_headline_and_is_a_baseline(
    run_suite, suite_file, tmp_path
):
    run = run_suite(build_recorded_suite("yes", {}))
    earlier_report = get_report(run)
    assert earlier_report["guards"][0].pop("code") == "unanswered_cases"
    earlier_report["guards"][0]["reason"] = (
        "It fails only because unanswered cases count as not passed"
    )
    (tmp_path / "earlier.json").write_text(json.dumps(earlier_report))

    saved = SavedReport(tmp_path / "earlier.json")
    assert format_verdict(saved.gate) == format_verdict(run.gate)

    current = save_and_load_report(run, tmp_path / "run.json")
    policy = build_policy({"type": "no_regression"}) | {"schema_version": 2}
    current.apply_policy(suite_file(policy), baseline=saved)
    [result] = current.gate["quality_policy"]["rules"]
    assert (result["status"], result["baseline"]) == ("passed", run.key)


@pytest.mark.parametrize("gap", ["\n", "  ", "\t", " \r\n"])
def test_collapsing_whitespace_does_not_reveal_card_number(gap):
    assert "0151" not in to_safe_line(gap.join(["4532", "0151", "1283", "0366"]))


@pytest.fixture
def complete_report(run_suite, mock_provider, django_user_model):
    """Return a report with reviews, a baseline, labels and version 2 rules."""
    reviewer = django_user_model.objects.create_superuser("reviewer")
    extra_rules = (
        {"type": "judge_agreement", "minimum": 1},
        {"type": "judge_calibration", "name": "tone", "minimum": 0.5},
        {"type": "evaluator_pass_rate", "name": "tone", "minimum": 0.5, "confidence": 0.9},
    )
    rules = RULES | {
        "rules": [*RULES["rules"], *({"id": rule["type"], **rule} for rule in extra_rules)]
    }
    raw_suite = build_judged_suite(
        mock_provider,
        CARD_NUMBER_OUTPUT,
        "b",
        {},
        assertions=[JUDGE_ASSERTION | {"samples": 2}, HUMAN_ASSERTION],
    )
    pin_baseline(run=run_suite(raw_suite))
    run = run_suite(raw_suite | {"policy": rules, "review": {"audit": 1}})
    run.branch, run.labels = "main", {"job": "7"}
    run.save()
    submit_rating(reviewer, run, 5)
    submit_rating(reviewer, run, 2, assertion="tone")
    override_score(reviewer, run, 10, position=1)
    dismiss_finding(reviewer, run)
    return get_report(run)


def test_report_with_all_sections_matches_schema(complete_report):
    schema = json.loads(files("runs.reports").joinpath("report.schema.json").read_text())

    jsonschema.validate(complete_report, schema)

    assert all(
        complete_report["summary"]["review"][kind]
        for kind in ("ratings", "overrides", "dismissals")
    )
    assert complete_report.keys() == schema["properties"].keys()
    assert complete_report["summary"].keys() == schema["$defs"]["summary"]["properties"].keys()
