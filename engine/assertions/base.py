"""Assertion base classes, and the evidence checks and helpers that all types share."""

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import not_
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, Tag, field_validator

from engine.context import AssertionContext, EvaluationSession
from engine.core.answers import Answer, get_reply_text
from engine.core.cases import CaseData, Metadata
from engine.core.exceptions import InvalidValueError, Problem, UnavailableError
from engine.core.json_values import AbbreviatedListError, parse_list_cell
from engine.core.results import Evaluation, Verdict, is_threshold_met
from engine.core.spec import Name, Spec, Text, Threshold
from engine.core.template import get_sole_placeholder, render_template
from engine.core.text import format_quoted, is_blank, normalize_text, to_text, truncate_text

# `usage` is latency, cost and turn count.
EvidenceKind = Literal["text", "tool_calls", "context", "usage"]
EvaluationMethod = Literal["code", "judge", "claims", "human"]

_BLANK_ANSWER_MESSAGE = (
    "The answer is blank and has no tool call, so there is nothing to check. "
    "If a blank answer is valid here, set allow_blank: true."
)
_TRUNCATED_ANSWER_MESSAGE = (
    "The answer was truncated, and the rest could fail this assertion. "
    "Raise the target's token limit, or set allow_truncated: true."
)

FILL_OR_SKIP_HINT = "Set it in the case, or exclude the case with `when`."

# The maximum number of values listed in a reason or its details.
MAX_LISTED_VALUES = 5

TextOrList = Annotated[
    Annotated[Text, Tag("<text>")] | Annotated[list[Text], Field(min_length=1), Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list) else "<text>"),
]
PartialCredit = Annotated[
    bool, Field(description="Give a failure a partial score. A threshold under 100 implies this.")
]


def can_lack_evidence(context: AssertionContext) -> bool:
    """Return False if neither `_is_answer_empty` nor `_is_answer_truncated` can be true."""
    return context.answer.finish in ("length", "refused") or is_blank(context.output)


def _is_answer_empty(
    context: AssertionContext, required_evidence: tuple[EvidenceKind, ...]
) -> bool:
    """Return whether the answer has no text and no tool call, given `required_evidence`."""
    if not is_blank(context.output):
        return False
    replies = context.answer.turns or [context.answer]
    if "text" in required_evidence:
        return not _has_tool_call(replies[-1])
    # A retriever returns only passages, and assertions that read no text cover every turn.
    return not any(
        reply.context or _has_tool_call(reply) or not is_blank(get_reply_text(reply))
        for reply in replies
    )


def _is_answer_truncated(
    context: AssertionContext, required_evidence: tuple[EvidenceKind, ...]
) -> bool:
    """Return whether a token limit or a content filter truncated `required_evidence`."""
    if "tool_calls" in required_evidence:
        return any(map(_is_reply_truncated, context.answer.turns or [context.answer]))
    return "text" in required_evidence and _is_reply_truncated(context.answer)


def _is_reply_truncated(reply: Answer) -> bool:
    return reply.finish == "length" or (reply.finish == "refused" and not reply.refusal)


def _has_tool_call(reply: Answer) -> bool:
    spans = reply.trace.spans if reply.trace else None
    return bool(reply.tool_calls) or any(span.tool_name for span in spans or ())


class Assertion(Spec):
    """Base class of assertion types.

    A subclass that sets `type_name` is registered as a type. Its docstring is its help text.
    """

    type_name: ClassVar[str]
    method: ClassVar[EvaluationMethod] = "code"
    # "rating" if the score is derived from a rating of 1 to 5.
    scale: ClassVar[Literal["rating", "score"]] = "score"
    # Fields in which `{{name}}` is substituted. Each case is validated for those names at load.
    template_fields: ClassVar[tuple[str, ...]] = ()
    # Evidence needed for a pass. `find_evidence_gap` and the manual depend on this.
    required_evidence: ClassVar[tuple[EvidenceKind, ...]] = ("text",)

    type: Name = Field(description="The assertion type, such as contains.")
    name: Name | None = Field(
        None, description="The assertion's name, unique in a case. Defaults to its type."
    )
    weight: float = Field(
        1, ge=0, le=1e6, description="The assertion's weight in the answer's score."
    )
    required: bool = Field(True, description="Whether the answer fails if this assertion fails.")
    threshold: Threshold = Field(100, description="The lowest score that passes.")
    when: Metadata = Field({}, description="Apply the assertion only to cases with this metadata.")
    # Omitted from dumps while false, so assertions stored without them compare as unchanged.
    allow_blank: bool = Field(
        False, exclude_if=not_, description="Allow a blank answer with no tool call to pass."
    )
    allow_truncated: bool = Field(
        False, exclude_if=not_, description="Evaluate a truncated answer as if it were complete."
    )

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "type_name" in vars(cls):
            ASSERTION_TYPES[cls.type_name] = cls

    @field_validator("threshold")
    @classmethod
    def _validate_threshold_scale(cls, threshold: float) -> float:
        if cls.scale == "rating" and 1 < threshold <= 5:
            score = convert_rating_to_score(threshold)
            hint = f"For a rating of {threshold:g}, use {score:g}."
            message = f"Must be a score from 0 to 100, not a rating. {hint}"
            raise InvalidValueError(message, code="rating_as_score")
        return threshold

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        """Yield the problems that prevent scoring `case`. Placeholders are already validated."""
        return iter(())

    def is_blank_expected(self, context: AssertionContext) -> bool:
        """Return whether a pass on a blank answer means that a blank answer was expected."""
        return False

    def can_pass_truncated(self, context: AssertionContext) -> bool:
        """Return whether a pass depends only on content that is present in the answer."""
        return False

    def find_evidence_gap(self, context: AssertionContext) -> UnavailableError | None:
        """Return an error if the answer is too incomplete for a pass to be valid, else None."""
        if _is_answer_empty(context, self.required_evidence):
            if not (self.allow_blank or self.is_blank_expected(context)):
                return create_evidence_error(_BLANK_ANSWER_MESSAGE)
        elif _is_answer_truncated(context, self.required_evidence) and not (
            self.allow_truncated or self.can_pass_truncated(context)
        ):
            return UnavailableError("truncated", _TRUNCATED_ANSWER_MESSAGE)
        return None


