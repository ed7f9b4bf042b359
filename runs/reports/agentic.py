"""Exports a run in the agentic-evals report schema 1.0.

The schema cannot represent an unmeasured value, so an unscored result is written as a failed 0, as
that package does for an unavailable judge.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import orjson

from engine.core.cases import normalize_value
from engine.core.results import Result
from runs.reports.report import JsonObjectStream, Report, stream_json
from runs.results.records import Sample
from runs.results.selectors import CaseResult, list_failure_reasons

Fields = dict[str, Any]

_JUDGE_KEYS = (
    *("attempts", "provider", "model", "input_tokens", "output_tokens", "cost_usd"),
    *("cost_source", "samples", "completed_samples", "agreement"),
)


@dataclass
class _ScoreAccumulator:
    total: int = 0
    passed: int = 0
    weighted_sum: float = 0
    weight: float = 0

    def add_scores(self, passed: bool, scores: list[Fields]) -> None:
        self.total += 1
        self.passed += passed
        for score in scores:
            weight = score["metadata"].get("weight", 1)
            self.weighted_sum += score["value"] * weight
            self.weight += weight

    def to_metrics(self, suffix: str = "") -> Fields:
        return {
            f"total{suffix}": self.total,
            f"passed{suffix}": self.passed,
            f"failed{suffix}": self.total - self.passed,
            "pass_rate": self.passed / self.total if self.total else 0,
            "average_score": min(self.weighted_sum / self.weight, 1) if self.weight else 0,
        }


class _ReportTotals:
    """Totals that the run's summary lacks, accumulated while the cases are written."""

    def __init__(self) -> None:
        self.cases, self.latency_ms, self.retried_scores = _ScoreAccumulator(), 0.0, 0
        self.tags: defaultdict[str, _ScoreAccumulator] = defaultdict(_ScoreAccumulator)
        self.metrics: defaultdict[str, _ScoreAccumulator] = defaultdict(_ScoreAccumulator)
        self.cost_sources: Counter[str] = Counter()
        self.judge_cost_sources: Counter[str] = Counter()

    def add_case(self, case: Fields) -> Fields:
        for count in (self.cases, *(self.tags[tag] for tag in case["tags"])):
            count.add_scores(case["passed"], case["scores"])
        self.latency_ms += case["latency_ms"]
        if case["cost_usd"] is not None:
            self.cost_sources[case["cost_source"] or "unspecified"] += 1
        for score in case["scores"]:
            self.metrics[score["metric"]].add_scores(score["passed"], [score])
            score_metadata = score["metadata"]
            self.retried_scores += score_metadata.get("judge_attempts", 0) > score_metadata.get(
                "judge_samples", 1
            )
            if "judge_cost_usd" in score_metadata:
                self.judge_cost_sources[score_metadata.get("judge_cost_source", "unspecified")] += 1
        return case


def render_agentic_report(report: Report) -> Iterator[str]:
    yield from stream_json(JsonObjectStream(_iter_report_members(report)))
    yield "\n"


def _iter_report_members(report: Report) -> Iterator[tuple[str, Any]]:
    run, totals, is_live = report.run, _ReportTotals(), bool(report.summary["live"])
    yield "schema_version", "1.0"
    yield "suite_name", run.suite.name
    # Suites are not versioned, so the run ID identifies the content that the run pinned.
    yield "suite_version", run.key
    if run.prompt_version:
        yield "prompt_version", run.prompt_version.number
    yield "created_at", run.created_at
    # Without these placeholders, a regrade that omitted its failing cases would pass.
    numbers = range(1, report.summary.get("left_out_cases", 0) + 1)
    omitted_cases = (CaseResult(0, f"left-out-{number}", "", "", "{}", []) for number in numbers)
    yield (
        "cases",
        (
            totals.add_case(_serialize_case(case, is_live))
            for case in chain(report.iter_cases(), omitted_cases)
        ),
    )
    yield "summary", JsonObjectStream(iter(_build_summary(report, totals).items()))


def _build_summary(report: Report, totals: _ReportTotals) -> Fields:
    # Use the JSON report's summary, which includes the lists of case IDs.
    native_summary = dict(report.build_header()["summary"].items)
    case_count, priced_count = totals.cases.total, totals.cost_sources.total()
    summary = totals.cases.to_metrics("_cases") | {
        "total_cost_usd": native_summary["total_cost_usd"] if priced_count == case_count else None,
        "priced_cases": priced_count,
        "cost_sources": totals.cost_sources,
        "average_latency_ms": totals.latency_ms / case_count if case_count else 0,
        "metrics": {name: count.to_metrics() for name, count in totals.metrics.items()},
        "tags": {name: count.to_metrics("_cases") for name, count in totals.tags.items()},
    }
    judge: Fields = {
        "cost_sources": totals.judge_cost_sources,
        "retried_scores": totals.retried_scores,
    }
    if (counts := report.summary["judge"]) and counts["priced_scores"] < counts["judge_scores"]:
        # In agentic-evals, a judge call without a verdict also makes the total unknown.
        judge["total_cost_usd"] = None
    for name, extra in (("judge", judge), ("live", {"total_cases": case_count})):
        summary[name] = native_summary[name] and JsonObjectStream(
            _iter_non_null_items(dict(native_summary[name].items) | extra)
        )
    return summary


