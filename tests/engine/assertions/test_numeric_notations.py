from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.numbers import find_final_number, find_sole_number
from tests.support.assertions import is_passing, list_case_problems

READABLE = {
    "-5": [
        r"It is -\$5", r"$-\$5$", r"\(-5\)", "-$5$", "-US$5", "-USD 5", "USD -5", "-€ 5", "-CHF5",
        "-**5**", "**-**5", "-*5*", "-`5`", "-_5_", "-<b>5</b>", "&minus;5", "minus 5", "Minus $5",
        "negative 5", "\u20115", "\u20105", "\uff0d5", "x = - 5", "It is − 5", "-(5)", "-₩5",
        "5 degrees below zero", "Es sind minus 5", "Il fait moins 5", "答案是负5", "マイナス5度",
        r"-\boxed{5}", r"\boxed{- 5}", r"\boxed{x = -5}", r"-\mathbf{5}", r"\boxed{\text{-}5}",
        "#### -5\n2 checks", "negative five", "The answer is minus five.", "10*-5", r"$$ -5 $$",
        "-MX$5", "-CN¥5", "-U.S.$5", "-USD $5", "-TRY 5", "-Rp5", "-kr 5", "-₿5", r"-\,5", "-{5}",
        "{-}5", "-~5", "➖5",
    ],
    "5": [
        r"10-\boxed{5}", r"20 minus \boxed{5}", r"Step 2 \boxed{5}", r"\boxed 5 in 2 ways",
        "10 minus 5", "- **5**", "* 5", "Al menos 5", "au moins 5", "**3**-**5**", "The total—5",
        "5m", "5 m", r"$5\text{ m}$", r"$5\,\mathrm{m}^2$", "5 m²", "$5 T-shirt", "$5 more", "5 K",
        "5km", "5 MB", "5千克", r"$5^\circ$", r"5\%", "$3 or $5", r"\(x \approx 5\)", "5!",
        "5x faster", '{"a": {"b": 5}}', r"\frac{10}{2} = 5", r"\sqrt{25} = 5", "sqrt(25) is 5",
        "5 for x_{1}", r"\boxed{5 \text{ a day}}", r"\boxed{\textbf{5}}", r"\boxed{5\,\text{cm}^2}",
        r"\boxed{+5}", r"\boxed{3}, no: \boxed{5} in 2 steps",
        r"\boxed{5}, in the \boxed{} of step 2", r"$\boxed{5}$ (step 2)",
        "\\[\n\\boxed{\n5\n}\n\\]\n2 ways", r"\boxed{2 + 3 = 5}",
        "#### 1. Setup\n#### 2024 results\n##### 3\n#### 4.\nSo 5", "#### 5\n#### 6", "####5\r\n2",
        "#### **5**\n2 ways", "Five.", "There are five apples.",
        "Step 1 is done. The answer is five.", "It is 5, and the remainder is zero.",
        r"\textcolor{red}{5}", "The answer is 5 for each one", "5 half days", "$5 grand total",
        "$5 CR", "2 pens ($5)", r"\Large \boxed{5}", r"x \iff \boxed{5}", r"\boxed{5 pens a day}",
        r"\boxed{5 year-olds}", r"\boxed{5 pieces per box}",
    ],
    "5.5": [
        "5½", "5 ½", r"5\frac{1}{2}", r"5\tfrac12", "5 and a half", "5 and 1/2", "five and a half",
    ],
    "-5.5": ["-5½", "minus\u00a05.5", "x = -\u202f5.5", "minus 5 1/2", r"\boxed{-5\frac{1}{2}}"],
    "0.2": ["⅕", "1⁄5", "1 / 5", r"\frac{-1}{-5}", r"\dfrac{0.5}{2.5}", r"\frac15", "2 × 10⁻¹"],
    "-0.2": [r"\frac{-1}{5}", r"\frac{1}{-5}", r"-\frac{1}{5}", "-⅕", r"-2 \cdot 10^{-1}"],
    "5000000": [
        "$5M", "$5m", "$5 M", "€5MM", "5M USD", "5M€", "5M dollars", "USD 5M", "$5,000k", "5mn",
        "**$5**M", r"\$5\text{M}", r"\$\boxed{5} million", r"\boxed{5 \text{ million}} in 2 years",
        r"5 \times 10^{6}", r"5\times10^6", "5x10^6", "5*10**6", "5 × 10<sup>6</sup>", "5·10⁶",
        "50 hundred thousand", "5 millones", "5 Mio. €", "5 млн", "500万", "5百万円", "500만",
        "50 lakh", r"5\,000\,000", r"5,\!000,\!000", "5_000_000", "five million",
        r"\boxed{5 \times 10^6}", "#### $5M\n2 ways", r"\boxed{5 000 000}", "5 X 10^6",
        "$5**M**", "₹0.5 Cr", "₹50L", "5000 Tsd.",
    ],
    "1000": ["10^3", "10^{ 3 }", "10 times 10^2", "10³", "$1k", "a thousand"],
}  # fmt: skip
UNREADABLE = [
    r"\sqrt{5}", r"\sqrt5", r"\sqrt 5", r"2\sqrt{5}", r"\sqrt[3]{5}", r"\sqrt{x + 5}", "√5", "5√x",
    "sqrt(5)", "the square root of 5", r"5\pi", "5π", "5 pi", "π/5", r"\frac{\pi}{5}",
    r"\frac{5}{x}", r"\frac{\frac{1}{2}}{5}", r"\binom{7}{5}", r"0.\overline{5}", r"\log 5",
    "ln(5)", "5^2", "5²", "2**5", "5^{x}", "(1+5)^2", "e^5", "2^(n+5)", "10^{0.5}", "5 squared",
    "5 tenths", "1/-5", "±5", r"\pm 5", "5 ± 1", "+/-5", "plus or minus 5", "x ≠ 5", r"\unknown{5}",
    "5k", "5 k", "5K", "5M", "5B", "5 mil", "5 billones", "3万5000", "1 million 5 thousand",
    "三分之5", "It is - 5", "It is —5", "5.000.000", "101_5", r"\boxed{\sqrt{5}} in 5 steps",
    r"\boxed{B} of 5", r"\boxed{5x}", r"\boxed{x + 5}", r"\boxed{x > 5}", r"\boxed{5!}",
    r"\boxed{3, 5}", r"\boxed{5i}", r"\boxed{5", "#### 3,5\n5", "#### 5k\n5", "5b", "3 + 5i",
    "5 grand", "5 and a quarter", "0.5\u0305", "The balance is ($5)", "Answer: - 5",
]  # fmt: skip


