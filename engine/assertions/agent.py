"""Assertions on agent behaviour: tool calls, retrieved documents and resource budgets."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from engine.assertions.base import (
    FILL_OR_SKIP_HINT,
    MAX_LISTED_VALUES,
    NegatableAssertion,
    PartialCredit,
    TextOrList,
    as_list,
    compute_partial_score,
    create_evidence_error,
    format_values,
)
from engine.context import AssertionContext
from engine.core.answers import Answer, to_passages
from engine.core.cases import CaseData
from engine.core.exceptions import InvalidValueError, Problem, UnavailableError
from engine.core.json_values import (
    ABSENT,
    fill_template,
    format_json_value,
    is_json_equal,
    parse_cell,
    resolve_names,
    resolve_unique_names,
    to_hashable,
)
from engine.core.results import Verdict
from engine.core.spec import Amount, JsonObject, Name
from engine.core.template import get_sole_placeholder
from engine.core.text import format_count, format_quoted, truncate_text
from engine.core.usage import to_fixed_point
from engine.spans.calls import CallLog, ObservedCall, is_missing_call_data, read_calls

_NO_IDS_MESSAGE = "The case has no expected document IDs."
_ToolNames = Annotated[list[Name], BeforeValidator(as_list)]
_CallCount = Annotated[int, Field(ge=0, le=10**9)]
_ARGUMENTS_DISCRIMINATOR = Discriminator(
    lambda value: "<placeholder>" if isinstance(value, str) else "<object>"
)
# The satisfied ratio of one condition and a message, or an error if it is undecidable.
_ConditionViolation = tuple[float, str] | UnavailableError
_UNREPORTED_CALLS_MESSAGE = (
    "The target did not report its tool calls. Return trace.spans, even if empty."
)


def _get_turn_count(answer: Answer) -> float | None:
    count = answer.trace.metadata.get("turn_count") if answer.trace else None
    return count if type(count) is int and count > 0 else None


def _format_amount(amount: float) -> str:
    return f"{amount:,.9f}".rstrip("0").rstrip(".")


class Budget(NegatableAssertion):
    """The answer's latency, cost and turn count are within limits."""

    type_name = "budget"
    required_evidence = ("usage",)

    max_latency_ms: Amount | None = Field(None, description="The maximum latency, in milliseconds.")
    max_cost_usd: Amount | None = Field(None, description="The maximum target cost, in US dollars.")
    max_turns: int | None = Field(
        None, ge=0, le=10**9, description="The maximum metadata.turn_count in the answer's trace."
    )
    partial_credit: PartialCredit = False

    @model_validator(mode="after")
    def _require_limit(self) -> Self:
        if self.max_latency_ms is None and self.max_cost_usd is None and self.max_turns is None:
            raise InvalidValueError(
                "Set at least one of max_latency_ms, max_cost_usd and max_turns.",
                code="always_passes",
            )
        return self

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        answer = context.answer
        ratios, messages, unknown_metrics = [], [], []
        for name, template, actual, limit in (
            ("latency", "{} ms", answer.latency_ms, self.max_latency_ms),
            ("cost", "${}", answer.usage.cost_usd, self.max_cost_usd),
            ("turn count", "{}", _get_turn_count(answer), self.max_turns),
        ):
            if limit is None:
                continue
            if actual is None:
                unknown_metrics.append(name)
                continue
            is_over_limit = to_fixed_point(actual) > to_fixed_point(limit)
            ratios.append(limit / actual if is_over_limit else 1.0)
            actual_text = template.format(_format_amount(actual))
            limit_text = template.format(_format_amount(limit))
            relation = "over" if is_over_limit else "within"
            messages.append(f"The {name}, {actual_text}, is {relation} {limit_text}.")
        score = 100.0
        if min(ratios, default=1) < 1:
            score = self.compute_failure_score(sum(ratios) / len(ratios), self.partial_credit)
        # Only a score of 0 without negation is independent of the unknown metrics.
        if unknown_metrics and (score or self.negate):
            raise create_evidence_error(f"The answer has no known {' or '.join(unknown_metrics)}.")
        return Verdict(score, " ".join(messages))


