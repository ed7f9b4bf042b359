"""The judge client: structured requests with retries, validation, caching and usage records."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any, Protocol

from engine.context import EvaluationSession
from engine.core.exceptions import CallError, EvaluationError, UnavailableError
from engine.core.images import insert_data_urls, list_images, to_content
from engine.core.results import JudgeDetails
from engine.core.text import truncate_text
from engine.core.usage import Usage, sum_usage
from engine.judges.parsers import InvalidReplyError, parse_reply
from engine.judges.prompts import Prompt
from engine.providers.base import ChatReply, ChatRequest, get_output_limit
from engine.providers.settings import JudgeSettings
from engine.runtime.retries import MODEL_RETRIES, MODEL_TIMEOUT_SECONDS, Callee, call_with_retries


@dataclass(slots=True)
class JudgeAttempt:
    """One attempt, with the names requested and those that received a valid value."""

    requested_names: Sequence[str]
    answered_names: Sequence[str]
    usage: Usage
    duration_ms: float
    reused: bool = False


@dataclass(slots=True)
class JudgeUsage:
    """One assertion's portion of the usage of judge calls."""

    succeeded: list[Usage] = field(default_factory=list)
    failed: list[Usage] = field(default_factory=list)
    duration_ms: float | None = None
    reused_count: int = 0

    def to_details(self, model: str | None) -> JudgeDetails:
        """Return the totals. `model` is "provider/model", or None if there is no judge."""
        provider, _, name = (model or "").partition("/")
        usage = sum_usage(self.succeeded, self.failed)
        attempts = len(self.succeeded) + len(self.failed)
        details: JudgeDetails = {
            "provider": provider or None,
            "model": name or None,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cost_usd": usage.cost_usd,
            "cost_source": usage.cost_source,
            "attempts": attempts,
            "agreement": None,
        }
        # Only if every attempt was reused: new cost must not be attributed to an earlier run.
        if attempts and self.reused_count == attempts:
            details["reused"] = True
        return details


def allocate_usage(attempt: JudgeAttempt, recipients: Sequence[tuple[JudgeUsage, bool]]) -> None:
    """Split `attempt` evenly among `recipients`, each paired with whether it got a value."""
    for (usage, has_succeeded), portion in zip(
        recipients, attempt.usage.split_evenly(len(recipients)), strict=True
    ):
        (usage.succeeded if has_succeeded else usage.failed).append(portion)
        usage.duration_ms = (usage.duration_ms or 0) + attempt.duration_ms / len(recipients)
        usage.reused_count += attempt.reused


class JudgeQuery[T](Protocol):
    """A query whose reply is a JSON object with one value for each name."""

    def build_prompt(self, names: Sequence[str]) -> Prompt: ...

    def parse_value(self, name: str, value: Any) -> T:
        """Validate `value` and return it as plain JSON. Raise InvalidReplyError if invalid."""


@dataclass(slots=True)
class QueryResult[T]:
    """The result of a query. Each requested name is in either `values` or `errors`."""

    values: dict[str, T] = field(default_factory=dict)
    errors: dict[str, EvaluationError] = field(default_factory=dict)
    attempts: list[JudgeAttempt] = field(default_factory=list)


class Judge:
    def __init__(self, settings: JudgeSettings | None, session: EvaluationSession) -> None:
        """Raise UnavailableError if the judge, its provider or its API key is missing."""
        if settings is None:
            raise UnavailableError(
                "provider_not_found",
                "No judge is configured. Set `judge: provider/model`, or a default judge.",
            )
        self.settings, self.session = settings, session
        self.client = session.get_model_client(settings.model)
        self.policy = session.get_retry_policy(retries=MODEL_RETRIES, timeout=MODEL_TIMEOUT_SECONDS)
        if settings.retries is not None:
            self.policy = replace(self.policy, retries=settings.retries)
        if settings.timeout_seconds is not None:
            self.policy = replace(self.policy, timeout=settings.timeout_seconds)

    async def request_values[T](
        self,
        query: JudgeQuery[T],
        names: Sequence[str],
        *,
        sample_key: tuple[str | int | None, ...],
    ) -> QueryResult[T]:
        """Call the judge, and retry for the `names` without a valid value. Raise only StopRunError.

        `sample_key`, such as the case and sample, distinguishes equal requests that must not share
        a cache entry.
        """
        execution = _QueryExecution(self, query, names, sample_key)
        callee = Callee("judge", self.settings.model)
        call_index = self.session.failure_monitor.start_call(callee)
        log_error = partial(self.session.log_error, f"Judge {self.settings.model}")
        attempts = await call_with_retries(execution.run_attempt, self.policy, log_error)
        result = execution.result
        error = attempts.error.error if attempts.error and not result.values else None
        self.session.failure_monitor.finish_call(callee, call_index, error)
        if attempts.error:
            result.errors = {
                name: execution.errors.get(name, attempts.error) for name in execution.pending_names
            }
        return result


