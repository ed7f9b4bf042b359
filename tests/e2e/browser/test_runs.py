"""The run pages in Chromium."""

import asyncio
import json
import re
import threading

import pytest
from aiohttp import web
from django.contrib.auth.hashers import PBKDF2PasswordHasher
from playwright.sync_api import expect

from accounts.models import User
from runs.models import Run
from runs.reports.html import render_html_report
from runs.reports.report import Report
from tests.support.browser import assert_accessible, call_in_thread
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_policy,
    build_recorded_suite,
)
from tests.support.servers import build_completion
from tests.support.services import allocate_port
from tests.support.web import PASSWORD

PRICED_PROVIDER = {"prices": {"input": 1, "output": 1}}
COUNT_VISIBLE_ROWS_JS = (
    """rows => rows.filter(row => row.getBoundingClientRect().bottom <= innerHeight).length"""
)
GO_BACK_FROM_FRAGMENT_JS = """new Promise((resolve) => {
    addEventListener("htmx:before:history:restore", (event) => resolve(event.defaultPrevented));
    location.hash = "main";
    history.back();
})"""
GET_STATUS_STYLE_JS = """element => {
    const mark = getComputedStyle(element, "::before");
    return [element.textContent, mark.backgroundColor, mark.maskImage];
}"""


@pytest.fixture
def run_with_all_statuses(run_suite, http_server, mock_provider):
    """A run with every case status, collapsed rules, a judge and a notice."""

    async def handle_request(request):
        prompt = (await request.json())["messages"][-1]["content"]
        await asyncio.sleep(60 if prompt == "slow" else 0)
        return web.Response(status=500) if prompt == "broken" else build_completion(prompt)

    unknown_type_case = {"input": "yes", "assertions": [{"type": "no_such_type"}]}
    cases = [{"input": "yes, mail jo@corp.io", "metadata": {"tier": n % 3}} for n in range(60)]
    tiers = (
        {"type": "metadata_pass_rate", "metadata": {"tier": n}, "minimum": 1} for n in range(7)
    )
    assertions = [{"type": "contains", "value": "yes"}, {"type": "llm_judge", "criteria": "Polite"}]
    suite = build_live_suite(
        http_server(handle_request),
        "no",
        "slow",
        "broken",
        unknown_type_case,
        *cases,
        provider=PRICED_PROVIDER,
    )
    suite["providers"]["judges"] = mock_provider.providers["local"]
    suite |= {"judge": "judges/one", "assertions": assertions, "policy": build_policy(*tiers)}
    run = run_suite(suite, retries=0, timeout_seconds=3)
    Run.objects.update(partial=True)
    return run


def test_gate_and_twelve_cases_fit_viewport_with_distinct_statuses(run_with_all_statuses, page_as):
    page = page_as("admin")

    page.goto(f"/runs/{run_with_all_statuses.key}")

    expect(page.get_by_role("region", name="Gate")).to_be_in_viewport(ratio=1)
    assert page.locator("tbody tr").evaluate_all(COUNT_VISIBLE_ROWS_JS) >= 12
    styles = [
        page.locator("tbody .status").nth(row).evaluate(GET_STATUS_STYLE_JS) for row in range(5)
    ]
    assert [style[0] for style in styles] == [
        "Failed",
        "Timed out",
        "Error",
        "Unavailable",
        "Passed",
    ]
    assert [len(set(aspect)) for aspect in zip(*styles, strict=True)] == [5, 5, 5]


def test_every_page_is_accessible(run_with_all_statuses, page_as):
    page, run = page_as("admin"), f"/runs/{run_with_all_statuses.key}"
    tabs = (f"{run}{tab}" for tab in ("", "/assertions", "/metadata", "/history", "/setup"))

    for path in (*tabs, f"{run}?q=nothing", "/runs", "/runs/new", "/runs/delete?before=2999-01-01"):
        page.goto(path)
        assert_accessible(page)


