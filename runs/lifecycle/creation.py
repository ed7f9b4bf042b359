"""Run creation: pins the inputs, creates the chunks and, for a regrade, copies the answers."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from django.db import connection, transaction
from django.db.models import QuerySet

from accounts.models import User
from common.db import build_in_list, build_position_filter, insert_rows, split_batches
from engine.core.credentials import mask_plan
from engine.core.exceptions import ConflictError, InvalidInputError
from engine.core.settings import Options
from engine.plan import Case, Plan
from engine.targets.model import ModelTarget
from policies.models import PolicyVersion
from runs.gates.baselines import RunBaseline, create_baseline_pairings
from runs.gates.services import recompute_gate
from runs.lifecycle.deletion import delete_in_batches
from runs.lifecycle.owners import build_lease_expiry
from runs.lifecycle.transitions import cancel_run
from runs.models import AnswerRecord, Chunk, Run, new_key
from runs.plans import get_sample_count, load_plan, merge_mappings
from runs.results.records import match_run_positions, update_copied_answers
from suites.case_sets import CaseBatches
from suites.files.spool import SpooledCase
from suites.models import CaseSet, StoredCase, Suite
from suites.services.base import get_or_create_prompt_version

# The number of answers that one transaction copies.
_COPY_BATCH_SIZE = 900

# Small runs get small chunks for load balancing. Large runs get larger ones for fast aggregation.
_TARGET_CHUNK_COUNT, _MIN_CHUNK_ANSWERS, _MAX_CHUNK_ANSWERS = 64, 8, 256
# Copied in SQL: in Python, the outputs would fill memory and block other writers. The answer as of
# a revision is the first that a later revision superseded, or else the current one.
_COPY_ANSWERS_SQL = """
    INSERT INTO runs_answerrecord (run_id, "position", sample, latency_ms, ttft_ms, output, details)
    SELECT %s, "position" + %s, sample, latency_ms, ttft_ms, output,
        CASE WHEN details LIKE '%%"reused":true}}' THEN details
        ELSE substr(details, 1, length(details) - 1) || ',"reused":true}}' END
    FROM runs_answerrecord answer WHERE run_id = %s AND superseded_in = (
        SELECT coalesce(min(superseded_in), 0) FROM runs_answerrecord
        WHERE run_id = answer.run_id AND "position" = answer."position"
            AND sample = answer.sample AND superseded_in > %s
    ) AND "position" BETWEEN %s AND %s AND "position" IN ({placeholders})
    ON CONFLICT DO NOTHING
