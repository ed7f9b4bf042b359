"""Request and response schemas for policies. `evalworks policy` uses them, so no DRF import."""

from typing import Annotated, Any, Literal

from pydantic import Field

from api.serializers.base import (
    ErrorProblem,
    PolicyJson,
    ResponseModel,
    RuleResultJson,
    Versioned,
    serialize_version,
)
from engine.core.spec import Spec, Text
from policies.models import PolicyVersion
from policies.rules import RuleStatus


class PolicyDraft(Spec):
    definition: PolicyJson


class NewPolicy(PolicyDraft):
    note: Text = Field("", description="What changed, and why.")
    based_on: Annotated[int, Field(ge=0)] | None = Field(
        None, description="The expected active version, or 0 for none. A mismatch returns 409."
    )


class PolicyCheck(ResponseModel):
    valid: bool
    problems: list[ErrorProblem]


class PolicyResult(ResponseModel):
    schema_version: Any
    policy_id: str | None
    policy_version: int | None
    status: Literal["passed", "failed", "unavailable", "invalid"]
    passed: bool
    rules: list[RuleResultJson]
    definition: PolicyJson = None
    errors: list[str] = Field([], description="Only when the status is `invalid`.")


class BacktestedRun(ResponseModel):
    run: str
    status: RuleStatus = Field(description="The run's current gate status.")
    would_be: RuleStatus = Field(description="The gate status under the definition, with guards.")


class Backtest(ResponseModel):
    results: list[BacktestedRun]


class Policy(Versioned):
    definition: PolicyJson


def serialize_policy(version: PolicyVersion) -> dict[str, Any]:
    return serialize_version(version) | {"definition": version.definition}
