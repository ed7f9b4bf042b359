"""Commands that maintain an installation: `backup`, `restore` and `doctor`."""

import sys
from pathlib import Path

import click

from engine.core.exceptions import ExitCode
from engine.core.text import format_count, to_printable
from evals_project import boot
from evals_project.cli.console import print_message
from evals_project.cli.options import check_server_unset
lazy from evals_project.backups.services import (
    count_unreadable_secrets,
    restore_backup,
    write_backup,
)
lazy from evals_project.doctor import run_diagnostics
lazy from runs.models import Run

_LEVEL_COLOURS = {"ok": "green", "note": "blue", "warning": "yellow", "problem": "red"}


@click.command("backup")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True))
def create_backup(file: str) -> None:
    """Back up the database to FILE, or to standard output if FILE is -.

    It is safe while runs are executing. The secret key is not included. PostgreSQL needs pg_dump.
    """
    check_server_unset()
    if file == "-" and sys.stdout.isatty():
        raise click.UsageError("Redirect standard output to a file.")
    boot.configure_django()
    boot.install_signal_handlers()
    if file == "-":
        # Not sys.stdout, which ignores a broken pipe: a truncated backup must fail the command.
        with open(sys.stdout.fileno(), "wb", closefd=False) as stream:
            write_backup(stream)
    else:
        write_backup(Path(file))
    print_message(f"Wrote the backup to {'standard output' if file == '-' else file}.")
    key_source = boot.describe_secret_key_source()
    print_message(f"It omits the secret key. Keep a separate copy of {key_source}.")


@click.command("restore")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, allow_dash=True))
def restore_database(file: str) -> None:
    """Restore the database from FILE, or from standard input if FILE is -.

    It verifies the backup first, refuses a database that is in use, and saves the old data in
    EVALWORKS_HOME. PostgreSQL needs pg_dump, pg_restore and psql.
    """
    check_server_unset()
    # Not `initialize_installation`: the database may be corrupt, or from a newer version.
    boot.configure_django()
    boot.install_signal_handlers()
    if previous_copy := restore_backup(sys.stdin.buffer if file == "-" else Path(file)):
        print_message(f"The replaced database is saved as {previous_copy}")
    boot.initialize_installation()
    print_message(f"Restored {format_count(Run.objects.count(), 'run')}.")
    if unreadable_count := count_unreadable_secrets():
        print_message(
            "Warning: The secret key cannot decrypt "
            f"{format_count(unreadable_count, 'stored secret')} of providers and webhooks. "
            f"Put the original key in {boot.describe_secret_key_source()}, or enter them again."
        )


@click.command("doctor")
def check_installation() -> None:
    """Check this installation, and print a fix for each problem.

    It changes nothing, calls no model and prints no key. It exits with 3 if it finds a problem.
    """
    boot.configure_django()
    levels = set()
    for diagnostic in run_diagnostics():
        levels.add(diagnostic.level)
        level = click.style(f"{diagnostic.level:8}", fg=_LEVEL_COLOURS[diagnostic.level])
        click.echo(f"{level} {diagnostic.subject:14} {to_printable(diagnostic.text)}")
        if diagnostic.fix:
            click.echo(f"{'':23} Fix: {to_printable(diagnostic.fix)}")
    if "problem" in levels:
        raise click.exceptions.Exit(ExitCode.UNAVAILABLE)
