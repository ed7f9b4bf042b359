import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.case_files import (
    build_model_plan,
    capture_problem,
    get_error_codes,
    load_cases,
    load_warnings,
    summarize_problems,
)

STANDARD_CSV = 'id,input,expected\na,"Où, et\nquand?",1.10\nb,Hello,N/A\n'
EXPECTED_CASES = [
    {"id": "a", "input": "Où, et\nquand?", "expected": "1.10"},
    {"id": "b", "input": "Hello", "expected": "N/A"},
]


@pytest.mark.parametrize(
    "text",
    [
        STANDARD_CSV,
        '\ufeffid,input,expected\r\na,"Où, et\nquand?",1.10\r\nb,Hello,N/A\r\n,\r\n',
        'id,input,expected\ra,"Où, et\nquand?",1.10\rb,Hello,N/A',
        'id;input;expected\na;"Où, et\nquand?";1.10\nb;Hello;N/A\n',
        'id\tinput\texpected\na\t"Où, et\nquand?"\t1.10\nb\tHello\tN/A\n',
        'id|input|expected\na|"Où, et\nquand?"|1.10\nb|Hello|N/A\n',
        'id, input, expected\na, "Où, et\nquand?", 1.10\nb, Hello, N/A\n',
        'id,input,expected,\na,"Où, et\nquand?",1.10,\n  \n\nb,Hello,N/A,\n',
        ',id,input,expected\n0,a,"Où, et\nquand?",1.10\n1,b,Hello,N/A\n',
        STANDARD_CSV.replace("id,input,expected", "ID, Input ,EXPECTED\u00a0"),
        f"sep=,\n{STANDARD_CSV}",
        f"Refund cases,,\n,,\n{STANDARD_CSV}",
        f"Output\n{STANDARD_CSV}",
        f"# Exported: Monday; by hand\n# Source: a, b\n{STANDARD_CSV}",
        f"Asked,,Wanted\n{STANDARD_CSV}",
    ],
)
def test_csv_dialects_yield_same_cases(write_file, text):
    assert load_cases(write_file("cases.CSV", text)) == EXPECTED_CASES


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-16", "Où est le café?"),
        ("cp1252", "It’s £5 – où est le café?"),
        ("cp1251", "Где находится ближайшее кафе?"),
        ("cp1250", "Zażółć gęślą jaźń"),
        ("cp932", "返品はできますか"),
        ("gbk", "这件商品可以退货吗？我们需要多长时间才能收到退款？"),
        ("utf-8", "<meta charset=iso-8859-1> café \x1b[0m"),
    ],
)
def test_common_encodings_are_detected_with_warning_unless_utf(write_file, encoding, text):
    path = write_file("cases.csv", f"id,input\na,{text}\n", encoding)

    assert load_cases(path) == [{"id": "a", "input": text}]
    assert any(warning.code == "legacy_encoding" for warning in load_warnings(path)) == (
        "utf" not in encoding
    )


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1254", "İade süresi kaç gün? değil"), ("cp1252", "perché è così")]
)
def test_ambiguous_encoding_is_rejected(write_file, encoding, text):
    path = write_file("cases.csv", f"id,input\na,{text}\n", encoding)

    assert get_error_codes(load_cases, path) == ["ambiguous_encoding"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_non_ascii_text_late_in_file_is_decoded(write_file, encoding):
    text = f"input\n{'a long line of plain text ' * 30_000}\nOù est le café?\n"

    assert load_cases(write_file("cases.csv", text, encoding))[1]["input"] == "Où est le café?"


def test_cell_text_is_not_coerced(write_file):
    cell_values = ["007", "1.10", "N/A", "null", "9007199254740993", "true", " padded ", "[1]"]
    rows = "".join(f"{text},{text},{text}\n" for text in cell_values)

    cases = load_cases(write_file("cases.csv", f"expected,word,metadata.code\n{rows}"))

    assert [case["expected"] for case in cases] == cell_values
    assert [case["vars"]["word"] for case in cases] == cell_values
    assert [case["metadata"]["code"] for case in cases] == [text.strip() for text in cell_values]


def test_empty_cell_is_absent_except_for_a_variable(write_file):
    path = write_file("cases.csv", "id,input,expected,metadata.kind,tone,Latency ms\na,Hi,, ,,\n")

    assert load_cases(path) == [{"id": "a", "input": "Hi", "vars": {"tone": ""}}]


def test_cell_of_several_megabytes_is_read(write_file):
    text = "word, and\n" * 390_000

    assert load_cases(write_file("cases.csv", f'id,input\na,"{text}"\n'))[0]["input"] == text


@pytest.mark.parametrize(
    ("cell", "context"),
    [
        ("One passage.", ["One passage."]),
        ("[1] The manual says so [2]", ["[1] The manual says so [2]"]),
        ('["a", {"id": "d", "text": "b"}]', ["a", {"text": "b", "id": "d"}]),
        ("['a\\n', \"it's\"]", ["a\n", "it's"]),
        ("['a'\n 'b']", ["a", "b"]),
        ("[\"it's\", 'b']", ["it's", "b"]),
        ("[1, 2]", ["[1, 2]"]),
        ("['a'] is a list", ["['a'] is a list"]),
    ],
)
def test_context_cell_is_one_text_or_a_list(write_file, cell, context):
    quoted = cell.replace('"', '""')

    assert (
        load_cases(write_file("cases.csv", f'id,context\na,"{quoted}"\n'))[0]["context"] == context
    )


def test_context_list_abbreviated_by_numpy_is_rejected(write_file):
    path = write_file("cases.csv", "id,context\na,['a' 'b' 'c' ... 'x' 'y' 'z']\n")

    assert capture_problem(load_cases, path).field == "context"


def test_json_cells_contain_structured_fields(write_file):
    header = "messages\tassertions\ttrace\tmetadata\tmetadata.b\texpected:json"
    cells = [
        '[{"role": "user", "content": "Hi"}]',
        '[{"type": "contains", "value": 1.10}]',
        '{"spans": [{"tool_name": "book"}]}',
        '{"a": 1}',
        "2",
        '{"total": 3}',
    ]

    [case] = load_cases(write_file("cases.tsv", header + "\n" + "\t".join(cells)))

    assert case["messages"] == [{"role": "user", "content": "Hi"}]
    assert case["assertions"][0]["value"] == "1.10"
    assert case["trace"]["spans"][0]["tool_name"] == "book"
    assert (case["metadata"], case["expected"]) == ({"a": 1, "b": "2"}, {"total": 3})


def test_column_names_are_normalized_to_suite_spelling(write_file):
    path = write_file("cases.csv", "Question ,Customer Name,METADATA.KIND\nWhy?,Kim,faq\n")
    assertion = {"type": "contains", "value": "{{customer_name}}", "when": {"kind": "faq"}}

    [case] = load_cases(path, build_model_plan("{{question}}", assertions=[assertion]))

    assert case["vars"] == {"question": "Why?", "customer_name": "Kim"}
    assert case["metadata"] == {"kind": "faq"}


def test_markdown_table_in_a_cell_is_not_the_header(write_file):
    cell = "Convert:\n| id | input | output |\n| 1 | a | b |\n| 2 | c | d |"

    [case] = load_cases(write_file("cases.csv", f'question,topic\n"{cell}",tables\n'))

    assert case["vars"] == {"question": cell, "topic": "tables"}


def test_title_above_unknown_columns_is_skipped_with_warning(write_file):
    path = write_file("cases.csv", "March cases\ncity;country\nParis;France\n")

    assert [case["vars"] for case in load_cases(path)] == [{"city": "Paris", "country": "France"}]
    [warning] = load_warnings(path)
    assert summarize_problems([warning]) == [("cases.csv", 2, "", "skipped_rows")]
    assert warning.params["count"] == 1


@pytest.mark.parametrize(
    ("text", "line", "code", "params"),
    [
        ("id,input\na,Hello, world\n", 2, "wrong_cell_count", {"actual": 3, "expected": 2}),
        ("input\nHello, world\nWell, well\n", 2, "wrong_cell_count", {"actual": 2, "expected": 1}),
        (
            "city\nParis, France\nOslo, Norway\n",
            2,
            "wrong_cell_count",
            {"actual": 2, "expected": 1},
        ),
        ("q,kind\nHello, you,answer\nb,c\n", 2, "wrong_cell_count", {"actual": 3, "expected": 2}),
        ("id,input\na,Line one\nline two\n", 3, "wrong_cell_count", {"actual": 1, "expected": 2}),
        ('id,input\na,"Hello\nb,Bye\n', 2, "invalid_quotes", {}),
        ('id,input\na,"Hi" she said\n', 2, "invalid_quotes", {}),
        ("id,,input\na,b,c\n", 2, "unnamed_column", {"column": 2}),
        ("id,input,Input\na,b,c\n", 1, "duplicate_column", {"headings": ["input", "Input"]}),
        *(
            (f"id,input\na,b\n{header}\nc,d\n", 3, "repeated_header", {})
            for header in ("id,input", "\ufeffid,input", '\ufeff"id","input"', "Input,ID")
        ),
        ("input\na\n\ufeffinput\nb\n", 3, "repeated_header", {}),
        (
            "input,metadata.Tier,metadata.tier\na,b,c\n",
            1,
            "duplicate_column",
            {"headings": ["metadata.Tier", "metadata.tier"]},
        ),
        ("id,input,cost_usd\na,b,1\nTotal,,1\n", 3, "empty_case", {}),
        ("```csv\nid,input\na,b\n```", 1, "syntax_error", {"cause": "code_fence"}),
        ("\n,,\n", None, "empty_file", {}),
    ],
)
def test_malformed_csv_is_rejected(write_file, text, line, code, params):
    problem = capture_problem(load_cases, write_file("cases.csv", text))

    assert (problem.file, problem.line, problem.code) == ("cases.csv", line, code)
    assert params.items() <= problem.params.items()


def test_invalid_json_cell_is_reported_with_case_and_column(write_file):
    problem = capture_problem(load_cases, write_file("cases.csv", "id,assertions\na,contains\n"))

    assert summarize_problems([problem]) == [("cases.csv", 2, "assertions", "syntax_error")]
    assert problem.case == "a"


def test_error_reports_line_and_spreadsheet_row(write_file):
    problem = capture_problem(load_cases, write_file("cases.csv", 'id,input\na,"1\n2\n3"\nb,c,d\n'))

    assert (problem.file, problem.line, problem.params["sheet_row"]) == ("cases.csv", 5, 3)
    assert "Row 3" in problem.message


CELLS = st.text("ab ,;\t|\"\n\r'é", min_size=1).filter(str.strip)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t|"),
    names=st.sampled_from([("question", "topic"), ("city", "country")]),
)
def test_cell_content_does_not_affect_separator_detection(write_file, rows, separator, names):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([names, *rows])

    cases = load_cases(write_file("cases.csv", text.getvalue()))

    assert [case["vars"] for case in cases] == [dict(zip(names, row, strict=True)) for row in rows]
