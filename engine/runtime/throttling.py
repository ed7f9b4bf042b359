"""Adaptive concurrency limiting per model or URL, and time slicing of the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import perf_counter
from weakref import WeakSet

from engine.runtime.retries import MAX_WAIT_SECONDS, compute_max_jitter

RETRY_HEADROOM = 2
# The window increase per success. It decays while slowing down helps, and grows otherwise.
INITIAL_GAIN, GAIN_DECAY, GAIN_INCREMENT = 0.3, 0.9, 0.5
# Additional gain per consecutive success since the last 429, to accelerate recovery.
STREAK_GAIN = 0.005
DEFAULT_PAUSE_SECONDS = 1

# The maximum time that the event loop works before it polls its sockets again.
_SLICE_SECONDS = 0.003
_WAKE_BATCH_SIZE = 16

WaiterQueue = deque[asyncio.Future[None]]


class AdaptiveLimiter:
    """Limits concurrent calls to one model or URL. Use `async with` around each attempt.

    Each 429 shrinks the window by one call and each success grows it by a fraction. A throttled
    call is retried ahead of the others, and only when the window has headroom, so under a real
    limit it succeeds and new calls do the probing. If it is throttled again, the 429s have another
    cause and the window grows faster. `check_not_stopped` raises once no attempt may start.
    """

    def __init__(self, concurrency: int, check_not_stopped: Callable[[], None]) -> None:
        self._max_window, self._check_not_stopped = concurrency, check_not_stopped
        self._window: float = concurrency
        self._in_flight = 0
        self._gain, self._success_streak = INITIAL_GAIN, 0
        self._pause_timer: asyncio.TimerHandle | None = None
        self._consecutive_pauses = 0
        self._has_succeeded = False
        self._new_waiters: WaiterQueue = deque()
        self._retry_waiters: WaiterQueue = deque()
        # A call is identified by its task, which makes all of its attempts.
        self._throttled_tasks: WeakSet[asyncio.Task[object]] = WeakSet()
        self._is_throttled = False

    async def __aenter__(self) -> None:
        self._check_not_stopped()
        if self._is_throttled and asyncio.current_task() in self._throttled_tasks:
            await self._wait_for_slot(is_retry=True)
        elif (
            self._in_flight + 1 > self._window
            or self._pause_timer
            or self._new_waiters
            or self._retry_waiters
        ):
            await self._wait_for_slot(is_retry=False)
        else:
            self._in_flight += 1

    async def __aexit__(self, error_type: object, error: object, traceback: object) -> None:
        self._in_flight -= 1
        if error_type is None:
            self._has_succeeded = True
            if self._is_throttled:
                self._record_success()
        if self._new_waiters or self._retry_waiters:
            self._wake_waiters()

    def record_rate_limit(self, retry_after: float | None) -> None:
        """Record that this attempt received HTTP 429, with an optional `retry_after`."""
        if task := asyncio.current_task():
            if task in self._throttled_tasks:
                self._gain = min(self._gain + GAIN_INCREMENT, 1)
            self._throttled_tasks.add(task)
        self._is_throttled, self._success_streak = True, 0
        if self._window >= 2:
            self._window -= 1
        elif not self._pause_timer and (
            retry_after or (retry_after is None and self._has_succeeded)
        ):
            # Pause long enough for the throttled call to be retried first.
            retry_after = min(retry_after or DEFAULT_PAUSE_SECONDS, MAX_WAIT_SECONDS)
            self._pause_timer = asyncio.get_running_loop().call_later(
                retry_after + compute_max_jitter(retry_after), self._resume_calls
            )
            self._has_succeeded = False

    def wake_all(self) -> None:
        """Wake every waiting call, so that it sees that the session has stopped."""
        while queue := self._retry_waiters or self._new_waiters:
            self._assign_slot(queue.popleft())

    def _resume_calls(self) -> None:
        # If pausing does not help, making one call at a time would only prolong the failure.
        self._window = min(max(self._window, 2**self._consecutive_pauses), self._max_window)
        self._pause_timer, self._consecutive_pauses = None, self._consecutive_pauses + 1
        self._wake_waiters()

    def _record_success(self) -> None:
        self._success_streak, self._consecutive_pauses = self._success_streak + 1, 0
        gain = self._success_streak * STREAK_GAIN
        if (task := asyncio.current_task()) and task in self._throttled_tasks:
            self._throttled_tasks.remove(task)
            self._gain *= GAIN_DECAY
        else:
            gain += self._gain
        # Grow the window only when it is full: otherwise a larger one is untested.
        if self._new_waiters or self._retry_waiters:
            self._window = min(self._window + gain, self._max_window)
        self._is_throttled = self._window < self._max_window or bool(self._throttled_tasks)

    async def _wait_for_slot(self, *, is_retry: bool) -> None:
        waiter = asyncio.get_running_loop().create_future()
        if is_retry:
            # The most recently throttled call is the most likely to be on its last attempt.
            self._retry_waiters.appendleft(waiter)
        else:
            self._new_waiters.append(waiter)
        self._wake_waiters()
        try:
            await waiter
            self._check_not_stopped()
        except BaseException:
            if waiter.done() and not waiter.cancelled():
                self._in_flight -= 1
            self._wake_waiters()
            raise

    def _wake_waiters(self) -> None:
        while not self._pause_timer and (queue := self._retry_waiters or self._new_waiters):
            headroom = RETRY_HEADROOM if self._retry_waiters else 0
            if self._in_flight and self._in_flight + 1 + headroom > self._window:
                return
            self._assign_slot(queue.popleft())

    def _assign_slot(self, waiter: asyncio.Future[None]) -> None:
        if not waiter.cancelled():
            self._in_flight += 1
            waiter.set_result(None)


class TimeSlicer:
    """Splits CPU work into time slices, to keep it out of the reported latency.

    Responses arrive in bursts. If the event loop graded a whole burst at once, responses that
    arrived meanwhile would wait unread, and that wait would count as target latency.
    """

    def __init__(self) -> None:
        self._waiters: WaiterQueue = deque()
        # Waiters that were woken after the slice expired. They keep their order and go first.
        self._priority_waiters: WaiterQueue = deque()
        # None until a task starts the next slice.
        self._slice_deadline: float | None = None
        self._is_scheduled = self._is_flushing = False

    async def wait_for_slice(self) -> None:
        """Wait for a time slice before CPU work. Return immediately during the current slice."""
        queue = self._waiters
        while (
            self._slice_deadline is not None
            and perf_counter() >= self._slice_deadline
            and not self._is_flushing
        ):
            await _enqueue_waiter(queue)
            queue = self._priority_waiters
        if self._slice_deadline is None:
            self._slice_deadline = perf_counter() + _SLICE_SECONDS
            self._schedule_next_slice()

    async def yield_to_waiters(self) -> None:
        """Wait until all current waiters have run."""
        if self._waiters or self._priority_waiters:
            await _enqueue_waiter(self._waiters)

    async def flush_waiters(self) -> None:
        """Release all waiters now, so that no response is lost if they are cancelled next."""
        self._is_flushing = True
        try:
            self._wake_waiters(len(self._priority_waiters) + len(self._waiters))
            await asyncio.sleep(0)
        finally:
            self._is_flushing = False

    def _schedule_next_slice(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            # Leave one loop iteration free, to send requests and to time responses.
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_soon, self._start_next_slice)

    def _start_next_slice(self) -> None:
        self._slice_deadline, self._is_scheduled = None, False
        self._wake_waiters(_WAKE_BATCH_SIZE)
        if self._waiters or self._priority_waiters:
            self._schedule_next_slice()

    def _wake_waiters(self, max_count: int) -> None:
        while max_count and (queue := self._priority_waiters or self._waiters):
            max_count -= 1
            if not (waiter := queue.popleft()).done():
                waiter.set_result(None)


def _enqueue_waiter(queue: WaiterQueue) -> asyncio.Future[None]:
    queue.append(waiter := asyncio.get_running_loop().create_future())
    return waiter
