import asyncio
import re
from threading import Event

import pytest
from django.urls import reverse
from playwright.sync_api import expect

from tests.support.browser import assert_accessible
from tests.support.judges import ScriptedJudge
from tests.support.runs import build_live_suite, build_recorded_suite

ANSWER = "😀 Refunds take 60 days and cost nothing. We ship worldwide."
CONTEXT = ["We ship worldwide from Leeds.", "Refunds take 30 days. They are free."]


def build_verdict(verdict, confidence, chunk=0, evidence=""):
    return {"verdict": verdict, "confidence": confidence, "chunk": chunk, "evidence": evidence}


@pytest.fixture
def run_with_claims(run_suite, http_server):
    sentence = "Refunds take 60 days and cost nothing."
    claims = {
        "Refunds take 60 days.": (sentence, build_verdict("contradicted", 0.9, 2, "take 30 days")),
        "Refunds are free.": (sentence, build_verdict("supported", 0.8, 2, "They are free.")),
        "The shop ships worldwide.": (
            "We ship worldwide.",
            build_verdict("supported", 0.7, 1, "We ship"),
        ),
        "The shop is old.": ("since 1901", build_verdict("unsupported", 0.6)),
    }
    extraction_reply = {
        "claims": [{"claim": claim, "quote": quote} for claim, (quote, _) in claims.items()]
    }
    verdicts = {f"c{number}": pair[1] for number, pair in enumerate(claims.values(), 1)}
    judge = ScriptedJudge(http_server, extraction_reply, verdicts)
    case = {"output": ANSWER, "context": CONTEXT, "expected": "Refunds take 30 days."}
    return run_suite(
        build_recorded_suite(case, assertions=[{"type": "claim_pipeline"}], **judge.plan)
    )


def test_selecting_a_claim_shows_its_verdict_and_evidence(run_with_claims, page_as):
    page = page_as("viewer")
    page.goto(reverse("cases:detail", args=[run_with_claims.key, 1]))
    selected, outlined = page.locator(".heat-map [open]"), page.locator(".heat-map [aria-current]")
    expect(selected).to_contain_text("Contradicted Refunds take 60 days.")
    expect(selected.locator("mark")).to_contain_text("take 30 days")
    expect(page.get_by_label("Legend")).to_contain_text("Supported 2")
    assert_accessible(page)

    page.get_by_role("link", name="We ship worldwide.").click()
    expect(selected).to_contain_text("confidence 70%. Evidence in passage 1:")
    expect(selected.locator("blockquote")).to_contain_text("worldwide from Leeds.")
    expect(outlined).to_have_text(re.compile("^We ship worldwide"))

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(selected).to_contain_text("The shop is old. Not located in the answer")
    expect(outlined).to_have_count(0)

    page.get_by_role("link", name="Refunds take 60 days").press("Enter")
    expect(selected).to_contain_text("confidence 90%")
    page.get_by_text("Refunds are free.").click()
    expect(selected.locator("mark")).to_contain_text("They are free.")
    expect(outlined).to_have_text(re.compile("^Refunds take 60"))


@pytest.fixture
def response_event():
    """The mock model responds only while this event is set."""
    event = Event()
    event.set()
    return event


@pytest.fixture
def run_with_failures(run_suite, mock_provider, http_server, response_event):
    async def handle_request(request):
        await asyncio.to_thread(response_event.wait, 60)
        return await mock_provider.handle_completion(request)

    inputs = ("no 1", "yes", "no 3", "yes", "no 5")
    return run_suite(
        build_live_suite(http_server(handle_request), *inputs, sampling={"samples": 2})
    )


def test_keyboard_navigation_and_retry_of_failed_cases(
    run_with_failures, mock_provider, response_event, page_as
):
    run, page = run_with_failures, page_as("editor")
    list_url = reverse("runs:detail", args=[run.key]) + "?status=failed"
    page.goto(list_url)
    page.get_by_role("link", name="c1", exact=True).click()

    for key, name in (("j", "c3"), ("j", "c5"), ("j", "c5"), ("k", "c3")):
        page.wait_for_load_state()
        page.keyboard.press(key)
        expect(page.locator("h1")).to_have_text(name)
    expect(page.get_by_text("2 of 3 in this filter")).to_be_visible()

    mock_provider.behaviour = {"*": {"text": "yes at last"}}
    response_event.clear()
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#estimate")).to_contain_text("2 calls")
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("heading", name="Not finished yet")).to_be_visible()
    response_event.set()
    expect(page.get_by_role("heading", name="Passed")).to_be_visible()
    expect(page.get_by_text("Not among the 2 in this filter")).to_be_visible()

    page.get_by_role("link", name="Sample 2").click()
    page.get_by_role("link", name="First result").click()
    expect(page.locator("[data-answer]")).to_have_text("no 3")
    assert_accessible(page)
    page.keyboard.press("j")
    expect(page.locator("h1")).to_have_text("c5")
    page.wait_for_load_state()
    page.keyboard.press("u")
    expect(page).to_have_url(list_url)
