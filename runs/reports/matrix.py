"""The report of a matrix: its runs compared with a base run, as a table and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from click import style
from pyroaring import BitMap

from engine.core.exceptions import ExitCode
from engine.core.formatting import format_interval, format_metric
from engine.statistics import PairedCounts
from policies.gate import get_exit_code, get_headline_status
from runs.gates.baselines import BaselinePairs
from runs.models import Run
from runs.reports.formatting import format_score_coverage, to_safe_line
from runs.reports.report import Report, render_json_report
from runs.results.aggregates import NOT_PASSED_BITMAPS, STATUS_BITMAPS, BitmapName
from runs.results.summary import Summary

# A failure outranks missing evidence, as it does within one run.
_EXIT_CODES_BY_SEVERITY = (ExitCode.FAILED, ExitCode.UNAVAILABLE, ExitCode.PASSED)


@dataclass(frozen=True)
class MatrixEntry:
    number: int
    report: Report
    # The comparison with the base run. None for the base run itself.
    paired_counts: PairedCounts | None

    @property
    def run(self) -> Run:
        return self.report.run

    @property
    def summary(self) -> Summary:
        return self.report.summary

    @property
    def comparison_label(self) -> str:
        if not (counts := self.paired_counts):
            return ""
        if not counts.pairs:
            return "nothing to compare"
        if counts.selected_by_outcome:
            return "not tested"
        if counts.is_significant:
            return "worse" if counts.is_worse else "better"
        return "too few cases to tell" if counts.difference else "no change seen"


class Matrix:
    """The runs of a matrix. They share one case set, so a position is the same case in each."""

    def __init__(self, key: str) -> None:
        runs = Run.objects.filter(matrix=key).select_related("suite", "policy_version")
        self.key = key
        self.reports = [Report(run) for run in runs.defer("suite__plan").order_by("pk")]

    def get_base(self, key: str = "") -> Report:
        """Return the report of run `key`, else of the run without overrides, else the first."""
        return min(
            self.reports, key=lambda report: (report.run.key != key, report.run.has_overrides)
        )

    def build_entries(self, base_key: str = "") -> list[MatrixEntry]:
        base = self.get_base(base_key)
        pairs = BaselinePairs(
            base.aggregate.get_cases(BitmapName.STATUS_PASSED),
            base.aggregate.get_cases(*NOT_PASSED_BITMAPS),
            0,
        )
        entries = []
        for number, report in enumerate(self.reports, 1):
            comparison = pairs.compare_with(
                report.aggregate, base.run.key, selected_by_outcome=base.run.selected_by_outcome
            )
            counts = None if report is base else comparison.paired_counts
            entries.append(MatrixEntry(number, report, counts))
        return entries

    def find_differing_cases(self) -> BitMap:
        """Return the positions of the cases whose status differs between any two runs."""
        seen, differing = BitMap(), BitMap()
        for name in STATUS_BITMAPS.values():
            cases = BitMap.union(*(report.aggregate.get_cases(name) for report in self.reports))
            differing |= seen & cases
            seen |= cases
        return differing

    def sort_positions(self) -> Sequence[int]:
        """Return all case positions, with the differing cases first."""
        differing = self.find_differing_cases()
        rest = BitMap(range(self.reports[0].run.case_count)) - differing
        return differing.to_array() + rest.to_array()

    def get_exit_code(self) -> ExitCode:
        return min(
            (get_exit_code(report.gate) for report in self.reports),
            key=_EXIT_CODES_BY_SEVERITY.index,
        )


_HEADINGS = (
    "Target",
    "Run",
    "Gate",
    "Pass rate (95%)",
    "Score",
    "Cost",
    "Latency",
    "TTFT",
    "Against first",
)


def render_matrix_json(matrix: Matrix) -> Iterator[str]:
    yield f'{{"matrix":"{matrix.key}","runs":['
    for index, report in enumerate(matrix.reports):
        yield "," if index else ""
        yield from render_json_report(report)
    yield "]}\n"


def render_matrix_table(matrix: Matrix) -> Iterator[str]:
    rows = _build_table_rows(matrix)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for index, row in enumerate(rows):
        line = "  ".join(map(str.ljust, row, widths, strict=False)).rstrip()
        yield (line if index else style(line, bold=True)) + "\n"


def _build_table_rows(matrix: Matrix) -> list[tuple[str, ...]]:
    """Return the headings and one row per target. TTFT is omitted if no run measured it."""
    entries = list(matrix.build_entries())
    rows = [_HEADINGS, *map(_format_cells, entries)]
    if any(entry.summary.get("average_ttft_ms") is not None for entry in entries):
        return rows
    index = _HEADINGS.index("TTFT")
    return [row[:index] + row[index + 1 :] for row in rows]


def _format_cells(entry: MatrixEntry) -> tuple[str, ...]:
    summary, counts = entry.summary, entry.paired_counts
    rate = format_metric(summary["pass_rate"], "share")
    score = format_metric(summary["score"], "score")
    if interval := summary["pass_rate_interval"]:
        rate += f" ({format_interval(interval, 'share')})"
    if summary["scored_cases"] < summary["cases"] or summary["scored_results"] < summary["results"]:
        score += f" ({format_score_coverage(summary)})"
    comparison = entry.comparison_label
    if counts and counts.pairs:
        comparison += f": {counts.regressed:,} regressed, {counts.improved:,} improved"
    return (
        to_safe_line(entry.run.variant, 48),
        entry.run.short_key,
        get_headline_status(entry.report.gate),
        rate,
        score,
        format_metric(summary["total_cost_usd"], "usd"),
        format_metric(summary["average_latency_ms"], "ms"),
        format_metric(summary.get("average_ttft_ms"), "ms"),
        comparison,
    )
