"""Tests of crashes and concurrent changes between the transactions that populate the queue."""

from contextlib import suppress
from itertools import count

import pytest

from review.models import Item
from review.services import population
from review.services.items import ItemFactory
from runs.lifecycle.deletion import _mark_deleting as begin_deleting
from runs.lifecycle.transitions import cancel_run, finalize_run, reopen_cases, reopen_run
from runs.models import Run
from tests.support.review import (
    HUMAN_ASSERTION,
    assert_run_consistent,
    build_human_suite,
    get_answer,
    get_result,
    list_open_items,
    submit_rating,
    withdraw_review,
)
from tests.support.runs import build_recorded_suite, execute_run

# Two chunks. The second holds only the last case.
TWO_CHUNK_SUITE = build_human_suite(*"abcdefghi")


class SimulatedCrashError(Exception):
    pass


@pytest.fixture
def inject_between_chunks(monkeypatch):
    """Return a function that runs an action after chunk 1 is stored and chunk 2 is loaded."""

    def install_action(action):
        calls, original = count(1), population.load_graded_answers

        def load_and_run_action(*arguments):
            answers = original(*arguments)
            if next(calls) == 2:
                action()
            return answers

        monkeypatch.setattr(population, "load_graded_answers", load_and_run_action)

    return install_action


@pytest.fixture
def rated_run(run_suite, ana):
    run = run_suite(TWO_CHUNK_SUITE)
    return run, [submit_rating(ana, run, 5, f"c{number}") for number in range(1, 10)]


def reload_run(run):
    return Run.objects.get(pk=run.pk)


def test_crash_leaves_gate_undecided_and_next_execution_completes_queue(
    rated_run, queue_suite, inject_between_chunks
):
    def raise_crash():
        raise SimulatedCrashError

    run = queue_suite(TWO_CHUNK_SUITE)
    inject_between_chunks(raise_crash)
    with suppress(SimulatedCrashError):
        execute_run(run)
    run = reload_run(run)
    assert (run.state, run.status) == ("running", "unavailable")
    assert Item.objects.filter(run=run).count() == 8

    execute_run(run)

    assert (run.status, run.summary["review"]["carried_over"]) == ("passed", 9)
    assert (Item.objects.filter(run=run).count(), run.gate_history.count()) == (9, 1)
    assert_run_consistent(run)


def test_rating_withdrawn_after_propagation_never_passes_gate(
    rated_run, run_suite, inject_between_chunks, ana
):
    first, reviews = rated_run
    inject_between_chunks(lambda: withdraw_review(ana, first, reviews[0]))

    run = run_suite(TWO_CHUNK_SUITE)

    assert (list_open_items(run), get_result(run)["score"]) == ([(0, "brand", "human")], None)
    assert [entry.gate["status"] for entry in run.gate_history.all()] == ["unavailable"]
    assert_run_consistent(run)


def test_concurrent_completion_adds_no_duplicate_items(queue_suite, inject_between_chunks):
    run = queue_suite(TWO_CHUNK_SUITE)
    inject_between_chunks(lambda: finalize_run(run=reload_run(run)))

    execute_run(run)

    assert (run.state, len(list_open_items(run)), run.gate_history.count()) == ("completed", 9, 1)


def test_concurrently_retried_answer_is_not_queued(queue_suite, inject_between_chunks):
    def retry_cases():
        cancel_run(run=reload_run(run))
        reopen_cases(run=reload_run(run), cases=["c1", "c9"])
        Run.objects.update(state="running")

    run = queue_suite(TWO_CHUNK_SUITE)
    inject_between_chunks(retry_cases)
    assert execute_run(run).state == "running"

    execute_run(run)

    queued = Item.objects.filter(state="open").values_list("answer_id", flat=True)
    assert sorted(queued) == sorted(get_answer(run, position).id for position in range(9))


def test_concurrently_cancelled_run_stays_cancelled_until_resumed(
    queue_suite, inject_between_chunks
):
    run = queue_suite(TWO_CHUNK_SUITE)
    inject_between_chunks(lambda: cancel_run(run=reload_run(run)))
    assert execute_run(run).state == "cancelled"

    reopen_run(run=run)

    assert len(list_open_items(execute_run(run))) == 9


def test_a_late_executor_does_not_complete_a_run_that_is_being_deleted(run_suite):
    run = run_suite(build_recorded_suite("yes"))
    begin_deleting(run, None)

    finalize_run(run=run)

    assert (run.state, run.status) == ("stopped", "unavailable")


def test_conditional_assertions_with_same_name_resolve_per_case(run_suite):
    cases = [{"output": "a", "metadata": {"kind": kind}} for kind in "xy"]
    assertions = [HUMAN_ASSERTION | {"when": {"kind": kind}, "criteria": kind} for kind in "xy"]
    run = run_suite(build_recorded_suite(*cases, assertions=assertions))

    resolved = (
        ItemFactory(run).get_assertion(get_answer(run, position), "brand") for position in (0, 1)
    )

    assert [assertion.criteria for assertion in resolved] == ["x", "y"]
