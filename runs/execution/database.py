"""An executor's database thread, which keeps blocking queries off the event loop."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.db import Error as DatabaseError
from django.db import InterfaceError, OperationalError, connection, connections

from engine.runtime.throttling import TimeSlicer

logger = logging.getLogger(__name__)


# How long an operation is retried while PostgreSQL restarts. Unsaved answers stay in memory.
_RECONNECT_SECONDS = 60
# SQLSTATE prefixes: lost connection, idle transaction timeout, deadlock and server shutdown.
_TRANSIENT_SQLSTATES = ("08", "25P03", "40", "57P")
_APPLICATION_NAME = "evalworks executor"


class ShutdownError(Exception):
    """The process is shutting down and no longer waits for its executors."""


class DatabaseThread:
    def __init__(self) -> None:
        self._thread_pool = ThreadPoolExecutor(1, thread_name_prefix="evalworks-database")

    def submit_call[T](self, function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        try:
            return loop.run_in_executor(self._thread_pool, function, *arguments)
        except RuntimeError as error:  # Thread pools take no work once Python begins to exit.
            raise ShutdownError from error

    def close(self) -> None:
        with suppress(RuntimeError):
            self._thread_pool.submit(connections.close_all)
        self._thread_pool.shutdown()


class _OutageState(threading.local):
    # One deadline per thread. Otherwise each queued call would wait for the full timeout again.
    deadline: float | None = None


_outage = _OutageState()


def call_with_reconnect[T](operation: Callable[[], T]) -> T:
    """Call `operation`, and retry it after a transient PostgreSQL error. It must be idempotent."""
    if connection.vendor != "postgresql":
        return operation()
    while True:
        try:
            if connection.connection is None:
                _configure_connection()
            result = operation()
        except DatabaseError as error:
            if not is_transient_error(error) or connection.in_atomic_block:
                raise
            connection.close()
            if _outage.deadline is None:
                logger.warning(
                    "Lost the database, and will try again: %s", format_database_error(error)
                )
                _outage.deadline = time.monotonic() + _RECONNECT_SECONDS
            elif time.monotonic() > _outage.deadline:
                raise
            time.sleep(0.2)
        else:
            _outage.deadline = None
            return result


def is_transient_error(error: DatabaseError) -> bool:
    """Return whether `error` means an unavailable or busy database, not a rejected statement."""
    if connection.vendor != "postgresql":
        return getattr(error.__cause__, "sqlite_errorname", "").startswith("SQLITE_BUSY")
    if state := getattr(error.__cause__, "sqlstate", None):
        return bool(state.startswith(_TRANSIENT_SQLSTATES))
    return isinstance(error, OperationalError | InterfaceError)


def format_database_error(error: Exception) -> str:
    """Return the first line of `error`. Later lines can quote the row that was being written."""
    return str(error).strip().partition("\n")[0]


def get_stall_timeout() -> float:
    """Return the seconds that an idle transaction may hold locks.

    The timeout is shorter than a lease, so that blocked executors can still renew in time.
    """
    return float(settings.EVALWORKS_LEASE_SECONDS / 3)


def terminate_stalled_transactions() -> None:
    """Terminate executor sessions that have stalled inside a transaction.

    PostgreSQL's own timeouts miss a client that froze during a COPY or a protocol message.
    """
    if connection.vendor != "postgresql":
        return
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE datname = current_database() AND usename = session_user"
            " AND starts_with(application_name, %s) AND wait_event_type = 'Client'"
            " AND xact_start IS NOT NULL AND state_change < now() - make_interval(secs => %s)",
            [_APPLICATION_NAME, get_stall_timeout()],
        )


def _configure_connection() -> None:
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT set_config('application_name', %s, false),"
            " set_config('idle_in_transaction_session_timeout', %s, false)",
            [f"{_APPLICATION_NAME} {os.getpid()}", f"{get_stall_timeout() * 1000:.0f}"],
        )


class Batcher[Item, T]:
    """Passes items to `handler` in batches of all that arrived during the previous batch."""

    def __init__(
        self,
        database: DatabaseThread,
        handler: Callable[[Sequence[Item]], T],
        time_slicer: TimeSlicer | None = None,
    ) -> None:
        """Create a batcher.

        With `time_slicer`, a batch waits for the queued tasks, so it is larger.
        """
        self._database, self._handler, self._time_slicer = database, handler, time_slicer
        self._items: list[Item] = []
        self._waiters: list[asyncio.Future[T]] = []
        self._task: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._items)

    def add_item(self, item: Item) -> None:
        self._items.append(item)
        if self._task is None:
            self._task = asyncio.create_task(self._drain_items())
        elif self._task.done():
            self._task.result()

    def submit_item(self, item: Item) -> asyncio.Future[T]:
        """Add `item`, and return a future for the handler's result for its batch."""
        self.add_item(item)
        waiter: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        return waiter

    async def flush(self) -> None:
        if self._task:
            await asyncio.shield(self._task)

    async def _drain_items(self) -> None:
        """Process batches until none is left.

        A failed task is kept, so later calls raise its error.
        """
        while self._items:
            if self._time_slicer:
                await self._time_slicer.yield_to_waiters()
            items, waiters, self._items, self._waiters = self._items, self._waiters, [], []
            try:
                result = await self._database.submit_call(self._handler, items)
            except Exception as error:
                for waiter in (*waiters, *self._waiters):
                    if not waiter.done():
                        waiter.set_exception(error)
                raise
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(result)
        self._task = None
