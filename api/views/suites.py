"""Endpoints for suites and their assertions, prompts, cases and files."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson
from django.db import transaction
from django.http import FileResponse
from django.shortcuts import get_object_or_404
from django.utils.text import slugify
from drf_spectacular.types import OpenApiTypes
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.models import User
from accounts.permissions import PermissionCode, check_permission
from api.base import (
    IF_MATCH,
    ApiView,
    build_etag_response,
    define_operation,
    get_body,
    get_expected_etag,
    merge_patch,
)
from api.lookups import get_suite_or_404
from api.pagination import build_page, paginate_by_offset, paginate_queryset
from api.serializers.base import Page, PageQuery
from api.serializers.suites import (
    AssertionBody,
    CaseFileQuery,
    CaseQuery,
    CaseUpload,
    ImportedCases,
    ListedSuite,
    ManyCases,
    NamedAssertion,
    NewSuite,
    Prompt,
    PromptBody,
    SuiteCase,
    SuiteChanges,
    SuiteDetail,
    SuiteQuery,
    SuiteReadiness,
    SuiteSettings,
    serialize_prompt,
    serialize_suite_row,
)
from common.db import build_position_filter
from common.files import build_download_response, ensure_upload_on_disk
from engine.core.credentials import mask_plan, mask_settings
from engine.core.exceptions import (
    ApplicationError,
    InvalidInputError,
    NotFoundError,
    Problem,
    add_path_prefix,
)
from engine.core.limits import MAX_UPLOAD_BYTES
from engine.core.spec import validate_model
from engine.core.text import format_quoted, sanitize_text
from engine.plan import Plan
from policies.services import create_policy_version, get_active_policy
from runs.gates.baselines import get_pinned_run
from runs.gates.selectors import get_latest_release_run
from runs.preflight.previews import check_readiness
from runs.reports.downloads import write_portable_suite
from suites.etags import check_etag, compute_cases_etag, compute_etag
from suites.exports import export_cases
from suites.models import StoredCase, Suite
from suites.selectors import dump_stored_case, lock_suite, search_cases
from suites.services.cases import delete_case, find_case, save_case
from suites.services.suites import (
    SETTING_NAMES,
    archive_suite,
    compute_assertion_keys,
    create_prompt,
    create_suite,
    delete_assertion,
    follow_suite_file,
    get_current_prompt,
    get_suite_settings,
    list_assertion_names,
    list_suite_assertions,
    save_assertion,
    set_active_prompt,
    update_suite,
)
from suites.services.uploads import ImportMode, ImportResult, import_cases

_MAX_PAGE_CHARS = 4_000_000
_FORM_OVERHEAD_BYTES = 1_000_000
_BINARY_CONTENT_TYPE = "application/octet-stream"


class SuiteListView(ApiView):
    @define_operation(
        "suites_list", PermissionCode.VIEW, query=SuiteQuery, response=Page[ListedSuite]
    )
    def get(self, request: Request, query: SuiteQuery) -> Any:
        """List suites. Oldest first."""
        suites = Suite.objects.filter(archived_at__isnull=not query.archived).defer("plan")
        if query.name:
            suites = suites.filter(name__icontains=query.name[:200])
        return paginate_by_offset(
            request,
            query,
            suites.select_related("case_set").order_by("created_at", "pk"),
            lambda page_suites: [*map(serialize_suite_row, page_suites)],
        )

    @define_operation(
        "suites_create", PermissionCode.EDIT, body=NewSuite, response=SuiteDetail, status=201
    )
    @transaction.atomic
    def post(self, request: Request, body: NewSuite) -> Any:
        """Create a suite. The body may include its assertions, cases and policy."""
        settings, prompt = _split_settings_and_prompt(body, self.user)
        suite = create_suite(settings=settings, author=self.user)
        _save_prompt(suite, prompt, self.user)
        for index, assertion in enumerate(body.assertions):
            with add_path_prefix("assertions", index):
                _save_raw_assertion(suite, assertion)
        if body.policy is not None:
            with add_path_prefix("policy"):
                create_policy_version(suite=suite, definition=body.policy, author=self.user)
        if body.cases:
            _import_case_list(suite, body.cases, "append")
        return _build_suite_response(suite, 201)


class SuiteDetailView(ApiView):
    @define_operation("suites_get", PermissionCode.VIEW, response=SuiteDetail)
    def get(self, request: Request, suite: str) -> Any:
        """Read a suite. In every path, `suite` is its ID or its name."""
        return _build_suite_response(get_suite_or_404(suite))

    @define_operation(
        "suites_update",
        PermissionCode.EDIT,
        body=SuiteChanges,
        response=SuiteDetail,
        parameters=[IF_MATCH],
    )
    @transaction.atomic
    def patch(self, request: Request, suite: str, body: SuiteChanges) -> Any:
        """Update, archive or restore a suite.

        Existing runs keep the settings that they started with.
        """
        stored_suite = get_suite_or_404(suite)
        settings, prompt = _split_settings_and_prompt(body, self.user)
        lock_suite(stored_suite)
        stored_suite.refresh_from_db()
        check_etag(get_expected_etag(request), _compute_suite_etag(stored_suite), "these settings")
        if body.archived is False:
            archive_suite(suite=stored_suite, archived=False)
        if settings:
            update_suite(
                suite=stored_suite,
                settings=_merge_suite_settings(stored_suite, settings),
                author=self.user,
            )
            _save_prompt(stored_suite, prompt, self.user)
        if body.follow_file:
            follow_suite_file(suite=stored_suite)
        if body.archived:
            archive_suite(suite=stored_suite)
        return _build_suite_response(stored_suite)


class SuiteReadinessView(ApiView):
    @define_operation("suites_readiness", PermissionCode.VIEW, response=SuiteReadiness)
    def get(self, request: Request, suite: str) -> SuiteReadiness:
        """Check whether the server could run a suite now. It calls no target or judge."""
        readiness = check_readiness(suite=get_suite_or_404(suite))
        assert readiness is not None
        problems, warnings = [*map(str, readiness.problems)], [*map(str, readiness.warnings)]
        return SuiteReadiness(ready=not problems, problems=problems, warnings=warnings)


class SuiteFileView(ApiView):
    @define_operation("suites_download", PermissionCode.VIEW, response=OpenApiTypes.OBJECT)
    def get(self, request: Request, suite: str) -> FileResponse:
        """Download a suite as a file for `evalworks run`. It contains no credentials."""
        stored_suite = get_suite_or_404(suite)
        file_name = f"{slugify(stored_suite.name) or 'suite'}.json"
        return build_download_response(
            file_name, lambda stream: write_portable_suite(suite=stored_suite, stream=stream)
        )


def _split_settings_and_prompt(
    body: SuiteSettings, user: User
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings and the target's prompt in `body`. Prompts are versioned separately."""
    settings = {
        name: value
        for name, value in body
        if name in body.model_fields_set and name in SETTING_NAMES
    }
    if not isinstance(target := settings.get("target"), dict):
        return settings, {}
    if "url" in target:
        check_permission(user, PermissionCode.ADMINISTER)
        message = 'Register the URL at targets/, then set `target` to {"registered": NAME}.'
        raise InvalidInputError([Problem(message, ("target", "url"), code="unregistered_target")])
    prompt = {name: target[name] for name in ("prompt", "system") if name in target}
    settings["target"] = {name: value for name, value in target.items() if name not in prompt}
    return settings, prompt


