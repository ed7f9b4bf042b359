"""How the client reports a response that it cannot use."""

import pytest
from aiohttp import web

from engine.core.exceptions import InvalidInputError
from evals_project.cli.options import ServerOptions
from evals_project.cli.remote.connection import ServerConnection


@pytest.mark.parametrize(
    ("status", "body", "code"),
    [
        (200, "<html>", "unexpected_response"),
        (404, "<html>", "unexpected_response"),
        (413, "<html>", "too_large"),
        (409, '{"error": {"message": "No.", "problems": [{"code": "run_active"}]}}', "run_active"),
        (400, '{"error": {"message": "No.", "problems": [{}]}}', "rejected"),
    ],
)
def test_unusable_response_has_code(http_server, status, body, code):
    async def send_response(request):
        return web.Response(status=status, text=body)

    server = ServerOptions(http_server(send_response), "token")

    with ServerConnection(server) as connection, pytest.raises(InvalidInputError) as raised:
        connection.call_api("GET", "me/")

    assert raised.value.code == code
