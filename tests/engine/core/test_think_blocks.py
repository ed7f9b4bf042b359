import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from engine.core.answers import Answer
from engine.core.exceptions import ConflictError
from engine.core.settings import Options
from engine.core.think_blocks import ReasoningSeparator, split_reasoning
from engine.core.usage import Usage
from runs.lifecycle.creation import RunOrigin
from runs.lifecycle.transitions import reopen_cases
from runs.models import AnswerRecord
from runs.preflight.drafts import create_run_from_draft, open_draft
from runs.results.records import serialize_answer_details
from runs.services.schemas import SentAnswer
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run, get_report
from tests.support.servers import build_completion
from tests.support.targets import fetch_answers

REPLY_WITH_REASONING = "<think>Maybe yes.</think>no"


@pytest.mark.parametrize(
    ("text", "reasoning", "output"),
    [
        ("<think>\nHm.\n</think>\n\nLyon\n", "Hm.", "Lyon\n"),
        ("\n <THINKING>Hm.</THINKING>Lyon", "Hm.", "Lyon"),
        ("<think>\n\n</think>\n\nLyon", None, "Lyon"),
        ("<think>A</think><think>B</think>Lyon", "A\n\nB", "Lyon"),
        ("Hm.\n</think>\nLyon", "Hm.", "Lyon"),
        ("Hm. </think> lyon", "Hm.", "lyon"),
        ("<think>Say `</think>` last.</think>Lyon", "Say `</think>` last.", "Lyon"),
        ("<think>it is </think> lyon", "it is", "lyon"),
        ("<think>Hm.</think>End with </think>", "Hm.", "End with </think>"),
        ('<think>Say "Lyon"</think>"Lyon"', 'Say "Lyon"', '"Lyon"'),
        ("<think>Hm.</think>", "Hm.", ""),
        ('Not "Paris"</think>"Lyon"', 'Not "Paris"', '"Lyon"'),
        ("\u200b<seed:think>Hm.</seed:think>Lyon", "Hm.", "Lyon"),
        ("[THINK]Hm.[/THINK]Lyon", "Hm.", "Lyon"),
        ("◁think▷Hm.◁/think▷Lyon", "Hm.", "Lyon"),
    ],
)
def test_leading_reasoning_is_separated(text, reasoning, output):
    answer = split_reasoning(Answer(text))

    assert (answer.reasoning, answer.output) == (reasoning, output)


@pytest.mark.parametrize(
    "text",
    [
        " 1 < 2",
        "Write <think>this</think> first.",
        "The </think> tag ends it.",
        "End it with `</think>`.",
        '{"tag": "</think>"}',
        "The tag is **</think>**.",
        "The tag (</think>) ends it.",
        "Like so:\n```\n</think>\n```",
    ],
)
def test_mentioned_tag_is_kept_in_output(text):
    assert split_reasoning(Answer(text)) == Answer(text)


@pytest.mark.parametrize(
    ("text", "finish"), [("<think>Hm", "stop"), ("<think>Hm</think>\n", "length")]
)
def test_a_reply_that_ends_before_its_answer_is_truncated(text, finish):
    answer = split_reasoning(Answer(text, finish=finish))

    assert (answer.output, answer.error["type"], answer.reasoning) == (None, "truncated", "Hm")


@pytest.mark.parametrize(
    ("model", "earlier_reply", "fields", "is_reasoning"),
    [
        ("local/DeepSeek-R1-Distill-Qwen-7B", "", {}, True),
        ("local/m", "Hm.</think>Lyon", {}, True),
        ("local/m", "", {"usage": Usage(1, 9, reasoning_tokens=9)}, True),
        ("local/m", "<think>Hm.</think>Lyon", {}, False),
        ("local/m", "The </think> tag ends it.", {}, False),
        ("local/qwq", "", {"reasoning": "Hm."}, False),
        ("local/qwq", "", {"usage": Usage(1, 9, reasoning_tokens=5)}, False),
        ("local/qwq", "", {"finish": "stop"}, False),
    ],
)
def test_a_truncated_reply_with_no_tag_can_be_reasoning(model, earlier_reply, fields, is_reasoning):
    separator = ReasoningSeparator(model)
    separator.split_answer(Answer(earlier_reply))

    answer = separator.split_answer(Answer("Maybe Paris", **{"finish": "length"} | fields))

    assert answer.output == (None if is_reasoning else "Maybe Paris")
    assert (answer.reasoning == "Maybe Paris") is is_reasoning


@given(st.lists(st.sampled_from(["<think>", "</think>", "A", " ", "\n", "`", "b"])))
def test_a_separated_answer_never_starts_with_a_block(pieces):
    answer = split_reasoning(Answer("".join(pieces)))

    assert not (answer.output or "").lstrip().startswith("<think>")
    assert answer.reasoning is None or split_reasoning(answer) == answer


def test_a_remote_caller_sends_reasoning_and_finish_detail():
    answer = Answer("", finish="malformed", reasoning="Hm", finish_detail="Rejected.")
    sent = SentAnswer.model_validate(
        {"position": 0, "output": "", **serialize_answer_details(answer)}
    )

    assert sent.to_answer() == answer


@pytest.fixture
def echo_model(http_server):
    """Serve a model that echoes the last message, or fails generation for "malformed"."""

    async def handle_request(request):
        messages = (await request.json())["messages"]
        handle_request.requests.append([message["content"] for message in messages])
        if messages[-1]["content"] == "malformed":
            return web.json_response({"error": {"code": "tool_use_failed"}})
        return build_completion(messages[-1]["content"])

    handle_request.requests, handle_request.url = [], http_server(handle_request)
    return handle_request


