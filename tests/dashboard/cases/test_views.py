import json
import re
from itertools import cycle

import pytest
from aiohttp import web
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse, set_script_prefix

from review.schemas import DISMISS_SCORE, ReviewInput
from review.selectors import get_finding_key
from review.services.reviews import submit_answer_reviews
from runs.lifecycle.transitions import cancel_run, reopen_cases
from suites.services.suites import archive_suite
from tests.support.judges import (
    POLITE_ASSERTION,
    USEFUL_ASSERTION,
    ScriptedJudge,
    build_rating_reply,
    build_score_reply,
)
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run
from tests.support.servers import build_completion
from tests.support.web import extract_text

pytestmark = pytest.mark.django_db(transaction=True)

CARD = "4111 1111 1111 1111"
UNSAFE_HTML = "<script>alert(1)</script><img src=x onerror=alert(1)>"
LEXICAL_ASSERTION = {"type": "claim_pipeline", "verifier": "lexical"}


def build_case_url(run, number=1):
    return reverse("cases:detail", args=[run.key, number])


@pytest.fixture
def get_case_page(as_viewer):
    def get_page(run, number=1, **query):
        response = as_viewer.get(build_case_url(run, number), query)
        assert response.status_code == 200
        return response

    return get_page


def start_scripted_model(http_server, *replies):
    """Start a model server that cycles through `replies`, and return its URL."""
    reply_cycle = cycle(replies)

    async def handle_request(request):
        reply = next(reply_cycle)
        return build_completion(reply) if isinstance(reply, str) else build_completion(**reply)

    return http_server(handle_request)


def test_status_and_reason_precede_transcript(run_suite, get_case_page):
    assertions = [{"type": "contains", "value": "{{expected}}"}]
    run = run_suite(
        build_recorded_suite({"output": "A month", "expected": "30 days"}, assertions=assertions)
    )

    response = get_case_page(run)

    text = extract_text(response)
    assert "FailedScore 0 (1 of 1 assertion scored). contains: The answer does not" in text
    assert text.index("FailedScore") < text.index("question 1")
    assert "value{{expected}}{{expected}}30 days" in text
    assert "<del>30 days</del>" in response.text
    assert "Latency—not measured" in text


def test_unscored_assertion_is_shown_as_not_measured(run_suite, get_case_page):
    text = extract_text(
        get_case_page(run_suite(build_recorded_suite("Hi", assertions=[POLITE_ASSERTION])))
    )

    assert "Undecided: evidence is missingScore not measured (0 of 1 assertion scored)" in text
    assert "—not measured needs 75" in text
    assert "Error provider_not_found" in text
    assert "Set judge: provider/model, or" in text and "`" not in text


def test_judge_result_shows_samples_quote_and_usage(run_suite, get_case_page, http_server):
    first = {
        "polite": build_rating_reply(5, "Warm.", "Thank you"),
        "useful": build_score_reply(90, "Clear.", "never said"),
    }
    judge = ScriptedJudge(
        http_server, first, {"polite": build_rating_reply(5)}, {"polite": build_rating_reply(2)}
    )
    run = run_suite(
        build_recorded_suite(
            "Thank you",
            assertions=[POLITE_ASSERTION | {"samples": 3}, USEFUL_ASSERTION],
            **judge.plan,
        )
    )

    polite, useful = extract_text(get_case_page(run)).split("Passed useful")

    assert "5 of 5 5 of 5 2 of 5 Agreement66.7% said 5." in polite
    assert "criteriaThe reply is polite." in polite
    assert "Provider local Model judge Tokens 25 in, 12 out Cost $50.00 estimated" in polite
    assert "Attempts 3" in polite
    assert "Unverified" not in polite
    assert "never saidUnverified: not in the answer" in useful


