"""An export shows one revision, while another connection changes the run."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, connections

from evals_project.cli.console import ReportOutputs
from runs.lifecycle.deletion import delete_run
from runs.lifecycle.transitions import reopen_cases
from runs.models import Run, RunAggregateRecord
from runs.reports.downloads import build_report_response
from runs.reports.formats import FORMATS
from runs.reports.report import Report
from tests.support.runs import build_live_suite, execute_run, get_report


@pytest.fixture
def run(run_suite, mock_provider):
    run = run_suite(build_live_suite(mock_provider.url, "no", "no"))
    mock_provider.behaviour = {"*": {"text": "yes"}}
    return run


def retry_cases(run):
    reopen_cases(run=run, cases=["c1", "c2"])
    assert execute_run(run).status == "passed"


def patch_concurrent_change(monkeypatch, change):
    """Patch Report to apply `change` after reading the gate. Times out if writers are blocked."""
    initialize = Report.__init__

    def apply_change():
        try:
            change(Run.objects.get())
        finally:
            connections.close_all()

    def initialize_and_change(self, run):
        initialize(self, run)
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(apply_change).result(60)

    monkeypatch.setattr(Report, "__init__", initialize_and_change)


def download_report(run, name):
    return build_report_response(run, FORMATS[name]).getvalue()


@pytest.mark.parametrize("change", [retry_cases, lambda run: delete_run(run=run)])
def test_a_download_is_one_snapshot(run, monkeypatch, change):
    expected = download_report(run, "json")
    patch_concurrent_change(monkeypatch, change)

    assert download_report(run, "json") == expected
    assert not Run.objects.filter(status="failed").exists()


def test_all_files_of_one_command_are_one_snapshot(run, monkeypatch, tmp_path):
    def write_reports():
        ReportOutputs([(name, tmp_path / name) for name in FORMATS]).write_run(run)
        return {name: (tmp_path / name).read_text() for name in FORMATS}

    expected = write_reports()
    patch_concurrent_change(monkeypatch, retry_cases)

    assert write_reports() == expected
    assert write_reports() != expected


def test_a_run_that_changed_after_it_was_looked_up_is_reloaded(run):
    retry_cases(Run.objects.get())

    report = json.loads(download_report(run, "json"))

    assert (report["status"], report["summary"]["passed"]) == ("passed", 2)


def test_an_abandoned_download_ends_its_transaction(run):
    response = build_report_response(run, FORMATS["json"])
    next(iter(response))

    response.close()

    assert not connection.in_atomic_block


def test_cases_stored_after_a_cancellation_are_in_the_summary(queue_suite, mock_provider):
    run = queue_suite(build_live_suite(mock_provider.url, "yes"))
    stale = {"state": "cancelled", "gate": run.gate, "summary": run.summary}
    stale_aggregate = RunAggregateRecord.objects.get()
    execute_run(run)
    Run.objects.update(**stale)
    stale_aggregate.save()

    report = get_report(run)

    assert (report["cases"][0]["status"], report["summary"]["passed"]) == ("passed", 1)
