import re

import pytest

from engine.core.spec import UnquotedScalar
from tests.support.assertions import (
    get_definition_problem,
    get_scored_result,
    get_unscored_status,
    is_evidence_missing,
    is_passing,
    list_case_codes,
    list_case_problems,
)

ANSWER = "Refunds take 30 days.\n"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"value": "30 days"}, True),
        ({"value": "refunds"}, False),
        ({"value": "REFUNDS", "ignore_case": True}, True),
        ({"value": ["30", "days"]}, True),
        ({"value": ["30", "weeks"]}, False),
        ({"value": ["30", "weeks"], "match": "any"}, True),
        ({"value": ["31", "weeks"], "match": "any"}, False),
        ({"value": "Refunds", "position": "start"}, True),
        ({"value": "take", "position": "start"}, False),
        ({"value": "days.", "position": "end"}, False),
        ({"value": "days.", "position": "end", "trim": True}, True),
        ({"value": 30}, True),
    ],
)
def test_contains_and_its_negation(options, expected):
    assert is_passing(ANSWER, {"type": "contains", **options}) is expected
    assert is_passing(ANSWER, {"type": "contains", "negate": True, **options}) is not expected


def test_not_contains_fails_on_any_of_a_list():
    assert is_passing(ANSWER, {"type": "not_contains", "value": ["weeks", "refunds"]})
    result = get_scored_result(ANSWER, {"type": "not_contains", "value": ["weeks", "days"]})
    assert (result["score"], re.findall(r'"(\w+)"', result["reason"])) == (0, ["days"])


def test_list_scores_zero_or_100_without_partial_credit():
    assertion = {"type": "contains", "value": ["30", "days", "take", "weeks"]}
    assert get_scored_result(ANSWER, assertion)["score"] == 0
    result = get_scored_result(ANSWER, assertion | {"partial_credit": True})
    assert (result["score"], result["passed"]) == (75, False)
    assert is_passing(ANSWER, assertion | {"threshold": 75})


def test_sole_placeholder_expands_to_list():
    assertion = {"type": "contains", "value": "{{expected}}"}
    assert is_passing(ANSWER, assertion, expected=[30, "days"])
    assert not is_passing(ANSWER, assertion, expected=[30, "weeks"])


def test_placeholders_are_not_substituted_recursively():
    assertion = {"type": "contains", "value": "<{{a}}>"}
    assert is_passing("<{{b}}>", assertion, vars={"a": "{{b}}", "b": "x"})


@pytest.mark.parametrize("raw_value", ["No", "010", "1.10", "true"])
@pytest.mark.parametrize("type_name", ["exact_match", "contains", "regex"])
def test_unquoted_scalars_keep_their_source_text(type_name, raw_value):
    assert (
        f'"{raw_value}"'
        in get_scored_result(raw_value, {"type": type_name, "value": UnquotedScalar(raw_value)})[
            "reason"
        ]
    )
    assert is_passing(
        raw_value,
        {
            "type": type_name,
            "value": UnquotedScalar(raw_value),
            "ignore_case": UnquotedScalar("false"),
        },
    )


@pytest.mark.parametrize("kind", ["contains", "not_contains"])
class TestEmptySearchValue:
    @pytest.mark.parametrize("value", ["", [], ["a", ""], None])
    def test_empty_value_is_rejected(self, kind, value):
        problem = get_definition_problem({"type": kind, "value": value})
        assert (problem.code, problem.path) == ("null" if value is None else "empty", ("value",))

    @pytest.mark.parametrize("expected", ["", " ", [], ["a", ""]])
    def test_blank_variable_is_rejected(self, kind, expected):
        assertion = {"type": kind, "value": "{{expected}}"}
        assert list_case_codes(assertion, expected=expected) == ["blank_value"]
        assert is_evidence_missing(ANSWER, assertion, expected=expected)

    def test_zero_and_line_break_are_not_blank(self, kind):
        assert list_case_problems({"type": kind, "value": "{{expected}}"}, expected=0) == []
        assert list_case_problems({"type": kind, "value": "\n"}) == []


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        ("Paris", {"value": "Paris"}, True),
        ("Paris\n", {"value": "Paris"}, False),
        ("Paris\n", {"value": " Paris", "trim": True}, True),
        ("STRASSE", {"value": "Straße", "ignore_case": True}, True),
        ("paris", {"value": "Paris"}, False),
        ("Paname", {"value": ["Paris", "Paname"]}, True),
        ("", {"value": ""}, True),
        ("x", {"value": ""}, False),
    ],
)
def test_exact_match_compares_according_to_options(output, options, expected):
    assert is_passing(output, {"type": "exact_match", **options}) is expected


