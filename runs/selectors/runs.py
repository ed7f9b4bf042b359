"""Lists runs and resolves run references."""

from uuid import UUID

from django.db.models import F, Max, Q, QuerySet

from engine.core.exceptions import InvalidInputError, NotFoundError
from engine.core.text import format_quoted, sanitize_text
from policies.gate import get_headline_status
from runs.models import Run

_MAX_BRANCHES = 200
_ALIAS_OFFSETS = {"latest": 0, "previous": 1}


def list_runs(
    *, suite: UUID | None = None, status: str = "", state: str = "", branch: str = ""
) -> QuerySet[Run]:
    """Return the matching runs, newest first, with their large columns deferred."""
    filters = {"suite_id": suite, "status": status, "state": state, "branch": branch}
    runs = Run.objects.filter(**{name: value for name, value in filters.items() if value})
    runs = runs.annotate(pinned=F("pin__pk"))
    return runs.defer("plan", "file_policy", "retried_bitmap").order_by("-pk")


def filter_by_headline_status(runs: QuerySet[Run], status: str) -> QuerySet[Run]:
    """Filter by the displayed status, which can be `failed` when `Run.status` is `unavailable`."""
    if status == "passed":
        return runs.filter(status=status)
    # The text search only narrows the candidates: a rule's metadata can contain the same text.
    candidates = runs.filter(status="unavailable", gate__contains='"failed"')
    gates = candidates.values_list("pk", "gate").iterator()
    has_failure = Q(pk__in=[pk for pk, gate in gates if get_headline_status(gate) == "failed"])
    if status == "failed":
        return runs.filter(Q(status=status) | has_failure)
    return runs.filter(~has_failure, status=status)


def list_branches(suite: UUID | None = None) -> list[str]:
    """Return the names of the most recently run branches, sorted."""
    branch_rows = list_runs(suite=suite).exclude(branch="").values("branch")
    recent = branch_rows.annotate(latest=Max("pk")).order_by("-latest")[:_MAX_BRANCHES]
    return sorted(row["branch"] for row in recent)


def get_run(reference: str) -> Run:
    """Return the run for `reference`: an ID, an ID prefix, "latest" or "previous".

    Raise NotFoundError if there is none, and InvalidInputError if a prefix is ambiguous.
    """
    reference = sanitize_text(reference)
    runs = Run.objects.select_related("suite", "policy_version").order_by("-pk")
    if reference in _ALIAS_OFFSETS:
        if run := runs[_ALIAS_OFFSETS[reference] :].first():
            return run
        message = f"There is no {reference} run. Start one with `evalworks run FILE`."
        raise NotFoundError(message, code="run_not_found")
    # Try an exact match first: SQLite needs a full table scan for a prefix match.
    exact_matches = runs.filter(key=reference)
    prefix_matches = runs.filter(key__startswith=reference.lower())
    matches = (list(exact_matches) or list(prefix_matches[:2])) if reference else []
    if len(matches) > 1:
        message = f"The run ID prefix {format_quoted(reference)} is ambiguous. Use a longer prefix."
        raise InvalidInputError(message, code="ambiguous_run_id")
    if not matches:
        message = f"There is no run {format_quoted(reference)}. `evalworks runs` lists them."
        raise NotFoundError(message, code="run_not_found")
    return matches[0]


def get_run_argument(reference: str) -> Run:
    """Return `get_run(reference)` for a request field, where a missing run is invalid input."""
    try:
        return get_run(reference)
    except NotFoundError as error:
        raise InvalidInputError(error.problems) from None
