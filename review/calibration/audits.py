"""Compares a judge's scores with human ratings of randomly audited answers.

Answers that reviewers selected themselves are excluded.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from django.db.models import BigIntegerField, Case, Exists, F, Max, OuterRef, Q, QuerySet, When

from common.db import build_in_list, split_batches
from common.fields import to_json
from engine.assertions.judge import JudgeAssertion
from engine.core.results import ReviewRecord, is_threshold_met
from engine.plan import Plan, Rubric
from engine.statistics import (
    Agreement,
    ConfusionMatrix,
    Interval,
    compute_agreement,
    compute_corrected_pass_rate,
    compute_wilson_interval,
)
from review.models import Item, Review
from review.schemas import JudgeResult
from review.services.decisions import ReviewIndex
from review.services.items import compute_criteria_version
from runs.gates.evidence import call_cached
from runs.gates.services import load_run_aggregate
from runs.models import Run
from runs.plans import get_sample_count
from runs.results.aggregates import CounterPrefix
from suites.models import Suite

# A review that replaces a propagated decision was not blind, so is not an additional audit.
_IS_INDEPENDENT = (Q(decided_at__isnull=False) | Q(has_disagreement=True)) & Exists(
    Review.objects.filter(item=OuterRef("pk"), blind=True)
)
_MAX_DISAGREEMENTS, _MAX_RUNS = 10, 10
_SOURCE_ID = Case(
    When(Q(carried_from__isnull=False) & ~_IS_INDEPENDENT, then="carried_from"),
    default="pk",
    output_field=BigIntegerField(),
)


@dataclass(frozen=True)
class JudgedPair:
    run_id: int
    run_key: str
    position: int
    # The AnswerRecord ID. If `replaced`, a retry superseded it and the totals exclude it.
    answer_id: int
    replaced: bool
    assertion: str
    # "provider/model".
    model: str
    criteria: str
    criteria_version: str
    threshold: float
    judge_score: float
    judge_passed: bool
    # All active reviews. Those of kind "rating" have their original blind values.
    review_records: Sequence[ReviewRecord]
    # The item that was rated. Items that inherit its decision share this ID and its reviews.
    source_id: int


def select_finished_audits() -> QuerySet[Item]:
    """Return the audit items of judged results that are fully rated or overridden."""
    finished = Q(state=Item.State.DONE) | Q(has_disagreement=True)
    # Filtering on `assertion` makes SQLite use the item_audits index.
    audits = Item.objects.filter(audit_probability__isnull=False, assertion__gt="")
    return audits.filter(finished, judge_result__isnull=False)


def iter_judged_pairs(audits: QuerySet[Item], *, distinct: bool = False) -> Iterator[JudgedPair]:
    """Yield a JudgedPair for each of `audits`, oldest first.

    With `distinct`, yield only the latest copy of a decision that was propagated to several runs.
    """
    pks = audits.values_list("pk", flat=True)
    if distinct:
        groups = audits.values("judge_result", "threshold", source_id=_SOURCE_ID)
        pks = groups.annotate(latest=Max("pk")).values_list("latest", flat=True)
    for batch in split_batches(sorted(pks)):
        queryset: QuerySet[Any] = Item.objects.filter(pk__in=build_in_list(batch)).annotate(
            run_key=F("run__key"), source_id=_SOURCE_ID
        )
        review_index = ReviewIndex(items := list(queryset.order_by("pk")), blind=True)
        for item in items:
            records = review_index.get_records(item.source_id)
            judge_result: JudgeResult = item.judge_result
            # There are no records if the source run has been deleted.
            if not records:
                continue
            yield JudgedPair(
                run_id=item.run_id,
                run_key=item.run_key,
                position=item.position,
                answer_id=item.answer_id,
                replaced=item.replaced,
                assertion=item.assertion,
                model=judge_result["model"],
                criteria=judge_result["criteria"],
                criteria_version=judge_result["version"],
                threshold=item.threshold,
                judge_score=judge_result["score"],
                judge_passed=judge_result["passed"],
                review_records=records,
                source_id=item.source_id,
            )


def convert_score_to_rating(score: float) -> float:
    return 1 + score / 25


class JudgeKey(NamedTuple):
    """The assertion, model and criteria version for which calibration metrics are valid."""

    assertion: str
    model: str
    version: str


@dataclass(frozen=True)
class Audit:
    pair: JudgedPair
    # The blind ratings, or the override that replaced them.
    ratings: list[float]
    # The reviews that decided pass or fail. Empty until an editor settles a split.
    decisive_records: Sequence[ReviewRecord]

    @property
    def passed(self) -> bool | None:
        return (
            is_threshold_met(self.decisive_records[0]["score"], self.pair.threshold)
            if self.decisive_records
            else None
        )

    @property
    def judge_key(self) -> JudgeKey:
        return JudgeKey(self.pair.assertion, self.pair.model, self.pair.criteria_version)

    @property
    def judge_rating(self) -> float:
        return convert_score_to_rating(self.pair.judge_score)

    @property
    def human_rating(self) -> float:
        """The mean rating of the decisive reviews. Defined only for a decided audit."""
        return convert_score_to_rating(fmean(record["score"] for record in self.decisive_records))

    def replace_judge_result(self, score: float, passed: bool) -> Audit:
        return replace(self, pair=replace(self.pair, judge_score=score, judge_passed=passed))


class ErrorRate(NamedTuple):
    error_count: int
    total_count: int
    ratio: float | None
    interval: Interval | None


class RunPassRate(NamedTuple):
    run: Run
    audits: int
    judge_rate: float
    # None when there are too few audits.
    corrected: float | None
    interval: Interval | None


class Calibration:
    def __init__(self, audits: Sequence[Audit]) -> None:
        self._all_audits = audits
        # A rating that was propagated to an identical answer counts once, with the latest score.
        self.audits = list({audit.pair.source_id: audit for audit in audits}.values())
        self.confusion = _build_confusion_matrix(self.audits)

    @property
    def latest(self) -> JudgedPair:
        return self._all_audits[-1].pair

    @property
    def split_count(self) -> int:
        return sum(not audit.decisive_records for audit in self.audits)

    @cached_property
    def agreement(self) -> Agreement:
        metrics = compute_agreement(
            [audit.ratings for audit in self.audits], [audit.judge_rating for audit in self.audits]
        )
        # Without rounding, a kappa of exactly 0 is displayed as -4.44e-16.
        return Agreement(*(metric and round(metric, 9) for metric in astuple(metrics)))

    @property
    def false_pass(self) -> ErrorRate:
        """The rate at which the judge passed the answers that reviewers failed."""
        return _compute_error_rate(self.confusion.false_pass, self.confusion.both_fail)

    @property
    def false_fail(self) -> ErrorRate:
        return _compute_error_rate(self.confusion.false_fail, self.confusion.both_pass)

    @property
    def largest_disagreements(self) -> list[Audit]:
        def measure_disagreement(audit: Audit) -> tuple[bool, float]:
            has_other_verdict = audit.passed != audit.pair.judge_passed
            return has_other_verdict, abs(audit.judge_rating - audit.human_rating)

        differing = (
            audit
            for audit in self.audits
            if audit.decisive_records and measure_disagreement(audit) >= (False, 1)
        )
        return sorted(differing, key=measure_disagreement, reverse=True)[:_MAX_DISAGREEMENTS]


def load_calibrations(*, suite: Suite, assertion: str | None = None) -> dict[JudgeKey, Calibration]:
    """Return the calibration of each judge in `suite`, most recently audited first."""
    items = select_finished_audits().filter(run__suite=suite)
    items = items if assertion is None else items.filter(assertion=assertion)
    groups: dict[JudgeKey, list[Audit]] = {}
    for audit in _iter_audits(iter_judged_pairs(items, distinct=True)):
        groups.setdefault(audit.judge_key, []).append(audit)
    newest = sorted(groups, key=lambda judge_key: -groups[judge_key][-1].pair.answer_id)
    return {judge_key: Calibration(groups[judge_key]) for judge_key in newest}


def compute_run_pass_rates(*, suite: Suite, judge_key: JudgeKey) -> list[RunPassRate]:
    """Return the pass rates of the latest runs.

    Each is corrected only by its own audits, because the judge's errors differ between runs.
    """
    items = select_finished_audits().filter(assertion=judge_key.assertion, replaced=False)
    for text in (judge_key.model, judge_key.version):
        items = items.filter(judge_result__contains=to_json(text))
    audited_runs, rates = suite.runs.filter(Exists(items.filter(run=OuterRef("pk")))), []
    for run in audited_runs.order_by("-pk")[:_MAX_RUNS]:
        all_audits = _iter_audits(iter_judged_pairs(items.filter(run=run)))
        judge_audits = [
            audit for audit in all_audits if audit.judge_key == judge_key and audit.decisive_records
        ]
        if judge_audits and (rate := _compute_run_pass_rate(run, judge_audits)):
            rates.append(rate)
    return rates


def _iter_audits(pairs: Iterable[JudgedPair]) -> Iterator[Audit]:
    for pair in pairs:
        by_kind = {record["kind"]: record for record in pair.review_records}
        # An override completes the audit of a sampled answer. Excluding it would hide judge errors.
        ratings = [record for record in pair.review_records if record["kind"] == "rating"] or [
            pair.review_records[-1]
        ]
        decisive_records = ratings
        if len({is_threshold_met(record["score"], pair.threshold) for record in ratings}) > 1:
            resolution = by_kind.get("settlement") or by_kind.get("override")
            decisive_records = [resolution] if resolution else []
        yield Audit(
            pair, [convert_score_to_rating(record["score"]) for record in ratings], decisive_records
        )


def _build_confusion_matrix(audits: Iterable[Audit], weight: float = 1) -> ConfusionMatrix:
    counts = Counter((audit.pair.judge_passed, audit.passed) for audit in audits)
    cells = ((True, True), (True, False), (False, True), (False, False))
    return ConfusionMatrix(*(counts[cell] * weight for cell in cells))


def _compute_error_rate(error_count: float, correct_count: float) -> ErrorRate:
    if not (total := int(error_count + correct_count)):
        return ErrorRate(0, 0, None, None)
    return ErrorRate(
        int(error_count),
        total,
        error_count / total,
        compute_wilson_interval(error_count / total, total),
    )


def _compute_run_pass_rate(run: Run, audits: Sequence[Audit]) -> RunPassRate | None:
    aggregate, name = load_run_aggregate(run), audits[0].pair.assertion
    if not (verdict_count := aggregate.get_sums_by_prefix(CounterPrefix.JUDGE_VERDICTS).get(name)):
        return None
    judge_rate = (
        aggregate.get_sums_by_prefix(CounterPrefix.JUDGE_PASSES).get(name, 0) / verdict_count
    )
    # Samples of one case count as one.
    weight = len({audit.pair.position for audit in audits}) / len(audits)
    case_count = max(1, verdict_count // get_sample_count(run))
    corrected = compute_corrected_pass_rate(
        judge_rate, case_count, _build_confusion_matrix(audits, weight)
    )
    return RunPassRate(run, len(audits), judge_rate, *(corrected or (None, None)))


def get_calibration_metrics(run: Run, name: str) -> tuple[int, dict[str, float | None]] | None:
    """Return the audit count and the metrics for a judge_calibration rule.

    Only the suite's audits with the same model and criteria as assertion `name` in `run` count.
    """
    plan = Plan.model_validate(run.plan)
    assertions = (bound_assertion.assertion for bound_assertion in Rubric(plan.assertions).shared)
    assertion = next((candidate for candidate in assertions if candidate.name == name), None)
    if not (isinstance(assertion, JudgeAssertion) and (judge := assertion.judge or plan.judge)):
        return None
    judge_key = JudgeKey(name, judge.model, compute_criteria_version(assertion))
    calibrations = call_cached(load_calibrations, suite=run.suite, assertion=name)
    if not (calibration := calibrations.get(judge_key)):
        return None
    return int(calibration.confusion.total), {
        "kappa": calibration.agreement.kappa,
        "spearman": calibration.agreement.spearman,
        "agreement": calibration.confusion.agreement_rate,
    }
