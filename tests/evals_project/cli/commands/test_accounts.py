import re

import pytest

from accounts.services import authenticate_token
from tests.support.cli import invoke_command
from tests.support.web import extract_text

pytestmark = pytest.mark.django_db


def test_token_create_prints_only_the_token():
    result = invoke_command("token", "create", "--role", "reviewer")

    assert re.fullmatch(r"ew_[0-9a-f]{48}\n", result.output)
    assert authenticate_token(result.stdout).role == "reviewer"


@pytest.mark.parametrize("use_full_token", [True, False])
def test_token_revoke_accepts_full_token_or_hint(use_full_token):
    raw_token = invoke_command("token", "create", "--name", "nightly").stdout.strip()
    hint, *other_columns = invoke_command("token", "list").stdout.split()

    assert other_columns == ["editor", "nightly"]
    assert invoke_command("token", "revoke", raw_token if use_full_token else hint).exit_code == 0
    assert authenticate_token(raw_token) is None


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["token", "create", "--role", "owner"], "viewer"),
        (["token", "revoke", "ew_"], "token list"),
        (["user", "reset", "admni"], '"admin"'),
    ],
)
def test_invalid_arguments_exit_2_with_hint(user_factory, arguments, hint):
    user_factory("admin")

    result = invoke_command(*arguments)

    assert (result.exit_code, result.stdout) == (2, "")
    assert hint in result.stderr


def test_user_reset_link_signs_in_locked_out_admin(user_factory, client):
    user_factory("admin")
    link = invoke_command("user", "reset", "Admin", "--port", "9001").stdout.strip()

    client.post(link, {"password": "a different phrase", "repeat": "a different phrase"})

    assert link.startswith("http://127.0.0.1:9001/join/")
    assert client.get("/settings/people").status_code == 200
    assert invoke_command("user", "list").stdout.split() == ["admin", "admin"]


def test_invitation_uses_public_url(settings, client):
    settings.EVALWORKS_ORIGIN = "https://evals.example.com"

    link = invoke_command("user", "invite", "--role", "admin").stdout.strip()

    assert link.startswith("https://evals.example.com/join/")
    assert "admin role" in extract_text(client.get(link))
