"""Confidence intervals, paired comparisons and judge agreement.

Every run summary has intervals, so computing them must not import scipy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil, floor, log10, pow, sqrt
from statistics import NormalDist, fmean, median

lazy import numpy
lazy from scipy.special import bdtr, stdtr
lazy from scipy.stats import rankdata, spearmanr

Interval = tuple[float, float]

CONFIDENCE = 0.95
MIN_AUDITS = 20
# A judge verdict with at least this frequency needs at least one audit.
_MIN_STRATUM_RATIO = 0.05
_POWER_Z = 0.8416
# With fewer discordant pairs, the result is not significant even if all have one direction.
_MIN_DISCORDANT_PAIRS = 6
# Student's t at 97.5%, for 1 to 19 degrees of freedom.
_T_QUANTILES = (
    *(12.7062047, 4.3026527, 3.1824463, 2.7764451, 2.5705818, 2.4469119, 2.3646243),
    *(2.3060041, 2.2621572, 2.2281389, 2.2009852, 2.1788128, 2.1603687, 2.1447867),
    *(2.1314495, 2.1199053, 2.1098156, 2.1009220, 2.0930241),
)


def _compute_z_value(confidence: float = CONFIDENCE) -> float:
    return NormalDist().inv_cdf((1 + confidence) / 2)


def compute_wilson_interval(ratio: float, count: int, confidence: float = CONFIDENCE) -> Interval:
    """Return the Wilson interval, which is valid even if `ratio` is 0 or 1."""
    z = _compute_z_value(confidence)
    denominator = 1 + z * z / count
    centre = (ratio + z * z / (2 * count)) / denominator
    margin = z * sqrt(ratio * (1 - ratio) / count + (z / (2 * count)) ** 2) / denominator
    return (0.0 if ratio == 0 else centre - margin), (1.0 if ratio == 1 else centre + margin)


def compute_pass_rate_interval(
    passed: float, undecided: float, total: int, confidence: float = CONFIDENCE
) -> Interval | None:
    """Return the interval. Undecided cases fail for the low end and pass for the high end."""
    if undecided == total:
        return None
    low, _ = compute_wilson_interval(passed / total, total, confidence)
    _, high = compute_wilson_interval((passed + undecided) / total, total, confidence)
    return low, high


def compute_score_interval(mean: float, variance: float, count: int) -> Interval | None:
    """Return Student's t interval for the mean of `count` scores from 0 to 100."""
    if count < 2:
        return None
    if variance < 1e-9:
        # Equal scores have no variance, but this ratio of unseen cases could have any score.
        _, unseen_ratio = compute_wilson_interval(0, count)
        return mean * (1 - unseen_ratio), mean + (100 - mean) * unseen_ratio
    margin = compute_t_value(count - 1) * sqrt(variance / count)
    return max(0.0, mean - margin), min(100.0, mean + margin)


def compute_t_value(degrees_of_freedom: int) -> float:
    if degrees_of_freedom <= len(_T_QUANTILES):
        return _T_QUANTILES[degrees_of_freedom - 1]
    # The Cornish-Fisher expansion, accurate to 1e-6 beyond the table.
    z = _compute_z_value()
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / pow(degrees_of_freedom, power) for power, term in enumerate(terms, 1))


@dataclass(frozen=True)
class Agreement:
    """Judge agreement with human ratings, which are from 1 to 5 and may be fractional.

    A metric is None if the ratings are too few or vary too little.
    """

    rows: int
    # Relative to the mean human rating. A negative bias means a harsher judge.
    spearman: float | None
    bias: float | None
    # Quadratic-weighted, between the rounded judge rating and the rounded human median.
    kappa: float | None
    # Krippendorff's ordinal alpha among the human raters.
    human_alpha: float | None


