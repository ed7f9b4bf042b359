"""Parsing and comparison of JSON values, including Python literals and name lists in cells."""

import json
import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple, NoReturn
lazy import ast

from engine.core.exceptions import FieldPath, InvalidValueError
from engine.core.template import get_sole_placeholder, map_templates, render_template
from engine.core.text import normalize_text, sanitize_text, to_text, truncate_text

_ESCAPE = r"""\\(?:[\\'"nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"""
# `(1, 2)` and `{1, 2}` are mathematics, so only a tuple or set of strings is a container.
_CONTAINER_START = re.compile(r"""\s*+(?:\[|array\(\[|[({]u?['"])""")
_ITEM_STARTS = frozenset(("scalar", "null", "ellipsis", "open"))
_ITEM_ENDS = frozenset(("scalar", "null", "ellipsis", "close"))
_LITERAL_TOKEN = rf"""(?x) (?P<space> \s*+ ) (?:
      (?P<scalar> u?'(?:[^'\\\n]|{_ESCAPE})*+' | u?"(?:[^"\\\n]|{_ESCAPE})*+"
        | -?(?:0|[1-9][0-9]*+)(?:\.[0-9]*+)?(?:e[-+]?[0-9]++)? | True | False | None )
    | (?P<null> nan | NaN | null | <NA> )
    | (?P<ellipsis> \.\.\. )
    | (?P<keyword> ,\s*+(?:dtype=[^(),]*+|shape=\([0-9, ]*+\)) )
    | (?P<open> [\[({{] | (?:array|list|np\.\w+)\( )
    | (?P<close> [\])}}] )
    | (?P<separator> [,:] ) )"""


class AbbreviatedListError(InvalidValueError):
    """NumPy replaced most items of a long array with `...`."""


def _parse_python_literal(text: str) -> list[Any] | dict[str, Any] | None:
    """Parse a Python, pandas or NumPy container to JSON, or return None. No code runs."""
    if not _CONTAINER_START.match(text) or (source := _build_source(text.strip())) is None:
        return None
    try:
        value = _convert_to_json(ast.literal_eval(source))
    except AbbreviatedListError:
        raise
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return None
    return value if isinstance(value, list | dict) else None


def _build_source(text: str) -> str | None:
    """Convert `text` to Python source: remove NumPy constructors and add missing commas."""
    pattern, parts, offset, previous_kind = re.compile(_LITERAL_TOKEN), [], 0, None
    while offset < len(text):
        if not (token := pattern.match(text, offset)):
            return None
        kind, offset = token.lastgroup or "", token.end()
        if previous_kind in _ITEM_ENDS and kind in _ITEM_STARTS:
            if not token["space"]:
                return None
            parts.append(",")
        replacements = {"null": "None", "keyword": "", "open": token[kind][-1]}
        parts.append(replacements.get(kind, token[kind]))
        previous_kind = kind
    return "".join(parts)


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, set):
        value = sorted(value, key=str)
    if not isinstance(value, list | tuple):
        if value is ...:
            raise TypeError("An ellipsis is not a JSON value.")
        return value
    # NumPy keeps three items on each side. `[...]` and `[1, 2, ...]` are ordinary text.
    if ... in value[3:-3]:
        raise AbbreviatedListError(
            'The list is abbreviated with "...", so items are missing. Write the cell as JSON.',
            code="abbreviated_list",
        )
    return [_convert_to_json(item) for item in value]


class Absent(Enum):
    """A missing value, as distinct from None, which is JSON null."""

    ABSENT = "absent"


ABSENT = Absent.ABSENT


class UntypedText(str):
    """A variable's text. A CSV cell has no type, so `2` equals both the number and the string."""

    __slots__ = ()


class LeafMismatch(NamedTuple):
    path: FieldPath
    expected: Any
    actual: Any


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(constant)


# Not orjson, which rounds an integer of over 64 bits, so that two long ids could compare equal.
_DECODER = json.JSONDecoder(parse_constant=_reject_constant)


def parse_json(text: str) -> Any:
    """Parse `text`. Raise ValueError with a clause that states why it is not JSON."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise InvalidValueError(
            f"it has a syntax error at line {error.lineno}, column {error.colno}",
            code="invalid_json",
        ) from None
    except RecursionError:
        raise InvalidValueError("it is nested too deeply to read", code="too_deep") from None
    except ValueError:
        raise InvalidValueError(
            "it contains NaN, Infinity or an integer too long to read", code="invalid_json_number"
        ) from None


def parse_cell(cell: Any) -> Any:
    """Parse a list or mapping written by JSON, pandas or NumPy. Return other values as is.

    Raise AbbreviatedListError if NumPy omitted items.
    """
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{", "(", "array("))):
        return cell
    with suppress(ValueError):
        return parse_json(cell)
    container = _parse_python_literal(cell)
    return cell if container is None else container


def parse_list_cell(cell: Any) -> list[str] | None:
    """Return the non-null items of a list or list cell as text, or None for other values."""
    items = parse_cell(cell)
    if not isinstance(items, list):
        return None
    return [sanitize_text(to_text(item)) for item in items if item is not None]


def decode_escapes(text: str) -> str:
    """Replace the JSON Unicode escapes in `text` with their characters."""
    return re.sub(r"(?:\\u[0-9a-fA-F]{4})++", lambda escapes: parse_json(f'"{escapes[0]}"'), text)


def strip_code_fence(text: str) -> str:
    """Return the content of `text` if it is exactly one Markdown code fence, else `text`."""
    block = text.strip()
    if not (block.startswith("```") and block.endswith("```")):
        return text
    inside = block.strip("`")
    label, newline, rest = inside.partition("\n")
    if newline and label.strip()[:1].isalpha() and rest.strip():
        return rest
    return inside[4:] if inside[:4].lower() == "json" else inside


def fill_template(template: Any, variables: Mapping[str, Any]) -> Any:
    """Replace the placeholders in a JSON value. A sole placeholder keeps its value's type."""

    def fill_string(text: str) -> Any:
        if (name := get_sole_placeholder(text)) is None:
            return render_template(text, variables)
        value = variables[name]
        return UntypedText(value) if isinstance(value, str) else value

    return map_templates(template, fill_string)


