"""Parsing and validation of policy definitions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import orjson
from pydantic import ValidationError

from engine.core.exceptions import InvalidInputError, Problem
from engine.core.spec import build_unknown_field_problem, to_problems, to_storable
from engine.core.text import format_quoted, suggest_closest
from policies.rules import RULES, Rule, RuleResult

SCHEMA_VERSIONS = (1, 2)
MAX_RULES = 50
MAX_BYTES = 100_000
STARTER_POLICY: dict[str, Any] = {
    "schema_version": 1,
    "rules": [{"id": "overall", "type": "overall_pass_rate", "minimum": 0.95}],
}

TOO_LARGE_PROBLEM = Problem(
    f"The policy is over the limit of {MAX_BYTES:,} bytes.",
    code="too_large",
    params={"limit": MAX_BYTES},
)


def get_rule_types(schema_version: int = SCHEMA_VERSIONS[-1]) -> dict[str, type[Rule]]:
    return {
        rule_class.type_name: rule_class
        for rule_class in RULES
        if rule_class.min_schema_version <= schema_version
    }


def parse_policy(definition: Any) -> list[Rule]:
    """Return the rules of `definition`, or raise an error that lists every problem."""
    if problems := find_policy_problems(definition):
        raise InvalidInputError(problems)
    definition = to_storable(definition)
    types = get_rule_types(definition["schema_version"])
    return [types[rule["type"]].model_validate(rule) for rule in definition["rules"]]


def find_policy_problems(definition: Any) -> list[Problem]:
    if not isinstance(definition, dict):
        return [Problem("A policy is a mapping with schema_version and rules.", code="not_mapping")]
    try:
        definition = to_storable(definition)
    except ValueError as error:
        return [Problem.from_error(error)]
    if len(orjson.dumps(definition)) > MAX_BYTES:
        return [TOO_LARGE_PROBLEM]
    return list(_iter_policy_problems(definition))


def _iter_policy_problems(definition: dict[str, Any]) -> Iterator[Problem]:
    for key in definition:
        if key not in STARTER_POLICY:
            yield build_unknown_field_problem((key,), STARTER_POLICY)
    version, rules = definition.get("schema_version"), definition.get("rules")
    if type(version) is not int or version not in SCHEMA_VERSIONS:
        message, code = f"Must be {' or '.join(map(str, SCHEMA_VERSIONS))}.", "invalid_choice"
        version = SCHEMA_VERSIONS[-1]
        if "schema_version" not in definition:
            message, code = f"Is required. Add schema_version: {version}.", "required"
        yield Problem(message, ("schema_version",), code=code)
    if not isinstance(rules, list) or not 1 <= len(rules) <= MAX_RULES:
        yield Problem(
            f"Must be a list of 1 to {MAX_RULES} rules.", ("rules",), code="invalid_rule_count"
        )
        return
    seen_ids = set()
    for index, rule in enumerate(rules):
        for problem in _find_rule_problems(rule, version):
            yield replace(problem, path=("rules", index, *problem.path))
        if isinstance(rule, dict) and isinstance(rule.get("id"), str):
            if (rule_id := rule["id"].strip()) in seen_ids:
                message = f"Another rule has the id {format_quoted(rule_id)}. Use a unique id."
                yield Problem(message, ("rules", index, "id"), code="duplicate_id")
            seen_ids.add(rule_id)


def _find_rule_problems(rule: Any, version: int) -> list[Problem]:
    if not isinstance(rule, dict):
        return [Problem("A rule is a mapping with an id and a type.", code="not_mapping")]
    types, name = get_rule_types(version), str(rule.get("type"))
    if name not in types:
        hint = suggest_closest(name, types) or f" Use one of: {', '.join(types)}."
        if name in get_rule_types():
            hint = f" Set schema_version to {get_rule_types()[name].min_schema_version}."
        message = f"Not a rule type of schema_version {version}.{hint}"
        return [Problem(message, ("type",), code="unknown_rule_type")]
    try:
        types[name].model_validate(rule)
    except ValidationError as error:
        return to_problems(error, types[name])
    return []


def is_same_policy(first: Any, second: Any) -> bool:
    """Compare parsed policies, ignoring key order, rule order and 1 versus 1.0."""

    def to_canonical_form(definition: Any) -> tuple[int, set[bytes]]:
        rules = (rule.model_dump() for rule in parse_policy(definition))
        encoded = {orjson.dumps(rule, option=orjson.OPT_SORT_KEYS) for rule in rules}
        return definition["schema_version"], encoded

    return to_canonical_form(first) == to_canonical_form(second)


def rebuild_rule(result: RuleResult) -> Rule:
    """Rebuild the rule that produced the stored `result`, so that it can be described."""
    rule_class = get_rule_types()[result["type"]]
    return rule_class.model_validate(
        {key: value for key, value in result.items() if key in rule_class.model_fields}
    )


def build_policy_schema() -> dict[str, Any]:
    rules = []
    for name, rule_class in get_rule_types().items():
        schema = rule_class.model_json_schema()
        schema["properties"]["type"] = {"const": name}
        rules.append(schema)
    items = {"type": "array", "minItems": 1, "maxItems": MAX_RULES, "items": {"oneOf": rules}}
    return {
        "type": "object",
        "properties": {"schema_version": {"enum": list(SCHEMA_VERSIONS)}, "rules": items},
        "required": list(STARTER_POLICY),
        "additionalProperties": False,
    }
