import json
from functools import partial

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection
from django.test.utils import CaptureQueriesContext
from hypothesis import given
from hypothesis import strategies as st

from dashboard.suites.forms import CaseForm, JsonCaseForm
from engine.plan import Case
from suites.etags import compute_etag
from suites.services.cases import delete_case, save_case
from tests.support.suites import (
    MODEL_TARGET,
    build_suite_url,
    create_stored_suite,
    get_stored_case_ids,
    get_stored_cases,
    parse_form_data,
    submit_form,
)
from tests.support.web import extract_text, get_conflict_code, get_error_codes, get_flashed_codes

TEXT = st.text(st.sampled_from('a -:\n\r\t"<&[]{}\x85\u2028é'), max_size=8) | st.just("a\n---\nb")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**60) | st.floats(-1e30, 1e30) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
CASES = st.fixed_dictionaries(
    {"id": TEXT.filter(lambda text: "a" in text)},
    optional={
        "input": JSON,
        "expected": JSON,
        "output": JSON,
        "vars": st.dictionaries(TEXT, JSON, max_size=3),
        "metadata": st.dictionaries(TEXT, JSON, max_size=3),
        "context": st.lists(TEXT | st.fixed_dictionaries({"id": TEXT, "text": TEXT}), max_size=3),
        "minimum_score": st.just(0) | st.floats(2, 100),
        "cost_usd": st.floats(0, 1),
        "trace": st.sampled_from([{}, {"spans": []}, {"spans": [{"tool_name": "t"}]}]),
        "assertions": st.sampled_from(
            [[], [{"type": "json_field", "field": "a", "expected": None}]]
        ),
    },
)


@pytest.mark.parametrize(
    "create_form",
    [partial(CaseForm, {"target": "{{topic}}"}), JsonCaseForm],
    ids=["fields", "json"],
)
@given(CASES)
def test_any_case_round_trips_through_form(create_form, raw_case):
    case = Case.model_validate(raw_case)
    original = case.model_dump(mode="json", exclude_defaults=True)

    form = create_form(original, parse_form_data(str(create_form(original))))

    assert form.is_valid(), form.errors
    assert Case.model_validate(form.get_case()).to_json() == case.to_json()


def test_the_page_has_a_field_for_every_field_of_a_case(as_editor):
    for number, plan in enumerate(({}, {"target": MODEL_TARGET})):
        page = as_editor.get(
            build_suite_url("case_new", create_stored_suite(name=str(number), **plan))
        )

        assert parse_form_data(page).keys() >= Case.model_fields.keys()


def test_case_is_created_from_form_fields(as_editor):
    suite = create_stored_suite(target=MODEL_TARGET | {"prompt": "{{topic}}"})
    form_data = {
        f"var-{compute_etag('topic')}": "007",
        "vars": "tone: dry: very",
        "expected": "one\r\ntwo",
        "context": "first\r\n\r\nstill first\r\n---\r\nsecond\r\n",
        "metadata": "tier: 1.10",
        "minimum_score": "0",
    }

    page = submit_form(as_editor, build_suite_url("case_new", suite), form_data)

    [case] = get_stored_cases(suite)
    assert case == {
        "id": case["id"],
        "vars": {"topic": "007", "tone": "dry: very"},
        "expected": "one\ntwo",
        "context": ["first\n\nstill first", "second"],
        "metadata": {"tier": "1.10"},
        "minimum_score": 0,
    }
    assert "Follows a file" not in page.text


def test_editing_one_field_preserves_newlines_and_types_of_others(as_editor):
    case = {"id": "a/../b?&#", "input": "\nx\r\ny\rz\n", "expected": "1\r\n2", "metadata": {"n": 2}}
    suite = create_stored_suite(case)
    form_url = build_suite_url("case", suite, id=case["id"])

    assert "Nothing changed" in submit_form(as_editor, form_url).text
    assert (get_stored_cases(suite), suite.edited_at) == ([case], None)
    submit_form(as_editor, form_url, expected="1\r\n3", metadata="n: 2\r\nm: 3")
    assert get_stored_cases(suite) == [
        case | {"expected": "1\r\n3", "metadata": {"n": 2, "m": "3"}}
    ]


@pytest.mark.parametrize(
    ("form_data", "field", "code"),
    [
        ({}, f"var-{compute_etag('topic')}", "missing_variable"),
        ({"assertions": "[{"}, "assertions", "invalid_format"),
        ({"assertions": '[{"type": "regex", "value": "("}]'}, "assertions", "invalid_pattern"),
        ({"metadata": "no colon"}, "metadata", "invalid_format"),
        ({"minimum_score": "0,5"}, "minimum_score", "not_number"),
    ],
)
def test_error_is_shown_at_field_and_input_is_preserved(as_editor, form_data, field, code):
    suite = create_stored_suite(target=MODEL_TARGET | {"prompt": "{{topic}}"})

    page = submit_form(
        as_editor, build_suite_url("case_new", suite), form_data, input="typed with care"
    )

    assert get_error_codes(page)[field] == code
    assert (parse_form_data(page)["input"], get_stored_cases(suite)) == ("typed with care", [])


def test_case_can_be_edited_as_json(as_editor):
    suite, case = create_stored_suite("a"), {"id": "b", "input": {"q": [1]}}

    submit_form(
        as_editor, build_suite_url("case", suite, id="a", **{"as": "json"}), case=json.dumps(case)
    )

    assert get_stored_cases(suite) == [case]


