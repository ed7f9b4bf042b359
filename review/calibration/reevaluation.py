"""Reevaluates audited answers with other criteria or another judge. Nothing is stored."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from engine.core.exceptions import ConflictError, InvalidInputError, StopRunError
from engine.core.results import Result, get_automatic_scoring
from engine.core.settings import Options
from engine.core.spec import validate_model
from engine.grading import Grader
from engine.plan import BoundAssertion, Plan, PlanSession, Rubric
from review.calibration.audits import Audit, Calibration
from review.selectors import GradedAnswer, load_graded_answers
from runs.execution.runtime import Runtime
from runs.models import Run
from runs.plans import apply_server_defaults
from runs.preflight.probes import PROBE_TIMEOUT_SECONDS, acquire_probe_slot

MAX_REEVALUATED_ANSWERS = 100


@dataclass(frozen=True)
class JudgeReevaluation:
    """`before` and `after` cover the same answers: those that the new judge scored."""

    before: Calibration
    after: Calibration
    # The number of unscored answers, by reason.
    unscored: Counter[str]
    cost_usd: float | None


def select_reevaluation_audits(calibration: Calibration) -> list[Audit]:
    current_audits = [audit for audit in calibration.audits if not audit.pair.replaced]
    return current_audits[-MAX_REEVALUATED_ANSWERS:]


def estimate_reevaluation_cost(audits: Sequence[Audit]) -> float | None:
    """Return the original cost of judging `audits`, or None if any cost is unknown."""
    results = [
        graded.get_result(audit.pair.assertion) for audit, graded, _ in _load_audit_inputs(audits)
    ]
    costs = [
        get_automatic_scoring(result)["evaluator"].get("cost_usd") for result in results if result
    ]
    return sum(filter(None, costs)) if costs and all(costs) else None


def run_reevaluation(
    *, calibration: Calibration, criteria: str = "", judge: str = ""
) -> JudgeReevaluation:
    """Grade the latest audited answers again. A blank `criteria` or `judge` is unchanged.

    Raise InvalidInputError for an inapplicable override, ConflictError if no answer is current.
    """
    if not (audit_inputs := _load_audit_inputs(select_reevaluation_audits(calibration))):
        raise ConflictError("Retries have replaced every audited answer.", code="answer_replaced")
    stored_plan = Run.objects.get(pk=audit_inputs[-1][0].pair.run_id).plan
    judge = judge or calibration.latest.model
    plan = validate_model(Plan, apply_server_defaults({"providers": stored_plan["providers"]}))
    modified_inputs = [
        (audit, graded, _override_assertion(bound_assertion, criteria, judge))
        for audit, graded, bound_assertion in audit_inputs
    ]
    with acquire_probe_slot(), Runtime(plan, Options(concurrency=16)) as runtime:
        results = runtime.run_coroutine(_grade_answers(runtime.session, modified_inputs))
    scored = [
        (audit, result)
        for (audit, _, _), result in zip(modified_inputs, results, strict=True)
        if not isinstance(result, str)
    ]
    costs = [result["evaluator"].get("cost_usd") for _, result in scored]
    return JudgeReevaluation(
        Calibration([audit for audit, _ in scored]),
        Calibration(
            [
                audit.replace_judge_result(result["score"] or 0, result["passed"])
                for audit, result in scored
            ]
        ),
        Counter(result for result in results if isinstance(result, str)),
        runtime.session.spent_usd if costs and None not in costs else None,
    )


def _load_audit_inputs(audits: Sequence[Audit]) -> list[tuple[Audit, GradedAnswer, BoundAssertion]]:
    audit_inputs = []
    for run in Run.objects.filter(pk__in={audit.pair.run_id for audit in audits}).order_by("pk"):
        run_audits = [audit for audit in audits if audit.pair.run_id == run.pk]
        answers = load_graded_answers(run, {audit.pair.position for audit in run_audits})
        rubric = Rubric(Plan.model_validate(run.plan).assertions)
        for audit in run_audits:
            if graded := answers.get(audit.pair.answer_id):
                assertions_by_name = {
                    bound_assertion.assertion.name: bound_assertion
                    for bound_assertion in rubric.bind_assertions(graded.case)
                }
                audit_inputs.append((audit, graded, assertions_by_name[audit.pair.assertion]))
    return audit_inputs


def _override_assertion(
    bound_assertion: BoundAssertion, criteria: str, judge: str
) -> BoundAssertion:
    fields: dict[str, Any] = bound_assertion.assertion.model_dump(
        mode="json", exclude_defaults=True
    )
    if "judge" not in type(bound_assertion.assertion).model_fields:
        raise InvalidInputError(
            f"A {bound_assertion.assertion.type} assertion has no judge to change.", code="no_judge"
        )
    fields["judge"] = (fields.get("judge") or {}) | {"model": judge}
    if criteria and fields["type"] == "llm_judge":
        fields["criteria"] = criteria
    elif criteria and fields["type"] == "rubric_judge":
        fields = {**fields, "rubric": criteria, "template": None}
    elif criteria:
        raise InvalidInputError(
            f"A {fields['type']} assertion has no criteria. Change only the judge.",
            code="no_criteria",
        )
    return bound_assertion._replace(
        assertion=validate_model(type(bound_assertion.assertion), fields)
    )


async def _grade_answers(
    session: PlanSession, audit_inputs: Sequence[tuple[Audit, GradedAnswer, BoundAssertion]]
) -> list[Result | str]:
    """Return the result for each answer, or the reason why it has no score."""
    grader = Grader(session)

    async def grade_answer(graded: GradedAnswer, bound_assertion: BoundAssertion) -> Result | str:
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                [result] = (
                    await grader.grade_answer(graded.case, [bound_assertion], graded.answer)
                ).results
        except StopRunError as stop:
            return str(stop)
        except TimeoutError:
            return f"There was no verdict within {PROBE_TIMEOUT_SECONDS} s."
        return result["reason"] if result["score"] is None else result

    return await asyncio.gather(
        *(grade_answer(graded, bound_assertion) for _, graded, bound_assertion in audit_inputs)
    )
