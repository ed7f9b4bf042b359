"""The import service: converts other tools' files and writes one native YAML file."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from engine.core.exceptions import InvalidInputError, Problem
from engine.core.spec import UnquotedScalar
from engine.core.text import sanitize_text
from suites.converters import aludel
from suites.converters.agentic import convert_gate, convert_suite, is_gate, is_suite
from suites.converters.base import Fields
from suites.converters.promptfoo.config import convert_config, is_config
from suites.files.cases import read_cases
from suites.files.documents import Document, read_document
from suites.files.source import InputFile
from suites.files.spool import Row

_UNKNOWN_FORMAT_PROBLEM = Problem(
    "Is not a promptfoo config, an agentic-evals suite or gate file, or an Aludel dataset, "
    "assertion list or policy. An Evalworks suite or case file needs no import.",
    code="unsupported_format",
)
_MAX_PROBLEMS = 100


@dataclass
class ConversionResult:
    # The suite's top-level keys. `cases` may be an iterator that appends to `notes` when consumed.
    parts: Fields = field(default_factory=dict)
    # Items that were not converted, or whose meaning changed.
    notes: list[Problem] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return "suite" if "cases" in self.parts else next(iter(self.parts))

    @property
    def has_answer_source(self) -> bool:
        """Whether the suite has a target or a promptfoo case list, which records its outputs."""
        return "target" in self.parts or isinstance(self.parts.get("cases"), list)


def convert_files(*, paths: Sequence[Path]) -> ConversionResult:
    """Convert `paths` to one policy, assertion list or suite. Raise if they are invalid."""
    result = ConversionResult()
    for path in paths:
        parts = _convert_file(path, result.notes)
        if duplicate_keys := parts.keys() & result.parts.keys():
            raise InvalidInputError(
                f"{path}: Another file also defines {min(duplicate_keys)}. Import only one.",
                code="duplicate_key",
            )
        result.parts |= parts
    if len(paths) > 1 and "cases" not in result.parts:
        raise InvalidInputError(
            "None of these files has cases. Add one, or import each on its own.", code="no_cases"
        )
    return result


def write_conversion(*, converted: ConversionResult, path: Path) -> None:
    """Write `converted` to `path` atomically. Raise if `path` exists or is not YAML."""
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise InvalidInputError(
            f"--out: the output is YAML, so {path} must end in .yaml.", code="unsupported_format"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        with temporary_path.open("w", encoding="utf-8") as file:
            file.writelines(_iter_yaml_chunks(converted))
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            raise InvalidInputError(
                f"{path} already exists. Give another name with --out.", code="file_exists"
            ) from None
        temporary_path.replace(path)


def _convert_file(path: Path, notes: list[Problem]) -> Fields:
    source = InputFile.from_path(path)
    if source.suffix not in (".yaml", ".yml", ".json"):
        return _convert_dataset(path, notes)
    document = read_document(path, spooled_key="cases")
    match raw_value := document.value:
        case [{"type": _}, *_]:
            assertions, file_notes = aludel.convert_assertions(document)
            notes += file_notes
            return {"assertions": assertions}
        case list():
            return _convert_dataset(path, notes)
        case {"schema_version": _, "rules": _}:
            return {"policy": raw_value}
        case dict() if is_suite(raw_value):
            suite = convert_suite(document)
            return suite | {"cases": _iter_cases(suite["cases"], notes, document)}
        case dict() if is_config(raw_value):
            suite, file_notes = convert_config(document, path)
            notes += file_notes
            return suite
        case dict() if is_gate(raw_value):
            with document.locate_errors():
                return {"policy": convert_gate(raw_value)}
    raise source.build_error(_UNKNOWN_FORMAT_PROBLEM)


def _convert_dataset(path: Path, notes: list[Problem]) -> Fields:
    if not aludel.is_dataset(list(islice(read_cases(path), 50)), require_known_type=False):
        raise InvalidInputError([replace(_UNKNOWN_FORMAT_PROBLEM, file=str(path))])
    return {
        "name": path.stem,
        "cases": _iter_cases(map(aludel.convert_row, read_cases(path)), notes),
    }


def _iter_cases(
    rows: Iterable[Row], notes: list[Problem], document: Document | None = None
) -> Iterator[Fields]:
    problems: list[Problem] = []
    warnings: list[Problem] = []
    for row in rows:
        warnings += row.warnings
        problems += map(row.locate_problem, row.problems)
        if len(problems) >= _MAX_PROBLEMS:
            break
        if not problems:
            yield row.value
    if problems:
        raise InvalidInputError(document.locate_problems(problems) if document else problems)
    notes += document.locate_problems(warnings) if document else warnings


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def to_text_node(self, text: str) -> yaml.Node:
        """Return a node for `text`, quoted if it would be parsed as a number, such as 1e5."""
        style = (
            "|" if "\n" in text else None if UnquotedScalar(text).to_typed_value() == text else '"'
        )
        # These characters are read as line breaks unless they are escaped.
        if any(character in text for character in "\x85\u2028\u2029"):
            style = '"'
        node: yaml.Node = self.represent_scalar("tag:yaml.org,2002:str", sanitize_text(text), style)
        return node

    def to_unquoted_node(self, text: UnquotedScalar) -> yaml.Node:
        """Return an unquoted node for `text`, so that it is parsed as it was in the source."""
        tag = self.resolve(yaml.ScalarNode, text, (True, False))
        if text.to_typed_value() == text:
            return self.to_text_node(str(text))
        return yaml.ScalarNode(tag, str(text))


_Dumper.add_representer(str, _Dumper.to_text_node)
_Dumper.add_multi_representer(UnquotedScalar, _Dumper.to_unquoted_node)


def _iter_yaml_chunks(converted: ConversionResult) -> Iterator[str]:
    parts = converted.parts
    if converted.kind != "suite":
        yield dump_yaml(parts[converted.kind])
        return
    yield dump_yaml({key: value for key, value in parts.items() if key != "cases"})
    yield "cases:\n"
    for case in parts["cases"]:
        yield dump_yaml([case])


def dump_yaml(value: Any) -> str:
    text = yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)
    # Remove the document end marker that PyYAML adds after a block scalar with kept newlines.
    return text[:-4] if text.endswith("\n...\n") else text
