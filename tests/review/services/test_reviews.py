"""Tests of ratings and their effect on the case and the gate."""

from itertools import count

import jsonschema
import pytest
from django.core.exceptions import PermissionDenied

from engine.core.exceptions import ConflictError, InvalidInputError
from policies.services import create_policy_version
from review.models import Item, Review
from review.schemas import ReviewInput
from review.selectors import select_visible_reviews
from review.services.reviews import submit_answer_reviews
from runs.models import GradeRecord, Outcome
from tests.evals_project.cli.commands.test_run import REPORT_SCHEMA
from tests.support.review import (
    HUMAN_ASSERTION,
    JUDGE_ASSERTION,
    assert_run_consistent,
    build_human_suite,
    get_answer,
    get_result,
    has_code,
    list_open_items,
    override_score,
    submit_rating,
    withdraw_review,
)
from tests.support.runs import (
    build_live_suite,
    build_pass_rate_policy,
    build_recorded_suite,
    get_report,
)
from tests.support.servers import build_completion


def test_human_assertion_is_pending_and_blocks_gate(run_suite):
    run = run_suite(build_human_suite("a", "b"))

    result = get_result(run)
    assert (result["score"], result["passed"]) == (None, False)
    assert result["evaluator"]["status"] == "pending"
    assert (run.status, run.summary["statuses"]["pending"]) == ("unavailable", 2)
    assert run.summary["review"] is None
    assert list_open_items(run) == [(0, "brand", "human"), (1, "brand", "human")]


@pytest.mark.parametrize(
    ("rating", "score", "status"), [(1, 0, "failed"), (3, 50, "failed"), (4, 75, "passed")]
)
def test_a_rating_decides_the_case_and_the_gate(run_suite, ana, rating, score, status):
    run = run_suite(build_human_suite("a", labels=["stiff", "long"]))

    submit_rating(ana, run, rating, rationale=" Fine.\r\nReally. ", labels=["long"], correction="b")

    report = get_report(run)
    jsonschema.validate(report, REPORT_SCHEMA)
    assert (report["status"], report["cases"][0]["status"]) == (status, status)
    [result] = report["cases"][0]["samples"][0]["assertions"]
    [record] = result["review"]["by"]
    assert (result["score"], result["reason"]) == (score, "Fine.\nReally. (ana)")
    assert (record["reviewer"], record["labels"], record["correction"]) == ("ana", ["long"], "b")
    assert report["summary"]["review"]["ratings"] == 1
    assert report["summary"]["judge"] is None
    entry = run.gate_history.first()
    assert (entry.actor, entry.cause) == (ana, f'Case "c1": rated "brand" {rating} of 5')
    assert not list_open_items(run)
    assert_run_consistent(run)


def test_the_gate_is_recomputed_under_the_runs_own_policy(run_suite, ana):
    run = run_suite(build_human_suite("a", "b") | {"policy": build_pass_rate_policy(0.5)})
    create_policy_version(suite=run.suite, definition=build_pass_rate_policy(1))

    submit_rating(ana, run, 5)
    submit_rating(ana, run, 1, "c2")

    assert (run.status, run.gate["quality_policy"]["policy_version"]) == ("passed", 1)


def test_a_repeated_submission_is_one_review_and_a_changed_one_replaces_it(run_suite, ana):
    run = run_suite(build_human_suite("a"))

    assert submit_rating(ana, run, 5) == submit_rating(ana, run, 5)
    assert (run.revision, run.gate_history.count()) == (1, 2)

    submit_rating(ana, run, 2)

    assert run.status == "failed"
    assert [(r.rating, bool(r.withdrawn_at)) for r in Review.objects.all()] == [
        (5, True),
        (2, False),
    ]
    assert (GradeRecord.objects.count(), Outcome.objects.count()) == (3, 3)


def test_second_reviewer_cannot_rate_decided_item(run_suite, ana, sam):
    run = run_suite(build_human_suite("a"))
    submit_rating(ana, run, 5)

    with pytest.raises(ConflictError, check=has_code("already_decided", reviewers="ana")):
        submit_rating(sam, run, 1)


