"""The data about a run that rules evaluate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, Protocol, TypedDict, get_args

from engine.statistics import PairedCounts

Detector = Literal["pii", "false_confirmation"]
DETECTORS: tuple[Detector, ...] = get_args(Detector)
# The durations of an answer. Each is also the name of an Evidence field.
Timing = Literal["latency_ms", "ttft_ms"]


@dataclass(frozen=True)
class OutcomeCounts:
    """Counts by outcome.

    `not_passed` includes failed and unanswered cases. A case that has not run is `undecided`.
    """

    passed: int = 0
    not_passed: int = 0
    undecided: int = 0
    # The subset of `not_passed` that the target did not answer.
    unanswered: int = 0

    @property
    def total(self) -> int:
        return self.passed + self.not_passed + self.undecided


@dataclass(frozen=True)
class MetricTotal:
    """The exact `sum` of `measured` values, out of `total` expected values."""

    sum: Fraction = Fraction(0)
    measured: int = 0
    total: int = 0

    @property
    def missing(self) -> int:
        return self.total - self.measured


@dataclass(frozen=True)
class AssertionTotals:
    """Totals of selected assertion results. `cases` counts the cases they come from."""

    scores: MetricTotal = MetricTotal()
    passed: int = 0
    cases: int = 0


class BaselineMetrics(TypedDict):
    baseline: str
    regressed: int
    improved: int
    unpaired: int
    interval: list[float] | None
    p_value: float | None


@dataclass(frozen=True)
class BaselineComparison:
    name: str
    paired_counts: PairedCounts
    # Baseline cases that were removed, changed, graded differently, or undecided in either run.
    unpaired: int = 0
    # The `unpaired` cases that passed in the baseline and are undecided in this run.
    at_risk: int = 0
    # Regressed cases that the target did not answer.
    unanswered: int = 0

    def to_metrics(self) -> BaselineMetrics:
        paired_counts = self.paired_counts
        return {
            "baseline": self.name,
            "regressed": paired_counts.regressed,
            "improved": paired_counts.improved,
            "unpaired": self.unpaired,
            "interval": list(paired_counts.interval) if paired_counts.interval else None,
            "p_value": paired_counts.p_value,
        }


class EvidenceLookup(Protocol):
    """Evidence that is not in the run's aggregate. It is queried only when a rule needs it."""

    def count_group(self, metadata: Mapping[str, Any], *, in_lists: bool) -> OutcomeCounts:
        """Count the cases that match all of `metadata`. `in_lists` also matches list items."""

    def get_timing_at(self, timing: Timing, rank: int) -> float:
        """Return `timing` at the 1-based `rank` among the answers that have it, fastest first."""

    def compare_with_baseline(
        self, branch: str | None, metadata: Mapping[str, Any] | None
    ) -> BaselineComparison | None:
        """Compare with the last passing run of `branch` when this run started.

        If `branch` is None, compare with the pinned run.
        """

    def get_calibration(self, name: str) -> tuple[int, Mapping[str, float | None]]:
        """Return the audit count and agreement metrics for the judge of assertion `name`."""


@dataclass(frozen=True)
class Evidence:
    finished: bool
    records: EvidenceLookup
    cases: OutcomeCounts
    # The total of case scores.
    score: MetricTotal
    # Keyed by (assertion type, assertion name).
    assertions: Mapping[tuple[str, str], AssertionTotals]
    # Totals over delivered answers or verdicts. Cost sums include the cost of failed attempts.
    cost_usd: MetricTotal
    latency_ms: MetricTotal
    judge_cost_usd: MetricTotal = MetricTotal()
    ttft_ms: MetricTotal = MetricTotal()
    # True if a rule reads `ttft_ms`, so that an answer without it is untimed.
    requires_ttft: bool = False
    # True if the run calls a target, False if it scores recorded outputs.
    live: bool = False
    # True if the run has only a subset of the suite's cases.
    partial: bool = False
    # The detectors that were enabled.
    detectors: Sequence[Detector] = DETECTORS
    lowest_agreement: float | None = None
    judged_scores: int = 0
    sampled_scores: int = 0
    # Counts of samples that the target did not answer (they have no results) and that timed out.
    unanswered: int = 0
    timeouts: int = 0
    safety_findings: int = 0
    # Replies in a language that the false-confirmation detector does not support.
    unreadable_replies: int = 0
    unscored_assertions: int = 0
    pending_reviews: int = 0
    timed_out_cases: int = 0
    target_error_cases: int = 0
    left_out_cases: int = 0

    @property
    def untimed_cases(self) -> int:
        return max(self.latency_ms.missing, self.ttft_ms.missing if self.requires_ttft else 0)

    @property
    def optional_reviews(self) -> int:
        """The number of pending results that are not required."""
        return self.sum_results().scores.missing - self.unscored_assertions - self.pending_reviews

    def sum_results(self, type: str | None = None, name: str | None = None) -> AssertionTotals:
        """Sum the results of assertions with `type` and `name`. None matches any value."""
        selected = [
            totals
            for key, totals in self.assertions.items()
            if type in (None, key[0]) and name in (None, key[1])
        ]
        scores = MetricTotal(
            sum((totals.scores.sum for totals in selected), Fraction(0)),
            sum(totals.scores.measured for totals in selected),
            sum(totals.scores.total for totals in selected),
        )
        case_count = min(self.cases.total, sum(totals.cases for totals in selected))
        return AssertionTotals(scores, sum(totals.passed for totals in selected), case_count)
