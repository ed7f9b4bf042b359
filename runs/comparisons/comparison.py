"""Compares a run with a base run: base selection, metrics and configuration differences."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypedDict

import yaml
from pyroaring import BitMap
lazy import numpy

from engine.core.credentials import mask_plan
from engine.core.exceptions import InvalidInputError
from engine.core.formatting import format_interval, format_points
from engine.core.text import format_count
from engine.plan import Plan, Rubric
from engine.statistics import (
    CONFIDENCE,
    Interval,
    PairedCounts,
    PairedDifferences,
    apply_holm_correction,
)
from runs.comparisons.pairs import match_run_cases
from runs.gates.baselines import get_pinned_run
from runs.gates.selectors import filter_full_runs, filter_release_runs
from runs.gates.services import compute_gate_and_summary, load_run_aggregate
from runs.lifecycle.transitions import stop_if_abandoned
from runs.models import Run
from runs.results.summary import Summary
from runs.selectors.runs import get_run
from suites.case_sets import iter_case_keys, list_metadata_keys
from suites.models import MetadataIndex

# Viewers can read comparisons, and these settings can hold admin-only values.
_PRIVATE_SETTINGS = ("target headers", "target body")

# A key with more values than this identifies cases rather than groups.
MAX_GROUPS_PER_KEY = 1000

Conclusion = Literal["worse", "better", "unclear"]


class ScoreDifference(TypedDict):
    """The mean score change of paired cases."""

    paired: int
    difference: float | None
    interval: Interval | None
    p_value: float | None


class CorrectedDifference(ScoreDifference):
    """One of several differences. `_apply_holm_correction` sets these keys."""

    adjusted_p_value: float | None
    significant: bool


class AssertionDifference(CorrectedDifference):
    name: str


class GroupDifference(CorrectedDifference):
    key: str
    value: str
    cases: int
    regressed: int
    improved: int


class ConfigDifference(NamedTuple):
    """A setting that differs. `base` or `run` is None if that run does not have it."""

    what: str
    base: str | None
    run: str | None


def find_config_differences(base: Run, run: Run) -> list[ConfigDifference]:
    # Compare unmasked values, because different credentials have the same mask.
    old, new = (dict(_iter_settings(side, side.plan)) for side in (base, run))
    names = (name for name in old | new if old.get(name) != new.get(name))
    before, after = (dict(_iter_settings(side, mask_plan(side.plan))) for side in (base, run))
    return [_build_difference(name, before.get(name), after.get(name)) for name in names]


def _build_difference(setting: str, base: str | None, run: str | None) -> ConfigDifference:
    if setting in _PRIVATE_SETTINGS:
        return ConfigDifference(setting, base and "(not shown)", run and "(changed, not shown)")
    return ConfigDifference(setting, base, run)


def _iter_settings(run: Run, stored_plan: dict[str, Any]) -> Iterator[tuple[str, str]]:
    plan = Plan.model_validate(stored_plan)
    target = plan.target.model_dump(mode="json", exclude_defaults=True) if plan.target else {}
    yield "suite", run.suite.name
    yield "target", run.target
    for key in ("model", "url", "python"):
        target.pop(key, None)
    for key, value in target.items():
        yield key if key in ("prompt", "system") else f"target {key}", _format_setting(value)
    plan_fields = plan.model_dump(mode="json", exclude_defaults=True)
    for key in ("judge", "sampling", "minimum_score", "detectors", "actions", "strip_reasoning"):
        if plan_fields.get(key) not in (None, {}):
            yield key, _format_setting(plan_fields[key])
    for assertion, _ in Rubric(plan.assertions).shared:
        fields = assertion.model_dump(mode="json", exclude_defaults=True, exclude={"name"})
        yield f"assertion {assertion.name}", _format_setting(fields)
    if run.policy_version:
        yield "policy", f"version {run.policy_version.number}"


def _format_setting(value: Any) -> str:
    if isinstance(value, dict) and list(value) == ["model"]:
        value = value["model"]
    if isinstance(value, dict | list):
        return yaml.safe_dump(value, sort_keys=False, allow_unicode=True).strip()
    return str(value)


class Comparison:
    def __init__(self, *, base: Run, run: Run) -> None:
        self.base, self.run = base, run
        self.paired = match_run_cases(base, run)
        self.paired_counts = self.paired.count_pairs()

    @property
    def conclusion(self) -> Conclusion:
        if not self.paired_counts.is_significant:
            return "unclear"
        return "worse" if self.paired_counts.is_worse else "better"

    @property
    def headline(self) -> str:
        return self._describe_conclusion()[0]

    @property
    def explanation(self) -> str:
        return self._describe_conclusion()[1]

    @property
    def sentence(self) -> str:
        return ": ".join(self._describe_conclusion())

    def _describe_conclusion(self) -> tuple[str, str]:
        paired_counts = self.paired_counts
        if paired_counts.difference is None:
            return "Nothing to compare", "no case is the same, and decided, in both runs."
        counts = f"{paired_counts.regressed:,} of {format_count(paired_counts.pairs, 'case')}"
        counts += f" regressed and {paired_counts.improved:,} improved"
        if paired_counts.interval is None:
            return "Not tested", (
                f"{counts}, but the cases were chosen because they did not pass, and "
                "such cases improve by chance. Compare full runs."
            )
        if paired_counts.is_significant:
            change = format_points(paired_counts.difference)
            explanation = f"{counts}, a change of {change} that is unlikely to be chance."
            return self.conclusion.capitalize(), explanation
        if required_case_count := paired_counts.required_case_count:
            return "Too few cases to tell", (
                f"{counts}, which could be chance, and about "
                f"{required_case_count:,} cases in total would be needed to confirm a change of "
                "that size."
            )
        interval = format_interval(paired_counts.interval, "points")
        return "No change seen", f"{counts}, though this many cases cannot rule out {interval}."

    @property
    def excluded_counts(self) -> dict[str, int]:
        paired = self.paired
        return {
            "added": len(paired.added),
            "removed": paired.removed,
            "changed": len(paired.changed),
            "undecided": len(paired.undecided),
        }

    @cached_property
    def score(self) -> ScoreDifference:
        return self._summarize_differences(self._compute_score_differences(self.paired.compared))

    @cached_property
    def assertions(self) -> list[AssertionDifference]:
        rows: list[AssertionDifference] = [
            {
                "name": name,
                **self._summarize_differences(differences),
                "adjusted_p_value": None,
                "significant": False,
            }
            for name, differences in self.paired.by_assertion.items()
        ]
        return _apply_holm_correction(rows)

    @cached_property
    def groups(self) -> list[GroupDifference]:
        """The score differences by each of the run's metadata values."""
        rows: list[GroupDifference] = [
            {
                "key": key,
                "value": value,
                "cases": counts.pairs,
                "regressed": counts.regressed,
                "improved": counts.improved,
                **self._summarize_differences(self._compute_score_differences(positions)),
                "adjusted_p_value": None,
                "significant": False,
            }
            for (key, value), positions in self._group_positions().items()
            if (counts := self.paired.count_pairs(positions)).pairs
        ]
        return _apply_holm_correction(rows)

    @cached_property
    def summaries(self) -> tuple[Summary, Summary]:
        return _get_run_summary(self.base), _get_run_summary(self.run)

    @cached_property
    def totals(self) -> dict[str, dict[str, float | None]]:
        """The totals of each run over all of its cases, paired or not."""
        before, after = map(_get_totals, self.summaries)
        return {name: _compare_totals(before[name], after[name]) for name in before}

    @cached_property
    def differences(self) -> list[ConfigDifference]:
        return find_config_differences(self.base, self.run)

    def to_json(self) -> dict[str, Any]:
        case_set_id = self.run.case_set_id
        return {
            "base": self.base.key,
            "run": self.run.key,
            "conclusion": self.conclusion,
            "sentence": self.sentence,
            **_serialize_paired_counts(self.paired_counts),
            "set_aside": self.excluded_counts,
            "score": self.score,
            "assertions": self.assertions,
            "groups": self.groups,
            "totals": self.totals,
            "differences": [difference._asdict() for difference in self.differences],
            "regressed_cases": list(iter_case_keys(case_set_id, self.paired.regressed)),
            "improved_cases": list(iter_case_keys(case_set_id, self.paired.improved)),
        }

    def _summarize_differences(self, differences: PairedDifferences) -> ScoreDifference:
        is_testable = not self.paired_counts.selected_by_outcome
        return {
            "paired": differences.pairs,
            "difference": differences.mean,
            "interval": differences.interval if is_testable else None,
            "p_value": differences.p_value if is_testable else None,
        }

    def _compute_score_differences(self, positions: BitMap) -> PairedDifferences:
        changes = numpy.asarray(self.paired.score_changes)[numpy.asarray(positions.to_array())]
        changes = changes[~numpy.isnan(changes)]
        changed_count = int(numpy.count_nonzero(changes))
        return PairedDifferences(
            len(changes), changed_count, float(changes.sum()), float((changes**2).sum())
        )

    def _group_positions(self) -> dict[tuple[str, str], BitMap]:
        case_set_id = self.run.case_set_id
        spellings = {
            row["normalized_key"]: row["spelling"]
            for row in list_metadata_keys(case_set_id)
            if row["value_count"] <= MAX_GROUPS_PER_KEY
        }
        index_rows = MetadataIndex.objects.filter(
            case_set_id=case_set_id, normalized_key__in=spellings
        )
        groups: dict[tuple[str, str], BitMap] = defaultdict(BitMap)
        for key, value, serialized_positions in index_rows.values_list(
            "normalized_key", "value", "positions"
        ):
            groups[spellings[key], value] |= BitMap.deserialize(bytes(serialized_positions))
        return dict(sorted(groups.items()))


