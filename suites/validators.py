"""Validation of stored suites: restrictions on dashboard and API edits, and cases against the plan.

Only a suite file or an admin may define Python code and providers. Validating cases reads all of
them, so the result is cached.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import orjson
from django.core.cache import cache
from django.db import transaction

from engine.assertions import parse_assertion
from engine.assertions.base import ExternalAssertion
from engine.core.exceptions import ApplicationError, FieldPath, InvalidInputError, Problem
from engine.core.spec import validate_model
from engine.core.text import format_quoted, suggest_closest
from engine.plan import Case, Plan
from engine.providers.vendors import VENDORS
from suites.case_sets import find_case_set, iter_case_batches
from suites.etags import compute_cases_etag, compute_etag
from suites.files.loader import spool_cases
from suites.files.spool import CaseSpool, Row
from suites.files.validators import CaseValidator, list_case_assertions
from suites.models import CaseSet, RegisteredProvider, Suite
from suites.selectors import lock_suite, open_case_bodies

PYTHON_ASSERTION_TYPE = "python"
PYTHON_EDIT_PROBLEM = Problem(
    "Python assertions are added, changed and removed only in a suite file.",
    ("assertions",),
    code="python_not_allowed",
)

# The number of cases that can be validated within a page request.
MAX_INLINE_VALIDATION_CASES = 1000


def list_provider_names(plan: Mapping[str, Any]) -> list[str]:
    """Return the names of the providers in `plan`, the registered ones and the built-in ones."""
    registered = RegisteredProvider.objects.values_list("name", flat=True)
    return list(dict.fromkeys([*plan.get("providers", ()), *registered, *VENDORS]))


def validate_model_reference(
    reference: str, providers: list[str], path: FieldPath
) -> Iterator[Problem]:
    provider, _, model = (part.strip() for part in reference.partition("/"))
    if not provider or not model:
        yield Problem(
            "Give a provider and a model, such as openai/gpt-6-luna.", path, code="invalid_model"
        )
    elif provider not in providers:
        hint = suggest_closest(provider, providers) or f" Use one of: {', '.join(providers)}."
        yield Problem(
            f"There is no provider {format_quoted(provider)}.{hint}",
            path,
            code="provider_not_found",
        )


def has_python_changes(old_case: Case | None, new_case: Case) -> bool:
    return _count_python_assertions(old_case) != _count_python_assertions(new_case)


def _count_python_assertions(case: Case | None) -> Counter[str]:
    return Counter(
        assertion.model_dump_json()
        for assertion in (list_case_assertions(case) if case else ())
        if assertion.type == PYTHON_ASSERTION_TYPE
    )


@dataclass(frozen=True)
class CaseValidationResult:
    """The result of validating a suite's cases against its plan. `problems` block a run."""

    problems: Sequence[Problem] = ()
    warnings: Sequence[Problem] = ()
    called_assertions: list[dict[str, Any]] = field(default_factory=list)
    # Digest of the normalized cases that a run would pin. Empty if unknown.
    digest: str = ""
    # True if normalization changed no stored case, so that a run needs no copy.
    matches_stored_cases: bool = False


class ValidatedCaseSet:
    """A validated case set with the interface of CaseSpool, which avoids reading it again."""

    def __init__(self, case_set: CaseSet, validation: CaseValidationResult) -> None:
        self.count = case_set.count
        self.digest = case_set.digest
        self.warnings = list(validation.warnings)
        self.called_assertions = [
            cast(ExternalAssertion, parse_assertion(raw_assertion))
            for raw_assertion in validation.called_assertions
        ]
        self.images = None
        self.iter_batches = partial(iter_case_batches, case_set)


def spool_stored_cases(suite: Suite, plan: Plan) -> CaseSpool:
    """Validate the suite's stored cases against `plan` and spool them, or raise an input error."""
    if problems := CaseValidator(plan).validate_plan():
        raise InvalidInputError(problems)
    with open_case_bodies(suite) as bodies:
        rows = (Row(orjson.loads(body)) for body in bodies)
        return spool_cases(rows, plan, is_whole_suite=True, is_stored=True)


