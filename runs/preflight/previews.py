"""Previews of a stored suite: whether it can run, and the sampled estimate of a run or matrix."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import orjson

from common.db import build_position_filter, split_batches
from engine.core.exceptions import ApplicationError, InvalidInputError, Problem
from runs.execution.runtime import Runtime
from runs.plans import has_python_code, resolve_plan
from runs.preflight.drafts import RunDraft
from runs.preflight.estimates import (
    Calls,
    Estimate,
    choose_sample_positions,
    estimate_run,
    sum_calls,
)
from runs.preflight.overrides import RunOverrides, check_has_target
from runs.preflight.validators import (
    add_variant_prefix,
    check_draft,
    check_variant_count,
    iter_run_warnings,
    map_variants,
)
from suites.case_sets import find_positions_by_metadata
from suites.files.loader import spool_cases
from suites.files.spool import Row
from suites.files.validators import CaseValidator
from suites.models import StoredCase, Suite
from suites.services.base import check_not_archived
from suites.validators import ValidatedCaseSet, validate_suite_cases

_MAX_SAMPLE_CHARS, _BATCH_SIZE = 2_000_000, 50


@dataclass
class RunPreview:
    estimate: Estimate
    # The number of cases that the estimate is based on.
    sampled: int
    partial: bool
    cautions: list[str]
    # Problems that would prevent the run from starting, but not from being estimated.
    obstacles: Sequence[Problem] = ()


def build_run_preview(*, suite: Suite, overrides: RunOverrides) -> RunPreview:
    """Return a preview without calls or writes. Raise InvalidInputError if none is possible."""
    check_not_archived(suite)
    check_has_target(suite, overrides)
    plan = resolve_plan(overrides.build_plan_transform(suite)(suite.plan))
    if problems := CaseValidator(plan).validate_plan():
        raise InvalidInputError(problems)
    positions, total_count = _select_positions(suite, overrides), suite.case_set.count
    with (
        spool_cases(_iter_sampled_rows(suite, positions), plan, is_stored=True) as cases,
        Runtime(plan, overrides.options) as runtime,
    ):
        draft, session = RunDraft(suite, plan, cases, [], True, None), runtime.session
        estimate = estimate_run(
            cases.iter_batches(), session, suite_name=suite.name, total_case_count=len(positions)
        )
        # These warnings contain case counts, so they are valid only if the sample is the full
        # suite.
        warnings = map(str, cases.warnings if cases.count == total_count else ())
        all_warnings = [*warnings, *iter_run_warnings(cases.called_assertions, session)]
        preview = RunPreview(estimate, cases.count, len(positions) < total_count, all_warnings)
        try:
            check_draft(draft, overrides, runtime)
        except ApplicationError as error:
            preview.obstacles = error.problems
    return preview


def _select_positions(suite: Suite, overrides: RunOverrides) -> Sequence[int]:
    if not overrides.metadata:
        return range(suite.case_set.count)[: overrides.limit]
    if not (positions := find_positions_by_metadata(suite.case_set_id, overrides.metadata)):
        raise InvalidInputError(
            [Problem("No case has this metadata.", ("metadata",), code="no_case_selected")]
        )
    return positions.to_array()[: overrides.limit]


def _iter_sampled_rows(suite: Suite, positions: Sequence[int]) -> Iterator[Row]:
    """Yield a sample of the cases at `positions`, of at most about _MAX_SAMPLE_CHARS."""
    cases, char_count = StoredCase.objects.filter(case_set_id=suite.case_set_id), 0
    for batch in split_batches(choose_sample_positions(positions), _BATCH_SIZE):
        bodies = cases.filter(build_position_filter(batch)).values_list("body")
        for (body,) in bodies.iterator(chunk_size=10):
            yield Row(orjson.loads(body))
            if (char_count := char_count + len(body)) > _MAX_SAMPLE_CHARS:
                return


def build_matrix_preview(*, suite: Suite, variants: Mapping[str, RunOverrides]) -> RunPreview:
    """Return the combined preview of `variants`, without calls or writes.

    Raises InvalidInputError if a variant cannot be estimated.
    """
    check_variant_count(variants)
    previews = map_variants(
        lambda name: build_run_preview(suite=suite, overrides=variants[name]),
        variants,
        add_variant_prefix,
    )
    totals: dict[tuple[str, str], Calls] = {}
    for preview in previews.values():
        for calls in preview.estimate.calls:
            key = calls.role, calls.callee
            totals[key] = _add_calls(totals[key], calls) if key in totals else calls
    first_preview = next(iter(previews.values()))
    basis = f"For all {len(variants)} runs. Assumes no retries."
    return replace(
        first_preview,
        estimate=sum_calls(first_preview.estimate.cases, list(totals.values()), basis),
        cautions=list(
            dict.fromkeys(warning for preview in previews.values() for warning in preview.cautions)
        ),
        obstacles=[
            add_variant_prefix(name, problem)
            for name, preview in previews.items()
            for problem in preview.obstacles
        ],
    )


def _add_calls(left: Calls, right: Calls) -> Calls:
    is_priced = left.cost_usd is not None and right.cost_usd is not None
    return replace(
        left,
        calls=left.calls + right.calls,
        input_tokens=left.input_tokens + right.input_tokens,
        output_tokens=left.output_tokens + right.output_tokens,
        cost_usd=(left.cost_usd or 0) + (right.cost_usd or 0) if is_priced else None,
    )


@dataclass(frozen=True)
class Readiness:
    # The problems for which a run would be rejected.
    problems: Sequence[Problem]
    warnings: Sequence[Problem | str]
    # If True, the server rejects the run by design, and the suite is not invalid.
    runs_python: bool


def check_readiness(*, suite: Suite, wait: bool = True) -> Readiness | None:
    """Check whether the server can run `suite`, without a call.

    If `wait` is False, return None when the cases of a large suite would have to be read first.
    """
    if (validation := validate_suite_cases(suite, wait=wait)) is None:
        return None
    problems, overrides, uses_python = list(validation.problems), RunOverrides(), False
    warnings: list[Problem | str] = list(validation.warnings)
    try:
        plan = resolve_plan(suite.plan)
        draft = RunDraft(suite, plan, ValidatedCaseSet(suite.case_set, validation), [], False, None)
        uses_python = has_python_code(plan, draft.cases.called_assertions)
        with Runtime(plan, overrides.options) as runtime:
            warnings += iter_run_warnings(draft.cases.called_assertions, runtime.session)
            check_draft(draft, overrides, runtime)
    except ApplicationError as error:
        problems += error.problems
    return Readiness(list(dict.fromkeys(problems)), warnings, uses_python)
