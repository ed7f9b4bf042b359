"""Retries of a call, and detection of a callee whose first calls all fail the same way."""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine.core.exceptions import CallError, Error, StopRunError
from engine.core.usage import Usage

MODEL_RETRIES, MODEL_TIMEOUT_SECONDS = 2, 120
MAX_BACKOFF_SECONDS = 30
# A call is not retried if its Retry-After exceeds this.
MAX_WAIT_SECONDS = 300
FAILURE_LIMIT = 20


def compute_max_jitter(retry_after: float) -> float:
    """Return an upper bound on the jitter that a retry adds to `retry_after`."""
    return min(retry_after / 4, 1)


@dataclass(frozen=True)
class RetryPolicy:
    retries: int
    backoff: float
    timeout: float | None
    # Setting it interrupts waits, so that a stopped run does not wait out a Retry-After.
    stopped: asyncio.Event = field(default_factory=asyncio.Event, compare=False, repr=False)

    def compute_delay(self, failure_count: int, retry_after: float | None) -> float:
        """Return the seconds before the next attempt, never less than `retry_after`."""
        if retry_after is not None:
            return retry_after + compute_max_jitter(retry_after) * random.uniform(0, 0.9)
        backoff = min(
            self.backoff * 2.0 ** (failure_count - 1), max(self.backoff, MAX_BACKOFF_SECONDS)
        )
        return backoff * random.uniform(1, 1.25)


@dataclass(slots=True)
class RetryResult[T]:
    """`error` is the last error. It is set if and only if no attempt succeeded."""

    value: T | None
    error: CallError | None
    attempt_count: int
    all_timed_out: bool
    failed_usage: list[Usage]


async def call_with_retries[T](
    call: Callable[[], Awaitable[T]], policy: RetryPolicy, on_error: Callable[[CallError], None]
) -> RetryResult[T]:
    """Call `call` until it succeeds or cannot be retried. StopRunError propagates."""
    attempt_count, all_timed_out = 0, True
    failed_usage: list[Usage] = []
    while True:
        attempt_count += 1
        try:
            return RetryResult(await call(), None, attempt_count, False, failed_usage)
        except CallError as error:
            on_error(error)
            all_timed_out = all_timed_out and error.error["type"] == "timeout"
            if error.usage is not None:
                failed_usage.append(error.usage)
            if (
                attempt_count > policy.retries
                or not error.retry
                or (error.wait or 0) > MAX_WAIT_SECONDS
            ):
                return RetryResult(None, error, attempt_count, all_timed_out, failed_usage)
            delay = policy.compute_delay(attempt_count, error.wait)
        with suppress(TimeoutError):
            async with asyncio.timeout(delay):
                await policy.stopped.wait()


class Callee(NamedTuple):
    """`name` is a judge's "provider/model". A run has only one target."""

    role: Literal["target", "judge"]
    name: str = ""


@dataclass(slots=True)
class _CallCounts:
    started: int = 0
    failed: int = 0
    error: Error | None = None
    is_decided: bool = False


class RepeatedFailureError(StopRunError):
    def __init__(self, callee: Callee, call_count: int, error: Error) -> None:
        message = f"The first {call_count:,} calls to the {callee.role} all failed."
        super().__init__("repeated_failure", f"{message} {error['message']}")
        self.callee = callee


class FailureMonitor:
    """Detects a callee whose first `limit` calls all fail with the same error.

    A call includes its retries. Calls are counted in start order, because errors usually arrive
    sooner than answers.
    """

    def __init__(self) -> None:
        self.limit = FAILURE_LIMIT
        # The run executor consumes these and decides whether to stop.
        self.detected: deque[RepeatedFailureError] = deque()
        self._counts: dict[Callee, _CallCounts] = defaultdict(_CallCounts)

    def start_call(self, callee: Callee) -> int:
        """Return the `call_index` to pass to `finish_call`."""
        counts = self._counts[callee]
        counts.started += 1
        return counts.started - 1

    def finish_call(self, callee: Callee, call_index: int, error: Error | None) -> None:
        """Record a call's outcome. A success (`error` is None) ends monitoring of `callee`."""
        counts = self._counts[callee]
        if counts.is_decided or (error and call_index >= self.limit):
            return
        if error is None or counts.error not in (None, error):
            counts.is_decided = True
            return
        counts.error = error
        counts.failed += 1
        if counts.failed == self.limit:
            counts.is_decided = True
            self.detected.append(RepeatedFailureError(callee, self.limit, error))
