"""Validation of cases against a plan before any paid call."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

from engine.assertions import UnknownAssertion
from engine.assertions.base import Assertion, ExternalAssertion
from engine.core.cases import get_values, is_metadata_match, normalize_key, normalize_value
from engine.core.exceptions import FieldPath, Problem
from engine.core.images import list_images, may_have_image
from engine.core.limits import MAX_ASSERTIONS
from engine.core.spec import UnquotedScalar
from engine.core.template import (
    find_single_braced,
    has_filter_syntax,
    iter_invalid_placeholders,
    iter_placeholders,
)
from engine.core.text import (
    find_closest,
    format_count,
    format_quoted,
    suggest_closest,
    to_text,
    truncate_text,
)
from engine.plan import BoundAssertion, Case, Plan, Rubric
from engine.targets.base import find_recorded_case_problems, find_recorded_sampling_problems
from engine.targets.http import HttpTarget
from engine.targets.model import ModelTarget
from suites.files.columns import CASE_FIELDS, COLUMN_ALIASES, is_context_like
from suites.files.images import has_image_like_data

_MAX_NEAR_MISSES = 20
_MAX_CONDITIONS = 10_000
_CONDITION_HINT = "Correct the `when` or the metadata, or remove the assertion."
BUILT_IN_VARIABLES = ("input", "expected", "context")
TOO_MANY_ASSERTIONS_MESSAGE = (
    f"Exceeds the limit of {MAX_ASSERTIONS} assertions per case. Remove some."
)
TOO_MANY_ASSERTIONS_PROBLEM = Problem(
    TOO_MANY_ASSERTIONS_MESSAGE, ("assertions",), code="too_many_assertions"
)
_MAX_CACHE_ENTRIES = 1000
_MAX_UNKNOWN_TYPES = 20
_CALLEE_FIELDS = {"type", "judge", "verifier", "function"}
_INDEX_OR_CALL_PATTERN = re.compile(r"(?s)(\[|\.\w+[(\[]).*")
_CASE_WARNINGS = {
    "no_required_assertion": "Has no required assertion, so it will be unavailable. Add one.",
    "no_output": "Has no output and the suite has no target, so it will be in error. Add either.",
    "image_as_data": (
        "Has a value that resembles an image but is sent as text. Write an image as {image: PATH} "
        "with no other key, in input or vars, as in input: [TEXT, {image: PATH}]."
    ),
}
_CONSTANT_PROMPT_WARNING = Problem(
    "Has no {{name}} placeholder, so every case gets the same prompt. Add {{input}} or a variable.",
    ("target", "prompt"),
    code="constant_prompt",
)


def list_case_assertions(case: Case) -> list[Assertion]:
    """Return the assertions of `case` and of its turns."""
    parts = (case, *(case.turns or ()))
    return [assertion for part in parts for assertion in part.assertions or ()]


class _ConditionValidator:
    """Reports likely mistakes in `when` conditions, which would leave cases unchecked."""

    def __init__(self, assertions: Sequence[Assertion]) -> None:
        self._assertions = assertions
        self._unmatched = {
            index: assertion.when for index, assertion in enumerate(assertions) if assertion.when
        }
        self._expected_values: dict[str, set[str]] = {}
        for when in self._unmatched.values():
            for key, value in when.items():
                self._expected_values.setdefault(normalize_key(key), set()).add(
                    normalize_value(value)
                )
        self._values_by_normalized_form = {
            key: {_normalize_condition_value(value): value for value in sorted(values)}
            for key, values in self._expected_values.items()
        }
        self._near_misses: dict[tuple[str, str], Problem] = {}
        self._first_case_condition_problem: Problem | None = None
        # The problem of each required case-level condition, or None once it has matched a case.
        self._case_conditions: dict[tuple[str, str], Problem | None] = {}

    def record_case(self, case: Case) -> None:
        metadata = case.metadata or {}
        if self._unmatched:
            for index in [
                i for i, when in self._unmatched.items() if is_metadata_match(metadata, when)
            ]:
                del self._unmatched[index]
        for key, expected_values in self._expected_values.items():
            for value in map(normalize_value, get_values(metadata, key)):
                if value not in expected_values:
                    self._record_near_miss(case, key, value)
        if case.assertions or case.turns:
            for assertion in list_case_assertions(case):
                if assertion.when:
                    self._record_case_condition(assertion, case)

    def get_errors(self) -> list[Problem]:
        """Return a problem for each required assertion whose `when` matches no case."""
        case_problems = filter(None, self._case_conditions.values())
        return [
            *self._find_unmatched(required=True),
            *islice(case_problems, _MAX_NEAR_MISSES),
        ]

    def iter_warnings(self) -> Iterator[Problem]:
        yield from self._find_unmatched(required=False)
        yield from self._near_misses.values()
        if self._first_case_condition_problem and not any(self._case_conditions.values()):
            yield self._first_case_condition_problem

    def _find_unmatched(self, *, required: bool) -> Iterator[Problem]:
        for index, when in self._unmatched.items():
            if self._assertions[index].required == required:
                message = f"No case has the metadata {to_text(when)}, so this assertion never runs."
                yield Problem(
                    f"{message} {_CONDITION_HINT}",
                    ("assertions", index, "when"),
                    code="unmatched_condition",
                )

    def _record_case_condition(self, assertion: Assertion, case: Case) -> None:
        """Record a case-level `when`. Cases may share assertions, so one match is enough."""
        problem = None
        if not is_metadata_match(case.metadata or {}, assertion.when):
            message = "The case does not match the `when` of its own assertion, which never runs."
            problem = Problem(
                f"{message} {_CONDITION_HINT}",
                ("assertions",),
                case=case.id,
                code="unmatched_condition",
            )
            self._first_case_condition_problem = self._first_case_condition_problem or problem
        key = (assertion.name or assertion.type, to_text(assertion.when))
        is_tracked = key in self._case_conditions or len(self._case_conditions) < _MAX_CONDITIONS
        if assertion.required and is_tracked:
            self._case_conditions[key] = problem and self._case_conditions.get(key, problem)

    def _record_near_miss(self, case: Case, key: str, value: Any) -> None:
        expected_value = self._values_by_normalized_form[key].get(
            _normalize_condition_value(value[:200])
        )
        if expected_value and len(self._near_misses) < _MAX_NEAR_MISSES:
            problem = Problem(
                f"Is {format_quoted(value)}, so assertions for {format_quoted(expected_value)} do "
                "not apply. If they should, use the same spelling.",
                ("metadata", key),
                case=case.id,
                code="similar_condition_value",
            )
            self._near_misses.setdefault((key, value), problem)


@lru_cache(maxsize=1024)
def _normalize_condition_value(value: str) -> str:
    """Normalize letter case, whitespace, a trailing period and trailing zeros in `value`."""
    tokens = unicodedata.normalize("NFKC", value).casefold().split()
    return normalize_value(UnquotedScalar(" ".join(tokens).rstrip(".")).to_typed_value())


class _AssertionRequirements(NamedTuple):
    # Keeps the object alive so that its id(), the cache key, is not reused.
    assertion: Assertion
    variable_names: frozenset[str]
    has_case_validator: bool
    malformed_placeholders: frozenset[str]
    single_braced_names: frozenset[str]


class _RubricAnalysis(NamedTuple):
    """What consecutive cases with the same assertions have in common."""

    bound_assertions: list[BoundAssertion]
    problems: list[Problem]
    requirements: list[_AssertionRequirements]
    has_required: bool
    has_weighted: bool


def find_assertion_variables(assertion: Assertion) -> frozenset[str]:
    return frozenset(iter_placeholders(_get_templates(assertion)))


def _get_templates(assertion: Assertion) -> list[Any]:
    return [getattr(assertion, name) for name in assertion.template_fields]


class CaseValidator:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rubric = Rubric(plan.assertions)
        self._conditions = _ConditionValidator(plan.assertions)
        self._target_variables = frozenset(
            plan.target.get_required_variables() if plan.target else ()
        )
        self._malformed_placeholders = frozenset(
            iter_invalid_placeholders(plan.target.get_templates() if plan.target else [])
        )
        model = plan.target if isinstance(plan.target, ModelTarget) else None
        self._constant_prompt = model.prompt if model and not self._target_variables else ""
        self._single_braced_names = frozenset(find_single_braced(self._constant_prompt))
        # The {{variables}} that the plan's target and assertions use.
        self.plan_variables = self._target_variables.union(
            *map(find_assertion_variables, plan.assertions)
        )
        self._used_variables = set(self.plan_variables)
        self._requirements_cache: dict[int, _AssertionRequirements] = {}
        self._called_assertions: dict[str, ExternalAssertion] = {}
        self._unknown_type_warnings: dict[str, Problem] = {}
        self._seen_variables: set[str] = set()
        self._seen_fields: set[str] = set()
        # Both are keyed by a code in _CASE_WARNINGS.
        self._warning_counts: Counter[str] = Counter()
        self._first_case_ids: dict[str, str] = {}
        self._case_count = 0
        self._context_assertion_name: str | None = None
        self._last_analysis: _RubricAnalysis | None = None

    @property
    def called_assertions(self) -> list[ExternalAssertion]:
        """The distinct called assertions. After 1,000, only those with a new type or judge."""
        return list(self._called_assertions.values())

    def validate_plan(self) -> list[Problem]:
        """Return the plan's problems that do not depend on any case."""
        if problems := self._plan.find_credentials():
            return problems
        if self._constant_prompt.startswith("file://"):
            message = "To read the prompt from a file, write {file: PATH}."
            return [Problem(message, ("target", "prompt"), code="file_url_prompt")]
        return (
            [] if self._plan.target else list(find_recorded_sampling_problems(self._plan.sampling))
        )

    def validate_case(self, case: Case) -> list[Problem]:
        """Return the problems of `case`, with paths relative to it."""
        self._case_count += 1
        bound_assertions = self._rubric.bind_assertions(case)
        analysis = self._last_analysis
        if analysis is None or (
            bound_assertions is not analysis.bound_assertions
            and not _has_identical_assertions(bound_assertions, analysis.bound_assertions)
        ):
            analysis = self._last_analysis = self._build_rubric_analysis(bound_assertions, case)
        _, problems, requirements, has_required, has_weighted = analysis
        variables = case.get_variables()
        problems = problems + self._validate_against_target(case, variables)
        for (
            assertion,
            names,
            has_case_validator,
            malformed_placeholders,
            single_braced_names,
        ), bound_assertion in zip(requirements, bound_assertions, strict=True):
            values = (
                case.get_variables(bound_assertion.turn - 1) if bound_assertion.turn else variables
            )
            if single_braced_names:
                problems += _find_single_braced_variables(
                    single_braced_names, values, _format_assertion(assertion)
                )
            if malformed_placeholders:
                problems += _find_invalid_placeholders(
                    malformed_placeholders, values, _format_assertion(assertion)
                )
            if not values.keys() >= names:
                problems += _find_missing_variables(names, values, _format_assertion(assertion))
            elif has_case_validator:
                for problem in assertion.find_case_problems(case, values):
                    problems.append(_add_assertion_name(problem, assertion))
        if case.turns or may_have_image([variables, case.messages]):
            if case.list_images():
                problems += self._find_unsent_images(case, requirements)
            if any(map(has_image_like_data, variables.values())) or list_images(case.expected):
                self._record_warning("image_as_data", case)
        self._record_case(case, has_required, has_weighted)
        return problems

    def _find_unsent_images(
        self, case: Case, requirements: list[_AssertionRequirements]
    ) -> Iterator[Problem]:
        """Yield a problem for each image that the target cannot or would not receive."""
        target = self._plan.target
        if not isinstance(target, ModelTarget | HttpTarget):
            return
        names = set(iter_placeholders(target.get_templates()))
        values: dict[tuple[str, ...], Any] = {
            ("vars", name): value for name, value in (case.vars or {}).items()
        }
        values["input",] = [case.get_variables()["input"]] if case.messages else [case.input]
        values["input",] += [turn.user for turn in case.turns or ()]
        values["messages",] = case.messages and case.messages[:-1]
        if isinstance(target, ModelTarget):
            system_names = set(iter_placeholders(target.system))
            names.add("messages")
            misplaced = [path for path in values if path[-1] in system_names] + [
                ("messages",)
                for message in case.messages or ()
                if message["role"] != "user" and list_images(message)
            ]
            for path in misplaced:
                if list_images(values[path]):
                    message = "A model takes an image only in a user message or the prompt."
                    yield Problem(message, path, code="image_not_in_user_message")
        else:
            if target.body is None and not (target.method == "GET" and target.query):
                # The default body.
                names.add("messages")
            if names & {"input", "prompt", "messages"}:
                # An HTTP target's input is the variables, in a case that has no other input.
                has_input = case.input is not None or case.messages or case.turns
                names |= {"input", *(() if has_input else case.vars or ())}
        # A variable may be a reference image that only a judge receives.
        judged_names = set().union(
            *(item.variable_names for item in requirements if item.assertion.method != "code")
        )
        names |= judged_names - {"input"}
        for path, value in values.items():
            if path[-1] not in names and list_images(value):
                yield Problem(
                    "Has an image that the target would not receive. Add "
                    f"{{{{{truncate_text(path[-1])}}}}} to the target, or remove the image.",
                    path,
                    code="image_not_sent",
                )

    def _build_rubric_analysis(
        self, bound_assertions: list[BoundAssertion], case: Case
    ) -> _RubricAnalysis:
        assertions = [bound_assertion.assertion for bound_assertion in bound_assertions]
        return _RubricAnalysis(
            bound_assertions,
            list(_validate_rubric(assertions)),
            [self._get_requirements(assertion, case) for assertion in assertions],
            has_required=any(assertion.required for assertion in assertions),
            has_weighted=any(assertion.weight for assertion in assertions),
        )

    def get_suite_problems(self) -> list[Problem]:
        """Return the problems that no single case shows. Call it after the last case."""
        return (
            [*self._conditions.get_errors(), *self._find_unmapped_context()]
            if self._case_count
            else []
        )

    def _find_unmapped_context(self) -> Iterator[Problem]:
        # An HTTP or Python target may return the context itself.
        may_return_context = not isinstance(self._plan.target, ModelTarget | None)
        has_context = may_return_context or self._seen_fields & {"context", "output_context"}
        if self._context_assertion_name and not has_context:
            for name in sorted(filter(is_context_like, self._seen_variables))[:1]:
                yield Problem(
                    f"The assertion {format_quoted(self._context_assertion_name)} needs context, "
                    f"but no case has any: {format_quoted(name)} is read as a variable. Rename it, "
                    f"or map it with columns: {{{truncate_text(name)}: context}}.",
                    ("cases",),
                    code="unmapped_context",
                )

    def get_warnings(self) -> list[Problem]:
        """Return likely mistakes that do not block a run. Call it after the last case."""
        warnings = [
            _build_unknown_type_warning(assertion, ("assertions", index, "type"))
            for index, assertion in enumerate(self._plan.assertions)
            if isinstance(assertion, UnknownAssertion)
        ]
        plan_assertion_types = {assertion.type for assertion in self._plan.assertions}
        warnings += [
            problem
            for name, problem in self._unknown_type_warnings.items()
            if name not in plan_assertion_types
        ]
        if not self._case_count:
            message = "There are no cases, so the gate cannot pass."
            return [*warnings, Problem(message, ("cases",), code="no_cases")]
        warnings += self._conditions.iter_warnings()
        for code, count in self._warning_counts.items():
            suffix = f" The same in {format_count(count - 1, 'more case')}." if count > 1 else ""
            message, case_id = _CASE_WARNINGS[code] + suffix, self._first_case_ids[code]
            warnings.append(Problem(message, case=case_id, code=code))
        if self._constant_prompt and self._case_count > 1 and self._seen_fields & {"input", "vars"}:
            warnings.append(_CONSTANT_PROMPT_WARNING)
        return warnings + list(self._find_unused_columns())

    def _validate_against_target(self, case: Case, variables: dict[str, Any]) -> list[Problem]:
        target = self._plan.target
        if target is None:
            problems = list(find_recorded_case_problems(case))
        elif variables.keys() >= self._target_variables:
            problems = list(target.find_case_problems(case))
        else:
            problems = _find_missing_variables(self._target_variables, variables, "The target")
        if self._single_braced_names:
            problems += _find_single_braced_variables(
                self._single_braced_names, variables, "The prompt"
            )
        if self._malformed_placeholders:
            problems += _find_invalid_placeholders(
                self._malformed_placeholders, variables, "The target"
            )
        if case.vars and not case.vars.keys().isdisjoint(BUILT_IN_VARIABLES):
            for name in filter(case.vars.__contains__, BUILT_IN_VARIABLES):
                message = f"{{{{{name}}}}} is a case field. Move it out of vars, or rename it."
                problems.append(Problem(message, ("vars", name), code="reserved_variable"))
        return problems

    def _get_requirements(self, assertion: Assertion, case: Case) -> _AssertionRequirements:
        if requirements := self._requirements_cache.get(id(assertion)):
            return requirements
        if len(self._requirements_cache) >= _MAX_CACHE_ENTRIES:
            self._requirements_cache.clear()
        has_case_validator = type(assertion).find_case_problems is not Assertion.find_case_problems
        templates = _get_templates(assertion)
        names = find_assertion_variables(assertion)
        malformed_placeholders = frozenset(iter_invalid_placeholders(templates))
        single_braced_names = frozenset(find_single_braced(templates))
        if assertion.method != "code":
            # A judge or a reviewer receives these fields without a placeholder.
            single_braced_names = single_braced_names.difference(BUILT_IN_VARIABLES)
        requirements = self._requirements_cache[id(assertion)] = _AssertionRequirements(
            assertion, names, has_case_validator, malformed_placeholders, single_braced_names
        )
        if self._context_assertion_name is None and _is_context_required(assertion):
            self._context_assertion_name = assertion.name
        if len(self._used_variables) < _MAX_CACHE_ENTRIES:
            self._used_variables |= names
        if isinstance(assertion, ExternalAssertion):
            included_fields = (
                None if len(self._called_assertions) < _MAX_CACHE_ENTRIES else _CALLEE_FIELDS
            )
            self._called_assertions.setdefault(
                assertion.model_dump_json(include=included_fields), assertion
            )
        is_new = (
            assertion.type not in self._unknown_type_warnings
            and len(self._unknown_type_warnings) < _MAX_UNKNOWN_TYPES
        )
        if is_new and isinstance(assertion, UnknownAssertion):
            self._unknown_type_warnings[assertion.type] = _build_unknown_type_warning(
                assertion, ("assertions",), case.id
            )
        return requirements

    def _record_case(self, case: Case, has_required: bool, has_weighted: bool) -> None:
        if case.vars and len(self._seen_variables) < _MAX_CACHE_ENTRIES:
            self._seen_variables.update(case.vars)
        self._seen_fields |= case.model_fields_set
        self._conditions.record_case(case)
        if not has_required:
            has_no_minimum_score = self._plan.minimum_score is None and case.minimum_score is None
            if has_no_minimum_score or not has_weighted:
                self._record_warning("no_required_assertion", case)
        if case.output is None and self._plan.target is None:
            self._record_warning("no_output", case)

    def _record_warning(self, code: str, case: Case) -> None:
        self._warning_counts[code] += 1
        self._first_case_ids.setdefault(code, case.id)

    def suggest_metadata_columns(self, keys: Iterable[str]) -> Iterator[Problem]:
        """Yield a hint for each of `keys`, metadata that no case has, that exists as a variable."""
        variables = set(map(normalize_key, self._seen_variables))
        for key in sorted(keys):
            if normalize_key(key) in variables:
                yield Problem(
                    f"{format_quoted(key)} is a variable, so no `when` or rule can select by it. "
                    f"Rename or map its column as metadata.{truncate_text(key)}.",
                    code="variable_not_metadata",
                    params={"key": key},
                )

    def _find_unused_columns(self) -> Iterator[Problem]:
        """Yield a warning for each unused variable whose name resembles a case field."""
        # `question` and `message` are valid: without `input`, the variables are the case's input.
        absent_fields = [
            field for field in CASE_FIELDS if field not in (*self._seen_fields, "input", "messages")
        ]
        for name in sorted(self._seen_variables - self._used_variables):
            likely_fields = [
                field
                for field in COLUMN_ALIASES.get(normalize_key(name), ())
                if field in absent_fields
            ]
            if likely_fields:
                hint = f" If it is the {' or the '.join(likely_fields)}, rename or map it."
            else:
                hint = suggest_closest(
                    name, get_close_matches(normalize_key(name)[:100], absent_fields, 1, 0.8)
                )
            if hint:
                yield Problem(
                    f"{format_quoted(name)} is read as a variable that nothing uses.{hint}",
                    code="unused_variable",
                )


