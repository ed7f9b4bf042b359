"""Batched processing for large runs gives the same results as a single pass."""

from engine.core.settings import Options
from runs.lifecycle.creation import RunOrigin
from runs.lifecycle.transitions import reopen_cases
from runs.preflight.drafts import create_run_from_draft, open_draft
from runs.results.aggregates import BitmapName, RunAggregate, sum_chunk_aggregates
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run, get_report


def test_cached_chunk_aggregates_reflect_every_change(run_suite, monkeypatch):
    monkeypatch.setattr("runs.results.aggregates._BLOCK_SIZE", 2)
    run = run_suite(build_recorded_suite(*["yes", "no"] * 30))

    def count_statuses():
        aggregate = sum_chunk_aggregates(run)
        assert aggregate == RunAggregate.from_json_parts(
            run.chunks.order_by("start").values_list("aggregate", flat=True)
        )
        return len(aggregate.get_cases(BitmapName.STATUS_PASSED)), len(
            aggregate.get_cases(BitmapName.STATUS_FAILED)
        )

    assert count_statuses() == (30, 30)
    reopen_cases(run=run, cases=["c1"])
    assert count_statuses() == (29, 30)
    execute_run(run)
    assert count_statuses() == (30, 30)


def test_regrade_copies_answers_to_new_case_positions(run_suite, suite_file, mock_provider):
    suite = build_live_suite(mock_provider.url, *(f'yes é {n} "reused":true}}' for n in range(6)))
    run = run_suite(suite | {"sampling": {"samples": 2}})

    for order in ([5, 0, 1, 2, 4], [1, 2, 5]):
        cases = [suite["cases"][number] for number in order]
        with open_draft(suite_file(suite | {"cases": cases}), regrade_source=run) as draft:
            run = execute_run(
                create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin())
            )

        samples = [case["samples"] for case in get_report(run)["cases"]]
        outputs = [
            [(sample["output"], sample["reused"]) for sample in case_samples]
            for case_samples in samples
        ]
        assert outputs == [[(case["input"], True)] * 2 for case in cases]
