"""Forms preserve entered input, and change only the fields that the user edited."""

import json

import pytest
from django.urls import reverse
from hypothesis import given
from hypothesis import strategies as st

from dashboard.forms import FormOrigin
from runs.models import EvaluatorSettings
from runs.preflight.overrides import RunOverrides
from suites.models import RegisteredProvider, RegisteredTarget, Suite
from suites.services.base import get_or_create_prompt_version
from suites.services.cases import save_case
from suites.services.suites import create_prompt, find_active_prompt_version, update_suite
from tests.support.review import build_judged_suite
from tests.support.suites import (
    MODEL_TARGET,
    build_suite_url,
    create_stored_suite,
    get_stored_cases,
    parse_form_data,
    submit_form,
)


def reload_suite(suite):
    return Suite.objects.get(pk=suite.pk)


@pytest.fixture
def recorded_suite(as_editor):
    """A suite with two prompt versions that used v1 before switching to recorded outputs."""
    suite = create_stored_suite("a", target=MODEL_TARGET | {"params": {"temperature": 0.5}})
    create_prompt(suite=suite, raw_prompt={"prompt": "One {{input}}", "system": "Be brief."})
    create_prompt(suite=suite, raw_prompt={"prompt": "Two {{input}}"}, activate=False)
    submit_form(as_editor, build_suite_url("settings", suite), kind="recorded")
    submit_form(
        as_editor, build_suite_url("settings", suite), description="Another save in between."
    )
    return reload_suite(suite)


def test_switching_back_to_model_restores_prompt_and_parameters(recorded_suite, as_editor):
    get_or_create_prompt_version(suite=recorded_suite, prompt="{{input}}")

    submit_form(as_editor, build_suite_url("settings", recorded_suite), kind="model")

    suite = reload_suite(recorded_suite)
    assert "target" not in recorded_suite.plan
    assert find_active_prompt_version(suite).number == 1
    assert suite.plan["target"]["params"] == {"temperature": 0.5}


def test_model_override_uses_last_active_prompt(recorded_suite):
    plan = RunOverrides(model="openai/other").build_plan_transform(recorded_suite)(
        recorded_suite.plan
    )

    assert plan["target"] == {
        "model": "openai/other",
        "prompt": "One {{input}}",
        "system": "Be brief.",
    }


def test_strip_reasoning_is_offered_and_kept(as_editor):
    suite = create_stored_suite("a")

    submit_form(as_editor, build_suite_url("settings", suite), strip_reasoning="on")
    submit_form(as_editor, build_suite_url("settings", suite), description="Changed")
    assert reload_suite(suite).plan["strip_reasoning"] is True
    submit_form(as_editor, build_suite_url("settings", suite), strip_reasoning=None)
    assert "strip_reasoning" not in reload_suite(suite).plan


def test_model_options_are_saved_and_survive_another_edit(as_editor):
    suite = create_stored_suite("a", target=MODEL_TARGET | {"tools": [{"name": "find"}]})
    options = {"tool_results": {"find": 1}, "max_steps": 3, "output_schema": {"type": "object"}}
    data = {f"target-{name}": json.dumps(value) for name, value in options.items()}

    submit_form(as_editor, build_suite_url("settings", suite), **data, **{"target-stream": "on"})
    submit_form(as_editor, build_suite_url("settings", suite), description="Changed")

    assert reload_suite(suite).plan["target"].items() >= (options | {"stream": True}).items()


