import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import reverse, set_script_prefix
from django.utils import timezone

from policies.services import create_policy_version
from policies.text import append_example_rule
from policies.validators import get_rule_types, parse_policy
from runs.models import Run
from tests.support.history import copy_run, create_empty_suite
from tests.support.runs import build_pass_rate_policy, build_policy, build_recorded_suite
from tests.support.web import extract_text

HUMAN_ASSERTIONS = [{"type": "human", "name": "brand", "criteria": "Sounds like us"}]


def build_overview_url(suite):
    return reverse("suite", args=[suite.pk])


def get_chart(response, title):
    return next(chart for chart in response.context["charts"] if chart.title == title)


def get_chart_values(response, title):
    return [point.data.value for point in get_chart(response, title).plot.points]


def test_empty_home_shows_next_steps_by_role(as_editor, as_viewer):
    assert reverse("suites:new") in as_editor.get("/").text
    assert "evalworks init evalworks run suite.yaml" in extract_text(as_editor.get("/"))
    assert "Ask an editor" in extract_text(as_viewer.get("/"))


def test_home_shows_gate_per_branch_and_pending_work(run_suite, as_viewer):
    passed_run = run_suite(build_recorded_suite("yes", policy=build_pass_rate_policy(1)))
    Run.objects.update(branch="main")
    pending_run = run_suite(build_recorded_suite("a", "b", assertions=HUMAN_ASSERTIONS))
    copy_run(passed_run, state="running")
    create_policy_version(suite=passed_run.suite, definition=build_pass_rate_policy(0.5))

    response = as_viewer.get("/")

    for expected_text in ("Passed main", "Unavailable", "Policy v2", "under v1, not v2"):
        assert expected_text in extract_text(response)
    assert "1 run in progress 2 items to review" in extract_text(response)
    assert "not measured 0 of 2, 2 undecided" in extract_text(response)
    assert f'"{reverse("review:queue")}?suite={pending_run.suite_id}"' in response.text


def test_archived_suites_are_listed_separately_and_searchable(as_viewer):
    old, new = create_empty_suite("old", archived_at=timezone.now()), create_empty_suite("new")

    context = as_viewer.get("/").context

    assert (list(context["page"]), list(context["archived_suites"])) == ([new], [old])
    assert not as_viewer.get("/?q=OLD").context["rows"]
    assert "No active suite" in extract_text(as_viewer.get("/?q=none&page=x"))


def test_poll_triggers_reload_when_run_ends(queue_suite, as_viewer):
    run = queue_suite(build_recorded_suite("yes"))
    [url] = re.findall(r'hx-get="([^"&]+)', as_viewer.get("/").text)

    assert as_viewer.get(url).status_code == 204
    Run.objects.filter(pk=run.pk).update(state="completed")
    assert as_viewer.get(url)["HX-Refresh"] == "true"


def test_query_count_is_independent_of_suite_and_run_count(run_suite, as_viewer):
    def add_run(name, number):
        case = {"output": "yes" * number, "metadata": {"tier": "gold"}}
        rules = build_policy(
            {"type": "metadata_pass_rate", "metadata": {"tier": "gold"}, "minimum": 1}
        )
        policy_fields = {"policy": rules} if number == 1 else {}
        return copy_run(
            run_suite(build_recorded_suite(case, name=name, **policy_fields)), branch=f"b{number}"
        )

    def publish_policy(minimum):
        [rule] = suite.policies.last().definition["rules"]
        create_policy_version(suite=suite, definition=build_policy(rule | {"minimum": minimum}))

    def iter_query_counts():
        for url in ("/", build_overview_url(suite), reverse("policies:manage", args=[suite.pk])):
            with CaptureQueriesContext(connection) as queries:
                as_viewer.get(url)
            # Plans are loaded only for the latest release run and for recomputed gates.
            assert sum('"runs_run"."plan"' in query["sql"] for query in queries) <= 2
            yield len(queries)

    suite = add_run("first", 1).suite
    publish_policy(0.1)
    before = list(iter_query_counts())
    for number in (2, 3):
        copy_run(add_run("first", number), state="running")
        publish_policy(number / 10)
        add_run(f"other {number}", number)

    assert list(iter_query_counts()) == before
    assert max(before) <= 18


