"""HTML for highlights, excerpts and diffs of untrusted text. All text is escaped here."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe

# A word or punctuation character, with its leading whitespace.
_TOKEN_PATTERN = re.compile(r"\s*(?:\w+|\S|\Z)")
# SequenceMatcher is quadratic, so longer texts are compared by line, and then as one block.
_MAX_DIFF_TOKENS = 2000

# Code in backticks, or quoted text. Quoted text may contain quotes, so the match is greedy.
_CODE_OR_QUOTE_PATTERN = re.compile(r'((?<!`)`[^`\n]+`(?!`)|"(?s:.*)")')

NOT_MEASURED = mark_safe(
    '<span class="not-measured" title="Not measured"><span aria-hidden="true">—</span>'
    '<span class="sr-only">not measured</span></span>'
)
STATUS_LABELS = {"acceptable_with_caveats": "Acceptable, with caveats", "ok": "OK"}

# The number of characters kept on each side of a span.
_EXCERPT_MARGIN_CHARS = 240
_MAX_SPAN_CHARS = 2000
_DIFF_CONTEXT_CHARS = 200


def format_label(status: str) -> str:
    return STATUS_LABELS.get(status) or status.replace("_", " ").capitalize()


def format_message(message: object) -> SafeString:
    """Render `message` as HTML, with backticked text as code unless it is inside quotes."""
    parts = _CODE_OR_QUOTE_PATTERN.split(str(message))
    parts[::2] = map(escape, parts[::2])
    parts[1::2] = map(_render_code_or_quote, parts[1::2])
    return mark_safe("".join(parts))


def _render_code_or_quote(text: str) -> str:
    if text.startswith('"'):
        return escape(text)
    return format_html("<code>{}</code>", text[1:-1])


def highlight_spans(text: str, spans: Iterable[Mapping[str, Any]]) -> SafeString:
    """Wrap `spans` in <mark>. Each is a finding or `{start, end, status, label?, href?}`.

    Where spans overlap, a critical span takes precedence, and otherwise the one that starts later.
    """
    located_spans = (
        span for span in spans if span.get("start") is not None and span["start"] < span["end"]
    )
    pending_spans = sorted(
        located_spans, key=lambda span: (span["start"], -span["end"]), reverse=True
    )
    boundaries = {
        min(max(span[edge], 0), len(text)) for span in pending_spans for edge in ("start", "end")
    }
    active_spans: list[Mapping[str, Any]] = []
    parts: list[str] = []
    for start, end in pairwise(sorted({0, len(text), *boundaries})):
        while pending_spans and pending_spans[-1]["start"] <= start:
            active_spans.append(pending_spans.pop())
        active_spans = [span for span in active_spans if span["end"] > start]
        top_span = max(
            reversed(active_spans),
            key=lambda span: _get_span_status(span) == "critical",
            default=None,
        )
        parts.append(
            _render_mark(text[start:end], top_span, end) if top_span else escape(text[start:end])
        )
    return mark_safe("".join(parts))


def _get_span_status(span: Mapping[str, Any]) -> str:
    if span.get("dismissed"):
        return "dismissed"
    return str(span.get("status") or span.get("severity") or "")


def _render_mark(text: str, span: Mapping[str, Any], end: int) -> str:
    status = _get_span_status(span)
    title = ": ".join(filter(None, (format_label(status), span.get("label") or span.get("kind"))))
    screen_reader_text = (
        format_html('<span class="sr-only"> ({})</span>', title) if span["end"] == end else ""
    )
    mark = format_html(
        '<mark data-status="{}" title="{}">{}{}</mark>', status, title, text, screen_reader_text
    )
    return format_html('<a href="{}">{}</a>', span["href"], mark) if span.get("href") else mark


def render_diff(old: str, new: str) -> tuple[SafeString, SafeString]:
    """Return `old` with deletions in <del>, and `new` with insertions in <ins>."""
    old_parts, new_parts = [], []
    for before, after in _iter_diff_segments(old, new):
        old_parts.append(escape(before) if before == after else _wrap_in_tag("del", before))
        new_parts.append(escape(after) if before == after else _wrap_in_tag("ins", after))
    return mark_safe("".join(old_parts)), mark_safe("".join(new_parts))


def _wrap_in_tag(tag: str, text: str) -> str:
    # Leading whitespace stays outside the tag, unless only whitespace changed.
    changed = text.lstrip() or text
    return f"{text.removesuffix(changed)}<{tag}>{escape(changed)}</{tag}>" if text else ""


def find_common_prefix_length(a: Sequence[str], b: Sequence[str]) -> int:
    """Find the length by binary search: comparing 4 MB character by character takes 0.2 s."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda n: a[: n + 1] != b[: n + 1])


