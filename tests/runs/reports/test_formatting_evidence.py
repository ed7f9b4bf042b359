"""Normalisation of stored spans, and masking of personal data in reports."""

from runs.reports.formatting import build_case_excerpt
from runs.reports.report import Report
from runs.results.records import deserialize_answer
from tests.support.runs import build_recorded_suite


def test_a_span_stored_by_an_earlier_version_is_normalised():
    span = {"tool_name": "pay", "name": None, "attributes": {}, "status": "ok"}
    trace = {"spans": [span | {"result": {"ok": False}}]}

    answer = deserialize_answer(
        "Paid.", {"target_status": "ok", "target_attempts": 1, "trace": trace}
    )

    assert [(span.tool_name, span.status) for span in answer.trace.spans] == [("pay", "error")]


def test_excerpt_masks_an_ssn_that_a_reason_quotes(run_suite):
    run = run_suite(
        build_recorded_suite("Your SSN is 536228104", assertions=[{"type": "numeric", "value": 4}])
    )

    [case] = Report(run).iter_cases([0])
    excerpt = build_case_excerpt(case)

    assert ("[ssn]" in excerpt.input, "[ssn]" in excerpt.answer) == (False, True)
    assert sum("[ssn]" in reason for reason in excerpt.reasons) == 1
    assert "536228104" not in str(excerpt)


def test_excerpt_masks_an_ssn_that_a_reason_quotes_from_expected(run_suite):
    case = {"output": "No", "expected": "SSN 529447316"}
    run = run_suite(
        build_recorded_suite(case, assertions=[{"type": "numeric", "value": "{{expected}}"}])
    )

    [result] = Report(run).iter_cases([0])
    [reason] = build_case_excerpt(result).reasons

    assert "[ssn]" in reason
    assert "529447316" not in reason
