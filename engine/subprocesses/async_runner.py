"""Runs async calls in the child process, on one event loop with individual timeouts.

Code that blocks the loop cannot be cancelled and delays every other call. SIGALRM fires whenever
the loop stalls: the other calls' deadlines are extended by the stall, and the blocking call is
interrupted at its own deadline. Like runner.py, this uses only the standard library and Python 3.9.
"""

from __future__ import annotations

import asyncio
import queue
import signal
import threading
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.subprocesses.runner import Channel, UserFunction

TICK_SECONDS = 0.05
STALL_SECONDS = 0.1
# Time allowed for `finally` blocks after a cancellation.
CLEANUP_SECONDS = 0.5
# No request has this ID. The parent kills a process that sends nothing for too long.
HEARTBEAT_ID = -1


class Job:
    def __init__(self, request: dict[str, Any]) -> None:
        self.request, self.is_expired = request, False
        self.deadline = float("inf")
        self.task: asyncio.Task[dict[str, Any]] | None = None


# Tasks inherit this, so it also identifies the job of a task that the function started.
CURRENT_JOB: ContextVar[Job | None] = ContextVar("current_job", default=None)


def _get_task_reply(task: asyncio.Task[dict[str, Any]]) -> dict[str, Any]:
    if task.cancelled():
        return {"raised": "CancelledError", "traceback": "Its task was cancelled."}
    return task.result()


class AsyncServer:
    def __init__(
        self,
        channel: Channel,
        function: UserFunction,
        loop: asyncio.AbstractEventLoop,
        requests: queue.Queue[Any],
    ) -> None:
        self._channel, self._function, self._loop = channel, function, loop
        self._jobs: set[Job] = set()
        self._last_tick = time.monotonic()
        self._is_timer_running = self.is_closed = False
        threading.Thread(target=self._receive_requests, args=(requests,), daemon=True).start()

    def _receive_requests(self, requests: queue.Queue[Any]) -> None:
        while (request := requests.get()) is not None:
            self._loop.call_soon_threadsafe(self._start_job, Job(request))
        self._loop.call_soon_threadsafe(self._stop_loop)

    def _stop_loop(self) -> None:
        if self._is_timer_running:
            signal.setitimer(signal.ITIMER_REAL, 0)
        self.is_closed = True
        self._loop.stop()

    def _start_job(self, job: Job) -> None:
        if job.request["timeout"] and not self._is_timer_running:
            self._is_timer_running = True
            signal.signal(signal.SIGALRM, self._handle_stall)
            self._check_deadlines()
        self._jobs.add(job)
        job.task = self._loop.create_task(self._run_job(job))
        job.task.add_done_callback(lambda task: self._finish_job(job, _get_task_reply(task)))

    async def _run_job(self, job: Job) -> dict[str, Any]:
        CURRENT_JOB.set(job)
        if timeout := job.request["timeout"]:
            job.deadline = time.monotonic() + timeout
        return await self._function.await_reply(lambda: self._function.start_call(job.request))

    def _finish_job(self, job: Job, reply: dict[str, Any]) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
            self._channel.send_reply(
                job.request["id"], **({"timed_out": True} if job.is_expired else reply)
            )

    def _check_deadlines(self) -> None:
        if self.is_closed:
            return
        now = self._last_tick = time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS + STALL_SECONDS, TICK_SECONDS)
        self._loop.call_later(TICK_SECONDS, self._check_deadlines)
        if self._jobs:
            self._channel.send_reply(HEARTBEAT_ID)
        for job in [job for job in self._jobs if now > job.deadline]:
            assert job.task
            if not job.is_expired:
                job.is_expired = True
                job.task.cancel()
            elif now > job.deadline + CLEANUP_SECONDS:
                self._finish_job(job, {})

    def _handle_stall(self, *_: object) -> None:
        """Handle SIGALRM. This runs inside the code that is blocking the loop."""
        now, blocking_job = time.monotonic(), CURRENT_JOB.get()
        stall_seconds, self._last_tick = now - self._last_tick, now
        for job in self._jobs - {blocking_job}:
            job.deadline += stall_seconds
        if self._channel.write_lock.locked() or not asyncio.current_task(self._loop):
            return
        if blocking_job and (blocking_job in self._jobs or blocking_job.is_expired):
            if now > blocking_job.deadline:
                blocking_job.is_expired = True
                raise asyncio.CancelledError
            self._channel.send_reply(HEARTBEAT_ID)
