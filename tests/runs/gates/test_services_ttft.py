"""The time to first token, from a target's answer to the gate and the reports."""

import csv
import io
import json

import pytest

from engine.core.answers import Answer
from engine.targets.model import ModelTarget
from policies.gate import get_exit_code, get_rule_results
from runs.reports.saved import SavedReport
from runs.results.records import serialize_answer_details
from runs.services.schemas import SentReply
from tests.policies.test_rules_version_2 import build_v2_policy
from tests.runs.reports.test_formats import render_report
from tests.support.runs import build_live_suite, get_report


@pytest.fixture
def run_timed_suite(run_suite, monkeypatch):
    """Run cases whose input is their `ttft_ms`, so that no test depends on a clock."""

    async def fetch_reply(self, request, session, timeout):
        return Answer("yes", latency_ms=1000, ttft_ms=json.loads(request.get_input()))

    def run_cases(*cases, maximum):
        policy = build_v2_policy({"type": "p95_ttft_ms", "maximum": maximum})
        inputs = [case if isinstance(case, dict) else json.dumps(case) for case in cases]
        suite = build_live_suite("http://127.0.0.1:1", *inputs, policy=policy)
        return run_suite(suite, update_policy=True)

    monkeypatch.setattr(ModelTarget, "fetch_reply", fetch_reply)
    return run_cases


def get_results(gate):
    return {
        result["type"]: (result["status"], result["actual"], result.get("code"))
        for result in get_rule_results(gate)
        if result["type"] in ("p95_ttft_ms", "untimed_cases")
    }


@pytest.mark.parametrize(
    ("values", "rule", "guard", "exit_code"),
    [
        ([*range(20, 0, -1)], ("passed", 19, None), None, 0),
        ([20, 1], ("failed", 20, None), None, 1),
        ([1, None], ("passed", 1, None), ("unavailable", 1, "untimed_answers"), 3),
        ([None], ("unavailable", None, "ttft_unknown"), ("unavailable", 1, "untimed_answers"), 3),
    ],
)
def test_stored_run_and_saved_report_have_the_same_gate(
    run_timed_suite, tmp_path, values, rule, guard, exit_code
):
    run = run_timed_suite(*values, maximum=19)
    (tmp_path / "report.json").write_text(render_report(run, "json"))
    (tmp_path / "policy.json").write_text(json.dumps(run.policy_version.definition))
    saved = SavedReport(tmp_path / "report.json")
    saved.apply_policy(tmp_path / "policy.json")

    results = get_results(run.gate)
    assert (results["p95_ttft_ms"], results.get("untimed_cases")) == (rule, guard)
    assert (get_results(saved.gate), get_exit_code(run.gate)) == (results, exit_code)
    assert saved.rule_cases == get_report(run)["cases_behind"]


def test_reports_and_api_have_ttft_of_slowest_turn(run_timed_suite, api_as):
    turns = [{"user": text} for text in ("10", "50", "20")]
    run = run_timed_suite(30, {"input": None, "turns": turns}, None, maximum=1)

    report = get_report(run)
    rows = csv.DictReader(io.StringIO(render_report(run, "csv")))
    listed = (
        api_as("viewer").get(f"runs/{run.key}/results/?order=ttft", expect=200).json()["results"]
    )

    assert report["summary"]["average_ttft_ms"] == 40
    assert [case["samples"][0]["ttft_ms"] for case in report["cases"]] == [30, 50, None]
    assert [row["ttft_ms"] for row in rows] == ["30", "50", ""]
    assert [case["ttft_ms"] for case in listed] == [50, 30, None]


def test_remote_reply_keeps_ttft():
    answer = Answer("yes", ttft_ms=12.5, finish="max_steps")

    assert SentReply(output="yes", **serialize_answer_details(answer)).to_answer() == answer
