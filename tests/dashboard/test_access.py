"""Access checks of every URL for each role and anonymous users. Rows are in `access/`."""

import importlib
import inspect
import pkgutil

import pytest
from django.urls import URLResolver, get_resolver, reverse

from tests.dashboard import access
from tests.support.api import ApiClient
from tests.support.web import ROLES

VISITORS = ("anonymous", *ROLES)
ROWS = [
    row
    for module in pkgutil.iter_modules(access.__path__)
    for row in importlib.import_module(f"{access.__name__}.{module.name}").ROWS
]


def iter_url_names(patterns, namespace=""):
    for pattern in patterns:
        if isinstance(pattern, URLResolver):
            nested_namespace = (
                f"{namespace}{pattern.namespace}:" if pattern.namespace else namespace
            )
            yield from iter_url_names(pattern.url_patterns, nested_namespace)
        else:
            yield namespace + (pattern.name or f"<give {pattern.pattern} a name>")


def test_every_url_has_a_row():
    # Use a list, so that two URLs with the same name are detected.
    names = sorted(iter_url_names(get_resolver().url_patterns))

    assert names == sorted({row.name for row in ROWS}), (
        "Add an AccessRule to a file in tests/dashboard/access/"
    )


def resolve_row_value(value, request, user):
    if not callable(value):
        return value
    names = inspect.signature(value).parameters
    return value(*(user if name == "user" else request.getfixturevalue(name) for name in names))


def build_param(row):
    database = pytest.mark.django_db(transaction=row.transaction)
    return pytest.param(row, id=f"{row.method} {row.name}", marks=database)


@pytest.mark.parametrize("visitor", VISITORS)
@pytest.mark.parametrize("row", [build_param(row) for row in ROWS])
def test_url_enforces_minimum_role(row, visitor, request, client, client_as, api_as):
    uses_bearer_token = row.name.startswith("api:")
    if visitor != "anonymous":
        client = api_as(visitor) if uses_bearer_token else client_as(visitor)
    elif uses_bearer_token:
        client = ApiClient()
    user = getattr(client, "user", None)
    url = reverse(row.name, args=resolve_row_value(row.args, request, user))
    login_url = reverse("accounts:login") + "?next="

    response = getattr(client, row.method)(url, resolve_row_value(row.data, request, user))

    is_login_redirect = response.get("Location", "").startswith(login_url)
    if VISITORS.index(visitor) >= VISITORS.index(row.minimum_role):
        assert response.status_code < 400
        assert not is_login_redirect
    elif visitor == "anonymous":
        assert response.status_code == 401 if uses_bearer_token else is_login_redirect
    else:
        assert response.status_code == 403
    if response.streaming:
        # Consume the response to release its cursor and file.
        response.getvalue()
