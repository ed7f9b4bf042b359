"""Isolation of concurrent calls from one call's timeout, exit or crash."""

import json
import os
import signal
import sys
import venv

import pytest

from engine.subprocesses.pool import build_child_environment, find_interpreter
from tests.support.case_files import capture_problems
from tests.support.runs import build_recorded_suite
from tests.support.services import wait_until
from tests.support.targets import fetch_answers, has_exited, require_python

TARGET = {"python": "app:reply"}
TARGET_WITH_TIMEOUT = TARGET | {"timeout_seconds": 1}


def get_statuses(results):
    return [answer.target_status for answer in results]


def test_async_calls_with_a_timeout_share_one_process(write_app):
    session_arguments = write_app("""
        arrived, barrier = [], asyncio.Event()
        async def reply(text):
            arrived.append(text)
            if len(arrived) == 64:
                barrier.set()
            await barrier.wait()
            return str(os.getpid())
    """)

    target = TARGET | {"timeout_seconds": 30}
    results = fetch_answers(target, *"x" * 64, options={"concurrency": 64}, **session_arguments)

    assert len({int(answer.output) for answer in results}) == 1


@pytest.mark.parametrize(
    "hang",
    [
        "await asyncio.sleep(600)",
        "time.sleep(600)",
        "while True: pass",
        "__import__('re').match('(a+)+$', 'a' * 80 + 'b')",
        "await asyncio.to_thread(time.sleep, 600)",
        "await asyncio.create_task(block())",
        "await ignore_cancellation()",
    ],
)
def test_async_hang_times_out_only_its_own_call(write_app, tmp_path, hang):
    session_arguments = write_app(f"""
        async def block(): time.sleep(600)
        async def ignore_cancellation():
            while True:
                try: await asyncio.sleep(600)
                except BaseException: pass
        async def reply(text):
            with open({str(tmp_path / "calls")!r}, "a") as calls:
                print(text, file=calls)
            await asyncio.sleep(0.02)
            if text == "hang":
                {hang}
            for _ in range(5):
                await asyncio.sleep(0.02)
            return str(os.getpid())
    """)
    later = {"turns": [{"user": "turn"}] * 20}

    results = fetch_answers(TARGET_WITH_TIMEOUT, "a", "hang", later, **session_arguments)

    assert get_statuses(results) == ["ok", "timed_out", "ok"]
    assert sorted((tmp_path / "calls").read_text().split()) == ["a", "hang", *["turn"] * 20]
    assert {turn.output for turn in results[2].turns} == {results[0].output}


def test_thread_of_timed_out_call_is_killed_before_run_ends(write_app, tmp_path):
    session_arguments = write_app(f"""
        import pathlib, psutil
        pid_file = pathlib.Path({str(tmp_path / "pid")!r})
        async def reply(text):
            if text == "hang":
                pid_file.write_text(str(os.getpid()))
                await asyncio.to_thread(time.sleep, 600)
            return str(psutil.pid_exists(int(pid_file.read_text())))
    """)

    results = fetch_answers(
        TARGET_WITH_TIMEOUT, "hang", "is it there", options={"concurrency": 1}, **session_arguments
    )

    assert [answer.output for answer in results] == [None, "False"]


def test_uninterruptible_async_code_is_killed_then_isolated(write_app):
    session_arguments = write_app("""
        async def reply(text):
            while text == "hang":
                try: time.sleep(600)
                except BaseException: pass
            await asyncio.sleep(0.1)
            return text
    """)

    hung, other = fetch_answers(
        TARGET_WITH_TIMEOUT | {"retries": 1}, "hang", "b", **session_arguments
    )

    assert (hung.target_status, hung.target_attempts, other.output) == ("timed_out", 2, "b")


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize("timeout", [None, 30])
def test_conversation_is_pinned_to_one_process(write_app, prefix, timeout):
    session_arguments = write_app(f"""
        history = {{}}
        {prefix}def reply(text, session_id):
            time.sleep(0.03)
            history[session_id] = history.get(session_id, "") + text
            return history[session_id]
    """)
    cases = [{"turns": [{"user": text} for text in "abcdef"]}] * 6

    results = fetch_answers(
        TARGET | {"timeout_seconds": timeout},
        *cases,
        options={"concurrency": 3},
        **session_arguments,
    )

    assert [answer.output for answer in results] == ["abcdef"] * 6


