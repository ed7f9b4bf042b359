"""The queue, the review page, batches, and reviews on the case page."""

import json

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse

from review.models import Batch, Item, Review
from runs.lifecycle.transitions import reopen_cases
from tests.support.review import (
    CARD_NUMBER_OUTPUT,
    HUMAN_ASSERTION,
    JUDGE_ASSERTION,
    build_human_suite,
    build_judged_suite,
    get_answer,
    get_result,
    override_score,
    submit_rating,
)
from tests.support.runs import build_recorded_suite, execute_run
from tests.support.web import extract_text, get_flashed_codes

pytestmark = pytest.mark.django_db(transaction=True)

MARKUP = "<script>alert(1)</script>"


def get_item_url(item=None):
    return reverse("review:item", args=[(item or Item.objects.earliest("pk")).pk])


def get_case_url(run, number=1):
    return reverse("cases:detail", args=[run.key, number])


def submit_review(client, item, choice, rationale="Fine.", **extra_fields):
    fields = {"choice": choice, "rationale": rationale, **extra_fields}
    data = {f"item-{item.pk}-{name}": value for name, value in fields.items()}
    return client.post(get_item_url(item), {"item": item.pk, **data}, follow=True)


def count_queries(client, url):
    with CaptureQueriesContext(connection) as captured:
        assert client.get(url).status_code == 200
    return len(captured)


def test_queue_shows_reasons_and_filters_by_suite_run_and_reason(run_suite, as_reviewer):
    first = run_suite(build_human_suite({"id": "selected", "input": "q", "output": "a"}))
    other = run_suite(build_recorded_suite("b", name="other", assertions=[JUDGE_ASSERTION]))

    page_text = extract_text(as_reviewer.get("/review"))

    for expected_text in ("Review 2 waiting", "2 block a gate", "Needs a person", "No scorer"):
        assert expected_text in page_text
    for query in ({"suite": first.suite_id}, {"run": first.key}, {"reason": "human"}):
        items = as_reviewer.get("/review", query).context["items"]
        assert [item.case_key for item, *_ in items] == ["selected"]
    assert "No matching items" in extract_text(as_reviewer.get("/review", {"reason": "audit"}))
    run_page = as_reviewer.get(reverse("runs:detail", args=[other.key]))
    assert f'"/review?run={other.key}"' in run_page.text


@pytest.mark.parametrize(
    "query", ["suite=x", "run=none", "reason=x", "batch=x", "batch=" + "9" * 30]
)
def test_unknown_filter_value_returns_404(as_viewer, query):
    assert as_viewer.get(f"/review?{query}").status_code == 404


def test_query_count_is_independent_of_data_size(run_suite, as_editor):
    def measure_query_counts(cases, names):
        assertions = [HUMAN_ASSERTION | {"name": name} for name in names]
        run = run_suite(
            build_recorded_suite(
                *[CARD_NUMBER_OUTPUT * len(names)] * cases, name=names, assertions=assertions
            )
        )
        for name in names[1:]:
            submit_rating(as_editor.user, run, 5, assertion=name)
        batch = {"name": "B", "run": run.key, "source": "waiting", "size": cases}
        response = as_editor.post(
            reverse("review:new_batch"), batch | {"reviewers": as_editor.user.pk}
        )
        item = Item.objects.filter(run=run).latest("pk")
        urls = (
            "/review",
            get_item_url(item),
            get_case_url(run),
            response.url,
            reverse("review:batches"),
        )
        return [count_queries(as_editor, url) for url in urls]

    baseline_counts = measure_query_counts(2, "ab")

    assert measure_query_counts(70, "abcdef") == baseline_counts
    assert max(baseline_counts) <= 24


def test_review_page_shows_all_fields_escaped(run_suite, as_reviewer):
    fields = ("id", "input", "output", "expected", "context")
    case = {name: f"{name} {MARKUP}" for name in fields}
    run = run_suite(build_human_suite(case, criteria="Answers {{input}}", labels=[MARKUP]))

    page = as_reviewer.get(get_item_url())

    for expected_text in (*case.values(), f"Answers input {MARKUP}", "4 or more passes"):
        assert expected_text in extract_text(page)
    after = submit_review(as_reviewer, Item.objects.get(), 5, MARKUP, labels=MARKUP)
    history = as_reviewer.get(reverse("runs:detail", args=[run.key]))
    for response in (page, after, as_reviewer.get(get_case_url(run)), history):
        assert MARKUP not in response.text
    assert "is now passed" in extract_text(after)


