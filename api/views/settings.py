"""Endpoints for server settings: providers, HTTP targets, evaluators and token identity.

Provider keys are write-only.
"""

from importlib.metadata import version
from typing import Any

from django.shortcuts import get_object_or_404
from rest_framework.request import Request
from rest_framework.response import Response

from accounts.permissions import PermissionCode, Role
from api.base import (
    IF_MATCH,
    ApiView,
    build_etag_response,
    define_operation,
    get_body,
    get_expected_etag,
    merge_patch,
)
from api.pagination import paginate_queryset
from api.serializers.base import Page, PageQuery
from api.serializers.settings import (
    Choosable,
    ConnectionResult,
    DefaultsChanges,
    EvaluatorDefaults,
    Identity,
    ModelTest,
    NewProvider,
    NewTarget,
    NewTrial,
    ProviderChanges,
    ProviderEntry,
    TargetConnectionResult,
    TargetEntry,
    TargetTest,
    TrialResult,
    serialize_connection_result,
    serialize_evaluator_defaults,
    serialize_provider,
    serialize_target,
    serialize_target_connection_result,
)
from engine.core.exceptions import NotFoundError
from engine.core.text import format_quoted
from engine.targets.http import HttpTarget
from runs.models import EvaluatorSettings
from runs.plans import save_evaluator_settings
from runs.preflight.probes import check_provider_connection, check_target_connection, try_assertion
from suites.credentials import unmask_provider, unmask_target
from suites.models import RegisteredProvider, RegisteredTarget
from suites.services import registry
from suites.validators import list_provider_names

_ADMIN = PermissionCode.ADMINISTER


class EvaluatorSettingsView(ApiView):
    @define_operation("evaluators_settings", PermissionCode.VIEW, response=EvaluatorDefaults)
    def get(self, request: Request) -> EvaluatorDefaults:
        """Read the default evaluator settings. A suite's own settings take precedence."""
        return serialize_evaluator_defaults(EvaluatorSettings.load())

    @define_operation("evaluators_update", _ADMIN, body=DefaultsChanges, response=EvaluatorDefaults)
    def patch(self, request: Request, body: DefaultsChanges) -> EvaluatorDefaults:
        """Update the default evaluator settings. They apply to new runs."""
        current = EvaluatorSettings.load()
        values = {name: getattr(current, name) if value is None else value for name, value in body}
        if "judge" in body.model_fields_set:
            values["judge"] = body.judge or ""
        return serialize_evaluator_defaults(save_evaluator_settings(**values))


class EvaluatorTestView(ApiView):
    @define_operation("evaluators_test", PermissionCode.EDIT, body=NewTrial, response=TrialResult)
    def post(self, request: Request, body: NewTrial) -> TrialResult:
        """Test one assertion on one answer.

        It calls the judge, if there is one, and stores nothing.
        """
        probe = try_assertion(assertion=body.assertion, case=get_body(request)["case"])
        return TrialResult(result=probe.result, findings=probe.grade.findings)


class TokenDetailView(ApiView):
    @define_operation("token_get", PermissionCode.VIEW, response=Identity)
    def get(self, request: Request) -> Identity:
        """Check the token.

        Returns its name, as recorded in history, its role and the server's version.
        """
        user = self.user
        return Identity(name=user.username, role=Role(user.role), version=version("evalworks"))


class ConnectionListView(ApiView):
    @define_operation("providers_names", PermissionCode.EDIT, response=Choosable)
    def get(self, request: Request) -> Choosable:
        """List the names of the providers and targets that a suite or a run may use."""
        targets = RegisteredTarget.objects.values_list("name", flat=True)
        return Choosable(providers=list_provider_names({}), targets=list(targets))


class ProviderListView(ApiView):
    @define_operation("providers_list", _ADMIN, query=PageQuery, response=Page[ProviderEntry])
    def get(self, request: Request, query: PageQuery) -> Any:
        """List registered providers."""
        return paginate_queryset(
            request, query, RegisteredProvider.objects.all(), serialize_provider, "pk"
        )

    @define_operation(
        "providers_create", _ADMIN, body=NewProvider, response=ProviderEntry, status=201
    )
    def post(self, request: Request, body: NewProvider) -> Any:
        """Register a provider."""
        return _build_entry_response(
            _save_provider(RegisteredProvider(name=body.name), body, None), 201
        )


