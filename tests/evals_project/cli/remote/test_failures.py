import pytest
from aiohttp import web

from tests.support.runs import build_live_suite
from tests.support.servers import build_completion


@pytest.mark.parametrize("case_count", [20, 40])
def test_client_stops_on_identical_errors_and_resumes(remote_cli, http_server, case_count):
    async def handle_request(request):
        text = (await request.json())["messages"][-1]["content"]
        if handle_request.down:
            return web.json_response({}, status=400)
        if text == "malformed":
            return web.json_response({"error": {"code": "tool_use_failed"}}, status=400)
        return build_completion("<think>Hm.</think>yes")

    handle_request.down = True
    conversation = {"input": None, "turns": [{"user": "malformed"}, {"user": "yes"}]}
    file = remote_cli.write_suite(
        build_live_suite(http_server(handle_request), *["q"] * case_count, conversation)
    )

    stopped = remote_cli.get_report("run", file, "--concurrency", 1, exit_code=3)
    handle_request.down = False
    report = remote_cli.get_report("resume", stopped["run_id"], exit_code=1)

    assert (stopped["state"], stopped["stop_reason"]["type"]) == ("stopped", "repeated_failure")
    assert report["cases"][-2]["samples"][0]["reasoning"] == "Hm."
    assert [case["status"] for case in report["cases"]] == ["passed"] * case_count + ["failed"]
