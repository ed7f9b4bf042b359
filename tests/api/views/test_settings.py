"""The endpoints for providers, targets and evaluators."""

import pytest

from suites.models import RegisteredTarget
from tests.support.api import get_problem_codes, get_problems
from tests.support.api_resources import post_suite


def test_provider_key_is_write_only_and_cleared_when_url_changes(admin):
    body = {"name": "gw", "base_url": "http://127.0.0.1:1/v1", "key": "sk-secret"}

    responses = [
        admin.post("providers/", body, 201),
        admin.patch("providers/gw/", {"limits": {"concurrency": 2}}, 200),
        admin.post("providers/", body, 400),
        admin.get("providers/", expect=200),
        admin.patch("providers/gw/", {"base_url": "http://127.0.0.1:2/v1"}, 200),
    ]

    assert not any("sk-secret" in response.text for response in responses)
    assert (responses[1].json()["has_key"], responses[-1].json()["has_key"]) == (True, False)


def test_registered_target_is_masked_and_undeletable_while_in_use(admin, editor):
    settings = {"url": "http://127.0.0.1:1/", "headers": {"X-Team": "hush"}}
    response = admin.post("targets/", {"name": "bot", "settings": settings}, 201)

    suite = post_suite(editor, target={"registered": "bot"})

    assert suite["target"] == {"registered": "bot"}
    assert "hush" not in response.text
    assert get_problem_codes(admin.delete("targets/bot/", expect=409)) == {None: "target_in_use"}


@pytest.mark.parametrize("name", ["X-Team", "x-team"])
def test_put_with_masked_values_keeps_stored_values(admin, name):
    settings = {"url": "http://127.0.0.1:1/old?env=prod&env=eu", "headers": {"X-Team": "hush"}}
    masked_settings = admin.post("targets/", {"name": "bot", "settings": settings}, 201).json()[
        "settings"
    ]
    masked_settings["url"] = masked_settings["url"].replace("/old", "/new")
    masked_settings["headers"] = {name: masked_settings["headers"]["X-Team"], "X-Zone": "eu"}

    admin.put("targets/bot/", masked_settings, 200)

    stored = RegisteredTarget.objects.get().settings
    assert stored["url"] == "http://127.0.0.1:1/new?env=prod&env=eu"
    assert stored["headers"] == {name: "hush", "X-Zone": "eu"}


def test_mask_under_new_header_name_is_rejected(admin):
    settings = {"url": "http://127.0.0.1:1/", "headers": {"X-Team": "hush"}}
    masked_settings = admin.post("targets/", {"name": "bot", "settings": settings}, 201).json()[
        "settings"
    ]
    masked_settings["headers"] = {"User-Agent": masked_settings["headers"]["X-Team"]}

    response = admin.put("targets/bot/", masked_settings, 400)

    assert set(get_problem_codes(response).values()) == {"masked_value"}
    assert RegisteredTarget.objects.get().settings["headers"] == {"X-Team": "hush"}


def test_provider_and_default_judge_tests_call_provider(admin, mock_provider):
    admin.post("providers/", {"name": "local", "base_url": mock_provider.url}, 201)
    assert admin.post("providers/local/test/", {"model": "m"}, 200).json()["problem"] is None
    defaults = admin.patch("evaluators/settings/", {"judge": "local/judge"}, 200).json()
    probe = {"assertion": {"type": "llm_judge", "criteria": "Kind"}, "case": {"output": "Hi"}}

    result = admin.post("evaluators/test/", probe, 200).json()["result"]

    assert (defaults["pii"], result["score"], result["evaluator"]["model"]) == (True, 100, "judge")


def test_evaluator_test_rejects_python_assertion(admin):
    response = admin.post(
        "evaluators/test/",
        {"assertion": {"type": "python", "function": "checks:check"}, "case": {"output": "a"}},
        400,
    )

    assert "assertion.type" in get_problems(response)


def test_target_test_proposes_a_mapping(admin, mock_provider):
    body = {"model": "m", "messages": "{{messages}}"}
    settings = {"url": f"{mock_provider.url}/chat/completions", "body": body}
    admin.post("targets/", {"name": "bot", "settings": settings}, 201)

    result = admin.post("targets/bot/test/", {"question": "Echo this"}, 200).json()

    assert (result["code"], result["output"]) == ("invalid_response", "Echo this")
    assert (result["reply"]["status"], len(result["calls"])) == (200, 1)
    admin.put("targets/bot/", settings | result["changes"], 200)
    assert admin.post("targets/bot/test/", {}, 200).json()["problem"] is None
