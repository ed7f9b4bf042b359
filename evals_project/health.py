"""The /healthz view."""

import logging

from django.contrib.auth.decorators import login_not_required
from django.db import Error
from django.http import HttpRequest, JsonResponse
from django.views.decorators.http import require_safe

from accounts.models import User

logger = logging.getLogger(__name__)


@login_not_required
@require_safe
def check_health(request: HttpRequest) -> JsonResponse:
    try:
        # Query a real table, because `SELECT 1` succeeds even on an empty SQLite file.
        User.objects.exists()
    except Error as error:
        logger.error("The database query failed: %s", type(error).__name__)
        return JsonResponse({"status": "unavailable", "database": "unavailable"}, status=503)
    return JsonResponse({"status": "ok", "database": "ok"})
