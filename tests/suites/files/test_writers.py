import csv
import io
import json

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine.plan import Case
from suites.files.writers import EXPORT_FORMATS, write_cases
from tests.support.case_files import capture_problem, load_cases

EDGE_CASE_STRINGS = [
    "",
    " ",
    "007",
    "1.10",
    "N/A",
    "null",
    "9007199254740993",
    "=1+1",
    "-5",
    '["a"]',
    "a\r\nb",
]
TEXT = st.sampled_from(
    [*EDGE_CASE_STRINGS, "_x0041_x0042_", "<r>a</r>", "['a']", "\x01\ufffe"]
) | st.text(max_size=8)
NAME = st.sampled_from(["a", "A", "id", "=b", "c:json", " d", "vars.e"]) | st.text(max_size=3)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 2**60) | st.sampled_from([1.0, -0.25]) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAME, inner, max_size=2),
    max_leaves=3,
)
CASE = st.fixed_dictionaries(
    {},
    optional={
        "input": JSON,
        "vars": st.dictionaries(NAME, JSON, max_size=2),
        "expected": TEXT,
        "context": st.lists(TEXT | st.fixed_dictionaries({"text": TEXT, "id": TEXT}), max_size=2),
        "metadata": st.dictionaries(NAME, JSON, max_size=2),
        "assertions": st.sampled_from([[], [{"type": "contains", "value": "1.10"}]]),
        "trace": st.just({"spans": [{"tool_name": "book"}]}),
        "cost_usd": st.floats(0, 1e9),
    },
)


def export_to_bytes(cases, format):
    write_cases(
        [Case.model_validate(case).to_json() for case in cases], stream := io.BytesIO(), format
    )
    return stream.getvalue()


@pytest.mark.parametrize("format", EXPORT_FORMATS)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(cases=st.lists(CASE, min_size=1, max_size=3), prefix=TEXT)
def test_export_and_import_round_trip(write_file, format, cases, prefix):
    cases = [{"id": f"{prefix}{number}", **case} for number, case in enumerate(cases)]

    imported_cases = load_cases(write_file(f"cases.{format}", export_to_bytes(cases, format)))

    assert imported_cases == [json.loads(Case.model_validate(case).to_json()) for case in cases]


@pytest.mark.parametrize("format", ["csv", "xlsx"])
@pytest.mark.parametrize(
    "metadata_by_case", [[{"a": 1, "A": 2}], [{"User tier": "gold"}, {"user_tier": "free"}]]
)
def test_spellings_of_one_metadata_key_round_trip(write_file, format, metadata_by_case):
    cases = [
        {"id": str(index), "input": "Hi", "metadata": metadata}
        for index, metadata in enumerate(metadata_by_case)
    ]

    assert load_cases(write_file(f"cases.{format}", export_to_bytes(cases, format))) == cases


def test_simple_cases_export_as_plain_columns():
    case = {"id": "007", "vars": {"question": "Why?"}, "expected": "-5", "metadata": {"k": "1.10"}}

    text = export_to_bytes([case], "csv").decode("utf-8-sig")

    assert text == "id,question,expected,metadata.k\r\n007,Why?,-5,1.10\r\n"


@pytest.mark.parametrize("formula", ["=1+1", "+A1", "-2+A1", "@SUM(A1)", "\t=1"])
def test_no_cell_is_a_formula(formula):
    cases = [{"id": formula, "input": formula, "vars": {formula: "a"}}]

    rows = csv.reader(io.StringIO(export_to_bytes(cases, "csv").decode("utf-8-sig")))
    sheet = openpyxl.load_workbook(io.BytesIO(export_to_bytes(cases, "xlsx"))).active

    assert [cell for row in rows for cell in row if cell[0] in "=+-@\t"] == []
    assert {cell.data_type for row in sheet for cell in row} == {"s"}


def test_text_over_excel_limit_is_rejected_before_writing():
    stream = io.BytesIO()

    problem = capture_problem(
        write_cases, [Case(id="long", input="a" * 32_768).to_json()], stream, "xlsx"
    )

    assert (problem.case, problem.code) == ("long", "too_long")
    assert stream.getvalue() == b""
