import json

import pytest

from engine.plan import Plan
from suites.files import images
from suites.files.loader import spool_cases
from suites.files.spool import Row
from tests.support.case_files import capture_problem, load_suite_with_cases, parse_spooled_cases
from tests.support.images import (
    PNG,
    PNG_REFERENCE,
    PNG_URL,
    build_data_url,
    build_image_part,
    build_png,
)

IMAGE, STORED = {"image": PNG_URL}, {"image": PNG_REFERENCE}
HISTORY = [{"role": "user", "content": [IMAGE]}, {"role": "user", "content": "Well?"}]
URL = "http://127.0.0.1:1/chat"


def load_case(raw_case, plan=None, **options):
    rows = [Row({"id": "a", **raw_case}, "cases.jsonl", 3)]
    with spool_cases(rows, Plan.model_validate(plan or {}), **options) as spool:
        [case] = parse_spooled_cases(spool)
    return case


def test_paths_are_relative_to_the_case_file(tmp_path, suite_file):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/cat.png").write_bytes(PNG)
    (tmp_path / "data/cases.csv").write_text(
        'id,input,note\na,{image: cat.png},{image: nginx}\nb,"{""image"": ""cat.png""}",cat.png\n'
    )

    _, cases = load_suite_with_cases(suite_file({"name": "s", "cases": "data/cases.csv"}))

    assert [(case["input"], case["vars"]["note"]) for case in cases] == [
        (STORED, "{image: nginx}"),
        (STORED, "cat.png"),
    ]


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("absent.png", "image_not_found"),
        ("nginx", "image_not_found"),
        (".", "image_not_found"),
        ("a\0.png", "image_not_found"),
        (PNG_REFERENCE, "image_not_found"),
        ("page.png", "invalid_image"),
        ("data:image/png;base64,???", "invalid_image"),
        (build_data_url(b"<svg/>", "image/svg+xml"), "invalid_image"),
        ("http://127.0.0.1:1/cat.png", "image_url_not_allowed"),
    ],
)
def test_invalid_image_names_its_row(tmp_path, source, code):
    (tmp_path / "page.png").write_text("<html>")

    problem = capture_problem(
        load_case, {"vars": {"photo": {"image": source}}}, image_directory=tmp_path
    )

    assert (problem.code, problem.line, problem.case) == (code, 3, "a")
    assert problem.field == "vars.photo"


def test_path_is_not_read_without_a_directory(tmp_path):
    (tmp_path / "cat.png").write_bytes(PNG)
    path = str(tmp_path / "cat.png")

    for raw_case in (
        {"input": {"image": path}},
        {"input": {"question": "What?", "photo": {"image": path}}},
        {"messages": [{"role": "user", "content": [build_image_part(path)]}]},
        {"turns": [{"user": [{"type": "input_image", "image_url": path}]}]},
    ):
        assert capture_problem(load_case, raw_case).code == "image_path_not_allowed"


@pytest.mark.parametrize("value", [{"image": build_data_url(PNG + bytes(50))}, [IMAGE, IMAGE]])
def test_size_limit_applies_to_an_image_and_to_a_case(monkeypatch, value):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", len(PNG) + 1)

    assert load_case({"input": IMAGE})["input"] == STORED
    assert capture_problem(load_case, {"input": value}).code == "image_too_large"


def test_other_data_is_unchanged():
    variables = {
        "image": "cat.png",
        "pod": {"spec": {"image": "nginx:1.29"}, "logo": {"image": "https://example.com/a.png"}},
        "product": {"image": "cat.png", "price": 1},
        "text": json.dumps(IMAGE),
    }

    assert load_case({"vars": variables})["vars"] == variables


def test_generated_id_depends_on_the_image_content():
    sources = (PNG_URL, build_data_url(PNG, "image/jpeg"), build_data_url(build_png(1)))

    first, mislabelled, other = (
        load_case({"id": None, "input": {"image": source}})["id"] for source in sources
    )

    assert first == mislabelled != other


@pytest.mark.parametrize(
    ("target", "raw_case", "code"),
    [
        ({"model": "a/b"}, {"input": "Hi", "vars": {"photo": IMAGE}}, "image_not_sent"),
        ({"model": "a/b", "prompt": "Hi"}, {"input": IMAGE}, "image_not_sent"),
        ({"url": URL}, {"input": "Hi", "vars": {"photo": IMAGE}}, "image_not_sent"),
        ({"url": URL, "body": {"id": "{{case_id}}"}}, {"input": IMAGE}, "image_not_sent"),
        ({"url": URL, "body": {"q": "{{input}}"}}, {"messages": HISTORY}, "image_not_sent"),
        (
            {"model": "a/b", "system": "{{photo}}"},
            {"input": "Hi", "vars": {"photo": IMAGE}},
            "image_not_in_user_message",
        ),
        (
            {"model": "a/b"},
            {"messages": [HISTORY[0] | {"role": "system"}, HISTORY[1]]},
            "image_not_in_user_message",
        ),
    ],
)
def test_image_that_the_target_would_not_receive_is_rejected(target, raw_case, code):
    assert capture_problem(load_case, raw_case, {"target": target}).code == code


def test_image_for_the_judge_only_is_accepted():
    assertion = {"type": "llm_judge", "criteria": "Describes {{photo}}"}
    plan = {"target": {"model": "a/b"}, "assertions": [assertion]}

    assert load_case({"input": "Hi", "vars": {"photo": IMAGE}}, plan)["vars"] == {"photo": STORED}


@pytest.mark.parametrize(
    ("raw_case", "has_warning"),
    [
        ({"input": {"image": "cat.png", "question": "What?"}}, True),
        ({"vars": {"a": [{"image_url": PNG_URL}]}}, True),
        ({"input": [{"type": "image", "source": {"type": "base64", "data": "AA=="}}]}, True),
        ({"input": {"content": [build_image_part(URL)]}}, True),
        ({"input": "Draw it", "expected": {"image": "cat.png"}}, True),
        ({"input": {"image": "nginx:1.29", "replicas": 2}}, False),
        ({"input": {"question": "What?", "photo": IMAGE}}, False),
        ({"messages": HISTORY[:1]}, False),
    ],
)
def test_data_that_resembles_an_image_has_a_warning(raw_case, has_warning):
    with spool_cases([Row(raw_case)], Plan()) as spool:
        assert ("image_as_data" in [warning.code for warning in spool.warnings]) == has_warning


def test_default_body_sends_the_image_beside_a_query():
    plan = {"target": {"url": URL, "query": {"id": "{{case_id}}"}}}

    assert load_case({"input": IMAGE}, plan)["input"] == STORED
