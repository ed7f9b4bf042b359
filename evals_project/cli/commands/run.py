"""Commands that execute a run: `run`, `resume`, `retry` and `regrade`.

Every `evalworks run` imports this module, so keep its imports light. `add_output_options`
configures Django before a command's body resolves the lazy imports.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from engine.core.exceptions import InvalidInputError
from evals_project.cli.console import ReportOutputs, add_output_options
from evals_project.cli.options import (
    ExecutionFlags,
    RunArguments,
    ServerOptions,
    add_execution_options,
    add_metadata_options,
    add_server_options,
    get_local_run,
    parse_key_values,
)
lazy from evals_project.cli.local import regrade_locally, resume_locally, retry_locally, run_locally
lazy from evals_project.cli.remote.runs import resume_remotely, run_remotely


@click.command("run")
@click.argument("suite", metavar="FILE|SUITE")
@click.option(
    "--target",
    help="Call this provider/model, URL, module:function or registered target instead, or only "
    "this entry of the file's `targets`. Another model keeps the suite's prompt.",
)
@click.option(
    "--outputs",
    "outputs_file",
    type=click.Path(path_type=Path),
    help="Score the answers in this file, by case id, and call no target.",
)
@click.option("--judge", metavar="PROVIDER/MODEL", help="The judge for this run.")
@click.option("--samples", metavar="N", type=int, help="The number of answers per case.")
@click.option(
    "--filter",
    "filters",
    multiple=True,
    metavar="KEY=VALUE",
    help="Only the cases with this metadata. Repeatable.",
)
@click.option(
    "--failed-in",
    metavar="RUN",
    help="Only the cases that did not pass in that run, or that it never reached.",
)
@click.option("--limit", metavar="N", type=click.IntRange(1), help="Only the first N that remain.")
@click.option(
    "--dry-run", is_flag=True, help="Check the suite and estimate its calls and cost. Call nothing."
)
@click.option("--update-policy", is_flag=True, help="Publish the file's policy as a new version.")
@click.option(
    "--baseline",
    metavar="RUN|REPORT",
    help="For no_regression: a run, a JSON report, or a directory with a report for each target.",
)
@add_server_options
@add_metadata_options
@add_execution_options
@add_output_options()
def run_suite(
    filters: Sequence[str],
    dry_run: bool,
    server: ServerOptions | None,
    execution: ExecutionFlags,
    outputs: ReportOutputs,
    **flags: Any,
) -> None:
    """Run a suite file, or a stored suite by name, and exit with its gate's code."""
    arguments = RunArguments(metadata=parse_key_values("--filter", filters), **flags)
    outputs.check_not_overwriting(arguments.file, arguments.outputs_file)
    if server and dry_run:
        raise InvalidInputError(
            '--dry-run checks a suite on this machine. Add --server "".',
            code="local_only",
        )
    if server:
        run_remotely(server, arguments, execution, outputs)
    run_locally(arguments, execution, outputs, dry_run=dry_run)


@click.command("regrade")
@click.argument("reference", metavar="RUN")
@click.argument("file", required=False, type=click.Path(exists=True, path_type=Path))
@click.option("--judge", metavar="PROVIDER/MODEL", help="The judge for this run.")
@add_execution_options
@add_output_options()
def regrade_stored_run(
    reference: str,
    file: Path | None,
    judge: str | None,
    execution: ExecutionFlags,
    outputs: ReportOutputs,
) -> None:
    """Score a run's stored answers with the current assertions, as a new run.

    The target is not called. The assertions come from FILE, else from the run's original file, else
    from the stored suite. The run's options except --reuse apply unless a flag is given.
    """
    regrade_locally(get_local_run(reference), file, judge, execution, outputs)


@click.command("resume")
@click.argument("reference", metavar="RUN")
@add_server_options
@click.option(
    "--file", type=click.Path(path_type=Path), help="With --server: where its suite file is now."
)
@click.option("--target", help="With --server: the --target that the run was given.")
@click.option(
    "--outputs",
    "outputs_file",
    type=click.Path(path_type=Path),
    help="With --server: the --outputs that the run was given.",
)
@add_execution_options
@add_output_options()
def resume_stored_run(
    reference: str,
    server: ServerOptions | None,
    file: Path | None,
    target: str | None,
    outputs_file: Path | None,
    execution: ExecutionFlags,
    outputs: ReportOutputs,
) -> None:
    """Finish a stopped, cancelled or interrupted run, with its own settings."""
    if server:
        resume_remotely(
            server,
            reference,
            execution,
            outputs,
            path=file,
            target=target,
            outputs_file=outputs_file,
        )
    if file or target or outputs_file:
        raise click.UsageError("--file, --target and --outputs require --server.")
    resume_locally(get_local_run(reference), execution, outputs)


@click.command("retry")
@click.argument("reference", metavar="RUN")
@click.option("--case", "cases", multiple=True, metavar="ID", help="This case. Repeatable.")
@click.option("--errors", is_flag=True, help="Every case with a target or evaluator error.")
@add_execution_options
@add_output_options()
def retry_cases(
    reference: str,
    cases: Sequence[str],
    errors: bool,
    execution: ExecutionFlags,
    outputs: ReportOutputs,
) -> None:
    """Retry some of a run's cases, under the policy version that it started with.

    Only the step that had an error is repeated: a judge error does not call the target again.
    """
    if not (cases or errors):
        raise click.UsageError("Select the cases to retry with --case ID or --errors.")
    retry_locally(get_local_run(reference), cases, execution, outputs, errors=errors)
