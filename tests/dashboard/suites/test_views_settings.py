import pytest
from django.urls import reverse

from engine.core.exceptions import InvalidInputError
from suites.models import CaseSet, RegisteredProvider, Suite
from suites.services.suites import FILE_TARGET, create_prompt, get_current_prompt, update_suite
from suites.validators import MAX_INLINE_VALIDATION_CASES
from tests.support.runs import build_recorded_suite
from tests.support.suites import (
    MODEL_TARGET,
    build_suite_url,
    create_stored_suite,
    parse_form_data,
    submit_form,
)
from tests.support.web import extract_text, get_conflict_code, get_error_codes, get_flashed_codes

EXTERNAL_URL = "http://example.invalid/v1"
FULL_PLAN = {
    "providers": {"own": {"base_url": EXTERNAL_URL, "api_key_env": "OWN_KEY"}},
    "target": {
        "model": "own/org/m",
        "prompt": "Q:\r\n{{input}}",
        "system": "Be kind",
        "params": {"temperature": 0},
        "tools": [{"name": "t"}],
    },
    "judge": {"model": "gone/j", "retries": 0},
    "assertions": [{"type": "valid_json"}],
    "minimum_score": 0,
    "sampling": {"samples": 3, "reducer": "minimum_pass_rate", "minimum_pass_rate": 0.6},
    "detectors": {"pii": True, "allow": ["*@example.com"]},
    "actions": [],
}


def get_stored_plan(suite):
    suite.refresh_from_db()
    return suite.plan


def test_a_new_suite_starts_with_its_first_prompt_version(as_editor):
    form_data = {"name": " Bot ", "target-provider": "openai", "target-model": "small"}

    page = submit_form(as_editor, reverse("suites:new"), form_data)

    suite = Suite.objects.get(name="Bot")
    assert suite.plan == {"target": MODEL_TARGET} and suite.edited_at
    assert suite.prompts.get().author == as_editor.user
    assert "No cases yet" in page.text


@pytest.mark.parametrize(
    ("form_data", "field"),
    [
        ({"name": "taken", "kind": "recorded"}, "name"),
        ({"name": " ", "kind": "recorded"}, "name"),
        ({"name": "new", "target-provider": "openai"}, "target-model"),
        ({"name": "new", "kind": "recorded", "judge-model": "m"}, "judge-model"),
        ({"name": "new", "kind": "file"}, "kind"),
    ],
)
def test_rejected_suite_creates_no_rows(as_editor, form_data, field):
    create_stored_suite(name="taken")

    page = submit_form(as_editor, reverse("suites:new"), form_data)

    assert list(page.context["form"].errors) == [field]
    assert Suite.objects.count() == CaseSet.objects.count() == 1


@pytest.mark.parametrize("plan", [{}, FULL_PLAN])
def test_saving_unmodified_settings_does_not_mark_suite_edited(as_editor, plan):
    suite = create_stored_suite("a", **plan)
    original_plan = suite.plan

    page = submit_form(as_editor, build_suite_url("settings", suite))

    assert "Nothing changed" in page.text and "Follows a file" in page.text
    assert (get_stored_plan(suite), suite.edited_at) == (original_plan, None)


def test_every_setting_is_editable_and_other_fields_are_preserved(as_editor):
    suite = create_stored_suite("a", **FULL_PLAN)
    form_data = {
        "name": "renamed",
        "description": "Why",
        "target-provider": "openai",
        "target-model": "big",
        "target-tools": "",
        "judge-provider": "",
        "judge-model": "",
        "judge-retries": "",
        "sampling-reducer": "any",
        "sampling-minimum_pass_rate": "",
        "minimum_score": "",
        "detectors-pii": "",
        "detectors-false_confirmation": "false",
        "detectors-allow": "a@b.c\r\n",
        "actions": "refund",
    }

    page = submit_form(as_editor, build_suite_url("settings", suite), form_data)

    target = {name: FULL_PLAN["target"][name] for name in ("prompt", "system", "params")}
    assert get_stored_plan(suite) == {
        "providers": FULL_PLAN["providers"],
        "target": target | {"model": "openai/big"},
        "assertions": FULL_PLAN["assertions"],
        "sampling": {"samples": 3, "reducer": "any"},
        "detectors": {"false_confirmation": False, "allow": ["a@b.c"]},
        "actions": ["refund"],
    }
    assert (suite.name, suite.description) == ("renamed", "Why") and "Edited here" in page.text


