"""An Evalworks installation that runs as real processes."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import psycopg

from tests.support.runs import EVALWORKS
from tests.support.services import wait_until

LEASE_SECONDS = 3
# For a drill in which no call may be repeated: a short lease can expire on a busy machine.
LONG_LEASE_ENV = {"EVALWORKS_LEASE_SECONDS": "30"}
ROOT = Path(__file__).parents[2]


class LoggedProcess(subprocess.Popen):
    """A process whose output goes to a file, which can be read while it runs."""

    def __init__(self, command, log, **options):
        self._log_path = log
        with log.open("w") as output:
            super().__init__(command, **{"stdout": output, "stderr": output} | options)

    def read_output(self):
        return self._log_path.read_text()

    def wait_for_output(self, pattern):
        def find_match():
            has_exited, match = self.poll() is not None, re.search(pattern, self.read_output())
            assert match or not has_exited, self.read_output()
            return match

        return wait_until(find_match)

    def wait_for_exit(self, expected_code=0):
        assert self.wait(120) == expected_code, self.read_output()
        assert "Traceback" not in self.read_output()
        return self.read_output()

    @contextmanager
    def stop_temporarily(self):
        self.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send_signal(signal.SIGCONT)


class Site:
    def __init__(self, directory, **variables):
        self.directory, self.home, self.processes = directory, directory / "home", []
        directory.mkdir(exist_ok=True)
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("EVALWORKS_")
        }
        self.env = inherited | {
            "EVALWORKS_HOME": str(self.home),
            "EVALWORKS_LEASE_SECONDS": str(LEASE_SECONDS),
            "EVALWORKS_SECRET_KEY": "only-for-drills-" + "x" * 40,
            "PYTHONPATH": str(ROOT),
            **variables,
        }

    def spawn_process(self, command, env=None, **options):
        log, env = self.directory / f"process{len(self.processes)}.log", self.env | (env or {})
        self.processes.append(LoggedProcess(command, log, cwd=self.directory, env=env, **options))
        return self.processes[-1]

    def start_command(self, *arguments, **options):
        return self.spawn_process([EVALWORKS, *map(str, arguments)], **options)

    def __call__(self, *arguments, exit_code=0, **options):
        return self.start_command(*arguments, **options).wait_for_exit(exit_code)

    def run_action(self, action, *arguments):
        command = [
            sys.executable,
            "-m",
            "tests.support.site_actions",
            action,
            json.dumps(arguments),
        ]
        result = subprocess.run(
            command, cwd=self.directory, env=self.env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def start_workers(self, count=2, **options):
        started = [self.start_command("worker", **options) for _ in range(count)]
        for worker in started:
            worker.wait_for_output("The worker is ready")
        return started

    def start_server(self, **options):
        server = self.start_command("serve", "--port", 0, **options)
        server.port = int(server.wait_for_output(r"http://127.0.0.1:(\d+)")[1])
        return server

    def write_suite(self, suite):
        path = self.directory / f"{suite['name']}.json"
        path.write_text(json.dumps(suite))
        return path

    def enqueue_run(self, suite, **options):
        """Create a run that any server or worker may execute, and return its key."""
        return self.run_action("create_queued_run", str(self.write_suite(suite)), options)

    def connect_database(self):
        if url := self.env.get("EVALWORKS_DATABASE_URL"):
            return closing(psycopg.connect(url, autocommit=True))
        return closing(sqlite3.connect(self.home / "evalworks.sqlite3", timeout=60))

    def fetch_rows(self, query):
        with self.connect_database() as connection:
            return connection.execute(query).fetchall()

    def get_latest_key(self):
        return self.fetch_rows("SELECT key FROM runs_run ORDER BY id DESC")[0][0]

    def get_state(self, key):
        return self.fetch_rows(f"SELECT state FROM runs_run WHERE key = '{key}'")[0][0]

    def wait_for_final_state(self, key):
        """Wait until the run is neither queued nor running, and return its state."""
        with self.connect_database() as connection:
            query = f"SELECT 1 FROM runs_run WHERE key = '{key}' AND state IN ('queued', 'running')"
            wait_until(lambda: not connection.execute(query).fetchall())
        return self.get_state(key)

    def get_lease_pids(self):
        """Return the IDs of the processes that hold a lease."""
        rows = self.fetch_rows("SELECT owner_id FROM runs_chunk WHERE state = 'leased'")
        return {int(owner_id.split()[-2]) for [owner_id] in rows}

    def verify_completed_run(self, key):
        """Wait for the run, assert exactly one result per case, and return its summary."""
        assert self.wait_for_final_state(key) == "completed"
        result = self.run_action("recompute_summary", key)
        case_count = result["summary"]["cases"]
        assert [position for position, _ in result["outcomes"]] == list(range(case_count))
        assert result["outcomes"] == result["statuses"]
        assert result["answers"] == result["grades"] == result["samples"]
        assert result["summary"] == result["recounted"]
        return result["summary"]

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()
            # pytest shows this when a drill fails.
            print(f"--- {process.pid} {process.args[1:4]}\n{process.read_output()[-1500:]}")


def fetch_path(port, path, cookie="", method="GET", headers=None):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, None, {"Cookie": cookie, **(headers or {})})
        response = connection.getresponse()
        response.text = response.read().decode(errors="replace")
    return response
