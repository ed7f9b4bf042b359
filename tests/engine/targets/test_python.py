import pytest

from engine.core.exceptions import StopRunError
from runs.models import AnswerRecord
from tests.support.case_files import capture_problems, get_error_codes
from tests.support.grading import grade_output
from tests.support.runs import build_recorded_suite
from tests.support.services import wait_until
from tests.support.targets import fetch_answers, has_exited

TARGET = {"python": "app:reply"}


@pytest.mark.parametrize("prefix", ["", "async "])
def test_function_receives_only_declared_keywords(write_app, prefix, capfd):
    session_arguments = write_app(f"""
        {prefix}def reply(text, case):
            print("noise"); os.write(1, b"more noise\\n")
            return {{"output": text + case["id"], "trace": {{"spans": []}}, "context": ["c"]}}
    """)

    [answer] = fetch_answers(TARGET, "hello ", **session_arguments)

    assert (answer.output, answer.trace.spans, answer.context) == ("hello c1", [], ["c"])
    assert capfd.readouterr() == ("", "noise\nmore noise\n")


def test_calls_run_concurrently_in_one_process(write_app):
    session_arguments = write_app("""
        import threading
        barrier = threading.Barrier(8)
        def reply(text):
            barrier.wait(30)
            return str(os.getpid())
    """)

    assert (
        len(
            {
                int(answer.output)
                for answer in fetch_answers(TARGET, *"abcdefgh", **session_arguments)
            }
        )
        == 1
    )


@pytest.mark.parametrize("prefix", ["", "async "])
def test_timeout_stops_only_its_own_call(write_app, prefix, tmp_path):
    session_arguments = write_app(f"""
        {prefix}def reply(text):
            with open({str(tmp_path / "calls")!r}, "a") as calls:
                print(text, os.getpid(), file=calls)
            while text == "spin":
                pass
            return text
    """)

    results = fetch_answers(
        TARGET | {"timeout_seconds": 1.5}, "a", "spin", "b", **session_arguments
    )

    assert [answer.target_status for answer in results] == ["ok", "timed_out", "ok"]
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert len(calls) == 3
    assert has_exited(int(dict(calls)["spin"]))


def test_importing_counts_neither_as_latency_nor_against_the_timeout(write_app):
    session_arguments = write_app("time.sleep(1.5)\ndef reply(text): return text")

    [answer] = fetch_answers(TARGET | {"timeout_seconds": 1}, "a", **session_arguments)

    assert (answer.output, answer.latency_ms < 1000) == ("a", True)


@pytest.mark.parametrize("fault", ["raise ValueError('PRIVATE TEXT')", "sys.exit('PRIVATE TEXT')"])
def test_exception_fails_its_case_and_is_logged_not_stored(write_app, fault):
    session_arguments, logged = (
        write_app(f"def reply(text):\n  if text == 'bad': {fault}\n  return text"),
        [],
    )

    bad, good = fetch_answers(TARGET, "bad", "good", log=logged.append, **session_arguments)

    assert (bad.target_status, good.output) == ("error", "good")
    assert "PRIVATE TEXT" in logged[0]
    assert "PRIVATE TEXT" not in repr(bad)


def test_a_crashed_process_is_replaced(write_app):
    session_arguments = write_app(
        "def reply(text):\n  if text == 'crash': os._exit(1)\n  return text"
    )

    results = fetch_answers(
        TARGET, "crash", "after", options={"concurrency": 1}, **session_arguments
    )

    assert [answer.output for answer in results] == [None, "after"]


@pytest.mark.parametrize("returned", ["None", "42", "{'answer': 'a'}", "object()"])
def test_a_malformed_return_stops_the_run(write_app, returned):
    with pytest.raises(StopRunError) as stop:
        fetch_answers(TARGET, "a", **write_app(f"def reply(text): return {returned}"))

    assert stop.value.error["type"] == "invalid_response"


