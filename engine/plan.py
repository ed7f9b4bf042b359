"""A run's pinned suite settings (all but cases and policy), its cases and its session."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from engine.assertions import AnyAssertion
from engine.assertions.base import Assertion
from engine.context import EvaluationSession, ImageLoader
from engine.core.answers import Answer
from engine.core.cases import CaseData, TurnData, is_metadata_match
from engine.core.credentials import find_plan_credentials
from engine.core.exceptions import CallError, Problem
from engine.core.settings import Options, ReviewSettings, Sampling
from engine.core.spec import Name, Spec, Threshold
from engine.core.think_blocks import ReasoningSeparator
from engine.detectors.scanner import Detectors, DetectorSettings
from engine.providers.settings import JudgeSettings, Providers
from engine.runtime.session import CallCache
from engine.spans import ReportedTrace
from engine.targets import AnyTarget, fetch_target_answer
from engine.targets.base import build_recorded_answer
from engine.targets.model import ModelTarget
lazy from engine.providers.client import ProviderLimiter


class Turn(TurnData):
    assertions: list[AnyAssertion] = Field([], description="Assertions on the reply to this turn.")


class Case(CaseData):
    turns: list[Turn] | None = Field(
        None,
        min_length=1,
        max_length=100,
        description="A conversation, with one call to the target per turn.",
    )
    assertions: list[AnyAssertion] | None = Field(
        None, description="Assertions that apply in addition to the suite's."
    )
    trace: ReportedTrace | None = Field(None, description="The trace of the recorded answer.")


class Plan(Spec):
    providers: Providers = Field({}, description="Model providers, by a name that you choose.")
    target: AnyTarget | None = Field(
        None, description="The application under test. If omitted, recorded outputs are scored."
    )
    strip_reasoning: bool = Field(
        False, description="Exclude a leading <think> block from scoring. Model targets always do."
    )
    judge: JudgeSettings | None = Field(
        None, description="The default model of LLM-judged assertions."
    )
    assertions: list[AnyAssertion] = Field(
        [], description="The rubric: assertions that apply to every case."
    )
    minimum_score: Threshold | None = Field(None, description="An answer below this score fails.")
    sampling: Sampling = Field(default_factory=Sampling, description="Repeated answers per case.")
    detectors: DetectorSettings = Field(
        default_factory=DetectorSettings, description="The safety detectors that scan every answer."
    )
    actions: list[Name] | None = Field(
        None, description="The tools that can support a claim of a completed action. Default: any."
    )
    review: ReviewSettings = Field(
        default_factory=ReviewSettings,
        description="Which automatic results go to the review queue.",
    )

    def find_credentials(self) -> list[Problem]:
        """Return credential problems. Not a validator, as a stored plan with one must load."""
        return find_plan_credentials(self.model_dump(mode="json", exclude_defaults=True))

    def create_reasoning_separator(self) -> ReasoningSeparator | None:
        """Return a separator, or None if answers are scored with their reasoning."""
        if isinstance(self.target, ModelTarget):
            return ReasoningSeparator(self.target.model)
        return ReasoningSeparator() if self.strip_reasoning else None


class PlanSession(EvaluationSession):
    """The session of an executor that runs `plan`.

    Each of `keys` is sent to the URL that the plan has for its provider name, so pass only keys
    that were registered for that URL.
    """

    def __init__(
        self,
        plan: Plan,
        options: Options,
        *,
        suite_directory: Path | None = None,
        keys: Mapping[str, str] = {},
        log: Callable[[str], None] | None = None,
        verbose: bool = False,
        limiter: ProviderLimiter | None = None,
        call_cache: CallCache | None = None,
        spent_usd: float = 0,
        image_loader: ImageLoader | None = None,
    ) -> None:
        super().__init__(
            options,
            suite_directory=suite_directory,
            log=log,
            verbose=verbose,
            call_cache=call_cache,
            spent_usd=spent_usd,
        )
        self.plan, self.keys, self.limiter = plan, keys, limiter
        self.image_loader = image_loader
        self.providers, self.judge = plan.providers, plan.judge
        self.detectors = Detectors(plan.detectors, plan.actions)
        self.reasoning_separator = plan.create_reasoning_separator()
        for key in keys.values():
            self.register_secret(key)

    async def fetch_answer(self, case: Case) -> Answer:
        """Return one sample of `case`, from the target or recorded. Raise only StopRunError."""
        if self.plan.target is None:
            return self.split_reasoning(build_recorded_answer(case))
        if case.list_images():
            try:
                case = await self.load_case_images(case)
            except CallError as error:
                return Answer(None, "error", error=error.error)
        return await fetch_target_answer(self.plan.target, case, self)


class BoundAssertion(NamedTuple):
    """An assertion with a resolved `name` and its 1-based `turn`, if any."""

    assertion: Assertion
    turn: int | None = None


class Rubric:
    def __init__(self, assertions: Sequence[Assertion]) -> None:
        # Assign names before applying `when`, so that a name means one assertion in every case.
        self.shared = _assign_names(
            [BoundAssertion(assertion) for assertion in assertions], reserved=[]
        )
        self._is_conditional = any(assertion.when for assertion in assertions)

    def bind_assertions(self, case: Case) -> list[BoundAssertion]:
        case_assertions = [BoundAssertion(assertion) for assertion in case.assertions or ()]
        for number, turn in enumerate(case.turns or (), 1):
            case_assertions += [BoundAssertion(assertion, number) for assertion in turn.assertions]
        if not case_assertions and not self._is_conditional:
            return self.shared
        bound_assertions = self.shared + self.assign_case_names(case_assertions)
        return [
            bound
            for bound in bound_assertions
            if is_metadata_match(case.metadata or {}, bound.assertion.when)
        ]

    def assign_case_names(self, case_assertions: list[BoundAssertion]) -> list[BoundAssertion]:
        """Assign names to the assertions of one case and its turns."""
        return _assign_names(case_assertions, reserved=self.shared)


def _assign_names(
    bound_assertions: list[BoundAssertion], *, reserved: list[BoundAssertion]
) -> list[BoundAssertion]:
    """Assign each unnamed assertion its type as a name: `regex`, then `regex_2`."""
    used_names = {bound.assertion.name for bound in (*reserved, *bound_assertions)}
    type_counts: Counter[str] = Counter()
    named = []
    for assertion, turn in bound_assertions:
        name = assertion.name
        if name is None:
            name = assertion.type
            while name in used_names:
                type_counts[assertion.type] += 1
                name = f"{assertion.type}_{type_counts[assertion.type] + 1}"
            used_names.add(name)
            assertion = assertion.model_copy(update={"name": name})
        named.append(BoundAssertion(assertion, turn))
    return named
