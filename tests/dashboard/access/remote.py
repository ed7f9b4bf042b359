from uuid import uuid4

from runs.services.remote import start_remote_run, store_case_page
from runs.services.schemas import RemoteStart
from tests.support.web import AccessRule

CLIENT_ID = uuid4()
CASES = [{"id": "c1", "output": "yes"}]
PLAN = {"assertions": [{"type": "contains", "value": "yes"}]}
START = {"caller": str(CLIENT_ID), "pages": 1, "name": "suite", "plan": PLAN}


def upload_cases(user, user_factory):
    store_case_page(user=user or user_factory("editor"), upload=CLIENT_ID, number=0, cases=CASES)
    return START


def create_remote_run_args(user, user_factory):
    start_request = RemoteStart(**upload_cases(user, user_factory))
    return [start_remote_run(user=user or user_factory("editor"), request=start_request)[0].key]


ROWS = [
    AccessRule("api:remote_page", "editor", "put", (CLIENT_ID, 0), {"cases": CASES}),
    AccessRule("api:remote_images", "editor", "post", (), {"digests": []}),
    AccessRule("api:remote_runs", "editor", "post", (), upload_cases),
    AccessRule("api:remote_run", "viewer", "get", create_remote_run_args),
    AccessRule(
        "api:remote_resume", "editor", "post", create_remote_run_args, {"caller": str(CLIENT_ID)}
    ),
    AccessRule("api:remote_answers", "editor", "get", create_remote_run_args),
    AccessRule(
        "api:remote_answers", "editor", "post", create_remote_run_args, {"caller": str(CLIENT_ID)}
    ),
]
