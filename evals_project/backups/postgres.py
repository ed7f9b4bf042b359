"""A PostgreSQL backup is a pg_dump archive in the custom format."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from django.apps import apps
from django.db import DatabaseError, connection
lazy from psycopg import conninfo, pq

from engine.core.exceptions import ConflictError, InvalidInputError

DISPLAY_NAME = "PostgreSQL"
SIGNATURE = b"PGDMP"


def has_database() -> bool:
    return "runs_run" in connection.introspection.table_names()


def is_own_backup(file: Path) -> bool:
    try:
        return " runs_run " in _run_client("pg_restore", "--list", str(file.resolve()))
    except DatabaseError:
        return False


def dump_database(destination: Path) -> None:
    _run_client("pg_dump", "--format=custom", f"--file={destination}", connect=True)


def verify_backup(file: Path) -> set[tuple[str, str]]:
    """Return the migrations in `file`, and write the SQL script for `replace_database`.

    Writing the script decompresses the whole archive, which verifies it.
    """
    [[schema]] = _fetch_rows("SELECT current_schema()")
    options = [f"--schema={schema}", "--no-owner", "--no-privileges", str(file)]
    try:
        script = _get_script_path(file)
        _run_client("pg_restore", "--clean", "--if-exists", f"--file={script}", *options)
        copy = _run_client("pg_restore", "--data-only", "-tdjango_migrations", "-f-", *options)
    except DatabaseError as error:
        raise InvalidInputError(f"{error}.", code="corrupt_backup") from None
    rows = (line.split("\t") for line in copy.splitlines() if "\t" in line)
    return {(row[1], row[2]) for row in rows}


def replace_database(file: Path, previous_copy: Path) -> None:
    """Restore `file` in one transaction, so that a failure or a kill leaves the old data."""
    _check_not_in_use()
    if has_database():
        (saved := file.with_name("previous")).touch(0o600)
        dump_database(saved)
        saved.replace(previous_copy)
        _check_not_in_use()
    # The script drops only the backup's own tables, and a later migration may have added others.
    tables = ", ".join(map(connection.ops.quote_name, _list_own_tables()))
    _run_client(
        *("psql", "--no-psqlrc", "--quiet", "--single-transaction", "--set=ON_ERROR_STOP=1"),
        f"--command=DROP TABLE IF EXISTS {tables} CASCADE",
        f"--file={_get_script_path(file)}",
        "--command=ANALYZE",
        connect=True,
    )
    connection.close()


def _get_script_path(file: Path) -> Path:
    return file.with_name("restore.sql")


def _list_own_tables() -> set[str]:
    """List Evalworks's tables, including those of a newer version that is being replaced."""
    labels = {"django", *(app.label for app in apps.get_app_configs())}
    tables = connection.introspection.table_names()
    if "django_migrations" in tables:
        if not has_database():
            raise InvalidInputError(
                "The database belongs to another Django project. Use an empty one.",
                code="foreign_database",
            )
        labels.update(label for [label] in _fetch_rows("SELECT app FROM django_migrations"))
    prefixes = tuple(f"{label}_" for label in labels)
    return {"django_migrations", *(table for table in tables if table.startswith(prefixes))}


def _check_not_in_use() -> None:
    # Autovacuum has no user. The backend of a pg_dump that has just exited may still be listed.
    sessions = _fetch_rows(
        "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
        " AND pid <> pg_backend_pid() AND usesysid IS NOT NULL AND application_name <> 'pg_dump'"
    )
    if sessions:
        raise ConflictError(
            f"The database {connection.settings_dict['NAME']} is in use by PostgreSQL process "
            f"{', '.join(str(pid) for [pid] in sessions)}. "
            "Stop every server, worker and command that is connected to it.",
            code="database_in_use",
        )


def _fetch_rows(query: str) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(query)
        return list(cursor.fetchall())


def _run_client(program: str, *arguments: str, connect: bool = False) -> str:
    """Run `program` and return its standard output. Raise DatabaseError if it fails."""
    if not shutil.which(program):
        raise InvalidInputError(
            f"{program} is not on PATH. Install the client programs of your PostgreSQL server's "
            "major version, such as with `apt install postgresql-client`.",
            code="missing_program",
        )
    command, environment = [program, *arguments], dict(os.environ)
    if connect:
        keywords = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
        connection_parameters = connection.get_connection_params()
        parameters = {
            name: value for name, value in connection_parameters.items() if name in keywords
        }
        # Other users can read a command line.
        if password := parameters.pop("password", None):
            environment["PGPASSWORD"] = password
        command += ["--no-password", f"--dbname={conninfo.make_conninfo(**parameters)}"]
    result = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
    )
    if result.returncode:
        # Context and detail lines can quote stored rows.
        errors = [line for line in result.stderr.splitlines() if "error:" in line.lower()]
        raise DatabaseError(" ".join(errors) or f"{program} exited with {result.returncode}")
    return result.stdout
