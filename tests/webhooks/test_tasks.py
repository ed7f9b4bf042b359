import json
from datetime import timedelta
from types import SimpleNamespace

import pytest
from aiohttp import web
from django.urls import reverse
from django.utils import timezone
from standardwebhooks import Webhook as Verifier

from runs.lifecycle.deletion import delete_run
from runs.models import Run
from tests.support.review import build_human_suite, submit_rating
from tests.support.runs import build_recorded_suite, execute_run
from tests.support.services import wait_until
from webhooks.models import Delivery, Webhook
from webhooks.services import create_webhook, enqueue_ping
from webhooks.tasks import RETRY_DELAYS_SECONDS, send_due_deliveries


@pytest.fixture
def receiver(transactional_db, http_server):
    """Register a webhook that verifies each signature and responds with `receiver.status`."""

    receiver = SimpleNamespace(events=[], ids=[], status=200, headers={})

    async def receive_event(request):
        body = await request.text()
        receiver.events.append(Verifier(secret).verify(body, dict(request.headers)))
        receiver.ids.append(request.headers["webhook-id"])
        return web.Response(
            status=receiver.status, headers={"Location": "/elsewhere"} | receiver.headers
        )

    _, secret = create_webhook(name="Chat", url=http_server(receive_event) + "/secret-path")
    return receiver


def test_finished_run_sends_one_event_with_slack_escaped_text(receiver, run_suite):
    run = run_suite(build_recorded_suite("yes", "private answer", name="<!channel> & co"))

    assert (send_due_deliveries(), send_due_deliveries()) == (1, 0)

    [event] = receiver.events
    assert (event["event"], event["run_id"], event["status"]) == ("run.finished", run.key, "failed")
    assert event["text"].startswith("&lt;!channel&gt; &amp; co: the gate is failed.")
    assert "private answer" not in json.dumps(event)


def test_event_text_reports_undecided_cases_and_partial_run(receiver, queue_suite):
    run = queue_suite(build_human_suite("a", "b"))
    Run.objects.update(partial=True)
    run.refresh_from_db()
    execute_run(run)

    send_due_deliveries()

    assert receiver.events[0]["text"].endswith(
        "0 of 2 cases passed, with 2 undecided. The run covers only part of the suite."
    )


def test_review_sends_event_only_if_gate_changes(receiver, run_suite, user_factory):
    run, reviewer = run_suite(build_human_suite("a", "b")), user_factory("reviewer")
    submit_rating(reviewer, run, 5, case="c1")
    submit_rating(reviewer, run, 5, case="c2")

    send_due_deliveries()

    events = {(event["event"], event["status"]) for event in receiver.events}
    assert events == {("run.finished", "unavailable"), ("gate.changed", "passed")}
    assert len(receiver.events) == 2


def test_run_deletion_sends_no_gate_changed_event(receiver, run_suite):
    delete_run(run=run_suite(build_recorded_suite("yes")))

    assert list(Delivery.objects.values_list("event", flat=True)) == ["run.finished"]


@pytest.mark.parametrize("status", [500, 307])
def test_failed_delivery_is_retried_with_same_id_then_abandoned(receiver, run_suite, status):
    receiver.status = status
    run_suite(build_recorded_suite("yes"))

    while send_due_deliveries():
        assert send_due_deliveries() == 0
        Delivery.objects.exclude(due_at=None).update(due_at=timezone.now())

    assert (len(receiver.ids), len(set(receiver.ids))) == (len(RETRY_DELAYS_SECONDS) + 1, 1)
    assert Delivery.objects.values_list("delivered", "outcome").get() == (False, f"HTTP {status}")


@pytest.mark.parametrize(
    ("retry_after", "expected_seconds"),
    [
        ("120", 120),
        ("0", 5),
        ("1e300", 21_600),
        ("Fri, 01 Jan 2100 00:00:00 GMT", 21_600),
        ("soon", 30),
    ],
)
def test_retry_after_sets_next_attempt_within_bounds(receiver, retry_after, expected_seconds):
    receiver.status, receiver.headers = 429, {"Retry-After": retry_after}
    enqueue_ping(webhook=Webhook.objects.get())
    Delivery.objects.update(attempts=1)
    start_time = timezone.now()

    send_due_deliveries()

    attempt_time = Delivery.objects.get().due_at - timedelta(seconds=expected_seconds)
    assert start_time <= attempt_time <= timezone.now()


def test_410_disables_only_that_webhook_until_it_is_enabled(receiver, run_suite, as_admin):
    webhook, receiver.status = Webhook.objects.get(), 410
    enable_url, list_url = reverse("webhooks:enable", args=[webhook.pk]), reverse("webhooks:list")
    other = Webhook.objects.create(name="Other", encrypted_url="x", encrypted_secret="x")
    gone, pending, unrelated = (enqueue_ping(webhook=item) for item in (webhook, webhook, other))
    Delivery.objects.filter(pk=pending.pk).update(due_at=timezone.now() + timedelta(hours=1))

    send_due_deliveries()

    assert list(Webhook.objects.filter(disabled_at=None)) == [other]
    assert list(Delivery.objects.exclude(due_at=None)) == [unrelated]
    assert Delivery.objects.get(pk=gone.pk).outcome == "HTTP 410"
    assert enable_url in as_admin.get(list_url).text
    run_suite(build_recorded_suite("yes"))
    assert as_admin.post(reverse("webhooks:test", args=[webhook.pk])).status_code == 302
    assert webhook.deliveries.count() == 2

    receiver.status = 200
    assert enable_url not in as_admin.post(enable_url, follow=True).text
    run_suite(build_recorded_suite("yes"))
    send_due_deliveries()

    assert [event["event"] for event in receiver.events] == ["ping", "run.finished"]


def test_server_delivers_events_of_cli_runs(receiver, evalworks, suite_file):
    evalworks.start_process("serve", "--port", 0)

    evalworks("run", suite_file(build_recorded_suite("yes")))

    assert wait_until(lambda: receiver.events)[0]["status"] == "passed"


def test_secret_is_shown_once_and_url_is_never_shown(as_admin):
    url = reverse("webhooks:list")

    response = as_admin.post(url, {"name": "<b>Chat</b>", "url": "http://127.0.0.1:9/secret-path"})

    list_html = as_admin.get(url).text
    assert "whsec_" in response.text
    assert not any(part in list_html for part in ("whsec_", "secret-path", "<b>Chat"))
    assert "secret-path" not in str(Webhook.objects.values().get())


def test_page_polls_until_ping_is_attempted(receiver, as_admin):
    receiver.status = 500
    ping_url = reverse("webhooks:test", args=[Webhook.objects.get().pk])
    assert "every 2s" in as_admin.post(ping_url, follow=True).text

    send_due_deliveries()

    html = as_admin.get(reverse("webhooks:list")).text
    assert "Will retry" in html
    assert "every 2s" not in html


def test_non_http_url_is_rejected(as_admin):
    response = as_admin.post(reverse("webhooks:list"), {"name": "A", "url": "file:///etc/hosts"})

    assert "Must be an http or https URL" in response.text
    assert not Webhook.objects.exists()


def test_undecryptable_webhook_does_not_block_other_deliveries(receiver):
    working = Webhook.objects.get()
    broken = Webhook.objects.create(name="Old", encrypted_url="x", encrypted_secret="x")
    for webhook in (broken, working):
        enqueue_ping(webhook=webhook)

    assert send_due_deliveries() == 2

    assert [event["event"] for event in receiver.events] == ["ping"]
    failed = broken.deliveries.get()
    assert (failed.delivered, failed.due_at is None) == (False, False)
