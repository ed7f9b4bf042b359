"""Run drafts: a suite from a file or the database, validated and ready to become a run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import orjson
from django.db import connection, transaction
from pydantic import Field

from engine.core.answers import Context
from engine.core.cases import RECORDED_FIELDS
from engine.core.exceptions import InvalidInputError, Problem
from engine.core.settings import Options
from engine.core.spec import Amount, Name, Spec, TextOrJson
from engine.core.text import format_quoted
from engine.plan import Plan
from engine.spans import ReportedTrace
from policies.services import resolve_file_policy
from policies.validators import find_policy_problems
from runs.gates.baselines import RunBaseline
from runs.gates.selectors import TRUNK_BRANCHES
from runs.lifecycle.creation import (
    RunOrigin,
    build_regrade_plan,
    copy_answers,
    count_regrade_cases,
    create_run,
    filter_answered_cases,
)
from runs.lifecycle.owners import create_owner_id
from runs.models import Run
from runs.plans import PlanTransform, has_python_code, resolve_plan
from runs.preflight.overrides import CaseSelection, LocalInputs, RunOverrides, check_has_target
from suites.case_sets import CaseBatches, store_case_set
from suites.files.loader import spool_cases
from suites.files.spool import CaseSpool, Row
from suites.models import Suite
from suites.selectors import open_case_bodies
from suites.services.base import dump_plan, sync_suite_from_file
from suites.suite_file import SuiteFile, load_suite
from suites.validators import ValidatedCaseSet, open_validated_cases, spool_stored_cases
lazy from runs.reports.saved import ReportBaseline, resolve_baseline

_MAX_PROBLEMS = 100


class RecordedOutput(Spec):
    case: Name = Field(description="The id of a case of the suite.")
    output: TextOrJson = Field(description="The answer.")
    context: Context | None = Field(
        None, description="The retrieved context. It replaces the case's context."
    )
    trace: ReportedTrace | None = Field(None, description="The spans and tool calls of the answer.")
    latency_ms: Amount | None = None
    cost_usd: Amount | None = None


@dataclass
class RunDraft:
    source: SuiteFile | Suite
    plan: Plan
    cases: CaseSpool | ValidatedCaseSet
    warnings: list[Problem]
    # Whether the plan differs from the suite's for this run only.
    has_overrides: bool
    # The run whose answers are graded again.
    regrade_source: Run | None
    selection: CaseSelection = field(default_factory=CaseSelection)
    # Overrides the suite's baselines.
    baseline: RunBaseline | None = None
    # Published as version 1 instead of the file's policy, if the suite has no policy.
    initial_policy: Any = None
    # Whether the suite file is on a remote client, which runs its target and its Python code.
    is_remote: bool = False
    # Whether the run publishes the file's policy as a new version.
    update_policy: bool = False

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def file(self) -> Path | None:
        source = self.source
        return (
            source.path.resolve() if isinstance(source, SuiteFile) and not self.is_remote else None
        )

    @property
    def referenced_files(self) -> Sequence[Path]:
        return self.source.referenced_paths if isinstance(self.source, SuiteFile) else ()

    def __post_init__(self) -> None:
        if self.regrade_source:
            # A regrade takes its answers from the source run, so missing outputs are irrelevant.
            self.warnings = [warning for warning in self.warnings if warning.code != "no_output"]

    def request_policy_update(self) -> None:
        if not isinstance(self.source, SuiteFile) or self.source.policy is None:
            raise InvalidInputError(
                "--update-policy needs a suite file that has a policy.", code="policy_required"
            )
        self.update_policy = True

    def select_cases(self) -> CaseBatches:
        if (earlier_run := self.selection.failed_in) and earlier_run.suite.name != self.name:
            other_suite_name = format_quoted(earlier_run.suite.name)
            raise InvalidInputError(
                f"--failed-in: Run {earlier_run.short_key} is of another suite, "
                f"{other_suite_name}.",
                code="suite_mismatch",
            )
        batches: CaseBatches = self.cases.iter_batches()
        if self.regrade_source:
            batches = filter_answered_cases(self.regrade_source, batches)
        return self.selection.filter_batches(batches)


@contextmanager
def open_draft(
    source: Path | Suite,
    *,
    transform: PlanTransform | None = None,
    regrade_source: Run | None = None,
    outputs: Path | None = None,
    variant: int | None = None,
    on_loaded: Callable[[], None] = lambda: None,
) -> Iterator[RunDraft]:
    """Yield a validated draft without storing cases, or raise InvalidInputError with all problems.

    `on_loaded` is called after a suite file is validated and before the first database query.
    """

    def transform_plan(raw_plan: dict[str, Any]) -> dict[str, Any]:
        raw_plan = transform(raw_plan) if transform else raw_plan
        return build_regrade_plan(regrade_source, raw_plan) if regrade_source else raw_plan

    if isinstance(source, Suite):
        raw_plan = transform_plan(source.plan)
        plan = resolve_plan(raw_plan)
        has_overrides = bool(regrade_source) or is_plan_changed(source, raw_plan)
        with (spool_stored_cases if has_overrides else open_validated_cases)(source, plan) as cases:
            yield RunDraft(source, plan, cases, cases.warnings, has_overrides, regrade_source)
    else:
        has_overrides = bool(transform or regrade_source or outputs or variant)
        # Existing answers need none of the file's targets, so any variant is valid.
        variant = 0 if regrade_source or outputs else variant
        file = load_suite(
            source,
            check_policy=find_policy_problems,
            apply_overrides=transform_plan,
            outputs_path=outputs,
            variant_index=variant,
        )
        with file.cases as cases:
            on_loaded()
            plan = resolve_plan(dump_plan(file.plan))
            yield RunDraft(file, plan, cases, file.warnings, has_overrides, regrade_source)


@contextmanager
def open_run_draft(
    source: Path | Suite,
    overrides: RunOverrides,
    inputs: LocalInputs | None = None,
    *,
    on_loaded: Callable[[], None] = lambda: None,
) -> Iterator[RunDraft]:
    """Yield the draft of a new run of `source`, with `overrides` and `inputs` applied."""
    inputs = inputs or LocalInputs()
    transform: PlanTransform | None
    if isinstance(source, Suite) and not inputs.target:
        check_has_target(source, overrides)
        transform = overrides.build_plan_transform(source)
    else:
        transform = inputs.build_plan_transform(overrides)
    with open_draft(
        source,
        transform=transform,
        outputs=inputs.outputs,
        variant=inputs.variant,
        on_loaded=on_loaded,
    ) as draft:
        draft.selection = overrides.build_selection(inputs.failed_in)
        if inputs.baseline:
            draft.baseline = resolve_baseline(inputs.baseline, suite=draft.name)
            if isinstance(draft.baseline, ReportBaseline):
                # A fresh CI runner has no stored policy. Use the baseline's, or a branch could set
                # its own thresholds.
                baseline_policy = draft.baseline.report.gate["quality_policy"]
                draft.initial_policy = baseline_policy and baseline_policy.get("definition")
        if inputs.update_policy:
            draft.request_policy_update()
        yield draft


@contextmanager
def open_recorded_draft(
    suite: Suite, outputs: Sequence[RecordedOutput], overrides: RunOverrides
) -> Iterator[RunDraft]:
    """Yield a draft that grades `outputs` and calls no target.

    A case that is missing from `outputs` is a target error, even if the suite stores an output.
    """
    overrides.check_unset(("model", "target", "prompt_version", "samples"), "recorded outputs")
    # Each case has one answer, so more samples would only count it several times.
    raw_plan = overrides.build_plan_transform(suite)(suite.plan)
    raw_plan |= {"target": None, "sampling": {}}
    plan = resolve_plan(raw_plan)
    with (
        open_case_bodies(suite) as bodies,
        spool_cases(
            _iter_recorded_rows(bodies, outputs),
            plan,
            is_whole_suite=True,
            is_stored=True,
        ) as cases,
    ):
        yield RunDraft(suite, plan, cases, cases.warnings, True, None, overrides.build_selection())


def _iter_recorded_rows(bodies: Iterable[str], outputs: Sequence[RecordedOutput]) -> Iterator[Row]:
    index_by_case: dict[str, int] = {}
    problems = []
    for index, output in enumerate(outputs):
        if index_by_case.setdefault(output.case, index) != index:
            problems.append(
                _build_output_problem(
                    index,
                    f"{format_quoted(output.case)} is given twice. Remove one.",
                    "duplicate_case",
                )
            )
    for body in bodies:
        case: dict[str, Any] = orjson.loads(body)
        case = {name: value for name, value in case.items() if name not in RECORDED_FIELDS}
        if (output_index := index_by_case.pop(case["id"], None)) is not None:
            output_fields = outputs[output_index].model_dump(
                mode="json", exclude={"case"}, exclude_none=True
            )
            case |= {"output_context": output_fields.pop("context", None), **output_fields}
        yield Row(case)
    problems += (
        _build_output_problem(
            unmatched_index, f"The suite has no case {format_quoted(key)}.", "case_not_found"
        )
        for key, unmatched_index in index_by_case.items()
    )
    if problems:
        raise InvalidInputError(problems[:_MAX_PROBLEMS])


def _build_output_problem(index: int, message: str, code: str) -> Problem:
    return Problem(message, ("outputs", index, "case"), code=code)


def is_plan_changed(suite: Suite, raw_plan: dict[str, Any]) -> bool:
    """Compare the validated plans, because an override may only restate a default of the suite."""
    if all(suite.plan.get(key) == value for key, value in raw_plan.items()):
        return False
    suite_plan, new_plan = resolve_plan(suite.plan), resolve_plan(raw_plan)
    return suite_plan.model_dump(mode="json") != new_plan.model_dump(mode="json")


def create_run_from_draft(
    *,
    draft: RunDraft,
    options: Options,
    origin: RunOrigin,
    on_created: Callable[[Run], None] = lambda run: None,
) -> Run:
    """Store the suite's content and create a queued run. `on_created` runs in its transaction."""
    source = draft.source
    selected_cases = (
        store_case_set(batches=draft.select_cases(), images=draft.cases.images)
        if draft.selection or draft.regrade_source
        else None
    )
    all_cases = store_case_set(
        batches=draft.cases.iter_batches(), digest=draft.cases.digest, images=draft.cases.images
    )
    if isinstance(source, Suite):
        suite, definition = source, None
    else:
        suite = sync_suite_from_file(
            name=source.name,
            description=source.description,
            plan=source.plan,
            case_set=all_cases,
            should_update=not draft.has_overrides
            and (draft.update_policy or not _is_proposal(draft, origin)),
        )
        definition = source.policy
    source_run, pinned_cases = draft.regrade_source, selected_cases or all_cases
    omitted_count = (
        count_regrade_cases(source_run, all_cases) - pinned_cases.count if source_run else 0
    )
    with transaction.atomic():
        if draft.initial_policy:
            resolve_file_policy(suite=suite, definition=draft.initial_policy, publish=False)
        policy, file_policy = resolve_file_policy(
            suite=suite, definition=definition, publish=draft.update_policy, author=origin.user
        )
        run = create_run(
            suite=suite,
            plan=draft.plan,
            case_set=pinned_cases,
            policy=policy,
            file_policy=file_policy,
            options=options,
            origin=replace(origin, owner_id=create_owner_id()) if source_run else origin,
            file=draft.file,
            all_cases=all_cases,
            is_partial=pinned_cases.count < all_cases.count,
            selected_by_outcome=bool(
                draft.selection.failed_in or (source_run and source_run.selected_by_outcome)
            ),
            has_overrides=draft.has_overrides,
            runs_python=not draft.is_remote
            and has_python_code(draft.plan, draft.cases.called_assertions),
            is_remote=draft.is_remote or bool(source_run and source_run.remote),
            baseline=draft.baseline,
            regraded_from=source_run.key if source_run else "",
            omitted_case_count=omitted_count,
        )
        on_created(run)
    if source_run:
        copy_answers(source=source_run, run=run, owner_id=origin.owner_id)
    return run


def _is_proposal(draft: RunDraft, origin: RunOrigin) -> bool:
    """Return whether the stored suite is shared and the file may have unmerged changes."""
    is_shared_database = connection.vendor == "postgresql"
    return draft.is_remote or (is_shared_database and origin.branch not in ("", *TRUNK_BRANCHES))
