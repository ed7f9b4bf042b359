import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from engine.core.exceptions import Problem
from engine.core.spec import UnquotedScalar, to_storable
from suites.files import json_reader
from suites.files.documents import parse_document, read_document
from tests.support.case_files import capture_problem

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=12,
)


def parse_value(text, name="suite.yaml"):
    return parse_document(text, name).value


def test_unquoted_scalars_keep_source_text():
    value = parse_value("[No, 010, 1.10, 2024-01-02, 1:30, 0x1F, '1', null, !!str 5]")

    assert value == ["No", "010", "1.10", "2024-01-02", "1:30", "0x1F", "1", None, "5"]
    assert [isinstance(item, UnquotedScalar) for item in value] == [True] * 6 + [False] * 3


def test_json_numbers_keep_source_text_and_convert_to_numbers():
    value = parse_value('{"a": 1.10, "b": 9007199254740993, "c": 1e100}', "suite.json")

    assert value == {"a": "1.10", "b": "9007199254740993", "c": "1e100"}
    assert to_storable(value) == {"a": 1.1, "b": 9007199254740993, "c": 1e100}


def test_json_text_accepts_escaped_surrogate_pairs():
    assert parse_value('{"a": "\\ud83d\\ude00"}', "Policy") == {"a": "😀"}


def test_aliases_and_merge_keys_work():
    text = "a: &a {x: 1, y: 2}\nb: &b {y: 3, z: 4}\nc: {x: 0, <<: [*a, *b]}\nd: *a"

    value = to_storable(parse_value(text))

    assert value["c"] == {"x": 0, "y": 2, "z": 4}
    assert value["d"] == {"x": 1, "y": 2}


@pytest.mark.parametrize(
    ("name", "text", "line", "code", "params"),
    [
        ("a.yaml", "a: 1\nb: 2\na: 3", 3, "duplicate_key", {"key": "a"}),
        ("a.json", '{"a": 1,\n"a": 2}', 2, "duplicate_key", {"key": "a"}),
        ("a.json", '[{"a": 1, "a": 2}]', 1, "duplicate_key", {"key": "a"}),
        ("a.yaml", "a: 1\nvalue: {{expected}}", 2, "key_without_value", {}),
        ("a.yaml", "a: 1\nvalue: {{a}} and b", 2, "key_without_value", {}),
        ("a.yaml", "vars: {question: Hello, world}", 1, "key_without_value", {}),
        ("a.yaml", "a: &a [*a]", 1, "undefined_alias", {}),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", 1, "unsupported_tag", {}),
        ("a.yaml", "a: 1\n---\nb: 2", 3, "multiple_documents", {}),
        ("a.yaml", "a:\n\tb: 1", 2, "syntax_error", {"cause": "tab_indentation"}),
        ("a.yaml", "a:\u00a01\nb: 2", 2, "syntax_error", {"cause": "no_break_space"}),
        ("a.yaml", "```yaml\na: 1\n```", 1, "syntax_error", {"cause": "code_fence"}),
        ("a.yaml", 'a: "\\d+"', 1, "syntax_error", {"cause": "backslash"}),
        ("a.yaml", "a: Answer: briefly", 1, "syntax_error", {"cause": "unquoted_value"}),
        ("a.yaml", "a: 1\nb: \x1b[0m", 2, "control_character", {}),
        ("a.json", '{"a": 1,\n}', 2, "syntax_error", {"cause": "trailing_comma"}),
        ("a.json", '{"a":\n [1,]}', 2, "syntax_error", {"cause": "trailing_comma"}),
        ("a.json", '// note\n{"a": 1}', 1, "syntax_error", {"cause": "comment"}),
        ("a.json", '{"a": NaN}', 1, "not_finite", {}),
        ("a.json", '{"a": 1}\n{"a": 2}', 2, "syntax_error", {"cause": "json_lines"}),
    ],
)
def test_syntax_error_reports_line_and_cause(name, text, line, code, params):
    problem = capture_problem(parse_document, text, name)

    assert (problem.file, problem.line, problem.code, problem.params) == (name, line, code, params)


def test_syntax_error_does_not_show_the_line():
    assert "sk-live" not in repr(capture_problem(parse_document, "key: sk-live-1: x", "a.yaml"))


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_every_unicode_encoding_is_read(write_file, name, encoding):
    assert read_document(write_file(name, '{"a": "café"}\r\n', encoding)).value == {"a": "café"}


def test_non_unicode_encoding_is_rejected_with_hint(write_file):
    problem = capture_problem(read_document, write_file("a.yaml", "a: café", "cp1252"))

    assert problem.code == "invalid_encoding"
    assert "UTF-8" in problem.message


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "z: 1\nrules:\n  - id: a\n  - id: b\n    type: c\n"),
        ("a.json", '{"z": "\\ud83d\\ude00 \x7f",\n\t"rules":\n[{},\n{"id": "b",\n"type": "c"}]}'),
    ],
)
def test_problem_gets_line_of_field_or_nearest_ancestor(name, text):
    document = parse_document(text, name)
    paths = [("rules", 1, "type"), ("rules", 1, "minimum"), ("rules",), ("absent",)]

    problems = document.locate_problems(Problem("Wrong.", path) for path in paths)

    assert [(problem.file, problem.line) for problem in problems] == [
        (name, n) for n in (5, 4, 2, None)
    ]


@given(value=VALUES, block_size=st.integers(1, 40), indent=st.sampled_from([None, 1]))
def test_json_result_is_independent_of_block_size(value, block_size, indent):
    text = json.dumps({"a": value, "b": [value, 1.5e10]}, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_reader, "READ_BLOCK_SIZE", block_size)

        assert to_storable(parse_value(text, "a.json")) == to_storable(json.loads(text))


@given(value=VALUES, flow=st.booleans())
def test_yaml_round_trips(value, flow):
    text = yaml.safe_dump([value], default_flow_style=flow, default_style='"')

    assert to_storable(parse_value(text)) == to_storable([value])
