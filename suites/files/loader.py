"""Validation of rows into a CaseSpool, with all their problems grouped in one report."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError

from engine.core.cases import normalize_key
from engine.core.exceptions import FieldPath, InvalidInputError, Problem
from engine.core.limits import MAX_ASSERTIONS, MAX_CASES
from engine.core.spec import to_problems
from engine.core.text import format_count, sanitize_text, truncate_text
from engine.plan import Case, Plan
from suites.files.images import ImageExtractor, ImageSizeGetter
from suites.files.source import TOO_MANY_CASES_PROBLEM
from suites.files.spool import CaseSpool, Row
from suites.files.validators import (
    BUILT_IN_VARIABLES,
    TOO_MANY_ASSERTIONS_PROBLEM,
    CaseValidator,
    find_assertion_variables,
    list_case_assertions,
)

_NOT_A_CASE_PROBLEM = Problem(
    "A case is a mapping, such as {input: Hello, expected: Hi}.", code="not_mapping"
)
_PLACEHOLDER_ID = "-"
# Rows per batch. It drops to one once a case reaches _LARGE_CASE_CHARS.
_BATCH_SIZE = 24
_LARGE_CASE_CHARS = 100_000
_MAX_PROBLEM_GROUPS = 100
_MAX_LOCATIONS = 10
_MAX_LINE_RANGES = 200
_EMPTY_ROW = Row(None)

ProblemLocator = Callable[[Iterable[Problem]], list[Problem]]


def spool_cases(
    rows: Iterable[Row],
    plan: Plan,
    *,
    is_whole_suite: bool = False,
    metadata_keys: Iterable[str] = (),
    locate: ProblemLocator = list,
    image_directory: Path | None = None,
    get_image_size: ImageSizeGetter | None = None,
    is_stored: bool = False,
) -> CaseSpool:
    """Validate `rows` against `plan` and spool them, or raise an input error.

    `metadata_keys` are the keys used outside the plan, such as by a policy. Something that the plan
    needs and no case has is an error if `is_whole_suite`, and otherwise a warning.

    Image paths are valid only with `image_directory`, and references only with `get_image_size`.
    With `is_stored`, images are already references, and any other `{image: TEXT}` stays data.
    """
    spool = CaseSpool()
    extractor = ImageExtractor(spool.images, image_directory, get_image_size)
    try:
        # Before rows are batched, so that only one row's data URLs are in memory.
        rows = rows if is_stored else (_extract_images(row, extractor) for row in rows)
        _CaseLoader(spool, plan, metadata_keys).load_rows(iter(rows), locate, is_whole_suite)
    except BaseException:
        spool.close()
        raise
    return spool


def _extract_images(row: Row, extractor: ImageExtractor) -> Row:
    if row.problems or not isinstance(row.value, dict):
        return row
    raw_case, problems = extractor.extract_images(row.value)
    return row if raw_case is row.value else row._replace(value=raw_case, problems=(*problems,))


class _CaseLoader:
    def __init__(self, spool: CaseSpool, plan: Plan, metadata_keys: Iterable[str]) -> None:
        self._spool = spool
        self._validator = CaseValidator(plan)
        self._metadata_keys = frozenset(metadata_keys).union(
            *(assertion.when for assertion in plan.assertions)
        )
        self._unseen_keys = {normalize_key(key): key for key in sorted(self._metadata_keys)}
        self._errors, self._warnings = ProblemLog(), ProblemLog()
        self._file: str | None = None

    def load_rows(self, rows: Iterator[Row], locate: ProblemLocator, is_whole_suite: bool) -> None:
        spool, fatal_problems = self._spool, self._read_rows(rows)
        for key, line, first_line in spool.finalize_ids():
            earlier_case = (
                f"The case on line {first_line}" if first_line != line else "An earlier case"
            )
            message = f"{earlier_case} has the same id. Give each case a unique id."
            problem = Problem(message, ("id",), code="duplicate_id", params={"line": first_line})
            self._errors.add_problem(problem, Row(None, self._file, line), key)
        if self._errors or fatal_problems:
            raise InvalidInputError([*self._errors.get_problems(locate), *fatal_problems])
        problems = self._validator.get_suite_problems()
        hints = list(self._validator.suggest_metadata_columns(self._unseen_keys.values()))
        if problems and is_whole_suite:
            raise InvalidInputError([*locate(problems), *hints])
        spool.warnings = [
            *self._warnings.get_problems(),
            *problems,
            *self._validator.get_warnings(),
            *hints,
        ]
        spool.called_assertions = self._validator.called_assertions

    def _read_rows(self, rows: Iterator[Row]) -> Sequence[Problem]:
        """Read `rows` in batches. Return the problems that stopped reading early, if any."""
        row_count = 0
        while True:
            batch: list[Row] = []
            try:
                has_small_cases = 0 < self._spool.max_body_length < _LARGE_CASE_CHARS
                batch.extend(islice(rows, _BATCH_SIZE if has_small_cases else 1))
            except InvalidInputError as error:
                self._add_batch(batch)
                return error.problems
            if not batch:
                return ()
            row_count, self._file = row_count + len(batch), batch[0].file
            if row_count > MAX_CASES:
                return [replace(TOO_MANY_CASES_PROBLEM, file=self._file)]
            self._add_batch(batch)

    def _add_batch(self, rows: list[Row]) -> None:
        """Process `rows` one stage at a time, which is 25% faster than row by row."""
        cases = list(map(self._parse_row, rows))
        case_problems = [
            self._validator.validate_case(case) if type(case) is Case else () for case in cases
        ]
        for row, case, problems in zip(rows, cases, case_problems, strict=True):
            for warning in row.warnings:
                self._warnings.add_problem(warning)
            if isinstance(case, list):
                self._reject_row(row, case)
                continue
            is_generated_id = row.value.get("id") is None
            for problem in problems:
                self._errors.add_problem(
                    replace(problem, case=None), row, None if is_generated_id else case.id
                )
            self._spool.add_case(case, row, is_generated_id=is_generated_id)

    def _parse_row(self, row: Row) -> Case | list[Problem]:
        raw_case = row.value
        if row.problems or not isinstance(raw_case, dict):
            return list(row.problems) or [_NOT_A_CASE_PROBLEM]
        if ("assertions" in raw_case or "turns" in raw_case) and count_raw_assertions(
            raw_case
        ) > MAX_ASSERTIONS:
            return [TOO_MANY_ASSERTIONS_PROBLEM]
        is_generated_id = raw_case.get("id") is None
        try:
            case = Case.model_validate(
                {**raw_case, "id": _PLACEHOLDER_ID} if is_generated_id else raw_case
            )
        except ValidationError as error:
            return list(map(_add_vars_hint, to_problems(error, Case, raw_case)))
        self._normalize_case(case, is_generated_id)
        return case

    def _reject_row(self, row: Row, problems: Iterable[Problem]) -> None:
        raw_id = row.value.get("id") if isinstance(row.value, dict) else None
        key = sanitize_text(str(raw_id)) if isinstance(raw_id, str | int) else None
        for problem in problems:
            self._errors.add_problem(problem, row, key and truncate_text(key))
        if key:
            self._spool.register_id(key, row)

    def _normalize_case(self, case: Case, is_generated_id: bool) -> None:
        """Normalize the ID and key names of `case` in place. Nothing else references it yet."""
        fields = case.__dict__
        if is_generated_id:
            fields["id"] = _generate_case_id(case)
        if case.vars:
            names = self._validator.plan_variables
            if case.assertions or case.turns:
                names = names.union(*map(find_assertion_variables, list_case_assertions(case)))
            if not case.vars.keys() >= names:
                fields["vars"] = self._rename_keys(case.vars, names)
        # Python targets and evaluators look up keys by the suite's spelling.
        if case.metadata and not case.metadata.keys() >= self._metadata_keys:
            fields["metadata"] = self._rename_keys(case.metadata, self._metadata_keys)
        if case.metadata and self._unseen_keys:
            for key in case.metadata:
                self._unseen_keys.pop(normalize_key(key), None)

    def _rename_keys(
        self, values: dict[str, Any], expected_names: frozenset[str]
    ) -> dict[str, Any]:
        """Rename the keys of `values` to their spelling in `expected_names`."""
        if not (renames := _compute_renames(tuple(values), expected_names)):
            return values
        self._spool.has_normalized_cases = True
        return {new_name: values[old_name] for new_name, old_name in renames}


def count_raw_assertions(raw_case: dict[str, Any]) -> int:
    """Count the assertions of `raw_case` without validating them, which is slow."""
    turns = raw_case["turns"] if isinstance(raw_case.get("turns"), list) else []
    assertion_lists = (
        part.get("assertions") for part in (raw_case, *turns) if isinstance(part, dict)
    )
    return sum(len(assertions) for assertions in assertion_lists if isinstance(assertions, list))


def _add_vars_hint(problem: Problem) -> Problem:
    """Suggest `vars` or `metadata` for an unknown case field that resembles no known one."""
    if problem.code != "unknown_field" or len(problem.path) != 1 or problem.params["suggestion"]:
        return problem
    return replace(problem, message="Unknown field. Put it under vars or metadata.")


def _generate_case_id(case: Case) -> str:
    """Hash the case's input, so that new rows, reordering and new answers keep its ID."""
    values = sorted(case.vars.items(), key=lambda item: normalize_key(item[0])) if case.vars else ()
    turns = [turn.user for turn in case.turns] if case.turns else None
    identity: Any = (
        case.input,
        [(normalize_key(name), value) for name, value in values],
        case.messages,
        turns,
    )
    if identity == (None, [], None, None):
        identity = (case.context, case.expected, case.output)
    encoded = orjson.dumps(identity, option=orjson.OPT_SORT_KEYS)
    return hashlib.blake2b(encoded, digest_size=6).hexdigest()