def _get_run_summary(run: Run) -> Summary:
    summary: Summary = run.summary
    return compute_gate_and_summary(run, load_run_aggregate(run))[1] if run.is_active else summary


def _get_totals(summary: Summary) -> dict[str, float | None]:
    return {
        "pass_rate": summary["pass_rate"],
        "score": summary["score"],
        "total_cost_usd": summary["total_cost_usd"],
        "average_latency_ms": summary["average_latency_ms"],
        "average_ttft_ms": summary.get("average_ttft_ms"),
        "judge_cost_usd": summary["judge"]["total_cost_usd"] if summary["judge"] else None,
    }


def _compare_totals(base: float | None, run: float | None) -> dict[str, float | None]:
    difference = None if base is None or run is None else round(run - base, 12)
    return {"base": base, "run": run, "difference": difference}


def _serialize_paired_counts(paired_counts: PairedCounts) -> dict[str, Any]:
    names = ("regressed", "improved", "difference", "interval", "p_value")
    required_case_count = (
        None if paired_counts.is_significant else paired_counts.required_case_count
    )
    return {
        "paired": paired_counts.pairs,
        **{name: getattr(paired_counts, name) for name in names},
        "cases_needed": required_case_count,
    }


def _apply_holm_correction[T: CorrectedDifference](rows: list[T]) -> list[T]:
    """Set the adjusted p-values, and sort significant rows first, then by the largest decrease."""
    for row, adjusted in zip(
        rows, apply_holm_correction([row["p_value"] for row in rows]), strict=True
    ):
        row["adjusted_p_value"] = adjusted
        row["significant"] = adjusted is not None and adjusted < 1 - CONFIDENCE
    return sorted(rows, key=lambda row: (not row["significant"], row["difference"] or 0))


