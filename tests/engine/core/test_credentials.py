import io
import json
from importlib import import_module

import pytest
from aiohttp import web
from django.apps import apps
from django.db import connection

from dashboard.runs.presenters import build_setup_context
from engine.core.credentials import find_plan_credentials, mask_plan
from engine.core.exceptions import InvalidInputError
from engine.core.spec import validate_model
from engine.plan import Plan
from runs.comparisons.comparison import find_config_differences
from runs.lifecycle.creation import build_regrade_plan
from runs.models import Run
from suites.exports import export_cases, export_suite
from suites.models import RegisteredProvider, RegisteredTarget, StoredCase, Suite
from suites.selectors import dump_stored_case
from suites.services.registry import save_provider, save_target
from suites.services.suites import create_suite, save_assertion
from tests.support.runs import build_recorded_suite, execute_run, get_report

# Fictitious.
KEY, PASSWORD = "sk-test-" + "7hQw2ZpL9dKx4RbN6tYv", "Maple-2208-Quay"
RANDOM = "Zk3p9Qw1Lm7Xc2Vb8Nd4Rt6Y"
URL = "http://127.0.0.1:9/answer"
JUDGE = {"model": "openai/judge", "params": {"api_key": PASSWORD}}
JUDGED = {"type": "llm_judge", "criteria": "Polite", "judge": JUDGE}


def has_secret(value):
    return any(secret in str(value) for secret in (KEY, PASSWORD, RANDOM))


@pytest.mark.parametrize(
    "plan",
    [
        *(
            {"target": {"url": f"{URL}?user=demo&{name}={PASSWORD}"}}
            for name in ("pwd", "pw", "userPwd", "db_pass", "passcode", "p%77d", "userPass")
        ),
        {"target": {"url": f"{URL}?k={KEY}"}},
        {"target": {"url": f"{URL}?k={RANDOM}"}},
        {"target": {"url": f"{URL}?{KEY}"}},
        {"target": {"url": f"{URL}/{KEY}/chat"}},
        {"target": {"url": f"http://{KEY}:@127.0.0.1/"}},
        {"target": {"url": URL, "headers": {"X-Upstream": f"Bearer {PASSWORD}"}}},
        {"target": {"url": URL, "body": {"options": [{"k": KEY}]}}},
        {"target": {"url": URL, "body": {"callback": f"{URL}?token={PASSWORD}"}}},
        {"target": {"model": "a/b", "params": {"extra_headers": {"Authorization": PASSWORD}}}},
        {"target": {"model": "a/b", "params": {"aws_secret_access_key": PASSWORD}}},
        {"target": {"model": "a/b", "tools": [{"type": "mcp", "authorization": PASSWORD}]}},
        *(
            {"target": {"model": "a/b", "params": params}}
            for params in (
                {"aws_session_token": PASSWORD},
                {"extra_headers": {"X-Auth": PASSWORD}},
                {"extra_query": {"key": RANDOM}},
                {"upstream": f"Bearer {PASSWORD}"},
                {"dsn": f"postgres://demo:{PASSWORD}@127.0.0.1/db"},
            )
        ),
        {"judge": JUDGE},
        {"assertions": [JUDGED]},
        {"providers": {"gateway": {"base_url": f"http://127.0.0.1/{KEY}/v1"}}},
    ],
    ids=str,
)
def test_a_credential_is_found_and_masked(plan):
    [problem] = validate_model(Plan, plan).find_credentials()

    assert problem.code == "literal_credential"
    assert not has_secret(repr(problem)) and not has_secret(mask_plan(plan))
    assert validate_model(Plan, mask_plan(plan)).find_credentials() == []


@pytest.mark.parametrize(
    "target",
    [
        {"url": f"{URL}?locale=en-GB&passage=3&bypass=true&compass=n&pwd=${{PASSWORD}}"},
        {"url": f"{URL}/sk-learn-documentation-assistant?tenant_id={RANDOM}"},
        {"url": "http://me:${PASSWORD}@127.0.0.1/task-0123456789abcdef01"},
        {"url": f"{URL}?collection=ProductManualsEnglish2024Q3", "body": {"auth": "none"}},
        {"model": "a/b", "params": {"prompt_cache_key": RANDOM, "user": RANDOM}},
        {"url": URL, "body": {"key": "colour", "password": "{{input}}"}},
        {"model": "a/b", "params": {"max_tokens": 5, "eos_token": "end", "prompt_cache_key": "a"}},
        {"model": "a/b", "tools": [{"properties": {"password": {"type": "string"}}}]},
    ],
    ids=str,
)
def test_ordinary_settings_are_unchanged(target):
    assert find_plan_credentials({"target": target}) == []


