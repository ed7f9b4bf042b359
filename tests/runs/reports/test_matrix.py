import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from engine.core.exceptions import InvalidInputError
from evals_project.cli.commands.suites import render_schema
from runs.models import Run
from runs.preflight.drafts import open_draft
from suites.target_matrix import expand_targets
from tests.support.runs import build_live_suite, build_recorded_suite

EXAMPLE = Path(__file__).parents[3] / "examples/prompt-change/suite.yaml"
GOOD = {"name": "good", "model": "local/a"}
BAD = {"name": "bad", "model": "local/b", "prompt": "no"}


def build_matrix_suite(mock, *targets, **suite):
    return build_live_suite(mock.url, "yes", "yes too", target=None, targets=list(targets), **suite)


def test_variants_are_named_product_of_models_and_prompts():
    crossed = {"models": ["p/a", "p/b"], "prompts": ["x", {"file": "dir/short.txt"}], "system": "s"}
    others = [{"url": "http://user:secret@127.0.0.1"}, {"python": "m:f"}, {"python": "m:f"}]

    variants = expand_targets({"targets": [crossed, *others]})

    assert [variant.name for variant in variants] == [
        *("p/a, prompt 1", "p/a, short", "p/b, prompt 1", "p/b, short"),
        *("target 2", "m:f (6)", "m:f (7)"),
    ]
    assert variants[2].target == {"system": "s", "model": "p/b", "prompt": "x"}


@pytest.mark.parametrize(
    ("raw_config", "code", "field"),
    [
        ({"targets": [GOOD], "target": {"model": "a/b"}}, "conflicting_fields", "targets"),
        ({"targets": []}, "not_list", "targets"),
        ({"targets": ["a/b"]}, "not_mapping", "targets[0]"),
        ({"targets": [GOOD, GOOD]}, "duplicate_name", "targets[1].name"),
        ({"targets": [GOOD | {"models": ["a/b"]}]}, "conflicting_fields", "targets[0]"),
        ({"targets": [{"models": []}]}, "empty", "targets[0].models"),
        (
            {"targets": [{"models": ["a/b"] * 5, "prompts": ["x"] * 5}]},
            "too_many_targets",
            "targets",
        ),
        ({"targets": [{"model": "a/b", "promt": "x"}]}, "unknown_field", "targets[0].promt"),
    ],
)
def test_invalid_targets_are_rejected_with_location(db, suite_file, raw_config, code, field):
    path = suite_file(build_recorded_suite("yes", **raw_config))

    with pytest.raises(InvalidInputError) as caught, open_draft(path, variant=0):
        pass

    [problem] = caught.value.problems
    assert (problem.code, problem.field, problem.file, problem.line) == (code, field, str(path), 1)
    assert code != "too_many_targets" or "20" in problem.message


def test_multiple_targets_require_a_variant(db, suite_file, mock_provider):
    path = suite_file(build_matrix_suite(mock_provider, GOOD, BAD))

    with pytest.raises(InvalidInputError) as caught, open_draft(path):
        pass

    assert caught.value.code == "multiple_targets"


def test_suite_schema_validates_targets():
    schema, suite = json.loads(render_schema("suite")), yaml.safe_load(EXAMPLE.read_text())
    valid = jsonschema.Draft202012Validator(schema).is_valid

    assert valid(suite)
    assert valid(suite | {"targets": [GOOD, {"models": ["a/b"], "prompts": ["x", {"file": "y"}]}]})
    assert not valid(suite | {"targets": [{"name": "nothing to ask"}]})


def test_each_target_is_a_run_and_the_worst_gate_is_the_exit_code(
    evalworks, suite_file, mock_provider
):
    path = suite_file(build_matrix_suite(mock_provider, BAD, GOOD))
    flags = "--format", "junit", "--out", "out/r.xml", "--max-cost", 3

    output = evalworks.get_report("run", path, *flags, exit_code=1)

    assert [run["status"] for run in output["runs"]] == ["failed", "passed"]
    files = sorted(file.name for file in (evalworks.directory / "out").iterdir())
    assert files == ["r-1-bad.xml", "r-2-good.xml"]
    first, second = Run.objects.filter(matrix=output["matrix"]).order_by("pk")
    assert first.case_set_id == second.case_set_id
    assert second.options["max_cost_usd"] == 1.5
    assert first.suite.plan["target"]["model"] == "local/b"


def test_every_target_is_checked_before_any_call(evalworks, suite_file, mock_provider):
    path = suite_file(build_matrix_suite(mock_provider, GOOD, {"model": "nowhere/x"}))

    assert "targets[1].model" in evalworks("run", path, exit_code=2).stderr
    assert (dict(mock_provider.stats), Run.objects.count()) == ({}, 0)
    assert list(evalworks.get_report("run", path, "--dry-run")["targets"]) == ["good", "nowhere/x"]
    assert evalworks.get_report("run", path, "--target", "good")["target"] == "local/a"


def test_matrix_runs_are_not_branch_baselines_of_each_other(evalworks, suite_file, mock_provider):
    rule = {"id": "same", "type": "no_regression", "branch": "main"}
    path = suite_file(build_matrix_suite(mock_provider, GOOD, GOOD | {"name": "too"}))
    before = evalworks.get_report("run", path, "--target", "good", "--branch", "main")["run_id"]
    suite_file(json.loads(path.read_text()) | {"policy": {"schema_version": 2, "rules": [rule]}})

    runs = evalworks.get_report("run", path, "--branch", "main")["runs"]

    assert [run["quality_policy"]["rules"][0]["baseline"] for run in runs] == [before, before]


def test_the_example_is_cheaper_and_worse_on_one_group(evalworks):
    table = evalworks("run", EXAMPLE, exit_code=1).stdout.splitlines()[-3:]
    output = evalworks.get_report("compare", "previous", "latest")

    assert [line.split()[0] for line in table] == ["Target", "current", "shorter"]
    assert table[2].endswith("worse: 11 regressed, 1 improved")
    assert [group["value"] for group in output["groups"] if group["significant"]] == ["returns"]
    assert output["totals"]["total_cost_usd"]["difference"] < 0
