"""Line chart geometry. Coordinates are percentages, so text is not scaled with the plot."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from typing import NamedTuple

from engine.core.formatting import Unit, format_metric, format_score

_AXIS_MAXIMUMS: dict[Unit, float] = {"share": 1, "score": 100}
# Candidate minimums for an axis with a fixed maximum, as percentages of that maximum.
_AXIS_START_PERCENTAGES = (98, 90, 80, 50, 0)
_AXIS_STEPS = (1, 2, 3, 4, 6, 8, 10)


class DataPoint(NamedTuple):
    # None means not measured, and is drawn as a gap.
    value: float | None
    label: str = ""
    url: str = ""
    status: str = ""
    # The maximum possible value while some cases are undecided.
    upper_bound: float | None = None


class PlotPoint(NamedTuple):
    data: DataPoint
    # The left edge of the point's column, which is also the clickable area of its link.
    left: float
    x: float
    y: float | None
    upper_bound_y: float | None


class Tick(NamedTuple):
    y: float
    label: str


@dataclass(frozen=True)
class Plot:
    points: list[PlotPoint]
    column_width: float
    ticks: list[Tick]
    bound_y: float | None

    @property
    def measured_points(self) -> list[PlotPoint]:
        return [point for point in self.points if point.y is not None]

    @property
    def polylines(self) -> list[str]:
        """The SVG `points` attribute of each contiguous segment of measured values."""
        segments = groupby(self.points, key=lambda point: point.y is not None)
        return [
            " ".join(f"{point.x},{point.y}" for point in points)
            for is_measured, points in segments
            if is_measured
        ]


def build_plot(data_points: Sequence[DataPoint], unit: Unit, bound: float | None = None) -> Plot:
    """Build a plot of evenly spaced `data_points`, in order. The axis always includes `bound`."""
    values = [
        bound,
        *(
            value
            for data_point in data_points
            for value in (data_point.value, data_point.upper_bound)
        ),
    ]
    low, high = _compute_axis_range([value for value in values if value is not None], unit)
    column_width = 100 / max(len(data_points), 1)

    def to_y(value: float | None) -> float | None:
        return None if value is None else round(100 - (value - low) / (high - low) * 100, 2)

    points = [
        PlotPoint(
            data_point,
            round(index * column_width, 2),
            round((index + 0.5) * column_width, 2),
            to_y(data_point.value),
            to_y(data_point.upper_bound),
        )
        for index, data_point in enumerate(data_points)
    ]
    levels = {0: high, 50: low / 2 + high / 2, 100: low}
    ticks = [Tick(position, _format_tick(level, unit)) for position, level in levels.items()]
    return Plot(points, round(column_width, 2), ticks, to_y(bound))


def format_signed_score(change: float) -> str:
    return f"{'−' if change < 0 else '+' if change else ''}{format_score(abs(change))}"


def _format_tick(value: float, unit: Unit) -> str:
    # "points" is wider than the axis.
    return (
        f"{format_signed_score(value * 100)} pt" if unit == "points" else format_metric(value, unit)
    )


def _compute_axis_range(values: list[float], unit: Unit) -> tuple[float, float]:
    if maximum := _AXIS_MAXIMUMS.get(unit):
        lowest = min(values, default=0)
        return next(
            maximum * percentage / 100
            for percentage in _AXIS_START_PERCENTAGES
            if percentage == 0 or maximum * percentage / 100 < lowest
        ), maximum
    # Values under 1 ms are formatted as "<1 ms", so a smaller axis would repeat a tick label.
    min_extent = 2 if unit == "ms" else 0
    highest = Decimal(repr(max([min_extent, *map(abs, values)]) or 1))
    steps = (Decimal(step).scaleb(highest.adjusted()) for step in _AXIS_STEPS)
    extent = min(float(next(step for step in steps if step >= highest)), sys.float_info.max)
    # Differences and correlations can be negative. The axis is then centered on zero.
    return -extent if min(values, default=0) < 0 else 0, extent