def is_json_equal(expected: Any, actual: Any, normalize: bool = False) -> bool:
    """Compare with types: 1 equals 1.0, not `true` or `"1"`. `normalize` applies to strings."""
    if normalize and isinstance(expected, str) and isinstance(actual, str):
        return normalize_text(expected) == normalize_text(actual)
    if type(expected) is type(actual) and not isinstance(actual, (dict, list)):
        return bool(expected == actual)
    if isinstance(expected, UntypedText) and not isinstance(actual, str):
        try:
            if isinstance(actual, dict | list):
                expected = parse_cell(expected)
            else:
                # Spreadsheets write TRUE and FALSE.
                expected = parse_json(expected.lower() if isinstance(actual, bool) else expected)
        except ValueError:
            return False
    if isinstance(expected, dict) and isinstance(actual, dict):
        keys = expected.keys()
        return keys == actual.keys() and all(
            is_json_equal(expected[k], actual[k], normalize) for k in keys
        )
    if isinstance(expected, list) and isinstance(actual, list):
        pairs = zip(expected, actual, strict=False)
        return len(expected) == len(actual) and all(
            is_json_equal(a, b, normalize) for a, b in pairs
        )
    return isinstance(expected, bool) == isinstance(actual, bool) and bool(expected == actual)


def compare_leaves(
    expected: Any,
    actual: Any,
    report_extras: bool,
    mismatches: list[LeafMismatch],
    normalize: bool = False,
    path: FieldPath = (),
) -> int:
    """Return the number of matching expected leaves, and append the rest to `mismatches`.

    With `report_extras`, unexpected items are appended too. An empty list or object is a leaf.
    """
    if not (expected and isinstance(expected, (dict, list))):
        if is_json_equal(expected, actual, normalize):
            return 1
        mismatches.append(LeafMismatch(path, expected, actual))
        return 0
    expected_children, match_count = _get_children(expected), 0
    actual_children = _get_children(actual) if type(actual) is type(expected) else {}
    for step, item in expected_children.items():
        child = actual_children.get(step, ABSENT)
        match_count += compare_leaves(
            item, child, report_extras, mismatches, normalize, (*path, step)
        )
    if report_extras:
        mismatches += (
            LeafMismatch((*path, s), ABSENT, item)
            for s, item in actual_children.items()
            if s not in expected_children
        )
    return match_count


def _get_children(value: dict[str, Any] | list[Any]) -> Mapping[Any, Any]:
    return dict(enumerate(value)) if isinstance(value, list) else value


def format_json_value(value: Any) -> str:
    """Format `value` for a reason. Decoded escapes may be unstorable, so they are sanitized."""
    return (
        "nothing"
        if value is ABSENT
        else sanitize_text(truncate_text(json.dumps(value, ensure_ascii=False)))
    )


def to_hashable(value: Any) -> Hashable:
    """Return a key that is equal only for equal JSON values: 1 equals 1.0 but not true."""
    if isinstance(value, dict):
        return frozenset((name, to_hashable(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(to_hashable, value))
    return isinstance(value, bool), value


def resolve_names(templates: str | list[str], variables: Mapping[str, Any]) -> list[str]:
    """Return tool names or document IDs in order, with duplicates.

    A sole placeholder may expand to any number of names. The result is empty if NumPy abbreviated
    one of the lists, since its names are unknown.
    """
    items: list[str] = []
    for template in [templates] if isinstance(templates, str) else templates:
        name = get_sole_placeholder(template)
        try:
            items += (
                _split_names(variables[name]) if name else [render_template(template, variables)]
            )
        except AbbreviatedListError:
            return []
    return [name for item in items if (name := sanitize_text(item).strip())]


def resolve_unique_names(templates: str | list[str], variables: Mapping[str, Any]) -> list[str]:
    """Return the distinct names, in order."""
    return list(dict.fromkeys(resolve_names(templates, variables)))


def _split_names(variable: Any) -> list[str]:
    """Split `variable`, which is a list, a list cell or text with separators."""
    if (items := parse_list_cell(variable)) is not None:
        return items
    text = to_text(variable).strip()
    if not isinstance(variable, str):
        return [text]
    if text.startswith("[") and text.endswith("]") and text.count("[") == 1:
        text = text[1:-1]
    return [name.strip().strip("'\"") for name in re.split(r"[,;\n]", text)]
