import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.patterns import compile_pattern, escape_pattern, is_always_matching, search_pattern
from tests.support.assertions import (
    get_definition_problem,
    get_unscored_status,
    is_evidence_missing,
    is_passing,
    list_case_codes,
    list_case_problems,
)


def build_regex_assertion(value, **options):
    return {"type": "regex", "value": value, **options}


@pytest.mark.parametrize(
    ("assertion", "output", "expected"),
    [
        (build_regex_assertion("(?i)^yes$"), "YES", True),
        (build_regex_assertion("(?m)^b$"), "a\nb", True),
        (build_regex_assertion("^b$"), "a\nb", False),
        (build_regex_assertion("yes", ignore_case=True), "Oh YES", True),
        (build_regex_assertion(r"\d+", full_match=True), "12 ", False),
        (build_regex_assertion(r"\d*", full_match=True), "12", True),
        (build_regex_assertion(r"^\p{Lu}"), "Élan", True),
        (build_regex_assertion("secret", negate=True), "a secret", False),
        (build_regex_assertion("^(?!.*secret)"), "a secret", False),
        (build_regex_assertion("^$"), "", True),
        (build_regex_assertion(r"^(?:[0-9a-f]{4}-){2}$"), "00ff-12ab-", True),
    ],
)
def test_pattern_matches_according_to_options(assertion, output, expected):
    assert is_passing(output, assertion) is expected


def test_a_variable_is_literal_text():
    assertion = build_regex_assertion(r"^Total: {{expected}}$")
    assert is_passing("Total: $1.50 (net)", assertion, expected="$1.50 (net)")
    assert not is_passing("Total: 1x50", assertion, expected="1.50")
    assert is_passing("aaa", build_regex_assertion("^a{{{n}}}$"), vars={"n": 3})


@given(st.text(max_size=20))
def test_any_text_matches_itself_as_a_literal(text):
    assert search_pattern(f"(?x){escape_pattern(text)}", text, full_match=True)


@pytest.mark.parametrize(
    ("pattern", "code"),
    [
        ("(", "invalid_pattern"),
        ("({{name}}", "invalid_pattern"),
        ("", "always_passes"),
        (".*", "always_passes"),
        ("(?i)yes|no|", "always_passes"),
        ("a" * 4097, "too_long"),
        ("(a{9999}){9999}", "pattern_too_large"),
        ("(?:" * 40 + "a" + ")+" * 40, "pattern_too_large"),
        ("(" * 2000 + "a" + ")" * 2000, "too_deep"),
    ],
    ids=lambda text: text[:16],
)
def test_invalid_pattern_is_rejected(pattern, code):
    assert get_definition_problem(build_regex_assertion(pattern)).code == code


def test_blank_variable_is_rejected_only_if_pattern_matches_everything():
    [problem] = list_case_problems(build_regex_assertion(r"\b{{expected}}\b"), expected="")
    assert problem.code == "blank_value"
    assert "{{expected}}" in problem.message
    assert is_evidence_missing("any text", build_regex_assertion("{{expected}}"), expected="")
    assert list_case_problems(build_regex_assertion("^Hello{{expected}}$"), expected="") == []


def test_a_variable_cannot_take_a_pattern_past_the_limits():
    assertion = build_regex_assertion("a{{{n}}}")
    assert list_case_codes(assertion, vars={"n": 10**9}) == ["pattern_too_large"]


@pytest.mark.parametrize("negate", [False, True])
def test_catastrophic_backtracking_times_out(negate, monkeypatch):
    monkeypatch.setattr("engine.core.patterns.TIMEOUT_SECONDS", 0.01)
    assert get_unscored_status(
        "a" * 80 + "!", build_regex_assertion("(a|aa)+$", negate=negate)
    ) == ("error", "timeout")


def test_a_long_answer_is_searched_to_its_end():
    assert is_passing("word " * 790_000 + "42", build_regex_assertion(r"\d+$"))


FRAGMENTS = [
    "a",
    "b",
    ".",
    "*",
    "+",
    "?",
    "|",
    "(",
    ")",
    "(?:",
    "(?!",
    "(?<!",
    "^",
    "$",
    r"\b",
    "{2}",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join), st.text("ab \n", max_size=5))
def test_pattern_reported_as_universal_matches_any_text(pattern, text):
    try:
        compile_pattern(pattern)
    except ValueError:
        return
    assert not is_always_matching(pattern) or search_pattern(pattern, text)
