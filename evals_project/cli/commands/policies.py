"""The `policy` commands."""

from pathlib import Path
from typing import Any

import click

from evals_project.cli.options import EXISTING_FILE, open_database
lazy from api.serializers.policies import serialize_policy
lazy from common.fields import to_json
lazy from policies.gate import evaluate_policy
lazy from policies.services import create_policy_version
lazy from policies.validators import find_policy_problems
lazy from runs.gates.evidence import build_run_evidence
lazy from runs.gates.services import load_run_aggregate
lazy from runs.services.runs import get_refreshed_run
lazy from suites.services.base import get_suite_by_name
lazy from suites.suite_file import read_policy


@click.group("policy")
def manage_policies() -> None:
    """Create, list and evaluate a suite's policy versions. Each command prints JSON."""


@manage_policies.command("create")
@click.argument("suite")
@click.argument("file", type=EXISTING_FILE)
@click.option("--note", default="", help="What changed, and why.")
def create_policy_from_file(suite: str, file: Path, note: str) -> None:
    """Store the policy in FILE as the suite's next version."""
    open_database()
    definition = read_policy(file, find_policy_problems)
    stored_suite = get_suite_by_name(suite)
    version = create_policy_version(suite=stored_suite, definition=definition, note=note)
    _print_json(serialize_policy(version))


@manage_policies.command("list")
@click.argument("suite")
def list_policies(suite: str) -> None:
    """List the suite's policy versions, the active version first."""
    open_database()
    versions = get_suite_by_name(suite).policies.select_related("author")
    _print_json([serialize_policy(version) for version in versions])


@manage_policies.command("evaluate")
@click.argument("run")
@click.argument("file", type=EXISTING_FILE)
def evaluate_policy_file(run: str, file: Path) -> None:
    """Evaluate the policy in FILE on a run. Guards do not apply, and the run does not change."""
    open_database()
    stored_run, definition = get_refreshed_run(run), read_policy(file, lambda _: [])
    evidence = build_run_evidence(stored_run, load_run_aggregate(stored_run), pair_on_demand=True)
    _print_json(evaluate_policy(definition, evidence))


def _print_json(value: Any) -> None:
    click.echo(to_json(value).encode())
