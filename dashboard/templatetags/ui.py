"""The filters, components and menus of docs/interface.md. Load them with `{% load ui %}`."""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import cache
from math import isfinite
from typing import Any, NamedTuple

from django import template
from django.core.paginator import Page
from django.template.loader import render_to_string
from django.urls import get_script_prefix, reverse
from django.utils import timezone
from django.utils.html import format_html

from accounts.permissions import PermissionCode
from dashboard import markup
from dashboard.markup import NOT_MEASURED
from dashboard.runs.forms import find_python_section
from engine.core import formatting
from engine.core.text import to_text
from policies.gate import get_headline_status
from runs.gates.selectors import get_latest_release_run
from runs.models import Run
from runs.plans import apply_server_defaults
from runs.reports.formatting import format_pass_rate_range, format_score_coverage
from runs.results.summary import Summary
from suites.exports import list_required_variables
from suites.models import Suite
from suites.validators import validate_suite_cases

register = template.Library()


@register.simple_tag
def get_suite_header(suite: Suite) -> dict[str, Any]:
    policy = suite.policies.values_list("number", flat=True).first()
    return {
        "run": get_latest_release_run(suite=suite),
        "policy": policy,
        "python_section": find_python_section(suite),
    }


@register.simple_tag
def get_download_variables(suite: Suite) -> list[str]:
    validation, plan = validate_suite_cases(suite, wait=False), apply_server_defaults(suite.plan)
    return list_required_variables(
        suite=suite, plan=plan, called_assertions=validation.called_assertions if validation else []
    )


@register.inclusion_tag("components/tab.html", takes_context=True)
def suite_tab(context: template.Context, url: str, label: str) -> dict[str, Any]:
    """Render a tab that is also current on sub-paths of `url`, such as the case form."""
    is_current = f"{context['request'].path}/".startswith(f"{url}/")
    return {"url": url, "label": label, "is_current": is_current, "count": None}


register.filter("score_coverage", format_score_coverage)
register.filter("headline_status", get_headline_status)


def _replace_missing(value: Any) -> Any:
    return NOT_MEASURED if value in (None, "") else value


def _make_metric_filter(formatter: Callable[..., str]) -> Callable[..., str]:
    def format_filter_value(value: Any, digits: int | None = None) -> str:
        # Templates pass "" for a missing key, such as a field of a null summary.
        if value is None or value == "" or not isfinite(float(value)):
            return NOT_MEASURED
        return formatter(float(value)) if digits is None else formatter(float(value), digits)

    return format_filter_value


for _formatter in (
    formatting.format_number,
    formatting.format_percent,
    formatting.format_score,
    formatting.format_cost,
    formatting.format_duration,
):
    register.filter(_formatter.__name__.removeprefix("format_"), _make_metric_filter(_formatter))

register.filter("label", markup.format_label)
register.filter(markup.format_message)


@register.filter
def pass_rate(summary: Summary) -> str:
    return NOT_MEASURED if summary["pass_rate"] is None else format_pass_rate_range(summary)


@register.filter
def passed_count(summary: Summary) -> str:
    undecided = f", {summary['undecided']:,} undecided" if summary["undecided"] else ""
    return f"{summary['passed']:,} of {summary['cases']:,}{undecided}"


@register.filter
def interval(bounds: Sequence[float] | None, unit: formatting.Unit) -> str:
    return formatting.format_interval(bounds, unit) if bounds else NOT_MEASURED


@register.filter
def p_value(value: float | None) -> str:
    """Format a p-value with its operator ("= 0.03" or "< 0.001"), to follow the letter "p"."""
    if value is None:
        return NOT_MEASURED
    return "< 0.001" if value < 0.001 else f"= {value:.3g}"


@register.filter
def relative_time(timestamp: datetime | None) -> str:
    if not timestamp:
        return NOT_MEASURED
    return format_html(
        '<time datetime="{}" title="{}">{}</time>',
        timestamp.isoformat(timespec="seconds"),
        f"{timestamp.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC",
        formatting.format_relative_time(timezone.now() - timestamp),
    )


@register.filter
def status(value: str | None, text: str = "") -> str:
    """Render a status with its icon, colour and label, for a table cell."""
    return _render_status("status", value, text)


@register.filter
def run_status(run: Run) -> str:
    """Render the gate status of a completed run, or else the run's state."""
    return status(get_headline_status(run.gate) if run.state == Run.State.COMPLETED else run.state)


@register.filter
def run_exists(key: str) -> bool:
    """Return whether a run has `key`. Keys stored outside a foreign key can outlive their run."""
    return Run.objects.filter(key=key).exists()


@register.filter
def target(run: Run) -> str:
    """Return the variant, or the target and prompt version, that distinguishes `run`."""
    if run.variant or not run.prompt_version:
        return run.variant or run.target
    return f"{run.target} · prompt v{run.prompt_version.number}"


@register.filter
def badge(value: str | None, text: str = "") -> str:
    """Render a status as a tinted badge, for a heading."""
    return _render_status("status badge", value, text)


def _render_status(classes: str, value: str | None, text: str) -> str:
    if not value:
        return NOT_MEASURED
    label = text or markup.format_label(value)
    return format_html('<span class="{}" data-status="{}">{}</span>', classes, value, label)


@register.inclusion_tag("components/diff.html")
def diff(old: Any, new: Any, old_label: str = "Before", new_label: str = "After") -> dict[str, Any]:
    sides: Iterable[str]
    if old is None or new is None:
        sides = (NOT_MEASURED if side is None else to_text(side) for side in (old, new))
    else:
        sides = markup.render_diff(to_text(old), to_text(new))
    return {"sides": list(zip((old_label, new_label), sides, strict=True))}


