"""Submitting a form twice performs it once."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from datetime import timedelta
from html import unescape
from pathlib import Path
from threading import Barrier
from urllib.parse import parse_qs, urljoin, urlsplit

import pytest
from django.conf import settings
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, connections, transaction
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import resolve, reverse
from django.utils import timezone

from accounts.services import create_invitation, create_token, deactivate_user, list_active_tokens
from dashboard import middleware
from dashboard.models import Submission
from review.models import Batch, Item
from review.services.batches import create_batch
from runs.gates.baselines import pin_baseline
from runs.models import Run
from suites.models import RegisteredProvider, RegisteredTarget
from suites.services.suites import archive_suite, create_prompt, update_suite
from tests.dashboard.test_access import ROWS
from tests.support.review import (
    build_human_suite,
    build_judged_suite,
    override_score,
    submit_rating,
)
from tests.support.runs import build_recorded_suite
from tests.support.suites import (
    MODEL_TARGET,
    build_suite_url,
    create_stored_suite,
    get_stored_case_ids,
    parse_form_data,
)
from tests.support.web import PASSWORD
from webhooks.services import create_webhook

POST_FORM_PATTERN = re.compile(r'<form\b([^>]*\b(?:method="post"|hx-post)[^>]*)>(.*?)</form>', re.S)
NAMED_BUTTON_PATTERN = re.compile(r'<button[^>]* name="([^"]+)" value="([^"]*)"')
TABLE_NAME_PATTERN = re.compile(r'(?:INTO|UPDATE|FROM) "(\w+)"')
# Posted by JavaScript, and idempotent.
SCRIPT_ONLY_VIEWS = {"providers:model_test", "policies:check", "review:renew_lock"}


def get_attributes(name, html):
    return [unescape(value) for value in re.findall(rf'\s{name}="([^"]*)"', html)]


def get_view_name(page_url):
    return resolve(urlsplit(page_url).path).view_name


def find_forms(client, start_urls):
    """Yield each distinct form as (action, fields), crawling the site from `start_urls`."""
    queue, visited, visit_counts, seen_forms = list(start_urls), set(), Counter(), set()
    while queue:
        page_url = urlsplit(queue.pop(0))._replace(fragment="").geturl()
        page_kind = (get_view_name(page_url), *parse_qs(urlsplit(page_url).query))
        if page_url in visited or visit_counts[page_kind] >= 1 + 3 * (len(page_kind) == 1):
            continue
        visited.add(page_url)
        visit_counts[page_kind] += page_url not in start_urls
        response = client.get(page_url)
        html = response.getvalue().decode(errors="replace")
        links = [response.get("Location", ""), *get_attributes("href", html)]
        queue += [
            urljoin(page_url, link)
            for link in links
            if link.startswith(("/", "?")) and not re.search("^/static/|^/api/|/export|/down", link)
        ]
        for tag, body in POST_FORM_PATTERN.findall(html):
            actions = (get_attributes("action", tag) or [""]) + get_attributes("formaction", body)
            for action in (urljoin(page_url, action) for action in actions):
                fields = parse_form_data(body) | dict(NAMED_BUTTON_PATTERN.findall(body)[:1])
                if (form_kind := (get_view_name(action), *fields)) not in seen_forms:
                    seen_forms.add(form_kind)
                    yield action, fields


@pytest.fixture
def start_urls(run_suite, queue_suite, mock_provider, user_factory, as_admin):
    """Create data for which every form is rendered, and return the URLs to crawl from."""
    admin, reviewer = as_admin.user, user_factory("reviewer")
    audited = run_suite(
        build_judged_suite(mock_provider, "a", "b", name="judged", review={"audit": 1})
    )
    submit_rating(reviewer, audited, 5, assertion="tone")
    submit_rating(reviewer, audited, 5, case="c2", assertion="tone")
    compared = run_suite(build_judged_suite(mock_provider, "c", "d", name="judged"))
    pending_run = run_suite(build_human_suite("a", "b", "c") | {"name": "human"})
    create_batch(user=admin, run=pending_run, name="Batch", size=1, reviewers=[admin])
    blind = run_suite(build_judged_suite(mock_provider, "a", name="blind", review={"audit": 1}))
    create_batch(user=admin, run=blind, name="Audit", size=1, reviewers=[admin])
    overridden = run_suite(build_recorded_suite("yes", "no"))
    override_score(admin, overridden, 0, "contains")
    pin_baseline(run=overridden)
    rated, unrated, _ = Item.objects.filter(run=pending_run).values_list("pk", flat=True)
    rating = {"item": rated, f"item-{rated}-choice": 5, f"item-{rated}-rationale": "Fine."}
    as_admin.post(reverse("review:item", args=[rated]), rating)
    queued = queue_suite(build_recorded_suite("yes", name="queued"))
    stopped = queue_suite(build_recorded_suite("yes", name="stopped"))
    Run.objects.filter(pk=stopped.pk).update(state=Run.State.STOPPED)
    suite = create_stored_suite(
        "a", name="edited", target=MODEL_TARGET, assertions=[{"type": "contains", "value": "a"}]
    )
    update_suite(suite=suite, settings={"description": "Edited."})
    unused, _ = create_prompt(suite=suite, raw_prompt={"prompt": "{{input}}?"}, activate=False)
    archived = create_stored_suite(name="archived")
    archive_suite(suite=archived)
    RegisteredProvider.objects.create(name="local", settings={"base_url": mock_provider.url})
    chat_request = {"model": "small", "messages": [{"role": "user", "content": "{{input}}"}]}
    RegisteredTarget.objects.create(
        name="app", settings={"url": mock_provider.url, "body": chat_request}
    )
    create_webhook(name="Chat", url=mock_provider.url)
    disabled_webhook, _ = create_webhook(name="Disabled", url=mock_provider.url)
    disabled_webhook.disabled_at = timezone.now()
    disabled_webhook.save()
    create_token(name="ci", role="viewer", creator=admin)
    deactivate_user(user=user_factory("viewer"))
    Run.objects.filter(pk=queued.pk).update(matrix=queued.key)
    runs = (audited, compared, pending_run, blind, overridden, queued, stopped)
    return [
        "/",
        reverse("accounts:login"),
        create_invitation(role="viewer"),
        *(build_suite_url("settings", target_suite) for target_suite in (suite, archived)),
        build_suite_url("assertions", suite),
        build_suite_url("prompts", suite, version=unused.number),
        *(reverse("runs:detail", args=[run.key]) for run in runs),
        reverse("runs:detail", args=[overridden.key]) + "/cases/1",
        reverse("runs:resume", args=[stopped.key]),
        reverse("runs:retry", args=[overridden.key], query={"case": "c1"}),
        reverse("runs:regrade", args=[overridden.key]),
        reverse("compare:matrix", args=[queued.key]),
        reverse(
            "compare:runs", query={"base": audited.key, "run": compared.key, "show": "pairwise"}
        ),
        reverse("runs:delete_old", query={"before": "2999-01-01"}),
        reverse("review:item", args=[unrated]),
    ]


def test_every_form_is_idempotent(start_urls, as_admin, mock_provider):
    cookies, submitted_views = deepcopy(as_admin.cookies), set()
    sample_values = {"name": "second", "input": "Hi", "url": mock_provider.url, "model": "small"}
    sample_values |= {
        "value": "yes",
        "score": "50",
        "rationale": "Why.",
        "reviewers": as_admin.user.pk,
    }

    for action, fields in list(find_forms(as_admin, start_urls)):
        data = fields | {
            name: sample_values[name] for name in sample_values if not fields.get(name)
        }
        with transaction.atomic():
            as_admin.cookies = deepcopy(cookies)
            first = as_admin.post(action, data)
            as_admin.cookies = deepcopy(cookies)
            with CaptureQueriesContext(connection) as queries:
                second = as_admin.post(action, data)
            transaction.set_rollback(True)

        tables = {table for query in queries for table in TABLE_NAME_PATTERN.findall(query["sql"])}
        assert first.status_code < 400, action
        assert tables <= {"dashboard_submission", "django_session", "accounts_user"}, action
        assert (second.get("Location"), second.content) == (first.get("Location"), first.content)
        submitted_views.add(get_view_name(action))

    expected = {row.name for row in ROWS if row.method == "post" and row.name[:4] != "api:"}
    assert expected - submitted_views == SCRIPT_ONLY_VIEWS, (
        "Add data to `start_urls` for which the form is shown"
    )


def test_every_post_form_in_the_templates_has_the_nonce():
    templates = Path(settings.TEMPLATES[0]["DIRS"][0]).rglob("*.html")
    forms = [
        (path, body)
        for path in templates
        for _, body in POST_FORM_PATTERN.findall(path.read_text())
    ]

    assert len(forms) > 30
    assert [path for path, body in forms if "{% csrf_token %}" not in body] == []


def test_concurrent_submissions_create_one_batch(run_suite, as_editor):
    run_suite(build_human_suite("a", "b", "c"))
    page_url, barrier = reverse("review:new_batch"), Barrier(4)
    data = parse_form_data(as_editor.get(page_url)) | {
        "name": "B",
        "size": 1,
        "reviewers": as_editor.user.pk,
    }

    def submit_form(_):
        client = Client(enforce_csrf_checks=True)
        client.cookies = deepcopy(as_editor.cookies)
        barrier.wait()
        try:
            return client.post(page_url, data)["Location"]
        finally:
            connections.close_all()

    with ThreadPoolExecutor(4) as pool:
        locations = set(pool.map(submit_form, range(4)))

    assert locations == {reverse("review:batch", args=[Batch.objects.get().pk])}


@pytest.mark.parametrize(
    ("page", "query", "changes"),
    [
        ("case", {"id": "a"}, {"input": "Changed"}),
        ("case_new", {}, {"id": "b", "input": "New"}),
        ("settings", {}, {"description": "Changed"}),
        ("assertion_new", {"type": "contains"}, {"value": "yes"}),
    ],
)
def test_a_repeated_edit_is_saved_once_with_no_conflict(as_editor, page, query, changes):
    suite = create_stored_suite("a", target=MODEL_TARGET)
    page_url = build_suite_url(page, suite, **query)
    data = parse_form_data(as_editor.get(page_url)) | changes

    first, second = as_editor.post(page_url, data), as_editor.post(page_url, data, follow=True)

    suite.refresh_from_db()
    assert second.redirect_chain == [(first["Location"], 302)]
    assert [message.level_tag for message in second.context["messages"]] == ["success"]
    assert len(suite.plan.get("assertions", [])) == (page == "assertion_new")


def test_a_corrected_form_is_a_new_submission(as_editor):
    suite = create_stored_suite("a", target=MODEL_TARGET)
    data = parse_form_data(as_editor.get(build_suite_url("case_new", suite))) | {"input": "New"}

    rejected = as_editor.post(build_suite_url("case_new", suite), data | {"id": "a"})
    as_editor.post(build_suite_url("case_new", suite), data | {"id": "b"})

    assert rejected.context["form"].has_error("id")
    assert get_stored_case_ids(suite) == ["a", "b"]


def test_files_with_equal_name_and_size_are_distinct_submissions(as_editor):
    suite = create_stored_suite(target=MODEL_TARGET)
    data = parse_form_data(as_editor.get(build_suite_url("upload", suite)))

    for case_id in "ab":
        file = SimpleUploadedFile("cases.csv", f"id,input\n{case_id},q\n".encode())
        response = as_editor.post(build_suite_url("upload", suite), data | {"file": file})

    assert response.context["form"].preview.rows[0][0] == "b"


@pytest.mark.parametrize("cookies_arrived", [False, True])
def test_a_repeated_sign_up_signs_in(db, cookies_arrived):
    client, page_url = Client(enforce_csrf_checks=True), create_invitation(role="viewer")
    data = parse_form_data(client.get(page_url))
    data |= {"password": PASSWORD, "repeat": PASSWORD}
    cookies = deepcopy(client.cookies)

    client.post(page_url, data | {"username": "ana"})
    client.cookies = client.cookies if cookies_arrived else cookies
    response = client.post(page_url, data | {"username": "ana"})

    assert client.get(response["Location"]).wsgi_request.user.username == "ana"


def test_secret_is_stored_encrypted_and_replayed_only_to_its_session(as_editor, client):
    page_url = reverse("accounts:tokens")
    data = parse_form_data(as_editor.get(page_url)) | {"name": "ci"}
    first, second = as_editor.post(page_url, data), as_editor.post(page_url, data)
    secret = re.search(r'id="secret">([^<]+)', first.text)[1]

    assert secret in second.text
    assert list_active_tokens().count() == 1
    assert secret.encode() not in bytes(Submission.objects.get().encrypted_response)
    assert client.post(page_url, data)["Location"].startswith(reverse("accounts:login"))


def test_an_unfinished_submission_is_not_repeated_until_it_expires(as_editor, monkeypatch):
    monkeypatch.setattr(middleware, "WAIT_TIMEOUT_SECONDS", 0)
    page_url = reverse("accounts:tokens")
    data = parse_form_data(as_editor.get(page_url)) | {"name": "ci"}
    as_editor.post(page_url, data)

    Submission.objects.update(encrypted_response=b"")
    assert (as_editor.post(page_url, data).status_code, list_active_tokens().count()) == (409, 1)
    Submission.objects.update(expires_at=timezone.now() - timedelta(seconds=1))
    assert (as_editor.post(page_url, data).status_code, list_active_tokens().count()) == (200, 2)


def test_rejected_submission_can_be_repeated(as_viewer):
    data = {"csrfmiddlewaretoken": as_viewer.get("/").context["csrf_token"]}
    assert as_viewer.post(reverse("suites:new"), data).status_code == 403

    as_viewer.user.role = "editor"
    as_viewer.user.save()

    assert as_viewer.post(reverse("suites:new"), data).status_code == 200
