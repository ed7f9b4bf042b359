"""The services that start, resume, retry and regrade a run, for every interface.

Each takes a `mode`, which decides where the run executes: WORKER_MODE, LocalMode, or RemoteMode
in runs.services.remote. The checks are the same in every mode.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from django.db import Error as DatabaseError
from django.db import IntegrityError, transaction

from accounts.models import User
from engine.core.exceptions import ApplicationError, ConflictError, InvalidInputError
from engine.core.formatting import format_metric
from engine.core.settings import Options
from engine.core.spec import validate_model
from engine.core.usage import to_fixed_point
from runs.lifecycle.owners import create_owner_id
from runs.lifecycle.transitions import (
    can_call_target,
    cancel_run,
    check_executor,
    check_idle,
    reopen_cases,
    reopen_run,
    stop_if_abandoned,
)
from runs.models import Run
from runs.plans import build_override_transform, load_options, load_plan
from runs.selectors.runs import get_run
from suites.models import Suite
lazy from engine.plan import Plan
lazy from runs.execution.database import call_with_reconnect
lazy from runs.execution.executor import ProgressCallback
lazy from runs.execution.runtime import Runtime
lazy from runs.lifecycle.creation import RunOrigin
lazy from runs.preflight.drafts import (
    RecordedOutput,
    RunDraft,
    create_run_from_draft,
    open_draft,
    open_recorded_draft,
    open_run_draft,
)
lazy from runs.preflight.overrides import RunOverrides, extract_run_metadata
lazy from runs.preflight.validators import (
    check_draft,
    check_judge_params,
    check_suite_state,
    iter_draft_warnings,
)
lazy from runs.tasks import dispatch_run
lazy from suites.services.base import check_not_archived

_RUN_KEY_NAMESPACE = uuid.UUID("6f1b0c5e-3d0a-4a53-9a52-0e6f6f1f7c11")

# A draft that is not open yet, so that a repeated request reads no cases.
type DraftContext = AbstractContextManager[RunDraft]
# Aliases, because @dataclass evaluates a field's annotation, which would resolve the lazy imports.
type DraftCallback = Callable[[RunDraft, Iterable[str]], None]
type RunWatcher = Callable[[Run, int], AbstractContextManager[ProgressCallback | None]]


class RunMode:
    """Where a run executes. The services call these methods in this order."""

    is_local: ClassVar[bool] = False
    is_remote: ClassVar[bool] = False

    def create_runtime(self, plan: Plan, options: Options, file: Path | None) -> Runtime:
        """Create the runtime for the checks. Only a local run loads code from the suite `file`."""
        return Runtime(plan, options)

    def accept_draft(self, draft: RunDraft, warnings: Iterable[str]) -> None:
        """Receive a draft that passed the checks. `warnings` are computed only if they are read."""

    def attach_run(self, run: Run) -> None:
        """Store the mode's own rows, in the transaction that queues `run`."""

    def execute_run(self, run: Run, runtime: Runtime, case_count: int) -> None:
        """Execute or dispatch the queued `run`, of which `case_count` cases are pending."""
        dispatch_run(run)


@dataclass(frozen=True, kw_only=True)
class LocalMode(RunMode):
    """This process executes the run, Python code included. The service returns when it ends.

    A KeyboardInterrupt cancels the run.
    """

    is_local: ClassVar[bool] = True

    log: Callable[[str], None] | None = None
    verbose: bool = False
    # Receives the arguments of `accept_draft`, and may raise to prevent the run.
    on_draft: DraftCallback = lambda draft, warnings: None
    # Receives the run and its pending case count. The context is open while the run executes.
    watch_run: RunWatcher = lambda run, case_count: nullcontext()

    def create_runtime(self, plan: Plan, options: Options, file: Path | None) -> Runtime:
        directory = file.parent if file else None
        return Runtime(plan, options, directory=directory, log=self.log, verbose=self.verbose)

    def accept_draft(self, draft: RunDraft, warnings: Iterable[str]) -> None:
        self.on_draft(draft, warnings)

    def execute_run(self, run: Run, runtime: Runtime, case_count: int) -> None:
        owner_id = run.owner_id
        try:
            with self.watch_run(run, case_count) as progress:
                while run.is_active and run.owner_id == owner_id:
                    runtime.execute_run(run, progress=progress)
            # This thread's connection was idle, and is stale if the server restarted meanwhile.
            call_with_reconnect(run.refresh_from_db)
        except KeyboardInterrupt:
            with suppress(ConflictError):
                cancel_run(run=run)
        except DatabaseError as error:
            error.add_note(
                "What was stored is safe. Once the database has space and can be reached, "
                f"continue with: evalworks resume {run.short_key}"
            )
            raise


