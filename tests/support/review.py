"""Suite builders, review actions and consistency checks for review tests."""

import json

from engine.core.results import compute_answer_status, compute_weighted_score
from engine.core.settings import Sampling
from review.models import Item, Review
from review.schemas import DISMISS_SCORE, ReviewInput
from review.selectors import get_finding_key, load_graded_answers
from review.services.reviews import submit_answer_reviews, submit_review, withdraw_reviews
from runs.gates.services import compute_gate_and_summary, load_run_aggregate
from runs.results.aggregates import RunAggregate
from runs.results.records import FinishedCase
from runs.results.selectors import iter_case_results
from tests.support.runs import build_recorded_suite

HUMAN_ASSERTION = {"type": "human", "name": "brand", "criteria": "Sounds like us."}
JUDGE_ASSERTION = {"type": "llm_judge", "name": "tone", "criteria": "Polite."}
CARD_NUMBER_OUTPUT = "yes, your card is 4539 1488 0343 6467"


def has_code(code, field="", **params):
    """Return a `check` for `pytest.raises`: one problem, with this `code`, `field` and `params`."""

    def check_error(error):
        [problem] = error.problems
        assert (problem.code, problem.field) == (code, field)
        assert problem.params.items() >= params.items()
        return True

    return check_error


def build_human_suite(*outputs, **assertion):
    return build_recorded_suite(*outputs, assertions=[HUMAN_ASSERTION | assertion])


def build_judged_suite(mock, *outputs, assertions=(JUDGE_ASSERTION,), **suite):
    providers = {"local": mock.providers["local"] | {"prices": {"input": 1, "output": 1}}}
    defaults = {"providers": providers, "judge": "local/judge", "assertions": list(assertions)}
    return build_recorded_suite(*outputs, **defaults | suite)


def submit_rating(user, run, rating, case="c1", assertion="brand", rationale="Because.", **options):
    return submit_review(
        user=user,
        run=run,
        case=case,
        assertion=assertion,
        rating=rating,
        rationale=rationale,
        **options,
    )


def get_answer(run, position=0):
    return next(iter(load_graded_answers(run, [position]).values()))


def override_score(user, run, score, assertion="tone", position=0):
    entry = ReviewInput(
        assertion=assertion, score=score, rationale="Wrong.", kind=Review.Kind.OVERRIDE
    )
    answer_id = get_answer(run, position).id
    return submit_answer_reviews(user=user, run=run, answer_id=answer_id, entries=[entry])[0]


def dismiss_finding(user, run, position=0):
    graded = get_answer(run, position)
    key = get_finding_key(graded.grade.findings[0])
    entry = ReviewInput(finding=key, score=DISMISS_SCORE, rationale="A test card.")
    return submit_answer_reviews(user=user, run=run, answer_id=graded.id, entries=[entry])[0]


def withdraw_review(user, run, review):
    withdraw_reviews(user=user, run=run, review_ids=[review.pk])


def get_result(run, name="brand", position=0):
    return get_answer(run, position).get_result(name)


def list_open_items(run):
    items = Item.objects.filter(run=run, state="open").order_by("position", "sample", "pk")
    return [(item.position, item.assertion or "finding", item.reason) for item in items]


def assert_run_consistent(run):
    """Assert that the stored outcomes, aggregate, summary and gate match a recomputation."""
    run.refresh_from_db()
    aggregate, sampling = RunAggregate(), Sampling.model_validate(run.plan["sampling"])
    for case in iter_case_results(run):
        case_minimum = case.case.minimum_score
        for grade in (sample.grade for sample in case.samples):
            minimum = run.plan["minimum_score"] if case_minimum is None else case_minimum
            assert grade.status == compute_answer_status(grade.results, grade.findings, minimum)
            assert grade.score == compute_weighted_score(grade.results)
        finished = FinishedCase.from_samples(case.position, case.samples, sampling)
        assert (case.status, case.score) == (finished.status, finished.score)
        aggregate.add_case(finished)
    assert load_run_aggregate(run) == aggregate
    assert [run.gate, run.summary] == json.loads(
        json.dumps(compute_gate_and_summary(run, aggregate))
    )
