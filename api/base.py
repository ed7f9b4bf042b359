"""The base view, the decorator that defines an operation, and ETag header handling."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, cast, get_origin

from django.http import HttpResponseBase, QueryDict
from drf_spectacular.utils import OpenApiParameter, extend_schema
from pydantic import BaseModel
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from accounts.models import User
from accounts.permissions import MINIMUM_ROLES, PermissionCode, check_permission
from api.blindness import check_results_visible
from api.limits import MAX_BODY_BYTES, check_body_size
from api.schema import build_query_parameters
from engine.core.spec import validate_model
from review.visibility import BlindReviewFilter

Method = Callable[..., Any]


class JsonOnlyNegotiation(DefaultContentNegotiation):
    """Ignores `Accept`, so that a client that requests a CSV export still gets JSON errors."""

    def select_renderer(self, request: Any, renderers: Any, format_suffix: Any = None) -> Any:
        return renderers[0], renderers[0].media_type


class ApiView(APIView):
    """Checks the token, role, request rate, body size and review blindness, in that order.

    A method without `@define_operation` requires the viewer role to read and the editor role to
    write.
    """

    content_negotiation_class = JsonOnlyNegotiation
    max_body_bytes = MAX_BODY_BYTES

    @classmethod
    def as_view(cls, **initkwargs: Any) -> Any:
        view: Any = super().as_view(**initkwargs)
        view.login_required = False
        return view

    @property
    def user(self) -> User:
        """The user that the token authenticates as."""
        return cast(User, self.request.user)

    def check_permissions(self, request: Request) -> None:
        method = getattr(self, str(request.method).lower(), None)
        is_read_only = method is None or request.method in SAFE_METHODS
        default = PermissionCode.VIEW if is_read_only else PermissionCode.EDIT
        check_permission(self.user, getattr(method, "required_permission", default))

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        check_body_size(request, self.max_body_bytes)
        check_results_visible(request, BlindReviewFilter(self.user))


def define_operation(
    operation_id: str,
    permission: PermissionCode,
    *,
    query: type[BaseModel] | None = None,
    body: type[BaseModel] | None = None,
    response: Any = None,
    status: int = 200,
    parameters: Sequence[OpenApiParameter] = (),
    **schema: Any,
) -> Callable[[Method], Method]:
    """Return a decorator that validates a view method's input and describes it in OpenAPI.

    `schema` is passed to `extend_schema` and overrides the derived values.
    """

    def decorator(method: Method) -> Method:
        @wraps(method)
        def handle_request(view: ApiView, request: Request, **arguments: Any) -> HttpResponseBase:
            if query:
                arguments["query"] = _parse_query(query, request)
            if body:
                arguments["body"] = validate_model(
                    body, {} if request.data in (None, QueryDict()) else request.data
                )
            result = method(view, request, **arguments)
            return result if isinstance(result, HttpResponseBase) else Response(result, status)

        handle_request.required_permission = permission  # type: ignore[attr-defined]
        summary, _, description = " ".join((method.__doc__ or "").split()).partition(". ")
        role = MINIMUM_ROLES[permission]
        defaults: dict[str, Any] = {
            "operation_id": operation_id,
            "tags": [operation_id.partition("_")[0]],
            "summary": summary.removesuffix("."),
            "description": f"{description} Requires the {role} role.".strip(),
            "parameters": [*parameters, *(build_query_parameters(query) if query else ())],
            "request": body,
            "responses": {status: response},
        }
        return extend_schema(**defaults | schema)(handle_request)

    return decorator


def get_body(request: Request) -> dict[str, Any]:
    """Return the unvalidated body of a request that is known to hold a JSON object or a form."""
    return cast(dict[str, Any], request.data)


def merge_patch(stored: Any, patch: Any) -> Any:
    """Merge `patch` into `stored`: omitted keys are kept, and a null value removes its key."""
    if not isinstance(patch, dict):
        return patch
    return {name: value for name, value in ((stored or {}) | patch).items() if value is not None}


def _parse_query[M: BaseModel](model: type[M], request: Request) -> M:
    """Validate the query string against `model`.

    An unknown parameter is an error, because ignoring a misspelt filter would return the wrong
    rows.
    """
    fields = model.model_fields.items()
    list_fields = {
        field.alias or name for name, field in fields if get_origin(field.annotation) is list
    }
    parameters = request.query_params.lists()
    return validate_model(
        model, {name: values if name in list_fields else values[-1] for name, values in parameters}
    )


IF_MATCH = OpenApiParameter(
    "If-Match",
    str,
    OpenApiParameter.HEADER,
    description="The `ETag` of an earlier response. The status is 412 if it is out of date.",
)


def build_etag_response(data: Any, etag: str, status: int = 200) -> Response:
    return Response(data, status, headers={"ETag": f'"{etag}"'})


def get_expected_etag(request: Request) -> str | None:
    """Return the ETag in `If-Match`, or None if the header is absent or "*".

    Compression makes an ETag weak (`W/`), but it still identifies the content.
    """
    etag = request.headers.get(IF_MATCH.name, "*").strip()
    return None if etag == "*" else etag.removeprefix("W/").strip('"')
