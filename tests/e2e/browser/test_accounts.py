"""The account pages in Chromium."""

import asyncio

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from accounts.models import Token, User
from accounts.services import authenticate_token, create_invitation, create_setup_link, create_token
from tests.support.browser import assert_accessible, call_in_thread
from tests.support.web import PASSWORD


def test_signing_in_works_by_keyboard_and_is_accessible(page, user_factory):
    page.goto(create_setup_link())
    assert_accessible(page)
    user_factory("viewer")
    page.goto("/settings/password")

    page.get_by_label("Username").press_sequentially("viewer")
    page.keyboard.press("Tab")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("do not match")
    assert_accessible(page)
    page.get_by_label("Password").press_sequentially(PASSWORD + "\n")
    page.wait_for_url("/settings/password")

    page.keyboard.press("Tab")
    expect(page.get_by_text("Skip to content")).to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(page.get_by_role("main")).to_be_focused()


def test_admin_changes_role_and_confirms_deactivation(page_as, user_factory):
    other_user = user_factory("viewer", "a-rather-long-address-for-a-narrow-screen@example.com")
    create_invitation(role="editor", note="Support lead")
    page = page_as("admin")
    page.goto("/settings/people")
    row = page.get_by_role("row").filter(has_text=other_user.username)

    row.get_by_role("combobox").select_option("editor")
    row.get_by_role("button", name="Save").click()
    expect(page.get_by_text("now has the editor role")).to_be_visible()
    assert_accessible(page)

    # Playwright dismisses dialogs by default.
    row.get_by_role("button", name="Deactivate").click()
    page.reload()
    assert User.objects.get(pk=other_user.pk).is_active
    page.once("dialog", lambda dialog: dialog.accept())
    row.get_by_role("button", name="Deactivate").click()
    expect(row).to_contain_text("Deactivated")


def test_new_token_can_be_copied_and_reload_creates_no_duplicate(page_as):
    page = page_as("editor", permissions=["clipboard-read", "clipboard-write"])
    page.goto("/settings/tokens")
    page.get_by_label("Name").fill("ci")
    page.get_by_role("button", name="Create token").click()
    page.wait_for_load_state()

    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("status")).to_have_text("Copied")
    assert authenticate_token(page.evaluate("navigator.clipboard.readText()"))
    assert_accessible(page)
    page.reload()

    expect(page.locator("#secret")).to_have_count(0)
    assert Token.objects.count() == 1


def test_htmx_post_redirects_to_login_after_session_expires(page_as):
    page = page_as("viewer")
    create_token(name="ci", role="viewer", creator=page.user)
    page.goto("/settings/password")
    post_script = "url => htmx.ajax('POST', url, {target: '#main', select: '#main'})"

    page.evaluate(post_script, f"/settings/tokens/{Token.objects.get().pk}/revoke")
    expect(page.get_by_text("is revoked")).to_be_visible()
    Session.objects.all().delete()
    page.evaluate(f"url => void ({post_script})(url)", "/settings/tokens")

    page.wait_for_url("/login?next=/settings/password")


def test_browser_fixtures_detect_violations_and_allow_asyncio(page):
    page.goto("/login")

    with page.expect_console_message(lambda message: "CSP violation" in message.text):
        page.evaluate("""document.body.insertAdjacentHTML("beforeend", '<input style="top: 0">')""")
    with pytest.raises(AssertionError, match="label"):
        assert_accessible(page)

    assert any("CSP violation" in error for error in page.errors)
    page.errors.clear()
    assert call_in_thread(asyncio.run, asyncio.sleep(0, "ran")) == "ran"
