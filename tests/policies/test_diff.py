import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.diff import compare_policies


def build_rate_rule(minimum, id="rate"):
    return {"id": id, "type": "overall_pass_rate", "minimum": minimum}


def build_cost_rule(maximum, id="cost"):
    return {"id": id, "type": "total_cost_usd", "maximum": maximum}


def build_group_rule(value, minimum=1, id="group"):
    return {"id": id, "type": "metadata_pass_rate", "metadata": {"tier": value}, "minimum": minimum}


def compare_rules(old, new, version=1):
    old, new = (rules and {"schema_version": version, "rules": rules} for rules in (old, new))
    return compare_policies(old=old, new=new)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (
            [build_rate_rule(1), build_cost_rule(1)],
            [build_cost_rule(1.0), build_rate_rule(1.0)],
            [],
        ),
        ([build_rate_rule(0.9)], [build_rate_rule(0)], ["loosened rate"]),
        ([build_rate_rule(0.9)], [build_rate_rule(1)], ["tightened rate"]),
        (
            [build_cost_rule(0), build_rate_rule(0.5)],
            [build_cost_rule(1), build_rate_rule(0.6)],
            ["loosened cost", "tightened rate"],
        ),
        ([build_cost_rule(1)], [build_cost_rule(0)], ["tightened cost"]),
        ([build_rate_rule(1)], [build_rate_rule(1, "new")], ["renamed new"]),
        ([build_rate_rule(1)], [build_rate_rule(0.5, "new")], ["loosened new"]),
        (
            [build_rate_rule(1), build_cost_rule(1)],
            [build_rate_rule(1), build_group_rule("a")],
            ["removed cost", "added group"],
        ),
        ([build_group_rule("a")], [build_group_rule("b")], ["retargeted group"]),
        ([build_group_rule("a", id="x")], [build_cost_rule(1, "x")], ["retargeted x"]),
        (None, [build_rate_rule(0.95)], ["loosened rate"]),
        (None, [build_rate_rule(1)], []),
    ],
)
def test_changes_are_classified(old, new, expected):
    assert [f"{change.kind} {change.rule_id}" for change in compare_rules(old, new)] == expected


def test_change_description_includes_both_bounds():
    [change] = compare_rules([build_rate_rule(0.95)], [build_rate_rule(0.9)])

    assert (change.is_weakening, change.description) == (
        True,
        "Pass rate: from at least 95% to at least 90%.",
    )


def test_rule_that_removes_guards_is_weakening():
    weakening = [
        change.rule_id
        for change in compare_rules([build_cost_rule(1)], [build_cost_rule(1), build_rate_rule(0)])
        if change.is_weakening
    ]

    assert weakening == ["timed_out_cases", "target_error_cases"]


def test_raising_guard_maximum_is_loosening():
    lenient = {"id": "safety", "type": "safety_findings", "maximum": 3}

    assert [
        change.kind
        for change in compare_rules([build_rate_rule(1)], [build_rate_rule(1), lenient], 2)
    ] == ["loosened"]


def test_schema_version_upgrade_changes_no_rule():
    old = {"schema_version": 1, "rules": [build_rate_rule(1), build_group_rule("a")]}

    assert compare_policies(old=old, new=old | {"schema_version": 2}) == []


@pytest.mark.parametrize(
    ("old", "new", "kind", "expected_text"),
    [
        ({"max_regressed": 1}, {"max_regressed": 9}, "loosened", "at most 9 cases"),
        ({"margin": 0.05}, {"margin": 0.01}, "tightened", "no more than"),
        ({"max_unpaired": 0}, {"max_unpaired": 50}, "loosened", "max_unpaired from 0 to 50"),
        ({}, {"max_unpaired": 50}, "retargeted", "max_unpaired from unset to 50"),
    ],
)
def test_optional_bounds_are_compared(old, new, kind, expected_text):
    rule = {"id": "same", "type": "no_regression"}

    [change] = compare_rules([rule | old], [rule | new], 2)

    assert change.kind == kind
    assert expected_text in change.description


GROUPS = st.lists(
    st.builds(
        build_group_rule,
        st.sampled_from("ab"),
        st.sampled_from([0, 0.5, 1]),
        st.sampled_from("wxyz"),
    ),
    min_size=1,
    unique_by=lambda rule: rule["id"],
)


@given(GROUPS, GROUPS)
def test_permuting_ids_does_not_hide_weaker_bound(old, new):
    def get_strictest_minimum(rules, tier):
        return max(
            (rule["minimum"] for rule in rules if rule["metadata"]["tier"] == tier), default=-1
        )

    if any(get_strictest_minimum(new, tier) < get_strictest_minimum(old, tier) for tier in "ab"):
        assert any(change.is_weakening for change in compare_rules(old, new))
