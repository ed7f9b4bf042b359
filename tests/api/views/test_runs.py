"""The endpoints that start, read and change runs."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import connection

from runs.models import Run
from runs.reports.formats import FORMATS
from tests.support.api import ApiClient, get_problem_codes, get_problems
from tests.support.api_resources import fetch_all_pages, post_suite, run_and_wait, wait_for_run
from tests.support.runs import build_pass_rate_policy, build_recorded_suite

pytestmark = pytest.mark.usefixtures("background_execution")
IDEMPOTENCY_HEADERS = {"Idempotency-Key": "build 7"}


def test_run_is_accepted_and_gated(editor):
    post_suite(editor, "yes", "no", policy=build_pass_rate_policy(0.9))

    started = editor.post("runs/", {"suite": "suite", "branch": "fix"}, 202)

    finished_run = wait_for_run(editor, started.json()["id"])
    assert started["Location"] == f"/api/v1/runs/{finished_run['id']}/"
    assert (finished_run["status"], finished_run["exit_code"], finished_run["finished_cases"]) == (
        "failed",
        1,
        2,
    )
    assert finished_run["created_by"] == editor.user.username
    assert [row["pass_rate"] for row in fetch_all_pages(editor, "runs/", branch="fix")] == [0.5]
    assert fetch_all_pages(editor, "runs/", status="passed") == []


def test_idempotency_key_starts_one_run_per_body_and_token(editor, api_as):
    post_suite(editor, "yes")
    editor.post("runs/", {"suite": "suite", "target": "none"}, 400, headers=IDEMPOTENCY_HEADERS)

    first = editor.post("runs/", {"suite": "suite", "limit": 1}, 202, headers=IDEMPOTENCY_HEADERS)
    again = editor.post("runs/", {"limit": 1, "suite": "suite"}, 202, headers=IDEMPOTENCY_HEADERS)
    other = editor.post("runs/", {"suite": "suite"}, 409, headers=IDEMPOTENCY_HEADERS)

    assert (again.json()["id"], again["Idempotent-Replayed"]) == (first.json()["id"], "true")
    assert get_problem_codes(other) == {"Idempotency-Key": "key_reused"}
    api_as("editor").post("runs/", {"suite": "suite"}, 202, headers=IDEMPOTENCY_HEADERS)
    assert Run.objects.count() == 2


def test_reused_id_of_deleted_run_has_no_stale_cache(editor, admin):
    def start_and_search():
        response = editor.post("runs/", {"suite": "suite"}, 202, headers=IDEMPOTENCY_HEADERS)
        key = wait_for_run(editor, response.json()["id"])["id"]
        return key, editor.get(f"runs/{key}/results/", {"q": "later"}).json()["count"]

    post_suite(editor, "yes")
    key, before = start_and_search()
    admin.delete(f"runs/{key}/", expect=204)
    editor.post("suites/suite/cases/", {"id": "c2", "input": "later", "output": "yes"}, 201)

    assert (before, start_and_search()) == (0, (key, 1))


@pytest.mark.parametrize(
    ("branches", "statuses"), [("aaaa", [202] * 4), ("abcd", [202, 409, 409, 409])]
)
def test_concurrent_requests_with_same_key_start_one_run(editor, branches, statuses):
    post_suite(editor, "yes")
    clients, barrier = [ApiClient(editor.token) for _ in branches], Barrier(len(branches))

    def start_run(client, branch):
        barrier.wait()
        try:
            return client.post(
                "runs/", {"suite": "suite", "branch": branch}, headers=IDEMPOTENCY_HEADERS
            )
        finally:
            connection.close()

    with ThreadPoolExecutor(len(branches)) as pool:
        responses = list(pool.map(start_run, clients, branches))

    assert sorted(response.status_code for response in responses) == statuses
    assert Run.objects.count() == 1


def test_recorded_outputs_are_scored_and_missing_output_is_error(editor):
    post_suite(editor, "no", "yes", target={"model": "openai/never-asked"}, sampling={"samples": 3})

    finished_run = run_and_wait(editor, outputs=[{"case": "c1", "output": "yes", "latency_ms": 12}])

    results = fetch_all_pages(editor, f"runs/{finished_run['id']}/results/")
    assert [(row["status"], row["latency_ms"]) for row in results] == [
        ("passed", 12),
        ("error", None),
    ]
    assert editor.get("suites/suite/cases/c1/").json()["output"] == "no"


def test_outputs_for_unknown_or_duplicate_cases_are_rejected(editor):
    post_suite(editor, "yes")
    outputs = [{"case": case, "output": "yes"} for case in ("c1", "c1", "c9")]

    response = editor.post("runs/", {"suite": "suite", "outputs": outputs}, 400)

    assert set(get_problems(response)) == {"outputs[1].case", "outputs[2].case"}
    assert not Run.objects.exists()


def test_server_rejects_suite_with_python_assertions(editor, queue_suite):
    queue_suite(
        build_recorded_suite("yes", assertions=[{"type": "python", "function": "json:loads"}])
    )

    for extra_fields in ({}, {"outputs": [{"case": "c1", "output": "a"}]}):
        response = editor.post("runs/", {"suite": "suite"} | extra_fields, 400)
        assert get_problem_codes(response) == {None: "python_not_allowed"}


def test_results_are_paginated_filtered_ordered_and_truncated(editor):
    cases = [
        {"output": text * 400, "latency_ms": number, "metadata": {"odd": bool(number % 2)}}
        for number, text in enumerate(["yes", "no", "no", "yes", "no"], 1)
    ]
    post_suite(editor, *cases)
    path = f"runs/{run_and_wait(editor)['id']}/results/"

    def list_ids(**query):
        return [row["id"] for row in fetch_all_pages(editor, path, limit=2, **query)]

    assert list_ids(status="failed") == ["c2", "c3", "c5"]
    assert list_ids(status="failed", metadata="odd=true") == ["c3", "c5"]
    assert list_ids(**{"metadata.odd": "false"}) == ["c2", "c4"]
    assert list_ids(order="latency") == ["c5", "c4", "c3", "c2", "c1"]
    assert len(editor.get(path).json()["results"][0]["output_preview"]) == 500
    assert editor.get(f"{path}c1/").json()["samples"][0]["output"] == "yes" * 400
    editor.get(path, {"status": "faild"}, 400)
    editor.get(f"{path}?metadata=odd=true&metadata=odd=false", expect=400)


def test_every_export_is_streamed_and_matches_cli(editor, evalworks):
    post_suite(editor, "yes", "=no ☃")
    key = run_and_wait(editor)["id"]
    output_flags = [part for name in FORMATS for part in ("--format", name, "--out", name)]

    evalworks("export", key, *output_flags)

    for name in FORMATS:
        response = editor.get(f"runs/{key}/export/?as={name}", headers={"Accept": "text/csv"})
        assert response.streaming
        assert response.getvalue() == (evalworks.directory / name).read_bytes(), name


def test_evaluate_policy_does_not_change_run(editor):
    post_suite(editor, "yes", "no")
    key = run_and_wait(editor)["id"]

    definitions = [*map(build_pass_rate_policy, (0.5, 0.6, 6)), "text"]

    statuses = [
        editor.post(f"runs/{key}/evaluate/", {"definition": definition}, 200).json()["status"]
        for definition in definitions
    ]

    assert statuses == ["passed", "failed", "invalid", "invalid"]
    backtest = editor.post(
        "suites/suite/policies/backtest/", {"definition": build_pass_rate_policy(0.5)}
    ).json()
    assert backtest["results"] == [{"run": key, "status": "failed", "would_be": "passed"}]


def test_run_is_cancelled_resumed_retried_and_regraded(editor, queue_suite):
    key = queue_suite(build_recorded_suite("yes", "no")).key

    assert editor.post(f"runs/{key}/cancel/", expect=200).json()["state"] == "cancelled"
    editor.post(f"runs/{key}/cancel/", expect=409)
    editor.post(f"runs/{key}/resume/", {"options": {"concurrency": 2}}, 202)
    assert wait_for_run(editor, key)["options"] | {"concurrency": 2, "retry_backoff": 0} == (
        Run.objects.get().options
    )
    editor.post(f"runs/{key}/retry/", {"cases": ["c9"]}, 400)
    editor.post(f"runs/{key}/retry/", {"cases": ["c2"]}, 202)
    assert wait_for_run(editor, key)["summary"]["retried_cases"] == 1
    editor.put("suites/suite/assertions/contains/", {"type": "regex", "value": "yes|no"}, 200)
    regraded = wait_for_run(editor, editor.post(f"runs/{key}/regrade/", expect=202).json()["id"])

    assert (regraded["regraded_from"], regraded["status"]) == (key, "passed")
    history = fetch_all_pages(editor, f"runs/{key}/history/")
    assert {"Cancelled", "Resumed"} <= {entry["cause"] for entry in history if entry["actor"]}


def test_pinned_run_cannot_be_deleted(admin):
    post_suite(admin, "yes")
    path = f"runs/{run_and_wait(admin)['id']}/"
    assert admin.post(f"{path}pin/", expect=200).json()["pinned"]

    admin.delete(path, expect=409)

    assert admin.get(path).json()["status"] == "passed"
    admin.delete(f"{path}pin/", expect=204)
    admin.delete(path, expect=204)
    admin.get(path, expect=404)
