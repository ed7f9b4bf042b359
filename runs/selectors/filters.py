"""Filters, searches and orders a run's cases. A filter is serialized as a URL query string."""

import re
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self
from urllib.parse import urlencode

import orjson
from django.db.models import F, OrderBy, Q
from pyroaring import BitMap

from common.db import build_icontains_filter
from common.fields import to_json
from engine.core.answers import Answer
from engine.core.cases import normalize_value
from engine.core.exceptions import Problem
from engine.core.results import UNREADABLE_REPLY
from engine.core.text import format_quoted, sanitize_text, suggest_closest, to_text
from engine.grading import Grade
from policies.formatting import RuleLine, build_rule_lines
from policies.rules.regression import NoRegression
from runs.gates.evidence import RunRecords
from runs.gates.services import get_retried_positions
from runs.models import AnswerRecord, GradeRecord, Outcome, Run
from runs.results.aggregates import (
    NOT_PASSED_BITMAPS,
    STATUS_BITMAPS,
    BitmapName,
    BitmapPrefix,
    RunAggregate,
)
from runs.results.cache import cache_by_revision
from runs.results.records import Sample, deserialize_answer
from runs.results.selectors import list_failure_reasons
from suites.case_sets import MetadataLookup
from suites.models import StoredCase

# Each order lists the worst cases first.
SORT_ORDERS = {"cost": "-cost_usd", "latency": "-latency_ms", "ttft": "-ttft_ms", "score": "score"}
_PARTIAL_SORT_SIZE = 2000
_CHUNK_SIZE = 50
STATUS_FILTERS = (*STATUS_BITMAPS, "not_run", "not_passed", "undecided")
MAX_SEARCH_CHARS = 200

_METADATA_PREFIX = "metadata."


class SortedPositions(Sequence[int]):
    """Case positions in one of SORT_ORDERS. Only an index far from both ends causes a full sort."""

    def __init__(self, run: Run, order: str, cases: BitMap) -> None:
        self._run, self._order, self._cases = run, order, cases

    def __len__(self) -> int:
        return len(self._cases)

    def __getitem__(self, key: Any) -> Any:
        requested = range(len(self))[key]
        if isinstance(requested, range):
            return [self[index] for index in requested]
        if requested < len(self._head):
            return self._head[requested]
        reverse_index = len(self) - 1 - requested
        return (
            self._tail[reverse_index]
            if reverse_index < _PARTIAL_SORT_SIZE and reverse_index < len(self._tail)
            else self._all_positions[requested]
        )

    def __contains__(self, position: object) -> bool:
        return isinstance(position, int) and position >= 0 and position in self._cases

    def index(self, value: int, start: int = 0, stop: int = sys.maxsize) -> int:
        return (self._head if value in self._head else self._all_positions).index(
            value, start, stop
        )

    @cached_property
    def _head(self) -> list[int]:
        return self._load_sorted_positions(_PARTIAL_SORT_SIZE)

    @cached_property
    def _tail(self) -> list[int]:
        """The last positions, reversed. Empty for an incomplete run, where they have no row."""
        return (
            self._load_sorted_positions(_PARTIAL_SORT_SIZE, reverse=True)
            if self._run.state == Run.State.COMPLETED
            else []
        )

    @cached_property
    def _all_positions(self) -> list[int]:
        ranked = self._load_sorted_positions(None)
        return [*ranked, *(self._cases - BitMap(ranked))]

    def _load_sorted_positions(self, limit: int | None, *, reverse: bool = False) -> list[int]:
        ranked = _fetch_sorted_positions(self._run, self._order, limit, reverse)
        return list(filter(self._cases.__contains__, ranked))


@cache_by_revision(8)
def _fetch_sorted_positions(run: Run, order: str, limit: int | None, reverse: bool) -> array[int]:
    column = SORT_ORDERS[order]
    key = OrderBy(F(column.lstrip("-")), descending=column.startswith("-"), nulls_last=True)
    ranked = Outcome.current.filter(run=run).order_by(key, "position")
    ranked = ranked.reverse() if reverse else ranked
    return array("I", ranked.values_list("position", flat=True)[:limit])