@pytest.mark.parametrize("statement", ["sys.exit(3)", "os._exit(3)", "raise KeyboardInterrupt"])
def test_exit_does_not_affect_concurrent_calls(write_app, statement):
    session_arguments = write_app(f"""
        import threading
        barrier = threading.Barrier(3)
        def reply(text):
            barrier.wait(30)
            if text == "exit":
                {statement}
            time.sleep(0.2)
            return text
    """)

    assert get_statuses(fetch_answers(TARGET, "a", "exit", "b", **session_arguments)) == [
        "ok",
        "error",
        "ok",
    ]


def test_exit_in_task_does_not_affect_concurrent_calls(write_app):
    session_arguments = write_app("""
        async def exit_process(): sys.exit(3)
        async def reply(text):
            await (asyncio.create_task(exit_process()) if text == "exit" else asyncio.sleep(0.2))
            return text
    """)

    assert get_statuses(fetch_answers(TARGET, "a", "exit", "b", **session_arguments)) == [
        "ok",
        "error",
        "ok",
    ]


def test_calls_are_isolated_after_crash(write_app):
    session_arguments = write_app("""
        def reply(text):
            if text == "crash":
                if not os.fork():
                    time.sleep(600)
                os.kill(os.getpid(), 15)
            time.sleep(0.5)
            return text
    """)

    crashed, other = fetch_answers(TARGET | {"retries": 1}, "crash", "b", **session_arguments)

    assert (crashed.error["type"], crashed.target_attempts) == ("process_died", 2)
    assert other.output == "b"


def test_oversized_return_value_fails_only_its_case(write_app):
    session_arguments = write_app(
        "def reply(text): time.sleep(text != 'big'); return text * 9_000_000 * (text == 'big')"
    )

    big, other = fetch_answers(TARGET, "big", "b", **session_arguments)

    assert (big.error["type"], other.output) == ("too_large", "")


def test_repeated_tracebacks_are_logged_three_times(write_app):
    logged = []
    session_arguments = write_app("""
        def reply(text):
            if text == "rare": raise ValueError("rare \\x1b[2J")
            raise ValueError("common")
    """)

    fetch_answers(TARGET, *["common"] * 6, "rare", log=logged.append, **session_arguments)

    assert sum("ValueError: common" in line for line in logged) == 3
    assert sum("ValueError: rare" in line for line in logged) == 1
    assert not any("runner.py" in line or "\x1b" in line for line in logged)


def test_single_call_runs_on_importing_thread(write_app):
    session_arguments = write_app("""
        import sqlite3
        db = sqlite3.connect(":memory:")
        def reply(text, *, case): return db.execute("select ?", [case.id]).fetchone()[0]
    """)

    assert (
        fetch_answers(TARGET, "a", options={"concurrency": 1}, **session_arguments)[0].output
        == "c1"
    )


def test_a_decorated_async_function_is_awaited_and_exit_handlers_run(write_app, tmp_path):
    session_arguments = write_app(f"""
        import atexit, datetime
        atexit.register(open, {str(tmp_path / "flushed")!r}, "w")
        async def inner(text):
            span = {{"tool_name": "t", "result": datetime.date(2020, 1, 2)}}
            return {{"output": text + "\\ud800", "trace": {{"spans": [span]}}}}
        reply = lambda text: inner(text)
    """)

    [answer] = fetch_answers(TARGET, "a", **session_arguments)

    assert (answer.output, answer.trace.spans[0].result) == ("a\ufffd", "2020-01-02")
    assert (tmp_path / "flushed").exists()


