import re
from datetime import timedelta
from html import unescape
from itertools import takewhile
from operator import eq

import pytest
from django.core.paginator import Paginator
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st

from dashboard import markup
from tests.support.templates import render_template
from tests.support.web import extract_text

SCRIPT = '"><script>alert(1)</script>'
TEXTS = st.text("ab <&\n😀.", max_size=30)


def strip_markup(html):
    return unescape(re.sub(r'<span class="sr-only">.*?</span>|<[^>]*>', "", html))


def extract_links(html):
    return [unescape(href) for href in re.findall(r'href="([^"]*)"', html)]


@pytest.mark.parametrize(
    "name", ["number", "percent", "score", "cost", "duration", "relative_time", "status", "badge"]
)
@pytest.mark.parametrize("context", [{"x": None}, {}], ids=["null", "missing"])
def test_missing_value_renders_as_not_measured(name, context):
    assert extract_text(render_template("{{ x|" + name + " }}", **context)) == "—not measured"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("number", 0, "0"),
        ("number", 1234567, "1,234,567"),
        ("number", 0.001, "0.001"),
        ("percent", 0, "0%"),
        ("percent", 1, "100%"),
        ("percent", 2 / 3, "66.7%"),
        ("percent", 0.99999, ">99.9%"),
        ("percent", 0.00001, "<0.1%"),
        ("percent:2", 0.9496, "94.96%"),
        ("percent:0", 0.5, "50%"),
        ("score", 0, "0"),
        ("score", 80, "80"),
        ("score", float("nan"), "—not measured"),
        ("cost", 0, "$0.00"),
        ("cost", 0.5, "$0.50"),
        ("cost", 0.04123, "$0.0412"),
        ("cost", 0.00000015, "$0.000000150"),
        ("cost", 1234.567, "$1,234.57"),
        ("cost", -2, "-$2.00"),
        ("duration", 0, "0 ms"),
        ("duration", 0.2, "<1 ms"),
        ("duration", 999.6, "1 s"),
        ("duration", 1240, "1.24 s"),
        ("duration", 59_990, "1 min"),
        ("duration", 3_720_000, "1 h 2 min"),
        ("status", "timed_out", "Timed out"),
    ],
)
def test_metric_filters_format_values(name, value, expected):
    assert extract_text(render_template("{{ x|" + name + " }}", x=value)) == expected


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(5, "just now"), (125, "2 min ago"), (90_000, "1 d ago"), (-7 * 86400, "in 7 d")],
)
def test_relative_time_filter_formats_relative_time(seconds, expected):
    assert (
        extract_text(
            render_template("{{ x|relative_time }}", x=timezone.now() - timedelta(seconds=seconds))
        )
        == expected
    )


def test_stat_and_rule_distinguish_zero_from_none():
    source = '{% stat "A" x %}{% rule "passed" "B" x "" %}{% endrule %}'

    assert render_template(source, x=None).count("not measured") == 2
    assert render_template(source, x=0).count("<strong>0</strong>") == 2


@pytest.mark.parametrize(
    "source",
    [
        "{{ x|status }}{{ 'failed'|badge:x }}{{ x|label }}",
        "{{ x|format_message }}",
        "{% diff x 'other' x x %}{% diff x x %}{% diff x None %}",
        "{% stat x x note=x %}",
        "{% gate x x summary=x %}{% rule x x x x %}{{ x }}{% endrule %}{% endgate %}",
        "{% empty_state x %}{{ x }}{% endempty_state %}",
        "{% action x x confirm=x %}",
        "{% chip x 'status' x status=x %}{% tab x x %}{% search_box x %}",
    ],
)
def test_components_escape_html(source):
    html = render_template(source, f"/?q={SCRIPT}&{SCRIPT}={SCRIPT}", x=SCRIPT)

    assert "<script" not in html
    assert "&lt;" in html


@given(TEXTS, st.lists(st.tuples(st.integers(-2, 35), st.integers(-2, 35)), max_size=5))
def test_highlight_preserves_text_for_any_spans(text, bounds):
    spans = [{"start": start, "end": end, "status": "supported"} for start, end in bounds]

    assert strip_markup(markup.highlight_spans(text, spans)) == text


