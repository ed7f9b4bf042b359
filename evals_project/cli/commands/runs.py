"""Commands on existing runs: `runs`, `gate`, `export`, `compare`, `pin` and `cancel`."""

from pathlib import Path
from typing import Any

import click
lazy from django.db import connection

from engine.core.exceptions import ExitCode, InvalidInputError
from engine.core.text import to_printable
from evals_project import boot
from evals_project.cli.console import ReportOutputs, add_output_options, print_message
from evals_project.cli.options import (
    EXISTING_FILE,
    ServerOptions,
    add_server_options,
    find_file,
    get_local_run,
    open_database,
)
lazy from common.db import read_snapshot
lazy from common.fields import to_json
lazy from engine.core.spec import validate_model
lazy from evals_project.cli.progress import wait_while_pending
lazy from evals_project.cli.remote.runs import cancel_remote_run, write_remote_report
lazy from policies.gate import get_headline_status
lazy from review.services.queue import describe_pending_work
lazy from runs.comparisons.comparison import Comparison, resolve_base_run
lazy from runs.comparisons.console import format_comparison, format_pairwise_result
lazy from runs.comparisons.pairwise import PairwiseOptions, run_pairwise_judgement
lazy from runs.gates.baselines import get_pinned_run, pin_baseline, unpin_baseline
lazy from runs.lifecycle.transitions import cancel_run, recover_abandoned_work
lazy from runs.models import Run
lazy from runs.reports.saved import SavedReport
lazy from runs.services.runs import get_refreshed_run


@click.command("runs")
@click.option(
    "--limit", metavar="N", default=20, type=click.IntRange(1), help="Runs to list. Default: 20."
)
def list_recent_runs(limit: int) -> None:
    """List the latest runs."""
    open_database()
    recover_abandoned_work()
    runs = Run.objects.select_related("suite", "prompt_version").order_by("-pk")[:limit]
    if not runs:
        print_message(f"There are no runs in {connection.settings_dict['NAME']}.")
    for run in runs:
        is_complete = run.state == Run.State.COMPLETED
        status = get_headline_status(run.gate) if is_complete else run.state
        passed = "" if run.is_active else f"{run.summary['passed']:,}/{run.case_count:,}"
        prompt = f"prompt v{run.prompt_version.number}" if run.prompt_version else ""
        parts = run.suite.name, run.target, prompt, run.branch, "partial" * run.partial
        description = to_printable(" · ".join(filter(None, parts)))
        started_at = f"{run.created_at:%Y-%m-%d %H:%M} UTC"
        click.echo(f"{run.short_key}  {started_at}  {status:<11}  {passed:>13}  {description}")


@click.command("gate")
@click.argument("reference", metavar="RUN|REPORT")
@click.option(
    "--wait",
    type=click.FloatRange(0, 7 * 86_400),
    metavar="SECONDS",
    help="The maximum time to wait for the run and for the reviews that its gate needs.",
)
@click.option(
    "--policy", type=EXISTING_FILE, help="Gate a saved report with this policy instead of its own."
)
@click.option("--baseline", type=EXISTING_FILE, help="With --policy: the baseline report.")
@add_server_options
@add_output_options()
def show_gate(
    reference: str,
    wait: float | None,
    policy: Path | None,
    baseline: Path | None,
    server: ServerOptions | None,
    outputs: ReportOutputs,
) -> None:
    """Show a run's gate and exit with its code.

    RUN is an ID, an ID prefix, `latest` or `previous`. A saved JSON report is gated without a
    database.
    """
    if file := find_file(reference):
        if baseline and not policy:
            raise click.UsageError("--baseline needs --policy, with a no_regression rule.")
        report = SavedReport(file)
        if policy:
            report.apply_policy(policy, baseline=SavedReport(baseline) if baseline else None)
        raise click.exceptions.Exit(outputs.write_report(report))
    if policy or baseline:
        raise click.UsageError(
            "--policy and --baseline apply only to a report file. Export the run, then gate that."
        )
    # FloatRange accepts NaN, because every comparison with NaN is false.
    if wait != wait:
        raise click.BadParameter("nan is not a number of seconds.", param_hint="--wait")
    if server:
        raise click.exceptions.Exit(write_remote_report(server, reference, outputs, wait))
    run = get_local_run(reference)
    if wait:
        wait_while_pending(lambda: describe_pending_work(run), wait)
    outputs.write_and_exit(run)


