"""Background scheduling of shared runs in a server or a Celery worker.

Runs are grouped into size classes. A free slot goes to the class that holds the fewest, and each
class is a round-robin queue, so neither many small runs nor a few large ones starve the others.
"""

import gc
import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic, sleep

from django.conf import settings
from django.db import Error as DatabaseError
from django.db import connections
from django.db.models import Exists, OuterRef, Q, QuerySet

from common.db import build_in_list, split_batches
from engine.core.exceptions import ApplicationError, Error
from runs.execution.database import (
    ShutdownError,
    call_with_reconnect,
    format_database_error,
    get_stall_timeout,
    is_transient_error,
    terminate_stalled_transactions,
)
from runs.execution.runtime import Runtime
from runs.lifecycle.transitions import recover_abandoned_work, stop_run
from runs.models import Chunk, Run

SLOT_COUNT = 8
# An executor may be preempted after this long, if another run is waiting.
TIME_SLICE_SECONDS = 10
# Starting and completing a run costs as much CPU as about a hundred cases. While a larger run is
# executing, this interval between the starts of smaller ones leaves most of the CPU to it.
START_INTERVAL_SECONDS = 0.5
# On a slow or busy machine the interval grows with an executor's setup time, up to the maximum.
# A small run delays a larger one by about three times its setup time.
_INTERVAL_PER_SETUP_SECOND = 20
MAX_START_INTERVAL_SECONDS = 3
logger = logging.getLogger(__name__)

# A run is stopped after its executor has failed on this many transient database outages.
_MAX_OUTAGE_COUNT = 3
# Time after the shutdown deadline for an executor to store its results and release its leases.
_SHUTDOWN_GRACE_SECONDS = 3
_STORAGE_FAILED_ERROR: Error = {
    "type": "storage_failed",
    "message": "The database did not store its results. Check its disk space, then resume.",
}
_INTERNAL_ERROR: Error = {
    "type": "exception",
    "message": "Evalworks raised an internal error. See the server's log.",
}


@dataclass
class ScheduledRun:
    run_id: int
    size_class: int
    # The time at which the run was enqueued or started executing.
    since: float
    # Whether the run has been moved to the back of its queue.
    is_requeued: bool = False
    is_preempted: bool = False


