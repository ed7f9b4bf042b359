from tests.support.images import store_png
from tests.support.runs import build_recorded_suite
from tests.support.web import AccessRule


def create_case_args(run_suite):
    return [run_suite(build_recorded_suite("yes")).key, 1]


ROWS = [
    AccessRule("cases:detail", "viewer", args=create_case_args, transaction=True),
    AccessRule("cases:image", "viewer", args=store_png),
]
