from accounts.services import (
    create_invitation,
    create_token,
    list_active_tokens,
    list_pending_invitations,
)
from tests.support.web import AccessRule


def create_user_args(user_factory):
    return [user_factory("viewer", "someone").pk]


def create_invitation_secret_args():
    return [create_invitation(role="viewer").rpartition("/")[2]]


def create_invitation_args():
    create_invitation(role="viewer")
    return [list_pending_invitations().get().pk]


def create_own_token_args(user):
    create_token(name="ci", role="viewer", creator=user)
    return [list_active_tokens().get().pk]


ROWS = [
    AccessRule("healthz", "anonymous"),
    AccessRule("accounts:login", "anonymous"),
    AccessRule("accounts:logout", "anonymous", "post"),
    AccessRule("accounts:join", "anonymous", args=create_invitation_secret_args),
    AccessRule("accounts:password", "viewer"),
    AccessRule("accounts:tokens", "viewer"),
    AccessRule("accounts:tokens", "viewer", "post", data={"name": "ci", "role": "viewer"}),
    AccessRule("accounts:revoke", "viewer", "post", create_own_token_args),
    AccessRule("accounts:people", "admin"),
    AccessRule("accounts:people", "admin", "post", data={"role": "viewer"}),
    AccessRule("accounts:role", "admin", "post", create_user_args, {"role": "editor"}),
    AccessRule("accounts:deactivate", "admin", "post", create_user_args),
    AccessRule("accounts:reactivate", "admin", "post", create_user_args),
    AccessRule("accounts:reset", "admin", "post", create_user_args),
    AccessRule("accounts:withdraw", "admin", "post", create_invitation_args),
]
