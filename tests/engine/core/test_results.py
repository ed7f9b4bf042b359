"""Weighted scores and answer statuses."""

from fractions import Fraction
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from engine.core.results import compute_answer_status, compute_weighted_score


def build_result(value, weight, required):
    """Build a result. `value` is a score, or the status of an evaluator with no score."""
    score, status = (None, value) if isinstance(value, str) else (value, "completed")
    return {
        "score": score,
        "passed": score is not None and score >= 75,
        "threshold": 75,
        "weight": weight,
        "required": required,
        "evaluator": {"status": status},
    }


RESULTS = st.lists(
    st.builds(
        build_result,
        st.sampled_from([0, 25, 75, 100, 100, "error", "unavailable", "pending"]),
        st.sampled_from([0, 0.1, 0.2, 1, 3]),
        st.booleans(),
    ),
    max_size=4,
)
MINIMUMS = st.sampled_from([None, 0, 50, 75, 100])


def compute_exact_mean(results):
    scored = [(r["score"], Fraction(str(r["weight"]))) for r in results if r["score"] is not None]
    weight = sum(weight for _, weight in scored)
    return sum(score * weight for score, weight in scored) / weight if weight else None


def iter_completions(results):
    """Return every combination of scoring the unscored results as 0 or 100."""
    choices = [
        [r]
        if r["score"] is not None
        else [build_result(s, r["weight"], r["required"]) for s in (0, 100)]
        for r in results
    ]
    return product(*choices)


@given(RESULTS)
def test_score_is_exact_weighted_mean_of_scored_results(results):
    mean = compute_exact_mean(results)
    assert compute_weighted_score(results) == (None if mean is None else float(round(mean, 9)))


@given(RESULTS, MINIMUMS)
def test_decided_status_is_independent_of_unscored_results(results, minimum):
    status = compute_answer_status(results, [], minimum)
    final_statuses = {
        compute_answer_status(completion, [], minimum) for completion in iter_completions(results)
    }
    assert (status == "failed") == (final_statuses == {"failed"})
    if status == "passed":
        assert final_statuses == {"passed"}
        assert all(result["passed"] for result in results if result["required"])
        assert not minimum or compute_exact_mean(results) >= minimum


@given(RESULTS)
def test_status_precedence(results):
    required = [result for result in results if result["required"]]
    states = {r["evaluator"]["status"] for r in required}
    applies = {
        "failed": any(r["score"] is not None and not r["passed"] for r in required),
        "unavailable": not required or states & {"error", "unavailable"},
        "pending": "pending" in states,
        "passed": True,
    }
    assert compute_answer_status(results, [], None) == next(filter(applies.get, applies))
