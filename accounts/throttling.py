"""Sign-in rate limits, stored in the database so that all servers share them."""

from datetime import timedelta

from django.db.models import Count, Q
from django.utils import timezone
from django.utils.crypto import salted_hmac

from accounts.models import SignInAttempt

WINDOW_MINUTES = 15
# The lowest limit is per (username, address), so a few guesses from another address do not lock out
# the account's owner.
ATTEMPT_LIMITS = {"per_pair": 5, "per_username": 30, "per_address": 50}


def allow_attempt(*, username: str, address: str) -> bool:
    """Record a sign-in attempt and return whether it is within ATTEMPT_LIMITS.

    Call it before checking the password, so that concurrent attempts count each other.
    """
    cutoff = timezone.now() - timedelta(minutes=WINDOW_MINUTES)
    SignInAttempt.objects.filter(at__lt=cutoff).delete()
    attempt = SignInAttempt.objects.create(
        username=_hash_identifier(username), address=_hash_identifier(address)
    )
    same_username, same_address = Q(username=attempt.username), Q(address=attempt.address)
    counts = SignInAttempt.objects.aggregate(
        per_pair=Count("pk", filter=same_username & same_address),
        per_username=Count("pk", filter=same_username),
        per_address=Count("pk", filter=same_address),
    )
    if all(counts[key] <= limit for key, limit in ATTEMPT_LIMITS.items()):
        return True
    # A throttled attempt tested no password, so it must not extend the lockout.
    attempt.delete()
    return False


def clear_attempts(*, username: str, address: str | None = None) -> None:
    attempts = SignInAttempt.objects.filter(username=_hash_identifier(username))
    (attempts if address is None else attempts.filter(address=_hash_identifier(address))).delete()


def _hash_identifier(text: str) -> str:
    return salted_hmac("accounts.throttle", text, algorithm="sha256").hexdigest()
