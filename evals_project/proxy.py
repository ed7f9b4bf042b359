"""Builds the WSGI application, with support for a reverse proxy."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.urls import is_valid_path

from dashboard.warmup import load_views_and_templates
from engine.core.exceptions import InvalidInputError


def create_wsgi_application() -> WSGIApplication:
    """Return the WSGI application. Django must already be configured."""
    load_views_and_templates()
    if not settings.EVALWORKS_ORIGIN:
        return WSGIHandler()
    prefix = settings.FORCE_SCRIPT_NAME or ""
    if prefix and is_valid_path(prefix):
        raise InvalidInputError(
            f"EVALWORKS_PUBLIC_URL ends in {prefix}, which is one of Evalworks' own pages. "
            "Choose another path, such as /evals.",
            code="invalid_setting",
        )
    return _wrap_for_proxy(WSGIHandler(), settings.EVALWORKS_ORIGIN, prefix)


def _wrap_for_proxy(wrapped: WSGIApplication, origin: str, prefix: str) -> WSGIApplication:
    scheme, _, host = origin.partition("://")

    def handle_request(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        # From EVALWORKS_PUBLIC_URL, so no header needs to be forwarded or can be forged.
        environ["wsgi.url_scheme"], environ["HTTP_HOST"] = scheme, host
        # Some proxies strip the prefix and some pass it on.
        if f"{environ['PATH_INFO']}/".startswith(f"{prefix}/"):
            environ["PATH_INFO"] = environ["PATH_INFO"].removeprefix(prefix)
        # The last entry is the one that the proxy added. Only the sign-in throttle reads it.
        if client_address := environ.get("HTTP_X_FORWARDED_FOR", "").rpartition(",")[2].strip():
            environ["REMOTE_ADDR"] = client_address
        return wrapped(environ, start_response)

    return handle_request
