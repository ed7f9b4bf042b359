"""Views that compare two runs, or the runs of a matrix."""

from uuid import UUID

from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from accounts.http import SignedInRequest
from accounts.permissions import PermissionCode, require_permission
from dashboard.compare.forms import MatrixForm, PairwiseForm
from dashboard.compare.presenters import (
    build_comparison_context,
    build_matrix_estimate,
    build_run_selection,
    build_scatter_plot,
)
from dashboard.runs.presenters import build_compare_url
from dashboard.shortcuts import get_post_data, get_run_or_404, get_suite_or_404, paginate_items
from engine.core.exceptions import ApplicationError
from engine.core.text import format_count
from runs.comparisons.comparison import Comparison, find_default_base, resolve_base_run
from runs.models import Run
from runs.reports.matrix import Matrix
from runs.selectors.cases import load_case_rows
from runs.services import matrix as matrix_services
from runs.services.runs import get_refreshed_run

_MATRIX_PAGE_SIZE, _MAX_FORM_PROBLEMS = 20, 10


@require_safe
def show_comparison(request: HttpRequest) -> HttpResponse:
    run = None
    try:
        run = get_refreshed_run(request.GET.get("run") or "latest")
        base_reference = request.GET.get("base")
        base = resolve_base_run(base_reference, run) if base_reference else find_default_base(run)
    except ApplicationError:
        context = build_run_selection(run, None) if run else {}
        return render(request, "compare/empty.html", context | {"is_missing": True}, status=404)
    context = build_run_selection(run, base)
    if base is None:
        return render(request, "compare/empty.html", context)
    comparison = Comparison(base=base, run=run)
    context |= build_comparison_context(request, comparison, request.GET.get("show", ""))
    return render(request, "compare/page.html", context)


@require_permission(PermissionCode.EDIT)
@require_POST
def run_pairwise_judge(request: SignedInRequest) -> HttpResponse:
    base, run = (get_run_or_404(request.POST.get(name, "")) for name in ("base", "run"))
    comparison = Comparison(base=base, run=run)
    form = PairwiseForm(comparison, request.POST)
    if form.run_judge(request.user):
        return redirect(build_compare_url(base.key, run.key, show="pairwise"))
    context = build_run_selection(run, base)
    context |= build_comparison_context(request, comparison, "pairwise") | {"form": form}
    return render(request, "compare/page.html", context)


@require_permission(PermissionCode.EDIT)
@require_safe
def show_pairwise_estimate(request: HttpRequest) -> HttpResponse:
    base, run = (get_run_or_404(request.GET.get(name, "")) for name in ("base", "run"))
    form = PairwiseForm(Comparison(base=base, run=run), request.GET)
    return render(request, "runs/estimate.html", form.get_estimate_context())


@require_safe
def show_matrix(request: HttpRequest, key: UUID) -> HttpResponse:
    matrix = Matrix(str(key))
    if not matrix.reports:
        raise Http404
    base = matrix.get_base(request.GET.get("base", "")).run
    entries = matrix.build_entries(base.key)
    page = paginate_items(request, matrix.sort_positions(), _MATRIX_PAGE_SIZE)
    columns = [
        [(entry.run, row) for row in load_case_rows(entry.run, list(page))] for entry in entries
    ]
    context = {
        "base": base,
        "entries": entries,
        "passed_count": sum(entry.report.gate["passed"] for entry in entries),
        "active_count": sum(entry.run.is_active for entry in entries),
        "unfinished_count": sum(entry.run.state != Run.State.COMPLETED for entry in entries),
        "scatter": build_scatter_plot(entries),
        "differing_count": len(matrix.find_differing_cases()),
        "page": page,
        "grid": list(zip(*columns, strict=True)),
    }
    return render(request, "compare/matrix.html", context)


@require_permission(PermissionCode.EDIT)
@require_http_methods(["GET", "HEAD", "POST"])
def create_matrix(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    form = MatrixForm(suite, get_post_data(request))
    if form.is_valid():
        try:
            key = matrix_services.start_matrix(
                suite=suite, variants=form.build_variants(), user=request.user
            )
            return redirect("compare:matrix", key)
        except ApplicationError as error:
            form.add_problems(error.problems[:_MAX_FORM_PROBLEMS])
    context = {"suite": suite, "form": form}
    context |= build_matrix_estimate(suite, request.POST if form.is_bound else form.initial)
    return render(request, "compare/matrix_new.html", context)


@require_permission(PermissionCode.EDIT)
@require_safe
def show_matrix_estimate(request: HttpRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    return render(
        request, "compare/matrix_new.html#estimate", build_matrix_estimate(suite, request.GET)
    )


@require_permission(PermissionCode.EDIT)
@require_POST
def cancel_matrix(request: SignedInRequest, key: UUID) -> HttpResponse:
    if count := matrix_services.cancel_matrix(key=str(key), user=request.user):
        messages.success(request, f"Cancelled {format_count(count, 'run')}. Each can be resumed.")
    return redirect("compare:matrix", key)
