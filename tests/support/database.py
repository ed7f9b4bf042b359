"""Fast database flush between tests."""

import pytest
from django.core.management.commands import flush
from django.db import connection, transaction

_SQLITE_TRIGGERS = "SELECT name, sql FROM sqlite_master WHERE type = 'trigger'"
_POSTGRES_TRIGGERS = "SELECT DISTINCT tgrelid::regclass FROM pg_trigger WHERE NOT tgisinternal"


def delete_all_rows(command, **options):
    """Replace `flush`, whose TRUNCATE and post_migrate signal take longer than most tests."""
    deletes = [f'DELETE FROM "{table}"' for table in connection.introspection.django_table_names()]
    with transaction.atomic(), connection.cursor() as cursor:
        # The triggers on the version tables reject a DELETE.
        if connection.vendor == "sqlite":
            triggers = cursor.execute(_SQLITE_TRIGGERS).fetchall()
            drops = [f"DROP TRIGGER {name}" for name, _ in triggers]
            for statement in (*drops, *deletes, *(sql for _, sql in triggers)):
                cursor.execute(statement)
        else:
            cursor.execute(_POSTGRES_TRIGGERS)
            tables = [table for [table] in cursor.fetchall()]
            disables = [f"ALTER TABLE {table} DISABLE TRIGGER USER" for table in tables]
            enables = [f"ALTER TABLE {table} ENABLE TRIGGER USER" for table in tables]
            cursor.execute(
                ";".join([*disables, *deletes, "SET CONSTRAINTS ALL IMMEDIATE", *enables])
            )


@pytest.fixture(scope="session", autouse=True)
def _flush_with_deletes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flush.Command, "handle", delete_all_rows)
        yield
