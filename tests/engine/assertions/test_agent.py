import re

import pytest

from engine.core.answers import Answer, Passage, Span, ToolCall, Trace
from engine.core.usage import Usage
from tests.support.assertions import (
    get_definition_problem,
    get_scored_result,
    is_evidence_missing,
    is_passing,
    list_case_codes,
    list_case_problems,
)
from tests.support.grading import grade_output


def build_span(name, status="ok", **arguments):
    return Span(name, attributes={"tool_args": arguments}, status=status)


def build_answer(*spans):
    return Answer("Here you go.", trace=Trace(spans=list(spans)))


def build_tools_assertion(**options):
    return {"type": "tools", **options}


BOOKING_ANSWER = build_answer(
    Span(name="think", attributes={"span_type": "llm"}),
    build_span("find", day="tue"),
    build_span("book", day="mon", seats=1),
    build_span("find", day="tue"),
    build_span("book", day="tue", note=None),
)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"called": ["book", "find"]}, True),
        ({"called": "pay"}, False),
        ({"called": "think"}, False),
        ({"forbidden": ["pay"]}, True),
        ({"forbidden": ["pay", "book"]}, False),
        ({"allowed": ["find", "book", "pay"]}, True),
        ({"allowed": []}, False),
        ({"order": ["find", "book"]}, True),
        ({"order": ["book", "find"]}, False),
        ({"order": ["find", "pay"]}, False),
        ({"arguments": {"book": {"day": "mon", "seats": 1}}}, True),
        ({"arguments": {"book": {"day": "tue", "seats": 1}}}, False),
        ({"arguments": {"book": {"seats": True}}}, False),
        ({"arguments": {"find": {"note": None}}}, False),
        ({"arguments": {"pay": {}}}, False),
        ({"argument_names": {"book": ["day", "note"]}}, True),
        ({"argument_names": {"book": ["seats", "note"]}}, False),
        ({"no_repeats": True}, False),
        ({"min_calls": 4, "max_calls": 4}, True),
        ({"min_calls": 5}, False),
        ({"max_calls": 0}, False),
    ],
)
def test_tool_conditions_and_their_negation(options, expected):
    assert is_passing(BOOKING_ANSWER, build_tools_assertion(**options)) is expected
    assert is_passing(BOOKING_ANSWER, build_tools_assertion(**options, negate=True)) is not expected
    assert is_evidence_missing("No trace.", build_tools_assertion(**options))
    assert is_evidence_missing(Answer("No spans.", trace=Trace()), build_tools_assertion(**options))


@pytest.mark.parametrize(
    ("options", "score"),
    [
        ({"called": ["find", "pay", "mail", "log"]}, 25),
        ({"allowed": ["find"]}, 50),
        ({"no_repeats": True}, 75),
        ({"no_repeats": True, "allowed": ["find"]}, 50),
    ],
)
def test_partial_credit_is_recall_precision_or_distinct_ratio(options, score):
    assert get_scored_result(BOOKING_ANSWER, build_tools_assertion(**options))["score"] == 0
    assert (
        get_scored_result(BOOKING_ANSWER, build_tools_assertion(**options, partial_credit=True))[
            "score"
        ]
        == score
    )


def test_repeated_calls_are_compared_by_value():
    answer = Answer("", tool_calls=[ToolCall("book", {"n": 1}), ToolCall("book", {"n": 1.0})])
    assert not is_passing(answer, build_tools_assertion(no_repeats=True))


def test_reason_lists_called_tools():
    reason = get_scored_result(
        build_answer(build_span("find")), build_tools_assertion(called="book")
    )["reason"]
    assert re.findall(r'"(\w+)"', reason) == ["book", "find"]


@pytest.mark.parametrize(
    "answer", [build_answer(), Answer("Hi", finish="stop"), Answer("A", tool_calls=[])]
)
def test_a_report_of_no_calls_is_evidence(answer):
    assert is_passing(answer, build_tools_assertion(forbidden="pay", no_repeats=True))
    assert not is_passing(answer, build_tools_assertion(called="pay"))


def test_model_tool_calls_count_but_have_unknown_outcome():
    answer = Answer("", tool_calls=[ToolCall("book", {"seats": 2}), ToolCall("pay", "{broken")])
    assert is_passing(
        answer, build_tools_assertion(arguments={"book": {"seats": "{{n}}"}}), vars={"n": "2"}
    )
    assert not is_passing(answer, build_tools_assertion(argument_names={"pay": "amount"}))
    assert is_evidence_missing(answer, build_tools_assertion(called="book", successful=True))


def test_failed_call_counts_as_attempted():
    answer = build_answer(build_span("pay", status="error"))
    assert is_passing(answer, build_tools_assertion(called="pay"))
    assert not is_passing(answer, build_tools_assertion(called="pay", successful=True))
    assert not is_passing(answer, build_tools_assertion(forbidden="pay", successful=True))


def test_arguments_may_be_reported_as_json_text():
    answer = build_answer(Span("book", attributes={"tool_args": '{"day": "tue"}'}))
    assert is_passing(answer, build_tools_assertion(arguments={"book": {"day": "tue"}}))


def test_unreported_arguments_are_missing_evidence():
    answer = build_answer(Span("book"), Span("book"))
    assert is_evidence_missing(answer, build_tools_assertion(arguments={"book": {"day": "tue"}}))
    assert is_evidence_missing(answer, build_tools_assertion(no_repeats=True))
    assert not is_passing(answer, build_tools_assertion(no_repeats=True, forbidden="book"))
    assert is_passing(answer, build_tools_assertion(arguments={"book": {}}))


