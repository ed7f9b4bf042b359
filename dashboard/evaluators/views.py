"""The evaluators page: the methods, the server's defaults and the live test."""

from typing import Any

from django.contrib import messages
from django.forms import model_to_dict
from django.http import Http404, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from accounts.http import SignedInRequest
from accounts.permissions import PermissionCode, check_permission, require_permission
from dashboard.cases.presenters import build_result_rows, compare_output
from dashboard.evaluators.forms import (
    DefaultsForm,
    ProbeCaseForm,
    build_assertion_form,
    run_submitted_probe,
)
from dashboard.evaluators.presenters import EXAMPLES, list_scoring_methods
from engine.core.exceptions import ApplicationError
from runs.models import EvaluatorSettings
from runs.plans import find_judge_error, save_evaluator_settings
from runs.preflight.probes import PROBE_TIMEOUT_SECONDS, AssertionProbe, try_assertion

_DEFAULT_TYPE = "contains"


def show_evaluators(request: SignedInRequest) -> HttpResponse:
    if request.method != "POST":
        return _render_page(request)
    check_permission(request.user, PermissionCode.EDIT)
    probe_context = (
        _run_example(request) if "example" in request.POST else _run_submitted_assertion(request)
    )
    return _render_page(request, **probe_context)


@require_permission(PermissionCode.EDIT)
def show_assertion_fields(request: SignedInRequest) -> HttpResponse:
    """Render only the fields of `?type=`, so that changing the type keeps the entered case."""
    form = build_assertion_form(request.GET.get("type", _DEFAULT_TYPE))
    return render(request, "evaluators/live_test.html#assertion_fields", {"form": form})


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def update_defaults(request: SignedInRequest) -> HttpResponse:
    form = DefaultsForm(request.POST)
    if form.is_valid():
        try:
            stored = model_to_dict(EvaluatorSettings.load(), fields=list(form.fields))
            save_evaluator_settings(**stored | form.get_edits())
        except ApplicationError as error:
            form.add_problems(error.problems)
        else:
            messages.success(request, "Defaults saved. They apply to runs that start from now on.")
            return redirect("evaluators")
    return _render_page(request, defaults_form=form)


def _render_page(request: SignedInRequest, **extra_context: Any) -> HttpResponse:
    settings = EvaluatorSettings.load()
    context = {
        "methods": list_scoring_methods(),
        "settings": settings,
        "judge_error": find_judge_error(judge=settings.judge) if settings.judge else None,
        "defaults_form": DefaultsForm(initial=model_to_dict(settings)),
        "examples": EXAMPLES,
        "form": build_assertion_form(request.GET.get("type", _DEFAULT_TYPE)),
        "case_form": ProbeCaseForm(),
        "timeout_seconds": PROBE_TIMEOUT_SECONDS,
    }
    return render(request, "evaluators/page.html", context | extra_context)


def _run_submitted_assertion(request: SignedInRequest) -> dict[str, Any]:
    form = build_assertion_form(request.POST.get("type", ""), request.POST)
    case_form = ProbeCaseForm(request.POST)
    probe = run_submitted_probe(form, case_form)
    outcome = (
        _build_probe_context(probe)
        if probe
        else {"error_message": "Correct the form, and run it again."}
    )
    return {"form": form, "case_form": case_form, **outcome}


def _run_example(request: SignedInRequest) -> dict[str, Any]:
    if not (example := EXAMPLES.get(request.POST["example"])):
        raise Http404("There is no such example.")
    try:
        outcome = _build_probe_context(
            try_assertion(assertion=example.assertion, case=example.case)
        )
    except ApplicationError as error:
        outcome = {"error_message": str(error)}
    form = build_assertion_form(example.assertion["type"], original=example.assertion)
    return {"form": form, "case_form": ProbeCaseForm(original=example.case), **outcome}


def _build_probe_context(probe: AssertionProbe) -> dict[str, Any]:
    expected = probe.case.expected
    return {
        "row": build_result_rows(probe.plan, probe.case, probe.answer, probe.grade.results)[0],
        "case_data": probe.case,
        "answer": probe.answer,
        "findings": probe.grade.findings,
        "comparison": None
        if expected is None
        else compare_output(expected, probe.answer.output or ""),
    }
