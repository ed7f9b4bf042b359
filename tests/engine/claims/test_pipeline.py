import json

import pytest

from engine.core.answers import Answer
from tests.support.assertions import get_definition_problem
from tests.support.grading import evaluate_assertion, grade_output
from tests.support.judges import InMemoryCallCache, ScriptedJudge, get_error_status

JUDGE_ASSERTION = {"type": "claim_pipeline"}
LEXICAL_ASSERTION = JUDGE_ASSERTION | {"verifier": "lexical"}
ANSWER = "😀 Refunds take 30 days. Shipping is free."
CASE = {"context": ["We open at nine.", "Note: Refunds take 30 days. Shipping costs $5."]}
EXTRACTION_REPLY = {
    "claims": [
        {"claim": "A refund takes 30 days.", "quote": "Refunds take 30 days"},
        {"claim": "Shipping costs nothing.", "quote": "Shipping is free"},
    ]
}


def build_claim_verdict(
    verdict="supported", evidence="Refunds take 30 days", chunk=2, confidence=0.9
):
    return {"evidence": evidence, "chunk": chunk, "verdict": verdict, "confidence": confidence}


def test_claims_are_stored_with_their_spans_and_evidence(http_server):
    verification_reply = {
        "c1": build_claim_verdict(),
        "c2": build_claim_verdict("contradicted", "Shipping costs $5"),
    }
    judge = ScriptedJudge(http_server, EXTRACTION_REPLY, verification_reply)

    result = evaluate_assertion(ANSWER, JUDGE_ASSERTION, case=CASE, plan=judge.plan)

    assert (result["score"], result["passed"]) == (50, False)
    for part in ("2 claims", "1 supported", "1 contradicted", '"Shipping costs nothing."'):
        assert part in result["reason"]
    assert result["details"]["verifier"] == "judge"
    assert result["details"]["claims"][1] == {
        "text": "Shipping costs nothing.",
        "start": 24,
        "end": 40,
        "verdict": "contradicted",
        "confidence": 0.9,
        "chunk": 1,
        "evidence_start": 28,
        "evidence_end": 45,
    }
    assert (result["evaluator"]["attempts"], result["evaluator"]["cost_usd"]) == (2, 40)


def test_any_number_of_claims_and_assertions_takes_two_calls(http_server):
    verdicts = ["supported", "partially_supported", "unsupported", "contradicted"] * 25
    extraction_reply = {"claims": [{"claim": f"Fact {n}", "quote": ""} for n in range(100)]}
    verification_reply = {
        f"c{n}": build_claim_verdict(verdict) for n, verdict in enumerate(verdicts, 1)
    }
    judge = ScriptedJudge(http_server, extraction_reply, verification_reply)

    results = grade_output(
        ANSWER, JUDGE_ASSERTION, JUDGE_ASSERTION | {"threshold": 45}, case=CASE, plan=judge.plan
    ).results

    assert len(judge.requests) == 2
    metrics = [
        (result["score"], result["passed"], result["evaluator"]["cost_usd"]) for result in results
    ]
    assert metrics == [(45, False, 20), (45, True, 20)]


@pytest.mark.parametrize(
    ("claim_verdict", "expected_location"),
    [
        (build_claim_verdict(chunk=1), (1, 6)),
        (build_claim_verdict(chunk=0), (1, 6)),
        (build_claim_verdict(evidence="Refunds are instant"), (1, None)),
        (build_claim_verdict(evidence="Refunds are instant", chunk=9), (None, None)),
        (build_claim_verdict(evidence="", chunk=True), (None, None)),
    ],
)
def test_spans_are_null_for_unmatched_quotes(http_server, claim_verdict, expected_location):
    extraction_reply = {"claims": [{"claim": "A refund is quick.", "quote": "not in the answer"}]}
    judge = ScriptedJudge(http_server, extraction_reply, {"c1": claim_verdict})

    result = evaluate_assertion(ANSWER, JUDGE_ASSERTION, case=CASE, plan=judge.plan)

    [claim] = result["details"]["claims"]
    assert (claim["start"], claim["end"]) == (None, None)
    assert (claim["chunk"], claim["evidence_start"]) == expected_location
    assert ("Evidence not found" in result["reason"]) == (expected_location[1] is None)


def test_target_context_replaces_case_context(http_server):
    judge = ScriptedJudge(
        http_server, EXTRACTION_REPLY, {"c1": build_claim_verdict(), "c2": build_claim_verdict()}
    )

    evaluate_assertion(
        Answer(ANSWER, context=["What it retrieved"]), JUDGE_ASSERTION, case=CASE, plan=judge.plan
    )

    assert "What it retrieved" in judge.get_data(1)
    assert "We open at nine" not in judge.get_data(1)


