"""Pairwise judging: a judge chooses between two runs' answers on a sample of shared cases."""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from itertools import islice
from typing import TypedDict

from pydantic import Field
from pyroaring import BitMap

from accounts.models import User
from engine.core.exceptions import InvalidInputError, UnavailableError
from engine.core.settings import Options
from engine.core.spec import Name, Spec, Text
from engine.core.text import format_count
from engine.core.usage import sum_usage
from engine.judges.client import Judge
from engine.judges.pairwise import (
    DEFAULT_CRITERIA,
    PairwiseOutcome,
    PairwiseVerdict,
    compare_answers,
)
from engine.statistics import PairedCounts
from runs.comparisons.comparison import Comparison
from runs.comparisons.pairs import format_answer_text, load_answer_pairs
from runs.execution.runtime import Runtime
from runs.models import PairwiseJudgement, Run
from runs.plans import (
    build_judge_plan,
)
from runs.preflight.estimates import Estimate, compute_call_cost, estimate_judge_calls, sum_calls
from runs.results.selectors import CaseResult

MAX_PAIRS, MAX_CRITERIA_CHARS = 10_000, 10_000
# Pairs held in memory at once.
_BATCH_SIZE = 200
_MAX_LISTED_JUDGEMENTS = 10
_OUTCOME_ORDER = ("loss", "win", "unjudged", "tie")


class PairwiseOptions(Spec):
    judge: Name | None = Field(
        None, description="The judge model. Default: the run's judge, or else the server's."
    )
    criteria: Text = Field(DEFAULT_CRITERIA, pattern=r"\S", max_length=MAX_CRITERIA_CHARS)
    limit: int = Field(
        100, ge=1, le=MAX_PAIRS, description="The maximum number of pairs, sampled at random."
    )


class PairwiseCase(TypedDict):
    id: str
    position: int
    outcome: PairwiseOutcome
    flipped: bool | None
    reasons: list[str]


class PairwiseCounts(TypedDict):
    pairs: int
    wins: int
    losses: int
    ties: int
    unjudged: int
    identical: int
    flipped: int
    flip_rate: float | None
    p_value: float | None
    calls: int
    cost_usd: float | None
    cases: list[PairwiseCase]


class PairwiseResult(PairwiseCounts):
    """The stored `result` of a PairwiseJudgement."""

    judge: str
    criteria: str
    # The number of cases that both runs have, from which the pairs were sampled.
    shared: int
    sentence: str


def run_pairwise_judgement(
    *,
    comparison: Comparison,
    options: PairwiseOptions,
    user: User | None = None,
    timeout_seconds: float | None = None,
) -> PairwiseJudgement:
    """Run the judge on a sample of pairs. Pairs left at a timeout or an interrupt are unjudged.

    The judgement is saved unless `get_failure_reason` returns a reason for its result.
    """
    base, run = comparison.base, comparison.run
    sampled_positions, shared_count = _select_random_positions(comparison, options.limit)
    plan = build_judge_plan(run, options.judge)
    with Runtime(plan, Options()) as runtime:
        judge = runtime.run_coroutine(
            _PairwiseJudge.from_runtime(runtime, options.criteria, timeout_seconds)
        )
        # On Ctrl-C, keep the verdicts that have already been paid for.
        with suppress(KeyboardInterrupt):
            for start in range(0, len(sampled_positions), _BATCH_SIZE):
                runtime.run_coroutine(
                    judge.evaluate_pairs(
                        load_answer_pairs(base, run, sampled_positions[start : start + _BATCH_SIZE])
                    )
                )
    is_selected_by_outcome = comparison.paired_counts.selected_by_outcome
    counts = _count_verdicts(judge.verdicts, len(sampled_positions), is_selected_by_outcome)
    result: PairwiseResult = {
        "judge": judge.model,
        "criteria": options.criteria,
        "shared": shared_count,
        "sentence": describe_result(counts),
        **counts,
    }
    revisions = base.revision + run.revision
    judgement = PairwiseJudgement(
        base=base, run=run, created_by=user, revisions=revisions, result=result
    )
    if not get_failure_reason(result):
        judgement.save()
    return judgement


def estimate_pairwise(*, comparison: Comparison, options: PairwiseOptions) -> Estimate:
    """Estimate the calls of `run_pairwise_judgement`. Raise InvalidInputError as it does."""
    sampled_positions, _ = _select_random_positions(comparison, options.limit)
    plan, call_count, character_count = build_judge_plan(comparison.run, options.judge), 0, 0
    for before, after in load_answer_pairs(comparison.base, comparison.run, sampled_positions):
        old, new = get_first_answer_text(before), get_first_answer_text(after)
        if old is not None and new is not None and old != new:
            texts = (options.criteria, old, new, *map(str, after.case.get_variables().values()))
            call_count += 2
            character_count += 2 * sum(map(len, texts))
    with Runtime(plan, Options()) as runtime:
        model = runtime.run_coroutine(
            _PairwiseJudge.from_runtime(runtime, options.criteria, None)
        ).model
        calls = compute_call_cost(
            estimate_judge_calls(model, call_count, character_count), runtime.session
        )
    return sum_calls(len(sampled_positions), [calls], "Assumes no retries.")


def list_judgements(*, base: Run, run: Run) -> list[PairwiseJudgement]:
    """Return the latest judgements, newest first, without failed ones from earlier versions."""
    stored = PairwiseJudgement.objects.filter(base=base, run=run).order_by("-pk")
    succeeded = (
        judgement for judgement in stored.iterator(10) if not get_failure_reason(judgement.result)
    )
    return list(islice(succeeded, _MAX_LISTED_JUDGEMENTS))


