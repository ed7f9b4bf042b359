from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from datetime import timedelta
from threading import Barrier

import pytest
from django.contrib.auth import get_user
from django.db import connection
from django.test import Client
from django.utils import timezone

from accounts import services
from accounts.models import Link, User
from accounts.permissions import PermissionCode
from accounts.services import (
    authenticate_token,
    create_token,
    deactivate_user,
    list_admins,
    reactivate_user,
    set_user_role,
)
from engine.core.exceptions import ConflictError
from tests.support.review import has_code
from tests.support.web import PASSWORD, ROLES, extract_text

pytestmark = pytest.mark.django_db


def submit_link(link, username="newcomer", client=None):
    data = {"username": username, "password": PASSWORD, "repeat": PASSWORD}
    return (client or Client()).post(link, data)


def list_flash_codes(response):
    return [message.extra_tags for message in response.context["messages"] if message.extra_tags]


def run_concurrently(*actions):
    """Run `actions` concurrently and return how many succeeded."""
    barrier = Barrier(len(actions))

    def run_action(action):
        try:
            connection.ensure_connection()
            barrier.wait()
            action()
        except ConflictError:
            return False
        finally:
            connection.close()
        return True

    with ThreadPoolExecutor(len(actions)) as pool:
        return sum(pool.map(run_action, actions))


def test_each_role_adds_one_permission(user_factory, django_assert_num_queries):
    users = [user_factory(role) for role in ROLES]

    with django_assert_num_queries(0):
        granted = [
            [permission.name for permission in PermissionCode if user.has_perm(permission)]
            for user in users
        ]

    assert granted == [["VIEW", "REVIEW", "EDIT", "ADMINISTER"][:n] for n in (1, 2, 3, 4)]


def test_permission_error_names_required_role(as_editor):
    assert "needs the admin role. You have the editor" in extract_text(
        as_editor.get("/settings/people")
    )


def test_setup_link_creates_one_signed_in_admin(client):
    link = services.create_setup_link()

    assert client.get(link).status_code == client.get(link).status_code == 200
    assert submit_link(link, "First", client).url == "/"
    assert (get_user(client).username, get_user(client).role) == ("first", "admin")
    assert submit_link(link, "second").status_code == 410
    assert services.create_setup_link() is None


def test_setup_link_is_invalid_once_admin_exists(user_factory):
    link = services.create_setup_link()
    user_factory("admin")

    assert submit_link(link).status_code == 410


def test_admin_token_does_not_count_as_admin_user(user_factory):
    create_token(name="ci", role="admin")

    assert services.create_setup_link()
    with pytest.raises(ConflictError, check=has_code("last_admin")):
        deactivate_user(user=user_factory("admin"))


def test_invitation_assigns_its_role_and_is_shown_once(as_admin):
    response = as_admin.post("/settings/people", {"role": "reviewer", "note": "<b>QA</b>"})
    link = response.context["link"]
    secret = link.rpartition("/")[2]

    assert "no-store" in response["Cache-Control"]
    assert "&lt;b&gt;QA" in response.text
    assert secret in response.text
    assert secret not in as_admin.get("/settings/people").text + str(Link.objects.values().get())
    Client().post(
        link, {"username": "qa", "password": PASSWORD, "repeat": PASSWORD, "role": "admin"}
    )
    assert User.objects.get(username="qa").role == "reviewer"


@pytest.mark.parametrize("username", ["VIEWER", "two words", "v\u0456ewer"])
def test_invalid_username_does_not_consume_link(user_factory, username):
    user_factory("viewer")
    link = services.create_invitation(role="viewer")

    assert submit_link(link, username).context["form"].has_error("username")
    assert submit_link(link).status_code == 302


def test_concurrently_taken_username_does_not_consume_link(user_factory):
    services.create_invitation(role="viewer")

    with pytest.raises(ConflictError, check=has_code("username_taken")):
        services.redeem_link(
            link=Link.objects.get(), username=str(user_factory("viewer")), password="x"
        )

    assert Link.objects.exists()


