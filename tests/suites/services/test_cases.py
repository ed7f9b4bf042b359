import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, connections
from django.test.utils import CaptureQueriesContext

from engine.core.exceptions import (
    ApplicationError,
    StaleEtagError,
)
from engine.plan import Plan
from suites import validators
from suites.case_sets import find_positions_by_metadata
from suites.etags import compute_etag
from suites.models import CaseSet, Suite
from suites.selectors import search_cases
from suites.services.cases import delete_case, find_case, save_case
from suites.services.suites import archive_suite
from suites.validators import MAX_INLINE_VALIDATION_CASES, validate_suite_cases
from tests.support.browser import call_in_thread
from tests.support.case_files import get_error_codes
from tests.support.runs import build_recorded_suite, get_report
from tests.support.suites import (
    MODEL_TARGET,
    assert_case_set_consistent,
    create_stored_suite,
    get_stored_case_ids,
    get_stored_cases,
)

PYTHON_ASSERTION = {"type": "python", "function": "checks:tone"}


def test_only_first_edit_copies_shared_case_set(db):
    suite = create_stored_suite("a", "b")
    original_set = suite.case_set

    save_case(suite=suite, raw_case={"input": "changed"}, key="a")
    copied_set = suite.case_set
    save_case(suite=suite, raw_case={"id": "c", "input": "new"})
    assert suite.case_set == copied_set != original_set
    delete_case(suite=suite, key="b")

    assert [case["input"] for case in get_stored_cases(suite)] == ["changed", "new"]
    assert set(CaseSet.objects.all()) == {original_set, suite.case_set}
    assert sorted(original_set.cases.values_list("preview", flat=True)) == ["a", "b"]
    assert suite.edited_at


def test_old_run_keeps_its_cases_even_if_its_set_has_no_digest(run_suite):
    run = run_suite(build_recorded_suite({"output": "yes", "metadata": {"tier": "gold"}}, "no"))
    CaseSet.objects.update(digest="")
    original_report = get_report(run)

    save_case(suite=run.suite, raw_case={"input": "other", "output": "x"}, key="c2")
    delete_case(suite=run.suite, key="c1")

    assert get_report(run) == original_report
    assert list(find_positions_by_metadata(run.case_set_id, {"tier": "gold"})) == [0]
    assert get_stored_case_ids(run.suite) == ["c2"]


def test_rerunning_file_does_not_overwrite_edited_suite(run_suite):
    suite = run_suite(build_recorded_suite("yes")).suite
    save_case(suite=suite, raw_case={"id": "mine", "input": "q", "output": "yes"})

    run_suite(build_recorded_suite("yes", "yes"))

    assert get_stored_case_ids(suite) == ["c1", "mine"]


@pytest.mark.parametrize("seed", range(4))
def test_random_edits_keep_positions_and_labels_consistent(db, seed):
    rng = random.Random(seed)

    def build_case(key):
        values = ("a", "b", 2, "2", True, "long" * 80, key)
        names = rng.sample(["x", "y", "z"], rng.randint(0, 3))
        return {"id": key, "input": key, "metadata": {n: rng.choice(values) for n in names}}

    expected = [build_case(f"c{number}") for number in range(12)]
    suite = create_stored_suite(*expected)
    for step in range(25):
        index, action = rng.randrange(len(expected)), rng.choice(["add", "edit", "delete"])
        if action == "delete" and len(expected) > 1:
            delete_case(suite=suite, key=expected.pop(index)["id"])
        elif action == "edit":
            key, expected[index] = expected[index]["id"], build_case(f"e{step}")
            save_case(suite=suite, raw_case=expected[index], key=key)
        else:
            expected.append(build_case(f"n{step}"))
            save_case(suite=suite, raw_case=expected[-1])
        assert_case_set_consistent(suite)
    assert get_stored_cases(suite) == expected


def test_edit_query_count_is_independent_of_suite_size(db):
    def count_queries(case_count):
        cases = ({"id": f"c{n}", "input": "q", "metadata": {"n": n}} for n in range(case_count))
        suite = create_stored_suite(*cases, name=str(case_count))
        with CaptureQueriesContext(connection) as captured_queries:
            save_case(suite=suite, raw_case={"input": "r", "metadata": {"n": 0}}, key="c1")
        return len(captured_queries)

    assert count_queries(3) == count_queries(1200)


def test_spooling_reads_consistent_case_set_during_concurrent_edits(transactional_db, monkeypatch):
    suite = create_stored_suite(*(f"c{number}" for number in range(1200)))
    save_case(suite=suite, raw_case={"input": "now its own set"}, key="c5")
    original_cases, spool_cases = get_stored_cases(suite), validators.spool_cases

    def edit_cases():
        other_suite = Suite.objects.get()
        delete_case(suite=other_suite, key="c0")
        save_case(suite=other_suite, raw_case={"input": "late"}, key="c1100")

    def iter_rows_with_edit(rows):
        for number, row in enumerate(rows):
            if number == 10:
                call_in_thread(edit_cases)
            yield row

    monkeypatch.setattr(
        validators,
        "spool_cases",
        lambda input_rows, plan, **options: spool_cases(
            iter_rows_with_edit(input_rows), plan, **options
        ),
    )
    with validators.spool_stored_cases(suite, Plan()) as spool:
        spooled_cases = [
            (case.key, case.preview) for batch in spool.iter_batches() for case in batch
        ]

    assert spooled_cases == [(case["id"], case["input"]) for case in original_cases]
    assert len(get_stored_cases(suite)) == 1199


