"""Stores as data the facts that earlier versions stored only as display text."""

from collections.abc import Callable
from itertools import batched
from typing import Any

from django.db import migrations, models

BATCH_SIZE = 200

# Every reason that an earlier version wrote. Do not update these when a rule is reworded.
CODES_BY_REASON = {
    "The suite has no cases": "empty_suite",
    "The run has not finished": "run_unfinished",
    "It fails only because unanswered cases count as not passed": "unanswered_cases",
    "Undecided cases could change the result": "undecided_cases",
    "No test case results were available": "no_cases",
    "No test cases matched the metadata group": "no_matching_cases",
    "There are too few decided cases to tell with that confidence": "too_few_cases",
    (
        "Some replies are in a language that the false-confirmation detector cannot read. Give "
        "the suite a judge, or set detectors.false_confirmation to false"
    ): "unreadable_replies",
    "Some assertions could not be scored": "unscored_assertions",
    "Some required reviews are not done": "pending_reviews",
    "Some cases are new, changed or were never asked. Start a new run": "left_out_cases",
    "Too many answers have no latency for a latency rule to hold": "untimed_answers",
    "The target timed out on some cases": "target_timeouts",
    "The target did not answer some cases": "target_errors",
    "The run asked no target": "no_target",
    "Nothing shows that a target was asked": "no_target",
    "No judged assertion was sampled more than once": "no_judge_samples",
    "Too few answers have been audited, or their ratings do not vary": "too_few_audits",
    "The judge does not agree with people well enough for its scores to count": "low_calibration",
    "There was no baseline when the run started": "no_baseline",
    "Too many cases regressed": "too_many_regressed",
    "The cases were chosen by their outcome, so no test applies": "selected_by_outcome",
    "The drop is significant": "significant_drop",
    "Too many baseline cases were removed, changed or undecided": "too_many_unpaired",
    "There are too few cases to rule out a larger drop": "margin_not_established",
    "The drop is over 10 points, with too few cases to test it": "large_drop",
    "Undecided cases could be regressions": "undecided_cases",
    "No completed evaluator scores were available": "no_scores",
    "No assertion matched": "no_matching_assertions",
    "No case was scored": "no_scores",
    "Cases with no score could change the result": "unscored_cases",
    "Some results have no score": "unscored_results",
    "Total cost was unavailable": "cost_unknown",
    "Judge cost was unavailable": "cost_unknown",
    "Over one call in twenty timed out, so it is not known": "too_many_timeouts",
    "Average latency was unavailable": "latency_unknown",
    "Latency was unavailable": "latency_unknown",
}
# The detector names follow this prefix.
DETECTOR_DISABLED_PREFIX = "Switched off for this run: "
# Before `finish_detail` existed, a content filter's notice was stored in `refusal`.
FILTER_NOTICE_PREFIXES = ("The provider gave no answer", "The provider's content filter blocked")


def add_codes_to_gate(gate: dict[str, Any]) -> bool:
    """Add `code` to each rule result of `gate` that has a known reason. Return whether any did."""
    has_changed = False
    for result in (*(gate.get("quality_policy") or {}).get("rules", ()), *gate.get("guards", ())):
        reason = result.get("reason", "")
        is_disabled = reason.startswith(DETECTOR_DISABLED_PREFIX)
        if code := "detector_disabled" if is_disabled else CODES_BY_REASON.get(reason):
            result["code"], has_changed = code, True
    return has_changed


def mark_filter_notices(details: dict[str, Any]) -> bool:
    """Copy each notice in an answer's `details` to `finish_detail`. Return whether there was one.

    `refusal` is kept, because the run's stored grades scored it.
    """
    has_changed = False
    for reply in (details, *details.get("turns", ())):
        if reply.get("refusal", "").startswith(FILTER_NOTICE_PREFIXES):
            reply["finish_detail"], has_changed = reply["refusal"], True
    return has_changed


def update_json_field(rows: Any, field: str, fragment: str, update: Callable[[Any], bool]) -> None:
    """Apply `update` to `field` in the `rows` whose JSON contains `fragment`, in batches."""
    # No index supports the text search, so it runs once. Per batch, PostgreSQL may scan every row.
    pks = list(rows.filter(**{f"{field}__contains": fragment}).values_list("pk", flat=True))
    for batch_pks in batched(pks, BATCH_SIZE, strict=False):
        batch = rows.filter(pk__in=batch_pks).only(field)
        rows.bulk_update([row for row in batch if update(getattr(row, field))], [field])


def backfill_from_text(apps: Any, schema_editor: Any) -> None:
    runs, gate_records, answers = (
        apps.get_model("runs", name).objects.using(schema_editor.connection.alias)
        for name in ("Run", "GateRecord", "AnswerRecord")
    )
    runs.filter(target="recorded outputs").update(has_target=False)
    update_json_field(runs, "gate", '"reason":', add_codes_to_gate)
    update_json_field(gate_records, "gate", '"reason":', add_codes_to_gate)
    update_json_field(answers, "details", '"refusal":"The provider', mark_filter_notices)


class Migration(migrations.Migration):
    dependencies = [("runs", "0008_standard_names")]

    operations = [
        migrations.AddField(
            model_name="run", name="has_target", field=models.BooleanField(default=True)
        ),
        migrations.RunPython(backfill_from_text, migrations.RunPython.noop),
    ]
