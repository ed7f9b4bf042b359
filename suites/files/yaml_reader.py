"""Streaming YAML reader, built on libyaml events so that limits apply during parsing."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TextIO

import yaml
from yaml import events

from engine.core.exceptions import InvalidInputError, Problem
from engine.core.limits import MAX_CASES, MAX_DEPTH, MAX_FIELD_CHARS
from engine.core.spec import UnquotedScalar
from suites.files.source import (
    CASE_TOO_LONG_PROBLEM,
    FIELD_TOO_LONG_PROBLEM,
    MAX_CASE_CHARS,
    MAX_CASE_VALUES,
    TOO_DEEP_PROBLEM,
    TOO_MANY_CASES_PROBLEM,
    TOO_MANY_VALUES_PROBLEM,
    InputFile,
    has_too_many_block_items,
    has_too_many_items,
)
from suites.files.spool import ListItem, SpooledList
from suites.files.syntax import (
    YAML_CAUSE_PATTERNS,
    build_duplicate_key_problem,
    build_syntax_problem,
    find_syntax_cause,
    read_error_lines,
)

YamlParser: Any = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

_NULL_SCALARS = frozenset(("", "~", "null", "Null", "NULL"))
_TAG_PREFIX = "tag:yaml.org,2002:"
_TYPED_TAGS = {_TAG_PREFIX + name for name in ("int", "float", "bool", "null")}
_PLAIN_TAGS = {"!", *(_TAG_PREFIX + name for name in ("str", "map", "seq"))}
# Size added per value, so that aliases of empty values also count toward the limits.
_VALUE_OVERHEAD_CHARS = 16
# A top-level list of this length probably contains cases, whatever its key.
_LIKELY_CASE_LIST_LENGTH = 10_000
# `{question: Hello, world}` is valid YAML, but would silently drop " world".
_MISSING_VALUE_PROBLEM = Problem(
    "A key inside { } has no value. Quote text that contains a comma or {{name}}, "
    "and put a space after each colon.",
    code="key_without_value",
)


@contextmanager
def open_yaml_reader(source: InputFile) -> Iterator[YamlReader]:
    with source.open_text() as text:
        try:
            yield YamlReader(source, text)
        except yaml.MarkedYAMLError as error:
            raise _build_syntax_error(source, error) from None
        except yaml.YAMLError:
            message = 'Contains a control character. Remove it, or write it in quotes as "\\x1b".'
            line = _find_control_character_line(source)
            raise source.build_error(message, line, code="control_character") from None


class YamlReader:
    def __init__(self, source: InputFile, text: TextIO) -> None:
        self._source, self._text = source, text
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # value, size, depth
        self._size = self._aliased_size = self._max_depth = self._unparsed_size = 0
        self._spooled_key: str | None = None
        self._get_event = YamlParser(self).get_event
        self._get_event()
        self._root_event = (
            self._get_event() if isinstance(self._get_event(), events.DocumentStartEvent) else None
        )

    def read(self, size: int) -> str:
        """Read input for the parser, which would otherwise accept a scalar of any length."""
        self._unparsed_size += size
        if self._unparsed_size > MAX_CASE_CHARS:
            raise self._source.build_error(CASE_TOO_LONG_PROBLEM)
        return self._text.read(size)

    def read_document(self, spooled_key: str | None = None) -> Any:
        """Read the whole document. The top-level list `spooled_key` becomes a SpooledList."""
        if self._root_event is None:
            return None
        self._spooled_key = spooled_key
        value = self._read_value(self._root_event, 0)
        self._expect_end()
        return value

    @property
    def is_list(self) -> bool:
        return isinstance(self._root_event, events.SequenceStartEvent)

    def iter_items(self) -> Iterator[ListItem]:
        items = self._read_items(self._root_event, 1)
        for item in items:
            yield item
            if self._aliased_size > MAX_FIELD_CHARS:
                # Parse the rest first, to reject an alias bomb before more of it is expanded.
                yield from (ListItem(line, 0, value) for line, value in SpooledList(items))
        self._expect_end()

    def _expect_end(self) -> None:
        while not isinstance(event := self._get_event(), events.StreamEndEvent):
            if isinstance(event, events.NodeEvent) and getattr(event, "value", None) != "":
                raise self._build_error(
                    "A second YAML document starts here. Remove the ---.",
                    event,
                    "multiple_documents",
                )

    def _read_items(self, start_event: Any, depth: int) -> Iterator[ListItem]:
        self._check_item_count(start_event)
        outer_size, unparsed_size = self._size, self._unparsed_size
        for _ in range(MAX_CASES + 1):
            if type(event := self._get_event()) is events.SequenceEndEvent:
                self._size, self._unparsed_size = outer_size, unparsed_size
                return
            self._size = self._unparsed_size = 0
            value = self._read_value(event, depth)
            yield ListItem(event.start_mark.line + 1, self._size + _VALUE_OVERHEAD_CHARS, value)
        raise self._source.build_error(TOO_MANY_CASES_PROBLEM)

    def _check_item_count(self, start_event: Any) -> None:
        """Reject a list over MAX_CASES by scanning its text, which is much faster than parsing."""
        source, mark = self._source, start_event.start_mark
        if not source.can_exceed_case_limit(
            *((b",",) if start_event.flow_style else (b"\n", b"\r"))
        ):
            return
        with source.open_text() as text:
            deque(islice(source.iter_lines(text), mark.line), 0)
            if start_event.flow_style:
                is_over_limit = text.read(mark.column + 1).endswith("[") and has_too_many_items(
                    text, yaml=True
                )
            else:
                is_over_limit = has_too_many_block_items(text, mark.column)
        if is_over_limit:
            raise source.build_error(TOO_MANY_CASES_PROBLEM)

    def _read_value(self, event: Any, depth: int) -> Any:
        event_type = type(event)
        if event_type is events.ScalarEvent and event.anchor is None and event.tag is None:
            text = event.value
            self._size += len(text) + _VALUE_OVERHEAD_CHARS
            if len(text) > MAX_FIELD_CHARS:
                raise self._build_error(FIELD_TOO_LONG_PROBLEM, event)
            return text if event.style else None if text in _NULL_SCALARS else UnquotedScalar(text)
        if event_type is events.AliasEvent:
            return self._resolve_alias(event, depth)
        if event.anchor is not None:
            return self._read_anchored_value(event, depth)
        if event.tag is not None:
            return self._read_tagged_value(event, depth)
        if depth >= self._max_depth:
            if depth >= MAX_DEPTH:
                raise self._build_error(TOO_DEEP_PROBLEM, event)
            self._max_depth = depth + 1
        self._size += _VALUE_OVERHEAD_CHARS
        if event_type is events.MappingStartEvent:
            return self._read_mapping(event, depth + 1)
        items = []
        while type(item_event := self._get_event()) is not events.SequenceEndEvent:
            items.append(self._read_value(item_event, depth + 1))
            if self._size > MAX_CASE_CHARS:
                raise self._build_error(CASE_TOO_LONG_PROBLEM, event)
            if len(items) == _LIKELY_CASE_LIST_LENGTH and depth < 2:
                self._check_item_count(event)
            if len(items) > MAX_CASE_VALUES:
                raise self._build_error(TOO_MANY_VALUES_PROBLEM, event)
        return items

    def _read_mapping(self, start_event: Any, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(key_event := self._get_event()) is not events.MappingEndEvent:
            is_plain_key = type(key_event) is events.ScalarEvent and key_event.anchor is None
            key = key_event.value if is_plain_key else self._read_key(key_event, depth)
            if key in mapping:
                raise self._build_error(build_duplicate_key_problem(key), key_event)
            event = self._get_event()
            if depth == 1 and key == self._spooled_key and type(event) is events.SequenceStartEvent:
                mapping[key] = SpooledList(self._read_items(event, 2))
                continue
            value = self._read_value(event, depth)
            if value is None and start_event.flow_style and getattr(event, "value", None) == "":
                raise self._build_error(_MISSING_VALUE_PROBLEM, key_event)
            if key == "<<" and is_plain_key and not key_event.style:
                merged = self._resolve_merge_key(value, key_event) | merged
            else:
                mapping[key] = value
            self._size += len(key)
            if self._size > MAX_CASE_CHARS:
                raise self._build_error(CASE_TOO_LONG_PROBLEM, start_event)
        return merged | mapping if merged else mapping

    def _read_key(self, event: Any, depth: int) -> str:
        if not isinstance(key := self._read_value(event, depth), str):
            message = 'A key must be text. If this is a {{name}}, put it in quotes: "{{name}}".'
            raise self._build_error(message, event, "key_not_text")
        return str(key)

    def _resolve_merge_key(self, value: Any, event: Any) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for mapping in reversed(value if isinstance(value, list) else [value]):
            if not isinstance(mapping, dict):
                raise self._build_error(
                    "<< takes a mapping, such as <<: *defaults.", event, "not_mapping"
                )
            merged |= mapping
        return merged

    def _read_anchored_value(self, event: Any, depth: int) -> Any:
        name, event.anchor = event.anchor, None
        size, outer_max_depth, self._max_depth = self._size, self._max_depth, depth
        # Register the anchor only after its value is complete, which prevents recursion.
        self._anchors.pop(name, None)
        value = self._read_value(event, depth)
        self._anchors[name] = (value, self._size - size, self._max_depth - depth)
        self._max_depth = max(outer_max_depth, self._max_depth)
        return value

    def _resolve_alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            message = "This *alias has no complete &anchor above it. If it is text, quote it."
            raise self._build_error(message, event, "undefined_alias")
        value, size, height = self._anchors[event.anchor]
        self._size += size
        self._aliased_size += size
        self._max_depth = max(self._max_depth, depth + height)
        if self._max_depth > MAX_DEPTH:
            raise self._build_error(TOO_DEEP_PROBLEM, event)
        if self._size > MAX_CASE_CHARS or self._aliased_size > self._source.max_bytes:
            limit, description = (
                (MAX_CASE_CHARS, "the limit of 32 MB per case")
                if self._size > MAX_CASE_CHARS
                else (self._source.max_bytes, self._source.limit_description)
            )
            message = f"The expanded aliases exceed {description}. Use fewer aliases."
            raise self._build_error(message, event, "aliases_too_large", limit=limit)
        return value

    def _read_tagged_value(self, event: Any, depth: int) -> Any:
        tag, event.tag = event.tag, None
        if tag not in _PLAIN_TAGS and tag not in _TYPED_TAGS:
            raise self._build_error(
                "A !tag is not supported. If it is text, put it in quotes.",
                event,
                "unsupported_tag",
            )
        if type(event) is events.ScalarEvent:
            event.style = None if tag in _TYPED_TAGS else '"'
        return self._read_value(event, depth)

    def _build_error(
        self, problem: Problem | str, event: Any, code: str = "", **params: Any
    ) -> InvalidInputError:
        return self._source.build_error(problem, event.start_mark.line + 1, code=code, **params)


def _build_syntax_error(source: InputFile, error: yaml.MarkedYAMLError) -> InvalidInputError:
    """Convert `error`. PyYAML has no error codes, so only its messages identify the cause."""
    # An unclosed quote or a key without a colon is detected after the line where it starts.
    context = str(error.context)
    use_context_mark = "scanning a quoted" in context or "simple key" in context
    mark = error.context_mark if use_context_mark else error.problem_mark
    line = mark.line + 1 if mark else 1
    if "nesting depth" in str(error.problem):
        return source.build_error(TOO_DEEP_PROBLEM, line)
    cause = find_syntax_cause(read_error_lines(source, line), YAML_CAUSE_PATTERNS) or "yaml_syntax"
    return source.build_error(
        build_syntax_problem(f"Is not valid YAML: {error.problem}", cause), line
    )


def _find_control_character_line(source: InputFile) -> int | None:
    control_pattern = yaml.reader.Reader.NON_PRINTABLE
    with source.open_text() as text:
        lines = enumerate(source.iter_lines(text), 1)
        return next(
            (line_number for line_number, line in lines if control_pattern.search(line)), None
        )
