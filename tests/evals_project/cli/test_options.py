import pytest

from evals_project.cli.options import RunMetadataOptions

GITHUB_VARIABLES = ("GITHUB_SHA", "GITHUB_HEAD_REF", "GITHUB_BASE_REF")
GITLAB_VARIABLES = (
    "CI_COMMIT_SHA",
    *(f"CI_MERGE_REQUEST_{end}_BRANCH_NAME" for end in ("SOURCE", "TARGET")),
)


@pytest.mark.parametrize("variables", [GITHUB_VARIABLES, GITLAB_VARIABLES])
@pytest.mark.parametrize(("source", "recorded"), [("topic", "topic"), ("main", "fork:main")])
def test_fork_main_branch_is_prefixed(monkeypatch, variables, source, recorded):
    monkeypatch.delenv("GITHUB_SHA", raising=False)
    for name, value in zip(variables, ("abc", source, "main"), strict=True):
        monkeypatch.setenv(name, value)

    assert RunMetadataOptions().resolve_fields(None)["branch"] == recorded