def test_run_is_configured_started_once_and_polled_to_completion(queue_suite, http_server, page_as):
    release = threading.Event()

    async def handle_request(request):
        prompt = (await request.json())["messages"][-1]["content"]
        while prompt == "held" and not release.is_set():
            await asyncio.sleep(0.02)
        return build_completion(prompt)

    suite = build_live_suite(
        http_server(handle_request),
        "yes",
        "held",
        "yes",
        provider=PRICED_PROVIDER,
        policy=build_pass_rate_policy(1),
    )
    call_in_thread(queue_suite, suite)
    call_in_thread(queue_suite, build_recorded_suite("yes", name="another"))
    Run.objects.all().delete()
    page = page_as("editor")

    page.goto("/runs/new")
    page.get_by_label("Suite", exact=True).select_option(label="suite")
    expect(page.locator("#estimate")).to_contain_text("3 calls")
    expect(page.locator("#id_model")).to_be_hidden()
    page.get_by_label("Target").select_option("model")
    page.locator("#id_model").fill("local/other")
    page.get_by_label("Case limit").fill("2")
    expect(page.locator("#estimate")).to_contain_text(re.compile(r"local/other\s+2 calls"))
    page.get_by_role("button", name="Start run").dblclick()

    expect(page.locator("#gate")).to_contain_text("1 of 2 cases finished")
    expect(page.locator("tbody .status")).to_have_text(["Passed", "Not run"])
    assert_accessible(page)
    release.set()
    expect(page.locator("#gate")).to_contain_text("Gate failed")
    expect(page.locator("#poll")).to_have_count(0)
    assert Run.objects.get().target == "local/other"


def test_cases_and_runs_are_filtered_by_keyboard(run_suite, page_as):
    run = call_in_thread(run_suite, build_recorded_suite(*["yes", "no"] * 60))
    page = page_as("viewer")

    page.goto("/runs")
    page.get_by_label("Gate").press("ArrowDown")
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.keyboard.press("ArrowDown")
    page.wait_for_url(re.compile("status=failed"))
    page.get_by_role("link", name=run.short_key).press("Enter")
    page.get_by_role("link", name="Failed 60").press("Enter")
    page.wait_for_url(re.compile(rf"{run.key}\?status=failed$"))
    page.keyboard.press("]")
    page.wait_for_url(re.compile("page=2"))
    page.keyboard.press("/")
    page.keyboard.type("c11\n")

    page.wait_for_url(re.compile(r"\?status=failed&q=c11$"))
    expect(page.locator("[data-row-link]")).to_have_text([f"c11{n}" for n in range(0, 10, 2)])


def test_back_reloads_for_another_filter_but_not_for_a_fragment(queue_suite, page_as):
    call_in_thread(queue_suite, build_recorded_suite("yes"))
    page = page_as("viewer")
    # htmx then listens for `popstate`, as it does in Firefox.
    page.add_init_script("Object.defineProperty(window, 'navigation', {value: undefined})")
    page.goto("/runs")
    page.get_by_label("Gate").select_option("failed")
    page.wait_for_url(re.compile("status=failed"))

    was_reload_prevented = page.evaluate(GO_BACK_FROM_FRAGMENT_JS)
    page.go_back()

    assert was_reload_prevented
    expect(page.get_by_label("Gate")).to_have_value("")


def test_first_page_of_2000_cases_is_under_200_kb(run_suite, page_as):
    cases = ({"input": f"question {n} " * 40, "output": f"answer {n} " * 90} for n in range(2000))
    run = call_in_thread(run_suite, build_recorded_suite(*cases))
    page, requests = page_as("viewer"), []
    page.on("requestfinished", lambda request: requests.append(request))

    page.goto(f"/runs/{run.key}", wait_until="networkidle")

    sizes = [request.sizes() for request in requests]
    expect(page.locator("tbody tr")).to_have_count(50)
    assert 0 < sum(s["responseBodySize"] + s["responseHeadersSize"] for s in sizes) < 200_000


