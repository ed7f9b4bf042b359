import json
import random
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.urls import reverse
from scipy.stats import spearmanr
from statsmodels.stats.inter_rater import cohens_kappa, to_table

from benchmarks.calibration import measure_coverage
from engine.core.exceptions import InvalidInputError
from engine.core.usage import FIXED_POINT_SCALE
from engine.statistics import ConfusionMatrix, compute_agreement, compute_corrected_pass_rate
from policies.formatting import build_rule_lines
from review.calibration.audits import compute_run_pass_rates, load_calibrations
from review.calibration.files import compute_file_agreement
from review.calibration.reevaluation import run_reevaluation
from review.models import Item
from tests.support.browser import assert_accessible
from tests.support.review import JUDGE_ASSERTION, build_judged_suite, override_score, submit_rating
from tests.support.runs import build_policy
from tests.support.servers import build_completion

AUDIT_ALL = {"audit": 1}


def compute_ordinal_alpha(units):
    """Compute Krippendorff's ordinal alpha from its pairwise definition."""
    values = [value for unit in units for value in unit]

    def compute_distance(a, b):
        between = sum(min(a, b) <= value <= max(a, b) for value in values)
        return (between - (values.count(a) + values.count(b)) / 2) ** 2

    observed = sum(
        compute_distance(a, b) / (len(unit) - 1) for unit in units for a, b in permutations(unit, 2)
    )
    return 1 - observed * (len(values) - 1) / sum(
        compute_distance(a, b) for a, b in permutations(values, 2)
    )


def test_agreement_metrics_match_reference_implementations():
    rng = random.Random(0)
    human = [[rng.randint(n % 3 + 1, 5) for _ in range(3)] for n in range(30)]
    judge = [rng.uniform(1, ratings[0]) for ratings in human]

    metrics = compute_agreement(human, judge)

    pairs = [
        (sorted(ratings)[1] - 1, round(judge_rating) - 1)
        for ratings, judge_rating in zip(human, judge, strict=True)
    ]
    assert metrics.kappa == pytest.approx(cohens_kappa(to_table(pairs, 5)[0], wt="quadratic").kappa)
    assert metrics.spearman == pytest.approx(spearmanr(list(map(sum, human)), judge).statistic)
    assert metrics.bias == pytest.approx(sum(judge) / 30 - sum(map(sum, human)) / 90)
    assert metrics.human_alpha == pytest.approx(compute_ordinal_alpha(human))


def test_constant_ratings_have_undefined_agreement():
    metrics = compute_agreement([[5], [5]], [5, 5])

    assert (metrics.spearman, metrics.kappa, metrics.human_alpha, metrics.bias) == (
        None,
        None,
        None,
        0,
    )


def test_corrected_interval_covers_true_rate_of_biased_judge():
    rng = random.Random(0)
    truths = [rng.random() < 0.6 for _ in range(600)]
    rows = [(truth, rng.random() < (0.95 if truth else 0.5)) for truth in truths]

    corrected, raw, _ = measure_coverage(rows, cases=300, audits=40, draws=400)

    assert corrected >= 0.93 > 0.1 > raw


@pytest.mark.parametrize("audits", [ConfusionMatrix(10, 3, 3, 3), ConfusionMatrix(30, 10, 0, 0)])
def test_too_few_audits_give_no_corrected_rate(audits):
    assert compute_corrected_pass_rate(0.5, 1000, audits) is None


@pytest.fixture
def audited_run(run_suite, mock_provider, ana):
    """Return a run in which the judge passes all 24 answers and a reviewer fails the first 6."""
    run = run_suite(build_judged_suite(mock_provider, *map(str, range(24)), review=AUDIT_ALL))
    for number in range(1, 25):
        submit_rating(ana, run, 1 if number <= 6 else 5, case=f"c{number}", assertion="tone")
    return run


def test_agreement_by_chance_is_exactly_zero(run_suite, mock_provider, ana):
    run = run_suite(build_judged_suite(mock_provider, *"abcdefg", review=AUDIT_ALL))
    for number in range(1, 8):
        submit_rating(ana, run, 1 if number == 1 else 5, case=f"c{number}", assertion="tone")

    assert get_single_calibration(run).agreement.kappa == 0


def get_single_calibration(run):
    [calibration] = load_calibrations(suite=run.suite).values()
    return calibration


