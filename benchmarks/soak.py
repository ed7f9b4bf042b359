"""Soak test: authenticated users browse while suites run continuously.

python -m benchmarks.soak --minutes 10 [--stack postgres]

Each reader has an account and a session, and waits 0.5 to 1.5 s between pages. Each run is W1 at
200 ms a call and the default concurrency. It exits with 1 on any error or wrong run result.
"""

import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from statistics import quantiles
from threading import Event

import httpx

from benchmarks.deployment import Deployment, PageClient, Workload, build_parser, start_deployment
from benchmarks.harness import SHAPES, format_case_id, print_table

LATENCY_MS = 200


@dataclass
class SoakTest:
    workloads: list[Workload]
    stop_event: Event = field(default_factory=Event)
    # The run in progress, by suite.
    active_runs: dict[str, str] = field(default_factory=dict)
    requests: list[tuple[str, float]] = field(default_factory=list)
    finished_runs: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def repeat_until_stopped(self, action: Callable[[], None], delay_seconds: float) -> None:
        while not self.stop_event.wait(delay_seconds * random.uniform(0.5, 1.5)):
            try:
                action()
            except (AssertionError, httpx.HTTPError) as error:
                self.errors.append(repr(error))

    def run_workload(self, workload: Workload) -> None:
        self.active_runs[workload.name] = workload.deployment.api.post(
            "runs/", 202, suite=workload.suite_id
        )["id"]
        self.finished_runs.append(workload.verify_run(self.active_runs[workload.name]))
        workload.runs.append(self.active_runs[workload.name])

    def fetch_random_page(self, reader: PageClient) -> None:
        workload = random.choice(self.workloads)
        run, number = random.choice(workload.runs), random.randint(1, workload.size)
        active_run = self.active_runs.get(workload.name, run)
        pages: dict[str, Callable[[], object]] = {
            "home": lambda: reader.get("/", workload.name),
            "suite": lambda: reader.get(f"/suites/{workload.suite_id}", workload.name),
            "run": lambda: reader.get(f"/runs/{run}", format_case_id(10), status="failed"),
            "live progress": lambda: reader.poll_run(active_run),
            "case": lambda: reader.get(f"/runs/{run}/cases/{number}", format_case_id(number)),
        }
        name, started = random.choice([*pages]), time.perf_counter()
        pages[name]()
        self.requests.append((name, time.perf_counter() - started))


def format_percentiles(requests: list[tuple[str, float]]) -> list[str]:
    seconds = [duration for _, duration in requests]
    if len(seconds) < 2:
        return ["–"] * 4
    percentiles = quantiles(seconds, n=100, method="inclusive")
    return [
        f"{duration * 1000:.0f}"
        for duration in (percentiles[49], percentiles[94], percentiles[98], max(seconds))
    ]


def collect_samples(deployment: Deployment, soak: SoakTest, minutes: int) -> list[list[object]]:
    """Return a table row for the start and for each minute."""
    rows: list[list[object]] = []
    started, before, cpu = time.monotonic(), (0, 0, 0), deployment.get_cpu_seconds()
    for minute in range(minutes + 1):
        time.sleep(max(0, started + minute * 60 - time.monotonic()))
        now = len(soak.requests), len(soak.errors), len(soak.finished_runs)
        counts = [current - previous for current, previous in zip(now, before, strict=True)]
        latency = format_percentiles(soak.requests[before[0] : now[0]])
        memory = [
            f"{process.memory_info().rss / 2**20:.0f}" for process in deployment.processes.values()
        ]
        rows.append(
            [minute, *counts, *latency, f"{deployment.get_cpu_seconds() - cpu:.0f}", *memory]
        )
        before, cpu = now, deployment.get_cpu_seconds()
    return rows


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--readers", type=int, default=50)
    parser.add_argument("--suites", type=int, default=5)
    parser.add_argument("--cases", type=int, default=500, help="cases per suite")
    arguments = parser.parse_args()
    with (
        start_deployment(arguments) as deployment,
        ThreadPoolExecutor(arguments.readers + arguments.suites) as pool,
    ):
        deployment.add_provider(LATENCY_MS)
        deployment.poll_seconds = 1
        names = (f"soak-{number}" for number in range(arguments.suites))
        soak = SoakTest(
            [Workload(deployment, name, SHAPES["plain"], arguments.cases) for name in names]
        )
        # A finished run of each suite, for the first readers.
        initial_runs = pool.map(lambda workload: workload.run_id, soak.workloads)
        readers = [deployment.add_reader(f"reader-{number}") for number in range(arguments.readers)]
        list(initial_runs)
        tasks = [
            pool.submit(soak.repeat_until_stopped, partial(soak.run_workload, workload), 0.05)
            for workload in soak.workloads
        ]
        tasks += [
            pool.submit(soak.repeat_until_stopped, partial(soak.fetch_random_page, reader), 1)
            for reader in readers
        ]
        try:
            rows = collect_samples(deployment, soak, arguments.minutes)
        finally:
            soak.stop_event.set()
        for task in tasks:
            task.result()
        errors = soak.errors + deployment.read_logged_errors()
    print(
        f"{arguments.stack}, {arguments.readers} readers, "
        f"{arguments.suites} suites of {arguments.cases:,} cases:"
    )
    print(f"{len(soak.requests):,} pages, {len(soak.finished_runs)} runs, {len(errors)} errors")
    latency = ["p50 ms", "p95 ms", "p99 ms", "Max ms"]
    memory = [f"{name} MB" for name in deployment.processes]
    print_table(["Minute", "Pages", "Errors", "Runs", *latency, "CPU s", *memory], rows)
    by_page = {
        name: [*page_requests]
        for name, page_requests in groupby(sorted(soak.requests), itemgetter(0))
    }
    print_table(
        ["Page", "Requests", *latency],
        (
            [name, len(page_requests), *format_percentiles(page_requests)]
            for name, page_requests in by_page.items()
        ),
    )
    if errors:
        raise SystemExit("\n".join(errors[:10]))


if __name__ == "__main__":
    main()
