"""No response shows a blind reviewer the judge's score or another user's rating."""

import re
from copy import deepcopy
from itertools import product
from uuid import uuid4

import pytest
from django.core.cache import cache
from django.db import transaction
from django.urls import URLResolver, get_resolver, reverse

from accounts.services import create_token
from review.calibration.audits import load_calibrations
from review.models import Batch, Item, Review
from review.selectors import load_graded_answers
from review.services.batches import create_batch
from runs.lifecycle.amendments import Amendment, GradeChange
from runs.models import Run
from runs.reports.formats import FORMATS
from tests.support.api import ApiClient
from tests.support.review import (
    JUDGE_ASSERTION,
    build_human_suite,
    build_judged_suite,
    get_result,
    override_score,
    submit_rating,
    withdraw_review,
)
from tests.support.runs import build_pass_rate_policy, build_recorded_suite

pytestmark = pytest.mark.django_db(transaction=True)

RATIONALE = "Secret rationale"
PARAMETER = re.compile(r"<(?:(\w+):)?(\w+)>")
# CSRF tokens, signed ETags and relative times differ between any two responses.
VOLATILE = re.compile(r"\b[a-zA-Z0-9]{64}\b|<input type=.hidden[^>]*>|<time.*?</time>")
FILTERS = [{"status": "failed"}, {"status": "passed"}, {"order": "score"}, {"q": "changed"}]
EXPORTS = [{"as": name} for name in FORMATS]


def list_routes(patterns, prefix="", namespace=""):
    for pattern in patterns:
        route = prefix + str(pattern.pattern)
        if isinstance(pattern, URLResolver):
            inner = f"{namespace}{pattern.namespace}:" if pattern.namespace else namespace
            yield from list_routes(pattern.url_patterns, route, inner)
        else:
            yield namespace + pattern.name, route


def list_requests(run, duplicate_run, unrelated, earlier):
    """Yield (view name, method, path, data) for every route. Parameters are filled by name."""
    items = Item.objects.filter(run=run).order_by("position")
    ids_by_prefix = {
        "review/items": [item.pk for item in items[:2]],
        "review/answers": [items[0].answer_id],
        "review/batches": [Batch.objects.get().pk],
        "matrix": [run.matrix],
    }
    values = {"key": [run.key], "run": [run.key], "suite": [run.suite_id], "case": ["c1", "c4"]}
    values |= {"number": [1, 4], "name": ["missing"]}
    pairs = [(run, duplicate_run), (unrelated, run), (run, unrelated)]
    statuses = [{"status": "failed"}, {"status": "passed", "suite": run.suite_id}]
    queries = {
        "runs:detail": FILTERS,
        "api:results": FILTERS,
        "cases:detail": [*FILTERS, {"version": 1}, {"version": 2}],
        "runs:export": EXPORTS,
        "api:export": EXPORTS,
        "runs:list": statuses,
        "api:runs": statuses,
        "compare:runs": [{"run": candidate.key, "base": base.key} for candidate, base in pairs],
        "review:queue": [{"run": run.key}, {"run": run.key, "reason": "human"}],
        "runs:new": [{"suite": run.suite_id}],
        "runs:estimate": [{"suite": run.suite_id}],
    }

    def get_values(route, converter, name):
        known = (ids for prefix, ids in ids_by_prefix.items() if route.startswith(prefix))
        return next(known, None) or values.get(name, [run.suite_id if converter == "uuid" else 1])

    for name, route in list_routes(get_resolver().url_patterns):
        choices = [get_values(route, *parameter) for parameter in PARAMETER.findall(route)]
        for arguments in product(*choices):
            path = "/" + PARAMETER.sub("{}", route).format(*arguments)
            # The API reference is slow to build and is the same for anonymous users.
            if name not in ("api:schema", "api:docs"):
                yield from ((name, "get", path, query) for query in [{}, *queries.get(name, ())])
            if re.search("runs/<|policy|backtest|compare", route):
                yield name, "post", path, {"definition": build_pass_rate_policy(1)}
    for reference in (duplicate_run.key, run.short_key, "latest"):
        yield "runs:detail", "get", f"/runs/{reference}", {}
        yield "cases:detail", "get", f"/runs/{reference}/cases/1", {}
        yield "api:result", "get", f"/api/v1/runs/{reference}/results/c1/", {}
    for name, route in list_routes(get_resolver().url_patterns):
        if re.fullmatch(r"(api/v1/)?runs/<[\w:]+>[\w/]*", route):
            yield name, "get", "/" + PARAMETER.sub(earlier.key, route), {}
    yield "api:compare", "get", f"/api/v1/runs/{unrelated.key}/compare/", {"base": run.key}
    rating = {"case": "c2", "assertion": "tone", "rating": 5, "rationale": "Mine."}
    yield "api:reviews", "post", f"/api/v1/runs/{run.key}/reviews/", rating


