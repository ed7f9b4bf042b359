"""A user and their tokens count as one reviewer, and a split is settled only on request."""

import pytest
from django.urls import reverse

from accounts.services import create_token
from review.models import Item, Review
from runs.lifecycle.deletion import delete_run
from tests.support.api import ApiClient
from tests.support.review import HUMAN_ASSERTION, build_human_suite, get_result, submit_rating
from tests.support.runs import build_recorded_suite

RATING = {"case": "c1", "assertion": "brand", "rating": 5, "rationale": "Ours."}


def create_api_client(user):
    return ApiClient(create_token(name="own", role=user.role, creator=user))


@pytest.fixture
def run(run_suite):
    return run_suite(build_human_suite("a", reviewers=2))


def test_user_and_their_tokens_count_as_one_rating(run, ana, sam):
    first, second, path = create_api_client(ana), create_api_client(ana), f"runs/{run.key}/"
    submit_rating(ana, run, 5)

    replies = [api.post(f"{path}reviews/", RATING, 201).json() for api in (first, second)]

    assert [reply["run_status"] for reply in replies] == ["unavailable"] * 2
    assert first.get(f"{path}queue/").json()["results"] == []
    second.delete(f"{path}reviews/{replies[0]['id']}/", expect=204)
    assert not Review.objects.filter(withdrawn_at=None).exists()
    first.post(f"{path}reviews/", RATING, 201)
    submit_rating(sam, run, 5)
    assert run.status == "passed"


def test_stored_rating_by_users_token_is_not_counted_twice(run_suite, ana, sam):
    run = run_suite(build_human_suite("a", reviewers=3))
    duplicate = submit_rating(ana, run, 5)
    duplicate.pk, duplicate.reviewer = None, create_api_client(ana).user
    duplicate.save()

    submit_rating(sam, run, 5)

    assert (run.status, Item.objects.get().has_disagreement) == ("unavailable", False)


def test_the_api_marks_a_split_and_settles_it_only_on_request(run, ana, sam, editor_user):
    submit_rating(ana, run, 1)
    submit_rating(sam, run, 5)
    api, path = create_api_client(editor_user), f"runs/{run.key}/"

    api.post(f"{path}reviews/", RATING, 409)

    assert [item["split"] for item in api.get(f"{path}queue/").json()["results"]] == [True]
    create_api_client(ana).post(f"{path}reviews/", RATING | {"settle": True}, 403)
    assert api.post(f"{path}reviews/", RATING | {"settle": True}, 201).json()["state"] == "done"


@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [
        ("reviews", {"rating": 4, "settle": True}),
        ("reviews", {"rating": 4}),
        ("overrides", {"score": 75}),
    ],
)
def test_an_editors_token_settles_a_split_that_it_rated(run, ana, api_as, endpoint, fields):
    api, path = api_as("editor"), f"runs/{run.key}/"
    api.post(f"{path}reviews/", RATING, 201)
    submit_rating(ana, run, 1)
    body = {"case": "c1", "assertion": "brand", "rationale": "Settled."} | fields

    assert api.post(f"{path}reviews/", RATING, 201).json()["state"] == "split"
    assert len(api.get(f"{path}queue/").json()["results"]) == 1
    first, second = (api.post(f"{path}{endpoint}/", body, 201).json() for _ in range(2))

    assert (first, first["run_status"], get_result(run)["score"]) == (second, "passed", 75)


def test_a_page_either_rates_or_settles(run_suite, ana, sam, as_editor):
    run = run_suite(
        build_recorded_suite(
            "a",
            assertions=[HUMAN_ASSERTION | {"reviewers": 2}, HUMAN_ASSERTION | {"name": "other"}],
        )
    )
    submit_rating(ana, run, 1)
    submit_rating(sam, run, 5)

    pages = [
        as_editor.post(reverse("review:start") + query, follow=True)
        for query in ("", "?reason=split")
    ]

    titles = [[dimension.title for dimension in page.context["dimensions"]] for page in pages]
    assert titles == [["other"], ["brand"]]


def test_a_rating_that_comes_after_a_split_is_shown_and_does_not_settle(run, ana, sam, as_editor):
    submit_rating(ana, run, 1)
    submit_rating(sam, run, 5)
    pk = Item.objects.get().pk
    data = {"item": pk, f"item-{pk}-choice": 5, f"item-{pk}-rationale": "Typed with care"}

    page = as_editor.post(reverse("review:item", args=[pk]), data)

    assert (page.status_code, page.context["dimensions"]) == (409, [])
    assert "Typed with care" in page.text


def test_counts_exclude_items_rated_by_reviewer(run_suite, ana, client_as):
    run, client = (
        run_suite(build_human_suite("a", "b", "c", reviewers=2)),
        client_as("reviewer", "ana"),
    )
    last = reverse("review:item", args=[Item.objects.latest("pk").pk])
    submit_rating(ana, run, 5)
    assert (
        client.get(last).context["remaining_count"] == client.get("/review").context["total"] == 2
    )

    for case in ("c2", "c3"):
        submit_rating(ana, run, 5, case)

    queue = client.get("/review")
    assert (queue.context["total"], queue.context["pending_review_count"]()) == (0, "")
    assert reverse("review:start") not in queue.text
    assert client_as("reviewer", "sam").get("/review").context["pending_review_count"]() == "3"


def test_pages_do_not_link_to_a_deleted_run(run_suite, as_reviewer):
    source, pk = run_suite(build_human_suite("a")), Item.objects.get().pk
    data = {"item": pk, f"item-{pk}-choice": 5, f"item-{pk}-rationale": "Ours."}
    as_reviewer.post(reverse("review:item", args=[pk]), data)
    later = run_suite(build_human_suite("a"))

    delete_run(run=source)

    for url in ("/review", reverse("cases:detail", args=[later.key, 1])):
        assert f"/runs/{source.key}" not in as_reviewer.get(url).text


def test_ratings_are_hidden_until_all_are_submitted(run_suite, ana, sam):
    run = run_suite(build_human_suite("a", reviewers=3))
    submit_rating(ana, run, 1)
    submit_rating(sam, run, 5)

    reviews = create_api_client(sam).get(f"runs/{run.key}/reviews/").json()["results"]

    assert [review["reviewer"] for review in reviews] == ["sam"]
