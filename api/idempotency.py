"""`Idempotency-Key` handling: a repeated request does not start a second run."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import cast

import orjson
from django.utils import timezone
from drf_spectacular.utils import OpenApiParameter
from rest_framework.request import Request

from api.models import IdempotencyKey
from engine.core.exceptions import ApplicationError, ConflictError, Problem

IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key",
    str,
    OpenApiParameter.HEADER,
    description="A unique string. Repeating the request with it returns the same run.",
)
_RETENTION_PERIOD = timedelta(days=7)


@contextmanager
def claim_idempotency_key(request: Request, *scope: str) -> Iterator[str]:
    """Yield the token from which the run ID derives, so that the database allows only one run.

    `scope` identifies the request apart from its body. The token is "" if the header is absent.
    """
    if not (key := request.headers.get(IDEMPOTENCY_KEY.name, "").strip()):
        yield ""
        return
    request_digest = _compute_digest([scope, request.data or {}])
    IdempotencyKey.objects.filter(created_at__lt=timezone.now() - _RETENTION_PERIOD).delete()
    record, is_created = IdempotencyKey.objects.get_or_create(
        user_id=cast(int, request.user.pk),
        key=_compute_digest(key),
        defaults={"request": request_digest},
    )
    if record.request != request_digest:
        message = "This key was used for a different request. Send a new key with each request."
        raise ConflictError([Problem(message, (IDEMPOTENCY_KEY.name,), code="key_reused")])
    try:
        yield record.key + request_digest
    except ApplicationError:
        # No run started, so release the key for a corrected request.
        if is_created:
            record.delete()
        raise


def _compute_digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()
