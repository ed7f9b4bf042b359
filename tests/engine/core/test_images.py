import json

from aiohttp import web

from engine.core.images import render_content
from engine.judges.pairwise import _build_case_sections
from engine.plan import Case
from tests.support.grading import evaluate_assertion
from tests.support.images import PNG, PNG_DIGEST, PNG_REFERENCE, PNG_URL, build_image_part
from tests.support.judges import ScriptedJudge, build_rating_reply
from tests.support.targets import fetch_answers

IMAGE = {"image": PNG_REFERENCE}
CASE = {"input": "What is it?", "vars": {"image": IMAGE}}
ASSERTION = {"type": "llm_judge", "name": "right", "criteria": "It is right."}


async def load_image(digest):
    return {PNG_DIGEST: PNG}.get(digest)


def build_text_part(text):
    return {"type": "text", "text": text}


def test_image_becomes_a_part_at_its_placeholder():
    variables = {"photo": IMAGE, "nested": {"a": 1, "b": IMAGE}}
    part = build_image_part(PNG_REFERENCE)

    assert render_content("A {{photo}} B {{nested}}", variables) == [
        build_text_part("A "),
        part,
        build_text_part(' B {"a": 1, "b": '),
        part,
        build_text_part("}"),
    ]


def test_text_that_resembles_an_image_stays_text():
    for text in (json.dumps(IMAGE), PNG_REFERENCE, PNG_URL):
        assert render_content("{{text}}", {"text": text}) == text
    escaped = f'"\\u0000{PNG_REFERENCE} \\u0000"'
    parts = render_content("{{value}}", {"value": {"text": escaped, "photo": IMAGE}})
    assert [part["type"] for part in parts] == ["text", "image_url", "text"]


def test_model_receives_parts_with_their_detail(http_server):
    model = ScriptedJudge(http_server, "A cat.")
    content = [build_text_part("What?"), build_image_part(PNG_REFERENCE, detail="low")]
    case = {"messages": [{"role": "user", "content": content}]}

    fetch_answers({"model": "local/m"}, case, plan=model.plan, image_loader=load_image)

    assert model.requests[0]["messages"] == [
        {"role": "user", "content": [content[0], build_image_part(PNG_URL, detail="low")]}
    ]


def test_http_target_receives_data_urls(http_server):
    bodies = []

    async def handle_request(request):
        bodies.append(await request.json())
        return web.json_response({"output": "A cat."})

    body = {"photo": "{{input}}", "messages": "{{messages}}"}
    target = {"url": http_server(handle_request), "body": body}

    fetch_answers(target, {"input": IMAGE}, image_loader=load_image)

    message = {"role": "user", "content": [build_image_part(PNG_URL)]}
    assert bodies == [{"photo": PNG_URL, "messages": [message]}]


def test_python_target_receives_a_data_url(tmp_path):
    (tmp_path / "app.py").write_text("def answer(value):\n    return value['image']\n")

    [answer] = fetch_answers(
        {"python": "app.py:answer"},
        {"vars": {"image": IMAGE}},
        suite_directory=tmp_path,
        image_loader=load_image,
    )

    assert answer.output == PNG_URL


def test_judge_receives_a_variable_that_is_not_in_the_input(http_server):
    judge = ScriptedJudge(http_server, {"right": build_rating_reply(5)})

    result = evaluate_assertion(
        json.dumps(IMAGE), ASSERTION, case=CASE, plan=judge.plan, image_loader=load_image
    )

    assert result["score"] == 100
    assert [part for part in judge.get_data() if "image_url" in part] == [build_image_part(PNG_URL)]


def test_pairwise_prompt_has_the_image():
    sections = _build_case_sections(Case.model_validate({"id": "a", **CASE}))

    assert [f"\0{PNG_REFERENCE}" in section.text for section in sections] == [True, False]


def test_no_call_is_made_without_the_image(http_server):
    model = ScriptedJudge(http_server, {"right": build_rating_reply(5)})

    [answer] = fetch_answers({"model": "local/m"}, {"input": IMAGE}, plan=model.plan)
    result = evaluate_assertion("A cat.", ASSERTION, case=CASE, plan=model.plan)

    assert (answer.target_status, answer.error["type"]) == ("error", "missing_evidence")
    assert (result["score"], result["evaluator"]["error"]["type"]) == (None, "missing_evidence")
    assert model.requests == []


def test_marker_with_a_url_stays_text():
    text = "\0http://127.0.0.1:1/cat.png \0"

    assert render_content("{{text}}", {"text": text}) == text


def test_python_assertion_has_no_score_without_the_image(tmp_path):
    (tmp_path / "app.py").write_text("def check(output):\n    return True\n")
    assertion = {"type": "python", "function": "app.py:check"}

    result = evaluate_assertion("A cat.", assertion, case=CASE, suite_directory=tmp_path)

    assert (result["score"], result["evaluator"]["error"]["type"]) == (None, "missing_evidence")