def test_missing_rationale_preserves_form_input(run_suite, as_reviewer):
    run_suite(build_human_suite("a"))

    response = submit_review(as_reviewer, Item.objects.get(), 4, " ")

    assert "Enter a rationale" in extract_text(response)
    assert 'value="4" required checked' in response.text
    assert not Review.objects.exists()


def test_repeated_post_is_idempotent_and_second_reviewer_gets_conflict(
    run_suite, as_reviewer, as_editor
):
    run_suite(build_human_suite("a"))
    item = Item.objects.get()

    assert [submit_review(as_reviewer, item, 5).status_code for _ in range(2)] == [200, 200]
    late = submit_review(as_editor, item, 1)

    assert (late.status_code, Review.objects.count()) == (409, 1)
    assert "reviewer already decided" in extract_text(late)


def test_an_audit_hides_the_judge(run_suite, mock_provider, as_reviewer):
    run = run_suite(build_judged_suite(mock_provider, "a", review={"audit": 1}))

    for page in (as_reviewer.get("/review"), as_reviewer.get(get_item_url())):
        assert "Random audit" in page.text
        assert get_result(run, "tone")["reason"] not in page.text
        assert get_case_url(run) not in page.text


def test_ratings_are_hidden_until_submission_and_editor_settles(run_suite, client_as):
    ana, sam, lead = client_as("reviewer", "ana"), client_as("reviewer", "sam"), client_as("editor")
    run, secret = run_suite(build_human_suite("a", reviewers=2)), "Far too stiff"
    item = Item.objects.get()
    submit_review(ana, item, 1, secret)

    for client in (sam, lead):
        assert secret not in client.get(get_item_url()).text + client.get(get_case_url(run)).text
    assert "1 of 2 ratings are in" in extract_text(sam.get(get_case_url(run)))
    submit_review(sam, item, 5, "Just right")

    settlement_page = extract_text(lead.get(get_item_url()))
    assert f"ana: 1 of 5. {secret}" in settlement_page
    assert "sam: 5 of 5. Just right" in settlement_page
    assert submit_review(sam, item, 5, settles="true").status_code == 403
    assert "is now failed" in extract_text(submit_review(lead, item, 2, settles="true"))


def test_pages_show_active_retry_and_reject_replaced_answer(run_suite, as_reviewer):
    run = run_suite(build_human_suite("a", "b"))
    old, other = Item.objects.order_by("position")
    reopen_cases(run=run, cases=["c1"])

    for url in ("/review", get_item_url(old), get_item_url(other)):
        assert "is in progress" in extract_text(as_reviewer.get(url))
    rejected = submit_review(as_reviewer, other, 5, "Typed with care")
    assert (rejected.status_code, "Typed with care" in rejected.text) == (409, True)
    execute_run(run)

    rejected = submit_review(as_reviewer, old, 5)
    assert (rejected.status_code, Review.objects.count()) == (409, 0)
    assert "A retry has replaced this answer" in extract_text(rejected)


def test_undo_withdraws_only_latest_submission(run_suite, as_reviewer):
    run_suite(build_human_suite("a", "b"))
    for item in Item.objects.order_by("position"):
        submit_review(as_reviewer, item, 5)
    first, second = Review.objects.all()

    as_reviewer.post(reverse("review:undo"), {"review": first.pk})
    assert not Review.objects.exclude(withdrawn_at=None).exists()

    assert as_reviewer.post(reverse("review:undo"), {"review": second.pk}).url == get_item_url(item)
    assert Review.objects.exclude(withdrawn_at=None).get() == second


def test_the_case_page_overrides_and_withdraws_and_keeps_the_history(
    run_suite, mock_provider, as_reviewer
):
    run = run_suite(build_judged_suite(mock_provider, "a"))
    url = reverse("review:override", args=[get_answer(run).id])
    form_data = {"assertion": "tone", "score": "25", "rationale": "Curt.", "next": "//elsewhere/"}

    rejected = as_reviewer.post(url, form_data | {"score": "high"}, follow=True)
    page = as_reviewer.post(url, form_data, follow=True)

    assert "score: Must be a number" in extract_text(rejected)
    assert page.redirect_chain == [(get_case_url(run), 302)]
    for expected_text in (
        "gate is failed",
        "Overridden",
        "The automatic result",
        "overrode it to 25",
    ):
        assert expected_text in extract_text(page)
    page = as_reviewer.post(reverse("review:withdraw", args=[Review.objects.get().pk]), follow=True)
    for expected_text in ("gate is passed", "Withdrawn by reviewer", "Curt."):
        assert expected_text in extract_text(page)
    earlier = as_reviewer.get(get_case_url(run), {"version": 2}).text
    assert "Curt." in earlier
    assert url not in earlier