@pytest.mark.parametrize("reason", ["expired", "withdrawn", "demoted", "deactivated"])
def test_invalidated_invitation_returns_410(as_admin, user_factory, reason):
    inviter = user_factory("admin", "inviter")
    link = services.create_invitation(role="admin", creator=inviter)

    {
        "expired": lambda: Link.objects.update(expires_at=timezone.now() - timedelta(seconds=1)),
        "withdrawn": lambda: as_admin.post(
            f"/settings/invitations/{Link.objects.get().pk}/withdraw"
        ),
        "demoted": lambda: set_user_role(user=inviter, role="editor"),
        "deactivated": lambda: deactivate_user(user=inviter),
    }[reason]()

    assert submit_link(link).status_code == 410


def test_reset_link_replaces_previous_link_and_ends_sessions(as_admin, as_editor):
    url = f"/settings/people/{as_editor.user.pk}/reset"
    old_link, new_link = (as_admin.post(url).context["link"] for _ in range(2))

    assert submit_link(old_link).status_code == 410
    assert submit_link(new_link).status_code == 302
    assert as_editor.get("/settings/tokens").status_code == 302
    assert User.objects.count() == 2


def test_new_role_applies_to_an_open_session(as_admin, as_viewer):
    as_admin.post(f"/settings/people/{as_viewer.user.pk}/role", {"role": "admin"})

    assert as_viewer.get("/settings/people").status_code == 200


def test_reactivation_restores_no_session_token_or_link(as_admin, as_editor):
    user = as_editor.user
    token = create_token(name="ci", role="editor", creator=user)
    link, cookies = services.create_reset_link(user=user), deepcopy(as_editor.cookies)

    as_admin.post(f"/settings/people/{user.pk}/deactivate")

    assert as_editor.get("/settings/tokens").status_code == 302
    assert list_flash_codes(as_admin.post(f"/settings/people/{user.pk}/reset", follow=True)) == [
        "user_deactivated"
    ]
    reactivate_user(user=user)
    as_editor.cookies = cookies
    assert as_editor.get("/settings/tokens").status_code == 302
    assert authenticate_token(token) is None
    assert submit_link(link).status_code == 410
    assert Client().login(username="editor", password=PASSWORD)


@pytest.mark.parametrize(
    ("action", "role", "code"),
    [
        ("role", "editor", "last_admin"),
        ("deactivate", "", "last_admin"),
        ("role", "x", "invalid_choice"),
    ],
)
def test_last_admin_cannot_be_demoted_or_deactivated(as_admin, action, role, code):
    url = f"/settings/people/{as_admin.user.pk}/{action}"

    assert list_flash_codes(as_admin.post(url, {"role": role}, follow=True)) == [code]
    assert list_admins().get() == as_admin.user


def test_self_demoted_admin_is_redirected_to_home(as_admin, user_factory):
    user_factory("admin", "other")

    assert as_admin.post(f"/settings/people/{as_admin.user.pk}/role", {"role": "viewer"}).url == "/"


def test_token_user_has_no_password_reset(as_admin):
    user = authenticate_token(create_token(name="ci", role="viewer"))

    assert as_admin.post(f"/settings/people/{user.pk}/reset").status_code == 404


@pytest.mark.django_db(transaction=True)
def test_two_admins_cannot_remove_each_other_concurrently(user_factory):
    first_admin, second_admin = user_factory("admin", "one"), user_factory("admin", "two")

    success_count = run_concurrently(
        lambda: deactivate_user(user=first_admin),
        lambda: set_user_role(user=second_admin, role="viewer"),
    )

    assert success_count == list_admins().count() == 1


@pytest.mark.django_db(transaction=True)
def test_concurrent_link_submissions_create_one_account():
    services.create_invitation(role="editor")
    link = Link.objects.get()

    success_count = run_concurrently(
        *(lambda n=n: services.redeem_link(link=link, username=n, password=PASSWORD) for n in "ab")
    )

    assert success_count == User.objects.count() == 1
