"""Parsing of YAML and JSON documents, and lookup of line numbers for their problems."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

lazy import yaml

from engine.core.exceptions import FieldPath, InvalidInputError, Problem
from engine.core.limits import MAX_UPLOAD_BYTES
from suites.files.json_reader import JsonReader
from suites.files.source import InputFile
lazy from suites.files.yaml_reader import YamlParser, YamlReader, open_yaml_reader

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")


@dataclass(frozen=True)
class Document:
    """A parsed file. Unquoted scalars in `value` are UnquotedScalar; an empty file gives None."""

    value: Any
    source: InputFile

    @property
    def name(self) -> str:
        return self.source.name

    def locate_problems(self, problems: Iterable[Problem]) -> list[Problem]:
        """Return `problems` with this file and the line of each path or its nearest ancestor.

        Each call reads the file again, so pass all problems at once.
        """
        problems = list(problems)
        paths = [problem.path for problem in problems if problem.file in (None, self.name)]
        lines = _find_line_numbers(
            self.source, {path[:length] for path in paths for length in range(1, len(path) + 1)}
        )

        def locate_problem(problem: Problem) -> Problem:
            if problem.file not in (None, self.name):
                return problem
            ancestor_paths = (problem.path[:length] for length in range(len(problem.path), 0, -1))
            line = next((lines[path] for path in ancestor_paths if path in lines), None)
            return replace(problem, file=self.name, line=max(line or 0, problem.line or 0) or None)

        return list(map(locate_problem, problems))

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Apply `locate_problems` to an InvalidInputError that the block raises."""
        try:
            yield
        except InvalidInputError as error:
            raise InvalidInputError(self.locate_problems(error.problems)) from None


def read_document(path: Path, *, spooled_key: str | None = None) -> Document:
    """Parse the file, or raise an input error. The top-level list `spooled_key` stays on disk."""
    return _load_document(InputFile.from_path(path), spooled_key)


def parse_document(text: str, name: str) -> Document:
    """Parse `text` as YAML or JSON, or raise an input error."""
    return _load_document(InputFile.from_text(text, name, MAX_UPLOAD_BYTES), None)


def _load_document(source: InputFile, spooled_key: str | None) -> Document:
    with open_document_reader(source) as reader:
        return Document(reader.read_document(spooled_key), source)


@contextmanager
def open_document_reader(source: InputFile) -> Iterator[JsonReader | YamlReader]:
    if _is_json(source):
        with source.open_text() as text:
            yield JsonReader(source, text)
    else:
        with open_yaml_reader(source) as reader:
            yield reader


def _is_json(source: InputFile) -> bool:
    """Return whether to parse `source` as JSON, by its suffix or else its first characters.

    The YAML parser accepts most JSON but rejects escaped surrogate pairs.
    """
    if source.suffix in RECORD_SUFFIXES:
        return "json" in source.suffix
    with source.open_text() as text:
        return "".join(text.read(200).split()).lstrip("[").startswith('{"')


class _JsonToYamlStream:
    """A JSON stream with characters that YAML rejects replaced. Line numbers are preserved."""

    _CONTROL_TO_SPACE = bytes.maketrans(bytes([*range(10), *range(11, 32), 127]), b" " * 32)

    def __init__(self, text: TextIO) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        block = (self._text.read(size) + self._text.readline(size)).encode("ascii", "replace")
        return (
            block.translate(self._CONTROL_TO_SPACE)
            .replace(b"\\ud", b"\\u0")
            .replace(b"\\uD", b"\\u0")
        )


def _find_line_numbers(source: InputFile, paths: set[FieldPath]) -> dict[FieldPath, int]:
    if not paths:
        return {}
    lines: dict[FieldPath, int] = {}
    with source.open_text() as text, suppress(yaml.YAMLError):
        parser = YamlParser(_JsonToYamlStream(text) if _is_json(source) else text)

        def visit_node(event: Any, path: FieldPath) -> None:
            if not isinstance(event, yaml.CollectionStartEvent):
                return
            index = 0
            while len(lines) < len(paths):
                if isinstance(child_event := parser.get_event(), yaml.CollectionEndEvent):
                    return
                is_mapping = isinstance(event, yaml.MappingStartEvent)
                child_path = (*path, getattr(child_event, "value", "") if is_mapping else index)
                if child_path in paths:
                    lines[child_path] = child_event.start_mark.line + 1
                visit_node(parser.get_event() if is_mapping else child_event, child_path)
                index += 1

        start_events = [parser.get_event() for _ in range(3)]
        visit_node(start_events[-1], ())
    return lines
