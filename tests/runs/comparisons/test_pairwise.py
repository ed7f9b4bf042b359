import asyncio
import json
import re

import pytest
from aiohttp import web
from django.urls import reverse

from engine.core.exceptions import InvalidInputError
from runs.comparisons.comparison import Comparison
from runs.comparisons.pairwise import PairwiseOptions, run_pairwise_judgement
from runs.lifecycle.deletion import delete_run
from runs.models import PairwiseJudgement
from suites.models import RegisteredProvider
from tests.support.runs import build_recorded_suite
from tests.support.servers import build_completion
from tests.support.web import extract_text

COUNT_KEYS = ("wins", "losses", "ties", "unjudged", "identical", "flipped", "flip_rate")


@pytest.fixture
def compare_pairs(run_suite, http_server):
    """Return a comparison factory. Its judge prefers "good", or else the first answer.

    The answers "locked", "slow" and "invalid" make the judge fail.
    """

    async def handle_judge_request(request):
        data = (await request.json())["messages"][1]["content"]
        create_comparison.requests.append(data)
        first, second = re.findall(r"_answer-\w+>\n([^<].*)", data)
        if "locked" in data:
            return web.json_response({}, status=401)
        if "slow" in data:
            await asyncio.sleep(60)
        better = "both" if first == "invalid" else "second" if second == "good" else "first"
        return build_completion(
            json.dumps({"preference": {"reason": "<i>Why</i>", "better": better}})
        )

    providers = {"local": {"kind": "openai", "base_url": http_server(handle_judge_request)}}
    settings = {"providers": providers, "judge": {"model": "local/judge", "retries": 0}}

    def create_comparison(*pairs, **suite):
        sides = zip(*pairs, strict=True)
        base, run = (run_suite(build_recorded_suite(*side, **settings | suite)) for side in sides)
        return Comparison(base=base, run=run)

    create_comparison.requests = []
    return create_comparison


def get_pairwise_result(comparison, seconds=None, **options):
    return run_pairwise_judgement(
        comparison=comparison, options=PairwiseOptions(**options), timeout_seconds=seconds
    ).result


def test_win_requires_both_orders_and_failure_is_unjudged(compare_pairs):
    pairs = [("a", "good"), ("good", "b"), ("a", "b"), ("a", "a"), ("a", "invalid"), ("a", {})]

    result = get_pairwise_result(compare_pairs(*pairs, assertions=[]))

    assert [result[name] for name in COUNT_KEYS] == [1, 1, 2, 2, 1, 1, 1 / 3]
    assert {case["id"]: case["outcome"] for case in result["cases"]} == {
        **{"c1": "win", "c2": "loss", "c3": "tie", "c4": "tie"},
        **{"c5": "unjudged", "c6": "unjudged"},
    }
    assert (len(compare_pairs.requests), result["calls"], result["cost_usd"]) == (8, 8, None)


def test_limit_samples_deterministically(compare_pairs):
    comparison = compare_pairs(*[("a", "good")] * 30)

    first, second = (
        get_pairwise_result(comparison, limit=6),
        get_pairwise_result(comparison, limit=6),
    )

    assert first["cases"] == second["cases"]
    assert first["sentence"] == "The judge prefers this run: this run won 6 and lost 0 of 6 pairs."


def test_a_rejected_key_stops_the_calls(compare_pairs):
    result = get_pairwise_result(compare_pairs(*[("a", "locked")] * 30))

    assert (result["unjudged"], result["ties"], result["flip_rate"]) == (30, 0, None)
    assert len(compare_pairs.requests) <= 8


def test_timeout_keeps_completed_verdicts(compare_pairs):
    result = get_pairwise_result(compare_pairs(("a", "a"), ("a", "slow")), seconds=0.2)

    assert (result["ties"], result["unjudged"]) == (1, 1)


def test_with_no_judge_nothing_is_stored(compare_pairs):
    with pytest.raises(InvalidInputError) as caught:
        get_pairwise_result(compare_pairs(("a", "b"), judge=None))

    assert caught.value.code == "provider_not_found"
    assert not PairwiseJudgement.objects.exists()


