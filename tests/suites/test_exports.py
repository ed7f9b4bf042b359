import json

import pytest

from policies.services import create_policy_version
from runs.models import Run
from runs.plans import apply_server_defaults
from runs.preflight.drafts import open_draft
from suites.exports import list_required_variables
from suites.files.writers import EXPORT_FORMATS
from suites.models import RegisteredProvider
from suites.services.cases import save_case
from suites.services.registry import save_provider
from suites.services.suites import create_suite
from tests.support.runs import build_pass_rate_policy
from tests.support.suites import build_suite_url, create_stored_suite, get_stored_cases

API_KEY = "sk-dummy-1234567890"
SPECIAL_CHARACTERS = 'No\r\n007 \x85\u2028\x01 😀 "\\ {{other}} ${HOME}'


def test_exported_suite_runs_with_same_cases_plan_and_policy(evalworks, as_viewer, mock_provider):
    for name in ("local", "unused"):
        save_provider(
            provider=RegisteredProvider(name=name),
            settings={"base_url": mock_provider.url},
            key=API_KEY,
        )
    suite = create_suite(settings={"name": "Bot ü/1", "target": {"model": "local/m"}})
    assertions = [{"type": "contains", "value": "{{input}}"}]
    save_case(suite=suite, raw_case={"id": "1.10", "input": "hi", "assertions": assertions})
    save_case(
        suite=suite,
        raw_case={"input": "x", "vars": {"v": SPECIAL_CHARACTERS}, "metadata": {"n": 0.5}},
    )
    create_policy_version(suite=suite, definition=build_pass_rate_policy(0.9))
    create_policy_version(suite=suite, definition=build_pass_rate_policy(0.5))

    response = as_viewer.get(build_suite_url("download", suite))
    text = response.getvalue().decode()
    (evalworks.directory / "got.json").write_text(text.replace("Bot ü/1", "copy"), newline="")
    report = evalworks.get_report("run", "got.json", env={"PROVIDER_LOCAL_KEY": API_KEY})

    assert response.streaming and "bot-u1.json" in response["Content-Disposition"]
    assert API_KEY not in text and RegisteredProvider.objects.first().encrypted_key not in text
    assert list(json.loads(text)["providers"]) == ["local"]
    assert report["quality_policy"]["definition"] == build_pass_rate_policy(0.5)
    imported_suite = Run.objects.get().suite
    assert (imported_suite.name, imported_suite.plan["target"]) == ("copy", suite.plan["target"])
    assert get_stored_cases(imported_suite) == get_stored_cases(suite)


def test_export_includes_provider_used_only_by_case_judge(as_viewer):
    RegisteredProvider.objects.create(name="own", settings={"kind": "anthropic"})
    assertion = {"type": "llm_judge", "criteria": "Kind", "judge": "own/m"}
    suite = create_stored_suite({"id": "a", "output": "x", "assertions": [assertion]})

    exported_suite = json.loads(as_viewer.get(build_suite_url("download", suite)).getvalue())

    assert exported_suite["providers"] == {"own": {"kind": "anthropic"}}


def test_export_masks_provider_headers_and_lists_their_variables(as_viewer):
    settings = {"kind": "vertex", "headers": {"X-Team": "hush", "X-Token": "${TOKEN}"}}
    RegisteredProvider.objects.create(name="own", settings=settings)
    suite = create_suite(settings={"name": "Bot", "target": {"model": "own/m"}})
    plan = apply_server_defaults(suite.plan)

    exported_suite = json.loads(as_viewer.get(build_suite_url("download", suite)).getvalue())
    variables = list_required_variables(suite=suite, plan=plan, called_assertions=[])

    assert exported_suite["providers"]["own"]["headers"]["X-Team"] == "${PROVIDER_OWN_X_TEAM}"
    assert variables == ["GOOGLE_CLOUD_PROJECT", "PROVIDER_OWN_X_TEAM", "TOKEN"]


def test_cases_download_as_csv_and_jsonl(as_viewer):
    suite = create_stored_suite("a", "b")

    def download_cases(format):
        return (
            as_viewer.get(build_suite_url("download", suite, cases=format))
            .getvalue()
            .decode("utf-8-sig")
        )

    assert download_cases("csv").splitlines() == ["id,input", "a,a", "b,b"]
    assert [json.loads(line) for line in download_cases("jsonl").splitlines()] == get_stored_cases(
        suite
    )
    assert (
        ", ".join(EXPORT_FORMATS)
        in as_viewer.get(build_suite_url("download", suite, cases="x"), follow=True).text
    )


@pytest.mark.parametrize(
    "target",
    [
        {"url": f"https://app.test?pass={API_KEY}", "headers": {"X-Odd": API_KEY}},
        {"model": "a/b", "params": {"api_key": API_KEY}},
    ],
)
def test_literal_credential_is_masked_and_export_still_loads(as_viewer, tmp_path, target):
    # Simulate data from an earlier release: the loader rejects files with credentials.
    suite = create_stored_suite("a", target={"model": "a/b"})
    suite.plan["target"] = target
    suite.save(update_fields=["plan"])
    content = as_viewer.get(build_suite_url("download", suite)).getvalue()
    (path := tmp_path / "suite.json").write_bytes(content)

    assert API_KEY.encode() not in content
    with open_draft(path) as draft:
        assert draft.cases.count == 1