@lru_cache(maxsize=256)
def _compute_renames(
    names: tuple[str, ...], expected_names: frozenset[str]
) -> list[tuple[str, str]]:
    normalized_names = [normalize_key(name) for name in names]
    new_names: dict[str, list[str]] = {}
    for name in sorted(expected_names.difference(BUILT_IN_VARIABLES)):
        if name not in names and normalized_names.count(normalize_key(name)) == 1:
            old_name = names[normalized_names.index(normalize_key(name))]
            new_names.setdefault(old_name, [old_name] if old_name in expected_names else []).append(
                name
            )
    return (
        [
            (new_name, old_name)
            for old_name in names
            for new_name in new_names.get(old_name, [old_name])
        ]
        if new_names
        else []
    )


@dataclass
class _ProblemGroup:
    first_problem: Problem
    row: Row
    count: int = 1
    other_occurrences: list[tuple[Row, str | None]] = field(default_factory=list)
    # The lines of all later occurrences, as [first, last] ranges.
    line_ranges: list[list[int]] = field(default_factory=list)

    def add_line(self, line: int) -> None:
        if self.line_ranges and self.line_ranges[-1][1] == line - 1:
            self.line_ranges[-1][1] = line
        elif len(self.line_ranges) < _MAX_LINE_RANGES:
            self.line_ranges.append([line, line])


