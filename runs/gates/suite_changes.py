"""Detects suite changes since an earlier run that could let a worse answer pass."""

from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from pyroaring import BitMap

from engine.core.cases import is_metadata_match
from engine.core.settings import Sampling
from engine.core.text import to_text, truncate_text
from engine.plan import Plan
from policies.diff import compare_policies
from policies.evidence import DETECTORS
from policies.rules import Rule
from runs.gates.definitions import AssertionDefinition, CaseDefinition, SuiteDefinition
from runs.results.summary import SuiteChange, SuiteChangeKind

MAX_CASE_IDS = 20
# Beyond this many entries, further changes share one unnamed entry per kind.
_MAX_ENTRIES = 100
_MAX_VALUE_CHARS = 300


class _Change(NamedTuple):
    kind: SuiteChangeKind
    name: str | None = None
    before: Any = None
    after: Any = None


class SuiteDiff:
    """Compares two suite definitions. Call `add_case` for each baseline case that may differ.

    `rules` are the policy rules of the later run.
    """

    def __init__(
        self, baseline: str, before: SuiteDefinition, after: SuiteDefinition, rules: Sequence[Rule]
    ) -> None:
        self._baseline, self._before, self._after = baseline, before, after
        self._groups = [
            (rule.id, group) for rule in rules if (group := getattr(rule, "metadata", {}))
        ]
        self._rule_names = {getattr(rule, "name", None) for rule in rules}
        self._is_complete = before.is_complete and after.is_complete
        self._entries: dict[tuple[SuiteChangeKind, str | None], SuiteChange] = {}
        self._compare_assertions = lru_cache(256)(self._compare_assertion_lists)
        # The later run's cases whose status is not comparable with the baseline's.
        self.incomparable = BitMap()
        # Whether a case that is identical in both needs `add_case` too.
        self.affects_every_case = not self._is_complete or before.grading != after.grading
        self._is_sampling_looser = self._has_other_judge = False
        if before.live and not after.live:
            self._record_change(_Change("target_removed"))
        if self.affects_every_case:
            self._compare_plans(before.plan, after.plan)

    @property
    def changes(self) -> list[SuiteChange]:
        return list(self._entries.values())

    def compare_policies(self, before: Any, after: Any) -> list[SuiteChange]:
        """Return the rules weakened from `before` to `after`. None means no policy."""
        changes = [] if before == after else compare_policies(old=before, new=after)
        return [
            self._create_entry(
                _Change("rule_weakened", change.rule_id, None, {change.kind: change.description})
            )
            for change in changes
            if change.is_weakening
        ]

    def add_case(self, before: CaseDefinition, after: CaseDefinition | None) -> None:
        if after is None or before.digest != after.digest:
            self._record_change(_Change("cases_changed" if after else "cases_removed"), before.key)
            return
        changes, is_comparable = self._compare_grading(before, after)
        if before.metadata != after.metadata:
            changes += tuple(
                _Change("cases_left_rule", rule_id, group)
                for rule_id, group in self._groups
                if _has_left_group(before, after, group)
            )
        for change in changes:
            self._record_change(change, before.key)
        if self._is_sampling_looser or not is_comparable:
            self.incomparable.add(after.position)

    def _compare_plans(self, before: Plan, after: Plan) -> None:
        for detector in DETECTORS:
            if getattr(before.detectors, detector) and not getattr(after.detectors, detector):
                self._record_change(_Change("detector_disabled", detector, True, False))
        if not self._is_complete:
            return
        old, new = _get_settings(before), _get_settings(after)
        for name in old:
            can_loosen = _CAN_LOOSEN.get(name)
            if old[name] != new[name] and (not can_loosen or can_loosen(old[name], new[name])):
                self._record_change(_Change("setting_changed", name, old[name], new[name]))
        self._has_other_judge = old["judge"] != new["judge"]
        self._is_sampling_looser = _get_required_pass_ratio(
            after.sampling
        ) < _get_required_pass_ratio(before.sampling)

    def _compare_grading(
        self, before: CaseDefinition, after: CaseDefinition
    ) -> tuple[tuple[_Change, ...], bool]:
        """Return the changes, and whether the two statuses are still comparable."""
        is_same = (before.grading, before.metadata) == (after.grading, after.metadata)
        if is_same and not self.affects_every_case:
            return (), True
        old, new = self._before.get_assertions(before), self._after.get_assertions(after)
        if old is None or new is None:
            return (), True
        minimum = self._before.get_minimum_score(before) if self._is_complete else None
        changes, is_comparable = self._compare_assertions(old, new, bool(minimum))
        if minimum and ((new_minimum := self._after.get_minimum_score(after)) or 0) < minimum:
            return (*changes, _Change("minimum_score_lowered", None, minimum, new_minimum)), False
        return changes, is_comparable

    def _compare_assertion_lists(
        self,
        before: tuple[AssertionDefinition, ...],
        after: tuple[AssertionDefinition, ...],
        has_minimum_score: bool,
    ) -> tuple[tuple[_Change, ...], bool]:
        if not self._is_complete:
            before, after = (
                tuple(assertion.keep_result_options() for assertion in assertions)
                for assertions in (before, after)
            )
        missing, added = list(before), list(after)
        unchanged = list(
            _pop_matching_pairs(
                missing, added, lambda assertion: (assertion.name, assertion.options)
            )
        )
        renamed = list(_pop_matching_pairs(missing, added, lambda assertion: assertion.options))
        uses_suite_judge = any(old.uses_suite_judge for old, _ in (*unchanged, *renamed))
        is_comparable = not missing and not (self._has_other_judge and uses_suite_judge)
        edited = list(
            _pop_matching_pairs(
                missing, added, lambda assertion: (assertion.name, assertion.options["type"])
            )
        )
        edited += _pop_matching_pairs(missing, added, lambda assertion: assertion.options["type"])
        changes = [_describe_edit(old, new) for old, new in edited]
        changes += [_Change("assertion_removed", assertion.name) for assertion in missing]
        # A rule that refers to the old name may now read another assertion.
        changes += [
            _Change("assertion_changed", old.name, {"name": old.name}, {"name": new.name})
            for old, new in renamed
            if old.name in self._rule_names
        ]
        if has_minimum_score:
            # An easy assertion raises the score that the minimum applies to.
            changes += [
                _Change("assertion_added", assertion.name)
                for assertion in added
                if assertion.options["weight"]
            ]
        return tuple(changes), is_comparable

    def _record_change(self, change: _Change, case_id: str | None = None) -> None:
        key = change.kind, change.name
        if key not in self._entries and len(self._entries) >= _MAX_ENTRIES:
            key, change = (change.kind, None), _Change(change.kind)
        if key not in self._entries:
            self._entries[key] = self._create_entry(change)
        if case_id is not None:
            entry = self._entries[key]
            entry["count"] = (entry["count"] or 0) + 1
            if len(entry["case_ids"]) < MAX_CASE_IDS:
                entry["case_ids"].append(case_id)

    def _create_entry(self, change: _Change) -> SuiteChange:
        return {
            "baseline": self._baseline,
            "kind": change.kind,
            "name": change.name,
            "before": _truncate_value(change.before),
            "after": _truncate_value(change.after),
            "count": None,
            "case_ids": [],
        }


