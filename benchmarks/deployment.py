"""A deployment of real processes with its own database, and the workloads timed on it."""

import argparse
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
import psutil
import psycopg
import redis

from benchmarks.harness import (
    EVALWORKS,
    Json,
    MockProviderClient,
    SuiteShape,
    Timing,
    assert_equal,
    measure_command,
    start_mock_provider,
)

_TIMEOUT_SECONDS = 3600
INTERFACES = ("cli", "page", "api")
CONCURRENCY = 64
# Fails one case in a hundred, among those that passed.
STRICTER_ASSERTION = {"type": "not_contains", "name": "stricter", "value": "07. "}


def build_parser(doc: str | None, stack: str = "sqlite") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--stack", choices=("sqlite", "postgres"), default=stack)
    parser.add_argument("--workers", type=int, default=2, help="Celery workers, with postgres")
    for name, variable in {"postgres": "DATABASE", "redis": "BROKER"}.items():
        names = f"EVALWORKS_{variable}_URL", f"EVALWORKS_TEST_{name.upper()}_URL"
        default = os.environ.get(names[0]) or os.environ.get(names[1])
        parser.add_argument(f"--{name}", default=default, help=f"default: {' or '.join(names)}")
    return parser


class HttpClient:
    """An HTTP session that raises AssertionError on an unexpected status."""

    def __init__(self, url: str, **headers: str) -> None:
        self.http = httpx.Client(
            base_url=url, headers=headers, timeout=_TIMEOUT_SECONDS, trust_env=False
        )

    def send_request(
        self, method: str, path: str, status: int = 200, **options: Any
    ) -> httpx.Response:
        response = self.http.request(method, path, **options)
        if response.status_code != status:
            raise AssertionError(
                f"{method} {path}: HTTP {response.status_code} {response.text[:300]}"
            )
        return response

    def download_file(self, path: str, destination: Path) -> None:
        with self.http.stream("GET", path) as response, destination.open("wb") as file:
            assert_equal(response.status_code, 200, path)
            file.writelines(response.iter_bytes())


class ApiClient(HttpClient):
    def get(self, path: str, **query: Any) -> Any:
        return self.send_request("GET", path, params=query).json()

    def post(self, path: str, status: int, **body: Any) -> Any:
        return self.send_request("POST", path, status, json=body).json()


class PageClient(HttpClient):
    def get(self, path: str, expected_text: str = "", **query: Any) -> str:
        text = self.send_request("GET", path, params=query).text
        if expected_text not in text:
            raise AssertionError(f"{path} {query} does not show {expected_text!r}.")
        return text

    def post(self, path: str, status: int = 302, files: Any = None, **form: Any) -> httpx.Response:
        token = next(value for name, value in self.http.cookies.items() if "csrf" in name)
        form["csrfmiddlewaretoken"] = token
        return self.send_request("POST", path, status, data=form, files=files)

    def poll_run(self, run: str) -> None:
        """Send the request that the page of an active run sends every second."""
        response = self.http.get(
            f"/runs/{run}", headers={"HX-Request": "true", "HX-Source": "div#poll"}
        )
        assert_equal(response.is_success, True, f"Poll success (HTTP {response.status_code})")

    def submit_form(self, path: str, **form: Any) -> str:
        """Post `form` to `path` and return the redirect location."""
        return self.post(path, **form).headers["Location"]


