"""Splitting and summing of usage."""

from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from engine.core.usage import Usage, sum_usage, to_fixed_point

USAGES = st.builds(
    Usage,
    input_tokens=st.none() | st.integers(0, 10**6),
    cost_usd=st.none() | st.integers(0, 10**10).map(lambda nanos: nanos / 10**9),
    cost_source=st.sampled_from(["measured", "estimated"]),
)


@given(USAGES, st.integers(1, 200))
def test_split_usage_sums_to_original(usage, part_count):
    usages = usage.split_evenly(part_count)
    summed = sum_usage(usages)
    assert (summed.input_tokens, summed.cost_usd) == (usage.input_tokens, usage.cost_usd)
    if usage.cost_usd is not None:
        parts = [to_fixed_point(part.cost_usd) for part in usages]
        assert max(parts) - min(parts) <= 1


@given(st.lists(USAGES, max_size=4), st.lists(USAGES, max_size=3))
def test_a_total_is_exact_and_null_if_a_delivered_call_is_unpriced(delivered, failed):
    priced = [usage for usage in delivered + failed if usage.cost_usd is not None]
    summed = sum_usage(delivered, failed)
    if not priced or any(usage.cost_usd is None for usage in delivered):
        assert summed.cost_usd is None
    else:
        assert summed.cost_usd == float(sum(Fraction(str(usage.cost_usd)) for usage in priced))
        assert (summed.cost_source == "measured") == (
            {u.cost_source for u in priced} == {"measured"}
        )