def fetch_responses(session, api, requests):
    cookies, responses = deepcopy(session.cookies), []
    cache.clear()
    for name, method, path, data in requests:
        session.cookies = deepcopy(cookies)
        with transaction.atomic():
            response = getattr(api if name.startswith("api:") else session, method)(path, data)
            body = response.getvalue().decode(errors="replace")
            transaction.set_rollback(True)
        if name == "api:reviews" and method == "post":
            body = str(response.json().get("run_status"))
        responses.append((response.status_code, VOLATILE.sub("", body)))
    return responses


def find_leaks(requests, before, after):
    """Return a line per response that changed, has the hidden rationale or is a 5xx."""
    return [
        f"{request}: {str(set(old[1].splitlines()) ^ set(new[1].splitlines()))[:300]}"
        for request, old, new in zip(requests, before, after, strict=True)
        if old != new or RATIONALE in old[1] or old[0] >= 500
    ]


def rewrite_hidden_results(runs):
    """Mark every answer with an open audit as failed, and change the existing ratings."""
    Review.objects.filter(item__state="open").update(rating=4, score=75, rationale="changed")
    for run in runs:
        items, changes = Item.objects.filter(run=run, state="open"), {}
        answers = load_graded_answers(run, [item.position for item in items])
        for item in items:
            graded, verdict = answers[item.answer_id], {"score": 0.0, "passed": False}
            results = [result | verdict | {"reason": "changed"} for result in graded.grade.results]
            changes[graded.sample_key] = GradeChange(results, [])
            item.judge_result |= verdict
            item.save()
        with transaction.atomic():
            amendment = Amendment(Run.objects.get(pk=run.pk))
            amendment.apply_changes(changes)
            amendment.update_gate(cause="changed", actor=None)


def create_api_client(user, role=None):
    return ApiClient(create_token(name="own", role=role or user.role, creator=user))


def test_no_response_depends_on_hidden_results(run_suite, mock_provider, client_as, user_factory):
    """Each response must be the same after the hidden scores and ratings have been changed."""
    cases = [{"output": text, "assertions": [JUDGE_ASSERTION | {"reviewers": 2}]} for text in "abc"]
    cases.append({"output": "yes", "assertions": [{"type": "contains", "value": "yes"}]})
    suite = build_judged_suite(
        mock_provider, *cases, assertions=[], review={"audit": 1}, policy=build_pass_rate_policy(1)
    )
    earlier = run_suite(
        build_judged_suite(mock_provider, "other answer", policy=build_pass_rate_policy(1))
    )
    unrelated, duplicate_run, run = (
        run_suite(build_recorded_suite("yes", name="other")),
        *map(run_suite, [suite] * 2),
    )
    Run.objects.filter(suite=run.suite).update(matrix=str(uuid4()))
    ana, sam = user_factory("reviewer", "ana"), user_factory("reviewer", "sam")
    for user, (case, rating) in product((ana, sam), [("c3", 5), ("c1", 5)]):
        last = submit_rating(
            user, run, rating, case, "tone", RATIONALE if case == "c1" else "Decided."
        )
    withdraw_review(sam, run, last)
    blind, sighted = [client_as("reviewer"), client_as("admin")], client_as("viewer")
    users = [client.user for client in blind]
    create_batch(user=users[1], run=run, name="Audit", size=9, reviewers=users)
    requests = list(list_requests(run, duplicate_run, unrelated, earlier))
    first_requests = {request[0]: request for request in reversed(requests)}
    # Both use the same guard, so the admin adds only the pages that need a higher role.
    crawls = [
        (client, create_api_client(client.user), client_requests)
        for client, client_requests in zip(
            blind, (requests, [*first_requests.values()]), strict=True
        )
    ]
    # The control: these must differ for a viewer, or the comparison would prove nothing.
    control = [first_requests[name] for name in ("home", "runs:list", "cases:detail", "api:export")]
    crawls.append((sighted, create_api_client(sighted.user), control))
    before = [fetch_responses(*crawl) for crawl in crawls]

    rewrite_hidden_results([duplicate_run, run])

    reviewer_leaks, admin_leaks, viewer_leaks = (
        find_leaks(crawl[2], responses, fetch_responses(*crawl))
        for crawl, responses in zip(crawls, before, strict=True)
    )
    assert not reviewer_leaks + admin_leaks, "\n".join(reviewer_leaks + admin_leaks)
    assert len(viewer_leaks) == len(control)
    served = {request[0] for request, old in zip(requests, before[0], strict=True) if old[0] == 200}
    assert served >= {"home", "runs:list", "cases:detail", "calibration:detail", "api:result"}


@pytest.fixture
def audited_run(run_suite, mock_provider):
    return run_suite(build_judged_suite(mock_provider, "a", "b", review={"audit": 1}))