def _has_identical_assertions(
    bound_assertions: list[BoundAssertion], other_assertions: list[BoundAssertion]
) -> bool:
    """Compare by identity, because comparing assertions field by field is slow."""
    return len(bound_assertions) == len(other_assertions) and all(
        map(is_, bound_assertions, other_assertions, strict=True)
    )


def _validate_rubric(assertions: list[Assertion]) -> Iterator[Problem]:
    if len(assertions) > MAX_ASSERTIONS:
        yield TOO_MANY_ASSERTIONS_PROBLEM
    names = [str(assertion.name) for assertion in assertions]
    if len(set(names)) < len(names):
        for name, count in Counter(names).items():
            if count > 1:
                yield Problem(
                    f"{count} assertions are named {format_quoted(name)}. Give each a unique name.",
                    ("assertions",),
                    code="duplicate_name",
                    params={"name": name, "count": count},
                )


def _build_unknown_type_warning(
    assertion: UnknownAssertion, path: FieldPath, case_id: str | None = None
) -> Problem:
    message = f"{assertion.error_message} It will be unavailable."
    return Problem(message, path, case=case_id, code="unknown_assertion_type")


def _format_assertion(assertion: Assertion) -> str:
    return f"The assertion {format_quoted(str(assertion.name))}"


def _add_assertion_name(problem: Problem, assertion: Assertion) -> Problem:
    location = f", in {problem.field}" if problem.path else ""
    message = f"{_format_assertion(assertion)}{location}: {problem.message}"
    return replace(problem, message=message, path=())


