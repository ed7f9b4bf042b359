"""Any file content either loads or raises an input error."""

import json

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine.core.exceptions import InvalidInputError
from suites.preview import preview_case_file
from tests.support.case_files import (
    SUITE_YAML,
    build_workbook,
    load_cases,
    load_suite_with_cases,
    replace_zip_part,
)

CASES = [{"id": "a", "Input": "é", "metadata": {"n": 1.5}}, {"context": ["b"], "vars.c": None}]
SEEDS = {
    "cases.csv": b'Title\nid,input,context,assertions\na,"b\nc","[\'d\']","[{""type"":""pii""}]"\n',
    "cases.tsv": b"input\tlatency_ms\tcost_usd\na\t1.234\t$0,5\nb\tN/A\t1 234,5e1\n",
    "cases.jsonl": "\n".join(map(json.dumps, CASES)).encode(),
    "cases.json": json.dumps({"cases": CASES}, indent=1).encode(),
    "cases.yaml": yaml.safe_dump(CASES).encode(),
    "cases.xlsx": build_workbook(
        [["id", "input", "cost_usd"], ["a", True, 1.5], ["b", "=A1", 45000]]
    ),
    "suite.yaml": SUITE_YAML.encode(),
    "suite.json": json.dumps(yaml.safe_load(SUITE_YAML), indent=1).encode(),
}
TOKENS = [
    *(bytes([byte]) for byte in b"\"'{}[],:;\t\n\r\0\\&*!|>#-<019 \xff"),
    *(
        b"\\ud800",
        b"\\u0000",
        b"null",
        b"1e999",
        b"<<: ",
        b"? ",
        b"---\n",
        b"\xef\xbb\xbf",
        b"{{a}}",
    ),
]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 9999), st.integers(0, 6), st.sampled_from(TOKENS) | st.binary(max_size=3)
    ),
    min_size=1,
    max_size=3,
)
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 1e300, 2**70, "", "a", "\0\ud800", "{{a}}", "contains"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "file", "id", "value", "\ud800"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)
fuzz_settings = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def apply_edits(data, edits):
    for position, length, insert in edits:
        position %= len(data) + 1
        data = data[:position] + insert + data[position + length :]
    return data


def assert_loads_or_raises_input_error(path):
    for read in (
        [load_suite_with_cases] if path.stem == "suite" else [load_cases, preview_case_file]
    ):
        try:
            read(path)
        except InvalidInputError as error:
            assert error.problems[0].file
            assert str(error).encode()


@pytest.mark.parametrize("name", SEEDS)
@fuzz_settings
@given(edits=EDITS)
def test_corrupted_file_loads_or_raises_input_error(write_file, name, edits):
    assert_loads_or_raises_input_error(write_file(name, apply_edits(SEEDS[name], edits)))


@fuzz_settings
@given(part=st.sampled_from(["sheet1.xml", "styles", "workbook.xml", "Strings"]), edits=EDITS)
def test_corrupted_workbook_part_loads_or_raises_input_error(write_file, part, edits):
    data = replace_zip_part(SEEDS["cases.xlsx"], part, lambda xml: apply_edits(xml, edits))

    assert_loads_or_raises_input_error(write_file("cases.xlsx", data))


@fuzz_settings
@given(data=st.data(), value=VALUES)
def test_any_value_at_any_path_loads_or_raises_input_error(write_file, data, value):
    suite = container = json.loads(SEEDS["suite.json"])
    while True:
        keys = list(container) if isinstance(container, dict) else range(len(container))
        key = data.draw(st.sampled_from(keys))
        if not isinstance(container[key], dict | list) or data.draw(st.booleans()):
            break
        container = container[key]
    container[key] = value

    assert_loads_or_raises_input_error(write_file("suite.json", json.dumps(suite)))