@cache_by_revision(8)
def search_cases(run: Run, text: str) -> BitMap:
    """Return the cases with `text` in an ID, input, expected value, metadata, reply or reason.

    The database prefilters on the stored JSON text. Python then checks the decoded values, so that
    JSON keys and assertion settings do not match.
    """
    cases = StoredCase.objects.filter(case_set_id=run.case_set_id)
    answers = AnswerRecord.current.filter(run=run)
    in_case = build_icontains_filter("key", text) | build_icontains_filter("preview", text)
    in_output = build_icontains_filter("output", text)
    positions = BitMap(cases.filter(in_case).values_list("position", flat=True))
    positions.update(answers.filter(in_output).values_list("position", flat=True))
    if len(positions) == run.case_count:
        return positions
    pattern = re.compile(re.escape(text), re.IGNORECASE)
    escaped_text = to_json(text)[1:-1]
    # A reason joins several stored values, so only a single word is certain to be contiguous.
    word = max(re.findall(r"[^\W_]+", text), key=len, default=escaped_text)
    sources = (
        (
            cases.filter(~in_case, build_icontains_filter("body", escaped_text)),
            ["body"],
            _get_case_texts,
        ),
        (answers.filter(_filter_details(word)), ["details"], _get_answer_texts),
        (
            GradeRecord.current.filter(_filter_grades(word), run=run),
            ["status", "score", "results", "findings"],
            _get_grade_texts,
        ),
    )
    for records, columns, get_texts in sources:
        rows = records.values_list("position", *columns).iterator(chunk_size=_CHUNK_SIZE)
        for position, *values in rows:
            if position not in positions and any(map(pattern.search, get_texts(*values))):
                positions.add(position)
    return positions


def _filter_details(word: str) -> Q:
    has_text = Q()
    for key in ("turns", "target_error", "refusal"):
        has_text |= Q(details__contains=f'"{key}":')
    return (build_icontains_filter("details", word) & has_text) | Q(
        details__contains='"finish":"length"'
    )


def _filter_grades(word: str) -> Q:
    has_failure = Q(results__contains='"passed":false')
    # The reasons of these grades are generated, and are not in `results`.
    has_generated_reason = Q(findings__contains='"critical"') | (~Q(status="passed") & ~has_failure)
    return (build_icontains_filter("results", word) & has_failure) | has_generated_reason


def _get_case_texts(body: str) -> Iterator[str]:
    case: dict[str, Any] = orjson.loads(body)
    yield from (turn["user"] for turn in case.get("turns", ()))
    yield from (message["content"] for message in case.get("messages", ()))
    values = [case.get("input"), case.get("expected")]
    values += [*case.get("vars", {}).values(), *case.get("metadata", {}).values()]
    yield from (to_text(value) for value in values if value is not None)


def _get_answer_texts(details: dict[str, Any]) -> Iterator[str]:
    answer = deserialize_answer(None, details)
    for reply in (answer, *(answer.turns or ())):
        yield from filter(None, (reply.output, reply.refusal))
    yield from list_failure_reasons(Sample(answer, Grade("passed", None, [], [])))


def _get_grade_texts(*columns: Any) -> list[str]:
    return list_failure_reasons(Sample(Answer(""), Grade(*columns)))


FLAGS = {
    "critical": "Critical finding",
    "warning": "Warning",
    UNREADABLE_REPLY: "Not checked for false confirmations",
    "unscored": "Unscored assertion",
    "awaiting_review": "Awaiting review",
    "reviewed": "Reviewed",
    "review:override": "Overridden",
    "dismissed": "Dismissed finding",
    "flaky": "Flaky",
    "retried": "Retried",
    "unanswered": "Unanswered sample",
    "target_retried": "Took several attempts",
    "judged": "Scored by a judge",
    "judge_unscored": "No verdict from a judge",
}
_TEXT_FIELDS = (
    "status",
    "flag",
    "assertion",
    "assertion_type",
    "regressed",
    "agreement_below",
    "q",
)


