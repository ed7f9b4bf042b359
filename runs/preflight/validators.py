"""Checks of a run or a matrix before it is created: its errors and its warnings."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from engine.assertions.base import ExternalAssertion
from engine.assertions.judge import JudgeAssertion
from engine.core.exceptions import (
    ApplicationError,
    FieldPath,
    InvalidInputError,
    Problem,
    UnavailableError,
)
from engine.core.limits import MAX_TARGETS
from engine.core.text import format_quoted
from engine.plan import PlanSession
from engine.providers.routing import get_model_status
from engine.providers.settings import JudgeSettings
from engine.targets.model import ModelTarget
from runs.execution.runtime import Runtime
from runs.plans import has_python_code
from runs.preflight.drafts import RunDraft
from runs.preflight.overrides import RunOverrides
from suites.models import Suite
from suites.services.base import check_not_archived
from suites.validators import PYTHON_ASSERTION_TYPE

# Receives a variant's name and one of its problems, and returns the problem to report.
ProblemLocator = Callable[[str, Problem], Problem]

_CASES_CHANGED = Problem(
    "The suite's cases changed while they were being read. Start again.", code="cases_changed"
)


def check_suite_state(draft: RunDraft) -> None:
    """Raise InvalidInputError if the stored suite is archived, or changed after `draft` opened."""
    if isinstance(draft.source, Suite):
        check_not_archived(draft.source)
        if draft.cases.count != draft.source.case_set.count:
            raise InvalidInputError([_CASES_CHANGED])
    elif suite := Suite.objects.filter(name=draft.name).only("name", "archived_at").first():
        check_not_archived(suite)


def check_draft(
    draft: RunDraft, overrides: RunOverrides, runtime: Runtime, *, is_local: bool = False
) -> None:
    """Raise InvalidInputError if a target, evaluator or judge is unusable. Makes no call."""
    assertions = draft.cases.called_assertions
    if not is_local and has_python_code(draft.plan, assertions):
        raise InvalidInputError(
            "This run would call Python code, which only the command line runs. "
            "Use `evalworks run` where its suite file is.",
            code="python_not_allowed",
        )
    if not draft.file and any(assertion.type == PYTHON_ASSERTION_TYPE for assertion in assertions):
        raise InvalidInputError(
            f"The suite {format_quoted(draft.name)} has Python evaluators, which run only from "
            "its file. Give the file's path.",
            code="suite_file_required",
        )
    runtime.prepare_session(assertions, include_target=not draft.regrade_source)
    check_judge_params(assertions, runtime.session)
    # An unusable suite judge only causes a warning. An unusable judge override is an error.
    if overrides.judge:
        status = get_model_status(overrides.judge, draft.plan.providers, runtime.session.keys)
        if error := status.error:
            raise InvalidInputError([Problem(error["message"], ("judge",), code=error["type"])])


def check_judge_params(assertions: Sequence[ExternalAssertion], session: PlanSession) -> None:
    """Raise InvalidInputError if a judge has `params` that its provider's API does not accept."""
    judges: list[tuple[FieldPath, JudgeSettings]] = [
        (("assertions", "judge") if assertion.judge else ("judge",), settings)
        for assertion in assertions
        if isinstance(assertion, JudgeAssertion)
        and (settings := assertion.get_judge_settings(session))
    ]
    # Detectors may call the suite's judge too. A client loads the price list, so it is created
    # only if there are params to check.
    if session.judge and session.judge.params:
        judges.append((("judge",), session.judge))
    for path, judge in judges:
        with suppress(UnavailableError):
            session.get_model_client(judge.model).check_params(judge.params, (*path, "params"))


def check_variant_count(variants: Mapping[str, RunOverrides]) -> None:
    if not 2 <= len(variants) <= MAX_TARGETS:
        raise InvalidInputError(
            f"A matrix has 2 to {MAX_TARGETS} runs, and this has {len(variants):,}.",
            code="invalid_variant_count",
        )


def check_same_cases(drafts: Iterable[RunDraft]) -> None:
    if len({draft.cases.digest for draft in drafts}) > 1:
        raise InvalidInputError([_CASES_CHANGED])


def add_variant_prefix(variant_name: str, problem: Problem) -> Problem:
    """Return `problem` located by `variant_name` instead of by its path."""
    message = str(problem) if problem.case else problem.message
    return Problem(f"{variant_name}: {message}", code=problem.code, params=problem.params)


def iter_draft_warnings(draft: RunDraft, session: PlanSession) -> Iterator[str]:
    yield from map(str, draft.warnings)
    yield from iter_run_warnings(draft.cases.called_assertions, session)


def iter_run_warnings(
    called_assertions: Sequence[ExternalAssertion], session: PlanSession
) -> Iterator[str]:
    """Yield warnings about unavailable judges and about costs that the cost limit cannot count."""
    plan, costed_models = session.plan, []
    judged_assertions = [
        assertion
        for assertion in called_assertions
        if isinstance(assertion, JudgeAssertion) and assertion.count_judge_calls()
    ]
    for model_name in dict.fromkeys(
        assertion.get_judge_model(session) for assertion in judged_assertions
    ):
        if model_name is None:
            yield "No judge is configured, so judged assertions will be unavailable."
        elif error := get_model_status(model_name, plan.providers, session.keys).error:
            yield f"{error['message']} Assertions judged by {model_name} will be unavailable."
        else:
            costed_models.append(model_name)
    if session.options.max_cost_usd is None:
        return
    if isinstance(plan.target, ModelTarget):
        costed_models.insert(0, plan.target.model)
    elif plan.target:
        label = plan.target.get_label()
        yield f"The cost limit counts {label} only where its replies report a cost."
    for model_name in dict.fromkeys(costed_models):
        if not get_model_status(model_name, plan.providers).is_priced:
            yield (
                f"The cost limit cannot count {model_name}, which has no price. "
                "Give its provider `prices`."
            )


def map_variants[T](
    function: Callable[[str], T], variants: Mapping[str, object], locate_problem: ProblemLocator
) -> dict[str, T]:
    """Call `function` with each variant name, and raise the distinct problems of all together."""
    results, problems = {}, list[Problem]()
    for name in variants:
        try:
            results[name] = function(name)
        except ApplicationError as error:
            problems += (locate_problem(name, problem) for problem in error.problems)
    if problems:
        raise InvalidInputError(dict.fromkeys(problems))
    return results
