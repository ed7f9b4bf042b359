"""The HTTP status and problem code of each action that a run's state prevents."""

from datetime import timedelta

import pytest
from django.utils import timezone

from runs.models import Chunk, Run
from tests.support.api import get_problem_codes
from tests.support.review import CARD_NUMBER_OUTPUT
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run

REQUESTS = {
    "delete": ("delete", "", None),
    "cancel": ("post", "cancel/", None),
    "pin": ("post", "pin/", None),
    "regrade": ("post", "regrade/", None),
    "resume": ("post", "resume/", None),
    "resume_invalid": ("post", "resume/", {"options": {"concurrency": 0}}),
    "retry_errors": ("post", "retry/", {"errors": True}),
    "retry_case": ("post", "retry/", {"cases": ["c1"]}),
    "retry_unknown": ("post", "retry/", {"cases": ["c9"]}),
    "retry_empty": ("post", "retry/", None),
}


def build_continuation_errors(code):
    """Return the errors of a run that cannot continue. A retry of named cases returns 400."""
    return {"resume": (409, code), "retry_errors": (409, code), "retry_case": (400, code)}


# State -> request -> (status, code)
EXPECTED_ERRORS = {
    "queued": {
        **dict.fromkeys(
            ["delete", "regrade", "resume", "retry_errors", "retry_case", "retry_unknown"],
            (409, "run_active"),
        ),
        "pin": (409, "invalid_baseline"),
    },
    "completed": {
        "cancel": (409, "run_not_active"),
        "resume": (409, "run_completed"),
        "resume_invalid": (400, "greater_than_equal"),
        "retry_errors": (409, "nothing_to_retry"),
        "retry_unknown": (400, "case_not_found"),
        "retry_empty": (400, "required"),
    },
    "critical_finding": {"retry_case": (400, "critical_finding")},
    "pinned": {"delete": (409, "run_pinned")},
    "cancelled": {"pin": (409, "invalid_baseline"), "regrade": (400, "no_answers")},
    "leased": {"delete": (409, "chunks_leased")},
    "being_deleted": build_continuation_errors("run_being_deleted")
    | {"regrade": (400, "run_being_deleted")},
    "archived": build_continuation_errors("suite_archived") | {"regrade": (400, "suite_archived")},
    "queued_archived": {"regrade": (409, "run_active"), "retry_case": (409, "suite_archived")},
    "cost_limit": build_continuation_errors("cost_limit_reached"),
    "python": {"resume": (409, "python_not_allowed"), "retry_case": (400, "python_not_allowed")},
    "missing_key": dict.fromkeys(["resume", "retry_errors", "retry_case"], (400, "missing_key")),
}
SUITES = {
    "critical_finding": build_recorded_suite(CARD_NUMBER_OUTPUT),
    "python": build_recorded_suite(
        "yes", assertions=[{"type": "python", "function": "json:loads"}]
    ),
    "missing_key": build_live_suite(
        "http://127.0.0.1:1", "yes", provider={"api_key_env": "UNSET_KEY"}
    ),
}


def set_run_state(api, run, state):
    if state in ("completed", "critical_finding", "pinned"):
        execute_run(run)
    elif not state.startswith("queued"):
        api.post(f"runs/{run.key}/cancel/", expect=200)
    match state:
        case "pinned":
            api.post(f"runs/{run.key}/pin/", expect=200)
        case "leased":
            expires_at = timezone.now() + timedelta(minutes=1)
            run.chunks.update(state=Chunk.State.LEASED, expires_at=expires_at)
        case "being_deleted":
            stop_reason = {"type": "being_deleted", "message": "The run is being deleted."}
            Run.objects.update(state=Run.State.STOPPED, stop_reason=stop_reason)
        case "archived" | "queued_archived":
            api.patch("suites/suite/", {"archived": True}, 200)
        case "cost_limit":
            Run.objects.update(cost_picousd=10**12, options=run.options | {"max_cost_usd": 1})


@pytest.mark.parametrize("state", EXPECTED_ERRORS)
def test_rejected_run_action_has_status_and_code(admin, queue_suite, state):
    run = queue_suite(SUITES.get(state) or build_recorded_suite("yes"))
    set_run_state(admin, run, state)
    errors = {}

    for name in EXPECTED_ERRORS[state]:
        method, path, body = REQUESTS[name]
        response = getattr(admin, method)(f"runs/{run.key}/{path}", body)
        errors[name] = response.status_code, *get_problem_codes(response).values()

    assert errors == EXPECTED_ERRORS[state]
