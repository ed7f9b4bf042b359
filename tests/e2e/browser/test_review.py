"""The review pages in Chromium."""

from contextlib import suppress

import pytest
from django.urls import reverse
from playwright.sync_api import Error, expect

from review.models import Item, Review
from review.services.batches import create_batch
from review.services.queue import QueueFilter, acquire_next_item
from tests.support.browser import PHONE, assert_accessible, call_in_thread, load_without_scripts
from tests.support.review import (
    CARD_NUMBER_OUTPUT,
    HUMAN_ASSERTION,
    build_human_suite,
    build_judged_suite,
    submit_rating,
)
from tests.support.runs import build_recorded_suite
from tests.support.services import wait_until

FIND_OVERFLOWS = """[...document.querySelectorAll("html, .table, .stats")]
    .filter((element) => element.scrollWidth > element.clientWidth)
    .map((element) => element.scrollWidth)"""


def submit_by_keyboard(page, digit, rationale):
    page.keyboard.press(digit)
    page.keyboard.type(rationale)
    page.keyboard.press("Enter")


def wait_for_heading(page, case):
    expect(page.get_by_role("heading", level=1)).to_have_text(case)
    page.wait_for_load_state()


@pytest.mark.parametrize(("last", "status"), [("5", "passed"), ("2", "failed")])
def test_clearing_the_queue_by_keyboard_decides_the_gate(run_suite, page_as, last, status):
    checks = [HUMAN_ASSERTION, HUMAN_ASSERTION | {"name": "clear"}]
    run, page = (
        call_in_thread(run_suite, build_recorded_suite("a", "b", assertions=checks)),
        page_as("reviewer"),
    )
    run_page = reverse("runs:detail", args=[run.key])
    page.goto(run_page)
    expect(page.get_by_role("region", name="Gate")).to_contain_text("Gate unavailable")
    page.goto("/review")

    page.keyboard.press("r")
    for case, digit in (("c1", "4"), ("c2", last)):
        wait_for_heading(page, case)
        submit_by_keyboard(page, "5", "Says 3 useful things")
        submit_by_keyboard(page, digit, "Such is it")

    expect(page.get_by_text("The review queue is empty")).to_be_visible()
    expect(page.get_by_text(f"is now {status}")).to_be_visible()
    page.goto(run_page)
    expect(page.get_by_role("region", name="Gate")).to_contain_text(f"Gate {status}")
    assert [review.rating for review in Review.objects.all()] == [5, 4, 5, int(last)]
    assert Review.objects.first().rationale == "Says 3 useful things"


def test_a_draft_survives_a_reload_a_skip_and_an_undo(run_suite, page_as):
    call_in_thread(run_suite, build_human_suite("first", "second", labels=["stiff"]))
    page = page_as("reviewer")
    page.goto("/review")
    page.keyboard.press("r")
    wait_for_heading(page, "c1")
    page.keyboard.press("2")
    page.keyboard.type("Too stiff")
    for key in ("Tab", "Space", "c", "Tab", "Enter", "End", "!"):
        page.keyboard.press(key)

    def assert_draft_restored():
        wait_for_heading(page, "c1")
        expect(page.get_by_role("radio", name="2")).to_be_checked()
        expect(page.get_by_label("Rationale")).to_have_value("Too stiff")
        expect(page.get_by_label("stiff", exact=True)).to_be_checked()
        expect(page.get_by_label("Corrected answer")).to_have_value("first!")

    page.reload()
    assert_draft_restored()
    page.keyboard.press("s")
    wait_for_heading(page, "c2")
    expect(page.get_by_label("Rationale")).to_be_empty()
    page.keyboard.press("s")
    expect(page.get_by_text("You skipped 2 answers")).to_be_visible()
    page.wait_for_load_state()
    page.keyboard.press("r")
    assert_draft_restored()
    page.keyboard.press("Control+Enter")
    wait_for_heading(page, "c2")
    page.keyboard.press("u")
    assert_draft_restored()

    review = Review.objects.get()
    assert (review.labels, review.correction, bool(review.withdrawn_at)) == (
        ["stiff"],
        "first!",
        True,
    )


def test_keys_after_a_rating_correct_it_or_start_the_rationale(run_suite, page_as):
    call_in_thread(run_suite, build_human_suite(*"abcdefgh"))
    page = page_as("reviewer")
    page.goto("/review")
    page.keyboard.press("r")
    steps = [
        (lambda: page.keyboard.press("2"), "5Good", (5, "Good")),
        (lambda: page.get_by_role("radiogroup").get_by_text("4").click(), "useful", (4, "useful")),
        (lambda: page.get_by_role("radio", name="1").press("ArrowRight"), "stiff", (2, "stiff")),
        (lambda: page.keyboard.press("2"), "35 errors", (2, "35 errors")),
        (lambda: page.keyboard.press("2"), "3rd line", (2, "3rd line")),
        (lambda: page.keyboard.press("1"), "4xx", (1, "4xx")),
        (lambda: page.keyboard.press("2"), "4the tone", (4, "the tone")),
    ]

    for number, (choose_rating, text, expected) in enumerate(steps, 1):
        wait_for_heading(page, f"c{number}")
        choose_rating()
        page.keyboard.type(text)
        page.keyboard.press("Enter")
        wait_for_heading(page, f"c{number + 1}")
        assert Review.objects.values_list("rating", "rationale").last() == expected

    assert Review.objects.filter(withdrawn_at=None).count() == len(steps)