def test_overview_shows_gate_of_latest_full_run(run_suite, as_viewer):
    run = run_suite(build_recorded_suite("yes", "no", policy=build_pass_rate_policy(0.9)))
    Run.objects.filter(pk=run_suite(build_recorded_suite("yes")).pk).update(partial=True)

    response = as_viewer.get(build_overview_url(run.suite))

    assert f"Latest release run {run.short_key}" in extract_text(response)
    assert "Needs work Gate failed" in extract_text(response)
    assert f"{reverse('runs:detail', args=[run.key])}?status=not_passed" in response.text
    assert get_chart_values(response, "Pass rate") == [0.5]


def test_overview_shows_gate_under_newer_policy(run_suite, as_viewer):
    suite = run_suite(build_recorded_suite("yes", "no", policy=build_pass_rate_policy(0.5))).suite
    create_policy_version(suite=suite, definition=build_pass_rate_policy(0.9))

    response = as_viewer.get(build_overview_url(suite))

    assert "version 1. Under the active version 2, its gate would be failed" in extract_text(
        response
    )
    assert get_chart(response, "Pass rate").requirement == "at least 90%"


def test_overview_filters_by_branch(run_suite, as_viewer):
    main = copy_run(run_suite(build_recorded_suite("no")), branch="main")
    run_suite(build_recorded_suite("yes"))

    assert as_viewer.get(build_overview_url(main.suite), {"branch": "main"}).context["run"] == main
    assert "No release run on this" in extract_text(
        as_viewer.get(build_overview_url(main.suite) + "?branch=none")
    )


def test_charts_draw_unmeasured_values_as_gaps(run_suite, as_viewer):
    run_suite(build_recorded_suite({"output": "yes", "cost_usd": 0.2}))
    run_suite(build_recorded_suite("a", assertions=HUMAN_ASSERTIONS))
    run = run_suite(build_recorded_suite({"output": "no", "cost_usd": 0}))

    response = as_viewer.get(build_overview_url(run.suite))

    assert get_chart_values(response, "Pass rate") == [1, None, 0]
    assert get_chart_values(response, "Score") == [100, None, 0]
    assert get_chart_values(response, "Target cost") == [0.2, None, 0]
    assert "Average latency Not measured in any of these runs" in extract_text(response)


def test_undecided_cases_show_as_a_range(run_suite, as_viewer):
    rubric = [{"type": "contains", "value": "yes"}, HUMAN_ASSERTIONS[0] | {"when": {"rated": True}}]
    cases = ("yes", {"output": "yes", "metadata": {"rated": True}})
    run = run_suite(build_recorded_suite(*cases, assertions=rubric))

    rate = get_chart(as_viewer.get(build_overview_url(run.suite)), "Pass rate")

    [point] = rate.plot.points
    assert (point.data.upper_bound, point.data.status) == (1, "unavailable")
    assert "50% to 100% (1 undecided)" in point.data.label


def test_bound_is_drawn_only_on_its_metric(run_suite, as_viewer):
    rubric = [{"type": "contains", "value": "yes"}, {"type": "regex", "value": "no"}]
    rules = build_policy(
        {"type": "evaluator_score", "metric": "regex", "minimum": 80},
        {"type": "total_cost_usd", "maximum": 2},
        {"type": "total_cost_usd", "maximum": 0},
    )
    run = run_suite(
        build_recorded_suite({"output": "yes", "cost_usd": 1}, assertions=rubric, policy=rules)
    )

    response = as_viewer.get(build_overview_url(run.suite))

    assert (get_chart_values(response, "Score"), get_chart(response, "Score").plot.bound_y) == (
        [50],
        None,
    )
    assert get_chart_values(response, "Mean regex score") == [0]
    assert get_chart(response, "Mean regex score").requirement == "at least 80"
    assert get_chart(response, "Target cost").plot.bound_y == 100


