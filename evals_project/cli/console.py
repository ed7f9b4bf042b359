"""Command output: messages on standard error, and reports on standard output or in files."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import click
lazy from django.conf import settings

from engine.core.exceptions import InvalidInputError
from engine.core.text import format_quoted, suggest_closest, to_printable
from evals_project import boot
lazy from policies.gate import get_exit_code
lazy from runs.models import Run
lazy from runs.reports.formats import FORMATS
lazy from runs.reports.report import Report
lazy from runs.results.selectors import open_run_snapshot

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000


def print_log(text: str) -> None:
    # Look up sys.stderr on each call: the progress bar replaces it to print above itself.
    print("\n".join(map(to_printable, text.splitlines())), file=sys.stderr)


def print_message(line: str) -> None:
    """Print `line` to standard error, which leaves standard output for the report."""
    click.echo(to_printable(line), err=True)


@dataclass(frozen=True)
class ReportOutputs:
    # (format, path) pairs. A path of None means standard output.
    destinations: Sequence[tuple[str, Path | None]]

    @classmethod
    def from_flags(
        cls, formats: Sequence[str], paths: Sequence[Path], default: str
    ) -> ReportOutputs:
        """Validate --format and --out before the run starts, so that an error wastes no calls."""
        for name in formats:
            if name not in FORMATS:
                hint = suggest_closest(name, FORMATS) or f" Use one of: {', '.join(FORMATS)}."
                raise InvalidInputError(
                    f"--format: There is no format {format_quoted(name)}.{hint}",
                    code="unknown_format",
                )
        if len({path.absolute() for path in paths}) < len(paths):
            raise InvalidInputError(
                "--out: The same path is given twice. Use one file per report.",
                code="duplicate_output",
            )
        if len(formats) > len(paths) + 1:
            raise InvalidInputError(
                "Only one format can go to standard output. Pass --out for the others.",
                code="multiple_stdout_formats",
            )
        by_extension = {
            f".{report_format.extension}": name for name, report_format in reversed(FORMATS.items())
        }
        destinations: list[tuple[str, Path | None]] = []
        for index, path in enumerate(paths):
            if not _can_write(path):
                raise InvalidInputError(
                    f"--out: {path} cannot be written.", code="unwritable_output"
                )
            format_name = (
                formats[index] if index < len(formats) else by_extension.get(path.suffix.lower())
            )
            if not format_name:
                raise InvalidInputError(
                    f"--out: No format has the extension of {path}. Use one of "
                    f"{', '.join(sorted(by_extension))}, or pass --format.",
                    code="unknown_extension",
                )
            destinations.append((format_name, path))
        if len(formats) > len(paths):
            destinations.append((formats[-1], None))
        elif not paths or default == "console":
            destinations.append((default, None))
        return cls(destinations)

    def check_not_overwriting(self, *inputs: Path | None) -> None:
        """Raise InvalidInputError if a report would overwrite one of `inputs`."""
        input_paths = {path.resolve() for path in inputs if path}
        for _, path in self.destinations:
            if path and path.resolve() in input_paths:
                raise InvalidInputError(
                    f"--out: {path} is an input of the run. Choose another path.",
                    code="output_is_input",
                )

    def write_run(self, run: Run) -> int:
        with open_run_snapshot(run):
            return self.write_report(Report(run))

    def write_report(self, report: Report) -> int:
        """Write `report` to every destination, and return the gate's exit code."""
        for name, path in self.destinations:
            report_format = FORMATS[name]
            write_text(report_format.write(report), path, coloured=report_format.has_ansi_colors)
            if name == "github" and (summary_path := os.environ.get("GITHUB_STEP_SUMMARY")):
                with Path(summary_path).open("a", encoding="utf-8") as file:
                    file.writelines(FORMATS["markdown"].write(report))
        return get_exit_code(report.gate)

    def write_and_exit(self, run: Run) -> NoReturn:
        raise click.exceptions.Exit(self.write_run(run))


def add_output_options(
    default: str = "console",
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add --format and --out to a command, and pass them to it as `outputs`.

    This configures Django, but does not open the database.
    """

    def decorator(function: Callable[..., Any]) -> Callable[..., Any]:
        @click.option(
            "--format",
            "formats",
            multiple=True,
            metavar="F",
            help="console, json, jsonl, csv, junit, markdown, github, html or agentic-evals. "
            f"Default: {default}, or the format of the --out extension.",
        )
        @click.option(
            "--out",
            "paths",
            multiple=True,
            type=click.Path(path_type=Path),
            help="Write the report to this file. Repeatable: each pairs with the next --format.",
        )
        @wraps(function)
        def wrapper(formats: Sequence[str], paths: Sequence[Path], **arguments: Any) -> Any:
            boot.configure_django()
            return function(outputs=ReportOutputs.from_flags(formats, paths, default), **arguments)

        return wrapper

    return decorator


def write_text(chunks: Iterable[str], path: Path | None = None, *, coloured: bool = False) -> None:
    if coloured and (path or not sys.stdout.isatty() or os.environ.get("NO_COLOR")):
        chunks = map(click.unstyle, chunks)
    if path:
        _write_file(path, chunks)
    else:
        sys.stdout.buffer.writelines(chunk.encode() for chunk in chunks)
        sys.stdout.buffer.flush()


def _can_write(path: Path) -> bool:
    # Path.exists returns False for a name that is too long, whereas stat raises.
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()
        return not path.is_dir() and os.access(path, os.W_OK)
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    return directory.is_dir() and os.access(directory, os.W_OK)


def _write_file(path: Path, chunks: Iterable[str]) -> None:
    """Replace a regular file atomically. Write directly to a symlink, pipe or device."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_special = path.is_symlink() or (path.exists() and not path.is_file())
    write_path = path if is_special else path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with suppress(BrokenPipeError), write_path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(chunks)
        if not is_special:
            write_path.replace(path)
    finally:
        if not is_special:
            write_path.unlink(missing_ok=True)


def build_dashboard_url(path: str, port: int = DEFAULT_PORT) -> str:
    """Return the URL of `path` at EVALWORKS_PUBLIC_URL, or else on the default host and `port`."""
    return f"{settings.EVALWORKS_ORIGIN or f'http://{DEFAULT_HOST}:{port}'}{path}"
