"""Notifies executors that a shared run has work. The database is the only source of truth."""

import logging
import threading
from collections.abc import Callable

from django.conf import settings
from django.db import connection, transaction

from runs.models import Run
lazy from runs.execution.scheduler import run_scheduler

logger = logging.getLogger(__name__)

_PUBLISH_FAILED_MESSAGE = (
    "The broker failed (%s), but workers will find the run. Try `evalworks doctor`."
)


class _BrokerPublisher:
    """Publishes run IDs from a background thread, so that no request waits for the broker."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._pending_run_ids: set[int] = set()
        self._thread: threading.Thread | None = None
        self.send_message: Callable[[int], object] | None = None

    def publish_run(self, run_id: int) -> None:
        with self._condition:
            self._pending_run_ids.add(run_id)
            self._condition.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._publish_pending_runs, daemon=True)
                self._thread.start()

    def _publish_pending_runs(self) -> None:
        is_failing = False
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending_run_ids)
                batch, self._pending_run_ids = self._pending_run_ids, set()
            try:
                for run_id in sorted(batch):
                    assert self.send_message, "register_sender() was not called"
                    self.send_message(run_id)
                is_failing = False
            except Exception as error:
                if not is_failing:
                    # Log only the exception type, because the message can contain the broker URL.
                    logger.warning(_PUBLISH_FAILED_MESSAGE, type(error).__name__)
                is_failing = True


_publisher = _BrokerPublisher()


def register_sender(send_message: Callable[[int], object]) -> None:
    """Register the function that sends a run ID to the broker. A background thread calls it."""
    _publisher.send_message = send_message


def enqueue_run(run_id: int, *other_run_ids: int) -> None:
    """Notify the Celery workers, or this process if there is no broker, without blocking.

    Workers find `other_run_ids` in the database, so a sweep sends one message for any queue length.
    """
    if settings.EVALWORKS_BROKER_URL:
        _publisher.publish_run(run_id)
    else:
        run_scheduler.submit_runs(run_id, *other_run_ids)


def dispatch_run(run: Run) -> None:
    """Enqueue a shared run on commit. Without this call, it waits for the next sweep."""
    transaction.on_commit(lambda: enqueue_run(run.pk))


def get_broker_warning() -> str | None:
    """Return a warning if a broker is used with SQLite, where a worker may open another file."""
    if not settings.EVALWORKS_BROKER_URL or connection.vendor == "postgresql":
        return None
    return (
        f"The database is the file {connection.settings_dict['NAME']}, so runs will wait unless "
        "the server and every worker share this machine and this EVALWORKS_HOME. "
        "Set EVALWORKS_DATABASE_URL to PostgreSQL, or unset EVALWORKS_BROKER_URL."
    )
