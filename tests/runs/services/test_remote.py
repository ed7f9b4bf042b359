"""The requests that the server accepts from a remote client, and those that it rejects."""

import json
from datetime import timedelta
from uuid import uuid4

import pytest
from aiohttp import web
from django.utils import timezone

from engine.core.exceptions import ConflictError, InvalidInputError
from runs import tasks
from runs.execution.scheduler import list_pending_run_ids
from runs.lifecycle.transitions import cancel_run, recover_abandoned_work
from runs.models import AnswerRecord, CasePage, Chunk, Run
from runs.services.remote import list_unanswered_cases, resume_remote_run
from runs.services.runs import regrade_run, resume_run, retry_run
from suites.models import RegisteredProvider, Suite
from tests.support.runs import build_pass_rate_policy, execute_run, expect_error, get_report

CONTAINS = {"type": "contains", "value": "yes"}
PYTHON = {"type": "python", "function": "mine:check", "threshold": 70, "weight": 2}
FAILED_ANSWER = {"output": None, "target_status": "error"}
FAILED_ANSWER["target_error"] = {"type": "http_error", "message": "HTTP 500."}


class RemoteRunClient:
    def __init__(self, client, url):
        self.client, self.url, self.calls = client, url, []

    def start_run(self, cases=2, plan=None, expect=202, **fields):
        self.client_key = str(uuid4())
        raw_cases = [{"id": f"c{n}", "input": "hi"} for n in range(cases)]
        self.client.put(f"remote/uploads/{self.client_key}/0/", {"cases": raw_cases}, expect=204)
        plan = {"target": {"url": self.url}, "assertions": [CONTAINS], **(plan or {})}
        body = {"caller": self.client_key, "pages": 1, "name": "suite", "plan": plan, **fields}
        response = self.client.post("remote/runs/", body, expect=expect).json()
        self.run = Run.objects.filter(key=response.get("id")).first()
        return self.run or response

    def send_answers(self, *answers, expect=200, client=None, **fields):
        answers = [
            {"position": position, "output": "yes"} | answer
            for position, answer in enumerate(answers)
        ]
        body = {"caller": self.client_key, "answers": answers, **fields}
        path = f"remote/runs/{self.run.key}/answers/"
        response = (client or self.client).post(path, body, expect=expect).json()
        self.run.refresh_from_db()
        return response


@pytest.fixture
def remote_client(transactional_db, api_as, http_server, monkeypatch):
    """A remote client whose target must not be called. Runs execute only when the test does so."""
    calls = []

    async def handle_target(request):
        calls.append(request.path)
        return web.json_response({"output": "yes"})

    monkeypatch.setattr(tasks, "enqueue_run", lambda run_id: None)
    yield RemoteRunClient(api_as("editor"), http_server(handle_target))
    assert not calls


def expire_lease(run):
    Run.objects.filter(pk=run.pk).update(expires_at=timezone.now() - timedelta(minutes=1))
    recover_abandoned_work()
    run.refresh_from_db()


def test_run_waits_for_all_answers(remote_client):
    run = remote_client.start_run()
    remote_client.send_answers({})
    assert list_pending_run_ids() == []
    assert execute_run(run).state == "running"

    remote_client.send_answers({}, {"output": "no"})

    assert [case["status"] for case in get_report(execute_run(run))["cases"]] == [
        "passed",
        "failed",
    ]
    assert not CasePage.objects.exists()


def test_duplicate_answer_is_ignored_and_counted_once(remote_client):
    run = remote_client.start_run(cases=1)

    remote_client.send_answers({"output": "no", "cost_usd": 2})

    assert remote_client.send_answers({"output": "yes", "cost_usd": 2})["spent_usd"] == 2
    assert execute_run(run).status == "failed"


def test_server_decides_whether_python_score_passes(remote_client):
    run = remote_client.start_run(plan={"assertions": [PYTHON]})

    remote_client.send_answers(
        *({"results": [{"name": "python", "score": score}]} for score in (69, 70))
    )

    results = [
        case["samples"][0]["assertions"][0] for case in get_report(execute_run(run))["cases"]
    ]
    assert [(result["passed"], result["weight"]) for result in results] == [(False, 2), (True, 2)]


SCORED_RESULT = {"name": "python", "score": 100}


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"results": []},
        {"results": [SCORED_RESULT, SCORED_RESULT]},
        {"results": [SCORED_RESULT, {"name": "contains", "score": 100}]},
        {"results": [SCORED_RESULT | {"passed": True}]},
        {"results": [SCORED_RESULT | {"score": 101}]},
        {"results": [{"name": "python"}]},
        {"position": 0},
        {"position": 2},
        {"sample": 1},
        {"output": None},
        {"target_status": "error"},
        {"cost_usd": -1},
        {"cost_usd": 1e9},
        {"reused": True},
        {"turns": [{"output": "more"}]},
        FAILED_ANSWER,
    ],
)
def test_batch_with_invalid_answer_stores_nothing(remote_client, invalid_fields):
    remote_client.start_run(plan={"assertions": [CONTAINS, PYTHON]})

    remote_client.send_answers(
        {"results": [SCORED_RESULT]}, {"results": [SCORED_RESULT]} | invalid_fields, expect=400
    )

    assert not AnswerRecord.objects.exists()


def test_only_current_client_of_creator_may_send_answers(remote_client, api_as):
    run, admin = remote_client.start_run(), api_as("admin")
    remote_client.send_answers({}, client=admin, expect=403)
    cancel_run(run=run)
    resume = f"remote/runs/{run.key}/resume/", {"caller": str(uuid4())}
    admin.post(*resume, expect=403)

    remote_client.client.post(*resume, expect=200)
    remote_client.client.post(*resume, expect=200)

    assert (
        remote_client.send_answers({}, expect=400)["error"]["problems"][0]["code"]
        == "client_replaced"
    )


