import re
from html import unescape

import pytest
from django.urls import reverse

from runs.gates.baselines import get_pinned_run, pin_baseline
from runs.models import Run
from tests.support.runs import build_recorded_suite
from tests.support.web import extract_text, get_flashed_codes


def build_v2_policy(rule):
    return {"schema_version": 2, "rules": [{"id": "the-rule", **rule}]}


def get_rule_link(client, run):
    html = client.get(reverse("runs:detail", args=[run.key])).text
    return unescape(re.search(r'title="the-rule".*?href="(.*?)"', html, re.DOTALL)[1])


def test_rates_and_means_show_confidence_intervals(run_suite, as_viewer):
    cases = [{"output": output, "metadata": {"topic": "a"}} for output in ["yes"] * 8 + ["no"] * 2]
    run = run_suite(build_recorded_suite(*cases))

    def get_page_text(name, *args):
        return extract_text(as_viewer.get(reverse(name, args=args)))

    assert "95% interval 49.8 to 100" in get_page_text("runs:detail", run.key)
    assert "80 (49.8 to 100)" in get_page_text("runs:assertions", run.key)
    for tab in ("assertions", "metadata"):
        assert get_page_text(f"runs:{tab}", run.key).count("49% to 94.3%") == 2
    assert get_page_text("suite", run.suite_id).count("49% to 94.3%") >= 2
    assert "49% to 94.3%" in get_page_text("home")


def test_pinned_baseline_shows_drift_on_later_runs(run_suite, as_editor):
    base = run_suite(build_recorded_suite("yes", "yes"))

    assert "Pinned" in extract_text(
        as_editor.post(reverse("runs:pin", args=[base.key]), follow=True)
    )
    run = run_suite(build_recorded_suite("yes", "no"))
    text = extract_text(as_editor.get(reverse("runs:detail", args=[run.key])))

    assert f"−50 points since {base.short_key}" in text
    assert "Pinned" not in text
    assert extract_text(as_editor.get(reverse("runs:list"))).count("Pinned") == 1
    as_editor.post(reverse("runs:unpin", args=[run.key]))
    assert get_pinned_run(base.suite) == base
    as_editor.post(reverse("runs:unpin", args=[base.key]))
    assert get_pinned_run(base.suite) is None


def test_a_pinned_run_is_never_deleted(run_suite, as_admin):
    pin_baseline(run=(pinned := run_suite(build_recorded_suite("yes"))))
    run_suite(build_recorded_suite("no"))
    delete_request = reverse("runs:delete_old"), {"before": "2999-01-01"}

    rejected = as_admin.post(reverse("runs:delete", args=[pinned.key]), follow=True)

    assert get_flashed_codes(rejected) == ["run_pinned"]
    assert "1 pinned baseline will be kept" in extract_text(as_admin.get(*delete_request))
    assert "Deleted 1 run. Kept 1 pinned baseline." in extract_text(
        as_admin.post(*delete_request, follow=True)
    )
    assert list(Run.objects.values_list("key", "status")) == [(pinned.key, "passed")]


@pytest.mark.parametrize(
    "rule",
    [
        {"type": "no_regression", "max_regressed": 0},
        {"type": "failed_cases", "maximum": 0},
        {"type": "evaluator_pass_rate", "name": "contains", "minimum": 1},
        {"type": "metadata_pass_rate", "metadata": {"tags": "smoke"}, "minimum": 1},
    ],
)
def test_a_version_2_rule_links_to_its_cases(run_suite, as_viewer, rule):
    pin_baseline(run=run_suite(build_recorded_suite("yes", "yes")))
    failing_case = {"output": "no", "metadata": {"tags": ["smoke"]}}
    run = run_suite(build_recorded_suite("yes", failing_case, policy=build_v2_policy(rule)))

    context = as_viewer.get(get_rule_link(as_viewer, run)).context

    assert [row.key for row in context["rows"]] == ["c2"]


def test_rule_failed_by_removed_cases_links_to_comparison(run_suite, as_viewer):
    pin_baseline(run=run_suite(build_recorded_suite("yes", "yes")))
    run = run_suite(build_recorded_suite("yes", policy=build_v2_policy({"type": "no_regression"})))

    assert "1 only in the base" in extract_text(as_viewer.get(get_rule_link(as_viewer, run)))