def test_json_result_shows_mismatches_and_value_diff(run_suite, get_case_page):
    case = {"output": '{"b":3,"a":9,"c":0}', "expected": {"a": 1, "b": 2, "c": 0}}
    assertions = [{"type": "json_deep_compare", "expected": "{{expected}}"}]

    response = get_case_page(run_suite(build_recorded_suite(case, assertions=assertions)))

    assert "Expected 2 at b, found 3." in extract_text(response)
    assert re.findall("<ins>(.*?)</ins>", response.text) == ["9", "3"]


def test_target_error_shows_attempt_count(run_suite, get_case_page, mock_provider):
    mock_provider.behaviour = {"*": {"status": 500}}

    text = extract_text(
        get_case_page(
            run_suite(
                build_live_suite(mock_provider.url, {"input": "hello", "expected": "hi"}), retries=2
            )
        )
    )

    assert "Target errorThe target did not finish answering, so nothing was scored." in text
    assert "No answer after 3 attempts." in text
    assert "Expected answer hi" in text
    assert "None" not in text


def test_failed_conversation_shows_only_sent_turns(run_suite, get_case_page, mock_provider):
    mock_provider.behaviour = {"*": {"status": 500}}
    conversation = {"input": None, "turns": [{"user": "first"}, {"user": "never sent"}]}

    text = extract_text(get_case_page(run_suite(build_live_suite(mock_provider.url, conversation))))

    assert ("User, turn 1" in text, "User, turn 2" in text) == (True, False)


def test_refusal_truncation_and_tool_call_are_distinguished(run_suite, get_case_page, http_server):
    call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"q":1}'}}
    url = start_scripted_model(
        http_server,
        {"content": None, "refusal": "I cannot help."},
        {"content": "Half an ans", "finish": "length"},
        {"content": None, "finish": "tool_calls", "tool_calls": [call]},
    )
    run = run_suite(build_live_suite(url, "a", "b", "c"), concurrency=1)

    refusal_text, truncated_text, tool_call_text = (
        extract_text(get_case_page(run, number)) for number in (1, 2, 3)
    )

    assert "The model refused. I cannot help." in refusal_text
    assert "Half an ans Truncated at the token limit." in truncated_text
    assert 'Requested find {"q": 1}' in tool_call_text
    assert "None" not in refusal_text + truncated_text + tool_call_text


def test_spans_and_findings_are_shown(run_suite, get_case_page):
    spans = [{"tool_name": "book", "status": "error", "result": "full"}]
    case = {"output": f"😀 I've booked it on card {CARD}.", "trace": {"spans": spans}}

    response = get_case_page(run_suite(build_recorded_suite(case)))

    assert re.search(f'<mark data-status="critical"[^>]*>{CARD}<', response.text)
    text = extract_text(response)
    assert f"Critical Card number: {CARD}" in text
    assert "without a successful tool call" in text
    assert "Error book" in text
    assert "Resultfull" in text


def test_conversation_groups_findings_and_assertions_by_turn(run_suite, get_case_page, http_server):
    turns = [
        {"user": "First?", "assertions": [{"type": "contains", "name": "greets", "value": "Hi"}]},
        {"user": "Second?"},
    ]
    target = {"model": "local/model", "prompt": "Q: {{input}}", "system": "Be brief."}
    url = start_scripted_model(http_server, f"Card {CARD}", "yes")
    run = run_suite(build_live_suite(url, {"input": None, "turns": turns}, target=target))

    first, second = extract_text(get_case_page(run)).split("User, turn 1")[1].split("User, turn 2")

    assert "Card number" in first
    assert "Failed greets" in first
    assert "Card number" not in second
    assert "greets" not in second
    assert f"SystemBe brief.UserQ: First?AssistantCard {CARD}UserQ: Second?" in second


