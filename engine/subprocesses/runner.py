"""The child process: calls one function for each JSON line that it receives.

It runs in the user's interpreter, so it uses only the standard library and Python 3.9.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import faulthandler
import importlib
import importlib.util
import inspect
import json
import os
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import Any
from uuid import UUID

MAX_THREADS = 1024
EXIT_SECONDS = 2
IS_IN_CALL = ContextVar("is_in_call", default=False)


class Channel:
    """Redirects standard input and output, so that user code cannot corrupt the protocol."""

    def __init__(self, limit: int) -> None:
        self.requests = os.fdopen(os.dup(0), "rb", buffering=1 << 16)
        self._replies = os.fdopen(os.dup(1), "wb")
        self._limit, self.write_lock = limit, threading.Lock()
        # Terminate any partial line that a sitecustomize module printed.
        self._replies.write(b"\n")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def send_reply(self, request_id: int, **reply: Any) -> None:
        try:
            line = json.dumps(reply, default=to_json_value)
        except BaseException:
            line = json.dumps({"unsendable": traceback.format_exc(limit=0)[-2000:]})
        if len(line) > self._limit:
            line = json.dumps({"too_large": True})
        with self.write_lock:
            self._replies.write(f"evalworks {request_id} {line}\n".encode())
            self._replies.flush()


class CaseFields(dict[str, Any]):
    """`case["id"]` and `case.id` both work."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"A case has no field {name!r}.")
        return self[name]


def to_json_value(value: Any) -> Any:
    """Convert common return types to JSON. Never use repr, which would be scored as text."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, (date, UUID, Path)):
        return str(value)
    if isinstance(value, set):
        return list(value)
    raise TypeError(f"A {type(value).__name__} is not a JSON value.")


def import_file(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_function(reference: str, directories: list[str]) -> Callable[..., Any]:
    module, _, name = reference.rpartition(":")
    sys.path[:0] = directories
    target: Any
    if module.endswith(".py"):
        files = [Path(directory, module) for directory in directories]
        file = next(filter(Path.exists, files), files[0])
        sys.path.insert(0, str(file.parent))
        # A file named token.py or queue.py must not replace the loaded module of that name.
        target = import_file(f"_{file.stem}_" if file.stem in sys.modules else file.stem, file)
    else:
        target = importlib.import_module(module)
    for part in name.split("."):
        target = getattr(target, part)
    if not callable(target):
        raise TypeError(f"{reference} is not a function.")
    return target  # type: ignore[no-any-return]


def build_error_reply(error: BaseException) -> dict[str, str]:
    """Build a reply with the user's frames only. `raised` is the error's type and location."""
    report = traceback.TracebackException.from_exception(error)
    internal_paths = (str(Path(__file__).parent), importlib.__file__, "<frozen importlib")
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith(internal_paths)
    ]
    location = [(frame.filename, frame.lineno) for frame in report.stack[-1:]]
    text = "".join(report.format())[-100_000:]
    return {"raised": f"{type(error).__name__} {location}", "traceback": text}


class UserFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        try:
            signature = inspect.signature(function)
        except ValueError:
            signature = inspect.signature(lambda first: None)
        try:
            signature.bind_partial(None)
        except TypeError:
            raise TypeError("The function must take a first, positional argument.") from None
        # The first parameter gets the input, whatever its name.
        self._first_parameter, *rest = signature.parameters.values()
        self._has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in rest)
        self._parameter_names = {
            parameter.name for parameter in rest if parameter.kind is not parameter.VAR_POSITIONAL
        }

    def start_call(self, request: dict[str, Any]) -> Any:
        IS_IN_CALL.set(True)
        keywords = {
            name: CaseFields(value) if name == "case" else value
            for name, value in request["keywords"].items()
            if name in self._parameter_names
            or (self._has_var_keyword and name != self._first_parameter.name)
        }
        return self._function(request["first_argument"], **keywords)

    async def await_reply(self, start: Callable[[], Any]) -> dict[str, Any]:
        started = time.perf_counter()
        try:
            return {"value": await start(), "ms": (time.perf_counter() - started) * 1000}
        except BaseException as error:
            return build_error_reply(error)


def run_forever(loop: asyncio.AbstractEventLoop, until: Callable[[], bool] = lambda: False) -> None:
    """Run `loop`, restarting it when SystemExit or KeyboardInterrupt in a task stops it."""
    while not until():
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def serve_sync(
    channel: Channel,
    function: UserFunction,
    loop: asyncio.AbstractEventLoop,
    requests: queue.Queue[Any],
) -> None:
    threads, loop_started = ThreadPoolExecutor(MAX_THREADS), threading.Lock()

    def call_function(request: dict[str, Any]) -> dict[str, Any]:
        started = time.perf_counter()
        try:
            reply = {"value": (value := function.start_call(request))}
        except BaseException as error:
            return build_error_reply(error)
        # An async function behind a plain decorator.
        if inspect.isawaitable(value):
            if loop_started.acquire(blocking=False):
                threading.Thread(target=run_forever, args=(loop,), daemon=True).start()
            reply = asyncio.run_coroutine_threadsafe(
                function.await_reply(lambda: value), loop
            ).result()
        return {**reply, "ms": (time.perf_counter() - started) * 1000}

    def handle_request(request: dict[str, Any]) -> None:
        channel.send_reply(request["id"], **call_function(request))

    while (request := requests.get()) is not None:
        # Run on the importing thread, where signals and SQLite connections work.
        if request["is_exclusive"]:
            handle_request(request)
        else:
            threads.submit(handle_request, request)


def read_requests(channel: Channel, requests: queue.Queue[Any]) -> None:
    for line in channel.requests:
        if line.endswith(b"\n"):
            requests.put(json.loads(line))
    # The parent has finished or died. Give exit handlers time to flush.
    requests.put(None)
    time.sleep(EXIT_SECONDS)
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def kill_on_parent_exit(liveness_fd: int) -> None:
    """Make the kernel kill the process group when the pipe closes, even if C holds the GIL."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(liveness_fd, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(liveness_fd, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(liveness_fd, fcntl.F_SETFL, os.O_ASYNC)


