"""No rule lets a gate pass without the evidence it reads. All registered rules are tested."""

import pkgutil
from collections import Counter, defaultdict
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyroaring import BitMap

import policies.rules
from engine.core.answers import Answer
from engine.core.results import (
    UNREADABLE_REPLY,
    build_pending_scoring,
    compute_answer_status,
    compute_weighted_score,
)
from engine.core.settings import Sampling
from engine.core.usage import Usage
from engine.grading import Grade
from policies.gate import compute_gate, get_exit_code
from policies.rules import RULES, Rule
from policies.validators import get_rule_types
from runs.gates.baselines import BaselinePairs
from runs.gates.evidence import build_evidence
from runs.results.aggregates import RunAggregate
from runs.results.records import FinishedCase, Sample

CASE_COUNT = 20
ALL_CASES = BitMap(range(CASE_COUNT))
# A required type, the types in the rules' examples, and one with judge cost and agreement.
ASSERTION_TYPES = ("length", "contains", "llm_judge", "judged")
parametrize_rules = pytest.mark.parametrize("kind", RULES, ids=lambda kind: kind.__name__)


def create_result(type, defect):
    evaluator = {"status": "completed", "duration_ms": 1}
    if type == "judged":
        cost = None if defect == "unpriced_verdict" else 0.001
        evaluator |= {"attempts": 1, "agreement": 1, "cost_usd": cost}
    result = {"type": type, "name": type, "weight": 1, "threshold": 100, "details": {}}
    result |= {"passed": True, "score": 100, "evaluator": evaluator}
    # Other types are optional, so only a guard or a rule can detect their missing scores.
    result["required"] = type == "length"
    if defect in (f"{type}_error", f"{type}_unavailable"):
        status = defect.rpartition("_")[2]
        result |= {"passed": False, "score": None, "evaluator": evaluator | {"status": status}}
    return result | build_pending_scoring() if defect == f"{type}_pending" else result


def create_sample(defect):
    if defect in ("timed_out", "error"):
        return Sample(Answer(None, defect), Grade(defect, None, [], []))
    answer = Answer(
        "yes",
        latency_ms=None if defect == "untimed" else 1,
        ttft_ms=None if defect == "unstreamed" else 1,
        usage=Usage(cost_usd=None if defect == "unpriced" else 0.001),
    )
    results = [create_result(type, defect) for type in ASSERTION_TYPES]
    unreadable = {"detector": "false_confirmation", "kind": UNREADABLE_REPLY, "severity": "warning"}
    findings = [unreadable] if defect == "unreadable" else []
    status = compute_answer_status(results, findings, None)
    return Sample(answer, Grade(status, compute_weighted_score(results), results, findings))


DEFECTS = [
    *("not_run", "timed_out", "error", "untimed", "unpriced", "unpriced_verdict", "unreadable"),
    *("unpaired", "unaudited", "unstreamed"),
    *(
        f"{type}_{status}"
        for type in ASSERTION_TYPES
        for status in ("error", "unavailable", "pending")
        if (type, status) != ("judged", "pending")
    ),
]


@dataclass
class StubEvidenceLookup:
    aggregate: RunAggregate
    affected: defaultdict

    def count_group(self, metadata, *, in_lists):
        return self.aggregate.count_statuses(ALL_CASES)

    def get_timing_at(self, timing, rank):
        return 1

    def compare_with_baseline(self, branch, metadata):
        pairs = BaselinePairs(ALL_CASES, BitMap(), CASE_COUNT).exclude_positions(
            self.affected["unpaired"]
        )
        return pairs.compare_with(self.aggregate, "baseline")

    def get_calibration(self, name):
        return CASE_COUNT - len(self.affected["unaudited"]), {"kappa": 1}


def compute_gate_with_defect(rule_class, defect=None, positions=(), case_count=CASE_COUNT):
    """Compute the gate of a run whose only flaw is `defect` in the cases at `positions`."""
    aggregate, affected = RunAggregate(), defaultdict(BitMap, {defect: BitMap(positions)})
    for position in BitMap(range(case_count)) - affected["not_run"]:
        sample = create_sample(defect if position in positions else None)
        aggregate.add_case(FinishedCase.from_samples(position, [sample], Sampling()))
    evidence = build_evidence(
        aggregate,
        case_count=case_count,
        omitted_case_count=0,
        is_finished=not affected["not_run"],
        is_live=True,
        is_partial=False,
        detector_settings={},
        records=StubEvidenceLookup(aggregate, affected),
    )
    rule = {"id": "rule", "type": rule_class.type_name, **rule_class.example}
    return compute_gate(
        evidence, {"schema_version": rule_class.min_schema_version, "rules": [rule]}
    )


def get_result(gate):
    return gate["quality_policy"]["rules"][0]


@parametrize_rules
def test_rule_passes_with_complete_evidence(kind):
    """Check every rule. For a new one, extend `create_sample` and DEFECTS with its evidence."""
    assert compute_gate_with_defect(kind)["passed"]


@parametrize_rules
def test_no_gate_passes_with_no_cases(kind):
    assert get_exit_code(compute_gate_with_defect(kind, case_count=0)) == 3


@parametrize_rules
@settings(max_examples=4)
@given(positions=st.sets(st.sampled_from(range(CASE_COUNT)), min_size=6, max_size=CASE_COUNT - 1))
def test_gate_does_not_pass_without_rule_evidence(kind, positions):
    complete = get_result(compute_gate_with_defect(kind))
    # A rule depends on the evidence whose absence from every case changes its result.
    relevant_defects = [
        candidate
        for candidate in DEFECTS
        if get_result(compute_gate_with_defect(kind, candidate, ALL_CASES)) != complete
    ]
    assert relevant_defects or kind.unit == "count"
    for defect in relevant_defects:
        for affected in (positions, ALL_CASES):
            gate = compute_gate_with_defect(kind, defect, affected)
            assert not gate["passed"], (defect, get_result(gate))


@parametrize_rules
@pytest.mark.parametrize("defect", ["not_run", "error", "contains_error", "unreadable"])
def test_rule_does_not_replace_unrelated_guards(kind, defect):
    assert not compute_gate_with_defect(kind, defect, range(6))["passed"]


@pytest.mark.parametrize(("pending_count", "code"), [(4, 0), (5, 3)])
def test_optional_ratings_block_gate_only_if_decisive(pending_count, code):
    gate = compute_gate_with_defect(
        get_rule_types(1)["evaluator_score"], "llm_judge_pending", range(pending_count)
    )

    assert (get_result(gate)["status"], get_exit_code(gate)) == ("passed", code)


def test_documentation_lists_every_rule_type():
    manual = (Path(__file__).parents[2] / "docs/policies.md").read_text()
    first_cells = "".join(line.split("|")[1] for line in manual.splitlines() if line[:1] == "|")

    assert [name for name in get_rule_types() if f"`{name}`" not in first_cells] == []


def iter_subclasses(base):
    for subclass in base.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def test_registry_has_every_rule_class_once():
    for module in pkgutil.iter_modules(policies.rules.__path__, "policies.rules."):
        import_module(module.name)
    defined = {
        rule_class for rule_class in iter_subclasses(Rule) if "type_name" in vars(rule_class)
    }

    assert Counter(RULES) == Counter(defined)
