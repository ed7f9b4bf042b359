"""Request and response schemas for runs and their results, comparisons and reviews."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal
from uuid import UUID

from pydantic import Field, RootModel, model_validator

from accounts.models import User
from api.serializers.base import (
    CaseResultJson,
    FailureJson,
    Page,
    PageQuery,
    ResponseModel,
    RuleResultJson,
    SummaryJson,
)
from api.serializers.policies import PolicyResult
from engine.core.exceptions import InvalidInputError, Problem
from engine.core.limits import MAX_CASES, MAX_SAMPLES
from engine.core.results import Status
from engine.core.settings import Options
from engine.core.spec import Name, Ratio, Score, Spec, Text
from policies.gate import Verdict, get_exit_code
from policies.rules import RuleStatus
from review.visibility import BlindReviewFilter
from runs.models import GateRecord, PinnedBaseline, Run
from runs.preflight.drafts import RecordedOutput
from runs.preflight.estimates import Estimate
from runs.preflight.overrides import RunOverrides
from runs.reports.formats import FORMATS
from runs.reports.report import Report
from runs.results.summary import build_assertion_rows
from runs.selectors.filters import FLAGS, SORT_ORDERS, STATUS_FILTERS, CaseFilter, filter_by_status

RunState = Literal["queued", "running", "completed", "stopped", "cancelled"]
_METADATA_PREFIX = "metadata."
_MAX_RETRY_CASES = 10_000


class RunFacts(ResponseModel):
    id: str
    suite: str
    suite_id: UUID
    state: RunState
    partial: bool
    target: str
    branch: str | None
    commit: str | None
    labels: dict[str, str]
    case_count: int
    created_by: str | None
    created_at: datetime
    finished_at: datetime | None


class ListedRun(RunFacts):
    status: RuleStatus | None = Field(
        description="The gate. `unavailable` until the run is complete. Null for a blind reviewer."
    )
    pass_rate: float | None = Field(description="Null while the run is active.")
    score: float | None


class GateResult(ResponseModel):
    status: RuleStatus
    passed: bool
    verdict: Verdict | None
    quality_policy: PolicyResult | None
    guards: list[RuleResultJson]


class RunDetail(RunFacts):
    results_hidden: bool = Field(
        description="True for a blind reviewer. The gate, `exit_code` and `summary` are then null."
    )
    status: RuleStatus | None
    passed: bool | None
    verdict: Verdict | None
    quality_policy: PolicyResult | None
    guards: list[RuleResultJson] | None
    active: bool = Field(description="Poll until this is false.")
    exit_code: int | None = Field(description="That of `evalworks gate`. Null while active.")
    finished_cases: int
    stop_reason: FailureJson
    prompt_version: int | None
    regraded_from: str | None
    pinned: bool
    options: Options
    summary: SummaryJson | None


def serialize_run_row(run: Run, *, is_hidden: bool) -> dict[str, Any]:
    summary = {} if run.is_active or is_hidden else run.summary
    metrics = {name: summary.get(name) for name in ("pass_rate", "score")}
    return _serialize_run_fields(run) | metrics | ({"status": None} if is_hidden else {})


def serialize_run_detail(user: User, run: Run) -> dict[str, Any]:
    report, is_hidden = Report(run), BlindReviewFilter(user).should_hide_run(run)
    results = {
        **report.gate,
        "exit_code": None if run.is_active else get_exit_code(report.gate),
        "summary": report.summary | {"assertions": build_assertion_rows(report.aggregate)},
    }
    return {
        **_serialize_run_fields(run),
        **(dict.fromkeys(results) if is_hidden else results),
        "results_hidden": is_hidden,
        "active": run.is_active,
        "finished_cases": run.case_count - len(filter_by_status(run, report.aggregate, "not_run")),
        "stop_reason": run.stop_reason,
        "prompt_version": run.prompt_version.number if run.prompt_version else None,
        "regraded_from": run.regraded_from or None,
        "pinned": PinnedBaseline.objects.filter(run=run).exists(),
        "options": run.options,
    }


def _serialize_run_fields(run: Run) -> dict[str, Any]:
    return {
        "id": run.key,
        "suite": run.suite.name,
        "suite_id": run.suite_id,
        "state": run.state,
        "status": run.status,
        "partial": run.partial,
        "target": run.target,
        "branch": run.branch or None,
        "commit": run.commit or None,
        "labels": run.labels,
        "case_count": run.case_count,
        "created_by": run.created_by.username if run.created_by else None,
        "created_at": run.created_at,
        "finished_at": run.finished_at,
    }


class RunChoices(RunOverrides):
    """Omitted fields take the suite's settings."""

    suite: Name = Field(description="The suite's ID or name.")

    def to_overrides(self) -> RunOverrides:
        return RunOverrides(**{name: getattr(self, name) for name in RunOverrides.model_fields})