class _QueryExecution[T]:
    """The state of one query across its attempts."""

    def __init__(
        self, judge: Judge, query: JudgeQuery[T], names: Sequence[str], sample_key: object
    ) -> None:
        self._judge, self._query = judge, query
        self._sample_id = int.from_bytes(hashlib.blake2b(repr(sample_key).encode()).digest()[:6])
        self.pending_names = list(names)
        self.errors: dict[str, CallError] = {}
        self.result: QueryResult[T] = QueryResult()

    async def run_attempt(self) -> None:
        cache = self._judge.session.call_cache
        self.errors = {}
        while self.pending_names:
            prompt = self._query.build_prompt(self.pending_names)
            request = self._build_request(prompt)
            digest = (
                ""
                if cache is None
                else self._judge.client.compute_cache_key(request, self._sample_id)
            )
            if cache is not None and (cached := await cache.get(digest)):
                usage, reused = Usage(**cached["usage"]), cached.get("reused", False)
                self._record_attempt(cached["values"], usage, cached["duration_ms"], reused)
                continue
            reply = await self._send_request(request)
            values = self._parse_values(reply, prompt.data)
            self._record_attempt(values, reply.usage, reply.latency_ms)
            if cache is not None and values:
                metrics = {"usage": asdict(reply.usage), "duration_ms": reply.latency_ms}
                await cache.put(digest, {"values": values, **metrics})
            if self.pending_names:
                error = self.errors[self.pending_names[0]].error
                raise CallError(
                    error["type"], error["message"], detail=truncate_text(reply.text, 2000)
                )

    def _build_request(self, prompt: Prompt) -> ChatRequest:
        return ChatRequest(
            messages=[
                {"role": "system", "content": prompt.instructions},
                {"role": "user", "content": to_content(prompt.data)},
            ],
            params=self._judge.settings.params,
            schema=prompt.schema,
            prefer_temperature_zero=True,
        )

    async def _send_request(self, request: ChatRequest) -> ChatReply:
        if references := list_images(request.messages[-1]["content"]):
            data_urls = await self._judge.session.load_images(references)
            request = replace(request, messages=insert_data_urls(request.messages, data_urls))
        started = perf_counter()
        try:
            return await self._judge.client.send_chat(request, timeout=self._judge.policy.timeout)
        except CallError as error:
            self._record_attempt({}, error.usage or Usage(), (perf_counter() - started) * 1000)
            raise

    def _parse_values(self, reply: ChatReply, data: str) -> dict[str, T]:
        """Return the valid values, and record an error for every other pending name."""
        if reply_error := _get_reply_error(reply, self._judge.settings):
            self.errors = dict.fromkeys(self.pending_names, reply_error)
            return {}
        raw_values = parse_reply(reply.text, set(self.pending_names), data)
        values = {}
        for name in self.pending_names:
            try:
                if name not in raw_values:
                    raise InvalidReplyError("it is missing, not JSON, or copied from the prompt")
                values[name] = self._query.parse_value(name, raw_values[name])
            except InvalidReplyError as error:
                message = f"The judge returned no valid verdict: {error}."
                self.errors[name] = CallError("invalid_response", message)
        return values

    def _record_attempt(
        self, values: dict[str, T], usage: Usage, duration_ms: float, reused: bool = False
    ) -> None:
        self.result.attempts.append(
            JudgeAttempt(self.pending_names, list(values), usage, duration_ms, reused)
        )
        self.result.values |= values
        self.pending_names = [name for name in self.pending_names if name not in values]


def _get_reply_error(reply: ChatReply, settings: JudgeSettings) -> CallError | None:
    """Return the error for a truncated, malformed or refused reply, even if it parses."""
    if reply.finish == "length":
        limit = get_output_limit(settings.params)
        return CallError(
            "truncated",
            f"The judge's reply was truncated at its token limit{f' of {limit}' if limit else ''}. "
            "Raise max_tokens in the judge's params.",
        )
    if reply.finish == "malformed":
        return CallError("invalid_response", "The judge's generation was malformed.")
    if reply.finish == "refused" or reply.refusal:
        return CallError("refused", "The judge refused to give a verdict.")
    return None
