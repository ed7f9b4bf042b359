"""Loads a saved JSON or JSONL report, to gate or export it or use it as a baseline."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from heapq import nsmallest
from pathlib import Path
from typing import Any, cast

import orjson
from pyroaring import BitMap
lazy from jsonschema import Draft202012Validator

from common.fields import to_json
from engine.core.cases import is_metadata_match
from engine.core.exceptions import InvalidInputError, Problem
from engine.core.settings import Sampling
from engine.core.text import format_count, format_quoted, truncate_text
from engine.grading import Grade
from engine.plan import Case
from policies.evidence import BaselineComparison, OutcomeCounts, Timing
from policies.formatting import build_rule_lines
from policies.gate import Gate, compute_gate, get_rule_results
from policies.models import PolicyVersion
from policies.rules import Rule
from policies.rules.base import UNANSWERED_REASON
from policies.rules.regression import NoRegression
from policies.validators import find_policy_problems, parse_policy
from runs.gates.baselines import (
    BaselineCase,
    BaselinePairs,
    MetadataFilter,
    RunBaseline,
    add_stored_cases,
)
from runs.gates.definitions import CaseDefinition, SuiteDefinition
from runs.gates.evidence import build_evidence
from runs.gates.suite_changes import SuiteDiff
from runs.models import Run
from runs.reports.formatting import describe_suite_changes, format_summary_metrics
from runs.reports.report import MAX_RULE_CASE_IDS, Report
from runs.results.aggregates import BitmapName, RunAggregate
from runs.results.records import FinishedCase, Sample, compute_case_metrics, deserialize_answer
from runs.results.selectors import CaseResult
from runs.selectors.filters import SORT_ORDERS, CaseFilter
from runs.selectors.runs import get_run_argument
from suites.files.documents import read_document
from suites.files.source import InputFile
from suites.files.spool import ListItem, SpooledList
from suites.models import PromptVersion, Suite
from suites.suite_file import read_policy

_RUN_FIELDS = ("state", "stop_reason", "partial", "target", "created_at", "finished_at")
_GATE_FIELDS = ("status", "passed", "verdict", "quality_policy", "guards")
_CASE_FIELDS = ("id", "input", "vars", "messages", "expected", "metadata")
# A file cannot be migrated, so the one code that decides a headline is restored when an earlier
# version's report is loaded. This is the text that those versions wrote: do not reword it.
_LEGACY_UNANSWERED_REASON = "It fails only because unanswered cases count as not passed"
# The exceptions raised by reading a value with the wrong structure.
_MALFORMED_ERRORS = (AttributeError, LookupError, TypeError, ValueError, InvalidInputError)


def _read_report(path: Path) -> tuple[Any, SpooledList]:
    """Return the header of the report at `path`, and its cases spooled to disk as JSON text.

    An invalid file raises InvalidInputError or another of _MALFORMED_ERRORS.
    """
    if path.suffix.lower() == ".jsonl":
        # The report of the largest allowed suite exceeds the default file size limit.
        with InputFile.from_path(path, max_bytes=path.stat().st_size).open_text() as text:
            header, lines = orjson.loads(text.readline()), enumerate(text, 2)
            return header, SpooledList(
                ListItem(line_number, len(line), line)
                for line_number, line in lines
                if line.strip()
            )
    document = read_document(path, spooled_key="cases").value
    if not isinstance(cases := document.pop("cases"), SpooledList):
        raise TypeError
    texts = ((line_number, _encode_json(case)) for line_number, case in cases)
    return orjson.loads(_encode_json(document)), SpooledList(
        ListItem(line_number, len(case_json), case_json) for line_number, case_json in texts
    )


def _encode_json(value: Any) -> bytes:
    """Encode `value`. The reader keeps numbers as source text, which is written unchanged."""
    return orjson.dumps(
        value, lambda number: orjson.Fragment(number.encode()), orjson.OPT_PASSTHROUGH_SUBCLASS
    )


class SavedReport(Report):
    """A report loaded from a file, with no database access. Its `run` is never saved."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            header, self._cases = _read_report(path)
            self._read_header(header)
        except _MALFORMED_ERRORS as error:
            if isinstance(error, InvalidInputError) and error.problems[0].file:
                raise
            raise self._build_error(
                "Is not a report. Write one with `--out report.json`."
            ) from None
        self.aggregate, self.run.case_count = RunAggregate(), 0
        self._aggregate_cases()

    def _read_header(self, header: dict[str, Any]) -> None:
        if not _is_valid_header(header) or header["passed"] != (header["status"] == "passed"):
            raise ValueError
        self.gate = cast(Gate, {key: header[key] for key in _GATE_FIELDS})
        self.summary = header["summary"]
        for result in get_rule_results(self.gate):
            if "code" not in result and result.get("reason") == _LEGACY_UNANSWERED_REASON:
                result["code"] = UNANSWERED_REASON.code
        self.run = Run(key=header["run_id"], **{key: header[key] for key in _RUN_FIELDS})
        self.run.gate, self.run.summary = self.gate, self.summary
        self.run.variant = header.get("variant") or ""
        self.run.selected_by_outcome = header.get("selected_by_outcome", False)
        self.definition = SuiteDefinition(
            header.get("grading") or {"detectors": self.summary.get("detectors", {})},
            live=self.summary["live"] is not None,
            is_complete=bool(header.get("grading")),
        )
        if self.run.partial:
            self.gate["partial"] = True
        self.run.suite = Suite(name=header["suite"])
        self.run.regraded_from = header["regraded_from"]
        self.run.branch, self.run.commit = header.get("branch") or "", header.get("commit") or ""
        self.run.labels, self.rule_cases = header.get("labels", {}), header.get("cases_behind", [])
        if number := (header["quality_policy"] or {}).get("policy_version"):
            self.run.policy_version = PolicyVersion(number=number)
        if number := header["prompt_version"]:
            self.run.prompt_version = PromptVersion(number=number)
        self.run.file_policy = any("source" in result for result in get_rule_results(self.gate))
        # Format eagerly, so that a malformed file is rejected before any output is written.
        build_rule_lines(self.gate)
        format_summary_metrics(self.summary)
        describe_suite_changes(self.summary)

    @property
    def grading(self) -> dict[str, Any] | None:
        return self.definition.grading if self.definition.is_complete else None

    def _aggregate_cases(self) -> None:
        for case in self.iter_cases():
            self.run.case_count += 1
            if case.status:
                try:
                    finished = FinishedCase.from_samples(case.position, case.samples, Sampling())
                    self.aggregate.add_case(replace(finished, status=case.status))
                except _MALFORMED_ERRORS:
                    raise self._build_error(
                        f"The case {format_quoted(case.key)} does not match the report schema.",
                        "invalid_report_case",
                    ) from None
        if self.run.case_count != self.summary["cases"]:
            raise self._build_error(
                f"summary.cases is {self.summary['cases']:,}, "
                f"but the file has {format_count(self.run.case_count, 'case')}.",
                "case_count_mismatch",
            )

    def iter_cases(
        self, positions: BitMap | None = None, *, brief: bool = False
    ) -> Iterator[CaseResult]:
        for position, (line, entry) in enumerate(self._cases):
            if positions is None or position in positions:
                try:
                    yield _parse_case_result(position, orjson.loads(entry))
                except _MALFORMED_ERRORS:
                    raise self._build_error(
                        f"The case on line {line} does not match the report schema.",
                        "invalid_report_case",
                    ) from None

    def iter_case_keys(self, positions: BitMap) -> Iterator[str]:
        return (case.key for case in self.iter_cases(positions)) if positions else iter(())

    def iter_baseline_cases(self, group: MetadataFilter) -> Iterator[BaselineCase]:
        matching_cases = (
            case
            for case in self.iter_cases()
            if not group or is_metadata_match(_get_case_metadata(case), group)
        )
        return ((case.key, case.digest, case.status or "") for case in matching_cases)

    def iter_case_definitions(self) -> Iterator[CaseDefinition]:
        for case in self.iter_cases():
            definition = CaseDefinition.parse(case.position, case.key, case.digest, case.body)
            if not self.definition.is_complete:
                results = next(
                    filter(None, (sample.grade.results for sample in case.samples)), None
                )
                definition = definition._replace(results=results)
            yield definition

    def _compare_suite(self, baseline: SavedReport, rules: Sequence[Rule]) -> SuiteDiff:
        by_key = {case.key: case for case in self.iter_case_definitions()}
        with baseline.check_grading():
            diff = SuiteDiff(baseline.run.key, baseline.definition, self.definition, rules)
            for case in baseline.iter_case_definitions():
                # A partial run does not show whether the suite still has the case.
                if case.key in by_key or not self.run.partial:
                    diff.add_case(case, by_key.get(case.key))
        return diff

    @contextmanager
    def check_grading(self) -> Iterator[None]:
        """Convert errors in `grading` to InvalidInputError.

        It is parsed only for a comparison, so that any version can print a newer report.
        """
        try:
            yield
        except AttributeError, LookupError, TypeError, ValueError:
            raise self._build_error(
                "`grading` is invalid in this report or in the report compared with it.",
                "invalid_grading",
            ) from None

    def apply_policy(self, policy: Path, *, baseline: SavedReport | None = None) -> None:
        """Recompute the gate using only the policy in the file `policy`."""
        definition, run = read_policy(policy, find_policy_problems), self.run
        incomparable = BitMap()
        if baseline:
            # Raises InvalidInputError for a partial or unfinished run.
            RunBaseline(baseline.run)
            if (name := baseline.run.suite.name) != run.suite.name:
                raise baseline._build_error(
                    f"Belongs to the suite {format_quoted(name)}, so it cannot be the baseline.",
                    "baseline_suite_mismatch",
                    suite=name,
                )
            diff = self._compare_suite(baseline, parse_policy(definition))
            incomparable, self.summary["suite_changes"] = diff.incomparable, diff.changes
        self._records = _SavedRecords(self, baseline, incomparable)
        evidence = build_evidence(
            self.aggregate,
            case_count=run.case_count,
            omitted_case_count=self.summary.get("left_out_cases", 0),
            is_finished=run.state == Run.State.COMPLETED,
            is_live=self.definition.live,
            is_partial=run.partial,
            detector_settings=self.summary.get("detectors", {}),
            records=self._records,
        )
        self.gate = compute_gate(evidence, definition)
        run.policy_version = None
        run.file_policy = None
        del self.rule_cases

    def select_positions(self, case_filter: CaseFilter) -> Sequence[int]:
        """Select cases for the rules of `apply_policy`: at most MAX_RULE_CASE_IDS, if sorted."""
        if case_filter.order in SORT_ORDERS:
            column = SORT_ORDERS[case_filter.order].lstrip("-")
            sign = -1 if "-" in SORT_ORDERS[case_filter.order] else 1
            metrics = ((getattr(case, column), case.position) for case in self.iter_cases())
            measured = (
                (sign * metric, position) for metric, position in metrics if metric is not None
            )
            return [position for _, position in nsmallest(MAX_RULE_CASE_IDS, measured)]
        positions = replace(case_filter, metadata={}, regressed="").match_cases(
            self.run, self.aggregate
        )
        if case_filter.metadata:
            positions &= self._records.match_metadata(case_filter.metadata, in_lists=True)
        for line in build_rule_lines(self.gate):
            if isinstance(line.rule, NoRegression) and line.rule.id == case_filter.regressed:
                pairs = self._records.build_pairs(line.rule.metadata)
                positions &= pairs.passed - self.aggregate.get_cases(BitmapName.STATUS_PASSED)
        return positions.to_array()

    def _build_error(
        self, message: str, code: str = "invalid_report", **params: Any
    ) -> InvalidInputError:
        return InvalidInputError([Problem(message, file=str(self._path), code=code, params=params)])


