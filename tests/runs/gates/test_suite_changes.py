"""Changes that weaken a gate are reported, whether the baseline is a run or a saved report."""

import json
from importlib.resources import files

import jsonschema
import pytest
from click import unstyle
from django.urls import reverse

from engine.core.exceptions import InvalidInputError
from runs.gates.baselines import pin_baseline
from runs.gates.services import run_backtest
from runs.lifecycle.transitions import reopen_cases
from runs.plans import build_override_transform
from runs.reports.saved import SavedReport, resolve_baseline
from tests.policies.test_rules_version_2 import NO_REGRESSION, build_v2_policy
from tests.runs.reports.test_formats import INJECTION_PAYLOADS, render_report
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_recorded_suite,
    execute_run,
    get_report,
)
from tests.support.web import extract_text

CONTAINS_ASSERTION = {"type": "contains", "value": ["yes", "sure"], "name": "words"}
LENGTH_ASSERTION = {"type": "length", "max": 80}
CONDITIONAL_ASSERTION = {"type": "not_contains", "value": "later", "when": {"priority": "high"}}
CASE_ASSERTION = {"type": "regex", "value": "y"}
POLICY = build_v2_policy(
    NO_REGRESSION | {"max_unpaired": 0},
    {"type": "metadata_pass_rate", "metadata": {"priority": "high"}, "minimum": 1},
    {"type": "evaluator_score", "name": "words", "minimum": 50},
)


def create_suite(first_case=None, case_count=3, **changes):
    case = {"output": "yes sure", "metadata": {"priority": "high"}}
    cases = [
        case | {"assertions": [CASE_ASSERTION]} | (first_case or {}),
        *[case] * (case_count - 1),
    ]
    settings = {
        "assertions": [CONTAINS_ASSERTION, LENGTH_ASSERTION, CONDITIONAL_ASSERTION],
        "minimum_score": 60,
        "actions": ["book"],
    }
    return build_recorded_suite(*cases, policy=POLICY, **settings | changes)


def list_changes(summary):
    return {
        (change["kind"], change["name"], change["count"]) for change in summary["suite_changes"]
    }


def get_unpaired_count(gate):
    return gate["quality_policy"]["rules"][0]["unpaired"]


def save_report(run, path, *, without_grading=False):
    report = get_report(run)
    if without_grading:
        for part in (report, *report["cases"]):
            part.pop("grading", None)
    path.write_text(json.dumps(report))
    return path


# (edit, expected changes, expected unpaired case count).
EDITS = [
    ({}, set(), 0),
    ({"case_count": 4}, set(), 0),
    ({"first_case": {"output": "sure, yes"}}, set(), 0),
    ({"first_case": {"metadata": {"Priority": "high", "owner": "a"}}}, set(), 0),
    (
        {
            "assertions": [
                CONDITIONAL_ASSERTION,
                LENGTH_ASSERTION | {"name": "short"},
                CONTAINS_ASSERTION | {"weight": 1},
            ]
        },
        set(),
        0,
    ),
    (
        {
            "assertions": [
                CONTAINS_ASSERTION,
                LENGTH_ASSERTION,
                CONDITIONAL_ASSERTION,
                CASE_ASSERTION | {"weight": 0},
            ]
        },
        set(),
        0,
    ),
    ({"minimum_score": 70, "actions": []}, set(), 0),
    ({"case_count": 2}, {("cases_removed", None, 1)}, 1),
    ({"first_case": {"expected": "other"}}, {("cases_changed", None, 1)}, 1),
    (
        {"assertions": [CONTAINS_ASSERTION, CONDITIONAL_ASSERTION]},
        {("assertion_removed", "length", 3)},
        3,
    ),
    *(
        (
            {"assertions": [CONTAINS_ASSERTION | option, LENGTH_ASSERTION, CONDITIONAL_ASSERTION]},
            {("assertion_changed", "words", 3)},
            3,
        )
        for option in ({"threshold": 50}, {"match": "any"}, {"required": False}, {"value": "yes"})
    ),
    (
        {
            "assertions": [
                CONTAINS_ASSERTION | {"name": "other"},
                LENGTH_ASSERTION | {"name": "words"},
                CONDITIONAL_ASSERTION,
            ]
        },
        {("assertion_changed", "words", 3)},
        0,
    ),
    (
        {
            "assertions": [
                CONTAINS_ASSERTION,
                LENGTH_ASSERTION,
                CONDITIONAL_ASSERTION,
                LENGTH_ASSERTION,
            ]
        },
        {("assertion_added", "length_2", 3)},
        0,
    ),
    ({"first_case": {"assertions": []}}, {("assertion_removed", "regex", 1)}, 1),
    (
        {"first_case": {"assertions": [CASE_ASSERTION | {"value": "."}]}},
        {("assertion_changed", "regex", 1)},
        1,
    ),
    (
        {"first_case": {"metadata": {"priority": "low"}}},
        {("assertion_removed", "not_contains", 1), ("cases_left_rule", "rule-2", 1)},
        1,
    ),
    ({"minimum_score": None}, {("minimum_score_lowered", None, 3)}, 3),
    ({"first_case": {"minimum_score": 0}}, {("minimum_score_lowered", None, 1)}, 1),
    ({"detectors": {"pii": False}}, {("detector_disabled", "pii", None)}, 0),
    ({"detectors": {"allow": ["*@*"]}}, {("setting_changed", "detectors.allow", None)}, 0),
    ({"actions": None}, {("setting_changed", "actions", None)}, 0),
    ({"strip_reasoning": True}, {("setting_changed", "strip_reasoning", None)}, 0),
]