def _merge_suite_settings(suite: Suite, changes: dict[str, Any]) -> dict[str, Any]:
    """Merge `changes` into the stored settings. A target of another kind replaces the old one."""
    stored, target = get_suite_settings(suite), changes.get("target")
    is_model_patch = "model" in (stored["target"] or {}) and isinstance(target, dict)
    if not is_model_patch or {"registered", "from_file"} & {*(target or ())}:
        stored["target"] = None
    return {name: merge_patch(stored[name], value) for name, value in changes.items()}


def _save_prompt(suite: Suite, prompt: dict[str, Any], user: User) -> None:
    if prompt:
        with add_path_prefix("target"):
            create_prompt(
                suite=suite, raw_prompt=(get_current_prompt(suite) or {}) | prompt, author=user
            )


def _compute_suite_etag(suite: Suite) -> str:
    """Return the ETag of everything that a PATCH can overwrite."""
    return compute_etag(get_suite_settings(suite), get_current_prompt(suite))


def _build_suite_response(suite: Suite, status: int = 200) -> Response:
    stored = get_suite_settings(suite)
    settings = {name: stored[name] for name in SuiteSettings.model_fields}
    if prompt := get_current_prompt(suite):
        settings["target"] |= {name: text for name, text in prompt.items() if text}
    policy = get_active_policy(suite)
    release_run = get_latest_release_run(suite=suite)
    pinned = get_pinned_run(suite)
    detail = {
        **serialize_suite_row(suite),
        **settings,
        "assertions": list_suite_assertions(suite),
        "follows_file": suite.edited_at is None,
        "policy_version": policy and policy.number,
        "standing_run": release_run and release_run.key,
        "pinned_run": pinned and pinned.key,
    }
    return build_etag_response(mask_plan(detail), _compute_suite_etag(suite), status)


