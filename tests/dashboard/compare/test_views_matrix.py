import pytest
from django.urls import reverse

from runs.models import Run, new_key
from tests.support.runs import build_live_suite, build_recorded_suite, execute_run
from tests.support.web import UNSAFE_HTML, extract_text


@pytest.fixture
def post_matrix_form(run_suite, mock_provider, as_editor, monkeypatch):
    monkeypatch.setattr("runs.tasks.enqueue_run", lambda run_id: None)
    run_suite(
        build_live_suite(mock_provider.url, "yes", target={"model": "local/a", "prompt": "no"})
    )
    url = reverse(
        "compare:new_matrix", args=[run_suite(build_live_suite(mock_provider.url, "yes")).suite_id]
    )
    nonce = {"csrfmiddlewaretoken": as_editor.get(url).context["csrf_token"]}
    return lambda **data: as_editor.post(url, nonce | data, follow=True)


def test_cases_that_differ_come_first_and_unknown_cost_is_not_plotted(
    create_three_run_matrix, as_viewer
):
    response = as_viewer.get(create_three_run_matrix())

    assert [cells[0][1].key for cells in response.context["grid"]] == ["c2", "c1"]
    assert [(dot.x, dot.y) for dot in response.context["scatter"].points] == [(100, 0), (50, 50)]
    assert "unpriced is not plotted: its cost is unknown" in extract_text(response)
    assert "2 of 3 targets passed" in extract_text(response)
    assert UNSAFE_HTML not in response.text
    assert as_viewer.get(reverse("compare:matrix", args=[new_key()])).status_code == 404


def test_the_form_starts_each_combination_once(post_matrix_form):
    for _ in range(2):
        response = post_matrix_form(
            models="local/a\r\n\r\n local/b", prompts=[1, 2], max_cost_usd=2
        )

    runs = [execute_run(run) for run in Run.objects.exclude(matrix="").order_by("pk")]
    assert "Running 4 targets" in extract_text(response)
    assert [(run.variant, run.status) for run in runs] == [
        ("local/a, prompt v1", "failed"),
        ("local/a, prompt v2", "passed"),
        ("local/b, prompt v1", "failed"),
        ("local/b, prompt v2", "passed"),
    ]
    assert {run.options["max_cost_usd"] for run in runs} == {0.5}


def test_invalid_variants_start_no_runs(post_matrix_form):
    assert "nowhere/x: " in extract_text(post_matrix_form(models="local/a\nnowhere/x"))
    assert "2 to 20 runs" in extract_text(post_matrix_form(models="local/a"))
    assert not Run.objects.exclude(matrix="").exists()


def test_base_defaults_to_suite_settings_and_can_be_changed(post_matrix_form, as_viewer):
    response = post_matrix_form(models="local/a\nlocal/model\nlocal/b", prompts=[2])
    url, runs = response.request["PATH_INFO"], list(Run.objects.exclude(matrix="").order_by("pk"))

    def get_base_flags(**query):
        return [
            entry.paired_counts is None for entry in as_viewer.get(url, query).context["entries"]
        ]

    assert get_base_flags() == [False, True, False]
    assert get_base_flags(base=runs[2].key) == [False, False, True]
    assert f"?base={runs[2].key}" in response.text


def test_one_button_cancels_every_active_run(post_matrix_form, as_editor):
    response = post_matrix_form(models="local/a\nlocal/b\nlocal/c")
    runs = Run.objects.exclude(matrix="").order_by("pk")
    url = reverse("compare:cancel_matrix", args=[execute_run(runs.first()).matrix])

    page_after = as_editor.post(url, follow=True)

    assert [run.state for run in runs] == ["completed", "cancelled", "cancelled"]
    assert url in response.text and url not in page_after.text


def test_estimate_sums_all_variants(run_suite, mock_provider, as_editor):
    prices = {"prices": {"input": 1000, "output": 1000}}
    suite = run_suite(build_live_suite(mock_provider.url, "yes!", "yes!", provider=prices)).suite
    url = reverse("compare:matrix_estimate", args=[suite.pk])

    estimate = as_editor.get(url, {"models": "local/a\nlocal/b"}).context["preview"].estimate

    assert [(call_estimate.callee, call_estimate.calls) for call_estimate in estimate.calls] == [
        ("local/a", 2),
        ("local/b", 2),
    ]
    assert estimate.total_cost_usd == pytest.approx(4 * 0.251)


def test_coincident_points_share_one_label(run_suite, as_viewer):
    key = new_key()
    for cost in (1, 1, 1.01, 4):
        run = run_suite(build_recorded_suite({"output": "yes", "cost_usd": cost}))
        Run.objects.filter(pk=run.pk).update(matrix=key, variant=str(run.pk))

    labels = as_viewer.get(reverse("compare:matrix", args=[key])).context["scatter"].labels

    assert [[entry.number for entry in label.entries] for label in labels] == [[1, 2, 3], [4]]
