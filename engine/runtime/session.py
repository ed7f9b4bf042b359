"""State shared by one executor's calls: connections, limiters, cost, secrets and stop reason."""

import asyncio
import json
import re
from collections.abc import Callable, Hashable
from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self, cast
from urllib.parse import quote

lazy import aiohttp

from engine.core.exceptions import EvaluationError, StopRunError
from engine.core.settings import Options
from engine.core.text import sanitize_text, truncate_text
from engine.core.usage import FIXED_POINT_SCALE, Usage, to_fixed_point
from engine.runtime.retries import FailureMonitor, RetryPolicy
from engine.runtime.throttling import AdaptiveLimiter, TimeSlicer

DEFAULT_BACKOFF_SECONDS = 0.5
MAX_DETAIL_CHARS = 8000
_TERMINAL_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _format_dollars(picousd: int) -> str:
    return f"${picousd / FIXED_POINT_SCALE:,.12f}".rstrip("0").rstrip(".")


class CallCache(Protocol):
    """Completed judge calls, keyed by a hash of the request."""

    async def get(self, digest: str) -> dict[str, Any] | None:
        """Return the stored value. It has `"reused": True` if another run paid for it."""

    async def put(self, digest: str, value: dict[str, Any]) -> None: ...


class CallSession:
    """The resources of one executor's calls, whatever their callee.

    `suite_directory` is the directory of the suite file. If it is None, no user Python code may
    run.
    """

    def __init__(
        self,
        options: Options,
        *,
        suite_directory: Path | None,
        log: Callable[[str], None] | None,
        verbose: bool,
        call_cache: CallCache | None,
        spent_usd: float,
    ) -> None:
        self.options, self.suite_directory = options, suite_directory
        self.log, self.verbose, self.call_cache = log, verbose, call_cache
        self.stop_error: StopRunError | None = None
        self._stop_event = asyncio.Event()
        self.time_slicer = TimeSlicer()
        self.failure_monitor = FailureMonitor()
        self._spent_picousd = to_fixed_point(spent_usd)
        # The cost incurred by other executors of the same run. It counts toward the cost limit.
        self.spent_elsewhere_usd = 0.0
        self._budget_picousd = (
            None if options.max_cost_usd is None else to_fixed_point(options.max_cost_usd)
        )
        self._adaptive_limiters: dict[str, AdaptiveLimiter] = {}
        self._retry_policies: dict[tuple[int, float | None], RetryPolicy] = {}
        self._resources: dict[Hashable, object] = {}
        self._secrets: list[str] = []
        self._exit_stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._exit_stack.aclose()

    @cached_property
    def http(self) -> aiohttp.ClientSession:
        # Limiters bound concurrency and callers set timeouts, so this session has neither limit.
        http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        self._exit_stack.push_async_callback(http.close)
        return http

    def get_resource[T](self, key: Hashable, factory: Callable[[], T]) -> T:
        """Return the resource for `key`, created once. Its `aclose`, if any, is awaited on exit."""
        if key not in self._resources:
            resource = self._resources[key] = factory()
            if aclose := getattr(resource, "aclose", None):
                self._exit_stack.push_async_callback(aclose)
        return cast(T, self._resources[key])

    def get_adaptive_limiter(self, key: str) -> AdaptiveLimiter:
        if (limiter := self._adaptive_limiters.get(key)) is None:
            limiter = self._adaptive_limiters[key] = AdaptiveLimiter(
                self.options.concurrency, self.check_not_stopped
            )
        return limiter

    def get_retry_policy(self, *, retries: int, timeout: float | None) -> RetryPolicy:
        """Return a policy with the defaults `retries` and `timeout`, overridden by the options."""
        if policy := self._retry_policies.get((retries, timeout)):
            return policy
        options = self.options
        policy = self._retry_policies[retries, timeout] = RetryPolicy(
            retries if options.retries is None else options.retries,
            DEFAULT_BACKOFF_SECONDS if options.retry_backoff is None else options.retry_backoff,
            timeout if options.timeout_seconds is None else options.timeout_seconds,
            self._stop_event,
        )
        return policy

    @property
    def spent_usd(self) -> float:
        return self._spent_picousd / FIXED_POINT_SCALE

    def record_cost(self, usage: Usage | None) -> None:
        if usage is not None and usage.cost_usd:
            self._spent_picousd += to_fixed_point(usage.cost_usd)

    def stop_run(self, reason: StopRunError) -> None:
        """Stop new attempts. Calls in flight finish, and the first `reason` is kept."""
        if self.stop_error is None:
            self.stop_error = reason
            self._stop_event.set()
            for limiter in self._adaptive_limiters.values():
                limiter.wake_all()

    def check_not_stopped(self) -> None:
        """Raise StopRunError if no further attempt may start."""
        if self._budget_picousd is not None:
            spent = self._spent_picousd + to_fixed_point(self.spent_elsewhere_usd)
            if spent >= self._budget_picousd:
                message = f"Spend reached the limit of {_format_dollars(self._budget_picousd)}."
                self.stop_run(
                    StopRunError("cost_limit", f"{message} Resume with a higher cost limit.")
                )
        if self.stop_error is not None:
            raise self.stop_error.with_traceback(None)

    def register_secret(self, secret: str) -> None:
        """Mask `secret` from now on, including its JSON-escaped and URL-encoded forms."""
        if secret := secret.strip():
            escaped = json.dumps(secret)[1:-1]
            forms = {
                secret,
                escaped,
                escaped.replace("/", "\\/"),
                quote(sanitize_text(secret), safe=""),
            }
            self._secrets = sorted({*self._secrets, *forms}, key=len, reverse=True)

    def mask_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def log_error(self, label: str, error: EvaluationError) -> None:
        """Log `error` under --verbose, with its `detail`, which is never stored."""
        if self.verbose and self.log:
            line = self.mask_secrets(f"{label}: {error}\n{error.detail}".rstrip())
            self.log(
                _TERMINAL_CONTROLS.sub(" ", sanitize_text(truncate_text(line, MAX_DETAIL_CHARS)))
            )