class NewRun(RunChoices):
    """Omitted fields take the suite's settings."""

    outputs: list[RecordedOutput] | None = Field(
        None, min_length=1, description="Score these instead of calling the target."
    )


class RunQuery(PageQuery):
    suite: Name | None = Field(None, description="The suite's ID or name.")
    status: RuleStatus | None = None
    state: RunState | None = None
    branch: Text = ""


class RunEstimate(ResponseModel):
    estimate: Estimate
    sampled: int = Field(description="The number of cases sampled for the estimate.")
    partial: bool
    cautions: list[str]
    obstacles: list[str] = Field(description="Errors that would prevent the run from starting.")


class GateEntry(GateResult):
    cause: str
    actor: str | None
    created_at: datetime


def serialize_gate_record(record: GateRecord) -> dict[str, Any]:
    actor = record.actor.username if record.actor else None
    return {"cause": record.cause, "actor": actor, "created_at": record.created_at, **record.gate}


class Against(Spec):
    base: Name | None = Field(None, description="By default, the pinned or the previous full run.")


class SetAside(ResponseModel):
    added: int
    removed: int
    changed: int = Field(description="Cases whose input or expected answer changed.")
    undecided: int


class ScoreChange(ResponseModel):
    paired: int
    difference: float | None = Field(description="Run minus base.")
    interval: list[float] | None = Field(description="The 95% confidence interval: [low, high].")
    p_value: float | None


class CorrectedChange(ScoreChange):
    adjusted_p_value: float | None = Field(description="Holm-corrected within its list.")
    significant: bool


class AssertionChange(CorrectedChange):
    name: str


class GroupChange(CorrectedChange):
    key: str
    value: str
    cases: int
    regressed: int
    improved: int


class TotalChange(ResponseModel):
    base: float | None
    run: float | None
    difference: float | None


class SetupDifference(ResponseModel):
    what: str
    base: str | None
    run: str | None


class RunComparison(ScoreChange):
    """`difference` is the change in pass rate, and `p_value` is from McNemar's exact test."""

    base: str
    run: str
    conclusion: Literal["worse", "better", "unclear"]
    sentence: str
    regressed: int
    improved: int
    cases_needed: int | None
    set_aside: SetAside
    score: ScoreChange
    assertions: list[AssertionChange]
    groups: list[GroupChange]
    totals: dict[str, TotalChange]
    differences: list[SetupDifference]
    regressed_cases: list[str]
    improved_cases: list[str]


class RemoteCaller(ResponseModel):
    file: str
    fingerprint: str


class RemoteRun(ResponseModel):
    id: str
    suite: str
    target: str
    state: str
    stop_message: str | None
    cases: int
    statuses: dict[str, int] = Field(description="The number of cases with each status.")
    retried_cases: int = Field(description="The number of retried cases.")
    spent_usd: float
    options: dict[str, Any]
    awaited: str | None = Field(description="A description of what the gate is waiting for.")
    caller: RemoteCaller | None = Field(description="Set while the client has answers to submit.")
    warnings: list[str] = Field(description="Only in the response that starts the run.")