def compute_agreement(human: Sequence[Sequence[float]], judge: Sequence[float]) -> Agreement:
    if not judge:
        return Agreement(0, None, None, None, None)
    means = [fmean(ratings) for ratings in human]
    medians = [round(median(ratings)) for ratings in human]
    kappa = _compute_kappa(medians, [round(rating) for rating in judge])
    bias = fmean(judge) - fmean(means)
    return Agreement(
        len(judge), _compute_spearman(means, judge), bias, kappa, _compute_alpha(human)
    )


def _compute_spearman(first: Sequence[float], second: Sequence[float]) -> float | None:
    if len(set(first)) < 2 or len(set(second)) < 2:
        return None
    return float(spearmanr(first, second).statistic)


def _compute_kappa(first_ratings: Sequence[int], second_ratings: Sequence[int]) -> float | None:
    """Compute quadratic-weighted kappa as 1 - observed / expected squared distance."""
    first, second = numpy.asarray(first_ratings), numpy.asarray(second_ratings)
    expected_distance = first.var() + second.var() + (first.mean() - second.mean()) ** 2
    return (
        float(1 - ((first - second) ** 2).mean() / expected_distance) if expected_distance else None
    )


def _compute_alpha(units: Sequence[Sequence[float]]) -> float | None:
    """Compute ordinal alpha. The distance of two ratings is that of their mean ranks."""
    rated = [unit for unit in units if len(unit) > 1]
    if len({rating for unit in rated for rating in unit}) < 2:
        return None
    ranks = rankdata([rating for unit in rated for rating in unit])
    sizes = numpy.array([len(unit) for unit in rated])
    unit_indexes = numpy.repeat(numpy.arange(len(rated)), sizes)
    centred = ranks - (numpy.bincount(unit_indexes, ranks) / sizes)[unit_indexes]
    within_variance = (numpy.bincount(unit_indexes, centred**2) * sizes / (sizes - 1)).sum() / len(
        ranks
    )
    return float(1 - within_variance / ranks.var(ddof=1))


@dataclass(frozen=True)
class ConfusionMatrix:
    """Counts of audited answers by judge verdict and human verdict."""

    both_pass: float = 0
    false_pass: float = 0
    false_fail: float = 0
    both_fail: float = 0

    @property
    def total(self) -> float:
        return self.both_pass + self.false_pass + self.false_fail + self.both_fail

    @property
    def agreement_rate(self) -> float | None:
        return (self.both_pass + self.both_fail) / self.total if self.total else None


def compute_corrected_pass_rate(
    judge_rate: float, case_count: int, audits: ConfusionMatrix
) -> tuple[float, Interval] | None:
    """Estimate the human pass rate and its interval by prediction-powered inference.

    The estimate is stratified by judge verdict: `audits` gives the human pass rate of each stratum
    and `judge_rate` its weight. Return None if there are too few audits.
    """
    strata = (
        (judge_rate, audits.both_pass, audits.both_pass + audits.false_pass),
        (1 - judge_rate, audits.false_fail, audits.false_fail + audits.both_fail),
    )
    if audits.total < MIN_AUDITS or any(
        ratio >= _MIN_STRATUM_RATIO and not n for ratio, _, n in strata
    ):
        return None
    estimate = sum(ratio * (passed / n if n else 0.5) for ratio, passed, n in strata)
    # Add one pass and one fail per stratum, so that a unanimous stratum has non-zero variance.
    rates = [(passed + 1) / (n + 2) for _, passed, n in strata]
    centre, variance = 0.0, (rates[0] - rates[1]) ** 2 * judge_rate * (1 - judge_rate) / case_count
    for (ratio, _, n), rate in zip(strata, rates, strict=True):
        centre += ratio * rate
        variance += ratio**2 * rate * (1 - rate) / (n + 2)
    margin = _compute_z_value() * sqrt(variance)
    return estimate, (
        max(0.0, min(estimate, centre - margin)),
        min(1.0, max(estimate, centre + margin)),
    )


