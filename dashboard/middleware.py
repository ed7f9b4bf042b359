"""The dashboard's middleware.

`BlindReviewMiddleware` replaces pages that would reveal results to a blind reviewer with an
explanation.

`IdempotentFormMiddleware` answers a repeated submission with the response to the first. The CSRF
token is masked differently on each render, so it also serves as the form's nonce. Two requests are
one submission if their nonce, URL, session, fields and files are all equal. Where one rendered form
is deliberately submitted again, app.js adds the field `submission_id`.
"""

import hashlib
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from http import HTTPStatus
from typing import Any, cast
from uuid import UUID

from django.conf import settings
from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.middleware.csrf import CSRF_TOKEN_LENGTH
from django.shortcuts import render
from django.urls import ResolverMatch
from django.utils import timezone
from django.utils.crypto import salted_hmac
from django.utils.deprecation import MiddlewareMixin
from django_htmx.http import HttpResponseClientRefresh

from accounts.http import SignedInRequest
from accounts.secrets import create_cipher
from dashboard.models import Submission
from dashboard.review.presenters import get_blind_filter
from dashboard.review.session import mark_results_seen
from engine.core.exceptions import ApplicationError
from review.services.queue import QUEUE_ORDER
from review.visibility import BlindReviewFilter
from runs.comparisons.comparison import resolve_base_run
from runs.models import Run
from runs.selectors.runs import get_run
from suites.models import Suite

# Any other parameter of the case page is a filter, whose matches reveal other cases' results.
_CASE_PARAMETERS = {"sample", "version", "whole"}
_SINGLE_RUN_PAGES = {"runs:detail", "runs:assertions", "runs:metadata", "runs:setup", "runs:export"}
WAIT_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.05
REDIRECT_TTL = timedelta(days=1)
# A rendered page becomes stale, and may show a new secret.
PAGE_TTL = timedelta(minutes=1)
_CLAIM_ATTRIBUTE = "claimed_submission"


class BlindReviewMiddleware(MiddlewareMixin):
    def process_view(
        self, request: SignedInRequest, view: Callable[..., Any], *_: Any
    ) -> HttpResponse | None:
        if not getattr(view, "login_required", True):
            return None
        assert request.resolver_match is not None
        blind_filter = get_blind_filter(request)
        if not (suite_id := _find_hidden_suite(request, request.resolver_match, blind_filter)):
            if request.resolver_match.namespace != "review":
                mark_results_seen(request)
            return None
        if request.htmx:
            return HttpResponseClientRefresh()
        items = blind_filter.items.filter(run__suite_id=suite_id)
        context = {
            "suite": Suite.objects.only("name").get(pk=suite_id),
            "item_count": items.count(),
            "first_item": items.order_by(*QUEUE_ORDER).first(),
        }
        return render(request, "review/hidden.html", context, status=403)


def _find_hidden_suite(
    request: HttpRequest, match: ResolverMatch, blind_filter: BlindReviewFilter
) -> UUID | None:
    """Return the ID of a suite whose hidden results `request` would reveal, or None."""
    if match.view_name == "suite" or match.namespace == "policies":
        return match.kwargs["pk"] if match.kwargs["pk"] in blind_filter.suite_ids else None
    if match.view_name == "runs:list" and request.GET.get("status"):
        suite_filter = request.GET.get("suite")
        return next(
            (pk for pk in blind_filter.suite_ids if not suite_filter or suite_filter == str(pk)),
            None,
        )
    runs = _find_runs(request, match, blind_filter)
    return next(
        (run.suite_id for run in runs if _is_page_hidden(request, match, blind_filter, run)), None
    )


def _is_page_hidden(
    request: HttpRequest, match: ResolverMatch, blind_filter: BlindReviewFilter, run: Run
) -> bool:
    if match.view_name == "cases:detail":
        cases = run.case_set.cases.filter(position=match.kwargs["number"] - 1)
        is_filtered = not request.GET.keys() <= _CASE_PARAMETERS
        is_case_hidden = blind_filter.filter_hidden_cases(run, cases).exists()
        return is_case_hidden or (is_filtered and blind_filter.should_hide_run(run))
    if match.view_name == "runs:history":
        return blind_filter.should_hide_history(run)
    if match.view_name in _SINGLE_RUN_PAGES:
        return blind_filter.should_hide_run(run)
    return blind_filter.should_hide_comparison(run)


