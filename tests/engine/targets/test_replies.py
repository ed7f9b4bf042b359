import asyncio
import json
import random
from itertools import count

import pytest
from aiohttp import web
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from engine.core.answers import Passage, ToolCall
from engine.core.exceptions import CallError, StopRunError
from engine.core.jsonpath import compile_selector
from engine.core.settings import Options
from engine.core.spec import validate_model
from engine.plan import Plan, PlanSession
from engine.targets.http import HttpTarget
from engine.targets.replies import RawReply
from tests.support.case_files import get_error_codes
from tests.support.targets import fetch_answers

SSE, NDJSON, JSON = "text/event-stream", "application/x-ndjson", "application/json"
CHAT_PATH = "choices[0].delta.content"
DONE = "data: [DONE]\n\n"


def format_sse(*events):
    """Format JSON values as events. A string is already formatted."""
    return "".join(e if isinstance(e, str) else f"data: {json.dumps(e)}\n\n" for e in events)


def build_chunk(finish_reason=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m"}
    return chunk | {"choices": [choice]}


def build_fragment(index, arguments, name=None, call_id=None):
    function = {"name": name, "arguments": arguments}
    return build_chunk(tool_calls=[{"index": index, "id": call_id, "function": function}])


def build_block_event(event_type, index, **fields):
    return {"type": f"content_block_{event_type}", "index": index, **fields}


def build_response_delta(event_type, delta):
    event = {"type": f"response.{event_type}.delta", "delta": delta, "item_id": "i", "logprobs": []}
    return event | dict.fromkeys(("output_index", "content_index", "sequence_number"), 0)


FIND_CALL = ToolCall("find", {"id": 7}, "c1")
CHAT_EVENTS = [
    build_chunk(role="assistant", content=""),
    build_chunk(content="Hel"),
    build_fragment(0, '{"id"', "find", "c1"),
    build_fragment(0, ": 7}"),
    build_chunk(content="lo"),
    build_chunk("tool_calls"),
]
USAGE = {"input_tokens": 1, "output_tokens": 1}
MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
TOOL_USE = {"type": "tool_use", "id": "c1", "name": "find", "input": {}}
ANTHROPIC_EVENTS = [
    {"type": "message_start", "message": MESSAGE | {"usage": USAGE}},
    build_block_event("delta", 0, delta={"type": "thinking_delta", "thinking": "Hmm."}),
    build_block_event("delta", 1, delta={"type": "text_delta", "text": "Hello"}),
    build_block_event("start", 2, content_block=TOOL_USE),
    build_block_event("delta", 2, delta={"type": "input_json_delta", "partial_json": '{"id"'}),
    build_block_event("delta", 2, delta={"type": "input_json_delta", "partial_json": ": 7}"}),
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": USAGE},
    {"type": "message_stop"},
]
FUNCTION_CALL = {"type": "function_call", "call_id": "c1", "name": "find", "status": "completed"}
RESPONSE = {"id": "r", "object": "response", "created_at": 0, "model": "m", "output": []}
RESPONSE |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
RESPONSES_EVENTS = [
    build_response_delta("reasoning_text", "Hmm."),
    build_response_delta("output_text", "Hello"),
    build_response_delta("function_call_arguments", '{"id": 7}'),
    {"type": "response.output_item.done", "output_index": 1, "sequence_number": 0}
    | {"item": FUNCTION_CALL | {"arguments": '{"id": 7}'}},
    {"type": "response.completed", "response": RESPONSE, "sequence_number": 0},
]
VERCEL_INPUT = {"type": "tool-input-available", "toolName": "find", "input": {"id": 7}}
VERCEL_EVENTS = [
    {"type": "start-step"},
    {"type": "reasoning-delta", "id": "r", "delta": "Hmm."},
    {"type": "tool-input-start", "toolCallId": "c1", "toolName": "find"},
    VERCEL_INPUT | {"toolCallId": "c1"},
    {"type": "text-delta", "id": "t", "delta": "Hello"},
    {"type": "finish"},
]
AG_UI_EVENTS = [
    {"type": "RUN_STARTED"},
    {"type": "STATE_DELTA", "delta": [{"op": "add"}]},
    {"type": "REASONING_MESSAGE_CONTENT", "delta": "Hmm."},
    {"type": "TEXT_MESSAGE_CONTENT", "delta": "Hello"},
    {"type": "TOOL_CALL_START", "toolCallId": "c1", "toolCallName": "find"},
    {"type": "TOOL_CALL_ARGS", "toolCallId": "c1", "delta": '{"id": 7}'},
    {"type": "TOOL_CALL_END", "toolCallId": "c1"},
    {"type": "RUN_FINISHED"},
]
OLLAMA_CALL = {"id": "c1", "function": {"index": 0, "name": "find", "arguments": {"id": 7}}}
GEMINI_PARTS = [{"text": "Hmm.", "thought": True}, {"text": "Hello"}]
# The path of the answer, the events, and the tool calls that `$` reads in them.
PROTOCOLS = {
    "chat": (CHAT_PATH, CHAT_EVENTS, [FIND_CALL]),
    "anthropic": ("$.delta['text', 'thinking']", ANTHROPIC_EVENTS, [FIND_CALL]),
    "responses": ("delta", RESPONSES_EVENTS, [FIND_CALL]),
    "vercel": ("delta", VERCEL_EVENTS, [FIND_CALL]),
    "ag-ui": ("delta", AG_UI_EVENTS, [FIND_CALL]),
    "ollama": (
        "message.content",
        [
            {"message": {"content": "Hello", "tool_calls": [OLLAMA_CALL]}, "done": False},
            {"done": True},
        ],
        [FIND_CALL],
    ),
    "gemini": (
        "candidates[0].content.parts[0].text",
        [
            {"candidates": [{"content": {"parts": GEMINI_PARTS}}]},
            {"candidates": [{"finishReason": "STOP"}]},
        ],
        None,
    ),
    "langserve": (
        "$",
        [
            'event: metadata\ndata: {"run_id": "r"}\n\n',
            'event: data\ndata: "Hello"\n\n',
            "event: end\n\n",
        ],
        None,
    ),
}


@pytest.fixture(scope="module")
def read_reply():
    """Return a function that reads a body as a run does, with no request."""

    async def read_in_session(target, reply):
        async with PlanSession(Plan(), Options()) as session:
            return target.read_reply(reply, session)

    def read_body(body, content_type=SSE, charset=None, **paths):
        target = HttpTarget(url="http://127.0.0.1/", response=paths or None)
        text = body if isinstance(body, str) else json.dumps(body)
        reply = RawReply(200, content_type, charset, text.encode(charset or "utf-8"), 1)
        return runner.run(read_in_session(target, reply))

    with asyncio.Runner() as runner:
        yield read_body


def get_error_type(read_reply, *arguments, **paths):
    with pytest.raises(CallError) as raised:
        read_reply(*arguments, **paths)
    return raised.value.error["type"]


@pytest.mark.parametrize(
    ("sdk_type", "events"),
    [
        (ChatCompletionChunk, CHAT_EVENTS),
        (RawMessageStreamEvent, ANTHROPIC_EVENTS),
        (ResponseStreamEvent, RESPONSES_EVENTS),
    ],
)
def test_events_are_valid_for_the_vendor_sdk(sdk_type, events):
    parsed_events = TypeAdapter(list[sdk_type]).validate_python(events)

    assert [event.to_dict() for event in parsed_events] == events


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_protocol_gives_text_and_tool_calls_without_reasoning(read_reply, protocol):
    path, events, calls = PROTOCOLS[protocol]

    answer = read_reply(format_sse(*events), answer=path, tool_calls="$")

    assert (answer.output, answer.tool_calls) == ("Hello", calls)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_protocol_without_its_final_event_is_an_error(read_reply, protocol):
    path, events, _ = PROTOCOLS[protocol]

    assert get_error_type(read_reply, format_sse(*events[:-1]), answer=path) == "connection_failed"


@pytest.mark.parametrize(
    ("ending", "error_type"),
    [
        (["event: error\ndata: failed\n\n"], "reported_error"),
        ([{"error": {}}], "reported_error"),
        ([{"errors": [{"message": "Failed."}]}], "reported_error"),
        ([{"status": "error", "message": "Failed."}], "reported_error"),
        ([{"type": "ERROR"}], "reported_error"),
        ([{"finish_reason": "length"}], "truncated"),
        ([{"type": "message_delta", "delta": {"stop_reason": "refusal"}}], "refused"),
        ([{"delta": "ab"}, {"delta": "abc"}, {"delta": "abc"}], "invalid_response"),
        ([{"delta": " b"}, {"delta": "a b"}], "invalid_response"),
        ([{"type": "abort"}], "reported_error"),
        ([{"type": "response.failed"}], "reported_error"),
        ([build_chunk("length")], "truncated"),
        ([{"type": "finish", "finishReason": "content-filter"}], "refused"),
        (ANTHROPIC_EVENTS[:1], "connection_failed"),
        (['data: {"delta": "b\n\n'], "invalid_response"),
        ([{"delta": {"text": "b"}}], "invalid_response"),
    ],
)
def test_partial_answer_is_an_error_despite_done(read_reply, ending, error_type):
    body = format_sse({"delta": "a", "error": None}, *ending, DONE)

    assert get_error_type(read_reply, body, answer="delta") == error_type


@pytest.mark.parametrize(
    ("body", "error_type"), [("", "connection_failed"), (format_sse({"a": 1}), "invalid_response")]
)
def test_stream_with_no_answer_is_an_error(read_reply, body, error_type):
    assert get_error_type(read_reply, body, answer="delta") == error_type


@pytest.mark.parametrize(
    ("tokens", "output"),
    [
        (["It", " costs", " 1.50", ' "net"', "[1]", "null", "{}"], 'It costs 1.50 "net"[1]null{}'),
        (['"a\\n"', '{"sources": []}', '"\\ud83d"', '"\\ude00"'], "a\n😀"),
        (["Searching", '{"output": "a"}', '{"output": "b"}'], "ab"),
        (["0", "0", "00"], "0000"),
        (["ha", " ", "ha"], "ha ha"),
        (['{"status": "error", "tool": "find"}', "a", "x\nevent: keepalive"], "a"),
    ],
)
def test_text_events_need_no_paths(read_reply, tokens, output):
    body = "".join(f"data: {token}\n\n" for token in tokens) + "event: done\ndata: bye\n\n"

    assert read_reply(body).output == output


@pytest.mark.parametrize("event_type", ["tool-output-available", "tool_result"])
def test_tool_result_is_not_the_answer(read_reply, event_type):
    body = format_sse({"type": event_type, "output": "From the tool."}, {"output": "a"})

    assert read_reply(body).output == "a"


def test_event_types_limit_only_the_answer(read_reply):
    body = format_sse(
        {"type": "status", "text": "Searching", "sources": [{"content": "a"}], "usd": 1},
        {"type": "token", "text": "Hel", "steps": {"tool_name": "find"}},
        'event: token\ndata: {"text": "lo", "sources": ["b"], "usd": 2}\n\n',
        {"type": "reasoning-delta", "text": "Hmm."},
    )
    paths = {"answer": "text", "context": "sources", "cost": "usd", "trace": "steps"}

    answer = read_reply(body, **paths, event_types=["token", "reasoning-delta"])

    assert (answer.output, answer.context, answer.usage.cost_usd) == (
        "Hello",
        [Passage("a"), "b"],
        2,
    )
    assert [span.tool_name for span in answer.trace.spans] == ["find"]


def test_fragments_are_joined_by_index_and_a_new_id_starts_a_call(read_reply):
    body = format_sse(
        build_fragment(0, '{"id"', "find", "c1"),
        build_fragment(1, "", "list", "c2"),
        build_fragment(0, ": 7}"),
        build_fragment(0, '{"id"', "find", "c3"),
        DONE,
    )

    answer = read_reply(body, answer=CHAT_PATH, tool_calls="choices[0].delta.tool_calls")

    expected = [FIND_CALL, ToolCall("list", {}, "c2"), ToolCall("find", '{"id"', "c3")]
    assert (answer.output, answer.tool_calls) == ("", expected)


@pytest.mark.parametrize(("path", "calls"), [("choices[0].delta.tool_calls", []), ("typo", None)])
def test_stream_without_calls_proves_none_only_at_a_known_path(read_reply, path, calls):
    body = format_sse(build_chunk("stop", content="a"))

    assert read_reply(body, answer=CHAT_PATH, tool_calls=path).tool_calls == calls


def test_streamed_calls_with_an_outcome_become_spans(read_reply):
    body = format_sse(
        *(VERCEL_INPUT | {"toolCallId": call_id} for call_id in ("c1", "c2", "c3")),
        {"type": "tool-output-available", "toolCallId": "c2", "output": {"found": 1}},
        {"type": "tool-output-error", "toolCallId": "c3", "errorText": "Failed."},
        {"type": "text-delta", "delta": "a"},
    )

    answer = read_reply(body, answer="delta", tool_calls="$")

    outcomes = [(span.tool_name, span.status, span.result) for span in answer.trace.spans]
    assert outcomes == [("find", "ok", {"found": 1}), ("find", "error", "Failed.")]
    assert answer.tool_calls == [FIND_CALL]


def test_langchain_tool_events_are_one_call(read_reply):
    event = {"name": "find", "run_id": "r"}
    message = {"tool_call_id": "c1", "content": "No order.", "status": "error"}
    body = format_sse(
        event | {"event": "on_tool_start", "data": {"input": {"id": 7}}},
        event | {"event": "on_tool_end", "data": {"output": message}},
        {"event": "on_chat_model_stream", "data": {"chunk": {"content": "a"}}},
    )

    answer = read_reply(body, answer="data.chunk.content", tool_calls="$")

    [span] = answer.trace.spans
    assert (span.tool_name, span.status, span.result) == ("find", "error", "No order.")
    assert (span.attributes["tool_args"], answer.tool_calls) == ({"id": 7}, [])


def mutate_value(value, rng):
    """Replace about one in twelve of the nested values with a value of another type."""
    if rng.random() < 0.08:
        return rng.choice([None, 1, True, "", "a", [], [[1]], {}, {"spans": 1}, [{"name": []}]])
    if isinstance(value, dict):
        return {key: mutate_value(item, rng) for key, item in value.items()}
    return [mutate_value(item, rng) for item in value] if isinstance(value, list) else value


def test_mutated_events_give_text_or_an_evaluation_error(read_reply):
    rng, outcomes = random.Random(0), set()
    other_paths = [None, None, None, "$", "$.*", "delta", "choices[0].delta.tool_calls"]
    for _ in range(300):
        path, events, _ = rng.choice(list(PROTOCOLS.values()))
        body = format_sse(*(mutate_value(event, rng) for event in events))
        paths = {name: rng.choice(other_paths) for name in ("trace", "tool_calls")}
        try:
            outcomes.add(type(read_reply(body, answer=path, **paths).output))
        except (CallError, StopRunError) as error:
            outcomes.add(type(error))

    assert outcomes == {str, CallError, StopRunError}


@pytest.mark.parametrize(
    "call",
    [
        {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"id": 7}'}},
        {"id": "c1", "type": "tool_call", "name": "find", "args": {"id": 7}},
        TOOL_USE | {"input": {"id": 7}},
        {"toolCallId": "c1", "toolName": "find", "input": {"id": 7}},
        {"functionCall": {"id": "c1", "name": "find", "args": {"id": 7}}},
    ],
)
def test_json_tool_calls_are_read_in_common_shapes(read_reply, call):
    body = {"messages": [{"calls": [call]}, {"calls": []}], "text": None}

    answer = read_reply(body, JSON, answer="text", tool_calls="$.messages[*].calls")

    assert (answer.output, answer.tool_calls) == ("", [FIND_CALL])


def test_call_in_the_trace_counts_once_and_an_unknown_item_stays_a_span(read_reply):
    body = {"text": "a", "steps": [{"tool_name": "find"}], "calls": [{"fn": "x"}, "find", "list"]}

    answer = read_reply(body, JSON, answer="text", trace="steps", tool_calls="calls")

    assert [span.tool_name for span in answer.trace.spans] == ["find", None]
    assert [call.name for call in answer.tool_calls] == ["list"]


@pytest.mark.parametrize(("path", "calls"), [("$.calls[*]", []), ("$.typo[*]", None)])
def test_query_without_matches_is_empty_only_if_its_list_exists(read_reply, path, calls):
    answer = read_reply({"text": "a", "calls": []}, JSON, answer="text", tool_calls=path)

    assert answer.tool_calls == calls


@pytest.mark.parametrize(
    ("path", "output"),
    [
        ("$.parts[?@.type == 'text'].text", "ac"),
        ("$..text", "abc"),
        ("$.parts[1:].text", "bc"),
        ("$.parts.*.text", "abc"),
        ("$.parts.0.text", "a"),
        ("$.the-key", "d"),
        ('$["the\\u002dkey"]', "d"),
    ],
)
def test_jsonpath_and_dotted_paths_select_the_answer(read_reply, path, output):
    types = {"a": "text", "b": "other", "c": "text"}
    body = {"parts": [{"type": kind, "text": text} for text, kind in types.items()], "the-key": "d"}

    assert read_reply(body, JSON, answer=path).output == output


@pytest.mark.parametrize(
    ("body", "content_type", "charset", "output"),
    [
        ("café", "text/plain", "iso-8859-1", "café"),
        ("1.50", "text/plain", None, "1.50"),
        ('{"city": "Oslo"}', "text/plain", None, '{"city": "Oslo"}'),
        ('{"output": "café"}', "text/plain", None, "café"),
        ('{"output": "café"}', JSON, "iso-8859-1", "café"),
        ('{"output": "café"}', JSON, "utf-16-le", "café"),
        ('{"output": "caf"}\n{"output": "é"}\n', NDJSON, "iso-8859-1", "café"),
    ],
)
def test_content_type_selects_format_and_charset(read_reply, body, content_type, charset, output):
    assert read_reply(body, content_type, charset).output == output


def test_error_along_the_answer_path_is_reported(read_reply):
    body = format_sse({"data": {"text": "a"}}, {"data": {"error": "Failed."}})

    assert get_error_type(read_reply, body, answer="data.text") == "reported_error"


@pytest.mark.parametrize(
    ("pattern", "text", "output"),
    [("a.", "ab", "ab"), ("a", "ab", None), ("(a{9999}){9999}", "a", None)],
)
def test_jsonpath_match_needs_a_whole_match_of_a_bounded_pattern(pattern, text, output):
    assert compile_selector(f"$[?match(@, '{pattern}')]").find({"a": text}) == (output and [output])


def test_jsonpath_search_times_out(read_reply, monkeypatch):
    monkeypatch.setattr("engine.core.patterns.TIMEOUT_SECONDS", 0.001)
    path = "$[?search(@, '(a|aa)+[bc]')]"

    assert get_error_type(read_reply, ["a" * 60], JSON, answer=path) == "timeout"


def test_html_fragment_is_an_answer(read_reply):
    assert read_reply("<b>a</b>", "text/html", answer="$").output == "<b>a</b>"


@pytest.mark.parametrize(
    ("body", "content_type", "paths"),
    [
        (format_sse({"delta": "a"}), "text/plain", {}),
        (format_sse(": ping\r\n\r\nid: 1\n", {"delta": "a"}), "text/plain", {"answer": "$"}),
        ('0:"a"\n', "text/plain", {}),
        ('{"output": "a', "text/plain", {}),
        ('{"token": "a"}\n{"token": "b"}\n', "text/plain", {}),
        ("\n<!DOCTYPE html><title>Sign in</title>", "text/html", {"answer": "$"}),
        (format_sse(*({"token": token} for token in "abc"), "data: [END]\n\n"), SSE, {}),
    ],
)
def test_framing_or_error_page_is_not_scored(read_reply, body, content_type, paths):
    with pytest.raises(StopRunError) as stop:
        read_reply(body, content_type, **paths)

    assert stop.value.error["type"] == "invalid_response"


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"response": {"answer": "$.a[?"}}, "invalid_path"),
        ({"method": "GET", "body": {"q": "{{input}}"}}, "body_not_allowed"),
    ],
)
def test_invalid_settings_are_rejected_at_load(settings, code):
    plan = {"target": {"url": "http://127.0.0.1/", **settings}}

    assert get_error_codes(validate_model, Plan, plan) == [code]


