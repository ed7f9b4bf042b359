"""Estimates of the calls and cost of a run, resume, retry or regrade. They make no calls."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, NamedTuple

from django.db.models import QuerySet
from pyroaring import BitMap

from common.db import build_in_list, build_position_filter, split_batches
from engine.assertions.base import ExternalAssertion
from engine.core.answers import Answer, Trace
from engine.core.exceptions import UnavailableError
from engine.core.formatting import format_metric
from engine.core.images import list_images, replace_markers, to_marked_text
from engine.core.settings import Options
from engine.core.text import format_count
from engine.core.usage import Usage
from engine.grading import Grader, list_texts_to_judge
from engine.plan import BoundAssertion, Case, Plan, PlanSession, Rubric
from engine.providers.base import get_message_text
from engine.providers.routing import get_model_status
from engine.targets.base import TargetRequest, build_recorded_answer
from engine.targets.model import ModelTarget
from runs.execution.cache import find_answers, find_judge_calls
from runs.execution.database import Batcher, DatabaseThread
from runs.execution.runtime import Runtime
from runs.gates.services import load_run_aggregate
from runs.lifecycle.creation import build_regrade_plan, filter_answered_cases
from runs.lifecycle.transitions import (
    can_call_target,
    get_failed_steps,
    select_retry_positions,
    select_stop_errors,
)
from runs.models import AnswerRecord, GradeRecord, Run
from runs.plans import (
    apply_overrides,
    get_sample_count,
    load_plan,
    resolve_plan,
)
from runs.results.records import (
    Sample,
    deserialize_answer,
    load_current_samples,
    match_run_positions,
)
from suites.case_sets import CaseBatches
from suites.files.spool import SpooledCase
from suites.models import StoredCase
lazy from runs.selectors.filters import filter_by_status

# The maximum number of answers in memory at once.
_REUSE_BATCH_SIZE = 200

# The maximum number of cases that a sampled estimate reads.
MAX_SAMPLED_CASES = 200
_CHARS_PER_TOKEN = 4
# The assumed answer length until a completed run of the suite provides a measured one.
_DEFAULT_ANSWER_TOKENS = 250
# Providers count from about 100 to 2,500 tokens an image, by its size.
_IMAGE_TOKENS = 1000
_JUDGE_PROMPT_TOKENS, _CRITERION_TOKENS, _VERDICT_TOKENS = 150, 80, 80
_CASE_BATCH_SIZE = 20


class CallStep(NamedTuple):
    """A target call or, with `checks`, one judge's calls about the answer."""

    case: Case
    checks: list[BoundAssertion] | None = None


def _count_reused_samples(steps: Sequence[CallStep], session: PlanSession) -> list[int]:
    """Return, for each of `steps`, the number of samples that earlier runs have fully cached."""
    with closing(DatabaseThread()) as database:
        return asyncio.run(_ReuseEstimator(session, database).count_samples(steps))


class _ReuseEstimator:
    """Runs the real grader, as its CallCache, because a judge request contains the answer."""

    def __init__(self, session: PlanSession, database: DatabaseThread) -> None:
        # With max_cost_usd=0, no call can start even if a cache lookup fails to raise.
        self._session = PlanSession(
            session.plan, Options(max_cost_usd=0), keys=session.keys, call_cache=self
        )
        self._grader = Grader(self._session)
        self._answers = Batcher(database, find_answers)
        self._verdicts = Batcher(database, find_judge_calls)

    async def count_samples(self, steps: Sequence[CallStep]) -> list[int]:
        counts: list[int] = []
        async with self._session:
            for start in range(0, len(steps), _REUSE_BATCH_SIZE):
                counts += await asyncio.gather(
                    *map(self._count_step_samples, steps[start : start + _REUSE_BATCH_SIZE])
                )
        return counts

    async def _count_step_samples(self, step: CallStep) -> int:
        samples = range(self._session.plan.sampling.samples)
        return sum([await self._is_reused(step, sample) for sample in samples])

    async def _is_reused(self, step: CallStep, sample: int) -> bool:
        if (answer := await self._find_answer(step.case, sample)) is None or not step.checks:
            return answer is not None
        grade = await self._grader.grade_answer(step.case, step.checks, answer, sample=sample)
        return bool(grade.results) and all(result["score"] is not None for result in grade.results)

    async def _find_answer(self, case: Case, sample: int) -> Answer | None:
        if not (target := self._session.plan.target):
            return build_recorded_answer(case)
        digest = target.compute_digest(case, sample, self._session)
        row = (await self._answers.submit_item(digest)).get(digest) if digest else None
        return deserialize_answer(*row) if row else None

    async def get(self, digest: str) -> dict[str, Any]:
        if cached_call := (await self._verdicts.submit_item(digest)).get(digest):
            return dict(cached_call)
        raise UnavailableError("not_allowed", "An estimate makes no call.")

    async def put(self, digest: str, value: dict[str, Any]) -> None:
        raise AssertionError("An estimate made a call.")


