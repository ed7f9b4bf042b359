"""Views that edit a suite: settings, cases, assertions, prompts, uploads and downloads."""

import math
from functools import partial
from itertools import groupby
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.core.files.uploadedfile import UploadedFile
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils.text import slugify
from django.views.decorators.http import require_POST, require_safe
from django_htmx.http import HttpResponseClientRedirect

from accounts.http import SignedInRequest, flash_errors
from accounts.permissions import PermissionCode, require_permission
from common.files import build_download_response, ensure_upload_on_disk
from dashboard.forms import (
    METHOD_LABELS,
    AssertionForm,
    FormOrigin,
    describe_conflict,
    get_editable_types,
    read_origin,
)
from dashboard.shortcuts import (
    PAGE_SIZE,
    get_expected_etag,
    get_post_data,
    get_suite_or_404,
    paginate_items,
)
from dashboard.suites.forms import (
    CaseForm,
    ColumnMappingForm,
    PromptForm,
    SettingsForm,
    build_case_form,
    normalize_form_case,
    rebase_settings,
)
from dashboard.suites.presenters import (
    build_assertion_rows,
    build_prompts_context,
    describe_file_target,
    describe_prompt_conflict,
    find_prompt_version,
)
from engine.core.exceptions import ApplicationError, InvalidInputError, StaleEtagError
from engine.core.limits import MAX_UPLOAD_BYTES
from engine.core.text import format_count, format_quoted, sanitize_text
from runs.preflight.previews import check_readiness
from runs.reports.downloads import write_portable_suite
from suites.etags import compute_cases_etag, compute_etag
from suites.exports import export_cases
from suites.files.cases import CASE_FILE_SUFFIXES
from suites.files.xlsx.workbook import AmbiguousSheetError
from suites.models import StoredCase, Suite
from suites.preview import preview_case_file
from suites.selectors import dump_stored_case, list_case_summaries, search_cases
from suites.services import cases as case_services
from suites.services import suites as suite_services
from suites.services.uploads import ImportResult, import_cases


def _render_suite_page(
    request: SignedInRequest, suite: Suite, template_name: str, /, **context: Any
) -> HttpResponse:
    is_editable = request.user.has_perm(PermissionCode.EDIT) and not suite.archived_at
    return render(
        request, f"suites/{template_name}", {"suite": suite, "is_editable": is_editable, **context}
    )


def _render_suite_tab(
    request: SignedInRequest, suite: Suite, template_name: str, /, **context: Any
) -> HttpResponse:
    """Render a suite page that also shows whether the suite is ready to run."""
    suite_readiness = None if suite.archived_at else check_readiness(suite=suite, wait=False)
    return _render_suite_page(request, suite, template_name, readiness=suite_readiness, **context)


