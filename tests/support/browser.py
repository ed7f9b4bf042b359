"""Chromium against a live server. A console error or a CSP violation fails the test."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.conf import settings
from django.db import connections
lazy from axe_playwright_python.sync_playwright import Axe
lazy from playwright.sync_api import expect, sync_playwright

from tests.support.services import require_service

NO_BACKGROUND_NETWORK_ARGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
FULL_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
# It renders no browser interface, so it takes much less CPU time.
HEADLESS_SHELL = "chromium-headless-shell"
DESKTOP = {"width": 1440, "height": 900}
PHONE = {"width": 390, "height": 844}
_REPORT_VIOLATIONS = """document.addEventListener("securitypolicyviolation", (event) =>
    console.error(`CSP violation: ${event.violatedDirective} ${event.blockedURI}`))"""
# `Axe.run` would load axe again for each viewport, and transfer the passed rules too. `preload` is
# off because axe's fetch of the stylesheet is not what is being tested.
_FIND_VIOLATIONS = """axe.run({resultTypes: ["violations"], preload: false})
    .then((results) => results.violations)"""


@pytest.fixture
def browser(monkeypatch, request):
    """A browser per test, because Playwright occupies the thread's event loop while it is open.

    List fixtures that call `asyncio.run` before `page`, and use `call_in_thread` in the test. An
    indirect parameter adds launch options, and selects the full browser, which has a back-forward
    cache.
    """
    # Some expectations wait for a whole run, on a machine that other tests keep busy.
    expect.set_options(timeout=30_000)
    launch_options = getattr(request, "param", {})
    programs = FULL_BROWSERS if launch_options else (HEADLESS_SHELL, *FULL_BROWSERS)
    candidates = map(shutil.which, programs)
    path = require_service(next(filter(None, candidates), None), "Chromium", "install it on PATH")
    # Django treats Playwright's loop as async code, and would reject the test's queries.
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=NO_BACKGROUND_NETWORK_ARGS, **launch_options
        )
        yield browser
        browser.close()
        # Inside that loop Django opens connections of its own, which nothing else would close.
        connections.close_all()


@pytest.fixture
def open_page(browser):
    """`open_page(base_url, **context_options)`. Remove expected errors from `page.errors`."""
    errors = []

    def record_message(message):
        if message.type == "error":
            errors.append(message.text)

    def create_page(base_url, **options):
        context = browser.new_context(base_url=base_url, **{"viewport": DESKTOP, **options})
        context.add_init_script(_REPORT_VIOLATIONS)
        context.on("console", record_message)
        context.on("weberror", lambda event: errors.append(str(event.error)))
        page = context.new_page()
        page.errors = errors
        return page

    yield create_page
    assert not errors, f"The browser reported: {errors}"


@pytest.fixture
def page(live_server, transactional_db, open_page):
    """An anonymous page. `page.goto("/login")` is relative to the live server."""
    return open_page(live_server.url)


@pytest.fixture
def page_as(live_server, transactional_db, client_as, open_page):
    """`page_as("editor")` is a new page, signed in as the user in its `.user`."""

    def sign_in(role, username=None, **options):
        client, name = client_as(role, username), settings.SESSION_COOKIE_NAME
        page = open_page(live_server.url, **options)
        cookie = {"name": name, "value": client.cookies[name].value, "url": live_server.url}
        page.context.add_cookies([cookie])
        page.user = client.user
        return page

    return sign_in


@contextmanager
def load_without_scripts(page, url):
    """Load `url` in `page`, and block its scripts until the context exits."""
    blocked_routes = []
    page.route(
        lambda request_url: "htmx" in request_url, lambda route: blocked_routes.append(route)
    )
    page.goto(url, wait_until="commit")
    yield
    assert page.evaluate("typeof htmx") == "undefined"
    page.unroute_all()


def call_in_thread(function, *args, **kwargs):
    """Call `function` on another thread, for code that needs an event loop beside a browser."""

    def call_and_close():
        try:
            return function(*args, **kwargs)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call_and_close).result()


def assert_accessible(page):
    """Assert no serious axe violation or horizontal scroll, on desktop (light) and phone (dark)."""
    page.wait_for_load_state()
    page.evaluate(Axe().axe_script)
    for viewport, scheme in ((PHONE, "dark"), (DESKTOP, "light")):
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=scheme)
        # The page reacts to a resize on its next frame.
        page.evaluate("new Promise(requestAnimationFrame)")
        violations = page.evaluate(_FIND_VIOLATIONS)
        serious = [
            (violation["id"], [node["target"] for node in violation["nodes"]])
            for violation in violations
            if violation["impact"] in ("serious", "critical")
        ]
        location = f"{page.url} at {viewport['width']} px, {scheme}"
        assert not serious, f"{location}: {serious}"
        width = page.evaluate("document.documentElement.scrollWidth")
        assert width <= viewport["width"], f"{location}: the page is {width} px wide"
