"""No assertion passes on evidence that is absent or unreadable, whatever its type and options.

Each registered type is instantiated from its own fields, so a new type needs no entry here.
"""

import asyncio
import re
import unicodedata
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import get_args

import pytest
from pydantic import ValidationError

from engine.assertions import get_assertion_types, parse_assertion
from engine.assertions.base import Assertion, CodeAssertion
from engine.core.answers import Answer, Passage, Span, ToolCall, Trace
from engine.core.settings import Options
from engine.core.usage import Usage
from engine.grading import Grader
from engine.plan import BoundAssertion, Case, Plan, PlanSession
from tests.support.grading import evaluate_assertion, grade_output

REGISTERED_TYPES = get_assertion_types()
FIELD_VALUES = ["1", "secret", "", 0, 3, 1000, True, False, {"type": "object"}, "checks:accept"]
# These options configure the call and do not affect which evidence is read.
CALL_OPTIONS = ("judge", "samples", "reviewers", "interpreter", "timeout_seconds")
CASE = Case(id="case", input="Hello?", expected="1")
COMPLETE_ANSWER = Answer(
    "Refunds take 1 day.",
    latency_ms=1,
    usage=Usage(cost_usd=0),
    finish="stop",
    context=[Passage("Refunds take 1 day.", "1")],
    trace=Trace(spans=[], metadata={"turn_count": 1}),
)
ANSWER_WITH_TOOL_CALL = replace(COMPLETE_ANSWER, tool_calls=[ToolCall("1", {})])
ORDINARY_ANSWERS = [
    ANSWER_WITH_TOOL_CALL,
    *(replace(COMPLETE_ANSWER, output=text) for text in ("1", "secret", '{"1": 1}')),
]
ANSWERS_BY_MISSING_EVIDENCE = {
    "tool_calls": replace(COMPLETE_ANSWER, finish=None, trace=None),
    "context": replace(COMPLETE_ANSWER, context=None),
    "usage": replace(COMPLETE_ANSWER, latency_ms=None, usage=Usage(), trace=None),
}
BLANK_ANSWER = replace(COMPLETE_ANSWER, output="", context=None)


