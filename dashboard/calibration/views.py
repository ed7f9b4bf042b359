"""Pages that compare a judge with human audits."""

from typing import Any
from uuid import UUID

from django.http import Http404, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_GET, require_http_methods

from accounts.http import SignedInRequest
from accounts.permissions import PermissionCode
from dashboard.review.forms import ReevaluationForm
from dashboard.review.presenters import get_blind_filter
from dashboard.shortcuts import get_post_data, get_suite_or_404
from engine.core.exceptions import ApplicationError
from engine.statistics import MIN_AUDITS
from review.calibration.audits import (
    Calibration,
    JudgeKey,
    compute_run_pass_rates,
    load_calibrations,
)
from review.calibration.reevaluation import (
    estimate_reevaluation_cost,
    run_reevaluation,
    select_reevaluation_audits,
)
from review.models import Item
from suites.models import StoredCase, Suite


@require_GET
def list_calibrations(request: SignedInRequest) -> HttpResponse:
    audited_items = Item.objects.filter(audit_probability__isnull=False)
    suites = Suite.objects.filter(pk__in=audited_items.values("run__suite")).order_by("name")
    rows = [(suite, *entry) for suite in suites for entry in load_calibrations(suite=suite).items()]
    return render(request, "calibration/list.html", {"rows": rows, "min_audits": MIN_AUDITS})


@require_http_methods(["GET", "POST"])
def show_calibration(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    calibrations_by_key = load_calibrations(suite=suite)
    key_values = [request.GET.get(name, "") for name in JudgeKey._fields]
    judge_key = (
        JudgeKey(*key_values)
        if any(key_values) or not calibrations_by_key
        else next(iter(calibrations_by_key))
    )
    if not (calibration := calibrations_by_key.get(judge_key)):
        raise Http404
    initial = {"criteria": calibration.latest.criteria, "judge": judge_key.model}
    form, reevaluation = ReevaluationForm(get_post_data(request), initial=initial), None
    if form.is_valid():
        criteria = form.cleaned_data["criteria"] if "criteria" in form.changed_data else ""
        try:
            reevaluation = run_reevaluation(
                calibration=calibration, criteria=criteria, judge=form.cleaned_data["judge"]
            )
        except ApplicationError as error:
            form.add_problems(error.problems)
    context = {"suite": suite, "judge_key": judge_key, "calibration": calibration, "form": form}
    context |= {"reevaluation": reevaluation, "min_audits": MIN_AUDITS}
    if request.user.has_perm(PermissionCode.EDIT):
        audits = select_reevaluation_audits(calibration)
        context |= {
            "reevaluation_count": len(audits),
            "reevaluation_cost": estimate_reevaluation_cost(audits),
        }
    # Both would reveal the judge's verdict on answers that this user has yet to review.
    if suite.pk not in get_blind_filter(request).suite_ids:
        context |= {
            "disagreements": _list_largest_disagreements(calibration),
            "pass_rates": compute_run_pass_rates(suite=suite, judge_key=judge_key),
        }
    if reevaluation:
        context["reevaluation_rows"] = [
            ("Before", reevaluation.before),
            ("After", reevaluation.after),
        ]
        context["unscored_reasons"] = reevaluation.unscored.most_common(3)
    return render(request, "calibration/detail.html", context)


def _list_largest_disagreements(calibration: Calibration) -> list[dict[str, Any]]:
    audits = calibration.largest_disagreements
    cases = StoredCase.objects.filter(
        case_set__runs__in={audit.pair.run_id for audit in audits},
        position__in={audit.pair.position for audit in audits},
    )
    keys = {row[:2]: row[2] for row in cases.values_list("case_set__runs", "position", "key")}
    return [
        {"audit": audit, "key": keys.get((audit.pair.run_id, audit.pair.position))}
        for audit in audits
    ]