class Deployment:
    def __init__(self, directory: Path, env: dict[str, str], exit_stack: ExitStack) -> None:
        self.directory, self.env, self._exit_stack = directory, env, exit_stack
        self.processes: dict[str, psutil.Process] = {}
        self.last_command = Timing(0, 0, 0, 0)
        self.commands_cpu_s = 0.0
        self.poll_seconds: float | None = None
        token = self.run_cli("token", "create", "--role", "admin").strip()
        link = self._start_process("serve", r"http\S+/join/\S+", "serve", "--port", "0")
        self.url = link.partition("/join/")[0]
        self.api = ApiClient(f"{self.url}/api/v1/", Authorization=f"Bearer {token}")
        self.page = self._accept_invitation(link, "admin")

    def run_cli(self, *arguments: str, expected_exit_code: int = 0) -> str:
        """Run the `evalworks` command and return its output."""
        self.last_command = measure_command([EVALWORKS, *arguments], self.directory, self.env)
        self.commands_cpu_s += self.last_command.cpu_s
        output = (self.directory / "output.txt").read_text()
        assert_equal(
            self.last_command.exit_code,
            expected_exit_code,
            f"Exit code of {arguments} (output: {output[-600:]})",
        )
        return output

    def wait_for_run(self, run: str) -> Any:
        """Wait for `run` to complete and return its API representation.

        Polling loads the server, so this uses the cheapest endpoint and backs off by default.
        """
        started = time.monotonic()
        while self.page.http.get("/watch", params={"run": run}).status_code == 204:
            waited = time.monotonic() - started
            assert_equal(waited < _TIMEOUT_SECONDS, True, "Run finished before the timeout")
            time.sleep(self.poll_seconds or min(0.5, 0.05 + waited / 30))
        run_data = self.api.get(f"runs/{run}/")
        assert_equal((run_data["state"], run_data["stop_reason"]), ("completed", None), "Run state")
        return run_data

    def add_worker(self) -> None:
        self._start_process(f"worker {len(self.processes)}", "ready", "worker")

    def add_reader(self, name: str) -> PageClient:
        invited = self.page.post("/settings/people", 200, role="viewer").text
        return self._accept_invitation(re.findall(r"/join/[\w-]+", invited)[0], name)

    def add_provider(
        self, latency_ms: int = 0, name: str = "mock", **options: Any
    ) -> MockProviderClient:
        mock = self._exit_stack.enter_context(start_mock_provider(latency_ms))
        self.api.post("providers/", 201, name=name, base_url=f"{mock.url}/v1", **options)
        return mock

    def get_cpu_seconds(self) -> float:
        """Return the CPU time of the commands so far, the server and the workers."""
        running = (sum(process.cpu_times()[:2]) for process in self.processes.values())
        return self.commands_cpu_s + sum(running)

    def read_logged_errors(self) -> list[str]:
        logs = (log.read_text() for log in self.directory.glob("*.log"))
        return re.findall(r"^(?:\S+ \S+ (?:ERROR|CRITICAL) |Traceback).*", "".join(logs), re.M)

    def _accept_invitation(self, link: str, name: str) -> PageClient:
        browser, password = PageClient(self.url), secrets.token_hex(12)
        browser.get(link)
        browser.post(link, username=name, password=password, repeat=password)
        return browser

    def _start_process(self, name: str, ready_pattern: str, *arguments: str) -> str:
        log = self.directory / f"{name}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                [EVALWORKS, *arguments],
                cwd=self.directory,
                env=os.environ | self.env,
                stdout=file,
                stderr=file,
            )
        self._exit_stack.enter_context(process)
        self._exit_stack.callback(process.terminate)
        self.processes[name] = psutil.Process(process.pid)
        while not (match := re.search(ready_pattern, log.read_text())):
            assert_equal(process.poll(), None, f"Exit code of {name} (log: {log.read_text()})")
            time.sleep(0.05)
        return match[0]


