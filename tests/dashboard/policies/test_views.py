import json

import pytest
from django.urls import reverse

from policies.services import PolicyConflictError, create_policy_version
from policies.text import format_policy
from policies.validators import STARTER_POLICY
from suites.services.suites import archive_suite
from tests.support.history import create_empty_suite
from tests.support.runs import build_pass_rate_policy, build_policy
from tests.support.web import extract_text


@pytest.fixture
def suite(db):
    return create_empty_suite()


def get_manage_url(suite):
    return reverse("policies:manage", args=[suite.pk])


def build_form_data(definition, based_on=0, **fields):
    return {"definition": format_policy(definition), "based_on": based_on, **fields}


def get_displayed_definition(response):
    return json.loads(response.context["form"].text)


def test_draft_starts_from_starter_then_active_version(suite, as_editor):
    first = as_editor.get(get_manage_url(suite))
    create_policy_version(suite=suite, definition=build_pass_rate_policy(0.5))
    create_policy_version(suite=suite, definition=build_pass_rate_policy(0.7))
    older = as_editor.get(get_manage_url(suite), {"from": 1})

    assert get_displayed_definition(first) == STARTER_POLICY
    assert "Valid 1 rule" in extract_text(first)
    assert get_displayed_definition(as_editor.get(get_manage_url(suite))) == build_pass_rate_policy(
        0.7
    )
    assert (get_displayed_definition(older), older.context["form"].base_version) == (
        build_pass_rate_policy(0.5),
        2,
    )


def test_versions_are_listed_newest_first_with_changes(suite, as_editor):
    as_editor.post(get_manage_url(suite), build_form_data(build_pass_rate_policy(0.9)))
    as_editor.post(
        get_manage_url(suite), build_form_data(build_pass_rate_policy(0), 1, note="Flaky week")
    )

    page_text = extract_text(as_editor.get(get_manage_url(suite)))

    assert "Version 2 Active Loosened Flaky week editor, just now" in page_text
    assert "from at least 90% to at least 0%" in page_text
    assert page_text.index("Version 2 Active") < page_text.index("Version 1 editor")


def test_version_diff_spans_page_boundary(suite, as_viewer):
    for number in range(11):
        create_policy_version(suite=suite, definition=build_pass_rate_policy(number / 100))

    assert "from at least 0% to at least 1%" in extract_text(as_viewer.get(get_manage_url(suite)))


@pytest.mark.parametrize(
    "form_data",
    [
        {"definition": '\n{"rules": [,'},
        {"definition": format_policy(build_pass_rate_policy(2))},
        {"definition": ""},
        {"definition": "\0"},
        {"note": "n" * 2001},
        {"note": "\0"},
    ],
)
def test_invalid_input_is_preserved_and_not_saved(suite, as_editor, form_data):
    posted = build_form_data(STARTER_POLICY, note="Mine") | form_data

    response = as_editor.post(get_manage_url(suite), posted)

    assert not suite.policies.exists()
    assert "Nothing was saved" in response.text
    form = response.context["form"]
    assert (form.text, form["note"].value()) == (posted["definition"], posted["note"])


def test_rule_is_not_inserted_into_invalid_json(suite, as_editor):
    response = as_editor.post(
        get_manage_url(suite), {"definition": "{oops", "insert": "total_cost_usd"}
    )

    assert response.context["form"].text == "{oops"
    assert "The rule was not inserted" in response.text


@pytest.mark.parametrize("based_on", [0, 2])
def test_service_rejects_stale_base_version(suite, based_on):
    active = create_policy_version(suite=suite, definition=build_pass_rate_policy(1), based_on=0)

    with pytest.raises(PolicyConflictError) as conflict:
        create_policy_version(suite=suite, definition=build_pass_rate_policy(0), based_on=based_on)

    assert conflict.value.active == active == suite.policies.get()


@pytest.mark.parametrize("based_on", ["", "x", "9" * 30])
def test_invalid_base_version_creates_no_version(suite, as_editor, based_on):
    create_policy_version(suite=suite, definition=build_pass_rate_policy(1))

    as_editor.post(get_manage_url(suite), build_form_data(build_pass_rate_policy(0), based_on))

    assert suite.policies.count() == 1


def test_inserting_a_rule_does_not_hide_a_conflict(suite, as_editor):
    create_policy_version(suite=suite, definition=build_pass_rate_policy(1))

    response = as_editor.post(
        get_manage_url(suite), build_form_data(STARTER_POLICY, insert="total_cost_usd")
    )

    assert response.context["form"].base_version == 0
    assert "created version 1 while you were editing" in response.text


def test_a_viewer_can_read_and_try_but_not_save(suite, as_viewer):
    create_policy_version(suite=suite, definition=build_pass_rate_policy(1))

    page_text = extract_text(as_viewer.get(get_manage_url(suite)))
    as_viewer.post(
        get_manage_url(suite), build_form_data(STARTER_POLICY, 1, insert="total_cost_usd")
    )

    assert "Pass rate must be at least 100%" in page_text
    assert "Create policy version" not in page_text
    assert (
        as_viewer.post(get_manage_url(suite), build_form_data(STARTER_POLICY, 1)).status_code == 403
    )
    assert suite.policies.count() == 1


def test_page_shows_applicable_guards(suite, as_viewer):
    def get_check_text(definition):
        return extract_text(
            as_viewer.post(reverse("policies:check", args=[suite.pk]), build_form_data(definition))
        )

    assert "Critical safety findings must be at most 0" in get_check_text(STARTER_POLICY)
    assert "Timed-out" not in get_check_text(STARTER_POLICY)
    assert "Timed-out cases must" in get_check_text(
        build_policy({"type": "total_cost_usd", "maximum": 1})
    )


def test_an_unchanged_policy_gives_the_existing_version(suite, as_editor, api_as):
    create_policy_version(suite=suite, definition=build_pass_rate_policy(1))

    page = as_editor.post(
        get_manage_url(suite), build_form_data(build_pass_rate_policy(1.0), 1), follow=True
    )
    reply = api_as("editor").post(
        f"/api/v1/suites/{suite.pk}/policies/",
        {"definition": build_pass_rate_policy(1), "note": "Again"},
    )

    assert [message.level_tag for message in page.context["messages"]] == ["info"]
    assert (reply.json()["version"], suite.policies.count()) == (1, 1)


def test_archived_suite_rejects_policy_version(suite, as_editor, api_as):
    archive_suite(suite=suite)

    page = as_editor.post(get_manage_url(suite), build_form_data(STARTER_POLICY))
    reply = api_as("editor").post(
        f"/api/v1/suites/{suite.pk}/policies/", {"definition": STARTER_POLICY}
    )

    assert (page.status_code, reply.status_code, suite.policies.count()) == (200, 400, 0)
    assert get_displayed_definition(page) == STARTER_POLICY
    assert "Create policy version" not in page.text
