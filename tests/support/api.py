"""REST API clients, each with its own token."""

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from accounts.permissions import Role
from accounts.services import authenticate_token, create_token
from runs.execution.scheduler import run_scheduler
from tests.support.services import wait_until


class MultipartForm(dict):
    """Data that an ApiClient sends as a multipart form."""

    @classmethod
    def from_file(cls, name, content, **fields):
        return cls(file=SimpleUploadedFile(name, content), **fields)


class ApiClient(Client):
    """Sends JSON. A path with no leading slash is under /api/v1/. `expect` checks the status."""

    def __init__(self, token=None):
        super().__init__(headers={"Authorization": f"Bearer {token}"} if token else None)
        self.token, self.user = token, token and authenticate_token(token)

    def _send_request(self, method, path, data, expect, kwargs):
        if method != "get" and not isinstance(data, MultipartForm):
            kwargs.setdefault("content_type", "application/json")
        path = path if path.startswith(("/", "http:")) else f"/api/v1/{path}"
        response = getattr(super(), method)(path, {} if data is None else data, **kwargs)
        assert expect in (None, response.status_code), (response.status_code, response.getvalue())
        return response

    def get(self, path, data=None, expect=None, **kwargs):
        return self._send_request("get", path, data, expect, kwargs)

    def post(self, path, data=None, expect=None, **kwargs):
        return self._send_request("post", path, data, expect, kwargs)

    def put(self, path, data=None, expect=None, **kwargs):
        return self._send_request("put", path, data, expect, kwargs)

    def patch(self, path, data=None, expect=None, **kwargs):
        return self._send_request("patch", path, data, expect, kwargs)

    def delete(self, path, data=None, expect=None, **kwargs):
        return self._send_request("delete", path, data, expect, kwargs)


@pytest.fixture
def api_as(db):
    """`api_as("editor")` is an ApiClient with a new token of that role: `.token`, `.user`."""
    return lambda role, name=None: ApiClient(create_token(name=name or role, role=Role(role)))


@pytest.fixture
def background_execution(transactional_db):
    """Execute API-started runs in this process, and wait for them before the database flush."""
    yield
    wait_for_executors()


def wait_for_executors():
    wait_until(run_scheduler.is_idle)


def get_problems(response):
    """Return an error response's messages by field path. None is the key for the whole request."""
    return {
        problem["field"]: problem["message"] for problem in response.json()["error"]["problems"]
    }


def get_problem_codes(response):
    """Return an error response's codes by field path. None is the key for the whole request."""
    return {problem["field"]: problem["code"] for problem in response.json()["error"]["problems"]}