@contextmanager
def start_deployment(arguments: argparse.Namespace) -> Iterator[Deployment]:
    """Start SQLite with runs executed by the server, or PostgreSQL with Celery workers."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="evalworks-")))
        env = {name: "" for name in os.environ if name.startswith("EVALWORKS_")}
        env["EVALWORKS_HOME"] = str(directory / "home")
        if arguments.stack == "postgres":
            if not (arguments.postgres and arguments.redis):
                raise SystemExit("--postgres and --redis, or their variables, are required.")
            env["EVALWORKS_DATABASE_URL"] = exit_stack.enter_context(
                _create_database(arguments.postgres)
            )
            env["EVALWORKS_BROKER_URL"] = exit_stack.enter_context(
                _acquire_redis_database(arguments.redis)
            )
        deployment = Deployment(directory, env, exit_stack)
        for _ in range(arguments.workers if arguments.stack == "postgres" else 0):
            deployment.add_worker()
        yield deployment


def _replace_url_path(url: str, name: object) -> str:
    return urlsplit(url)._replace(path=f"/{name}").geturl()


@contextmanager
def _create_database(url: str) -> Iterator[str]:
    name = f"evalworks_benchmark_{secrets.token_hex(4)}"
    with psycopg.connect(url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
        try:
            yield _replace_url_path(url, name)
        finally:
            server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def _acquire_redis_database(url: str) -> Iterator[str]:
    """Yield the URL of a Redis database with no other clients. The connection reserves it."""
    for number in secrets.SystemRandom().sample(range(8, 16), 8):
        with redis.Redis.from_url(_replace_url_path(url, number)) as client:
            clients: Any = client.client_list()
            if sum(connection["db"] == str(number) for connection in clients) == 1:
                yield _replace_url_path(url, number)
                return
    raise SystemExit("Redis databases 8 to 15 are all in use.")


@dataclass
class Workload:
    """A suite of one shape and size on a deployment, with its files, runs and timings."""

    deployment: Deployment
    name: str
    shape: SuiteShape
    size: int
    recorded: bool = False
    # The interfaces to time. The prerequisites of a timed step are prepared regardless.
    interfaces: tuple[str, ...] = INTERFACES
    # Keyed by (step, interface). None marks a failed step.
    timings: dict[tuple[str, str], Timing | None] = field(default_factory=dict)
    runs: list[str] = field(default_factory=list)
    regrades: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.plan = self.shape.build_suite(self.name, self.recorded)
        self.passing_count = self.size - self.size // 10
        self.is_uploaded = False

    def measure_interfaces(
        self, step: str, check: Callable[[Any], object] = id, **actions: Callable[[], Any]
    ) -> None:
        """Measure `step` through each selected interface. The call to `check` is not timed."""
        for interface in (name for name in actions if name in self.interfaces):
            try:
                check(self.measure_step(step, interface, actions[interface]))
            except (AssertionError, httpx.HTTPError) as error:
                self.timings[step, interface] = None
                print(f"FAILED {self.name}, {step}, {interface}: {error!r}", file=sys.stderr)

    def measure_step(self, step: str, interface: str, action: Callable[[], Any]) -> Any:
        cpu, started = self.deployment.get_cpu_seconds(), time.perf_counter()
        result = action()
        wall, cpu = time.perf_counter() - started, self.deployment.get_cpu_seconds() - cpu
        peak = self.deployment.last_command.peak_mb if interface == "cli" else 0
        self.timings[step, interface] = Timing(wall, cpu, peak, 0)
        print(f"{self.name}, {step}, {interface}: {wall:.3f} s, CPU {cpu:.2f}", file=sys.stderr)
        return result

    def write_cases_file(self, source: str) -> Path:
        """Write a case file that is unique to `source`, as identical case sets are stored once."""
        path = self.deployment.directory / f"{self.name}-{source}.jsonl"
        if not path.exists():
            with path.open("w", encoding="utf-8") as file:
                for number in range(1, self.size + 1):
                    case = self.shape.build_case(number, self.recorded)
                    case["metadata"] |= {"source": path.stem} if number == 1 else {}
                    print(json.dumps(case, ensure_ascii=False), file=file)
        return path

    def write_suite_file(self, *extra_assertions: Json) -> str:
        changes = {
            "cases": self.write_cases_file("cli").name,
            "assertions": [*self.shape.assertions, *extra_assertions],
        }
        return self.write_json(f"{self.name}.json", self.plan | changes)

    def write_json(self, name: str, content: Any) -> str:
        (self.deployment.directory / name).write_text(json.dumps(content))
        return name

    @cached_property
    def empty_suite_id(self) -> str:
        return str(self.deployment.api.post("suites/", 201, **self.plan)["id"])

    @property
    def suite_id(self) -> str:
        if not self.is_uploaded:
            self.upload_cases()
        return self.empty_suite_id

    def upload_cases(self) -> None:
        with self.write_cases_file("api").open("rb") as file:
            path = f"suites/{self.empty_suite_id}/case-file/"
            self.deployment.api.send_request(
                "POST", path, files={"file": file}, data={"mode": "replace"}
            )
        self.is_uploaded = True

    @contextmanager
    def use_extra_assertions(self, *assertions: Json) -> Iterator[None]:
        path = f"suites/{self.suite_id}/assertions/"
        for assertion in assertions:
            self.deployment.api.post(path, 201, **assertion)
        yield
        for assertion in assertions:
            self.deployment.api.send_request("DELETE", f"{path}{assertion['name']}/", 204)

    def start_run(self) -> str:
        options = {"concurrency": CONCURRENCY}
        return str(
            self.deployment.api.post("runs/", 202, suite=self.suite_id, options=options)["id"]
        )

    def start_regrade(self) -> str:
        return str(self.deployment.api.post(f"runs/{self.run_id}/regrade/", 202)["id"])

    def wait_for_run(self, run: str) -> str:
        """Wait for `run`, which is a run ID or a run page's path, and return its ID."""
        return str(self.deployment.wait_for_run(run.removeprefix("/runs/"))["id"])

    def verify_run(self, run: str, passed: int | None = None, status: str = "passed") -> str:
        run_data = self.deployment.wait_for_run(run)
        counts = run_data["suite"], run_data["finished_cases"], run_data["summary"]["passed"]
        assert_equal(
            counts,
            (self.name, self.size, self.passing_count if passed is None else passed),
            "Cases",
        )
        assert_equal(run_data["status"], status, "Gate status")
        return str(run_data["id"])

    @property
    def regression_count(self) -> int:
        return len(range(7, self.size + 1, 100))

    @property
    def run_id(self) -> str:
        if not self.runs:
            self.runs.append(self.verify_run(self.start_run()))
        return self.runs[0]

    @property
    def regraded_run_id(self) -> str:
        """The ID of a regrade of `run_id` with one additional assertion."""
        if not self.regrades:
            assert self.run_id
            with self.use_extra_assertions(STRICTER_ASSERTION):
                self.regrades.append(self.wait_for_run(self.start_regrade()))
        return self.regrades[0]


def count_case_ids(path: Path) -> int:
    """Count the distinct case IDs in a file of any format."""
    is_seen = bytearray(1_000_001)
    with path.open("rb") as file:
        while block := file.read(1 << 20) + file.readline():
            for number in re.findall(rb"case-(\d{7})", block):
                is_seen[int(number)] = 1
    return is_seen.count(1)
