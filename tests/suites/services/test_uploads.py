import json

import pytest

from engine.core.exceptions import InvalidInputError, StaleEtagError
from engine.core.limits import MAX_UPLOAD_BYTES
from suites.etags import compute_cases_etag
from suites.exports import export_cases
from suites.models import CaseSet, Suite
from suites.services import uploads
from suites.services.cases import save_case
from suites.services.uploads import CaseStagingTable
from tests.support.case_files import capture_problem, summarize_problems
from tests.support.runs import build_recorded_suite
from tests.support.suites import (
    MODEL_TARGET,
    assert_case_set_consistent,
    create_stored_suite,
    get_stored_case_ids,
    get_stored_cases,
)

PYTHON_ASSERTION = {"type": "python", "function": "checks:tone"}
CASE_A = {
    "id": "a",
    "vars": {"topic": "t"},
    "expected": "old",
    "metadata": {"tier": "gold", "n": 1},
}
CASE_B = {"id": "b", "vars": {"topic": "u"}, "context": ["one\r\ntwo", "three"]}


@pytest.fixture
def suite(db):
    return create_stored_suite(CASE_A, CASE_B, target=MODEL_TARGET | {"prompt": "{{topic}}"})


@pytest.fixture
def upload_cases(tmp_path):
    def import_text(suite, text, mode, name="cases.csv", **options):
        (path := tmp_path / "upload").write_bytes(text.encode())
        return uploads.import_cases(suite=suite, path=path, name=name, mode=mode, **options)

    return import_text


def test_append_adds_cases_at_end(suite, upload_cases):
    result = upload_cases(
        suite,
        "\ufeffID,Topic,Tier\r\n007,1.10,gold\r\n,,\r\n",
        "append",
        mapping={"Tier": "metadata.tier"},
    )

    added = {"id": "007", "vars": {"topic": "1.10"}, "metadata": {"tier": "gold"}}
    assert get_stored_cases(suite) == [CASE_A, CASE_B, added]
    assert (result.added, result.updated, result.removed, bool(suite.edited_at)) == (1, 0, 0, True)
    assert_case_set_consistent(suite)


def test_column_of_assertion_types_becomes_assertions(db, upload_cases):
    suite = create_stored_suite(target=MODEL_TARGET)

    upload_cases(suite, "input,expected,assertion,notes\nDock?,4,contains,\n", "append")

    [[assertion]] = [case["assertions"] for case in get_stored_cases(suite)]
    assert (assertion["type"], assertion["value"]) == ("contains", "4")


def test_update_changes_only_the_files_columns(suite, upload_cases):
    text = "id,Topic,expected,metadata.tier\nnew,n,,\nb,v,given,silver\na,t,,\n"

    result = upload_cases(suite, text, "update")

    assert get_stored_cases(suite) == [
        {"id": "a", "vars": {"topic": "t"}, "metadata": {"n": 1}},
        CASE_B | {"vars": {"topic": "v"}, "expected": "given", "metadata": {"tier": "silver"}},
        {"id": "new", "vars": {"topic": "n"}},
    ]
    assert (result.added, result.updated) == (1, 2)
    assert_case_set_consistent(suite)


def test_record_updates_the_keys_it_has_and_null_clears_one(suite, upload_cases):
    upload_cases(suite, '{"id": "a", "expected": null, "metadata": {"n": 2}}', "update", "c.jsonl")

    assert get_stored_cases(suite)[0] == {
        "id": "a",
        "vars": {"topic": "t"},
        "metadata": {"tier": "gold", "n": 2},
    }


def test_replace_keeps_file_case_set_and_deletes_unused_set(suite, upload_cases):
    original = suite.case_set

    upload_cases(suite, "id,topic\nx,1\n", "replace")
    result = upload_cases(suite, "id,topic\ny,1\n", "replace")

    assert (get_stored_case_ids(suite), result.removed) == (["y"], 1)
    assert set(CaseSet.objects.all()) == {original, suite.case_set}


@pytest.mark.parametrize("mode", ["update", "replace"])
@pytest.mark.parametrize("format", ["csv", "xlsx", "jsonl"])
def test_export_imports_to_the_same_cases(db, tmp_path, mode, format):
    suite = create_stored_suite(
        CASE_A, CASE_B, {"id": "p", "input": "=1+1", "assertions": [PYTHON_ASSERTION]}
    )
    original_cases, path = get_stored_cases(suite), tmp_path / f"cases.{format}"
    with path.open("wb") as stream:
        export_cases(suite=suite, stream=stream, format=format)

    uploads.import_cases(suite=suite, path=path, name=path.name, mode=mode)

    assert get_stored_cases(suite) == original_cases


def test_every_invalid_row_is_reported_by_line_and_nothing_is_stored(suite, upload_cases):
    rows = ["ok,1,", "a,1,", "bad,1,many", "ok,2,", "wide,1,2,3"]

    with pytest.raises(InvalidInputError) as exc_info:
        upload_cases(suite, "\n".join(["id,topic,minimum_score", *rows]), "append")

    assert sorted(problem.line for problem in exc_info.value.problems) == [3, 4, 5, 6]
    assert (get_stored_cases(suite), suite.edited_at, CaseSet.objects.count()) == (
        [CASE_A, CASE_B],
        None,
        1,
    )