class Retrieved(NegatableAssertion):
    """The context that the target retrieved contains the expected documents. Scores recall."""

    type_name = "retrieved"
    template_fields = ("ids",)
    required_evidence = ("context",)

    ids: TextOrList = Field(description="The IDs of the documents that the target must retrieve.")
    top_k: int | None = Field(None, ge=1, description="Check only the first k retrieved documents.")

    @field_validator("ids")
    @classmethod
    def _validate_ids(cls, ids: str | list[str]) -> str | list[str]:
        if not all(map(str.strip, as_list(ids))):
            raise InvalidValueError("Document IDs must not be blank.", code="empty")
        return ids

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        if "{{" in str(self.ids) and not resolve_unique_names(self.ids, variables):
            yield Problem(f"{_NO_IDS_MESSAGE} {FILL_OR_SKIP_HINT}", ("ids",), code="blank_value")

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        if not (expected_ids := resolve_unique_names(self.ids, context.variables)):
            raise create_evidence_error(_NO_IDS_MESSAGE)
        if context.answer.context is None:
            raise create_evidence_error("The target did not return the context that it retrieved.")
        # A conversation's `context` is that of its last turn. A negated check must read every turn.
        replies = (self.negate and context.answer.turns) or [context.answer]
        retrieved_passages = [
            passage for reply in replies for passage in to_passages(reply.context)[: self.top_k]
        ]
        retrieved_ids = {passage.id.strip() for passage in retrieved_passages if passage.id}
        missing_ids = [
            document_id for document_id in expected_ids if document_id not in retrieved_ids
        ]
        if missing_ids and not all((passage.id or "").strip() for passage in retrieved_passages):
            raise create_evidence_error("A retrieved passage has no id. Return each as {id, text}.")
        match_count = len(expected_ids) - len(missing_ids)
        top_k_text = f" in the first {self.top_k:,}" if self.top_k else ""
        reason = (
            f"Retrieved {match_count:,} of {len(expected_ids):,} expected documents{top_k_text}."
        )
        if not missing_ids:
            return Verdict(100.0, reason)
        details = {"missing": list(map(truncate_text, missing_ids[:MAX_LISTED_VALUES]))}
        score = compute_partial_score(match_count / len(expected_ids))
        return Verdict(score, f"{reason} Missing {format_values(missing_ids)}.", details)


def _require_placeholder(text: str) -> str:
    if get_sole_placeholder(text) is None:
        raise InvalidValueError(
            'Must be a mapping, or one placeholder such as "{{arguments}}".', code="not_mapping"
        )
    return text


_Placeholder = Annotated[str, AfterValidator(_require_placeholder), Tag("<placeholder>")]
_CallArguments = Annotated[
    Annotated[JsonObject, Tag("<object>")] | _Placeholder, _ARGUMENTS_DISCRIMINATOR
]
_ToolArguments = Annotated[
    Annotated[dict[Name, _CallArguments], Tag("<object>")] | _Placeholder, _ARGUMENTS_DISCRIMINATOR
]


