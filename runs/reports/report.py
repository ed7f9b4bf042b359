"""The Report object and its JSON serialization. The other formats present the same data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import orjson
from pyroaring import BitMap

from policies.formatting import RuleLine, RuleSource, build_rule_lines
from policies.gate import Gate
from runs.gates.definitions import get_case_grading, get_grading
from runs.gates.services import compute_gate_and_summary, load_run_aggregate
from runs.models import Run
from runs.results.aggregates import BitmapName, sum_chunk_aggregates
from runs.results.records import Sample, serialize_answer_details
from runs.results.selectors import CaseResult, iter_case_results
from runs.results.summary import Summary, build_assertion_rows
from runs.selectors.filters import CaseFilter, filter_by_status
from suites.case_sets import iter_case_keys

SCHEMA_VERSION = 1
MAX_RULE_CASE_IDS = 5

# In every sample, null when not measured. Other keys appear only when they have a value.
_SAMPLE_DEFAULTS = dict.fromkeys(
    (
        "target_status",
        "target_attempts",
        "latency_ms",
        "ttft_ms",
        "cost_usd",
        "input_tokens",
        "output_tokens",
    )
)


@dataclass
class JsonObjectStream:
    """A JSON object whose members are produced lazily during serialization."""

    items: Iterator[tuple[str, Any]]


class RuleCases(TypedDict):
    """A sample of the cases that count against a rule that did not pass."""

    rule: str
    source: RuleSource
    # None when the rule is a mean or a total, and these are its worst cases.
    count: int | None
    ids: list[str]


class Report:
    gate: Gate
    summary: Summary

    def __init__(self, run: Run) -> None:
        is_completed = run.state == Run.State.COMPLETED
        self.run = run
        self.aggregate = load_run_aggregate(run) if is_completed else sum_chunk_aggregates(run)
        # Calls in flight when a run is cancelled or stopped are stored after its gate.
        is_outdated = run.is_active or (
            not is_completed
            and len(filter_by_status(run, self.aggregate, "not_run"))
            != run.summary["statuses"]["not_run"]
        )
        self.gate, self.summary = (
            compute_gate_and_summary(run, self.aggregate)
            if is_outdated
            else (run.gate, run.summary)
        )

    def iter_cases(
        self, positions: BitMap | None = None, *, brief: bool = False
    ) -> Iterator[CaseResult]:
        """Yield the cases at `positions`, or all. `brief` may omit passed cases' samples."""
        return iter_case_results(self.run, positions, brief=brief)

    def iter_case_keys(self, positions: BitMap) -> Iterator[str]:
        return iter_case_keys(self.run.case_set_id, positions)

    def select_positions(self, case_filter: CaseFilter) -> Sequence[int]:
        return case_filter.list_positions(self.run, self.aggregate)

    @property
    def grading(self) -> dict[str, Any] | None:
        """The grading settings, from which a run with this baseline detects suite changes."""
        return get_grading(self.run.plan)

    @cached_property
    def rule_cases(self) -> list[RuleCases]:
        entries = (
            self._find_rule_cases(line)
            for line in build_rule_lines(self.gate)
            if line.status != "passed"
        )
        return [entry for entry in entries if entry]

    def _find_rule_cases(self, line: RuleLine) -> RuleCases | None:
        case_filter = CaseFilter.from_rule(line)
        is_ranked = case_filter.order != "suite"
        # The worst measured cases do not explain a missing metric.
        if case_filter == CaseFilter() or (is_ranked and line.status != "failed"):
            return None
        positions = self.select_positions(case_filter)
        if not (ids := list(self.iter_case_keys(BitMap(positions[:MAX_RULE_CASE_IDS])))):
            return None
        count = None if is_ranked else len(positions)
        return {"rule": line.rule.id, "source": line.source, "count": count, "ids": ids}

    def build_header(self) -> dict[str, Any]:
        """Return the report without its cases."""
        run, gate = self.run, self.gate
        return {
            "schema_version": SCHEMA_VERSION,
            "run_id": run.key,
            "suite": run.suite.name,
            "state": run.state,
            "stop_reason": run.stop_reason,
            "partial": run.partial,
            "selected_by_outcome": run.selected_by_outcome,
            "status": gate["status"],
            "passed": gate["passed"],
            "verdict": gate["verdict"],
            "target": run.target,
            "variant": run.variant or None,
            "prompt_version": run.prompt_version.number if run.prompt_version else None,
            "regraded_from": run.regraded_from or None,
            "branch": run.branch or None,
            "commit": run.commit or None,
            "labels": run.labels,
            "created_at": run.created_at,
            "finished_at": run.finished_at,
            "summary": _to_object_stream(self._build_full_summary()),
            "quality_policy": gate["quality_policy"],
            "guards": gate["guards"],
            "cases_behind": self.rule_cases,
            "grading": self.grading,
        }

    def _build_full_summary(self) -> dict[str, Any]:
        summary = {**self.summary, "assertions": build_assertion_rows(self.aggregate)}
        summary.setdefault("average_ttft_ms", None)
        if judge := self.summary["judge"]:
            agreement = (
                (key, level)
                for level, positions in self.aggregate.group_by_agreement().items()
                for key in self.iter_case_keys(positions)
            )
            lists = {"unavailable_cases": self._iter_bitmap_keys(BitmapName.JUDGE_UNSCORED)}
            summary["judge"] = _to_object_stream(
                {**judge, **lists, "case_agreement": JsonObjectStream(agreement)}
            )
        if live := self.summary["live"]:
            timed_out = self._iter_bitmap_keys(BitmapName.STATUS_TIMED_OUT)
            errors = self._iter_bitmap_keys(BitmapName.STATUS_ERROR)
            summary["live"] = _to_object_stream(
                {**live, "timed_out_case_ids": timed_out, "error_case_ids": errors}
            )
        return summary

    def _iter_bitmap_keys(self, bitmap_name: BitmapName) -> Iterator[str]:
        return self.iter_case_keys(self.aggregate.get_cases(bitmap_name))


