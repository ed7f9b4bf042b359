import pytest

from engine.core.settings import Sampling
from engine.plan import Case
from engine.targets.base import (
    build_recorded_answer,
    find_recorded_case_problems,
    find_recorded_sampling_problems,
)

TRACE = {"total_latency_ms": 5, "estimated_cost_usd": 0.5}


def build_answer(**fields):
    return build_recorded_answer(Case(id="c", **fields))


@pytest.mark.parametrize(
    ("fields", "latency", "cost"),
    [
        ({}, None, None),
        ({"trace": {}}, None, None),
        ({"trace": {"total_latency_ms": 0}}, None, None),
        ({"trace": TRACE}, 5, 0.5),
        ({"trace": TRACE, "latency_ms": 0, "cost_usd": 0}, 0, 0),
    ],
)
def test_latency_and_cost_come_from_case_then_trace(fields, latency, cost):
    result = build_answer(output="a", **fields)

    assert (result.latency_ms, result.usage.cost_usd) == (latency, cost)


def test_an_empty_output_is_an_answer_and_a_missing_one_is_not():
    assert (build_answer(output="").target_status, build_answer(output={"a": 1}).output) == (
        "ok",
        '{"a": 1}',
    )
    assert (build_answer().target_status, build_answer().error["type"]) == (
        "error",
        "missing_output",
    )


def test_turns_and_sampling_need_a_target():
    [turns] = find_recorded_case_problems(Case(id="c", turns=[{"user": "a"}]))
    [samples] = find_recorded_sampling_problems(Sampling(samples=2))

    assert (turns.field, samples.field) == ("turns", "sampling.samples")
    assert turns.code == samples.code == "target_required"


@pytest.mark.parametrize("field", ["context", "output_context"])
@pytest.mark.parametrize("text_key", ["content", "page_content"])
def test_passage_text_may_be_under_another_key(field, text_key):
    case = Case.model_validate({"id": "a", "output": "a", field: [{"id": "d", text_key: "b"}]})

    [passage] = build_recorded_answer(case).context

    assert (passage.id, passage.text) == ("d", "b")
