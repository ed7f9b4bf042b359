"""The data migrations of runs, and re-gating a run that an earlier version gated."""

from importlib import import_module
from types import SimpleNamespace

from django.apps import apps
from django.db import connection, transaction

from engine.providers.routing import resolve_route
from runs.gates.services import recompute_gate
from runs.models import AnswerRecord, GateRecord, Run
from runs.plans import load_plan
from runs.signals import gate_changed
from tests.support.runs import build_policy, build_recorded_suite

migration = import_module("runs.migrations.0009_reason_codes")

EARLIER_RESULTS = [
    ({"reason": "It fails only because unanswered cases count as not passed"}, "unanswered_cases"),
    ({"reason": "Switched off for this run: pii"}, "detector_disabled"),
    ({"reason": "Nothing shows that a target was asked"}, "no_target"),
    ({"reason": "The text of a custom rule"}, None),
    ({"metadata": {"reason": "The suite has no cases"}}, None),
]


def run_backfill():
    migration.backfill_from_text(apps, SimpleNamespace(connection=connection))


def build_gate(results):
    return {"quality_policy": {"rules": results}, "guards": results}


def test_migration_adds_codes_to_gates_and_gate_history(queue_suite, monkeypatch):
    monkeypatch.setattr(migration, "BATCH_SIZE", 2)
    run = queue_suite(build_recorded_suite("yes"))
    earlier = [result for result, _ in EARLIER_RESULTS]
    expected = [result | {"code": code} if code else result for result, code in EARLIER_RESULTS]
    Run.objects.update(gate=build_gate(earlier))
    for result in reversed(earlier):
        run.gate_history.create(cause="", gate={"quality_policy": None, "guards": [result]})

    run_backfill()

    assert Run.objects.get().gate == build_gate(expected)
    assert [record.gate["guards"][0] for record in GateRecord.objects.all()] == expected


def test_migration_finds_runs_without_target(queue_suite):
    recorded, live = (queue_suite(build_recorded_suite("yes")) for _ in range(2))
    Run.objects.filter(pk=recorded.pk).update(has_target=True, target="recorded outputs")
    Run.objects.filter(pk=live.pk).update(has_target=True, target="local/model")

    run_backfill()

    assert list(Run.objects.filter(has_target=True)) == [live]


def test_migration_marks_filter_notices_and_keeps_refusals(queue_suite):
    run = queue_suite(build_recorded_suite("yes"))
    notice, refusal = {"refusal": "The provider gave no answer (SAFETY)."}, {"refusal": "No."}
    marked = notice | {"finish_detail": notice["refusal"]}
    for position, details in enumerate([notice, refusal, {"turns": [refusal, notice]}]):
        AnswerRecord.objects.create(run=run, position=position, sample=0, details=details)

    run_backfill()

    stored = AnswerRecord.objects.order_by("position").values_list("details", flat=True)
    assert list(stored) == [marked, refusal, {"turns": [refusal, marked]}]


def test_new_reason_text_and_codes_are_not_a_gate_change(run_suite):
    run = run_suite(
        build_recorded_suite("yes", policy=build_policy({"type": "total_cost_usd", "maximum": 1}))
    )
    [result] = run.gate["quality_policy"]["rules"]
    code, result["reason"] = result.pop("code"), "Earlier text"
    history_count, events = run.gate_history.count(), []

    def record_event(**event):
        events.append(event)

    gate_changed.connect(record_event)
    try:
        with transaction.atomic():
            recompute_gate(run=run, cause=None)
    finally:
        gate_changed.disconnect(record_event)

    assert run.gate["quality_policy"]["rules"][0]["code"] == code
    assert (run.gate_history.count(), events) == (history_count, [])


def test_migration_keeps_stored_runs_on_chat_completions(queue_suite, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    judged = {"type": "llm_judge", "criteria": "Polite.", "judge": "openai/m"}
    providers = {
        "own": {"base_url": "https://api.openai.com/v1"},
        "local": {"base_url": "http://127.0.0.1:9/v1"},
    }
    by_case, by_plan, unrelated = (
        queue_suite(suite)
        for suite in (
            build_recorded_suite({"output": "yes", "assertions": [judged]}),
            build_recorded_suite("yes", providers=providers, judge="own/m"),
            build_recorded_suite("yes", providers=providers, judge="local/m"),
        )
    )
    pin_migration = import_module("runs.migrations.0011_pin_chat_completions")

    pin_migration.pin_chat_completions(apps, SimpleNamespace(connection=connection))

    assert Run.objects.get(pk=unrelated.pk).plan == unrelated.plan
    for run, model in ((by_case, "openai/m"), (by_plan, "own/m")):
        paths = [
            resolve_route(model, load_plan(version).providers).url.partition("/v1/")[2]
            for version in (run, Run.objects.get(pk=run.pk))
        ]
        assert paths == ["responses", "chat/completions"]
