"""Selects a run's baselines and pairs their cases with the run's, once, when the run starts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import batched, starmap
from typing import Any, Self

import orjson
from django.db import transaction
from django.db.models import Exists, OuterRef, Q
from pyroaring import BitMap, FrozenBitMap

from accounts.models import User
from common.db import build_in_list, build_position_filter, split_batches
from common.fields import to_json
from engine.core.exceptions import ConflictError, InvalidInputError
from engine.core.text import format_quoted
from engine.statistics import PairedCounts
from policies.evidence import BaselineComparison
from policies.gate import get_policy_definition
from policies.rules import Rule
from policies.rules.regression import NoRegression
from policies.validators import parse_policy
from runs.gates.definitions import CaseDefinition, SuiteDefinition
from runs.gates.selectors import TRUNK_BRANCHES, filter_full_runs
from runs.gates.suite_changes import SuiteDiff
from runs.models import Outcome, Pairing, PinnedBaseline, Run
from runs.results.aggregates import (
    NOT_PASSED_BITMAPS,
    NOT_PASSED_STATUSES,
    UNANSWERED_BITMAPS,
    BitmapName,
    RunAggregate,
    load_stored_aggregate,
)
from runs.results.cache import cache_by_revision
from runs.results.records import match_run_positions
from runs.results.summary import SuiteChange
from suites.case_sets import find_positions_by_metadata
from suites.models import CaseSet, StoredCase, Suite

MetadataFilter = Mapping[str, Any] | None
# A baseline case: (ID, digest, status).
BaselineCase = tuple[str, str | None, str]

_BATCH_SIZE = 500
_CASE_COLUMNS = ("position", "key", "digest", "body")


@dataclass
class BaselinePairs:
    """The run's cases that a baseline passed and did not pass. The baseline had `total` cases."""

    passed: BitMap
    not_passed: BitMap
    total: int

    @classmethod
    def from_baseline_cases(cls, run: Run, baseline_cases: Iterable[BaselineCase]) -> BaselinePairs:
        pairs = cls(BitMap(), BitMap(), 0)
        cases = StoredCase.objects.filter(case_set_id=run.case_set_id)
        for batch in batched(baseline_cases, _BATCH_SIZE, strict=False):
            pairs.total += len(batch)
            statuses = {(key, digest): status for key, digest, status in batch}
            same_id = cases.filter(key__in=build_in_list([key for key, _ in statuses]))
            for key, digest, position in same_id.values_list("key", "digest", "position"):
                pairs.add_case(position, statuses.get((key, digest)))
        return pairs

    def add_case(self, position: int, status: str | None) -> None:
        if status == "passed":
            self.passed.add(position)
        elif status in NOT_PASSED_STATUSES:
            self.not_passed.add(position)

    def exclude_positions(self, positions: BitMap) -> BaselinePairs:
        return BaselinePairs(self.passed - positions, self.not_passed - positions, self.total)

    def compare_with(
        self, aggregate: RunAggregate, name: str, *, selected_by_outcome: bool = False
    ) -> BaselineComparison:
        passed = aggregate.get_cases(BitmapName.STATUS_PASSED)
        not_passed = aggregate.get_cases(*NOT_PASSED_BITMAPS)
        decided = passed | not_passed
        pair_count = len((self.passed | self.not_passed) & decided)
        regressed, improved = len(self.passed & not_passed), len(self.not_passed & passed)
        paired_counts = PairedCounts(pair_count, regressed, improved, selected_by_outcome)
        at_risk = self.passed - decided
        unanswered = self.passed & aggregate.get_cases(*UNANSWERED_BITMAPS)
        return BaselineComparison(
            name, paired_counts, self.total - pair_count, len(at_risk), len(unanswered)
        )


@dataclass(frozen=True)
class RunBaseline:
    """A stored run as a baseline. Its subclass ReportBaseline reads a saved report instead."""

    run: Run

    def __post_init__(self) -> None:
        if self.run.partial or self.run.state != Run.State.COMPLETED:
            raise InvalidInputError(
                f"Run {self.run.short_key} is partial or unfinished, so it cannot be a baseline.",
                code="invalid_baseline",
            )

    @property
    def key(self) -> str:
        return self.run.key

    def require_suite(self, suite: str) -> Self:
        if (name := self.run.suite.name) != suite:
            raise InvalidInputError(
                f"The baseline belongs to the suite {format_quoted(name)}, "
                f"not {format_quoted(suite)}.",
                code="baseline_suite_mismatch",
            )
        return self

    def match_cases(self, run: Run, group: MetadataFilter) -> BaselinePairs:
        base = self.run
        cases = (
            find_positions_by_metadata(base.case_set_id, group)
            if group
            else BitMap(range(base.case_count))
        )
        if base.case_set_id != run.case_set_id:
            return _match_stored_cases(base, run, FrozenBitMap(cases))
        aggregate = load_stored_aggregate(base)
        passed = aggregate.get_cases(BitmapName.STATUS_PASSED)
        not_passed = aggregate.get_cases(*NOT_PASSED_BITMAPS)
        return BaselinePairs(cases & passed, cases & not_passed, len(cases))

    def compare_suite(self, run: Run, case_set_id: int, rules: Sequence[Rule]) -> SuiteDiff:
        """Compare the baseline's suite with the plan of `run` and the cases of `case_set_id`."""
        # Only a backtest repeats this call, and it passes no `rules`, so cache that case.
        if not rules:
            return _compare_without_rules(self.run, run, case_set_id)
        return _compare_stored_suites(self.run, run, case_set_id, rules)