def test_audits_give_confusion_matrix_and_corrected_rate(audited_run):
    calibration = get_single_calibration(audited_run)

    assert calibration.confusion == ConfusionMatrix(18, 6, 0, 0)
    assert (calibration.false_pass.ratio, calibration.false_fail.ratio) == (1, 0)
    assert (calibration.agreement.bias, len(calibration.largest_disagreements)) == (1, 6)
    [rates] = compute_run_pass_rates(
        suite=audited_run.suite, judge_key=calibration.audits[0].judge_key
    )
    assert (rates.judge_rate, rates.corrected) == (1, 0.75)
    assert rates.interval[0] < 0.75 < rates.interval[1] < 1


def test_each_run_is_corrected_by_its_propagated_audits(audited_run, run_suite, mock_provider):
    [judge_key] = load_calibrations(suite=audited_run.suite)
    later = run_suite(build_judged_suite(mock_provider, *map(str, range(20)), review=AUDIT_ALL))
    run_suite(
        build_judged_suite(
            mock_provider, *map(str, range(24)), review=AUDIT_ALL, judge="local/other"
        )
    )

    rates = compute_run_pass_rates(suite=audited_run.suite, judge_key=judge_key)

    assert [(rate.run, rate.audits) for rate in rates] == [(later, 20), (audited_run, 24)]


def test_propagated_rating_is_paired_with_the_latest_judge_score(run_suite, http_server, ana):
    judge_rating = 5

    async def judge_answer(request):
        return build_completion(json.dumps({"tone": {"reason": "So.", "rating": judge_rating}}))

    provider = SimpleNamespace(providers={"local": {"base_url": http_server(judge_answer)}})
    suite = build_judged_suite(provider, "a", review=AUDIT_ALL)
    first_run = run_suite(suite)
    submit_rating(ana, first_run, 5, assertion="tone")
    judge_rating = 1
    run_suite(suite)

    [calibration] = load_calibrations(suite=first_run.suite).values()

    assert [(audit.human_rating, audit.judge_rating) for audit in calibration.audits] == [(5, 1)]


def test_override_outside_audit_is_excluded_from_calibration(run_suite, mock_provider, ana):
    run = run_suite(build_judged_suite(mock_provider, "a"))

    override_score(ana, run, 0)

    assert load_calibrations(suite=run.suite) == {}


def test_override_of_audited_answer_counts_as_judge_error(run_suite, mock_provider, ana):
    run = run_suite(build_judged_suite(mock_provider, "a", "b", review=AUDIT_ALL))

    override_score(ana, run, 0)
    submit_rating(ana, run, 5, case="c2", assertion="tone")

    [calibration] = load_calibrations(suite=run.suite).values()
    assert calibration.confusion == ConfusionMatrix(both_pass=1, false_pass=1)


def test_independent_ratings_of_identical_answers_each_count(run_suite, mock_provider, ana, sam):
    suite = build_judged_suite(
        mock_provider, *[{"input": "q", "output": "a"}] * 3, review=AUDIT_ALL
    )
    run = run_suite(suite)

    submit_rating(ana, run, 1, "c1", "tone")
    submit_rating(sam, run, 5, "c3", "tone")
    assert get_single_calibration(run).confusion == ConfusionMatrix(both_pass=1, false_pass=1)

    run_suite(suite)
    assert get_single_calibration(run).confusion == ConfusionMatrix(both_pass=1, false_pass=1)


@pytest.fixture
def split_run(run_suite, mock_provider, ana, sam):
    """Return a run in which the judge rates both answers 5 and reviewers disagree on each."""
    run = run_suite(
        build_judged_suite(
            mock_provider,
            "a",
            "b",
            assertions=[JUDGE_ASSERTION | {"reviewers": 2}],
            review=AUDIT_ALL,
        )
    )
    for user, case, rating in ((ana, "c1", 1), (sam, "c1", 5), (ana, "c2", 5), (sam, "c2", 3)):
        submit_rating(user, run, rating, case, "tone", "Outvoted rationale")
    return run


