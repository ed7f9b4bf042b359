from django.urls import path

from dashboard.policies import views

urlpatterns = [
    path("suites/<uuid:pk>/policy", views.edit_policy, name="manage"),
    path("suites/<uuid:pk>/policy/check", views.check_policy_draft, name="check"),
]
