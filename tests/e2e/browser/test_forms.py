"""Drafts, stale panels and repeated submissions, in Chromium."""

import re

from django.contrib.sessions.models import Session
from django.urls import reverse
from playwright.sync_api import expect

from policies.services import create_policy_version
from policies.text import format_policy
from runs.gates.baselines import get_pinned_run, unpin_baseline
from suites.models import RegisteredProvider
from suites.services.suites import update_suite
from tests.support.browser import call_in_thread
from tests.support.runs import build_pass_rate_policy, build_recorded_suite
from tests.support.suites import (
    MODEL_TARGET,
    build_suite_url,
    create_stored_suite,
    get_stored_cases,
)
from tests.support.web import PASSWORD


def test_typed_input_survives_until_it_is_saved_or_discarded(page_as):
    suite, page = create_stored_suite("a", target=MODEL_TARGET), page_as("admin")
    description, notice = page.get_by_label("Description"), page.locator("[data-restored]")

    page.goto(build_suite_url("settings", suite))
    description.fill("Typed")
    page.get_by_role("link", name="Add a provider").click()
    page.get_by_role("link", name="Cancel").click()
    expect(description).to_have_value("Typed")

    # Trigger a validation error, then navigate to another tab.
    page.get_by_label("Minimum score").fill("many")
    page.get_by_role("button", name="Save settings").click()
    expect(page.locator("[aria-invalid=true]")).to_be_focused()
    page.goto(build_suite_url("cases", suite))
    page.goto(build_suite_url("settings", suite))
    expect(page.get_by_label("Minimum score")).to_have_value("many")
    page.get_by_label("Minimum score").fill("")

    # Expire the session.
    Session.objects.all().delete()
    page.get_by_role("button", name="Save settings").click()
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(description).to_have_value("Typed")

    # A restored draft keeps the ETag of the version that it was entered for.
    update_suite(suite=suite, settings={"description": "Theirs"})
    page.reload()
    expect(description).to_have_value("Typed")
    page.get_by_role("button", name="Save settings").click()
    expect(page.get_by_text("Stored now")).to_be_visible()
    page.get_by_role("button", name="Save settings").click()
    expect(page.locator("[data-message=success]")).to_be_visible()
    suite.refresh_from_db()
    assert (suite.description, notice.count()) == ("Typed", 0)

    description.fill("Unwanted")
    page.reload()
    notice.get_by_role("button").click()
    expect(description).to_have_value("Typed")

    page.goto(build_suite_url("case_new", suite))
    page.get_by_label("Input").fill("First")
    page.get_by_role("button", name="Save and add another").click()
    expect(page.locator("[data-message=success]")).to_be_visible()
    page.wait_for_load_state()
    expect(page.get_by_label("Input")).to_have_value("")
    assert get_stored_cases(suite)[1]["input"] == "First"


def test_policy_panels_update_or_are_marked_stale(run_suite, page_as):
    suite = call_in_thread(run_suite, build_recorded_suite("yes", "yes", "no")).suite
    create_policy_version(suite=suite, definition=build_pass_rate_policy(0.5))
    page = page_as("editor")
    page.goto(reverse("policies:manage", args=[suite.pk]))
    editor, messages = page.locator("#definition"), page.locator("#messages")

    editor.fill(format_policy(build_pass_rate_policy(0.9)))
    page.get_by_text("Compare the JSON").click()
    page.get_by_text("1 run with the same result").click()
    editor.fill(format_policy(build_pass_rate_policy(0.6)))
    expect(page.locator("#policy-summary")).to_contain_text("at least 60%")
    expect(page.locator("#backtest")).to_contain_text("Flips to")
    expect(page.locator(".policy-diff")).to_have_attribute("open", "")

    for failing_handler in (lambda route: route.fulfill(status=500), lambda route: route.abort()):
        page.route("**/policy/check", failing_handler)
        editor.fill("{broken")
        expect(messages).to_contain_text("Not checked")
        expect(page.locator("[data-stale]")).to_have_count(3)
        assert page.locator("#messages .status, #policy-summary li, #backtest table").count() == 0
        page.unroute_all()
        messages.get_by_role("button").click()
        expect(messages.locator("[data-problems]")).to_be_visible()
        expect(page.locator("[data-stale]")).to_have_count(0)
    page.errors.clear()


def test_failed_poll_marks_page_stale_until_next_success(queue_suite, page_as):
    run, page = call_in_thread(queue_suite, build_recorded_suite("yes")), page_as("viewer")
    page.goto(reverse("runs:detail", args=[run.key]))

    page.route(f"**/{run.key}", lambda route: route.abort())
    expect(page.locator("[data-stale]")).to_be_visible()
    page.unroute_all()

    expect(page.locator("[data-stale]")).to_have_count(0)
    page.errors.clear()


def test_an_htmx_form_ignores_a_double_click_but_can_be_submitted_again(mock_provider, page_as):
    RegisteredProvider.objects.create(name="local", settings={"base_url": mock_provider.url})
    page = page_as("admin")
    page.clock.install()
    page.goto(reverse("providers:test", args=["local"]))
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    page.get_by_label("Model").fill("small")

    call_counts = []
    for elapsed_ms in (0, 100, 2000):
        page.clock.run_for(elapsed_ms)
        with page.expect_response(page.url):
            page.get_by_label("Model").press("Enter")
        expect(page.locator("form.htmx-request")).to_have_count(0)
        call_counts.append(mock_provider.stats["small"]["calls"])

    assert call_counts == [1, 1, 2]


def test_typed_input_survives_a_switch_of_view_type_or_example(page_as):
    suite, page = create_stored_suite("a", target=MODEL_TARGET), page_as("editor")

    page.goto(build_suite_url("case", suite, id="a"))
    page.get_by_label("Input").fill("Typed")
    page.get_by_text("Show as JSON").click()
    expect(page.get_by_label("The case")).to_have_value(re.compile('"input": "Typed"'))
    page.wait_for_load_state()
    page.goto(build_suite_url("case", suite, id="a"))
    expect(page.get_by_label("The case")).to_have_value(re.compile('"input": "Typed"'))
    page.get_by_text("Show as a form").click()
    page.get_by_label("ID", exact=True).press("Enter")
    expect(page.locator("[data-message=success]")).to_be_visible()
    assert get_stored_cases(suite) == [{"id": "a", "input": "Typed"}]

    page.goto(reverse("evaluators"))
    value = page.get_by_label("Value", exact=True)
    value.fill("refund")
    page.locator("#type").select_option("llm_judge")
    expect(value).to_have_count(0)
    page.locator("#type").select_option("contains")
    expect(value).to_have_value("refund")
    with page.expect_event("dialog") as dialog_event:
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.get_by_role("button", name="Show a heat map").click()
    assert (dialog_event.value.type, value.input_value()) == ("confirm", "refund")


def test_form_can_be_resubmitted_after_back_navigation(run_suite, page_as):
    run, page = call_in_thread(run_suite, build_recorded_suite("yes")), page_as("editor")
    page_url = reverse("runs:setup", args=[run.key])
    html = page.request.get(page_url).text()
    # Serve the same nonce again, as the browser's cache would.
    page.route(f"**{page_url}", lambda route: route.fulfill(body=html, content_type="text/html"))
    page.goto(page_url)

    for _ in range(2):
        page.get_by_text("More", exact=True).click()
        with page.expect_navigation():
            page.get_by_role("button", name="Pin as baseline").click()
        assert get_pinned_run(run.suite) == run
        unpin_baseline(run=run)
        page.go_back()