def validate_suite_cases(suite: Suite, *, wait: bool = True) -> CaseValidationResult | None:
    """Return the cached or newly computed validation result.

    With `wait=False`, return None if it is not cached and the suite exceeds
    MAX_INLINE_VALIDATION_CASES.
    """
    validation: CaseValidationResult | None = cache.get(_build_cache_key(suite))
    if validation is None and (wait or suite.case_set.count <= MAX_INLINE_VALIDATION_CASES):
        try:
            with spool_stored_cases(suite, validate_model(Plan, suite.plan)) as cases:
                validation = _build_validation_result(cases)
        except ApplicationError as error:
            validation = CaseValidationResult(error.problems)
        cache.set(_build_cache_key(suite), validation, None)
    return validation


@contextmanager
def open_validated_cases(suite: Suite, plan: Plan) -> Iterator[CaseSpool | ValidatedCaseSet]:
    """Yield the validated cases for a run of the suite's own plan, or raise an input error."""
    validation: CaseValidationResult | None = cache.get(_build_cache_key(suite))
    if validation and (pinned_set := _pin_case_set(suite, validation)):
        yield ValidatedCaseSet(pinned_set, validation)
        return
    with spool_stored_cases(suite, plan) as cases:
        cache.set(_build_cache_key(suite), _build_validation_result(cases), None)
        yield cases


def store_validation_result(suite: Suite, plan: dict[str, Any], cases: CaseSpool) -> None:
    """Store the result for `cases`, which were validated against `plan` and now are the suite's."""
    if suite.plan != plan or cases.warnings or cases.has_normalized_cases:
        return
    if not CaseValidator(validate_model(Plan, plan)).validate_plan():
        key, validation = _build_cache_key(suite), _build_validation_result(cases)
        transaction.on_commit(lambda: cache.set(key, validation, None))


@contextmanager
def keep_validation_result(
    suite: Suite, called_assertions: Sequence[ExternalAssertion] = ()
) -> Iterator[None]:
    """Keep a large suite's clean cached result across the edit of one validated case."""
    validation: CaseValidationResult | None = cache.get(_build_cache_key(suite))
    yield
    if (
        validation
        and not (validation.problems or validation.warnings)
        and suite.case_set.count > MAX_INLINE_VALIDATION_CASES
    ):
        new_assertions = [
            raw_assertion
            for raw_assertion in _dump_assertions(called_assertions)
            if raw_assertion not in validation.called_assertions
        ]
        key = _build_cache_key(suite)
        updated_validation = CaseValidationResult(
            called_assertions=validation.called_assertions + new_assertions
        )
        transaction.on_commit(lambda: cache.set(key, updated_validation, None))


def _pin_case_set(suite: Suite, validation: CaseValidationResult) -> CaseSet | None:
    """Return an immutable set of the validated cases, freezing the suite's own set if needed."""
    if (case_set := find_case_set(validation.digest)) or not validation.matches_stored_cases:
        return case_set
    validated_set = suite.case_set
    with transaction.atomic():
        lock_suite(suite)
        unedited = CaseSet.objects.filter(
            pk=validated_set.pk, revision=validated_set.revision, suites=suite
        )
        unedited.filter(digest="").update(digest=validation.digest)
    return find_case_set(validation.digest)


def _build_validation_result(cases: CaseSpool) -> CaseValidationResult:
    return CaseValidationResult(
        (),
        cases.warnings,
        _dump_assertions(cases.called_assertions),
        cases.digest,
        not cases.has_normalized_cases,
    )


def _dump_assertions(called_assertions: Sequence[ExternalAssertion]) -> list[dict[str, Any]]:
    return [
        assertion.model_dump(mode="json", exclude_defaults=True) for assertion in called_assertions
    ]


def _build_cache_key(suite: Suite) -> str:
    return f"case-validation-{compute_etag(suite.plan, compute_cases_etag(suite))}"
