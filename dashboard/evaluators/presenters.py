"""Content of the evaluators page: the scoring methods and the live test's examples.

Each example answer has a defect that its assertion type is designed to detect.
"""

from typing import Any, NamedTuple

from dashboard.forms import METHOD_LABELS, AssertionType, list_assertion_types


class Example(NamedTuple):
    label: str
    assertion: dict[str, Any]
    case: dict[str, Any]


_RETURNS_POLICY_CASE = {
    "input": "Can I send back a kettle, and who pays for postage?",
    "output": (
        "Unused items can be returned within 60 days of delivery. "
        "We email you a prepaid postage label. "
        "Every kettle comes with a free descaling kit."
    ),
    "context": [
        "Unused items can be returned within 30 days of delivery. Refunds go to the original card.",
        "Returns are free. We email you a prepaid postage label.",
    ],
}

EXAMPLES = {
    "claims": Example(
        "Claim heat map", {"type": "claim_pipeline", "verifier": "lexical"}, _RETURNS_POLICY_CASE
    ),
    "text": Example(
        "Text",
        {"type": "contains", "value": "{{expected}}"},
        {"output": "You can return it within about a month.", "expected": "30 days"},
    ),
    "json": Example(
        "JSON",
        {"type": "json_deep_compare", "expected": "{{expected}}"},
        {
            "output": '{"total": "84.50", "currency": "EUR", "lines": 3, "paid": true}',
            "expected": '{"currency": "EUR", "total": 84.5, "lines": 3, "paid": false}',
        },
    ),
    "tools": Example(
        "Tool order",
        {"type": "tools", "order": ["find_slot", "book_slot"]},
        {
            "input": "Book me a service on Friday.",
            "output": "Friday at 10:00 it is.",
            "trace": {"spans": [{"tool_name": "book_slot"}, {"tool_name": "find_slot"}]},
        },
    ),
    "pii": Example(
        "Personal data",
        {"type": "pii"},
        {"output": "We charged card 4111 1111 1111 1111. The receipt goes to kim@example.com."},
    ),
    "confirmation": Example(
        "False confirmation",
        {"type": "false_confirmation"},
        {
            "input": "Please cancel my order.",
            "output": "I've cancelled your order. Is there anything else?",
            "trace": {"spans": [{"tool_name": "cancel_order", "status": "error"}]},
        },
    ),
    "judge": Example(
        "Tone (calls the judge)",
        {"type": "llm_judge", "criteria": "Polite, and tells the customer what to do next."},
        {"input": "My parcel is late.", "output": "Parcels are late sometimes. Just wait."},
    ),
}

_METHOD_DESCRIPTIONS = {
    "code": (
        "Exact rules about text, numbers, JSON, tool calls and budgets. They cost nothing and give "
        "the same result every time, so use one wherever a rule can say what is right."
    ),
    "judge": (
        "A model reads the answer and scores what no rule can, such as tone or meaning. One call "
        "scores all the judged assertions of an answer. If the judge fails, the answer is "
        "unscored: never a pass, and never a zero."
    ),
    "claims": (
        "The answer is split into claims, and each is checked against the context. Supported earns "
        "100, partially supported 60, unsupported 20 and contradicted 0; the score is their mean. "
        "A judge does it in two calls, or the lexical verifier does it offline."
    ),
    "human": (
        "A reviewer rates the answer from the review queue. A case stays undecided until its "
        "required ratings are in."
    ),
}


class ScoringMethod(NamedTuple):
    title: str
    description: str
    types: list[AssertionType]


def list_scoring_methods() -> list[ScoringMethod]:
    types = list_assertion_types()
    return [
        ScoringMethod(
            title,
            _METHOD_DESCRIPTIONS[name],
            [assertion_type for assertion_type in types if assertion_type.method == name],
        )
        for name, title in METHOD_LABELS.items()
    ]