@dataclass
class Calls:
    """The estimated calls to one callee. `cost_usd` is None if it has no known price."""

    role: str
    callee: str
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    # The number of additional calls that are reused from earlier runs.
    reused: int = 0


@dataclass
class Estimate:
    cases: int
    calls: list[Calls]
    total_cost_usd: float | None
    basis: str

    def format_lines(self) -> Iterator[str]:
        call_count = sum(entry.calls for entry in self.calls)
        yield f"{format_count(self.cases, 'case')}, {format_count(call_count, 'call')}"
        for entry in self.calls:
            is_priced = entry.cost_usd is not None
            cost = f"about {format_metric(entry.cost_usd, 'usd')}" if is_priced else "cost unknown"
            calls = format_count(entry.calls, "call")
            reused = f" ({entry.reused:,} more reused)" if entry.reused else ""
            yield f"  {entry.role} {entry.callee}: {calls}{reused}, {cost}"
        if self.calls:
            total = self.total_cost_usd
            yield f"Estimated cost: {'unknown' if total is None else format_metric(total, 'usd')}"
            yield self.basis


class PendingSamples(NamedTuple):
    """The number of samples of a case that still need an answer, and that need a grade."""

    answers: int
    grades: int


def estimate_run(
    batches: CaseBatches,
    session: PlanSession,
    *,
    suite_name: str,
    total_case_count: int | None = None,
    pending: Mapping[str, PendingSamples] | None = None,
) -> Estimate:
    """Estimate the cases in `batches`, scaled to `total_case_count`. `pending` is by case ID."""
    plan, rubric = session.plan, Rubric(session.plan.assertions)
    answer_tokens, basis = _estimate_answer_tokens(suite_name, session)
    totals: dict[tuple[str, str], Calls] = {}
    case_count, has_tool_loop = 0, False
    model_target = plan.target if isinstance(plan.target, ModelTarget) else None
    for batch in batches:
        case_count += len(batch)
        parsed_cases = [Case.model_validate_json(stored.body) for stored in batch]
        if model_target and not has_tool_loop:
            has_tool_loop = any(
                model_target.resolve_tool_results(case) is not None for case in parsed_cases
            )
        step_estimates = [
            pair
            for case in parsed_cases
            for pair in _estimate_sample_calls(case, rubric, session, answer_tokens)
        ]
        steps = [step for step, _ in step_estimates]
        reused_counts = (
            _count_reused_samples(steps, session) if session.options.reuse else [0] * len(steps)
        )
        for case in parsed_cases if plan.judge else ():
            checks = [*rubric.bind_assertions(case)]
            if calls := _estimate_confirmation_calls(case, checks, session, answer_tokens):
                step_estimates.append((CallStep(case, checks), calls))
                reused_counts.append(0)
        for (step, call_estimate), reused_count in zip(step_estimates, reused_counts, strict=True):
            sample_count = plan.sampling.samples
            if pending is not None:
                counts = pending[step.case.id]
                sample_count = counts.answers if step.checks is None else counts.grades
            if not sample_count:
                continue
            key = call_estimate.role, call_estimate.callee
            total = totals.setdefault(key, Calls(*key))
            new_count = sample_count - reused_count
            total.calls += new_count * call_estimate.calls
            total.input_tokens += new_count * call_estimate.input_tokens
            total.output_tokens += new_count * call_estimate.output_tokens
            total.reused += reused_count * call_estimate.calls
    if model_target and has_tool_loop:
        basis += (
            " Counts one target call for each reply. With tool_results, steps multiply the calls"
            f" by up to {model_target.max_steps} (max_steps), and each resends the earlier steps."
        )
    scale = total_case_count / case_count if total_case_count and case_count else 1
    return sum_calls(
        total_case_count or case_count,
        [compute_call_cost(call_estimate, session, scale) for call_estimate in totals.values()],
        basis,
    )


def sum_calls(case_count: int, calls: list[Calls], basis: str) -> Estimate:
    """Sum `calls` into an Estimate. The total cost is None if any of them has no price."""
    calls = sorted(calls, key=lambda call_estimate: call_estimate.role != "target")
    costs = [
        call_estimate.cost_usd for call_estimate in calls if call_estimate.cost_usd is not None
    ]
    return Estimate(case_count, calls, sum(costs) if len(costs) == len(calls) else None, basis)


def estimate_judge_calls(model: str, call_count: int, character_count: int) -> Calls:
    """Estimate unpriced calls that return one verdict each and read `character_count` in total."""
    input_tokens = call_count * _JUDGE_PROMPT_TOKENS + character_count // _CHARS_PER_TOKEN
    return Calls("judge", model, call_count, input_tokens, call_count * _VERDICT_TOKENS)


