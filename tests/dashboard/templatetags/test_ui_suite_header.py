import re

import pytest

from suites.models import RegisteredProvider
from suites.services.registry import save_provider
from tests.support.suites import build_suite_url, create_stored_suite

ASSERTION_WITH_JUDGE = {"type": "llm_judge", "criteria": "Polite.", "judge": "gateway/judge"}
TARGET = {"url": "http://127.0.0.1:9/", "headers": {"X-Team": "a", "Authorization": "${APP_KEY}"}}


@pytest.mark.parametrize(
    ("case", "plan", "expected"),
    [
        ({}, {"target": {"model": "gateway/small"}}, ["PROVIDER_GATEWAY_KEY"]),
        ({"assertions": [ASSERTION_WITH_JUDGE]}, {}, ["PROVIDER_GATEWAY_KEY"]),
        ({}, {"target": {"model": "openai/small"}}, ["OPENAI_API_KEY"]),
        ({}, {"target": TARGET}, ["APP_KEY", "TARGET_X_TEAM"]),
        ({}, {"target": {"model": "ollama/small"}}, []),
    ],
)
def test_download_menu_lists_required_environment_variables(as_viewer, case, plan, expected):
    settings = {"base_url": "http://127.0.0.1:9/v1"}
    save_provider(provider=RegisteredProvider(name="gateway"), settings=settings, key="sk-stored")
    suite = create_stored_suite({"id": "a", "input": "q", "output": "a", **case}, **plan)

    menu_item = re.search(
        r"Whole suite.*?</a>", as_viewer.get(build_suite_url("cases", suite)).text
    )[0]

    assert re.findall(r"<code>(\w+)</code>", menu_item) == expected
