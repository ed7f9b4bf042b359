import pytest

from suites.files.cases import read_cases


@pytest.mark.parametrize(
    ("name", "text", "code", "path"),
    [
        ("cases.jsonl", '{"vars": {"a": 1}, "a": 2}', "duplicate_key", ("a",)),
        ("cases.jsonl", '{"vars": [], "a": 2}', "not_mapping", ("a",)),
        ("cases.jsonl", '{"input": "q", "latency_ms": "fast"}', "not_number", ("latency_ms",)),
        ("cases.csv", 'vars,a\n"{""a"": 1}",2\n', "duplicate_key", ("a",)),
    ],
)
def test_conflicting_or_invalid_value_is_reported_for_its_key(write_file, name, text, code, path):
    [row] = read_cases(write_file(name, text))

    assert [(problem.code, problem.path) for problem in row.problems] == [(code, path)]