def _compare_stored_suites(
    base: Run, run: Run, case_set_id: int, rules: Sequence[Rule] = ()
) -> SuiteDiff:
    before, after = SuiteDefinition.from_plan(base.plan), SuiteDefinition.from_plan(run.plan)
    diff = SuiteDiff(base.key, before, after, rules)
    cases = StoredCase.objects.filter(case_set_id=base.case_set_id).order_by("position")
    if not diff.affects_every_case:
        if base.case_set_id == case_set_id:
            return diff
        identical = StoredCase.objects.filter(
            case_set_id=case_set_id, key=OuterRef("key"), body=OuterRef("body")
        )
        cases = cases.filter(~Exists(identical))
    rows = (
        row
        for span in split_batches(range(base.case_count), _BATCH_SIZE)
        for row in cases.filter(build_position_filter(span)).values_list(*_CASE_COLUMNS)
    )
    add_stored_cases(diff, starmap(CaseDefinition.parse, rows), case_set_id)
    return diff


_compare_without_rules = cache_by_revision(128)(_compare_stored_suites)


def add_stored_cases(
    diff: SuiteDiff, baseline_cases: Iterable[CaseDefinition], case_set_id: int
) -> None:
    """Add each of `baseline_cases` to `diff`, with the case of the same ID in `case_set_id`."""
    cases = StoredCase.objects.filter(case_set_id=case_set_id)
    for batch in batched(baseline_cases, _BATCH_SIZE, strict=False):
        rows = cases.filter(key__in=build_in_list([case.key for case in batch])).values_list(
            *_CASE_COLUMNS
        )
        by_key = {row[1]: CaseDefinition.parse(*row) for row in rows}
        for case in batch:
            diff.add_case(case, by_key.get(case.key))


@cache_by_revision(128)
def _match_stored_cases(base: Run, run: Run, positions: FrozenBitMap) -> BaselinePairs:
    def iter_baseline_cases() -> Iterator[BaselineCase]:
        for batch in split_batches(positions.to_array(), _BATCH_SIZE):
            rows = Outcome.current.filter(match_run_positions(base.pk, batch))
            yield from rows.values_list("key", "digest", "status")

    return BaselinePairs.from_baseline_cases(run, iter_baseline_cases())


@transaction.atomic
def pin_baseline(*, run: Run, user: User | None = None) -> None:
    """Make `run` its suite's baseline. Raise ConflictError if it is partial or unfinished."""
    try:
        # Validate under the row lock that deletion also acquires.
        RunBaseline(Run.objects.select_for_update(no_key=True).get(pk=run.pk))
    except InvalidInputError as error:
        raise ConflictError(error.problems) from None
    PinnedBaseline.objects.update_or_create(
        suite_id=run.suite_id, defaults={"run": run, "pinned_by": user}
    )


def unpin_baseline(*, run: Run) -> None:
    """Unpin `run`. If another run has been pinned since, it stays pinned."""
    PinnedBaseline.objects.filter(run=run).delete()


def get_pinned_run(suite: Suite) -> Run | None:
    return Run.objects.filter(pin__suite=suite).first()


def build_scope_key(branch: str | None, group: MetadataFilter) -> str:
    return orjson.dumps([branch, group], option=orjson.OPT_SORT_KEYS).decode()


