"""Assertions on the answer's text: equality, similarity, substrings, patterns and length."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import takewhile
from operator import eq
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator
lazy from rapidfuzz.distance import Levenshtein

from engine.assertions.base import (
    FILL_OR_SKIP_HINT,
    NegatableAssertion,
    Normalize,
    PartialCredit,
    TextOrList,
    as_list,
    compute_partial_score,
    create_evidence_error,
    format_range,
    format_values,
    parse_list_variable,
    render_alternatives,
    to_comparable_answer,
    to_comparable_text,
)
from engine.context import AssertionContext
from engine.core.cases import CaseData
from engine.core.exceptions import CallError, InvalidValueError, Problem, UnavailableError
from engine.core.json_values import AbbreviatedListError, decode_escapes, is_json_equal, parse_cell
from engine.core.patterns import compile_pattern, escape_pattern, is_always_matching, search_pattern
from engine.core.results import Verdict
from engine.core.spec import Amount, Text, Threshold
from engine.core.template import get_sole_placeholder, iter_placeholders, render_template
from engine.core.text import (
    format_count,
    format_quoted,
    is_blank,
    is_code_point_sensitive,
    is_typographic,
    normalize_text,
    to_text,
)

# The running time of edit distance is proportional to the product of the two lengths.
_MAX_LENGTH_PRODUCT = 10**10
# With a hint, running time depends on the number of edits, which is small for similar texts.
_EDIT_DISTANCE_HINT = 64
_NO_REFERENCE_MESSAGE = "min_ratio and max_ratio require the case's `expected`."
_IDEOGRAPHS = "[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af]"
# Thai, Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Balinese, Javanese and Yi.
_UNSPACED_RUN = (
    "[\u0e00-\u109f\u1780-\u17ff\u1950-\u19ff\u1a20-\u1aaf\u1b00-\u1b7f\ua000-\ua48f"
    "\ua980-\ua9ff\uaa60-\uaadf]+"
)
_UNKNOWN_WORD_COUNT_MESSAGE = (
    "The text is in a script that has no spaces between words, so its word count is unknown. "
    "Use unit: characters."
)
_SAMPLE_TEXTS = ("q", "Q", "7", "Zq qz.", "Qz zq, qz zq 7. " * 20)
_PRESENT_PHRASES = {"anywhere": "contains", "start": "starts with", "end": "ends with"}
_PATTERN_ERROR_CODES = {CallError: "pattern_timeout", UnavailableError: "abbreviated_list"}
_ABSENT_PHRASES = {
    "anywhere": "does not contain",
    "start": "does not start with",
    "end": "does not end with",
}
_CITATION = r"[\[ ]*+[0-9]{1,2}[\] ]*+"
_BLANK_VALUE_MESSAGE = "The substring to search for is blank for this case."


class _TextComparison(NegatableAssertion):
    template_fields = ("value",)

    value: TextOrList
    ignore_case: bool = Field(False, description="Compare case-insensitively.")
    trim: bool = Field(False, description="Ignore leading and trailing whitespace in both texts.")
    normalize: Normalize = True

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        try:
            self._render_expected_texts(variables)
        except UnavailableError as error:
            yield Problem(str(error), ("value",), code="abbreviated_list")

    def is_blank_expected(self, context: AssertionContext) -> bool:
        return not self.negate and any(
            map(is_blank, self._render_expected_texts(context.variables))
        )

    def can_pass_truncated(self, context: AssertionContext) -> bool:
        # A classifier's token limit is often exactly the length of its label.
        return not self.negate

    def _render_expected_texts(self, variables: dict[str, Any]) -> list[str]:
        values = as_list(self.value)
        return [text for value in values for text in render_alternatives(value, variables)]

    def _to_comparable_text(self, text: str) -> str:
        text = to_comparable_text(text, self.normalize, self.ignore_case)
        return text.strip() if self.trim else text


class ExactMatch(_TextComparison):
    """The whole answer equals a string, or any string in a list."""

    type_name = "exact_match"

    value: TextOrList = Field(description="The expected answer, or a list of acceptable ones.")

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        output = context.output
        actual = self._to_comparable_text(output)
        expected_texts = self._render_expected_texts(context.variables)
        for text in expected_texts:
            if self._to_comparable_text(text) == actual or self._is_same_list(text, output):
                return Verdict(100.0, f"The answer equals {format_quoted(text)}.")
        choices = ("one of " if len(expected_texts) > 1 else "") + format_values(expected_texts)
        difference = _describe_difference(expected_texts, output)
        return Verdict(0.0, f"Expected {choices}, found {format_quoted(output)}.{difference}")

    def _is_same_list(self, expected: str, output: str) -> bool:
        """Compare a list from the case with `output` by value: `['a']` equals `["a"]`."""
        if output.startswith("[") and expected not in as_list(self.value):
            with suppress(AbbreviatedListError, RecursionError):
                items = parse_cell(expected)
                return isinstance(items, list) and is_json_equal(
                    items, parse_cell(output), self.normalize
                )
        return False


def _describe_difference(expected_texts: list[str], output: str) -> str:
    """Describe a difference that the quoted texts do not show, or return ""."""
    text = expected_texts[0]
    if output.strip() in map(str.strip, expected_texts):
        return " They differ only in leading or trailing whitespace: see `trim`."
    if len(text) > 80 and text[:79] == output[:79]:
        offset = len(list(takewhile(bool, map(eq, text, output, strict=False))))
        expected_excerpt = format_quoted(text[offset:], 30)
        actual_excerpt = format_quoted(output[offset:], 30)
        return (
            f" From character {offset + 1:,}, expected {expected_excerpt}, found {actual_excerpt}."
        )
    return ""


class EditSimilarity(_TextComparison):
    """The answer is similar to a string. Scores 1 - Levenshtein distance / the longer length."""

    type_name = "edit_similarity"

    value: Text = Field(description="The text to compare with.")
    threshold: Threshold = Field(80, description="The lowest score that passes.")
    max_distance: int | None = Field(
        None, ge=0, description="The maximum edit distance. If set, the score is either 100 or 0."
    )
    trim: bool = Field(True, description="Ignore leading and trailing whitespace in both texts.")

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        actual = self._to_comparable_text(context.output)
        alternatives = map(self._to_comparable_text, self._render_expected_texts(context.variables))
        verdicts = (self._compare_texts(text, actual) for text in alternatives)
        return max(verdicts, key=lambda verdict: verdict.score)

    def _compare_texts(self, expected: str, actual: str) -> Verdict:
        if len(expected) * len(actual) > _MAX_LENGTH_PRODUCT and expected != actual:
            message = "The texts are too long to compare: the limit is 100,000 characters each."
            raise CallError("too_large", message, retry=False)
        distance = Levenshtein.distance(expected, actual, score_hint=_EDIT_DISTANCE_HINT)
        edits = format_count(distance, "edit")
        reason = f"The answer, {format_quoted(actual)}, is {edits} from {format_quoted(expected)}"
        if self.max_distance is not None:
            score = 100.0 if distance <= self.max_distance else 0.0
            reason += f"; the limit is {self.max_distance:,}"
        else:
            score = (
                compute_partial_score(1 - distance / max(len(expected), len(actual)))
                if distance
                else 100.0
            )
        return Verdict(score, f"{reason}.", {"distance": distance})


def _count_words(text: str) -> tuple[int, int]:
    """Return the minimum and maximum word count. A Chinese or Japanese character is a word."""
    if text.isascii():
        return (count := len(text.split())), count
    remaining_text, ideograph_count = re.subn(_IDEOGRAPHS, " ", text)
    count = ideograph_count + len(
        re.sub("[\u3001-\u303f！，：；？（）]", " ", remaining_text).split()
    )
    # Splitting these runs needs a dictionary. The letter count is an upper bound on their words.
    letter_counts = (
        sum(map(str.isalpha, run)) for run in re.findall(_UNSPACED_RUN, remaining_text)
    )
    return count, count + sum(max(letter_count - 1, 0) for letter_count in letter_counts)


class Length(NegatableAssertion):
    """The answer's length is within limits, or in proportion to the case's `expected`."""

    type_name = "length"

    unit: Literal["characters", "words"] = Field("characters", description="The unit of length.")
    min: int | None = Field(None, ge=0, le=10**9, description="The minimum length.")
    max: int | None = Field(None, ge=0, le=10**9, description="The maximum length.")
    min_ratio: Amount | None = Field(
        None, description="The minimum length, as a multiple of the expected answer's."
    )
    max_ratio: Amount | None = Field(
        None, description="The maximum length, as a multiple of the expected answer's."
    )
    normalize: Normalize = True

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        if not (self.min or self.min_ratio) and self.max is None and self.max_ratio is None:
            raise InvalidValueError(
                "Any length would pass. Set max, max_ratio, or a minimum above 0.",
                code="always_passes",
            )
        for low, high in ((self.min, self.max), (self.min_ratio, self.max_ratio)):
            if low is not None and high is not None and low > high:
                raise InvalidValueError(
                    f"The minimum ({low:g}) must not exceed the maximum ({high:g}).",
                    code="empty_range",
                )
        return self

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        if self._measure_reference_length(variables) == (0, 0):
            yield Problem(f"{_NO_REFERENCE_MESSAGE} {FILL_OR_SKIP_HINT}", code="missing_expected")

    def is_blank_expected(self, context: AssertionContext) -> bool:
        if self.negate:
            return self.min == 1 and self.max is None
        return 0 in (self.max, self.max_ratio)

    def can_pass_truncated(self, context: AssertionContext) -> bool:
        if self.negate:
            return not (self.min or self.min_ratio)
        return self.max is None and self.max_ratio is None

    def _measure_length(self, text: str) -> tuple[int, int]:
        """Return the minimum and maximum possible length of `text`."""
        if self.normalize:
            text = normalize_text(text)
        return _count_words(text) if self.unit == "words" else (len(text.strip()),) * 2

    def _measure_reference_length(self, variables: dict[str, Any]) -> tuple[int, int] | None:
        """Return the length range of `expected`, or None if no limit depends on it."""
        if self.min_ratio is None and self.max_ratio is None:
            return None
        return self._measure_length(to_text(variables.get("expected", "")))

    def _compute_limits(self, reference: int) -> tuple[int | None, int | None]:
        low, high = self.min, self.max
        if self.min_ratio is not None:
            low = max(low or 0, math.ceil(Decimal(str(self.min_ratio)) * reference))
        if self.max_ratio is not None:
            longest = math.floor(Decimal(str(self.max_ratio)) * reference)
            high = longest if high is None else min(high, longest)
        return low, high

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        count, max_count = self._measure_length(context.output)
        references = self._measure_reference_length(context.variables)
        if references == (0, 0):
            raise create_evidence_error(_NO_REFERENCE_MESSAGE)
        reference, max_reference = references or (0, 0)
        low, high = self._compute_limits(reference)
        is_within_limits = (low or 0) <= count and (high is None or count <= high)
        length_text = format_count(count, self.unit[:-1])
        if count != max_count or reference != max_reference:
            # Return a verdict only if it is the same for every possible count.
            strict_low, lenient_high = self._compute_limits(max_reference)
            is_within_limits = (strict_low or 0) <= count and (high is None or max_count <= high)
            is_outside_limits = max_count < (low or 0) or (
                lenient_high is not None and count > lenient_high
            )
            if not (is_within_limits or is_outside_limits):
                raise create_evidence_error(_UNKNOWN_WORD_COUNT_MESSAGE)
            length_text = f"{format_range(count, max_count)} words"
        reference_text = f", based on the expected answer's {reference:,}" if reference else ""
        reason = (
            f"The answer has {length_text}; expected {format_range(low, high)}{reference_text}."
        )
        details = {"length": count} if count == max_count else {}
        return Verdict(100.0 if is_within_limits else 0.0, reason, details)


def _render_sample_pattern(pattern: str) -> str:
    """Render `pattern` with "1" for each placeholder: it is valid even as a repeat count."""
    return render_template(pattern, dict.fromkeys(iter_placeholders(pattern), "1"), escape_pattern)


class Regex(NegatableAssertion):
    """A regular expression matches the answer. A `{{name}}` value is matched literally."""

    type_name = "regex"
    template_fields = ("value",)

    value: Text = Field(description="The regular expression. Use inline flags, such as (?m).")
    ignore_case: bool = Field(False, description="Compare case-insensitively.")
    full_match: bool = Field(False, description="The pattern must match the whole answer.")
    normalize: Normalize = True

    @field_validator("value")
    @classmethod
    def _validate_pattern(cls, value: str) -> str:
        compile_pattern(_render_sample_pattern(value))
        return value

    @model_validator(mode="after")
    def _reject_universal_pattern(self) -> Self:
        try:
            if not self.full_match and is_always_matching(_render_sample_pattern(self.value)):
                raise InvalidValueError(
                    "The pattern matches every answer. Anchor it with ^ and $.",
                    code="always_passes",
                )
        except CallError:
            raise InvalidValueError(
                "The pattern times out, even on an empty answer.", code="pattern_timeout"
            ) from None
        return self

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        if "{{" in self.value:
            try:
                self._render_pattern(variables)
            except (ValueError, CallError, UnavailableError) as error:
                code = _PATTERN_ERROR_CODES.get(type(error)) or Problem.from_error(error).code
                yield Problem(f"With this case's values: {error}", ("value",), code=code)

    def is_blank_expected(self, context: AssertionContext) -> bool:
        # `^(?!.*secret)` and `[^@]*` match a blank answer too, but they also match ordinary text.
        return not any(self._has_match(text, context) != self.negate for text in _SAMPLE_TEXTS)

    def can_pass_truncated(self, context: AssertionContext) -> bool:
        # A pattern that matches the empty string asserts the absence of something.
        return not (self.negate or self._has_match("", context))

    def _has_match(self, text: str, context: AssertionContext) -> bool:
        pattern = self._render_pattern(context.variables)
        return search_pattern(pattern, text, self.ignore_case, self.full_match) is not None

    @property
    def _should_normalize(self) -> bool:
        return self.normalize and not is_code_point_sensitive(self.value)

    def _render_pattern(self, variables: dict[str, Any]) -> str:
        normalize_literal = normalize_text if self._should_normalize else str
        if get_sole_placeholder(self.value):
            alternatives = render_alternatives(self.value, variables)
            pattern = "|".join(escape_pattern(normalize_literal(text)) for text in alternatives)
        else:
            pattern = render_template(
                normalize_literal(self.value),
                variables,
                lambda text: escape_pattern(normalize_literal(text)),
            )
        compile_pattern(pattern, self.ignore_case)
        for name in iter_placeholders(self.value):
            # With a blank variable, `\b{{name}}\b` matches any text, including this sample.
            is_variable_blank = not to_text(variables[name]).strip()
            if is_variable_blank and search_pattern(pattern, "zq qz", False, self.full_match):
                raise InvalidValueError(
                    f"{{{{{name}}}}} is blank, so the pattern matches any answer.",
                    code="blank_value",
                )
        return pattern

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        pattern, output = self.value, context.output
        if "{{" in pattern:
            try:
                pattern = self._render_pattern(context.variables)
            except ValueError as error:
                raise create_evidence_error(f"With this case's values: {error}") from None
        elif not pattern.isascii() and self._should_normalize:
            pattern = normalize_text(pattern)
        if not output.isascii() and self._should_normalize:
            output = to_comparable_answer(output, True, False)
        if match := search_pattern(pattern, output, self.ignore_case, self.full_match):
            return Verdict(
                100.0, f"The pattern {format_quoted(pattern)} matches {format_quoted(match[0])}."
            )
        mismatch_text = "does not match all of" if self.full_match else "is not found in"
        return Verdict(
            0.0, f"The pattern {format_quoted(pattern)} {mismatch_text} {format_quoted(output)}."
        )


def _unpack_variable(variable: Any) -> list[str]:
    """Return the items of a list `variable`, or else its text.

    The cells `[1]` (a citation) and `[]` count as text.
    """
    items = parse_list_variable(variable)
    if items is None or (isinstance(variable, str) and re.fullmatch(_CITATION, variable)):
        return [to_text(variable)]
    return [variable] if isinstance(variable, str) and not items else items


class _SubstringAssertion(NegatableAssertion):
    template_fields = ("value",)
    should_search_trimmed: ClassVar[bool] = False

    value: TextOrList = Field(description="The substring to search for, or a list of substrings.")
    position: Literal["anywhere", "start", "end"] = Field(
        "anywhere", description="The part of the answer to search."
    )
    ignore_case: bool = Field(False, description="Compare case-insensitively.")
    trim: bool = Field(False, description="Ignore leading and trailing whitespace in the answer.")
    normalize: Normalize = True

    @field_validator("value")
    @classmethod
    def _validate_value(cls, value: str | list[str]) -> str | list[str]:
        if not all(as_list(value)):
            raise InvalidValueError(
                "Must not be empty: every answer contains the empty string.", code="empty"
            )
        return value

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        try:
            if not self._render_substrings(variables):
                message = f"{_BLANK_VALUE_MESSAGE} {FILL_OR_SKIP_HINT}"
                yield Problem(message, ("value",), code="blank_value")
        except UnavailableError as error:
            yield Problem(str(error), ("value",), code="abbreviated_list")

    def _render_substrings(self, variables: dict[str, Any]) -> list[str]:
        """Return the substrings for one case, or [] if a placeholder renders any of them blank."""
        templates = self.value
        if isinstance(templates, str) and "{{" not in templates:
            return [templates]
        substrings = []
        for value in as_list(templates):
            if "{{" not in value:
                substrings.append(value)
                continue
            name = get_sole_placeholder(value)
            texts = (
                _unpack_variable(variables[name]) if name else [render_template(value, variables)]
            )
            if not texts or not all(map(str.strip, texts)):
                return []
            substrings += texts
        return substrings

    def _search_substrings(self, context: AssertionContext) -> tuple[list[str], list[str]]:
        """Return the substrings that are present in the answer and those that are absent."""
        if not (substrings := self._render_substrings(context.variables)):
            raise create_evidence_error(_BLANK_VALUE_MESSAGE)
        output = context.output.strip() if self.trim else context.output
        # JSON can encode any character as an escape sequence.
        decoded = decode_escapes(output) if "\\" in output and self.normalize else None
        present: list[str] = []
        absent: list[str] = []
        for text in substrings:
            is_present = self._has_substring(text, output) or (
                decoded and self._has_substring(text, decoded)
            )
            (present if is_present else absent).append(text)
        return present, absent

    def _has_substring(self, text: str, output: str) -> bool:
        if self.ignore_case or not (text.isascii() and output.isascii()):
            normalize = self.normalize and not is_typographic(text)
            text = to_comparable_text(text, normalize, self.ignore_case)
            output = to_comparable_answer(output, normalize, self.ignore_case)
        if self.position == "anywhere":
            return text in output
        has_affix = str.startswith if self.position == "start" else str.endswith
        return has_affix(output, text) or (
            self.should_search_trimmed and has_affix(output.strip(), text)
        )


class Contains(_SubstringAssertion):
    """The answer contains, starts with or ends with a substring, or all or any of a list."""

    type_name = "contains"

    match: Literal["all", "any"] = Field(
        "all", description="Whether all or any of a list must be present."
    )
    partial_credit: PartialCredit = False

    def can_pass_truncated(self, context: AssertionContext) -> bool:
        return self.position == "start" or (self.position == "anywhere" and not self.negate)

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        present, absent = self._search_substrings(context)
        if not absent or (present and self.match == "any"):
            return Verdict(
                100.0, f"The answer {_PRESENT_PHRASES[self.position]} {format_values(present)}."
            )
        score = self.compute_failure_score(
            len(present) / (len(present) + len(absent)), self.partial_credit
        )
        output = context.output
        excerpt = format_quoted(
            "…" + output[-79:] if self.position == "end" and len(output) > 80 else output
        )
        reason = (
            f"The answer {_ABSENT_PHRASES[self.position]} {format_values(absent)}. Found {excerpt}."
        )
        return Verdict(score, reason)


class NotContains(_SubstringAssertion):
    """The answer does not contain a substring, or any substring in a list."""

    type_name = "not_contains"
    # Surrounding whitespace must not hide a forbidden prefix or suffix.
    should_search_trimmed = True

    def can_pass_truncated(self, context: AssertionContext) -> bool:
        return self.position == "start" or (self.position == "anywhere" and self.negate)

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        present, absent = self._search_substrings(context)
        if present:
            return Verdict(
                0.0, f"The answer {_PRESENT_PHRASES[self.position]} {format_values(present)}."
            )
        return Verdict(
            100.0, f"The answer {_ABSENT_PHRASES[self.position]} {format_values(absent)}."
        )
