"""With a failed rule and missing evidence, every page shows the gate status as failed."""

import re
from uuid import uuid4

import pytest
from django.urls import reverse

from policies.text import format_policy
from runs.gates.selectors import list_suite_statuses
from runs.models import Run
from tests.support.runs import build_pass_rate_policy, build_recorded_suite

ASSERTIONS = [{"type": "contains", "value": "yes"}, {"type": "human", "criteria": "On brand"}]


@pytest.fixture
def failed_run(run_suite):
    run = run_suite(
        build_recorded_suite("yes", "no", assertions=ASSERTIONS, policy=build_pass_rate_policy(1))
    )
    assert run.status == "unavailable"
    return run


def get_row_statuses(response):
    table_body = response.text.partition("<tbody>")[2].partition("</tbody>")[0]
    return re.findall(r'data-status="(\w+)"', table_body)


def test_run_list_filter_and_matrix_show_failed(failed_run, run_suite, api_as, as_viewer):
    # Its gate contains the text "failed", but no failed rule.
    rule = {"id": "failed", "type": "overall_pass_rate", "minimum": 1}
    policy = {"schema_version": 1, "rules": [rule]}
    undecided = run_suite(
        build_recorded_suite("yes", name="other", assertions=ASSERTIONS, policy=policy)
    )
    matrix = str(uuid4())
    Run.objects.filter(pk=failed_run.pk).update(matrix=matrix)

    for status, run in (("failed", failed_run), ("unavailable", undecided)):
        response = as_viewer.get(reverse("runs:list"), {"status": status})
        assert (list(response.context["page"]), get_row_statuses(response)) == ([run], [status])
    assert get_row_statuses(as_viewer.get(reverse("compare:matrix", args=[matrix])))[0] == "failed"
    assert list_suite_statuses(suites=[failed_run.suite])[0].branches[0].trend[0].status == "failed"
    api_runs = api_as("viewer").get("/api/v1/runs/?status=unavailable").json()["results"]
    assert [run["status"] for run in api_runs] == ["unavailable", "unavailable"]


@pytest.mark.parametrize(("minimum", "expected"), [(0.9, "failed"), (0.1, "unavailable")])
def test_the_backtest_compares_headline_statuses(failed_run, as_editor, minimum, expected):
    check_url = reverse("policies:check", args=[failed_run.suite_id])

    response = as_editor.post(
        check_url, {"definition": format_policy(build_pass_rate_policy(minimum))}
    )

    assert get_row_statuses(response) == ["failed", expected]
    assert len(response.context["draft"]["changed"]) == (expected != "failed")