def _estimate_answer_tokens(suite_name: str, session: PlanSession) -> tuple[int, str]:
    target = session.plan.target.get_label() if session.plan.target else ""
    earlier_runs = Run.objects.filter(
        suite__name=suite_name, target=target, state=Run.State.COMPLETED
    )
    summary = earlier_runs.order_by("-pk").values_list("summary", flat=True).first()
    if summary and summary["output_tokens"] and summary["answers"]:
        tokens = round(summary["output_tokens"] / summary["answers"])
        return tokens, f"Assumes {tokens:,} tokens an answer, as in the last run, and no retries."
    return (
        _DEFAULT_ANSWER_TOKENS,
        f"Assumes {_DEFAULT_ANSWER_TOKENS} tokens an answer, and no retries.",
    )


def _estimate_sample_calls(
    case: Case, rubric: Rubric, session: PlanSession, answer_tokens: int
) -> Iterator[tuple[CallStep, Calls]]:
    """Yield the steps of one sample of `case`, each with its estimated calls."""
    target, turn_count = session.plan.target, len(case.turns or [None])
    if target:
        messages = (
            target.build_chat_request(TargetRequest(case)).messages
            if isinstance(target, ModelTarget)
            else ()
        )
        prompt_tokens = ceil(
            sum(len(get_message_text(message)) for message in messages) / _CHARS_PER_TOKEN
        )
        prompt_tokens += _IMAGE_TOKENS * len(list_images([*messages]))
        # Each turn resends all earlier turns.
        input_tokens = sum(
            prompt_tokens + turn * (prompt_tokens + answer_tokens) for turn in range(turn_count)
        )
        yield (
            CallStep(case),
            Calls(
                "target", target.get_label(), turn_count, input_tokens, turn_count * answer_tokens
            ),
        )
    groups: dict[tuple[str, Hashable], list[tuple[BoundAssertion, int]]] = defaultdict(list)
    for check in rubric.bind_assertions(case):
        assertion = check.assertion
        if isinstance(assertion, ExternalAssertion) and (
            judge := assertion.get_judge_model(session)
        ):
            groups[judge, (check.turn, assertion.get_group_key(session))].append(
                (check, assertion.count_judge_calls())
            )
    for (judge, _), group in groups.items():
        checks, counts = zip(*group, strict=True)
        call_count, verdict_count = max(counts), sum(counts)
        texts = [*case.get_variables().values(), *(case.output_context or ())]
        case_tokens = sum(len(str(text)) for text in texts) // _CHARS_PER_TOKEN
        case_tokens += _IMAGE_TOKENS * len(case.list_images())
        output_tokens = (
            turn_count * answer_tokens if target else len(str(case.output)) // _CHARS_PER_TOKEN
        )
        input_tokens = (
            call_count * (_JUDGE_PROMPT_TOKENS + case_tokens + output_tokens)
            + verdict_count * _CRITERION_TOKENS
        )
        yield (
            CallStep(case, [*checks]),
            Calls("judge", judge, call_count, input_tokens, verdict_count * _VERDICT_TOKENS),
        )


def _estimate_confirmation_calls(
    case: Case, checks: list[BoundAssertion], session: PlanSession, answer_tokens: int
) -> Calls | None:
    """Estimate the false-confirmation judge calls for one sample with non-English replies.

    A target is assumed to reply in the language of each question, and to report no action.
    """
    target, judge = session.plan.target, session.plan.judge
    if target:
        trace = None if isinstance(target, ModelTarget) else Trace(spans=[])
        answer = Answer(case.get_question(), trace=trace)
        answer.turns = [
            Answer(replace_markers(to_marked_text(turn.user)), trace=trace)
            for turn in case.turns or ()
        ] or None
    else:
        answer = build_recorded_answer(case)
    if not (judge and (texts := list_texts_to_judge(answer, checks, session))):
        return None
    character_count = sum(map(len, texts))
    if target:
        character_count += len(texts) * answer_tokens * _CHARS_PER_TOKEN
    return estimate_judge_calls(judge.model, len(texts), character_count)


def compute_call_cost(call_estimate: Calls, session: PlanSession, scale: float = 1) -> Calls:
    """Return `call_estimate` multiplied by `scale`, with its cost if the callee has a price."""
    scaled = replace(
        call_estimate,
        calls=round(call_estimate.calls * scale),
        input_tokens=round(call_estimate.input_tokens * scale),
        output_tokens=round(call_estimate.output_tokens * scale),
        reused=round(call_estimate.reused * scale),
    )
    if not call_estimate.calls:
        scaled.cost_usd = 0
    elif call_estimate.role == "judge" or isinstance(session.plan.target, ModelTarget):
        # Price an average call, because a price can depend on the request size.
        usage = Usage(
            round(call_estimate.input_tokens / call_estimate.calls),
            round(call_estimate.output_tokens / call_estimate.calls),
        )
        cost = (
            get_model_status(call_estimate.callee, session.plan.providers)
            .apply_cost(usage)
            .cost_usd
        )
        scaled.cost_usd = None if cost is None else cost * scaled.calls
    return scaled