class _SavedRecords:
    def __init__(self, report: SavedReport, base: SavedReport | None, incomparable: BitMap) -> None:
        self._report, self._base, self._incomparable = report, base, incomparable

    def count_group(self, metadata: Mapping[str, Any], *, in_lists: bool) -> OutcomeCounts:
        return self._report.aggregate.count_statuses(
            self.match_metadata(metadata, in_lists=in_lists)
        )

    def match_metadata(self, metadata: Mapping[str, Any], *, in_lists: bool) -> BitMap:
        cases = self._report.iter_cases()
        return BitMap(
            case.position
            for case in cases
            if is_metadata_match(_get_case_metadata(case), metadata, in_lists)
        )

    def get_timing_at(self, timing: Timing, rank: int) -> float:
        answers = (sample.answer for case in self._report.iter_cases() for sample in case.samples)
        values = (getattr(answer, timing) for answer in answers if answer.target_status == "ok")
        return float(sorted(value for value in values if value is not None)[rank - 1])

    def compare_with_baseline(
        self, branch: str | None, metadata: MetadataFilter
    ) -> BaselineComparison | None:
        if not self._base:
            return None
        aggregate, by_outcome = self._report.aggregate, self._report.run.selected_by_outcome
        pairs = self.build_pairs(metadata)
        return pairs.compare_with(aggregate, self._base.run.key, selected_by_outcome=by_outcome)

    def build_pairs(self, metadata: MetadataFilter) -> BaselinePairs:
        baseline_cases = self._base.iter_baseline_cases(metadata) if self._base else ()
        baseline_statuses = {(key, digest): status for key, digest, status in baseline_cases}
        pairs = BaselinePairs(BitMap(), BitMap(), len(baseline_statuses))
        for case in self._report.iter_cases():
            pairs.add_case(case.position, baseline_statuses.get((case.key, case.digest)))
        return pairs.exclude_positions(self._incomparable)

    def get_calibration(self, name: str) -> tuple[int, Mapping[str, float | None]]:
        return 0, {}


