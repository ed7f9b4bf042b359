import json

import pytest

from engine.core.exceptions import InvalidInputError
from engine.providers.routing import is_responses_model
from evals_project.cli.options import RunArguments
from evals_project.cli.remote import runs
from runs.preflight.overrides import RunOverrides

SUITE = {
    "name": "api",
    "target": {"model": "openai/m"},
    "cases": [{"input": "Hello", "assertions": [{"type": "contains", "value": "Hi"}]}],
}


def test_resumed_run_keeps_the_api_that_it_started_with(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    path = tmp_path / "suite.json"
    arguments = RunArguments(str(path), None, None)

    def write_suite(api):
        path.write_text(json.dumps(SUITE | {"providers": {"openai": {"api": api}} if api else {}}))

    def compute_fingerprint(api, **options):
        write_suite(api)
        file, *_ = runs._load_suite_file(arguments, RunOverrides())
        with file.cases:
            return runs._compute_fingerprint(file, **options)

    # Earlier versions had only Chat Completions.
    for assume_chat in (True, False):
        fingerprint = compute_fingerprint(None, assume_chat=assume_chat)
        file = runs._load_matching_file(arguments, fingerprint, "run")
        with file.cases:
            assert is_responses_model("openai/m", file.plan.providers) is not assume_chat
    fingerprint = compute_fingerprint("chat")
    write_suite("responses")
    with pytest.raises(InvalidInputError) as caught:
        runs._load_matching_file(arguments, fingerprint, "run")

    assert caught.value.code == "fingerprint_mismatch"
