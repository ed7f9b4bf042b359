import pytest

from tests.support.runs import build_live_suite, get_report
from tests.support.servers import build_completion
from tests.support.targets import fetch_answers


@pytest.fixture
def call_model(http_server):
    async def handle_request(request):
        fetch_model_answers.seen.append(await request.json())
        return build_completion(f"reply {len(fetch_model_answers.seen)}")

    def fetch_model_answers(target, *cases):
        providers = {"local": {"base_url": fetch_model_answers.url}}
        return fetch_answers({"model": "local/m", **target}, *cases, plan={"providers": providers})

    fetch_model_answers.seen, fetch_model_answers.url = [], http_server(handle_request)
    return fetch_model_answers


def get_messages(request):
    return [(message["role"], message["content"]) for message in request["messages"]]


def test_a_value_is_rendered_once_and_no_temperature_is_added(call_model):
    question = "{{other}} {# x {% y"

    call_model({"prompt": "Q: {{question}}"}, {"vars": {"question": question, "other": "no"}})

    assert get_messages(call_model.seen[0]) == [("user", f"Q: {question}")]
    assert "temperature" not in call_model.seen[0]


def test_prompt_replaces_last_message_of_history(call_model):
    history = [{"role": role, "content": role} for role in ("user", "assistant", "user")]

    call_model({"prompt": "Q: {{input}}", "system": "Be brief."}, {"messages": history})

    assert [text for _, text in get_messages(call_model.seen[0])] == [
        "Be brief.",
        "user",
        "assistant",
        "Q: user",
    ]


def test_conversation_makes_one_call_per_turn_and_sums_usage(call_model):
    [answer] = call_model({}, {"turns": [{"user": "a"}, {"user": "b"}]})

    assert get_messages(call_model.seen[1]) == [
        ("user", "a"),
        ("assistant", "reply 1"),
        ("user", "b"),
    ]
    assert (answer.output, answer.usage.input_tokens) == ("reply 2", 20)


def test_turn_assertions_check_reply_of_that_turn(run_suite, call_model):
    assertions = [{"type": "contains", "value": "reply 1"}]
    case = {"input": None, "turns": [{"user": text, "assertions": assertions} for text in "ab"]}

    report = get_report(run_suite(build_live_suite(call_model.url, case, assertions=[])))

    results = report["cases"][0]["samples"][0]["assertions"]
    assert [(result["name"], result["turn"], result["passed"]) for result in results] == [
        ("contains", 1, True),
        ("contains_2", 2, False),
    ]
