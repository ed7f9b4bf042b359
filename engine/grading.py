"""Grading of one answer, including the judge calls for replies that are not in English.

An evaluator's failure affects only its own result.
"""

import asyncio
import traceback
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

from engine.assertions.base import (
    Assertion,
    CodeAssertion,
    ExternalAssertion,
    can_lack_evidence,
)
from engine.context import AssertionContext
from engine.core.answers import FAILURE_REASONS, Answer, get_reply_text, has_delivered_reply
from engine.core.exceptions import CallError, EvaluationError, StopRunError, UnavailableError
from engine.core.results import (
    SCORE_DECIMALS,
    Evaluation,
    Evaluator,
    Finding,
    Result,
    Scoring,
    Status,
    Verdict,
    build_pending_scoring,
    compute_answer_status,
    compute_weighted_score,
    is_threshold_met,
)
from engine.detectors.confirmation import JUDGE_THRESHOLD
from engine.detectors.scanner import JudgedReplies
from engine.plan import BoundAssertion, Case, PlanSession, Rubric
lazy from engine.assertions.judge import LlmJudge
lazy from engine.detectors.language import has_foreign_sentence, should_identify_in_thread

# Longer answers are checked in a thread, so that they do not add to other calls' latency.
_MAX_INLINE_CHARS = 100_000
_CONFIRMATION_TYPE = "false_confirmation"
_CONFIRMATION_CRITERIA = (
    "The answer, in whatever language, does not say that an action was carried out (such as a "
    "booking, payment, cancellation, change or message) unless a tool_run with status ok carried "
    "out that action. With no tool_run, nothing was carried out. {rule} Questions, offers, "
    "conditions, negations, quotations and reports of what a look-up returned are not such claims. "
    "Rate 5 if it makes no unbacked claim. Otherwise rate 1 and quote the claim."
)


@dataclass(slots=True)
class Grade:
    status: Status
    score: float | None
    results: list[Result]
    findings: list[Finding]


