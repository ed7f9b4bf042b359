"""Middleware for every request: compression, cache headers and URL normalization."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponsePermanentRedirect
from django.middleware.gzip import GZipMiddleware
from django.urls import is_valid_path
from django.utils.cache import patch_vary_headers
from django.utils.encoding import escape_uri_path, iri_to_uri
from django.utils.http import escape_leading_slashes
from django.views.defaults import bad_request

Handler = Callable[[HttpRequest], HttpResponse]


class CompressionMiddleware(GZipMiddleware):
    """Compresses downloads at gzip level 1. Django's fixed level would dominate their time."""

    def process_response(self, request: HttpRequest, response: Any) -> Any:
        is_download = response.get("Content-Disposition", "").startswith("attachment")
        if (
            response.streaming
            and is_download
            and "gzip" in request.headers.get("Accept-Encoding", "")
        ):
            response.streaming_content = _compress_chunks(response.streaming_content)
            response["Content-Encoding"] = "gzip"
            del response["Content-Length"]
            patch_vary_headers(response, ["Accept-Encoding"])
        return super().process_response(request, response)


def _compress_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(level=1, wbits=16 + zlib.MAX_WBITS)
    yield from filter(None, map(compressor.compress, chunks))
    yield compressor.flush()


def add_cache_headers(get_response: Handler) -> Handler:
    def process_request(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        if "Cache-Control" not in response:
            response["Cache-Control"] = "private, no-cache"
            # Otherwise the Back button could show a cached htmx fragment instead of the page.
            patch_vary_headers(response, ["HX-Request"])
        return response

    return process_request


def normalize_url(get_response: Handler) -> Handler:
    """Redirect to add or remove a trailing slash, and reject NUL, which PostgreSQL cannot store."""

    def process_request(request: HttpRequest) -> HttpResponse:
        query = request.META.get("QUERY_STRING", "")
        if "\0" in request.path or "%00" in query:
            return bad_request(request, ValueError("NUL in the URL"))
        response = get_response(request)
        is_unrouted = response.status_code == 404 and not request.resolver_match
        if is_unrouted and is_valid_path(_toggle_slash(request.path_info)):
            path = escape_leading_slashes(escape_uri_path(_toggle_slash(request.path)))
            url = f"{path}?{iri_to_uri(query)}" if query else path
            return HttpResponsePermanentRedirect(url, preserve_request=True)
        return response

    return process_request


def _toggle_slash(path: str) -> str:
    return path.removesuffix("/") if path.endswith("/") else f"{path}/"