class RunSlots:
    """The slot allocation policy. Not thread-safe. `now` is a monotonic time in seconds."""

    def __init__(self) -> None:
        # By size class, then by run id in order of arrival.
        self._queues: defaultdict[int, dict[int, ScheduledRun]] = defaultdict(dict)
        self._executing: dict[int, ScheduledRun] = {}
        self._next_start = 0.0

    def __len__(self) -> int:
        return len(self._executing) + self._count_waiting_runs()

    def __contains__(self, run_id: int) -> bool:
        return any(run_id in entries for entries in (self._executing, *self._queues.values()))

    def enqueue_run(self, run_id: int, case_count: int, now: float) -> None:
        """Enqueue a run in its size class: under 100 cases, under 1,000, under 10,000 and so on."""
        if run_id not in self:
            size_class = max(2, len(str(case_count)))
            self._queues[size_class][run_id] = ScheduledRun(run_id, size_class, now)

    def move_to_queue(self, entry: ScheduledRun, now: float) -> None:
        entry.since, entry.is_requeued, entry.is_preempted = now, True, False
        self._executing.pop(entry.run_id, None)
        self._queues[entry.size_class][entry.run_id] = entry

    def clear_queues(self) -> None:
        self._queues.clear()

    def acquire_slot(self, now: float) -> ScheduledRun | None:
        """Assign a slot to the next run that may start, or return None.

        Then call `mark_started`.
        """
        if len(self._executing) >= SLOT_COUNT:
            return None
        slot_counts = self._count_slots()
        heads = [
            next(iter(queue.values()))
            for size_class, queue in self._queues.items()
            if queue and (now >= self._next_start or not self._is_throttled(size_class))
        ]
        if not heads:
            return None
        entry = min(heads, key=lambda head: (slot_counts[head.size_class], head.since))
        del self._queues[entry.size_class][entry.run_id]
        entry.since, self._executing[entry.run_id] = now, entry
        return entry

    def mark_started(self, entry: ScheduledRun, now: float) -> None:
        if self._is_throttled(entry.size_class):
            self._next_start = now + START_INTERVAL_SECONDS

    def mark_ready(self, entry: ScheduledRun, now: float) -> None:
        """Extend the start interval by the time that the executor of `entry` took to set up."""
        if self._is_throttled(entry.size_class):
            interval = _INTERVAL_PER_SETUP_SECOND * (now - entry.since)
            next_start = entry.since + min(interval, MAX_START_INTERVAL_SECONDS)
            self._next_start = max(self._next_start, next_start)

    def get_start_delay(self, now: float) -> float | None:
        """Return the seconds until the start interval ends, or None if it has ended."""
        return self._next_start - now if self._next_start > now else None

    def has_waiting_runs(self) -> bool:
        return self._count_waiting_runs() > 0

    def release_slot(self, entry: ScheduledRun, now: float) -> None:
        if entry.is_preempted:
            self.move_to_queue(entry, now)
        else:
            del self._executing[entry.run_id]

    def try_preempt(self, entry: ScheduledRun, now: float) -> bool:
        """Return whether the executor of `entry` must release its slot. True is final."""
        if not entry.is_preempted and now - entry.since > TIME_SLICE_SECONDS:
            slot_counts = self._count_slots()
            class_slot_count = slot_counts[entry.size_class]
            has_competitor = any(
                size_class == entry.size_class
                or slot_counts[size_class] < class_slot_count == max(slot_counts.values())
                for size_class, queue in self._queues.items()
                if queue
            )
            needs_slot = self._count_waiting_runs() > SLOT_COUNT - slot_counts.total()
            entry.is_preempted = (
                has_competitor and needs_slot and len(self._executing) >= SLOT_COUNT
            )
        return entry.is_preempted

    def _count_slots(self) -> Counter[int]:
        """Count slots by size class, excluding those of preempted executors."""
        return Counter(
            entry.size_class for entry in self._executing.values() if not entry.is_preempted
        )

    def _count_waiting_runs(self) -> int:
        return sum(map(len, self._queues.values()))

    def _is_throttled(self, size_class: int) -> bool:
        return any(entry.size_class > size_class for entry in self._executing.values())


