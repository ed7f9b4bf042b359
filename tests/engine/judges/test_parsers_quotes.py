import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.judges.parsers import QuoteLocator

TEXT = "😀 İzmir:  we’ll refund\n\nit — in 30 days, not 60."


@pytest.mark.parametrize(
    ("quotation", "expected"),
    [
        ("30 days", "30 days"),
        ("We'll refund it - in", "we’ll refund\n\nit — in"),
        ('"...in 30 days."', "in 30 days"),
        ("izmir: we’ll", "İzmir:  we’ll"),
    ],
)
def test_a_quotation_is_found_despite_case_spacing_and_typography(quotation, expected):
    start, end = QuoteLocator(TEXT).locate_quote(quotation)

    assert TEXT[start:end] == expected


@pytest.mark.parametrize("quotation", ["", " ", "...", "in 60 days", "refund … 30 days"])
def test_other_words_are_not_found(quotation):
    assert QuoteLocator(TEXT).locate_quote(quotation) is None


@given(st.text(), st.text(), st.lists(st.text("abÉ😀", min_size=1), min_size=1))
def test_a_span_covers_the_quoted_words_whatever_surrounds_them(before, after, words):
    text = before + " \n ".join(words) + after

    start, end = QuoteLocator(text).locate_quote(" ".join(words).upper())

    assert text[start:end].lower().split() == [word.lower() for word in words]
