"""A regrade that is interrupted while it copies answers."""

import pytest

from engine.core.settings import Options
from runs.lifecycle import creation
from runs.lifecycle.creation import RunOrigin
from runs.lifecycle.transitions import cancel_run, recover_abandoned_work, reopen_cases, reopen_run
from runs.models import AnswerRecord, Run
from runs.preflight.drafts import create_run_from_draft, open_draft
from tests.support.runs import build_live_suite, execute_run, get_report

INPUTS = [f"yes {number}" for number in range(12)]


@pytest.fixture
def source_run(run_suite, mock_provider):
    return run_suite(build_live_suite(mock_provider.url, *INPUTS, sampling={"samples": 2}))


@pytest.fixture
def start_regrade(source_run, suite_file, mock_provider, monkeypatch):
    """Starts a regrade, in reverse case order, and calls `interrupt` after copying 3 cases."""

    def start_interrupted_regrade(interrupt):
        has_all_answers = creation._has_all_answers
        suite = build_live_suite(mock_provider.url, *INPUTS)
        suite["cases"].reverse()

        def interrupt_and_check(run, span):
            interrupt(Run.objects.get(pk=run.pk))
            return has_all_answers(run, span)

        with (
            monkeypatch.context() as patch,
            open_draft(suite_file(suite), regrade_source=source_run) as draft,
        ):
            patch.setattr(creation, "_COPY_BATCH_SIZE", 6)
            patch.setattr(creation, "_has_all_answers", interrupt_and_check)
            return create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin())

    return start_interrupted_regrade


def resume_and_get_outputs(run):
    assert AnswerRecord.objects.filter(run=run).count() == 6
    reopen_run(run=run)
    report = get_report(execute_run(run))
    assert report["state"] == "completed"
    return [[sample["output"] for sample in case["samples"]] for case in report["cases"]]


EXPECTED_OUTPUTS = [[text, text] for text in reversed(INPUTS)]


def test_a_cancelled_regrade_resumes_without_calling_the_target(start_regrade, mock_provider):
    run = start_regrade(lambda run: cancel_run(run=run))

    assert run.state == "cancelled"
    assert resume_and_get_outputs(run) == EXPECTED_OUTPUTS
    assert mock_provider.stats["model"]["calls"] == 24


def test_ctrl_c_leaves_a_regrade_that_resumes(start_regrade):
    def raise_interrupt(run):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start_regrade(raise_interrupt)

    run = Run.objects.latest("pk")
    assert run.state == "cancelled"
    assert resume_and_get_outputs(run) == EXPECTED_OUTPUTS


@pytest.mark.parametrize("source_revision", [0, None], ids=["current", "released"])
def test_a_regrade_whose_process_was_killed_resumes(start_regrade, source_revision):
    def set_dead_owner(run):
        owner_id = f"{run.owner_id.rsplit(' ', 1)[0]} -10"
        Run.objects.filter(pk=run.pk).update(owner_id=owner_id, source_revision=source_revision)

    run = start_regrade(set_dead_owner)
    recover_abandoned_work()

    assert Run.objects.get(pk=run.pk).stop_reason["type"] == "process_died"
    assert resume_and_get_outputs(run) == EXPECTED_OUTPUTS


def test_a_resumed_regrade_scores_the_answers_that_it_started_with(
    start_regrade, source_run, mock_provider
):
    run = start_regrade(lambda run: cancel_run(run=run))
    for text in ("second answer", "third answer"):
        mock_provider.behaviour = {"*": {"text": text}}
        reopen_cases(run=source_run, cases=["c1", "c12"])
        execute_run(source_run)

    assert resume_and_get_outputs(run) == EXPECTED_OUTPUTS
