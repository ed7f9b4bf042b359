"""The validation, stored JSON and digest of a case."""

import json

import pytest

from engine.core.spec import validate_model
from engine.plan import Case
from tests.support.case_files import capture_problems


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"input": "q", "turns": [{"user": "q"}]}, "conflicting_fields"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "last_message_not_user"),
    ],
)
def test_invalid_input_fields_are_rejected(fields, code):
    [problem] = capture_problems(validate_model, Case, {"id": "a", **fields})

    assert problem.code == code


def test_digest_equals_digest_of_earlier_releases():
    case = Case(id="a", turns=[{"user": "é"}], vars={"b": 1}, context=[{"text": "c"}], expected=2)

    assert case.compute_digest() == "32eb4fc3ba802f9f"


def test_stored_case_keeps_its_key_order_and_normalizes_spans():
    fields = {
        "id": "a",
        "turns": [{"user": "q", "assertions": []}],
        "expected": "e",
        "assertions": [],
        "output": "o",
        "trace": {"spans": [{"tool": "find"}]},
        "cost_usd": 1,
    }

    stored = json.loads(validate_model(Case, fields).to_json())

    assert list(stored) == list(fields)
    assert stored["trace"]["spans"][0]["tool_name"] == "find"