def test_save_after_conflicts_merges_both_users_settings(as_editor):
    suite = create_stored_suite("a", target=MODEL_TARGET)
    page_url = build_suite_url("settings", suite)
    data = parse_form_data(as_editor.get(page_url)) | {
        "description": "Mine",
        "sampling-samples": "3",
    }

    data["target-params"] = '{"temperature": 0.50}'

    for concurrent_settings in (
        {"minimum_score": 40, "strip_reasoning": True},
        {"sampling": {"reducer": "any"}},
    ):
        update_suite(suite=suite, settings=concurrent_settings)
        conflict = as_editor.post(page_url, data)
        assert conflict.context["conflict"]
        data = parse_form_data(conflict)
    as_editor.post(page_url, data)

    suite = reload_suite(suite)
    assert suite.description == "Mine"
    assert suite.plan == {
        "target": MODEL_TARGET | {"params": {"temperature": 0.5}},
        "strip_reasoning": True,
        "minimum_score": 40,
        "sampling": {"samples": 3, "reducer": "any"},
    }


def test_conflict_does_not_merge_different_target_types(as_editor):
    suite = create_stored_suite("a", target=MODEL_TARGET)
    RegisteredTarget.objects.create(name="app", settings={"url": "http://127.0.0.1:9/"})
    data = parse_form_data(as_editor.get(build_suite_url("settings", suite))) | {
        "target-model": "large"
    }
    update_suite(suite=suite, settings={"target": {"registered": "app"}})

    as_editor.post(
        build_suite_url("settings", suite),
        parse_form_data(as_editor.post(build_suite_url("settings", suite), data)),
    )

    assert reload_suite(suite).plan["target"] == {"model": "openai/large"}


def test_save_after_conflict_merges_both_users_case_changes(as_editor):
    suite = create_stored_suite({"id": "a", "input": "q", "context": ["old"], "metadata": {"n": 1}})
    page_url = build_suite_url("case", suite, id="a")
    data = parse_form_data(as_editor.get(page_url)) | {"input": "mine", "metadata": "n: 1\nmine: x"}
    save_case(suite=suite, key="a", raw_case={"input": "q", "expected": "e", "metadata": {"n": 2}})

    as_editor.post(page_url, parse_form_data(as_editor.post(page_url, data)))

    metadata = {"n": 2, "mine": "x"}
    assert get_stored_cases(suite) == [
        {"id": "a", "input": "mine", "expected": "e", "metadata": metadata}
    ]


def test_save_after_conflict_merges_both_users_provider_changes(as_admin):
    provider = RegisteredProvider.objects.create(name="gateway", settings={"kind": "openai"})
    page_url = reverse("providers:edit", args=[provider.pk])
    data = parse_form_data(as_admin.get(page_url)) | {"api_key_env": "MINE"}
    submit_form(as_admin, page_url, base_url="http://127.0.0.1:9/v1")

    as_admin.post(page_url, parse_form_data(as_admin.post(page_url, data)))

    provider.refresh_from_db()
    expected = {"kind": "openai", "base_url": "http://127.0.0.1:9/v1", "api_key_env": "MINE"}
    assert provider.settings == expected


def test_evaluator_defaults_update_only_edited_fields(as_admin):
    stale = parse_form_data(as_admin.get(reverse("evaluators")))
    as_admin.post(reverse("evaluator_defaults"), stale | {"judge": "openai/theirs"})

    del stale["pii"]
    as_admin.post(reverse("evaluator_defaults"), stale)

    stored = EvaluatorSettings.load()
    assert (stored.judge, stored.pii, stored.false_confirmation) == ("openai/theirs", False, True)


@given(st.dictionaries(st.sampled_from("abcd"), st.tuples(*[st.integers(0, 2)] * 3)))
def test_merge_takes_each_value_from_side_that_changed_it(values):
    # 0 stands for a missing key.
    base, submitted, current = (
        {k: v[side] for k, v in values.items() if v[side]} for side in range(3)
    )
    expected = {key: v[1] if v[1] != v[0] else v[2] for key, v in values.items()}

    merged = FormOrigin(base, base).rebase(submitted, current).displayed

    assert merged == {key: value for key, value in expected.items() if value}


