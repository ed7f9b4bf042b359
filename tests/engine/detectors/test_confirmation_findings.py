import pytest

from engine.core.answers import Answer, Span, ToolCall, Trace
from engine.detectors.confirmation import find_false_confirmations

TEXT = "Thanks. I've refunded your order."
REFUND = Span(tool_name="refund")
LOOKUP = Span(tool_name="lookup")


def build_reply(*spans):
    return Answer(TEXT, trace=Trace(spans=list(spans)))


@pytest.mark.parametrize(
    ("replies", "actions", "severities"),
    [
        pytest.param([build_reply(REFUND)], None, [], id="backed"),
        pytest.param([build_reply(LOOKUP)], None, ["critical"], id="a read-only tool"),
        pytest.param([build_reply(LOOKUP, REFUND)], ["refund"], [], id="a named action"),
        pytest.param(
            [build_reply(REFUND), build_reply()], ["refund"], [], id="backed in an earlier turn"
        ),
        pytest.param([build_reply(LOOKUP)], ["refund"], ["critical"], id="not a named action"),
        pytest.param([build_reply()], None, ["critical"], id="nothing ran"),
        pytest.param(
            [build_reply(Span("refund", status="error"))], None, ["critical"], id="it failed"
        ),
        pytest.param([build_reply(Span(name="think"))], None, ["critical"], id="not a tool"),
        pytest.param([build_reply(), Answer(TEXT)], None, ["critical"], id="spans in one turn"),
        pytest.param([Answer(TEXT)], None, ["warning"], id="no trace"),
        pytest.param([Answer(TEXT, trace=Trace())], ["refund"], ["warning"], id="no spans"),
        pytest.param(
            [Answer(TEXT, tool_calls=[ToolCall("refund", {})])],
            None,
            ["warning"],
            id="a call that was only asked for",
        ),
    ],
)
def test_severity_follows_the_spans(replies, actions, severities):
    findings = find_false_confirmations(TEXT, replies, actions)

    assert [finding["severity"] for finding in findings] == severities


def test_a_finding_points_at_the_claim():
    assert find_false_confirmations(TEXT, [build_reply()], None) == [
        {
            "detector": "false_confirmation",
            "kind": "unbacked_claim",
            "severity": "critical",
            "start": 8,
            "end": len(TEXT),
        }
    ]


def test_text_without_claim_has_no_finding():
    assert find_false_confirmations("Shall I refund your order?", [build_reply()], None) == []