class RunScheduler:
    """Schedules one process's executors: at most one per run, and SLOT_COUNT in total."""

    def __init__(self) -> None:
        self._sweep_interval_seconds = max(0.2, settings.EVALWORKS_LEASE_SECONDS / 30)
        # Guards the next three attributes, and wakes the scheduler thread.
        self._condition = threading.Condition()
        self._slots = RunSlots()
        # IDs of runs whose case count the scheduler thread has not read yet.
        self._submitted_run_ids: set[int] = set()
        self._is_scheduling = False
        self._outage_counts: Counter[int] = Counter()
        # Runs that must be stopped. If left active, they would repeat the same paid calls
        # indefinitely.
        self._pending_stop_reasons: dict[int, Error] = {}
        # Set on shutdown: the monotonic time after which calls in flight are abandoned.
        self._shutdown_deadline: float | None = None

    def submit_runs(self, *run_ids: int) -> None:
        """Enqueue `run_ids` for this process's executors, without blocking."""
        with self._condition:
            self._submitted_run_ids.update(
                run_id for run_id in run_ids if run_id not in self._slots
            )
            self._wake_scheduler()

    def is_idle(self) -> bool:
        with self._condition:
            return not (self._is_scheduling or len(self._slots))

    def start_polling(self, enqueue_runs: Callable[..., None]) -> None:
        """Start a thread that recovers expired leases and calls `enqueue_runs(*run_ids)`."""
        _start_daemon_thread(partial(self._poll_runs, enqueue_runs))

    def request_shutdown(self, timeout_seconds: float) -> None:
        """Give executors `timeout_seconds` to finish their jobs and release their leases."""
        deadline = monotonic() + timeout_seconds
        self._shutdown_deadline = min(deadline, self._shutdown_deadline or deadline)

    def stop_executors(self, timeout_seconds: float = 0) -> None:
        """Request a shutdown and wait for the executors to exit."""
        self.request_shutdown(timeout_seconds)
        with self._condition:
            self._wake_scheduler()
        while (
            not self.is_idle()
            and monotonic() < (self._shutdown_deadline or 0) + _SHUTDOWN_GRACE_SECONDS
        ):
            sleep(0.05)

    def _poll_runs(self, enqueue_runs: Callable[..., None]) -> None:
        last_poll_time, next_sweep_time = monotonic(), 0.0

        def poll_once() -> list[int]:
            nonlocal last_poll_time, next_sweep_time
            terminate_stalled_transactions()
            if monotonic() - last_poll_time > self._sweep_interval_seconds + get_stall_timeout():
                # The database or this machine was unavailable, so healthy workers could not renew
                # their leases.
                next_sweep_time = monotonic() + get_stall_timeout()
            elif monotonic() > next_sweep_time:
                recover_abandoned_work()
            last_poll_time = monotonic()
            return list_pending_run_ids()

        is_failing = False
        while self._shutdown_deadline is None:
            try:
                if run_ids := call_with_reconnect(poll_once):
                    enqueue_runs(*run_ids)
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logger.warning(
                        "Polling for pending runs failed, and will be retried: %s", error
                    )
                is_failing = True
            sleep(self._sweep_interval_seconds)
        connections.close_all()

    def _wake_scheduler(self) -> None:
        """Wake the scheduler thread, or start it if runs are waiting. Requires `_condition`."""
        if self._shutdown_deadline is not None:
            self._submitted_run_ids.clear()
            self._slots.clear_queues()
        self._condition.notify()
        if not self._is_scheduling and (self._submitted_run_ids or self._slots.has_waiting_runs()):
            self._is_scheduling = True
            _start_daemon_thread(self._run_scheduler_loop)

    def _run_scheduler_loop(self) -> None:
        while step := self._wait_for_step():
            try:
                step()
            except Exception:
                # The next poll submits the run again, and logs a database outage.
                logger.debug("A run could not be scheduled", exc_info=True)

    def _wait_for_step(self) -> Callable[[], None] | None:
        """Return the scheduler's next database operation, or None if no run is waiting."""
        with self._condition:
            while self._shutdown_deadline is None and (
                self._submitted_run_ids or self._slots.has_waiting_runs()
            ):
                if self._submitted_run_ids:
                    run_ids, self._submitted_run_ids = sorted(self._submitted_run_ids), set()
                    return partial(self._enqueue_runs, run_ids)
                now = monotonic()
                if entry := self._slots.acquire_slot(now):
                    return partial(self._start_executor, entry)
                self._condition.wait(self._slots.get_start_delay(now))
            connections.close_all()
            self._is_scheduling = False
            return None

    def _enqueue_runs(self, run_ids: list[int]) -> None:
        for batch in split_batches(run_ids):
            runs = _select_pending_runs().filter(pk__in=build_in_list(batch))
            case_counts = call_with_reconnect(partial(_read_case_counts, runs))
            with self._condition:
                for run_id, case_count in case_counts:
                    self._slots.enqueue_run(run_id, case_count, monotonic())

    def _start_executor(self, entry: ScheduledRun) -> None:
        """Start an executor in the slot that `entry` has acquired, or release the slot."""
        runs = _select_pending_runs().filter(pk=entry.run_id)
        try:
            is_claimed = call_with_reconnect(partial(_claim_run, entry.run_id))
            has_work = is_claimed or call_with_reconnect(runs.exists)
        except BaseException:
            self._release_slot(entry)
            raise
        with self._condition:
            if not has_work or self._shutdown_deadline is not None:
                self._release_slot(entry)
            elif is_claimed or entry.is_requeued:
                self._slots.mark_started(entry, monotonic())
                _start_daemon_thread(partial(self._run_executor, entry))
            else:
                # Another process has started this run, so unstarted runs take priority.
                self._slots.move_to_queue(entry, monotonic())

    def _release_slot(self, entry: ScheduledRun) -> None:
        with self._condition:
            self._slots.release_slot(entry, monotonic())
            self._wake_scheduler()

    def _run_executor(self, entry: ScheduledRun) -> None:
        run_id = entry.run_id
        try:
            if run_id not in self._pending_stop_reasons and (reason := self._execute_run(entry)):
                self._pending_stop_reasons[run_id] = reason
            if run_id in self._pending_stop_reasons:
                call_with_reconnect(
                    partial(_stop_shared_run, run_id, self._pending_stop_reasons[run_id])
                )
                del self._pending_stop_reasons[run_id], self._outage_counts[run_id]
        except DatabaseError:
            logger.debug("A run cannot be marked as stopped yet", exc_info=True)
        finally:
            connections.close_all()
            self._release_slot(entry)
            # An executor leaves reference cycles, and the CLI sets a high garbage collection
            # threshold.
            gc.collect()

    def _execute_run(self, entry: ScheduledRun) -> Error | None:
        """Execute the run, and return the reason if it must be stopped."""
        run_id = entry.run_id
        try:
            if run := call_with_reconnect(partial(_find_shared_run, run_id)):
                runtime = call_with_reconnect(partial(Runtime.from_run, run))
                # The executor opens its own connection, and database servers limit the connection
                # count.
                connections.close_all()
                with self._condition:
                    self._slots.mark_ready(entry, monotonic())
                with runtime:
                    runtime.execute_run(run, should_yield=partial(self._should_yield, entry))
        except ShutdownError, Run.DoesNotExist:
            pass
        except ApplicationError as error:
            # The stored plan or options are invalid, or a stored API key cannot be decrypted.
            is_key_error = error.code == "unreadable_secret"
            return {"type": "missing_key" if is_key_error else "exception", "message": str(error)}
        except DatabaseError as error:
            logger.error("A run could not use the database: %s", format_database_error(error))
            self._outage_counts[run_id] += 1
            if not is_transient_error(error) or self._outage_counts[run_id] >= _MAX_OUTAGE_COUNT:
                return _STORAGE_FAILED_ERROR
        except Exception:
            logger.exception("A run failed with an unexpected exception")
            return _INTERNAL_ERROR
        return None

    def _should_yield(self, entry: ScheduledRun) -> bool:
        if self._shutdown_deadline is None:
            with self._condition:
                return self._slots.try_preempt(entry, monotonic())
        if monotonic() > self._shutdown_deadline:
            raise ShutdownError
        return True