def patch_os_exit() -> None:
    """Make os._exit inside a call end only that call, not the whole process."""
    original_exit, pid = os._exit, os.getpid()

    def exit_call(status: int) -> None:
        if IS_IN_CALL.get() and os.getpid() == pid:
            raise SystemExit(status)
        original_exit(status)

    os._exit = exit_call  # type: ignore[assignment]


def main() -> None:
    reference, limit, liveness_fd, *directories = sys.argv[1:]
    del sys.argv[1:]
    runner_directory = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != runner_directory.resolve()]
    kill_on_parent_exit(int(liveness_fd))
    patch_os_exit()
    faulthandler.enable()
    channel, loop = Channel(int(limit)), asyncio.new_event_loop()
    import_file("_evalworks_streams", runner_directory / "streams.py").ignore_broken_pipes()
    # Python 3.9 binds a lock that is made at import to the current loop.
    asyncio.set_event_loop(loop)
    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=read_requests, args=(channel, requests), daemon=True).start()
    try:
        function = UserFunction(load_function(reference, directories))
    except BaseException as error:
        channel.send_reply(0, **build_error_reply(error))
        return
    channel.send_reply(0, can_cancel=function.is_async and hasattr(signal, "setitimer"))
    if function.is_async:
        asyncio.set_event_loop(loop)
        async_runner = import_file("_evalworks_async_runner", runner_directory / "async_runner.py")
        server = async_runner.AsyncServer(channel, function, loop, requests)
        run_forever(loop, until=lambda: server.is_closed)
    else:
        serve_sync(channel, function, loop, requests)


if __name__ == "__main__":
    main()
