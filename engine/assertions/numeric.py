"""The `numeric` assertion, which checks the final number of an answer."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from engine.assertions.base import (
    NegatableAssertion,
    PartialCredit,
    create_evidence_error,
    create_unreadable_verdict,
    format_range,
)
from engine.context import AssertionContext
from engine.core.cases import CaseData
from engine.core.exceptions import InvalidValueError, Problem
from engine.core.results import Verdict
from engine.core.spec import Ratio, Text
from engine.core.template import iter_placeholders, render_template
from engine.core.text import format_quoted, truncate_text
lazy from engine.core.numbers import (
    EXACT_CONTEXT,
    ROUNDED_CONTEXT,
    Number,
    find_final_number,
    find_sole_number,
    normalize_digits,
)


class _ExpectedRange(NamedTuple):
    """The passing range for one case. `units` is empty if the expected number has none."""

    value: Decimal | None
    low: Decimal | None
    high: Decimal | None
    units: frozenset[str]


@lru_cache(maxsize=8)
def _find_number(text: str) -> Number:
    if text.isascii() and text.isdigit():
        return Number(text, Decimal(text))
    if (number := find_sole_number(text)) is None:
        raise InvalidValueError(
            f"Must be one number, such as 1,234.5, not {format_quoted(text)}.", code="not_number"
        )
    return number


def _parse_number(text: str) -> tuple[Decimal, frozenset[str]]:
    number = _find_number(text)
    if number.value is None:
        description = f"{truncate_text(number.text, 40)}, {number.ambiguity}"
        message = f"Must be one number, such as 1,234.5: {format_quoted(text)} has {description}."
        raise InvalidValueError(message, code="ambiguous_number")
    return number.value, number.units


@lru_cache(maxsize=64)
def _to_decimal(amount: float) -> Decimal:
    return Decimal(str(amount))


class Numeric(NegatableAssertion):
    """The answer's marked or last number equals a value, within a tolerance, or lies in a range."""

    type_name = "numeric"
    template_fields = ("value", "min", "max")

    value: Text | None = Field(None, description="The expected number.")
    tolerance: float = Field(0, ge=0, description="The maximum absolute difference from `value`.")
    relative_tolerance: Ratio = Field(
        0, description="The maximum difference as a ratio of `value`: 0.01 is 1%."
    )
    min: Text | None = Field(
        None, description="The lowest number that passes. Use instead of `value`."
    )
    max: Text | None = Field(
        None, description="The highest number that passes. Use instead of `value`."
    )
    full_match: bool = Field(False, description="The answer must be the number and nothing else.")
    plain: bool = Field(
        False, description="The answer must be only a number, with no separator, unit or fraction."
    )
    partial_credit: PartialCredit = False

    @field_validator("value", "min", "max")
    @classmethod
    def _validate_number(cls, text: str | None) -> str | None:
        if text is not None and not any(iter_placeholders(text)):
            # `find_case_problems` reports a number with no definite value, so a stored plan loads.
            _find_number(text)
        return text

    @model_validator(mode="after")
    def _validate_value_or_range(self) -> Self:
        if (self.value is None) == (self.min is None and self.max is None):
            raise InvalidValueError(
                "Set either `value`, or a range with `min`, `max` or both.",
                code="exactly_one_required",
            )
        if self.value is None and (self.tolerance or self.relative_tolerance):
            raise InvalidValueError(
                "A tolerance requires `value`. Widen `min` and `max` instead.",
                code="conflicting_fields",
            )
        limits = [text for text in (self.min, self.max) if text and "{{" not in text]
        if len(limits) == 2 and all(_find_number(text).value is not None for text in limits):
            self._resolve_range({})
        return self

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        try:
            self._resolve_range(variables)
        except ValueError as error:
            yield Problem.from_error(error, ("value",) if self.value else ())

    def can_pass_truncated(self, context: AssertionContext) -> bool:
        # The last number of a truncated calculation is not its result.
        if (number := find_final_number(context.output)) is None:
            return False
        return number.marked or (not self.negate and _is_entire_output(number.text, context.output))

    def _resolve_range(self, variables: dict[str, Any]) -> _ExpectedRange:
        if self.value is not None:
            value, units = _parse_number(render_template(self.value, variables))
            relative_tolerance = EXACT_CONTEXT.multiply(
                value.copy_abs(), _to_decimal(self.relative_tolerance)
            )
            tolerance = max(_to_decimal(self.tolerance), relative_tolerance)
            return _ExpectedRange(
                value,
                EXACT_CONTEXT.subtract(value, tolerance),
                EXACT_CONTEXT.add(value, tolerance),
                units,
            )
        (low, low_units), (high, high_units) = (
            _parse_number(render_template(text, variables)) if text else (None, frozenset[str]())
            for text in (self.min, self.max)
        )
        if low is not None and high is not None and low > high:
            raise InvalidValueError("`min` must not exceed `max`.", code="empty_range")
        return _ExpectedRange(None, low, high, low_units | high_units)

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        try:
            value, low, high, units = self._resolve_range(context.variables)
        except ValueError as error:
            raise create_evidence_error(
                f"The case has no number to compare with. {error}"
            ) from None
        expected_text = format_range(_format_decimal(low), _format_decimal(high))
        output = context.output
        number = _parse_plain_number(output) if self.plain else find_final_number(output)
        if number is None:
            observation = " as a plain number, found" if self.plain else ", found no number in"
            return create_unreadable_verdict(
                f"Expected {expected_text}{observation} {format_quoted(output)}."
            )
        if self.full_match and not (self.plain or _is_entire_output(number.text, output)):
            return create_unreadable_verdict(
                f"Expected {expected_text} and nothing else, found {format_quoted(output)}."
            )
        actual, text = number.value, truncate_text(number.text, 40)
        source = "marked" if number.marked else "last"
        reason = f"Expected {expected_text}; the {source} number is {text}"
        if actual is None:
            return create_unreadable_verdict(f"{reason}, {number.ambiguity}.")
        if units and number.units and units.isdisjoint(number.units):
            return create_unreadable_verdict(
                f"{reason}, in {min(number.units)} rather than {min(units)}."
            )
        if (low is None or actual >= low) and (high is None or actual <= high):
            return Verdict(100.0, f"{reason}.", {"found": text})
        relative_error = (
            ROUNDED_CONTEXT.divide(EXACT_CONTEXT.subtract(actual, value), value).copy_abs()
            if value
            else 1
        )
        accuracy = 1 - float(min(relative_error, 1))
        return Verdict(
            self.compute_failure_score(accuracy, self.partial_credit), f"{reason}.", {"found": text}
        )


def _is_entire_output(number: str, output: str) -> bool:
    return (
        number.split()
        == normalize_digits(output).strip().removeprefix("+").removesuffix("%").split()
    )


def _parse_plain_number(output: str) -> Number | None:
    text = output.strip()
    match = re.fullmatch(r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]{1,4})?", text)
    return Number(text, Decimal(text)) if match else None


def _format_decimal(number: Decimal | None) -> str | None:
    return None if number is None else f"{EXACT_CONTEXT.normalize(number):f}"
