import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.json_values import parse_cell, parse_list_cell, resolve_names
from tests.support.assertions import (
    is_evidence_missing,
    is_passing,
    list_case_codes,
)

SERIALIZERS = [
    json.dumps,
    repr,
    lambda items: str(np.array(items)),
    lambda items: repr(np.array(items)),
    lambda items: repr(np.array(items, dtype=object)),
    lambda items: repr(list(np.array(items))),
]
TEXTS = st.lists(st.text("ab '\"\\\n,[]é\u200b.", max_size=30), min_size=1, max_size=8)


@given(TEXTS | st.lists(st.integers(-999, 999), min_size=1), st.sampled_from(SERIALIZERS))
def test_serialized_list_round_trips(items, serialize):
    assert parse_cell(serialize(items)) == items


@pytest.mark.parametrize(
    ("cell", "items"),
    [("('a', 'b')", ["a", "b"]), ("{'b', 'a'}", ["a", "b"]), ("['a', nan, None]", ["a"])],
)
def test_tuples_and_sets_parse_as_lists_without_nulls(cell, items):
    assert parse_list_cell(cell) == items


@pytest.mark.parametrize(
    "cell",
    ["[draft]", "(1, 2)", "[0, 1)", "[10-12]", "[1,000]", "[...]", "['a'] or ['b']", "[open('x')]"],
)
def test_other_bracketed_text_is_not_a_list(cell):
    assert parse_cell(cell) == cell


def test_deep_nesting_is_not_a_list():
    assert parse_list_cell("['a', " * 5000 + "]" * 5000) is None


@pytest.mark.parametrize("type_name", ["not_contains", "exact_match", "regex", "edit_similarity"])
def test_abbreviated_array_is_rejected(type_name):
    assertion, cell = {"type": type_name, "value": "{{expected}}"}, str(np.arange(2000))
    assert list_case_codes(assertion, expected=cell) == ["abbreviated_list"]
    assert is_evidence_missing("500", assertion, expected=cell)


@pytest.mark.parametrize("type_name", ["exact_match", "regex", "edit_similarity"])
@pytest.mark.parametrize("cell", [["New York", "NYC"], "['New York' 'NYC']"])
def test_items_are_alternatives(type_name, cell):
    assertion = {"type": type_name, "value": "{{expected}}"}
    assert is_passing("NYC", assertion, expected=cell)
    assert not is_passing("NYC", assertion | {"negate": True}, expected=cell)
    assert not is_passing("Boston", assertion, expected=cell)


def test_exact_match_accepts_entire_list_in_any_serialization():
    assertion = {"type": "exact_match", "value": "{{expected}}"}
    assert is_passing('["a","b"]', assertion, expected="['a' 'b']")
    assert not is_passing('["b","a"]', assertion, expected="['a' 'b']")
    assert not is_passing("", assertion, expected=["a", ""])


def test_not_contains_forbids_each_number_of_a_list():
    assert not is_passing(
        "Pin 55", {"type": "not_contains", "value": "{{expected}}"}, expected="[41 55]"
    )


def test_json_checks_read_a_pandas_cell():
    field = {"type": "json_field", "field": "a", "expected": "{{expected}}"}
    deep = {"type": "json_deep_compare", "expected": "{{expected}}"}
    assert is_passing('{"a": ["x", true]}', field, expected="['x', True]")
    assert is_passing('{"a": ["x", true]}', deep, expected="{'a': ['x', True]}")


@pytest.mark.parametrize("cell", ["['a' 'a' 'b']", "[a, a, b]", "'a'; 'a'; 'b'", ["a", "a", "b"]])
def test_name_lists_keep_duplicates(cell):
    assert resolve_names("{{tools}}", {"tools": cell}) == ["a", "a", "b"]