def list_pending_run_ids() -> list[int]:
    return list(_select_pending_runs().values_list("pk", flat=True))


def _select_pending_runs() -> QuerySet[Run]:
    """Select active shared runs that have a waiting chunk, or that only need to be completed."""
    chunks = Chunk.objects.filter(run=OuterRef("pk"))
    waiting_chunks = chunks.filter(state=Chunk.State.WAITING)
    busy_chunks = chunks.filter(state__in=(Chunk.State.LEASED, Chunk.State.AWAITING_ANSWERS))
    # Evaluated first, so that a long queue does not cost a subquery for each run.
    unstarted = Q(state=Run.State.QUEUED, remote=False)
    has_work = unstarted | Exists(waiting_chunks) | ~Exists(busy_chunks)
    return Run.objects.filter(has_work, state__in=Run.ACTIVE_STATES, owner_id="").order_by("pk")


def _read_case_counts(runs: QuerySet[Run]) -> list[tuple[int, int]]:
    return list(runs.values_list("pk", "case_count"))


def _claim_run(run_id: int) -> bool:
    """Mark a queued run as running. Return True in the one process whose update succeeds."""
    queued = Run.objects.filter(pk=run_id, state=Run.State.QUEUED, owner_id="")
    return bool(queued.update(state=Run.State.RUNNING))


def _start_daemon_thread(function: Callable[[], None]) -> None:
    threading.Thread(target=function, name="evalworks-scheduler", daemon=True).start()


def _find_shared_run(run_id: int) -> Run | None:
    return Run.objects.filter(pk=run_id, state__in=Run.ACTIVE_STATES, owner_id="").first()


def _stop_shared_run(run_id: int, reason: Error) -> None:
    if run := _find_shared_run(run_id):
        stop_run(run=run, reason=reason)


run_scheduler = RunScheduler()
