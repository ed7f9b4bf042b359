"""The list of suites and the suite overview."""

import shlex
from typing import Any
from uuid import UUID

from django.db.models.functions import Lower
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django_htmx.http import HttpResponseClientRefresh

from common.db import build_icontains_filter
from dashboard.overview.presenters import build_sparkline, build_trend_charts
from dashboard.runs.forms import find_python_section
from dashboard.runs.presenters import build_run_header, select_table_runs
from dashboard.shortcuts import get_suite_or_404, paginate_items
from policies.formatting import format_verdict
from policies.services import get_active_policy
from review.selectors import count_open_items_by_suite
from runs.gates.selectors import filter_release_runs, get_latest_runs_by_branch, list_suite_statuses
from runs.gates.services import evaluate_past_runs
from runs.models import Run
from runs.reports.report import Report
from suites.models import Suite

SUITES_PAGE_SIZE = 25
MAX_CHARTED_RUNS = 30
MAX_RECENT_RUNS = 10
MAX_BRANCH_CHIPS = 8
MAX_POLLED_RUNS = 50


def show_home(request: HttpRequest) -> HttpResponse:
    suites = Suite.objects.defer("plan").order_by(Lower("name"), "name")
    if search := request.GET.get("q", "").strip()[:200]:
        suites = suites.filter(build_icontains_filter("name", search))
    page = paginate_items(request, suites.filter(archived_at=None), SUITES_PAGE_SIZE)
    suite_statuses = list_suite_statuses(suites=list(page))
    pending_counts = count_open_items_by_suite()
    context = {
        "page": page,
        "search": search,
        "rows": [
            (
                suite_status,
                [
                    (branch.run, format_verdict(branch.run.gate), build_sparkline(branch.trend))
                    for branch in suite_status.branches
                ],
                pending_counts.get(suite_status.suite.pk),
            )
            for suite_status in suite_statuses
        ],
        "polled_runs": [run for suite_status in suite_statuses for run in suite_status.in_progress][
            :MAX_POLLED_RUNS
        ],
        "archived_suites": suites.exclude(archived_at=None).only("name", "archived_at"),
    }
    return render(request, "overview/home.html", context)


def show_suite(request: HttpRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    branch, runs = request.GET.get("branch", ""), filter_release_runs(suites=[suite])
    runs = runs.filter(branch=branch) if branch else runs
    policy = get_active_policy(suite)
    definition = policy.definition if policy else None
    backtests = evaluate_past_runs(runs=runs, definition=definition, limit=MAX_CHARTED_RUNS)
    recent_runs = list(select_table_runs(suite=pk, branch=branch)[:MAX_RECENT_RUNS])
    branches = get_latest_runs_by_branch(suites=[suite], limit=MAX_BRANCH_CHIPS)[suite.pk]
    context: dict[str, Any] = {
        "suite": suite,
        "policy": policy,
        "branches": sorted({*branches, branch} - {""}),
        "branch": branch,
        "recent_runs": recent_runs,
        "command": shlex.join(
            ["evalworks", "run", "FILE" if find_python_section(suite) else suite.name]
        ),
        "python_section": find_python_section(suite),
        "polled_runs": [run for run in recent_runs if run.is_active],
    }
    if backtests:
        run = get_object_or_404(runs.select_related("policy_version"), pk=backtests[0].run.pk)
        context |= build_run_header(Report(run)) | {
            "active_policy_backtest": backtests[0],
            "charts": build_trend_charts(backtests[::-1], definition),
            "charted_run_count": len(backtests),
            "oldest_run": backtests[-1].run,
        }
    return render(request, "overview/suite.html", context)


def poll_runs(request: HttpRequest) -> HttpResponse:
    """Return 204 while every `?run=` is active, and an htmx refresh once any has ended."""
    keys = set(request.GET.getlist("run")[:MAX_POLLED_RUNS])
    if Run.objects.filter(key__in=keys, state__in=Run.ACTIVE_STATES).count() < len(keys):
        return HttpResponseClientRefresh()
    return HttpResponse(status=204)
