"""Converter for agentic-evals 0.9 suites and gate files."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from pydantic import Field

from engine.core.cases import Metadata
from engine.core.exceptions import FieldPath, InvalidInputError, Problem
from engine.core.spec import (
    Amount,
    Json,
    JsonObject,
    Name,
    Ratio,
    Spec,
    Text,
    TextOrJson,
    to_storable,
    validate_model,
)
from engine.core.text import format_quoted, sanitize_text, suggest_closest, truncate_text
from suites.converters.base import (
    ConversionError,
    Fields,
    SourceModel,
    build_placeholder_assertion,
    build_placeholder_note,
    deduplicate_names,
    drop_empty,
    escape_assertion,
    parse_convertible,
    to_percent,
)
from suites.files.documents import Document
from suites.files.json_reader import parse_json
from suites.files.spool import Row, SpooledList

_REFERENCE_EVALUATORS = (
    *("levenshtein_similarity", "embedding_similarity", "json_diff", "numeric_diff"),
    *("starts_with", "ends_with"),
)
_UNANSWERED_RULE_TYPES = ("timed_out_cases", "target_error_cases")


class EvaluatorConfig(SourceModel):
    reference: Text | None = None
    pattern: Text | None = None
    case_insensitive: bool = False
    full_match: bool = False
    rel_tol: float = 1e-6
    abs_tol: float = 1e-9
    min: Text | None = None
    max: Text | None = None
    allowed_tools: list[Text] | None = None
    baseline_latency_ms: float | None = None
    baseline_cost_usd: float | None = None


class SourceEvaluator(SourceModel):
    name: Name
    threshold: Ratio = 1
    required: bool = True
    config: JsonObject = {}


class SourceChecks(SourceModel):
    expected_output: Text | None = None
    expected_contains: list[Text] = []
    output_json_schema: JsonObject | None = None
    required_output_fields: list[Text] = []
    required_tools: list[Text] = []
    forbidden_tools: list[Text] = []
    required_tool_arguments: dict[Text, list[Text]] = {}
    expected_tool_arguments: dict[Text, dict[Text, Json]] = {}
    required_tool_order: list[Text] = []
    max_latency_ms: Amount | None = None
    max_cost_usd: Amount | None = None
    max_turns: int | None = Field(None, gt=0)
    evaluators: list[SourceEvaluator] = []


class SourceCase(SourceChecks):
    id: Name
    name: Text
    input: TextOrJson = None
    tags: list[Text] = []
    metadata: Metadata = {}


def convert_builtin_checks(case: SourceCase) -> Iterator[tuple[str, Fields]]:
    """Yield (source key, assertion) for each built-in check, named after its source metric."""
    uses_expected_output = (
        evaluator.name in _REFERENCE_EVALUATORS and not evaluator.config.get("reference")
        for evaluator in case.evaluators
    )
    if case.expected_output is not None and not any(uses_expected_output):
        yield "expected_output", _add_name("exact_match", _build_exact_match(case))
    for text in case.expected_contains:
        yield "expected_contains", _add_name("contains", _build_contains(text, trim=True))
    if (schema := case.output_json_schema) is not None:
        yield (
            "output_json_schema",
            _add_name("json_schema", _build_json_assertion("json_schema", schema=schema)),
        )
    for path in case.required_output_fields:
        check = _build_json_assertion("json_field", field=_to_json_path(path))
        yield "required_output_fields", _add_name("required_field", check)
    for key, name, condition in (
        ("required_tools", "required_tool", "called"),
        ("forbidden_tools", "forbidden_tool", "forbidden"),
        ("required_tool_arguments", "tool_args", "argument_names"),
        ("expected_tool_arguments", "tool_arg_values", "arguments"),
    ):
        for tool in (tools := getattr(case, key)):
            condition_value = {tool: tools[tool]} if isinstance(tools, dict) else [tool]
            yield key, _add_name(name, _build_tools_assertion(**{condition: condition_value}))
    if order := case.required_tool_order:
        yield "required_tool_order", _add_name("tool_order", _build_tools_assertion(order=order))
    for key, name in (
        ("max_latency_ms", "latency_threshold"),
        ("max_cost_usd", "cost_threshold"),
        ("max_turns", "turn_count_threshold"),
    ):
        if (limit := getattr(case, key)) is not None:
            yield key, _add_name(name, {"type": "budget", key: limit})


def convert_evaluator(
    evaluator: SourceEvaluator, settings: EvaluatorConfig, case: SourceCase
) -> Fields:
    """Convert `evaluator` to an assertion. Raise ConversionError if it has no equivalent."""
    required = evaluator.required
    if check := _convert_graded_evaluator(evaluator.name, settings, case):
        check["threshold"] = to_percent(evaluator.threshold)
    else:
        # The check is binary. With a list value, a threshold below 100 would give partial credit.
        check = _convert_binary_evaluator(evaluator.name, settings, case)
        if not evaluator.threshold and evaluator.name == "contains_all":
            required = False
        elif not evaluator.threshold:
            check["threshold"] = 0
    return _add_name(evaluator.name, check) | ({} if required else {"required": False})


def _convert_graded_evaluator(
    name: str, settings: EvaluatorConfig, case: SourceCase
) -> Fields | None:
    match name:
        case "levenshtein_similarity":
            return {"type": "edit_similarity", "value": _get_reference(settings, case)}
        case "numeric_diff":
            tolerances = {"tolerance": settings.abs_tol, "relative_tolerance": settings.rel_tol}
            return _build_numeric_assertion(
                value=_get_reference(settings, case).strip(), **tolerances, partial_credit=True
            )
        case "tool_call_precision":
            allowed = _require_value(settings.allowed_tools or case.required_tools, "allowed_tools")
            return _build_tools_assertion(allowed=allowed, min_calls=1)
        case "tool_call_recall":
            return _build_tools_assertion(
                called=_require_value(case.required_tools, "required_tools")
            )
        case "no_redundant_tool_calls":
            return _build_tools_assertion(no_repeats=True)
        case "trajectory_efficiency":
            latency, cost = settings.baseline_latency_ms, settings.baseline_cost_usd
            limits = drop_empty(max_latency_ms=latency or None, max_cost_usd=cost or None)
            return {"type": "budget", **limits, "partial_credit": True}
    return None


def _convert_binary_evaluator(name: str, settings: EvaluatorConfig, case: SourceCase) -> Fields:
    match name:
        case "exact_match":
            return _build_exact_match(case)
        case "contains_all" | "contains_any":
            texts = _require_value(case.expected_contains, "expected_contains")
            return _build_contains(texts, match=name.removeprefix("contains_"))
        case "starts_with" | "ends_with":
            return _build_contains(
                _get_reference(settings, case), position=name.removesuffix("s_with")
            )
        case "regex_match":
            flags = {"ignore_case": settings.case_insensitive, "full_match": settings.full_match}
            return {
                "type": "regex",
                "value": _require_value(settings.pattern, "a pattern"),
                **flags,
            }
        case "valid_json":
            return _build_json_assertion("valid_json")
        case "json_diff":
            return _build_json_assertion(
                "json_schema", schema={"const": _parse_reference(_get_reference(settings, case))}
            )
        case "numeric_range":
            return _build_numeric_assertion(**drop_empty(min=settings.min, max=settings.max))
    raise ConversionError(
        "It requires custom code. Replace it with a python or a judged assertion."
    )


def _add_name(name: str, check: Fields) -> Fields:
    return {"type": check["type"], "name": name, **check}


def _require_value(value: Any, label: str) -> Any:
    if value is None or value == []:
        raise ConversionError(f"It needs {label}.")
    return value


def _get_reference(settings: EvaluatorConfig, case: SourceCase) -> str:
    return str(_require_value(settings.reference or case.expected_output, "expected_output"))


def _build_exact_match(case: SourceCase) -> Fields:
    value = _require_value(case.expected_output, "expected_output")
    return {"type": "exact_match", "value": value, "trim": True}


def _build_contains(value: str | list[str], **options: Any) -> Fields:
    return {"type": "contains", "value": value, "ignore_case": True, **options}


def _build_json_assertion(assertion_type: str, **options: Any) -> Fields:
    return {"type": assertion_type, **options, "allow_fences": False}


def _build_tools_assertion(**conditions: Any) -> Fields:
    return {"type": "tools", **conditions, "partial_credit": True}


def _parse_reference(reference: str) -> Any:
    try:
        return to_storable(parse_json(reference))
    except ValueError:
        raise ConversionError("Its reference is not JSON.") from None


def _build_numeric_assertion(**options: Any) -> Fields:
    return {"type": "numeric", **options, "plain": True}


def _to_json_path(dotted_path: str) -> str:
    """Convert `dotted_path`, in which `$` and brackets are part of a key, to a JSON path."""
    steps = dotted_path.split(".")
    if all(step.replace("_", "").isalnum() for step in steps):
        return dotted_path
    return "$" + "".join(f"['{step}']" if '"' in step else f'["{step}"]' for step in steps)


_RULE_TYPES_BY_KEY = {
    "min_pass_rate": "overall_pass_rate",
    "max_failed_cases": "failed_cases",
    "max_average_latency_ms": "average_latency_ms",
    "max_total_cost_usd": "total_cost_usd",
    "max_judge_unavailable_scores": "unscored_assertions",
    "max_judge_cost_usd": "judge_cost_usd",
    "min_judge_agreement": "judge_agreement",
    "max_timed_out_cases": "timed_out_cases",
    "max_target_error_cases": "target_error_cases",
}


class SourceGate(Spec):
    min_pass_rate: Ratio = 1
    min_average_score: Ratio | None = None
    max_failed_cases: int | None = Field(None, ge=0)
    min_tag_pass_rate: dict[Name, Ratio] = {}
    min_metric_pass_rate: dict[Name, Ratio] = {}
    max_average_latency_ms: Amount | None = None
    max_total_cost_usd: Amount | None = None
    max_judge_unavailable_scores: int | None = Field(None, ge=0)
    max_judge_cost_usd: Amount | None = None
    min_judge_agreement: Ratio | None = None
    max_timed_out_cases: int | None = Field(None, ge=0)
    max_target_error_cases: int | None = Field(None, ge=0)


def is_gate(raw_gate: Fields) -> bool:
    return "rules" not in raw_gate and not raw_gate.keys().isdisjoint(SourceGate.model_fields)


def convert_gate(raw_gate: Fields) -> Fields:
    """Convert `raw_gate` to a version 2 policy that is at least as strict. Raise if invalid."""
    return {
        "schema_version": 2,
        "rules": list(_iter_gate_rules(validate_model(SourceGate, raw_gate))),
    }


def _iter_gate_rules(gate: SourceGate) -> Iterator[Fields]:
    for key, rule_type in _RULE_TYPES_BY_KEY.items():
        if (bound := getattr(gate, key)) is not None:
            live = {"live": True} if rule_type in _UNANSWERED_RULE_TYPES else {}
            yield {"id": key, "type": rule_type, f"{key[:3]}imum": bound, **live}
    if gate.max_total_cost_usd is not None:
        # In agentic-evals, an unanswered case makes the total cost unknown.
        for rule_type in _UNANSWERED_RULE_TYPES:
            yield {"id": f"max_total_cost_usd:{rule_type}", "type": rule_type, "maximum": 0}
    if gate.min_average_score is not None:
        score_fields = {"of": "results", "minimum": to_percent(gate.min_average_score)}
        yield {"id": "min_average_score", "type": "average_score", **score_fields}
    for tag, minimum in gate.min_tag_pass_rate.items():
        group_fields = {"metadata": {"tags": tag}, "minimum": minimum}
        yield {"id": f"tag:{tag}", "type": "metadata_pass_rate", **group_fields}
    for metric, minimum in gate.min_metric_pass_rate.items():
        selector_fields = {"name": metric, "repeats": True, "minimum": minimum}
        yield {"id": f"metric:{metric}", "type": "evaluator_pass_rate", **selector_fields}


def is_suite(raw_suite: Fields) -> bool:
    """Detect an agentic-evals suite. Native cases have no `name` and none of its checks."""
    cases = raw_suite.get("cases")
    first_cases = islice(cases, 10) if isinstance(cases, SpooledList) else ()
    return "version" in raw_suite and any(
        isinstance(case, dict)
        and "name" in case
        and not case.keys().isdisjoint(SourceChecks.model_fields)
        for _, case in first_cases
    )


def convert_suite(document: Document) -> Fields:
    """Convert `document`, one case at a time. Native keys such as `policy` are preserved."""
    raw_suite = document.value
    suite_fields = {
        key: value for key, value in raw_suite.items() if key not in ("version", "metadata")
    }
    return suite_fields | {"cases": _convert_rows(raw_suite["cases"], document.name)}


def _convert_rows(cases: SpooledList, file: str) -> Iterator[Row]:
    for index, (line, raw_case) in enumerate(cases):
        row = Row(None, file, line, ("cases", index))
        try:
            case, notes = _convert_case(raw_case)
        except InvalidInputError as error:
            yield row._replace(problems=tuple(error.problems))
        else:
            yield row._replace(value=case, warnings=tuple(map(row.locate_problem, notes)))


def _convert_case(raw_case: Any) -> tuple[Fields, list[Problem]]:
    case = validate_model(SourceCase, raw_case)
    converter = _AssertionConverter(case)
    if not converter.assertions:
        raise InvalidInputError(
            "Has no checks. Add one, such as expected_output.", code="no_assertions"
        )
    # Rename a `tags` metadata key, so that it does not add the case to a tag's group.
    metadata = {
        ("own_tags" if key == "tags" else key): value for key, value in case.metadata.items()
    }
    fields = drop_empty(
        id=case.id,
        expected=case.expected_output,
        metadata={"name": case.name, **metadata, **drop_empty(tags=case.tags)},
        assertions=deduplicate_names(converter.assertions),
    )
    return fields | ({} if case.input is None else {"input": case.input}), converter.notes


class _AssertionConverter:
    def __init__(self, case: SourceCase) -> None:
        self.assertions: list[Fields] = []
        self.notes = [
            Problem(
                f"Unknown field, so it is ignored.{suggest_closest(key, SourceCase.model_fields)}",
                (truncate_text(sanitize_text(key)),),
                code="ignored_field",
            )
            for key in islice(case.model_extra or (), 20)
        ]
        for key, check in convert_builtin_checks(case):
            try:
                self.assertions.append(escape_assertion(check))
            except ConversionError as reason:
                self._add_placeholder((key,), check["name"], reason)
        for index, evaluator in enumerate(case.evaluators):
            try:
                settings = parse_convertible(EvaluatorConfig, evaluator.config, "config.")
                check = convert_evaluator(evaluator, settings, case)
                self.assertions.append(escape_assertion(check))
            except ConversionError as reason:
                self._add_placeholder(
                    ("evaluators", index), evaluator.name, reason, evaluator.required
                )

    def _add_placeholder(
        self, path: FieldPath, name: str, reason: ConversionError, required: bool = True
    ) -> None:
        self.assertions.append(build_placeholder_assertion(name, reason, required=required))
        self.notes.append(replace(build_placeholder_note(format_quoted(name), reason), path=path))
