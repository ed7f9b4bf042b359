"""Compare one Celery worker with four on a latency-bound run, from enqueue to gate.

python -m benchmarks.workers [--limit concurrency=8]

With --limit, the provider has that limit and the result is its utilization by four workers.
"""

import time
from statistics import median

from benchmarks.deployment import Workload, build_parser, start_deployment
from benchmarks.harness import SHAPES, assert_equal

LATENCY_MS = 200
REQUIRED_SPEEDUP = 3.5


def measure_run_seconds(workload: Workload) -> float:
    run = workload.deployment.api.post("runs/", 202, suite=workload.suite_id)["id"]
    started = time.perf_counter()
    workload.verify_run(run)
    return time.perf_counter() - started


def main() -> None:
    parser = build_parser(__doc__, stack="postgres")
    parser.set_defaults(workers=1)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--limit", metavar="concurrency=N|requests_per_minute=N")
    arguments = parser.parse_args()
    name, _, limit_value = (arguments.limit or "").partition("=")
    limits = {name: int(limit_value)} if name else {}
    print(
        f"{arguments.cases:,} calls of {LATENCY_MS} ms, concurrency 8, median of {arguments.repeat}"
    )
    with start_deployment(arguments) as deployment:
        mock = deployment.add_provider(LATENCY_MS, limits=limits)
        deployment.poll_seconds = 0.1
        workload, seconds = Workload(deployment, "workers", SHAPES["plain"], arguments.cases), []
        for count in (4,) if limits else (1, 4):
            while len(deployment.processes) <= count:
                deployment.add_worker()
            seconds.append(median(measure_run_seconds(workload) for _ in range(arguments.repeat)))
            print(f"{count} worker(s): {seconds[-1]:.2f} s")
        stats = mock.fetch_stats()["target"]
    assert_equal(stats["calls"], arguments.cases * arguments.repeat * len(seconds), "Calls")
    assert_equal(
        stats["peak_in_flight"] <= limits.get("concurrency", arguments.cases),
        True,
        "Concurrency within the limit",
    )
    if limits:
        ideal = (
            arguments.cases
            / int(limit_value)
            * (LATENCY_MS / 1000 if name == "concurrency" else 60)
        )
        print(f"Utilization of {arguments.limit}: {ideal / seconds[0]:.0%}")
        return
    print(f"Speedup with four workers: {seconds[0] / seconds[1]:.2f}")
    if seconds[0] / seconds[1] < REQUIRED_SPEEDUP:
        raise SystemExit(f"The speedup is below the required {REQUIRED_SPEEDUP}.")


if __name__ == "__main__":
    main()
