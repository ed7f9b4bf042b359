"""Views that list, start, show, continue, export and delete runs.

For resume, retry and regrade, a GET shows the estimate and a POST starts the work.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse, QueryDict, StreamingHttpResponse
from django.shortcuts import redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_POST, require_safe
from django_htmx.http import HttpResponseClientRefresh

from accounts.http import SignedInRequest, flash_errors
from accounts.permissions import PermissionCode, require_permission
from dashboard.runs.forms import (
    CostLimitForm,
    DeleteOldRunsForm,
    NewRunForm,
    RegradeForm,
    RunFilterForm,
    get_initial_values,
)
from dashboard.runs.presenters import (
    build_assertion_page,
    build_estimate_context,
    build_regrade_estimate,
    build_run_estimate,
    build_run_header,
    build_setup_context,
    can_continue,
    can_regrade,
    compute_rows_etag,
    format_gate_outcome,
    iter_active_filters,
    select_table_runs,
    suggest_models,
)
from dashboard.shortcuts import (
    accept_run_reference,
    get_next_url,
    get_post_data,
    get_run_or_404,
    get_suite_or_404,
    is_poll_request,
    paginate_items,
)
from engine.core.cases import normalize_key
from engine.core.exceptions import ApplicationError
from engine.core.text import format_count, sanitize_text
from engine.core.usage import FIXED_POINT_SCALE
from policies.formatting import build_rule_lines, format_verdict
from policies.services import get_active_policy
from policies.validators import parse_policy
from runs.gates.baselines import pin_baseline, unpin_baseline
from runs.lifecycle import deletion, transitions
from runs.models import Run
from runs.plans import get_cost_limit
from runs.preflight.estimates import Estimate, estimate_resume, estimate_retry
from runs.reports.downloads import build_report_response
from runs.reports.formats import FORMATS
from runs.reports.report import Report
from runs.selectors.cases import Breakdown, list_breakdown_keys, load_case_rows
from runs.selectors.filters import (
    FLAGS,
    MAX_SEARCH_CHARS,
    CaseFilter,
    filter_by_flag,
)
from runs.selectors.runs import list_branches
from runs.services import runs as run_services
from suites.models import Suite

Action = Callable[[SignedInRequest, Run], HttpResponse | None]
_HISTORY_PAGE_SIZE = 20
_FORM_METHODS = ["GET", "HEAD", "POST"]


def _as_run_action(permission: PermissionCode) -> Callable[[Action], Callable[..., HttpResponse]]:
    """Wrap a POST action: flash its errors, then redirect to `next` or the run's page."""

    def decorator(action: Action) -> Callable[..., HttpResponse]:
        @wraps(action)
        def wrapper(request: SignedInRequest, key: str) -> HttpResponse:
            with flash_errors(request):
                if response := action(request, get_run_or_404(key)):
                    return response
            return redirect(get_next_url(request, reverse("runs:detail", args=[key])))

        return require_permission(permission)(require_POST(wrapper))

    return decorator


@_as_run_action(PermissionCode.EDIT)
def cancel_run(request: SignedInRequest, run: Run) -> None:
    transitions.cancel_run(run=run, user=request.user)


@_as_run_action(PermissionCode.EDIT)
def pin_run(request: SignedInRequest, run: Run) -> None:
    pin_baseline(run=run, user=request.user)
    messages.success(request, f"Later runs of this suite are compared with run {run.short_key}.")


@_as_run_action(PermissionCode.EDIT)
def unpin_run(request: SignedInRequest, run: Run) -> None:
    unpin_baseline(run=run)
    messages.success(request, f"Run {run.short_key} is no longer pinned.")


@_as_run_action(PermissionCode.ADMINISTER)
def delete_run(request: SignedInRequest, run: Run) -> HttpResponse:
    deletion.delete_run(run=run, user=request.user)
    messages.success(request, f"Deleted run {run.short_key}.")
    return redirect("runs:list")


