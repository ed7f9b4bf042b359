"""Behaviour of every endpoint: tokens, error format, invalid bodies, pagination and limits."""

import subprocess
import sys

import pytest

from accounts.services import revoke_token
from tests.support.api import ApiClient, get_problem_codes
from tests.support.api_resources import fetch_all_pages, post_suite


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer ew_wrong", "Basic abc", "Bearer é\xff"])
def test_invalid_token_returns_401(db, header):
    response = ApiClient().get("suites/", expect=401, headers={"Authorization": header})

    assert response["WWW-Authenticate"] == "Bearer"
    assert response.json()["error"]["code"] == "unauthenticated"


def test_session_cookie_does_not_authenticate(as_admin):
    assert as_admin.get("/api/v1/suites/").status_code == 401


def test_token_authenticates_until_revoked(editor):
    response = editor.get("me/", expect=200)
    assert response.json()["name"] == editor.user.username
    assert not response.cookies

    revoke_token(token=editor.user.token)

    editor.get("me/", expect=401)


@pytest.mark.parametrize(
    ("method", "path", "status", "code", "problem_code"),
    [
        ("get", "nowhere/", 404, "not_found", "unknown_path"),
        ("get", "suites/none/", 404, "not_found", "suite_not_found"),
        ("get", "runs/none/", 404, "not_found", "run_not_found"),
        ("get", "suites/a%00b/", 400, "invalid", "malformed"),
        ("get", "suites/?limt=3", 400, "invalid", "unknown_field"),
        ("get", "suites/?cursor=" + "9" * 30, 400, "invalid", "pattern_mismatch"),
        ("put", "suites/", 405, "method_not_allowed", "method_not_allowed"),
        ("get", "providers/", 403, "forbidden", "forbidden"),
    ],
)
def test_every_error_has_same_format(editor, method, path, status, code, problem_code):
    error = getattr(editor, method)(path, expect=status).json()["error"]

    assert (error["code"], error["problems"][0]["code"]) == (code, problem_code)
    assert error["problems"][0]["message"] in error["message"]


def test_missing_slash_redirects_with_same_method(editor):
    assert editor.post("suites", expect=308)["Location"] == "/api/v1/suites/"


@pytest.mark.parametrize(
    ("body", "field", "code"),
    [
        (b'{"name": ', None, "invalid_json"),
        (b'{"name": "\xff"}', None, "invalid_encoding"),
        (b"[1]", None, "not_mapping"),
        (b"[" * 100_000, None, "too_deep"),
        (b'{"name": "a", "minimum_score": NaN}', "minimum_score", "not_finite"),
        (b'{"name": "a", "minimum_score": 1e999}', "minimum_score", "not_finite"),
        (b'{"cases": [{"vars": {"n": %s}}]}' % (b"9" * 30), "cases[0].vars.n", "integer_overflow"),
        (b'{"name": %s}' % (b"9" * 5000), None, "integer_overflow"),
        (b'{"name": "%s"}' % (b"a" * 4_000_001), "name", "too_long"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_body_returns_400_with_field(editor, body, field, code):
    assert get_problem_codes(editor.post("suites/", body, 400)) == {field: code}


def test_nul_and_lone_surrogates_are_replaced(editor):
    post_suite(editor, "a\0b\ud800", name="n\0\udfff")

    [case] = fetch_all_pages(editor, "suites/n␀\ufffd/cases/")

    assert case["output"] == "a␀b\ufffd"


def test_form_body_returns_415(editor):
    editor.post("suites/", "name=a", 415, content_type="application/x-www-form-urlencoded")


def test_oversized_body_returns_413(editor):
    error = editor.post("suites/", b" " * 32_000_001, 413).json()["error"]

    assert (error["code"], error["problems"][0]["code"]) == ("too_large", "body_too_large")
    assert "32 MB" in error["message"]


def test_rate_limit_is_per_token(api_as, settings):
    settings.EVALWORKS_API_REQUESTS_PER_MINUTE = 2
    throttled, other = api_as("viewer"), api_as("viewer")

    responses = [throttled.get("me/") for _ in range(3)]

    assert [response.status_code for response in responses] == [200, 200, 429]
    assert 0 < int(responses[2]["Retry-After"]) <= 60
    assert responses[2].json()["error"]["code"] == "rate_limited"
    other.get("me/", expect=200)


def test_pagination_returns_each_item_once(editor):
    for name in "abcde":
        post_suite(editor, name=name)

    assert [suite["name"] for suite in fetch_all_pages(editor, "suites/", limit=2)] == list("abcde")


def test_command_does_not_import_drf():
    code = (
        "import sys; from evals_project import boot; boot.configure_django();"
        "import runs.services.runs;"
        "print([name for name in ('rest_framework', 'drf_spectacular') if name in sys.modules])"
    )

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
