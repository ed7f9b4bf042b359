"""The endpoints for suites and their cases, assertions and prompts."""

import json

import pytest

from suites.models import Suite
from tests.support.api import MultipartForm, get_problems
from tests.support.api_resources import fetch_all_pages, post_suite
from tests.support.runs import build_pass_rate_policy, build_recorded_suite

PYTHON_ASSERTION = {"type": "python", "function": "checks:check"}
MODEL_TARGET = {"model": "openai/small", "prompt": "Say: {{input}}"}


def test_created_suite_is_found_by_id_or_name(editor):
    created = post_suite(
        editor, "yes", "no", policy=build_pass_rate_policy(0.5), target=MODEL_TARGET
    )

    assert (created["case_count"], created["policy_version"], created["target"]) == (
        2,
        1,
        MODEL_TARGET,
    )
    assert (
        editor.get(f"suites/{created['id']}/").json()
        == editor.get("suites/suite/").json()
        == created
    )


@pytest.mark.parametrize(
    ("invalid_fields", "field"),
    [
        ({"cases": [{"input": "a"}, {"input": "b", "latency_ms": -1}]}, "cases[1].latency_ms"),
        ({"assertions": [{"type": "contains"}]}, "assertions[0].value"),
        ({"assertions": [PYTHON_ASSERTION]}, "assertions[0]"),
        ({"cases": [{"input": "a", "assertions": [PYTHON_ASSERTION]}]}, "cases[0].assertions"),
        ({"target": {"python": "app:answer"}}, "target"),
        ({"target": {"url": "http://127.0.0.1:1/"}}, "target.url"),
        ({"providers": {"mine": {"api_key_env": "HOME"}}}, "providers"),
        ({"policy": build_pass_rate_policy(2)}, "policy.rules[0].minimum"),
        ({"sampling": {"samples": 99}}, "sampling.samples"),
    ],
)
def test_invalid_suite_reports_field_and_stores_nothing(admin, invalid_fields, field):
    assert field in get_problems(
        admin.post("suites/", build_recorded_suite("yes") | invalid_fields, 400)
    )
    assert not Suite.objects.exists()


def test_editor_cannot_set_target_url(editor):
    editor.post("suites/", {"name": "a", "target": {"url": "http://127.0.0.1:1/"}}, 403)


def test_patch_keeps_omitted_fields(editor):
    post_suite(editor, "yes", minimum_score=50, description="Mine")

    changed = editor.patch("suites/suite/", {"minimum_score": None, "archived": True}, 200).json()

    assert (changed["minimum_score"], changed["description"]) == (None, "Mine")
    assert (
        fetch_all_pages(editor, "suites/"),
        len(fetch_all_pages(editor, "suites/", archived=True)),
    ) == ([], 1)
    editor.post("suites/suite/cases/", {"input": "a"}, 400)


def test_one_case_is_added_replaced_and_deleted(editor):
    post_suite(editor)
    path = "suites/suite/cases/a/b/"

    editor.post("suites/suite/cases/", {"id": "a/b", "input": "q"}, 201)
    editor.put(path, {"input": "new"}, 200)

    assert editor.get(path).json() == {"id": "a/b", "input": "new"}
    editor.delete(path, expect=204)
    editor.get(path, expect=404)


def test_cases_are_updated_in_bulk_and_searched(editor):
    post_suite(editor, "yes", "no", "no")
    cases = [{"id": "c2", "output": "needle"}, {"id": "c4", "input": "needle", "output": "x"}]

    result = editor.post("suites/suite/bulk-cases/", {"cases": cases, "mode": "update"}, 200).json()

    assert (result["added"], result["updated"]) == (1, 1)
    matches = fetch_all_pages(editor, "suites/suite/cases/", q="needle", limit=1)
    assert [(case["id"], case["input"]) for case in matches] == [
        ("c2", "question 2"),
        ("c4", "needle"),
    ]


def test_page_of_long_cases_is_limited_by_size(editor):
    post_suite(editor, *["y" * 2_100_000] * 3)

    assert len(editor.get("suites/suite/cases/").json()["results"]) == 2
    assert len(fetch_all_pages(editor, "suites/suite/cases/")) == 3


