"""A real `evalworks serve` with its own database, and remote clients without a database."""

import json
import os
import re
import signal
import subprocess
import urllib.request
from unittest.mock import patch
from uuid import uuid4

import pytest
from click.testing import CliRunner

from evals_project.cli import app
from tests.support.runs import EVALWORKS
from tests.support.services import allocate_port

CI_VARIABLES = (
    "GITHUB_",
    "CI",
    "JENKINS_",
    "CHANGE_",
    "BRANCH_NAME",
    "TAG_NAME",
    "GIT_BRANCH",
    "GIT_COMMIT",
)
LEASE_SECONDS = 3


def build_clean_environment(**variables):
    excluded_prefixes = ("EVALWORKS_", *CI_VARIABLES)
    return {k: v for k, v in os.environ.items() if not k.startswith(excluded_prefixes)} | variables


class TeamServer:
    def __init__(self, directory):
        self.directory, self.port = directory, allocate_port()
        self.env = build_clean_environment(EVALWORKS_LEASE_SECONDS=str(LEASE_SECONDS))
        output = self.run_command("token", "create")
        self.token = output.split()[-1]

    def run_command(self, *arguments):
        kwargs = {"cwd": self.directory, "env": self.env, "text": True}
        return subprocess.check_output([EVALWORKS, *arguments], **kwargs)

    def start_process(self):
        command = [EVALWORKS, "serve", "--port", str(self.port)]
        self.process = subprocess.Popen(
            command, cwd=self.directory, env=self.env, stdout=subprocess.PIPE, text=True
        )
        self.url = re.search(r"http://[\d.]+:\d+", self.process.stdout.readline())[0]

    def kill_process(self):
        with self.process:
            self.process.kill()

    def call_api(self, path, body=None, method=None):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/api/v1/{path}", data, headers, method=method)
        with urllib.request.urlopen(request) as response:
            return json.load(response)


@pytest.fixture(scope="package")
def team_server(tmp_path_factory):
    server = TeamServer(tmp_path_factory.mktemp("server"))
    server.start_process()
    yield server
    server.kill_process()


@pytest.fixture
def no_ci(monkeypatch):
    for name in [name for name in os.environ if name.startswith(CI_VARIABLES)]:
        monkeypatch.delenv(name)


class RemoteCli:
    """Invokes the CLI in-process, where database access fails the test, or as a subprocess."""

    def __init__(self, team_server, directory):
        self.directory, self.processes, self.suite_name = directory, [], f"suite-{uuid4().hex[:8]}"
        self.env = {"EVALWORKS_SERVER": team_server.url, "EVALWORKS_TOKEN": team_server.token}

    def write_suite(self, suite):
        (self.directory / "suite.json").write_text(json.dumps(suite | {"name": self.suite_name}))
        return "suite.json"

    def __call__(self, *arguments, exit_code=0):
        result = CliRunner().invoke(app.evalworks, list(map(str, arguments)), env=self.env)
        assert result.exit_code == exit_code, result.output
        return result

    def get_error_code(self, *arguments):
        """Run a command that must exit with code 2, and return its error's `code`."""
        with patch.object(app, "_print_error", wraps=app._print_error) as print_error:
            self(*arguments, exit_code=2)
        return print_error.call_args.args[0].code

    def get_report(self, *arguments, exit_code=0):
        return json.loads(self(*arguments, "--format", "json", exit_code=exit_code).stdout)

    def start_process(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command, env = [EVALWORKS, *arguments], build_clean_environment(**self.env)
        self.processes.append(subprocess.Popen(command, cwd=self.directory, env=env, **pipes))
        return self.processes[-1]


@pytest.fixture
def remote_cli(team_server, tmp_path, monkeypatch, no_ci):
    monkeypatch.chdir(tmp_path)
    cli, sigterm_handler = RemoteCli(team_server, tmp_path), signal.getsignal(signal.SIGTERM)
    yield cli
    signal.signal(signal.SIGTERM, sigterm_handler)
    for process in cli.processes:
        with process:
            process.kill()
    assert not (tmp_path / ".evalworks").exists()
