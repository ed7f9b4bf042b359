"""Request and response schemas for providers, targets and evaluator settings."""

from dataclasses import asdict
from typing import Any

from pydantic import Field, create_model

from accounts.permissions import Role
from api.serializers.base import AssertionJson, FailureJson, FindingJson, ResponseModel, ResultJson
from engine.core.spec import Name, Spec, Text
from engine.plan import Case
from engine.providers.settings import Provider
from engine.targets.http import HttpTarget
from engine.targets.response_proposals import Alternative
from runs.models import EvaluatorSettings
from runs.plans import find_judge_error
from runs.preflight.probes import (
    CASE_FIELDS,
    DEFAULT_TEST_INPUT,
    ConnectionTestResult,
    ProbeCall,
    ReplyExcerpt,
)
from suites.credentials import mask_provider, mask_target
from suites.models import RegisteredProvider, RegisteredTarget

_PROBE_CASE_FIELDS: dict[str, Any] = {
    name: (field.annotation, field)
    for name, field in Case.model_fields.items()
    if name in CASE_FIELDS
}
TrialCase: Any = create_model("TrialCase", __base__=Spec, **_PROBE_CASE_FIELDS)


class NewTrial(Spec):
    assertion: AssertionJson
    case: TrialCase = Field(description="The answer to check is its `output`.")


class TrialResult(ResponseModel):
    result: ResultJson
    findings: list[FindingJson]


class DefaultsChanges(Spec):
    """Omitted fields are unchanged."""

    judge: Name | None = Field(None, description="provider/model, or null for none.")
    pii: bool | None = None
    false_confirmation: bool | None = None


class EvaluatorDefaults(ResponseModel):
    judge: str | None
    judge_problem: FailureJson = Field(description="Why the server cannot call the judge, or null.")
    pii: bool
    false_confirmation: bool


def serialize_evaluator_defaults(settings: EvaluatorSettings) -> EvaluatorDefaults:
    return EvaluatorDefaults(
        judge=settings.judge or None,
        judge_problem=find_judge_error(judge=settings.judge) if settings.judge else None,
        pii=settings.pii,
        false_confirmation=settings.false_confirmation,
    )


class Identity(ResponseModel):
    name: str
    role: Role
    version: str


class ProviderChanges(Provider):
    key: Text | None = Field(
        None,
        description="Stored encrypted. Null removes it, as does a change of `base_url`.",
        json_schema_extra={"writeOnly": True},
    )


class NewProvider(ProviderChanges):
    name: Name


class ProviderEntry(Provider):
    """Literal values in `headers` are masked. Send a mask back to keep the stored value."""

    name: str
    has_key: bool = Field(description="Whether a key is stored.")


class NewTarget(Spec):
    name: Name
    settings: HttpTarget


class TargetEntry(ResponseModel):
    name: str
    settings: dict[str, Any] = Field(
        description="Possible credentials are masked. Send a mask back to keep the stored value."
    )


class ModelTest(Spec):
    model: Name


class TargetTest(Spec):
    question: Text = DEFAULT_TEST_INPUT


class ConnectionResult(ResponseModel):
    problem: str | None = Field(description="Null if the settings work as they are.")
    code: str | None = Field(description="The kind of `problem`, or null.")
    latency_ms: float | None
    cost_usd: float | None
    output: str | None = Field(description="The answer that was read.")
    context: list[dict[str, Any]] | None = Field(description="Each has `text` and `id`.")
    tool_calls: list[dict[str, Any]] | None = Field(description="Each has `name` and `arguments`.")


class TargetConnectionResult(ConnectionResult):
    """`problem` is that of the stored settings. The answer is read with `changes` applied."""

    changes: dict[str, Any] = Field(
        description="Proposed settings. To adopt them, merge them into the target's and PUT it."
    )
    alternatives: list[Alternative] = Field(description="Other readings of an ambiguous reply.")
    notes: list[str]
    calls: list[ProbeCall]
    reply: ReplyExcerpt | None


class Choosable(ResponseModel):
    providers: list[str]
    targets: list[str]


def serialize_connection_result(result: ConnectionTestResult) -> dict[str, Any]:
    answer = result.answer
    return {
        "problem": result.problem,
        "code": result.error and result.error.code,
        "latency_ms": answer and answer.latency_ms,
        "cost_usd": answer and answer.usage.cost_usd,
        "output": answer and answer.output,
        "context": result.passages and [asdict(passage) for passage in result.passages],
        "tool_calls": result.tool_calls,
    }


def serialize_target_connection_result(result: ConnectionTestResult) -> TargetConnectionResult:
    return TargetConnectionResult(
        **serialize_connection_result(result),
        changes=result.changes,
        alternatives=result.alternatives,
        notes=result.notes,
        calls=result.calls,
        reply=result.reply,
    )


def serialize_provider(entry: RegisteredProvider) -> dict[str, Any]:
    settings = mask_provider(entry.name, entry.settings)
    return {"name": entry.name, **settings, "has_key": bool(entry.encrypted_key)}


def serialize_target(entry: RegisteredTarget) -> TargetEntry:
    return TargetEntry(name=entry.name, settings=mask_target(entry.settings))
