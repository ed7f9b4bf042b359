"""/runs/new and its estimate."""

import pytest
from django.utils import timezone

from runs.models import Run
from suites.models import RegisteredTarget, Suite
from tests.support.runs import build_live_suite, build_pass_rate_policy
from tests.support.web import extract_text, get_error_codes

PRICED_PROVIDER = {"prices": {"input": 1000, "output": 1000}}


@pytest.fixture
def suite(queue_suite, mock_provider, monkeypatch):
    monkeypatch.setattr("runs.tasks.enqueue_run", lambda _: None)
    cases = [{"input": "yes!", "metadata": {"tier": tier}} for tier in ("a", "b", "b")]
    queue_suite(
        build_live_suite(
            mock_provider.url, *cases, provider=PRICED_PROVIDER, policy=build_pass_rate_policy(0.9)
        )
    )
    Run.objects.all().delete()
    return Suite.objects.get()


def test_page_without_suites_prompts_to_create_one(as_editor):
    assert "Create a suite first" in as_editor.get("/runs/new").text
    assert as_editor.get("/runs/new?suite=x").status_code == 404


def test_page_shows_policy_and_estimate(suite, as_editor, mock_provider):
    text = extract_text(as_editor.get("/runs/new"))

    assert "Active policy v1 Pass rate must be at least 90%." in text
    assert "local/model 3 calls, $0.753" in text
    assert mock_provider.stats == {}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"samples": 2, "metadata": " tier = b \r\n\r\n"}, "4 calls"),
        ({"limit": 1}, "will be partial"),
        ({"target": "model", "model": "openai/gpt-4o-mini"}, "OPENAI_API_KEY"),
        ({"target": "model", "model": "ollama/small", "max_cost_usd": 0}, "3 calls"),
        ({"model": "left/over"}, "local/model"),
        ({"metadata": "tier=z"}, "No case has this metadata"),
        ({"samples": 21}, "Samples per case: Ensure"),
    ],
)
def test_estimate_reflects_form_values(suite, as_editor, fields, expected_text):
    assert expected_text in extract_text(
        as_editor.get("/runs/new/estimate", {"suite": suite.pk, **fields})
    )


def test_duplicate_submission_starts_one_shared_run(suite, as_editor):
    token = as_editor.get("/runs/new").context["csrf_token"]
    fields = {"limit": 2, "concurrency": 3, "max_cost_usd": 0, "reuse": "on", "prompt_version": 1}

    responses = [
        as_editor.post("/runs/new", {"suite": suite.pk, "csrfmiddlewaretoken": token, **fields})
        for _ in "ab"
    ]

    run = Run.objects.get()
    assert [response.url for response in responses] == [f"/runs/{run.key}"] * 2
    assert (run.created_by, run.owner_id, run.case_count) == (as_editor.user, "", 2)
    assert [run.options[name] for name in ("concurrency", "max_cost_usd", "reuse")] == [3, 0, True]


@pytest.mark.parametrize(
    ("fields", "error_field", "code"),
    [
        ({"target": "model", "model": "openai/gpt-4o-mini"}, "model", "missing_key"),
        ({"target": "model"}, "model", "required"),
        ({"target": "model", "model": "http://127.0.0.1:1/x"}, "model", "provider_not_found"),
        ({"target": "http://127.0.0.1:1/x"}, "target", "invalid_choice"),
        ({"judge": "gpt"}, "judge", "invalid_model_name"),
        ({"target": "model", "model": "local/x", "judge": "gpt"}, "judge", "invalid_model_name"),
        ({"judge": "openai/gpt-4o-mini"}, "judge", "missing_key"),
        ({"metadata": "tier"}, "metadata", "invalid_format"),
        ({"metadata": "tier=z"}, "__all__", "no_case_selected"),
        ({"max_cost_usd": "nan"}, "max_cost_usd", "invalid"),
    ],
)
def test_validation_error_is_attached_to_its_field(suite, as_editor, fields, error_field, code):
    response = as_editor.post("/runs/new", {"suite": suite.pk, **fields})

    assert get_error_codes(response) == {error_field: code}
    assert not Run.objects.exists()


def test_a_registered_target_is_offered_by_name_only(suite, as_editor):
    RegisteredTarget.objects.create(name="staging", settings={"url": "http://127.0.0.1:1/private"})

    page = as_editor.get("/runs/new").text

    assert "Registered: staging" in page and "/private" not in page


def test_an_archived_suite_is_not_offered_or_run(suite, as_editor):
    Suite.objects.update(archived_at=timezone.now())

    assert "There is no suite to run" in as_editor.get("/runs/new").text
    assert get_error_codes(as_editor.post("/runs/new", {"suite": suite.pk})) == {
        "__all__": "suite_archived"
    }
    assert not Run.objects.exists()


def test_python_suite_offers_only_dashboard_runnable_targets(suite, as_editor):
    def get_page(path, **plan):
        Suite.objects.update(plan=suite.plan | plan)
        return as_editor.get(path, {"suite": suite.pk})

    function, overview = "app:reply", f"/suites/{suite.pk}"

    assert "/runs/new" in get_page(overview).text
    assert "Run another target" in get_page(overview, target={"python": function}).text
    assert "Start a run" not in get_page(overview, target={"python": function}).text
    form = get_page("/runs/new", target={"python": function}).context["form"]
    assert form.fields["target"].choices == [("model", "Another model")]
    assertion = {"type": "python", "function": function}
    assert "/runs/new" not in get_page(overview, assertions=[assertion]).text


def test_registered_target_and_sampling_carry_over_to_a_new_run(suite, as_editor, mock_provider):
    RegisteredTarget.objects.create(name="app", settings={"url": mock_provider.url})
    fields = {"target": "registered:app", "samples": 3, "reducer": "majority"}
    as_editor.post("/runs/new", {"suite": suite.pk, **fields})
    run = Run.objects.get()

    initial = as_editor.get("/runs/new", {"from": run.key}).context["form"].initial
    setup = as_editor.get(f"/runs/{run.key}/setup").context["setup"]

    assert run.overrides["target"] == "app"
    assert {name: initial[name] for name in fields} == fields
    assert "majority" in setup["sampling"]
