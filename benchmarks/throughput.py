"""Time complete `evalworks run` commands against the same calls made with plain aiohttp.

python -m benchmarks.throughput w1 20000 [--repeat 3] [--peer NAME=COMMAND]...

w1 is one 0 ms call and three code assertions per case. w2 is one call and three judged criteria, at
200 ms. stream is w1 with an HTTP target that sends each answer as 50 events. A peer's COMMAND
alternates with Evalworks and must print JSON with wall_s, cpu_s and rss_mb. Set
EVALWORKS_DATABASE_URL to measure on PostgreSQL.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness import (
    EVALWORKS,
    JUDGED_ASSERTIONS,
    Timing,
    measure_command,
    start_mock_provider,
    write_suite,
)

CONCURRENCY = "64"
LATENCY_MS = {"w1": 0, "w2": 200, "stream": 0}
BARE_MODELS = {"w1": ["target"], "w2": ["target", "judge"], "stream": ["stream"]}


def measure_evalworks(workload: str, cases: int, *, new_database: bool) -> Timing:
    judged = {"judge": "mock/judge", "assertions": JUDGED_ASSERTIONS} if workload == "w2" else {}
    with tempfile.TemporaryDirectory() as name, start_mock_provider(LATENCY_MS[workload]) as mock:
        directory = Path(name)
        env = {"EVALWORKS_HOME": str(directory / "home")}
        target = {"url": f"{mock.url}/stream", "response": {"answer": "choices[0].delta.content"}}
        overrides = {"target": target} if workload == "stream" else judged
        suite = write_suite(directory, mock.url, cases, **overrides)
        if not new_database:
            measure_command([EVALWORKS, "runs"], directory, env)
        timing = measure_command(
            [EVALWORKS, "run", suite, "--concurrency", CONCURRENCY], directory, env
        )
        stats_by_model = mock.fetch_stats()
        measure_command([EVALWORKS, "export", "latest", "--out", "report.json"], directory, env)
        # Read line by line: a child's peak memory includes the parent's memory at the fork.
        with (directory / "report.json").open() as report:
            status_counts, latency_ms = Counter[str](), 0
            for line in (line for line in report if line.startswith('{"id"')):
                case = json.JSONDecoder().raw_decode(line)[0]
                status_counts[case["status"]] += 1
                latency_ms += case["samples"][0]["latency_ms"]
    failed = 0 if judged else cases // 10
    calls = {model: stats["calls"] for model, stats in stats_by_model.items()}
    assert calls == dict.fromkeys(["target", "judge"] if judged else ["target"], cases), calls
    assert (status_counts["passed"], status_counts["failed"]) == (cases - failed, failed)
    print(f"Reported latency: {latency_ms / cases:.0f} ms")
    for model, stats in stats_by_model.items() if workload != "stream" else ():
        tokens, peak_in_flight = stats["input_tokens"] / cases, stats["peak_in_flight"]
        print(
            f"  {model}: {tokens:.0f} input tokens/case, at most {peak_in_flight} calls in flight"
        )
    return timing


def measure_bare_calls(workload: str, cases: int) -> Timing:
    models = BARE_MODELS[workload]
    with tempfile.TemporaryDirectory() as name, start_mock_provider(LATENCY_MS[workload]) as mock:
        command = [sys.executable, "-m", "benchmarks.bare", mock.url, str(cases), CONCURRENCY]
        timing = measure_command(
            [*command, *models], Path(name), {"PYTHONPATH": str(Path(__file__).parents[1])}
        )
    assert timing.exit_code == 0
    return timing


def measure_peer(command: str) -> Timing:
    row = json.loads(subprocess.run(shlex.split(command), capture_output=True, check=True).stdout)
    return Timing(row["wall_s"], row["cpu_s"], row["rss_mb"], 0)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=LATENCY_MS)
    parser.add_argument("cases", type=int)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--new-database", action="store_true", help="include its creation")
    arguments = parser.parse_args()
    runners: dict[str, Callable[[], Timing]] = {
        "evalworks": partial(
            measure_evalworks,
            arguments.workload,
            arguments.cases,
            new_database=arguments.new_database,
        ),
        "bare calls": partial(measure_bare_calls, arguments.workload, arguments.cases),
    }
    for text in arguments.peer:
        name, _, command = text.partition("=")
        runners[name] = partial(measure_peer, command)
    rounds = [{name: run() for name, run in runners.items()} for _ in range(arguments.repeat)]
    evalworks_seconds = median(timings["evalworks"].wall_s for timings in rounds)
    print(f"{arguments.workload}, {arguments.cases:,} cases, median of {arguments.repeat}")
    print(f"{'':16}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}{'wall ratio':>12}")
    for name in runners:
        wall, cpu, peak = (
            median(getattr(timings[name], metric) for timings in rounds)
            for metric in ("wall_s", "cpu_s", "peak_mb")
        )
        print(f"{name:16}{wall:8.2f}{cpu:8.2f}{peak:9.0f}{wall / evalworks_seconds:12.2f}")
    cpu_ratio = median(times["evalworks"].cpu_s / times["bare calls"].cpu_s for times in rounds)
    print(f"Evalworks used {cpu_ratio:.2f} times the CPU of the bare calls.")


if __name__ == "__main__":
    main()
