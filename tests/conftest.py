import gc

import pytest
from django.core.cache import cache
from hypothesis import settings

from tests.settings import ON_POSTGRES
from tests.support.services import require_postgres_url

pytest.register_assert_rewrite("tests.support.site")
pytest_plugins = [
    "tests.support.servers",
    "tests.support.server_process",
    "tests.support.web",
    "tests.support.browser",
    "tests.support.database",
    "tests.support.runs",
    "tests.support.api",
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None
)
settings.load_profile("seeded")

DATABASE_FIXTURES = {"db", "transactional_db", "live_server"}
# Only SQLite counts the steps that a query takes.
collect_ignore = ["test_query_cost.py"] if ON_POSTGRES else []


def should_run_on_postgres(item):
    """Select database tests, except browser and most CLI tests, which add no SQL of their own.

    The drills also run commands on PostgreSQL.
    """
    fixtures = set(item.fixturenames)
    if "browser" in fixtures:
        return False
    if "evalworks" in fixtures and {"runs", "remote"}.isdisjoint(item.nodeid.split("/")):
        return False
    return item.get_closest_marker("django_db") or DATABASE_FIXTURES & fixtures


def pytest_collection_modifyitems(config, items):
    if ON_POSTGRES:
        items[:] = filter(should_run_on_postgres, items)
    # Drills mostly wait, so one worker runs them from the start, beside CPU-bound tests. They then
    # share its session fixtures, and no worker is left with a long test at the end.
    items.sort(key=lambda item: not item.nodeid.startswith("tests/e2e/drills/"))


def pytest_collection_finish():
    # Otherwise every full collection scans all the imported modules and collected tests.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(scope="session", autouse=True)
def _require_database():
    if ON_POSTGRES:
        require_postgres_url()


@pytest.fixture(autouse=True)
def _clear_cache():
    """Clear the cache, because its keys contain row IDs that the next test reuses."""
    cache.clear()