ASSERTION_TYPES: dict[str, type[Assertion]] = {}


def create_verdict(passed: bool, reason: str, **details: Any) -> Verdict:
    return Verdict(100.0 if passed else 0.0, reason, details)


class CodeAssertion(Assertion):
    """An assertion that is evaluated synchronously, in process."""

    @abstractmethod
    def check_answer(self, context: AssertionContext) -> Verdict:
        """Return the verdict.

        Raise UnavailableError if evidence is missing, and CallError if the check itself fails.
        """


class ExternalAssertion(Assertion):
    """An assertion that is evaluated outside the process, after the answer is stored."""

    def get_group_key(self, session: EvaluationSession) -> Hashable:
        """Return a key. An answer's assertions with equal keys are evaluated together."""
        return id(self)

    def get_judge_model(self, session: EvaluationSession) -> str | None:
        """Return the `provider/model` that this assertion calls, or None."""
        return None

    def count_judge_calls(self) -> int:
        """Return the number of judge calls for one answer, excluding retries."""
        return 1

    async def prepare_evaluator(self, session: EvaluationSession) -> None:
        """Raise InvalidInputError before the run starts if the evaluator cannot work."""

    @classmethod
    @abstractmethod
    async def evaluate_group(
        cls, group: Sequence[Self], context: AssertionContext, session: EvaluationSession
    ) -> list[Evaluation]:
        """Return one evaluation per member of `group`, in order. Raise only StopRunError."""


# Omitted from dumps while true, so assertions stored without it compare as unchanged.
Normalize = Annotated[
    bool,
    Field(
        exclude_if=bool,
        description="Treat equivalent Unicode forms, spaces, hyphens and quotes as equal.",
    ),
]


class NegatableAssertion(CodeAssertion):
    """A code assertion that supports `negate`.

    Its reason must state what was observed, so that it stays true under negation.
    """

    negate: bool = Field(False, description="Invert the result: pass only if the check fails.")

    @abstractmethod
    def compute_verdict(self, context: AssertionContext) -> Verdict:
        """Return the verdict before negation."""

    def check_answer(self, context: AssertionContext) -> Verdict:
        verdict = self.compute_verdict(context)
        if not self.negate or verdict.passed is not None:
            return verdict
        if not is_threshold_met(verdict.score, self.threshold):
            return Verdict(100.0, f"{verdict.reason} The check is negated.", verdict.details, True)
        return Verdict(0.0, f"{verdict.reason} The opposite was expected.", verdict.details, False)

    def compute_failure_score(self, ratio: float, partial_credit: bool) -> float:
        """Return the score for a `ratio` below 1: partial credit if enabled, else 0."""
        return compute_partial_score(ratio) if partial_credit or self.threshold < 100 else 0.0


def compute_partial_score(ratio: float) -> float:
    """Convert `ratio` to a score of at most 99.9, so that rounding cannot give 100."""
    return min(100 * ratio, 99.9)


def convert_rating_to_score(rating: float) -> float:
    return (rating - 1) * 25.0


def create_unreadable_verdict(reason: str) -> Verdict:
    """Create the verdict for an answer in the wrong format. It fails even if negated."""
    return Verdict(0.0, reason, passed=False)


def create_evidence_error(message: str) -> UnavailableError:
    return UnavailableError("missing_evidence", message)


def format_values(values: Sequence[str]) -> str:
    if len(values) == 1:
        return format_quoted(values[0])
    quoted_values = ", ".join(map(format_quoted, values[:MAX_LISTED_VALUES]))
    omitted_count = len(values) - MAX_LISTED_VALUES
    return f"{quoted_values} and {omitted_count:,} more" if omitted_count > 0 else quoted_values


def format_range(low: object, high: object) -> str:
    """Format the inclusive range from `low` to `high`. Either may be None."""
    low_text, high_text = truncate_text(str(low), 40), truncate_text(str(high), 40)
    if low is None or high is None:
        return f"at most {high_text}" if low is None else f"at least {low_text}"
    return low_text if low == high else f"{low_text} to {high_text}"


def to_comparable_text(text: str, normalize: bool, ignore_case: bool) -> str:
    """Return `text` in the form compared under `normalize` and `ignore_case`."""
    if normalize:
        text = normalize_text(text)
    return text.casefold() if ignore_case else text


# Cached, because the assertions of one answer run consecutively.
to_comparable_answer = lru_cache(maxsize=2)(to_comparable_text)


def render_alternatives(template: str, variables: Mapping[str, Any]) -> list[str]:
    """Return the rendered `template`, then the list items if it is a sole placeholder.

    Raise UnavailableError if that list is abbreviated.
    """
    if "{{" not in template or (name := get_sole_placeholder(template)) is None:
        return [render_template(template, variables)]
    items = parse_list_variable(variables[name]) or ()
    return [to_text(variables[name]), *(item for item in items if not is_blank(item))]


def parse_list_variable(variable: Any) -> list[str] | None:
    try:
        return parse_list_cell(variable)
    except AbbreviatedListError as error:
        raise create_evidence_error(str(error)) from None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
