"""Endpoints for runs: their lifecycle, results, exports and comparisons."""

from bisect import bisect_right
from functools import partial
from typing import Any

from django.http import StreamingHttpResponse
from django.urls import reverse
from drf_spectacular.types import OpenApiTypes
from pyroaring import BitMap
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.models import User
from accounts.permissions import PermissionCode
from api import idempotency
from api.base import ApiView, define_operation
from api.blindness import redact_case, redact_row
from api.lookups import get_base_run_or_400, get_run_or_404, get_suite_or_400
from api.pagination import build_page, paginate_by_offset, paginate_queryset
from api.serializers.base import REPORT_REF, Page, PageQuery
from api.serializers.runs import (
    Against,
    ExportQuery,
    GateEntry,
    ListedRun,
    NewRun,
    Regrading,
    Repetition,
    ResultPage,
    ResultQuery,
    Resumption,
    RunChoices,
    RunComparison,
    RunDetail,
    RunEstimate,
    RunQuery,
    WholeResult,
    serialize_gate_record,
    serialize_run_detail,
    serialize_run_row,
)
from common.db import build_position_filter
from engine.core.exceptions import InvalidInputError, NotFoundError, Problem
from engine.core.text import format_quoted
from review.visibility import BlindReviewFilter
from runs.comparisons.comparison import Comparison
from runs.gates.baselines import pin_baseline, unpin_baseline
from runs.gates.services import load_run_aggregate
from runs.lifecycle.deletion import delete_run
from runs.lifecycle.transitions import cancel_run
from runs.models import Run
from runs.preflight.previews import build_run_preview
from runs.reports.downloads import build_report_response
from runs.reports.formats import FORMATS
from runs.reports.report import serialize_case
from runs.results.selectors import iter_case_results
from runs.selectors.cases import load_case_rows
from runs.selectors.filters import SORT_ORDERS
from runs.selectors.runs import list_runs
from runs.services.runs import regrade_run, resume_run, retry_run, start_recorded_run, start_run

_PREVIEW_CHARS = 500
# Some third-party export formats are also JSON. Client generators use the first entry of each list.
_THIRD_PARTY_SCHEMA = {"type": "object", "not": {"required": ["run_id", "partial", "guards"]}}
_JSON_RESPONSE = {(200, "application/json"): {"anyOf": [REPORT_REF, _THIRD_PARTY_SCHEMA]}}
_EXPORT_RESPONSES = (
    _JSON_RESPONSE
    | {(200, export_format.content_type): OpenApiTypes.STR for export_format in FORMATS.values()}
    | _JSON_RESPONSE
)


class RunListView(ApiView):
    @define_operation("runs_list", PermissionCode.VIEW, query=RunQuery, response=Page[ListedRun])
    def get(self, request: Request, query: RunQuery) -> Any:
        """List runs. Newest first."""
        runs = list_runs(
            suite=get_suite_or_400(query.suite).pk if query.suite else None,
            status=query.status or "",
            state=query.state or "",
            branch=query.branch,
        )
        runs = runs.select_related("suite", "created_by").defer("suite__plan")
        blindness = BlindReviewFilter(self.user)
        return paginate_queryset(
            request,
            query,
            runs,
            lambda run: serialize_run_row(run, is_hidden=blindness.should_hide_results(run)),
        )

    @define_operation(
        "runs_start",
        PermissionCode.EDIT,
        body=NewRun,
        response=RunDetail,
        status=202,
        parameters=[idempotency.IDEMPOTENCY_KEY],
    )
    def post(self, request: Request, body: NewRun) -> Response:
        """Start a run. Poll the URL in `Location` until `active` is false."""
        suite, overrides = get_suite_or_400(body.suite), body.to_overrides()
        start = partial(start_recorded_run, outputs=body.outputs) if body.outputs else start_run
        with idempotency.claim_idempotency_key(request, "start") as token:
            result = start(suite=suite, overrides=overrides, user=self.user, token=token)
            return _build_accepted_response(self.user, *result)


