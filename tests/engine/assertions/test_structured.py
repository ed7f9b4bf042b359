import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.json_values import compare_leaves, is_json_equal
from engine.core.jsonpath import parse_path, resolve_path
from engine.core.spec import UnquotedScalar
from tests.support.assertions import (
    get_definition_problem,
    get_scored_result,
    is_evidence_missing,
    is_passing,
    list_case_codes,
)

DOCUMENT = {"n": 2, "s": "2", "ok": True, "no": None, "parts": [{"id": "a"}, 1], "v1.2": {"0": 5}}
OUTPUT = json.dumps(DOCUMENT)


def build_field_assertion(path, **options):
    return {"type": "json_field", "field": path, **options}


def build_deep_compare_assertion(expected, **options):
    return {"type": "json_deep_compare", "expected": expected, **options}


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("parts.0.id", "a"),
        ("parts[0].id", "a"),
        ("$.parts[-1]", 1),
        ('["v1.2"].0', 5),
        ("no", None),
        ("$", DOCUMENT),
    ],
)
def test_path_lookup_returns_value(path, value):
    assert resolve_path(DOCUMENT, path) == value


@pytest.mark.parametrize("path", ["x", "parts.2", "parts.id", "s.0", "no.x", "parts." + "9" * 5000])
def test_lookup_of_missing_path_raises_lookup_error(path):
    with pytest.raises(LookupError):
        resolve_path(DOCUMENT, path)


@pytest.mark.parametrize("path", ["", "a..b", "a.", "a[", "a[*]", "a[0]b"])
def test_malformed_path_is_rejected(path):
    assert get_definition_problem(build_field_assertion(path)).code == "invalid_path"


def test_a_key_may_start_with_a_dollar():
    assert parse_path("$ref.a b") == ("$ref", "a b")


@pytest.mark.parametrize(
    ("path", "expected", "should_pass"),
    [
        ("n", 2, True),
        ("n", 2.0, True),
        ("n", UnquotedScalar("2"), True),
        ("n", "2", False),
        ("s", 2, False),
        ("ok", 1, False),
        ("ok", True, True),
        ("parts.1", True, False),
        ("parts", [{"id": "a"}, True], False),
        ("parts", [{"id": "a"}, 1], True),
        ("no", None, True),
        ("absent", None, True),
        ("n", None, False),
        ("absent", 0, False),
    ],
)
def test_field_equality_is_typed(path, expected, should_pass):
    assert is_passing(OUTPUT, build_field_assertion(path, expected=expected)) is should_pass


def test_field_without_expected_value_must_exist():
    assert is_passing(OUTPUT, build_field_assertion("no"))
    assert not is_passing(OUTPUT, build_field_assertion("absent"))
    assert is_passing(OUTPUT, build_field_assertion("absent", negate=True))


@pytest.mark.parametrize(
    ("cell", "value", "should_pass"),
    [
        ("2", 2, True),
        ("2", "2", True),
        ("2", 3, False),
        ("1", True, False),
        ("TRUE", True, True),
        ("true", 1, False),
        ("007", 7, False),
        ("1.10", 1.1, True),
        ("1.10", "1.1", False),
        ("null", None, True),
        ('["a"]', ["a"], True),
        (["a", 1], ["a", 1], True),
        (str(10**30 + 1), 10**30, False),
    ],
)
def test_cell_value_matches_any_equivalent_json_type(cell, value, should_pass):
    output = json.dumps({"x": value})
    assert (
        is_passing(output, build_field_assertion("x", expected="{{n}}"), vars={"n": cell})
        is should_pass
    )
    assert (
        is_passing(output, build_deep_compare_assertion({"x": "{{n}}"}), vars={"n": cell})
        is should_pass
    )


@pytest.mark.parametrize(
    "output",
    [
        '```json\n{"a": 1}\n```',
        ' ```\r\n{"a": 1}\r\n```\n',
        '```JSON {"a": 1}```',
        '```{"a":\n1}```',
    ],
)
def test_code_fences_are_accepted_unless_disabled(output):
    assert is_passing(output, build_field_assertion("a", expected=1))
    assert not is_passing(output, {"type": "valid_json", "allow_fences": False})


