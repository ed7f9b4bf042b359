"""Tests of `evalworks gate --wait`."""

import json

import pytest

from tests.support.review import (
    CARD_NUMBER_OUTPUT,
    HUMAN_ASSERTION,
    build_human_suite,
    dismiss_finding,
    submit_rating,
)
from tests.support.runs import build_recorded_suite


@pytest.fixture
def ana(transactional_db, user_factory):
    return user_factory("reviewer", "ana")


@pytest.mark.parametrize(("rating", "code"), [(5, 0), (1, 1)])
def test_wait_ends_when_reviews_decide_gate(evalworks, run_suite, ana, rating, code):
    run = run_suite(build_human_suite("a"))
    process = evalworks.start_process("gate", "latest", "--wait", 100, "--format", "json")
    assert process.stderr.readline() == "Waiting for 1 review.\n"

    submit_rating(ana, run, rating)

    report = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, report["status"]) == (code, run.status)


def test_wait_continues_for_dismissible_finding(evalworks, run_suite, ana):
    run = run_suite(build_recorded_suite(CARD_NUMBER_OUTPUT, review={"critical_findings": True}))
    process = evalworks.start_process("gate", "latest", "--wait", 100)
    assert "Waiting" in process.stderr.readline()

    dismiss_finding(ana, run)

    process.communicate(timeout=60)
    assert process.returncode == 0


def test_wait_times_out_with_exit_code_3(evalworks, run_suite):
    run_suite(build_human_suite("a"))

    assert (
        "Stopped waiting for 1 review"
        in evalworks("gate", "latest", "--wait", 0.2, exit_code=3).stderr
    )
    assert "--wait" in evalworks("gate", "latest", "--wait", "nan", exit_code=2).stderr


def test_wait_is_skipped_when_ratings_cannot_pass_gate(evalworks, run_suite):
    run_suite(
        build_recorded_suite(
            "no", assertions=[{"type": "contains", "value": "yes"}, HUMAN_ASSERTION]
        )
    )

    assert "Waiting" not in evalworks("gate", "latest", "--wait", 100, exit_code=1).stderr