@require_safe
def show_readiness(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    return _render_suite_page(
        request, suite, "base_tab.html#readiness", readiness=check_readiness(suite=suite)
    )


@require_safe
def list_assertions(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    return _render_suite_tab(request, suite, "assertions.html", rows=build_assertion_rows(suite))


@require_permission(PermissionCode.EDIT)
def create_assertion(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    if type_name := request.GET.get("type"):
        return _handle_assertion_form(request, suite, {"type": type_name}, None)
    by_method = groupby(get_editable_types().values(), lambda assertion_type: assertion_type.method)
    groups = [(METHOD_LABELS[method], list(types)) for method, types in by_method]
    return _render_suite_page(request, suite, "assertion_types.html", groups=groups)


def edit_assertion(request: SignedInRequest, pk: UUID, key: str) -> HttpResponse:
    suite, data = get_suite_or_404(pk), get_post_data(request)
    original = suite_services.find_assertion(suite, key)
    if original is None and data is None:
        messages.error(
            request, "That assertion has been changed or deleted. These are the current assertions."
        )
        return redirect("suites:assertions", pk)
    return _handle_assertion_form(request, suite, original or {"type": ""}, key)


def _handle_assertion_form(
    request: SignedInRequest, suite: Suite, stored: dict[str, Any], key: str | None
) -> HttpResponse:
    origin, conflict = read_origin(request, stored), None
    form = AssertionForm(
        origin.displayed["type"], get_post_data(request), original=origin.displayed
    )
    if form.is_valid():
        try:
            has_changed = suite_services.save_assertion(
                suite=suite, assertion=form.assertion, replaced_key=key
            )
        except StaleEtagError as error:
            conflict, key = error, None
        except ApplicationError as error:
            form.add_problems(error.problems)
        else:
            messages.success(
                request, "The assertion is saved." if has_changed else "Nothing changed."
            )
            return redirect("suites:assertions", suite.pk)
    return _render_suite_page(
        request, suite, "assertion.html", form=form, key=key, conflict=conflict, origin=origin
    )


@require_permission(PermissionCode.EDIT)
@require_POST
def delete_assertion(request: SignedInRequest, pk: UUID, key: str) -> HttpResponse:
    with flash_errors(request):
        suite_services.delete_assertion(suite=get_suite_or_404(pk), key=key)
        messages.success(request, "The assertion is deleted. Earlier runs keep its results.")
    return redirect("suites:assertions", pk)


@require_safe
def list_cases(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite, query = get_suite_or_404(pk), request.GET.get("q", "")
    page = paginate_items(request, search_cases(suite.case_set, query))
    cases = list_case_summaries(suite.case_set, list(page))
    return _render_suite_tab(
        request,
        suite,
        "cases.html",
        page=page,
        cases=cases,
        query=query.strip(),
        has_case_assertions=any(case.assertion_count for case in cases),
    )


@require_permission(PermissionCode.EDIT)
def create_case(request: SignedInRequest, pk: UUID) -> HttpResponse:
    return _handle_case_form(request, get_suite_or_404(pk), None)


def edit_case(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite, data = get_suite_or_404(pk), get_post_data(request)
    if stored := case_services.find_case(suite, request.GET.get("id", "")):
        return _handle_case_form(request, suite, stored)
    if data is None:
        messages.error(request, "The case was deleted or renamed.")
        return redirect("suites:cases", pk)
    return _handle_case_form(request, suite, None, was_deleted=True)


def _handle_case_form(
    request: SignedInRequest, suite: Suite, stored: StoredCase | None, was_deleted: bool = False
) -> HttpResponse:
    origin, data = read_origin(request, stored and dump_stored_case(stored)), get_post_data(request)
    as_json = request.GET.get("as") == "json" if data is None else "case" in data
    form = build_case_form(suite, origin, as_json, data, None if data is None else request.FILES)
    context: dict[str, Any] = {"stored_case": stored, "was_deleted": was_deleted}
    context["etag"] = (
        get_expected_etag(request) if form.is_bound else stored and compute_etag(stored.body)
    )
    try:
        if form.is_valid() and "switch" in request.POST:
            # The JSON form can hold any case, but the per-field form only a valid one.
            origin, as_json = (
                FormOrigin(origin.stored, normalize_form_case(form, strict=as_json)),
                not as_json,
            )
            form, context["is_unsaved"] = build_case_form(suite, origin, as_json), True
        elif form.is_valid() and not was_deleted:
            raw_case = form.get_case()
            raw_case = form.attach_image(raw_case) if isinstance(form, CaseForm) else raw_case
            return _save_case_and_redirect(request, suite, stored, raw_case)
    except StaleEtagError as error:
        current_case = case_services.find_case(suite, stored.key if stored else "")
        origin = origin.rebase(
            normalize_form_case(form),
            dump_stored_case(current_case) if current_case else origin.stored,
        )
        context["conflict"] = describe_conflict(error, origin)
        context["etag"] = current_case and compute_etag(current_case.body)
        form = build_case_form(suite, origin, as_json)
    except ApplicationError as error:
        form.add_problems(error.problems)
    return _render_suite_page(
        request, suite, "case.html", form=form, origin=origin, as_json=as_json, **context
    )


def _save_case_and_redirect(
    request: SignedInRequest, suite: Suite, stored: StoredCase | None, raw_case: Any
) -> HttpResponse:
    key = stored.key if stored else None
    saved_key = case_services.save_case(
        suite=suite, raw_case=raw_case, key=key, expected_etag=get_expected_etag(request)
    )
    messages.success(
        request,
        f"The case {format_quoted(saved_key)} is saved." if saved_key else "Nothing changed.",
    )
    if "add_another" in request.POST:
        return redirect(request.get_full_path())
    return _redirect_to_case_list(
        request, suite, stored.position if stored else suite.case_set.count - 1
    )


def _redirect_to_case_list(request: SignedInRequest, suite: Suite, position: int) -> HttpResponse:
    """Redirect to the search that the case was opened from, or else to the page that lists it."""
    query = {name: request.GET[name] for name in ("q", "page") if request.GET.get(name)}
    if not query and position >= PAGE_SIZE:
        query = {"page": str(position // PAGE_SIZE + 1)}
    return redirect(reverse("suites:cases", args=[suite.pk], query=query))


@require_permission(PermissionCode.EDIT)
@require_POST
def delete_case(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite, key = get_suite_or_404(pk), request.GET.get("id", "")
    with flash_errors(request):
        case_services.delete_case(suite=suite, key=key, expected_etag=get_expected_etag(request))
        messages.success(
            request, f"The case {format_quoted(key)} is deleted. Earlier runs keep it."
        )
    return _redirect_to_case_list(request, suite, 0)


@require_safe
def download_suite(request: SignedInRequest, pk: UUID) -> HttpResponseBase:
    suite, format = get_suite_or_404(pk), request.GET.get("cases")
    name = slugify(suite.name) or "suite"
    try:
        if format:
            name = f"{name}-cases.{format}"
            return build_download_response(
                name, lambda stream: export_cases(suite=suite, stream=stream, format=format)
            )
        return build_download_response(
            f"{name}.json", lambda stream: write_portable_suite(suite=suite, stream=stream)
        )
    except ApplicationError as error:
        messages.error(request, str(error))
        return redirect("suites:cases", pk)


@require_permission(PermissionCode.EDIT)
def upload_cases(request: SignedInRequest, pk: UUID) -> HttpResponse:
    """Handle an upload step. The browser resends the file each time, so the server stores none."""
    suite = get_suite_or_404(pk)
    context: dict[str, Any] = {
        "accept": ",".join(CASE_FILE_SUFFIXES),
        "max_bytes": MAX_UPLOAD_BYTES,
        "etag": get_expected_etag(request) or compute_cases_etag(suite),
    }
    try:
        if request.method == "POST" and (imported := _process_upload_step(request, suite, context)):
            _flash_import_summary(request, imported)
            url = reverse("suites:cases", args=[pk])
            return HttpResponseClientRedirect(url) if request.htmx else redirect(url)
    except ApplicationError as error:
        context["problems"] = sorted(error.problems, key=lambda problem: problem.line or math.inf)
        if isinstance(error, StaleEtagError):
            context["etag"] = compute_cases_etag(suite)
    return _render_suite_page(
        request, suite, "upload.html#step" if request.htmx else "upload.html", **context
    )


def _process_upload_step(
    request: SignedInRequest, suite: Suite, context: dict[str, Any]
) -> ImportResult | None:
    if not isinstance(file := request.FILES.get("file"), UploadedFile):
        raise InvalidInputError("Choose a file.", code="required")
    name = sanitize_text(file.name or "")
    with ensure_upload_on_disk(file) as path:
        read_file_preview = partial(
            preview_case_file, path, name=name, row_count=3, max_bytes=MAX_UPLOAD_BYTES
        )
        try:
            sheet, file_preview = None, read_file_preview()
        except AmbiguousSheetError as sheets_error:
            sheet = context["sheet"] = request.POST.get("sheet")
            context["sheets"] = sheets_error.names
            if sheet not in sheets_error.names:
                return None
            file_preview = read_file_preview(sheet=sheet)
        form = context["form"] = ColumnMappingForm(file_preview, suite.plan, request.POST)
        preview_etag = context["preview_etag"] = compute_etag(name, sheet, file_preview.rows)
        # Import may be pressed before the preview of another file or sheet has arrived.
        was_previewed = (
            form.has_all_columns()
            and request.POST.get("preview_etag", preview_etag) == preview_etag
        )
        if "import" not in request.POST or not was_previewed:
            context["form"] = form.to_unbound(suite.plan)
        elif form.is_valid():
            mode = form.cleaned_data["mode"]
            # Appending overwrites nothing, so it skips the ETag check.
            import_etag = None if mode == "append" else get_expected_etag(request)
            return import_cases(
                suite=suite,
                path=path,
                name=name,
                mode=mode,
                mapping=form.get_mapping(),
                sheet=sheet,
                expected_etag=import_etag,
            )
    return None


def _flash_import_summary(request: SignedInRequest, imported: ImportResult) -> None:
    counts = {"added": imported.added, "updated": imported.updated, "removed": imported.removed}
    parts = [f"{format_count(count, 'case')} {action}" for action, count in counts.items() if count]
    messages.success(request, f"{', '.join(parts)}.")
    if imported.warnings:
        messages.warning(request, "\n".join(map(str, imported.warnings[:20])))


@require_safe
def list_prompts(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    return _render_suite_tab(
        request, suite, "prompts.html", **build_prompts_context(request, suite)
    )


@require_permission(PermissionCode.EDIT)
def create_prompt(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite, conflict = get_suite_or_404(pk), None
    base_version = find_prompt_version(
        suite, request.GET.get("from")
    ) or suite_services.find_active_prompt_version(suite)
    form = PromptForm(
        base_version,
        get_post_data(request),
        can_activate=suite_services.get_current_prompt(suite) is not None,
    )
    expected_etag = (
        get_expected_etag(request)
        if form.is_bound
        else compute_etag(suite_services.get_current_prompt(suite))
    )
    if form.is_valid():
        raw_config, should_activate = form.get_raw_config(), form.cleaned_data.get("use", False)
        try:
            version, is_new = suite_services.create_prompt(
                suite=suite,
                raw_prompt=raw_config,
                author=request.user,
                activate=should_activate,
                expected_etag=expected_etag,
            )
        except StaleEtagError as error:
            current_prompt = suite_services.get_current_prompt(suite)
            expected_etag = compute_etag(current_prompt)
            conflict = describe_prompt_conflict(error, current_prompt or {}, raw_config)
        except ApplicationError as error:
            form.add_problems(error.problems)
        else:
            outcome = "is saved" if is_new else "has the same text, so no new version was created"
            messages.success(request, f"Version {version.number} {outcome}.")
            return redirect(reverse("suites:prompts", args=[pk], query={"version": version.number}))
    return _render_suite_page(
        request,
        suite,
        "prompt.html",
        form=form,
        base_version=base_version,
        etag=expected_etag,
        conflict=conflict,
    )


@require_permission(PermissionCode.EDIT)
@require_POST
def activate_prompt(request: SignedInRequest, pk: UUID, number: int) -> HttpResponse:
    suite = get_suite_or_404(pk)
    version = get_object_or_404(suite.prompts, number=number)
    with flash_errors(request):
        suite_services.set_active_prompt(
            suite=suite, version=version, expected_etag=get_expected_etag(request)
        )
        messages.success(request, f"The suite now uses version {number}.")
    return redirect("suites:prompts", pk)


@require_permission(PermissionCode.EDIT)
def create_suite(request: SignedInRequest) -> HttpResponse:
    form = SettingsForm(None, get_post_data(request))
    if form.is_valid():
        try:
            suite = suite_services.create_suite(settings=form.get_settings(), author=request.user)
        except ApplicationError as error:
            form.add_problems(error.problems)
        else:
            messages.success(request, "The suite is created. Add cases and assertions next.")
            return redirect("suites:cases", suite.pk)
    return render(request, "suites/new.html", {"form": form})


def edit_settings(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    origin, conflict = read_origin(request, suite_services.get_suite_settings(suite)), None
    form = SettingsForm(suite, get_post_data(request), origin.displayed)
    expected_etag = (
        get_expected_etag(request)
        if form.is_bound
        else compute_etag(suite_services.get_suite_settings(suite))
    )
    had_prompt = suite_services.get_current_prompt(suite) is not None
    if form.is_valid():
        submitted_settings = form.get_settings()
        try:
            has_changed = suite_services.update_suite(
                suite=suite,
                settings=submitted_settings,
                author=request.user,
                expected_etag=expected_etag,
            )
        except StaleEtagError as error:
            origin = rebase_settings(
                origin, submitted_settings, suite_services.get_suite_settings(suite)
            )
            expected_etag, conflict = compute_etag(origin.stored), describe_conflict(error, origin)
            form = SettingsForm(suite, None, origin.displayed)
        except ApplicationError as error:
            form.add_problems(error.problems)
            suite = get_suite_or_404(pk)
        else:
            messages.success(
                request, "The settings are saved." if has_changed else "Nothing changed."
            )
            if not had_prompt and (prompt := suite_services.find_active_prompt_version(suite)):
                messages.info(request, f"The model is sent prompt version {prompt.number}.")
            return redirect("suites:settings", pk)
    return _render_suite_tab(
        request,
        suite,
        "settings.html",
        form=form,
        etag=expected_etag,
        conflict=conflict,
        origin=origin,
        file_target=describe_file_target(suite),
    )


@require_permission(PermissionCode.EDIT)
@require_POST
def archive_suite(request: SignedInRequest, pk: UUID, archived: bool) -> HttpResponse:
    suite_services.archive_suite(suite=get_suite_or_404(pk), archived=archived)
    messages.success(request, "The suite is archived." if archived else "The suite is restored.")
    return redirect("suites:settings", pk)


@require_permission(PermissionCode.EDIT)
@require_POST
def follow_file(request: SignedInRequest, pk: UUID) -> HttpResponse:
    with flash_errors(request):
        suite_services.follow_suite_file(suite=get_suite_or_404(pk))
        messages.success(request, "The next run of the suite's file will replace its content.")
    return redirect("suites:settings", pk)
