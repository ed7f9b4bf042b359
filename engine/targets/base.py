"""Base classes of targets, and recorded answers for suites with no target."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from typing import Any, ClassVar

import orjson
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from engine.context import EvaluationSession
from engine.core.answers import Answer, Context, Message, Trace, to_passages
from engine.core.cases import CaseData
from engine.core.exceptions import CallError, Problem, StopRunError
from engine.core.limits import MAX_FIELD_CHARS
from engine.core.settings import Sampling
from engine.core.spec import Amount, Name, Spec, to_problems
from engine.core.template import iter_placeholders
from engine.core.text import is_blank, sanitize_text, to_text
from engine.core.usage import Usage
from engine.runtime.retries import RetryPolicy
from engine.spans import ReportedTrace
from engine.targets.tool_loop import Step


@dataclass(slots=True)
class TargetRequest:
    """One call to a target: a whole case, or the conversation turn that follows `replies`."""

    case: CaseData
    replies: Sequence[Answer] = ()
    session_id: str | None = None
    # The completed steps of this reply's tool loop. They persist across attempts.
    steps: list[Step] = field(default_factory=list)

    def get_variables(self) -> dict[str, Any]:
        return self.case.get_variables(len(self.replies))

    def get_input(self) -> Any:
        """Return the current input. For a case that has only `vars`, return all of them."""
        case = self.case
        if case.turns:
            return case.turns[len(self.replies)].user
        if case.messages:
            return case.messages[-1]["content"]
        return case.vars if case.input is None else case.input

    def get_messages(self) -> list[Message]:
        """Return the messages so far, ending with the user's message."""
        return self.case.build_transcript(self.replies)


class Target(Spec):
    # Whether the target may keep conversation state, so that one turn cannot be retried alone.
    is_stateful: ClassVar[bool] = True

    @abstractmethod
    def get_label(self) -> str:
        """Return a short name that contains no secret."""

    def get_templates(self) -> list[Any]:
        """Return the fields in which `{{name}}` is replaced."""
        return []

    def get_required_variables(self) -> set[str]:
        """Return the variables that every case must define."""
        return set(iter_placeholders(self.get_templates()))

    def find_case_problems(self, case: CaseData) -> Iterator[Problem]:
        """Yield the reasons why `case` cannot be sent, other than a missing variable."""
        return iter(())

    @abstractmethod
    async def prepare_session(self, session: EvaluationSession) -> None:
        """Raise InvalidInputError if no call could succeed. Make no call."""

    @abstractmethod
    def compute_digest(self, case: CaseData, sample: int, session: EvaluationSession) -> str | None:
        """Return a hash shared by requests with interchangeable answers. None disables reuse."""

    @abstractmethod
    def get_retry_policy(self, session: EvaluationSession) -> RetryPolicy: ...

    def open_conversation(
        self, session_id: str, session: EvaluationSession
    ) -> AbstractAsyncContextManager[None]:
        """Return a context manager that spans one attempt at a conversation."""
        return nullcontext()

    @abstractmethod
    async def fetch_reply(
        self, request: TargetRequest, session: EvaluationSession, timeout: float | None
    ) -> Answer:
        """Make one attempt. Raise CallError or StopRunError."""


def build_recorded_answer(case: CaseData) -> Answer:
    if case.output is None:
        message = "The case has no recorded output, and the suite has no target."
        return Answer(None, "error", error={"type": "missing_output", "message": message})
    trace, latency = case.trace, case.latency_ms
    if latency is None and trace:
        # Tracing libraries write 0 for a call that they did not time.
        latency = trace.total_latency_ms or None
    usage = _build_reported_usage(case.cost_usd, trace)
    answer = Answer(to_text(case.output), latency_ms=latency, usage=usage, trace=trace)
    if case.output_context is not None:
        answer.context = case.output_context
    # Passages with ids record what was retrieved, which a `retrieved` assertion reads.
    elif case.context is not None and all(passage.id for passage in to_passages(case.context)):
        answer.context = case.context
    return answer


def _build_reported_usage(cost_usd: float | None, trace: Trace | None) -> Usage:
    """Return `cost_usd`, or else the cost in `trace`. A cost with no source is estimated."""
    if (
        trace
        and trace.estimated_cost_usd is not None
        and cost_usd in (None, trace.estimated_cost_usd)
    ):
        return Usage(
            cost_usd=trace.estimated_cost_usd, cost_source=trace.cost_source or "estimated"
        )
    return Usage() if cost_usd is None else Usage(cost_usd=cost_usd, cost_source="estimated")


