import pytest
from pydantic import Field

from dashboard.forms import AssertionForm, get_editable_types
from engine.assertions import get_assertion_types, parse_assertion
from engine.assertions.base import ASSERTION_TYPES, CodeAssertion, create_verdict
from engine.core.exceptions import InvalidInputError
from suites.etags import compute_etag
from suites.services.suites import (
    delete_assertion,
    list_assertion_names,
    list_suite_assertions,
    save_assertion,
)
from tests.support.suites import build_suite_url, create_stored_suite, parse_form_data, submit_form
from tests.support.web import extract_text, get_error_codes

PYTHON_ASSERTION = {"type": "python", "function": "checks:tone"}
REGEX_ASSERTION = {"type": "regex", "value": "a"}
RAW_ASSERTIONS = [
    {"type": "contains", "value": "two\r\nlines ", "weight": 0, "required": False},
    {"type": "contains", "value": ["a", "b"], "match": "any", "when": {"n": 2, "k": "x"}},
    {"type": "contains", "value": [" padded", "two\nlines"], "threshold": 0},
    {"type": "exact_match", "value": ""},
    {"type": "exact_match", "value": ["one"]},
    {"type": "json_field", "field": "a"},
    {"type": "json_field", "field": "a", "expected": None},
    {"type": "json_field", "field": "a", "expected": "1", "allow_fences": False},
    {"type": "json_schema", "schema": {"type": "object"}},
    {"type": "numeric", "value": "1.10", "tolerance": 1e-9},
    {"type": "pii", "kinds": ["ssn", "email"]},
    {"type": "tools", "allowed": [], "max_calls": 0},
    {"type": "tools", "called": ["a"], "arguments": {"a": {"n": 1}}},
    {"type": "rubric_judge", "template": "safety", "expected": {"a": [1]}},
    {"type": "llm_judge", "criteria": "c", "judge": {"model": "openai/m", "retries": 0}},
]


def get_stored_assertions(suite):
    suite.refresh_from_db()
    return list_suite_assertions(suite)


@pytest.mark.parametrize("raw_assertion", RAW_ASSERTIONS)
def test_saving_unmodified_form_keeps_assertion(as_editor, raw_assertion):
    suite = create_stored_suite(assertions=[raw_assertion])
    [original_assertion] = get_stored_assertions(suite)

    page = submit_form(
        as_editor, build_suite_url("assertion", suite, compute_etag(original_assertion))
    )

    assert "Nothing changed" in page.text
    assert (get_stored_assertions(suite), suite.edited_at) == ([original_assertion], None)


def test_every_type_has_a_page_with_all_of_its_fields(as_editor):
    suite = create_stored_suite()
    for name in get_editable_types():
        page = as_editor.get(build_suite_url("assertion_new", suite, type=name)).text

        for attribute, info in get_assertion_types()[name].model_fields.items():
            assert attribute == "type" or f'name="{info.alias or attribute}' in page, name


def test_form_is_generated_for_new_assertion_type(as_editor):
    class Rhymes(CodeAssertion):
        """The answer rhymes."""

        type_name = "rhymes"
        syllables: int = Field(ge=1, description="How many must match.")

        def check_answer(self, context):
            return create_verdict(True, "")

    try:
        suite = create_stored_suite()
        assert "The answer rhymes." in as_editor.get(build_suite_url("assertion_new", suite)).text
        form_url = build_suite_url("assertion_new", suite, type="rhymes")
        assert get_error_codes(submit_form(as_editor, form_url, syllables="0")) == {
            "syllables": "greater_than_equal"
        }
        submit_form(as_editor, form_url, syllables="2")
        assert get_stored_assertions(suite) == [{"type": "rhymes", "syllables": 2}]
    finally:
        del ASSERTION_TYPES["rhymes"]


