"""View models for one case: status, transcript, assertion results, claims and diff."""

import json
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from dashboard.markup import find_diff_start
from engine.assertions import get_assertion_types
from engine.assertions.base import Assertion
from engine.claims.claim import VERDICT_SCORES, Claim
from engine.core.answers import (
    Answer,
    Passage,
    get_reply_text,
    get_step_texts,
    list_replies,
    to_passages,
)
from engine.core.formatting import format_exact, format_metric
from engine.core.json_values import parse_json, strip_code_fence
from engine.core.results import Finding, Result, get_automatic_scoring, has_critical
from engine.core.spec import to_storable
from engine.core.text import format_count, to_text, truncate_text
from engine.plan import Case, Plan, Rubric
from engine.providers.base import ChatMessage, get_message_text
from engine.targets.base import TargetRequest
from engine.targets.model import ModelTarget
from runs.models import Run
from runs.results.selectors import CaseResult, list_failure_reasons
from suites.files.validators import find_assertion_variables

# The maximum length of each side of a diff.
DIFF_WINDOW_CHARS = 10_000
_MAX_JSON_CHARS = 200_000
_MAX_DETAIL_CHARS = 2000
_MAX_DETAILS = 50
_MAX_UNSORTED_ROWS, _MAX_EXPANDED_ROWS = 10, 3

# Beyond this count, only the claims with the worst verdicts are shown.
MAX_CLAIMS = 100
_MAX_PASSAGE_CHARS = 800
_MAX_REASONS = 6


@dataclass
class OutputComparison:
    expected: str
    output: str
    is_json: bool
    is_equal: bool
    # None if both texts are shown in full.
    window_start: int | None
    window_size: int = DIFF_WINDOW_CHARS


def compare_output(expected: Any, output: str) -> OutputComparison:
    """Compare `output` with `expected`. JSON is normalized first, so only values differ."""
    old, new = to_text(expected), output
    documents = _normalize_json(old), _normalize_json(new)
    if is_json := all(documents):
        old, new = documents
    if old == new:
        return OutputComparison("", "", is_json, True, None)
    if max(len(old), len(new)) <= DIFF_WINDOW_CHARS:
        return OutputComparison(old, new, is_json, False, None)
    start = find_diff_start(old, new)
    window = slice(start, start + DIFF_WINDOW_CHARS)
    return OutputComparison(old[window], new[window], is_json, False, start)


def _normalize_json(text: str) -> str:
    if len(text) > _MAX_JSON_CHARS:
        return ""
    try:
        value = to_storable(parse_json(strip_code_fence(text)))
    except ValueError:
        return ""
    if not isinstance(value, dict | list):
        return ""
    return json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False)


# Detail keys with dedicated markup. The same keys from a custom evaluator render as plain text.
_DETAIL_KEYS_BY_METHOD = {
    "judge": (
        *("rating", "quote", "quote_verified", "quote_start", "quote_end"),
        *("verdict", "verdicts", "values"),
    ),
    "claims": ("claims", "verifier"),
    "human": ("rating",),
}
_DETAIL_KEYS_BY_TYPE = {
    "json_deep_compare": ("mismatches", "matched", "total"),
    "json_schema": ("errors",),
    "pii": ("findings",),
    "false_confirmation": ("findings",),
}