def test_command_reports_result_and_exits_3_for_unjudged_pair(compare_pairs, evalworks):
    compare_pairs(("good", "a"), ("a", "invalid"))
    flags = "compare", "previous", "latest", "--pairwise", "--criteria", "Shorter"

    output = evalworks.get_report(*flags, exit_code=3)["pairwise"]

    assert (output["losses"], output["unjudged"], output["criteria"]) == (1, 1, "Shorter")
    assert "Lost       c1: <i>Why</i>" in evalworks(*flags, exit_code=3).stdout


def test_editor_starts_judgement_and_page_shows_stored_verdicts(
    compare_pairs, as_editor, as_viewer
):
    comparison = compare_pairs(("good", "a"), ("a", "b"))
    runs = {"base": comparison.base.key, "run": comparison.run.key}
    url, form = reverse("compare:pairwise"), {"criteria": "Best", "limit": 5, **runs}

    assert as_editor.post(url, form | {"judge": "nowhere/x"}).context["form"].errors
    assert as_editor.post(url, form | {"judge": "local/x", "limit": 51}).context["form"].errors
    assert compare_pairs.requests == []
    page = as_viewer.get(as_editor.post(url, form | {"judge": "local/x"}).url)

    assert "The base is better With the base first: <i>Why</i>" in extract_text(page)
    assert "Order-dependent50%" in extract_text(page)
    delete_run(run=comparison.base)
    assert not PairwiseJudgement.objects.exists()


def test_failed_judgement_shows_error_and_keeps_previous_result(
    compare_pairs, as_editor, http_server
):
    async def reject_request(request):
        return web.json_response({}, status=400)

    comparison = compare_pairs(("a", "good"), ("b", "good"), ("c", "good"), ("a", "a"))
    runs = {"base": comparison.base.key, "run": comparison.run.key}
    url, form = reverse("compare:pairwise"), {"criteria": "Best", "limit": 5, **runs}
    as_editor.post(url, form | {"judge": "local/judge"})
    RegisteredProvider.objects.create(
        name="rejecting", settings={"kind": "openai", "base_url": http_server(reject_request)}
    )

    response = as_editor.post(url, form | {"judge": "rejecting/judge"})

    assert response.status_code == 200
    assert "400" in response.context["form"].non_field_errors()[0]
    assert response.context["judgement"] == PairwiseJudgement.objects.get()
    assert response.context["judgement"].result["wins"] == 3


def test_earlier_results_are_reachable_and_stored_failures_are_skipped(compare_pairs, as_viewer):
    comparison = compare_pairs(("a", "good"), ("a", "a"))
    first, second = (
        run_pairwise_judgement(comparison=comparison, options=PairwiseOptions()) for _ in range(2)
    )
    failed_case = {"id": "c1", "position": 0, "outcome": "unjudged", "reasons": ["HTTP 400"]}
    failure = second.result | {"wins": 0, "unjudged": 1, "cases": [failed_case]}
    PairwiseJudgement.objects.create(base=second.base, run=second.run, revisions=0, result=failure)
    query = {"base": comparison.base.key, "run": comparison.run.key, "show": "pairwise"}

    latest = as_viewer.get("/compare", query)
    earlier = as_viewer.get("/compare", query | {"judgement": first.pk})

    assert (latest.context["judgement"], earlier.context["judgement"]) == (second, first)
    assert f"judgement={first.pk}" in latest.text


def test_partly_failed_judgement_is_reported_as_incomplete(compare_pairs):
    result = get_pairwise_result(compare_pairs(("a", "b"), ("a", "invalid"), ("b", "invalid")))

    assert result["sentence"].startswith("Incomplete")


def test_estimate_matches_actual_call_count(compare_pairs, as_editor):
    comparison = compare_pairs(("a", "good"), ("a", "a"), ("a", "b"), ("a", {}))
    query = {"base": comparison.base.key, "run": comparison.run.key, "judge": "local/judge"}

    response = as_editor.get(
        reverse("compare:pairwise_estimate"), query | {"criteria": "Best", "limit": 9}
    )

    assert compare_pairs.requests == []
    assert response.context["call_count"] == get_pairwise_result(comparison)["calls"] == 4