def find_recorded_case_problems(case: CaseData) -> Iterator[Problem]:
    """Yield the reasons why a suite with no target cannot score `case`."""
    if case.turns:
        yield Problem(
            "A conversation needs a target to reply to each turn. Add a target, or record the "
            "history as messages and the last reply as output.",
            ("turns",),
            case=case.id,
            code="target_required",
        )


def find_recorded_sampling_problems(sampling: Sampling) -> Iterator[Problem]:
    """Yield the reasons why a suite with no target cannot use `sampling`."""
    if sampling.samples > 1:
        yield Problem(
            "A recorded output is one sample. Add a target, or remove sampling.",
            ("sampling", "samples"),
            code="target_required",
        )


@dataclass
class _ReplyExtras:
    __pydantic_config__ = ConfigDict(extra="ignore", allow_inf_nan=False)

    trace: ReportedTrace | None = None
    context: Context | None = None
    cost_usd: Amount | None = None


@cache
def _get_extras_adapter() -> TypeAdapter[_ReplyExtras]:
    return TypeAdapter(_ReplyExtras)


def get_reported_error(reply: Any) -> Any:
    """Return the reply's `error`, or `errors` as in GraphQL and JSON:API."""
    return reply.get("error") or reply.get("errors") if isinstance(reply, dict) else None


class ApplicationTarget(Target):
    default_timeout: ClassVar[float | None]
    malformed_reply_hint: ClassVar[str] = ""

    timeout_seconds: float | None = Field(
        None, gt=0, le=86_400, description="The timeout of each attempt, in seconds."
    )
    retries: int = Field(
        0,
        ge=0,
        le=20,
        description="Retries after a failed call. Default: 0, as a call may have side effects.",
    )
    version: Name | None = Field(
        None, description="The application's version. Answers are reused only within one version."
    )

    def get_retry_policy(self, session: EvaluationSession) -> RetryPolicy:
        timeout = self.timeout_seconds or self.default_timeout
        return session.get_retry_policy(retries=self.retries, timeout=timeout)

    def compute_digest(self, case: CaseData, sample: int, session: EvaluationSession) -> str | None:
        if self.version is None:
            return None
        settings = self.model_dump(mode="json", exclude={"timeout_seconds", "retries"})
        key_parts = [settings, case.id, self.get_request_inputs(case, session), sample]
        if session.reasoning_separator:
            # The stored output then has no reasoning, which another suite would score.
            key_parts.append("strip_reasoning")
        return sha256(orjson.dumps(key_parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]

    def get_request_inputs(self, case: CaseData, session: EvaluationSession) -> Any:
        """Return what an answer can depend on, other than the target settings and the case ID."""
        return case.to_function_argument()

    def stop_on_malformed_reply(
        self, expected: str, session: EvaluationSession, detail: str = ""
    ) -> StopRunError:
        """Stop the session and return the error.

        Retries and other cases would fail the same way.
        """
        message = f"The target's reply is malformed. {expected} {self.malformed_reply_hint}"
        error = StopRunError("invalid_response", message.rstrip(), detail=detail)
        session.stop_run(error)
        return error

    def parse_answer(self, reply: Any, latency_ms: float, session: EvaluationSession) -> Answer:
        output = reply.get("output") if isinstance(reply, dict) else None
        if (reported_error := get_reported_error(reply)) and output is None:
            output = ""
        if not isinstance(output, str):
            expected = (
                'Expected an object with "output" as text, and optionally "trace" and "context".'
            )
            raise self.stop_on_malformed_reply(expected, session, repr(reply)[:2000])
        try:
            extras = _get_extras_adapter().validate_python(reply)
        except ValidationError as error:
            fields = ", ".join(problem.field for problem in to_problems(error)[:3])
            expected = f"Expected {fields} as docs/targets.md describes."
            raise self.stop_on_malformed_reply(expected, session, str(error)) from None
        usage = _build_reported_usage(extras.cost_usd, extras.trace)
        session.record_cost(usage)
        if reported_error and is_blank(output):
            message = "The target replied with an error and no answer."
            raise CallError("reported_error", message, detail=to_text(reported_error), usage=usage)
        if len(output) > MAX_FIELD_CHARS:
            message = "The answer is over the limit of 4 MB."
            raise CallError("too_large", message, retry=False, usage=usage)
        answer = Answer(sanitize_text(output), latency_ms=latency_ms, usage=usage)
        answer.trace, answer.context = extras.trace, extras.context
        return answer