@dataclass
class ResultRow:
    result: Result
    assertion: Assertion | None
    case: Case
    answer: Answer
    # The row's HTML id.
    anchor: str
    is_collapsed: bool = False

    @property
    def needs_attention(self) -> bool:
        """Whether the result did not pass or was changed by a reviewer."""
        return not self.result["passed"] or "automatic" in self.result

    @property
    def status(self) -> str:
        status = self.result["evaluator"]["status"]
        if status != "completed":
            return status
        return "passed" if self.result["passed"] else "failed"

    @property
    def score(self) -> str:
        return format_metric(self.result["score"], "score", bound=self.result["threshold"])

    @property
    def threshold(self) -> str:
        return format_exact(self.result["threshold"], "score")

    @property
    def has_judge_call(self) -> bool:
        """An interrupted call records its `model` but no `attempts`."""
        evaluator = self.result["evaluator"]
        return bool(evaluator.get("attempts", evaluator.get("model")))

    @property
    def reply(self) -> Answer:
        return self._get_reply(self.result.get("turn"))

    @property
    def context(self) -> list[Passage]:
        reply_context = self.reply.context
        return to_passages(self.case.context if reply_context is None else reply_context)

    @property
    def known_details(self) -> dict[str, Any]:
        """The details whose structure is guaranteed by the assertion type."""
        assertion_class = get_assertion_types().get(self.result["type"])
        details = self.result["details"]
        if assertion_class and assertion_class.method == "claims":
            # Keep the heat map after a reviewer overrides the score.
            details = get_automatic_scoring(self.result)["details"]
        names = _DETAIL_KEYS_BY_TYPE.get(self.result["type"]) or _DETAIL_KEYS_BY_METHOD.get(
            assertion_class.method if assertion_class else "", ()
        )
        return {name: details[name] for name in names if name in details}

    @property
    def other_details(self) -> list[tuple[str, str]]:
        known_details = self.known_details
        return _format_details(
            {
                name: value
                for name, value in self.result["details"].items()
                if name not in known_details
            }
        )

    @property
    def assertion_settings(self) -> list[tuple[str, str]]:
        """The type-specific settings, then the value of each `{{name}}` that they use."""
        if self.assertion is None:
            return []
        common_fields = set(Assertion.model_fields)
        specific_settings = self.assertion.model_dump(
            mode="json", exclude_defaults=True, exclude=common_fields
        )
        variables = self.case.get_variables(self.result.get("turn", 0) - 1)
        used_variables = {
            f"{{{{{name}}}}}": variables.get(name)
            for name in sorted(find_assertion_variables(self.assertion))
        }
        return _format_details(specific_settings | used_variables)

    @property
    def judge_samples(self) -> list[tuple[Any, float]]:
        details = self.known_details
        return list(zip(details.get("verdicts", ()), details.get("values", ()), strict=True))

    @property
    def mismatches(self) -> list[str]:
        return list(self.known_details.get("mismatches") or self.known_details.get("errors") or ())

    @property
    def finding_texts(self) -> Iterator[str]:
        """The text of each finding that failed a detector assertion."""
        for finding in self.known_details.get("findings", ())[:_MAX_DETAILS]:
            yield _get_matched_text(self.answer, finding)

    def _get_reply(self, turn: int | None) -> Answer:
        return self.answer.turns[turn - 1] if turn and self.answer.turns else self.answer


def _format_details(values: dict[str, Any]) -> list[tuple[str, str]]:
    items = list(values.items())[:_MAX_DETAILS]
    return [
        (truncate_text(name), truncate_text(to_text(value), _MAX_DETAIL_CHARS))
        for name, value in items
    ]


def build_result_rows(
    plan: Plan, case: Case, answer: Answer, results: list[Result], *, prefix: str = "result"
) -> list[ResultRow]:
    """Build rows for cases/result.html and cases/heat_map.html. `prefix` is unique per answer."""
    assertions_by_name = {
        bound_assertion.assertion.name: bound_assertion.assertion
        for bound_assertion in Rubric(plan.assertions).bind_assertions(case)
    }
    return [
        ResultRow(
            result, assertions_by_name.get(result["name"]), case, answer, f"{prefix}-{number}"
        )
        for number, result in enumerate(results, 1)
    ]


def sort_result_rows(rows: list[ResultRow]) -> list[ResultRow]:
    """Sort a long list so that rows needing attention come first, and collapse all but the top."""
    if len(rows) <= _MAX_UNSORTED_ROWS:
        return rows
    sorted_rows = sorted(
        rows, key=lambda row: ("automatic" not in row.result, not row.needs_attention)
    )
    return [
        replace(row, is_collapsed=index >= _MAX_EXPANDED_ROWS)
        for index, row in enumerate(sorted_rows)
    ]


@dataclass
class ClaimRow:
    claim: Claim
    number: int
    anchor: str
    passage: Passage | None
    is_selected: bool = False
    # The hrefs on the claim's text in the answer: its own, or a worse overlapping claim's.
    links: list[str] = field(default_factory=list)

    @property
    def evidence_spans(self) -> list[dict[str, Any]]:
        claim = self.claim
        if claim["evidence_start"] is None:
            return []
        return [
            {"start": claim["evidence_start"], "end": claim["evidence_end"], "status": "evidence"}
        ]

    @property
    def head_length(self) -> int:
        """The number of leading passage characters to show: 0 if the evidence starts after them."""
        is_beyond_head = (self.claim["evidence_start"] or 0) > _MAX_PASSAGE_CHARS
        return 0 if is_beyond_head else _MAX_PASSAGE_CHARS


@dataclass
class HeatMap:
    claims: list[ClaimRow]
    spans: list[dict[str, Any]]
    legend: list[tuple[str, int]]
    omitted_count: int


