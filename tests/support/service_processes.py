"""Private PostgreSQL and Redis servers that a test can stop and start."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import psycopg
import redis

from tests.support.services import allocate_port, require_service, wait_until


def find_postgres_program(name):
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    initdb = shutil.which("initdb") or next(iter(installed), None)
    return (
        Path(require_service(initdb, "PostgreSQL's server", "install it")).resolve().with_name(name)
    )


class PostgresServer:
    def __init__(self, user="drills", password="only-for-drills"):
        initdb = find_postgres_program("initdb")
        self.user, self.password, self.port = user, password, allocate_port()
        self._database_counter = count()
        # Not pytest's directory: PostgreSQL refuses to run as root, and only root can enter root's
        # directory.
        self._directory = Path(tempfile.mkdtemp(prefix="evalworks-postgres-"))
        self._process_options = {
            "cwd": self._directory,
            "stdout": subprocess.DEVNULL,
            "stderr": subprocess.STDOUT,
        }
        (self._directory / "password").write_text(password)
        if os.geteuid() == 0:
            self._process_options["user"] = "nobody"
            shutil.chown(self._directory, "nobody")
        options = ["-U", user, "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
        subprocess.run(
            [initdb, *options, "--no-locale", "-N", "data"], check=True, **self._process_options
        )
        self._process = None
        self.start_server()

    def get_url(self, name="postgres"):
        return f"postgres://{self.user}:{self.password}@127.0.0.1:{self.port}/{name}"

    def start_server(self):
        if self._process is None:
            options = ["-p", str(self.port), "-h", "127.0.0.1", "-k", "", "-c", "fsync=off"]
            command = [find_postgres_program("postgres"), "-D", "data", *options]
            self._process = subprocess.Popen(command, **self._process_options)
            wait_until(self._is_ready)

    def _is_ready(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.get_url()):
            return True

    def simulate_crash(self):
        """Stop the server immediately, so that it must recover from its WAL."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def create_database(self, template="template1", name=None):
        name = name or f"drill{next(self._database_counter)}"
        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.get_url(name)

    def remove_server(self):
        self.simulate_crash()
        shutil.rmtree(self._directory)


class RedisServer:
    """A Redis server without persistence, so it always starts empty."""

    def __init__(self, *extra_options):
        self._program = require_service(
            shutil.which("redis-server"), "Redis's server", "install it"
        )
        self._extra_options = list(map(str, extra_options))
        self.port = allocate_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, host="127.0.0.1", retry=None)
        self.start_server()

    def start_server(self):
        options = ["--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        options += self._extra_options
        self.process = subprocess.Popen([self._program, *options], stdout=subprocess.DEVNULL)
        wait_until(self._is_ready)

    def _is_ready(self):
        with suppress(redis.ConnectionError):
            return self.client.ping()

    def kill_server(self):
        self.process.kill()
        self.process.wait()
