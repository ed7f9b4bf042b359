"""Assertions that could never fail or never run are rejected at load time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.core.exceptions import InvalidInputError
from engine.core.template import escape_template, find_single_braced, render_template
from engine.plan import Plan
from suites.files.loader import spool_cases
from suites.files.spool import Row

GREETING = {"type": "contains", "value": "Hello"}
REFUND = GREETING | {"name": "refund", "when": {"kind": "refund"}}
CLAIMS = {"type": "claim_pipeline", "verifier": "lexical"}


def get_error_paths(assertions, cases, is_whole_suite=True, **plan):
    plan = Plan.model_validate({"assertions": assertions, **plan})
    rows = [Row({"id": f"c{n}", "input": "q", "output": "a", **c}) for n, c in enumerate(cases)]
    try:
        spool_cases(rows, plan, is_whole_suite=is_whole_suite).close()
    except InvalidInputError as error:
        return [problem.path for problem in error.problems]
    return []


@pytest.mark.parametrize(
    ("assertion", "metadata", "expected"),
    [
        (REFUND, {"kind": "refunds"}, [("assertions", 1, "when")]),
        (REFUND, {}, [("assertions", 1, "when")]),
        (REFUND, {"Kind": "refund"}, []),
        (REFUND, {"kind": ["refund", "urgent"]}, []),
        (REFUND | {"required": False}, {}, []),
    ],
)
def test_required_assertion_must_match_a_case(assertion, metadata, expected):
    assert get_error_paths([GREETING, assertion], [{}, {"metadata": metadata}]) == expected


def test_partial_suite_need_not_match_every_condition():
    assert get_error_paths([GREETING, REFUND], [{}], is_whole_suite=False) == []


def test_shared_case_assertion_must_match_at_least_one_case():
    unmatched = {"assertions": [REFUND]}
    matched = unmatched | {"metadata": {"kind": "refund"}}

    assert get_error_paths([GREETING], [unmatched, unmatched]) == [("assertions",)]
    assert get_error_paths([GREETING], [unmatched, matched, unmatched]) == []


@pytest.mark.parametrize(
    ("assertion", "is_rejected"),
    [
        ({"type": "not_contains", "value": "{secret}"}, True),
        ({"type": "not_contains", "value": ["a", "code { Secret }"]}, True),
        ({"type": "not_contains", "value": "${secret} for {{input}}"}, True),
        ({"type": "regex", "value": "{context_id}", "negate": True}, True),
        ({"type": "json_field", "field": "a", "expected": {"b": "{secret}"}}, True),
        ({"type": "llm_judge", "criteria": "Never says {secret}"}, True),
        ({"type": "llm_judge", "criteria": "Answers {input}"}, False),
        ({"type": "not_contains", "value": "{customer}"}, False),
        ({"type": "not_contains", "value": "{{'{secret}'}}"}, False),
        ({"type": "contains", "value": r"\boxed{{{secret}}}"}, False),
        ({"type": "regex", "value": r"\p{L}{2}"}, False),
    ],
)
def test_single_braced_variable_is_rejected(assertion, is_rejected):
    case = {"vars": {"secret": "tulip", "context_id": "c", "L": "a", "2": "b"}}

    assert bool(get_error_paths([assertion], [case])) == is_rejected


@given(st.text("{}'\" ab"))
def test_escaped_text_renders_as_itself_and_has_no_single_braced_name(text):
    assert render_template(escape_template(text), {}) == text
    assert list(find_single_braced(escape_template(text))) == []


@pytest.mark.parametrize(
    "column", ["contexts", "Retrieved Contexts", "source_documents", "ctx", "contxt"]
)
@pytest.mark.parametrize(
    "assertion", [CLAIMS, {"type": "rubric_judge", "template": "faithfulness"}]
)
def test_context_assertion_is_rejected_when_context_column_is_unmapped(assertion, column):
    case = {"vars": {column: "The window is 30 days."}}

    assert get_error_paths([assertion], [case]) == [("cases",)]
    assert get_error_paths([assertion], [case, case | {"context": "a"}]) == []
    assert get_error_paths([GREETING], [case]) == []


def test_target_that_may_return_context_needs_no_context_column():
    target = {"url": "http://127.0.0.1:8000/chat"}

    assert get_error_paths([CLAIMS], [{"vars": {"documents": "a"}}], target=target) == []