def test_pagination_and_export_keep_url_prefix(run_suite, evalworks, open_page):
    run = call_in_thread(run_suite, build_recorded_suite(*["yes", "no"] * 30))
    # Use the server's password hasher, because the test settings configure a faster one.
    password_hash = PBKDF2PasswordHasher().encode(PASSWORD, "salt", iterations=1)
    User.objects.create(username="editor", role="editor", password=password_hash)
    port = allocate_port()
    origin = f"http://127.0.0.1:{port}"
    server = evalworks.start_process(
        "serve", "--port", port, env={"EVALWORKS_PUBLIC_URL": f"{origin}/evals"}
    )
    assert origin in server.stdout.readline()
    page, request_urls = open_page(origin), []
    page.on("request", lambda request: request_urls.append(request.url))

    page.goto("/evals/runs")
    page.get_by_label("Username").fill("editor")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button").click()
    page.get_by_role("link", name=run.short_key).click()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("tbody tr")).to_have_count(10)
    links = page.locator("[href], [action]").evaluate_all("all => all.map(e => e.href ?? e.action)")
    page.get_by_text("Export").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="JSON", exact=True).click()

    assert len(json.loads(download.value.path().read_text())["cases"]) == 60
    assert [url for url in request_urls + links if not url.startswith(f"{origin}/evals/")] == []


def test_failed_rules_are_visible_and_collapsed_rules_are_counted(run_suite, page_as):
    cases = [{"output": "no" if n < 5 else "yes", "metadata": {"tier": n}} for n in range(8)]
    rules = (
        {"type": "metadata_pass_rate", "metadata": {"tier": n}, "minimum": 1} for n in range(8)
    )
    run = call_in_thread(run_suite, build_recorded_suite(*cases, policy=build_policy(*rules)))
    page = page_as("viewer")

    page.goto(f"/runs/{run.key}")

    failed, passed = (page.locator(f".rules [data-status={name}]") for name in ("failed", "passed"))
    for index in range(5):
        expect(failed.nth(index)).to_be_in_viewport(ratio=1, timeout=2000)
    expect(passed.first).to_be_hidden()
    page.locator(".rules summary", has_text="3 passed").press("Enter")
    expect(passed.nth(2)).to_be_in_viewport(ratio=1)


def test_changing_the_suite_of_a_new_run_keeps_the_typed_values(queue_suite, page_as):
    call_in_thread(queue_suite, build_recorded_suite("yes", name="first"))
    call_in_thread(queue_suite, build_recorded_suite("yes", "yes", name="second"))
    page = page_as("editor")
    page.goto("/runs/new")
    page.get_by_label("Target").select_option("model")
    page.locator("#id_model").fill("local/other")
    page.get_by_label("Cost limit").fill("2.5")
    page.get_by_label("Reuse").check()

    page.get_by_label("Suite", exact=True).select_option(label="second")

    expect(page.locator("#id_limit")).to_have_attribute("placeholder", "All 2")
    values = page.evaluate("Object.fromEntries(new FormData(document.forms['new-run']))")
    expected = {"target": "model", "model": "local/other", "max_cost_usd": "2.5", "reuse": "on"}
    assert {name: values.get(name) for name in expected} == expected


def test_html_report_shows_all_rules_without_overflow(run_suite, open_page):
    rules = [
        {"id": f"r{n}", "type": "overall_pass_rate", "minimum": 0.5 + n / 20, "confidence": 0.95}
        for n in range(8)
    ]
    run = call_in_thread(
        run_suite, build_recorded_suite("yes", "no", policy={"schema_version": 2, "rules": rules})
    )
    page = open_page(None)

    page.set_content("".join(render_html_report(Report(run))))

    assert_accessible(page)
    assert "Gate unavailable." in page.locator(".gate").inner_text()
    assert page.locator(".rules").evaluate("list => list.scrollHeight <= list.clientHeight")
    assert page.locator(".rules > li > :nth-child(2)").first.bounding_box()["width"] > 250
