"""The run history and the run page."""

import json
import re
import tracemalloc
from datetime import timedelta
from html import unescape

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse
from django.utils import timezone

from policies.services import create_policy_version
from runs.execution.jobs import LeaseManager
from runs.models import Run
from runs.reports.formats import FORMATS
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_policy,
    build_recorded_suite,
    execute_run,
    get_report,
)
from tests.support.web import extract_text, get_error_codes, get_flashed_codes

TABS = ("detail", "assertions", "metadata", "history", "setup")
PRICED_PROVIDER = {"prices": {"input": 1000, "output": 1000}}
UNKNOWN_ASSERTIONS = [{"type": "no_such_type", "name": "odd"}]
POLL_HEADERS = {"HX-Request": "true", "HX-Source": "div#poll"}


@pytest.fixture(autouse=True)
def _disable_dispatch(monkeypatch):
    monkeypatch.setattr("runs.tasks.enqueue_run", lambda _: None)


def build_run_url(name, run):
    return reverse(f"runs:{name}", args=[run.key])


def get_row_keys(response):
    return [row.key for row in response.context["rows"]]


def test_run_page_shows_gate_under_pinned_policy(run_suite, as_viewer):
    run = run_suite(
        build_recorded_suite(
            "yes", "no", {"output": "yes", "cost_usd": 1}, policy=build_pass_rate_policy(0.9)
        )
    )
    create_policy_version(suite=run.suite, definition=build_pass_rate_policy(0.1))

    text = extract_text(as_viewer.get(build_run_url("detail", run)))

    assert "Policy v1" in text and "v2" not in text
    assert "Needs work Gate failed. 1 rule failed." in text
    assert "Failed Pass rate 2 of 3 passed 66.7% at least 90% 1 case" in text
    assert "3 of 3 scored" in text
    assert "Target cost—not measured 1 of 3 priced" in text
    assert "must be at least 90%" in extract_text(as_viewer.get(build_run_url("setup", run)))


def test_each_rule_links_to_the_cases_that_decided_it(run_suite, as_viewer):
    rules = build_policy(
        {"type": "metadata_pass_rate", "metadata": {"a&b": "x=y"}, "minimum": 1},
        {"type": "overall_pass_rate", "minimum": 0.5},
        {"type": "average_latency_ms", "maximum": 1},
    )
    cases = [
        {"output": "yes", "latency_ms": 5},
        {"output": "no", "metadata": {"a&b": "x=y"}},
        {"output": "no", "latency_ms": 9},
        {"output": "yes", "assertions": UNKNOWN_ASSERTIONS},
    ]
    page = as_viewer.get(
        build_run_url("detail", run_suite(build_recorded_suite(*cases, policy=rules)))
    )

    links = re.findall(r'href="([^"]*)"', page.text.split('class="rules')[1].split("</ul>")[0])

    assert [get_row_keys(as_viewer.get(unescape(link))) for link in links] == [
        ["c2"],
        ["c3", "c1", "c2", "c4"],
        ["c4"],
        ["c4"],
    ]


def test_judge_cost_reuse_and_claims_are_shown_separately(run_suite, mock_provider, as_viewer):
    assertions = [{"type": "llm_judge", "criteria": "Polite"}, {"type": "claim_pipeline"}]
    case = {"input": "Hello!", "context": ["Refunds take 30 days."]}
    suite = build_live_suite(
        mock_provider.url,
        case,
        provider=PRICED_PROVIDER,
        judge="local/judge",
        assertions=assertions,
    )
    first, second = run_suite(suite, reuse=True), run_suite(suite, reuse=True)

    first_text, second_text = (
        extract_text(as_viewer.get(build_run_url("detail", run))) for run in (first, second)
    )

    assert (
        re.search(r"Target cost\$[\d.]+ Judge cost\$", first_text) and "New spend" not in first_text
    )
    assert "New spend$0.00 reused 1 answer" in second_text
    assert re.search(r"Without claims\d of 1 checked", second_text)


def test_paging_and_case_links_keep_the_filter(run_suite, as_viewer):
    run = run_suite(build_recorded_suite(*["no", "yes"] * 60))

    page = as_viewer.get(
        build_run_url("detail", run), {"status": "failed", "q": "question", "page": 2}
    )

    assert get_row_keys(page) == [f"c{number}" for number in range(101, 120, 2)]
    assert f'"/runs/{run.key}/cases/101?status=failed&amp;q=question"' in page.text
    assert '"?status=failed&amp;q=question&amp;page=1"' in page.text