def test_enter_never_settles_disagreement(run_suite, user_factory, page_as):
    run = call_in_thread(run_suite, build_human_suite("a", "b", reviewers=2))
    call_in_thread(submit_rating, user_factory("reviewer"), run, 1)
    page = page_as("editor")
    page.goto("/review")
    page.keyboard.press("r")
    wait_for_heading(page, "c1")

    submit_by_keyboard(page, "5", "Mine")
    expect(page.get_by_role("heading", level=1)).to_have_text("c2", timeout=10_000)
    page.goto("/review")
    page.get_by_role("button", name="Settle 1 split").click()
    wait_for_heading(page, "c1")
    expect(page.get_by_label("Rationale")).to_be_empty()
    submit_by_keyboard(page, "4", "Settled")
    expect(page.locator("#toast")).not_to_be_empty()
    assert Item.objects.filter(has_disagreement=True).exists()
    page.keyboard.press("Control+Enter")

    page.wait_for_url("**/review?*")
    assert Review.objects.values_list("kind", "rating").last() == ("settlement", 4)


def test_a_long_username_fits_a_phone(run_suite, mock_provider, user_factory, page_as):
    run = call_in_thread(
        run_suite, build_judged_suite(mock_provider, "a", "b", review={"audit": 1})
    )
    user = user_factory("reviewer", "a" * 42 + "@example.com")
    call_in_thread(submit_rating, user, run, 1, assertion="tone", rationale="b" * 200)
    batch = call_in_thread(
        create_batch, user=user_factory("editor"), run=run, name="c" * 99, size=1, reviewers=[user]
    )
    acquire_next_item(user=user, queue_filter=QueueFilter())
    page = page_as("viewer", viewport=PHONE)
    editor_page = page_as("editor", viewport=PHONE)
    visits = [
        (editor_page, reverse("review:new_batch")),
        (editor_page, reverse("cases:detail", args=[run.key, 1])),
        (editor_page, reverse("calibration:detail", args=[run.suite_id])),
        (page, reverse("calibration:list")),
        (page, reverse("review:batches")),
        (page, reverse("review:batch", args=[batch.pk])),
        (page, "/review"),
    ]

    overflows = {}
    for visitor, url in visits:
        visitor.goto(url)
        overflows[url] = visitor.evaluate(FIND_OVERFLOWS)

    assert {url: widths for url, widths in overflows.items() if widths} == {}


def test_every_review_page_is_accessible(run_suite, page_as):
    checks = [
        HUMAN_ASSERTION | {"labels": ["stiff"]},
        {"type": "contains", "value": "no such words"},
    ]
    suite = build_recorded_suite(
        CARD_NUMBER_OUTPUT, assertions=checks, review={"critical_findings": True}
    )
    run, page = call_in_thread(run_suite, suite), page_as("editor")
    page.goto(reverse("review:new_batch"))
    assert_accessible(page)
    page.get_by_label("Name").fill("Spot check")
    page.get_by_label("editor", exact=True).check()
    page.get_by_role("button", name="Create batch").click()
    wait_for_heading(page, "Spot check")
    assert_accessible(page)
    for url in (reverse("review:batches"), "/review"):
        page.goto(url)
        assert_accessible(page)
    page.keyboard.press("r")
    wait_for_heading(page, "c1")
    assert_accessible(page)

    page.goto(reverse("cases:detail", args=[run.key, 1]))
    page.get_by_text("Dismiss this finding").click()
    page.get_by_placeholder("Why it is not a problem").fill("A test card.")
    page.keyboard.press("Enter")
    expect(page.get_by_text("dismissed it")).to_be_visible()
    page.get_by_text("Override this score").click()
    page.get_by_label("Score", exact=True).fill("100")
    page.get_by_label("Rationale").fill("Close enough.")
    page.keyboard.press("Enter")

    expect(page.get_by_text("The automatic result")).to_be_visible()
    assert_accessible(page)


def test_filter_selected_before_scripts_load_is_applied(run_suite, page_as):
    run, page = call_in_thread(run_suite, build_human_suite("a")), page_as("reviewer")

    with load_without_scripts(page, "/review"):
        page.get_by_label("Suite", exact=True).select_option(label="suite")

    page.wait_for_url(f"**/review?suite={run.suite_id}&run=")


BFCACHE_ENABLED = {"ignore_default_args": ["--disable-back-forward-cache"]}


@pytest.mark.parametrize("browser", [{}, BFCACHE_ENABLED], indirect=True, ids=["reloaded", "kept"])
def test_back_navigation_resets_filter(run_suite, page_as):
    call_in_thread(run_suite, build_human_suite("a"))
    page = page_as("reviewer")
    # Runs after the browser has restored the fields, and after the page's own listener.
    page.add_init_script("onpageshow = () => setTimeout(() => (window.shown = true), 100)")
    page.goto("/review")
    page.wait_for_function("() => window.shown && delete window.shown")
    with page.expect_navigation():
        page.get_by_label("Suite", exact=True).select_option(label="suite")

    # Playwright loses track of a page in the back-forward cache, so use CDP directly.
    browser = page.context.new_cdp_session(page)
    history = browser.send("Page.getNavigationHistory")["entries"]
    browser.send("Page.navigateToHistoryEntry", {"entryId": history[-2]["id"]})
    expression = (
        "window.shown && !location.search && [document.querySelector('[name=suite]').value]"
    )
    parameters = {"expression": expression, "returnByValue": True}

    def get_filter_value():
        with suppress(Error):  # It is between the two pages.
            return browser.send("Runtime.evaluate", parameters)["result"].get("value")

    assert wait_until(get_filter_value) == [""]
