"""The suite list and a suite's overview, in Chromium."""

from playwright.sync_api import expect

from tests.support.browser import assert_accessible
from tests.support.history import create_empty_suite
from tests.support.web import UNSAFE_HTML


def test_browser_escapes_html_and_charts_support_keyboard(runs_with_html, page_as):
    first, _ = runs_with_html
    create_empty_suite()
    page = page_as("editor")

    page.goto("/")
    assert_accessible(page)
    expect(page.locator("img")).to_have_count(0)
    page.get_by_role("link", name=UNSAFE_HTML, exact=True).click()
    assert_accessible(page)
    expect(page.locator("img")).to_have_count(0)

    rate = page.locator(".trend").first
    rate.locator('a[tabindex="0"]').focus()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    expect(rate.locator("[data-readout]")).to_contain_text(f"Run {first.short_key}")
    page.keyboard.press("Enter")
    page.wait_for_url(f"**/runs/{first.key}")
