"""The case list of a run: its rows, its search and its URLs."""

import pytest
from django.http import QueryDict

from runs.gates.baselines import pin_baseline, unpin_baseline
from runs.lifecycle.deletion import delete_run
from runs.services.runs import regrade_run
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run
from tests.support.web import extract_text

HUMAN = {"type": "human", "name": "brand", "criteria": "Sounds like us"}
CONVERSATION = {
    "input": None,
    "turns": [{"user": "opening"}, {"user": "middle Ünï"}, {"user": "closing yes"}],
}


def test_partial_score_shows_coverage(run_suite, as_viewer, api_as):
    run = run_suite(build_recorded_suite({"output": "yes", "assertions": [HUMAN]}, "yes"))

    page = as_viewer.get(f"/runs/{run.key}")
    results = api_as("viewer").get(f"/api/v1/runs/{run.key}/results/").json()["results"]

    assert "1 of 2 assertions scored · 100" in extract_text(page.text.split("<tbody>")[1])
    assert [row.coverage for row in page.context["rows"]] == [(1, 2), None]
    assert [result["unscored_assertions"] for result in results] == [1, 0]


def test_breakdowns_show_a_range_while_cases_are_undecided(run_suite, as_viewer):
    metadata = {"metadata": {"Tier": "a"}, "output": "yes"}
    run = run_suite(build_recorded_suite(metadata, metadata | {"assertions": [HUMAN]}))

    page = as_viewer.get(f"/runs/{run.key}/metadata", {"by": "tier"})

    assert "50% to 100%" in extract_text(page.text.split("<tbody>")[1])
    assert page.context["keys"] == ["Tier"]


def test_each_filter_chip_removes_only_its_filter(run_suite, as_viewer):
    url = f"/runs/{run_suite(build_recorded_suite('yes')).key}"
    filters = {
        "status": "failed",
        "flag": "flaky",
        "assertion": "contains",
        "assertion_type": "regex",
        "regressed": "rule",
        "agreement_below": "0.5",
    }

    chips = as_viewer.get(url, filters).context["active_filters"]

    removed_names = [filters.keys() - QueryDict(query).keys() for _, query in chips]
    assert removed_names == [{name} for name in filters]
    # A status that the run has is removed by its own chip.
    assert as_viewer.get(url, {"status": "passed"}).context["active_filters"] == []


def test_conversation_row_shows_last_turn(run_suite, mock_provider, as_viewer):
    run = run_suite(build_live_suite(mock_provider.url, CONVERSATION))

    [row] = as_viewer.get(f"/runs/{run.key}").context["rows"]

    assert (row.input, row.answer) == ("closing yes", "closing yes")


def test_search_matches_turns_reasons_expected_answers_and_metadata(
    run_suite, mock_provider, as_viewer
):
    cases = [
        CONVERSATION,
        {"input": "yes", "expected": 'a "quoted"\nreference'},
        {"input": "yes", "metadata": {"topic": "Refunds"}},
        {"input": "no"},
        {"input": "yes 4111 1111 1111 1111"},
    ]
    url = f"/runs/{run_suite(build_live_suite(mock_provider.url, *cases)).key}"
    rows = as_viewer.get(url).context["rows"]
    expected = {
        "MIDDLE üNÏ": ["c1"],
        '"quoted"': ["c2"],
        "refunds": ["c3"],
        rows[3].reasons[0]: ["c4"],
        rows[4].reasons[0]: ["c5"],
        "user": [],
        "evaluator": [],
        "target_status": [],
    }

    actual = {
        query: [row.key for row in as_viewer.get(url, {"q": query}).context["rows"]]
        for query in expected
    }

    assert actual == expected


def test_search_matches_a_target_error(run_suite, mock_provider, as_viewer):
    mock_provider.behaviour = {"*": {"status": 500}}
    run = run_suite(build_live_suite(mock_provider.url, "yes"), retries=0)

    assert len(as_viewer.get(f"/runs/{run.key}", {"q": "http 500"}).context["rows"]) == 1


def test_short_ids_redirect_with_their_path_and_query(run_suite, as_viewer):
    run = run_suite(build_recorded_suite("yes"))
    paths = ["?status=failed", "/cases/1?whole=1", "/setup", "/history", "/export?as=csv"]

    for reference in (run.short_key, "latest"):
        locations = [as_viewer.get(f"/runs/{reference}{path}").get("Location") for path in paths]
        assert locations == [f"/runs/{run.key}{path}" for path in paths]
    assert as_viewer.get(f"/runs/{run.short_key}/cases/2", follow=True).status_code == 404


@pytest.mark.parametrize("tab", ["", "/setup"])
def test_a_deleted_source_or_baseline_is_not_linked(run_suite, as_viewer, monkeypatch, tab):
    monkeypatch.setattr("runs.tasks.enqueue_run", lambda _: None)
    pin_baseline(run=(source := run_suite(build_recorded_suite("yes"))))
    url = f"/runs/{execute_run(regrade_run(run=source)[0]).key}{tab}"
    assert source.key in as_viewer.get(url).text

    unpin_baseline(run=source)
    delete_run(run=source)

    page = as_viewer.get(url).text
    assert source.key not in page and source.short_key in page


def test_comparison_omits_pass_rate_change_for_undecided_cases(run_suite, as_viewer):
    base = run_suite(build_recorded_suite("yes", "yes"))
    undecided = run_suite(build_recorded_suite("yes", {"output": "yes", "assertions": [HUMAN]}))
    unrelated = run_suite(build_recorded_suite({"id": "other", "output": "yes"}))

    undecided_context, disjoint = (
        as_viewer.get("/compare", {"base": base.key, "run": run.key}).context
        for run in (undecided, unrelated)
    )

    assert undecided_context["totals"][0]["change"] == ""
    assert (disjoint["conclusion_status"], disjoint["tabs"][0][2]) == ("unavailable", None)


def test_the_run_list_reloads_when_an_active_run_ends(queue_suite, as_viewer):
    run = queue_suite(build_recorded_suite("yes"))

    assert f"/watch?run={run.key}" in as_viewer.get("/runs").text
