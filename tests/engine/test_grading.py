"""Grading of one answer: weights, statuses, names and evaluator failures."""

import json

import pytest

from engine.assertions.base import CodeAssertion, ExternalAssertion
from engine.core.answers import Answer
from engine.core.results import Verdict
from tests.support.grading import grade_output

PASSING = {"type": "contains", "value": "yes"}
FAILING = {"type": "contains", "value": "no"}
UNAVAILABLE = {"type": "budget", "max_cost_usd": 1}
OPTIONAL = {"required": False}


def get_status_and_score(*assertions, **options):
    graded = grade_output("yes", *assertions, **options)
    return graded.status, graded.score


@pytest.mark.parametrize(
    ("assertions", "expected"),
    [
        ([PASSING], ("passed", 100)),
        ([PASSING | {"weight": 3}, FAILING], ("failed", 75)),
        ([PASSING, FAILING | OPTIONAL], ("passed", 50)),
        ([PASSING, FAILING | {"weight": 0}], ("failed", 100)),
        ([PASSING | {"weight": 0}], ("passed", None)),
        ([PASSING, UNAVAILABLE], ("unavailable", 100)),
        ([FAILING, UNAVAILABLE], ("failed", 0)),
        ([PASSING, UNAVAILABLE | OPTIONAL], ("passed", 100)),
        ([PASSING | OPTIONAL], ("unavailable", 100)),
        ([], ("unavailable", None)),
    ],
)
def test_weights_and_required(assertions, expected):
    assert get_status_and_score(*assertions) == expected


@pytest.mark.parametrize(
    ("optional", "minimum", "status"),
    [
        ([FAILING], 0, "passed"),
        ([PASSING, FAILING], 50, "passed"),
        ([PASSING, FAILING], 50.1, "failed"),
        ([PASSING, UNAVAILABLE], 50, "passed"),
        ([PASSING, UNAVAILABLE], 51, "unavailable"),
        ([FAILING, UNAVAILABLE], 51, "failed"),
        ([UNAVAILABLE], 0, "unavailable"),
        (
            [PASSING | {"weight": 0.1}, PASSING | {"weight": 0.2}, FAILING | {"weight": 0.7}],
            30,
            "passed",
        ),
    ],
)
def test_minimum_score(optional, minimum, status):
    assertions = [assertion | OPTIONAL for assertion in optional]
    assert get_status_and_score(*assertions, plan={"minimum_score": minimum})[0] == status


def test_case_minimum_of_zero_overrides_suite_minimum():
    options = {"plan": {"minimum_score": 90}, "case": {"minimum_score": 0}}
    assert get_status_and_score(FAILING | OPTIONAL, **options) == ("passed", 0)


@pytest.mark.parametrize(
    ("metadata", "applies"),
    [({"tier": 2, "x": 1}, True), ({"tier": "2"}, True), ({"tier": 3}, False), (None, False)],
)
def test_when_limits_an_assertion_to_matching_cases(metadata, applies):
    status, _ = get_status_and_score(
        PASSING, FAILING | {"when": {"tier": 2}}, case={"metadata": metadata}
    )
    assert status == ("failed" if applies else "passed")


def test_names_are_numbered_and_do_not_depend_on_when():
    suite = [PASSING | {"when": {"a": 1}}, PASSING, PASSING | {"name": "contains_3"}]
    results = grade_output("yes", *suite, case={"assertions": [PASSING]}).results
    assert [result["name"] for result in results] == ["contains_2", "contains_3", "contains_4"]


@pytest.mark.parametrize("status", ["timed_out", "error"])
def test_missing_answer_has_no_score(status):
    graded = grade_output(Answer(None, status), {"type": "not_contains", "value": "x"})
    assert (graded.status, graded.score, graded.results) == (status, None, [])


def test_a_critical_finding_fails_an_answer_that_passed_everything():
    graded = grade_output("yes, card 4539 1488 0343 6467", PASSING)
    assert (graded.status, graded.score) == ("failed", 100)


def test_an_unknown_type_is_unavailable_and_names_the_nearest():
    graded = grade_output("yes", PASSING, {"type": "contians", "value": "yes"})
    unknown = graded.results[1]
    assert (graded.status, unknown["score"]) == ("unavailable", None)
    assert unknown["evaluator"]["error"]["type"] == "unsupported_metric"
    assert '"contains"' in unknown["reason"]


class RaisingCodeAssertion(CodeAssertion):
    def check_answer(self, context):
        raise RuntimeError("private detail")


class RaisingCalledAssertion(ExternalAssertion):
    @classmethod
    async def evaluate_group(cls, group, context, session):
        raise RuntimeError("private detail")


class NanScoreAssertion(CodeAssertion):
    def check_answer(self, context):
        return Verdict(float("nan"), "private detail")


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        (RaisingCodeAssertion, "exception"),
        (RaisingCalledAssertion, "exception"),
        (NanScoreAssertion, "invalid_response"),
    ],
)
def test_a_broken_evaluator_affects_only_its_own_result(kind, error):
    graded = grade_output("yes", PASSING, kind(type="broken"), PASSING)
    before, broken, after = graded.results
    assert (graded.status, graded.score) == ("unavailable", 100)
    assert before["evaluator"]["status"] == after["evaluator"]["status"] == "completed"
    assert before["evaluator"]["duration_ms"] >= 0
    assert (broken["score"], broken["passed"]) == (None, False)
    assert (broken["evaluator"]["status"], broken["evaluator"]["error"]["type"]) == ("error", error)
    assert "private" not in json.dumps(graded.results)


def test_a_long_answer_is_graded_like_a_short_one():
    assert grade_output("x " * 100_000 + "yes", PASSING, FAILING).score == 50
