"""The page of one case of a run, and the images of cases."""

from typing import Any
from urllib.parse import urlencode

from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.utils.csp import CSP
from django.views.decorators.csp import csp_override
from django.views.decorators.http import require_safe
from django_htmx.http import HttpResponseClientRefresh
from pyroaring import BitMap

from accounts.http import SignedInRequest
from accounts.permissions import PermissionCode
from dashboard.cases.presenters import (
    build_context_sections,
    build_prompt_messages,
    build_result_rows,
    compare_output,
    locate_case,
    summarize_case_status,
)
from dashboard.runs.presenters import can_continue
from dashboard.shortcuts import PAGE_SIZE, accept_run_reference, get_run_or_404, is_poll_request
from engine.core.images import detect_media_type
from engine.plan import Plan
from runs.gates.services import load_run_aggregate
from runs.models import Run
from runs.preflight.retries import is_case_retryable
from runs.results.aggregates import RunAggregate
from runs.results.selectors import (
    CaseResult,
    SampleVersion,
    iter_case_results,
    load_case_history,
    load_version_content,
)
from runs.selectors.filters import CaseFilter
from suites.case_sets import read_image


@accept_run_reference
def show_case(request: SignedInRequest, key: str, number: int) -> HttpResponse:
    """Show a case. `?sample=` and `?version=` are 1-based. `?whole=1` disables truncation."""
    run = get_run_or_404(key)
    if not 1 <= number <= run.case_count:
        raise Http404
    case = next(iter_case_results(run, BitMap([number - 1])))
    is_pending = run.is_active and case.status is None
    if is_poll_request(request):
        return HttpResponse(status=204) if is_pending else HttpResponseClientRefresh()
    plan = Plan.model_validate(run.plan)
    aggregate, history = load_run_aggregate(run), load_case_history(run=run, position=case.position)
    version = _select_version(request, case, history)
    is_continuable = request.user.has_perm(PermissionCode.EDIT) and can_continue(run)
    context = {
        "run": run,
        "case": case,
        "case_data": case.case,
        "status_summary": summarize_case_status(run, plan, case),
        "is_pending": is_pending,
        "can_continue": is_continuable,
        "can_retry": is_continuable
        and case.status
        and is_case_retryable(run, aggregate, case.position),
        "samples": [versions[-1] for versions in history.values()],
        "has_multiple_samples": plan.sampling.samples > 1,
        "version": version,
        "versions": history[version.sample] if version else [],
        # 0-based, as in the stored records.
        "sample_index": version.sample if version else 0,
        "is_superseded": bool(version and version.superseded),
        "show_all": "whole" in request.GET,
        "show_all_url": "?" + urlencode({**request.GET.dict(), "whole": 1}),
    }
    context |= _build_evidence_context(plan, case, version) | _build_navigation_context(
        request, run, aggregate, case
    )
    return render(request, "cases/detail.html", context)


@require_safe
@csp_override(
    {"default-src": [CSP.NONE], "sandbox": ["allow-same-origin"], "frame-ancestors": [CSP.NONE]}
)
def show_image(request: SignedInRequest, digest: str) -> HttpResponse:
    if not (content := read_image(digest)):
        raise Http404
    headers = {
        "Cache-Control": "private, max-age=3600",
        "Cross-Origin-Resource-Policy": "same-origin",
    }
    return HttpResponse(content, content_type=detect_media_type(content), headers=headers)


def _select_version(
    request: SignedInRequest, case: CaseResult, history: dict[int, list[SampleVersion]]
) -> SampleVersion | None:
    """Return the requested version, or else the current version of the representative sample."""
    if not history:
        return None
    representative_sample = case.representative_sample
    index = next((i for i, sample in enumerate(case.samples) if sample is representative_sample), 0)
    samples = {str(sample + 1): versions for sample, versions in history.items()}
    versions = samples.get(request.GET.get("sample", "")) or list(history.values())[index]
    return {str(version.number): version for version in versions}.get(
        request.GET.get("version", ""), versions[-1]
    )


def _build_evidence_context(
    plan: Plan, case: CaseResult, version: SampleVersion | None
) -> dict[str, Any]:
    case_data = case.case
    answer, grade = load_version_content(version) if version else (None, None)
    rows = build_result_rows(plan, case_data, answer, grade.results) if answer and grade else []
    output = answer.output if answer else None
    is_comparable = output is not None and case_data.expected is not None
    return {
        "answer": answer,
        "grade": grade,
        "rows": rows,
        "case_level_rows": [row for row in rows if "turn" not in row.result],
        "scored_count": sum(row.result["score"] is not None for row in rows),
        "findings": grade.findings if grade else [],
        "comparison": compare_output(case_data.expected, output or "") if is_comparable else None,
        "context_sections": build_context_sections(case_data, answer),
        "prompt": build_prompt_messages(plan, case_data, answer),
    }


def _build_navigation_context(
    request: SignedInRequest, run: Run, aggregate: RunAggregate, case: CaseResult
) -> dict[str, Any]:
    case_filter = CaseFilter.from_query(request.GET)
    positions = case_filter.list_positions(run, aggregate)
    location = locate_case(case.position, positions, in_suite_order=case_filter.order == "suite")
    filter_query = case_filter.to_parameters()

    def build_case_url(position: int | None) -> str | None:
        if position is None:
            return None
        return reverse("cases:detail", args=[run.key, position + 1], query=filter_query)

    page = max(0, min(location.index, location.total - 1)) // PAGE_SIZE + 1
    list_query = filter_query | ({"page": str(page)} if page > 1 else {})
    return {
        "location": location,
        "is_filtered": bool(filter_query.keys() - {"order"}),
        "retry_return_url": build_case_url(case.position),
        "previous_url": build_case_url(location.previous),
        "next_url": build_case_url(location.next),
        "list_url": reverse("runs:detail", args=[run.key], query=list_query),
    }
