from django.core.files.uploadedfile import SimpleUploadedFile

from suites.etags import compute_etag
from tests.support.case_files import build_workbook
from tests.support.suites import (
    MODEL_TARGET,
    build_suite_url,
    create_stored_suite,
    get_stored_cases,
    parse_form_data,
)


def test_one_of_several_sheets_is_chosen_previewed_and_imported(as_editor):
    def add_sheet(book):
        sheet = book.create_sheet("May")
        sheet.append(["input"])
        sheet.append(["Later"])

    def post_workbook(**fields):
        file = SimpleUploadedFile("cases.xlsx", build_workbook([["input"], ["First"]], add_sheet))
        return as_editor.post(
            build_suite_url("upload", suite), {"file": file, **fields}
        ).content.decode()

    suite = create_stored_suite(target=MODEL_TARGET)

    assert '<option value="May">' in post_workbook()
    assert "Later" in post_workbook(sheet="May")
    post_workbook(
        sheet="May", mode="append", **{"import": "", f"column-{compute_etag('input')}": "input"}
    )
    assert [case["input"] for case in get_stored_cases(suite)] == ["Later"]


def test_a_sheet_that_was_not_previewed_is_not_imported(as_editor):
    def add_sheet(book):
        sheet = book.create_sheet("May")
        sheet.append(["input"])
        sheet.append(["Later"])

    def post_workbook(fields):
        file = SimpleUploadedFile("cases.xlsx", build_workbook([["input"], ["First"]], add_sheet))
        return as_editor.post(build_suite_url("upload", suite), {"file": file, **fields})

    suite = create_stored_suite(target=MODEL_TARGET)
    first_preview = post_workbook(parse_form_data(post_workbook({})))

    response = post_workbook(parse_form_data(first_preview) | {"sheet": "May", "import": ""})

    assert (get_stored_cases(suite), response.context["form"].preview.rows) == ([], [["Later"]])