def _find_invalid_placeholders(
    malformed_placeholders: frozenset[str], values: Mapping[str, Any], referrer: str
) -> Iterator[Problem]:
    """Yield problems for {{...}} that refers to a variable but would not be substituted.

    Other double braces, as in JSON, are literal text.
    """
    names = {normalize_key(name) for name in values}
    for expression in sorted(malformed_placeholders):
        if normalize_key(expression) in names:
            hint = (
                "A name may contain only letters, digits, spaces, _, - and dots. Rename the "
                "variable, or map its column to vars.NAME."
            )
        elif (
            has_filter_syntax(expression)
            or normalize_key(_INDEX_OR_CALL_PATTERN.sub("", expression)) in names
        ):
            hint = (
                "There are no filters or expressions. Write the name alone, or {{'{{'}} for braces."
            )
        else:
            continue
        yield Problem(
            f"{referrer} has {{{{{truncate_text(expression)}}}}}, which would not be filled in. "
            + hint,
            code="invalid_placeholder",
        )


def _find_single_braced_variables(
    single_braced_names: frozenset[str], values: Mapping[str, Any], referrer: str
) -> Iterator[Problem]:
    names = {normalize_key(name) for name in values}
    for name in sorted(single_braced_names):
        if normalize_key(name) in names:
            hint = f"Write {{{{{name}}}}}, or {{{{'{{{name}}}'}}}} for the braces themselves."
            yield Problem(
                f"{referrer} has {{{name}}}, which is not filled in. {hint}",
                code="single_braced_variable",
                params={"name": name},
            )


