"""Disk-backed storage of raw rows and validated cases, so that memory use stays bounded."""

import hashlib
import pickle
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, groupby
from typing import Any, NamedTuple, Self

import orjson

from engine.core.exceptions import FieldPath, Problem
from engine.core.text import truncate_text
from suites.files.images import ImageSpool
lazy from engine.assertions.base import ExternalAssertion
lazy from engine.plan import Case

_BATCH_CASES = 500
_BATCH_CHARS = 4_000_000


class Row(NamedTuple):
    """An unvalidated case and its location. An unreadable row has `problems` and no value."""

    value: Any
    file: str | None = None
    line: int | None = None
    # Its path in a YAML or JSON document, such as ("cases", 3).
    path: FieldPath = ()
    # Its spreadsheet row number, if multi-line cells make that differ from `line`.
    sheet_row: int | None = None
    problems: tuple[Problem, ...] = ()
    # Warnings for this row. The first row also carries those for the whole file.
    warnings: tuple[Problem, ...] = ()

    def locate_problem(self, problem: Problem) -> Problem:
        """Return `problem`, whose path is relative to the case, with this row's location."""
        file, line = problem.file or self.file, problem.line or self.line
        return replace(problem, path=(*self.path, *problem.path), file=file, line=line)


class ListItem(NamedTuple):
    """A member of a YAML or JSON list. `size` is its approximate length in characters."""

    line: int
    size: int
    value: Any


class ListSpool:
    """An append-only sequence of lists that spills from memory to a temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(4_000_000)  # noqa: SIM115
        self._end_offset = 0
        self.close = weakref.finalize(self, self._file.close)

    def append_batch(self, batch: list[Any]) -> None:
        self._file.seek(self._end_offset)
        pickle.dump(batch, self._file, pickle.HIGHEST_PROTOCOL)
        self._end_offset = self._file.tell()

    def __iter__(self) -> Iterator[list[Any]]:
        position = 0
        while position < self._end_offset:
            self._file.seek(position)
            batch = pickle.load(self._file)
            position = self._file.tell()
            yield batch


class SpooledList:
    """A document's list, spooled to disk to bound memory. Iteration yields (line, value)."""

    _BATCH_CHARS = 500_000

    def __init__(self, items: Iterable[ListItem]) -> None:
        self._spool = ListSpool()
        self._last_batch: list[tuple[int, Any]] = []
        batch_length = 0
        for line, size, value in items:
            self._last_batch.append((line, value))
            batch_length += size
            if batch_length > self._BATCH_CHARS:
                self._spool.append_batch(self._last_batch)
                self._last_batch, batch_length = [], 0

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        for batch in self._spool:
            yield from batch
        yield from self._last_batch


_DUPLICATE_IDS_SQL = """
    SELECT key, position, is_generated, line FROM ids
    WHERE key IN (SELECT key FROM ids GROUP BY key HAVING count(*) > 1)
    ORDER BY key, is_generated, position
"""


class SpooledCase(NamedTuple):
    key: str
    digest: str
    preview: str
    body: str
    metadata: dict[str, Any] | None

    @classmethod
    def from_stored(cls, key: str, digest: str, preview: str, body: str) -> SpooledCase:
        return cls(key, digest, preview, body, orjson.loads(body).get("metadata"))


class DuplicateId(NamedTuple):
    """A case whose ID is already used by an earlier case."""

    key: str
    line: int | None
    first_line: int | None


class CaseSpool:
    """Validated cases on disk. Call `add_case` and `finalize_ids`, then read until closed."""

    def __init__(self) -> None:
        self.count = 0
        self.max_body_length = 0
        # Hash of all case bodies, in order.
        self.digest = ""
        # Whether any case's ID or variable or metadata name differs from its input.
        self.has_normalized_cases = False
        self.warnings: list[Problem] = []
        self.called_assertions: list[ExternalAssertion] = []
        self.images = ImageSpool()
        self._hash = hashlib.sha256()
        self._list_spool = ListSpool()
        self._batch: list[tuple[Any, ...]] = []
        self._ids: list[tuple[int, str, bool, int | None]] = []
        self._batch_length = 0
        # An empty name makes SQLite use a temporary file that it deletes on close.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE ids (position INTEGER PRIMARY KEY, key TEXT, is_generated INT, line INT);
            CREATE TABLE renamed (position INTEGER PRIMARY KEY, key TEXT);
        """)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._db.close()
        self._list_spool.close()
        self.images.close()

    def add_case(self, case: Case, row: Row, *, is_generated_id: bool = False) -> None:
        """Add `case`. With `is_generated_id`, a duplicate ID is suffixed instead of rejected."""
        body = case.to_json()
        preview = truncate_text(case.get_question(), 200)
        self._batch.append((case.id, case.compute_digest(), preview, body, case.metadata))
        self._batch_length += len(body)
        if len(body) > self.max_body_length:
            self.max_body_length = len(body)
        self.register_id(case.id, row, is_generated_id=is_generated_id)

    def register_id(self, key: str, row: Row, *, is_generated_id: bool = False) -> None:
        """Register `key`. Also called for invalid cases, so that their duplicates are reported."""
        self._ids.append((self.count, key, is_generated_id, row.line))
        self.count += 1
        if len(self._ids) >= _BATCH_CASES or self._batch_length > _BATCH_CHARS:
            self._flush_batch()

    def finalize_ids(self) -> Iterator[DuplicateId]:
        """Add a numeric suffix to duplicate generated IDs, and yield duplicate explicit IDs."""
        self._flush_batch()
        self._db.execute("CREATE INDEX by_key ON ids (key)")
        for key, duplicates in groupby(
            self._db.execute(_DUPLICATE_IDS_SQL), lambda id_row: id_row[0]
        ):
            unused_keys = self._generate_unused_keys(key)
            for index, (_, position, is_generated_id, line) in enumerate(duplicates):
                if index == 0:
                    first_line = line
                elif is_generated_id:
                    new_key, self.has_normalized_cases = next(unused_keys), True
                    self._db.execute("INSERT INTO renamed VALUES (?, ?)", (position, new_key))
                    self._hash.update(f"{position} {new_key}\n".encode())
                else:
                    yield DuplicateId(key, line, first_line)
        self.digest = self._hash.hexdigest()

    def iter_batches(self) -> Iterator[list[SpooledCase]]:
        start = 0
        for stored_batch in self._list_spool:
            batch = list(map(SpooledCase._make, stored_batch))
            query = "SELECT position - ?1, key FROM renamed WHERE position >= ?1 AND position < ?2"
            for index, key in self._db.execute(query, (start, start + len(batch))).fetchall():
                body = orjson.dumps({**orjson.loads(batch[index].body), "id": key}).decode()
                batch[index] = batch[index]._replace(key=key, body=body)
            start += len(batch)
            yield batch

    def _generate_unused_keys(self, key: str) -> Iterator[str]:
        for candidate_key in (f"{key}-{number}" for number in count(2)):
            if not self._db.execute("SELECT 1 FROM ids WHERE key = ?", (candidate_key,)).fetchone():
                yield candidate_key

    def _flush_batch(self) -> None:
        if self._batch:
            self._hash.update("".join([f"{case[3]}\n" for case in self._batch]).encode())
            self._list_spool.append_batch(self._batch)
        self._db.executemany("INSERT INTO ids VALUES (?, ?, ?, ?)", self._ids)
        self._batch, self._ids, self._batch_length = [], [], 0
