"""A provider's headers and cloud settings in the API."""

import pytest

from suites.models import RegisteredProvider
from tests.support.api import get_problem_codes


def test_headers_are_masked_restored_and_removable(admin):
    headers = {"X-Team": "hush", "X-Token": "${TOKEN}"}
    body = {"name": "gw", "kind": "bedrock", "region": "us-east-1", "headers": headers}

    masked_headers = admin.post("providers/", body, 201).json()["headers"]
    admin.patch("providers/gw/", {"headers": masked_headers | {"X-New": "1"}}, 200)
    stored_headers = RegisteredProvider.objects.get().settings["headers"]
    admin.patch("providers/gw/", {"headers": {}, "region": None}, 200)

    assert masked_headers == {"X-Team": "${PROVIDER_GW_X_TEAM}", "X-Token": "${TOKEN}"}
    assert stored_headers == headers | {"X-New": "1"}
    assert RegisteredProvider.objects.get().settings == {"kind": "bedrock"}


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"headers": {"Authorization": "Bearer hush"}}, "literal_credential"),
        ({"project": "p"}, "not_applicable"),
        ({"sign_in": True, "key": "hush"}, "conflicting_fields"),
    ],
)
def test_invalid_settings_are_rejected(admin, settings, code):
    response = admin.post("providers/", {"name": "azure", **settings}, 400)

    assert list(get_problem_codes(response).values()) == [code]
    assert "hush" not in response.text