@require_safe
@accept_run_reference
def export_run(request: HttpRequest, key: str) -> StreamingHttpResponse:
    run = get_run_or_404(key)
    if not (export_format := FORMATS.get(request.GET.get("as", "json"))):
        raise Http404
    return build_report_response(run, export_format)


def _render_tab(request: HttpRequest, report: Report, name: str, **context: Any) -> HttpResponse:
    """Render a tab. It polls its own URL while the run is active, and reloads when the run ends."""
    if is_poll_request(request) and not report.run.is_active:
        return HttpResponseClientRefresh()
    context |= {
        "base_template": "runs/base_poll.html" if is_poll_request(request) else "runs/base.html",
        "can_continue": can_continue(report.run),
        "can_regrade": can_regrade(report.run),
        "has_workers": bool(settings.EVALWORKS_BROKER_URL),
    }
    return render(request, f"runs/{name}.html", build_run_header(report) | context)


@require_safe
@accept_run_reference
def show_run(request: HttpRequest, key: str) -> HttpResponse:
    run = get_run_or_404(key)
    report, case_filter = Report(run), CaseFilter.from_query(request.GET)
    page = paginate_items(request, case_filter.list_positions(run, report.aggregate))
    rows_etag = compute_rows_etag(report, page)
    is_unchanged = is_poll_request(request) and request.headers.get("X-Rows-Etag") == rows_etag
    flags = (
        (name, flag_label, len(filter_by_flag(run, report.aggregate, name)))
        for name, flag_label in FLAGS.items()
    )
    return _render_tab(
        request,
        report,
        "cases",
        filter=case_filter,
        page=page,
        rows_etag=rows_etag,
        is_unchanged=is_unchanged,
        rows=[] if is_unchanged else load_case_rows(run, list(page)),
        # The template appends each row's case number.
        case_url=reverse("cases:detail", args=[run.key, 0]).removesuffix("0"),
        flags=[flag for flag in flags if flag[2]],
        active_filters=list(iter_active_filters(case_filter, report)),
    )


@require_safe
@accept_run_reference
def show_run_assertions(request: HttpRequest, key: str) -> HttpResponse:
    report = Report(get_run_or_404(key))
    return _render_tab(request, report, "assertions", page=build_assertion_page(request, report))


@require_safe
@accept_run_reference
def show_run_metadata(request: HttpRequest, key: str) -> HttpResponse:
    report = Report(get_run_or_404(key))
    keys = list_breakdown_keys(report.run)
    if not keys:
        return _render_tab(request, report, "metadata")
    group_key, search = request.GET.get("by", keys[0]), request.GET.get("q", "").strip()
    group_key = {normalize_key(name): name for name in keys}.get(
        normalize_key(group_key), group_key
    )
    breakdown = Breakdown(report.run, report.aggregate, group_key, search=search[:MAX_SEARCH_CHARS])
    page = paginate_items(request, breakdown)
    rows = [
        (group, CaseFilter(metadata={group_key: group.value}).to_query_string()) for group in page
    ]
    return _render_tab(
        request,
        report,
        "metadata",
        keys=list(dict.fromkeys([*keys, group_key])),
        group_key=group_key,
        is_ranked=breakdown.ranked,
        page=page,
        rows=rows,
    )


@require_safe
@accept_run_reference
def show_gate_history(request: HttpRequest, key: str) -> HttpResponse:
    report = Report(get_run_or_404(key))
    page = paginate_items(
        request, report.run.gate_history.select_related("actor"), _HISTORY_PAGE_SIZE
    )
    entries = [
        {
            "record": record,
            "verdict": format_verdict(record.gate),
            "outcome": format_gate_outcome(record.gate),
            "lines": build_rule_lines(record.gate),
        }
        for record in page
    ]
    return _render_tab(request, report, "gate_history", page=page, entries=entries)


@require_safe
@accept_run_reference
def show_run_setup(request: HttpRequest, key: str) -> HttpResponse:
    report = Report(get_run_or_404(key))
    return _render_tab(request, report, "setup", setup=build_setup_context(report.run))


