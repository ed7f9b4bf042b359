"""ETags for detecting concurrent edits (optimistic concurrency control)."""

import hashlib
from typing import Any

import orjson

from engine.core.exceptions import StaleEtagError
from suites.models import Suite


def compute_etag(*values: Any) -> str:
    """Return a hash of `values`. An edit passes that of its base version as `expected_etag`."""
    return hashlib.blake2b(orjson.dumps(values), digest_size=8).hexdigest()


def check_etag(expected_etag: str | None, current_etag: str, resource_name: str) -> None:
    """Raise StaleEtagError if `expected_etag` is set and differs from `current_etag`."""
    if expected_etag is not None and expected_etag != current_etag:
        raise StaleEtagError(
            f"Someone else changed {resource_name} in the meantime, so nothing was saved."
        )


def compute_cases_etag(suite: Suite) -> str:
    return compute_etag(suite.pk, suite.case_set.pk, suite.case_set.revision)
