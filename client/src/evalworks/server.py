"""The client that uses a server's REST API."""

import json
import os
import sys
import time
import uuid
from collections.abc import Mapping
from http.client import HTTPException
from threading import Event
from typing import Any, cast
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import HTTPRedirectHandler, Request, build_opener

from evalworks.base import Client, EvalworksError, RunOverrides
from evalworks.local import Local
from evalworks.reports import AssertionResult, Policy, PolicyResult, Report

_RETRY_DELAYS = (0.5, 1, 2, 4, 8, 15)
_TRANSIENT_STATUSES = (429, 502, 503, 504)


class _NoRedirectHandler(HTTPRedirectHandler):
    """Disables redirects, so that the token is sent only to the configured URL."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


class Server(Client):
    """Defaults to EVALWORKS_SERVER and EVALWORKS_TOKEN. `command` is for suite files only."""

    def __init__(
        self, url: str | None = None, token: str | None = None, *, command: str = "evalworks"
    ) -> None:
        self._url = (url or os.environ.get("EVALWORKS_SERVER", "")).rstrip("/")
        self._token = (token or os.environ.get("EVALWORKS_TOKEN", "")).strip()
        if not self._url.startswith(("http://", "https://")) or not self._token:
            raise EvalworksError("`url` must be an http or https URL, and `token` must be set.")
        self._command, self._opener = command, build_opener(_NoRedirectHandler)

    def _run_suite(self, suite: str, overrides: RunOverrides, cancel: Event) -> Report:
        # Path.is_file raises if a suite name exceeds the maximum file name length.
        if os.path.isfile(suite):  # noqa: PTH113
            # A suite file's target runs locally, which requires the command.
            env = {"EVALWORKS_SERVER": self._url, "EVALWORKS_TOKEN": self._token}
            return Local(command=self._command, env=env)._run_suite(suite, overrides, cancel)
        run = self._send_request(
            "runs/", _build_run_request(suite, overrides), idempotency_key=str(uuid.uuid4())
        )
        path, poll_seconds = f"runs/{run['id']}/", 0.1
        while run["active"]:
            if cancel.wait(poll_seconds):
                self._cancel_run(path)
            run, poll_seconds = self._send_request(path), min(2 * poll_seconds, 2)
        return Report(self._send_request(f"{path}export/?as=json"))

    def _cancel_run(self, path: str) -> None:
        try:
            self._send_request(f"{path}cancel/", {})
        except EvalworksError:
            # The server rejects the request if the run has just finished.
            if self._send_request(path)["active"]:
                raise

    def evaluate(self, output: str, assertion: Mapping[str, Any], **case: Any) -> AssertionResult:
        body = {"assertion": dict(assertion), "case": {"output": output, **case}}
        return cast(AssertionResult, self._send_request("evaluators/test/", body)["result"])

    def create_policy(self, suite: str, definition: Mapping[str, Any], note: str = "") -> Policy:
        body = {"definition": dict(definition), "note": note}
        return cast(Policy, self._send_request(f"suites/{quote(suite, '')}/policies/", body))

    def list_policies(self, suite: str) -> list[Policy]:
        path = f"suites/{quote(suite, '')}/policies/"
        page = self._send_request(path)
        versions = list(page["results"])
        while page["next_cursor"]:
            page = self._send_request(f"{path}?cursor={page['next_cursor']}")
            versions += page["results"]
        return versions

    def evaluate_policy(self, run_id: str, definition: Mapping[str, Any]) -> PolicyResult:
        path = f"runs/{quote(run_id, '')}/evaluate/"
        return cast(PolicyResult, self._send_request(path, {"definition": dict(definition)}))

    def _send_request(self, path: str, body: Any = None, *, idempotency_key: str = "") -> Any:
        """Send a request. Retry a GET, or a POST that has an `idempotency_key`."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"{self._url}/api/v1/{path}", data, headers)
        if idempotency_key:
            request.add_header("Idempotency-Key", idempotency_key)
        delays = iter(_RETRY_DELAYS if idempotency_key or body is None else ())
        while True:
            try:
                with self._opener.open(request, timeout=120) as response:
                    return json.load(response)
            except HTTPError as error:
                message, is_transient = _format_http_error(error), error.code in _TRANSIENT_STATUSES
            except (OSError, HTTPException, ValueError) as error:
                message = f"The request to {self._url} failed: {type(error).__name__}"
                is_transient = True
            if not is_transient or (delay := next(delays, None)) is None:
                raise EvalworksError(message)
            print(f"{message}. Retrying.", file=sys.stderr)
            time.sleep(delay)


def _build_run_request(suite: str, overrides: RunOverrides) -> dict[str, Any]:
    target, concurrency = overrides["target"], overrides["concurrency"]
    body = {
        "suite": suite,
        "model" if "/" in (target or "") else "target": target,
        "judge": overrides["judge"],
        "samples": overrides["samples"],
        "limit": overrides["limit"],
        "metadata": dict(overrides["metadata"]),
        "options": None if concurrency is None else {"concurrency": concurrency},
    }
    return {name: value for name, value in body.items() if value is not None}


def _format_http_error(error: HTTPError) -> str:
    with error:
        try:
            return f"HTTP {error.code}: {json.load(error)['error']['message']}"
        except (OSError, ValueError, LookupError, TypeError):
            return f"HTTP {error.code}"