def create_baseline_pairings(
    *, run: Run, explicit_baseline: RunBaseline | None = None, all_cases: CaseSet | None = None
) -> None:
    """Create a Pairing for each rule that needs one, and for the pinned run to measure drift.

    `explicit_baseline` replaces the pinned run and every branch baseline. `all_cases` is the set
    from which a partial run's cases were selected. This also sets `suite_changes` in `run.summary`,
    without saving it.
    """
    definitions = (run.policy_version and run.policy_version.definition, run.file_policy)
    rules = [rule for definition in filter(None, definitions) for rule in parse_policy(definition)]
    required_scopes = [
        (rule.branch, rule.metadata) for rule in rules if isinstance(rule, NoRegression)
    ]
    scopes = {build_scope_key(*scope): scope for scope in [(None, None), *required_scopes]}
    resolver = BaselineResolver(explicit_baseline, rules)
    pairings = (resolver.build_pairing(run, branch, group) for branch, group in scopes.values())
    Pairing.objects.bulk_create(filter(None, pairings))
    branches = [*(branch for branch, _ in required_scopes), None]
    sources = (resolver.find_source(run, branch) for branch in branches)
    source = next(filter(None, sources), None) or _find_last_full_run(run)
    changes: list[SuiteChange] = []
    if source:
        diff = resolver.compare_suite(source, run, all_cases.pk if all_cases else run.case_set_id)
        old_policy = get_policy_definition(source.run.gate)
        changes = diff.compare_policies(old_policy, definitions[0]) + diff.changes
    run.summary = {"suite_changes": changes}


def _find_last_full_run(run: Run) -> RunBaseline | None:
    """Return the last full run, preferably a trunk's, so each branch run lists its changes."""
    earlier = filter_full_runs(Run.objects.filter(suite_id=run.suite_id, pk__lt=run.pk))
    if run.matrix:
        earlier = earlier.exclude(matrix=run.matrix)
    candidates = [earlier.filter(branch__in=TRUNK_BRANCHES), earlier] if run.branch else [earlier]
    for runs in candidates:
        # A run with overrides or a regrade does not represent the suite's definition.
        base = runs.filter(has_overrides=False).first() or runs.filter(regraded_from="").first()
        if base:
            return RunBaseline(base)
    return None


class BaselineResolver:
    """Caches each baseline lookup, and its pairing with each case set."""

    def __init__(
        self, explicit_baseline: RunBaseline | None = None, rules: Sequence[Rule] = ()
    ) -> None:
        self._explicit_baseline, self._rules = explicit_baseline, rules
        self._diffs: dict[tuple[str, int, str], SuiteDiff] = {}
        self._find_baseline_run = cache(_fetch_baseline_run)
        self._pairs: dict[tuple[str, int, str], BaselinePairs] = {}

    def find_source(self, run: Run, branch: str | None) -> RunBaseline | None:
        if self._explicit_baseline:
            return self._explicit_baseline
        return RunBaseline(base) if (base := self._find_baseline_run(run, branch)) else None

    def compare_suite(self, source: RunBaseline, run: Run, case_set_id: int) -> SuiteDiff:
        if (key := (source.key, case_set_id, to_json(run.plan))) not in self._diffs:
            self._diffs[key] = source.compare_suite(run, case_set_id, self._rules)
        return self._diffs[key]

    def build_pairing(self, run: Run, branch: str | None, group: MetadataFilter) -> Pairing | None:
        if (source := self.find_source(run, branch)) is None:
            return None
        if (key := (source.key, run.case_set_id, build_scope_key(None, group))) not in self._pairs:
            self._pairs[key] = source.match_cases(run, group)
        diff = self.compare_suite(source, run, run.case_set_id)
        pairs = self._pairs[key].exclude_positions(diff.incomparable)
        return Pairing(
            run=run,
            scope=build_scope_key(branch, group),
            baseline=source.key,
            total=pairs.total,
            passed=pairs.passed.serialize(),
            not_passed=pairs.not_passed.serialize(),
        )


def _fetch_baseline_run(run: Run, branch: str | None) -> Run | None:
    candidates = filter_full_runs(Run.objects.filter(suite_id=run.suite_id))
    if not branch:
        return candidates.filter(pin__isnull=False).first()
    # Pinning accepts a run that cannot pass, such as the first after a change to the assertions.
    accepted = Q(status="passed") | Q(pin__isnull=False)
    # A regrade is recent, but its answers may be arbitrarily old.
    passed = candidates.filter(accepted, branch=branch, regraded_from="", pk__lt=run.pk)
    if run.matrix:
        # The runs of a matrix are alternatives, and share the baselines that predate it.
        passed = passed.exclude(matrix=run.matrix)
    if not run.has_overrides:
        # A run with overrides does not represent what its branch ships.
        return passed.filter(has_overrides=False).first()
    if run.variant and not run.matrix and (base := passed.filter(variant=run.variant).first()):
        # `--target NAME` has no matrix ID to exclude the same pipeline's run of the first target.
        return base
    has_same_target = Q(has_overrides=False) | Q(target=run.target, variant=run.variant)
    # Some pipelines always override the target, for example with a preview URL.
    return passed.filter(has_same_target).first() or passed.first()
