"""Providers and HTTP targets, for admins."""

from typing import Any

from django.contrib import messages
from django.core import signing
from django.core.exceptions import BadRequest
from django.forms import ChoiceField, Form
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_POST, require_safe

from accounts.http import SignedInRequest, flash_errors
from accounts.permissions import PermissionCode, require_permission
from dashboard.forms import FormOrigin, describe_conflict, read_origin, resolve_scalars
from dashboard.providers.forms import ModelTestForm, ProviderForm, TargetForm, TargetTestForm
from dashboard.shortcuts import get_expected_etag, get_next_url, get_post_data, get_suite_or_404
from engine.core.credentials import find_credentials
from engine.core.exceptions import ApplicationError, InvalidInputError, StaleEtagError
from engine.core.spec import validate_model
from engine.core.text import format_quoted, to_text
from engine.targets.http import HttpTarget
from runs.models import EvaluatorSettings
from runs.preflight.probes import (
    DEFAULT_TEST_INPUT,
    ConnectionTestResult,
    check_provider_connection,
    check_target_connection,
    check_unsaved_provider,
)
from suites.converters.services import dump_yaml
from suites.models import RegisteredProvider, RegisteredTarget
from suites.services import registry
from suites.validators import list_provider_names

_PROPOSAL_SALT = "dashboard.providers.proposals"


@require_permission(PermissionCode.ADMINISTER)
@require_safe
def list_providers(request: SignedInRequest) -> HttpResponse:
    providers = [
        (
            provider,
            registry.is_variable_set(provider.settings.get("api_key_env", "")),
            registry.describe_credential_source(provider),
        )
        for provider in RegisteredProvider.objects.all()
    ]
    registered_names = {provider.name for provider, *_ in providers}
    built_ins = [
        provider
        for provider in registry.list_built_in_providers()
        if provider.name not in registered_names
    ]
    targets = RegisteredTarget.objects.all()
    context = {"providers": providers, "built_ins": built_ins, "targets": targets}
    return render(request, "providers/list.html", context)


@require_permission(PermissionCode.ADMINISTER)
@never_cache
@sensitive_post_parameters()
def edit_provider(request: SignedInRequest, pk: int | None = None) -> HttpResponse:
    entry = _get_entry(request, RegisteredProvider, pk)
    origin = read_origin(request, entry.settings or {})
    initial = {"name": request.GET.get("name"), "forget": "forget" in request.POST}
    form = ProviderForm(entry, origin.displayed, get_post_data(request), initial=initial)
    if "test" in request.POST:
        return _check_provider_form(request, entry, form)
    context = _build_form_context(request, pk, entry, form, origin)
    context["test_form"] = ModelTestForm(use_required_attribute=False)
    if form.is_valid() and not context["was_deleted"]:
        entry.name = form.cleaned_data.get("name", entry.name)
        try:
            was_key_removed = registry.save_provider(
                provider=entry,
                settings=form.get_settings(),
                key=form.get_key_update(),
                expected_etag=get_expected_etag(request),
            )
        except StaleEtagError as error:
            context |= _rebase_entry(error, entry, origin, form.get_settings())
            context["form"] = ProviderForm(
                entry, context["origin"].displayed, None, initial=initial
            )
        except ApplicationError as error:
            form.add_problems(error.problems)
        else:
            messages.success(request, f"The provider {format_quoted(entry.name)} is saved.")
            if was_key_removed:
                note = "Its URL changed, so its stored key was removed. Enter the key again."
                messages.warning(request, note)
            return redirect(context["return_url"])
    if request.POST.get("key"):
        hint = "Enter the key again. It is never sent back to the browser."
        context["form"].errors.setdefault("key", form.error_class()).append(hint)
    return render(request, "providers/provider.html", context)