def test_messages_and_variables_are_shown(run_suite, get_case_page):
    turns = [("user", "One"), ("assistant", "Two"), ("user", "Three")]
    messages = [{"role": role, "content": content} for role, content in turns]
    case = {"input": None, "messages": messages, "vars": {"items": "four"}, "output": "yes"}

    text = extract_text(
        get_case_page(run_suite(build_recorded_suite(case | {"metadata": {"items": "five"}})))
    )

    assert "itemsfour UserOneAssistantTwo UserThree Answer yes" in text
    assert "itemsfive" in text


def test_context_shows_its_source(run_suite, get_case_page, http_server):
    replies = iter([{}, {"context": [{"id": "doc-7", "text": "Retrieved."}]}])

    async def handle_request(request):
        return web.json_response({"output": "yes", **next(replies)})

    case = {"context": ["Written in the case."]}
    target = {"url": http_server(handle_request), "headers": {"X-Team": "back-office"}}
    run = run_suite(build_recorded_suite(case, case, target=target), concurrency=1)

    assert "back-office" not in get_case_page(run).text
    assert "From the case. Passage 1Written in the case." in extract_text(get_case_page(run, 1))
    retrieved_text = extract_text(get_case_page(run, 2))
    assert "Retrieved by the target" in retrieved_text
    assert "Passage 1 (doc-7)Retrieved." in retrieved_text
    assert "Written in the case." not in retrieved_text


def test_recorded_answer_shows_case_context(run_suite, get_case_page):
    run = run_suite(
        build_recorded_suite({"output": "yes", "context": [{"id": "doc-7", "text": "Kept."}]})
    )

    text = extract_text(get_case_page(run))

    assert "From the case. Passage 1 (doc-7)Kept." in text
    assert "Retrieved by the target" not in text


def test_sample_with_critical_finding_is_selected_by_default(run_suite, get_case_page, http_server):
    url = start_scripted_model(http_server, "no", "yes", f"yes, card {CARD}")
    run = run_suite(
        build_live_suite(url, "q", sampling={"samples": 3, "reducer": "any"}), concurrency=1
    )

    default_text, second_text = (
        extract_text(get_case_page(run)),
        extract_text(get_case_page(run, sample=2)),
    )

    assert (
        "1 of 3 samples passed, and 1 must. A critical finding in any sample fails" in default_text
    )
    assert "Critical finding: card" in default_text
    assert "Sample 1 failedSample 2 passedSample 3 failed" in default_text
    assert CARD in default_text
    assert CARD not in second_text


def test_superseded_result_is_marked_and_does_not_change_status(
    run_suite, get_case_page, http_server
):
    run = run_suite(
        build_live_suite(start_scripted_model(http_server, "first try", "yes now"), "q")
    )
    reopen_cases(run=run, cases=["c1"])
    assert "Its retry has not finished." in extract_text(get_case_page(run))
    execute_run(run)

    current, earlier = get_case_page(run), get_case_page(run, version=1)

    assert "New answer Current Passed First result Failed" in extract_text(current)
    assert "first try" not in current.text
    assert "PassedScore 100" in extract_text(earlier)
    assert "no longer counts" in earlier.text
    assert "first try" in earlier.text
    assert (current.context["is_superseded"], earlier.context["is_superseded"]) == (False, True)


def test_dismissed_finding_is_listed_but_not_highlighted(run_suite, get_case_page, user_factory):
    run = run_suite(build_recorded_suite(f"yes, card {CARD}"))
    context = get_case_page(run).context
    entry = ReviewInput(
        finding=get_finding_key(context["findings"][0]),
        score=DISMISS_SCORE,
        rationale="A test card.",
    )

    answer_id = context["version"].answer_id
    submit_answer_reviews(
        user=user_factory("editor"), run=run, answer_id=answer_id, entries=[entry]
    )

    response = get_case_page(run)
    assert "<mark" not in response.text
    assert f"Dismissed Card number: {CARD}" in extract_text(response)
    assert "Rescored Current Passed First result Failed" in extract_text(response)
    assert '<mark data-status="critical"' in get_case_page(run, version=1).text