def test_each_edit_is_reported_equally_for_run_and_report_baselines(
    run_with_options, suite_file, tmp_path
):
    base = run_with_options(create_suite())
    pin_baseline(run=base)
    base_file, policy_file = save_report(base, tmp_path / "base.json"), suite_file(POLICY, "p.json")
    saved_baseline = resolve_baseline(str(base_file), suite="suite")

    for edit, expected_changes, unpaired_count in EDITS:
        stored = run_with_options(create_suite(**edit))
        report = SavedReport(save_report(stored, tmp_path / "run.json"))
        report.apply_policy(policy_file, baseline=saved_baseline.report)
        for result in (
            stored,
            report,
            run_with_options(create_suite(**edit), baseline=saved_baseline),
        ):
            assert list_changes(result.summary) == expected_changes, edit
            assert get_unpaired_count(result.gate) == unpaired_count, edit
            assert result.gate["passed"] == (not unpaired_count), edit


def test_report_without_grading_detects_changes_from_results(run_with_options, tmp_path):
    path = save_report(
        run_with_options(create_suite()), tmp_path / "old.json", without_grading=True
    )
    baseline = resolve_baseline(str(path), suite="suite")
    loosened = create_suite(
        assertions=[CONTAINS_ASSERTION | {"threshold": 50}, CONDITIONAL_ASSERTION],
        detectors={"pii": False},
    )

    unchanged, changed = (
        run_with_options(suite, baseline=baseline) for suite in (create_suite(), loosened)
    )

    assert (unchanged.status, unchanged.summary["suite_changes"]) == ("passed", [])
    assert get_unpaired_count(changed.gate) == 3
    assert list_changes(changed.summary) == {
        ("assertion_changed", "words", 3),
        ("assertion_removed", "length", 3),
        ("detector_disabled", "pii", None),
    }


def test_baseline_with_malformed_grading_is_rejected(run_with_options, tmp_path):
    base = run_with_options(create_suite())
    path = tmp_path / "base.json"
    path.write_text(json.dumps(get_report(base) | {"grading": {"assertions": [3]}}))

    with pytest.raises(InvalidInputError) as caught:
        run_with_options(create_suite(), baseline=resolve_baseline(str(path), suite="suite"))
    assert (caught.value.code, caught.value.problems[0].file) == ("invalid_grading", str(path))
    assert base.suite.runs.count() == 1


def test_live_suite_edits_are_reported(run_with_options, mock_provider):
    judged = {"type": "llm_judge", "criteria": "Polite.", "when": {"judged": True}}

    def create_live_suite(turn_assertions=(CASE_ASSERTION,), **changes):
        turns = [{"user": "yes", "assertions": turn_assertions}, {"user": "yes"}]
        cases = [{"input": "yes", "metadata": {"judged": True}}, {"input": None, "turns": turns}]
        settings = {
            "assertions": [LENGTH_ASSERTION, judged],
            "judge": "local/a",
            "policy": build_v2_policy(NO_REGRESSION),
        }
        return build_live_suite(mock_provider.url, *cases, **settings | changes)

    pin_baseline(run=run_with_options(create_live_suite()))

    for edit, expected_changes, unpaired_count in [
        ({"judge": {"model": "local/a", "retries": 5}}, set(), 0),
        ({"judge": "local/b"}, {("setting_changed", "judge", None)}, 1),
        ({"sampling": {"samples": 2}}, {("setting_changed", "sampling", None)}, 0),
        (
            {"sampling": {"samples": 2, "reducer": "any"}},
            {("setting_changed", "sampling", None)},
            2,
        ),
        ({"turn_assertions": []}, {("assertion_removed", "regex", 1)}, 1),
    ]:
        run = run_with_options(create_live_suite(**edit))
        assert list_changes(run.summary) == expected_changes, edit
        assert get_unpaired_count(run.gate) == unpaired_count, edit
    assert ("target_removed", None, None) in list_changes(
        run_with_options(build_recorded_suite("yes")).summary
    )


