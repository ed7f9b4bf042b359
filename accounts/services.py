"""User management, one-time links (setup, invitation, password reset) and API tokens.

Each token has its own `User` row, so history names the token and not its creator.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from django.contrib.auth import SESSION_KEY
from django.contrib.auth.hashers import make_password
from django.contrib.sessions.models import Session
from django.db import IntegrityError, transaction
from django.db.models import Q, QuerySet
from django.urls import reverse
from django.utils import timezone

from accounts import throttling
from accounts.models import Link, Token, User
from accounts.permissions import PermissionCode, Role, get_role_rank
from accounts.secrets import hash_secret
from engine.core.exceptions import ConflictError, InvalidInputError, NotFoundError
from engine.core.text import format_quoted, sanitize_text, suggest_closest

LINK_LIFETIMES = {
    Link.Kind.SETUP: timedelta(days=7),
    Link.Kind.INVITATION: timedelta(days=7),
    Link.Kind.RESET: timedelta(days=1),
}
MAX_TOKEN_NAME_CHARS = 100
_TOKEN_PREFIX = "ew_"
_TOKEN_HINT_CHARS = len(_TOKEN_PREFIX) + 8
# Updating `used_at` on every request would add a write to each API read.
_USED_AT_UPDATE_INTERVAL = timedelta(minutes=1)


def list_users() -> QuerySet[User]:
    return User.objects.filter(is_token=False).order_by("-is_active", "username")


def list_admins() -> QuerySet[User]:
    return list_users().filter(role=Role.ADMIN, is_active=True)


def select_principal_user_ids(user: User) -> QuerySet[User, Any]:
    """Return a subquery of the IDs that count as one reviewer: a user and their tokens."""
    return User.objects.filter(
        Q(pk=user.principal_id) | Q(token__creator=user.principal_id)
    ).values("pk")


def get_user_by_username(username: str) -> User:
    username = sanitize_text(username)
    if user := list_users().filter(username=User.normalize_username(username)).first():
        return user
    suggestion = suggest_closest(username, list_users().values_list("username", flat=True))
    raise NotFoundError(
        f"There is no user {format_quoted(username)}.{suggestion} See `evalworks user list`.",
        code="unknown_user",
    )


def set_user_role(*, user: User, role: Role) -> None:
    with _ensure_admin_remains(user):
        list_users().filter(pk=user.pk).update(role=role)
        if role != Role.ADMIN:
            # Otherwise a demoted admin could regain the role through their own invitation.
            Link.objects.filter(creator=user).delete()


def deactivate_user(*, user: User) -> None:
    """Deactivate `user` and permanently revoke their sessions, tokens and links."""
    with _ensure_admin_remains(user):
        list_users().filter(pk=user.pk).update(is_active=False)
        user.tokens.filter(revoked_at=None).update(revoked_at=timezone.now())
        Link.objects.filter(creator=user).delete()
        user.links.all().delete()
        # Otherwise reactivating the user would make these sessions valid again.
        for session in Session.objects.filter(expire_date__gt=timezone.now()):
            if session.get_decoded().get(SESSION_KEY) == str(user.pk):
                session.delete()


def reactivate_user(*, user: User) -> None:
    list_users().filter(pk=user.pk).update(is_active=True)


@contextmanager
def _ensure_admin_remains(user: User) -> Iterator[None]:
    with transaction.atomic():
        # Lock the rows, because two admins may remove each other concurrently.
        previous_admins = list(list_admins().select_for_update())
        yield
        if previous_admins and not list_admins().exists():
            raise ConflictError(
                f"{user} is the only admin. Make another user an admin first.", code="last_admin"
            )


@transaction.atomic
def create_setup_link() -> str | None:
    """Replace the first-admin setup link and return its path, or None if an admin exists."""
    Link.objects.filter(kind=Link.Kind.SETUP).delete()
    return None if list_admins().exists() else _create_link(Link.Kind.SETUP, role=Role.ADMIN)


def create_invitation(*, role: Role, note: str = "", creator: User | None = None) -> str:
    return _create_link(Link.Kind.INVITATION, role=role, note=note, creator=creator)


@transaction.atomic
def create_reset_link(*, user: User, creator: User | None = None) -> str:
    if not user.is_active:
        raise ConflictError(
            f"{user} is deactivated. An admin can reactivate them under Users.",
            code="user_deactivated",
        )
    user.links.all().delete()
    return _create_link(Link.Kind.RESET, user=user, creator=creator)


def list_pending_invitations() -> QuerySet[Link]:
    return _list_unexpired_links().filter(kind=Link.Kind.INVITATION).order_by("-expires_at")


def find_link(secret: str) -> Link | None:
    link = _list_unexpired_links().filter(digest=hash_secret(secret)).select_related("user").first()
    if link and link.kind == Link.Kind.SETUP and list_admins().exists():
        return None
    return link


@transaction.atomic
def redeem_link(*, link: Link, password: str, username: str = "") -> User:
    """Create the account, or set the password for a reset link, and delete `link`.

    The caller validates `username` and `password`.
    """
    # Of two concurrent submissions of the same link, only one deletes the row.
    if not Link.objects.filter(pk=link.pk).delete()[0]:
        raise ConflictError(
            "This link has just been used or withdrawn. Ask for a new one.", code="link_used"
        )
    if link.user:
        set_user_password(user=link.user, password=password)
        return link.user
    try:
        return User.objects.create_user(username, password=password, role=link.role)
    except IntegrityError:
        raise ConflictError(
            "That username is taken. Choose another.", code="username_taken"
        ) from None


@transaction.atomic
def set_user_password(*, user: User, password: str) -> None:
    """Set the password, which invalidates other sessions, reset links and any lockout."""
    user.set_password(password)
    user.save(update_fields=["password"])
    user.links.all().delete()
    throttling.clear_attempts(username=user.username)


def _list_unexpired_links() -> QuerySet[Link]:
    return Link.objects.filter(expires_at__gt=timezone.now())


def _create_link(kind: Link.Kind, **fields: object) -> str:
    now = timezone.now()
    Link.objects.filter(expires_at__lte=now).delete()
    secret = secrets.token_hex(20)
    Link.objects.create(
        kind=kind, digest=hash_secret(secret), expires_at=now + LINK_LIFETIMES[kind], **fields
    )
    return reverse("accounts:join", args=[secret])


@transaction.atomic
def create_token(*, name: str, role: Role, creator: User | None = None) -> str:
    """Create a token and return its plaintext, which is not stored.

    `creator` is None for the CLI.
    """
    name = " ".join(sanitize_text(name).split())
    if not 0 < len(name) <= MAX_TOKEN_NAME_CHARS:
        raise InvalidInputError(
            f"The token name must have 1 to {MAX_TOKEN_NAME_CHARS} characters.",
            code="invalid_length",
        )
    if creator and creator.is_token:
        raise InvalidInputError(
            "A token cannot create tokens. Sign in to create one.", code="creator_is_token"
        )
    if creator and get_role_rank(role) > get_role_rank(creator.role):
        raise InvalidInputError(
            f"A token's role cannot be above your own, which is {creator.role}.",
            code="role_too_high",
        )
    raw_token = _TOKEN_PREFIX + secrets.token_hex(24)
    hint = raw_token[:_TOKEN_HINT_CHARS]
    # Human usernames cannot contain a space, so they never collide with a token's.
    user = User.objects.create(
        username=f"{name} (token {hint})", role=role, is_token=True, password=make_password(None)
    )
    Token.objects.create(
        user=user, name=name, digest=hash_secret(raw_token), hint=hint, creator=creator
    )
    return raw_token


def revoke_token(*, token: Token) -> None:
    Token.objects.filter(pk=token.pk, revoked_at=None).update(revoked_at=timezone.now())


def list_active_tokens() -> QuerySet[Token]:
    tokens = Token.objects.filter(Q(creator=None) | Q(creator__is_active=True), revoked_at=None)
    return tokens.select_related("user", "creator").order_by("-created_at")


def list_manageable_tokens(user: User) -> QuerySet[Token]:
    tokens = list_active_tokens()
    return tokens if user.has_perm(PermissionCode.ADMINISTER) else tokens.filter(creator=user)


def find_token(raw_token: str) -> Token | None:
    return list_active_tokens().filter(digest=hash_secret(raw_token.strip())).first()


def authenticate_token(raw_token: str) -> User | None:
    """Return the token's user with its effective role, or None if `raw_token` is invalid."""
    token = find_token(raw_token)
    if token is None:
        return None
    now = timezone.now()
    if token.used_at is None or now - token.used_at > _USED_AT_UPDATE_INTERVAL:
        Token.objects.filter(pk=token.pk).update(used_at=now)
    token.user.role = token.role
    return token.user