def test_tool_names_may_come_from_the_case():
    assert is_passing(
        BOOKING_ANSWER, build_tools_assertion(order="{{expected}}"), expected="find, book"
    )
    assert not is_passing(
        BOOKING_ANSWER, build_tools_assertion(called="{{expected}}"), expected=["find", "pay"]
    )
    [problem] = list_case_problems(build_tools_assertion(forbidden="{{expected}}"), expected="")
    assert (problem.code, problem.path) == ("blank_value", ("forbidden",))
    assert is_evidence_missing(
        BOOKING_ANSWER, build_tools_assertion(called="{{expected}}"), expected=[]
    )


def test_turn_assertion_reads_only_its_turn():
    first, second = build_answer(build_span("find")), build_answer(build_span("book"))
    answer = build_answer(build_span("find"), build_span("book"))
    answer.turns = [first, second]
    turns = [
        {"user": text, "assertions": [build_tools_assertion(forbidden="book")]}
        for text in ("Any?", "Go.")
    ]
    results = grade_output(
        answer, build_tools_assertion(order=["find", "book"]), case={"turns": turns}
    ).results
    assert [result["passed"] for result in results] == [True, True, False]


@pytest.mark.parametrize(
    ("assertion", "code"),
    [
        (build_tools_assertion(), "always_passes"),
        (build_tools_assertion(called=[], successful=True), "always_passes"),
        (build_tools_assertion(called="a", forbidden="a"), "conflicting_fields"),
        (build_tools_assertion(arguments={"a": "text"}), "not_mapping"),
        (build_tools_assertion(arguments="{{a}} and {{b}}"), "not_mapping"),
        (build_tools_assertion(min_calls=2, max_calls=1), "empty_range"),
        ({"type": "budget"}, "always_passes"),
        ({"type": "retrieved", "ids": []}, "empty"),
        ({"type": "retrieved", "ids": " "}, "empty"),
    ],
)
def test_assertion_that_cannot_fail_or_pass_is_rejected(assertion, code):
    assert get_definition_problem(assertion).code == code


MEASURED_ANSWER = Answer(
    "Hi", latency_ms=900, usage=Usage(cost_usd=0.1 + 0.2), trace=Trace(metadata={"turn_count": 2})
)


@pytest.mark.parametrize(
    ("limit", "exact_limit", "lower_limit"),
    [("max_latency_ms", 900, 899.9), ("max_cost_usd", 0.3, 0.299), ("max_turns", 2, 1)],
)
def test_budget_limits_are_inclusive_and_require_their_metric(limit, exact_limit, lower_limit):
    assert is_passing(MEASURED_ANSWER, {"type": "budget", limit: exact_limit})
    assert not is_passing(MEASURED_ANSWER, {"type": "budget", limit: lower_limit})
    assert not is_passing(MEASURED_ANSWER, {"type": "budget", limit: 0})
    assert is_evidence_missing("Unmeasured.", {"type": "budget", limit: exact_limit})


def test_a_free_answer_meets_a_budget_of_zero():
    result = get_scored_result(
        Answer("Hi", usage=Usage(cost_usd=0)), {"type": "budget", "max_cost_usd": 0}
    )
    assert (result["passed"], re.findall(r"\$\d+(?:\.\d+)?", result["reason"])) == (
        True,
        ["$0", "$0"],
    )


@pytest.mark.parametrize("count", [True, "two", -1, 0, 1.5, None])
def test_turn_count_must_be_a_positive_integer(count):
    answer = Answer("", trace=Trace(metadata={"turn_count": count}))
    assert is_evidence_missing(answer, {"type": "budget", "max_turns": 5})


def test_efficiency_is_the_mean_of_limit_over_actual():
    assertion = {"type": "budget", "max_latency_ms": 450, "max_cost_usd": 1, "threshold": 70}
    assert get_scored_result(MEASURED_ANSWER, assertion)["score"] == 75
    assert is_evidence_missing(Answer("", latency_ms=900), assertion)


def test_unknown_cost_fails_slow_answer_and_is_unavailable_otherwise():
    assertion = {"type": "budget", "max_latency_ms": 450, "max_cost_usd": 1}
    assert not is_passing(Answer("", latency_ms=900), assertion)
    assert is_evidence_missing(Answer("", latency_ms=9), assertion)


RETRIEVAL_ANSWER = Answer("", context=[Passage("text", id) for id in ("a", "7", "a", "c")])


@pytest.mark.parametrize(
    ("expected", "score"),
    [(["a", 7], 100), ("a, c", 100), ('["a", "z"]', 50), ("a;a;z", 50), ("z", 0), (7, 100)],
)
def test_retrieved_scores_recall(expected, score):
    assertion = {"type": "retrieved", "ids": "{{expected}}"}
    assert get_scored_result(RETRIEVAL_ANSWER, assertion, expected=expected)["score"] == score


def test_retrieved_reads_only_top_k_documents():
    result = get_scored_result(
        RETRIEVAL_ANSWER, {"type": "retrieved", "ids": ["a", "c"], "top_k": 2}
    )
    assert (result["score"], result["details"]) == (50, {"missing": ["c"]})
    assert re.findall(r'\d+|"\w+"', result["reason"]) == ["1", "2", "2", '"c"']


def test_retrieved_reads_only_what_the_target_returned():
    assertion = {"type": "retrieved", "ids": ["a"]}
    assert is_evidence_missing("", assertion, context=[{"id": "a", "text": "The case's own."}])
    assert is_evidence_missing(Answer("", context=["No id."]), assertion)
    assert get_scored_result(Answer("", context=[]), assertion)["score"] == 0


def test_retrieved_needs_an_id_for_each_case():
    assertion = {"type": "retrieved", "ids": "{{expected}}"}
    assert list_case_codes(assertion, expected=" , ") == ["blank_value"]
    assert is_evidence_missing(RETRIEVAL_ANSWER, assertion, expected=[])