@click.command("export")
@click.argument("reference", metavar="RUN")
@add_server_options
@add_output_options(default="json")
def export_run(reference: str, server: ServerOptions | None, outputs: ReportOutputs) -> None:
    """Write a run's report. Exits 0 regardless of the gate's status."""
    if server:
        write_remote_report(server, reference, outputs)
    else:
        outputs.write_run(get_local_run(reference))
    for name, path in outputs.destinations:
        if path:
            print_message(f"Wrote {path} as {name}.")


@click.command("compare")
@click.argument("base")
@click.argument("run")
@click.option(
    "--format", "output_format", type=click.Choice(["console", "json"]), default="console"
)
@click.option("--pairwise", is_flag=True, help="Also ask a judge which answers are better.")
@click.option("--judge", metavar="PROVIDER/MODEL", help="The --pairwise judge. Default: the run's.")
@click.option("--criteria", metavar="TEXT", help="For --pairwise: what makes an answer better.")
@click.option(
    "--limit", metavar="N", type=int, help="For --pairwise: pairs to sample. Default: 100."
)
def compare_runs(base: str, run: str, output_format: str, pairwise: bool, **flags: Any) -> None:
    """Report whether RUN is worse or better than BASE, on the cases that they share.

    It exits 0 either way, or 3 if --pairwise left a pair unjudged. To gate on the comparison, use a
    no_regression rule.
    """
    pairwise_options = {name: value for name, value in flags.items() if value is not None}
    if pairwise_options and not pairwise:
        raise InvalidInputError(
            f"--{next(iter(pairwise_options))} requires --pairwise.", code="missing_flag"
        )
    if any(
        reference.endswith((".json", ".jsonl")) and find_file(reference)
        for reference in (base, run)
    ):
        raise InvalidInputError(
            "compare takes stored runs, not report files. To compare with a saved report, add a "
            "no_regression rule to the policy and use `run --baseline REPORT`, or `gate REPORT "
            "--policy FILE --baseline REPORT`.",
            code="not_a_stored_run",
        )
    open_database()
    candidate_run = get_refreshed_run(run)
    base_run, pairwise_result = resolve_base_run(base, candidate_run), None
    if pairwise:
        comparison = Comparison(base=base_run, run=candidate_run)
        pairwise_result = run_pairwise_judgement(
            comparison=comparison, options=validate_model(PairwiseOptions, pairwise_options)
        ).result
    with read_snapshot():
        # Read again: the lookups above may write, and either run may have changed since.
        for compared_run in (base_run, candidate_run):
            compared_run.refresh_from_db()
        comparison = Comparison(base=base_run, run=candidate_run)
        if output_format == "json":
            output = to_json(
                comparison.to_json() | ({"pairwise": pairwise_result} if pairwise_result else {})
            )
            click.echo(output.encode())
        else:
            lines = [
                *format_comparison(comparison),
                *(format_pairwise_result(pairwise_result) if pairwise_result else ()),
            ]
            click.echo("\n".join(lines))
    if pairwise_result and pairwise_result["unjudged"]:
        raise click.exceptions.Exit(ExitCode.UNAVAILABLE)


@click.command("pin")
@click.argument("reference", metavar="RUN")
@click.option("--remove", is_flag=True, help="Unpin the baseline of the run's suite.")
def pin_run(reference: str, remove: bool) -> None:
    """Pin a run as the baseline that its suite's later runs are compared with."""
    run = get_local_run(reference)
    if remove:
        if pinned := get_pinned_run(run.suite):
            unpin_baseline(run=pinned)
        print_message(f"{run.suite.name} has no pinned run.")
    else:
        pin_baseline(run=run)
        print_message(f"Run {run.short_key} is the baseline of {run.suite.name}.")


@click.command("cancel")
@click.argument("reference", metavar="RUN")
@add_server_options
def cancel_active_run(reference: str, server: ServerOptions | None) -> None:
    """Cancel an active run. Its results are kept, and it can be resumed."""
    if server:
        boot.configure_django()
        cancel_remote_run(server, reference)
        return
    run = get_local_run(reference)
    cancel_run(run=run)
    print_message(f"Cancelled run {run.short_key}.")
