"""Starts, resumes, polls and cancels runs on a server, and writes their reports locally."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn
from uuid import uuid4

import click
import orjson

from engine.core.exceptions import ApplicationError, InvalidInputError
from engine.core.images import to_data_url
from engine.core.settings import Options
from engine.core.text import format_count, format_quoted
from engine.plan import PlanSession
from engine.providers.routing import is_responses_model
from engine.providers.settings import Provider
from engine.targets.model import ModelTarget
from evals_project import boot
from evals_project.cli.console import ReportOutputs, print_log, print_message
from evals_project.cli.options import ExecutionFlags, RunArguments, ServerOptions
from evals_project.cli.progress import show_progress, wait_while_pending
from evals_project.cli.remote.connection import (
    BATCH_BYTES,
    RemoteRunJson,
    ServerConnection,
    ServerUnreachableError,
    encode_run_reference,
)
from evals_project.cli.remote.executor import InProcessLimiter, RemoteExecutor, run_concurrently
from policies.validators import find_policy_problems
from runs.execution.executor import ProgressCallback
from runs.execution.runtime import prepare_session
from runs.models import Run
from runs.preflight.overrides import RunOverrides, extract_run_metadata
from runs.preflight.validators import iter_run_warnings
from runs.reports.saved import SavedReport
from runs.services.schemas import MAX_BATCH_SIZE
from suites.files.spool import CaseSpool
from suites.services.base import dump_plan
from suites.suite_file import SuiteFile, load_suite
from suites.target_matrix import MultipleTargetsError
from suites.validators import PYTHON_ASSERTION_TYPE

_CANCEL_TIMEOUT_SECONDS = 3
# With one more image of the maximum size, a request is still within the API's body limit.
_IMAGE_BATCH_CHARS = 4_000_000


def _fetch_remote_run(connection: ServerConnection, reference: str) -> RemoteRunJson:
    remote_run: RemoteRunJson = connection.call_api(
        "GET", f"remote/runs/{encode_run_reference(reference)}/"
    )
    return remote_run


def _follow_run(
    connection: ServerConnection,
    run: RemoteRunJson,
    outputs: ReportOutputs,
    executor: RemoteExecutor | None = None,
) -> NoReturn:
    key = run["id"]
    resume_hint = f"Continue it with: evalworks resume {key[:8]} --server {connection.url}"
    boot.install_signal_handlers()
    try:
        try:
            with show_progress(run["cases"]) as update_progress:
                run = connection.run_coroutine(
                    _poll_until_done(connection, run, update_progress, executor)
                )
        except KeyboardInterrupt:
            run = _cancel_and_flush(connection, key, executor)
        exit_code = _download_and_write_reports(connection, key, outputs)
    except ServerUnreachableError as error:
        error.add_note(f"What the server has stored is safe. {resume_hint}")
        raise
    if run["state"] == Run.State.COMPLETED:
        print_message(f"See every case at {connection.url}/runs/{key}")
    else:
        print_message(f"Run {key[:8]} is {run['state']}. {run['stop_message'] or ''}")
        print_message(resume_hint)
    raise click.exceptions.Exit(exit_code)


def write_remote_report(
    server: ServerOptions, reference: str, outputs: ReportOutputs, wait: float | None = None
) -> int:
    """Write the run's reports, after up to `wait` seconds, and return the gate's exit code."""
    with ServerConnection(server) as connection:
        # Resolve `reference` once, because `latest` may change between requests.
        key = _fetch_remote_run(connection, reference)["id"]
        if wait:
            wait_while_pending(lambda: _fetch_remote_run(connection, key)["awaited"], wait)
        return _download_and_write_reports(connection, key, outputs)


def cancel_remote_run(server: ServerOptions, reference: str) -> None:
    with ServerConnection(server) as connection:
        key = _fetch_remote_run(connection, reference)["id"]
        try:
            connection.call_api("POST", f"runs/{key}/cancel/")
        except ApplicationError:
            # An earlier attempt may have succeeded, and its response been lost.
            if _fetch_remote_run(connection, key)["state"] != Run.State.CANCELLED:
                raise
        print_message(f"Cancelled run {key[:8]}.")


async def _poll_until_done(
    connection: ServerConnection,
    run: RemoteRunJson,
    update_progress: ProgressCallback,
    executor: RemoteExecutor | None,
) -> RemoteRunJson:

    async def poll_progress() -> None:
        interval_seconds = 0.05
        while True:
            # Keep polling while answers are being sent: they reactivate a run that was stopped as
            # abandoned.
            is_all_sent = executor is None or executor.is_finished
            run.update(await connection.send_request("GET", f"remote/runs/{run['id']}/"))
            update_progress(+Counter(run["statuses"] | {"not_run": 0}))
            if is_all_sent and run["state"] not in Run.ACTIVE_STATES:
                return
            await asyncio.sleep(interval_seconds)
            interval_seconds = min(1.3 * interval_seconds, 1)

    await run_concurrently(poll_progress(), *([executor.run()] if executor else []))
    return run


def _cancel_and_flush(
    connection: ServerConnection, key: str, executor: RemoteExecutor | None
) -> RemoteRunJson:
    connection.retry_timeout_seconds = _CANCEL_TIMEOUT_SECONDS
    # The server rejects this if the run has just finished.
    with suppress(ApplicationError):
        connection.call_api("POST", f"runs/{key}/cancel/")
    if executor:
        connection.run_coroutine(executor.flush())
    return _fetch_remote_run(connection, key)


def _download_and_write_reports(
    connection: ServerConnection, key: str, outputs: ReportOutputs
) -> int:
    """Write every report from one download, so that all files and the exit code are consistent."""
    with TemporaryDirectory() as directory:
        file = Path(directory, "report.jsonl")
        connection.download_file(f"runs/{key}/export/?as=jsonl", file)
        try:
            report = SavedReport(file)
        except ApplicationError as error:
            raise ServerUnreachableError(
                f"The server's report could not be read. {error}"
            ) from None
        return outputs.write_report(report)


def run_remotely(
    server: ServerOptions,
    arguments: RunArguments,
    execution: ExecutionFlags,
    outputs: ReportOutputs,
) -> NoReturn:
    with ServerConnection(server) as connection:
        start = _run_suite_file if arguments.file else _run_stored_suite
        start(connection, arguments, execution, outputs)


def resume_remotely(
    server: ServerOptions,
    reference: str,
    execution: ExecutionFlags,
    outputs: ReportOutputs,
    *,
    path: Path | None,
    target: str | None,
    outputs_file: Path | None,
) -> NoReturn:
    with ServerConnection(server) as connection:
        remote_run, caller = _fetch_remote_run(connection, reference), str(uuid4())
        resume_path = f"remote/runs/{remote_run['id']}/resume/"
        body = {"caller": caller, "changes": execution.changes}
        if not (client := remote_run["caller"]):
            _follow_run(connection, connection.call_api("POST", resume_path, body), outputs)
        arguments = RunArguments(str(path or client["file"]), target, outputs_file)
        file = _load_matching_file(arguments, client["fingerprint"], remote_run["id"][:8])
        options = execution.build_options(remote_run["options"])
        with file.cases, _open_session(connection, file, options, execution) as session:
            remote_run = connection.call_api("POST", resume_path, body)
            remaining = (
                f"{remote_run['statuses']['not_run']:,} of {remote_run['cases']:,} cases left"
            )
            print_message(f"Resuming run {remote_run['id'][:8]}: {remaining}")
            executor = RemoteExecutor(
                connection, session, file.cases, run=remote_run, caller=caller
            )
            _follow_run(connection, remote_run, outputs, executor)


def _run_stored_suite(
    connection: ServerConnection,
    arguments: RunArguments,
    execution: ExecutionFlags,
    outputs: ReportOutputs,
) -> NoReturn:
    for name in ("update_policy", "failed_in", "baseline"):
        if getattr(arguments, name):
            flag = "--" + name.replace("_", "-")
            raise InvalidInputError(
                f"With --server, {flag} needs a suite file, and there is none.",
                code="suite_file_required",
            )
    if arguments.has_local_target:
        raise InvalidInputError(
            "--target: The server calls a stored suite's target, so give a provider/model or the "
            "name of a registered target. To call a URL or a function from here, run a suite file.",
            code="suite_file_required",
        )
    overrides = arguments.build_overrides(execution.build_options(), is_remote=True)
    body = {"suite": arguments.suite, **overrides.model_dump(exclude_defaults=True)}
    started = connection.call_api("POST", "runs/", body, headers={"Idempotency-Key": str(uuid4())})
    remote_run = _fetch_remote_run(connection, started["id"])
    _print_run_started(remote_run)
    _follow_run(connection, remote_run, outputs)


def _run_suite_file(
    connection: ServerConnection,
    arguments: RunArguments,
    execution: ExecutionFlags,
    outputs: ReportOutputs,
) -> NoReturn:
    if arguments.baseline and Path(arguments.baseline).exists():
        raise InvalidInputError(
            "--baseline: With --server, give the id of one of the server's runs.",
            code="baseline_file_not_allowed",
        )
    options, caller = execution.build_options(), str(uuid4())
    overrides = arguments.build_overrides(options, is_remote=True)
    file, has_overrides, variant_name = _load_suite_file(arguments, overrides)
    with file.cases, _open_session(connection, file, options, execution) as session:
        outputs.check_not_overwriting(*file.referenced_paths)
        for warning in (*file.warnings, *_iter_client_warnings(file, session)):
            print_message(f"Warning: {warning}")
        body = {
            "caller": caller,
            "name": file.name,
            "description": file.description,
            "plan": dump_plan(file.plan) | {"providers": {}},
            "policy": file.policy,
            "update_policy": arguments.update_policy,
            "adjusted": has_overrides,
            "baseline": arguments.baseline,
            "metadata": arguments.metadata,
            "failed_in": arguments.failed_in,
            "limit": overrides.limit,
            "options": options.model_dump(),
            "file": file.path.as_posix(),
            "fingerprint": _compute_fingerprint(file),
            **extract_run_metadata(overrides),
        }
        if variant_name:
            body["variant"] = variant_name
        _upload_images(connection, file.cases)
        for number, page in enumerate(_iter_case_pages(file.cases)):
            connection.call_api("PUT", f"remote/uploads/{caller}/{number}/", {"cases": page})
        remote_run = connection.call_api("POST", "remote/runs/", body | {"pages": number + 1})
        _print_run_started(remote_run)
        executor = RemoteExecutor(connection, session, file.cases, run=remote_run, caller=caller)
        _follow_run(connection, remote_run, outputs, executor)


def _load_suite_file(
    arguments: RunArguments, overrides: RunOverrides, variant: int | None = None
) -> tuple[SuiteFile, bool, str]:
    """Return the suite file, whether its plan is overridden, and its name in `targets` or ""."""
    path, outputs_file = Path(arguments.suite), arguments.outputs_file
    transform = arguments.build_inputs(variant).build_plan_transform(overrides)
    # With --outputs no target is called, so any variant is valid.
    variant = 0 if outputs_file else variant
    try:
        file = load_suite(
            path,
            check_policy=find_policy_problems,
            apply_overrides=transform,
            outputs_path=outputs_file,
            variant_index=variant,
        )
    except MultipleTargetsError as error:
        if (variant := arguments.find_variant_index(error.variants)) is None:
            raise InvalidInputError(
                f"{path} has several targets. With --server, choose one with --target.",
                code="multiple_targets",
            ) from None
        file, has_overrides, _ = _load_suite_file(arguments, overrides, variant)
        return file, has_overrides, error.variants[variant].name
    return file, bool(transform or outputs_file or variant), ""


@contextmanager
def _open_session(
    connection: ServerConnection, file: SuiteFile, options: Options, execution: ExecutionFlags
) -> Iterator[PlanSession]:
    if options.reuse:
        raise InvalidInputError(
            "--reuse: With --server, a file's target is called from this machine, which stores no "
            "earlier answers. Remove the flag.",
            code="reuse_not_allowed",
        )
    directory, verbose = file.path.resolve().parent, execution.verbose
    session = PlanSession(
        file.plan,
        options,
        suite_directory=directory,
        log=print_log,
        verbose=verbose,
        limiter=InProcessLimiter(),
        image_loader=file.cases.images.load_image,
    )
    try:
        python_assertions = [
            assertion
            for assertion in file.called_assertions
            if assertion.type == PYTHON_ASSERTION_TYPE
        ]
        connection.run_coroutine(prepare_session(session, python_assertions, include_target=True))
        yield session
    finally:
        connection.run_coroutine(session.__aexit__())


def _iter_client_warnings(file: SuiteFile, session: PlanSession) -> Iterator[str]:
    """Yield the warnings that the client can detect. The server adds those about its judges."""
    judges = {
        ref.partition("/")[0]
        for assertion in file.called_assertions
        if (ref := assertion.get_judge_model(session))
    }
    for name in sorted(judges & file.plan.providers.keys()):
        yield (
            f"The server judges with its own provider {format_quoted(name)}, which an admin "
            "registers there, and not with the one in this file."
        )
    yield from iter_run_warnings((), session)


def _print_run_started(remote_run: RemoteRunJson) -> None:
    for warning in remote_run["warnings"]:
        print_message(f"Warning: On the server: {warning}")
    cases = format_count(remote_run["cases"], "case")
    print_message(
        f"Run {remote_run['id'][:8]}: {cases} of {remote_run['suite']}, {remote_run['target']}"
    )


def _upload_images(connection: ServerConnection, cases: CaseSpool) -> None:
    """Upload the images that the server does not have."""
    for digests in batched(cases.images.iter_digests(), MAX_BATCH_SIZE, strict=False):
        missing = connection.call_api("POST", "remote/images/", {"digests": digests})["missing"]
        contents = filter(None, map(cases.images.read_image, missing))
        batch: list[str] = []
        for content in contents:
            batch.append(to_data_url(content))
            if sum(map(len, batch)) > _IMAGE_BATCH_CHARS:
                connection.call_api("POST", "remote/images/", {"images": batch})
                batch = []
        if batch:
            connection.call_api("POST", "remote/images/", {"images": batch})


def _iter_case_pages(cases: CaseSpool) -> Iterator[list[orjson.Fragment]]:
    page: list[orjson.Fragment] = []
    size = 0
    for body in (case.body.encode() for batch in cases.iter_batches() for case in batch):
        if len(page) == MAX_BATCH_SIZE or (page and size + len(body) > BATCH_BYTES):
            yield page
            page, size = [], 0
        page.append(orjson.Fragment(body))
        size += len(body)
    yield page


def _load_matching_file(arguments: RunArguments, fingerprint: str, short_key: str) -> SuiteFile:
    """Load the suite file, and check that it has the `fingerprint` of run `short_key`.

    Code that runs here always comes from the file, never from the server.
    """
    if not arguments.file:
        raise InvalidInputError(
            f"Run {short_key} was started from {arguments.suite}, which does not exist here. "
            "Resume it from that directory, or give --file.",
            code="suite_file_required",
        )
    file, *_ = _load_suite_file(arguments, RunOverrides())
    if _compute_fingerprint(file) != fingerprint and not _pin_chat_api(file, fingerprint):
        file.cases.close()
        raise InvalidInputError(
            f"{arguments.suite}: Its target, assertions or cases are not those of run {short_key}. "
            "Resume with the same file and the same --target or --outputs, or start a new run.",
            code="fingerprint_mismatch",
        )
    return file


def _pin_chat_api(file: SuiteFile, fingerprint: str) -> bool:
    """Set `api: chat` on the target's provider if the run began on that API. Return whether so."""
    plan = file.plan
    if not isinstance(plan.target, ModelTarget):
        return False
    name = plan.target.model.partition("/")[0].strip()
    provider = plan.providers.get(name) or Provider()
    if provider.api or _compute_fingerprint(file, assume_chat=True) != fingerprint:
        return False
    providers = plan.providers | {name: provider.model_copy(update={"api": "chat"})}
    file.plan = plan.model_copy(update={"providers": providers})
    return True


def _compute_fingerprint(file: SuiteFile, *, assume_chat: bool = False) -> str:
    plan = file.plan.model_dump(mode="json", include={"target", "assertions"})
    # The dump omits unset settings, so fingerprints that predate them still match.
    endpoints = {
        name: (
            provider.kind,
            provider.base_url,
            *provider.model_dump(include={"headers", "region", "project"}).items(),
        )
        for name, provider in file.plan.providers.items()
    }
    fields, target = [plan, endpoints, file.cases.digest], file.plan.target
    # Chat Completions adds no field, so the fingerprints that earlier versions stored stay valid.
    if (
        not assume_chat
        and isinstance(target, ModelTarget)
        and is_responses_model(target.model, file.plan.providers)
    ):
        fields.append("responses")
    return hashlib.sha256(orjson.dumps(fields)).hexdigest()