def get_run_page(client, run):
    return client.get(reverse("runs:detail", args=[run.key]))


@pytest.mark.parametrize("is_audit", [True, False])
@pytest.mark.parametrize("role", ["reviewer", "editor"])
def test_gate_history_hides_ratings_after_a_withdrawal(
    run_suite, mock_provider, user_factory, client_as, is_audit, role
):
    audit = build_judged_suite(
        mock_provider, "a", assertions=[JUDGE_ASSERTION | {"reviewers": 2}], review={"audit": 1}
    )
    run = run_suite(audit if is_audit else build_human_suite("a", reviewers=2, name="tone"))
    submit_rating(user_factory("reviewer", "ana"), run, 1, assertion="tone")
    second = submit_rating(user_factory("reviewer", "sam"), run, 2, assertion="tone")
    withdraw_review(second.reviewer, run, second)
    third = client_as(role)

    page = third.get(reverse("runs:history", args=[run.key]))
    reply = create_api_client(third.user).get(f"runs/{run.key}/history/")

    assert not re.search("1 of 5|in place of", page.text + reply.text)
    assert {page.status_code, reply.status_code} == {403 if role == "reviewer" else 200}


def test_results_return_after_the_last_rating(audited_run, as_reviewer, run_suite):
    api = create_api_client(as_reviewer.user)
    rating = {"assertion": "tone", "rating": 5, "rationale": "Polite."}
    assert (
        get_run_page(as_reviewer, run_suite(build_recorded_suite("yes", name="other"))).status_code
        == 200
    )

    answer = api.get(f"runs/{audited_run.key}/results/c1/", expect=200).json()
    first = api.post(f"runs/{audited_run.key}/reviews/", rating | {"case": "c1"}, 201).json()
    assert get_run_page(as_reviewer, audited_run).status_code == 403
    last = api.post(f"runs/{audited_run.key}/reviews/", rating | {"case": "c2"}, 201).json()

    assert (answer["score"], answer["samples"][0]["output"]) == (None, "a")
    assert (first["run_status"], last["run_status"]) == (None, "passed")
    assert get_run_page(as_reviewer, audited_run).status_code == 200


def test_revealing_results_recuses_reviewer(audited_run, as_reviewer, run_suite, mock_provider):
    api = create_api_client(as_reviewer.user)

    as_reviewer.post(reverse("review:reveal", args=[audited_run.suite_id]))
    later = run_suite(build_judged_suite(mock_provider, "a", "b", review={"audit": 1}))

    assert get_run_page(as_reviewer, later).status_code == 200
    assert api.get(f"runs/{later.key}/queue/").json()["results"] == []
    rating = {"case": "c1", "assertion": "tone", "rating": 5, "rationale": "As the judge."}
    api.post(f"runs/{later.key}/reviews/", rating, 409)
    assert "review" not in get_result(later, "tone")


def test_an_editor_is_blind_while_rating_and_ci_is_not(audited_run, as_editor, api_as):
    user_api, ci_api = create_api_client(as_editor.user), api_as("editor")
    assert get_run_page(as_editor, audited_run).status_code == 200

    as_editor.post(reverse("review:start"))
    assert get_run_page(as_editor, audited_run).status_code == 403
    user_api.get(f"runs/{audited_run.key}/export/", expect=200).getvalue()
    create_batch(user=as_editor.user, run=audited_run, name="B", size=1, reviewers=[as_editor.user])
    user_api.get(f"runs/{audited_run.key}/export/", expect=403)

    Run.objects.update(created_by=user_api.user)
    for api, path in product(
        (user_api, ci_api), ("runs/{}/", "runs/{}/export/", "remote/runs/{}/")
    ):
        api.get(path.format(audited_run.key), expect=200).getvalue()


def test_run_is_hidden_before_audits_are_sampled(
    queue_suite, mock_provider, as_reviewer, as_editor
):
    run = queue_suite(build_judged_suite(mock_provider, "a", review={"audit": 1}))

    assert [get_run_page(client, run).status_code for client in (as_reviewer, as_editor)] == [
        403,
        200,
    ]


def test_withdrawing_own_rating_hides_nothing(run_suite, as_reviewer):
    run = run_suite(build_human_suite("a"))

    withdraw_review(as_reviewer.user, run, submit_rating(as_reviewer.user, run, 1))

    assert get_run_page(as_reviewer, run).status_code == 200


def test_a_blind_token_polls_a_run_and_lists_its_answers(audited_run, api_as):
    api, path = api_as("reviewer"), f"runs/{audited_run.key}/"

    detail = api.get(path, expect=200).json()
    rows = api.get(f"{path}results/", {"limit": 5}, expect=200).json()["results"]

    assert (detail["active"], detail["results_hidden"]) == (False, True)
    assert {detail[name] for name in ("status", "passed", "exit_code", "summary")} == {None}
    assert [(row["output_preview"], row["score"]) for row in rows] == [("a", None), ("b", None)]
    assert audited_run.key in api.get(f"{path}results/", {"status": "passed"}, expect=403).text