def get_failure_reason(result: PairwiseCounts) -> str | None:
    """Return the most common error if some pairs are unjudged and the judge gave no verdict."""
    verdict_count = result["pairs"] - result["unjudged"] - result["identical"]
    if verdict_count or not result["unjudged"]:
        return None
    errors = Counter(
        case["reasons"][0] for case in result["cases"] if case["outcome"] == "unjudged"
    )
    return errors.most_common(1)[0][0] if errors else "Judging was interrupted."


def describe_result(result: PairwiseCounts) -> str:
    if reason := get_failure_reason(result):
        return f"No pair could be judged. {reason}"
    paired_counts = PairedCounts(
        result["pairs"] - result["unjudged"], result["losses"], result["wins"]
    )
    counts = f"this run won {paired_counts.improved:,} and lost {paired_counts.regressed:,}"
    counts += f" of {format_count(paired_counts.pairs, 'pair')}"
    if unjudged_count := result["unjudged"]:
        counts += f", with {unjudged_count:,} more unjudged"
    if result["p_value"] is None:
        return f"Not tested, since the cases were chosen by their outcome: {counts}."
    if paired_counts.is_significant:
        return (
            f"The judge prefers {'the base' if paired_counts.is_worse else 'this run'}: {counts}."
        )
    return f"{'Incomplete' if unjudged_count else 'No clear preference'}: {counts}."


def get_shared_positions(comparison: Comparison) -> BitMap:
    # Include undecided cases: a preference is most useful where no assertion could decide.
    return comparison.paired.compared | comparison.paired.undecided


def _select_random_positions(comparison: Comparison, limit: int) -> tuple[BitMap, int]:
    """Return a seeded sample of at most `limit` shared cases, and the number of shared cases."""
    if not (shared := get_shared_positions(comparison).to_array()):
        raise InvalidInputError(
            "The two runs have no case in common, so there is nothing to judge.",
            code="no_shared_cases",
        )
    generator = random.Random(f"{comparison.base.key} {comparison.run.key}")
    return BitMap(generator.sample(shared, min(limit, len(shared)))), len(shared)


class _PairwiseJudge:
    def __init__(self, judge: Judge, criteria: str, deadline: float | None) -> None:
        self._judge, self._criteria, self._deadline = judge, criteria, deadline
        self.model = judge.settings.model
        self.verdicts: dict[tuple[int, str], PairwiseVerdict] = {}

    @classmethod
    async def from_runtime(
        cls, runtime: Runtime, criteria: str, timeout_seconds: float | None
    ) -> _PairwiseJudge:
        try:
            judge = Judge(runtime.session.plan.judge, runtime.session)
        except UnavailableError as error:
            raise InvalidInputError(str(error), code=error.error["type"]) from None
        return cls(
            judge, criteria, timeout_seconds and asyncio.get_running_loop().time() + timeout_seconds
        )

    async def evaluate_pairs(self, pairs: list[tuple[CaseResult, CaseResult]]) -> None:
        pending_pairs = iter(pairs)

        async def consume_pairs() -> None:
            # One pair at a time, so that a timeout leaves few pairs judged in only one order.
            for before, after in pending_pairs:
                self.verdicts[after.position, after.key] = await self._get_verdict(before, after)

        await asyncio.gather(
            *(consume_pairs() for _ in range(self._judge.session.options.concurrency))
        )

    async def _get_verdict(self, before: CaseResult, after: CaseResult) -> PairwiseVerdict:
        old, new = get_first_answer_text(before), get_first_answer_text(after)
        if old is None or new is None:
            return PairwiseVerdict("unjudged", ["A run has no answer to this case."])
        return await compare_answers(
            self._judge, after.case, old, new, self._criteria, self._deadline
        )


def get_first_answer_text(case: CaseResult) -> str | None:
    """Return the first sample's text, because selecting by grade would bias the verdict."""
    is_answered = case.samples and case.samples[0].answer.target_status == "ok"
    return format_answer_text(case.samples[0].answer) if is_answered else None


def _count_verdicts(
    verdicts: dict[tuple[int, str], PairwiseVerdict], pair_count: int, selected_by_outcome: bool
) -> PairwiseCounts:
    all_verdicts = verdicts.values()
    outcome_counts = Counter(verdict.outcome for verdict in all_verdicts)
    judged_count = outcome_counts["win"] + outcome_counts["loss"] + outcome_counts["tie"]
    order_flips = [verdict.flipped for verdict in all_verdicts if verdict.flipped is not None]
    paired_counts = PairedCounts(
        judged_count, outcome_counts["loss"], outcome_counts["win"], selected_by_outcome
    )
    calls = [call for verdict in all_verdicts for call in verdict.calls]
    usages = [
        [call.usage for call in calls if bool(call.answered_names) is is_delivered]
        for is_delivered in (True, False)
    ]
    cases = [
        PairwiseCase(
            id=key,
            position=position,
            outcome=verdict.outcome,
            flipped=verdict.flipped,
            reasons=verdict.reasons,
        )
        for (position, key), verdict in sorted(
            verdicts.items(), key=lambda item: (_OUTCOME_ORDER.index(item[1].outcome), item[0])
        )
    ]
    return {
        "pairs": pair_count,
        "wins": outcome_counts["win"],
        "losses": outcome_counts["loss"],
        "ties": outcome_counts["tie"],
        "unjudged": pair_count - judged_count,
        "identical": judged_count - len(order_flips),
        "flipped": sum(order_flips),
        "flip_rate": sum(order_flips) / len(order_flips) if order_flips else None,
        "p_value": paired_counts.p_value,
        "calls": len(calls),
        "cost_usd": sum_usage(*usages).cost_usd if calls else None,
        "cases": cases,
    }
