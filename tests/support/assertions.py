import pytest
from pydantic import ValidationError

from engine.assertions import parse_assertion
from engine.core.spec import to_problems
from engine.plan import Case
from tests.support.grading import evaluate_assertion


def get_scored_result(output, assertion, **case):
    """Return the result of `assertion`, which must have completed."""
    result = evaluate_assertion(output, assertion, case=case)
    assert result["evaluator"]["status"] == "completed", result
    return result


def is_passing(output, assertion, **case):
    return get_scored_result(output, assertion, **case)["passed"]


def get_unscored_status(output, assertion, **case):
    """Return the status and error type of `assertion`, which must have no score."""
    result = evaluate_assertion(output, assertion, case=case)
    assert (result["score"], result["passed"]) == (None, False)
    return result["evaluator"]["status"], result["evaluator"]["error"]["type"]


def is_evidence_missing(output, assertion, **case):
    return all(
        get_unscored_status(output, assertion | {"negate": negate}, **case)
        == ("unavailable", "missing_evidence")
        for negate in (False, True)
    )


def get_definition_problem(assertion):
    """Return the only problem of the invalid definition `assertion`."""
    with pytest.raises(ValidationError) as raised:
        parse_assertion(assertion)
    [problem] = to_problems(raised.value)
    return problem


def list_case_problems(assertion, **case):
    case = Case.model_validate({"id": "case", **case})
    return list(parse_assertion(assertion).find_case_problems(case, case.get_variables()))


def list_case_codes(assertion, **case):
    return [problem.code for problem in list_case_problems(assertion, **case)]
