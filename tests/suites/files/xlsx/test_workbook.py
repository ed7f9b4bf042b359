import datetime
import io
import re

import pytest
import xlsxwriter

from tests.support.case_files import (
    build_workbook,
    capture_problem,
    get_error_codes,
    load_cases,
    load_warnings,
    replace_zip_part,
)


def test_sheet_with_title_blank_rows_and_short_rows_is_read(write_file):
    rows = [[None, "Refund cases"], [], [None, "ID", "Input ", "Expected"], [None, "a", "Hi"], []]
    path = write_file("cases.xlsx", build_workbook([*rows, [None, 2, "One\ntwo", "007"]]))

    assert load_cases(path) == [
        {"id": "a", "input": "Hi"},
        {"id": "2", "input": "One\ntwo", "expected": "007"},
    ]


@pytest.mark.parametrize(
    ("value", "format_code", "expected"),
    [
        (42, "General", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (9007199254740, "General", "9007199254740"),
        (7, "000", "007"),
        (123456, "000-00-0000", "000-12-3456"),
        (123456, "000\\-00\\-0000", "000-12-3456"),
        (12345678901, "000\\.000\\.000\\-00", "123.456.789-01"),
        (12345, '00"/"00', "123/45"),
        (5550132, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "555-0132"),
        (4155550132, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(415) 555-0132"),
        (1234567, "#\\ ###\\ ##0", "1 234 567"),
        (12, "#\\ ###\\ ##0", "12"),
        (1.5, "00-00", "1.5"),
        (1.1, "0.00", "1.10"),
        (1.125, "0.00", "1.125"),
        (100, "0.00", "100.00"),
        (0.07, "0%", "7%"),
        (-1234.5, '"$"#,##0.00_);[Blue]("$"#,##0.00)', "-$1,234.50"),
        (5, "#,##0.00\\ [$€-407]", "5.00 €"),
        (30, '0 "days"', "30 days"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 1, 2), "mm-dd-yy", "2024-01-02"),
        (datetime.datetime(2024, 1, 2, 9, 30), "d/m/yyyy h:mm", "2024-01-02 09:30"),
        (datetime.time(9, 30), "hh:mm", "09:30"),
        (datetime.time(9, 30), "h:mm", "9:30"),
        (datetime.timedelta(hours=30), "[h]:mm:ss", "30:00:00"),
    ],
)
def test_number_is_read_with_its_format(write_file, value, format_code, expected):
    def apply_format(book):
        book.active["A2"].number_format = format_code

    path = write_file("cases.xlsx", build_workbook([["expected"], [value]], apply_format))

    assert load_cases(path)[0]["expected"] == expected


def test_formatted_cost_is_still_a_number(write_file):
    def apply_format(book):
        book.active["B2"].number_format = '"$"#,##0.00'

    path = write_file(
        "cases.xlsx", build_workbook([["input", "cost_usd"], ["Hi", 1234.5]], apply_format)
    )

    assert load_cases(path)[0]["cost_usd"] == 1234.5


def test_rich_text_formulas_and_1904_dates_are_read(write_file):
    with xlsxwriter.Workbook(data := io.BytesIO(), {"date_1904": True}) as book:
        sheet, date_format = book.add_worksheet(), book.add_format({"num_format": "d mmm yyyy"})
        sheet.write_row(0, 0, ["input", "expected", "day", "note"])
        sheet.write_rich_string(1, 0, "Be ", book.add_format({"bold": True}), "bold")
        sheet.write_string(1, 3, "a\r_x0041_")
        sheet.write_formula(1, 1, "=6*7", None, 42)
        sheet.write_datetime(1, 2, datetime.date(2024, 1, 2), date_format)
    phonetic_guide = b"<rPh sb='0' eb='1'><t>reading</t></rPh></si>"
    data = replace_zip_part(
        data.getvalue(), "sharedStrings", lambda xml: xml.replace(b"</si>", phonetic_guide)
    )

    [case] = load_cases(write_file("cases.xlsx", data))

    assert (case["input"], case["expected"]) == ("Be bold", "42")
    assert case["vars"] == {"day": "2024-01-02", "note": "a\r_x0041_"}


def test_shared_strings_are_resolved_out_of_order(write_file):
    with xlsxwriter.Workbook(data := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        texts = [f"Question {number} é" for number in range(6000)]
        sheet.write_column(0, 0, ["input", *texts])
        sheet.write_column(0, 1, ["expected", *reversed(texts)])

    cases = load_cases(write_file("cases.xlsx", data.getvalue()))

    assert [(case["input"], case["expected"]) for case in cases] == list(
        zip(texts, texts[::-1], strict=True)
    )


def test_sheet_with_known_columns_is_read_and_others_are_reported(write_file):
    def add_notes(book):
        book.create_sheet("Notes", 0).append(["Ask before editing"])

    path = write_file("cases.xlsx", build_workbook([["id", "input"], ["a", "Hi"]], add_notes))

    assert load_cases(path) == [{"id": "a", "input": "Hi"}]
    [warning] = load_warnings(path)
    assert (warning.file, warning.code) == ("cases.xlsx", "skipped_sheets")
    assert (warning.params["selected"], warning.params["skipped"]) == ("Sheet", ["Notes"])


def test_sheet_is_chosen_by_name(write_file):
    def add_sheet(book):
        for row in (["input"], ["Later"]):
            (book["May"] if "May" in book else book.create_sheet("May")).append(row)

    path = write_file("cases.xlsx", build_workbook([["input"], ["First"]], add_sheet))

    assert [case["input"] for case in load_cases(path, sheet="may ")] == ["Later"]
    problem = capture_problem(load_cases, path, sheet="June")
    assert (problem.code, problem.params["choices"]) == ("unknown_sheet", ["Sheet", "May"])
    assert "June" in problem.message
    csv_path = write_file("cases.csv", "input\na")
    assert get_error_codes(load_cases, csv_path, sheet="May") == ["not_a_workbook"]


def test_numeric_cells_do_not_affect_decimal_mark_inference(write_file):
    rows = [["input", "latency_ms"], ["a", 1.234], ["b", "2,5"], ["c", "1.234"]]

    cases = load_cases(write_file("cases.xlsx", build_workbook(rows)))

    assert [case["latency_ms"] for case in cases] == [1.234, 2.5, 1234]


@pytest.mark.parametrize(
    ("cell", "change", "expected"),
    [
        ("#DIV/0!", None, (2, "cell_error", "B")),
        ("=1+1", None, (2, "uncalculated_formula", "B")),
        ("Hi", lambda book: book.active.merge_cells("B2:B3"), (2, "merged_cells", None)),
        ("Hi", lambda book: book.copy_worksheet(book.active), (None, "ambiguous_sheet", None)),
    ],
)
def test_errors_merged_cells_and_ambiguous_sheets_are_rejected(write_file, cell, change, expected):
    path = write_file(
        "cases.xlsx", build_workbook([["input", "expected"], ["a", cell], ["b"]], change)
    )

    problem = capture_problem(load_cases, path)

    assert problem.file == "cases.xlsx"
    assert (problem.line, problem.code, problem.params.get("column")) == expected
    assert ("#DIV/0!" in problem.message) == (problem.code == "cell_error")


def test_file_in_wrong_format_is_rejected(write_file):
    for name, content, code in [
        ("cases.xlsx", "id,input\na,b\n", "invalid_workbook"),
        ("cases.csv", build_workbook([["input"], ["a"]]), "not_csv"),
        ("cases.xls", "id,input\na,b\n", "unsupported_format"),
    ]:
        assert get_error_codes(load_cases, write_file(name, content)) == [code]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (b'<c r="A2" t="inlineStr"><v>1.0</v><is><t>1.</t></is></c>', "1."),
        (b'<c r="A2" t="inlineStr"><is><r><t>a</t></r><r><t>b</t></r></is><v>1</v></c>', "ab"),
        (b'<c r="A2" s="" t=""><v>42</v></c>', "42"),
    ],
)
def test_cells_from_other_writers_are_read_as_displayed(write_file, cell, expected):
    def replace_cell(sheet):
        return re.sub(rb'<c r="A2".*?</c>', cell, sheet)

    data = replace_zip_part(build_workbook([["expected"], [0]]), "sheet1", replace_cell)

    assert load_cases(write_file("cases.xlsx", data))[0]["expected"] == expected