def test_invalid_urls_show_message_or_return_404(run_suite, as_viewer):
    run = run_suite(build_recorded_suite({"output": "yes", "metadata": {"a": 1}}))

    assert 'Did you mean "failed"?' in extract_text(
        as_viewer.get(build_run_url("detail", run) + "?status=faild")
    )
    assert get_row_keys(as_viewer.get(build_run_url("detail", run) + "?page=-9&order=")) == ["c1"]
    assert (
        "No value matches" in as_viewer.get(build_run_url("metadata", run) + "?by=%ED%A0%80").text
    )
    assert "No run matches" in as_viewer.get("/runs?suite=x&state=y").text
    assert as_viewer.get(build_run_url("export", run) + "?as=pdf").status_code == 404
    assert as_viewer.get("/runs/nothing").status_code == 404
    assert as_viewer.get(f"/runs/{run.short_key}").url == build_run_url("detail", run)


def test_html_is_escaped_on_all_pages(run_suite, mock_provider, as_admin):
    unsafe_html = '"><script>alert(1)</script>'
    suite = build_live_suite(
        mock_provider.url,
        {"id": unsafe_html, "input": unsafe_html, "metadata": {unsafe_html: unsafe_html}},
        name=unsafe_html,
        target={
            "model": f"local/{unsafe_html}",
            "prompt": unsafe_html + "{{input}}",
            "params": {unsafe_html: unsafe_html},
        },
        assertions=[{"type": "not_contains", "name": unsafe_html, "value": unsafe_html}],
        policy=build_policy(
            {
                "id": unsafe_html,
                "type": "metadata_pass_rate",
                "metadata": {unsafe_html: unsafe_html},
                "minimum": 1,
            }
        ),
    )
    run = run_suite(suite)
    Run.objects.update(branch=unsafe_html, commit=unsafe_html)
    query = {"q": unsafe_html, "assertion": unsafe_html, f"metadata.{unsafe_html}": unsafe_html}

    pages = [
        as_admin.get(build_run_url(tab, run), parameters)
        for tab in TABS
        for parameters in ({}, query)
    ]
    pages += [as_admin.get(path) for path in ("/runs", "/runs/new", "/runs/delete")]

    assert [page.request["PATH_INFO"] for page in pages if "<script>alert" in page.text] == []
    assert all("&lt;script&gt;alert" in page.text for page in pages)


def test_breakdowns_show_counts_and_links(run_suite, as_viewer):
    high, low = {"priority": "high"}, {"priority": "low"}
    cases = [
        {"output": output, "metadata": metadata}
        for output, metadata in (("yes", low), ("no", high), ("yes", high))
    ]
    run = run_suite(
        build_recorded_suite(*cases, {"output": "yes", "assertions": UNKNOWN_ASSERTIONS})
    )

    by_assertion, by_metadata = (
        as_viewer.get(build_run_url(tab, run)) for tab in ("assertions", "metadata")
    )

    assert "3 1 0 75% (30.1% to 95.4%) 75 (0 to 100) 4 of 4 scored 1 case" in extract_text(
        by_assertion
    )
    assert "0 0 1 —not measured —not measured 0 of 1 scored 1 case" in extract_text(by_assertion)
    assert re.search(
        "high .* 50% 9.5% to 90.5% 2 1 0 low .* 100% 20.7% to 100% 1 0 0", extract_text(by_metadata)
    )
    assert "?metadata.priority=high&amp;status=not_passed" in by_metadata.text


def test_poll_shows_progress_and_stops_when_run_ends(queue_suite, as_viewer):
    run = queue_suite(build_recorded_suite("yes"))
    assert 'id="poll"' in as_viewer.get(build_run_url("detail", run)).text
    assert (
        "Waiting for a worker"
        in as_viewer.get(build_run_url("detail", run), headers=POLL_HEADERS).text
    )

    leases = LeaseManager(run, "elsewhere 1 1")
    leases.claim_chunk()
    polled = as_viewer.get(build_run_url("detail", run), headers=POLL_HEADERS)
    assert extract_text(polled).startswith("Running 0 of 1 case finished")

    leases.release_leases()
    execute_run(run)
    assert as_viewer.get(build_run_url("detail", run), headers=POLL_HEADERS)["HX-Refresh"] == "true"
    assert 'id="poll"' not in as_viewer.get(build_run_url("detail", run)).text


