"""Input file access, and enforcement of the size limits shared by all formats."""

import io
import json
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from engine.core.exceptions import InvalidInputError, Problem
from engine.core.limits import MAX_CASES, MAX_DEPTH, MAX_FIELD_CHARS, MAX_FILE_BYTES
from engine.core.text import sanitize_text

# Each case is loaded into memory whole, so it needs its own limit.
MAX_CASE_CHARS = 8 * MAX_FIELD_CHARS
MAX_CASE_VALUES = 500_000
MAX_COLUMNS = 16_384
READ_BLOCK_SIZE = 1 << 18

TOO_MANY_CASES_PROBLEM = Problem(
    f"Exceeds the limit of {MAX_CASES:,} cases per suite. Split the cases into several suites.",
    code="too_many_cases",
)
TOO_MANY_VALUES_PROBLEM = Problem(
    f"Exceeds the limit of {MAX_CASE_VALUES:,} values per case. Shorten it.", code="too_many_values"
)
TOO_DEEP_PROBLEM = Problem(
    f"Is nested deeper than the limit of {MAX_DEPTH}. Flatten it.", code="too_deep"
)
FIELD_TOO_LONG_PROBLEM = Problem(
    f"Exceeds the limit of 4 MB ({MAX_FIELD_CHARS:,} characters) per field. Shorten it.",
    code="too_long",
)
_ITEMS_PER_MATCH = 200
_MAX_SCAN_DEPTH = 8
_QUOTED_STRING_PATTERN = r'''"[^"\\]*+(?:\\.[^"\\]*+)*+"'''
CASE_TOO_LONG_PROBLEM = Problem(
    f"Exceeds the limit of 32 MB ({MAX_CASE_CHARS:,} characters) per case, or 4 MB per field. "
    "Shorten it.",
    code="case_too_long",
)


@dataclass(frozen=True)
class InputFile:
    """A byte source that can be opened repeatedly. `name` identifies it in messages."""

    name: str
    open: Callable[[], BinaryIO]
    size: int
    max_bytes: int

    def __post_init__(self) -> None:
        if self.size > self.max_bytes:
            message = f"Exceeds {self.limit_description}. Split it."
            raise self.build_error(message, code="file_too_large", limit=self.max_bytes)

    @classmethod
    def from_path(
        cls, path: Path, name: str | None = None, max_bytes: int = MAX_FILE_BYTES
    ) -> InputFile:
        name = sanitize_text(name or str(path))
        try:
            stat_result = path.stat()
        except (OSError, ValueError) as error:
            raise _build_unreadable_error(name, error) from None
        if not stat.S_ISREG(stat_result.st_mode):
            message = "Is not a file. Specify the path of a regular file."
            raise InvalidInputError([Problem(message, file=name, code="not_a_file")])
        return cls(name, lambda: path.open("rb"), stat_result.st_size, max_bytes)

    @classmethod
    def from_text(cls, text: str, name: str, max_bytes: int) -> InputFile:
        data = text.encode(errors="surrogatepass")
        return cls(name, partial(io.BytesIO, data), len(data), max_bytes)

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()

    @property
    def limit_description(self) -> str:
        size = "1 GB" if self.max_bytes == 10**9 else f"{self.max_bytes / 10**6:g} MB"
        return f"the limit of {size} per file"

    def build_error(
        self, problem: Problem | str, line: int | None = None, *, code: str = "", **params: Any
    ) -> InvalidInputError:
        """Return an error at `line`, for `problem` or for a message with `code` and `params`."""
        if isinstance(problem, str):
            problem = Problem(problem, code=code or "invalid", params=params)
        return InvalidInputError([replace(problem, file=self.name, line=line)])

    @contextmanager
    def open_binary(self) -> Iterator[BinaryIO]:
        try:
            stream = self.open()
        except OSError as error:
            raise _build_unreadable_error(self.name, error) from None
        with stream:
            yield stream

    @contextmanager
    def open_text(
        self, encoding: str | None = None, newline: str | None = None
    ) -> Iterator[TextIO]:
        """Open as text. By default, detect UTF-8, UTF-16 or UTF-32, as YAML and JSON allow."""
        with self.open_binary() as stream:
            encoding = encoding or json.detect_encoding(stream.read(4))
            stream.seek(0)
            try:
                with io.TextIOWrapper(stream, encoding, newline=newline) as text:
                    yield text
            except UnicodeError:
                message = f"Is not valid {encoding.upper()} text. Save the file as UTF-8."
                raise self.build_error(message, code="invalid_encoding") from None

    def read_field_text(self) -> str:
        """Read the whole file as one field, limited to MAX_FIELD_CHARS."""
        with self.open_text() as stream:
            text = stream.read(MAX_FIELD_CHARS + 1)
        if len(text) > MAX_FIELD_CHARS:
            raise self.build_error(FIELD_TOO_LONG_PROBLEM)
        return text

    def iter_lines(self, text: TextIO) -> Iterator[str]:
        for line_number, line in enumerate(iter(partial(text.readline, MAX_CASE_CHARS + 1), ""), 1):
            if len(line) > MAX_CASE_CHARS:
                raise self.build_error(CASE_TOO_LONG_PROBLEM, line_number)
            yield line

    def can_exceed_case_limit(self, *delimiters: bytes) -> bool:
        """Return whether any of `delimiters`, which each case needs, occurs MAX_CASES times."""
        if self.size <= MAX_CASES:
            return False
        counts = dict.fromkeys(delimiters, 0)
        with self.open_binary() as stream:
            while max(counts.values()) < MAX_CASES and (block := stream.read(READ_BLOCK_SIZE)):
                counts = {
                    delimiter: count + block.count(delimiter) for delimiter, count in counts.items()
                }
        return max(counts.values()) >= MAX_CASES


