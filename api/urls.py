"""The routes under /api/v1/."""

from django.urls import path

from api import schema
from api.base import ApiView
from api.views import policies, remote, reviews, runs, settings, suites

app_name = "api"
_SUITE, _RUN = "suites/<str:suite>/", "runs/<str:run>/"

# A case ID is free text, so no other route may be nested under `cases/` or `results/`.
_ROUTES: dict[str, tuple[str, type[ApiView]]] = {
    "suites": ("suites/", suites.SuiteListView),
    "suite": (_SUITE, suites.SuiteDetailView),
    "readiness": (f"{_SUITE}readiness/", suites.SuiteReadinessView),
    "suite_file": (f"{_SUITE}file/", suites.SuiteFileView),
    "assertions": (f"{_SUITE}assertions/", suites.AssertionListView),
    "assertion": (f"{_SUITE}assertions/<path:name>/", suites.AssertionDetailView),
    "cases": (f"{_SUITE}cases/", suites.CaseListView),
    "case": (f"{_SUITE}cases/<path:case>/", suites.CaseDetailView),
    "bulk_cases": (f"{_SUITE}bulk-cases/", suites.CaseBulkView),
    "case_file": (f"{_SUITE}case-file/", suites.CaseFileView),
    "prompts": (f"{_SUITE}prompts/", suites.PromptListView),
    "prompt_use": (f"{_SUITE}prompts/<int:version>/use/", suites.PromptActivateView),
    "recusal": (f"{_SUITE}recusal/", reviews.RecusalCreateView),
    "policies": (f"{_SUITE}policies/", policies.PolicyListView),
    "latest_policy": (f"{_SUITE}policies/latest/", policies.PolicyLatestView),
    "backtest": (f"{_SUITE}policies/backtest/", policies.PolicyBacktestView),
    "policy": (f"{_SUITE}policies/<int:version>/", policies.PolicyDetailView),
    "validate_policy": ("policies/validate/", policies.PolicyValidateView),
    "runs": ("runs/", runs.RunListView),
    "estimate": ("estimates/", runs.RunEstimateView),
    "run": (_RUN, runs.RunDetailView),
    "gate_history": (f"{_RUN}history/", runs.GateHistoryView),
    "results": (f"{_RUN}results/", runs.ResultListView),
    "result": (f"{_RUN}results/<path:case>/", runs.ResultDetailView),
    "export": (f"{_RUN}export/", runs.RunExportView),
    "compare": (f"{_RUN}compare/", runs.RunCompareView),
    "evaluate_policy": (f"{_RUN}evaluate/", policies.PolicyEvaluateView),
    "cancel": (f"{_RUN}cancel/", runs.RunCancelView),
    "resume": (f"{_RUN}resume/", runs.RunResumeView),
    "retry": (f"{_RUN}retry/", runs.RunRetryView),
    "regrade": (f"{_RUN}regrade/", runs.RunRegradeView),
    "pin": (f"{_RUN}pin/", runs.RunPinView),
    "reviews": (f"{_RUN}reviews/", reviews.ReviewListView),
    "review": (f"{_RUN}reviews/<int:review>/", reviews.ReviewDetailView),
    "queue": (f"{_RUN}queue/", reviews.ReviewQueueView),
    "overrides": (f"{_RUN}overrides/", reviews.OverrideCreateView),
    "regression": (f"{_RUN}regression-cases/", reviews.RegressionCaseCreateView),
    "evaluator_settings": ("evaluators/settings/", settings.EvaluatorSettingsView),
    "live_test": ("evaluators/test/", settings.EvaluatorTestView),
    "connections": ("connections/", settings.ConnectionListView),
    "providers": ("providers/", settings.ProviderListView),
    "provider": ("providers/<str:name>/", settings.ProviderDetailView),
    "provider_test": ("providers/<str:name>/test/", settings.ProviderTestView),
    "targets": ("targets/", settings.TargetListView),
    "target": ("targets/<str:name>/", settings.TargetDetailView),
    "target_test": ("targets/<str:name>/test/", settings.TargetTestView),
    "me": ("me/", settings.TokenDetailView),
    "remote_page": ("remote/uploads/<uuid:upload>/<int:page>/", remote.RemoteUploadView),
    "remote_images": ("remote/images/", remote.RemoteImagesView),
    "remote_runs": ("remote/runs/", remote.RemoteStartView),
    "remote_run": (f"remote/{_RUN}", remote.RemoteProgressView),
    "remote_resume": (f"remote/{_RUN}resume/", remote.RemoteResumeView),
    "remote_answers": (f"remote/{_RUN}answers/", remote.RemoteAnswersView),
}
urlpatterns = [
    path("schema/", schema.show_schema, name="schema"),
    path("docs/", schema.show_docs, name="docs"),
    *(path(route, view.as_view(), name=name) for name, (route, view) in _ROUTES.items()),
]
