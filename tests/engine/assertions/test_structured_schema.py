import json
import re
import socket

import pytest

from engine.core.spec import UnquotedScalar
from tests.support.assertions import (
    get_definition_problem,
    get_scored_result,
    get_unscored_status,
    is_passing,
)

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
BACKTRACKING_PATTERN, BACKTRACKING_INPUT = "^(a|aa)+$", "a" * 80 + "!"
TICKET = {
    "type": "object",
    "required": ["id"],
    "properties": {"id": {"$ref": "#/$defs/id"}, "days": {"maximum": UnquotedScalar("5")}},
    "$defs": {"id": {"type": "string", "pattern": r"^\p{Lu}+-\d+$"}},
}


def build_schema_assertion(definition, **options):
    return {"type": "json_schema", "schema": definition, **options}


def test_a_conforming_answer_passes():
    assert is_passing('```json\n{"id": "BK-1", "days": 5}\n```', build_schema_assertion(TICKET))
    assert is_passing("[]", build_schema_assertion('{"type": "array"}'))


def test_failure_reports_path_and_rule():
    result = get_scored_result('{"id": "bk", "days": 6}', build_schema_assertion(TICKET))
    id_error, days_error = result["details"]["errors"]
    assert id_error in result["reason"]
    assert re.search(r"\bid: 'bk' .*Lu", id_error)
    assert re.search(r"\bdays: 6 .*maximum.* 5", days_error)


def test_prose_is_an_ordinary_failure():
    assert get_scored_result("Sure!", build_schema_assertion(TICKET))["score"] == 0


def test_a_huge_wrong_answer_gives_a_small_result():
    result = get_scored_result(
        json.dumps(["x" * 1000] * 1000), build_schema_assertion({"items": {"type": "integer"}})
    )
    assert len(json.dumps(result)) < 2000
    assert "is not of type 'integer'" in result["reason"]


def test_prices_are_multiples_of_a_cent():
    assert is_passing("19.99", build_schema_assertion({"multipleOf": 0.01}))
    assert not is_passing("19.999", build_schema_assertion({"multipleOf": 0.01}))


def test_the_named_draft_is_used():
    pair = {"$schema": DRAFT_7, "items": [{"type": "string"}], "additionalItems": False}
    assert is_passing('["a"]', build_schema_assertion(pair))
    assert not is_passing('["a", 1]', build_schema_assertion(pair))


def test_pattern_properties_decide_what_is_additional():
    assertion = build_schema_assertion(
        {"patternProperties": {"^x-": {"type": "integer"}}, "additionalProperties": False}
    )
    assert is_passing('{"x-a": 1}', assertion)
    assert not is_passing('{"x-a": "1"}', assertion)
    assert not is_passing('{"y": 1}', assertion)


@pytest.mark.parametrize(
    "definition",
    [
        {"additionalProperties": {"pattern": BACKTRACKING_PATTERN}},
        {"additionalProperties": {"$schema": DRAFT_7, "not": {"pattern": BACKTRACKING_PATTERN}}},
        {"patternProperties": {BACKTRACKING_PATTERN: {}}},
        {"additionalProperties": False, "patternProperties": {BACKTRACKING_PATTERN: {}}},
        {"unevaluatedProperties": False, "patternProperties": {BACKTRACKING_PATTERN: {}}},
        {
            "$schema": DRAFT_2019,
            "unevaluatedProperties": False,
            "patternProperties": {BACKTRACKING_PATTERN: {}},
        },
    ],
)
def test_every_use_of_a_pattern_times_out(definition, monkeypatch):
    monkeypatch.setattr("engine.core.patterns.TIMEOUT_SECONDS", 0.01)
    assert get_unscored_status(
        json.dumps({BACKTRACKING_INPUT: BACKTRACKING_INPUT}), build_schema_assertion(definition)
    ) == ("error", "timeout")


