import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from dashboard.charts import DataPoint, build_plot
from dashboard.templatetags.charts import chart_marks, sparkline


def test_unmeasured_value_is_gap_and_zero_is_point():
    chart = build_plot([DataPoint(value) for value in (2, 0, None, 1)], "usd")

    assert chart.polylines == ["12.5,0.0 37.5,100.0", "87.5,50.0"]
    assert chart_marks(chart).count("<circle") == 3


def test_sparkline_draws_dot_at_isolated_point():
    chart = build_plot([DataPoint(value) for value in (1, None, 0.5, 0.5, None)], "share")

    assert sparkline(chart, "Pass rate").count("<circle") == 1


@pytest.mark.parametrize(
    ("unit", "value", "bound", "ticks"),
    [
        ("share", 0.97, 0.95, ["100%", "95%", "90%"]),
        ("share", 0, None, ["100%", "50%", "0%"]),
        ("score", 91, 70, ["100", "75", "50"]),
        ("usd", 0.0031, None, ["$0.00400", "$0.00200", "$0.00"]),
        ("count", -0.3, 0.6, ["0.6", "0", "-0.6"]),
        ("ms", 120, 1500, ["2 s", "1 s", "0 ms"]),
        ("ms", 0.2, None, ["2 ms", "1 ms", "0 ms"]),
        ("points", -0.25, None, ["+30 pt", "0 pt", "−30 pt"]),
    ],
)
def test_axis_has_round_ticks_and_includes_bound(unit, value, bound, ticks):
    assert [tick.label for tick in build_plot([DataPoint(value)], unit, bound).ticks] == ticks


AMOUNTS = st.none() | st.floats(0, sys.float_info.max)


@given(st.lists(AMOUNTS, max_size=5), AMOUNTS, st.sampled_from(["usd", "ms", "count"]))
@example([5e-324], None, "usd")
@example([0], sys.float_info.max, "ms")
def test_coordinates_stay_within_plot(values, bound, unit):
    chart = build_plot([DataPoint(value) for value in values], unit, bound)

    for value, y in [
        *zip(values, (p.y for p in chart.points), strict=True),
        (bound, chart.bound_y),
    ]:
        assert y is None if value is None else 0 <= y <= 100