def test_unused_settings_are_not_stored():
    stored = HttpTarget(url="http://127.0.0.1/", response={"answer": "a"}).model_dump()

    assert "query" not in stored
    assert list(stored["response"]) == ["answer", "context", "trace", "cost"]


@pytest.fixture
def serve_stream(http_server):
    """Return a function that serves `chunks`. The chunk None keeps the response open."""

    def start_server(chunks, content_type=SSE):
        async def handle_request(request):
            response = web.StreamResponse(headers={"Content-Type": content_type})
            await response.prepare(request)
            for chunk in chunks:
                if chunk is None:
                    await asyncio.sleep(60)
                await response.write(chunk.encode())
                await asyncio.sleep(0)
            return response

        return http_server(handle_request)

    return start_server


@pytest.mark.parametrize(
    ("chunks", "content_type"), [(["data: a\n\n", DONE, None], SSE), (["a"], "text/plain")]
)
def test_streamed_answer_has_a_time_to_first_token(serve_stream, chunks, content_type):
    [answer] = fetch_answers({"url": serve_stream(chunks, content_type)}, "q")

    assert answer.output == "a"
    assert 0 < answer.ttft_ms < answer.latency_ms


def test_stream_that_stays_open_times_out(serve_stream):
    target = {"url": serve_stream(["data: a\n\n", None]), "timeout_seconds": 0.05}

    [answer] = fetch_answers(target, "q")

    assert (answer.output, answer.target_status) == (None, "timed_out")


