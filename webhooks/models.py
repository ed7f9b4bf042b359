import uuid

from django.db import models
from django.utils import timezone

from engine.core.limits import MAX_NAME_CHARS


class Webhook(models.Model):
    name = models.CharField(max_length=MAX_NAME_CHARS)
    # The only part of the URL that is displayed, because a URL such as Slack's is a credential.
    host = models.CharField(max_length=300)
    encrypted_url = models.TextField()
    encrypted_secret = models.TextField()
    created_at = models.DateTimeField(auto_now_add=True)
    # When the receiver responded with 410 Gone. Null while the webhook is enabled.
    disabled_at = models.DateTimeField(null=True)


class Delivery(models.Model):
    """An outbox row, written in the transaction that changes the gate, so both commit together."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="deliveries")
    event = models.CharField(max_length=32)
    body = models.TextField()
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)
    attempts = models.PositiveSmallIntegerField(default=0)
    # Null after a successful delivery or the last failed attempt.
    due_at = models.DateTimeField(null=True, default=timezone.now, db_index=True)
    delivered = models.BooleanField(default=False)
    outcome = models.CharField(max_length=200, blank=True)