@pytest.mark.parametrize(
    "output", ["Sure!", '{"a": NaN}', '{"a": 1} ok', "[" * 100_000, "```"], ids=lambda t: t[:12]
)
def test_an_answer_that_is_not_json_fails(output):
    for assertion in (
        build_field_assertion("a", expected=None),
        build_deep_compare_assertion({"a": 1}),
    ):
        assert not is_passing(output, assertion)
        assert not is_passing(output, assertion | {"negate": True})
    assert "not JSON" in get_scored_result(output, {"type": "valid_json"})["reason"]
    assert is_passing(output, {"type": "valid_json", "negate": True})


def test_escapes_in_an_answer_do_not_reach_the_stored_result():
    output = r'{"a": "\ud800\u0000", "\ud800\u0000": 1}'
    schema = {"type": "json_schema", "schema": {"additionalProperties": {"type": "null"}}}
    for assertion in (
        build_field_assertion("a", expected=1),
        build_deep_compare_assertion({"a": 1}, allow_extra=False),
        schema,
    ):
        result = get_scored_result(output, assertion)
        details = [*result["details"].get("mismatches", ()), *result["details"].get("errors", ())]
        assert b"\0" not in " ".join([result["reason"], *details]).encode()


def test_deep_compare_scores_ratio_of_matching_leaves():
    expected = {"n": 2, "parts": [{"id": "a"}, True]}
    result = get_scored_result(OUTPUT, build_deep_compare_assertion(expected))
    assert (result["score"], result["passed"]) == (66.7, False)
    assert (result["details"]["matched"], result["details"]["total"]) == (2, 3)
    assert re.search(r"2\b.*\b3\b.*true.*parts\[1\].*\b1\b", result["reason"])
    assert is_passing(OUTPUT, build_deep_compare_assertion(expected, threshold=66.7))


@pytest.mark.parametrize(
    ("output", "assertion", "score"),
    [
        ("[2, 1]", build_deep_compare_assertion([1, 2]), 0),
        ("[1, 2, 3]", build_deep_compare_assertion([1, 2]), 100),
        ("[1, 2, 3, 4]", build_deep_compare_assertion([1, 2], allow_extra=False), 50),
        ('{"a": [1]}', build_deep_compare_assertion({"a": []}), 0),
        ('{"a": 1}', build_deep_compare_assertion({}), 0),
        ("{}", build_deep_compare_assertion({"a": None}), 0),
        ('{"0": 1}', build_deep_compare_assertion([1]), 0),
        ("null", build_deep_compare_assertion(None), 100),
    ],
)
def test_deep_compare_edge_cases(output, assertion, score):
    assert get_scored_result(output, assertion)["score"] == score


def test_one_wrong_leaf_in_thousands_does_not_round_to_a_pass():
    assert not is_passing(json.dumps([0] * 4999 + [1]), build_deep_compare_assertion([0] * 5000))


@pytest.mark.parametrize("expected", [{"n": 2}, '{"n": 2}', '```json\n{"n": 2}\n```'])
def test_deep_compare_takes_json_text_or_a_structure(expected):
    assert is_passing(OUTPUT, build_deep_compare_assertion(expected))
    assert is_passing(OUTPUT, build_deep_compare_assertion("{{expected}}"), expected=expected)
    assert not is_passing(
        '{"n": "2"}', build_deep_compare_assertion("{{expected}}"), expected=expected
    )


def test_placeholders_inside_json_text():
    assert is_passing(
        r'{"a": "x\"y"}', build_deep_compare_assertion('{"a": "{{v}}"}'), vars={"v": 'x"y'}
    )
    assert is_passing('{"a": 2}', build_deep_compare_assertion('{"a": {{v}} }'), vars={"v": 2})


def test_non_json_expected_value_is_rejected():
    assert get_definition_problem(build_deep_compare_assertion("{n: 2}")).code == "invalid_json"
    templated = build_deep_compare_assertion("{{expected}}")
    assert list_case_codes(templated, expected="{n: 2}") == ["invalid_json"]
    assert is_evidence_missing(OUTPUT, build_deep_compare_assertion("{{expected}}"), expected="")


VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, "", "1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(VALUES, VALUES)
def test_equality_agrees_with_the_json_text_and_with_the_leaves(first, second):
    for other in (first, second):
        equal = json.dumps(first, sort_keys=True) == json.dumps(other, sort_keys=True)
        assert is_json_equal(first, other) is equal
        compare_leaves(first, other, True, mismatches := [])
        assert (not mismatches) is equal
