"""View models for run comparisons and for a matrix's scatter plot."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.http import HttpRequest
from pyroaring import BitMap

from dashboard.charts import DataPoint, Tick, build_plot, format_signed_score
from dashboard.compare.forms import MAX_JUDGED_PAIRS, PAIRWISE_PAGE_SIZE, MatrixForm, PairwiseForm
from dashboard.markup import NOT_MEASURED, find_diff_start
from dashboard.runs.presenters import build_estimate_context, select_table_runs
from dashboard.shortcuts import paginate_items
from engine.core.formatting import Unit, format_metric, format_percent, format_points
from engine.core.text import truncate_text
from runs.comparisons.comparison import AssertionDifference, Comparison, GroupDifference
from runs.comparisons.console import TOTAL_LABELS
from runs.comparisons.pairs import format_answer_text, load_answer_pairs
from runs.comparisons.pairwise import (
    describe_result,
    get_first_answer_text,
    get_shared_positions,
    list_judgements,
)
from runs.models import Run
from runs.preflight.previews import build_matrix_preview
from runs.reports.formatting import format_pass_rate_range, format_score_coverage
from runs.reports.matrix import MatrixEntry
from runs.results.selectors import CaseResult, list_failure_reasons
from suites.models import Suite

_PAIRS_PAGE_SIZE, _MAX_BASE_CHOICES = 10, 30
_STATUS_BY_CONCLUSION = {"worse": "failed", "better": "passed", "unclear": "info"}
_MAX_EXCERPT_CHARS = 1500
# The console abbreviates these labels. The dashboard uses those of the run page.
_TOTAL_LABELS = {
    "total_cost_usd": "Target cost",
    "average_latency_ms": "Average latency",
    "average_ttft_ms": "Time to first token",
}
# Shown only if a run measured them.
_OPTIONAL_TOTALS = ("judge_cost_usd", "average_ttft_ms")
_ORDER_PREFIXES = ("With the base first: ", "With this run first: ")

# The size of one run number, in percent of the plot at phone width.
_LABEL_WIDTH, _LABEL_HEIGHT = 7, 7
_EXCLUSION_LABELS = {
    "added": "only in this run",
    "removed": "only in the base",
    "changed": "with another input or expected answer",
    "undecided": "undecided in one run or both",
}


@dataclass(frozen=True)
class AnswerPairRow:
    before: CaseResult
    after: CaseResult
    old: str | None
    new: str | None
    # The failure reasons of the side that did not pass, or the judge's rationale.
    reasons: list[str]
    # The pairwise judge's verdict.
    status: str = ""
    label: str = ""


def build_run_selection(run: Run, base: Run | None) -> dict[str, Any]:
    """Return the context of the two compared runs and of the choices for `base`."""
    choices = list(select_table_runs(suite=run.suite_id).exclude(pk=run.pk)[:_MAX_BASE_CHOICES])
    if base and base not in choices:
        choices.insert(0, base)
    return {"run": run, "base": base, "base_choices": choices}


def build_comparison_context(
    request: HttpRequest, comparison: Comparison, tab_name: str
) -> dict[str, Any]:
    paired = comparison.paired
    cases = {"regressed": paired.regressed, "improved": paired.improved}
    tabs = [
        ("regressed", "Regressed", len(paired.regressed) if paired.compared else None),
        ("improved", "Improved", len(paired.improved) if paired.compared else None),
        ("setup", "Setup changes", len(comparison.differences)),
        ("assertions", "By assertion", None),
        ("groups", "By group", None),
        ("pairwise", "Pairwise judge", None),
    ]
    if tab_name not in (name for name, _, _ in tabs):
        tab_name = "improved" if paired.improved and not paired.regressed else "regressed"
    explanation = comparison.explanation
    context: dict[str, Any] = {
        "comparison": comparison,
        "conclusion_status": _STATUS_BY_CONCLUSION[comparison.conclusion]
        if paired.compared
        else "unavailable",
        "headline": comparison.headline,
        "explanation": explanation[:1].upper() + explanation[1:],
        "exclusions": _describe_excluded_cases(comparison),
        "totals": list(_iter_total_rows(comparison)),
        "coverage": [format_score_coverage(summary) for summary in comparison.summaries],
        "not_measured": NOT_MEASURED,
        "tabs": tabs,
        "tab_name": tab_name,
    }
    if not {"show", "page"} & request.GET.keys():
        # Only on the first load: with 1,000 groups this takes longer than the rest of the page.
        context["significant_drops"] = _list_significant_drops(comparison)
    if tab_name in cases:
        page = paginate_items(request, cases[tab_name].to_array(), _PAIRS_PAGE_SIZE)
        return context | {
            "page": page,
            "pairs": list(_iter_pair_rows(comparison, BitMap(page))),
        }
    if tab_name == "pairwise":
        return context | _build_pairwise_context(request, comparison)
    if tab_name == "setup":
        differences = [
            (setting, *truncate_pair(*sides)) for setting, *sides in comparison.differences
        ]
        return context | {"differences": differences}
    page = paginate_items(request, getattr(comparison, tab_name))
    return context | {"page": page, "rows": [_build_score_row(row) for row in page]}


def _iter_pair_rows(comparison: Comparison, positions: BitMap) -> Iterator[AnswerPairRow]:
    for before, after in load_answer_pairs(comparison.base, comparison.run, positions):
        samples = [case.representative_sample for case in (before, after)]
        old, new = (format_answer_text(sample.answer) if sample else None for sample in samples)
        failed_sample = samples[after.status != "passed"]
        failure_reasons = (
            [truncate_text(line, 300) for line in list_failure_reasons(failed_sample)[:3]]
            if failed_sample
            else []
        )
        yield AnswerPairRow(before, after, *truncate_pair(old, new), failure_reasons)


def truncate_pair(old: str | None, new: str | None) -> tuple[str | None, str | None]:
    """Truncate both texts. Long texts start shortly before their first difference."""
    start = 0
    if old and new and old != new and max(len(old), len(new)) > _MAX_EXCERPT_CHARS:
        start = find_diff_start(old, new)

    def truncate_side(text: str | None) -> str | None:
        return text and ("…" if start else "") + truncate_text(text[start:], _MAX_EXCERPT_CHARS)

    return truncate_side(old), truncate_side(new)


def _describe_excluded_cases(comparison: Comparison) -> list[str]:
    return [
        f"{count:,} {_EXCLUSION_LABELS[reason]}"
        for reason, count in comparison.excluded_counts.items()
        if count
    ]


def _list_significant_drops(comparison: Comparison) -> list[str]:
    """List the groups and assertions that dropped significantly, which totals can mask."""
    return [
        *(f"{row['key']} is {row['value']}" for row in comparison.groups if _is_drop(row)),
        *(row["name"] for row in comparison.assertions if _is_drop(row)),
    ]


def _is_drop(row: AssertionDifference | GroupDifference) -> bool:
    return row["significant"] and (row["difference"] or 0) < 0


def _iter_total_rows(comparison: Comparison) -> Iterator[dict[str, Any]]:
    for name, (label, unit) in TOTAL_LABELS.items():
        total = comparison.totals[name]
        if name in _OPTIONAL_TOTALS and total["base"] is None and total["run"] is None:
            continue
        base_text, run_text = format_metric(total["base"], unit), format_metric(total["run"], unit)
        change = _format_change(total["base"], total["difference"], unit)
        if name == "pass_rate":
            base_text, run_text = map(format_pass_rate_range, comparison.summaries)
            # The difference of two lower bounds is not a change in pass rate.
            if any(summary["undecided"] for summary in comparison.summaries):
                change = ""
        yield {
            "name": name,
            "label": _TOTAL_LABELS.get(name, label),
            "base": base_text,
            "run": run_text,
            "change": change,
        }


def _format_change(base: float | None, difference: float | None, unit: Unit) -> str:
    if difference is None:
        return ""
    if not difference:
        return "no change"
    if unit == "share":
        return format_points(difference)
    if unit == "score":
        return format_signed_score(difference)
    size = (
        format_percent(abs(difference) / base, 0) if base else format_metric(abs(difference), unit)
    )
    return f"{size} {'less' if difference < 0 else 'more'}"


def _build_score_row(row: dict[str, Any]) -> dict[str, Any]:
    difference, interval = row["difference"], row["interval"]
    status, label = "", "Not significant" if difference else "No change"
    if difference is None:
        label = "Not scored in both"
    elif row["significant"]:
        status, label = ("failed", "Worse") if difference < 0 else ("passed", "Better")
    return row | {
        "change": None if difference is None else format_signed_score(difference),
        "range": interval and " to ".join(map(format_signed_score, interval)),
        "status": status,
        "label": label,
    }


_PAIRWISE_OUTCOMES = {
    "win": ("passed", "This run is better"),
    "loss": ("failed", "The base is better"),
    "tie": ("finished", "Tie"),
    "unjudged": ("unavailable", "Unjudged"),
}


def _build_pairwise_context(request: HttpRequest, comparison: Comparison) -> dict[str, Any]:
    """Return the pairwise tab's context. `?judgement=` selects a result by primary key."""
    base, run = comparison.base, comparison.run
    form = PairwiseForm(comparison)
    context = {"has_shared_cases": bool(get_shared_positions(comparison)), "form": form}
    if not (judgements := list_judgements(base=base, run=run)):
        return context
    judgement = {str(candidate.pk): candidate for candidate in judgements}.get(
        request.GET.get("judgement", ""), judgements[0]
    )
    # Prefill the form with the parameters of the displayed judgement.
    form.initial = {
        "criteria": judgement.result["criteria"],
        "judge": judgement.result["judge"],
        "limit": min(len(judgement.result["cases"]), MAX_JUDGED_PAIRS),
    }
    page = paginate_items(request, judgement.result["cases"], PAIRWISE_PAGE_SIZE)
    return context | {
        "judgement": judgement,
        "sentence": describe_result(judgement.result),
        "other_judgements": [
            (candidate, describe_result(candidate.result))
            for candidate in judgements
            if candidate != judgement
        ],
        "is_stale": judgement.revisions != base.revision + run.revision,
        "page": page,
        "pairs": list(_iter_judged_pairs(comparison, list(page))),
    }