@pytest.mark.parametrize(
    "settings",
    [
        {"target": {"url": EXTERNAL_URL}},
        {"target": MODEL_TARGET | {"url": EXTERNAL_URL}},
        {"target": {"registered": EXTERNAL_URL}},
        {"target": {"python": "app:answer"}},
        {"target": EXTERNAL_URL},
        {"target": {"model": EXTERNAL_URL}},
        {"target": FILE_TARGET},
        {"judge": {"model": "openai/m", "base_url": EXTERNAL_URL}},
        {"judge": {"model": "openai/m", "api_key_env": "HOME"}},
        {"providers": {"openai": {"api_key_env": "HOME"}}},
    ],
)
def test_editor_cannot_set_url_environment_variable_or_python_target(db, settings):
    suite = create_stored_suite("a", target=MODEL_TARGET)

    with pytest.raises(InvalidInputError):
        update_suite(suite=suite, settings=settings)

    assert get_stored_plan(suite) == {"target": MODEL_TARGET}


@pytest.mark.parametrize(
    "form_data",
    [
        {"target-url": EXTERNAL_URL, "providers": "{}", "providers-openai-base_url": EXTERNAL_URL},
        {"target-provider": EXTERNAL_URL},
        {"kind": f"registered:{EXTERNAL_URL}"},
    ],
)
def test_forged_form_fields_cannot_set_url(as_editor, form_data):
    suite = create_stored_suite("a", target=MODEL_TARGET)

    submit_form(as_editor, build_suite_url("settings", suite), form_data)

    assert get_stored_plan(suite) == {"target": MODEL_TARGET}


def test_concurrent_settings_edits_conflict_but_prompt_edit_does_not(as_editor):
    suite = create_stored_suite("a", target=MODEL_TARGET)
    form_url = build_suite_url("settings", suite)
    form = parse_form_data(as_editor.get(form_url))
    create_prompt(suite=suite, raw_prompt={"prompt": "New {{input}}"})

    as_editor.post(form_url, form | {"description": "first"})
    conflict_response = as_editor.post(form_url, form | {"minimum_score": "50"})

    assert get_stored_plan(suite) == {"target": MODEL_TARGET | {"prompt": "New {{input}}"}}
    assert suite.description == "first" and get_conflict_code(conflict_response) == "stale_etag"


def test_archiving_makes_a_suite_read_only_until_it_is_restored(as_editor):
    suite = create_stored_suite("a")

    as_editor.post(build_suite_url("archive", suite))
    rejected = submit_form(as_editor, build_suite_url("settings", suite), name="other")
    assert get_error_codes(rejected) == {"__all__": "suite_archived"}
    assert "Add case" not in as_editor.get(build_suite_url("cases", suite)).text
    as_editor.post(build_suite_url("restore", suite))
    submit_form(as_editor, build_suite_url("settings", suite), name="other")

    assert Suite.objects.get(archived_at=None).name == "other"


def test_a_suite_can_follow_its_file_again(run_suite, as_editor):
    suite = run_suite(build_recorded_suite("yes")).suite
    submit_form(as_editor, build_suite_url("settings", suite), description="edited")

    as_editor.post(build_suite_url("follow", suite))
    run_suite(build_recorded_suite("yes", description="from the file"))

    assert Suite.objects.get().description == "from the file"


