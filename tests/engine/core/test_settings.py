"""Reduction of sample statuses to a case status."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.exceptions import InvalidInputError
from engine.core.settings import Sampling
from engine.core.spec import validate_model


@pytest.mark.parametrize(
    ("sampling", "required_count"),
    [
        ({"samples": 4}, 4),
        ({"samples": 4, "reducer": "any"}, 1),
        ({"samples": 4, "reducer": "majority"}, 3),
        ({"samples": 5, "reducer": "majority"}, 3),
        ({"samples": 20, "reducer": "minimum_pass_rate", "minimum_pass_rate": 0.95}, 19),
        ({"samples": 20, "reducer": "minimum_pass_rate", "minimum_pass_rate": 0.55}, 11),
    ],
)
def test_reducers_are_exact_at_the_bound(sampling, required_count):
    sampling = Sampling(**sampling)
    for passed, status in ((required_count, "passed"), (required_count - 1, "failed")):
        statuses = ["passed"] * passed + ["failed"] * (sampling.samples - passed)
        assert sampling.reduce_statuses(statuses) == status


@pytest.mark.parametrize(
    ("sampling", "code"),
    [
        ({"samples": 0}, "greater_than_equal"),
        ({"samples": 21}, "less_than_equal"),
        ({"reducer": "minimum_pass_rate"}, "required_together"),
        ({"minimum_pass_rate": 0.5}, "required_together"),
        ({"reducer": "minimum_pass_rate", "minimum_pass_rate": 0}, "zero_pass_rate"),
    ],
)
def test_invalid_sampling_is_rejected(sampling, code):
    with pytest.raises(InvalidInputError) as caught:
        validate_model(Sampling, sampling)
    assert caught.value.code == code


UNDECIDED = ("unavailable", "pending")


@given(
    st.lists(
        st.sampled_from(["passed", "failed", "timed_out", "error", *UNDECIDED]),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from(["all", "any", "majority"]),
)
def test_reduced_status_matches_best_and_worst_case(statuses, reducer):
    is_satisfied = {"all": all, "any": any, "majority": lambda votes: 2 * sum(votes) > len(votes)}[
        reducer
    ]
    status = Sampling(samples=len(statuses), reducer=reducer).reduce_statuses(statuses)
    at_worst = is_satisfied([sample == "passed" for sample in statuses])
    at_best = is_satisfied([sample in ("passed", *UNDECIDED) for sample in statuses])
    assert status in statuses
    assert (status == "passed") == at_worst
    assert (status in UNDECIDED) == (at_best and not at_worst)