class AssertionListView(ApiView):
    @define_operation(
        "assertions_list", PermissionCode.VIEW, query=PageQuery, response=Page[NamedAssertion]
    )
    def get(self, request: Request, suite: str, query: PageQuery) -> Any:
        """List a suite's assertions."""
        return paginate_by_offset(
            request, query, _list_named_assertions(get_suite_or_404(suite)), list
        )

    @define_operation(
        "assertions_create",
        PermissionCode.EDIT,
        body=AssertionBody,
        response=NamedAssertion,
        status=201,
    )
    def post(self, request: Request, suite: str, body: AssertionBody) -> Response:
        """Add an assertion. Python assertions come only from a suite file."""
        stored_suite = get_suite_or_404(suite)
        _save_raw_assertion(stored_suite, body.root)
        return _build_assertion_response(stored_suite, -1, 201)


class AssertionDetailView(ApiView):
    @define_operation("assertions_get", PermissionCode.VIEW, response=NamedAssertion)
    def get(self, request: Request, suite: str, name: str) -> Response:
        """Read an assertion."""
        stored_suite = get_suite_or_404(suite)
        return _build_assertion_response(stored_suite, _find_assertion(stored_suite, name)[0])

    @define_operation(
        "assertions_replace",
        PermissionCode.EDIT,
        body=AssertionBody,
        response=NamedAssertion,
        parameters=[IF_MATCH],
    )
    def put(self, request: Request, suite: str, name: str, body: AssertionBody) -> Response:
        """Replace an assertion."""
        stored_suite = get_suite_or_404(suite)
        index, key = _find_assertion(stored_suite, name, get_expected_etag(request))
        _save_raw_assertion(stored_suite, body.root, replaced_key=key)
        return _build_assertion_response(stored_suite, index)

    @define_operation("assertions_delete", PermissionCode.EDIT, status=204, parameters=[IF_MATCH])
    def delete(self, request: Request, suite: str, name: str) -> None:
        """Delete an assertion."""
        stored_suite = get_suite_or_404(suite)
        delete_assertion(
            suite=stored_suite,
            key=_find_assertion(stored_suite, name, get_expected_etag(request))[1],
        )


def _save_raw_assertion(
    suite: Suite, raw_assertion: dict[str, Any], replaced_key: str | None = None
) -> None:
    try:
        [assertion] = validate_model(Plan, {"assertions": [raw_assertion]}).assertions
    except ApplicationError as error:
        raise InvalidInputError(
            replace(problem, path=problem.path[2:]) for problem in error.problems
        ) from None
    save_assertion(suite=suite, assertion=assertion, replaced_key=replaced_key)


def _list_named_assertions(suite: Suite) -> list[NamedAssertion]:
    definitions = list_suite_assertions(suite)
    return [
        NamedAssertion(name=name, definition=mask_settings(definition))
        for name, definition in zip(list_assertion_names(definitions), definitions, strict=True)
    ]


def _build_assertion_response(suite: Suite, index: int, status: int = 200) -> Response:
    assertion = _list_named_assertions(suite)[index]
    return build_etag_response(
        assertion, compute_assertion_keys(list_suite_assertions(suite))[index], status
    )


