"""agentic-evals suites, gate files and reports."""

import json

import pytest

from policies.validators import find_policy_problems
from runs.plans import build_override_transform
from runs.reports.formats import FORMATS
from runs.reports.report import Report
from suites.suite_file import load_suite, read_policy
from tests.support.case_files import capture_problem, capture_problems, summarize_problems
from tests.support.runs import build_recorded_suite


def build_suite(*cases, **fields):
    named_cases = [
        {"id": str(index), "name": "A case", "input": "Hi", **case}
        for index, case in enumerate(cases)
    ]
    return {"name": "ferries", "version": "3", "cases": named_cases, **fields}


def build_evaluator_check(name, threshold=1, **config):
    return {"evaluators": [{"name": name, "threshold": threshold, "config": config}]}


def build_tool_trace(*names, **arguments):
    spans = [{"tool_name": name, "attributes": {"tool_args": arguments}} for name in names]
    return {"trace": {"spans": spans}}


def build_trace(**trace):
    return {"trace": trace}


# (checks, passing answer, failing answer)
CHECK_EXAMPLES = [
    ({"expected_output": "Dock 4"}, " Dock 4\n", "dock 4"),
    ({"expected_output": "Dear {{name}}"}, "Dear {{name}}", "Dear name"),
    ({"expected_contains": ["{{input}}", "{{a | b}}"]}, "{{INPUT}} {{a | b}}", "Hi {{a | b}}"),
    ({"output_json_schema": {"type": "array"}}, "[]", "```json\n[]\n```"),
    ({"required_output_fields": ["a.1", "b[0]"]}, '{"a":[0,null],"b[0]":1}', '{"a":[0,1],"b":[1]}'),
    ({"required_tools": ["a", "b"]}, build_tool_trace("b", "a"), build_tool_trace("a")),
    ({"forbidden_tools": ["a"]}, build_tool_trace("b"), build_tool_trace("a")),
    (
        {"required_tool_arguments": {"a": ["x"]}},
        build_tool_trace("a", x=1),
        build_tool_trace("a", y=1),
    ),
    (
        {"expected_tool_arguments": {"a": {"x": "{{y}}"}}},
        build_tool_trace("a", x="{{y}}"),
        build_tool_trace("a", x=2),
    ),
    (
        {"required_tool_order": ["a", "b"]},
        build_tool_trace("a", "b", "a"),
        build_tool_trace("b", "a", "b"),
    ),
    ({"max_latency_ms": 5}, build_trace(total_latency_ms=5), build_trace(total_latency_ms=6)),
    ({"max_cost_usd": 1}, build_trace(estimated_cost_usd=1), build_trace(estimated_cost_usd=2)),
    (
        {"max_turns": 1},
        build_trace(metadata={"turn_count": 1}),
        build_trace(metadata={"turn_count": 2}),
    ),
    ({"expected_contains": ["a", "b"], **build_evaluator_check("contains_any")}, "A B", "a"),
    ({"expected_output": "Dock", **build_evaluator_check("starts_with")}, "dock 4", " Dock 4"),
    ({"expected_output": "4 b", **build_evaluator_check("ends_with", reference="B")}, "4 b", "5 b"),
    (
        build_evaluator_check(
            "regex_match", pattern="a{{x}}", case_insensitive=True, full_match=True
        ),
        "A{{x}}",
        "a",
    ),
    (build_evaluator_check("levenshtein_similarity", 0.75, reference="dock"), "duck", "luck"),
    (build_evaluator_check("valid_json"), "1", "```\n1\n```"),
    (
        build_evaluator_check("json_diff", 0.1, reference='{"a":"{{b}}"}'),
        '{"a": "{{b}}"}',
        '{"a":"{{b}}","c":1}',
    ),
    (build_evaluator_check("numeric_diff", 0.9, reference="100"), "+91", "89"),
    (build_evaluator_check("numeric_range", min=1, max=2000), "1e3", "1,000"),
    (
        build_evaluator_check("tool_call_precision", 0.5, allowed_tools=["a"]),
        build_tool_trace("a", "b"),
        build_tool_trace(),
    ),
    (
        {"required_tools": ["a"], **build_evaluator_check("tool_call_recall")},
        build_tool_trace("a"),
        build_tool_trace("b"),
    ),
    (
        build_evaluator_check("no_redundant_tool_calls", 0.6),
        build_tool_trace("a", "a", "b"),
        build_tool_trace("a", "a"),
    ),
    (
        build_evaluator_check("trajectory_efficiency", 0.5, baseline_latency_ms=10),
        build_trace(total_latency_ms=20),
        build_trace(total_latency_ms=21),
    ),
]


def build_outputs(*answers):
    records = (
        {"output": answer} if isinstance(answer, str) else {"output": "-", **answer}
        for answer in answers
    )
    return [{"case_id": str(index), **record} for index, record in enumerate(records)]