class ProblemLog:
    """Groups identical problems from many rows into one, with a count and locations."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, FieldPath, str | None], _ProblemGroup] = {}
        self._omitted_count = 0

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add_problem(self, problem: Problem, row: Row = _EMPTY_ROW, case: str | None = None) -> None:
        """Record `problem`, whose path is relative to the case."""
        key, case = (problem.message, problem.path, problem.file), case or problem.case
        if group := self._groups.get(key):
            group.count += 1
            if row.line:
                group.add_line(row.line)
            if len(group.other_occurrences) < _MAX_LOCATIONS:
                group.other_occurrences.append((row._replace(value=None), case))
        elif len(self._groups) < _MAX_PROBLEM_GROUPS:
            self._groups[key] = _ProblemGroup(replace(problem, case=case), row._replace(value=None))
        else:
            self._omitted_count += 1

    def get_problems(self, locate: ProblemLocator = list) -> list[Problem]:
        """Return one problem per group. `locate` refines the case's line to the field's line."""
        groups = list(self._groups.values())
        located_problems = locate(group.row.locate_problem(group.first_problem) for group in groups)
        summaries = [
            _summarize_group(problem, group)
            for problem, group in zip(located_problems, groups, strict=True)
        ]
        if self._omitted_count:
            message = f"And {self._omitted_count:,} more, not listed."
            summaries.append(
                Problem(message, code="omitted_problems", params={"count": self._omitted_count})
            )
        return summaries


def _summarize_group(problem: Problem, group: _ProblemGroup) -> Problem:
    message = problem.message
    if group.row.sheet_row:
        message += f" (Row {group.row.sheet_row} in a spreadsheet.)"
    if group.other_occurrences:
        message += (
            f" The same in {format_count(group.count - 1, 'more case')}{_format_locations(group)}."
        )
    # Omit the case's index from the path when its ID identifies it.
    path = group.first_problem.path if problem.case else problem.path
    params = {**problem.params, "case_count": group.count, "sheet_row": group.row.sheet_row}
    return replace(problem, message=message, path=path, params=params)


def _format_locations(group: _ProblemGroup) -> str:
    lines = [row.line for row, _ in group.other_occurrences]
    if all(lines) and group.row.line not in lines:
        listed_count = sum(last - first + 1 for first, last in group.line_ranges)
        locations = [
            str(first) if first == last else f"{first}-{last}" for first, last in group.line_ranges
        ]
        prefix = "line " if listed_count == 1 else "lines "
    else:
        identifiers = [case or row.path[-1:] for row, case in group.other_occurrences]
        locations = [
            f'"{identifier}"' if isinstance(identifier, str) else str(list(identifier))
            for identifier in identifiers
            if identifier
        ]
        prefix, listed_count = "", len(locations)
    ellipsis = "…" if group.count - 1 > listed_count else ""
    return f": {prefix}{', '.join(locations)}{ellipsis}" if locations else ""