def test_assertion_fields_are_not_masked():
    unknown = {"type": "nonesuch", "tools": ["a"], "headers": ["x"], "judge": {"headers": [1]}}
    plan = {"assertions": [unknown | {"body": {"password": PASSWORD}}]}

    assert mask_plan(plan) == plan


@pytest.mark.parametrize(
    "suite",
    [
        build_recorded_suite({}, target={"url": f"{URL}?pwd={PASSWORD}"}),
        build_recorded_suite("yes", judge=JUDGE),
        build_recorded_suite({"output": "yes", "assertions": [JUDGED]}),
        build_recorded_suite(
            {
                "output": "y",
                "expected": "y",
                "assertions": [{"type": "semantic_similarity", "judge": JUDGE}],
            }
        ),
    ],
)
def test_a_file_with_a_credential_stores_nothing(queue_suite, suite):
    with pytest.raises(InvalidInputError) as error:
        queue_suite(suite)

    assert not has_secret(error.value) and not Suite.objects.exists()


def test_services_reject_literal_credential(db):
    suite = create_suite(settings={"name": "plain"})
    [assertion] = validate_model(Plan, {"assertions": [JUDGED]}).assertions
    provider = RegisteredProvider(name="gateway")

    for save in (
        lambda: create_suite(settings={"name": "target", "target": JUDGE}),
        lambda: create_suite(settings={"name": "judge", "judge": JUDGE}),
        lambda: save_assertion(suite=suite, assertion=assertion),
        lambda: save_target(target=RegisteredTarget(name="a"), settings={"url": f"{URL}?k={KEY}"}),
        lambda: save_provider(provider=provider, settings={"base_url": f"{URL}/{KEY}"}),
    ):
        with pytest.raises(InvalidInputError) as error:
            save()
        assert not has_secret(error.value)


def test_stored_run_with_credentials_completes_and_exports_them_masked(queue_suite, http_server):
    async def handle_request(request):
        return web.json_response({"output": "yes" if request.query["pwd"] == PASSWORD else "no"})

    url = http_server(handle_request)
    base, run = (queue_suite(build_recorded_suite({}, target={"url": url})) for _ in range(2))
    run.target = run.plan["target"]["url"] = f"{url}?pwd={PASSWORD}"
    run.plan["judge"] = JUDGE
    run.save()
    migration = import_module("runs.migrations.0007_mask_target_credentials")
    migration.mask_target_labels(apps, connection.schema_editor())

    run = execute_run(Run.objects.get(pk=run.pk))
    download = io.BytesIO()
    export_suite(suite=run.suite, plan=run.plan, policy=None, stream=download)

    assert get_report(run)["summary"]["passed"] == 1
    assert json.loads(download.getvalue())["judge"]["model"] == JUDGE["model"]
    assert not has_secret(
        [get_report(run), find_config_differences(base, run), download.getvalue()]
    )
    assert not has_secret([build_setup_context(run), build_regrade_plan(run, {})])


@pytest.mark.parametrize(
    "fields",
    [{"input": "q", "assertions": [JUDGED]}, {"turns": [{"user": "q", "assertions": [JUDGED]}]}],
)
def test_stored_case_credential_is_masked(queue_suite, fields):
    suite = queue_suite(build_recorded_suite("yes")).suite
    StoredCase.objects.update(body=json.dumps({"id": "a", **fields}, separators=(",", ":")))
    streams = [io.BytesIO(), io.BytesIO()]

    export_suite(suite=suite, plan=suite.plan, policy=None, stream=streams[0])
    export_cases(suite=suite, stream=streams[1], format="jsonl")

    for text in (*map(io.BytesIO.getvalue, streams), dump_stored_case(StoredCase.objects.first())):
        assert JUDGE["model"] in str(text) and not has_secret(text)
