"""Renders plots as SVG. Template loops are too slow for the hundreds of points on a page."""

from django import template
from django.utils.html import format_html, format_html_join

from dashboard.charts import Plot, PlotPoint

register = template.Library()


@register.filter
def chart_marks(plot: Plot) -> str:
    """Render the lines and a link per point. An unmeasured point has a link but no dot."""
    links = format_html_join(
        "",
        '<a href="{}" aria-label="{}"><rect x="{}%" width="{}%" height="100%"/>{}</a>',
        (
            (point.data.url, point.data.label, point.left, plot.column_width, _render_dot(point))
            for point in plot.points
        ),
    )
    return format_html("{}{}", _render_polylines(plot), links)


@register.filter
def sparkline(plot: Plot, label: str) -> str:
    """Render a sparkline with dots only at the last point and at isolated points."""
    is_measured = [False, *(point.y is not None for point in plot.points), False]
    isolated_points = (
        point
        for index, point in enumerate(plot.points)
        if not (is_measured[index] or is_measured[index + 2])
    )
    dots = format_html_join(
        "", "{}", ((_render_dot(point),) for point in {*isolated_points, plot.points[-1]})
    )
    description = f"{label}: {', '.join(point.data.label for point in plot.points)}"
    markup = '<svg class="sparkline" role="img" aria-label="{0}"><title>{0}</title>{1}{2}</svg>'
    return format_html(markup, description, _render_polylines(plot), dots)


def _render_polylines(plot: Plot) -> str:
    lines = format_html_join("", '<polyline class="line" points="{}"/>', zip(plot.polylines))
    svg_template = (
        '<svg viewBox="0 0 100 100" preserveAspectRatio="none" overflow="visible">{}</svg>'
    )
    return format_html(svg_template, lines)


def _render_dot(point: PlotPoint) -> str:
    if point.y is None:
        return ""
    x, y, status = point.x, point.y, point.data.status
    status_attribute = format_html(' data-status="{}"', status) if status else ""
    dot = format_html('<circle class="point"{} cx="{}%" cy="{}%" r="3.5"/>', status_attribute, x, y)
    if point.upper_bound_y is None:
        return dot
    range_template = '<line class="range" x1="{0}%" x2="{0}%" y1="{1}%" y2="{2}%"/>{3}'
    return format_html(range_template, x, y, point.upper_bound_y, dot)
