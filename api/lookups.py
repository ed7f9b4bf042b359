"""Resolves references to runs and suites in URLs and request fields."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from engine.core.exceptions import ApplicationError, InvalidInputError, NotFoundError
from engine.core.text import format_quoted
from runs.comparisons.comparison import find_default_base, resolve_base_run
from runs.models import Run
from runs.services.runs import get_refreshed_run
from suites.models import Suite

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


def get_run_or_404(reference: str) -> Run:
    """Return the run for `reference`: an ID, an ID prefix, "latest" or "previous"."""
    try:
        return get_refreshed_run(reference)
    except ApplicationError as error:
        # An ambiguous prefix addresses no run either.
        raise NotFoundError(error.problems) from None


def find_suite(reference: str) -> Suite | None:
    """Return the suite whose ID or name is `reference`, or None. An ID takes precedence."""
    suites = Suite.objects.select_related("case_set")
    by_id = suites.filter(pk=reference).first() if _UUID.fullmatch(reference) else None
    return by_id or suites.filter(name=reference).first()


def get_suite_or_404(reference: str) -> Suite:
    if suite := find_suite(reference):
        return suite
    raise NotFoundError(
        f"No suite has the ID or name {format_quoted(reference)}.", code="suite_not_found"
    )


def get_suite_or_400(reference: str) -> Suite:
    """Return the suite that the `suite` field of a body or query refers to."""
    with _report_as_invalid_field("suite"):
        return get_suite_or_404(reference)


def get_base_run_or_400(run: Run, reference: str | None) -> Run:
    """Return the run that the `base` parameter refers to, or the default base of `run`."""
    with _report_as_invalid_field("base"):
        if base := resolve_base_run(reference, run) if reference else find_default_base(run):
            return base
        raise NotFoundError(
            "The suite has no other pinned or earlier full run. Set `base` to a run ID.",
            code="no_base_run",
        )


@contextmanager
def _report_as_invalid_field(field: str) -> Iterator[None]:
    """Report a failed lookup as an invalid `field`, since the URL's own resource exists."""
    try:
        yield
    except ApplicationError as error:
        problems = [replace(problem, path=(field,)) for problem in error.problems]
        raise InvalidInputError(problems) from None