def upload_csv(api, content, expected_status, **form):
    return api.post(
        "suites/suite/case-file/",
        MultipartForm.from_file("cases.csv", content, **form),
        expected_status,
    )


def test_csv_with_bom_and_crlf_is_uploaded_and_downloaded(editor):
    post_suite(editor)

    upload_csv(editor, b'\xef\xbb\xbfid,Ask\r\na,"x,\ny"\r\n,\r\n', 200, mapping='{"Ask": "input"}')

    lines = editor.get("suites/suite/case-file/?as=jsonl", expect=200).getvalue()
    assert json.loads(lines) == {"id": "a", "input": "x,\ny"}
    assert json.loads(editor.get("suites/suite/file/").getvalue())["cases"][0]["id"] == "a"


def test_upload_with_stale_etag_returns_412(editor):
    post_suite(editor)
    headers = {"If-Match": editor.get("suites/suite/cases/")["ETag"]}

    for status in (200, 412):
        form = MultipartForm.from_file("cases.csv", b"id,input\na,%d\n" % status, mode="replace")
        editor.post("suites/suite/case-file/", form, status, headers=headers)


def test_invalid_row_is_reported_with_line_number(editor):
    post_suite(editor)

    response = upload_csv(editor, b"id,input,latency_ms\na,q,1\nb,r,slow\n", 400)

    [problem] = response.json()["error"]["problems"]
    assert (problem["line"], problem["field"]) == (3, "latency_ms")


def test_assertion_names_match_result_names(editor):
    post_suite(editor, "yes")
    path = "suites/suite/assertions/"

    added = editor.post(path, {"type": "contains", "value": "b"}, 201).json()
    editor.put(f"{path}{added['name']}/", {"type": "contains", "value": "c"}, 200)
    editor.delete(f"{path}contains/", expect=204)

    [remaining] = fetch_all_pages(editor, path)
    assert (remaining["name"], remaining["definition"]["value"]) == ("contains_2", "c")


def test_earlier_prompt_version_can_be_reactivated(editor):
    post_suite(editor, target=MODEL_TARGET)
    first = next(
        version for version in fetch_all_pages(editor, "suites/suite/prompts/") if version["in_use"]
    )
    editor.post("suites/suite/prompts/", {"prompt": "New {{input}}"}, 201)
    assert editor.get("suites/suite/").json()["target"]["prompt"] == "New {{input}}"

    editor.post(f"suites/suite/prompts/{first['version']}/use/", expect=200)

    assert editor.get("suites/suite/").json()["target"] == MODEL_TARGET


def test_patch_merges_nested_settings(admin):
    limits = {"concurrency": 2, "requests_per_minute": 60}
    admin.post("providers/", {"name": "p", "base_url": "http://127.0.0.1:1", "limits": limits}, 201)
    target = {"model": "p/a", "params": {"temperature": 0}}
    path = f"suites/{post_suite(admin, target=target, review={'critical_findings': True})['id']}/"

    provider = admin.patch("providers/p/", {"limits": {"concurrency": 3}}, 200).json()
    other = admin.patch(path, {"target": {"model": "p/b"}}, 200).json()
    cleared = admin.patch(path, {"target": {"params": None}}, 200).json()

    assert provider["limits"] == limits | {"concurrency": 3}
    assert (other["target"]["params"], other["review"]) == (
        target["params"],
        {"critical_findings": True},
    )
    assert (cleared["target"]["model"], "params" in cleared["target"]) == ("p/b", False)


def test_identical_assertions_are_edited_independently(editor):
    assertion = {"type": "contains", "value": "a"}
    path = f"suites/{post_suite(editor, assertions=[assertion, assertion])['id']}/assertions/"

    editor.put(f"{path}contains_2/", assertion | {"value": "b"}, 200)

    assertions = editor.get(path).json()["results"]
    assert [entry["definition"]["value"] for entry in assertions] == ["a", "b"]
