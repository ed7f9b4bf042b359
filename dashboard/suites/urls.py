from django.urls import path

from dashboard.suites import views

_SUITE_PREFIX = "suites/<uuid:pk>"

urlpatterns = [
    path("suites/new", views.create_suite, name="new"),
    path(f"{_SUITE_PREFIX}/settings", views.edit_settings, name="settings"),
    path(f"{_SUITE_PREFIX}/archive", views.archive_suite, {"archived": True}, name="archive"),
    path(f"{_SUITE_PREFIX}/restore", views.archive_suite, {"archived": False}, name="restore"),
    path(f"{_SUITE_PREFIX}/follow", views.follow_file, name="follow"),
    path(f"{_SUITE_PREFIX}/readiness", views.show_readiness, name="readiness"),
    path(f"{_SUITE_PREFIX}/download", views.download_suite, name="download"),
    path(f"{_SUITE_PREFIX}/cases", views.list_cases, name="cases"),
    path(f"{_SUITE_PREFIX}/cases/new", views.create_case, name="case_new"),
    # A case ID may contain any character, so it is passed in the query string.
    path(f"{_SUITE_PREFIX}/cases/edit", views.edit_case, name="case"),
    path(f"{_SUITE_PREFIX}/cases/delete", views.delete_case, name="case_delete"),
    path(f"{_SUITE_PREFIX}/cases/upload", views.upload_cases, name="upload"),
    path(f"{_SUITE_PREFIX}/assertions", views.list_assertions, name="assertions"),
    path(f"{_SUITE_PREFIX}/assertions/new", views.create_assertion, name="assertion_new"),
    path(f"{_SUITE_PREFIX}/assertions/<slug:key>", views.edit_assertion, name="assertion"),
    path(
        f"{_SUITE_PREFIX}/assertions/<slug:key>/delete",
        views.delete_assertion,
        name="assertion_delete",
    ),
    path(f"{_SUITE_PREFIX}/prompts", views.list_prompts, name="prompts"),
    path(f"{_SUITE_PREFIX}/prompts/new", views.create_prompt, name="prompt_new"),
    path(f"{_SUITE_PREFIX}/prompts/<int:number>/use", views.activate_prompt, name="prompt_use"),
]
