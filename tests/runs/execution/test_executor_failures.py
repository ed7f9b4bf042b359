import pytest
from aiohttp import web

from engine.runtime.retries import FAILURE_LIMIT, Callee, FailureMonitor
from policies.gate import get_exit_code
from runs.lifecycle.transitions import reopen_cases, reopen_run
from runs.models import Run
from tests.support.judges import POLITE_ASSERTION, ScriptedJudge, build_rating_reply
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run, get_report
from tests.support.servers import build_completion

TARGET = Callee("target")
REJECTED, TIMEOUT = ({"type": kind, "message": "No."} for kind in ("http_error", "timeout"))


@pytest.mark.parametrize(
    ("outcomes", "detected"),
    [
        (dict.fromkeys(range(20), REJECTED), True),
        (dict.fromkeys(range(19), REJECTED), False),
        # The first call is still in flight.
        (dict.fromkeys(range(1, 40), REJECTED), False),
        ({0: TIMEOUT} | dict.fromkeys(range(1, 40), REJECTED), False),
        ({39: None} | dict.fromkeys(range(20), REJECTED), False),
    ],
)
def test_repeated_failure_requires_identical_errors_on_first_calls(outcomes, detected):
    monitor = FailureMonitor()
    for _ in range(40):
        monitor.start_call(TARGET)

    for call_index, error in outcomes.items():
        monitor.finish_call(TARGET, call_index, error)

    assert bool(monitor.detected) == detected


@pytest.fixture
def failing_model(http_server):
    """A model that returns HTTP 400 for "broken", and for every input while `down` is True."""

    async def handle_request(request):
        text = (await request.json())["messages"][-1]["content"]
        handle_request.call_count += 1
        if handle_request.down or text == "broken":
            return web.json_response({}, status=400)
        return build_completion(text)

    handle_request.down, handle_request.call_count, handle_request.url = (
        False,
        0,
        http_server(handle_request),
    )
    return handle_request


def resume_and_execute(run):
    reopen_run(run=run)
    return execute_run(run)


def is_stopped(run):
    return run.state == Run.State.STOPPED and run.stop_reason["type"] == "repeated_failure"


@pytest.mark.parametrize("case_count", [FAILURE_LIMIT, 60])
def test_run_stops_and_resume_repeats_failed_cases(run_suite, failing_model, case_count):
    failing_model.down = True
    run = run_suite(build_live_suite(failing_model.url, *["yes"] * case_count), concurrency=2)

    assert is_stopped(run) and "400" in run.stop_reason["message"]
    assert failing_model.call_count < 40 and get_exit_code(run.gate) == 3

    failing_model.down = False
    assert get_report(resume_and_execute(run))["summary"]["passed"] == case_count


def test_each_resume_advances_through_failing_cases(run_suite, failing_model):
    run = run_suite(
        build_live_suite(failing_model.url, *["broken"] * 58, *["yes"] * 5), concurrency=1
    )

    assert is_stopped(run) and is_stopped(resume_and_execute(run))
    assert get_report(resume_and_execute(run))["summary"]["passed"] == 5


def test_retry_of_failing_cases_completes(run_suite, failing_model):
    run = run_suite(build_live_suite(failing_model.url, "yes", *["broken"] * 25), concurrency=1)

    reopen_cases(run=run, errors=True)

    assert (execute_run(run).state, failing_model.call_count) == (Run.State.COMPLETED, 51)


def test_success_of_earlier_executor_prevents_stop(queue_suite, failing_model):
    run = queue_suite(build_live_suite(failing_model.url, "yes", *["broken"] * 25), concurrency=1)
    run.options["max_cost_usd"] = 1e-9
    run.plan["providers"]["local"]["prices"] = {"input": 1, "output": 1}
    run.save()
    assert execute_run(run).stop_reason["type"] == "cost_limit"

    reopen_run(run=run, changes={"max_cost_usd": None})

    assert execute_run(run).state == Run.State.COMPLETED


def test_failing_judge_stops_run_and_is_called_again_on_resume(run_suite, http_server):
    judge = ScriptedJudge(http_server, 400)
    run = run_suite(
        build_recorded_suite(*["yes"] * 50, assertions=[POLITE_ASSERTION], **judge.plan),
        concurrency=2,
    )

    assert is_stopped(run) and len(judge.requests) < 40

    judge.replies = [{"polite": build_rating_reply(5)}]
    assert get_report(resume_and_execute(run))["summary"]["passed"] == 50