def build_heat_map(row: ResultRow) -> HeatMap:
    claims: list[Claim] = row.known_details["claims"]
    context = dict(enumerate(row.context))
    worst_first = [
        ClaimRow(
            claim,
            number,
            f"{row.anchor}-claim-{number}",
            None if claim["chunk"] is None else context.get(claim["chunk"]),
        )
        for number, claim in sorted(enumerate(claims, 1), key=_get_verdict_score)[:MAX_CLAIMS]
    ]
    if worst_first:
        worst_first[0].is_selected = True
    counts = Counter(claim["verdict"] for claim in claims)
    return HeatMap(
        sorted(worst_first, key=lambda claim_row: claim_row.number),
        _build_claim_spans(worst_first),
        [(verdict, counts[verdict]) for verdict in VERDICT_SCORES],
        len(claims) - len(worst_first),
    )


def _get_verdict_score(numbered_claim: tuple[int, Claim]) -> int:
    return VERDICT_SCORES[numbered_claim[1]["verdict"]]


def _build_claim_spans(worst_first: list[ClaimRow]) -> list[dict[str, Any]]:
    """Build non-overlapping spans. Text shared by several claims gets the worst verdict."""
    located_claims = [
        (start, end, claim_row)
        for claim_row in worst_first
        if (start := claim_row.claim["start"]) is not None
        and (end := claim_row.claim["end"]) is not None
    ]
    spans: list[dict[str, Any]] = []
    for start, end in pairwise(
        sorted({boundary for located_claim in located_claims for boundary in located_claim[:2]})
    ):
        covering_rows = [
            claim_row for first, last, claim_row in located_claims if first <= start and end <= last
        ]
        if not covering_rows:
            continue
        worst_row = covering_rows[0]
        href = f"#{worst_row.anchor}"
        for claim_row in covering_rows:
            if href not in claim_row.links:
                claim_row.links.append(href)
        if spans and spans[-1]["href"] == href and spans[-1]["end"] == start:
            spans[-1]["end"] = end
        else:
            spans.append(
                {
                    "start": start,
                    "end": end,
                    "href": href,
                    "status": worst_row.claim["verdict"],
                    "label": f"claim {worst_row.number}",
                }
            )
    return spans


@dataclass(frozen=True)
class ListLocation:
    """A case's location in a filtered list. Unless `is_listed`, `index` is its insertion point."""

    index: int
    is_listed: bool
    total: int
    previous: int | None
    next: int | None


def locate_case(position: int, positions: Sequence[int], *, in_suite_order: bool) -> ListLocation:
    """Locate `position` in `positions`. A case that a retry removed still has neighbours."""
    if in_suite_order:
        index = bisect_left(positions, position)
    else:
        index = positions.index(position) if position in positions else 0
    total = len(positions)
    is_listed = index < total and positions[index] == position
    next_index = index + is_listed
    previous = positions[index - 1] if index else None
    return ListLocation(
        index, is_listed, total, previous, positions[next_index] if next_index < total else None
    )


_STATUS_TITLES = {
    "passed": "Passed",
    "failed": "Failed",
    "timed_out": "Timed out",
    "error": "Target error",
    "unavailable": "Undecided: evidence is missing",
    "pending": "Undecided: waiting for review",
}


@dataclass
class CaseStatusSummary:
    status: str
    title: str
    summary: str
    reasons: list[str]


def summarize_case_status(run: Run, plan: Plan, case: CaseResult) -> CaseStatusSummary:
    sample = case.representative_sample
    if case.status is None or sample is None:
        if run.is_active:
            return CaseStatusSummary(
                run.state, "Not finished yet", "This page updates when it is.", []
            )
        summary = f"The run was {run.state} before this case finished. Resume it to finish."
        return CaseStatusSummary(run.state, "Not run", summary, [])
    lines = [truncate_text(line, 300) for line in list_failure_reasons(sample)]
    if len(lines) > _MAX_REASONS:
        lines[_MAX_REASONS - 1 :] = [f"And {len(lines) - _MAX_REASONS + 1:,} more, below."]
    summary = " ".join(filter(None, (_describe_samples(plan, case), _describe_score(plan, case))))
    return CaseStatusSummary(case.status, _STATUS_TITLES[case.status], summary, lines)


def _describe_samples(plan: Plan, case: CaseResult) -> str:
    if len(case.samples) == 1:
        return ""
    passed_count = sum(sample.grade.status == "passed" for sample in case.samples)
    required_count = plan.sampling.get_required_pass_count()
    message = f"{passed_count} of {len(case.samples)} samples passed, and {required_count} must."
    if any(has_critical(sample.grade.findings) for sample in case.samples):
        message += " A critical finding in any sample fails the case."
    return message


def _describe_score(plan: Plan, case: CaseResult) -> str:
    if all(sample.answer.error for sample in case.samples):
        return "The target did not finish answering, so nothing was scored."
    results = [result for sample in case.samples for result in sample.grade.results]
    scored_count = sum(result["score"] is not None for result in results)
    case_minimum = case.case.minimum_score
    minimum = plan.minimum_score if case_minimum is None else case_minimum
    message = f"Score {format_metric(case.score, 'score', bound=minimum)}"
    if minimum is not None:
        message += f" against a minimum of {format_exact(minimum, 'score')}"
    return f"{message} ({scored_count:,} of {format_count(len(results), 'assertion')} scored)."