class ProviderDetailView(ApiView):
    @define_operation("providers_get", _ADMIN, response=ProviderEntry)
    def get(self, request: Request, name: str) -> Any:
        """Read a provider."""
        return _build_entry_response(get_object_or_404(RegisteredProvider, name=name))

    @define_operation(
        "providers_update",
        _ADMIN,
        body=ProviderChanges,
        response=ProviderEntry,
        parameters=[IF_MATCH],
    )
    def patch(self, request: Request, name: str, body: ProviderChanges) -> Any:
        """Update a provider. Omitted fields are unchanged."""
        entry = get_object_or_404(RegisteredProvider, name=name)
        # The changes are merged into `entry`, so the save must fail if it has changed since this
        # read.
        expected_etag = get_expected_etag(request) or registry.compute_entry_etag(entry)
        return _build_entry_response(_save_provider(entry, body, expected_etag))

    @define_operation("providers_delete", _ADMIN, status=204)
    def delete(self, request: Request, name: str) -> None:
        """Delete a provider and its key."""
        registry.delete_provider(provider=get_object_or_404(RegisteredProvider, name=name))


class ProviderTestView(ApiView):
    @define_operation("providers_test", _ADMIN, body=ModelTest, response=ConnectionResult)
    def post(self, request: Request, name: str, body: ModelTest) -> Any:
        """Test a provider with one real call."""
        if name not in list_provider_names({}):
            raise NotFoundError(
                f"There is no provider {format_quoted(name)}.", code="provider_not_found"
            )
        return serialize_connection_result(
            check_provider_connection(provider=name, model=body.model)
        )


class TargetListView(ApiView):
    @define_operation("targets_list", _ADMIN, query=PageQuery, response=Page[TargetEntry])
    def get(self, request: Request, query: PageQuery) -> Any:
        """List registered targets."""
        return paginate_queryset(
            request, query, RegisteredTarget.objects.all(), serialize_target, "pk"
        )

    @define_operation("targets_create", _ADMIN, body=NewTarget, response=TargetEntry, status=201)
    def post(self, request: Request, body: NewTarget) -> Response:
        """Register an HTTP target."""
        entry = RegisteredTarget(name=body.name)
        registry.save_target(target=entry, settings=get_body(request)["settings"])
        return _build_entry_response(entry, 201)


class TargetDetailView(ApiView):
    @define_operation("targets_get", _ADMIN, response=TargetEntry)
    def get(self, request: Request, name: str) -> Response:
        """Read a target."""
        return _build_entry_response(get_object_or_404(RegisteredTarget, name=name))

    @define_operation(
        "targets_replace", _ADMIN, body=HttpTarget, response=TargetEntry, parameters=[IF_MATCH]
    )
    def put(self, request: Request, name: str, body: HttpTarget) -> Response:
        """Replace a target's settings. The change applies to every suite that uses it."""
        entry = get_object_or_404(RegisteredTarget, name=name)
        settings = unmask_target(get_body(request), entry.settings)
        registry.save_target(
            target=entry, settings=settings, expected_etag=get_expected_etag(request)
        )
        return _build_entry_response(entry)

    @define_operation("targets_delete", _ADMIN, status=204)
    def delete(self, request: Request, name: str) -> None:
        """Delete a target that no suite uses."""
        registry.delete_target(target=get_object_or_404(RegisteredTarget, name=name))


class TargetTestView(ApiView):
    @define_operation("targets_test", _ADMIN, body=TargetTest, response=TargetConnectionResult)
    def post(self, request: Request, name: str, body: TargetTest) -> Any:
        """Test a target with one real call, and propose the settings that read its reply.

        If the application rejects the default body, up to five more calls look for one that it
        accepts. Nothing is stored.
        """
        entry = get_object_or_404(RegisteredTarget, name=name)
        result = check_target_connection(settings=entry.settings, question=body.question)
        return serialize_target_connection_result(result)


def _save_provider(
    entry: RegisteredProvider, body: ProviderChanges, expected_etag: str | None
) -> RegisteredProvider:
    changes = body.model_dump(mode="json", exclude_unset=True, exclude={"name", "key"})
    # A dump omits empty settings, but here an empty value removes the stored one.
    changes |= {
        name: getattr(body, name) for name in body.model_fields_set - {"name", "key", *changes}
    }
    key = (body.key or "") if "key" in body.model_fields_set else None
    stored_settings = entry.settings or {}
    settings = stored_settings | unmask_provider(entry.name, changes, stored_settings)
    if "limits" in changes:
        settings["limits"] = merge_patch(stored_settings.get("limits"), changes["limits"])
    registry.save_provider(provider=entry, settings=settings, key=key, expected_etag=expected_etag)
    return entry


def _build_entry_response(
    entry: RegisteredProvider | RegisteredTarget, status: int = 200
) -> Response:
    data = (
        serialize_provider(entry)
        if isinstance(entry, RegisteredProvider)
        else serialize_target(entry)
    )
    return build_etag_response(data, registry.compute_entry_etag(entry), status)