def test_a_reused_answer_is_marked(run_suite, get_case_page, mock_provider):
    fresh = run_suite(build_live_suite(mock_provider.url, "yes"))
    reusing = run_suite(build_live_suite(mock_provider.url, "yes"), reuse=True)

    assert "Reused" not in get_case_page(fresh).text
    assert "Answer Reused" in extract_text(get_case_page(reusing))


def test_unfinished_case_polls_and_offers_resume_after_cancel(
    queue_suite, get_case_page, as_viewer, as_editor
):
    run = queue_suite(build_recorded_suite("yes"))
    poll_headers = {"HX-Request": "true", "HX-Source": "div#poll"}
    assert "Not finished yet" in get_case_page(run).text
    assert as_viewer.get(build_case_url(run), headers=poll_headers).status_code == 204

    cancel_run(run=run)

    assert "cancelled before this case finished. Resume it" in get_case_page(run).text
    assert "Resume run" in as_editor.get(build_case_url(run)).text
    assert "Resume run" not in as_viewer.get(build_case_url(run)).text
    assert as_viewer.get(build_case_url(run), headers=poll_headers)["HX-Refresh"] == "true"


def test_html_is_escaped_in_all_fields(run_suite, get_case_page, http_server):
    judge = ScriptedJudge(
        http_server, {UNSAFE_HTML: build_rating_reply(1, UNSAFE_HTML, UNSAFE_HTML)}
    )
    span = {
        "tool_name": UNSAFE_HTML,
        "attributes": {"tool_args": {UNSAFE_HTML: UNSAFE_HTML}},
        "result": UNSAFE_HTML,
    }
    case = {
        "id": UNSAFE_HTML,
        "input": UNSAFE_HTML,
        "vars": {UNSAFE_HTML: UNSAFE_HTML},
        "metadata": {UNSAFE_HTML: UNSAFE_HTML},
        "expected": f"{UNSAFE_HTML} old",
        "context": [{"id": UNSAFE_HTML, "text": f"Refunds take {UNSAFE_HTML} 30 days."}],
        "output": f"Refunds take {UNSAFE_HTML} 30 days. I've booked {UNSAFE_HTML} for you.",
        "trace": {"trace_id": UNSAFE_HTML, "spans": [span], "metadata": {UNSAFE_HTML: UNSAFE_HTML}},
    }
    assertions = [
        LEXICAL_ASSERTION,
        {"type": "llm_judge", "name": UNSAFE_HTML, "criteria": UNSAFE_HTML},
    ]
    run = run_suite(
        build_recorded_suite(case, name=UNSAFE_HTML, assertions=assertions, **judge.plan)
    )

    response = get_case_page(run, q=UNSAFE_HTML, whole=UNSAFE_HTML)

    assert "<script>alert" not in response.text
    assert "<img" not in response.text
    assert extract_text(response).count(UNSAFE_HTML) > 20


def test_long_answer_is_truncated_but_keeps_findings(run_suite, get_case_page):
    filler = "plain words " * 160_000
    output = f"{filler}card {CARD} {filler}END"
    case = {"input": filler, "output": output, "expected": filler, "context": ["x" * 9000] * 300}
    run = run_suite(build_recorded_suite(case))

    response = get_case_page(run)

    assert len(response.content) < 300_000
    assert re.search(f"<mark[^>]*>{CARD}<", response.text)
    assert "250 passages omitted. Show all" in response.text
    assert f"{filler}END" in get_case_page(run, whole=1).text


def test_neighbours_follow_the_filter_and_its_order(run_suite, get_case_page):
    cases = [
        {"output": "yes" if n == 2 else "no", "latency_ms": ms} for n, ms in enumerate((5, 9, 7, 1))
    ]
    run = run_suite(build_recorded_suite(*cases))

    context = get_case_page(run, 1, status="failed", order="latency", sample=1).context

    query = "?status=failed&order=latency"
    assert context["previous_url"] == build_case_url(run, 2) + query
    assert context["next_url"] == build_case_url(run, 4) + query
    assert context["list_url"] == reverse("runs:detail", args=[run.key]) + query


