"""An edit with `If-Match` cannot overwrite a concurrent edit."""

import pytest

from tests.support.api_resources import post_suite

SUITE = "suites/suite/"
URL = "http://127.0.0.1:1/"


def build_edits(key, **fields):
    return [{key: text, **fields} for text in ("first_value", "second_value")]


def build_bulk_body(text):
    return {"mode": "replace", "cases": [{"id": "c1", "input": text}]}


EDITS = {
    "settings": (SUITE, "patch", SUITE, build_edits("description")),
    "prompt": (
        SUITE,
        "patch",
        SUITE,
        [{"target": edit} for edit in build_edits("prompt", model="openai/m")],
    ),
    "case": (f"{SUITE}cases/c1/", "put", None, build_edits("input")),
    "cases": (
        f"{SUITE}cases/",
        "post",
        f"{SUITE}bulk-cases/",
        [build_bulk_body("first_value"), build_bulk_body("second_value")],
    ),
    "assertion": (
        f"{SUITE}assertions/contains/",
        "put",
        None,
        build_edits("value", type="contains"),
    ),
    "provider": ("providers/p/", "patch", None, build_edits("api_key_env")),
    "target": (
        "targets/t/",
        "put",
        None,
        [{"url": URL + text} for text in ("first_value", "second_value")],
    ),
}


@pytest.fixture
def api(admin):
    post_suite(admin, "yes", target={"model": "openai/m"})
    admin.post("providers/", {"name": "p", "base_url": URL}, 201)
    admin.post("targets/", {"name": "t", "settings": {"url": URL}}, 201)
    return admin


@pytest.mark.parametrize(("read_path", "method", "path", "edits"), EDITS.values(), ids=EDITS)
def test_edit_with_stale_etag_returns_412(api, read_path, method, path, edits):
    (first_edit, second_edit), send = edits, getattr(api, method)
    stale_headers = {"If-Match": api.get(read_path)["ETag"]}
    send(path or read_path, first_edit, 200, headers=stale_headers)

    response = send(path or read_path, second_edit, 412, headers=stale_headers)

    assert response.json()["error"]["code"] == "stale"
    current = api.get(read_path)
    assert "first_value" in current.text
    send(path or read_path, second_edit, 200, headers={"If-Match": f"W/{current['ETag']}"})
    assert "second_value" in api.get(read_path).text


@pytest.mark.parametrize("name", ["case", "assertion"])
def test_delete_with_stale_etag_returns_412(api, name):
    path, _, _, [edit, _] = EDITS[name]
    stale_etag = api.get(path)["ETag"]
    current_etag = api.put(path, edit, 200)["ETag"]

    api.delete(path, expect=412, headers={"If-Match": stale_etag})
    api.delete(path, expect=204, headers={"If-Match": current_etag})
