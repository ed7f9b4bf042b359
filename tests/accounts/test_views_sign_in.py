from datetime import timedelta

import pytest
from django.conf import settings
from django.contrib.auth import get_user
from django.test import Client
from django.utils import timezone

from accounts.models import SignInAttempt, User
from accounts.services import authenticate_token, create_reset_link, create_token
from tests.support.web import PASSWORD, extract_text

pytestmark = pytest.mark.django_db
NEW_PASSWORD_DATA = {"password": "a different phrase", "repeat": "a different phrase"}


def post_login(username="editor", password=PASSWORD, address="192.0.2.1", **extra):
    data = {"username": username, "password": password, **extra}
    return Client().post("/login", data, REMOTE_ADDR=address)


@pytest.fixture(autouse=True)
def editor(user_factory):
    return user_factory("editor")


@pytest.mark.parametrize("username", ["editor", "Editor", " EDITOR "])
def test_username_ignores_case_and_whitespace(username):
    assert post_login(username).url == "/"


@pytest.mark.parametrize(
    ("next_url", "expected_url"), [("/runs?status=failed",) * 2, ("https://example.com/", "/")]
)
def test_sign_in_redirects_only_to_local_urls(next_url, expected_url):
    assert post_login(next=next_url).url == expected_url


def test_failed_sign_in_does_not_reveal_account_existence(user_factory):
    User.objects.filter(pk=user_factory("viewer").pk).update(is_active=False)

    pages = {
        extract_text(response)
        for response in (post_login(password="no"), post_login("nobody"), post_login("viewer"))
    }

    assert len(pages) == 1
    assert "do not match" in pages.pop()


@pytest.mark.parametrize("username", ["a\0b", "x" * 5000, ""])
def test_malformed_username_is_form_error(username):
    assert post_login(username).context["form"].errors


def test_five_failures_throttle_only_that_address():
    assert {post_login("EDITOR", "wrong").status_code for _ in range(5)} == {200}

    response = post_login()

    assert (response.status_code, response["Retry-After"]) == (429, "900")
    assert post_login(address="192.0.2.2").status_code == 302
    assert post_login().status_code == 429


def test_throttled_attempts_do_not_extend_lockout():
    for _ in range(9):
        post_login(password="wrong")
    assert SignInAttempt.objects.count() == 5

    SignInAttempt.objects.update(at=timezone.now() - timedelta(minutes=16))

    assert post_login().status_code == 302


def test_one_username_is_limited_across_addresses():
    for n in range(30):
        post_login(password="wrong", address=f"192.0.2.{n + 10}")

    assert post_login().status_code == 429


def test_one_address_is_limited_across_usernames():
    for n in range(50):
        post_login(f"guess{n}")

    assert post_login().status_code == 429


def test_successes_are_not_counted():
    assert {post_login().status_code for _ in range(8)} == {302}


def test_password_typed_as_a_username_is_not_stored():
    post_login(PASSWORD)

    assert "horse" not in str(SignInAttempt.objects.values().get())


def test_reset_link_clears_lockout(editor, client):
    for _ in range(5):
        post_login(password="wrong")

    client.post(create_reset_link(user=editor), NEW_PASSWORD_DATA)

    assert post_login(password=NEW_PASSWORD_DATA["password"]).status_code == 302


def test_token_cannot_sign_in():
    raw_token = create_token(name="ci", role="admin")

    assert post_login(authenticate_token(raw_token).username, raw_token).status_code == 200


def test_changing_a_password_ends_other_sessions_and_reset_links(client_as, editor):
    current_client, other_client, link = (
        client_as("editor"),
        client_as("editor"),
        create_reset_link(user=editor),
    )

    current_client.post("/settings/password", {"current": PASSWORD, **NEW_PASSWORD_DATA})

    assert current_client.get("/settings/tokens").status_code == 200
    assert other_client.get("/settings/tokens").status_code == 302
    assert Client().get(link).status_code == 410
    assert post_login(password=NEW_PASSWORD_DATA["password"]).status_code == 302


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"current": "wrong"}, "not your current password"),
        ({"repeat": "something else"}, "differ"),
        ({"password": "short", "repeat": "short"}, "at least 10"),
        ({"password": "1234567890", "repeat": "1234567890"}, "too common"),
    ],
)
def test_invalid_password_change_keeps_password(as_editor, change, message):
    response = as_editor.post(
        "/settings/password", {"current": PASSWORD, **NEW_PASSWORD_DATA, **change}
    )

    assert message in extract_text(response)
    assert post_login().status_code == 302


def test_only_a_post_signs_out(as_editor):
    assert as_editor.get("/logout").status_code == 405
    assert as_editor.post("/logout").url == "/login"
    assert not get_user(as_editor).is_authenticated


def test_expired_htmx_request_redirects_page_to_login(client):
    headers = {"HX-Request": "true", "HX-Current-URL": "http://testserver/runs/1?q=a"}

    response = client.get("/settings/tokens", headers=headers)

    assert response["HX-Redirect"] == "/login?next=/runs/1%3Fq%3Da"
    assert "Location" not in response
    assert response.content == b""


def test_expired_post_sets_next_to_referring_page(client):
    headers = {"Referer": "http://testserver/settings/people"}

    response = client.post("/settings/people/1/reset", headers=headers)

    assert response.url == "/login?next=/settings/people"


def test_cookie_names_have_evalworks_prefix(client):
    client.get("/login")
    client.post("/login", {"username": "editor", "password": PASSWORD})
    client.post("/settings/password", {"current": PASSWORD, **NEW_PASSWORD_DATA})

    assert set(client.cookies) == {settings.SESSION_COOKIE_NAME, settings.CSRF_COOKIE_NAME}
    assert all(name.startswith("evalworks_") for name in client.cookies)