def _find_assertion(suite: Suite, name: str, expected_etag: str | None = None) -> tuple[int, str]:
    """Return the index and key of the assertion `name`, after checking `expected_etag`."""
    definitions = list_suite_assertions(suite)
    if name not in (names := list_assertion_names(definitions)):
        raise NotFoundError(
            f"The suite has no assertion {format_quoted(name)}.", code="assertion_not_found"
        )
    index = names.index(name)
    key = compute_assertion_keys(definitions)[index]
    check_etag(expected_etag, key, "this assertion")
    return index, key


class PromptListView(ApiView):
    @define_operation("prompts_list", PermissionCode.VIEW, query=PageQuery, response=Page[Prompt])
    def get(self, request: Request, suite: str, query: PageQuery) -> Any:
        """List a suite's prompt versions. Newest first."""
        stored_suite = get_suite_or_404(suite)
        versions = stored_suite.prompts.select_related("author")
        return paginate_queryset(
            request,
            query,
            versions,
            lambda version: serialize_prompt(stored_suite, version),
            "-number",
        )

    @define_operation(
        "prompts_create", PermissionCode.EDIT, body=PromptBody, response=Prompt, status=201
    )
    def post(self, request: Request, suite: str, body: PromptBody) -> Prompt:
        """Add a prompt version.

        If a version already has the same text, that version is returned.
        """
        stored_suite, raw_prompt = get_suite_or_404(suite), body.model_dump(exclude={"use"})
        version, _ = create_prompt(
            suite=stored_suite, raw_prompt=raw_prompt, author=self.user, activate=body.use
        )
        return serialize_prompt(stored_suite, version)


class PromptActivateView(ApiView):
    @define_operation("prompts_use", PermissionCode.EDIT, response=Prompt)
    def post(self, request: Request, suite: str, version: int) -> Prompt:
        """Activate a prompt version. New runs of the suite use it."""
        stored_suite = get_suite_or_404(suite)
        prompt_version = get_object_or_404(stored_suite.prompts, number=version)
        set_active_prompt(suite=stored_suite, version=prompt_version)
        return serialize_prompt(stored_suite, prompt_version)


class CaseListView(ApiView):
    @define_operation("cases_list", PermissionCode.VIEW, query=CaseQuery, response=Page[SuiteCase])
    def get(self, request: Request, suite: str, query: CaseQuery) -> Any:
        """List a suite's cases.

        They are in order and not truncated, so a page of long cases may have fewer than `limit`.
        """
        stored_suite = get_suite_or_404(suite)
        case_set = stored_suite.case_set
        start = 0 if query.cursor_key is None else min(query.cursor_key + 1, case_set.count)
        positions = search_cases(case_set, query.q, start, query.limit + 1)
        rows = case_set.cases.filter(build_position_filter(positions[: query.limit]))
        cases, char_count, last_position = [], 0, None
        for stored_case in rows.order_by("position").iterator(chunk_size=10):
            cases.append(dump_stored_case(stored_case))
            char_count, last_position = char_count + len(stored_case.body), stored_case.position
            if char_count > _MAX_PAGE_CHARS:
                break
        page_body = build_page(
            request, cases, last_position if len(cases) < len(positions) else None
        )
        return build_etag_response(page_body, compute_cases_etag(stored_suite))

    @define_operation(
        "cases_create", PermissionCode.EDIT, body=SuiteCase, response=SuiteCase, status=201
    )
    def post(self, request: Request, suite: str, body: SuiteCase) -> Any:
        """Add a case."""
        stored_suite = get_suite_or_404(suite)
        return _build_case_response(
            stored_suite, str(save_case(suite=stored_suite, raw_case=body.root)), 201
        )


class CaseDetailView(ApiView):
    @define_operation("cases_get", PermissionCode.VIEW, response=SuiteCase)
    def get(self, request: Request, suite: str, case: str) -> Any:
        """Read a case."""
        return _build_case_response(get_suite_or_404(suite), case)

    @define_operation(
        "cases_replace",
        PermissionCode.EDIT,
        body=SuiteCase,
        response=SuiteCase,
        parameters=[IF_MATCH],
    )
    def put(self, request: Request, suite: str, case: str, body: SuiteCase) -> Any:
        """Replace a case."""
        stored_suite = get_suite_or_404(suite)
        old_key = _get_case_or_404(stored_suite, case).key
        key = save_case(
            suite=stored_suite,
            raw_case=body.root,
            key=old_key,
            expected_etag=get_expected_etag(request),
        )
        return _build_case_response(stored_suite, key or old_key)

    @define_operation("cases_delete", PermissionCode.EDIT, status=204, parameters=[IF_MATCH])
    def delete(self, request: Request, suite: str, case: str) -> None:
        """Delete a case."""
        stored_suite = get_suite_or_404(suite)
        delete_case(
            suite=stored_suite,
            key=_get_case_or_404(stored_suite, case).key,
            expected_etag=get_expected_etag(request),
        )


