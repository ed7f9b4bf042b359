from django.urls import reverse
from playwright.sync_api import expect

from suites.etags import compute_etag
from suites.models import RegisteredProvider, Suite
from suites.services.suites import create_prompt
from tests.support.browser import PHONE, assert_accessible, load_without_scripts
from tests.support.case_files import build_workbook
from tests.support.suites import (
    MODEL_TARGET,
    XSS_MARKUP,
    build_suite_url,
    create_stored_suite,
    get_stored_case_ids,
    get_stored_cases,
)
from webhooks.services import create_webhook


def select_case_file(page, text, name="cases.csv"):
    file = {"name": name, "mimeType": "text/csv", "buffer": text.encode()}
    page.get_by_label("Case file").set_input_files(file)


def test_suite_can_be_built_in_dashboard(mock_provider, page_as):
    page = page_as("admin")
    page.goto(reverse("suites:new"))
    page.get_by_label("Name").fill("Support")
    page.get_by_role("link", name="Add a provider").click()
    page.get_by_label("Name", exact=True).fill("local")
    page.get_by_label("Base URL").fill(mock_provider.url)
    assert_accessible(page)
    page.get_by_role("button", name="Save provider").click()
    expect(page.get_by_role("heading", name="New suite")).to_be_visible()
    expect(page.get_by_label("Name")).to_have_value("Support")
    page.goto(reverse("providers:list"))
    assert_accessible(page)
    page.get_by_role("link", name="Test local").click()
    page.get_by_label("Model").fill("small")
    page.get_by_role("button", name="Test connection").click()
    expect(page.get_by_text("Connected.")).to_be_visible()

    page.goto(reverse("suites:new"))
    page.get_by_label("Name").fill("Support")
    page.locator("[name=target-provider]").select_option("local")
    page.locator("[name=target-model]").fill("small")
    assert_accessible(page)
    page.get_by_role("button", name="Create suite").click()
    page.get_by_role("link", name="Upload file").click()
    select_case_file(page, "id,question,answer\na,Why?,Why\na,How?,How\n")
    page.get_by_label("Read answer as").select_option("expected")
    page.get_by_role("button", name="Import cases").click()
    expect(page.get_by_text("Line 3:")).to_be_visible()
    assert_accessible(page)
    select_case_file(page, "id,question,answer\na,Why?,Why\nb,How?,How\n")
    expect(page.get_by_text("Line 3:")).to_be_hidden()
    page.get_by_role("button", name="Import cases").click()
    expect(page.get_by_text("2 cases added.")).to_be_visible()

    page.get_by_role("link", name="Assertions").click()
    page.get_by_role("link", name="Add assertion").click()
    page.get_by_role("link", name="contains The answer contains").click()
    page.get_by_label("Value", exact=True).fill("{{expected}}")
    page.wait_for_load_state()
    page.keyboard.press("Control+Enter")
    expect(page.get_by_text("The assertion is saved.")).to_be_visible()

    suite = Suite.objects.get()
    assert get_stored_cases(suite)[1] == {"id": "b", "input": "How?", "expected": "How"}
    assert suite.plan["assertions"] == [{"type": "contains", "value": "{{expected}}"}]
    assert RegisteredProvider.objects.get().settings == {"base_url": mock_provider.url}


def test_file_selected_before_scripts_load_is_previewed(page_as):
    page = page_as("editor")

    with load_without_scripts(page, build_suite_url("upload", create_stored_suite())):
        select_case_file(page, "id,question,answer\na,Why?,Why\n")

    expect(page.get_by_label("Read answer as")).to_be_visible()