@pytest.mark.parametrize("convert_first", [False, True])
def test_converted_checks_pass_and_fail_as_in_source(
    write_file, run_file, import_files, convert_first
):
    path = write_file(
        "suite.yaml",
        build_suite(*(checks for checks, *answer_pair in CHECK_EXAMPLES for _ in answer_pair)),
    )
    answers = write_file(
        "out.jsonl",
        build_outputs(*(answer for _, *answer_pair in CHECK_EXAMPLES for answer in answer_pair)),
    )

    result = run_file(import_files(path).path if convert_first else path, outputs=answers)

    assert result.statuses == ["passed", "failed"] * len(CHECK_EXAMPLES)
    assert result.warnings == []


def test_unmeasured_and_unconverted_checks_do_not_pass(write_file, run_file):
    cases = [
        {"max_latency_ms": 5},
        {"forbidden_tools": ["a"]},
        build_evaluator_check("house_style"),
        build_evaluator_check("valid_json"),
    ]
    answers = write_file(
        "out.json", {"samples": build_outputs(build_trace(), build_trace(), "Hello")}
    )

    result = run_file(write_file("suite.yaml", build_suite(*cases)), outputs=answers)

    assert result.statuses == ["unavailable", "unavailable", "unavailable", "error"]
    warning = result.warnings[0]
    assert (warning.line, warning.field, warning.code) == (
        12,
        "cases[2].evaluators[0]",
        "not_converted",
    )
    assert warning.file.endswith("suite.yaml") and "house_style" in warning.message


def test_converted_suite_runs_with_function_target(write_file, run_file):
    write_file(
        "app.py", "def reply(text, case):\n    return {'output': text + case.id, 'trace': {}}\n"
    )
    gate = {"min_pass_rate": 0.5, "max_timed_out_cases": 0, "max_target_error_cases": 0}
    path = write_file("suite.yaml", build_suite(*[{"expected_output": "Hi0"}] * 2, policy=gate))

    result = run_file(path, transform=build_override_transform(target="app.py:reply"))

    assert (result.statuses, result.report["passed"]) == (["passed", "failed"], True)
    assert export_report(result.run)["summary"]["live"]["ok_cases"] == 2


def test_native_suite_with_version_is_not_converted(write_file):
    path = write_file("suite.yaml", build_recorded_suite("yes", version="1"))

    problem = capture_problem(load_suite, path, check_policy=find_policy_problems)

    assert (problem.field, problem.code) == ("version", "unknown_field")


def test_outputs_file_replaces_target_and_recorded_outputs(write_file, run_file):
    native_suite = {
        "name": "ferries",
        "target": {"python": "absent:reply"},
        "assertions": [{"type": "contains", "value": "yes"}],
        "cases": [{"id": "0", "input": "a", "output": "no"}, {"id": "1", "output": "yes"}],
    }

    result = run_file(
        write_file("suite.yaml", native_suite),
        outputs=write_file("out.jsonl", build_outputs("yes")),
    )

    assert result.statuses == ["passed", "error"]


@pytest.mark.parametrize(
    ("second", "field", "code"),
    [
        ({"case_id": "0", "output": "b"}, "", "duplicate_id"),
        ({"case_id": "9", "output": "b"}, "case_id", "unknown_case"),
        ({"case_id": "1"}, "output", "required"),
    ],
)
def test_invalid_output_is_rejected_with_line_number(write_file, second, field, code):
    path = write_file(
        "suite.yaml",
        build_suite(build_evaluator_check("valid_json"), build_evaluator_check("valid_json")),
    )
    answers = write_file("out.jsonl", [*build_outputs("a"), second])

    problems = capture_problems(
        load_suite, path, check_policy=find_policy_problems, outputs_path=answers
    )

    assert summarize_problems(problems) == [(str(answers), 2, field, code)]


def test_gate_file_converts_tag_and_metric_minimums(write_file, run_file):
    minimums = {"min_tag_pass_rate": {"a": 1, "b": 1}, "min_metric_pass_rate": {"valid_json": 0.5}}
    write_file("gate.yaml", {"min_pass_rate": 0.5, **minimums})
    cases = ({"tags": tags, **build_evaluator_check("valid_json")} for tags in (["a", "b"], ["b"]))
    path = write_file("suite.yaml", build_suite(*cases, policy="gate.yaml"))

    result = run_file(path, outputs=write_file("out.jsonl", build_outputs("1", "one")))

    assert {rule["id"]: rule["passed"] for rule in result.report["quality_policy"]["rules"]} == {
        "min_pass_rate": True,
        "tag:a": True,
        "tag:b": False,
        "metric:valid_json": True,
    }


def test_gate_conversion_keeps_default_pass_rate(write_file, import_files):
    gate = import_files(write_file("gate.yaml", "min_metric_pass_rate:\n  contains: 0.5\n"))

    rules = read_policy(gate.path, find_policy_problems)["rules"]
    assert [rule["minimum"] for rule in rules] == [1, 0.5]


