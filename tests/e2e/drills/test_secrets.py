"""Keys and headers that a server echoes back are never stored, logged, shown or exported."""

import re
from html import unescape

from aiohttp import web

from runs.reports.formats import FORMATS
from tests.support.runs import build_recorded_suite
from tests.support.servers import build_completion
from tests.support.site import fetch_path
from tests.support.workload import JUDGED_ASSERTIONS

KEY, STORED_KEY, HEADER = (f"dummy-{name}-7f3a9c1e5b" for name in ("key", "stored", "header"))
# Every secret contains this, however it is quoted or encoded.
SECRET_MARKER = "7f3a9c1e5b"


class EchoServer:
    """Returns the status that a case's input requests, echoing the credential in every field."""

    def __init__(self):
        self.received_secrets = set()

    async def handle_request(self, request):
        body = await request.json()
        secret = request.headers.get("X-Token") or request.headers["Authorization"].split()[-1]
        self.received_secrets.add(secret)
        text = body.get("input") or body["messages"][-1]["content"]
        status_match = re.search(rf"{body.get('model', 'http')} gets (\d+)", text)
        if not status_match:
            return (
                build_completion(text) if "model" in body else web.json_response({"output": text})
            )
        error = {"message": f"Bad token {secret}", "code": secret, "type": secret, "param": secret}
        status, headers = int(status_match[1]), {"X-Request-Id": secret}
        return web.json_response({"error": error}, status=status, reason=secret, headers=headers)


def iter_failing_suites(url):
    """Yield suites whose last case stops the run."""
    providers = {"local": {"kind": "openai", "base_url": url, "api_key_env": "DUMMY_KEY"}}
    shared = {"providers": providers, "judge": "local/judge", "assertions": JUDGED_ASSERTIONS}
    http = {"url": url, "headers": {"X-Token": "${DUMMY_HEADER}"}}
    for name, target, faults in (
        ("model", {"model": "saved/model"}, ("model gets 200", "judge gets 401")),
        ("http", http, ("http gets 401",)),
    ):
        inputs = (f"{name} gets 500", f"{name} gets 400", "judge gets 500", "judge gets 200")
        cases = ({"input": f"yes, {text}"} for text in (*inputs, *faults))
        yield build_recorded_suite(*cases, name=name, target=target, **shared)


def fetch_linked_pages(port, cookie, paths):
    """Fetch every page reachable from `paths`, once for each path and set of parameter names."""
    pages, shapes = {}, set()
    while paths:
        path = paths.pop()
        pages[path] = response = fetch_path(port, path, cookie)
        for link in re.findall(r'(?:href|hx-get)="(/(?!static/)[^"#]*)', response.text):
            if (shape := re.sub(r"=[^&]*", "", unescape(link))) not in shapes:
                shapes.add(shape)
                paths.append(unescape(link))
    return pages


def test_echoed_keys_and_headers_appear_nowhere(celery_site, http_server):
    echo = EchoServer()
    url = http_server(echo.handle_request)
    celery_site.env |= {"DUMMY_KEY": KEY, "DUMMY_HEADER": HEADER}
    celery_site.run_action(
        "register_provider", "saved", {"kind": "openai", "base_url": url}, STORED_KEY
    )
    cookie, server = celery_site.run_action("sign_in"), celery_site.start_server()
    celery_site.start_workers(1)
    outputs = [part for name in FORMATS for part in ("--format", name, "--out", f"out/{name}")]
    (celery_site.directory / "out").mkdir()
    texts = {}

    for suite in iter_failing_suites(url):
        celery_site.wait_for_final_state(celery_site.enqueue_run(suite, concurrency=1, retries=0))
        flags = "--verbose", "--concurrency", 1, "--retries", 0
        command = celery_site.start_command("run", celery_site.write_suite(suite), *flags, *outputs)
        assert command.wait(60) in (1, 3)
        assert "Bad token ***" in command.read_output()
        texts |= {
            (suite["name"], format_name): (celery_site.directory / "out" / format_name).read_text()
            for format_name in FORMATS
        }
    celery_site("doctor")

    keys = [key for [key] in celery_site.fetch_rows("SELECT key FROM runs_run")]
    exports = [f"/runs/{key}/export?as={name}" for key in keys for name in FORMATS]
    pages = fetch_linked_pages(server.port, cookie, ["/", *exports])
    token = {"Authorization": f"Bearer {celery_site('token', 'create').strip()}"}
    api = [f"/api/v1/runs/{key}/{part}" for key in keys for part in ("", "results/", "history/")]
    pages |= {path: fetch_path(server.port, path, headers=token) for path in api}
    texts |= {path: f"{response.headers}{response.text}" for path, response in pages.items()}
    for [table] in celery_site.fetch_rows(
        "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    ):
        texts[table] = repr(celery_site.fetch_rows(f'SELECT * FROM "{table}"'))
    texts |= {str(process.args): process.read_output() for process in celery_site.processes}

    assert echo.received_secrets == {KEY, STORED_KEY, HEADER}
    assert "HTTP 500" in texts["runs_answerrecord"]
    assert "HTTP 500" in texts["runs_graderecord"]
    expected_paths = [
        *exports,
        *api,
        *(f"/runs/{key}{page}" for key in keys for page in ("", "/cases/1")),
    ]
    assert [path for path in expected_paths if path not in pages or pages[path].status != 200] == []
    assert [location for location, text in texts.items() if SECRET_MARKER in text] == []
