"""Amendments to the results and findings of a completed run. Superseded records are kept."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import orjson

from accounts.models import User
from common.db import build_position_filter, insert_rows
from common.fields import to_json
from engine.core.results import Finding, Result, compute_answer_status, compute_weighted_score
from runs.gates.services import recompute_gate
from runs.models import Chunk, GradeRecord, Outcome, Run
from runs.plans import get_minimum_score
from runs.results.aggregates import load_finished_cases, rebuild_chunk_aggregate
from runs.results.records import GRADE_COLUMNS, OUTCOME_COLUMNS, SampleKey, match_run_positions
from suites.models import StoredCase


class GradeChange(NamedTuple):
    """The complete new results and findings of one answer."""

    results: list[Result]
    findings: list[Finding]


def lock_completed_run(run_id: int) -> Run | None:
    """Lock and return the run until the transaction ends, or return None if it is not completed.

    Any other run may have an executor, which a new revision would fence off. Its lock is not
    awaited either, so a run that is completing can wait for the caller without a deadlock.
    """
    completed = Run.objects.filter(pk=run_id, state=Run.State.COMPLETED)
    return completed.select_for_update(no_key=True).first()


class Amendment:
    """One revision of a locked run that has no work left. Each case may change only once."""

    def __init__(self, run: Run) -> None:
        self.run, self._has_changes = run, False

    def apply_changes(self, changes: Mapping[SampleKey, GradeChange]) -> None:
        """Supersede the grades in `changes` and their cases' outcomes.

        Only their chunks are read.
        """
        if not changes:
            return
        if not self._has_changes:
            self.run.revision += 1
            self._has_changes = True
        positions = [position for position, _ in changes]
        chunks = self.run.chunks.filter(start__lte=max(positions), stop__gt=min(positions))
        for chunk in chunks.only("run_id", "start", "stop"):
            if chunk_changes := {
                sample_key: change
                for sample_key, change in changes.items()
                if chunk.start <= sample_key[0] < chunk.stop
            }:
                self._apply_chunk_changes(chunk, chunk_changes)

    def update_gate(self, *, cause: str, actor: User | None) -> None:
        """Recompute the gate under the run's pinned policy version, if anything changed."""
        if self._has_changes:
            recompute_gate(run=self.run, cause=cause, actor=actor)

    def _apply_chunk_changes(self, chunk: Chunk, changes: Mapping[SampleKey, GradeChange]) -> None:
        run, positions = self.run, {position for position, _ in changes}
        rows = StoredCase.objects.filter(
            build_position_filter(positions), case_set_id=run.case_set_id
        )
        stored_cases = {
            row[0]: row[1:] for row in rows.values_list("position", "key", "digest", "body")
        }
        minimum_scores = {
            position: orjson.loads(body).get("minimum_score", get_minimum_score(run))
            for position, (_, _, body) in stored_cases.items()
        }
        self._replace_grades(changes, minimum_scores)
        cases = load_finished_cases(run, chunk)
        old_outcomes = Outcome.current.filter(match_run_positions(run.pk, positions))
        old_outcomes.update(superseded_in=run.revision)
        outcomes = [
            cases[position].to_row(run.pk, *stored_cases[position][:2]) for position in positions
        ]
        insert_rows(Outcome, OUTCOME_COLUMNS, outcomes)
        rebuild_chunk_aggregate(chunk, cases.values(), state=Chunk.State.DONE)

    def _replace_grades(
        self, changes: Mapping[SampleKey, GradeChange], minimum_scores: Mapping[int, float | None]
    ) -> None:
        run, rows = self.run, []
        positions_by_sample = defaultdict(list)
        # A conversation that failed midway may have findings. It keeps its error status without
        # them.
        error_rows = GradeRecord.current.filter(
            match_run_positions(run.pk, minimum_scores), status__in=("error", "timed_out")
        ).values_list("position", "sample", "status")
        error_statuses = {(position, sample): status for position, sample, status in error_rows}
        for (position, sample), (results, findings) in changes.items():
            positions_by_sample[sample].append(position)
            status = compute_answer_status(results, findings, minimum_scores[position])
            status = error_statuses.get((position, sample), status)
            encoded = to_json(findings), to_json(results)
            rows.append(
                (run.pk, position, sample, status, compute_weighted_score(results), *encoded)
            )
        for sample, positions in positions_by_sample.items():
            old_grades = GradeRecord.current.filter(
                match_run_positions(run.pk, positions), sample=sample
            )
            old_grades.update(superseded_in=run.revision)
        insert_rows(GradeRecord, GRADE_COLUMNS, rows)
