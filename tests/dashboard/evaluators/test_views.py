import re

import pytest
from django.urls import reverse

from dashboard.evaluators.presenters import EXAMPLES
from dashboard.forms import get_editable_types
from engine.assertions import get_assertion_types
from runs.models import EvaluatorSettings, Run
from suites.models import RegisteredProvider
from tests.support.judges import ScriptedJudge, build_rating_reply
from tests.support.web import extract_text, get_error_codes

pytestmark = pytest.mark.django_db(transaction=True)

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(1)>"


@pytest.fixture
def submit_test(as_editor):
    def post_form(type, assertion=(), **case):
        data = {f"assertion-{name}": value for name, value in dict(assertion).items()}
        data |= {f"case-{name}": value for name, value in case.items()}
        return as_editor.post(reverse("evaluators"), {"type": type, **data})

    return post_form


@pytest.fixture
def default_judge(http_server, as_admin):
    def configure_judge(*replies):
        judge = ScriptedJudge(http_server, *replies)
        RegisteredProvider.objects.create(name="local", settings=judge.plan["providers"]["local"])
        as_admin.post(reverse("evaluator_defaults"), {"judge": "local/judge"})
        return judge

    return configure_judge


def test_page_describes_every_method_and_type(as_viewer, django_assert_max_num_queries):
    with django_assert_max_num_queries(6):
        text = extract_text(as_viewer.get(reverse("evaluators")))

    for name, assertion_class in get_assertion_types().items():
        assert f"{name} {' '.join(assertion_class.__doc__.replace('`', '').split())}" in text
    assert all(f"{title} " in text for title in ("Code", "Judge", "Claims", "Human"))
    assert "There is no default judge." in text
    assert "Run test" not in text
    assert "Save defaults" not in text


@pytest.mark.parametrize(
    ("judge", "error_type"),
    [
        ("openai/small", "missing_key"),
        ("opneai/small", "provider_not_found"),
    ],
)
def test_unavailable_judge_shows_reason(as_admin, monkeypatch, judge, error_type):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    data = {"judge": judge, "pii": "on"}
    response = as_admin.post(reverse("evaluator_defaults"), data, follow=True)

    assert response.context["judge_error"]["type"] == error_type
    assert re.search(f'{judge} cannot be called.*"openai"', extract_text(response))
    saved = EvaluatorSettings.load()
    assert (saved.judge, saved.pii, saved.false_confirmation) == (judge, True, False)


def test_malformed_judge_gives_field_error(as_admin):
    response = as_admin.post(reverse("evaluator_defaults"), {"judge": "small"})

    assert get_error_codes(response, "defaults_form") == {"judge": "invalid_model_name"}
    assert not EvaluatorSettings.objects.exists()


def test_judged_test_shows_metrics(default_judge, submit_test, as_viewer):
    judge = default_judge({"llm_judge": build_rating_reply(4, "Courteous.")})
    assert "local/judge is set up." in extract_text(as_viewer.get(reverse("evaluators")))
    assert judge.requests == []

    text = extract_text(submit_test("llm_judge", {"criteria": "Polite"}, output="Thank you."))

    assert "ResultPassed Score75 needs 75" in text
    assert "Judge cost$20.00 estimated" in text
    assert "Courteous." in text
    assert "Tokens 10 in, 5 out" in text
    assert not Run.objects.exists()


def test_rejected_key_gives_unavailable_result(default_judge, submit_test):
    default_judge(401)

    text = extract_text(submit_test("llm_judge", {"criteria": "Polite"}, output="Hi"))

    assert "ResultUnavailable Score—not measured" in text
    assert "Judge cost—not measured" in text
    assert "key_rejected" in text
    assert "provider-words" not in text


@pytest.mark.parametrize("name", get_editable_types())
def test_every_type_form_gives_result_or_errors(name, as_editor, submit_test):
    assert as_editor.get(reverse("evaluator_fields"), {"type": name}).status_code == 200

    context = submit_test(name, output="Hi", expected="Hi", context="Hi").context

    assert ("row" in context) != bool(context["form"].errors)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_gives_a_result(name, as_editor):
    row = as_editor.post(reverse("evaluators"), {"example": name}).context["row"]

    assert row.status == ("unavailable" if name == "judge" else "failed")


def test_python_has_no_form(as_editor, submit_test):
    assert submit_test("python", {"function": "mine:check"}, output="x").status_code == 404
    assert as_editor.get(reverse("evaluator_fields"), {"type": "python"}).status_code == 404
    assert "<option>python" not in as_editor.get(reverse("evaluators")).text


def test_a_human_assertion_is_pending(submit_test):
    assert (
        "Only a reviewer can score this."
        in submit_test("human", {"criteria": "Ours"}, output="x").text
    )


def test_crlf_line_endings_do_not_change_result(submit_test):
    row = submit_test("regex", {"value": "(?m)^a$"}, output="a\r\nb").context["row"]

    assert row.status == "passed"


@pytest.mark.parametrize(
    ("type", "assertion", "case", "score"),
    [
        (
            "retrieved",
            {"ids": "a\r\nb", "ids-is-list": "on"},
            {"context": '[{"id": "a", "text": "One."}]'},
            50,
        ),
        ("budget", {"max_latency_ms": "10"}, {"latency_ms": "0"}, 100),
        ("budget", {"max_cost_usd": "0.1"}, {"cost_usd": "0.2"}, 0),
        ("contains", {"value": "{{day}}"}, {"vars": "day: Friday"}, 100),
        ("claim_pipeline", {"verifier": "lexical"}, {"context": "[1] We open on Friday."}, 100),
    ],
)
def test_form_input_reaches_assertion(submit_test, type, assertion, case, score):
    row = submit_test(type, assertion, output="We open on Friday.", **case).context["row"]

    assert row.result["score"] == score


@pytest.mark.parametrize(
    ("case", "field", "code", "named_value"),
    [
        ({"output": ""}, "output", "required", ""),
        ({"output": "x" * 4_000_001}, "output", "too_long", "4 MB"),
        ({"trace": "{"}, "trace", "invalid_format", "JSON"),
        (
            {"trace": '{"spans": [{"status": "fine"}]}'},
            "trace",
            "invalid_choice",
            "spans[0].status",
        ),
        ({"latency_ms": "fast"}, "latency_ms", "not_number", ""),
        ({"expected": ""}, "expected", "missing_variable", "{{expected}}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_gives_field_error(submit_test, case, field, code, named_value):
    case_fields = {"output": "x", "expected": "x", "input": "kept"} | case

    response = submit_test("contains", {"value": "{{expected}}"}, **case_fields)

    assert get_error_codes(response, "case_form")[field] == code
    assert named_value in response.context["case_form"].errors[field][0]
    assert "Nothing was run." in response.text
    assert "kept</textarea>" in response.text


def test_markup_is_escaped(submit_test):
    texts = dict.fromkeys(("output", "input", "context"), f"It takes {MARKUP} 3 days.")

    response = submit_test("claim_pipeline", {"verifier": "lexical"}, expected=MARKUP, **texts)

    assert "heat-map" in response.text
    assert "<script>alert" not in response.text
    assert "<img" not in response.text