@require_permission(PermissionCode.ADMINISTER)
def edit_target(request: SignedInRequest, pk: int | None = None) -> HttpResponse:
    entry = _get_entry(request, RegisteredTarget, pk)
    origin = read_origin(request, entry.settings or {})
    # The page that tests a stored target posts a proposal without this form's fields.
    is_proposal_only = "adopt" in request.POST and "from" not in request.POST
    form = TargetForm(entry, origin.displayed, None if is_proposal_only else get_post_data(request))
    if "test" in request.POST:
        return _check_target_form(request, entry, form)
    context = _build_form_context(request, pk, entry, form, origin)
    context["test_form"] = TargetTestForm(
        initial={"question": request.POST.get("question", DEFAULT_TEST_INPUT)},
        use_required_attribute=False,
    )
    if "adopt" in request.POST:
        context |= _adopt_proposal(request, entry, form, origin)
    elif form.is_valid() and not context["was_deleted"]:
        entry.name = form.cleaned_data.get("name", entry.name)
        try:
            registry.save_target(
                target=entry, settings=form.get_settings(), expected_etag=get_expected_etag(request)
            )
        except StaleEtagError as error:
            context |= _rebase_entry(error, entry, origin, form.get_settings())
            context["form"] = TargetForm(entry, context["origin"].displayed, None)
        except ApplicationError as error:
            form.add_problems(error.problems)
        else:
            messages.success(request, f"The target {format_quoted(entry.name)} is saved.")
            return redirect(context["return_url"])
    return render(request, "providers/target.html", context)


def _check_provider_form(
    request: SignedInRequest, entry: RegisteredProvider, form: ProviderForm
) -> HttpResponse:
    test_form, result = ModelTestForm(request.POST), None
    if form.is_valid() and test_form.is_valid():
        entry.name = form.cleaned_data.get("name", entry.name)
        try:
            result = check_unsaved_provider(
                provider=entry,
                settings=form.get_settings(),
                key=form.get_key_update(),
                **test_form.cleaned_data,
            )
        except ApplicationError as error:
            form.add_problems(error.problems)
    return _render_result(request, result, form, test_form)


def _check_target_form(
    request: SignedInRequest, entry: RegisteredTarget, form: TargetForm
) -> HttpResponse:
    test_form, result = TargetTestForm(request.POST), None
    _allow_blank_name(form)
    if form.is_valid() and test_form.is_valid():
        try:
            settings = validate_model(HttpTarget, form.get_settings()).model_dump(
                mode="json", exclude_defaults=True
            )
            if problems := find_credentials(settings):
                raise InvalidInputError(problems)
            result = check_target_connection(
                settings=settings, is_new=entry.pk is None, **test_form.cleaned_data
            )
        except ApplicationError as error:
            form.add_problems(error.problems)
    return _render_result(request, result, form, test_form)


def _allow_blank_name(form: TargetForm) -> None:
    if "name" in form.fields:
        form.fields["name"].required = False


def _adopt_proposal(
    request: SignedInRequest, entry: RegisteredTarget, form: TargetForm, origin: FormOrigin
) -> dict[str, Any]:
    """Return the context of a form that has the user's edits and the proposal, still unsaved."""
    _allow_blank_name(form)
    if form.is_bound and not form.is_valid():
        return {}
    try:
        changes = signing.loads(request.POST["adopt"], salt=_PROPOSAL_SALT)
    except signing.BadSignature:
        raise BadRequest("The proposal's signature is invalid.") from None
    settings = resolve_scalars(form.get_settings()) if form.is_bound else origin.displayed
    origin = FormOrigin(origin.stored, settings | changes)
    form = TargetForm(entry, origin.displayed, None)
    form.initial["name"] = request.POST.get("name")
    return {"form": form, "origin": origin, "is_adopted": True}


def _build_result_context(result: ConnectionTestResult | None, *forms: Form) -> dict[str, Any]:
    field_errors = [
        (form[name].label if name in form.fields else "", " ".join(map(str, errors)))
        for form in forms
        for name, errors in form.errors.items()
    ]
    context: dict[str, Any] = {"result": result, "field_errors": field_errors}
    if result is None or result.answer is None:
        return context

    def sign_changes(changes: dict[str, Any]) -> str:
        return signing.dumps(changes, salt=_PROPOSAL_SALT, compress=True)

    return context | {
        "proposal": result.changes and dump_yaml(result.changes),
        "signed_proposal": sign_changes(result.changes),
        "tool_calls": [
            (call["name"], to_text(call["arguments"])) for call in result.tool_calls or ()
        ],
        "alternatives": [
            (alternative, sign_changes(result.changes | {"response": alternative.response}))
            for alternative in result.alternatives
        ],
    }


def _render_result(
    request: SignedInRequest, result: ConnectionTestResult | None, *forms: Form
) -> HttpResponse:
    return render(request, "providers/result.html", _build_result_context(result, *forms))