class SentImages(Spec):
    images: list[str] = Field([], max_length=500, description="Images to store, as data URLs.")
    digests: list[Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = Field(
        [], max_length=500, description="The SHA-256 digests of images to look up."
    )


class MissingImages(ResponseModel):
    missing: list[str] = Field(description="The `digests` that are not stored.")


class RemoteReceipt(ResponseModel):
    state: str
    spent_usd: float


class UnansweredQuery(Spec):
    start: int = Field(0, ge=0, le=MAX_CASES, description="The `next` of the previous page.")


class UnansweredCase(ResponseModel):
    position: int
    id: str
    samples: list[int]


class UnansweredPage(ResponseModel):
    cases: list[UnansweredCase]
    next: int | None


def _build_enum_field(choices: Iterable[str], **field_options: Any) -> Any:
    return Field(json_schema_extra={"enum": [*choices]}, **field_options)


class ResultQuery(PageQuery):
    status: Text = _build_enum_field(STATUS_FILTERS, default="")
    flag: Text = _build_enum_field(FLAGS, default="")
    assertion: Text = Field("", description="Cases where this assertion failed or is unscored.")
    assertion_type: Text = Field("", description="As `assertion`, for any assertion of this type.")
    regressed: Text = Field(
        "", description="Cases that the no_regression rule with this ID counts."
    )
    agreement_below: Ratio | None = Field(
        None, description="Cases where a judge's self-agreement is below this ratio."
    )
    metadata: list[Text] = Field(
        [], description="KEY=VALUE. `metadata.KEY=VALUE`, as on the run's page, works too."
    )
    q: Text = Field("", description="Text in the ID, the input or an answer.")
    order: Text = _build_enum_field(("suite", *SORT_ORDERS), default="suite")

    @model_validator(mode="before")
    @classmethod
    def _collect_metadata_parameters(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        pairs = [
            f"{name.removeprefix(_METADATA_PREFIX)}={parameters.pop(name)}"
            for name in list(parameters)
            if name.startswith(_METADATA_PREFIX)
        ]
        return parameters | {"metadata": [*parameters.get("metadata", ()), *pairs]}

    def to_case_filter(self) -> CaseFilter:
        keys = {pair.partition("=")[0] for pair in self.metadata if "=" in pair}
        if len(keys) < len(self.metadata):
            message = "Must be KEY=VALUE, with each key at most once."
            raise InvalidInputError([Problem(message, ("metadata",), code="invalid_filter")])
        parameters = self.model_dump(exclude_none=True, exclude={"metadata"})
        parameters |= dict((_METADATA_PREFIX + pair).split("=", 1) for pair in self.metadata)
        case_filter = CaseFilter.from_query(
            {name: str(value) for name, value in parameters.items()}
        )
        if problems := case_filter.find_problems():
            raise InvalidInputError(problems)
        return case_filter


class ListedResult(ResponseModel):
    id: str
    status: Status | Literal["not_run"]
    score: float | None
    unscored_assertions: int = Field(description="The number of results that `score` excludes.")
    flaky: bool
    cost_usd: float | None
    latency_ms: float | None
    ttft_ms: float | None
    input_preview: str
    output_preview: str | None
    reasons: list[str] = Field(description="Why it did not pass, the definite causes first.")


class ResultPage(Page[ListedResult]):
    count: int = Field(description="The number of matching cases on all pages.")


class WholeResult(RootModel[CaseResultJson]):
    pass


class ExportQuery(Spec):
    format: Text = _build_enum_field(FORMATS, default="json", alias="as")


class AnswerChoice(Spec):
    case: Name
    sample: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] | None = Field(
        None, description="Required if the case has several answers."
    )
    answer: int | None = Field(
        None, description="The answer ID from the queue. Returns 409 if a retry replaced it."
    )


class NewReview(AnswerChoice):
    assertion: Text
    rating: int = Field(ge=1, le=5, strict=True)
    rationale: Text
    labels: list[Text] = Field([], description="Labels that the assertion defines.")
    correction: Text = Field("", description="What the answer should have been.")
    settle: bool = Field(
        False,
        description="Resolve a disagreement. Editors only; implied if they rated the item.",
    )


class NewOverride(AnswerChoice):
    """An `assertion` with a `score`, or a `finding` to dismiss."""

    assertion: Text = ""
    score: Score | None = None
    finding: Annotated[int, Field(ge=0)] | None = Field(
        None, description="Its index, from 0, among the answer's findings."
    )
    rationale: Text


class Question(ResponseModel):
    case: str
    sample: int
    answer: int
    assertion: str | None
    finding: str | None
    reason: str = Field(description="Why it was queued for human review.")


class QueuedQuestion(Question):
    split: bool = Field(description="Its ratings disagree, so an editor must `settle` it.")


class ReviewEntry(Question):
    id: int
    answer_replaced: bool
    state: Literal["open", "split", "done", "dropped"]
    reviewer: str
    kind: Literal["rating", "settlement", "override"]
    rating: int | None
    score: float
    passed: bool
    rationale: str
    labels: list[str]
    correction: str | None
    created_at: datetime
    withdrawn_at: datetime | None
    withdrawn_by: str | None


class GivenReview(ReviewEntry):
    run_status: RuleStatus | None = Field(
        description="The run's gate status after this review. Null for a blind reviewer."
    )


class RegressionCase(ResponseModel):
    id: str


class Resumption(Spec):
    options: Options = Field(default_factory=Options, description="The options to change.")

    def get_option_changes(self) -> dict[str, Any]:
        return self.options.model_dump(exclude_unset=True)


class Repetition(Resumption):
    cases: list[Name] = Field([], max_length=_MAX_RETRY_CASES, description="Case IDs.")
    errors: bool = Field(False, description="Retry every case with a target or evaluator error.")


class Regrading(Spec):
    judge: Name | None = Field(None, description="The judge, as provider/model.")
