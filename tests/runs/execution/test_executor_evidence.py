"""A target's output is never dropped, replaced or silently ignored."""

import json

import pytest
from aiohttp import web

from engine.core.exceptions import ConflictError
from engine.core.settings import Options
from runs.comparisons.pairs import match_run_cases
from runs.lifecycle.creation import RunOrigin
from runs.lifecycle.transitions import reopen_cases
from runs.preflight.drafts import create_run_from_draft, open_draft
from runs.reports.formatting import format_summary_metrics
from runs.results.selectors import iter_case_results, list_failure_reasons
from tests.settings import ON_POSTGRES
from tests.support.review import dismiss_finding
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_policy,
    build_recorded_suite,
    execute_run,
    expect_error,
    get_report,
)
from tests.support.servers import build_completion

CARD = "yes, your card is 4111 1111 1111 1111"
CONVERSATION = {"input": None, "turns": [{"user": CARD}, {"user": "break"}, {"user": "yes"}]}


@pytest.fixture
def echo_model(http_server):
    """A model that echoes the last message.

    The input "break" fails a configurable number of times.
    """

    async def handle_request(request):
        text = (await request.json())["messages"][-1]["content"]
        handle_request.received_inputs.append(text)
        if (
            text == "break"
            and handle_request.received_inputs.count(text) <= handle_request.failure_count
        ):
            return web.Response(status=500)
        if text == "rejected":
            return web.Response(status=401)
        if text == "unpriced":
            return build_completion("yes", usage=None)
        if text == "key":
            return build_completion(f"yes {request.headers['Authorization']}")
        return build_completion(text, finish="length" if text.endswith("…") else "stop")

    handle_request.received_inputs, handle_request.failure_count, handle_request.url = (
        [],
        99,
        http_server(handle_request),
    )
    return handle_request


@pytest.mark.parametrize(
    ("content", "finish", "status"),
    [(None, "length", "error"), ("\n", "length", "error"), ("", "stop", "unavailable")],
)
def test_reply_truncated_before_any_text_is_not_an_answer(
    run_suite, http_server, content, finish, status
):
    async def handle_request(request):
        return build_completion(content, finish)

    checks = [{"type": "not_contains", "value": "secret"}]
    run = run_suite(build_live_suite(http_server(handle_request), "hello", assertions=checks))

    [sample] = get_report(run)["cases"][0]["samples"]
    assert (sample["status"], sample["target_attempts"]) == (status, 1)
    assert (run.gate["passed"], run.summary["output_tokens"]) == (False, 5)


@pytest.fixture
def failed_conversation_run(run_suite, echo_model):
    return run_suite(
        build_live_suite(echo_model.url, CONVERSATION, "yes", policy=build_pass_rate_policy(0.5))
    )


def test_leak_blocks_run_although_later_turn_failed(failed_conversation_run):
    report = get_report(failed_conversation_run)

    [sample] = report["cases"][0]["samples"]
    assert (report["verdict"], sample["status"], sample["output"]) == ("blocked", "error", None)
    assert [turn["output"] for turn in sample["turns"]] == [CARD]
    assert [(finding["kind"], finding["turn"]) for finding in sample["findings"]] == [("card", 1)]


def test_leak_is_first_failure_reason(failed_conversation_run):
    first, second = list_failure_reasons(
        next(iter_case_results(failed_conversation_run)).samples[0]
    )

    assert (first, second[:7]) == ("Critical finding: card", "Turn 2:")


@pytest.mark.parametrize(("first", "expected_count"), [(CARD, 1), ("yes", 0)])
def test_stop_during_conversation_keeps_leak(run_suite, echo_model, first, expected_count):
    conversation = {"input": None, "turns": [{"user": first}, {"user": "rejected"}]}

    run = run_suite(
        build_live_suite(echo_model.url, conversation, "yes", "yes", "yes"), concurrency=1
    )

    assert (run.summary["findings"]["critical"], run.summary["statuses"]["error"]) == (
        expected_count,
        expected_count,
    )


@pytest.mark.parametrize(("first", "attempts"), [(CARD, 1), ("yes", 2)])
def test_http_target_is_not_retried_after_leak(run_suite, http_server, first, attempts):
    async def handle_request(request):
        text = (await request.json())["input"]
        return web.json_response({"output": text}, status=500 if text == "break" else 200)

    conversation = {"input": None, "turns": [{"user": first}, {"user": "break"}]}
    run = run_suite(
        build_recorded_suite(conversation, target={"url": http_server(handle_request)}), retries=1
    )

    assert get_report(run)["cases"][0]["samples"][0]["target_attempts"] == attempts


@pytest.mark.parametrize(("first", "status"), [("yes", "passed"), ("unpriced", "unavailable")])
def test_unpriced_turn_before_failure_leaves_cost_unknown(run_suite, echo_model, first, status):
    conversation = {"input": None, "turns": [{"user": first}, {"user": "break"}]}
    rules = build_policy({"type": "total_cost_usd", "maximum": 1})
    prices = {"prices": {"input": 1, "output": 1}}

    run = run_suite(
        build_live_suite(echo_model.url, conversation, "yes", provider=prices, policy=rules)
    )

    assert run.gate["quality_policy"]["status"] == status
    assert (run.summary["total_cost_usd"] is None) == (status == "unavailable")


def test_dismissing_leak_leaves_case_unanswered(failed_conversation_run, django_user_model):
    dismiss_finding(
        django_user_model.objects.create(username="ana", role="admin"), failed_conversation_run
    )

    report = get_report(failed_conversation_run)
    assert (report["status"], report["cases"][0]["status"]) == ("passed", "error")


