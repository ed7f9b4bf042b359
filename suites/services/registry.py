"""The providers and HTTP targets that admins make available to every suite."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from django.db import IntegrityError, transaction

from accounts.secrets import encrypt_secret
from engine.core.credentials import find_credentials
from engine.core.exceptions import ConflictError, InvalidInputError, Problem, StaleEtagError
from engine.core.spec import validate_model
from engine.core.text import format_quoted
from engine.providers.clouds import CLOUDS
from engine.providers.settings import Provider
from engine.providers.vendors import VENDORS
from engine.targets.http import HttpTarget
from suites.etags import check_etag, compute_etag
from suites.models import RegisteredProvider, RegisteredTarget
lazy from engine.providers.routing import select_credentials

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


class BuiltInProvider(NamedTuple):
    name: str
    variables: tuple[str, ...]
    has_key: bool
    needs_key: bool
    # The cloud that it signs in to if it has no key.
    cloud_label: str | None


def list_built_in_providers() -> list[BuiltInProvider]:
    return [
        BuiltInProvider(
            name,
            vendor.key_envs,
            any(map(is_variable_set, vendor.key_envs)),
            vendor.needs_key,
            CLOUDS[name].label if name in CLOUDS else None,
        )
        for name, vendor in VENDORS.items()
    ]


def describe_credential_source(provider: RegisteredProvider) -> str | None:
    """Return what `provider` uses in place of an API key, if anything."""
    # Not validated: the page must list a provider whose stored settings need correcting.
    settings = Provider.model_construct(**provider.settings)
    credentials = select_credentials(provider.name, settings, {})
    if credentials.cloud:
        return f"{credentials.cloud.label} sign-in"
    return "In a header" if credentials.has_auth_header else None


def is_variable_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def compute_entry_etag(entry: RegisteredProvider | RegisteredTarget) -> str:
    return compute_etag(entry.settings, getattr(entry, "encrypted_key", ""))


@transaction.atomic
def save_provider(
    *,
    provider: RegisteredProvider,
    settings: Mapping[str, Any],
    key: str | None = None,
    expected_etag: str | None = None,
) -> bool:
    """Create or update `provider`. `key=None` keeps the stored key and `key=""` removes it.

    Changing `kind` or `base_url` drops the stored key, so that it is never sent to another
    endpoint. Return whether that happened.
    """
    _prepare_entry(provider, expected_etag)
    new_settings = validate_model(Provider, settings)
    stored_settings = new_settings.model_dump(mode="json", exclude_defaults=True)
    if problems := find_credentials(stored_settings) + new_settings.find_problems(provider.name):
        raise InvalidInputError(problems)
    if not (new_settings.kind or new_settings.base_url or provider.name in VENDORS):
        raise _build_field_error(
            "base_url", "Enter a base URL, or select a kind that has a default URL.", "required"
        )
    if key and not (key.isascii() and key.isprintable() and len(key) <= 10_000):
        raise _build_field_error(
            "key", "Must be printable ASCII on one line, up to 10,000 characters.", "invalid_key"
        )
    old_settings = provider.settings or {}
    has_endpoint_changed = (old_settings.get("kind"), old_settings.get("base_url")) != (
        new_settings.kind,
        new_settings.base_url,
    )
    is_key_dropped = has_endpoint_changed and key is None and bool(provider.encrypted_key)
    if key is None:
        encrypted_key = "" if has_endpoint_changed else provider.encrypted_key
    else:
        encrypted_key = key and encrypt_secret(key)
    if encrypted_key and new_settings.api_key_env:
        raise _build_field_error(
            "api_key_env",
            "Set an environment variable or store a key, not both.",
            "conflicting_fields",
        )
    if encrypted_key and new_settings.sign_in:
        raise _build_field_error(
            "sign_in", "Sign in to the cloud or store a key, not both.", "conflicting_fields"
        )
    provider.settings = stored_settings
    provider.encrypted_key = encrypted_key
    _save_entry(provider)
    return is_key_dropped


def delete_provider(*, provider: RegisteredProvider) -> None:
    """Delete `provider` even if suites use it, because this may be how a key is revoked."""
    provider.delete()


@transaction.atomic
def save_target(
    *, target: RegisteredTarget, settings: Mapping[str, Any], expected_etag: str | None = None
) -> None:
    """Create or update `target` and the plans of the suites that use it.

    Past runs are unchanged.
    """
    _prepare_entry(target, expected_etag)
    target_settings = validate_model(HttpTarget, settings).model_dump(
        mode="json", exclude_defaults=True
    )
    if problems := find_credentials(target_settings):
        raise InvalidInputError(problems)
    target.settings = target_settings
    _save_entry(target)
    for suite in target.suites.select_for_update(no_key=True).order_by("pk"):
        suite.plan["target"] = target_settings
        suite.save(update_fields=["plan"])


@transaction.atomic
def delete_target(*, target: RegisteredTarget) -> None:
    _prepare_entry(target, None)
    if suite_names := list(target.suites.order_by("name").values_list("name", flat=True)[:10]):
        formatted_names = ", ".join(map(format_quoted, suite_names))
        raise ConflictError(
            f"The target is used by {formatted_names}. Select another target in each suite first.",
            code="target_in_use",
        )
    target.delete()


def _prepare_entry(entry: RegisteredProvider | RegisteredTarget, expected_etag: str | None) -> None:
    """Validate a new entry's name, or lock and refresh a stored entry and check its ETag.

    A stored entry keeps its name, because suites refer to it.
    """
    if entry.pk is None:
        if not _NAME_PATTERN.fullmatch(entry.name):
            raise _build_field_error(
                "name",
                "Use up to 64 letters, digits, dots and hyphens, such as gateway.",
                "invalid_name",
            )
        return
    try:
        entry.refresh_from_db(from_queryset=type(entry).objects.select_for_update(no_key=True))  # type: ignore[arg-type]
    except entry.DoesNotExist:
        raise StaleEtagError(
            f"Someone else deleted {format_quoted(entry.name)}, so nothing was saved.",
            code="deleted",
        ) from None
    check_etag(expected_etag, compute_entry_etag(entry), format_quoted(entry.name))


def _save_entry(entry: RegisteredProvider | RegisteredTarget) -> None:
    try:
        with transaction.atomic():
            entry.save()
    except IntegrityError:
        raise _build_field_error(
            "name", "This name is taken. Choose another.", "duplicate_name"
        ) from None


def _build_field_error(field: str, message: str, code: str) -> InvalidInputError:
    return InvalidInputError([Problem(message, (field,), code=code)])
