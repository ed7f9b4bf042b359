"""Pairs the cases and answers of two runs by case ID."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import nan
from sys import intern
from typing import Any

import orjson
from django.db.models import ExpressionWrapper, F, TextField
from pyroaring import BitMap

from engine.core.answers import Answer
from engine.core.text import to_text
from engine.statistics import PairedCounts, PairedDifferences
from runs.models import Outcome, Run
from runs.results.aggregates import NOT_PASSED_STATUSES
from runs.results.cache import cache_by_revision
from runs.results.selectors import CaseResult, iter_case_results

_PASSED_BY_STATUS = {"passed": True} | dict.fromkeys(NOT_PASSED_STATUSES, False)


def load_answer_pairs(
    base: Run, run: Run, positions: BitMap
) -> list[tuple[CaseResult, CaseResult]]:
    """Return (base result, run result) for a small set of `positions` whose cases `base` has."""
    after = list(iter_case_results(run, positions))
    base_cases = base.case_set.cases.filter(key__in=[case.key for case in after])
    before = {
        case.key: case
        for case in iter_case_results(base, BitMap(base_cases.values_list("position", flat=True)))
    }
    return [(before[case.key], case) for case in after if case.key in before]


def format_answer_text(answer: Answer) -> str | None:
    """Format the text and tool calls of every turn. Return None if the target never replied."""
    if answer.turns:
        turns = enumerate(answer.turns, 1)
        replies = [f"Reply {number}: {format_answer_text(turn) or ''}" for number, turn in turns]
        return "\n\n".join(replies + ["[broke off]"] * (answer.target_status != "ok"))
    if answer.target_status != "ok":
        return None
    spans = (answer.trace.spans if answer.trace else None) or ()
    lines = [
        answer.output or answer.refusal,
        *(f"[calls {call.name} {to_text(call.arguments)}]" for call in answer.tool_calls or ()),
        *(
            f"[ran {span.tool_name} {to_text(span.attributes.get('tool_args', {}))}: {span.status}]"
            for span in spans
            if span.tool_name
        ),
    ]
    return "\n".join(filter(None, lines))


@dataclass
class PairedCases:
    """The pairing of two runs' cases. Positions refer to the run, not to the base."""

    compared: BitMap = field(default_factory=BitMap)
    regressed: BitMap = field(default_factory=BitMap)
    improved: BitMap = field(default_factory=BitMap)
    added: BitMap = field(default_factory=BitMap)
    changed: BitMap = field(default_factory=BitMap)
    undecided: BitMap = field(default_factory=BitMap)
    removed: int = 0
    # Whether either run's cases were chosen by their outcome.
    selected_by_outcome: bool = False
    # By position: the run's score minus the base's, or NaN where they cannot be compared.
    score_changes: array[float] = field(default_factory=lambda: array("d"))
    by_assertion: dict[str, PairedDifferences] = field(
        default_factory=lambda: defaultdict(PairedDifferences)
    )

    def count_pairs(self, positions: BitMap | None = None) -> PairedCounts:
        bitmaps = self.compared, self.regressed, self.improved
        pairs, regressed, improved = (
            len(bitmap if positions is None else bitmap & positions) for bitmap in bitmaps
        )
        return PairedCounts(pairs, regressed, improved, self.selected_by_outcome)


@cache_by_revision(8)
def match_run_cases(base: Run, run: Run) -> PairedCases:
    """Match the cases of `base` and `run` by ID. Only outcomes are read, not answers."""
    before = {
        key: (digest, _PASSED_BY_STATUS.get(status), score, scores and intern(scores))
        for key, _, digest, status, score, scores in _iter_outcome_rows(base)
    }
    paired = PairedCases(score_changes=array("d", [nan]) * run.case_count)
    paired.selected_by_outcome = base.selected_by_outcome or run.selected_by_outcome
    score_pairs: Counter[tuple[str, str]] = Counter()
    for key, position, digest, status, score, scores in _iter_outcome_rows(run):
        if (old := before.pop(key, None)) is None:
            paired.added.add(position)
            continue
        old_digest, base_passed, old_score, old_scores = old
        run_passed = _PASSED_BY_STATUS.get(status)
        if digest != old_digest:
            paired.changed.add(position)
        elif base_passed is None or run_passed is None:
            paired.undecided.add(position)
        else:
            paired.compared.add(position)
            if base_passed != run_passed:
                (paired.regressed if base_passed else paired.improved).add(position)
            if score is not None and old_score is not None:
                paired.score_changes[position] = score - old_score
            # Few of these pairs are distinct, so each is parsed once.
            score_pairs[old_scores, scores] += 1
    paired.removed = len(before)
    for (old_text, text), pair_count in score_pairs.items():
        old_scores, scores = orjson.loads(old_text), orjson.loads(text)
        for name in scores:
            if name in old_scores:
                paired.by_assertion[name].add_difference(
                    scores[name] - old_scores[name], pair_count
                )
    return paired


def _iter_outcome_rows(run: Run) -> Iterator[tuple[Any, ...]]:
    """Yield a row per case. A case with no outcome yet is included, and counts as undecided."""
    unparsed = ExpressionWrapper(F("scores"), TextField())
    columns, finished_positions = ("key", "position", "digest"), BitMap()
    outcomes = Outcome.current.filter(run=run).values_list(*columns, "status", "score", unparsed)
    for row in outcomes.iterator():
        finished_positions.add(row[1])
        yield row
    if len(finished_positions) < run.case_count:
        cases = run.case_set.cases.values_list(*columns).iterator()
        yield from (
            (*case, None, None, None) for case in cases if case[1] not in finished_positions
        )
