import gzip

import pytest

from tests.support.runs import build_recorded_suite


@pytest.mark.parametrize("path", ["runs/latest/export/", "suites/suite/case-file/"])
def test_download_is_gzipped_only_on_request_with_same_content(run_suite, api_as, path):
    run_suite(build_recorded_suite("yes " * 50_000, "no"))
    api = api_as("viewer")

    plain, compressed = api.get(path), api.get(path, headers={"Accept-Encoding": "gzip, br"})

    assert (plain.get("Content-Encoding"), compressed["Content-Encoding"]) == (None, "gzip")
    assert "Content-Length" not in compressed
    assert gzip.decompress(compressed.getvalue()) == plain.getvalue()