def _find_runs(
    request: HttpRequest, match: ResolverMatch, blind_filter: BlindReviewFilter
) -> list[Run]:
    """Return the runs that `request` refers to. Routes match by prefix, to cover new pages too."""
    route = match.route
    if not (route.startswith(("runs/<", "matrix/<", "compare")) and blind_filter.is_possible):
        return []
    if route.startswith("matrix/<"):
        return list(Run.objects.filter(matrix=str(match.kwargs["key"])))
    parameters = request.POST if request.method == "POST" else request.GET
    runs = []
    try:
        runs.append(get_run(match.kwargs.get("key") or parameters.get("run") or "latest"))
        if base := parameters.get("base"):
            runs.append(resolve_base_run(base, runs[0]))
    except ApplicationError:
        # The view reports the unknown run.
        pass
    return runs


@dataclass(frozen=True)
class Fingerprint:
    """Identifies a submission. It is never stored, so it can key the response's encryption."""

    request_digest: str
    session_key: str

    @property
    def key(self) -> str:
        return salted_hmac("dashboard.submissions", repr(self), algorithm="sha256").hexdigest()


class IdempotentFormMiddleware:
    """Must precede the session and CSRF middleware, so that a stored response has their cookies."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        response = self.get_response(request)
        if fingerprint := getattr(request, _CLAIM_ATTRIBUTE, None):
            _store_response(request, fingerprint, response)
        return response

    def process_view(self, request: HttpRequest, view: Any, *_: Any) -> HttpResponse | None:
        # The API is exempt, parses its own bodies and has `Idempotency-Key`.
        if request.method != "POST" or getattr(view, "csrf_exempt", False):
            return None
        if len(request.POST.get("csrfmiddlewaretoken", "")) != CSRF_TOKEN_LENGTH:
            return None
        fingerprint = _compute_fingerprint(request)
        Submission.objects.filter(expires_at__lt=timezone.now()).delete()
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while True:
            # The primary key lets one request of any number of processes create the row.
            submission, created = Submission.objects.get_or_create(
                key=fingerprint.key, defaults={"expires_at": timezone.now() + REDIRECT_TTL}
            )
            if created:
                setattr(request, _CLAIM_ATTRIBUTE, fingerprint)
                return None
            if submission.encrypted_response:
                return _replay_response(request, fingerprint, bytes(submission.encrypted_response))
            if time.monotonic() >= deadline:
                return render(request, "409.html", status=HTTPStatus.CONFLICT)
            time.sleep(_POLL_INTERVAL_SECONDS)


def _compute_fingerprint(request: HttpRequest) -> Fingerprint:
    parts = (request.get_full_path(), list(request.POST.lists()))
    digest = hashlib.sha256(ascii(parts).encode())
    for field_name, files in request.FILES.lists():
        for file in files:
            digest.update(ascii((field_name, file.name, file.size)).encode())
            for chunk in file.chunks():
                digest.update(chunk)
            file.seek(0)
    return Fingerprint(digest.hexdigest(), request.COOKIES.get(settings.SESSION_COOKIE_NAME, ""))


def _get_session_key(response: HttpResponse, default: str) -> str:
    cookie = response.cookies.get(settings.SESSION_COOKIE_NAME)
    return default if cookie is None else cookie.value


def _is_redirect(response: HttpResponse) -> bool:
    return "Location" in response or "HX-Redirect" in response


def _store_response(request: HttpRequest, fingerprint: Fingerprint, response: HttpResponse) -> None:
    if response.status_code >= HTTPStatus.BAD_REQUEST or response.streaming:
        Submission.objects.filter(key=fingerprint.key).delete()
        return
    cipher = create_cipher(fingerprint.request_digest)
    # An anonymous client must not be able to fill the table for a day.
    ttl = REDIRECT_TTL if _is_redirect(response) and request.user.is_authenticated else PAGE_TTL
    values = {
        "encrypted_response": cipher.encrypt(pickle.dumps(response)),
        "expires_at": timezone.now() + ttl,
    }
    # Signing in replaces the session cookie, and the repeat may carry either value.
    session_keys = {fingerprint.session_key, _get_session_key(response, fingerprint.session_key)}
    rows = [
        Submission(replace(fingerprint, session_key=session_key).key, **values)
        for session_key in session_keys
    ]
    Submission.objects.bulk_create(
        rows, update_conflicts=True, unique_fields=["key"], update_fields=list(values)
    )


def _replay_response(request: HttpRequest, fingerprint: Fingerprint, stored: bytes) -> HttpResponse:
    cipher = create_cipher(fingerprint.request_digest)
    response = cast(HttpResponse, pickle.loads(cipher.decrypt(stored)))
    is_same_session = _get_session_key(response, fingerprint.session_key) == fingerprint.session_key
    # After a double click, the first request's message is still queued, so none is added.
    if (
        _is_redirect(response)
        and is_same_session
        and request.user.is_authenticated
        and not messages.get_messages(request)
    ):
        messages.info(request, "That form was submitted twice, and only the first one counted.")
    return response