def test_every_interface_shows_how_a_branch_loosened_its_gate(
    run_with_options, as_viewer, tmp_path
):
    failing = {"id": INJECTION_PAYLOADS[2], "output": "no"}
    base = run_with_options(
        build_recorded_suite("yes", failing, assertions=[CONTAINS_ASSERTION]), branch="main"
    )
    loosened = build_recorded_suite(
        "yes", assertions=[CONTAINS_ASSERTION | {"threshold": 50}], detectors={"pii": False}
    )
    run_with_options(loosened, branch="change")

    run = run_with_options(loosened, branch="change")

    report = get_report(run)
    jsonschema.validate(
        report, json.loads((files("runs.reports") / "report.schema.json").read_text())
    )
    assert (report["passed"], len(report["summary"]["suite_changes"])) == (True, 3)
    assert {
        "baseline": base.key,
        "kind": "assertion_changed",
        "name": "words",
        "before": {"threshold": 100},
        "after": {"threshold": 50},
        "count": 1,
        "case_ids": ["c1"],
    } in report["summary"]["suite_changes"]
    outputs = {
        name: render_report(run, name)
        for name in ("console", "markdown", "github", "html", "junit")
    }
    outputs["page"] = as_viewer.get(reverse("runs:detail", args=[run.key])).text
    for name, text in outputs.items():
        for part in (base.short_key, "threshold", "# heading", "pii"):
            assert part in extract_text(unstyle(text).replace("<sc", "")), (name, part)
        assert name == "page" or "\n# heading" not in text
    assert "<script>alert" not in outputs["html"] + outputs["page"] + outputs["junit"]


def test_stored_credential_is_masked_in_reports(run_with_options):
    secret = "sk-proj-" + "a1B2" * 12
    judge = {"model": "local/a", "params": {"api_key": secret}}
    base = run_with_options(build_recorded_suite("yes"))
    base.plan["judge"] = judge
    base.save()
    body = json.loads(base.case_set.cases.get().body)
    body["assertions"] = [{"type": "llm_judge", "criteria": "Polite.", "judge": judge}]
    base.case_set.cases.update(body=json.dumps(body))

    run = run_with_options(build_recorded_suite("yes", "yes"))

    assert ("setting_changed", "judge", None) in list_changes(run.summary)
    assert secret not in render_report(base, "json") + render_report(run, "json")


def test_a_weakened_policy_is_listed(run_with_options):
    run_with_options(build_recorded_suite("yes", "no"))

    first_policy = run_with_options(
        build_recorded_suite("yes", "no", policy=build_pass_rate_policy(0.5))
    )
    tightened = run_with_options(
        build_recorded_suite("yes", "no", policy=build_pass_rate_policy(0.6)), update_policy=True
    )

    assert list_changes(first_policy.summary) == {("rule_weakened", "rule-1", None)}
    assert tightened.summary["suite_changes"] == []


def test_partial_runs_and_experiments_are_not_the_last_full_run(run_with_options, mock_provider):
    suite = build_live_suite(mock_provider.url, "yes", "yes", "yes")
    run_with_options(suite)
    shorter = build_live_suite(mock_provider.url, "yes", "yes")

    partial = run_with_options(shorter, limit=1)
    run_with_options(shorter, transform=build_override_transform(target="local/other"))
    full = run_with_options(shorter)
    reopen_cases(run=full, cases=["c1"])

    for run in (partial, execute_run(full)):
        assert [change["case_ids"] for change in get_report(run)["summary"]["suite_changes"]] == [
            ["c3"]
        ]
    assert run_with_options(shorter).summary["suite_changes"] == []


def test_change_list_size_is_bounded(run_with_options):
    cases = [
        {"output": "yes", "assertions": [{"type": "regex", "value": "y" * 999, "name": f"n{n}"}]}
        for n in range(150)
    ]
    run_with_options(build_recorded_suite(*cases))
    for case in cases:
        case["assertions"][0]["value"] = "y"

    changes = run_with_options(build_recorded_suite(*cases)).summary["suite_changes"]

    assert (len(changes), sum(change["count"] for change in changes)) == (101, 150)
    assert len(json.dumps(changes)) < 60_000


def test_backtest_leaves_changed_assertions_unpaired(run_with_options):
    base = run_with_options(build_recorded_suite("yes"))
    run_with_options(build_recorded_suite("yes", assertions=[LENGTH_ASSERTION]))
    pin_baseline(run=base)

    results = run_backtest(suite=base.suite, definition=build_v2_policy(NO_REGRESSION))

    assert [result.gate["status"] for result in results] == ["unavailable", "passed"]


def test_pinning_accepts_a_changed_suite_as_its_branch_baseline(run_with_options):
    rules = build_v2_policy(NO_REGRESSION | {"branch": "main"})
    changed = build_recorded_suite("yes", assertions=[LENGTH_ASSERTION], policy=rules)
    run_with_options(build_recorded_suite("yes"), branch="main")
    unaccepted, accepted = (run_with_options(changed, branch="main") for _ in range(2))

    pin_baseline(run=accepted)
    later = run_with_options(changed, branch="feature")

    assert [run.status for run in (unaccepted, accepted, later)] == [*["unavailable"] * 2, "passed"]
    assert later.summary["suite_changes"] == []


def test_the_report_of_a_changed_suite_is_a_baseline_although_it_did_not_pass(
    run_with_options, tmp_path
):
    changed = build_recorded_suite(
        "yes", assertions=[LENGTH_ASSERTION], policy=build_v2_policy(NO_REGRESSION)
    )
    first = run_with_options(changed)
    path = save_report(first, tmp_path / "report.json")

    second = run_with_options(changed, baseline=resolve_baseline(str(path), suite=first.suite.name))

    assert (first.status, second.status) == ("unavailable", "passed")