class RunEstimateView(ApiView):
    @define_operation("runs_estimate", PermissionCode.EDIT, body=RunChoices, response=RunEstimate)
    def post(self, request: Request, body: RunChoices) -> Any:
        """Estimate a run's calls and cost. It calls no target or judge."""
        preview = build_run_preview(
            suite=get_suite_or_400(body.suite), overrides=body.to_overrides()
        )
        return vars(preview) | {"obstacles": [*map(str, preview.obstacles)]}


class RunDetailView(ApiView):
    @define_operation("runs_get", PermissionCode.VIEW, response=RunDetail)
    def get(self, request: Request, run: str) -> Any:
        """Read a run's state, gate and summary. `run` is an ID, an ID prefix or `latest`."""
        return serialize_run_detail(self.user, get_run_or_404(run))

    @define_operation("runs_delete", PermissionCode.ADMINISTER, status=204)
    def delete(self, request: Request, run: str) -> None:
        """Delete a run that is neither active nor pinned."""
        delete_run(run=get_run_or_404(run), user=self.user)


class RunCancelView(ApiView):
    @define_operation("runs_cancel", PermissionCode.EDIT, response=RunDetail)
    def post(self, request: Request, run: str) -> Any:
        """Cancel a run. Its stored results are kept, and it can be resumed."""
        stored_run = get_run_or_404(run)
        cancel_run(run=stored_run, user=self.user)
        return serialize_run_detail(self.user, stored_run)


class RunResumeView(ApiView):
    @define_operation(
        "runs_resume", PermissionCode.EDIT, body=Resumption, response=RunDetail, status=202
    )
    def post(self, request: Request, run: str, body: Resumption) -> Response:
        """Resume a stopped or cancelled run."""
        stored_run = get_run_or_404(run)
        resume_run(run=stored_run, changes=body.get_option_changes(), user=self.user)
        return _build_accepted_response(self.user, stored_run)


class RunRetryView(ApiView):
    @define_operation(
        "runs_retry", PermissionCode.EDIT, body=Repetition, response=RunDetail, status=202
    )
    def post(self, request: Request, run: str, body: Repetition) -> Response:
        """Retry some of a run's cases. The run keeps the policy version that it started with."""
        stored_run = get_run_or_404(run)
        if not (body.cases or body.errors):
            raise InvalidInputError(
                'Set "cases" to a list of case IDs, or "errors" to true.', code="required"
            )
        retry_run(
            run=stored_run,
            cases=body.cases,
            errors=body.errors,
            changes=body.get_option_changes(),
            user=self.user,
        )
        return _build_accepted_response(self.user, stored_run)


class RunRegradeView(ApiView):
    @define_operation(
        "runs_regrade",
        PermissionCode.EDIT,
        body=Regrading,
        response=RunDetail,
        status=202,
        parameters=[idempotency.IDEMPOTENCY_KEY],
    )
    def post(self, request: Request, run: str, body: Regrading) -> Response:
        """Regrade a run's answers with the current suite. This creates a new run."""
        source_run = get_run_or_404(run)
        with idempotency.claim_idempotency_key(request, "regrade", source_run.key) as token:
            result = regrade_run(run=source_run, judge=body.judge, user=self.user, token=token)
            return _build_accepted_response(self.user, *result)


def _build_accepted_response(user: User, run: Run, is_created: bool = True) -> Response:
    headers = {"Location": reverse("api:run", args=[run.key])}
    if not is_created:
        headers["Idempotent-Replayed"] = "true"
    return Response(serialize_run_detail(user, run), 202, headers=headers)


class RunPinView(ApiView):
    @define_operation("runs_pin", PermissionCode.EDIT, response=RunDetail)
    def post(self, request: Request, run: str) -> Any:
        """Make a run the baseline of its suite."""
        stored_run = get_run_or_404(run)
        pin_baseline(run=stored_run, user=self.user)
        return serialize_run_detail(self.user, stored_run)

    @define_operation("runs_unpin", PermissionCode.EDIT, status=204)
    def delete(self, request: Request, run: str) -> None:
        """Unpin a run. If a different run is pinned, nothing changes."""
        unpin_baseline(run=get_run_or_404(run))


