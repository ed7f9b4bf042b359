"""Runs the `evalworks` script of each recipe in docs/ci.md as CI would."""

import json
import os
import re
import shutil
import subprocess
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml
from aiohttp import web
from junitparser import JUnitXml

from tests.evals_project.cli.remote.conftest import build_clean_environment
from tests.support.runs import (
    EVALWORKS,
    build_live_suite,
    build_pass_rate_policy,
    build_policy,
    build_recorded_suite,
)

CI_DOC_PATH = Path(__file__).parents[4] / "docs" / "ci.md"
GITHUB, GITHUB_SERVER, GITLAB, GITLAB_SERVER = (
    yaml.safe_load(block)
    for block in re.findall(r"```yaml\n(.*?)```", CI_DOC_PATH.read_text(), re.DOTALL)
)
NO_REGRESSION = {"type": "no_regression", "max_regressed": 0}
TARGET_LOOP = re.search(r"```sh\n(status=0.*?)```", CI_DOC_PATH.read_text(), re.DOTALL)[1]


def list_artifacts(recipe, directory):
    """Return the files in `directory` that `recipe` uploads."""
    if "jobs" in recipe:
        steps = recipe["jobs"]["evals"]["steps"]
        patterns = [step["with"]["path"] for step in steps if "with" in step]
    else:
        artifacts = recipe["evals"]["artifacts"]
        patterns = [*artifacts.get("paths", ()), artifacts["reports"]["junit"]]
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


@pytest.fixture
def restore_baseline(tmp_path, http_server):
    """A function that passes the reports of a job in `tmp_path` to the next, as `recipe` does."""

    def restore_reports(recipe):
        archive = BytesIO()
        with ZipFile(archive, "w") as zip_file:
            for path in list_artifacts(recipe, tmp_path):
                if path.suffix != ".xml":
                    zip_file.write(path, path.name)
                path.unlink()
        if "jobs" in recipe:
            ZipFile(archive).extractall(tmp_path / "baseline")
            return

        async def serve_archive(request):
            assert request.path == "/projects/1/jobs/artifacts/main/download"
            return web.Response(body=archive.getvalue())

        variables = {"CI_PROJECT_ID": "1", "CI_DEFAULT_BRANCH": "main"}
        env = build_job_environment(CI_API_V4_URL=http_server(serve_archive), **variables)
        command = ["bash", "-e", "-c", recipe["evals"]["before_script"][-1]]
        subprocess.run(command, cwd=tmp_path, env=env, check=True)

    return restore_reports


def build_job_environment(**variables):
    env = build_clean_environment(**variables)
    return env | {"PATH": os.pathsep.join([str(Path(EVALWORKS).parent), env["PATH"]])}


def build_matrix_suite(url, prompts, rule, **fields):
    """Build a suite with a target for each of `prompts`, by name. The mock echoes the prompt."""
    targets = [{"name": name, "model": "local/a", "prompt": text} for name, text in prompts.items()]
    policy = build_policy(rule) | {"schema_version": 2}
    return build_live_suite(url, "question", target=None, targets=targets, policy=policy, **fields)


def run_job(recipe, directory, suite, branch="fix", *, loop_targets=False, **variables):
    if "jobs" in recipe:
        steps = [step.get("run", "") for step in recipe["jobs"]["evals"]["steps"]]
        script = [step for step in steps if "evalworks run" in step]
        variables |= {"GITHUB_SHA": "abc", "GITHUB_REF": f"refs/heads/{branch}"}
        variables["GITHUB_RUN_ID"] = "7"
        variables["GITHUB_STEP_SUMMARY"] = str(directory / "summary.md")
    else:
        script = recipe["evals"]["script"]
        variables |= {"CI_COMMIT_SHA": "abc", "CI_COMMIT_BRANCH": branch, "CI_JOB_ID": "7"}
        variables["CI_DEFAULT_BRANCH"] = "main"
    (directory / "suite.yaml").write_text(yaml.safe_dump(suite))
    # Each job has a fresh runner.
    shutil.rmtree(directory / ".evalworks", ignore_errors=True)
    env, script = build_job_environment(**variables), "\n".join(script)
    if loop_targets:
        script = script.partition("evalworks run")[0] + TARGET_LOOP
    command = ["bash", "-e", "-c", script]
    process = subprocess.run(
        command, cwd=directory, env=env, capture_output=True, text=True, check=False
    )
    assert process.returncode in (0, 1), process.stderr
    junit_paths = [path for path in list_artifacts(recipe, directory) if path.suffix == ".xml"]
    assert len(junit_paths) == len(suite.get("targets", [None]))
    assert any(JUnitXml.fromfile(str(path)).failures for path in junit_paths) == bool(
        process.returncode
    )
    assert "jobs" not in recipe or (directory / "summary.md").read_text()
    return process.returncode


