"""SQL that the ORM generates inefficiently, or differently for SQLite and PostgreSQL.

Callers use these functions instead of branching on `connection.vendor`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

from django.db import connection, models, transaction
from django.db.models import F, Q
from django.db.models.expressions import RawSQL
from django.db.models.functions import Collate
from django.db.models.lookups import IContains

# Old SQLite builds allow at most 999 parameters per statement.
_MAX_PARAMETERS = 999


def split_batches[T](values: Sequence[T], size: int = 500) -> Iterator[Sequence[T]]:
    """Split `values` into batches of `size`, small enough for one query."""
    return (values[start : start + size] for start in range(0, len(values), size))


def build_in_list(values: Collection[int] | Collection[str]) -> RawSQL:
    """Build the operand of `column__in=`, bypassing Django's slow per-value preparation."""
    return RawSQL(",".join(["%s"] * len(values)) or "NULL", tuple(values))


def build_position_filter(positions: Iterable[int]) -> models.Q:
    if isinstance(positions, range):
        return models.Q(position__gte=positions.start, position__lt=positions.stop)
    position_list = list(positions)
    condition = models.Q(position__in=build_in_list(position_list))
    if position_list and connection.vendor == "postgresql":
        # The planner estimates an unanalyzed run as tiny and, without bounds, scans all its rows.
        condition &= models.Q(position__range=(min(position_list), max(position_list)))
    return condition


def refresh_statistics(model: type[models.Model]) -> None:
    """Run ANALYZE on PostgreSQL so that lookups in many new rows use the right index.

    It reads a fixed-size sample, so its cost does not grow with the table.
    """
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute(f'ANALYZE (SKIP_LOCKED) "{model._meta.db_table}"')


def insert_rows(
    model: type[models.Model], columns: Sequence[str], rows: Sequence[Sequence[Any]]
) -> None:
    """Insert `rows` without the ORM. Values must be str, numbers, bool, bytes or None."""
    if not rows:
        return
    quote_name = connection.ops.quote_name
    table_clause = f"{quote_name(model._meta.db_table)} ({', '.join(map(quote_name, columns))})"
    with connection.cursor() as cursor, connection.wrap_database_errors:
        if connection.vendor == "postgresql":
            with cursor.copy(f"COPY {table_clause} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
            return
        # Use a multi-row INSERT: executemany reacquires the GIL after each row.
        placeholders = f"({','.join('?' * len(columns))})"
        for batch in split_batches(rows, _MAX_PARAMETERS // len(columns)):
            statement = f"INSERT INTO {table_clause} VALUES {','.join([placeholders] * len(batch))}"
            connection.connection.execute(statement, list(chain.from_iterable(batch)))


def build_icontains_filter(column: str, text: str) -> Q:
    """Build a case-insensitive substring filter that behaves the same on both databases."""
    # SQLite's LIKE folds only ASCII case. Caseless scripts, such as Chinese, need no regex.
    if any(
        not character.isascii() and character.lower() != character.upper() for character in text
    ):
        return Q(**{f"{column}__iregex": re.escape(text)})
    # PostgreSQL is much faster with the "C" collation, which folds only ASCII.
    expression = Collate(column, "C") if connection.vendor == "postgresql" else F(column)
    return Q(IContains(expression, text))


@contextmanager
def read_snapshot() -> Iterator[None]:
    """Open a read-only transaction that sees one commit and does not block writers.

    An enclosing transaction is reused.
    """
    if connection.in_atomic_block:
        yield
    elif connection.vendor == "postgresql":
        with transaction.atomic():
            with connection.cursor() as cursor:
                cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
                # It locks no row, so the timeouts for stalled executors must not terminate it.
                cursor.execute(
                    "SELECT set_config('application_name', 'evalworks snapshot', true),"
                    " set_config('idle_in_transaction_session_timeout', '0', true)"
                )
            yield
    else:
        connection.ensure_connection()
        sqlite: Any = connection
        # The configured mode, IMMEDIATE, would take the write lock.
        configured_mode, sqlite.transaction_mode = sqlite.transaction_mode, "DEFERRED"
        try:
            with transaction.atomic():
                yield
        finally:
            sqlite.transaction_mode = configured_mode


def iterate_in_snapshot[T](produce: Callable[[], Iterable[T]]) -> Iterator[T]:
    """Iterate `produce()` for a streamed response, in a snapshot held until the iterator closes."""
    with read_snapshot():
        yield from produce()