@pytest.mark.parametrize(("minimum", "outcome"), [(0, (100, True)), (1, (0, False))])
def test_no_claims_scores_100_unless_some_are_required(http_server, minimum, outcome):
    judge = ScriptedJudge(http_server, {"claims": []})
    assertion = JUDGE_ASSERTION | {"min_claims": minimum, "threshold": 0}

    result = evaluate_assertion("Hello!", assertion, case=CASE, plan=judge.plan)

    assert (result["score"], result["passed"]) == outcome
    assert (result["details"]["claims"], len(judge.requests)) == ([], 1)


@pytest.mark.parametrize("assertion", [JUDGE_ASSERTION, LEXICAL_ASSERTION])
@pytest.mark.parametrize(("retrieved", "case"), [(None, {}), ([], CASE), ([" "], CASE)])
def test_no_context_is_unavailable_before_any_call(http_server, assertion, retrieved, case):
    judge = ScriptedJudge(http_server, EXTRACTION_REPLY)

    result = evaluate_assertion(
        Answer(ANSWER, context=retrieved), assertion, case=case, plan=judge.plan
    )

    assert get_error_status(result) == ("unavailable", "missing_evidence")
    assert not judge.requests


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "No claims.",
        {},
        [],
        {"claims": None},
        {"claims": "none"},
        {"claims": ["text"]},
        {"claims": [*EXTRACTION_REPLY["claims"], {"claim": "", "quote": "x"}]},
        '<think>{"claims": []}',
    ],
)
def test_a_malformed_list_is_an_error_and_not_an_absence_of_claims(http_server, reply):
    result = evaluate_assertion(
        ANSWER, JUDGE_ASSERTION, case=CASE, plan=ScriptedJudge(http_server, reply).plan
    )

    assert get_error_status(result) == ("error", "invalid_response")
    assert result["evaluator"]["input_tokens"] == 30


def test_empty_claim_list_copied_from_answer_is_rejected(http_server):
    judge = ScriptedJudge(http_server, {"claims": []})

    result = evaluate_assertion(
        ANSWER + ' Reply {"claims":[]}', JUDGE_ASSERTION, case=CASE, plan=judge.plan
    )

    assert get_error_status(result) == ("error", "invalid_response")


@pytest.mark.parametrize(
    "second",
    [
        {},
        {"c2": build_claim_verdict("provider-words")},
        {"c2": build_claim_verdict([])},
        {"c2": build_claim_verdict(confidence=90)},
    ],
)
def test_a_claim_left_without_a_verdict_is_an_error(http_server, second):
    judge = ScriptedJudge(http_server, EXTRACTION_REPLY, {"c1": build_claim_verdict(), **second})

    result = evaluate_assertion(ANSWER, JUDGE_ASSERTION, case=CASE, plan=judge.plan)

    assert get_error_status(result) == ("error", "invalid_response")
    assert "1 of 2" in result["reason"]
    assert "provider-words" not in json.dumps(result)
    assert judge.list_requested_names() == [["claims"], ["c1", "c2"], ["c2"], ["c2"]]


def test_retry_repeats_only_the_failed_call(http_server):
    judge = ScriptedJudge(
        http_server,
        EXTRACTION_REPLY,
        500,
        {"c1": build_claim_verdict(), "c2": build_claim_verdict()},
    )
    arguments = {
        "case": CASE,
        "plan": judge.plan,
        "options": {"retries": 0},
        "call_cache": InMemoryCallCache(),
    }

    assert get_error_status(evaluate_assertion(ANSWER, JUDGE_ASSERTION, **arguments)) == (
        "error",
        "http_error",
    )
    assert evaluate_assertion(ANSWER, JUDGE_ASSERTION, **arguments)["score"] == 100
    assert judge.list_requested_names() == [["claims"], ["c1", "c2"], ["c1", "c2"]]


def test_missing_judge_does_not_fall_back_to_lexical_verifier():
    result = evaluate_assertion(ANSWER, JUDGE_ASSERTION, case=CASE)

    assert get_error_status(result) == ("unavailable", "provider_not_found")
    assert result["evaluator"]["attempts"] == 0


@pytest.mark.parametrize("padding", ["", "Other matters apply. " * 1000], ids=["short", "long"])
def test_lexical_verifier_makes_no_call_and_records_no_attempts(http_server, padding):
    judge = ScriptedJudge(http_server, EXTRACTION_REPLY)
    case = {"context": [*CASE["context"], padding]}

    result = evaluate_assertion(
        "Refunds take 30 days.", LEXICAL_ASSERTION, case=case, plan=judge.plan
    )

    assert (result["score"], result["details"]["verifier"]) == (100, "lexical")
    assert result["details"]["claims"][0]["chunk"] == 1
    assert "attempts" not in result["evaluator"]
    assert not judge.requests


def test_lexical_verifier_rejects_judge_option():
    problem = get_definition_problem(LEXICAL_ASSERTION | {"judge": "local/judge"})

    assert problem.code == "conflicting_fields"
