from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import IntegrityError, connection, transaction

from engine.core.exceptions import InvalidInputError
from policies.services import create_policy_version, get_active_policy
from suites.models import CaseSet, Suite
from suites.services.base import get_or_create_prompt_version
from tests.support.runs import build_pass_rate_policy, build_recorded_suite, get_report


@pytest.fixture
def suite(transactional_db):
    return Suite.objects.create(name="suite", case_set=CaseSet.objects.create())


def test_newest_version_is_active_and_keeps_zero_minimum(suite):
    create_policy_version(suite=suite, definition=build_pass_rate_policy(1))
    create_policy_version(suite=suite, definition=build_pass_rate_policy(0))

    assert [version.number for version in suite.policies.all()] == [2, 1]
    assert get_active_policy(suite).definition == build_pass_rate_policy(0)


def test_invalid_definition_is_not_stored(suite):
    with pytest.raises(InvalidInputError):
        create_policy_version(suite=suite, definition=build_pass_rate_policy(2))

    assert not suite.policies.exists()


@pytest.mark.parametrize("statement", ["UPDATE {} SET number = 9", "DELETE FROM {}"])
@pytest.mark.parametrize("table", ["policies_policyversion", "suites_promptversion"])
def test_database_rejects_version_changes(suite, table, statement):
    create_policy_version(suite=suite, definition=build_pass_rate_policy(1))
    get_or_create_prompt_version(suite=suite, prompt="Answer: {{input}}")

    with pytest.raises(IntegrityError, match="cannot be changed"), transaction.atomic():
        connection.cursor().execute(statement.format(table))


def test_concurrent_saves_get_distinct_numbers(suite):
    barrier = Barrier(8)

    def save_version(index):
        barrier.wait()
        try:
            return create_policy_version(
                suite=suite, definition=build_pass_rate_policy(index / 10)
            ).number
        finally:
            connection.close()

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(save_version, range(8))) == list(range(1, 9))


def test_prompt_gets_a_new_version_only_when_its_text_is_new(suite):
    numbers = [get_or_create_prompt_version(suite=suite, prompt=text).number for text in "abab"]

    assert numbers == [1, 2, 1, 2]


def test_file_policy_is_stored_as_version_1_and_reused(run_suite):
    first = run_suite(build_recorded_suite("yes", "no", policy=build_pass_rate_policy(0.5)))
    second = run_suite(build_recorded_suite("yes", "no"))

    assert first.policy_version == second.policy_version
    assert get_report(second)["quality_policy"]["policy_version"] == 1
    assert second.status == "passed"


@pytest.mark.parametrize(("stored", "in_file"), [(1, 0.5), (0.5, 1)])
def test_differing_file_policy_applies_with_stored_policy(run_suite, stored, in_file):
    run_suite(build_recorded_suite("yes", policy=build_pass_rate_policy(stored)))

    run = run_suite(build_recorded_suite("yes", "no", policy=build_pass_rate_policy(in_file)))

    assert run.status == "failed"
    assert [rule["minimum"] for rule in run.gate["guards"] if "source" in rule] == [in_file]
    assert run.suite.policies.count() == 1


def test_update_policy_publishes_file_policy(run_suite):
    run_suite(build_recorded_suite("yes", policy=build_pass_rate_policy(1)))

    run = run_suite(
        build_recorded_suite("yes", "no", policy=build_pass_rate_policy(0.5)), update_policy=True
    )

    assert (run.status, run.policy_version.number, run.file_policy) == ("passed", 2, None)
