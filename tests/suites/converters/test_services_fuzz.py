"""Fuzz tests: a corrupted file is either converted or rejected with an input error."""

import copy
import os
import random
from contextlib import suppress

import pytest

from engine.core.exceptions import InvalidInputError
from policies.validators import find_policy_problems
from suites.suite_file import load_suite
from tests.suites.converters import test_agentic, test_promptfoo
from tests.suites.converters.test_aludel import DATASET

ROUNDS = int(os.environ.get("EVALWORKS_FUZZ_ROUNDS", "60"))
EDGE_VALUES = [
    *(None, True, 0, -1, 0.5, 1e300, 10**30, "", " ", "\0", "\ud800", "(", "[", "a" * 300),
    *("{{", "{{a}}", "{%", "file://", "file://*", "file://\0", "file://t.csv", "#/", "http://["),
    *([], [[]], [None], ["a", 1], {}, {"a": None}, {"$ref": "#/tests"}, {"id": 1}, {"type": []}),
]
TABLE = 'say,__expected,__threshold,__metadata:a[],__config:__expected:threshold\na,"cost",1,b,2\n'
ENDPOINT = {
    "method": "POST",
    "url": "http://a/?b=c",
    "headers": {"A": "b"},
    "body": {"q": "{{say}}"},
}
MODEL = {"apiKey": "a", "apiBaseUrl": "http://a", "apiKeyEnvar": "A", "tools": [], "seed": 1}
JUDGED = test_promptfoo.build_assertion(
    "llm-rubric", "a", provider={"text": "openai:a"}, metric="m", weight=2
)


def build_valid_documents(choose):
    checks = choose(test_agentic.CHECK_EXAMPLES)[0] | {"tags": ["a"], "metadata": {"a": 1}}
    test = test_promptfoo.build_test(
        "a", choose(test_promptfoo.ASSERTION_EXAMPLES)[0], JUDGED, options={"prefix": "a"}
    )
    providers = ["echo", {"id": "http", "config": ENDPOINT}, {"openai:a": {"config": MODEL}}]
    return {
        "agentic": test_agentic.build_suite(
            checks, test_agentic.build_evaluator_check("valid_json")
        ),
        "gate": {"min_average_score": 1, "min_tag_pass_rate": {"a": 1}, "max_failed_cases": 1},
        "outputs": test_agentic.build_outputs(test_agentic.build_tool_trace("a", b=1)),
        "aludel": [{"input": "a", "expected": "b", "assertion": "regex", "notes": "c"}] * 2,
        "assertions": [{"type": "rubric_judge", "rubric": "a", "provider_id": "b"}],
        "promptfoo": {
            "description": "a",
            "prompts": [{"raw": "{{say}}", "label": "a"}],
            "providers": [choose(providers)],
            "defaultTest": {"vars": {"context": ["a"]}, "threshold": 1, "metadata": {"a": 1}},
            "tests": [test, "file://t.csv"],
            "assertionTemplates": {"short": test_promptfoo.build_assertion("equals", "a")},
        },
    }


def iter_locations(value):
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    for key in keys:
        yield value, key
        yield from iter_locations(value[key])


def corrupt_value(value, choose):
    value = copy.deepcopy(value)
    for _ in range(choose([1, 1, 2])):
        container, key = choose(list(iter_locations(value)))
        container[key] = copy.deepcopy(choose(EDGE_VALUES))
    return value


def corrupt_text(text, choose):
    position = choose(range(len(text)))
    return (
        text[:position]
        + choose(['"', ",", "\n", "\0", "{{", "(", ":", ""])
        + text[position + choose([0, 3]) :]
    )


def try_load_suite(path, **options):
    with suppress(InvalidInputError):
        load_suite(path, check_policy=find_policy_problems, **options).cases.close()
        return True
    return False


@pytest.mark.parametrize("kind", [*build_valid_documents(random.Random(0).choice), "table"])
def test_corrupted_file_loads_or_raises_input_error(write_file, import_files, tmp_path, kind):
    choose, loaded = random.Random(kind).choice, set()
    valid_suite = test_agentic.build_suite(test_agentic.build_evaluator_check("valid_json"))
    for _ in range(ROUNDS):
        write_file("t.csv", corrupt_text(TABLE, choose) if choose(range(4)) == 0 else TABLE)
        if kind == "table":
            path = write_file("in.csv", corrupt_text(DATASET, choose))
        else:
            path = write_file("in.json", corrupt_value(build_valid_documents(choose)[kind], choose))
        key = {"gate": "policy", "assertions": "assertions"}.get(kind, "cases")
        if kind == "outputs":
            loaded.add(try_load_suite(write_file("suite.json", valid_suite), outputs_path=path))
            continue
        suite = {"name": "a", "cases": [{"input": "a"}], key: path.name}
        loaded.add(try_load_suite(path if kind == "agentic" else write_file("suite.json", suite)))
        (tmp_path / "out.yaml").unlink(missing_ok=True)
        with suppress(InvalidInputError):
            loaded.add(try_load_suite(import_files(path).path))

    assert loaded == {True, False}