def test_concurrent_edits_all_persist_and_one_wins_on_shared_case(transactional_db):
    suite = create_stored_suite("shared")
    etag = compute_etag(find_case(suite, "shared").body)

    def edit_cases(number):
        try:
            thread_suite = Suite.objects.get()
            save_case(
                suite=thread_suite, raw_case={"id": f"p{number}", "metadata": {"by": "people"}}
            )
            return save_case(
                suite=thread_suite,
                raw_case={"input": str(number)},
                key="shared",
                expected_etag=etag,
            )
        except StaleEtagError:
            return None
        finally:
            connections.close_all()

    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(edit_cases, range(6)))

    assert results.count("shared") == 1
    assert get_stored_cases(suite)[0]["input"] == str(results.index("shared"))
    assert sorted(get_stored_case_ids(suite)) == [*(f"p{number}" for number in range(6)), "shared"]
    assert_case_set_consistent(suite)


@pytest.mark.parametrize(
    ("raw_case", "key", "code"),
    [
        ({"id": "a", "vars": {"topic": "x"}}, None, "duplicate_id"),
        ({"id": "b", "vars": {"topic": "x"}}, "a", "duplicate_id"),
        ({"id": "c", "input": "x"}, None, "missing_variable"),
        ({"vars": {"topic": "x"}, "assertions": [PYTHON_ASSERTION]}, None, "python_not_allowed"),
        (
            {"vars": {"topic": "x"}, "turns": [{"user": "hi", "assertions": [PYTHON_ASSERTION]}]},
            "a",
            "python_not_allowed",
        ),
        ({"vars": {"topic": "x"}, "url": "http://example.invalid"}, None, "unknown_field"),
        ([], "a", "not_mapping"),
        ({"vars": {"topic": "x"}}, "missing", "deleted"),
    ],
)
def test_rejected_case_changes_nothing(db, raw_case, key, code):
    cases = [{"id": name, "vars": {"topic": name}} for name in "ab"]
    suite = create_stored_suite(*cases, target=MODEL_TARGET | {"prompt": "{{topic}}"})

    with pytest.raises(ApplicationError) as exc_info:
        save_case(suite=suite, raw_case=raw_case, key=key)

    assert exc_info.value.code == code
    assert (get_stored_cases(suite), suite.edited_at, CaseSet.objects.count()) == (cases, None, 1)


def test_python_assertion_is_preserved_but_not_editable(db):
    suite = create_stored_suite({"id": "a", "input": "q", "assertions": [PYTHON_ASSERTION]})

    assert save_case(
        suite=suite, raw_case={"input": "r", "assertions": [PYTHON_ASSERTION]}, key="a"
    )
    for assertions in (
        [],
        [PYTHON_ASSERTION | {"function": "checks:other"}],
        [PYTHON_ASSERTION, PYTHON_ASSERTION],
    ):
        raw_case = {"input": "r", "assertions": assertions}
        codes = get_error_codes(save_case, suite=suite, raw_case=raw_case, key="a")
        assert codes == ["python_not_allowed"]


def test_archived_suite_cannot_be_edited(db):
    suite = create_stored_suite("a")
    archive_suite(suite=Suite.objects.get())

    assert get_error_codes(delete_case, suite=suite, key="a") == ["suite_archived"]


def test_large_suite_keeps_cached_validation_after_case_edit(transactional_db):
    cases = (f"c{number}" for number in range(MAX_INLINE_VALIDATION_CASES + 5))
    suite = create_stored_suite(*cases, target=MODEL_TARGET, assertions=[{"type": "valid_json"}])
    assert validate_suite_cases(suite, wait=False) is None
    assert not validate_suite_cases(suite).problems

    save_case(suite=suite, raw_case={"input": "other"}, key="c1")

    assert validate_suite_cases(suite, wait=False) is not None
    suite.plan["target"]["prompt"] = "{{topic}}"
    assert validate_suite_cases(suite, wait=False) is None


@pytest.mark.parametrize(
    ("query", "expected_positions"),
    [
        ("REFUND", [0]),
        ('say "hi"', [1]),
        ("100%", [1]),
        ("_", []),
        ("c:\\temp", [2]),
        ("école", [2]),
        ("input", [3]),
        ("gold", [0]),
        ("  ", [0, 1, 2, 3]),
    ],
)
def test_search_matches_literal_text_ignoring_case(db, query, expected_positions):
    suite = create_stored_suite(
        {"id": "1", "input": "Refund?", "metadata": {"tier": "gold"}},
        {"id": "2", "input": "q", "expected": 'Say "hi" 100% of the time'},
        {"id": "3", "input": "École", "context": ["C:\\temp"]},
        {"id": "4", "input": "bad input"},
    )

    assert list(search_cases(suite.case_set, query)) == expected_positions
