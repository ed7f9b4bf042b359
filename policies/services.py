"""Database operations on policies: versioning, and checking rules against a suite."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import orjson
from django.db import transaction
from django.db.models import Q

from accounts.models import User
from common.fields import to_json
from engine.assertions import get_assertion_types
from engine.core.exceptions import ConflictError, Problem
from engine.core.spec import to_storable
from engine.core.text import format_quoted, sanitize_text, suggest_closest
from policies.models import PolicyVersion
from policies.rules import Rule
from policies.validators import is_same_policy, parse_policy
from suites.case_sets import find_positions_by_metadata
from suites.models import CaseSet, StoredCase, Suite
from suites.selectors import lock_suite
from suites.services.base import lock_suite_for_edit

_UNAVAILABLE_SUFFIX = "so this rule would be unavailable and no run could pass."


class PolicyConflictError(ConflictError):
    """The draft was based on a version that is not the active one."""

    def __init__(self, active: PolicyVersion | None) -> None:
        self.active = active
        current_state = (
            f"Version {active.number} is now active" if active else "The suite has no policy"
        )
        super().__init__(
            f"{current_state}, and this draft was based on another. Compare them and try again.",
            code="stale_policy_version",
        )


def get_active_policy(suite: Suite) -> PolicyVersion | None:
    return suite.policies.first()


def create_policy_version(
    *,
    suite: Suite,
    definition: Any,
    author: User | None = None,
    note: str = "",
    based_on: int | None = None,
) -> PolicyVersion:
    """Create a version, or return the active one if `definition` is the same policy.

    `based_on` is the version number that was active when editing began, or 0 if none was.
    """
    parse_policy(definition)
    with lock_suite_for_edit(suite):
        active = get_active_policy(suite)
        if active and is_same_policy(active.definition, definition):
            return active
        if based_on not in (None, active.number if active else 0):
            raise PolicyConflictError(active)
        return _add_version(suite, active, definition, author, note)


def _add_version(
    suite: Suite, active: PolicyVersion | None, definition: Any, author: User | None, note: str
) -> PolicyVersion:
    return PolicyVersion.objects.create(
        suite=suite,
        number=active.number + 1 if active else 1,
        definition=to_storable(definition),
        author=author,
        note=sanitize_text(note),
    )


@transaction.atomic
def resolve_file_policy(
    *, suite: Suite, definition: Any, publish: bool, author: User | None = None
) -> tuple[PolicyVersion | None, Any]:
    """Return the version that applies to a file's run, and `definition` if it differs."""
    lock_suite(suite)
    active = get_active_policy(suite)
    if definition is None or (active and is_same_policy(active.definition, definition)):
        return active, None
    if active and not publish:
        return active, definition
    parse_policy(definition)
    return _add_version(suite, active, definition, author, "From the suite file"), None


def get_rule_warnings(*, suite: Suite, rule: Rule) -> list[Problem]:
    """Return warnings if `suite` has no evidence for `rule`.

    They are not errors, because the cases or assertions may be added later.
    """
    warnings = []
    metadata, metric, name = (
        getattr(rule, field, None) for field in ("metadata", "metric", "name")
    )
    if metadata and not find_positions_by_metadata(
        suite.case_set_id, metadata, getattr(rule, "in_lists", True)
    ):
        message = f"No case in this suite has that metadata, {_UNAVAILABLE_SUFFIX}"
        warnings.append(Problem(message, code="no_matching_cases"))
    rubric = suite.plan.get("assertions", ())
    types = {assertion.get("name", assertion["type"]): assertion["type"] for assertion in rubric}
    if metric and metric not in get_assertion_types():
        hint = suggest_closest(metric, get_assertion_types())
        if types.get(metric, metric) != metric:
            hint = f" The assertion of that name has the type {format_quoted(types[metric])}."
        message = f"There is no assertion type {format_quoted(metric)}, {_UNAVAILABLE_SUFFIX}{hint}"
        warnings.append(Problem(message, code="unknown_assertion_type"))
    elif (metric or name) and not (
        _has_matching_assertion(rubric, metric, name)
        or _has_case_assertion(suite.case_set, metric, name)
    ):
        expected = " ".join(
            filter(None, (metric, "assertion", name and f"named {format_quoted(name)}"))
        )
        known_names = dict.fromkeys(types if name else types.values())
        hint = f" Its rubric has: {', '.join(known_names)}." if known_names else ""
        message = f"This suite has no {expected}, {_UNAVAILABLE_SUFFIX}{hint}"
        warnings.append(Problem(message, code="no_matching_assertions"))
    return warnings


def _has_matching_assertion(
    assertions: Iterable[dict[str, Any]], metric: str | None, name: str | None
) -> bool:
    # An unnamed assertion is named after its type.
    return any(
        metric in (None, assertion["type"])
        and (
            not name
            or (
                name == assertion["name"]
                if assertion.get("name")
                else _strip_repeat_suffix(name) == assertion["type"]
            )
        )
        for assertion in assertions
    )


def _strip_repeat_suffix(name: str | None) -> str:
    """Return the type that an unnamed assertion's `name` derives from: regex_2 gives regex."""
    return re.sub(r"_\d+$", "", name or "")


def _has_case_assertion(case_set: CaseSet, metric: str | None, name: str | None) -> bool:
    # The search scans every case and runs on each editor check, so cache it where possible.
    search = _search_case_assertions if case_set.digest else _search_case_assertions.__wrapped__
    return search(case_set.pk, case_set.digest, metric, name)


@lru_cache(maxsize=256)
def _search_case_assertions(
    case_set_id: int, digest: str, metric: str | None, name: str | None
) -> bool:
    """Return whether any case has the assertion. A case set with a `digest` is immutable."""
    text_filter = Q(body__contains=f'"type":{to_json(metric or _strip_repeat_suffix(name))}')
    if name:
        text_filter |= Q(body__contains=f'"name":{to_json(name)}')
    candidates = StoredCase.objects.filter(text_filter, case_set_id=case_set_id)
    for case in map(orjson.loads, candidates.values_list("body", flat=True).iterator(100)):
        parts = (case, *(case.get("turns") or ()))
        if any(
            _has_matching_assertion(part.get("assertions") or (), metric, name) for part in parts
        ):
            return True
    return False
