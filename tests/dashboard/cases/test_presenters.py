"""Unit tests for the presenters of the case page."""

import re
from html import unescape

from hypothesis import given
from hypothesis import strategies as st

from dashboard.cases.presenters import (
    DIFF_WINDOW_CHARS,
    MAX_CLAIMS,
    ResultRow,
    build_heat_map,
    compare_output,
    locate_case,
)
from dashboard.markup import render_excerpt
from engine.claims.claim import VERDICT_SCORES
from engine.core.answers import Answer
from engine.plan import Case

HIGHLIGHT_MARKUP_PATTERN = re.compile(r'<span class="sr-only">.*?</span>|</?mark[^>]*>')
SPAN_RANGES = st.tuples(st.integers(0, 2999), st.integers(1, 300))


@given(st.integers(0, 3000), st.lists(SPAN_RANGES, max_size=5), st.integers(0, 1000))
def test_excerpt_accounts_for_every_character_and_keeps_every_span(
    length, span_ranges, head_length
):
    text = ("<b>&😀 x" * 500)[:length]
    spans = [
        {"start": start, "end": min(start + size, length), "status": "warning"}
        for start, size in span_ranges
        if start < length
    ]

    html = render_excerpt(
        text, spans, head_length=head_length, render_gap=lambda count: "\0" * count
    )

    assert "<b>" not in html
    rendered = unescape(HIGHLIGHT_MARKUP_PATTERN.sub("", html))
    assert all(actual in (expected, "\0") for actual, expected in zip(rendered, text, strict=True))
    for start, end in [(0, head_length), *((span["start"], span["end"]) for span in spans)]:
        assert rendered[start:end] == text[start:end]


def build_test_heat_map(*claims):
    defaults = {"text": "c", "confidence": 1, "chunk": None, "evidence_start": None}
    claim_records = [
        defaults | {"start": start, "end": end, "verdict": verdict}
        for start, end, verdict in claims
    ]
    result = {"type": "claim_pipeline", "details": {"claims": claim_records}}
    return build_heat_map(ResultRow(result, None, Case(id="c"), Answer("x" * 40), "r"))


CLAIMS = st.tuples(st.integers(0, 20), st.integers(1, 20), st.sampled_from(list(VERDICT_SCORES)))


@given(st.lists(CLAIMS, min_size=1, max_size=6))
def test_each_character_shows_the_worst_verdict_among_its_claims(examples):
    claims = [(start, start + size, verdict) for start, size, verdict in examples]

    claim_map = build_test_heat_map(*claims)

    for index in range(40):
        verdicts = sorted(
            (verdict for start, end, verdict in claims if start <= index < end),
            key=VERDICT_SCORES.get,
        )
        statuses = [
            span["status"] for span in claim_map.spans if span["start"] <= index < span["end"]
        ]
        assert statuses == verdicts[:1]
    assert all(claim.links for claim in claim_map.claims)


def test_claim_limit_keeps_contradicted_claim():
    claim_map = build_test_heat_map(*[(None, None, "supported")] * 500, (0, 5, "contradicted"))

    assert (len(claim_map.claims), claim_map.omitted_count) == (MAX_CLAIMS, 501 - MAX_CLAIMS)
    assert [claim.number for claim in claim_map.claims if claim.is_selected] == [501]
    assert dict(claim_map.legend)["supported"] == 500


def test_json_comparison_ignores_formatting_and_key_order():
    assert compare_output({"a": 1, "b": [2]}, '```json\n{"b":[2],"a":1}\n```').is_equal
    assert not compare_output({"a": 1}, '{"a": "1"}').is_equal
    assert not compare_output("1.10", "1.1").is_equal
    assert not compare_output({"a": 1}, "[" * 100_000).is_json


def test_long_diff_starts_near_first_difference():
    prefix = "word " * 700_000

    comparison = compare_output(prefix + "thirty days" + prefix[:50_000], prefix + "sixty days")

    assert "thirty days" in comparison.expected
    assert comparison.output.endswith("sixty days")
    assert len(comparison.expected) == DIFF_WINDOW_CHARS


def test_unlisted_case_has_neighbours():
    in_suite_order = locate_case(5, [2, 7, 9], in_suite_order=True)
    in_ranked_order = locate_case(5, [9, 2, 7], in_suite_order=False)

    assert (in_suite_order.is_listed, in_suite_order.previous, in_suite_order.next) == (False, 2, 7)
    assert (in_ranked_order.is_listed, in_ranked_order.previous, in_ranked_order.next) == (
        False,
        None,
        9,
    )
    assert locate_case(5, [], in_suite_order=True).next is None
