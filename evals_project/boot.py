"""Initializes a command's process: Django, home directory, secret key, migrations and signals."""

import atexit
import gc
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
lazy import secrets
lazy import tempfile

import django
from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connection
lazy from django.core.management import call_command
lazy from django.db.migrations.recorder import MigrationRecorder
lazy from filelock import FileLock

from engine.core.exceptions import InvalidInputError
lazy from common.immutable import VERSION_TABLES, create_immutability_triggers
lazy from evals_project import settings as project_settings
lazy from evals_project.celery import work_on_run
lazy from runs.tasks import register_sender

MIN_SECRET_KEY_LENGTH = 32
_MIGRATION_LOCK = 0x4556414C


def ensure_secret_key() -> None:
    """Set SECRET_KEY, which signs sessions and encrypts stored keys, creating it if necessary.

    Settings must be configured, and EVALWORKS_HOME must exist.
    """
    try:
        key, source = settings.SECRET_KEY, "EVALWORKS_SECRET_KEY"
    except ImproperlyConfigured:  # Django raises this for an empty SECRET_KEY.
        path = settings.EVALWORKS_HOME / "secret_key"
        key, source = read_or_create_key(path), str(path)
    if len(key) < MIN_SECRET_KEY_LENGTH:
        raise InvalidInputError(
            f"{source} must contain at least {MIN_SECRET_KEY_LENGTH} characters. "
            "Generate a key with: openssl rand -hex 32",
            code="secret_key_too_short",
        )
    settings.SECRET_KEY = key


def describe_secret_key_source() -> str:
    if os.environ.get("EVALWORKS_SECRET_KEY"):
        return "EVALWORKS_SECRET_KEY"
    return str(settings.EVALWORKS_HOME / "secret_key")


def read_or_create_key(path: Path) -> str:
    if not path.exists():
        _create_key_file(path)
    return path.read_text().strip()


def _create_key_file(path: Path) -> None:
    # The lock makes concurrent first commands use one key. The rename makes the write atomic.
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return
        # The file is created with mode 0600.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as temporary_file:
            temporary_file.write(secrets.token_hex(32) + "\n")
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
        Path(temporary_file.name).replace(path)


def configure_django() -> None:
    """Configure Django without DJANGO_SETTINGS_MODULE, which belongs to the user's application."""
    if not settings.configured:
        values = vars(project_settings)
        settings.configure(**{name: values[name] for name in values if name.isupper()})
    if not apps.ready:
        # Imports allocate long-lived objects, which the garbage collector need never scan.
        gc.disable()
        try:
            django.setup()
        finally:
            gc.freeze()
            gc.enable()
        if settings.EVALWORKS_BROKER_URL:
            # The lambda defers the slow import of Celery to the thread that sends.
            register_sender(lambda run_id: work_on_run.delay(run_id))
        if connection.vendor == "sqlite":
            atexit.register(_checkpoint_database)


def initialize_installation() -> None:
    """Configure Django, create the home directory and secret key, and migrate the database."""
    configure_django()
    create_home_directory(settings.EVALWORKS_HOME)
    ensure_secret_key()
    if has_pending_migrations():
        with _lock_migrations():
            if connection.vendor == "sqlite" and not connection.introspection.table_names():
                _create_tables()
            else:
                call_command("migrate", verbosity=0, interactive=False, skip_checks=True)


def install_signal_handlers() -> None:
    # CI cancels a job with SIGTERM, so handle it like Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def _checkpoint_database() -> None:
    """Move the WAL into the SQLite file, so that a copy of that file alone is complete.

    It waits for no lock: whichever process holds one checkpoints at its own exit.
    """
    with suppress(DatabaseError, OSError):
        connection.close()
        # Closing the last connection checkpoints the WAL, but other threads may still have
        # connections open.
        if Path(f"{Path(connection.settings_dict['NAME']).resolve()}-wal").exists():
            with connection.cursor() as cursor:
                cursor.execute("PRAGMA busy_timeout=0")
                cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            connection.close()


def _create_tables() -> None:
    """Create the tables from the models. Running the migrations would cost each CI job a second."""
    migration_model = MigrationRecorder.Migration
    with connection.schema_editor() as editor:
        editor.create_model(migration_model)
        for model in apps.get_models():
            editor.create_model(model)
        for table in VERSION_TABLES:
            create_immutability_triggers(editor, table)
        migration_model.objects.bulk_create(
            migration_model(app=app, name=name) for app, name in sorted(_list_bundled_migrations())
        )


def create_home_directory(home: Path) -> None:
    if not home.is_dir():
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        (home / ".gitignore").write_text("*\n")


@cache
def _list_bundled_migrations() -> set[tuple[str, str]]:
    """Return the (app, name) of each migration file. Django's loader would import all of them."""
    return {
        (app.label, file.stem)
        for app in apps.get_app_configs()
        for file in Path(app.path).glob("migrations/[0-9]*.py")
    }


def has_pending_migrations() -> bool:
    connection.ensure_connection()
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT app, name FROM django_migrations")
            applied = set(cursor.fetchall())
    except DatabaseError:
        return True
    if has_unknown_migrations(applied):
        raise InvalidInputError(
            "A newer Evalworks has written to this database. Upgrade to open it.",
            code="newer_version",
        )
    return not _list_bundled_migrations() <= applied


def has_unknown_migrations(applied: set[tuple[str, str]]) -> bool:
    """Return whether `applied` includes an (app, name) migration of a newer version."""
    own_apps = {app for app, _ in _list_bundled_migrations()}
    return any(app in own_apps for app, _ in applied - _list_bundled_migrations())


@contextmanager
def _lock_migrations() -> Iterator[None]:
    if connection.vendor != "postgresql":
        with FileLock(settings.EVALWORKS_HOME / "migrate.lock"):
            yield
        return
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_lock(%s)", [_MIGRATION_LOCK])
        try:
            yield
        finally:
            cursor.execute("SELECT pg_advisory_unlock(%s)", [_MIGRATION_LOCK])
