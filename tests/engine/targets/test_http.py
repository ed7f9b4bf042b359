import asyncio
import json
import socket
import time

import pytest
from aiohttp import web

from engine.core.exceptions import StopRunError
from engine.core.spec import validate_model
from engine.plan import Plan
from engine.targets import parse_target_flag
from engine.targets.addresses import ForbiddenAddressError, create_checked_socket, is_forbidden
from tests.support.case_files import capture_problems, get_error_codes
from tests.support.runs import build_recorded_suite
from tests.support.targets import fetch_answers

TOKEN = "dummy-token-0123456789"


@pytest.fixture
def serve_app(http_server):
    """Return a function that serves `reply(body)`, a JSON value or a response.

    Its `bodies` attribute lists the request bodies.
    """

    def start_server(reply):
        async def handle_request(request):
            start_server.bodies.append(await request.json())
            start_server.headers = request.headers
            response = reply(start_server.bodies[-1])
            response = await response if asyncio.iscoroutine(response) else response
            return response if isinstance(response, web.Response) else web.json_response(response)

        return http_server(handle_request)

    start_server.bodies = []
    return start_server


def test_the_default_contract_carries_context_spans_and_cost(serve_app):
    trace = {"spans": [{"tool_name": "find", "status": "error"}], "estimated_cost_usd": 0.5}
    url = serve_app(
        lambda body: {"output": "hi\0", "trace": trace, "context": ["a", {"id": 7, "text": "b"}]}
    )

    [answer] = fetch_answers({"url": url}, "hello")

    assert serve_app.bodies == [{"input": "hello", "case_id": "c1"}]
    assert (answer.output, answer.usage.cost_usd, answer.context[1].id) == ("hi␀", 0.5, "7")
    assert answer.trace.spans[0].status == "error"
    assert answer.latency_ms > 0


def test_omitted_reply_fields_are_none(serve_app):
    [answer] = fetch_answers({"url": serve_app(lambda body: {"output": "", "trace": {}})}, "q")

    assert answer.usage.cost_usd is answer.context is answer.trace.spans is None


@pytest.mark.parametrize("body", [{"message": "{{prompt}}"}, '{"message":"{{input}}"}'])
def test_a_prompt_arrives_intact_in_a_body_template(serve_app, body, monkeypatch):
    monkeypatch.setenv("APP_TOKEN", TOKEN)
    prompt = 'a "quote", a \\ and\na {{case_id}} ${APP_TOKEN}'

    fetch_answers({"url": serve_app(lambda body: {"output": "ok"}), "body": body}, prompt)

    assert serve_app.bodies == [{"message": prompt}]


def test_an_existing_api_is_read_by_paths(serve_app):
    url = serve_app(
        lambda body: {"data": [{"text": {"a": 1}}], "steps": [{"tool_name": "t"}], "usd": 0}
    )
    paths = {"answer": "data[0].text", "trace": "steps", "cost": "usd", "context": "absent"}
    body = {"chat": "{{messages}}", "tags": "{{tags}}", "note": "case {{case_id}}"}

    target, lines = {"url": url, "body": body, "response": paths}, []

    [answer] = fetch_answers(target, {"input": "q", "vars": {"tags": [1]}}, log=lines.append)

    assert serve_app.bodies == [
        {"chat": [{"role": "user", "content": "q"}], "tags": [1], "note": "case c1"}
    ]
    assert (answer.output, answer.usage.cost_usd, answer.context) == ('{"a": 1}', 0, [])
    [warning] = lines
    assert "absent" in warning and "response.context" in warning
    assert answer.trace.spans[0].tool_name == "t"


def test_a_variable_is_sent_and_an_answer_that_leaks_it_is_not_scored(serve_app, monkeypatch):
    monkeypatch.setenv("APP_TOKEN", TOKEN)
    monkeypatch.setenv("APP_URL", serve_app(lambda body: {"output": f"you sent {TOKEN}"}))
    target = {"url": "${APP_URL}/ask", "headers": {"Authorization": "Bearer ${APP_TOKEN}"}}

    [answer] = fetch_answers(target, "q")

    assert (serve_app.headers["Authorization"], answer.output) == (f"Bearer {TOKEN}", None)
    assert (answer.target_status, answer.error["type"]) == ("error", "not_allowed")


def test_a_variable_that_is_no_credential_stays_in_the_answer(serve_app, monkeypatch):
    monkeypatch.setenv("TENANT", "acme-corp")
    url = serve_app(lambda body: {"output": "Welcome to acme-corp"})

    [answer] = fetch_answers({"url": url, "headers": {"X-Tenant": "${TENANT}"}}, "q")

    assert answer.output == "Welcome to acme-corp"


