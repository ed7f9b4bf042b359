import shutil
from contextlib import closing

import pytest

from tests.support.service_processes import PostgresServer, RedisServer
from tests.support.site import Site
from tests.support.workload import Workload


@pytest.fixture
def workload(http_server):
    return Workload(http_server)


@pytest.fixture(scope="session")
def _migrated_home(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("sqlite"))
    site("runs")
    return site.home


@pytest.fixture
def sqlite_site(tmp_path, _migrated_home):
    """An installation with SQLite and no broker."""
    with closing(Site(tmp_path / "sqlite")) as site:
        shutil.copytree(_migrated_home, site.home)
        yield site


@pytest.fixture(scope="session")
def _postgres(tmp_path_factory):
    server = PostgresServer()
    try:
        url = server.create_database(name="migrated")
        Site(tmp_path_factory.mktemp("postgres"), EVALWORKS_DATABASE_URL=url)("runs")
        yield server
    finally:
        server.remove_server()


@pytest.fixture
def postgres(_postgres):
    _postgres.start_server()
    return _postgres


@pytest.fixture
def redis():
    server = RedisServer()
    yield server
    server.kill_server()


@pytest.fixture
def celery_site(tmp_path, postgres, redis):
    """An installation with PostgreSQL and Redis."""
    url = postgres.create_database("migrated")
    site = Site(tmp_path / "celery", EVALWORKS_DATABASE_URL=url, EVALWORKS_BROKER_URL=redis.url)
    with closing(site):
        yield site
