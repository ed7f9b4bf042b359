"""Throughput of a large run on Celery workers, alone and with hundreds of small runs queued.

    python -m benchmarks.fairness [--small-runs 250] [--small-cases 10] [--latency-ms 0]

Both phases count the cases stored in the same interval. The workers are suspended while runs are
queued, so the cost of queueing is in neither. It exits with 1 if a requirement is not met.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psycopg

from benchmarks.deployment import Deployment, Workload, build_parser, start_deployment
from benchmarks.harness import SHAPES, assert_equal, print_table

REQUIRED_RATIO = 0.7
WARM_UP_SECONDS = 3

_COUNT_PROGRESS = """
    SELECT count(*) FILTER (WHERE run.key = %(large)s),
        count(*) FILTER (WHERE run.key <> %(large)s),
        (SELECT count(*) FROM runs_run WHERE state = 'completed' AND key <> %(large)s)
    FROM runs_outcome JOIN runs_run run ON run.id = run_id
"""


@dataclass
class Measurement:
    large_case_rate: float
    small_case_rate: float
    small_run_count: int
    # The fewest cases that the large run stored in any one-second sample.
    slowest_sample: int
    cpu_ms_per_case: float

    @property
    def total_case_rate(self) -> float:
        return self.large_case_rate + self.small_case_rate


@contextmanager
def pause_workers(deployment: Deployment) -> Iterator[None]:
    workers = [process for name, process in deployment.processes.items() if name != "serve"]
    for worker in workers:
        worker.suspend()
    try:
        yield
    finally:
        for worker in workers:
            worker.resume()


def measure_throughput(deployment: Deployment, large_run: str, seconds: int) -> Measurement:
    """Measure throughput for `seconds`, then cancel `large_run`."""
    time.sleep(WARM_UP_SECONDS)
    samples: list[Any] = []
    with psycopg.connect(deployment.env["EVALWORKS_DATABASE_URL"], autocommit=True) as database:
        started, cpu_seconds = time.perf_counter(), deployment.get_cpu_seconds()
        for index in range(seconds + 1):
            time.sleep(max(0, started + index - time.perf_counter()))
            elapsed = time.perf_counter() - started
            samples.append(database.execute(_COUNT_PROGRESS, {"large": large_run}).fetchone())
    cpu_seconds = deployment.get_cpu_seconds() - cpu_seconds
    is_active = deployment.api.get(f"runs/{large_run}/")["active"]
    assert_equal(is_active, True, "The large run outlasts the interval (raise --cases)")
    deployment.api.post(f"runs/{large_run}/cancel/", 200)
    large_cases, small_cases, small_runs = (
        last - first for first, last in zip(samples[0], samples[-1], strict=True)
    )
    return Measurement(
        large_cases / elapsed,
        small_cases / elapsed,
        small_runs,
        min(samples[index + 1][0] - samples[index][0] for index in range(seconds)),
        1000 * cpu_seconds / max(1, large_cases + small_cases),
    )


def main() -> None:
    parser = build_parser(__doc__, stack="postgres")
    parser.add_argument("--cases", type=int, default=100_000, help="cases in the large run")
    parser.add_argument("--small-runs", type=int, default=250)
    parser.add_argument("--small-cases", type=int, default=10)
    parser.add_argument("--latency-ms", type=int, default=0)
    parser.add_argument("--seconds", type=int, default=15)
    arguments = parser.parse_args()
    if arguments.stack != "postgres":
        parser.error("Celery workers need --stack postgres.")
    with start_deployment(arguments) as deployment:
        deployment.add_provider(arguments.latency_ms)
        large_suite = Workload(deployment, "large", SHAPES["plain"], arguments.cases).suite_id
        small_suite = Workload(deployment, "small", SHAPES["plain"], arguments.small_cases).suite_id

        def enqueue_run(suite: str) -> str:
            return str(deployment.api.post("runs/", 202, suite=suite)["id"])

        alone = measure_throughput(deployment, enqueue_run(large_suite), arguments.seconds)
        time.sleep(WARM_UP_SECONDS)
        with pause_workers(deployment):
            large_run = enqueue_run(large_suite)
            small_runs = [enqueue_run(small_suite) for _ in range(arguments.small_runs)]
        shared = measure_throughput(deployment, large_run, arguments.seconds)
        for run in small_runs:
            deployment.wait_for_run(run)
        assert_equal(deployment.read_logged_errors(), [], "Logged errors")
    print_table(
        [
            "Queue",
            "Large, cases/s",
            "Slowest second",
            "Small, cases/s",
            "Small runs",
            "CPU ms/case",
        ],
        [
            [
                name,
                f"{phase.large_case_rate:,.0f}",
                f"{phase.slowest_sample:,}",
                f"{phase.small_case_rate:,.0f}",
                phase.small_run_count,
                f"{phase.cpu_ms_per_case:.2f}",
            ]
            for name, phase in (
                ("Large run alone", alone),
                (f"{arguments.small_runs} small", shared),
            )
        ],
    )
    ratio = shared.total_case_rate / alone.total_case_rate
    print(f"Throughput ratio: {ratio:.2f} (required: {REQUIRED_RATIO})")
    if ratio < REQUIRED_RATIO:
        raise SystemExit("Total throughput is below the required ratio.")
    if not (shared.slowest_sample and shared.small_run_count):
        raise SystemExit("The large run stalled, or no small run completed.")


if __name__ == "__main__":
    main()