@pytest.mark.parametrize("recipe", [GITHUB, GITLAB], ids=["github", "gitlab"])
def test_recipe_without_server_takes_baseline_and_policy_from_main_report(
    recipe, tmp_path, restore_baseline
):
    assert (
        run_job(
            recipe,
            tmp_path,
            build_recorded_suite(*["yes"] * 10, policy=build_pass_rate_policy(1)),
            "main",
        )
        == 0
    )
    restore_baseline(recipe)
    no_regression = build_policy({"type": "no_regression", "max_regressed": 1}) | {
        "schema_version": 2
    }
    relaxed_suite = build_recorded_suite(*["yes"] * 9, "no", policy=no_regression)

    assert run_job(recipe, tmp_path, relaxed_suite) == 1

    report = json.loads((tmp_path / "report.json").read_text())
    assert [rule["status"] for rule in report["quality_policy"]["rules"]] == ["failed"]
    assert [guard["status"] for guard in report["guards"] if guard.get("source") == "file"] == [
        "passed"
    ]
    assert run_job(recipe, tmp_path, relaxed_suite, "main") == 0


@pytest.mark.parametrize("recipe", [GITHUB, GITLAB], ids=["github", "gitlab"])
def test_recipe_without_server_has_a_baseline_for_each_target(
    recipe, tmp_path, restore_baseline, mock_provider
):
    def run_targets(prompts, branch, rule):
        suite = build_matrix_suite(mock_provider.url, prompts, rule)
        exit_code = run_job(recipe, tmp_path, suite, branch)
        reports = (json.loads(path.read_text()) for path in tmp_path.glob("report*.json"))
        return exit_code, {report["variant"]: report["status"] for report in reports}

    any_pass_rate = {"type": "overall_pass_rate", "minimum": 0}
    assert run_targets({"today": "yes", "weak": "no"}, "main", any_pass_rate)[0] == 0
    restore_baseline(recipe)

    # The targets are reordered, and one has no report of its own.
    result = run_targets({"weak": "no", "new": "no", "today": "no"}, "fix", NO_REGRESSION)

    assert result == (1, {"weak": "passed", "new": "failed", "today": "failed"})


def test_target_loop_with_server_has_a_baseline_for_each_target(remote_cli, mock_provider):
    def run_targets(rule):
        prompts = {"today": "yes", "candidate": "no"}
        suite = build_matrix_suite(mock_provider.url, prompts, rule, name=remote_cli.suite_name)
        directory = remote_cli.directory
        return run_job(GITLAB_SERVER, directory, suite, "main", loop_targets=True, **remote_cli.env)

    assert run_targets({"type": "overall_pass_rate", "minimum": 0}) == 0
    # Compared with `today`, `candidate` would have regressed.
    assert run_targets(NO_REGRESSION | {"branch": "main"}) == 0


@pytest.mark.parametrize("recipe", [GITHUB_SERVER, GITLAB_SERVER], ids=["github", "gitlab"])
def test_recipe_with_server_stores_run_on_server(recipe, remote_cli, team_server):
    suite = build_recorded_suite(
        "yes", name=remote_cli.suite_name, policy=build_pass_rate_policy(1)
    )

    assert run_job(recipe, remote_cli.directory, suite, **remote_cli.env) == 0

    (run,) = team_server.call_api(f"runs/?suite={remote_cli.suite_name}")["results"]
    assert (run["branch"], run["commit"], run["labels"]) == ("fix", "abc", {"job": "7"})
