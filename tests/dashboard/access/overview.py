from policies.text import format_policy
from policies.validators import STARTER_POLICY
from suites.models import CaseSet, Suite
from tests.support.web import AccessRule

DRAFT = {"definition": format_policy(STARTER_POLICY), "based_on": 0}


def create_suite_args():
    return [Suite.objects.create(name="suite", case_set=CaseSet.objects.create()).pk]


ROWS = [
    AccessRule("home", "viewer"),
    AccessRule("all_suites", "viewer"),
    AccessRule("poll_runs", "viewer"),
    AccessRule("suite", "viewer", args=create_suite_args),
    AccessRule("policies:manage", "viewer", args=create_suite_args),
    AccessRule(
        "policies:manage", "viewer", "post", create_suite_args, DRAFT | {"insert": "total_cost_usd"}
    ),
    AccessRule("policies:manage", "editor", "post", create_suite_args, DRAFT),
    AccessRule("policies:check", "viewer", "post", create_suite_args, DRAFT),
]