def test_exact_match_reason_reports_invisible_difference():
    assert "`trim`" in get_scored_result("a\n", {"type": "exact_match", "value": "a"})["reason"]
    reason = get_scored_result("x" * 500 + "b", {"type": "exact_match", "value": "x" * 500 + "a"})[
        "reason"
    ]
    assert re.search(r'501\b.*"a".*"b"', reason)


def test_edit_similarity_is_one_minus_edit_ratio():
    assertion = {"type": "edit_similarity", "value": "sitting"}
    result = get_scored_result(" kitten ", assertion)
    assert (result["score"], result["passed"]) == (pytest.approx(400 / 7), False)
    assert is_passing("kitten", assertion | {"threshold": 57})
    assert is_passing("kitten", assertion | {"max_distance": 3})
    assert not is_passing("sittin", assertion | {"max_distance": 0})
    assert is_passing("kitten", assertion | {"negate": True})
    assert not is_passing("sittin", assertion | {"negate": True})
    assert get_scored_result("", {"type": "edit_similarity", "value": ""})["score"] == 100


def test_edit_similarity_rejects_oversized_texts():
    assertion = {"type": "edit_similarity", "value": "ab" * 100_000}
    assert get_unscored_status("ba" * 100_000, assertion) == ("error", "too_large")


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        (" four\n", {"max": 4}, True),
        ("fives", {"max": 4}, False),
        ("🙂🙂", {"min": 2, "max": 2}, True),
        ("", {"max": 0}, True),
        ("x", {"max": 0}, False),
        ("one  two\nthree", {"unit": "words", "min": 3, "max": 3}, True),
        ("x" * 7, {"min_ratio": 0.07}, True),
        ("x" * 6, {"min_ratio": 0.07}, False),
        ("x" * 29, {"max_ratio": 0.29}, True),
        ("x" * 30, {"max_ratio": 0.29}, False),
        ("x" * 30, {"max_ratio": 4, "max": 29}, False),
    ],
)
def test_length_bounds_are_inclusive(output, options, expected):
    assert is_passing(output, {"type": "length", **options}, expected="y" * 100) is expected


@pytest.mark.parametrize("options", [{}, {"min": 0}, {"min_ratio": 0}, {"min": 3, "max": 2}])
def test_length_rejects_trivial_or_impossible_limits(options):
    code = "empty_range" if "max" in options else "always_passes"
    assert get_definition_problem({"type": "length", **options}).code == code


def test_a_length_ratio_needs_a_reference():
    assertion = {"type": "length", "max_ratio": 2}
    assert list_case_codes(assertion) == ["missing_expected"]
    assert list_case_problems({"type": "length", "max": 2}) == []
    assert is_evidence_missing("text", assertion, expected=" ")


def test_each_chinese_or_japanese_character_counts_as_a_word():
    assertion = {"type": "length", "unit": "words", "max": 5}

    result = get_scored_result("退款需要 3 天，请用 PayPal。", assertion)

    assert (result["passed"], result["details"]) == (False, {"length": 9})


def test_list_cell_expands_to_its_items():
    assertion = {"type": "not_contains", "value": "{{banned}}"}

    assert not is_passing("Try Acme", assertion, vars={"banned": '["Acme", "Globex"]'})
    assert is_passing("Step 1", assertion, vars={"banned": "[1]"})