"""


def build_regrade_plan(source: Run, raw_plan: dict[str, Any]) -> dict[str, Any]:
    """Return `raw_plan` with the target and the sample count of the `source` run."""
    samples = {"samples": get_sample_count(source)}
    # A regrade never calls the target, so it need not store a credential again.
    source_plan = mask_plan(source.plan)
    return raw_plan | {
        "target": source_plan["target"],
        "providers": merge_mappings(source_plan["providers"], raw_plan.get("providers")),
        "sampling": merge_mappings(raw_plan.get("sampling"), samples),
    }


def filter_answered_cases(source: Run, batches: CaseBatches) -> Iterator[list[SpooledCase]]:
    """Yield the cases in `batches` that `source` answered and whose target input is unchanged."""
    plan, has_match = load_plan(source), False
    for batch in batches:
        source_cases = {
            source_case.key: source_case
            for source_case in _select_source_cases(source, [case.key for case in batch])
        }
        answer_filter = match_run_positions(
            source.pk, [source_case.position for source_case in source_cases.values()]
        )
        answer_counts = Counter(
            AnswerRecord.current.filter(answer_filter).values_list("position", flat=True)
        )
        matching_cases = [
            case
            for case in batch
            if (source_case := source_cases.get(case.key))
            and answer_counts[source_case.position] == plan.sampling.samples
            and (
                source_case.digest == case.digest
                or _extract_target_input(source_case.body, plan)
                == _extract_target_input(case.body, plan)
            )
        ]
        has_match = has_match or bool(matching_cases)
        yield matching_cases
    if not has_match:
        raise InvalidInputError(
            f"Run {source.short_key} has no answer for any current case.", code="no_answers"
        )


def count_regrade_cases(source: Run, current_cases: CaseSet) -> int:
    """Return the expected case count of a regrade: all `current_cases`, or the selection's size.

    Cases are counted and not matched by ID, because an ID can change with its input.
    """
    original_run: Run | None = source
    # Omitted cases make a regrade partial without a user's selection, so find the original run.
    while original_run and original_run.omitted_case_count:
        original_run = Run.objects.filter(key=original_run.regraded_from).first()
    expected_count = (
        source.case_count + source.omitted_case_count
        if original_run and original_run.partial
        else current_cases.count
    )
    return min(current_cases.count, expected_count)


def copy_answers(*, source: Run, run: Run, owner_id: str) -> None:
    """Copy the answers of `source` to `run`, then transfer `run` from this process to `owner_id`.

    The copies are marked as reused, because they add no cost. Transactions are short, so that other
    runs can write concurrently. After an interruption, `copy_missing_answers` continues.
    """
    owned_run = Run.objects.filter(pk=run.pk, owner_id=run.owner_id)
    owned_run.update(source_revision=source.revision)
    run.source_revision = source.revision
    try:
        for span in split_batches(range(run.case_count), _COPY_BATCH_SIZE // get_sample_count(run)):
            with transaction.atomic():
                if not owned_run.filter(state__in=Run.ACTIVE_STATES).update(
                    expires_at=build_lease_expiry()
                ):
                    break
                _copy_answer_batch(source, run, span)
            if not _has_all_answers(run, span):
                delete_in_batches(run)
                raise InvalidInputError(
                    f"Run {source.short_key} was deleted or retried while its answers were "
                    "being read.",
                    code="source_run_changed",
                )
    except KeyboardInterrupt as interrupt:
        with suppress(ConflictError):
            cancel_run(run=run)
        interrupt.add_note(f"Continue it with: evalworks resume {run.short_key}")
        raise
    finally:
        owned_run.update(owner_id=owner_id)
    run.refresh_from_db()


def copy_missing_answers(run: Run, span: range) -> None:
    """Copy the answers in `span` that `copy_answers` did not reach, if the source run exists."""
    if _has_all_answers(run, span):
        return
    if source := Run.objects.filter(key=run.regraded_from).first():
        with transaction.atomic():
            _copy_answer_batch(source, run, span)


def _has_all_answers(run: Run, span: Sequence[int]) -> bool:
    answer_count = AnswerRecord.current.filter(match_run_positions(run.pk, span)).count()
    return answer_count == len(span) * get_sample_count(run)


def _copy_answer_batch(source: Run, run: Run, span: Sequence[int]) -> None:
    position_by_key = dict(
        run.case_set.cases.filter(build_position_filter(span)).values_list("key", "position")
    )
    revision = source.revision if run.source_revision is None else run.source_revision
    positions_by_offset = defaultdict(list)
    for position, key in _select_source_cases(source, position_by_key).values_list(
        "position", "key"
    ):
        positions_by_offset[position_by_key[key] - position].append(position)
    with connection.cursor() as cursor:
        for offset, positions in positions_by_offset.items():
            statement = _COPY_ANSWERS_SQL.format(placeholders=",".join(["%s"] * len(positions)))
            bounds = min(positions), max(positions)
            cursor.execute(statement, [run.pk, offset, source.pk, revision, *bounds, *positions])
    update_copied_answers(run, span)


def _select_source_cases(source: Run, keys: Collection[str]) -> QuerySet[StoredCase]:
    return StoredCase.objects.filter(case_set_id=source.case_set_id, key__in=build_in_list(keys))


def _extract_target_input(body: str, plan: Plan) -> Any:
    """Return the target's input for a case. A change of `expected` does not prevent a regrade."""
    case, target = Case.model_validate_json(body), plan.target
    names = target.get_required_variables() if target else set()
    if not isinstance(target, ModelTarget):
        names = {*names, "input", *(case.vars or ())}
    variables = {name: value for name, value in case.get_variables().items() if name in names}
    tool_results = target.resolve_tool_results(case) if isinstance(target, ModelTarget) else None
    return variables, case.messages, [turn.user for turn in case.turns or ()], tool_results


