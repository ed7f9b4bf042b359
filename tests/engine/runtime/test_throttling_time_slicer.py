import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.runtime.throttling import TimeSlicer


class Clock:
    now = 0.0


@pytest.fixture(autouse=True, scope="module")
def clock():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine.runtime.throttling.perf_counter", lambda: Clock.now)
        yield


async def measure_longest_loop_stall(costs):
    """Return the longest delay between loop iterations while tasks with `costs` run."""
    slicer, done = TimeSlicer(), []

    async def run_work(cost):
        await slicer.wait_for_slice()
        Clock.now += cost
        done.append(cost)

    tasks, longest = [asyncio.create_task(run_work(cost)) for cost in costs], 0
    for _ in range(4 * len(costs) + 4):
        before = Clock.now
        await asyncio.sleep(0)
        longest = max(longest, Clock.now - before)
    assert len(done) == len(tasks)
    return longest


@given(st.lists(st.sampled_from([0, 0.0001, 0.002, 0.05]), min_size=1, max_size=80))
def test_burst_blocks_loop_for_at_most_one_slice_and_one_task(costs):
    assert asyncio.run(measure_longest_loop_stall(costs)) <= 0.0031 + max(costs)


def test_cancelled_waiters_do_not_block_others():
    async def run_scenario():
        slicer = TimeSlicer()
        await slicer.wait_for_slice()
        Clock.now += 1
        waiting = [asyncio.create_task(slicer.wait_for_slice()) for _ in range(40)]
        last = asyncio.create_task(slicer.yield_to_waiters())
        await asyncio.sleep(0)
        for task in waiting[:39]:
            task.cancel()
        await asyncio.wait_for(last, 10)
        return waiting[39].done()

    assert asyncio.run(run_scenario())


@pytest.mark.parametrize("lanes", [2, 8, 40])
def test_slices_are_assigned_round_robin(lanes):
    async def run_scenario():
        slicer, order = TimeSlicer(), []

        async def run_worker(number):
            for _ in range(5):
                await slicer.wait_for_slice()
                Clock.now += 0.004
                order.append(number)

        await asyncio.gather(*map(run_worker, range(lanes)))
        return order

    assert set(asyncio.run(run_scenario())[: lanes + 1]) == set(range(lanes))


def test_flush_releases_all_waiters_before_returning():
    async def run_scenario():
        slicer, done = TimeSlicer(), []

        async def run_work():
            for _ in range(2):
                await slicer.wait_for_slice()
                Clock.now += 1
            done.append(True)

        tasks = [asyncio.create_task(run_work()) for _ in range(40)]
        for _ in range(4):
            await asyncio.sleep(0)
        await slicer.flush_waiters()
        return len(done), len(tasks)

    assert asyncio.run(run_scenario()) == (40, 40)
