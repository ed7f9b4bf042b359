"""The grading definition of a suite and its cases, in a form shared by runs and saved reports."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import orjson

from engine.assertions import parse_assertion
from engine.assertions.base import ExternalAssertion
from engine.core.cases import is_metadata_match
from engine.core.credentials import mask_plan, mask_settings
from engine.core.results import Result
from engine.plan import BoundAssertion, Plan, Rubric

# Every other plan field affects grading, so a new field is compared by default.
_NON_GRADING_FIELDS = ("providers", "target", "review")
# The assertion options that are copied to its results.
_RESULT_OPTIONS = ("type", "threshold", "weight", "required", "turn")


def get_grading(plan: Mapping[str, Any]) -> dict[str, Any]:
    """Return the assertions and settings of a stored `plan`, without URLs or credentials."""
    return mask_plan({key: value for key, value in plan.items() if key not in _NON_GRADING_FIELDS})


def get_case_grading(case: Mapping[str, Any]) -> dict[str, Any]:
    """Return the grading settings that a stored `case` adds to its plan's. Usually empty."""
    grading = {key: case[key] for key in ("assertions", "minimum_score") if key in case}
    if "turns" in case and any(turn.get("assertions") for turn in case["turns"]):
        turns = (turn.get("assertions", ()) for turn in case["turns"])
        grading["turn_assertions"] = [list(map(mask_settings, assertions)) for assertions in turns]
    return grading and mask_plan(grading)


class CaseDefinition(NamedTuple):
    position: int
    key: str
    digest: str
    metadata: dict[str, Any]
    grading: dict[str, Any]
    # For a report without `grading`, one answer's results substitute for the assertions.
    results: list[Result] | None = None

    @classmethod
    def parse(cls, position: int, key: str, digest: str, body: str) -> Self:
        case = orjson.loads(body)
        return cls(position, key, digest, case.get("metadata") or {}, get_case_grading(case))


@dataclass(frozen=True, eq=False)
class AssertionDefinition:
    name: str
    when: dict[str, Any]
    # All other fields, and the turn number.
    options: dict[str, Any]
    uses_suite_judge: bool = False

    @classmethod
    def from_bound_assertion(cls, bound_assertion: BoundAssertion) -> Self:
        assertion = bound_assertion.assertion
        options = assertion.model_dump(mode="json", exclude={"name", "when"}) | {
            "turn": bound_assertion.turn
        }
        uses_suite_judge = "judge" in options and options["judge"] is None
        uses_suite_judge &= (
            isinstance(assertion, ExternalAssertion) and assertion.count_judge_calls() > 0
        )
        return cls(assertion.name or assertion.type, assertion.when, options, uses_suite_judge)

    @classmethod
    def from_result(cls, result: Mapping[str, Any]) -> Self:
        return cls(result["name"], {}, {key: result.get(key) for key in _RESULT_OPTIONS})

    def keep_result_options(self) -> AssertionDefinition:
        return self.from_result(self.options | {"name": self.name})


class SuiteDefinition:
    """A suite's `grading`, as returned by `get_grading`.

    For an older report without `grading`, `is_complete` is False and only the detectors are known.
    """

    def __init__(self, grading: dict[str, Any], *, live: bool, is_complete: bool = True) -> None:
        self.grading, self.live, self.is_complete = grading, live, is_complete
        self._parse_case_assertions_cached = lru_cache(256)(self._parse_case_assertions)

    @classmethod
    def from_plan(cls, plan: Mapping[str, Any]) -> Self:
        return cls(get_grading(plan), live=plan["target"] is not None)

    @cached_property
    def plan(self) -> Plan:
        """The parsed `grading`, with defaults for fields that older versions did not store."""
        return Plan.model_validate(self.grading)

    def get_minimum_score(self, case: CaseDefinition) -> float | None:
        minimum_score: float | None = case.grading.get("minimum_score", self.plan.minimum_score)
        return minimum_score

    def get_assertions(self, case: CaseDefinition) -> tuple[AssertionDefinition, ...] | None:
        """Return the assertions that apply to `case`, or None if they are unknown."""
        if not self.is_complete:
            results = case.results
            return None if results is None else tuple(map(AssertionDefinition.from_result, results))
        assertions = self._shared_assertions
        if case.grading:
            assertions += self._parse_case_assertions_cached(orjson.dumps(case.grading))
        return tuple(
            assertion
            for assertion in assertions
            if not assertion.when or is_metadata_match(case.metadata, assertion.when)
        )

    @cached_property
    def _rubric(self) -> Rubric:
        return Rubric(self.plan.assertions)

    @cached_property
    def _shared_assertions(self) -> tuple[AssertionDefinition, ...]:
        return tuple(map(AssertionDefinition.from_bound_assertion, self._rubric.shared))

    def _parse_case_assertions(self, case_grading: bytes) -> tuple[AssertionDefinition, ...]:
        grading = orjson.loads(case_grading)
        parts: Iterable[tuple[int | None, list[Any]]] = (
            (None, grading.get("assertions", [])),
            *enumerate(grading.get("turn_assertions", []), 1),
        )
        bound_assertions = [
            BoundAssertion(parse_assertion(raw), turn) for turn, part in parts for raw in part
        ]
        return tuple(
            map(
                AssertionDefinition.from_bound_assertion,
                self._rubric.assign_case_names(bound_assertions),
            )
        )
