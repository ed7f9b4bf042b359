"""The checks of `evalworks doctor`. They store nothing, call no model and print no secret."""

import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import Error as DatabaseError
from django.db import connection
from django.db.models import Exists, OuterRef
from django.db.models.functions import Now

from accounts.secrets import can_decrypt_secret
from engine.core.exceptions import ApplicationError
from engine.core.spec import validate_model
from engine.core.text import format_count, format_quoted
from engine.plan import Plan
from engine.providers.clouds import CLOUDS
from engine.providers.routing import get_model_status
from engine.providers.vendors import VENDORS
from engine.targets.model import ModelTarget
from evals_project.boot import ensure_secret_key, has_pending_migrations
from runs.execution.database import format_database_error
from runs.lifecycle.transitions import is_abandoned
from runs.models import Chunk, Run
from runs.plans import apply_server_defaults, load_provider_keys
from runs.tasks import get_broker_warning
from suites.models import RegisteredProvider, Suite
lazy from evals_project.celery import (
    BrokerUnavailableError,
    check_broker_url,
    fetch_worker_identities,
    get_installation_identity,
)

_LOW_DISK_BYTES, _FULL_DISK_BYTES = 1 << 30, 50 << 20
_CONNECT_TIMEOUT_SECONDS = 5
# Imported lazily by runs, and compiled or large enough that their installation may be broken.
_LAZY_DEPENDENCIES = (
    "aiohttp",
    "cryptography.fernet",
    "genai_prices",
    "jsonschema",
    "psutil",
    "regex",
)
_MISMATCH_FIXES = {
    "version": "Install the same version everywhere, and restart the worker.",
    "database": "Give the worker the same EVALWORKS_DATABASE_URL.",
    "secret key": "Give the worker the same EVALWORKS_SECRET_KEY, or it cannot read stored keys.",
}


@dataclass(frozen=True)
class Diagnostic:
    # "note" marks something that the first command will create automatically.
    level: Literal["ok", "note", "warning", "problem"]
    subject: str
    text: str
    fix: str = ""


def run_diagnostics() -> Iterator[Diagnostic]:
    """Yield the result of every check. Django must already be configured."""
    yield _check_packages()
    yield _check_disk()
    yield (key := _check_secret_key())
    yield (database := _check_database())
    is_database_ready, has_secret_key = database.level == "ok", key.level == "ok"
    yield from _check_workers(compare_identity=is_database_ready and has_secret_key)
    yield _check_key_variables()
    yield _check_cloud_extras()
    if is_database_ready:
        yield from _check_stored_keys(has_secret_key=has_secret_key)
        yield from _check_stalled_runs()
    if is_database_ready and has_secret_key:
        yield from _check_suite_models()


def _check_packages() -> Diagnostic:
    fix = "Reinstall Evalworks."
    for name in _LAZY_DEPENDENCIES:
        try:
            import_module(name)
        except ImportError as error:
            return Diagnostic("problem", "Install", f"{name} cannot be imported: {error}", fix)
    if not Path(settings.STATICFILES_DIRS[0], "app.css").is_file():
        return Diagnostic("problem", "Install", "The dashboard's files are missing.", fix)
    text = f"Evalworks {version('evalworks')} on Python {platform.python_version()}."
    return Diagnostic("ok", "Install", text)


def _check_disk() -> Diagnostic:
    home: Path = settings.EVALWORKS_HOME
    existing_path = next(
        directory
        for directory in (home, *home.parents)
        if os.path.exists(directory)  # noqa: PTH110
    )
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK | os.X_OK):
        fix = "Set EVALWORKS_HOME to a writable directory."
        return Diagnostic("problem", "Disk", f"{home} cannot be written.", fix)
    free_bytes = shutil.disk_usage(existing_path).free
    text = f"{free_bytes >> 20:,} MB are free at {home}."
    if free_bytes >= _LOW_DISK_BYTES:
        return Diagnostic("ok", "Disk", text)
    fix = "Free some space, or move EVALWORKS_HOME. A run stops when the disk is full."
    return Diagnostic("problem" if free_bytes < _FULL_DISK_BYTES else "warning", "Disk", text, fix)


def _check_secret_key() -> Diagnostic:
    file = settings.EVALWORKS_HOME / "secret_key"
    try:
        is_configured = bool(settings.SECRET_KEY)
    except ImproperlyConfigured:
        is_configured = False
    try:
        if not is_configured and not file.exists():
            return Diagnostic("note", "Secret key", f"The first command will create {file}.")
        ensure_secret_key()
    except ApplicationError as error:
        return Diagnostic("problem", "Secret key", "It is too short.", str(error))
    except OSError:
        fix = "Run Evalworks as the file's owner, or set EVALWORKS_SECRET_KEY."
        return Diagnostic("problem", "Secret key", f"{file} cannot be read.", fix)
    return Diagnostic(
        "ok", "Secret key", f"From {'EVALWORKS_SECRET_KEY' if is_configured else file}."
    )


def _check_database() -> Diagnostic:
    """Check the database. Its tables can be read only if the result's level is "ok"."""
    name = f"{connection.display_name} {connection.settings_dict['NAME']}"
    if connection.vendor == "postgresql":
        connection.settings_dict["OPTIONS"]["connect_timeout"] = _CONNECT_TIMEOUT_SECONDS
        fix = "Start PostgreSQL, and check EVALWORKS_DATABASE_URL."
    elif os.path.exists(connection.settings_dict["NAME"]):  # noqa: PTH110
        fix = "Check the file's permissions, or restore a backup."
    else:
        return Diagnostic("note", "Database", f"The first command will create {name}.")
    try:
        needs_migration = has_pending_migrations()
    except DatabaseError as error:
        return Diagnostic("problem", "Database", f"{name}: {format_database_error(error)}", fix)
    except ApplicationError as error:
        return Diagnostic("problem", "Database", f"{name} is from a newer version.", str(error))
    if needs_migration:
        fix = (
            "Back it up if it contains runs. Any other command, such as `evalworks runs`, migrates."
        )
        return Diagnostic("warning", "Database", f"{name} has migrations to apply.", fix)
    return Diagnostic("ok", "Database", f"{name} is up to date.")