@register.inclusion_tag("components/stat.html")
def stat(label: str, value: Any, note: str = "") -> dict[str, Any]:
    return {"label": label, "value": _replace_missing(value), "note": note}


@register.inclusion_tag("components/bar.html")
def bar(total: int | None = None, **counts: int | None) -> dict[str, Any]:
    """Render `counts` by status as a stacked bar. The remainder of `total` stays empty."""
    nonzero_counts = {name: count for name, count in counts.items() if count}
    total_count, start, parts = max(total or 0, sum(nonzero_counts.values())), 0, []
    for name, count in nonzero_counts.items():
        parts.append(
            {"status": name, "x": start / total_count * 100, "width": count / total_count * 100}
        )
        start += count
    labels = [
        f"{count:,} {markup.format_label(name).lower()}" for name, count in nonzero_counts.items()
    ]
    return {"parts": parts, "description": ", ".join(labels) or "not measured"}


@register.simple_block_tag
def gate(content: str, status: str | None, title: str, summary: str = "") -> str:
    context = {"status": status, "title": title, "summary": summary, "content": content}
    return render_to_string("components/gate.html", context)


@register.simple_block_tag
def rule(
    content: str, status: str, name: str, actual: Any, requirement: str, note: str = ""
) -> str:
    context = {"status": status, "name": name, "requirement": requirement, "content": content}
    context |= {"actual": _replace_missing(actual), "note": note}
    return render_to_string("components/rule.html", context)


@register.simple_block_tag
def empty_state(content: str, title: str) -> str:
    return format_html('<div class="empty"><h2>{}</h2>{}</div>', title, content)


@register.inclusion_tag("components/action.html", takes_context=True)
def action(
    context: template.Context, url: str, label: str, variant: str = "", confirm: str = ""
) -> dict[str, Any]:
    """Render a button that posts to `url`."""
    token = context.get("csrf_token")
    return {"url": url, "label": label, "variant": variant, "confirm": confirm, "csrf_token": token}


@register.inclusion_tag("components/chip.html", takes_context=True)
def chip(
    context: template.Context, label: str, name: str, value: Any = None, **extra: Any
) -> dict[str, Any]:
    """Render a link that sets `name` to `value`, or clears it if already set or `value` is None."""
    request = context["request"]
    query = request.GET.copy()
    query.pop("page", None)
    is_current = (query.pop(name, [""])[-1]) == ("" if value is None else str(value))
    if value is not None and not is_current:
        query[name] = str(value)
    url = f"{request.path}?{query.urlencode()}".removesuffix("?")
    return {"label": label, "url": url, "is_current": is_current, "count": None, **extra}


@register.inclusion_tag("components/search.html", takes_context=True)
def search_box(context: template.Context, label: str, name: str = "q") -> dict[str, Any]:
    query = context["request"].GET
    other_parameters = [
        (key, value)
        for key, values in query.lists()
        if key not in (name, "page")
        for value in values
    ]
    return {
        "label": label,
        "name": name,
        "value": query.get(name, ""),
        "other_parameters": other_parameters,
    }


@register.inclusion_tag("components/pager.html", takes_context=True)
def pager(context: template.Context, page: Page[Any]) -> dict[str, Any]:
    numbers = page.paginator.get_elided_page_range(page.number, on_each_side=1, on_ends=1)
    return {"page": page, "numbers": numbers, "query": context["request"].GET}


@register.inclusion_tag("components/tab.html", takes_context=True)
def tab(context: template.Context, url: str, label: str, **extra: Any) -> dict[str, Any]:
    is_current = context["request"].path == url
    return {"url": url, "label": label, "is_current": is_current, "count": None, **extra}


@register.simple_tag
def root_url() -> str:
    return get_script_prefix()


class MenuItem(NamedTuple):
    label: str
    url_name: str
    # The item is current on any path that starts with one of these prefixes.
    path_prefixes: tuple[str, ...] = ()
    permission: PermissionCode = PermissionCode.VIEW


MAIN_MENU = (
    MenuItem("Suites", "home", ("/suites",)),
    MenuItem("Runs", "runs:list", ("/runs", "/compare", "/matrix")),
    MenuItem("Evaluators", "evaluators", ("/evaluators",)),
    MenuItem("Review", "review:queue", ("/review",)),
    MenuItem("Settings", "providers:list", ("/settings",), PermissionCode.ADMINISTER),
)
SETTINGS_MENU = (
    MenuItem("Providers", "providers:list", ("/settings/providers",), PermissionCode.ADMINISTER),
    MenuItem("Users", "accounts:people", ("/settings/people",), PermissionCode.ADMINISTER),
    MenuItem("Webhooks", "webhooks:list", ("/settings/webhooks",), PermissionCode.ADMINISTER),
    MenuItem("API tokens", "accounts:tokens"),
    MenuItem("Password", "accounts:password"),
)
MENUS = {"main": MAIN_MENU, "settings": SETTINGS_MENU}


@register.simple_tag(takes_context=True)
def get_menu(context: template.Context, name: str) -> list[dict[str, object]]:
    request, links = context["request"], []
    for item in MENUS[name]:
        if not request.user.has_perm(item.permission):
            continue
        url = _reverse_cached(get_script_prefix(), item.url_name)
        is_current = request.path == url or request.path_info.startswith(item.path_prefixes)
        links.append(
            {"label": item.label, "name": item.url_name, "url": url, "is_current": is_current}
        )
    return links


@cache
def _reverse_cached(_prefix: str, url_name: str) -> str:
    return reverse(url_name)
