"""Arguments and options that commands share. Importable before Django is configured."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

import click

from engine.core.exceptions import InvalidInputError
from engine.core.text import format_quoted, suggest_closest
from evals_project import boot
lazy from engine.core.limits import MAX_CASES
lazy from engine.core.settings import Options
lazy from engine.core.spec import validate_model
lazy from engine.targets import parse_target_flag
lazy from runs.models import Run
lazy from runs.preflight.overrides import LocalInputs, RunMetadata, RunOverrides
lazy from runs.services.runs import get_refreshed_run
lazy from suites.target_matrix import TargetVariant

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class RunMetadataOptions:
    """--branch, --commit and --label. None falls back to CI variables, and then to git."""

    branch: str | None = None
    commit: str | None = None
    labels: dict[str, str] = field(default_factory=dict)

    def resolve_fields(self, file: Path | None, *, is_remote: bool = False) -> dict[str, Any]:
        """Return the fields of RunMetadata. `file` is the suite file, if there is one."""
        branch, commit = self.branch, self.commit
        if branch is None or commit is None:
            # A developer's checkout of main may contain anything, so it must not change the
            # server's baseline.
            prefix = "local:" if is_remote and not is_ci() else ""
            directory = file.parent if file else Path()
            detected = _read_ci_revision(directory) or _read_git_revision(directory, prefix)
            branch = detected[0] if branch is None else branch
            commit = detected[1] if commit is None else commit
        fields = {"branch": branch, "commit": commit, "labels": self.labels}
        return validate_model(RunMetadata, fields).model_dump()


def add_metadata_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add --branch, --commit and --label to a command, and pass them to it as `run_metadata`."""

    @click.option("--branch", help="Record this branch. Default: from CI's variables, else git.")
    @click.option("--commit", help="Record this commit. Default: from CI's variables, else git.")
    @click.option(
        "--label", "labels", multiple=True, metavar="KEY=VALUE", help="Record it. Repeatable."
    )
    @wraps(function)
    def wrapper(
        branch: str | None, commit: str | None, labels: Sequence[str], **arguments: Any
    ) -> Any:
        return function(
            run_metadata=RunMetadataOptions(branch, commit, parse_key_values("--label", labels)),
            **arguments,
        )

    return wrapper


