from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.numbers import iter_numbers_reversed
from engine.core.spec import UnquotedScalar
from tests.support.assertions import (
    get_definition_problem,
    get_scored_result,
    is_evidence_missing,
    is_passing,
    list_case_codes,
    list_case_problems,
)


def build_numeric_assertion(**options):
    return {"type": "numeric", **options}


def get_last_number(text):
    return next((number.value for number in iter_numbers_reversed(text)), "none")


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It costs $1,234.50.", "1234.5"),
        ("First 3, then 18.", "18"),
        ("A loss of -$5", "-5"),
        ("A loss of $-5", "-5"),
        ("It is −7 °C", "-7"),
        ("x=-4", "-4"),
        ("**-2.5**", "-2.5"),
        ("Result:\n-3", "-3"),
        ("Up 12.5%", "12.5"),
        ("Ages 10-12", "12"),
        ("10–12", "12"),
        ("$10-$12", "12"),
        ("10%-12%", "12"),
        ("(4+1)-2", "2"),
        ("9 - 3", "3"),
        ("Items:\n- 5", "5"),
        ("42 cases of COVID-19", "42"),
        ("7 runs of GPT-4.1, v2.3 and H2O", "7"),
        ("25 m^2", "25"),
        ("8 as of 2024-01-15 at 10:30, on 3/4/2024, in 1.2.3", "8"),
        ("about .5", ".5"),
        ("Well...5", "5"),
        ("That is the end.5 remain", "5"),
        ("1,2,3", "3"),
        ("₹1,23,456", "123456"),
        ("1\u202f234\u202f567", "1234567"),
        (r"\boxed{1{,}200}", "1200"),
        (r"\boxed{-\frac{1}{4}}", "-0.25"),
        ("USD250", "250"),
        ("6.02e23", "602000000000000000000000"),
        ("3/4 of it", "0.75"),
        ("2 1/2 cups", "2.5"),
        ("$5/hour", "5"),
        ("15kg", "15"),
        ("The total is $1.5 Million.", "1500000"),
        ("2 1/2 billion", "2500000000"),
        ("12 500 thousand", "12500000"),
        *(
            (f"{n}million", "18000000")
            for n in ("18", "**18** ", "\\boxed{18} ", "18-", "18\xa0", "18  ")
        ),
        ("It is 18\nMillion others agree", "18"),
        ("3 millionaires", "3"),
        ("Only 4. Million others", "4"),
        ("答案是42。", "42"),
        ("007", "7"),
        ("Step 1: المجموع ١٢٫٥", "12.5"),
        ("手順1の答えは４２．５です", "42.5"),
        ("Итого 12 500 руб.", "12500"),
        ("It is -1 234 567.5.", "-1234567.5"),
        ("About 250 000", "250000"),
        ("100 200 300", "300"),
        ("In 2024 500 left", "500"),
        ("Buy 3 500ml", "500"),
    ],
)
def test_reads_the_last_number(text, number):
    assert get_last_number(text) == Decimal(number)


@pytest.mark.parametrize("text", ["", "No idea.", "COVID-19", "1/0", "²"])
def test_an_answer_with_no_number_fails_even_when_negated(text):
    for negate in (False, True):
        result = get_scored_result(text, build_numeric_assertion(value=19, negate=negate))
        assert not result["passed"]
        assert "no number" in result["reason"]


@pytest.mark.parametrize("text", ["3,5", "1.234,5", "0,005"])
def test_an_ambiguous_comma_is_not_guessed(text):
    result = get_scored_result(text, build_numeric_assertion(min=0))
    assert not result["passed"]
    assert "comma" in result["reason"]


@given(
    st.integers(-(10**14), 10**14).map(lambda cents: Decimal(cents).scaleb(-2)),
    st.sampled_from(["{}", "After 3 tries: {}.", "({})", "**{}**", "1.\n{} in all", "{}, I think"]),
    st.sampled_from(["", "$", "€"]),
    st.sampled_from([",f", "f"]),
)
def test_formatted_amount_round_trips(amount, sentence, currency, style):
    amount_text = f"{'-' if amount < 0 else ''}{currency}{abs(amount):{style}}"
    assert get_last_number(sentence.format(amount_text)) == amount


@given(st.text("0123456789.,-/:e$ %^'x\n", max_size=25))
def test_parsed_numbers_are_finite(text):
    assert all(n.value is None or n.value.is_finite() for n in iter_numbers_reversed(text))


