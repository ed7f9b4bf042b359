import pytest
from django.urls import reverse

from suites.models import RegisteredProvider
from tests.support.suites import submit_form


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "bedrock", "region": "us-east-1", "profile": "work", "sign_in": True},
        {"kind": "vertex", "project": "p", "sign_in": False},
        {"kind": "openai", "api": "chat", "headers": {"X-Team": "a", "X-Token": "${TOKEN}"}},
    ],
)
def test_unchanged_save_keeps_connection_settings(as_admin, settings):
    provider = RegisteredProvider.objects.create(name="own", settings=settings)

    submit_form(as_admin, reverse("providers:edit", args=[provider.pk]), {"limits-concurrency": 2})

    provider.refresh_from_db()
    assert provider.settings == settings | {"limits": {"concurrency": 2}}