def _build_unreadable_error(name: str, error: Exception) -> InvalidInputError:
    if isinstance(error, PermissionError):
        message, code = "Permission denied. Check the file's permissions.", "permission_denied"
    else:
        message, code = "There is no such file. Check the path.", "file_not_found"
    return InvalidInputError([Problem(message, file=name, code=code)])


@cache
def _compile_item_patterns(yaml: bool) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Compile patterns for _ITEMS_PER_MATCH list items and for one, each including its comma."""
    unquoted, strings = r"""[^][{}"%s]*+""", _QUOTED_STRING_PATTERN
    if yaml:
        # A quote or # inside a word is literal, as in don't and C#.
        unquoted = r"""[^][{}"'#%s]*+"""
        in_word = r"""(?<=[^][{},:\s])["'#]|(?<=[^][{},:\s] )["']"""
        strings = rf"{in_word}|{_QUOTED_STRING_PATTERN}|'[^']*+(?:''[^']*+)*+'|#[^\n]*+\n"
    item = "(?!)"
    for terminator in [""] * _MAX_SCAN_DEPTH + [","]:
        item = (
            rf"{unquoted % terminator}(?:(?:{strings}|[\[{{]{item}[\]}}]){unquoted % terminator})*+"
        )
    return re.compile(f"(?:{item},){{{_ITEMS_PER_MATCH}}}+", re.DOTALL), re.compile(
        f"{item},", re.DOTALL
    )


def has_too_many_items(text: TextIO, prefix: str = "", *, yaml: bool = False) -> bool:
    """Return whether a bracketed list exceeds MAX_CASES, or False if that is undetermined.

    `prefix` and then `text` are the input after the opening bracket.
    """
    batch_pattern, item_pattern = _compile_item_patterns(yaml)
    buffer, count = prefix, 0
    while count < MAX_CASES and len(buffer) < MAX_CASE_CHARS:
        block = text.read(max(4 * READ_BLOCK_SIZE, len(buffer)))
        buffer, offset = buffer + block, 0
        for pattern, step in ((batch_pattern, _ITEMS_PER_MATCH), (item_pattern, 1)):
            while count + step <= MAX_CASES and (match := pattern.match(buffer, offset)):
                offset, count = match.end(), count + step
        buffer = buffer[offset:]
        if not block:
            break
    # YAML allows a comma after the last item.
    remainder = re.sub(r"#.*", "", buffer[:READ_BLOCK_SIZE] + text.read(READ_BLOCK_SIZE)).lstrip()
    return count == MAX_CASES and remainder[:1] not in ("]", "")


def has_too_many_block_items(text: TextIO, column: int) -> bool:
    """Return whether the YAML block list that starts on the next line read exceeds MAX_CASES."""
    indent, count = " " * column, 0
    list_end_pattern = re.compile(rf"\n(?!{indent}(?: |-\s)| *+(?:[\n#]|\Z))")
    while count <= MAX_CASES and (block := text.read(READ_BLOCK_SIZE)):
        list_text, *remainder = list_end_pattern.split(
            f"\n{block}{text.readline(MAX_CASE_CHARS)}", 1
        )
        count += list_text.count(f"\n{indent}-")
        if remainder:
            break
    return count > MAX_CASES