def find_default_base(run: Run) -> Run | None:
    """Return the pinned run, else the previous release run, else the previous full run."""
    pinned = get_pinned_run(run.suite)
    if pinned and pinned != run:
        return pinned
    candidates = filter_release_runs(suites=[run.suite]), filter_full_runs(run.suite.runs.all())
    return next(filter(None, (runs.filter(pk__lt=run.pk).first() for runs in candidates)), None)


def resolve_base_run(reference: str, run: Run) -> Run:
    """Resolve `reference` as `get_run` does, except for "previous".

    "previous" is the last non-partial run before `run` in its suite, or in any suite if `run` is
    its suite's first. It is an unfinished run only if there is no completed one.
    """
    base = get_run(_find_previous_key(run) if reference == "previous" else reference)
    stop_if_abandoned(base)
    return base


def _find_previous_key(run: Run) -> str:
    earlier = Run.objects.filter(pk__lt=run.pk)
    suite_runs = earlier.filter(suite_id=run.suite_id)
    candidates = (
        (suite_runs if suite_runs.exists() else earlier).filter(partial=False).order_by("-pk")
    )
    keys = candidates.values_list("key", flat=True)
    if not (key := keys.filter(state=Run.State.COMPLETED).first() or keys.first()):
        raise InvalidInputError(
            f"There is no full run before {run.short_key}. Give the ID of a base run.",
            code="no_base_run",
        )
    return key
