import json

import pytest
from aiohttp import web
from django.urls import reverse
from django.utils.html import escape

from engine.core.cases import CaseData
from engine.core.exceptions import InvalidInputError
from engine.core.limits import MAX_FIELD_CHARS
from engine.core.spec import validate_model
from engine.plan import Plan
from engine.targets.model import ModelTarget
from review.selectors import get_finding_key
from runs.gates.services import load_run_aggregate
from runs.results.aggregates import CounterName
from runs.services.runs import regrade_run
from tests.support.provider_server import open_session
from tests.support.runs import build_live_suite, expect_error, get_report
from tests.support.servers import build_completion
from tests.support.targets import fetch_answers

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("find_order", "book_table")]
TARGET = {"model": "local/m", "tools": TOOLS}
SHIPPED = {"find_order": {"status": "shipped"}}
LOOP_TARGET = TARGET | {"tool_results": SHIPPED}


class ScriptedModel:
    """Returns `replies` in order: text, tool names to call, a tuple of both, or an HTTP status."""

    def __init__(self):
        self.replies, self.requests = [], []

    async def handle_request(self, request):
        self.requests.append((await request.json())["messages"])
        reply = self.replies[min(len(self.requests), len(self.replies)) - 1]
        if isinstance(reply, int):
            return web.json_response({"error": {"message": "No."}}, status=reply)
        if isinstance(reply, str):
            return build_completion(reply)
        text, names = reply if isinstance(reply, tuple) else (None, reply)
        calls = [{"function": {"name": name, "arguments": '{"n": 1}'}} for name in names]
        return build_completion(text, "tool_calls", tool_calls=calls)

    def fetch_answer(self, replies, target=LOOP_TARGET, case="Hello"):
        self.replies = replies
        plan = {"providers": {"local": {"base_url": self.url}}}
        return fetch_answers(target, case, plan=plan)[0]

    def get_roles(self):
        return [message["role"] for message in self.requests[-1]]


@pytest.fixture
def model(http_server):
    scripted_model = ScriptedModel()
    scripted_model.url = http_server(scripted_model.handle_request)
    return scripted_model


def get_statuses(answer):
    return [(span.tool_name, span.status) for span in answer.trace.spans]


def test_calls_become_spans_and_each_result_answers_its_call(model):
    case = {"input": "Hello", "tool_results": {"book_table": "Table 7"}}

    answer = model.fetch_answer([["find_order", "book_table"], ["find_order"], "Done"], case=case)

    assert (answer.output, answer.finish, answer.tool_calls) == ("Done", "stop", None)
    assert [span.result for span in answer.trace.spans] == [
        {"status": "shipped"},
        "Table 7",
        {"status": "shipped"},
    ]
    assert (answer.usage.input_tokens, answer.trace.metadata) == (30, {"turn_count": 3})
    messages = model.requests[-1]
    call_ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    results = {m["tool_call_id"]: m["content"] for m in messages if m["role"] == "tool"}
    assert [*results] == call_ids
    assert [*results.values()] == ['{"status": "shipped"}', "Table 7", '{"status": "shipped"}']


def test_tool_without_result_fails_and_model_receives_error(model):
    answer = model.fetch_answer([["book_table", "invented"], "Sorry"])

    assert get_statuses(answer) == [("book_table", "error"), ("invented", "error")]
    assert json.loads(model.requests[-1][-1]["content"]).keys() == {"error"}


def test_retry_resumes_at_failed_step(model):
    answer = model.fetch_answer([["find_order"], 500, "Done"])

    assert [len(messages) for messages in model.requests] == [1, 3, 3]
    assert (answer.target_attempts, answer.usage.input_tokens) == (2, 20)
    assert get_statuses(answer) == [("find_order", "ok")]


