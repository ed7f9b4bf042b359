import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from aiohttp import web
from django.apps import apps

from accounts.secrets import encrypt_secret
from engine.core.exceptions import InvalidInputError
from runs.models import EvaluatorSettings, ProviderRateLimit, ProviderTicket
from runs.plans import find_judge_error, save_evaluator_settings
from runs.preflight import probes
from runs.preflight.probes import try_assertion
from suites.models import RegisteredProvider
from tests.support.browser import call_in_thread
from tests.support.judges import (
    POLITE_ASSERTION,
    ScriptedJudge,
    build_rating_reply,
    get_error_status,
)
from tests.support.runs import build_recorded_suite, get_report
from tests.support.servers import build_completion

pytestmark = pytest.mark.django_db(transaction=True)

CARD = "Your card 4111 1111 1111 1111 is on file."
CONTAINS = {"type": "contains", "value": "yes"}


def set_judge(provider, key=""):
    RegisteredProvider.objects.create(
        name="local", settings=provider, encrypted_key=key and encrypt_secret(key)
    )
    save_evaluator_settings(judge="local/judge", pii=True, false_confirmation=True)


def register_scripted_judge(http_server, *replies, **settings):
    judge = ScriptedJudge(http_server, *replies)
    set_judge(judge.plan["providers"]["local"] | settings)
    return judge


def get_probe_problems(**arguments):
    with pytest.raises(InvalidInputError) as raised:
        try_assertion(**arguments)
    return {problem.field: problem for problem in raised.value.problems}


@pytest.mark.parametrize(
    "assertion",
    [
        {"type": "contains", "value": "{{expected}}"},
        {"type": "claim_pipeline", "verifier": "lexical"},
        {"type": "budget", "max_latency_ms": 100, "max_cost_usd": 1},
        {"type": "tools", "called": ["look_up"]},
        {"type": "llm_judge", "criteria": "Polite"},
        {"type": "contians", "value": "x"},
    ],
    ids=lambda assertion: assertion["type"],
)
def test_probe_result_matches_run_result(assertion, run_suite):
    case = {
        "input": "How long?",
        "output": f"Refunds take 60 days. {CARD}",
        "expected": "30 days",
        "context": ["Refunds take 30 days."],
        "trace": {"spans": [{"tool_name": "look_up"}]},
        "latency_ms": 150,
        "cost_usd": 0.5,
    }
    sample = get_report(run_suite(build_recorded_suite(case, assertions=[assertion])))["cases"][0][
        "samples"
    ][0]

    probe = try_assertion(assertion=assertion, case=case)

    for result in (probe.result, *sample["assertions"]):
        del result["evaluator"]["duration_ms"]
    assert [probe.result] == sample["assertions"]
    assert probe.grade.findings == sample["findings"] != []


def test_the_default_judge_is_called_and_nothing_is_stored(http_server):
    register_scripted_judge(
        http_server, {"polite": build_rating_reply(4, "Courteous.", "Thank you")}
    )
    models = [
        *apps.get_app_config("runs").get_models(),
        *apps.get_app_config("suites").get_models(),
    ]
    before = [model.objects.count() for model in models]

    result = try_assertion(assertion=POLITE_ASSERTION, case={"output": "Thank you."}).result

    assert (result["score"], result["reason"]) == (75, "Courteous.")
    assert (result["evaluator"]["input_tokens"], result["evaluator"]["cost_usd"]) == (10, 20)
    assert [model.objects.count() for model in models] == before


def test_a_registered_key_and_limits_are_used(http_server):
    observed = []

    async def handle_request(request):
        tickets = await asyncio.to_thread(call_in_thread, ProviderTicket.objects.count)
        observed.append((request.headers["Authorization"], tickets))
        return build_completion(json.dumps({"polite": build_rating_reply(5)}))

    provider = {
        "kind": "openai",
        "base_url": http_server(handle_request),
        "limits": {"concurrency": 1},
    }
    set_judge(provider, key="stored-key")

    assert try_assertion(assertion=POLITE_ASSERTION, case={"output": "Hi"}).result["score"] == 100
    assert observed == [("Bearer stored-key", 1)]
    assert (ProviderRateLimit.objects.count(), ProviderTicket.objects.count()) == (1, 0)


def build_model_not_found_response():
    return web.json_response({"error": {"code": "model_not_found"}}, status=404)