def find_diff_start(old: str, new: str) -> int:
    """Return the offset, shortly before the first difference, at which a truncated diff starts."""
    return max(0, find_common_prefix_length(old, new) - _DIFF_CONTEXT_CHARS)


def _iter_diff_segments(old: str, new: str) -> Iterator[tuple[str, str]]:
    a, b = _TOKEN_PATTERN.findall(old), _TOKEN_PATTERN.findall(new)
    prefix_length = find_common_prefix_length(a, b)
    suffix_length = find_common_prefix_length(a[prefix_length:][::-1], b[prefix_length:][::-1])
    prefix, suffix = "".join(a[:prefix_length]), "".join(a[len(a) - suffix_length :])
    a, b = a[prefix_length : len(a) - suffix_length], b[prefix_length : len(b) - suffix_length]
    if max(len(a), len(b)) > _MAX_DIFF_TOKENS:
        a, b = "".join(a).splitlines(keepends=True), "".join(b).splitlines(keepends=True)
    if max(len(a), len(b)) > _MAX_DIFF_TOKENS:
        a, b = ["".join(a)], ["".join(b)]
    yield prefix, prefix
    for _, i, j, k, m in SequenceMatcher(None, a, b).get_opcodes():
        yield "".join(a[i:j]), "".join(b[k:m])
    yield suffix, suffix


def render_excerpt(
    text: str,
    spans: Iterable[Mapping[str, Any]],
    *,
    head_length: int,
    render_gap: Callable[[int], str],
) -> SafeString:
    """Render the first `head_length` characters of `text`, and the text around each span.

    `render_gap` returns the HTML that replaces a given number of omitted characters.
    """
    located_spans = [span for span in spans if span.get("start") is not None]
    parts, offset = [], 0
    for start, end in _compute_windows(len(text), located_spans, head_length):
        if start > offset:
            parts.append(render_gap(start - offset))
        window_spans = (
            {**span, "start": span["start"] - start, "end": span["end"] - start}
            for span in located_spans
            if span["start"] < end and span["end"] > start
        )
        parts.append(highlight_spans(text[start:end], window_spans))
        offset = end
    if offset < len(text):
        parts.append(render_gap(len(text) - offset))
    return mark_safe("".join(parts))


def _compute_windows(
    length: int, spans: list[Mapping[str, Any]], head_length: int
) -> list[list[int]]:
    """Return the [start, end] ranges to show. Gaps shorter than the margin are not omitted."""
    span_ranges = [
        (
            span["start"] - _EXCERPT_MARGIN_CHARS,
            min(span["end"], span["start"] + _MAX_SPAN_CHARS) + _EXCERPT_MARGIN_CHARS,
        )
        for span in spans
    ]
    windows = [[0, min(head_length, length)]]
    for start, end in [*sorted(span_ranges), (length, length)]:
        if start - windows[-1][1] < _EXCERPT_MARGIN_CHARS:
            windows[-1][1] = max(windows[-1][1], min(end, length))
        else:
            windows.append([start, min(end, length)])
    return [window for window in windows if window[0] < window[1]]
