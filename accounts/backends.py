"""The authentication backend. Sessions store its import path, so moving it signs users out."""

from typing import Any

from django.contrib.auth.backends import ModelBackend

from accounts.permissions import get_role_permissions


class RoleBackend(ModelBackend):
    """Derives permissions from `User.role`, so a permission check needs no query."""

    def get_all_permissions(self, user_obj: Any, obj: Any = None) -> set[str]:
        return set(get_role_permissions(user_obj.role)) if user_obj.is_active else set()