def get_sample(run, index=0):
    return get_report(run)["cases"][index]["samples"][0]


def execute_regrade(run, file):
    with open_draft(file, regrade_source=run) as draft:
        return execute_run(
            create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin())
        )


def test_a_conversation_neither_scores_nor_resends_reasoning(run_suite, echo_model):
    case = {
        "input": None,
        "turns": [{"user": "<think>A</think>one"}, {"user": REPLY_WITH_REASONING}],
    }

    sample = get_sample(run_suite(build_live_suite(echo_model.url, case)))

    assert echo_model.requests[1][1] == "one"
    assert (sample["status"], sample["reasoning"]) == ("failed", "Maybe yes.")
    assert [turn["reasoning"] for turn in sample["turns"]] == ["A", "Maybe yes."]


def test_answers_of_an_earlier_release_are_updated_when_reused_or_regraded(
    run_suite, suite_file, echo_model
):
    checks = [{"type": "not_contains", "value": "yes"}]
    suite = build_live_suite(echo_model.url, "a", "b", assertions=checks)
    run = run_suite(suite)
    AnswerRecord.objects.filter(position=0).update(output=REPLY_WITH_REASONING)
    # As an earlier release stored it, and migration runs.0009 marked it.
    notice = "The provider gave no answer (SAFETY)."
    filtered = Answer("", finish="refused", refusal=notice, finish_detail=notice)
    AnswerRecord.objects.filter(position=1).update(
        output="", details=serialize_answer_details(filtered)
    )

    for later in (run_suite(suite, reuse=True), execute_regrade(run, suite_file(suite))):
        first, second = get_sample(later), get_sample(later, 1)
        assert (first["status"], first["output"], first["reused"]) == ("passed", "no", True)
        assert (first["reasoning"], second["status"]) == ("Maybe yes.", "unavailable")
    assert (len(echo_model.requests), get_sample(run)["output"]) == (2, REPLY_WITH_REASONING)


def test_application_reasoning_is_stripped_only_if_configured(run_suite, suite_file, http_server):
    async def handle_request(request):
        return web.json_response({"output": REPLY_WITH_REASONING})

    unstripped = build_recorded_suite(
        {}, target={"url": http_server(handle_request), "version": "1"}
    )
    stripped = unstripped | {"strip_reasoning": True}

    assert get_sample(run_suite(stripped))["status"] == "failed"
    assert get_sample(run := run_suite(unstripped, reuse=True))["status"] == "passed"
    assert get_sample(execute_regrade(run, suite_file(stripped)))["status"] == "failed"


def test_malformed_generation_fails_sample_and_is_not_retried(run_suite, echo_model):
    turns = [{"user": text, "assertions": [{"type": "pii"}]} for text in ("malformed", "yes")]
    run = run_suite(build_live_suite(echo_model.url, "malformed", {"input": None, "turns": turns}))

    with pytest.raises(ConflictError) as caught:
        reopen_cases(run=run, errors=True)

    assert caught.value.code == "nothing_to_retry"
    assert [case["status"] for case in get_report(run)["cases"]] == ["failed", "failed"]
    assert len(echo_model.requests) == 2


@pytest.mark.parametrize(
    ("reply", "path", "error_type"),
    [
        ({"output": " \n", "error": "private words"}, None, "reported_error"),
        ({"error": {"message": "private words"}}, None, "reported_error"),
        ({"data": [{"text": "", "error": "private words"}]}, "data[0].text", "reported_error"),
        ({"data": None, "errors": ["private words"]}, "data.text", "reported_error"),
        ({"output": "", "error": False}, None, None),
        ({"output": "Hello", "error": "private words"}, None, None),
    ],
)
def test_a_blank_reply_with_an_error_is_a_target_error(http_server, reply, path, error_type):
    async def handle_request(request):
        return web.json_response(reply)

    [answer] = fetch_answers(
        {"url": http_server(handle_request), "response": path and {"answer": path}}, "q"
    )

    assert (answer.error and answer.error["type"]) == error_type
    assert "private" not in repr(answer)


def test_case_page_shows_reasoning_once_collapsed_and_escaped(run_suite, echo_model, as_viewer):
    run = run_suite(
        build_live_suite(echo_model.url, "<think><b>Hm</b></think>yes", "<think><b>Hm</b>")
    )

    unclosed = get_sample(run, 1)
    assert unclosed["error"] == unclosed["target_error"] and "error" not in get_sample(run)
    for number in (1, 2):
        page = as_viewer.get(f"/runs/{run.key}/cases/{number}").text
        assert page.count('<details class="disclosure" data-reasoning>') == 1
        assert "<b>Hm" not in page


def test_reasoning_is_separated_in_each_turn():
    turns = [Answer("<think>A</think>one"), Answer("<think>B</think>two")]

    answer = ReasoningSeparator().split_answer(Answer(turns[-1].output, turns=turns))

    assert (answer.output, answer.reasoning) == ("two", "B")
    assert [(turn.output, turn.reasoning) for turn in answer.turns] == [("one", "A"), ("two", "B")]


def test_unclosed_reasoning_in_turn_keeps_earlier_replies_and_usage():
    turns = [Answer("one"), Answer("<think>B")]

    answer = split_reasoning(Answer("<think>B", usage=Usage(cost_usd=2), turns=turns))

    assert (answer.output, answer.error["type"]) == (None, "truncated")
    assert (answer.turns, answer.usage.cost_usd) == (turns[:1], 2)
