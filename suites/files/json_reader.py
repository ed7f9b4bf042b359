"""Streaming JSON reader that preserves the source text of numbers."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from engine.core.exceptions import InvalidInputError, InvalidValueError, Problem
from engine.core.limits import MAX_CASES, MAX_DEPTH
from engine.core.spec import UnquotedScalar
from suites.files.source import (
    CASE_TOO_LONG_PROBLEM,
    MAX_CASE_CHARS,
    MAX_CASE_VALUES,
    READ_BLOCK_SIZE,
    TOO_DEEP_PROBLEM,
    TOO_MANY_CASES_PROBLEM,
    TOO_MANY_VALUES_PROBLEM,
    InputFile,
    has_too_many_items,
)
from suites.files.spool import ListItem, SpooledList
from suites.files.syntax import (
    JSON_CAUSE_PATTERNS,
    build_duplicate_key_problem,
    build_syntax_problem,
    find_syntax_cause,
)

_WHITESPACE_PATTERN = re.compile(r"[ \t\r\n]*")
_STRING_PATTERN = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# A value that ends or fails this close to the end of the buffer may be truncated.
_BUFFER_END_MARGIN = 16


class JsonNumber(UnquotedScalar):
    """A JSON number. Unlike a YAML scalar, it converts to a number whatever its size."""

    __slots__ = ()

    def to_typed_value(self) -> int | float:
        return int(self) if len(self) < 300 and self.lstrip("-").isdigit() else float(self)


def _build_unique_mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise _to_value_error(build_duplicate_key_problem(key))
    return mapping


def _reject_constant(name: str) -> None:
    message = f"{name} is not JSON. Write null for a missing value, or put it in quotes."
    raise InvalidValueError(message, code="not_finite")


def _to_value_error(problem: Problem) -> InvalidValueError:
    return InvalidValueError(problem.message, problem.code, **problem.params)


_DECODER = json.JSONDecoder(
    parse_float=JsonNumber,
    parse_int=JsonNumber,
    parse_constant=_reject_constant,
    object_pairs_hook=_build_unique_mapping,
    strict=False,
)


def parse_json(text: str) -> Any:
    """Parse one JSON value. Raise InvalidValueError if it is invalid or exceeds a limit."""
    if len(text) > MAX_CASE_VALUES and _has_too_many_values(text):
        raise _to_value_error(TOO_MANY_VALUES_PROBLEM)
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise _to_value_error(_build_json_problem(error.msg, text)) from None
    except RecursionError:
        raise _to_value_error(TOO_DEEP_PROBLEM) from None
    if len(text) > 2 * MAX_DEPTH and _is_too_deep(value, MAX_DEPTH):
        raise _to_value_error(TOO_DEEP_PROBLEM)
    return value


def _build_json_problem(
    reason: str, surrounding_text: str, default_cause: str = "json_syntax"
) -> Problem:
    cause = find_syntax_cause(surrounding_text, JSON_CAUSE_PATTERNS) or default_cause
    return build_syntax_problem(
        f"Is not valid JSON: {reason.removesuffix(' starting at').lower()}", cause
    )


def _has_too_many_values(text: str) -> bool:
    """Check MAX_CASE_VALUES before decoding: a small value takes 50 times its size in memory."""
    if text.count(",") < MAX_CASE_VALUES:
        return False
    without_strings = _STRING_PATTERN.sub("", text, count=2 * MAX_CASE_VALUES)
    return without_strings.count(",") >= MAX_CASE_VALUES


def _is_too_deep(value: Any, max_depth: int) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(max_depth):
        if not level:
            break
        children = (
            container.values() if type(container) is dict else container for container in level
        )
        level = [item for items in children for item in items if type(item) in (dict, list)]
    return bool(level)


class JsonReader:
    """Parses the outer list or mapping incrementally and decodes each member with `json`."""

    def __init__(self, source: InputFile, text: TextIO) -> None:
        self._source, self._text = source, text
        self._buffer, self._offset = "", 0
        self._line, self._line_offset = 1, 0
        self._value_size = 0

    @property
    def is_list(self) -> bool:
        return self._get_next_char() == "["

    def read_document(self, spooled_key: str | None = None) -> Any:
        """Read the whole document. The top-level list `spooled_key` becomes a SpooledList."""
        if not self._get_next_char():
            return None
        value = (
            self._read_mapping(spooled_key) if self._get_next_char() == "{" else self._read_value(0)
        )
        self._expect_end()
        return value

    def iter_items(self) -> Iterator[ListItem]:
        yield from self._read_items(1)
        self._expect_end()

    def _expect_end(self) -> None:
        if self._get_next_char():
            raise self._build_syntax_error("extra data after the first value", "json_lines")

    def _read_mapping(self, spooled_key: str | None) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        total_size = 0
        for _ in self._iter_members("}"):
            if self._get_next_char() != '"':
                raise self._build_syntax_error("expecting a name in double quotes")
            if (key := self._read_value(1)) in mapping:
                raise self._build_error(build_duplicate_key_problem(key))
            total_size += self._value_size
            self._consume_token(":")
            if key == spooled_key and self._get_next_char() == "[":
                mapping[key] = SpooledList(self._read_items(2))
            else:
                mapping[key] = self._read_value(1)
                total_size += self._value_size
            if total_size > MAX_CASE_CHARS:
                raise self._build_error(CASE_TOO_LONG_PROBLEM)
        return mapping

    def _read_items(self, depth: int) -> Iterator[ListItem]:
        self._check_item_count()
        for count, _ in enumerate(self._iter_members("]"), 1):
            if count > MAX_CASES:
                raise self._source.build_error(TOO_MANY_CASES_PROBLEM)
            line = self._get_line_number(self._offset)
            value = self._read_value(depth)
            yield ListItem(line, self._value_size + _BUFFER_END_MARGIN, value)

    def _check_item_count(self) -> None:
        if self._source.can_exceed_case_limit(b"{"):
            position = self._text.tell()
            if has_too_many_items(self._text, self._buffer[self._offset + 1 :]):
                raise self._source.build_error(TOO_MANY_CASES_PROBLEM)
            self._text.seek(position)

    def _iter_members(self, closing_bracket: str) -> Iterator[None]:
        """Yield at the start of each member of the list or mapping at the current offset."""
        self._offset += 1
        if self._get_next_char() != closing_bracket:
            yield
            while self._get_next_char() != closing_bracket:
                self._consume_token(",")
                if self._get_next_char() == closing_bracket:
                    raise self._build_error(
                        build_syntax_problem("Is not valid JSON", "trailing_comma")
                    )
                yield
        self._offset += 1

    def _read_value(self, depth: int) -> Any:
        self._get_next_char()
        scanned_length = len(self._buffer) - self._offset
        while (decoded := self._decode_value()) is None:
            self._check_size(scanned_length)
            scanned_length = len(self._buffer)
        value, end = decoded
        self._value_size = end - self._offset
        if self._value_size > MAX_CASE_VALUES:
            self._check_size(self._value_size)
        if self._value_size > MAX_DEPTH and _is_too_deep(value, MAX_DEPTH - depth):
            raise self._build_error(TOO_DEEP_PROBLEM)
        self._offset = end
        return value

    def _check_size(self, length: int) -> None:
        """Check the size limits of the current value, which has at least `length` characters."""
        if length > MAX_CASE_CHARS:
            raise self._build_error(CASE_TOO_LONG_PROBLEM)
        if _has_too_many_values(self._buffer[self._offset : self._offset + length]):
            raise self._build_error(TOO_MANY_VALUES_PROBLEM)

    def _decode_value(self) -> tuple[Any, int] | None:
        """Return (value, end offset), or None after reading more of a possibly truncated value."""
        try:
            decoded = _DECODER.raw_decode(self._buffer, self._offset)
        except json.JSONDecodeError as error:
            # Only the message of `json` identifies a string that continues past the buffer.
            may_be_truncated = (
                error.msg.startswith("Unterminated")
                or len(self._buffer) - error.pos < _BUFFER_END_MARGIN
            )
            if may_be_truncated and self._fill_buffer():
                return None
            raise self._build_error(
                _build_json_problem(error.msg, self._get_surrounding_text(error.pos)), error.pos
            ) from None
        except RecursionError:
            raise self._build_error(TOO_DEEP_PROBLEM) from None
        except ValueError as error:
            raise self._build_error(Problem.from_error(error)) from None
        return (
            None
            if len(self._buffer) - decoded[1] < _BUFFER_END_MARGIN and self._fill_buffer()
            else decoded
        )

    def _fill_buffer(self) -> bool:
        buffered_length = len(self._buffer) - self._offset
        if block := self._text.read(
            max(READ_BLOCK_SIZE, min(buffered_length, MAX_CASE_CHARS - buffered_length))
        ):
            self._get_line_number(self._offset)
            self._buffer = self._buffer[self._offset :] + block
            self._offset = self._line_offset = 0
        return bool(block)

    def _get_next_char(self) -> str:
        while True:
            self._offset = _WHITESPACE_PATTERN.match(self._buffer, self._offset).end()  # type: ignore[union-attr]
            if self._offset < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def _consume_token(self, token: str) -> None:
        if self._get_next_char() != token:
            raise self._build_syntax_error(f"expecting '{token}'")
        self._offset += 1

    def _build_syntax_error(
        self, reason: str, default_cause: str = "json_syntax"
    ) -> InvalidInputError:
        surrounding_text = self._get_surrounding_text(self._offset)
        return self._build_error(_build_json_problem(reason, surrounding_text, default_cause))

    def _get_surrounding_text(self, position: int) -> str:
        return self._buffer[max(position - 12, 0) : position + 6]

    def _get_line_number(self, position: int) -> int:
        self._line += self._buffer.count("\n", self._line_offset, position)
        self._line_offset = position
        return self._line

    def _build_error(self, problem: Problem, position: int | None = None) -> InvalidInputError:
        return self._source.build_error(problem, self._get_line_number(position or self._offset))
