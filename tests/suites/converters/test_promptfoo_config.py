"""Items of a promptfoo config that cannot be converted, or are converted from other files."""

import json

import pytest

from suites.converters.promptfoo.config import convert_config
from suites.files.documents import parse_document
from tests.support.case_files import capture_problem

HTTP_CONFIG = {"url": "https://app.test", "method": "POST", "body": {"q": "{{prompt}}"}}


@pytest.fixture
def convert_fields(tmp_path):
    def convert_document(**fields):
        config = {"prompts": ["{{say}}"], "providers": ["echo"], "tests": [{"vars": {"say": "a"}}]}
        document = parse_document(json.dumps(config | fields), "config.json")
        return convert_config(document, tmp_path / "config.json")

    return convert_document


def build_tests(assertion):
    return [{"vars": {"say": "a", "items": [1]}, "assert": [assertion]}]


@pytest.mark.parametrize(
    "assertion",
    [
        {"type": "not-llm-rubric", "value": "Kind"},
        {"type": "equals"},
        {"type": "equals", "value": "{{items}}"},
        {"type": "contains-all", "value": '"a"b'},
        {"type": "is-json", "value": "{"},
        {"type": "assert-set", "threshold": 0.5, "assert": []},
        {"type": "llm-rubric", "value": "Kind", "rubricPrompt": "Grade"},
        {"type": "llm-rubric", "value": "Kind", "provider": {"embedding": "openai:e"}},
        {"type": "context-faithfulness"},
        {"$ref": "other.yaml#/a"},
    ],
)
def test_unconvertible_assertion_becomes_required_placeholder(convert_fields, assertion):
    suite, notes = convert_fields(tests=build_tests(assertion))

    [placeholder] = suite["cases"][0]["assertions"]
    assert (placeholder["type"], placeholder.get("required", True)) == ("unconverted", True)
    assert [(note.code, note.path) for note in notes] == [
        ("not_converted", ("tests", 0, "assert", 0))
    ]


@pytest.mark.parametrize(
    "provider",
    [
        {"id": "openai:m", "transform": "output.trim()"},
        {"id": "openai:{{model}}"},
        {"id": "openai:m", "config": {"apiKeyEnvar": "sk-secret"}},
        {"id": "openai:m", "config": {"apiBaseUrl": "https://user:secret@app.test"}},
        {"id": "https", "config": HTTP_CONFIG | {"tls": {"key": "secret"}}},
        {"id": "https", "config": HTTP_CONFIG | {"transformResponse": "json.a.trim()"}},
        {"id": "https", "config": HTTP_CONFIG | {"headers": "Authorization: secret"}},
        {"id": "https", "config": HTTP_CONFIG | {"method": "TRACE"}},
    ],
)
def test_unconvertible_provider_becomes_placeholder_without_secrets(convert_fields, provider):
    suite, notes = convert_fields(providers=[provider])

    assert suite["target"]["model"].startswith("unconverted/")
    assert [(note.code, note.path) for note in notes] == [("not_converted", ("providers", 0))]
    assert "secret" not in f"{suite} {notes}"


def test_prompt_is_inserted_into_nested_body_and_integral_floats_become_integers(convert_fields):
    body = {"messages": [{"content": "Q: {{prompt}}"}], "limits": [10.0, 0.5]}

    suite, _ = convert_fields(providers=[{"id": "https", "config": HTTP_CONFIG | {"body": body}}])

    assert json.dumps(suite["target"]["body"]) == json.dumps(
        {"messages": [{"content": "Q: {{say}}"}], "limits": [10, 0.5]}
    )


def test_assertions_and_providers_are_read_from_files(convert_fields, write_file):
    write_file("assertions.yaml", [{"type": "equals", "value": "a"}])
    write_file("providers.yaml", [{"id": "openai:m", "config": {"apiKey": "{{env.MY_KEY}}"}}])

    suite, notes = convert_fields(
        providers=["file://providers.yaml"], tests=build_tests("file://assertions.yaml")
    )

    assert suite["cases"][0]["assertions"] == [{"type": "exact_match", "value": "a"}]
    assert suite["providers"] == {"openai-1": {"kind": "openai", "api_key_env": "MY_KEY"}}
    assert notes == []


def test_recorded_output_beside_target_becomes_placeholder(convert_fields):
    tests = [{"vars": {"say": "a"}, "providerOutput": "b"}, {"vars": {"say": "c"}}]

    suite, _ = convert_fields(providers=["openai:m"], tests=tests)

    case = suite["cases"][0]
    assert "output" not in case
    assert [assertion["type"] for assertion in case["assertions"]] == ["unconverted"]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"tests": build_tests({"$ref": "#/missing"})}, "unresolved_reference"),
        ({"tests": [{"vars": [1]}]}, "not_mapping"),
        ({"providers": ["openai:m"], "evaluateOptions": {"repeat": 10**6}}, "too_many_samples"),
    ],
)
def test_invalid_config_is_rejected(convert_fields, fields, code):
    assert capture_problem(convert_fields, **fields).code == code


@pytest.mark.parametrize(
    ("config", "expected", "note_count"),
    [
        ({"stream": True}, {"stream": True}, 0),
        ({"output_format": {"schema": {"type": "array"}}}, {"output_schema": {"type": "array"}}, 0),
        ({"responseSchema": '{"type": "array"}'}, {"output_schema": {"type": "array"}}, 0),
        ({"responseSchema": {"type": "ARRAY"}}, {}, 1),
    ],
)
def test_stream_and_schema_become_target_fields(convert_fields, config, expected, note_count):
    suite, notes = convert_fields(providers=[{"id": "google:m", "config": config}])

    target = suite["target"]
    assert {key: target[key] for key in ("stream", "output_schema") if key in target} == expected
    assert len(notes) == note_count