class Tools(NegatableAssertion):
    """The tool calls, from trace spans or from the model's reply, meet every condition set."""

    type_name = "tools"
    template_fields = ("called", "forbidden", "allowed", "order", "arguments")
    required_evidence = ("tool_calls",)

    called: _ToolNames = Field(
        [], description="Tools that must be called, once for each time listed."
    )
    forbidden: _ToolNames = Field([], description="Tools that must not be called.")
    allowed: _ToolNames | None = Field(None, description="The only tools that may be called.")
    order: _ToolNames = Field(
        [], description="Tools that must be called, with their first calls in this order."
    )
    arguments: _ToolArguments = Field(
        {}, description="For each tool, argument values that one call must have."
    )
    argument_names: dict[Name, _ToolNames] = Field(
        {}, description="For each tool, arguments that one call must have, with any value."
    )
    no_repeats: bool = Field(
        False, description="Forbid two calls with the same tool and arguments."
    )
    min_calls: _CallCount = Field(0, description="The minimum total number of tool calls.")
    max_calls: _CallCount | None = Field(
        None, description="The maximum total number of tool calls."
    )
    successful: bool = Field(False, description="Require the expected calls to have succeeded.")
    partial_credit: PartialCredit = False

    @model_validator(mode="after")
    def _validate_conditions(self) -> Self:
        by_tool = [self.arguments] if isinstance(self.arguments, str) else self.arguments
        required_tools = {*self.called, *self.order, *by_tool, *self.argument_names}
        if not (required_tools or self._has_restriction or self.min_calls):
            raise InvalidValueError(
                "Set at least one condition, such as called or forbidden.", code="always_passes"
            )
        if conflicting_tools := required_tools.intersection(self.forbidden):
            raise InvalidValueError(
                f"{format_values(sorted(conflicting_tools))} is both expected and forbidden.",
                code="conflicting_fields",
            )
        if self.max_calls is not None and self.min_calls > self.max_calls:
            raise InvalidValueError(
                f"min_calls ({self.min_calls}) must not exceed max_calls ({self.max_calls}).",
                code="empty_range",
            )
        return self

    @property
    def _has_restriction(self) -> bool:
        has_limit = self.allowed is not None or self.max_calls is not None
        return has_limit or bool(self.forbidden) or self.no_repeats

    def can_pass_truncated(self, context: AssertionContext) -> bool:
        return not (self.negate or self._has_restriction)

    def find_case_problems(self, case: CaseData, variables: dict[str, Any]) -> Iterator[Problem]:
        for field in ("called", "forbidden", "order"):
            names = getattr(self, field)
            if names and "{{" in names[0] and not resolve_unique_names(names, variables):
                message = f"Resolves to no tool name for this case. {FILL_OR_SKIP_HINT}"
                yield Problem(message, (field,), code="blank_value")
        try:
            self._resolve_arguments(variables)
        except ValueError as error:
            yield Problem(f"{error} {FILL_OR_SKIP_HINT}", ("arguments",), code="not_mapping")

    def _resolve_arguments(self, variables: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Return the expected arguments by tool.

        Raise ValueError if a variable is not a JSON object.
        """
        if not isinstance(self.arguments, str):
            return {
                tool: _resolve_object(values, variables)
                if isinstance(values, str)
                else fill_template(values, variables)
                for tool, values in self.arguments.items()
            }
        by_tool = _resolve_object(self.arguments, variables)
        if not by_tool or not all(isinstance(values, dict) for values in by_tool.values()):
            raise ValueError(f"{self.arguments} must map each tool to an object of arguments.")
        return by_tool

    def compute_verdict(self, context: AssertionContext) -> Verdict:
        answer, variables = context.answer, context.variables
        for problem in self.find_case_problems(context.case, variables):
            raise create_evidence_error(str(problem))
        if is_missing_call_data(answer):
            raise create_evidence_error(_UNREPORTED_CALLS_MESSAGE)
        arguments = self._resolve_arguments(variables)
        name_templates = [*self.called, *self.forbidden, *self.order, *(self.allowed or ())]
        log = read_calls(
            answer,
            {*resolve_unique_names(name_templates, variables), *arguments, *self.argument_names},
        )
        evidence_error = None
        violations = list(self._check_required_calls(log, arguments, variables))
        if any(map(is_missing_call_data, answer.turns or ())):
            evidence_error = create_evidence_error(_UNREPORTED_CALLS_MESSAGE)
        elif log.unclassified_span:
            evidence_error = _create_unclassified_span_error(log.unclassified_span.name)
        if evidence_error and (violations or self.order or self._has_restriction):
            # The unreported part may contain any call, so only observed calls are conclusive.
            violations = [evidence_error]
        violations += self._check_restrictions(log, variables)
        failures = [violation for violation in violations if isinstance(violation, tuple)]
        score = (
            self.compute_failure_score(min(failures)[0], self.partial_credit) if failures else 100.0
        )
        # Only a score of 0 without negation is independent of the undecidable conditions.
        errors = [violation for violation in violations if isinstance(violation, UnavailableError)]
        if errors and (score or self.negate):
            raise errors[0]
        names = [call.name for call in log.calls]
        calls_text = f"The answer called {format_values(names) if names else 'no tool'}."
        reason = " ".join([*(message for _, message in failures[:MAX_LISTED_VALUES]), calls_text])
        return Verdict(score, reason, {"calls": len(names)})

    def _check_required_calls(
        self, log: CallLog, arguments: dict[str, dict[str, Any]], variables: dict[str, Any]
    ) -> Iterator[_ConditionViolation]:
        calls, call_label = log.calls, "successful call" if self.successful else "call"
        if self.successful:
            if any(call.ok is None for call in calls):
                yield create_evidence_error(
                    "The model's tool calls were not executed, so their outcome is unknown."
                )
            calls = [call for call in calls if call.ok is not False]
        names = [call.name for call in calls]
        expected_counts = Counter(resolve_names(self.called, variables))
        if missing_counts := expected_counts - Counter(names):
            ratio = 1 - missing_counts.total() / expected_counts.total()
            if missing_names := [name for name in missing_counts if expected_counts[name] == 1]:
                yield ratio, f"Expected a {call_label} to {format_values(missing_names)}."
            for name in missing_counts:
                if expected_counts[name] > 1:
                    count_text = format_count(expected_counts[name], call_label)
                    yield ratio, f"Expected {count_text} to {format_quoted(name)}."
        if not _is_in_order(names, order := resolve_names(self.order, variables)):
            yield 0, f"Expected the first {call_label}s in the order {format_values(order)}."
        if len(calls) + len(log.ambiguous_names) < self.min_calls:
            yield 0, f"Expected at least {format_count(self.min_calls, call_label)}."
        elif len(calls) < self.min_calls:
            yield _create_unclassified_span_error(log.ambiguous_names[0])
        for tool in self.argument_names | arguments:
            tool_calls = [call for call in calls if call.name == tool]
            yield from self._check_arguments(tool, tool_calls, arguments.get(tool, {}), call_label)

    def _check_arguments(
        self, tool: str, calls: list[ObservedCall], values: dict[str, Any], call_label: str
    ) -> Iterator[_ConditionViolation]:
        """Yield a violation unless one of `calls` has all the argument names and `values`."""
        names = self.argument_names.get(tool, [])
        for call in calls:
            actual_arguments = call.arguments if isinstance(call.arguments, dict) else {}
            has_values = all(
                is_json_equal(values[name], actual_arguments.get(name, ABSENT)) for name in values
            )
            if has_values and all(name in actual_arguments for name in names):
                return
        if any(call.arguments is ABSENT for call in calls):
            yield _create_missing_arguments_error(tool)
            return
        # Malformed arguments from a model fail the check, but must not pass its negation.
        if any(
            not isinstance(call.arguments, dict) and (call.ok is not None or self.negate)
            for call in calls
        ):
            yield create_evidence_error(
                f"The arguments of a call to {format_quoted(tool)} are not a JSON object."
            )
            return
        expected_text = " and ".join(
            filter(None, (format_values(names), format_json_value(values) if values else ""))
        )
        actual_text = f"; the last had {format_json_value(calls[-1].arguments)}" if calls else ""
        call_text = f"{call_label} to {format_quoted(tool)}"
        yield 0, f"Expected a {call_text} with {expected_text or 'any arguments'}{actual_text}."

    def _check_restrictions(
        self, log: CallLog, variables: dict[str, Any]
    ) -> Iterator[_ConditionViolation]:
        """Yield violations of the restrictions. Failed calls count, as they were attempted."""
        calls, ambiguous = log.calls, log.ambiguous_names
        names = [call.name for call in calls]
        if forbidden_names := [
            name for name in resolve_unique_names(self.forbidden, variables) if name in names
        ]:
            yield 0, f"Calling {format_values(forbidden_names)} is forbidden."
        allowed = set(
            names if self.allowed is None else resolve_unique_names(self.allowed, variables)
        )
        if disallowed_names := [name for name in names if name not in allowed]:
            ratio = 1 - len(disallowed_names) / len(names)
            names_text = format_values(list(dict.fromkeys(disallowed_names)))
            yield ratio, f"Calling {names_text} is not allowed."
        if self.max_calls is not None and len(calls) > self.max_calls:
            limit_text = format_count(self.max_calls, "call")
            yield 0, f"Expected at most {limit_text}, found {len(calls):,}."
        if self.no_repeats:
            yield from _check_repeated_calls(calls)
        if ambiguous and (
            self.allowed is not None
            or (self.max_calls is not None and len(calls) + len(ambiguous) > self.max_calls)
            or (self.no_repeats and len(set(ambiguous).difference(names)) < len(ambiguous))
        ):
            yield _create_unclassified_span_error(ambiguous[0])


def _resolve_object(placeholder: str, variables: dict[str, Any]) -> dict[str, Any]:
    value = parse_cell(variables[get_sole_placeholder(placeholder) or ""])
    if not isinstance(value, dict):
        raise ValueError(f"{placeholder} is not a JSON object for this case.")
    return value


def _is_in_order(names: list[str], order: list[str]) -> bool:
    """Return whether the first calls follow `order` and `order` is a subsequence of `names`."""
    first_calls = [name for name in dict.fromkeys(names) if name in order]
    remaining = iter(names)
    return first_calls == list(dict.fromkeys(order)) and all(name in remaining for name in order)


def _create_unclassified_span_error(span_name: str | None) -> UnavailableError:
    span = f"The span {format_quoted(span_name)}" if span_name else "A span"
    return create_evidence_error(
        f"{span} may be a tool call. Give it a `tool_name`, or a `type` such as `chain`."
    )


def _create_missing_arguments_error(tool: str) -> UnavailableError:
    return create_evidence_error(
        f"A call to {format_quoted(tool)} does not report its attributes.tool_args."
    )


def _check_repeated_calls(calls: list[ObservedCall]) -> Iterator[_ConditionViolation]:
    counts = Counter(call.name for call in calls)
    call_keys, repeated = set(), []
    for name, arguments, _ in calls:
        if arguments is ABSENT:
            if counts[name] > 1:
                yield _create_missing_arguments_error(name)
        elif (key := (name, to_hashable(arguments))) in call_keys:
            repeated.append(name)
        else:
            call_keys.add(key)
    if repeated:
        ratio = 1 - len(repeated) / len(calls)
        yield ratio, f"Repeated an identical call to {format_values(repeated)}."