def _iter_non_null_items(fields: Fields) -> Iterator[tuple[str, Any]]:
    return ((key, value) for key, value in fields.items() if value is not None)


def _serialize_case(case: CaseResult, is_live: bool) -> Fields:
    metadata = orjson.loads(case.body).get("metadata") or {}
    tags = metadata.get("tags", [])
    sample = case.representative_sample
    answers = [
        case_sample.answer for case_sample in case.samples if case_sample.answer.output is not None
    ]
    costs = [answer.usage.cost_usd for answer in answers]
    latencies = [answer.latency_ms for answer in answers if answer.latency_ms is not None]
    answer = sample.answer if sample else None
    entry = {
        "case_id": case.key,
        "case_name": normalize_value(metadata.get("name", case.key)),
        "passed": case.status == "passed",
        "scores": _build_case_scores(case, is_live),
        "output": (answer and answer.output) or "",
        "trace_id": (answer and answer.trace and answer.trace.trace_id) or "",
        "latency_ms": sum(latencies) / len(latencies) if latencies else 0,
        "cost_usd": sum(filter(None, costs)) if costs and None not in costs else None,
        "cost_source": answers[0].usage.cost_source if answers else None,
        "sample_available": bool(answers),
        "tags": list(
            dict.fromkeys(map(normalize_value, tags if isinstance(tags, list) else [tags]))
        ),
        "metadata": metadata if latencies else metadata | {"latency_measured": False},
    }
    if is_live and answer:
        entry["target_status"] = answer.target_status
        entry["target_attempts"] = answer.target_attempts or None
        entry["target_error"] = answer.error["message"] if answer.error else None
    return entry


def _build_case_scores(case: CaseResult, is_live: bool) -> list[Fields]:
    if not case.samples:
        return [_build_failed_score("sample_available", "The case has not run.")]
    return [score for sample in case.samples for score in _build_sample_scores(sample, is_live)]


def _build_sample_scores(sample: Sample, is_live: bool) -> list[Fields]:
    scores = list(map(_serialize_score, sample.grade.results))
    has_required_failure = any(score["required"] and not score["passed"] for score in scores)
    if sample.grade.status != "passed" and not has_required_failure:
        unanswered_name = "target_call" if is_live else "sample_available"
        name = unanswered_name if sample.answer.output is None else "case_status"
        scores.append(_build_failed_score(name, " ".join(list_failure_reasons(sample)[:1])))
    return scores


def _build_failed_score(name: str, explanation: str) -> Fields:
    failed = {"value": 0, "passed": False, "required": True, "metadata": {}}
    return {"name": name, "metric": name, "explanation": explanation, **failed}


def _serialize_score(result: Result) -> Fields:
    evaluator: Fields = dict(result["evaluator"])
    score_metadata = {"status": evaluator["status"], "weight": result["weight"]}
    if is_judged := "attempts" in evaluator:
        evaluator |= {"latency_ms": evaluator["duration_ms"]}
        judge_fields = _iter_non_null_items(
            {key: evaluator.get(key) for key in (*_JUDGE_KEYS, "latency_ms")}
        )
        score_metadata |= {f"judge_{key}": value for key, value in judge_fields}
        score_metadata["judge_status"] = "unavailable" if result["score"] is None else "ok"
        if error := evaluator.get("error"):
            score_metadata["judge_error"] = error["message"]
        if values := result["details"].get("values"):
            score_metadata["judge_sample_values"] = [value / 100 for value in values]
            score_metadata["judge_verdicts"] = result["details"].get("verdicts")
    stem, _, number = result["name"].rpartition("_")
    return {
        "name": result["name"],
        # A name such as `regex_2` is another score of the metric `regex`.
        "metric": stem if stem and number.isdigit() else result["name"],
        "value": (result["score"] or 0) / 100,
        "passed": result["passed"],
        "required": result["required"],
        "explanation": result["reason"],
        "evaluator_type": "llm_judge" if is_judged else "deterministic",
        "evaluator": result["type"],
        "metadata": score_metadata,
    }
