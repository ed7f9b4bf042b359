from runs.models import Run, new_key
from tests.support.runs import build_recorded_suite
from tests.support.web import AccessRule


def create_run_pair(run_suite):
    return {
        "base": run_suite(build_recorded_suite("yes")).key,
        "run": run_suite(build_recorded_suite("no")).key,
    }


def create_later_run_args(run_suite):
    return [create_run_pair(run_suite)["run"]]


def create_matrix_args(queue_suite):
    Run.objects.filter(pk=queue_suite(build_recorded_suite("yes")).pk).update(
        matrix=(key := new_key())
    )
    return [key]


def create_suite_args(queue_suite):
    return [queue_suite(build_recorded_suite("yes")).suite_id]


ROWS = [
    AccessRule("compare:pairwise", "editor", "post", data=create_run_pair, transaction=True),
    AccessRule("compare:matrix", "viewer", args=create_matrix_args, transaction=True),
    AccessRule("compare:pairwise_estimate", "editor", data=create_run_pair, transaction=True),
    AccessRule("compare:cancel_matrix", "editor", "post", create_matrix_args, transaction=True),
    AccessRule("compare:matrix_estimate", "editor", args=create_suite_args, transaction=True),
    AccessRule("compare:new_matrix", "editor", args=create_suite_args, transaction=True),
    AccessRule("compare:new_matrix", "editor", "post", create_suite_args, transaction=True),
    AccessRule("compare:runs", "viewer", data=create_run_pair, transaction=True),
    AccessRule("api:compare", "viewer", args=create_later_run_args, transaction=True),
]
