"""Tags for the includes in templates/cases/. Load them with `{% load evidence %}`.

Long texts and lists are truncated unless the context has `show_all`. If it has `show_all_url`,
each omission links to that URL.
"""

import json
from collections.abc import Sequence
from typing import Any

from django import template
from django.urls import reverse
from django.utils.html import format_html, format_html_join

from dashboard.cases import presenters
from dashboard.cases.presenters import build_heat_map, sort_result_rows
from dashboard.markup import render_excerpt
from engine.core.images import REFERENCE_PREFIX, list_images, to_content, to_marked_text
from engine.core.text import format_count, to_text, truncate_text

register = template.Library()
register.filter(sort_result_rows)
register.simple_tag(build_heat_map)
register.simple_tag(presenters.build_exchanges)

MAX_TEXT_CHARS = 20_000
_MAX_ITEMS = 50
_MAX_INLINE_JSON_CHARS = 100


@register.filter
def truncate_value(value: Any) -> str:
    """Return `value` as text of at most 200 characters."""
    return truncate_text(to_text(value), 200)


@register.filter
def list_items(mapping: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the items of a user-defined mapping.

    `mapping.items` would find a key named "items".
    """
    return list(mapping.items())


@register.simple_tag(takes_context=True)
def render_text(
    context: template.Context, value: Any, spans: Any = (), head: int = MAX_TEXT_CHARS
) -> str:
    """Render the first `head` characters of `value` and all `spans`. Non-strings become JSON."""
    text = to_text(value)
    if not isinstance(value, str) and _MAX_INLINE_JSON_CHARS < len(text) <= MAX_TEXT_CHARS:
        text = json.dumps(value, indent=2, ensure_ascii=False)
    head = len(text) if context.get("show_all") else head
    return render_excerpt(
        text,
        spans or (),
        head_length=head,
        render_gap=lambda count: _render_omission(context, count, "character"),
    )


@register.simple_tag(takes_context=True)
def render_content(context: template.Context, value: Any, head: int = MAX_TEXT_CHARS) -> str:
    """Render a case's `value` like `render_text`, with each image where it stands."""
    if not list_images(value):
        return render_text(context, value, head=head)
    parts = (
        render_text(context, part["text"].strip("\n"), head=head)
        if part["type"] == "text"
        else render_image(part["image_url"]["url"])
        for part in to_content(to_marked_text(value))
    )
    return format_html_join("", "{}", zip(parts, strict=True))


@register.simple_tag
def render_image(reference: str) -> str:
    return format_html(
        '<a class="case-image" href="{0}" target="_blank" title="Open at full size">'
        '<img src="{0}" alt="Image of the case" loading="lazy"></a>',
        reverse("cases:image", args=[reference.removeprefix(REFERENCE_PREFIX)]),
    )


@register.simple_tag(takes_context=True)
def limit_items(context: template.Context, items: Sequence[Any], noun: str) -> dict[str, Any]:
    """Return the leading `items` as `visible`, and a note with the omitted count as `omission`."""
    visible_items = items if context.get("show_all") else items[:_MAX_ITEMS]
    omitted_count = len(items) - len(visible_items)
    return {
        "visible": visible_items,
        "omission": _render_omission(context, omitted_count, noun) if omitted_count else "",
    }


def _render_omission(context: template.Context, count: int, noun: str) -> str:
    message = f"{format_count(count, noun)} omitted"
    if url := context.get("show_all_url"):
        return format_html('<a class="omission" href="{}">{}. Show all</a>', url, message)
    return format_html('<span class="omission">{}</span>', message)
