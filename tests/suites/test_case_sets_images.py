"""Stored images, through runs, the API, the dashboard and exports."""

import io
import json
from datetime import timedelta

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.urls import reverse
from django.utils import timezone

from engine.core.exceptions import ConflictError, InvalidInputError
from runs.lifecycle.deletion import delete_run, delete_unused_case_sets
from runs.preflight.drafts import open_draft
from suites.case_sets import store_case_set, store_uploaded_images
from suites.exports import export_cases
from suites.files.spool import Row
from suites.models import StoredImage
from suites.services.cases import delete_case, save_case, spool_new_cases
from suites.services.uploads import import_cases
from tests.support.api import get_problem_codes
from tests.support.case_files import parse_spooled_cases
from tests.support.images import (
    PNG,
    PNG_DIGEST,
    PNG_REFERENCE,
    PNG_URL,
    build_data_url,
    build_image_part,
    build_png,
    store_png,
)
from tests.support.judges import ScriptedJudge
from tests.support.runs import execute_run
from tests.support.suites import build_suite_url, create_stored_suite, get_stored_cases, submit_form
from tests.support.web import get_error_codes

pytestmark = pytest.mark.django_db
IMAGE, STORED = {"image": PNG_URL}, {"image": PNG_REFERENCE}


def list_digests():
    return list(StoredImage.objects.values_list("digest", flat=True))


@pytest.mark.django_db(transaction=True)
def test_run_keeps_its_image_until_it_is_deleted(tmp_path, queue_suite, http_server, as_viewer):
    (tmp_path / "cat.png").write_bytes(PNG)
    model = ScriptedJudge(http_server, "A cat.")
    suite = {"name": "s", **model.plan, "target": {"model": "local/m"}}
    run = queue_suite(suite | {"cases": [{"id": i, "input": {"image": "cat.png"}} for i in "ab"]})
    (tmp_path / "cat.png").unlink()

    execute_run(run)
    page = as_viewer.get(reverse("cases:detail", args=[run.key, 1]))
    image = as_viewer.get(image_url := reverse("cases:image", args=[PNG_DIGEST]))

    assert model.requests[1]["messages"][0]["content"] == [build_image_part(PNG_URL)]
    assert page.text.count(f'<img src="{image_url}"') == 2
    assert (image.content, image["Content-Type"]) == (PNG, "image/png")
    assert image["X-Content-Type-Options"] == "nosniff"
    assert "sandbox" in image["Content-Security-Policy"]
    queue_suite(suite | {"cases": [{"input": "Hi"}]})
    assert list_digests() == [PNG_DIGEST]
    delete_run(run=run)
    assert list_digests() == []


def test_image_is_deleted_with_the_last_case_that_has_it():
    suite = create_stored_suite("text")
    for key in "ab":
        save_case(suite=suite, raw_case={"id": key, "input": IMAGE})

    delete_case(suite=suite, key="a")
    assert list_digests() == [PNG_DIGEST]
    save_case(suite=suite, raw_case={"input": {"image": build_data_url(build_png(1))}}, key="b")
    assert len(list_digests()) == 1 and PNG_DIGEST not in list_digests()
    delete_case(suite=suite, key="b")
    assert list_digests() == []


def test_unused_upload_is_kept_for_a_day():
    store_png()

    delete_unused_case_sets()
    assert list_digests() == [PNG_DIGEST]
    StoredImage.objects.update(uploaded_at=timezone.now() - timedelta(days=2))
    delete_unused_case_sets()
    assert list_digests() == []


@pytest.mark.parametrize("format", ["jsonl", "csv"])
def test_export_imports_where_the_image_is_not_stored(tmp_path, format):
    suite, stream = create_stored_suite(), io.BytesIO()
    message = {"role": "user", "content": ["What?", IMAGE]}
    save_case(suite=suite, raw_case={"id": "a", "messages": [message], "vars": {"image": IMAGE}})
    save_case(suite=suite, raw_case={"id": "b", "input": "{image: cat.png}"})
    cases = get_stored_cases(suite)
    export_cases(suite=suite, stream=stream, format=format)
    delete_case(suite=suite, key="a")
    assert list_digests() == []
    (path := tmp_path / f"cases.{format}").write_bytes(stream.getvalue())

    import_cases(suite=suite, path=path, name=path.name, mode="replace")

    assert (get_stored_cases(suite), list_digests()) == (cases, [PNG_DIGEST])


