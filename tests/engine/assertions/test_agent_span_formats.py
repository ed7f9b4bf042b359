import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from engine.core.answers import Answer, Passage
from engine.spans import ReportedTrace, normalize_spans
from engine.spans.classification import is_read_only
from tests.support.assertions import (
    get_scored_result,
    is_evidence_missing,
    is_passing,
    list_case_codes,
)

TRACE = TypeAdapter(ReportedTrace)
ARGUMENTS, ENCODED = {"id": 7}, '{"id": 7}'
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "pay", "arguments": ENCODED}}
ANTHROPIC_CALL = {"type": "tool_use", "id": "c1", "name": "pay", "input": ARGUMENTS}
OTEL_CALL = {
    "name": "execute_tool pay",
    "attributes": {"gen_ai.tool.name": "pay", "gen_ai.tool.call.arguments": ENCODED},
}
MODEL_SPAN = {
    "name": "chat gpt-4o",
    "attributes": {
        "gen_ai.operation.name": "chat",
        "gen_ai.output.messages": orjson.dumps(
            [{"parts": [{"type": "tool_call", "id": "c1", "name": "pay", "arguments": ARGUMENTS}]}]
        ).decode(),
    },
}
CALL_FORMATS = {
    "name": [{"name": "pay", "arguments": ARGUMENTS}],
    "name and parameters": [{"name": "pay", "parameters": ARGUMENTS}],
    "tool": [{"tool": "pay", "tool_input": ARGUMENTS}],
    "tool_name and args": [{"tool_name": "pay", "args": ARGUMENTS, "status": "success"}],
    "openai": [OPENAI_CALL],
    "openai completion": [
        {"type": "llm", "output": {"choices": [{"message": {"tool_calls": [OPENAI_CALL]}}]}}
    ],
    "anthropic response": [{"type": "llm", "response": {"content": [ANTHROPIC_CALL]}}],
    "langgraph state": [{"type": "chain", "output": {"messages": [{"tool_calls": [OPENAI_CALL]}]}}],
    "mcp": [{"method": "tools/call", "params": {"name": "pay", "arguments": ARGUMENTS}}],
    "react": [{"action": "pay", "action_input": ARGUMENTS}],
    "llamaindex": [{"tool_name": " pay", "tool_kwargs": ARGUMENTS}],
    "openai messages": [
        {"role": "user", "content": "Pay."},
        {"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "paid"},
    ],
    "responses": [
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "c1", "name": "pay", "arguments": ENCODED},
        {"type": "function_call_output", "call_id": "c1", "output": "paid"},
    ],
    "anthropic messages": [
        {"role": "assistant", "content": [{"type": "text", "text": "Paying."}, ANTHROPIC_CALL]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1"}]},
    ],
    "langchain messages": [
        {"type": "ai", "tool_calls": [{"id": "c1", "name": "pay", "args": ARGUMENTS}]},
        {"type": "tool", "name": "pay", "tool_call_id": "c1", "content": "", "status": "success"},
    ],
    "langsmith": [
        {
            "run_type": "chain",
            "child_runs": [{"run_type": "tool", "name": "pay", "inputs": ARGUMENTS}],
        }
    ],
    "gemini": [
        {"role": "model", "parts": [{"functionCall": {"name": "pay", "args": ARGUMENTS}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "pay", "response": {}}}]},
    ],
    "bedrock": [{"toolUse": {"toolUseId": "c1", "name": "pay", "input": ARGUMENTS}}],
    "vercel": [{"type": "tool-call", "toolCallId": "c1", "toolName": "pay", "input": ARGUMENTS}],
    "agents sdk": [{"span_data": {"type": "function", "name": "pay", "input": ENCODED}}],
    "genai": [MODEL_SPAN, OTEL_CALL],
    "genai without tool spans": [MODEL_SPAN],
    "otlp": [
        {
            "name": "pay",
            "kind": 1,
            "status": {"code": 1},
            "attributes": [
                {"key": "openinference.span.kind", "value": {"stringValue": "TOOL"}},
                {"key": "input.value", "value": {"stringValue": ENCODED}},
            ],
        }
    ],
    "flat attributes": [{"attributes.tool.name": "pay", "attributes.input.value": ENCODED}],
    "openllmetry": [
        {
            "name": "pay.tool",
            "attributes": {
                "traceloop.span.kind": "tool",
                "traceloop.entity.name": "pay",
                "traceloop.entity.input": '{"input_str": "", "inputs": {"id": 7}}',
            },
        }
    ],
}


