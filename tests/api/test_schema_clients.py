"""The API over HTTP, as other programs use it: curl, a generated client and a browser."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.validation import validate_schema

from tests.support.runs import build_pass_rate_policy, build_recorded_suite
from tests.support.services import require_service

API_DOCS_PATH = Path(__file__).parents[2] / "docs" / "api.md"


def test_schema_is_valid_and_describes_every_endpoint():
    GENERATOR_STATS.reset()

    validate_schema(SchemaGenerator().get_schema(public=True))

    assert not GENERATOR_STATS, "See the warnings on standard error."


def test_documented_curl_examples_run(live_server, background_execution, editor, tmp_path):
    for tool in ("curl", "jq"):
        require_service(shutil.which(tool), tool, "install it on PATH")
    script = "\n".join(re.findall(r"```sh\n(.*?)```", API_DOCS_PATH.read_text(), re.DOTALL))
    env = os.environ | {"EVALWORKS_SERVER": live_server.url, "EVALWORKS_TOKEN": editor.token}

    result = subprocess.run(
        ["bash", "-eo", "pipefail", "-c", script],
        cwd=tmp_path,
        env=env,
        capture_output=True,
        text=True,
        timeout=60,
    )

    assert result.returncode == 0, result.stdout + result.stderr
    assert '"exit_code": 1' in result.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["status"], report["summary"]["cases"]) == ("passed", 2)


def test_generated_client_runs_suite(
    live_server, background_execution, editor, tmp_path, monkeypatch
):
    (tmp_path / "config.yaml").write_text("post_hooks: []")
    command = [sys.executable, "-m", "openapi_python_client", "generate", "--fail-on-warning"]
    command += ["--url", f"{live_server.url}/api/v1/schema/", "--config", "config.yaml"]
    subprocess.run([*command, "--meta", "none", "--output-path", "made"], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    models = importlib.import_module("made.models")

    with importlib.import_module("made").AuthenticatedClient(live_server.url, editor.token) as api:

        def call_operation(name, *path, **arguments):
            module = importlib.import_module(f"made.api.{name.partition('_')[0]}.{name}")
            return module.sync(*path, client=api, **arguments)

        suite = call_operation(
            "suites_create", body=models.NewSuite.from_dict(build_recorded_suite("yes", "no"))
        )
        definition = models.PolicyDefinition.from_dict(build_pass_rate_policy(0.5))
        policy = call_operation(
            "policies_create", suite.name, body=models.NewPolicy(definition=definition)
        )
        run = call_operation(
            "runs_start", body=models.NewRun(suite=str(suite.id)), idempotency_key="1"
        )
        deadline = time.monotonic() + 30
        while (run := call_operation("runs_get", run.id)).active and time.monotonic() < deadline:
            time.sleep(0.05)
        report = call_operation("runs_export", run.id)

    assert (policy.version, run.passed) == (1, True)
    assert report.quality_policy.policy_version == 1
    assert [case.samples[0].output for case in report.cases] == ["yes", "no"]


def test_docs_page_sends_request_under_content_security_policy(page, editor, live_server):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto("/api/v1/docs/")

    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".modal-ux input").fill(editor.token)
    page.get_by_role("button", name="Apply credentials").click()
    page.locator(".modal-ux .btn-done").click()
    page.get_by_text("Check the token").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()

    page.locator(".live-responses-table", has_text=editor.user.username).wait_for()
    assert all(url.startswith(live_server.url) for url in requested_urls)
