from tests.support.runs import build_recorded_suite
from tests.support.web import AccessRule


def create_run_args(queue_suite):
    return [queue_suite(build_recorded_suite("yes")).key]


def create_suite_data(queue_suite):
    return {"suite": queue_suite(build_recorded_suite("yes")).suite_id}


def build_run_row(name, minimum_role, method="get", data=None):
    return AccessRule(f"runs:{name}", minimum_role, method, create_run_args, data, transaction=True)


ROWS = [
    AccessRule("runs:list", "viewer"),
    AccessRule("runs:new", "editor"),
    AccessRule("runs:new", "editor", "post", data={"limit": 0}),
    AccessRule("runs:estimate", "editor", data=create_suite_data, transaction=True),
    AccessRule("runs:delete_old", "admin"),
    AccessRule("runs:delete_old", "admin", "post", data={"before": "2020-01-01"}),
    build_run_row("detail", "viewer"),
    build_run_row("assertions", "viewer"),
    build_run_row("metadata", "viewer"),
    build_run_row("history", "viewer"),
    build_run_row("setup", "viewer"),
    build_run_row("export", "viewer"),
    build_run_row("cancel", "editor", "post"),
    build_run_row("resume", "editor", "post"),
    build_run_row("retry", "editor", "post", {"errors": 1}),
    build_run_row("regrade", "editor", "post"),
    build_run_row("resume", "editor"),
    build_run_row("retry", "editor"),
    build_run_row("regrade", "editor"),
    build_run_row("regrade_estimate", "editor"),
    build_run_row("pin", "editor", "post"),
    build_run_row("unpin", "editor", "post"),
    build_run_row("delete", "admin", "post"),
]
