"""Database backup and restore. A backup never contains the secret key."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Protocol

from django.conf import settings
from django.db import connection

from accounts.secrets import can_decrypt_secret
from engine.core.exceptions import ApplicationError, InvalidInputError, NotFoundError
from evals_project import boot
from evals_project.backups import postgres, sqlite
from suites.models import RegisteredProvider
from webhooks.models import Webhook


class Backend(Protocol):
    DISPLAY_NAME: str
    # The first bytes of its backups.
    SIGNATURE: bytes

    def has_database(self) -> bool:
        """Return whether the configured database has Evalworks's tables."""

    def is_own_backup(self, file: Path) -> bool:
        """Return whether `file`, which starts with SIGNATURE, lists Evalworks's tables."""

    def dump_database(self, destination: Path) -> None:
        """Write one snapshot to `destination`, without migrating or blocking writers."""

    def verify_backup(self, file: Path) -> set[tuple[str, str]]:
        """Read all of `file` and return its applied migrations, or raise InvalidInputError."""

    def replace_database(self, file: Path, previous_copy: Path) -> None:
        """Save any existing data as `previous_copy`, then load the verified `file` atomically."""


_BACKENDS: dict[str, Backend] = {"sqlite": sqlite, "postgresql": postgres}


def write_backup(destination: Path | BinaryIO) -> None:
    """Write a backup to `destination`. A file is replaced atomically, and has mode 0600."""
    backend = _BACKENDS[connection.vendor]
    if not backend.has_database():
        raise NotFoundError(
            f"There is no Evalworks database at {connection.settings_dict['NAME']}. "
            "Check EVALWORKS_HOME and EVALWORKS_DATABASE_URL.",
            code="database_not_found",
        )
    if isinstance(destination, Path):
        _check_destination(destination)
        destination = destination.resolve()
        with _create_staging_file(destination.parent) as staged:
            backend.dump_database(staged)
            with staged.open("rb+") as file:
                os.fsync(file.fileno())
            staged.replace(destination)
    else:
        with _create_staging_file(None) as staged:
            backend.dump_database(staged)
            with staged.open("rb") as file:
                shutil.copyfileobj(file, destination)
            destination.flush()


def restore_backup(source: Path | BinaryIO) -> Path | None:
    """Replace the database with `source`, without migrating it.

    Return the path of the backup of the replaced database, or None if there was none.
    """
    backend, home = _BACKENDS[connection.vendor], settings.EVALWORKS_HOME
    name = source if isinstance(source, Path) else "standard input"
    boot.create_home_directory(home)
    # A private copy cannot change between its verification and its use.
    with _create_staging_file(home) as staged:
        _copy_source(source, staged)
        try:
            _check_backup(backend, staged)
        except ApplicationError as error:
            raise InvalidInputError(
                f"{name}: {error} The database is unchanged.", code=error.code
            ) from None
        previous_copy: Path = home / f"before-restore-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.backup"
        backend.replace_database(staged, previous_copy)
    return previous_copy if previous_copy.exists() else None


def count_unreadable_secrets() -> int:
    """Count the provider keys and webhook URLs that the current secret key cannot decrypt."""
    keys = RegisteredProvider.objects.values_list("encrypted_key", flat=True)
    urls = Webhook.objects.values_list("encrypted_url", flat=True)
    return sum(not can_decrypt_secret(secret) for secret in (*keys, *urls) if secret)


@contextmanager
def _create_staging_file(parent: Path | None) -> Iterator[Path]:
    with TemporaryDirectory(prefix=".evalworks-staging-", dir=parent) as directory:
        (staged := Path(directory, "backup")).touch(0o600)
        yield staged


def _check_destination(destination: Path) -> None:
    if not destination.parent.is_dir() or not os.access(destination.parent, os.W_OK):
        raise InvalidInputError(
            f"{destination.parent} is not a writable directory.", code="unwritable_output"
        )
    if not destination.exists():
        return
    # `has_database` has opened the configured SQLite file, so this includes it.
    if Path(f"{destination.resolve()}-wal").exists():
        raise InvalidInputError(
            f"{destination} is an open SQLite database. Choose another path.",
            code="database_in_use",
        )
    if not destination.is_file() or (destination.stat().st_size and not _is_backup(destination)):
        raise InvalidInputError(
            f"{destination} exists and is not an Evalworks backup. Choose another path.",
            code="file_exists",
        )


def _is_backup(path: Path) -> bool:
    backend = _detect_backend(path)
    return backend is not None and backend.is_own_backup(path)


def _copy_source(source: Path | BinaryIO, staged: Path) -> None:
    if isinstance(source, Path):
        with source.open("rb") as file:
            _copy_source(file, staged)
        # A copy of a killed process's SQLite database has its last commits in this file.
        if (wal_file := Path(f"{source}-wal")).is_file():
            shutil.copyfile(wal_file, f"{staged}-wal")
    else:
        with staged.open("wb") as file:
            shutil.copyfileobj(source, file)


def _detect_backend(path: Path) -> Backend | None:
    with path.open("rb") as file:
        header = file.read(16)
    return next(
        (backend for backend in _BACKENDS.values() if header.startswith(backend.SIGNATURE)), None
    )


def _check_backup(backend: Backend, file: Path) -> None:
    if not (detected := _detect_backend(file)):
        raise InvalidInputError(
            "It is not a SQLite database or a pg_dump archive.", code="not_a_backup"
        )
    if detected is not backend:
        raise InvalidInputError(
            f"It is a {detected.DISPLAY_NAME} backup, but the configured database is "
            f"{backend.DISPLAY_NAME}.",
            code="wrong_backend",
        )
    applied = backend.verify_backup(file)
    if ("runs", "0001_initial") not in applied:
        raise InvalidInputError("It contains no Evalworks data.", code="not_a_backup")
    if boot.has_unknown_migrations(applied):
        raise InvalidInputError(
            "A newer Evalworks wrote it. Upgrade to restore it.", code="newer_version"
        )