def _is_valid_header(header: dict[str, Any]) -> bool:
    """Validate `header` against the schema. The cases are too many to validate this way."""
    schema = orjson.loads(Path(__file__).with_name("report.schema.json").read_bytes())
    return bool(Draft202012Validator(schema).is_valid(header | {"cases": []}))


def _get_case_metadata(case: CaseResult) -> dict[str, Any]:
    return dict(orjson.loads(case.body).get("metadata") or {})


def _parse_case_result(position: int, entry: dict[str, Any]) -> CaseResult:
    fields = {key: entry[key] for key in _CASE_FIELDS if key in entry}
    if "turns" in entry:
        fields["turns"] = [{"user": text} for text in entry["turns"]]
    samples = [_parse_sample(sample) for sample in entry["samples"]]
    preview = truncate_text(Case.model_validate(fields).get_question(), 200)
    grading = entry.get("grading", {})
    fields |= {key: grading[key] for key in ("assertions", "minimum_score") if key in grading}
    if "turn_assertions" in grading:
        for turn, assertions in zip(fields["turns"], grading["turn_assertions"], strict=True):
            turn["assertions"] = assertions
    # A case that had not finished is reported as unavailable, with only the samples that had.
    status = entry["status"] if samples else None
    outcome_values = samples, status, entry["score"], *compute_case_metrics(samples)
    return CaseResult(
        position, entry["id"], entry["digest"], preview, to_json(fields), *outcome_values
    )


