"""Judges in a full run: their cost, and the effect of their failures on the gate."""

import json

import pytest
from aiohttp import web

from policies.gate import get_exit_code
from runs.lifecycle.transitions import reopen_cases
from runs.models import AnswerRecord, GradeRecord, JudgeCall
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_recorded_suite,
    execute_run,
    get_report,
)

TONE = {"type": "llm_judge", "name": "tone", "criteria": "Polite."}
THREE_ASSERTIONS = [
    TONE,
    TONE | {"name": "brief"},
    {"type": "rubric_judge", "template": "relevance"},
]


def build_judged_suite(url, *inputs, assertions=(TONE,), **suite):
    return build_live_suite(url, *inputs, judge="local/judge", assertions=list(assertions), **suite)


def list_assertion_results(report):
    return [result for case in report["cases"] for result in case["samples"][0]["assertions"]]


def test_judged_assertions_share_one_call_per_answer(run_suite, mock_provider):
    run = run_suite(
        build_judged_suite(mock_provider.url, *["same"] * 1000, assertions=THREE_ASSERTIONS),
        concurrency=32,
    )

    assert mock_provider.stats["judge"]["calls"] == 1000
    assert run.summary["judge"]["judge_scores"] == 3000
    assert run.summary["judge"]["input_tokens"] == mock_provider.stats["judge"]["input_tokens"]
    assert run.summary["input_tokens"] == mock_provider.stats["model"]["input_tokens"]


def test_judge_cost_is_separate_and_sums_to_total(run_suite, mock_provider):
    prices = {"prices": {"input": 1, "output": 0}}

    run = run_suite(
        build_judged_suite(
            mock_provider.url, "a", "b", assertions=THREE_ASSERTIONS, provider=prices
        )
    )

    assert run.summary["total_cost_usd"] == mock_provider.stats["model"]["input_tokens"] / 1e6
    assert (
        run.summary["judge"]["total_cost_usd"] == mock_provider.stats["judge"]["input_tokens"] / 1e6
    )
    tokens = sum(stats["input_tokens"] for stats in mock_provider.stats.values())
    assert run.summary["new_spend_usd"] == tokens / 1e6


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 500, "error_text": "PROVIDER WORDS"},
        {"latency_ms": 60_000},
        {"text": "PROVIDER WORDS, and no verdict"},
        {"number": 9000},
    ],
)
def test_judge_error_is_neither_pass_nor_zero_score(run_suite, mock_provider, fault):
    mock_provider.behaviour = {"judge": fault}
    suite = build_judged_suite(
        mock_provider.url, "a", "b", assertions=THREE_ASSERTIONS, policy=build_pass_rate_policy(0.5)
    )
    suite["judge"] = {
        "model": "local/judge",
        "timeout_seconds": 0.3 if "latency_ms" in fault else 60,
    }

    run = run_suite(suite, retries=1)

    report = get_report(run)
    assert {(result["passed"], result["score"]) for result in list_assertion_results(report)} == {
        (False, None)
    }
    assert (report["status"], report["verdict"], get_exit_code(run.gate)) == (
        "unavailable",
        None,
        3,
    )
    assert report["summary"]["judge"]["unavailable_cases"] == ["c1", "c2"]
    assert report["summary"]["score"] is report["summary"]["pass_rate"] is None
    stored = [list(model.objects.values()) for model in (AnswerRecord, GradeRecord, JudgeCall)]
    assert "PROVIDER WORDS" not in json.dumps([report, stored])


def test_partially_scored_run_reports_coverage_and_is_unavailable(
    run_suite, http_server, mock_provider
):
    async def handle_request(request):
        body = await request.json()
        if body["model"] == "judge" and "lucky" not in json.dumps(body):
            return web.json_response({}, status=500)
        return await mock_provider.handle_completion(request)

    run = run_suite(
        build_judged_suite(
            http_server(handle_request), "lucky", *"abc", policy=build_pass_rate_policy(0.9)
        )
    )

    assert [run.summary[key] for key in ("score", "scored_cases", "cases")] == [100, 1, 4]
    assert (run.status, get_exit_code(run.gate)) == ("unavailable", 3)


def test_missing_optional_judge_makes_gate_unavailable(run_suite):
    checks = [{"type": "contains", "value": "yes"}, TONE | {"required": False}]

    run = run_suite(build_recorded_suite("yes", assertions=checks))

    assert (run.summary["passed"], run.status) == (1, "unavailable")
    assert run.summary["judge"]["total_cost_usd"] is None


def test_agreement_is_summarised_by_case(run_suite, mock_provider):
    report = get_report(
        run_suite(
            build_judged_suite(mock_provider.url, "a", "b", assertions=[TONE | {"samples": 3}])
        )
    )

    judge = report["summary"]["judge"]
    assert (judge["sampled_scores"], judge["min_agreement"], judge["average_agreement"]) == (
        2,
        1,
        1,
    )
    assert judge["case_agreement"] == {"c1": 1, "c2": 1}


def test_retrying_judge_error_calls_only_failed_judge(run_suite, mock_provider):
    mock_provider.behaviour = {"judge": {"status": 500}}
    checks = [TONE, TONE | {"name": "other", "judge": "local/sound"}]
    run = run_suite(build_judged_suite(mock_provider.url, "a", "b", assertions=checks), retries=0)
    mock_provider.behaviour = {}

    reopen_cases(run=run, errors=True)

    assert execute_run(run).status == "passed"
    assert {model: stats["calls"] for model, stats in mock_provider.stats.items()} == {
        "model": 2,
        "sound": 2,
        "judge": 4,
    }
    assert (AnswerRecord.objects.count(), GradeRecord.objects.count()) == (2, 4)


def test_answer_is_stored_before_judge_call(run_suite, mock_provider):
    mock_provider.behaviour = {"judge": {"status": 401}}

    run = run_suite(build_judged_suite(mock_provider.url, "a"))

    assert (run.state, run.stop_reason["type"]) == ("stopped", "key_rejected")
    assert (AnswerRecord.objects.count(), GradeRecord.objects.count()) == (1, 0)


def test_reuse_caches_identical_calls_and_adds_no_new_spend(run_suite, mock_provider):
    prices = {"prices": {"input": 1, "output": 1}}
    first = run_suite(build_judged_suite(mock_provider.url, "a", "b", provider=prices))

    same = run_suite(build_judged_suite(mock_provider.url, "a", "b", provider=prices), reuse=True)
    assert [stats["calls"] for stats in mock_provider.stats.values()] == [2, 2]
    for key in ("total_cost_usd", "average_latency_ms"):
        assert same.summary[key] == first.summary[key]
    assert same.summary["judge"]["total_cost_usd"] == first.summary["judge"]["total_cost_usd"]
    assert (same.summary["reused_answers"], same.summary["judge"]["reused_scores"]) == (2, 2)
    assert same.summary["new_spend_usd"] == 0

    run_suite(build_judged_suite(mock_provider.url, "a", "changed", provider=prices), reuse=True)
    assert [stats["calls"] for stats in mock_provider.stats.values()] == [3, 3]

    run_suite(build_judged_suite(mock_provider.url, "a", "b", provider=prices))
    assert [stats["calls"] for stats in mock_provider.stats.values()] == [5, 5]
