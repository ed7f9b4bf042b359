"""Request parsing and object lookup shared by the dashboard's views."""

from collections.abc import Callable
from functools import wraps
from typing import Any
from uuid import UUID

from django.core.exceptions import ValidationError
from django.core.paginator import Page, Paginator
from django.db.models import F
from django.http import Http404, HttpRequest, HttpResponseBase, QueryDict
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme

from accounts.http import SignedInRequest
from accounts.permissions import PermissionCode, check_permission
from engine.core.exceptions import ApplicationError
from runs.lifecycle.transitions import stop_if_abandoned
from runs.models import Run
from runs.selectors.runs import get_run
from suites.models import Suite

PAGE_SIZE = 50
View = Callable[..., HttpResponseBase]


def paginate_items(request: HttpRequest, items: Any, size: int | None = None) -> Page[Any]:
    return Paginator(items, size or PAGE_SIZE).get_page(request.GET.get("page"))


def is_poll_request(request: HttpRequest) -> bool:
    """Return whether htmx sent `request` from the element with the ID "poll"."""
    return request.headers.get("HX-Source", "").endswith("#poll")


def get_next_url(request: HttpRequest, default: str) -> str:
    """Return the `next` parameter if it is a path on this server, otherwise `default`."""
    url = request.POST.get("next") or request.GET.get("next", "")
    is_local = url.startswith("/") and url_has_allowed_host_and_scheme(url, None)
    return url if is_local else default


def parse_version_number(value: object) -> int:
    """Return `value` as an integer of 1 to 9 digits, or else 0, which matches no version."""
    text = str(value)
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def get_suite_or_404(pk: UUID | str) -> Suite:
    try:
        return get_object_or_404(
            Suite.objects.select_related("case_set", "registered_target"), pk=pk
        )
    except ValidationError:
        # `pk` came from a query string and is not a UUID.
        raise Http404 from None


def get_run_or_404(key: str) -> Run:
    runs = Run.objects.select_related("suite", "policy_version", "prompt_version", "created_by")
    runs = runs.annotate(pinned=F("pin__pk"))
    large_fields = ("suite__plan", "prompt_version__prompt", "prompt_version__system")
    run = get_object_or_404(runs.defer(*large_fields), key=key)
    stop_if_abandoned(run)
    return run


def accept_run_reference(view: View) -> View:
    """Redirect a short ID, `latest` or `previous` in `key` to the same URL with the full ID."""

    @wraps(view)
    def wrapper(request: HttpRequest, key: str, **arguments: Any) -> HttpResponseBase:
        try:
            return view(request, key=key, **arguments)
        except Http404:
            try:
                full_key = get_run(key).key
            except ApplicationError:
                raise Http404 from None
            if full_key == key:
                raise
        assert request.resolver_match is not None
        name, arguments = request.resolver_match.view_name, arguments | {"key": full_key}
        return redirect(reverse(name, kwargs=arguments, query=request.GET))

    return wrapper


def get_post_data(request: SignedInRequest) -> QueryDict | None:
    """Return the POST data, or None for other methods. A POST requires the edit permission."""
    if request.method != "POST":
        return None
    check_permission(request.user, PermissionCode.EDIT)
    return request.POST


def get_expected_etag(request: SignedInRequest) -> str:
    """Return the ETag that the form was rendered with. If missing it is "", which never matches."""
    return request.POST.get("seen", "")