def test_cancel_resume_and_retry_are_recorded_in_history(queue_suite, mock_provider, as_editor):
    run = queue_suite(build_live_suite(mock_provider.url, "yes", "yes"), retries=0)
    as_editor.post(build_run_url("cancel", run))
    assert get_flashed_codes(as_editor.post(build_run_url("cancel", run), follow=True)) == [
        "run_not_active"
    ]
    as_editor.post(build_run_url("resume", run))
    mock_provider.behaviour = {"*": {"status": 500}}
    run.refresh_from_db()
    assert "Retry 2 errors" in as_editor.get(build_run_url("detail", execute_run(run))).text

    mock_provider.behaviour = {}
    as_editor.post(build_run_url("retry", run), {"errors": 1})
    run.refresh_from_db()
    history = extract_text(as_editor.get(build_run_url("history", execute_run(run))))

    assert run.status == "passed"
    steps = "Retry finished.*Retrying 2 cases.*editor.*Run finished.*Resumed.*editor.*Cancelled"
    assert re.search(steps, history)


@pytest.mark.parametrize(
    ("next_url", "is_followed"), [("/runs?a=1", True), ("//other.invalid/", False), ("home", False)]
)
def test_retrying_one_case_returns_only_to_a_local_page(
    run_suite, as_editor, next_url, is_followed
):
    run = run_suite(build_recorded_suite("yes", "no"))

    response = as_editor.post(build_run_url("retry", run), {"case": "c2", "next": next_url})

    assert response.url == (next_url if is_followed else build_run_url("detail", run))
    assert get_report(run)["summary"]["statuses"]["not_run"] == 1


def test_resume_at_cost_limit_requires_higher_limit(run_suite, mock_provider, as_editor):
    suite = build_live_suite(mock_provider.url, *["yes"] * 12, provider=PRICED_PROVIDER)
    run = run_suite(suite, max_cost_usd=0.0001, concurrency=1)
    page = as_editor.get(build_run_url("detail", run)).text
    assert "Resume with a higher limit" in page and "--max-cost" not in page
    assert re.search(r"Total spend\$0.\d+ limit \$0.0001", extract_text(page))

    assert "Raise the cost limit" in as_editor.post(build_run_url("resume", run)).text
    rejected = as_editor.post(build_run_url("resume", run), {"max_cost_usd": 0.0002})
    assert get_error_codes(rejected) == {"max_cost_usd": "cost_limit_reached"}
    as_editor.post(build_run_url("resume", run), {"max_cost_usd": 50})

    run.refresh_from_db()
    assert (run.options["max_cost_usd"], execute_run(run).state) == (50, "completed")


def test_duplicate_regrade_submission_creates_one_run(run_suite, as_editor):
    run = run_suite(build_recorded_suite("yes"))
    token = as_editor.get(build_run_url("detail", run)).context["csrf_token"]

    locations = {
        as_editor.post(build_run_url("regrade", run), {"csrfmiddlewaretoken": token}).url
        for _ in range(2)
    }

    assert locations == {build_run_url("detail", Run.objects.get(regraded_from=run.key))}


def test_actions_are_offered_by_role(queue_suite, client_as):
    run = queue_suite(build_recorded_suite("yes"))
    Run.objects.filter(pk=execute_run(run).pk).update(state="cancelled")

    def list_actions(role):
        page = client_as(role).get(build_run_url("detail", run)).text
        return re.findall(rf'action="/runs/{run.key}/(\w+)"', page)

    assert list_actions("reviewer") == []
    assert list_actions("editor") == ["regrade", "resume"]
    assert list_actions("admin") == ["regrade", "delete", "resume"]


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_offered_and_streams_as_a_download(run_suite, as_viewer, name):
    run = run_suite(build_recorded_suite("yes", "no", name='Sürge "bot"\n'))
    link = f"{build_run_url('export', run)}?as={name}"

    response = as_viewer.get(link)

    assert link in as_viewer.get(build_run_url("detail", run)).text
    suffix = f"-{name}" if name in ("github", "agentic-evals") else ""
    file = f"surge-bot-{run.short_key}{suffix}.{FORMATS[name].extension}"
    assert response["Content-Disposition"] == f'attachment; filename="{file}"'
    body = response.getvalue()
    assert response.streaming and body and b"\x1b" not in body


def test_run_list_is_filtered_and_paginated(run_suite, queue_suite, as_viewer, monkeypatch):
    passed_run, failed_run = (
        run_suite(build_recorded_suite("yes")),
        run_suite(build_recorded_suite("no")),
    )
    queued_run = queue_suite(build_recorded_suite("yes", name="other"))
    Run.objects.filter(pk=failed_run.pk).update(branch="fix/it", partial=True)

    def list_matching_runs(**query):
        return list(as_viewer.get("/runs", query).context["page"])

    assert list_matching_runs() == [queued_run, failed_run, passed_run]
    assert list_matching_runs(suite=passed_run.suite_id) == [failed_run, passed_run]
    assert (
        list_matching_runs(status="failed") == list_matching_runs(branch="fix/it") == [failed_run]
    )
    assert list_matching_runs(state="queued") == [queued_run]
    assert "Partial" in as_viewer.get("/runs").text
    monkeypatch.setattr("dashboard.shortcuts.PAGE_SIZE", 2)
    assert list_matching_runs(page=2) == [passed_run]