@dataclass(frozen=True)
class CaseFilter:
    """A case must match every field that is set. An unknown status or flag matches nothing."""

    status: str = ""
    flag: str = ""
    # Cases in which the assertion of this name, or any of this type, failed or is unscored.
    assertion: str = ""
    assertion_type: str = ""
    # The id of a no_regression rule: cases that its baseline passed and this run did not.
    regressed: str = ""
    agreement_below: str = ""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # Text in the case, a reply or a reason, in any letter case.
    q: str = ""
    order: str = "suite"

    @classmethod
    def from_query(cls, query: Mapping[str, Any]) -> Self:
        """Parse `query`, ignoring unknown parameters. Metadata is `metadata.KEY=VALUE`."""
        cleaned_query = {sanitize_text(name): sanitize_text(value) for name, value in query.items()}
        texts = {name: cleaned_query.get(name, "") for name in _TEXT_FIELDS}
        texts["q"] = texts["q"].strip()[:MAX_SEARCH_CHARS]
        metadata = {
            name.removeprefix(_METADATA_PREFIX): value
            for name, value in cleaned_query.items()
            if name.startswith(_METADATA_PREFIX)
        }
        return cls(**texts, metadata=metadata, order=cleaned_query.get("order") or "suite")

    @classmethod
    def from_rule(cls, line: RuleLine) -> Self:
        """Return the filter for the cases that count against the rule of `line`."""
        case_filter = cls(**line.rule.get_case_filter())
        if case_filter.status == "not_passed" and line.status == "unavailable":
            # The failed cases alone did not fail the rule, so select the undecided ones.
            return replace(case_filter, status="undecided")
        return cls(flag=UNREADABLE_REPLY) if line.result.get("unreadable") else case_filter

    def to_parameters(self) -> dict[str, str]:
        texts = {name: value for name in _TEXT_FIELDS if (value := getattr(self, name))}
        metadata = {
            _METADATA_PREFIX + key: normalize_value(value) for key, value in self.metadata.items()
        }
        return texts | metadata | ({} if self.order == "suite" else {"order": self.order})

    def to_query_string(self) -> str:
        """Return the query string without "?". It is empty if no field is set."""
        return urlencode(self.to_parameters())

    def find_problems(self) -> list[Problem]:
        """Return a Problem for each unknown `status`, `flag` or `order` value."""
        problems = []
        choices_by_field = {
            "status": STATUS_FILTERS,
            "flag": (*FLAGS,),
            "order": ("suite", *SORT_ORDERS),
        }
        for name, choices in choices_by_field.items():
            if (value := getattr(self, name)) and value not in choices:
                hint = suggest_closest(value, choices) or f" Use one of: {', '.join(choices)}."
                message = f"There is no {name} {format_quoted(value)}.{hint}"
                params = {"field": name, "value": value}
                problems.append(Problem(message, code="invalid_choice", params=params))
        return problems

    def match_cases(
        self, run: Run, aggregate: RunAggregate, groups: MetadataLookup | None = None
    ) -> BitMap:
        """Return the matching positions. Filters that share `groups` share one metadata query."""
        positions = BitMap(range(run.case_count))
        if self.status:
            positions &= filter_by_status(run, aggregate, self.status)
        if self.flag:
            positions &= filter_by_flag(run, aggregate, self.flag)
        if self.assertion:
            positions &= _find_failed_or_unscored(aggregate, self.assertion)
        if self.assertion_type:
            names = (name for type, name in aggregate.assertions if type == self.assertion_type)
            positions &= _find_failed_or_unscored(aggregate, *names)
        if self.regressed:
            positions &= _find_regressed_cases(run, aggregate, self.regressed)
        if self.agreement_below:
            positions &= _find_low_agreement_cases(aggregate, self.agreement_below)
        if self.metadata:
            positions &= (groups or MetadataLookup([run.case_set_id])).find_positions(
                run.case_set_id, self.metadata
            )
        if self.q and positions:
            positions &= search_cases(run, self.q)
        return positions

    def list_positions(self, run: Run, aggregate: RunAggregate) -> Sequence[int]:
        """Return the matching positions in display order. Cases with no sort value come last."""
        positions = self.match_cases(run, aggregate)
        return (
            SortedPositions(run, self.order, positions)
            if self.order in SORT_ORDERS
            else positions.to_array()
        )


def filter_by_status(run: Run, aggregate: RunAggregate, status: str) -> BitMap:
    """Return the cases with `status`. `not_passed` and `undecided` are as in the pass rate."""
    if status == "not_passed":
        return aggregate.get_cases(*NOT_PASSED_BITMAPS)
    if status == "undecided":
        return BitMap(range(run.case_count)) - aggregate.get_cases(
            BitmapName.STATUS_PASSED, *NOT_PASSED_BITMAPS
        )
    if status == "not_run":
        return BitMap(range(run.case_count)) - aggregate.get_cases(*STATUS_BITMAPS.values())
    return aggregate.get_cases(STATUS_BITMAPS[status]) if status in STATUS_BITMAPS else BitMap()


def filter_by_flag(run: Run, aggregate: RunAggregate, flag: str) -> BitMap:
    if flag == "retried":
        return get_retried_positions(run)
    return aggregate.get_cases(BitmapName(flag)) if flag in FLAGS else BitMap()


def _find_failed_or_unscored(aggregate: RunAggregate, *names: str) -> BitMap:
    failed = aggregate.get_cases_by_prefix(BitmapPrefix.FAILED)
    unscored = aggregate.get_cases_by_prefix(BitmapPrefix.UNSCORED)
    return BitMap.union(
        BitMap(), *(cases[name] for cases in (failed, unscored) for name in names if name in cases)
    )


def _find_regressed_cases(run: Run, aggregate: RunAggregate, rule_id: str) -> BitMap:
    rules = (line.rule for line in build_rule_lines(run.gate) if line.rule.id == rule_id)
    scopes = [(rule.branch, rule.metadata) for rule in rules if isinstance(rule, NoRegression)]
    records = RunRecords(run, aggregate)
    return BitMap.union(BitMap(), *(records.find_regressed_cases(*scope) for scope in scopes))


def _find_low_agreement_cases(aggregate: RunAggregate, threshold: str) -> BitMap:
    try:
        levels = [
            cases
            for level, cases in aggregate.group_by_agreement().items()
            if level < float(threshold)
        ]
    except ValueError:
        levels = []
    return BitMap.union(BitMap(), *levels)
