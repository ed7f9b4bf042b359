"""The JSON text of a policy, as the editor formats, parses and extends it."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count, islice
from typing import Any

from engine.core.exceptions import InvalidInputError, Problem
from engine.core.spec import to_storable
from engine.core.text import format_quoted, sanitize_text
from policies.validators import (
    MAX_BYTES,
    TOO_LARGE_PROBLEM,
    find_policy_problems,
    get_rule_types,
)
lazy from suites.files.documents import Document
lazy from suites.files.json_reader import JsonNumber
lazy from suites.files.source import TOO_DEEP_PROBLEM, InputFile
lazy from suites.files.syntax import JSON_CAUSE_PATTERNS, build_syntax_problem, find_syntax_cause

# MAX_BYTES applies to compact JSON, so allow extra characters for indentation.
MAX_TEXT_CHARS = 5 * MAX_BYTES
MAX_PROBLEMS = 50
_MAX_LINE_WIDTH = 105
_dump_json = partial(json.dumps, ensure_ascii=False)
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|[{}\n]|NaN|Infinity')


def format_policy(definition: dict[str, Any]) -> str:
    """Format `definition` as JSON, one rule per line if it fits, so lines identify rules."""

    def format_member(key: str, value: Any) -> str:
        if key == "rules" and isinstance(value, list) and value:
            return '  "rules": [\n' + ",\n".join(map(_format_rule, value)) + "\n  ]"
        return f"  {_dump_json(key)}: {_dump_json(value)}"

    return "{\n" + ",\n".join(format_member(*item) for item in definition.items()) + "\n}"


def parse_policy_text(text: str) -> dict[str, Any]:
    """Return the definition in `text`, or raise an error whose problems have line numbers."""
    definition = _parse_json(text)
    if problems := find_policy_problems(definition)[:MAX_PROBLEMS]:
        source = InputFile.from_text(text, "policy.json", 4 * MAX_TEXT_CHARS)
        located = Document(definition, source).locate_problems(problems)
        raise InvalidInputError(
            _add_rule_label(replace(problem, file=None), definition) for problem in located
        )
    return dict(definition)


def append_example_rule(text: str, type_name: str) -> str:
    """Return `text` with an example `type_name` rule appended. Invalid rules are preserved."""
    # Prefer the version 1 class, so that `schema_version` is raised only when required.
    rule_class = get_rule_types(1).get(type_name) or get_rule_types().get(type_name)
    if not rule_class:
        raise InvalidInputError(
            f"There is no rule type {format_quoted(type_name)}.", code="unknown_rule_type"
        )
    definition = (
        _parse_json(text) if text.strip() else {"schema_version": rule_class.min_schema_version}
    )
    if not isinstance(definition, dict) or not isinstance(definition.get("rules", []), list):
        raise InvalidInputError(
            "A policy is a mapping with schema_version and a list of rules.", code="not_mapping"
        )
    rules = definition.setdefault("rules", [])
    used_ids = {str(rule.get("id")).strip() for rule in rules if isinstance(rule, dict)}
    candidate_ids = (type_name if number == 1 else f"{type_name}_{number}" for number in count(1))
    rule_id = next(rule_id for rule_id in candidate_ids if rule_id not in used_ids)
    rules.append({"id": rule_id, "type": type_name, **rule_class.example})
    if (
        type(version := definition.get("schema_version")) is int
        and version < rule_class.min_schema_version
    ):
        definition["schema_version"] = rule_class.min_schema_version
    return format_policy(definition)


def _format_rule(rule: Any) -> str:
    if len(line := f"    {_dump_json(rule)}") <= _MAX_LINE_WIDTH or not isinstance(rule, dict):
        return line
    fields = ",\n".join(
        f"      {_dump_json(key)}: {_dump_json(value)}" for key, value in rule.items()
    )
    return f"    {{\n{fields}\n    }}"


def _parse_json(text: str) -> Any:
    if len(text) > MAX_TEXT_CHARS:
        raise InvalidInputError([TOO_LARGE_PROBLEM])
    if not (text := text.removeprefix("\ufeff")).strip():
        raise InvalidInputError("The policy is empty. Insert a rule to begin.", code="empty")
    try:
        value = json.loads(text, parse_int=JsonNumber)
        if problems := list(islice(_iter_ambiguities(text), MAX_PROBLEMS)):
            raise InvalidInputError(problems)
        return to_storable(value)
    except json.JSONDecodeError as error:
        raise InvalidInputError([_locate_syntax_error(error)]) from None
    except RecursionError:
        raise InvalidInputError([TOO_DEEP_PROBLEM]) from None
    except ValueError as error:
        raise InvalidInputError([Problem.from_error(error)]) from None


def _locate_syntax_error(error: json.JSONDecodeError) -> Problem:
    text, position = error.doc, error.pos
    end = len(text[:position].rstrip())
    # The parser reports a trailing comma at the comma, which indentation may follow.
    following_text = re.sub(r"^,\s+", ",", text[position : position + 200])[:6]
    surrounding_text = text[max(end - 1, 0) : position + 6]
    cause = (
        find_syntax_cause(following_text, JSON_CAUSE_PATTERNS)
        or find_syntax_cause(surrounding_text, JSON_CAUSE_PATTERNS)
        or "json_syntax"
    )
    # The parser reports the token after a missing or extra comma, often on the next line.
    # JSONDecodeError has no code for a missing comma.
    if cause == "trailing_comma" or error.msg.startswith("Expecting ','"):
        position = end
    description = re.sub(r"( starting)? at$", "", error.msg).lower()
    problem = build_syntax_problem(f"Is not valid JSON: {description}", cause)
    return replace(problem, line=text.count("\n", 0, position) + 1)


def _iter_ambiguities(text: str) -> Iterator[Problem]:
    """Yield problems that `json.loads` accepts silently: duplicate keys, NaN and Infinity."""
    line = 1
    open_mappings: list[dict[str, int]] = []
    for token in _JSON_TOKEN.finditer(text):
        if token[0] == "{":
            open_mappings.append({})
        elif token[0] == "}":
            open_mappings.pop()
        elif token[0] in ("NaN", "Infinity"):
            yield Problem(f"{token[0]} is not JSON. Write a number.", line=line, code="not_finite")
        elif token[2]:
            key, key_lines = sanitize_text(json.loads(token[1])), open_mappings[-1]
            if key in key_lines:
                first_line_suffix = (
                    "" if key_lines[key] == line else f", first on line {key_lines[key]}"
                )
                yield Problem(
                    f"Duplicate key {format_quoted(key)}{first_line_suffix}. Remove one.",
                    line=line,
                    code="duplicate_key",
                    params={"key": key, "first_line": key_lines[key]},
                )
            key_lines.setdefault(key, line)
        line += token[0].count("\n")


def _add_rule_label(problem: Problem, definition: Any) -> Problem:
    """Replace the list index in the path of `problem` with the rule's ID in its message."""
    match problem.path:
        case ("rules", int(index), *field_path):
            rule = definition["rules"][index]
            name = rule.get("id") if isinstance(rule, dict) else None
            name = format_quoted(name, 40) if isinstance(name, str) and name.strip() else index + 1
            field = Problem("", tuple(field_path)).field
            message = f"Rule {name}{field and f', {field}'}: {problem.message}"
            return replace(problem, path=(), message=message)
    return problem
