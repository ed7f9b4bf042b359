from tests.support.review import build_judged_suite, submit_rating
from tests.support.web import AccessRule


def create_audited_suite_args(run_suite, mock_provider, user_factory):
    run = run_suite(build_judged_suite(mock_provider, "a", review={"audit": 1}))
    submit_rating(user_factory("reviewer", "auditor"), run, 5, assertion="tone")
    return [run.suite_id]


ROWS = [
    AccessRule("calibration:list", "viewer"),
    AccessRule("calibration:detail", "viewer", "get", create_audited_suite_args, transaction=True),
    AccessRule("calibration:detail", "editor", "post", create_audited_suite_args, transaction=True),
]
