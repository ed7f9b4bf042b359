"""Services for remote runs, whose suite file is on a client on another machine.

The client calls the target and runs the Python evaluators. Its requests cannot make the server use
a URL, an environment variable or code: the plan gets only the server's providers, executors never
call a remote run's target, and the stored suite takes no URL from the client.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import F, QuerySet, Sum
from django.utils import timezone

from accounts.models import User
from common.db import build_position_filter, insert_rows
from common.fields import to_json
from engine.core.answers import FAILURE_REASONS
from engine.core.exceptions import (
    ConflictError,
    InvalidInputError,
    InvalidValueError,
    Problem,
)
from engine.core.limits import MAX_ASSERTIONS, MAX_FILE_BYTES
from engine.core.results import Result
from engine.core.settings import Options
from engine.core.spec import validate_model
from engine.core.text import format_quoted
from engine.core.usage import to_fixed_point
from engine.grading import Grader
from engine.plan import Case, Plan, PlanSession
from engine.targets.http import HttpTarget
from policies.validators import find_policy_problems
from runs.execution.runtime import Runtime
from runs.execution.writer import ANSWER_COLUMNS, SAMPLE_KEY_COLUMNS
from runs.gates.baselines import RunBaseline
from runs.gates.services import lock_run, recompute_gate
from runs.lifecycle.owners import build_lease_expiry
from runs.lifecycle.transitions import stop_if_abandoned, stop_run
from runs.models import AnswerRecord, CasePage, Chunk, RemoteClient, RemoteResults, Run
from runs.plans import get_sample_count, load_plan, resolve_plan
from runs.preflight.drafts import RunDraft
from runs.preflight.overrides import (
    NO_TARGET_MESSAGE,
    CaseSelection,
    RunOverrides,
    extract_run_metadata,
)
from runs.results.records import SampleKey, match_run_positions, to_answer_values
from runs.selectors.runs import get_run_argument
from runs.services.runs import RunMode, convert_errors, resume_run, start_run
from runs.services.schemas import RemoteStart, SentAnswer, SentAnswers
from runs.tasks import dispatch_run
from suites.case_sets import get_image_size
from suites.files.columns import normalize_name
from suites.files.loader import spool_cases
from suites.files.spool import Row
from suites.files.validators import TOO_MANY_ASSERTIONS_MESSAGE, CaseValidator
from suites.models import StoredCase, Suite
from suites.services.base import dump_plan
from suites.suite_file import SuiteFile
from suites.validators import PYTHON_ASSERTION_TYPE

_UPLOAD_RETENTION = timedelta(days=1)
_PAGE_SIZE = 1000


def store_case_page(
    *, user: User, upload: uuid.UUID, number: int, cases: list[dict[str, Any]]
) -> None:
    """Store page `number` of `upload`, replacing a page with the same number."""
    CasePage.objects.filter(created_at__lt=timezone.now() - _UPLOAD_RETENTION).delete()
    size, other_pages = len(to_json(cases)), _select_case_pages(user, upload).exclude(number=number)
    if size + (other_pages.aggregate(size=Sum("size"))["size"] or 0) > MAX_FILE_BYTES:
        raise InvalidInputError(
            "The cases are over the limit of 1 GB. Split the suite.", code="too_large"
        )
    CasePage.objects.update_or_create(
        user=user, upload=str(upload), number=number, defaults={"cases": cases, "size": size}
    )


@dataclass(frozen=True)
class RemoteMode(RunMode):
    """A client calls the target and runs the Python code. Workers grade the answers it sends."""

    is_remote: ClassVar[bool] = True

    client_key: uuid.UUID
    # Stored when the run is created: see RemoteClient.
    file: str = ""
    fingerprint: str = ""
    warnings: list[str] = field(default_factory=list)

    def create_runtime(self, plan: Plan, options: Options, file: Path | None) -> Runtime:
        return Runtime(plan.model_copy(update={"target": None}), options)

    def accept_draft(self, draft: RunDraft, warnings: Iterable[str]) -> None:
        self.warnings.extend(warnings)

    def attach_run(self, run: Run) -> None:
        key = str(self.client_key)
        if not RemoteClient.objects.filter(run=run).update(key=key):
            RemoteClient.objects.create(
                run=run, key=key, file=self.file, fingerprint=self.fingerprint
            )


def start_remote_run(*, user: User, request: RemoteStart) -> tuple[Run, list[str]]:
    """Start a remote run, and return it with its warnings. One upload creates only one run."""
    mode = RemoteMode(request.caller, request.file, request.fingerprint)
    run, is_created = start_run(
        suite=_open_uploaded_draft(user, request),
        overrides=RunOverrides(options=request.options, **extract_run_metadata(request)),
        user=user,
        mode=mode,
        key=str(uuid.uuid5(request.caller, str(user.pk))),
        variant=request.variant,
    )
    if is_created:
        _select_case_pages(user, request.caller).delete()
    return run, mode.warnings


# The remote endpoints answer 400 to every rejected request.
@convert_errors(ConflictError, InvalidInputError)
@transaction.atomic
def resume_remote_run(
    *, run: Run, user: User, client_key: uuid.UUID, changes: Mapping[str, Any]
) -> None:
    """Resume any run for a client. Do nothing if it is completed, or active and needs no client."""
    lock_run(run)
    if run.is_awaiting_client:
        _check_creator(run, user)
        if not RemoteClient.objects.filter(run=run, key=str(client_key)).exists():
            resume_run(run=run, changes=changes, user=user, mode=RemoteMode(client_key))
    elif not run.is_active and run.state != Run.State.COMPLETED:
        resume_run(run=run, changes=changes, user=user)


def _check_creator(run: Run, user: User) -> None:
    if run.created_by_id != user.pk:
        raise PermissionDenied(f"Only the user who started run {run.short_key} may send answers.")


@contextmanager
def _open_uploaded_draft(user: User, request: RemoteStart) -> Iterator[RunDraft]:
    client_plan, name = _validate_client_plan(request), normalize_name(request.name)
    suite = Suite.objects.filter(name=name).first()
    plan = resolve_plan(dump_plan(client_plan))
    failed_in = get_run_argument(request.failed_in) if request.failed_in else None
    if failed_in:
        stop_if_abandoned(failed_in)
    selection = CaseSelection(request.metadata, failed_in, request.limit)
    rows = _iter_uploaded_rows(user, request)
    with spool_cases(rows, plan, is_whole_suite=True, get_image_size=get_image_size) as cases:
        suite_plan = _build_suite_plan(client_plan, suite)
        file = SuiteFile(
            Path(), name, request.description, suite_plan, request.policy, cases, [], []
        )
        draft = RunDraft(file, plan, cases, [], request.adjusted, None, selection, is_remote=True)
        if request.baseline:
            # Resolve the baseline only as a run reference, never as a path on this machine.
            draft.baseline = RunBaseline(get_run_argument(request.baseline)).require_suite(name)
        if request.update_policy:
            draft.request_policy_update()
        if suite is None and client_plan.target and not suite_plan.target:
            message = f"The new suite {format_quoted(name)} {NO_TARGET_MESSAGE}"
            draft.warnings.append(Problem(message, code="no_target"))
        yield draft


def _validate_client_plan(request: RemoteStart) -> Plan:
    if request.plan.get("providers"):
        message = "Remove them. The server judges with its own providers."
        raise InvalidInputError([Problem(message, ("plan", "providers"), code="not_applicable")])
    if (
        isinstance(assertions := request.plan.get("assertions"), list)
        and len(assertions) > MAX_ASSERTIONS
    ):
        raise InvalidInputError(
            [
                Problem(
                    TOO_MANY_ASSERTIONS_MESSAGE, ("plan", "assertions"), code="too_many_assertions"
                )
            ]
        )
    plan = validate_model(Plan, request.plan)
    problems = list(CaseValidator(plan).validate_plan())
    if request.policy is not None:
        problems += [
            replace(problem, path=("policy", *problem.path))
            for problem in find_policy_problems(request.policy)
        ]
    if problems:
        raise InvalidInputError(problems)
    return plan


def _build_suite_plan(client_plan: Plan, suite: Suite | None) -> Plan:
    """Build the plan to store. The server can run it, so it keeps its URLs and gains none."""
    raw_plan, stored_plan = dump_plan(client_plan), suite.plan if suite else {}
    if isinstance(client_plan.target, HttpTarget):
        raw_plan["target"] = (
            stored_plan["target"] if "url" in (stored_plan.get("target") or ()) else None
        )
    return validate_model(Plan, raw_plan | {"providers": stored_plan.get("providers") or {}})


def _iter_uploaded_rows(user: User, request: RemoteStart) -> Iterator[Row]:
    pages = _select_case_pages(user, request.caller)
    for number in range(request.pages):
        if not (page := pages.filter(number=number).first()):
            raise InvalidInputError(
                f"Page {number} of the cases was not uploaded. Start again.",
                code="page_missing",
            )
        yield from map(Row, page.cases)


def _select_case_pages(user: User, upload: uuid.UUID) -> QuerySet[CasePage]:
    return CasePage.objects.filter(user=user, upload=str(upload))


class MissingAnswers(NamedTuple):
    position: int
    id: str
    samples: list[int]


def list_unanswered_cases(*, run: Run, start: int) -> tuple[list[MissingAnswers], int | None]:
    """Return a page of cases with missing answers from position `start`, and the next `start`."""
    unanswered_chunks = run.chunks.filter(
        state=Chunk.State.AWAITING_ANSWERS, stop__gt=start
    ).order_by("start")
    if (first_position := unanswered_chunks.values_list("start", flat=True).first()) is None:
        return [], None
    span = range(max(start, first_position), max(start, first_position) + _PAGE_SIZE)
    stored_keys, samples = _get_stored_sample_keys(run, span), range(get_sample_count(run))
    cases = run.case_set.cases.filter(build_position_filter(span))
    candidates = (
        MissingAnswers(
            position, key, [sample for sample in samples if (position, sample) not in stored_keys]
        )
        for position, key in cases.order_by("position").values_list("position", "key")
    )
    return [
        case for case in candidates if case.samples
    ], span.stop if span.stop < run.case_count else None


def store_answers(*, run: Run, user: User, batch: SentAnswers) -> None:
    """Store `batch` atomically and renew the client's lease. Stored answers are not replaced.

    A batch may therefore be sent twice. Answers are accepted after a stop, because they have
    already been paid for.
    """
    if not run.remote or run.regraded_from:
        raise InvalidInputError(
            f"Run {run.short_key} does not accept answers from a client.", code="run_not_remote"
        )
    _check_creator(run, user)
    results = _validate_answers(run, batch.answers)
    with transaction.atomic():
        lock_run(run)
        if run.is_being_deleted:
            raise InvalidInputError(
                f"Run {run.short_key} is being deleted.", code="run_being_deleted"
            )
        if not RemoteClient.objects.filter(run=run, key=str(batch.caller)).exists():
            raise InvalidInputError(
                f"Another command has taken over run {run.short_key}.", code="client_replaced"
            )
        if run.stop_type == "process_died":
            # The client is alive, so the lease expired because of a server or network outage.
            run.state, run.stop_reason = Run.State.RUNNING, None
            recompute_gate(run=run, cause="The remote client reconnected")
        run_queryset = Run.objects.filter(pk=run.pk)
        run_queryset.update(
            cost_picousd=F("cost_picousd") + _insert_answers(run, batch.answers, results),
            expires_at=build_lease_expiry(),
        )
        run_queryset.filter(state=Run.State.QUEUED).update(state=Run.State.RUNNING)
        _release_answered_chunks(run, [answer.position for answer in batch.answers])
        if batch.stop:
            stop_run(run=run, reason=batch.stop.to_error())
        run.refresh_from_db(fields=["state", "cost_picousd"])


def _validate_answers(run: Run, answers: Sequence[SentAnswer]) -> dict[SampleKey, list[Result]]:
    """Validate `answers`, and return their Python results scored by the run's assertions."""
    if not answers:
        return {}
    plan = load_plan(run)
    grader = Grader(PlanSession(plan, Options()))
    positions = {answer.position for answer in answers}
    cases = StoredCase.objects.filter(build_position_filter(positions), case_set_id=run.case_set_id)
    bodies = dict(cases.values_list("position", "body"))
    results: dict[SampleKey, list[Result]] = {}
    for index, answer in enumerate(answers):
        sample_key = answer.position, answer.sample
        try:
            if answer.position not in bodies or answer.sample >= plan.sampling.samples:
                raise InvalidValueError(
                    f"The run has no sample {answer.sample} at position {answer.position}.",
                    code="sample_not_found",
                )
            if sample_key in results:
                raise InvalidValueError(
                    f"Sample {answer.sample} at position {answer.position} is a duplicate.",
                    code="duplicate_sample",
                )
            results[sample_key] = _build_python_results(
                answer, Case.model_validate_json(bodies[answer.position]), grader
            )
        except ValueError as error:
            raise InvalidInputError([Problem.from_error(error, ("answers", index))]) from None
    return results


