"""Roles, the permissions that they grant, and permission checks."""

from collections.abc import Callable
from enum import StrEnum
from functools import cache, wraps
from typing import TYPE_CHECKING, Concatenate

from django.core.exceptions import PermissionDenied
from django.db import models

if TYPE_CHECKING:
    from django.contrib.auth.models import AnonymousUser, PermissionsMixin
    from django.http import HttpRequest


class Role(models.TextChoices):
    """Roles in ascending order. Each includes the permissions of the lower ones."""

    VIEWER = "viewer"
    REVIEWER = "reviewer"
    EDITOR = "editor"
    ADMIN = "admin"


class PermissionCode(StrEnum):
    """Django permission names, for `user.has_perm()` and `perms.accounts.*` in templates."""

    VIEW = "accounts.view"
    REVIEW = "accounts.review"
    EDIT = "accounts.edit"
    ADMINISTER = "accounts.administer"


MINIMUM_ROLES = {
    PermissionCode.VIEW: Role.VIEWER,
    PermissionCode.REVIEW: Role.REVIEWER,
    PermissionCode.EDIT: Role.EDITOR,
    PermissionCode.ADMINISTER: Role.ADMIN,
}

ROLE_DESCRIPTIONS = {
    Role.VIEWER: "Reads suites, runs and reports.",
    Role.REVIEWER: "Also rates answers and overrides scores.",
    Role.EDITOR: "Also changes suites and policies, and starts runs.",
    Role.ADMIN: "Also manages users, providers and keys, and deletes runs.",
}


def get_role_rank(role: str) -> int:
    return Role.values.index(role)


@cache
def get_role_permissions(role: str) -> frozenset[str]:
    return frozenset(
        permission
        for permission, minimum_role in MINIMUM_ROLES.items()
        if get_role_rank(minimum_role) <= get_role_rank(role)
    )


def check_permission(user: PermissionsMixin | AnonymousUser, permission: PermissionCode) -> None:
    """Raise PermissionDenied (HTTP 403 in pages and the API) unless `user` has `permission`."""
    if not user.has_perm(permission):
        raise PermissionDenied(f"This needs the {MINIMUM_ROLES[permission]} role.")


def require_permission[Request: HttpRequest, **P, Response](
    permission: PermissionCode,
) -> Callable[
    [Callable[Concatenate[Request, P], Response]], Callable[Concatenate[Request, P], Response]
]:
    """Decorate a view with `check_permission`. It must be the outermost decorator."""

    def decorator(
        view: Callable[Concatenate[Request, P], Response],
    ) -> Callable[Concatenate[Request, P], Response]:
        @wraps(view)
        def wrapper(request: Request, /, *args: P.args, **kwargs: P.kwargs) -> Response:
            check_permission(request.user, permission)
            return view(request, *args, **kwargs)

        return wrapper

    return decorator
