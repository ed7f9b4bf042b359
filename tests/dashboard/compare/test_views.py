from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from dashboard.compare.presenters import truncate_pair
from runs.gates.baselines import pin_baseline
from tests.support.runs import build_recorded_suite
from tests.support.web import extract_text

SCRIPT = "<script>alert(1)</script>"


def get_comparison_page(client, run, **query):
    return client.get(reverse("compare:runs"), {"run": run.key, **query})


def test_comparison_shows_summary_and_defaults_to_regressions(run_suite, as_viewer):
    run_suite(build_recorded_suite(*["yes sir"] * 12, "no", {"id": "gone", "output": "yes"}))
    run = run_suite(build_recorded_suite(*["no sir"] * 12, "yes"))

    response = get_comparison_page(as_viewer, run)

    assert "Worse 12 of 13 cases regressed and 1 improved" in extract_text(response)
    assert response.context["significant_drops"] == ["contains"]
    assert "<strong>contains</strong>" in response.text
    assert "1 only in the base" in extract_text(response)
    assert response.text.count("<del>yes</del> sir") == 10
    assert get_comparison_page(as_viewer, run, page=2).text.count("<ins>no</ins> sir") == 2
    assert [
        p.after.key for p in get_comparison_page(as_viewer, run, show="improved").context["pairs"]
    ] == ["c13"]


def test_base_defaults_to_pinned_or_previous_full_run(run_suite, queue_suite, as_viewer):
    first, second = run_suite(build_recorded_suite("yes")), run_suite(build_recorded_suite("yes"))
    queue_suite(build_recorded_suite("yes"))
    run = run_suite(build_recorded_suite("no"))

    assert get_comparison_page(as_viewer, run).context["base"] == second
    assert "no earlier full run" in extract_text(get_comparison_page(as_viewer, first))
    pin_baseline(run=first)
    assert get_comparison_page(as_viewer, run).context["base"] == first
    assert get_comparison_page(as_viewer, run, base=second.short_key).context["base"] == second
    assert get_comparison_page(as_viewer, run, base="gone").status_code == 404


def test_html_is_escaped_on_every_tab(run_suite, as_viewer):
    def build_suite(output):
        case = {"id": SCRIPT, "input": SCRIPT, "output": output, "metadata": {SCRIPT: SCRIPT}}
        assertion = {"type": "contains", "name": SCRIPT, "value": "yes", "weight": len(output)}
        return build_recorded_suite(case, assertions=[assertion])

    run_suite(build_suite(f"yes {SCRIPT}"))
    run = run_suite(build_suite(SCRIPT))

    for tab_name in ("regressed", "setup", "assertions", "groups"):
        response = get_comparison_page(as_viewer, run, show=tab_name)
        assert SCRIPT not in response.text
        assert SCRIPT in extract_text(response)


def test_target_headers_are_hidden_from_viewer(queue_suite, mock_provider, as_viewer):
    base, run = (
        queue_suite(
            build_recorded_suite(
                "", target={"url": mock_provider.url, "headers": {"X-Tenant": tenant}}
            )
        )
        for tenant in ("north-tenant", "south-tenant")
    )

    text = extract_text(get_comparison_page(as_viewer, run, base=base.key, show="setup"))

    assert "Target headers" in text
    assert "-tenant" not in text


def test_query_count_is_independent_of_case_count(run_suite, as_viewer):
    def count_queries(case_count):
        run_suite(build_recorded_suite(*["yes"] * case_count))
        run = run_suite(build_recorded_suite(*["no"] * case_count))
        with CaptureQueriesContext(connection) as captured:
            get_comparison_page(as_viewer, run)
        return len(captured)

    assert count_queries(2) == count_queries(40)


def test_long_answers_are_truncated_around_first_difference():
    old, new = truncate_pair("same " * 2000 + "yes", "same " * 2000 + "no")

    assert (old[0], old[-3:], new[-2:]) == ("…", "yes", "no")
    assert len(old) < 300
