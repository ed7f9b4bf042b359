"""The endpoints for policy versions."""

from tests.support.api_resources import fetch_all_pages, post_suite
from tests.support.runs import build_pass_rate_policy


def test_policies_are_versioned_and_stale_draft_conflicts(editor):
    post_suite(editor)
    path = "suites/suite/policies/"
    editor.get(f"{path}latest/", expect=404)

    for rate in (0.5, 0.6):
        editor.post(path, {"definition": build_pass_rate_policy(rate)}, 201)
    editor.post(path, {"definition": build_pass_rate_policy(0.7), "based_on": 1}, 409)

    assert [version["version"] for version in fetch_all_pages(editor, path, limit=1)] == [2, 1]
    latest = editor.get(f"{path}latest/").json()
    assert (latest["definition"], latest["author"]) == (
        build_pass_rate_policy(0.6),
        editor.user.username,
    )


def test_validating_a_policy_lists_its_problems(editor):
    check = editor.post("policies/validate/", {"definition": build_pass_rate_policy(7)}, 200).json()

    assert (check["valid"], check["problems"][0]["field"]) == (False, "rules[0].minimum")