def serialize_case(result: CaseResult) -> dict[str, Any]:
    case = orjson.loads(result.body)
    return {
        "id": result.key,
        "status": result.status or "unavailable",
        "score": result.score,
        "flaky": result.flaky,
        "digest": result.digest,
        "metadata": case.get("metadata", {}),
        **{key: case[key] for key in ("input", "vars", "messages", "expected") if key in case},
        **({"turns": [turn["user"] for turn in case["turns"]]} if "turns" in case else {}),
        **({"grading": grading} if (grading := get_case_grading(case)) else {}),
        "samples": [_serialize_sample(sample, case.get("context")) for sample in result.samples],
    }


def _serialize_sample(sample: Sample, context: Any) -> dict[str, Any]:
    return {
        "status": sample.grade.status,
        "score": sample.grade.score,
        "output": sample.answer.output,
        "context": context,
        **_SAMPLE_DEFAULTS,
        **serialize_answer_details(sample.answer),
        **({"error": sample.answer.error} if sample.answer.error else {}),
        "assertions": sample.grade.results,
        "findings": sample.grade.findings,
    }


def render_json_report(report: Report) -> Iterator[str]:
    cases = map(serialize_case, report.iter_cases())
    yield from stream_json(_to_object_stream(report.build_header() | {"cases": cases}))
    yield "\n"


def render_jsonl_report(report: Report) -> Iterator[str]:
    """Yield the report header on the first line, then one case per line."""
    yield from (
        fragment.replace("\n", "")
        for fragment in stream_json(_to_object_stream(report.build_header()))
    )
    for case in report.iter_cases():
        yield "\n" + orjson.dumps(serialize_case(case)).decode()
    yield "\n"


def stream_json(value: Any) -> Iterator[str]:
    """Serialize `value`. Iterators and JsonObjectStreams are streamed, one member per line."""
    if isinstance(value, JsonObjectStream):
        yield "{"
        for index, (key, item) in enumerate(value.items):
            yield f"{',' if index else ''}\n{orjson.dumps(key).decode()}: "
            yield from stream_json(item)
        yield "\n}"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield f"{',' if index else ''}\n{orjson.dumps(item).decode()}"
        yield "]"
    else:
        yield orjson.dumps(value).decode()


def _to_object_stream(members: dict[str, Any]) -> JsonObjectStream:
    return JsonObjectStream(iter(members.items()))
