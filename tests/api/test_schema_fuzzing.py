"""Schemathesis against the OpenAPI schema. EVALWORKS_TEST_FUZZ_EXAMPLES sets the example count."""

import json
import os
import subprocess
import sys
from pathlib import Path

import aiohttp
import pytest

from engine.providers.vendors import VENDORS
from tests.support.api_resources import post_suite, run_and_wait
from tests.support.review import CARD_NUMBER_OUTPUT, HUMAN_ASSERTION
from tests.support.runs import build_pass_rate_policy

MAX_EXAMPLES = os.environ.get("EVALWORKS_TEST_FUZZ_EXAMPLES")
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"
CHECKS += ",response_schema_conformance"
# Never add an operation that accepts a URL or tests a connection.
FUZZED_OPERATIONS = (
    "^((suites|assertions|cases|prompts|policies|runs|reviews|evaluators|token)_.*"
    "|(providers|targets)_(list|get|names))$"
)


@pytest.fixture
def blocked_urls(admin, mock_provider, monkeypatch):
    """Point every built-in provider at the mock. Block and record requests to any other URL."""
    for name in VENDORS:
        admin.post(
            "providers/", {"name": name, "kind": "openai", "base_url": mock_provider.url}, 201
        )
    urls, request = [], aiohttp.ClientSession._request

    def filter_request(session, method, url, **options):
        if not str(url).startswith(mock_provider.url):
            urls.append(url)
            raise aiohttp.ClientConnectionError
        return request(session, method, url, **options)

    monkeypatch.setattr(aiohttp.ClientSession, "_request", filter_request)
    return urls


def build_schemathesis_config(api):
    """Return a config with real IDs, to avoid 404s. Destructive operations get spare resources."""
    assertions = [{"type": "contains", "value": "yes"}, HUMAN_ASSERTION]
    suite = post_suite(
        api,
        "yes",
        "no",
        CARD_NUMBER_OUTPUT,
        assertions=assertions,
        policy=build_pass_rate_policy(0.5),
    )["id"]
    spare_suite = post_suite(api, "yes", name="spare", target={"model": "openai/small"})["id"]
    ids = {"suite": suite, "run": run_and_wait(api)["id"], "case": "c1", "version": 1}
    ids["name"] = "openai"
    lines = [
        "[parameters]",
        *(f'"path.{name}" = {json.dumps(value)}' for name, value in ids.items()),
    ]
    overrides = {
        **{
            name: {"path.suite": post_suite(api, name=name)["id"]}
            for name in ("suites_update", "cases_bulk", "cases_upload")
        },
        "cases_replace": {"body.id": "c1"},
        "runs_delete": {"path.run": run_and_wait(api)["id"]},
        "cases_delete": {"path.case": "c3"},
        "assertions_replace": {"path.name": "contains"},
        **{name: {"path.suite": spare_suite} for name in ("prompts_create", "prompts_use")},
        **{name: {"body.suite": "spare"} for name in ("runs_start", "runs_estimate")},
        **{
            name: {"body.case": "c2", "body.assertion": "contains"}
            for name in ("reviews_create", "reviews_override")
        },
    }
    for name, parameters in overrides.items():
        pairs = ", ".join(f'"{key}" = "{value}"' for key, value in parameters.items())
        lines += ["[[operations]]", f'include-operation-id = "{name}"', f"parameters = {{{pairs}}}"]
    return "\n".join(lines)


def test_fuzzed_requests_conform_to_schema_without_server_errors(
    live_server, background_execution, admin, blocked_urls, tmp_path, capfd
):
    (tmp_path / "schemathesis.toml").write_text(build_schemathesis_config(admin))
    command = [Path(sys.executable).with_name("schemathesis"), "run", "--no-color"]
    command += [f"{live_server.url}/api/v1/schema/", "--url", live_server.url]
    command += ["--header", f"Authorization: Bearer {admin.token}", "--checks", CHECKS]
    command += ["--include-operation-id-regex", FUZZED_OPERATIONS]
    command += ["--suppress-health-check", "all", "--no-shrink", "--generation-database", "none"]
    command += ["--phases", "fuzzing", "--seed", "1", "--max-examples", MAX_EXAMPLES or "2"]

    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    # A streaming response that fails has already sent status 200, so check the log too.
    server_log = capfd.readouterr().err
    print(result.stdout, result.stderr, server_log)
    assert (result.returncode, blocked_urls, "Traceback" in server_log) == (0, [], False)