def test_api_takes_data_urls_and_references_but_no_path(tmp_path, api_as):
    (tmp_path / "cat.png").write_bytes(PNG)
    api, url = api_as("editor"), f"suites/{create_stored_suite().pk}/cases/"

    refused = api.post(url, {"input": {"image": str(tmp_path / "cat.png")}}, expect=400)
    created = api.post(url, {"id": "a", "input": IMAGE}, expect=201).json()
    copied = api.post(url, created | {"id": "b"}, expect=201).json()

    assert get_problem_codes(refused) == {"input": "image_path_not_allowed"}
    assert created["input"] == copied["input"] == STORED


def test_upload_with_an_image_cannot_add_a_python_assertion(tmp_path):
    case = {
        "messages": [{"role": "user", "content": [IMAGE]}],
        "assertions": [{"type": "python", "function": "app:check"}],
    }
    (path := tmp_path / "cases.jsonl").write_text(json.dumps(case))

    with pytest.raises(
        InvalidInputError, check=lambda e: e.problems[0].code == "python_not_allowed"
    ):
        import_cases(suite=create_stored_suite(), path=path, name=path.name, mode="append")


@pytest.mark.parametrize(
    ("variable", "expected"),
    [("", {"input": ["a", STORED]}), ("photo", {"input": "a", "vars": {"photo": STORED}})],
)
def test_case_form_adds_and_keeps_an_image(as_editor, variable, expected):
    suite = create_stored_suite("a")
    url = build_suite_url("case", suite, id="a")

    upload = {"image": SimpleUploadedFile("cat.png", PNG), "image-variable": variable}
    submit_form(as_editor, url, upload)
    submit_form(as_editor, url, expected="A cat")

    assert get_stored_cases(suite) == [{"id": "a", **expected, "expected": "A cat"}]
    assert f'<img src="/images/{PNG_DIGEST}"' in as_editor.get(url).text


def test_case_form_rejects_a_file_that_is_not_an_image(as_editor):
    url = build_suite_url("case", create_stored_suite("a"), id="a")

    response = submit_form(as_editor, url, image=SimpleUploadedFile("cat.png", b"<svg/>"))

    assert (get_error_codes(response), list_digests()) == ({"image": "invalid_image"}, [])


@pytest.mark.parametrize("source", ["nginx", "https://example.com/a.png", PNG_URL])
def test_case_stored_by_an_earlier_version_stays_data(source):
    suite, case = create_stored_suite("a"), {"id": "a", "input": {"image": source}}
    suite.case_set.cases.update(body=json.dumps(case))

    with open_draft(suite) as draft:
        assert parse_spooled_cases(draft.cases) == [case]


def test_image_that_is_deleted_after_validation_is_a_conflict():
    store_png()
    with spool_new_cases(create_stored_suite(), [Row({"input": STORED})]) as spool:
        StoredImage.objects.all().delete()

        with pytest.raises(ConflictError, check=lambda error: error.code == "image_deleted"):
            store_case_set(batches=spool.iter_batches(), digest=spool.digest, images=spool.images)


def test_lookup_keeps_an_image_until_the_remote_run_starts():
    suite = create_stored_suite()
    save_case(suite=suite, raw_case={"id": "a", "input": IMAGE})

    assert store_uploaded_images(contents=[], digests=[PNG_DIGEST]) == []
    delete_case(suite=suite, key="a")

    assert list_digests() == [PNG_DIGEST]


def test_image_outlives_the_suite_case_that_another_suite_refers_to():
    first, second = create_stored_suite(name="first"), create_stored_suite(name="second")
    save_case(suite=first, raw_case={"id": "a", "input": IMAGE})
    save_case(suite=second, raw_case={"id": "a", "vars": {"image": STORED}})

    delete_case(suite=first, key="a")

    assert list_digests() == [PNG_DIGEST]
