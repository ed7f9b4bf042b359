"""The rule that compares a run with its baseline."""

from dataclasses import replace
from fractions import Fraction
from typing import Any, Literal, cast

from pydantic import Field

from engine.core.formatting import format_exact
from engine.core.text import format_count, format_quoted
from engine.statistics import PairedCounts
from policies.evidence import BaselineComparison, Evidence
from policies.rules.base import (
    UNANSWERED_REASON,
    UNFINISHED_REASON,
    Reason,
    Rule,
    RuleDetails,
    RuleMeasurement,
    RuleStatus,
    format_metadata_filter,
)

# By default, one in this many baseline cases may be unpaired.
_UNPAIRED_DIVISOR = 10
# A larger drop in pass rate does not pass, even if it is not significant.
_LARGE_DROP = Fraction(1, 10)


class NoRegression(Rule):
    """The pass rate must not be significantly lower than the baseline's on the same cases."""

    type_name = "no_regression"
    min_schema_version = 2
    unit = "points"
    example = {"max_regressed": 5}

    branch: str | None = Field(
        None,
        pattern=r"\S",
        description="Compare with the last passing run of this branch instead of the pinned run.",
    )
    metadata: dict[str, Any] | None = Field(
        None,
        min_length=1,
        description="Compare only the cases that have this metadata in the baseline.",
    )
    margin: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Pass only if the confidence interval excludes a larger drop in pass rate.",
    )
    max_regressed: int | None = Field(
        None, ge=0, description="The maximum number of regressed cases."
    )
    max_unpaired: int | None = Field(
        None,
        ge=0,
        description="The maximum number of baseline cases that cannot be compared. Default: 10%.",
    )

    def describe_metric(self) -> str:
        baseline_label = f"branch {format_quoted(self.branch)}" if self.branch else "the baseline"
        return f"Change in pass rate from {baseline_label}{format_metadata_filter(self.metadata)}"

    def get_bound(self) -> tuple[Literal["at least"], float]:
        return "at least", -(self.margin or 0)

    def describe_requirement(self) -> str:
        description = "no significant drop"
        if self.margin:
            description = f"a drop of no more than {format_exact(self.margin, 'points')}"
        if self.max_regressed is not None:
            description += f", and at most {format_count(self.max_regressed, 'case')} regressed"
        return description

    def describe_rule(self) -> str:
        return f"{self.describe_metric()} must show {self.describe_requirement()}."

    def get_case_filter(self) -> dict[str, Any]:
        return {"regressed": self.id}

    def measure_evidence(self, evidence: Evidence) -> RuleMeasurement:
        baseline = evidence.records.compare_with_baseline(self.branch, self.metadata)
        if baseline is None:
            return RuleMeasurement(
                "unavailable",
                None,
                0,
                Reason("no_baseline", "There was no baseline when the run started"),
            )
        paired_counts = baseline.paired_counts
        status, reason = self._determine_status(baseline, evidence.finished)
        if status == "failed" and (unanswered_count := baseline.unanswered):
            answered_counts = replace(
                paired_counts,
                pairs=paired_counts.pairs - unanswered_count,
                regressed=paired_counts.regressed - unanswered_count,
            )
            answered = replace(baseline, paired_counts=answered_counts)
            if self._determine_status(answered, evidence.finished)[0] != "failed":
                reason = UNANSWERED_REASON
        change = (
            Fraction(paired_counts.improved - paired_counts.regressed, paired_counts.pairs)
            if paired_counts.pairs
            else None
        )
        extra = cast(RuleDetails, {**baseline.to_metrics(), "unanswered": baseline.unanswered})
        return RuleMeasurement(status, change, paired_counts.pairs, reason, extra)

    def _determine_status(
        self, baseline: BaselineComparison, is_finished: bool
    ) -> tuple[RuleStatus, Reason | None]:
        paired_counts = baseline.paired_counts
        if self.max_regressed is not None and paired_counts.regressed > self.max_regressed:
            return "failed", Reason("too_many_regressed", "Too many cases regressed")
        if not is_finished:
            return "unavailable", UNFINISHED_REASON
        if paired_counts.selected_by_outcome:
            return "unavailable", Reason(
                "selected_by_outcome",
                "The cases were selected by their outcome, so no significance test applies",
            )
        if paired_counts.is_worse and not self._is_within_margin(paired_counts):
            return "failed", Reason("significant_drop", "The drop is significant")
        max_unpaired = (paired_counts.pairs + baseline.unpaired) // _UNPAIRED_DIVISOR
        max_unpaired = max_unpaired if self.max_unpaired is None else self.max_unpaired
        if baseline.unpaired > max_unpaired or not paired_counts.pairs:
            return "unavailable", Reason(
                "too_many_unpaired", "Too many baseline cases were removed, changed or undecided"
            )
        if self.margin is not None and not self._is_within_margin(paired_counts):
            return "unavailable", Reason(
                "margin_not_established", "There are too few cases to rule out a larger drop"
            )
        if not self._is_satisfied(paired_counts):
            return "unavailable", Reason(
                "large_drop", "The drop is over 10 points, with too few cases to test it"
            )
        at_risk = baseline.at_risk
        if not self._is_satisfied(
            PairedCounts(
                paired_counts.pairs + at_risk,
                paired_counts.regressed + at_risk,
                paired_counts.improved,
            )
        ):
            return "unavailable", Reason("undecided_cases", "Undecided cases could be regressions")
        return "passed", None

    def _is_satisfied(self, paired_counts: PairedCounts) -> bool:
        if self.max_regressed is not None and paired_counts.regressed > self.max_regressed:
            return False
        if self.margin is not None:
            return self._is_within_margin(paired_counts)
        return (
            not paired_counts.is_worse
            and paired_counts.regressed - paired_counts.improved
            <= paired_counts.pairs * _LARGE_DROP
        )

    def _is_within_margin(self, paired_counts: PairedCounts) -> bool:
        """Return whether the confidence interval excludes a drop larger than `margin`."""
        low, _ = paired_counts.interval or (-1, 1)
        return self.margin is not None and low >= -self.margin