def test_case_round_trips_through_browser(page_as):
    special_text = "\n lead\r\nmixed\rends\n\t\x01\x0c\x7f\x85\u2028\ufeff\ufffe😀 &amp; "
    case = {
        "id": " a\nb ",
        "input": special_text,
        "vars": {special_text: special_text, "empty": ""},
        "expected": " x\t",
    }
    case |= {"context": [special_text, "b"], "metadata": {"n": 1.5, "s": "2"}, "output": "a\r\nb"}
    suite, page = create_stored_suite(case, "other"), page_as("editor")

    for query in ({}, {"as": "json"}):
        page.goto(build_suite_url("case", suite, id=case["id"], **query))
        page.get_by_role("button", name="Save case").click()
        expect(page.get_by_text("Nothing changed.")).to_be_visible()
    assert get_stored_cases(suite)[0] == case

    page.get_by_role("link", name="a b", exact=True).click()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete case").click()
    expect(page.get_by_text("is deleted")).to_be_visible()
    assert get_stored_case_ids(suite) == ["other"]


def test_every_page_is_accessible_and_shows_markup_as_text(page_as):
    assertion = {"type": "llm_judge", "name": XSS_MARKUP, "criteria": XSS_MARKUP}
    case = {
        "id": XSS_MARKUP,
        "input": XSS_MARKUP,
        "vars": {XSS_MARKUP: XSS_MARKUP},
        "metadata": {XSS_MARKUP: XSS_MARKUP},
    }
    suite = create_stored_suite(case, name=XSS_MARKUP, target=MODEL_TARGET, assertions=[assertion])
    for prompt in (XSS_MARKUP, XSS_MARKUP + " {{missing}}"):
        create_prompt(suite=suite, raw_prompt={"prompt": prompt, "note": XSS_MARKUP})
    page = page_as("editor")

    for page_url in (
        *(build_suite_url(name, suite) for name in ("cases", "assertions", "prompts", "settings")),
        *(build_suite_url(name, suite) for name in ("assertion_new", "prompt_new")),
        build_suite_url("case", suite, id=XSS_MARKUP),
        build_suite_url("assertion", suite, compute_etag(assertion)),
        build_suite_url("upload", suite),
    ):
        page.goto(page_url)
        if page_url.endswith("upload"):
            select_case_file(page, '<img src=x>,input\n"<script>alert(1)</script>",q\n')
            expect(page.get_by_role("cell", name="<script>alert(1)</script>")).to_be_visible()
        assert page.locator("main img, main script").count() == 0, page_url
        assert_accessible(page)


def test_workbook_with_several_sheets_prompts_for_sheet(page_as):
    def add_second_sheet(book):
        sheet = book.create_sheet("Cases")
        for row in (["id", "input"], ["selected", "Hello"]):
            sheet.append(row)

    suite, page = create_stored_suite(target=MODEL_TARGET), page_as("editor")
    content = build_workbook([["id", "input"], ["draft", "Old"]], add_second_sheet)
    page.goto(build_suite_url("upload", suite))
    file = {"name": "cases.xlsx", "mimeType": "application/zip", "buffer": content}
    page.get_by_label("Case file").set_input_files(file)
    page.get_by_label("Worksheet").select_option("Cases")
    expect(page.get_by_text("selected")).to_be_visible()
    assert_accessible(page)
    with page.expect_navigation():
        page.get_by_role("button", name="Import").click()

    assert get_stored_case_ids(suite) == ["selected"]


def test_long_names_do_not_overflow_mobile_viewport(mock_provider, page_as, user_factory):
    name = "customer_support_refund_assistant_production_europe_2027"
    provider = RegisteredProvider.objects.create(
        name=name, settings={"base_url": mock_provider.url}
    )
    create_webhook(name=name, url=mock_provider.url)
    suite = create_stored_suite("a", target=MODEL_TARGET)
    create_prompt(
        suite=suite, raw_prompt={"prompt": "{{input}}?"}, author=user_factory("editor", name)
    )
    page = page_as("admin", viewport=PHONE)

    for page_url in (
        build_suite_url("prompts", suite),
        reverse("providers:edit", args=[provider.pk]),
        reverse("providers:test", args=[name]),
        reverse("webhooks:list"),
    ):
        page.goto(page_url)
        overflows = page.locator("html, .table").evaluate_all(
            "boxes => boxes.map(box => box.scrollWidth - box.clientWidth)"
        )
        assert max(overflows) == 0, page_url
