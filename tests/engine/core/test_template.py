"""Rendering and listing of placeholders."""

from hypothesis import given
from hypothesis import strategies as st

from engine.core.template import (
    get_sole_placeholder,
    iter_placeholders,
    render_json,
    render_template,
)

TEMPLATE_SYNTAX_TEXT = st.lists(
    st.sampled_from(["{{b}}", "{{a}}", "{# x {% y", '"', "\\1", "\n", "}}"])
).map("".join)


@given(TEMPLATE_SYNTAX_TEXT, TEMPLATE_SYNTAX_TEXT)
def test_variable_values_are_rendered_literally(a, b):
    variables = {"a": a, "b": b}
    assert render_template("Q: {{a}} {{ b }}", variables) == f"Q: {a} {b}"
    assert render_json({"m": ["{{a}}", 1]}, variables) == {"m": [a, 1]}


@given(st.lists(st.sampled_from(["{", "}", "{{", "}}", "a", " ", "-"]), max_size=10).map("".join))
def test_listed_placeholders_match_rendered_placeholders(template):
    names = list(iter_placeholders(template))
    rendered = render_template(template, dict.fromkeys(names, "X"))
    assert rendered.count("X") == len(names)
    assert (get_sole_placeholder(template) is not None) == (rendered == "X")
    assert names or rendered == template
