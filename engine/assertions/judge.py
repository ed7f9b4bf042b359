"""Assertions scored by a judge model, with one call per answer and sample."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar, Literal, Self

import orjson
from pydantic import Field, field_validator, model_validator

from engine.assertions.base import ExternalAssertion, convert_rating_to_score, create_evidence_error
from engine.context import AssertionContext, EvaluationSession
from engine.core.cases import CaseData
from engine.core.credentials import find_credentials
from engine.core.exceptions import (
    CallError,
    EvaluationError,
    InvalidValueError,
    Problem,
    UnavailableError,
)
from engine.core.limits import MAX_REVIEWERS, MAX_SAMPLES
from engine.core.results import Evaluation, Verdict, is_threshold_met
from engine.core.spec import Text, TextOrJson, Threshold
from engine.core.template import render_json
from engine.core.text import to_text, truncate_text
from engine.judges.prompts import RUBRIC_TEMPLATES, RubricTemplateName
from engine.providers.settings import JudgeSettings
lazy from engine.judges.client import Judge, JudgeUsage, allocate_usage
lazy from engine.judges.criteria import CriteriaQuery, Criterion, CriterionScore, Scale
lazy from engine.judges.parsers import QuoteLocator

_NO_EXPECTED_MESSAGE = "There is no expected answer to compare with. Set the case's `expected`."
NO_CONTEXT_MESSAGE = (
    "There is no context to check the answer against: the case or target must provide it."
)
_MAX_STORED_CHARS = 4000


class JudgeAssertion(ExternalAssertion):
    judge: JudgeSettings | None = Field(
        None, description="The judge model to use instead of the suite's."
    )
    reviewers: int = Field(
        1,
        ge=1,
        le=MAX_REVIEWERS,
        description="The number of reviewers for a result that is sent to review.",
    )

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        if self.judge and self.judge.params:
            for problem in find_credentials({"params": self.judge.params}):
                message = f"In judge.params: {problem.message}"
                yield Problem(message, code=problem.code, params=problem.params)

    def get_judge_settings(self, session: EvaluationSession) -> JudgeSettings | None:
        return self.judge or session.judge

    def get_judge_model(self, session: EvaluationSession) -> str | None:
        settings = self.get_judge_settings(session)
        return settings.model if settings else None

    def get_group_key(self, session: EvaluationSession) -> Hashable:
        if (judge := self.get_judge_settings(session)) is None:
            return self.method
        params = orjson.dumps(judge.params, option=orjson.OPT_SORT_KEYS)
        return self.method, judge.model, params, judge.retries, judge.timeout_seconds


class CriterionAssertion(JudgeAssertion):
    method = "judge"
    scale: ClassVar[Literal["rating", "score"]] = "rating"

    threshold: Threshold = Field(
        75, description="The lowest score that passes. A rating of 4 is 75."
    )
    samples: int = Field(
        1, ge=1, le=MAX_SAMPLES, description="The number of judge calls per answer."
    )

    def count_judge_calls(self) -> int:
        return self.samples

    @abstractmethod
    def build_criterion(self, context: AssertionContext) -> Criterion:
        """Build the criterion to send. Raise UnavailableError if its evidence is missing."""

    @classmethod
    async def evaluate_group(
        cls, group: Sequence[Self], context: AssertionContext, session: EvaluationSession
    ) -> list[Evaluation]:
        settings = group[0].get_judge_settings(session)
        states = {member.name or member.type: _SamplingState(member) for member in group}
        criteria: dict[str, Criterion] = {}
        for name, state in states.items():
            try:
                criteria[name] = state.assertion.build_criterion(context)
            except UnavailableError as error:
                state.failure = error
        try:
            judge = Judge(settings, session)
        except UnavailableError as error:
            for name in criteria:
                states[name].failure = error
        else:
            await _collect_samples(judge, CriteriaQuery(criteria, context), states, context)
        model, locator = settings.model if settings else None, QuoteLocator(context.output)
        return [_build_evaluation(state, model, locator) for state in states.values()]


class LlmJudge(CriterionAssertion):
    """A judge model rates the answer from 1 to 5 on your criteria."""

    type_name = "llm_judge"
    template_fields = ("criteria",)

    criteria: Text = Field(description="The criteria that the judge rates the answer on.")

    @field_validator("criteria")
    @classmethod
    def _validate_criteria(cls, value: str) -> str:
        if _is_blank_value(value):
            raise InvalidValueError("Must not be blank. Describe a good answer.", code="empty")
        return value

    def build_criterion(self, context: AssertionContext) -> Criterion:
        return Criterion(self.scale, self.criteria)


class _ReferenceAssertion(CriterionAssertion):
    """A criterion assertion that can compare the answer with an expected answer."""

    expected: TextOrJson = Field(
        None, description="The reference answer to use instead of the case's expected."
    )

    @property
    def requires_expected(self) -> bool:
        return True

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        yield from super().find_case_problems(case, variables)
        if self._is_expected_missing(case, self._render_expected_override(variables)):
            yield Problem(_NO_EXPECTED_MESSAGE, code="missing_expected")

    def _render_expected_override(self, variables: dict[str, Any]) -> str | None:
        return None if self.expected is None else to_text(render_json(self.expected, variables))

    def _is_expected_missing(self, case: CaseData, override: str | None) -> bool:
        return self.requires_expected and _is_blank_value(
            case.expected if override is None else override
        )

    def _resolve_expected_override(self, context: AssertionContext) -> str | None:
        override = self._render_expected_override(context.variables)
        if self._is_expected_missing(context.case, override):
            raise create_evidence_error(_NO_EXPECTED_MESSAGE)
        return override


class SemanticSimilarity(_ReferenceAssertion):
    """A judge model rates from 1 to 5 how close the answer is in meaning to the expected one."""

    type_name = "semantic_similarity"
    template_fields = ("expected",)

    def build_criterion(self, context: AssertionContext) -> Criterion:
        text = (
            "The answer means the same as the expected answer, however it is worded "
            "(5 the same, 4 minor differences, 3 partly, 2 barely, 1 unrelated or contrary)."
        )
        return Criterion(self.scale, text, self._resolve_expected_override(context))


class RubricJudge(_ReferenceAssertion):
    """A judge model scores the answer from 0 to 100, by your rubric or a built-in one."""

    type_name = "rubric_judge"
    template_fields = ("rubric", "expected", "context")
    scale = "score"

    threshold: Threshold = Field(80, description="The lowest score that passes.")
    rubric: Text | None = Field(None, description="The scoring instructions for the judge.")
    template: RubricTemplateName | None = Field(
        None, description="A built-in rubric, as an alternative to `rubric`."
    )
    context: TextOrJson = Field(
        None, description="The context to use instead of the case's or the target's."
    )

    @model_validator(mode="after")
    def _validate_rubric_source(self) -> Self:
        if _is_blank_value(self.rubric) == (self.template is None):
            raise InvalidValueError(
                f"Set either `rubric` or `template` ({', '.join(RUBRIC_TEMPLATES)}).",
                code="exactly_one_required",
            )
        return self

    @property
    def requires_expected(self) -> bool:
        return self.template == "correctness"

    def build_criterion(self, context: AssertionContext) -> Criterion:
        context_override = None
        if self.context is not None:
            chunks = self.context if isinstance(self.context, list) else [self.context]
            context_override = [to_text(chunk) for chunk in render_json(chunks, context.variables)]
        if self.template == "faithfulness":
            texts = (
                [passage.text for passage in context.passages]
                if context_override is None
                else context_override
            )
            if all(map(_is_blank_value, texts)):
                raise create_evidence_error(NO_CONTEXT_MESSAGE)
        text = RUBRIC_TEMPLATES[self.template] if self.template else self.rubric
        return Criterion(
            self.scale, text or "", self._resolve_expected_override(context), context_override
        )


def _is_blank_value(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _aggregate_samples(
    samples: Sequence[CriterionScore], *, scale: Scale, threshold: float, locator: QuoteLocator
) -> tuple[Verdict, float | None]:
    """Return the combined verdict, and the agreement ratio if there are several `samples`."""
    if len(samples) == 1:
        return _build_sample_verdict(samples[0], scale, locator), None
    scores = [_to_score(sample, scale) for sample in samples]
    # Samples vote with their rating, or pass/fail on the 0-100 scale: 91 and 92 agree.
    verdicts = [
        sample["value"] if scale == "rating" else sample["value"] >= threshold for sample in samples
    ]
    votes = Counter(verdicts)
    majority = min(votes, key=lambda verdict: (-votes[verdict], verdict))
    majority_index = verdicts.index(majority)
    verdict = _build_sample_verdict(samples[majority_index], scale, locator)
    mean = sum(scores) / len(scores)
    verdict.passed = verdict.score >= threshold and is_threshold_met(mean, threshold)
    verdict.score = mean
    labels = [vote if scale == "rating" else "pass" if vote else "fail" for vote in verdicts]
    verdict.details |= {
        "verdict": labels[majority_index],
        "verdicts": labels,
        "values": scores,
    }
    return verdict, votes[majority] / len(samples)


def _to_score(sample: CriterionScore, scale: Scale) -> float:
    return convert_rating_to_score(sample["value"]) if scale == "rating" else sample["value"]


def _build_sample_verdict(sample: CriterionScore, scale: Scale, locator: QuoteLocator) -> Verdict:
    span = locator.locate_quote(sample["quote"])
    details: dict[str, Any] = {"rating": sample["value"]} if scale == "rating" else {}
    details["quote"] = truncate_text(sample["quote"], _MAX_STORED_CHARS)
    details["quote_verified"] = span is not None
    details["quote_start"], details["quote_end"] = span or (None, None)
    return Verdict(
        _to_score(sample, scale), truncate_text(sample["reason"], _MAX_STORED_CHARS), details
    )


# Not a dataclass, which would evaluate its annotations and so trigger the lazy imports.
class _SamplingState:
    def __init__(self, assertion: CriterionAssertion) -> None:
        self.assertion, self.usage = assertion, JudgeUsage()
        self.scores: list[CriterionScore] = []
        self.failure: EvaluationError | None = None

    @property
    def is_pending(self) -> bool:
        # One failed sample leaves the assertion unscored, so further samples would waste cost.
        return self.failure is None and len(self.scores) < self.assertion.samples


async def _collect_samples(
    judge: Judge, query: CriteriaQuery, states: dict[str, _SamplingState], context: AssertionContext
) -> None:
    sample = 0
    while names := [name for name, state in states.items() if state.is_pending]:
        sample_key = (context.case.id, context.turn, context.sample, sample)
        result = await judge.request_values(query, names, sample_key=sample_key)
        for attempt in result.attempts:
            allocate_usage(
                attempt,
                [
                    (states[name].usage, name in attempt.answered_names)
                    for name in attempt.requested_names
                ],
            )
        for name, score in result.values.items():
            states[name].scores.append(score)
        for name, failure in result.errors.items():
            states[name].failure = failure
        sample += 1


def _build_evaluation(
    state: _SamplingState, model: str | None, locator: QuoteLocator
) -> Evaluation:
    assertion, failure = state.assertion, state.failure
    details = state.usage.to_details(model)
    if assertion.samples > 1:
        details["samples"], details["completed_samples"] = assertion.samples, len(state.scores)
        if isinstance(failure, CallError):
            progress_message = f"{len(state.scores)} of {assertion.samples} samples finished."
            failure = CallError(failure.error["type"], f"{failure} {progress_message}")
    if failure:
        return Evaluation(failure, state.usage.duration_ms, details)
    verdict, details["agreement"] = _aggregate_samples(
        state.scores, scale=assertion.scale, threshold=assertion.threshold, locator=locator
    )
    return Evaluation(verdict, state.usage.duration_ms, details)