def test_function_without_parameters_is_rejected_before_any_call(write_app):
    [problem] = capture_problems(fetch_answers, TARGET, "a", **write_app("def reply(): ..."))

    assert (problem.code, problem.field) == ("exception", "target.python")
    assert "TypeError" in problem.message and "positional" in problem.message


@pytest.mark.parametrize("prefix", ["", "async "])
def test_runner_works_on_oldest_supported_python(write_app, prefix):
    session_arguments = write_app(f"""
        {prefix}def reply(text, case):
            if text == "raise":
                raise KeyError(text)
            return f"{{case.id}} {{sys.version_info[:2]}} {{type(sys.stdout.buffer.raw).__name__}}"
    """)
    target = TARGET | {"interpreter": require_python("3.9"), "timeout_seconds": 30}

    answered, failed = fetch_answers(target, "a", "raise", **session_arguments)

    # `_PipeWriter` shows that streams.py was loaded.
    assert answered.output == "c1 (3, 9) _PipeWriter"
    assert failed.error["type"] == "exception"


@pytest.mark.parametrize(
    ("settings", "expected"), [("evals_project.settings", None), ("shop.settings", "shop.settings")]
)
def test_child_cannot_see_evalworks_modules_or_settings(
    write_app, tmp_path, monkeypatch, settings, expected
):
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", settings)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "user_env", symlinks=os.name != "nt")
    session_arguments = write_app("""
        import json
        from importlib.util import find_spec
        def reply(text):
            found = [name for name in ("engine", "django", "pool") if find_spec(name)]
            return json.dumps([found, os.environ.get("DJANGO_SETTINGS_MODULE")])
    """)

    [answer] = fetch_answers(
        TARGET | {"interpreter": "user_env/bin/python"}, "a", **session_arguments
    )

    assert json.loads(answer.output) == [[], expected]


def test_interpreter_precedence(tmp_path, monkeypatch):
    for name in ("active", "conda", ".venv"):
        (tmp_path / name / "bin").mkdir(parents=True)
        (tmp_path / name / "bin/python").touch()
    monkeypatch.setenv("EVALWORKS_PYTHON", "named")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "active"))
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path / "conda"))
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "project")
    interpreters = [find_interpreter(tmp_path, "python3.9")]
    for name in ("EVALWORKS_PYTHON", "VIRTUAL_ENV"):
        interpreters.append(find_interpreter(tmp_path))
        monkeypatch.delenv(name)
    interpreters.append(find_interpreter(tmp_path))
    monkeypatch.setenv("CONDA_DEFAULT_ENV", "base")
    interpreters.append(find_interpreter(tmp_path))

    expected_paths = [str(tmp_path / name / "bin/python") for name in ("active", "conda", ".venv")]
    assert interpreters == ["python3.9", "named", *expected_paths]


def test_uvx_environment_is_removed_from_path(monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/cache/archive-v0/abc")
    monkeypatch.setenv("PATH", "/cache/archive-v0/abc/bin:/usr/bin")

    assert build_child_environment()["PATH"] == "/usr/bin"


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere it needs the GIL to be free.")
def test_killing_command_kills_child_process_group(evalworks, suite_file, write_app):
    pid_file = evalworks.directory / "pids"
    write_app(f"""
        import subprocess
        def reply(text):
            own = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            print(os.getpid(), own.pid, file=open({str(pid_file)!r}, "w", buffering=1))
            sum(range(10**12))
    """)
    command = evalworks.start_process("run", suite_file(build_recorded_suite({}, target=TARGET)))
    wait_until(lambda: pid_file.exists() and pid_file.read_text().endswith("\n"))
    pids = [int(pid) for pid in pid_file.read_text().split()]
    assert os.getsid(pids[0]) != os.getsid(command.pid), "Ctrl-C would reach it."

    command.send_signal(signal.SIGKILL)

    wait_until(lambda: all(map(has_exited, pids)))