_FINDING_LABELS = {
    "card": "Card number",
    "ssn": "Social security number",
    "email": "Email address",
    "phone": "Phone number",
    "unbacked_claim": "Claims an action without a successful tool call",
    "unverified_claim": "Claims an action, but the target reported no trace",
    "unreadable_reply": "Not in English, so only a judge can check it for false confirmations",
}


def _get_matched_text(answer: Answer, finding: Finding) -> str:
    reply = list_replies(answer)[finding.get("turn", 1) - 1]
    text = get_step_texts(reply)[finding["step"]] if "step" in finding else get_reply_text(reply)
    return truncate_text(text[finding["start"] : finding["end"]])


@dataclass
class Exchange:
    """A question and its reply. `turn` is 1-based, or None for a single-turn case."""

    turn: int | None
    question: Any
    reply: Answer | None
    findings: list[Finding]
    rows: list[ResultRow]
    answer: Answer | None

    @property
    def active_findings(self) -> list[Finding]:
        """The findings to highlight in the final text. Dismissed findings are only listed."""
        return [
            finding
            for finding in self.findings
            if not finding.get("dismissed") and "step" not in finding
        ]

    @property
    def labelled_findings(self) -> list[tuple[Finding, str, str]]:
        """(finding, label, matched text) for each finding, critical ones first."""
        if self.answer is None:
            return []
        return [
            (
                finding,
                _FINDING_LABELS.get(finding["kind"], finding["kind"])
                + (f" in step {finding['step']}" if "step" in finding else ""),
                _get_matched_text(self.answer, finding),
            )
            for finding in sorted(
                self.findings, key=lambda finding: finding["severity"] != "critical"
            )
        ]


def build_exchanges(
    case: Case, answer: Answer | None, findings: Sequence[Finding], rows: Sequence[ResultRow]
) -> list[Exchange]:
    if not case.turns:
        question = case.messages[-1]["content"] if case.messages else case.input
        reply = None if answer and answer.error else answer
        return [Exchange(None, question, reply, list(findings), [], answer)]
    replies = dict(enumerate((answer.turns if answer else None) or (), 1))
    # Turns after the one that failed were never sent.
    sent_turns = case.turns[: len(replies) + bool(answer.error)] if answer else case.turns
    return [
        Exchange(
            number,
            turn.user,
            replies.get(number),
            [finding for finding in findings if finding.get("turn", 1) == number],
            [row for row in rows if row.result.get("turn") == number],
            answer,
        )
        for number, turn in enumerate(sent_turns, 1)
    ]


@dataclass
class ContextSection:
    turn: int | None
    is_retrieved: bool
    passages: list[Passage]
    # Whether the case also has a context, which was not used.
    replaces_case_context: bool = False


def build_context_sections(case: Case, answer: Answer | None) -> list[ContextSection]:
    """Return the target's context for each turn, and the case's if any turn fell back to it."""
    replies: list[tuple[int | None, Answer]] = []
    if answer:
        replies = [*enumerate(answer.turns, 1)] if answer.turns else [(None, answer)]
    case_passages = to_passages(case.context)
    retrieved = (
        (turn, to_passages(reply.context)) for turn, reply in replies if reply.context is not None
    )
    # A recorded answer repeats the case's passages.
    sections = [
        ContextSection(turn, True, retrieved_passages, bool(case_passages))
        for turn, retrieved_passages in retrieved
        if not case_passages or retrieved_passages != case_passages
    ]
    if case_passages and len(sections) < max(len(replies), 1):
        sections.append(ContextSection(None, False, case_passages))
    return sections


def build_prompt_messages(plan: Plan, case: Case, answer: Answer | None) -> list[ChatMessage]:
    """Return the messages that began the last reply, or [] if the target is not a model."""
    if not isinstance(plan.target, ModelTarget):
        return []
    previous_turns = (answer.turns if answer else None) or []
    if answer and not answer.error:
        previous_turns = previous_turns[:-1]
    request = plan.target.build_chat_request(TargetRequest(case, previous_turns))
    return list(map(_inline_tool_calls, request.messages))


def _inline_tool_calls(message: ChatMessage) -> ChatMessage:
    if "tool_calls" not in message:
        return message
    calls = (f"{call.name}({to_text(call.arguments)})" for call in message["tool_calls"])
    lines = filter(None, (get_message_text(message), *calls))
    return {"role": message["role"], "content": "\n".join(lines)}
