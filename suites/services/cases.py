"""Create, update and delete a single case of a suite."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import orjson

from engine.core.exceptions import InvalidInputError, Problem, StaleEtagError
from engine.core.limits import MAX_CASES
from engine.core.spec import validate_model
from engine.plan import Case, Plan
from suites.case_sets import delete_case_row, get_image_size, save_case_row
from suites.etags import check_etag, compute_etag
from suites.files.loader import spool_cases
from suites.files.source import TOO_MANY_CASES_PROBLEM
from suites.files.spool import CaseSpool, Row
from suites.models import StoredCase, Suite
from suites.services.base import lock_suite_for_edit, save_edited_suite
from suites.validators import PYTHON_EDIT_PROBLEM, has_python_changes, keep_validation_result


def find_case(suite: Suite, key: str) -> StoredCase | None:
    return suite.case_set.cases.filter(key=key).first()


def spool_new_cases(suite: Suite, rows: Iterable[Row]) -> CaseSpool:
    """Validate and normalize `rows` against the suite's plan, as a suite file's cases are."""
    return spool_cases(rows, validate_model(Plan, suite.plan), get_image_size=get_image_size)


def save_case(
    *, suite: Suite, raw_case: Any, key: str | None = None, expected_etag: str | None = None
) -> str | None:
    """Add a case, or replace the case `key`. Return its ID, or None if nothing changed.

    `expected_etag` is the ETag of the stored body. A case that is invalid for the suite's plan is
    rejected.
    """
    with lock_suite_for_edit(suite):
        stored_case = None if key is None else _get_case_for_edit(suite, key, expected_etag)
        old_case = parse_stored_case(stored_case.body) if stored_case else None
        if old_case and isinstance(raw_case, dict):
            raw_case = {"id": key, **raw_case}
            with suppress(ValueError):
                if Case.model_validate(raw_case).to_json() == old_case.to_json():
                    return None
        with spool_new_cases(suite, [Row(raw_case)]) as spool:
            [[new_case]] = spool.iter_batches()
            if has_python_changes(old_case, Case.model_validate_json(new_case.body)):
                raise InvalidInputError([PYTHON_EDIT_PROBLEM])
            if new_case.key != key and find_case(suite, new_case.key):
                message = "The suite already has a case with this id. Choose another id."
                raise InvalidInputError([Problem(message, ("id",), code="duplicate_id")])
            if not stored_case and suite.case_set.count >= MAX_CASES:
                raise InvalidInputError([TOO_MANY_CASES_PROBLEM])
            with keep_validation_result(suite, spool.called_assertions):
                save_case_row(suite, stored_case, new_case, spool.images)
        save_edited_suite(suite)
    return new_case.key


def delete_case(*, suite: Suite, key: str, expected_etag: str | None = None) -> None:
    with lock_suite_for_edit(suite):
        position = _get_case_for_edit(suite, key, expected_etag).position
        with keep_validation_result(suite):
            delete_case_row(suite, position)
        save_edited_suite(suite)


def parse_stored_case(body: str) -> Case | None:
    """Parse `body`, or return None if an assertion type added since it was stored rejects it."""
    try:
        return Case.model_validate(orjson.loads(body))
    except ValueError:
        return None


def _get_case_for_edit(suite: Suite, key: str, expected_etag: str | None) -> StoredCase:
    if (stored_case := find_case(suite, key)) is None:
        raise StaleEtagError(
            "Someone else deleted or renamed this case, so nothing was saved.", code="deleted"
        )
    check_etag(expected_etag, compute_etag(stored_case.body), "this case")
    return stored_case