@pytest.mark.parametrize("template", ["data: {}\n\n", "{}", 'data: {{"context": "{}"}}\n\n'])
def test_endless_stream_stops_at_a_size_limit(serve_stream, template):
    chunk = template.format("a" * 1_000_000)

    [answer] = fetch_answers({"url": serve_stream(chunk for _ in count())}, "q")

    assert (answer.output, answer.error["type"]) == (None, "too_large")


def test_deeply_nested_event_fails_its_case(serve_stream):
    url = serve_stream([f"data: {'[' * 200}{']' * 200}\n\n"])

    [answer] = fetch_answers({"url": url, "response": {"answer": "$..text"}}, "q")

    assert (answer.output, answer.error["type"]) == (None, "invalid_response")


@pytest.mark.parametrize(("ending", "warning_count"), [("", 1), (DONE, 0), ("event: done\n\n", 0)])
def test_close_delimited_stream_without_a_final_event_warns(http_server, ending, warning_count):
    async def write_and_close(request):
        await request.read()
        head = f"HTTP/1.0 200 OK\r\nContent-Type: {SSE}\r\n\r\n"
        request.transport.write(f"{head}data: a\n\n{ending}".encode())
        request.transport.close()
        return web.Response()

    warnings = []

    answers = fetch_answers({"url": http_server(write_and_close)}, "q", "q", log=warnings.append)

    assert ([answer.output for answer in answers], len(warnings)) == (["a", "a"], warning_count)


