"""Token counts and cost. An unreported value is None, never zero."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

CostSource = Literal["measured", "estimated"]

# Sums are fixed-point integers at this scale, so that 0.1 + 0.2 equals 0.3.
FIXED_POINT_SCALE = 10**12
_TOKEN_FIELDS = ("input_tokens", "output_tokens", "cached_tokens", "reasoning_tokens")


def to_fixed_point(amount: float) -> int:
    return round(amount * FIXED_POINT_SCALE)


@dataclass(slots=True)
class Usage:
    """Input includes cached tokens, and output includes reasoning tokens."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost_usd: float | None = None
    cost_source: CostSource | None = None

    def split_evenly(self, part_count: int) -> list[Usage]:
        """Split the usage into `part_count` even parts that sum to it exactly."""
        parts = [Usage(cost_source=self.cost_source) for _ in range(part_count)]
        for index, part in enumerate(parts):
            for name in _TOKEN_FIELDS:
                if (tokens := getattr(self, name)) is not None:
                    setattr(part, name, (tokens + index) // part_count)
            if self.cost_usd is not None:
                part.cost_usd = (
                    (to_fixed_point(self.cost_usd) + index) // part_count / FIXED_POINT_SCALE
                )
        return parts


def sum_usage(delivered: Sequence[Usage], failed: Sequence[Usage] = ()) -> Usage:
    """Sum the usages. A field is None if any of `delivered` has None for it.

    Each of `failed` adds the fields that it reported.
    """
    if len(delivered) == 1 and not failed:
        return delivered[0]
    calls = [*delivered, *failed]

    def get_known_values(name: str) -> list[float]:
        if any(getattr(call, name) is None for call in delivered):
            return []
        return [value for call in calls if (value := getattr(call, name)) is not None]

    usage = Usage()
    for name in _TOKEN_FIELDS:
        if tokens := get_known_values(name):
            setattr(usage, name, sum(tokens))
    if costs := get_known_values("cost_usd"):
        usage.cost_usd = sum(map(to_fixed_point, costs)) / FIXED_POINT_SCALE
        is_measured = all(c.cost_source == "measured" for c in calls if c.cost_usd is not None)
        usage.cost_source = "measured" if is_measured else "estimated"
    return usage