@dataclass(frozen=True)
class RunOrigin:
    """The user, process and source revision that a run is started from."""

    user: User | None = None
    # Set by a CLI process that executes the run itself.
    owner_id: str = ""
    branch: str = ""
    commit: str = ""
    labels: dict[str, str] = field(default_factory=dict)
    # The run ID of an idempotent request. A unique constraint rejects a duplicate.
    key: str = ""
    matrix: str = ""
    variant: str = ""
    overrides: dict[str, Any] = field(default_factory=dict)


@transaction.atomic
def create_run(
    *,
    suite: Suite,
    plan: Plan,
    case_set: CaseSet,
    policy: PolicyVersion | None,
    options: Options,
    origin: RunOrigin,
    file_policy: Any = None,
    file: Path | None = None,
    # The suite's cases, if `case_set` holds only some of them.
    all_cases: CaseSet | None = None,
    is_partial: bool = False,
    selected_by_outcome: bool = False,
    has_overrides: bool = False,
    runs_python: bool = False,
    is_remote: bool = False,
    regraded_from: str = "",
    omitted_case_count: int = 0,
    baseline: RunBaseline | None = None,
) -> Run:
    target, prompt = plan.target, None
    if isinstance(target, ModelTarget):
        system = target.system or ""
        prompt = get_or_create_prompt_version(
            suite=suite, prompt=target.prompt, system=system, author=origin.user
        )
    run = Run.objects.create(
        key=origin.key or new_key(),
        suite=suite,
        created_by=origin.user,
        target=target.get_label() if target else "recorded outputs",
        has_target=target is not None,
        branch=origin.branch,
        commit=origin.commit,
        labels=origin.labels,
        matrix=origin.matrix,
        variant=origin.variant,
        case_set=case_set,
        case_count=case_set.count,
        partial=is_partial,
        selected_by_outcome=is_partial and selected_by_outcome,
        has_overrides=has_overrides,
        overrides=origin.overrides,
        prompt_version=prompt,
        policy_version=policy,
        file_policy=file_policy,
        file_path=str(file or ""),
        runs_python=runs_python,
        remote=is_remote,
        regraded_from=regraded_from,
        omitted_case_count=omitted_case_count,
        plan=plan.model_dump(mode="json"),
        options=options.model_dump(),
        owner_id=origin.owner_id,
        expires_at=build_lease_expiry(),
    )
    _create_chunks(run, plan.sampling.samples)
    create_baseline_pairings(run=run, explicit_baseline=baseline, all_cases=all_cases)
    recompute_gate(run=run, cause=None)
    return run


def _create_chunks(run: Run, sample_count: int) -> None:
    answer_count = min(
        max(run.case_count * sample_count // _TARGET_CHUNK_COUNT, _MIN_CHUNK_ANSWERS),
        _MAX_CHUNK_ANSWERS,
    )
    chunk_size = max(1, answer_count // sample_count)
    state = (
        Chunk.State.AWAITING_ANSWERS
        if run.remote and not run.regraded_from
        else Chunk.State.WAITING
    )
    rows = [
        (run.pk, start, min(start + chunk_size, run.case_count), state.value, 0, "", "")
        for start in range(0, run.case_count, chunk_size)
    ]
    insert_rows(
        Chunk, ("run_id", "start", "stop", "state", "attempt", "owner_id", "aggregate"), rows
    )