def test_withdrawal_makes_result_pending_again(run_suite, ana, sam, editor_user):
    run = run_suite(build_human_suite("a"))
    before, review = get_result(run), submit_rating(ana, run, 5)

    with pytest.raises(PermissionDenied):
        withdraw_review(sam, run, review)
    withdraw_review(editor_user, run, review)
    withdraw_review(editor_user, run, review)

    assert (get_result(run), run.status, len(list_open_items(run))) == (before, "unavailable", 1)
    assert run.gate_history.first().cause == 'Case "c1": withdrew ana\'s rating of "brand"'
    assert run.gate_history.count() == 3
    assert_run_consistent(run)


@pytest.mark.parametrize(
    ("overrides", "code", "params"),
    [
        *[({"rating": bad}, "out_of_range", {}) for bad in (0, 6, 4.5, True, "4", None)],
        ({"rationale": " \n"}, "required", {}),
        ({"rationale": "x" * 10_001}, "too_long", {"limit": 10_000}),
        ({"case": "c\0"}, "unknown_case", {}),
        ({"assertion": "brnd"}, "unknown_assertion", {}),
        ({"labels": ["new"]}, "unknown_label", {"label": "new"}),
        ({"sample": 2}, "out_of_range", {"maximum": 1}),
    ],
)
def test_invalid_submission_names_its_field_and_stores_nothing(
    run_suite, ana, overrides, code, params
):
    run = run_suite(build_human_suite("a"))
    [field] = overrides

    with pytest.raises(InvalidInputError, check=has_code(code, field, **params)) as error:
        submit_rating(ana, run, **{"rating": 4} | overrides)

    assert ('"brand"' in str(error.value)) == (field == "assertion")
    assert not Review.objects.exists()


def test_viewer_cannot_rate_and_invalid_characters_are_replaced(run_suite, user_factory, ana):
    run = run_suite(build_human_suite("a"))

    with pytest.raises(PermissionDenied):
        submit_rating(user_factory("viewer"), run, 5)

    assert submit_rating(ana, run, 5, rationale="a\0b\ud800").rationale == "a␀b\ufffd"


def test_one_invalid_entry_rolls_back_all_entries(run_suite, ana):
    run = run_suite(
        build_recorded_suite("a", assertions=[HUMAN_ASSERTION, HUMAN_ASSERTION | {"name": "other"}])
    )
    entries = [
        ReviewInput(assertion=name, rating=5, rationale="Ok.") for name in ("brand", "missing")
    ]

    with pytest.raises(InvalidInputError):
        submit_answer_reviews(user=ana, run=run, answer_id=get_answer(run).id, entries=entries)

    assert not Review.objects.exists()


def test_unavailable_result_is_queued_and_error_result_is_not(run_suite, mock_provider, ana):
    unknown = {"type": "vibes", "reviewers": "many", "criteria": 3}
    run = run_suite(build_recorded_suite("a", assertions=[JUDGE_ASSERTION, unknown]))
    assert list_open_items(run) == [(0, "tone", "unscored"), (0, "vibes", "unscored")]

    submit_rating(ana, run, 4, assertion="tone")
    submit_rating(ana, run, 5, assertion="vibes")

    assert run.status == "passed"
    assert get_result(run, "tone")["automatic"]["evaluator"]["status"] == "unavailable"
    assert (run.summary["judge"]["judge_scores"], run.summary["judge"]["unavailable_scores"]) == (
        1,
        1,
    )
    mock_provider.behaviour = {"judge": {"status": 500}}
    assert not list_open_items(
        run_suite(
            build_live_suite(
                mock_provider.url, "b", judge="local/judge", assertions=[JUDGE_ASSERTION]
            )
        )
    )


def test_an_unanswered_case_cannot_be_rated(run_suite, ana):
    run = run_suite(build_human_suite({}))

    assert not list_open_items(run)
    with pytest.raises(ConflictError, check=has_code("no_answer")):
        submit_rating(ana, run, 5)