def test_the_body_takes_a_variable_from_the_suite_and_never_from_a_case(serve_app, monkeypatch):
    monkeypatch.setenv("K", "{{input}}-secret")
    url = serve_app(lambda body: {"output": "ok", "context": body["api_key"]})

    [answer] = fetch_answers({"url": url, "body": {"api_key": "${K}", "q": "{{input}}"}}, "${K}")

    assert serve_app.bodies == [{"api_key": "{{input}}-secret", "q": "${K}"}]
    assert answer.context == ["***"]


def test_partial_variable_in_body_is_rejected():
    body = {"q": "echo ${HOME}"}
    plan = {"target": {"url": "http://127.0.0.1/", "body": body}}

    assert get_error_codes(validate_model, Plan, plan) == ["partial_variable"]


def test_unset_variable_is_rejected_before_any_call(serve_app):
    target = {"url": serve_app(dict), "headers": {"X-Key": "${NOT_SET_ANYWHERE}"}}

    [problem] = capture_problems(fetch_answers, target, "q")

    assert problem.code == "missing_key" and "NOT_SET_ANYWHERE" in problem.message
    assert serve_app.bodies == []


@pytest.mark.parametrize(
    "target",
    [
        {"url": "http://127.0.0.1/", "headers": {"Authorization": f"Bearer {TOKEN}"}},
        {"url": "http://127.0.0.1/", "headers": {"x-api-key": TOKEN}},
        {"url": "http://127.0.0.1/", "body": {"login": [{"password": TOKEN}]}},
        {"url": f"http://me:{TOKEN}@127.0.0.1/"},
        {"url": f"http://127.0.0.1/?api_key={TOKEN}"},
    ],
)
def test_literal_credential_is_reported_without_its_value(target):
    [problem] = validate_model(Plan, {"target": target}).find_credentials()

    assert (problem.code, problem.path[0]) == ("literal_credential", "target")
    assert TOKEN not in str(problem)


@pytest.mark.parametrize(
    "host",
    [
        *("169.254.169.254", "169.254.0.1", "2852039166", "0xa9fea9fe", "0251.0376.0251.0376"),
        *("::ffff:169.254.169.254", "64:ff9b::a9fe:a9fe", "fe80::1%eth0", "fd00:ec2::254"),
        *("100.100.100.200", "Metadata.Google.Internal."),
    ],
)
def test_link_local_and_metadata_addresses_are_forbidden(host):
    assert is_forbidden(host)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost", "10.0.0.5", "app.example.com"])
def test_other_addresses_are_allowed(host):
    assert not is_forbidden(host)


def test_forbidden_address_is_rejected_by_socket_factory_and_plan():
    with pytest.raises(ForbiddenAddressError):
        create_checked_socket((socket.AF_INET, socket.SOCK_STREAM, 0, "", ("169.254.169.254", 80)))
    plan = {"target": {"url": "http://169.254.169.254/"}}
    assert get_error_codes(validate_model, Plan, plan) == ["forbidden_address"]


def test_a_redirect_is_not_followed(serve_app):
    url = serve_app(lambda body: web.Response(status=307, headers={"Location": "/elsewhere"}))

    with pytest.raises(StopRunError, match="307") as stop:
        fetch_answers({"url": url}, "q")

    assert (stop.value.error["type"], len(serve_app.bodies)) == ("invalid_response", 1)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (lambda body: web.Response(text="<html>PRIVATE TEXT", content_type="text/html"), "JSON"),
        (lambda body: {"answer": "PRIVATE TEXT"}, '"output"'),
        (lambda body: {"output": "a", "trace": {"spans": "PRIVATE TEXT"}}, "trace.spans"),
    ],
)
def test_a_malformed_reply_stops_the_run_and_is_not_retried(serve_app, reply, expected):
    with pytest.raises(StopRunError, match=expected) as stop:
        fetch_answers({"url": serve_app(reply), "retries": 2}, "q")

    assert stop.value.error["type"] == "invalid_response"
    assert "PRIVATE TEXT" not in str(stop.value)
    assert len(serve_app.bodies) == 1


@pytest.mark.parametrize(("options", "calls"), [({}, 1), ({"retries": 2}, 3)])
def test_request_is_retried_only_if_configured(serve_app, options, calls):
    url = serve_app(lambda body: web.Response(status=503))

    [answer] = fetch_answers({"url": url}, "q", options=options)

    assert (answer.target_status, answer.target_attempts, len(serve_app.bodies)) == (
        "error",
        calls,
        calls,
    )


