"""`evalworks serve` as a subprocess, with its own EVALWORKS_HOME."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.services import wait_until


@pytest.fixture
def serve(tmp_path):
    """A function that starts the server in an empty directory and waits for its link or exit."""
    processes = []

    def start_server(*args, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("EVALWORKS_")}
        log = tmp_path / f"log{len(processes)}"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "evals_project", "serve", "--port", "0", *args],
                cwd=tmp_path,
                env={**inherited, "DJANGO_SETTINGS_MODULE": "someone.elses", **variables},
                stdout=output,
                stderr=output,
            )
        processes.append(process)
        process.log = log.read_text
        wait_until(lambda: "/join/" in process.log() or process.poll() is not None)
        if process.poll() is None:
            process.port = int(re.search(r"http://127.0.0.1:(\d+)", process.log())[1])
            process.link = re.search(r"\S+/join/\S+", process.log())[0]
        return process

    yield start_server
    for process in processes:
        process.kill()
        process.wait()