@pytest.mark.parametrize("assertion", [POLITE_ASSERTION, {"type": "claim_pipeline"}])
@pytest.mark.parametrize(
    ("reply", "kind"), [(401, "key_rejected"), (build_model_not_found_response, "unknown_model")]
)
def test_run_stopping_error_is_unavailable_result(http_server, assertion, reply, kind):
    register_scripted_judge(http_server, reply)

    probe = try_assertion(assertion=assertion, case={"output": CARD, "context": "Anything."})

    assert get_error_status(probe.result) == ("unavailable", kind)
    assert probe.result["evaluator"]["model"] == "judge"
    assert "provider-words" not in str(probe.result)
    assert [finding["kind"] for finding in probe.grade.findings] == ["card"]


def test_unresponsive_judge_times_out(http_server, monkeypatch):
    async def wait_forever(request):
        await asyncio.Event().wait()

    set_judge(
        {"kind": "openai", "base_url": http_server(wait_forever), "limits": {"concurrency": 1}}
    )
    monkeypatch.setattr(probes, "PROBE_TIMEOUT_SECONDS", 0.3)
    long_timeout_assertion = POLITE_ASSERTION | {
        "judge": {"model": "local/judge", "timeout_seconds": 86_400}
    }

    probe = try_assertion(assertion=long_timeout_assertion, case={"output": "Hi"})

    assert get_error_status(probe.result) == ("error", "timeout")
    assert not ProviderTicket.objects.exists()


def test_concurrent_probes_are_limited(http_server):
    arrived, full, release = [], Event(), Event()

    async def wait_for_release(request):
        arrived.append(request)
        if len(arrived) == probes.MAX_CONCURRENT_PROBES:
            full.set()
        await asyncio.to_thread(release.wait, 30)
        return build_completion(json.dumps({"polite": build_rating_reply(5)}))

    set_judge({"kind": "openai", "base_url": http_server(wait_for_release)})
    arguments = {"assertion": POLITE_ASSERTION, "case": {"output": "Hi"}}
    with ThreadPoolExecutor(probes.MAX_CONCURRENT_PROBES) as pool:
        futures = [
            pool.submit(call_in_thread, try_assertion, **arguments)
            for _ in range(probes.MAX_CONCURRENT_PROBES)
        ]
        assert full.wait(30)
        problems = get_probe_problems(**arguments)
        release.set()

    assert problems[""].code == "too_many_probes"
    assert {future.result().result["score"] for future in futures} == {100}
    assert try_assertion(**arguments).result["score"] == 100


def test_python_is_never_run(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("open('ran', 'w')")
    monkeypatch.chdir(tmp_path)

    problems = get_probe_problems(
        assertion={"type": "python", "function": "mine:f"}, case={"output": "x"}
    )

    assert problems["assertion.type"].code == "python_not_allowed"
    assert not (tmp_path / "ran").exists()


def test_every_problem_names_its_field():
    problems = get_probe_problems(
        assertion={"type": "regex", "value": "("}, case={"latency_ms": -1, "expectd": "x"}
    )

    assert set(problems) == {"assertion.value", "case.latency_ms", "case.expectd", "case.output"}
    assert problems["case.expectd"].params["suggestion"] == "expected"


def test_missing_variable_is_rejected():
    problems = get_probe_problems(
        assertion=CONTAINS | {"value": "{{expected}}"}, case={"output": "x"}
    )

    assert "{{expected}}" in problems["case.expected"].message


def test_when_condition_is_ignored():
    probe = try_assertion(assertion=CONTAINS | {"when": {"kind": "other"}}, case={"output": "yes"})

    assert probe.result["passed"]


def test_the_context_counts_as_retrieved():
    case = {"output": "", "context": [{"id": "a", "text": "One."}]}

    probe = try_assertion(assertion={"type": "retrieved", "ids": ["a", "b"]}, case=case)

    assert probe.result["score"] == 50


def test_the_detector_toggles_apply():
    save_evaluator_settings(judge="", pii=False, false_confirmation=True)

    assert try_assertion(assertion=CONTAINS, case={"output": CARD}).grade.findings == []


def test_settings_use_one_row_and_invalid_judge_changes_nothing():
    save_evaluator_settings(judge="", pii=True, false_confirmation=True)
    save_evaluator_settings(judge=" openai / small ", pii=False, false_confirmation=True)

    with pytest.raises(InvalidInputError) as raised:
        save_evaluator_settings(judge="small", pii=True, false_confirmation=False)

    assert (raised.value.problems[0].field, raised.value.code) == ("judge", "invalid_model_name")
    assert list(EvaluatorSettings.objects.values_list("judge", "pii")) == [("openai/small", False)]


def test_a_judge_is_checked_without_a_call(http_server, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    judge = register_scripted_judge(http_server, build_rating_reply(5))

    assert find_judge_error(judge="local/judge") is None
    assert find_judge_error(judge="openai/small")["type"] == "missing_key"
    assert find_judge_error(judge="locl/judge")["type"] == "provider_not_found"
    assert judge.requests == []
