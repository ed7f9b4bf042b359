import json
import re

import pytest

from tests.support.assertions import get_definition_problem, list_case_codes
from tests.support.grading import evaluate_assertion, grade_output
from tests.support.judges import (
    POLITE_ASSERTION,
    USEFUL_ASSERTION,
    ScriptedJudge,
    build_rating_reply,
    build_score_reply,
    get_error_status,
)

SIMILARITY_ASSERTION = {"type": "semantic_similarity"}


@pytest.mark.parametrize(
    ("rating", "score", "passed"), [(1, 0, False), (3, 50, False), (4, 75, True), (5.0, 100, True)]
)
def test_a_rating_becomes_a_score(http_server, rating, score, passed):
    judge = ScriptedJudge(http_server, {"polite": build_rating_reply(rating, "Warm.", "thank you")})

    result = evaluate_assertion("Oh, thank you!", POLITE_ASSERTION, plan=judge.plan)

    assert (result["score"], result["passed"], result["reason"]) == (score, passed, "Warm.")
    span = {"quote_verified": True, "quote_start": 4, "quote_end": 13}
    assert result["details"] == {"rating": rating, "quote": "thank you", **span}


@pytest.mark.parametrize(("score", "passed"), [(0, False), (79.5, False), (80, True)])
def test_a_rubric_passes_from_80(http_server, score, passed):
    result = evaluate_assertion(
        "Hi",
        USEFUL_ASSERTION,
        plan=ScriptedJudge(http_server, {"useful": build_score_reply(score)}).plan,
    )

    assert (result["score"], result["passed"]) == (score, passed)


@pytest.mark.parametrize("quote", ["never said", "", None])
def test_a_quotation_that_is_not_in_the_answer_is_unverified(http_server, quote):
    judge = ScriptedJudge(http_server, {"polite": build_rating_reply(5, quote=quote)})

    details = evaluate_assertion(
        "Hi", POLITE_ASSERTION, case={"input": "never said"}, plan=judge.plan
    )["details"]

    assert (details["quote_verified"], details["quote_start"]) == (False, None)


def test_unstorable_characters_in_a_reason_are_replaced(http_server):
    judge = ScriptedJudge(http_server, {"polite": build_rating_reply(5, "a\0b\ud800", "\0")})

    result = evaluate_assertion("Hi", POLITE_ASSERTION, plan=judge.plan)

    assert (result["reason"], result["details"]["quote"]) == ("a␀b\ufffd", "␀")


def test_three_types_share_one_call_and_its_cost(http_server):
    reply = {
        "polite": build_rating_reply(5),
        "useful": build_score_reply(90),
        "semantic_similarity": build_rating_reply(2),
    }
    judge = ScriptedJudge(http_server, reply)
    assertion = USEFUL_ASSERTION | {"judge": "local/judge"}

    results = grade_output(
        "Hi",
        POLITE_ASSERTION,
        assertion,
        SIMILARITY_ASSERTION,
        case={"expected": "Yo"},
        plan=judge.plan,
    ).results

    assert [result["score"] for result in results] == [100, 90, 25]
    assert judge.list_requested_names() == [list(reply)]
    evaluators = [result["evaluator"] for result in results]
    assert [evaluator["input_tokens"] for evaluator in evaluators] == [3, 3, 4]
    assert sum(evaluator["cost_usd"] for evaluator in evaluators) == pytest.approx(20)
    assert len({evaluator["duration_ms"] for evaluator in evaluators}) == 1
    assert {
        (evaluator["provider"], evaluator["model"], evaluator["attempts"])
        for evaluator in evaluators
    } == {("local", "judge", 1)}


def test_an_assertions_own_judge_gets_its_own_call(http_server):
    judge = ScriptedJudge(
        http_server, {"polite": build_rating_reply(5), "useful": build_score_reply(90)}
    )
    assertion = USEFUL_ASSERTION | {
        "judge": {"model": "local/org/big", "params": {"temperature": 0.5}}
    }

    grade_output("Hi", POLITE_ASSERTION, assertion, plan=judge.plan)

    assert [(request["model"], request["temperature"]) for request in judge.requests] == [
        ("judge", 0),
        ("org/big", 0.5),
    ]


def test_any_name_can_be_a_key(http_server):
    name = 'tón "x" \\ y'
    judge = ScriptedJudge(http_server, {name: build_rating_reply(4)})

    assert (
        evaluate_assertion("Hi", POLITE_ASSERTION | {"name": name}, plan=judge.plan)["score"] == 75
    )
    assert json.dumps(name, ensure_ascii=False) in judge.get_instructions()


@pytest.mark.parametrize(
    ("ratings", "score", "verdict", "agreement", "passed"),
    [
        ([5, 5, 4], 275 / 3, 5, 2 / 3, True),
        ([5, 3], 75, 3, 0.5, False),  # the mean reaches 75, but a tie goes to the lower
        ([4, 1, 4], 50, 4, 2 / 3, False),  # the commonest reaches 75, but the mean does not
        ([4, 4, 4], 75, 4, 1, True),
    ],
)
def test_samples_give_mean_majority_verdict_and_agreement(
    http_server, ratings, score, verdict, agreement, passed
):
    judge = ScriptedJudge(
        http_server, *({"polite": build_rating_reply(rating, f"A {rating}.")} for rating in ratings)
    )

    result = evaluate_assertion("Hi", POLITE_ASSERTION | {"samples": len(ratings)}, plan=judge.plan)

    assert (result["score"], result["passed"]) == (pytest.approx(score), passed)
    assert (result["reason"], result["details"]["rating"]) == (f"A {verdict}.", verdict)
    assert result["details"]["verdicts"] == ratings
    assert result["evaluator"]["agreement"] == agreement
    assert result["evaluator"]["input_tokens"] == 10 * len(ratings)