def evaluate_gate_rules(write, run_file, cases, answers, **gate):
    path = write("suite.yaml", build_suite(*cases, policy={"min_pass_rate": 0, **gate}))
    report = run_file(path, outputs=write("out.jsonl", build_outputs(*answers))).report
    return [(rule["status"], rule["actual"]) for rule in report["quality_policy"]["rules"][1:]]


def test_average_score_is_over_checks_not_cases(write_file, run_file):
    cases = [{"expected_contains": list("abc")}, {"expected_output": "x"}]

    rule_results = evaluate_gate_rules(
        write_file, run_file, cases, ["-", "x"], min_average_score=0.5
    )

    assert rule_results == [("failed", 25)]


@pytest.mark.parametrize(
    ("checks", "answer"),
    [
        (build_evaluator_check("json_diff", reference='{"a": 1, "b": 2}'), '{"a": 1, "b": 3}'),
        (build_evaluator_check("numeric_range", min=1), "1 000"),
        (build_evaluator_check("numeric_diff", reference="1000"), "1,000"),
    ],
)
def test_failed_check_scores_zero_in_average(write_file, run_file, checks, answer):
    assert evaluate_gate_rules(write_file, run_file, [checks], [answer], min_average_score=0.1) == [
        ("failed", 0)
    ]


def test_metric_pass_rate_counts_items_and_repeats(write_file, run_file):
    evaluators = [
        build_evaluator_check("starts_with", reference=letter)["evaluators"][0] for letter in "ab"
    ]
    case = {"expected_contains": list("abcd"), "evaluators": evaluators}
    minimums = {"contains": 0.25, "starts_with": 0.6}

    rule_results = evaluate_gate_rules(
        write_file, run_file, [case], ["a"], min_metric_pass_rate=minimums
    )

    assert rule_results == [("passed", 0.25), ("failed", 0.5)]


@pytest.mark.parametrize("key", ["max_total_cost_usd", "min_average_score"])
def test_missing_answer_makes_total_and_mean_unavailable(write_file, run_file, key):
    cases, answers = [{"expected_output": "-"}] * 2, [build_trace(estimated_cost_usd=0.1)]

    assert "unavailable" in dict(
        evaluate_gate_rules(write_file, run_file, cases, answers, **{key: 0.9})
    )


@pytest.mark.parametrize("key", ["max_timed_out_cases", "max_target_error_cases"])
def test_target_limits_are_unavailable_for_recorded_outputs(write_file, run_file, key):
    rule_results = evaluate_gate_rules(
        write_file, run_file, [{"expected_output": "a"}], ["a"], **{key: 0}
    )

    assert rule_results == [("unavailable", None)]


def test_unknown_gate_key_is_rejected(write_file):
    path = write_file("gate.yaml", "min_pass_rate: 1\nmax_failed: 2")

    problems = capture_problems(read_policy, path, find_policy_problems)

    assert summarize_problems(problems) == [(str(path), 2, "max_failed", "unknown_field")]


def export_report(run):
    return json.loads("".join(FORMATS["agentic-evals"].write(Report(run))))


def test_export_counts_unscored_cases_as_failed(write_file, run_file):
    native_suite = build_recorded_suite("yes", "yes")
    native_suite["cases"][0] |= {"metadata": {"tags": ["a"]}, "cost_usd": 1, "latency_ms": 10}
    native_suite["cases"][1] |= {
        "id": "judged",
        "assertions": [{"type": "llm_judge", "criteria": "Kind"}],
    }

    report = export_report(run_file(write_file("suite.yaml", native_suite)).run)

    summary, judged = report["summary"], report["cases"][1]["scores"][-1]
    assert (summary["passed_cases"], summary["failed_cases"]) == (1, 1)
    assert (summary["total_cost_usd"], summary["live"]) == (None, None)
    assert summary["tags"]["a"]["pass_rate"] == 1
    assert summary["judge"]["unavailable_cases"] == ["judged"]
    assert (judged["passed"], judged["metadata"]["judge_status"]) == (False, "unavailable")
    assert report["cases"][1]["metadata"]["latency_measured"] is False


def test_export_includes_judge_metrics(write_file, run_file, mock_provider):
    native_suite = {
        "name": "ferries",
        "providers": {
            "local": mock_provider.providers["local"] | {"prices": {"input": 1, "output": 1}}
        },
        "judge": "local/judge",
        "assertions": [{"type": "llm_judge", "criteria": "Kind", "samples": 2}],
        "cases": [{"id": "a", "input": "Hi", "output": "Hello"}],
    }

    report = export_report(run_file(write_file("suite.yaml", native_suite)).run)

    metadata, judge = report["cases"][0]["scores"][0]["metadata"], report["summary"]["judge"]
    assert (metadata["judge_status"], metadata["judge_samples"], metadata["judge_attempts"]) == (
        "ok",
        2,
        2,
    )
    assert judge["total_cost_usd"] == pytest.approx(metadata["judge_cost_usd"])
    assert judge["cost_sources"] == {"estimated": 1}
    assert judge["case_agreement"] == {"a": metadata["judge_agreement"]}
