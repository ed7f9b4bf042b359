"""JSON and YAML case files, column mappings, previews and generated IDs."""

import json

import pytest

from suites.files.cases import read_cases
from suites.files.loader import spool_cases
from suites.preview import preview_case_file
from tests.support.case_files import (
    DEFAULT_PLAN,
    build_model_plan,
    capture_problem,
    capture_problems,
    load_cases,
    summarize_problems,
)

RECORD_JSON = '{"ID": 7, "question": "Why?", "expected": 1.10, "metadata.n": 2}'
EXPECTED_CASE = {"id": "7", "vars": {"question": "Why?"}, "expected": "1.10", "metadata": {"n": 2}}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cases.jsonl", f"\ufeff{RECORD_JSON}\r\n\r\n"),
        ("cases.jsonl", f"[{RECORD_JSON}]"),
        ("cases.json", f"[\n{RECORD_JSON}\n]"),
        ("cases.json", f'{{"cases": [{RECORD_JSON}]}}'),
        ("cases.yaml", "- ID: 7\n  question: Why?\n  expected: 1.10\n  metadata: {n: 2}"),
    ],
)
def test_record_keys_are_interpreted_like_columns(write_file, name, text):
    assert load_cases(write_file(name, text)) == [EXPECTED_CASE]


def test_every_invalid_line_is_reported(write_file):
    text = '{"input": "a"}\n{"input": \n[1]\n{"input": "a", "Input": "b"}\n{"cost_usd": -1}\n'

    problems = capture_problems(load_cases, write_file("cases.jsonl", text))

    assert summarize_problems(problems) == [
        ("cases.jsonl", 2, "", "syntax_error"),
        ("cases.jsonl", 3, "", "not_mapping"),
        ("cases.jsonl", 4, "", "duplicate_column"),
        ("cases.jsonl", 5, "cost_usd", "greater_than_equal"),
    ]


def test_nul_and_surrogates_are_replaced_with_visible_characters(write_file):
    [case] = load_cases(write_file("cases.jsonl", '{"id": "\\ud800", "input": "a\\u0000\\ud800"}'))

    assert case == {"id": "\ufffd", "input": "a␀\ufffd"}


def test_cases_that_share_an_alias_keep_their_own_variables(write_file):
    text = "- {vars: &shared {a: 1}, b: 2}\n- {vars: *shared, c: 3}"

    cases = load_cases(write_file("cases.yaml", text))

    assert [case["vars"] for case in cases] == [{"a": "1", "b": "2"}, {"a": "1", "c": "3"}]


def test_upload_name_determines_format_and_error_location(write_file):
    problem = capture_problem(load_cases, write_file("tmp1234", "id,input\na\n"), name="March.csv")

    assert (problem.file, problem.line, problem.code) == ("March.csv", 2, "wrong_cell_count")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("cases.csv", "id,Question,truth,kind,notes\na,Why?,So,faq,old\n"),
        ("cases.jsonl", '{"id":"a","Question":"Why?","truth":"So","kind":"faq","notes":"old"}'),
    ],
)
def test_mapping_assigns_columns_to_fields(write_file, name, text):
    path = write_file(name, text)
    mapping = {"question": "input", "truth": "expected", "kind": "metadata.kind", "notes": "ignore"}

    [case] = load_cases(path, mapping=mapping)

    assert case == {"id": "a", "input": "Why?", "expected": "So", "metadata": {"kind": "faq"}}
    for invalid_mapping, code, params in [
        ({"truth": "expcted"}, "unknown_field", {"suggestion": "expected"}),
        ({"trut": "expected"}, "unknown_column", {"suggestion": "truth"}),
        ({"truth": "input", "kind": "input"}, "duplicate_column", {"headings": ["truth", "kind"]}),
    ]:
        problem = capture_problem(load_cases, path, mapping=invalid_mapping)
        assert problem.code == code
        assert params.items() <= problem.params.items()


