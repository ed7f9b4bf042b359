"""A SQLite backup is a database file."""

import sqlite3
from contextlib import closing
from pathlib import Path

from django.db import connection

from engine.core.exceptions import ConflictError, InvalidInputError

DISPLAY_NAME = "SQLite"
SIGNATURE = b"SQLite format 3\0"

# For a process that is already exiting to release its lock.
_LOCK_TIMEOUT_SECONDS = 1
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _get_database_path() -> Path:
    return Path(connection.settings_dict["NAME"]).resolve()


def has_database() -> bool:
    return _get_database_path().is_file() and "runs_run" in connection.introspection.table_names()


def is_own_backup(file: Path) -> bool:
    try:
        with closing(sqlite3.connect(f"{file.resolve().as_uri()}?immutable=1", uri=True)) as backup:
            backup.execute("SELECT 1 FROM runs_run LIMIT 0")
    except sqlite3.DatabaseError:
        return False
    return True


def dump_database(destination: Path) -> None:
    with connection.cursor() as cursor:
        cursor.execute("VACUUM INTO %s", [str(destination)])


def verify_backup(file: Path) -> set[tuple[str, str]]:
    try:
        with closing(sqlite3.connect(file)) as backup:
            if backup.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]:
                raise InvalidInputError("It fails SQLite's integrity check.", code="corrupt_backup")
            # SQLite reads the missing end of a truncated last page as zeros.
            if file.stat().st_size % backup.execute("PRAGMA page_size").fetchone()[0]:
                raise InvalidInputError("It is truncated.", code="corrupt_backup")
            tables = {name for [name] in backup.execute("SELECT name FROM sqlite_master")}
            if not {"django_migrations", "runs_run"} <= tables:
                return set()
            return set(backup.execute("SELECT app, name FROM django_migrations"))
    except sqlite3.DatabaseError as error:
        raise InvalidInputError(f"SQLite cannot read it: {error}.", code="corrupt_backup") from None


def replace_database(file: Path, previous_copy: Path) -> None:
    """Restore `file` with SQLite's backup API. A rename would bypass its locks and its WAL."""
    connection.close()
    path = _get_database_path()
    with connection.wrap_database_errors:
        try:
            database = _lock_database(path)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in _CORRUPTION_CODES:
                raise
            # SQLite cannot open it, so it cannot copy or overwrite it either.
            for suffix in ("-wal", ""):
                if (damaged := Path(f"{path}{suffix}")).exists():
                    damaged.move(f"{previous_copy}{suffix}")
            database = _lock_database(path)
        with closing(database), closing(sqlite3.connect(file)) as backup:
            if database.execute("PRAGMA page_count").fetchone()[0] > 1:
                _save_copy(database, file.with_name("previous"))
                file.with_name("previous").replace(previous_copy)
            backup.backup(database)


def _lock_database(path: Path) -> sqlite3.Connection:
    """Return a connection to `path` that holds an exclusive lock.

    Raise ConflictError if it is open elsewhere: in WAL mode even an idle connection holds a lock.
    """
    if not path.exists():
        path.touch(0o600)
    database = sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS, autocommit=True)
    try:
        database.executescript("PRAGMA locking_mode=EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
    except sqlite3.DatabaseError as error:
        database.close()
        if error.sqlite_errorname.startswith("SQLITE_BUSY"):
            raise ConflictError(
                f"{path} is in use. Stop every server, worker and command that has it open.",
                code="database_in_use",
            ) from None
        raise
    return database


def _save_copy(database: sqlite3.Connection, destination: Path) -> None:
    """Copy `database` page by page, which also works when some pages are corrupt."""
    destination.touch(0o600)
    with closing(sqlite3.connect(destination)) as copy:
        database.backup(copy)