def test_admin_previews_and_deletes_old_runs(run_suite, queue_suite, as_admin):
    run_suite(build_recorded_suite("yes"))
    active = queue_suite(build_recorded_suite("yes"))
    Run.objects.update(created_at=timezone.now() - timedelta(days=3))
    new = run_suite(build_recorded_suite("yes"))
    before = {"before": (timezone.now() - timedelta(days=1)).date()}

    assert "1 run of all suites" in extract_text(as_admin.get("/runs/delete", before))
    assert Run.objects.count() == 3
    assert "Deleted 1 run. Kept 1" in as_admin.post("/runs/delete", before, follow=True).text
    assert get_flashed_codes(as_admin.post(build_run_url("delete", active), follow=True)) == [
        "run_active"
    ]
    as_admin.post(build_run_url("delete", new))
    assert list(Run.objects.all()) == [active]


def count_queries(client, path):
    with CaptureQueriesContext(connection) as queries:
        assert client.get(path).status_code == 200
    return len(queries)


def test_query_count_is_independent_of_case_and_run_count(run_suite, as_editor):
    def count_page_queries(size):
        cases = [{"output": "no", "metadata": {"a": number}} for number in range(size)]
        run = run_suite(build_recorded_suite(*cases, policy=build_pass_rate_policy(1)))
        search_url = build_run_url("detail", run) + "?q=no&order=score&metadata.a=1"
        paths = [*(build_run_url(tab, run) for tab in TABS), search_url, "/runs", "/runs/new"]
        return [count_queries(as_editor, path) for path in paths]

    small_counts, large_counts = count_page_queries(2), count_page_queries(300)

    # A new run's estimate reads its sample in up to four batches.
    assert small_counts[:-1] == large_counts[:-1] and max(large_counts[:-1]) <= 17
    assert count_page_queries(600)[-1] == large_counts[-1] <= 24


def test_long_answers_are_truncated_in_lists_and_complete_in_exports(
    run_suite, mock_provider, as_viewer
):
    answer = "no " * 17_000
    mock_provider.behaviour = {"*": {"text": answer}}
    run = run_suite(build_live_suite(mock_provider.url, *["long " * 10_000] * 60))
    paths = ["/runs", build_run_url("detail", run), build_run_url("detail", run) + "?q=no"]
    as_viewer.get(paths[1])

    tracemalloc.start()
    sizes = [len(as_viewer.get(path).content) for path in paths]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    # One page's answers are 2.5 MB, and so are its cases.
    assert max(sizes) < 80_000 and peak < 2_000_000
    report = json.loads(as_viewer.get(build_run_url("export", run)).getvalue())
    assert [case["samples"][0]["output"] for case in report["cases"]] == [answer] * 60


def test_poll_returns_rows_only_if_changed(queue_suite, as_viewer):
    run = queue_suite(build_recorded_suite("yes"))
    etag_header = {"X-Rows-Etag": as_viewer.get(build_run_url("detail", run)).context["rows_etag"]}

    def poll_page():
        return as_viewer.get(build_run_url("detail", run), headers=POLL_HEADERS | etag_header).text

    assert 'id="gate"' in poll_page() and 'id="results"' not in poll_page()
    execute_run(run)
    Run.objects.update(state="running")
    assert f'href="/runs/{run.key}/cases/1"' in poll_page()


def test_query_count_is_independent_of_rule_count(run_suite, as_viewer):
    def count_run_page_queries(size):
        rules = [
            {"id": str(n), "type": "metadata_pass_rate", "metadata": {"a": n}, "minimum": 1}
            for n in range(size)
        ]
        cases = [{"output": "no", "metadata": {"a": n}} for n in range(size)]
        run = run_suite(build_recorded_suite(*cases, name=str(size), policy=build_policy(*rules)))
        return count_queries(as_viewer, build_run_url("detail", run))

    assert count_run_page_queries(1) == count_run_page_queries(9)


def test_run_list_shows_partial_score_coverage(run_suite, as_viewer):
    unjudged = {"type": "llm_judge", "criteria": "Kind."}
    run_suite(
        build_recorded_suite("yes", assertions=[{"type": "contains", "value": "yes"}, unjudged])
    )

    assert "1 of 2 assertions scored" in extract_text(as_viewer.get(reverse("runs:list")))
