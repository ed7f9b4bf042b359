"""Limits on the body size and the rate of API requests."""

from django.conf import settings
from rest_framework.request import Request
from rest_framework.throttling import SimpleRateThrottle

from engine.core.exceptions import ApplicationError

# Enough for a field of the maximum length with every character escaped.
MAX_BODY_BYTES = 32_000_000


class BodyTooLargeError(ApplicationError):
    http_status = 413
    default_code = "body_too_large"


def check_body_size(request: Request, max_bytes: int) -> None:
    """Raise BodyTooLargeError if Content-Length exceeds `max_bytes`.

    Django reads no more than Content-Length, so the body need not be read.
    """
    content_length = request.META.get("CONTENT_LENGTH") or ""
    if content_length.isdecimal() and int(content_length) > max_bytes:
        raise BodyTooLargeError(
            f"The request body exceeds {max_bytes // 10**6} MB. Split it into several requests."
        )


class TokenRateThrottle(SimpleRateThrottle):
    """Limits requests per token. Each server process counts separately."""

    def get_rate(self) -> str:
        return f"{settings.EVALWORKS_API_REQUESTS_PER_MINUTE}/minute"

    def get_cache_key(self, request: Request, view: object) -> str:
        return f"api-rate-{request.user.get_username().encode().hex()[-48:]}"