@pytest.mark.parametrize(
    ("output", "options", "expected"),
    [
        ("18.00", {"value": 18}, True),
        ("1000", {"value": "$1,000"}, True),
        ("1.1", {"value": UnquotedScalar("1.10")}, True),
        ("0", {"value": 0}, True),
        ("1", {"value": 0}, False),
        ("0.0000001", {"value": 1e-7}, True),
        ("9007199254740993", {"value": 9007199254740992}, False),
        ("0.4", {"value": 0.1, "tolerance": 0.3}, True),
        ("0.4000000000000000000000000000000001", {"value": 0.1, "tolerance": 0.3}, False),
        ("-101", {"value": -100, "relative_tolerance": 0.01}, True),
        ("-101.1", {"value": -100, "relative_tolerance": 0.01}, False),
        ("30", {"min": 20, "max": 30}, True),
        ("30.01", {"min": 20, "max": 30}, False),
        ("-1", {"min": 0}, False),
        ("1", {"max": 0}, False),
        (" 24\n", {"value": 24, "full_match": True}, True),
        ("It is 24", {"value": 24, "full_match": True}, False),
        ("5", {"value": 6, "negate": True}, True),
    ],
)
def test_compares_exactly(output, options, expected):
    assert is_passing(output, build_numeric_assertion(**options)) is expected


def test_the_reason_gives_both_numbers():
    result = get_scored_result("So $1,250.", build_numeric_assertion(value=1200, tolerance=0.5))
    assert all(number in result["reason"] for number in ("1199.5", "1200.5", "$1,250"))
    assert result["details"] == {"found": "$1,250"}


def test_partial_credit_falls_with_the_relative_error_and_never_rounds_to_a_pass():
    assert (
        get_scored_result("90", build_numeric_assertion(value=100, partial_credit=True))["score"]
        == 90
    )
    assert (
        get_scored_result("900", build_numeric_assertion(value=100, partial_credit=True))["score"]
        == 0
    )
    assert not is_passing(
        str(10**18 + 1), build_numeric_assertion(value=10**18, partial_credit=True)
    )


@pytest.mark.parametrize("digits", [5000, 1_500_000])
def test_huge_numbers_compare_exactly(digits):
    huge = "7" * digits
    assertion = build_numeric_assertion(value="{{expected}}")
    assert is_passing(f"It is {huge}.", assertion, expected=huge)
    result = get_scored_result(huge[:-1] + "8", assertion, expected=huge)
    assert not result["passed"]
    assert len(result["reason"]) < 200


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({}, "exactly_one_required"),
        ({"value": "many"}, "not_number"),
        ({"value": ""}, "not_number"),
        ({"value": "3 or 4"}, "not_number"),
        ({"value": "1,2,3"}, "not_number"),
        ({"value": 1, "min": 0}, "exactly_one_required"),
        ({"min": 2, "max": 1}, "empty_range"),
        ({"min": 2, "tolerance": 1}, "conflicting_fields"),
        ({"value": 1, "tolerance": -1}, "greater_than_equal"),
    ],
)
def test_invalid_definition_is_rejected(options, code):
    assert get_definition_problem(build_numeric_assertion(**options)).code == code


@pytest.mark.parametrize("value", ["2^10", "5k", r"\sqrt{5}", "3,5"])
def test_ambiguous_value_loads_from_stored_plan_but_fails_case_validation(value):
    assert list_case_codes(build_numeric_assertion(value=value)) == ["ambiguous_number"]
    assert is_evidence_missing("5", build_numeric_assertion(value=value))


def test_case_without_number_is_rejected():
    assertion = build_numeric_assertion(value="{{expected}}")
    [problem] = list_case_problems(assertion, expected="N/A")
    assert (problem.code, problem.path) == ("not_number", ("value",))
    assert '"N/A"' in problem.message
    assert is_evidence_missing("5", assertion, expected="N/A")
    inverted = build_numeric_assertion(min="{{n}}", max=1)
    assert list_case_codes(inverted, vars={"n": 2}) == ["empty_range"]


@pytest.mark.parametrize("answer", ["12 500", "١٢٥٠٠"])
def test_full_match_accepts_any_number_notation(answer):
    assert is_passing(answer, build_numeric_assertion(value="12500", full_match=True))
