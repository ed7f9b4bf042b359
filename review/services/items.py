"""Builds the review items for an answer, each with the reason for its review."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from engine.assertions.base import Assertion
from engine.core.results import Finding, Result, Scoring, get_automatic_scoring
from engine.core.template import iter_placeholders, render_template
from engine.judges.prompts import RUBRIC_TEMPLATES
from engine.plan import BoundAssertion, Plan, Rubric
from review.models import Item
from review.schemas import JudgeResult
from review.selectors import GradedAnswer, compute_digest, get_finding_key
from runs.models import Run

Reason, Priority = Item.Reason, Item.Priority

# These fields affect who scores an answer or how the score counts, but not the criteria.
_NON_CRITERIA_FIELDS = {
    *("weight", "required", "when", "threshold"),
    *("judge", "samples", "reviewers", "labels"),
}
_ITEM_DEFAULTS = dict.fromkeys(field.attname for field in Item._meta.fields) | {
    **{"assertion": "", "finding": "", "required_rating_count": 1},
    **dict.fromkeys(("has_disagreement", "replaced", "stale", "is_duplicate", "reopened"), False),
}


def _is_judged(scoring: Scoring) -> bool:
    return scoring["score"] is not None and "attempts" in scoring["evaluator"]


def get_criteria_template(assertion: Assertion) -> str:
    """Return the unrendered criteria of `assertion`, or the help text of a type that has none."""
    template = RUBRIC_TEMPLATES.get(getattr(assertion, "template", None))  # type: ignore[arg-type]
    criteria = (
        getattr(assertion, "criteria", None) or getattr(assertion, "rubric", None) or template
    )
    if isinstance(criteria, str):
        return criteria
    has_help_text = hasattr(assertion, "type_name") and assertion.method != "human"
    return (inspect.getdoc(assertion) or "") if has_help_text else ""


def render_criteria(assertion: Assertion, graded: GradedAnswer, result: Result) -> str:
    text = get_criteria_template(assertion)
    variables = graded.case.get_variables(result.get("turn", 0) - 1)
    return (
        render_template(text, variables)
        if variables.keys() >= set(iter_placeholders(text))
        else text
    )


class ItemFactory:
    """Builds unsaved review items for a run."""

    def __init__(self, run: Run) -> None:
        self._run, self._plan = run, Plan.model_validate(run.plan)
        self._rubric, self._settings = Rubric(self._plan.assertions), self._plan.review
        self._shared_assertions = _group_by_name(
            bound_assertion
            for bound_assertion in self._rubric.shared
            if not bound_assertion.assertion.when
        )
        # A one-entry cache: the position and the assertions of the most recent case.
        self._last_case_assertions: tuple[int, dict[str | None, Assertion]] = -1, {}
        self._versions: dict[str, tuple[Assertion, str]] = {}

    def get_assertion(self, graded: GradedAnswer, name: str) -> Assertion:
        if shared := self._shared_assertions.get(name):
            return shared
        if self._last_case_assertions[0] != graded.position:
            self._last_case_assertions = (
                graded.position,
                _group_by_name(self._rubric.bind_assertions(graded.case)),
            )
        return self._last_case_assertions[1][name]

    def iter_queue_items(self, graded: GradedAnswer) -> Iterator[Item]:
        """Yield the items of `graded` that belong in the queue."""
        for result in graded.grade.results:
            if self._determine_reason(graded, get_automatic_scoring(result)) != Reason.CHOSEN:
                yield self.build_result_item(graded, result)
        if self._settings.critical_findings:
            for finding in graded.grade.findings:
                if finding["severity"] == "critical":
                    yield self.build_finding_item(graded, finding)

    def build_result_item(self, graded: GradedAnswer, result: Result) -> Item:
        scoring = get_automatic_scoring(result)
        assertion = self.get_assertion(graded, result["name"])
        is_human = assertion.method == "human"
        reason = Reason.HUMAN if is_human else self._determine_reason(graded, scoring)
        blocks_gate = reason == Reason.UNSCORED or (
            is_human and self._can_decide_status(graded, result)
        )
        version = self._get_criteria_version(result["name"], assertion)
        return self._build_item(
            graded,
            reason,
            (version, result.get("turn")),
            assertion=result["name"],
            priority=Priority.REQUIRED if blocks_gate else Priority.OPTIONAL,
            required_rating_count=1 if reason == Reason.CHOSEN else get_reviewer_count(assertion),
            threshold=result["threshold"],
            audit_probability=self._settings.audit if reason == Reason.AUDIT else None,
            judge_result=_build_judge_result(scoring, assertion, version),
        )

    def build_finding_item(self, graded: GradedAnswer, finding: Finding) -> Item:
        is_queued = self._settings.critical_findings and finding["severity"] == "critical"
        return self._build_item(
            graded,
            Reason.FINDING if is_queued else Reason.CHOSEN,
            get_finding_key(finding),
            finding=get_finding_key(finding),
            priority=Priority.CRITICAL_FINDING if is_queued else Priority.OPTIONAL,
            threshold=100,
        )

    def _build_item(
        self, graded: GradedAnswer, reason: Item.Reason, subject_key: Any, **fields: Any
    ) -> Item:
        values = _ITEM_DEFAULTS | {
            "run_id": self._run.pk,
            "position": graded.position,
            "sample": graded.sample,
            "answer_id": graded.id,
            "fingerprint": compute_digest((self._run.suite_id, graded.digest, subject_key)),
            "reason": reason.value,
            "state": (Item.State.DROPPED if reason == Reason.CHOSEN else Item.State.OPEN).value,
            **fields,
        }
        # Positional arguments construct a model several times faster than keyword arguments.
        return Item(*values.values())  # type: ignore[misc]

    def _determine_reason(self, graded: GradedAnswer, scoring: Scoring) -> Item.Reason:
        evaluator = scoring["evaluator"]
        if evaluator["status"] == "pending":
            return Reason.HUMAN
        if evaluator["status"] == "unavailable":
            return Reason.UNSCORED
        if not _is_judged(scoring):
            return Reason.CHOSEN
        # Check the audit first: excluding low-agreement answers would bias its sample.
        if self._is_audited(graded):
            return Reason.AUDIT
        agreement = evaluator.get("agreement")
        has_low_agreement = agreement is not None and agreement < self._settings.agreement_below
        return Reason.DISAGREEMENT if has_low_agreement else Reason.CHOSEN

    def _is_audited(self, graded: GradedAnswer) -> bool:
        """Return whether the audit samples `graded`. The result is stable while the answer is."""
        if not self._settings.audit:
            return False
        sample_hash = compute_digest(
            (self._settings.seed, graded.key, graded.sample, graded.digest)
        )
        return int(sample_hash, 16) < self._settings.audit * (1 << 4 * len(sample_hash))

    def _can_decide_status(self, graded: GradedAnswer, result: Result) -> bool:
        """Return whether `result` is required, or a minimum score depends on its rating."""
        if result["required"]:
            return True
        if graded.grade.status not in ("pending", "unavailable") or not result["weight"]:
            return False
        return self._plan.minimum_score is not None or graded.case.minimum_score is not None

    def _get_criteria_version(self, name: str, assertion: Assertion) -> str:
        cached = self._versions.get(name)
        if cached is None or cached[0] is not assertion:
            if len(self._versions) > 1000:
                self._versions.clear()
            cached = self._versions[name] = assertion, compute_criteria_version(assertion)
        return cached[1]


def _group_by_name(bound_assertions: Iterable[BoundAssertion]) -> dict[str | None, Assertion]:
    return {
        bound_assertion.assertion.name: bound_assertion.assertion
        for bound_assertion in bound_assertions
    }


def compute_criteria_version(assertion: Assertion) -> str:
    criteria_fields = assertion.model_dump(
        mode="json", exclude=_NON_CRITERIA_FIELDS, exclude_defaults=True
    )
    return compute_digest(criteria_fields)[:12]


def get_reviewer_count(assertion: Assertion) -> int:
    # The fields of an assertion of unknown type are not validated.
    return getattr(assertion, "reviewers", 1) if hasattr(assertion, "type_name") else 1


def get_allowed_labels(assertion: Assertion) -> list[str]:
    return getattr(assertion, "labels", []) if assertion.method == "human" else []


def _build_judge_result(scoring: Scoring, assertion: Assertion, version: str) -> JudgeResult | None:
    if scoring["score"] is None or not _is_judged(scoring):
        return None
    evaluator = scoring["evaluator"]
    return {
        "type": assertion.type,
        "score": scoring["score"],
        "passed": scoring["passed"],
        "model": f"{evaluator.get('provider')}/{evaluator.get('model')}",
        "criteria": get_criteria_template(assertion),
        "version": version,
    }