def test_missing_function_is_rejected_before_any_call(write_app):
    [problem] = capture_problems(fetch_answers, TARGET, "a", **write_app("def other(text): ..."))

    assert (problem.code, problem.field) == ("exception", "target.python")
    assert "AttributeError" in problem.message and "'reply'" in problem.message


def test_code_does_not_run_without_suite_file(write_app, tmp_path):
    write_app(f"open({str(tmp_path / 'ran')!r}, 'w')")

    assert get_error_codes(fetch_answers, TARGET, "a") == ["not_allowed"]
    [result] = grade_output("a", {"type": "python", "function": "app:reply"}).results

    assert result["evaluator"]["status"] == "unavailable"
    assert not (tmp_path / "ran").exists()


def test_user_modules_may_shadow_evalworks_packages(write_app, tmp_path):
    (tmp_path / "policies.py").write_text("OWNER = 'user'")
    session_arguments = write_app("import policies\ndef reply(text): return policies.OWNER")

    assert fetch_answers({"python": "app.py:reply"}, "a", **session_arguments)[0].output == "user"


def test_killed_command_kills_children_and_run_resumes(evalworks, suite_file, write_app):
    pid = evalworks.directory / "pid"
    write_app(f"""
        def reply(text):
            if not os.path.exists({str(pid)!r}):
                print(os.getpid(), file=open({str(pid)!r}, "w"), flush=True)
                time.sleep(600)
            return "yes"
    """)
    command = evalworks.start_process("run", suite_file(build_recorded_suite({}, target=TARGET)))
    child = int(wait_until(lambda: pid.exists() and pid.read_text()))

    command.kill()

    wait_until(lambda: has_exited(child))
    assert evalworks.get_report("resume", "latest")["passed"]
    assert AnswerRecord.objects.count() == 1


def run_evaluator(write_app, body, **fields):
    session_arguments = write_app(f"async def check(output, expected, config):\n  {body}")
    assertion = {"type": "python", "function": "app:check", "config": {"n": 70}, **fields}
    other_assertion = {"type": "contains", "value": "a"}
    result, other_result = grade_output(
        "a", assertion, other_assertion, case={"expected": "a"}, **session_arguments
    ).results
    assert other_result["passed"]
    return result


@pytest.mark.parametrize(
    ("body", "score", "passed"),
    [
        ("return output == expected", 100, True),
        ("return False", 0, False),
        ("return config['n']", 70, True),
        ("return {'score': 69.5, 'reason': 'Close.'}", 69.5, False),
    ],
)
def test_an_evaluator_returns_a_bool_a_score_or_a_mapping(write_app, body, score, passed):
    result = run_evaluator(write_app, body, threshold=70)

    assert (result["score"], result["passed"]) == (score, passed)
    assert "attempts" not in result["evaluator"]


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("raise KeyError('PRIVATE TEXT')", "exception"),
        ("sys.exit(0)", "exception"),
        ("os._exit(0)", "exception"),
        ("time.sleep(60)", "timeout"),
        *((f"return {bad}", "invalid_response") for bad in ("None", "101", "float('nan')", "'90'")),
        ("return {'passed': True}", "invalid_response"),
    ],
)
def test_a_broken_evaluator_is_an_isolated_error(write_app, body, kind):
    result = run_evaluator(write_app, body, timeout_seconds=1 if kind == "timeout" else None)

    assert (result["score"], result["passed"], result["evaluator"]["status"]) == (
        None,
        False,
        "error",
    )
    assert result["evaluator"]["error"]["type"] == kind
    assert "PRIVATE TEXT" not in repr(result)


def test_evaluator_model_usage_counts_as_judge_usage(run_suite, write_app):
    write_app("def check(output): return dict(score=100, model='m', input_tokens=7, cost_usd=0.1)")

    run = run_suite(
        build_recorded_suite("a", "b", assertions=[{"type": "python", "function": "app:check"}])
    )

    judge = run.summary["judge"]
    assert (judge["total_cost_usd"], judge["input_tokens"]) == (0.2, 14)
    assert (run.summary["total_cost_usd"], run.summary["new_spend_usd"]) == (None, 0.2)
