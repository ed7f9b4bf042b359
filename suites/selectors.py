"""Queries on a stored suite: lock its row, and read or search its current cases."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import orjson
from django.db.models import F, Subquery, TextField, Value
from django.db.models.functions import Replace, Substr

from common.db import build_icontains_filter, build_position_filter
from common.fields import to_json
from engine.assertions.base import Assertion
from engine.core.credentials import mask_case
from engine.core.text import sanitize_text, to_text, truncate_text
from engine.plan import Case
from suites.models import CaseSet, StoredCase, Suite

# A case list reads at most this many characters of each body.
_MAX_SUMMARY_BODY_CHARS = 50_000
_FIELD_NAMES = (*Case.model_fields, *Assertion.model_fields)


def lock_suite(suite: Suite) -> None:
    """Lock the suite's row until the transaction ends. On SQLite the transaction is the lock."""
    Suite.objects.select_for_update(no_key=True).filter(pk=suite.pk).values_list("pk").get()


def open_case_bodies(suite: Suite) -> closing[Generator[str]]:
    """Return the case bodies in order, from one query so that concurrent edits are not mixed in."""
    current_case_set = Suite.objects.filter(pk=suite.pk).values("case_set")
    cases = StoredCase.objects.filter(case_set=Subquery(current_case_set[:1])).order_by("position")
    bodies = cases.values_list("body", flat=True).iterator(chunk_size=200)
    return closing(cast(Generator[str], bodies))


def dump_stored_case(stored_case: StoredCase) -> dict[str, Any]:
    """Return the case in suite file form, without default values and with credentials masked."""
    raw_case = mask_case(orjson.loads(stored_case.body))
    try:
        return Case.model_validate(raw_case).model_dump(mode="json", exclude_defaults=True)
    except ValueError:
        return raw_case


def search_cases(
    case_set: CaseSet, query: str, start: int = 0, limit: int | None = None
) -> Sequence[int]:
    """Return the positions of the cases that contain `query`, ignoring letter case."""
    if not (query := sanitize_text(query.strip()[:200])):
        return range(start, case_set.count)[:limit]
    text: Any = F("body")
    for name in _FIELD_NAMES:
        # Remove the JSON key, or a search for "input" would match every case.
        if query.lower() == name or (len(query) > 2 and query.lower() in name):
            text = Replace(text, Value(f'"{name}":'), output_field=TextField())
    matches = case_set.cases.alias(text=text).filter(
        build_icontains_filter("text", to_json(query)[1:-1])
    )
    matches = matches.filter(position__gte=start).order_by("position")
    return list(matches.values_list("position", flat=True)[:limit])


@dataclass
class CaseSummary:
    """A row of the case list. `is_complete` is False if the body was too long to parse."""

    number: int
    key: str
    question: str
    is_complete: bool
    expected: str | None
    metadata: str
    assertion_count: int


def list_case_summaries(case_set: CaseSet, positions: Sequence[int]) -> list[CaseSummary]:
    cases = case_set.cases.filter(build_position_filter(positions)).order_by("position")
    body_prefix = Substr("body", 1, _MAX_SUMMARY_BODY_CHARS)
    return [
        _build_case_summary(*row)
        for row in cases.values_list("position", "key", "preview", body_prefix)
    ]


def _build_case_summary(position: int, key: str, preview: str, body: str) -> CaseSummary:
    is_complete = len(body) < _MAX_SUMMARY_BODY_CHARS
    case = orjson.loads(body) if is_complete else {}
    expected = truncate_text(to_text(case["expected"]), 200) if "expected" in case else None
    pairs = (f"{name}: {to_text(value)}" for name, value in case.get("metadata", {}).items())
    assertion_count = sum(
        len(part.get("assertions", ())) for part in (case, *case.get("turns", ()))
    )
    return CaseSummary(
        position + 1,
        key,
        preview,
        is_complete,
        expected,
        truncate_text(", ".join(pairs)),
        assertion_count,
    )