def test_settlement_is_the_human_rating_of_a_split(split_run, as_editor):
    for item, rating in zip(Item.objects.order_by("position"), (5, 1), strict=True):
        fields = {"choice": rating, "rationale": f"Settled at {rating}", "settles": True}
        data = {f"item-{item.pk}-{name}": value for name, value in fields.items()}
        as_editor.post(reverse("review:item", args=[item.pk]), data | {"item": item.pk})

    page = as_editor.get(reverse("calibration:detail", args=[split_run.suite_id]))

    worst = [(row["key"], row["audit"].human_rating) for row in page.context["disagreements"]]
    assert worst == [("c2", 1)]
    assert ("Settled at 1" in page.text, "Outvoted rationale" in page.text) == (True, False)
    assert page.context["reevaluation_count"] == 2
    assert page.context["reevaluation_cost"] == pytest.approx(
        split_run.cost_picousd / FIXED_POINT_SCALE
    )


def test_split_ratings_count_before_they_are_decided_and_after_an_override(
    split_run, editor_user, as_editor
):
    undecided = get_single_calibration(split_run)
    assert (undecided.agreement.rows, undecided.agreement.bias, undecided.confusion.total) == (
        2,
        1.5,
        0,
    )
    assert (
        as_editor.get(reverse("calibration:detail", args=[split_run.suite_id])).status_code == 200
    )

    override_score(editor_user, split_run, 0)

    assert get_single_calibration(split_run).confusion == ConfusionMatrix(false_pass=1)


def test_the_rule_counts_only_audits_of_the_same_judge_and_criteria(
    audited_run, run_suite, mock_provider
):
    def evaluate_rule(minimum, criteria=JUDGE_ASSERTION["criteria"]):
        rule = {
            "type": "judge_calibration",
            "name": "tone",
            "measure": "agreement",
            "minimum": minimum,
        }
        rules, assertions = (
            build_policy(rule) | {"schema_version": 2},
            [JUDGE_ASSERTION | {"criteria": criteria}],
        )
        run = run_suite(
            build_judged_suite(mock_provider, "new", assertions=assertions, policy=rules),
            update_policy=True,
        )
        [result] = run.gate["quality_policy"]["rules"]
        return result["status"], build_rule_lines(run.gate)[0].actual

    assert evaluate_rule(0.75) == ("passed", "75%")
    assert evaluate_rule(0.8) == ("unavailable", "75%")
    assert evaluate_rule(0, "Something else.") == ("unavailable", "not measured")


def test_reevaluation_scores_audited_answers_with_another_judge(audited_run, mock_provider):
    mock_provider.behaviour = {"harsh": {"pick": "low"}, "down": {"status": 400}}

    reevaluation = run_reevaluation(
        calibration=get_single_calibration(audited_run), criteria="Be strict.", judge="local/harsh"
    )
    failed_reevaluation = run_reevaluation(
        calibration=get_single_calibration(audited_run), judge="local/down"
    )

    assert (
        reevaluation.before.confusion.agreement_rate,
        reevaluation.after.confusion.agreement_rate,
    ) == (0.75, 0.25)
    assert (
        failed_reevaluation.after.confusion.agreement_rate,
        failed_reevaluation.unscored.total(),
    ) == (None, 24)
    assert get_single_calibration(audited_run).confusion == ConfusionMatrix(18, 6, 0, 0)


def test_calibration_pages_are_accessible_in_browser(audited_run, page_as, live_server):
    page = page_as("editor")
    page.goto(live_server.url + reverse("calibration:list"))
    assert_accessible(page)

    page.get_by_role("link", name="tone").click()
    page.get_by_role("button", name="Judge them again").click()

    page.get_by_role("rowheader", name="After").wait_for()
    assert_accessible(page)


def test_calibrate_reads_file_and_locates_invalid_row(evalworks, tmp_path):
    rows = [{"human": [1, 2], "judge": 1}, {"human": [5, 4, None], "judge": 4.5}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "b.jsonl").write_text('{"human": [1], "judge": 1}\n{"human": [9], "judge": 1}')

    output = evalworks.get_report("calibrate", "a.jsonl")

    assert (output["rows"], output["spearman"], output["bias"]) == (2, pytest.approx(1), -0.25)
    with pytest.raises(InvalidInputError) as error:
        compute_file_agreement(tmp_path / "b.jsonl")
    [problem] = error.value.problems
    assert (Path(problem.file).name, problem.line, problem.path) == ("b.jsonl", 2, ("human", 0))
