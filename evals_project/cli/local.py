"""`evalworks run`, `resume`, `retry` and `regrade` on this machine: their messages and reports.

Import this only after Django is configured.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import click
from django.conf import settings
from django.utils.text import slugify

from common.db import read_snapshot
from common.fields import to_json
from engine.core.exceptions import ApplicationError, InvalidInputError
from engine.core.text import format_count, format_quoted, to_printable
from evals_project import boot
from evals_project.cli.console import (
    ReportOutputs,
    build_dashboard_url,
    print_log,
    print_message,
    write_text,
)
from evals_project.cli.options import ExecutionFlags, RunArguments, find_file, is_ci
from evals_project.cli.progress import show_run_progress
from runs.execution.executor import ProgressCallback
from runs.models import Run
from runs.preflight.drafts import RunDraft, open_run_draft
from runs.preflight.overrides import RunOverrides
from runs.preflight.validators import iter_draft_warnings
from runs.services.runs import (
    DraftContext,
    LocalMode,
    check_can_start,
    get_refreshed_run,
    get_regrade_judge,
    regrade_run,
    resume_run,
    retry_run,
    start_run,
)
from suites.services.base import get_suite_by_name
from suites.target_matrix import MultipleTargetsError, TargetVariant
lazy from runs.preflight.estimates import Estimate, estimate_run
lazy from runs.reports.matrix import Matrix, render_matrix_json, render_matrix_table
lazy from runs.reports.saved import SavedReport
lazy from runs.services.matrix import MatrixDraft, open_matrix_draft

# Formats in which concatenated reports are not a valid file.
_SINGLE_RUN_FORMATS = ("csv", "junit", "html", "jsonl")


class _BaselineDirectory:
    """The JSON reports in a --baseline directory: one for each target of an earlier run."""

    def __init__(self, directory: Path) -> None:
        self._paths = sorted(directory.glob("*.json"))
        if not self._paths:
            raise InvalidInputError(
                f"--baseline: The directory {directory} has no JSON report.", code="no_report"
            )

    @cached_property
    def _paths_by_variant(self) -> dict[str, Path]:
        """The paths in the order in which their runs started."""
        runs = {path: SavedReport(path).run for path in self._paths}
        paths: dict[str, Path] = {}
        for path, run in sorted(runs.items(), key=lambda item: item[1].created_at):
            if (other_path := paths.setdefault(run.variant, path)) != path:
                raise InvalidInputError(
                    f"--baseline: {other_path} and {path} report the same target. Remove one.",
                    code="duplicate_baseline",
                )
        return paths

    def find_report(self, variant: str) -> Path:
        """Return the report of the target named `variant`, or else of the first target."""
        if not variant and len(self._paths) == 1:
            return self._paths[0]
        if path := self._paths_by_variant.get(variant):
            return path
        # With no baseline, renaming a target would exempt it from the baseline's policy.
        path = next(iter(self._paths_by_variant.values()))
        if variant:
            print_message(f"Warning: No report is for {format_quoted(variant)}. Using {path}.")
        return path


def run_locally(
    arguments: RunArguments, execution: ExecutionFlags, outputs: ReportOutputs, *, dry_run: bool
) -> None:
    overrides = arguments.build_overrides(execution.build_options())
    mode = _build_mode(execution, outputs, _describe_start)
    if arguments.failed_in or not arguments.file:
        boot.initialize_installation()
    failed_in = get_refreshed_run(arguments.failed_in) if arguments.failed_in else None
    source = arguments.file or get_suite_by_name(arguments.suite)

    baselines = (
        _BaselineDirectory(Path(arguments.baseline))
        if arguments.baseline and Path(arguments.baseline).is_dir()
        else None
    )

    def open_variant(index: int | None, name: str) -> DraftContext:
        inputs = arguments.build_inputs(index, failed_in)
        if baselines:
            inputs = replace(inputs, baseline=str(baselines.find_report(name)))
        # A file is read first, so that an invalid one is rejected without creating a database.
        return open_run_draft(source, overrides, inputs, on_loaded=boot.initialize_installation)

    def run_variant(index: int | None, name: str) -> None:
        if not dry_run:
            run, _ = start_run(
                suite=open_variant(index, name), overrides=overrides, mode=mode, variant=name
            )
            _report_and_exit(run, outputs)
        with open_variant(index, name) as draft:
            _check_estimate_formats(outputs)
            estimate = _estimate_draft(draft, overrides, mode)
        _write_estimate(outputs, estimate, _format_estimate(estimate))

    def run_variants(variants: Sequence[TargetVariant]) -> None:
        indexes = {variant.name: index for index, variant in enumerate(variants)}
        with open_matrix_draft(
            dict.fromkeys(indexes, overrides),
            lambda name: open_variant(indexes[name], name),
            lambda name, problem: variants[indexes[name]].locate_problem(problem),
        ) as matrix:
            (_estimate_matrix if dry_run else _run_matrix)(matrix, mode, outputs)

    try:
        run_variant(None, "")
    except MultipleTargetsError as error:
        if (index := arguments.find_variant_index(error.variants)) is None:
            run_variants(error.variants)
        else:
            run_variant(index, error.variants[index].name)


def resume_locally(run: Run, execution: ExecutionFlags, outputs: ReportOutputs) -> NoReturn:
    if run.state == Run.State.COMPLETED:
        print_message(f"Run {run.short_key} is already complete.")
        outputs.write_and_exit(run)
    if (file := find_file(run.file_path)) and file.stat().st_mtime > run.created_at.timestamp():
        print_message(
            f"Warning: {file} was saved after this run started, which does not use the changes."
        )
    mode = _build_mode(execution, outputs, _describe_resume)
    resume_run(run=run, changes=execution.changes, mode=mode)
    _report_and_exit(run, outputs)


def retry_locally(
    run: Run,
    cases: Sequence[str],
    execution: ExecutionFlags,
    outputs: ReportOutputs,
    *,
    errors: bool,
) -> NoReturn:
    mode = _build_mode(execution, outputs, _describe_retry)
    retry_run(run=run, cases=cases, errors=errors, changes=execution.changes, mode=mode)
    _report_and_exit(run, outputs)


def regrade_locally(
    run: Run,
    file: Path | None,
    judge: str | None,
    execution: ExecutionFlags,
    outputs: ReportOutputs,
) -> NoReturn:
    file = file or find_file(run.file_path)
    outputs.check_not_overwriting(file)
    print_message(f"Regrading run {run.short_key} with the assertions of {file or run.suite.name}")
    if judge := get_regrade_judge(run, judge):
        print_message(f"Judge: {judge}")
    mode = _build_mode(execution, outputs, _describe_start)
    # No flag disables `reuse`, so it is not inherited: a regrade could never call the judge again.
    changes = {"reuse": False} | execution.changes
    new_run, _ = regrade_run(run=run, judge=judge, file=file, changes=changes, mode=mode)
    _report_and_exit(new_run, outputs)


def _build_mode(
    execution: ExecutionFlags, outputs: ReportOutputs, describe_run: Callable[[Run, int], str]
) -> LocalMode:
    """Build a mode that prints warnings, `describe_run(run, pending_case_count)` and progress."""

    def accept_draft(draft: RunDraft, warnings: Iterable[str]) -> None:
        outputs.check_not_overwriting(*draft.referenced_files)
        for warning in warnings:
            print_message(f"Warning: {warning}")

    @contextmanager
    def watch_run(run: Run, case_count: int) -> Iterator[ProgressCallback]:
        boot.install_signal_handlers()
        print_message(describe_run(run, case_count))
        with show_run_progress(run) as update_progress:
            yield update_progress

    return LocalMode(
        log=print_log, verbose=execution.verbose, on_draft=accept_draft, watch_run=watch_run
    )


def _describe_start(run: Run, case_count: int) -> str:
    cases = format_count(case_count, "case")
    return f"Run {run.short_key}: {cases} of {run.suite.name}, {run.target}"


def _describe_resume(run: Run, case_count: int) -> str:
    return f"Resuming run {run.short_key}: {case_count:,} of {run.case_count:,} cases left"


def _describe_retry(run: Run, case_count: int) -> str:
    return f"Retrying {format_count(case_count, 'case')} of run {run.short_key}"


def _report_and_exit(run: Run, outputs: ReportOutputs) -> NoReturn:
    exit_code = outputs.write_run(run)
    if run.state == Run.State.COMPLETED:
        _print_dashboard_link("every case", f"/runs/{run.key}")
    else:
        _print_resume_hint(run)
    raise click.exceptions.Exit(exit_code)


def _print_dashboard_link(description: str, path: str) -> None:
    # In CI, the default database is deleted with the job, so a link would not work.
    if settings.EVALWORKS_ORIGIN or not is_ci():
        link = build_dashboard_url((settings.FORCE_SCRIPT_NAME or "") + path)
        print_message(f"See {description} with `evalworks serve`, at {link}")


def _print_resume_hint(run: Run) -> None:
    reason = run.stop_reason["message"] if run.stop_reason else ""
    print_message(f"Run {run.short_key} is {run.state}. {reason}")
    is_cost_limit = run.stop_type == "cost_limit"
    flags = " --max-cost USD" if is_cost_limit else ""
    print_message(f"Continue it with: evalworks resume {run.short_key}{flags}")
    if run.file_path and run.state == Run.State.STOPPED and not is_cost_limit:
        print_message(
            f"That keeps the suite as it was. If the fix is in {run.file_path}, run that again."
        )


def _check_estimate_formats(outputs: ReportOutputs) -> None:
    for name, _ in outputs.destinations:
        if name not in ("console", "json"):
            raise InvalidInputError(
                f"--dry-run writes its estimate as console or json, not {name}.",
                code="unknown_format",
            )


def _estimate_draft(draft: RunDraft, overrides: RunOverrides, mode: LocalMode) -> Estimate:
    with mode.create_runtime(draft.plan, overrides.options, draft.file) as runtime:
        mode.accept_draft(draft, iter_draft_warnings(draft, runtime.session))
        try:
            check_can_start(draft, overrides, runtime, mode)
        except ApplicationError as error:
            # Only warn: an estimate is useful before an API key is configured.
            for problem in error.problems:
                print_message(f"Warning: A run would be refused: {problem}")
        return estimate_run(draft.select_cases(), runtime.session, suite_name=draft.name)


def _estimate_matrix(matrix: MatrixDraft, mode: LocalMode, outputs: ReportOutputs) -> None:
    _check_estimate_formats(outputs)
    estimates = {
        name: _estimate_draft(draft, matrix.overrides[name], mode)
        for name, draft in matrix.drafts.items()
    }
    parts = (
        f"{to_printable(name)}\n{_format_estimate(estimate)}"
        for name, estimate in estimates.items()
    )
    _write_estimate(outputs, {"targets": estimates}, "\n\n".join(parts))


def _format_estimate(estimate: Estimate) -> str:
    return "\n".join(map(to_printable, estimate.format_lines()))


def _write_estimate(outputs: ReportOutputs, value: object, text: str) -> None:
    for name, path in outputs.destinations:
        write_text([to_json(value) if name == "json" else text, "\n"], path)


def _run_matrix(matrix: MatrixDraft, mode: LocalMode, outputs: ReportOutputs) -> NoReturn:
    """Run each of a file's `targets` in turn, print one table and exit."""
    _check_matrix_outputs(outputs)
    for draft in matrix.drafts.values():
        outputs.check_not_overwriting(*draft.referenced_files)
    matrix.check_variants(mode)
    names = list(matrix.drafts)
    for number, name in enumerate(names, 1):
        print_message(f"Target {number} of {len(names)}: {name}")
        run = matrix.start_variant(name, mode)
        _derive_variant_outputs(outputs, number, name).write_run(run)
        if run.state != Run.State.COMPLETED:
            _print_resume_hint(run)
        if run.state == Run.State.CANCELLED:
            break
    with read_snapshot():
        _print_matrix(results := Matrix(matrix.key), outputs)
    if pending_names := names[number:]:
        print_message(f"Not started: {', '.join(pending_names)}")
    _print_dashboard_link("the answers side by side", f"/matrix/{matrix.key}")
    raise click.exceptions.Exit(results.get_exit_code())