# Predicates by setting name. Every change to any other setting is reported.
_CAN_LOOSEN: dict[str, Callable[[Any, Any], bool]] = {
    "detectors.allow": lambda before, after: not set(after) <= set(before),
    "actions": lambda before, after: None in (before, after) or not set(after) <= set(before),
    "judge": lambda before, after: before is not None,
}


def _get_settings(plan: Plan) -> dict[str, Any]:
    """Return the settings of `plan` that are not compared per case."""
    settings = plan.model_dump(mode="json", exclude={"assertions", "minimum_score", "detectors"})
    judge = plan.judge and plan.judge.model_dump(mode="json", include={"model", "params"})
    detectors = plan.detectors.model_dump(mode="json", exclude=set[str](DETECTORS))
    return (
        settings
        | {"judge": judge}
        | {f"detectors.{key}": value for key, value in detectors.items()}
    )


def _get_required_pass_ratio(sampling: Sampling) -> Fraction:
    return Fraction(sampling.get_required_pass_count(), sampling.samples)


def _has_left_group(before: CaseDefinition, after: CaseDefinition, group: dict[str, Any]) -> bool:
    """Check both policy schema versions: version 1 does not match inside a list."""
    return any(
        is_metadata_match(before.metadata, group, in_lists)
        and not is_metadata_match(after.metadata, group, in_lists)
        for in_lists in (True, False)
    )


def _pop_matching_pairs(
    before: list[AssertionDefinition],
    after: list[AssertionDefinition],
    get_key: Callable[[AssertionDefinition], Any],
) -> Iterator[tuple[AssertionDefinition, AssertionDefinition]]:
    """Remove and yield the pairs with equal keys from `before` and `after`."""
    for old in list(before):
        if new := next(
            (candidate for candidate in after if get_key(candidate) == get_key(old)), None
        ):
            before.remove(old)
            after.remove(new)
            yield old, new


def _describe_edit(old: AssertionDefinition, new: AssertionDefinition) -> _Change:
    keys = [
        key for key in old.options | new.options if old.options.get(key) != new.options.get(key)
    ]
    before, after = ({key: assertion.options.get(key) for key in keys} for assertion in (old, new))
    return _Change("assertion_changed", old.name, before, after)


def _truncate_value(value: Any) -> Any:
    """Truncate a long option to a text prefix, because run lists load every summary."""
    if value is None or len(to_text(value)) <= _MAX_VALUE_CHARS:
        return value
    if isinstance(value, dict):
        return {key: _truncate_text(item) for key, item in value.items()}
    return _truncate_text(value)


def _truncate_text(value: Any) -> Any:
    text = to_text(value)
    return value if len(text) <= _MAX_VALUE_CHARS else truncate_text(text, _MAX_VALUE_CHARS)