@pytest.mark.parametrize("expected", READABLE)
def test_a_number_is_read_with_its_sign_and_scale(expected):
    numbers = {text: find_final_number(text) for text in READABLE[expected]}
    assert {
        text: number
        for text, number in numbers.items()
        if not number or number.value != Decimal(expected)
    } == {}


def test_an_unreadable_number_is_not_replaced_by_an_earlier_one():
    numbers = {text: find_final_number(f"Step 5:\n{text}") for text in UNREADABLE}
    assert {
        text: number
        for text, number in numbers.items()
        if number.value is not None or not number.ambiguity
    } == {}


@pytest.mark.parametrize(
    "text", ["No one knows.", "Just a second", "One moment.", "There are thousands."]
)
def test_a_number_word_in_prose_is_not_a_result(text):
    assert find_final_number(text) is None


@pytest.mark.parametrize("negate", [False, True])
def test_an_unreadable_number_fails_negated_or_not(negate):
    assert not is_passing(r"\sqrt{5}", {"type": "numeric", "value": 5, "negate": negate})


@given(
    st.integers(1, 10**7),
    st.sampled_from(["", "-", "−", "minus "]),
    st.sampled_from(["$", r"\$", "US$", "€", "EUR "]),
    st.sampled_from([("", 1), ("k", 10**3), ("M", 10**6), (" billion", 10**9)]),
    st.sampled_from(["%s", "**%s**", r"\(%s\)", r"\boxed{%s} after 3 steps", r"\text{%s}."]),
)
def test_affixes_and_markup_combine(amount, sign, currency, scale, markup):
    text = "In step 2 we get " + markup % f"{sign}{currency}{amount:,}{scale[0]}"
    assert find_final_number(text).value == amount * scale[1] * (-1 if sign else 1)


FRAGMENTS = [
    *"015.,-/^{}()$*_ \n½²万k",
    r"\frac",
    r"\boxed{",
    r"\text{",
    "#### ",
    "10^",
    "one",
    "\\",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_any_text_gives_finite_value_or_ambiguity_reason(text):
    for number in filter(None, (find_final_number(text), find_sole_number(text))):
        assert number.ambiguity if number.value is None else number.value.is_finite()


@pytest.mark.parametrize(
    "expected", ["9 * 2 = 18\n#### 18", r"2 boxes hold \boxed{18}", "eighteen"]
)
def test_expected_value_is_parsed_like_an_answer(expected):
    assertion = {"type": "numeric", "value": "{{expected}}"}
    assert list_case_problems(assertion, expected=expected) == []
    assert is_passing("18", assertion, expected=expected)
    assert not is_passing("2", assertion, expected=expected)


@pytest.mark.parametrize(
    ("output", "value", "expected"),
    [
        ("15 g", "15 kg", False),
        ("€15", "$15", False),
        ("15 cents", "$15", False),
        ("CAD 15", "15 USD", False),
        ("15 °F", "15 degrees Celsius", False),
        ("15 minutes", "15 hours", False),
        (r"\boxed{15} g", "15kg", False),
        ("15 kilograms", "15kg", True),
        ("15 dollars", "US$15", True),
        ("15 pounds", "£15", True),
        ("15 per cent", "15%", True),
        ("15 miles per hour", "15 mph", True),
        ("15 in total", "15 kg", True),
        ("15 kg", "15", True),
    ],
)
def test_units_must_agree_when_both_numbers_have_one(output, value, expected):
    assert is_passing(output, {"type": "numeric", "value": value}) is expected
    assert not is_passing(output, {"type": "numeric", "value": value, "negate": True})
