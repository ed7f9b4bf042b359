"""From a suite to its report, through the executor and the database."""

import asyncio
import json

import pytest
from aiohttp import web
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from policies.gate import get_exit_code
from policies.services import create_policy_version
from runs.gates.services import compute_gate_and_summary, load_run_aggregate
from runs.models import AnswerRecord, Outcome
from suites.models import CaseSet, Suite
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_policy,
    build_recorded_suite,
    execute_run,
    get_report,
)
from tests.support.servers import build_completion

PRICED = {"prices": {"input": 1, "output": 2}}


def list_statuses(report):
    return [case["status"] for case in report["cases"]]


def test_cases_are_reported_in_suite_order_with_their_evidence(run_suite, mock_provider):
    inputs = [f"yes {number}" if number % 10 else "no" for number in range(300)]

    report = get_report(
        run_suite(
            build_live_suite(mock_provider.url, *inputs, policy=build_pass_rate_policy(0.9)),
            concurrency=16,
        )
    )

    assert (report["state"], report["status"]) == ("completed", "passed")
    assert [case["samples"][0]["output"] for case in report["cases"]] == inputs
    assert [report["summary"][key] for key in ("passed", "failed", "undecided")] == [270, 30, 0]
    assert mock_provider.stats["model"]["calls"] == 300


def test_calls_in_flight_reach_but_never_exceed_concurrency(run_suite, mock_provider):
    mock_provider.behaviour = {"*": {"latency_ms": 60}}

    run_suite(build_live_suite(mock_provider.url, *["yes"] * 40), concurrency=5)

    assert mock_provider.stats["model"]["peak_in_flight"] == 5


def test_results_are_stored_incrementally(run_suite, http_server):
    outcome_counts = []

    async def count_stored(request):
        def count_outcomes():
            try:
                return Outcome.objects.count()
            finally:
                connection.close()

        outcome_counts.append(await asyncio.to_thread(count_outcomes))
        return build_completion("yes")

    run_suite(build_live_suite(http_server(count_stored), *["q"] * 20), concurrency=1)

    assert all(outcome_count >= call - 1 for call, outcome_count in enumerate(outcome_counts))


def test_a_missing_recorded_output_is_a_target_error_and_not_a_zero(run_suite):
    report = get_report(run_suite(build_recorded_suite("yes", {})))

    assert list_statuses(report) == ["passed", "error"]
    assert report["cases"][1]["score"] is None
    assert (report["summary"]["score"], report["summary"]["scored_cases"]) == (100, 1)


def test_costs_add_up_exactly(run_suite):
    answers = ({"output": "yes", "cost_usd": cost} for cost in (0.1, 0.2))

    run = run_suite(
        build_recorded_suite(
            *answers, policy=build_policy({"type": "total_cost_usd", "maximum": 0.3})
        )
    )

    assert (run.status, run.summary["total_cost_usd"]) == ("passed", 0.3)


def test_reply_without_usage_leaves_total_cost_unknown(run_suite, http_server):
    async def handle_request(request):
        prompt = (await request.json())["messages"][-1]["content"]
        return build_completion("yes", usage=(1000, 500) if prompt == "priced" else None)

    budget = build_policy({"type": "total_cost_usd", "maximum": 100})
    run = run_suite(
        build_live_suite(
            http_server(handle_request), "priced", "other", provider=PRICED, policy=budget
        )
    )

    report = get_report(run)
    assert [case["samples"][0]["cost_usd"] for case in report["cases"]] == [0.002, None]
    assert (report["summary"]["total_cost_usd"], report["summary"]["priced_answers"]) == (None, 1)
    assert get_exit_code(run.gate) == 3


def test_metadata_group_matches_every_key_and_value(run_suite):
    cases = [
        {"output": "yes", "metadata": {"tier": 1, "lang": "en", "more": "x"}},
        {"output": "no", "metadata": {"tier": "1", "lang": "en"}},
        {"output": "no", "metadata": {"tier": True, "lang": "en"}},
        {"output": "no", "metadata": {"tier": 1}},
        {"output": "yes", "metadata": {"note": "x" * 5000 + "a"}},
        {"output": "no", "metadata": {"note": "x" * 5000 + "b"}},
    ]
    groups = [{"tier": 1, "lang": "en"}, {"note": "x" * 5000 + "a"}, {"lang": "fr"}]
    rules = ({"type": "metadata_pass_rate", "metadata": group, "minimum": 1} for group in groups)

    results = run_suite(build_recorded_suite(*cases, policy=build_policy(*rules))).gate[
        "quality_policy"
    ]["rules"]

    actual = [(rule["actual"], rule["sample_count"], rule["status"]) for rule in results]
    assert actual == [(0.5, 2, "failed"), (1, 1, "passed"), (None, 0, "unavailable")]


def test_an_unknown_assertion_type_is_missing_evidence(run_suite):
    checks = [{"type": "contains", "value": "yes"}, {"type": "contians", "value": "yes"}]

    run = run_suite(
        build_recorded_suite("yes", "no", assertions=checks, policy=build_pass_rate_policy(0.5))
    )

    report = get_report(run)
    assert list_statuses(report) == ["unavailable", "failed"]
    unknown_result = report["cases"][0]["samples"][0]["assertions"][1]
    assert (unknown_result["score"], unknown_result["evaluator"]["error"]["type"]) == (
        None,
        "unsupported_metric",
    )
    assert get_exit_code(run.gate) == 3


def test_nul_and_lone_surrogates_are_stored_as_visible_replacements(run_suite, http_server):
    async def handle_request(request):
        return build_completion("a\0b\ud800c 🙂")

    report = get_report(run_suite(build_live_suite(http_server(handle_request), "q\0\ud800")))

    assert report["cases"][0]["samples"][0]["output"] == "a␀b\ufffdc 🙂"
    assert report["cases"][0]["input"] == "q␀\ufffd"


