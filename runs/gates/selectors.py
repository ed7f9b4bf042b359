"""Queries for each suite's current status. `filter_release_runs` defines which runs count."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import UUID

from django.db.models import Exists, F, Max, OuterRef, Q, QuerySet, Subquery, Window
from django.db.models.functions import RowNumber

from policies.gate import get_headline_status
from policies.models import PolicyVersion
from policies.rules import RuleStatus
from runs.models import Run
from runs.results.summary import Summary
from suites.models import Suite

TREND_RUN_COUNT = 12
MAX_STATUS_BRANCHES = 3
# These branches are always listed, however many other branches have run since.
TRUNK_BRANCHES = ("main", "master")

_LIST_FIELDS = ("key", "suite_id", "created_at", "target", "branch", "partial", "state", "status")


def select_list_fields(runs: QuerySet[Run], *extra_fields: str) -> QuerySet[Run]:
    """Return `runs` newest first, without large columns, and annotated with `policy_number`."""
    narrowed_runs = runs.only(*_LIST_FIELDS, *extra_fields).annotate(
        policy_number=F("policy_version__number")
    )
    return narrowed_runs.order_by("-pk")


def filter_full_runs(runs: QuerySet[Run]) -> QuerySet[Run]:
    return runs.filter(state=Run.State.COMPLETED, partial=False).order_by("-pk")


def filter_release_runs(*, suites: Sequence[Suite]) -> QuerySet[Run]:
    """Return the runs that determine the status and trend of `suites`, newest first.

    These are full runs with the suite's own settings: no overrides, partial runs or regrades.
    """
    runs = filter_full_runs(Run.objects.filter(regraded_from=""))
    # A pipeline may pass its target or outputs on every run. Such runs count as long as the suite
    # has no settings for them to override.
    from_pipeline = ~Q(file_path="") | Q(remote=True)
    from_pipeline |= Q(has_target=False) & ~Q(case_set=F("suite__case_set"))
    fallback = from_pipeline & Q(matrix="", suite__in=_find_suites_without_settings(suites))
    return runs.filter(Q(has_overrides=False) | fallback, suite__in=suites)


def _find_suites_without_settings(suites: Sequence[Suite]) -> list[UUID]:
    """Return the IDs of `suites` that have no saved target, and only runs with overrides."""
    runs_without_overrides = Run.objects.filter(suite=OuterRef("pk"), has_overrides=False)
    candidates = Suite.objects.filter(
        ~Exists(runs_without_overrides), pk__in=[suite.pk for suite in suites]
    )
    # Until it is edited, such a suite's `plan` is only a copy of its first run's.
    rows = candidates.values_list("pk", "edited_at", "plan")
    return [pk for pk, edited_at, plan in rows if not (edited_at and plan.get("target"))]


def get_latest_release_run(*, suite: Suite) -> Run | None:
    """Return the latest release run of `suite` on any branch."""
    return select_list_fields(filter_release_runs(suites=[suite]), "gate").first()


def get_latest_runs_by_branch(*, suites: Sequence[Suite], limit: int) -> dict[UUID, dict[str, int]]:
    """Return the pk of each branch's latest release run, newest first. "" means no branch."""
    groups = filter_release_runs(suites=suites).values_list("suite_id", "branch")
    run_ids_by_suite: dict[UUID, dict[str, int]] = defaultdict(dict)
    for suite_id, branch, latest in groups.annotate(latest=Max("pk")).order_by("-latest"):
        if len(run_ids_by_suite[suite_id]) < limit or branch in TRUNK_BRANCHES:
            run_ids_by_suite[suite_id][branch] = latest
    return run_ids_by_suite


class TrendPoint(NamedTuple):
    status: RuleStatus
    summary: Summary


@dataclass
class BranchStatus:
    run: Run
    # Oldest first, ending with `run`.
    trend: list[TrendPoint]


@dataclass
class SuiteStatus:
    suite: Suite
    case_count: int
    active_policy: int | None
    # The first entry has the suite's latest release run.
    branches: list[BranchStatus] = field(default_factory=list)
    in_progress: list[Run] = field(default_factory=list)
    has_runs: bool = False

    @property
    def run(self) -> Run | None:
        return self.branches[0].run if self.branches else None


def list_suite_statuses(*, suites: Sequence[Suite]) -> list[SuiteStatus]:
    """Return the status of each of `suites`, in order, using a constant number of queries."""
    statuses = _build_initial_statuses(suites)
    latest = get_latest_runs_by_branch(suites=suites, limit=MAX_STATUS_BRANCHES)
    trends = _load_trends(suites, {branch for branches in latest.values() for branch in branches})
    latest_run_ids = [pk for branches in latest.values() for pk in branches.values()]
    for run in select_list_fields(Run.objects.filter(pk__in=latest_run_ids), "summary", "gate"):
        statuses[run.suite_id].branches.append(BranchStatus(run, trends[run.suite_id, run.branch]))
    for run in select_list_fields(
        Run.objects.filter(suite__in=suites, state__in=Run.ACTIVE_STATES)
    ):
        statuses[run.suite_id].in_progress.append(run)
    return [statuses[suite.pk] for suite in suites]


def _build_initial_statuses(suites: Sequence[Suite]) -> dict[UUID, SuiteStatus]:
    by_pk = {suite.pk: suite for suite in suites}
    policy = PolicyVersion.objects.filter(suite=OuterRef("pk")).values("number")[:1]
    any_run = Run.objects.filter(suite=OuterRef("pk")).values("pk")[:1]
    rows = Suite.objects.filter(pk__in=by_pk).values_list(
        "pk", "case_set__count", Subquery(policy), Subquery(any_run)
    )
    return {
        pk: SuiteStatus(by_pk[pk], case_count, number, has_runs=run is not None)
        for pk, case_count, number, run in rows
    }


def _load_trends(
    suites: Sequence[Suite], branches: set[str]
) -> dict[tuple[UUID, str], list[TrendPoint]]:
    runs = filter_release_runs(suites=suites).filter(branch__in=branches)
    age = Window(RowNumber(), partition_by=[F("suite_id"), F("branch")], order_by="-pk")
    recent = runs.annotate(age=age).filter(age__lte=TREND_RUN_COUNT).values("pk")
    rows = Run.objects.filter(pk__in=recent).order_by("pk")
    trends = defaultdict(list)
    fields = ("suite_id", "branch", "gate", "summary")
    for suite_id, branch, gate, summary in rows.values_list(*fields):
        trends[suite_id, branch].append(TrendPoint(get_headline_status(gate), summary))
    return trends
