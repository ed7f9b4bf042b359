"""Every example in the manual passes the product's own loader or argument parser."""

import json
import re
import shlex
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from textwrap import dedent, indent

import click
import pytest
import yaml
from click.exceptions import Exit, NoArgsIsHelpError
from jsonschema import Draft202012Validator
from openpyxl import Workbook

from api.serializers.base import ErrorReply
from engine.assertions import get_assertion_types
from engine.core.exceptions import InvalidInputError
from engine.core.settings import Options
from engine.core.spec import validate_model
from engine.plan import Plan, PlanSession
from engine.targets.http import HttpTarget
from evals_project.cli.app import evalworks
from evals_project.cli.commands.suites import render_schema
from evals_project.cli.console import ReportOutputs
from policies.validators import find_policy_problems
from suites.converters.outputs import RecordedOutput
from suites.files.documents import parse_document
from suites.suite_file import load_suite
from suites.target_matrix import expand_targets
from tests.support.images import PNG
from tests.support.runs import build_pass_rate_policy
from tests.test_docs import PAGES, ROOT

# The blocks that are not checked, by page and language, with the reason.
EXEMPT = {
    ("CONTRIBUTING.md", "python"): "test_docs.py runs them",
    ("docs/accounts.md", "nginx"): "another program's settings",
    ("docs/architecture.md", "python"): "test_docs.py runs it",
    ("docs/commands.md", "text"): "generated, and test_docs.py holds it current",
    ("docs/guides/agent.md", "python"): "test_docs.py runs it",
    ("docs/guides/rag.md", "python"): "test_docs.py runs it",
    ("docs/tutorial.md", "python"): "test_docs.py runs them",
    ("docs/interface.md", "django"): "the outline of a page that does not exist",
    ("docs/interface.md", "python"): "one line of a test for that page",
    ("docs/python.md", "python"): "test_client.py runs them",
    ("docs/targets.md", "python"): "the outlines of a user's own functions",
    ("docs/webhooks.md", "json"): "a message that is sent, which no loader reads",
}
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
POLICY_PREFIX = "policy:\n  schema_version: 2\n  rules:\n"
# The content of the files that examples reference, by extension or by full name.
FILE_CONTENTS = {
    ".txt": "Answer: {{input}}",
    ".csv": "input,expected\nHow many?,1\n",
    ".jsonl": '{"input": "How many?", "expected": "1"}',
    "assertions.json": '[{"type": "contains", "value": "1"}]',
    "policy.json": json.dumps(build_pass_rate_policy(1)),
}


def iter_examples():
    for page in PAGES:
        name, text = page.relative_to(ROOT).as_posix(), page.read_text()
        for match in CODE_BLOCK.finditer(text):
            line = text.count("\n", 0, match.start()) + 1
            yield name, line, match[1], dedent(match[2])


def parse_command(arguments):
    """Parse `arguments` as click does, without invoking the command."""
    command, context = evalworks, click.Context(evalworks)
    while isinstance(command, click.Group) and arguments and not arguments[0].startswith("-"):
        _, command, arguments = command.resolve_command(context, arguments)
    parameters = command.make_context("evalworks", arguments).params
    if "formats" in parameters:
        ReportOutputs.from_flags(parameters["formats"], parameters["paths"], "console")


