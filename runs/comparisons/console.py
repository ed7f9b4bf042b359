"""Formats a comparison for a terminal."""

from collections import Counter
from collections.abc import Iterator

from click import style

from engine.core.formatting import Unit, format_metric, format_score
from runs.comparisons.comparison import Comparison, CorrectedDifference
from runs.comparisons.pairs import load_answer_pairs
from runs.reports.formatting import build_case_excerpt, format_with_interval, to_safe_line
lazy from runs.comparisons.pairwise import PairwiseResult

_MAX_ROWS = 5
_CONCLUSION_COLORS = {"worse": "red", "better": "green", "unclear": "yellow"}
TOTAL_LABELS: dict[str, tuple[str, Unit]] = {
    "pass_rate": ("Pass rate", "share"),
    "score": ("Score", "score"),
    "total_cost_usd": ("Cost", "usd"),
    "judge_cost_usd": ("Judge cost", "usd"),
    "average_latency_ms": ("Latency", "ms"),
    "average_ttft_ms": ("TTFT", "ms"),
}


def format_comparison(comparison: Comparison) -> Iterator[str]:
    base, run, paired_counts = comparison.base, comparison.run, comparison.paired_counts
    yield style(comparison.sentence, fg=_CONCLUSION_COLORS[comparison.conclusion], bold=True)
    yield style(f"run {run.short_key} against base {base.short_key}", dim=True) + "\n"
    if paired_counts.difference is not None:
        change = format_with_interval(paired_counts.difference, paired_counts.interval, "points")
        p_value = "" if paired_counts.p_value is None else f", p = {paired_counts.p_value:.3g}"
        yield _format_field("Change", change + p_value)
    if exclusions := [
        f"{count:,} {reason}" for reason, count in comparison.excluded_counts.items() if count
    ]:
        yield _format_field("Excluded", ", ".join(exclusions))
    for name, (label, unit) in TOTAL_LABELS.items():
        base_value, run_value = comparison.totals[name]["base"], comparison.totals[name]["run"]
        if base_value is not None or run_value is not None:
            yield _format_field(
                label, f"{format_metric(base_value, unit)} → {format_metric(run_value, unit)}"
            )
    for setting, before, after in comparison.differences:
        old, new = (to_safe_line(value or "none", 60) for value in (before, after))
        yield _format_field("Differs", f"{to_safe_line(setting)}: {old} → {new}")
    for assertion in comparison.assertions[:_MAX_ROWS]:
        yield from _format_significant_change("Assertion", assertion["name"], assertion)
    for group in comparison.groups[:_MAX_ROWS]:
        yield from _format_significant_change("Group", f"{group['key']} is {group['value']}", group)
    yield from _format_regressions(comparison)


def _format_field(label: str, text: str) -> str:
    return f"  {style(label.ljust(11), dim=True)}{text}"


def _format_significant_change(label: str, name: str, row: CorrectedDifference) -> Iterator[str]:
    if row["significant"] and (difference := row["difference"]) is not None:
        change = f"{'fell' if difference < 0 else 'rose'} by {format_score(abs(difference))}"
        p_value = f"corrected p = {row['adjusted_p_value']:.3g}"
        yield _format_field(label, f"{to_safe_line(name)}: the score {change}, {p_value}")


def _format_regressions(comparison: Comparison) -> Iterator[str]:
    regressed = comparison.paired.regressed
    for before, after in load_answer_pairs(comparison.base, comparison.run, regressed[:_MAX_ROWS]):
        marker = style("✗ regressed", fg="red", bold=True)
        yield f"\n  {marker}  {style(to_safe_line(after.key), bold=True)}"
        base_answer = build_case_excerpt(before).answer
        for label, text in build_case_excerpt(after).list_lines(base_answer=base_answer):
            yield f"    {style(label.ljust(6), dim=True)} {text}"
    if len(regressed) > _MAX_ROWS:
        yield f"\n  … and {len(regressed) - _MAX_ROWS:,} more."


def format_pairwise_result(result: PairwiseResult) -> Iterator[str]:
    yield "\n" + style(result["sentence"], bold=True)
    yield _format_field(
        "Judge",
        f"{to_safe_line(result['judge'])}, cost {format_metric(result['cost_usd'], 'usd')}",
    )
    yield _format_field("Pairs", f"{result['pairs']:,} of {result['shared']:,} shared cases")
    tie_details = f"{result['identical']:,} identical, {result['flipped']:,} order-dependent"
    yield _format_field("Ties", f"{result['ties']:,} ({tie_details})")
    yield _format_field("Flip rate", format_metric(result["flip_rate"], "share"))
    cases = result["cases"]
    failures = Counter(case["reasons"][0] for case in cases if case["outcome"] == "unjudged")
    for reason, count in failures.most_common(_MAX_ROWS):
        yield _format_field("Unjudged", f"{count:,}: {to_safe_line(reason)}")
    for case in cases[:_MAX_ROWS]:
        if case["outcome"] == "loss":
            yield _format_field(
                "Lost", f"{to_safe_line(case['id'])}: {to_safe_line(case['reasons'][0])}"
            )