def test_optional_rating_blocks_gate_only_with_minimum_score(run_suite, ana):
    assertions = [{"type": "contains", "value": "yes"}, HUMAN_ASSERTION | {"required": False}]
    run = run_suite(
        build_recorded_suite("yes", {"output": "yes", "minimum_score": 80}, assertions=assertions)
    )
    assert list(Item.objects.order_by("position").values_list("priority", flat=True)) == [2, 0]

    submit_rating(ana, run, 3, "c2")

    assert [case["status"] for case in get_report(run)["cases"]] == ["passed", "failed"]
    assert_run_consistent(run)


def test_each_sample_is_rated_and_the_case_reduces_them(run_suite, http_server, ana):
    numbers = count()

    async def serve_numbered_answer(request):
        return build_completion(f"answer {next(numbers)}")

    sampling = {"samples": 3, "reducer": "majority"}
    run = run_suite(
        build_live_suite(
            http_server(serve_numbered_answer), "q", assertions=[HUMAN_ASSERTION], sampling=sampling
        )
    )
    with pytest.raises(InvalidInputError, check=has_code("out_of_range", "sample", maximum=3)):
        submit_rating(ana, run, 5)

    statuses = []
    for sample, rating in ((3, 5), (1, 1), (2, 4)):
        submit_rating(ana, run, rating, sample=sample)
        statuses.append(Outcome.current.get().status)

    assert statuses == ["pending", "pending", "passed"]
    assert_run_consistent(run)


class TestSeveralReviewers:
    @pytest.fixture
    def run(self, run_suite):
        return run_suite(build_human_suite("a", reviewers=2))

    def list_visible_ratings(self, user, run):
        reviews = select_visible_reviews(user).filter(item__run=run)
        return [(review.reviewer.username, review.rating) for review in reviews]

    def test_incomplete_ratings_are_visible_only_to_their_author(self, run, ana, sam, editor_user):
        before = get_report(run)

        submit_rating(ana, run, 2)

        assert get_report(run) == before
        assert run.gate_history.count() == 1
        assert self.list_visible_ratings(ana, run) == [("ana", 2)]
        assert (
            self.list_visible_ratings(sam, run) == self.list_visible_ratings(editor_user, run) == []
        )

    def test_one_user_cannot_supply_both_ratings(self, run, ana, editor_user):
        submit_rating(ana, run, 5)
        submit_rating(ana, run, 4)

        assert run.status == "unavailable"
        with pytest.raises(ConflictError, check=has_code("no_score")):
            override_score(editor_user, run, 100, "brand")

    def test_agreeing_ratings_give_their_mean(self, run, ana, sam, user_factory):
        submit_rating(ana, run, 4)
        submit_rating(sam, run, 5)

        assert (run.status, get_result(run)["score"]) == ("passed", 87.5)
        assert self.list_visible_ratings(user_factory("viewer"), run) == [("ana", 4), ("sam", 5)]
        assert "of 5" not in run.gate_history.first().cause
        with pytest.raises(PermissionDenied):
            override_score(ana, run, 0, "brand")

    def test_a_split_waits_for_an_editor(self, run, ana, sam, editor_user, user_factory):
        first, _ = submit_rating(ana, run, 2), submit_rating(sam, run, 5)

        assert (run.status, get_result(run)["score"]) == ("unavailable", None)
        assert self.list_visible_ratings(editor_user, run) == [("ana", 2), ("sam", 5)]
        for attempt in (
            lambda: submit_rating(ana, run, 5),
            lambda: withdraw_review(ana, run, first),
            lambda: submit_rating(user_factory("reviewer", "third"), run, 5),
        ):
            with pytest.raises(ConflictError, check=has_code("ratings_split")):
                attempt()

        settlement = submit_rating(editor_user, run, 4, settle=True)

        assert (settlement.kind, run.status, get_result(run)["score"]) == (
            "settlement",
            "passed",
            75,
        )
        assert submit_rating(editor_user, run, 4, settle=True) == settlement
        assert [record["reviewer"] for record in get_result(run)["review"]["by"]] == [
            "ana",
            "sam",
            "lead",
        ]
        withdraw_review(editor_user, run, settlement)
        assert (run.status, Item.objects.get().has_disagreement) == ("unavailable", True)
