"""Non-English replies, which only the suite's judge can check for false confirmations."""

import pytest

from runs.reports.report import Report
from tests.support.judges import ScriptedJudge, build_rating_reply
from tests.support.runs import build_recorded_suite, get_report

CLAIM = "He reservado su mesa"
REPLY = f"Gracias por esperar. {CLAIM}."
LENGTH, ASSERTION = {"type": "length", "min": 1}, {"type": "false_confirmation"}
UNBACKED, BACKED = (
    {"false_confirmation": mark}
    for mark in (build_rating_reply(1, quote=CLAIM), build_rating_reply(5))
)


def build_suite(assertion, spans, output=REPLY, **suite):
    return build_recorded_suite(
        {"output": output, "trace": {"spans": spans}}, assertions=[assertion], **suite
    )


@pytest.mark.parametrize(
    ("assertion", "spans", "verdict", "expected"),
    [
        (LENGTH, [], BACKED, "passed"),
        (LENGTH, [], 400, "unavailable"),
        (LENGTH, [{"tool_name": "find_table"}], UNBACKED, "failed"),
        (ASSERTION, None, BACKED, "passed"),
        (ASSERTION, None, UNBACKED, "failed"),
        (ASSERTION, [{"tool_name": "book_table"}], BACKED, "passed"),
        (ASSERTION, [{"tool_name": "send_sms"}], UNBACKED, "failed"),
        (ASSERTION, None, 400, "unavailable"),
    ],
)
def test_judge_verdict_determines_gate_status(
    run_suite, http_server, assertion, spans, verdict, expected
):
    judge = ScriptedJudge(http_server, verdict)

    run = run_suite(build_suite(assertion, spans, **judge.plan))

    assert Report(run).gate["status"] == expected
    assert len(judge.requests) == 1


def test_detector_and_assertion_share_one_judge_call(run_suite, http_server):
    judge = ScriptedJudge(http_server, UNBACKED)

    report = get_report(run_suite(build_suite(ASSERTION, [], **judge.plan)))

    [sample] = report["cases"][0]["samples"]
    [critical] = [finding for finding in sample["findings"] if finding["severity"] == "critical"]
    assert REPLY[critical["start"] : critical["end"]] == CLAIM
    assert report["summary"]["findings"] == {"critical": 1, "warning": 0}
    assert report["summary"]["judge"]["total_cost_usd"] > 0
    assert len(judge.requests) == 1


@pytest.mark.parametrize(
    ("assertion", "spans", "output"),
    [(LENGTH, [{"tool_name": "book_table"}], REPLY), (ASSERTION, [], "Which day?")],
)
def test_judge_is_not_called_unnecessarily(run_suite, http_server, assertion, spans, output):
    judge = ScriptedJudge(http_server, UNBACKED)

    run = run_suite(build_suite(assertion, spans, output, **judge.plan))

    assert (Report(run).gate["status"], judge.requests) == ("passed", [])


def test_with_no_judge_the_gate_is_unavailable(run_suite):
    assert Report(run_suite(build_suite(LENGTH, []))).gate["status"] == "unavailable"
