from aiohttp import web

from tests.support.images import build_data_url, build_png


def test_images_reach_the_target_and_the_server(remote_cli, team_server, http_server):
    content, inputs = build_png(77), []

    async def handle_request(request):
        inputs.append((await request.json())["input"])
        return web.json_response({"output": "yes"})

    (remote_cli.directory / "cat.png").write_bytes(content)
    suite = {
        "target": {"url": http_server(handle_request)},
        "assertions": [{"type": "contains", "value": "yes"}],
        "cases": [{"id": "a", "input": {"image": "cat.png"}}],
        "policy": {
            "schema_version": 1,
            "rules": [{"id": "all", "type": "overall_pass_rate", "minimum": 1}],
        },
    }

    report = remote_cli.get_report("run", remote_cli.write_suite(suite))

    digest = report["cases"][0]["input"]["image"].removeprefix("image-sha256:")
    lookup = team_server.call_api("remote/images/", {"digests": [digest, "0" * 64]})
    assert (inputs, lookup) == ([build_data_url(content)], {"missing": ["0" * 64]})
