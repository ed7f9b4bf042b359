import re
from datetime import timedelta

import pytest
from django.apps import apps
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from engine.core.exceptions import ConflictError
from engine.core.settings import Options
from runs.execution.jobs import LeaseManager
from runs.lifecycle import deletion
from runs.lifecycle.creation import RunOrigin
from runs.lifecycle.deletion import (
    DeletionCounts,
    delete_run,
    delete_runs_before,
    delete_unused_case_sets,
)
from runs.lifecycle.transitions import cancel_run, reopen_cases, reopen_run
from runs.models import Run
from runs.preflight import drafts
from runs.preflight.drafts import create_run_from_draft, open_draft
from suites.models import CaseSet, MetadataIndex, StoredCase, Suite
from tests.support.runs import build_recorded_suite, execute_run, expect_error, get_report

TWO_DAYS_AGO = timezone.now() - timedelta(days=2)


def count_run_rows():
    models = apps.get_app_config("runs").get_models()
    return {model.__name__: count for model in models if (count := model.objects.count())}


def test_delete_removes_all_rows_of_only_that_run(run_suite):
    retained_run = run_suite(build_recorded_suite("yes", "no"))
    row_counts, report = count_run_rows(), get_report(retained_run)
    deleted_run = run_suite(build_recorded_suite("yes", "no"))
    reopen_cases(run=deleted_run, cases=["c1"])
    execute_run(deleted_run)

    delete_run(run=deleted_run)

    assert (count_run_rows(), get_report(retained_run)) == (row_counts, report)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_case_set_is_deleted_with_its_last_run(run_suite, order):
    old = [run_suite(build_recorded_suite({"output": "old", "metadata": {"a": 1}})) for _ in order]
    newest = run_suite(build_recorded_suite("new"))

    delete_run(run=old[order[0]])
    assert StoredCase.objects.count() == 2
    delete_run(run=old[order[1]])
    delete_run(run=newest)

    assert list(CaseSet.objects.all()) == [Suite.objects.get().case_set]
    assert (StoredCase.objects.count(), MetadataIndex.objects.count()) == (1, 0)


def test_delete_rejects_active_run(queue_suite):
    run = queue_suite(build_recorded_suite("yes"))
    with expect_error(ConflictError, "run_active"):
        delete_run(run=run)

    leases = LeaseManager(run, "elsewhere 1 1")
    leases.claim_chunk()
    cancel_run(run=run)
    with expect_error(ConflictError, "chunks_leased"):
        delete_run(run=run)

    leases.release_leases()
    delete_run(run=run)
    assert count_run_rows() == {}


def test_delete_before_skips_active_newer_and_other_suite_runs(run_suite, queue_suite):
    old, active = run_suite(build_recorded_suite("yes")), queue_suite(build_recorded_suite("yes"))
    other = run_suite(build_recorded_suite("yes", name="other"))
    Run.objects.update(created_at=TWO_DAYS_AGO)
    new = run_suite(build_recorded_suite("yes"))

    deleted = delete_runs_before(cutoff=new.created_at, suite=old.suite)

    assert deleted == DeletionCounts(deleted_count=1, active_count=1)
    assert set(Run.objects.all()) == {active, other, new}


def test_no_statement_deletes_more_than_a_batch(run_suite, monkeypatch):
    run = run_suite(build_recorded_suite(*["yes"] * 25))
    monkeypatch.setattr(deletion, "_BATCH_SIZE", 10)

    with CaptureQueriesContext(connection) as queries:
        delete_run(run=run)

    deletes = [q["sql"] for q in queries if q["sql"].startswith('DELETE FROM "runs_answerrecord"')]
    spans = [re.findall(r'"position" (?:>=|<) (\d+)', sql) for sql in deletes[:3]]
    assert spans == [["0", "10"], ["10", "20"], ["20", "25"]]
    assert not any('"id" IN' in sql for sql in deletes)
    assert not any('"output"' in query["sql"] for query in queries)


def test_interrupted_deletion_leaves_gate_unavailable_and_can_be_repeated(run_suite, monkeypatch):
    run = run_suite(build_recorded_suite("yes"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(deletion, "delete_in_batches", lambda _: 1 / 0)
        delete_run(run=run)

    assert (get_report(run)["status"], run.state) == ("unavailable", "stopped")
    with expect_error(ConflictError, "run_being_deleted"):
        reopen_run(run=run)
    delete_run(run=run)
    assert count_run_rows() == {}


def test_interrupted_import_is_deleted_after_one_day(db):
    recent, old = CaseSet.objects.create(), CaseSet.objects.create()
    StoredCase.objects.create(case_set=old, position=0, key="a", body="{}")
    CaseSet.objects.filter(pk=old.pk).update(created_at=TWO_DAYS_AGO)

    delete_unused_case_sets()

    assert (list(CaseSet.objects.all()), StoredCase.objects.count()) == ([recent], 0)


def test_new_run_keeps_case_set_whose_last_run_is_deleted(run_suite, suite_file, monkeypatch):
    old = run_suite(build_recorded_suite("yes", "yes"))
    run_suite(build_recorded_suite("something else"))
    store = drafts.store_case_set

    def store_then_delete(**kwargs):
        case_set = store(**kwargs)
        delete_run(run=old)
        return case_set

    monkeypatch.setattr(drafts, "store_case_set", store_then_delete)
    with open_draft(suite_file(build_recorded_suite("yes", "yes"))) as draft:
        new = create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin())

    assert new.case_set_id == old.case_set_id
    assert get_report(execute_run(new))["summary"]["passed"] == 2


def test_case_set_being_deleted_is_not_reused(run_suite, queue_suite, monkeypatch):
    old = run_suite(build_recorded_suite("yes", "yes"))
    run_suite(build_recorded_suite("something else"))
    remove, started = deletion.delete_in_batches, []

    def start_then_remove(parent):
        if isinstance(parent, CaseSet):
            started.append(queue_suite(build_recorded_suite("yes", "yes")))
        remove(parent)

    monkeypatch.setattr(deletion, "delete_in_batches", start_then_remove)
    delete_run(run=old)

    assert started[0].case_set_id != old.case_set_id
    assert get_report(execute_run(started[0]))["summary"]["passed"] == 2
