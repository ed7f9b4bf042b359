"""Hints for JSON and YAML syntax errors.

A hint never quotes the line, which could hold a secret.
"""

import re
from itertools import islice

from engine.core.exceptions import Problem
from engine.core.text import format_quoted, sanitize_text
from suites.files.source import InputFile

# The fix for each likely cause of a syntax error.
SYNTAX_HINTS = {
    "code_fence": "Remove the ``` lines around the content.",
    "no_break_space": "Replace the no-break space (U+00A0) with an ordinary space.",
    "comment": "Remove the comment.",
    "curly_quotes": "Replace the curly quotes with straight ones.",
    "tab_indentation": "Indent with spaces, not tabs.",
    "unquoted_placeholder": 'Put text with {{name}} in quotes: "{{name}}".',
    "backslash": "Put text with backslashes in 'single quotes'.",
    "unquoted_value": "Put the value in quotes.",
    "trailing_comma": "Remove the comma after the last item.",
    "python_literal": 'JSON needs "double quotes", true, false and null.',
    "json_lines": "If the file has one case per line, use the extension .jsonl.",
    "json_syntax": "Check the quotes, commas and brackets.",
    "yaml_syntax": "Check the indentation, quotes and brackets.",
}
_COMMON_CAUSE_PATTERNS = (
    ("code_fence", r"^\s*```"),
    ("no_break_space", "\u00a0"),
    ("comment", r"^\s*(//|/\*)"),
    ("curly_quotes", r"[:,{\[]\s*[“”‘’]"),
)
YAML_CAUSE_PATTERNS = (
    *_COMMON_CAUSE_PATTERNS,
    ("tab_indentation", r"^ *\t"),
    ("unquoted_placeholder", r"\{\{"),
    ("backslash", r'"[^"]*\\'),
    ("unquoted_value", r"^[^{\"']*: [^{\"']*: |: [@`%*&!]"),
)
JSON_CAUSE_PATTERNS = (
    *_COMMON_CAUSE_PATTERNS,
    ("comment", r"^\s*#"),
    ("trailing_comma", r",\s*[\]}]|\},\s*\Z"),
    ("python_literal", r"[{\[]\s*'|:\s*(True|False|None)\b"),
)


def find_syntax_cause(text: str, patterns: tuple[tuple[str, str], ...]) -> str | None:
    """Return the SYNTAX_HINTS key of the first of `patterns` that matches `text`."""
    text = text if len(text) < 2000 else text[:1000] + text[-1000:]
    return next(
        (cause for cause, pattern in patterns if re.search(pattern, text, re.MULTILINE)), None
    )


def build_syntax_problem(summary: str, cause: str) -> Problem:
    return Problem(
        f"{summary}. {SYNTAX_HINTS[cause]}", code="syntax_error", params={"cause": cause}
    )


def build_duplicate_key_problem(key: str) -> Problem:
    message = f"Duplicate key {format_quoted(sanitize_text(key))}. Remove one."
    return Problem(message, code="duplicate_key", params={"key": key})


def read_error_lines(source: InputFile, line: int) -> str:
    """Read `line` and the previous line, because parsers often fail just after the mistake."""
    with source.open_text() as text:
        return "".join(islice(source.iter_lines(text), max(line - 2, 0), line))
