"""Helpers that create suites and runs through the REST API."""

import time

from tests.support.api import wait_for_executors
from tests.support.runs import build_recorded_suite


def post_suite(api, *outputs, **suite):
    return api.post("suites/", build_recorded_suite(*outputs, **suite), 201).json()


def wait_for_run(api, run_id):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if not (run := api.get(f"runs/{run_id}/", expect=200).json())["active"]:
            # No sweep runs in tests to pick up a retry that arrives while the executor is exiting.
            wait_for_executors()
            return run
        time.sleep(0.02)
    raise AssertionError(f"The run never finished: {run}")


def run_and_wait(api, suite="suite", **overrides):
    return wait_for_run(api, api.post("runs/", {"suite": suite, **overrides}, 202).json()["id"])


def fetch_all_pages(api, path, **query):
    pages = [api.get(path, query, 200).json()]
    while pages[-1]["next"]:
        pages.append(api.get(pages[-1]["next"], expect=200).json())
    return [result for page in pages for result in page["results"]]