@pytest.mark.parametrize("name", get_rule_types())
def test_every_rule_type_can_be_drafted_and_charted(run_suite, as_editor, name):
    rubric = [{"type": "contains", "value": "yes"}, HUMAN_ASSERTIONS[0] | {"when": {"rated": True}}]
    rated = {"output": "yes", "metadata": {"rated": True}, "latency_ms": 5}
    suite = run_suite(build_recorded_suite("yes", "no", rated, assertions=rubric)).suite
    url, draft = reverse("policies:manage", args=[suite.pk]), append_example_rule("", name)

    as_editor.post(url, {"definition": draft, "based_on": 0})

    [rule] = parse_policy(suite.policies.get().definition)
    assert rule.describe_rule() in extract_text(as_editor.get(url))
    trend_charts = as_editor.get(build_overview_url(suite)).context["charts"]
    assert [trend_chart.requirement for trend_chart in trend_charts if trend_chart.requirement] == [
        rule.describe_requirement()
    ]
    assert all(
        0 <= (point.upper_bound_y or point.y) <= 100
        for trend_chart in trend_charts
        for point in trend_chart.plot.measured_points
    )


def test_suite_without_runs_shows_next_steps(queue_suite, as_editor):
    queued = queue_suite(build_recorded_suite("yes", name="Sam's bot")).suite

    assert "Add cases" in extract_text(as_editor.get(build_overview_url(create_empty_suite())))
    assert """evalworks run 'Sam'"'"'s bot'""" in extract_text(
        as_editor.get(build_overview_url(queued))
    )


def test_run_is_offered_only_to_editors_of_active_suites(as_editor, as_viewer):
    def is_run_offered(client, suite):
        return (
            f"{reverse('runs:new')}?suite={suite.pk}" in client.get(build_overview_url(suite)).text
        )

    suite = create_empty_suite()

    assert is_run_offered(as_editor, suite)
    assert not is_run_offered(as_viewer, suite)
    assert not is_run_offered(as_editor, create_empty_suite("old", archived_at=timezone.now()))


def test_links_include_script_prefix(runs_with_html, as_editor):
    suite = runs_with_html[0].suite
    urls = ("/", build_overview_url(suite), reverse("policies:manage", args=[suite.pk]))
    set_script_prefix("/evals/")
    try:
        pages = "".join(as_editor.get(url, SCRIPT_NAME="/evals").text for url in urls)
    finally:
        set_script_prefix("/")

    links = re.findall(r'<(?!link)\w+ [^>]*?(?:href|action|hx-post|hx-get)="(/[^"]*)', pages)
    assert len(links) > 50
    assert [link for link in links if not link.startswith("/evals/")] == []


def test_failed_rules_are_charted_first_when_over_limit(run_suite, as_viewer):
    rules = [
        {"id": str(n), "type": "metadata_pass_rate", "metadata": {"team": n}, "minimum": 1}
        for n in range(10)
    ]
    cases = [{"output": "no" if n == 9 else "yes", "metadata": {"team": n}} for n in range(10)]
    run = run_suite(build_recorded_suite(*cases, policy=build_policy(*rules)))

    assert (
        as_viewer.get(build_overview_url(run.suite))
        .context["charts"][4]
        .title.endswith("team is 9")
    )


def test_suite_search_is_case_insensitive(run_suite, as_viewer):
    run_suite(build_recorded_suite("yes", name="Über"))

    assert len(as_viewer.get("/", {"q": "üBER"}).context["rows"]) == 1


def test_undecided_cases_make_the_pass_rate_a_range_everywhere(run_suite, as_viewer):
    run = run_suite(build_recorded_suite("no", {"output": "yes", "assertions": HUMAN_ASSERTIONS}))

    for path in ("/", "/runs", f"/compare?base={run.key}"):
        assert "0% to 50%" in extract_text(as_viewer.get(path))
    assert "Pass rate0% to 50%" in extract_text(as_viewer.get(f"/runs/{run.key}"))
    assert as_viewer.get("/suites").url == "/"