class CaseBulkView(ApiView):
    @define_operation(
        "cases_bulk",
        PermissionCode.EDIT,
        body=ManyCases,
        response=ImportedCases,
        parameters=[IF_MATCH],
    )
    def post(self, request: Request, suite: str, body: ManyCases) -> ImportedCases:
        """Add, update or replace many cases. The request is atomic: all are stored, or none."""
        stored_suite = get_suite_or_404(suite)
        return ImportedCases.from_result(
            _import_case_list(stored_suite, body.cases, body.mode, get_expected_etag(request))
        )


class CaseFileView(ApiView):
    parser_classes = [MultiPartParser]
    max_body_bytes = MAX_UPLOAD_BYTES + _FORM_OVERHEAD_BYTES

    @define_operation(
        "cases_download",
        PermissionCode.VIEW,
        query=CaseFileQuery,
        responses={(200, _BINARY_CONTENT_TYPE): OpenApiTypes.BINARY},
    )
    def get(self, request: Request, suite: str, query: CaseFileQuery) -> FileResponse:
        """Download a suite's cases."""
        stored_suite = get_suite_or_404(suite)
        file_name = f"{slugify(stored_suite.name) or 'suite'}-cases.{query.format}"
        return build_download_response(
            file_name,
            lambda stream: export_cases(suite=stored_suite, stream=stream, format=query.format),
            _BINARY_CONTENT_TYPE,
        )

    @define_operation(
        "cases_upload",
        PermissionCode.EDIT,
        response=ImportedCases,
        request=CaseUpload,
        parameters=[IF_MATCH],
    )
    def post(self, request: Request, suite: str) -> ImportedCases:
        """Upload a case file. The request is atomic: all cases are stored, or none."""
        stored_suite = get_suite_or_404(suite)
        form = validate_model(CaseUpload, dict(get_body(request).items()))
        with ensure_upload_on_disk(form.file) as path:
            imported = import_cases(
                suite=stored_suite,
                path=path,
                name=sanitize_text(form.file.name or ""),
                mode=form.mode,
                mapping=form.mapping,
                sheet=form.sheet or None,
                expected_etag=get_expected_etag(request),
            )
        return ImportedCases.from_result(imported)


def _import_case_list(
    suite: Suite, cases: Sequence[Any], mode: ImportMode, expected_etag: str | None = None
) -> ImportResult:
    """Import `cases` as a JSONL file, so that a bulk request and an upload behave identically."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "cases.jsonl")
        with path.open("wb") as file:
            file.writelines(orjson.dumps(case) + b"\n" for case in cases)
        try:
            result = import_cases(
                suite=suite, path=path, name=path.name, mode=mode, expected_etag=expected_etag
            )
        except ApplicationError as error:
            error.problems = [*map(_convert_line_to_index, error.problems)]
            raise
    return replace(result, warnings=[*map(_convert_line_to_index, result.warnings)])


def _convert_line_to_index(problem: Problem) -> Problem:
    """Return `problem` with its JSONL line number replaced by an index into `cases`."""
    prefix = ("cases", problem.line - 1) if problem.line else ()
    return replace(problem, path=(*prefix, *problem.path), file=None, line=None)


def _build_case_response(suite: Suite, key: str, status: int = 200) -> Response:
    stored_case = _get_case_or_404(suite, key)
    return build_etag_response(
        dump_stored_case(stored_case), compute_etag(stored_case.body), status
    )


def _get_case_or_404(suite: Suite, key: str) -> StoredCase:
    if stored_case := find_case(suite, key):
        return stored_case
    raise NotFoundError(f"The suite has no case {format_quoted(key, 200)}.", code="case_not_found")