def _parse_sample(entry: dict[str, Any]) -> Sample:
    details = {key: value for key, value in entry.items() if value is not None}
    metrics = [entry["score"], entry["cost_usd"], entry["latency_ms"], entry.get("ttft_ms")]
    for result in entry["assertions"]:
        metrics += [result["score"], *map(result["evaluator"].get, ("cost_usd", "duration_ms"))]
    if not all(isinstance(metric, int | float | None) for metric in metrics):
        raise TypeError
    grade = Grade(entry["status"], entry["score"], entry["assertions"], entry["findings"])
    return Sample(deserialize_answer(entry["output"], details), grade)


@dataclass(frozen=True)
class ReportBaseline(RunBaseline):
    report: SavedReport

    def match_cases(self, run: Run, group: MetadataFilter) -> BaselinePairs:
        return BaselinePairs.from_baseline_cases(run, self.report.iter_baseline_cases(group))

    def compare_suite(self, run: Run, case_set_id: int, rules: Sequence[Rule]) -> SuiteDiff:
        report, definition = self.report, SuiteDefinition.from_plan(run.plan)
        with report.check_grading():
            diff = SuiteDiff(self.key, report.definition, definition, rules)
            add_stored_cases(diff, report.iter_case_definitions(), case_set_id)
        return diff


def resolve_baseline(reference: str, *, suite: str) -> RunBaseline:
    """Return the baseline for `reference`: the path of a saved report, or a run reference."""
    if Path(reference).is_file():
        report = SavedReport(Path(reference))
        return ReportBaseline(report.run, report).require_suite(suite)
    return RunBaseline(get_run_argument(reference)).require_suite(suite)
