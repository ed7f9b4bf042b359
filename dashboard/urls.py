"""One `include` for each area of pages. Paths have no trailing slash."""

from django.urls import include, path

urlpatterns = [
    path("", include("dashboard.overview.urls")),
    path("", include("dashboard.evaluators.urls")),
    path("", include(("dashboard.suites.urls", "suites"))),
    path("", include(("dashboard.policies.urls", "policies"))),
    path("", include(("dashboard.providers.urls", "providers"))),
    path("", include(("dashboard.runs.urls", "runs"))),
    path("", include(("dashboard.compare.urls", "compare"))),
    path("", include(("dashboard.cases.urls", "cases"))),
    path("", include(("dashboard.review.urls", "review"))),
    path("", include(("dashboard.calibration.urls", "calibration"))),
    path("", include(("dashboard.webhooks.urls", "webhooks"))),
]
