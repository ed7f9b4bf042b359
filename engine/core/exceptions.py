"""Evaluation errors and input errors.

Evaluation error messages contain no provider text, so they are safe to store.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from enum import IntEnum
from typing import Any, Literal

from typing_extensions import TypedDict

from engine.core.text import format_path
from engine.core.usage import Usage

FieldPath = tuple[str | int, ...]
ErrorType = Literal[
    "unsupported_metric",
    "provider_not_found",
    "missing_key",
    "missing_evidence",
    "missing_output",
    "not_allowed",
    "timeout",
    "connection_failed",
    "rate_limited",
    "http_error",
    "context_overflow",
    "invalid_response",
    "reported_error",
    "truncated",
    "refused",
    "too_large",
    "exception",
    "key_rejected",
    "sign_in_failed",
    "quota_spent",
    "unknown_model",
    "no_endpoint",
    "repeated_failure",
    "cost_limit",
    "storage_failed",
    "process_died",
    "being_deleted",
]


class Error(TypedDict):
    type: ErrorType
    message: str


class EvaluationError(Exception):
    """An answer or a score could not be produced.

    `detail` may contain provider or exception text. It is shown in the terminal and never stored.
    """

    def __init__(self, type: ErrorType, message: str, *, detail: str = "") -> None:
        super().__init__(message)
        self.error: Error = {"type": type, "message": message}
        self.detail = detail


class UnavailableError(EvaluationError):
    """An evaluator could not be resolved, or its required evidence is missing."""


class CallError(EvaluationError):
    """One attempt started and failed. `usage` is the usage that it reported regardless."""

    def __init__(
        self,
        type: ErrorType,
        message: str,
        *,
        detail: str = "",
        retry: bool = True,
        wait: float | None = None,
        usage: Usage | None = None,
    ) -> None:
        super().__init__(type, message, detail=detail)
        self.retry, self.wait, self.usage = retry, wait, usage


class StopRunError(EvaluationError):
    """Every further call would fail the same way, so the run stops. It can be resumed."""


class InvalidValueError(ValueError):
    """A parser or a pydantic validator rejected a value. Its `Problem` has this `code`."""

    def __init__(self, message: str, /, code: str = "invalid", **params: Any) -> None:
        super().__init__(message)
        self.code, self.params = code, params


@dataclass(frozen=True)
class Problem:
    """One error in a user's input, with its location.

    Logic and tests read `code` and `params`. Only users read `message`.
    """

    message: str
    path: FieldPath = ()
    file: str | None = None
    line: int | None = None
    case: str | None = None
    _: KW_ONLY
    code: str = "invalid"
    params: Mapping[str, Any] = dataclasses.field(default=frozendict(), compare=False)

    @classmethod
    def from_error(cls, error: Exception, path: FieldPath = ()) -> Problem:
        if isinstance(error, InvalidValueError):
            return cls(str(error), path, code=error.code, params=error.params)
        if isinstance(error, EvaluationError):
            return cls(str(error), path, code=error.error["type"])
        return cls(str(error), path)

    @property
    def field(self) -> str:
        return format_path(self.path) if self.path else ""

    def __str__(self) -> str:
        location = ":".join(str(part) for part in (self.file, self.line) if part)
        case = f'case "{self.case}"' if self.case else ""
        return ": ".join(filter(None, (location, case, self.field, self.message)))


class ExitCode(IntEnum):
    """The exit codes of every command."""

    PASSED = 0
    FAILED = 1
    USAGE_ERROR = 2
    # Nothing failed, but evidence is missing or the command could not finish.
    UNAVAILABLE = 3


class ApplicationError(Exception):
    """A request was rejected, and nothing was run or stored.

    The API responds with the class's `http_status`, and a command exits with its `exit_code`.
    """

    http_status = 400
    exit_code = ExitCode.USAGE_ERROR
    default_code = "invalid"

    def __init__(self, problems: str | Iterable[Problem], *, code: str = "", **params: Any) -> None:
        """Take `problems`, or the message, `code` and `params` of a single problem."""
        if isinstance(problems, str):
            problems = [Problem(problems, code=code or self.default_code, params=params)]
        self.problems: Sequence[Problem] = list(problems)
        super().__init__("\n".join(map(str, self.problems)))

    @property
    def code(self) -> str:
        """The code of the first problem."""
        return self.problems[0].code


class InvalidInputError(ApplicationError):
    """A file, form or argument is invalid."""


class NotFoundError(ApplicationError):
    """The object that the request addresses does not exist."""

    http_status = 404
    default_code = "not_found"


class ConflictError(ApplicationError):
    """The request is valid, but the current state does not allow it."""

    http_status = 409
    default_code = "conflict"


class StaleEtagError(ConflictError):
    """The object changed after the caller read it."""

    default_code = "stale_etag"


@contextmanager
def add_path_prefix(*prefix: str | int) -> Iterator[None]:
    """Add `prefix` to the path of each raised problem that is not located in another file."""
    try:
        yield
    except ApplicationError as error:
        error.problems = [
            problem if problem.file else dataclasses.replace(problem, path=(*prefix, *problem.path))
            for problem in error.problems
        ]
        error.args = ("\n".join(map(str, error.problems)),)
        raise
