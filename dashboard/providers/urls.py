from django.urls import path

from dashboard.providers import views

_PREFIX = "settings/providers"

urlpatterns = [
    path(_PREFIX, views.list_providers, name="list"),
    path(f"{_PREFIX}/new", views.edit_provider, name="new"),
    path(f"{_PREFIX}/<int:pk>", views.edit_provider, name="edit"),
    path(f"{_PREFIX}/<int:pk>/delete", views.delete_provider, name="delete"),
    path(f"{_PREFIX}/test/<str:name>", views.check_provider, name="test"),
    path(f"{_PREFIX}/test-model", views.check_suite_model, name="model_test"),
    path(f"{_PREFIX}/targets/new", views.edit_target, name="target_new"),
    path(f"{_PREFIX}/targets/<int:pk>", views.edit_target, name="target_edit"),
    path(f"{_PREFIX}/targets/<int:pk>/delete", views.delete_target, name="target_delete"),
    path(f"{_PREFIX}/targets/<int:pk>/test", views.check_target, name="target_test"),
]