@pytest.mark.parametrize(
    ("suffix", "query"), [("/?key=${APP_KEY}", {}), ("/", {"key": "${APP_KEY}"})]
)
def test_percent_encoded_credential_is_masked(http_server, monkeypatch, suffix, query):
    async def echo_path(request):
        return web.json_response({"output": "a", "context": [request.raw_path]})

    monkeypatch.setenv("APP_KEY", "dummy/a+b=?:@!$'()*,;& 0123456789")

    [answer] = fetch_answers({"url": http_server(echo_path) + suffix, "query": query}, "q")

    assert answer.context == ["/?key=***"]


def test_credential_split_between_events_is_not_scored(serve_stream, monkeypatch):
    monkeypatch.setenv("APP_KEY", "dummy-0123456789")
    url = serve_stream(["data: dummy-01\n\n", "data: 23456789\n\n"])

    [answer] = fetch_answers({"url": url, "query": {"key": "${APP_KEY}"}}, "q")

    assert (answer.output, answer.error["type"]) == (None, "not_allowed")


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (
            {"q": "{{input}}", "team": "${TEAM}", "k": 3},
            {"q": "R&D+é ${TEAM}", "team": "{{a}}", "k": "3"},
        ),
        ({}, {"input": "R&D+é ${TEAM}", "case_id": "c1"}),
    ],
)
def test_get_adds_the_query_to_the_url_and_has_no_body(http_server, monkeypatch, query, expected):
    async def echo_request(request):
        return web.json_response([request.method, dict(request.query), await request.text()])

    monkeypatch.setenv("TEAM", "{{a}}")
    target = {"url": f"{http_server(echo_request)}/?v=2", "method": "GET", "query": query}

    [answer] = fetch_answers(target | {"response": {"answer": "$"}}, "R&D+é ${TEAM}")

    assert json.loads(answer.output) == ["GET", {"v": "2"} | expected, ""]


@pytest.mark.parametrize(("calls", "spans"), [([], []), (["book"], None)])
def test_only_an_empty_call_list_means_that_no_tool_ran(serve_stream, calls, spans):
    url = serve_stream([format_sse({"text": "Booked.", "calls": calls})])

    [answer] = fetch_answers(
        {"url": url, "response": {"answer": "text", "tool_calls": "calls"}}, "q"
    )

    assert (answer.trace and answer.trace.spans) == spans