def _check_workers(*, compare_identity: bool) -> Iterator[Diagnostic]:
    """Check the broker and its workers.

    With `compare_identity`, also compare each worker's version, database and secret key with this
    process's.
    """
    if not settings.EVALWORKS_BROKER_URL:
        yield Diagnostic("ok", "Broker", "No broker is set, so `serve` executes runs.")
        return
    if warning := get_broker_warning():
        yield Diagnostic("warning", "Broker", "It is set, but the database is SQLite.", warning)
    try:
        check_broker_url()
        identities = fetch_worker_identities()
    except ApplicationError as error:
        yield Diagnostic("problem", "Broker", "The broker URL is invalid.", str(error))
        return
    except BrokerUnavailableError as error:
        yield Diagnostic(
            "problem", "Broker", str(error), "Start Redis, and check EVALWORKS_BROKER_URL."
        )
        return
    yield Diagnostic("ok", "Broker", "Redis is reachable.")
    if not identities:
        fix = (
            "Start `evalworks worker`, or unset EVALWORKS_BROKER_URL so that `serve` executes runs."
        )
        yield Diagnostic("problem", "Workers", "No worker responded, so runs stay queued.", fix)
        return
    yield Diagnostic("ok", "Workers", f"{format_count(len(identities), 'worker')} responded.")
    for field, expected in (get_installation_identity() if compare_identity else {}).items():
        for name in sorted(name for name in identities if identities[name].get(field) != expected):
            yield Diagnostic(
                "problem", "Workers", f"{name} has a different {field}.", _MISMATCH_FIXES[field]
            )


def _check_key_variables() -> Diagnostic:
    variable_names = dict.fromkeys(name for vendor in VENDORS.values() for name in vendor.key_envs)
    if set_names := [name for name in variable_names if os.environ.get(name, "").strip()]:
        return Diagnostic("ok", "Provider keys", f"Variables set: {', '.join(set_names)}.")
    return Diagnostic("ok", "Provider keys", "No provider key variable is set.")


def _check_cloud_extras() -> Diagnostic:
    """List the installed extras. Signing in may contact a metadata service, so it is skipped."""
    names = [name for name, cloud in CLOUDS.items() if not cloud.find_missing_extra()]
    text = f"Extras installed: {', '.join(names)}." if names else "No cloud extra is installed."
    return Diagnostic("ok", "Cloud sign-in", text)


def _check_stored_keys(*, has_secret_key: bool) -> Iterator[Diagnostic]:
    encrypted_keys = dict(
        RegisteredProvider.objects.exclude(encrypted_key="").values_list("name", "encrypted_key")
    )
    unreadable_names = [
        name
        for name, key in encrypted_keys.items()
        if not (has_secret_key and can_decrypt_secret(key))
    ]
    for name in unreadable_names:
        text = f"The key of {format_quoted(name)} was encrypted with a different secret key."
        fix = "Restore EVALWORKS_SECRET_KEY, or enter the provider's key again."
        yield Diagnostic("problem", "Stored keys", text, fix)
    if not unreadable_names:
        yield Diagnostic(
            "ok", "Stored keys", f"{format_count(len(encrypted_keys), 'key')} can be read."
        )


def _check_stalled_runs() -> Iterator[Diagnostic]:
    leased_chunks = Chunk.objects.filter(run=OuterRef("pk"), expires_at__gt=Now())
    active_runs = Run.objects.filter(state__in=Run.ACTIVE_STATES).defer("plan").order_by("pk")
    abandoned_runs = [run for run in active_runs if is_abandoned(run)]
    idle_runs = list(active_runs.filter(~Exists(leased_chunks), owner_id="", expires_at__lt=Now()))
    for run in abandoned_runs:
        text = f"The process that was executing run {run.short_key} has exited."
        yield Diagnostic("warning", "Runs", text, f"evalworks resume {run.short_key}")
    for run in idle_runs:
        fix = f"Start `serve`, or with a broker `worker`. Or: evalworks cancel {run.short_key}"
        yield Diagnostic("warning", "Runs", f"No process is executing run {run.short_key}.", fix)
    if not abandoned_runs and not idle_runs:
        yield Diagnostic("ok", "Runs", "No run is stalled.")


def _check_suite_models() -> Iterator[Diagnostic]:
    """Yield a warning for each reason that a stored suite's target or judge cannot be called."""
    suites: dict[str, list[str]] = {}
    for name, raw_plan in Suite.objects.filter(archived_at=None).values_list("name", "plan"):
        for reason in _find_model_errors(raw_plan):
            suites.setdefault(reason, []).append(name)
    for reason, (first, *others) in suites.items():
        suffix = f" and {len(others):,} more" if others else ""
        yield Diagnostic(
            "warning",
            "Provider keys",
            f"{format_quoted(first)}{suffix} cannot run on this host.",
            reason,
        )


def _find_model_errors(raw_plan: dict[str, object]) -> set[str]:
    try:
        plan = validate_model(Plan, apply_server_defaults(raw_plan))
        keys = load_provider_keys(plan)
    except ApplicationError as error:
        return {str(error.problems[0])}
    target = plan.target if isinstance(plan.target, ModelTarget) else None
    statuses = (
        get_model_status(settings.model, plan.providers, keys)
        for settings in (target, plan.judge)
        if settings
    )
    return {status.error["message"] for status in statuses if status.error}