def test_a_viewer_sees_reviews_and_no_forms(run_suite, as_viewer, user_factory):
    run = run_suite(build_recorded_suite(CARD_NUMBER_OUTPUT))
    override_score(user_factory("reviewer"), run, 0, "contains")

    page = extract_text(as_viewer.get(get_case_url(run)))

    assert "reviewer overrode it to 0" in page
    for expected_text in ("Withdraw", "Override this", "Dismiss this", "Add it to the suite"):
        assert expected_text not in page


def test_a_reviewed_answer_becomes_a_regression_case(run_suite, as_editor):
    run = run_suite(build_human_suite({"output": "bad", "metadata": {"kind": "x"}}))
    submit_rating(as_editor.user, run, 1, correction="good")
    args = [get_answer(run).id]

    row = json.loads(as_editor.get(reverse("review:regression_row", args=args)).content)
    table = as_editor.get(reverse("review:regression_row", args=args), {"as": "csv"})
    added, again = (
        as_editor.post(reverse("review:regression", args=args), follow=True) for _ in "12"
    )

    assert (row["input"], row["expected"]) == ("question 1", "good")
    assert row["metadata"] == {"kind": "x", "regression": True}
    assert row["id"] in table.text
    assert f'Added "{row["id"]}"' in extract_text(added)
    assert get_flashed_codes(again) == ["duplicate_case"]
    run.suite.refresh_from_db()
    assert json.loads(run.suite.case_set.cases.get(key=row["id"]).body) == row
    assert run.case_set.cases.count() == 1


def test_editor_creates_batch_and_sees_progress(run_suite, as_editor, as_reviewer):
    run = run_suite(build_human_suite(*"abcde"))
    form_data = {"name": MARKUP, "run": run.key, "size": 2, "reviewers": as_reviewer.user.pk}
    url = reverse("review:new_batch")
    assert "No judge scored" in extract_text(as_editor.post(url, form_data | {"source": "judged"}))
    page = as_editor.post(url, form_data | {"source": "waiting"}).url
    batch = Batch.objects.get()

    response = as_reviewer.post(f"{reverse('review:start')}?batch={batch.pk}", follow=True)
    submit_review(as_reviewer, batch.items.get(pk=response.context["item"].pk), 4)

    progress = as_editor.get(page)
    assert "Decided1 of 2" in extract_text(progress)
    assert "reviewer1 reviewed" in extract_text(progress)
    assert MARKUP not in progress.text
    download = as_editor.get(reverse("review:download_batch", args=[batch.pk]))
    assert len(download.getvalue().splitlines()) == 3


def test_the_settings_page_sets_what_goes_to_review(run_suite, as_editor):
    suite = run_suite(build_recorded_suite("yes")).suite
    url = reverse("suites:settings", args=[suite.pk])
    page = as_editor.get(url)
    initial_values = {field.html_name: field.value() for field in page.context["form"]}
    form_data = {
        name: value for name, value in initial_values.items() if value not in (None, False)
    }

    as_editor.post(url, form_data | {"review-audit": "0.1", "seen": page.context["etag"]})

    suite.refresh_from_db()
    assert suite.plan["review"] == {"audit": 0.1}


def test_menu_queue_count_is_capped(run_suite, as_reviewer, monkeypatch):
    monkeypatch.setattr("dashboard.review.presenters._MAX_BADGE_COUNT", 2)
    run_suite(build_recorded_suite("a", "b", "c", "d", assertions=[JUDGE_ASSERTION]))

    assert "Review 2+ waiting" in extract_text(as_reviewer.get("/runs"))


def test_rating_page_shows_why_the_evaluator_gave_no_score(run_suite, as_reviewer):
    run = run_suite(build_recorded_suite("a", assertions=[{"type": "no_such_type"}]))

    page = as_reviewer.get(get_item_url())

    assert get_result(run, "no_such_type")["reason"] in extract_text(page)
