"""Reads a promptfoo config's files, references and `{{name}}` templates, with source locations."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from engine.core.credentials import map_fields
from engine.core.exceptions import FieldPath, InvalidInputError, Problem
from engine.core.jsonpath import resolve_path
from engine.core.limits import MAX_FIELD_CHARS
from engine.core.spec import to_storable, validate_model
from engine.core.text import format_quoted, sanitize_text, to_text
from suites.converters.base import (
    ConversionError,
    Fields,
    build_placeholder_assertion,
    build_placeholder_note,
)
from suites.files.documents import Document, read_document
from suites.files.source import InputFile

FILE_PREFIX = "file://"
STRUCTURED_SUFFIXES = (".yaml", ".yml", ".json")
_CODE_SUFFIXES = (".js", ".cjs", ".mjs", ".ts", ".cts", ".mts", ".py", ".rb", ".sh", ".go")
_MAX_FILES = 10_000
TEMPLATE_VARIABLE = re.compile(r"\{\{ *(?!env\.|_conversation)([^\W\d]\w*(?:\.\w+)*) *\}\}")
_TEMPLATE_LOGIC_REASON = (
    "It has template logic, a filter or an environment variable. Only {{name}} is converted."
)


@dataclass(frozen=True)
class SourceLocation:
    """A field path in a YAML or JSON file, or a line of a CSV or JSONL file."""

    file: str
    path: FieldPath = ()
    line: int | None = None

    def __truediv__(self, step: str | int) -> SourceLocation:
        return replace(self, path=(*self.path, step))

    def locate_problem(self, problem: Problem) -> Problem:
        return replace(problem, path=(*self.path, *problem.path), file=self.file, line=self.line)


class ConfigReader:
    def __init__(self, document: Document, directory: Path) -> None:
        self.directory, self.root = directory, SourceLocation(document.name)
        self._documents = {document.name: document}
        self._notes: dict[Problem, None] = {}
        self.config = self.normalize_value(document.value, self.root)

    def add_note(self, location: SourceLocation, message: str, code: str = "ignored_field") -> None:
        self._notes[location.locate_problem(Problem(message, code=code))] = None

    def record_unconverted(
        self, location: SourceLocation, name: str, reason: object, **fields: Any
    ) -> Fields:
        """Record a note on the unconverted item `name`, and return its placeholder assertion."""
        self._notes[
            location.locate_problem(build_placeholder_note(format_quoted(name), reason))
        ] = None
        return build_placeholder_assertion(name, reason, **fields)

    def get_notes(self) -> list[Problem]:
        return sorted(
            self._locate_problems(self._notes), key=lambda note: (note.file, note.line or 0)
        )

    def build_error(self, location: SourceLocation, message: str, code: str) -> InvalidInputError:
        return self.locate_error(location, [Problem(message, code=code)])

    def locate_error(
        self, location: SourceLocation, problems: Iterable[Problem]
    ) -> InvalidInputError:
        """Return an error for `problems`, whose paths are relative to `location`."""
        return InvalidInputError(self._locate_problems(map(location.locate_problem, problems)))

    def parse_model[M: BaseModel](self, model: type[M], value: Any, location: SourceLocation) -> M:
        try:
            return validate_model(model, value)
        except InvalidInputError as error:
            raise self.locate_error(location, error.problems) from None

    def normalize_value(self, value: Any, location: SourceLocation) -> Any:
        try:
            return map_fields(to_storable(value), _normalize_number)
        except ValueError as error:
            raise self.locate_error(location, [Problem.from_error(error)]) from None

    def resolve_ref(self, value: Any, location: SourceLocation) -> Any:
        """Resolve a `$ref` within the config. Raise ConversionError if it is to another file."""
        if not isinstance(value, dict) or "$ref" not in value:
            return value
        if not (pointer := str(value["$ref"])).startswith("#/"):
            raise ConversionError("Its $ref is to another file. Copy that part into the config.")
        try:
            referenced = resolve_path(self.config, pointer[2:].replace("/", "."))
        except LookupError, ValueError:
            raise self.build_error(
                location,
                f"The $ref {format_quoted(pointer)} does not exist.",
                "unresolved_reference",
            ) from None
        sibling_fields = {key: item for key, item in value.items() if key != "$ref"}
        return referenced | sibling_fields if isinstance(referenced, dict) else referenced

    def find_files(self, reference: str, location: SourceLocation) -> list[Path]:
        """Return the files that match `reference`.

        Raise ConversionError for code and URLs, and an input error if no file matches.
        """
        pattern = reference.removeprefix(FILE_PREFIX).replace("\\", "/")
        if "://" in pattern or "{{" in pattern:
            raise ConversionError("It is not a local file. Save its content beside the config.")
        if any(pattern.endswith(suffix) or f"{suffix}:" in pattern for suffix in _CODE_SUFFIXES):
            raise ConversionError("It is code, which an import never runs.")
        matches = glob.iglob(pattern, root_dir=self.directory, recursive=True)  # noqa: PTH207
        if len(names := sorted(islice(matches, _MAX_FILES + 1))) > _MAX_FILES:
            raise self.build_error(
                location,
                f"Matches more than the limit of {_MAX_FILES:,} files. Narrow the pattern.",
                "too_many_files",
            )
        if not (paths := [path for name in names if (path := self.directory / name).is_file()]):
            raise self.build_error(
                location,
                f"There is no file {format_quoted(pattern)} beside the config.",
                "file_not_found",
            )
        return paths

    def read_value(self, path: Path) -> tuple[Any, SourceLocation]:
        document = read_document(path)
        self._documents[document.name] = document
        location = SourceLocation(document.name)
        return self.normalize_value(document.value, location), location

    def resolve_file(self, value: Any, location: SourceLocation) -> Any:
        """Return the content of the file that `value` references, or else `value`."""
        if not is_file_reference(value):
            return value
        return self.read_content(self.find_files(value, location)[0])

    def read_content(self, path: Path) -> Any:
        """Return the value of a YAML or JSON file, or the text of any other file."""
        return (
            self.read_value(path)[0]
            if path.suffix in STRUCTURED_SUFFIXES
            else read_text(path).strip()
        )

    def _locate_problems(self, problems: Iterable[Problem]) -> list[Problem]:
        by_file, located = defaultdict(list), []
        for problem in problems:
            by_file[problem.file].append(problem)
        for file, file_problems in by_file.items():
            document = self._documents.get(file or "")
            located += document.locate_problems(file_problems) if document else file_problems
        return located


def _normalize_number(_field: str, value: Any) -> Any:
    """Convert an integral float to int, because JavaScript formats 10.0 as 10."""
    is_integer = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_integer else value


def read_text(path: Path) -> str:
    return sanitize_text(InputFile.from_path(path).read_field_text())


def is_file_reference(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(FILE_PREFIX)


def list_entries(value: Any, location: SourceLocation) -> list[tuple[Any, SourceLocation]]:
    """Return (item, location) pairs, treating a single `value` as a one-item list."""
    if isinstance(value, list):
        return [(item, location / index) for index, item in enumerate(value)]
    return [] if value is None else [(value, location)]


def has_template_logic(text: str) -> bool:
    return bool(re.search(r"\{[{%#]", TEMPLATE_VARIABLE.sub("-", text)))


def reject_template_logic(text: str) -> None:
    if has_template_logic(text):
        raise ConversionError(_TEMPLATE_LOGIC_REASON)


def get_variable(name: str, variables: Fields) -> Any:
    """Return the value at the dotted path `name` in `variables`, or None."""
    try:
        return resolve_path(variables, name)
    except LookupError:
        return None


def render_template(text: str, variables: Fields, *, default: str | None = None) -> str:
    """Replace each `{{name}}` in `text`. A missing one becomes `default`, or stays if None."""
    size = len(text)

    def replace_match(match: re.Match[str]) -> str:
        nonlocal size
        if (value := get_variable(match[1], variables)) is None:
            return match[0] if default is None else default
        size += len(value := to_text(value))
        if size > MAX_FIELD_CHARS:
            raise ConversionError("The rendered text exceeds the limit of 4 MB per field.")
        return value

    return TEMPLATE_VARIABLE.sub(replace_match, text)


def render_assertion_value(value: str, variables: Fields) -> str:
    """Render `value` for one test. Raise ConversionError on logic or a non-scalar variable."""
    reject_template_logic(value)
    for name in TEMPLATE_VARIABLE.findall(value):
        if (variable_value := get_variable(name, variables)) is None:
            raise ConversionError(f"It uses {{{{{name}}}}}, which the test does not have.")
        if isinstance(variable_value, list | dict):
            raise ConversionError(f"It uses {{{{{name}}}}}, a list or mapping. Write the text out.")
    return render_template(value, variables)
