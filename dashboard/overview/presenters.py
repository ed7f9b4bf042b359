"""Trend charts of a suite's release runs, with the bounds of the active policy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from django.urls import reverse

from dashboard.charts import DataPoint, Plot, build_plot
from engine.core.formatting import Unit, format_metric
from policies.formatting import build_rule_line
from policies.gate import get_rule_results
from policies.rules import MaximumRule, MinimumRule, Rule
from policies.rules.guards import build_guards
from policies.validators import parse_policy
from runs.gates.selectors import TrendPoint
from runs.gates.services import BacktestResult
from runs.models import Run
from runs.reports.formatting import format_pass_rate_range, format_score_coverage
from runs.results.summary import Summary

MAX_RULE_CHARTS = 8


class ChartMetric(NamedTuple):
    title: str
    key: Literal["pass_rate", "score", "total_cost_usd", "average_latency_ms"]
    unit: Unit
    # The only rule type whose bound applies to this metric.
    rule_type: str


CHART_METRICS = (
    ChartMetric("Pass rate", "pass_rate", "share", "overall_pass_rate"),
    ChartMetric("Score", "score", "score", "average_score"),
    ChartMetric("Target cost", "total_cost_usd", "usd", "total_cost_usd"),
    ChartMetric("Average latency", "average_latency_ms", "ms", "average_latency_ms"),
)


@dataclass(frozen=True)
class Chart:
    title: str
    plot: Plot
    requirement: str
    latest: str


def build_trend_charts(backtests: Sequence[BacktestResult], definition: Any) -> list[Chart]:
    """Build a chart per summary metric, then per other rule. `backtests` is oldest first."""
    rules = build_guards(None) if definition is None else parse_policy(definition)
    runs = [backtest_result.run for backtest_result in backtests]
    urls = [reverse("runs:detail", args=[run.key]) for run in runs]
    series = []
    for metric in CHART_METRICS:
        rule = _find_strictest_rule([rule for rule in rules if rule.type == metric.rule_type])
        data_points = [_build_summary_point(run.summary, metric, rule) for run in runs]
        series.append((metric.title, metric.unit, rule, data_points))
    charted_types = {metric.rule_type for metric in CHART_METRICS}
    other_indexes = [
        index for index, rule in enumerate(rules) if definition and rule.type not in charted_types
    ]
    if len(other_indexes) > MAX_RULE_CHARTS:
        latest_results = get_rule_results(backtests[-1].gate)
        other_indexes.sort(key=lambda index: latest_results[index]["passed"])
    for index in other_indexes[:MAX_RULE_CHARTS]:
        data_points = [_build_rule_point(backtest_result, index) for backtest_result in backtests]
        series.append(
            (rules[index].describe_metric(), rules[index].unit, rules[index], data_points)
        )
    return [
        Chart(
            title,
            build_plot(
                list(map(_add_run_link, data_points, runs, urls, strict=True)),
                unit,
                _get_bound_value(rule),
            ),
            rule.describe_requirement() if rule else "",
            data_points[-1].label,
        )
        for title, unit, rule, data_points in series
    ]


def build_sparkline(past_runs: Sequence[TrendPoint]) -> Plot:
    data_points = [
        DataPoint(rate := run.summary["pass_rate"], format_metric(rate, "share"), status=run.status)
        for run in past_runs
    ]
    return build_plot(data_points, "share")


def _get_bound_value(rule: Rule | None) -> float | None:
    """Return the rule's bound, or None for a significance test, which has no fixed bound."""
    return rule.get_bound()[1] if isinstance(rule, MinimumRule | MaximumRule) else None


def _find_strictest_rule(rules: list[Rule]) -> Rule | None:
    def get_strictness(rule: Rule) -> float:
        side, value = rule.get_bound()
        return value if side == "at least" else -value

    return max(rules, key=get_strictness, default=None)


def _build_summary_point(summary: Summary, metric: ChartMetric, rule: Rule | None) -> DataPoint:
    value, upper_bound = summary[metric.key], None
    label = format_metric(value, metric.unit, bound=rule.get_bound()[1] if rule else None)
    if value is None:
        return DataPoint(None, label)
    if metric.key == "score":
        label += f" ({format_score_coverage(summary)})"
    if metric.key == "pass_rate" and (undecided := summary["undecided"]):
        upper_bound = (summary["passed"] + undecided) / summary["cases"]
        label = f"{format_pass_rate_range(summary)} ({undecided:,} undecided)"
    status = "unavailable" if upper_bound else ""
    if rule and _is_out_of_bounds(rule, upper_bound or value):
        status = "failed"
    return DataPoint(value, label, status=status, upper_bound=upper_bound)


def _is_out_of_bounds(rule: Rule, value: float) -> bool:
    side, bound = rule.get_bound()
    return value < bound if side == "at least" else value > bound


def _build_rule_point(backtest_result: BacktestResult, index: int) -> DataPoint:
    result = get_rule_results(backtest_result.gate)[index]
    line = build_rule_line(result)
    value, undecided, count = result["actual"], result.get("undecided"), result["sample_count"]
    if value is None or undecided == count:
        return DataPoint(None, line.actual)
    label = f"{line.actual} ({line.note})" if line.note else line.actual
    upper_bound = None
    if undecided:
        upper_bound = (
            min(1, value + undecided / count) if line.rule.unit == "share" else value + undecided
        )
    return DataPoint(
        value, label, status="" if result["passed"] else line.status, upper_bound=upper_bound
    )


def _add_run_link(data_point: DataPoint, run: Run, url: str) -> DataPoint:
    bound_note = ", outside the bound" if data_point.status == "failed" else ""
    branch = f" on {run.branch}" if run.branch else ""
    timestamp = f"{run.created_at:%Y-%m-%d %H:%M} UTC"
    caption = f"{data_point.label}{bound_note}. Run {run.short_key}{branch}, {timestamp}"
    return data_point._replace(url=url, label=caption)
