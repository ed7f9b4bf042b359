"""A SQLite database created from the models equals one created by the migrations."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

SETUP_SCRIPT = "from evals_project import boot; boot.initialize_installation()"
MIGRATE_SCRIPT = """
from evals_project import boot
boot.configure_django()
from django.core.management import call_command
call_command("migrate")
"""
# Django fills these for its own permissions, which Evalworks does not use.
UNUSED_TABLES = {"auth_permission", "django_content_type", "sqlite_sequence"}


def normalize_statement(sql):
    """Return `sql` in a form that ignores the order of columns and constraints."""
    # A foreign key's generated index keeps its name when the model is renamed.
    sql = re.sub(r'^CREATE INDEX "\w+_[0-9a-f]{8}"', "CREATE INDEX", sql)
    start, _, definitions = sql.partition("(")
    return (start, *sorted(definitions[:-1].split(", "))) if "CREATE TABLE" in start else (sql,)


def create_and_inspect_database(code, home):
    home.mkdir()
    env = os.environ | {"EVALWORKS_HOME": str(home), "EVALWORKS_DATABASE_URL": ""}
    subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True)
    with closing(sqlite3.connect(home / "evalworks.sqlite3")) as database:
        schema = database.execute("SELECT type, name, sql FROM sqlite_master").fetchall()
        tables = {name for kind, name, _ in schema if kind == "table"} - UNUSED_TABLES
        return (
            sorted(normalize_statement(sql) for *_, sql in schema if sql),
            {name: database.execute(f"SELECT count(*) FROM {name}").fetchone() for name in tables},
            set(database.execute("SELECT app, name FROM django_migrations")),
        )


def test_new_database_matches_migrated_database(tmp_path):
    assert create_and_inspect_database(
        SETUP_SCRIPT, tmp_path / "new"
    ) == create_and_inspect_database(MIGRATE_SCRIPT, tmp_path / "migrated")
