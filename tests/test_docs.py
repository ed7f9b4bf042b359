"""The manual's examples run, and its links resolve."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.reference import DOCS_DIRECTORY, render_pages
from tests.support.runs import build_policy, build_recorded_suite
from tests.support.servers import build_completion

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.md")])
REGISTER_AND_RUN = """
from engine.providers.vendors import VENDORS
from policies.rules import RULES
RULES.append(ScoredCases)
VENDORS["inhouse"] = InHouse()
import evals_project.__main__
"""


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_file_and_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    packages = "|".join(path.parent.name for path in ROOT.glob("*/__init__.py"))
    paths = re.findall(rf"`((?:{packages})/[a-z_/]*(?:\.py|/))`", page.read_text())

    # The API's paths, such as `runs/`, are also the names of packages.
    assert [path for path in paths if page.name != "api.md" and not (ROOT / path).exists()] == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = [page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")]

    assert [path for path in paths if path not in readme] == []


def test_generated_pages_are_current():
    stale_pages = [
        name for name, text in render_pages().items() if (DOCS_DIRECTORY / name).read_text() != text
    ]

    assert not stale_pages, "Run: python -m tests.reference"


@pytest.mark.parametrize("page", ["tutorial.md", "guides/rag.md", "guides/agent.md"])
def test_walkthrough_runs_as_written(page, evalworks):
    """Save each block that starts with a file name, and check each command's exit code."""
    exit_codes = []
    for language, text in re.findall(
        r"```(\w+)\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL
    ):
        if language != "sh":
            path = evalworks.directory / text.partition("\n")[0].removeprefix("# ")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            continue
        # The browser tests cover `serve`, which does not exit.
        for arguments, exit_code in re.findall(
            r"(?m)^evalworks (?!serve)(.*?)(?: +# exit (\d))?$", text
        ):
            exit_codes.append(int(exit_code or 0))
            evalworks(*shlex.split(arguments), exit_code=exit_codes[-1])

    assert 1 in exit_codes


def test_readme_suite_runs_against_model(evalworks, suite_file, http_server):
    async def return_paris(request):
        return build_completion("Paris.")

    [suite] = find_code_blocks("README.md", "yaml")
    suite_file(suite.replace("http://127.0.0.1:8080", http_server(return_paris)), "suite.yaml")

    output = evalworks("run", "suite.yaml", exit_code=1).stdout

    assert 'The answer does not contain "Tokyo"' in output


def test_one_class_adds_assertion_rule_or_provider(evalworks, suite_file, mock_provider):
    rules = build_policy({"type": "scored_cases", "minimum": 2}) | {"schema_version": 2}
    assertions = [{"type": "max_lines", "limit": 1}]
    suite = build_recorded_suite(
        {}, {}, target={"model": "inhouse/m"}, assertions=assertions, policy=rules
    )
    classes = [
        *find_code_blocks("docs/architecture.md", "python"),
        *find_code_blocks("CONTRIBUTING.md", "python"),
    ]
    script = "\n".join([*classes, REGISTER_AND_RUN])
    env = evalworks.env | {"INHOUSE_BASE_URL": mock_provider.url, "INHOUSE_API_KEY": "dummy-key"}

    command = [sys.executable, "-c", script, "run", suite_file(suite)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "Scored cases" in result.stdout
