"""Loading of a suite file and the files that it references."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from engine.assertions.base import ExternalAssertion
from engine.core.cases import keep_literal_values
from engine.core.exceptions import FieldPath, InvalidInputError, Problem, add_path_prefix
from engine.core.limits import MAX_ASSERTIONS
from engine.core.spec import (
    Name,
    Spec,
    Text,
    build_unknown_field_problem,
    to_problems,
    to_storable,
    validate_model,
)
from engine.core.template import iter_placeholders
from engine.core.text import sanitize_text, truncate_text
from engine.plan import Plan
from suites.converters import (
    read_native_assertions,
    to_native_policy,
    to_native_rows,
    to_native_suite,
)
from suites.files.columns import normalize_name
from suites.files.documents import Document, read_document
from suites.files.loader import spool_cases
from suites.files.source import InputFile
from suites.files.spool import CaseSpool, Row, SpooledList
from suites.files.validators import TOO_MANY_ASSERTIONS_PROBLEM, CaseValidator
from suites.target_matrix import select_variant
lazy from suites.converters.outputs import join_outputs
lazy from suites.files.cases import read_cases


class SuiteHeader(Spec):
    name: Name = Field(
        description="The suite's name. Runs with the same name share a history and a policy."
    )
    description: Text | None = Field(None, description="A description of the suite's purpose.")


class FileName(Spec):
    """A reference to a file."""

    file: Text = Field(
        min_length=1, description="A file path, relative to the suite file's directory."
    )


class CaseFile(FileName):
    """A reference to a case file, with options for reading it."""

    columns: dict[Text, Text] = Field(
        {}, description="Maps a column name to a case field, vars.NAME, metadata.KEY or ignore."
    )
    sheet: Text | None = Field(None, description="The workbook sheet that contains the cases.")


_TOP_LEVEL_KEYS = [*SuiteHeader.model_fields, *Plan.model_fields, "targets", "cases", "policy"]


@dataclass
class SuiteFile:
    """A loaded suite file. The caller must close `cases`."""

    path: Path
    name: str
    description: str
    plan: Plan
    policy: dict[str, Any] | None
    cases: CaseSpool
    warnings: list[Problem]
    called_assertions: list[ExternalAssertion]
    referenced_paths: Sequence[Path] = ()


def load_suite(
    path: Path,
    *,
    check_policy: Callable[[Any], list[Problem]],
    apply_overrides: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    outputs_path: Path | None = None,
    variant_index: int | None = None,
) -> SuiteFile:
    """Load a suite file, or raise one input error for its plan, policy and cases together.

    `apply_overrides` may change the top-level mapping first, and receives inline cases as a
    SpooledList. A file with `targets` raises MultipleTargetsError unless `variant_index` selects
    one. `outputs_path` is a file of recorded answers that replaces the target.
    """
    document = to_native_suite(read_document(path, spooled_key="cases"))
    if not isinstance(document.value, dict):
        hint = "A suite is a mapping with a name and cases."
        if document.value is None:
            raise document.source.build_error(f"Is empty. {hint}", code="empty_file")
        raise document.source.build_error(hint, code="not_mapping")
    selected_variant = select_variant(document, variant_index)
    raw_suite = {key: value for key, value in document.value.items() if key != "targets"}
    raw_suite |= {"target": selected_variant.target} if selected_variant else {}
    raw_suite = apply_overrides(raw_suite) if apply_overrides else raw_suite
    if outputs_path:
        raw_suite = {
            key: value for key, value in raw_suite.items() if key not in ("target", "targets")
        }
    loader = _SuiteLoader(document, path.parent, raw_suite)
    rows = join_outputs(loader.iter_rows(), outputs_path) if outputs_path else loader.iter_rows()
    header = loader.load_header()
    plan = loader.load_plan()
    policy = loader.load_policy(check_policy)
    loader_problems = (
        map(selected_variant.locate_problem, loader.problems)
        if selected_variant
        else loader.problems
    )
    problems = sorted(
        document.locate_problems(loader_problems), key=lambda problem: problem.line or 0
    )
    try:
        cases = spool_cases(
            rows,
            plan,
            is_whole_suite=True,
            metadata_keys=_list_policy_metadata_keys(policy),
            locate=document.locate_problems,
            image_directory=loader.get_case_directory(),
        )
    except InvalidInputError as error:
        raise InvalidInputError([*problems, *error.problems]) from None
    if problems or header is None:
        cases.close()
        raise InvalidInputError(problems)
    warnings = document.locate_problems(warning for warning in cases.warnings if not warning.case)
    warnings += [*loader.warnings, *(warning for warning in cases.warnings if warning.case)]
    return SuiteFile(
        path,
        normalize_name(header.name),
        header.description or "",
        plan,
        policy,
        cases,
        warnings,
        cases.called_assertions,
        loader.referenced_paths,
    )


class _SuiteLoader:
    """Loads each section independently, so that one problem does not hide another."""

    def __init__(self, document: Document, directory: Path, raw_suite: dict[str, Any]) -> None:
        self._document, self._directory, self._raw_suite = document, directory, raw_suite
        self.warnings: list[Problem] = []
        self.referenced_paths: list[Path] = []
        self.problems = [
            build_unknown_field_problem((truncate_text(sanitize_text(key)),), _TOP_LEVEL_KEYS)
            for key in islice(filter(_is_unknown_key, raw_suite), 100)
        ]

    def load_header(self) -> SuiteHeader | None:
        return self._try_read(
            (), lambda: validate_model(SuiteHeader, self._select_fields(SuiteHeader))
        )

    def load_plan(self) -> Plan:
        """Return the plan or, if it is invalid, its valid part for validating the cases."""
        raw_plan = self._select_fields(Plan)
        if isinstance(target := raw_plan.get("target"), dict):
            raw_plan["target"] = self._load_prompt_files(target)
        if isinstance(file := raw_plan.get("assertions"), str):
            loaded_assertions = self._try_read(
                ("assertions",), lambda: read_native_assertions(self._resolve_path(file))
            )
            raw_plan["assertions"], self.warnings = loaded_assertions or ([], [])
        if (
            isinstance(raw_plan.get("assertions"), list)
            and len(raw_plan["assertions"]) > MAX_ASSERTIONS
        ):
            self.problems.append(TOO_MANY_ASSERTIONS_PROBLEM)
            del raw_plan["assertions"]
        try:
            plan = Plan.model_validate(raw_plan)
        except ValidationError as error:
            self.problems += to_problems(error, Plan, raw_plan)
            return _build_partial_plan(raw_plan, error)
        self.problems += CaseValidator(plan).validate_plan()
        return plan

    def load_policy(self, validate: Callable[[Any], list[Problem]]) -> dict[str, Any] | None:
        raw_policy = self._raw_suite.get("policy")
        if raw_policy is None:
            return None
        if not isinstance(raw_policy, str):
            return self._try_read(("policy",), lambda: _parse_policy(raw_policy, validate))
        return self._try_read(
            ("policy",), lambda: read_policy(self._resolve_path(raw_policy), validate)
        )

    def iter_rows(self) -> Iterator[Row]:
        cases, name = self._raw_suite.get("cases"), self._document.name
        if isinstance(cases, Iterator):
            yield from cases
            return
        if isinstance(cases, SpooledList | list):
            items = cases if isinstance(cases, SpooledList) else ((None, case) for case in cases)
            for index, (line, value) in enumerate(items):
                yield Row(value, name, line, ("cases", index))
            return
        with self._document.locate_errors(), add_path_prefix("cases"):
            if not isinstance(cases, str | dict):
                raise InvalidInputError(
                    "Give a list of cases, or the path of a case file.", code="not_list"
                )
            case_file = validate_model(
                CaseFile, cases if isinstance(cases, dict) else {"file": cases}
            )
        path = self._resolve_path(case_file.file)
        yield from to_native_rows(
            read_cases(path, mapping=case_file.columns, sheet=case_file.sheet)
        )

    def get_case_directory(self) -> Path:
        """Return the directory of the file that contains the cases."""
        cases = self._raw_suite.get("cases")
        file = cases.get("file") if isinstance(cases, dict) else cases
        return self._to_path(file).parent if isinstance(file, str) else self._directory

    def _select_fields(self, model: type[Spec]) -> dict[str, Any]:
        return {key: value for key, value in self._raw_suite.items() if key in model.model_fields}

    def _resolve_path(self, relative_path: str) -> Path:
        self.referenced_paths.append(path := self._to_path(relative_path))
        return path

    def _to_path(self, relative_path: str) -> Path:
        # Accept Windows separators, so that a suite written on Windows runs in CI.
        return self._directory / relative_path.replace("\\", "/")

    def _load_prompt_files(self, target: dict[str, Any]) -> dict[str, Any]:
        target = dict(target)
        for key in ("prompt", "system"):
            if isinstance(file_reference := target.get(key), dict):
                text = self._try_read(
                    ("target", key), partial(self._read_prompt_file, file_reference)
                )
                # The placeholder prevents a second problem for a file that could not be read.
                target[key] = "placeholder" if text is None else text
        return target

    def _read_prompt_file(self, file_reference: dict[str, Any]) -> str:
        return InputFile.from_path(
            self._resolve_path(validate_model(FileName, file_reference).file)
        ).read_field_text()

    def _try_read[T](self, path: FieldPath, read: Callable[[], T]) -> T | None:
        try:
            with add_path_prefix(*path):
                return read()
        except InvalidInputError as error:
            self.problems += error.problems
            return None


def _is_unknown_key(key: str) -> bool:
    """Return whether `key` is unknown. `$schema` (editors) and `x-*` (YAML anchors) are allowed."""
    return key not in _TOP_LEVEL_KEYS and key != "$schema" and not key.startswith("x-")


def _build_partial_plan(raw_plan: dict[str, Any], error: ValidationError) -> Plan:
    invalid_locations = {detail["loc"][:2] for detail in error.errors(include_url=False)}
    invalid_keys = {location[0] for location in invalid_locations if location}
    valid_fields = {key: value for key, value in raw_plan.items() if key not in invalid_keys}
    if isinstance(assertions := raw_plan.get("assertions"), list):
        valid_fields["assertions"] = [
            assertion
            for index, assertion in enumerate(assertions)
            if ("assertions", index) not in invalid_locations
        ]
    if "target" in invalid_keys:
        valid_fields["target"] = _build_placeholder_target(raw_plan["target"])
    try:
        return Plan.model_validate(valid_fields)
    except ValidationError:
        return Plan()


def _build_placeholder_target(target: Any) -> dict[str, str]:
    """Build a valid target that uses the same {{variables}} as the invalid `target`."""
    texts = [target.get(key) for key in ("prompt", "system")] if isinstance(target, dict) else []
    names = set(iter_placeholders([text for text in texts if isinstance(text, str)]))
    return {"model": "none/none", "prompt": "-" + "".join(f"{{{{{name}}}}}" for name in names)}


def _parse_policy(raw_policy: Any, validate: Callable[[Any], list[Problem]]) -> dict[str, Any]:
    raw_policy = to_native_policy(raw_policy)
    rules = raw_policy.get("rules") if isinstance(raw_policy, dict) else None
    for rule in rules if isinstance(rules, list) else ():
        if isinstance(rule, dict) and "metadata" in rule:
            rule["metadata"] = keep_literal_values(rule["metadata"])
    try:
        policy: dict[str, Any] = to_storable(raw_policy)
    except ValueError as error:
        raise InvalidInputError([Problem.from_error(error)]) from None
    if problems := validate(policy):
        raise InvalidInputError(problems)
    return policy


def read_policy(path: Path, validate: Callable[[Any], list[Problem]]) -> dict[str, Any]:
    document = read_document(path)
    with document.locate_errors():
        return _parse_policy(document.value, validate)


def _list_policy_metadata_keys(policy: dict[str, Any] | None) -> list[str]:
    rules = policy.get("rules", []) if policy else []
    return [key for rule in rules for key in rule.get("metadata") or ()]
