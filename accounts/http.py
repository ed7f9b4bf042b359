"""HTTP support for signed-in views: the request type, login middleware and error flashes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from django.contrib import messages
from django.contrib.auth.middleware import LoginRequiredMiddleware
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest
from django.urls import get_script_prefix
from django_htmx.http import HttpResponseClientRedirect
from django_htmx.middleware import HtmxDetails

from accounts.models import User
from engine.core.exceptions import ApplicationError


class SignedInRequest(HttpRequest):
    """Type annotation for the request that a login-protected view receives."""

    user: User
    htmx: HtmxDetails


@contextmanager
def flash_errors(request: HttpRequest) -> Iterator[None]:
    """Show an ApplicationError as a flash message, for actions that have no form field."""
    try:
        yield
    except ApplicationError as error:
        messages.error(request, str(error), extra_tags=error.code)


class SignInRequiredMiddleware(LoginRequiredMiddleware):
    """Redirects to sign-in with `next` set to the current page, never a fragment or POST URL."""

    def handle_no_permission(self, request: HttpRequest, view_func: Callable[..., Any]) -> Any:
        if request.headers.get("HX-Request") == "true":
            # htmx would follow a plain redirect and swap the sign-in page into the fragment.
            page_url = _to_relative_url(request.headers.get("HX-Current-URL", ""))
            return HttpResponseClientRedirect(redirect_to_login(page_url).url)
        if request.method in ("GET", "HEAD"):
            return super().handle_no_permission(request, view_func)
        return redirect_to_login(_to_relative_url(request.headers.get("Referer", "")))


def _to_relative_url(url: str) -> str:
    try:
        return urlsplit(url)._replace(scheme="", netloc="").geturl() or get_script_prefix()
    except ValueError:
        return get_script_prefix()
