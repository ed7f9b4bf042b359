"""Creates, disables and enables webhooks, and queues their deliveries.

A payload has metrics and names, never an answer.
"""

import base64
import secrets
from html import escape
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.db import transaction
from django.utils import timezone

from accounts.secrets import encrypt_secret
from common.fields import to_json
from engine.core.exceptions import ConflictError, InvalidInputError, InvalidValueError, Problem
from engine.core.spec import Name, Spec, Text, validate_model
from engine.core.text import to_printable
from engine.targets.addresses import check_url
from policies.formatting import format_verdict
from policies.gate import get_headline_status
from runs.models import Run
from webhooks.models import Delivery, Webhook

_SUMMARY_FIELDS = ("cases", "passed", "failed", "undecided", "pass_rate", "score", "total_cost_usd")


class NewWebhook(Spec):
    name: Name
    url: Text


def create_webhook(*, name: str, url: str) -> tuple[Webhook, str]:
    """Create a webhook, and return it with its signing secret, which is not shown again.

    The caller must check that the user is an admin.
    """
    fields = validate_model(NewWebhook, {"name": name, "url": url.strip()})
    try:
        check_url(fields.url)
    except InvalidValueError as error:
        raise InvalidInputError([Problem.from_error(error, ("url",))]) from None
    secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
    webhook = Webhook.objects.create(
        name=fields.name,
        host=(urlsplit(fields.url).hostname or "")[:300],
        encrypted_url=encrypt_secret(fields.url),
        encrypted_secret=encrypt_secret(secret),
    )
    return webhook, secret


@transaction.atomic
def disable_webhook(*, webhook: Webhook) -> None:
    """Stop queueing events for `webhook`, and abandon its pending deliveries."""
    Webhook.objects.filter(pk=webhook.pk).update(disabled_at=timezone.now())
    webhook.deliveries.exclude(due_at=None).update(due_at=None, outcome="The webhook was disabled")


def enable_webhook(*, webhook: Webhook) -> None:
    Webhook.objects.filter(pk=webhook.pk).update(disabled_at=None)


def enqueue_ping(*, webhook: Webhook) -> Delivery:
    if webhook.disabled_at:
        raise ConflictError("The webhook is disabled. Enable it first.", code="webhook_disabled")
    body = to_json({"text": "Evalworks can reach this webhook.", "event": "ping"})
    return webhook.deliveries.create(event="ping", body=body)


def on_gate_changed(*, run: Run, ended: bool, **_: Any) -> None:
    # Deleting a run makes its gate unavailable, which must not emit an event.
    if not ended and run.state != Run.State.COMPLETED:
        return
    if webhook_ids := list(Webhook.objects.filter(disabled_at=None).values_list("pk", flat=True)):
        event = "run.finished" if ended else "gate.changed"
        body = to_json(_build_payload(run, event))
        Delivery.objects.bulk_create(
            Delivery(webhook_id=pk, event=event, body=body) for pk in webhook_ids
        )


def _build_payload(run: Run, event: str) -> dict[str, Any]:
    origin, prefix = settings.EVALWORKS_ORIGIN, settings.FORCE_SCRIPT_NAME or ""
    url = f"{origin}{prefix}/runs/{run.key}" if origin else None
    summary, branch = run.summary, f" on {run.branch}" if run.branch else ""
    state = "" if run.state == Run.State.COMPLETED else f" The run is {run.state}."
    undecided = f", with {summary['undecided']:,} undecided" if summary["undecided"] else ""
    message = (
        f"{run.suite.name}{branch}: the gate is {'' if event == 'run.finished' else 'now '}"
        f"{get_headline_status(run.gate)}. {format_verdict(run.gate)}. "
        f"{summary['passed']:,} of {summary['cases']:,} cases passed{undecided}.{state}"
        f"{' The run covers only part of the suite.' * run.partial}"
    )
    # Slack renders `text`, in which only &, < and > can create a link or a mention.
    text = escape(to_printable(message), quote=False) + (f" <{url}|Open the run>" if url else "")
    return {
        "text": text,
        "event": event,
        "run_id": run.key,
        "url": url,
        "suite": run.suite.name,
        "branch": run.branch or None,
        "commit": run.commit or None,
        "state": run.state,
        "partial": run.partial,
        "status": run.status,
        "verdict": run.gate["verdict"],
        "summary": {name: summary[name] for name in _SUMMARY_FIELDS},
    }