# The server or a Celery worker executes the run. The service returns once it is queued.
WORKER_MODE = RunMode()


def get_refreshed_run(reference: str) -> Run:
    """Return the run for `reference`, as `get_run` does, after stopping it if it is abandoned."""
    run = get_run(reference)
    stop_if_abandoned(run)
    return run


def start_run(
    *,
    suite: Suite | DraftContext,
    overrides: RunOverrides,
    user: User | None = None,
    token: str = "",
    mode: RunMode = WORKER_MODE,
    key: str = "",
    matrix: str = "",
    variant: str = "",
) -> tuple[Run, bool]:
    """Start a run of a stored suite or of a draft. Return the run and whether it was created.

    Requests with the same `key`, which becomes the run's ID, create only one run. For a stored
    suite, `key` is a hash of the idempotency `token`, `user`, `suite` and `overrides`.
    """
    if isinstance(suite, Suite):
        key = _derive_run_key(token, user, suite.pk, overrides.model_dump_json())
        suite = open_run_draft(suite, overrides)
    if run := _find_run(key):
        return run, False
    with ExitStack() as stack:
        try:
            draft = stack.enter_context(suite)
            runtime = mode.create_runtime(draft.plan, overrides.options, draft.file)
            check_can_start(draft, overrides, stack.enter_context(runtime), mode)
            mode.accept_draft(draft, iter_draft_warnings(draft, runtime.session))
            origin = RunOrigin(
                user,
                _create_owner_id(mode),
                key=key,
                matrix=matrix,
                variant=variant,
                overrides=overrides.get_overrides(),
                **extract_run_metadata(overrides),
            )
            run = create_run_from_draft(
                draft=draft, options=overrides.options, origin=origin, on_created=mode.attach_run
            )
        except IntegrityError, ApplicationError:
            # A concurrent request with the same key may have created the run, and consumed its
            # uploaded cases.
            if run := _find_run(key):
                return run, False
            raise
        mode.execute_run(run, runtime, run.case_count)
    return run, True


def start_recorded_run(
    *,
    suite: Suite,
    outputs: Sequence[RecordedOutput],
    overrides: RunOverrides,
    user: User | None = None,
    token: str = "",
    mode: RunMode = WORKER_MODE,
) -> tuple[Run, bool]:
    """Start a run on recorded `outputs`, without calling a target. Return as `start_run` does."""
    key = _derive_run_key(token, user, suite.pk, overrides.model_dump_json(), "recorded")
    draft = open_recorded_draft(suite, outputs, overrides)
    return start_run(suite=draft, overrides=overrides, user=user, mode=mode, key=key)


def regrade_run(
    *,
    run: Run,
    judge: str | None = None,
    file: Path | None = None,
    changes: Mapping[str, Any] = frozendict(),
    user: User | None = None,
    token: str = "",
    mode: RunMode = WORKER_MODE,
) -> tuple[Run, bool]:
    """Start a run that grades the answers of `run` with `file`, or else with the stored suite.

    `judge` defaults to the run's judge override, and then to the suite's judge. The options are
    those of `run`, with `changes`. The return value is that of `start_run`.
    """
    key = _derive_run_key(token, user, run.key, judge)
    fields = {"judge": get_regrade_judge(run, judge), "options": load_options(run, changes)}
    overrides = validate_model(RunOverrides, fields).model_copy(update=extract_run_metadata(run))
    draft = _open_regrade_draft(run, file, overrides.judge)
    return start_run(suite=draft, overrides=overrides, user=user, mode=mode, key=key)


def resume_run(
    *,
    run: Run,
    changes: Mapping[str, Any] = frozendict(),
    user: User | None = None,
    mode: RunMode = WORKER_MODE,
) -> None:
    """Resume the unfinished `run`, with `changes` applied to its options."""
    owner_id = _create_owner_id(mode)
    with _open_runtime_to_continue(run, changes, mode, owner_id) as runtime:
        with transaction.atomic():
            reopen_run(
                run=run,
                owner_id=owner_id,
                changes=changes,
                user=user,
                by_remote_client=mode.is_remote,
            )
            mode.attach_run(run)
        mode.execute_run(run, runtime, run.summary["statuses"]["not_run"])