def test_token_can_recuse_itself(audited_run, api_as):
    api, path = api_as("reviewer"), f"runs/{audited_run.key}/"

    api.post(f"suites/{audited_run.suite_id}/recusal/", {}, 204)

    assert api.get(path).json()["status"] == "passed"
    assert api.get(f"{path}queue/").json()["results"] == []


def test_an_earlier_run_is_hidden_only_if_it_has_a_blind_answer(
    run_suite, mock_provider, as_reviewer
):
    runs = [run_suite(build_judged_suite(mock_provider, output)) for output in ("other", "a")]
    run_suite(build_judged_suite(mock_provider, "a", review={"audit": 1}))

    assert [get_run_page(as_reviewer, run).status_code for run in runs] == [200, 403]


def test_rated_case_stays_hidden_while_duplicate_is_pending(run_suite, mock_provider, as_reviewer):
    cases = [
        {"input": text, "output": text, "metadata": {"row": n}} for n, text in enumerate("aab")
    ]
    run = run_suite(build_judged_suite(mock_provider, *cases, review={"audit": 1}))
    for case in ("c1", "c3"):
        submit_rating(as_reviewer.user, run, 5, case, "tone")

    pages = [as_reviewer.get(reverse("cases:detail", args=[run.key, n])) for n in (1, 2, 3)]

    assert [page.status_code for page in pages] == [403, 403, 200]


def test_rating_withdrawn_by_another_user_hides_only_history(run_suite, user_factory, as_reviewer):
    run, ana = run_suite(build_human_suite("a", "b")), user_factory("reviewer", "ana")
    withdraw_review(ana, run, submit_rating(ana, run, 1, rationale=RATIONALE))
    base = f"/runs/{run.key}"
    expected = dict.fromkeys((base, f"{base}/export?as=json", f"{base}/cases/2"), 200)
    expected |= {reverse("suite", args=[run.suite_id]): 200}
    expected |= dict.fromkeys((f"{base}/history", f"{base}/cases/1?version=2"), 403)

    pages = {url: as_reviewer.get(url) for url in expected}

    assert {url: page.status_code for url, page in pages.items()} == expected
    assert not any(RATIONALE.encode() in page.getvalue() for page in pages.values())


@pytest.mark.parametrize(
    ("change", "counted"), [("undo", 5), ("look and undo", 1), ("withdraw", 1), ("replace", 1)]
)
def test_calibration_counts_the_blind_rating(
    run_suite, mock_provider, as_reviewer, change, counted
):
    run, pk = (
        run_suite(build_judged_suite(mock_provider, "a", review={"audit": 1})),
        Item.objects.get().pk,
    )
    data = {"item": pk, f"item-{pk}-choice": 1, f"item-{pk}-rationale": "Rude."}
    as_reviewer.post(reverse("review:item", args=[pk]), data, follow=True)
    first = Review.objects.get()

    if "look" in change:
        as_reviewer.get(reverse("cases:detail", args=[run.key, 1]))
    if "undo" in change:
        as_reviewer.post(reverse("review:undo"), {"review": first.pk})
    elif change == "withdraw":
        withdraw_review(as_reviewer.user, run, first)
    submit_rating(create_api_client(as_reviewer.user).user, run, 5, assertion="tone")

    [calibration] = load_calibrations(suite=run.suite).values()
    assert [audit.ratings for audit in calibration.audits] == [[counted]]
    assert get_result(run, "tone")["score"] == 100


def test_replacing_propagated_decision_adds_no_audit(run_suite, mock_provider, user_factory):
    suite, ana = (
        build_judged_suite(mock_provider, "a", "b", review={"audit": 1}),
        user_factory("reviewer", "ana"),
    )
    first = run_suite(suite)
    for case in ("c1", "c2"):
        submit_rating(ana, first, 1, case, "tone")
    later = run_suite(suite)

    submit_rating(ana, later, 5, "c1", "tone")
    override_score(ana, later, 100, position=1)

    [calibration] = load_calibrations(suite=later.suite).values()
    assert [audit.ratings for audit in calibration.audits] == [[1], [1]]


def test_poll_of_hidden_run_reloads_the_page(run_suite, mock_provider, as_reviewer):
    run = run_suite(build_judged_suite(mock_provider, "a", review={"audit": 1}))

    response = as_reviewer.get(reverse("runs:detail", args=[run.key]), HTTP_HX_REQUEST="true")

    assert (response["HX-Refresh"], response.content) == ("true", b"")
