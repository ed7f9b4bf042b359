"""Differences between two policies, and whether each one weakens the gate."""

from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal

import orjson

from engine.core.text import format_quoted, to_text
from policies.rules import Rule
from policies.rules.guards import build_guards
from policies.validators import parse_policy

ChangeKind = Literal["loosened", "removed", "retargeted", "tightened", "added", "renamed"]

# The `_EffectiveRule` attributes that pair an old rule with a new one, closest match first.
# Matching by ID alone would let a new ID hide a loosened bound.
_MATCH_KEYS = (
    attrgetter("target", "signed_bounds", "identity"),
    attrgetter("target", "signed_bounds"),
    attrgetter("target", "identity"),
    attrgetter("target"),
    attrgetter("identity"),
)


@dataclass(frozen=True)
class RuleChange:
    kind: ChangeKind
    rule_id: str
    description: str

    @property
    def is_weakening(self) -> bool:
        # A retargeted rule may be stricter, but it no longer checks the same thing.
        return self.kind in ("loosened", "removed", "retargeted")


@dataclass(frozen=True, eq=False)
class _EffectiveRule:
    """A policy rule or guard that applies to runs."""

    rule: Rule
    is_guard: bool

    @property
    def identity(self) -> object:
        """The rule's ID. A guard has no ID of the user's choosing, so it equals only itself."""
        return self if self.is_guard else self.rule.id

    @cached_property
    def fields(self) -> dict[str, Any]:
        return self.rule.model_dump(exclude={"id"}, exclude_none=True)

    @cached_property
    def signed_bounds(self) -> dict[str, float]:
        """The rule's bounds, signed so that a larger value is stricter."""
        signs = ((key, _get_strictness_sign(key)) for key in self.fields)
        return {key: sign * self.fields[key] for key, sign in signs if sign}

    @cached_property
    def target(self) -> bytes:
        """The rule's serialized fields, without its ID and the values of its bounds."""
        fields = self.fields | dict.fromkeys(self.signed_bounds)
        return orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)


def _get_strictness_sign(field: str) -> int:
    if field in ("minimum", "confidence") or field.startswith("min_"):
        return 1
    return -1 if field in ("maximum", "margin") or field.startswith("max_") else 0


def compare_policies(*, old: Any, new: Any) -> list[RuleChange]:
    """Return the changes from `old` to `new`, weakening changes first.

    `old` is None for a suite with no policy. Guards are compared too, because a rule can replace
    one.
    """
    before, after = _list_effective_rules(old), _list_effective_rules(new)
    changes = []
    for get_key in _MATCH_KEYS:
        for old_rule in list(before):
            if new_rule := next(
                (rule for rule in after if get_key(rule) == get_key(old_rule)), None
            ):
                before.remove(old_rule)
                after.remove(new_rule)
                changes += _compare_rules(old_rule, new_rule)
    changes += [_build_unmatched_change("removed", old_rule) for old_rule in before]
    changes += [_build_unmatched_change("added", new_rule) for new_rule in after]
    return sorted(changes, key=lambda change: not change.is_weakening)


def _list_effective_rules(definition: Any) -> list[_EffectiveRule]:
    rules = None if definition is None else parse_policy(definition)
    policy_rules = [_EffectiveRule(rule, False) for rule in rules or ()]
    return policy_rules + [
        _EffectiveRule(guard, True) for guard in build_guards(rules, has_omitted_cases=True)
    ]


def _compare_rules(old_rule: _EffectiveRule, new_rule: _EffectiveRule) -> list[RuleChange]:
    old, new = old_rule.rule, new_rule.rule
    kind: ChangeKind
    if old_rule.target != new_rule.target:
        kind, description = "retargeted", f"{new.describe_rule()} Before: {old.describe_rule()}"
    elif old_rule.signed_bounds != new_rule.signed_bounds:
        is_looser = any(
            new_rule.signed_bounds[key] < old_bound
            for key, old_bound in old_rule.signed_bounds.items()
        )
        kind = "loosened" if is_looser else "tightened"
        description = (
            f"{new.describe_metric()}: from {old.describe_requirement()} "
            f"to {new.describe_requirement()}."
        )
    elif old.id == new.id or old_rule.is_guard or new_rule.is_guard:
        return []
    else:
        return [RuleChange("renamed", new.id, f"Its ID was {format_quoted(old.id)}.")]
    return [RuleChange(kind, new.id, _describe_field_changes(old_rule, new_rule) or description)]


def _describe_field_changes(old_rule: _EffectiveRule, new_rule: _EffectiveRule) -> str:
    """Describe the changed fields if both rules have the same description, else return ""."""
    if old_rule.rule.describe_rule() != new_rule.rule.describe_rule():
        return ""
    changed = []
    for key in old_rule.fields | new_rule.fields:
        old, new = (to_text(side.fields.get(key, "unset")) for side in (old_rule, new_rule))
        if old != new:
            changed.append(f"{key} from {old} to {new}")
    return f"{new_rule.rule.describe_metric()}: {', '.join(changed)}." if changed else ""


def _build_unmatched_change(kind: ChangeKind, effective_rule: _EffectiveRule) -> RuleChange:
    return RuleChange(
        kind,
        effective_rule.rule.id,
        f"{'Guard: ' if effective_rule.is_guard else ''}{effective_rule.rule.describe_rule()}",
    )