class GateHistoryView(ApiView):
    @define_operation(
        "runs_history", PermissionCode.VIEW, query=PageQuery, response=Page[GateEntry]
    )
    def get(self, request: Request, run: str, query: PageQuery) -> Any:
        """List the changes to a run's gate. Newest first, with the user who made each."""
        records = get_run_or_404(run).gate_history.select_related("actor")
        return paginate_queryset(request, query, records, serialize_gate_record)


class RunCompareView(ApiView):
    @define_operation("runs_compare", PermissionCode.VIEW, query=Against, response=RunComparison)
    def get(self, request: Request, run: str, query: Against) -> Any:
        """Compare a run with a base run. Cases are paired by ID."""
        stored_run = get_run_or_404(run)
        base_run = get_base_run_or_400(stored_run, query.base)
        return Comparison(base=base_run, run=stored_run).to_json()


class RunExportView(ApiView):
    @define_operation(
        "runs_export", PermissionCode.VIEW, query=ExportQuery, responses=_EXPORT_RESPONSES
    )
    def get(self, request: Request, run: str, query: ExportQuery) -> StreamingHttpResponse:
        """Export a run. The response is streamed, and equals the output of `evalworks export`."""
        stored_run = get_run_or_404(run)
        if not (report_format := FORMATS.get(query.format)):
            message = f"Must be one of: {', '.join(FORMATS)}."
            raise InvalidInputError([Problem(message, ("as",), code="unknown_format")])
        return build_report_response(stored_run, report_format)


class ResultListView(ApiView):
    @define_operation("runs_results", PermissionCode.VIEW, query=ResultQuery, response=ResultPage)
    def get(self, request: Request, run: str, query: ResultQuery) -> Any:
        """List a run's cases.

        The filters are those of the run's dashboard page, and texts are truncated.
        """
        stored_run, case_filter = get_run_or_404(run), query.to_case_filter()
        positions = case_filter.list_positions(stored_run, load_run_aggregate(stored_run))
        serialize_rows = partial(_list_result_rows, self.user, stored_run)
        count = {"count": len(positions)}
        if case_filter.order in SORT_ORDERS:
            return paginate_by_offset(request, query, positions, serialize_rows) | count
        # Paginate by position, so that cases that finish between two requests shift no page.
        start = 0 if query.cursor_key is None else bisect_right(positions, query.cursor_key)
        page_positions = list(positions[start : start + query.limit])
        last_position = page_positions[-1] if start + len(page_positions) < len(positions) else None
        return build_page(request, serialize_rows(page_positions), last_position) | count


class ResultDetailView(ApiView):
    @define_operation("runs_result", PermissionCode.VIEW, response=WholeResult)
    def get(self, request: Request, run: str, case: str) -> Any:
        """Read one case of a run. It is not truncated, and has the format of the JSON report."""
        stored_run = get_run_or_404(run)
        cases = stored_run.case_set.cases.filter(key=case)
        for result in iter_case_results(
            stored_run, BitMap(cases.values_list("position", flat=True))
        ):
            entry = serialize_case(result)
            is_hidden = BlindReviewFilter(self.user).filter_hidden_cases(stored_run, cases).exists()
            return redact_case(entry) if is_hidden else entry
        raise NotFoundError(
            f"Run {stored_run.short_key} has no case {format_quoted(case, 200)}.",
            code="case_not_found",
        )


def _list_result_rows(user: User, run: Run, positions: list[int]) -> list[dict[str, Any]]:
    cases = run.case_set.cases.filter(build_position_filter(positions))
    hidden_keys = set(
        BlindReviewFilter(user).filter_hidden_cases(run, cases).values_list("key", flat=True)
    )
    rows = [
        {
            "id": row.key,
            "status": row.status,
            "score": row.score,
            "unscored_assertions": row.coverage[1] - row.coverage[0] if row.coverage else 0,
            "flaky": row.flaky,
            "cost_usd": row.cost_usd,
            "latency_ms": row.latency_ms,
            "ttft_ms": row.ttft_ms,
            "input_preview": row.input,
            "output_preview": row.output,
            "reasons": row.reasons,
        }
        for row in load_case_rows(run, positions, _PREVIEW_CHARS)
    ]
    return [redact_row(row) if row["id"] in hidden_keys else row for row in rows]