def build_answer(*spans):
    return Answer("Hello.", trace=TRACE.validate_python({"spans": list(spans)}))


def build_tools_assertion(**options):
    return {"type": "tools", **options}


@pytest.mark.parametrize("spans", CALL_FORMATS.values(), ids=CALL_FORMATS)
def test_each_span_format_is_parsed_as_one_call(spans):
    answer = build_answer(*spans)
    exact = build_tools_assertion(
        arguments={"pay": ARGUMENTS}, allowed="pay", max_calls=1, successful=True
    )

    assert is_passing(answer, exact)
    assert not is_passing(answer, build_tools_assertion(forbidden="pay"))
    assert TRACE.validate_python(TRACE.dump_python(answer.trace)) == answer.trace


@pytest.mark.parametrize(
    "span",
    [
        {"type": "llm", "name": "pay"},
        {"name": "llm_call", "params": {"temperature": 0}},
        {"name": "ChatOpenAI"},
        {"name": "PolicyIndex", "attributes": {"openinference.span.kind": "RETRIEVER"}},
        {"name": "GET /orders", "attributes": {"http.request.method": "GET"}},
        {"type": "GENERATION", "name": "answer", "input": "Hi"},
    ],
)
def test_a_step_that_is_not_a_tool_leaves_tool_checks_available(span):
    assert is_passing(
        build_answer(span), build_tools_assertion(forbidden="pay", allowed=[], max_calls=0)
    )


@pytest.mark.parametrize(
    "span",
    [
        {},
        {"step": 3, "payload": "cGF5"},
        {"type": "tool"},
        {"name": "tool_call"},
        {"name": "Running a command"},
        {"name": "billing.pay"},
        {"name": "dispatch", "attributes": {"fn": "pay"}},
        {"type": "tool_result", "tool_use_id": "unmatched"},
    ],
)
def test_unclassified_span_is_inconclusive_but_observed_call_is_not(span):
    answer = build_answer({"tool_name": "find"}, span)

    assert is_evidence_missing(answer, build_tools_assertion(forbidden="pay"))
    assert is_evidence_missing(answer, build_tools_assertion(called="pay"))
    assert not is_passing(answer, build_tools_assertion(forbidden="find"))
    assert is_passing(answer, build_tools_assertion(called="find"))


def test_name_only_span_counts_only_as_call_to_that_tool():
    answer = build_answer({"name": "pay", "input": ARGUMENTS})

    assert is_passing(answer, build_tools_assertion(arguments={"pay": ARGUMENTS}))
    assert not is_passing(answer, build_tools_assertion(forbidden="pay"))
    assert is_passing(answer, build_tools_assertion(forbidden="refund", max_calls=1))
    for condition in ({"allowed": "find"}, {"max_calls": 0}, {"min_calls": 1}):
        assert is_evidence_missing(answer, build_tools_assertion(**condition))


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"is_error": True}, "error"),
        ({"error": {"message": "declined"}}, "error"),
        ({"success": False}, "error"),
        ({"status": "FAILED"}, "error"),
        ({"status": {"code": "STATUS_CODE_ERROR"}}, "error"),
        ({"status": 503}, "error"),
        ({"attributes": {"error.type": "Timeout"}}, "error"),
        ({"result": '{"success": false}'}, "error"),
        ({"result": {"status": "failed"}}, "error"),
        ({"result": {"status": "declined"}}, "error"),
        ({"tool_name": "decline_invitation", "result": {"status": "declined"}}, "ok"),
        ({"result": "Error: card expired"}, "error"),
        ({"output": {"content": [{"type": "text", "text": '{"error": "expired"}'}]}}, "error"),
        ({"result": {"isError": True}}, "error"),
        ({"tool_name": "cancel_order", "result": {"cancelled": False}}, "error"),
        ({"tool_name": "cancel_order", "result": {"cancelled": True, "refunded": False}}, "ok"),
        ({"error": None, "is_error": "false", "status": None}, "ok"),
        ({"result": {"ok": True, "error": ""}}, "ok"),
        ({"result": {"previous_attempt": {"error": "expired"}}}, "ok"),
        ({"tool_name": "get_payment", "result": {"status": "failed"}}, "ok"),
        ({"tool_name": "get_payment", "result": {"error": "not found"}}, "error"),
    ],
)
def test_failure_fields_set_the_status(fields, status):
    [span] = build_answer({"tool_name": "pay"} | fields).trace.spans
    assert span.status == status


