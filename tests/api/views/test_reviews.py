"""The endpoints for ratings and overrides."""

import pytest

from tests.support.api import get_problem_codes, get_problems
from tests.support.api_resources import fetch_all_pages, post_suite, run_and_wait
from tests.support.review import CARD_NUMBER_OUTPUT, HUMAN_ASSERTION, build_human_suite

pytestmark = pytest.mark.usefixtures("background_execution")


def test_ratings_are_hidden_from_reviewer_until_they_rate(editor, api_as):
    post_suite(editor, "a", assertions=[HUMAN_ASSERTION | {"reviewers": 2}])
    path = f"runs/{run_and_wait(editor)['id']}/"
    first_reviewer = api_as("reviewer")
    second_reviewer = api_as("reviewer")
    rating = {"case": "c1", "assertion": "brand", "rating": 5, "rationale": "Ours."}

    first = first_reviewer.post(f"{path}reviews/", rating, 201).json()

    assert first_reviewer.post(f"{path}reviews/", rating, 201).json()["id"] == first["id"]
    assert (first["run_status"], fetch_all_pages(second_reviewer, f"{path}reviews/")) == (
        "unavailable",
        [],
    )
    assert [
        len(fetch_all_pages(api, f"{path}queue/")) for api in (first_reviewer, second_reviewer)
    ] == [0, 1]
    second_reviewer.delete(f"{path}reviews/{first['id']}/", expect=404)
    assert "rating" in get_problems(
        second_reviewer.post(f"{path}reviews/", rating | {"rating": 6}, 400)
    )
    assert second_reviewer.post(f"{path}reviews/", rating, 201).json()["run_status"] == "passed"
    assert len(fetch_all_pages(second_reviewer, f"{path}reviews/", limit=1)) == 2


def test_overrides_change_gate_until_withdrawn(editor):
    post_suite(editor, "no", CARD_NUMBER_OUTPUT)
    path, rationale = f"runs/{run_and_wait(editor)['id']}/", {"rationale": "Checked."}

    editor.post(
        f"{path}overrides/", {"case": "c1", "assertion": "contains", "score": 100} | rationale
    )
    last = editor.post(f"{path}overrides/", {"case": "c2", "finding": 0} | rationale, 201).json()

    assert last["run_status"] == "passed"
    editor.delete(f"{path}reviews/{last['id']}/", expect=204)
    assert editor.get(path).json()["verdict"] == "blocked"
    added = editor.post(f"{path}regression-cases/", {"case": "c1"}, 201).json()
    editor.get(f"suites/suite/cases/{added['id']}/", expect=200)


def test_invalid_review_is_rejected_with_its_code(editor, run_suite):
    path = f"runs/{run_suite(build_human_suite('a')).key}/"
    rating = {"assertion": "brand", "rating": 5}

    for endpoint, fields, status, codes in [
        ("overrides", {}, 400, {"assertion": "mutually_exclusive"}),
        ("overrides", {"finding": 0}, 400, {"finding": "unknown_finding"}),
        ("overrides", {"assertion": "brand"}, 400, {"score": "required"}),
        ("reviews", rating | {"settle": True}, 409, {None: "ratings_not_split"}),
    ]:
        body = {"case": "c1", "rationale": "Checked."} | fields
        assert get_problem_codes(editor.post(f"{path}{endpoint}/", body, status)) == codes
    assert fetch_all_pages(editor, f"{path}reviews/") == []
