"""A streamed tool loop, from a table of cases to the server's gate."""

from aiohttp import web

from tests.support.provider_streams import SSE_HEADERS, format_events
from tests.support.runs import build_live_suite

CALL = {"index": 0, "id": "1", "function": {"name": "book_table", "arguments": "{}"}}


async def stream_booking(request):
    if (await request.json())["messages"][-1]["role"] == "tool":
        delta, finish = {"content": "yes"}, "stop"
    else:
        delta, finish = {"content": "I've booked your table.", "tool_calls": [CALL]}, "tool_calls"
    event = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
    return web.Response(text=format_events(event, "[DONE]"), headers=SSE_HEADERS)


def test_server_grades_streamed_tool_loop(remote_cli, http_server):
    (remote_cli.directory / "cases.csv").write_text(
        'id,input,tool_results\nopen,Book,\nclosed,Book,"{""book_table"": {""ok"": false}}"\n'
    )
    target = {
        "model": "local/model",
        "stream": True,
        "tools": [{"name": "book_table"}],
        "tool_results": {"book_table": {"table": 7}},
    }
    rule = {"id": "ttft", "type": "p95_ttft_ms", "maximum": 600_000}
    suite = build_live_suite(
        http_server(stream_booking),
        target=target,
        cases="cases.csv",
        policy={"schema_version": 2, "rules": [rule]},
    )

    report = remote_cli.get_report("run", remote_cli.write_suite(suite), exit_code=1)

    passed, failed = (case["samples"][0] for case in report["cases"])
    assert (passed["status"], passed["trace"]["spans"][0]["result"]) == ("passed", {"table": 7})
    assert [(item["kind"], item["step"]) for item in failed["findings"]] == [("unbacked_claim", 1)]
    assert report["quality_policy"]["rules"][0]["actual"] == max(
        passed["ttft_ms"], failed["ttft_ms"]
    )