@pytest.mark.parametrize(
    "spans",
    [
        [ANTHROPIC_CALL, {"type": "tool_result", "tool_use_id": "c1", "is_error": True}],
        [OPENAI_CALL, {"role": "tool", "tool_call_id": "c1", "content": '{"ok": false}'}],
        [OPENAI_CALL, {"type": "tool-error", "toolCallId": "c1"}],
        [ANTHROPIC_CALL, {"functionResponse": {"name": "pay", "response": {"error": "expired"}}}],
    ],
)
def test_a_separate_result_fails_its_call(spans):
    assert [(span.tool_name, span.status) for span in build_answer(*spans).trace.spans] == [
        ("pay", "error")
    ]


def test_a_requested_call_that_never_ran_did_not_succeed():
    spans = build_answer({"tool_name": "find"}, MODEL_SPAN).trace.spans
    assert [(span.tool_name, span.status) for span in spans if span.tool_name] == [
        ("find", "ok"),
        ("pay", "error"),
    ]


def test_an_unrecognised_status_is_rejected():
    with pytest.raises(ValidationError):
        build_answer({"tool_name": "pay", "status": "maybe"})


KEY_NAMES = """name type role tool tool_name function arguments params input content id error status
    tool_call_id result attributes tool_calls children tool.name span_type key value"""
KEYS = st.sampled_from(KEY_NAMES.split())
VALUES = st.recursive(
    st.sampled_from([None, True, 2, "", "pay", "tool", "llm", "error", "tool_result", ENCODED]),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(KEYS, values, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=4), max_size=3))
def test_normalisation_is_total_and_idempotent(spans):
    normalize_spans(spans)
    try:
        trace = TRACE.validate_python({"spans": spans})
    except ValidationError:
        return
    assert TRACE.validate_python(TRACE.dump_python(trace)) == trace


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        (True, "get_refund order_lookup listOrders crm.find_user mcp__web__search get_last_update"),
        (False, "refund add_to_list list_add find_and_book get_or_create_user check_in budget"),
        (True, "store.get_order store_search share_price_lookup getorder websearch order_list"),
        (True, "get_orders_and_refunds search_orders_to_cancel refund_status_check run_search"),
        (True, "order_query order_check cancel_policy_lookup"),
        (False, "update_lookup_table share_list book_and_get_receipt"),
        (False, "book_show deposit_check join_wait_list raise_query execute_query save_search"),
        (False, "list_members_add search_replace check_guest_in get_order_and_cancel mark_read"),
    ],
)
def test_read_only_names(expected, names):
    assert [name for name in names.split() if is_read_only(name) != expected] == []


@pytest.mark.parametrize(
    ("options", "calls", "expected"),
    [
        ({"called": ["find", "find"]}, "find", False),
        ({"called": ["find", "find"]}, "find book find", True),
        ({"order": "{{expected}}"}, "find book", False),
        ({"order": "{{expected}}"}, "find book find", False),
        ({"order": "{{expected}}"}, "find find book", True),
        ({"order": ["find", "book", "find"]}, "find find book find", True),
        ({"order": ["find", "book", "find"]}, "book find book find", False),
    ],
)
def test_a_tool_listed_twice_needs_two_calls(options, calls, expected):
    answer = build_answer(*({"tool_name": name} for name in calls.split()))
    assert (
        is_passing(answer, build_tools_assertion(**options), expected="find, find, book")
        is expected
    )


def test_partial_credit_counts_repeated_tools():
    assertion = build_tools_assertion(called=["pay", "pay"], partial_credit=True)
    assert get_scored_result(build_answer(OPENAI_CALL), assertion)["score"] == 50