def _build_python_results(answer: SentAnswer, case: Case, grader: Grader) -> list[Result]:
    is_answered = answer.target_status == "ok"
    missing_turn_count = len(case.turns or ()) - len(answer.turns or ())
    if missing_turn_count < 0 or (
        is_answered and missing_turn_count and answer.finish not in FAILURE_REASONS
    ):
        raise InvalidValueError(
            "`turns` must have one reply for each turn of the case.", code="turn_mismatch"
        )
    checks = grader.rubric.bind_assertions(case) if is_answered else []
    expected_checks = {
        check.assertion.name or "": check
        for check in checks
        if check.assertion.type == PYTHON_ASSERTION_TYPE
    }
    if sorted(result.name for result in answer.results) != sorted(expected_checks):
        raise InvalidValueError(
            "`results` must have exactly one entry for each `python` assertion.",
            code="result_mismatch",
        )
    return [
        grader.build_result(expected_checks[result.name], result.to_evaluation())
        for result in answer.results
    ]


def _insert_answers(
    run: Run, answers: Sequence[SentAnswer], results: dict[SampleKey, list[Result]]
) -> int:
    """Insert the answers that are not stored yet, and return their fixed-point cost."""
    stored_keys = _get_stored_sample_keys(run, [answer.position for answer in answers])
    rows, result_rows, new_cost = [], [], 0
    for answer in answers:
        if (sample_key := (answer.position, answer.sample)) in stored_keys:
            continue
        rows.append((run.pk, *sample_key, None, *to_answer_values(answer.to_answer())))
        if results[sample_key]:
            result_rows.append((run.pk, *sample_key, to_json(results[sample_key])))
        # The cost of a recorded answer was not incurred by this run.
        costs = [answer.cost_usd if run.has_target else None]
        costs += [result.spend.cost_usd for result in answer.results if result.spend]
        new_cost += sum(to_fixed_point(cost) for cost in costs if cost)
    if run.cost_picousd + new_cost >= 2**63:
        raise InvalidInputError(
            "The total `cost_usd` exceeds the maximum of a run. Send costs in US dollars.",
            code="cost_overflow",
        )
    insert_rows(AnswerRecord, ANSWER_COLUMNS, rows)
    insert_rows(RemoteResults, (*SAMPLE_KEY_COLUMNS, "results"), result_rows)
    return new_cost


def _release_answered_chunks(run: Run, positions: Sequence[int]) -> None:
    if not positions:
        return
    unanswered_chunks = run.chunks.filter(state=Chunk.State.AWAITING_ANSWERS)
    affected_chunks = unanswered_chunks.filter(start__lte=max(positions), stop__gt=min(positions))
    complete_ids = [
        pk
        for pk, start, stop in affected_chunks.values_list("pk", "start", "stop")
        if any(start <= position < stop for position in positions)
        and AnswerRecord.current.filter(match_run_positions(run.pk, range(start, stop))).count()
        == (stop - start) * get_sample_count(run)
    ]
    if (
        unanswered_chunks.filter(pk__in=complete_ids).update(state=Chunk.State.WAITING)
        and run.is_active
    ):
        dispatch_run(run)


def _get_stored_sample_keys(run: Run, positions: Sequence[int]) -> set[SampleKey]:
    answers = AnswerRecord.current.filter(match_run_positions(run.pk, positions))
    return set(answers.values_list("position", "sample"))
