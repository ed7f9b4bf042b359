"""Delivers events from any server or worker, signed according to Standard Webhooks."""

import asyncio
import base64
import hmac
import logging
import threading
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from http import HTTPStatus
from typing import NamedTuple

from django.db import connections
from django.utils import timezone
lazy import aiohttp

from accounts.secrets import SecretDecryptionError, decrypt_secret
from engine.runtime.http import get_proxy_url, get_ssl_context, parse_retry_after
from engine.targets.addresses import create_checked_socket
from webhooks.models import Delivery
from webhooks.services import disable_webhook

logger = logging.getLogger(__name__)

# The delay after each failed attempt. A delivery is abandoned when the delays are exhausted.
RETRY_DELAYS_SECONDS = (5, 30, 300, 1800, 7200, 21_600)
_TIMEOUT_SECONDS, _BATCH_SIZE, _POLL_SECONDS = 10, 20, 1
_RETENTION = timedelta(days=30)


class _AttemptResult(NamedTuple):
    outcome: str
    # None if there was no response.
    status: int | None = None
    retry_after_seconds: float | None = None

    @property
    def is_delivered(self) -> bool:
        return self.status is not None and 200 <= self.status < 300


def compute_signature(secret: str, message_id: str, timestamp: str, body: str) -> str:
    key = base64.b64decode(secret.removeprefix("whsec_"))
    digest = hmac.digest(key, f"{message_id}.{timestamp}.{body}".encode(), "sha256")
    return "v1," + base64.b64encode(digest).decode()


def start_delivery_thread() -> None:
    threading.Thread(target=_run_delivery_loop, daemon=True).start()


def _run_delivery_loop() -> None:
    is_failing = False
    while True:
        try:
            attempt_count, is_failing = send_due_deliveries(), False
        except Exception as error:
            if not is_failing:
                logger.warning("Webhook delivery failed and will be retried: %s", error)
            connections.close_all()
            attempt_count, is_failing = 0, True
        time.sleep(0 if attempt_count else _POLL_SECONDS)


def send_due_deliveries() -> int:
    """Send one batch of due deliveries, and return the number of attempts."""
    due = Delivery.objects.filter(due_at__lte=timezone.now()).select_related("webhook")
    if not (claimed := list(filter(_claim_delivery, due.order_by("due_at")[:_BATCH_SIZE]))):
        return 0
    attempts = list(zip(claimed, asyncio.run(_post_deliveries(claimed)), strict=True))
    for delivery, result in attempts:
        Delivery.objects.filter(pk=delivery.pk).update(
            delivered=result.is_delivered,
            outcome=result.outcome,
            due_at=_compute_retry_time(delivery, result),
        )
    # After the updates, which may have scheduled a retry for the same webhook.
    for delivery, result in attempts:
        if result.status == HTTPStatus.GONE:
            disable_webhook(webhook=delivery.webhook)
    Delivery.objects.filter(created_at__lt=timezone.now() - _RETENTION, due_at=None).delete()
    return len(claimed)


def _compute_retry_time(delivery: Delivery, result: _AttemptResult) -> datetime | None:
    """Return the time of the next attempt, or None. Retry-After is clamped to the delays' range."""
    is_last_attempt = delivery.attempts >= len(RETRY_DELAYS_SECONDS)
    if result.is_delivered or result.status == HTTPStatus.GONE or is_last_attempt:
        return None
    if (seconds := result.retry_after_seconds) is None:
        seconds = RETRY_DELAYS_SECONDS[delivery.attempts]
    seconds = min(max(seconds, RETRY_DELAYS_SECONDS[0]), RETRY_DELAYS_SECONDS[-1])
    return timezone.now() + timedelta(seconds=seconds)


def _claim_delivery(delivery: Delivery) -> bool:
    """Claim `delivery` by compare-and-swap. If this sender dies, it becomes due again."""
    expiry = timezone.now() + timedelta(seconds=6 * _TIMEOUT_SECONDS)
    unclaimed = Delivery.objects.filter(pk=delivery.pk, attempts=delivery.attempts)
    return bool(unclaimed.update(attempts=delivery.attempts + 1, due_at=expiry))


async def _post_deliveries(deliveries: Sequence[Delivery]) -> list[_AttemptResult]:
    async def post_delivery(session: aiohttp.ClientSession, delivery: Delivery) -> _AttemptResult:
        try:
            url, headers = decrypt_secret(delivery.webhook.encrypted_url), _build_headers(delivery)
            async with session.post(
                url,
                data=delivery.body.encode(),
                headers=headers,
                proxy=get_proxy_url(url),
                ssl=get_ssl_context(url),
                allow_redirects=False,
            ) as response:
                return _AttemptResult(
                    f"HTTP {response.status}", response.status, parse_retry_after(response.headers)
                )
        except SecretDecryptionError:
            return _AttemptResult("The URL cannot be decrypted with this secret key")
        except aiohttp.ClientError, OSError, ValueError:
            return _AttemptResult("The connection failed or timed out")

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=create_checked_socket),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(_TIMEOUT_SECONDS),
    ) as session:
        return await asyncio.gather(*(post_delivery(session, delivery) for delivery in deliveries))


def _build_headers(delivery: Delivery) -> dict[str, str]:
    secret, message_id = decrypt_secret(delivery.webhook.encrypted_secret), str(delivery.pk)
    timestamp = str(int(time.time()))
    return {
        "Content-Type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": compute_signature(secret, message_id, timestamp, delivery.body),
    }