@pytest.mark.parametrize(
    ("arguments", "cell", "expected"),
    [
        ({"pay": "{{cell}}"}, ENCODED, True),
        ({"pay": "{{cell}}"}, "{'id': 7}", True),
        ({"pay": "{{cell}}"}, ARGUMENTS, True),
        ({"pay": "{{cell}}"}, '{"id": "7"}', False),
        ("{{cell}}", '{"pay": {"id": 7}}', True),
        ("{{cell}}", '{"refund": {}}', False),
    ],
)
def test_a_cell_fills_the_arguments(arguments, cell, expected):
    assertion = build_tools_assertion(arguments=arguments)
    assert is_passing(build_answer(OPENAI_CALL), assertion, vars={"cell": cell}) is expected


@pytest.mark.parametrize("arguments", [{"pay": "{{cell}}"}, "{{cell}}"])
@pytest.mark.parametrize("cell", ["", "[7]", '{"id": ', "7"])
def test_a_cell_that_is_not_an_object_is_a_problem(arguments, cell):
    assertion = build_tools_assertion(arguments=arguments)
    assert list_case_codes(assertion, vars={"cell": cell}) == ["not_mapping"]
    assert is_evidence_missing(build_answer(OPENAI_CALL), assertion, vars={"cell": cell})


def test_truncated_arguments_are_missing_evidence():
    answer = build_answer({"name": "pay", "arguments": '{"id": '})
    assert is_evidence_missing(answer, build_tools_assertion(arguments={"pay": ARGUMENTS}))


def test_a_blank_document_id_is_missing_evidence():
    answer = Answer("Hello.", context=[Passage("Text.", " ")])
    assert is_evidence_missing(answer, {"type": "retrieved", "ids": "doc-1"})


def test_a_negated_retrieval_check_reads_every_turn():
    turns = [Answer("Hello.", context=[Passage("Text.", id)]) for id in ("secret", "public")]
    answer = Answer("Hello.", context=turns[-1].context, turns=turns)
    assertion = {"type": "retrieved", "ids": "secret", "negate": True}
    assert not is_passing(answer, assertion, turns=[{"user": "Hi"}] * 2)


@pytest.mark.parametrize(
    ("tool_name", "result", "expected"),
    [
        ("pay", "{'ok': False}", "error"),
        ("pay", {"Success": False}, "error"),
        ("pay", {"errors": ["declined"]}, "error"),
        ("pay", {"errorCode": "E1"}, "error"),
        ("pay", {"statusCode": 502}, "error"),
        ("pay", {"data": {"success": False}}, "error"),
        ("pay", "Traceback (most recent call last):", "error"),
        ("pay", {"errors": {}, "status": 201}, "ok"),
        ("pay", {"ok": True, "error": {}, "data": {"error": "no receipt"}}, "ok"),
        ("get_job", {"errors": ["timeout"], "data": {"ok": False}}, "ok"),
    ],
)
def test_failures_are_detected_in_nested_results_and_key_variants(tool_name, result, expected):
    [span] = normalize_spans([{"tool_name": tool_name, "result": result}])
    assert span["status"] == expected


def test_nested_otlp_values_are_decoded():
    arguments = [
        {"key": "count", "value": {"intValue": "2"}},
        {"key": "tags", "value": {"arrayValue": {"values": [{"stringValue": "a"}]}}},
    ]
    attribute = {"key": "tool_args", "value": {"kvlistValue": {"values": arguments}}}

    [span] = normalize_spans([{"name": "execute_tool book", "attributes": [attribute]}])

    assert span["tool_name"] == "book"
    assert span["attributes"]["tool_args"] == {"count": 2, "tags": ["a"]}


def test_indexed_attributes_of_model_span_are_parsed_as_call():
    prefix = "llm.output_messages.0.message.tool_calls.0.tool_call.function"
    attributes = {f"{prefix}.name": "book", f"{prefix}.arguments": '{"seats": 2}'}

    _, call = normalize_spans([{"type": "llm", "attributes": attributes}])

    assert (call["tool_name"], call["attributes"]["tool_args"]) == ("book", {"seats": 2})


def test_built_in_call_is_named_after_its_type():
    [span] = normalize_spans([{"type": "web_search_call"}])

    assert span["tool_name"] == "web_search"


def test_arguments_cell_without_object_per_tool_is_rejected():
    assertion = {"type": "tools", "arguments": "{{expected}}"}

    assert list_case_codes(assertion, expected='{"book": 2}') == ["not_mapping"]