def parse_key_values(flag: str, texts: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or key in pairs:
            raise InvalidInputError(
                f"{flag} {format_quoted(text)}: Write KEY=VALUE, once for each key.",
                code="invalid_key_value",
            )
        pairs[key] = value
    return pairs


def _read_ci_revision(directory: Path) -> tuple[str, str] | None:
    """Return the branch and commit from CI variables, or None outside CI.

    CI checks out a detached commit, so git cannot name the branch. A tag has the branch "".
    """
    getenv = os.environ.get
    if commit := getenv("GITHUB_SHA"):
        source_branch = _mark_fork_branch(
            getenv("GITHUB_HEAD_REF"), target_branch=getenv("GITHUB_BASE_REF")
        )
        return source_branch or _parse_branch_name(getenv("GITHUB_REF", "")), commit
    if commit := getenv("CI_COMMIT_SHA"):
        source = getenv("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME")
        source_branch = _mark_fork_branch(
            source, target_branch=getenv("CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
        )
        return source_branch or getenv("CI_COMMIT_BRANCH", ""), commit
    is_jenkins = getenv("JENKINS_URL") or getenv("JENKINS_HOME")
    if is_jenkins and (branch := _read_jenkins_branch()) is not None:
        # A scripted pipeline does not set GIT_COMMIT.
        return branch, getenv("GIT_COMMIT") or _read_git_revision(directory, "")[1]
    return None


def _read_jenkins_branch() -> str | None:
    """Return the branch from Jenkins's variables, "" for a tag, or None if they name neither."""
    getenv = os.environ.get
    if getenv("TAG_NAME"):
        return ""
    # In a pull request's build, BRANCH_NAME is like "PR-24".
    if branch := getenv("CHANGE_BRANCH") or getenv("BRANCH_NAME"):
        if getenv("CHANGE_FORK"):
            return f"fork:{branch}"
        return _mark_fork_branch(branch, target_branch=getenv("CHANGE_TARGET"))
    # A job that is not multibranch has only the Git plugin's ref, such as "origin/main".
    if ref := getenv("GIT_BRANCH"):
        branch = re.sub(r"^(refs/heads/|(refs/remotes/)?origin/)", "", ref)
        return "" if branch.startswith(("refs/", "tags/")) else branch
    return None


def _mark_fork_branch(branch: str | None, *, target_branch: str | None) -> str | None:
    """Return `branch`, prefixed with "fork:" if it equals `target_branch`.

    A request to merge `main` into `main` comes from a fork, and must not change the baseline.
    """
    return f"fork:{branch}" if branch and branch == target_branch else branch


def is_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


def _read_git_revision(directory: Path, prefix: str) -> tuple[str, str]:
    command = ["git", "rev-parse", "HEAD", "--symbolic-full-name", "HEAD"]
    try:
        result = subprocess.run(command, cwd=directory, capture_output=True, check=True, timeout=5)
    except OSError, subprocess.SubprocessError:
        return "", ""
    commit, _, ref = result.stdout.decode(errors="replace").strip().partition("\n")
    branch = _parse_branch_name(ref)
    return branch and prefix + branch, commit


def _parse_branch_name(ref: str) -> str:
    return ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else ""


def find_file(reference: str) -> Path | None:
    return path if (path := Path(reference)).is_file() else None


def open_database() -> None:
    """Open the local database, for a command on runs or policies."""
    check_server_unset()
    boot.initialize_installation()


def check_server_unset() -> None:
    """Raise InvalidInputError if EVALWORKS_SERVER is set and the command has no --server option."""
    context = click.get_current_context()
    if os.environ.get("EVALWORKS_SERVER") and "server" not in context.params:
        raise InvalidInputError(
            f"EVALWORKS_SERVER is set, but `{context.command_path}` works only on this machine's "
            "database. Use the server's dashboard or API, or unset the variable.",
            code="local_only",
        )


def get_local_run(reference: str) -> Run:
    open_database()
    return get_refreshed_run(reference)


@dataclass(frozen=True)
class RunArguments:
    """The arguments of `evalworks run`, for a local or a remote run."""

    suite: str
    target: str | None = None
    outputs_file: Path | None = None
    judge: str | None = None
    samples: int | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    failed_in: str | None = None
    limit: int | None = None
    update_policy: bool = False
    baseline: str | None = None
    run_metadata: RunMetadataOptions = field(default_factory=RunMetadataOptions)

    def __post_init__(self) -> None:
        if self.outputs_file and (self.target or not self.file):
            raise InvalidInputError(
                "--outputs needs a suite file, and cannot be combined with --target.",
                code="mutually_exclusive",
            )

    @property
    def file(self) -> Path | None:
        return find_file(self.suite)

    @property
    def has_local_target(self) -> bool:
        """Whether --target is a URL or a function, or is resolved in a suite file."""
        if self.target is None:
            return False
        return bool(self.file) or "model" not in parse_target_flag(self.target)

    def build_overrides(self, options: Options, *, is_remote: bool = False) -> RunOverrides:
        file = self.file and self.file.resolve()
        is_model = self.target and "/" in self.target and "model" in parse_target_flag(self.target)
        fields = {
            "model": self.target if is_model else None,
            "target": None if is_model or self.has_local_target else self.target,
            "judge": self.judge,
            "samples": self.samples,
            "metadata": self.metadata,
            "limit": self.limit and min(self.limit, MAX_CASES),
            "options": options,
            **self.run_metadata.resolve_fields(file, is_remote=is_remote),
        }
        return validate_model(RunOverrides, fields)

    def build_inputs(self, variant: int | None, failed_in: Run | None = None) -> LocalInputs:
        return LocalInputs(
            target=self.target if self.has_local_target else None,
            variant=variant,
            outputs=self.outputs_file,
            failed_in=failed_in,
            baseline=self.baseline,
            update_policy=self.update_policy,
        )

    def find_variant_index(self, variants: Sequence[TargetVariant]) -> int | None:
        """Return the index in `variants` that --target names, or None without --target."""
        names = [variant.name for variant in variants]
        if self.target is None:
            return None
        if self.target not in names:
            hint = (
                suggest_closest(self.target, names)
                or f" It has: {', '.join(map(format_quoted, names))}."
            )
            quoted_name = format_quoted(self.target)
            raise InvalidInputError(
                f"--target: None of the file's targets is named {quoted_name}.{hint}",
                code="target_not_found",
            )
        return names.index(self.target)


@dataclass(frozen=True)
class ServerOptions:
    url: str
    token: str = field(repr=False)


def add_server_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add --server and --token to a command, and pass them as `server` (None for a local run)."""

    @click.option(
        "--server",
        metavar="URL",
        envvar="EVALWORKS_SERVER",
        help="Use this team server and no local database. Default: EVALWORKS_SERVER.",
    )
    @click.option(
        "--token",
        metavar="T",
        envvar="EVALWORKS_TOKEN",
        help="For the server. Default: EVALWORKS_TOKEN.",
    )
    @wraps(function)
    def wrapper(server: str | None, token: str | None, **arguments: Any) -> Any:
        token_source = click.get_current_context().get_parameter_source("token")
        if not server and token_source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError("--token needs --server.")
        options = ServerOptions(server.strip(), (token or "").strip()) if server else None
        return function(server=options, **arguments)

    return wrapper


_EXECUTION_FLAGS = {
    "concurrency": (
        "N",
        click.IntRange(1, 1024),
        "Calls in flight to each model or endpoint. Default: 8.",
    ),
    "retries": ("N", click.IntRange(0, 20), "Extra attempts. Default: 2 for models, else 0."),
    "retry_backoff": (
        "S",
        click.FloatRange(0, 600),
        "The first wait, which doubles. Default: 0.5.",
    ),
    "timeout_seconds": (
        "S",
        click.FloatRange(0, 86_400, min_open=True),
        "For each attempt. Default: 120 for models, 30 for HTTP, none for Python.",
    ),
    "max_cost_usd": (
        "USD",
        click.FloatRange(0, 1_000_000),
        "Stop, resumably, once the target and the judges have cost this.",
    ),
}


@dataclass(frozen=True)
class ExecutionFlags:
    # The options that flags set.
    changes: dict[str, Any]
    verbose: bool

    def build_options(self, base: dict[str, Any] | None = None) -> Options:
        return validate_model(Options, {**(base or {}), **self.changes})


def add_execution_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Add the execution flags to a command, and pass them to it as `execution`."""

    @wraps(function)
    def wrapper(verbose: bool, reuse: bool, **arguments: Any) -> Any:
        flags = {name: arguments.pop(name) for name in _EXECUTION_FLAGS} | {"reuse": reuse or None}
        changes = {name: value for name, value in flags.items() if value is not None}
        return function(execution=ExecutionFlags(changes, verbose), **arguments)

    help = "Print provider and exception messages, with keys masked."
    decorated = click.option("--verbose", "-v", is_flag=True, help=help)(wrapper)
    help = "Reuse identical model and judge calls from earlier runs."
    decorated = click.option("--reuse", is_flag=True, help=help)(decorated)
    for name, (metavar, value_type, help) in reversed(_EXECUTION_FLAGS.items()):
        flag = "--" + name.removesuffix("_usd").replace("_", "-")
        decorated = click.option(flag, name, metavar=metavar, type=value_type, help=help)(decorated)
    return decorated
