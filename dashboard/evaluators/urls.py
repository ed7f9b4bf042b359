from django.urls import path

from dashboard.evaluators import views

urlpatterns = [
    path("evaluators", views.show_evaluators, name="evaluators"),
    path("evaluators/fields", views.show_assertion_fields, name="evaluator_fields"),
    path("evaluators/defaults", views.update_defaults, name="evaluator_defaults"),
]