def _get_entry[Entry: (RegisteredProvider, RegisteredTarget)](
    request: SignedInRequest, model: type[Entry], pk: int | None
) -> Entry:
    """Return the entry for `pk`. A POST to a deleted entry gets a new one, to keep its input."""
    if pk is None:
        return model()
    if request.method == "POST":
        return model.objects.filter(pk=pk).first() or model()
    return get_object_or_404(model, pk=pk)


def _build_form_context(
    request: SignedInRequest,
    pk: int | None,
    entry: RegisteredProvider | RegisteredTarget,
    form: ProviderForm | TargetForm,
    origin: FormOrigin,
) -> dict[str, Any]:
    current_etag = registry.compute_entry_etag(entry)
    # The form that reports the deletion has the new entry's ETag, so resubmitting it saves.
    was_deleted = pk != entry.pk and get_expected_etag(request) != current_etag
    return {
        "entry": entry,
        "form": form,
        "etag": get_expected_etag(request) if form.is_bound and not was_deleted else current_etag,
        "return_url": get_next_url(request, reverse("providers:list")),
        "origin": origin,
        "was_deleted": was_deleted,
    }


def _rebase_entry(
    error: StaleEtagError,
    entry: RegisteredProvider | RegisteredTarget,
    origin: FormOrigin,
    settings: dict[str, Any],
) -> dict[str, Any]:
    rebased = origin.rebase(settings, entry.settings)
    conflict = describe_conflict(error, rebased)
    return {"origin": rebased, "conflict": conflict, "etag": registry.compute_entry_etag(entry)}


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def delete_provider(request: SignedInRequest, pk: int) -> HttpResponse:
    entry = get_object_or_404(RegisteredProvider, pk=pk)
    registry.delete_provider(provider=entry)
    messages.success(request, f"The provider {format_quoted(entry.name)} is deleted.")
    return redirect("providers:list")


@require_permission(PermissionCode.ADMINISTER)
@require_POST
def delete_target(request: SignedInRequest, pk: int) -> HttpResponse:
    entry = get_object_or_404(RegisteredTarget, pk=pk)
    with flash_errors(request):
        registry.delete_target(target=entry)
        messages.success(request, f"The target {format_quoted(entry.name)} is deleted.")
    return redirect("providers:list")


@require_permission(PermissionCode.ADMINISTER)
def check_provider(request: SignedInRequest, name: str) -> HttpResponse:
    if name not in list_provider_names({}):
        raise Http404
    form = ModelTestForm(get_post_data(request))
    result = (
        check_provider_connection(provider=name, **form.cleaned_data) if form.is_valid() else None
    )
    context = {"name": name, "form": form, **_build_result_context(result, form)}
    return render(request, "providers/test.html", context)


@require_permission(PermissionCode.EDIT)
@require_POST
def check_suite_model(request: SignedInRequest) -> HttpResponse:
    """Test the model in a section of the suite form, which may be unsaved."""
    section, plan = request.GET.get("section"), {}
    if suite_id := request.GET.get("suite"):
        plan = get_suite_or_404(suite_id).plan
    data = {name: request.POST.get(f"{section}-{name}") for name in ("provider", "model")}
    if section == "judge" and not any(data.values()):
        data["provider"], _, data["model"] = EvaluatorSettings.load().judge.partition("/")
        if not data["model"]:
            message = "The server has no default judge. Select a provider and enter a model."
            return render(request, "providers/result.html", {"field_errors": [("", message)]})
    form = ModelTestForm(data)
    choices = [(name, name) for name in list_provider_names(plan)]
    form.fields["provider"] = ChoiceField(choices=choices, label="Provider")
    result = (
        check_provider_connection(providers=plan.get("providers"), **form.cleaned_data)
        if form.is_valid()
        else None
    )
    return _render_result(request, result, form)


@require_permission(PermissionCode.ADMINISTER)
def check_target(request: SignedInRequest, pk: int) -> HttpResponse:
    entry, form = get_object_or_404(RegisteredTarget, pk=pk), TargetTestForm(get_post_data(request))
    result = (
        check_target_connection(settings=entry.settings, **form.cleaned_data)
        if form.is_valid()
        else None
    )
    context = {"name": entry.name, "form": form, "target": entry}
    return render(request, "providers/test.html", context | _build_result_context(result, form))