def _iter_judged_pairs(
    comparison: Comparison, cases: list[dict[str, Any]]
) -> Iterator[AnswerPairRow]:
    positions = BitMap(case["position"] for case in cases)
    pairs_by_position = {
        pair[1].position: pair
        for pair in load_answer_pairs(comparison.base, comparison.run, positions)
    }
    for case in cases:
        before, after = pairs_by_position[case["position"]]
        old, new = truncate_pair(get_first_answer_text(before), get_first_answer_text(after))
        status, label = _PAIRWISE_OUTCOMES[case["outcome"]]
        reasons = case["reasons"] or ["The answers are identical."]
        if case["flipped"] is not None:
            reasons = [
                order + reason for order, reason in zip(_ORDER_PREFIXES, reasons, strict=True)
            ]
        label += ": depends on the order" if case["flipped"] else ""
        yield AnswerPairRow(before, after, old, new, reasons, status, label)


class ScatterPoint(NamedTuple):
    entry: MatrixEntry
    x: float
    y: float | None
    # The bounds of the pass rate's confidence interval.
    y_low: float | None
    y_high: float | None


class ScatterLabel(NamedTuple):
    """One label for points so close together that separate labels would overlap."""

    x: float
    y: float
    entries: list[MatrixEntry]


class ScatterPlot(NamedTuple):
    points: list[ScatterPoint]
    labels: list[ScatterLabel]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    # (entry, reason) for each run that cannot be plotted.
    omitted: list[tuple[MatrixEntry, str]]


