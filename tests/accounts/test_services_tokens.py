import pytest

from accounts.models import Token, User
from accounts.permissions import PermissionCode
from accounts.services import authenticate_token, create_token, set_user_role
from engine.core.exceptions import InvalidInputError
from tests.support.review import has_code

pytestmark = pytest.mark.django_db


def test_token_is_shown_once_and_stored_hashed(as_editor):
    response = as_editor.post("/settings/tokens", {"name": "<i>ci</i>", "role": "reviewer"})
    raw_token = response.context["new_token"]

    assert raw_token in response.text
    assert "<i>" not in response.text
    assert "no-store" in response["Cache-Control"]
    assert raw_token not in as_editor.get("/settings/tokens").text
    assert raw_token not in str(
        [*Token.objects.values(), *User.objects.values(), *as_editor.session.items()]
    )
    assert authenticate_token(raw_token).role == "reviewer"


def test_each_token_has_its_own_user(user_factory):
    creator = user_factory("editor")

    first_user, second_user = (
        authenticate_token(create_token(name="ci", role="editor", creator=creator)) for _ in "12"
    )

    assert len({creator, first_user, second_user}) == 3
    assert str(first_user).startswith("ci (token ew_")
    assert first_user.has_perm(PermissionCode.EDIT)
    assert not first_user.has_perm(PermissionCode.ADMINISTER)


def test_token_role_cannot_exceed_creator_role(as_editor):
    as_editor.post("/settings/tokens", {"name": "ci", "role": "admin"})
    with pytest.raises(InvalidInputError, check=has_code("role_too_high")):
        create_token(name="ci", role="admin", creator=as_editor.user)

    assert not Token.objects.exists()


def test_effective_role_is_minimum_of_token_and_creator_roles(user_factory):
    creator = user_factory("editor")
    raw_token = create_token(name="ci", role="editor", creator=creator)

    set_user_role(user=creator, role="viewer")
    assert not authenticate_token(raw_token).has_perm(PermissionCode.REVIEW)
    set_user_role(user=creator, role="admin")
    assert authenticate_token(raw_token).role == "editor"


def test_token_cannot_create_tokens():
    user = authenticate_token(create_token(name="ci", role="admin"))

    with pytest.raises(InvalidInputError, check=has_code("creator_is_token")):
        create_token(name="child", role="viewer", creator=user)


@pytest.mark.parametrize(
    ("role", "revoked"), [("viewer", True), ("editor", False), ("admin", True)]
)
def test_only_its_creator_or_an_admin_sees_and_revokes_a_token(
    client_as, user_factory, role, revoked
):
    raw_token = create_token(name="nightly", role="viewer", creator=user_factory("viewer"))
    client = client_as(role)

    assert ("nightly" in client.get("/settings/tokens").text) == revoked
    client.post(f"/settings/tokens/{Token.objects.get().pk}/revoke")
    assert (authenticate_token(raw_token) is None) == revoked


def test_only_complete_token_authenticates():
    raw_token = create_token(name="ci", role="viewer")
    token = Token.objects.get()

    for invalid_token in ("", raw_token[:-1], token.hint, token.digest, "\0", "\ud800"):
        assert authenticate_token(invalid_token) is None
    assert authenticate_token(raw_token + "\n") == token.user


def test_used_at_is_not_written_on_every_request(django_assert_num_queries):
    raw_token = create_token(name="ci", role="viewer")
    authenticate_token(raw_token)

    assert Token.objects.get().used_at
    with django_assert_num_queries(1):
        authenticate_token(raw_token)


@pytest.mark.parametrize("name", [" ", "x" * 101])
def test_token_name_length_is_validated(name):
    with pytest.raises(InvalidInputError, match="100", check=has_code("invalid_length")):
        create_token(name=name, role="viewer")
