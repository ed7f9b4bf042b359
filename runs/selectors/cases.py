"""Lists a run's cases as summary rows, and groups their pass rates by metadata value."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db.models import Case, F, Q, QuerySet, When
from django.db.models.functions import Substr
from pyroaring import BitMap

from common.db import build_icontains_filter, build_position_filter
from common.fields import JsonText
from engine.core.answers import Answer
from engine.core.results import has_critical
from engine.core.text import truncate_text
from engine.grading import Grade
from engine.statistics import Interval, compute_pass_rate_interval
from runs.models import AnswerRecord, GradeRecord, Outcome, Run
from runs.results.aggregates import NOT_PASSED_BITMAPS, BitmapName, RunAggregate
from runs.results.records import Sample, deserialize_answer, match_run_positions
from runs.results.selectors import list_failure_reasons
from suites.case_sets import list_metadata_keys, normalize_label_key
from suites.models import MetadataIndex, StoredCase

MAX_METADATA_KEYS = 40
# A key with more index rows than this is paginated by value instead of ranked.
_MAX_RANKED_ROWS = 15_000
PREVIEW_CHARS = 160


@dataclass(frozen=True, slots=True)
class MetadataGroup:
    value: str
    cases: int
    passed: int
    not_passed: int

    @property
    def undecided(self) -> int:
        return self.cases - self.passed - self.not_passed

    @property
    def pass_rate(self) -> float | None:
        return self.passed / self.cases if self.undecided < self.cases else None

    @property
    def highest_pass_rate(self) -> float:
        """The pass rate if every undecided case passes."""
        return (self.passed + self.undecided) / self.cases

    @property
    def pass_rate_interval(self) -> Interval | None:
        return compute_pass_rate_interval(self.passed, self.undecided, self.cases)


def list_breakdown_keys(run: Run) -> list[str]:
    """Return the run's metadata keys, those with the fewest values (the most informative) first."""
    keys = list_metadata_keys(run.case_set_id).order_by(F("value_count"), "normalized_key")
    return [row["spelling"] for row in keys[:MAX_METADATA_KEYS]]


class Breakdown:
    """The groups of one metadata key, for a Paginator. If `ranked`, the worst come first."""

    def __init__(self, run: Run, aggregate: RunAggregate, key: str, *, search: str = "") -> None:
        self._passed = aggregate.get_cases(BitmapName.STATUS_PASSED)
        self._not_passed = aggregate.get_cases(*NOT_PASSED_BITMAPS)
        index_rows = MetadataIndex.objects.filter(
            case_set_id=run.case_set_id, normalized_key=normalize_label_key(key)
        )
        self._index_rows = (
            index_rows.filter(build_icontains_filter("value", search)) if search else index_rows
        )
        self._values = self._index_rows.order_by("value").values_list("value", flat=True).distinct()
        self.ranked = self._index_rows[: _MAX_RANKED_ROWS + 1].count() <= _MAX_RANKED_ROWS
        self._ranked_groups = (
            sorted(self._build_groups(self._index_rows), key=_get_group_sort_key)
            if self.ranked
            else []
        )

    def __len__(self) -> int:
        return len(self._ranked_groups) if self.ranked else self._values.count()

    def __getitem__(self, page_slice: slice) -> list[MetadataGroup]:
        if self.ranked:
            return self._ranked_groups[page_slice]
        page = self._index_rows.filter(value__in=list(self._values[page_slice]))
        return self._build_groups(page.order_by("value"))

    def _build_groups(self, index_rows: QuerySet[MetadataIndex]) -> list[MetadataGroup]:
        members: dict[str, BitMap] = defaultdict(BitMap)
        for value, positions in index_rows.values_list("value", "positions"):
            members[value] |= BitMap.deserialize(bytes(positions))
        passed, not_passed = self._passed, self._not_passed
        return [
            MetadataGroup(
                value,
                len(cases),
                cases.intersection_cardinality(passed),
                cases.intersection_cardinality(not_passed),
            )
            for value, cases in members.items()
        ]


def _get_group_sort_key(group: MetadataGroup) -> tuple[float, float, int, str]:
    return -group.not_passed / group.cases, group.passed / group.cases, -group.cases, group.value


@dataclass
class CaseRow:
    position: int
    key: str
    # For a conversation, the input of the last turn, to match `output`.
    input: str
    turn_count: int = 0
    status: str = "not_run"
    score: float | None = None
    cost_usd: float | None = None
    latency_ms: float | None = None
    ttft_ms: float | None = None
    # The start of the representative sample's output. None if there is no answer.
    output: str | None = None
    # `output` for display: an empty output is replaced by the refusal or the tool calls.
    answer: str | None = None
    reasons: list[str] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    # Scored and total results over all samples. None unless a result is unscored.
    coverage: tuple[int, int] | None = None

    @property
    def number(self) -> int:
        return self.position + 1

    @property
    def passed_samples(self) -> int:
        return self.samples.count("passed")

    @property
    def flaky(self) -> bool:
        return {"passed", "failed"} <= set(self.samples)


class _GradeStatus(NamedTuple):
    pk: int
    sample: int
    status: str
    has_critical_finding: bool
    has_unscored: bool


