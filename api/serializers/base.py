"""Shared schemas: the base response, errors, pages and versions. Must not import DRF."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from engine.core.exceptions import Problem
from engine.core.spec import Spec
from engine.core.text import sanitize_text
from suites.models import Version

COMPONENT_PREFIX = "#/components/schemas/"
# Pydantic rejects a `$ref` that it did not create, so shared references use this key until
# `normalize_document` converts them.
SHARED_REF_KEY = "x-shared"
REPORT_REF = {"$ref": f"{COMPONENT_PREFIX}Report"}


def _build_shared_ref(name: str) -> WithJsonSchema:
    return WithJsonSchema({SHARED_REF_KEY: name})


# Not validated here: the service that receives the value validates it, with its own messages.
AssertionJson = Annotated[dict[str, Any], _build_shared_ref("Assertion")]
CaseJson = Annotated[dict[str, Any], _build_shared_ref("Case")]
PolicyJson = Annotated[Any, _build_shared_ref("PolicyDefinition")]
FailureJson = Annotated[Any, _build_shared_ref("Failure")]
RuleResultJson = Annotated[Any, _build_shared_ref("RuleResult")]
ResultJson = Annotated[Any, _build_shared_ref("AssertionResult")]
FindingJson = Annotated[Any, _build_shared_ref("Finding")]
CaseResultJson = Annotated[Any, _build_shared_ref("CaseResult")]
SummaryJson = Annotated[Any, _build_shared_ref("Summary")]
ERROR_CODES = {
    400: "invalid",
    401: "unauthenticated",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    412: "stale",
    413: "too_large",
    415: "unsupported_media_type",
    429: "rate_limited",
}


class ResponseModel(BaseModel):
    model_config = ConfigDict(from_attributes=True, defer_build=True)


class ErrorProblem(ResponseModel):
    field: str | None = Field(description="Such as `cases[2].vars`. Null for the whole request.")
    code: str = Field(description="The kind of problem, such as `not_found`. More may be added.")
    message: str
    line: int | None = Field(description="The line number in an uploaded file.")
    case: str | None = Field(description="The ID of the case that has the problem.")


class ErrorDetail(ResponseModel):
    code: str = Field(description=f"One of: {', '.join(ERROR_CODES.values())}, server_error.")
    message: str = Field(description="All problems, one per line.")
    problems: list[ErrorProblem]


class ErrorReply(ResponseModel):
    error: ErrorDetail


def serialize_problem(problem: Problem) -> dict[str, Any]:
    return {
        "field": sanitize_text(problem.field) or None,
        "code": problem.code,
        "message": sanitize_text(problem.message),
        "line": problem.line,
        "case": problem.case,
    }


def serialize_error(status: int, problems: Sequence[Problem]) -> dict[str, Any]:
    return {
        "error": {
            "code": ERROR_CODES.get(status, "invalid" if status < 500 else "server_error"),
            "message": sanitize_text("\n".join(map(str, problems))),
            "problems": [serialize_problem(problem) for problem in problems],
        }
    }


class PageQuery(Spec):
    """Pagination parameters. An endpoint adds its filters in a subclass."""

    cursor: str | None = Field(
        None, pattern=r"^[0-9]{1,18}$", description="The `next_cursor` of the previous page."
    )
    limit: int = Field(50, ge=1, le=500, description="The maximum number of items.")

    @property
    def cursor_key(self) -> int | None:
        return None if self.cursor is None else int(self.cursor)


class Page[T](ResponseModel):
    results: list[T]
    next: str | None = Field(description="The URL of the next page. Null on the last page.")
    next_cursor: str | None

    @classmethod
    def model_parametrized_name(cls, params: tuple[Any, ...]) -> str:
        return f"{params[0].__name__}Page"


class Versioned(ResponseModel):
    id: UUID
    version: int
    author: str | None
    note: str
    created_at: datetime


def serialize_version(version: Version) -> dict[str, Any]:
    return {
        "id": version.pk,
        "version": version.number,
        "author": version.author.username if version.author else None,
        "note": version.note,
        "created_at": version.created_at,
    }