def test_retry_after_is_honoured(serve_app):
    times = []

    def build_response(body):
        times.append(time.monotonic())
        busy = web.Response(status=429, headers={"Retry-After": "0.3"})
        return busy if len(times) == 1 else {"output": "ok"}

    [answer] = fetch_answers({"url": serve_app(build_response), "retries": 1}, "q")

    assert (answer.output, answer.target_attempts) == ("ok", 2)
    assert times[1] - times[0] >= 0.29


@pytest.mark.parametrize(
    ("retry_status", "seconds", "status"), [(None, 0.5, "timed_out"), (500, 3, "error")]
)
def test_a_case_is_timed_out_only_if_every_attempt_was(serve_app, retry_status, seconds, status):
    def build_response(body):
        return (
            web.Response(status=retry_status)
            if retry_status and len(serve_app.bodies) > 1
            else asyncio.sleep(60)
        )

    [answer] = fetch_answers(
        {"url": serve_app(build_response), "retries": 1, "timeout_seconds": seconds}, "q"
    )

    assert (answer.target_status, answer.output, answer.latency_ms) == (status, None, None)


def test_a_conversation_sends_its_real_history_and_restarts_on_retry(serve_app):
    def build_response(body):
        return (
            web.Response(status=500)
            if len(serve_app.bodies) == 2
            else {"output": f"r{len(serve_app.bodies)}"}
        )

    [answer] = fetch_answers(
        {"url": serve_app(build_response), "retries": 1}, {"turns": [{"user": "a"}, {"user": "b"}]}
    )

    assert [turn.output for turn in answer.turns] == ["r3", "r4"]
    assert [message["content"] for message in serve_app.bodies[-1]["messages"]] == ["a", "r3", "b"]
    first, second, third, fourth = (body["session_id"] for body in serve_app.bodies)
    assert first == second != third == fourth


@pytest.mark.parametrize(("version", "calls"), [(None, 2), ("v1", 1)])
def test_answers_are_reused_only_under_a_declared_version(run_suite, serve_app, version, calls):
    suite = build_recorded_suite(
        {}, target={"url": serve_app(lambda body: {"output": "yes"}), "version": version}
    )

    run_suite(suite)

    assert run_suite(suite, reuse=True).status == "passed"
    assert len(serve_app.bodies) == calls


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("http://127.0.0.1:8000/ask", "url"),
        ("app.agent:reply", "python"),
        ("src/agent.py:reply", "python"),
        ("ollama/llama3:latest", "model"),
    ],
)
def test_a_flag_names_any_kind_of_target(text, key):
    assert parse_target_flag(text) == {key: text}


@pytest.mark.parametrize("status", [401, 403])
def test_a_rejected_credential_stops_the_run(serve_app, status):
    url = serve_app(lambda body: web.Response(status=status, text="PRIVATE TEXT"))

    with pytest.raises(StopRunError, match=f"HTTP {status}") as stop:
        fetch_answers({"url": url, "retries": 2}, "q")

    assert (stop.value.error["type"], len(serve_app.bodies)) == ("key_rejected", 1)


@pytest.mark.parametrize(
    ("name", "value", "is_literal"),
    [
        ("X-Token-Id", TOKEN, True),
        ("X-Key-Primary", TOKEN, True),
        ("Cookie", f"a=${{A}}; session={TOKEN}", True),
        ("Authorization", f"Bearer {TOKEN}${{A}}", True),
        ("Cookie", "a=${A}; session=${B}", False),
        ("Authorization", "Token token=${A}", False),
        ("X-Author", "Someone", False),
        ("X-Max-Tokens", "100", False),
    ],
)
def test_which_headers_count_as_literal_credentials(name, value, is_literal):
    target = {"url": "http://127.0.0.1/", "headers": {name: value}}

    assert bool(validate_model(Plan, {"target": target}).find_credentials()) == is_literal