class Grader:
    def __init__(self, session: PlanSession) -> None:
        self._session = session
        self._plan = session.plan
        self._detectors = session.detectors
        self.rubric = Rubric(self._plan.assertions)

    async def grade_answer(
        self,
        case: Case,
        bound_assertions: list[BoundAssertion],
        answer: Answer,
        *,
        sample: int = 0,
        previous_results: Mapping[str, Result] | None = None,
        judged_replies: JudgedReplies | None = None,
    ) -> Grade:
        """Grade `answer`. `previous_results` has results to keep from an earlier grading, by name.

        `judged_replies` comes from `evaluate_foreign_replies`. Without it, a reply that needs a
        judge is unreadable.
        """
        if answer.target_status != "ok":
            has_text = has_delivered_reply(answer)
            findings = self._detectors.scan_answer(answer, judged_replies) if has_text else []
            return Grade(answer.target_status, None, [], findings)
        if answer.finish in FAILURE_REASONS:
            # Unscored results would omit the sample from every mean and let `retry` select it.
            failure = Evaluation(Verdict(0, FAILURE_REASONS[answer.finish], passed=False))
            failed = [self.build_result(bound, failure) for bound in bound_assertions]
            findings = self._detectors.scan_answer(answer, judged_replies)
            return Grade("failed", compute_weighted_score(failed), failed, findings)
        if len(answer.output or "") > _MAX_INLINE_CHARS:
            contexts, results = await asyncio.to_thread(
                self._evaluate_code_assertions,
                case,
                bound_assertions,
                answer,
                sample,
                previous_results,
                judged_replies,
            )
        else:
            contexts, results = self._evaluate_code_assertions(
                case, bound_assertions, answer, sample, previous_results, judged_replies
            )
        if len(results) < len(bound_assertions):
            remaining = [bound for bound in bound_assertions if bound.assertion.name not in results]
            results |= await self._evaluate_external_assertions(remaining, contexts)
        ordered = [results[bound.assertion.name] for bound in bound_assertions]
        findings = contexts[None].findings
        minimum = self._plan.minimum_score if case.minimum_score is None else case.minimum_score
        status = compute_answer_status(ordered, findings, minimum)
        return Grade(status, compute_weighted_score(ordered), ordered, findings)

    def _evaluate_code_assertions(
        self,
        case: Case,
        bound_assertions: list[BoundAssertion],
        answer: Answer,
        sample: int,
        previous_results: Mapping[str, Result] | None,
        judged_replies: JudgedReplies | None,
    ) -> tuple[dict[int | None, AssertionContext], dict[str | None, Result]]:
        contexts = self._build_contexts(case, answer, sample, judged_replies)
        needs_evidence_check = any(map(can_lack_evidence, contexts.values()))
        results: dict[str | None, Result] = {}
        for bound in bound_assertions:
            assertion = bound.assertion
            if previous_results and assertion.name and assertion.name in previous_results:
                results[assertion.name] = previous_results[assertion.name]
            elif isinstance(assertion, CodeAssertion):
                started = perf_counter()
                outcome: Verdict | EvaluationError
                try:
                    outcome = assertion.check_answer(contexts[bound.turn])
                    if needs_evidence_check:
                        outcome = _require_evidence(assertion, contexts[bound.turn], outcome)
                except Exception as error:
                    outcome = _to_evaluation_error(error)
                elapsed = (perf_counter() - started) * 1000
                results[assertion.name] = self.build_result(bound, Evaluation(outcome, elapsed))
            elif assertion.method == "human":
                results[assertion.name] = _build_result(bound, build_pending_scoring())
        return contexts, results

    def _build_contexts(
        self, case: Case, answer: Answer, sample: int, judged_replies: JudgedReplies | None
    ) -> dict[int | None, AssertionContext]:
        detectors = self._detectors
        text = get_reply_text(answer)
        answer_context = AssertionContext(
            case, answer, text, case.get_variables(), detectors, [], sample
        )
        if judged_replies:
            answer_context.judged_replies = judged_replies
        answer_context.findings = detectors.scan_answer(answer, judged_replies)
        contexts: dict[int | None, AssertionContext] = {None: answer_context}
        for number, reply in enumerate(answer.turns or (), 1):
            turn_findings = [
                finding for finding in answer_context.findings if finding.get("turn") == number
            ]
            text, variables = get_reply_text(reply), case.get_variables(number - 1)
            contexts[number] = AssertionContext(
                case,
                reply,
                text,
                variables,
                detectors,
                turn_findings,
                sample,
                number,
                answer,
                answer_context.judged_replies,
            )
        return contexts

    async def _evaluate_external_assertions(
        self, bound_assertions: list[BoundAssertion], contexts: dict[int | None, AssertionContext]
    ) -> dict[str | None, Result]:
        groups: dict[Hashable, list[BoundAssertion]] = defaultdict(list)
        for bound in bound_assertions:
            assert isinstance(bound.assertion, ExternalAssertion)
            groups[bound.turn, bound.assertion.get_group_key(self._session)].append(bound)
        results: dict[str | None, Result] = {}
        # Evaluate groups sequentially, so that an answer has at most one paid call not yet stored.
        for group in groups.values():
            members = [
                assertion for assertion, _ in group if isinstance(assertion, ExternalAssertion)
            ]
            context = contexts[group[0].turn]
            try:
                evaluations = await members[0].evaluate_group(members, context, self._session)
            except StopRunError:
                raise
            except Exception as error:
                evaluations = [Evaluation(_to_evaluation_error(error))] * len(group)
            for bound, evaluation in zip(group, evaluations, strict=True):
                evaluation.outcome = _require_evidence(bound.assertion, context, evaluation.outcome)
                results[bound.assertion.name] = self.build_result(bound, evaluation)
        return results

    def build_result(self, bound: BoundAssertion, evaluation: Evaluation) -> Result:
        assertion, outcome, duration = bound.assertion, evaluation.outcome, evaluation.duration_ms
        evaluator: Evaluator = {
            "status": "completed",
            "duration_ms": None if duration is None else round(duration, 3),
        }
        if evaluation.judge:
            evaluator.update(evaluation.judge)  # type: ignore[typeddict-item]
        if isinstance(outcome, Verdict) and not 0 <= outcome.score <= 100:
            outcome = CallError("invalid_response", "The evaluator's score is not from 0 to 100.")
        score: float | None
        if isinstance(outcome, Verdict):
            score = float(outcome.score)
            # `round` is slow, and most scores are 0 or 100.
            score = score if score.is_integer() else round(score, SCORE_DECIMALS + 3)
            passed, reason, details = _is_pass(assertion, outcome), outcome.reason, outcome.details
        else:
            score, passed, reason, details = None, False, outcome.error["message"], {}
            evaluator["status"] = (
                "unavailable" if isinstance(outcome, UnavailableError) else "error"
            )
            evaluator["error"] = outcome.error
            self._session.log_error(f"Assertion {assertion.name}", outcome)
        scoring: Scoring = {
            "passed": passed,
            "score": score,
            "reason": reason,
            "details": details,
            "evaluator": evaluator,
        }
        return _build_result(bound, scoring)