def _is_context_required(assertion: Assertion) -> bool:
    if assertion.type == "rubric_judge":
        fields = vars(assertion)
        return fields["template"] == "faithfulness" and fields["context"] is None
    return "context" in assertion.required_evidence


def _find_missing_variables(
    names: frozenset[str], values: Mapping[str, Any], referrer: str
) -> list[Problem]:
    available_names = tuple(islice(values, 12))
    return [
        _build_missing_variable_problem(name, available_names, referrer)
        for name in sorted(names - values.keys())
    ]


@lru_cache(maxsize=256)
def _build_missing_variable_problem(
    name: str, available_names: tuple[str, ...], referrer: str
) -> Problem:
    aliases = [
        available_name
        for available_name in available_names
        if name in COLUMN_ALIASES.get(normalize_key(available_name), ())
    ]
    suggestion = aliases[0] if aliases else find_closest(name, available_names)
    if aliases:
        hint = f"Use {{{{{suggestion}}}}}, or map that column to {name}."
    elif suggestion:
        hint = f'Did you mean "{suggestion}"?'
    else:
        listed_names = ", ".join(truncate_text(other_name, 40) for other_name in available_names)
        hint = f"Add it. It has: {listed_names}." if available_names else "Add it."
    return Problem(
        f"{referrer} uses {{{{{name}}}}}, which this case does not have. {hint}",
        (name,) if name in BUILT_IN_VARIABLES else ("vars", name),
        code="missing_variable",
        params={"name": name, "suggestion": suggestion},
    )