def test_critical_finding_takes_precedence_over_overlapping_claim():
    finding = {"start": 2, "end": 6, "severity": "critical", "kind": "card"}
    claims = [{"start": 3, "end": 9, "status": "supported"}, {"start": None, "end": None}]

    html = markup.highlight_spans("😀 4111 ok", [finding, *claims])

    assert "".join(re.findall(r'"critical"[^>]*>([^<]*)', html)) == "4111"
    assert extract_text(html) == "😀 4111 (Critical: card) ok (Supported)"


@given(TEXTS, TEXTS)
def test_diff_preserves_texts_and_marks_only_differences(old, new):
    old_html, new_html = markup.render_diff(old, new)

    assert (strip_markup(old_html), strip_markup(new_html)) == (old, new)
    assert ("<del>" in old_html or "<ins>" in new_html) == (old != new)


def test_diff_compares_words_or_lines_by_length():
    assert markup.render_diff("in 30 days.", "in 60 days.") == (
        "in <del>30</del> days.",
        "in <ins>60</ins> days.",
    )
    lines = "".join(f"this is line {n}\n" for n in range(1500))
    assert (
        markup.render_diff(f"a\n{lines}b", f"c\n{lines}d")[1]
        == f"<ins>c\n</ins>{lines}<ins>d</ins>"
    )


def test_chips_toggle_one_filter_keep_the_others_and_return_to_page_one():
    source = '{% chip "All" "s" %}{% chip "F" "s" "failed" %}{% chip "P" "s" "passed" count=0 %}'

    html = render_template(source, "/runs?s=failed&q=a%26b&page=3")

    assert extract_links(html) == ["/runs?q=a%26b", "/runs?q=a%26b", "/runs?q=a%26b&s=passed"]
    assert re.findall(r'aria-current="true">(\w+)', html) == ["F"]
    assert extract_text(html).endswith("P 0")


def test_search_and_paging_keep_the_filters():
    url, page = "/runs?s=failed&q=a&page=2", Paginator(range(5000), 50).page(2)

    search, pager = (
        render_template('{% search_box "Find" %}', url),
        render_template("{% pager p %}", url, p=page),
    )

    assert re.findall(r'name="(\w+)" value="(\w+)"', search) == [("s", "failed"), ("q", "a")]
    assert extract_text(pager) == "51–100 of 5,000 Previous 1 2 3 … 100 Next"
    assert extract_links(pager)[-1] == "?s=failed&q=a&page=3"


def test_bar_leaves_unfinished_cases_empty():
    html = render_template("{% bar total=8 passed=4 failed=2 error=0 %}")

    assert re.findall(r'x="([\d.]+)%" width="([\d.]+)%', html) == [
        ("0.000", "50.000"),
        ("50.000", "25.000"),
    ]
    assert extract_text(html) == "4 passed, 2 failed"
    assert extract_text(render_template("{% bar passed=0 %}")) == "not measured"


def test_menu_lists_only_permitted_pages(as_viewer, as_admin):
    assert "/settings/people" in extract_links(as_admin.get("/settings/password").text)
    assert "/settings/people" not in extract_links(as_viewer.get("/settings/password").text)


def test_highlight_escapes_span_attributes():
    spans = [{"start": 1, "end": 9, "status": SCRIPT, "label": SCRIPT, "href": SCRIPT}]

    assert "<script" not in markup.highlight_spans(SCRIPT, spans)


@pytest.mark.parametrize(
    ("message", "html"),
    [
        ("Set `judge: <a>`.", "Set <code>judge: &lt;a&gt;</code>."),
        ("Remove the ``` lines, ```.", "Remove the ``` lines, ```."),
        (
            'Found "a "`b`" --max-cost": see `trim`.',
            "Found &quot;a &quot;`b`&quot; --max-cost&quot;: see <code>trim</code>.",
        ),
    ],
)
def test_format_message_renders_code_only_outside_quotes(message, html):
    assert markup.format_message(message) == html


@given(TEXTS, TEXTS, TEXTS)
def test_common_prefix_ends_at_first_difference(prefix, a, b):
    assert markup.find_common_prefix_length(prefix + a, prefix + b) == len(prefix) + len(
        list(takewhile(bool, map(eq, a, b, strict=False)))
    )
