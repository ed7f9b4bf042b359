"""Progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic, sleep

lazy from rich import progress
lazy from rich.console import Console

from evals_project.cli.console import print_message
from runs.execution.executor import ProgressCallback
from runs.models import Run
from runs.reports.formatting import format_status_counts

_SECONDS_BETWEEN_LINES = 5
_POLL_SECONDS = 0.5


@contextmanager
def show_run_progress(run: Run) -> Iterator[ProgressCallback]:
    initial_counts = Counter(run.summary["statuses"])
    del initial_counts["not_run"]
    with show_progress(run.case_count) as update_progress:
        yield lambda new_counts: update_progress(initial_counts + new_counts)


def show_progress(total: int) -> AbstractContextManager[ProgressCallback]:
    return (_show_progress_bar if sys.stderr.isatty() else _show_progress_lines)(total)


@contextmanager
def _show_progress_lines(total: int) -> Iterator[ProgressCallback]:
    printed_at = monotonic()

    def update_progress(statuses: Counter[str]) -> None:
        nonlocal printed_at
        if monotonic() - printed_at >= _SECONDS_BETWEEN_LINES:
            printed_at = monotonic()
            counts = format_status_counts(statuses)
            print_message(f"{statuses.total():,} of {total:,} cases. {counts}".rstrip())

    yield update_progress


@contextmanager
def _show_progress_bar(total: int) -> Iterator[ProgressCallback]:
    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=total)
        yield lambda statuses: bar.update(
            task, completed=statuses.total(), description=format_status_counts(statuses)
        )


def wait_while_pending(describe_pending: Callable[[], str | None], timeout_seconds: float) -> None:
    """Poll `describe_pending` and print changes, until it returns None or the timeout elapses."""
    deadline, last_reported = monotonic() + timeout_seconds, None
    while pending := describe_pending():
        if (remaining_seconds := deadline - monotonic()) <= 0:
            print_message(f"Stopped waiting for {pending} after {timeout_seconds:g} s.")
            return
        if pending != last_reported:
            print_message(f"Waiting for {pending}.")
            last_reported = pending
        sleep(min(_POLL_SECONDS, remaining_seconds))
