"""`evalworks backup` and `restore`, as real processes."""

import gzip
import json
import shutil
import sqlite3
import stat
from contextlib import closing

import pytest

from engine.core.exceptions import InvalidInputError
from evals_project.backups.services import restore_backup, write_backup
from runs.models import Run
from tests.settings import ON_POSTGRES
from tests.support.runs import build_recorded_suite
from tests.support.services import wait_until
from tests.support.site import ROOT, Site


@pytest.fixture
def postgres_site(tmp_path, postgres):
    url = postgres.create_database("migrated")
    with closing(Site(tmp_path / "postgres", EVALWORKS_DATABASE_URL=url)) as site:
        yield site


@pytest.fixture(params=["sqlite_site", "postgres_site"])
def site(request):
    return request.getfixturevalue(request.param)


def test_backup_during_run_restores_once_database_is_idle(site, workload):
    backup = site.directory / "backup"
    workload.set_call_allowance(20)
    process = site.start_command(
        "run", site.write_suite(workload.build_suite(40)), "--concurrency", 2
    )
    wait_until(lambda: site.fetch_rows("SELECT count(*) FROM runs_outcome") == [(20,)])

    site("backup", backup)
    assert "in use" in site("restore", backup, exit_code=2)
    workload.release_calls()
    process.wait_for_exit()
    site("restore", backup)

    assert site.fetch_rows("SELECT count(*) FROM runs_outcome") == [(20,)]
    [previous_copy] = site.home.glob("before-restore-*")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (backup, previous_copy)} == {0o600}


def test_failed_postgres_restore_changes_nothing(postgres_site):
    site, backup = postgres_site, postgres_site.directory / "backup"
    with site.connect_database() as connection:
        connection.execute("CREATE TABLE notes (text text)")
    site("backup", backup)
    with site.connect_database() as connection:
        # The view makes dropping `notes` fail, after Evalworks's own tables are dropped.
        connection.execute("CREATE VIEW all_notes AS SELECT * FROM notes")
        connection.execute("INSERT INTO runs_providerratelimit (provider) VALUES ('kept')")

    site("restore", backup, exit_code=3)
    backup.write_bytes(backup.read_bytes()[:-5000])
    site("restore", backup, exit_code=2)

    assert site.fetch_rows("SELECT provider FROM runs_providerratelimit") == [("kept",)]


def test_file_copy_restores_over_corrupt_database_and_warns_about_secret_key(sqlite_site):
    database, copy = sqlite_site.home / "evalworks.sqlite3", sqlite_site.directory / "copy"
    sqlite_site.run_action("register_provider", "gateway", {}, "sk-stored")
    sqlite_site("run", sqlite_site.write_suite(build_recorded_suite("yes")))
    shutil.copy(database, copy)
    database.write_bytes(b"corrupt" * 1000)

    output = sqlite_site("restore", copy, env={"EVALWORKS_SECRET_KEY": "another-" + "x" * 40})

    assert sqlite_site.fetch_rows("SELECT state FROM runs_run") == [("completed",)]
    assert "cannot decrypt 1 " in output
    [previous_copy] = sqlite_site.home.glob("before-restore-*")
    assert previous_copy.read_bytes() == b"corrupt" * 1000


def test_older_backup_replaces_newer_database_and_is_migrated(sqlite_site):
    stored = json.loads(gzip.decompress((ROOT / "tests/fixtures/format-1.json.gz").read_bytes()))
    with closing(sqlite3.connect(sqlite_site.directory / "old")) as old:
        old.executescript(stored["sql"])
    with sqlite_site.connect_database() as connection, connection:
        connection.execute("INSERT INTO django_migrations VALUES (NULL, 'runs', '9999_next', '')")

    with (sqlite_site.directory / "old").open("rb") as file:
        sqlite_site("restore", "-", stdin=file)

    rows = sqlite_site.fetch_rows("SELECT key FROM runs_run WHERE retry_scope IS NULL")
    assert {key for [key] in rows} == set(stored["reports"])


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(statement)


def overwrite_pages(path):
    content = path.read_bytes()
    path.write_bytes(content[:40960] + b"\xff" * 40960 + content[81920:])


CORRUPTIONS = {
    "empty": ("not_a_backup", lambda path: path.write_bytes(b"")),
    "text": ("not_a_backup", lambda path: path.write_text("name: suite")),
    "other engine": ("wrong_backend", lambda path: path.write_bytes(b"PGDMP" + bytes(100))),
    "truncated": ("corrupt_backup", lambda path: path.write_bytes(path.read_bytes()[:-1])),
    "half": ("corrupt_backup", lambda path: path.write_bytes(path.read_bytes()[:102_400])),
    "overwritten": ("corrupt_backup", overwrite_pages),
    "no tables": ("not_a_backup", lambda path: execute_sql(path, "DROP TABLE django_migrations")),
    "newer": (
        "newer_version",
        lambda path: execute_sql(
            path, "INSERT INTO django_migrations VALUES (NULL, 'runs', '9999_next', '')"
        ),
    ),
}


@pytest.mark.skipif(ON_POSTGRES, reason="The corrupted files are SQLite backups.")
def test_invalid_backup_is_rejected_before_any_write(run_suite, _migrated_home, tmp_path):
    run = run_suite(build_recorded_suite("yes"))
    for name, (code, corrupt_file) in CORRUPTIONS.items():
        corrupt_file(shutil.copy(_migrated_home / "evalworks.sqlite3", tmp_path / name))

        with pytest.raises(InvalidInputError) as raised:
            restore_backup(tmp_path / name)

        assert (raised.value.code, name in str(raised.value)) == (code, True)

    assert list(Run.objects.all()) == [run]


def test_backup_overwrites_only_earlier_backup(transactional_db, settings, tmp_path):
    (suite := tmp_path / "suite.yaml").write_text("name: suite")
    execute_sql(other_database := tmp_path / "other.db", "CREATE TABLE notes (text)")
    expected_codes = {
        suite: "file_exists",
        other_database: "file_exists",
        tmp_path / "missing/backup": "unwritable_output",
        **dict.fromkeys(settings.EVALWORKS_HOME.glob("*.sqlite3"), "database_in_use"),
    }

    for _ in range(2):
        write_backup(tmp_path / "backup")
    for path, code in expected_codes.items():
        with pytest.raises(InvalidInputError) as raised:
            write_backup(path)
        assert raised.value.code == code

    assert suite.read_text() == "name: suite"
    assert {path.name for path in tmp_path.iterdir()} == {"backup", "other.db", "suite.yaml"}


def test_missing_file_or_database_exits_2(tmp_path):
    site = Site(tmp_path)

    site("restore", "missing", exit_code=2)
    site("backup", "backup", exit_code=2)

    assert not site.home.exists() and not (tmp_path / "backup").exists()
