"""Formatting of numbers and times. Rounding never produces a false 0% or 100%."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Literal

Unit = Literal["share", "score", "usd", "ms", "count", "points"]

_TIME_UNITS = ((365 * 86400, "y"), (86400, "d"), (3600, "h"), (60, "min"))


def format_number(value: float) -> str:
    if value == int(value):
        return f"{value:z,.0f}"
    return f"{value:.3g}" if abs(value) < 1 else f"{value:,.2f}"


def format_score(value: float, digits: int = 1) -> str:
    """Format a value from 0 to 100."""
    text, step = _format_trimmed(value, digits), 10**-digits
    if float(text) == 0 and value > 0:
        return f"<{_format_trimmed(step, digits)}"
    if float(text) == 100 and value < 100:
        return f">{_format_trimmed(100 - step, digits)}"
    return text


def format_percent(ratio: float, digits: int = 1) -> str:
    return f"{format_score(ratio * 100, digits)}%"


def format_points(change: float) -> str:
    """Format the change in a ratio as percentage points."""
    return f"{'−' if change < 0 else '+' if change else ''}{format_score(abs(change) * 100)} points"


def format_cost(usd: float) -> str:
    """Format `usd` to cents from $1 up, and to three significant digits below that."""
    if usd < 0:
        return f"-{format_cost(-usd)}"
    rounded = Decimal(f"{usd:#.3g}")
    if usd >= 1 or rounded == round(rounded, 2):
        return f"${usd:,.2f}"
    return f"${rounded:f}"


def format_duration(ms: float) -> str:
    if ms < 0:
        return f"-{format_duration(-ms)}"
    if 0 < ms < 1:
        return "<1 ms"
    if round(ms) < 1000:
        return f"{ms:.0f} ms"
    if round(ms / 1000, 1) < 60:
        return f"{_format_trimmed(ms / 1000, 2 if ms < 10_000 else 1)} s"
    minutes, seconds = divmod(round(ms / 1000), 60)
    if minutes < 60:
        return f"{minutes} min {seconds} s" if seconds else f"{minutes} min"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if minutes else f"{hours} h"


def format_relative_time(elapsed: timedelta) -> str:
    seconds = elapsed.total_seconds()
    for size, unit in _TIME_UNITS:
        if seconds >= size:
            return f"{seconds // size:.0f} {unit} ago"
        if -seconds >= size:
            return f"in {-seconds / size:.0f} {unit}"
    return "just now" if seconds > -1 else "in under a minute"


_FORMATTERS: dict[Unit, Callable[[float], str]] = {
    "share": format_percent,
    "score": format_score,
    "usd": format_cost,
    "ms": format_duration,
    "count": format_number,
    "points": format_points,
}


def format_metric(value: float | None, unit: Unit, *, bound: float | None = None) -> str:
    """Format `value` in `unit`, with all its digits if it would otherwise look like `bound`."""
    if value is None:
        return "not measured"
    formatter = _FORMATTERS[unit]
    is_ambiguous = bound is not None and value != bound and formatter(value) == formatter(bound)
    return format_exact(value, unit) if is_ambiguous else formatter(value)


def format_interval(interval: Sequence[float], unit: Unit) -> str:
    low, high = (format_metric(end, unit) for end in interval)
    return f"{low.removesuffix(' points')} to {high}"


def format_exact(value: float, unit: Unit) -> str:
    """Format a user-entered value, such as a bound, with all its digits."""
    if unit == "share":
        return f"{_format_trimmed(value * 100, 9)}%"
    if unit == "points":
        return f"{_format_trimmed(value * 100, 9)} point{'' if value == 0.01 else 's'}"
    if unit == "usd":
        dollars, _, cents = _format_trimmed(value, 12).partition(".")
        return f"${int(dollars):,}.{cents:0<2}"
    if unit == "ms":
        return (
            f"{_format_trimmed(value / 1000, 12)} s"
            if value >= 1000
            else f"{_format_trimmed(value, 9)} ms"
        )
    return _format_trimmed(value, 9)


def _format_trimmed(value: float, digits: int) -> str:
    text = f"{value:z.{digits}f}"
    return text.rstrip("0").rstrip(".") if digits else text