@require_permission(PermissionCode.EDIT)
@require_http_methods(_FORM_METHODS)
def resume_run(request: SignedInRequest, key: str) -> HttpResponse:
    run = get_run_or_404(key)
    if request.method != "POST" and run.state == Run.State.COMPLETED:
        return redirect("runs:detail", key)

    def launch_action(changes: dict[str, Any]) -> None:
        run_services.resume_run(run=run, changes=changes, user=request.user)

    return _confirm_or_launch(
        request, run, "resume", partial(estimate_resume, run=run), launch_action
    )


@require_permission(PermissionCode.EDIT)
@require_http_methods(_FORM_METHODS)
def retry_run(request: SignedInRequest, key: str) -> HttpResponse:
    run, data = get_run_or_404(key), request.POST if request.method == "POST" else request.GET
    cases, retry_errors = [sanitize_text(case) for case in data.getlist("case")], "errors" in data

    def launch_action(changes: dict[str, Any]) -> None:
        count = run_services.retry_run(
            run=run, cases=cases, errors=retry_errors, changes=changes, user=request.user
        )
        messages.success(request, f"Retrying {format_count(count, 'case')}.")

    compute_estimate = partial(estimate_retry, run=run, cases=cases, errors=retry_errors)
    return _confirm_or_launch(request, run, "retry", compute_estimate, launch_action)


def _confirm_or_launch(
    request: HttpRequest,
    run: Run,
    action: str,
    compute_estimate: Callable[[], Estimate],
    launch_action: Callable[[dict[str, Any]], None],
) -> HttpResponse:
    """Show the estimate, or launch on POST. A run at its cost limit requires a higher limit."""
    is_post = request.method == "POST"
    data = request.POST if is_post else request.GET
    return_url, form = get_next_url(request, reverse("runs:detail", args=[run.key])), None
    if not run.is_active and run_services.is_cost_limit_reached(run, get_cost_limit(run)):
        form = CostLimitForm(run, request.POST if "max_cost_usd" in request.POST else None)
    if is_post and (form is None or form.is_valid()):
        with flash_errors(request):
            launch_action(form.cleaned_data if form else {})
        return redirect(return_url)
    if not can_continue(run):
        return redirect(return_url)
    context = {
        "run": run,
        "form": form,
        "return_url": return_url,
        "spent_usd": run.cost_picousd / FIXED_POINT_SCALE,
        "hidden_fields": [
            (name, value) for name in ("case", "errors", "next") for value in data.getlist(name)
        ],
    }
    context |= build_estimate_context(None, compute_estimate)
    return render(request, f"runs/{action}.html", context)


@require_permission(PermissionCode.EDIT)
@require_http_methods(_FORM_METHODS)
def regrade_run(request: SignedInRequest, key: str) -> HttpResponse:
    run = get_run_or_404(key)
    form = RegradeForm(run, get_post_data(request))
    if form.is_valid():
        try:
            judge = form.cleaned_data["judge"]
            new_run, _ = run_services.regrade_run(run=run, judge=judge, user=request.user)
            return redirect("runs:detail", new_run.key)
        except ApplicationError as error:
            form.add_problems(error.problems)
    context = {"run": run, "form": form, "return_url": reverse("runs:detail", args=[key])}
    context |= build_regrade_estimate(run, form["judge"].value())
    return render(request, "runs/regrade.html", context)


@require_permission(PermissionCode.EDIT)
@require_safe
def show_regrade_estimate(request: HttpRequest, key: str) -> HttpResponse:
    context = build_regrade_estimate(get_run_or_404(key), request.GET.get("judge"))
    return render(request, "runs/estimate.html", context)