@pytest.mark.parametrize(
    ("text", "mode", "name", "expected"),
    [
        ("id,topic\n", "replace", "c.csv", (None, "", "no_cases")),
        ("topic\nx\n", "update", "c.csv", (2, "id", "required")),
        ("id,input\nx,y\n", "append", "c.csv", (2, "vars.topic", "missing_variable")),
        (
            json.dumps([{"topic": "x", "assertions": [PYTHON_ASSERTION]}]),
            "replace",
            "c.json",
            (1, "[0].assertions", "python_not_allowed"),
        ),
        (
            json.dumps([{"id": "a", "assertions": [PYTHON_ASSERTION]}]),
            "update",
            "c.json",
            (1, "assertions", "python_not_allowed"),
        ),
        (
            "- {topic: x, Assertions: [{type: python, function: a:b}]}",
            "append",
            "c.yaml",
            (1, "[0].assertions", "python_not_allowed"),
        ),
        ("print()", "append", "c.py", (None, "", "unsupported_format")),
    ],
)
def test_invalid_upload_is_rejected(suite, upload_cases, text, mode, name, expected):
    problem = capture_problem(upload_cases, suite, text, mode, name)

    assert summarize_problems([problem]) == [(name, *expected)]
    assert get_stored_cases(suite) == [CASE_A, CASE_B]


def test_file_without_ids_is_not_appended_twice(suite, upload_cases):
    upload_cases(suite, "topic\nfirst\n", "append")

    problem = capture_problem(upload_cases, suite, "topic\nsecond\nfirst\n", "append")

    assert summarize_problems([problem]) == [("cases.csv", 3, "", "duplicate_case")]


def test_file_over_size_limit_is_rejected(suite, tmp_path):
    with (path := tmp_path / "big.csv").open("wb") as stream:
        stream.truncate(MAX_UPLOAD_BYTES + 1)

    problem = capture_problem(
        uploads.import_cases, suite=suite, path=path, name="big.csv", mode="replace"
    )

    assert (problem.code, problem.params["limit"]) == ("file_too_large", MAX_UPLOAD_BYTES)


def test_edit_after_preview_causes_conflict(suite, upload_cases):
    etag = compute_cases_etag(suite)
    save_case(suite=Suite.objects.get(), raw_case={"id": "c", "vars": {"topic": "x"}})

    with pytest.raises(StaleEtagError):
        upload_cases(suite, "id,topic\nx,1\n", "replace", expected_etag=etag)

    assert get_stored_case_ids(suite) == ["a", "b", "c"]


def test_run_after_preview_causes_no_conflict(run_suite, upload_cases):
    suite = run_suite(build_recorded_suite("yes")).suite
    etag = compute_cases_etag(suite)
    run_suite(build_recorded_suite("yes"))

    assert upload_cases(suite, "id,output\nx,1\n", "replace", expected_etag=etag).added == 1


def test_edit_during_an_import_is_not_lost(suite, upload_cases, monkeypatch):
    original_merge = CaseStagingTable.merge_batches

    def merge_then_edit(staging_table, batches):
        yield from original_merge(staging_table, batches)
        save_case(suite=Suite.objects.get(), raw_case={"id": "c", "vars": {"topic": "x"}})

    monkeypatch.setattr(CaseStagingTable, "merge_batches", merge_then_edit)
    with pytest.raises(StaleEtagError):
        upload_cases(suite, "id,topic\nx,1\n", "append")

    assert (get_stored_case_ids(suite), CaseSet.objects.count()) == (["a", "b", "c"], 2)


@pytest.mark.parametrize(
    ("existing_csv", "mapping"),
    [
        ("input,output,Priority\nq,a,high\n", {"Priority": "metadata.Priority"}),
        ("input,output,metadata.priority\nq,a,high\n", {}),
        ("id,input,output,Priority\nexplicit,q,a,high\n", {}),
    ],
)
def test_duplicate_row_without_id_is_rejected(db, upload_cases, existing_csv, mapping):
    suite = create_stored_suite()
    upload_cases(suite, existing_csv, "append")

    with pytest.raises(InvalidInputError) as exc_info:
        upload_cases(
            suite, "input,output,Priority\nnew,a,high\nq,a,high\n", "append", mapping=mapping
        )

    assert [problem.line for problem in exc_info.value.problems] == [3]
    assert len(get_stored_case_ids(suite)) == 1


@pytest.mark.parametrize(
    ("text", "warning_lines"),
    [
        ("input,output\nq,a\n", [2]),
        ("question,output,left,right\nq,a,1,2\n", [2]),
        ("input,output,left,right\nq,a,2,1\n", [2]),
        ("input,output,left,right\nother,a,1,2\n", []),
        ("id,input,output,left,right\ncopy,q,a,1,2\n", []),
    ],
)
def test_similar_row_is_added_with_warning(db, upload_cases, text, warning_lines):
    suite = create_stored_suite()
    upload_cases(suite, "input,output,left,right\nq,a,1,2\n", "append")

    imported = upload_cases(suite, text, "append")

    assert imported.added == 1
    assert [warning.line for warning in imported.warnings if warning.line] == warning_lines
