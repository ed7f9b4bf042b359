"""Template contexts for a run's header and tabs, the run table and cost estimates."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from django import forms
from django.core.paginator import Page
from django.db.models import F, QuerySet
from django.db.models.functions import Now
from django.http import HttpRequest
from django.urls import reverse

from dashboard.markup import format_label
from dashboard.runs.forms import NewRunForm, RegradeForm
from dashboard.shortcuts import paginate_items
from engine.core.credentials import mask_plan
from engine.core.exceptions import ApplicationError
from engine.core.formatting import format_exact, format_metric
from engine.core.text import format_count, to_text, truncate_text
from engine.providers.vendors import VENDORS
from policies.formatting import RuleLine, build_rule_lines, format_paired_counts, format_verdict
from policies.gate import ACCEPTABLE_SCORE, SHIP_READY_SCORE, Gate, get_rule_results
from policies.rules.scores import JudgeCalibration
from policies.validators import parse_policy
from runs.lifecycle.creation import count_regrade_cases
from runs.models import AnswerRecord, Chunk, Run
from runs.plans import get_cost_limit
from runs.preflight.drafts import is_plan_changed
from runs.preflight.estimates import MAX_SAMPLED_CASES, Estimate, estimate_regrade
from runs.preflight.previews import RunPreview, build_run_preview
from runs.preflight.retries import count_retryable_errors, has_unresolved_judge
from runs.reports.formats import FORMATS
from runs.reports.formatting import describe_suite_changes, list_run_notices
from runs.reports.report import Report
from runs.results.aggregates import CounterName
from runs.results.summary import Drift, build_assertion_rows
from runs.selectors.filters import (
    FLAGS,
    SORT_ORDERS,
    CaseFilter,
    filter_by_status,
)
from runs.selectors.runs import filter_by_headline_status, list_runs
from runs.services.runs import is_cost_limit_reached
from suites.case_sets import MetadataLookup
from suites.etags import compute_etag
from suites.models import RegisteredProvider, Suite

_MAX_SUGGESTION_RUNS = 200
_MAX_PROMPT_CHARS = 20_000
_ASSERTION_COLUMNS = {"type", "name", "weight", "required", "threshold"}
_REDUCER_LABELS = {
    "all": "all must pass",
    "any": "at least one must pass",
    "majority": "a majority must pass",
}
_STATUS_SORT_ORDER = {"failed": 0, "unavailable": 1, "passed": 2}
_MIN_VISIBLE_RULES, _MAX_VISIBLE_RULES = 3, 12
# Stop reasons that usually require different settings, which a resume cannot change.
_SETUP_ERRORS = ("unknown_model", "no_endpoint", "provider_not_found")
_MODEL_OPTIONS = ("tool_results", "max_steps", "output_schema", "stream")
_ORDER_LINK_LABELS = {
    "cost": "Highest cost",
    "latency": "Slowest",
    "ttft": "Slowest",
    "score": "Lowest",
}


def build_estimate_context(
    form: forms.Form | None, compute_estimate: Callable[[], Estimate | RunPreview]
) -> dict[str, Any]:
    """Return the context for runs/estimate.html, shown before any action that costs money.

    `compute_estimate` is called only if `form` is None or valid. It may raise InvalidInputError.
    """
    if form is not None and not form.is_valid():
        errors = (f"{field.label}: {error}" for field in form for error in field.errors)
        return {"blocking_errors": list(errors)}
    try:
        result = compute_estimate()
    except ApplicationError as error:
        return {
            "blocking_errors": [
                str(problem) if problem.case else problem.message for problem in error.problems
            ]
        }
    if isinstance(result, Estimate):
        result = RunPreview(
            result, min(result.cases, MAX_SAMPLED_CASES), partial=False, cautions=[]
        )
    return {
        "preview": result,
        "call_count": sum(call_estimate.calls for call_estimate in result.estimate.calls),
        "warnings": result.cautions,
        "blocking_errors": [problem.message for problem in result.obstacles],
    }


def select_table_runs(*, status: str = "", **filters: Any) -> QuerySet[Run]:
    """Return the runs that match `filters`, annotated for runs/table.html."""
    annotations = {"suite_name": F("suite__name"), "policy_number": F("policy_version__number")}
    runs = list_runs(**filters).annotate(**annotations).select_related("prompt_version")
    if status:
        runs = filter_by_headline_status(runs, status)
    return runs.defer("prompt_version__prompt", "prompt_version__system")


def build_setup_context(run: Run) -> dict[str, Any]:
    """Return the run's pinned settings, without providers or the target's headers and body."""
    plan, policy = mask_plan(run.plan), run.policy_version
    model = plan["target"] if run.prompt_version_id else {}
    return {
        "prompt": truncate_text(model.get("prompt") or "", _MAX_PROMPT_CHARS),
        "system": truncate_text(model.get("system") or "", _MAX_PROMPT_CHARS),
        "params": _format_settings(model.get("params") or {}),
        "tools": len(model.get("tools") or ()),
        "model_options": _format_settings({name: model.get(name) for name in _MODEL_OPTIONS}),
        "judge": plan["judge"] and plan["judge"]["model"],
        "sampling": _describe_sampling(plan["sampling"]),
        "assertions": [
            (assertion, _format_settings(assertion, _ASSERTION_COLUMNS))
            for assertion in plan["assertions"]
        ],
        "rules": parse_policy(policy.definition) if policy else [],
        "file_rules": parse_policy(run.file_policy) if run.file_policy else [],
    }


def _format_settings(values: dict[str, Any], exclude: Container[str] = ()) -> list[tuple[str, str]]:
    return [
        (name, truncate_text(to_text(value), 500))
        for name, value in values.items()
        if name not in exclude and value not in (None, {}, [])
    ]


def _describe_sampling(sampling: dict[str, Any]) -> str:
    if sampling["samples"] == 1:
        return "One sample per case"
    rate = sampling["minimum_pass_rate"]
    requirement = (
        f"{format_exact(rate, 'share')} must pass" if rate else _REDUCER_LABELS[sampling["reducer"]]
    )
    return f"{sampling['samples']} samples per case; {requirement}"


_FORMAT_NAMES = {
    "console": "Text summary",
    "junit": "JUnit",
    "markdown": "Markdown",
    "github": "GitHub annotations",
    "agentic-evals": "agentic-evals",
}


@dataclass(frozen=True)
class RuleRow:
    line: RuleLine
    # The link to the cases that determined the result, if any.
    link_text: str = ""
    url: str = ""


def build_run_header(report: Report) -> dict[str, Any]:
    """Return the context of the header of every run tab: gate, rules and actions."""
    run, summary = report.run, report.summary
    results = zip(build_rule_lines(report.gate), get_rule_results(report.gate), strict=True)
    lines = sorted(results, key=lambda pair: _STATUS_SORT_ORDER[pair[0].status])
    judge = summary["judge"]
    groups = MetadataLookup(
        [run.case_set_id], (CaseFilter.from_rule(line).metadata for line, _ in lines)
    )
    rows = [
        _build_rule_row(line, report, groups, result.get("baseline"))
        for line, result in lines
        if not line.is_routine
    ]
    error_count = 0 if run.is_active else count_retryable_errors(run, report.aggregate)
    return {
        "run": run,
        "gate": report.gate,
        "summary": summary,
        "verdict": format_verdict(report.gate),
        "outcome": format_gate_outcome(report.gate),
        "notices": list_run_notices(run),
        "suite_changes": describe_suite_changes(summary),
        **_split_rule_rows(rows),
        "drift": _build_drift_context(run, summary["drift"]),
        "routine_guards": [
            line.rule.describe_metric().lower() for line, _ in lines if line.is_routine
        ],
        "finished_count": run.case_count - summary["statuses"]["not_run"],
        "judged_count": judge and judge["judge_scores"] - judge["unavailable_scores"],
        "has_reuse": summary["reused_answers"] or (judge and judge["reused_scores"]),
        "is_waiting_for_worker": _is_waiting_for_worker(run),
        "timed_count": report.aggregate.get_sum(CounterName.LATENCY_KNOWN),
        "ttft_count": report.aggregate.get_sum(CounterName.TTFT_KNOWN),
        "error_count": error_count,
        "has_setup_error": run.stop_type in _SETUP_ERRORS,
        "has_unresolved_judge": not (run.is_active or error_count)
        and has_unresolved_judge(run, report.aggregate),
        "cost_limit": get_cost_limit(run),
        "is_cost_limit_reached": is_cost_limit_reached(run, get_cost_limit(run)),
        "formats": [(name, _FORMAT_NAMES.get(name, name.upper())) for name in FORMATS],
    }


def can_continue(run: Run) -> bool:
    """Return whether the dashboard may retry or resume `run`."""
    return not (run.is_active or run.runs_python or run.suite.archived_at or run.is_being_deleted)


def can_regrade(run: Run) -> bool:
    return can_continue(run) and (
        run.state == Run.State.COMPLETED or AnswerRecord.current.filter(run=run).exists()
    )


def _split_rule_rows(rows: list[RuleRow]) -> dict[str, Any]:
    """Split `rows`, sorted with failed rules first, into visible and collapsed rules."""
    failed_count = sum(row.line.status == "failed" for row in rows)
    visible_count = max(_MIN_VISIBLE_RULES, min(failed_count, _MAX_VISIBLE_RULES))
    if len(rows) <= visible_count + 1:
        # The summary of one collapsed rule would take as much space as the rule.
        visible_count = len(rows)
    counts = Counter(row.line.status for row in rows[visible_count:])
    return {
        "visible_rules": rows[:visible_count],
        "collapsed_rules": rows[visible_count:],
        "collapsed_counts": ", ".join(f"{count:,} {status}" for status, count in counts.items()),
    }


def format_gate_outcome(gate: Gate) -> str:
    if gate["passed"]:
        bounds_by_verdict = {
            "acceptable_with_caveats": SHIP_READY_SCORE,
            "needs_work": ACCEPTABLE_SCORE,
        }
        bound = bounds_by_verdict.get(gate["verdict"] or "")
        return "Every rule passed" + (f", but the mean score is below {bound}." if bound else ".")
    status_counts = Counter[str](line.status for line in build_rule_lines(gate))
    return " ".join(
        f"{format_count(status_counts[status], 'rule')} {outcome}."
        for status, outcome in (("failed", "failed"), ("unavailable", "cannot be decided"))
        if status_counts[status]
    )


def build_compare_url(base: str, run: str, **query: str) -> str:
    return reverse("compare:runs", query={"base": base, "run": run, **query})


def _build_drift_context(run: Run, drift: Drift | None) -> dict[str, str] | None:
    if not drift:
        return None
    return {
        "change": format_metric(drift["difference"], "points"),
        "baseline": drift["baseline"],
        "description": format_paired_counts(drift),
        "url": build_compare_url(drift["baseline"], run.key),
    }


def _build_rule_row(
    line: RuleLine, report: Report, groups: MetadataLookup, baseline: Any
) -> RuleRow:
    def build_linked_row(link_text: str, case_filter: CaseFilter) -> RuleRow:
        url = reverse("runs:detail", args=[report.run.key], query=case_filter.to_parameters())
        return RuleRow(line, link_text, url)

    if isinstance(line.rule, JudgeCalibration):
        # The evidence is human audits, which span several runs.
        return RuleRow(line, "Audits", reverse("calibration:list"))
    if not line.rule.get_case_filter():
        return RuleRow(line)
    deciding_filter = CaseFilter.from_rule(line)
    if deciding_filter.order in SORT_ORDERS:
        return build_linked_row(_ORDER_LINK_LABELS[deciding_filter.order], deciding_filter)
    if count := len(deciding_filter.match_cases(report.run, report.aggregate, groups)):
        return build_linked_row(format_count(count, "case"), deciding_filter)
    if baseline and Run.objects.filter(key=baseline).exists():
        # Removed or changed cases determined the result, and only the comparison counts those.
        return RuleRow(line, "Compare", build_compare_url(baseline, report.run.key))
    if line.rule.unit == "score" and line.status == "failed":
        # A mean can be below the minimum even if every score meets its own threshold.
        return build_linked_row(_ORDER_LINK_LABELS["score"], CaseFilter(order="score"))
    if line.status != "passed" and getattr(line.rule, "confidence", None):
        # Every case passed, but the sample is too small for the required confidence.
        return build_linked_row("All cases", CaseFilter(metadata=deciding_filter.metadata))
    return RuleRow(line)


def _is_waiting_for_worker(run: Run) -> bool:
    """Return whether `run` is an active shared run with no unexpired chunk lease."""
    if not run.is_active or run.owner_id or run.is_awaiting_client:
        return False
    return not run.chunks.filter(state=Chunk.State.LEASED, expires_at__gt=Now()).exists()


def compute_rows_etag(report: Report, page: Page[int]) -> str:
    """Return an ETag of the rows and the pager, so that a poll can omit them if unchanged."""
    unfinished_positions = filter_by_status(report.run, report.aggregate, "not_run")
    rows = [(position, position in unfinished_positions) for position in page]
    return compute_etag([report.run.revision, page.paginator.count, rows])


def iter_active_filters(case_filter: CaseFilter, report: Report) -> Iterator[tuple[str, str]]:
    """Yield (label, query string that removes it) for each filter without a dedicated chip."""
    labels = {
        "status": format_label(case_filter.status),
        "flag": FLAGS.get(case_filter.flag, case_filter.flag),
        "assertion": f"{case_filter.assertion} not passed",
        "assertion_type": f"Any {case_filter.assertion_type} not passed",
        "regressed": "Passed in the baseline, not here",
        "agreement_below": f"Judge agreement below {case_filter.agreement_below}",
    }
    if report.summary["statuses"].get(case_filter.status):
        del labels["status"]
    for name, label in labels.items():
        if getattr(case_filter, name):
            cleared: dict[str, Any] = {name: ""}
            yield label, replace(case_filter, **cleared).to_query_string()
    for key, value in case_filter.metadata.items():
        other_metadata = {
            name: other_value for name, other_value in case_filter.metadata.items() if name != key
        }
        yield f"{key} is {value}", replace(case_filter, metadata=other_metadata).to_query_string()


def build_assertion_page(request: HttpRequest, report: Report) -> Page[Any]:
    """Return a page of results by assertion, with the most failures first."""
    rows = build_assertion_rows(report.aggregate)
    rows.sort(key=lambda row: (row["passed"] - row["scored"], row["scored"] - row["results"]))
    page = paginate_items(request, rows)
    page.object_list = [_extend_assertion_row(row, report) for row in page]
    return page


def _extend_assertion_row(row: Mapping[str, Any], report: Report) -> dict[str, Any]:
    not_passed_filter = CaseFilter(assertion=row["name"])
    unscored_count = row["results"] - row["scored"]
    return {
        **row,
        "failed": row["scored"] - row["passed"],
        "unscored": unscored_count,
        "pass_rate": row["passed"] / row["results"] if row["scored"] else None,
        "highest_pass_rate": (row["passed"] + unscored_count) / row["results"],
        "cases": len(not_passed_filter.match_cases(report.run, report.aggregate)),
        "query": not_passed_filter.to_query_string(),
    }


def build_run_estimate(suite: Suite, data: Mapping[str, Any]) -> dict[str, Any]:
    form = NewRunForm(suite, data)
    context = build_estimate_context(
        form, lambda: build_run_preview(suite=suite, overrides=form.build_overrides())
    )
    if "preview" in context:
        context["is_experiment"] = is_plan_changed(
            suite, form.build_overrides().build_plan_transform(suite)(suite.plan)
        )
    return context


def build_regrade_estimate(run: Run, judge: str | None) -> dict[str, Any]:
    form = RegradeForm(run, {"judge": judge})
    context = build_estimate_context(
        form, lambda: estimate_regrade(run=run, judge=form.cleaned_data["judge"])
    )
    if preview := context.get("preview"):
        expected_count = count_regrade_cases(run, run.suite.case_set)
        context["omitted_count"] = max(0, expected_count - preview.estimate.cases)
    return context


def suggest_models(suite: Suite) -> list[str]:
    """Return the models of the suite's recent runs, then a "name/" prefix for each provider."""
    recent_runs = Run.objects.filter(suite=suite).exclude(prompt_version=None).order_by("-pk")
    registered_names = RegisteredProvider.objects.values_list("name", flat=True)
    providers = (
        f"{name}/" for name in (*suite.plan.get("providers", ()), *registered_names, *VENDORS)
    )
    return list(
        dict.fromkeys(
            [*recent_runs.values_list("target", flat=True)[:_MAX_SUGGESTION_RUNS], *providers]
        )
    )