@require_safe
def list_runs(request: HttpRequest) -> HttpResponse:
    form = RunFilterForm(request.GET)
    runs = select_table_runs(**form.cleaned_data) if form.is_valid() else Run.objects.none()
    filters = form.cleaned_data
    page = paginate_items(request, runs)
    context = {
        "page": page,
        "polled_runs": [run for run in page if run.is_active],
        "form": form,
        "filters": filters,
        "is_filtered": bool(form.errors) or any(filters.values()),
        "suites": Suite.objects.order_by("name").values_list("pk", "name"),
        "branches": sorted(
            {*list_branches(filters.get("suite")), filters.get("branch", "")} - {""}
        ),
    }
    return render(request, "runs/list.html", context)


@require_permission(PermissionCode.ADMINISTER)
@require_http_methods(_FORM_METHODS)
def delete_old_runs(request: SignedInRequest) -> HttpResponse:
    """Show how many runs would be deleted on GET, and delete them on POST."""
    form = DeleteOldRunsForm(request.POST if request.method == "POST" else request.GET or None)
    if not form.is_valid():
        return render(request, "runs/delete_old.html", {"form": form})
    if request.method != "POST":
        runs = deletion.select_runs_before(**form.get_filter_arguments())
        active_count = runs.filter(state__in=Run.ACTIVE_STATES).count()
        pinned_count = runs.exclude(state__in=Run.ACTIVE_STATES).filter(pin__isnull=False).count()
        context = {
            "form": form,
            "is_counted": True,
            "count": runs.count() - active_count - pinned_count,
            "active_count": active_count,
            "pinned_count": pinned_count,
        }
        return render(request, "runs/delete_old.html", context)
    deleted = deletion.delete_runs_before(**form.get_filter_arguments(), user=request.user)
    message = f"Deleted {format_count(deleted.deleted_count, 'run')}."
    if deleted.active_count:
        message += f" Kept {deleted.active_count:,} still active."
    if deleted.pinned_count:
        message += f" Kept {format_count(deleted.pinned_count, 'pinned baseline')}."
    messages.success(request, message)
    return redirect("runs:list")


@require_permission(PermissionCode.EDIT)
@require_http_methods(_FORM_METHODS)
def start_run(request: SignedInRequest) -> HttpResponse:
    post_data = get_post_data(request)
    suites = list(Suite.objects.filter(archived_at=None).order_by("name").values_list("pk", "name"))
    suite_id, initial = (post_data or request.GET).get("suite"), _get_entered_values(request.GET)
    source = get_run_or_404(request.GET["from"]) if request.GET.get("from") else None
    if source:
        suite_id, initial = suite_id or str(source.suite_id), get_initial_values(source)
    if not (suite_id or suites):
        return render(request, "runs/new.html")
    suite = get_suite_or_404(suite_id or str(suites[0][0]))
    form = NewRunForm(suite, post_data, initial)
    if form.is_valid():
        try:
            run, _ = run_services.start_run(
                suite=suite, overrides=form.build_overrides(), user=request.user
            )
            return redirect("runs:detail", run.key)
        except ApplicationError as error:
            form.add_problems(error.problems)
    policy = get_active_policy(suite)
    context = {
        "suite": suite,
        "suites": [(suite.pk, suite.name), *suites] if suite.archived_at else suites,
        "form": form,
        "source": source,
        "policy": policy,
        "rules": parse_policy(policy.definition) if policy else [],
        "models": suggest_models(suite),
    }
    return render(
        request,
        "runs/new.html",
        context | build_run_estimate(suite, post_data or form.get_default_data()),
    )


@require_permission(PermissionCode.EDIT)
@require_safe
def show_run_estimate(request: HttpRequest) -> HttpResponse:
    suite = get_suite_or_404(request.GET.get("suite", ""))
    return render(request, "runs/estimate.html", build_run_estimate(suite, request.GET))


def _get_entered_values(query: QueryDict) -> dict[str, Any]:
    """Return the form values to keep when the suite changes: all except `prompt_version`."""
    names = NewRunForm.base_fields.keys() - {"prompt_version"}
    return {name: query[name] for name in names if query.get(name)}
