"""Helpers that build suites and run them, in-process or with the `evalworks` command."""

import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from django.db import connection

from engine.core.settings import Options
from runs.execution.runtime import Runtime
from runs.lifecycle.creation import RunOrigin
from runs.preflight.drafts import create_run_from_draft, open_draft
from runs.reports.report import Report, render_json_report

EVALWORKS = str(Path(sys.executable).with_name("evalworks"))


def build_policy(*rules):
    numbered = [{"id": f"rule-{number}", **rule} for number, rule in enumerate(rules, 1)]
    return {"schema_version": 1, "rules": numbered}


def build_pass_rate_policy(minimum):
    return build_policy({"type": "overall_pass_rate", "minimum": minimum})


def build_recorded_suite(*outputs, **suite):
    """Build a suite whose cases c1, c2... have `outputs` (text or fields), and pass on "yes"."""
    cases = [
        {"id": f"c{number}", "input": f"question {number}"}
        | (output if isinstance(output, dict) else {"output": output})
        for number, output in enumerate(outputs, 1)
    ]
    checks = [{"type": "contains", "value": "yes"}]
    return {"name": "suite", "assertions": checks, "cases": cases, **suite}


def build_live_suite(url, *inputs, **suite):
    """Build a suite that sends `inputs` to `local/model` at `url`. The mock echoes its input."""
    cases = (text if isinstance(text, dict) else {"input": text} for text in inputs)
    provider = {"kind": "openai", "base_url": url, **suite.pop("provider", {})}
    target_settings = {"providers": {"local": provider}, "target": {"model": "local/model"}}
    return build_recorded_suite(*cases, **target_settings | suite)


def expect_error(error_type, code, **params):
    """Like `pytest.raises`, for an error whose first problem has `code` and includes `params`."""

    def has_code_and_params(error):
        return error.code == code and params.items() <= error.problems[0].params.items()

    return pytest.raises(error_type, check=has_code_and_params)


def execute_run(run, **kwargs):
    directory = Path(run.file_path).parent if run.file_path else None
    with Runtime.from_run(run, directory=directory) as runtime:
        runtime.execute_run(run, **kwargs)
    return run


def get_report(run):
    run.refresh_from_db()
    return json.loads("".join(render_json_report(Report(run))))


@pytest.fixture
def suite_file(tmp_path):
    def write_suite(suite, name="suite.json"):
        (tmp_path / name).write_text(suite if isinstance(suite, str) else json.dumps(suite))
        return tmp_path / name

    return write_suite


@pytest.fixture
def queue_suite(transactional_db, suite_file):
    """A function that creates a queued run of a suite. Keyword arguments are its Options."""

    def create_queued_run(suite, update_policy=False, **options):
        options = Options(**{"retry_backoff": 0, **options})
        with open_draft(suite_file(suite)) as draft:
            draft.update_policy = update_policy
            return create_run_from_draft(draft=draft, options=options, origin=RunOrigin())

    return create_queued_run


@pytest.fixture
def run_suite(queue_suite):
    return lambda suite, **options: execute_run(queue_suite(suite, **options))


class CliProcessRunner:
    """Runs `evalworks` as a subprocess, in its own directory and on the test database."""

    def __init__(self, directory):
        self.directory, home = directory, directory / ".evalworks"
        self.env = os.environ | {"EVALWORKS_HOME": str(home), "EVALWORKS_PYTHON": sys.executable}
        name = connection.settings_dict["NAME"]
        if connection.vendor == "postgresql":
            url = urlsplit(os.environ["EVALWORKS_DATABASE_URL"])._replace(path=f"/{name}")
            self.env["EVALWORKS_DATABASE_URL"] = url.geturl()
        else:
            home.mkdir(exist_ok=True)
            (home / "evalworks.sqlite3").symlink_to(name)
        self.processes = []

    def start_process(self, *arguments, env=None, **popen_options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command, env = [EVALWORKS, *map(str, arguments)], self.env | (env or {})
        self.processes.append(
            subprocess.Popen(command, cwd=self.directory, env=env, **pipes | popen_options)
        )
        return self.processes[-1]

    def __call__(self, *arguments, exit_code=0, env=None):
        process = self.start_process(*arguments, env=env)
        out, err = process.communicate(timeout=120)
        assert process.returncode == exit_code, f"{out}\n{err}"
        return subprocess.CompletedProcess(arguments, exit_code, out, err)

    def get_report(self, *arguments, **kwargs):
        return json.loads(self(*arguments, "--format", "json", **kwargs).stdout)


@pytest.fixture
def evalworks(transactional_db, tmp_path):
    command = CliProcessRunner(tmp_path)
    yield command
    for process in command.processes:
        with process:
            process.kill()
