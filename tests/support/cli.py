"""Invokes commands in this process, so that a test can inspect the exception behind exit code 2."""

from unittest.mock import patch

from click.testing import CliRunner

from engine.core.exceptions import ApplicationError
from evals_project import boot
from evals_project.cli import app


def invoke_command(*arguments, env=None, input=None):
    """Run `evalworks ARGUMENTS` against the test database.

    Return click's Result, with `error` set to the exception that the command reported, or None.
    """
    with (
        patch.object(boot, "initialize_installation", boot.configure_django),
        patch.object(app, "_print_error", wraps=app._print_error) as print_error,
    ):
        result = CliRunner().invoke(app.evalworks, list(map(str, arguments)), input, env)
    result.error = print_error.call_args.args[0] if print_error.called else None
    return result


def get_usage_error(*arguments, **options):
    """Run a command that must exit with code 2, and return its ApplicationError."""
    result = invoke_command(*arguments, **options)
    assert result.exit_code == 2, result.output
    assert isinstance(result.error, ApplicationError), result.output
    assert "Error: " in result.stderr
    return result.error
