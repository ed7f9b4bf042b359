import io
import json

import pytest

from engine.core.limits import MAX_CASES, MAX_FIELD_CHARS, MAX_FILE_BYTES
from suites.files import source
from suites.files.cases import read_cases
from suites.files.documents import parse_document, read_document
from tests.support.case_files import (
    build_workbook,
    capture_problem,
    get_error_codes,
    load_cases,
    replace_zip_part,
)


def read_first_row(path):
    return next(read_cases(path))


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("cases.csv", "A title\ninput\n", "a\n", ""),
        ("cases.jsonl", "", "{}\n", ""),
        ("cases.json", "[", "{},", "{}]"),
        ("cases.yaml", "", "- {}\n", ""),
        ("cases.yaml", "# [\n[", "{},", "{}, # last\n]"),
    ],
)
def test_too_many_cases_are_rejected_before_first_row(write_file, name, start, row, end):
    max_row_count = MAX_CASES - bool(end)

    assert read_first_row(write_file(name, start + row * max_row_count + end)).problems == ()
    path = write_file(name, start + row * (max_row_count + 1) + end)
    assert get_error_codes(read_first_row, path) == ["too_many_cases"]


@pytest.mark.parametrize(
    "item",
    [
        "{input: it's C# or 'tis, vars: {a: [1, {b: 2}]}}",
        """{"input":"a], \\"b\\", {", expected: 'it''s, ]'}""",
        "{input: a} # b, c]\n",
    ],
)
def test_item_count_ignores_commas_inside_cases(monkeypatch, item):
    monkeypatch.setattr(source, "MAX_CASES", 450)

    def is_over_limit(count):
        return source.has_too_many_items(io.StringIO(", ".join([item] * count) + "]"), yaml=True)

    assert (is_over_limit(450), is_over_limit(451)) == (False, True)


def test_oversized_file_is_rejected_without_reading(write_file):
    path = write_file("cases.csv", "input\na\n")
    with path.open("ab") as file:
        file.truncate(MAX_FILE_BYTES + 1)

    for options, limit in [({}, "1 GB"), ({"max_bytes": 10**8}, "100 MB")]:
        problem = capture_problem(load_cases, path, **options)
        assert problem.code == "file_too_large"
        assert limit in problem.message


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("cases.csv", "input\n%s\n"),
        ("cases.jsonl", '{"input": "%s"}'),
        ("cases.json", '[{"input": "%s"}]'),
        ("cases.yaml", "- input: %s"),
    ],
)
def test_field_length_limit_is_inclusive(write_file, name, template):
    text = "a" * MAX_FIELD_CHARS

    assert load_cases(write_file(name, template % text))[0]["input"] == text
    assert get_error_codes(load_cases, write_file(name, template % f"{text}a")) == ["too_long"]
    assert get_error_codes(load_cases, write_file(name, template % (text * 9))) == ["case_too_long"]


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_nesting_limit_is_inclusive(name):
    def build_nested_list(depth):
        return "[" * depth + "]" * depth

    assert json.dumps(parse_document(build_nested_list(64), name).value) == build_nested_list(64)
    for depth in (65, 1_000_000):
        assert get_error_codes(parse_document, build_nested_list(depth), name) == ["too_deep"]


def test_nesting_through_aliases_is_counted():
    text = "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70))

    assert get_error_codes(parse_document, text, "a.yaml") == ["too_deep"]


@pytest.mark.parametrize("wrap", ["[%s]", "{<<: [%s]}"])
def test_alias_bomb_is_rejected(wrap):
    levels = (f"a{n + 1}: &a{n + 1} " + wrap % ", ".join([f"*a{n}"] * 9) for n in range(12))

    text = "\n".join(["a0: &a0 {}", *levels])

    assert get_error_codes(parse_document, text, "a.yaml") == ["aliases_too_large"]


def test_alias_expansion_across_cases_counts_toward_file_limit(write_file):
    path = write_file("a.yaml", f"x: &x {'a' * 1_000_000}\ncases:\n" + "- {input: *x}\n" * 1001)

    problem = capture_problem(read_document, path, spooled_key="cases")

    assert (problem.code, problem.params["limit"]) == ("aliases_too_large", MAX_FILE_BYTES)


def test_alias_bomb_in_case_file_is_rejected_before_expansion(write_file):
    path = write_file("a.yaml", f"- input: &x {'a' * 1_000_000}\n" + "- {input: *x}\n" * 1001)
    rows = []

    problem = capture_problem(rows.extend, read_cases(path))

    assert (problem.code, problem.params["limit"]) == ("aliases_too_large", MAX_FILE_BYTES)
    assert len(rows) < 10


@pytest.mark.parametrize("name", ["cases.jsonl", "cases.json", "cases.yaml"])
def test_value_limit_ignores_commas_in_strings(write_file, name):
    def write_case_file(value):
        return write_file(
            name,
            json.dumps({"input": value}) if "jsonl" in name else json.dumps([{"input": value}]),
        )

    assert get_error_codes(load_cases, write_case_file([1] * 500_001)) == ["too_many_values"]
    assert len(load_cases(write_case_file('",' * 900_000))) == 1


TURN_WITH_MANY_ASSERTIONS = {"assertions": [{"type": "contains", "value": "a"}] * 101}


@pytest.mark.parametrize(
    "case",
    [
        {"assertions": TURN_WITH_MANY_ASSERTIONS["assertions"] * 2},
        {"turns": [TURN_WITH_MANY_ASSERTIONS, TURN_WITH_MANY_ASSERTIONS]},
    ],
)
def test_too_many_assertions_are_rejected(write_file, case):
    path = write_file("cases.json", json.dumps([case]))

    assert get_error_codes(load_cases, path) == ["too_many_assertions"]


ROW_XML_TEMPLATE = b'<row><c t="inlineStr"><is><t>%s</t></is></c></row>'


@pytest.mark.parametrize(
    ("prolog", "build_rows", "code"),
    [
        (b"", lambda: b"<row/>" * 5_000_000, "compression_ratio"),
        (b"", lambda: b"<row/>" * 1_100_000, "too_many_rows"),
        (b"", lambda: ROW_XML_TEMPLATE % (b"a" * 5_000_000), "too_long"),
        (b"", lambda: b'<row r="%s"/>' % (b"1" * 5_000_000), "too_long"),
        (b"", lambda: b"<a>" * 100_000, "too_deep"),
        (b"", lambda: b'<row><c r="ZZZZ1"><v>1</v></c></row>', "invalid_workbook"),
        (b'<!DOCTYPE a [<!ENTITY b "c">]>', lambda: ROW_XML_TEMPLATE % b"&b;", "invalid_workbook"),
    ],
)
def test_workbook_bomb_is_rejected(write_file, prolog, build_rows, code):
    sheet = prolog + b"<worksheet><sheetData>" + build_rows() + b"</sheetData></worksheet>"
    data = replace_zip_part(build_workbook([]), "sheet1.xml", lambda _: sheet)

    assert get_error_codes(load_cases, write_file("cases.xlsx", data)) == [code]
