"""Database triggers that reject UPDATE and DELETE on a table."""

from typing import Any

from django.db import migrations

VERSION_TABLES = ("policies_policyversion", "suites_promptversion")
_TRIGGER_MESSAGE = "versions cannot be changed or deleted"


def make_immutable(table: str) -> migrations.RunPython:
    """Return a migration operation that makes the rows of `table` immutable.

    SQLite drops triggers when Django rebuilds a table, so repeat it after altering `table`.
    """
    return migrations.RunPython(
        lambda _, editor: create_immutability_triggers(editor, table), migrations.RunPython.noop
    )


def create_immutability_triggers(editor: Any, table: str) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute(
            "CREATE OR REPLACE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$ "
            f"BEGIN RAISE EXCEPTION '{_TRIGGER_MESSAGE}' "
            "USING ERRCODE = 'restrict_violation'; END $$"
        )
        editor.execute(
            f"CREATE OR REPLACE TRIGGER {table}_immutable BEFORE UPDATE OR DELETE ON {table} "
            "FOR EACH ROW EXECUTE FUNCTION refuse_change()"
        )
        return
    for action in ("UPDATE", "DELETE"):
        editor.execute(
            f"CREATE TRIGGER IF NOT EXISTS {table}_no_{action.lower()} BEFORE {action} "
            f"ON {table} BEGIN SELECT RAISE(ABORT, '{_TRIGGER_MESSAGE}'); END"
        )
