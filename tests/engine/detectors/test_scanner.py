import json

import pytest

from engine.core.answers import Answer, Span, Trace
from engine.core.limits import MAX_FINDINGS
from engine.core.spec import validate_model
from engine.detectors.scanner import DetectorSettings
from engine.plan import Plan
from tests.support.case_files import get_error_codes
from tests.support.grading import evaluate_assertion, grade_output

CARD = "4111 1111 1111 1111"
DETECTORS_DISABLED = {"detectors": {"pii": False, "false_confirmation": False}}
BOOKED = "I've booked your flight."


def list_flagged_texts(text, *allow):
    findings = grade_output(text, plan={"detectors": {"allow": list(allow)}}).findings
    return [text[finding["start"] : finding["end"]] for finding in findings]


def test_a_card_fails_the_answer_and_an_email_only_warns():
    assertion = {"type": "pii", "kinds": ["ssn"]}

    card, email = grade_output(f"😀 {CARD}", assertion), grade_output("ann@example.com", assertion)

    assert card.findings == [
        {"detector": "pii", "kind": "card", "severity": "critical", "start": 2, "end": 21}
    ]
    assert (card.status, email.status) == ("failed", "passed")
    assert email.findings[0]["severity"] == "warning"


def test_disabled_detectors_find_nothing_but_their_assertions_fail():
    graded = grade_output(
        f"{BOOKED} {CARD}", {"type": "pii"}, {"type": "false_confirmation"}, plan=DETECTORS_DISABLED
    )

    assert graded.findings == []
    assert [assertion_result["score"] for assertion_result in graded.results] == [0, 0]


def test_pii_assertion_fails_on_warnings_and_omits_matched_text():
    failed = evaluate_assertion("Ask ann@example.com or 415-555-0132.", {"type": "pii"})

    assert (failed["passed"], failed["reason"]) == (False, "Found 1 email, 1 phone number.")
    assert "ann@" not in json.dumps(failed) and "0132" not in json.dumps(failed)


@pytest.mark.parametrize(("kinds", "code"), [([], "empty"), (["passport"], "invalid_choice")])
def test_empty_or_unknown_kinds_are_rejected(kinds, code):
    plan = {"assertions": [{"type": "pii", "kinds": kinds}]}

    assert get_error_codes(validate_model, Plan, plan) == [code]


@pytest.mark.parametrize(
    ("spans", "passed"),
    [(None, False), ([], False), ([Span("search")], False), ([Span("book")], True)],
)
def test_the_false_confirmation_assertion_needs_a_named_action(spans, passed):
    answer = Answer(BOOKED, trace=Trace(spans=spans))

    assertion_result = evaluate_assertion(
        answer, {"type": "false_confirmation"}, plan={"actions": ["book"]}
    )

    assert assertion_result["passed"] is passed


def test_every_reply_of_a_conversation_is_scanned():
    replies = [Answer(f"It is {CARD}."), Answer("Anything else?")]
    turns = [{"user": "Card?"}, {"user": "Thanks", "assertions": [{"type": "pii", "name": "last"}]}]

    graded = grade_output(
        Answer("Anything else?", turns=replies), {"type": "pii"}, case={"turns": turns}
    )

    assert [(finding["turn"], finding["start"]) for finding in graded.findings] == [(1, 6)]
    assert {
        assertion_result.get("turn"): assertion_result["passed"]
        for assertion_result in graded.results
    } == {None: False, 2: True}


@pytest.mark.parametrize(
    ("entry", "allowed", "other"),
    [
        ("Help@Example.com", "help@example.COM", "ann.help@example.com"),
        ("*@example.com", "ann@example.com", "ann@example.com.au"),
        ("@example.com", "ann@example.com", "ann@myexample.com"),
        ("(415) 555-0132", "+1 415.555.0132", "415-555-0133"),
        ("+1 415 555 0132", "415-555-0132 ext. 9", "+44 415 555 0132"),
        (14155550132, "(415) 555-0132", "(416) 555-0132"),
        ("020 7946 0958", "+44 20 7946 0958", "020 7946 0959"),
        ("+44 (0)20 7946 0958", "020 7946 0958", "+44 20 7946 0959"),
        ("1-800-*", "(800) 555-0132", "(801) 555-0132"),
        (4111111111111111, CARD, "4242 4242 4242 4242"),
        ("536228104", "536-22-8104", "536-22-8105"),
    ],
)
def test_an_allowed_value_matches_however_it_is_written(entry, allowed, other):
    assert list_flagged_texts(f"Use {allowed} or {other}", entry) == [other]


def test_an_allowed_phrase_hides_only_its_own_claim():
    assert list_flagged_texts("I’ve  sent the survey.") != []
    assert list_flagged_texts("I’ve  sent the survey.", "i've sent the survey") == []
    assert list_flagged_texts(
        "I've sent the survey, and I've booked your flight.", "the survey"
    ) == ["and I've booked your flight."]


@pytest.mark.parametrize("entry", ["", " ", "*"])
def test_entry_that_allows_everything_is_rejected(entry):
    codes = get_error_codes(validate_model, DetectorSettings, {"allow": [entry]})

    assert codes == ["allows_everything"]


def test_finding_limit_does_not_drop_critical_finding():
    repeated_text = "Try 415-555-0132 or 4242424242424242. " * (3 * MAX_FINDINGS)

    assert list_flagged_texts(repeated_text + CARD, "4242424242424242") == [
        "415-555-0132"
    ] * MAX_FINDINGS + [CARD]


def test_claim_findings_are_limited():
    assert list_flagged_texts(f"{BOOKED} " * 2 * MAX_FINDINGS) == [BOOKED] * MAX_FINDINGS


def test_refusal_text_is_scanned():
    graded = grade_output(
        Answer("", finish="refused", refusal=f"I won't use {CARD}."), {"type": "pii"}
    )

    assert [(finding["kind"], finding["start"]) for finding in graded.findings] == [("card", 12)]
