"""The pool of child processes that runs one user function.

Calls share a process unless one of them could terminate the others. Sync code with a timeout gets a
process per concurrent call, since only killing the process stops it. After a crash, calls are
spread over several processes.
"""

import asyncio
import json
import math
import os
import re
import shutil
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, Self, TypedDict

import orjson
from pydantic import AfterValidator

from engine.core.exceptions import (
    CallError,
    FieldPath,
    InvalidInputError,
    InvalidValueError,
    Problem,
    UnavailableError,
)
from engine.core.spec import Text
from engine.core.text import sanitize_text, to_printable, truncate_text
from engine.runtime.http import MAX_REPLY_BYTES
from engine.runtime.session import CallSession

_INTERPRETER_PATHS = ("Scripts/python.exe", "python.exe") if os.name == "nt" else ("bin/python",)
_PROJECT_ROOT = Path(__file__).resolve().parents[2]
_RUNNER_PATH = Path(__file__).with_name("runner.py")
_EXIT_SECONDS = 3
_POLL_SECONDS = 0.2
# How long after a timeout a process that enforces its own timeouts may send nothing.
_GRACE_SECONDS = 2
FUNCTION_REFERENCE = re.compile(r"(?:[\w.]+|.+\.py):[^\W\d][\w.]*")
_MAX_TRACEBACKS_PER_ERROR = 3
_PROCESS_COUNT_AFTER_CRASH = 8
_SIGKILL_RETURN_CODE = -9


class ChildReply(TypedDict, total=False):
    """The outcome of one request. Each group of keys excludes the others."""

    # The function was imported. True if the process can cancel a single call.
    can_cancel: bool
    # The function returned `value` after `ms` milliseconds.
    value: Any
    ms: float
    # The function raised. `raised` is the exception's type and location.
    raised: str
    traceback: str
    # Why the return value is not JSON.
    unsendable: str
    too_large: bool
    # The call timed out. `killed` is set if the process had to be killed.
    timed_out: bool
    killed: bool
    # The process exited with this return code.
    died: int | None


def find_interpreter(suite_directory: Path, configured: str | None = None) -> str:
    """Return the user's interpreter, whose packages are separate from those of Evalworks.

    A relative `configured` path is resolved against `suite_directory`.
    """
    if configured:
        return (
            str(suite_directory / Path(configured).expanduser())
            if Path(configured).name != configured
            else configured
        )
    if env_interpreter := os.environ.get("EVALWORKS_PYTHON"):
        return env_interpreter
    for prefix in _iter_environment_prefixes(suite_directory):
        for relative_path in _INTERPRETER_PATHS:
            if prefix and (python := Path(prefix, relative_path)).is_file():
                return str(python)
    path = build_child_environment().get("PATH")
    return shutil.which("python3", path=path) or shutil.which("python", path=path) or "python3"


def _iter_environment_prefixes(suite_directory: Path) -> Iterator[str | Path | None]:
    conda = os.environ.get("CONDA_PREFIX")
    yield os.environ.get("VIRTUAL_ENV")
    # Conda activates `base` in every shell, so a .venv takes precedence over it.
    if os.environ.get("CONDA_DEFAULT_ENV") != "base":
        yield conda
    yield from (suite_directory / ".venv", Path.cwd() / ".venv", conda)