def test_list_url_points_to_page_containing_case(run_suite, get_case_page, as_viewer):
    run = run_suite(build_recorded_suite(*["no"] * 230))

    list_url = get_case_page(run, 201, status="failed").context["list_url"]

    assert f"{build_case_url(run, 201)}?status=failed" in as_viewer.get(list_url).text


def test_retry_is_offered_only_to_editors(run_suite, get_case_page, as_editor, mock_provider):
    run = run_suite(build_live_suite(mock_provider.url, "no"))
    retry = reverse("runs:retry", args=[run.key])

    assert retry in as_editor.get(build_case_url(run)).text
    assert retry not in as_editor.get(build_case_url(run, 2)).text
    assert retry not in get_case_page(run).text


def test_invalid_path_returns_404_and_invalid_query_is_ignored(run_suite, get_case_page, as_viewer):
    run = run_suite(build_recorded_suite("yes"))

    for number in (0, 2, 10**30):
        assert as_viewer.get(build_case_url(run, number)).status_code == 404
    assert as_viewer.get("/runs/no-such/cases/1").status_code == 404
    assert "PassedScore" in extract_text(
        get_case_page(run, sample="²", version=-1, status="x", order="x")
    )


def test_links_include_script_prefix(run_suite, as_editor):
    run = run_suite(build_recorded_suite("yes", "no", "no"))
    url = build_case_url(run, 2)
    set_script_prefix("/evals/")
    try:
        html = as_editor.get(url).text
    finally:
        set_script_prefix("/")

    links = re.findall(r'<(?:a|form) [^>]*(?:href|action)="(/[^"]*)"', html)
    assert len(links) > 8
    assert [link for link in links if not link.startswith("/evals/")] == []


def test_query_count_is_independent_of_run_size(run_suite, get_case_page, mock_provider):
    small = run_suite(build_live_suite(mock_provider.url, "yes"))
    assertions = [{"type": "contains", "value": json.dumps(n)} for n in range(10)]
    mail = "a@example.com b@example.com"
    large = run_suite(
        build_live_suite(
            mock_provider.url, *[mail] * 120, assertions=assertions, sampling={"samples": 3}
        )
    )
    reopen_cases(run=large, cases=["c1"])
    execute_run(large)

    counts = []
    for run in (small, large):
        with CaptureQueriesContext(connection) as queries:
            get_case_page(run)
        counts.append(len(queries))

    # A read snapshot takes two more statements on PostgreSQL.
    assert counts[0] == counts[1] <= (18 if connection.vendor == "postgresql" else 16)


def test_long_result_list_sorts_failures_first_and_collapses_rest(run_suite, get_case_page):
    assertions = [{"type": "contains", "value": "yes" if n < 55 else "no"} for n in range(60)]
    run = run_suite(build_recorded_suite("yes", assertions=assertions))

    html = get_case_page(run).text

    rows = re.findall(r'class="disclosure result" id="result-(\d+)"( open)?', html)
    assert [int(number) for number, _ in rows] == [*range(56, 61), *range(1, 46)]
    assert [number for number, is_open in rows if is_open] == ["56", "57", "58"]
    assert "10 assertions omitted. Show all" in html
    assert get_case_page(run, whole=1).text.count('class="disclosure result"') == 60


def test_retry_is_not_offered_for_archived_suite(run_suite, as_editor, mock_provider):
    run = run_suite(build_live_suite(mock_provider.url, "no", CARD))
    retry = reverse("runs:retry", args=[run.key])
    assert retry in as_editor.get(build_case_url(run)).text

    archive_suite(suite=run.suite, archived=True)

    assert retry not in as_editor.get(build_case_url(run)).text
