"""Runs the commands and health checks of docker-compose.yml as processes, without Docker."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from tests.support.service_processes import PostgresServer, find_postgres_program
from tests.support.services import allocate_port, require_service, wait_until
from tests.support.site import ROOT, Site, fetch_path

SECRETS = ("EVALWORKS_SECRET_KEY", "POSTGRES_PASSWORD", "REDIS_PASSWORD")


@pytest.fixture
def render_compose_config(tmp_path):
    """Return a function that runs `docker compose config` with the given .env values."""
    plugin = shutil.which("docker") and ["docker", "compose"]
    programs = filter(None, (plugin, shutil.which("docker-compose") and ["docker-compose"]))
    working_programs = (
        program
        for program in programs
        if not subprocess.run([*program, "version"], capture_output=True).returncode
    )
    compose = require_service(
        next(working_programs, None), "Docker Compose", "install it; no engine is needed"
    )
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)

    def render_config(values):
        (tmp_path / ".env").write_text("".join(f"{name}={values[name]}\n" for name in values))
        env = {name: value for name, value in os.environ.items() if name not in SECRETS}
        command = [*compose, "config"]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return render_config


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(render_compose_config, missing):
    result = render_compose_config({name: "given" for name in SECRETS if name != missing})

    assert result.returncode != 0
    assert missing in result.stderr


def test_build_context_includes_all_wheel_files():
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    wheel = wheel["targets"]["wheel"]
    included_paths = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)

    assert {*wheel["packages"], *wheel["force-include"]} <= set(included_paths)


class ComposeStack:
    """The Compose services as processes, on free loopback ports and a temporary directory."""

    def __init__(self, services, directory):
        self.services = services
        environment = services["postgres"]["environment"]
        self.postgres = PostgresServer(
            environment["POSTGRES_USER"], environment["POSTGRES_PASSWORD"]
        )
        self.postgres.create_database(name=environment["POSTGRES_DB"])
        self.ports = {"5432": self.postgres.port, "6379": allocate_port(), "8000": allocate_port()}
        programs = Path(sys.executable).parent, find_postgres_program("pg_isready").parent
        self.site = Site(directory, PATH=os.pathsep.join([*map(str, programs), os.environ["PATH"]]))
        del self.site.env["EVALWORKS_LEASE_SECONDS"]
        self.site.env |= self._build_environment("web")

    def _rewrite_for_loopback(self, text):
        text = re.sub(r"(?<=@)(postgres|redis)(?=:)|^0\.0\.0\.0$", "127.0.0.1", text)
        text = re.sub(r"\b(5432|6379|8000)\b", lambda port: str(self.ports[port[0]]), text)
        return str(self.site.home) if text == "/data" else text

    def _build_environment(self, name):
        return {
            key: self._rewrite_for_loopback(value)
            for key, value in self.services[name]["environment"].items()
        }

    def run_in_service(self, name, command):
        return self.site.spawn_process(
            [*map(self._rewrite_for_loopback, command)], env=self._build_environment(name)
        )

    def is_healthy(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.run_in_service(name, command).wait(60) == 0

    def start_services(self, *names):
        started = [self.run_in_service(name, self.services[name]["command"]) for name in names]
        for name in names:
            wait_until(lambda name=name: self.is_healthy(name))
        return started

    def close(self):
        self.site.close()
        self.postgres.remove_server()


def test_services_run_suite_and_backup_restores_it(render_compose_config, tmp_path, workload):
    config = render_compose_config({name: secrets.token_hex(32) for name in SECRETS})
    assert config.returncode == 0, config.stderr
    with closing(
        ComposeStack(yaml.safe_load(config.stdout)["services"], tmp_path / "stack")
    ) as stack:
        site = stack.site
        assert not any(map(stack.is_healthy, ("redis", "web", "worker")))
        assert stack.is_healthy("postgres")
        stack.start_services("redis")
        # Start both at once, as Compose does, so that both find an unmigrated database.
        web, worker = stack.start_services("web", "worker")
        assert fetch_path(stack.ports["8000"], web.wait_for_output(r"/join/\S+")[0]).status == 200

        key = site.enqueue_run(workload.build_suite(20, judged=True))

        assert site.verify_completed_run(key)["passed"] == 18
        assert re.search(r"ok +Workers +1 worker", site("doctor"))
        report = site("export", key, "--format", "json")
        for process in (web, worker):
            process.terminate()
            process.wait_for_exit()

        # The guide's commands, without the `docker compose` prefix.
        guide = (ROOT / "docs/deployment.md").read_text()
        backup_command, restore_command = re.findall(r"^docker compose .* -T web (.*)", guide, re.M)
        site.spawn_process(["sh", "-c", backup_command]).wait_for_exit()
        site.env["EVALWORKS_DATABASE_URL"] = stack.postgres.create_database()
        site.spawn_process(["sh", "-c", restore_command]).wait_for_exit()
        assert site("export", key, "--format", "json") == report
