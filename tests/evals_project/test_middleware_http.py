import re
from pathlib import Path

import pytest
from django.conf import settings
from django.test import Client
from pytest_django.asserts import assertTemplateUsed

from engine.core.exceptions import InvalidInputError
from evals_project.proxy import _wrap_for_proxy
from evals_project.settings import parse_public_url
from tests.support.runs import build_recorded_suite


@pytest.mark.parametrize(
    ("text", "origin", "prefix"),
    [
        ("", "", ""),
        ("https://example.com/", "https://example.com", ""),
        (" HTTPS://Example.com:443/Tools/evals/\n", "https://example.com", "/Tools/evals"),
        ("http://[::1]:8080/evals", "http://[::1]:8080", "/evals"),
    ],
)
def test_public_url_is_normalized(text, origin, prefix):
    url = parse_public_url(text)

    assert (url.origin, url.prefix) == (origin, prefix)


@pytest.mark.parametrize(
    "text",
    ["/evals", "ftp://a", "https://u:p@a", "https://a/b?c", "https://a//b", "https://a/../b"],
)
def test_invalid_public_url_is_rejected(text):
    with pytest.raises(InvalidInputError, match="EVALWORKS_PUBLIC_URL") as raised:
        parse_public_url(text)

    assert raised.value.code == "invalid_setting"


@pytest.mark.parametrize(
    ("path", "expected_path"),
    [("/eval", ""), ("/eval/runs", "/runs"), ("/evaluators", "/evaluators")],
)
def test_proxy_strips_whole_prefix_segment_and_uses_last_forwarded_address(path, expected_path):
    environ = {"PATH_INFO": path, "HTTP_X_FORWARDED_FOR": "192.0.2.1, 192.0.2.2"}

    _wrap_for_proxy(lambda *_: [], "https://example.com", "/eval")(environ, None)

    assert (environ["PATH_INFO"], environ["REMOTE_ADDR"]) == (expected_path, "192.0.2.2")


@pytest.mark.parametrize("method", ["get", "post"])
def test_a_trailing_slash_redirects_keeping_the_query_and_method(client, method):
    response = getattr(client, method)("/login/?next=/a%20b")

    assert (response.status_code, response.url) == (308, "/login?next=/a%20b")


@pytest.mark.parametrize("path", ["/nothing", "/nothing/", "/%2Fexample.com/"])
def test_unknown_path_renders_custom_404(client, path):
    response = client.get(path)

    assert response.status_code == 404
    assertTemplateUsed(response, "404.html")


@pytest.mark.parametrize("path", ["/join/a%00b", "/login?next=%00"])
def test_nul_in_url_returns_400(client, path):
    assert client.get(path).status_code == 400


def test_unknown_host_and_csrf_errors_include_hints(client):
    host_response = client.get("/login", headers={"Host": "example.com"})
    csrf_response = Client(enforce_csrf_checks=True).post("/login")

    assert (host_response.status_code, csrf_response.status_code) == (400, 403)
    assert "EVALWORKS_PUBLIC_URL" in host_response.text
    assert "reload" in csrf_response.text.lower()


def test_pages_are_compressed_and_private(as_viewer):
    response = as_viewer.get("/settings/password", headers={"Accept-Encoding": "gzip"})

    assert response["Content-Encoding"] == "gzip"
    assert "private" in response["Cache-Control"]
    assert "HX-Request" in response["Vary"]


def test_every_kind_of_response_has_content_security_policy(as_viewer, run_suite):
    expected_statuses = {
        "/": 200,
        f"/runs/{run_suite(build_recorded_suite('yes')).key}/export?as=html": 200,
        "/static/app.css": 200,
        "/api/v1/docs/": 200,
        "/login/": 308,
        "/join/a%00b": 400,
        "/api/v1/me/": 401,
        "/settings/people": 403,
        "/api/v1/nothing/": 404,
        "/nothing": 404,
    }

    responses = {path: as_viewer.get(path) for path in expected_statuses}

    assert {path: response.status_code for path, response in responses.items()} == expected_statuses
    assert {response["Content-Security-Policy"] for response in responses.values()} == {
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    }


def test_page_templates_have_no_inline_script_or_style():
    forbidden = re.compile(
        r"""\s(style|on[a-z]+|hx-on\S*)=["']|<style|<script(?![^>]*(src=|json))"""
    )
    templates = Path(settings.TEMPLATES[0]["DIRS"][0]).rglob("*.html")
    # A template with its own doctype is a downloadable file, not a page.
    texts = {path: path.read_text() for path in templates}
    pages = {
        template_path: template_text
        for template_path, template_text in texts.items()
        if template_path.name == "base.html" or "<!doctype" not in template_text.lower()
    }

    assert pages
    assert [path for path, text in pages.items() if forbidden.search(text)] == []
