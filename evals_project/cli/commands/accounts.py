"""The `user` and `token` commands, for anyone with shell access to the server."""

import click

from accounts.permissions import Role
from engine.core.exceptions import NotFoundError
from evals_project import boot
from evals_project.cli.console import DEFAULT_PORT, build_dashboard_url
lazy from accounts.services import (
    create_invitation,
    create_reset_link,
    create_token,
    find_token,
    get_user_by_username,
    list_active_tokens,
    list_users,
    revoke_token,
)


@click.group("token")
def manage_tokens() -> None:
    """Create, list and revoke API tokens."""


@manage_tokens.command("create")
@click.option(
    "--role",
    type=click.Choice(Role.values, case_sensitive=False),
    default=Role.EDITOR.value,
    show_default=True,
    help="The token's role. Starting a run requires editor.",
)
@click.option("--name", default="command line", help="The token's name, shown in history.")
def create_api_token(role: str, name: str) -> None:
    """Create a token and print it. It cannot be shown again."""
    boot.initialize_installation()
    click.echo(create_token(name=name, role=Role(role)))


@manage_tokens.command("list")
def list_tokens() -> None:
    """List the active tokens: prefix, role and name."""
    boot.initialize_installation()
    for token in list_active_tokens():
        click.echo(f"{token.hint}  {token.role:8}  {token.name}")


@manage_tokens.command("revoke")
@click.argument("token")
def revoke_api_token(token: str) -> None:
    """Revoke TOKEN, given in full or by the prefix that `list` shows."""
    boot.initialize_installation()
    stored_token = find_token(token) or next(
        (candidate for candidate in list_active_tokens() if candidate.hint == token), None
    )
    if stored_token is None:
        raise NotFoundError(
            "No active token matches TOKEN. See `evalworks token list`.", code="token_not_found"
        )
    revoke_token(token=stored_token)
    click.echo(f"Revoked {stored_token.hint} ({stored_token.name}).")


_port_option = click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=DEFAULT_PORT,
    show_default=True,
    help="The dashboard's port, for the link. Ignored if EVALWORKS_PUBLIC_URL is set.",
)


@click.group("user")
def manage_users() -> None:
    """List users, invite a user, or reset a password."""


@manage_users.command("list")
def list_user_accounts() -> None:
    """List each user's role and username."""
    boot.initialize_installation()
    for user in list_users():
        click.echo(f"{user.role:8}  {user}{'' if user.is_active else '  (deactivated)'}")


@manage_users.command("invite")
@click.option(
    "--role",
    type=click.Choice(Role.values, case_sensitive=False),
    default=Role.VIEWER.value,
    show_default=True,
    help="The role of the new account.",
)
@_port_option
def invite_user(role: str, port: int) -> None:
    """Print a one-time link that creates an account."""
    boot.initialize_installation()
    click.echo(build_dashboard_url(create_invitation(role=Role(role)), port))


@manage_users.command("reset")
@click.argument("username")
@_port_option
def reset_password(username: str, port: int) -> None:
    """Print a one-time link that sets a new password and clears any lockout."""
    boot.initialize_installation()
    click.echo(build_dashboard_url(create_reset_link(user=get_user_by_username(username)), port))