def load_case_rows(run: Run, positions: Sequence[int], width: int = PREVIEW_CHARS) -> list[CaseRow]:
    """Return rows in the order of `positions`, using a constant number of queries.

    Full answers and the bodies of single-turn cases are not loaded.
    """
    cases = StoredCase.objects.filter(build_position_filter(positions), case_set_id=run.case_set_id)
    conversation = Case(When(body__contains='"turns":[', then="body"), output_field=JsonText())
    rows = {}
    values = cases.values_list("position", "key", "preview", conversation)
    for position, key, preview, body in values.iterator(chunk_size=10):
        turns = (body or {}).get("turns", [])
        question = turns[-1]["user"] if turns else preview
        rows[position] = CaseRow(position, key, truncate_text(question, width), len(turns))
    outcomes = Outcome.current.filter(match_run_positions(run.pk, rows))
    finished_rows = {}
    for position, *outcome_values in outcomes.values_list(
        "position", "status", "score", "cost_usd", "latency_ms", "ttft_ms"
    ):
        row = finished_rows[position] = rows[position]
        row.status, row.score, row.cost_usd, row.latency_ms, row.ttft_ms = outcome_values
    _add_previews_and_reasons(run, finished_rows, width)
    return [rows[position] for position in positions if position in rows]


def _add_previews_and_reasons(run: Run, rows: dict[int, CaseRow], width: int) -> None:
    grade_statuses = _read_grade_statuses(run, rows)
    representatives = _select_representative_samples(grade_statuses, rows)
    if positions := [
        position
        for position, grades in grade_statuses.items()
        if any(grade_status.has_unscored for grade_status in grades)
    ]:
        _count_scored_results(run, {position: rows[position] for position in positions})
    answers = _load_answer_prefixes(
        run,
        {position: grade_status.sample for position, grade_status in representatives.items()},
        width,
    )
    for position, answer in answers.items():
        if answer.target_status == "ok":
            rows[position].output = truncate_text(answer.output or "", width)
            rows[position].answer = _format_answer_preview(answer, width)
    truncated_positions = [
        position for position, answer in answers.items() if answer.finish or answer.turns
    ]
    has_reasons = (
        ~Q(status="passed")
        | Q(results__contains='"passed":false')
        | Q(position__in=truncated_positions)
    )
    grades = GradeRecord.objects.filter(
        has_reasons, pk__in=[grade_status.pk for grade_status in representatives.values()]
    )
    columns = ("position", "status", "score", "results", "findings")
    for position, *grade in grades.values_list(*columns).iterator(chunk_size=10):
        # A retry may have superseded the answer between the two reads.
        if position in answers:
            lines = list_failure_reasons(Sample(answers[position], Grade(*grade)))
            rows[position].reasons = [truncate_text(line, width) for line in lines]


def _read_grade_statuses(run: Run, positions: Iterable[int]) -> dict[int, list[_GradeStatus]]:
    grade_statuses = defaultdict(list)
    grades = GradeRecord.current.filter(match_run_positions(run.pk, positions)).order_by(
        "position", "sample"
    )
    critical_findings = Case(
        When(findings__contains='"critical"', then="findings"), output_field=JsonText()
    )
    unscored = Case(When(results__contains='"score":null', then=True), default=False)
    for position, pk, sample, status, findings, has_unscored in grades.values_list(
        "position", "pk", "sample", "status", critical_findings, unscored
    ):
        grade_statuses[position].append(
            _GradeStatus(pk, sample, status, has_critical(findings or ()), has_unscored)
        )
    return grade_statuses


def _count_scored_results(run: Run, rows: dict[int, CaseRow]) -> None:
    scored, total = Counter[int](), Counter[int]()
    grades = GradeRecord.current.filter(match_run_positions(run.pk, rows))
    for position, results in grades.values_list("position", "results").iterator(chunk_size=10):
        scored[position] += sum(result["score"] is not None for result in results)
        total[position] += len(results)
    for position, row in rows.items():
        if scored[position] < total[position]:
            row.coverage = scored[position], total[position]


def _select_representative_samples(
    grade_statuses: dict[int, list[_GradeStatus]], rows: dict[int, CaseRow]
) -> dict[int, _GradeStatus]:
    """Select as `CaseResult.representative_sample` does, without loading the samples."""
    representatives = {}
    for position, samples in grade_statuses.items():
        row = rows[position]
        row.samples = [sample.status for sample in samples]
        representatives[position] = max(
            samples, key=lambda sample: (sample.has_critical_finding, sample.status == row.status)
        )
    return representatives


def _load_answer_prefixes(run: Run, samples: dict[int, int], width: int) -> dict[int, Answer]:
    answers = AnswerRecord.current.filter(
        match_run_positions(run.pk, samples), sample__in={*samples.values()}
    )
    answers = answers.annotate(start=Substr("output", 1, width + 1))
    # `details` can hold a whole trace, so load it only for an empty or truncated answer.
    incomplete = Q(start="") | Q(output=None) | Q(details__contains='"finish":"length"')
    details_if_incomplete = When(incomplete, then=F("details"))
    values = answers.values_list(
        "position", "sample", "start", Case(details_if_incomplete, output_field=JsonText())
    )
    return {
        position: deserialize_answer(prefix, details) if details else Answer(prefix)
        for position, sample, prefix, details in values
        if samples[position] == sample
    }


def _format_answer_preview(answer: Answer, width: int) -> str:
    calls = ", ".join(call.name for call in answer.tool_calls or ())
    return truncate_text(answer.output or answer.refusal or (calls and f"Calls {calls}"), width)
