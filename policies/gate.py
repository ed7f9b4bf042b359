"""Evaluation of a run's evidence against a policy. All functions are pure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NotRequired, TypedDict

from engine.core.exceptions import ApplicationError, ExitCode
from policies.evidence import Evidence
from policies.rules import Rule, RuleResult, RuleStatus, compute_mean
from policies.rules.guards import SafetyFindings, build_guards
from policies.rules.usage import P95Ttft
from policies.validators import parse_policy

Verdict = Literal["ship_ready", "acceptable_with_caveats", "needs_work", "blocked"]

SHIP_READY_SCORE, ACCEPTABLE_SCORE = 85, 70
_EXIT_CODES = {
    "passed": ExitCode.PASSED,
    "failed": ExitCode.FAILED,
    "unavailable": ExitCode.UNAVAILABLE,
}


class PolicyResult(TypedDict):
    schema_version: Any
    policy_id: str | None
    policy_version: int | None
    status: RuleStatus | Literal["invalid"]
    passed: bool
    rules: list[RuleResult]
    # An invalid policy has `errors` instead of `definition`.
    definition: NotRequired[Any]
    errors: NotRequired[list[str]]


class Gate(TypedDict):
    status: RuleStatus
    passed: bool
    verdict: Verdict | None
    quality_policy: PolicyResult | None
    guards: list[RuleResult]
    # Present only for a partial run, where a null `verdict` does not mean that nothing was scored.
    partial: NotRequired[bool]


def evaluate_policy(
    definition: Any,
    evidence: Evidence,
    *,
    policy_id: str | None = None,
    policy_version: int | None = None,
) -> PolicyResult:
    """Evaluate `definition`. A malformed one gives status "invalid" and a list of `errors`."""
    schema_version = definition.get("schema_version") if isinstance(definition, dict) else None
    result: PolicyResult = {
        "schema_version": schema_version,
        "policy_id": policy_id,
        "policy_version": policy_version,
        "status": "invalid",
        "passed": False,
        "rules": [],
    }
    try:
        parsed_rules = parse_policy(definition)
        evidence = _require_timings(evidence, parsed_rules)
        rules = [rule.evaluate(evidence) for rule in parsed_rules]
    except ApplicationError as error:
        return {**result, "errors": [str(problem) for problem in error.problems]}
    status = _aggregate_status(rules, evidence)
    return {
        **result,
        "status": status,
        "passed": status == "passed",
        "rules": rules,
        "definition": definition,
    }


def compute_gate(
    evidence: Evidence,
    definition: Any = None,
    *,
    policy_id: str | None = None,
    policy_version: int | None = None,
    file_definition: Any = None,
) -> Gate:
    """Compute the gate. `file_definition` adds rules but replaces no guard or policy rule."""
    policy_result = None
    policy_rules = None if definition is None else parse_policy(definition)
    file_rules = [] if file_definition is None else parse_policy(file_definition)
    all_rules = [*(policy_rules or ()), *file_rules]
    evidence = _require_decisive_reviews(evidence, all_rules)
    evidence = _require_timings(evidence, all_rules)
    guards = build_guards(
        policy_rules,
        evidence.detectors,
        has_omitted_cases=evidence.left_out_cases > 0,
        has_untimed_cases=evidence.untimed_cases > 0,
        file_rules=file_rules,
    )
    results = [guard.evaluate(evidence) for guard in guards]
    if definition is not None:
        policy_result = evaluate_policy(
            definition, evidence, policy_id=policy_id, policy_version=policy_version
        )
    elif not evidence.cases.total:
        results[0] |= {
            "status": "failed",
            "reason": "The suite has no cases",
            "code": "empty_suite",
        }
    results += [rule.evaluate(evidence) | {"source": "file"} for rule in file_rules]
    all_results = [*(policy_result["rules"] if policy_result else ()), *results]
    status = _aggregate_status(all_results, evidence)
    gate: Gate = {
        "status": status,
        "passed": status == "passed",
        "verdict": _compute_verdict(status, all_results, evidence),
        "quality_policy": policy_result,
        "guards": results,
    }
    if evidence.partial:
        gate["partial"] = True
    return gate


def _require_decisive_reviews(evidence: Evidence, rules: Sequence[Rule]) -> Evidence:
    """Add to `pending_reviews` the optional reviews whose ratings could fail a rule."""
    decisive_count = sum(rule.count_decisive_unscored(evidence) for rule in rules)
    added_count = decisive_count and min(decisive_count, evidence.optional_reviews)
    return replace(evidence, pending_reviews=evidence.pending_reviews + added_count)


def _require_timings(evidence: Evidence, rules: Sequence[Rule]) -> Evidence:
    has_ttft_rule = any(isinstance(rule, P95Ttft) for rule in rules)
    return replace(evidence, requires_ttft=True) if has_ttft_rule else evidence


def get_rule_results(gate: Gate) -> list[RuleResult]:
    policy = gate["quality_policy"]
    return [*(policy["rules"] if policy else ()), *gate["guards"]]


def get_policy_definition(gate: Gate) -> Any:
    """Return the definition of the policy that `gate` was computed with, or None."""
    policy = gate["quality_policy"]
    return policy.get("definition") if policy else None


def get_headline_status(gate: Gate) -> RuleStatus:
    """Return the status to display. Unlike in `status`, "failed" outranks "unavailable"."""
    has_failure = any(result["status"] == "failed" for result in get_rule_results(gate))
    return "failed" if has_failure else gate["status"]


def get_exit_code(gate: Gate) -> ExitCode:
    return _EXIT_CODES[get_headline_status(gate)]


def _aggregate_status(results: Sequence[RuleResult], evidence: Evidence) -> RuleStatus:
    statuses = {result["status"] for result in results}
    if "unavailable" in statuses or not evidence.finished:
        return "unavailable"
    if "failed" in statuses:
        return "failed"
    # A run with no cases satisfies every maximum count, but must not pass.
    return "passed" if evidence.cases.total else "unavailable"


def _compute_verdict(
    status: RuleStatus, results: Sequence[RuleResult], evidence: Evidence
) -> Verdict | None:
    failed_types = {result["type"] for result in results if result["status"] == "failed"}
    if SafetyFindings.type_name in failed_types:
        return "blocked"
    if evidence.partial:
        return None
    if failed_types:
        return "needs_work"
    score = compute_mean(evidence.score)
    if status != "passed" or score is None:
        return None
    if score >= SHIP_READY_SCORE:
        return "ship_ready"
    return "acceptable_with_caveats" if score >= ACCEPTABLE_SCORE else "needs_work"
