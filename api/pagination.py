"""Cursor pagination. The cursor is the last item's key, so all pages cost the same."""

from collections.abc import Callable, Sequence
from typing import Any

from django.db.models import QuerySet
from rest_framework.request import Request
from rest_framework.utils.urls import replace_query_param

from api.serializers.base import PageQuery


def paginate_queryset(
    request: Request,
    query: PageQuery,
    rows: QuerySet[Any],
    serialize: Callable[[Any], Any],
    order: str = "-pk",
) -> dict[str, Any]:
    """Return one page of `rows`. `order` must name an integer column that is unique in `rows`."""
    key = order.removeprefix("-")
    if query.cursor_key is not None:
        rows = rows.filter(**{f"{key}__{'gt' if key == order else 'lt'}": query.cursor_key})
    page_rows = list(rows.order_by(order)[: query.limit + 1])
    last_key = getattr(page_rows[query.limit - 1], key) if len(page_rows) > query.limit else None
    return build_page(request, [serialize(row) for row in page_rows[: query.limit]], last_key)


def build_page(request: Request, results: Sequence[Any], last_key: int | None) -> dict[str, Any]:
    """Build a page. `last_key` is the key of the last result, or None on the final page."""
    cursor = None if last_key is None else str(last_key)
    next_url = cursor and replace_query_param(request.build_absolute_uri(), "cursor", cursor)
    return {"results": results, "next": next_url, "next_cursor": cursor}


def paginate_by_offset(
    request: Request, query: PageQuery, items: Any, serialize: Callable[[list[Any]], Sequence[Any]]
) -> dict[str, Any]:
    """Return one page of `items`, which can be sliced but have no integer key.

    `serialize` receives the list of the page's items.
    """
    start = query.cursor_key or 0
    page_items = list(items[start : start + query.limit + 1])
    has_more = len(page_items) > query.limit
    return build_page(
        request, serialize(page_items[: query.limit]), start + query.limit if has_more else None
    )