@pytest.mark.parametrize(
    ("assertion_type", "form_data", "expected_fields"),
    [
        ("contains", {"value": "a\r\nb\r\n"}, {"value": "a\nb"}),
        ("contains", {"value": "a\r\n\r\nb", "value-is-list": "on"}, {"value": ["a", "b"]}),
        ("json_deep_compare", {"expected": "{{expected}}"}, {"expected": "{{expected}}"}),
        ("length", {"max": "0", "when": "tier: gold"}, {"max": 0, "when": {"tier": "gold"}}),
        ("valid_json", {"required": None}, {"required": False}),
    ],
)
def test_form_input_is_parsed_and_stored(as_editor, assertion_type, form_data, expected_fields):
    suite = create_stored_suite()

    submit_form(as_editor, build_suite_url("assertion_new", suite, type=assertion_type), form_data)

    assert get_stored_assertions(suite) == [{"type": assertion_type, **expected_fields}]


@pytest.mark.parametrize(
    ("assertion_type", "form_data", "expected_codes"),
    [
        ("regex", {"value": "("}, {"value": "invalid_pattern"}),
        ("regex", {}, {"value": "required"}),
        ("regex", {"value": "b", "name": "regex"}, {"name": "duplicate_name"}),
        (
            "llm_judge",
            {"criteria": "c", "judge-model": "http://example.invalid/m"},
            {"judge-model": "provider_not_found"},
        ),
    ],
)
def test_invalid_assertion_is_rejected(as_editor, assertion_type, form_data, expected_codes):
    suite = create_stored_suite(assertions=[REGEX_ASSERTION])

    response = submit_form(
        as_editor, build_suite_url("assertion_new", suite, type=assertion_type), form_data
    )

    assert get_error_codes(response) == expected_codes
    assert get_stored_assertions(suite) == [REGEX_ASSERTION]


def test_deleting_assertion_keeps_names_of_others(db):
    suite = create_stored_suite(assertions=[REGEX_ASSERTION | {"value": value} for value in "abc"])

    delete_assertion(suite=suite, key=compute_etag(REGEX_ASSERTION))

    assert list_assertion_names(get_stored_assertions(suite)) == ["regex_2", "regex_3"]


def test_python_assertion_is_displayed_but_not_editable(as_editor):
    suite = create_stored_suite(assertions=[PYTHON_ASSERTION, REGEX_ASSERTION])
    python_assertion = get_stored_assertions(suite)[0]

    assert "checks:tone" in extract_text(as_editor.get(build_suite_url("assertions", suite)))
    assert (
        as_editor.post(
            build_suite_url("assertion_new", suite, type="python"), PYTHON_ASSERTION
        ).status_code
        == 404
    )
    assert (
        as_editor.post(
            build_suite_url("assertion", suite, compute_etag(python_assertion)), REGEX_ASSERTION
        ).status_code
        == 404
    )
    as_editor.post(build_suite_url("assertion_delete", suite, compute_etag(python_assertion)))
    with pytest.raises(InvalidInputError) as error:
        save_assertion(suite=suite, assertion=parse_assertion(PYTHON_ASSERTION))
    assert error.value.code == "python_not_allowed"
    submit_form(
        as_editor,
        build_suite_url("assertion", suite, compute_etag(REGEX_ASSERTION)),
        value="b",
        type="python",
    )

    assert get_stored_assertions(suite) == [python_assertion, REGEX_ASSERTION | {"value": "b"}]


def test_concurrent_assertion_edit_reports_conflict(as_editor):
    other_assertion = {"type": "valid_json"}
    suite = create_stored_suite(assertions=[other_assertion, REGEX_ASSERTION])
    form_url = build_suite_url("assertion", suite, compute_etag(REGEX_ASSERTION))
    form = parse_form_data(as_editor.get(form_url))
    delete_assertion(suite=suite, key=compute_etag(other_assertion))

    as_editor.post(form_url, form | {"value": "first"})
    conflict_response = as_editor.post(form_url, form | {"value": "second"})

    assert get_stored_assertions(suite) == [REGEX_ASSERTION | {"value": "first"}]
    assert (
        conflict_response.context["conflict"].code == "deleted"
        and parse_form_data(conflict_response)["value"] == "second"
    )


def test_form_supports_prefix_and_skipped_fields():
    form_data = {"try-value": "a", "try-normalize": "on"}
    form = AssertionForm("regex", form_data, prefix="try", skip=("required",))

    assert form.is_valid() and form.assertion == parse_assertion(REGEX_ASSERTION)
