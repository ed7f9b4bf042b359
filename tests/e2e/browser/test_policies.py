"""The policy editor, in Chromium."""

import json

import pytest
from django.urls import reverse
from playwright.sync_api import expect

from policies.text import format_policy
from tests.support.browser import assert_accessible, load_without_scripts
from tests.support.history import create_empty_suite
from tests.support.runs import build_pass_rate_policy, build_recorded_suite

MARKUP = "</textarea><img src=x onerror=alert(1)>"


@pytest.fixture
def suite_with_runs(run_suite):
    run_suite(build_recorded_suite("yes", "yes", policy=build_pass_rate_policy(0.9)))
    return run_suite(build_recorded_suite("yes", "no")).suite


def test_editor_handles_validation_error_and_conflict(suite_with_runs, page_as):
    page, other_page = page_as("editor"), page_as("editor", "colleague")
    for editor_page in (page, other_page):
        editor_page.goto(reverse("suite", args=[suite_with_runs.pk]))
        editor_page.get_by_role("link", name="Manage policy").click()
    source, messages = page.get_by_label("Policy definition"), page.locator("#messages")
    backtest = page.get_by_role("region", name="Backtest")
    expect(backtest).to_contain_text("no result would flip in the last 2 full runs")

    source.fill(format_policy(build_pass_rate_policy(50)))
    expect(messages).to_contain_text('Line 4: Rule "rule-1", minimum: Must be at most 1.')
    assert_accessible(page)
    messages.get_by_role("link", name="Line 4").click()
    expect(source).to_be_focused()
    assert source.evaluate("box => box.value.slice(box.selectionStart)").startswith('{"id"')

    source.fill(format_policy(build_pass_rate_policy(0.5)).replace("rule-1", MARKUP))
    expect(messages).to_contain_text("Valid")
    expect(page.get_by_role("region", name="Changes")).to_contain_text("Loosened")
    expect(backtest).to_contain_text("1 of the last 2 full runs would flip")
    expect(backtest.get_by_role("row").nth(1)).to_contain_text("Failed v1 Flips to Passed")

    page.get_by_label("Note").fill(MARKUP)
    page.get_by_text("Insert rule").press("Enter")
    page.get_by_role("button", name="metadata_pass_rate").press("Enter")
    expect(page.get_by_role("region", name="Rule summary")).to_contain_text("No case in this")
    expect(source).to_be_focused()
    draft_text = source.input_value()
    assert [rule["id"] for rule in json.loads(draft_text)["rules"]] == [
        MARKUP,
        "metadata_pass_rate",
    ]

    other_page.get_by_label("Policy definition").fill(format_policy(build_pass_rate_policy(1)))
    other_page.get_by_role("button", name="Create policy version").click()
    expect(other_page.get_by_text("Policy version 2 is active")).to_be_visible()

    page.get_by_role("button", name="Create policy version").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was saved")
    expect(messages).to_contain_text("colleague created version 2 while you were editing")
    expect(messages).to_contain_text("from at least 90% to at least 100%")
    expect(source).to_have_value(draft_text)
    assert_accessible(page)

    page.get_by_role("button", name="Create policy version").click()
    expect(page.get_by_role("link", name="Active policy v3")).to_be_visible()
    page.get_by_text("Version 3", exact=True).click()
    expect(page.locator("#v3 pre")).to_have_text(draft_text)
    expect(page.locator("img")).to_have_count(0)
    assert_accessible(page)
    assert [
        (str(version.author), version.note) for version in suite_with_runs.policies.all()[:2]
    ] == [
        ("editor", MARKUP),
        ("colleague", ""),
    ]


def test_leaving_with_unsaved_text_shows_dialog(suite_with_runs, page_as):
    page = page_as("editor")
    page.goto(reverse("policies:manage", args=[suite_with_runs.pk]))
    page.get_by_label("Policy definition").press("x")
    page.on("dialog", lambda dialog: dialog.dismiss())

    with page.expect_event("dialog") as dialog_event:
        page.close(run_before_unload=True)

    assert dialog_event.value.type == "beforeunload"


def test_text_typed_before_scripts_load_is_validated_and_guarded(page_as):
    suite, page = create_empty_suite(), page_as("editor")
    page.on("dialog", lambda dialog: dialog.dismiss())

    with load_without_scripts(page, reverse("policies:manage", args=[suite.pk])):
        page.get_by_label("Policy definition").fill(format_policy(build_pass_rate_policy(95)))

    expect(page.locator("#messages")).to_contain_text("Must be at most 1.")
    with page.expect_event("dialog"):
        page.close(run_before_unload=True)