def test_input_is_preserved_when_switching_between_form_and_json(as_editor):
    suite = create_stored_suite({"id": "a", "input": "q", "metadata": {"n": 1.5}})
    page_url = build_suite_url("case", suite, id="a")

    as_json = parse_form_data(submit_form(as_editor, page_url, input="typed", switch=""))
    edited = json.loads(as_json["case"]) | {"expected": 7, "vars": {"v": "1.10"}}
    as_form = parse_form_data(
        as_editor.post(page_url, as_json | {"case": json.dumps(edited), "switch": ""})
    )
    assert get_stored_cases(suite)[0]["input"] == "q"
    as_editor.post(page_url, as_form)

    direct = create_stored_suite({"id": "a", "input": "q"}, name="direct")
    submit_form(
        as_editor,
        build_suite_url("case", direct, id="a", **{"as": "json"}),
        case=json.dumps(edited),
    )
    assert get_stored_cases(suite) == get_stored_cases(direct)
    assert (get_stored_cases(suite)[0]["input"], get_stored_cases(suite)[0]["metadata"]) == (
        "typed",
        {"n": 1.5},
    )


@pytest.mark.parametrize(
    "text", ["{broken", '{"input": "q", "unknown": 1}', "[1]", '{"vars": [1]}']
)
def test_invalid_json_is_preserved_when_switch_fails(as_editor, text):
    suite = create_stored_suite("a")

    response = submit_form(
        as_editor, build_suite_url("case", suite, id="a", **{"as": "json"}), case=text, switch=""
    )

    assert response.context["form"].has_error("case")
    assert parse_form_data(response)["case"] == text


@pytest.mark.parametrize(
    ("model", "view_name", "field"),
    [
        (RegisteredProvider, "providers:edit", "base_url"),
        (RegisteredTarget, "providers:target_edit", "url"),
    ],
)
def test_editing_a_deleted_entry_keeps_the_input(as_admin, model, view_name, field):
    entry = model.objects.create(name="gateway", settings={field: "http://127.0.0.1:1/old"})
    page_url, entered_url = reverse(view_name, args=[entry.pk]), "http://127.0.0.1:1/new"
    data = parse_form_data(as_admin.get(page_url)) | {field: entered_url}
    entry.delete()

    rejected = as_admin.post(page_url, data)
    assert (rejected.context["was_deleted"], model.objects.count()) == (True, 0)
    as_admin.post(page_url, parse_form_data(rejected))

    saved = model.objects.get()
    assert (saved.name, saved.settings[field]) == ("gateway", entered_url)


def test_case_forms_reject_new_duplicate_metadata_key(as_editor):
    suite, metadata = (
        create_stored_suite("a", target=MODEL_TARGET),
        {"Priority": "high", "priority": "low"},
    )
    case = {"input": "Hi", "metadata": metadata}

    by_field = submit_form(
        as_editor, build_suite_url("case", suite, id="a"), metadata="Priority: high\npriority: low"
    )
    as_json = submit_form(
        as_editor, build_suite_url("case", suite, id="a", **{"as": "json"}), case=json.dumps(case)
    )
    assert by_field.context["form"].has_error("metadata")
    assert as_json.context["form"].has_error("case")

    save_case(suite=suite, raw_case=case, key="a")
    submit_form(as_editor, build_suite_url("case", suite, id="a"), input="Edited")
    assert get_stored_cases(reload_suite(suite)) == [
        {"id": "a", "input": "Edited", "metadata": metadata}
    ]


def test_pairwise_form_is_prefilled_from_last_judgement(run_suite, mock_provider, as_editor):
    base, run = (run_suite(build_judged_suite(mock_provider, *outputs)) for outputs in ("ab", "cd"))
    parameters = {"criteria": "Which is shorter?", "judge": "local/other", "limit": "1"}
    data = {"base": base.key, "run": run.key, **parameters}

    response = as_editor.post(reverse("compare:pairwise"), data, follow=True)

    assert response.redirect_chain
    assert {field.name: str(field.value()) for field in response.context["form"]} == parameters