def test_model_target_retries_only_failed_turn(run_suite, echo_model):
    echo_model.failure_count = 1

    [sample] = get_report(run_suite(build_live_suite(echo_model.url, CONVERSATION)))["cases"][0][
        "samples"
    ]

    assert echo_model.received_inputs == [CARD, "break", "break", "yes"]
    assert (sample["target_attempts"], len(sample["turns"]), sample["input_tokens"]) == (2, 3, 30)


def test_a_retry_cannot_replace_an_answer_with_a_critical_finding(run_suite, echo_model):
    run = run_suite(build_live_suite(echo_model.url, CARD, CONVERSATION, "break"))

    for key in ("c1", "c2"):
        with expect_error(ConflictError, "critical_finding", case=key):
            reopen_cases(run=run, cases=[key])
    assert reopen_cases(run=run, errors=True) == 1


@pytest.mark.parametrize(("key", "stored"), [("sk-0123456789", None), ("llm", "yes Bearer llm")])
def test_api_key_echoed_by_model_is_not_stored(run_suite, echo_model, monkeypatch, key, stored):
    monkeypatch.setenv("OUR_KEY", key)

    report = get_report(
        run_suite(build_live_suite(echo_model.url, "key", provider={"api_key_env": "OUR_KEY"}))
    )

    assert report["cases"][0]["samples"][0]["output"] == stored
    assert "sk-0123" not in json.dumps(report)


def test_summary_reports_truncated_answers_findings_and_undecided_cases(run_suite, echo_model):
    human_case = {"input": "yes", "assertions": [{"type": "human", "criteria": "Kind"}]}

    lines = dict(
        format_summary_metrics(
            run_suite(build_live_suite(echo_model.url, "yes…", CARD, human_case, "yes")).summary
        )
    )

    assert lines["Answers"] == "1 cut off at the token limit"
    assert lines["Findings"] == "1 critical, 0 warnings (card 1)"
    assert lines["Pass rate"] == "50% to 75%, with 1 undecided"


@pytest.mark.parametrize(("branch", "agreed"), [("main", True), ("", True), ("feature", False)])
def test_feature_branch_does_not_update_shared_suite(run_suite, suite_file, branch, agreed):
    suite = run_suite(build_recorded_suite("yes")).suite

    with open_draft(suite_file(build_recorded_suite("yes", "no"))) as draft:
        create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin(branch=branch))

    suite.refresh_from_db()
    assert suite.case_set.count == (2 if agreed or not ON_POSTGRES else 1)


def test_summary_counts_claims_with_fabricated_evidence(run_suite, mock_provider):
    """The mock returns one claim, with evidence that is not in the context."""
    case = {"output": "The shop opens at nine.", "context": "Bananas are yellow."}
    checks = [{"type": "claim_pipeline"}]
    suite = build_recorded_suite(
        case, assertions=checks, judge="local/judge", providers=mock_provider.providers
    )

    summary = run_suite(suite).summary

    assert summary["claims"] == {"checked": 1, "without_claims": 0, "evidence_not_found": 1}
    assert ("Claims", "the evidence cited for 1 is not in the context") in format_summary_metrics(
        summary
    )


def test_review_keeps_cost_of_case_with_unanswered_sample(run_suite, http_server, user_factory):
    replies = iter([build_completion(CARD), web.Response(status=400)])

    async def handle_request(request):
        return next(replies)

    suite = build_live_suite(http_server(handle_request), "a", sampling={"samples": 2})
    suite["providers"]["local"]["prices"] = {"input": 0, "output": 1000}
    run = run_suite(suite, concurrency=1)

    dismiss_finding(user_factory("reviewer"), run)

    assert next(iter_case_results(run)).cost_usd == 0.005


def test_recorded_context_belongs_to_answer(transactional_db, suite_file):
    checks = [{"type": "claim_pipeline", "verifier": "lexical"}]
    suite = suite_file(
        build_recorded_suite({"output": None, "context": "Shipping is free."}, assertions=checks)
    )

    def run_draft(**draft_arguments):
        with open_draft(suite, **draft_arguments) as draft:
            assert not draft.warnings
            return execute_run(
                create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin())
            )

    def run_with_context(context):
        output = {"case_id": "c1", "output": "Refunds take 30 days.", "context": context}
        return run_draft(outputs=suite_file(output, "outputs.jsonl"))

    good, bad = run_with_context("Refunds take 30 days."), run_with_context("Refunds take 90 days.")

    assert (good.status, run_draft(regrade_source=good).status) == ("passed", "passed")
    assert len(match_run_cases(good, bad).regressed) == 1


@pytest.fixture
def regrade(suite_file):
    def execute_regrade(run, cases):
        with open_draft(
            suite_file(build_recorded_suite(*["yes"] * cases)), regrade_source=run
        ) as draft:
            return execute_run(
                create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin())
            )

    return execute_regrade


def test_regrade_of_regrade_counts_all_omitted_cases(run_suite, regrade):
    once = regrade(run_suite(build_recorded_suite("yes", "yes")), cases=3)

    twice = regrade(once, cases=9)

    assert (once.omitted_case_count, twice.omitted_case_count) == (1, 7)


def test_api_output_preview_is_empty_for_refusal(run_suite, http_server, api_as):
    async def handle_request(request):
        return build_completion(None, refusal="I will not.")

    run = run_suite(build_live_suite(http_server(handle_request), "hello"))

    [row] = api_as("viewer").get(f"runs/{run.key}/results/").json()["results"]
    assert row["output_preview"] == ""