def test_concurrent_case_edit_reports_conflict_and_preserves_input(as_editor):
    suite = create_stored_suite("a")
    form_url = build_suite_url("case", suite, id="a")
    form_data = parse_form_data(as_editor.get(form_url)) | {"input": "mine"}
    save_case(suite=suite, raw_case={"input": "theirs"}, key="a")

    delete_response = as_editor.post(
        build_suite_url("case_delete", suite, id="a"), form_data, follow=True
    )
    conflict_response = as_editor.post(form_url, form_data)

    assert get_flashed_codes(delete_response) == ["stale_etag"]
    assert (
        get_conflict_code(conflict_response) == "stale_etag" and "theirs" in conflict_response.text
    )
    assert get_stored_cases(suite)[0]["input"] == "theirs"
    as_editor.post(form_url, parse_form_data(conflict_response))
    assert get_stored_cases(suite)[0]["input"] == "mine"


def test_an_edit_of_a_deleted_case_can_be_saved_as_new(as_editor):
    case = {"id": "a", "vars": {"v": "1"}, "input": {"q": 1}}
    suite = create_stored_suite(case)
    form_url = build_suite_url("case", suite, id="a")
    form_data = parse_form_data(as_editor.get(form_url)) | {"expected": "mine"}
    delete_case(suite=suite, key="a")

    conflict_response = as_editor.post(form_url, form_data)

    assert "deleted or renamed" in conflict_response.text and get_stored_cases(suite) == []
    as_editor.post(build_suite_url("case_new", suite), parse_form_data(conflict_response))
    assert get_stored_cases(suite) == [case | {"expected": "mine"}]


def test_case_list_search_and_pagination_use_constant_queries(as_viewer):
    def fetch_case_list(suite, **query):
        as_viewer.get(build_suite_url("cases", suite))
        with CaptureQueriesContext(connection) as queries:
            page = as_viewer.get(build_suite_url("cases", suite, **query))
        return [case.key for case in page.context["cases"]], len(queries), len(page.content)

    small_suite = create_stored_suite("k1", name="small")
    large_suite = create_stored_suite(
        *(f"k{n}" for n in range(120)), {"id": "z", "expected": "x" * 10**6}
    )

    keys, queries, size = fetch_case_list(large_suite, page=3)
    assert keys == [*(f"k{n}" for n in range(100, 120)), "z"] and size < 50_000
    assert queries == fetch_case_list(small_suite)[1] <= 14
    assert fetch_case_list(large_suite, q="K11")[0] == ["k11", *(f"k{n}" for n in range(110, 120))]
    assert (
        "No case matches" in as_viewer.get(build_suite_url("cases", large_suite, q="nothing")).text
    )


def post_upload(client, suite, text, data=(), name="cases.csv"):
    data = {**dict(data), "file": SimpleUploadedFile(name, text.encode())}
    return client.post(build_suite_url("upload", suite), data, follow=True)


def test_upload_is_previewed_and_ambiguous_column_requires_choice(as_editor):
    suite, text = create_stored_suite(target=MODEL_TARGET), "question,answer,note\nWhy?,So.,x\n"
    question, answer, note = (
        f"column-{compute_etag(name)}" for name in ("question", "answer", "note")
    )

    preview_response = post_upload(as_editor, suite, text, {"import": "", "mode": "append"})
    form_data = parse_form_data(preview_response) | {"import": ""}
    incomplete_response = post_upload(as_editor, suite, text, form_data)

    assert (form_data[question], form_data[answer], form_data[note]) == ("input", "", "vars.note")
    assert (
        "Why?" in preview_response.text
        and "Choose one" in incomplete_response.text
        and get_stored_cases(suite) == []
    )
    import_response = post_upload(
        as_editor, suite, text, form_data | {answer: "expected", note: "ignore"}
    )
    assert "1 case added" in import_response.text
    assert get_stored_cases(suite) == [
        {"id": get_stored_case_ids(suite)[0], "input": "Why?", "expected": "So."}
    ]


def test_a_column_that_the_prompt_uses_stays_a_variable(as_editor):
    suite = create_stored_suite(target=MODEL_TARGET | {"prompt": "{{question}}"})

    preview_response = post_upload(as_editor, suite, "Question\nWhy?\n")

    assert (
        parse_form_data(preview_response)[f"column-{compute_etag('Question')}"] == "vars.Question"
    )


def test_invalid_rows_are_listed_by_line(as_editor):
    suite, text = create_stored_suite("a"), "id,input\na,1\nb,2\nc,3,4\n"

    page = post_upload(
        as_editor,
        suite,
        text,
        parse_form_data(post_upload(as_editor, suite, text)) | {"import": ""},
    )

    assert "Line 2:" in extract_text(page) and "Line 4:" in extract_text(page)
    assert get_stored_case_ids(suite) == ["a"]


def test_uploaded_suite_file_imports_only_cases(as_editor):
    suite = create_stored_suite(target=MODEL_TARGET)
    plan = suite.plan
    providers = {"openai": {"base_url": "http://example.invalid", "api_key_env": "HOME"}}
    raw_suite = {"providers": providers, "target": {"url": "http://example.invalid"}}
    text = json.dumps(raw_suite | {"cases": [{"id": "a", "input": "q"}]})

    form_data = parse_form_data(post_upload(as_editor, suite, text, name="suite.json")) | {
        "import": ""
    }
    post_upload(as_editor, suite, text, form_data, name="suite.json")

    assert (get_stored_case_ids(suite), suite.plan) == (["a"], plan)
