from django.urls import reverse
from playwright.sync_api import expect

from dashboard.evaluators.presenters import EXAMPLES
from suites.models import RegisteredProvider
from tests.support.browser import assert_accessible


def wait_for_swap(page, action):
    """Call `action`, which replaces the live test, and wait until htmx has settled."""
    page.evaluate("""() => {
        delete document.body.dataset.settled;
        document.addEventListener("htmx:after:settle", () => (document.body.dataset.settled = ""));
    }""")
    action()
    expect(page.locator("body[data-settled]")).to_be_attached()


def test_editor_views_heat_map_and_corrects_answer(page_as):
    page = page_as("editor")
    page.goto(reverse("evaluators"))
    assert_accessible(page)
    result = page.get_by_role("region", name="Result")

    wait_for_swap(page, page.get_by_role("button", name="Show a heat map").click)
    expect(result).to_be_focused()
    expect(page.locator(".heat-map [open]")).to_contain_text("Contradicted")
    expect(page.locator(".heat-map [aria-current]")).to_contain_text("60 days")
    assert_accessible(page)

    page.get_by_label("Answer", exact=True).fill("Returns are free.")
    wait_for_swap(page, lambda: page.keyboard.press("Control+Enter"))
    expect(result.locator(".stats")).to_contain_text("Passed")

    wait_for_swap(page, lambda: page.get_by_label("Assertion").select_option("regex"))
    expect(page.get_by_label("Answer", exact=True)).to_have_value("Returns are free.")
    page.get_by_label("Value").fill("(")
    wait_for_swap(page, page.get_by_role("button", name="Run test").click)
    expect(page.locator("#id_assertion-value_error")).to_contain_text("regular expression")
    assert_accessible(page)


def test_resubmitted_example_gives_same_result(page_as):
    page = page_as("editor")
    page.goto(reverse("evaluators"))
    summary = page.locator(".result > summary")

    for example in EXAMPLES.values():
        wait_for_swap(page, page.get_by_role("button", name=example.label, exact=True).click)
        example_summary = summary.text_content()
        wait_for_swap(page, page.get_by_role("button", name="Run test").click)
        assert summary.text_content() == example_summary


def test_live_test_calls_configured_default_judge(page_as, mock_provider):
    page = page_as("admin")
    RegisteredProvider.objects.create(name="local", settings=mock_provider.providers["local"])
    page.goto(reverse("evaluators"))
    example = page.get_by_role("button", name="calls the judge")
    example.click()
    expect(page.locator(".result")).to_contain_text("provider_not_found")

    page.get_by_label("Default judge").fill("local/judge")
    page.get_by_role("button", name="Save defaults").click()
    expect(page.get_by_text("local/judge is set up.")).to_be_visible()
    page.wait_for_load_state()
    example.click()

    expect(page.locator(".result")).to_contain_text("5 of 5")
    assert_accessible(page)
