import random

import pytest
from scipy import stats
from statsmodels.stats.multitest import multipletests

from engine.core.answers import Answer
from engine.statistics import PairedCounts, PairedDifferences, apply_holm_correction
from runs.comparisons.comparison import Comparison
from runs.comparisons.pairs import format_answer_text
from tests.support.review import override_score
from tests.support.runs import build_live_suite, build_recorded_suite

UNDECIDED = {"output": "yes", "assertions": [{"type": "nonesuch"}]}


@pytest.fixture
def compare_outputs(run_suite):
    def create_comparison(before, after):
        return Comparison(
            base=run_suite(build_recorded_suite(*before)),
            run=run_suite(build_recorded_suite(*after)),
        )

    return create_comparison


def test_cases_are_paired_by_id_and_excluded_cases_are_counted(compare_outputs):
    changed = {"output": "no", "expected": "new"}
    before = ["yes", "no", "yes", "yes", "yes", {"id": "gone", "output": "yes"}]
    after = ["no", "yes", changed, UNDECIDED, {}, {"id": "new", "output": "no"}]

    output = compare_outputs(before, after).to_json()

    assert output["set_aside"] == {"added": 1, "removed": 1, "changed": 1, "undecided": 1}
    assert (output["regressed_cases"], output["improved_cases"]) == (["c1", "c5"], ["c2"])
    assert (output["paired"], output["difference"], output["p_value"]) == (3, -1 / 3, 1)
    assert (output["score"]["paired"], output["score"]["difference"]) == (2, 0)


@pytest.mark.parametrize(
    ("before", "after", "headline"),
    [
        (["yes"] * 8, ["no"] * 6 + ["yes"] * 2, "Worse"),
        (["no"] * 8, ["yes"] * 8, "Better"),
        (["yes"] * 8, ["no"] + ["yes"] * 7, "Too few cases to tell"),
        (["yes"], ["yes"], "No change seen"),
        (["yes"], [UNDECIDED], "Nothing to compare"),
    ],
)
def test_sentence_starts_with_headline(compare_outputs, before, after, headline):
    comparison = compare_outputs(before, after)

    assert comparison.headline == headline
    assert comparison.sentence == f"{headline}: {comparison.explanation}"
    if headline == "Worse":
        assert comparison.explanation.startswith("6 of 8 cases regressed")


def test_cases_that_have_not_run_are_undecided_and_not_removed(run_suite, queue_suite):
    comparison = Comparison(
        base=run_suite(build_recorded_suite("yes")), run=queue_suite(build_recorded_suite("yes"))
    )

    assert comparison.excluded_counts == {"added": 0, "removed": 0, "changed": 0, "undecided": 1}
    assert comparison.to_json()["difference"] is None


def test_regressed_group_is_significant_and_sorted_first(compare_outputs):
    def build_cases(failing_language):
        return [
            {"output": "no" if lang == failing_language else "yes", "metadata": {"lang": lang}}
            for lang in ["de", "en", "fr"] * 10
        ]

    comparison = compare_outputs(build_cases(None), build_cases("fr"))

    rows = [
        (group["value"], group["difference"], group["significant"]) for group in comparison.groups
    ]
    assert rows == [("fr", -100, True), ("de", 0, False), ("en", 0, False)]
    assert comparison.assertions[0]["difference"] == pytest.approx(-100 / 3)


def test_config_differences_are_listed_and_unknown_cost_has_no_difference(run_suite, mock_provider):
    base = run_suite(
        build_live_suite(
            mock_provider.url, "yes", target={"model": "local/a", "prompt": "A {{input}}"}
        )
    )
    assertions = [{"type": "contains", "value": "y"}]
    run = run_suite(
        build_live_suite(
            mock_provider.url, "yes", target={"model": "local/b"}, assertions=assertions
        )
    )

    comparison = Comparison(base=base, run=run)

    assert [difference.what for difference in comparison.differences] == [
        "target",
        "prompt",
        "assertion contains",
    ]
    assert comparison.totals["total_cost_usd"]["difference"] is None


def test_score_differences_agree_with_scipy():
    rng, differences = random.Random(0), PairedDifferences()
    before, after = ([rng.uniform(20, 80) + offset for _ in range(30)] for offset in (0, 5))
    for base_score, run_score in zip(before, after, strict=True):
        differences.add_difference(run_score - base_score)

    reference = stats.ttest_rel(after, before)

    assert differences.p_value == pytest.approx(reference.pvalue)
    assert differences.interval == pytest.approx(reference.confidence_interval(), abs=1e-5)


def test_two_equal_differences_are_not_significant():
    assert PairedDifferences(2, 2, -200, 20_000).p_value == 0.5


@pytest.mark.parametrize("p_values", [[0.03], [0.04, 0.01, 0.03, 0.01], [0.9, 0, 0.6, 0.02, 1]])
def test_holm_correction_matches_statsmodels(p_values):
    assert apply_holm_correction([None, *p_values])[1:] == pytest.approx(
        multipletests(p_values, method="holm")[1]
    )


def test_required_case_count_gives_about_80_percent_power():
    rng, required_count = random.Random(0), PairedCounts(50, 6, 2).required_case_count
    trials = (rng.choices("ri-", [6, 2, 42], k=required_count) for _ in range(500))

    detected_count = sum(
        PairedCounts(required_count, sample.count("r"), sample.count("i")).is_worse
        for sample in trials
    )

    assert 0.7 < detected_count / 500 < 0.9


def test_compare_command_prints_text_or_json(evalworks, run_suite):
    run_suite(build_recorded_suite("yes", "yes"))
    other = run_suite(build_recorded_suite("no", "no", name="other"))
    run_suite(build_recorded_suite("no", "yes"))

    assert "suite: other → suite" in evalworks("compare", other.key, "latest").stdout
    assert "regressed  c1" in evalworks("compare", "previous", "latest").stdout
    output = evalworks.get_report("compare", "previous", "latest")
    assert (output["regressed"], output["improved"], output["difference"]) == (1, 0, -0.5)
    assert output["interval"][0] < -0.5 < output["interval"][1]


def test_review_invalidates_cached_comparison(compare_outputs, user_factory):
    before = compare_outputs(["yes"], ["yes"])
    override_score(user_factory("reviewer"), before.run, 0, "contains")
    before.run.refresh_from_db()

    assert (
        before.paired_counts.regressed,
        Comparison(base=before.base, run=before.run).paired_counts.regressed,
    ) == (0, 1)


def test_failed_conversation_text_includes_delivered_replies():
    broken = Answer(None, target_status="error", turns=[Answer("Hello")])

    assert format_answer_text(broken) == "Reply 1: Hello\n\n[broke off]"
    assert format_answer_text(Answer(None, target_status="error")) is None
