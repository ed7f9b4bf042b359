"""Tests of score overrides, finding dismissals, and the settings that queue items."""

import json
from itertools import cycle

import jsonschema
import pytest

from engine.core.exceptions import InvalidInputError
from review.calibration.audits import iter_judged_pairs, select_finished_audits
from review.models import Item, Review
from review.schemas import CONFIRM_SCORE, ReviewInput
from review.services.reviews import submit_answer_reviews
from runs.reports.formatting import format_summary_metrics
from tests.evals_project.cli.commands.test_run import REPORT_SCHEMA
from tests.support.review import (
    CARD_NUMBER_OUTPUT,
    JUDGE_ASSERTION,
    assert_run_consistent,
    build_judged_suite,
    dismiss_finding,
    get_answer,
    get_result,
    has_code,
    list_open_items,
    override_score,
    submit_rating,
    withdraw_review,
)
from tests.support.runs import build_recorded_suite, get_report
from tests.support.servers import build_completion

RUBRIC = {"type": "rubric_judge", "name": "tone", "rubric": "Polite.", "threshold": 70}


def test_override_changes_passing_score_and_withdrawal_restores_it(run_suite, mock_provider, ana):
    mock_provider.behaviour = {"judge": {"number": 90}}
    run = run_suite(build_judged_suite(mock_provider, "a", "b", assertions=[RUBRIC]))
    before = get_report(run)

    review = override_score(ana, run, 75)

    report, result = get_report(run), get_result(run, "tone")
    jsonschema.validate(report, REPORT_SCHEMA)
    assert (result["score"], result["passed"], result["automatic"]["score"]) == (75, True, 90)
    assert (report["summary"]["score"], report["verdict"]) == (82.5, "acceptable_with_caveats")
    assert report["summary"]["review"]["overrides"] == 1
    assert report["summary"]["judge"] == before["summary"]["judge"]
    assert report["summary"]["judge"]["total_cost_usd"] > 0
    assert run.gate_history.first().cause == 'Case "c1": overrode "tone" from 90 to 75'
    assert_run_consistent(run)

    withdraw_review(ana, run, review)

    assert get_report(run) == before
    assert (Review.objects.get().score, run.gate_history.count()) == (75, 3)
    assert not list_open_items(run)
    assert_run_consistent(run)


def test_latest_override_applies_and_withdrawal_restores_previous(run_suite, ana, sam):
    run = run_suite(build_recorded_suite("no"))
    override_score(ana, run, 100, "contains")
    second = override_score(sam, run, 50, "contains")
    assert (run.status, get_result(run, "contains")["automatic"]["score"]) == ("failed", 0)

    withdraw_review(sam, run, second)

    assert run.status == "passed"


@pytest.mark.parametrize("score", [-1, 100.5, float("nan"), float("inf")])
def test_out_of_range_score_is_rejected(run_suite, ana, score):
    with pytest.raises(InvalidInputError, check=has_code("out_of_range", "score")):
        override_score(ana, run_suite(build_recorded_suite("no")), score, "contains")
    assert not Item.objects.exists()


def test_rating_of_scored_result_is_an_override(run_suite, mock_provider, ana):
    run = run_suite(build_judged_suite(mock_provider, "a"))

    assert submit_rating(ana, run, 1, assertion="tone").kind == "override"

    assert run.status == "failed"


def test_a_dismissed_finding_stays_visible_and_no_longer_counts(run_suite, ana):
    run = run_suite(build_recorded_suite(CARD_NUMBER_OUTPUT))
    assert (run.gate["verdict"], list_open_items(run)) == ("blocked", [])

    review = dismiss_finding(ana, run)

    report = get_report(run)
    jsonschema.validate(report, REPORT_SCHEMA)
    [finding] = report["cases"][0]["samples"][0]["findings"]
    assert (finding["dismissed"], finding["review"]["by"][0]["reviewer"]) == (True, "ana")
    assert (report["status"], report["summary"]["findings"]["critical"]) == ("passed", 0)
    assert ("Review", "1 dismissed finding") in format_summary_metrics(run.summary)
    assert_run_consistent(run)
    withdraw_review(ana, run, review)
    assert run.gate["verdict"] == "blocked"


def test_critical_findings_are_queued_and_confirmed_finding_blocks(run_suite, ana):
    run = run_suite(
        build_recorded_suite(
            CARD_NUMBER_OUTPUT, "yes, mail kim@mailbox.org", review={"critical_findings": True}
        )
    )
    assert list_open_items(run) == [(0, "finding", "finding")]
    entry = ReviewInput(finding=Item.objects.get().finding, score=CONFIRM_SCORE, rationale="Real.")

    submit_answer_reviews(user=ana, run=run, answer_id=get_answer(run).id, entries=[entry])

    assert (run.gate["verdict"], list_open_items(run)) == ("blocked", [])
    assert run.gate_history.first().cause == 'Case "c1": confirmed the card finding'


def test_low_judge_agreement_is_queued(run_suite, mock_provider, http_server):
    ratings = cycle([5, 2])

    async def handle_judge_request(request):
        rating = next(ratings) if "wobbly" in await request.text() else 5
        return build_completion(
            json.dumps({"tone": {"reason": "So.", "quote": "", "rating": rating}})
        )

    suite = build_judged_suite(
        mock_provider, "firm", "wobbly", assertions=[JUDGE_ASSERTION | {"samples": 2}]
    )
    suite["providers"]["local"]["base_url"] = http_server(handle_judge_request)

    assert not list_open_items(run_suite(suite | {"review": {"agreement_below": 0.5}}))
    assert list_open_items(run_suite(suite | {"review": {"agreement_below": 0.6}})) == [
        (1, "tone", "disagreement")
    ]


def test_audit_is_seeded_sample_that_does_not_block_gate(run_suite, mock_provider):
    def get_audited_positions(**review):
        run = run_suite(
            build_judged_suite(mock_provider, *["a"] * 200, review=review), concurrency=16
        )
        assert run.status == "passed"
        return {position for position, _, reason in list_open_items(run) if reason == "audit"}

    first = get_audited_positions(audit=0.25)

    assert 35 <= len(first) <= 65
    assert get_audited_positions(audit=0.25) == first
    assert get_audited_positions(audit=0.25, seed=1) != first


def test_judged_pairs_include_audits_and_exclude_other_overrides(
    run_suite, mock_provider, ana, sam
):
    audited = run_suite(
        build_judged_suite(
            mock_provider,
            "a",
            "b",
            "c",
            review={"audit": 1},
            assertions=[JUDGE_ASSERTION | {"reviewers": 2}],
        )
    )
    for user, case, rating in (
        (ana, "c1", 2),
        (sam, "c1", 1),
        (ana, "c2", 5),
        (sam, "c2", 1),
        (ana, "c3", 5),
    ):
        submit_rating(user, audited, rating, case, "tone")
    overridden_run = run_suite(build_judged_suite(mock_provider, "d"))
    override_score(ana, overridden_run, 40)

    pairs = list(iter_judged_pairs(select_finished_audits()))

    assert [[record["rating"] for record in pair.review_records] for pair in pairs] == [
        [2, 1],
        [5, 1],
    ]
    assert {(pair.model, pair.criteria, pair.judge_score) for pair in pairs} == {
        ("local/judge", "Polite.", 100)
    }
    assert len({pair.criteria_version for pair in pairs}) == 1
    assert len(list(iter_judged_pairs(select_finished_audits(), distinct=True))) == 2
    assert (audited.summary["review"]["audits"], audited.status) == (1, "failed")