def test_branching_references_time_out(monkeypatch):
    recursive_schema = {"items": {"$ref": "#"}}
    assertion = build_schema_assertion({"allOf": [recursive_schema, recursive_schema]})
    assert is_passing("[[]]", assertion)
    monkeypatch.setattr("engine.core.json_schemas.TIMEOUT_SECONDS", 0.01)

    assert get_unscored_status("[" * 40 + "]" * 40, assertion) == ("error", "timeout")


@pytest.mark.parametrize(
    ("items", "unique"),
    [
        ([1, True, "1", [1], [True], {"a": 1}, {"a": True}, [], {}, None, 0, False], True),
        ([1, 1.0], False),
        ([{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}], False),
        ([{"n": number} for number in range(20_000)], True),
    ],
)
def test_unique_items_are_compared_as_json_values(items, unique):
    assert is_passing(json.dumps(items), build_schema_assertion({"uniqueItems": True})) == unique


@pytest.mark.parametrize(
    ("definition", "code", "params"),
    [
        ({"type": "text"}, "invalid_schema", {"location": "type"}),
        (
            {"properties": {"a": {"required": True}}},
            "invalid_schema",
            {"location": "properties.a.required"},
        ),
        ({"properties": {"a": {"pattern": "("}}}, "invalid_pattern", {}),
        ({"patternProperties": {"(": {}}}, "invalid_pattern", {}),
        ({"items": {"$ref": "#/x/y"}, "x": {"y": {"pattern": "("}}}, "invalid_pattern", {}),
        ({"items": {"$ref": "#/$defs/gone"}}, "unresolved_reference", {}),
        ({"items": {"$ref": "#/title"}, "title": "t"}, "invalid_reference", {}),
        ({"$ref": "#"}, "circular_reference", {}),
        ({"requird": ["id"]}, "always_passes", {}),
        ({"$schema": 7}, "not_text", {}),
        ("{type: object}", "invalid_json", {}),
        ([], "not_mapping", {}),
    ],
)
def test_invalid_schema_is_rejected(definition, code, params):
    problem = get_definition_problem(build_schema_assertion(definition))

    assert (problem.code, problem.path, problem.params) == (code, ("schema",), params)


def test_misspelled_keyword_suggests_closest_keyword():
    problem = get_definition_problem(build_schema_assertion({"requird": ["id"]}))

    assert '"required"' in problem.message


def test_a_reference_is_never_fetched(tmp_path):
    (tmp_path / "id.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/id.json"
        for definition in (
            {"items": {"$ref": url}},
            {"items": {"$ref": (tmp_path / "id.json").as_uri()}},
            {"$id": url, "items": {"$ref": "b.json"}},
        ):
            problem = get_definition_problem(build_schema_assertion(definition))
            assert problem.code == "unresolved_reference"
        assert is_passing("1", build_schema_assertion({"$schema": url, "type": "integer"}))
        with pytest.raises(BlockingIOError):
            server.accept()


def test_an_answer_too_deep_for_a_recursive_schema_is_an_error():
    assertion = build_schema_assertion({"type": "array", "items": {"$ref": "#"}})
    assert is_passing("[" * 64 + "]" * 64, assertion)
    assert get_unscored_status("[" * 600 + "]" * 600, assertion) == ("error", "too_large")


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date-time", "2024-02-29T10:00:00", "2024-02-29"),
        ("time", "00:00:00Z", "noon"),
        ("email", "a@example.com", "unknown"),
        ("uri", "https://example.com/a", "example dot com"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000", "123"),
    ],
)
def test_a_string_must_have_its_format(name, valid, invalid):
    assertion = {"type": "json_schema", "schema": {"type": ["string", "null"], "format": name}}
    assert is_passing(f'"{valid}"', assertion)
    assert is_passing("null", assertion)
    assert not is_passing(f'"{invalid}"', assertion)
    assert is_passing(f'"{invalid}"', assertion | {"check_formats": False})