def build_child_environment() -> dict[str, str]:
    """Return this process's environment without the server's settings and secrets."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("EVALWORKS_")}
    if env.get("DJANGO_SETTINGS_MODULE", "").startswith("evals_project."):
        del env["DJANGO_SETTINGS_MODULE"]
    # uvx puts the environment that it made for Evalworks first on the PATH.
    prefix = Path(sys.prefix)
    if "PATH" in env and (
        prefix.parent.name.startswith("archive-v") or (prefix / "uv-receipt.toml").exists()
    ):
        entries = env["PATH"].split(os.pathsep)
        env["PATH"] = os.pathsep.join(entry for entry in entries if Path(entry).parent != prefix)
    return env


def _get_import_directories(suite_directory: Path) -> list[str]:
    working_directory = Path.cwd()
    return (
        [str(suite_directory)]
        if working_directory in (suite_directory, _PROJECT_ROOT)
        else [str(suite_directory), str(working_directory)]
    )


class ChildProcess:
    """The parent's handle to one child process."""

    def __init__(self, process: asyncio.subprocess.Process, liveness_fd: int) -> None:
        self._process, self._liveness_fd, self._request_ids = process, liveness_fd, count(1)
        self._pending_replies: dict[int, asyncio.Future[ChildReply]] = {}
        self._last_message_time = 0.0
        self.is_alive = True
        # The current and maximum number of callers. A retired process accepts no new callers.
        self.caller_count, self.capacity, self.is_retired = 0, 0, False
        # Whether the process can cancel one call and keep the others running.
        self.can_cancel = False
        # Resolves to the runner's reply once importing the function has succeeded or failed.
        self.load_reply = self._register_request(0)
        self.exit_task = asyncio.create_task(self._watch_process())

    @classmethod
    async def start_process(cls, python: str, function: str, suite_directory: Path) -> Self:
        read_fd, write_fd = os.pipe()
        try:
            process = await asyncio.create_subprocess_exec(
                *(python, "-u", str(_RUNNER_PATH), function, str(MAX_REPLY_BYTES), str(read_fd)),
                *_get_import_directories(suite_directory),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=build_child_environment(),
                limit=MAX_REPLY_BYTES + 100,
                pass_fds=[read_fd] if sys.platform == "linux" else [],
                # Ctrl-C must reach only the command, which then terminates its children.
                start_new_session=True,
            )
        except BaseException as error:
            os.close(write_fd)
            if not isinstance(error, OSError):
                raise
            message = "Python could not be started. Set EVALWORKS_PYTHON to your interpreter."
            raise UnavailableError("not_allowed", message, detail=f"{python}: {error}") from None
        finally:
            os.close(read_fd)
        return cls(process, write_fd)

    async def call_function(
        self, first_argument: Any, keywords: dict[str, Any], timeout: float | None
    ) -> ChildReply:
        assert self._process.stdin
        if not self.is_alive or self._process.stdin.is_closing():
            self.kill_process_group()
            return {"died": self._process.returncode}
        request_id = next(self._request_ids)
        request = {
            "id": request_id,
            "first_argument": first_argument,
            "keywords": keywords,
            "is_exclusive": self.capacity == 1,
            "timeout": timeout if self.can_cancel else None,
        }
        self._process.stdin.write(orjson.dumps(request) + b"\n")
        reply, sent_at = self._register_request(request_id), monotonic()
        while timeout and not reply.done():
            timeout_seconds = timeout + _GRACE_SECONDS if self.can_cancel else timeout
            deadline = max(sent_at, self._last_message_time) + timeout_seconds
            if (remaining_seconds := deadline - monotonic()) > 0:
                await asyncio.wait([reply], timeout=remaining_seconds)
            else:
                self.kill_process_group()
                self._resolve_pending({"timed_out": True, "killed": True})
        return await reply

    def kill_process_group(self) -> None:
        if self.is_alive:
            self.is_alive = False
            with suppress(ProcessLookupError, PermissionError):
                if sys.platform == "win32":
                    self._process.kill()
                else:
                    os.killpg(self._process.pid, signal.SIGKILL)

    async def close(self) -> None:
        assert self._process.stdin
        if not self._pending_replies:
            self._process.stdin.close()
            await asyncio.wait([self.exit_task], timeout=_EXIT_SECONDS)
        self.kill_process_group()
        await self.exit_task

    def _register_request(self, request_id: int) -> asyncio.Future[ChildReply]:
        self._pending_replies[request_id] = asyncio.get_running_loop().create_future()
        return self._pending_replies[request_id]

    async def _watch_process(self) -> None:
        """Poll for the process's exit. EOF is not reliable, as a fork may keep the pipe open."""
        assert self._process.stdin
        reader_task = asyncio.create_task(self._read_replies())
        try:
            while not reader_task.done() and self._process.returncode is None:
                await asyncio.wait([reader_task], timeout=_POLL_SECONDS)
            self.is_retired = True
            # Wait for the last replies and the exit status.
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await asyncio.gather(reader_task, self._process.wait(), return_exceptions=True)
        finally:
            reader_task.cancel()
            self.kill_process_group()
            os.close(self._liveness_fd)
            self._process.stdin.close()
            self._resolve_pending({"died": self._process.returncode})

    async def _read_replies(self) -> None:
        assert self._process.stdout
        while (line := await self._process.stdout.readline()).endswith(b"\n"):
            # A sitecustomize module may have printed before the runner redirected standard output.
            if line.startswith(b"evalworks "):
                self._last_message_time = monotonic()
                _, request_id, text = line.split(b" ", 2)
                waiter = self._pending_replies.pop(int(request_id), None)
                if waiter and not waiter.done():
                    waiter.set_result(_parse_reply(text))

    def _resolve_pending(self, reply: ChildReply) -> None:
        while self._pending_replies:
            if not (waiter := self._pending_replies.popitem()[1]).done():
                waiter.set_result(reply)


