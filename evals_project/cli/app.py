"""The `evalworks` command group. A subcommand's module is imported only when it is used."""

import errno
import gc
import sys
from pkgutil import resolve_name
from typing import Any
lazy import traceback

import click
lazy from django.db import Error as DatabaseError

from engine.core.exceptions import ApplicationError, ExitCode
from engine.core.text import to_printable
from engine.subprocesses.streams import ignore_broken_pipes

# These mean that a path argument is invalid. A full or failing disk is not a usage error.
_INVALID_PATH_ERRNOS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.ELOOP)
# Command name -> `module:function` in evals_project.cli.commands.
_COMMANDS = {
    "backup": "maintenance:create_backup",
    "calibrate": "evaluators:calibrate_judge",
    "cancel": "runs:cancel_active_run",
    "check": "evaluators:check_assertion",
    "compare": "runs:compare_runs",
    "doctor": "maintenance:check_installation",
    "export": "runs:export_run",
    "gate": "runs:show_gate",
    "import": "suites:import_suite",
    "init": "suites:init_suite",
    "pin": "runs:pin_run",
    "policy": "policies:manage_policies",
    "probe": "suites:probe_connection",
    "regrade": "run:regrade_stored_run",
    "restore": "maintenance:restore_database",
    "resume": "run:resume_stored_run",
    "retry": "run:retry_cases",
    "run": "run:run_suite",
    "runs": "runs:list_recent_runs",
    "schema": "suites:print_schema",
    "serve": "server:serve_dashboard",
    "token": "accounts:manage_tokens",
    "user": "accounts:manage_users",
    "worker": "server:start_worker",
}


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = resolve_name(f"evals_project.cli.commands.{_COMMANDS[cmd_name]}")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """Report any exception, and exit with 2 or 3. Code 1 is reserved for a failed rule."""
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit:
            raise
        except (KeyboardInterrupt, click.Abort) as interrupt:
            click.echo("\n".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]), err=True)
            ctx.exit(ExitCode.UNAVAILABLE)
        except Exception as error:
            _print_error(error)
            ctx.exit(_get_exit_code(error))


def _get_exit_code(error: Exception) -> ExitCode:
    if isinstance(error, ApplicationError):
        return error.exit_code
    is_invalid_path = isinstance(error, OSError) and error.errno in _INVALID_PATH_ERRNOS
    return ExitCode.USAGE_ERROR if is_invalid_path else ExitCode.UNAVAILABLE


def _print_error(error: Exception) -> None:
    if isinstance(error, ApplicationError):
        for problem in error.problems:
            click.echo(f"Error: {to_printable(str(problem))}", err=True)
        return
    if isinstance(error, DatabaseError):
        click.echo(f"Error: the database could not be used: {str(error).strip()}", err=True)
    elif isinstance(error, OSError):
        click.echo(f"Error: {error}", err=True)
    else:
        traceback.print_exception(error)
    for note in getattr(error, "__notes__", ()):
        click.echo(note, err=True)


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="evalworks")
def evalworks() -> None:
    """Evaluate an LLM application, and report whether it is fit to ship.

    \b
    Exit codes:
      0  the gate passed
      1  a rule or guard failed
      2  an argument or an input file is invalid
      3  nothing failed, but evidence is missing
    """


def main() -> None:
    # Imports and runs allocate mostly live objects, so frequent garbage collection wastes time.
    gc.set_threshold(50_000, 20, 20)
    ignore_broken_pipes()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        evalworks(prog_name="evalworks")
    finally:
        # Skip the interpreter's final garbage collection.
        gc.freeze()
