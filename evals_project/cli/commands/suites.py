"""Commands for suite files: `init`, `probe`, `import` and `schema`."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any
lazy import asyncio

import click

from engine.core.exceptions import ApplicationError, ExitCode, InvalidInputError, Problem
from engine.core.text import format_count, format_quoted, to_text, truncate_text
from evals_project import boot
from evals_project.cli.console import print_log, print_message
from evals_project.cli.options import find_file, parse_key_values
lazy from engine.core.answers import get_reply_text
lazy from engine.core.settings import Options
lazy from engine.core.spec import validate_model
lazy from engine.plan import Case, Plan, PlanSession
lazy from engine.targets import parse_target_flag
lazy from policies.validators import build_policy_schema, find_policy_problems
lazy from runs.plans import apply_server_defaults, merge_mappings, resolve_plan
lazy from runs.preflight.probes import ConnectionTestResult, build_probe_case, probe_target
lazy from suites.converters.services import (
    ConversionResult,
    convert_files,
    dump_yaml,
    write_conversion,
)
lazy from suites.schema import build_suite_schema
lazy from suites.suite_file import load_suite, read_policy
lazy from suites.target_matrix import MultipleTargetsError

_SUITE_SUFFIXES = (".yaml", ".yml", ".json")


@click.command("init")
@click.argument("file", default="suite.yaml", type=click.Path(path_type=Path))
def init_suite(file: Path) -> None:
    """Write a starter suite (suite.yaml by default), and its JSON Schema for editors."""
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise InvalidInputError(
            f"{file}: The file name must end in .yaml or .yml.", code="unknown_extension"
        )
    if file.exists():
        raise InvalidInputError(f"{file} already exists. Choose another name.", code="file_exists")
    starter = files("evals_project").joinpath("starter.yaml").read_text("utf-8")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(starter, "utf-8")
    file.with_name("suite.schema.json").write_text(render_schema("suite"), "utf-8")
    click.echo(f"Wrote {file} and suite.schema.json. Next: evalworks run {file}")


@click.command("probe")
@click.argument("source", metavar="URL|MODEL|SUITE_FILE")
@click.option(
    "--input",
    "question",
    help="The input to send. Default: a suite's first case, or a short prompt.",
)
@click.option("-X", "--method", help="The HTTP method. Default: POST.")
@click.option(
    "-H",
    "--header",
    "headers",
    multiple=True,
    metavar="'NAME: VALUE'",
    help="Send this header. Write ${NAME} for a credential. Repeatable.",
)
@click.option(
    "-d", "--body", metavar="JSON", help="""The body, such as '{"message": "{{input}}"}'."""
)
@click.option(
    "--query",
    "parameters",
    multiple=True,
    metavar="KEY=VALUE",
    help="Send this query parameter, such as 'q={{input}}'. Repeatable.",
)
@click.option("--timeout", type=float, metavar="SECONDS", help="The timeout of each call.")
@click.option("--target", "target_name", metavar="NAME", help="One of a suite file's `targets`.")
def probe_connection(
    source: str,
    question: str | None,
    method: str | None,
    headers: Sequence[str],
    body: str | None,
    parameters: Sequence[str],
    timeout: float | None,
    target_name: str | None,
) -> None:
    """Call an application or a model, and print the `target` block that reads its reply.

    \b
    The block goes to standard output, and the reply to standard error:
      evalworks probe http://127.0.0.1:8000/chat >> suite.yaml

    It makes one call. If the application rejects the default body, it makes up to five more to
    find one that is accepted. Nothing is stored. Exits 3 if no answer could be read.
    """
    boot.initialize_installation()
    options = validate_model(Options, {"retries": 0, "timeout_seconds": timeout})
    flags = {
        "method": method and method.upper(),
        "headers": _parse_headers(headers),
        "query": parse_key_values("--query", parameters),
        "body": body,
    }
    overrides = {key: value for key, value in flags.items() if value}
    file = None if "://" in source else find_file(source)
    if file:
        plan, case = _load_probed_suite(file, overrides, target_name)
    elif source.lower().endswith(_SUITE_SUFFIXES) and "://" not in source:
        raise InvalidInputError(f"{source}: There is no such file.", code="file_not_found")
    else:
        plan = resolve_plan({"target": _override_target(parse_target_flag(source), overrides)})
        case = build_probe_case(plan)
    if question is not None:
        case = build_probe_case(plan, question)
    directory = (file.parent if file else Path()).resolve()
    result = probe_target(plan, case, options, is_new=not file, directory=directory, log=print_log)
    _print_probe_result(result)
    if result.target is None:
        raise click.exceptions.Exit(ExitCode.UNAVAILABLE)
    if file and result.changes:
        print_message(f"Replace the target in {file} with this block.")
    elif file:
        print_message(f"The target works as it is. Next: evalworks run {file}")
    else:
        print_message("Add this block to a suite file (`evalworks init` writes one), and run it.")
    # The block may be appended to a file that has no final newline.
    click.echo("\n" + dump_yaml({"target": result.target}), nl=False)


def _parse_headers(texts: Sequence[str]) -> dict[str, str]:
    if not all(":" in text for text in texts):
        # The text is not quoted, because it may be a credential.
        raise InvalidInputError("--header: Write 'NAME: VALUE'.", code="invalid_header")
    pairs = (text.split(":", 1) for text in texts)
    return {name.strip(): value.strip() for name, value in pairs}


def _override_target(target: Any, overrides: dict[str, Any]) -> Any:
    if not overrides:
        return target
    if not (isinstance(target, dict) and "url" in target):
        raise InvalidInputError(
            "--method, --header, --body and --query need an HTTP target.", code="not_http_target"
        )
    merged = {
        key: merge_mappings(target.get(key), overrides[key])
        for key in ("headers", "query")
        if key in overrides
    }
    return target | overrides | merged


def _load_probed_suite(
    file: Path, overrides: dict[str, Any], target_name: str | None
) -> tuple[Plan, Case]:
    """Return the plan of `file` with `overrides` applied to its target, and its first case."""

    def apply_flags(raw_suite: dict[str, Any]) -> dict[str, Any]:
        if raw_suite.get("target") is None:
            raise InvalidInputError(
                f"{file} has no target. Probe a URL or a model instead.", code="target_required"
            )
        target = _override_target(raw_suite["target"], overrides)
        return apply_server_defaults(raw_suite | {"target": target})

    load_variant = partial(
        load_suite, file, check_policy=find_policy_problems, apply_overrides=apply_flags
    )
    try:
        suite = load_variant()
    except MultipleTargetsError as error:
        names = [variant.name for variant in error.variants]
        if target_name not in names:
            raise InvalidInputError(
                f"--target: Choose one of {', '.join(map(format_quoted, names))}.",
                code="target_not_found",
            ) from None
        suite = load_variant(variant_index=names.index(target_name))
    with suite.cases as cases:
        case = Case.model_validate_json(next(cases.iter_batches())[0].body)
        # A probe stores nothing, so the images are read while the spool is open.
        session = PlanSession(suite.plan, Options(), image_loader=cases.images.load_image)
        return suite.plan, asyncio.run(session.load_case_images(case))


def _print_probe_result(result: ConnectionTestResult) -> None:
    def print_section(title: str, lines: Iterable[str]) -> None:
        print_message(title)
        for line in lines:
            print_message(f"  {line}")

    if result.calls:
        print_section(f"Made {format_count(len(result.calls), 'call')}:", map(str, result.calls))
    if reply := result.reply:
        title = f"Reply (HTTP {reply.status}, {reply.content_type}):"
        print_section(title, filter(None, reply.text.splitlines()))
    if answer := result.answer:
        timing = "" if answer.latency_ms is None else f" ({answer.latency_ms:,.0f} ms)"
        print_section(f"Answer{timing}:", truncate_text(get_reply_text(answer), 2000).splitlines())
    if result.passages is not None:
        lines = (truncate_text(passage.text, 200) for passage in result.passages[:10])
        print_section(f"Context ({format_count(len(result.passages), 'passage')}):", lines)
    if result.tool_calls is not None:
        lines = (
            truncate_text(f"{call['name']} {to_text(call['arguments'])}", 200)
            for call in result.tool_calls[:10]
        )
        print_section(f"Tool calls ({len(result.tool_calls)}):", lines)
    if result.alternatives:
        lines = (
            f"response: {to_text(alternative.response)} reads {format_quoted(alternative.text)}"
            for alternative in result.alternatives
        )
        print_section("The reply is ambiguous. Alternatives:", lines)
    if result.error and result.target is None:
        print_message(f"Error: {result.error.message}")
    for note in result.notes:
        print_message(f"Note: {note}")


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="The file to write, which must not exist. Default: evalworks-suite.yaml, "
    "evalworks-policy.yaml or evalworks-assertions.yaml.",
)
def import_suite(files: Sequence[Path], out: Path | None) -> None:
    """Convert promptfoo, agentic-evals or Aludel files to one suite.

    Anything that cannot be converted is reported with its line number, and is kept in the suite as
    unavailable.
    """
    boot.configure_django()
    converted = convert_files(paths=files)
    out = out or Path(f"evalworks-{converted.kind}.yaml")
    write_conversion(converted=converted, path=out)
    for note in converted.notes:
        print_message(f"Warning: {note}")
    try:
        _validate_converted_file(converted, out)
    except ApplicationError as error:
        summary = Problem(
            f"Wrote {out}, which needs the changes above before it can be used.",
            code="conversion_incomplete",
        )
        raise InvalidInputError([*error.problems, summary]) from None
    if converted.kind != "suite":
        click.echo(f"Wrote {out}. Reference it under `{converted.kind}` in a suite file.")
    elif converted.has_answer_source:
        click.echo(f"Wrote {out}. Next: evalworks run {out}")
    else:
        click.echo(f"Wrote {out}. Next: evalworks run {out} --target MODEL|URL|FUNCTION")


def _validate_converted_file(converted: ConversionResult, path: Path) -> None:
    if converted.kind == "suite":
        for variant in range(len(converted.parts.get("targets", ()))) or [None]:
            load_suite(path, check_policy=find_policy_problems, variant_index=variant).cases.close()
    elif converted.kind == "policy":
        read_policy(path, find_policy_problems)


@click.command("schema")
@click.argument("kind", default="suite", type=click.Choice(["suite", "policy", "report"]))
def print_schema(kind: str) -> None:
    """Print the JSON Schema of a suite file, a policy or a JSON report."""
    click.echo(render_schema(kind), nl=False)


def render_schema(kind: str) -> str:
    if kind == "report":
        return files("runs.reports").joinpath("report.schema.json").read_text("utf-8")
    schema = build_suite_schema(build_policy_schema()) if kind == "suite" else build_policy_schema()
    return json.dumps(schema, indent=2) + "\n"
