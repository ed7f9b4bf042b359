"""Grading one answer through the same code as a run."""

import asyncio

from engine.core.answers import Answer
from engine.core.settings import Options
from engine.grading import Grader
from engine.plan import Case, Plan, PlanSession


def grade_output(output, *assertions, case=None, plan=None, options=None, **session_options):
    """Grade `output` (text or an Answer). `case`, `plan` and `options` are dicts of fields."""
    case = Case.model_validate({"id": "case", **(case or {})})
    plan = Plan.model_validate({"assertions": list(assertions), **(plan or {})})
    options = Options.model_validate({"retry_backoff": 0, **(options or {})})
    answer = output if isinstance(output, Answer) else Answer(output)

    async def run_grader():
        async with PlanSession(plan, options, **session_options) as session:
            grader = Grader(session)
            return await grader.grade_answer(case, grader.rubric.bind_assertions(case), answer)

    return asyncio.run(run_grader())


def evaluate_assertion(output, assertion, **kwargs):
    [result] = grade_output(output, assertion, **kwargs).results
    return result
