"""Pages offer only the actions that can succeed."""

import pytest
from django.urls import reverse

from suites.services.suites import archive_suite
from tests.support.suites import MODEL_TARGET, build_suite_url, create_stored_suite


@pytest.mark.parametrize("page", ["case_new", "prompt_new", "upload"])
def test_archived_suite_forms_link_to_restore(as_editor, page):
    suite = create_stored_suite("a", target=MODEL_TARGET)
    restore_url = build_suite_url("settings", suite) + "#archive"
    assert restore_url not in as_editor.get(build_suite_url(page, suite)).text

    archive_suite(suite=suite)

    assert restore_url in as_editor.get(build_suite_url(page, suite)).text


def test_last_admin_is_not_offered_deactivation(as_admin, user_factory):
    action = reverse("accounts:deactivate", args=[as_admin.user.pk])

    assert action not in as_admin.get(reverse("accounts:people")).text
    user_factory("admin", "second")
    assert action in as_admin.get(reverse("accounts:people")).text
