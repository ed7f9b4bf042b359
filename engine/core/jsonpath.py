"""Paths into JSON values: `choices.0.text`, `scores["v1.2"]` or the JSONPath `$.sources[*]`."""

import re
from functools import cache, lru_cache
from typing import Any

lazy import jsonpath_rfc9535

from engine.core.exceptions import InvalidValueError
lazy from engine.core.patterns import compile_pattern, search_pattern

_STEP = re.compile(r"""\.([^.\[\]]+)|\.?\[(?:(-?[0-9]+)|"([^"]*)"|'([^']*)')\]""")
_INDEX = re.compile(r"-?[0-9]{1,18}")
# A wildcard or an escape, which a dotted path would read as part of a key.
_QUERY_SYNTAX = re.compile(r"""\.\*(?=$|[.\[])|\[["'][^\]]*\\""")
_PLAIN_PREFIX = re.compile(r"""^\$(?:\.\w+|\[(?:-?[0-9]+|"[^"]*"|'[^']*')\])*""")


@lru_cache(maxsize=512)
def parse_path(path: str) -> tuple[str, ...]:
    """Return the keys and indexes of `path`. Raise ValueError if it is malformed."""
    # `$` is the root, as in JSONPath. `$ref` is an ordinary key.
    rest = path[1:] if path == "$" or path.startswith(("$.", "$[")) else f".{path}"
    if _STEP.sub("", rest):
        message = 'Must be a path such as ticket.id, parts[0].name or scores["v1.2"].'
        raise InvalidValueError(message, code="invalid_path")
    return tuple("".join(groups) for groups in _STEP.findall(rest))


def resolve_path(value: Any, dotted_path: str) -> Any:
    """Return the value at `dotted_path`. Raise LookupError if it is missing (not null)."""
    for step in parse_path(dotted_path):
        if isinstance(value, dict):
            value = value[step]
        elif isinstance(value, list) and _INDEX.fullmatch(step):
            value = value[int(step)]
        else:
            raise LookupError(step)
    return value


class Selector:
    """A dotted path, or an RFC 9535 JSONPath query, compiled for use on many values."""

    def __init__(self, path: str) -> None:
        """Raise ValueError if `path` is malformed."""
        self.query: jsonpath_rfc9535.JSONPathQuery | None = None
        is_rooted = path.startswith(("$.", "$["))
        # A dotted path accepts more keys than RFC 9535 does, as in `$.choices.0.tool-name`.
        if is_rooted and (_STEP.sub("", path[1:]) or _QUERY_SYNTAX.search(path)):
            self.query = _compile_query(path)
            # The steps before the first wildcard, slice or filter.
            path = _PLAIN_PREFIX.findall(path)[0]
        self.steps = parse_path(path)
        self._keys = [(step, int(step) if _INDEX.fullmatch(step) else None) for step in self.steps]
        self.is_root = not (self.steps or self.query)

    def find(self, value: Any) -> Any:
        """Return the value at the path, or None. A query returns the list of its non-null matches.

        A query with no match returns [] if the list that it searches exists, and otherwise None.
        """
        if self.query is not None and (matches := self._find_matches(self.query, value)):
            return matches
        for key, index in self._keys:
            if type(value) is dict:
                value = value.get(key)
            elif type(value) is list and index is not None and -len(value) <= index < len(value):
                value = value[index]
            else:
                return None
        if self.query is None:
            return value
        return [] if isinstance(value, list) else None

    def find_items(self, value: Any) -> list[Any] | None:
        """Return what `find` returns as one list, in which matched lists are joined."""
        if (found := self.find(value)) is None:
            return None
        matches = found if self.query else [found]
        return [item for match in matches for item in (match if type(match) is list else [match])]

    @staticmethod
    def _find_matches(query: jsonpath_rfc9535.JSONPathQuery, value: Any) -> list[Any]:
        try:
            return [match for match in query.findall(value) if match is not None]
        except jsonpath_rfc9535.JSONPathRecursionError:
            raise RecursionError from None


@cache
def _get_environment() -> jsonpath_rfc9535.JSONPathEnvironment:
    """Return an environment whose `match` and `search` have the limits of users' patterns."""

    class BoundedRegexFunction(jsonpath_rfc9535.functions.Match):
        def __init__(self, full_match: bool) -> None:
            super().__init__()
            self._full_match = full_match

        def __call__(self, string: object, pattern: object) -> bool:
            try:
                compile_pattern(str(pattern))
                return super().__call__(string, pattern)
            except InvalidValueError:  # In RFC 9535, an invalid pattern matches nothing.
                return False

        def go(self, pattern: Any, string: str) -> bool:
            return search_pattern(pattern.pattern, string, full_match=self._full_match) is not None

    environment = jsonpath_rfc9535.JSONPathEnvironment()
    environment.functions["match"] = BoundedRegexFunction(full_match=True)
    environment.functions["search"] = BoundedRegexFunction(full_match=False)
    return environment


def _compile_query(path: str) -> jsonpath_rfc9535.JSONPathQuery:
    try:
        return _get_environment().compile(path)
    except jsonpath_rfc9535.JSONPathError as error:
        message = f"Must be RFC 9535 JSONPath, such as $.sources[*].text: {error.args[0]}."
        raise InvalidValueError(message, code="invalid_path") from None


compile_selector = lru_cache(maxsize=512)(Selector)
