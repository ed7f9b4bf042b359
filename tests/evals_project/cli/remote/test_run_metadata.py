"""A run's branch, commit and labels."""

import subprocess

import pytest

from engine.core.exceptions import InvalidInputError
from evals_project.cli.options import RunMetadataOptions
from runs.models import Run
from tests.support.runs import build_recorded_suite

pytestmark = pytest.mark.usefixtures("no_ci")
JENKINS = {"JENKINS_URL": "http://127.0.0.1/", "GIT_COMMIT": "abc"}
JENKINS_REQUEST = JENKINS | {"BRANCH_NAME": "PR-24", "GIT_BRANCH": "PR-24", "CHANGE_TARGET": "main"}


@pytest.fixture
def git(tmp_path):
    def run_git(*arguments):
        identity_flags = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(
            ["git", *identity_flags, *arguments], cwd=tmp_path, text=True
        ).strip()

    run_git("init", "-q", "-b", "feature/x")
    run_git("commit", "-q", "--allow-empty", "-m", "First")
    return run_git


@pytest.mark.parametrize(
    ("variables", "branch"),
    [
        ({"GITHUB_SHA": "abc", "GITHUB_REF": "refs/heads/a/b", "GITHUB_HEAD_REF": ""}, "a/b"),
        ({"GITHUB_SHA": "abc", "GITHUB_REF": "refs/pull/7/merge", "GITHUB_HEAD_REF": "fix"}, "fix"),
        ({"GITHUB_SHA": "abc", "GITHUB_REF": "refs/tags/main"}, ""),
        ({"CI_COMMIT_SHA": "abc", "CI_COMMIT_BRANCH": "main"}, "main"),
        ({"CI_COMMIT_SHA": "abc", "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": "fix"}, "fix"),
        (JENKINS | {"BRANCH_NAME": "a/b"}, "a/b"),
        (JENKINS | {"BRANCH_NAME": "main", "TAG_NAME": "main"}, ""),
        (JENKINS | {"GIT_BRANCH": "origin/a/b"}, "a/b"),
        (JENKINS | {"GIT_BRANCH": "refs/tags/main"}, ""),
        (JENKINS_REQUEST, "PR-24"),
        (JENKINS_REQUEST | {"CHANGE_BRANCH": "fix"}, "fix"),
        (JENKINS_REQUEST | {"CHANGE_BRANCH": "main"}, "fork:main"),
        (JENKINS_REQUEST | {"CHANGE_BRANCH": "release", "CHANGE_FORK": "alice"}, "fork:release"),
    ],
)
def test_ci_variables_take_precedence_over_git(git, tmp_path, monkeypatch, variables, branch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    metadata = RunMetadataOptions().resolve_fields(tmp_path / "suite.yaml")

    assert (metadata["branch"], metadata["commit"]) == (branch, "abc")


@pytest.mark.parametrize(
    ("variables", "branch"),
    [
        ({"JENKINS_HOME": "/jenkins", "BRANCH_NAME": "main"}, "main"),
        ({"JENKINS_HOME": "/jenkins"}, "feature/x"),
        ({"BRANCH_NAME": "main", "GIT_COMMIT": "abc"}, "feature/x"),
    ],
)
def test_git_supplies_what_jenkins_does_not(git, tmp_path, monkeypatch, variables, branch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    metadata = RunMetadataOptions().resolve_fields(tmp_path / "suite.yaml")

    assert (metadata["branch"], metadata["commit"]) == (branch, git("rev-parse", "HEAD"))


def test_only_ci_or_flag_sets_shared_branch_name(git, tmp_path, monkeypatch):
    def resolve_branch(**flags):
        return RunMetadataOptions(**flags).resolve_fields(tmp_path / "suite.yaml", is_remote=True)[
            "branch"
        ]

    assert (resolve_branch(), resolve_branch(branch="main")) == ("local:feature/x", "main")
    monkeypatch.setenv("CI", "true")
    assert resolve_branch() == "feature/x"


def test_detached_head_has_no_branch(git, tmp_path):
    git("switch", "-q", "--detach")

    metadata = RunMetadataOptions().resolve_fields(tmp_path / "suite.yaml")

    assert (metadata["branch"], metadata["commit"]) == ("", git("rev-parse", "HEAD"))


def test_commit_is_empty_without_git(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))

    assert RunMetadataOptions(branch="b").resolve_fields(None) == {
        "branch": "b",
        "commit": "",
        "labels": {},
    }


def test_overlong_commit_is_rejected():
    with pytest.raises(InvalidInputError, check=lambda error: error.problems[0].field == "commit"):
        RunMetadataOptions(branch="b", commit="c" * 65).resolve_fields(None)


def test_local_run_shows_metadata_in_report_and_page(git, evalworks, suite_file, as_viewer):
    report = evalworks.get_report(
        "run", suite_file(build_recorded_suite("yes")), "--label", "items=<b>=1"
    )

    assert (report["branch"], report["commit"]) == ("feature/x", git("rev-parse", "HEAD"))
    assert report["labels"] == {"items": "<b>=1"}
    page = as_viewer.get(f"/runs/{Run.objects.get().key}/setup/", follow=True).text
    assert "<dt>items</dt><dd>&lt;b&gt;=1</dd>" in page