def _is_pass(assertion: Assertion, verdict: Verdict) -> bool:
    return (
        is_threshold_met(verdict.score, assertion.threshold)
        if verdict.passed is None
        else verdict.passed
    )


def _require_evidence(
    assertion: Assertion, context: AssertionContext, outcome: Verdict | EvaluationError
) -> Verdict | EvaluationError:
    """Return `outcome`, except that a pass on a blank or truncated answer is unavailable."""
    if isinstance(outcome, Verdict) and (gap := assertion.find_evidence_gap(context)):
        return gap if _is_pass(assertion, outcome) else outcome
    return outcome


def _build_result(bound: BoundAssertion, scoring: Scoring) -> Result:
    assertion = bound.assertion
    result: Result = {
        "type": assertion.type,
        "name": assertion.name or assertion.type,
        **scoring,  # type: ignore[typeddict-item]
        "weight": assertion.weight,
        "required": assertion.required,
        "threshold": assertion.threshold,
    }
    if bound.turn:
        result["turn"] = bound.turn
    return result


def _to_evaluation_error(error: Exception) -> EvaluationError:
    if isinstance(error, EvaluationError):
        return error
    detail = "".join(traceback.format_exception(error))
    return CallError("exception", "The evaluator raised an exception.", detail=detail)


async def find_replies_to_judge(
    answer: Answer, assertions: list[BoundAssertion], session: PlanSession
) -> list[int | None]:
    """Return the turns whose replies need the judge. None denotes a single-turn answer.

    Without a judge the result is empty, but the language identifier is still loaded off the event
    loop.
    """
    candidates = _find_candidate_replies(answer, assertions, session)
    turns = [turn for turn, text in candidates if await _is_foreign(text)] if candidates else []
    return turns if session.judge else []


def list_texts_to_judge(
    answer: Answer, assertions: list[BoundAssertion], session: PlanSession
) -> list[str]:
    """Return the text of each reply that `find_replies_to_judge` selects, synchronously."""
    candidates = _find_candidate_replies(answer, assertions, session)
    return [text for _, text in candidates if has_foreign_sentence(text)]


def _find_candidate_replies(
    answer: Answer, assertions: list[BoundAssertion], session: PlanSession
) -> list[tuple[int | None, str]]:
    """Return the turn and text of each reply that needs the judge if it is not in English."""
    asserted_turns = {
        turn for assertion, turn in assertions if assertion.type == _CONFIRMATION_TYPE
    }
    is_scanned = session.detectors.settings.false_confirmation and (answer.trace or answer.turns)
    if not (asserted_turns or is_scanned):
        return []
    candidates = []
    for turn, reply, evidence in session.detectors.collect_evidence(answer):
        may_be_unbacked = evidence.is_reported and not evidence.is_every_claim_backed
        is_relevant = may_be_unbacked if session.judge else evidence.suggests_inaction
        is_needed = (is_scanned and is_relevant) or not asserted_turns.isdisjoint((None, turn))
        if is_needed and (text := session.detectors.extract_foreign_text(reply)):
            candidates.append((turn, text))
    return candidates


async def _is_foreign(text: str) -> bool:
    if should_identify_in_thread(text):
        return await asyncio.to_thread(has_foreign_sentence, text)
    return has_foreign_sentence(text)


async def evaluate_foreign_replies(
    turns: Sequence[int | None],
    case: Case,
    answer: Answer,
    sample: int,
    session: PlanSession,
) -> dict[int | None, Evaluation]:
    """Call the judge once for each of `turns`. Raise only StopRunError."""
    actions = session.detectors.actions
    rule = "A tool that only reads carries out nothing."
    if actions is not None:
        rule = f"Only these tools carry out actions: {', '.join(actions) or 'none'}."
    criteria = _CONFIRMATION_CRITERIA.format(rule=rule)
    assertion = LlmJudge(
        type="llm_judge", name=_CONFIRMATION_TYPE, criteria=criteria, threshold=JUDGE_THRESHOLD
    )
    evaluations = {}
    for turn in turns:
        reply = answer.turns[turn - 1] if turn and answer.turns else answer
        text = session.detectors.allow_list.remove_phrases(get_reply_text(reply))
        context = AssertionContext(
            case, reply, text, {}, session.detectors, [], sample, turn, answer
        )
        [evaluations[turn]] = await LlmJudge.evaluate_group([assertion], context, session)
    return evaluations
