"""The policy editor. Any user may check a draft; only an editor may save it as a version."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from accounts.http import SignedInRequest
from accounts.permissions import PermissionCode, check_permission
from dashboard.policies.forms import DraftForm
from dashboard.policies.presenters import build_draft_context, build_rule_menu, build_version_rows
from dashboard.shortcuts import get_suite_or_404, paginate_items, parse_version_number
from engine.core.exceptions import ApplicationError
from policies.diff import compare_policies
from policies.services import PolicyConflictError, create_policy_version, get_active_policy
from policies.text import append_example_rule, format_policy, parse_policy_text
from policies.validators import STARTER_POLICY
from suites.models import Suite

VERSIONS_PAGE_SIZE = 10


def edit_policy(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    if request.method != "POST":
        return _render_page(request, suite, _build_initial_form(suite, request.GET.get("from", "")))
    form = DraftForm(request.POST)
    if "insert" in request.POST:
        return _insert_rule(request, suite, form)
    check_permission(request.user, PermissionCode.EDIT)
    return _create_version(request, suite, form)


@require_POST
def check_policy_draft(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    return render(
        request, "policies/manage.html#check", _build_check_context(suite, DraftForm(request.POST))
    )


def _build_initial_form(suite: Suite, requested_version: str) -> DraftForm:
    active = source = get_active_policy(suite)
    if number := parse_version_number(requested_version):
        source = get_object_or_404(suite.policies, number=number)
    text = format_policy(source.definition if source else STARTER_POLICY)
    return DraftForm({"definition": text, "based_on": active.number if active else 0})


def _insert_rule(request: SignedInRequest, suite: Suite, form: DraftForm) -> HttpResponse:
    try:
        text = append_example_rule(form.text, request.POST["insert"])
    except ApplicationError as error:
        error_message = f"The rule was not inserted. {error.problems[0].message}"
        return _render_page(request, suite, form, error_message=error_message)
    last_rule_line = text.count("\n", 0, text.rindex("\n    {")) + 2
    return _render_page(request, suite, form.copy_with(definition=text), caret_line=last_rule_line)


def _create_version(request: SignedInRequest, suite: Suite, form: DraftForm) -> HttpResponse:
    error_message = "Nothing was saved. Fix the errors, then create the version."
    if not form.is_valid():
        return _render_page(request, suite, form.copy_with(), error_message=error_message)
    previous = get_active_policy(suite)
    try:
        version = create_policy_version(
            suite=suite,
            definition=parse_policy_text(form.text),
            author=request.user,
            note=form.cleaned_data["note"],
            based_on=form.base_version,
        )
    except PolicyConflictError as conflict:
        rebased_form = form.copy_with(based_on=conflict.active.number if conflict.active else 0)
        error_message = "Nothing was saved, because the policy changed while you were editing."
        return _render_page(
            request,
            suite,
            rebased_form,
            error_message=error_message,
            original_base=form.base_version,
        )
    except ApplicationError as error:
        return _render_page(
            request, suite, form, error_message=str(error) if suite.archived_at else error_message
        )
    if version == previous:
        messages.info(request, f"Nothing changed. Version {version.number} is still active.")
    else:
        message = (
            f"Policy version {version.number} is active. Earlier runs keep the version they had."
        )
        messages.success(request, message)
    return redirect("policies:manage", suite.pk)


def _build_check_context(
    suite: Suite, form: DraftForm, original_base: int | None = None
) -> dict[str, Any]:
    active = suite.policies.select_related("author").first()
    context = {
        "suite": suite,
        "active_policy": active,
        "draft": build_draft_context(suite, form.text, active),
    }
    base = form.base_version if original_base is None else original_base
    if active and active.number != base:
        old = suite.policies.filter(number=base).values_list("definition", flat=True).first()
        context["conflict"] = {"changes": compare_policies(old=old, new=active.definition)}
    return context


def _render_page(
    request: SignedInRequest,
    suite: Suite,
    form: DraftForm,
    original_base: int | None = None,
    **extra: Any,
) -> HttpResponse:
    page = paginate_items(request, suite.policies.select_related("author"), VERSIONS_PAGE_SIZE)
    context = {
        "form": form,
        "is_unsaved": request.method == "POST",
        "rule_types": build_rule_menu(),
        "page": page,
        "versions": build_version_rows(suite, list(page)),
    }
    return render(
        request,
        "policies/manage.html",
        context | _build_check_context(suite, form, original_base) | extra,
    )
