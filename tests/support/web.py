"""Signed-in clients, fixtures of page and browser tests, and the access table's row type."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from html import unescape

import pytest
from django.test import Client
lazy from django.urls import reverse

lazy from runs.models import Run, new_key
lazy from tests.support.history import copy_run
lazy from tests.support.runs import build_policy, build_recorded_suite

UNSAFE_HTML = '<img src=x onerror="alert(1)">'
PASSWORD = "correct horse battery"
ROLES = ("viewer", "reviewer", "editor", "admin")


@pytest.fixture
def user_factory(db, django_user_model):
    """`user_factory(role, username=role)` returns that user, and creates it if necessary."""

    def get_user(role, username=None):
        users = django_user_model.objects
        user = users.filter(username=username or role).first()
        return user or users.create_user(username or role, password=PASSWORD, role=role)

    return get_user


@pytest.fixture
def client_as(user_factory):
    """`client_as("editor")` is a client signed in as the user in its `.user`."""

    def sign_in(role, username=None):
        client = Client()
        client.user = user_factory(role, username)
        client.force_login(client.user)
        return client

    return sign_in


@pytest.fixture
def as_viewer(client_as):
    return client_as("viewer")


@pytest.fixture
def as_reviewer(client_as):
    return client_as("reviewer")


@pytest.fixture
def as_editor(client_as):
    return client_as("editor")


@pytest.fixture
def as_admin(client_as):
    return client_as("admin")


@pytest.fixture
def runs_with_html(run_suite):
    group = {"type": "metadata_pass_rate", "metadata": {"tier": UNSAFE_HTML}, "minimum": 1}
    case = {"output": "yes", "metadata": {"tier": UNSAFE_HTML}, "latency_ms": 80}
    fields = {"name": UNSAFE_HTML, "description": UNSAFE_HTML, "policy": build_policy(group)}
    first = run_suite(build_recorded_suite(case, **fields))
    return first, copy_run(
        run_suite(build_recorded_suite(case | {"output": "no"}, **fields)), branch=UNSAFE_HTML
    )


@pytest.fixture
def create_three_run_matrix(run_suite):
    def create_matrix():
        key = new_key()
        for name, last_output, cost in (
            ("dear", "yes", 2),
            (UNSAFE_HTML, UNSAFE_HTML, 1),
            ("unpriced", "yes", None),
        ):
            run = run_suite(
                build_recorded_suite(
                    *({"output": output, "cost_usd": cost} for output in ("yes", last_output))
                )
            )
            Run.objects.filter(pk=run.pk).update(matrix=key, variant=name)
        return reverse("compare:matrix", args=[key])

    return create_matrix


def extract_text(html):
    """Return the visible text of a response or an HTML string, on one line."""
    html = html if isinstance(html, str) else html.text
    return " ".join(unescape(re.sub(r"<[^>]*>", "", html)).split())


def get_error_codes(response, form_name="form"):
    """Return the code of the first error of each field of the response's form."""
    errors = response.context[form_name].errors.as_data()
    return {name: field_errors[0].code for name, field_errors in errors.items()}


def get_flashed_codes(response):
    """Return the code of each error that the page shows as a flash message."""
    return [
        message.extra_tags
        for message in response.context["messages"]
        if message.level_tag == "error"
    ]


def get_conflict_code(response):
    return response.context["conflict"]["message"].code


@dataclass(frozen=True)
class AccessRule:
    """The roles that may use one URL and method. Access test modules list these as `ROWS`.

    `minimum_role` is the lowest allowed role, or "anonymous". `args` and `data`
    are values, or functions whose parameters name fixtures; the parameter `user` is the requesting
    user. Set `transaction` if one of those fixtures writes from another thread.
    """

    name: str
    minimum_role: str
    method: str = "get"
    args: Callable | tuple | list = ()
    data: Callable | dict | None = None
    transaction: bool = False
