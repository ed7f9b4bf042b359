"""Measure one very large W1 run on PostgreSQL with Celery: times, processes and tables.

python -m benchmarks.million [--cases 1000000] [--workers 2] [--formats jsonl csv]

It uses a separate database and queue, so it can run alongside another benchmark. PostgreSQL's
metrics require a local server. It exits with 1 if any step returns a wrong result.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event

import psutil
import psycopg

from benchmarks import wide
from benchmarks.deployment import Workload, build_parser, start_deployment
from benchmarks.harness import SHAPES, assert_equal, print_table

_BACKENDS_SQL = """
    SELECT pid, datname IS NULL FROM pg_stat_activity
    WHERE datname IS NULL OR datname = current_database() AND pid <> pg_backend_pid()"""
_TABLE_SIZES_SQL = """
    SELECT relname, pg_table_size(relid), pg_indexes_size(relid) FROM pg_stat_user_tables
    WHERE pg_total_relation_size(relid) > pg_database_size(current_database()) / 200
    ORDER BY pg_total_relation_size(relid) DESC"""


@contextmanager
def run_periodically(seconds: float, callback: Callable[[], object]) -> Iterator[None]:
    def run_loop() -> None:
        while not stop_event.wait(seconds):
            callback()

    stop_event = Event()
    with ThreadPoolExecutor() as pool:
        task = pool.submit(run_loop)
        try:
            yield
        finally:
            stop_event.set()
    task.result()


class ResourceSampler:
    """CPU seconds and peak memory by group of processes, from samples."""

    def __init__(self, processes: dict[str, psutil.Process], database: psycopg.Connection) -> None:
        self.processes, self.database = processes, database
        self.cpu_s: dict[str, dict[int, float]] = defaultdict(dict)
        self.peak_mb: dict[str, float] = defaultdict(float)
        self.take_sample()
        self.initial_cpu_s = {name: sum(cpu.values()) for name, cpu in self.cpu_s.items()}

    def take_sample(self) -> None:
        groups = defaultdict(
            list, {name: [tracked_process.pid] for name, tracked_process in self.processes.items()}
        )
        for pid, is_server_wide in self.database.execute(_BACKENDS_SQL):
            scope = "server-wide" if is_server_wide else "this database"
            groups[f"PostgreSQL, {scope}"].append(pid)
        for name, pids in groups.items():
            private_bytes, shared_bytes = 0, 0
            for pid in pids:
                with suppress(psutil.Error):
                    process = psutil.Process(pid)
                    if name in self.processes or process.name() == "postgres":
                        self.cpu_s[name][pid] = sum(process.cpu_times()[:2])
                        memory = process.memory_info()
                        # PostgreSQL's processes all map the same buffers, so count those once.
                        private_bytes += memory.rss - memory.shared
                        shared_bytes = max(shared_bytes, memory.shared)
            self.peak_mb[name] = max(self.peak_mb[name], (private_bytes + shared_bytes) / 2**20)

    def iter_rows(self) -> Iterator[list[str]]:
        for name, cpu in self.cpu_s.items():
            seconds = sum(cpu.values()) - self.initial_cpu_s.get(name, 0)
            yield [name, f"{seconds:.0f}", f"{self.peak_mb[name]:.0f}"]


def run_steps(workload: Workload, formats: list[str]) -> None:
    deployment, file = workload.deployment, workload.write_suite_file()
    # The file exceeds the upload limit. Running one of its cases stores all of them.
    workload.measure_step("load", "cli", lambda: deployment.run_cli("run", file, "--limit", "1"))
    stored = deployment.api.get(f"suites/{workload.name}/")
    assert_equal(stored["case_count"], workload.size, "Cases stored")
    workload.empty_suite_id, workload.is_uploaded = stored["id"], True
    run = workload.measure_step("start the run", "api", workload.start_run)
    poll_progress = partial(
        workload.measure_step, "live progress", "page", partial(deployment.page.poll_run, run)
    )
    # Only the last timing is kept, which aggregates the most results.
    with run_periodically(10, poll_progress):
        workload.measure_step("run", "api", lambda: workload.wait_for_run(run))
    workload.runs.append(workload.verify_run(run))
    wide.measure_gate(workload)
    wide.measure_run_views(workload)
    workload.interfaces = ("cli",)
    for kind in formats:
        wide.measure_export(workload, kind)


def iter_step_rows(workload: Workload) -> Iterator[list[str]]:
    for (step, interface), timing in workload.timings.items():
        if timing:
            peak = f"{timing.peak_mb:.0f}" if timing.peak_mb else ""
            yield [step, interface, f"{timing.wall_s:.2f}", f"{timing.cpu_s:.2f}", peak]


def main() -> None:
    parser = build_parser(__doc__, stack="postgres")
    parser.add_argument("--cases", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="*", default=["jsonl"], help="export formats to time")
    arguments = parser.parse_args()
    if arguments.stack != "postgres":
        parser.error("This benchmark requires --stack postgres.")
    with (
        start_deployment(arguments) as deployment,
        psycopg.connect(deployment.env["EVALWORKS_DATABASE_URL"], autocommit=True) as database,
    ):
        mock = deployment.add_provider()
        [mock_process] = {*psutil.Process().children()} - {*deployment.processes.values()}
        workload = Workload(deployment, "million", SHAPES["plain"], arguments.cases)
        sampler = ResourceSampler(deployment.processes | {"mock": mock_process}, database)
        try:
            with run_periodically(0.5, sampler.take_sample):
                run_steps(workload, arguments.formats)
        finally:
            print(f"W1, {arguments.cases:,} cases, {arguments.workers} workers")
            print_table(
                ["Step", "Interface", "Seconds", "CPU s", "Command peak MB"],
                iter_step_rows(workload),
            )
            peak = max(
                (timing.peak_mb for timing in workload.timings.values() if timing), default=0
            )
            commands = ["commands", f"{deployment.commands_cpu_s:.0f}", f"{peak:.0f}"]
            print_table(["Process", "CPU s", "Peak MB"], [commands, *sampler.iter_rows()])
            tables = database.execute(_TABLE_SIZES_SQL).fetchall()
            tables.append(("total", *(sum(row[n] for row in tables) for n in (1, 2))))
            sizes = (
                [name, *(f"{size / 2**20:,.0f}" for size in byte_counts)]
                for name, *byte_counts in tables
            )
            print_table(["Table", "Data MB", "Indexes MB"], sizes)
        assert_equal(mock.fetch_stats()["target"]["calls"], arguments.cases + 1, "Calls")
        assert_equal(deployment.read_logged_errors(), [], "Logged errors")
        assert_equal(
            [step for step, timing in workload.timings.items() if not timing], [], "Failed steps"
        )


if __name__ == "__main__":
    main()