def test_column_aliases_are_suggested_but_not_applied(write_file):
    path = write_file("cases.csv", "question,answer,Ground truth,contexts\nWhy?,So,Because,Text\n")

    file_preview = preview_case_file(path)

    assert file_preview.rows == [["Why?", "So", "Because", "Text"]]
    assert list(file_preview.suggested_mapping.values()) == [
        "input",
        "output",
        "expected",
        "context",
    ]
    assert list(load_cases(path)[0]) == ["id", "vars"]
    assert load_cases(path, mapping=file_preview.suggested_mapping)[0]["expected"] == "Because"


def test_ambiguous_columns_are_not_suggested(write_file):
    file_preview = preview_case_file(
        write_file("cases.jsonl", '{"question": "a", "prompt": "b", "answer": [1]}')
    )

    assert (file_preview.columns, file_preview.rows) == (
        ["question", "prompt", "answer"],
        [["a", "b", "[1]"]],
    )
    assert file_preview.suggested_mapping == {}
    assert file_preview.ambiguous_columns["answer"] == ["expected", "output"]


def load_case_ids(write_file, text):
    return [case["id"] for case in load_cases(write_file("cases.csv", text))]


def test_generated_id_is_stable_under_new_rows_order_and_answer(write_file):
    first_id, second_id = load_case_ids(
        write_file, "question,lang,expected\nOne?,en,1\nTwo?,en,2\n"
    )

    later_ids = load_case_ids(
        write_file, "Lang,QUESTION,expected\nen,New?,0\nen,Two?,two\nen,One?,1\n"
    )

    assert later_ids[1:] == [second_id, first_id]
    assert len(set(later_ids)) == 3


def test_duplicate_generated_id_gets_unused_suffix(write_file):
    [generated_id] = load_case_ids(write_file, "input\nSame\n")
    filler = "".join(f",Other {number}\n" for number in range(600))

    ids = load_case_ids(
        write_file, f"id,input\n,Same\n{filler},Same\n{generated_id}-2,Given\n,Same\n"
    )

    assert [ids[0], *ids[-3:]] == [
        generated_id,
        f"{generated_id}-3",
        f"{generated_id}-2",
        f"{generated_id}-4",
    ]


def test_duplicate_ids_are_reported_with_other_problems(write_file):
    text = "id,input,cost_usd\na,1,\nb,2,\na,3,\nb,4,free\n"

    number_problem, *duplicates = capture_problems(load_cases, write_file("cases.csv", text))

    assert number_problem.code == "not_number"
    assert summarize_problems(duplicates) == [
        ("cases.csv", n, "id", "duplicate_id") for n in (4, 5)
    ]
    assert [(problem.case, problem.params["line"]) for problem in duplicates] == [
        ("a", 2),
        ("b", 3),
    ]


def test_same_problem_on_many_rows_is_reported_once(write_file):
    rows = "".join(f"c{number},Why?\n" for number in range(2000))

    problem = capture_problem(
        load_cases,
        write_file("cases.csv", f"id,questoin\n{rows}"),
        build_model_plan("{{question}}"),
    )

    assert summarize_problems([problem]) == [("cases.csv", 2, "vars.question", "missing_variable")]
    assert (problem.case, problem.params["case_count"]) == ("c0", 2000)
    assert all(
        value in problem.message for value in ("{{question}}", "questoin", "1,999", "3-2001")
    )


def test_list_of_problems_is_capped(write_file):
    rows = "".join(f"c{number},a\n" for number in range(300))

    problems = capture_problems(load_cases, write_file("cases.csv", f"id,input\n{rows}{rows}"))

    assert len(problems) == 101
    assert (problems[-1].code, problems[-1].params) == ("omitted_problems", {"count": 200})


def test_digest_depends_on_content_and_order_but_not_format(write_file):
    def compute_digest(name, text):
        with spool_cases(read_cases(write_file(name, text)), DEFAULT_PLAN) as spool:
            assert (spool.count, sum(map(len, spool.iter_batches()))) == (2, 2)
            return spool.digest

    expected_digest = compute_digest(
        "a.json", json.dumps([{"id": "a", "input": "1"}, {"id": "b", "input": "2"}])
    )

    assert compute_digest("a.csv", "id,input\na,1\nb,2") == expected_digest
    assert compute_digest("a.csv", "id,input\nb,2\na,1") != expected_digest
    assert compute_digest("a.csv", "id,input,output\na,1,\nb,2,3") != expected_digest
