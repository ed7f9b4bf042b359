import pytest

from engine.core.text import is_blank
from tests.support.assertions import is_passing


@pytest.mark.parametrize("text", ["\u2800", "\u3164", "\u2063", "\u202a\u202c", " \ufe0f"])
def test_invisible_characters_are_blank(text):
    assert is_blank(text) and not is_blank(f"{text}a")


def test_a_class_of_both_apostrophes_keeps_normalization():
    assertion = {"type": "regex", "value": "can['\u2019]t in 30 days"}

    assert is_passing("I can\u2019t in 30\u202fdays", assertion)
    assert not is_passing("I can't", {"type": "regex", "value": "can[\u2018\u2019]t"})


@pytest.mark.parametrize(
    ("cell", "output", "expected"),
    [("[1234]", "PIN 1234", False), ('["Acme", NaN]', "Acme", False), ("[1]", "1 day", True)],
)
def test_a_list_cell_forbids_its_items(cell, output, expected):
    assert (
        is_passing(output, {"type": "not_contains", "value": "{{expected}}"}, expected=cell)
        is expected
    )
