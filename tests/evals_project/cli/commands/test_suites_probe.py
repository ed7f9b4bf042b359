import json
import re

import pytest
import yaml
from aiohttp import web

from tests.support.cli import get_usage_error, invoke_command

pytestmark = pytest.mark.django_db(transaction=True)
TOKEN = "sk-dummy-0123456789-abcdefghijklmnopqrstuvwxyz"


def test_printed_block_runs_unedited(http_server, tmp_path):
    async def handle_request(request):
        if request.method != "POST":
            return web.Response(status=404)
        if "question" not in (body := await request.json()):
            detail = [{"type": "missing", "loc": ["body", "question"]}]
            return web.json_response({"detail": detail}, status=422)
        return web.json_response({"reply": f"You said {body['question']}"})

    result = invoke_command("probe", http_server(handle_request) + "/ask")
    suite = tmp_path / "suite.yaml"
    suite.write_text(
        "name: app\ncases: [{input: Hi}]\nassertions: [{type: exact_match, value: You said Hi}]"
        + result.stdout
    )

    assert "3 calls" in result.stderr
    assert invoke_command("run", suite).exit_code == 0


def test_suite_file_sends_its_first_case_with_the_flags(http_server, tmp_path):
    requests = []

    async def handle_request(request):
        requests.append((request.method, dict(request.query), request.headers["X-Team"]))
        return web.json_response({"answer": "Paris\x1b[2J"})

    target = {"url": http_server(handle_request), "response": {"answer": "text"}}
    suite = tmp_path / "suite.json"
    document = {"name": "app", "target": target, "cases": [{"input": "One"}, {"input": "Two"}]}
    suite.write_text(json.dumps(document | {"assertions": [{"type": "contains", "value": "a"}]}))

    result = invoke_command(
        "probe", suite, "-X", "get", "--query", "q={{input}}", "-H", "X-Team: a"
    )

    assert requests == [("GET", {"q": "One"}, "a")]
    assert yaml.safe_load(result.stdout)["target"] == target | {
        "method": "GET",
        "headers": {"X-Team": "a"},
        "query": {"q": "{{input}}"},
        "response": {"answer": "answer"},
    }
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize("value", [TOKEN, "${APP_TOKEN}"])
@pytest.mark.parametrize("is_split", [False, True])
def test_credentials_are_never_printed(http_server, value, is_split):
    async def handle_request(request):
        assert (request.headers["Authorization"], request.query["key"]) == (
            f"Bearer {TOKEN}",
            TOKEN,
        )
        if is_split:
            text = "".join(f'data: {{"text": "{part}"}}\n\n' for part in (TOKEN[:20], TOKEN[20:]))
            return web.Response(text=text, content_type="text/event-stream")
        return web.json_response({"answer": "Hello there", "debug": TOKEN})

    url, header = f"{http_server(handle_request)}/?key={value}", f"Authorization: Bearer {value}"
    result = invoke_command("probe", url, "-H", header, env={"APP_TOKEN": TOKEN})

    assert result.exit_code == (3 if is_split else 0)
    assert TOKEN[:20] not in result.output and TOKEN[20:] not in result.output
    assert is_split or "${" in yaml.safe_load(result.stdout)["target"]["headers"]["Authorization"]


def test_block_with_special_characters_runs_and_has_no_credential(http_server, tmp_path):
    values = ["no", "1e3", "a: #b", "\x1b[2J\x9b\x85\u2028", " a\n\n", "010", "~", "<<"]
    body = {value: value for value in values} | {"api_key": "body-secret-1", "q": "{{input}}"}
    bodies = []

    async def handle_request(request):
        bodies.append(await request.json())
        echo = [request.headers["Authorization"], bodies[-1]["api_key"]]
        return web.json_response({"\x9b2J: '\"": {"answer": "Yes\x1b[2J"}, "debug": echo})

    url = http_server(handle_request).replace("//", "//ana:url-secret-2@")
    result = invoke_command("probe", url, "-d", json.dumps(body), "--input", "Hi")
    (suite := tmp_path / "suite.yaml").write_text(
        "name: app\ncases: [{input: Hi}]\nassertions: [{type: contains, value: 'Yes'}]"
        + result.stdout
    )
    env = {"TARGET_API_KEY": "body-secret-1", "TARGET_KEY": "url-secret-2"}

    assert not re.search("[\x1b\x9b]|-secret-|YW5hOn", result.output), result.output
    assert invoke_command("run", suite, env=env).exit_code == 0, result.output
    assert bodies == [body | {"q": "Hi"}] * 2


def test_suite_file_sends_the_image_of_its_first_case(http_server, tmp_path):
    async def handle_request(request):
        return web.json_response({"output": (await request.json())["photo"][:15]})

    (tmp_path / "a.gif").write_bytes(b"GIF89a\x01\x00\x01\x00\x00\x00\x00;")
    (suite := tmp_path / "suite.yaml").write_text(
        f"name: app\ntarget:\n  url: {http_server(handle_request)}\n"
        "  body: {photo: '{{photo}}'}\n"
        "assertions: [{type: contains, value: a}]\ncases: [{vars: {photo: {image: a.gif}}}]"
    )

    assert "data:image/gif;" in invoke_command("probe", suite).stderr


def test_model_name_prints_its_block(mock_provider):
    env = {"OPENAI_BASE_URL": mock_provider.url, "OPENAI_API_KEY": TOKEN}

    result = invoke_command("probe", "openai/small", "--input", "Echo this", env=env)

    assert yaml.safe_load(result.stdout) == {"target": {"model": "openai/small"}}
    assert "Echo this" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["missing.yaml"], "file_not_found"),
        (["openai/small", "-X", "GET"], "not_http_target"),
        (["http://127.0.0.1/", "-H", "no colon"], "invalid_header"),
        (["http://127.0.0.1/", "-d", "{"], "invalid_json"),
    ],
)
def test_invalid_arguments_are_usage_errors(arguments, code):
    assert get_usage_error("probe", *arguments).code == code
