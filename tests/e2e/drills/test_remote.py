"""`run --server`: the command calls the target, and a Celery worker calls the judge."""

import json
from urllib.request import Request, urlopen

from tests.support.services import wait_until

CASE_COUNT = 40


def test_worker_grades_remote_run(celery_site, workload):
    url = f"http://127.0.0.1:{celery_site.start_server().port}"
    token = celery_site("token", "create", "--role", "admin")
    headers = {"Authorization": f"Bearer {token.strip()}", "Content-Type": "application/json"}
    provider = json.dumps({"name": "local", "base_url": workload.url}).encode()
    urlopen(Request(f"{url}/api/v1/providers/", provider, headers)).close()
    client_environment = {
        "EVALWORKS_DATABASE_URL": "",
        "EVALWORKS_BROKER_URL": "",
        "EVALWORKS_TOKEN": token,
    }
    file = celery_site.write_suite(workload.build_suite(CASE_COUNT, judged=True))

    command = celery_site.start_command(
        "run", file, "--server", url, "--out", "report.json", env=client_environment
    )
    wait_until(
        lambda: celery_site.fetch_rows("SELECT count(*) FROM runs_answerrecord") == [(CASE_COUNT,)]
    )
    assert workload.call_count == CASE_COUNT
    celery_site.start_workers(1)
    command.wait_for_exit()

    report = json.loads((celery_site.directory / "report.json").read_text())
    summary = celery_site.verify_completed_run(report["run_id"])
    assert (summary["passed"], summary["failed"], workload.repeated_call_count) == (36, 4, 0)
    assert {case["samples"][0]["assertions"][1]["score"] for case in report["cases"]} == {100}
