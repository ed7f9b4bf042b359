import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.text import normalize_text
from tests.support.assertions import get_scored_result, is_evidence_missing, is_passing

PLAIN = 'I can\'t check-in at the "café" in 30 days'
TYPOGRAPHIC = "I can’t check\u2011in at the “cafe\u0301” in 30\u202fda\u00adys"


@pytest.mark.parametrize(("output", "value"), [(PLAIN, TYPOGRAPHIC), (TYPOGRAPHIC, PLAIN)])
@pytest.mark.parametrize(
    "assertion",
    [
        {"type": "contains", "value": "{{text}}"},
        {"type": "not_contains", "value": "{{text}}", "negate": True},
        {"type": "exact_match", "value": "{{text}}"},
        {"type": "edit_similarity", "value": "{{text}}", "max_distance": 0},
        {"type": "regex", "value": "^{{text}}$"},
        {"type": "json_field", "field": "a", "expected": "{{text}}"},
        {"type": "json_deep_compare", "expected": {"a": "{{text}}"}},
    ],
    ids=lambda assertion: assertion["type"],
)
def test_equivalent_text_is_equal_unless_normalize_is_false(assertion, output, value):
    if "json" in assertion["type"]:
        output = json.dumps({"a": output})
    assert is_passing(output, assertion, vars={"text": value})
    assert not is_passing(output, assertion | {"normalize": False}, vars={"text": value})


@given(st.text("e\u0301\u200b\u00ad’\u2000 -\u2011é", max_size=8))
def test_normalization_is_idempotent(text):
    assert normalize_text(normalize_text(text)) == normalize_text(text)


@pytest.mark.parametrize("value", ["—", "–", "’", "\u00a0", "\u200b"])
def test_forbidden_typographic_character_matches_only_itself(value):
    for assertion in ({"type": "not_contains"}, {"type": "regex", "negate": True}):
        assert is_passing(PLAIN, assertion | {"value": value})
        assert not is_passing(PLAIN + value, assertion | {"value": value})


@pytest.mark.parametrize("pattern", [r"[^\x00-\x7Fé]", "[^ -~é]", "[“”]", r"\u2019", r"\p{Pi}"])
def test_a_pattern_that_selects_code_points_reads_the_raw_answer(pattern):
    assert is_passing("“can’t”", {"type": "regex", "value": pattern})
    assert not is_passing(PLAIN, {"type": "regex", "value": pattern})


@pytest.mark.parametrize("pattern", ["^(?!.*can't)", "^(?!.*can’t)", r"^(?!\p{L} can't)"])
def test_a_negative_lookahead_sees_equivalent_text(pattern):
    assert not is_passing(TYPOGRAPHIC, {"type": "regex", "value": pattern})


def test_json_escapes_and_leading_space_do_not_hide_banned_text():
    assert not is_passing(
        json.dumps({"a": "密码 can’t"}), {"type": "not_contains", "value": "密码 can't"}
    )
    assert not is_passing(
        "\nAs an AI", {"type": "not_contains", "value": "As", "position": "start"}
    )


def test_curly_quotes_do_not_make_json():
    assert not is_passing("{“a”: 1}", {"type": "valid_json"})


@pytest.mark.parametrize("output", ['"{\\"error\\": 1}"', '[{"error": 1}]', "null", "7"])
def test_json_of_another_shape_fails_a_negative_check(output):
    assert not is_passing(output, {"type": "json_field", "field": "error", "negate": True})
    assert not is_passing(output, {"type": "json_field", "field": "error", "expected": None})
    assert not is_passing(
        output, {"type": "json_deep_compare", "expected": {"error": 1}, "negate": True}
    )


def test_length_counts_composed_characters():
    assert get_scored_result("cafe\u0301", {"type": "length", "max": 4})["details"] == {"length": 4}


@pytest.mark.parametrize("text", ["วันนี้อากาศดีมากฉันจึงออกไป", "ມື້ນີ້ອາກາດດີຫຼາຍ", "ថ្ងៃនេះអាកាសធាតុល្អណាស់"])
def test_an_unspaced_script_gets_a_verdict_only_if_every_word_count_agrees(text):
    assertion = {"type": "length", "unit": "words"}
    assert is_evidence_missing(text, assertion | {"max": 2})
    assert is_evidence_missing("one two three", assertion | {"max_ratio": 1}, expected=text)
    assert is_passing(text, assertion | {"min": 1, "max": 80})
    assert not is_passing(text, assertion | {"min": 80})