@dataclass(frozen=True)
class PairedCounts:
    """The regressed and improved counts among `pairs` cases that both runs decided."""

    pairs: int
    regressed: int
    improved: int
    # Cases chosen because they failed tend to improve by chance, so no test or interval applies.
    selected_by_outcome: bool = False

    @property
    def difference(self) -> float | None:
        """The run's pass rate minus the baseline's."""
        return (self.improved - self.regressed) / self.pairs if self.pairs else None

    @property
    def interval(self) -> Interval | None:
        """The Bonett-Price interval. It adds one pair each way, so its width is never zero."""
        if not self.pairs or self.selected_by_outcome:
            return None
        count = self.pairs + 2
        up, down = (self.improved + 1) / count, (self.regressed + 1) / count
        margin = _compute_z_value() * sqrt((up + down - (up - down) ** 2) / count)
        return max(-1.0, up - down - margin), min(1.0, up - down + margin)

    @cached_property
    def p_value(self) -> float | None:
        """McNemar's exact test, two-sided."""
        if not self.pairs or self.selected_by_outcome:
            return None
        if abs(self.regressed - self.improved) <= 1:
            return 1.0
        discordant_count = self.regressed + self.improved
        return min(1.0, 2 * float(bdtr(min(self.regressed, self.improved), discordant_count, 0.5)))

    @property
    def is_significant(self) -> bool:
        return self.p_value is not None and self.p_value < 1 - CONFIDENCE

    @property
    def is_worse(self) -> bool:
        return self.regressed > self.improved and self.is_significant

    @property
    def required_case_count(self) -> int | None:
        """The approximate case count to detect this change with 80% power (Connor's formula)."""
        if self.selected_by_outcome or not (change := abs(self.difference or 0)):
            return None
        discordant_ratio = (self.regressed + self.improved) / self.pairs
        spread = _compute_z_value() * sqrt(discordant_ratio) + _POWER_Z * sqrt(
            discordant_ratio - change**2
        )
        case_count = max((spread / change) ** 2, _MIN_DISCORDANT_PAIRS / change, self.pairs + 1)
        step = int(10 ** max(0, floor(log10(case_count)) - 1))
        return ceil(case_count / step) * step


@dataclass
class PairedDifferences:
    """The per-case score differences between two runs."""

    pairs: int = 0
    changed: int = 0
    sum: float = 0
    squares: float = 0

    def add_difference(self, difference: float, count: int = 1) -> None:
        self.pairs += count
        self.changed += count * (difference != 0)
        self.sum += count * difference
        self.squares += count * difference**2

    @property
    def mean(self) -> float | None:
        return self.sum / self.pairs if self.pairs else None

    @property
    def interval(self) -> Interval | None:
        """Student's t interval. None if the differences are all equal, as the spread is unknown."""
        if not (error := self._compute_standard_error()):
            return None
        centre, margin = self.sum / self.pairs, compute_t_value(self.pairs - 1) * error
        return max(-100.0, centre - margin), min(100.0, centre + margin)

    @property
    def p_value(self) -> float | None:
        """The paired t-test's p-value, bounded below by the sign test's minimum for `changed`."""
        if self.pairs < 2:
            return None
        minimum = min(1.0, 2 * 0.5**self.changed)
        if not (error := self._compute_standard_error()):
            return minimum
        return max(minimum, 2 * float(stdtr(self.pairs - 1, -abs(self.sum / self.pairs / error))))

    def _compute_standard_error(self) -> float:
        if self.pairs < 2:
            return 0
        variance = (self.squares - self.sum**2 / self.pairs) / (self.pairs - 1)
        return sqrt(variance / self.pairs) if variance > 1e-9 else 0


def apply_holm_correction(p_values: Sequence[float | None]) -> list[float | None]:
    """Return `p_values` adjusted for multiple comparisons by Holm's method."""
    tested = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p, index) in enumerate(tested):
        adjusted[index] = highest = max(highest, min(1.0, p * (len(tested) - rank)))
    return adjusted
