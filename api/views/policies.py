"""Endpoints for policy versions, and for evaluating a definition without storing it."""

from typing import Any

from django.shortcuts import get_object_or_404
from rest_framework.request import Request

from accounts.permissions import PermissionCode
from api.base import ApiView, define_operation
from api.lookups import get_run_or_404, get_suite_or_404
from api.pagination import paginate_queryset
from api.serializers.base import Page, PageQuery, serialize_problem
from api.serializers.policies import (
    Backtest,
    BacktestedRun,
    NewPolicy,
    Policy,
    PolicyCheck,
    PolicyDraft,
    PolicyResult,
    serialize_policy,
)
from engine.core.exceptions import NotFoundError, add_path_prefix
from policies.gate import evaluate_policy
from policies.services import create_policy_version, get_active_policy
from policies.validators import find_policy_problems
from runs.gates.evidence import build_run_evidence
from runs.gates.services import load_run_aggregate, run_backtest
from suites.services.base import check_not_archived


class PolicyListView(ApiView):
    @define_operation("policies_list", PermissionCode.VIEW, query=PageQuery, response=Page[Policy])
    def get(self, request: Request, suite: str, query: PageQuery) -> Any:
        """List a suite's policy versions. Newest first."""
        versions = get_suite_or_404(suite).policies.select_related("author")
        return paginate_queryset(request, query, versions, serialize_policy, "-number")

    @define_operation(
        "policies_create", PermissionCode.EDIT, body=NewPolicy, response=Policy, status=201
    )
    def post(self, request: Request, suite: str, body: NewPolicy) -> Any:
        """Create a policy version.

        It becomes active immediately, and existing runs keep their version. If the definition
        equals the active version's, that version is returned.
        """
        stored_suite = get_suite_or_404(suite)
        # Outside `add_path_prefix`, because this error is not about `definition`.
        check_not_archived(stored_suite)
        with add_path_prefix("definition"):
            return serialize_policy(
                create_policy_version(suite=stored_suite, author=self.user, **dict(body))
            )


class PolicyLatestView(ApiView):
    @define_operation("policies_latest", PermissionCode.VIEW, response=Policy)
    def get(self, request: Request, suite: str) -> Any:
        """Read the active policy."""
        if version := get_active_policy(get_suite_or_404(suite)):
            return serialize_policy(version)
        raise NotFoundError("The suite has no policy.", code="policy_not_found")


class PolicyDetailView(ApiView):
    @define_operation("policies_get", PermissionCode.VIEW, response=Policy)
    def get(self, request: Request, suite: str, version: int) -> Any:
        """Read a policy version."""
        return serialize_policy(get_object_or_404(get_suite_or_404(suite).policies, number=version))


class PolicyValidateView(ApiView):
    @define_operation(
        "policies_validate", PermissionCode.VIEW, body=PolicyDraft, response=PolicyCheck
    )
    def post(self, request: Request, body: PolicyDraft) -> Any:
        """Validate a policy definition."""
        problems = [*map(serialize_problem, find_policy_problems(body.definition))]
        return {"valid": not problems, "problems": problems}


class PolicyEvaluateView(ApiView):
    @define_operation(
        "policies_evaluate", PermissionCode.VIEW, body=PolicyDraft, response=PolicyResult
    )
    def post(self, request: Request, run: str, body: PolicyDraft) -> Any:
        """Evaluate a policy definition on a run.

        Guards do not apply, and the run does not change.
        """
        stored_run = get_run_or_404(run)
        evidence = build_run_evidence(
            stored_run, load_run_aggregate(stored_run), pair_on_demand=True
        )
        return evaluate_policy(body.definition, evidence)


class PolicyBacktestView(ApiView):
    @define_operation("policies_backtest", PermissionCode.VIEW, body=PolicyDraft, response=Backtest)
    def post(self, request: Request, suite: str, body: PolicyDraft) -> Backtest:
        """Backtest a policy definition on the suite's latest full runs."""
        stored_suite = get_suite_or_404(suite)
        with add_path_prefix("definition"):
            results = run_backtest(suite=stored_suite, definition=body.definition)
        return Backtest(
            results=[
                BacktestedRun(
                    run=result.run.key, status=result.run.status, would_be=result.gate["status"]
                )
                for result in results
            ]
        )