def test_rubric_samples_agree_when_on_the_same_side_of_the_threshold(http_server):
    judge = ScriptedJudge(
        http_server, *({"useful": build_score_reply(score)} for score in (70, 91, 92, 95))
    )

    result = evaluate_assertion("Hi", USEFUL_ASSERTION | {"samples": 4}, plan=judge.plan)

    assert (result["score"], result["passed"], result["evaluator"]["agreement"]) == (87, True, 0.75)
    assert result["details"]["verdicts"] == ["fail", "pass", "pass", "pass"]
    assert result["details"]["values"] == [70, 91, 92, 95]


def test_further_samples_request_only_pending_assertions(http_server):
    judge = ScriptedJudge(
        http_server, {"polite": build_rating_reply(5), "useful": build_score_reply(90)}
    )

    once, thrice = grade_output(
        "Hi", POLITE_ASSERTION, USEFUL_ASSERTION | {"samples": 3}, plan=judge.plan
    ).results

    assert judge.list_requested_names() == [["polite", "useful"], ["useful"], ["useful"]]
    assert (once["evaluator"]["input_tokens"], thrice["evaluator"]["input_tokens"]) == (5, 25)
    assert once["evaluator"]["agreement"] is None


def test_one_failed_sample_leaves_assertion_unscored(http_server):
    judge = ScriptedJudge(
        http_server, {"polite": build_rating_reply(5)}, {"polite": build_rating_reply(5)}, 500
    )

    result = evaluate_assertion("Hi", POLITE_ASSERTION | {"samples": 3}, plan=judge.plan)

    assert get_error_status(result) == ("error", "http_error")
    assert "2 of 3" in result["reason"]
    evaluator = result["evaluator"]
    assert (evaluator["completed_samples"], evaluator["attempts"], evaluator["agreement"]) == (
        2,
        5,
        None,
    )


@pytest.mark.parametrize(
    "assertion",
    [
        SIMILARITY_ASSERTION,
        {"type": "rubric_judge", "template": "correctness"},
        {"type": "rubric_judge", "template": "faithfulness"},
    ],
)
def test_missing_evidence_is_unavailable_and_other_assertions_are_scored(http_server, assertion):
    judge = ScriptedJudge(http_server, {"polite": build_rating_reply(5)})

    unavailable, other = grade_output(
        "Hi", assertion, POLITE_ASSERTION, case={"context": [" "]}, plan=judge.plan
    ).results

    assert get_error_status(unavailable) == ("unavailable", "missing_evidence")
    assert (unavailable["evaluator"]["attempts"], other["score"]) == (0, 100)
    assert judge.list_requested_names() == [["polite"]]


@pytest.mark.parametrize(
    "raw", [SIMILARITY_ASSERTION, {"type": "rubric_judge", "template": "correctness"}]
)
def test_comparison_without_expected_answer_is_rejected_at_load(raw):
    assert list_case_codes(raw) == list_case_codes(raw, expected=" ") == ["missing_expected"]
    assert not list_case_codes(raw, expected="0")
    assert not list_case_codes(raw | {"expected": "Own"})


@pytest.mark.parametrize(
    ("raw", "code", "field"),
    [
        ({"type": "rubric_judge"}, "exactly_one_required", ""),
        (USEFUL_ASSERTION | {"template": "safety"}, "exactly_one_required", ""),
        (POLITE_ASSERTION | {"criteria": " "}, "empty", "criteria"),
        (POLITE_ASSERTION | {"samples": 0}, "greater_than_equal", "samples"),
        (POLITE_ASSERTION | {"judge": "gpt-4o"}, "invalid_model_name", "judge.model"),
    ],
)
def test_invalid_definition_is_rejected(raw, code, field):
    problem = get_definition_problem(raw)

    assert (problem.code, problem.field) == (code, field)


def test_unknown_template_lists_the_choices():
    problem = get_definition_problem({"type": "rubric_judge", "template": "tone"})

    assert (problem.code, problem.field) == ("invalid_choice", "template")
    assert "hallucination" in problem.params["choices"]


@pytest.mark.parametrize(
    ("raw", "code", "suggestion"),
    [
        ({"type": "edit_similarity", "value": "a", "threshold": 0.8}, "ratio_as_score", 80),
        ({"type": "claim_pipeline", "threshold": 1}, "ratio_as_score", 100),
        ({"type": "llm_judge", "criteria": "a", "threshold": 0.75}, "ratio_as_score", 75),
        ({"type": "llm_judge", "criteria": "a", "threshold": 4}, "rating_as_score", 75),
        ({"type": "human", "threshold": 5}, "rating_as_score", 100),
    ],
)
def test_threshold_on_another_scale_is_rejected(raw, code, suggestion):
    problem = get_definition_problem(raw)

    assert (problem.code, problem.field) == (code, "threshold")
    assert re.findall(r"\d+", problem.message)[-1] == str(suggestion)
