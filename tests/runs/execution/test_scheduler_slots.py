"""The scheduling policy, on a simulated clock."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runs.execution.scheduler import (
    SLOT_COUNT,
    START_INTERVAL_SECONDS,
    TIME_SLICE_SECONDS,
    RunSlots,
)

TICK_SECONDS = 0.5


def simulate_schedule(runs, seconds):
    """Return the run IDs executing at each tick. `runs` are (case count, seconds of work)."""
    slots, executing, timeline = RunSlots(), [], []
    remaining = {run_id: duration for run_id, (_, duration) in enumerate(runs)}
    for run_id, (case_count, _) in enumerate(runs):
        slots.enqueue_run(run_id, case_count, now=0)
    for tick in range(int(seconds / TICK_SECONDS)):
        now = tick * TICK_SECONDS
        for entry in [
            e for e in executing if remaining[e.run_id] <= 0 or slots.try_preempt(e, now)
        ]:
            executing.remove(entry)
            slots.release_slot(entry, now)
        while entry := slots.acquire_slot(now):
            slots.mark_started(entry, now)
            executing.append(entry)
        for entry in executing:
            remaining[entry.run_id] -= TICK_SECONDS
        timeline.append({entry.run_id for entry in executing})
    return timeline


def test_a_large_run_keeps_its_slot_behind_250_small_ones():
    timeline = simulate_schedule([(10, 5)] * 250 + [(20_000, 1000)], seconds=200)

    assert all(250 in run_ids for run_ids in timeline)
    assert set().union(*timeline) == set(range(251))


def test_small_runs_start_at_a_limited_rate_only_beside_a_larger_run():
    small_runs = [(10, TICK_SECONDS)] * 250

    shared = set().union(*simulate_schedule([(20_000, 1000), *small_runs], seconds=10))
    alone = set().union(*simulate_schedule(small_runs, seconds=10))

    assert len(shared) - 1 == 10 / START_INTERVAL_SECONDS
    assert len(alone) == SLOT_COUNT * 10 / TICK_SECONDS


@pytest.mark.parametrize(("setup_seconds", "interval"), [(0.01, 0.5), (0.1, 2), (60, 3)])
def test_the_start_interval_grows_with_setup_time(setup_seconds, interval):
    slots = RunSlots()
    for run_id, case_count in enumerate([20_000, 10]):
        slots.enqueue_run(run_id, case_count, now=0)
        slots.mark_started(entry := slots.acquire_slot(now=0), now=0)

    slots.mark_ready(entry, now=setup_seconds)

    assert slots.get_start_delay(now=0) == interval


def test_runs_of_one_size_get_equal_time():
    timeline = simulate_schedule(
        [(20_000, 1000)] * (2 * SLOT_COUNT), seconds=8 * (TIME_SLICE_SECONDS + TICK_SECONDS)
    )

    tick_counts = Counter(run_id for run_ids in timeline for run_id in run_ids)
    assert len(tick_counts) == 2 * SLOT_COUNT
    assert len(set(tick_counts.values())) == 1


def test_no_run_is_preempted_while_there_are_enough_slots():
    timeline = simulate_schedule([(20_000, 1000)] * SLOT_COUNT, seconds=3 * TIME_SLICE_SECONDS)

    assert all(len(run_ids) == SLOT_COUNT for run_ids in timeline)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([5, 500, 5000, 50_000, 1_000_000]), min_size=9, max_size=20))
def test_no_mix_of_endless_runs_starves_one(case_counts):
    seconds = (len(case_counts) + 1) * (TIME_SLICE_SECONDS + 2)

    timeline = simulate_schedule([(case_count, 10_000) for case_count in case_counts], seconds)

    assert set().union(*timeline) == set(range(len(case_counts)))
    assert max(map(len, timeline)) == SLOT_COUNT
