"""Request and response schemas for suites and their assertions, prompts and cases."""

from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from django.core.files.uploadedfile import UploadedFile
from pydantic import Field, InstanceOf, Json, RootModel, SkipValidation, WithJsonSchema

from api.serializers.base import (
    AssertionJson,
    CaseJson,
    PageQuery,
    PolicyJson,
    ResponseModel,
    Versioned,
    serialize_version,
)
from engine.core.settings import ReviewSettings, Sampling
from engine.core.spec import Name, Score, Spec, Text
from engine.detectors.scanner import DetectorSettings
from engine.providers.settings import JudgeSettings
from engine.targets.model import ModelTarget
from suites.files.writers import EXPORT_FORMATS
from suites.models import PromptVersion, Suite
from suites.services.suites import NewPrompt, get_current_prompt
from suites.services.uploads import ImportMode, ImportResult

_MODE_DESCRIPTION = "`update` merges the given fields into cases by ID, and adds new IDs."


class RegisteredChoice(Spec):
    registered: Name = Field(description="The name of a target that an admin registered.")


class FileChoice(Spec):
    """The URL or Python function from the suite's file. It can be kept, but not set."""

    from_file: Literal[True]


class SuiteSettings(Spec):
    """Omitted fields are unchanged, and null clears a setting."""

    name: Name | None = None
    description: Text | None = None
    target: SkipValidation[ModelTarget | RegisteredChoice | FileChoice | None] = Field(
        None, description="If null, recorded outputs are scored."
    )
    judge: SkipValidation[JudgeSettings | str | None] = None
    minimum_score: Score | None = None
    sampling: SkipValidation[Sampling | None] = None
    detectors: SkipValidation[DetectorSettings | None] = None
    actions: list[Name] | None = None
    strip_reasoning: bool | None = None
    review: SkipValidation[ReviewSettings | None] = None


class NewSuite(SuiteSettings):
    """Creation is atomic: everything is stored, or nothing."""

    name: Name
    assertions: list[AssertionJson] = Field([], description="The rubric: applies to every case.")
    cases: list[CaseJson] = []
    policy: PolicyJson = Field(None, description="Becomes version 1.")


class SuiteChanges(SuiteSettings):
    """Omitted fields are unchanged, and null clears a setting."""

    archived: bool | None = None
    follow_file: bool = Field(
        False, description="Let the next run of a suite file with this name overwrite the suite."
    )


class ListedSuite(ResponseModel):
    id: UUID
    name: str
    description: str
    case_count: int
    archived: bool
    created_at: datetime


class SuiteDetail(ListedSuite):
    target: SkipValidation[ModelTarget | RegisteredChoice | FileChoice | None]
    judge: SkipValidation[JudgeSettings | None]
    minimum_score: float | None
    sampling: SkipValidation[Sampling | None]
    detectors: SkipValidation[DetectorSettings | None]
    actions: list[str] | None
    strip_reasoning: bool | None
    review: SkipValidation[ReviewSettings | None]
    assertions: list[AssertionJson]
    follows_file: bool
    policy_version: int | None
    standing_run: str | None = Field(description="The latest completed run of all cases.")
    pinned_run: str | None


class SuiteReadiness(ResponseModel):
    ready: bool
    problems: list[str]
    warnings: list[str]


class SuiteQuery(PageQuery):
    name: Text | None = Field(None, description="Filter by a substring of the name.")
    archived: bool = False


def serialize_suite_row(suite: Suite) -> dict[str, Any]:
    return {
        "id": suite.pk,
        "name": suite.name,
        "description": suite.description,
        "case_count": suite.case_set.count,
        "archived": suite.archived_at is not None,
        "created_at": suite.created_at,
    }


class AssertionBody(RootModel[AssertionJson]):
    pass


class NamedAssertion(ResponseModel):
    name: str = Field(description="Its name in results, policies and API paths.")
    definition: AssertionJson


class SuiteCase(RootModel[CaseJson]):
    pass


class CaseQuery(PageQuery):
    q: Text = Field("", description="Filter by text that the case contains.")


class ManyCases(Spec):
    cases: list[CaseJson] = Field(min_length=1)
    mode: ImportMode = Field("append", description=_MODE_DESCRIPTION)


class ImportedCases(ResponseModel):
    added: int
    updated: int
    removed: int
    warnings: list[str]

    @classmethod
    def from_result(cls, imported: ImportResult) -> ImportedCases:
        return cls(**vars(imported) | {"warnings": [*map(str, imported.warnings)]})


class CaseUpload(Spec):
    file: Annotated[
        InstanceOf[UploadedFile],  # type: ignore[type-arg]
        WithJsonSchema({"type": "string", "format": "binary"}),
    ] = Field(description="CSV, TSV, XLSX, JSON or JSONL, detected from the file extension.")
    mode: ImportMode = Field("append", description=_MODE_DESCRIPTION)
    mapping: Annotated[Json[dict[Text, Text]] | None, WithJsonSchema({"type": "string"})] = Field(
        None, description='Maps columns to fields, as JSON: {"Question": "input"}.'
    )
    sheet: Text | None = Field(None, description="The worksheet that contains the cases.")


class CaseFileQuery(Spec):
    format: Text = Field("jsonl", alias="as", json_schema_extra={"enum": [*EXPORT_FORMATS]})


class PromptBody(NewPrompt):
    use: bool = Field(True, description="Whether it becomes the suite's active prompt.")


class Prompt(Versioned):
    prompt: str
    system: str | None
    in_use: bool


def serialize_prompt(suite: Suite, version: PromptVersion) -> Prompt:
    is_in_use = get_current_prompt(suite) == {"prompt": version.prompt, "system": version.system}
    return Prompt(
        **serialize_version(version),
        prompt=version.prompt,
        system=version.system or None,
        in_use=is_in_use,
    )