def _check_matrix_outputs(outputs: ReportOutputs) -> None:
    for name, path in outputs.destinations:
        if path is None and name in _SINGLE_RUN_FORMATS:
            raise InvalidInputError(
                f"--format: {name} holds one run. Add --out to write one file per run.",
                code="unknown_format",
            )
        if path and path.exists() and not path.is_file():
            raise InvalidInputError(
                f"--out: Each run needs its own file, and {path} is not a regular file.",
                code="not_a_file",
            )


def _derive_variant_outputs(outputs: ReportOutputs, number: int, name: str) -> ReportOutputs:
    def add_variant_suffix(path: Path) -> Path:
        slug = slugify(name.replace("/", " ").replace(":", " "))[:60]
        return path.with_stem(f"{path.stem}-{number}-{slug}".removesuffix("-"))

    return ReportOutputs(
        [
            (format_name, add_variant_suffix(path))
            for format_name, path in outputs.destinations
            if path
        ]
    )


def _print_matrix(matrix: Matrix, outputs: ReportOutputs) -> None:
    format_name = next((name for name, path in outputs.destinations if path is None), None)
    if format_name == "json":
        write_text(render_matrix_json(matrix))
    elif format_name:
        for report in matrix.reports:
            ReportOutputs([(format_name, None)]).write_report(report)
            write_text(["\n"])
        if format_name == "console":
            write_text(render_matrix_table(matrix), coloured=True)