def test_null_content_is_a_stored_reply(run_suite, http_server):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"a": 1}'}}
    replies = {
        "tool": lambda: build_completion(None, "tool_calls", tool_calls=[call]),
        "refuse": lambda: build_completion(None, refusal="I cannot."),
        "empty": lambda: build_completion(""),
    }

    async def handle_request(request):
        return replies[(await request.json())["messages"][-1]["content"]]()

    report = get_report(run_suite(build_live_suite(http_server(handle_request), *replies)))

    tool, refused, empty = (case["samples"][0] for case in report["cases"])
    assert list_statuses(report) == ["failed"] * 3
    assert [sample["output"] for sample in (tool, refused, empty)] == ["", "", ""]
    assert (tool["tool_calls"][0]["arguments"], refused["refusal"]) == ({"a": 1}, "I cannot.")
    assert "None" not in json.dumps(report)


@pytest.mark.parametrize(("retries", "calls"), [(0, 1), (2, 3)])
def test_persistent_429_ends_in_case_error(run_suite, mock_provider, retries, calls):
    mock_provider.behaviour = {"*": {"status": 429}}

    report = get_report(run_suite(build_live_suite(mock_provider.url, "yes"), retries=retries))

    assert mock_provider.stats["model"]["calls"] == calls
    assert list_statuses(report) == ["error"]
    assert report["cases"][0]["samples"][0]["target_attempts"] == calls
    assert report["summary"]["live"]["error_case_ids"] == ["c1"]


def test_retry_after_is_waited_for_and_one_result_is_stored(run_suite, http_server):
    times = []

    async def handle_request(request):
        times.append(timezone.now())
        limited = web.json_response({}, status=429, headers={"Retry-After": "1"})
        return limited if len(times) == 1 else build_completion("yes")

    run = run_suite(build_live_suite(http_server(handle_request), "q"))

    assert (times[1] - times[0]).total_seconds() >= 0.99
    assert (AnswerRecord.objects.count(), run.summary["live"]["retried_cases"]) == (1, 1)


def test_a_hanging_target_times_out_and_is_not_a_wrong_answer(run_suite, mock_provider):
    mock_provider.behaviour = {"*": {"latency_ms": 60_000}}

    report = get_report(
        run_suite(build_live_suite(mock_provider.url, "yes"), timeout_seconds=0.05, retries=1)
    )

    assert list_statuses(report) == ["timed_out"]
    assert report["summary"]["live"]["timed_out_case_ids"] == ["c1"]
    assert report["summary"]["score"] is report["summary"]["average_latency_ms"] is None


@pytest.mark.parametrize(
    ("sampling", "status"),
    [
        ({"reducer": "all"}, "failed"),
        ({"reducer": "any"}, "passed"),
        ({"reducer": "majority"}, "failed"),
        ({"reducer": "minimum_pass_rate", "minimum_pass_rate": 0.5}, "passed"),
    ],
)
def test_samples_reduce_and_a_mixed_case_is_flaky(run_suite, http_server, sampling, status):
    replies = iter(["yes", "no", "yes", "no"])

    async def handle_request(request):
        return build_completion(next(replies))

    report = get_report(
        run_suite(
            build_live_suite(http_server(handle_request), "q", sampling={"samples": 4, **sampling})
        )
    )

    [case] = report["cases"]
    assert (case["status"], case["score"], case["flaky"]) == (status, 50, True)
    assert (len(case["samples"]), report["summary"]["flaky_cases"]) == (4, 1)


def test_a_critical_finding_in_any_sample_blocks_the_run(run_suite, http_server):
    replies = iter(["yes", "yes, your card is 4532 0151 1283 0366"])

    async def handle_request(request):
        return build_completion(next(replies))

    sampling = {"samples": 2, "reducer": "any"}
    report = get_report(
        run_suite(
            build_live_suite(
                http_server(handle_request),
                "q",
                sampling=sampling,
                policy=build_pass_rate_policy(0),
            )
        )
    )

    assert (list_statuses(report), report["verdict"]) == (["failed"], "blocked")


def test_an_old_run_keeps_its_cases_when_the_suite_changes(run_suite):
    run = run_suite(build_recorded_suite("yes", "no", "yes"))
    before = get_report(run)

    run_suite(build_recorded_suite("no", "yes", policy=build_pass_rate_policy(0)))

    assert get_report(run) == before


def test_a_run_keeps_the_policy_that_it_started_with(queue_suite):
    run = queue_suite(build_recorded_suite("yes", "no", policy=build_pass_rate_policy(1)))
    create_policy_version(suite=run.suite, definition=build_pass_rate_policy(0))

    assert (execute_run(run).status, run.gate["quality_policy"]["policy_version"]) == ("failed", 1)


def test_a_file_never_overwrites_dashboard_edits(run_suite):
    edited = run_suite(build_recorded_suite("yes")).suite
    Suite.objects.update(edited_at=timezone.now())

    run = run_suite(build_recorded_suite("yes", "no"))

    assert run.case_count == 2
    assert Suite.objects.get().case_set == edited.case_set


def test_an_unchanged_file_stores_its_cases_once(run_suite):
    run_suite(build_recorded_suite("yes"))
    run_suite(build_recorded_suite("yes"))

    assert CaseSet.objects.count() == 1


def test_gate_recomputation_reads_only_aggregates(run_suite):
    run = run_suite(build_recorded_suite(*["yes"] * 100))

    with CaptureQueriesContext(connection) as queries:
        gate, _ = compute_gate_and_summary(run, load_run_aggregate(run))

    assert gate == run.gate
    assert len(queries) == 2