def retry_run(
    *,
    run: Run,
    cases: Sequence[str] = (),
    errors: bool = False,
    changes: Mapping[str, Any] = frozendict(),
    user: User | None = None,
    mode: RunMode = WORKER_MODE,
) -> int:
    """Retry `cases`, and with `errors` all cases with an error. Return the case count."""
    owner_id = _create_owner_id(mode)
    with ExitStack() as stack:
        # API clients receive 400 for every rejected retry that names cases of an idle run.
        is_input_error = cases and not run.is_active
        with convert_errors(ConflictError, InvalidInputError) if is_input_error else nullcontext():
            runtime = stack.enter_context(_open_runtime_to_continue(run, changes, mode, owner_id))
            case_count = reopen_cases(
                run=run, cases=cases, errors=errors, owner_id=owner_id, changes=changes, user=user
            )
        mode.execute_run(run, runtime, case_count)
    return case_count


def check_can_start(
    draft: RunDraft, overrides: RunOverrides, runtime: Runtime, mode: RunMode
) -> None:
    """Raise InvalidInputError if `start_run` would reject `draft`. Makes no call."""
    check_suite_state(draft)
    # A remote client checks its own target and Python code.
    if mode.is_remote:
        check_judge_params(draft.cases.called_assertions, runtime.session)
    else:
        check_draft(draft, overrides, runtime, is_local=mode.is_local)


def get_regrade_judge(run: Run, judge: str | None) -> str | None:
    """Return the judge override of a regrade of `run`, or None for the suite's judge."""
    return judge or run.overrides.get("judge")


def is_cost_limit_reached(run: Run, limit_usd: float | None) -> bool:
    return limit_usd is not None and run.cost_picousd >= to_fixed_point(limit_usd)


@contextmanager
def convert_errors(
    source: type[ApplicationError], result: type[ApplicationError]
) -> Iterator[None]:
    """Convert a `source` error to `result`, with the same problems, to keep its HTTP status."""
    try:
        yield
    except source as error:
        raise result(error.problems) from None


def _derive_run_key(token: str, user: User | None, *request_values: object) -> str:
    """Return the run ID of an idempotent request, or "" without a `token`."""
    request = ascii((token, user and user.pk, *request_values))
    return token and str(uuid.uuid5(_RUN_KEY_NAMESPACE, request))


def _find_run(key: str) -> Run | None:
    return Run.objects.filter(key=key).first() if key else None


def _create_owner_id(mode: RunMode) -> str:
    return create_owner_id() if mode.is_local else ""


@contextmanager
def _open_regrade_draft(run: Run, file: Path | None, judge: str | None) -> Iterator[RunDraft]:
    stop_if_abandoned(run)
    check_idle(run, ConflictError if run.is_active else InvalidInputError)
    transform = build_override_transform(judge=judge)
    with open_draft(file or run.suite, transform=transform, regrade_source=run) as draft:
        yield draft


@contextmanager
def _open_runtime_to_continue(
    run: Run, changes: Mapping[str, Any], mode: RunMode, owner_id: str
) -> Iterator[Runtime]:
    """Yield a runtime for a resume or a retry, or raise before anything is superseded."""
    check_not_archived(run.suite, ConflictError)
    options = load_options(run, changes)
    # The transition repeats these two checks under the run's lock.
    check_idle(run)
    check_executor(run, owner_id=owner_id, by_remote_client=mode.is_remote)
    if is_cost_limit_reached(run, options.max_cost_usd):
        raise ConflictError(
            f"Run {run.short_key} has already spent its cost limit of "
            f"{format_metric(options.max_cost_usd, 'usd')}. Set a higher one.",
            code="cost_limit_reached",
            max_cost_usd=options.max_cost_usd,
        )
    # A stored key that cannot be decrypted is a fault of the server's state, not of the request.
    with convert_errors(InvalidInputError, ConflictError):
        runtime = mode.create_runtime(load_plan(run), options, _require_suite_file(run))
    with runtime:
        runtime.prepare_session(include_target=can_call_target(run))
        yield runtime


def _require_suite_file(run: Run) -> Path | None:
    """Return the suite file from which `run` loads Python code, or None if it has no such code."""
    if not run.runs_python:
        return None
    if (file := Path(run.file_path)).is_file():
        return file
    location = f"its suite file, {file}, is" if run.file_path else "a suite file is"
    raise ConflictError(
        f"Run {run.short_key} calls Python code, so it runs only where {location}.",
        code="suite_file_required",
    )
