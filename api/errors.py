"""Converts exceptions and HTML error pages to `ErrorReply` responses."""

import math
from collections.abc import Callable
from typing import Any

from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from rest_framework.exceptions import APIException, Throttled
from rest_framework.response import Response

from api.base import get_expected_etag
from api.serializers.base import serialize_error
from engine.core.exceptions import ApplicationError, Problem, StaleEtagError

Handler = Callable[[HttpRequest], HttpResponse]

_PROBLEMS_BY_STATUS = {
    400: Problem("Malformed request. Check its URL, Host header and encoding.", code="malformed"),
    404: Problem("Unknown path. /api/v1/docs/ lists the endpoints.", code="unknown_path"),
}
_SERVER_ERROR = Problem("Internal server error. See the server log.", code="server_error")


def handle_exception(error: Exception, context: dict[str, Any]) -> Response | None:
    if isinstance(error, StaleEtagError) and get_expected_etag(context["request"]) is not None:
        return _build_error_response(412, *error.problems)
    if isinstance(error, ApplicationError):
        return _build_error_response(error.http_status, *error.problems)
    if isinstance(error, Http404 | ObjectDoesNotExist):
        message = "The resource does not exist. It may have been deleted."
        return _build_error_response(404, Problem(message, code="not_found"))
    if isinstance(error, PermissionDenied):
        message = str(error) or "The token's role does not allow this operation."
        return _build_error_response(403, Problem(message, code="forbidden"))
    if not isinstance(error, APIException):
        return None
    problem = Problem(str(error.detail), code=str(error.get_codes()))
    response = _build_error_response(error.status_code, problem)
    if error.status_code == 401:
        response["WWW-Authenticate"] = "Bearer"
    if isinstance(error, Throttled):
        response["Retry-After"] = str(math.ceil(getattr(error, "wait", None) or 1))
    return response


def _build_error_response(status: int, *problems: Problem) -> Response:
    return Response(serialize_error(status, problems), status)


def convert_errors_to_json(get_response: Handler) -> Handler:
    """Return middleware that converts errors raised outside a view, such as an unknown path."""

    def process_request(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        status, is_html = response.status_code, "html" in response.get("Content-Type", "")
        if status >= 400 and is_html and request.path_info.startswith("/api/v1/"):
            problem = _PROBLEMS_BY_STATUS.get(status, _SERVER_ERROR)
            return JsonResponse(serialize_error(status, [problem]), status=status)
        return response

    return process_request
