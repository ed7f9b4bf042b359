from django.urls import include, path

from evals_project.health import check_health

urlpatterns = [
    path("healthz", check_health, name="healthz"),
    path("api/v1/", include("api.urls")),
    path("", include("accounts.urls")),
    path("", include("dashboard.urls")),
]
