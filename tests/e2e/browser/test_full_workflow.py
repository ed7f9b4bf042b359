"""The workflow from first sign-up to a retried case, in a browser, against `evalworks serve`."""

import asyncio
import json
import re
import threading

import pytest
from playwright.sync_api import expect

from tests.support.runs import build_pass_rate_policy
from tests.support.servers import build_completion
from tests.support.services import allocate_port
from tests.support.web import PASSWORD

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Australia": "Canberra"}
LONG_TIMEOUT = {"timeout": 60_000}


@pytest.fixture
def mock_model(http_server):
    """Responds once `may_answer` is set. Its first answer for Australia is wrong."""
    wrong_answers = {"Australia": "Sydney"}

    async def handle_request(request):
        country = (await request.json())["messages"][-1]["content"]
        await asyncio.to_thread(handle_request.may_answer.wait, 90)
        return build_completion(f"It is {wrong_answers.pop(country, CAPITALS[country])}.")

    handle_request.may_answer, handle_request.url = (
        threading.Event(),
        http_server(handle_request) + "/v1",
    )
    yield handle_request
    handle_request.may_answer.set()


def get_link(page, name):
    return page.get_by_role("link", name=name, exact=True).first


def submit_with_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def fill_policy(page, minimum):
    page.get_by_label("Policy definition").fill(
        json.dumps(build_pass_rate_policy(minimum), indent=2)
    )


def set_up_suite(page, model_server):
    get_link(page, "New suite").click()
    get_link(page, "Add a provider").click()
    page.get_by_label("Name", exact=True).fill("local")
    page.get_by_label("Base URL").fill(model_server.url)
    submit_with_button(page, "Save provider")

    get_link(page, "Suites").click()
    get_link(page, "New suite").click()
    page.get_by_label("Name").fill("Capitals")
    page.locator("[name=target-provider]").select_option("local")
    page.locator("[name=target-model]").fill("small")
    submit_with_button(page, "Create suite")

    get_link(page, "Upload file").click()
    rows = "".join(f"{name.lower()},{name},{city}\n" for name, city in CAPITALS.items())
    file = {"name": "cases.csv", "mimeType": "text/csv"}
    page.get_by_label("Case file").set_input_files(
        file | {"buffer": f"id,input,expected\n{rows}".encode()}
    )
    submit_with_button(page, "Import cases")
    expect(page.get_by_text("3 cases added.")).to_be_visible(**LONG_TIMEOUT)

    get_link(page, "Assertions").click()
    get_link(page, "Add assertion").click()
    page.get_by_role("link", name="contains The answer contains").click()
    page.get_by_label("Value", exact=True).fill("{{expected}}")
    submit_with_button(page, "Save assertion")


# Served under a URL prefix, so that a link without the prefix fails.
def test_full_workflow_in_browser(mock_model, serve, open_page):
    port = allocate_port()
    root = f"http://127.0.0.1:{port}/evals"
    server = serve("--port", str(port), EVALWORKS_PUBLIC_URL=root)
    page, request_urls = open_page(root), []
    page.on("request", lambda request: request_urls.append(request.url))

    page.goto(server.link)
    page.get_by_label("Username").fill("admin")
    for password_input in page.locator("[type=password]").all():
        password_input.fill(PASSWORD)
    submit_with_button(page, "Create account")
    set_up_suite(page, mock_model)

    get_link(page, "Overview").click()
    get_link(page, "Manage policy").click()
    fill_policy(page, 95)
    expect(page.locator("#messages")).to_contain_text("minimum", **LONG_TIMEOUT)
    submit_with_button(page, "Create policy version")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(get_link(page, "No policy")).to_be_visible()
    fill_policy(page, 0.95)
    submit_with_button(page, "Create policy version")
    expect(get_link(page, "Active policy v1")).to_be_visible()

    get_link(page, "Run").click()
    submit_with_button(page, "Start run")
    gate = page.locator(".gate")
    expect(page.get_by_role("button", name="Cancel")).to_be_visible()
    run_url = page.url
    mock_model.may_answer.set()
    expect(gate).to_have_attribute("data-status", "failed", **LONG_TIMEOUT)
    expect(gate).to_contain_text("66.7%")
    get_link(page, "australia").click()
    expect(page.get_by_label("Transcript")).to_contain_text("It is Sydney.")

    get_link(page, "Capitals").click()
    get_link(page, "Policy").click()
    fill_policy(page, 0.5)
    submit_with_button(page, "Create policy version")
    expect(get_link(page, "Active policy v2")).to_be_visible()

    page.goto(run_url)
    expect(gate).to_have_attribute("data-status", "failed")
    get_link(page, "australia").click()
    submit_with_button(page, "Retry")
    page.get_by_role("heading", name="Estimate").wait_for()
    submit_with_button(page, "Retry")
    expect(page.get_by_label("Transcript")).to_contain_text("It is Canberra.", **LONG_TIMEOUT)
    page.get_by_role("link", name="Back to list").click()
    expect(gate).to_have_attribute("data-status", "passed", **LONG_TIMEOUT)
    expect(gate).to_contain_text("at least 95%")
    expect(page.get_by_text(re.compile("policy v1", re.IGNORECASE)).first).to_be_visible()

    assert [url for url in request_urls if not url.startswith(f"{root}/")] == []
    assert "Traceback" not in server.log()