def test_prompt_versions_can_be_created_compared_and_activated(as_editor):
    suite = create_stored_suite("a", target=MODEL_TARGET)
    for word in ("red", "green"):
        submit_form(
            as_editor,
            build_suite_url("prompt_new", suite),
            prompt=f"{word} {{{{input}}}}",
            note=f"Try {word}",
        )
    page = submit_form(
        as_editor, build_suite_url("prompt_new", suite), prompt="blue {{input}}", use=None
    )

    assert "<del>green</del>" in page.text and "<ins>blue</ins>" in page.text
    assert (
        "<del>red</del>"
        in as_editor.get(build_suite_url("prompts", suite, version=3, against=1)).text
    )
    assert "editor: Try red" in extract_text(page)
    assert get_stored_plan(suite)["target"]["prompt"] == "green {{input}}"
    as_editor.post(build_suite_url("prompt_use", suite, 3), parse_form_data(page))
    stale_response = as_editor.post(
        build_suite_url("prompt_use", suite, 1), parse_form_data(page), follow=True
    )
    assert get_stored_plan(suite)["target"]["prompt"] == "blue {{input}}"
    assert get_flashed_codes(stale_response) == ["stale_etag"]
    assert (
        "Version 3 has the same text"
        in submit_form(as_editor, build_suite_url("prompt_new", suite)).text
    )


def test_concurrent_prompt_edit_reports_conflict(as_editor):
    suite = create_stored_suite("a", target=MODEL_TARGET)
    form_data = parse_form_data(as_editor.get(build_suite_url("prompt_new", suite))) | {
        "prompt": "mine"
    }
    create_prompt(suite=suite, raw_prompt={"prompt": "theirs", "system": "Their system"})

    conflict_response = as_editor.post(build_suite_url("prompt_new", suite), form_data)

    assert get_conflict_code(conflict_response) == "stale_etag" and suite.prompts.count() == 1
    as_editor.post(build_suite_url("prompt_new", suite), parse_form_data(conflict_response))
    assert get_stored_plan(suite) and get_current_prompt(suite) == {"prompt": "mine", "system": ""}


@pytest.mark.parametrize("tab", ["cases", "assertions", "prompts", "settings"])
def test_each_tab_warns_when_suite_cannot_run(as_viewer, mock_provider, tab):
    suite = create_stored_suite("a", target={"model": "local/m"})

    def get_page_text():
        return extract_text(as_viewer.get(build_suite_url(tab, suite)))

    assert 'provider "local"' in get_page_text()
    RegisteredProvider.objects.create(name="local", settings={"base_url": mock_provider.url})
    assert "cannot run from" not in get_page_text()
    create_prompt(suite=suite, raw_prompt={"prompt": "{{topic}}"})
    assert "cannot run from" in get_page_text() and "Case a: vars.topic" in get_page_text()


def test_large_suite_is_validated_after_page_load(as_viewer):
    suite = create_stored_suite(
        *map(str, range(MAX_INLINE_VALIDATION_CASES + 1)), target=MODEL_TARGET
    )
    create_prompt(suite=suite, raw_prompt={"prompt": "{{topic}}"})

    assert (
        build_suite_url("readiness", suite) in as_viewer.get(build_suite_url("cases", suite)).text
    )
    assert "1,000 more cases" in as_viewer.get(build_suite_url("readiness", suite)).text
    assert "cannot run from" in as_viewer.get(build_suite_url("cases", suite)).text


def test_overview_requests_readiness_fragment(as_viewer):
    suite = create_stored_suite("a", target=MODEL_TARGET)

    assert (
        build_suite_url("readiness", suite) in as_viewer.get(reverse("suite", args=[suite.pk])).text
    )


def test_python_target_suite_is_not_reported_as_invalid(as_viewer):
    suite = create_stored_suite("a", target={"python": "app:reply"})

    page_text = extract_text(as_viewer.get(build_suite_url("readiness", suite)))

    assert "runs from the command line" in page_text
    assert "cannot run" not in page_text