def _parse_reply(text: bytes) -> ChildReply:
    try:
        # Not orjson, which rejects a whole reply over one lone surrogate.
        reply: ChildReply = json.loads(text)
    except ValueError, RecursionError:
        return {"too_large": True}
    return reply


def _validate_reference(text: str) -> str:
    if not FUNCTION_REFERENCE.fullmatch(text):
        raise InvalidValueError(
            "Must be module:function or path/to/file.py:function.",
            code="invalid_function_reference",
        )
    return text


FunctionName = Annotated[Text, AfterValidator(_validate_reference)]


class ProcessPool:
    def __init__(
        self, function: str, session: CallSession, timeout: float | None, interpreter: str | None
    ) -> None:
        self._function, self._session = function, session
        self._timeout, self._interpreter = timeout, interpreter
        self._children: list[ChildProcess] = []
        self._conversations: dict[str | None, ChildProcess] = {}
        self._semaphore = asyncio.Semaphore(session.options.concurrency)
        # Concurrent calls per process. It only decreases, after a timeout or a crash.
        self._capacity = session.options.concurrency
        self._starting_count = 0
        self._changed = asyncio.Event()
        self._start_error: UnavailableError | None = None
        self._traceback_counts: Counter[str] = Counter()

    @classmethod
    def get_shared(
        cls, function: str, session: CallSession, timeout: float | None, interpreter: str | None
    ) -> ProcessPool:
        key = (cls.__name__, function, timeout, interpreter)
        return session.get_resource(key, lambda: cls(function, session, timeout, interpreter))

    async def load_function(self, field: FieldPath) -> None:
        """Import the function now, and keep the process for the first call."""
        try:
            async with self._acquire_child():
                pass
        except UnavailableError as error:
            last_line = self._session.mask_secrets(error.detail).strip().rpartition("\n")[2]
            message = f"{error} {truncate_text(sanitize_text(last_line), 300)}".strip()
            raise InvalidInputError([Problem(message, field, code=error.error["type"])]) from None

    @asynccontextmanager
    async def pin_conversation(self, session_id: str) -> AsyncIterator[None]:
        """Pin the calls of `session_id` to one process, where the function may keep state."""
        async with self._acquire_child() as child:
            self._conversations[session_id] = child
            try:
                yield
            finally:
                del self._conversations[session_id]

    async def call_function(self, first_argument: Any, keywords: dict[str, Any]) -> ChildReply:
        """Return a reply with `value` and `ms`, or `unsendable`. Raise any EvaluationError."""
        if child := self._conversations.get(keywords.get("session_id")):
            return await self._call_child(child, first_argument, keywords)
        self._session.check_not_stopped()
        async with self._acquire_child() as child:
            return await self._call_child(child, first_argument, keywords)

    async def aclose(self) -> None:
        await asyncio.gather(*(child.close() for child in self._children))

    async def _call_child(
        self, child: ChildProcess, first_argument: Any, keywords: dict[str, Any]
    ) -> ChildReply:
        self._session.check_not_stopped()
        try:
            reply = await child.call_function(first_argument, keywords, self._timeout)
        except asyncio.CancelledError:
            child.is_retired = True
            raise
        if "raised" in reply:
            self._log_traceback(reply)
            raise CallError("exception", f"{self._function} raised an exception or exited.")
        if "timed_out" in reply:
            # Cancelling does not stop the threads and processes that the call started.
            child.is_retired = True
            if "killed" in reply:
                self._capacity = 1
            message = f"{self._function} did not return within {self._timeout:g} s."
            raise CallError("timeout", message)
        if "died" in reply:
            # SIGKILL may mean out of memory, which more processes would make worse.
            if reply["died"] != _SIGKILL_RETURN_CODE:
                capacity = math.ceil(self._session.options.concurrency / _PROCESS_COUNT_AFTER_CRASH)
                self._capacity = min(self._capacity, capacity)
            message = f"The Python process exited while {self._function} was running."
            raise CallError("process_died", message, detail=f"Exit status {reply['died']}.")
        if "too_large" in reply:
            limit = f"the limit of {MAX_REPLY_BYTES // 10**6} MB, or too deeply nested"
            raise CallError(
                "too_large", f"The function's return value is over {limit}.", retry=False
            )
        return reply

    @asynccontextmanager
    async def _acquire_child(self) -> AsyncIterator[ChildProcess]:
        async with self._semaphore:
            child = await self._get_available_child()
            child.caller_count += 1
            try:
                yield child
            finally:
                child.caller_count -= 1
                if child.is_retired and not child.caller_count:
                    child.kill_process_group()
                self._notify_waiters()

    async def _get_available_child(self) -> ChildProcess:
        while True:
            for child in self._children:
                if child.is_alive and not child.is_retired and child.caller_count < child.capacity:
                    return child
            if self._start_error:
                raise self._start_error.with_traceback(None)
            # Other processes become free while one starts, so fast functions need few processes.
            if self._starting_count >= ((os.cpu_count() or 1) if self._capacity == 1 else 1):
                await self._changed.wait()
                continue
            self._starting_count += 1
            try:
                return await self._start_child()
            except UnavailableError as error:
                self._start_error = error
                raise
            finally:
                self._starting_count -= 1
                self._notify_waiters()

    def _notify_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def _start_child(self) -> ChildProcess:
        if self._session.suite_directory is None:
            message = "Python code runs only from its suite file, with `evalworks run FILE`."
            raise UnavailableError("not_allowed", message)
        directory = self._session.suite_directory.absolute()
        python = find_interpreter(directory, self._interpreter)
        child = await ChildProcess.start_process(python, self._function, directory)
        self._children = [
            *(process for process in self._children if not process.exit_task.done()),
            child,
        ]
        try:
            reply = await child.load_reply
        except asyncio.CancelledError:
            child.kill_process_group()
            raise
        if "can_cancel" not in reply:
            if "raised" in reply:
                self._log_traceback(reply)
            traceback_text = reply.get(
                "traceback", "The process exited immediately. Python 3.9 or later is required."
            )
            last_line = traceback_text.strip().rpartition("\n")[2]
            message = f"{self._function} could not be imported."
            raise UnavailableError("exception", message, detail=f"With {python}: {last_line}")
        child.can_cancel = reply["can_cancel"]
        if self._timeout and not child.can_cancel:
            self._capacity = 1
        child.capacity = self._capacity
        return child

    def _log_traceback(self, reply: ChildReply) -> None:
        """Log the traceback of `reply` to the terminal. It is never stored."""
        session = self._session
        self._traceback_counts[reply["raised"]] += 1
        if session.log and (
            session.verbose or self._traceback_counts[reply["raised"]] <= _MAX_TRACEBACKS_PER_ERROR
        ):
            lines = sanitize_text(session.mask_secrets(reply["traceback"])[-8000:]).splitlines()
            text = "\n".join(map(to_printable, lines))
            session.log(f"In {self._function}:\n{text}")
