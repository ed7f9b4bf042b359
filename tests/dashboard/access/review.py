from review.models import Item
from review.services.batches import create_batch
from tests.support.review import build_human_suite, get_answer, override_score
from tests.support.runs import build_recorded_suite
from tests.support.web import AccessRule


def create_item_args(run_suite):
    run_suite(build_human_suite("a"))
    return [Item.objects.get().pk]


def build_rating_data():
    pk = Item.objects.get().pk
    return {"item": pk, f"item-{pk}-choice": 5, f"item-{pk}-rationale": "Fine."}


def create_answer_args(run_suite):
    return [get_answer(run_suite(build_recorded_suite("yes"))).id]


def create_batch_args(run_suite, user_factory):
    lead = user_factory("editor", "lead")
    return [
        create_batch(
            user=lead, run=run_suite(build_human_suite("a")), name="B", size=1, reviewers=[lead]
        ).pk
    ]


def create_own_review_args(run_suite, user, user_factory):
    author = user if user and user.role != "viewer" else user_factory("reviewer", "author")
    return [override_score(author, run_suite(build_recorded_suite("yes")), 0, "contains").pk]


def build_row(*arguments):
    return AccessRule(*arguments, transaction=True)


ROWS = [
    AccessRule("review:queue", "viewer"),
    AccessRule("review:start", "reviewer", "post"),
    AccessRule("review:undo", "reviewer", "post"),
    build_row("review:item", "reviewer", "get", create_item_args),
    build_row("review:item", "reviewer", "post", create_item_args, build_rating_data),
    build_row("review:skip", "reviewer", "post", create_item_args),
    build_row("review:renew_lock", "reviewer", "post", create_item_args),
    AccessRule("review:batches", "viewer"),
    AccessRule("review:new_batch", "editor"),
    AccessRule("review:new_batch", "editor", "post"),
    build_row("review:batch", "viewer", "get", create_batch_args),
    build_row("review:reassign_batch", "editor", "get", create_batch_args),
    build_row("review:reassign_batch", "editor", "post", create_batch_args),
    build_row(
        "review:reveal",
        "reviewer",
        "post",
        lambda queue_suite: [queue_suite(build_human_suite("a")).suite_id],
    ),
    build_row("review:close_batch", "editor", "post", create_batch_args),
    build_row("review:download_batch", "viewer", "get", create_batch_args),
    build_row("review:override", "reviewer", "post", create_answer_args),
    build_row("review:regression", "editor", "post", create_answer_args),
    build_row("review:regression_row", "viewer", "get", create_answer_args),
    build_row("review:withdraw", "reviewer", "post", create_own_review_args),
]
