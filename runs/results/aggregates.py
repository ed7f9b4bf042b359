"""Exact totals of finished cases, per chunk and per run. Gates read these instead of answers."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum, auto
from hashlib import blake2b
from operator import add, attrgetter
from typing import NamedTuple, get_args

from django.core.cache import cache
from pyroaring import BitMap

from common.db import split_batches
from engine.claims.claim import is_evidence_missing
from engine.core.answers import Answer, has_delivered_reply
from engine.core.results import (
    UNREADABLE_REPLY,
    Evaluator,
    Finding,
    Result,
    ReviewDetails,
    Scoring,
    Status,
    get_automatic_scoring,
)
from engine.core.usage import FIXED_POINT_SCALE, to_fixed_point
from policies.evidence import OutcomeCounts
from runs.models import Chunk, Run, RunAggregateRecord
from runs.plans import get_sampling
from runs.results.records import FinishedCase, load_current_samples

_BLOCK_SIZE, _CACHE_TTL_SECONDS = 64, 600


class CounterName(StrEnum):
    """The keys of `RunAggregate.sums`. The values are stored, so they must not change."""

    SCORED_CASES = auto()
    SCORE = auto()
    SCORE_SQUARES = auto()
    ANSWERS = auto()
    REUSED_ANSWERS = auto()
    UNANSWERED = auto()
    TIMEOUTS = auto()
    NEW_UNPRICED_ANSWERS = auto()
    COST = auto()
    COST_KNOWN = auto()
    COST_LACKING = auto()
    LATENCY = auto()
    LATENCY_KNOWN = auto()
    TTFT = auto()
    TTFT_KNOWN = auto()
    INPUT_TOKENS = auto()
    INPUT_TOKENS_KNOWN = auto()
    OUTPUT_TOKENS = auto()
    OUTPUT_TOKENS_KNOWN = auto()
    CRITICAL = auto()
    WARNING = auto()
    DISMISSED = auto()
    UNSCORED = auto()
    AWAITING_REVIEW = auto()
    CARRIED_OVER = auto()
    CLAIM_CHECKS = auto()
    NO_CLAIMS = auto()
    UNQUOTED_CLAIMS = auto()
    JUDGE_SCORES = auto()
    JUDGE_VERDICTS = auto()
    JUDGE_REUSED = auto()
    JUDGE_PRICED = auto()
    JUDGE_SAMPLED = auto()
    JUDGE_AGREEMENT = auto()
    JUDGE_LATENCY = auto()
    JUDGE_COST = auto()
    JUDGE_COST_KNOWN = auto()
    JUDGE_COST_ESTIMATED = auto()
    JUDGE_COST_MEASURED = auto()
    JUDGE_INPUT_TOKENS = auto()
    JUDGE_INPUT_TOKENS_KNOWN = auto()
    JUDGE_OUTPUT_TOKENS = auto()
    JUDGE_OUTPUT_TOKENS_KNOWN = auto()
    NEW_UNPRICED_VERDICTS = auto()
    REVIEW_RATING = "review:rating"
    REVIEW_AUDIT = "review:audit"
    REVIEW_OVERRIDE = "review:override"


class CounterPrefix(StrEnum):
    """The counters that are kept per finding kind, finish reason or assertion name."""

    FINDING_KIND = "found:"
    FINISH = "finish:"
    JUDGE_VERDICTS = "judge_verdicts:"
    JUDGE_PASSES = "judge_passes:"


class BitmapName(StrEnum):
    """The keys of `RunAggregate.case_bitmaps`. The values are stored, so they must not change."""

    STATUS_PASSED = "status:passed"
    STATUS_FAILED = "status:failed"
    STATUS_TIMED_OUT = "status:timed_out"
    STATUS_ERROR = "status:error"
    STATUS_UNAVAILABLE = "status:unavailable"
    STATUS_PENDING = "status:pending"
    CRITICAL = auto()
    WARNING = auto()
    DISMISSED = auto()
    FLAKY = auto()
    UNANSWERED = auto()
    TARGET_RETRIED = auto()
    UNSCORED = auto()
    AWAITING_REVIEW = auto()
    REVIEWED = auto()
    JUDGED = auto()
    JUDGE_UNSCORED = auto()
    UNREADABLE_REPLY = UNREADABLE_REPLY
    REVIEW_RATING = "review:rating"
    REVIEW_AUDIT = "review:audit"
    REVIEW_OVERRIDE = "review:override"


class BitmapPrefix(StrEnum):
    """The bitmaps that are kept per assertion name or agreement level."""

    FAILED = "failed:"
    UNSCORED = "unscored:"
    AGREEMENT = "agreement:"


STATUS_BITMAPS: dict[str, BitmapName] = {
    status: BitmapName(f"status:{status}") for status in get_args(Status)
}
UNANSWERED_BITMAPS = (BitmapName.STATUS_TIMED_OUT, BitmapName.STATUS_ERROR)
NOT_PASSED_BITMAPS = (BitmapName.STATUS_FAILED, *UNANSWERED_BITMAPS)
NOT_PASSED_STATUSES = frozenset(
    status for status, name in STATUS_BITMAPS.items() if name in NOT_PASSED_BITMAPS
)


class Metric(NamedTuple):
    """The counters of a quantity that a call may not report."""

    total: CounterName
    # The number of delivered calls that reported it.
    known: CounterName
    # The total is known only if `known` equals the sum of these.
    expected: tuple[CounterName, ...]


COST = Metric(
    CounterName.COST, CounterName.COST_KNOWN, (CounterName.ANSWERS, CounterName.COST_LACKING)
)
LATENCY = Metric(CounterName.LATENCY, CounterName.LATENCY_KNOWN, (CounterName.ANSWERS,))
TTFT = Metric(CounterName.TTFT, CounterName.TTFT_KNOWN, (CounterName.ANSWERS,))
INPUT_TOKENS = Metric(
    CounterName.INPUT_TOKENS, CounterName.INPUT_TOKENS_KNOWN, (CounterName.ANSWERS,)
)
OUTPUT_TOKENS = Metric(
    CounterName.OUTPUT_TOKENS, CounterName.OUTPUT_TOKENS_KNOWN, (CounterName.ANSWERS,)
)
JUDGE_COST = Metric(
    CounterName.JUDGE_COST, CounterName.JUDGE_COST_KNOWN, (CounterName.JUDGE_VERDICTS,)
)
JUDGE_INPUT_TOKENS = Metric(
    CounterName.JUDGE_INPUT_TOKENS,
    CounterName.JUDGE_INPUT_TOKENS_KNOWN,
    (CounterName.JUDGE_VERDICTS,),
)
JUDGE_OUTPUT_TOKENS = Metric(
    CounterName.JUDGE_OUTPUT_TOKENS,
    CounterName.JUDGE_OUTPUT_TOKENS_KNOWN,
    (CounterName.JUDGE_VERDICTS,),
)


@dataclass(slots=True)
class AssertionAggregate:
    total: int = 0
    scored: int = 0
    passed: int = 0
    # The sum of the scores, in fixed point.
    score_sum: int = 0
    # A case's samples are not independent, so intervals use per-case values: the case count, the
    # scored case count, and the fixed-point sums of the mean scores and of their squares.
    cases: int = 0
    scored_cases: int = 0
    case_score_sum: int = 0
    case_square_sum: int = 0

    def add_case(self, score: float | None) -> None:
        self.cases += 1
        if score is not None:
            self.scored_cases += 1
            self.case_score_sum += round(score * FIXED_POINT_SCALE)
            self.case_square_sum += round(score * score * FIXED_POINT_SCALE)


_get_assertion_values = attrgetter(*(column.name for column in fields(AssertionAggregate)))


@dataclass
class RunAggregate:
    """Totals of finished cases. Sums are fixed-point integers, so addition is order-independent."""

    sums: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    # By type and name.
    assertions: dict[tuple[str, str], AssertionAggregate] = field(
        default_factory=lambda: defaultdict(AssertionAggregate)
    )
    # Sets of case positions, keyed by a BitmapName or by a BitmapPrefix and a suffix.
    case_bitmaps: dict[str, BitMap] = field(default_factory=lambda: defaultdict(BitMap))

    def get_sum(self, name: CounterName) -> int:
        return self.sums.get(name, 0)

    def get_expected_count(self, metric: Metric) -> int:
        """Return the number of calls that must report `metric` for its total to be known."""
        return sum(map(self.get_sum, metric.expected))

    def get_sums_by_prefix(self, prefix: CounterPrefix) -> dict[str, int]:
        """Return the sums whose names start with `prefix`, keyed without it."""
        names = sorted(name for name in self.sums if name.startswith(prefix))
        return {name.removeprefix(prefix): self.sums[name] for name in names}

    def get_cases(self, *names: BitmapName) -> BitMap:
        """Return the union of the case bitmaps `names`."""
        return BitMap.union(
            BitMap(), *(self.case_bitmaps[name] for name in names if name in self.case_bitmaps)
        )

    def get_cases_by_prefix(self, prefix: BitmapPrefix) -> dict[str, BitMap]:
        """Return the bitmaps whose names start with `prefix`, keyed without it."""
        return {
            name.removeprefix(prefix): positions
            for name, positions in self.case_bitmaps.items()
            if name.startswith(prefix)
        }

    def count_statuses(self, positions: BitMap) -> OutcomeCounts:
        name_groups = ([BitmapName.STATUS_PASSED], NOT_PASSED_BITMAPS, UNANSWERED_BITMAPS)
        passed, not_passed, unanswered = (
            len(positions & self.get_cases(*names)) for names in name_groups
        )
        return OutcomeCounts(passed, not_passed, len(positions) - passed - not_passed, unanswered)

    def group_by_agreement(self) -> dict[float, BitMap]:
        """Group the cases with a sampled judge score by their lowest agreement, ascending."""
        by_level = self.get_cases_by_prefix(BitmapPrefix.AGREEMENT)
        levels, seen = {}, BitMap()
        for level in sorted(by_level, key=float):
            levels[float(level)] = by_level[level] - seen
            seen |= by_level[level]
        return levels

    def add_case(self, case: FinishedCase) -> None:
        position = case.position
        self.case_bitmaps[STATUS_BITMAPS[case.status]].add(position)
        if case.score is not None:
            self.sums[CounterName.SCORED_CASES] += 1
            self.sums[CounterName.SCORE] += to_fixed_point(case.score)
            self.sums[CounterName.SCORE_SQUARES] += to_fixed_point(case.score**2)
        for key, score in case.assertion_scores.items():
            self.assertions[key].add_case(score)
        for sample in case.samples:
            self._add_answer(position, sample.answer)
            for result in sample.grade.results:
                self._add_result(position, result)
            for finding in sample.grade.findings:
                self._add_finding(position, finding)
        if len(case.samples) > 1 and {"passed", "failed"} <= {
            sample.grade.status for sample in case.samples
        }:
            self.case_bitmaps[BitmapName.FLAKY].add(position)

    def _add_finding(self, position: int, finding: Finding) -> None:
        if "evaluator" in finding:
            self._add_judgement(position, finding["evaluator"])
        if "dismissed" not in finding:
            self.sums[CounterPrefix.FINDING_KIND + finding["kind"]] += 1
            if finding["kind"] == UNREADABLE_REPLY:
                self.case_bitmaps[BitmapName.UNREADABLE_REPLY].add(position)
        elif "review" not in finding:
            # The judge dismissed it, and `dismissed` counts only dismissals by reviewers.
            return
        name = "dismissed" if "dismissed" in finding else finding["severity"]
        self.sums[name] += 1
        self.case_bitmaps[name].add(position)
        if "review" in finding:
            self._add_review(position, finding["review"])

    def _add_review(self, position: int, review: ReviewDetails) -> None:
        self.case_bitmaps[BitmapName.REVIEWED].add(position)
        if review["carried_from"]:
            self.sums[CounterName.CARRIED_OVER] += 1

    def _add_answer(self, position: int, answer: Answer) -> None:
        usage, is_delivered = answer.usage, answer.target_status == "ok"
        for reply in answer.turns or (answer,):
            if reply.finish in ("length", "refused"):
                self.sums[CounterPrefix.FINISH + reply.finish] += 1
        self._add_measurement(COST, usage.cost_usd and to_fixed_point(usage.cost_usd), is_delivered)
        self._add_measurement(INPUT_TOKENS, usage.input_tokens, is_delivered)
        self._add_measurement(OUTPUT_TOKENS, usage.output_tokens, is_delivered)
        if answer.target_attempts > 1:
            self.case_bitmaps[BitmapName.TARGET_RETRIED].add(position)
        if not is_delivered:
            self.case_bitmaps[BitmapName.UNANSWERED].add(position)
            self.sums[CounterName.UNANSWERED] += 1
            self.sums[CounterName.TIMEOUTS] += answer.target_status == "timed_out"
            if has_delivered_reply(answer) and usage.cost_usd is None:
                # A conversation or tool loop failed after delivering replies whose cost is unknown.
                self.sums[CounterName.COST_LACKING] += 1
                self.sums[CounterName.NEW_UNPRICED_ANSWERS] += not answer.reused
            return
        self.sums[CounterName.ANSWERS] += 1
        if answer.latency_ms is not None:
            self._add_measurement(LATENCY, to_fixed_point(answer.latency_ms), True)
        if answer.ttft_ms is not None:
            self._add_measurement(TTFT, to_fixed_point(answer.ttft_ms), True)
        if answer.reused:
            self.sums[CounterName.REUSED_ANSWERS] += 1
        elif usage.cost_usd is None:
            self.sums[CounterName.NEW_UNPRICED_ANSWERS] += 1

    def _add_measurement(self, metric: Metric, amount: float | None, is_delivered: bool) -> None:
        if amount is not None:
            self.sums[metric.total] += int(amount)
            self.sums[metric.known] += is_delivered

    def _add_result(self, position: int, result: Result) -> None:
        name, evaluator, score = result["name"], result["evaluator"], result["score"]
        assertion = self.assertions[result["type"], name]
        assertion.total += 1
        if score is not None:
            assertion.scored += 1
            assertion.score_sum += to_fixed_point(score)
            if result["passed"]:
                assertion.passed += 1
            else:
                self.case_bitmaps[BitmapPrefix.FAILED + name].add(position)
        else:
            self.case_bitmaps[BitmapPrefix.UNSCORED + name].add(position)
            if evaluator["status"] != "pending":
                self.sums[CounterName.UNSCORED] += 1
                self.case_bitmaps[BitmapName.UNSCORED].add(position)
            elif result["required"]:
                self.sums[CounterName.AWAITING_REVIEW] += 1
                self.case_bitmaps[BitmapName.AWAITING_REVIEW].add(position)
        # A reviewer's score changes the assertion's metrics, but never the judge's.
        automatic_scoring: Scoring = result
        if "review" in result:
            automatic_scoring = get_automatic_scoring(result)
            review_name = "review:" + result["review"]["kind"]
            self.sums[review_name] += 1
            self.case_bitmaps[review_name].add(position)
            self._add_review(position, result["review"])
        if "claims" in automatic_scoring["details"] and automatic_scoring["score"] is not None:
            self.sums[CounterName.CLAIM_CHECKS] += 1
            self.sums[CounterName.NO_CLAIMS] += not automatic_scoring["details"]["claims"]
            self.sums[CounterName.UNQUOTED_CLAIMS] += sum(
                map(is_evidence_missing, automatic_scoring["details"]["claims"])
            )
        if "attempts" in automatic_scoring["evaluator"]:
            self._add_judgement(position, automatic_scoring["evaluator"])
            if automatic_scoring["score"] is not None:
                self.sums[CounterPrefix.JUDGE_VERDICTS + name] += 1
                self.sums[CounterPrefix.JUDGE_PASSES + name] += automatic_scoring["passed"]

    def _add_judgement(self, position: int, evaluator: Evaluator) -> None:
        sums = self.sums
        is_delivered, cost = evaluator["status"] == "completed", evaluator.get("cost_usd")
        sums[CounterName.JUDGE_SCORES] += 1
        sums[CounterName.JUDGE_VERDICTS] += is_delivered
        sums[CounterName.JUDGE_REUSED] += evaluator.get("reused", False)
        self._add_measurement(JUDGE_COST, cost and to_fixed_point(cost), is_delivered)
        self._add_measurement(JUDGE_INPUT_TOKENS, evaluator.get("input_tokens"), is_delivered)
        self._add_measurement(JUDGE_OUTPUT_TOKENS, evaluator.get("output_tokens"), is_delivered)
        if evaluator["attempts"] and evaluator["duration_ms"] is not None:
            sums[CounterName.JUDGE_LATENCY] += to_fixed_point(evaluator["duration_ms"])
        if cost is not None:
            sums[CounterName.JUDGE_PRICED] += 1
            is_measured = evaluator.get("cost_source") == "measured"
            sums[
                CounterName.JUDGE_COST_MEASURED if is_measured else CounterName.JUDGE_COST_ESTIMATED
            ] += 1
        elif is_delivered and not evaluator.get("reused"):
            sums[CounterName.NEW_UNPRICED_VERDICTS] += 1
        if not is_delivered:
            self.case_bitmaps[BitmapName.JUDGE_UNSCORED].add(position)
            return
        self.case_bitmaps[BitmapName.JUDGED].add(position)
        if (agreement := evaluator.get("agreement")) is not None:
            sums[CounterName.JUDGE_SAMPLED] += 1
            sums[CounterName.JUDGE_AGREEMENT] += to_fixed_point(agreement)
            self.case_bitmaps[BitmapPrefix.AGREEMENT + repr(float(agreement))].add(position)

    def to_json(self) -> str:
        # Use `json`, not `orjson`, because sums can exceed 64 bits.
        assertions = [
            (*key, _get_assertion_values(totals)) for key, totals in self.assertions.items()
        ]
        bitmaps = {}
        for name, positions in self.case_bitmaps.items():
            positions.run_optimize()
            bitmaps[name] = base64.b64encode(positions.serialize()).decode()
        return json.dumps({"sums": self.sums, "assertions": assertions, "marks": bitmaps})

    @classmethod
    def from_json_parts(cls, dumps: Iterable[str]) -> RunAggregate:
        """Return the sum of serialized aggregates of disjoint sets of cases."""
        aggregate = cls()
        for stored in map(json.loads, filter(None, dumps)):
            for name, amount in stored["sums"].items():
                aggregate.sums[name] += amount
            for type, name, values in stored["assertions"]:
                before = _get_assertion_values(aggregate.assertions[type, name])
                aggregate.assertions[type, name] = AssertionAggregate(
                    *map(add, before, values, strict=True)
                )
            for name, positions in stored["marks"].items():
                aggregate.case_bitmaps[name] |= BitMap.deserialize(base64.b64decode(positions))
        return aggregate


def load_stored_aggregate(run: Run) -> RunAggregate:
    """Load the aggregate of `run` as of its latest gate."""
    return RunAggregate.from_json_parts(
        RunAggregateRecord.objects.filter(run=run).values_list("aggregate", flat=True)
    )


def sum_chunk_aggregates(run: Run) -> RunAggregate:
    """Sum the chunks of `run`.

    Every poll and review calls this, so large runs use cached blocks.
    """
    chunks = list(run.chunks.order_by("start").values_list("state", "aggregate"))
    dumps: list[str] = []
    for block in split_batches(chunks, max(_BLOCK_SIZE, len(chunks) // _BLOCK_SIZE)):
        block_dumps = [aggregate for _, aggregate in block]
        is_cacheable = len(chunks) > 2 * _BLOCK_SIZE and all(state == "done" for state, _ in block)
        dumps += [_sum_block(block_dumps)] if is_cacheable else block_dumps
    return RunAggregate.from_json_parts(dumps)


def _sum_block(dumps: Sequence[str]) -> str:
    """Return the serialized sum of `dumps`. The cache key is a content hash, so is never stale."""
    key = "aggregate-" + blake2b("".join(dumps).encode(), digest_size=16).hexdigest()
    return str(
        cache.get_or_set(
            key, lambda: RunAggregate.from_json_parts(dumps).to_json(), _CACHE_TTL_SECONDS
        )
    )


def load_finished_cases(run: Run, chunk: Chunk) -> dict[int, FinishedCase]:
    """Load the cases of `chunk` whose samples are all graded, by position, without outputs."""
    sampling = get_sampling(run)
    samples_by_position = load_current_samples(
        run.pk, range(chunk.start, chunk.stop), include_outputs=False
    )
    return {
        position: FinishedCase.from_samples(position, samples, sampling)
        for position, samples in samples_by_position.items()
        if len(samples) == sampling.samples
    }


def rebuild_chunk_aggregate(
    chunk: Chunk, cases: Iterable[FinishedCase], *, state: Chunk.State
) -> None:
    aggregate = RunAggregate()
    for case in cases:
        aggregate.add_case(case)
    Chunk.objects.filter(pk=chunk.pk).update(state=state, aggregate=aggregate.to_json())
