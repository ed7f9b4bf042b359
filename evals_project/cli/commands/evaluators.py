"""Commands that test an evaluator: `check` and `calibrate`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import click

from engine.core.exceptions import ExitCode, InvalidInputError
from evals_project import boot
from evals_project.cli.options import EXISTING_FILE
lazy from common.fields import to_json
lazy from review.calibration.files import compute_file_agreement
lazy from runs.preflight.probes import try_assertion
lazy from suites.files.documents import parse_document

_METRIC_DESCRIPTIONS = {
    "spearman": "rank correlation between judge and human ratings",
    "bias": "mean judge rating minus mean human rating",
    "kappa": "agreement beyond chance: 1 is perfect and 0 is chance",
    "human_alpha": "agreement among the human raters",
}


@click.command("calibrate")
@click.argument("file", type=EXISTING_FILE)
@click.option(
    "--format", "output_format", type=click.Choice(["console", "json"]), default="console"
)
def calibrate_judge(file: Path, output_format: str) -> None:
    """Measure a judge's agreement with human ratings.

    FILE has rows of {human: [ratings], judge}, each from 1 to 5.
    """
    boot.configure_django()
    metrics = asdict(compute_file_agreement(file))
    if output_format == "json":
        click.echo(json.dumps(metrics))
        return
    click.echo(f"{'rows':12}{metrics['rows']:>13,}")
    for name, description in _METRIC_DESCRIPTIONS.items():
        value = "not measured" if metrics[name] is None else f"{metrics[name]:.3f}"
        click.echo(f"{name:12}{value:>13}  {description}")


@click.command("check")
def check_assertion() -> None:
    """Score one output with one assertion, and print the result as JSON. Nothing is stored.

    \b
    Pass both as JSON on standard input:
      {"assertion": {"type": "contains", "value": "yes"}, "case": {"output": "yes"}}

    Exits 0 if it passed, 1 if it failed and 3 if it could not be scored.
    """
    boot.initialize_installation()
    document = parse_document(sys.stdin.buffer.read().decode(errors="replace"), "input.json").value
    required_keys = ("assertion", "case")
    if not isinstance(document, dict) or not all(
        isinstance(document.get(key), dict) for key in required_keys
    ):
        raise InvalidInputError(
            'Standard input must be a JSON object with the keys "assertion" and "case".',
            code="required",
        )
    probe = try_assertion(assertion=document["assertion"], case=document["case"])
    click.echo(to_json({"result": probe.result, "findings": probe.grade.findings}).encode())
    if not probe.result["passed"]:
        is_scored = probe.result["score"] is not None
        raise click.exceptions.Exit(ExitCode.FAILED if is_scored else ExitCode.UNAVAILABLE)