def estimate_resume(*, run: Run) -> Estimate:
    """Estimate the cases without an outcome, and those whose errors stopped `run`."""
    aggregate = load_run_aggregate(run)
    positions = filter_by_status(run, aggregate, "not_run")
    if run.is_stopped_on_errors:
        positions |= select_stop_errors(run, aggregate)
    return _estimate_positions(run, positions)


def estimate_retry(*, run: Run, cases: Sequence[str] = (), errors: bool = False) -> Estimate:
    """Estimate a retry. Raise ApplicationError if the retry would be rejected."""
    return _estimate_positions(run, select_retry_positions(run, cases, errors=errors))


def estimate_regrade(*, run: Run, judge: str | None) -> Estimate:
    """Estimate grading the suite's current cases that `run` answered with `judge`.

    Raises InvalidInputError if there are none.
    """
    raw_plan = build_regrade_plan(run, apply_overrides(run.suite.plan, judge=judge))
    # A regrade needs every sample of a case, so select the cases that have the last one.
    sample_count = get_sample_count(run)
    answers = AnswerRecord.current.filter(run=run, sample=sample_count - 1)
    positions = BitMap(answers.values_list("position", flat=True))
    keys, cases = _choose_sample_keys(run, positions), run.suite.case_set.cases.all()
    pending = {
        case.key: PendingSamples(answers=0, grades=sample_count)
        for batch in filter_answered_cases(run, _read_batches(cases, list(keys.values())))
        for case in batch
    }
    case_count = round(len(positions) * len(pending) / len(keys))
    return _estimate_pending(run, resolve_plan(raw_plan), cases, pending, case_count)


def _estimate_positions(run: Run, positions: BitMap) -> Estimate:
    """Estimate an upper bound for `positions`: all judges of a regraded sample are counted."""
    keys, sample_count = _choose_sample_keys(run, positions), get_sample_count(run)
    samples = load_current_samples(run.pk, keys, include_outputs=False)
    answers = AnswerRecord.current.filter(match_run_positions(run.pk, keys))
    answer_counts = Counter(answers.values_list("position", flat=True))
    pending = {}
    for position, key in keys.items():
        graded = samples.get(position, [])
        if len(graded) == sample_count:
            pending[key] = _count_retried_samples(run, graded)
        else:
            missing_count = sample_count - answer_counts[position] if can_call_target(run) else 0
            pending[key] = PendingSamples(answers=missing_count, grades=sample_count - len(graded))
    return _estimate_pending(run, load_plan(run), run.case_set.cases.all(), pending, len(positions))


def _count_retried_samples(run: Run, samples: Sequence[Sample]) -> PendingSamples:
    steps = [get_failed_steps(sample) for sample in samples]
    if not can_call_target(run):
        return PendingSamples(answers=0, grades=steps.count((GradeRecord,)))
    if not any(steps):
        return PendingSamples(answers=len(samples), grades=len(samples))
    return PendingSamples(steps.count((AnswerRecord, GradeRecord)), sum(map(bool, steps)))


def choose_sample_positions(positions: Sequence[int]) -> list[int]:
    """Return a seeded random sample. A fixed stride could match a pattern in the case file."""
    return random.Random(0).sample(positions, min(len(positions), MAX_SAMPLED_CASES))


def _choose_sample_keys(run: Run, positions: BitMap) -> dict[int, str]:
    """Return the case IDs of a seeded random sample of `positions`, by position."""
    sampled = choose_sample_positions(positions.to_array())
    return dict(
        run.case_set.cases.filter(build_position_filter(sampled)).values_list("position", "key")
    )


def _read_batches(cases: QuerySet[StoredCase], keys: Sequence[str]) -> Iterator[list[SpooledCase]]:
    for batch in split_batches(keys, _CASE_BATCH_SIZE):
        rows = cases.filter(key__in=build_in_list(batch)).values_list(
            "key", "digest", "preview", "body"
        )
        yield [SpooledCase.from_stored(*row) for row in rows]


def _estimate_pending(
    run: Run,
    plan: Plan,
    cases: QuerySet[StoredCase],
    pending: dict[str, PendingSamples],
    case_count: int,
) -> Estimate:
    # Without `reuse`, the result is an upper bound.
    with Runtime(plan, Options()) as runtime:
        return estimate_run(
            _read_batches(cases, list(pending)),
            runtime.session,
            suite_name=run.suite.name,
            total_case_count=case_count,
            pending=pending,
        )
