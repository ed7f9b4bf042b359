import pytest

from engine.core.exceptions import InvalidInputError
from suites.credentials import mask_target, unmask_target

STORED_TARGET = {
    "url": "https://app.test/ask?tenant=a&tenant=b",
    "headers": {"X-Team": "search", "Accept": "application/json"},
}


def test_masking_keeps_variable_references_and_non_secret_settings():
    headers = {"Authorization": "Bearer ${TOKEN}", "Accept": "application/json"}
    target = {"url": "${APP}/ask?key=${KEY}", "headers": headers, "body": {"q": "{{input}}"}}
    model = {"model": "a/b", "params": {"max_tokens": 5}, "tools": [{"token": "a word"}]}

    assert mask_target(target) == target
    assert mask_target(model) == model


def test_unmasking_restores_headers_and_repeated_query_parameters():
    masked_target = mask_target(STORED_TARGET)

    assert masked_target == {
        "url": "https://app.test/ask?tenant=${TARGET_TENANT}&tenant=${TARGET_TENANT}",
        "headers": {"X-Team": "${TARGET_X_TEAM}", "Accept": "application/json"},
    }
    assert unmask_target(masked_target, STORED_TARGET) == STORED_TARGET


def test_unmasking_rejects_mask_moved_to_another_header():
    edited_target = mask_target(STORED_TARGET) | {"headers": {"X-Other": "${TARGET_X_TEAM}"}}

    with pytest.raises(InvalidInputError) as raised:
        unmask_target(edited_target, STORED_TARGET)

    [problem] = raised.value.problems
    assert (problem.code, problem.path) == ("masked_value", ("headers", "X-Other"))
