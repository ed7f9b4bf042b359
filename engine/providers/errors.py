"""Classification of provider error responses into call errors and run stops."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from engine.core.answers import Finish
from engine.core.exceptions import CallError, ErrorType, StopRunError
from engine.core.text import format_quoted
from engine.core.usage import Usage
from engine.providers.routing import Route
from engine.runtime.http import parse_retry_after, parse_seconds
from engine.runtime.retries import MAX_WAIT_SECONDS

# The patterns are compiled on first use, because most runs have no errors.
_CODE_PATTERN = r"[A-Za-z][A-Za-z0-9_]{1,47}"
_CODE_FIELDS = ("error_code", "reason", "code", "status", "type", "quotaId")

_QUOTA_CODES = (
    r"insufficient_quota|credit_balance_exhausted|spend_limit_(exceeded|reached)|billing_error"
    r"|organization_usage_limit_exceeded|billing_hard_limit_reached"
)
_DAILY_QUOTA = r"PerDay|Daily"
_KEY_CODES = r"invalid_api_key|API_KEY_INVALID|authentication_error"
_MODEL_CODES = r"model_not_found|model_decommissioned|DeploymentNotFound|invalid_model"
_FILTER_CODES = (
    r"content_filter|content_policy_violation|ResponsibleAIPolicyViolation"
    r"|bio_policy|misalignment_policy_violation"
)
_MALFORMED_CODES = r"tool_use_failed|json_validate_failed|output_parse_failed"
# Message patterns for servers that send no code. They are matched at the start, because a message
# may go on to quote the prompt.
_QUOTA_MESSAGES = (
    r"your credit balance is too low|you have reached your .{0,40}usage limit"
    r"|your (newly created )?team .{0,60}(all available credits|spending limit|have any credits)"
    r"|(key|budget) limit exceeded|rate limit exceeded: free-models-per-day|too many tokens per day"
)
# "No endpoints found for MODEL" does not match: it means that the model is unknown.
_NO_ENDPOINT_MESSAGES = r"no endpoints (found|available) (that|matching)|no allowed providers"
_KEY_MESSAGES = r"(incorrect|invalid) api key|api key (not valid|expired)"
_MODEL_MESSAGES = (
    r"\S+ is not a valid model|model not found|invalid model name|unknown model"
    r"|(the )?model \S+ (does not exist|not found)|the provided model identifier is invalid"
)
_MALFORMED_MESSAGES = (
    r"error parsing tool call|failed to parse tool call|model produced invalid sequence"
)
_OUTPUT_LIMIT_MESSAGES = r"could not finish the message because max_tokens"
_ZERO_QUOTA = r"\blimit: 0(?![.\d]\d|\d)"
_MODERATION = r"moderation|flagged|guardrail|content.(policy|filter)|safety_check"
# OpenAI's `invalid_prompt` is a policy block. OpenRouter also uses the code for malformed messages.
_BLOCKED_PROMPT = r"\bflagged\b|for safety reasons"
_CONTEXT_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size|maximum (context|prompt) length"
    r"|prompt is too long|(exceeds?|longer than) the (available )?context"
    r"|input token count.{0,40}exceeds|input is too long"
)
_NO_ENDPOINT_CAUSES = {
    r"data policy|guardrail": "satisfies the account's data policy and guardrails",
    r"tool_choice": "supports this tool_choice",
    r"tool use": "supports tool use",
    r"image input": "supports image input",
}


def _iter_field_values(value: Any, field: str, depth: int = 0) -> Iterator[str]:
    """Yield every string under the key `field`, outermost first. Nesting varies by vendor."""
    if isinstance(value, dict):
        if isinstance(value.get(field), str):
            yield value[field][:200]
        value = list(value.values())
    if isinstance(value, list) and depth < 5:
        for item in value[:50]:
            yield from _iter_field_values(item, field, depth + 1)


def get_embedded_error(reply: Mapping[str, Any]) -> Any:
    """Return the error in the body of an HTTP 200 `reply`, or None."""
    if error := reply.get("error"):
        return error
    choices = reply.get("choices")
    return choices[0].get("error") if choices else None


def build_masked_excerpt(body: str, mask: Callable[[str], str]) -> str:
    """Mask `body` and then truncate it. Truncating first could expose part of a secret."""
    return mask(body)[:8000]


def format_error_code(code: Any, route: Route, mask: Callable[[str], str]) -> str:
    """Return " (code)" if `code` is a short identifier that overlaps no secret, else ""."""
    if not isinstance(code, str) or not re.fullmatch(_CODE_PATTERN, code) or mask(code) != code:
        return ""
    key, lowercase_code = (route.key or "").lower(), code.lower()
    overlaps_key = any(
        lowercase_code[start : start + 8] in key for start in range(len(lowercase_code) - 7)
    )
    return "" if overlaps_key else f" ({code})"


@dataclass(frozen=True)
class ProviderErrorResponse:
    """A provider's error response.

    `http_status` is the status received. `status` is the effective one, which differs for an error
    embedded in HTTP 200 and for a transient 402.
    """

    http_status: int
    status: int
    codes: list[str]
    message: str
    body: str
    retry_after_seconds: float | None
    should_retry: str | None
    usage: Usage | None
    # The model's output, if the provider rejected it and returned it in the error.
    failed_generation: str | None = None
    # The name of the budget that OpenRouter reports as exhausted.
    limit_source: str | None = None

    @classmethod
    def from_response(
        cls,
        http_status: int,
        headers: Mapping[str, str],
        body: str,
        error: Any,
        usage: Usage | None,
    ) -> ProviderErrorResponse:
        """Parse an error response. `error` is the decoded body, or the error embedded in it."""
        if isinstance(error, list) and error:
            error = error[0]
        inner_error = error.get("error") or error if isinstance(error, dict) else error
        fields = inner_error if isinstance(inner_error, dict) else {"message": inner_error or body}
        status = http_status
        if status == 200:
            code = str(fields.get("code"))
            status = int(code) if re.fullmatch(r"[45]\d\d", code) else 502
        retry_after_seconds = parse_retry_after(headers)
        if retry_after_seconds is None:
            retry_after_seconds = parse_seconds(
                next(_iter_field_values(fields, "retryDelay"), "").removesuffix("s")
            )
        codes = [code for field in _CODE_FIELDS for code in _iter_field_values(fields, field)]
        # AWS names the error in a header, as "Name:namespace".
        if aws_error_type := headers.get("x-amzn-ErrorType"):
            codes.insert(0, aws_error_type.partition(":")[0])
        limit_source = next(_iter_field_values(fields, "limit_source"), None)
        # This budget is released as the running requests finish.
        if status == 402 and limit_source == "openrouter_in_flight_budget":
            status = 429
        message = fields.get("message") or fields.get("Message") or fields.get("detail") or ""
        message = str(message)[:4000].lower()
        should_retry = headers.get("x-should-retry")
        generation = fields.get("failed_generation")
        generation = generation if isinstance(generation, str) else None
        return cls(
            http_status,
            status,
            codes,
            message,
            body,
            retry_after_seconds,
            should_retry,
            usage,
            generation,
            limit_source,
        )

    def _has_code(self, pattern: str) -> bool:
        return any(re.search(pattern, code) for code in self.codes)

    @property
    def finish(self) -> Finish | None:
        """The finish reason if the error is an outcome of the generation, otherwise None."""
        # A gateway may prefix the message, so search all of a 5xx. Only a 4xx can quote the prompt.
        match_message = re.search if self.status >= 500 else re.match
        is_malformed = self._has_code(_MALFORMED_CODES) or match_message(
            _MALFORMED_MESSAGES, self.message
        )
        if is_malformed or self.failed_generation is not None:
            return "malformed"
        # An error with a non-numeric code embedded in HTTP 200 has no status of its own.
        if self.status == 400 or self.http_status == 200:
            if self._has_code(_FILTER_CODES) or (
                self._has_code("^invalid_prompt$") and re.search(_BLOCKED_PROMPT, self.message)
            ):
                return "refused"
            if re.match(_OUTPUT_LIMIT_MESSAGES, self.message):
                return "length"
        return None

    @property
    def error_type(self) -> ErrorType:
        status, message = self.status, self.message
        if status >= 500 and self.http_status != 200:
            return "context_overflow" if re.search(_CONTEXT_OVERFLOW, message) else "http_error"
        if status == 402 or self._has_code(_QUOTA_CODES) or re.match(_QUOTA_MESSAGES, message):
            return "quota_spent"
        if status == 429:
            is_exhausted = self._has_code(_DAILY_QUOTA) or re.search(_ZERO_QUOTA, message)
            return "quota_spent" if is_exhausted else "rate_limited"
        if status == 403 and self.limit_source:
            return "quota_spent"
        if status == 404 and re.search(_NO_ENDPOINT_MESSAGES, message):
            return "no_endpoint"
        # This can name a guardrail that the caller is not allowed to use.
        if self._has_code("^AccessDeniedException$"):
            return "key_rejected"
        if status == 403 and re.search(_MODERATION, self.body[:4000].lower()):
            return "refused"
        if status == 404 or self._has_code(_MODEL_CODES) or re.match(_MODEL_MESSAGES, message):
            return "unknown_model"
        if status in (401, 403) or self._has_code(_KEY_CODES) or re.match(_KEY_MESSAGES, message):
            return "key_rejected"
        if re.search(_CONTEXT_OVERFLOW, message) or self._has_code(_CONTEXT_OVERFLOW):
            return "context_overflow"
        return "http_error"

    def is_rejection_matching(self, pattern: str) -> bool:
        """Return whether the request was rejected with a body that matches `pattern`."""
        is_rejection = self.status in (400, 422, 501) and self.error_type == "http_error"
        return is_rejection and re.search(pattern, self.body[:8000], re.IGNORECASE) is not None

    def to_exception(
        self, route: Route, params: Mapping[str, Any], mask: Callable[[str], str]
    ) -> CallError | StopRunError:
        """Build the exception. Its message has the status and code; the body goes in `detail`."""
        code = next(filter(None, (format_error_code(code, route, mask) for code in self.codes)), "")
        embedded_suffix = " with an error" if self.http_status == 200 else ""
        provider = format_quoted(route.provider)
        summary = (
            f"The provider {provider} answered HTTP {self.http_status}{embedded_suffix}{code}."
        )
        error_type, detail = self.error_type, build_masked_excerpt(self.body, mask)
        if hint := self._get_stop_hint(error_type, route):
            return StopRunError(error_type, f"{summary} {hint}", detail=detail)
        retry = error_type != "context_overflow" and (
            self.status in (408, 409, 424, 429) or self.status >= 500
        )
        retry = {"true": True, "false": False}.get(self.should_retry or "", retry)
        message = f"{summary} {self._get_call_hint(error_type, params)}".rstrip()
        return CallError(
            error_type,
            message,
            detail=detail,
            retry=retry,
            wait=self.retry_after_seconds,
            usage=self.usage,
        )

    def _get_stop_hint(self, error_type: ErrorType, route: Route) -> str | None:
        match error_type:
            case "key_rejected" if route.cloud or route.has_auth_header:
                return f"It rejected the credentials. {route.key_hint}"
            case "key_rejected":
                cause = "It rejected the API key." if route.key else "It requires an API key."
                return f"{cause} {route.key_hint}"
            case "quota_spent":
                return "Its quota or credit is exhausted."
            case "unknown_model":
                return f"It has no model {format_quoted(route.model)}, or its base URL is wrong."
            case "no_endpoint":
                causes = (
                    cause
                    for pattern, cause in _NO_ENDPOINT_CAUSES.items()
                    if re.search(pattern, self.message)
                )
                cause = next(causes, "supports the request's parameters and routing preferences")
                return f"It has no endpoint for {format_quoted(route.model)} that {cause}."
            case "rate_limited" if (
                self.retry_after_seconds and self.retry_after_seconds > MAX_WAIT_SECONDS
            ):
                return f"It requested a retry delay of {self.retry_after_seconds:,.0f} s."
        return None

    def _get_call_hint(self, error_type: ErrorType, params: Mapping[str, Any]) -> str:
        if error_type == "context_overflow":
            return "The prompt exceeds the model's context window. Shorten it, or raise that limit."
        if error_type == "refused":
            return "Its content moderation rejected the prompt."
        if 300 <= self.status < 400:
            return "Redirects are not followed. Set its base URL to the final URL."
        rejected_names = [
            name for name in params if self.is_rejection_matching(rf"\b{re.escape(name)}\b")
        ]
        return f"Check {format_quoted(rejected_names[0])} in params." if rejected_names else ""
