"""Tests the stylesheet and app.js in Chromium, on markup injected into a real page."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import assert_accessible
from tests.support.templates import render_template

STATUSES = [
    *("passed", "failed", "timed_out", "error", "unavailable", "pending", "blocked"),
    *("queued", "running", "stopped", "cancelled", "partially_supported", "unsupported", "warning"),
]


@pytest.fixture
def render_in_browser(page_as):
    def inject_markup(source, **context):
        page = page_as("viewer")
        page.goto("/settings/password")
        html = render_template(source, **context)
        page.locator("main").evaluate("(main, html) => main.innerHTML = html", html)
        return page

    return inject_markup


def test_statuses_have_distinct_icons_and_accessible_colours(render_in_browser):
    page = render_in_browser(
        "{% for s in all %}<p>{{ s|status }} {{ s|badge }}</p>"
        "{% gate s s summary=s %}{% endgate %}{% endfor %}",
        all=STATUSES,
    )

    styles = page.locator(".status:not(.badge)").evaluate_all(
        """all => all.map(e => getComputedStyle(e, "::before"))
                     .map(style => [style.maskImage, style.backgroundColor])"""
    )

    assert len({shape for shape, _ in styles}) == len(STATUSES)
    assert len({colour for _, colour in styles[:6]}) == 6
    assert_accessible(page)


def test_keyboard_shortcuts_are_disabled_while_typing(render_in_browser):
    page = render_in_browser(
        '{% search_box "Find" %}<a href="#next" data-key="j ArrowRight">Next</a>'
        '<a href="#sent" data-key="Mod+Enter">Send</a>'
    )

    page.keyboard.type("/j")
    expect(page.get_by_role("searchbox")).to_have_value("j")
    assert "#" not in page.url
    page.keyboard.press("Control+Enter")
    page.wait_for_url("**/password#sent")
    page.keyboard.press("/")
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowRight")
    page.wait_for_url("**/password#next")


def test_row_click_navigates_menu_closes_and_filter_autosubmits(render_in_browser):
    page = render_in_browser(
        '<table><tr><td><a href="#case" data-row-link>Case</a></td><td>Why</td></tr></table>'
        '<form data-autosubmit><input type="checkbox" name="mine"></form>'
    )

    page.get_by_label("Account:").click()
    expect(page.get_by_text("Sign out")).to_be_visible()
    page.get_by_text("Why").click()
    page.wait_for_url("**/password#case")
    expect(page.get_by_text("Sign out")).to_be_hidden()
    page.get_by_role("checkbox").click()
    page.wait_for_url(lambda url: "?mine=on" in url)