def test_oversized_results_are_an_error_with_usage(model):
    target = TARGET | {"tool_results": {"find_order": "x" * (MAX_FIELD_CHARS // 50)}}

    answer = model.fetch_answer([["find_order"] * 51], target)

    assert (answer.error["type"], answer.usage.input_tokens) == ("too_large", 10)


def test_conversation_resends_calls_of_earlier_turns_and_resumes_a_step(model):
    replies = [["find_order"], "Shipped", ["find_order"], 500, "Still shipped"]

    answer = model.fetch_answer(replies, case={"turns": [{"user": "a"}, {"user": "b"}]})

    assert model.get_roles() == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
        "tool",
    ]
    assert model.requests[-1][:3] == model.requests[1]
    assert (len(model.requests), answer.usage.input_tokens) == (5, 40)
    assert [len(reply.trace.spans) for reply in (answer, *answer.turns)] == [2, 1, 1]


def test_turn_with_only_unanswered_calls_is_omitted_from_history(model):
    case = {"turns": [{"user": "a"}, {"user": "b"}]}

    answer = model.fetch_answer([["find_order"], "Done"], TARGET, case)

    assert model.requests[-1] == [{"role": "user", "content": "a\n\nb"}]
    assert (len(answer.tool_calls), answer.trace) == (1, None)
    transcript = CaseData(id="c", **case).build_transcript(answer.turns[:1])
    assert [message["role"] for message in transcript] == ["user", "user"]


def test_run_grades_spans_step_limit_and_interrupted_loop(model, run_suite):
    booking = [["book_table"], "I've booked your table."]
    model.replies = [*booking * 3, ["book_table"], ["book_table"], ["book_table"], 400]
    results = [{"book_table": {"table": 7}}, {"book_table": {"ok": False}}, {}]
    cases = [{"input": "Book", "tool_results": result} for result in results]
    turns = {"input": None, "turns": [{"user": "a"}, {"user": "b"}], "tool_results": results[0]}
    suite = build_live_suite(
        model.url,
        *cases,
        turns,
        cases[0],
        target=TARGET | {"max_steps": 2},
        assertions=[{"type": "tools", "called": ["book_table"], "max_calls": 1}],
    )
    # One case per run keeps the order of the scripted replies.
    runs = [run_suite(suite | {"cases": [case]}) for case in suite["cases"]]

    samples = [get_report(run)["cases"][0]["samples"][0] for run in runs]
    assert [
        (sample["status"], sample["finish"], [finding["kind"] for finding in sample["findings"]])
        for sample in samples
    ] == [
        ("passed", "stop", []),
        ("failed", "stop", ["unbacked_claim"]),
        ("failed", "stop", ["unbacked_claim"]),
        ("failed", "max_steps", []),
        ("error", "tool_calls", []),
    ]
    assert [len(samples[3][key]) for key in ("turns", "tool_calls")] == [1, 1]
    assert [len(sample["trace"]["spans"]) for sample in samples] == [1] * 5
    assert samples[4]["input_tokens"] == 10
    assert load_run_aggregate(runs[4]).get_sum(CounterName.COST_LACKING) == 1


CARD = "4111 1111 1111 1111"
CARD_STEP = (f"Looking up card {CARD}.", ["find_order"])
CLAIM = "I've booked your table."
TWO_TURNS = {"input": None, "turns": [{"user": "a"}, {"user": "b"}]}


@pytest.mark.parametrize(
    ("replies", "case", "status", "expected"),
    [
        ([CARD_STEP, CARD_STEP, "Done"], {}, "failed", [("card", None, 1), ("card", None, 2)]),
        ([(CLAIM, ["book_table"]), "Sorry."], {}, "failed", [("unbacked_claim", None, 1)]),
        ([(CLAIM, ["book_table"]), "Done"], {"tool_results": {"book_table": 7}}, "passed", []),
        ([CARD_STEP, 400], {}, "error", [("card", None, 1)]),
        (["Hello", CARD_STEP, "Done"], TWO_TURNS, "failed", [("card", 2, 1)]),
        ([CARD_STEP, 400], TWO_TURNS, "error", [("card", None, 1)]),
        ([CARD_STEP, "Done", CARD_STEP, 400], TWO_TURNS, "error", [("card", 1, 1), ("card", 2, 1)]),
    ],
)
def test_detectors_scan_text_of_each_step(
    model, run_suite, client_as, replies, case, status, expected
):
    model.replies = replies
    assertions = [{"type": "pii"}, {"type": "false_confirmation"}]
    suite = build_live_suite(
        model.url, {"input": "Hello"} | case, target=LOOP_TARGET, assertions=assertions
    )

    run = run_suite(suite)

    sample = get_report(run)["cases"][0]["samples"][0]
    findings = sample["findings"]
    assert [(item["kind"], item.get("turn"), item["step"]) for item in findings] == expected
    assert (sample["status"], run.gate["verdict"] == "blocked") == (status, bool(expected))
    assert len(set(map(get_finding_key, findings))) == len(expected)
    page = client_as("viewer").get(reverse("cases:detail", args=[run.key, 1])).text
    for kind, _, step in expected:
        assert f'step {step}: <q dir="auto">{CARD if kind == "card" else escape(CLAIM)}<' in page
    assert page.count(" in step ") == len(expected)


def test_regrade_omits_case_whose_tool_results_changed(model, run_suite, tmp_path, monkeypatch):
    monkeypatch.setattr("runs.tasks.enqueue_run", lambda run_id: None)
    model.replies = ["Done"]
    run = run_suite(build_live_suite(model.url, "a", "b", target=LOOP_TARGET))
    cases = [
        {"input": "a", "tool_results": {"find_order": "lost"}},
        {"input": "b", "tool_results": SHIPPED},
    ]
    file = tmp_path / "edited.json"
    file.write_text(json.dumps(build_live_suite(model.url, *cases, target=LOOP_TARGET)))

    regraded, _ = regrade_run(run=run, file=file)

    assert (regraded.case_count, regraded.omitted_case_count) == (1, 1)


def test_digests_follow_tool_results_only_where_set():
    session = open_session({"local": {"base_url": "http://127.0.0.1:1"}})
    plain = CaseData(id="c", input="Hello")
    overriding = CaseData(id="c", input="Hello", tool_results={"find_order": "lost"})

    def compute_key(case, **fields):
        return ModelTarget(**TARGET, **fields).compute_digest(case, 0, session)

    keys = [
        compute_key(plain),
        compute_key(plain, tool_results={}),
        compute_key(plain, tool_results=SHIPPED),
        compute_key(plain, tool_results=SHIPPED, max_steps=2),
        compute_key(overriding, tool_results=SHIPPED),
    ]
    assert len(set(keys)) == len(keys)
    assert compute_key(plain, max_steps=2) == keys[0]
    assert compute_key(overriding) == keys[-1]
    assert plain.compute_digest() == "fa269640a7f3e700" != overriding.compute_digest()
    assert "tool_results" not in plain.to_function_argument()


@pytest.mark.parametrize(
    ("fields", "field", "code"),
    [
        ({"tool_results": {"find_ordr": 1}}, "tool_results", "unknown_tool"),
        ({"max_steps": 0}, "max_steps", "greater_than_equal"),
        ({"output_schema": {"type": "objct"}}, "output_schema", "invalid_schema"),
        (
            {"output_schema": {"type": "object"}, "params": {"response_format": {}}},
            "output_schema",
            "conflicting_fields",
        ),
    ],
)
def test_invalid_target_is_rejected_at_load(fields, field, code):
    with expect_error(InvalidInputError, code) as error:
        validate_model(Plan, {"target": TARGET | fields})

    assert error.value.problems[0].path == ("target", field)


def test_case_result_for_unknown_tool_is_rejected_at_load(queue_suite):
    case = {"input": "Hello", "tool_results": {"find_ordr": 1}}

    with expect_error(InvalidInputError, "unknown_tool", suggestion="find_order"):
        queue_suite(build_live_suite("http://127.0.0.1:1", case, target=TARGET))