def build_scatter_plot(entries: Sequence[MatrixEntry]) -> ScatterPlot:
    """Build a plot of pass rate against cost. Coordinates are percentages of the plot."""
    plotted_entries = [entry for entry in entries if not _get_omission_reason(entry)]
    cost_plot = build_plot(
        [DataPoint(entry.summary["total_cost_usd"]) for entry in plotted_entries], "usd"
    )
    levels = [
        (entry.summary["pass_rate"], *(entry.summary["pass_rate_interval"] or ()))
        for entry in plotted_entries
    ]
    rate_plot = build_plot(
        [DataPoint(level) for rate_and_bounds in levels for level in rate_and_bounds], "share"
    )
    y_values = (point.y for point in rate_plot.points)
    scatter_points = [
        ScatterPoint(
            entry, round(100 - (cost.y or 0), 2), next(y_values), next(y_values), next(y_values)
        )
        for entry, cost in zip(plotted_entries, cost_plot.points, strict=True)
    ]
    x_ticks = [Tick(100 - tick.y, tick.label) for tick in cost_plot.ticks]
    omitted = [(entry, reason) for entry in entries if (reason := _get_omission_reason(entry))]
    return ScatterPlot(
        scatter_points, _group_labels(scatter_points), x_ticks, rate_plot.ticks, omitted
    )


def _group_labels(scatter_points: Sequence[ScatterPoint]) -> list[ScatterLabel]:
    labels: list[ScatterLabel] = []
    for point in sorted(scatter_points, key=lambda point: point.x):
        y = point.y or 0
        for label in labels:
            width = _LABEL_WIDTH * (len(label.entries) + 1)
            if point.x - label.x < width and abs(y - label.y) < _LABEL_HEIGHT:
                label.entries.append(point.entry)
                break
        else:
            labels.append(ScatterLabel(point.x, y, [point.entry]))
    return labels


def _get_omission_reason(entry: MatrixEntry) -> str:
    if entry.run.state != "completed":
        return "it has not finished"
    if entry.summary["total_cost_usd"] is None:
        return "its cost is unknown"
    return "no case is decided" if entry.summary["pass_rate"] is None else ""


def build_matrix_estimate(suite: Suite, data: Mapping[str, Any]) -> dict[str, Any]:
    form = MatrixForm(suite, data)
    if form.is_valid() and len(form.get_overrides_by_name()) < 2:
        return {"needs_variants": True}
    return build_estimate_context(
        form, lambda: build_matrix_preview(suite=suite, variants=form.build_variants())
    )