def test_expired_client_lease_stops_run_until_client_returns(remote_client):
    run = remote_client.start_run()
    expire_lease(run)
    assert (run.state, run.stop_reason["type"]) == ("stopped", "process_died")
    with expect_error(ConflictError, "remote_client_required"):
        resume_run(run=run)

    assert remote_client.send_answers({}, {})["state"] == "running"

    expire_lease(run)
    assert execute_run(run).status == "passed"


def test_cancelled_run_stores_late_answers_and_stays_cancelled(remote_client):
    run = remote_client.start_run()
    cancel_run(run=run)

    assert remote_client.send_answers({}, {})["state"] == "cancelled"

    resume_run(run=run)
    assert execute_run(run).status == "passed"


def test_retry_and_regrade_do_not_call_target(remote_client):
    run = remote_client.start_run()
    remote_client.send_answers({}, FAILED_ANSWER)
    regrade, _ = regrade_run(run=execute_run(run))

    assert execute_run(regrade).summary["statuses"]["error"] == 1
    for retried_run in (run, regrade):
        for arguments in ({"errors": True}, {"cases": ["c0"]}, {"cases": ["c1"]}):
            with expect_error(
                ConflictError if "errors" in arguments else InvalidInputError, "judge_errors_only"
            ):
                retry_run(run=retried_run, **arguments)


def test_executor_stops_instead_of_calling_remote_target(remote_client):
    run = remote_client.start_run()
    run.chunks.update(state=Chunk.State.WAITING)

    assert execute_run(run).stop_reason["type"] == "not_allowed"


def test_registered_judge_is_used_and_its_error_can_be_retried(remote_client, mock_provider):
    RegisteredProvider.objects.create(name="team", settings={"base_url": mock_provider.url})
    mock_provider.behaviour["judge"] = {"status": 500}
    assertions = [{"type": "llm_judge", "criteria": "Polite"}, PYTHON]
    plan = {"judge": {"model": "team/judge", "retries": 0}, "assertions": assertions}
    run = remote_client.start_run(plan=plan)
    remote_client.send_answers({"results": [SCORED_RESULT]}, FAILED_ANSWER)
    execute_run(run)
    mock_provider.behaviour.clear()

    assert retry_run(run=run, errors=True) == 1

    assert [case["status"] for case in get_report(execute_run(run))["cases"]] == ["passed", "error"]


def test_client_cannot_store_url_or_path_on_server(remote_client):
    response = remote_client.start_run(
        plan={"providers": {"mine": {"base_url": remote_client.url}}}, expect=400
    )
    assert response["error"]["problems"][0]["field"] == "plan.providers"

    for update in (False, True):
        run = remote_client.start_run(
            policy=build_pass_rate_policy(1), update_policy=update, file="suite.json"
        )

        assert remote_client.url not in json.dumps(Suite.objects.get().plan)
        assert run.file_path == ""


def test_stored_suite_is_unchanged_without_update_policy(remote_client):
    remote_client.start_run(policy=build_pass_rate_policy(1))
    changed = {"cases": 3, "plan": {"minimum_score": 5}, "policy": build_pass_rate_policy(0)}

    run = remote_client.start_run(**changed)
    remote_client.send_answers({}, {}, {"output": "no"})

    suite = Suite.objects.get()
    assert execute_run(run).status == "failed"
    assert (suite.case_set.count, suite.plan.get("minimum_score")) == (2, None)
    assert suite.policies.count() == 1

    remote_client.start_run(**changed, update_policy=True)

    suite = Suite.objects.get()
    assert (suite.case_set.count, suite.plan["minimum_score"], suite.policies.count()) == (3, 5, 2)


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"pages": 2},
        {"policy": {"rules": 1}},
        {"plan": {"assertions": [CONTAINS | {"value": "{{x}}"}]}},
    ],
)
def test_invalid_start_request_creates_nothing(remote_client, invalid_fields):
    remote_client.start_run(**invalid_fields, expect=400)

    assert not Suite.objects.exists()


def test_resume_after_repeated_failure_requests_failed_answers_again(remote_client):
    run = remote_client.start_run(cases=3)
    stop = {"type": "repeated_failure", "message": "HTTP 500."}
    remote_client.send_answers({"output": "no"}, FAILED_ANSWER, stop=stop)
    assert remote_client.run.stop_reason == stop

    remote_client.client_key = str(client_key := uuid4())
    resume_remote_run(run=run, user=run.created_by, client_key=client_key, changes={})

    missing, _ = list_unanswered_cases(run=run, start=0)
    assert [case.position for case in missing] == [1, 2]
    remote_client.send_answers({}, {}, {})
    assert list_unanswered_cases(run=run, start=0) == ([], None)
    statuses = [case["status"] for case in get_report(execute_run(run))["cases"]]
    assert statuses == ["failed", "passed", "passed"]


def test_python_evaluator_error_is_unscored_and_its_cost_is_counted(remote_client):
    run = remote_client.start_run(cases=1, plan={"assertions": [PYTHON]})
    error = {"type": "exception", "message": "KeyError"}
    result = {"name": "python", "status": "error", "error": error, "spend": {"cost_usd": 3}}

    assert remote_client.send_answers({"results": [result]})["spent_usd"] == 3

    [case] = get_report(execute_run(run))["cases"]
    assert (case["status"], case["score"]) == ("unavailable", None)
    assert case["samples"][0]["assertions"][0]["evaluator"]["error"] == error