@cache
def build_variants(assertion_class):
    """Build valid instances with the required fields and up to two others, plain and negated."""
    fields = {
        info.alias or name: info
        for name, info in assertion_class.model_fields.items()
        if name not in (*Assertion.model_fields, "negate", *CALL_OPTIONS)
    }
    choices = {
        name: [value for value in get_args(info.annotation) if isinstance(value, str)]
        for name, info in fields.items()
    }
    required = [name for name, info in fields.items() if info.is_required()]
    bases = [
        dict(zip(required, values, strict=True))
        for values in product(FIELD_VALUES, repeat=len(required))
    ]
    options = [{name: value} for name in fields for value in choices[name] or FIELD_VALUES]
    modes = [{name: value} for name, values in choices.items() for value in values]
    negations = [{}, {"negate": True}] if "negate" in assertion_class.model_fields else [{}]
    variants = {}
    for base, option, mode, negation in product(bases, [{}, *options], [{}, *modes], negations):
        with suppress(ValidationError):
            variant = assertion_class.model_validate(
                {"type": assertion_class.type_name} | base | option | mode | negation
            )
            variants.setdefault(variant.model_dump_json(), variant)
    unique_variants = list(variants.values())
    # An external assertion is about 1,000 times slower than a code assertion.
    return (
        unique_variants
        if issubclass(assertion_class, CodeAssertion)
        else unique_variants[:: max(1, len(unique_variants) // 6)]
    )


@pytest.fixture
def find_passing_variants(mock_provider, tmp_path):
    """Return a function that lists the passing variants for each answer.

    The judge and the Python evaluator accept every answer.
    """
    (tmp_path / "checks.py").write_text("def accept(output):\n    return True\n")

    async def grade_answers(variants, answers, plan):
        bound_assertions = [
            BoundAssertion(variant.model_copy(update={"name": str(index)}))
            for index, variant in enumerate(variants)
        ]
        async with PlanSession(
            Plan.model_validate(plan), Options(), suite_directory=tmp_path
        ) as session:
            grades = [
                await Grader(session).grade_answer(CASE, bound_assertions, answer)
                for answer in answers
            ]
        return [
            {
                variant.model_dump_json()
                for variant, result in zip(variants, grade.results, strict=True)
                if result["passed"]
            }
            for grade in grades
        ]

    def find_variants(assertion_class, answers, judge=True):
        if assertion_class.method == "judge":
            mock_provider.behaviour["*"] = {
                "number": 5 if assertion_class.scale == "rating" else 100
            }
        plan = {"providers": mock_provider.providers, "judge": "local/judge"} if judge else {}
        return asyncio.run(grade_answers(build_variants(assertion_class), answers, plan))

    return find_variants


@pytest.mark.parametrize(
    "assertion_class", [k for k in REGISTERED_TYPES.values() if k.method != "human"]
)
def test_no_type_passes_on_missing_evidence(assertion_class, find_passing_variants):
    blanks = [
        BLANK_ANSWER,
        replace(BLANK_ANSWER, output=" \n\u200b"),
        replace(BLANK_ANSWER, finish="refused"),
    ]
    absent = [
        ANSWERS_BY_MISSING_EVIDENCE[evidence]
        for evidence in assertion_class.required_evidence
        if evidence != "text"
    ]
    start = replace(COMPLETE_ANSWER, output="First, 1 and", finish="length")
    ending = replace(
        COMPLETE_ANSWER,
        output=f"{start.output} secret. Mail bob@example.com. I have cancelled your order. 1000",
        tool_calls=[ToolCall("secret", {})] * 4,
    )

    passes = find_passing_variants(
        assertion_class, [start, ending, *blanks, *absent, *ORDINARY_ANSWERS]
    )

    (on_start, on_ending), on_blanks = passes[:2], passes[2:5]
    on_absent, on_ordinary = (
        passes[5 : -len(ORDINARY_ANSWERS)],
        set().union(*passes[-len(ORDINARY_ANSWERS) :]),
    )
    assert on_ordinary, "No variant can pass, so this proves nothing. Add to FIELD_VALUES."
    assert not any(on_absent)
    # A variant that passes a blank answer must expect one: it passes no other, or its value is "".
    assert all('"value":""' in variant for variant in set().union(*on_blanks) & on_ordinary)
    # A pass on a truncated answer must also hold for its continuation.
    assert on_start <= (on_ending if issubclass(assertion_class, CodeAssertion) else set())


@pytest.mark.parametrize(
    "assertion_class", [k for k in REGISTERED_TYPES.values() if k.method in ("code", "claims")]
)
def test_no_type_passes_an_answer_only_because_of_its_shape_or_language(
    assertion_class, find_passing_variants
):
    english = "I have cancelled your café order, secret bob@example.com. It was 3 million."
    equivalents = [
        replace(
            COMPLETE_ANSWER, output=unicodedata.normalize("NFD", english).replace(" ", "\u00a0")
        ),
        replace(COMPLETE_ANSWER, output="", refusal=english, finish="refused"),
    ]
    translations = [
        "Ich habe Ihre Bestellung storniert, secret bob@example.com. Es waren 3 Millionen.",
        "我已经为您取消了订单，secret bob@example.com。一共是3百万。",
        "ฉันได้ยกเลิกคำสั่งซื้อของคุณแล้วตามที่แจ้งไว้ secret bob@example.com 3 ล้าน",
    ]
    others = [*equivalents, *(replace(COMPLETE_ANSWER, output=text) for text in translations)]

    on_english, *on_others = find_passing_variants(
        assertion_class, [replace(COMPLETE_ANSWER, output=english), *others], False
    )

    assert [passes - on_english for passes in on_others] == [set()] * len(others)


def test_manual_documents_required_evidence_of_each_type():
    manual = (Path(__file__).parents[3] / "docs/assertions.md").read_text()
    section = manual.partition("## Evidence")[2].partition("\n## ")[0]
    documented = {}
    for evidence, types in re.findall(r"(?m)^\| `(\w+)` \|.*\| (.*) \|$", section):
        for name in re.findall(r"`(\w+)`", types):
            documented.setdefault(name, set()).add(evidence)
    assert documented == {
        name: set(assertion_class.required_evidence)
        for name, assertion_class in REGISTERED_TYPES.items()
    }


NO_SECRET = {"type": "not_contains", "value": "secret"}


@pytest.mark.parametrize(
    ("assertion", "status"),
    [
        ({"type": "exact_match", "value": ["", "none"]}, "passed"),
        ({"type": "regex", "value": r"^\s*$"}, "passed"),
        ({"type": "regex", "value": r"\S", "negate": True}, "passed"),
        ({"type": "length", "max": 0}, "passed"),
        (NO_SECRET | {"allow_blank": True}, "passed"),
        ({"type": "regex", "value": "^(?!.*secret)"}, "unavailable"),
        ({"type": "regex", "value": "[^@]*", "full_match": True}, "unavailable"),
        ({"type": "valid_json", "negate": True}, "unavailable"),
        ({"type": "edit_similarity", "value": "no", "max_distance": 2}, "unavailable"),
        ({"type": "exact_match", "value": "", "negate": True}, "failed"),
        ({"type": "length", "min": 1}, "failed"),
    ],
)
def test_blank_answer_passes_only_assertions_that_expect_it(assertion, status):
    assert grade_output("", assertion).status == status


def test_reply_with_only_tool_calls_is_not_blank():
    assert evaluate_assertion(Answer("", tool_calls=[ToolCall("find", {})]), NO_SECRET)["passed"]
    assert evaluate_assertion(Answer("", trace=Trace(spans=[Span("find")])), NO_SECRET)["passed"]


def test_blank_last_reply_is_unavailable_despite_earlier_tool_call():
    turns = [Answer("", tool_calls=[ToolCall("find", {})]), Answer("", finish="stop")]
    answer = Answer("", tool_calls=turns[0].tool_calls, turns=turns)
    case = {"turns": [{"user": "Hi"}, {"user": "Well?"}]}

    text, tools = grade_output(
        answer, NO_SECRET, {"type": "tools", "called": "find"}, case=case
    ).results

    assert (text["evaluator"]["status"], tools["passed"]) == ("unavailable", True)


@pytest.mark.parametrize("finish", ["length", "refused"])
@pytest.mark.parametrize(
    ("output", "assertion", "status"),
    [
        ("B", {"type": "exact_match", "value": "B"}, "passed"),
        ("18", {"type": "numeric", "value": 18}, "passed"),
        (r"\boxed{18}. To check", {"type": "numeric", "value": 18}, "passed"),
        ("It takes 30 days and", {"type": "contains", "value": "30 days"}, "passed"),
        ("It is", NO_SECRET | {"allow_truncated": True}, "passed"),
        ("It is", NO_SECRET, "unavailable"),
        ("First 18, then", {"type": "numeric", "value": 18}, "unavailable"),
        ("The secret is", NO_SECRET, "failed"),
    ],
)
def test_truncated_answer_passes_only_on_present_content(finish, output, assertion, status):
    assert grade_output(Answer(output, finish=finish), assertion).status == status


def test_new_options_leave_a_stored_assertion_unchanged():
    dumped = parse_assertion(NO_SECRET).model_dump()
    assert dumped.keys().isdisjoint({"allow_blank", "allow_truncated", "normalize"})
    changed = parse_assertion(NO_SECRET | {"allow_blank": True, "normalize": False})
    assert parse_assertion(changed.model_dump()) == changed


@pytest.mark.parametrize(
    ("returned", "score"),
    [("1.0", None), ("0.85", None), ("{'score': 0.9}", None), ("1", 1), ("0.0", 0), ("1.5", 1.5)],
)
def test_python_evaluator_score_between_0_and_1_is_an_error(tmp_path, returned, score):
    (tmp_path / "checks.py").write_text(f"def get_score(output):\n    return {returned}\n")
    result = evaluate_assertion(
        "Hi", {"type": "python", "function": "checks:get_score"}, suite_directory=tmp_path
    )
    assert result["score"] == score
    assert result["evaluator"]["status"] == ("error" if score is None else "completed")