def iter_commands(script):
    """Yield the arguments of each `evalworks` command in `script`."""
    for line in script.replace("\\\n", " ").splitlines():
        if "evalworks " not in line:
            continue
        lexer = shlex.shlex(line.replace('"$@"', ""), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for _, group in groupby(lexer, lambda token: token[:1] in set(";&|()<>")):
            tokens = [*group]
            for index, token in enumerate(tokens):
                previous = tokens[index - 1] if index else ""
                if Path(token).name == "evalworks" and re.fullmatch(r"|run|web|\w+=.*", previous):
                    yield tokens[index + 1 :]


def check_script(text):
    for arguments in iter_commands(text):
        parse_command(arguments)


def check_yaml(text):
    value = yaml.safe_load(text)
    if isinstance(value, list):
        is_assertion = value[0]["type"] in get_assertion_types()
        check_suite(("assertions:\n" if is_assertion else POLICY_PREFIX) + indent(text, "  "))
    elif "jobs" in value or "evals" in value:
        # A CI recipe, which the recipe tests run.
        check_script(re.sub(r"(?m)^ *- (run: )?", "", text))
    else:
        check_suite(text)


def check_suite(text):
    """Load `text` as a suite, adding any required keys that it omits."""
    names = set(re.findall(r"{{(\w+)}}", text)) - {"input", "expected", "context", "session_id"}
    case = {"input": "?", "expected": "1", "context": ["1"], "vars": dict.fromkeys(names, "1")}
    document = yaml.safe_load(text)
    defaults = {"name": "example", "cases": [case]}
    defaults |= {} if "targets" in document else {"target": {"model": "openai/model"}}
    added = {key: value for key, value in defaults.items() if key not in document}
    Path("suite.yaml").write_text(text + (yaml.safe_dump(added) if added else ""))
    for name in re.findall(r"[\w/-]+\.png\b|[\w-]+\.(?:txt|csv|jsonl?|xlsx)\b", text):
        write_file(name, document)
    for variant in range(len(expand_targets(parse_document(text, "suite.yaml").value)) or 1):
        file = load_suite(
            Path("suite.yaml"), check_policy=find_policy_problems, variant_index=variant
        )
        file.cases.close()
        # An unknown type of assertion is only a warning.
        assert not [str(warning) for warning in file.warnings if warning.path[-1:] == ("type",)]


def write_file(name, suite):
    if name.endswith(".xlsx"):
        book, columns = Workbook(), [*suite["cases"]["columns"]]
        book.active.title = suite["cases"].get("sheet", "Sheet")
        book.active.append(columns)
        book.active.append(["1"] * len(columns))
        book.save(name)
    elif name.endswith(".png"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(PNG)
    else:
        Path(name).write_text(FILE_CONTENTS.get(name) or FILE_CONTENTS[Path(name).suffix])


def check_json(text):
    value = json.loads(text)
    if "evaluator" in value:
        definitions = json.loads(render_schema("report"))["$defs"]
        Draft202012Validator({"$ref": "#/$defs/result", "$defs": definitions}).validate(value)
    elif "error" in value:
        ErrorReply.model_validate(value)
    elif "case_id" in value:
        validate_model(RecordedOutput, value)
    elif "output" in value:
        HttpTarget(url="http://127.0.0.1/").parse_answer(value, 0, PlanSession(Plan(), Options()))
    else:
        check_yaml(yaml.safe_dump(value))


CHECKS = {"sh": check_script, "yaml": check_yaml, "json": check_json}


@pytest.fixture(autouse=True)
def _empty_directory_without_path_checks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(click.Path, "convert", lambda self, value, *_: Path(value))


@pytest.mark.parametrize(
    ("language", "text"),
    [
        pytest.param(language, text, id=f"{page}:{line}")
        for page, line, language, text in iter_examples()
        if (page, language) not in EXEMPT
    ],
)
def test_code_block_is_valid(language, text):
    assert language in CHECKS, "Mark it as sh, yaml or json, or list it in EXEMPT with a reason."
    CHECKS[language](text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_inline_command_exists(page):
    for mention in re.findall(r"`(evalworks [^`]*)`", CODE_BLOCK.sub("", page.read_text())):
        # A sentence may name a command or a flag without its arguments.
        with suppress(click.MissingParameter, click.BadOptionUsage, NoArgsIsHelpError, Exit):
            check_script(" ".join(mention.split()).replace("|", "/"))


def test_every_exemption_matches_a_block():
    assert EXEMPT.keys() <= {(page, language) for page, _, language, _ in iter_examples()}


@pytest.mark.parametrize(
    ("language", "text"),
    [
        ("sh", "cd app && evalworks run suite.yaml --limits 5"),
        ("sh", "KEY=$(evalworks token make)"),
        ("sh", "docker compose exec web evalworks export latest \\\n  --format xlsx"),
        ("yaml", "jobs:\n  evals:\n    steps:\n      - run: evalworks run\n"),
        ("yaml", "assertions: [{type: contians, value: a}]\n"),
        ("yaml", "- {id: a, type: overall_pass_rate, minimum: 95}\n"),
        ("yaml", "providers: {local: {url: 'http://127.0.0.1/'}}\n"),
        ("json", '{"target": {"modle": "a/b"}}'),
    ],
)
def test_invalid_example_is_detected(language, text):
    with pytest.raises((click.UsageError, InvalidInputError, AssertionError)):
        CHECKS[language](text)