@pytest.mark.parametrize(
    ("url", "headers", "value", "secret"),
    [
        ("{url}", {"X-Team": "${V}"}, TOKEN, TOKEN),
        ("{url}", {"Authorization": "${V}"}, f"Bearer {TOKEN}", TOKEN),
        ("{url}/?key=${{V}}", {}, "a+b&c/dé-123", "a+b&c/dé-123"),
        ("${{V}}", {}, "{url}/?token=" + TOKEN, TOKEN),
    ],
)
def test_echoed_secret_is_masked_in_any_encoding(
    http_server, monkeypatch, url, headers, value, secret
):
    received = []

    async def handle_request(request):
        received.extend([*request.query.values(), *request.headers.values()])
        trace = {"metadata": {secret: secret}}
        body = json.dumps({"output": "ok", "context": secret, "trace": trace})
        return web.Response(text=body.replace("-", "\\u002d"))

    server_url = http_server(handle_request)
    monkeypatch.setenv("V", value.format(url=server_url))

    [answer] = fetch_answers({"url": url.format(url=server_url), "headers": headers}, "q")

    assert {secret, f"Bearer {secret}"} & set(received)
    assert (answer.output, answer.context) == ("ok", ["***"])
    assert answer.trace.metadata == {"***": "***"}


def test_an_address_or_a_plain_word_is_left_in_the_answer(serve_app, monkeypatch):
    url = serve_app(lambda body: {"output": f"See {url}/returns in production."})
    monkeypatch.setenv("APP_URL", url)
    monkeypatch.setenv("STAGE", "production")

    [answer] = fetch_answers({"url": "${APP_URL}/ask", "headers": {"X-Stage": "${STAGE}"}}, "q")

    assert answer.output == f"See {url}/returns in production."


def test_resolved_address_is_checked(serve_app, monkeypatch):
    url = serve_app(lambda body: {"output": "ok"}).replace("127.0.0.1", "localhost")
    # Treat the test's loopback server as a forbidden address.
    monkeypatch.setattr("engine.targets.addresses.is_forbidden", lambda host: host != "localhost")

    with pytest.raises(StopRunError) as stop:
        fetch_answers({"url": url}, "q")

    assert stop.value.error["type"] == "not_allowed"
    assert serve_app.bodies == []


def test_dropped_put_is_not_resent(http_server):
    bodies = []

    async def drop_connection(request):
        bodies.append(await request.read())
        request.transport.close()
        return web.Response()

    [answer] = fetch_answers({"url": http_server(drop_connection), "method": "PUT"}, "q")

    assert (answer.error["type"], len(bodies)) == ("connection_failed", 1)


def test_answers_for_another_tenant_are_not_reused(run_suite, serve_app, monkeypatch):
    url, headers = serve_app(lambda body: {"output": "yes"}), {"X-Tenant": "${TENANT}"}
    suite = build_recorded_suite({}, target={"url": url, "headers": headers, "version": "v1"})

    for tenant in "aba":
        monkeypatch.setenv("TENANT", tenant)
        run_suite(suite, reuse=True)

    assert len(serve_app.bodies) == 2


def test_trace_accepts_nulls_and_non_json_numbers(serve_app):
    span = {"tool_name": "query", "attributes": None, "result": [float("nan"), 2**70, 1]}
    url = serve_app(lambda body: {"output": "hi", "trace": {"spans": [span], "metadata": None}})

    [answer] = fetch_answers({"url": url}, "q")

    [stored_span] = answer.trace.spans
    assert (stored_span.result, stored_span.attributes, answer.trace.metadata) == (
        ["nan", str(2**70), 1],
        {},
        {},
    )


def test_verbose_output_hides_the_proxys_password(serve_app, monkeypatch):
    proxy = serve_app(lambda body: web.Response(status=502, text="me:hush-hush"))
    monkeypatch.setenv("HTTP_PROXY", proxy.replace("//", "//me:hush-hush@"))
    lines = []

    fetch_answers({"url": "http://app.invalid/"}, "q", log=lines.append, verbose=True)

    assert "me:***" in "".join(lines)


@pytest.mark.parametrize(
    ("condition", "status"),
    [
        ({"called": "find"}, "passed"),
        ({"called": "book"}, "unavailable"),
        ({"forbidden": "find"}, "failed"),
        ({"forbidden": "delete"}, "unavailable"),
    ],
)
def test_turn_without_spans_makes_absent_calls_unavailable(run_suite, serve_app, condition, status):
    traces = iter([{"spans": [{"tool_name": "find"}]}, None])
    url = serve_app(lambda body: {"output": "ok", "trace": next(traces)})
    conversation = {"input": None, "output": None, "turns": [{"user": "a"}, {"user": "b"}]}

    run = run_suite(
        build_recorded_suite(
            conversation, target={"url": url}, assertions=[{"type": "tools", **condition}]
        )
    )

    assert run.summary["statuses"][status] == 1
