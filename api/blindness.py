"""Hides results from a blind reviewer: denies some endpoints, and redacts the others."""

from typing import Any
from uuid import UUID

from rest_framework.exceptions import PermissionDenied
from rest_framework.request import Request

from api.lookups import find_suite, get_run_or_404
from engine.core.exceptions import ApplicationError
from review.services.queue import QUEUE_ORDER
from review.visibility import BlindReviewFilter
from runs.comparisons.comparison import resolve_base_run
from runs.models import Run

# Run endpoints that redact hidden results themselves. All others are denied.
_BLIND_SAFE_ROUTES = {"run", "cancel", "resume", "pin", "result"}
_BLIND_SAFE_ROUTES |= {"queue", "reviews", "review", "overrides", "regression"}
# Any other filter or order of `results/` depends on the results.
_BLIND_SAFE_QUERY = {"limit", "cursor", "metadata"}
_REDACTED_FIELDS = {"status": "pending", "score": None}


def check_results_visible(request: Request, blindness: BlindReviewFilter) -> None:
    if not (suite_id := _find_hidden_suite(request, blindness)):
        return
    items = blindness.items.filter(run__suite_id=suite_id).order_by(*QUEUE_ORDER)
    if run_key := items.values_list("run__key", flat=True).first():
        condition = (
            f"you have rated the suite's blind items, starting with those in runs/{run_key}/queue/."
            f" To recuse yourself instead, POST suites/{suite_id}/recusal/"
        )
    else:
        condition = "the run has sampled its blind audits"
    raise PermissionDenied(f"These results are hidden until {condition}.", code="results_hidden")


def _find_hidden_suite(request: Request, blindness: BlindReviewFilter) -> UUID | None:
    """Return the ID of a suite whose hidden results `request` would reveal, or None."""
    assert request.resolver_match is not None
    name, arguments = request.resolver_match.url_name, request.resolver_match.kwargs
    parameters = {key.partition(".")[0] for key, value in request.query_params.items() if value}
    if name == "backtest":
        return _match_hidden_suite(blindness, arguments["suite"])
    if name == "runs" and "status" in parameters:
        return _match_hidden_suite(blindness, request.query_params.get("suite"))
    is_safe = name in _BLIND_SAFE_ROUTES or (name == "results" and parameters <= _BLIND_SAFE_QUERY)
    if is_safe or "run" not in arguments or not blindness.is_possible:
        return None
    if name == "gate_history":
        is_hidden = blindness.should_hide_history
    elif name in ("results", "export"):
        is_hidden = blindness.should_hide_run
    else:
        is_hidden = blindness.should_hide_comparison
    return next(
        (run.suite_id for run in _find_runs(request, arguments["run"]) if is_hidden(run)), None
    )


def _match_hidden_suite(blindness: BlindReviewFilter, reference: str | None) -> UUID | None:
    """Return the ID of the suite `reference` if it is hidden.

    If `reference` is empty, return the ID of any hidden suite.
    """
    if not (reference and blindness.suite_ids):
        return next(iter(blindness.suite_ids), None)
    suite = find_suite(reference)
    return suite.pk if suite and suite.pk in blindness.suite_ids else None


def _find_runs(request: Request, reference: str) -> list[Run]:
    run, base = get_run_or_404(reference), request.query_params.get("base")
    try:
        return [run, resolve_base_run(base, run)] if base else [run]
    except ApplicationError:
        # The endpoint reports the unknown `base`.
        return [run]


def redact_case(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the report case `entry` without its results. A blind reviewer needs its answers."""
    samples = [sample | _REDACTED_FIELDS | {"assertions": []} for sample in entry["samples"]]
    return entry | _REDACTED_FIELDS | {"flaky": False, "samples": samples}


def redact_row(row: dict[str, Any]) -> dict[str, Any]:
    """Return `row` of the `results/` endpoint without its results."""
    return row | _REDACTED_FIELDS | {"flaky": False, "unscored_assertions": 0, "reasons": []}
