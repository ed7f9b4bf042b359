"""Template contexts for a policy draft and for stored policy versions."""

import inspect
from collections.abc import Sequence
from typing import Any

from engine.core.exceptions import ApplicationError
from policies.diff import compare_policies
from policies.formatting import build_rule_lines
from policies.models import PolicyVersion
from policies.rules.guards import build_guards
from policies.services import get_rule_warnings
from policies.text import format_policy, parse_policy_text
from policies.validators import get_rule_types, parse_policy
from runs.gates.services import BacktestResult, run_backtest
from suites.models import Suite


def build_draft_context(suite: Suite, text: str, active: PolicyVersion | None) -> dict[str, Any]:
    try:
        definition = parse_policy_text(text)
    except ApplicationError as error:
        return {"problems": error.problems}
    rules = parse_policy(definition)
    backtests = run_backtest(suite=suite, definition=definition)
    rules_with_warnings = [(rule, get_rule_warnings(suite=suite, rule=rule)) for rule in rules]
    return {
        "rules": rules_with_warnings,
        "warning_count": sum(len(warnings) for _, warnings in rules_with_warnings),
        "guards": build_guards(rules),
        "backtests": backtests,
        "changed": [
            _build_backtest_row(result) for result in backtests if result.has_status_change
        ],
        "unchanged": [
            _build_backtest_row(result) for result in backtests if not result.has_status_change
        ],
        "pass_count": sum(result.gate["passed"] for result in backtests),
        **build_diff_context(active.definition if active else None, definition),
    }


def _build_backtest_row(result: BacktestResult) -> dict[str, Any]:
    # Formatting dominates the cost of a row, so only the rules that did not pass are formatted.
    unmet_gate = result.gate.copy()
    unmet_gate["guards"] = [guard for guard in result.gate["guards"] if not guard["passed"]]
    if policy := result.gate["quality_policy"]:
        unmet_gate["quality_policy"] = {
            **policy,
            "rules": [rule for rule in policy["rules"] if not rule["passed"]],
        }
    return {"backtest": result, "run": result.run, "unmet_rules": build_rule_lines(unmet_gate)}


def build_diff_context(old: Any, new: Any) -> dict[str, Any]:
    changes = compare_policies(old=old, new=new)
    return {
        "changes": changes,
        "weakenings": list(dict.fromkeys(change.kind for change in changes if change.is_weakening)),
        "old_text": None if old is None else format_policy(old),
        "new_text": format_policy(new),
    }


def build_version_rows(suite: Suite, versions: Sequence[PolicyVersion]) -> list[dict[str, Any]]:
    previous_versions = suite.policies.filter(
        number__in=[version.number - 1 for version in versions]
    )
    definitions = dict(previous_versions.values_list("number", "definition"))
    return [
        {"version": version, "rules": parse_policy(version.definition)}
        | (
            build_diff_context(definitions[version.number - 1], version.definition)
            if version.number - 1 in definitions
            else {"new_text": format_policy(version.definition)}
        )
        for version in versions
    ]


def build_rule_menu() -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "help": inspect.cleandoc(rule_class.__doc__ or ""),
            "fields": [
                (field.alias or key, field.description or "", field.is_required())
                for key, field in rule_class.model_fields.items()
                if key not in ("id", "type")
            ],
        }
        for name, rule_class in get_rule_types().items()
    ]
